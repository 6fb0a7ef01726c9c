//! Handing the guest its configuration, whenever it may lack the current one.

use super::document;
use super::facts::{Nic, Server};
use super::machine::{Machine, Next, Situation};
use super::record::{Change, Pushed, State};
use crate::budget::Cooling;
use crate::call::fingerprint;

/// `None` if nothing is to be pushed, or the guest has it.
pub(super) fn push(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    nics: &[Nic],
    guest_boot: Option<u64>,
) -> Option<Next> {
    let Situation { spec, goal, view, rules, now, .. } = machine.situation;
    let draft = goal.document.as_ref()?;
    let document = draft.complete(&spec.name, view, nics);
    let digest = fingerprint(&document);
    let boot = view.actions.as_ref().map(|log| {
        let last = log.iter().find(|action| action.is_boot());
        fingerprint(&(&server.id, last.map(|action| &action.request_id)))
    });
    let applied = document::is_applied(&document, nics);
    let may_hold = |pushed: &&mut Pushed| {
        pushed.document == digest
            && pushed.guest_boot == guest_boot
            && !pushed.superseded
            && applied != Some(false)
    };
    if let Some(pushed) = machine.record.pushed.as_mut().filter(may_hold) {
        if boot.map_or(pushed.server_updated == server.updated, |boot| boot == pushed.boot) {
            pushed.server_updated = server.updated;
            pushed.applied = applied == Some(true);
            return None;
        } else if boot.is_none() {
            return Some(Next::Look);
        }
    }

    let is_change = machine.record.pushed.as_ref().is_some_and(|last| last.document != digest);
    if is_change && draft.is_from_one_sweep()
        || document::lacks_router_address(&document, goal, view)
    {
        let reason = "waiting for the next sweep, as the last may have missed something";
        return Some(machine.enter(State::ConfigureVm, reason, Next::Rest));
    }
    if machine.record.offered.is_some_and(|offered| offered != digest) {
        machine.record.pushes.new_goal(*now);
    }
    if machine.record.pushes.cooling(*now).is_none()
        && let Some(next) =
            machine.wait_before_call(State::ConfigureVm, "push the configuration", None)
    {
        return Some(next);
    }
    if let Err(Cooling { until }) = machine.record.pushes.charge(&rules.allowance(), *now) {
        let cause = machine.record.last_error.clone();
        let cause = cause.unwrap_or(
            "the guest accepts its configuration, but does not keep the addresses".into(),
        );
        return Some(machine.enter(State::Cooldown, cause, Next::Until(until)));
    }
    machine.record.offered = Some(digest);
    if let Some(earlier) = &mut machine.record.pushed {
        earlier.superseded = true;
    }
    let version = Pushed {
        document: digest,
        boot: boot.unwrap_or_default(),
        guest_boot,
        server_updated: server.updated,
        ..Pushed::default()
    };
    let push = Next::Call(Change::Push { document, version });
    Some(machine.enter(State::ConfigureVm, "pushing the configuration", push))
}
