//! What a router should have, in ids.

use std::collections::BTreeMap;

use super::document::Document;
use super::facts::{Port, View};
use super::record::Record;
use super::slot::Slot;
use crate::config::Router;

#[derive(Clone, Debug, Default, Hash)]
pub struct Goal {
    /// The cloud and project whose inventory this goal was resolved in.
    pub place: u64,
    pub server: Option<String>,
    pub project: Option<String>,
    pub slots: Vec<Slot>,
    pub management: Option<String>,
    /// The port that `wan` names.
    pub wan: Option<String>,
    /// The names of the router's networks that have `admin_state_up = false`, by their ids.
    pub disabled_networks: BTreeMap<String, String>,
    pub neutron_router: Option<String>,
    /// Parts of the intent that did not resolve. While there are any, nothing is detached.
    pub gaps: Vec<String>,
    /// Why the router must be left alone altogether.
    pub refusal: Option<String>,
    pub document: Option<Box<Document>>,
}

impl Goal {
    /// Whether the port is in the router's project. Anyone can describe a port as ours, and another
    /// project may have a router of the same name.
    pub fn covers(&self, port: &Port) -> bool {
        self.project.as_ref() == Some(&port.project)
    }

    pub fn is_management(&self, slot: &Slot) -> bool {
        slot.port().is_some() && slot.port() == self.management.as_deref()
    }

    /// The ids that must belong to this router alone: its server first, then its Neutron router and
    /// its ports.
    pub fn claims(&self) -> impl Iterator<Item = &String> {
        let ports = self.slots.iter().filter_map(|slot| match slot {
            Slot::Port(id) => Some(id),
            Slot::Network(_) => None,
        });
        self.server.iter().chain(&self.neutron_router).chain(ports)
    }

    /// Sets `refusal` if the login now leads to another cloud or project, unless that shows the
    /// router's known server. The change may be a mistake, and the same names may exist there.
    pub fn refuse_another_cloud(&mut self, spec: &Router, record: &Record, view: &View) {
        if record.place.is_none_or(|place| place == self.place) {
            return;
        }
        let doubt = match record.server_id(spec) {
            Some(known) if view.server_id() != Some(known) => {
                format!("and the new one does not show its server {known}")
            }
            None if record.server_spec.is_some() => "and its server is still to be created".into(),
            _ => return,
        };
        self.refusal = Some(format!(
            "its login has changed, {doubt}; put the old one back, or run `pointsman router reset` \
             if the router has moved"
        ));
    }

    /// Handles the ids that several routers claim. A contested port is dropped from the goal. A
    /// contested server or Neutron router blocks the whole router.
    pub fn drop_contested(&mut self, contested: &BTreeMap<String, Vec<String>>) {
        let lost: Vec<_> = self.claims().filter_map(|id| contested.get_key_value(id)).collect();
        for (id, claimants) in lost {
            let names = claimants.join(" and ");
            if let Some(slot) = self.slots.iter().position(|slot| slot.port() == Some(id)) {
                self.slots.remove(slot);
                self.gaps.push(format!("port {id} is claimed by {names}"));
            } else {
                self.refusal = Some(format!("{id} is claimed by {names}"));
            }
        }
    }
}
