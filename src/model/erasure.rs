//! Whether `undeploy` and `provide` erase a node's disks. They do only where automated cleaning is on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Node, Verb};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Erasure {
    On,
    MetadataOnly,
    /// It runs, with steps that overrides or a runbook choose.
    OtherSteps,
    Off,
    /// The node leaves it to its conductor, whose setting is not known.
    Unknown,
}

impl Erasure {
    /// `site` is what the configuration of the node's conductor says, if that is known.
    pub fn of(node: &Node, site: Option<AutomatedCleaning>) -> Self {
        match node.automated_clean.or(site.map(|site| site.is_on)) {
            Some(true) => site.map_or(Self::On, |site| site.steps),
            Some(false) => Self::Off,
            None => Self::Unknown,
        }
    }

    /// `None` for a verb that runs no automated cleaning.
    pub fn by_verb(verb: Verb, node: &Node, site: Option<AutomatedCleaning>) -> Option<Self> {
        matches!(verb, Verb::Undeploy | Verb::Provide).then(|| Self::of(node, site))
    }

    /// Whether a cleaning that erases something is known to run.
    pub fn cleans(self) -> bool {
        !matches!(self, Self::Off | Self::Unknown)
    }
}

/// What a conductor's `ironic.conf` says about automated cleaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutomatedCleaning {
    pub is_on: bool,
    /// What it erases where it runs.
    pub steps: Erasure,
    pub skips_read_only: bool,
}

impl fmt::Display for Erasure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::On => "automated cleaning wipes the disks that the ramdisk sees",
            Self::MetadataOnly => "automated cleaning erases only the partition tables, and leaves the data",
            Self::OtherSteps => "automated cleaning runs steps that the conductor's overrides or a runbook choose, so what it erases is not known",
            Self::Off => "nothing is erased, since automated cleaning is off or has no erase step",
            Self::Unknown => "the disks are erased only if the conductor has automated_clean on, which is not known",
        })
    }
}
