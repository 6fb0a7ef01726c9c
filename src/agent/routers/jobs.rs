//! Giving routers their turns on the workers.

use std::sync::Arc;

use super::{Done, Job, Routers, Unit};
use crate::agent::Event;
use crate::agent::turn::{Crew, Turn};
use crate::call::{CallResult, Fault};
use crate::config::Escalate;
use crate::guest::Contact;
use crate::limits;
use crate::openstack::routers::{Focus, Known};
use crate::pool::Full;
use crate::router::facts::{Guest, View};
use crate::router::goal::Goal;
use crate::router::machine::{self, Next, Situation};
use crate::router::record::{Change, Record, State};
use crate::router::surgery::Clearance;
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
        let mut due: Vec<String> = self
            .timers
            .iter()
            .take_while(|(at, _)| turn.is_due(*at))
            .map(|(_, name)| name.clone())
            .collect();
        // Work that has begun goes on first, and needs no room in the queue.
        for name in
            due.extract_if(.., |name| self.units[name].record.is_mid_work()).collect::<Vec<_>>()
        {
            if self.has_worker_for(&name) {
                self.start(&name, turn);
            }
        }
        self.start_queued(turn);
        for name in due {
            let unit = &self.units[&name];
            // Half of the queue is kept for the healthy.
            let must_yield = unit.record.is_sick() && self.queue.room() <= self.rules.queue / 2;
            if let (Job::Due { first, .. }, false) = (unit.job.clone(), must_yield) {
                if self.offer(&name, first, turn.now).is_err() {
                    break;
                }
                self.start_queued(turn);
            }
        }
    }

    fn start_queued(&mut self, turn: &mut Turn) {
        while self.working.len() < self.rules.workers && !self.queue.is_empty() {
            let mut queue = std::mem::replace(&mut self.queue, crate::pool::Queue::new(0));
            let name = queue.take_first(|name| self.has_worker_for(name));
            self.queue = queue;
            let Some(name) = name else { return };
            self.start(&name, turn);
        }
    }

    /// One worker is kept from the sick, unless there is only one.
    fn has_worker_for(&self, name: &str) -> bool {
        let for_the_sick = (self.rules.workers - 1).max(1);
        let may_be_sick = self.working.values().filter(|sick| **sick).count() < for_the_sick;
        self.working.len() < self.rules.workers
            && !self.working.contains_key(name)
            && (may_be_sick || !self.units[name].record.is_sick())
    }

    fn start(&mut self, name: &str, turn: &mut Turn) {
        let unit = &self.units[name];
        if let Job::Due { first, .. } | Job::Queued { first, .. } = unit.job.clone() {
            self.run(name, first, unit.record.is_sick(), turn);
        }
    }

    /// Hands one step to an idle worker.
    fn run(&mut self, name: &str, step: Next, sick: bool, turn: &mut Turn) {
        let Unit { spec, record, view, goal, .. } = &self.units[name];
        let (Some(goal), Some(cloud)) = (goal.clone(), self.links.clouds.get(&spec.cloud).cloned())
        else {
            return self.set_job(name, Job::None);
        };
        let (spec, guests, owned) =
            (Arc::clone(spec), Arc::clone(&self.links.guests), name.to_owned());
        let calling = matches!(step, Next::Call(_));
        if let Next::Call(change) = step {
            let (server, contact) = (
                view.server.as_ref().map(|it| it.id.clone()).unwrap_or_default(),
                Contact::new(&spec, &goal, view, &guests),
            );
            let sent = change.clone();
            let call = move || match (&sent, contact) {
                (Change::Push { document, .. }, Some(guest)) => guest.push(document),
                _ => cloud.apply(&spec, &server, goal.project.as_deref(), &sent),
            };
            turn.change(Crew::Routers, call, |result| {
                Event::Routers(Done::Called { name: owned, change, result })
            });
        } else {
            let (focus, known, looked_at) = (
                focus(self.units[name].spec.as_ref(), &goal, record, view),
                known(&spec, record),
                Arc::clone(&goal),
            );
            let recent = (step == Next::AskGuest).then(|| View { actions: None, ..view.clone() });
            let look = move || {
                let plan = if let Next::Examine(plan) = &step { Some(plan) } else { None };
                let clearance = plan
                    .zip(focus.server.as_ref())
                    .map(|(plan, server)| cloud.examine(&spec, server, plan, known));
                let mut view = recent.map_or_else(|| cloud.look(&spec, &goal, &focus), Ok)?;
                view.guest = Contact::new(&spec, &goal, &view, &guests)
                    .map_or(Guest::NotAsked, |guest| guest.observe());
                Ok((view, clearance))
            };
            turn.read(Crew::Routers, look, |sight| {
                Event::Routers(Done::Looked { name: owned, goal: looked_at, sight })
            });
        }
        self.working.insert(name.into(), sick);
        self.set_job(name, Job::Working { since: turn.now, sick, calling, again: false });
    }

    /// Frees the worker. Returns the job that held it, unless the router has been dropped since.
    fn release(&mut self, name: &str, now: Time) -> Option<(bool, bool)> {
        self.working.remove(name);
        let unit = self.units.get_mut(name)?;
        let Job::Working { sick, again, .. } = unit.job else { return None };
        (unit.job, unit.touched) = (Job::None, now);
        Some((sick, again))
    }

    pub(super) fn looked(
        &mut self,
        name: &str,
        goal: &Goal,
        sight: Result<(View, Option<Clearance>), Fault>,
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
            Ok((view, clearance)) => {
                unit.view = view;
                match self.decide(name, clearance.as_ref(), turn) {
                    Next::Rest | Next::Until(_) if again => {
                        self.schedule(name, turn.now, Next::Look)
                    }
                    Next::Rest => {}
                    Next::Until(time) => self.schedule(name, time, Next::Look),
                    // The worker goes straight on, while what it saw is fresh.
                    step @ Next::Call(_) => self.run(name, step, sick, turn),
                    step => self.schedule(name, turn.now, step),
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
        match self.decide(name, None, turn) {
            Next::Rest => {}
            Next::Until(time) => self.schedule(name, time, Next::Look),
            step => self.schedule(name, turn.now, step),
        }
        self.units.entry(name.into()).and_modify(|unit| unit.view.guest = last_word);
    }

    /// Runs the machine, and stores and logs what it changed.
    fn decide(&mut self, name: &str, clearance: Option<&Clearance>, turn: &mut Turn) -> Next {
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
                clearance,
                now: turn.now,
            },
        );

        if record != *before {
            turn.store.put(Kind::Router, name, &record);
        }
        if before.pass.as_ref() != record.pass.as_ref()
            && record.pass.as_ref().is_some_and(|pass| pass.len() == 1)
            || record.replugs.spent() > before.replugs.spent()
        {
            turn.count("replugs_total", String::new());
        }
        let (from, is_news) = (
            before.state,
            record.reason != before.reason
                && (record.state == State::Blocked || matches!(next, Next::Call(_))),
        );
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

fn focus(spec: &crate::config::Router, goal: &Goal, record: &Record, view: &View) -> Focus {
    let blueprint = record.blueprint.as_deref();
    let own = view.ports.iter().filter(|port| port.was_made_for(&spec.name)).map(|port| &port.id);
    Focus {
        // During a replacement, the record knows of a new server before any sweep does.
        server: match (record.surgery.is_some() || blueprint.is_some(), record.server_id(spec)) {
            (true, id) => id.map(Into::into),
            (false, id) => goal
                .server
                .clone()
                .filter(|_| {
                    id.is_none() || view.server.as_ref().is_none_or(|it| Some(it.id.as_str()) != id)
                })
                .or(id.map(Into::into)),
        },
        newborn: blueprint
            .map(|it| it.name.clone())
            .or(spec.image.as_ref().map(|_| spec.server.clone())),
        ports: own
            .chain(record.managed.keys())
            .chain(blueprint.iter().flat_map(|it| &it.ports))
            .cloned()
            .collect(),
    }
}

fn known(spec: &crate::config::Router, record: &Record) -> Known {
    let drafted = record.blueprint.as_ref().map(|blueprint| blueprint.user_data.clone());
    Known { user_data: drafted.or(record.born_here.then(|| spec.user_data.clone().flatten())) }
}
