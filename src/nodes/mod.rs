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
pub mod ironic;
mod jam;
mod jobs;
mod lane;
mod read;
mod reader;
mod records;
mod report;
mod restart;
pub mod rules;
mod view;
mod waiters;
mod watchdog;

use std::sync::Arc;

use crate::call::{CallResult, Fault};
use crate::limits;
pub use gate_queue::{Caller, GateEvent, RequestKind, Shortage};
use ironic::{Depth, ReadError, Reading};
pub use lane::Nodes;
use read::Read;
use rules::Node;
use rules::case::Details;

/// One each for the sweep, the poll, an abort and the conductor's restart, and those that examine nodes.
pub const WATCH_THREADS: usize = 4 + limits::EXAMINATIONS_AT_ONCE;

/// The end of one of the lane's steps.
pub enum Done {
    Read(Read, Result<Box<Reading>, ReadError>),
    Sent { job: u64, result: CallResult },
    Examined(Arc<Node>, Depth, Result<Box<Details>, Fault>),
    Restarted(CallResult),
}
