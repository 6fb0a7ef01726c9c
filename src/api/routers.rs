//! Requests about routers, and their answers.

use serde::{Deserialize, Serialize};

use crate::model::outcome::Outcome;
use crate::model::router::State as RouterState;
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouterRequest {
    List,
    Show {
        name: String,
    },
    Explain {
        name: String,
    },
    /// `None` stands for every router.
    Act {
        names: Option<Vec<String>>,
        action: RouterAction,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouterAction {
    Update,
    Reset,
    Rebuild { image: Option<String> },
    Debug,
    Manage,
    Approve,
    Confirm,
}

impl RouterAction {
    /// The subcommand that asks for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Update => "update",
            Self::Reset => "reset",
            Self::Rebuild { .. } => "rebuild",
            Self::Debug => "debug",
            Self::Manage => "manage",
            Self::Approve => "approve",
            Self::Confirm => "confirm",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouterReport {
    pub name: String,
    pub state: RouterState,
    pub reason: String,
    /// The id of the cause, such as `port_held`, unless the router is well.
    pub cause: Option<String>,
    pub since: Time,
    pub server_id: Option<String>,
    pub replugs: u32,
    pub failed_rounds: u32,
    pub pushes: u32,
    pub reboots: u32,
    pub boots: u32,
    pub cooldown_until: Option<Time>,
    pub macs_expected: Vec<String>,
    pub macs_found: Vec<String>,
    pub macs_attached: Vec<String>,
    /// `None` without a guest driver, or while the guest is silent.
    pub macs_seen_by_guest: Option<Vec<String>>,
    pub unmanaged_ports: Vec<String>,
    /// Why configured names did not resolve: not found, ambiguous, or claimed by another router.
    pub unresolved: Vec<String>,
    pub unapproved_detaches: Vec<String>,
    pub not_escalated: Option<String>,
    /// Why the last reading failed, unless that began before the last request for this router.
    pub read_error: Option<String>,
    /// A request or a step is waiting or under way.
    pub working: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouterResult {
    pub router: String,
    pub outcome: Outcome,
    pub reason: String,
}
