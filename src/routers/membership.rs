//! Working out which routers come, stay, leave or are renamed. This only reads, so it may fail;
//! [`Registry::apply`] then cannot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::registry::{Registry, Update};
use super::renames::{self, Heirs};
use super::router::{ActiveRouter, DeclaredBy, IdleRouter};
use super::rules::record::Record;
use crate::config::{self, Router};
use crate::engine::Context;
use crate::store::{self, Kind};

/// Prepares the update that makes the registry match the configured routers.
pub fn for_settings(
    registry: &Registry,
    settings: &config::Routers,
    context: &Context,
) -> Result<Update, store::Error> {
    let listed: BTreeSet<&str> = settings.list.iter().map(|spec| spec.name.as_str()).collect();
    let awaits_discovery = settings.discovery.is_some();
    let stays =
        |name: &str, origin| listed.contains(name) || origin == DeclaredBy::Tag && awaits_discovery;
    let update = Update { awaits_discovery, ..Update::default() };
    prepare(registry, update, &settings.list, DeclaredBy::Config, stays, settings, context)
}

/// Prepares the update that makes the registry match the routers that tags declare. `found` has all
/// their names, and `changed` has those that are new or whose settings differ.
pub fn for_tags(
    registry: &Registry,
    found: &BTreeSet<String>,
    changed: &[Arc<Router>],
    settings: &config::Routers,
    context: &Context,
) -> Result<Update, store::Error> {
    let stays = |name: &str, origin| origin == DeclaredBy::Config || found.contains(name);
    prepare(registry, Update::default(), changed, DeclaredBy::Tag, stays, settings, context)
}

/// Reads the stored routers that have a disruption to cancel, for when `[routers]` is gone.
pub fn for_removal(context: &Context) -> Result<Update, store::Error> {
    let mut update = Update::default();
    for name in context.store.keys(Kind::Router)? {
        let record: Record = context.store.get(Kind::Router, &name)?.unwrap_or_default();
        if record.rebuild.is_some() || record.disruption.is_some() {
            update.unclaimed.insert(name, record);
        }
    }
    Ok(update)
}

fn prepare(
    registry: &Registry,
    mut update: Update,
    specs: &[Arc<Router>],
    origin: DeclaredBy,
    stays: impl Fn(&str, DeclaredBy) -> bool,
    settings: &config::Routers,
    context: &Context,
) -> Result<Update, store::Error> {
    let mut unclaimed = context.store.keys(Kind::Router)?;
    let mut inherited = BTreeMap::new();
    for (former, heir, record) in
        find_renames(registry, specs, &unclaimed, &stays, settings, context)?
    {
        unclaimed.remove(&former);
        inherited.insert(heir.clone(), record);
        update.renamed.insert(former, heir);
    }
    for (spec, origin) in registry.specs() {
        if !stays(&spec.name, origin) && !update.renamed.contains_key(&spec.name) {
            update
                .leaving
                .insert(spec.name.clone(), registry.record(&spec.name, settings, context)?);
        }
    }
    for spec in specs.iter().cloned() {
        let name = &spec.name;
        let has_record = unclaimed.remove(name);
        if let Some(record) = inherited.remove(name) {
            update.new_active.push(*ActiveRouter::new(spec, origin, record));
            continue;
        }
        if update.renamed.contains_key(name) {
            update.new_idle.push(IdleRouter::unread(spec, origin, &Record::default()));
            continue;
        }
        if registry.active(name).is_some()
            || registry.idle(name).is_some_and(|old| old.spec == spec)
        {
            update.staying.push((spec, origin));
            continue;
        }
        let record = registry.record(name, settings, context)?;
        if has_record && !record.is_healthy() {
            update.new_active.push(*ActiveRouter::new(spec, origin, record));
        } else {
            update.new_idle.push(IdleRouter::unread(spec, origin, &record));
        }
    }
    unclaimed.retain(|name| !registry.has(name) && !registry.has_dropped(name));
    for name in unclaimed {
        let record = registry.record(&name, settings, context)?;
        // A healthy router that a tag declares again then goes straight back to being idle.
        if !(update.awaits_discovery && record.needs_nothing()) {
            update.unclaimed.insert(name, record);
        }
    }
    Ok(update)
}

/// Each former name, with the new one and the record that goes over to it.
fn find_renames(
    registry: &Registry,
    specs: &[Arc<Router>],
    stored_names: &BTreeSet<String>,
    stays: impl Fn(&str, DeclaredBy) -> bool,
    settings: &config::Routers,
    context: &Context,
) -> Result<Vec<(String, String, Record)>, store::Error> {
    let mut heirs = Heirs::default();
    let mut keeping = BTreeSet::new();
    for spec in specs {
        let keeps_server = match registry.spec(&spec.name) {
            Some((old, _)) if old.server == spec.server => true,
            _ => renames::is_same_server(&registry.record(&spec.name, settings, context)?, spec),
        };
        if keeps_server {
            keeping.insert(&spec.name);
        } else {
            heirs.add(spec);
        }
    }
    let mut found = Vec::new();
    if heirs.is_empty() {
        return Ok(found);
    }
    let given: BTreeSet<&String> = specs.iter().map(|spec| &spec.name).collect();
    for name in stored_names.iter().filter(|name| !keeping.contains(name)) {
        let former = registry.spec(name);
        if !given.contains(name) && former.is_some_and(|(_, origin)| stays(name, origin)) {
            continue;
        }
        let mut record = registry.record(name, settings, context)?;
        if let Some(heir) = heirs.take(&record, former.map(|(spec, _)| spec)) {
            // As after a restart, the answer to a call that is under way is never taken in.
            record.resume(settings, context.now);
            found.push((name.clone(), heir.name.clone(), renames::hand_over(record, name, heir)));
        }
    }
    Ok(found)
}
