//! Requests about nodes, and the report on one node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Submission, Target};
use crate::config::Hook;
use crate::model::diagnosis::Tool;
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
    /// Fields such as `extra.rack`, each with its value.
    #[serde(default)]
    pub conditions: Vec<(String, String)>,
}

impl Filter {
    /// `values` are the node's values for the fields of `conditions`.
    pub fn matches(&self, node: &Node, values: &[Option<String>]) -> bool {
        let meets = |(index, (_, wanted)): (usize, &(String, String))| {
            let Some(Some(value)) = values.get(index) else { return false };
            let is_flag = (["true", "false"].contains(&value.as_str())
                || crate::text::is_uuid(value))
                && value.eq_ignore_ascii_case(wanted);
            value == wanted
                || is_flag
                || serde_json::from_slice::<Vec<String>>(value.as_bytes())
                    .is_ok_and(|items| items.contains(wanted))
        };
        let allows = |wanted: &Option<String>, value: &Option<Arc<str>>| {
            wanted.is_none() || wanted.as_deref() == value.as_deref()
        };
        let group = self.conductor_group.as_ref().map(|group| group.to_lowercase());
        self.provision_state.as_ref().is_none_or(|state| *state == node.provision_state)
            && allows(&self.resource_class, &node.resource_class)
            && allows(&group, &node.conductor_group)
            && allows(&self.shard, &node.shard)
            && self.conditions.iter().enumerate().all(meets)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    /// With the admission mark applied.
    #[serde(flatten)]
    pub node: Node,
    pub job: Option<JobReport>,
    pub trouble: Option<String>,
    pub cause: Option<String>,
    /// These two are read for `node show`, and for a node that is unwell.
    pub image: Option<String>,
    pub step: Option<String>,
    pub read_at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    pub verb: Verb,
    pub batch: u64,
    pub phase: String,
    pub accepted: Time,
    pub detail: Option<String>,
}
