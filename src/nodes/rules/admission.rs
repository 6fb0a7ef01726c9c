//! Whether a request makes sense for a node. Whether there is room for it is the queue's decision.

use super::order::{Order, Payload};
use super::{Node, State, Verb};
use crate::outcome::{Outcome, Verdict};

/// `Ok` if `order` may be queued for `node` on a server whose microversion is 1.`version`.
pub fn check(order: &Order, payload: &Payload, node: &Node, version: u32) -> Result<(), Verdict> {
    let (verb, state) = (order.verb, &node.provision_state);
    let refuse = |reason: String| Err(Outcome::Refused.because(reason));
    if let State::Unknown(state) = state {
        return refuse(format!("its state, {state:?}, is not one that this release knows"));
    }
    if !verb.runs_again() && verb.has_reached(node) {
        let running = node.instance_info.clone().unwrap_or_default();
        if payload.image().is_some_and(|wanted| !wanted.is_run_by(&running)) {
            return refuse(
                "conflict: it is active with another image; rebuild or undeploy it".into(),
            );
        }
        let there =
            node.power_state.as_deref().filter(|_| verb.is_power()).unwrap_or(state.as_str());
        let caveat = if verb == Verb::Rescue {
            ", with its earlier password; unrescue it to set another"
        } else {
            ""
        };
        return Err(Outcome::Already.because(format!("{there}{caveat}")));
    }
    if let Some(reason) = off_limits(verb, node) {
        return refuse(reason);
    }
    if let Some(owner) = node.claim().filter(|_| !order.override_owner) {
        return refuse(format!(
            "it belongs to {owner}; go through its owner, or add --override-owner"
        ));
    }
    if !is_legal(verb, node) {
        let allowed: Vec<_> = state
            .verbs()
            .iter()
            .filter(|verb| is_legal(**verb, node))
            .map(Verb::to_string)
            .collect();
        let allowed = if allowed.is_empty() { "no verb".into() } else { allowed.join(", ") };
        return refuse(format!(
            "cannot {verb} a node that is {state}; that state allows {allowed}"
        ));
    }
    let name = verb.to_string();
    let too_new = order.features(payload).find(|(_, since)| *since > version);
    match too_new.unwrap_or((&name, verb.since(state))) {
        (what, since) if since > version => refuse(format!(
            "{what} needs API version 1.{since} here, and this Ironic offers 1.{version}"
        )),
        _ => Ok(()),
    }
}

/// The flags with which an operator says "not this node".
pub fn off_limits(verb: Verb, node: &Node) -> Option<String> {
    if node.maintenance {
        let fault =
            node.fault.as_ref().map(|fault| format!(" after a {fault}")).unwrap_or_default();
        Some(format!("it is in maintenance{fault}; `baremetal node maintenance unset` ends that"))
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
