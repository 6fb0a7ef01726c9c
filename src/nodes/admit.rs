//! Admission: mark, `try_send`, and then commit or roll back, all before the caller hears anything.

use std::collections::BTreeSet;

use super::Nodes;
use super::batches::Batch;
use crate::api::{Failure, NodeResult, Results, Submission, Target, Work};
use crate::call::fingerprint;
use crate::engine::Context;
use crate::limits;
use crate::nodes::rules::job::{Job, Phase, Prepare};
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::watchdog::Repair;
use crate::nodes::rules::{Node, Verb, admission};
use crate::outcome::{Outcome, Verdict};
use crate::pool::Full;
use crate::store::{Kind, numbered};
use crate::time::Time;

/// What one submission has done in memory and not yet on disk.
#[derive(Default)]
struct Draft {
    /// Each job that is marked and queued, with the job whose mark it took.
    jobs: Vec<(Job, Option<u64>)>,
    joins: Vec<u64>,
    /// The key under which the submission's common payload is stored.
    common_payload: Option<String>,
}

/// One node's part of a submission.
struct Ask<'a> {
    batch: &'a Batch,
    target: &'a Target,
    payload: &'a Payload,
    /// The fingerprint of order and payload.
    request: u64,
    repair: Option<Repair>,
    dry_run: bool,
}

impl Nodes {
    pub(super) fn is_full_for(&self, submission: &Submission) -> bool {
        let verb = match &submission.work {
            Work::New(order) => Some(order.verb),
            Work::More(id) | Work::Retry(id) => self.batches.get(id).map(|batch| batch.order.verb),
        };
        !submission.dry_run
            && if verb == Some(Verb::Abort) { &self.aborts } else { &self.queue }.room() == 0
    }

    pub(super) fn admit(
        &mut self,
        submission: &Submission,
        repair: Option<Repair>,
        user: &str,
        context: &mut Context,
    ) -> Result<Results, Failure> {
        let dry_run = submission.dry_run || context.dry_run;
        if context.stopping {
            return Err(Failure::Unreachable(
                "the agent is stopping, and nothing was accepted".into(),
            ));
        }
        // With nothing else pending, a failed commit below can discard all that is. A refusal waits
        // for no disk.
        let flush = |context: &mut Context| {
            if context.store.is_dirty() { context.commit() } else { Ok(()) }
        };
        let is_full = self.is_full_for(submission);
        if !dry_run && !is_full {
            flush(context)?;
        }
        let mut batch = self.batch_for(submission, user, context.now)?;
        let mut draft = Draft::default();
        let results = self.admit_all(submission, &batch, repair, &mut draft, context);
        let has_work = !draft.jobs.is_empty() || !draft.joins.is_empty();
        let is_kept = !dry_run && (has_work || self.batches.contains_key(&batch.id));
        if is_kept {
            if is_full && has_work {
                flush(context)?;
            }
            batch.secrets.extend(secret_flags(submission));
            for ended in results.iter().filter(|result| !result.outcome.is_pending()) {
                batch.record(ended, context);
            }
            let mut retried = match submission.work {
                Work::Retry(id) => self.batches.get(&id).cloned(),
                Work::New(_) | Work::More(_) => None,
            };
            if let Some(earlier) = &mut retried {
                earlier.retried_as = Some(batch.id);
            }
            if has_work {
                self.commit(&batch, retried, draft, context)?;
            } else {
                context.store.put(Kind::Batch, &numbered(batch.id), &batch);
                self.batches.insert(batch.id, batch.clone());
            }
            self.prune_batches(context);
        }
        let results = Results { batch: is_kept.then_some(batch.id), results };
        if !dry_run {
            note_request(batch.order.verb, &results, user, context);
        }
        Ok(results)
    }

    /// One result for each node, however many of the targets name it.
    fn admit_all(
        &mut self,
        submission: &Submission,
        batch: &Batch,
        repair: Option<Repair>,
        draft: &mut Draft,
        context: &mut Context,
    ) -> Vec<NodeResult> {
        // A repair may go on to a second verb, so no operator's request is the same as one.
        let identify = |payload: &Payload| fingerprint(&(&batch.order, payload, repair.is_some()));
        let (common, dry_run) =
            (identify(&submission.payload), submission.dry_run || context.dry_run);
        let (mut asked, mut results) = (BTreeSet::new(), Vec::new());
        for target in &submission.targets {
            let known = self.fleet.find(&target.node).map(|known| &known.node);
            let node = known.map_or(target.node.as_str(), |node| node.label()).to_owned();
            let uuid = known.map(|node| node.uuid.clone());
            if asked.insert(uuid.clone().unwrap_or(node.clone())) {
                let own = target.payload.as_ref().map(|own| (own, identify(own)));
                let (payload, request) = own.unwrap_or((&submission.payload, common));
                let ask = Ask { batch, target, payload, request, repair, dry_run };
                let Verdict { outcome, reason } = self.admit_one(&ask, draft, context);
                results.push(NodeResult { node, uuid, outcome, reason });
            }
        }
        results
    }

    fn batch_for(&self, submission: &Submission, user: &str, now: Time) -> Result<Batch, Failure> {
        let new = |order: &Order, max_failures| {
            let lifetime = submission.expire_after.unwrap_or(self.rules.expire_after);
            Batch::new(self.serial.1 + 1, order.clone(), user, max_failures, lifetime, now)
        };
        match &submission.work {
            Work::New(order) => Ok(new(order, submission.max_failures)),
            Work::More(id) => self.batch(*id).cloned(),
            Work::Retry(id) => match self.batch(*id)? {
                // Its results are out of date, and would have a rebuild run again.
                Batch { retried_as: Some(later), .. } => Err(Failure::Failed(format!(
                    "batch {id} has been retried as batch {later}; retry that one"
                ))),
                earlier => {
                    Ok(new(&earlier.order, submission.max_failures.or(earlier.max_failures)))
                }
            },
        }
    }

    fn admit_one(&mut self, ask: &Ask<'_>, draft: &mut Draft, context: &mut Context) -> Verdict {
        let verb = ask.batch.order.verb;
        if let Some(why) = &ask.batch.stopped {
            return Outcome::Cancelled.because(why);
        }
        let known = self.fleet.find(&ask.target.node);
        // A repair comes straight from a sweep, however long that took. A manifest cannot be judged
        // by a reading that lacks the image.
        let is_fresh = ask.repair.is_some()
            || self.fleet.fresh(&ask.target.node, context.now).is_some_and(|known| {
                ask.payload.image().is_none() || known.node.instance_info.is_some()
            });
        let waits = known.is_some_and(|known| known.node.provision_state.is_waiting());
        match known.and_then(|known| self.job_of(&known.node.uuid)) {
            Some(job) if job.request == ask.request && job.batches.len() < limits::JOINS => {
                draft.joins.extend(Some(job.id).filter(|_| !job.batches.contains(&ask.batch.id)));
                return Outcome::Joined
                    .because(format!("the same request is under way in batch {}", job.batches[0]));
            }
            // These two exist to break off a wait, ours as well as anyone's.
            Some(job)
                if matches!(job.phase, Phase::Running { .. })
                    && waits
                    && matches!(verb, Verb::Abort | Verb::Undeploy)
                    && job.verb != Verb::Abort => {}
            Some(job) => {
                return Outcome::Refused.because(format!(
                    "another request, {} in batch {}, has not ended",
                    job.verb, job.batches[0]
                ));
            }
            None => {}
        }
        let node = known.map(|known| known.node.clone());
        // Only "busy" may be said without a fresh reading, and then the queue is about to say it.
        let is_full = self.queue(verb == Verb::Abort).room() == 0 && !ask.dry_run;
        if !is_full || is_fresh && !self.fleet.is_unplaced(&ask.target.node) {
            let Some(node) = node.as_ref().filter(|_| is_fresh) else {
                let access = self.fleet.access();
                let is_deleted = verb == Verb::Delete && !access.hides_nodes();
                let outcome = if is_deleted { Outcome::Already } else { Outcome::Refused };
                return outcome.because(access.absence());
            };
            if let Err(verdict) = self.check(ask, node) {
                return verdict;
            }
        }
        if ask.dry_run {
            return Outcome::Planned
                .because(node.map(|node| node.provision_state.to_string()).unwrap_or_default());
        }

        let node = node.unwrap_or_default();
        let id = self.serial.0 + 1 + draft.jobs.len() as u64;
        let displaced = self.marks.insert(node.uuid.clone(), id);
        if let Err(Full(_)) = self.queue(verb == Verb::Abort).offer(id) {
            self.unmark(&node.uuid, displaced);
            return Outcome::Busy.because(
                "the pool is full; the node is unchanged, and the request can be repeated",
            );
        }
        draft.add(id, ask, &node, displaced, context);
        Outcome::Queued.because(if context.paused {
            "accepted; the agent is paused"
        } else {
            "accepted"
        })
    }

    fn check(&self, ask: &Ask<'_>, node: &Node) -> Result<(), Verdict> {
        if let Some(why) = self.fleet.scope.excludes(node) {
            return Err(Outcome::Refused.because(why));
        }
        // A repair has rules of its own, which are stricter.
        let checked = if ask.repair.is_some() {
            Ok(())
        } else {
            admission::check(&ask.batch.order, ask.payload, node, self.fleet.version)
        };
        match ask.target.selected_in.as_ref().filter(|state| **state != node.provision_state) {
            Some(state) if checked.is_ok() => Err(Outcome::Skipped.because(format!(
                "it was {state} when selected, and is now {}",
                node.provision_state
            ))),
            _ => checked,
        }
    }

    fn unmark(&mut self, uuid: &str, displaced: Option<u64>) {
        self.marks.remove(uuid);
        self.marks.extend(displaced.map(|id| (uuid.to_owned(), id)));
    }

    /// Stores the draft and makes it the truth, or rolls all of it back.
    fn commit(
        &mut self,
        batch: &Batch,
        retried: Option<Batch>,
        draft: Draft,
        context: &mut Context,
    ) -> Result<(), Failure> {
        let serial = (self.serial.0 + draft.jobs.len() as u64, self.serial.1.max(batch.id));
        let mut joined: Vec<Job> = draft.joins.iter().map(|id| self.jobs[id].clone()).collect();
        joined.iter_mut().for_each(|job| job.batches.push(batch.id));
        for job in draft.jobs.iter().map(|(job, _)| job).chain(&joined) {
            context.store.put(Kind::Job, &numbered(job.id), job);
        }
        retried
            .iter()
            .chain([batch])
            .for_each(|batch| context.store.put(Kind::Batch, &numbered(batch.id), batch));
        context.store.put(Kind::Agent, "serial", &serial);
        if let Err(error) = context.store.commit() {
            let refusal = format!("batch {} was not accepted: {error}", batch.id);
            log::error!("{refusal}");
            context.admission_error = Some(refusal);
            context.store.discard();
            let last = self.serial.0;
            self.queue(batch.order.verb == Verb::Abort).retain(|id| *id <= last);
            draft.jobs.iter().for_each(|(job, displaced)| self.unmark(&job.node, *displaced));
            // The next commit tells whether the disk is full, or only too full for this.
            context.store.put(Kind::Agent, "serial", &self.serial);
            return Err(Failure::Failed(format!("nothing was accepted: {error}")));
        }
        (self.serial, context.admission_error) = (serial, None);
        self.batches
            .extend(retried.into_iter().chain([batch.clone()]).map(|batch| (batch.id, batch)));
        self.jobs.extend(joined.into_iter().map(|job| (job.id, job)));
        for (job, displaced) in draft.jobs {
            self.next_expiry =
                Some(self.next_expiry.map_or(job.expires, |time| time.min(job.expires)));
            let why = format!("broken off by {} in batch {}", job.verb, batch.id);
            self.hold(job);
            displaced
                .into_iter()
                .for_each(|older| self.finish(older, Outcome::Cancelled.because(&why), context));
        }
        Ok(())
    }
}

fn secret_flags(submission: &Submission) -> impl Iterator<Item = String> {
    let has_manifest = submission.targets.iter().any(|target| target.payload.is_some());
    submission.payload.flags().chain(has_manifest.then_some("--manifest")).map(String::from)
}

fn note_request(
    verb: Verb,
    Results { batch, results }: &Results,
    user: &str,
    context: &mut Context,
) {
    let within = batch.map(|id| format!(" in batch {id}")).unwrap_or_default();
    let mut busy = 0;
    for NodeResult { node, uuid, outcome, reason } in results {
        let detail = format!("{verb}{within}: {outcome}: {reason}");
        context.note(node, uuid.as_deref(), user, "asked", &detail, None);
        if *outcome == Outcome::Busy {
            context.count("refusals_total", "lane=\"nodes\"".into());
            busy += 1;
        }
    }
    if busy > 0 {
        log::info!("the node queue is full: refused to {verb} {busy} nodes for {user}");
    }
}

impl Draft {
    fn add(
        &mut self,
        id: u64,
        ask: &Ask<'_>,
        node: &Node,
        displaced: Option<u64>,
        context: &mut Context,
    ) {
        let mut store = || {
            context.store.put(Kind::Payload, &numbered(id), ask.payload);
            numbered(id)
        };
        let payload = match ask.target.payload {
            _ if ask.payload.is_empty() => None,
            Some(_) => Some(store()),
            None => Some(self.common_payload.get_or_insert_with(store).clone()),
        };
        let job = Job {
            then: ask.repair.and_then(|repair| repair.then),
            prepare: ask.repair.and_then(|repair| repair.prepare).or(ask
                .payload
                .instance_info
                .as_ref()
                .map(|_| Prepare::InstanceInfo)),
            payload,
            request: ask.request,
            ..Job::new(
                id,
                ask.batch.id,
                ask.batch.order.verb,
                node,
                context.now,
                ask.batch.lifetime,
            )
        };
        self.jobs.push((job, displaced));
    }
}
