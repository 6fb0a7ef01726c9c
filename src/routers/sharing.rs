//! The routers' records as the agents of a group hand them on, through etcd.

use std::collections::BTreeMap;

use super::lease::Changes;
use super::registry::{GROUP, Registry};
use super::rules::record::Record;
use crate::config;
use crate::engine::Context;
use crate::store::{self, Kind};

#[derive(Debug, thiserror::Error)]
pub enum SharingError {
    /// It leaves out what serde says, which may quote a secret.
    #[error("the record {0:?} cannot be converted to or from JSON")]
    Json(String),
    #[error(transparent)]
    Store(#[from] store::Error),
}

/// These records as the group may see them. User data stays here, and the next holder has it
/// from its own settings.
pub fn export(
    registry: &Registry,
    names: &[String],
    context: &Context,
) -> Result<Changes, SharingError> {
    let mut changes = Changes::new();
    for name in names {
        let json = if name == GROUP {
            Some(serde_json::to_string(registry.group()))
        } else if let Some(mut record) = context.store.get::<Record>(Kind::Router, name)? {
            if let Some(server_spec) = &mut record.server_spec {
                server_spec.user_data = None;
            }
            Some(serde_json::to_string(&record))
        } else {
            None
        };
        changes
            .insert(name.clone(), json.transpose().map_err(|_| SharingError::Json(name.clone()))?);
    }
    Ok(changes)
}

/// The group's records replace ours. Those that only we have become the group's.
pub fn import(
    registry: &mut Registry,
    records: &BTreeMap<String, String>,
    settings: &config::Routers,
    context: &mut Context,
) -> Result<(), SharingError> {
    let mut group = registry.group().clone();
    for (name, json) in records {
        let unreadable = |_| SharingError::Json(name.clone());
        if name == GROUP {
            group = serde_json::from_slice(json.as_bytes()).map_err(unreadable)?;
            continue;
        }
        let mut record: Record = serde_json::from_slice(json.as_bytes()).map_err(unreadable)?;
        if let Some(server_spec) = &mut record.server_spec {
            let spec = settings.list.iter().find(|spec| spec.name == *name);
            server_spec.user_data = spec.and_then(|spec| spec.user_data.clone());
        }
        context.store.put(Kind::Router, name, &record);
    }
    let mut only_ours = context.store.keys(Kind::Router)?;
    only_ours.retain(|name| !records.contains_key(name));
    registry.join_group(group, only_ours);
    // An agent that is paused itself pauses the group, so that the next take-over releases nothing.
    if context.paused {
        registry.set_group_paused(true);
    }
    Ok(())
}
