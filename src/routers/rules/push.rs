//! Handing the guest its configuration, whenever it may lack the current one.

use std::collections::BTreeMap;

use super::change::{Change, Pushed};
use super::facts::{Guest, Server};
use super::machine::{Machine, Next, Situation};
use super::{astara, linux};
use crate::bounds::budget::Cooling;
use crate::model::call::fingerprint;
use crate::model::router::State;

/// `None` if nothing is to be pushed, or the guest has it.
pub(super) fn push(machine: &mut Machine<'_, '_>, server: &Server) -> Option<Next> {
    let Situation { spec, goal, view, .. } = machine.situation;
    let Guest::Sees { nics, boot: guest_boot, linux } = &view.guest else { return None };
    let document = goal.document.as_ref()?.with_macs(&spec.name, view);

    // A Linux guest shows all that it has, so what it was sent before does not matter.
    if let Some(observed) = linux {
        let version = Pushed { document: fingerprint(&document), ..Pushed::default() };
        let plan = linux::plan(&document, observed);
        if plan.fixes.is_empty() {
            machine.record.pushed = Some(Pushed { applied: true, ..version });
            return None;
        }
        let digest = version.document;
        let change = Change::Configure { script: plan.script(), version };
        return send(machine, digest, change, Some(&plan.summary()));
    }

    let boot = view.actions.as_ref().map(|log| {
        let last = log.iter().find(|action| action.is_boot());
        fingerprint(&(&server.id, last.map(|action| &action.request_id)))
    });
    let revisions: BTreeMap<_, _> =
        view.attached().map(|port| (&port.id, port.revision_number)).collect();
    let json = astara::render(&document, nics);
    let version = Pushed {
        document: fingerprint(&json),
        boot: boot.unwrap_or_default(),
        guest_boot: *guest_boot,
        server_updated: server.updated,
        port_revisions: Some(fingerprint(&revisions)),
        ..Pushed::default()
    };
    let applied = document.is_applied(nics);
    let may_hold = |pushed: &&mut Pushed| {
        pushed.document == version.document
            && pushed.guest_boot == version.guest_boot
            && !pushed.superseded
            && applied != Some(false)
    };
    if let Some(pushed) = machine.record.pushed.as_mut().filter(may_hold) {
        let is_unchanged = pushed.server_updated == version.server_updated
            && pushed.port_revisions == version.port_revisions;
        if boot.map_or(is_unchanged, |boot| boot == pushed.boot) {
            pushed.server_updated = version.server_updated;
            pushed.port_revisions = version.port_revisions;
            pushed.applied = applied == Some(true);
            return None;
        } else if boot.is_none() {
            return Some(Next::Read);
        }
    }
    send(machine, version.document, Change::Push { document: json, version }, None)
}

/// Keeps the other ports of a Linux guest working while one of them is out of order.
pub(super) fn push_to_found_ports(machine: &mut Machine<'_, '_>, server: &Server) -> Option<Next> {
    let Situation { spec, goal, hold, now, .. } = machine.situation;
    let may_push = spec.policy.configures_linux()
        && goal.gaps.is_empty()
        && hold.is_none()
        && machine.record.pushes.cooling(*now).is_none();
    if may_push { push(machine, server) } else { None }
}

/// Has a Linux guest look for a NIC that it lacks, once each time that one goes missing.
pub(super) fn rescan(machine: &mut Machine<'_, '_>) -> Option<Next> {
    let Situation { spec, settings, now, .. } = machine.situation;
    if !spec.policy.configures_linux()
        || machine.record.rescanned == machine.record.unseen_since
        || machine.record.rescans.cooling(*now).is_some()
    {
        return None;
    }
    let intent = "rescan the guest's PCI bus for a NIC that it lacks";
    if let Some(next) = machine.wait_before_call(State::ConfigureVm, intent, None) {
        return Some(next);
    }
    machine.record.rescans.charge(&settings.allowance(), *now).ok()?;
    machine.record.rescanned = machine.record.unseen_since;
    let reason = "rescanning the guest's PCI bus for a NIC that it lacks";
    Some(machine.enter(State::ConfigureVm, reason, Next::Call(Change::Rescan)))
}

/// Charges the push, or waits. `differences` says what is wrong in the guest, where that is known.
fn send(
    machine: &mut Machine<'_, '_>,
    digest: u64,
    change: Change,
    differences: Option<&str>,
) -> Option<Next> {
    let Situation { goal, view, settings, now, .. } = machine.situation;
    let document = goal.document.as_ref()?;

    let detail = differences.map(|text| format!(" ({text})")).unwrap_or_default();
    let is_change = machine.record.pushed.as_ref().is_some_and(|last| last.document != digest);
    let is_partial =
        goal.neutron_router.as_ref().is_some_and(|id| document.lacks_an_address_of(id, view));
    if is_change && !document.is_from_two_sweeps || is_partial {
        let reason = "waiting for the next sweep, as the last may have missed something";
        return Some(machine.enter(State::ConfigureVm, reason, Next::Idle));
    }
    if machine.record.offered.is_some_and(|offered| offered != digest) {
        machine.record.pushes.new_goal(*now);
    }
    // The router's first push is free, and so is the one that completes a replug, reboot or
    // rebuild.
    let is_charged = machine.record.is_push_charged || machine.record.offered.is_none();
    if (is_charged || machine.record.pushes.cooling(*now).is_none())
        && let Some(next) = machine.wait_before_call(
            State::ConfigureVm,
            &format!("push the configuration{detail}"),
            None,
        )
    {
        return Some(next);
    }
    if !is_charged
        && let Err(Cooling { until }) = machine.record.pushes.charge(&settings.allowance(), *now)
    {
        let cause = match (&machine.record.last_error, differences) {
            (Some(error), _) => error.clone(),
            (None, Some(text)) => format!("the guest keeps losing its configuration: {text}"),
            (None, None) => {
                "the guest accepts its configuration, but does not keep the addresses".into()
            }
        };
        return Some(machine.enter(State::Cooldown, cause, Next::Until(until)));
    }
    machine.record.offered = Some(digest);
    machine.record.is_push_charged = false;
    machine.record.doubt_push();
    let reason = format!("pushing the configuration{detail}");
    Some(machine.enter(State::ConfigureVm, reason, Next::Call(change)))
}
