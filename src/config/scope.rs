//! The `scope` setting of `[nodes]`.

use std::fmt;

use serde::Deserialize;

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
