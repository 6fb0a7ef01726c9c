//! Work that is submitted for nodes, and its results.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::nodes::rules::erasure::Erasure;
use crate::nodes::rules::image::ImageChange;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::{self as node, Node, Snapshot, Verb, rollout};
use crate::outcome::{Outcome, Verdict};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub work: Work,
    pub targets: Vec<Target>,
    /// For the targets that have no payload of their own.
    pub payload: Payload,
    pub max_failures: Option<u32>,
    pub expire_after: Option<Duration>,
    #[serde(default)]
    pub rollout: rollout::Options,
    /// The nodes of the command that later requests will bring.
    #[serde(default)]
    pub more_to_come: usize,
    #[serde(default)]
    pub skips_preflight: bool,
    pub dry_run: bool,
    /// For a `resume` and an `undo`: the plan that the operator has agreed to, as whether each of its
    /// nodes was to run, by UUID.
    #[serde(default)]
    pub agreed: Option<BTreeMap<String, bool>>,
}

impl Submission {
    /// Whether its nodes' images are compared with another, shown in a plan, or checked.
    pub fn wants_image(&self, verb: Option<Verb>) -> bool {
        let own = self.targets.iter().filter_map(|target| target.payload.as_ref());
        own.chain([&self.payload]).any(|payload| payload.instance_info.is_some())
            || verb == Some(Verb::Rebuild)
            || verb == Some(Verb::Deploy) && (self.dry_run || self.rollout.is_set())
    }

    /// With no arguments and no limits.
    pub fn new(work: Work, targets: Vec<Target>) -> Self {
        Self {
            work,
            targets,
            rollout: rollout::Options::default(),
            more_to_come: 0,
            skips_preflight: false,
            payload: Payload::default(),
            max_failures: None,
            expire_after: None,
            dry_run: false,
            agreed: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    New(Order),
    /// More nodes for this batch.
    More(u64),
    /// A new batch with this batch's order.
    Retry(u64),
    /// Ends the pause of this batch, and takes up its failed nodes. The agent fills in the targets.
    Resume(u64),
    /// A new batch that gives the nodes of this one their former images. The agent fills in the targets.
    Undo(u64),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Target {
    pub node: String,
    /// The state in which the node was selected. If it has left that state, it is skipped.
    pub selected_in: Option<node::State>,
    /// The node as the operator was shown it, or first asked for it.
    pub shown: Option<Snapshot>,
    /// The operator typed its name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_named: bool,
    /// The plan to which the operator agreed did not have it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_left_out: bool,
    pub payload: Option<Payload>,
}

impl Target {
    /// Why the request no longer holds for `node`, if it does not.
    pub fn lapse(&self, node: &Node, work: &Work) -> Option<String> {
        let now = &node.provision_state;
        match &self.selected_in {
            Some(then) if then != now => {
                Some(format!("it was {then} when selected, and is now {now}"))
            }
            _ if self.was_left_out => Some("it was not eligible when the plan was shown".into()),
            _ if matches!(work, Work::New(_) | Work::More(_)) => self.shown.as_ref()?.change(node),
            _ => self.shown.as_ref()?.change_since_failure(node),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Results {
    /// `None` if nothing was accepted.
    pub batch: Option<u64>,
    /// The limits of a rollout, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<String>,
    pub results: Vec<NodeResult>,
    /// What the preflight could not check, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unchecked: Vec<String>,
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
    /// The last lines of its hooks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
    /// For `undeploy` and `provide`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub erasure: Option<Erasure>,
    /// The machine that the result is about. A request that follows from the result is for that one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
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
            image: None,
            output: Vec::new(),
            erasure: None,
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

    pub fn of_job(job: &Job, verdict: Verdict) -> Self {
        Self {
            uuid: Some(job.node.clone()),
            image: job.image.clone(),
            output: job.member.as_ref().map(|member| member.output.clone()).unwrap_or_default(),
            erasure: job.erasure,
            snapshot: Some(job.before.clone()),
            ..Self::of_name(&job.name, verdict)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BatchReport {
    pub id: u64,
    pub verb: Verb,
    pub user: String,
    pub reason: Option<String>,
    pub created: Time,
    pub max_failures: Option<u32>,
    /// Why it takes no more nodes.
    pub stopped: Option<String>,
    /// The flags that a retry needs again.
    pub secrets: BTreeSet<String>,
    pub retried_as: Option<u64>,
    pub name: Option<String>,
    /// The limits of a rollout, in words.
    pub limits: Option<String>,
    /// Why it starts no node until `batch resume`.
    pub paused: Option<String>,
    pub pending: usize,
    /// Those of them that go on even in a pause.
    pub under_way: usize,
    /// Given with the pending results, once a node has succeeded.
    pub seconds_left: Option<u64>,
    pub counts: BTreeMap<Outcome, usize>,
    pub results: Vec<NodeResult>,
    /// The number of the next result.
    pub next: u64,
    /// Room in the queue.
    pub room: usize,
}
