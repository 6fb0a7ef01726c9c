//! Asking Ironic about its conductors: which there are, which runs each node, and which is dead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::call::Fault;
use crate::limits;
use crate::node::ring::{Member, Ring, Scope, is_named};
use crate::node::{Node, watchdog};
use crate::openstack::rest::{Api, Page, escape, query};
use crate::openstack::session::Reply;

/// Read only when some node or the conductor looks wrong.
#[derive(Clone, Debug, Default)]
pub struct Conductors {
    pub running: BTreeSet<Arc<str>>,
    /// Holders of locks that are proved dead.
    pub dead: BTreeSet<Arc<str>>,
    /// The conductor of each node that looks orphaned, and of the refused one, by UUID.
    pub owners: BTreeMap<String, Arc<str>>,
}

pub fn list(api: &Api) -> Result<Ring, Fault> {
    #[derive(Deserialize)]
    struct List {
        conductors: Vec<Member>,
        next: Option<String>,
    }
    let page = |reply: &Reply| {
        api.decode(reply)
            .map(|List { conductors, next }| Page { items: conductors, has_more: next.is_some() })
    };
    api.list("/v1/conductors?", |it: &Member| &it.hostname, page).map(Ring)
}

/// Finds the conductor of each of `nodes` that has none, which are the page that `filter` selects.
///
/// `conductor=` filters a page after it is cut, and then gives no `next`. So it cannot be paged, and
/// is asked for the very same page. A group with one conductor needs no request.
pub fn place(
    api: &Api,
    ring: &Ring,
    scope: &Scope,
    filter: &str,
    nodes: &mut [Node],
) -> Result<(), Fault> {
    #[derive(Deserialize)]
    struct Share {
        nodes: Vec<Id>,
    }
    #[derive(Deserialize)]
    struct Id {
        uuid: String,
    }
    let mut shares: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for node in nodes {
        let mut candidates = ring.candidates(node);
        if let [only] = candidates[..] {
            node.conductor = Some(Arc::clone(&only.hostname));
        } else if let Scope::Conductor(host) = scope {
            candidates.retain(|it| is_named(&it.hostname, host));
        }
        node.conductor.take_if(|name| !candidates.iter().any(|it| it.hostname == *name));
        for Member { hostname, .. } in candidates {
            if node.conductor.is_none() && !shares.contains_key(&**hostname) {
                // Without the fields that the ring goes by, the answer is a 500.
                let Share { nodes } = api.get(&format!(
                    "/v1/nodes?fields=uuid,driver,conductor_group&limit={}{filter}{}",
                    limits::PAGE_ITEMS,
                    query([("conductor", &**hostname)])
                ))?;
                shares.insert(hostname, nodes.into_iter().map(|it| it.uuid).collect());
            }
            if shares.get(&**hostname).is_some_and(|share| share.contains(&node.uuid)) {
                node.conductor = Some(Arc::clone(hostname));
            }
        }
        node.is_placed = true;
    }
    Ok(())
}

/// `alive: false` proves nothing, since a conductor on SQLite sends no heartbeats. The hash ring is
/// the second witness: it gives nodes only to conductors that it counts as running.
pub fn examine(
    api: &Api,
    ring: &Ring,
    nodes: &[Arc<Node>],
    refused: Option<&str>,
) -> Result<Conductors, Fault> {
    let owner = |node: &Node| -> Result<Option<Arc<str>>, Fault> {
        let found: Value =
            api.get(&format!("/v1/nodes/{}?fields=conductor", escape(&node.uuid)))?;
        Ok(found["conductor"].as_str().map(Into::into))
    };
    let mut it = Conductors::default();
    it.running.extend(ring.0.iter().filter(|it| it.alive).map(|it| Arc::clone(&it.hostname)));
    if let Some(node) = nodes.first().filter(|_| it.running.is_empty()) {
        it.running.extend(owner(node)?);
    }
    for node in nodes {
        let is_known = |holder: &Arc<str>| {
            it.dead.contains(holder) || it.running.iter().any(|name| is_named(name, holder))
        };
        if let Some(holder) = node.reservation.as_ref().filter(|holder| !is_known(holder)) {
            match owner(node)? {
                Some(name) if is_named(&name, holder) => it.running.insert(name),
                _ => it.dead.insert(holder.clone()),
            };
        }
    }
    let ailing = nodes
        .iter()
        .filter(|node| watchdog::looks_orphaned(node) || Some(node.uuid.as_str()) == refused);
    for (index, node) in ailing.enumerate() {
        let name = match &ring.0[..] {
            [only] => Some(Arc::clone(&only.hostname)),
            _ if index < limits::POLL_NODES => {
                owner(node)?.inspect(|name| it.running.extend([name.clone()]))
            }
            _ => None,
        };
        it.owners.extend(name.map(|name| (node.uuid.clone(), name)));
    }
    Ok(it)
}
