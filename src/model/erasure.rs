//! Whether `undeploy` and `provide` erase a node's disks. They do only where automated cleaning is on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Node, Verb};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Erasure {
    On,
    Off,
    /// The node leaves it to its conductor, whose setting is not known.
    Unknown,
}

impl Erasure {
    /// `by_default` is the `automated_clean` of the node's conductor.
    pub fn of(node: &Node, by_default: Option<bool>) -> Self {
        match node.automated_clean.or(by_default) {
            Some(true) => Self::On,
            Some(false) => Self::Off,
            None => Self::Unknown,
        }
    }

    /// `None` for a verb that runs no automated cleaning.
    pub fn by_verb(verb: Verb, node: &Node, by_default: Option<bool>) -> Option<Self> {
        matches!(verb, Verb::Undeploy | Verb::Provide).then(|| Self::of(node, by_default))
    }
}

impl fmt::Display for Erasure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::On => "automated cleaning wipes the disks",
            Self::Off => "nothing is erased, since automated cleaning is off",
            Self::Unknown => "the disks are erased only if the conductor has automated_clean on, which is not known",
        })
    }
}
