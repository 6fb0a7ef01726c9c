//! Recognising stuck nodes and a jammed conductor, and choosing a repair.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::case::persons_reason;
use super::job::Prepare;
use super::route::{self, Route};
use super::steps::Step;
use crate::bounds::budget::Budget;
use crate::config::Watchdog;
use crate::model::diagnosis::Symptom;
use crate::model::{Feature, Node, Release, State, Verb};
use crate::time::{Time, format_duration};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    #[error("no conductor holds it, so nothing will ever move it")]
    Orphan,
    #[error("it is locked by {0}, which is dead")]
    DeadLock(Arc<str>),
    #[error("it has made no progress for over {}", format_duration(*.0))]
    NoProgress(Duration),
    #[error("its step {} has run for over {}", .0, format_duration(*.1))]
    HungStep(Box<str>, Duration),
    #[error("its tear-down failed")]
    FailedTeardown,
    #[error("its cleaning failed")]
    FailedClean,
}

impl Trouble {
    pub fn symptom(&self) -> Symptom {
        match self {
            Self::Orphan => Symptom::Orphan,
            Self::DeadLock(_) => Symptom::DeadLock,
            Self::NoProgress(_) | Self::HungStep(..) => Symptom::NoProgress,
            Self::FailedTeardown => Symptom::FailedTeardown,
            Self::FailedClean => Symptom::FailedClean,
        }
    }

    pub fn is_overdue(&self) -> bool {
        matches!(self, Self::NoProgress(_) | Self::HungStep(..))
    }

    /// Whether the node looks busy and is not.
    pub fn is_stuck(&self) -> bool {
        !matches!(self, Self::FailedTeardown | Self::FailedClean)
    }
}

pub fn looks_orphaned(node: &Node) -> bool {
    node.provision_state.is_working() && node.reservation.is_none() && !node.is_redacted
}

/// Whether a restart of its conductor fails an orphan, and so frees it.
pub fn is_released_by_restart(node: &Node, release: Release) -> bool {
    node.provision_state != State::Servicing || release.has(Feature::ServiceRecovery)
}

/// What earlier readings add to the latest one of a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observed<'a> {
    /// The time between the first and the last reading that showed it unlocked and unmoved.
    pub orphaned_for: Duration,
    pub holder_is_dead: bool,
    /// Its step, and the time between the first and the last reading that showed that step.
    pub step: Option<(&'a Step, Duration)>,
}

/// `ironic_now` is Ironic's clock, the one that wrote the node's time stamp.
pub fn diagnose(
    node: &Node,
    observed: Observed<'_>,
    ironic_now: Time,
    rules: &Watchdog,
) -> Option<Trouble> {
    let Observed { orphaned_for, holder_is_dead, step } = observed;
    let state = &node.provision_state;
    let still = node.provision_updated_at.map(|moved| ironic_now - moved).unwrap_or_default();
    // A conductor that holds the lock may be in one long step, such as a firmware update.
    let time_limit = rules.wait_timeout * if state.is_working() { 4 } else { 1 };
    match &node.reservation {
        Some(holder) if holder_is_dead => Some(Trouble::DeadLock(holder.clone())),
        _ if looks_orphaned(node) => {
            (orphaned_for >= rules.confirm_after).then_some(Trouble::Orphan)
        }
        _ if state.is_busy() && still > time_limit => Some(Trouble::NoProgress(time_limit)),
        _ if state.is_waiting() => {
            let (step, running_for) = step?;
            let time_limit = step.time_limit(rules.wait_timeout);
            (running_for > time_limit).then(|| Trouble::HungStep(step.name.clone(), time_limit))
        }
        _ if *state == State::Error => Some(Trouble::FailedTeardown),
        _ if *state == State::CleanFailed => Some(Trouble::FailedClean),
        _ => None,
    }
}

/// The repair that the operator's rules allow for this trouble. `will_wipe` is whether `provide` is
/// proved to repeat the cleaning that failed.
pub fn repair(
    node: &Node,
    trouble: &Trouble,
    will_wipe: bool,
    release: Release,
    rules: &Watchdog,
) -> Option<Route> {
    let state = &node.provision_state;
    let by_ironic = *trouble == Trouble::FailedClean
        && node.fault.as_deref() == Some("clean failure")
        && persons_reason(node, None).is_none();
    if node.claim().is_some() || node.protected || node.maintenance && !by_ironic {
        return None;
    }
    let to_available = || route::verbs(state, Some(&State::Available)).ok();
    let (verb, then) = match trouble {
        // On such a release, an abort would leave a node that is in use in `service failed`, still
        // running the ramdisk.
        _ if *state == State::ServiceWait && !release.has(Feature::AbortOfService) => return None,
        _ if trouble.is_overdue() && rules.abort_overdue && state.is_waiting() => {
            (Verb::Abort, None)
        }
        Trouble::FailedTeardown if rules.retry_teardown => to_available()?,
        Trouble::FailedClean if rules.retry_clean && will_wipe => to_available()?,
        _ => return None,
    };
    let prepare = node.maintenance.then_some(Prepare::EndMaintenance);
    release.takes(verb, state).is_ok().then_some(Route { prepare, verb, then })
}

/// What the repairs of one node have cost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Repairs {
    pub budget: Budget,
    /// Since when the node has been at rest and not failed. It is not stored, so the count begins
    /// again when the agent restarts.
    #[serde(skip)]
    pub healthy_since: Option<Time>,
}
