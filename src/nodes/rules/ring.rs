//! Which conductor does a node's work, and which nodes are this agent's.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;

use super::Node;

/// The conductor that some work counts against. `None` if it could be any.
pub type Placement = Option<Arc<str>>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Member {
    pub hostname: Arc<str>,
    #[serde(default)]
    pub conductor_group: String,
    pub alive: bool,
}

/// The conductors as Ironic lists them. None, if it will not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ring(pub Vec<Member>);

impl Ring {
    pub fn named(&self, host: &str) -> Option<&Member> {
        self.0.iter().find(|it| is_named(&it.hostname, host))
    }

    /// The one that the settings name, or else the only one.
    pub fn local(&self, host: Option<&str>) -> Option<&Member> {
        host.map_or(self.0.first().filter(|_| !self.is_shared()), |host| self.named(host))
    }

    pub fn is_shared(&self) -> bool {
        self.0.len() > 1
    }

    /// On SQLite no conductor sends heartbeats, so silence counts only beside a live one.
    pub fn is_dead(&self, member: &Member) -> bool {
        !member.alive && self.has_live()
    }

    fn has_live(&self) -> bool {
        self.0.iter().any(|it| it.alive)
    }

    /// Whether this conductor can have nodes of `scope`.
    pub fn serves(&self, desk: &Placement, scope: &Scope) -> bool {
        self.0.iter().filter(|it| desk.as_ref() == Some(&it.hostname)).any(|it| match scope {
            Scope::Conductor(host) => is_named(&it.hostname, host),
            Scope::Group(name) => it.conductor_group.eq_ignore_ascii_case(name),
            _ => true,
        })
    }

    /// Those among which Ironic's hash ring chooses for `node`: the live ones of its group, or all
    /// of them if none is.
    pub fn candidates(&self, node: &Node) -> Vec<&Member> {
        let name = node.conductor_group.as_deref().unwrap_or_default();
        let group = || self.0.iter().filter(|it| it.conductor_group.eq_ignore_ascii_case(name));
        let has_live = group().any(|it| it.alive);
        group().filter(|it| it.alive || !has_live).collect()
    }

    /// The holder of the node's lock, which differs from the ring's choice after a take-over, or
    /// else that choice.
    pub fn desk(&self, node: &Node) -> Placement {
        let candidates = self.candidates(node);
        let chosen = match candidates[..] {
            [first, ..] if candidates.len() == 1 || !first.alive => Some(first),
            _ => candidates.into_iter().find(|it| node.conductor.as_ref() == Some(&it.hostname)),
        };
        let holder = node.reservation.as_ref().and_then(|holder| {
            chosen.filter(|it| is_named(&it.hostname, holder)).or_else(|| self.named(holder))
        });
        holder.or(chosen).filter(|_| self.has_live()).map(|it| Arc::clone(&it.hostname))
    }
}

impl fmt::Display for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|it| &*it.hostname).collect::<Vec<_>>().join(", "))
    }
}

/// Whether `conductor` is the one that goes by `host`. With JSON-RPC on a port of its own, a
/// conductor registers as `host:port` and locks nodes as `host`.
pub fn is_named(conductor: &str, host: &str) -> bool {
    conductor == host || conductor.rsplit_once(':').is_some_and(|(name, _)| name == host)
}

/// The share of the fleet that an agent looks after.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    All,
    /// Only in the file: loading it puts the local conductor's name in its place.
    Local,
    Conductor(String),
    Group(String),
    Shard(String),
}

impl Scope {
    pub fn holds(&self, node: &Node) -> bool {
        let is = |field: &Option<Arc<str>>, test: &dyn Fn(&str) -> bool| {
            field.as_deref().is_some_and(test)
        };
        match self {
            Self::All | Self::Local => true,
            Self::Conductor(host) => is(&node.conductor, &|it| is_named(it, host)),
            Self::Group(name) => is(&node.conductor_group, &|it| it.eq_ignore_ascii_case(name)),
            Self::Shard(name) => is(&node.shard, &|it| it == name),
        }
    }

    /// Whether `node` adds to the load that matters here. Of another share only locks count, since
    /// nobody here watches it long enough to tell its orphans.
    pub fn feels(&self, node: &Node) -> bool {
        let is_here = |holder: &str| match self {
            Self::Conductor(host) => is_named(host, holder) || is_named(holder, host),
            _ => true,
        };
        self.holds(node) || node.reservation.as_deref().is_some_and(is_here)
    }

    /// Where `node` belongs, if not here.
    pub fn excludes(&self, node: &Node) -> Option<String> {
        let name = |field: &Option<Arc<str>>| field.as_deref().unwrap_or_default().into();
        let home = match self {
            _ if self.holds(node) => return None,
            Self::Conductor(_) => Self::Conductor(name(&node.conductor)),
            Self::Group(_) => Self::Group(name(&node.conductor_group)),
            _ => Self::Shard(name(&node.shard)),
        };
        Some(format!("it belongs to {home}, and this agent looks after {self}"))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name, nameless) = match self {
            Self::All | Self::Local => return f.write_str("every node"),
            Self::Conductor(name) => ("conductor", name, "no"),
            Self::Group(name) => ("conductor group", name, "the default"),
            Self::Shard(name) => ("shard", name, "no"),
        };
        if name.is_empty() { write!(f, "{nameless} {kind}") } else { write!(f, "{kind} {name}") }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Each is `NAME/GROUP`, after a `-` if it is silent.
    pub fn ring(members: &[&str]) -> Ring {
        let member = |text: &&str| {
            let (name, group) = text.trim_start_matches('-').split_once('/').unwrap();
            let alive = !text.starts_with('-');
            Member { hostname: name.into(), conductor_group: group.into(), alive }
        };
        Ring(members.iter().map(member).collect())
    }

    #[test]
    fn we_never_flood_the_conductor_work_counts_where_it_runs_or_else_everywhere() {
        for (members, conductor, holder, desk) in [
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
            assert_eq!(ring(members).desk(&node).as_deref(), desk, "{members:?} {holder:?}");
        }
    }
}
