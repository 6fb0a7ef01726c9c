//! Batches: the nodes of one command, and how each of them ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::jobs::{JobTable, QueueKind};
use crate::api::{BatchReport, Failure, Finding, FindingKind, NodeResult, Work};
use crate::engine::{Context, Notice};
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::image::InstanceInfo;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::rollout::{self, Groups};
use crate::outcome::Outcome;
use crate::store::{self, Kind, numbered};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub id: u64,
    pub order: Order,
    user: String,
    /// The `--reason` of the command that began it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    created: Time,
    /// How long each of its jobs may wait to be sent.
    pub lifetime: Duration,
    pub max_failures: Option<u32>,
    /// Since it began, or was last resumed.
    pub failures: u32,
    /// `None` again once retries have repaired every node that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_failure: Option<Time>,
    /// Why it takes no more nodes.
    pub stopped: Option<String>,
    /// The flags that gave it secrets, which a retry has to give again.
    pub secrets: BTreeSet<String>,
    pub retried_as: Option<u64>,
    /// The batch whose former images it puts back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undoes: Option<u64>,
    /// Results are numbered as they come. A later one for a node replaces an earlier one.
    results: u64,
    #[serde(default)]
    pub succeeded: usize,
    /// Set if it is a rollout.
    pub limits: Option<rollout::Options>,
    /// Why it starts no node until it is resumed, and since when.
    pub paused: Option<(String, Time)>,
    /// The UUIDs of a rollout's failed nodes, which `resume` takes up again.
    #[serde(default)]
    pub failed: BTreeSet<String>,
    /// How long its last node took, from leaving the queue to its success.
    pub node_time: Option<Duration>,
    /// Stored apart, since it is large and does not change.
    #[serde(skip)]
    pub groups: Arc<Groups>,
}

/// A rollout's job that has failed, with those of its arguments that Ironic does not have.
#[derive(Serialize, Deserialize)]
pub struct FailedJob {
    pub job: Job,
    /// `None` if the state file has lost them.
    pub payload: Option<Payload>,
}

fn rollout_key(batch: u64, kind: &str, uuid: &str) -> String {
    format!("{}/{kind}/{uuid}", numbered(batch))
}

/// Removes the batch's records of one `kind`, or with an empty one all of them.
fn remove_records(batch: u64, kind: &str, context: &mut Context) {
    let prefix = format!("{}/{kind}", numbered(batch));
    match context.store.range::<IgnoredAny>(Kind::Rollout, &prefix, &format!("{prefix}~")) {
        Ok(records) => records.keys().for_each(|key| context.store.remove(Kind::Rollout, key)),
        Err(error) => log::error!("{error}"),
    }
}

fn result_key(batch: u64, number: u64) -> String {
    format!("{}/{}", numbered(batch), numbered(number))
}

impl Batch {
    /// When what it has not sent is dropped.
    pub fn expires(&self) -> Time {
        self.created + self.lifetime
    }

    pub fn new(id: u64, order: Order, user: &str, lifetime: Duration, created: Time) -> Self {
        Self {
            id,
            order,
            user: user.into(),
            reason: None,
            created,
            lifetime,
            max_failures: None,
            failures: 0,
            last_failure: None,
            stopped: None,
            secrets: BTreeSet::new(),
            retried_as: None,
            undoes: None,
            results: 0,
            succeeded: 0,
            limits: None,
            paused: None,
            failed: BTreeSet::new(),
            node_time: None,
            groups: Arc::default(),
        }
    }

    /// Stores a result. The batch has to be stored after it.
    pub fn add_result(&mut self, result: &NodeResult, context: &mut Context) {
        context.store.put(Kind::Result, &result_key(self.id, self.results), result);
        self.results += 1;
        self.succeeded += usize::from(result.outcome == Outcome::Succeeded);
        if result.outcome.is_failure() {
            if self.failures == 0 {
                context.count("batches_failed_total", String::new());
            }
            self.failures += 1;
            self.last_failure = Some(context.now);
        }
    }

    /// Whether something other than the conductor's cap decides how many of its nodes may start.
    pub fn is_limited(&self) -> bool {
        self.limits.is_some() || self.max_failures.is_some() || self.paused.is_some()
    }

    /// Whether it has to stop, with `more` failures than it has counted.
    pub fn has_failed(&self, more: usize) -> bool {
        let most = match &self.limits {
            Some(limits) if self.succeeded < limits.canary.unwrap_or(0) => Some(1),
            Some(_) => self.max_failures.or(Some(1)),
            None => self.max_failures,
        };
        most.is_some_and(|most| self.failures as usize + more >= most as usize)
    }

    pub fn add_groups(&mut self, groups: Groups) {
        if !groups.is_empty() {
            Arc::make_mut(&mut self.groups).extend(groups);
        }
    }

    pub fn save_groups(&self, context: &mut Context) {
        context.store.put(Kind::Rollout, &rollout_key(self.id, "groups", ""), &self.groups);
    }

    /// Ends its pause and forgets its failures. The batch has to be stored after it.
    pub fn resume(&mut self, context: &mut Context) {
        remove_records(self.id, "failed", context);
        self.paused = None;
        self.failed.clear();
        self.failures = 0;
        self.last_failure = None;
    }

    pub fn failed_job(
        &self,
        uuid: &str,
        context: &Context,
    ) -> Result<Option<FailedJob>, store::Error> {
        context.store.get(Kind::Rollout, &rollout_key(self.id, "failed", uuid))
    }

    pub fn describe_limits(&self) -> Option<String> {
        self.limits.as_ref().map(|limits| limits.describe(self.max_failures))
    }

    fn pause(&mut self, why: String, context: &mut Context) {
        let subject = &format!("batch {}", self.id);
        context.record(Notice {
            subject,
            event: "paused",
            detail: why.clone(),
            log: Some(log::Level::Warn),
            ..Notice::default()
        });
        self.paused = Some((why, context.now));
    }

    pub fn save(&self, context: &mut Context) {
        context.store.put(Kind::Batch, &numbered(self.id), self);
    }
}

pub struct Batches(BTreeMap<u64, Batch>);

impl Batches {
    pub fn load(context: &Context) -> Result<Self, store::Error> {
        let mut batches = BTreeMap::new();
        for mut batch in context.store.all::<Batch>(Kind::Batch)?.into_values() {
            batch.groups = context
                .store
                .get(Kind::Rollout, &rollout_key(batch.id, "groups", ""))?
                .unwrap_or_default();
            batches.insert(batch.id, batch);
        }
        Ok(Self(batches))
    }

    /// The newest batch with this name.
    pub fn named(&self, name: &str) -> Option<&Batch> {
        self.all().rfind(|batch| {
            batch.limits.as_ref().and_then(|limits| limits.name.as_deref()) == Some(name)
        })
    }

    pub fn get(&self, id: u64) -> Result<&Batch, Failure> {
        let unknown =
            || Failure::Failed(format!("there is no batch {id}; see `pointsman batch list`"));
        self.0.get(&id).ok_or_else(unknown)
    }

    pub fn verb_of(&self, work: &Work) -> Option<Verb> {
        match work {
            Work::New(order) => Some(order.verb),
            Work::More(id) | Work::Retry(id) | Work::Resume(id) | Work::Undo(id) => {
                self.0.get(id).map(|batch| batch.order.verb)
            }
        }
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Batch> {
        self.0.values()
    }

    /// Takes in a batch that is stored.
    pub fn insert(&mut self, batch: Batch) {
        self.0.insert(batch.id, batch);
    }

    /// Keeps what `undo` and `resume` need of a job that has ended.
    pub fn note_end(
        &mut self,
        job: &Job,
        outcome: Outcome,
        failed: Option<FailedJob>,
        context: &mut Context,
    ) {
        let Some(batch) = self.0.get_mut(&job.batches[0]) else { return };
        let has_rebuilt = job.verb == Verb::Rebuild && matches!(job.phase, Phase::Running { .. });
        if let Some(former) =
            job.former.as_ref().filter(|former| has_rebuilt && former.source().is_some())
        {
            // After a `resume`, the record holds the new image already.
            let key = rollout_key(batch.id, "former", &job.node);
            match context.store.get::<IgnoredAny>(Kind::Rollout, &key) {
                Ok(None) => context.store.put(Kind::Rollout, &key, &former.restorable()),
                Ok(Some(_)) => {}
                Err(error) => log::error!("{error}"),
            }
        }
        if let (Some(member), Outcome::Succeeded) = (&job.member, outcome) {
            let took = member.started.map(|started| {
                (context.now - started).saturating_sub(member.soak.unwrap_or_default())
            });
            batch.node_time = took.or(batch.node_time);
        }
        if let (Some(failed), None) = (failed, &batch.stopped) {
            batch.failed.insert(job.node.clone());
            context.store.put(Kind::Rollout, &rollout_key(batch.id, "failed", &job.node), &failed);
        }
    }

    /// Stores how one node ended, and pauses a rollout if that is due. Returns why any other batch has
    /// to stop, if it does. `left` is the number of its jobs.
    pub fn settle(
        &mut self,
        id: u64,
        result: &NodeResult,
        left: usize,
        context: &mut Context,
    ) -> Option<String> {
        let batch = self.0.get_mut(&id)?;
        batch.add_result(result, context);
        if let (Some(limits), None, None) = (&batch.limits, &batch.paused, &batch.stopped) {
            let has_passed_canary =
                result.outcome == Outcome::Succeeded && Some(batch.succeeded) == limits.canary;
            if result.outcome.is_failure() && batch.has_failed(0) {
                batch.pause(format!("{} has failed", result.node), context);
            } else if has_passed_canary && limits.pause_after_canary && left > 0 {
                batch.pause(
                    "the canary has passed, and the rest waits for a person".into(),
                    context,
                );
            }
        }
        batch.save(context);
        let most = batch.max_failures?;
        (batch.limits.is_none() && batch.has_failed(0))
            .then(|| format!("the batch has reached --max-failures {most}"))
    }

    pub fn pause(&mut self, id: u64, why: String, context: &mut Context) {
        if let Some(batch) =
            self.0.get_mut(&id).filter(|batch| batch.paused.is_none() && batch.stopped.is_none())
        {
            batch.pause(why, context);
            batch.save(context);
        }
    }

    /// The batch and its retries, oldest first.
    pub fn with_retries(&self, id: u64) -> impl Iterator<Item = &Batch> {
        std::iter::successors(self.0.get(&id), |earlier| self.0.get(&earlier.retried_as?))
    }

    /// What the node ran before the batch, or one of its retries, first rebuilt it.
    pub fn former_image(
        &self,
        id: u64,
        uuid: &str,
        context: &Context,
    ) -> Result<Option<InstanceInfo>, store::Error> {
        let stored = |batch: &Batch| {
            context.store.get(Kind::Rollout, &rollout_key(batch.id, "former", uuid)).transpose()
        };
        self.with_retries(id).find_map(stored).transpose()
    }

    /// The batch's report, with each node's result from the last retry that had the node.
    pub fn report_with_retries(
        &self,
        id: u64,
        jobs: &JobTable,
        context: &Context,
    ) -> Result<BatchReport, Failure> {
        let mut report = self.report(id, 0, true, jobs, context)?;
        // The retries of one batch form a chain, so a later link may have nodes that this one has not.
        let names =
            |result: &NodeResult| result.uuid.clone().into_iter().chain([result.node.clone()]);
        let own: BTreeSet<String> = report.results.iter().flat_map(names).collect();
        for retry in self.with_retries(id).skip(1) {
            let before: BTreeMap<String, NodeResult> =
                report.results.iter().map(|result| (result.node.clone(), result.clone())).collect();
            for mut result in self.report(retry.id, 0, true, jobs, context)?.results {
                if !names(&result).any(|name| own.contains(&name)) {
                    continue;
                }
                if let Some(earlier) = before.get(&result.node) {
                    result.reason = format!(
                        "{} (in batch {}, after {}: {})",
                        result.reason, retry.id, earlier.outcome, earlier.reason
                    );
                    if let (Some(image), Some(first)) = (&mut result.image, &earlier.image) {
                        image.from.clone_from(&first.from);
                    }
                }
                report.results.push(result);
            }
            keep_latest(&mut report.results);
        }
        report.counts = Outcome::count(report.results.iter().map(|result| result.outcome));
        Ok(report)
    }

    /// The paused batches that have nodes left.
    pub fn pauses(&self, jobs: &JobTable) -> impl Iterator<Item = Finding> {
        jobs.batches().filter_map(|id| {
            let (batch, left) = (self.0.get(&id)?, jobs.count_in_batch(id));
            let (why, since) = batch.paused.as_ref()?;
            let message = format!("its {} is paused with {left} nodes left, as {why}; see `pointsman batch show {id}`", batch.order.verb);
            Some(Finding::new(FindingKind::BatchPaused, &format!("batch {id}"), message, Some(*since)))
        })
    }

    /// Returns whether the batch was running until now.
    pub fn stop(&mut self, id: u64, why: &str, context: &mut Context) -> bool {
        let Some(batch) = self.0.get_mut(&id).filter(|batch| batch.stopped.is_none()) else {
            return false;
        };
        log::warn!("batch {id}: {why}");
        batch.stopped = Some(why.into());
        batch.paused = None;
        batch.failed.clear();
        remove_records(id, "failed", context);
        batch.save(context);
        true
    }

    /// The results from number `from` on, and the work that is left if `with_pending`.
    pub fn report(
        &self,
        id: u64,
        from: u64,
        with_pending: bool,
        jobs: &JobTable,
        context: &Context,
    ) -> Result<BatchReport, Failure> {
        let batch = self.get(id)?.clone();
        let (first, end) = (result_key(id, from.min(batch.results)), result_key(id, batch.results));
        let mut results: Vec<NodeResult> =
            context.store.range(Kind::Result, &first, &end)?.into_values().collect();
        if with_pending {
            results.extend(jobs.of_batch(id).map(|job| {
                let outcome = if is_under_way(job) { Outcome::Running } else { Outcome::Queued };
                NodeResult::of_job(job, outcome.because(job.detail().unwrap_or_default()))
            }));
        }
        keep_latest(&mut results);
        Ok(BatchReport {
            id,
            name: batch.limits.as_ref().and_then(|limits| limits.name.clone()),
            limits: batch.describe_limits(),
            paused: batch.paused.map(|(why, _)| why),
            under_way: jobs
                .started()
                .filter(|job| job.batches.contains(&id) && is_under_way(job))
                .count(),
            seconds_left: None,
            verb: batch.order.verb,
            user: batch.user,
            reason: batch.reason,
            created: batch.created,
            max_failures: batch.max_failures,
            stopped: batch.stopped,
            secrets: batch.secrets,
            retried_as: batch.retried_as,
            pending: jobs.count_in_batch(id),
            counts: Outcome::count(results.iter().map(|result| result.outcome)),
            results,
            next: batch.results,
            room: jobs.queue(QueueKind::of(batch.order.verb)).room(),
        })
    }

    /// The newest `limit` batches, without their results.
    pub fn list(
        &self,
        limit: usize,
        jobs: &JobTable,
        context: &Context,
    ) -> Result<Vec<BatchReport>, Failure> {
        let summary = |id: &u64| {
            Ok(BatchReport { results: Vec::new(), ..self.report(*id, 0, true, jobs, context)? })
        };
        self.0.keys().skip(self.0.len().saturating_sub(limit)).map(summary).collect()
    }

    /// The batches in which a node has failed lately, and which no retry has completed. Newest first.
    pub fn failures(&self, now: Time) -> Vec<Finding> {
        let mut findings = Vec::new();
        for batch in self.all().rev() {
            let Batch { id, user, failures, last_failure, .. } = batch;
            let is_recent = last_failure.is_some_and(|at| now - at < limits::FAILED_BATCH_SHOWN);
            if !is_recent {
                continue;
            }
            let mut add = |kind, what: String| {
                let verb = batch.order.verb;
                let message = format!("{verb} for {user} {what}; see `pointsman batch show {id}`");
                findings.push(Finding::new(kind, &format!("batch {id}"), message, *last_failure));
            };
            add(FindingKind::BatchFailed, format!("has failed on {failures} of its nodes"));
            if let Some(most) = batch.max_failures
                && *failures >= most
                && batch.limits.is_none()
            {
                add(FindingKind::BatchStopped, format!("has stopped at --max-failures {most}"));
            }
        }
        findings
    }

    /// Batch `ended` has no job left. Of the batches that it retries, those whose failed nodes have
    /// now all succeeded are no longer shown as failed.
    pub fn clear_repaired(
        &mut self,
        ended: u64,
        jobs: &JobTable,
        context: &mut Context,
    ) -> Result<(), Failure> {
        let is_retried = |batch: &&Batch| {
            batch.last_failure.is_some()
                && self.with_retries(batch.id).skip(1).any(|retry| retry.id == ended)
        };
        for id in self.all().filter(is_retried).map(|batch| batch.id).collect::<Vec<_>>() {
            let latest = self.report_with_retries(id, jobs, context)?.results.into_iter();
            let successes = latest.filter(|result| result.outcome.is_success());
            let repaired: BTreeSet<String> = successes.filter_map(|result| result.uuid).collect();
            let own = self.report(id, 0, false, jobs, context)?.results.into_iter();
            let mut failed = own.filter(|result| result.outcome.is_failure());
            if failed.all(|result| result.uuid.is_some_and(|uuid| repaired.contains(&uuid)))
                && let Some(batch) = self.0.get_mut(&id)
            {
                batch.last_failure = None;
                batch.save(context);
            }
        }
        Ok(())
    }

    /// Forgets the oldest finished batches, down to the limits. The newest always stays.
    pub fn prune(&mut self, jobs: &JobTable, context: &mut Context) {
        let mut results: u64 = self.all().map(|batch| batch.results).sum();
        while self.0.len() > limits::BATCHES || results > limits::BATCH_RESULTS {
            let mut older = self.0.keys().take(self.0.len() - 1).copied();
            let oldest = older.find(|id| jobs.count_in_batch(*id) == 0);
            let Some(batch) = oldest.and_then(|id| self.0.remove(&id)) else { return };
            for number in 0..batch.results {
                context.store.remove(Kind::Result, &result_key(batch.id, number));
            }
            remove_records(batch.id, "", context);
            context.store.remove(Kind::Batch, &numbered(batch.id));
            results -= batch.results;
        }
    }
}

/// Keeps each node's last result. One that was refused as busy may have a name and no UUID.
fn keep_latest(results: &mut Vec<NodeResult>) {
    let mut seen = BTreeSet::new();
    results.reverse();
    results.retain(|result| {
        let keys = || result.uuid.iter().chain([&result.node]);
        let is_latest = !keys().any(|key| seen.contains(key));
        seen.extend(keys().cloned());
        is_latest
    });
    results.reverse();
}

/// Whether the job goes on whatever its batch does.
pub fn is_under_way(job: &Job) -> bool {
    job.phase != Phase::Queued && (job.is_sent() || !job.is_operating() || job.ending.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::rules::Node;

    /// Stores a batch whose nodes have ended in these ways.
    fn add(batches: &mut Batches, batch: Batch, ends: &[(&str, Outcome)], context: &mut Context) {
        let id = batch.id;
        batches.insert(batch);
        for &(name, outcome) in ends {
            let node = Node { uuid: name.into(), ..Node::default() };
            let job = Job::new(1, id, Verb::Deploy, &node, context.now, Duration::ZERO);
            batches.settle(id, &NodeResult::of_job(&job, outcome.because("")), 1, context);
        }
    }

    fn batch(id: u64) -> Batch {
        Batch::new(id, Order::plain(Verb::Deploy), "me", Duration::ZERO, Time::default())
    }

    #[test]
    fn good_news_is_true_a_batch_shows_as_failed_until_retries_have_repaired_every_node() {
        let context = &mut Context::for_test();
        let (jobs, mut batches) =
            (JobTable::load(1, context).unwrap(), Batches::load(context).unwrap());
        let failures = [("a", Outcome::Failed), ("b", Outcome::Failed)];
        add(&mut batches, Batch { retried_as: Some(2), ..batch(1) }, &failures, context);
        for (id, node, still_shown) in [(2, "a", 1), (3, "b", 0)] {
            let retry = Batch { retried_as: Some(id + 1), ..batch(id) };
            add(&mut batches, retry, &[(node, Outcome::Succeeded)], context);
            batches.clear_repaired(id, &jobs, context).unwrap();
            assert_eq!(Batches::load(context).unwrap().failures(context.now).len(), still_shown);
        }
    }

    #[test]
    fn no_harm_unasked_a_failed_canary_pauses_a_rollout_whatever_failures_it_allows_later() {
        use Outcome::{Failed, Succeeded};
        for (ends, is_paused) in [
            (&[("a", Failed)][..], true),
            (&[("a", Succeeded), ("b", Failed)], false),
            (&[("a", Succeeded), ("b", Failed), ("c", Failed)], true),
        ] {
            let context = &mut Context::for_test();
            let mut batches = Batches::load(context).unwrap();
            let limits = Some(rollout::Options { canary: Some(1), ..Default::default() });
            add(&mut batches, Batch { limits, max_failures: Some(2), ..batch(1) }, ends, context);
            let stored = Batches::load(context).unwrap();
            assert_eq!(stored.get(1).unwrap().paused.is_some(), is_paused, "{ends:?}");
        }
    }
}
