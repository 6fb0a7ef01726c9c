//! Ending jobs and rows, and stopping batches, each of which can lead to the other.

use super::results;
use crate::api::NodeResult;
use crate::engine::{Context, Notice};
use crate::model::Verb;
use crate::model::order::Order;
use crate::model::outcome::{Outcome, Verdict};
use crate::nodes::fleet::lives;
use crate::nodes::fleet::machines::LastFailure;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::rows::{self, Row};
use crate::nodes::rollout::rules::table::Phase;
use crate::nodes::rules::job::Job;

/// The stop reason of a rollout of `apply` whose waiting nodes a changed file has taken over.
/// Unlike other stops, it lets the jobs that have begun finish.
pub const REPLACED: &str = "replaced by a changed file";

/// A plain job's end is its node's result. After a rollout's job, the machine's downtime goes on.
pub fn end_jobs(lane: &mut Owners, verdicts: Vec<(u64, Verdict)>, context: &mut Context) {
    for (job, mut verdict) in lane.jobs.finish(verdicts, context) {
        if verdict.outcome == Outcome::Succeeded
            && matches!(job.verb, Verb::Undeploy | Verb::Provide | Verb::Clean)
        {
            let life = lives::life(&job.node, context).unwrap_or_default();
            verdict.reason.extend(
                life.cleaning_at(job.before.moved_at).map(|watched| format!("; {watched}")),
            );
        }
        lane.machines.note_job(&job, verdict.outcome, context);
        if job.clearance.is_none() {
            let has_booted = job.verb.boots() && verdict.outcome == Outcome::Succeeded;
            let result = NodeResult {
                boot_seen: has_booted.then_some(false),
                ..results::of_job(&job, verdict)
            };
            settle(lane, &job, result, context);
            continue;
        }
        if let Some(mut row) = row(job.batch, &job.node, context) {
            row.note_job(&job, context);
            row.save(context);
        }
        let (has_run, now) = (job.may_have_run(verdict.outcome) || job.is_half_done, context.now);
        let is_own_image = job
            .replacement
            .as_ref()
            .is_some_and(|it| it.batch == job.batch && it.way_back().is_ok());
        let is_undo = lane.batches.get(job.batch).is_ok_and(|batch| batch.undoes.is_some());
        lane.machines.update(&job.node, context, |downtime, _| {
            downtime.can_undo |= has_run && is_own_image && job.verb == Verb::Rebuild && !is_undo;
            downtime.end_job(verdict, job.before.clone(), has_run, now);
        });
    }
}

pub fn row(batch: u64, uuid: &str, context: &Context) -> Option<Row> {
    rows::get(batch, uuid, context).inspect_err(|error| log::error!("{error}")).ok()?
}

/// Records how one attempt on the node of `job` has ended.
pub fn settle(lane: &mut Owners, job: &Job, mut result: NodeResult, context: &mut Context) {
    result.ended = Some(context.now);
    let order = lane.batches.get(job.batch).ok().map(|batch| &batch.order);
    let procedure = order.filter(|order| order.procedure.is_some());
    record(job.verb, &procedure.map_or(job.verb.to_string(), Order::name), &result, context);
    let verb = order.map_or(job.verb, |order| order.verb);
    if result.outcome.is_failure() {
        let failure =
            LastFailure { batch: job.batch, verb, at: context.now, left: job.before.clone() };
        lane.machines.note_failure(&job.node, failure, context);
    } else if result.outcome == Outcome::Succeeded {
        lane.machines.note_success(&job.node, Some(verb), context);
    }
    for id in job.batches() {
        lane.batches.update(id, context, |batch, context| batch.add_result(&result, context));
        let failed = lane.batches.get(id).ok().filter(|batch| batch.has_reached_max_failures());
        if let Some(most) = failed.and_then(|batch| batch.max_failures) {
            stop_batch(lane, id, &format!("the batch has reached --max-failures {most}"), context);
        }
    }
}

fn record(verb: Verb, action: &str, result: &NodeResult, context: &mut Context) {
    let NodeResult { node, uuid, outcome, reason, .. } = result;
    let is_as_asked = outcome.is_success() || *outcome == Outcome::Cancelled;
    context.record(Notice {
        subject: node,
        id: uuid.as_deref(),
        event: &outcome.to_string(),
        detail: format!("{action}: {reason}"),
        log: Some(if is_as_asked { log::Level::Info } else { log::Level::Warn }),
        counter: Some(("node_outcomes_total", format!("verb=\"{verb}\",outcome=\"{outcome}\""))),
        ..Notice::default()
    });
}

/// Ends a row that has not started: as cancelled for that reason, or without one as expired.
pub fn drop_waiting_row(
    lane: &mut Owners,
    batch: u64,
    uuid: &str,
    why: Option<&str>,
    context: &mut Context,
) {
    let row = row(batch, uuid, context);
    lane.rows.remove(batch, uuid, context);
    let Some(Row { mut job, .. }) = row else { return };
    (job.cancelled, job.expires) = (why.map(String::from), context.now);
    if let Some(mut verdict) = job.stop(context.now) {
        verdict.reason.extend(job.side_effect().map(|effect| format!("; {effect}")));
        settle(lane, &job, results::of_job(&job, verdict), context);
    }
}

/// Nothing more is sent for the batch. What Ironic has accepted runs on.
pub fn stop_batch(lane: &mut Owners, id: u64, why: &str, context: &mut Context) {
    if lane.batches.get(id).is_ok_and(|batch| batch.stopped.is_none()) {
        log::warn!("batch {id}: {why}");
        lane.batches.update(id, context, |batch, _| {
            (batch.stopped, batch.paused) = (Some(why.into()), None)
        });
        apply_stop(lane, id, context);
    }
}

/// Cancels the jobs and the waiting rows of a batch that is stopped.
pub fn apply_stop(lane: &mut Owners, id: u64, context: &mut Context) {
    let Some(why) = lane.batches.get(id).ok().and_then(|batch| batch.stopped.clone()) else {
        return;
    };
    let is_finished_first = |job: &Job| why == REPLACED && (job.is_sent() || job.is_half_done);
    let own: Vec<u64> = lane
        .jobs
        .of_batch(id)
        .filter(|job| job.batch == id && !is_finished_first(job))
        .map(|job| job.id)
        .collect();
    cancel_jobs(lane, own, &why, context);
    let Some(table) = lane.rows.table(id) else { return };
    let (waiting, failed) = (
        Vec::from_iter(table.waiting().map(String::from)),
        Vec::from_iter(table.failed().map(String::from)),
    );
    for uuid in &waiting {
        drop_waiting_row(lane, id, uuid, Some(&why), context);
    }
    for uuid in &failed {
        lane.rows.remove(id, uuid, context);
        // The rows of a stopped batch are never resumed. So a node that failed before it was
        // changed, as in its drain, gets one attempt at being handed back.
        lane.machines
            .update(uuid, context, |downtime, _| downtime.may_be_mended |= !downtime.is_unproven);
    }
    lane.rows.tidy(id, context);
}

/// Ends at once those of the jobs that need no reading for it.
pub fn cancel_jobs(lane: &mut Owners, ids: Vec<u64>, why: &str, context: &mut Context) {
    let now = context.now;
    let mut cancel = |id| Some((id, lane.jobs.update(id, context, |job| job.cancel(why, now))??));
    let verdicts = ids.into_iter().filter_map(&mut cancel).collect();
    end_jobs(lane, verdicts, context);
}

/// `node cancel`.
pub fn cancel_nodes(
    lane: &mut Owners,
    uuids: Vec<(&str, String)>,
    user: &str,
    context: &mut Context,
) -> Vec<NodeResult> {
    let why = format!("cancelled by {user}");
    let (mut results, mut ids) = (Vec::new(), Vec::new());
    for (name, uuid) in uuids {
        let job = lane.jobs.newest_of(&uuid).cloned();
        let claim = lane
            .rows
            .claim(&uuid)
            .filter(|_| job.as_ref().is_none_or(|job| job.clearance.is_some()));
        let row = claim.and_then(|(batch, _)| row(batch, &uuid, context));
        let Some(Row { job: planned, phase, .. }) = row else {
            results.push(match &job {
                Some(job) => results::of_job(job, cancel_answer(job)),
                None => NodeResult::of_name(name, Outcome::Refused.because("it has no queued job")),
            });
            ids.extend(job.map(|job| job.id));
            continue;
        };
        let answer = match &job {
            Some(job) => cancel_answer(job),
            None if phase == Phase::Waiting => cancel_answer(&planned),
            None => Outcome::Succeeded
                .because(format!("batch {} no longer waits for it", planned.batch)),
        };
        if phase == Phase::Waiting {
            drop_waiting_row(lane, planned.batch, &uuid, Some(&why), context);
            lane.rows.tidy(planned.batch, context);
        } else if answer.outcome != Outcome::Refused {
            lane.machines.update(&uuid, context, |downtime, _| downtime.is_cancelled = true);
        }
        results.push(results::of_job(&planned, answer));
        ids.extend(job.map(|job| job.id));
    }
    cancel_jobs(lane, ids, &why, context);
    results
}

fn cancel_answer(job: &Job) -> Verdict {
    let verb = job.verb;
    if job.can_end_at_once() {
        let effect = match job.side_effect() {
            Some(_) if job.former.is_some() => "its instance_info is being put back",
            effect => effect.unwrap_or("the node is unchanged"),
        };
        Outcome::Succeeded.because(format!("its {verb} is cancelled, and {effect}"))
    } else if job.may_send_more() {
        Outcome::Unknown.because(format!(
            "its {verb} may have begun, and nothing more is sent; see `pointsman batch show {}`",
            job.batch
        ))
    } else {
        Outcome::Refused.because(format!("its {verb} has begun; `node abort` ends a wait"))
    }
}
