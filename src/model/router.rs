//! The states of a router.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Not read yet, or the reading failed.
    #[default]
    Unknown,
    /// Waiting for NICs to show, or handing the guest its configuration.
    ConfigureVm,
    ReplugVm,
    Configured,
    /// Something that no call of ours may change stands in the way.
    Blocked,
    Cooldown,
    Rebooting,
    Replacing,
    /// The operator has asked the agent to leave it alone.
    Debug,
}

impl State {
    pub const ALL: [Self; 9] = {
        use State::*;
        [Unknown, ConfigureVm, ReplugVm, Configured, Blocked, Cooldown, Rebooting, Replacing, Debug]
    };
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A network interface, as a guest reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Nic {
    pub mac: String,
    pub name: Option<String>,
    /// `None` if the driver does not report addresses.
    pub addresses: Option<Vec<String>>,
}
