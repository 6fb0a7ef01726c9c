//! What stops a router's traffic although its ports are plugged.

use ipnet::IpNet;

use super::document::Network;
use super::facts::{Guest, Port, View};
use super::goal::Goal;
use super::linux::{self, Plan};
use super::ports::{self, Diagnosis};
use crate::config::Router;

#[derive(Default)]
pub struct Traffic<'a> {
    pub disabled_ports: Vec<&'a Port>,
    pub disabled_networks: Vec<&'a String>,
    /// The guest has their NICs, and Neutron does not call them ACTIVE.
    pub inactive: Vec<&'a Port>,
    /// They forward, and have port security.
    pub filtered: Vec<&'a Port>,
    pub lacks_forwardings: bool,
    /// Empty unless the `linux` driver configures the guest.
    pub linux: Plan,
}

impl<'a> Traffic<'a> {
    pub fn judge(spec: &Router, goal: &'a Goal, view: &View, diagnosis: &Diagnosis<'a>) -> Self {
        let lacks_forwardings =
            goal.document.as_ref().is_some_and(|document| document.lacks_forwardings);
        let mut traffic = Self { lacks_forwardings, ..Self::default() };
        for &port in &diagnosis.expected {
            if port.is_disabled() {
                traffic.disabled_ports.push(port);
            } else if let Some(network) = goal.disabled_networks.get(&port.network_id) {
                traffic.disabled_networks.push(network);
            } else if !port.is_active() && diagnosis.found.iter().any(|found| found.id == port.id) {
                traffic.inactive.push(port);
            }
            let document = goal.document.as_ref();
            let is_behind_nat = document.is_some_and(|all| all.hides_sources_behind(&port.id));
            if forwards(goal, port)
                && !is_behind_nat
                && is_filtered(goal, port, &diagnosis.expected)
            {
                traffic.filtered.push(port);
            }
        }
        if let Guest::Sees { linux: Some(observed), .. } = &view.guest
            && let Some(document) = &goal.document
        {
            traffic.linux = linux::plan(&document.with_macs(&spec.name, view), observed);
        }
        traffic
    }

    /// Each of these keeps the router from being `configured`.
    pub fn obstacles(&self) -> Vec<String> {
        let mut all: Vec<_> = self.disabled_ports.iter().copied().map(ports::disabled).collect();
        for network in &self.disabled_networks {
            all.push(format!("network {network} is disabled (admin_state_up = false)"));
        }
        for port in &self.inactive {
            let (label, status) = (port.label(), &port.status);
            all.push(format!(
                "port {label} is attached, but {status} in Neutron, though the guest has its NIC"
            ));
        }
        all.extend(self.linux.obstacles.iter().cloned());
        all
    }

    /// These need attention, but are no obstacles: no API says whether port security is enforced, and a
    /// firewall may be meant to drop what it has dropped.
    pub fn warnings(&self) -> Vec<String> {
        let mut all = Vec::new();
        let labels: Vec<_> = self.filtered.iter().map(|port| port.label()).collect();
        if !labels.is_empty() {
            all.push(format!(
                "port security is on for {}, so the cloud drops what the router forwards there",
                labels.join(", ")
            ));
        }
        all.extend(self.linux.warnings.iter().map(ToString::to_string));
        if self.lacks_forwardings {
            all.push(
                "its floating IPs have port forwardings that are not served; only the linux driver serves them, and only for TCP, UDP, SCTP and DCCP".into(),
            );
        }
        all
    }
}

fn network_of<'g>(goal: &'g Goal, port: &Port) -> Option<&'g Network> {
    goal.document.as_ref()?.network_of(&port.id)
}

fn is_wan(goal: &Goal, port: &Port) -> bool {
    goal.wan.as_ref() == Some(&port.id)
        || network_of(goal, port).is_some_and(|network| network.is_wan)
}

fn forwards(goal: &Goal, port: &Port) -> bool {
    goal.management.as_ref() != Some(&port.id) || is_wan(goal, port)
}

/// Whether port security on `port` drops what comes from one of the router's other `ports`. What comes
/// from the WAN may have any source.
fn is_filtered(goal: &Goal, port: &Port, ports: &[&Port]) -> bool {
    let Some(ranges) = port.allowed_ranges() else { return false };
    let is_dropped = |other: &Port, source: IpNet| {
        let is_allowed = |range: &IpNet| {
            range.contains(&source) && (range.prefix_len() == 0 || !is_wan(goal, other))
        };
        port.addresses().any(|own| own.is_ipv4() == source.addr().is_ipv4())
            && !ranges.iter().any(is_allowed)
    };
    let mut others = ports.iter().filter(|other| other.id != port.id && forwards(goal, other));
    ranges.is_empty()
        || others
            .any(|other| sources(goal, other).into_iter().any(|source| is_dropped(other, source)))
}

/// The source ranges of traffic that comes in by `port`: its subnets and its own addresses. The
/// subnets are known only if the agent pushes a configuration to the guest.
fn sources(goal: &Goal, port: &Port) -> Vec<IpNet> {
    let subnets = network_of(goal, port).into_iter().flat_map(|network| &network.subnets);
    subnets.map(|subnet| subnet.cidr).chain(port.addresses().map(IpNet::from)).collect()
}
