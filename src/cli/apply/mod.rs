//! `pointsman apply`: brings groups of nodes to what a file says. Each group is one rollout.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::direct::Backend;
use super::node::follow::{self, Progress, Watch};
use super::node::options::RunOptions;
use super::node::select::matching;
use super::node::submit::{self, Mode, Run};
use super::output::Output;
use super::{ask, report};
use crate::api::{BatchReport, Failure, NodeReport, NodeResult, Request, Results, Target, Work};
use crate::model::Verb;
use crate::model::currency::Currency;
use crate::model::outcome::Outcome;
use crate::text::{self, node_key, some_of};
use file::Group;

#[derive(clap::Args)]
pub struct Args {
    /// JSON or YAML: for each group, its nodes, their image or firmware, and the limits of its rollout
    file: PathBuf,
    /// Change nothing, and exit 1 if a node is behind or may be; needs no agent
    #[arg(long, conflicts_with_all = ["wait", "yes", "dry_run"])]
    pub check: bool,
    #[command(flatten)]
    pub options: RunOptions,
}

#[derive(Default, Serialize)]
struct Report {
    /// A rollout was started or replaced.
    changed: bool,
    groups: Vec<GroupReport>,
}

#[derive(Default, Serialize)]
struct GroupReport {
    name: String,
    /// The rollout that brings it up to date.
    batch: Option<u64>,
    current: Vec<String>,
    /// These are being brought up to date, or would be.
    behind: Vec<Remark>,
    left_out: Vec<Remark>,
    /// How many of those that are left out are behind, or may be.
    left_behind: usize,
    /// Why the group's rollout is halted until a person acts.
    halted: Option<String>,
    limits: Option<String>,
    boot: Option<String>,
}

#[derive(Serialize)]
struct Remark {
    node: String,
    reason: String,
}

pub fn run(args: &Args, backend: &Backend, out: &Output) -> Result<(), Failure> {
    let groups = file::read(&args.file)?;
    let mut targets = select(&groups, backend)?;
    let (mut report, mut runs, mut asks) = (Report::default(), Vec::new(), false);
    for (group, targets) in groups.iter().zip(&mut targets) {
        let work = Work::New(group.order.clone());
        let mut run = Run::new(
            backend,
            out,
            &args.options,
            &group.limits,
            group.order.verb,
            work,
            group.payload.clone(),
        );
        run.declared = Some(group.digest);
        let plan = run.plan(targets, Mode::Plan).map_err(|failure| failure.about(&group.name))?;
        asks |= plan.replaces.is_some()
            || plan.results.iter().any(|result| result.outcome == Outcome::Planned);
        let mut planned = GroupReport::of(&group.name, plan);
        if let (Backend::Agent(client), Some(id)) = (backend, planned.batch) {
            planned.note_progress(&*ask!(client, Request::batch(id), Batch)?);
        }
        report.groups.push(planned);
        runs.push(run);
    }
    let client = match backend {
        Backend::Agent(client) if !args.check && !args.options.dry_run => client,
        _ => {
            out.report(&report, |report| {
                report.groups.iter().for_each(|group| out.lines(group.lines()))
            });
            return if args.check { report.check() } else { report.verdict() };
        }
    };
    for line in report.groups.iter().flat_map(GroupReport::lines) {
        if out.json { out.aside(line) } else { out.line(line) }
    }
    if asks && !args.options.yes {
        if groups.iter().any(|group| group.order.verb == Verb::Rebuild) {
            out.aside("A rebuild overwrites the node's root disk.");
        }
        submit::ask_to_go_ahead(out)?;
    }
    let wait = args.options.wait(client);
    let wait = wait.map(|limit| follow::catch_interrupt().map(|flag| (limit, flag))).transpose()?;
    let mut ended = Ok(());
    for ((run, targets), group) in runs.iter_mut().zip(&targets).zip(&mut report.groups) {
        if ended.is_err() {
            (group.batch, group.halted) = (None, Some("an earlier group was refused".into()));
            continue;
        }
        // After a refusal, the report still has to show the groups that have started.
        let accepted = match run.submit(targets, Mode::Real) {
            Ok(accepted) => accepted,
            Err(failure) => {
                out.aside(format_args!("{} is not started, nor is any group after it", group.name));
                (group.batch, group.halted) = (None, Some(failure.to_string()));
                ended = Err(failure.about(&group.name));
                continue;
            }
        };
        report.changed |=
            accepted.replaces.is_some() || accepted.batch.is_some() && !accepted.is_continued;
        if let Some(id) = accepted.batch.filter(|_| group.halted.is_none()) {
            let what = if accepted.is_continued { "goes on" } else { "has started" };
            out.line(format_args!("{}: batch {id} {what}", group.name));
        }
        *group =
            GroupReport { limits: group.limits.take(), ..GroupReport::of(&group.name, accepted) };
    }
    let began = Instant::now();
    for group in &mut report.groups {
        let Some(id) = group.batch else { continue };
        let mut batch = *ask!(client, Request::batch(id), Batch)?;
        if let (Some((limit, interrupted)), Ok(()) | Err(Failure::Failed(_))) = (&wait, &ended) {
            let (watch, mut progress) =
                (Watch { client, out, action: &group.name }, Progress::default());
            // The group's plan has shown its limits.
            progress.take_in(BatchReport { limits: None, boot: None, ..batch });
            // All groups share one time limit. Zero stands for none.
            let left =
                limit.saturating_sub(began.elapsed()).max(Duration::from_secs(1).min(*limit));
            match progress.follow(watch, left, interrupted, &mut Progress::give_up_busy) {
                // The first failure is reported, unless a later one ends the wait.
                Err(Failure::Failed(_)) if ended.is_err() => {}
                followed => ended = followed.and(ended),
            }
            batch = *ask!(client, Request::batch(id), Batch)?;
        }
        let failed = batch.results.iter().filter(|result| result.outcome == Outcome::Failed);
        out.lines(report::results(failed));
        group.note_progress(&batch);
    }
    out.report(&report, |_| ());
    ended.and_then(|()| report.verdict())
}

/// The nodes of each group. It is an error if a node is in two.
fn select(groups: &[Group], backend: &Backend) -> Result<Vec<Vec<Target>>, Failure> {
    let fleet = ask!(backend, Request::fleet(), Nodes)?;
    let (mut group_of, mut all) = (BTreeMap::new(), Vec::new());
    for group in groups {
        let targets =
            targets(group, &fleet, backend).map_err(|failure| failure.about(&group.name))?;
        for target in &targets {
            if let Some(other) = group_of.insert(target.node.clone(), &group.name) {
                let (node, name) = (&target.node, &group.name);
                return Err(Failure::Usage(format!(
                    "{node} is in both {other} and {name}, so nothing was done; put it in one group"
                )));
            }
        }
        all.push(targets);
    }
    Ok(all)
}

/// The nodes that match both the group's names (or else its manifest) and its filters.
fn targets(group: &Group, fleet: &[NodeReport], backend: &Backend) -> Result<Vec<Target>, Failure> {
    let entries = group.manifest.iter().flatten();
    let words = if group.nodes.is_empty() {
        entries.clone().map(|entry| &entry.node).collect()
    } else {
        Vec::from_iter(&group.nodes)
    };
    let mut named = BTreeSet::new();
    for word in &words {
        named.extend(matching(word, fleet)?.into_iter().map(|report| &report.node.uuid));
    }
    let filtered =
        group.selector.is_set().then(|| group.selector.find(backend, &[], true)).transpose()?;
    let chosen = filtered
        .as_deref()
        .unwrap_or(fleet)
        .iter()
        .filter(|report| words.is_empty() || named.contains(&report.node.uuid));
    let entries: BTreeMap<String, &Target> =
        entries.map(|entry| (node_key(&entry.node), entry)).collect();
    let target = |NodeReport { node, .. }: &NodeReport| {
        let entry = entries.get(node.label()).or(entries.get(&*node.uuid));
        if entry.is_none() && group.manifest.is_some() {
            return Err(Failure::Usage(format!(
                "the manifest has no entry for {}; add one",
                node.label()
            )));
        }
        Ok(Target {
            node: node.label().into(),
            payload: entry.and_then(|entry| entry.payload.clone()),
            ..Target::default()
        })
    };
    let targets = chosen.map(target).collect::<Result<Vec<_>, _>>()?;
    if targets.is_empty() {
        return Err(Failure::Failed("it matches no node; check its `nodes` and `where`".into()));
    }
    Ok(targets)
}

impl GroupReport {
    fn of(name: &str, Results { batch, halted, limits, boot, results, .. }: Results) -> Self {
        let mut report = Self { name: name.into(), batch, halted, limits, boot, ..Self::default() };
        for NodeResult { node, outcome, reason, currency, .. } in results {
            match currency {
                Some(Currency::Current(_)) => report.current.push(node),
                _ if outcome == Outcome::Planned || outcome.is_pending() => {
                    report.behind.push(Remark { node, reason })
                }
                // The node is skipped because its group is halted; `halted` has the reason.
                Some(Currency::Behind(reason)) if outcome == Outcome::Skipped => {
                    report.behind.push(Remark { node, reason })
                }
                _ => {
                    report.left_behind += usize::from(matches!(
                        currency,
                        Some(Currency::Behind(_) | Currency::Unknown(_))
                    ));
                    report.left_out.push(Remark { node, reason });
                }
            }
        }
        report
    }

    fn note_progress(&mut self, batch: &BatchReport) {
        let is_done = |name: &String| {
            batch.results.iter().any(|result| result.node == *name && result.outcome.is_success())
        };
        self.current.extend(
            self.behind.extract_if(.., |remark| is_done(&remark.node)).map(|remark| remark.node),
        );
        let (id, way_on) = (
            batch.id,
            batch.way_on.clone().unwrap_or(format!("see `pointsman batch show {}`", batch.id)),
        );
        let unfinished = (batch.pending == 0 && !self.behind.is_empty())
            .then(|| format!("it has left {} behind", text::nodes(self.behind.len())));
        let why = batch.paused.clone().or(batch.blocked.clone()).or(unfinished);
        self.halted = why.map(|why| format!("batch {id} has stopped, as {why}; {way_on}"));
    }

    fn lines(&self) -> Vec<String> {
        let Self { name, current, behind, left_out, halted, limits, boot, .. } = self;
        let mut lines = vec![format!(
            "{name}: {} current, {} behind, {} left out",
            current.len(),
            behind.len(),
            left_out.len()
        )];
        for (label, remarks) in [("behind", behind), ("left out", left_out)] {
            lines.extend(
                remarks
                    .iter()
                    .map(|Remark { node, reason }| format!("  {label}: {node} ({reason})")),
            );
        }
        for (label, text) in [("limits", limits), ("boot", boot), ("halted", halted)] {
            lines.extend(
                text.iter().filter(|_| !behind.is_empty()).map(|text| format!("  {label}: {text}")),
            );
        }
        lines
    }
}

impl Report {
    fn check(&self) -> Result<(), Failure> {
        let lagging =
            self.groups.iter().map(|group| (&group.name, group.behind.len() + group.left_behind));
        let counts = Vec::from_iter(
            lagging
                .filter(|(_, count)| *count > 0)
                .map(|(name, count)| format!("{count} in {name}")),
        );
        if counts.is_empty() {
            Ok(())
        } else {
            Err(Failure::Failed(format!(
                "nodes that are behind, or may be: {}",
                some_of(&counts, counts.len(), 5)
            )))
        }
    }

    /// A group that waits for a person fails the command, so that cron sends mail.
    fn verdict(&self) -> Result<(), Failure> {
        let halts = self
            .groups
            .iter()
            .filter_map(|group| Some(format!("{}: {}", group.name, group.halted.as_ref()?)));
        let left = self.groups.iter().filter(|group| group.left_behind > 0);
        let left = left.map(|group| {
            format!(
                "{}: left out, and may be out of date: {}",
                group.name,
                text::nodes(group.left_behind)
            )
        });
        let troubles = Vec::from_iter(halts.chain(left));
        if troubles.is_empty() { Ok(()) } else { Err(Failure::Failed(troubles.join(". "))) }
    }
}
