//! Asking Ironic about its conductors: which there are, which runs each node, and which is dead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::config::Scope;
use crate::http::Method;
use crate::limits;
use crate::model::Node;
use crate::model::call::Fault;
use crate::nodes::rules::ring::{Member, Ring, is_named};
use crate::nodes::rules::{scope, watchdog};
use crate::openstack::item;
use crate::openstack::rest::{Api, Page, escape, query};
use crate::openstack::session::Reply;

/// The conductors' health, as one sweep found it.
#[derive(Clone, Debug, Default)]
pub struct Health {
    pub running: BTreeSet<Arc<str>>,
    /// The conductors that are proved dead, including lock holders that Ironic no longer lists.
    pub dead: BTreeSet<Arc<str>>,
    /// The conductor groups that have nodes and no running conductor.
    pub unserved_groups: BTreeSet<Arc<str>>,
    /// The conductor of each node that looks orphaned, and of the refused one, by UUID.
    pub owners: BTreeMap<Arc<str>, Arc<str>>,
    /// Why nothing is known about them.
    pub error: Option<Fault>,
}

impl Health {
    pub fn unreadable(fault: Fault) -> Self {
        Self { error: Some(fault), ..Self::default() }
    }

    pub fn is_unserved(&self, node: &Node) -> bool {
        self.unserved_groups.contains(node.conductor_group.as_deref().unwrap_or_default())
    }
}

pub fn list(api: &Api) -> Result<Ring, Fault> {
    // A ring that lacked one conductor would give its nodes to others, so an odd one is an error.
    let member = |fields| item::read(fields).map_err(|odd| odd.fault("conductor"));
    let page = |reply: &Reply| {
        let Page { items: conductors, has_more } = super::page::<Map<String, Value>>(api, reply)?;
        let items = conductors.into_iter().map(member).collect::<Result<_, _>>()?;
        Ok(Page { items, has_more })
    };
    api.list("/v1/conductors?detail=true", |member: &Member| &member.hostname, page).map(Ring)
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
    struct Id {
        uuid: String,
    }
    let mut shares: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for node in nodes {
        let mut candidates = ring.candidates(node);
        if let [only] = candidates[..] {
            node.conductor = Some(Arc::clone(&only.hostname));
        } else if let Scope::Conductor(host) = scope {
            candidates.retain(|member| is_named(&member.hostname, host));
        }
        node.conductor.take_if(|name| !candidates.iter().any(|member| member.hostname == *name));
        for Member { hostname, .. } in candidates {
            if node.conductor.is_none() && !shares.contains_key(&**hostname) {
                // Without the fields that the ring goes by, the answer is a 500.
                let path = format!(
                    "/v1/nodes?fields=uuid,driver,conductor_group&limit={}{filter}{}",
                    limits::PAGE_ITEMS,
                    query([("conductor", &**hostname)])
                );
                let nodes = super::page::<Id>(api, &api.send(Method::GET, &path, None)?)?.items;
                shares.insert(hostname, nodes.into_iter().map(|node| node.uuid).collect());
            }
            if shares.get(&**hostname).is_some_and(|share| share.contains(&*node.uuid)) {
                node.conductor = Some(Arc::clone(hostname));
            }
        }
        node.is_placed = true;
    }
    Ok(())
}

/// Finds which conductors run and which are dead. `alive: false` is not enough, since a conductor
/// on SQLite sends no heartbeats. So Ironic is also asked for a node's conductor: its hash ring
/// gives nodes only to conductors that it counts as running.
///
/// `ring` is `None` for a login that may not list conductors. It can still see that a node has none.
pub fn examine(
    api: &Api,
    ring: Option<&Ring>,
    scope: &Scope,
    nodes: &[Arc<Node>],
    refused: Option<&str>,
) -> Result<Health, Fault> {
    let members = ring.map_or(&[][..], |ring| &ring.0);
    let alive = || members.iter().filter(|member| member.alive);
    let mut found = Health::default();
    found.running.extend(alive().map(|member| Arc::clone(&member.hostname)));

    let mut groups: BTreeMap<Arc<str>, &Node> = BTreeMap::new();
    for node in nodes.iter().filter(|node| scope::contains(scope, node)) {
        groups.entry(node.conductor_group.clone().unwrap_or_default()).or_insert(node);
    }
    groups.retain(|group, _| !alive().any(|live| live.conductor_group.eq_ignore_ascii_case(group)));
    for (group, witness) in groups {
        match conductor_of(api, witness)? {
            Some(name) => found.running.insert(name),
            None => found.unserved_groups.insert(group),
        };
    }
    if nodes.is_empty() && ring.is_some() && found.running.is_empty() && !has_drivers(api)? {
        found.unserved_groups.insert("".into());
    }
    for member in members.iter().filter(|member| !found.running.contains(&member.hostname)) {
        let is_unserved = |group: &Arc<str>| member.conductor_group.eq_ignore_ascii_case(group);
        if alive().next().is_some() || found.unserved_groups.iter().any(is_unserved) {
            found.dead.insert(Arc::clone(&member.hostname));
        }
    }
    if ring.is_none() {
        return Ok(found);
    }

    for node in nodes {
        let is_known = |holder: &Arc<str>| {
            found.dead.contains(holder) || found.running.iter().any(|name| is_named(name, holder))
        };
        if let Some(holder) = node.reservation.as_ref().filter(|holder| !is_known(holder)) {
            match conductor_of(api, node)? {
                Some(name) if is_named(&name, holder) => found.running.insert(name),
                _ => found.dead.insert(holder.clone()),
            };
        }
    }
    let unwell =
        nodes.iter().filter(|node| watchdog::looks_orphaned(node) || Some(&*node.uuid) == refused);
    for (index, node) in unwell.enumerate() {
        if let [only] = members {
            found.owners.insert(node.uuid.clone(), Arc::clone(&only.hostname));
        } else if index < limits::POLL_NODES
            && let Some(name) = conductor_of(api, node)?
        {
            found.running.insert(name.clone());
            found.owners.insert(node.uuid.clone(), name);
        }
    }
    Ok(found)
}

fn conductor_of(api: &Api, node: &Node) -> Result<Option<Arc<str>>, Fault> {
    let found: Value = api.get(&format!("/v1/nodes/{}?fields=conductor", escape(&node.uuid)))?;
    Ok(found["conductor"].as_str().map(Into::into))
}

/// Whether any conductor runs, for a cloud without nodes. Ironic lists only the drivers of running
/// conductors.
fn has_drivers(api: &Api) -> Result<bool, Fault> {
    let found: Value = api.get("/v1/drivers")?;
    Ok(found["drivers"].as_array().is_some_and(|drivers| !drivers.is_empty()))
}
