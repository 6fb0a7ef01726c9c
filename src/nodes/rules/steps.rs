//! What a node's steps and its ramdisk are doing. A node's time stamp does not tell, since each
//! heartbeat renews it.

use std::time::Duration;

use crate::model::erasure::{AutomatedCleaning, Erasure};
use crate::model::{Node, State};
use crate::time::Time;

/// For this long, a failed automated cleaning shows that the conductor has such cleaning switched on.
const CLEANING_EVIDENCE_AGE: Duration = Duration::from_mins(5);

/// Read only for nodes that wait for their ramdisk, or whose cleaning failed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steps {
    pub current: Option<Step>,
    pub ramdisk: Ramdisk,
    pub cleaning: Cleaning,
    /// When its power last changed.
    pub booted: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub name: Box<str>,
    pub interface: Box<str>,
    /// Ironic only notes an abort of this step, and acts on it once the step has ended.
    pub ignores_abort: bool,
    /// Its place in the list, since a step may be listed twice.
    pub index: Option<u64>,
}

impl Step {
    /// How long the step may run. Overwriting whole disks, and burning in, take many hours.
    pub fn time_limit(&self, wait_timeout: Duration) -> Duration {
        let is_long = &*self.name == "erase_devices" || self.name.starts_with("burnin_");
        if is_long { wait_timeout * 32 } else { wait_timeout }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ramdisk {
    /// It is booting, or it never came up.
    #[default]
    NotUp,
    /// The step sends no heartbeats: it reboots the node, runs in the BMC, or is an installer.
    Busy,
    /// The ramdisk has fetched its token, which needs no worker, but no heartbeat has been
    /// accepted.
    LookedUp,
    /// When the last heartbeat since the node's boot was accepted.
    Heartbeat(Time),
}

/// What the node's record says about its last cleaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cleaning {
    #[default]
    Unknown,
    /// The conductor chose the steps.
    Automated,
    /// A person or a runbook chose them.
    Chosen,
}

impl Steps {
    /// Since when the conductor has accepted nothing from a ramdisk that is known to have come up.
    pub fn silent_since(&self, node: &Node) -> Option<Time> {
        match self.ramdisk {
            _ if node.maintenance || !node.provision_state.is_waiting() => None,
            Ramdisk::NotUp | Ramdisk::Busy => None,
            Ramdisk::LookedUp => node.provision_updated_at,
            Ramdisk::Heartbeat(at) => node.provision_updated_at.max(Some(at)),
        }
    }

    /// Whether `provide` is proved to run the very cleaning that failed on `node`.
    /// `by_default` is its conductor's `automated_clean`, if that is known.
    pub fn provide_repeats_wipe(
        &self,
        node: &Node,
        by_default: Option<AutomatedCleaning>,
        ironic_now: Time,
    ) -> bool {
        let has_just_failed =
            node.provision_updated_at.is_some_and(|at| ironic_now - at < CLEANING_EVIDENCE_AGE);
        // A restart or take-over gives the target `available` to a manual cleaning too.
        let target_is_reliable = node.last_error.as_deref().is_some_and(|error| {
            !error.contains("can't be resumed by conductor") && !error.contains("take over")
        });
        let erasure = Erasure::of(node, by_default);
        let was_automated = match self.cleaning {
            Cleaning::Automated => true,
            Cleaning::Chosen => false,
            Cleaning::Unknown => target_is_reliable,
        };
        was_automated
            && node.target_provision_state == Some(State::Available)
            && (erasure.cleans() || erasure == Erasure::Unknown && has_just_failed)
            && !node.retired
    }
}

/// When the ramdisks of one conductor fell silent, if there are several and none has been heard
/// within `timeout`. A jammed conductor refuses every heartbeat, and leaves no error on the nodes.
pub fn common_silence(silent_since: &[Time], timeout: Duration, now: Time) -> Option<Time> {
    let last_heard = silent_since.iter().copied().max()?;
    (silent_since.len() >= 2 && now - last_heard > timeout).then_some(last_heard)
}
