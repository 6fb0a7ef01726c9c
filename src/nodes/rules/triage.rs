//! Grouping the nodes that are unwell by their cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::advice::{self, NextStep, Nodes};
use super::case::Case;
use super::cause::{self, Cause};
use crate::limits;
use crate::model::Node;
use crate::model::call::fingerprint;
use crate::model::diagnosis::{Fact, Group, Shared, Symptom, Tool};
use crate::model::outcome::Advice;
use crate::text::some_of;

type Field = fn(&Node) -> Option<&str>;

const FIELDS: [(&str, Field); 4] = [
    ("conductor", |node| node.conductor.as_deref()),
    ("conductor group", |node| node.conductor_group.as_deref()),
    ("driver", |node| node.driver.as_deref()),
    ("resource class", |node| node.resource_class.as_deref()),
];

pub const IMAGE: &str = "image";

pub fn facts(case: Case<'_>) -> Vec<Fact> {
    case.evidence().into_iter().map(|(label, text)| Fact { label: label.into(), text }).collect()
}

/// What needs a person comes first, and within that the largest group and then the most urgent.
pub fn group<'a>(cases: impl Iterator<Item = Case<'a>>, tool: &Tool) -> Vec<Group> {
    let mut healthy: Vec<&Node> = Vec::new();
    let mut unwell: BTreeMap<_, (&Cause, Vec<Case<'_>>)> = BTreeMap::new();
    for case in cases {
        let Some(cause) = cause::diagnose(case) else {
            healthy.push(case.node);
            continue;
        };

        let key = (cause.id, case.is_acknowledged(), case.persons_reason(), cause.signature(case));
        unwell.entry(key).or_insert((cause, Vec::new())).1.push(case);
    }
    let mut groups: Vec<_> = unwell.into_values().collect();
    groups.sort_by_key(|(_, cases)| {
        let symptom: Option<Symptom> = cases.iter().filter_map(|case| case.symptom()).min();
        (cases[0].is_acknowledged(), Reverse(cases.len()), symptom)
    });
    groups.into_iter().map(|(cause, cases)| describe(cause, cases, &healthy, tool)).collect()
}

fn describe(cause: &Cause, mut cases: Vec<Case<'_>>, healthy: &[&Node], tool: &Tool) -> Group {
    cases.sort_by_key(|case| case.node.label());
    let mut states = BTreeMap::new();
    for case in &cases {
        *states.entry(case.node.provision_state.to_string()).or_default() += 1;
    }
    let (advice, selections) = advise(cause, &cases, tool);
    Group {
        cause: cause.id.into(),
        summary: cause.summary_for(cases[0]).into(),
        acknowledged: cases[0].is_acknowledged(),
        nodes: cases.iter().map(|case| case.node.label().into()).collect(),
        states,
        since: cases.iter().filter_map(|case| case.since()).min(),
        evidence: facts(cases[0]),
        shared: shared(&cases, healthy),
        advice,
        routers: Vec::new(),
        selections,
    }
}

/// The cause's advice, and then each step with the nodes that need it. Also returns the selections
/// that stand for long lists of nodes in those commands.
pub fn advise(
    cause: &Cause,
    cases: &[Case<'_>],
    tool: &Tool,
) -> (Vec<Advice>, BTreeMap<String, Vec<String>>) {
    // Nodes that need the same steps share their commands, which then stay in order.
    let mut paths: Vec<(Vec<NextStep>, Vec<&str>)> = Vec::new();
    for case in cases {
        let (steps, name) = (advice::next_steps(*case, cause), advice::shell_name(case.node));
        match paths.iter_mut().find(|(other, _)| *other == steps) {
            Some((_, nodes)) => nodes.push(name),
            None => paths.push((steps, vec![name])),
        }
    }
    let (mut advice, mut selections) =
        (vec![Advice::say(cause.advice_for(cases[0]))], BTreeMap::new());
    for (steps, nodes) in &paths {
        let first = advice.len();
        // The key follows from the trouble and its steps, so it never selects nodes that need other steps.
        let digest = fingerprint(&format!("{:?} {steps:?}", cause.signature(cases[0])));
        let key = format!("{}-{:06x}", cause.id, digest >> 40);
        let is_long = nodes.len() > limits::NAMES_IN_COMMAND && !steps.is_empty();
        let listed = if is_long { Nodes::Selection(&key) } else { Nodes::Named(nodes) };
        advice.extend(steps.iter().map(|step| step.for_nodes(listed, tool)));
        if is_long {
            selections.insert(key, nodes.iter().map(|name| (*name).into()).collect());
        }
        // Where a group's nodes take different paths, each path says whose it is.
        if paths.len() > 1 && !steps.is_empty() {
            let heading = format!("For {}:", some_of(nodes, nodes.len(), 3));
            advice.insert(first, Advice::say(&heading));
        }
    }
    (advice, selections)
}

fn shared<'a>(cases: &[Case<'a>], healthy: &[&Node]) -> Vec<Shared> {
    let common = |field: &dyn Fn(Case<'a>) -> Option<&'a str>| {
        let first = field(cases[0]).filter(|value| !value.is_empty())?;
        (cases.len() > 1 && cases.iter().all(|case| field(*case) == Some(first))).then_some(first)
    };
    let entry = |field: &str, value: &str, healthy| Shared {
        field: field.into(),
        value: value.into(),
        healthy,
    };
    let mut shared = Vec::new();
    shared.extend(
        common(&|case| case.details?.image.as_deref()).map(|image| entry(IMAGE, image, None)),
    );
    shared.extend(common(&Case::step).map(|step| entry("step", step, None)));
    for (name, field) in FIELDS {
        let Some(value) = common(&|case| field(case.node)) else { continue };
        let count = healthy.iter().filter(|node| field(node) == Some(value)).count();
        if is_rare(count, healthy.len()) {
            shared.push(entry(name, value, Some(count)));
        }
    }
    shared
}

/// Whether a value that `count` of so many healthy nodes have sets a group apart from them.
pub fn is_rare(count: usize, healthy: usize) -> bool {
    2 * count < healthy
}
