//! The router's state machine: ConfigureVM, ReplugVM and the cooldown that ends their loop.

use super::change::Change;
use super::facts::{Guest, Server};
use super::machine::{Machine, Next, Situation};
use super::ports::{self, Diagnosis};
use super::record::{Hotplug, PortStatus, Record};
use super::traffic::Traffic;
use super::{creation, disruption, escalation, noting, push};
use crate::bounds::budget::Cooling;
use crate::model::router::State;
use crate::time::Time;

pub const IN_DEBUG: &str = "the agent leaves it alone until `router manage`";
const NO_PORTS: &str = "Neutron suddenly lists none of its ports";

/// Decides the router's next step, and notes in `record` what that costs.
pub fn step(record: &mut Record, situation: &Situation<'_>) -> Next {
    decide(&mut Machine { record, situation })
}

fn decide(machine: &mut Machine<'_, '_>) -> Next {
    let Situation { spec, goal, view, .. } = machine.situation;
    expire_rebuild(machine);
    if machine.record.is_in_debug {
        return machine.enter(State::Debug, IN_DEBUG, Next::Idle);
    }
    if let Some(refusal) = &goal.refusal {
        machine.record.give_up_rebuild(refusal);
        return machine.enter(State::Blocked, refusal, Next::Idle);
    }
    machine.record.place = Some(goal.place);
    // Remember each listed port, even while there is no VM: a port that has once been listed may be
    // detached when it is no longer listed.
    for port in goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view)) {
        if !machine.record.managed.contains_key(&port.id) {
            machine.record.managed.insert(port.id.clone(), PortStatus::Listed);
        }
    }
    if let Some(next) = disruption::advance(machine) {
        return next;
    }
    // A rebuild whose call was lost is pending again, and may be too old by now.
    expire_rebuild(machine);
    let Some(server) = &view.server else { return creation::create(machine) };
    if view.ports.is_empty() && !machine.record.managed.is_empty() {
        return machine.enter(State::Unknown, NO_PORTS, Next::Idle);
    }
    machine.record.adopt(spec, &server.id);
    noting::note_goal(machine);
    noting::note_ports(machine);
    if let Some(next) = noting::watch_hotplug(machine) {
        return next;
    }
    noting::note_log(machine);
    if let Some(next) = escalation::rebuild(machine, server) {
        return next;
    }
    if let Some(outage) = server.outage() {
        return machine.enter(State::Blocked, outage, Next::Idle);
    }

    // Nova does not say whether a disabled host is alive. A direct reading probes the host.
    if server.may_hide_dead_host() && spec.policy.guest.is_none() && !view.is_direct() {
        return Next::Read;
    }

    let mut diagnosis =
        ports::diagnose(spec, goal, view, machine.record, machine.situation.settings.max_nics);
    match &view.guest {
        Guest::NotAsked if spec.policy.guest.is_some() => return Next::AskGuest,
        Guest::Silent(cause) => {
            // While the guest is silent, only its management port may be attached.
            diagnosis.calls.retain(|call| {
                matches!(call, Change::Attach { .. }) && call.subject() == goal.management.as_ref()
            });
            if diagnosis.calls.is_empty() {
                return machine.enter(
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
    noting::note_found(machine, &diagnosis);
    if !diagnosis.calls.is_empty() {
        return replug(machine, server, &diagnosis);
    }
    machine.record.pass = None;
    settle(machine, server, &diagnosis)
}

fn expire_rebuild(machine: &mut Machine<'_, '_>) {
    let now = machine.situation.now;
    if machine.record.rebuild.as_ref().is_some_and(|rebuild| rebuild.expires() <= now) {
        machine.record.give_up_rebuild("the request expired before it could begin; ask again");
    }
}

/// ReplugVM. A pass is charged before its first call, and touches each port once.
fn replug(machine: &mut Machine<'_, '_>, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
    let Situation { settings, view, now, .. } = machine.situation;
    let is_new = |call: &&Change| {
        machine
            .record
            .pass
            .as_ref()
            .zip(call.subject())
            .is_some_and(|(pass, id)| !pass.contains(id))
    };
    let call = diagnosis.calls.iter().find(is_new).unwrap_or_else(|| {
        machine.record.pass = None;
        &diagnosis.calls[0]
    });
    if let Some(until) = machine.record.replugs.cooling(*now) {
        return cool_down(machine, server, diagnosis, until);
    }
    let describe = |call: &Change| match call.subject().and_then(|id| view.port(id)) {
        Some(port) => format!("{} {}", call.name().trim_end_matches("_port"), port.label()),
        None => call.to_string(),
    };
    let intent = diagnosis.calls.iter().map(describe).collect::<Vec<_>>().join(", ");
    if let Some(next) = machine.wait_before_call(State::ReplugVm, &intent, Some(server)) {
        return next;
    }
    if machine.record.pass.is_none()
        && let Err(Cooling { until }) = machine.record.replugs.charge(&settings.allowance(), *now)
    {
        return cool_down(machine, server, diagnosis, until);
    }
    machine.record.pass.get_or_insert_default().extend(call.subject().cloned());
    if let Change::Attach { port } | Change::Detach { port } = call {
        let attach = matches!(call, Change::Attach { .. });
        machine.record.hotplug = Some(Hotplug { port: port.clone(), attach, since: *now });
    }
    let reason = format!(
        "pass {} of {}: {}",
        machine.record.replugs.spent(),
        settings.max_replugs,
        describe(call)
    );
    machine.enter(State::ReplugVm, reason, Next::Call(call.clone()))
}

/// No port call is needed: waits for NICs to appear, reports what blocks the router, or goes on to
/// configure the guest.
fn settle(machine: &mut Machine<'_, '_>, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
    let Situation { settings, now, view, .. } = machine.situation;
    let faults = diagnosis.faults().collect::<Vec<_>>().join("; ");
    if diagnosis.unseen.iter().any(|port| port.is_active())
        && let Some(next) = push::rescan(machine)
    {
        return next;
    }
    let waited = machine.record.unseen_since.map(|since| (since, *now - since));
    match waited {
        Some((since, waited)) if waited < settings.hotplug_timeout => {
            machine.enter(State::ConfigureVm, faults, machine.watch(since))
        }
        None if diagnosis.stuck.is_empty() && !faults.is_empty() => {
            push::push_to_found_ports(machine, server)
                .unwrap_or_else(|| machine.enter(State::Blocked, faults, Next::Idle))
        }
        None if faults.is_empty() => configure(machine, server, diagnosis),
        // A sweep's view may be stale, so read the router directly before counting a failed round.
        _ if machine.record.replugs.cooling(*now).is_none() && !view.is_direct() => Next::Read,
        _ => {
            let Cooling { until } = machine.record.replugs.give_up(&settings.allowance(), *now);
            cool_down(machine, server, diagnosis, until)
        }
    }
}

fn cool_down(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    diagnosis: &Diagnosis<'_>,
    until: Time,
) -> Next {
    machine.record.pass = None;
    let failed_calls = diagnosis.calls.first().map(|call| match &machine.record.last_error {
        Some(error) => error.clone(),
        None => format!("max_replugs is used up; still to do: {call}"),
    });
    let mut causes: Vec<_> = failed_calls.into_iter().chain(diagnosis.faults()).collect();
    match escalation::escalate(machine, server, diagnosis) {
        Ok(Next::Preflight(plan)) => {
            return machine.enter(State::Cooldown, causes.join("; "), Next::Preflight(plan));
        }
        Ok(next) => return next,
        Err(why_not) => causes.extend(why_not.map(|why| format!("not escalated: {why}"))),
    }
    push::push_to_found_ports(machine, server)
        .unwrap_or_else(|| machine.enter(State::Cooldown, causes.join("; "), Next::Until(until)))
}

/// ConfigureVM, once the MACs match.
fn configure(machine: &mut Machine<'_, '_>, server: &Server, diagnosis: &Diagnosis<'_>) -> Next {
    let Situation { spec, goal, view, settings, now, .. } = machine.situation;
    if let Some(next) = push::push(machine, server) {
        return next;
    }
    let traffic = Traffic::judge(spec, goal, view, diagnosis);
    let obstacles = traffic.obstacles().join("; ");
    // Neutron takes a while to report a port that has just been plugged.
    if !traffic.inactive.is_empty()
        && let Some(since) = machine.record.last_call
        && *now - since < settings.hotplug_timeout
    {
        return machine.enter(State::ConfigureVm, obstacles, machine.watch(since));
    }
    if !obstacles.is_empty() {
        return machine.enter(State::Blocked, obstacles, Next::Idle);
    }
    let record = &mut *machine.record;
    record.rescanned = None;
    record.is_push_charged = false;
    record.last_error = None;
    record.last_call = None;
    record.hypervisor_refused = false;
    record.server_spec = None;
    record.boot_is_charged = false;
    if machine.situation.now - *record.healthy_since.0.get_or_insert(machine.situation.now)
        >= machine.situation.settings.healthy_after
    {
        record.clear_counters();
    }
    machine.enter(State::Configured, traffic.warnings().join("; "), Next::Idle)
}
