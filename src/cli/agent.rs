//! The commands that concern the agent as a whole.

use std::thread::sleep;
use std::time::Duration;

use super::output::Output;
use super::{ask, report};
use crate::api::{Failure, Request};
use crate::config::Paths;
use crate::control::Client;
use crate::store::Store;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what needs attention, and what the agent is doing
    Status {
        /// Show it again every two seconds
        #[arg(long)]
        watch: bool,
    },
    /// Print the metrics in Prometheus's text format
    Metrics,
    /// List who asked for what, each call, and how it ended; works with the agent stopped
    History {
        /// A node or router
        name: Option<String>,
        /// How many of the newest entries to list
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Say what is wrong with a node or router, what was tried, and what to do next
    Explain {
        /// A node or router
        name: String,
    },
    /// Start nothing more until `resume`, even after a restart
    Pause {
        /// Return when all that was sent has ended
        #[arg(long)]
        wait: bool,
    },
    /// End a pause
    Resume,
    /// Make the agent read its configuration again; exits 78 if it is refused
    Reload,
}

impl Command {
    pub fn run(
        &self,
        client: &Client,
        paths: impl Fn() -> Result<Paths, Failure>,
        out: &Output,
    ) -> Result<(), Failure> {
        match self {
            Self::Status { watch } => loop {
                let status = ask!(client, Request::Status, Status);
                if *watch && out.is_terminal {
                    out.raw("\x1b[H\x1b[2J");
                }
                match status {
                    Ok(status) => out.report(&status, |status| report::status(out, status)),
                    Err(failure) if *watch && out.is_terminal => out.aside(failure),
                    Err(failure) => return Err(failure),
                }
                if !*watch || out.is_closed() {
                    break;
                }
                sleep(Duration::from_secs(2));
            },
            Self::Metrics => {
                let page = ask!(client, Request::Metrics, Metrics)?;
                let samples = page
                    .lines()
                    .filter(|line| !line.starts_with('#'))
                    .filter_map(|line| line.rsplit_once(' '));
                let samples: serde_json::Map<_, _> = samples
                    .map(|(name, value)| (name.into(), value.parse().unwrap_or_default()))
                    .collect();
                out.report(&samples, |_| out.raw(&page));
            }
            Self::History { name, limit } => {
                let entries = match ask!(
                    client,
                    Request::History { name: name.clone(), limit: *limit },
                    History
                ) {
                    Err(absent @ Failure::Unreachable(_)) => Store::read_only(&paths()?.state_dir)?
                        .ok_or(absent)?
                        .history(name.as_deref(), *limit)?,
                    entries => entries?,
                };
                out.report(entries.as_slice(), |entries| report::history(out, entries));
            }
            Self::Explain { name } => {
                explain(client, Request::Explain { name: name.clone() }, out)?
            }
            Self::Pause { wait } => pause(client, *wait, out)?,
            Self::Reload => {
                let warnings = ask!(client, Request::Reload, Reloaded)?;
                out.report(&serde_json::json!({ "warnings": warnings }), |_| {
                    for warning in &warnings {
                        out.aside(format_args!("warning: {warning}"));
                    }
                    out.line("reloaded");
                });
            }
            Self::Resume => {
                out.report(&ask!(client, Request::Resume, Status)?, |_| out.line("resumed"))
            }
        }
        Ok(())
    }
}

pub fn explain(client: &Client, request: Request, out: &Output) -> Result<(), Failure> {
    let explanation = ask!(client, request, Explanation)?;
    out.report(&explanation, |explanation| report::explanation(out, explanation));
    Ok(())
}

fn pause(client: &Client, wait: bool, out: &Output) -> Result<(), Failure> {
    let mut status = ask!(client, Request::Pause, Status)?;
    let mut last_printed = None;
    loop {
        let in_flight: usize = status.lanes().map(|(_, lane)| lane.in_flight).sum();
        if last_printed.replace(in_flight) != Some(in_flight) {
            out.line(format_args!("paused, with {in_flight} operations in flight"));
        }
        if !status.paused {
            return Err(Failure::Failed(
                "the agent was resumed during the wait; see who did it with `pointsman history`"
                    .into(),
            ));
        } else if !wait || in_flight == 0 {
            out.report(&status, |_| ());
            return Ok(());
        }
        sleep(super::node::TICK);
        status = ask!(client, Request::Status, Status)?;
    }
}
