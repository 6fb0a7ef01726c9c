//! The accepted jobs. No node is marked without a job, and the channels hold exactly the queued ones.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bounds::pool::{Choice, Full, Queue};
use crate::engine::Context;
use crate::limits;
use crate::model::Verb;
use crate::model::erasure::Erasure;
use crate::model::outcome::{Outcome, Verdict};
use crate::nodes::rules::capacity::{Load, Priority, priority_of};
use crate::nodes::rules::job::{Job, Phase};
use crate::store::{self, Kind, numbered};
use crate::time::Time;

/// Aborts free what the other jobs are short of, so they have a queue and a cap of their own. Changes
/// of maintenance go with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueKind {
    Ordinary,
    Urgent,
}

impl QueueKind {
    pub fn of(verb: Verb) -> Self {
        if verb.is_urgent() { Self::Urgent } else { Self::Ordinary }
    }
}

/// The last numbers given to a job and to a batch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Serial(pub u64, pub u64);

impl Serial {
    pub fn load(context: &Context) -> Result<Self, store::Error> {
        Ok(context.store.get(Kind::Agent, "serial")?.unwrap_or_default())
    }

    pub fn next_job(self) -> u64 {
        self.0 + 1
    }

    pub fn next_batch(self) -> u64 {
        self.1 + 1
    }

    /// Uses up the number that [`Self::next_job`] gives.
    pub fn take_job(&mut self, context: &mut Context) {
        self.0 += 1;
        self.save(context);
    }

    pub fn save(self, context: &mut Context) {
        context.store.put(Kind::Agent, "serial", &self);
    }
}

pub struct JobTable {
    jobs: BTreeMap<u64, Job>,
    /// The admission marks: the ids of each node's jobs, by UUID, oldest first. A node can have
    /// several, as when an abort interrupts a job, which stays until a reading shows the abort's
    /// effect.
    marks: BTreeMap<String, Vec<u64>>,
    queue: Queue<u64>,
    urgent: Queue<u64>,
    /// The jobs that have left their queue.
    started: BTreeSet<u64>,
    /// The queued jobs that may go ahead of older ones.
    passing: BTreeSet<(Option<Priority>, u64)>,
    /// The queued jobs, by when they expire.
    expiries: BTreeSet<(Time, u64)>,
    by_batch: BTreeMap<u64, BTreeSet<u64>>,
    /// How many jobs need each stored payload.
    payloads: BTreeMap<String, usize>,
    /// The load under which the last turn of the queue found nothing to start.
    stalled_under: Option<Load>,
    /// How long each verb has lately taken at least.
    quickest: HashMap<Verb, Duration>,
}

impl JobTable {
    /// Takes up the stored jobs, even if they are more than `size`.
    pub fn load(size: usize, context: &Context) -> Result<Self, store::Error> {
        let jobs: Vec<Job> = context.store.all(Kind::Job)?.into_values().collect();
        let queued = |kind| {
            let is_in_it =
                |job: &&Job| job.phase == Phase::Queued && QueueKind::of(job.verb) == kind;
            jobs.iter().filter(is_in_it).map(|job| job.id).collect()
        };
        let mut table = Self {
            jobs: BTreeMap::new(),
            marks: BTreeMap::new(),
            queue: Queue::holding(size, queued(QueueKind::Ordinary)),
            urgent: Queue::holding(limits::ABORTS_QUEUED, queued(QueueKind::Urgent)),
            started: BTreeSet::new(),
            passing: BTreeSet::new(),
            expiries: BTreeSet::new(),
            by_batch: BTreeMap::new(),
            payloads: BTreeMap::new(),
            stalled_under: None,
            quickest: HashMap::new(),
        };
        for mut job in jobs {
            job.resume(context.now);
            table.mark(job);
        }
        Ok(table)
    }

    pub fn resize(&mut self, size: usize) {
        self.queue.resize(size);
    }

    pub fn get(&self, id: u64) -> Option<&Job> {
        self.jobs.get(&id)
    }

    /// Oldest first.
    pub fn all(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn started(&self) -> impl Iterator<Item = &Job> {
        self.started.iter().map(|id| &self.jobs[id])
    }

    /// The queued jobs with this priority that may go ahead of older ones. Those with none are the
    /// undeploys that end a wait.
    pub fn passing(&self, priority: Option<Priority>) -> impl Iterator<Item = &Job> {
        self.passing.range((priority, 0)..=(priority, u64::MAX)).map(|(_, id)| &self.jobs[id])
    }

    /// Oldest first.
    pub fn of_node(&self, uuid: &str) -> impl DoubleEndedIterator<Item = &Job> + use<'_> {
        self.marks.get(uuid).into_iter().flatten().map(|id| &self.jobs[id])
    }

    /// The job whose mark the node shows.
    pub fn newest_of(&self, uuid: &str) -> Option<&Job> {
        self.of_node(uuid).next_back()
    }

    pub fn of_batch(&self, batch: u64) -> impl DoubleEndedIterator<Item = &Job> {
        self.by_batch.get(&batch).into_iter().flatten().map(|id| &self.jobs[id])
    }

    /// The batches that have jobs.
    pub fn batches(&self) -> impl Iterator<Item = u64> {
        self.by_batch.keys().copied()
    }

    pub fn count_in_batch(&self, batch: u64) -> usize {
        self.by_batch.get(&batch).map_or(0, BTreeSet::len)
    }

    pub fn queue(&self, kind: QueueKind) -> &Queue<u64> {
        match kind {
            QueueKind::Ordinary => &self.queue,
            QueueKind::Urgent => &self.urgent,
        }
    }

    fn queue_mut(&mut self, kind: QueueKind) -> &mut Queue<u64> {
        match kind {
            QueueKind::Ordinary => &mut self.queue,
            QueueKind::Urgent => &mut self.urgent,
        }
    }

    /// The queued jobs whose time is up. The agent wakes for the next.
    pub fn expired(&self, context: &mut Context) -> Vec<&Job> {
        let due = self.expiries.iter().take_while(|(time, _)| context.is_due(*time));
        due.map(|(_, id)| &self.jobs[id]).collect()
    }

    /// When the next end that someone waits for is likely, if that can be foreseen for all started
    /// jobs. In the last wave of a batch no job waits for a slot, so only the last end counts.
    pub fn next_end(&self) -> Option<Time> {
        let end = |job: &Job| match job.phase {
            Phase::Running { at } => Some(at + *self.quickest.get(&job.verb)?),
            _ => None,
        };
        // A job that is being sent needs no poll: the answer to its call wakes the agent.
        let ends = || self.started().filter(|job| job.phase != Phase::Sending).map(end);
        let first = ends().min()??;
        let is_last_wave = self.batches().count() == 1
            && self.all().all(|job| !job.may_send_more() && job.clearance.is_none());
        if is_last_wave { ends().max()? } else { Some(first) }
    }

    /// The first step of admission. It changes memory only.
    pub fn mark(&mut self, job: Job) {
        self.marks.entry(job.node.clone()).or_default().push(job.id);
        for key in job.payload_keys() {
            *self.payloads.entry(key.clone()).or_default() += 1;
        }
        self.index(&job);
        self.jobs.insert(job.id, job);
    }

    /// The admission decision.
    pub fn try_send(&mut self, kind: QueueKind, id: u64) -> Result<(), Full<u64>> {
        self.queue_mut(kind).offer(id)?;
        self.reconsider();
        Ok(())
    }

    /// Rolls back [`Self::mark`]. Returns the job, and the keys of the payloads that no other job needs.
    pub fn unmark(&mut self, id: u64) -> Option<(Job, Vec<String>)> {
        let job = self.jobs.remove(&id)?;
        self.unindex(&job);
        if let Some(ids) = self.marks.get_mut(&job.node) {
            ids.retain(|other| *other != id);
            if ids.is_empty() {
                self.marks.remove(&job.node);
            }
        }
        let unused = self.release_payloads(&job);
        Some((job, unused))
    }

    /// Takes out of the channels the ids that have no job any more, which frees their room.
    pub fn free_room(&mut self) {
        for queue in [&mut self.queue, &mut self.urgent] {
            queue.retain(|id| self.jobs.contains_key(id));
        }
    }

    /// Changes a job, and stores it if it has changed. Once Ironic has its secrets, we drop them.
    pub fn update<T>(
        &mut self,
        id: u64,
        context: &mut Context,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Option<T> {
        let mut job = self.jobs.get(&id)?.clone();
        let returned = change(&mut job);
        if job != self.jobs[&id] {
            if matches!(job.phase, Phase::Running { .. }) && job.clearance.is_none() {
                for key in self.release_payloads(&job) {
                    context.store.remove(Kind::Payload, &key);
                }
                job.payload = None;
                job.shared_payload = None;
            }
            self.reconsider();
            context.store.put(Kind::Job, &numbered(id), &job);
            let old = self.jobs.remove(&id)?;
            self.unindex(&old);
            self.index(&job);
            self.jobs.insert(id, job);
        }
        Some(returned)
    }

    /// Starts the jobs that are chosen in one turn of a channel. There is no other way to start.
    pub fn start(
        &mut self,
        kind: QueueKind,
        context: &mut Context,
        mut choose: impl FnMut(&Job) -> Choice,
    ) -> Vec<u64> {
        let queue = match kind {
            QueueKind::Ordinary => &mut self.queue,
            QueueKind::Urgent => &mut self.urgent,
        };
        let ids = queue.turn(|id| choose(&self.jobs[id]));
        let now = context.now;
        for id in &ids {
            self.update(*id, context, |job| job.phase = job.first_try(job.accepted, now));
        }
        ids
    }

    /// Whether a turn of the queue under `load` is known to find nothing.
    pub fn is_stalled(&self, load: &Load) -> bool {
        self.stalled_under.as_ref() == Some(load)
    }

    pub fn note_stall(&mut self, load: Load) {
        self.stalled_under = Some(load);
    }

    /// Something other than the load has changed, so a job that had to wait may be able to start.
    pub fn reconsider(&mut self) {
        self.stalled_under = None;
    }

    /// Ends jobs, each with its one outcome. That also rolls back the mark of one that was not sent.
    pub fn finish(
        &mut self,
        verdicts: Vec<(u64, Verdict)>,
        context: &mut Context,
    ) -> Vec<(Job, Verdict)> {
        let mut ended = Vec::new();
        for (id, mut verdict) in verdicts {
            let Some((mut job, unused_payloads)) = self.unmark(id) else { continue };
            context.store.remove(Kind::Job, &numbered(id));
            self.reconsider();
            for key in unused_payloads {
                context.store.remove(Kind::Payload, &key);
            }
            if let (Phase::Running { at }, Outcome::Succeeded) = (job.phase, verdict.outcome) {
                self.note_duration(job.verb, context.now - at);
            }
            if let Some(effect) = job.side_effect() {
                verdict.reason += &format!("; {effect}");
            }
            if let (Outcome::Succeeded, Some(erasure @ (Erasure::Off | Erasure::Unknown))) =
                (verdict.outcome, job.erasure)
            {
                verdict.reason += &format!("; {erasure}");
            }
            job.has_changed |= job.may_have_run(verdict.outcome) || job.is_half_done;
            ended.push((job, verdict));
        }
        if ended.iter().any(|(job, _)| job.phase == Phase::Queued) {
            self.free_room();
        }
        ended
    }

    /// A slower run raises the estimate a little, so that one lucky run does not count for ever.
    fn note_duration(&mut self, verb: Verb, took: Duration) {
        let known = self.quickest.entry(verb).or_insert(took);
        *known = took.min(*known + (took.saturating_sub(*known)) / 16);
    }

    /// Returns the keys that no other job needs.
    fn release_payloads(&mut self, job: &Job) -> Vec<String> {
        let mut unused = Vec::new();
        for key in job.payload_keys() {
            match self.payloads.get_mut(key) {
                Some(users @ 2..) => *users -= 1,
                _ => unused.extend(self.payloads.remove_entry(key).map(|(key, _)| key)),
            }
        }
        unused
    }

    fn index(&mut self, job: &Job) {
        for batch in job.batches() {
            self.by_batch.entry(batch).or_default().insert(job.id);
        }
        if job.phase != Phase::Queued {
            self.started.insert(job.id);
            return;
        }
        self.expiries.insert((job.expires, job.id));
        if job.verb.is_power() || job.tears_down_a_wait() {
            self.passing.insert((priority_of(job.verb), job.id));
        }
    }

    fn unindex(&mut self, job: &Job) {
        for batch in job.batches() {
            let ids = self.by_batch.entry(batch).or_default();
            ids.remove(&job.id);
            if ids.is_empty() {
                self.by_batch.remove(&batch);
            }
        }
        self.started.remove(&job.id);
        self.passing.remove(&(priority_of(job.verb), job.id));
        self.expiries.remove(&(job.expires, job.id));
    }

    /// The jobs, once it is checked that marks and channels match them.
    #[cfg(test)]
    pub fn audit(&mut self) -> &BTreeMap<u64, Job> {
        let mut marks: BTreeMap<String, Vec<u64>> = BTreeMap::new();
        for job in self.jobs.values() {
            marks.entry(job.node.clone()).or_default().push(job.id);
        }
        assert_eq!(self.marks, marks, "refused means unchanged: no mark without its job");
        for kind in [QueueKind::Ordinary, QueueKind::Urgent] {
            let is_in_it =
                |job: &&Job| job.phase == Phase::Queued && QueueKind::of(job.verb) == kind;
            let queued: Vec<u64> = self.jobs.values().filter(is_in_it).map(|job| job.id).collect();
            let mut held = Vec::new();
            self.queue_mut(kind).retain(|id| {
                held.push(*id);
                true
            });
            assert_eq!(held, queued, "the channel holds exactly the waiting jobs, in order");
        }
        &self.jobs
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::model::Node;

    /// A queue of `size`, filled with deploys of batch 1 that are numbered from 1.
    pub fn full_table(size: u64, context: &mut Context) -> JobTable {
        let mut table = JobTable::load(usize::try_from(size).unwrap(), context).unwrap();
        for id in 1..=size {
            let node = Node { uuid: format!("node-{id}").into(), ..Node::default() };
            let job = Job::new(id, 1, Verb::Deploy, &node, context.now, Duration::from_secs(id));
            context.store.put(Kind::Job, &numbered(id), &job);
            table.mark(job);
            table.try_send(QueueKind::Ordinary, id).unwrap();
        }
        table
    }

    #[test]
    fn a_job_that_starts_or_ends_frees_its_room_and_the_others_keep_their_order() {
        let context = &mut Context::for_test();
        let mut table = full_table(4, context);
        assert_eq!(table.try_send(QueueKind::Ordinary, 5), Err(Full(5)));
        let third = |job: &Job| if job.id == 3 { Choice::TakeLast } else { Choice::Leave };
        assert_eq!(table.start(QueueKind::Ordinary, context, third), [3]);
        table.finish(vec![(1, Outcome::Cancelled.because("no"))], context);
        assert_eq!(table.queue(QueueKind::Ordinary).room(), 2);
        assert_eq!(table.audit().len(), 3);
        assert!(table.newest_of("node-1").is_none());
    }

    #[test]
    fn accepted_means_finished_a_smaller_queue_keeps_every_stored_job() {
        let context = &mut Context::for_test();
        full_table(3, context);
        let mut table = JobTable::load(1, context).unwrap();
        assert_eq!(table.audit().len(), 3);
        assert_eq!(table.try_send(QueueKind::Ordinary, 4), Err(Full(4)));
        context.tick(Time::default() + Duration::from_secs(2));
        assert_eq!(table.expired(context).len(), 2);
    }
}
