//! What both lanes are built on: the context of an event, steps for other threads, and the history.

mod context;
mod notice;
mod outage;
mod requester;
mod step;

pub use context::{Context, Counters};
pub use notice::Notice;
pub use outage::Outage;
pub use requester::Requester;
pub use step::{Outbox, PoolKind, Step};
