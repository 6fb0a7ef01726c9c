//! What is stored about a reboot, a rebuild or a new VM, from the request to the boot.

use serde::{Deserialize, Serialize};

use crate::limits;
use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rebuild {
    pub image: Option<String>,
    /// A request that was stored without its time may be of any age, and so counts as expired.
    #[serde(default)]
    pub asked_at: Time,
    /// The server that the router had then. The request is for no other.
    pub server: Option<String>,
    /// Calls for it that turned out not to have reached Nova.
    #[serde(default)]
    pub lost_calls: u32,
}

impl Rebuild {
    /// When it is given up, unless it has begun.
    pub fn expires(&self) -> Time {
        self.asked_at + limits::REBUILD_EXPIRY
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Disruption {
    pub stage: Stage,
    pub since: Time,
    /// The operator asked for it.
    pub asked: bool,
    /// Calls made in this stage. In `Creating`, each reading after `boot_timeout` that does not
    /// find the new server counts too.
    pub tries: u32,
    /// The last call is known to have had no effect.
    pub refused: bool,
    /// The image that the server is rebuilt with.
    pub image: Option<String>,
    /// The newest rebuild in Nova's log before ours was sent.
    pub earlier_rebuild: Option<String>,
    /// The operator's request, in case the call for it turns out lost.
    pub request: Option<Rebuild>,
}

impl Disruption {
    /// Nova has taken on the rebuild, so that is never sent again.
    pub(super) fn note_accepted(&mut self) {
        self.stage = Stage::Rebuilding;
        self.request = None;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Rebooting,
    /// Nova is not known to have accepted the rebuild.
    RebuildSent,
    Rebuilding,
    /// A rebuild leaves a stopped server stopped.
    Starting,
    /// Release 0.1.0 has stopped the VM in order to replace it.
    Stopping,
    Deleting,
    Creating,
    Booting,
}
