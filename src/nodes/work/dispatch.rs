//! Moving jobs on, and giving each conductor's free slots to jobs and to the gate's callers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::gate_queue::Caller;
use super::jobs::QueueKind;
use super::{ending, payloads};
use crate::bounds::pool::Choice;
use crate::engine::{Context, Notice, PoolKind, Step};
use crate::limits;
use crate::model::Verb;
use crate::model::call::{CallResult, Fault};
use crate::model::hold::Hold;
use crate::model::order::Payload;
use crate::model::outcome::{Outcome, Verdict};
use crate::nodes::Done;
use crate::nodes::fleet::cache::Lookup;
use crate::nodes::fleet::machines;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::driver;
use crate::nodes::rollout::state::Progress;
use crate::nodes::rules::capacity::{Applicant, Client, Cost, Load, LoadStage, Priority};
use crate::nodes::rules::evidence::Given;
use crate::nodes::rules::job::{Clearance, Job, Next, Phase, Prepare};
use crate::nodes::rules::refusal::Refusal;
use crate::nodes::rules::{progress, rollback};
use crate::nodes::view::View;

pub struct Dispatch<'a> {
    lane: &'a mut Owners,
    context: &'a mut Context,
    /// Whether the count of other clients' work is recent. Without it, only aborts go ahead.
    knows_load: bool,
    /// Set once some work is held up only by a stale reading.
    wants_reading: bool,
}

/// How many more jobs each plain batch with a limit may start.
struct Permits(BTreeMap<u64, usize>);

impl Permits {
    fn allows(&self, job: &Job) -> bool {
        self.0.get(&job.batch) != Some(&0)
    }

    fn take(&mut self, job: &Job) {
        if let Some(room) = self.0.get_mut(&job.batch) {
            *room -= 1;
        }
    }
}

impl<'a> Dispatch<'a> {
    pub fn new(lane: &'a mut Owners, context: &'a mut Context) -> Self {
        Self {
            knows_load: lane.reader.knows_load(context.now),
            wants_reading: false,
            lane,
            context,
        }
    }

    /// Moves all that can move. Returns whether a fresh reading would let more go ahead.
    pub fn run(mut self) -> bool {
        let now = self.context.now;
        self.expire();
        self.lane.gate.tidy(&self.lane.cache, &self.lane.settings, self.context);
        self.wants_reading = driver::advance(self.lane, self.context);
        if self.lane.jobs.is_empty() && self.lane.gate.waiting() == 0 {
            return self.wants_reading;
        }
        for queue in [QueueKind::Urgent, QueueKind::Ordinary] {
            let started = self.lane.jobs.started().filter(|job| QueueKind::of(job.verb) == queue);
            let mut ids: Vec<u64> = started.map(|job| job.id).collect();
            // A job that has just started may end at once or wait for a lock, which frees its slot.
            loop {
                // First the ends, so that the slots which they free go to the oldest jobs.
                let ready: Vec<_> =
                    ids.iter().filter_map(|id| Some((*id, self.step(*id)?))).collect();
                if !ids.is_empty() {
                    self.wants_reading |= driver::advance(self.lane, self.context);
                }
                let mut load = self.view().load(queue, self.holds(queue), now);
                for (id, next) in ready {
                    self.send_if_room(id, &next, &mut load);
                }
                ids = match queue {
                    QueueKind::Urgent => {
                        let mut permits = self.permits();
                        self.start_jobs(queue, &mut load, &mut permits)
                    }
                    QueueKind::Ordinary => self.fill(&mut load),
                };
                if ids.is_empty() {
                    break;
                }
            }
        }
        self.wants_reading
    }

    /// Takes in Ironic's answer to a job's call. Returns the job as it was when the call went out.
    pub fn sent(&mut self, id: u64, result: &CallResult) -> Option<Job> {
        let job = self.lane.jobs.get(id).filter(|job| job.phase == Phase::Sending)?.clone();
        let is_repeat = job.refusals + job.unclear_calls > 0;
        let log = match result {
            Ok(_) => log::Level::Info,
            Err(_) if is_repeat => log::Level::Debug,
            Err(_) => log::Level::Warn,
        };
        let call = job.call_name();
        let notice = Notice::of_call(&job.name, &call, result);
        self.context.record(Notice { id: Some(&job.node), log: Some(log), ..notice });

        let (now, jitter) = (self.context.now, self.context.random.f64());
        let take_in = |job: &mut Job| job.sent(result, &self.lane.settings, now, jitter);
        let mut verdict = self.lane.jobs.update(id, self.context, take_in)?;
        if let (Some(verdict), Err(fault)) = (&mut verdict, result)
            && Refusal::of(fault) == Refusal::Forbidden
            && let Some(cached) = self.lane.cache.find(&job.node)
            && let Some(why) = self.lane.cache.access().why_forbidden(&cached.node)
        {
            verdict.reason = format!("{why}. {}", verdict.reason);
        }
        self.end_jobs(Vec::from_iter(verdict.map(|verdict| (id, verdict))));
        Some(job)
    }

    /// The node's older jobs, whose wait `job` has broken off, each with its verdict.
    fn interrupted_by(&self, job: &Job) -> Vec<(u64, Verdict)> {
        let older =
            self.lane.jobs.of_node(&job.node).filter(|other| other.id < job.id && other.is_sent());
        let why = || format!("interrupted by {} in batch {}", job.verb, job.batch);
        // A rollout's node is left half done, so it must count as down, and not get its `after` hook.
        let outcome = |older: &Job| {
            if older.clearance.is_some() { Outcome::Failed } else { Outcome::Cancelled }
        };
        older.map(|older| (older.id, outcome(older).because(why()))).collect()
    }

    /// Ends the queued jobs that have expired. A job that waits for one of Ironic's concurrency
    /// limits, or in a paused batch, is renewed instead if its batch's lifetime equals the setting
    /// `expire_after`.
    fn expire(&mut self) {
        let (now, limits) = (self.context.now, self.view().reached_limits());
        let started =
            self.lane.jobs.started().filter(|job| job.expires <= now && job.waits_for_limit());
        let (mut verdicts, mut renewed) = (Vec::new(), Vec::new());
        for job in self.lane.jobs.expired(self.context).into_iter().chain(started) {
            let Ok(batch) = self.lane.batches.get(job.batch) else { continue };
            let is_held = batch.paused.is_some()
                || job.verb.concurrency_limit().is_some_and(|limit| limits.contains(limit));
            if is_held && batch.lifetime == self.lane.settings.expire_after {
                renewed.push(job.id);
            } else if job.phase == Phase::Queued {
                verdicts.extend(job.stop(now).map(|verdict| (job.id, verdict)));
            }
        }
        for id in renewed {
            self.lane.jobs.update(id, self.context, |job| {
                job.expires = now + self.lane.settings.expire_after
            });
        }
        self.end_jobs(verdicts);
    }

    /// Whether the job's batch keeps it from sending. Putting a record back is not held up, and a
    /// rollout finishes a node that is half done.
    fn is_halted(&self, job: &Job) -> bool {
        match job.clearance {
            _ if job.ending.is_some() => false,
            _ if self.lane.batches.is_dormant(job.batch) => true,
            Some(_) => {
                !job.is_half_done
                    && Progress::of(self.view(), job.batch).is_some_and(|it| it.pause().is_some())
            }
            None => self.lane.batches.get(job.batch).is_ok_and(|batch| batch.paused.is_some()),
        }
    }

    fn view(&self) -> View<'_> {
        self.lane.view()
    }

    fn end_jobs(&mut self, verdicts: Vec<(u64, Verdict)>) {
        ending::end_jobs(self.lane, verdicts, self.context);
    }

    /// What holds up `queue`. The agent's pause does not hold up the urgent queue: `pause --wait`
    /// waits for running operations, and an abort is how an operator ends them.
    fn holds(&self, queue: QueueKind) -> Vec<Hold> {
        let restart = self.lane.restarter.is_restarting().then_some(Hold::ConductorRestarting);
        let applies = |hold: &Hold| queue == QueueKind::Ordinary || *hold != Hold::Paused;
        self.context.holds().chain(restart).filter(applies).collect()
    }

    /// Returns what a started job needs next, if that is a call or a reading.
    fn step(&mut self, id: u64) -> Option<Next> {
        let (job, now) =
            (self.lane.jobs.get(id).filter(|job| !job.waits_for_drain())?, self.context.now);
        // What a reading shows now may be the work of the job that breaks off this one's wait.
        if self.lane.jobs.of_node(&job.node).any(|newer| newer.id > id && newer.is_sent()) {
            // Clear the hint to run `unhold`, since the newer job may be that `unhold`.
            if job.last_problem.is_some() && matches!(job.phase, Phase::Running { .. }) {
                self.lane.jobs.update(id, self.context, |job| job.last_problem = None);
            }
            return None;
        }
        let is_halted = !job.is_sent() && self.is_halted(job);
        let is_held = is_halted || !self.holds(QueueKind::of(job.verb)).is_empty();
        let lookup = self.lane.cache.lookup(&job.node, now);
        let (verb, waiting) = (job.verb, job.before.state.clone());
        let next = self.lane.jobs.update(id, self.context, |job| {
            let next = match lookup {
                Lookup::Unreadable { error, failing_for } => {
                    job.step_unread(&error.to_string(), failing_for, &self.lane.settings, now)
                }
                lookup => job.step(lookup.seen(), &self.lane.settings, now),
            };
            if is_held {
                // A hold restarts the `retry_deadline` clock.
                job.refused_since = None;
            }
            job.is_blocked |= is_halted;
            next
        })?;
        let has_run = |job: &&Job| matches!(job.phase, Phase::Running { .. }) || job.verb != verb;
        if let Some(job) = self.lane.jobs.get(id).filter(has_run)
            && let Some(node) = lookup.seen().and_then(|seen| seen.node)
            && progress::has_interrupted(verb, &waiting, node)
        {
            let verdicts = self.interrupted_by(job);
            // A resume, a retry or an undo starts from the node as the abort has left it.
            for (older, _) in verdicts.iter().filter(|_| verb == Verb::Abort) {
                self.lane.jobs.update(*older, self.context, |older| older.before = node.into());
            }
            self.end_jobs(verdicts);
        }
        if let Some(&Job { phase: Phase::Ready { at }, expires, .. }) = self.lane.jobs.get(id) {
            self.context.is_due(at);
            self.context.is_due(expires);
        }
        match next {
            Next::Send
                if let Some(job) = self
                    .lane
                    .jobs
                    .get(id)
                    .filter(|job| job.clearance == Some(Clearance::Unasked))
                    .cloned() =>
            {
                return (!is_held && driver::begin(self.lane, &job, self.context)).then_some(next);
            }
            Next::Send | Next::Read => return Some(next),
            Next::Wait => {}
            Next::End(verdict) => self.end_jobs(vec![(id, verdict)]),
        }
        None
    }

    fn send_if_room(&mut self, id: u64, next: &Next, load: &mut Load) {
        // The end of an earlier job may have stopped this one's batch.
        let Some(job) =
            self.lane.jobs.get(id).filter(|job| job.cancelled.is_none() || job.ending.is_some())
        else {
            return;
        };
        let applicant = self.view().applicant(job);
        if load.may_send(&applicant).is_err() || self.is_halted(job) {
            return;
        }
        if *next == Next::Read || !self.knows_load && !job.verb.is_urgent() {
            self.wants_reading = true;
            return;
        }
        let queue = QueueKind::of(job.verb);
        match self.send(job.clone()) {
            Some(()) => *load = self.view().load(queue, self.holds(queue), self.context.now),
            None => {
                let reason = "not sent: its arguments cannot be read from the state file";
                self.end_jobs(vec![(id, Outcome::Failed.because(reason))]);
            }
        }
    }

    /// Stores the job as sending, and hands its call to a worker.
    fn send(&mut self, job: Job) -> Option<()> {
        let node = &self.lane.cache.find(&job.node)?.node;
        let asked = &self.lane.batches.get(job.batch).ok()?.order;
        // A verb that only prepares for the batch's own takes none of its secrets.
        let payload = if asked.verb == job.verb {
            payloads::of_job(&job, node, self.context)?
        } else {
            Payload::default()
        };
        let order = asked.for_verb(job.verb);
        let given = Given { order: &order, payload: &payload, salt: &self.lane.salt };
        let standing = machines::standing(&job.node, self.context);
        let digests = given.after_success(standing.digests(node));
        let mut wanted = payload.instance_info().unwrap_or_default();
        if job.is_image_raw {
            wanted.0.insert("image_disk_format".into(), "raw".into());
        }
        let mut sending = job.clone();
        sending.note_image(&wanted, standing.replacement, node, self.context.now);
        sending.send(node);
        let former = sending.former.clone().unwrap_or_default();
        // All nodes of a rollout get the image that its checksum file named when it was accepted.
        let changes = former
            .changes_to(&wanted.for_any_ramdisk(job.image_sum.as_deref(), job.clearance.is_some()));
        sending.digests = digests;
        sending.loses_secret = former.loses_secret(&changes);
        self.lane.jobs.update(job.id, self.context, |job| *job = sending);

        let pool = if job.verb.is_urgent() { PoolKind::NodeWatch } else { PoolKind::Nodes };
        let (ironic, id) = (Arc::clone(&self.lane.ironic), job.id);
        let asked = rollback::may_have_run(&job, self.lane.started)
            .then(|| self.lane.cache.ironic_time(job.accepted) + limits::CLOCK_ERROR);
        let call = move || {
            if let Some(asked) = asked
                && let Some(verdict) =
                    rollback::overtaken(&job, asked, ironic.power_record(&job.node)?)
            {
                return Ok(Done::Overtaken { job: id, verdict });
            }
            let result = match job.prepare {
                Some(Prepare::InstanceInfo) => ironic.write_instance_info(&job.node, &changes),
                Some(Prepare::Restore) => {
                    ironic.write_instance_info(&job.node, &former.reversal(&changes))
                }
                Some(Prepare::EndMaintenance) => ironic.end_maintenance(&job.node),
                Some(Prepare::MarkRetired) => ironic.mark_retired(&job.node),
                None => ironic.send(&job.node, &order, &payload),
            };
            Ok(Done::Sent { job: id, result })
        };
        let done = move |ended: Result<Done, Fault>| {
            ended.unwrap_or_else(|fault| Done::Sent { job: id, result: Err(fault) })
        };
        self.lane.outbox.push(Step::read(pool, call, done).after_commit());
        Some(())
    }

    /// Gives out the free slots: first to work that may pass, then the gate's half, then to jobs, and
    /// what is left to the gate. Returns the jobs that have started.
    fn fill(&mut self, load: &mut Load) -> Vec<u64> {
        self.grant(load, |load, caller| load.may_pass(caller));
        let mut permits = self.permits_if_any_can_start(load);
        let mut started = permits
            .as_mut()
            .map(|permits| self.start_passing_jobs(load, permits))
            .unwrap_or_default();

        let is_gates_turn = self.lane.gate.has_turn();
        let mut has_unplaced_caller = false;
        self.grant(load, |load, caller| {
            let is_owed = load.is_owed_to_gate(&caller.placement, is_gates_turn);
            let fits = load.may_start(caller).is_ok();
            has_unplaced_caller |= is_owed && !fits && caller.placement.is_none();
            is_owed && fits
        });
        // A caller whose conductor is unknown needs a free slot at every conductor at once. Reserve
        // one at each, or jobs would take every slot as it comes free.
        if has_unplaced_caller && self.lane.conductors.ring().is_shared() {
            load.add(
                &None,
                Cost { client: Client::Gate, stage: LoadStage::Ready, ..Cost::OF_OTHER },
            );
        }

        if let Some(permits) = &mut permits {
            started.extend(self.start_jobs(QueueKind::Ordinary, load, permits));
            if started.is_empty() && !self.wants_reading {
                self.lane.jobs.note_stall(load.clone());
            }
        }
        if started.is_empty() {
            self.grant(load, |load, caller| load.may_start(caller).is_ok());
        } else {
            self.lane.gate.note_job_started();
        }
        started
    }

    fn permits(&self) -> Permits {
        Permits(
            self.lane
                .jobs
                .batches()
                .filter_map(|id| Some((id, self.view().room_in_batch(id)?)))
                .collect(),
        )
    }

    /// `None` if no queued job can start, so that the queue need not be scanned.
    fn permits_if_any_can_start(&mut self, load: &Load) -> Option<Permits> {
        if self.lane.jobs.queue(QueueKind::Ordinary).is_empty()
            || !load.has_thread_for_jobs()
            || self.lane.jobs.is_stalled(load)
        {
            return None;
        }
        let permits = self.permits();
        if self.lane.jobs.batches().all(|id| permits.0.get(&id) == Some(&0)) {
            self.lane.jobs.note_stall(load.clone());
            return None;
        }
        Some(permits)
    }

    /// Gives a slot to each waiting caller that `may_go`.
    fn grant(&mut self, load: &mut Load, mut may_go: impl FnMut(&Load, &Applicant) -> bool) {
        let Owners { cache, conductors, jobs, gate, .. } = &mut *self.lane;
        let (knows_load, wants_reading) = (self.knows_load, &mut self.wants_reading);
        gate.grant(|caller: &Caller, gate_slots_of_node: usize| {
            // Nova cancels a deploy with an undeploy, which must not wait for the slot that it frees.
            let breaks_off_a_wait = |uuid: &str| {
                let has_slot = |job: &&Job| job.is_sent() && !job.verb.is_urgent();
                gate_slots_of_node + jobs.of_node(uuid).filter(has_slot).count() == 1
                    && cache
                        .find(uuid)
                        .is_some_and(|cached| cached.node.provision_state.is_waiting())
            };
            let applicant = Applicant {
                client: Client::Gate,
                placement: conductors.placement_of_call(cache, caller.uuid()),
                priority: caller.priority,
                shares_slot: caller.priority == Some(Priority::TearDown)
                    && caller.uuid().is_some_and(breaks_off_a_wait),
            };
            if !may_go(load, &applicant) {
                return false;
            }
            *wants_reading |= !knows_load;
            if knows_load {
                load.admit(&applicant);
            }
            knows_load
        });
    }

    /// Starts power changes, and undeploys that end a wait, ahead of older jobs.
    fn start_passing_jobs(&mut self, load: &mut Load, permits: &mut Permits) -> Vec<u64> {
        let mut chosen = BTreeSet::new();
        for priority in [None, Some(Priority::Power)] {
            for job in self.lane.jobs.passing(priority) {
                if !load.has_thread_for_jobs()
                    || priority.is_some_and(|priority| !load.has_open_share(priority))
                {
                    break;
                }
                let applicant = self.view().applicant(job);
                if permits.allows(job) && load.may_pass(&applicant) {
                    if !self.knows_load {
                        self.wants_reading = true;
                        return Vec::new();
                    }
                    load.admit(&applicant);
                    permits.take(job);
                    chosen.insert(job.id);
                }
            }
        }
        let Some(last) = chosen.last().copied() else { return Vec::new() };
        self.lane.jobs.start(QueueKind::Ordinary, self.context, |job| match job.id {
            id if id == last => Choice::TakeLast,
            id if chosen.contains(&id) => Choice::Take,
            _ => Choice::Leave,
        })
    }

    /// Starts the oldest jobs for which there is room.
    fn start_jobs(&mut self, queue: QueueKind, load: &mut Load, permits: &mut Permits) -> Vec<u64> {
        if self.lane.jobs.queue(queue).is_empty() || !load.has_room(Client::Job) {
            return Vec::new();
        }
        if queue == QueueKind::Ordinary && !self.knows_load {
            self.wants_reading = true;
            return Vec::new();
        }
        let reached_limits = self.view().reached_limits();
        self.lane.jobs.start(queue, self.context, |job| {
            if !permits.allows(job) {
                return Choice::Leave;
            }
            let applicant =
                Applicant::of_job(job, self.lane.conductors.placement(&self.lane.cache, &job.node));
            let is_limited =
                job.verb.concurrency_limit().is_some_and(|limit| reached_limits.contains(limit));
            if is_limited || load.may_start(&applicant).is_err() {
                return Choice::Leave;
            }
            load.admit(&applicant);
            permits.take(job);
            if load.has_room(Client::Job) { Choice::Take } else { Choice::TakeLast }
        })
    }
}
