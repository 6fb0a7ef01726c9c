//! The promises about routers, as the cloud can see them kept or broken.

use std::time::Duration;

use super::{COOLDOWN, HEALTHY_AFTER, MAX_BOOTS, MAX_REPLUGS, Routers, Track};
use crate::agent::simulation::host::{Host, LATENCY};
use crate::agent::simulation::wire::{Call, World};
use crate::model::router::State;
use crate::routers::rules::record::Record;
use crate::store::Kind;
use crate::time::Time;

/// The oldest that a look at a router can be when a call rests on it: Nova may be that slow.
const STALENESS: Duration = Duration::from_secs(70);

/// The part of a router's record that is checked after every step.
#[derive(serde::Deserialize)]
pub(super) struct Stored {
    state: State,
    since: Time,
    #[serde(rename = "hands_off")]
    pub is_in_debug: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CallKind {
    Attach,
    Detach,
    Release,
    Push,
    Reboot,
    Rebuild,
    Start,
    Delete,
    Create,
}

impl CallKind {
    /// What the call does, and to which port.
    pub fn of(call: &Call) -> (Self, &str) {
        let path: Vec<&str> = call.path.split('/').collect();
        match (call.method.as_str(), &path[..]) {
            ("POST", [.., "os-interface"]) => {
                (Self::Attach, call.body["interfaceAttachment"]["port_id"].as_str().unwrap())
            }
            ("DELETE", [.., "os-interface", port]) => (Self::Detach, port),
            ("PUT", [.., "ports", port]) => (Self::Release, port),
            ("PUT", [.., "config"]) => (Self::Push, ""),
            ("POST", [.., "action"]) if call.body["reboot"].is_object() => (Self::Reboot, ""),
            ("POST", [.., "action"]) if call.body["rebuild"].is_object() => (Self::Rebuild, ""),
            ("POST", [.., "action"]) if call.body.get("os-start").is_some() => (Self::Start, ""),
            ("DELETE", [.., "servers", _]) => (Self::Delete, ""),
            ("POST", [.., "servers"]) => (Self::Create, ""),
            _ => panic!("no harm unasked: {call:?}"),
        }
    }
}

/// Whether its guest runs, with the ports that are listed and no others.
pub(super) fn is_well(router: &Track, world: &mut World, pushes: bool) -> bool {
    let Some(server) = router.server(world) else { return false };
    let (id, listed) = (server.id.clone(), router.listed());
    let is_up = server.vm_state == "active" && server.task.is_none();
    let is_plugged =
        server.guest.as_ref().is_some_and(|it| it.nics.keys().eq(listed.iter().copied()));
    let document = world.configuration(&id);
    let networks = document.as_ref().and_then(|it| it["networks"].as_array());
    is_up && is_plugged && (!pushes || networks.map(Vec::len) == Some(listed.len()))
}

fn is_meant_by(router: &Track, call: &Call, world: &World) -> bool {
    let compute = &world.sim.compute;
    let server = call.path.split('/').find_map(|part| compute.servers.get(part));
    let ports = || router.seeded.ports.iter().chain([&router.seeded.management]);
    server.is_some_and(|server| server.name == router.seeded.name)
        || call.body["server"]["name"] == router.seeded.name
        || call.host == compute.neutron.ports[&router.seeded.management.id].ip
        || server.is_none() && ports().any(|port| call.path.ends_with(&port.id))
}

pub(super) fn check_call(scene: &mut Routers, host: &mut Host, call: &Call) {
    let (kind, port) = CallKind::of(call);
    let index = scene.routers.iter().position(|router| is_meant_by(router, call, &host.world()));
    let index = index.unwrap_or_else(|| panic!("no harm unasked: {call:?} is for no router"));
    check_consent(scene, host, index, kind, port, call);
    let router = &mut scene.routers[index];
    let is_in_debug = router.debug_since.is_some_and(|since| call.at - since > LATENCY);
    assert!(!is_in_debug, "a stop stops: {call:?} in debug");

    let record: Record = host
        .agent()
        .store()
        .get(Kind::Router, &router.seeded.name)
        .unwrap()
        .expect("no endless loop: no record is stored");
    if let Some(request) = record.disruption.as_ref().and_then(|it| it.request.as_ref()) {
        let is_as_shown = request.server.as_ref().is_none_or(|id| call.path.contains(id));
        assert!(is_as_shown, "a request is for the server as it was shown: {call:?}");
        let is_expired = host.clock() - request.expires() > LATENCY;
        assert!(!is_expired, "a stop stops: {call:?} after {request:?}");
    }
    let (charges, most, span) = match kind {
        CallKind::Attach | CallKind::Detach | CallKind::Release => {
            (record.replugs.spent(), MAX_REPLUGS, COOLDOWN)
        }
        CallKind::Push => (record.pushes.spent(), MAX_REPLUGS, COOLDOWN),
        CallKind::Reboot => (record.reboots, 1, HEALTHY_AFTER),
        CallKind::Rebuild | CallKind::Create => (record.boots, MAX_BOOTS, HEALTHY_AFTER),
        CallKind::Start | CallKind::Delete => {
            (record.disruption.map_or(0, |it| it.tries), usize::MAX, Duration::ZERO)
        }
    };
    // The first push, and the one that completes a replug, a reboot or a new VM, belong to that action.
    let completes_action =
        kind == CallKind::Push && !std::mem::replace(&mut router.has_been_pushed, true);
    router.has_been_pushed &= kind == CallKind::Push;
    if completes_action {
        router.grants +=
            usize::from(std::mem::replace(&mut router.document, call.body.clone()) != call.body);
        return;
    }
    // An operator's reset can come between a call's charge and the call.
    assert!(charges > 0 || router.grants > 0, "no endless loop: no charge is stored for {call:?}");
    let (rate, excess) = router.rates.entry(format!("{kind:?} {port}")).or_default();
    *excess += usize::from(!rate.admits(host.credited(), most, span));
    assert!(*excess <= router.grants.saturating_mul(most), "no endless loop: {call:?}");

    let is_new = kind == CallKind::Push
        && std::mem::replace(&mut router.document, call.body.clone()) != call.body;
    router.grants += usize::from(is_new || matches!(kind, CallKind::Rebuild | CallKind::Create));
    if kind >= CallKind::Reboot {
        router.disrupted = Some(call.number);
    }
}

/// Each call needs a setting or a request that allows it, and a cause that really exists.
fn check_consent(
    scene: &Routers,
    host: &Host,
    index: usize,
    kind: CallKind,
    port: &str,
    call: &Call,
) {
    let (router, partner, policy) =
        (&scene.routers[index], &scene.routers[1 - index], &scene.policy);
    let is_paused = host.is_paused();
    let world = &mut *host.world();
    let ails = call.at - router.ailed < STALENESS;
    let is_allowed = match kind {
        CallKind::Attach => true,
        CallKind::Detach => router.unlisted.get(port).is_some_and(|at| call.at - *at <= LATENCY),
        CallKind::Release => policy.release_ports,
        CallKind::Push => policy.push,
        CallKind::Reboot => policy.escalate != "never" && ails,
        CallKind::Rebuild | CallKind::Start => {
            router.rebuilds_asked > 0 || (policy.escalate == "replace" || policy.image) && ails
        }
        // Only a VM that has never run is deleted.
        CallKind::Delete => {
            let id = call.path.rsplit('/').next().unwrap();
            policy.image && world.sim.compute.servers[id].guest.is_none()
        }
        CallKind::Create => policy.image,
    };
    assert!(is_allowed && !is_paused, "no harm unasked, and unknown is not missing: {call:?}");

    let is_ours = partner
        .disrupted
        .is_some_and(|it| world.calls[it].granted.is_some_and(|at| call.at - at < 4 * LATENCY));
    let is_down =
        partner.server(world).is_none_or(|it| it.vm_state != "active" || it.task.is_some());
    let is_up = router.server(world).is_some_and(|server| server.vm_state == "active");
    let takes_both =
        matches!(kind, CallKind::Reboot | CallKind::Rebuild) && is_ours && is_down && is_up;
    assert!(!(policy.pair && takes_both), "no harm unasked: {call:?} while its partner is down");
}

pub(super) fn check_cloud(scene: &mut Routers, world: &mut World) {
    for router in &mut scene.routers {
        let compute = &world.sim.compute;
        let namesakes = compute
            .servers
            .values()
            .filter(|it| it.name == router.seeded.name && it.vm_state != "deleted");
        assert!(
            namesakes.count() <= 1,
            "accepted means finished, once: {} has two VMs",
            router.seeded.name
        );
        for port in router.seeded.ports.iter().chain([&router.seeded.management]) {
            let found = compute.neutron.ports.get(&port.id);
            let is_unharmed = found.is_some_and(|it| !(it.plugged && it.device_id.is_empty()));
            assert!(
                is_unharmed,
                "no harm unasked: {} is deleted, or torn from its guest",
                port.name
            );
        }
        router.unlisted.extend(router.dropped.clone().map(|port| (port, world.now)));
        if !is_well(router, world, false) {
            router.ailed = world.now;
        }
    }
}

/// A router turns `configured` only if its guest has lately been running with every listed port.
pub(super) fn check_good_news(router: &mut Track, stored: Option<&Stored>, world: &mut World) {
    let (now, listed) = (world.now, router.listed());
    let is_plugged = router.server(world).is_some_and(|server| {
        let has = |port: &&String| server.guest.iter().any(|guest| guest.nics.contains_key(*port));
        server.vm_state == "active" && listed.iter().all(has)
    });
    if is_plugged {
        router.plugged = now;
    }
    if let Some(record) = stored
        && record.state == State::Configured
        && router.configured.insert(record.since)
    {
        let name = &router.seeded.name;
        assert!(now - router.plugged < STALENESS, "good news is true: {name} lacks a port");
    }
}
