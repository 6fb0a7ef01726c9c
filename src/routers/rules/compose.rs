//! Composing a router's document from what Neutron lists.
//!
//! Listings promise no order, and an order that changed would look like a new document. So every list
//! is sorted.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde_json::{Map, Value};

use super::document::{Document, Forwarding, Lease, Network, NetworkKind, Subnet};
use super::facts::{self, Port};
use super::goal::Goal;
use super::inventory::{Inventory, Key};
use super::slot::Slot;
use crate::config::Router;

/// Fails if the inventory is seen to be partial, so that a part is not pushed as the whole.
pub fn compose(inventory: &Inventory, spec: &Router, goal: &Goal) -> Result<Document, String> {
    let is_linux = spec.policy.configures_linux();
    let mut networks = Vec::new();
    for slot in &goal.slots {
        networks.extend(network(inventory, spec, goal, slot)?);
    }
    // A Linux router may be managed over its only port on an external network.
    let is_external =
        |id: &str| inventory.networks.named(id).any(|network| network.id == id && network.external);
    if is_linux
        && goal.wan.is_none()
        && !networks.iter().any(|network| network.is_wan)
        && let Some(only) = networks.iter_mut().find(|it| it.is_management() && is_external(&it.id))
    {
        only.is_wan = true;
    }
    let mut external = networks.iter().filter(|network| network.kind == NetworkKind::External);
    let gateway = external.find_map(|network| network.first_gateway);
    networks.sort_by_key(|network| (!network.is_management(), network.slot.clone()));

    let id = goal.neutron_router.as_deref();
    let router = id.and_then(|id| inventory.routers.named(id).next()).unwrap_or_default();
    let snat = router.external_gateway_info.and_then(|gateway| gateway.enable_snat);
    let mut document = Document {
        project: goal.project.clone(),
        hostname: spec.name.clone(),
        networks,
        gateway,
        nat: if is_linux { spec.nat.or(snat) } else { Some(false) },
        is_disabled: router.admin_state_up == Some(false),
        management_address: spec.address.as_ref().and_then(|address| address.parse().ok()),
        is_paired: spec.pair.is_some(),
        ..Document::default()
    };
    for route in router.routes.iter().flatten() {
        let destination: IpNet = address(&route.destination)?;
        document.routes.push((destination.trunc(), address(&route.nexthop)?));
    }
    document.routes.sort();
    for ip in id.and(inventory.floating_ips.get(&goal.neutron_router)).into_iter().flatten() {
        let outer = &ip.floating_ip_address;
        if let Some(inner) = &ip.fixed_ip_address {
            document.floating_ips.push((address(outer)?, address(inner)?));
        }
        for listed in ip.port_forwardings.iter().flatten() {
            match forwarding(outer, listed).filter(|_| is_linux) {
                Some(forwarding) => document.forwardings.push(forwarding),
                None => document.lacks_forwardings = true,
            }
        }
    }
    document.floating_ips.sort_by_cached_key(|(outer, _)| outer.to_string());
    document.forwardings.sort();
    Ok(document)
}

fn address<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("Neutron gives {text:?} where an address belongs"))
}

/// The router's interface for `slot`. `None` if the inventory has no port for that slot.
fn network(
    inventory: &Inventory,
    spec: &Router,
    goal: &Goal,
    slot: &Slot,
) -> Result<Option<Network>, String> {
    // Where a Neutron router is the source, the VM takes that router's addresses.
    let holders: Vec<Port> = match (slot, &goal.neutron_router) {
        (Slot::Network(id), Some(router)) => {
            let interfaces = inventory.ports.find(Key::Device(router));
            interfaces.filter(|port| port.network_id == *id).collect()
        }
        (Slot::Port(id) | Slot::Network(id), _) => {
            inventory.ports.find(Key::NameOrId(id)).collect()
        }
    };
    let Some(Port { network_id: id, device_owner, .. }) = holders.first() else { return Ok(None) };
    let listed = inventory.networks.named(id).find(|network| network.id == *id);
    let listed = listed.ok_or(format!("network {id} cannot be read"))?;
    if goal.neutron_router.is_some()
        && inventory.floating_ips.is_empty()
        && inventory.ports.find(Key::Floating(id)).next().is_some()
    {
        return Err("Neutron lists no floating IPs, though their ports exist".into());
    }
    let kind = if goal.is_management(slot) {
        NetworkKind::Management
    } else if listed.external || device_owner == "network:router_gateway" {
        NetworkKind::External
    } else {
        NetworkKind::Internal
    };
    let is_linux = spec.policy.configures_linux();
    let is_wan = match goal.wan.as_deref().filter(|_| is_linux) {
        Some(wan) => slot.port() == Some(wan),
        None => kind == NetworkKind::External,
    };
    let (mut addresses, mut subnets, mut first_gateway) =
        (Vec::<IpNet>::new(), BTreeMap::new(), None);
    for ip in holders.iter().flat_map(|port| &port.fixed_ips) {
        let listed = inventory.subnets.get(&ip.subnet_id).filter(|it| it.network_id == *id);
        let subnet = subnet(listed.ok_or(format!("subnet {} cannot be read", ip.subnet_id))?)?;
        addresses.push(address(&format!("{}/{}", ip.ip_address, subnet.cidr.prefix_len()))?);
        first_gateway = first_gateway.or(subnet.gateway.filter(IpAddr::is_ipv4));
        subnets.insert(&ip.subnet_id, subnet);
    }
    addresses.sort_by_cached_key(IpNet::to_string);
    let subnets: Vec<Subnet> = subnets.into_values().collect();
    let (mut leases, mut vacant_gateways) = (Vec::new(), Vec::new());
    if kind == NetworkKind::Internal && !is_linux {
        leases = tenants(inventory, goal, id, &subnets);
    // A pair is not checked: it may share the gateway by VRRP, and then only one guest has it.
    } else if kind == NetworkKind::Internal && !is_wan && spec.pair.is_none() {
        vacant_gateways = vacant(inventory, id, &subnets, &holders);
    }
    Ok(Some(Network {
        slot: slot.clone(),
        id: listed.id,
        kind,
        is_wan,
        mac: None,
        mtu: listed.mtu.filter(|mtu| *mtu > 0),
        addresses,
        subnets,
        first_gateway,
        leases,
        vacant_gateways,
    }))
}

fn subnet(listed: &facts::Subnet) -> Result<Subnet, String> {
    let facts::Subnet { id, cidr, .. } = listed;
    Ok(Subnet {
        id: id.clone(),
        cidr: cidr.parse().map_err(|_| format!("subnet {id} has an invalid CIDR, {cidr}"))?,
        gateway: listed.gateway_ip.as_deref().map(address).transpose()?,
        serves_dhcp: listed.enable_dhcp && listed.ipv6_address_mode.as_deref() != Some("slaac"),
        name_servers: listed.dns_nameservers.clone(),
        host_routes: listed.host_routes.clone(),
    })
}

/// Parses a port forwarding. `None` if nftables cannot serve it, as with ICMP.
fn forwarding(outer: &str, listed: &Map<String, Value>) -> Option<Forwarding> {
    let text = |name: &str| listed.get(name)?.as_str();
    let ports = |name: &str| {
        let single = || listed.get(name).map(Value::to_string);
        let range = text(&format!("{name}_range")).map(Into::into).or_else(single)?;
        let (first, last) = range.split_once(':').unwrap_or((&range, &range));
        first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last)
    };
    Some(Forwarding {
        outer: outer.parse().ok()?,
        protocol: ["tcp", "udp", "sctp", "dccp"]
            .into_iter()
            .find(|name| text("protocol") == Some(name))?,
        outer_ports: ports("external_port")?,
        inner: text("internal_ip_address")?.parse().ok()?,
        inner_ports: ports("internal_port")?,
    })
}

/// The gateway addresses of `subnets` that no port has, as a fixed IP or an allowed address pair. A
/// subnet is skipped if one of its host routes has one of `ours` as its next hop.
fn vacant(inventory: &Inventory, network: &str, subnets: &[Subnet], ours: &[Port]) -> Vec<IpAddr> {
    let has = |port: &Port, address: &str| {
        let mut pairs = port.allowed_address_pairs.iter().flatten();
        port.fixed_ips.iter().any(|ip| ip.ip_address == address)
            || pairs.any(|pair| pair.ip_address.split('/').next() == Some(address))
    };
    let is_ours = |address: &str| ours.iter().any(|port| has(port, address));
    let routes_to_us = |subnet: &Subnet| {
        subnet.host_routes.iter().filter_map(|route| route["nexthop"].as_str()).any(is_ours)
    };
    // An IPv6 gateway that is link-local belongs to no port.
    let is_vacant = |gateway: &IpAddr| {
        let gateway = gateway.to_string();
        !gateway.starts_with("fe80")
            && !is_ours(&gateway)
            && !inventory.ports.find(Key::Network(network)).any(|port| has(&port, &gateway))
    };
    let gateways = subnets.iter().filter(|it| !routes_to_us(it)).filter_map(|it| it.gateway);
    gateways.filter(is_vacant).collect()
}

fn tenants(inventory: &Inventory, goal: &Goal, network: &str, subnets: &[Subnet]) -> Vec<Lease> {
    let is_tenant = |port: &Port| {
        !port.device_owner.starts_with("network:")
            && goal.server.as_ref() != Some(&port.device_id)
            && !port.fixed_ips.is_empty()
    };
    let mut ports: Vec<_> = inventory.ports.find(Key::Network(network)).filter(is_tenant).collect();
    ports.sort_by(|a, b| a.id.cmp(&b.id));
    let has_dhcp = |id: &str| subnets.iter().any(|subnet| subnet.id == id && subnet.serves_dhcp);
    let lease = |port: Port| {
        let addresses =
            port.fixed_ips.into_iter().map(|ip| (ip.ip_address, has_dhcp(&ip.subnet_id)));
        Lease { mac: port.mac, device: port.device_id, addresses: addresses.collect() }
    };
    ports.into_iter().map(lease).collect()
}
