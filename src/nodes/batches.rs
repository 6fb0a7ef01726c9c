//! Batches: the nodes of one command, and how each of them ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::jobs::{JobTable, QueueKind};
use crate::api::{BatchReport, Failure, Finding, FindingKind, NodeResult, Work};
use crate::engine::Context;
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::order::Order;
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
    failures: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_failure: Option<Time>,
    /// Why it takes no more nodes.
    pub stopped: Option<String>,
    /// The flags that gave it secrets, which a retry has to give again.
    pub secrets: BTreeSet<String>,
    pub retried_as: Option<u64>,
    /// Results are numbered as they come. A later one for a node replaces an earlier one.
    results: u64,
}

fn result_key(batch: u64, number: u64) -> String {
    format!("{}/{}", numbered(batch), numbered(number))
}

impl Batch {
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
            results: 0,
        }
    }

    /// Stores a result. The batch has to be stored after it.
    pub fn add_result(&mut self, result: &NodeResult, context: &mut Context) {
        context.store.put(Kind::Result, &result_key(self.id, self.results), result);
        self.results += 1;
        if matches!(result.outcome, Outcome::Failed | Outcome::Unknown) {
            if self.failures == 0 {
                context.count("batches_failed_total", String::new());
            }
            self.failures += 1;
            self.last_failure = Some(context.now);
        }
    }

    pub fn save(&self, context: &mut Context) {
        context.store.put(Kind::Batch, &numbered(self.id), self);
    }
}

pub struct Batches(BTreeMap<u64, Batch>);

impl Batches {
    pub fn load(context: &Context) -> Result<Self, store::Error> {
        let stored = context.store.all::<Batch>(Kind::Batch)?;
        Ok(Self(stored.into_values().map(|batch| (batch.id, batch)).collect()))
    }

    pub fn get(&self, id: u64) -> Result<&Batch, Failure> {
        let unknown =
            || Failure::Failed(format!("there is no batch {id}; see `pointsman batch list`"));
        self.0.get(&id).ok_or_else(unknown)
    }

    pub fn verb_of(&self, work: &Work) -> Option<Verb> {
        match work {
            Work::New(order) => Some(order.verb),
            Work::More(id) | Work::Retry(id) => self.0.get(id).map(|batch| batch.order.verb),
        }
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Batch> {
        self.0.values()
    }

    /// Takes in a batch that is stored.
    pub fn insert(&mut self, batch: Batch) {
        self.0.insert(batch.id, batch);
    }

    /// Stores how one node ended. Returns why the batch has to stop, if it does.
    pub fn settle(
        &mut self,
        id: u64,
        result: &NodeResult,
        context: &mut Context,
    ) -> Option<String> {
        let batch = self.0.get_mut(&id)?;
        batch.add_result(result, context);
        batch.save(context);
        let most = batch.max_failures?;
        (batch.failures >= most).then(|| format!("the batch has reached --max-failures {most}"))
    }

    /// Returns whether the batch was running until now.
    pub fn stop(&mut self, id: u64, why: &str, context: &mut Context) -> bool {
        let Some(batch) = self.0.get_mut(&id).filter(|batch| batch.stopped.is_none()) else {
            return false;
        };
        log::warn!("batch {id}: {why}");
        batch.stopped = Some(why.into());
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
        let (first, end) = (result_key(id, from), result_key(id, batch.results));
        let mut results: Vec<NodeResult> =
            context.store.range(Kind::Result, &first, &end)?.into_values().collect();
        if with_pending {
            results.extend(jobs.of_batch(id).map(|job| {
                let outcome = if job.is_sent() { Outcome::Running } else { Outcome::Queued };
                NodeResult::of_job(
                    job,
                    outcome.because(job.last_problem.clone().unwrap_or_default()),
                )
            }));
        }
        keep_latest(&mut results);
        Ok(BatchReport {
            id,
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
    pub fn failures(&self, jobs: &JobTable, now: Time) -> Vec<Finding> {
        let mut findings = Vec::new();
        for batch in self.all().rev() {
            let Batch { id, user, failures, last_failure, .. } = batch;
            let is_recent = last_failure.is_some_and(|at| now - at < limits::FAILED_BATCH_SHOWN);
            if !is_recent || self.has_successful_retry(batch, jobs) {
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
            {
                add(FindingKind::BatchStopped, format!("has stopped at --max-failures {most}"));
            }
        }
        findings
    }

    fn has_successful_retry(&self, batch: &Batch, jobs: &JobTable) -> bool {
        let retry_of = |earlier: &Batch| self.0.get(&earlier.retried_as?);
        let last = std::iter::successors(retry_of(batch), |retry| retry_of(retry)).last();
        last.is_some_and(|retry| {
            retry.failures == 0 && retry.stopped.is_none() && jobs.count_in_batch(retry.id) == 0
        })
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
