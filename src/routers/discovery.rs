//! The routers that servers declare by a tag.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::membership;
use super::registry::{Registry, Update};
use super::router::Origin;
use super::rules::goal::declared_by;
use super::rules::inventory::{Inventory, Key};
use crate::engine::Context;
use crate::{config, store};

/// The update that adds the routers that tags declare, and removes those whose tag or server has
/// gone. `None` without `discover_tag`.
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
        if origin == Origin::Config {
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
    // While its VM is being replaced, a router has no server to carry the tag.
    let being_replaced = registry
        .all_active()
        .filter(|router| router.origin == Origin::Tag)
        .map(|router| (&router.spec.name, &router.record))
        .chain(registry.all_dropped())
        .filter_map(|(name, record)| {
            Some((name.clone(), record.server_spec.as_ref()?.tags.clone()))
        })
        .filter(|(_, tags)| tags.contains(tag));
    let mut changed = Vec::new();
    for (name, tags) in tagged.chain(being_replaced) {
        let spec = declared_by(tag, model, &name, &tags);
        let is_known = registry.spec(&name) == Some((&spec, Origin::Tag));
        if found.insert(name) && !is_known {
            changed.push(Arc::new(spec));
        }
    }
    membership::for_tags(registry, &found, &changed, settings, context).map(Some)
}
