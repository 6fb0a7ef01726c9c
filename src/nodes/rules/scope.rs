//! Which nodes are in an agent's share of the fleet.

use std::sync::Arc;

use super::ring::is_named;
use crate::config::Scope;
use crate::model::Node;

pub fn contains(scope: &Scope, node: &Node) -> bool {
    match scope {
        Scope::All | Scope::Local => true,
        Scope::Conductor(host) => node.conductor.as_ref().is_some_and(|name| is_named(name, host)),
        Scope::Group(name) => {
            node.conductor_group.as_ref().is_some_and(|group| group.eq_ignore_ascii_case(name))
        }
        Scope::Shard(name) => node.shard.as_deref() == Some(name),
    }
}

/// Whether `node` counts towards this agent's load. A node outside its scope counts only while it
/// is locked: the agent does not follow it, and cannot tell whether it is busy or orphaned.
pub fn adds_load(scope: &Scope, node: &Node) -> bool {
    let is_here = |holder: &str| match scope {
        Scope::Conductor(host) => is_named(host, holder) || is_named(holder, host),
        _ => true,
    };
    contains(scope, node) || node.reservation.as_deref().is_some_and(is_here)
}

/// Where `node` belongs, if not here.
pub fn exclusion(scope: &Scope, node: &Node) -> Option<String> {
    let name = |field: &Option<Arc<str>>| field.as_deref().unwrap_or_default().into();
    let home = match scope {
        _ if contains(scope, node) => return None,
        Scope::Conductor(_) => Scope::Conductor(name(&node.conductor)),
        Scope::Group(_) => Scope::Group(name(&node.conductor_group)),
        _ => Scope::Shard(name(&node.shard)),
    };
    Some(format!("it belongs to {home}, and this agent looks after {scope}"))
}
