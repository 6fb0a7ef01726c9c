//! The calls that the rules may ask for.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::server_spec::ServerSpec;
use crate::time::Time;

/// A call that changes something.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Attach {
        port: String,
    },
    Detach {
        port: String,
    },
    /// Clears the port's `device_id`, unless the port has changed since `revision`.
    Release {
        port: String,
        revision: u64,
    },
    CreatePort {
        network: String,
    },
    DeletePort {
        port: String,
        revision: u64,
    },
    Push {
        document: Value,
        version: Pushed,
    },
    /// The push to a Linux guest: a script that mends what differs.
    Configure {
        script: String,
        version: Pushed,
    },
    /// Has a Linux guest look for PCI devices.
    Rescan,
    Reboot,
    Rebuild {
        image: String,
    },
    Start,
    DeleteServer,
    /// Ends a soft delete, during which the server keeps its ports.
    ForceDeleteServer,
    CreateServer {
        server_spec: Box<ServerSpec>,
        ports: Vec<String>,
    },
}

impl Change {
    /// The port or network that the call acts on. A replug pass makes at most one call for each.
    pub fn subject(&self) -> Option<&String> {
        match self {
            Self::Attach { port }
            | Self::Detach { port }
            | Self::Release { port, .. }
            | Self::DeletePort { port, .. } => Some(port),
            Self::CreatePort { network } => Some(network),
            _ => None,
        }
    }

    /// Whether it leaves the router with a new disk, and so with a new ssh host key.
    pub fn makes_vm(&self) -> bool {
        matches!(self, Self::Rebuild { .. } | Self::CreateServer { .. })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Attach { .. } => "attach",
            Self::Detach { .. } => "detach",
            Self::Release { .. } => "release",
            Self::CreatePort { .. } => "create_port",
            Self::DeletePort { .. } => "delete_port",
            Self::Push { .. } | Self::Configure { .. } => "push",
            Self::Rescan => "rescan",
            Self::Reboot => "reboot",
            Self::Rebuild { .. } => "rebuild",
            Self::Start => "start",
            Self::DeleteServer | Self::ForceDeleteServer => "delete_server",
            Self::CreateServer { .. } => "create_server",
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name().replace('_', " "))?;
        match (self, self.subject()) {
            (Self::CreatePort { .. }, Some(network)) => write!(f, " on network {network}"),
            (_, Some(port)) => write!(f, " {port}"),
            (_, None) => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pushed {
    pub document: u64,
    /// A fingerprint of the server's id and of its last boot in Nova's action log. The guest's own
    /// boot id is in `guest_boot`.
    pub boot: u64,
    pub guest_boot: Option<u64>,
    /// While Nova's `updated` stays the same, its log need not be read.
    pub server_updated: Option<Time>,
    /// A fingerprint of the attached ports' revisions, which any client's replug changes. If it
    /// differs, Nova's action log is read to see whether the push has to be repeated.
    #[serde(default)]
    pub port_revisions: Option<u64>,
    /// The guest has since been seen to hold the addresses.
    pub applied: bool,
    /// Another push or a replug has since been begun, and may have undone a part of this one.
    #[serde(rename = "spoilt")]
    pub superseded: bool,
}
