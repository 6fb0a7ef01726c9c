//! A node, as one reading of Ironic shows it.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::State;
use super::cleaning::Traces;
use super::image::InstanceInfo;
use crate::time::Time;

/// Ironic's `last_error` after it refused work for want of a worker and rolled the node back.
pub const NO_WORKERS: &str = "No free conductor workers available";

/// The state that is shown for a node whose record cannot be read.
pub const UNREADABLE: &str = "unreadable";

/// A node as Ironic lists it. Fields that the server is too old to know keep their defaults.
///
/// A whole fleet of these is kept, so texts that many nodes have in common are shared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub uuid: Arc<str>,
    pub name: Option<Arc<str>>,
    pub provision_state: State,
    pub target_provision_state: Option<State>,
    pub provision_updated_at: Option<Time>,
    /// Ironic's `updated_at`. It is kept only for a node that is locked while at rest, or claimed
    /// while available, to tell how long that has lasted.
    #[serde(skip_serializing)]
    pub updated_at: Option<Time>,
    pub driver: Option<Arc<str>>,
    pub power_state: Option<Arc<str>>,
    pub target_power_state: Option<Arc<str>>,
    /// The conductor that holds the node's lock.
    pub reservation: Option<Arc<str>>,
    pub last_error: Option<Arc<str>>,
    /// The login may see neither `reservation` nor `last_error`, so their being `None` says nothing.
    #[serde(skip)]
    pub is_redacted: bool,
    pub maintenance: bool,
    pub maintenance_reason: Option<Box<str>>,
    /// Set when Ironic, and not a person, put the node in maintenance.
    pub fault: Option<Arc<str>>,
    #[serde(default)]
    pub protected: bool,
    #[serde(default)]
    pub retired: bool,
    pub automated_clean: Option<bool>,
    /// An allocation puts its own UUID here. Asking a list for `allocation_uuid` gets a 500.
    pub instance_uuid: Option<Box<str>>,
    /// The ids of projects.
    pub owner: Option<Arc<str>>,
    pub lessee: Option<Arc<str>>,
    pub resource_class: Option<Arc<str>>,
    pub conductor_group: Option<Arc<str>>,
    pub shard: Option<Arc<str>>,
    /// The conductor that Ironic's hash ring gives the node. Listings lack this field, so it is
    /// looked up separately, which sets `is_placed`.
    pub conductor: Option<Arc<str>>,
    #[serde(skip)]
    pub is_placed: bool,
    /// Read only where it is needed, since it can be large.
    #[serde(default, skip_serializing)]
    pub instance_info: Option<Box<InstanceInfo>>,
    /// `OK`, `Warning` or `Critical`, by its BMC.
    #[serde(default)]
    pub health: Option<Arc<str>>,
    #[serde(default, rename = "extra", deserialize_with = "mark_in_extra", skip_serializing)]
    pub mark: Option<Box<Mark>>,
    /// Times of the last deploy and cleaning. A sweep reads them once each time that the node
    /// becomes available.
    #[serde(skip)]
    pub traces: Option<Box<Traces>>,
}

/// What a rollout writes into the `extra` of a node, for as long as it has the node out of service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mark {
    pub by: String,
    pub since: Time,
    pub batch: u64,
    /// Tells one agent's state from another's.
    pub agent: String,
}

impl Mark {
    pub const KEY: &str = "pointsman_out_of_service";
}

impl std::fmt::Display for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { by, since, batch, .. } = self;
        write!(
            f,
            "out of service since {since}, for batch {batch} of {}",
            crate::text::one_line(by)
        )
    }
}

/// Anyone may write to `extra`, so a value in another form still counts as a mark.
fn mark_in_extra<'de, D: Deserializer<'de>>(extra: D) -> Result<Option<Box<Mark>>, D::Error> {
    #[derive(Deserialize)]
    struct Extra {
        pointsman_out_of_service: Option<serde_json::Value>,
    }
    let value =
        Option::<Extra>::deserialize(extra)?.and_then(|extra| extra.pointsman_out_of_service);
    Ok(value.map(|value| serde_json::from_value(value).unwrap_or_default()))
}

/// Ironic takes only the unreserved characters of a URL, and keeps some names for paths of its API.
pub fn is_possible_name(name: &str) -> bool {
    (1..=255).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._~".contains(c))
        && !matches!(name, "." | ".." | "detail" | "validate")
        && !matches!(name, "maintenance" | "management" | "states" | "vendor_passthru")
}

/// Puts the node's name and UUID in place of `{name}` and `{uuid}`. A shell's `${name}` and a
/// template's `{{name}}` stay as they are.
pub fn fill_in(text: &str, node: &Node) -> String {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some(at) = rest.find('{') {
        let (before, from) = rest.split_at(at);
        filled += before;
        let placeholders = [("{name}", node.label()), ("{uuid}", &node.uuid)];
        let (taken, value) = match placeholders.into_iter().find(|(word, _)| from.starts_with(word))
        {
            Some(placeholder) if !filled.ends_with(['$', '{']) => placeholder,
            _ => ("{", "{"),
        };
        filled += value;
        rest = &from[taken.len()..];
    }
    filled + rest
}

impl Node {
    /// A stand-in for a node of which there is no reading.
    pub fn named(uuid: &str, name: &str) -> Self {
        Self { uuid: uuid.into(), name: Some(name.into()), ..Self::default() }
    }

    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.uuid)
    }

    /// Keeps the conductor of an `earlier` reading, if this one does not say and it can still hold.
    pub fn inherit_place(&mut self, earlier: &Self) {
        if !self.is_placed && self.conductor_group == earlier.conductor_group {
            (self.conductor, self.is_placed) = (earlier.conductor.clone(), earlier.is_placed);
        }
    }

    /// Whether the `earlier` reading has traces that this one lacks, and that still hold.
    pub fn can_inherit_traces(&self, earlier: &Self) -> bool {
        self.traces.is_none()
            && earlier.traces.is_some()
            && self.provision_updated_at == earlier.provision_updated_at
    }

    /// The project that uses the node.
    pub fn project(&self) -> Option<&Arc<str>> {
        self.lessee.as_ref().or(self.owner.as_ref())
    }

    /// What has claimed the node, in words.
    pub fn claim(&self) -> Option<String> {
        self.instance_uuid.as_ref().map(|id| format!("instance or allocation {id}"))
    }

    /// Why Ironic's record shows the node out of service, if it does. A free node at rest serves
    /// nobody, and is not down.
    pub fn why_down(&self) -> Option<&str> {
        Some(match self.provision_state {
            State::Enroll | State::Manageable | State::Available => return None,
            State::Active if self.maintenance => "in maintenance",
            State::Active if self.target_power_state.is_some() => "changing its power state",
            State::Active if self.power_state.as_deref() == Some("power off") => "switched off",
            State::Active => return None,
            ref state => state.as_str(),
        })
    }

    /// Whether a conductor's worker is, or should be, busy with the node.
    pub fn takes_worker(&self) -> bool {
        self.provision_state.is_working() || self.target_power_state.is_some()
    }

    /// Whether this only stands in for a record that cannot be read. Nothing is decided on it.
    pub fn is_unreadable(&self) -> bool {
        self.provision_state.as_str() == UNREADABLE
    }

    pub fn was_refused(&self) -> bool {
        self.last_error.as_deref() == Some(NO_WORKERS)
    }

    /// The state, with Ironic's last error if it has one.
    pub fn condition(&self) -> String {
        match &self.last_error {
            Some(error) => format!("{}: {error}", self.provision_state),
            None if self.is_redacted => {
                format!("{}; the cause is hidden from this login", self.provision_state)
            }
            None => self.provision_state.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_under_our_key_in_extra_is_a_mark() {
        let mark = |extra| mark_in_extra(extra).unwrap().map(|mark| mark.to_string());
        let whole = serde_json::json!({Mark::KEY: {"by": "ann", "batch": 7}});
        assert_eq!(
            mark(whole).unwrap(),
            "out of service since 1970-01-01T00:00:00Z, for batch 7 of ann"
        );
        assert!(mark(serde_json::json!({Mark::KEY: true})).is_some());
        assert_eq!(mark(serde_json::json!({"rack": 1})), None);
    }

    #[test]
    fn traces_hold_until_the_node_moves() {
        let bare = Node::named("0a1b", "n");
        assert_eq!((&*bare.uuid, bare.label()), ("0a1b", "n"));
        let traced = Node { traces: Some(Box::default()), ..bare.clone() };
        let moved = Node { provision_updated_at: Some(Time::default()), ..bare.clone() };
        let pairs = [(&bare, &traced), (&moved, &traced), (&traced, &traced), (&bare, &bare)];
        assert_eq!(
            pairs.map(|(new, old)| new.can_inherit_traces(old)),
            [true, false, false, false]
        );
    }

    #[test]
    fn the_lessee_uses_a_node_and_a_power_change_takes_it_down() {
        let (owner, lessee) = (Some("owner".into()), Some("lessee".into()));
        let node = Node {
            owner,
            lessee,
            provision_state: State::Active,
            target_power_state: Some("power on".into()),
            ..Node::default()
        };
        assert_eq!(
            (node.project(), node.why_down()),
            (node.lessee.as_ref(), Some("changing its power state"))
        );
    }
}
