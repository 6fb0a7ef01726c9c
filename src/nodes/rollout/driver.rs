//! Carrying rollouts out: moving each machine's downtime on, and ending its row.

use std::time::Duration;

use super::offer::{close_rows, offer_rows};
use super::rules::downtime::{Downtime, Facts, Next, Stage, Told, Tries};
use super::rules::table::Phase;
use super::rules::table::{Deferral, Opening};
use super::state::Progress;
use super::{marks, tasks};
use crate::api::NodeResult;
use crate::engine::{Context, Notice};
use crate::limits;
use crate::model::Node;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::window;
use crate::nodes::fleet::cache::Lookup;
use crate::nodes::fleet::{lives, machines};
use crate::nodes::owners::Owners;
use crate::nodes::rules::job::{Clearance, Job};
use crate::nodes::work::batches::Batch;
use crate::nodes::work::{ending, results};

const WITHDRAWN: &str = "it has to wait";

/// Moves all that can move. Returns whether a fresh reading would let more go ahead.
pub fn advance(lane: &mut Owners, context: &mut Context) -> bool {
    for id in Vec::from_iter(lane.rows.ids()) {
        begin_turn(lane, id, context);
    }
    // Whoever has waited longest gets the next free thread.
    let last_end = |uuid: &str| lane.machines.tries(uuid).map(|tries| tries.last_end);
    let mut uuids: Vec<String> = lane.machines.downtimes().map(|(uuid, _)| uuid.into()).collect();
    uuids.sort_by_cached_key(|uuid| last_end(uuid));
    let mut wants_reading = false;
    for uuid in &uuids {
        wants_reading |= advance_machine(lane, uuid, context);
    }
    for id in Vec::from_iter(lane.rows.ids().filter(|id| !lane.batches.is_dormant(*id))) {
        withdraw(lane, id, context);
        close_rows(lane, id, context);
        offer_rows(lane, id, context);
        note_pause(lane, id, context);
    }
    marks::remove_stale(lane, context);
    wants_reading
}

/// Tells the rollout's table what time it is, and sets the timers for its windows and deferrals.
fn begin_turn(lane: &mut Owners, id: u64, context: &mut Context) {
    let Some(Progress { batch, limits: asked, table, .. }) = Progress::of(lane.view(), id) else {
        return;
    };
    let (now, wall_time) = (context.now, context.store.system_time(context.now));
    let opening =
        match window::next_start(&asked.options.windows, wall_time, batch.expected_node_time()) {
            Some(start) if start <= wall_time => Opening::Now,
            Some(start) => {
                context.is_due(now + (start - wall_time));
                Opening::At(start)
            }
            None => Opening::Never,
        };
    let is_drained =
        |uuid: &&str| lane.machines.downtime(uuid).is_some_and(|it| it.stage == Stage::Changing);
    let drained = Vec::from_iter(table.started().filter(is_drained).map(String::from));
    for (_, deferral) in table.deferrals() {
        context.is_due(deferral.until);
    }
    if let Some(table) = lane.rows.table_mut(id) {
        table.begin_turn(now, opening);
        drained.iter().for_each(|uuid| table.end_deferral(uuid));
    }
}

/// After a sweep, each node whose check has failed is checked again, and stray marks are looked for.
pub fn review(lane: &mut Owners, context: &mut Context) {
    for uuid in Vec::from_iter(lane.machines.downtimes().map(|(uuid, _)| uuid.to_owned())) {
        review_failed(lane, &uuid, true, context);
    }
    marks::note_late_writes(lane, context);
}

fn review_failed(lane: &mut Owners, uuid: &str, is_sweep: bool, context: &mut Context) {
    let (has_other_job, now) = (has_other_job(lane, uuid), context.now);
    let lookup = lane.cache.lookup(uuid, now);
    let seen = lookup.seen().or(lane.cache.last_seen(uuid));
    let awaits_version = |it: &&Downtime| it.fault.is_some() && it.checks.has_expectations();
    let life = lane
        .machines
        .downtime(uuid)
        .filter(awaits_version)
        .and_then(|_| lives::life(uuid, context));
    lane.machines.update(uuid, context, |downtime, tries| {
        if let Some(image) =
            life.as_ref().and_then(|life| life.image_deployed_after(downtime.since))
        {
            downtime.note_image(image);
        }
        tries.is_unlisted &= matches!(lookup, Lookup::Stale);
        if let Some(seen) = seen.filter(|seen| seen.asked > tries.last_end) {
            downtime.review(seen, has_other_job, is_sweep, now);
        }
    });
}

fn has_other_job(lane: &Owners, uuid: &str) -> bool {
    let is_at_work =
        |job: &Job| job.clearance.is_none() && job.is_sent() && !job.verb.is_maintenance();
    lane.jobs.of_node(uuid).any(is_at_work)
}

fn job_of(lane: &Owners, uuid: &str) -> Option<u64> {
    lane.jobs.of_node(uuid).find(|job| job.clearance.is_some()).map(|job| job.id)
}

/// The job of a started row has a slot, and has found its node as planned. So the drain may begin.
/// Returns whether the job may be sent at once.
pub fn begin(lane: &mut Owners, job: &Job, context: &mut Context) -> bool {
    lane.jobs.update(job.id, context, |job| job.clearance = Some(Clearance::Asked));
    lane.machines.update(&job.node, context, |downtime, _| downtime.stage = Stage::AskingBmc);
    advance_machine(lane, &job.node, context);
    lane.jobs.get(job.id).is_some_and(|job| job.clearance == Some(Clearance::Granted))
}

/// Takes one machine as far as it goes. Returns whether it needs a reading.
fn advance_machine(lane: &mut Owners, uuid: &str, context: &mut Context) -> bool {
    loop {
        let Some(downtime) = lane.machines.downtime(uuid) else { return false };
        let (stage, batch) = (downtime.stage, lane.batches.get(downtime.batch).ok());
        if lane.batches.is_dormant(downtime.batch) {
            return false;
        }
        if must_release(downtime, batch) {
            release(lane, uuid, context);
            continue;
        }
        let job = job_of(lane, uuid);
        match (stage, job) {
            (Stage::Changing, Some(id)) if lane.jobs.get(id).is_some_and(Job::waits_for_drain) => {
                // The node has to be read again after a drain, however long that took.
                let last_end =
                    lane.machines.tries(uuid).map(|tries| tries.last_end).unwrap_or_default();
                lane.jobs.update(id, context, |job| {
                    (job.clearance, job.last_call) =
                        (Some(Clearance::Granted), job.last_call.max(last_end));
                });
                return false;
            }
            (Stage::Starting | Stage::Changing, _) => return false,
            (Stage::AskingBmc | Stage::Draining, Some(id)) if must_withdraw(lane, id, context) => {
                ending::cancel_jobs(lane, vec![id], WITHDRAWN, context);
            }
            // Its BMC or its drain has failed, so the job is not sent.
            (_, Some(id)) if downtime.verdict.is_some() => {
                lane.jobs.finish(vec![(id, Outcome::Skipped.because(""))], context);
            }
            (Stage::Failed | Stage::Over, _) if downtime.told != Told::Everything => {
                conclude(lane, uuid, context)
            }
            (Stage::Over, _) => {
                finish(lane, uuid, context);
                return false;
            }
            (Stage::Failed, _) => {
                review_failed(lane, uuid, false, context);
                if lane
                    .machines
                    .downtime(uuid)
                    .is_some_and(|downtime| downtime.stage == Stage::Failed)
                {
                    return lane.machines.tries(uuid).is_some_and(|tries| tries.is_unlisted);
                }
            }
            _ => match next(lane, uuid, context) {
                Next::Moved => {}
                Next::Wait => return false,
                Next::Read => {
                    return !matches!(
                        lane.cache.lookup(uuid, context.now),
                        Lookup::Unreadable { .. }
                    );
                }
                Next::WaitUntil(time) => {
                    context.is_due(time);
                    return false;
                }
                Next::Run(task, timeout) => {
                    return tasks::start(lane, uuid, task, timeout, context);
                }
            },
        }
    }
}

fn next(lane: &mut Owners, uuid: &str, context: &mut Context) -> Next {
    let (has_other_job, now) = (has_other_job(lane, uuid), context.now);
    let facts = Facts {
        seen: lane.cache.lookup(uuid, now).seen(),
        has_other_job,
        settings: &lane.settings,
        now,
    };
    let decide = |downtime: &mut Downtime, tries: &mut Tries| match tries.running {
        Some((stage, _)) if stage == downtime.stage => Next::Wait,
        _ => downtime.next(tries, facts),
    };
    lane.machines.update(uuid, context, decide).unwrap_or(Next::Wait)
}

/// Whether the row ends now, without waiting for the node's checks. A cancel does not wait for a
/// boot, a check or a soak. An undo does not wait out `boot_time`, unless the node has to soak.
fn must_release(downtime: &Downtime, batch: Option<&Batch>) -> bool {
    let is_cancelled = downtime.is_cancelled || batch.is_none_or(|batch| batch.stopped.is_some());
    let is_undo = batch.is_some_and(|batch| batch.undoes.is_some());
    downtime.is_awaited()
        && (is_cancelled && downtime.is_watching()
            || is_undo && downtime.is_booting_unseen() && downtime.checks.soak.is_none())
}

fn release(lane: &mut Owners, uuid: &str, context: &mut Context) {
    let settings = &lane.settings;
    let release = |downtime: &mut Downtime, _: &mut Tries| {
        downtime.release(downtime.checks.sees_boot(settings))
    };
    if let Some(verdict) = lane.machines.update(uuid, context, release) {
        end_row(lane, uuid, verdict, context);
    }
}

/// Reports the end of the attempt. It ends the row or, if the row ended early with another outcome,
/// adds a corrected result to the batch.
fn conclude(lane: &mut Owners, uuid: &str, context: &mut Context) {
    let conclude = |downtime: &mut Downtime, _: &mut Tries| {
        (std::mem::replace(&mut downtime.told, Told::Everything), downtime.final_verdict())
    };
    match lane.machines.update(uuid, context, conclude) {
        Some((Told::Nothing, verdict)) => {
            let verdict = verdict.unwrap_or(
                Outcome::Unknown
                    .because("the node was changed by other work before its checks had ended"),
            );
            end_row(lane, uuid, verdict, context);
        }
        Some((Told::Early(told), Some(verdict))) if verdict.outcome != told => {
            let Some(downtime) = lane.machines.downtime(uuid) else { return };
            let node = Node::named(uuid, &downtime.name);
            let job = Job {
                before: downtime.left.clone(),
                image: downtime.image.clone(),
                has_changed: downtime.has_operated,
                ..Job::new(0, downtime.batch, downtime.verb, &node, context.now, Duration::ZERO)
            };
            let result = result(lane, &job, verdict);
            ending::settle(lane, &job, result, context);
        }
        _ => {}
    }
}

fn result(lane: &Owners, job: &Job, mut verdict: Verdict) -> NodeResult {
    let downtime = lane.machines.downtime(&job.node);
    let has_booted = job.verb.boots() && verdict.outcome == Outcome::Succeeded;
    let boot_seen = downtime.filter(|_| has_booted).map(|it| it.checks.sees_boot(&lane.settings));
    verdict.reason += match boot_seen {
        Some(true) => "; its boot was seen",
        Some(false) => "; its boot was not seen",
        None => "",
    };
    let output = downtime.map(|downtime| downtime.output.clone()).unwrap_or_default();
    NodeResult { boot_seen, output, ..results::of_job(job, verdict) }
}

fn end_row(lane: &mut Owners, uuid: &str, verdict: Verdict, context: &mut Context) {
    let Some(downtime) = lane.machines.downtime(uuid) else { return };
    let &Downtime { batch: id, is_cancelled, has_operated, is_deferred, .. } = downtime;
    let hint = downtime.output.last().map(|line| format!(": {line}")).unwrap_or_default();
    let Some(mut row) = ending::row(id, uuid, context) else {
        return lane.rows.remove(id, uuid, context);
    };
    let is_stopped = lane.batches.get(id).is_ok_and(|batch| batch.stopped.is_some());
    if verdict.outcome == Outcome::Cancelled && !is_cancelled && !is_stopped {
        // The job was only withdrawn.
        row.phase = Phase::Waiting;
        if let Some(table) = lane.rows.table_mut(id).filter(|_| is_deferred) {
            if row.deferred_since.is_none() {
                let detail = format!("before: not now{hint}");
                context.record(Notice {
                    subject: &row.job.name,
                    id: Some(uuid),
                    event: "deferred",
                    detail,
                    log: Some(log::Level::Info),
                    ..Notice::default()
                });
            }
            let (since, until) =
                (*row.deferred_since.get_or_insert(context.now), context.now + limits::DEFERRAL);
            table.defer(uuid, Deferral { since, until });
            row.place = table.place_behind(row.place);
            context.is_due(until);
        }
        return lane.rows.put(&row, context);
    }
    // Update the time per node. A node that started before the agent last restarted is left out,
    // since its time includes the agent's downtime.
    if let (Outcome::Succeeded, Some(started)) =
        (verdict.outcome, row.started.filter(|at| *at >= lane.started))
    {
        let soak = |batch: &Batch| {
            batch.limits.as_ref().filter(|it| batch.succeeded < it.canary())?.options.soak
        };
        let took = context.now - started;
        lane.batches.update(id, context, |batch, _| {
            // One quick node must not let a slow one run over the end of a window.
            let took = took.saturating_sub(soak(batch).unwrap_or_default());
            batch.node_time = Some(took.max((took + batch.node_time.unwrap_or_default()) / 2));
        });
    }
    if verdict.outcome.is_failure() && !is_stopped {
        if let Some(payload) = row.payload(context) {
            row.set_payload(&payload, context);
        }
        (row.phase, row.has_operated) = (Phase::Failed, has_operated);
        lane.rows.put(&row, context);
    } else {
        lane.rows.remove(id, uuid, context);
    }
    lane.rows.tidy(id, context);
    let result = result(lane, &row.job, verdict);
    ending::settle(lane, &row.job, result, context);
}

/// The machine serves again, or has left the service for good.
fn finish(lane: &mut Owners, uuid: &str, context: &mut Context) {
    let Some(Downtime { batch, has_passed, left, .. }) = lane.machines.downtime(uuid).cloned()
    else {
        return;
    };
    if has_passed {
        lane.machines.note_success(uuid, None, context);
        if !lane.batches.get(batch).is_ok_and(Batch::awaits_look) {
            machines::note_proof(uuid, &left, context);
        }
    }
    lane.machines.end(uuid, context);
}

/// Whether a started row has to go back to waiting, because its node must not be changed for now.
fn must_withdraw(lane: &Owners, id: u64, context: &Context) -> bool {
    let Some(job) = lane
        .jobs
        .get(id)
        .filter(|job| !job.is_sent() && !job.is_half_done && job.cancelled.is_none())
    else {
        return false;
    };
    let (Some(downtime), Some(tries)) =
        (lane.machines.downtime(&job.node), lane.machines.tries(&job.node))
    else {
        return false;
    };
    // A drain that runs is left to end, since the pause may be over by then.
    if downtime.verdict.is_some() || downtime.stage == Stage::Draining && tries.running.is_some() {
        return false;
    }
    let is_about_to_drain = matches!(downtime.stage, Stage::AskingBmc | Stage::Draining);
    Progress::of(lane.view(), job.batch).is_some_and(|progress| {
        context.paused
            || progress.pause().is_some()
            || progress.table.opening() != Opening::Now
                && matches!(downtime.stage, Stage::Starting | Stage::AskingBmc)
            || is_about_to_drain && progress.is_group_full(&job.node)
    })
}

/// Takes back the unsent jobs of a rollout that has to wait. Their nodes are handed back, so that none
/// stays drained for the length of a pause.
fn withdraw(lane: &mut Owners, id: u64, context: &mut Context) {
    let withdrawn = lane.jobs.of_batch(id).filter(|job| must_withdraw(lane, job.id, context));
    let (ids, uuids): (Vec<_>, Vec<_>) = withdrawn.map(|job| (job.id, job.node.clone())).unzip();
    ending::cancel_jobs(lane, ids, WITHDRAWN, context);
    for uuid in uuids {
        advance_machine(lane, &uuid, context);
    }
}

/// Enters in the history that a rollout has paused itself.
fn note_pause(lane: &mut Owners, id: u64, context: &mut Context) {
    match Progress::of(lane.view(), id).and_then(|progress| progress.pause()) {
        Some(detail) if lane.noted_pauses.insert(id) => context.record(Notice {
            subject: &format!("batch {id}"),
            event: "paused",
            detail,
            log: Some(log::Level::Warn),
            ..Notice::default()
        }),
        Some(_) => {}
        None => drop(lane.noted_pauses.remove(&id)),
    }
}
