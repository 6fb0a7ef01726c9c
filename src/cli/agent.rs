//! The commands that concern the agent as a whole.

use std::thread::sleep;
use std::time::Duration;

use super::output::Output;
use super::{ask, report};
use crate::api::{Failure, Request};
use crate::config::Paths;
use crate::control::Client;
use crate::limits::HISTORY_ROWS;
use crate::store::{Excerpt, Query, Store};
use crate::time::{Time, parse_past};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what needs attention, and what the agent is doing
    Status {
        /// Show it again every two seconds
        #[arg(long)]
        watch: bool,
        /// Exit 1 if anything needs attention
        #[arg(long, conflicts_with = "watch")]
        check: bool,
    },
    /// Print the metrics in Prometheus's text format
    Metrics,
    /// List who asked for what, each call, and how it ended; works with the agent stopped
    History {
        /// A node or router
        name: Option<String>,
        /// From a time on, such as 8h, 06:00, yesterday or "2026-01-31 06:00"; UTC unless it has an offset
        #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_past(text, Time::now()))]
        since: Option<Time>,
        /// How many of the newest entries to list [default: 100, or 20000 with --since]
        #[arg(long)]
        limit: Option<usize>,
        /// Only what people did and what went wrong, as for a handover
        #[arg(long)]
        notable: bool,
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
    /// End a pause, and list what that lets go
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
            Self::Status { check: true, .. } => check(client, out)?,
            Self::Status { watch, .. } => loop {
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
            Self::History { name, since, limit, notable } => {
                let limit = limit.unwrap_or(if since.is_some() { HISTORY_ROWS } else { 100 });
                let name = name.as_deref().map(crate::text::node_key);
                let query =
                    Query { name, since: since.unwrap_or_default(), limit, only_notable: *notable };
                let request = Request::History(query.clone());
                let excerpt = match ask!(client, request, History) {
                    Err(absent @ Failure::Unreachable(_)) => {
                        Store::read_only(&paths()?.state_dir)?.ok_or(absent)?.excerpt(&query)?
                    }
                    excerpt => excerpt?,
                };
                history(&excerpt, *since, out);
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
                let status = ask!(client, Request::Resume, Status)?;
                out.report(&status, |status| {
                    out.line("resumed");
                    report::held_back(out, "Now starting:", status);
                });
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

fn check(client: &Client, out: &Output) -> Result<(), Failure> {
    let status = ask!(client, Request::Status, Status)?;
    out.report(&status, |status| report::status(out, status));
    if status.attention.is_empty() {
        return Ok(());
    }
    Err(Failure::Failed(status.headline()))
}

/// Prints the entries. The note that older ones were left out goes to standard error, so that the
/// JSON stays a plain list.
fn history(excerpt: &Excerpt, since: Option<Time>, out: &Output) {
    out.report(excerpt.entries.as_slice(), |entries| report::history(out, entries));
    let shown = excerpt.entries.len();
    if excerpt.is_cut_short {
        let cure = if shown < HISTORY_ROWS { "raise --limit" } else { "name a node or router" };
        out.aside(format_args!(
            "older entries are left out, as the limit is {shown}; {cure} to see them"
        ));
    } else if let (Some(since), Some(kept_since)) = (since, excerpt.kept_since)
        && since < kept_since
    {
        out.aside(format_args!(
            "entries before {kept_since} are no longer kept; raise the setting `history` to keep more"
        ));
    }
}

fn pause(client: &Client, wait: bool, out: &Output) -> Result<(), Failure> {
    let mut status = ask!(client, Request::Pause, Status)?;
    let mut last_printed = None;
    loop {
        if !status.paused {
            return Err(Failure::Failed(
                "the agent was resumed during the wait; see who did it with `pointsman history`"
                    .into(),
            ));
        }
        let in_flight: usize = status.lanes().map(|(_, lane)| lane.in_flight).sum();
        if last_printed.replace(in_flight) != Some(in_flight) {
            out.line(format_args!("paused, with {in_flight} operations in flight"));
        }
        if !wait || in_flight == 0 {
            out.report(&status, |_| ());
            return Ok(());
        }
        sleep(super::node::TICK);
        status = ask!(client, Request::Status, Status)?;
    }
}
