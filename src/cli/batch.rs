//! `pointsman batch`.

use super::node::{BatchOptions, Secrets, submit};
use super::output::{Output, or_blank, tally};
use super::{ask, report};
use crate::api::{BatchReport, Failure, NodeRequest, Request, Target, Work};
use crate::control::Client;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the latest batches
    List {
        /// How many to list
        #[arg(long, default_value_t = 20)]
        limit: usize,
    },
    /// Show the result for each node of a batch
    Show { id: u64 },
    /// Cancel the jobs of a batch that have not been sent; running ones continue
    Cancel { id: u64 },
    /// Run a batch again for the nodes that did not succeed
    ///
    /// Secrets are not kept once they are sent, so a batch that had any needs them again.
    Retry {
        id: u64,
        #[command(flatten)]
        secrets: Secrets,
        /// Also repeat the nodes whose outcome is unknown, although they may then run twice
        #[arg(long)]
        include_unknown: bool,
        #[command(flatten)]
        options: BatchOptions,
    },
}

impl Command {
    pub fn run(&self, client: &Client, out: &Output) -> Result<(), Failure> {
        let fetch = |id| {
            ask!(client, Request::Node(NodeRequest::Batch { id, from: 0, pending: true }), Batch)
        };
        match self {
            Self::List { limit } => {
                let row = |batch: &BatchReport| {
                    [
                        batch.id.to_string(),
                        batch.created.to_string(),
                        batch.user.clone(),
                        batch.verb.to_string(),
                        tally(&batch.counts),
                    ]
                };
                let batches =
                    ask!(client, Request::Node(NodeRequest::Batches { limit: *limit }), Batches)?;
                out.report(&batches, |all| {
                    out.table(
                        Some(["BATCH", "CREATED", "WHO", "VERB", "NODES"]),
                        all.iter().map(row),
                    )
                });
            }
            Self::Show { id } => show(*fetch(*id)?, out),
            Self::Cancel { id } => show(
                *ask!(client, Request::Node(NodeRequest::CancelBatch { id: *id }), Batch)?,
                out,
            ),
            Self::Retry { id, secrets, include_unknown, options } => {
                let batch = fetch(*id)?;
                let (payload, manifest) = secrets.load(batch.verb)?;
                let given: Vec<_> =
                    payload.flags().chain(manifest.as_ref().map(|_| "--manifest")).collect();
                if let Some(flag) =
                    batch.secrets.iter().find(|flag| !given.contains(&flag.as_str()))
                {
                    return Err(Failure::Usage(format!(
                        "batch {id} had secrets, which are not kept; give its {flag} again"
                    )));
                }
                let mut targets = Vec::new();
                for result in batch
                    .results
                    .iter()
                    .filter(|result| !result.outcome.is_success() && !result.outcome.is_pending())
                {
                    let names = [Some(&result.node), result.uuid.as_ref()];
                    let entry = manifest
                        .as_ref()
                        .map(|all| all.iter().find(|target| names.contains(&Some(&target.node))));
                    match entry {
                        _ if result.outcome == crate::outcome::Outcome::Unknown
                            && !include_unknown =>
                        {
                            out.aside(format_args!(
                                "{} is left out, because it may have run; use --include-unknown to repeat it",
                                result.node
                            ));
                        }
                        _ if result.outcome == crate::outcome::Outcome::Skipped
                            && result.snapshot.is_none() =>
                        {
                            out.aside(format_args!(
                                "{} is left out, because it was skipped: {}",
                                result.node, result.reason
                            ));
                        }
                        Some(None) => {
                            return Err(Failure::Usage(format!(
                                "the manifest has no entry for {}; add one",
                                result.node
                            )));
                        }
                        entry => {
                            let node = result.uuid.clone().unwrap_or(result.node.clone());
                            targets.push(Target {
                                node,
                                shown: result.snapshot.clone(),
                                ..entry.flatten().cloned().unwrap_or_default()
                            });
                        }
                    }
                }
                return submit::Run {
                    client,
                    out,
                    options,
                    verb: batch.verb,
                    work: Work::Retry(*id),
                    payload,
                }
                .start(targets, true);
            }
        }
        Ok(())
    }
}

fn show(mut batch: BatchReport, out: &Output) {
    for result in &mut batch.results {
        result.snapshot = None;
    }
    out.report(&batch, |batch| {
        out.line(format_args!(
            "batch {}: {} for {} at {}",
            batch.id, batch.verb, batch.user, batch.created
        ));
        if let Some(reason) = &batch.reason {
            out.line(format_args!("reason: {reason}"));
        }
        out.lines(report::results(&batch.results));
        out.line(format_args!(
            "{}{}",
            tally(&batch.counts),
            or_blank(batch.stopped.as_ref().map(|why| format!("; {why}")))
        ));
    });
}
