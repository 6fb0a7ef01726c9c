//! Giving routers their turns on the workers.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Done, Job, Routers, Shift, Sight, Unit};
use crate::agent::Event;
use crate::agent::turn::{Crew, Turn};
use crate::call::{CallResult, Fault};
use crate::config::Escalate;
use crate::guest::Contact;
use crate::limits;
use crate::pool::Full;
use crate::router::facts::Guest;
use crate::router::focus::Focus;
use crate::router::goal::Goal;
use crate::router::machine::{self, Next, Situation};
use crate::router::record::{Change, Record, State};
use crate::router::surgery::{Clearance, Plan};
use crate::store::Kind;
use crate::time::Time;

impl Routers {
    /// Sets the router's timer. One that is due already keeps its turn.
    pub(super) fn schedule(&mut self, name: &str, at: Time, first: Next) {
        let Some(unit) = self.units.get_mut(name) else { return };
        match &mut unit.job {
            Job::Working { again, .. } => *again = true,
            Job::Queued { first: queued, .. } if first != Next::AskGuest => *queued = first,
            Job::Queued { .. } => {}
            Job::Due { at: earlier, first: due } if *earlier <= at => {
                *due = if first == Next::AskGuest { due.clone() } else { first }
            }
            Job::Due { .. } | Job::None => {
                self.set_job(name, Job::Due { at, first });
                self.timers.insert((at, name.into()));
            }
        }
    }

    fn follow(&mut self, name: &str, next: Next, now: Time) {
        match next {
            Next::Rest => {}
            Next::Until(time) => self.schedule(name, time, Next::Look),
            step => self.schedule(name, now, step),
        }
    }

    fn set_job(&mut self, name: &str, job: Job) {
        let old = self.units.get_mut(name).map(|unit| std::mem::replace(&mut unit.job, job));
        if let Some(Job::Due { at, .. }) = old {
            self.timers.remove(&(at, name.into()));
        }
    }

    /// Marks the router as queued if `try_send` agrees, and otherwise leaves it as it was.
    pub(super) fn offer(&mut self, name: &str, first: Next, now: Time) -> Result<(), Full<String>> {
        self.queue.offer(name.into())?;
        self.set_job(name, Job::Queued { since: now, first });
        Ok(())
    }

    pub(super) fn dispatch(&mut self, turn: &mut Turn) {
        let due = self.timers.iter().take_while(|(at, _)| turn.is_due(*at));
        let (begun, fresh): (Vec<_>, Vec<_>) = due
            .map(|(_, name)| name.clone())
            .partition(|name| self.units[name].record.is_mid_work());
        // Work that has begun goes on first, and needs no room in the queue.
        for name in begun {
            self.try_start(&name, turn);
        }
        while self.working.len() < self.rules.workers
            && let Some(name) = self.queue.take_first(|name| {
                has_worker_for(&self.units[name], &self.working, self.rules.workers)
            })
        {
            self.try_start(&name, turn);
        }
        for name in fresh {
            self.try_start(&name, turn);
            let unit = &self.units[&name];
            // Half of the queue is kept for the healthy. Whoever finds no room keeps its turn.
            let kept = if unit.is_sick() { self.rules.queue.div_ceil(2) } else { 0 };
            if let Job::Due { first, .. } = &unit.job
                && self.queue.room() > kept
            {
                let _ = self.offer(&name, first.clone(), turn.now);
            }
        }
    }

    fn try_start(&mut self, name: &str, turn: &mut Turn) {
        let unit = &self.units[name];
        if let Job::Due { first, .. } | Job::Queued { first, .. } = &unit.job
            && has_worker_for(unit, &self.working, self.rules.workers)
        {
            self.run(name, first.clone(), unit.is_sick(), turn);
        }
    }

    /// Hands one step to an idle worker.
    fn run(&mut self, name: &str, step: Next, sick: bool, turn: &mut Turn) {
        let Unit { spec, record, view, goal, .. } = &self.units[name];
        let (Some(goal), Some(cloud)) = (goal.clone(), self.links.clouds.get(&spec.cloud).cloned())
        else {
            return self.set_job(name, Job::None);
        };
        let (spec, guests) = (Arc::clone(spec), Arc::clone(&self.links.guests));
        let server = view.server_id().unwrap_or_default().to_owned();
        let (owned, calling) = (name.to_owned(), matches!(step, Next::Call(_)));
        if let Next::Call(change) = step {
            let (contact, sent) = (Contact::new(&spec, &goal, view, &guests), change.clone());
            let call = move || match (&sent, contact) {
                (Change::Push { document, .. }, Some(guest)) => guest.push(document),
                _ => cloud.apply(&spec, &server, goal.project.as_deref(), &sent),
            };
            turn.change(Crew::Routers, call, |result| {
                Event::Routers(Done::Called { name: owned, change, result })
            });
        } else {
            let (focus, looked_at) = (Focus::new(&spec, &goal, record, view), Arc::clone(&goal));
            let user_data = record.user_data(&spec);
            let recent = (step == Next::AskGuest).then(|| view.clone());
            let look = move || {
                // The examination can take a minute, so the view comes after it.
                let examined = match step {
                    Next::Examine(plan) => {
                        let clearance = cloud.examine(&spec, &server, &plan, user_data);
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
            turn.read(Crew::Routers, look, |sight| {
                Event::Routers(Done::Looked { name: owned, goal: looked_at, sight })
            });
        }
        self.working.insert(name.into(), Shift { sick, calling });
        self.set_job(name, Job::Working { since: turn.now, again: false });
    }

    /// Frees the worker. Unless the router has been dropped since, says whether it counted as sick,
    /// and whether it has to be looked at again.
    fn release(&mut self, name: &str, now: Time) -> Option<(bool, bool)> {
        let shift = self.working.remove(name)?;
        let unit = self.units.get_mut(name)?;
        let Job::Working { again, .. } = unit.job else { return None };
        (unit.job, unit.touched) = (Job::None, now);
        Some((shift.sick, again))
    }

    pub(super) fn looked(
        &mut self,
        name: &str,
        goal: &Goal,
        sight: Result<Sight, Fault>,
        turn: &mut Turn,
    ) {
        let Some((sick, again)) = self.release(name, turn.now) else { return };
        let has_worker = self.working.len() < self.rules.workers;
        let Some(unit) = self.units.get_mut(name) else { return };
        let is_current = unit
            .goal
            .as_ref()
            .is_some_and(|now| now.slots == goal.slots && now.server == goal.server);
        unit.error = sight.as_ref().err().map(Fault::to_string);
        match sight {
            Ok(_) if !is_current || !has_worker => self.schedule(name, turn.now, Next::Look),
            Ok((view, examined)) => {
                unit.view = view;
                match self.decide(name, examined.as_ref(), turn) {
                    Next::Rest | Next::Until(_) if again => self.follow(name, Next::Look, turn.now),
                    // The worker goes straight on, while what it saw is fresh.
                    step @ Next::Call(_) => self.run(name, step, sick, turn),
                    step => self.follow(name, step, turn.now),
                }
                // From now on, it is no basis for a call.
                self.units.entry(name.into()).and_modify(|unit| unit.view.actions = None);
            }
            Err(fault) => {
                log::debug!("router {name} cannot be read: {fault}");
                self.schedule(
                    name,
                    turn.now + limits::RETRY_DELAY.min(self.rules.sweep_interval),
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
        turn: &mut Turn,
    ) {
        turn.note_call(name, None, &change.to_string(), result);
        turn.count(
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
        let Some(unit) = self.release(name, turn.now).and_then(|_| self.units.get_mut(name)) else {
            return;
        };
        unit.record.called(&unit.spec, change, result, turn.now);
        turn.store.put(Kind::Router, name, &unit.record);
        self.schedule(name, turn.now, Next::Look);
    }

    /// Runs the machine on a survey's view, which costs no worker unless there is something to do.
    pub(super) fn judge(&mut self, name: &str, turn: &mut Turn) {
        let Some(unit) = self.units.get_mut(name) else { return };
        let last_word = std::mem::take(&mut unit.view.guest);
        let next = self.decide(name, None, turn);
        self.follow(name, next, turn.now);
        self.units.entry(name.into()).and_modify(|unit| unit.view.guest = last_word);
    }

    /// Runs the machine, and stores and logs what it changed.
    fn decide(
        &mut self,
        name: &str,
        examined: Option<&(Plan, Clearance)>,
        turn: &mut Turn,
    ) -> Next {
        let unit = &self.units[name];
        let may_disrupt = unit.spec.policy.escalate != Escalate::Never || unit.spec.image.is_some();
        if may_disrupt && unit.view.is_close() {
            self.review_breaker(turn);
        }
        let Unit { spec, goal: Some(goal), view, record: before, .. } = &self.units[name] else {
            return Next::Rest;
        };
        let is_partner = |other: &&Unit| other.spec.pair == spec.pair && other.spec.name != name;
        let partner = spec.pair.as_ref().and_then(|_| {
            self.units.values().filter(is_partner).find(|it| it.record.is_disrupted(&it.view))
        });
        let pair_veto = partner.map(|partner| {
            format!("its partner {} is down, or has not recovered", partner.spec.name)
        });
        // A pause must not leave a router between its old VM and its new one.
        let hold = if before.is_between_servers(view) { turn.halt() } else { turn.hold() };
        let (rules, fleet_veto, pair_veto) = (&self.rules, self.fleet_veto(), pair_veto.as_deref());
        let mut record = Record { dropped: None, ..before.clone() };
        let next = machine::step(
            &mut record,
            &Situation {
                spec,
                rules,
                goal,
                view,
                hold,
                fleet_veto,
                pair_veto,
                examined,
                now: turn.now,
            },
        );

        if record != *before {
            turn.store.put(Kind::Router, name, &record);
        }
        let is_call = matches!(next, Next::Call(_));
        // Each call of a pass adds one entry to it.
        if is_call && record.state == State::ReplugVm && record.pass.iter().flatten().count() == 1 {
            turn.count("replugs_total", String::new());
        }
        let from = before.state;
        let is_news = record.reason != before.reason && (record.state == State::Blocked || is_call);
        self.units.entry(name.into()).and_modify(|unit| unit.record = record);
        if from != self.units[name].record.state || is_news {
            self.log_transition(name, from, turn);
        }
        next
    }

    fn log_transition(&self, name: &str, from: State, turn: &mut Turn) {
        let report = self.describe(&self.units[name], turn.now);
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
            turn.note(name, None, "agent", "state", &transition, None);
        }
    }
}

/// One worker is kept from the sick, unless there is only one.
fn has_worker_for(unit: &Unit, working: &BTreeMap<String, Shift>, workers: usize) -> bool {
    let sick = working.values().filter(|shift| shift.sick).count();
    working.len() < workers
        && !working.contains_key(&unit.spec.name)
        && (!unit.is_sick() || sick < (workers - 1).max(1))
}
