//! Grouping the nodes that are unwell by their cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::advice::{self, NextStep};
use super::case::Case;
use super::cause::{self, Cause, Remedy};
use crate::model::Node;
use crate::model::diagnosis::{Fact, Group, Shared, Symptom, Tool};
use crate::outcome::Advice;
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
        let kind_of_error = (cause.remedy == Remedy::Unknown).then(|| signature(case));
        let key = (cause.id, case.is_acknowledged(), case.persons_reason(), kind_of_error);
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
    Group {
        cause: cause.id.into(),
        summary: cause.summary.into(),
        acknowledged: cases[0].is_acknowledged(),
        nodes: cases.iter().map(|case| case.node.label().into()).collect(),
        states,
        since: cases.iter().filter_map(|case| case.since()).min(),
        evidence: facts(cases[0]),
        shared: shared(&cases, healthy),
        advice: advise(cause, &cases, tool),
    }
}

/// The cause's advice, and then each step with the nodes that need it.
pub fn advise(cause: &Cause, cases: &[Case<'_>], tool: &Tool) -> Vec<Advice> {
    // Nodes that need the same steps share their commands, which then stay in order.
    let mut paths: Vec<(Vec<NextStep>, Vec<&str>)> = Vec::new();
    for case in cases {
        let (steps, name) = (advice::next_steps(*case), advice::shell_name(case.node));
        match paths.iter_mut().find(|(other, _)| *other == steps) {
            Some((_, nodes)) => nodes.push(name),
            None => paths.push((steps, vec![name])),
        }
    }
    let mut advice = vec![Advice::say(cause.advice)];
    for (steps, nodes) in &paths {
        let first = advice.len();
        advice.extend(steps.iter().map(|step| step.for_nodes(nodes, tool)));
        // Where a group's nodes take different paths, each path says whose it is.
        if paths.len() > 1 && !steps.is_empty() {
            let heading = format!("For {}:", some_of(nodes, nodes.len(), 3));
            advice.insert(first, Advice::say(&heading));
        }
    }
    advice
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

/// The node's error without what differs from node to node: its name, ids, addresses and times. A
/// number of up to three digits that stands alone stays, since it may be a status or an exit code.
fn signature(case: Case<'_>) -> String {
    let error = case.error().unwrap_or_default();
    let is_separator = |c: char| c.is_whitespace() || "'\"(),=[]{}".contains(c);
    let words: Vec<&str> =
        error.split(is_separator).map(|word| word.trim_end_matches(['.', ':', ';'])).collect();
    let keeps = |(index, word): &(usize, &&str)| {
        let next = words.get(index + 1).copied().unwrap_or_default();
        let is_duration =
            ["sec", "min", "ms", "attempt", "tries"].iter().any(|unit| next.starts_with(unit));
        let is_code = word.len() <= 3 && word.chars().all(|c| c.is_ascii_digit()) && !is_duration;
        let is_address =
            word.contains("://") || word.matches(':').count() > 1 || word.matches('.').count() > 1;
        let is_id = word.contains(|c: char| c.is_ascii_digit())
            || **word == case.node.label()
            || word.starts_with("/dev/");
        !word.is_empty() && (is_code || !is_address && !is_id)
    };
    words.iter().enumerate().filter(keeps).map(|(_, word)| *word).collect::<Vec<_>>().join(" ")
}
