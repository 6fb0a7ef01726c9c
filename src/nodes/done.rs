//! The ends of the lane's steps.

use std::sync::Arc;

use super::fleet::read::Read;
use super::ironic::machine::Sights;
use super::ironic::{Answers, Depth, ReadError, Reading};
use super::request::waiters::Waiter;
use super::rollout::rules::task::{TaskEnd, Ticket};
use super::rules::case::Details;
use crate::engine::Requester;
use crate::model::Node;
use crate::model::call::{CallResult, Fault};
use crate::model::outcome::Verdict;
use crate::model::rollout::HookRun;
use crate::time::Time;

pub enum Done {
    Read(Read, Result<Box<Reading>, ReadError>),
    Sent {
        job: u64,
        result: CallResult,
    },
    /// The job was not sent, as the node's power has been changed since it was asked for.
    Overtaken {
        job: u64,
        verdict: Verdict,
    },
    Examined(Arc<Node>, Depth, Result<Box<Details>, Fault>),
    Inquired(Box<Waiter>, Result<Box<Answers>, Fault>),
    /// With the time at which the look began.
    Looked(Time, Result<Sights, Fault>),
    Task(Ticket, TaskEnd),
    Unmarked(Ticket, CallResult),
    HookTried(Requester, Result<HookRun, Fault>),
    Restarted(CallResult),
}
