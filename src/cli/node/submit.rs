//! Submitting a batch, after asking where it destroys data.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, IsTerminal, stderr};
use std::time::Duration;

use super::follow::{self, Progress, Watch};
use super::options::{Limits, RunOptions};
use super::select::Chosen;
use crate::api::{
    Failure, NodeRequest, NodeResult, Parts, Request, Results, Submission, Target, Work,
};
use crate::cli::direct::Backend;
use crate::cli::output::Output;
use crate::cli::{ask, report};
use crate::control::Client;
use crate::limits;
use crate::model::erasure::Erasure;
use crate::model::order::Payload;
use crate::model::outcome::Outcome;
use crate::model::{State, Verb};
use crate::text::node_key;

pub struct Run<'a> {
    pub backend: &'a Backend,
    pub out: &'a Output,
    pub options: &'a RunOptions,
    pub limits: &'a Limits,
    pub verb: Verb,
    /// What the work is called.
    pub action: String,
    pub work: Work,
    pub payload: Payload,
    /// This field and the next two are copied into the [`Submission`].
    pub selected_in: Option<State>,
    pub is_agreed: bool,
    pub declared: Option<u64>,
    /// The notes that have been printed. The plan and each part of the request may repeat them.
    pub noted: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Real,
    Plan,
    /// A plan that is made only to learn how the nodes are now.
    Snapshot,
}

impl<'a> Run<'a> {
    pub fn new(
        backend: &'a Backend,
        out: &'a Output,
        options: &'a RunOptions,
        limits: &'a Limits,
        verb: Verb,
        work: Work,
        payload: Payload,
    ) -> Self {
        let (selected_in, is_agreed, declared, noted) = Default::default();
        let action = if let Work::New(order) = &work { order.name() } else { verb.to_string() };
        Self {
            action,
            backend,
            out,
            options,
            limits,
            verb,
            work,
            payload,
            selected_in,
            is_agreed,
            declared,
            noted,
        }
    }

    /// Asks for confirmation if need be, submits the work, and waits if asked to. For a retry, a
    /// resume and an undo the agent chooses the nodes, so `targets` may be empty.
    pub fn start(
        mut self,
        client: &Client,
        mut targets: Vec<Target>,
        chosen: Chosen,
    ) -> Result<(), Failure> {
        let action = &self.action.clone();
        let watch = Watch { client, out: self.out, action };
        let mut seen = BTreeSet::new();
        targets.retain(|target| seen.insert(node_key(&target.node)));
        for target in &mut targets {
            target.is_named = chosen == Chosen::ByName;
        }
        let is_resume = matches!(self.work, Work::Resume(_));
        if targets.is_empty() && matches!(self.work, Work::New(_)) {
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
        } else if self.options.wait(client).is_some()
            && matches!(self.work, Work::Retry { .. } | Work::Undo(_))
        {
            // Only the agent knows these nodes, and any that are refused as busy are offered again.
            self.plan(&mut targets, Mode::Snapshot)?;
        }
        // Maintenance commands wait even without `--wait`: they are quick, and a `status --check`
        // right after them should see the change.
        let time_limit = self
            .options
            .wait(client)
            .or(self.verb.is_maintenance().then_some(Duration::from_mins(1)));
        let wait = time_limit
            .map(|limit| follow::catch_interrupt().map(|flag| (limit, flag)))
            .transpose()?;
        let mut progress = Progress::default();
        self.submit_into(&mut progress, &targets, Mode::Real)?;
        if progress.is_empty() && matches!(self.work, Work::Retry { .. }) {
            report::nothing_selected(self.out);
            return Ok(());
        }
        if (is_resume || progress.is_continued)
            && let Some(id) = progress.batch
        {
            let batch = ask!(self.backend, Request::batch(id), Batch)?;
            // A stopped batch accepts a resume only if it belongs to a group of `apply`.
            if is_resume && batch.stopped.is_some() {
                self.out.report(&progress, |_| {
                    self.out.line(format_args!(
                        "batch {id} has ended; the next `pointsman apply` starts its group again"
                    ));
                });
                return Ok(());
            }
            progress.take_in(*batch);
        }
        let followed = wait.map(|(time_limit, interrupted)| {
            if progress.has_busy() && !self.is_agreed {
                // Records the busy nodes' state now, so that a node which changes before it is
                // resubmitted is skipped.
                targets.retain(|target| progress.is_busy(&target.node));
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
        let halt = progress.halt_of_continued();
        progress.finish(watch, followed)?;
        halt.map_or(Ok(()), |why| Err(Failure::Failed(why)))
    }

    fn submit_into(
        &mut self,
        progress: &mut Progress,
        targets: &[Target],
        mode: Mode,
    ) -> Result<(), Failure> {
        let mut answer = self.submit(targets, mode)?;
        if let Some(count) = answer.lets_go.take() {
            let verb = if mode == Mode::Real { "lets" } else { "would let" };
            self.out.line(format_args!(
                "the resume {verb} {count} {} go",
                if count == 1 { "node" } else { "nodes" }
            ));
            progress.lets_go = Some(count);
        }
        progress.take_answer(answer);
        Ok(())
    }

    /// Sends the targets in as few parts as the socket's limits allow. The agent judges them together.
    pub fn submit(&mut self, all: &[Target], mode: Mode) -> Result<Results, Failure> {
        let (key, mut targets) = (fastrand::u64(..), all);
        loop {
            let mut bytes = 0;
            let fits = |target: &&Target| {
                bytes += serde_json::to_vec(target).map_or(0, |json| json.len() as u64);
                bytes <= limits::PAYLOAD_BYTES / 2
            };
            let count = targets.iter().take(limits::REQUEST_NODES).take_while(fits).count().max(1);
            if count >= targets.len() {
                break;
            }
            ask!(
                self.backend,
                Request::Node(NodeRequest::Part { key, targets: targets[..count].into() }),
                Results
            )?;
            targets = &targets[count..];
        }
        let sent = all.len() - targets.len();
        let submission = Submission {
            parts: (sent > 0).then_some(Parts { key, targets: sent }),
            payload: self.payload.clone(),
            selected_in: self.selected_in.clone(),
            is_agreed: self.is_agreed,
            is_confirmed: self.is_agreed && mode == Mode::Real || self.options.yes,
            declared: self.declared,
            name: self.limits.name.clone(),
            max_failures: self.limits.max_failures,
            expire_after: self.limits.expire_after,
            rollout: self.limits.rollout().map_err(|why| Failure::Usage(why.into()))?,
            skips_preflight: self.options.no_preflight || mode == Mode::Snapshot,
            dry_run: mode != Mode::Real,
            ..Submission::new(self.work.clone(), targets.into())
        };
        let answer =
            ask!(self.backend, Request::Node(NodeRequest::Submit(Box::new(submission))), Results)?;
        if let Some(id) = answer.batch.filter(|_| mode == Mode::Real) {
            self.work = Work::More(id);
        }
        for note in answer.notes.iter().filter(|note| self.noted.insert((*note).clone())) {
            self.out.aside(format_args!("note: {note}"));
        }
        Ok(answer)
    }

    /// Makes a dry run, and puts each node's snapshot in its target. The real request then skips
    /// any node that was not planned or has changed since.
    pub fn plan(&mut self, targets: &mut Vec<Target>, mode: Mode) -> Result<Results, Failure> {
        let plan = self.submit(targets, mode)?;
        let mut given: BTreeMap<String, Target> =
            targets.drain(..).map(|target| (node_key(&target.node), target)).collect();
        for NodeResult { node, uuid, outcome, snapshot, .. } in &plan.results {
            let own = uuid.iter().chain([node]).find_map(|name| given.remove(&node_key(name)));
            let target =
                Target { node: uuid.as_ref().unwrap_or(node).clone(), ..own.unwrap_or_default() };
            targets.push(Target {
                shown: snapshot.clone().filter(|_| *outcome == Outcome::Planned),
                ..target
            });
        }
        self.is_agreed = true;
        Ok(plan)
    }

    /// Shows what the verb would do, and asks. Only what was shown goes ahead.
    fn confirm(&mut self, targets: &mut Vec<Target>, harm: &str) -> Result<(), Failure> {
        let Results { limits, boot, lets_go, results, .. } = self.plan(targets, Mode::Plan)?;
        let planned: Vec<&NodeResult> =
            results.iter().filter(|result| result.outcome == Outcome::Planned).collect();
        if planned.iter().all(|result| result.is_check_only) {
            return Ok(());
        }
        let erases_nothing = planned.iter().all(|result| result.erasure == Some(Erasure::Off));
        let harm = match self.verb {
            _ if matches!(&self.work, Work::New(order) if order.procedure.is_some()) => {
                "takes the steps that are shown for each node"
            }
            Verb::Undeploy if erases_nothing => "ends what runs on the nodes",
            Verb::Provide if erases_nothing => "offers the nodes with their disks as they are",
            _ => harm,
        };
        let action = &self.action;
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
        if let Some(rest @ 1..) = lets_go.map(|count| count - planned.len()) {
            self.out.aside(format_args!("The resume also lets the {rest} waiting nodes go."));
        }
        for (label, text) in [("limits", limits), ("boot", boot)] {
            if let Some(text) = text {
                self.out.aside(format_args!("{label}: {text}"));
            }
        }
        ask_to_go_ahead(self.out)
    }
}

pub fn ask_to_go_ahead(out: &Output) -> Result<(), Failure> {
    // Reads the answer from the terminal, since standard input may carry the list of nodes.
    let terminal = if stderr().is_terminal() { std::fs::File::open("/dev/tty").ok() } else { None };
    let terminal =
        terminal.ok_or(Failure::Usage("nothing was done; add --yes to go ahead".into()))?;
    out.aside("Go ahead? [y/N]");
    let answer = BufReader::new(terminal).lines().next().and_then(Result::ok).unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Failed("nothing was done".into())),
    }
}
