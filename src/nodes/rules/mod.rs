//! Deciding what to do with bare-metal nodes. Nothing here reads a clock, logs or does I/O.

pub mod access;
pub mod admission;
pub mod advice;
pub mod capacity;
pub mod case;
pub mod cause;
pub mod erasure;
pub mod evidence;
pub mod hooks;
pub mod image;
pub mod job;
mod node;
pub mod order;
pub mod progress;
pub mod recovery;
pub mod refusal;
pub mod ring;
pub mod rollout;
pub mod schedule;
pub mod scope;
mod snapshot;
mod state;
pub mod steps;
pub mod throttle;
pub mod triage;
mod verb;
pub mod watchdog;

pub use node::{Node, UNREADABLE, fill_in, is_possible_name};
pub use snapshot::Snapshot;
pub use state::State;
pub use verb::Verb;

#[cfg(test)]
mod tests;
#[cfg(test)]
mod walk;
