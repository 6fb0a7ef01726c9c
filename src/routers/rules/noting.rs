//! Bringing a router's record up to date with a reading, before anything is decided.

use std::collections::BTreeSet;

use super::facts::{Action, View};
use super::machine::{Machine, Next, Situation};
use super::ports::{self, Diagnosis};
use super::record::{Hotplug, PortStatus};
use crate::model::call::fingerprint;
use crate::model::router::State;

/// What has entered the server's log since it was last accounted for.
fn new_actions<'a>(machine: &Machine<'a, '_>) -> &'a [Action] {
    let log = machine.situation.view.actions.as_deref().unwrap_or_default();
    let is_known =
        |action: &Action| Some(&action.request_id) == machine.record.last_action.as_ref();
    &log[..log.iter().position(is_known).unwrap_or(log.len())]
}

/// Accounts for the new entries of the server's log. Any attach may have undone a part of a push.
pub(super) fn note_log(machine: &mut Machine<'_, '_>) {
    if new_actions(machine).iter().any(|action| action.is_attach() && action.message.is_none()) {
        machine.record.doubt_push();
    }
    if let Some(newest) = new_actions(machine).first() {
        machine.record.last_action = Some(newest.request_id.clone());
    }
}

pub(super) fn note_goal(machine: &mut Machine<'_, '_>) {
    let Situation { spec, goal, now, .. } = machine.situation;
    let record = &mut *machine.record;
    let slots: BTreeSet<_> = goal.slots.iter().collect();
    let current = Some(fingerprint(&(slots, spec.policy.exclusive, spec.policy.release_ports)));
    if goal.gaps.is_empty() && record.goal != current {
        match record.goal {
            // The last goal was reached without a failure, so the new goal gets a full set of
            // passes.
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

pub(super) fn note_ports(machine: &mut Machine<'_, '_>) {
    let Situation { spec, goal, view, .. } = machine.situation;
    note_proof(machine);
    // Whoever sent it, Nova's log does not say which port a failed attach was for.
    let is_plug = |action: &&Action| action.is_attach() || action.plugs_every_port();
    let last_plug = new_actions(machine).iter().find(is_plug);
    let has_failed_attach = machine.record.hotplug.is_none()
        && last_plug.is_some_and(|action| action.is_attach() && action.message.is_some());
    let record = &mut *machine.record;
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
        // An attach or detach of this port is still being followed.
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
fn note_proof(machine: &mut Machine<'_, '_>) {
    let view = machine.situation.view;
    let done = || new_actions(machine).iter().filter(|action| action.message.is_none());
    let has_booted = done().any(Action::is_boot);
    let has_plugged_all = done().any(Action::plugs_every_port);
    let has_attached = done().any(Action::is_attach);
    let record = &mut *machine.record;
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

pub(super) fn note_found(machine: &mut Machine<'_, '_>, diagnosis: &Diagnosis<'_>) {
    for port in &diagnosis.found {
        let status = machine.record.managed.entry(port.id.clone()).or_insert(PortStatus::Listed);
        *status = match *status {
            PortStatus::Listed => PortStatus::Working,
            // A port in these states counts as found only if the guest has reported its NIC.
            PortStatus::BindingFailed | PortStatus::Doubtful => PortStatus::Recovered,
            other => other,
        };
    }
    machine.record.unseen_since = (!diagnosis.unseen.is_empty())
        .then(|| machine.record.unseen_since.unwrap_or(machine.situation.now));
}

/// Follows an attach or detach to its end. It is never sent twice in a pass.
pub(super) fn watch_hotplug(machine: &mut Machine<'_, '_>) -> Option<Next> {
    let Hotplug { port: id, attach, since } = machine.record.hotplug.clone()?;
    let Situation { view, settings, now, .. } = machine.situation;
    if !view.is_direct() {
        return Some(Next::Read);
    }
    let (verb, action) =
        if attach { ("attach", "attach_interface") } else { ("detach", "detach_interface") };
    let port = view.port(&id).filter(|port| view.is_attached(port));
    let failed =
        new_actions(machine).iter().any(|entry| entry.action == action && entry.message.is_some());
    // A port is ACTIVE before its attach has ended, and Nova's log may yet show that failing.
    let mut since_boot = new_actions(machine).iter().take_while(|entry| !entry.plugs_every_port());
    let is_running = port.is_some() && since_boot.any(|entry| entry.is_running);
    let has_lasted = *now - since >= settings.retry_delay.min(settings.hotplug_timeout);
    let is_done = if attach {
        has_lasted && !is_running && !failed && port.is_some_and(|port| port.is_active())
    } else {
        port.is_none()
    };
    let is_late = *now - since >= settings.hotplug_timeout;
    if is_running && is_late && machine.record.rebuild.is_none() {
        let reason = format!(
            "Nova has not ended the attach of port {id}; check the compute host, and if the \
             attach is lost, stop and start the server"
        );
        return Some(machine.enter(State::Blocked, reason, Next::Idle));
    }
    if !is_done && !failed && !is_late {
        let mut reason = format!("waiting for the {verb} of port {id}");
        if attach && let Some(error) = &machine.record.last_error {
            reason += &format!(" ({error})");
        }
        return Some(machine.enter(State::ReplugVm, reason, machine.watch(since)));
    }
    let record = &mut *machine.record;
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

fn attached_fingerprint(view: &View) -> u64 {
    fingerprint(&view.attached().map(|port| &port.id).collect::<BTreeSet<_>>())
}
