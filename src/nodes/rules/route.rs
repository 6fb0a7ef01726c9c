//! The verbs that lead out of each failed state. Advice, `recover`, repeats and the watchdog share them.

use super::job::Prepare;
use crate::model::{State, Verb};

/// The calls that take a stuck or failed node back into use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub prepare: Option<Prepare>,
    pub verb: Verb,
    pub then: Option<Verb>,
}

/// One verb or two, or why there is no way. With no goal, the verbs destroy nothing.
pub fn verbs(from: &State, to: Option<&State>) -> Result<(Verb, Option<Verb>), &'static str> {
    use State::*;
    Ok(match (from, to) {
        (Enroll | InspectFailed | AdoptFailed | CleanFailed, None | Some(Manageable)) => {
            (Verb::Manage, None)
        }
        (AdoptFailed, Some(Active)) => (Verb::Adopt, None),
        (AdoptFailed, _) => return Err("it holds a live system, which cleaning would wipe"),
        (Enroll | InspectFailed | CleanFailed, Some(Available)) => {
            (Verb::Manage, Some(Verb::Provide))
        }
        (Enroll | InspectFailed | CleanFailed, _) => {
            return Err("it runs no system; recover it --to available, then deploy it");
        }
        (ServiceFailed, None | Some(Active)) => (Verb::Abort, None),
        (RescueFailed | UnrescueFailed, None | Some(Active)) => (Verb::Unrescue, None),
        (DeployFailed, Some(Active)) => (Verb::Deploy, None),
        (Error, Some(Active)) => (Verb::Rebuild, None),
        (_, Some(Available)) => (Verb::Undeploy, None),
        (_, Some(_)) => (Verb::Undeploy, Some(Verb::Manage)),
        (_, None) => {
            return Err(
                "its disk may still hold data, and any recovery may destroy that; choose --to active or --to available",
            );
        }
    })
}
