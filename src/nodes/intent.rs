//! What a submission asks for, once the batch that it refers to has been looked up.

use super::batches::Batches;
use super::cache::NodeCache;
use super::jobs::JobTable;
use crate::api::{Failure, Submission, Target, Work};
use crate::engine::Context;
use crate::nodes::rules::State;
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::rollout::Options;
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

/// Fills in what only the agent knows of the targets of a `resume`, an `undo` or a `retry`. It runs
/// when the request arrives, and again just before admission, since the batch may have moved on.
pub fn complete(
    submission: &mut Submission,
    batches: &Batches,
    jobs: &JobTable,
    context: &Context,
) -> Result<(), Failure> {
    let (id, mut targets) = match submission.work {
        Work::New(_) => return Ok(()),
        Work::More(id) | Work::Retry(id) => {
            return add_former_images(submission, id, batches, context);
        }
        Work::Resume(id) => (id, failed_nodes(id, batches, context)?),
        Work::Undo(id) => (id, rebuilt_nodes(id, batches, jobs, context)?),
    };
    let all_planned = || targets.iter().map(|target| (target.node.clone(), true)).collect();
    let agreed = submission.agreed.get_or_insert_with(all_planned);
    for target in &mut targets {
        let Some(was_planned) = agreed.get(&target.node) else {
            return Err(Failure::Failed(format!(
                "another node of batch {id} has ended meanwhile, so nothing was done; see `pointsman batch show {id}`, and ask again"
            )));
        };
        target.was_left_out = !was_planned;
    }
    submission.targets = targets;
    Ok(())
}

/// If batch `id` is an undo, gives each target its former image. The node's record may still name the
/// image that is being undone.
fn add_former_images(
    submission: &mut Submission,
    id: u64,
    batches: &Batches,
    context: &Context,
) -> Result<(), Failure> {
    let Some(undone) = batches.get(id)?.undoes else { return Ok(()) };
    for target in &mut submission.targets {
        let former = former_payload(undone, &target.node, batches, context)?;
        let given = target.payload.as_ref().unwrap_or(&submission.payload);
        if former.is_none() || !given.is_empty() && Some(given) != former.as_ref() {
            return Err(Failure::Failed(format!(
                "batch {id} undoes batch {undone}, so its retry takes no image or config drive, and needs that batch to be still listed; use `pointsman node rebuild`"
            )));
        }
        target.payload = former;
    }
    Ok(())
}

fn former_payload(
    id: u64,
    uuid: &str,
    batches: &Batches,
    context: &Context,
) -> Result<Option<Payload>, Failure> {
    let former = batches.former_image(id, uuid, context)?;
    Ok(former
        .map(|image| Payload { instance_info: Some(Secret::new(image.0)), ..Payload::default() }))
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
        let payload = failed.payload.filter(|payload| !payload.is_empty());
        targets.push(Target {
            node: uuid.clone(),
            is_named: failed.job.is_named,
            shown: Some(failed.job.before),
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
    let mut retries = batches.with_retries(id).skip(1).map(|retry| retry.id);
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
        if let Some(payload) = former_payload(id, &uuid, batches, context)? {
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
