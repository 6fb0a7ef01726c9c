//! What has to be read for a direct reading of one router.

use super::facts::View;
use super::goal::Goal;
use super::record::Record;
use super::slot::Slot;
use super::stage::Stage;
use crate::config::Router;

#[derive(Debug, PartialEq, Eq)]
pub struct ReadPlan {
    /// The router's server is the first of these that exists.
    pub servers: Vec<String>,
    /// If none exists, look for a server of this name: we may have created it and lost the
    /// response.
    pub fallback_name: Option<String>,
    /// Ports to read even if the list of those on the server lacks them.
    pub ports: Vec<String>,
    /// Whether to find out if the newest attach has ended.
    pub follows_attach: bool,
}

impl ReadPlan {
    pub fn new(spec: &Router, goal: &Goal, record: &Record, last: &View) -> Self {
        let stage = record.disruption.as_ref().map(|disruption| disruption.stage);
        let server_spec = record.server_spec.as_deref();
        // A disruption stays with the server that it began on, whatever else takes that name.
        let named = if stage.is_none() { goal.server.as_deref() } else { None };
        let mut servers: Vec<_> =
            named.into_iter().chain(record.server_id(spec)).map(String::from).collect();
        servers.dedup();
        let fallback_name =
            server_spec.map(|saved| &saved.name).or(spec.image.as_ref().map(|_| &spec.server));
        let known = last
            .ports
            .iter()
            .map(|port| &port.id)
            .chain(record.managed.keys())
            .chain(server_spec.into_iter().flat_map(|saved| &saved.ports));
        let listed = goal.slots.iter().filter_map(Slot::port);
        Self {
            servers,
            fallback_name: match stage {
                None | Some(Stage::Creating) => fallback_name.cloned(),
                Some(_) => None,
            },
            ports: listed.chain(known.map(String::as_str)).map(String::from).collect(),
            follows_attach: record.hotplug.as_ref().is_some_and(|hotplug| hotplug.attach),
        }
    }
}
