//! Submitting a batch, after asking where it destroys data.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, IsTerminal, stderr};
use std::time::Duration;

use super::follow::{self, Progress, Watch};
use super::options::{Limits, RunOptions};
use super::select::Chosen;
use crate::api::{Failure, NodeRequest, NodeResult, Request, Results, Submission, Target, Work};
use crate::cli::output::Output;
use crate::cli::{ask, report};
use crate::control::Client;
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::erasure::Erasure;
use crate::nodes::rules::order::Payload;
use crate::outcome::Outcome;
use crate::text::node_key;

pub struct Run<'a> {
    pub client: &'a Client,
    pub out: &'a Output,
    pub options: &'a RunOptions,
    pub limits: &'a Limits,
    pub verb: Verb,
    pub work: Work,
    pub payload: Payload,
    /// See [`Submission::agreed`].
    pub agreed: Option<BTreeMap<String, bool>>,
    /// The notes that have been printed. The plan and each part of the request may repeat them.
    pub noted: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Real,
    Plan,
    /// A plan that is made only to learn how the nodes are now.
    Snapshot,
}

impl Run<'_> {
    /// The targets of a `resume` and an `undo` are the agent's to choose.
    pub fn start(mut self, mut targets: Vec<Target>, chosen: Chosen) -> Result<(), Failure> {
        let watch = Watch { client: self.client, out: self.out, verb: self.verb };
        let mut seen = BTreeSet::new();
        targets.retain(|target| seen.insert(node_key(&target.node)));
        for target in &mut targets {
            target.is_named = chosen == Chosen::ByName;
        }
        let is_resume = matches!(self.work, Work::Resume(_));
        if targets.is_empty() && !is_resume && !matches!(self.work, Work::Undo(_)) {
            report::nothing_selected(self.out);
            return Ok(());
        }
        if matches!(self.work, Work::Undo(_)) {
            self.out.aside(
                "This is a second wipe: each node's former image is written to its root disk. The disk's old \
                 contents, and a config drive that was replaced, do not return.",
            );
        }
        if self.options.dry_run {
            let mut progress = Progress::default();
            self.submit_into(&mut progress, &targets, Mode::Plan)?;
            return progress.finish(watch, None);
        }
        if let Some(harm) = self.verb.harm()
            && (chosen == Chosen::Indirectly || self.verb == Verb::Recover)
            && !self.options.yes
        {
            self.confirm(&mut targets, harm)?;
        }
        // A maintenance takes a moment, and whoever has said "I know" expects the next check to pass.
        let time_limit =
            self.options.wait.or(self.verb.is_maintenance().then_some(Duration::from_mins(1)));
        let wait = time_limit
            .map(|limit| follow::catch_interrupt().map(|flag| (limit, flag)))
            .transpose()?;
        let mut progress = Progress::default();
        self.submit_into(&mut progress, &targets, Mode::Real)?;
        if is_resume && let Some(id) = progress.batch {
            progress.take_in(*ask!(
                self.client,
                Request::Node(NodeRequest::Batch { id, from: 0, pending: true }),
                Batch
            )?);
        }
        let followed = wait.map(|(time_limit, interrupted)| {
            // They are offered again later, and the request is for the machines as they are now.
            targets.retain(|target| progress.is_busy(&target.node));
            if !targets.is_empty() {
                self.plan(&mut targets, Mode::Snapshot)?;
            }
            progress.follow(watch, time_limit, &interrupted, &mut |progress, room| {
                targets.retain(|target| progress.is_busy(&target.node));
                match &targets[..room.min(targets.len())] {
                    [] => Ok(()),
                    next => self.submit_into(progress, next, Mode::Real),
                }
            })
        });
        progress.finish(watch, followed)
    }

    fn submit_into(
        &mut self,
        progress: &mut Progress,
        targets: &[Target],
        mode: Mode,
    ) -> Result<(), Failure> {
        let Results { batch, limits, results, .. } = self.submit(targets, mode)?;
        progress.batch = batch.or(progress.batch);
        progress.limits = limits;
        progress.update(results);
        Ok(())
    }

    /// Sends the targets in as few requests as the socket's limits allow.
    fn submit(&mut self, mut targets: &[Target], mode: Mode) -> Result<Results, Failure> {
        let mut all = Results::default();
        loop {
            let mut bytes = 0;
            let fits = |target: &&Target| {
                bytes += serde_json::to_vec(target).map_or(0, |json| json.len() as u64);
                bytes <= limits::PAYLOAD_BYTES / 2
            };
            let count = targets.iter().take(limits::REQUEST_NODES).take_while(fits).count();
            let (part, rest) = targets.split_at(count.max(1).min(targets.len()));
            let submission = Submission {
                payload: self.payload.clone(),
                max_failures: self.limits.max_failures,
                expire_after: self.limits.expire_after,
                rollout: self.limits.rollout().map_err(|why| Failure::Usage(why.into()))?,
                more_to_come: rest.len(),
                skips_preflight: self.options.no_preflight || mode == Mode::Snapshot,
                dry_run: mode != Mode::Real,
                agreed: self.agreed.clone(),
                ..Submission::new(self.work.clone(), part.into())
            };
            let answer = ask!(
                self.client,
                Request::Node(NodeRequest::Submit(Box::new(submission))),
                Results
            );
            if let (Err(_), Some(id)) = (&answer, all.batch) {
                self.out.aside(format_args!("part of the nodes were accepted, as batch {id}"));
            }
            let mut answer = answer?;
            if let Some(id) = answer.batch {
                self.work = Work::More(id);
                all.batch = Some(id);
            }
            for gap in &answer.unchecked {
                if self.noted.insert(gap.clone()) {
                    self.out.aside(format_args!("note: {gap}"));
                }
            }
            all.limits = all.limits.or(answer.limits);
            all.results.append(&mut answer.results);
            if rest.is_empty() {
                return Ok(all);
            }
            targets = rest;
        }
    }

    /// Makes a dry run, and binds each target to its node as that showed it.
    fn plan(&mut self, targets: &mut [Target], mode: Mode) -> Result<Results, Failure> {
        let plan = self.submit(targets, mode)?;
        let mut by_name = BTreeMap::new();
        for result in &plan.results {
            for name in result.uuid.iter().chain([&result.node]) {
                by_name.insert(node_key(name), result);
            }
        }
        for target in targets {
            let result = by_name.get(&node_key(&target.node));
            target.was_left_out |= result.is_none_or(|result| result.outcome != Outcome::Planned);
            if target.shown.is_none() {
                target.shown = result.and_then(|result| result.snapshot.clone());
            }
        }
        Ok(plan)
    }

    /// Shows what the verb would do, and asks. Only what was shown goes ahead.
    fn confirm(&mut self, targets: &mut [Target], harm: &str) -> Result<(), Failure> {
        let Results { limits, results, .. } = self.plan(targets, Mode::Plan)?;
        let entry = |result: &NodeResult| {
            let node = result.uuid.as_ref().unwrap_or(&result.node);
            (node.clone(), result.outcome == Outcome::Planned)
        };
        self.agreed = Some(results.iter().map(entry).collect());
        let planned: Vec<&NodeResult> =
            results.iter().filter(|result| result.outcome == Outcome::Planned).collect();
        if planned.iter().all(|result| result.is_check_only) {
            return Ok(());
        }
        let erases_nothing = planned.iter().all(|result| result.erasure == Some(Erasure::Off));
        let harm = match self.verb {
            Verb::Undeploy if erases_nothing => "ends what runs on the nodes",
            Verb::Provide if erases_nothing => "offers the nodes with their disks as they are",
            _ => harm,
        };
        let action = self.verb;
        self.out.aside(format_args!(
            "{action} {harm}. It would run on {} of the {} nodes selected:",
            planned.len(),
            results.len()
        ));
        for result in &planned {
            self.out.aside(format_args!("  {} ({})", result.node, result.reason));
        }
        for line in
            report::results(results.iter().filter(|result| result.outcome == Outcome::Refused))
        {
            self.out.aside(format_args!("  not {line}"));
        }
        if let Some(limits) = limits {
            self.out.aside(format_args!("limits: {limits}"));
        }
        // Standard input may be the list of nodes.
        let terminal =
            if stderr().is_terminal() { std::fs::File::open("/dev/tty").ok() } else { None };
        let terminal =
            terminal.ok_or(Failure::Usage("nothing was done; add --yes to go ahead".into()))?;
        self.out.aside("Go ahead? [y/N]");
        let answer =
            BufReader::new(terminal).lines().next().and_then(Result::ok).unwrap_or_default();
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Failure::Failed("nothing was done".into())),
        }
    }
}
