//! Deciding for one node of a request whether it gets a job, and which. Nothing is changed here.

use std::time::Duration;

use super::intent::Candidate;
use super::machine::Machine;
use super::preflight::Preflight;
use crate::api::{Submission, Work};
use crate::engine::Context;
use crate::limits;
use crate::model::call::fingerprint;
use crate::model::erasure::Erasure;
use crate::model::image::{ImageChange, InstanceInfo};
use crate::model::order::{Payload, Procedure};
use crate::model::outcome::{Outcome, Verdict};
use crate::model::ready::{Probe, is_http};
use crate::model::{Node, State, Verb, is_possible_name};
use crate::nodes::fleet::cache::{CachedNode, Lookup};
use crate::nodes::fleet::machines;
use crate::nodes::ironic::Answers;
use crate::nodes::rollout::rows::Row;
use crate::nodes::rollout::rules::table::Phase as RowPhase;
use crate::nodes::rules::evidence::Given;
use crate::nodes::rules::job::{Clearance, Job, Phase, Prepare, Wipe};
use crate::nodes::rules::route::Route;
use crate::nodes::rules::{admission, procedure, recovery, scope};
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;
use crate::nodes::work::jobs::QueueKind;
use crate::nodes::work::{ending, results};
use crate::text::redact::without_secrets;

pub enum Decision {
    End(Verdict),
    /// The job with this number does the same as was asked.
    Join(u64),
    /// The batch with this number was asked for the same, and has not ended.
    Continue(u64),
    /// There is no fresh reading to decide by.
    Unread,
    Run(Box<Planned>),
}

pub struct Planned {
    /// It gets its number, and the keys of its payloads, when it is admitted.
    pub job: Job,
    pub probe: Option<Probe>,
    /// Its operation has succeeded in an earlier attempt, and only its checks run again.
    pub is_check_only: bool,
    /// The plan in words.
    pub words: String,
}

pub struct Screening<'a> {
    pub view: View<'a>,
    pub salt: &'a str,
    pub submission: &'a Submission,
    pub answers: &'a Answers,
    /// Set if the watchdog asks.
    pub repair: Option<Route>,
    pub batch: &'a Batch,
    /// The fingerprint of the order with the shared payload.
    pub request: u64,
    /// The batch whose waiting nodes this request takes over.
    pub replaces: Option<u64>,

    pub context: &'a Context,
}

impl<'a> Screening<'a> {
    pub fn preflight(&self) -> Preflight<'a> {
        Preflight { view: self.view, submission: self.submission, batch: self.batch }
    }

    pub fn decide(&self, candidate: &Candidate) -> Decision {
        let (cache, verb, target) = (self.view.cache, self.batch.order.verb, &candidate.target);
        let refuse = |reason: String| Decision::End(Outcome::Refused.because(reason));
        if let Some(verdict) = self
            .batch
            .stopped
            .as_ref()
            .map(|why| Outcome::Cancelled.because(why))
            .or(candidate.verdict.clone())
        {
            return Decision::End(verdict);
        }
        let request =
            target.payload.as_ref().map_or(self.request, |own| fingerprint(&(self.request, own)));
        let last_seen = cache.find(&target.node);
        if last_seen.is_none() && !is_possible_name(&target.node) {
            return refuse("no node can have this name; check the spelling".into());
        }
        if let Some(decision) =
            last_seen.and_then(|cached| self.meet_earlier_work(&cached.node, request))
        {
            return decision;
        }
        let cached = match self.lookup(candidate) {
            Lookup::Found(cached) => cached,
            // The rest of a rollout can go on without a node that no longer exists.
            Lookup::Missing(seen) if candidate.row.is_some() && !seen.may_be_hidden => {
                return Decision::End(Outcome::Skipped.because("the node was deleted"));
            }
            Lookup::Missing(_) => return Decision::End(cache.access().verdict_on_absence(verb)),
            Lookup::Unreadable { error, .. } => {
                return refuse(format!("Ironic cannot show the node: {error}"));
            }
            Lookup::Stale => return Decision::Unread,
        };
        let job =
            Job::new(0, self.batch.id, verb, &cached.node, self.context.now, self.batch.lifetime);
        match self.prepare(Job { request, ..job }, candidate, cached) {
            Ok(planned) => Decision::Run(Box::new(planned)),
            Err(verdict) => Decision::End(verdict),
        }
    }

    /// The reading on which the request can be judged.
    fn lookup(&self, candidate: &Candidate) -> Lookup<'a> {
        let View { cache, conductors, jobs, .. } = self.view;
        let (name, verb, now) = (&candidate.target.node, self.batch.order.verb, self.context.now);
        let is_full = jobs.queue(QueueKind::of(verb)).room() == 0
            && !self.submission.dry_run
            && self.batch.limits.is_none();
        // A repair comes straight from a sweep, and a recovery from an examination, however long that took.
        if let Some(cached) = cache.find(name)
            && (self.repair.is_some() || verb == Verb::Recover && !is_full)
        {
            return match cache.failure(name, now) {
                Some(error) => Lookup::Unreadable { error, failing_for: Duration::ZERO },
                None => Lookup::Found(cached),
            };
        }
        let mut payloads = candidate.target.payload.iter().chain([&self.submission.payload]);
        let has_image = payloads.any(|payload| payload.instance_info.is_some());
        match cache.lookup(name, now) {
            Lookup::Found(cached) if has_image && cached.node.instance_info.is_none() => {
                Lookup::Stale
            }
            Lookup::Found(_) if is_full && conductors.is_unplaced(cache, name) => Lookup::Stale,
            lookup => lookup,
        }
    }

    /// The rollout, or the batch of a command that has ended, which has the same request for the node.
    fn unfinished(&self, node: &Node, request: u64) -> Option<u64> {
        let View { jobs, rows, batches, .. } = self.view;
        if !matches!(self.submission.work, Work::New(_)) || self.replaces.is_some() {
            return None;
        }
        let has_same_row = |id: &u64| {
            rows.table(*id).is_some_and(|table| table.row(&node.uuid).is_some())
                && results::count_pending(self.view, *id) > 0
                && batches.get(*id).is_ok_and(|batch| batch.stopped.is_none())
                && ending::row(*id, &node.uuid, self.context)
                    .is_some_and(|row| row.job.request == request)
        };
        let job = jobs
            .newest_of(&node.uuid)
            .filter(|job| job.request == request && batches.is_dormant(job.batch));
        rows.ids().find(has_same_row).or(job.map(|job| job.batch))
    }

    /// Joins the node's job, or is refused because of that or of its row. `None` if the request may go on.
    fn meet_earlier_work(&self, node: &Node, request: u64) -> Option<Decision> {
        let (View { jobs, rows, batches, .. }, asked) = (self.view, self.batch.order.verb);
        if let Some(id) = self.unfinished(node, request) {
            return Some(Decision::Continue(id));
        }
        // Two batches do not block this request, since it ends them: the one that it undoes, and
        // for a node that has not started, the rollout that a changed `apply` file replaces.
        let is_other = |id: &u64| {
            let is_replaced = self.replaces == Some(*id)
                && rows.claim(&node.uuid) == Some((*id, RowPhase::Waiting));
            !is_replaced && !matches!(self.submission.work, Work::Undo(undone) if undone == *id)
        };
        let refuse = |id: u64, verb: Verb| {
            let reason = match batches.get(id) {
                Ok(batch) if batch.paused.is_some() && id != self.batch.id => {
                    format!(
                        "its {verb} waits in batch {id}, which is paused; resume or cancel that"
                    )
                }
                _ => format!(
                    "another request, {verb} in batch {id}, has not ended; wait for it, or cancel it"
                ),
            };
            Some(Decision::End(Outcome::Refused.because(reason)))
        };
        // A node that only waits in a rollout, or is being checked, takes plain requests.
        if let Some((id, _)) =
            rows.claim(&node.uuid).filter(|(id, _)| self.batch.limits.is_some() && is_other(id))
        {
            return refuse(id, batches.get(id).ok()?.order.verb);
        }
        let job = jobs.newest_of(&node.uuid).filter(|job| is_other(&job.batch))?;
        let state = &node.provision_state;
        let is_awaited = match asked {
            Verb::Abort => state.is_waiting() || state.is_held(),
            Verb::Undeploy => state.is_waiting(),
            Verb::Unhold => state.is_held(),
            _ => false,
        };
        let ends_its_wait = is_awaited
            && matches!(job.phase, Phase::Running { .. })
            && ![Verb::Abort, asked].contains(&job.verb);
        // A change of maintenance may overtake an unsent job. That job is skipped if it then finds
        // its node in maintenance.
        let passes_it = asked.is_maintenance() && !job.verb.is_maintenance() && !job.is_sent();
        let is_same = job.request == request
            && job.cancelled.is_none()
            && job.followers.len() < limits::JOINS
            && job.clearance.is_none()
            && batches.get(job.batch).is_ok_and(|batch| batch.paused.is_none());
        match self.batch.limits {
            None if ends_its_wait || passes_it => None,
            None if is_same => Some(Decision::Join(job.id)),
            _ => refuse(job.batch, job.verb),
        }
    }

    /// Checks the request against the node, and fills in the job.
    fn prepare(
        &self,
        mut job: Job,
        candidate: &Candidate,
        cached: &'a CachedNode,
    ) -> Result<Planned, Verdict> {
        let (View { settings, cache, conductors, .. }, node) = (self.view, &cached.node);
        let (state, refuse) = (&node.provision_state, |why: String| Outcome::Refused.because(why));
        if let Some(why) = scope::exclusion(cache.scope(), node) {
            return Err(refuse(why));
        }
        job.is_named = candidate.target.is_named;
        job.waits_out_outages = self.batch.limits.is_some() || self.batch.max_failures.is_some();
        job.clearance = self.batch.limits.as_ref().map(|_| Clearance::Unasked);
        if let Some(row) = &candidate.row {
            self.check_failed_row(row, cached)?;
            (job.image, job.has_changed) = (row.job.image.clone(), row.job.has_changed);
            if row.has_operated {
                let words = format!("{state}; only its check runs again");
                return Ok(Planned { job, probe: row.probe.clone(), is_check_only: true, words });
            }
        }
        let payload = candidate
            .target
            .payload
            .clone()
            .unwrap_or_default()
            .for_node(&self.submission.payload, node);
        let (order, machine) = (&self.batch.order, self.machine(candidate));
        let known = machine.known(node, &payload);
        let (steps, legs) = match &order.procedure {
            Some(wanted) => (None, procedure::plan(wanted, order, self.view.case(cached), &known)?),
            None => {
                known
                    .image
                    .iter()
                    .try_for_each(procedure::unless_behind)
                    .map_err(with_way_to_force)?;
                (self.steps(candidate, cached, &payload)?, Vec::new())
            }
        };
        let remarks = machine.remarks(node, &legs).map_err(refuse)?;
        let lapse = self.lapse(candidate, node);
        if let (Some(why), None) = (&lapse, &candidate.row) {
            return Err(Outcome::Skipped.because(why));
        }
        let facts = self.preflight().judge(candidate, node, self.answers).map_err(refuse)?;
        let probe = self.preflight().probe(node, self.answers).map_err(refuse)?;
        if let Some(why) = self.foreign_image(&job, node) {
            return Err(refuse(why));
        }
        // To skip a rollout's failed node would let the rest go on without it.
        if let Some(why) = lapse {
            return Err(refuse(why));
        }
        if self.submission.is_agreed && candidate.target.shown.is_none() {
            let outcome = if candidate.row.is_some() { Outcome::Refused } else { Outcome::Skipped };
            return Err(outcome.because("it was not eligible when the plan was shown"));
        }
        if let Some(Route { prepare, verb, then }) = steps {
            (job.prepare, job.verb, job.then) = (prepare, verb, then);
        }
        let by_default = conductors.automated_clean(cache, &node.uuid, settings);
        if let [first, later @ ..] = &legs[..] {
            (job.prepare, job.verb, job.later) = (first.prepare, first.verb, later.into());
        }
        let verbs = Vec::from_iter(
            [job.verb].into_iter().chain(job.then).chain(job.later.iter().map(|leg| leg.verb)),
        );
        // A retirement erases the disks itself, whatever the automated cleaning does.
        let is_retirement = matches!(order.procedure, Some(Procedure::Retire { .. }));
        job.erasure = verbs
            .iter()
            .find_map(|verb| Erasure::by_verb(*verb, node, by_default))
            .filter(|_| !is_retirement);
        if self.batch.order.recovery.is_some() && job.erasure.is_some() {
            job.wipe = Wipe::Required;
        }
        if payload.instance_info.is_some() && legs.is_empty() {
            job.prepare = Some(Prepare::InstanceInfo);
        }
        job.image = job
            .image
            .take()
            .or_else(|| verbs.iter().find_map(|verb| image_change(*verb, node, &payload)));
        (job.is_image_raw, job.image_sum) = (facts.is_raw, facts.sum);
        let words = match (steps, job.erasure, &job.image) {
            (_, _, image) if legs.len() > 1 || !legs.is_empty() && image.is_none() => {
                let image = image.as_ref().map(|image| format!("; {image}")).unwrap_or_default();
                format!("{state}: {}{image}", procedure::describe(&legs, order))
            }
            (Some(steps), erasure, _) => format!(
                "{state}: {}",
                recovery::describe(steps, erasure.unwrap_or(Erasure::Unknown))
            ),
            (None, Some(erasure), _) => format!("{state}; {erasure}"),
            (None, None, Some(image)) => {
                format!("{state}; {image}{}", if facts.is_raw { " (raw)" } else { "" })
            }
            (None, None, None) => state.to_string(),
        };
        let words = [words].into_iter().chain(remarks).collect::<Vec<_>>().join("; ");
        Ok(Planned { job, probe, is_check_only: false, words })
    }

    pub fn machine<'s>(&'s self, candidate: &'s Candidate) -> Machine<'s> {
        let Self { view, salt, submission, answers, batch, context, .. } = *self;
        Machine { view, salt, submission, answers, batch, candidate, context }
    }

    /// Whether someone has named another image in the record of a node that a resume repeats. Ironic
    /// itself does so for an address that redirects, and then keeps the checksum.
    fn foreign_image(&self, job: &Job, node: &Node) -> Option<String> {
        let (planned, record) =
            (job.image.as_ref().filter(|_| job.has_changed)?, node.instance_info.as_deref()?);
        let named = without_secrets(record.source()?);
        let sent = machines::standing(&node.uuid, self.context).replacement.and_then(|it| it.image);
        let may_be_redirected = is_http(&planned.to)
            && is_http(&named)
            && sent.is_some_and(|sent| sent.info.checksum() == record.checksum());
        (named != planned.to && !may_be_redirected)
            .then(|| format!("its record now names {named}, and not {}", planned.to))
    }

    /// Why the request no longer holds for `node`, if it does not.
    fn lapse(&self, candidate: &Candidate, node: &Node) -> Option<String> {
        let now = &node.provision_state;
        match (&self.submission.selected_in, &candidate.target.shown) {
            (Some(then), _) if then != now => {
                Some(format!("it was {then} when selected, and is now {now}"))
            }
            (_, Some(shown)) if let Some(change) = shown.change(node) => Some(change),
            _ if let Some(change) =
                candidate.left.as_ref().and_then(|left| left.change_since_failure(node)) =>
            {
                Some(change)
            }

            _ => None,
        }
    }

    /// Whether a resume may take up the failed `row`.
    fn check_failed_row(&self, row: &Row, cached: &'a CachedNode) -> Result<(), Verdict> {
        let node = &cached.node;
        if self.view.case(cached).is_in_persons_maintenance() {
            return Err(
                Outcome::Skipped.because("it is in maintenance, so the rest goes on without it")
            );
        }
        let Some(why) = row.job.before.change_since_failure(node) else { return Ok(()) };
        let replacement = machines::standing(&node.uuid, self.context).replacement;
        let has_image = replacement
            .is_some_and(|it| it.batch == self.batch.id && it.has_worked && it.describes(node));
        let downtime = self.view.machines.downtime(&node.uuid);
        let fails_check = downtime.is_some_and(|it| it.is_unproven && it.checks.has_expectations());
        Err(match node.why_down() {
            // The rest would meet the same cause, so only a person may let it go on without the node.
            Some(_) => Outcome::Refused.because(why),
            None if fails_check => {
                Outcome::Refused.because(format!("{why}, and it has not passed its check since"))
            }
            None if has_image => Outcome::Already.because("it has been mended, and has the image"),
            None => Outcome::Skipped.because(why),
        })
    }

    /// Returns the steps of a repair, a recovery or a repeat. Any other request is its own one step.
    fn steps(
        &self,
        candidate: &Candidate,
        cached: &'a CachedNode,
        payload: &Payload,
    ) -> Result<Option<Route>, Verdict> {
        let (cache, node, order) = (self.view.cache, &cached.node, &self.batch.order);
        let case = self.view.case(cached);
        if self.repair.is_some() {
            return Ok(self.repair);
        }
        if let Some(wanted) = &order.recovery {
            if cache.access().is_only_lessee_of(node) {
                return Err(Outcome::Refused.because("another project owns it; ask its owner"));
            }
            return recovery::plan(case, wanted).map(Some);
        }
        if candidate.row.is_some()
            && let Some(steps) = recovery::repeat(case, order.verb)
        {
            return Ok(Some(steps));
        }
        let request = admission::Request {
            given: Given { order, payload, salt: self.salt },
            is_named: candidate.target.is_named,
        };
        let known = machines::standing(&node.uuid, self.context).digests(node);
        admission::check(&request, node, &known, self.view.settings.release()).map(|()| None)
    }
}

fn with_way_to_force(mut verdict: Verdict) -> Verdict {
    verdict.reason += "; --again rebuilds it anyway";
    verdict
}

fn image_change(verb: Verb, node: &Node, payload: &Payload) -> Option<ImageChange> {
    let source = |info: Option<&InstanceInfo>| Some(without_secrets(info?.source()?));
    let recorded = source(node.instance_info.as_deref());
    let to = source(payload.instance_info().as_ref());
    match verb {
        Verb::Rebuild | Verb::Deploy
            if node.provision_state != State::Available && to.is_some() =>
        {
            Some(ImageChange { from: recorded, to: to? })
        }
        Verb::Rebuild | Verb::Deploy => Some(ImageChange { from: None, to: to.or(recorded)? }),
        _ => None,
    }
}
