//! What the rest of the lane does when the lease is gained, renewed or lost.

use std::collections::BTreeMap;

use super::leadership::{Answer, Due, Event};
use super::sharing::{self, SharingError};
use super::steps::{self, Call};
use super::{Routers, membership};
use crate::engine::Context;
use crate::limits;
use crate::model::call::Fault;

/// Acquires the lease, renews it, or hands it back, if that is due.
pub fn start_if_due(lane: &mut Routers, context: &mut Context) {
    let Routers { leadership: Some(leadership), registry, queue, outbox, .. } = lane else {
        return;
    };
    let Some(due) = leadership.due(registry.has_unshared(), queue.is_any_calling(), context) else {
        return;
    };
    outbox.push(match due {
        Due::Acquire => leadership.acquire(context.now),
        Due::Renew(term) => {
            let mut names = registry.take_unshared(limits::PAGE_ITEMS);
            names.extend(leadership.waiting_routers());
            let changes = sharing::export(registry, &names, context);
            let changes = changes.map_err(|error| Fault::NotSent(error.to_string()));
            leadership.renew(term, names, changes, registry.has_unshared(), context.now)
        }
        Due::Resign(term) => leadership.resign(term, context.now),
    });
}

pub fn check_deadlines(lane: &mut Routers, context: &mut Context) {
    if let Some(leadership) = &mut lane.leadership
        && let Some(event) = leadership.check_deadlines(context)
    {
        follow_up(lane, event, context);
    }
}

pub fn finish(lane: &mut Routers, answer: Answer, context: &mut Context) {
    if let Some(leadership) = &mut lane.leadership
        && let Some(event) = leadership.finish(answer, context)
    {
        follow_up(lane, event, context);
    }
}

fn follow_up(lane: &mut Routers, event: Event, context: &mut Context) {
    match event {
        Event::Acquired(term, records) => {
            let loaded = load_routers(lane, &records, context);
            let Some(leadership) = &mut lane.leadership else { return };
            match loaded {
                Ok(()) => leadership.take_over(term, context),
                Err(error) => {
                    let why =
                        Fault::NotSent(format!("the group's records cannot be loaded: {error}"));
                    lane.outbox.push(leadership.decline(term, why, context.now));
                    forget_all(lane, context);
                }
            }
        }
        Event::Ready => lane.sweeper.bring_forward(context.now),
        Event::Renewed { calls, ends_outage } => {
            lane.ready_calls.extend(calls);
            if ends_outage {
                lane.sweeper.bring_forward(context.now);
            }
        }
        Event::NotRenewed { records, calls } => {
            lane.registry.mark_unshared(records);
            fail_calls(lane, calls, "it could not be recorded in etcd", context);
        }
        Event::Ended { calls } => {
            fail_calls(lane, calls, "the lease is over", context);
            forget_all(lane, context);
        }
    }
}

fn load_routers(
    lane: &mut Routers,
    records: &BTreeMap<String, String>,
    context: &mut Context,
) -> Result<(), SharingError> {
    sharing::import(&mut lane.registry, records, &lane.settings, context)?;
    let update = membership::for_settings(&lane.registry, &lane.settings, context)?;
    lane.apply(update, context);
    lane.sweeper.restart(context.now);
    Ok(())
}

fn fail_calls(lane: &mut Routers, calls: Vec<Call>, why: &str, context: &mut Context) {
    for call in calls {
        steps::withdraw(lane, &call, why, context);
    }
}

/// Another agent may change the routers now.
fn forget_all(lane: &mut Routers, context: &Context) {
    lane.registry.forget_all();
    lane.queue.forget_all();
    lane.sweeper.forget_all(context.now);
}
