//! What a diagnosis reports: symptoms, and groups of nodes that share a cause.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::outcome::Advice;
use crate::time::Time;

/// The kind of thing that is wrong with a node. A node's cause says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    Orphan,
    DeadLock,
    NoProgress,
    FailedTeardown,
    FailedClean,
    /// Any other operation has failed.
    Failed,
    /// Ironic has put it in maintenance.
    Fault,
    /// It is at rest, and cannot be used.
    Unusable,
    /// Ironic shows nothing wrong, but a rollout has not been able to hand it back to service.
    OutOfService,
    Maintenance,
    Hold,
    /// It is available, and its disks are not as clean as the site expects.
    NotWiped,
    /// Its BMC reports critical health.
    Unhealthy,
    RepeatOffender,
    /// Its BMC reports a warning.
    Degraded,
}

impl Symptom {
    /// Whether an operation has gone wrong, so that the node's history and ports are worth reading.
    pub fn needs_details(self) -> bool {
        self <= Self::Unusable
    }
}

/// The program for which commands are written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tool {
    Pointsman,
    /// For an operator who has no agent, with the name of the cloud if one was given.
    Baremetal(Option<String>),
}

/// The nodes, or the routers, that share a cause.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    pub cause: String,
    pub summary: String,
    /// A person has acknowledged these nodes or put these routers in debug,
    /// so they do not count as needing attention.
    pub acknowledged: bool,
    pub nodes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routers: Vec<String>,
    pub states: BTreeMap<String, usize>,
    pub since: Option<Time>,
    /// The evidence of its first node, or the reasons of its first routers.
    pub evidence: Vec<Fact>,
    pub shared: Vec<Shared>,
    pub advice: Vec<Advice>,
    /// The long lists of nodes that the commands take from `triage --names KEY`, by that key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub selections: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fact {
    pub label: String,
    pub text: String,
}

/// A value that all the nodes of a group have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shared {
    pub field: String,
    pub value: String,
    /// The healthy nodes that have it too. `None` where that was not counted.
    pub healthy: Option<usize>,
}
