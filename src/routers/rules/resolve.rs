//! From names and tags to ids: what each router should have, by one inventory.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::compose::compose;
use super::facts::{Holder, Named, Port, View};
use super::goal::Goal;
use super::inventory::{Inventory, Key, Table};
use super::slot::Slot;
use crate::config::{Router, Source};

/// Marks the management port of a router that is declared by tags.
const MANAGEMENT_TAG: &str = "pointsman-management";
pub const PAIR_TAG: &str = "pointsman-pair:";

/// The router's goal and view. `known` is the id of the server that the router had when it was last read.
pub fn resolve(inventory: &Inventory, spec: &Router, known: Option<&str>) -> (Goal, View) {
    let mut goal = Goal { place: inventory.place, ..Goal::default() };
    let filled = fill(inventory, &mut goal, spec, known);
    goal.refusal = unreadable_part(inventory, spec, &goal).or(filled.err());
    let server = goal.server.as_deref().and_then(|id| inventory.server(id));
    let mut view = View { server: server.map(Arc::new), ..View::default() };
    let devices = goal.server.iter().chain(&goal.neutron_router).map(|id| Key::Device(id));
    view.ports.extend(devices.flat_map(|key| inventory.ports.find(key)).map(Arc::new));
    let loose = goal.slots.iter().filter_map(Slot::port).filter(|id| view.port(id).is_none());
    let loose: Vec<_> = loose.flat_map(|id| inventory.ports.find(Key::NameOrId(id))).collect();
    let own = inventory.ports.find(Key::MadeFor(&spec.name)).filter(|port| goal.covers(port));
    for port in loose.into_iter().chain(own) {
        if view.port(&port.id).is_none() {
            let holder = inventory
                .server(&port.device_id)
                .map(|server| (server.id, Holder::Live { name: server.name }));
            view.holders.extend(holder);
            view.ports.push(Arc::new(port));
        }
    }
    for port in &view.ports {
        let mut networks = inventory.networks.find(Key::NameOrId(&port.network_id));
        if let Some(network) = networks.find(|network| network.id == port.network_id)
            && network.admin_state_up == Some(false)
        {
            goal.disabled_networks.insert(network.id, network.name);
        }
    }
    (goal, view)
}

/// The error for a server or port of this router that is listed but cannot be parsed. Such an item
/// must not be taken for missing.
fn unreadable_part(inventory: &Inventory, spec: &Router, goal: &Goal) -> Option<String> {
    let sources = match &spec.source {
        Source::List(ports) => ports.as_slice(),
        Source::Tag(tag) => std::slice::from_ref(tag),
        Source::NeutronRouter(_) => &[],
    };
    let mut names =
        sources.iter().chain([&spec.server]).chain(&spec.management_port).chain(goal.claims());
    names.find_map(|name| inventory.odd.get(name)).cloned()
}

fn fill(
    inventory: &Inventory,
    goal: &mut Goal,
    spec: &Router,
    known: Option<&str>,
) -> Result<(), String> {
    let project = spec.project.as_ref().and_then(|name| inventory.projects.get(name));
    let matches = inventory
        .servers
        .named(&spec.server)
        .filter(|server| project.is_none_or(|id| *id == server.project));
    let named = only("server", &spec.server, matches, |server| &server.id)?;
    // The server may have been renamed, and a listing can miss a server that exists.
    let server = named.or_else(|| inventory.server(known?));
    goal.server = server.as_ref().map(|server| server.id.as_str()).or(known).map(Into::into);
    let of_its_ports =
        || Some(inventory.ports.find(Key::Device(goal.server.as_ref()?)).next()?.project);
    goal.project = server.map(|server| server.project).or(project.cloned()).or_else(of_its_ports);

    let project = goal.project.clone();
    let in_project = |port: &Port| project.as_ref().is_none_or(|id| *id == port.project);
    let mut listed = |name: &String| {
        let matches = inventory
            .ports
            .named(name)
            .filter(|port| port.id.eq_ignore_ascii_case(name) || in_project(port));
        let found = only("port", name, matches, |port| &port.id)
            .and_then(|port| port.ok_or(format!("port {name} is not found")));
        found.map_err(|gap| goal.gaps.push(gap)).ok().map(|port| port.id)
    };
    goal.management = spec.management_port.as_ref().and_then(&mut listed);
    goal.wan = spec.wan.as_ref().and_then(&mut listed);
    goal.slots = match &spec.source {
        Source::List(names) => names.iter().filter_map(listed).map(Slot::Port).collect(),
        Source::Tag(tag) => {
            let tagged = inventory.ports.find(Key::Tag(tag)).filter(in_project);
            let slots: Vec<_> = tagged.map(|port| Slot::Port(port.id)).collect();
            if slots.is_empty() {
                goal.gaps.push(format!("no port has the tag {tag}"));
            }
            slots
        }
        Source::NeutronRouter(name) => {
            let Named { id: router, external_gateway_info, .. } =
                &existing("Neutron router", name, &inventory.routers)?;
            let interfaces = || {
                inventory.ports.find(Key::Device(router)).filter(|port| port.is_router_interface())
            };
            if let Some(port) = interfaces().find(|port| port.is_bound()) {
                return Err(format!(
                    "another back end serves Neutron router {name}: its port {} is bound",
                    port.id
                ));
            }
            if external_gateway_info.is_some()
                && !interfaces().any(|port| port.device_owner == "network:router_gateway")
            {
                goal.gaps.push(format!(
                    "this login cannot see the gateway port of Neutron router {name}; give it the admin role"
                ));
            }
            goal.neutron_router = Some(router.clone());
            interfaces().map(|port| Slot::Network(port.network_id.clone())).collect()
        }
    };
    if spec.management_port.is_none() {
        goal.management = management_port(inventory, goal, spec)?;
    }
    goal.slots.extend(goal.management.clone().map(Slot::Port));
    if let (Some(name), Some(id)) = (&spec.wan, &goal.wan)
        && !goal.slots.iter().any(|slot| slot.port() == Some(id))
    {
        goal.gaps.push(format!("`wan` names {name}, which is not one of the router's ports"));
    }
    // The management port comes first: a new VM gets its NICs in this order.
    let mut seen = BTreeSet::new();
    goal.slots.retain(|slot| seen.insert(slot.clone()));
    goal.slots
        .sort_by_key(|slot| slot.port().is_none() || slot.port() != goal.management.as_deref());
    // A router that has no VM yet lives where its ports do.
    let first = goal.slots.first().and_then(Slot::port).map(Key::NameOrId);
    goal.project = project.or_else(|| Some(inventory.ports.find(first?).next()?.project));
    if spec.policy.pushes() {
        goal.document = Some(Box::new(compose(inventory, spec, goal)?));
    }
    Ok(())
}

fn management_port(
    inventory: &Inventory,
    goal: &Goal,
    spec: &Router,
) -> Result<Option<String>, String> {
    let network = spec
        .policy
        .management_network
        .as_ref()
        .map(|name| existing("network", name, &inventory.networks));
    let network = network.transpose()?.map(|network| network.id);
    if network.is_none() && inventory.ports.find(Key::Tag(MANAGEMENT_TAG)).next().is_none() {
        return Ok(None);
    }
    let listed = goal.slots.iter().filter_map(|slot| slot.port().map(Key::NameOrId));
    let mut candidates = goal
        .server
        .as_deref()
        .map(Key::Device)
        .into_iter()
        .chain(listed)
        .flat_map(|key| inventory.ports.find(key));
    let found = candidates.find(|port| {
        Some(&port.network_id) == network.as_ref()
            || port.tags.iter().any(|tag| tag == MANAGEMENT_TAG)
    });
    Ok(found.map(|port| port.id))
}

/// The router that a server with this name and these tags declares.
pub fn declared_by(tag: &str, template: &Router, name: &str, tags: &[String]) -> Router {
    Router {
        name: name.into(),
        server: name.into(),
        source: Source::Tag(format!("{tag}:{name}")),
        pair: tags.iter().find_map(|tag| tag.strip_prefix(PAIR_TAG)).map(Into::into),
        ..template.clone()
    }
}

fn only<T>(
    kind: &str,
    name: &str,
    matches: impl Iterator<Item = T>,
    id: impl Fn(&T) -> &String,
) -> Result<Option<T>, String> {
    let mut matches: Vec<T> = matches.collect();
    matches.sort_by(|a, b| id(a).cmp(id(b)));
    matches.dedup_by(|a, b| id(a) == id(b));
    if matches.len() > 1 {
        let ids: Vec<_> = matches.iter().map(|found| id(found).as_str()).collect();
        return Err(format!("{kind} name {name} is ambiguous: {}; use an id", ids.join(", ")));
    }
    Ok(matches.pop())
}

fn existing(kind: &str, name: &str, all: &Table<Named>) -> Result<Named, String> {
    only(kind, name, all.named(name), |named| &named.id)?
        .ok_or(format!("{kind} {name} is not found"))
}
