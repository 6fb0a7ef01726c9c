//! Admission: mark, `try_send`, and then commit or roll back, all before the caller hears anything.

use std::collections::{BTreeMap, BTreeSet};

use super::batches::{Batch, Batches};
use super::cache::{CachedNode, Lookup, NodeCache};
use super::conductors::Conductors;
use super::diagnosis::Diagnosis;
use super::examiner::Examiner;
use super::jobs::{JobTable, QueueKind};
use super::records;
use crate::api::{Failure, NodeResult, Results, Submission, Target, Work};
use crate::call::fingerprint;
use crate::engine::{Context, Notice};
use crate::nodes::rules::erasure::Erasure;
use crate::nodes::rules::evidence::Given;
use crate::nodes::rules::job::{Job, Phase, Wipe};
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::watchdog::{Prepare, Repair};
use crate::nodes::rules::{Node, Verb, admission, is_possible_name, recovery, scope};
use crate::openstack::rest::without_secrets;
use crate::outcome::{Outcome, Verdict};
use crate::pool::Full;
use crate::store::{Kind, numbered};
use crate::{config, limits};

/// The last numbers given to a job and to a batch.
type Serial = (u64, u64);

/// One submission on its way in.
pub struct Admission<'a> {
    pub settings: &'a config::Nodes,
    pub salt: &'a str,
    pub cache: &'a NodeCache,
    pub conductors: &'a Conductors,
    pub examiner: &'a Examiner,
    pub jobs: &'a mut JobTable,
    pub batches: &'a mut Batches,
    pub context: &'a mut Context,
    pub submission: &'a Submission,
    /// Set if the watchdog asks.
    pub repair: Option<Repair>,
}

/// What a submission has done in memory and not yet on disk.
struct Draft {
    batch: Batch,
    serial: Serial,
    /// The new jobs, which are marked and queued.
    jobs: Vec<u64>,
    /// The older jobs that do the same as was asked.
    joins: Vec<u64>,
    /// The key under which the submission's common payload is stored.
    common_payload: Option<String>,
}

/// One node's part of a submission.
struct Item<'a> {
    target: &'a Target,
    payload: &'a Payload,
    /// The fingerprint of order and payload.
    request: u64,
}

/// Whether the queue would refuse all of `submission`. That spares it a reading and a disk write.
pub fn is_queue_full(submission: &Submission, jobs: &JobTable, batches: &Batches) -> bool {
    let verb = batches.verb_of(&submission.work);
    !submission.dry_run && verb.is_some_and(|verb| jobs.queue(QueueKind::of(verb)).room() == 0)
}

impl<'a> Admission<'a> {
    pub fn admit(mut self, user: &str, reason: Option<&str>) -> Result<Results, Failure> {
        if self.context.stopping {
            return Err(Failure::Unreachable(
                "the agent is stopping, and nothing was accepted".into(),
            ));
        }
        // With nothing else pending, a failed commit below can discard all that is.
        let is_full = is_queue_full(self.submission, self.jobs, self.batches);
        if !self.is_dry_run() && !is_full {
            self.flush()?;
        }
        let mut draft = self.draft(user, reason)?;
        let results = self.admit_all(&mut draft);
        if self.is_dry_run() {
            return Ok(Results { batch: None, results });
        }
        let (id, order) = (draft.batch.id, draft.batch.order.clone());
        let has_work = !draft.jobs.is_empty() || !draft.joins.is_empty();
        let is_kept = has_work || self.batches.get(id).is_ok();
        if is_full && has_work {
            self.flush()?;
        }
        if is_kept {
            draft.batch.secrets.extend(secret_flags(self.submission));
            for ended in results.iter().filter(|result| !result.outcome.is_pending()) {
                draft.batch.add_result(ended, self.context);
            }
            draft.batch.save(self.context);
            if has_work {
                self.commit(&draft)?;
            }
            self.batches.insert(draft.batch);
            self.batches.prune(self.jobs, self.context);
        }
        let results = Results { batch: is_kept.then_some(id), results };
        record_request(&order, self.submission, &results, user, reason, self.context);
        Ok(results)
    }

    /// Marks the node and asks the queue. If that is full, the mark is rolled back.
    fn enqueue(&mut self, job: Job, item: &Item<'_>, draft: &mut Draft) -> Verdict {
        let (id, queue, payload) = (job.id, QueueKind::of(job.verb), job.payload.clone());
        self.jobs.mark(job);
        if let Err(full) = self.jobs.try_send(queue, id) {
            self.jobs.unmark(id);
            return self.busy(full, queue);
        }
        draft.serial.0 = id;
        draft.jobs.push(id);
        if payload == Some(numbered(id)) {
            self.context.store.put(Kind::Payload, &numbered(id), item.payload);
        }
        if item.target.payload.is_none() {
            draft.common_payload = payload;
        }
        let reason = if self.context.paused { "accepted; the agent is paused" } else { "accepted" };
        Outcome::Queued.because(reason)
    }

    /// Stores the draft in one transaction, or rolls all of it back.
    fn commit(&mut self, draft: &Draft) -> Result<(), Failure> {
        let (batch, store) = (draft.batch.id, &mut self.context.store);
        for mut job in draft.joins.iter().filter_map(|id| self.jobs.get(*id)).cloned() {
            job.batches.push(batch);
            store.put(Kind::Job, &numbered(job.id), &job);
        }
        for job in draft.jobs.iter().filter_map(|id| self.jobs.get(*id)) {
            store.put(Kind::Job, &numbered(job.id), job);
        }
        store.put(Kind::Agent, "serial", &draft.serial);
        let retried = self.retried_batch(batch);
        if let Some(earlier) = &retried {
            earlier.save(self.context);
        }
        if let Err(error) = self.context.store.commit() {
            self.context.store.discard();
            for id in &draft.jobs {
                self.jobs.unmark(*id);
            }
            self.jobs.free_room();
            self.context.note_failed_admission(format!("batch {batch} was not accepted: {error}"));
            return Err(Failure::Failed(format!("nothing was accepted: {error}")));
        }
        self.context.admission_error = None;
        for id in &draft.joins {
            self.jobs.update(*id, self.context, |job| job.batches.push(batch));
        }
        if let Some(earlier) = retried {
            self.batches.insert(earlier);
        }
        Ok(())
    }

    fn busy(&self, _refusal: Full<u64>, queue: QueueKind) -> Verdict {
        Outcome::Busy.because(format!(
            "the queue is full ({} waiting), so the node is unchanged; try again, or use --wait",
            self.jobs.queue(queue).len()
        ))
    }

    fn is_dry_run(&self) -> bool {
        self.submission.dry_run || self.context.dry_run
    }

    fn flush(&mut self) -> Result<(), Failure> {
        if self.context.store.is_dirty() { self.context.commit() } else { Ok(()) }
    }

    fn draft(&self, user: &str, reason: Option<&str>) -> Result<Draft, Failure> {
        let Submission { work, max_failures, expire_after, .. } = self.submission;
        let mut serial: Serial = self.context.store.get(Kind::Agent, "serial")?.unwrap_or_default();
        let mut new_batch = |order, max_failures| {
            serial.1 += 1;
            let lifetime = expire_after.unwrap_or(self.settings.expire_after);
            let mut batch = Batch::new(serial.1, order, user, lifetime, self.context.now);
            batch.max_failures = max_failures;
            batch.reason = reason.map(Into::into);
            batch
        };
        let batch = match work {
            Work::New(order) => new_batch(order.clone(), *max_failures),
            Work::More(id) => self.batches.get(*id)?.clone(),
            Work::Retry(id) => {
                let earlier = self.batches.get(*id)?;
                // Its results are out of date, and would have a rebuild run again.
                if let Some(later) = earlier.retried_as {
                    let advice =
                        format!("batch {id} has been retried as batch {later}; retry that one");
                    return Err(Failure::Failed(advice));
                }
                new_batch(earlier.order.clone(), max_failures.or(earlier.max_failures))
            }
        };
        Ok(Draft { batch, serial, jobs: Vec::new(), joins: Vec::new(), common_payload: None })
    }

    fn retried_batch(&self, retry: u64) -> Option<Batch> {
        let Work::Retry(id) = self.submission.work else { return None };
        let mut earlier = self.batches.get(id).ok()?.clone();
        earlier.retried_as = Some(retry);
        Some(earlier)
    }

    /// One result for each node, however many of the targets name it.
    fn admit_all(&mut self, draft: &mut Draft) -> Vec<NodeResult> {
        let Self { submission, cache, repair, .. } = *self;
        let order = draft.batch.order.clone();
        // A repair may go on to a second verb, so no operator's request is the same as one.
        let identify = |payload: &Payload| fingerprint(&(&order, payload, repair.is_some()));
        let common = identify(&submission.payload);
        let (mut seen, mut results) = (BTreeSet::new(), Vec::new());
        for target in &submission.targets {
            let node = cache.find(&target.node).map(|cached| &*cached.node);
            if !seen.insert(node.map_or(target.node.as_str(), |node| &node.uuid)) {
                continue;
            }
            let item = match &target.payload {
                Some(own) => Item { target, payload: own, request: identify(own) },
                None => Item { target, payload: &submission.payload, request: common },
            };
            let verdict = self.admit_one(&item, node, draft);
            let mut result = match node {
                Some(node) => NodeResult::of_node(node, verdict),
                None => NodeResult::of_name(&target.node, verdict),
            };
            result.erasure = node.and_then(|node| self.erasure(order.verb, node));
            // A retry has to compare the node with what the operator was shown.
            if target.shown.is_some() || result.outcome == Outcome::Skipped {
                result.snapshot.clone_from(&target.shown);
            }
            results.push(result);
        }
        results
    }

    fn admit_one(&mut self, item: &Item<'_>, cached: Option<&Node>, draft: &mut Draft) -> Verdict {
        let (name, verb) = (&item.target.node, draft.batch.order.verb);
        if let Some(why) = &draft.batch.stopped {
            return Outcome::Cancelled.because(why);
        }
        if cached.is_none() && !is_possible_name(name) {
            return Outcome::Refused.because("no node can have this name; check the spelling");
        }
        if let Some(verdict) = cached.and_then(|node| self.meet_earlier_job(item, node, draft)) {
            return verdict;
        }
        let cached = match self.lookup(item, verb) {
            Lookup::Found(cached) => cached,
            Lookup::Missing(_) => return self.cache.access().verdict_on_absence(verb),
            Lookup::Unreadable { error, .. } => {
                return Outcome::Refused.because(format!("Ironic cannot show the node: {error}"));
            }
            Lookup::Stale => return self.refuse_unread(QueueKind::of(verb), draft),
        };
        let repair = match self.check(item, cached, &draft.batch) {
            Ok(repair) => repair,
            Err(verdict) => return verdict,
        };
        let job = self.new_job(item, &cached.node, repair, draft);
        if !self.is_dry_run() {
            return self.enqueue(job, item, draft);
        }
        let state = &cached.node.provision_state;
        Outcome::Planned.because(match (repair, job.erasure) {
            (Some(repair), erasure) => format!(
                "{state}: {}",
                recovery::describe(repair, erasure.unwrap_or(Erasure::Unknown))
            ),
            (None, Some(erasure)) => format!("{state}; {erasure}"),
            (None, None) => state.to_string(),
        })
    }

    /// The reading on which the request can be judged.
    fn lookup(&self, item: &Item<'_>, verb: Verb) -> Lookup<'a> {
        let name = &item.target.node;
        let is_full = self.jobs.queue(QueueKind::of(verb)).room() == 0 && !self.is_dry_run();
        // A repair comes straight from a sweep, and a recovery from an examination, however long that took.
        if let Some(cached) = self.cache.find(name)
            && (self.repair.is_some() || verb == Verb::Recover && !is_full)
        {
            return Lookup::Found(cached);
        }
        match self.cache.lookup(name, self.context.now) {
            Lookup::Found(cached)
                if item.payload.instance_info.is_some() && cached.node.instance_info.is_none()
                    || is_full && self.conductors.is_unplaced(self.cache, name) =>
            {
                Lookup::Stale
            }
            lookup => lookup,
        }
    }

    /// Only "busy" may be said without a fresh reading, so the queue is asked and nothing is marked.
    fn refuse_unread(&mut self, queue: QueueKind, draft: &Draft) -> Verdict {
        if !self.is_dry_run() {
            if let Err(full) = self.jobs.try_send(queue, draft.serial.0 + 1) {
                return self.busy(full, queue);
            }
            self.jobs.free_room();
        }
        Outcome::Refused
            .because("it changed while it was being read, so nothing was done; try again")
    }

    /// Joins the node's job or is refused because of it. `None` if the request may go on.
    fn meet_earlier_job(&self, item: &Item<'_>, node: &Node, draft: &mut Draft) -> Option<Verdict> {
        let job = self.jobs.newest_of(&node.uuid)?;
        let batch = job.batches[0];
        if job.request == item.request
            && job.cancelled.is_none()
            && job.batches.len() < limits::JOINS
        {
            if !job.batches.contains(&draft.batch.id) {
                draft.joins.push(job.id);
            }
            return Some(
                Outcome::Joined.because(format!("the same request is under way in batch {batch}")),
            );
        }
        let breaks_off_its_wait = matches!(draft.batch.order.verb, Verb::Abort | Verb::Undeploy)
            && node.provision_state.is_waiting()
            && matches!(job.phase, Phase::Running { .. })
            && job.verb != Verb::Abort;
        let refusal = format!("another request, {} in batch {batch}, has not ended", job.verb);
        (!breaks_off_its_wait).then(|| Outcome::Refused.because(refusal))
    }

    /// Returns the steps of a repair or a recovery. Any other request is its own one step.
    fn check(
        &self,
        item: &Item<'_>,
        cached: &'a CachedNode,
        batch: &Batch,
    ) -> Result<Option<Repair>, Verdict> {
        let Self { settings, cache, conductors, examiner, mut repair, .. } = *self;
        let node = &cached.node;
        if let Some(why) = scope::exclusion(cache.scope(), node) {
            return Err(Outcome::Refused.because(why));
        }
        if let Some(wanted) = &batch.order.recovery {
            if cache.access().is_only_lessee_of(node) {
                return Err(Outcome::Refused.because("another project owns it; ask its owner"));
            }
            let case = Diagnosis { settings, cache, conductors, examiner }.case(cached);
            repair = Some(recovery::plan(case, wanted, cache.version())?);
        } else if repair.is_none() {
            let given = Given { order: &batch.order, payload: item.payload, salt: self.salt };
            let request = admission::Request { given, is_named: item.target.is_named };
            admission::check(
                &request,
                node,
                &records::digests(node, self.context),
                cache.version(),
            )?;
        }
        item.target.lapse(node).map_or(Ok(repair), |why| Err(Outcome::Skipped.because(why)))
    }

    fn erasure(&self, verb: Verb, node: &Node) -> Option<Erasure> {
        Erasure::by_verb(
            verb,
            node,
            self.conductors.automated_clean(self.cache, &node.uuid, self.settings),
        )
    }

    fn new_job(&self, item: &Item<'_>, node: &Node, repair: Option<Repair>, draft: &Draft) -> Job {
        let (id, batch) = (draft.serial.0 + 1, &draft.batch);
        let mut job =
            Job::new(id, batch.id, batch.order.verb, node, self.context.now, batch.lifetime);
        job.request = item.request;
        job.is_named = item.target.is_named;
        job.erasure = self.erasure(job.verb, node);
        if let Some(repair) = repair {
            job.verb = repair.verb;
            job.erasure = self
                .erasure(repair.verb, node)
                .or(repair.then.and_then(|verb| self.erasure(verb, node)));
            if batch.order.recovery.is_some() && job.erasure.is_some() {
                job.wipe = Wipe::Required;
            }
            job.prepare = repair.prepare;
            job.then = repair.then;
        }
        if item.payload.instance_info.is_some() {
            job.prepare = Some(Prepare::InstanceInfo);
        }
        if !item.payload.is_empty() {
            let shared =
                if item.target.payload.is_none() { draft.common_payload.clone() } else { None };
            job.payload = Some(shared.unwrap_or_else(|| numbered(id)));
        }
        job
    }
}

fn secret_flags(submission: &Submission) -> impl Iterator<Item = String> {
    let has_manifest = submission.targets.iter().any(|target| target.payload.is_some());
    submission.payload.flags().chain(has_manifest.then_some("--manifest")).map(String::from)
}

fn record_request(
    order: &Order,
    submission: &Submission,
    results: &Results,
    user: &str,
    why: Option<&str>,
    context: &mut Context,
) {
    let within = results.batch.map(|id| format!(" in batch {id}")).unwrap_or_default();
    let (verb, common) = (order.verb, order.describe_arguments(&submission.payload));
    let own: BTreeMap<String, String> = (submission.targets.iter())
        .filter_map(|target| {
            Some((target.node.to_lowercase(), order.describe_arguments(target.payload.as_ref()?)))
        })
        .collect();
    let mut refused = 0;
    for NodeResult { node, uuid, outcome, reason, .. } in &results.results {
        let is_busy = *outcome == Outcome::Busy;
        refused += usize::from(is_busy);
        let arguments = uuid
            .iter()
            .chain([node])
            .find_map(|name| own.get(&name.to_lowercase()))
            .unwrap_or(&common);
        context.record(Notice {
            subject: node,
            id: uuid.as_deref(),
            actor: user,
            reason: why,
            event: "asked",
            detail: format!("{verb}{within}{}: {outcome}: {reason}", without_secrets(arguments)),
            counter: is_busy.then(|| ("refusals_total", "lane=\"nodes\"".into())),
            ..Notice::default()
        });
    }
    if refused > 0 {
        log::info!("the node queue is full: refused to {verb} {refused} nodes for {user}");
    }
}
