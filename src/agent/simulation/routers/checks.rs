//! The promises about routers, as the cloud can see them kept or broken.

use std::time::Duration;

use super::{COOLDOWN, HEALTHY_AFTER, MAX_BOOTS, MAX_REPLUGS, Routers, Track};
use crate::agent::simulation::host::{Host, LATENCY};
use crate::agent::simulation::wire::{Call, World};
use crate::routers::rules::record::Record;
use crate::store::Kind;

/// The oldest that a look at a router can be when a call rests on it: Nova may be that slow.
const STALENESS: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CallKind {
    Attach,
    Detach,
    Release,
    Push,
    Reboot,
    Stop,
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
            ("POST", [.., "action"]) => (Self::Stop, ""),
            ("DELETE", [.., "servers", _]) => (Self::Delete, ""),
            ("POST", [.., "servers"]) => (Self::Create, ""),
            _ => panic!("no harm unasked: {call:?}"),
        }
    }
}

impl Track {
    /// Whether its guest runs, with the ports that are listed and no others.
    pub(super) fn is_well(&self, world: &mut World, pushes: bool) -> bool {
        let Some(server) = self.server(world) else { return false };
        let (id, listed) = (server.id.clone(), self.listed());
        let is_up = server.vm_state == "active" && server.task.is_none();
        let is_plugged =
            server.guest.as_ref().is_some_and(|it| it.nics.keys().eq(listed.iter().copied()));
        let networks = world.configuration(&id).and_then(|it| it["networks"].as_array());
        is_up && is_plugged && (!pushes || networks.map(Vec::len) == Some(listed.len()))
    }

    fn is_meant_by(&self, call: &Call, world: &World) -> bool {
        let compute = &world.sim.compute;
        let server = call.path.split('/').find_map(|part| compute.servers.get(part));
        let ports = || self.it.ports.iter().chain([&self.it.management]);
        server.is_some_and(|server| server.name == self.it.name)
            || call.body["server"]["name"] == self.it.name
            || call.host == compute.neutron.ports[&self.it.management.id].ip
            || server.is_none() && ports().any(|port| call.path.ends_with(&port.id))
    }
}

impl Routers {
    pub(super) fn check_call(&mut self, host: &mut Host, call: &Call) {
        let (kind, port) = CallKind::of(call);
        let index = self.routers.iter().position(|router| router.is_meant_by(call, &host.world()));
        let index = index.unwrap_or_else(|| panic!("no harm unasked: {call:?} is for no router"));
        self.check_consent(host, index, kind, port, call);
        let router = &mut self.routers[index];

        let record: Record = host
            .agent()
            .store()
            .get(Kind::Router, &router.it.name)
            .unwrap()
            .expect("no endless loop: no record is stored");
        let (charges, most, span) = match kind {
            CallKind::Attach | CallKind::Detach | CallKind::Release => {
                (record.replugs.spent(), MAX_REPLUGS, COOLDOWN)
            }
            CallKind::Push => (record.pushes.spent(), MAX_REPLUGS, COOLDOWN),
            CallKind::Reboot => (record.reboots, 1, HEALTHY_AFTER),
            CallKind::Create => (record.boots, MAX_BOOTS, HEALTHY_AFTER),
            CallKind::Stop | CallKind::Delete => {
                (record.disruption.map_or(0, |it| it.tries), usize::MAX, Duration::ZERO)
            }
        };
        // An operator's reset can come between a call's charge and the call.
        assert!(
            charges > 0 || router.grants > 0,
            "no endless loop: no charge is stored for {call:?}"
        );
        let (rate, excess) = router.rates.entry(format!("{kind:?} {port}")).or_default();
        *excess += usize::from(!rate.admits(host.credited(), most, span));
        assert!(*excess <= router.grants.saturating_mul(most), "no endless loop: {call:?}");

        let is_new = kind == CallKind::Push
            && std::mem::replace(&mut router.document, call.body.clone()) != call.body;
        router.grants += usize::from(is_new || kind == CallKind::Create);
        if kind >= CallKind::Reboot {
            router.disrupted = Some(call.number);
        }
    }

    /// Each call needs a setting or a request that allows it, and a cause that really exists.
    fn check_consent(&self, host: &Host, index: usize, kind: CallKind, port: &str, call: &Call) {
        let (router, partner, policy) =
            (&self.routers[index], &self.routers[1 - index], &self.policy);
        let is_paused = host.is_paused() && kind < CallKind::Delete;
        let world = &mut *host.world();
        let ails = call.at - router.ailed < STALENESS;
        let is_allowed = match kind {
            CallKind::Attach => true,
            CallKind::Detach => {
                router.unlisted.get(port).is_some_and(|at| call.at - *at <= LATENCY)
            }
            CallKind::Release => policy.release_ports,
            CallKind::Push => policy.push,
            CallKind::Reboot => policy.escalate != "never" && ails,
            CallKind::Stop => router.rebuilds_asked > 0 || policy.escalate == "replace" && ails,
            CallKind::Delete | CallKind::Create => {
                router.rebuilds_asked > 0 || policy.escalate == "replace" || policy.image
            }
        };
        assert!(is_allowed && !is_paused, "no harm unasked, and unknown is not missing: {call:?}");

        let is_ours = partner
            .disrupted
            .is_some_and(|it| world.calls[it].granted.is_some_and(|at| call.at - at < 4 * LATENCY));
        let is_down =
            partner.server(world).is_none_or(|it| it.vm_state != "active" || it.task.is_some());
        let takes_both = matches!(kind, CallKind::Reboot | CallKind::Stop) && is_ours && is_down;
        assert!(
            !(policy.pair && takes_both),
            "no harm unasked: {call:?} while its partner is down"
        );
    }

    pub(super) fn check_cloud(&mut self, world: &mut World) {
        for router in &mut self.routers {
            let compute = &world.sim.compute;
            let namesakes = compute
                .servers
                .values()
                .filter(|it| it.name == router.it.name && it.vm_state != "deleted");
            assert!(
                namesakes.count() <= 1,
                "accepted means finished, once: {} has two VMs",
                router.it.name
            );
            for port in router.it.ports.iter().chain([&router.it.management]) {
                let found = compute.neutron.ports.get(&port.id);
                let is_unharmed = found.is_some_and(|it| !(it.plugged && it.device_id.is_empty()));
                assert!(
                    is_unharmed,
                    "no harm unasked: {} is deleted, or torn from its guest",
                    port.name
                );
            }
            router.unlisted.extend(router.dropped.clone().map(|port| (port, world.now)));
            if !router.is_well(world, false) {
                router.ailed = world.now;
            }
        }
    }
}
