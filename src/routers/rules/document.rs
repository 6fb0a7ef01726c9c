//! The configuration that a guest is handed, in the Astara appliance's format.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::facts::{FloatingIp, Nic, Port, Subnet, View};
use super::goal::{Goal, Slot};
use super::inventory::{Inventory, Key};
use crate::config::Router;

/// The appliance ignores everything to do with routing unless it has one.
const ASN: u32 = 64512;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum NetworkType {
    Management,
    External,
    Internal,
}

/// The part that the cloud decides. Interface names are the guest's, and are filled in last.
#[derive(Clone, Debug, Hash)]
pub struct Document {
    head: Value,
    networks: Vec<(Slot, Value)>,
    is_from_one_sweep: bool,
    /// Its floating IPs have port forwardings, for which this driver has no words.
    pub lacks_forwardings: bool,
}

impl Document {
    /// Fails if the inventory is seen to be partial, so that a part is not pushed as the whole.
    pub fn new(inventory: &Inventory, spec: &Router, goal: &Goal) -> Result<Self, String> {
        let is_linux = spec.policy.configures_linux();
        let (mut gateway, mut networks) = (None, Vec::new());
        let mut external_management = None;
        for slot in &goal.slots {
            // Where a Neutron router is the source, the VM takes that router's addresses.
            let holders: Vec<Port> = match (slot, &goal.neutron_router) {
                (Slot::Network(id), Some(router)) => inventory
                    .ports
                    .find(Key::Device(router))
                    .filter(|port| port.network_id == *id)
                    .collect(),
                (Slot::Port(id) | Slot::Network(id), _) => {
                    inventory.ports.find(Key::NameOrId(id)).collect()
                }
            };
            let Some(first) = holders.first() else { continue };
            let network = inventory
                .networks
                .find(Key::NameOrId(&first.network_id))
                .find(|network| network.id == first.network_id);
            let network = network.ok_or(format!("network {} cannot be read", first.network_id))?;

            if goal.neutron_router.is_some()
                && inventory.floating_ips.is_empty()
                && inventory.ports.find(Key::Floating(&network.id)).next().is_some()
            {
                return Err("Neutron lists no floating IPs, though their ports exist".into());
            }
            let kind = match slot.port() {
                Some(id) if Some(id) == goal.management.as_deref() => NetworkType::Management,
                _ if network.external || first.device_owner == "network:router_gateway" => {
                    NetworkType::External
                }
                _ => NetworkType::Internal,
            };
            let (mut addresses, mut subnets) = (Vec::new(), Vec::new());
            for ip in holders.iter().flat_map(|port| &port.fixed_ips) {
                let subnet = inventory
                    .subnets
                    .get(&ip.subnet_id)
                    .filter(|subnet| subnet.network_id == network.id);
                let subnet = subnet.ok_or(format!("subnet {} cannot be read", ip.subnet_id))?;
                let cidr: IpNet = subnet.cidr.parse().map_err(|_| {
                    format!("subnet {} has an invalid CIDR, {}", subnet.id, subnet.cidr)
                })?;
                addresses.push(format!("{}/{}", ip.ip_address, cidr.prefix_len()));
                subnets.push(subnet);
                if kind == NetworkType::External && matches!(cidr, IpNet::V4(_)) {
                    gateway = gateway.or(subnet.gateway_ip.as_deref());
                }
            }
            addresses.sort();
            subnets.sort_by_key(|subnet| &subnet.id);
            subnets.dedup_by_key(|subnet| &subnet.id);
            let mtu = network.mtu.filter(|mtu| *mtu > 0);
            let mut entry = json!({
                "network_id": network.id, "mtu": mtu, "network_type": kind,
                "v4_conf_service": "static", "v6_conf_service": "static",
                "interface": {"addresses": addresses, "mtu": mtu},
                "subnets": subnets.iter().map(|subnet| describe(subnet)).collect::<Value>(),
                "allocations": if kind == NetworkType::Internal && !is_linux { allocations(inventory, goal, &network.id, &subnets) } else { Vec::new() },
            });
            if is_linux {
                entry["wan"] = json!(match &goal.wan {
                    Some(id) => slot.port() == Some(id),
                    None => kind == NetworkType::External,
                });
            }
            // Of a pair that shares the gateway by VRRP, only one guest shows it at a time.
            if is_linux
                && kind == NetworkType::Internal
                && entry["wan"] == false
                && spec.pair.is_none()
            {
                let vacant = vacant_gateways(inventory, &network.id, &subnets, &holders);
                if !vacant.is_empty() {
                    entry["vacant_gateways"] = json!(vacant);
                }
            }
            if kind == NetworkType::Management && network.external {
                external_management = Some(networks.len());
            }
            networks.push((slot.clone(), entry));
        }
        // A router may be managed over its only port on an external network.
        if let Some(index) = external_management
            && is_linux
            && goal.wan.is_none()
            && !networks.iter().any(|(_, entry)| entry["wan"] == true)
        {
            networks[index].1["wan"] = json!(true);
        }
        // Listings promise no order, and an order that changed would look like a new document.
        networks.sort_by_key(|(slot, _)| (!goal.is_management(slot), slot.clone()));
        let ours = match goal.neutron_router {
            Some(_) => inventory.floating_ips.get(&goal.neutron_router),
            None => None,
        };
        let mut floating: Vec<_> = ours
            .into_iter()
            .flatten()
            .filter_map(|ip| Some((&ip.floating_ip_address, ip.fixed_ip_address.as_ref()?)))
            .collect();
        floating.sort();
        let forwardings = port_forwardings(ours.map_or(&[], Vec::as_slice));
        let mut head = json!({
            "tenant_id": goal.project, "hostname": spec.name, "asn": ASN, "neighbor_asn": ASN,
            "default_v4_gateway": gateway.unwrap_or_default(),
            "floating_ips": floating.iter().map(|(outer, inner)| json!({"floating_ip": outer, "fixed_ip": inner})).collect::<Value>(),
        });
        if is_linux {
            head["routing"] = routing(inventory, spec, goal);
            if !forwardings.is_empty() {
                head["routing"]["port_forwardings"] = json!(forwardings);
            }
        }
        Ok(Self {
            head,
            networks,
            is_from_one_sweep: true,
            lacks_forwardings: !is_linux && !forwardings.is_empty(),
        })
    }

    /// The gateways of its internal subnets that are not the router's own addresses.
    pub fn foreign_gateways(&self) -> Vec<&str> {
        let mut foreign = Vec::new();
        for (_, network) in &self.networks {
            if network["network_type"] != "internal" || network["wan"] == true {
                continue;
            }
            let addresses = network["interface"]["addresses"].as_array().into_iter().flatten();
            let own: Vec<_> = addresses.filter_map(|own| own.as_str()?.split('/').next()).collect();
            let subnets = network["subnets"].as_array().into_iter().flatten();
            let gateways = subnets.filter_map(|subnet| subnet["gateway_ip"].as_str());
            foreign
                .extend(gateways.filter(|gateway| !gateway.is_empty() && !own.contains(gateway)));
        }
        foreign
    }

    pub fn is_wan(&self, port: &str) -> bool {
        // Only the `linux` driver is told which port is the WAN.
        self.network_of(port).is_some_and(|network| {
            network["wan"].as_bool().unwrap_or(network["network_type"] == "external")
        })
    }

    fn network_of(&self, port: &str) -> Option<&Value> {
        self.networks.iter().find(|(slot, _)| slot.port() == Some(port)).map(|(_, network)| network)
    }

    /// The subnets in which this port has an address.
    pub fn subnets_of(&self, port: &str) -> Vec<IpNet> {
        let subnets = self.network_of(port).and_then(|network| network["subnets"].as_array());
        let cidr = |subnet: &Value| subnet["cidr"].as_str()?.parse().ok();
        subnets.into_iter().flatten().filter_map(cidr).collect()
    }

    /// Whether all that leaves by this port has the port's own address, because of source NAT.
    pub fn hides_sources_behind(&self, port: &str) -> bool {
        let Some(network) = self.network_of(port) else { return false };
        let mut addresses = network["interface"]["addresses"].as_array().into_iter().flatten();
        let has_ipv6 = addresses.any(|address| address.as_str().is_some_and(|ip| ip.contains(':')));
        network["wan"] == true && self.head["routing"]["nat"] != false && !has_ipv6
    }

    /// If so, whatever it lacks may only have been missing from a list.
    pub fn is_from_one_sweep(&self) -> bool {
        self.is_from_one_sweep
    }

    /// Keeps the leases and floating IPs that only the sweep before had, so that it takes two sweeps
    /// to remove one. An address that has gone to someone else is not kept.
    pub fn keep_from(&mut self, previous: &Self) {
        self.is_from_one_sweep = false;
        keep_missing(&mut self.head["floating_ips"], &previous.head["floating_ips"]);
        if let Some(old) = previous
            .head
            .pointer("/routing/port_forwardings")
            .filter(|_| self.head.get("routing").is_some())
        {
            let new = &mut self.head["routing"]["port_forwardings"];
            *new = new.as_array().cloned().unwrap_or_default().into();
            keep_missing(new, old);
        }
        for (slot, network) in &mut self.networks {
            if let Some((_, old)) = previous.networks.iter().find(|(other, _)| other == slot) {
                keep_missing(&mut network["allocations"], &old["allocations"]);
            }
        }
    }

    /// The whole document. Names are matched by MAC each time, as a guest hands them out in the
    /// order in which it meets its NICs.
    pub fn complete(&self, router: &str, view: &View, nics: &[Nic]) -> Value {
        let networks = self.networks.iter().map(|(slot, entry)| {
            let mac = slot.filled_by(router, view).map(|port| &port.mac);
            let mut entry = entry.clone();
            entry["interface"]["lladdr"] = json!(mac);
            entry["interface"]["ifname"] = json!(
                nics.iter().find(|nic| Some(&nic.mac) == mac).and_then(|nic| nic.name.as_ref())
            );
            entry
        });
        let mut document = self.head.clone();
        document["networks"] = networks.collect();
        document
    }
}

/// Each with its floating IP, in an order that does not depend on the listing.
fn port_forwardings(ips: &[FloatingIp]) -> Vec<Value> {
    let mut all = Vec::new();
    for ip in ips {
        for mut forwarding in ip.port_forwardings.iter().flatten().cloned() {
            forwarding.insert("floating_ip".into(), json!(ip.floating_ip_address));
            all.push(Value::from(forwarding));
        }
    }
    all.sort_by_cached_key(Value::to_string);
    all
}

/// The gateways of `subnets` that no port has or may take, where no route of the subnet names one of `ours`.
fn vacant_gateways<'a>(
    inventory: &Inventory,
    network: &str,
    subnets: &[&'a Subnet],
    ours: &[Port],
) -> Vec<&'a str> {
    let has = |port: &Port, address: &str| {
        let mut pairs = port.allowed_address_pairs.iter().flatten();
        port.fixed_ips.iter().any(|ip| ip.ip_address == address)
            || pairs.any(|pair| pair.ip_address.split('/').next() == Some(address))
    };
    let is_ours = |address: &str| ours.iter().any(|port| has(port, address));
    let routes_to_us = |subnet: &Subnet| {
        subnet.host_routes.iter().filter_map(|route| route["nexthop"].as_str()).any(is_ours)
    };
    let gateways = subnets
        .iter()
        .filter(|subnet| !routes_to_us(subnet))
        .filter_map(|subnet| subnet.gateway_ip.as_deref());
    // An IPv6 gateway that is link-local belongs to no port.
    let is_vacant = |gateway: &&str| {
        !gateway.starts_with("fe80")
            && !is_ours(gateway)
            && !inventory.ports.find(Key::Network(network)).any(|port| has(&port, gateway))
    };
    gateways.filter(is_vacant).collect()
}

/// What the `linux` driver needs beyond the appliance's format.
fn routing(inventory: &Inventory, spec: &Router, goal: &Goal) -> Value {
    let id = goal.neutron_router.as_deref();
    let router = id.and_then(|id| inventory.routers.named(id).next()).unwrap_or_default();
    let mut routes = router.routes.unwrap_or_default();
    routes.sort();
    let snat = router.external_gateway_info.and_then(|gateway| gateway.enable_snat);
    json!({
        "nat": spec.nat.or(snat), "routes": routes, "enabled": router.admin_state_up,
        "address": spec.address,
    })
}

/// Puts back each entry of `old` that nothing in `new` stands for, in its old place, so that a list
/// which has only lost entries is the same as before.
fn keep_missing(new: &mut Value, old: &Value) {
    let (Some(new), Some(old)) = (new.as_array_mut(), old.as_array()) else { return };
    let taken: BTreeSet<String> = new.iter().flat_map(claims).map(String::from).collect();
    for (place, entry) in old.iter().enumerate() {
        if !claims(entry).any(|claim| taken.contains(claim)) {
            new.insert(place.min(new.len()), entry.clone());
        }
    }
}

/// The addresses of a lease or a floating IP that no other entry may have too.
fn claims(entry: &Value) -> impl Iterator<Item = &str> {
    let leased = entry["ip_addresses"].as_object().into_iter().flat_map(Map::keys);
    let own = entry["mac_address"].as_str().or(entry["floating_ip"].as_str());
    leased.map(String::as_str).chain(own)
}

fn addresses(document: &Value) -> impl Iterator<Item = &str> {
    let networks = document["networks"].as_array().into_iter().flatten();
    let lists = networks.filter_map(|network| network["interface"]["addresses"].as_array());
    lists.flatten().filter_map(Value::as_str)
}

/// Whether `view` shows the Neutron router with an address that the sweep's list left out.
pub fn lacks_router_address(document: &Value, goal: &Goal, view: &View) -> bool {
    let interfaces = view.ports.iter().filter(|port| {
        port.is_router_interface() && goal.neutron_router.as_ref() == Some(&port.device_id)
    });
    interfaces.flat_map(|port| &port.fixed_ips).any(|ip| {
        !addresses(document).any(|address| address.split('/').next() == Some(&ip.ip_address))
    })
}

/// Whether the guest reports every address of `document`; `None` if it reports none at all.
pub fn is_applied(document: &Value, nics: &[Nic]) -> Option<bool> {
    let held: Vec<&String> = nics
        .iter()
        .map(|nic| nic.addresses.as_ref())
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect();
    Some(addresses(document).all(|address| held.iter().any(|reported| address == *reported)))
}

fn serves_dhcp(subnet: &Subnet) -> bool {
    subnet.enable_dhcp && subnet.ipv6_address_mode.as_deref() != Some("slaac")
}

fn describe(subnet: &Subnet) -> Value {
    json!({
        "id": subnet.id, "cidr": subnet.cidr, "gateway_ip": subnet.gateway_ip.as_deref().unwrap_or_default(),
        "dhcp_enabled": serves_dhcp(subnet), "dns_nameservers": subnet.dns_nameservers, "host_routes": subnet.host_routes,
    })
}

fn allocations(
    inventory: &Inventory,
    goal: &Goal,
    network: &str,
    subnets: &[&Subnet],
) -> Vec<Value> {
    let is_tenant = |port: &Port| {
        !port.device_owner.starts_with("network:") && goal.server.as_ref() != Some(&port.device_id)
    };
    let mut ports: Vec<_> =
        inventory.ports.find(Key::Network(network)).filter(|port| is_tenant(port)).collect();
    ports.sort_by(|a, b| a.id.cmp(&b.id));
    let allocate = |port: &Port| {
        let dhcp =
            |id: &String| subnets.iter().any(|subnet| subnet.id == *id && serves_dhcp(subnet));
        let addresses: Map<_, _> = port
            .fixed_ips
            .iter()
            .map(|ip| (ip.ip_address.clone(), dhcp(&ip.subnet_id).into()))
            .collect();
        let hostname = addresses.keys().next()?.replace(['.', ':'], "-");
        Some(
            json!({"mac_address": port.mac, "device_id": port.device_id, "hostname": hostname, "ip_addresses": addresses}),
        )
    };
    ports.iter().filter_map(allocate).collect()
}
