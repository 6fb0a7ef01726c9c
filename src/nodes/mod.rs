//! The node lane. A request's way leads through these folders:
//!
//! 1. `request` reads its nodes, makes the plan, and admits that.
//! 2. `rollout` keeps a rollout's rows, and offers each node to the queue when its limits allow.
//! 3. `work` holds the jobs, gives them slots, sends them and records how they end.
//!
//! Beside those, `fleet` has what is known of each node, and `health` finds and reports what is wrong.
//! Each part of the state has one owner. `owners` holds them all, and `lane` hands them the events.

mod done;
mod fleet;
mod health;
pub mod ironic;
mod lane;
mod owners;
mod request;
mod rollout;
pub mod rules;
mod view;
mod work;

pub use done::Done;
pub use lane::Nodes;
#[cfg(test)]
pub use rollout::runner::HookCall;
pub use rollout::runner::Runner;
#[cfg(test)]
pub use work::batches::Batch;
pub use work::gate_queue::{Caller, GateEvent, RequestKind, Shortage};
