//! The mark in a node's `extra`, by which other agents learn that a rollout has it out of service.
//! It is written before the drain, and removed once the node is handed back.

use std::sync::Arc;

use super::rules::downtime::{Downtime, Stage};
use super::rules::task::{TaskEnd, TaskKind, Ticket};
use crate::engine::{Context, PoolKind, Step};
use crate::model::Node;
use crate::model::call::CallResult;
use crate::model::hold::Hold;
use crate::model::node::Mark;
use crate::nodes::done::Done;
use crate::nodes::fleet::machines;
use crate::nodes::owners::Owners;

/// The work that writes the mark for `downtime`.
pub fn writing(
    lane: &Owners,
    uuid: &str,
    downtime: &Downtime,
) -> impl FnOnce() -> TaskEnd + Send + use<> {
    let user = lane.batches.get(downtime.batch).map(|batch| batch.user.clone()).unwrap_or_default();
    let mark = Mark {
        by: user,
        since: downtime.since,
        batch: downtime.batch,
        agent: lane.machines.agent_id().into(),
    };
    let (ironic, uuid) = (Arc::clone(&lane.ironic), uuid.to_owned());
    move || {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let mark = Mark { by: format!("{} on {}", mark.by, host.display()), ..mark };
        TaskEnd::of_mark(ironic.write_mark(&uuid, Some(&mark)).map(drop))
    }
}

/// Finds marks of ours that have reappeared, and has them removed again: a write whose answer was
/// lost may arrive after the removal. Marks that the state file does not know are left alone, since
/// a restored state file may not know that the node is still drained.
pub fn note_late_writes(lane: &mut Owners, context: &mut Context) {
    let is_late = |node: &&Node| {
        let Some(mark) = node.mark.as_ref().filter(|it| it.agent == lane.machines.agent_id())
        else {
            return false;
        };
        !lane.machines.is_marked(&node.uuid)
            && machines::standing(&node.uuid, context).marked_by == Some(mark.batch)
    };
    for uuid in
        Vec::from_iter(lane.cache.marked().filter(is_late).map(|node| Arc::clone(&node.uuid)))
    {
        lane.machines.set_marked(&uuid, true, context);
    }
}

/// Starts the removals that are due.
pub fn remove_stale(lane: &mut Owners, context: &mut Context) {
    if context.holds().any(|hold| hold != Hold::Paused) {
        return;
    }
    for (uuid, next_try) in lane.machines.stale_marks() {
        let is_busy = lane.tasks.iter().any(|ticket| ticket.uuid == uuid)
            || !TaskKind::Probe.has_room(&lane.tasks);
        if is_busy || !context.is_due(next_try) {
            continue;
        }
        let ticket = Ticket { uuid: uuid.into(), kind: TaskKind::Probe, started: context.now };
        lane.tasks.push(ticket.clone());
        let (ironic, uuid) = (Arc::clone(&lane.ironic), uuid.to_owned());
        let remove = move || ironic.write_mark(&uuid, None);
        lane.outbox
            .push(Step::change(PoolKind::Probes, remove, |result| Done::Unmarked(ticket, result)));
    }
}

pub fn end_removal(lane: &mut Owners, ticket: &Ticket, result: &CallResult, context: &mut Context) {
    let uuid = &ticket.uuid;
    lane.tasks.retain(|running| running != ticket);
    match result {
        // The node is locked, or Ironic is away.
        Err(fault) if matches!(fault.status(), None | Some(401 | 409 | 429 | 500..)) => {
            return lane.machines.put_off_unmarking(uuid, lane.settings.poll_interval, context.now);
        }
        Err(fault) if fault.status() != Some(404) => {
            log::warn!(
                "{}: extra.{} cannot be removed: {fault}; remove it by hand",
                lane.view().name(uuid),
                Mark::KEY
            );
            machines::forget_mark(uuid, context);
        }
        _ => lane.cache.unmark(uuid),
    }
    lane.machines.set_marked(uuid, false, context);
}

/// Whether a node is on its way back to service, and needs only the agent to get there.
pub fn is_handing_back(lane: &Owners) -> bool {
    let is_on_its_way = |(_, it): (_, &Downtime)| {
        !lane.batches.is_dormant(it.batch)
            && (matches!(it.stage, Stage::Returning | Stage::Reporting | Stage::Draining)
                || it.may_be_mended && it.fault.is_some() && !it.is_unproven
                || it.is_watching() && it.is_drained() && it.checks.boot_time.is_none())
    };
    lane.machines.stale_marks().next().is_some() || lane.machines.downtimes().any(is_on_its_way)
}
