//! Finding the routers that have a new name. A record belongs to its server, and follows it.

use std::collections::BTreeMap;

use super::rules::record::Record;
use crate::config::Router;

/// The configured routers that may have been renamed, since they have no record for their server.
/// The key is their `server` setting.
#[derive(Default)]
pub struct Heirs<'a>(BTreeMap<&'a str, Vec<&'a Router>>);

impl<'a> Heirs<'a> {
    pub fn add(&mut self, spec: &'a Router) {
        self.0.entry(&spec.server).or_default().push(spec);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The one router that has the server of `record` now, by its name or its id. `former` are the
    /// settings that went with the record, if they are still known.
    pub fn take(&mut self, record: &Record, former: Option<&Router>) -> Option<&'a Router> {
        let (name, id) = record.server.as_ref()?;
        let is_in_same_place = |spec: &&&Router| {
            former.is_none_or(|former| former.cloud == spec.cloud && former.project == spec.project)
        };
        let named = [name, id].into_iter().find_map(|server| self.0.get(server.as_str()))?;
        let [&heir] = named.iter().filter(is_in_same_place).collect::<Vec<_>>()[..] else {
            return None;
        };
        self.0.get_mut(heir.server.as_str())?.retain(|other| other.name != heir.name);
        Some(heir)
    }
}

/// Whether `spec` names the server of `record`.
pub fn is_same_server(record: &Record, spec: &Router) -> bool {
    record.server.as_ref().is_some_and(|(name, id)| [name, id].contains(&&spec.server))
}

/// The record of the router `former_name`, as that of `heir`.
pub fn hand_over(mut record: Record, former_name: &str, heir: &Router) -> Record {
    record.first_name.get_or_insert_with(|| former_name.into());
    if let Some((name, _)) = &mut record.server {
        name.clone_from(&heir.server);
    }
    record.former_names.insert(former_name.into());
    record.former_names.remove(&heir.name);
    record.dropped = None;
    record
}
