//! Telling from a reading whether a verb that Ironic accepted has ended, and how.

use super::watchdog::Trouble;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::{Node, Snapshot, State, Verb};

/// `None` while the verb is under way. `before` is the node as it was when the verb went out.
pub fn verdict(
    verb: Verb,
    before: &Snapshot,
    node: &Node,
    trouble: Option<&Trouble>,
) -> Option<Verdict> {
    let state = &node.provision_state;
    if is_under_way(verb, before, node) {
        // A wait that is overdue does not keep the power from changing.
        let is_fatal =
            |trouble: &&Trouble| trouble.is_stuck() && !(verb.is_power() && trouble.is_overdue());
        let trouble = trouble.filter(is_fatal)?;
        return Some(Outcome::Failed.because(format!("stuck in {state}: {trouble}")));
    }
    Some(if verb.is_power() {
        power_verdict(verb, node)
    } else if verb.is_maintenance() {
        let outcome = if verb.has_reached(node) { Outcome::Succeeded } else { Outcome::Failed };
        outcome.because(if node.maintenance { "in maintenance" } else { "not in maintenance" })
    } else if state.is_held() {
        Outcome::Succeeded.because(format!("{state}; `pointsman node unhold` continues"))
    } else if verb == Verb::Abort
        && before.state.is_waiting()
        && !has_interrupted(verb, &before.state, node)
    {
        Outcome::Failed.because(format!("it went on to {state} before the abort took effect"))
    } else if verb == Verb::Abort
        && before.state == State::ServiceWait
        && *state == State::ServiceFailed
    {
        // Up to OpenStack 2025.1, that is where an abort leads.
        Outcome::Succeeded.because(format!(
            "{state}, and still in its ramdisk; `pointsman explain` gives the way back"
        ))
    } else if verb.has_reached(node) && !has_failed_service(verb, before, node) {
        let is_unsure = node.is_redacted && verb == Verb::Service;
        let caveat = if is_unsure { "; an abort by others is hidden from this login" } else { "" };
        Outcome::Succeeded.because(format!("{state}{caveat}"))
    } else if state.is_failed() || *state == before.state || verb.has_reached(node) {
        Outcome::Failed.because(node.condition())
    } else {
        Outcome::Unknown.because(format!("it ended in {state}; someone else may have moved it"))
    })
}

fn is_under_way(verb: Verb, before: &Snapshot, node: &Node) -> bool {
    match verb {
        Verb::PowerOn | Verb::PowerOff | Verb::Reboot => node.target_power_state.is_some(),
        Verb::SetMaintenance | Verb::EndMaintenance => false,
        // Ironic answers first and changes the state later.
        Verb::Abort | Verb::Unhold if !before.has_moved(node) => true,
        // After an abort, the node is `active` before Ironic has booted it back into its instance.
        _ if ends_service(verb, before) && node.provision_state == State::Active => {
            node.reservation.is_some()
        }
        _ => node.provision_state.is_busy(),
    }
}

fn ends_service(verb: Verb, before: &Snapshot) -> bool {
    use State::{ServiceFailed, ServiceHold, ServiceWait};
    verb == Verb::Service || matches!(before.state, ServiceWait | ServiceHold | ServiceFailed)
}

/// A service that is aborted leaves the node `active` too, and so does an abort that fails.
fn has_failed_service(verb: Verb, before: &Snapshot, node: &Node) -> bool {
    let Some(error) = node.last_error.as_deref() else { return false };
    let is_as_asked = verb == Verb::Abort && error.starts_with("By request");
    ends_service(verb, before) && !is_as_asked && !node.was_refused()
}

fn power_verdict(verb: Verb, node: &Node) -> Verdict {
    let power = node.power_state.as_deref().unwrap_or("power unknown");
    // Ironic clears `last_error` when a power change begins. If the BMC then fails, the record keeps
    // its old power state, which may be the one that was asked for, and stale.
    let has_failed = match node.last_error.as_deref() {
        Some(error) => verb == Verb::Reboot || error.contains("power"),
        None => false,
    };
    if verb.has_reached(node) && !has_failed {
        let caveat =
            if node.is_redacted { "; a BMC's error is hidden from this login" } else { "" };
        return Outcome::Succeeded.because(format!("{power}{caveat}"));
    }
    let cause = node.last_error.as_deref().unwrap_or("Ironic gives no cause");
    Outcome::Failed.because(format!("{power}: {cause}"))
}

/// Whether a call with an unclear result has left its trace on the node.
pub fn took_effect(verb: Verb, before: &Snapshot, node: &Node) -> bool {
    match verb {
        // Setting a maintenance twice does no harm, and the first may have had another reason.
        Verb::Delete | Verb::SetMaintenance => false,
        Verb::EndMaintenance => verb.has_reached(node),
        Verb::Reboot => node.target_power_state.is_some(),
        Verb::PowerOn | Verb::PowerOff => {
            node.target_power_state.is_some() || verb.has_reached(node)
        }
        _ => before.has_moved(node),
    }
}

/// Whether the abort or undeploy of a node that was `waiting` has broken off what it waited for.
/// Ironic only notes the abort of some steps, and the operation may then end well after all.
pub fn has_interrupted(verb: Verb, waiting: &State, node: &Node) -> bool {
    let state = &node.provision_state;
    match verb {
        Verb::Undeploy => shows_tear_down(node),
        // An aborted servicing ends `active`, like one that succeeds, so any state at rest counts.
        Verb::Abort if matches!(waiting, State::ServiceWait | State::ServiceHold) => {
            !state.is_busy() && !state.is_held()
        }
        Verb::Abort => state.is_failed(),
        _ => false,
    }
}

/// Whether a node that had an instance is being torn down, or has been.
pub fn shows_tear_down(node: &Node) -> bool {
    use State::*;
    matches!(
        node.provision_state,
        Deleting | Error | Cleaning | CleanWait | CleanFailed | Available | Manageable
    )
}

/// Whether the node is exactly as before a verb that changes its state. Ironic stores the new state
/// before it answers, so such a verb has not run, even if the answer said that it was accepted.
pub fn has_left_no_trace(verb: Verb, before: &Snapshot, node: &Node) -> bool {
    verb.mark(&before.state).is_some()
        && node.provision_state == before.state
        && !before.is_touched(node)
}

/// Whether a call may have run although [`took_effect`] finds no trace of it.
pub fn is_untraceable(verb: Verb, before: &Snapshot, node: &Node) -> bool {
    // If `last_error` already held a refusal, it may still do so after a run. A new time stamp can
    // then mean either a run or another refusal.
    verb == Verb::Reboot || verb.runs_again() && before.is_touched(node) && before.was_refused
}
