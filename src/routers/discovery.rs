//! The routers that servers declare by a tag.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::membership;
use super::registry::{Registry, Update};
use super::router::DeclaredBy;
use super::rules::inventory::{Inventory, Key};
use super::rules::resolve::{PAIR_TAG, declared_by};
use crate::config;
use crate::engine::Context;
use crate::store::{self, Kind};

/// The update that adds the routers that tags declare, and removes those whose tag has
/// gone, or whose server has gone with its ports. `None` without `discover_tag`.
pub fn prepare(
    registry: &Registry,
    settings: &config::Routers,
    inventory: &Inventory,
    context: &Context,
) -> Result<Option<Update>, store::Error> {
    let Some((tag, model)) = &settings.discovery else { return Ok(None) };
    let mut configured = BTreeSet::new();
    let mut found = BTreeSet::new();
    for (spec, origin) in registry.specs() {
        let server = registry.server_id(&spec.name);
        if origin == DeclaredBy::Config {
            configured.extend([spec.name.clone(), spec.server.clone()].into_iter().chain(server));
        } else if server.is_some_and(|id| inventory.misses(&id)) {
            found.insert(spec.name.clone());
        }
    }
    let tagged = inventory
        .servers
        .find(Key::Tag(tag))
        .filter(|server| !configured.contains(&server.name) && !configured.contains(&server.id))
        .map(|server| (server.name, server.tags));
    // Release 0.1.0 deleted a VM to replace it, and saved its tags in the server spec. Such a
    // router stays declared until its new server exists.
    let being_replaced = registry
        .all_active()
        .filter(|router| router.origin == DeclaredBy::Tag)
        .map(|router| (&router.spec.name, &router.record))
        .chain(registry.all_dropped())
        .filter_map(|(name, record)| {
            Some((name.clone(), record.server_spec.as_ref()?.tags.clone()))
        })
        .filter(|(_, tags)| tags.contains(tag));
    let mut changed = Vec::new();
    let bereft = without_server(registry, settings, tag, inventory, &configured, context)?;
    for (name, tags) in tagged.chain(being_replaced).chain(bereft) {
        let spec = declared_by(tag, model, &name, &tags);
        let is_known = registry.spec(&name) == Some((&spec, DeclaredBy::Tag));
        if found.insert(name) && !is_known {
            changed.push(Arc::new(spec));
        }
    }
    membership::for_tags(registry, &found, &changed, settings, context).map(Some)
}

/// The discovered routers whose server is not listed, but whose tagged ports are, or that were
/// found with another login. They stay managed, so that `status` reports them. Each is returned
/// with its pair tag, if it has one.
fn without_server(
    registry: &Registry,
    settings: &config::Routers,
    tag: &str,
    inventory: &Inventory,
    configured: &BTreeSet<String>,
    context: &Context,
) -> Result<Vec<(String, Vec<String>)>, store::Error> {
    let mut found = Vec::new();
    for name in context.store.keys(Kind::Router)? {
        if configured.contains(&name) || inventory.server(&name).is_some() {
            continue;
        }
        let (record, spec) = (registry.record(&name, settings, context)?, registry.spec(&name));
        let Some((_, server)) = record.server.filter(|(_, id)| inventory.server(id).is_none())
        else {
            continue;
        };
        let has_ports = inventory.ports.find(Key::Tag(&format!("{tag}:{name}"))).next().is_some();
        let is_hidden =
            record.is_discovered && record.place.is_some_and(|place| place != inventory.place);
        if (has_ports || is_hidden) && !configured.contains(&server) {
            let pair = spec
                .and_then(|(spec, _)| spec.pair.as_ref())
                .map(|pair| format!("{PAIR_TAG}{pair}"));
            found.push((name, Vec::from_iter(pair)));
        }
    }
    Ok(found)
}
