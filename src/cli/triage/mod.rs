//! `pointsman triage`: all that is wrong, by cause.

mod routers;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;

use super::direct::Direct;
use super::output::{Colour, Output, or_blank, tally};
use super::{ask, report};
use crate::api::Status;
use crate::api::{Failure, Finding, FindingKind, NodeRequest, Request};
use crate::model::State;
use crate::model::cleaning::Expectation;
use crate::model::diagnosis::Group;
use crate::model::diagnosis::Symptom;
use crate::nodes::rules::triage::{IMAGE, is_rare};
use crate::text::some_of;
use crate::time::{Time, format_duration};

/// The names of a group that are listed. Its commands, and `--json`, have them all.
const NAMES_SHOWN: usize = 12;

#[derive(Default, Serialize)]
struct Report {
    /// How many nodes and routers were read. `None` where the configuration has no such section.
    #[serde(serialize_with = "or_zero")]
    nodes: Option<usize>,
    #[serde(serialize_with = "or_zero")]
    routers: Option<usize>,
    /// What is wrong with the services themselves, such as a dead conductor.
    service: Vec<Finding>,
    groups: Vec<Group>,

    notes: Vec<String>,
}

fn or_zero<S: serde::Serializer>(count: &Option<usize>, serializer: S) -> Result<S::Ok, S::Error> {
    count.unwrap_or(0).serialize(serializer)
}

#[derive(clap::Args, Default)]
pub struct Args {
    /// What an available node must have had [default: any, unless the whole cloud does not clean]
    #[arg(long, value_name = "CLEANING", value_parser = PossibleValuesParser::new(["full", "any", "none"]).map(expectation))]
    pub expect_cleaning: Option<Expectation>,
    /// Print only the nodes of this cause, or of a key in an advised command, for the next command to read
    #[arg(long, value_name = "CAUSE")]
    names: Option<String>,
}

fn expectation(word: String) -> Expectation {
    match word.as_str() {
        "full" => Expectation::Full,
        "any" => Expectation::Any,
        _ => Expectation::None,
    }
}

/// `running` is the status of the agent that looks after this cloud, if there is one.
pub fn run(
    args: &Args,
    direct: &Direct,
    running: Option<Box<Status>>,
    out: &Output,
) -> Result<(), Failure> {
    let mut report = Report::default();
    if !direct.has_only_routers() {
        let request = Request::Node(NodeRequest::Triage { tool: direct.tool.clone() });
        report.groups = ask!(direct, request, Groups)?;
        if let Some(key) = &args.names {
            return print_names(key, &report.groups, out);
        }
        let status = direct.status();
        let (states, notes) =
            status.nodes.map(|nodes| (nodes.states, nodes.notes)).unwrap_or_default();
        report.nodes = Some(states.values().sum());
        report.notes = notes;
        report.service = status.attention;
        report.service.retain(|finding| finding.cause.is_none());
        compare_images(&mut report, direct);
    }
    let mut are_routers_unreadable = false;
    if let Some(reading) = direct.read_routers()? {
        let found = routers::triage(&reading)?;
        are_routers_unreadable =
            found.service.iter().any(|finding| finding.kind == FindingKind::Unreachable);
        report.routers = Some(found.count);
        report.groups.extend(found.groups);
        report.service.extend(found.service);
        report.notes.extend(found.notes);
    }
    add_agents_findings(&mut report, running.map(|status| status.attention).unwrap_or_default());
    out.report(&report, |report| show(report, direct.status().now, out));
    if are_routers_unreadable {
        return Err(Failure::Unreachable("the routers cannot be read; see the error above".into()));
    }

    let unwell = report.groups.iter().filter(|group| !group.acknowledged).count();
    match unwell + report.service.len() {
        0 => Ok(()),
        1 => Err(Failure::Failed("1 cause needs attention".into())),
        causes => Err(Failure::Failed(format!("{causes} causes need attention"))),
    }
}

fn print_names(key: &str, groups: &[Group], out: &Output) -> Result<(), Failure> {
    let of_cause = groups
        .iter()
        .filter(|group| group.cause == key && !group.acknowledged)
        .map(|group| &group.nodes);
    let names: Vec<String> = of_cause
        .chain(groups.iter().filter_map(|group| group.selections.get(key)))
        .flatten()
        .cloned()
        .collect();
    if names.is_empty() {
        return Err(Failure::Failed(format!(
            "no node matches {key} now; run `pointsman triage` again"
        )));
    }
    out.report(&names, |names| out.lines(names.clone()));
    Ok(())
}

/// Adds what only a running agent can know: its own troubles, and what takes long watching to see.
fn add_agents_findings(report: &mut Report, findings: Vec<Finding>) {
    let is_agents_own = |finding: &Finding| match finding.kind {
        FindingKind::OfNode(symptom) => {
            matches!(symptom, Symptom::OutOfService | Symptom::NoProgress | Symptom::RepeatOffender)
        }
        kind => finding.cause.is_none() && !(kind == FindingKind::Stale && finding.since.is_none()),
    };
    for finding in findings.into_iter().filter(is_agents_own) {
        let is_listed = report.groups.iter().any(|group| group.nodes.contains(&finding.subject))
            || report
                .service
                .iter()
                .any(|known| (known.kind, &known.subject) == (finding.kind, &finding.subject));
        report.service.extend((!is_listed).then_some(finding));
    }
}

/// Keeps a group's common image only where few of the other nodes in service run it.
fn compare_images(report: &mut Report, direct: &Direct) {
    let shares_image =
        report.groups.iter().flat_map(|group| &group.shared).any(|shared| shared.field == IMAGE);
    if !shares_image {
        return;
    }
    let Some(ironic) = &direct.ironic else { return };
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

fn headline(noun: &str, total: usize, size: fn(&Group) -> usize, report: &Report, out: &Output) {
    let count = |acknowledged: bool| -> usize {
        report.groups.iter().filter(|group| group.acknowledged == acknowledged).map(size).sum()
    };
    let known = or_blank(
        (count(true) > 0).then(|| format!(", and {} more listed for information", count(true))),
    );
    let colour = if count(false) + report.service.len() == 0 { Colour::Green } else { Colour::Red };
    out.coloured(
        colour,
        format_args!("{noun} that need attention: {} of {total}{known}.", count(false)),
    );
}

fn show(report: &Report, now: Time, out: &Output) {
    if let Some(total) = report.nodes {
        headline("Nodes", total, |group| group.nodes.len(), report, out);
    }
    if let Some(total) = report.routers {
        headline("Routers", total, |group| group.routers.len(), report, out);
    }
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
    let Group { summary, cause, nodes, routers, .. } = group;
    let (members, label, names) = match routers.len() {
        0 => (tally(&group.states), "nodes", nodes),
        1 => ("1 router".into(), "routers", routers),
        count => (format!("{count} routers"), "routers", routers),
    };
    let (colour, known) =
        if group.acknowledged { (Colour::Yellow, ", for information") } else { (Colour::Red, "") };
    out.line("");
    out.coloured(colour, format_args!("{members}: {summary} [{cause}{known}]"));
    // The evidence of a few routers names each of them already.
    let is_named = !routers.is_empty() && routers.len() <= group.evidence.len();
    let mut rows = Vec::from_iter(
        (!is_named).then(|| (label.to_owned(), some_of(names, names.len(), NAMES_SHOWN))),
    );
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
