//! `pointsman batch`.

use std::time::Duration;

use super::direct::Backend;
use super::node::follow::{self, Progress, Watch};
use super::node::options::{BatchOptions, Limits, RunOptions};
use super::node::select::Chosen;
use super::node::{Secrets, submit};
use super::output::{Output, or_blank, tally};
use super::{ask, report};
use crate::api::{BatchReport, Failure, NodeRequest, NodeResult, Request, Work};
use crate::control::Client;
use crate::model::order::Payload;
use crate::time::parse_duration;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the latest batches
    List {
        /// How many to list
        #[arg(long, default_value_t = 20)]
        limit: usize,
    },
    /// Show the result for each node of a batch, or what it waits for
    Show(Batch),
    /// Follow a batch until it has ended or is paused
    Wait {
        #[command(flatten)]
        batch: Batch,
        /// Stop waiting after this long; the work goes on
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Start no further node of a batch until it is resumed
    Pause(Batch),
    /// Go on with a paused batch, its failed nodes first
    Resume {
        #[command(flatten)]
        batch: Batch,
        #[command(flatten)]
        options: RunOptions,
    },
    /// Rebuild the nodes of a batch with the last images that worked; overwrites their root disks again
    Undo {
        #[command(flatten)]
        batch: Batch,
        #[command(flatten)]
        options: BatchOptions,
    },
    /// Print who asked, what changed on each node and when, for a change ticket
    Report(Batch),
    /// Cancel the jobs of a batch that have not been sent; running ones continue
    Cancel(Batch),
    /// Run a batch again for the nodes that did not succeed
    ///
    /// Secrets are not kept once they are sent, so a batch that had any needs them again.
    Retry {
        #[command(flatten)]
        batch: Batch,
        #[command(flatten)]
        secrets: Secrets,
        /// Also repeat the nodes whose outcome is unknown, although they may then run twice
        #[arg(long)]
        include_unknown: bool,
        #[command(flatten)]
        options: BatchOptions,
    },
}

#[derive(clap::Args)]
pub struct Batch {
    /// Its number or its name
    #[arg(value_name = "BATCH")]
    number_or_name: String,
}

impl Batch {
    fn ask(
        &self,
        client: &Client,
        request: impl FnOnce(u64) -> NodeRequest,
    ) -> Result<BatchReport, Failure> {
        let id = match self.number_or_name.parse() {
            Ok(id) => id,
            Err(_) => {
                ask!(
                    client,
                    Request::Node(NodeRequest::FindBatch { name: self.number_or_name.clone() }),
                    Batch
                )?
                .id
            }
        };
        ask!(client, Request::Node(request(id)), Batch).map(|batch| *batch)
    }

    fn fetch(&self, client: &Client) -> Result<BatchReport, Failure> {
        self.ask(client, |id| NodeRequest::Batch { id, from: 0, pending: true })
    }

    /// Fetches the batch without its per-node results.
    fn outline(&self, client: &Client) -> Result<BatchReport, Failure> {
        self.ask(client, |id| NodeRequest::Batch { id, from: u64::MAX, pending: false })
    }
}

impl Command {
    /// Whether the command starts work, which then needs an agent until it has ended.
    pub fn starts_work(&self) -> bool {
        match self {
            Self::Resume { options, .. } => !options.dry_run,
            Self::Undo { options, .. } | Self::Retry { options, .. } => !options.run.dry_run,
            _ => false,
        }
    }

    pub fn run(&self, client: &Client, out: &Output) -> Result<(), Failure> {
        let backend = &Backend::Agent(client.clone());
        let start = |batch: &BatchReport, work, options, limits, payload, targets| {
            let mut run =
                submit::Run::new(backend, out, options, limits, batch.verb, work, payload);
            run.action.clone_from(&batch.action);
            run.start(client, targets, Chosen::Indirectly)
        };
        let no_limits = Limits::default();
        match self {
            Self::List { limit } => list(
                &ask!(client, Request::Node(NodeRequest::Batches { limit: *limit }), Batches)?,
                out,
            ),
            Self::Show(batch) => print(batch.fetch(client)?, show, out),
            Self::Pause(batch) => {
                print(batch.ask(client, |id| NodeRequest::PauseBatch { id })?, show, out)
            }
            Self::Cancel(batch) => {
                print(batch.ask(client, |id| NodeRequest::CancelBatch { id })?, show, out)
            }
            Self::Report(batch) => {
                print(batch.ask(client, |id| NodeRequest::BatchWithRetries { id })?, ticket, out)
            }
            Self::Wait { batch, timeout } => {
                let (batch, mut progress) = (batch.fetch(client)?, Progress::default());
                let action = &batch.action.clone();
                let watch = Watch { client, out, action };
                progress.take_in(batch);
                let interrupted = follow::catch_interrupt()?;
                let followed = progress.follow(
                    watch,
                    timeout.unwrap_or_default(),
                    &interrupted,
                    &mut Progress::give_up_busy,
                );
                return progress.finish(watch, Some(followed));
            }
            Self::Resume { batch, options } => {
                let batch = batch.outline(client)?;
                return start(
                    &batch,
                    Work::Resume(batch.id),
                    options,
                    &no_limits,
                    Payload::default(),
                    Vec::new(),
                );
            }
            Self::Undo { batch, options } => {
                let batch = batch.outline(client)?;
                return start(
                    &batch,
                    Work::Undo(batch.id),
                    &options.run,
                    &options.limits,
                    Payload::default(),
                    Vec::new(),
                );
            }
            Self::Retry { batch, secrets, include_unknown, options } => {
                let batch = batch.outline(client)?;
                let (payload, manifest) = secrets.load(batch.verb)?;
                let given: Vec<_> =
                    payload.flags().chain(manifest.as_ref().map(|_| "--manifest")).collect();
                if let Some(flag) =
                    batch.secrets.iter().find(|flag| !given.contains(&flag.as_str()))
                {
                    return Err(Failure::Usage(format!(
                        "batch {} had secrets, which are not kept; give its {flag} again",
                        batch.id
                    )));
                }
                let targets = manifest.unwrap_or_default();
                return start(
                    &batch,
                    Work::Retry { batch: batch.id, includes_unknown: *include_unknown },
                    &options.run,
                    &options.limits,
                    payload,
                    targets,
                );
            }
        }
        Ok(())
    }
}

fn list(batches: &[BatchReport], out: &Output) {
    let row = |batch: &BatchReport| {
        let paused = batch.paused.as_ref().map(|_| "paused");
        let state =
            batch.stopped.as_deref().or(paused).or(batch.blocked.as_ref().map(|_| "blocked"));
        let nodes = tally(&batch.counts) + &or_blank(state.map(|state| format!("; {state}")));
        [label(batch), batch.created.to_string(), batch.user.clone(), batch.action.clone(), nodes]
    };
    out.report(batches, |all| {
        out.table(Some(["BATCH", "CREATED", "WHO", "VERB", "NODES"]), all.iter().map(row))
    });
}

fn label(batch: &BatchReport) -> String {
    format!("{}{}", batch.id, or_blank(batch.name.as_ref().map(|name| format!(" ({name})"))))
}

/// Prints the batch's heading, then whatever `nodes` prints, then the counts of outcomes.
fn print(mut batch: BatchReport, nodes: fn(&BatchReport, &Output), out: &Output) {
    batch.results.iter_mut().for_each(NodeResult::make_public);
    out.report(&batch, |batch| {
        out.line(format_args!(
            "batch {}: {} for {} at {}",
            label(batch),
            batch.action,
            batch.user,
            batch.created
        ));
        for (name, text) in
            [("reason", &batch.reason), ("limits", &batch.limits), ("boot", &batch.boot)]
        {
            if let Some(text) = text {
                out.line(format_args!("{name}: {text}"));
            }
        }
        nodes(batch, out);
        let blocked = batch.blocked.as_ref().map(|why| format!("blocked, as {why}"));
        let paused = batch.paused.as_ref().map(|why| format!("paused, as {why}")).or(blocked);
        let end = or_blank(batch.stopped.clone().or(paused).map(|why| format!("; {why}")));
        out.line(format_args!("{}{end}", tally(&batch.counts)));
    });
}

fn show(batch: &BatchReport, out: &Output) {
    out.lines(report::results(&batch.results));
}

fn ticket(batch: &BatchReport, out: &Output) {
    let mut results: Vec<&NodeResult> = batch.results.iter().collect();
    results.sort_by_key(|result| (result.ended.is_none(), result.ended));
    let mut rows = Vec::new();
    for result in &results {
        let image = or_blank(result.image.as_ref().map(|image| format!("{image}; ")));
        let earlier =
            result.earlier.iter().map(|attempt| (attempt.outcome, attempt.ended, &attempt.reason));
        for (outcome, ended, reason) in
            earlier.chain([(result.outcome, result.ended, &result.reason)])
        {
            rows.push([
                result.node.clone(),
                outcome.to_string(),
                or_blank(ended),
                format!("{image}{reason}"),
            ]);
        }
    }
    out.table(Some(["NODE", "OUTCOME", "ENDED", "CHANGE"]), rows);
    for result in results.iter().filter(|result| result.outcome.is_failure()) {
        out.lines(result.output.iter().map(|line| format!("{} | {line}", result.node)).collect());
    }
}
