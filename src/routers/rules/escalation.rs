//! Whether a router's VM may be rebooted or replaced, and the first call if so.

use super::change::Change;
use super::creation;
use super::disruption;
use super::facts::Server;
use super::machine::{Machine, Next, Situation};
use super::ports::{Diagnosis, attach_failed, has_worked};
use super::preflight::{PreflightPlan, Probe, Purpose};
use super::stage::Stage;
use crate::config::Escalate;

/// Disrupts the VM after a failed round, if that is allowed and can help. The error is the
/// reason why not, if the operator should be told one.
pub(super) fn escalate(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    diagnosis: &Diagnosis<'_>,
) -> Result<Next, Option<String>> {
    let Situation { spec, settings, view, .. } = machine.situation;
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
    check_bindings(machine, server).map_err(Some)?;
    let reboot = machine.record.reboots < settings.max_reboots;
    if !reboot
        && (spec.policy.escalate == Escalate::Reboot || machine.record.boots >= settings.max_boots)
    {
        return Err(Some("every reboot and replacement allowed has been tried".into()));
    }
    machine.veto(server, false).map_err(Some)?;
    let networks = hotplugs()
        .filter_map(|call| view.port(call.subject()?))
        .map(|port| port.network_id.clone())
        .collect();
    let purpose =
        if reboot { Purpose::Reboot } else { Purpose::Rebuild { image: spec.image.clone() } };
    let plan = PreflightPlan { purpose, probe: Probe::Required, networks };
    let begun = begin(machine, plan);
    if !matches!(begun, Ok(Next::Preflight(_))) {
        machine.record.escalated_round = round;
        machine.record.not_escalated = begun.as_ref().err().cloned();
    }
    begun.map_err(Some)
}

/// Asks for the preflight check, and when that has passed, charges and makes the call.
fn begin(machine: &mut Machine<'_, '_>, plan: PreflightPlan) -> Result<Next, String> {
    let Some(preflight) = machine.preflight_result(&plan) else {
        return Ok(Next::Preflight(plan));
    };
    let image = preflight?.image;
    machine.record.server_spec = None;
    Ok(if plan.purpose == Purpose::Reboot {
        machine.record.reboots += 1;
        disruption::start_stage(machine, Stage::Rebooting, false, Change::Reboot)
    } else {
        machine.record.boots += 1;
        disruption::start_stage(machine, Stage::RebuildSent, false, Change::Rebuild { image })
    })
}

/// Carries out the operator's `router rebuild`, or drops it with the reason.
pub(super) fn rebuild(machine: &mut Machine<'_, '_>, server: &Server) -> Option<Next> {
    let request = machine.record.rebuild.clone()?;
    let begun = if request.server.as_ref().is_some_and(|id| *id != server.id) {
        Err("the router has another server than when this was asked; ask again".into())
    } else if let Some(hold) = machine.situation.hold {
        Ok(machine.hold_back(machine.record.state, hold, "rebuild the server"))
    } else {
        begin_asked(machine, server, request.image)
    };
    if let Err(why) = &begun {
        machine.record.give_up_rebuild(why);
    }
    begun.ok()
}

fn begin_asked(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    asked_image: Option<String>,
) -> Result<Next, String> {
    let Situation { spec, view, .. } = machine.situation;
    machine.veto(server, true)?;
    check_bindings(machine, server)?;
    // Nova cannot rebuild a server whose build failed, so one that we made is made again.
    let mut successor = None;
    if server.has_never_booted() && view.attached().next().is_none() {
        let is_ours = machine.record.created_by_agent || machine.record.server_spec.is_some();
        successor = creation::server_spec(machine);
        if !is_ours || successor.is_none() {
            return Err("the server has never booted, so Nova cannot rebuild it; delete it, and set image and flavor".into());
        }
    }
    let plan = PreflightPlan {
        purpose: Purpose::Rebuild { image: asked_image.clone().or(spec.image.clone()) },
        // A dead host would carry out the rebuild whenever it returns.
        probe: if server.status == "ACTIVE" { Probe::Lenient } else { Probe::Skip },
        networks: Vec::new(),
    };
    let Some(preflight) = machine.preflight_result(&plan) else {
        return Ok(Next::Preflight(plan));
    };
    let image = preflight?.image;
    let request = machine.record.rebuild.take();
    machine.record.not_escalated = None;
    machine.record.boots = 1;
    machine.record.server_spec = successor;
    if let Some(server_spec) = &mut machine.record.server_spec {
        server_spec.image = image;
        server_spec.is_from_settings &= asked_image.is_none();
        machine.record.boot_is_charged = true;
        return Ok(disruption::start_stage(machine, Stage::Deleting, true, Change::DeleteServer));
    }
    let next =
        disruption::start_stage(machine, Stage::RebuildSent, true, Change::Rebuild { image });
    if let Some(disruption) = &mut machine.record.disruption {
        disruption.request = request;
    }
    Ok(next)
}

/// A hard reboot or a rebuild with an unbound port leaves the server in ERROR.
fn check_bindings(machine: &Machine<'_, '_>, server: &Server) -> Result<(), String> {
    for port in machine.situation.view.attached() {
        // Every port of a server that is off is DOWN, so there only a known failure counts.
        let may_be_unbound = if server.status == "ACTIVE" {
            !has_worked(port, machine.record)
        } else {
            !port.is_bound() && attach_failed(port, machine.record.managed.get(&port.id).copied())
        };
        if may_be_unbound {
            let label = port.label();
            return Err(format!("port {label} may be unbound, and the VM would not come back"));
        }
    }
    Ok(())
}
