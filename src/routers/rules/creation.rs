//! Making the VM of a router that has none.

use super::change::Change;
use super::disruption;
use super::facts::Port;
use super::machine::{Machine, Next, Situation};
use super::preflight::{PreflightPlan, Purpose};
use super::record::Record;
use super::server_spec::ServerSpec;
use super::stage::Stage;
use crate::bounds::budget::Cooling;
use crate::model::router::State;

/// What the VM is to be made from, if that is known.
pub(super) fn server_spec(machine: &Machine<'_, '_>) -> Option<Box<ServerSpec>> {
    let Situation { spec, goal, .. } = machine.situation;
    let saved = machine.record.server_spec.clone();
    let (Some(image), Some(flavor)) = (&spec.image, &spec.flavor) else { return saved };
    if saved.as_ref().is_some_and(|saved| !saved.is_from_settings) {
        return saved;
    }
    Some(Box::new(ServerSpec {
        name: spec.server.clone(),
        project: goal.project.clone(),
        image: image.clone(),
        flavor: flavor.clone(),
        user_data: spec.user_data.clone(),
        key_name: spec.key_name.clone(),
        ports: saved.map(|saved| saved.ports).unwrap_or_default(),
        is_from_settings: true,
        ..ServerSpec::default()
    }))
}

/// The ports that Nova can boot with. The others are plugged afterwards.
fn boot_ports<'s>(machine: &Machine<'_, 's>, server_spec: &ServerSpec) -> Vec<&'s Port> {
    let Situation { spec, goal, view, .. } = machine.situation;
    let expected = goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view));
    let usable = expected.filter(|port| port.is_free() || server_spec.ports.contains(&port.id));
    let mut ports: Vec<&Port> = usable.collect();
    // Saved ports that are outside the goal go right after the management port, since the VM was
    // most likely first created with them.
    let others = server_spec.ports.iter().filter(|id| !ports.iter().any(|port| port.id == **id));
    let others: Vec<_> = others.filter_map(|id| view.port(id)).collect();
    let first = usize::from(goal.management.is_some()).min(ports.len());
    ports.splice(first..first, others);
    let gets_address = |port: &&Port| {
        !port.fixed_ips.is_empty() || port.ip_allocation.as_deref() == Some("deferred")
    };
    if ports.iter().any(gets_address) {
        ports.retain(gets_address);
    } else {
        // Older releases of Nova refuse these, so they are the last resort.
        ports.retain(|port| port.ip_allocation.as_deref() == Some("none"));
    }
    ports
}

/// Why the router's ports do not allow a new VM yet.
fn obstacle(
    machine: &Machine<'_, '_>,
    server_spec: &ServerSpec,
    ports: &[&Port],
) -> Option<String> {
    let Situation { goal, view, .. } = machine.situation;
    let in_progress = machine.record.server_spec.is_some();
    // Nova's list may have missed the server, but then its ports still name it.
    let held = view.ports.iter().find(|port| {
        !port.is_free()
            && (!in_progress && !port.is_router_interface() || server_spec.ports.contains(&port.id))
    });
    if let Some(port) = held {
        return Some(format!("port {} is still held by {}", port.label(), port.device_id));
    }
    if !in_progress && let Some(gap) = goal.gaps.first() {
        return Some(gap.clone());
    }
    if !ports.is_empty() {
        return None;
    }
    Some(match server_spec.ports.iter().find(|id| view.port(id).is_none()) {
        Some(id) => format!("port {id} is not found"),
        None => "it has no port with an address".into(),
    })
}

/// Creates the missing server, if its image and flavor are known and `max_boots` is not used up.
pub(super) fn create(machine: &mut Machine<'_, '_>) -> Next {
    let Situation { spec, goal, view, settings, now, .. } = machine.situation;
    if goal.server.is_some() && !view.is_direct() {
        return Next::Read;
    }
    let missing = format!("server {} is not found", spec.server);
    let not_created = |why: &str| format!("{missing}; not created: {why}");
    let Some(mut server_spec) = server_spec(machine) else {
        let why = format!("{missing}, and the router has no image and flavor");
        machine.record.give_up_rebuild(&why);
        return machine.enter(State::Blocked, missing, Next::Idle);
    };
    let asked = machine.record.rebuild.is_some();
    if let Some(rebuild) = &machine.record.rebuild {
        machine.record.creates.end_cooldown();
        if let Some(image) = &rebuild.image {
            server_spec.image.clone_from(image);
            server_spec.is_from_settings = false;
        }
    } else if !machine.record.boot_is_charged && machine.record.boots >= settings.max_boots {
        return disruption::out_of_boots(machine);
    }
    // The fleet veto holds back only the replacement of a VM that has vanished by itself. A first
    // VM harms nothing, and a VM that we deleted has to be replaced.
    let may_wait =
        machine.record.server.is_some() && machine.record.server_spec.is_none() && !asked;
    if may_wait && let Some(veto) = machine.situation.fleet_veto {
        return machine.enter(State::Blocked, not_created(veto), Next::Idle);
    }
    let refusal = not_created(machine.record.last_error.as_deref().unwrap_or("Nova refused"));
    if let Some(until) = machine.record.creates.cooling(*now) {
        return machine.enter(State::Cooldown, refusal, Next::Until(until));
    }
    if let Some(next) = machine.wait_before_call(State::Replacing, "create the server", None) {
        return next;
    }
    let mut ports = boot_ports(machine, &server_spec);
    if let Some(obstacle) = obstacle(machine, &server_spec, &ports) {
        let Record { state, since, .. } = *machine.record;
        // Nova may take a moment to give back the ports of the old VM.
        return if state == State::Replacing && *now - since < settings.boot_timeout {
            machine.enter(state, not_created(&obstacle), machine.watch(since))
        } else {
            machine.enter(State::Blocked, not_created(&obstacle), Next::Idle)
        };
    }

    let mut networks: Vec<_> = ports.iter().map(|port| port.network_id.clone()).collect();
    networks.sort();
    networks.dedup();
    let purpose = Purpose::Create(server_spec.clone());
    let plan = PreflightPlan { purpose, networks, ..PreflightPlan::default() };
    let Some(preflight) = machine.preflight_result(&plan) else { return Next::Preflight(plan) };
    let cleared = preflight.and_then(|findings| {
        // Boot without the ports on admin-only networks, which could put the VM in ERROR. They are
        // attached afterwards, where a refusal is harmless.
        ports.retain(|port| !findings.reserved_networks.contains(&port.network_id));
        if ports.is_empty() {
            return Err("only an admin may plug a port of an unshared external network".into());
        }
        Ok(findings)
    });
    let findings = match cleared {
        Ok(findings) => findings,
        Err(why) => {
            machine.record.give_up_rebuild(&why);
            return machine.enter(State::Blocked, not_created(&why), Next::Idle);
        }
    };
    if let Err(Cooling { until }) = machine.record.creates.charge(&settings.allowance(), *now) {
        return machine.enter(State::Cooldown, refusal, Next::Until(until));
    }

    let record = &mut *machine.record;
    if record.rebuild.take().is_some() {
        record.boots = 1;
    } else if !record.boot_is_charged {
        record.boots += 1;
    }
    record.boot_is_charged = false;
    let ports: Vec<String> = ports.iter().map(|port| port.id.clone()).collect();
    server_spec.image = findings.image;
    server_spec.flavor = findings.flavor;
    server_spec.ports.clone_from(&ports);
    record.server = None;
    record.server_spec = Some(server_spec.clone());
    let change = Change::CreateServer { server_spec, ports };
    disruption::start_stage(machine, Stage::Creating, asked, change)
}
