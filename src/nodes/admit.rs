//! Admission: mark, `try_send`, and then commit or roll back, all before the caller hears anything.

use std::collections::{BTreeMap, BTreeSet};

use super::batches::{Batch, Batches};
use super::diagnosis::Diagnosis;
use super::ending::Ending;
use super::intent::{self, Intent};
use super::ironic::Answers;
use super::jobs::{JobTable, QueueKind};
use super::rollouts::Rollouts;
use super::screening::{Decision, Screening};
use crate::api::{Failure, NodeResult, Results, Submission, Target, Work};
use crate::engine::{Context, Notice};
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::order::Order;
use crate::nodes::rules::watchdog::Repair;
use crate::outcome::{Outcome, Verdict};
use crate::pool::Full;
use crate::redact::without_secrets;
use crate::store::{Kind, numbered};
use crate::time::Time;

/// The last numbers given to a job and to a batch.
type Serial = (u64, u64);

/// One submission on its way in.
pub struct Admission<'a> {
    pub diagnosis: Diagnosis<'a>,
    pub salt: &'a str,
    pub jobs: &'a mut JobTable,
    pub batches: &'a mut Batches,
    pub context: &'a mut Context,
    pub submission: &'a Submission,
    /// What its preflight has found.
    pub answers: &'a Answers,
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
}

/// Whether the queue would refuse all of `submission`. That spares it a reading and a disk write.
pub fn is_queue_full(submission: &Submission, jobs: &JobTable, batches: &Batches) -> bool {
    let verb = batches.verb_of(&submission.work);
    !submission.dry_run && verb.is_some_and(|verb| jobs.queue(QueueKind::of(verb)).room() == 0)
}

impl Admission<'_> {
    pub fn admit(mut self, user: &str, reason: Option<&str>) -> Result<Results, Failure> {
        if self.context.stopping {
            return Err(Failure::Unreachable(
                "the agent is stopping, and nothing was accepted".into(),
            ));
        }
        // With nothing else pending, a roll-back can discard all that is.
        // A recovery may still get in by the queue of aborts.
        let is_full = is_queue_full(self.submission, self.jobs, self.batches)
            && self.batches.verb_of(&self.submission.work) != Some(Verb::Recover);
        if !self.is_dry_run() && !is_full {
            self.flush()?;
        }
        let mut draft = self.draft(user, reason)?;
        let mut results = self.admit_all(&mut draft)?;
        let (id, order, limits) =
            (draft.batch.id, draft.batch.order.clone(), draft.batch.describe_limits());
        let unchecked = self.answers.unchecked.clone();
        if self.is_dry_run() {
            if limits.is_some() && !matches!(self.submission.work, Work::Resume(_)) {
                let Diagnosis { settings, cache, conductors, .. } = self.diagnosis;
                Rollouts { settings, cache, conductors, jobs: self.jobs, batches: self.batches }
                    .order_plan(&draft.batch, &mut results);
            }
            return Ok(Results { batch: None, limits, results, unchecked });
        }
        // A failed node that is passed over would stop counting as down, and its cause would hit the rest.
        if matches!(self.submission.work, Work::Resume(_))
            && let Some(refused) = results.iter().find(|result| result.outcome == Outcome::Refused)
        {
            self.roll_back(&draft);
            return Err(Failure::Failed(format!(
                "batch {id} stays paused, as {} is refused: {}. Mend that, or put the node in maintenance to go on without it",
                refused.node, refused.reason
            )));
        }
        if self.must_fit_whole() && results.iter().any(|result| result.outcome == Outcome::Busy) {
            self.roll_back(&draft);
            return Err(Failure::Busy(format!(
                "the queue has no room for all {} nodes of the rollout, so nothing was accepted; try again, or raise `queue`",
                results.len()
            )));
        }
        let is_kept =
            !draft.jobs.is_empty() || !draft.joins.is_empty() || self.batches.get(id).is_ok();
        if is_kept {
            self.store_batch(draft, &results, is_full)?;
        }
        let results = Results { batch: is_kept.then_some(id), limits, results, unchecked };
        record_request(&order, self.submission, &results, user, reason, self.context);
        Ok(results)
    }

    /// Marks the node and asks the queue. If that is full, the mark is rolled back.
    fn enqueue(&mut self, job: Job, target: &Target, draft: &mut Draft) -> Verdict {
        let (id, queue) = (job.id, QueueKind::of(job.verb));
        self.jobs.mark(job);
        if let Err(full) = self.jobs.try_send(queue, id) {
            self.jobs.unmark(id);
            return self.busy(full, queue);
        }
        if let Some(own) = &target.payload {
            self.context.store.put(Kind::Payload, &numbered(id), own);
        }
        draft.serial.0 = id;
        draft.jobs.push(id);
        Outcome::Queued.because(if self.context.paused {
            "accepted; the agent is paused"
        } else {
            "accepted"
        })
    }

    /// Stores the draft in one transaction, or rolls all of it back.
    fn commit(&mut self, draft: &Draft, retried: Option<&Batch>) -> Result<(), Failure> {
        let store = &mut self.context.store;
        for mut job in draft.joins.iter().filter_map(|id| self.jobs.get(*id)).cloned() {
            join(&mut job, &draft.batch, self.context.now);
            store.put(Kind::Job, &numbered(job.id), &job);
        }
        let new_jobs = || draft.jobs.iter().filter_map(|id| self.jobs.get(*id));
        for job in new_jobs() {
            store.put(Kind::Job, &numbered(job.id), job);
        }
        if let Some(key) = new_jobs().find_map(|job| job.shared_payload.as_ref()) {
            store.put(Kind::Payload, key, &self.submission.payload);
        }
        store.put(Kind::Agent, "serial", &draft.serial);
        if let Some(earlier) = retried {
            earlier.save(self.context);
        }
        if let Err(error) = self.context.store.commit() {
            self.context.store.discard();
            self.roll_back(draft);
            self.context.note_failed_admission(format!(
                "batch {} was not accepted: {error}",
                draft.batch.id
            ));
            return Err(Failure::Failed(format!("nothing was accepted: {error}")));
        }
        self.context.admission_error = None;
        Ok(())
    }

    fn roll_back(&mut self, draft: &Draft) {
        if !draft.jobs.is_empty() {
            self.context.store.discard();
        }
        for id in &draft.jobs {
            self.jobs.unmark(*id);
        }
        self.jobs.free_room();
    }

    /// Stores the batch with its work. `is_unflushed`: other writes may still be pending.
    fn store_batch(
        &mut self,
        mut draft: Draft,
        results: &[NodeResult],
        is_unflushed: bool,
    ) -> Result<(), Failure> {
        let (work, now) = (&self.submission.work, self.context.now);
        let must_commit =
            !draft.jobs.is_empty() || !draft.joins.is_empty() || matches!(work, Work::Resume(_));
        if is_unflushed && must_commit {
            self.flush()?;
        }
        match work {
            Work::Resume(_) => draft.batch.resume(self.context),
            _ if draft.batch.undoes.is_some() => {}
            _ => draft.batch.secrets.extend(secret_flags(self.submission)),
        }
        if !draft.batch.groups.is_empty() {
            draft.batch.save_groups(self.context);
        }
        for ended in results.iter().filter(|result| !result.outcome.is_pending()) {
            draft.batch.add_result(ended, self.context);
        }
        draft.batch.save(self.context);
        let mut retried = match work {
            Work::Retry(id) => self.batches.with_retries(*id).last().cloned(),
            _ => None,
        };
        if let Some(earlier) = &mut retried {
            earlier.retried_as = Some(draft.batch.id);
        }
        if must_commit {
            self.commit(&draft, retried.as_ref())?;
        }
        for id in &draft.joins {
            self.jobs.update(*id, self.context, |job| join(job, &draft.batch, now));
        }
        let id = draft.batch.id;
        for batch in retried.into_iter().chain([draft.batch]) {
            self.batches.insert(batch);
        }
        if let Work::Undo(undone) = work {
            let mut ending =
                Ending { jobs: self.jobs, batches: self.batches, context: self.context };
            ending.stop_batch(*undone, &format!("undone by batch {id}"));
        }
        self.jobs.reconsider();
        self.batches.prune(self.jobs, self.context);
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

    /// A rollout has to outlive the command, so no node of it is left for `--wait` to offer again.
    fn must_fit_whole(&self) -> bool {
        self.submission.rollout.is_set()
            || matches!(self.submission.work, Work::Resume(_) | Work::Undo(_))
    }

    fn flush(&mut self) -> Result<(), Failure> {
        if self.context.store.is_dirty() { self.context.commit() } else { Ok(()) }
    }

    fn draft(&self, user: &str, reason: Option<&str>) -> Result<Draft, Failure> {
        let mut serial: Serial = self.context.store.get(Kind::Agent, "serial")?.unwrap_or_default();
        let batch = match self.submission.work {
            Work::More(id) | Work::Resume(id) => self.batches.get(id)?.clone(),
            Work::New(_) | Work::Retry(_) | Work::Undo(_) => {
                serial.1 += 1;
                let mut batch = self.new_batch(serial.1, user)?;
                batch.reason = reason.map(Into::into);
                batch
            }
        };
        Ok(Draft { batch, serial, jobs: Vec::new(), joins: Vec::new() })
    }

    fn new_batch(&self, id: u64, user: &str) -> Result<Batch, Failure> {
        let Diagnosis { settings, cache, .. } = self.diagnosis;
        let Intent { order, max_failures, limits } =
            intent::of(self.submission, self.batches, cache)?;
        if let Some(name) = limits.as_ref().and_then(|limits| limits.hooks.as_ref()) {
            settings.hooks_named(name).map_err(Failure::Usage)?;
        }
        if let Some(name) = &self.submission.rollout.name
            && let Some(other) =
                self.batches.named(name).filter(|other| self.jobs.count_in_batch(other.id) > 0)
        {
            return Err(Failure::Failed(format!(
                "batch {} is named {name}, and has not ended; wait for it, or choose another name",
                other.id
            )));
        }
        // A rollout may rightly take days, or wait for a person.
        let usual = if limits.is_some() { limits::LONGEST_DURATION } else { settings.expire_after };
        let mut batch = Batch::new(
            id,
            order,
            user,
            self.submission.expire_after.unwrap_or(usual),
            self.context.now,
        );
        batch.max_failures = max_failures;
        batch.limits = limits;
        batch.undoes = match self.submission.work {
            Work::Undo(undone) => Some(undone),
            Work::Retry(earlier) => self.batches.get(earlier)?.undoes,
            Work::New(_) | Work::More(_) | Work::Resume(_) => None,
        };
        Ok(batch)
    }

    /// One result for each node, however many of the targets name it.
    fn admit_all(&mut self, draft: &mut Draft) -> Result<Vec<NodeResult>, Failure> {
        let Self { diagnosis, salt, submission, answers, repair, .. } = *self;
        let batch = draft.batch.clone();
        let screening = Screening::new(
            diagnosis,
            salt,
            submission,
            answers,
            repair,
            &batch,
            draft.serial.0 + 1,
        );
        draft.batch.add_groups(screening.groups()?);
        let (mut seen, mut results) = (BTreeSet::new(), Vec::new());
        for target in &submission.targets {
            let node = diagnosis.cache.find(&target.node).map(|cached| &*cached.node);
            if !seen.insert(node.map_or(target.node.as_str(), |node| &node.uuid)) {
                continue;
            }
            let (mut image, mut erasure, mut is_check_only) = (None, None, false);
            let verdict = match screening.decide(
                target,
                draft.serial.0 + 1,
                self.jobs,
                self.batches,
                self.context,
            ) {
                Decision::End(verdict) => verdict,
                Decision::Join(job) => {
                    let first = job.batches[0];
                    draft.joins.extend((!job.batches.contains(&batch.id)).then_some(job.id));
                    Outcome::Joined
                        .because(format!("the same request is under way in batch {first}"))
                }
                Decision::Unread => self.refuse_unread(QueueKind::of(batch.order.verb), draft),
                Decision::Queue(job, plan) => {
                    image.clone_from(&job.image);
                    erasure = job.erasure;
                    is_check_only = !job.is_operating();
                    if self.is_dry_run() {
                        Outcome::Planned.because(plan)
                    } else {
                        self.enqueue(*job, target, draft)
                    }
                }
            };
            let mut result = match node {
                Some(node) => NodeResult {
                    image,
                    erasure,
                    is_check_only,
                    ..NodeResult::of_node(node, verdict)
                },
                None => NodeResult::of_name(&target.node, verdict),
            };
            // A retry has to compare the node with what the operator was shown.
            if target.shown.is_some() || result.outcome == Outcome::Skipped {
                result.snapshot.clone_from(&target.shown);
            }
            results.push(result);
        }
        Ok(results)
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
}

/// Each batch keeps its own expiry. At the first, [`super::ending::Ending::expire_shared`] takes that one off.
fn join(job: &mut Job, batch: &Batch, now: Time) {
    job.batches.push(batch.id);
    job.expires = job.expires.min(now + batch.lifetime);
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
