//! The next safe commands for a node that is unwell.

use super::case::Case;
use super::cause::{Cause, Remedy};
use super::route;
use super::watchdog::Trouble;
use crate::model::diagnosis::{Symptom, Tool};
use crate::model::erasure::Erasure;
use crate::model::outcome::Advice;
use crate::model::{Feature, Node, State, Verb, is_possible_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Verb(Verb),
    /// On a node that an instance or an allocation has claimed.
    OverrideOwner(Verb),
    GiveReason,
    RemoveClaim,
    /// A subcommand of `pointsman batch`, and the batch.
    Batch(&'static str, u64),
    HandBack,
    /// A person has handed the node back.
    HandedBack,
    Erase,
    Reset,
}

/// How a command names its nodes.
#[derive(Clone, Copy)]
pub enum Nodes<'a> {
    /// Names or UUIDs that need no quoting in a shell.
    Named(&'a [&'a str]),
    /// The key for `triage --names`.
    Selection(&'a str),
}

/// One step, which is the same for many nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NextStep {
    text: &'static str,
    action: Option<Action>,
    warning: Option<String>,
}

pub fn next_steps(case: Case<'_>, cause: &Cause) -> Vec<NextStep> {
    let (node, state) = (case.node, &case.node.provision_state);
    let say = |text, action| NextStep { text, action, warning: None };
    let mut steps = Vec::new();
    if case.persons_reason().is_some() {
        return steps;
    }
    match case.symptom() {
        Some(Symptom::NotWiped) => return erasure_steps(),
        Some(Symptom::RepeatOffender) => {
            return vec![say(
                "Once the hardware is checked, acknowledge its failures.",
                Some(Action::Reset),
            )];
        }
        Some(Symptom::Unhealthy) => {
            return vec![say(
                "Put it in maintenance with a reason, and it no longer asks for attention.",
                Some(Action::GiveReason),
            )];
        }
        Some(Symptom::OutOfService) if case.left_out.is_none() => {
            return vec![say("Once it serves again, remove the mark.", Some(Action::HandedBack))];
        }
        _ => {}
    }
    if case.may_write_firmware() {
        let warning = Some(
            "a power cut or a reset while the BMC writes firmware can destroy the machine".into(),
        );
        steps.push(NextStep {
            warning,
            ..say("First see in the BMC that no firmware job is running.", None)
        });
    }
    let step = case.steps.and_then(|steps| steps.current.as_ref());
    if state.is_waiting() && step.is_some_and(|step| step.ignores_abort) && !node.maintenance {
        steps.push(say("The step cannot be aborted: Ironic would act on an abort only once the step has ended.", None));
        return steps;
    }
    if *state == State::DeployFailed && case.layers().is_some_and(|layers| layers.precedes_write())
    {
        steps.push(say("This attempt wrote nothing, so what the disk held before it is still whole. Whether a power cycle boots that depends on the firmware and the network.", None));
    }
    if case.has_stale_claim() {
        steps.push(say("Then remove the claim.", Some(Action::RemoveClaim)));
    }
    // A bare deploy would repeat the change with no check, and leave the rollout paused.
    let is_rollouts = case.left_out.is_some_and(|it| it.can_resume) && state.is_failed();
    if is_rollouts {
        steps.extend(rollout_steps(case));
        return steps;
    }
    let verbs = way_back(case);
    if node.claim().is_some() && !verbs.is_empty() {
        steps.push(say(
            "An instance or an allocation has claimed it. Act through that owner if you can.",
            None,
        ));
    }
    if case.symptom() == Some(Symptom::Maintenance) {
        steps.push(say(
            "Give the reason, and it no longer asks for attention.",
            Some(Action::GiveReason),
        ));
    } else if node.fault.as_deref() == Some("power failure") {
        if !verbs.is_empty() {
            steps.push(say("Wait until Ironic has ended the maintenance.", None));
        }
    } else if node.maintenance {
        let text = if node.fault.is_some() {
            "End the maintenance that Ironic set."
        } else {
            "End the maintenance."
        };
        steps.push(say(text, Some(Action::Verb(Verb::EndMaintenance))));
    }
    if cause.remedy == Remedy::Mend && state.is_failed() && !verbs.is_empty() {
        steps.push(say("Until that is mended, a repeat fails in the same way. After that:", None));
    }
    for (verb, text) in verbs {
        let action =
            if node.claim().is_some() { Action::OverrideOwner(verb) } else { Action::Verb(verb) };
        steps.push(NextStep {
            text,
            action: Some(action),
            warning: warning(verb, state, case.erasure),
        });
    }
    let was_cleaning = matches!(state, State::CleanFailed | State::Cleaning) && !steps.is_empty();
    if was_cleaning && case.erasure == Erasure::Off {
        let text = "Automated cleaning is off, so `provide` would offer it unwiped. Repeat the manual cleaning first.";
        steps.push(say(text, None));
    }
    // For a failed node the rollout's steps come first, since an undo is better than deploying the
    // failed image again.
    let at = if state.is_failed() { 0 } else { steps.len() };
    steps.splice(at..at, rollout_steps(case));
    steps
}

fn erasure_steps() -> Vec<NextStep> {
    let step = |text, action, warning: Option<&str>| NextStep {
        text,
        action: Some(action),
        warning: warning.map(Into::into),
    };
    vec![
        step("Make it manageable, so that nobody deploys it.", Action::Verb(Verb::Manage), None),
        step("Erase it.", Action::Erase, Some("this wipes the disks")),
        step("Offer it again, once the erase has ended.", Action::Verb(Verb::Provide), None),
    ]
}

fn rollout_steps(case: Case<'_>) -> Vec<NextStep> {
    let Some(left_out) = case.left_out else { return Vec::new() };
    let step = |text, action, warning: Option<&str>| NextStep {
        text,
        action: Some(action),
        warning: warning.map(Into::into),
    };
    let mut steps = Vec::new();
    if left_out.can_resume {
        let text = "Once the cause is mended, let the rollout try the node again and go on.";
        steps.push(step(text, Action::Batch("resume", left_out.batch), None));
    }
    if left_out.can_undo {
        let text = "If the new image is at fault, go back to the last one that worked.";
        steps.push(step(
            text,
            Action::Batch("undo", left_out.batch),
            Some("this overwrites the root disks again"),
        ));
    }
    if left_out.can_resume {
        let text = "To go on without the node, put it in maintenance before you resume.";
        steps.push(step(text, Action::GiveReason, None));
    } else if case.symptom() == Some(Symptom::OutOfService) {
        let text = "Once the cause is mended, have the node checked and handed back.";
        steps.push(step(text, Action::HandBack, None));
    }
    steps
}

fn way_back(case: Case<'_>) -> Vec<(Verb, &'static str)> {
    let node = case.node;
    let release = case.settings.release();
    let is_orphan = case.trouble == Some(&Trouble::Orphan);
    let out_of = |from: &State, to: Option<&State>| {
        let verbs = route::verbs(from, to).into_iter().flat_map(|(verb, then)| [Some(verb), then]);
        Vec::from_iter(verbs.flatten().map(|verb| (verb, purpose(verb, from))))
    };
    let after_cleaning = || {
        let goal = node.target_provision_state.as_ref();
        let is_wiped = |goal: &&State| **goal == State::Available && case.erasure != Erasure::Off;
        out_of(&State::CleanFailed, goal.filter(is_wiped))
    };
    match &node.provision_state {
        State::Cleaning if is_orphan => after_cleaning(),
        State::CleanFailed => after_cleaning(),
        state @ State::Error => out_of(state, Some(&State::Available)),
        state @ State::DeployFailed => out_of(state, Some(&State::Active)),
        state @ State::Enroll if case.symptom() == Some(Symptom::Failed) => out_of(state, None),
        State::ServiceFailed if !release.has(Feature::AbortOfService) => {
            vec![(
                Verb::Service,
                "Service it again, which is the only way back to active on this release. Any harmless step will do.",
            )]
        }
        state if state.is_failed() => out_of(state, None),
        State::DeployWait if !release.has(Feature::AbortOfDeploy) => {
            vec![(
                Verb::Undeploy,
                "If it is really stuck, end the wait. On this release, only undeploy does that.",
            )]
        }
        state if state.is_waiting() => vec![(Verb::Abort, "If it is really stuck, end the wait.")],
        state if state.is_held() => vec![(Verb::Unhold, "Let it go on.")],
        _ if case.symptom() == Some(Symptom::Failed) => {
            let is_off = node.power_state.as_deref() == Some("power off");
            let text = "Ironic may keep an error after its cause has gone. Asking for the power state that the node has tries the BMC, and clears the error.";
            vec![(if is_off { Verb::PowerOff } else { Verb::PowerOn }, text)]
        }
        _ => Vec::new(),
    }
}

/// What a verb of a [`route`] does for a node in `state`.
fn purpose(verb: Verb, state: &State) -> &'static str {
    match verb {
        Verb::Manage if *state == State::Enroll => "Verify it again.",
        Verb::Manage => "Take it back to manageable.",
        Verb::Provide => "Clean it again. Its disks are not wiped until then.",
        Verb::Undeploy => "Repeat the tear-down.",
        Verb::Unrescue => "Boot its own system again.",
        Verb::Abort => "Give up the servicing, which makes it active again.",
        _ => "Deploy again.",
    }
}

fn warning(verb: Verb, state: &State, erasure: Erasure) -> Option<String> {
    match (verb, erasure) {
        (Verb::Abort, _) if state.is_waiting() => {
            Some("this can cut a running step short, and leaves the node failed".into())
        }
        (Verb::Abort, _) => None,
        (Verb::Undeploy | Verb::Provide, Erasure::On) => Some("this wipes the disks".into()),
        (Verb::Undeploy | Verb::Provide, Erasure::MetadataOnly | Erasure::OtherSteps) => {
            Some(erasure.to_string())
        }
        (Verb::Undeploy, Erasure::Off) => {
            Some(format!("this offers the node again, and {erasure}"))
        }
        (Verb::Undeploy | Verb::Provide, _) => Some(
            "this erases the disks if automated cleaning is on, and otherwise offers them unwiped"
                .into(),
        ),
        _ => verb.destroys().map(|harm| format!("this {harm}")),
    }
}

impl NextStep {
    pub fn for_nodes(&self, nodes: Nodes<'_>, tool: &Tool) -> Advice {
        let command = self.action.map(|action| command(action, nodes, tool));
        Advice { text: self.text.into(), command, warning: self.warning.clone() }
    }
}

/// A word for the node that a shell and an option parser both take as it is.
pub fn shell_name(node: &Node) -> &str {
    [node.label(), &node.uuid].into_iter().find(|name| is_plain(name)).unwrap_or("NODE")
}

fn is_plain(name: &str) -> bool {
    is_possible_name(name) && !name.starts_with(['-', '~'])
}

fn command(action: Action, nodes: Nodes<'_>, tool: &Tool) -> String {
    let login = match tool {
        Tool::Baremetal(Some(cloud)) if is_plain(cloud) => format!(" --os-cloud {cloud}"),
        Tool::Baremetal(Some(cloud)) => format!(" --os-cloud '{}'", cloud.replace('\'', r"'\''")),
        _ => String::new(),
    };
    let direct = if *tool == Tool::Baremetal(None) { " --direct" } else { &login };
    let (words, flags) = match action {
        Action::Verb(verb @ Verb::Service) => (verb.to_string(), " --service-steps STEPS.json"),
        Action::Verb(verb) => (verb.to_string(), ""),
        Action::OverrideOwner(verb) if *tool == Tool::Pointsman => {
            (verb.to_string(), " --override-owner")
        }
        Action::OverrideOwner(verb) => (verb.to_string(), ""),
        Action::GiveReason => (Verb::SetMaintenance.to_string(), " --reason 'WHY'"),
        Action::RemoveClaim => ("unset".into(), " --instance-uuid"),
        Action::Erase => (
            "clean".into(),
            r#" --clean-steps '[{"interface": "deploy", "step": "erase_devices"}]'"#,
        ),
        Action::HandBack => ("hand-back".into(), ""),
        Action::HandedBack => ("hand-back".into(), " --done"),
        Action::Reset => ("reset".into(), ""),
        Action::Batch(command, id) => return format!("pointsman batch {command} {id}{direct}"),
    };
    let is_ours = matches!(action, Action::HandBack | Action::HandedBack | Action::Reset)
        || *tool == Tool::Pointsman && action != Action::RemoveClaim;
    let listing = |key| format!("pointsman triage{login} --names {key}");
    // Older releases of `baremetal` take one node at a time.
    let each =
        |list| format!("for node in {list}; do baremetal{login} node {words} $node{flags}; done");
    match nodes {
        Nodes::Named(names) if is_ours => {
            format!("pointsman node {words} {}{flags}{direct}", names.join(" "))
        }
        Nodes::Selection(key) if is_ours => {
            format!("{} | pointsman node {words} -{flags}{direct}", listing(key))
        }
        Nodes::Named([node]) => format!("baremetal{login} node {words} {node}{flags}"),
        Nodes::Named(names) => each(names.join(" ")),
        Nodes::Selection(key) => each(format!("$({})", listing(key))),
    }
}
