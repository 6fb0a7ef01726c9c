//! Whether a request makes sense for a node. Whether there is room for it is the queue's decision.

use super::evidence::{Digests, Given};
use crate::model::outcome::{Outcome, Verdict};
use crate::model::{Node, Release, State, Verb};

/// One request for one node.
pub struct Request<'a> {
    pub given: Given<'a>,
    /// The operator typed the node's name.
    pub is_named: bool,
}

/// `Ok` if the request may be queued for `node`.
/// `known` is what the agent has sent to the node.
pub fn check(
    request: &Request<'_>,
    node: &Node,
    known: &Digests,
    release: Release,
) -> Result<(), Verdict> {
    let Given { order, payload, .. } = request.given;
    let (verb, state) = (order.verb, &node.provision_state);
    let refuse = |reason: String| Err(Outcome::Refused.because(reason));
    if verb.is_maintenance() {
        let is_needless = verb == Verb::EndMaintenance && !node.maintenance;
        return if is_needless {
            Err(Outcome::Already.because("not in maintenance"))
        } else {
            Ok(())
        };
    }
    if let State::Unknown(state) = state {
        return refuse(format!("its state, {state:?}, is not one that this release knows"));
    }
    // Power verbs are never answered with "already": Ironic's power state may be stale, and only a
    // real request makes it ask the BMC.
    if !verb.runs_again() && !verb.is_power() && verb.has_reached(node) {
        let shown = node.instance_info.clone().unwrap_or_default();
        let cure =
            if verb == Verb::Rescue { "unrescue it first" } else { "rebuild or undeploy it" };
        return match request.given.unproven(known, &shown) {
            Some(difference) => {
                refuse(format!("conflict: it is {state}, and {difference}; {cure}"))
            }
            None => Err(Outcome::Already.because(state.as_str())),
        };
    }
    if let Some(reason) = off_limits(verb, node, request.is_named) {
        return refuse(reason);
    }
    if let Some(owner) = node.claim()
        && !order.override_owner
    {
        return refuse(format!(
            "it belongs to {owner}; go through its owner, or add --override-owner"
        ));
    }
    if !is_legal(verb, node) {
        let allowed: Vec<_> = state
            .verbs()
            .iter()
            .filter(|verb| is_legal(**verb, node) && release.takes(**verb, state).is_ok())
            .map(Verb::to_string)
            .collect();
        let allowed = if allowed.is_empty() { "no verb".into() } else { allowed.join(", ") };
        return refuse(format!(
            "cannot {verb} a node that is {state}; that state allows {allowed}"
        ));
    }
    if let Some(reason) = order.dropped_step(payload) {
        return refuse(reason);
    }
    let has_features =
        order.features(payload).try_for_each(|(what, since)| release.offers(what, since));
    has_features.and(release.takes(verb, state)).or_else(refuse)
}

/// Why maintenance or protection forbids `verb` on the node, if either does. A power change is
/// allowed in maintenance if the operator typed the node's name.
pub fn off_limits(verb: Verb, node: &Node, is_named: bool) -> Option<String> {
    if verb.is_maintenance() {
        None
    } else if node.maintenance && !(verb.is_power() && is_named) {
        let fault =
            node.fault.as_ref().map(|fault| format!(" after a {fault}")).unwrap_or_default();
        Some(format!("it is in maintenance{fault}; `pointsman node maintenance unset` ends that"))
    } else if node.protected && verb != Verb::PowerOn {
        Some("it is protected; `baremetal node unset --protected` ends that".into())
    } else {
        None
    }
}

fn is_legal(verb: Verb, node: &Node) -> bool {
    match &node.provision_state {
        state if verb.is_power() => !state.is_working() && *state != State::CleanWait,
        State::Cleaning if node.reservation.is_some() => false,
        state => state.verbs().contains(&verb),
    }
}
