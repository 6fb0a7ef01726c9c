//! The links and addresses of the ports that forward. Only an address that the agent has set is removed.

use std::net::IpAddr;

use ipnet::IpNet;

use super::draft::{Draft, Guest};
use super::observed::Link;
use super::{TABLE, ruleset};
use crate::routers::rules::document::Network;

pub(super) fn is_host(address: &IpNet) -> bool {
    address.prefix_len() == address.max_prefix_len()
}

fn wanted_on(guest: &Guest<'_>, port: &Network) -> Vec<IpNet> {
    let floating = guest.wanted.outer_addresses().into_iter().filter(|_| port.is_wan);
    port.addresses.iter().copied().chain(floating.map(|outer| IpAddr::V4(outer).into())).collect()
}

/// Removes the addresses that the agent has set and no longer wants. It must run before our
/// nftables table is replaced: that table is the only record of release 0.2's floating IPs.
pub(super) fn remove_stale(guest: &Guest<'_>, draft: &mut Draft) {
    let translated =
        ruleset::translations(&guest.observed.ruleset).map(|(_, outer, _)| IpAddr::V4(outer));
    let ours: Vec<IpAddr> =
        translated.chain(guest.observed.our_addresses.iter().copied()).collect();
    for (port, link) in &guest.ports {
        let (name, wanted) = (&link.name, wanted_on(guest, port));
        let is_way_in = |address: IpAddr| {
            guest.observed.sessions.iter().any(|(own, _)| *own == address)
                || guest.wanted.management_address == Some(address)
        };
        let is_stale = |held: &IpNet| {
            !wanted.contains(held) && ours.contains(&held.addr()) && !is_way_in(held.addr())
        };
        for address in link.static_addresses().into_iter().filter(is_stale) {
            // Otherwise the kernel removes others' addresses in that subnet too.
            let keep_others =
                format!("run write 1 /proc/sys/net/ipv4/conf/{name}/promote_secondaries");
            draft.add(
                format!("{name} has the stale address {address}"),
                format!("{keep_others}\nrun ip address del {address} dev {name}"),
            );
            draft.disturbed.push(name.clone());
        }
    }
    let wanted: Vec<IpNet> =
        guest.wanted.networks.iter().flat_map(|port| wanted_on(guest, port)).collect();
    for address in guest
        .observed
        .our_addresses
        .iter()
        .filter(|ours| !wanted.iter().any(|it| it.addr() == **ours))
    {
        draft.add(
            format!("{address} is no longer the router's"),
            format!("run ip route del throw {address} table {TABLE}"),
        );
    }
}

pub(super) fn fix_link(port: &Network, link: &Link, draft: &mut Draft) {
    let name = &link.name;
    if let Some(mut mtu) = port.mtu {
        if link.max_mtu > 0 && mtu > link.max_mtu {
            draft.plan.exceeds_mtu = true;
            draft.plan.obstacles.push(format!(
                "the network of {name} has the MTU {mtu}, but the NIC was plugged with {}",
                link.max_mtu
            ));
            mtu = link.max_mtu;
        }
        if link.mtu != mtu {
            draft.add(
                format!("{name} has the MTU {} in place of {mtu}", link.mtu),
                format!("run ip link set dev {name} mtu {mtu}"),
            );
        }
    }
    if !link.has_flag("UP") {
        draft.add(format!("{name} is down"), format!("run ip link set dev {name} up"));
    } else if !link.has_flag("LOWER_UP") {
        draft.plan.obstacles.push(format!("{name} has no carrier"));
    }
}

pub(super) fn add_missing(guest: &Guest<'_>, port: &Network, link: &Link, draft: &mut Draft) {
    let (name, observed) = (&link.name, guest.observed);
    if port.addresses.is_empty() {
        return draft.plan.obstacles.push(format!("the port of {name} has no address in Neutron"));
    }
    for gateway in port.vacant_gateways.iter().filter(|gateway| !link.has_address(**gateway)) {
        draft.plan.obstacles.push(format!(
            "hosts behind {name} send to the gateway {gateway}, and no port has that address; give it to the router's port"
        ));
    }
    let mut has_new = false;
    for address in wanted_on(guest, port) {
        let subnet = address.trunc();
        // A route to that subnet in the main table would lead the guest's answers away from the agent.
        let hides_caller = observed.sessions.iter().any(|(own, caller)| {
            subnet.contains(caller)
                && !link.has_address(*own)
                && observed.links.iter().any(|other| other.has_address(*own))
        });
        let has_route = observed
            .routes
            .iter()
            .any(|route| route.destination == subnet && route.device == *name);
        if !observed.our_addresses.contains(&address.addr()) {
            let mark =
                format!("run ip route replace throw {} table {TABLE} proto kernel", address.addr());
            draft.add(format!("{address} is not set up on {name}"), mark);
        }
        // A link that was down has lost its IPv6 addresses and its routes.
        if !link.addresses().contains(&address) || !link.has_flag("UP") {
            // Neutron has made sure that the address is unique, and checking that again takes a second.
            let nodad = if address.addr().is_ipv6() { " nodad" } else { "" };
            let no_route = if hides_caller { " noprefixroute" } else { "" };
            draft.add(
                format!("{name} lacks the address {address}"),
                format!("run ip address replace {address} dev {name}{nodad}{no_route}"),
            );
            has_new = true;
        } else if has_route && hides_caller {
            draft.add(
                format!("the route to {subnet} hides the agent"),
                format!("run ip route del {subnet} dev {name}"),
            );
        } else if !has_route && !hides_caller && !is_host(&address) {
            draft.add(
                format!("{name} lacks the route to {subnet}"),
                format!("run ip route append {subnet} dev {name} proto kernel"),
            );
        }
    }
    if let (true, Some(mac)) = (has_new, link.current_mac()) {
        draft.append(&format!("announce {name} {mac}"));
    }
}
