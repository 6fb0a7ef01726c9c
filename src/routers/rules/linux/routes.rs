//! Our routing table, and the rules that send forwarded traffic by it.
//!
//! What the guest sends from its management address matches none of these rules before the main table,
//! and the main table is the guest's own. So whatever of ours is lost, the guest still answers the agent.
//! Routes and rules have the protocol `kernel`, which systemd-networkd leaves alone when it restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::addresses::is_host;
use super::draft::{Draft, Guest, is_plain_name};
use super::observed::{Link, Route, Rule};
use super::{FORMER_MARK, TABLE};

/// Each rule's priority, selector and table. Forwarded traffic takes our specific routes, then those of
/// the guest, and then our default route. The last rule serves a guest with no default route of its own.
const RULES: [(u32, &str, &str); 4] = [
    (21401, "not iif lo suppress_prefixlength 0", TABLE),
    (21402, "not iif lo suppress_prefixlength 0", "main"),
    (21403, "not iif lo", TABLE),
    (42400, "from all", TABLE),
];
/// The priority of the rules by which the guest answers from the addresses of its other ports.
const ANSWERS: u32 = 21404;
/// The priority of the rules that keep forwarded traffic out of the management subnets.
const SHIELD: u32 = 21400;

fn family(is_ipv4: bool) -> &'static str {
    if is_ipv4 { "-4" } else { "-6" }
}

/// The route as `ip route` takes it. With `onlink`, the gateway may be outside the NIC's subnets.
fn words(Route { destination, device, gateway, .. }: &Route) -> String {
    match gateway {
        Some(gateway @ IpAddr::V4(_)) => format!("{destination} via {gateway} dev {device} onlink"),
        Some(gateway) => format!("{destination} via {gateway} dev {device}"),
        None => format!("{destination} dev {device}"),
    }
}

/// The ports' subnets, the router's own routes, and the WAN's gateways where those name no default route.
fn wanted_routes(guest: &Guest<'_>, obstacles: &mut Vec<String>) -> Vec<Route> {
    let route = |destination, gateway, link: &Link| Route {
        destination,
        gateway,
        device: link.name.clone(),
        is_former: false,
    };
    let mut routes = BTreeMap::new();
    for &(destination, hop) in &guest.wanted.routes {
        match guest
            .ports
            .iter()
            .find(|(port, _)| port.addresses.iter().any(|own| own.contains(&hop)))
        {
            Some((_, link))
                if routes.insert(destination, route(destination, Some(hop), link)).is_none() => {}
            Some(_) => {
                obstacles.push(format!("the router has several routes to {destination}; keep one"))
            }
            None => obstacles.push(format!("no NIC reaches {hop}, the next hop to {destination}")),
        }
    }
    if let Some((port, link)) = guest.wan {
        for gateway in port.gateways().filter(|gateway| !port.has_address(*gateway)) {
            let any: IpAddr = if gateway.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let default = IpNet::new_assert(any, 0);
            routes.entry(default).or_insert_with(|| route(default, Some(gateway), link));
        }
        let has_own_way =
            guest.observed.routes.iter().any(|route| {
                route.device == link.name && route.gateway.is_some() && !route.is_former
            });
        let has_way_out = has_own_way
            || port.subnets.iter().any(|subnet| !subnet.host_routes.is_empty())
            || routes.values().any(|route| route.device == link.name);
        if port.gateways().next().is_none() && !port.addresses.is_empty() && !has_way_out {
            obstacles.push("the WAN's subnet has no gateway, so nothing gets out; give it one, or give the router a route".into());
        }
    }
    for (port, link) in &guest.ports {
        for subnet in port.addresses.iter().filter(|own| !is_host(own)).map(IpNet::trunc) {
            routes.insert(subnet, route(subnet, None, link));
        }
    }
    let mut routes: Vec<Route> = routes.into_values().collect();
    // A gateway has to be reachable before a route can use it.
    routes.sort_by_key(|route| route.gateway.is_some());
    routes
}

pub(super) fn fix_routes(guest: &Guest<'_>, draft: &mut Draft) {
    let (wanted, held) =
        (wanted_routes(guest, &mut draft.plan.obstacles), &guest.observed.our_routes);
    for Route { destination, .. } in
        held.iter().filter(|route| !wanted.iter().any(|it| it.destination == route.destination))
    {
        // It may have gone with an address.
        draft.add(
            format!("the route to {destination} is stale"),
            format!("ip route del {destination} table {TABLE} 2>/dev/null"),
        );
    }
    for route in wanted {
        let is_same = |other: &Route| {
            (other.destination, other.gateway, &other.device)
                == (route.destination, route.gateway, &route.device)
        };
        if !held.iter().any(is_same) || draft.disturbed.contains(&route.device) {
            let problem = format!("{} is not routed by {}", route.destination, route.device);
            draft.add(
                problem,
                format!("run ip route replace {} table {TABLE} proto kernel", words(&route)),
            );
        }
    }
}

pub(super) fn fix_rules(guest: &Guest<'_>, draft: &mut Draft) {
    let held = &guest.observed.rules;
    let problem = || "forwarded traffic does not use the router's routes".to_owned();
    for is_ipv4 in [true, false].into_iter().filter(|is_ipv4| guest.forwards(*is_ipv4)) {
        for (priority, selector, table) in RULES {
            if !held.iter().any(|rule| {
                rule.is_ipv4 == is_ipv4 && rule.priority == priority && rule.table == table
            }) {
                draft.add(problem(), format!("run ip {} rule add pref {priority} {selector} table {table} protocol kernel", family(is_ipv4)));
            }
        }
    }
    let ways_in: Vec<IpNet> =
        guest.management.ways_in.iter().flat_map(|link| link.addresses()).collect();
    let subnets = guest.ports.iter().flat_map(|(port, _)| &port.addresses).map(IpNet::trunc);
    let wanted: Vec<IpNet> =
        subnets.filter(|subnet| !ways_in.iter().any(|own| subnet.contains(&own.addr()))).collect();
    let held: Vec<IpNet> = held
        .iter()
        .filter(|rule| rule.priority == ANSWERS && rule.table == TABLE)
        .filter_map(Rule::source)
        .collect();
    let command = |verb, subnet: &IpNet| {
        let family = family(subnet.addr().is_ipv4());
        format!(
            "run ip {family} rule {verb} pref {ANSWERS} from {subnet} iif lo table {TABLE} protocol kernel"
        )
    };
    for subnet in held.iter().filter(|subnet| !wanted.contains(subnet)) {
        draft.add(format!("the rule for {subnet} is stale"), command("del", subnet));
    }
    for subnet in wanted.iter().filter(|subnet| !held.contains(subnet)) {
        draft.add(problem(), command("add", subnet));
    }
}

/// Our nftables table does this too. But a firewall that is reloaded with `flush ruleset` removes the
/// table, and the management network must not be open until the next sweep.
pub(super) fn shield_management(guest: &Guest<'_>, draft: &mut Draft) {
    // A tenant's subnet may have the same addresses, on a port or behind a route.
    let routed = guest.wanted.routes.iter().map(|(to, _)| to).filter(|to| to.prefix_len() > 0);
    let served =
        Vec::from_iter(guest.ports.iter().flat_map(|(port, _)| &port.addresses).chain(routed));
    let is_shielded = |subnet: &IpNet| {
        guest.forwards(subnet.addr().is_ipv4())
            && !served
                .iter()
                .any(|own| own.contains(&subnet.addr()) || subnet.contains(&own.addr()))
    };
    let subnets =
        guest.shielded().flat_map(Link::addresses).map(|own| own.trunc()).filter(is_shielded);
    let nics = || guest.ports.iter().map(|(_, link)| link.name.as_str());
    let wanted =
        BTreeSet::from_iter(subnets.flat_map(|subnet| nics().map(move |nic| (nic, subnet))));
    let is_ours = |rule: &&Rule| {
        rule.priority == SHIELD && rule.action == "prohibit" && is_plain_name(&rule.iif)
    };
    let held = guest.observed.rules.iter().filter(is_ours);
    let held = BTreeSet::from_iter(held.filter_map(|rule| Some((&*rule.iif, rule.destination()?))));
    let command = |verb, (nic, subnet): &(&str, IpNet)| {
        let family = family(subnet.addr().is_ipv4());
        format!(
            "run ip {family} rule {verb} pref {SHIELD} iif {nic} to {subnet} prohibit protocol kernel"
        )
    };
    for rule in held.difference(&wanted) {
        draft.add(format!("the rule for {} is stale", rule.1), command("del", rule));
    }
    for rule in wanted.difference(&held) {
        draft.add("no routing rule shields the management network".into(), command("add", rule));
    }
}

/// Takes the routes of release 0.2 out of the main table once ours work, and only then the rule that
/// kept the management path apart from them.
pub(super) fn remove_former(guest: &Guest<'_>, draft: &mut Draft) {
    let mut commands = Vec::new();
    for route in guest.observed.routes.iter().filter(|route| route.is_former) {
        commands.push(format!("run ip route del {} proto {FORMER_MARK}", route.destination));
    }
    for rule in guest
        .observed
        .rules
        .iter()
        .filter(|rule| rule.table == FORMER_MARK && rule.priority.to_string() == FORMER_MARK)
    {
        let family = family(rule.is_ipv4);
        commands.push(format!(
            "stop_if_failed\nrun ip {family} rule del pref {FORMER_MARK} table {FORMER_MARK}"
        ));
        commands.push(format!("ip {family} route flush table {FORMER_MARK} 2>/dev/null"));
    }
    if !commands.is_empty() {
        draft.add(
            "it has the routes of an earlier release".into(),
            format!("stop_if_failed\n{}", commands.join("\n")),
        );
    }
}

pub(super) fn fix_forwarding(guest: &Guest<'_>, draft: &mut Draft) {
    let is_off = |file: &String| !guest.observed.forwarding.contains(file);
    let names = ["all"].into_iter().chain(guest.ports.iter().map(|(_, link)| &*link.name));
    let files = names.map(|name| format!("/proc/sys/net/ipv4/conf/{name}/forwarding"));
    let commands: Vec<_> = files.filter(is_off).map(|file| format!("run write 1 {file}")).collect();
    if guest.forwards(true) && !commands.is_empty() {
        draft.add("IPv4 forwarding is off".into(), commands.join("\n"));
    }
    let file = "/proc/sys/net/ipv6/conf/all/forwarding".to_owned();
    if guest.forwards(false) && is_off(&file) {
        let mut commands = String::new();
        for link in &guest.management.ways_in {
            // At 1, a host that forwards drops the routes that it has from router advertisements.
            let accept = format!("/proc/sys/net/ipv6/conf/{}/accept_ra", link.name);
            commands +=
                &format!("read -r value <{accept}\n[ \"$value\" != 1 ] || run write 2 {accept}\n");
        }
        draft.add("IPv6 forwarding is off".into(), format!("{commands}run write 1 {file}"));
    }
}
