//! The operator's commands that start no job. Each is entered in the history.

use std::collections::BTreeMap;

use serde_json::json;

use crate::api::{Failure, NodeResult, Reply, Results};
use crate::config::Hook;
use crate::engine::{Context, Notice, PoolKind, Requester, Step};
use crate::limits;
use crate::model::Node;
use crate::model::hold::Hold;
use crate::model::life::Event;
use crate::model::outcome::{Outcome, Verdict};
use crate::nodes::done::Done;
use crate::nodes::fleet::lives;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::driver;
use crate::nodes::rollout::runner::HookCall;
use crate::nodes::work::{ending, results};

pub fn pause_batch(
    lane: &mut Owners,
    id: u64,
    requester: &Requester,
    context: &mut Context,
) -> Result<(), Failure> {
    let batch = lane.batches.get(id)?;
    if batch.paused.is_some()
        || batch.stopped.is_some()
        || results::count_pending(lane.view(), id) == 0
    {
        return Ok(());
    }
    let because =
        requester.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let detail = format!("{} has paused it{because}", requester.user);
    lane.batches
        .update(id, context, |batch, context| batch.paused = Some((detail.clone(), context.now)));
    lane.noted_pauses.extend(lane.rows.table(id).map(|_| id));
    context.record(Notice {
        subject: &format!("batch {id}"),
        detail,
        log: Some(log::Level::Warn),
        ..requester.notice("paused")
    });
    Ok(())
}

pub fn cancel_batch(
    lane: &mut Owners,
    id: u64,
    requester: &Requester,
    context: &mut Context,
) -> Result<(), Failure> {
    lane.batches.get(id)?;
    lane.batches.update(id, context, |batch, _| batch.wake());
    context.record(Notice {
        subject: &format!("batch {id}"),
        detail: "cancel".into(),
        ..requester.notice("asked")
    });
    ending::stop_batch(lane, id, &format!("cancelled by {}", requester.user), context);
    // The answer shows the rows that have ended with it.
    driver::advance(lane, context);
    Ok(())
}

/// `node cancel`.
pub fn cancel(
    lane: &mut Owners,
    names: &[String],
    requester: &Requester,
    context: &mut Context,
) -> Reply {
    // Until the first sweep after a start, only the jobs know their nodes' names.
    let of_jobs: BTreeMap<&str, &str> =
        lane.jobs.all().map(|job| (&*job.name, &*job.node)).collect();
    let uuid = |name: &str| match (lane.cache.find(name), of_jobs.get(name)) {
        (Some(cached), _) => cached.node.uuid.to_string(),
        (None, Some(uuid)) => (*uuid).into(),
        (None, None) => name.to_lowercase(),
    };
    let nodes = names.iter().map(|name| (name.as_str(), uuid(name))).collect();
    let results = ending::cancel_nodes(lane, nodes, &requester.user, context);
    answer("cancel", results, requester, context)
}

/// `node reset`. With no names, it resets what belongs to the conductor.
pub fn reset(
    lane: &mut Owners,
    names: &[String],
    requester: &Requester,
    context: &mut Context,
) -> Reply {
    let cleared = || Outcome::Succeeded.because("its counters are cleared");
    let mut results = for_each_node(lane, names, |lane, node| {
        lane.watchdog.reset(&node.uuid, context);
        if lives::life(&node.uuid, context).is_some_and(|life| life.has_open_failure()) {
            let (now, user) = (context.now, requester.user.clone());
            lane.lives.change(node, context, |life| life.add(now, Event::Acknowledged { user }));
        }
        cleared()
    });
    if names.is_empty() {
        lane.origin.accept(context);
        lane.restarter.reset(context);
        lane.forget_jam(context);
        results.push(NodeResult::of_name("conductor", cleared()));
    }
    lane.reader.sweep_by(context.now);
    answer("reset", results, requester, context)
}

/// `node hand-back`. `is_done`: a person has handed the nodes back, so no hook runs.
pub fn hand_back(
    lane: &mut Owners,
    names: &[String],
    is_done: bool,
    requester: &Requester,
    context: &mut Context,
) -> Reply {
    let results = for_each_node(lane, names, |lane, node| {
        if let Some(id) =
            lane.machines.downtime(&node.uuid).filter(|it| it.is_free()).map(|it| it.batch)
        {
            // Let the hand-back run although the batch was dormant. The batch's pause is kept.
            lane.batches.update(id, context, |batch, _| batch.is_dormant = false);
        }
        match lane.machines.downtime(&node.uuid) {
            None if lane.view().foreign_mark(node).is_some() && is_done => {
                lane.machines.set_marked(&node.uuid, true, context);
                Outcome::Succeeded.because("its mark is being removed, and no hook has run")
            }
            None if let Some(mark) = lane.view().foreign_mark(node) => Outcome::Refused.because(format!(
                "it is {mark}, which this agent does not know; undo its drain yourself, and then add --done"
            )),
            None => Outcome::Already.because("no rollout has it out of service"),
            Some(downtime) if !downtime.is_free() => Outcome::Refused
                .because(format!("batch {} is still at work on it; wait for that", downtime.batch)),
            Some(_) if is_done => {
                lane.machines.end(&node.uuid, context);
                lane.machines.note_success(&node.uuid, None, context);
                Outcome::Succeeded
                    .because("it no longer counts as drained or broken, and no hook has run")
            }
            Some(_) if let Some(why) = node.why_down() => {
                Outcome::Refused.because(format!("it is {why}; mend that first"))
            }
            Some(_) => {
                lane.machines
                    .update(&node.uuid, context, |downtime, _| downtime.may_be_mended = true);
                Outcome::Queued.because("it is handed back once its checks pass; `pointsman status` lists it until then")
            }
        }
    });
    answer(if is_done { "hand-back --done" } else { "hand-back" }, results, requester, context)
}

fn for_each_node(
    lane: &mut Owners,
    names: &[String],
    mut act: impl FnMut(&mut Owners, &Node) -> Verdict,
) -> Vec<NodeResult> {
    let result = |name: &String| match lane.cache.find(name).map(|cached| cached.node.clone()) {
        Some(node) => NodeResult::of_node(&node, act(lane, &node)),
        None => {
            NodeResult::of_name(name, Outcome::Refused.because("the last sweep saw no such node"))
        }
    };
    names.iter().map(result).collect()
}

/// Enters in the history who asked for `action`, and the answer for each node.
fn answer(
    action: &str,
    results: Vec<NodeResult>,
    requester: &Requester,
    context: &mut Context,
) -> Reply {
    for NodeResult { node, uuid, reason, .. } in &results {
        let detail = format!("{action}: {reason}");
        context.record(Notice {
            subject: node,
            id: uuid.as_deref(),
            detail,
            ..requester.notice("asked")
        });
    }
    Reply::Results(Results { results, ..Results::default() })
}

/// Runs one hook for one node, as a rollout would.
pub fn try_hook(
    lane: &mut Owners,
    hooks: &str,
    hook: Hook,
    name: &str,
    requester: Requester,
    context: &mut Context,
) {
    let found = lane.settings.hooks_named(hooks).and_then(|section| {
        section.command(hook).ok_or(format!("[hooks.{hooks}] has no {hook} hook"))?;
        let cached = lane
            .cache
            .find(name)
            .ok_or_else(|| format!("{name}: {}", lane.cache.access().absence()))?;
        let timeout = section.timeout.min(limits::LISTING_TIME);
        match context.holds().find(|hold| *hold != Hold::Paused) {
            Some(hold) => Err(format!("no hook runs, as {hold}")),
            None if lane.is_trying_hook => Err("another hook is being tried; wait for it".into()),
            None => {
                Ok((HookCall::new(section, hook, &cached.node, json!({}), timeout)?, &cached.node))
            }
        }
    });
    let (call, node) = match found {
        Ok(found) => found,
        Err(why) => return requester.answer(Err(Failure::Failed(why))),
    };
    let detail = format!("try the {hook} hook of {hooks}");
    context.record(Notice {
        subject: node.label(),
        id: Some(&node.uuid),
        detail,
        ..requester.notice("asked")
    });
    lane.is_trying_hook = true;
    let runner = lane.runner.clone();
    let run = move || Ok(runner.run_hook(&call));
    lane.outbox.push(Step::read(PoolKind::Hooks, run, |run| Done::HookTried(requester, run)));
}
