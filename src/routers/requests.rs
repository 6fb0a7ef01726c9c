//! What an operator can ask of a router.

use super::router::ActiveRouter;
use super::rules::decide::IN_DEBUG;
use super::rules::record::{PortStatus, Record};
use super::rules::stage::{Rebuild, Stage};
use super::{Routers, report};
use crate::api::{Answer, Failure, Reply, RouterAction, RouterRequest, RouterResult};
use crate::engine::{Context, Notice, Requester};
use crate::limits;
use crate::model::hold::Hold;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::router::State;

pub fn serve(
    lane: &mut Routers,
    request: RouterRequest,
    requester: Requester,
    context: &mut Context,
) {
    if let Some(leadership) = &lane.leadership
        && let Err(failure) = leadership.check_may_report()
    {
        return requester.answer(Err(failure));
    }
    let answer: Answer = match request {
        RouterRequest::List => {
            let reports =
                all_names(lane).into_iter().map(|name| report::show(lane, &name, context));
            reports.collect::<Result<_, _>>().map(Reply::Routers)
        }
        RouterRequest::Show { name } => {
            report::show(lane, &name, context).map(|report| Reply::Routers(vec![report]))
        }
        RouterRequest::Explain { name } => {
            report::explain(lane, &name, context).map(Reply::Explanation)
        }
        RouterRequest::Act { names, action } => match check_may_act(lane, &action, context) {
            Ok(()) => return act_on_each(lane, names, &action, requester, context),
            Err(failure) => Err(failure),
        },
    };
    requester.answer(answer);
}

fn all_names(lane: &Routers) -> Vec<String> {
    let mut names: Vec<_> = lane.registry.specs().map(|(spec, _)| spec.name.clone()).collect();
    names.sort();
    names
}

fn check_may_act(lane: &Routers, action: &RouterAction, context: &Context) -> Result<(), Failure> {
    if let Some(leadership) = &lane.leadership {
        leadership.check_may_change()?;
    }
    if context.stopping {
        return Err(Failure::Unreachable("the agent is stopping, and nothing was changed".into()));
    }
    match (action, &context.store_error) {
        (RouterAction::Rebuild { .. }, Some(error)) => Err(Failure::Failed(error.clone())),
        _ => Ok(()),
    }
}

/// Applies `action` to `names`, or with `None` to every router that it can apply to.
fn act_on_each(
    lane: &mut Routers,
    names: Option<Vec<String>>,
    action: &RouterAction,
    requester: Requester,
    context: &mut Context,
) {
    let names = names.unwrap_or_else(|| match action {
        RouterAction::Approve => lane
            .registry
            .active_names(|router| !router.unapproved(lane.settings.max_nics).is_empty()),
        RouterAction::Confirm => lane
            .registry
            .active_names(|router| !router.diagnose(lane.settings.max_nics).unproved.is_empty()),
        _ => all_names(lane),
    });
    let mut results = Vec::new();
    let mut unknown = 0;
    for router in names {
        let is_known = lane.registry.has(&router);
        unknown += usize::from(!is_known);
        let Verdict { outcome, reason } = if is_known || unknown <= limits::SUGGESTIONS {
            act(lane, &router, action, context)
        } else {
            Outcome::Refused.because(format!("there is no router {router}"))
        };
        context.record(Notice {
            subject: &router,
            detail: format!("{}: {outcome}: {reason}", action.name()),
            counter: (outcome == Outcome::Busy)
                .then(|| ("refusals_total", "lane=\"routers\"".into())),
            ..requester.notice("asked")
        });
        results.push(RouterResult { router, outcome, reason });
    }
    lane.answer_once_shared(requester, Reply::RouterResults(results), context);
}

/// The router's record changes only once the queue has taken the request.
fn act(lane: &mut Routers, name: &str, action: &RouterAction, context: &mut Context) -> Verdict {
    if let Err(error) = lane.registry.activate(name, &lane.settings, context) {
        return Outcome::Refused.because(error.to_string());
    }
    let Some(router) = lane.registry.active(name) else {
        return Outcome::Refused.because(report::no_such_router(&lane.registry, name).to_string());
    };
    if matches!(action, RouterAction::Rebuild { .. }) && lane.is_paused(context) {
        return Outcome::Refused.because(format!("not rebuilt: {}", Hold::Paused));
    }
    // Only a sweep gives it a goal, without which it cannot be read.
    let lacks_goal = router.goal.is_none();
    if lacks_goal {
        lane.sweeper.bring_forward(context.now);
    }
    let is_unresolved = router.goal.as_ref().is_none_or(|goal| goal.refusal.is_some());
    let (record, message) = match changed_record(router, action, lane.settings.max_nics, context) {
        Ok(changed) => changed,
        Err(why) => return Outcome::Refused.because(why),
    };
    let outcome = if *action == RouterAction::Debug {
        Outcome::Succeeded
    } else {
        match lane.queue.request(name, router.rank(), context.now) {
            Ok(true) => Outcome::Joined,
            Ok(false) => Outcome::Queued,
            Err(_full) => {
                let size = lane.settings.queue;
                return Outcome::Busy.because(format!("the queue is full ({size} routers), so the router is unchanged; try again, or use --wait"));
            }
        }
    };
    // Names and tags may stand for other ports by now.
    if *action == RouterAction::Update || is_unresolved {
        lane.sweeper.bring_forward(context.now);
        lane.registry.await_sweep(name, context.now);
    }
    lane.registry.note_request(name, context.now);
    lane.registry.set_record(name, record, context);
    outcome.because(message)
}

/// The record after `action` with a message for the operator, or why the action is refused.
fn changed_record(
    router: &ActiveRouter,
    action: &RouterAction,
    max_nics: usize,
    context: &Context,
) -> Result<(Record, String), String> {
    let mut record = router.record.clone();
    let message = match action {
        RouterAction::Update | RouterAction::Rebuild { .. } if record.is_in_debug => {
            return Err(
                "the router is in debug, so nothing was done; run `router manage` first".into()
            );
        }
        RouterAction::Update => match record.cooling(context.now) {
            Some(until) => {
                format!("accepted, but it cools down until {until}; `router reset` ends that")
            }
            None => "accepted".into(),
        },
        RouterAction::Reset => {
            record.clear_counters();
            record.place = None;
            "its counters are cleared".into()
        }
        RouterAction::Rebuild { image } => {
            if let Some(hold) = context.held() {
                return Err(format!("not rebuilt: {hold}"));
            }
            let is_disrupted = record
                .disruption
                .as_ref()
                .is_some_and(|disruption| disruption.stage != Stage::Booting);
            if record.rebuild.is_some() || is_disrupted {
                return Err(
                    "its VM is already being rebooted or replaced; follow it with `router show`"
                        .into(),
                );
            }
            record.rebuild = Some(Rebuild {
                image: image.clone(),
                asked_at: context.now,
                server: record.server_id(&router.spec).map(Into::into),
                lost_calls: 0,
            });
            record.not_escalated = None;
            "accepted".into()
        }
        RouterAction::Debug => {
            record.cancel_disruption("the router was put in debug");
            record.is_in_debug = true;
            record.state = State::Debug;
            record.since = context.now;
            record.is_unanswered = false;
            record.would_do.0 = None;
            record.reason = IN_DEBUG.into();
            IN_DEBUG.into()
        }
        RouterAction::Manage => {
            record.is_in_debug = false;
            "managed again".into()
        }
        RouterAction::Confirm => {
            let unproved = router.diagnose(max_nics).unproved;
            if unproved.is_empty() {
                return Err("none of its ports waits for that; see `pointsman explain`".into());
            }
            for port in &unproved {
                record.managed.insert(port.id.clone(), PortStatus::Recovered);
            }
            let labels: Vec<&str> = unproved.iter().map(|port| port.label()).collect();
            format!("the guest counts as having {}", labels.join(" and "))
        }
        RouterAction::Approve => {
            let ports = router.unapproved(max_nics);
            let mut message = format!("{} detaches are approved", ports.len());
            for port in router.diagnose(max_nics).at_risk {
                if ports.contains(&port.id) {
                    message += &format!("; Nova may delete port {} with its address", port.label());
                    record.expendable.insert(port.id.clone());
                }
            }
            record.approved.extend(ports);
            record.withheld = false;
            message
        }
    };
    Ok((record, message))
}
