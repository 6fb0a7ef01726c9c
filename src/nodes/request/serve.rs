//! An operator's request, from its arrival through the readings that it needs to its answer.

use std::sync::Arc;

use super::admit::{admit, is_queue_full};
use super::commands;
use super::intent::Intent;
use super::preflight::Preflight;
use super::waiters::{Need, Waiter};
use crate::api::{Failure, NodeRequest, Reply, Results, Work};
use crate::engine::{Context, Requester};
use crate::model::Verb;
use crate::nodes::fleet::cache::Lookup;
use crate::nodes::health::machine;
use crate::nodes::health::report::{self, Report};
use crate::nodes::ironic::{Depth, Inquiry};
use crate::nodes::owners::Owners;
use crate::nodes::rollout::state::Progress;
use crate::nodes::rules::triage;
use crate::nodes::work::results;

pub fn take(
    lane: &mut Owners,
    mut request: NodeRequest,
    requester: Requester,
    context: &mut Context,
) {
    lane.parts.expire(context.now);
    let (mut names, mut wants_image) = (Vec::new(), false);
    match &mut request {
        NodeRequest::Submit(submission) => {
            let completed = lane.parts.complete(submission);
            let intent = match completed
                .and_then(|()| Intent::of(lane, submission, (&requester).into(), context))
            {
                Ok(intent) => intent,
                Err(failure) => return requester.answer(Err(failure)),
            };
            if !is_queue_full(lane.view(), submission, &intent) {
                (names, wants_image) = (intent.names(), intent.wants_image(submission));
            }
        }
        NodeRequest::Show { name }
        | NodeRequest::Record { name }
        | NodeRequest::Explain { name, .. }
        | NodeRequest::TryHook { name, .. } => names.push(name.clone()),
        NodeRequest::HandBack { names: asked, .. } => names.clone_from(asked),
        // `batch wait` gives up when a rollout is blocked, so read the blocking node afresh.
        NodeRequest::Batch { id, .. } => {
            let idle = Progress::of(lane.view(), *id)
                .filter(|it| it.table.started().len() == 0 && it.pause().is_none());
            names.extend(idle.and_then(|progress| progress.blocker()).map(|(uuid, _)| uuid.into()));
        }
        _ => {}
    }
    let waiter = Waiter {
        request,
        requester,
        since: context.now,
        waits_for: Need::Reading,
        names,
        wants_image,
        answers: None,
    };
    read_for(lane, waiter, context);
}

/// Goes on now if the last reading is fresh enough, and otherwise after the next.
pub fn read_for(lane: &mut Owners, mut waiter: Waiter, context: &mut Context) {
    waiter.since = context.now;
    let is_known = |name: &str| {
        matches!(lane.cache.lookup(name, context.now), Lookup::Found(_))
            && !lane.conductors.is_unplaced(&lane.cache, name)
    };
    let needs_reading = waiter.wants_fleet()
        || waiter.wants_image
        || !waiter.names.iter().all(|name| is_known(name));
    if needs_reading && !context.stopping {
        lane.waiters.push(waiter);
    } else {
        examine_or_serve(lane, waiter, context);
    }
}

/// What has to be asked for a request, beyond the reading of its nodes.
fn inquiry(lane: &Owners, waiter: &Waiter, context: &Context) -> Option<Inquiry> {
    let inquiry = match &waiter.request {
        NodeRequest::List { filter, .. } => {
            Inquiry { fields: report::fields(filter), ..Inquiry::default() }
        }
        NodeRequest::Survey { uuids, columns } => Inquiry {
            survey: machine::survey(lane.view(), uuids, columns.iter().map(String::as_str)),
            ..Inquiry::default()
        },
        NodeRequest::Show { .. } | NodeRequest::Record { .. } => Inquiry {
            survey: machine::survey(lane.view(), &waiter.names, ["cleaning", "bios", "serial"]),
            ..Inquiry::default()
        },
        NodeRequest::Submit(submission) if !waiter.names.is_empty() => {
            let intent = Intent::of(lane, submission, (&waiter.requester).into(), context).ok()?;
            Preflight { view: lane.view(), submission, batch: &intent.batch }.inquiry(&intent)
        }
        _ => return None,
    };
    (!inquiry.is_empty()).then_some(inquiry)
}

fn is_recovery(lane: &Owners, work: &Work) -> bool {
    match work {
        Work::New(order) => order.verb == Verb::Recover,
        Work::More(id) | Work::Retry { batch: id, .. } | Work::Resume(id) | Work::Undo(id) => {
            lane.batches.get(*id).is_ok_and(|batch| batch.order.verb == Verb::Recover)
        }
    }
}

/// Some answers need more than the reading of a node.
pub fn examine_or_serve(lane: &mut Owners, mut waiter: Waiter, context: &mut Context) {
    if waiter.answers.is_none()
        && let Some(inquiry) = inquiry(lane, &waiter, context)
    {
        waiter.waits_for = Need::Inquiry(Box::new(inquiry));
        return lane.waiters.push(waiter);
    }
    let mut wanted = Vec::new();
    for cached in waiter.names.iter().filter_map(|name| lane.cache.find(name)) {
        let (view, node) = (lane.view(), &cached.node);
        match &waiter.request {
            NodeRequest::Show { .. } | NodeRequest::Record { .. } => {
                wanted.push((Arc::clone(node), Depth::Record))
            }
            NodeRequest::Explain { .. } => wanted.push((Arc::clone(node), view.full_depth(node))),
            NodeRequest::Submit(submission)
                if is_recovery(lane, &submission.work)
                    && view.case(cached).symptom().is_some()
                    && lane
                        .examiner
                        .details(node)
                        .is_none_or(|details| details.ports.is_none()) =>
            {
                wanted.push((Arc::clone(node), view.full_depth(node)));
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
    lane: &mut Owners,
    Waiter { request, requester, answers, .. }: Waiter,
    context: &mut Context,
) {
    // Ctrl-C while the nodes were being read or checked has to mean that nothing happens.
    if requester.has_left()
        && matches!(
            request,
            NodeRequest::Submit(_) | NodeRequest::TryHook { .. } | NodeRequest::HandBack { .. }
        )
    {
        return log::info!(
            "{} has left before the answer, so the request is dropped",
            requester.user
        );
    }
    let answers = answers.unwrap_or_default();
    let is_change = matches!(
        request,
        NodeRequest::Cancel { .. }
            | NodeRequest::CancelBatch { .. }
            | NodeRequest::PauseBatch { .. }
            | NodeRequest::Reset { .. }
            | NodeRequest::HandBack { .. }
    );
    let batch_report = |lane: &Owners, id, from, pending, context: &Context| {
        results::report(lane.view(), id, from, pending, context)
            .map(|report| Reply::Batch(Box::new(report)))
    };
    let answer = match request {
        NodeRequest::List { filter, .. } => {
            Report(lane).list(&filter, &answers, context).map(Reply::Nodes)
        }
        NodeRequest::Survey { uuids, .. } => {
            Ok(Reply::Nodes(Report(lane).surveyed(&uuids, &answers)))
        }
        NodeRequest::Record { name } => machine::record(lane.view(), &name, &answers, context)
            .map(|record| Reply::Record(Box::new(record))),
        NodeRequest::Triage { tool } => {
            Ok(Reply::Groups(triage::group(lane.view().cases(), &tool)))
        }
        NodeRequest::Show { name } => {
            Report(lane).show(&name, &answers, context).map(|node| Reply::Nodes(vec![node]))
        }
        NodeRequest::Explain { name, tool } => {
            Report(lane).explain(&name, &tool, context).map(Reply::Explanation)
        }
        NodeRequest::Part { key, targets } => {
            lane.parts.add(key, targets, context.now).map(|()| Reply::Results(Results::default()))
        }
        NodeRequest::Submit(submission) => {
            admit(lane, &submission, &answers, None, (&requester).into(), context)
                .map(Reply::Results)
        }
        NodeRequest::Batches { limit } => {
            results::list(lane.view(), limit, context).map(Reply::Batches)
        }
        NodeRequest::Batch { id, from, pending } => batch_report(lane, id, from, pending, context),
        NodeRequest::FindBatch { name } => match lane.batches.named(&name) {
            Some(batch) => batch_report(lane, batch.id, u64::MAX, false, context),
            None => Err(Failure::Failed(format!(
                "no batch is named {name}; see `pointsman batch list`"
            ))),
        },
        NodeRequest::BatchWithRetries { id } => {
            results::report_with_retries(lane.view(), id, context)
                .map(|report| Reply::Batch(Box::new(report)))
        }
        NodeRequest::PauseBatch { id } => commands::pause_batch(lane, id, &requester, context)
            .and_then(|()| batch_report(lane, id, 0, true, context)),
        NodeRequest::CancelBatch { id } => commands::cancel_batch(lane, id, &requester, context)
            .and_then(|()| batch_report(lane, id, 0, true, context)),
        NodeRequest::TryHook { hooks, hook, name } => {
            return commands::try_hook(lane, &hooks, hook, &name, requester, context);
        }
        NodeRequest::Reset { names } => Ok(commands::reset(lane, &names, &requester, context)),
        NodeRequest::Cancel { names } => Ok(commands::cancel(lane, &names, &requester, context)),
        NodeRequest::HandBack { names, is_done } => {
            Ok(commands::hand_back(lane, &names, is_done, &requester, context))
        }
    };
    match answer {
        Ok(reply) if is_change => context.answer_once_stored(requester, reply),
        answer => requester.answer(answer),
    }
}

/// Answers from an old reading if that will do. `why` is what keeps a new one from being made.
pub fn serve_from_memory(lane: &mut Owners, waiter: Waiter, why: &str, context: &mut Context) {
    let remembers = lane.reader.last_sweep().is_some()
        && waiter.names.iter().all(|name| lane.cache.find(name).is_some());
    if waiter.takes_old_answer() && remembers {
        return serve(lane, waiter, context);
    }
    let why = if context.stopping { "the agent is stopping" } else { why };
    let failure = format!("Ironic cannot be read, and nothing was changed: {why}");
    waiter.requester.answer(Err(Failure::Unreachable(failure)));
}
