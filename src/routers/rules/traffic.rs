//! What stops a router's traffic although its ports are plugged.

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
    /// Empty unless the `linux` driver configures the guest.
    pub linux: Plan,
}

impl<'a> Traffic<'a> {
    pub fn judge(spec: &Router, goal: &'a Goal, view: &View, diagnosis: &Diagnosis<'a>) -> Self {
        let mut traffic = Self::default();
        for &port in &diagnosis.expected {
            if port.is_disabled() {
                traffic.disabled_ports.push(port);
            } else if let Some(network) = goal.disabled_networks.get(&port.network_id) {
                traffic.disabled_networks.push(network);
            } else if !port.is_active() && diagnosis.found.iter().any(|found| found.id == port.id) {
                traffic.inactive.push(port);
            }
            let only_manages =
                goal.management.as_ref() == Some(&port.id) && goal.wan != goal.management;
            let document = goal.document.as_ref();
            let is_behind_nat = document.is_some_and(|all| all.hides_sources_behind(&port.id));
            if port.drops_forwarded_packets() && !only_manages && !is_behind_nat {
                traffic.filtered.push(port);
            }
        }
        if let Guest::Sees { nics, linux: Some(observed), .. } = &view.guest
            && let Some(document) = &goal.document
        {
            traffic.linux = linux::plan(&document.complete(&spec.name, view, nics), observed);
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

    /// Port security needs attention. It is no obstacle, since no API says whether it is enforced.
    pub fn warning(&self) -> Option<String> {
        let labels: Vec<_> = self.filtered.iter().map(|port| port.label()).collect();
        (!labels.is_empty()).then(|| {
            format!(
                "port security is on for {}, so the cloud drops what the router forwards there",
                labels.join(", ")
            )
        })
    }
}
