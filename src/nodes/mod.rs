//! The node lane: jobs, the gate's callers and the watchdog.
//!
//! Each part of the lane's state has one owner, in a file of its own. Work that spans owners
//! (`admit`, `dispatch`, `ending`, `report`) borrows only those that it needs. `lane` wires them up.

mod admit;
pub mod batches;
mod cache;
mod conductors;
mod dispatch;
mod ending;
mod gate_queue;
pub mod ironic;
mod jam;
mod jobs;
mod lane;
mod reader;
mod records;
mod report;
mod restart;
pub mod rules;
mod view;
mod waiters;
mod watchdog;

use crate::call::CallResult;
pub use gate_queue::{Caller, GateEvent, RequestKind, Shortage};
use ironic::{ReadError, Reading};
pub use lane::Nodes;
use reader::Read;

/// One each for the sweep, the poll, an abort and the conductor's restart.
pub const WATCH_THREADS: usize = 4;

/// The end of one of the lane's steps.
pub enum Done {
    Read(Read, Result<Box<Reading>, ReadError>),
    Sent { job: u64, result: CallResult },
    Restarted(CallResult),
}
