//! Running the tasks of a machine's downtime on a worker: hooks, probes, the BMC's check and the mark.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::marks;
use super::rules::downtime::{Downtime, Stage, Tries};
use super::rules::task::{Task, TaskEnd, TaskKind, Ticket};
use super::runner::HookCall;
use crate::engine::{Context, Notice, PoolKind, Step};
use crate::model::Node;
use crate::model::call::Fault;
use crate::model::currency::Currency;
use crate::model::hold::Hold;
use crate::nodes::done::Done;
use crate::nodes::fleet::cache::Lookup;
use crate::nodes::owners::Owners;

/// Starts a task, unless it has to wait. Returns whether it waits for a reading.
pub fn start(
    lane: &mut Owners,
    uuid: &str,
    task: Task,
    timeout: Duration,
    context: &mut Context,
) -> bool {
    let (kind, now) = (task.kind(), context.now);
    let takes_down = matches!(kind, TaskKind::Bmc | TaskKind::Drain) || task == Task::Mark;
    // The agent's pause holds up only the tasks that take a node down, not those that bring it
    // back.
    let is_held = context.holds().any(|hold| hold != Hold::Paused || takes_down);
    let Some(downtime) = lane.machines.downtime(uuid) else { return false };
    // Wait for the node's other tasks: the removal of an earlier mark could erase the new one.
    let meets_removal = task == Task::Mark && lane.tasks.iter().any(|ticket| ticket.uuid == uuid);
    if is_held || meets_removal || !kind.has_room(&lane.tasks) {
        return false;
    }
    let node = match (lane.cache.find(uuid), lane.cache.lookup(uuid, now)) {
        (Some(cached), _) => Arc::clone(&cached.node),
        (None, Lookup::Stale) => return true,
        (None, _) => Arc::new(Node::named(uuid, &downtime.name)),
    };
    let (runner, ironic) = (lane.runner.clone(), Arc::clone(&lane.ironic));
    let (pool, run): (_, Box<dyn FnOnce() -> TaskEnd + Send>) = match task.clone() {
        Task::AskBmc => {
            (PoolKind::Probes, Box::new(move || TaskEnd::of_bmc(ironic.ask_bmc(&node.uuid))))
        }
        Task::Mark => (PoolKind::Probes, Box::new(marks::writing(lane, uuid, downtime))),
        Task::CheckFirmware(wanted) => {
            let check = move || {
                let found = ironic.firmware(&node.uuid);
                TaskEnd::of_firmware(found.map(|found| Currency::of_firmware(&wanted, &found)))
            };
            (PoolKind::Probes, Box::new(check))
        }
        Task::Probe(probe) => (
            PoolKind::Probes,
            Box::new(move || {
                runner.probe(&probe, timeout).map_or_else(TaskEnd::failed, |()| TaskEnd::passed())
            }),
        ),
        Task::Hook { section, hook } => {
            // Once the attempt has ended, the node may fail again for another reason.
            let reason = downtime
                .unattended_fault()
                .map(|fault| &fault.reason)
                .or(downtime.verdict.as_ref().map(|verdict| &verdict.reason));
            let more = json!({"verb": downtime.verb, "batch": downtime.batch, "image": downtime.image, "reason": reason});
            let hooks = lane.settings.hooks_named(&section);
            match hooks.and_then(|hooks| HookCall::new(hooks, hook, &node, more, timeout)) {
                Ok(call) => {
                    (PoolKind::Hooks, Box::new(move || TaskEnd::Ran(runner.run_hook(&call))))
                }
                // The hook cannot run at all.
                Err(why) => {
                    let ticket = Ticket { uuid: uuid.into(), kind, started: now };
                    lane.machines.update(uuid, context, |downtime, tries| {
                        tries.running = Some((downtime.stage, now))
                    });
                    finish(lane, &ticket, TaskEnd::failed(why), context);
                    context.wake_soon();
                    return false;
                }
            }
        }
    };
    let ticket = Ticket { uuid: uuid.into(), kind, started: now };
    let settings = &lane.settings;
    lane.machines.update(uuid, context, |downtime, tries| {
        downtime.start(&task, settings);
        tries.running = Some((downtime.stage, now));
    });
    if task == Task::Mark {
        lane.machines.note_mark(uuid, context);
    }
    lane.tasks.push(ticket.clone());
    let done = move |end: Result<TaskEnd, Fault>| match end {
        Ok(end) => Done::Task(ticket, end),
        Err(Fault::NotSent(_)) => Done::Task(ticket, TaskEnd::NotRun),
        Err(fault) => Done::Task(ticket, TaskEnd::failed(fault.to_string())),
    };
    lane.outbox.push(Step::read(pool, || Ok(run()), done).after_commit());
    false
}

pub fn finish(lane: &mut Owners, ticket: &Ticket, end: TaskEnd, context: &mut Context) {
    lane.tasks.retain(|running| running != ticket);
    let (settings, now) = (&lane.settings, context.now);
    let error = match &end {
        TaskEnd::Ran(run) => run.error.clone(),
        TaskEnd::Unchecked => Some("not checked".into()),
        TaskEnd::Unclear(why) => Some(why.clone()),
        TaskEnd::NotRun => None,
    };
    let needs_mark = |it: &Downtime| {
        it.stage == Stage::Draining && it.planned.as_ref().is_some_and(|checks| checks.needs_mark)
    };
    let was_marking = lane.machines.downtime(&ticket.uuid).is_some_and(needs_mark);
    let is_refused = matches!(&end, TaskEnd::Ran(run) if run.error.is_some());
    let take_in = |downtime: &mut Downtime, tries: &mut Tries| {
        // The node may have gone on to another stage, or another rollout, since the task began.
        let (stage, _) = tries.running.take_if(|(_, started)| *started == ticket.started)?;
        let before = (downtime.stage, downtime.drained_by.len());
        if stage != downtime.stage {
            return None;
        }
        downtime.end_task(tries, end, now - ticket.started, settings, now);
        // A check that fails once more, and a BMC that answers, are no news.
        let is_routine = downtime.stage == Stage::Failed && stage != Stage::Reporting
            || (stage == Stage::AskingBmc || was_marking) && error.is_none()
            || downtime.is_deferred;
        let has_moved = before != (downtime.stage, downtime.drained_by.len())
            || was_marking && !needs_mark(downtime);
        (has_moved && !is_routine).then(|| (downtime.name.clone(), stage))
    };
    let Some((name, stage)) = lane.machines.update(&ticket.uuid, context, take_in).flatten() else {
        return;
    };
    if was_marking
        && let Some(id) = lane.machines.downtime(&ticket.uuid).map(|downtime| downtime.batch)
    {
        lane.machines.set_marked(&ticket.uuid, !is_refused, context);
        lane.batches.update(id, context, |batch, _| batch.unmarked.clone_from(&error));
    }
    let (event, task) = match stage {
        _ if was_marking => ("check", "its mark in extra"),
        Stage::AskingBmc => ("check", "BMC"),
        Stage::Booting { .. } => ("check", "ready"),
        Stage::Draining => ("hook", "before"),
        Stage::Checking => ("hook", "check"),
        Stage::Returning => ("hook", "after"),
        _ => ("hook", "on_failure"),
    };
    let detail = format!("{task}: {}", error.as_deref().unwrap_or("passed"));
    context.record(Notice {
        subject: &name,
        id: Some(&ticket.uuid),
        event,
        detail,
        log: Some(log::Level::Info),
        ..Notice::default()
    });
}
