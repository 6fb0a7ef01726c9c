//! The node lane: jobs, the gate's callers and the watchdog.
//!
//! Each part of the lane's state has one owner, in a file of its own. Work that spans owners
//! (`admit`, `dispatch`, `ending`, `report`) borrows only those that it needs. `lane` wires them up.

mod admit;
pub mod batches;
mod cache;
mod conductors;
mod diagnosis;
mod dispatch;
mod ending;
mod examiner;
mod gate_queue;
mod hook_runner;
mod intent;
pub mod ironic;
mod jam;
mod jobs;
mod lane;
mod origin;
mod preflight;
mod read;
mod reader;
mod readings;
mod records;
mod report;
mod requests;
mod restart;
mod rollouts;
pub mod rules;
mod screening;
mod stages;
mod view;
mod waiters;
mod watchdog;

use std::sync::Arc;

use crate::call::{CallResult, Fault};
use crate::engine::Requester;
use crate::limits;
pub use gate_queue::{Caller, GateEvent, RequestKind, Shortage};
use ironic::{Answers, Depth, ReadError, Reading};
pub use lane::Nodes;
use read::Read;
use rules::Node;
use rules::case::Details;
use rules::hooks::HookRun;
use waiters::Waiter;

/// One each for the sweep, the poll, an abort and the conductor's restart, and those for examinations and preflights.
const WATCH_THREADS: usize = 4 + limits::EXAMINATIONS_AT_ONCE + limits::PREFLIGHTS_AT_ONCE;

/// The end of one of the lane's steps.
pub enum Done {
    Read(Read, Result<Box<Reading>, ReadError>),
    Sent { job: u64, result: CallResult },
    Examined(Arc<Node>, Depth, Result<Box<Details>, Fault>),
    Inquired(Box<Waiter>, Result<Answers, Fault>),
    Hooked { job: u64, run: Result<HookRun, Fault> },
    HookTried(Requester, Result<HookRun, Fault>),
    Restarted(CallResult),
}
