//! Work that is submitted for nodes, and its results.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::currency::Currency;
use crate::model::erasure::Erasure;
use crate::model::image::ImageChange;
use crate::model::order::{Order, Payload};
use crate::model::outcome::{Outcome, Verdict};
use crate::model::{Node, Snapshot, State, Verb, rollout};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub work: Work,
    /// The agent chooses the nodes of a retry, a resume and an undo. There the targets only bring a
    /// manifest's entries, and what the operator was shown.
    pub targets: Vec<Target>,
    /// The parts in which earlier targets were sent, if they did not fit in one request.
    pub parts: Option<Parts>,
    /// For the targets that have no payload of their own.
    pub payload: Payload,
    /// The state in which the nodes were selected. One that has left it is skipped.
    pub selected_in: Option<State>,
    /// The operator has agreed to a plan, so only the targets that were `shown` in it go ahead.
    #[serde(default)]
    pub is_agreed: bool,
    pub name: Option<String>,
    pub max_failures: Option<u32>,
    pub expire_after: Option<Duration>,
    #[serde(default)]
    pub rollout: rollout::Options,
    #[serde(default)]
    pub skips_preflight: bool,
    pub dry_run: bool,
    /// The operator has given `--yes`, or has answered the question.
    #[serde(default)]
    pub is_confirmed: bool,
    /// A digest of the group of `apply` that this carries out. `name` is the group's.
    #[serde(default)]
    pub declared: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Parts {
    /// A random number, chosen by the command, that ties the parts to their submission.
    pub key: u64,
    /// How many targets the earlier parts held in total.
    pub targets: usize,
}

impl Submission {
    /// With no arguments and no limits.
    pub fn new(work: Work, targets: Vec<Target>) -> Self {
        Self {
            work,
            targets,
            rollout: rollout::Options::default(),
            parts: None,
            selected_in: None,
            is_agreed: false,
            name: None,
            skips_preflight: false,
            payload: Payload::default(),
            max_failures: None,
            expire_after: None,
            dry_run: false,
            is_confirmed: false,
            declared: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    New(Order),
    /// More nodes for this plain batch, which its queue had no room for.
    More(u64),
    /// A new batch for the nodes of this one that have not succeeded.
    Retry {
        batch: u64,
        includes_unknown: bool,
    },
    /// Ends the pause of this batch, and takes up its failed nodes.
    Resume(u64),
    /// A new batch that gives the nodes of this one the last images that worked.
    Undo(u64),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Target {
    pub node: String,
    /// The node as the operator was shown it, or first asked for it. If it has moved since, it is skipped.
    pub shown: Option<Snapshot>,
    /// The operator typed its name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_named: bool,
    pub payload: Option<Payload>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Results {
    /// `None` if nothing was accepted.
    pub batch: Option<u64>,
    /// The limits of a rollout, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<String>,
    /// How a rollout learns that a node has booted, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<String>,
    /// For a `resume`: the nodes that it lets start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lets_go: Option<usize>,
    /// The request repeats that of `batch`, which is still open, so no new batch was made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_continued: bool,
    /// Why a group of `apply` starts nothing until a person acts, with the commands for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halted: Option<String>,
    /// The earlier rollout of a group of `apply`, whose waiting nodes this one replaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<u64>,
    pub results: Vec<NodeResult>,
    /// What could not be checked, and which nodes were left out unasked, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeResult {
    pub node: String,
    pub uuid: Option<String>,
    pub outcome: Outcome,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageChange>,
    /// In the plan of a `resume`: its operation has succeeded, and does not run again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_check_only: bool,
    /// The batch may have changed the node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub changed: bool,
    /// For a verb that boots the node: whether a check has seen, or in a plan would see, its system up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_seen: Option<bool>,
    /// How the node's earlier attempts have ended, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Attempt>,
    /// The last lines of its hooks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
    /// In the plan of `apply`: whether the node is up to date, even if it is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub currency: Option<Currency>,
    /// For `undeploy` and `provide`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub erasure: Option<Erasure>,
    /// The node's state at this result. A follow-up request sends it back as [`Target::shown`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub outcome: Outcome,
    pub reason: String,
    pub ended: Option<Time>,
}

impl NodeResult {
    /// Leaves out what only the agent needs.
    pub fn make_public(&mut self) {
        self.snapshot = None;
    }

    pub fn of_name(name: &str, Verdict { outcome, reason }: Verdict) -> Self {
        Self {
            node: name.into(),
            uuid: None,
            outcome,
            reason,
            ended: None,
            is_check_only: false,
            changed: false,
            boot_seen: None,
            earlier: Vec::new(),
            image: None,
            output: Vec::new(),
            erasure: None,
            currency: None,
            snapshot: None,
        }
    }

    pub fn of_node(node: &Node, verdict: Verdict) -> Self {
        Self {
            uuid: Some(node.uuid.to_string()),
            snapshot: Some(node.into()),
            ..Self::of_name(node.label(), verdict)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BatchReport {
    pub id: u64,
    pub verb: Verb,
    /// The verb, or the name of the procedure that leads to several.
    #[serde(default)]
    pub action: String,
    pub user: String,
    pub reason: Option<String>,
    pub created: Time,
    pub max_failures: Option<u32>,
    /// Why it takes no more nodes.
    pub stopped: Option<String>,
    /// Why a node could not be marked as out of service, if one could not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unmarked: Option<String>,
    /// The flags that a retry needs again.
    pub secrets: BTreeSet<String>,
    pub retried_as: Option<u64>,
    pub name: Option<String>,
    /// The limits of a rollout, in words.
    pub limits: Option<String>,
    /// How a rollout learns that a node has booted, in words.
    pub boot: Option<String>,
    /// Why it starts no node until `batch resume`.
    pub paused: Option<String>,
    /// Why it can start no node until a person has mended another.
    pub blocked: Option<String>,
    /// The commands that would move a paused or blocked batch on, in words.
    pub way_on: Option<String>,
    /// What a rollout's open nodes are doing or waiting for.
    pub waits: Vec<Wait>,
    pub pending: usize,
    /// How many of the `pending` nodes continue even while the batch is paused.
    pub under_way: usize,
    /// The estimated time left. Only a rollout has one, once a node has succeeded.
    pub seconds_left: Option<u64>,
    pub counts: BTreeMap<Outcome, usize>,
    pub results: Vec<NodeResult>,
    /// The number of the next result.
    pub next: u64,
    /// Room in the queue.
    pub room: usize,
}

/// Nodes that wait for the same thing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub reason: String,
    /// The first few of them.
    pub nodes: Vec<String>,
    pub count: usize,
}
