//! The places for a router's interfaces, and which port fills each.

use std::sync::Arc;

use serde::Serialize;

use super::facts::{Port, View};

/// One interface that a router should have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Slot {
    Port(String),
    /// A port of our own making on this network.
    Network(String),
}

impl Slot {
    pub fn port(&self) -> Option<&str> {
        match self {
            Self::Port(id) => Some(id),
            Self::Network(_) => None,
        }
    }

    /// The port in this slot. Of two that we made for one network, an attached one wins.
    pub fn filled_by<'v>(&self, router: &str, view: &'v View) -> Option<&'v Port> {
        match self {
            Self::Port(id) => view.port(id),
            Self::Network(id) => {
                let own = view
                    .ports
                    .iter()
                    .filter(|port| port.network_id == *id && port.was_made_for(router));
                own.map(Arc::as_ref).min_by_key(|port| (!view.is_attached(port), &port.id))
            }
        }
    }
}
