//! A router's steps on a worker, and the decision after each.

use std::sync::Arc;

use super::{Done, Job, Routers, Seat, Shift, Sight, Tenure, Unit};
use crate::call::{CallResult, Fault};
use crate::engine::{Context, PoolKind};
use crate::limits;
use crate::routers::guest::Contact;
use crate::routers::rules::facts::Guest;
use crate::routers::rules::focus::Focus;
use crate::routers::rules::goal::Goal;
use crate::routers::rules::machine::{self, Next, Situation};
use crate::routers::rules::record::{Change, Record, State};
use crate::routers::rules::surgery::{Clearance, Plan};
use crate::time::Time;

const UNSHARED_USER_DATA: &str =
    "the next holder of the lease would lack the server's user data; set user_data to its file";

/// A change that is charged, and has a worker.
pub struct Call {
    pub router: String,
    pub change: Change,
    send: Box<dyn FnOnce() -> CallResult + Send>,
}

impl Call {
    pub fn start(self, outbox: &mut crate::engine::Outbox<Done>) {
        let Self { router: name, change, send } = self;
        outbox.push(crate::engine::Step::change(PoolKind::Routers, send, |result| Done::Called {
            name,
            change,
            result,
        }));
    }
}

impl Routers {
    /// Hands one step to an idle worker.
    pub(super) fn run(&mut self, name: &str, step: Next, seat: Seat, context: &mut Context) {
        let Unit { spec, record, view, goal, .. } = &*self.units[name];
        let (Some(goal), Some(cloud)) =
            (goal.clone(), self.clients.clouds.get(&spec.cloud).cloned())
        else {
            return self.set_job(name, Job::None);
        };
        let (spec, guests) = (Arc::clone(spec), Arc::clone(&self.clients.guests));
        let server = view.server_id().unwrap_or_default().to_owned();
        let (owned, calling) = (name.to_owned(), matches!(step, Next::Call(_)));
        if let Next::Call(change) = step {
            let (contact, sent) = (Contact::new(&spec, &goal, view, &guests), change.clone());
            let lease = self.clients.lease.clone();
            let send = Box::new(move || match (&sent, contact) {
                (Change::Push { document, .. }, Some(guest)) => {
                    lease.map(|it| it.fence.admits(guest.timeout())).transpose()?;
                    guest.push(document)
                }
                _ => cloud.apply(&spec, &server, goal.project.as_deref(), &sent),
            });
            let call = Call { router: owned, change, send };
            match &mut self.tenure {
                Some(tenure) => tenure.defer(call),
                None => call.start(&mut self.outbox),
            }
        } else {
            let (focus, looked_at) = (Focus::new(&spec, &goal, record, view), Arc::clone(&goal));
            let (user_data, is_shared) = (record.user_data(&spec), self.tenure.is_some());
            let recent = (step == Next::AskGuest).then(|| view.clone());
            let look = move || {
                // The examination can take a minute, so the view comes after it.
                let examined = match step {
                    Next::Examine(plan) => {
                        let clearance =
                            cloud.examine(&spec, &server, &plan, user_data).and_then(|found| {
                                match &found {
                                    Some(it)
                                        if is_shared
                                            && it.user_data != spec.user_data.clone().flatten() =>
                                    {
                                        Err(UNSHARED_USER_DATA.into())
                                    }
                                    _ => Ok(found),
                                }
                            });
                        Some((plan, clearance))
                    }
                    _ => None,
                };
                let mut view = recent.map_or_else(|| cloud.look(&spec, &goal, &focus), Ok)?;
                view.guest = Contact::new(&spec, &goal, &view, &guests)
                    .map_or(Guest::NotAsked, |guest| guest.observe());
                let examined = examined.filter(|_| view.server_id() == Some(&server));
                Ok((view, examined))
            };
            self.outbox.push(crate::engine::Step::read(PoolKind::Routers, look, |sight| {
                Done::Looked { name: owned, goal: looked_at, sight }
            }));
        }
        self.working.insert(name.into(), Shift { seat, calling });
        self.set_job(name, Job::Working { since: context.now, again: false });
    }

    /// Frees the worker. Unless the router has been dropped since, says which seat it had, and
    /// whether it has to be looked at again.
    fn release(&mut self, name: &str, now: Time) -> Option<(Seat, bool)> {
        let shift = self.working.remove(name)?;
        let unit = self.units.get_mut(name)?;
        let Job::Working { again, .. } = unit.job else { return None };
        (unit.job, unit.touched) = (Job::None, now);
        Some((shift.seat, again))
    }

    pub(super) fn looked(
        &mut self,
        name: &str,
        goal: &Goal,
        sight: Result<Sight, Fault>,
        context: &mut Context,
    ) {
        let Some((seat, again)) = self.release(name, context.now) else { return };
        let has_worker = self.working.len() < self.rules.workers;
        let Some(unit) = self.units.get_mut(name) else { return };
        let is_current = unit
            .goal
            .as_ref()
            .is_some_and(|now| now.slots == goal.slots && now.server == goal.server);
        unit.error = sight.as_ref().err().map(Fault::to_string);
        match sight {
            Ok(_) if !is_current || !has_worker => self.schedule(name, context.now, Next::Look),
            Ok((view, examined)) => {
                unit.view = view;
                match self.decide(name, examined.as_ref(), context) {
                    Next::Rest | Next::Until(_) if again => {
                        self.follow(name, Next::Look, context.now)
                    }
                    // The worker goes straight on, while what it saw is fresh.
                    step @ Next::Call(_) => self.run(name, step, seat, context),
                    step => self.follow(name, step, context.now),
                }
                // From now on, it is no basis for a call.
                self.units.entry(name.into()).and_modify(|unit| unit.view.actions = None);
            }
            Err(fault) => {
                log::debug!("router {name} cannot be read: {fault}");
                self.schedule(
                    name,
                    context.now + limits::RETRY_DELAY.min(self.rules.sweep_interval),
                    Next::Look,
                );
            }
        }
    }

    pub(super) fn called(
        &mut self,
        name: &str,
        change: &Change,
        result: &CallResult,
        context: &mut Context,
    ) {
        context.note_call(name, None, &change.to_string(), result);
        context.count(
            "router_calls_total",
            format!(
                "call=\"{}\",result=\"{}\"",
                change.name(),
                if result.is_ok() { "ok" } else { "error" }
            ),
        );
        if let Err(fault) = result {
            log::warn!("router {name}: {change}: {fault}");
        }
        let Some(unit) = self.release(name, context.now).and_then(|_| self.units.get_mut(name))
        else {
            return;
        };
        unit.record.called(&unit.spec, change, result, context.now);
        context.save_router(name, Some(&unit.record));
        self.schedule(name, context.now, Next::Look);
    }

    /// Runs the machine on a survey's view, which costs no worker unless there is something to do.
    pub(super) fn judge(&mut self, name: &str, context: &mut Context) {
        let Some(unit) = self.units.get_mut(name) else { return };
        let last_word = std::mem::take(&mut unit.view.guest);
        let next = self.decide(name, None, context);
        if let Some(unit) = self.units.get_mut(name) {
            unit.view.guest = last_word;
            unit.error.take_if(|_| next == Next::Rest);
        }
        self.follow(name, next, context.now);
        self.let_rest(name);
    }

    /// Runs the machine, and stores and logs what it changed.
    fn decide(
        &mut self,
        name: &str,
        examined: Option<&(Plan, Clearance)>,
        context: &mut Context,
    ) -> Next {
        let unit = &self.units[name];
        let may_disrupt =
            examined.is_some() || unit.record.surgery.is_some() || unit.view.server.is_none();
        if may_disrupt && unit.view.is_close() {
            self.review_breaker(context);
        }
        let Unit { spec, goal: Some(goal), view, record: before, .. } = &*self.units[name] else {
            return Next::Rest;
        };
        let members = spec.pair.iter().filter_map(|pair| self.pairs.get(pair)).flatten();
        let is_down = |other: &&String| match self.units.get(*other) {
            Some(it) => !it.was_well && it.record.is_disrupted(&it.view),
            None => self.resting.get(*other).is_some_and(|it| it.digest.is_none()),
        };
        let partner = members.filter(|other| *other != name).find(is_down);
        let pair_veto =
            partner.map(|name| format!("its partner {name} is down, or has not recovered"));
        let halt = context.halt().or(self.tenure.as_ref().and_then(Tenure::hold));
        let (rules, fleet_veto, pair_veto) = (&self.rules, self.fleet_veto(), pair_veto.as_deref());
        let mut record = Record { dropped: None, ..before.clone() };
        let next = machine::step(
            &mut record,
            &Situation {
                spec,
                rules,
                goal,
                view,
                halt,
                paused: context.paused,
                fleet_veto,
                pair_veto,
                examined,
                now: context.now,
            },
        );

        if record != *before {
            context.save_router(name, Some(&record));
        }
        let is_call = matches!(next, Next::Call(_));
        // Each call of a pass adds one entry to it.
        if is_call && record.state == State::ReplugVm && record.pass.iter().flatten().count() == 1 {
            context.count("replugs_total", String::new());
        }
        let from = before.state;
        let is_news = record.reason != before.reason && (record.state == State::Blocked || is_call);
        self.units.entry(name.into()).and_modify(|unit| unit.record = record);
        if from != self.units[name].record.state || is_news {
            self.log_transition(name, from, context);
        }
        next
    }

    fn log_transition(&self, name: &str, from: State, context: &mut Context) {
        let report = self.describe(&self.units[name], context.now);
        let until = report
            .cooldown_until
            .filter(|_| report.state == State::Cooldown)
            .map(|until| format!(" until {until}"));
        let reason =
            if report.reason.is_empty() { String::new() } else { format!(": {}", report.reason) };
        let transition = format!("{from} -> {}{}{reason}", report.state, until.unwrap_or_default());
        let level = if matches!(report.state, State::Blocked | State::Cooldown | State::Unknown) {
            log::Level::Warn
        } else {
            log::Level::Info
        };
        log::log!(
            level,
            "router {name}: {transition}; MACs found [{}], expected [{}]",
            report.macs_found.join(" "),
            report.macs_expected.join(" ")
        );
        if from != report.state {
            context.note(name, None, "agent", "state", &transition, None);
        }
    }
}
