//! What a job is to send, and the evidence of what each node has been sent. It is read when it is needed, and not kept.

use super::cache::NodeCache;
use crate::engine::Context;
use crate::nodes::rules::evidence::{Digests, Evidence};
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::order::Payload;
use crate::nodes::rules::{Node, Verb};
use crate::outcome::Outcome;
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

/// What is known of the node as it is now. A record that cannot be read proves nothing.
pub fn digests(node: &Node, context: &Context) -> Digests {
    let stored = context.store.get::<Evidence>(Kind::Evidence, &node.uuid);
    let stored = stored.inspect_err(|error| log::error!("{error}")).unwrap_or_default();
    stored.map(|evidence| evidence.for_node(node)).unwrap_or_default()
}

/// Stores what a job that has ended leaves known.
pub fn save_evidence(job: &Job, outcome: Outcome, context: &mut Context) {
    let has_run = matches!(job.phase, Phase::Running { .. });
    let digests = match outcome {
        Outcome::Succeeded if matches!(job.verb, Verb::Undeploy | Verb::Delete) => {
            return context.store.remove(Kind::Evidence, &job.node);
        }
        Outcome::Succeeded => job.digests.clone(),
        _ if job.is_prepared && !has_run => job.digests.clone().into_undeployed(),
        _ => return,
    };
    if !digests.is_empty() {
        context.store.put(
            Kind::Evidence,
            &job.node,
            &Evidence { moved_at: job.before.moved_at, digests },
        );
    }
}

/// Forgets the nodes that a complete reading of the fleet did not have.
pub fn prune(cache: &NodeCache, context: &mut Context) -> Result<(), store::Error> {
    for uuid in context.store.keys(Kind::Evidence)? {
        if cache.find(&uuid).is_none() {
            context.store.remove(Kind::Evidence, &uuid);
        }
    }
    Ok(())
}

/// What the job's node is sent. `None` if the state file has lost it.
pub fn payload(job: &Job, node: &Node, context: &Context) -> Option<Payload> {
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
