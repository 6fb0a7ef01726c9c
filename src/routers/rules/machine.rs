//! The router's state machine: ConfigureVM, ReplugVM and the cooldown that ends their loop.

use std::collections::BTreeSet;
use std::time::Duration;

use super::change::Change;
use super::facts::{Action, Guest, Server, View};
use super::goal::Goal;
use super::ports::{self, Diagnosis};
use super::preflight::{Preflight, PreflightPlan};
use super::record::{Hotplug, PortStatus, Record};
use super::traffic::Traffic;
use super::{creation, disruption, escalation, push};
use crate::bounds::budget::Cooling;
use crate::config::{self, Router};
use crate::model::call::fingerprint;
use crate::model::hold::Hold;
use crate::model::router::State;
use crate::time::Time;

pub const IN_DEBUG: &str = "the agent leaves it alone until `router manage`";
const NO_PORTS: &str = "Neutron suddenly lists none of its ports";

/// Everything that one decision rests on.
pub struct Situation<'a> {
    pub spec: &'a Router,
    pub settings: &'a config::Routers,
    pub goal: &'a Goal,
    pub view: &'a View,
    /// Why the agent may change nothing just now.
    pub hold: Option<Hold>,
    /// Why the state of the fleet forbids disruption that nobody asked for.
    pub fleet_veto: Option<&'a str>,
    /// Why the state of the router's partner forbids any disruption.
    pub pair_veto: Option<&'a str>,
    /// The result of [`Next::Preflight`], if it has just come.
    pub preflight: Option<&'a (PreflightPlan, Preflight)>,
    pub now: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// Nothing to do before the next sweep.
    Idle,
    /// Nothing to do before this time.
    Until(Time),
    /// Read the guest.
    AskGuest,
    /// Read the server, its ports and the guest.
    Read,
    /// The same, and check that the VM can be rebooted, rebuilt or created.
    Preflight(PreflightPlan),
    /// The call is charged. Store the record, then send it.
    Call(Change),
}

/// Decides the router's next step, and notes in `record` what that costs.
pub fn step(record: &mut Record, situation: &Situation<'_>) -> Next {
    Machine { record, situation }.decide()
}

pub(super) struct Machine<'a, 's> {
    pub record: &'a mut Record,
    pub situation: &'a Situation<'s>,
}

impl<'a> Machine<'a, '_> {
    fn decide(&mut self) -> Next {
        let Situation { spec, goal, view, .. } = self.situation;
        self.expire_rebuild();
        if self.record.is_in_debug {
            return self.enter(State::Debug, IN_DEBUG, Next::Idle);
        }
        if let Some(refusal) = &goal.refusal {
            self.record.give_up_rebuild(refusal);
            return self.enter(State::Blocked, refusal, Next::Idle);
        }
        self.record.place = Some(goal.place);
        // A port is ours to take off once it has been listed, even if that was between two VMs.
        for port in goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view)) {
            if !self.record.managed.contains_key(&port.id) {
                self.record.managed.insert(port.id.clone(), PortStatus::Listed);
            }
        }
        if let Some(next) = disruption::advance(self) {
            return next;
        }
        // A rebuild whose call was lost is pending again, and may be too old by now.
        self.expire_rebuild();
        let Some(server) = &view.server else { return creation::create(self) };
        if view.ports.is_empty() && !self.record.managed.is_empty() {
            return self.enter(State::Unknown, NO_PORTS, Next::Idle);
        }
        self.record.adopt(spec, &server.id);
        self.note_goal();
        self.note_ports();
        if let Some(next) = self.watch_hotplug() {
            return next;
        }
        if self.new_actions().iter().any(|action| action.is_attach() && action.message.is_none()) {
            self.record.doubt_push();
        }
        if let Some(newest) = self.new_actions().first() {
            self.record.last_action = Some(newest.request_id.clone());
        }
        if let Some(next) = escalation::rebuild(self, server) {
            return next;
        }
        if let Some(outage) = server.outage() {
            return self.enter(State::Blocked, outage, Next::Idle);
        }

        // A direct reading has the host answer a question.
        if server.may_hide_dead_host() && spec.policy.guest.is_none() && !view.is_direct() {
            return Next::Read;
        }

        let mut diagnosis =
            ports::diagnose(spec, goal, view, self.record, self.situation.settings.max_nics);
        match &view.guest {
            Guest::NotAsked if spec.policy.guest.is_some() => return Next::AskGuest,
            Guest::Silent(cause) => {
                // While the guest is silent, only its management port may be attached.
                diagnosis.calls.retain(|call| {
                    matches!(call, Change::Attach { .. })
                        && call.subject() == goal.management.as_ref()
                });
                if diagnosis.calls.is_empty() {
                    return self.enter(
                        State::Unknown,
                        format!("the guest does not answer: {cause}"),
                        Next::Idle,
                    );
                }
                diagnosis.unseen.clear();
                diagnosis.stuck.clear();
            }
            Guest::NotAsked | Guest::Sees { .. } => {}
        }
        if diagnosis.needs_direct_reading && !view.is_direct() {
            return Next::Read;
        }
        self.note_found(&diagnosis);
        if !diagnosis.calls.is_empty() {
            return self.replug(server, &diagnosis);
        }
        self.record.pass = None;
        self.settle(server, &diagnosis)
    }

    fn expire_rebuild(&mut self) {
        let now = self.situation.now;
        if self.record.rebuild.as_ref().is_some_and(|rebuild| rebuild.expires() <= now) {
            self.record.give_up_rebuild("the request expired before it could begin; ask again");
        }
    }

    /// What the preflight check found, if it has just been made, and for this very plan.
    pub fn preflight_result(&self, plan: &PreflightPlan) -> Option<Preflight> {
        let (made, found) = self.situation.preflight?;
        (made == plan).then(|| found.clone())
    }

    pub fn enter(&mut self, state: State, reason: impl Into<String>, next: Next) -> Next {
        if self.record.state != state {
            self.record.state = state;
            self.record.since = self.situation.now;
        }
        if state != State::Configured {
            self.record.healthy_since.0 = None;
        }
        self.record.is_unanswered = state == State::Unknown;
        self.record.would_do.0 = None;
        self.record.reason = reason.into();
        next
    }

    /// Makes no call because of `hold`, and says which one it would have made.
    pub fn hold_back(&mut self, state: State, hold: Hold, intent: &str) -> Next {
        // Nothing is in flight, so `pause --wait` need not wait for this router.
        let state =
            if hold == Hold::Paused && state == State::Replacing { State::Blocked } else { state };
        let next = self.enter(state, format!("{hold}; would {intent}"), Next::Idle);
        if matches!(hold, Hold::DryRun | Hold::Paused) {
            self.record.would_do.0 = Some(intent.into());
        }
        next
    }

    /// What has to happen before a call, if anything. A call needs an unlocked server, no hold,
    /// `retry_delay` since the last pass, and a direct reading.
    pub fn wait_before_call(
        &mut self,
        state: State,
        intent: &str,
        server: Option<&Server>,
    ) -> Option<Next> {
        let due = match (self.record.last_call, &self.record.pass) {
            (Some(last), None) => Some(last + self.situation.settings.retry_delay),
            _ => None,
        };
        if server.is_some_and(|server| server.locked) {
            Some(self.enter(
                State::Blocked,
                format!("the server is locked; would {intent}"),
                Next::Idle,
            ))
        } else if let Some(hold) = self.situation.hold {
            Some(self.hold_back(state, hold, intent))
        } else if let Some(due) = due.filter(|due| self.situation.now < *due) {
            let cause = self
                .record
                .last_error
                .as_ref()
                .map(|error| format!("; last error: {error}"))
                .unwrap_or_default();
            Some(self.enter(state, format!("about to {intent}{cause}"), Next::Until(due)))
        } else {
            (!self.situation.view.is_direct()).then_some(Next::Read)
        }
    }

    /// A timer for something that Nova is doing: quick at first, and slower as it drags on.
    pub fn watch(&self, since: Time) -> Next {
        let pause = ((self.situation.now - since) / 4)
            .clamp(Duration::from_millis(500), Duration::from_secs(15));
        Next::Until(self.situation.now + pause.min(self.situation.settings.sweep_interval))
    }

    /// What has entered the server's log since it was last accounted for.
    fn new_actions(&self) -> &'a [Action] {
        let log = self.situation.view.actions.as_deref().unwrap_or_default();
        let is_known =
            |action: &Action| Some(&action.request_id) == self.record.last_action.as_ref();
        &log[..log.iter().position(is_known).unwrap_or(log.len())]
    }

    fn note_goal(&mut self) {
        let Situation { spec, goal, now, .. } = self.situation;
        let record = &mut *self.record;
        let slots: BTreeSet<_> = goal.slots.iter().collect();
        let current = Some(fingerprint(&(slots, spec.policy.exclusive, spec.policy.release_ports)));
        if goal.gaps.is_empty() && record.goal != current {
            match record.goal {
                // The last goal was reached without a failure, so the next is a request and no repair.
                Some(_)
                    if record.state == State::Configured
                        && !record.had_failure
                        && record.replugs.failed_rounds() == 0 =>
                {
                    record.replugs.end_cooldown();
                }
                Some(_) => record.replugs.new_goal(*now),
                None => {}
            }
            record.goal = current;
            record.pass = None;
        }
    }

    fn note_ports(&mut self) {
        let Situation { spec, goal, view, .. } = self.situation;
        self.note_proof();
        // Whoever sent it, Nova's log does not say which port a failed attach was for.
        let is_plug = |action: &&Action| action.is_attach() || action.plugs_every_port();
        let last_plug = self.new_actions().iter().find(is_plug);
        let has_failed_attach = self.record.hotplug.is_none()
            && last_plug.is_some_and(|action| action.is_attach() && action.message.is_some());
        let record = &mut *self.record;
        let expected: Vec<_> =
            goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view)).collect();
        for port in &expected {
            let status = record.managed.entry(port.id.clone()).or_insert(PortStatus::Listed);
            if !view.is_attached(port) {
                *status = PortStatus::Listed;
            } else if ports::attach_failed(port, Some(*status)) && view.is_direct() {
                *status = PortStatus::BindingFailed;
            } else if has_failed_attach && *status == PortStatus::Listed && !port.is_bound() {
                *status = PortStatus::Doubtful;
            }
            record.approved.remove(&port.id);
        }
        // A port is forgotten once it is off the server, and no new VM will be created with it. One that
        // a sweep's view lacks may only be missing from a listing.
        let is_kept = |id: &String| match view.port(id) {
            _ if record.server_spec.as_ref().is_some_and(|saved| saved.ports.contains(id)) => true,
            // Its attach may yet arrive.
            _ if record.hotplug.as_ref().is_some_and(|hotplug| hotplug.port == *id) => true,
            Some(port) => view.is_attached(port) || expected.iter().any(|wanted| wanted.id == *id),
            None => !view.is_direct() || goal.slots.iter().any(|slot| slot.port() == Some(id)),
        };
        record.managed.retain(|id, _| is_kept(id));
        record
            .approved
            .retain(|id| view.port(id).map_or(!view.is_direct(), |port| view.is_attached(port)));
        record.expendable.retain(|id| record.approved.contains(id));
        if !record.managed.values().any(|status| status.needs_proof()) {
            record.attached = None;
        } else if view.is_direct() {
            record.attached = Some(attached_fingerprint(view));
        }
    }

    /// Looks in Nova's log for what may have plugged a port since its attach failed.
    fn note_proof(&mut self) {
        let view = self.situation.view;
        let done = || self.new_actions().iter().filter(|action| action.message.is_none());
        let has_booted = done().any(Action::is_boot);
        let has_plugged_all = done().any(Action::plugs_every_port);
        let has_attached = done().any(Action::is_attach);
        let record = &mut *self.record;
        // The log names no port, so an attach is proof only if no other port can have been meant.
        let is_attach_proof = has_attached
            && record.hotplug.is_none()
            && record.attached == Some(attached_fingerprint(view))
            && record.managed.values().filter(|status| status.needs_proof()).count() == 1;
        for (id, status) in &mut record.managed {
            if !status.needs_proof() || !view.port(id).is_some_and(|port| port.is_active()) {
                continue;
            }
            if has_plugged_all || is_attach_proof {
                *status = PortStatus::Recovered;
            } else if has_attached || has_booted {
                *status = PortStatus::Doubtful;
            }
        }
    }

    fn note_found(&mut self, diagnosis: &Diagnosis<'_>) {
        for port in &diagnosis.found {
            let status = self.record.managed.entry(port.id.clone()).or_insert(PortStatus::Listed);
            *status = match *status {
                PortStatus::Listed => PortStatus::Working,
                // Only the guest can have found these.
                PortStatus::BindingFailed | PortStatus::Doubtful => PortStatus::Recovered,
                other => other,
            };
        }
        self.record.unseen_since = (!diagnosis.unseen.is_empty())
            .then(|| self.record.unseen_since.unwrap_or(self.situation.now));
    }

    /// Follows an attach or detach to its end. It is never sent twice in a pass.
    fn watch_hotplug(&mut self) -> Option<Next> {
        let Hotplug { port: id, attach, since } = self.record.hotplug.clone()?;
        let Situation { view, settings, now, .. } = self.situation;
        if !view.is_direct() {
            return Some(Next::Read);
        }
        let (verb, action) =
            if attach { ("attach", "attach_interface") } else { ("detach", "detach_interface") };
        let port = view.port(&id).filter(|port| view.is_attached(port));
        let failed = self
            .new_actions()
            .iter()
            .any(|entry| entry.action == action && entry.message.is_some());
        // A port is ACTIVE before its attach has ended, and Nova's log may yet show that failing.
        let mut since_boot =
            self.new_actions().iter().take_while(|entry| !entry.plugs_every_port());
        let is_running = port.is_some() && since_boot.any(|entry| entry.is_running);
        let has_lasted = *now - since >= settings.retry_delay.min(settings.hotplug_timeout);
        let is_done = if attach {
            has_lasted && !is_running && !failed && port.is_some_and(|port| port.is_active())
        } else {
            port.is_none()
        };
        let is_late = *now - since >= settings.hotplug_timeout;
        if is_running && is_late && self.record.rebuild.is_none() {
            let reason = format!(
                "Nova has not ended the attach of port {id}; check the compute host, and if the \
                 attach is lost, stop and start the server"
            );
            return Some(self.enter(State::Blocked, reason, Next::Idle));
        }
        if !is_done && !failed && !is_late {
            let mut reason = format!("waiting for the {verb} of port {id}");
            if attach && let Some(error) = &self.record.last_error {
                reason += &format!(" ({error})");
            }
            return Some(self.enter(State::ReplugVm, reason, self.watch(since)));
        }
        let record = &mut *self.record;
        record.hotplug = None;
        if is_done {
            return None;
        }
        let cause = if failed {
            "Nova accepted it and then failed"
        } else {
            "it had no effect within hotplug_timeout"
        };
        // An attach that got no answer has a better error already.
        if !attach || failed || record.last_error.is_none() {
            record.last_error = Some(format!("{verb} {id}: {cause}"));
        }
        if attach && (failed || is_running) && port.is_some() {
            record.managed.insert(id, PortStatus::Doubtful);
        }
        record.last_call = Some(*now);
        record.had_failure = true;
        record.hypervisor_refused = failed && !attach;
        None
    }

    /// ReplugVM. A pass is charged before its first call, and touches each port once.
    fn replug(&mut self, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
        let Situation { settings, view, now, .. } = self.situation;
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
        if let Some(next) = self.wait_before_call(State::ReplugVm, &intent, Some(server)) {
            return next;
        }
        if self.record.pass.is_none()
            && let Err(Cooling { until }) = self.record.replugs.charge(&settings.allowance(), *now)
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
            settings.max_replugs,
            describe(call)
        );
        self.enter(State::ReplugVm, reason, Next::Call(call.clone()))
    }

    /// There is no call to make: waits for what is on its way, or names what is in the way.
    fn settle(&mut self, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
        let Situation { settings, now, view, .. } = self.situation;
        let faults = diagnosis.faults().collect::<Vec<_>>().join("; ");
        if diagnosis.unseen.iter().any(|port| port.is_active())
            && let Some(next) = push::rescan(self)
        {
            return next;
        }
        let waited = self.record.unseen_since.map(|since| (since, *now - since));
        match waited {
            Some((since, waited)) if waited < settings.hotplug_timeout => {
                self.enter(State::ConfigureVm, faults, self.watch(since))
            }
            None if diagnosis.stuck.is_empty() && !faults.is_empty() => {
                push::push_to_found_ports(self, server)
                    .unwrap_or_else(|| self.enter(State::Blocked, faults, Next::Idle))
            }
            None if faults.is_empty() => self.configure(server, diagnosis),
            // A round fails only on a reading of the router's own.
            _ if self.record.replugs.cooling(*now).is_none() && !view.is_direct() => Next::Read,
            _ => {
                let Cooling { until } = self.record.replugs.give_up(&settings.allowance(), *now);
                self.cool_down(server, diagnosis, until)
            }
        }
    }

    fn cool_down(&mut self, server: &Server, diagnosis: &Diagnosis<'_>, until: Time) -> Next {
        self.record.pass = None;
        let failed_calls = diagnosis.calls.first().map(|call| match &self.record.last_error {
            Some(error) => error.clone(),
            None => format!("max_replugs is used up; still to do: {call}"),
        });
        let mut causes: Vec<_> = failed_calls.into_iter().chain(diagnosis.faults()).collect();
        match escalation::escalate(self, server, diagnosis) {
            Ok(Next::Preflight(plan)) => {
                return self.enter(State::Cooldown, causes.join("; "), Next::Preflight(plan));
            }
            Ok(next) => return next,
            Err(why_not) => causes.extend(why_not.map(|why| format!("not escalated: {why}"))),
        }
        push::push_to_found_ports(self, server)
            .unwrap_or_else(|| self.enter(State::Cooldown, causes.join("; "), Next::Until(until)))
    }

    /// ConfigureVM, once the MACs match.
    fn configure(&mut self, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
        let Situation { spec, goal, view, settings, now, .. } = self.situation;
        if let Some(next) = push::push(self, server) {
            return next;
        }
        let traffic = Traffic::judge(spec, goal, view, diagnosis);
        let obstacles = traffic.obstacles().join("; ");
        // Neutron takes a while to report a port that has just been plugged.
        if !traffic.inactive.is_empty()
            && let Some(since) = self.record.last_call
            && *now - since < settings.hotplug_timeout
        {
            return self.enter(State::ConfigureVm, obstacles, self.watch(since));
        }
        if !obstacles.is_empty() {
            return self.enter(State::Blocked, obstacles, Next::Idle);
        }
        let record = &mut *self.record;
        record.rescanned = None;
        record.is_push_charged = false;
        record.last_error = None;
        record.last_call = None;
        record.hypervisor_refused = false;
        record.server_spec = None;
        record.boot_is_charged = false;
        if self.situation.now - *record.healthy_since.0.get_or_insert(self.situation.now)
            >= self.situation.settings.healthy_after
        {
            record.clear_counters();
        }
        self.enter(State::Configured, traffic.warnings().join("; "), Next::Idle)
    }
}

fn attached_fingerprint(view: &View) -> u64 {
    fingerprint(&view.attached().map(|port| &port.id).collect::<BTreeSet<_>>())
}
