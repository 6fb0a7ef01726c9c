//! The least change that turns what a guest has into what it should have.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::Value;

use super::observed::{Link, Observed, Route};
use super::ruleset::Ruleset;
use super::wanted::{Wanted, WantedPort};
use super::{Fix, MARK, firewall};

#[derive(Debug, Default)]
pub struct Plan {
    /// In the order in which they have to be made.
    pub fixes: Vec<Fix>,
    /// What is wrong, and no command in the guest can mend.
    pub obstacles: Vec<String>,
    /// One of the obstacles is a network whose MTU is more than its NIC takes.
    pub exceeds_mtu: bool,
    /// The IP versions of which a firewall in the guest has lately let no connection through.
    pub dropped_versions: Vec<&'static str>,
}

/// Ports whose NIC the guest lacks are left out, so that the others work meanwhile.
pub fn plan(document: &Value, observed: &Observed) -> Plan {
    let planned = Wanted::parse(document).and_then(|wanted| Planner::run(&wanted, observed));
    planned.unwrap_or_else(|why| Plan { obstacles: vec![why], ..Plan::default() })
}

impl Plan {
    /// What differs, in words.
    pub fn summary(&self) -> String {
        let problems: Vec<_> = self.fixes.iter().map(|fix| fix.problem.as_str()).collect();
        crate::text::some_of(&problems, problems.len(), 3)
    }

    /// One failure does not keep the other fixes from being made, and all failures end up on the
    /// last line. The braces make the shell read the whole script before it runs any of it.
    pub fn script(&self) -> String {
        let mut script = String::from(
            r#"{
set -f
PATH=$PATH:/usr/sbin:/sbin
failures=
run() { output=$("$@" 2>&1) || failures="${failures:+$failures; }$*: $output"; }
write() { echo "$1" >"$2"; }
stop_if_failed() { [ -z "$failures" ] || { echo $failures >&2; exit 1; }; }
"#,
        );
        for fix in &self.fixes {
            script += &fix.commands;
            script += "\n";
        }
        script + "stop_if_failed\n} </dev/null\n"
    }
}

struct Planner<'a> {
    wanted: &'a Wanted,
    observed: &'a Observed,
    /// The ports that forward, with their NICs.
    ports: Vec<(&'a WantedPort, &'a Link)>,
    wan: Option<(&'a WantedPort, &'a Link)>,
    /// The NIC by which the guest is reached.
    management: Option<&'a Link>,
    /// The NICs that lose an address, and with it perhaps their other addresses and their routes.
    disturbed: Vec<&'a str>,
    plan: Plan,
}

fn is_host(address: &IpNet) -> bool {
    address.prefix_len() == address.max_prefix_len()
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "-4" } else { "-6" }
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_same_route(one: &Route, other: &Route) -> bool {
    one.destination == other.destination
        && one.gateway == other.gateway
        && one.device == other.device
}

/// The route as `ip route` takes it. With `onlink`, the gateway may be outside the NIC's subnets.
fn route_words(route: &Route) -> String {
    let Route { destination, device, .. } = route;
    match route.gateway {
        Some(gateway @ IpAddr::V4(_)) => format!("{destination} via {gateway} dev {device} onlink"),
        Some(gateway) => format!("{destination} via {gateway} dev {device}"),
        None => format!("{destination} dev {device}"),
    }
}

impl<'a> Planner<'a> {
    fn run(wanted: &'a Wanted, observed: &'a Observed) -> Result<Plan, String> {
        let nic_of = |port: &WantedPort| {
            observed.links.iter().find(|link| link.mac() == Some(port.mac.as_str()))
        };
        let forwarding = wanted.ports.iter().filter(|port| port.forwards());
        let ports: Vec<_> = forwarding.filter_map(|port| Some((port, nic_of(port)?))).collect();
        // A VM boots with its management port, so with no other sign that is the first NIC left.
        let is_spare = |link: &&Link| {
            !link.has_flag("LOOPBACK") && !ports.iter().any(|(_, nic)| nic.name == link.name)
        };
        let management = (observed.links.iter().find(|link| is_reached_by(link, wanted)))
            .or_else(|| nic_of(wanted.ports.iter().find(|port| port.is_management)?))
            .or_else(|| observed.links.iter().find(is_spare));
        for link in ports.iter().map(|(_, link)| *link).chain(management) {
            if !is_plain_name(&link.name) {
                let name = &link.name;
                return Err(format!("the guest calls a NIC {name:?}; use letters, digits and -_."));
            }
        }
        if wanted.ports.iter().filter(|port| port.is_wan).count() > 1 {
            return Err("several ports are on external networks; name one of them as `wan`".into());
        }
        let wan = ports.iter().copied().find(|(port, _)| port.is_wan);
        let (disturbed, plan) = Default::default();
        let mut planner = Self { wanted, observed, ports, wan, management, disturbed, plan };

        let routes = planner.wanted_routes();
        planner.keep_management_path(&routes);
        // NAT comes before forwarding and routes, so that no packet leaves with a private address.
        planner.fix_ruleset();
        for (port, link) in planner.ports.clone() {
            planner.fix_link(port, link);
            planner.fix_addresses(port, link);
        }
        planner.fix_routes(&routes);
        planner.fix_forwarding();
        let mut addresses = planner.ports.iter().flat_map(|(port, _)| &port.addresses);
        let forwards_ipv4 = addresses.any(|address| address.addr().is_ipv4());
        if forwards_ipv4 && let Some(chain) = observed.closed_chains.first() {
            planner.plan.obstacles.push(format!(
                "the guest's nftables chain `{chain}` drops all that is forwarded; let the router's traffic through there"
            ));
        }
        planner.plan.dropped_versions = firewall::dropped_versions(&observed.ruleset);
        Ok(planner.plan)
    }

    fn add(&mut self, problem: String, commands: String) {
        self.plan.fixes.push(Fix { problem, commands });
    }

    fn is_management(&self, link: &Link) -> bool {
        self.management.is_some_and(|management| management.name == link.name)
    }

    /// The router's own routes, and the WAN's gateways where those name no default route.
    fn wanted_routes(&mut self) -> Vec<Route> {
        let mut routes = BTreeMap::new();
        let route = |destination, gateway, link: &Link| Route {
            destination,
            gateway: Some(gateway),
            device: link.name.clone(),
            is_ours: true,
        };
        for &(destination, hop) in &self.wanted.routes {
            let reaches = |port: &WantedPort| port.addresses.iter().any(|own| own.contains(&hop));
            if let Some((_, link)) = self.ports.iter().find(|(port, _)| reaches(port)) {
                if routes.insert(destination, route(destination, hop, link)).is_some() {
                    let why = format!("the router has several routes to {destination}; keep one");
                    self.plan.obstacles.push(why);
                }
            } else {
                let why = format!("no NIC reaches {hop}, the next hop to {destination}");
                self.plan.obstacles.push(why);
            }
        }
        if let Some((port, link)) = self.wan {
            let is_own = |gateway| port.addresses.iter().any(|own| own.addr() == gateway);
            for &gateway in port.gateways.iter().filter(|gateway| !is_own(**gateway)) {
                let any: IpAddr = match gateway {
                    IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                    IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
                };
                let default = IpNet::new_assert(any, 0);
                routes.entry(default).or_insert_with(|| route(default, gateway, link));
            }
        }
        routes.into_values().collect()
    }

    /// Where a route or subnet of ours would win over a route of the management NIC, as our default
    /// route does over its own, what is sent from the management address gets a copy of those routes.
    fn keep_management_path(&mut self, ours: &[Route]) {
        let Some(link) = self.management else { return };
        let observed = self.observed;
        let mut own: Vec<&Route> = Vec::new();
        for route in &observed.routes {
            let is_first = !own.iter().any(|earlier| earlier.destination == route.destination);
            if route.device == link.name && !route.is_ours && is_first {
                own.push(route);
            }
        }
        // A gateway has to be reachable before a route can use it.
        own.sort_by_key(|route| route.gateway.is_some());
        let elsewhere = self.ports.iter().filter(|(_, nic)| nic.name != link.name);
        let subnets = elsewhere.flat_map(|(port, _)| port.addresses.iter().map(IpNet::trunc));
        let taken: Vec<_> = subnets.chain(ours.iter().map(|route| route.destination)).collect();
        let is_at_risk =
            own.iter().any(|route| taken.iter().any(|net| route.destination.contains(net)));
        if !is_at_risk && observed.management_sources.is_empty() {
            return;
        }

        let mut commands = String::new();
        for copy in &observed.management_routes {
            if !own.iter().any(|route| route.destination == copy.destination) {
                commands += &format!("run ip route del {} table {MARK}\n", copy.destination);
            }
        }
        for route in &own {
            if !observed.management_routes.iter().any(|copy| is_same_route(copy, route)) {
                commands += &format!("run ip route replace {} table {MARK}\n", route_words(route));
            }
        }
        for source in link.addresses().iter().map(IpNet::addr) {
            let is_floating = self.wanted.floating_ips.iter().any(|(outer, _)| *outer == source);
            if !is_floating && !observed.management_sources.contains(&source) {
                let family = family(source);
                commands +=
                    &format!("run ip {family} rule add from {source} table {MARK} pref {MARK}\n");
            }
        }
        if !commands.is_empty() {
            let problem = format!("the management routes of {} are not kept apart", link.name);
            self.add(problem, commands + "stop_if_failed");
        }
    }

    fn fix_ruleset(&mut self) {
        let wanted = self.wanted;
        let mut ruleset = Ruleset::default();
        if !wanted.is_enabled {
            let why = "the Neutron router has admin_state_up = false, so nothing is forwarded";
            self.plan.obstacles.push(why.into());
            for (_, link) in &self.ports {
                ruleset.forward.push(format!("iifname \"{}\" drop", link.name));
            }
        }
        // Forwarding must not open the management network to the router's other networks.
        let only_manages = wanted.ports.iter().find(|port| !port.forwards());
        let is_unlisted_way_in = |link: &Link| {
            !self.ports.iter().any(|(_, listed)| listed.name == link.name)
                && is_reached_by(link, wanted)
        };
        if let Some(link) = self.management
            && (only_manages.is_some_and(|port| link.mac() == Some(port.mac.as_str()))
                || is_unlisted_way_in(link))
        {
            for (_, other) in &self.ports {
                for (from, to) in [(&other.name, &link.name), (&link.name, &other.name)] {
                    ruleset.forward.push(format!("iifname \"{from}\" oifname \"{to}\" drop"));
                }
            }
        }
        // Only traffic between the router's own ports tells of its firewall, and not, say, a container's.
        // With a WAN, only what leaves by that has to pass.
        let nics: Vec<&str> = self.ports.iter().map(|(_, link)| link.name.as_str()).collect();
        let exits = self.wan.map_or(nics.clone(), |(_, wan)| vec![wan.name.as_str()]);
        if !nics.is_empty() {
            ruleset.forwarded.push(firewall::note("passed", &nics, &nics));
        }
        for (port, link) in self.ports.iter().filter(|(port, _)| !port.is_wan) {
            ruleset.forward.push(firewall::note("offered", &[&link.name], &exits));
            // A host that calls a floating IP of its own subnet has to be answered by way of the router.
            // `ct status dnat` would say that more briefly, but needs a module that small kernels lack.
            for (_, inner) in &wanted.floating_ips {
                let is_beside = |own: &&IpNet| own.contains(&IpAddr::V4(*inner));
                if let Some(own) = port.addresses.iter().find(is_beside) {
                    let hairpin = format!("ip saddr {} ip daddr {inner}", own.trunc());
                    ruleset.postrouting.push(format!("{hairpin} snat ip to {}", own.addr()));
                }
            }
        }
        if let Some((port, link)) = self.wan {
            let outward = format!("oifname \"{}\"", link.name);
            for (outer, inner) in &wanted.floating_ips {
                ruleset.prerouting.push(format!("ip daddr {outer} dnat ip to {inner}"));
                ruleset.postrouting.push(format!("{outward} ip saddr {inner} snat ip to {outer}"));
            }
            let own = port.addresses.iter().map(IpNet::addr).find(IpAddr::is_ipv4);
            if let Some(own) = own
                && wanted.nat != Some(false)
            {
                ruleset.postrouting.push(format!("{outward} meta nfproto ipv4 snat ip to {own}"));
            }
        }
        let has_wan = wanted.ports.iter().any(|port| port.is_wan);
        if !has_wan && (wanted.nat == Some(true) || !wanted.floating_ips.is_empty()) {
            let why = "NAT needs a WAN, and no port is on an external network; set `wan`";
            self.plan.obstacles.push(why.into());
        }
        self.plan.fixes.extend(ruleset.fix(&self.observed.ruleset));
    }

    fn fix_link(&mut self, port: &WantedPort, link: &Link) {
        let name = &link.name;
        if let Some(mut mtu) = port.mtu {
            if link.max_mtu > 0 && mtu > link.max_mtu {
                self.plan.exceeds_mtu = true;
                self.plan.obstacles.push(format!(
                    "the network of {name} has the MTU {mtu}, but the NIC was plugged with {}",
                    link.max_mtu
                ));
                mtu = link.max_mtu;
            }
            if link.mtu != mtu {
                let problem = format!("{name} has the MTU {} in place of {mtu}", link.mtu);
                self.add(problem, format!("run ip link set dev {name} mtu {mtu}"));
            }
        }
        if !link.has_flag("UP") {
            self.add(format!("{name} is down"), format!("run ip link set dev {name} up"));
        } else if !link.has_flag("LOWER_UP") {
            self.plan.obstacles.push(format!("{name} has no carrier"));
        }
    }

    fn fix_addresses(&mut self, port: &WantedPort, link: &'a Link) {
        let name = &link.name;
        if port.addresses.is_empty() {
            self.plan.obstacles.push(format!("the port of {name} has no address in Neutron"));
            return;
        }
        let mut wanted = port.addresses.clone();
        if port.is_wan {
            let floating = self.wanted.floating_ips.iter();
            wanted.extend(floating.map(|(outer, _)| IpNet::from(IpAddr::V4(*outer))));
        }
        let mut is_disturbed = false;
        for address in link.static_addresses() {
            let may_manage = self.is_management(link)
                && (!is_host(&address)
                    || port.is_management
                    || Some(address.addr()) == self.wanted.management_address);
            if !wanted.contains(&address) && !may_manage {
                is_disturbed |= !is_host(&address);
                // It may have gone with the address before it. The next reading tells.
                let command = format!("ip address del {address} dev {name} 2>/dev/null");
                self.add(format!("{name} has the stray address {address}"), command);
            }
        }
        if is_disturbed {
            self.disturbed.push(name);
        }
        let held = link.addresses();
        for address in wanted {
            // Neutron has made sure that the address is unique, and checking that again takes a second.
            let flags = if address.addr().is_ipv6() { " nodad" } else { "" };
            let command = format!("run ip address replace {address} dev {name}{flags}");
            let subnet = address.trunc();
            let has_route = (self.observed.routes.iter())
                .any(|route| route.destination == subnet && route.device == *name);
            if !held.contains(&address) {
                self.add(format!("{name} lacks the address {address}"), command);
            } else if is_disturbed || !link.has_flag("UP") {
                if let Some(last) = self.plan.fixes.last_mut() {
                    last.commands += &format!("\n{command}");
                }
            } else if !has_route && !is_host(&address) {
                let command = format!("run ip route append {subnet} dev {name} proto kernel");
                self.add(format!("{name} lacks the route to {subnet}"), command);
            }
        }
    }

    /// Another's route to the same destination stays, and ours goes before it.
    fn fix_routes(&mut self, wanted: &[Route]) {
        let held = &self.observed.routes;
        let remove =
            |route: &Route| format!("ip route del {} proto {MARK} 2>/dev/null", route.destination);
        for route in held.iter().filter(|route| route.is_ours) {
            if !wanted.iter().any(|other| other.destination == route.destination) {
                self.add(format!("the route to {} is stale", route.destination), remove(route));
            }
        }
        for route in wanted {
            let preferred = held.iter().find(|other| other.destination == route.destination);
            if preferred.is_some_and(|other| is_same_route(other, route))
                && !self.disturbed.contains(&route.device.as_str())
            {
                continue;
            }
            let words = route_words(route);
            let add = match route.destination {
                IpNet::V4(_) => format!("run ip route prepend {words} proto {MARK}"),
                IpNet::V6(_) => format!("run ip route add {words} proto {MARK} metric 1"),
            };
            let problem = format!("{} is not routed by {}", route.destination, route.device);
            self.add(problem, format!("{}\n{add}", remove(route)));
        }
    }

    fn fix_forwarding(&mut self) {
        let is_off = |file: &String| !self.observed.forwarding.contains(file);
        let has = |is_of_family: fn(&IpAddr) -> bool| {
            let mut addresses = self.ports.iter().flat_map(|(port, _)| &port.addresses);
            addresses.any(|address| is_of_family(&address.addr()))
        };
        let mut fixes = Vec::new();
        let names = ["all"].into_iter().chain(self.ports.iter().map(|(_, link)| &*link.name));
        let files = names.map(|name| format!("/proc/sys/net/ipv4/conf/{name}/forwarding"));
        let commands: Vec<_> =
            files.filter(is_off).map(|file| format!("run write 1 {file}")).collect();
        if has(IpAddr::is_ipv4) && !commands.is_empty() {
            let problem = "IPv4 forwarding is off".into();
            fixes.push(Fix { problem, commands: commands.join("\n") });
        }
        let file = "/proc/sys/net/ipv6/conf/all/forwarding".to_owned();
        if has(IpAddr::is_ipv6) && is_off(&file) {
            let mut commands = String::new();
            if let Some(link) = self.management {
                // At 1, a host that forwards drops the routes that it has from router advertisements.
                let accept = format!("/proc/sys/net/ipv6/conf/{}/accept_ra", link.name);
                commands += &format!("read -r value <{accept}\n");
                commands += &format!("[ \"$value\" != 1 ] || run write 2 {accept}\n");
            }
            commands += &format!("run write 1 {file}");
            fixes.push(Fix { problem: "IPv6 forwarding is off".into(), commands });
        }
        self.plan.fixes.extend(fixes);
    }
}

/// Whether the link has the address at which the agent reaches the guest.
fn is_reached_by(link: &Link, wanted: &Wanted) -> bool {
    link.addresses().iter().any(|held| Some(held.addr()) == wanted.management_address)
}
