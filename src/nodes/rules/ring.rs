//! Which conductor does a node's work.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::Deserialize;

use crate::config::Scope;
use crate::model::Node;

/// The conductor that some work counts against. `None` if it could be any.
pub type Placement = Option<Arc<str>>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Member {
    pub hostname: Arc<str>,
    #[serde(default)]
    pub conductor_group: String,
    pub alive: bool,
    #[serde(default)]
    pub drivers: BTreeSet<String>,
}

/// The conductors as Ironic lists them. Empty if it does not list them for this login or release.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ring(pub Vec<Member>);

impl Ring {
    pub fn named(&self, host: &str) -> Option<&Member> {
        self.0.iter().find(|member| is_named(&member.hostname, host))
    }

    /// The one that the settings name, or else the only one.
    pub fn local(&self, host: Option<&str>) -> Option<&Member> {
        match (host, &self.0[..]) {
            (Some(host), _) => self.named(host),
            (None, [only]) => Some(only),
            (None, _) => None,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.0.len() > 1
    }

    /// With SQLite no conductor sends heartbeats, so all look dead. A conductor therefore counts as
    /// dead only if another one is alive.
    pub fn is_dead(&self, member: &Member) -> bool {
        !member.alive && self.has_live()
    }

    pub fn has_live(&self) -> bool {
        self.0.iter().any(|member| member.alive)
    }

    /// Whether this conductor can have nodes of `scope`.
    pub fn serves(&self, placement: &Placement, scope: &Scope) -> bool {
        self.0.iter().filter(|member| placement.as_ref() == Some(&member.hostname)).any(|member| {
            match scope {
                Scope::Conductor(host) => is_named(&member.hostname, host),
                Scope::Group(name) => member.conductor_group.eq_ignore_ascii_case(name),
                _ => true,
            }
        })
    }

    /// Those among which Ironic's hash ring chooses for `node`: the live ones of its group, or all
    /// of them if none is.
    pub fn candidates(&self, node: &Node) -> Vec<&Member> {
        let name = node.conductor_group.as_deref().unwrap_or_default();
        let group =
            || self.0.iter().filter(|member| member.conductor_group.eq_ignore_ascii_case(name));
        let has_live = group().any(|member| member.alive);
        group().filter(|member| member.alive || !has_live).collect()
    }

    /// Whether the conductors of the node's group name their drivers, and none has the node's.
    pub fn lacks_driver_of(&self, node: &Node) -> bool {
        let Some(driver) = node.driver.as_deref() else { return false };
        let candidates = self.candidates(node);
        !candidates.is_empty()
            && candidates
                .iter()
                .all(|member| !member.drivers.is_empty() && !member.drivers.contains(driver))
    }

    /// The conductor that the node's work counts against: the holder of its lock, or else the hash
    /// ring's choice. The two differ after a take-over.
    pub fn placement(&self, node: &Node) -> Placement {
        let candidates = self.candidates(node);
        let chosen = match candidates[..] {
            [first, ..] if candidates.len() == 1 || !first.alive => Some(first),
            _ => candidates
                .into_iter()
                .find(|member| node.conductor.as_ref() == Some(&member.hostname)),
        };
        let holder = node.reservation.as_ref().and_then(|holder| {
            chosen
                .filter(|member| is_named(&member.hostname, holder))
                .or_else(|| self.named(holder))
        });
        if self.has_live() {
            holder.or(chosen).map(|member| Arc::clone(&member.hostname))
        } else {
            None
        }
    }
}

impl fmt::Display for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|member| &*member.hostname).collect::<Vec<_>>().join(", "))
    }
}

/// Whether `conductor` is the one that goes by `host`. With JSON-RPC on a port of its own, a
/// conductor registers as `host:port` and locks nodes as `host`.
pub fn is_named(conductor: &str, host: &str) -> bool {
    conductor == host || conductor.rsplit_once(':').is_some_and(|(name, _)| name == host)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Each is `NAME/GROUP`, after a `-` if it is silent.
    pub fn ring(members: &[&str]) -> Ring {
        let member = |text: &&str| {
            let (name, group) = text.trim_start_matches('-').split_once('/').unwrap();
            let alive = !text.starts_with('-');
            Member {
                hostname: name.into(),
                conductor_group: group.into(),
                alive,
                drivers: BTreeSet::new(),
            }
        };
        Ring(members.iter().map(member).collect())
    }

    #[test]
    fn we_never_flood_the_conductor_work_counts_where_it_runs_or_else_everywhere() {
        for (members, conductor, holder, placement) in [
            (&["a/", "b/"][..], Some("b"), None, Some("b")),
            (&["a/", "b/"], None, None, None),
            (&["a/", "b/other"], None, None, Some("a")),
            (&["a:1/", "b/"], Some("b"), Some("a"), Some("a:1")),
            (&["a:1/", "a:2/"], Some("a:2"), Some("a"), Some("a:2")),
            // A take-over: to the one survivor, to either of two, or to nobody.
            (&["-a/", "b/"], Some("a"), None, Some("b")),
            (&["-a/", "b/"], Some("a"), Some("a"), Some("a")),
            (&["-a/", "b/", "c/"], Some("a"), None, None),
            (&["-a/", "-b/", "c/other"], None, None, Some("a")),
            // SQLite, with a row left by an earlier host name.
            (&["-a/", "-b/"], Some("a"), Some("b"), None),
        ] {
            let (conductor, reservation) = (conductor.map(Into::into), holder.map(Into::into));
            let node = Node { conductor, reservation, ..Node::default() };
            assert_eq!(
                ring(members).placement(&node).as_deref(),
                placement,
                "{members:?} {holder:?}"
            );
        }
    }

    #[test]
    fn the_local_conductor_is_the_named_or_the_only_one_and_each_serves_its_own_scopes() {
        let (one, two) = (ring(&["a/"]), ring(&["a:1/east", "b/west"]));
        assert_eq!(two.to_string(), "a:1, b");
        let local = [one.local(None), two.local(Some("b")), two.local(None)];
        assert_eq!(local, [one.0.first(), two.0.last(), None]);
        for (scope, expected) in [
            (Scope::All, [true, true, false]),
            (Scope::Conductor("a".into()), [true, false, false]),
            (Scope::Group("WEST".into()), [false, true, false]),
        ] {
            let found = ["a:1", "b", "c"].map(|name| two.serves(&Some(name.into()), &scope));
            assert_eq!(found, expected, "{scope}");
        }
    }

    #[test]
    fn unknown_is_not_missing_a_driver_is_lacking_only_if_each_conductor_names_others() {
        let node = Node { driver: Some("ipmi".into()), ..Node::default() };
        for (members, drivers, is_lacking) in [
            (["a/", "b/"], ["redfish", "redfish"], true),
            (["a/", "b/"], ["redfish", "ipmi"], false),
            (["a/", "b/"], ["redfish", ""], false),
            (["a/", "-b/"], ["redfish", "ipmi"], true),
            (["a/other", "b/other"], ["redfish", "redfish"], false),
        ] {
            let mut ring = ring(&members);
            for (member, names) in ring.0.iter_mut().zip(drivers) {
                member.drivers = names.split_whitespace().map(String::from).collect();
            }
            assert_eq!(ring.lacks_driver_of(&node), is_lacking, "{members:?} {drivers:?}");
        }
    }
}
