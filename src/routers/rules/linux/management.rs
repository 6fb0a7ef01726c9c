//! Telling by which NICs the guest is managed. Nothing is forwarded to or from those.

use std::net::IpAddr;

use super::observed::{Link, Observed};
use crate::routers::rules::document::Document;

#[derive(Default)]
pub(super) struct Management<'a> {
    /// The NICs by which the agent reaches the guest, or may.
    pub ways_in: Vec<&'a Link>,
    /// Several NICs could be the way in, and nothing says which.
    pub is_in_doubt: bool,
}

impl<'a> Management<'a> {
    /// `forwarding` are the NICs of the ports that forward.
    pub fn find(wanted: &Document, observed: &'a Observed, forwarding: &[&Link]) -> Self {
        let has_port = |link: &Link| {
            wanted
                .networks
                .iter()
                .any(|port| port.is_management() && link.has_mac(port.mac.as_deref()))
        };
        let addresses: Vec<IpAddr> = observed
            .sessions
            .iter()
            .map(|(own, _)| *own)
            .chain(wanted.management_address)
            .collect();
        let nics = || observed.links.iter().filter(|link| !link.has_flag("LOOPBACK"));
        let is_known = |link: &&Link| {
            has_port(link) || addresses.iter().any(|address| link.has_address(*address))
        };
        let known: Vec<&Link> = nics().filter(is_known).collect();
        if !known.is_empty() {
            return Self { ways_in: known, is_in_doubt: false };
        }
        // The agent connects to a host name or a floating IP, which no NIC has as its address. So
        // guess from the NICs that have an address and do not forward.
        let has_own_default = |link: &Link| {
            observed
                .routes
                .iter()
                .any(|route| route.device == link.name && route.destination.prefix_len() == 0)
        };
        let is_spare = |link: &&Link| {
            !forwarding.iter().any(|nic| nic.name == link.name)
                && !link.addresses().is_empty()
                && (!link.is_virtual() || link.is_veth() || has_own_default(link))
        };
        let ways_in: Vec<&Link> = nics().filter(is_spare).collect();
        Self { is_in_doubt: ways_in.len() > 1, ways_in }
    }
}
