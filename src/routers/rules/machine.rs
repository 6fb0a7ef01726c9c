//! The router's state machine: ConfigureVM, ReplugVM and the cooldown that ends their loop.

use std::collections::BTreeSet;
use std::time::Duration;

use super::facts::{Action, Guest, Server, View};
use super::goal::Goal;
use super::ports::{self, Diagnosis};
use super::record::{Change, Hotplug, Record, Standing, State};
use super::surgery::{Clearance, Plan};
use crate::budget::Cooling;
use crate::call::fingerprint;
use crate::config::{self, Router};
use crate::time::Time;

pub(super) const NO_PORTS: &str = "Neutron suddenly lists none of its ports";

/// Everything that one decision rests on.
pub struct Situation<'a> {
    pub spec: &'a Router,
    pub rules: &'a config::Routers,
    pub goal: &'a Goal,
    pub view: &'a View,
    /// Why the agent may change nothing at all just now.
    pub halt: Option<&'a str>,
    pub paused: bool,
    /// Why the state of the fleet forbids disruption that nobody asked for.
    pub fleet_veto: Option<&'a str>,
    /// Why the state of the router's partner forbids any disruption.
    pub pair_veto: Option<&'a str>,
    /// The result of [`Next::Examine`], if it has just come.
    pub examined: Option<&'a (Plan, Clearance)>,
    pub now: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// Nothing to do before the next sweep.
    Rest,
    /// Nothing to do before this time.
    Until(Time),
    /// Read the guest.
    AskGuest,
    /// Read the server, its ports and the guest.
    Look,
    /// Look, and check that the VM can be disrupted and brought back.
    Examine(Plan),
    /// The call is charged. Store the record, then send it.
    Call(Change),
}

/// Decides the router's next step, and notes in `record` what that costs.
pub fn step(record: &mut Record, situation: &Situation<'_>) -> Next {
    Machine { record, at: situation }.decide()
}

pub(super) struct Machine<'a, 's> {
    pub record: &'a mut Record,
    pub at: &'a Situation<'s>,
}

impl<'a> Machine<'a, '_> {
    fn decide(&mut self) -> Next {
        let Situation { spec, goal, view, .. } = self.at;
        if self.record.hands_off {
            return self.enter(State::Debug, "hands off until `router manage`", Next::Rest);
        }
        if let Some(refusal) = &goal.refusal {
            if self.record.rebuild.take().is_some() {
                self.record.not_escalated = Some(refusal.clone());
            }
            return self.enter(State::Blocked, refusal, Next::Rest);
        }
        // A port is ours to take off once it has been listed, even if that was between two VMs.
        for port in goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view)) {
            if !self.record.managed.contains_key(&port.id) {
                self.record.managed.insert(port.id.clone(), Standing::Listed);
            }
        }
        if let Some(next) = self.continue_surgery() {
            return next;
        }
        let Some(server) = &view.server else { return self.create() };
        if view.ports.is_empty() && !self.record.managed.is_empty() {
            return self.enter(State::Unknown, NO_PORTS, Next::Rest);
        }
        self.record.adopt(spec, &server.id);
        self.learn_goal();
        self.learn_ports();
        if let Some(next) = self.watch_hotplug() {
            return next;
        }
        if let Some(newest) = self.news().first() {
            self.record.last_action = Some(newest.request_id.clone());
        }
        if let Some(next) = self.rebuild(server) {
            return next;
        }
        if let Some(outage) = server.outage() {
            return self.enter(State::Blocked, outage, Next::Rest);
        }

        let mut diagnosis = ports::diagnose(spec, goal, view, self.record, self.at.rules.max_nics);
        match &view.guest {
            Guest::NotAsked if spec.policy.guest.is_some() => return Next::AskGuest,
            Guest::Silent(cause) => {
                // Only the way to the guest may be mended without the guest's word.
                diagnosis.calls.retain(|call| {
                    matches!(call, Change::Attach { .. })
                        && call.subject() == goal.management.as_ref()
                });
                if diagnosis.calls.is_empty() {
                    return self.enter(
                        State::Unknown,
                        format!("the guest does not answer: {cause}"),
                        Next::Rest,
                    );
                }
                (diagnosis.unseen, diagnosis.stuck) = Default::default();
            }
            Guest::NotAsked | Guest::Sees { .. } => {}
        }
        if diagnosis.wants_proof && !view.is_close() {
            return Next::Look;
        }
        self.note_found(&diagnosis);
        if !diagnosis.calls.is_empty() {
            return self.replug(server, &diagnosis);
        }
        self.record.pass = None;
        self.settle(server, &diagnosis)
    }

    pub fn enter(&mut self, state: State, reason: impl Into<String>, next: Next) -> Next {
        if self.record.state != state {
            (self.record.state, self.record.since) = (state, self.at.now);
        }
        if state != State::Configured {
            self.record.healthy_since.0 = None;
        }
        self.record.reason = reason.into();
        next
    }

    /// Why no call may be made. A pause must not leave a router between its old VM and its new one.
    pub fn hold(&self) -> Option<&'a str> {
        let is_paused = self.at.paused && !self.record.is_between_servers(self.at.view);
        self.at.halt.or(is_paused.then_some("paused"))
    }

    /// What has to happen before a call, if anything: it needs a close view, and a free hand.
    pub fn not_yet(&mut self, state: State, intent: &str, server: Option<&Server>) -> Option<Next> {
        let due = self
            .record
            .last_call
            .filter(|_| self.record.pass.is_none())
            .map(|last| last + self.at.rules.retry_delay);
        if server.is_some_and(|server| server.locked) {
            Some(self.enter(
                State::Blocked,
                format!("the server is locked; would {intent}"),
                Next::Rest,
            ))
        } else if let Some(hold) = self.hold() {
            Some(self.enter(state, format!("{hold}; would {intent}"), Next::Rest))
        } else if let Some(due) = due.filter(|due| self.at.now < *due) {
            let cause = self
                .record
                .last_error
                .as_ref()
                .map(|error| format!("; last error: {error}"))
                .unwrap_or_default();
            Some(self.enter(state, format!("about to {intent}{cause}"), Next::Until(due)))
        } else {
            (!self.at.view.is_close()).then_some(Next::Look)
        }
    }

    /// A timer for something that Nova is doing: quick at first, and slower as it drags on.
    pub fn watch(&self, since: Time) -> Next {
        let pause =
            ((self.at.now - since) / 4).clamp(Duration::from_millis(500), Duration::from_secs(15));
        Next::Until(self.at.now + pause.min(self.at.rules.sweep_interval))
    }

    /// What has entered the server's log since it was last accounted for.
    fn news(&self) -> &'a [Action] {
        let log = self.at.view.actions.as_deref().unwrap_or_default();
        let is_known = |it: &Action| Some(&it.request_id) == self.record.last_action.as_ref();
        &log[..log.iter().position(is_known).unwrap_or(log.len())]
    }

    fn learn_goal(&mut self) {
        let Situation { spec, goal, now, .. } = self.at;
        let record = &mut *self.record;
        let slots: BTreeSet<_> = goal.slots.iter().collect();
        let current = Some(fingerprint(&(slots, spec.policy.exclusive, spec.policy.release_ports)));
        if goal.gaps.is_empty() && record.goal != current {
            match record.goal {
                // The last goal was reached without a hitch, so the next is a request and no repair.
                Some(_)
                    if record.state == State::Configured
                        && !record.blemished
                        && record.replugs.failed_rounds() == 0 =>
                {
                    record.replugs.end_cooldown();
                }
                Some(_) => record.replugs.new_goal(*now),
                None => {}
            }
            (record.goal, record.pass) = (current, None);
        }
    }

    fn learn_ports(&mut self) {
        let Situation { spec, goal, view, .. } = self.at;
        // A boot or an attach by someone else may have really plugged a port whose binding failed.
        let replugged = self.news().iter().any(|action| {
            action.message.is_none() && (action.is_boot() || action.action == "attach_interface")
        });
        let record = &mut *self.record;
        for (id, standing) in &mut record.managed {
            let is_up = view.port(id).is_some_and(|port| port.is_active());
            if *standing == Standing::BindingFailed && replugged && is_up {
                *standing = Standing::Doubtful;
            }
        }
        let expected: Vec<_> =
            goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view)).collect();
        for port in &expected {
            let standing = record.managed.entry(port.id.clone()).or_insert(Standing::Listed);
            if !view.is_attached(port) {
                *standing = Standing::Listed;
            } else if ports::attach_failed(port, Some(*standing)) && view.is_close() {
                *standing = Standing::BindingFailed;
            }
            record.approved.remove(&port.id);
        }
        // A port is forgotten once it is off the server, and no new VM will be born with it. One that
        // a sweep's view lacks may only be missing from a listing.
        let is_kept = |id: &String| match view.port(id) {
            _ if record.blueprint.as_ref().is_some_and(|it| it.ports.contains(id)) => true,
            Some(port) => view.is_attached(port) || expected.iter().any(|it| it.id == *id),
            None => !view.is_close() || goal.slots.iter().any(|slot| slot.port() == Some(id)),
        };
        record.managed.retain(|id, _| is_kept(id));
        record
            .approved
            .retain(|id| view.port(id).map_or(!view.is_close(), |port| view.is_attached(port)));
    }

    fn note_found(&mut self, diagnosis: &Diagnosis<'_>) {
        let by_guest = self.at.spec.policy.guest.is_some();
        for port in &diagnosis.found {
            let standing = self.record.managed.entry(port.id.clone()).or_insert(Standing::Listed);
            *standing = match *standing {
                Standing::Listed => Standing::Sound,
                Standing::BindingFailed if by_guest => Standing::Doubtful,
                other => other,
            };
        }
        self.record.unseen_since =
            (!diagnosis.unseen.is_empty()).then(|| self.record.unseen_since.unwrap_or(self.at.now));
    }

    /// Follows an attach or detach to its end. It is never sent twice in a pass.
    fn watch_hotplug(&mut self) -> Option<Next> {
        let Hotplug { port: id, attach, since } = self.record.hotplug.clone()?;
        let Situation { view, rules, now, .. } = self.at;
        if !view.is_close() {
            return Some(Next::Look);
        }
        let (verb, action) =
            if attach { ("attach", "attach_interface") } else { ("detach", "detach_interface") };
        let port = view.port(&id).filter(|port| view.is_attached(port));
        let failed = self.news().iter().any(|it| it.action == action && it.message.is_some());
        // A port is ACTIVE before its attach has ended, and Nova's log may yet show that failing.
        let has_lasted = !failed && *now - since >= rules.retry_delay.min(rules.hotplug_timeout);
        let is_done = if attach {
            has_lasted && port.is_some_and(|it| it.is_active())
        } else {
            port.is_none()
        };
        if !is_done && !failed && *now - since < rules.hotplug_timeout {
            let error = self.record.last_error.as_ref().filter(|_| attach);
            let error = error.map(|error| format!(" ({error})")).unwrap_or_default();
            let reason = format!("waiting for the {verb} of port {id}{error}");
            return Some(self.enter(State::ReplugVm, reason, self.watch(since)));
        }
        let record = &mut *self.record;
        record.hotplug = None;
        if is_done {
            return None;
        }
        let cause = match failed {
            true => "Nova accepted it and then failed",
            false => "it had no effect within hotplug_timeout",
        };
        // An attach that got no answer has a better error already.
        if !attach || failed || record.last_error.is_none() {
            record.last_error = Some(format!("{verb} {id}: {cause}"));
        }
        if attach && failed && port.is_some() {
            record.managed.insert(id, Standing::Doubtful);
        }
        (record.last_call, record.blemished) = (Some(*now), true);
        record.hypervisor_refused = failed && !attach;
        None
    }

    /// ReplugVM. A pass is charged before its first call, and touches each port once.
    fn replug(&mut self, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
        let Situation { rules, view, now, .. } = self.at;
        let is_new = |call: &&Change| {
            self.record
                .pass
                .as_ref()
                .zip(call.subject())
                .is_some_and(|(pass, id)| !pass.contains(id))
        };
        let call = diagnosis.calls.iter().find(is_new).unwrap_or_else(|| {
            self.record.pass = None;
            &diagnosis.calls[0]
        });
        if let Some(until) = self.record.replugs.cooling(*now) {
            return self.cool_down(server, diagnosis, until);
        }
        let describe = |call: &Change| match call.subject().and_then(|id| view.port(id)) {
            Some(port) => format!("{} {}", call.name().trim_end_matches("_port"), port.label()),
            None => call.to_string(),
        };
        let intent = diagnosis.calls.iter().map(describe).collect::<Vec<_>>().join(", ");
        if let Some(next) = self.not_yet(State::ReplugVm, &intent, Some(server)) {
            return next;
        }
        if self.record.pass.is_none()
            && let Err(Cooling { until }) = self.record.replugs.charge(&rules.allowance(), *now)
        {
            return self.cool_down(server, diagnosis, until);
        }
        self.record.pass.get_or_insert_default().extend(call.subject().cloned());
        if let Change::Attach { port } | Change::Detach { port } = call {
            let attach = matches!(call, Change::Attach { .. });
            self.record.hotplug = Some(Hotplug { port: port.clone(), attach, since: *now });
        }
        let reason = format!(
            "pass {} of {}: {}",
            self.record.replugs.spent(),
            rules.max_replugs,
            describe(call)
        );
        self.enter(State::ReplugVm, reason, Next::Call(call.clone()))
    }

    /// There is no call to make: waits for what is on its way, or names what is in the way.
    fn settle(&mut self, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
        let Situation { rules, now, view, .. } = self.at;
        let faults = diagnosis.faults().collect::<Vec<_>>().join("; ");
        let waited = self.record.unseen_since.map(|since| (since, *now - since));
        match waited {
            Some((since, waited)) if waited < rules.hotplug_timeout => {
                self.enter(State::ConfigureVm, faults, self.watch(since))
            }
            None if diagnosis.stuck.is_empty() && !faults.is_empty() => {
                self.enter(State::Blocked, faults, Next::Rest)
            }
            None if faults.is_empty() => self.configure(server),
            // A round fails only on a reading of the router's own.
            _ if self.record.replugs.cooling(*now).is_none() && !view.is_close() => Next::Look,
            _ => {
                let Cooling { until } = self.record.replugs.give_up(&rules.allowance(), *now);
                self.cool_down(server, diagnosis, until)
            }
        }
    }

    fn cool_down(&mut self, server: &Server, diagnosis: &Diagnosis<'_>, until: Time) -> Next {
        self.record.pass = None;
        let failed_calls = diagnosis.calls.first().map(|call| match &self.record.last_error {
            Some(error) => error.clone(),
            None => format!("the passes are used up, with this left to do: {call}"),
        });
        let mut causes: Vec<_> = failed_calls.into_iter().chain(diagnosis.faults()).collect();
        match self.escalate(server, diagnosis) {
            Ok(Next::Examine(plan)) => {
                return self.enter(State::Cooldown, causes.join("; "), Next::Examine(plan));
            }
            Ok(next) => return next,
            Err(why_not) => causes.extend(why_not.map(|why| format!("not escalated: {why}"))),
        }
        self.enter(State::Cooldown, causes.join("; "), Next::Until(until))
    }

    /// ConfigureVM, once the MACs match.
    fn configure(&mut self, server: &Server) -> Next {
        if let Guest::Sees { nics, boot } = &self.at.view.guest
            && let Some(next) = self.push(server, nics, *boot)
        {
            return next;
        }
        let record = &mut *self.record;
        (record.last_error, record.last_call, record.hypervisor_refused) = Default::default();
        (record.blueprint, record.boot_is_paid) = Default::default();
        if self.at.now - *record.healthy_since.0.get_or_insert(self.at.now)
            >= self.at.rules.healthy_after
        {
            record.clear_counters();
        }
        let has_failed = |it: &Standing| matches!(it, Standing::BindingFailed | Standing::Doubtful);
        let is_blind = self.at.spec.policy.guest.is_none();
        let doubtful = record.managed.iter().find(|(_, standing)| is_blind && has_failed(standing));
        let caveat = doubtful.map(|(id, _)| {
            format!("port {id} is ACTIVE, but its attach failed, so the guest may lack it")
        });
        self.enter(State::Configured, caveat.unwrap_or_default(), Next::Rest)
    }
}
