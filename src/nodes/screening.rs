//! Deciding for each node of a submission whether it gets a job, and which. Nothing is changed here.

use std::collections::BTreeSet;
use std::time::Duration;

use super::batches::{Batch, Batches, FailedJob};
use super::cache::{CachedNode, Lookup};
use super::diagnosis::Diagnosis;
use super::ironic::Answers;
use super::jobs::{JobTable, QueueKind};
use super::preflight::Preflight;
use super::records;
use crate::api::{Failure, Submission, Target, Work};
use crate::call::fingerprint;
use crate::engine::Context;
use crate::limits;
use crate::nodes::rules::erasure::Erasure;
use crate::nodes::rules::evidence::Given;
use crate::nodes::rules::hooks::Member;
use crate::nodes::rules::image::{ImageChange, InstanceInfo};
use crate::nodes::rules::job::{Job, Phase, Wipe};
use crate::nodes::rules::order::Payload;
use crate::nodes::rules::rollout::{Groups, is_down};
use crate::nodes::rules::watchdog::{Prepare, Repair};
use crate::nodes::rules::{Node, State, Verb, admission, is_possible_name, recovery, scope};
use crate::outcome::{Outcome, Verdict};
use crate::redact::without_secrets;
use crate::store::numbered;
use crate::text::some_of;

pub enum Decision<'a> {
    End(Verdict),
    /// This job does the same as was asked.
    Join(&'a Job),
    /// There is no fresh reading to decide by.
    Unread,
    /// With the plan in words.
    Queue(Box<Job>, String),
}

pub struct Screening<'a> {
    diagnosis: Diagnosis<'a>,
    salt: &'a str,
    submission: &'a Submission,
    answers: &'a Answers,
    repair: Option<Repair>,
    batch: &'a Batch,
    /// The fingerprint of the order with the shared payload, and that payload's key in the store.
    shared: (u64, Option<String>),
}

impl<'a> Screening<'a> {
    pub fn new(
        diagnosis: Diagnosis<'a>,
        salt: &'a str,
        submission: &'a Submission,
        answers: &'a Answers,
        repair: Option<Repair>,
        batch: &'a Batch,
        first_job: u64,
    ) -> Self {
        // A repair may go on to a second verb, so no operator's request is the same as one.
        let mut request = fingerprint(&(&batch.order, &submission.payload, repair.is_some()));
        if submission.rollout.is_set() {
            request = fingerprint(&(request, &submission.rollout));
        }
        let key =
            (!submission.payload.is_empty()).then(|| format!("{}-shared", numbered(first_job)));
        Self { diagnosis, salt, submission, answers, repair, batch, shared: (request, key) }
    }

    fn preflight(&self) -> Preflight<'a> {
        Preflight {
            submission: self.submission,
            order: &self.batch.order,
            limits: self.batch.limits.as_ref(),
        }
    }

    /// The field values of the rollout's nodes and of their neighbours. A node that lacks one is an error.
    pub fn groups(&self) -> Result<Groups, Failure> {
        let fields = &self.answers.fields;
        if fields.is_empty() {
            return Ok(Groups::new());
        }
        let found = self
            .submission
            .targets
            .iter()
            .filter_map(|target| self.diagnosis.cache.find(&target.node));
        let nodes: Vec<&Node> = found.map(|cached| &*cached.node).collect();
        let missing = |node: &&Node| self.preflight().missing_field(node, self.answers);
        if let Some(field) = nodes.iter().find_map(missing) {
            let names: Vec<&str> = nodes
                .iter()
                .filter(|node| missing(node).as_ref() == Some(&field))
                .map(|node| node.label())
                .collect();
            let names = some_of(&names, names.len(), 20);
            return Err(Failure::Failed(format!(
                "{field} is not set on {names}, so nothing was started; set it, or leave them out"
            )));
        }
        let own: BTreeSet<_> = nodes
            .iter()
            .filter_map(|node| fields.get(&*node.uuid))
            .flat_map(|values| values.iter().enumerate())
            .collect();
        let related = fields
            .iter()
            .filter(|(_, values)| values.iter().enumerate().any(|value| own.contains(&value)));
        Ok(related.map(|(uuid, values)| (uuid.clone(), values.clone())).collect())
    }

    /// `id` is the number that a new job gets.
    pub fn decide<'j>(
        &self,
        target: &Target,
        id: u64,
        jobs: &'j JobTable,
        batches: &Batches,
        context: &Context,
    ) -> Decision<'j> {
        let (cache, verb) = (self.diagnosis.cache, self.batch.order.verb);
        let refuse = |reason: String| Decision::End(Outcome::Refused.because(reason));
        if let Some(why) = &self.batch.stopped {
            return Decision::End(Outcome::Cancelled.because(why));
        }
        let request =
            target.payload.as_ref().map_or(self.shared.0, |own| fingerprint(&(self.shared.0, own)));
        let last_seen = cache.find(&target.node);
        if last_seen.is_none() && !is_possible_name(&target.node) {
            return refuse("no node can have this name; check the spelling".into());
        }
        if let Some(decision) =
            last_seen.and_then(|cached| self.meet_earlier_job(&cached.node, request, jobs, batches))
        {
            return decision;
        }
        let is_full = jobs.queue(QueueKind::of(verb)).room() == 0 && !self.submission.dry_run;
        let cached = match self.lookup(target, is_full, context) {
            Lookup::Found(cached) => cached,
            Lookup::Missing(_) => return Decision::End(cache.access().verdict_on_absence(verb)),
            Lookup::Unreadable { error, .. } => {
                return refuse(format!("Ironic cannot show the node: {error}"));
            }
            Lookup::Stale => return Decision::Unread,
        };
        let mut job =
            Job::new(id, self.batch.id, verb, &cached.node, context.now, self.batch.lifetime);
        job.request = request;
        match self.prepare(&mut job, target, cached, jobs, batches, context) {
            Ok(plan) => Decision::Queue(Box::new(job), plan),
            Err(verdict) => Decision::End(verdict),
        }
    }

    /// The reading on which the request can be judged.
    fn lookup(&self, target: &Target, is_full: bool, context: &Context) -> Lookup<'a> {
        let (Diagnosis { cache, conductors, .. }, name) = (self.diagnosis, &target.node);
        // A repair comes straight from a sweep, and a recovery from an examination, however long that took.
        if let Some(cached) = cache.find(name)
            && (self.repair.is_some() || self.batch.order.verb == Verb::Recover && !is_full)
        {
            return match cache.failure(name, context.now) {
                Some(error) => Lookup::Unreadable { error, failing_for: Duration::ZERO },
                None => Lookup::Found(cached),
            };
        }
        let has_image = target
            .payload
            .iter()
            .chain([&self.submission.payload])
            .any(|payload| payload.instance_info.is_some());
        let needs_groups =
            self.batch.limits.as_ref().is_some_and(|limits| !limits.fields().is_empty());
        match cache.lookup(name, context.now) {
            Lookup::Found(cached) if has_image && cached.node.instance_info.is_none() => {
                Lookup::Stale
            }
            Lookup::Found(_) if is_full && conductors.is_unplaced(cache, name) => Lookup::Stale,
            Lookup::Found(_) if needs_groups && self.answers.fields.is_empty() => Lookup::Stale,
            lookup => lookup,
        }
    }

    /// Joins the node's job or is refused because of it. `None` if the request may go on.
    fn meet_earlier_job<'j>(
        &self,
        node: &Node,
        request: u64,
        jobs: &'j JobTable,
        batches: &Batches,
    ) -> Option<Decision<'j>> {
        let job = jobs.newest_of(&node.uuid)?;
        let (verb, batch) = (job.verb, job.batches[0]);
        let refuse = |reason: String| Some(Decision::End(Outcome::Refused.because(reason)));
        let state = &node.provision_state;
        let is_awaited = match self.batch.order.verb {
            Verb::Abort => state.is_waiting() || state.is_held(),
            Verb::Undeploy => state.is_waiting(),
            Verb::Unhold => state.is_held(),
            _ => false,
        };
        let ends_its_wait = is_awaited
            && matches!(job.phase, Phase::Running { .. })
            && ![Verb::Abort, self.batch.order.verb].contains(&verb);
        if ends_its_wait {
            None
        } else if batches.get(batch).is_ok_and(|batch| batch.paused.is_some())
            && batch != self.batch.id
        {
            refuse(format!(
                "its {verb} waits in batch {batch}, which is paused; resume or cancel that"
            ))
        } else if job.request == request
            && job.cancelled.is_none()
            && job.batches.len() < limits::JOINS
            // A job obeys only its first batch, so a second rollout could neither limit nor pause it.
            && (self.batch.limits.is_none() || batch == self.batch.id)
        {
            Some(Decision::Join(job))
        } else {
            refuse(format!("another request, {verb} in batch {batch}, has not ended"))
        }
    }

    /// Checks the request against the node, and fills in the job. Returns the plan in words.
    fn prepare(
        &self,
        job: &mut Job,
        target: &Target,
        cached: &'a CachedNode,
        jobs: &JobTable,
        batches: &Batches,
        context: &Context,
    ) -> Result<String, Verdict> {
        let (Diagnosis { settings, cache, conductors, .. }, node) = (self.diagnosis, &cached.node);
        if let Some(why) = scope::exclusion(cache.scope(), node) {
            return Err(Outcome::Refused.because(why));
        }
        let earlier = self.failed_job(cached, jobs, batches, context)?;
        if let Some(FailedJob { job: failed, .. }) = &earlier {
            job.image.clone_from(&failed.image);
            job.digests = failed.digests.clone();
            job.member = failed
                .member
                .as_ref()
                .map(|member| Box::new(member.resumed(&node.provision_state)));
            if !job.is_operating() {
                return Ok(format!("{}; only its check runs again", node.provision_state));
            }
        }
        let payload =
            target.payload.clone().unwrap_or_default().for_node(&self.submission.payload, node);
        let steps = self.steps(target, cached, &payload, earlier.is_some(), context)?;
        let lapse = target.lapse(node, &self.submission.work);
        if let (Some(why), None) = (&lapse, &earlier) {
            return Err(Outcome::Skipped.because(why));
        }
        if let Some(why) =
            self.preflight().objection(target, node, self.answers, conductors.health())
        {
            return Err(Outcome::Refused.because(why));
        }

        if let (Some(planned), Some(now)) = (&job.image, image_change(job.verb, node, &payload))
            && planned.to != now.to
        {
            let why = format!("its record now names {}, and not {}", now.to, planned.to);
            return Err(Outcome::Refused.because(why));
        }
        // To skip a rollout's failed node would let the rest go on without it.
        if let Some(why) = lapse {
            return Err(Outcome::Refused.because(why));
        }

        let by_default = conductors.automated_clean(cache, &node.uuid, settings);
        if let Some(Repair { prepare, verb, then }) = steps {
            job.prepare = prepare;
            job.verb = verb;
            job.then = then;
        }
        job.erasure = [Some(job.verb), job.then]
            .into_iter()
            .flatten()
            .find_map(|verb| Erasure::by_verb(verb, node, by_default));
        if self.batch.order.recovery.is_some() && job.erasure.is_some() {
            job.wipe = Wipe::Required;
        }
        if payload.instance_info.is_some() {
            job.prepare = Some(Prepare::InstanceInfo);
        }
        job.image = job.image.take().or_else(|| image_change(job.verb, node, &payload));
        job.is_named = target.is_named;
        job.payload = target.payload.as_ref().map(|_| numbered(job.id));
        job.shared_payload.clone_from(&self.shared.1);
        job.waits_out_outages = self.batch.limits.is_some() || self.batch.max_failures.is_some();
        if let Some(limits) = &self.batch.limits {
            job.keeps_payload = payload.steps.is_some();
            // A node on which the undone batch has failed is down already, and goes first.
            let is_resumed = matches!(self.submission.work, Work::Undo(id)
                if batches.get(id).is_ok_and(|undone| undone.failed.contains(&*node.uuid)));
            job.member.get_or_insert_with(|| {
                Box::new(Member { hooks: limits.hooks.clone(), is_resumed, ..Member::default() })
            });
        }
        let state = &node.provision_state;
        Ok(match (steps, job.erasure, &job.image) {
            (Some(steps), erasure, _) => format!(
                "{state}: {}",
                recovery::describe(steps, erasure.unwrap_or(Erasure::Unknown))
            ),
            (None, Some(erasure), _) => format!("{state}; {erasure}"),
            (None, None, Some(image)) => format!("{state}; {image}"),
            (None, None, None) => state.to_string(),
        })
    }

    /// The job that a `resume` takes up again on this node.
    fn failed_job(
        &self,
        cached: &'a CachedNode,
        jobs: &JobTable,
        batches: &Batches,
        context: &Context,
    ) -> Result<Option<FailedJob>, Verdict> {
        let node = &cached.node;
        let Work::Resume(id) = self.submission.work else { return Ok(None) };
        let unreadable = |error: Failure| Outcome::Refused.because(error.to_string());
        if self.batch.retried_as.is_some() {
            let results =
                batches.report_with_retries(id, jobs, context).map_err(unreadable)?.results;
            if results.iter().any(|result| {
                result.uuid.as_deref() == Some(&node.uuid) && result.outcome.is_success()
            }) {
                return Err(Outcome::Already.because("a retry has done it"));
            }
        }
        if self.diagnosis.case(cached).is_in_persons_maintenance() {
            return Err(
                Outcome::Skipped.because("it is in maintenance, so the rest goes on without it")
            );
        }
        let stored = self.batch.failed_job(&node.uuid, context);
        let Some(failed) = stored.map_err(|error| unreadable(error.into()))? else {
            return Ok(None);
        };
        if let Some(why) = failed.job.before.change_since_failure(node) {
            // One that is passed over stops counting as down, so only a person may decide that.
            let outcome = if is_down(node) { Outcome::Refused } else { Outcome::Skipped };
            return Err(outcome.because(why));
        }
        if failed.payload.is_none() {
            return Err(
                Outcome::Refused.because("its arguments cannot be read from the state file")
            );
        }
        Ok(Some(failed))
    }

    /// Returns the steps of a repair, a recovery or a repeat. Any other request is its own one step.
    fn steps(
        &self,
        target: &Target,
        cached: &'a CachedNode,
        payload: &Payload,
        is_repeat: bool,
        context: &Context,
    ) -> Result<Option<Repair>, Verdict> {
        let (cache, node, order) = (self.diagnosis.cache, &cached.node, &self.batch.order);
        let case = self.diagnosis.case(cached);
        if self.repair.is_some() {
            return Ok(self.repair);
        }
        if let Some(wanted) = &order.recovery {
            if cache.access().is_only_lessee_of(node) {
                return Err(Outcome::Refused.because("another project owns it; ask its owner"));
            }
            return recovery::plan(case, wanted, cache.version()).map(Some);
        }
        if is_repeat && let Some(steps) = recovery::repeat(case, order.verb) {
            return Ok(Some(steps));
        }
        let request = admission::Request {
            given: Given { order, payload, salt: self.salt },
            is_named: target.is_named,
        };
        admission::check(&request, node, &records::digests(node, context), cache.version())
            .map(|()| None)
    }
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
