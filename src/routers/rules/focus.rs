//! What has to be read for a close view of one router.

use super::facts::View;
use super::goal::{Goal, Slot};
use super::record::Record;
use super::surgery::Stage;
use crate::config::Router;

#[derive(Debug, PartialEq, Eq)]
pub struct Focus {
    /// The router's server is the first of these that exists.
    pub servers: Vec<String>,
    /// Failing that, it is the one with this name: we may have made it, and not have heard its id.
    pub newborn: Option<String>,
    /// Ports to read even if the list of those on the server lacks them.
    pub ports: Vec<String>,
}

impl Focus {
    pub fn new(spec: &Router, goal: &Goal, record: &Record, last: &View) -> Self {
        let stage = record.surgery.as_ref().map(|surgery| surgery.stage);
        let blueprint = record.blueprint.as_deref();
        // A surgery stays with the server that it began on, whatever else takes that name.
        let named = goal.server.as_deref().filter(|_| stage.is_none());
        let mut servers: Vec<_> =
            named.into_iter().chain(record.server_id(spec)).map(String::from).collect();
        servers.dedup();
        let newborn = blueprint.map(|it| &it.name).or(spec.image.as_ref().map(|_| &spec.server));
        let known = last
            .ports
            .iter()
            .map(|port| &port.id)
            .chain(record.managed.keys())
            .chain(blueprint.into_iter().flat_map(|it| &it.ports));
        let listed = goal.slots.iter().filter_map(Slot::port);
        Self {
            servers,
            newborn: newborn.filter(|_| stage.is_none_or(|it| it == Stage::Creating)).cloned(),
            ports: listed.chain(known.map(String::as_str)).map(String::from).collect(),
        }
    }
}
