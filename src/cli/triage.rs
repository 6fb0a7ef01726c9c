//! `pointsman triage`: all that is wrong, by cause.

use serde::Serialize;

use super::direct::Direct;
use super::output::{Colour, Output, or_blank, tally};
use super::{ask, report};
use crate::api::{Failure, Finding, NodeRequest, Request};
use crate::nodes::rules::State;
use crate::nodes::rules::triage::{Group, IMAGE, is_rare};
use crate::text::some_of;
use crate::time::{Time, format_duration};

/// The names of a group that are listed. Its commands, and `--json`, have them all.
const NAMES_SHOWN: usize = 12;

#[derive(Serialize)]
struct Report {
    /// How many nodes were read.
    nodes: usize,
    /// What is wrong with Ironic itself, such as a dead conductor.
    service: Vec<Finding>,
    groups: Vec<Group>,
    notes: Vec<String>,
}

pub fn run(direct: &Direct, out: &Output) -> Result<(), Failure> {
    let groups =
        ask!(direct, Request::Node(NodeRequest::Triage { tool: direct.tool.clone() }), Groups)?;
    let status = direct.status();
    let (states, notes) = status.nodes.map(|nodes| (nodes.states, nodes.notes)).unwrap_or_default();
    let service = status.attention.into_iter().filter(|finding| finding.cause.is_none()).collect();
    let mut report = Report { nodes: states.values().sum(), service, groups, notes };
    compare_images(&mut report, direct);
    out.report(&report, |report| show(report, status.now, out));

    let unwell = report.groups.iter().filter(|group| !group.acknowledged).count();
    match unwell + report.service.len() {
        0 => Ok(()),
        1 => Err(Failure::Failed("1 cause needs attention".into())),
        causes => Err(Failure::Failed(format!("{causes} causes need attention"))),
    }
}

/// Keeps a group's common image only where few of the other nodes in service run it.
fn compare_images(report: &mut Report, direct: &Direct) {
    let shares_image =
        report.groups.iter().flat_map(|group| &group.shared).any(|shared| shared.field == IMAGE);
    let (true, Some(ironic)) = (shares_image, &direct.ironic) else { return };
    let counts = match ironic.count_images() {
        Ok(counts) => counts,
        Err(fault) => {
            return report
                .notes
                .push(format!("the images of the healthy nodes cannot be read: {fault}"));
        }
    };
    for group in &mut report.groups {
        let own = group.states.get(State::Active.as_str()).copied().unwrap_or(0);
        let others = counts.values().sum::<usize>().saturating_sub(own);
        group.shared.retain_mut(|shared| {
            if shared.field != IMAGE {
                return true;
            }
            let count =
                counts.get(shared.value.as_str()).map_or(0, |count| count.saturating_sub(own));
            shared.healthy = Some(count);
            count == 0 || is_rare(count, others)
        });
    }
}

fn show(report: &Report, now: Time, out: &Output) {
    let count = |acknowledged: bool| -> usize {
        report
            .groups
            .iter()
            .filter(|group| group.acknowledged == acknowledged)
            .map(|group| group.nodes.len())
            .sum()
    };
    let known =
        or_blank((count(true) > 0).then(|| format!(", and a person knows of {}", count(true))));
    let colour = if count(false) + report.service.len() == 0 { Colour::Green } else { Colour::Red };
    out.coloured(
        colour,
        format_args!("Nodes that need attention: {} of {}{known}.", count(false), report.nodes),
    );
    for note in &report.notes {
        out.line(format_args!("Note: {note}."));
    }
    for finding in &report.service {
        out.line("");
        out.coloured(Colour::Red, format_args!("{}: {}", finding.subject, finding.message));
    }
    for group in &report.groups {
        show_group(group, now, out);
    }
}

fn show_group(group: &Group, now: Time, out: &Output) {
    let (colour, known) =
        if group.acknowledged { (Colour::Yellow, ", known") } else { (Colour::Red, "") };
    out.line("");
    out.coloured(
        colour,
        format_args!("{}: {} [{}{known}]", tally(&group.states), group.summary, group.cause),
    );
    let mut rows =
        vec![("nodes".to_owned(), some_of(&group.nodes, group.nodes.len(), NAMES_SHOWN))];
    rows.extend(
        group.since.map(|since| {
            ("since".into(), format!("{since}, {} ago", format_duration(now - since)))
        }),
    );
    for shared in &group.shared {
        let healthy =
            or_blank(shared.healthy.map(|count| format!(" (healthy nodes with it: {count})")));
        rows.push(("in common".into(), format!("{} {}{healthy}", shared.field, shared.value)));
    }
    if group.nodes.len() > 1 {
        rows.push(("example".into(), group.nodes[0].clone()));
    }
    let is_said = |label: &str| group.shared.iter().any(|shared| shared.field == label);
    rows.extend(
        group
            .evidence
            .iter()
            .filter(|fact| !is_said(&fact.label))
            .map(|fact| (fact.label.clone(), fact.text.clone())),
    );
    out.table(None, rows.into_iter().map(|(label, text)| [String::new(), label, text]));
    if !group.acknowledged {
        report::advice(out, &group.advice, "  ");
    }
}
