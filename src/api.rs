//! What can be asked of the agent, and what it answers. The reports are also what `--json` prints:
//! fields may be added, and none may be renamed or removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Hook;
use crate::limits;
use crate::nodes::rules::advice::Tool;
use crate::nodes::rules::case::Symptom;
use crate::nodes::rules::erasure::Erasure;
use crate::nodes::rules::hooks::HookRun;
use crate::nodes::rules::image::ImageChange;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::rollout;
pub use crate::nodes::rules::triage::Fact;
use crate::nodes::rules::triage::Group;
use crate::nodes::rules::{self as node, Node, Snapshot, Verb};
use crate::outcome::{Advice, Outcome, Verdict};
use crate::routers::rules::record::State as RouterState;
use crate::store::{Entry, Excerpt};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Metrics,
    History {
        name: Option<String>,
        #[serde(default)]
        since: Time,
        limit: usize,
    },
    Explain {
        name: String,
    },
    Pause,
    Resume,
    Reload,
    Node(NodeRequest),
    Router(RouterRequest),
}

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
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub provision_state: Option<node::State>,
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
                || serde_json::from_str::<Vec<String>>(value)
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
    pub fn lapse(&self, node: &Node) -> Option<String> {
        let now = &node.provision_state;
        match &self.selected_in {
            Some(then) if then != now => {
                Some(format!("it was {then} when selected, and is now {now}"))
            }
            _ if self.was_left_out => Some("it was not eligible when the plan was shown".into()),
            _ => self.shown.as_ref()?.change(node),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Status(Box<Status>),
    Metrics(String),
    /// With the warnings about the new settings.
    Reloaded(Vec<String>),
    History(Excerpt),
    Explanation(Explanation),
    Groups(Vec<Group>),
    HookRun(HookRun),
    Nodes(Vec<NodeReport>),
    Results(Results),
    Batches(Vec<BatchReport>),
    Batch(Box<BatchReport>),
    Routers(Vec<RouterReport>),
    RouterResults(Vec<RouterResult>),
}

pub type Answer = Result<Reply, Failure>;

/// Why a command did not succeed. Each kind has an exit code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "kind", content = "error", rename_all = "snake_case")]
pub enum Failure {
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Config(String),
    #[error("{0}")]
    Interrupted(String),
}

impl Failure {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::Usage(_) => 2,
            Self::Unreachable(_) => 69,
            Self::Busy(_) => 75,
            Self::Config(_) => 78,
            Self::Interrupted(_) => 130,
        }
    }
}

impl From<crate::store::Error> for Failure {
    fn from(error: crate::store::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<crate::config::Error> for Failure {
    fn from(error: crate::config::Error) -> Self {
        Self::Config(error.to_string())
    }
}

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
    /// Batches that have failed lately. They are news: what needs a person is their nodes.
    pub failed_batches: Vec<Finding>,
    /// In a pause, what `resume` will let go. In the answer to `resume`, what it has let go.
    pub held_back: Vec<Finding>,
    /// What is wrong, and a person knows of.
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
        let modes = [
            (self.stopping, "stopping"),
            (self.dry_run, "dry run"),
            (self.paused, "paused"),
            (true, "running"),
        ];
        let mode = modes
            .into_iter()
            .find_map(|(applies, mode)| applies.then_some(mode))
            .unwrap_or_default();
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
            self.nodes.as_ref().map(|it| ("nodes", &it.lane)),
            self.routers.as_ref().map(|it| ("routers", &it.lane)),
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// For a node or a router, the id of its cause, such as `bmc_login`.
    pub cause: Option<String>,
    pub subject: String,
    pub message: String,
    pub since: Option<Time>,
}

impl Finding {
    pub fn new(kind: FindingKind, subject: &str, message: String, since: Option<Time>) -> Self {
        Self { kind, cause: None, subject: subject.into(), message, since }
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
            Some(swept) if now - swept > 2 * sweep_interval + limits::FRESH_ANSWER_WAIT => {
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Results {
    /// `None` if nothing was accepted.
    pub batch: Option<u64>,
    /// The limits of a rollout, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<String>,
    pub results: Vec<NodeResult>,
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
    /// Names that stand for nothing, for several things, or for another router's.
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub kind: String,
    pub name: String,
    pub state: String,
    pub problem: Option<String>,
    pub cause: Option<String>,
    pub evidence: Vec<Fact>,
    pub since: Option<Time>,
    pub budget: String,
    pub tried: Vec<Entry>,
    pub advice: Vec<Advice>,
}
