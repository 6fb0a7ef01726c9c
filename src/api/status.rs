//! What `pointsman status` reports.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits;
use crate::model::diagnosis::Symptom;
use crate::model::router::State as RouterState;
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub now: Time,
    pub started: Time,
    pub dry_run: bool,
    pub paused: bool,
    /// `None` in a pause that no person has asked for.
    pub pause: Option<Pause>,
    pub stopping: bool,
    /// What needs a person.
    pub attention: Vec<Finding>,
    /// Batches that have failed lately, for information. Their failed nodes are in `attention`.
    pub failed_batches: Vec<Finding>,
    /// In a pause, the changes that `resume` will start. In its answer, those that it has released.
    pub held_back: Vec<Finding>,
    /// Problems that an operator has acknowledged.
    pub acknowledged: Vec<Finding>,
    /// In a dry run, what going live would change.
    pub would_change: Vec<Finding>,
    pub nodes: Option<NodesStatus>,
    pub routers: Option<RoutersStatus>,
}

/// Who paused the agent, when and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pause {
    pub user: String,
    pub since: Time,
    pub reason: Option<String>,
}

impl Status {
    /// The gist, on one line.
    pub fn headline(&self) -> String {
        let mode = if self.stopping {
            "stopping"
        } else if self.dry_run {
            "dry run"
        } else if self.paused {
            "paused"
        } else {
            "running"
        };
        match self.attention.len() {
            _ if self.nodes.is_none() && self.routers.is_none() => {
                format!("{mode}; neither [nodes] nor [routers] is configured")
            }
            0 => format!("{mode}; nothing needs attention"),
            1 => format!("{mode}; 1 thing needs attention"),
            count => format!("{mode}; {count} things need attention"),
        }
    }

    pub fn lanes(&self) -> impl Iterator<Item = (&'static str, &Lane)> + Clone {
        let lanes = [
            self.nodes.as_ref().map(|nodes| ("nodes", &nodes.lane)),
            self.routers.as_ref().map(|routers| ("routers", &routers.lane)),
        ];
        lanes.into_iter().flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Store,
    Admission,
    Reload,
    /// The agent has paused itself, because its state is a restored backup.
    Restored,
    /// A receiver of notifications does not take them.
    Notify,
    BatchFailed,
    BatchStopped,
    BatchPaused,
    /// A rollout can start no node until a person has mended another.
    BatchBlocked,
    /// A node's `before` hook has said "not now" for too long.
    Deferred,
    Unreachable,
    Stale,
    Blind,
    Breaker,
    GateFull,
    Jammed,
    DeadConductor,
    NoConductor,
    /// A router's rebuild has been asked for, and has not run.
    Rebuild,
    /// More routers need work than the agent takes on at once.
    Backlog,
    /// What a dry run would do to a node, and to a router.
    Node,
    Router,
    #[serde(untagged)]
    OfNode(Symptom),
    #[serde(untagged)]
    OfRouter(RouterState),
}

impl std::fmt::Display for FindingKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The subjects of the findings that are about no single node, router or batch.
pub mod subject {
    pub const AGENT: &str = "agent";
    pub const CONDUCTORS: &str = "conductors";
    pub const ETCD: &str = "etcd";
    pub const IRONIC: &str = "Ironic";
    pub const ROUTERS: &str = "routers";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// For a node or a router, the id of its cause, such as `bmc_login`.
    pub cause: Option<Cow<'static, str>>,
    /// The cause in words that hold for all its findings, where `message` is about this subject alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<Cow<'static, str>>,
    /// Tells apart troubles that share a cause: two unknown errors, or two pauses of one batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<u64>,
    pub subject: String,
    pub message: String,
    pub since: Option<Time>,
}

impl Finding {
    pub fn new(kind: FindingKind, subject: &str, message: String, since: Option<Time>) -> Self {
        Self {
            kind,
            cause: None,
            summary: None,
            variant: None,
            subject: subject.into(),
            message,
            since,
        }
    }

    pub fn with_cause(self, id: &'static str, summary: impl Into<Cow<'static, str>>) -> Self {
        Self { cause: Some(id.into()), summary: Some(summary.into()), ..self }
    }

    /// What is true of all of `findings`, which share a cause and a variant.
    pub fn common_message(findings: &[&Self]) -> String {
        let Some(first) = findings.first() else { return String::new() };
        match &first.summary {
            Some(summary) if findings.iter().any(|other| other.message != first.message) => {
                summary.to_string()
            }
            _ => first.message.clone(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lane {
    pub workers: usize,
    pub busy_workers: usize,
    pub queue: usize,
    pub queued: usize,
    /// Changes that have been sent and have not ended.
    pub in_flight: usize,
    pub oldest_job: Option<Time>,
    pub breaker_open: bool,
    pub last_sweep: Option<Time>,
    /// Why the last reading failed, if it did.
    pub error: Option<String>,
}

impl Lane {
    /// A finding if the last sweep is too old to vouch for the fleet, and no error says so already.
    pub fn staleness(&self, subject: &str, sweep_interval: Duration, now: Time) -> Option<Finding> {
        let message = match self.last_sweep {
            _ if self.error.is_some() => return None,
            None => "it has not been read yet, so nothing is known; ask again in a moment",
            Some(swept) if now - swept > limits::sweep_validity(sweep_interval) => {
                "its answer is overdue, so what is shown here may be out of date; see whether it hangs"
            }
            Some(_) => return None,
        };
        Some(Finding::new(FindingKind::Stale, subject, message.into(), self.last_sweep))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodesStatus {
    #[serde(flatten)]
    pub lane: Lane,
    pub api_version: Option<String>,
    pub max_in_flight: usize,
    /// `max_in_flight`, or less after a 503: the lowest of the live conductors'.
    pub current_cap: usize,
    pub others_in_flight: usize,
    pub stuck: usize,
    pub jammed: bool,
    /// What an operator should know, though nothing is wrong.
    pub notes: Vec<String>,
    pub states: BTreeMap<String, usize>,
    /// The nodes that a rollout has drained, and not yet handed back.
    #[serde(default)]
    pub drained: Vec<String>,
    /// An `after` hook has yet to run, or a mark to be removed.
    #[serde(default)]
    pub is_handing_back: bool,
    pub gate: Option<GateStatus>,
    /// The share of the fleet, in words, unless it is all of it.
    pub scope: Option<String>,
    pub conductors: Vec<ConductorStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConductorStatus {
    pub name: String,
    pub dead: bool,
    pub in_flight: usize,
    pub others_in_flight: usize,
    pub current_cap: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GateStatus {
    pub line: usize,
    pub waiting: usize,
    /// Also counted in the lane's `in_flight`.
    pub in_flight: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoutersStatus {
    #[serde(flatten)]
    pub lane: Lane,
    pub states: BTreeMap<RouterState, usize>,
    pub lease: Option<LeaseStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaseStatus {
    pub group: String,
    /// Whether this agent is the holder.
    pub held: bool,
    pub holder: Option<String>,
    /// Until when a new holder changes nothing.
    pub waits_until: Option<Time>,
    /// Why etcd cannot be reached, if it cannot.
    pub error: Option<String>,
}
