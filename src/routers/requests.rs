//! What an operator can ask of a router.

use super::{Job, Routers};
use crate::api::{Failure, Reply, RouterAction, RouterRequest, RouterResult};
use crate::engine::{Context, Requester};
use crate::outcome::{Outcome, Verdict};
use crate::routers::rules::machine::Next;
use crate::routers::rules::record::{Rebuild, State};
use crate::routers::rules::surgery::Stage;

impl Routers {
    pub fn request(&mut self, request: RouterRequest, requester: Requester, context: &mut Context) {
        let changes = matches!(request, RouterRequest::Act { .. });
        if let Some(refusal) = self.tenure.as_ref().and_then(|it| it.refusal(changes)) {
            return requester.answer(Err(refusal));
        }
        let answer = match request {
            RouterRequest::List => {
                let reports = self.names().into_iter().map(|name| self.show(&name, context));
                reports.collect::<Result<_, _>>().map(Reply::Routers)
            }
            RouterRequest::Show { name } => {
                self.show(&name, context).map(|it| Reply::Routers(vec![it]))
            }
            RouterRequest::Explain { name } => self.explain(&name, context).map(Reply::Explanation),
            RouterRequest::Act { .. } if context.stopping => {
                Err(Failure::Unreachable("the agent is stopping, and nothing was changed".into()))
            }
            RouterRequest::Act { action: RouterAction::Rebuild { .. }, .. }
                if context.store_error.is_some() =>
            {
                Err(Failure::Failed(context.store_error.clone().unwrap_or_default()))
            }
            RouterRequest::Act { names, action } => {
                let is_meant = |name: &String| {
                    action != RouterAction::Approve
                        || self.units.get(name).is_some_and(|it| !self.unapproved(it).is_empty())
                };
                let names =
                    names.unwrap_or_else(|| self.names().into_iter().filter(is_meant).collect());
                let results = names.into_iter().map(|router| {
                    let Verdict { outcome, reason } = self.act(&router, &action, context);
                    let verb = format!("{action:?}").to_lowercase();
                    let verb = verb.split(' ').next().unwrap_or_default();
                    context.note(
                        &router,
                        None,
                        &requester.user,
                        "asked",
                        &format!("{verb}: {outcome}: {reason}"),
                        None,
                    );
                    RouterResult { router, outcome, reason }
                });
                let reply = Reply::RouterResults(results.collect());
                return match &mut self.tenure {
                    Some(tenure) => tenure.defer_reply(requester, reply),
                    None => context.answer_once_stored(requester, reply),
                };
            }
        };
        requester.answer(answer);
    }

    /// The router's record changes only once the queue has taken the request.
    fn act(&mut self, name: &str, action: &RouterAction, context: &mut Context) -> Verdict {
        match self.wake(name, context) {
            // Only a sweep gives it a goal again.
            Ok(true) => self.sweep_now(context.now),
            Ok(false) => {}
            Err(error) => return Outcome::Refused.because(error.to_string()),
        }
        let Some(unit) = self.units.get(name) else {
            return Outcome::Refused.because(self.unknown(name).to_string());
        };
        let mut record = unit.record.clone();
        let done = match action {
            RouterAction::Update | RouterAction::Rebuild { .. } if record.hands_off => {
                return Outcome::Refused.because("it is in debug; `router manage` hands it back");
            }
            RouterAction::Update => {
                record.cooling(context.now).map_or("accepted".into(), |until| {
                    format!("accepted, but it cools down until {until}; `router reset` ends that")
                })
            }
            RouterAction::Reset => {
                record.clear_counters();
                "its counters are cleared".into()
            }
            RouterAction::Rebuild { image } => {
                if let Some(hold) = context.hold() {
                    return Outcome::Refused.because(format!("not rebuilt: {hold}"));
                } else if record.rebuild.is_some()
                    || record.surgery.as_ref().is_some_and(|it| it.stage != Stage::Booting)
                {
                    return Outcome::Refused
                        .because("its VM is being rebooted or replaced already");
                }
                (record.rebuild, record.not_escalated) =
                    (Some(Rebuild { image: image.clone() }), None);
                "accepted".into()
            }
            RouterAction::Debug => {
                record.stand_down();
                (record.hands_off, record.state, record.since) = (true, State::Debug, context.now);
                record.reason = "hands off until `router manage`".into();
                record.reason.clone()
            }
            RouterAction::Manage => {
                record.hands_off = false;
                "managed again".into()
            }
            RouterAction::Approve => {
                let ports = self.unapproved(unit);
                let done = format!("{} detaches are approved", ports.len());
                record.approved.extend(ports);
                record.withheld = false;
                done
            }
        };
        let outcome = match unit.job.clone() {
            _ if *action == RouterAction::Debug => Outcome::Succeeded,
            Job::Queued { .. } | Job::Working { .. } => {
                self.schedule(name, context.now, Next::Look);
                Outcome::Joined
            }
            Job::None | Job::Due { .. } if self.offer(name, Next::Look, context.now).is_ok() => {
                Outcome::Queued
            }
            Job::None | Job::Due { .. } => {
                context.count("refusals_total", "lane=\"routers\"".into());
                return Outcome::Busy.because(
                    "the pool is full; the router is unchanged, and the request can be repeated",
                );
            }
        };
        // Names and tags may stand for other ports by now.
        if *action == RouterAction::Update {
            self.sweep_now(context.now);
        }
        if let Some(unit) = self.units.get_mut(name).filter(|unit| unit.record != record) {
            context.save_router(name, Some(&record));
            unit.record = record;
        }
        outcome.because(done)
    }
}
