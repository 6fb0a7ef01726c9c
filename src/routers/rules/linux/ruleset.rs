//! Our nftables table. It is replaced whole, in one transaction, and no other table is touched.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::draft::{Draft, Guest};
use super::firewall;
use crate::model::call::fingerprint;
use crate::routers::rules::document::Forwarding;

#[derive(Default)]
struct Ruleset {
    prerouting: Vec<String>,
    forward: Vec<String>,
    forwarded: Vec<String>,
    postrouting: Vec<String>,
}

pub(super) fn fix(guest: &Guest<'_>, draft: &mut Draft) {
    let (wanted, listing) = (guest.wanted, &guest.observed.ruleset);
    if wanted.is_disabled {
        draft
            .plan
            .obstacles
            .push("the Neutron router has admin_state_up = false, so nothing is forwarded".into());
    }
    if !wanted.networks.iter().any(|port| port.is_wan)
        && (wanted.nat == Some(true) || !wanted.outer_addresses().is_empty())
    {
        draft
            .plan
            .obstacles
            .push("NAT needs a WAN, and no port is on an external network; set `wan`".into());
    }
    let mut ruleset = Ruleset::default();
    ruleset.add_filters(guest);
    ruleset.add_nat(guest);
    let text = ruleset.text();
    if outline(listing) == outline(&text) {
        return;
    }
    let how = if listing.is_empty() { "is missing" } else { "differs" };
    draft.add(
        format!("the nftables table `inet pointsman` {how}"),
        format!("run nft -f - <<'END'\ntable inet pointsman\ndelete table inet pointsman\n{text}END\nstop_if_failed"),
    );
    // An open flow keeps the translation that it began with.
    let stale = translations(listing).filter(|(comment, ..)| !text.contains(comment));
    for (outer, inner) in BTreeSet::from_iter(stale.map(|(_, outer, inner)| (outer, inner))) {
        draft.append(&format!("run forget {outer} {inner}"));
    }
}

/// The floating IPs that still have flows to a host which they no longer lead to, with that host.
pub(super) fn stale_flows(guest: &Guest<'_>) -> impl Iterator<Item = (Ipv4Addr, Ipv4Addr)> {
    let (outer, wanted) =
        (guest.wanted.outer_addresses(), BTreeSet::from_iter(guest.wanted.translations()));
    let flows = guest.observed.lasting_flows.iter().copied();
    flows.filter(move |flow| outer.contains(&flow.0) && !wanted.contains(flow))
}

/// The comment, the floating IP and its host, for each such rule in a `listing` of our table.
pub(super) fn translations(listing: &str) -> impl Iterator<Item = (&str, Ipv4Addr, Ipv4Addr)> {
    listing.lines().filter(|line| line.contains(" dnat ")).filter_map(|line| {
        let (rule, comment) = line.rsplit_once(" comment ")?;
        let mut addresses = rule.split([' ', ':']).filter_map(|word| word.parse().ok());
        Some((comment.trim(), addresses.next()?, addresses.next()?))
    })
}

fn forwarding_rule(forwarding: &Forwarding) -> String {
    let Forwarding { outer, inner, protocol, outer_ports: (first, last), inner_ports } =
        *forwarding;
    let ports = if first == last { first.to_string() } else { format!("{first}-{last}") };
    let target = match inner_ports {
        same if same == (first, last) => String::new(),
        (only, end) if only == end => format!(":{only}"),
        (start, end) => {
            let pairs: Vec<String> = (first..=last)
                .zip(start..=end)
                .map(|(from, to)| format!("{from} : {to}"))
                .collect();
            format!(" : {protocol} dport map {{ {} }}", pairs.join(", "))
        }
    };
    format!("ip daddr {outer} {protocol} dport {ports} dnat ip to {inner}{target}")
}

impl Ruleset {
    fn add_filters(&mut self, guest: &Guest<'_>) {
        let nics: Vec<&str> = guest.ports.iter().map(|(_, link)| link.name.as_str()).collect();
        if guest.wanted.is_disabled {
            self.forward.extend(nics.iter().map(|nic| format!("iifname \"{nic}\" drop")));
        }
        // Forwarding must not open the management network to the router's other networks.
        for way_in in guest.shielded().map(|link| link.name.as_str()) {
            for (from, to) in nics.iter().flat_map(|nic| [(*nic, way_in), (way_in, *nic)]) {
                self.forward.push(format!("iifname \"{from}\" oifname \"{to}\" drop"));
            }
        }
        // Detect the operator's firewall only by traffic between the router's own ports, not by a
        // container's. With a WAN, only connections that leave by it count as offered.
        let exits = guest.wan.map_or(nics.clone(), |(_, wan)| vec![wan.name.as_str()]);
        self.forwarded.extend((!nics.is_empty()).then(|| firewall::note("passed", &nics, &nics)));
        for (_, link) in guest.ports.iter().filter(|(port, _)| !port.is_wan) {
            self.forward.push(firewall::note("offered", &[&link.name], &exits));
        }
    }

    fn add_nat(&mut self, guest: &Guest<'_>) {
        let wanted = guest.wanted;
        let hosts: BTreeSet<Ipv4Addr> = wanted.translations().map(|(_, inner)| inner).collect();
        // A host that calls a floating IP of its own subnet has to be answered by way of the router.
        // `ct status dnat` would say that more briefly, but needs a module that small kernels lack.
        for (port, _) in guest.ports.iter().filter(|(port, _)| !port.is_wan) {
            for inner in &hosts {
                if let Some(own) =
                    port.addresses.iter().find(|own| own.contains(&IpAddr::V4(*inner)))
                {
                    self.postrouting.push(format!(
                        "ip saddr {} ip daddr {inner} snat ip to {}",
                        own.trunc(),
                        own.addr()
                    ));
                }
            }
        }
        let Some((port, link)) = guest.wan else { return };
        let outward = format!("oifname \"{}\"", link.name);
        for (outer, inner) in &wanted.floating_ips {
            self.prerouting.push(format!("ip daddr {outer} dnat ip to {inner}"));
            self.postrouting.push(format!("{outward} ip saddr {inner} snat ip to {outer}"));
        }
        self.prerouting.extend(wanted.forwardings.iter().map(forwarding_rule));
        let own = port.addresses.iter().map(IpNet::addr).find(IpAddr::is_ipv4);
        if let Some(own) = own.filter(|_| wanted.nat != Some(false)) {
            self.postrouting.push(format!("{outward} meta nfproto ipv4 snat ip to {own}"));
        }
    }

    /// The table as `nft -f` takes it. Versions of `nft` print the same rule differently, so each
    /// rule carries its fingerprint as a comment, and is compared by that.
    fn text(&self) -> String {
        // The guest's own firewall runs between `forward` and `forwarded`.
        let chains = [
            ("prerouting", "nat", "prerouting", -100, &self.prerouting),
            ("forward", "filter", "forward", -1000, &self.forward),
            ("forwarded", "filter", "forward", 1000, &self.forwarded),
            ("postrouting", "nat", "postrouting", 100, &self.postrouting),
        ];
        let mut text = format!("table inet pointsman {{\n{}", firewall::SETS);
        for (name, kind, hook, priority, lines) in chains {
            if lines.is_empty() {
                continue;
            }
            text += &format!("chain {name} {{\n");
            text += &format!("type {kind} hook {hook} priority {priority}; policy accept;\n");
            for line in lines {
                text += &format!("{line} comment \"{:016x}\"\n", fingerprint(line));
            }
            text += "}\n";
        }
        text + "}\n"
    }
}

/// The part of each line that `nft` lists as it was written. The sets, which come before the chains,
/// are left out: they change with the traffic, and cannot be deleted while a rule uses them.
fn outline(ruleset: &str) -> Vec<&str> {
    let lines = || ruleset.lines().map(str::trim).filter(|line| !line.is_empty());
    let head = lines().take_while(|line| !line.starts_with("set "));
    head.chain(lines().skip_while(|line| !line.starts_with("chain ")))
        .map(|line| {
            let tail = line.rsplit_once(" comment ").or_else(|| line.rsplit_once(" policy "));
            tail.map_or(line, |(_, tail)| tail)
        })
        .collect()
}
