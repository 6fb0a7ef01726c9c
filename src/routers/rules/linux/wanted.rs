//! What a Linux guest should have: the router's document, with every value parsed.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde_json::Value;

pub(super) struct Wanted {
    pub ports: Vec<WantedPort>,
    /// The Neutron router's own, as destination and next hop.
    pub routes: Vec<(IpNet, IpAddr)>,
    /// Each floating address, with the fixed one behind it.
    pub floating_ips: Vec<(Ipv4Addr, Ipv4Addr)>,
    pub forwardings: Vec<Forwarding>,
    /// `None` means wherever there is a WAN with an IPv4 address.
    pub nat: Option<bool>,
    /// The Neutron router's `admin_state_up`.
    pub is_enabled: bool,
    /// The `address` at which the guest is reached, if that is set and no host name.
    pub management_address: Option<IpAddr>,
}

pub(super) struct WantedPort {
    pub mac: String,
    pub mtu: Option<u32>,
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    /// The gateways of its subnets that no port has, and that no route of the subnet goes round.
    pub vacant_gateways: Vec<IpAddr>,
    /// Its subnets name routes of their own.
    pub has_host_routes: bool,
    pub is_management: bool,
    pub is_wan: bool,
}

/// One port forwarding of a floating IP.
pub(super) struct Forwarding {
    pub outer: Ipv4Addr,
    pub inner: Ipv4Addr,
    pub protocol: &'static str,
    /// The first and the last port.
    pub outer_ports: (u16, u16),
    pub inner_ports: (u16, u16),
}

impl Forwarding {
    fn parse(entry: &Value) -> Result<Self, String> {
        let ports = |name: &str| {
            let range =
                entry[format!("{name}_range")].as_str().map_or(entry[name].to_string(), Into::into);
            let (first, last) = range.split_once(':').unwrap_or((&range, &range));
            let ports =
                first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
            ports.ok_or(format!("Neutron gives {range} as the ports of a forwarding"))
        };
        let protocol =
            ["tcp", "udp", "sctp", "dccp"].into_iter().find(|name| entry["protocol"] == *name);
        Ok(Self {
            outer: address(&entry["floating_ip"])?,
            inner: address(&entry["internal_ip_address"])?,
            protocol: protocol
                .ok_or(format!("a port forwarding for {} cannot be served", entry["protocol"]))?,
            outer_ports: ports("external_port")?,
            inner_ports: ports("internal_port")?,
        })
    }
}

impl WantedPort {
    pub fn forwards(&self) -> bool {
        self.is_wan || !self.is_management
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn address<T: FromStr>(value: &Value) -> Result<T, String> {
    let parsed = value.as_str().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| format!("Neutron gives {value} where an address belongs"))
}

impl Wanted {
    /// The floating IPs, with those that only forward ports.
    pub fn outer_addresses(&self) -> BTreeSet<Ipv4Addr> {
        let forwarded = self.forwardings.iter().map(|forwarding| forwarding.outer);
        self.floating_ips.iter().map(|(outer, _)| *outer).chain(forwarded).collect()
    }

    pub fn parse(document: &Value) -> Result<Self, String> {
        let routing = &document["routing"];
        let mut wanted = Self {
            ports: Vec::new(),
            routes: Vec::new(),
            floating_ips: Vec::new(),
            forwardings: items(&routing["port_forwardings"])
                .map(Forwarding::parse)
                .collect::<Result<_, _>>()?,
            nat: routing["nat"].as_bool(),
            is_enabled: routing["enabled"] != false,
            management_address: address(&routing["address"]).ok(),
        };
        for network in items(&document["networks"]) {
            let interface = &network["interface"];
            let gateways = items(&network["subnets"]).map(|subnet| &subnet["gateway_ip"]);
            wanted.ports.push(WantedPort {
                mac: interface["lladdr"].as_str().unwrap_or_default().into(),
                mtu: interface["mtu"].as_u64().and_then(|mtu| mtu.try_into().ok()),
                addresses: items(&interface["addresses"]).map(address).collect::<Result<_, _>>()?,
                gateways: gateways.filter(|ip| *ip != "").map(address).collect::<Result<_, _>>()?,
                vacant_gateways: items(&network["vacant_gateways"])
                    .map(address)
                    .collect::<Result<_, _>>()?,
                has_host_routes: items(&network["subnets"])
                    .any(|subnet| items(&subnet["host_routes"]).next().is_some()),
                is_management: network["network_type"] == "management",
                is_wan: network["wan"] == true,
            });
        }
        for route in items(&routing["routes"]) {
            let destination: IpNet = address(&route["destination"])?;
            wanted.routes.push((destination.trunc(), address(&route["nexthop"])?));
        }
        for ip in items(&document["floating_ips"]) {
            wanted.floating_ips.push((address(&ip["floating_ip"])?, address(&ip["fixed_ip"])?));
        }
        Ok(wanted)
    }
}
