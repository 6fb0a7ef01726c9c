//! Following a hard reboot, a rebuild or a new VM to its end.
//!
//! ```text
//! Rebooting ----------------------------------------> Booting
//! RebuildSent -> Rebuilding -> Starting, if stopped -> Booting -> RebuildSent, while boots are left
//! (no server) -> Creating ---------------------------> Booting -> Deleting, if it never booted
//! ```

use super::change::Change;

use super::facts::{Guest, Server};
use super::machine::{Machine, Next, Situation};
use super::preflight::{PreflightPlan, Probe, Purpose};
use super::record::PortStatus;
use super::stage::{Disruption, Stage};
use crate::bounds::budget::Budget;
use crate::config::Escalate;
use crate::limits;
use crate::model::router::State;
use crate::time::Time;

/// The calls that may be made to start a rebuilt server.
const STARTS: u32 = 3;

fn enter_stage<'m>(
    machine: &'m mut Machine<'_, '_>,
    stage: Stage,
    asked: bool,
) -> &'m mut Disruption {
    let last = machine.record.disruption.take();
    let tries = last.as_ref().filter(|last| last.stage == stage).map_or(0, |last| last.tries);
    machine.record.disruption.insert(Disruption {
        stage,
        since: machine.situation.now,
        asked,
        tries,
        refused: false,
        image: last.and_then(|last| last.image),
        earlier_rebuild: None,
        request: None,
    })
}

pub(super) fn start_stage(
    machine: &mut Machine<'_, '_>,
    stage: Stage,
    asked: bool,
    change: Change,
) -> Next {
    let view = machine.situation.view;
    let disruption = enter_stage(machine, stage, asked);
    disruption.tries += 1;
    if let Change::Rebuild { image } = &change {
        disruption.image = Some(image.clone());
        disruption.earlier_rebuild = view.last_rebuild().map(|action| action.request_id.clone());
    }
    machine.record.vms_made += u32::from(change.makes_vm());
    machine.record.is_push_charged = true;
    let state = if stage == Stage::Rebooting { State::Rebooting } else { State::Replacing };
    machine.enter(state, change.to_string(), Next::Call(change))
}

/// Starts the stage once nothing holds the call back.
fn start_when_allowed(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    stage: Stage,
    change: Change,
) -> Next {
    let asked = machine.record.disruption.as_ref().is_some_and(|disruption| disruption.asked);
    match machine.wait_before_call(State::Replacing, &change.to_string(), Some(server)) {
        Some(next) => next,
        None => start_stage(machine, stage, asked, change),
    }
}

pub(super) fn out_of_boots(machine: &mut Machine<'_, '_>) -> Next {
    let cause =
        machine.record.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    machine.enter(
        State::Blocked,
        format!("{} boots have failed (max_boots){cause}", machine.record.boots),
        Next::Idle,
    )
}

/// Moves a disruption on. `None` if there is none, or it is over.
pub(super) fn advance(machine: &mut Machine<'_, '_>) -> Option<Next> {
    let Disruption { stage, since, asked, tries, refused, earlier_rebuild, .. } =
        machine.record.disruption.clone()?;
    let Situation { view, settings, now, .. } = machine.situation;
    // A sweep's listing cannot prove that a server is gone or has failed, so read it directly.
    if !view.is_direct() {
        return Some(Next::Read);
    }
    let late = *now - since >= settings.boot_timeout;
    let wait = |machine: &mut Machine<'_, '_>, state, what: &str| {
        Some(machine.enter(
            state,
            format!("waiting for the server to {what}"),
            machine.watch(since),
        ))
    };
    let move_to = |machine: &mut Machine<'_, '_>, stage| {
        enter_stage(machine, stage, asked);
        advance(machine)
    };
    let Some(server) = &view.server else {
        // If the create's response was lost, the server can only be found by name, and a listing
        // may miss it. So after `boot_timeout`, look several more times before giving up.
        if stage == Stage::Creating && !refused && !(late && tries > limits::UNCLEAR_CALLS) {
            if late && let Some(disruption) = &mut machine.record.disruption {
                disruption.tries += 1;
            }
            return wait(machine, State::Replacing, "appear");
        }
        machine.record.disruption = None;
        return None;
    };
    let is_idle = server.task.is_none();
    let is_stopped = server.status == "SHUTOFF";
    let has_tries_left = tries < limits::UNCLEAR_CALLS;
    let logged = view.last_rebuild();
    let is_logged =
        logged.is_some_and(|action| Some(&action.request_id) != earlier_rebuild.as_ref());
    let has_failed = is_logged && logged.is_some_and(|action| action.message.is_some());
    match stage {
        Stage::Rebooting if refused => abandon(machine, "the reboot was refused"),
        Stage::Rebooting if !is_idle && !late => wait(machine, State::Rebooting, "reboot"),
        Stage::Rebooting => move_to(machine, Stage::Booting),
        Stage::Creating => {
            if refused {
                // The create was refused and its boot refunded, but the server exists. Charge it
                // again.
                machine.record.boots += 1;
            }
            adopt_new_server(machine, server);
            move_to(machine, Stage::Booting)
        }
        Stage::Booting => check_boot(machine, server, since, late),

        Stage::RebuildSent if refused && !is_logged => abandon(machine, "the rebuild was refused"),
        Stage::RebuildSent | Stage::Rebuilding if !is_logged && server.status != "REBUILD" => {
            if !late {
                wait(machine, State::Replacing, "begin its rebuild")
            } else if machine.record.renew_rebuild() {
                None
            } else {
                abandon(machine, "Nova's log shows no sign of the rebuild")
            }
        }
        Stage::RebuildSent | Stage::Rebuilding if !is_idle && late => {
            Some(overdue(machine, server))
        }
        Stage::RebuildSent | Stage::Rebuilding if !is_idle => {
            machine.record.disruption.as_mut()?.note_accepted();
            wait(machine, State::Replacing, "be rebuilt")
        }
        Stage::RebuildSent | Stage::Rebuilding if has_failed && server.status != "ERROR" => {
            abandon(machine, "Nova accepted the rebuild and then failed")
        }
        Stage::RebuildSent | Stage::Rebuilding if is_stopped => {
            Some(start_when_allowed(machine, server, Stage::Starting, Change::Start))
        }
        Stage::Starting if is_stopped && (!is_idle || !refused) && !late => {
            wait(machine, State::Replacing, "start")
        }
        Stage::Starting if is_stopped && is_idle && tries < STARTS => {
            Some(start_when_allowed(machine, server, Stage::Starting, Change::Start))
        }
        Stage::RebuildSent | Stage::Rebuilding | Stage::Starting => {
            note_new_guest(machine);
            move_to(machine, Stage::Booting)
        }

        Stage::Stopping if refused => abandon(machine, "the stop was refused"),
        Stage::Stopping if is_stopped && is_idle => finish_old_replacement(machine, server),
        Stage::Stopping if late => abandon(machine, "the server did not stop"),
        Stage::Stopping => wait(machine, State::Replacing, "stop"),
        Stage::Deleting
            if server.status == "SOFT_DELETED" && is_idle && tries <= limits::UNCLEAR_CALLS =>
        {
            Some(start_when_allowed(machine, server, Stage::Deleting, Change::ForceDeleteServer))
        }
        // A repeat of a delete that hangs would complete without the host, whose guest may still run.
        Stage::Deleting if !is_idle && late => {
            let reason = "Nova has not deleted the failed server within boot_timeout; check its compute host";
            Some(machine.enter(State::Blocked, reason, Next::Idle))
        }
        Stage::Deleting if !is_idle || !(refused || late) => {
            wait(machine, State::Replacing, "be deleted")
        }
        Stage::Deleting if is_stopped => finish_old_replacement(machine, server),
        Stage::Deleting if server.has_never_booted() && has_tries_left => {
            Some(start_when_allowed(machine, server, Stage::Deleting, Change::DeleteServer))
        }
        Stage::Deleting => abandon(machine, "the server could not be deleted"),
    }
}

/// Continues a replacement that release 0.1.0 began: the VM is stopped, and the boot is charged.
/// The VM is now rebuilt instead of deleted.
fn finish_old_replacement(machine: &mut Machine<'_, '_>, server: &Server) -> Option<Next> {
    let Some(server_spec) = &machine.record.server_spec else {
        return abandon(machine, "the image for the replacement is not stored");
    };
    let change = Change::Rebuild { image: server_spec.image.clone() };
    let next = start_when_allowed(machine, server, Stage::RebuildSent, change);
    if matches!(next, Next::Call(_)) {
        machine.record.boot_is_charged = false;
    }
    Some(next)
}

fn adopt_new_server(machine: &mut Machine<'_, '_>, server: &Server) {
    let record = &mut *machine.record;
    record.adopt(machine.situation.spec, &server.id);
    let booted = record.server_spec.iter().flat_map(|server_spec| &server_spec.ports);
    let known: Vec<_> = booted.filter(|id| record.managed.contains_key(*id)).cloned().collect();
    record.managed.extend(known.into_iter().map(|id| (id, PortStatus::Plugged)));
    record.created_by_agent = true;
    record.creates = Budget::default();
    note_new_guest(machine);
}

fn note_new_guest(machine: &mut Machine<'_, '_>) {
    let record = &mut *machine.record;
    record.pushed = None;
    record.hotplug = None;
    record.boot_is_charged = false;
    // A new guest needs its other ports and its configuration at once, so the cooldowns end.
    // `max_boots` bounds these extra rounds.
    record.replugs.end_cooldown();
    record.pushes.end_cooldown();
}

fn overdue(machine: &mut Machine<'_, '_>, server: &Server) -> Next {
    let reason = format!("no boot within boot_timeout: {}", server.outage().unwrap_or_default());
    machine.enter(State::Blocked, reason, Next::Idle)
}

fn check_boot(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    since: Time,
    late: bool,
) -> Option<Next> {
    let Situation { spec, goal, view, settings, .. } = machine.situation;
    let rebuilt_with = machine.record.disruption.as_ref()?.image.clone();
    let image =
        rebuilt_with.or(machine.record.server_spec.as_ref().map(|saved| saved.image.clone()));
    let is_up = server.outage().is_none();
    let answers = !matches!(view.guest, Guest::Silent(_));
    let management = goal.management.as_deref().and_then(|id| view.port(id));
    let lacks_management = management.is_some_and(|port| !view.is_attached(port));
    // Without `escalate = "replace"`, stop following a late boot and leave the silent guest to the
    // operator. Otherwise a later ERROR would count as a failed boot, and wipe the disk.
    let is_kept = late && spec.policy.escalate != Escalate::Replace;
    let has_booted = is_up && (answers || lacks_management || is_kept);
    let failed = server.status == "ERROR" || late && is_up;
    if has_booted || machine.record.rebuild.is_some() || image.is_none() && (failed || late) {
        machine.record.disruption = None;
        machine.record.unseen_since = None;
        if has_booted {
            machine.record.server_spec = None;
        }
        return None;
    }
    if !failed && late {
        return Some(overdue(machine, server));
    } else if !failed {
        let state = if image.is_some() { State::Replacing } else { State::Rebooting };
        return Some(machine.enter(state, "waiting for the server to boot", machine.watch(since)));
    }
    let cause = if is_up { "the new guest does not answer" } else { "the new server is in ERROR" };
    machine.record.last_error = Some(cause.into());
    if machine.record.boots >= settings.max_boots {
        return Some(out_of_boots(machine));
    }
    Some(match boot_again(machine, server, image) {
        Ok(next) => next,
        Err(why) => {
            machine.enter(State::Blocked, format!("{cause}; not replaced: {why}"), Next::Idle)
        }
    })
}

/// Tries once more after a failed boot, or says why not.
fn boot_again(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    image: Option<String>,
) -> Result<Next, String> {
    machine.veto(server, false)?;
    let next = if server.has_never_booted() && machine.record.server_spec.is_some() {
        start_when_allowed(machine, server, Stage::Deleting, Change::DeleteServer)
    } else if let Some(next) = machine.wait_before_call(State::Replacing, "rebuild", Some(server)) {
        next
    } else {
        let probe = if server.outage().is_none() { Probe::Required } else { Probe::Skip };
        let plan =
            PreflightPlan { purpose: Purpose::Rebuild { image }, probe, networks: Vec::new() };
        let Some(preflight) = machine.preflight_result(&plan) else {
            return Ok(Next::Preflight(plan));
        };
        let change = Change::Rebuild { image: preflight?.image };
        start_stage(machine, Stage::RebuildSent, false, change)
    };
    if let Next::Call(change) = &next {
        machine.record.boots += 1;
        machine.record.boot_is_charged = *change == Change::DeleteServer;
    }
    Ok(next)
}

/// Gives up the disruption, and stores why. After a delete the server spec is kept, since the
/// delete may still complete and the VM then has to be created.
fn abandon(machine: &mut Machine<'_, '_>, why: &str) -> Option<Next> {
    let record = &mut *machine.record;
    let cause = record.last_error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
    record.not_escalated = Some(format!("{why}{cause}"));
    // Restarts the `healthy_after` clock, which would otherwise clear the reason unseen.
    record.healthy_since.0 = None;
    if record.disruption.take().is_some_and(|disruption| disruption.stage != Stage::Deleting) {
        record.server_spec = None;
    }
    None
}
