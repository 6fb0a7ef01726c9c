//! What can be asked of the agent, and what it answers. The reports are also what `--json` prints:
//! fields may be added, and none may be renamed or removed.

mod batches;
mod failure;
mod nodes;
mod routers;
mod status;

use serde::{Deserialize, Serialize};

pub use crate::model::diagnosis::Fact;
use crate::model::diagnosis::Group;
use crate::model::outcome::Advice;
use crate::model::rollout::HookRun;
use crate::store::Query;
use crate::store::{Entry, Excerpt};
use crate::time::Time;
pub use batches::{
    Attempt, BatchReport, NodeResult, Parts, Results, Submission, Target, Wait, Work,
};
pub use failure::Failure;
pub use nodes::{Filter, JobReport, MachineRecord, MachineReport, NodeReport, NodeRequest};
pub use routers::{RouterAction, RouterReport, RouterRequest, RouterResult};
pub use status::{
    ConductorStatus, Finding, FindingKind, GateStatus, Lane, LeaseStatus, NodesStatus, Pause,
    RoutersStatus, Status, subject,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Metrics,
    History(Query),
    Explain { name: String },
    Pause,
    Resume,
    Reload,
    Node(NodeRequest),
    Router(RouterRequest),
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
    Record(Box<MachineRecord>),
    Results(Results),
    Batches(Vec<BatchReport>),
    Batch(Box<BatchReport>),
    Routers(Vec<RouterReport>),
    RouterResults(Vec<RouterResult>),
}

pub type Answer = Result<Reply, Failure>;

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

impl Request {
    /// Every node, from a fresh reading.
    pub fn fleet() -> Self {
        Self::Node(NodeRequest::List { filter: Filter::default(), fresh: true })
    }

    /// A batch with all of its results, the pending ones included.
    pub fn batch(id: u64) -> Self {
        Self::Node(NodeRequest::Batch { id, from: 0, pending: true })
    }
}
