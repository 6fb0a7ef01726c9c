//! Whether the local conductor may be restarted.

use serde::{Deserialize, Serialize};

use crate::bounds::budget::{Budget, Cooling};
use crate::config::Watchdog;
use crate::model::hold::Hold;
use crate::time::Time;

/// What the restarts of the local conductor have cost and achieved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restarts {
    pub budget: Budget,
    /// Orphans before the last restart.
    pub orphans: Option<usize>,
    /// By Ironic's clock, refusals up to this time say nothing about the conductor that runs now.
    pub refusals_void_until: Option<Time>,
}

/// The local conductor, as one complete reading of the fleet shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conductor {
    pub running: bool,
    pub jammed: bool,
    /// Orphans that a restart would release.
    pub orphans: usize,
    /// Nodes that it has locked, and calls of ours that are on their way to it.
    pub live_work: usize,
}

/// Why a conductor that is jammed or has orphans is not restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRestart {
    #[error("restart_command is not set")]
    NoCommand,
    #[error(transparent)]
    Held(Hold),
    #[error("the conductor is not known to be running")]
    NotRunning,
    #[error("the conductor is working on {0} nodes")]
    Working(usize),
    #[error("the last restart released no node")]
    Useless,
    #[error("restarts are {0}")]
    Cooling(Cooling),
}

impl Restarts {
    /// Charges a restart, or says why there is none. Call it only if the conductor needs one.
    pub fn charge(
        &mut self,
        conductor: Conductor,
        rules: &Watchdog,
        now: Time,
    ) -> Result<(), NoRestart> {
        if !conductor.running {
            return Err(NoRestart::NotRunning);
        }
        if conductor.live_work > 0 {
            return Err(NoRestart::Working(conductor.live_work));
        }
        if !conductor.jammed && self.orphans.is_some_and(|before| conductor.orphans >= before) {
            return Err(NoRestart::Useless);
        }
        self.budget.charge(&rules.restarts(), now).map_err(NoRestart::Cooling)?;
        self.orphans = (conductor.orphans > 0).then_some(conductor.orphans);
        Ok(())
    }
}
