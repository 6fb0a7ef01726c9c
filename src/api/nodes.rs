//! Requests about nodes, and the report on one node.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Submission, Target};
use crate::config::Hook;
use crate::model::cleaning::Cleaning;
use crate::model::diagnosis::Tool;
use crate::model::life::{Entry, ImageEvidence};
use crate::model::{Node, State, Verb};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeRequest {
    /// `fresh`: fail rather than answer from memory.
    List {
        filter: Filter,
        fresh: bool,
    },
    Show {
        name: String,
    },
    /// The columns of these nodes that cost a request each. The nodes have just been listed.
    Survey {
        uuids: Vec<String>,
        columns: Vec<String>,
    },
    Record {
        name: String,
    },
    Explain {
        name: String,
        tool: Tool,
    },
    Triage {
        tool: Tool,
    },
    Submit(Box<Submission>),
    /// Targets for a later `Submit` that names this key in its `parts`.
    Part {
        key: u64,
        targets: Vec<Target>,
    },
    /// `is_done`: a person has handed the nodes back, so no hook runs.
    HandBack {
        names: Vec<String>,
        is_done: bool,
    },
    Cancel {
        names: Vec<String>,
    },
    Reset {
        names: Vec<String>,
    },
    Batches {
        limit: usize,
    },
    /// The results from number `from` on, with `pending` also the work that is left.
    Batch {
        id: u64,
        from: u64,
        pending: bool,
    },
    /// The newest batch with this name.
    FindBatch {
        name: String,
    },
    /// All of a batch's results, with those of its retries in place of the earlier ones.
    BatchWithRetries {
        id: u64,
    },
    PauseBatch {
        id: u64,
    },
    TryHook {
        hooks: String,
        hook: Hook,
        name: String,
    },
    CancelBatch {
        id: u64,
    },
}

impl NodeRequest {
    pub fn count_targets(&self) -> usize {
        match self {
            Self::Submit(submission) => submission.targets.len(),
            Self::Part { targets, .. } => targets.len(),
            _ => 0,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub provision_state: Option<State>,
    pub resource_class: Option<String>,
    pub conductor_group: Option<String>,
    pub shard: Option<String>,
    /// What is reported beside the usual: fields of Ironic's such as `extra.rack`, `image` and `failures`.
    #[serde(default)]
    pub columns: Vec<String>,
}

impl Filter {
    pub fn matches(&self, node: &Node) -> bool {
        let allows = |wanted: &Option<String>, value: &Option<Arc<str>>| {
            wanted.is_none() || wanted.as_deref() == value.as_deref()
        };
        let group = self.conductor_group.as_ref().map(|group| group.to_lowercase());
        self.provision_state.as_ref().is_none_or(|state| *state == node.provision_state)
            && allows(&self.resource_class, &node.resource_class)
            && allows(&group, &node.conductor_group)
            && allows(&self.shard, &node.shard)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    /// The node as it is shown: with accepted work, it may already have that work's state.
    #[serde(flatten)]
    pub node: Node,
    pub job: Option<JobReport>,
    pub trouble: Option<String>,
    pub cause: Option<String>,
    /// The node's step in Ironic. It is read only for `node show`, and for a node that is unwell.
    pub step: Option<String>,
    pub read_at: Time,
    #[serde(flatten)]
    pub machine: MachineReport,
    /// The fields of Ironic's that were asked for, as far as they are set.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
}

/// What is known of the machine. What was not asked for, or is not known, is `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MachineReport {
    /// The image that was last deployed with success.
    pub image: Option<String>,
    pub image_evidence: Option<ImageEvidence>,
    pub cleaning: Option<Cleaning>,
    pub bios: Option<String>,
    pub bmc: Option<String>,
    pub serial: Option<String>,
    /// The failures in the last thirty days that count against the machine.
    pub failures: Option<usize>,
}

/// What `node record` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineRecord {
    pub name: String,
    pub uuid: String,
    /// `None` if Ironic no longer lists the node.
    pub provision_state: Option<State>,
    pub retired: bool,
    #[serde(flatten)]
    pub machine: MachineReport,
    /// Oldest first. The agent knows nothing of the time before the first.
    pub events: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    pub verb: Verb,
    pub batch: u64,
    pub phase: String,
    pub accepted: Time,
    pub detail: Option<String>,
}
