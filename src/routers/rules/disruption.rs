//! The steps that interrupt a router: a hard reboot, a replacement, and the making of a new VM.
//!
//! ```text
//! Rebooting ------------------------------> Booting
//! Stopping -> Deleting -> (no server) -> Creating -> Booting -> Deleting, while boots are left
//! ```

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::escalation;
use super::facts::{Guest, Port, Server};
use super::machine::{Machine, NO_PORTS, Next, Situation};
use super::record::{Change, PortStatus, Record, State};
use crate::config::Escalate;
use crate::limits;
use crate::secret::Secret;
use crate::time::Time;

/// All that is needed to make the router's VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerSpec {
    pub name: String,
    pub project: Option<String>,
    pub image: String,
    pub flavor: String,
    /// In base64, as Nova takes it.
    pub user_data: Option<Secret>,
    pub key_name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub tags: Vec<String>,
    pub zone: Option<String>,
    pub server_group: Option<String>,
    pub description: Option<String>,
    pub config_drive: bool,
    /// The old VM's ports, in the goal or not.
    pub ports: Vec<String>,
}

/// What to find out before a disruption.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PreflightPlan {
    /// Have the compute host answer a question.
    pub probe_host: bool,
    /// Networks that have to be visible, or else a refused attach was not the guest's fault.
    pub networks: Vec<String>,
    /// Collect a server spec.
    pub needs_server_spec: bool,
    pub image: Option<String>,
}

/// The findings: a server spec if one was asked for, or why the VM must not be disrupted.
pub type Preflight = Result<Option<Box<ServerSpec>>, String>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Disruption {
    pub stage: Stage,
    pub since: Time,
    /// The operator asked for it.
    pub asked: bool,
    /// Calls made in this stage, or late looks that did not find the new server.
    pub tries: u32,
    /// The last of them provably had no effect.
    pub refused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Rebooting,
    Stopping,
    Deleting,
    Creating,
    Booting,
}

/// The ports for a new VM. Nova boots only with ports that have an address; the others are
/// plugged afterwards.
pub(super) fn boot_ports<'s>(machine: &Machine<'_, 's>, server_spec: &ServerSpec) -> Vec<&'s Port> {
    let Situation { spec, goal, view, .. } = machine.situation;
    let expected = goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view));
    let usable = expected.filter(|port| {
        port.is_free() || view.is_attached(port) || server_spec.ports.contains(&port.id)
    });
    let mut ports: Vec<&Port> = usable.collect();
    // Ports outside the goal were there first, most likely: the one that the VM was created with.
    let others = server_spec.ports.iter().filter(|id| !ports.iter().any(|port| port.id == **id));
    let others: Vec<_> = others.filter_map(|id| view.port(id)).collect();
    let first = usize::from(goal.management.is_some()).min(ports.len());
    ports.splice(first..first, others);
    ports.retain(|port| !port.fixed_ips.is_empty());
    ports
}

pub(super) fn start_stage(
    machine: &mut Machine<'_, '_>,
    stage: Stage,
    asked: bool,
    change: Change,
) -> Next {
    let tries = machine
        .record
        .disruption
        .as_ref()
        .filter(|last| last.stage == stage)
        .map_or(0, |last| last.tries)
        + 1;
    machine.record.disruption =
        Some(Disruption { stage, since: machine.situation.now, asked, tries, refused: false });
    let state = if stage == Stage::Rebooting { State::Rebooting } else { State::Replacing };
    machine.enter(state, change.to_string(), Next::Call(change))
}

/// There is no server: makes one, if there is a way to and a boot left.
pub(super) fn create(machine: &mut Machine<'_, '_>) -> Next {
    let Situation { spec, goal, view, rules, .. } = machine.situation;
    if goal.server.is_some() && !view.is_direct() {
        return Next::Look;
    }
    let missing = format!("server {} is not found", spec.server);
    let asked = machine.record.rebuild.clone();
    let configured = spec.image.clone().zip(spec.flavor.clone()).map(|(image, flavor)| {
        let (name, user_data, key_name) =
            (spec.server.clone(), spec.user_data.clone().flatten(), spec.key_name.clone());
        Box::new(ServerSpec {
            name,
            project: goal.project.clone(),
            image,
            flavor,
            user_data,
            key_name,
            ..ServerSpec::default()
        })
    });
    let in_progress = machine.record.server_spec.is_some();
    let Some(mut server_spec) = machine.record.server_spec.clone().or(configured) else {
        machine
            .record
            .give_up_rebuild(&format!("{missing}, and the router has no image and flavor"));
        return machine.enter(State::Blocked, missing, Next::Rest);
    };
    if asked.is_none() && !machine.record.boot_is_charged && machine.record.boots >= rules.max_boots
    {
        return out_of_boots(machine);
    }
    // A first VM harms nothing, and a router whose VM we deleted has to get one back.
    let may_wait = machine.record.server.is_some() && !in_progress && asked.is_none();
    if may_wait && let Some(veto) = machine.situation.fleet_veto {
        return machine.enter(
            State::Blocked,
            format!("{missing}; not created: {veto}"),
            Next::Rest,
        );
    }
    if let Some(next) = machine.wait_before_call(State::Replacing, "create the server", None) {
        return next;
    }
    // Nova's list may have missed the server, but then its ports still name it.
    let ports = boot_ports(machine, &server_spec);
    let held = view.ports.iter().find(|port| {
        !port.is_free()
            && (!in_progress && !port.is_router_interface() || server_spec.ports.contains(&port.id))
    });
    let lost = server_spec.ports.iter().find(|id| view.port(id).is_none());
    let obstacle = match (held, goal.gaps.first()) {
        (Some(port), _) => {
            Some(format!("port {} is still held by {}", port.label(), port.device_id))
        }
        (_, Some(gap)) if !in_progress => Some(gap.clone()),
        _ if ports.is_empty() => Some(lost.map_or("it has no port with an address".into(), |id| {
            format!("port {id} is not found")
        })),
        _ => None,
    };
    if let Some(obstacle) = obstacle {
        let Record { state, since, .. } = *machine.record;
        let reason = format!("{missing}; not created: {obstacle}");
        // Nova may take a moment to give back the ports of the old VM.
        return if state == State::Replacing && machine.situation.now - since < rules.boot_timeout {
            machine.enter(state, reason, machine.watch(since))
        } else {
            machine.enter(State::Blocked, reason, Next::Rest)
        };
    }
    let ports: Vec<String> = ports.iter().map(|port| port.id.clone()).collect();
    if let Some(rebuild) = machine.record.rebuild.take() {
        server_spec.image = rebuild.image.unwrap_or(server_spec.image);
        machine.record.boots = 0;
        machine.record.boot_is_charged = false;
    }
    server_spec.ports.clone_from(&ports);
    machine.record.boots += u32::from(!std::mem::take(&mut machine.record.boot_is_charged));
    machine.record.server = None;
    machine.record.server_spec = Some(server_spec.clone());
    start_stage(
        machine,
        Stage::Creating,
        asked.is_some(),
        Change::CreateServer { server_spec, ports },
    )
}

fn out_of_boots(machine: &mut Machine<'_, '_>) -> Next {
    let cause =
        machine.record.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    machine.enter(
        State::Blocked,
        format!("{} boots have failed (max_boots){cause}", machine.record.boots),
        Next::Rest,
    )
}

/// Moves a disruption on. `None` if there is none, or it is over.
pub(super) fn advance(machine: &mut Machine<'_, '_>) -> Option<Next> {
    let Disruption { stage, since, asked, tries, refused } = machine.record.disruption.clone()?;
    let Situation { view, rules, now, .. } = machine.situation;
    // What a disruption waits for is absence or failure, which no listing can prove.
    if !view.is_direct() {
        return Some(Next::Look);
    }
    let late = *now - since >= rules.boot_timeout;
    let wait = |machine: &mut Machine<'_, '_>, state, what: &str| {
        Some(machine.enter(
            state,
            format!("waiting for the server to {what}"),
            machine.watch(since),
        ))
    };
    let Some(server) = &view.server else {
        // With its id unheard, only a list can show the new server, and one list proves little.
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
    match stage {
        Stage::Rebooting if refused => abandon(machine, "the reboot was refused"),
        Stage::Rebooting if !is_idle && !late => wait(machine, State::Rebooting, "reboot"),
        Stage::Rebooting | Stage::Creating => {
            if stage == Stage::Creating {
                adopt_new_server(machine, server);
            }
            machine.record.disruption = Some(Disruption {
                stage: Stage::Booting,
                since: *now,
                asked,
                tries: 0,
                refused: false,
            });
            advance(machine)
        }
        Stage::Booting => check_boot(machine, server, since, late),
        Stage::Stopping if refused => abandon(machine, "the stop was refused"),
        Stage::Stopping if server.status == "SHUTOFF" && is_idle => delete(machine, server, asked),
        Stage::Stopping if late => {
            abandon(machine, "the server did not stop, so it was not deleted")
        }
        Stage::Stopping => wait(machine, State::Replacing, "stop"),
        // A repeat of a delete that hangs would complete without the host, whose guest may still run.
        Stage::Deleting if !is_idle || !(refused || late) => {
            wait(machine, State::Replacing, "be deleted")
        }
        Stage::Deleting if tries < limits::UNCLEAR_CALLS => delete(machine, server, asked),
        Stage::Deleting => abandon(machine, "the server could not be deleted"),
    }
}

fn adopt_new_server(machine: &mut Machine<'_, '_>, server: &Server) {
    let record = &mut *machine.record;
    record.adopt(machine.situation.spec, &server.id);
    let booted = record.server_spec.iter().flat_map(|server_spec| &server_spec.ports);
    let known: Vec<_> = booted.filter(|id| record.managed.contains_key(*id)).cloned().collect();
    record.managed.extend(known.into_iter().map(|id| (id, PortStatus::Plugged)));
    record.created_by_agent = record
        .server_spec
        .as_ref()
        .is_some_and(|saved| saved.user_data == machine.situation.spec.user_data.clone().flatten());
    record.pushed = None;
    record.hotplug = None;
    // A new VM has to get its other ports now. The boot counter bounds these extra rounds.
    record.replugs.end_cooldown();
    record.pushes.end_cooldown();
}

fn check_boot(
    machine: &mut Machine<'_, '_>,
    server: &Server,
    since: Time,
    late: bool,
) -> Option<Next> {
    let Situation { spec, view, rules, .. } = machine.situation;
    let is_new = machine.record.server_spec.is_some();
    let is_up = server.outage().is_none();
    let answers = !matches!(view.guest, Guest::Silent(_));
    let failed = server.status == "ERROR" || late && is_up && !answers;
    if is_up && answers || machine.record.rebuild.is_some() || !is_new && (failed || late) {
        machine.record.disruption = None;
        machine.record.unseen_since = None;
        machine.record.server_spec.take_if(|_| is_up && answers);
        return None;
    }
    if !failed && late {
        let outage = server.outage().unwrap_or_default();
        let reason = format!("no boot within boot_timeout: {outage}");
        return Some(machine.enter(State::Blocked, reason, Next::Rest));
    } else if !failed {
        let state = if is_new { State::Replacing } else { State::Rebooting };
        return Some(machine.enter(state, "waiting for the server to boot", machine.watch(since)));
    }
    let cause = if is_up { "the new guest does not answer" } else { "the new server is in ERROR" };
    machine.record.last_error = Some(cause.into());
    if machine.record.boots >= rules.max_boots {
        return Some(out_of_boots(machine));
    }
    // A server in ERROR never ran. One that runs may be routing, whatever its driver says.
    let probe = PreflightPlan { probe_host: true, ..PreflightPlan::default() };
    let consent = match escalation::veto(machine, server, false) {
        _ if !is_up => machine.situation.fleet_veto.map_or(Ok(()), |veto| Err(veto.into())),
        _ if spec.policy.escalate != Escalate::Replace => Err("escalate does not allow it".into()),
        Err(veto) => Err(veto),
        Ok(()) => match escalation::preflight_result(machine, &probe) {
            Some(preflight) => preflight.map(drop),
            None => return Some(Next::Preflight(probe)),
        },
    };
    match consent {
        Ok(()) => delete(machine, server, false).inspect(|next| {
            if matches!(next, Next::Call(_)) {
                machine.record.boots += 1;
                machine.record.boot_is_charged = true;
            }
        }),
        Err(why) => {
            Some(machine.enter(State::Blocked, format!("{cause}; not replaced: {why}"), Next::Rest))
        }
    }
}

fn delete(machine: &mut Machine<'_, '_>, server: &Server, asked: bool) -> Option<Next> {
    if machine.situation.view.ports.is_empty() {
        return Some(machine.enter(State::Replacing, NO_PORTS, Next::Rest));
    }
    let wait_before_call =
        machine.wait_before_call(State::Replacing, "delete the server", Some(server));
    Some(
        wait_before_call
            .unwrap_or_else(|| start_stage(machine, Stage::Deleting, asked, Change::DeleteServer)),
    )
}

/// A stopped VM keeps its server spec, in case its delete completes after all.
fn abandon(machine: &mut Machine<'_, '_>, why: &str) -> Option<Next> {
    let cause =
        machine.record.last_error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
    machine.record.not_escalated = Some(format!("{why}{cause}"));
    if machine
        .record
        .disruption
        .take()
        .is_some_and(|disruption| disruption.stage != Stage::Deleting)
    {
        machine.record.server_spec = None;
    }
    None
}
