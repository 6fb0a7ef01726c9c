//! The safe path back for a node that has failed.

use super::case::Case;
use super::cause::{self, Remedy};
use super::job::Prepare;
use super::route::{self, Route};
use super::steps::Cleaning;
use crate::model::cleaning::Expectation;
use crate::model::diagnosis::Symptom;
use crate::model::erasure::Erasure;
use crate::model::order::Recovery;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::{State, Verb};

/// The calls that take the node where `wanted` says. With no goal, they destroy nothing.
pub fn plan(case: Case<'_>, wanted: &Recovery) -> Result<Route, Verdict> {
    let (node, state) = (case.node, &case.node.provision_state);
    let refuse = |reason: String| Err(Outcome::Refused.because(reason));
    let Some(cause) = cause::diagnose(case) else {
        if wanted.to.as_ref().is_none_or(|goal| goal == state) && !state.is_busy() {
            return Err(Outcome::Already.because(format!("{state}, and nothing is wrong with it")));
        }
        return refuse(format!("it is {state} and has not failed; use the verb that you mean"));
    };
    if case.is_in_persons_maintenance() {
        return refuse(
            "a person has put it in maintenance; `pointsman node maintenance unset` ends that"
                .into(),
        );
    }
    if let Some(owner) = node.claim() {
        return refuse(format!("it belongs to {owner}; go through its owner"));
    }
    if node.protected {
        return refuse("it is protected; `baremetal node unset --protected` ends that".into());
    }
    let has_failed =
        state.is_failed() || *state == State::Enroll && case.symptom() == Some(Symptom::Failed);
    if !has_failed || node.fault.as_deref() == Some("power failure") && node.maintenance {
        return refuse(format!("{}. {} See `pointsman explain`", cause.summary, cause.advice));
    }
    let (verb, then) =
        route::verbs(state, wanted.to.as_ref()).map_err(|why| Outcome::Refused.because(why))?;
    // A step that repeats what failed meets the same cause. Taking a node back, or tearing it down, does not.
    let repeats_failure = match state {
        State::DeployFailed => verb == Verb::Deploy,
        State::CleanFailed | State::InspectFailed => then.is_some(),
        State::AdoptFailed => verb == Verb::Adopt,
        _ => true,
    };
    if cause.remedy == Remedy::Mend && repeats_failure && !wanted.is_mended {
        return refuse(format!(
            "mend this first: {}. {} Then add --mended",
            cause.summary, cause.advice
        ));
    }
    if (verb == Verb::Undeploy || then == Some(Verb::Provide))
        && let Some(why) = why_unwiped(case)
    {
        return refuse(format!("it would be offered unwiped: {why}"));
    }
    // The whole path is checked before its first step.
    let release = case.settings.release();
    release.takes(verb, state).map_err(|why| Outcome::Refused.because(why))?;
    if then == Some(Verb::Provide) && node.retired {
        return refuse(
            "it is retired, so Ironic would not make it available; recover it --to manageable"
                .into(),
        );
    }
    Ok(Route { prepare: node.maintenance.then_some(Prepare::EndMaintenance), verb, then })
}

/// The steps that repeat a `verb` which has failed, where the verb alone will not do.
pub fn repeat(case: Case<'_>, verb: Verb) -> Option<Route> {
    let node = case.node;
    if case.is_in_persons_maintenance() {
        return None;
    }
    let prepare = node.maintenance.then_some(Prepare::EndMaintenance);
    match (&node.provision_state, verb) {
        (State::CleanFailed, Verb::Clean | Verb::Provide) => {
            let (first, _) = route::verbs(&node.provision_state, None).ok()?;
            Some(Route { prepare, verb: first, then: Some(verb) })
        }
        (State::ServiceFailed, Verb::Service) => Some(Route { prepare, verb, then: None }),
        _ => None,
    }
}

fn why_unwiped(case: Case<'_>) -> Option<&'static str> {
    let was_manual = case.node.provision_state == State::CleanFailed
        && (case.node.target_provision_state != Some(State::Available)
            || case.steps.is_some_and(|steps| steps.cleaning == Cleaning::Chosen));
    match case.erasure {
        Erasure::Off => Some(
            "automated cleaning is off, or has no erase step. Erase it with `pointsman node clean`",
        ),
        Erasure::Unknown if was_manual => {
            Some("a manual cleaning failed. Recover it without --to, and repeat that")
        }
        Erasure::MetadataOnly if case.settings.expect_cleaning == Some(Expectation::Full) => Some(
            "automated cleaning erases only the partition tables. Erase it with `pointsman node clean`",
        ),
        _ => None,
    }
}

/// The plan in words, with what each step destroys.
pub fn describe(repair: Route, erasure: Erasure) -> String {
    let step = |verb: Verb| match (verb, erasure) {
        (Verb::Undeploy | Verb::Provide, Erasure::On) => format!("{verb} (wipes the disks)"),
        (Verb::Undeploy | Verb::Provide, Erasure::MetadataOnly | Erasure::OtherSteps) => {
            format!("{verb} ({erasure})")
        }
        (Verb::Undeploy | Verb::Provide, _) => {
            format!("{verb} (wipes the disks, or else the node is taken back to manageable)")
        }
        (Verb::Deploy | Verb::Rebuild, _) => format!("{verb} (overwrites the root disk)"),
        _ => verb.to_string(),
    };
    let first = repair.prepare.map(|_| "end Ironic's maintenance".to_owned());
    first
        .into_iter()
        .chain([repair.verb].into_iter().chain(repair.then).map(step))
        .collect::<Vec<_>>()
        .join(", then ")
}
