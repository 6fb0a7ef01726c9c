//! A plan for a Linux guest, and what its parts work with while it is made.

use std::net::{IpAddr, Ipv4Addr};

use super::management::Management;
use super::observed::{Link, Observed};
use crate::routers::rules::document::{Document, Network};

/// The functions that a [`Fix`] may use.
const PRELUDE: &str = include_str!("prelude.sh");

/// One difference between the guest and what is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Fix {
    /// For the operator.
    pub problem: String,
    /// Shell lines, which may use the functions of [`Plan::script`].
    commands: String,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// In the order in which they have to be made.
    pub fixes: Vec<Fix>,
    /// What is wrong, and no command in the guest can mend.
    pub obstacles: Vec<String>,
    /// One of the obstacles is a network whose MTU is more than its NIC takes.
    pub exceeds_mtu: bool,
    pub warnings: Vec<Warning>,
}

/// Evidence that traffic does not pass a guest which has its whole configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    #[error("the WAN's gateway {0} does not answer")]
    SilentGateway(IpAddr),
    #[error("the guest's connection table is full, so the kernel drops new connections")]
    ConntrackFull,
    #[error("a firewall in the guest has lately dropped every new TCP connection over {0}")]
    Firewall(&'static str),
    #[error(
        "open connections of the floating IP {0} still go to its former host {1}; the guest has neither conntrack nor python3, so install conntrack there and run `conntrack -D -d {0} -r {1}`"
    )]
    StaleFlows(Ipv4Addr, Ipv4Addr),
    #[error(
        "the agent can neither see nor end the connections of a floating IP that moves; install conntrack in the guest"
    )]
    HiddenFlows,
}

/// A guest's NICs, matched with the router's ports.
pub(super) struct Guest<'a> {
    pub wanted: &'a Document,
    pub observed: &'a Observed,
    /// The ports that forward, with their NICs.
    pub ports: Vec<(&'a Network, &'a Link)>,
    pub wan: Option<(&'a Network, &'a Link)>,
    pub management: Management<'a>,
}

/// A plan while it is being made.
#[derive(Default)]
pub(super) struct Draft {
    pub plan: Plan,
    /// The NICs that lose an address, and with it perhaps their routes.
    pub disturbed: Vec<String>,
}

impl Plan {
    /// What differs, in words.
    pub fn summary(&self) -> String {
        let mut problems: Vec<_> = self.fixes.iter().map(|fix| fix.problem.as_str()).collect();
        problems.dedup();
        crate::text::some_of(&problems, problems.len(), 3)
    }

    /// One failure does not keep the other fixes from being made, and all failures end up on the
    /// last line. The braces make the shell read the whole script before it runs any of it.
    pub fn script(&self) -> String {
        let commands: Vec<&str> = self.fixes.iter().map(|fix| fix.commands.as_str()).collect();
        format!("{{\n{PRELUDE}{}\nstop_if_failed\n}} </dev/null\n", commands.join("\n"))
    }
}

impl Draft {
    pub fn add(&mut self, problem: String, commands: String) {
        self.plan.fixes.push(Fix { problem, commands });
    }

    /// Adds a command to the last fix.
    pub fn append(&mut self, command: &str) {
        if let Some(last) = self.plan.fixes.last_mut() {
            last.commands += &format!("\n{command}");
        }
    }
}

pub(super) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl<'a> Guest<'a> {
    pub fn new(wanted: &'a Document, observed: &'a Observed) -> Result<Self, String> {
        let nic_of =
            |port: &Network| observed.links.iter().find(|link| link.has_mac(port.mac.as_deref()));
        let forwarding = wanted.networks.iter().filter(|port| port.forwards());
        let ports: Vec<_> = forwarding.filter_map(|port| Some((port, nic_of(port)?))).collect();
        let nics: Vec<&Link> = ports.iter().map(|(_, link)| *link).collect();
        let management = Management::find(wanted, observed, &nics);
        if let Some(Link { name, .. }) =
            nics.iter().chain(&management.ways_in).find(|link| !is_plain_name(&link.name))
        {
            return Err(format!("the guest calls a NIC {name:?}; use letters, digits and -_."));
        }
        if wanted.networks.iter().filter(|port| port.is_wan).count() > 1 {
            return Err("several ports are on external networks; name one of them as `wan`".into());
        }
        let wan = ports.iter().copied().find(|(port, _)| port.is_wan);
        Ok(Self { wanted, observed, ports, wan, management })
    }

    /// The NICs by which the guest is managed, and to which nothing is forwarded.
    pub fn shielded(&self) -> impl Iterator<Item = &'a Link> {
        let forwards = |link: &&Link| self.ports.iter().any(|(_, nic)| nic.name == link.name);
        self.management.ways_in.iter().copied().filter(move |link| !forwards(link))
    }

    /// A management NIC that seems to be among the ports by mistake. A guest may also be managed by
    /// its WAN, by its only LAN, or by a LAN whose gateway it or its partner is.
    pub fn open_way_in(&self) -> Option<&'a Link> {
        let lans = Vec::from_iter(self.ports.iter().filter(|(port, _)| !port.is_wan));
        let is_open = |(port, link): &&&(&Network, &Link)| {
            self.management.ways_in.contains(link)
                && !port.gateways().any(|gateway| link.has_address(gateway))
        };
        lans.iter()
            .find(is_open)
            .filter(|_| lans.len() > 1 && !self.wanted.is_paired)
            .map(|(_, link)| *link)
    }

    /// Whether a port that forwards has an address of this IP version.
    pub fn forwards(&self, is_ipv4: bool) -> bool {
        self.ports
            .iter()
            .flat_map(|(port, _)| &port.addresses)
            .any(|own| own.addr().is_ipv4() == is_ipv4)
    }
}
