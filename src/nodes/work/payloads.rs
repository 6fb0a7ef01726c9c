//! What a job is to send. It holds secrets, so it is read when it is needed, and not kept.

use crate::engine::Context;
use crate::model::Node;
use crate::model::order::Payload;
use crate::nodes::rules::job::Job;
use crate::store::{self, Kind};

/// The salt of this agent's digests, made at its first use.
pub fn salt(context: &mut Context) -> Result<String, store::Error> {
    if let Some(salt) = context.store.get(Kind::Agent, "salt")? {
        return Ok(salt);
    }
    let salt = format!("{:032x}", context.random.u128(..));
    context.store.put(Kind::Agent, "salt", &salt);
    Ok(salt)
}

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
