//! Accepted work: jobs and their batches, the gate's callers, and the slots that both wait for.

pub mod batches;
pub mod dispatch;
pub mod ending;
pub mod gate_queue;
pub mod jobs;
pub mod origin;
pub mod payloads;
pub mod results;
