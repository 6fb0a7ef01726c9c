//! What a Linux guest should have: the router's document, with every value parsed.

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
    pub is_management: bool,
    pub is_wan: bool,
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
    pub fn parse(document: &Value) -> Result<Self, String> {
        let routing = &document["routing"];
        let mut wanted = Self {
            ports: Vec::new(),
            routes: Vec::new(),
            floating_ips: Vec::new(),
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
