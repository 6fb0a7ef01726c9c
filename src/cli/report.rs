//! The agent's reports, as people read them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::output::{Colour, Output, or_blank, table, tally};
use crate::api::MachineReport;
use crate::api::{
    ConductorStatus, Explanation, Failure, Finding, Lane, LeaseStatus, NodeReport, NodeResult,
    Pause, Results, RouterReport, Status,
};
use crate::model::life::ImageEvidence;
use crate::model::outcome::{Advice, Outcome};
use crate::store::Entry;
use crate::text::some_of;
use crate::time::{Time, format_duration};

/// Findings that `status` lists, so that it fits one screen.
const FINDINGS_SHOWN: usize = 6;

pub fn status(out: &Output, status: &Status) {
    let colour = if !status.attention.is_empty() {
        Colour::Red
    } else if status.paused || status.dry_run || status.stopping {
        Colour::Yellow
    } else {
        Colour::Green
    };
    out.coloured(
        colour,
        format_args!(
            "pointsman {}, up {}: {}",
            status.version,
            format_duration(status.now - status.started),
            status.headline()
        ),
    );
    if let Some(Pause { user, since, reason }) = &status.pause {
        let ago = format_duration(status.now - *since);
        let reason = or_blank(reason.as_ref().map(|reason| format!(": {reason}")));
        out.line(format_args!("Paused by {user} at {since}, {ago} ago{reason}"));
    }
    if !status.attention.is_empty() {
        findings(out, &status.attention, status.now);
        out.line("  `pointsman triage`, or `pointsman explain NAME`, gives the evidence and the next step.");
    }
    if !status.acknowledged.is_empty() {
        out.line("Acknowledged:");
        findings(out, &status.acknowledged, status.now);
    }
    if !status.failed_batches.is_empty() {
        out.line("Batches that have failed in the last day:");
        findings(out, &status.failed_batches, status.now);
    }
    if status.paused {
        held_back(out, "`pointsman resume` will start:", status);
    }
    if status.dry_run {
        out.line(if status.would_change.is_empty() {
            "Going live would change nothing."
        } else {
            "Going live would change:"
        });
        findings(out, &status.would_change, status.now);
    }
    let lane = |name: &str, states: String, in_flight: String, lane: &Lane| {
        let ago = |time: Time| format_duration(status.now - time);
        let oldest = lane.oldest_job.map(|since| format!(", oldest job {}", ago(since)));
        out.line("");
        out.line(format_args!("{name:8} {}", if states.is_empty() { "none" } else { &states }));
        out.line(format_args!(
            "  work   {in_flight}, {}/{} queued{}",
            lane.queued,
            lane.queue,
            or_blank(oldest)
        ));
        let swept = lane
            .last_sweep
            .map_or("not swept yet".into(), |time| format!("swept {} ago", ago(time)));
        out.line(format_args!(
            "  pool   {}/{} workers busy, {swept}",
            lane.busy_workers, lane.workers
        ));
    };
    if let Some(nodes) = &status.nodes {
        let slowed = (nodes.current_cap < nodes.max_in_flight)
            .then(|| format!(" (slowed from {})", nodes.max_in_flight));
        let others = (nodes.others_in_flight > 0)
            .then(|| format!(" and {} of other clients", nodes.others_in_flight));
        let is_shared = nodes.conductors.len() > 1;
        let cap = (!is_shared).then(|| format!("/{}", nodes.current_cap));
        let in_flight = format!(
            "{}{} in flight{}{}",
            nodes.lane.in_flight,
            or_blank(cap),
            or_blank(slowed),
            or_blank(others)
        );
        lane("Nodes", tally(&nodes.states), in_flight, &nodes.lane);
        if let Some(scope) = &nodes.scope {
            out.line(format_args!("  scope  {scope}"));
        }
        if is_shared {
            let is_notable = |conductor: &&ConductorStatus| {
                conductor.dead || conductor.in_flight + conductor.others_in_flight > 0
            };
            for conductor in nodes.conductors.iter().filter(is_notable).take(FINDINGS_SHOWN) {
                let ConductorStatus { name, current_cap, .. } = conductor;
                let in_flight = conductor.in_flight + conductor.others_in_flight;
                let dead = if conductor.dead { ", dead" } else { "" };
                out.line(format_args!("  at     {name}: {in_flight}/{current_cap}{dead}"));
            }
        }
        for note in &nodes.notes {
            out.line(format_args!("  note   {note}"));
        }
        if let Some(gate) = &nodes.gate {
            out.line(format_args!(
                "  gate   {} in flight, {}/{} waiting",
                gate.in_flight, gate.waiting, gate.line
            ));
        }
    }
    if let Some(routers) = &status.routers {
        lane(
            "Routers",
            tally(&routers.states),
            format!("{} in flight", routers.lane.in_flight),
            &routers.lane,
        );
        if let Some(LeaseStatus { group, held, holder, waits_until, .. }) = &routers.lease {
            let role = match (held, waits_until) {
                (true, None) => "held here".into(),
                (true, Some(until)) => {
                    format!("held here; changes wait for {}", format_duration(*until - status.now))
                }
                (false, _) => {
                    format!("standing by for {}", holder.as_deref().unwrap_or("a holder"))
                }
            };
            out.line(format_args!("  lease  group {group}, {role}"));
        }
    }
}

/// One row for each finding, and for nodes one for each cause, the largest first.
fn findings(out: &Output, all: &[Finding], now: Time) {
    let mut rows: Vec<Vec<&Finding>> = Vec::new();
    let mut row_of_cause = BTreeMap::new();
    for finding in all {
        let cause = (finding.cause.as_ref())
            .map(|cause| (cause, finding.variant, finding.kind, finding.message.split(':').next()));
        let row =
            cause.map_or(rows.len(), |cause| *row_of_cause.entry(cause).or_insert(rows.len()));
        match rows.get_mut(row) {
            Some(members) => members.push(finding),
            None => rows.push(vec![finding]),
        }
    }
    rows.sort_by_key(|members| members[0].cause.as_ref().map(|_| Reverse(members.len())));
    let row = |members: &Vec<&Finding>| {
        let age = or_blank(
            members
                .iter()
                .filter_map(|it| it.since)
                .min()
                .map(|since| format_duration(now - since)),
        );
        let subjects = Vec::from_iter(members.iter().take(3).map(|it| &it.subject));
        [String::new(), some_of(&subjects, members.len(), 3), age, Finding::common_message(members)]
    };
    out.table(None, rows.iter().take(FINDINGS_SHOWN).map(row));
    let hidden: usize = rows.iter().skip(FINDINGS_SHOWN).map(Vec::len).sum();
    if hidden > 0 {
        out.line(format_args!("  and {hidden} more, which --json lists"));
    }
}

/// What a pause holds back, with one line for each kind of change.
pub fn held_back(out: &Output, heading: &str, status: &Status) {
    let mut changes: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for Finding { subject, message, .. } in &status.held_back {
        let change = message.trim_start_matches("would ").trim_end_matches(" it");
        changes.entry(change).or_default().push(subject);
    }
    if changes.is_empty() {
        return;
    }
    out.line(heading);
    for (change, names) in changes {
        out.line(format_args!("  {change}: {}", some_of(&names, names.len(), 10)));
    }
}

pub fn history(out: &Output, entries: &[Entry]) {
    let row = |entry: &Entry| {
        let detail = format!(
            "{}{}{}",
            entry.detail,
            or_blank(entry.reason.as_ref().map(|reason| format!(" (reason: {reason})"))),
            or_blank(entry.request_id.as_ref().map(|id| format!(" [{id}]")))
        );
        [
            entry.at.to_string(),
            entry.subject.clone(),
            entry.actor.clone(),
            entry.event.clone(),
            detail.trim_start().into(),
        ]
    };
    out.table(Some(["TIME", "NAME", "WHO", "EVENT", "DETAIL"]), entries.iter().map(row));
}

pub fn explanation(out: &Output, explanation: &Explanation) {
    out.line(format_args!(
        "{} {} is {}{}",
        explanation.kind,
        explanation.name,
        explanation.state,
        or_blank(explanation.since.map(|since| format!(", since {since}")))
    ));
    let evidence: Vec<_> = explanation
        .evidence
        .iter()
        .map(|fact| (format!("  {}", fact.label), fact.text.clone()))
        .collect();
    let problem = [("Problem:", explanation.problem.clone().unwrap_or("none".into()))];
    let evidence = evidence.iter().map(|(label, text)| (label.as_str(), text.clone()));
    out.fields(
        problem.into_iter().chain(evidence).chain([("Budget:", explanation.budget.clone())]),
    );
    if !explanation.tried.is_empty() {
        out.line("");
        history(out, &explanation.tried);
    }
    if !explanation.advice.is_empty() {
        out.line("");
        advice(out, &explanation.advice, "");
    }
}

pub fn advice(out: &Output, steps: &[Advice], indent: &str) {
    for Advice { text, command, warning } in steps {
        out.line(format_args!("{indent}{text}"));
        if let Some(command) = command {
            out.line(format_args!("{indent}    {command}"));
        }
        if let Some(warning) = warning {
            out.coloured(Colour::Red, format_args!("{indent}    Warning: {warning}."));
        }
    }
}

pub fn nodes(out: &Output, nodes: &[NodeReport]) {
    let row = |NodeReport { node, job, trouble, cause, .. }: &NodeReport| {
        let job = job.as_ref().map(|job| format!("{} {}", job.verb, job.phase));
        let maintenance = node.maintenance.then(|| "maintenance".into());
        let cause = cause.clone().filter(|cause| cause != "maintenance");
        let notes: Vec<_> =
            [job, maintenance, node.retired.then(|| "retired".into()), trouble.clone(), cause]
                .into_iter()
                .flatten()
                .collect();
        let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
        let (target, power) =
            (or_blank(node.target_provision_state.as_ref()), or_blank(node.power_state.as_ref()));
        [
            node.label().into(),
            node.provision_state.to_string(),
            or_dash(target),
            or_dash(power),
            notes.join("; "),
        ]
    };
    out.table(Some(["NODE", "STATE", "TARGET", "POWER", "NOTE"]), nodes.iter().map(row));
}

pub fn node(
    out: &Output,
    NodeReport { node, job, trouble, cause, machine, step, read_at, .. }: &NodeReport,
) {
    let job = job.as_ref().map(|job| {
        format!(
            "{} in batch {}: {} {}",
            job.verb,
            job.batch,
            job.phase,
            or_blank(job.detail.as_ref())
        )
    });
    let flags = [
        (node.maintenance, "maintenance"),
        (node.protected, "protected"),
        (node.retired, "retired"),
    ];
    let fields = [
        ("name", or_blank(node.name.as_ref())),
        ("uuid", node.uuid.to_string()),
        ("provision_state", node.provision_state.to_string()),
        (
            "target_provision_state",
            node.target_provision_state.as_ref().map_or("-".into(), ToString::to_string),
        ),
        ("provision_updated_at", or_blank(node.provision_updated_at)),
        ("power_state", or_blank(node.power_state.as_ref())),
        (
            "flags",
            flags
                .iter()
                .filter(|(set, _)| *set)
                .map(|(_, name)| *name)
                .collect::<Vec<_>>()
                .join(", "),
        ),
        ("maintenance_reason", or_blank(node.maintenance_reason.as_ref())),
        ("fault", or_blank(node.fault.as_ref())),
        ("health", or_blank(node.health.as_ref())),
        ("step", or_blank(step.as_ref())),
        ("claimed by", or_blank(node.claim())),
        ("owner", or_blank(node.owner.as_ref())),
        ("lessee", or_blank(node.lessee.as_ref())),
        ("reservation", or_blank(node.reservation.as_ref())),
        ("last_error", or_blank(node.last_error.as_ref())),
        ("job", or_blank(job)),
        ("trouble", or_blank(trouble.as_ref())),
        ("cause", or_blank(cause.as_ref())),
    ];
    out.fields(
        fields.into_iter().chain(machine_fields(machine)).chain([("read_at", read_at.to_string())]),
    );
}

pub fn machine_fields(machine: &MachineReport) -> [(&'static str, String); 6] {
    let MachineReport { image, image_evidence, cleaning, bios, bmc, serial, failures } = machine;
    let how = match image_evidence {
        Some(ImageEvidence::Seen) => "the agent saw it deployed",
        _ => "by Ironic's record only",
    };
    [
        ("image", or_blank(image.as_ref().map(|image| format!("{image} ({how})")))),
        ("cleaning", or_blank(cleaning.map(|claim| format!("{claim}: {}", claim.describe())))),
        ("bios", or_blank(bios.as_ref())),
        ("bmc", or_blank(bmc.as_ref())),
        ("serial", or_blank(serial.as_ref())),
        (
            "failures",
            or_blank(
                failures.filter(|count| *count > 0).map(|count| format!("{count} in 30 days")),
            ),
        ),
    ]
}

pub fn nothing_selected(out: &Output) {
    out.report(&Results::default(), |_| out.line("no node is selected, so there is nothing to do"));
}

/// One line for each node, and for an error that several nodes have, one for all of them.
pub fn results<'a>(results: impl IntoIterator<Item = &'a NodeResult>) -> Vec<String> {
    let mut rows: Vec<(&NodeResult, Vec<&str>)> = Vec::new();
    let mut row_of_error = BTreeMap::new();
    for result in results {
        let is_error = !result.outcome.is_success()
            && !result.outcome.is_pending()
            && result.outcome != Outcome::Planned;
        let error = result.reason.replace(result.uuid.as_deref().unwrap_or(&result.node), "");
        let row = if is_error {
            *row_of_error.entry((result.outcome, error)).or_insert(rows.len())
        } else {
            rows.len()
        };
        match rows.get_mut(row) {
            Some((_, nodes)) => nodes.push(&result.node),
            None => rows.push((result, vec![&result.node])),
        }
    }
    let label = |nodes: &[&str]| {
        if let [node] = nodes { node.to_string() } else { format!("{} nodes", nodes.len()) }
    };
    let lines = table(
        None,
        rows.iter()
            .map(|(first, nodes)| [label(nodes), first.outcome.to_string(), first.reason.clone()]),
    );
    let with_details = |(line, (first, nodes)): (String, &(&NodeResult, Vec<&str>))| {
        let names = (nodes.len() > 1).then(|| format!("    {}", nodes.join(" ")));
        let output = if first.outcome.is_failure() && first.output.len() > 1 {
            &first.output[..]
        } else {
            &[]
        };
        [line]
            .into_iter()
            .chain(names)
            .chain(output.iter().map(|line| format!("    | {line}")))
            .collect::<Vec<_>>()
    };
    lines.into_iter().zip(&rows).flat_map(with_details).collect()
}

pub fn routers(out: &Output, routers: &[RouterReport]) {
    let row = |router: &RouterReport| {
        let macs = format!("{}/{}", router.macs_found.len(), router.macs_expected.len());
        [
            router.name.clone(),
            router.state.to_string(),
            macs,
            router.replugs.to_string(),
            router.reason.clone(),
        ]
    };
    out.table(Some(["ROUTER", "STATE", "MACS", "REPLUGS", "REASON"]), routers.iter().map(row));
}

pub fn router(out: &Output, router: &RouterReport) {
    let count = |count: u32| or_blank((count > 0).then_some(count));
    out.fields([
        ("name", router.name.clone()),
        ("state", format!("{}, since {}", router.state, router.since)),
        ("reason", router.reason.clone()),
        ("server_id", or_blank(router.server_id.as_ref())),
        ("macs_expected", router.macs_expected.join(" ")),
        ("macs_found", router.macs_found.join(" ")),
        ("macs_attached", router.macs_attached.join(" ")),
        (
            "macs_seen_by_guest",
            or_blank(router.macs_seen_by_guest.as_ref().map(|macs| macs.join(" "))),
        ),
        ("unmanaged_ports", router.unmanaged_ports.join(" ")),
        ("replugs", router.replugs.to_string()),
        ("failed_rounds", count(router.failed_rounds)),
        ("cooldown_until", or_blank(router.cooldown_until)),
        ("reboots", count(router.reboots)),
        ("boots", count(router.boots)),
        ("not_escalated", or_blank(router.not_escalated.as_ref())),
    ]);
}

/// The command's result for these outcomes. It is "busy" only if repeating the command could
/// complete it.
pub fn verdict(kind: &str, outcomes: impl IntoIterator<Item = Outcome>) -> Result<(), Failure> {
    let mut counts = Outcome::count(outcomes);
    let total: usize = counts.values().sum();
    counts.retain(|outcome, _| {
        !(outcome.is_success() || outcome.is_pending() || *outcome == Outcome::Planned)
    });
    let share = |count: usize| {
        if total == 1 { format!("the {kind}") } else { format!("{count} of {total} {kind}s") }
    };
    match (counts.get(&Outcome::Busy), counts.len()) {
        (_, 0) => Ok(()),
        (Some(busy), 1) => Err(Failure::Busy(format!(
            "the queue is full, so nothing was changed for {}; try again, or use --wait",
            share(*busy)
        ))),
        _ => Err(Failure::Failed(format!(
            "not done for {}: {}",
            share(counts.values().sum()),
            tally(&counts)
        ))),
    }
}
