//! What a job is to send. It holds secrets, so it is read when it is needed, and not kept.

use crate::engine::Context;
use crate::model::Node;
use crate::model::order::Payload;
use crate::nodes::rules::job::Job;
use crate::store::Kind;

/// What the job's node is sent. `None` if the state file has lost it.
pub fn of_job(job: &Job, node: &Node, context: &Context) -> Option<Payload> {
    let load = |key: &Option<String>| match key {
        Some(key) => context
            .store
            .get(Kind::Payload, key)
            .inspect_err(|error| log::error!("{error}"))
            .ok()?,
        None => Some(Payload::default()),
    };
    Some(load(&job.payload)?.for_node(&load(&job.shared_payload)?, node))
}
