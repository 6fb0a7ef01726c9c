//! Rollouts: batches whose nodes wait outside the queue until their limits let them start.
//!
//! `rows` stores a row for each node, and `rules::table` says which may start. From then on the
//! machine's own `rules::downtime` takes it through its drain, its job and its checks, and `driver`
//! carries that out. `state` derives what a rollout is doing from the rows and the machines.

pub mod driver;
pub mod marks;
mod offer;
pub mod rows;
pub mod rules;
pub mod runner;
pub mod state;
pub mod tasks;
