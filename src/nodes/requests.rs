//! An operator's request, from its arrival through the readings that it needs to its answer.

use std::sync::Arc;

use super::Done;
use super::admit::is_queue_full;
use super::cache::Lookup;
use super::ending::Ending;
use super::ironic::{Depth, Inquiry};
use super::lane::Nodes;
use super::preflight::Preflight;
use super::waiters::{Need, Waiter};
use super::{hook_runner, intent};
use crate::api::{Failure, NodeRequest, NodeResult, Reply, Results};
use crate::config::Hook;
use crate::engine::{Context, Notice, PoolKind, Requester, Step};
use crate::hold::Hold;
use crate::limits;
use crate::nodes::rules::{Verb, triage};
use crate::outcome::Outcome;

pub fn take(
    lane: &mut Nodes,
    mut request: NodeRequest,
    requester: Requester,
    context: &mut Context,
) {
    let mut wants_image = false;
    if let NodeRequest::Submit(submission) = &mut request {
        if let Err(failure) = intent::complete(submission, &lane.batches, &lane.jobs, context) {
            return requester.answer(Err(failure));
        }
        wants_image = submission.wants_image(lane.batches.verb_of(&submission.work));
    }
    let waiter = Waiter {
        request,
        requester,
        since: context.now,
        waits_for: Need::Reading,
        wants_image,
        answers: None,
    };
    read_for(lane, waiter, context);
}

/// Goes on now if the last reading is fresh enough, and otherwise after the next.
pub fn read_for(lane: &mut Nodes, mut waiter: Waiter, context: &mut Context) {
    waiter.since = context.now;
    let is_known = |name: &str| {
        matches!(lane.cache.lookup(name, context.now), Lookup::Found(_))
            && !lane.conductors.is_unplaced(&lane.cache, name)
    };
    let needs_reading = match &waiter.request {
        NodeRequest::Submit(submission) if is_queue_full(submission, &lane.jobs, &lane.batches) => {
            false
        }
        _ => {
            waiter.wants_fleet() || waiter.wants_image || !waiter.names().into_iter().all(is_known)
        }
    };
    if needs_reading && !context.stopping {
        lane.waiters.push(waiter);
    } else {
        examine_or_serve(lane, waiter, context);
    }
}

/// What has to be asked for a request, beyond the reading of its nodes.
fn inquiry(lane: &Nodes, request: &NodeRequest) -> Option<Inquiry> {
    let inquiry = match request {
        NodeRequest::List { filter, .. } => Inquiry {
            fields: filter.conditions.iter().map(|(field, _)| field.clone()).collect(),
            ..Inquiry::default()
        },
        NodeRequest::Submit(submission)
            if !is_queue_full(submission, &lane.jobs, &lane.batches) =>
        {
            let intent = intent::of(submission, &lane.batches, &lane.cache).ok()?;
            Preflight { submission, order: &intent.order, limits: intent.limits.as_ref() }
                .inquiry(&lane.cache)
        }
        _ => return None,
    };
    (!inquiry.is_empty()).then_some(inquiry)
}

/// Some answers need more than the reading of a node.
pub fn examine_or_serve(lane: &mut Nodes, mut waiter: Waiter, context: &mut Context) {
    if waiter.answers.is_none()
        && let Some(inquiry) = inquiry(lane, &waiter.request)
    {
        waiter.waits_for = Need::Inquiry(inquiry);
        return lane.waiters.push(waiter);
    }
    let mut wanted = Vec::new();
    for cached in waiter.names().into_iter().filter_map(|name| lane.cache.find(name)) {
        let (diagnosis, node) = (lane.diagnosis(), &cached.node);
        match &waiter.request {
            NodeRequest::Show { .. } => wanted.push((Arc::clone(node), Depth::Record)),
            NodeRequest::Explain { .. } => {
                wanted.push((Arc::clone(node), diagnosis.full_depth(node)))
            }
            NodeRequest::Submit(submission)
                if lane.batches.verb_of(&submission.work) == Some(Verb::Recover)
                    && diagnosis.case(cached).symptom().is_some()
                    && lane
                        .examiner
                        .details(node)
                        .is_none_or(|details| details.ports.is_none()) =>
            {
                wanted.push((Arc::clone(node), diagnosis.full_depth(node)));
            }
            _ => {}
        }
    }
    let waits_for_all =
        matches!(waiter.request, NodeRequest::Triage { .. }) && lane.examiner.pending() > 0;
    if context.stopping || wanted.is_empty() && !waits_for_all {
        return serve(lane, waiter, context);
    }
    for (node, depth) in wanted {
        lane.examiner.ask(&node, depth);
    }
    waiter.waits_for = Need::Examination;
    lane.waiters.push(waiter);
}

pub fn serve(
    lane: &mut Nodes,
    Waiter { request, requester, answers, .. }: Waiter,
    context: &mut Context,
) {
    // Ctrl-C while the nodes were being read or checked has to mean that nothing happens.
    if requester.has_left()
        && matches!(request, NodeRequest::Submit(_) | NodeRequest::TryHook { .. })
    {
        return log::info!(
            "{} has left before the answer, so the request is dropped",
            requester.user
        );
    }
    let answers = answers.unwrap_or_default();
    let user = requester.user.as_str();
    let reason = requester.reason.as_deref();
    let is_change = matches!(
        request,
        NodeRequest::Cancel { .. }
            | NodeRequest::CancelBatch { .. }
            | NodeRequest::PauseBatch { .. }
            | NodeRequest::Reset { .. }
    );
    let batch_report = |lane: &Nodes, id, from, pending, context: &Context| {
        let mut report = lane.batches.report(id, from, pending, &lane.jobs, context)?;
        if pending {
            lane.rollouts().explain_waits(&mut report, context.held());
        }
        Ok(Reply::Batch(Box::new(report)))
    };
    let answer = match request {
        NodeRequest::List { filter, .. } => {
            Ok(Reply::Nodes(lane.reporting().list(&filter, &answers.fields)))
        }
        NodeRequest::Triage { tool } => {
            Ok(Reply::Groups(triage::group(lane.diagnosis().cases(), &tool)))
        }
        NodeRequest::Show { name } => {
            lane.reporting().show(&name, context.now).map(|node| Reply::Nodes(vec![node]))
        }
        NodeRequest::Explain { name, tool } => {
            lane.reporting().explain(&name, &tool, context).map(Reply::Explanation)
        }
        NodeRequest::Submit(mut submission) => {
            intent::complete(&mut submission, &lane.batches, &lane.jobs, context)
                .and_then(|()| lane.admit(&submission, &answers, None, user, reason, context))
                .map(Reply::Results)
        }
        NodeRequest::Batches { limit } => {
            lane.batches.list(limit, &lane.jobs, context).map(Reply::Batches)
        }
        NodeRequest::Batch { id, from, pending } => batch_report(lane, id, from, pending, context),
        NodeRequest::FindBatch { name } => match lane.batches.named(&name) {
            Some(batch) => batch_report(lane, batch.id, u64::MAX, false, context),
            None => Err(Failure::Failed(format!(
                "no batch is named {name}; see `pointsman batch list`"
            ))),
        },
        NodeRequest::BatchWithRetries { id } => lane
            .batches
            .report_with_retries(id, &lane.jobs, context)
            .map(|report| Reply::Batch(Box::new(report))),
        NodeRequest::PauseBatch { id } => {
            let because = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
            lane.batches.pause(id, format!("{user} has paused it{because}"), context);
            batch_report(lane, id, 0, true, context)
        }
        NodeRequest::TryHook { hooks, hook, name } => {
            return try_hook(lane, &hooks, hook, &name, requester, context);
        }
        NodeRequest::Reset { names } => {
            let results = reset(lane, &names, context);
            record_answers("reset", &results, &requester, context);
            Ok(Reply::Results(results))
        }
        NodeRequest::Cancel { names } => {
            let mut ending = Ending { jobs: &mut lane.jobs, batches: &mut lane.batches, context };
            let results = ending.cancel_nodes(&names, user, &lane.cache);
            record_answers("cancel", &results, &requester, context);
            Ok(Reply::Results(results))
        }
        NodeRequest::CancelBatch { id } => {
            if lane.batches.get(id).is_ok() {
                let subject = &format!("batch {id}");
                let detail = "cancel".into();
                context.record(Notice { subject, detail, ..requester.notice("asked") });
            }
            lane.ending(context).stop_batch(id, &format!("cancelled by {user}"));
            batch_report(lane, id, 0, true, context)
        }
    };
    match answer {
        Ok(reply) if is_change => context.answer_once_stored(requester, reply),
        answer => requester.answer(answer),
    }
}

/// Runs one hook for one node, as a rollout would.
fn try_hook(
    lane: &mut Nodes,
    hooks: &str,
    hook: Hook,
    name: &str,
    requester: Requester,
    context: &mut Context,
) {
    let found = lane.settings.hooks_named(hooks).and_then(|section| {
        let command = section.command(hook).ok_or(format!("[hooks.{hooks}] has no {hook} hook"))?;
        let cached = lane
            .cache
            .find(name)
            .ok_or_else(|| format!("{name}: {}", lane.cache.access().absence()))?;
        match context.holds().find(|hold| *hold != Hold::Paused) {
            Some(hold) => Err(format!("no hook runs, as {hold}")),
            None if lane.is_trying_hook => Err("another hook is being tried; wait for it".into()),
            None => Ok((command.to_vec(), section.timeout, Arc::clone(&cached.node))),
        }
    });
    let (command, timeout, node) = match found {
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
    let input = hook_runner::input(&node, serde_json::json!({"hook": hook}));
    let run =
        move || Ok(hook_runner::run(&command, &node, &input, timeout.min(limits::LISTING_TIME)));
    lane.outbox.push(Step::read(PoolKind::Hooks, run, |run| Done::HookTried(requester, run)));
}

/// Answers from an old reading if that will do. `why` is what keeps a new one from being made.
pub fn serve_from_memory(lane: &mut Nodes, waiter: Waiter, why: &str, context: &mut Context) {
    let remembers = lane.reader.last_sweep().is_some()
        && waiter.names().into_iter().all(|name| lane.cache.find(name).is_some());
    if waiter.takes_old_answer() && remembers {
        return serve(lane, waiter, context);
    }
    let why = if context.stopping { "the agent is stopping" } else { why };
    let failure = format!("Ironic cannot be read, and nothing was changed: {why}");
    waiter.requester.answer(Err(Failure::Unreachable(failure)));
}

/// `node reset`. With no names, it resets what belongs to the conductor.
fn reset(lane: &mut Nodes, names: &[String], context: &mut Context) -> Results {
    let cleared = || Outcome::Succeeded.because("its counters are cleared");
    let mut results = Vec::new();
    if names.is_empty() {
        lane.origin.accept(context);
        lane.restarter.reset(context);
        lane.forget_jam(context);
        results.push(NodeResult::of_name("conductor", cleared()));
    }
    for name in names {
        let Some(cached) = lane.cache.find(name) else {
            let unknown = Outcome::Refused.because("the last sweep saw no such node");
            results.push(NodeResult::of_name(name, unknown));
            continue;
        };
        lane.watchdog.reset(&cached.node.uuid, context);
        results.push(NodeResult::of_node(&cached.node, cleared()));
    }
    lane.reader.sweep_by(context.now);
    Results { results, ..Results::default() }
}

/// Enters in the history who asked for `action`, and the answer for each node.
fn record_answers(action: &str, results: &Results, requester: &Requester, context: &mut Context) {
    for NodeResult { node, uuid, reason, .. } in &results.results {
        context.record(Notice {
            subject: node,
            id: uuid.as_deref(),
            detail: format!("{action}: {reason}"),
            ..requester.notice("asked")
        });
    }
}
