//! Whether a router's VM may be rebooted or replaced, and the first call if so.

use super::disruption::{self, Preflight, PreflightPlan, Stage};
use super::facts::{Port, Server};
use super::machine::{Machine, Next, Situation};
use super::ports::{Diagnosis, has_worked};
use super::record::{Change, PortStatus};
use crate::config::Escalate;
use crate::hold::Hold;

/// Disrupts the VM after a failed round, if that is allowed and can help. The error is the
/// reason why not, if the operator should be told one.
pub(super) fn escalate(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    diagnosis: &Diagnosis<'_>,
) -> Result<Next, Option<String>> {
    let Situation { spec, rules, view, .. } = machine.situation;
    let round = machine.record.replugs.failed_rounds();
    if spec.policy.escalate == Escalate::Never {
        return Err(None);
    }
    if machine.record.escalated_round >= round {
        return Err(machine.record.not_escalated.clone());
    }
    let hotplugs = || {
        diagnosis
            .calls
            .iter()
            .filter(|call| matches!(call, Change::Attach { .. } | Change::Detach { .. }))
    };
    let guest_lacks = diagnosis.unseen.iter().any(|port| port.is_active());
    if !(guest_lacks || machine.record.hypervisor_refused && hotplugs().next().is_some()) {
        return Err(Some("neither a reboot nor a new VM cures this".into()));
    }
    if let Some(port) = view.attached().find(|port| !has_worked(port, machine.record)) {
        return Err(Some(format!(
            "port {} may be unbound, and the VM would not come back",
            port.label()
        )));
    }
    let reboot = machine.record.reboots < rules.max_reboots;
    if !reboot
        && (spec.policy.escalate == Escalate::Reboot || machine.record.boots >= rules.max_boots)
    {
        return Err(Some("every reboot and replacement allowed has been tried".into()));
    }
    veto(machine, server, false).map_err(Some)?;
    let networks = hotplugs()
        .filter_map(|call| view.port(call.subject()?))
        .map(|port| port.network_id.clone())
        .collect();
    let begun = begin(
        machine,
        server,
        PreflightPlan { probe_host: true, networks, needs_server_spec: !reboot, image: None },
        false,
    );
    if !matches!(begun, Ok(Next::Preflight(_))) {
        machine.record.escalated_round = round;
        machine.record.not_escalated = begun.as_ref().err().cloned();
    }
    begun.map_err(Some)
}

/// Carries out the operator's `router rebuild`, or drops it with the reason.
pub(super) fn rebuild(machine: &mut Machine<'_, '_>, server: &Server) -> Option<Next> {
    let image = machine.record.rebuild.as_ref()?.image.clone();
    // A pause is a veto below. The other holds pass by themselves, so the request waits.
    if let Some(hold) = machine.situation.hold
        && hold != Hold::Paused
    {
        return Some(machine.hold_back(machine.record.state, hold, "replace the server"));
    }
    let plan = PreflightPlan { needs_server_spec: true, image, ..PreflightPlan::default() };
    let begun = veto(machine, server, true).and_then(|()| begin(machine, server, plan, true));
    match &begun {
        Ok(Next::Preflight(_)) => {}
        Ok(_) => {
            machine.record.rebuild = None;
            machine.record.not_escalated = None;
        }
        Err(why) => machine.record.give_up_rebuild(why),
    }
    begun.ok()
}

/// Fails with the reason if the server may not be disrupted now. `asked`: by the operator.
pub(super) fn veto(machine: &Machine<'_, '_>, server: &Server, asked: bool) -> Result<(), String> {
    // A server that is off carries no traffic that its partner would have to take over.
    let is_off = ["ERROR", "SHUTOFF"].contains(&server.status.as_str());
    if server.locked {
        Err("the server is locked".into())
    } else if server.task.is_some() {
        Err("the server is busy".into())
    } else if let Some(hold) = machine.hold() {
        Err(hold.to_string())
    } else if !is_off && let Some(veto) = machine.situation.pair_veto {
        Err(veto.into())
    } else if !asked && let Some(veto) = machine.situation.fleet_veto {
        Err(veto.into())
    } else {
        Ok(())
    }
}

/// What the preflight check found, if it has just been made, and for this very plan.
pub(super) fn preflight_result(
    machine: &Machine<'_, '_>,
    plan: &PreflightPlan,
) -> Option<Preflight> {
    machine.situation.preflight.filter(|(made, _)| made == plan).map(|(_, found)| found.clone())
}

/// Asks for the preflight check, and when that has passed, charges and makes the first call.
fn begin(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    plan: PreflightPlan,
    asked: bool,
) -> Result<Next, String> {
    if let Some(port) = machine
        .situation
        .view
        .attached()
        .find(|port| plan.needs_server_spec && !survives_deletion(machine, port, server))
    {
        return Err(format!("Nova may delete port {} with the server", port.label()));
    }
    let Some(preflight) = preflight_result(machine, &plan) else {
        return Ok(Next::Preflight(plan));
    };
    let Some(mut server_spec) = preflight? else {
        machine.record.reboots += 1;
        machine.record.server_spec = None;
        return Ok(disruption::start_stage(machine, Stage::Rebooting, asked, Change::Reboot));
    };
    // A server that failed to boot has given its ports back.
    server_spec.ports =
        machine.record.server_spec.iter().flat_map(|saved| saved.ports.clone()).collect();
    if machine.situation.view.attached().next().is_some() {
        server_spec.ports = machine.situation.view.attached().map(|port| port.id.clone()).collect();
    }
    if disruption::boot_ports(machine, &server_spec).is_empty() {
        return Err("it has no port with an address to boot a new VM with".into());
    }
    machine.record.server_spec = Some(server_spec);
    machine.record.boots = if asked { 1 } else { machine.record.boots + 1 };
    machine.record.boot_is_charged = true;
    Ok(match server.status.as_str() {
        "ACTIVE" => disruption::start_stage(machine, Stage::Stopping, asked, Change::Stop),
        _ => disruption::start_stage(machine, Stage::Deleting, asked, Change::DeleteServer),
    })
}

/// Nova deletes, with a server, the ports that it made for it or failed to bind to it. It does
/// not say which those are, but it cannot have made a port that is older than the server.
fn survives_deletion(machine: &Machine<'_, '_>, port: &Port, server: &Server) -> bool {
    let is_older = port
        .created_at
        .zip(server.created)
        .is_some_and(|(made, booted)| made < booted || made == booted && !port.name.is_empty());
    match machine.record.managed.get(&port.id) {
        Some(PortStatus::Plugged) => true,
        Some(PortStatus::BindingFailed | PortStatus::Doubtful) => false,
        _ => {
            has_worked(port, machine.record)
                && (is_older || port.was_made_for(&machine.situation.spec.name))
        }
    }
}
