//! Offering the queue the rows that may start, and closing those that never will.

use super::rows::Row;
use super::rules::downtime::{Checks, Downtime};
use super::rules::table::{Phase, Place};
use super::state::Progress;
use crate::engine::Context;
use crate::model::outcome::Outcome;
use crate::model::{State, Verb};
use crate::nodes::owners::Owners;
use crate::nodes::rules::job::{self, Job};
use crate::nodes::work::batches::Batch;
use crate::nodes::work::ending;
use crate::nodes::work::jobs::QueueKind;
use crate::store::{Kind, numbered};

/// Ends the rows whose time is up, and the failed rows that nothing is left to do for.
pub fn close_rows(lane: &mut Owners, id: u64, context: &mut Context) {
    let Some(Progress { batch, table, .. }) = Progress::of(lane.view(), id) else { return };
    if table.count_waiting() > 0 && context.is_due(batch.expires()) {
        let is_first = |uuid: &&str| matches!(table.row(uuid), Some((Place::First(_), _)));
        for uuid in Vec::from_iter(table.waiting().filter(is_first).map(String::from)) {
            ending::drop_waiting_row(lane, id, &uuid, None, context);
        }
    } else if table.count_waiting() + table.started().len() == 0 {
        let is_mended =
            |uuid: &&str| lane.machines.downtime(uuid).is_none() && !lane.machines.has_failed(uuid);
        for uuid in Vec::from_iter(table.failed().filter(is_mended).map(String::from)) {
            lane.rows.remove(id, &uuid, context);
        }
    }
    if lane.rows.table(id).is_some_and(|table| table.is_empty()) {
        lane.rows.tidy(id, context);
    }
}

pub fn offer_rows(lane: &mut Owners, id: u64, context: &mut Context) {
    let Some(progress) = Progress::of(lane.view(), id).filter(|_| context.held().is_none()) else {
        return;
    };
    let (batch, starts) = (progress.batch.clone(), progress.starts());
    for uuid in starts {
        let Some(row) = ending::row(id, &uuid, context) else { continue };
        if !start_row(lane, &batch, row, context) {
            return;
        }
    }
}

/// Returns whether the queue has taken the row's job. If not, the row goes on waiting.
fn start_row(lane: &mut Owners, batch: &Batch, mut row: Row, context: &mut Context) -> bool {
    let (uuid, now) = (row.job.node.clone(), context.now);
    if !row.has_operated {
        let expires = if matches!(row.place, Place::First(_)) {
            batch.expires()
        } else {
            now + batch.lifetime
        };
        let job = Job {
            id: lane.serial.next_job(),
            phase: job::Phase::Queued,
            expires,
            ..row.job.clone()
        };
        if lane.jobs.try_send(QueueKind::of(job.verb), job.id).is_err() {
            return false;
        }
        lane.serial.take_job(context);
        context.store.put(Kind::Job, &numbered(job.id), &job);
        lane.jobs.mark(job);
    }
    let earlier = lane.machines.downtime(&uuid).cloned();
    let (verb, left) = (batch.order.verb, row.job.before.clone());
    let mut downtime = Downtime::new(
        batch.id,
        verb,
        &row.job.name,
        left.clone(),
        checks(batch, &row),
        earlier,
        now,
    );
    downtime.image.clone_from(&row.job.image);
    if row.has_operated {
        downtime.end_job(Outcome::Succeeded.because(left.state.as_str()), left, true, now);
        context.wake_soon();
    }
    lane.machines.begin(&uuid, downtime, context);
    (row.phase, row.started) = (Phase::Started, Some(now));
    lane.rows.put(&row, context);
    true
}

fn checks(batch: &Batch, row: &Row) -> Checks {
    let limits = batch.limits.clone().unwrap_or_default();
    let was_free =
        matches!(row.job.before.state, State::Enroll | State::Manageable | State::Available);
    // A free node that only gets firmware runs no system, before or after.
    let stays_idle = was_free && batch.order.firmware().is_some();
    let needs_bmc = !batch.order.verb.is_maintenance()
        && !matches!(batch.order.verb, Verb::Delete | Verb::Abort);
    Checks {
        asks_bmc: needs_bmc
            && !batch.skips_preflight
            && (!was_free || limits.options.hooks.is_some()),
        needs_mark: !was_free,
        firmware: batch.order.firmware().cloned(),
        probe: row.probe.clone().filter(|_| !stays_idle),
        probe_timeout: limits.options.ready_timeout,
        awaits_silence: batch.order.verb == Verb::Reboot && batch.order.soft && !row.has_operated,
        boot_time: limits.boot_time.filter(|_| !was_free && !row.has_operated),
        // The nodes that start before enough have succeeded are the canaries.
        soak: limits.options.soak.filter(|_| batch.succeeded < limits.canary()),
        hooks: limits.options.hooks.filter(|_| !stays_idle),
    }
}
