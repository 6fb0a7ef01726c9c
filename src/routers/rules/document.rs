//! The configuration that a router's guest should have, whichever driver hands it over.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde::Serialize;
use serde_json::Value;

use super::facts::View;
use super::slot::Slot;
use crate::model::router::Nic;

#[derive(Clone, Debug, Default, Hash, Serialize)]
pub struct Document {
    pub project: Option<String>,
    pub hostname: String,
    /// The management network comes first.
    pub networks: Vec<Network>,
    /// The first IPv4 gateway of an external network.
    pub gateway: Option<IpAddr>,
    /// Each floating address, with the fixed one behind it.
    pub floating_ips: Vec<(Ipv4Addr, Ipv4Addr)>,
    pub forwardings: Vec<Forwarding>,
    /// The floating IPs have port forwardings that this guest's driver cannot serve.
    pub lacks_forwardings: bool,
    /// The Neutron router's own routes, as destination and next hop.
    pub routes: Vec<(IpNet, IpAddr)>,
    /// Whether the `linux` driver translates the sources of what leaves by the WAN. `None` means that
    /// it does wherever there is a WAN with an IPv4 address.
    pub nat: Option<bool>,
    /// The Neutron router has `admin_state_up = false`.
    pub is_disabled: bool,
    /// The router's `address` setting, if that is an IP address rather than a host name.
    pub management_address: Option<IpAddr>,
    /// It is one of a `pair`, so its partner may hold a LAN's gateway address.
    pub is_paired: bool,
    /// Whether the sweep before was taken into account. If not, whatever the document lacks may only
    /// have been missing from a list.
    #[serde(skip)]
    pub is_from_two_sweeps: bool,
}

/// One of the router's interfaces, with the network that it is on.
#[derive(Clone, Debug, Hash, Serialize)]
pub struct Network {
    pub slot: Slot,
    pub id: String,
    pub kind: NetworkKind,
    pub is_wan: bool,
    /// The MAC of the port in the slot. [`Document::with_macs`] fills it in.
    pub mac: Option<String>,
    pub mtu: Option<u32>,
    pub addresses: Vec<IpNet>,
    pub subnets: Vec<Subnet>,
    /// The IPv4 gateway that comes first by the order of the port's addresses in Neutron.
    pub first_gateway: Option<IpAddr>,
    pub leases: Vec<Lease>,
    /// The gateway addresses of its subnets that no port has, so that hosts there send to nobody.
    /// Subnets with a host route by way of this router are left out.
    pub vacant_gateways: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkKind {
    Management,
    External,
    Internal,
}

#[derive(Clone, Debug, Default, Hash, Serialize)]
pub struct Subnet {
    pub id: String,
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub serves_dhcp: bool,
    pub name_servers: Vec<String>,
    /// As Neutron gives them.
    pub host_routes: Vec<Value>,
}

/// A tenant's port, for the guest's DHCP server.
#[derive(Clone, Debug, Hash, Serialize)]
pub struct Lease {
    pub mac: String,
    pub device: String,
    /// Each address, and whether DHCP hands it out.
    pub addresses: BTreeMap<String, bool>,
}

/// One port forwarding of a floating IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Forwarding {
    pub outer: Ipv4Addr,
    pub protocol: &'static str,
    /// The first and the last port.
    pub outer_ports: (u16, u16),
    pub inner: Ipv4Addr,
    pub inner_ports: (u16, u16),
}

impl Network {
    pub fn is_management(&self) -> bool {
        self.kind == NetworkKind::Management
    }

    pub fn forwards(&self) -> bool {
        self.is_wan || !self.is_management()
    }

    pub fn gateways(&self) -> impl Iterator<Item = IpAddr> {
        self.subnets.iter().filter_map(|subnet| subnet.gateway)
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.addr() == address)
    }
}

impl Document {
    /// The document with the MAC of each port that `view` shows in a slot.
    pub fn with_macs(&self, router: &str, view: &View) -> Self {
        let mut document = self.clone();
        for network in &mut document.networks {
            network.mac = network.slot.filled_by(router, view).map(|port| port.mac.clone());
        }
        document
    }

    pub fn network_of(&self, port: &str) -> Option<&Network> {
        self.networks.iter().find(|network| network.slot.port() == Some(port))
    }

    /// The gateways of its internal subnets that are not the router's own addresses.
    pub fn foreign_gateways(&self) -> impl Iterator<Item = IpAddr> {
        let lans = self.networks.iter().filter(|it| it.kind == NetworkKind::Internal && !it.is_wan);
        lans.flat_map(|lan| lan.gateways().filter(|gateway| !lan.has_address(*gateway)))
    }

    /// Whether the `linux` driver's source NAT gives the port's own address to all that leaves by it.
    pub fn hides_sources_behind(&self, port: &str) -> bool {
        let has_only_ipv4 = |wan: &Network| wan.addresses.iter().all(|own| own.addr().is_ipv4());
        self.nat != Some(false)
            && self.network_of(port).is_some_and(|it| it.is_wan && has_only_ipv4(it))
    }

    /// Each floating IP with each host that it leads to, by itself or by a port forwarding.
    pub fn translations(&self) -> impl Iterator<Item = (Ipv4Addr, Ipv4Addr)> {
        let forwarded = self.forwardings.iter().map(|it| (it.outer, it.inner));
        self.floating_ips.iter().copied().chain(forwarded)
    }

    /// The floating IPs, with those that only forward ports.
    pub fn outer_addresses(&self) -> BTreeSet<Ipv4Addr> {
        self.translations().map(|(outer, _)| outer).collect()
    }

    /// Whether the guest has every address of the document. `None` if its driver does not report
    /// the addresses of every NIC.
    pub fn is_applied(&self, nics: &[Nic]) -> Option<bool> {
        let held: Vec<_> = nics.iter().map(|nic| nic.addresses.as_ref()).collect::<Option<_>>()?;
        let mut wanted = self.networks.iter().flat_map(|network| &network.addresses);
        Some(wanted.all(|address| held.iter().any(|held| held.contains(&address.to_string()))))
    }

    /// Whether `view` shows the Neutron router with an address that the sweep's list left out.
    pub fn lacks_an_address_of(&self, neutron_router: &str, view: &View) -> bool {
        let interfaces = view
            .ports
            .iter()
            .filter(|port| port.is_router_interface() && port.device_id == neutron_router);
        let mut addresses = interfaces.flat_map(|port| port.addresses());
        addresses.any(|address| !self.networks.iter().any(|it| it.has_address(address)))
    }

    /// Keeps the leases and floating IPs that only the sweep before had, so that it takes two sweeps
    /// to remove one. An address that has gone to someone else is not kept.
    pub fn keep_from(&mut self, previous: &Self) {
        self.is_from_two_sweeps = true;
        let listed = self.outer_addresses();
        keep_missing(&mut self.floating_ips, &previous.floating_ips, |it| listed.contains(&it.0));
        keep_missing(&mut self.forwardings, &previous.forwardings, |it| listed.contains(&it.outer));
        for network in &mut self.networks {
            let Some(old) = previous.networks.iter().find(|old| old.slot == network.slot) else {
                continue;
            };
            let claims = |lease: &Lease| {
                lease.addresses.keys().chain([&lease.mac]).cloned().collect::<Vec<_>>()
            };
            let taken: BTreeSet<String> = network.leases.iter().flat_map(claims).collect();
            keep_missing(&mut network.leases, &old.leases, |lease| {
                claims(lease).iter().any(|claim| taken.contains(claim))
            });
        }
    }
}

/// Puts back each entry of `old` for which `is_replaced` is false, at its old index. A list that
/// has only lost entries is then the same as before.
fn keep_missing<T: Clone>(new: &mut Vec<T>, old: &[T], is_replaced: impl Fn(&T) -> bool) {
    for (place, entry) in old.iter().enumerate().filter(|(_, entry)| !is_replaced(entry)) {
        new.insert(place.min(new.len()), entry.clone());
    }
}
