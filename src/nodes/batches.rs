//! Batches: the nodes of one command, and how each of them ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Nodes;
use crate::api::{BatchReport, Failure, NodeResult, Results};
use crate::engine::Context;
use crate::limits;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::order::Order;
use crate::outcome::Outcome;
use crate::store::{Kind, numbered};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub id: u64,
    pub order: Order,
    user: String,
    created: Time,
    /// How long each of its jobs may wait to be sent.
    pub lifetime: Duration,
    pub max_failures: Option<u32>,
    failures: u32,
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
    pub fn new(
        id: u64,
        order: Order,
        user: &str,
        max_failures: Option<u32>,
        lifetime: Duration,
        created: Time,
    ) -> Self {
        Self {
            id,
            order,
            user: user.into(),
            created,
            lifetime,
            max_failures,
            failures: 0,
            stopped: None,
            secrets: BTreeSet::new(),
            retried_as: None,
            results: 0,
        }
    }

    pub fn record(&mut self, result: &NodeResult, context: &mut Context) {
        context.store.put(Kind::Result, &result_key(self.id, self.results), result);
        self.results += 1;
        self.failures += u32::from(matches!(result.outcome, Outcome::Failed | Outcome::Unknown));
    }
}

impl Nodes {
    pub(super) fn batch(&self, id: u64) -> Result<&Batch, Failure> {
        self.batches.get(&id).ok_or_else(|| {
            Failure::Failed(format!("there is no batch {id}; see `pointsman batch list`"))
        })
    }

    fn jobs_in(&self, batch: u64) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(move |job| job.batches.contains(&batch))
    }

    pub(super) fn settle(&mut self, id: u64, result: &NodeResult, context: &mut Context) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        batch.record(result, context);
        context.store.put(Kind::Batch, &numbered(id), batch);
        if let Some(most) = batch.max_failures.filter(|most| batch.failures >= *most) {
            self.stop_batch(id, format!("the batch has reached --max-failures {most}"), context);
        }
    }

    /// Cancels all that the batch has not sent. What is under way runs on.
    pub(super) fn stop_batch(&mut self, id: u64, why: String, context: &mut Context) {
        let Some(batch) = self.batches.get_mut(&id).filter(|batch| batch.stopped.is_none()) else {
            return;
        };
        log::warn!("batch {id}: {why}");
        batch.stopped = Some(why.clone());
        context.store.put(Kind::Batch, &numbered(id), batch);
        for unsent in
            self.jobs_in(id).filter(|job| job.can_cancel()).map(|job| job.id).collect::<Vec<_>>()
        {
            match self.jobs.get_mut(&unsent) {
                // Another batch has asked for the same, and still wants it.
                Some(job) if job.batches.len() > 1 => {
                    job.batches.retain(|batch| *batch != id);
                    context.store.put(Kind::Job, &numbered(unsent), job);
                    let result = result_of(
                        job,
                        Outcome::Cancelled,
                        format!("{why}; batch {} still asks for it", job.batches[0]),
                    );
                    self.settle(id, &result, context);
                }
                _ => self.finish(unsent, Outcome::Cancelled.because(&why), context),
            }
        }
        self.purge_queues();
    }

    pub(super) fn cancel_nodes(
        &mut self,
        names: &[String],
        user: &str,
        context: &mut Context,
    ) -> Results {
        // Until the first sweep after a start, only the jobs know their nodes' names.
        let named: BTreeMap<String, u64> =
            self.jobs.values().map(|job| (job.name.clone(), job.id)).collect();
        let mut cancel = |name: &String| {
            let known = self.fleet.find(name).and_then(|known| self.job_of(&known.node.uuid));
            match known.or_else(|| self.job_of(name)).or_else(|| self.jobs.get(named.get(name)?)) {
                Some(job) if job.can_cancel() => {
                    let result = result_of(
                        job,
                        Outcome::Succeeded,
                        format!("its {} is cancelled, and the node is unchanged", job.verb),
                    );
                    self.finish(
                        job.id,
                        Outcome::Cancelled.because(format!("cancelled by {user}")),
                        context,
                    );
                    result
                }
                Some(job) => result_of(
                    job,
                    Outcome::Refused,
                    format!("its {} has begun; `node abort` ends a wait", job.verb),
                ),
                None => NodeResult {
                    node: name.clone(),
                    uuid: None,
                    outcome: Outcome::Refused,
                    reason: "it has no queued job".into(),
                },
            }
        };
        let results = names.iter().map(&mut cancel).collect();
        self.purge_queues();
        Results { batch: None, results }
    }

    pub(super) fn show_batch(
        &self,
        id: u64,
        from: u64,
        with_pending: bool,
        context: &Context,
    ) -> Result<BatchReport, Failure> {
        let Batch {
            order,
            user,
            created,
            max_failures,
            stopped,
            secrets,
            retried_as,
            results: next,
            ..
        } = self.batch(id)?.clone();
        let mut results: Vec<NodeResult> = context
            .store
            .range(Kind::Result, &result_key(id, from), &result_key(id, next))?
            .into_values()
            .collect();
        results.extend(self.jobs_in(id).filter(|_| with_pending).map(|job| {
            let outcome = if job.is_out() { Outcome::Running } else { Outcome::Queued };
            result_of(job, outcome, job.hitch.clone().unwrap_or_default())
        }));
        // A node that was refused as busy may have been known by no more than the name given.
        let mut seen = BTreeSet::new();
        results.reverse();
        results.retain(|it| {
            seen.insert(it.node.clone())
                & it.uuid
                    .clone()
                    .filter(|uuid| *uuid != it.node)
                    .is_none_or(|uuid| seen.insert(uuid))
        });
        results.reverse();
        let counts = Outcome::count(results.iter().map(|result| result.outcome));
        let (pending, room) = (self.jobs_in(id).count(), self.queue.room());
        Ok(BatchReport {
            id,
            verb: order.verb,
            user,
            created,
            max_failures,
            stopped,
            secrets,
            retried_as,
            pending,
            counts,
            results,
            next,
            room,
        })
    }

    pub(super) fn list_batches(
        &self,
        limit: usize,
        context: &Context,
    ) -> Result<Vec<BatchReport>, Failure> {
        let newest = self.batches.keys().skip(self.batches.len().saturating_sub(limit));
        newest
            .map(|id| {
                Ok(BatchReport { results: Vec::new(), ..self.show_batch(*id, 0, true, context)? })
            })
            .collect()
    }

    /// Forgets the oldest finished batches, down to the limits.
    pub(super) fn prune_batches(&mut self, context: &mut Context) {
        let mut results: u64 = self.batches.values().map(|batch| batch.results).sum();
        let is_over =
            |batches, results| batches > limits::BATCHES || results > limits::BATCH_RESULTS;
        if !is_over(self.batches.len(), results) {
            return;
        }
        let live: BTreeSet<&u64> =
            self.jobs.values().flat_map(|job| &job.batches).chain([&self.serial.1]).collect();
        while is_over(self.batches.len(), results) {
            let oldest = self.batches.keys().find(|id| !live.contains(id)).copied();
            let Some(batch) = oldest.and_then(|id| self.batches.remove(&id)) else { return };
            (0..batch.results).for_each(|number| {
                context.store.remove(Kind::Result, &result_key(batch.id, number))
            });
            context.store.remove(Kind::Batch, &numbered(batch.id));
            results -= batch.results;
        }
    }
}

fn result_of(job: &Job, outcome: Outcome, reason: String) -> NodeResult {
    NodeResult { node: job.name.clone(), uuid: Some(job.node.clone()), outcome, reason }
}
