//! An operator's request, from its arrival to its answer.
//!
//! `serve` gets the readings that the request needs, while it is among the `waiters`. For new work,
//! `intent` says which nodes are meant, `preflight` and `screening` judge each, `plan` puts that
//! together, and `admit` accepts the plan. `commands` has the requests that start no job.

pub mod admit;
mod commands;
mod declared;
pub mod intent;
mod machine;
pub mod parts;
mod plan;
mod preflight;
mod screening;
pub mod serve;
pub mod waiters;
