//! What a submission asks for, once the batch that it refers to has been looked up.

use super::batches::Batches;
use super::cache::NodeCache;
use super::jobs::JobTable;
use crate::api::{Failure, Submission, Target, Work};
use crate::engine::Context;
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::rollout::Options;
use crate::nodes::rules::{State, Verb};
use crate::secret::Secret;

pub struct Intent {
    pub order: Order,
    pub max_failures: Option<u32>,
    /// `None` if the batch is no rollout.
    pub limits: Option<Options>,
}

pub fn of(
    submission: &Submission,
    batches: &Batches,
    cache: &NodeCache,
) -> Result<Intent, Failure> {
    let (order, earlier) = match &submission.work {
        Work::New(order) => (order.clone(), None),
        Work::More(id) | Work::Resume(id) => {
            let batch = batches.get(*id)?;
            return Ok(Intent {
                order: batch.order.clone(),
                max_failures: batch.max_failures,
                limits: batch.limits.clone(),
            });
        }
        Work::Retry(id) => (batches.get(*id)?.order.clone(), Some(batches.get(*id)?)),
        Work::Undo(id) => {
            (Order { steps: None, ..batches.get(*id)?.order.clone() }, Some(batches.get(*id)?))
        }
    };
    let max_failures = submission.max_failures.or(earlier.and_then(|batch| batch.max_failures));
    let asked = match earlier.and_then(|batch| batch.limits.clone()) {
        Some(limits) => submission.rollout.clone().or(limits),
        None => submission.rollout.clone(),
    };
    let is_in_service = |target: &&Target| {
        cache.find(&target.node).is_some_and(|cached| {
            cached.node.provision_state == State::Active && !cached.node.maintenance
        })
    };
    let in_service =
        submission.targets.iter().filter(is_in_service).count() + submission.more_to_come;
    Ok(Intent { limits: asked.resolve(order.verb, in_service, max_failures), order, max_failures })
}

/// Fills in the targets of a `resume` or an `undo`, which only the agent knows.
pub fn complete(
    submission: &mut Submission,
    batches: &Batches,
    jobs: &JobTable,
    context: &Context,
) -> Result<(), Failure> {
    match submission.work {
        Work::Resume(id) => submission.targets = failed_nodes(id, batches, context)?,
        Work::Undo(id) => submission.targets = rebuilt_nodes(id, batches, jobs, context)?,
        Work::New(_) | Work::More(_) | Work::Retry(_) => {}
    }
    Ok(())
}

fn failed_nodes(id: u64, batches: &Batches, context: &Context) -> Result<Vec<Target>, Failure> {
    let batch = batches.get(id)?;
    if let Some(why) = &batch.stopped {
        return Err(Failure::Failed(format!(
            "batch {id} has ended ({why}); `pointsman batch retry {id}` starts a new one"
        )));
    }
    let mut targets = Vec::new();
    for uuid in &batch.failed {
        let Some(failed) = batch.failed_job(uuid, context)? else { continue };
        let payload = (!failed.payload.is_empty()).then_some(failed.payload);
        targets.push(Target {
            node: uuid.clone(),
            shown: Some(failed.job.before),
            is_named: failed.job.is_named,
            payload,
            ..Target::default()
        });
    }
    Ok(targets)
}

fn rebuilt_nodes(
    id: u64,
    batches: &Batches,
    jobs: &JobTable,
    context: &Context,
) -> Result<Vec<Target>, Failure> {
    let batch = batches.get(id)?;
    let mut retries =
        std::iter::successors(batch.retried_as, |retry| batches.get(*retry).ok()?.retried_as);
    if let Some(retry) = retries.find(|retry| jobs.count_in_batch(*retry) > 0) {
        return Err(Failure::Failed(format!(
            "batch {id} is being retried; run `pointsman batch cancel {retry}` and `pointsman batch wait {retry}` first"
        )));
    }
    let report = batches.report_with_retries(id, jobs, context)?;
    if report.under_way > 0 {
        return Err(Failure::Failed(format!(
            "batch {id} has {} nodes under way; run `pointsman batch pause {id}` and `pointsman batch wait {id}` first",
            report.under_way
        )));
    }
    let mut targets = Vec::new();
    for result in report.results {
        let Some(uuid) = result.uuid else { continue };
        if let (Some(former), Verb::Rebuild) =
            (batches.former_image(id, &uuid, context)?, report.verb)
        {
            let payload =
                Payload { instance_info: Some(Secret::new(former.0)), ..Payload::default() };
            targets.push(Target {
                node: uuid,
                shown: result.snapshot,
                payload: Some(payload),
                ..Target::default()
            });
        }
    }
    if targets.is_empty() {
        return Err(Failure::Failed(format!(
            "batch {id} has replaced no node's image, so there is nothing to undo"
        )));
    }
    // Nodes that are down already are looked for at the end of the queue.
    targets.sort_by_key(|target| batch.failed.contains(&target.node));
    Ok(targets)
}
