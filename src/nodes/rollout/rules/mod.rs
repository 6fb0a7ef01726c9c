//! A rollout's decisions. Nothing here reads a clock, logs or does I/O.

pub mod downtime;
pub mod table;
pub mod task;
