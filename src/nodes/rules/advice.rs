//! The next safe step for a node that is not where it should be.

use super::watchdog::Trouble;
use super::{Node, State, Verb};
use crate::outcome::Advice;

const RESTART: &str = "Restart the conductor that owns the node while it is idle: no API call can move this node. \
    Each restart releases up to periodic_max_workers (8) nodes in each state. Disks are kept.";

pub fn advise(node: &Node, trouble: Option<&Trouble>, jammed: bool) -> Vec<Advice> {
    let run = |verb: Verb, why: &str| {
        let owned = if node.claim().is_some() { " --override-owner" } else { "" };
        let command = format!("pointsman node {verb} {}{owned}", node.label());
        let destroys = verb
            .destroys()
            .filter(|_| verb != Verb::Abort || node.provision_state == State::DeployHold);
        Advice {
            text: why.into(),
            command: Some(command),
            warning: destroys.map(|what| format!("this {what}")),
        }
    };
    let rewipe = || run(Verb::Provide, "Its disks are not wiped until cleaning has run again.");
    let mut steps = Vec::new();
    if jammed {
        steps.push(Advice::say("The conductor is jammed, and only a restart of the conductor helps: it refuses all work until then."));
    }
    if let Some(owner) =
        node.claim().filter(|_| trouble.is_some() || node.provision_state.is_failed())
    {
        steps.push(Advice::say(format!(
            "It belongs to {owner}. Act through that owner if you can."
        )));
    }
    if node.maintenance {
        let command = Some(format!("baremetal node maintenance unset {}", node.label()));
        steps.push(Advice {
            command,
            ..Advice::say("It is left alone while it is in maintenance.")
        });
    }
    steps.extend(match (trouble, &node.provision_state) {
        (Some(Trouble::Orphan), State::Cleaning) => vec![run(Verb::Manage, "Take it out of cleaning."), rewipe()],
        (Some(Trouble::Orphan), _) => vec![Advice::say(RESTART)],
        (Some(Trouble::DeadLock(holder)), _) => {
            vec![Advice::say(format!("Start conductor {holder} again: its restart clears its locks. Disks are kept."))]
        }
        (Some(Trouble::NoProgress(_)), state) if state.is_working() => {
            vec![Advice::say("Read the conductor's log. If the step hangs, only a restart of the conductor ends it.")]
        }
        (Some(Trouble::HungStep(..)), _) => vec![run(Verb::Abort, "Read the ramdisk's log. If the step hangs, end it.")],
        (Some(Trouble::NoProgress(_)), _) => vec![run(Verb::Abort, "Look at its console and its network boot, then end the wait.")],
        (_, State::Error) => vec![run(Verb::Undeploy, "Mend the cause, then repeat the tear-down.")],
        (_, State::CleanFailed) => vec![run(Verb::Manage, "Mend the cause, then take it back."), rewipe()],
        (_, State::DeployFailed) => vec![run(Verb::Deploy, "Mend the cause, then deploy again.")],
        (_, State::InspectFailed | State::AdoptFailed) => vec![run(Verb::Manage, "Mend the cause, then take it back.")],
        (_, State::RescueFailed | State::UnrescueFailed) => vec![run(Verb::Unrescue, "Boot its own system again.")],
        (_, State::ServiceFailed) => vec![run(Verb::Abort, "Give up the servicing, which makes it active again.")],
        (_, state) if state.is_held() => vec![run(Verb::Unhold, "It waits at a hold step.")],
        _ => Vec::new(),
    });
    steps
}
