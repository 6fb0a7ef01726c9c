//! `pointsman router`.

use std::thread::sleep;

use super::node::TICK;
use super::output::Output;
use super::{agent, ask, report};
use crate::api::{Failure, Request, RouterAction, RouterReport, RouterRequest, RouterResult};
use crate::control::Client;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::router::State;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the routers
    List,
    /// Show one router
    Show { router: String },
    /// Say what is wrong with a router, what was tried, and what to do next
    Explain { router: String },
    /// Read routers now, and repair what their budget allows
    Update(Routers),
    /// Clear the counters and the cooldown, and look again
    Reset(Routers),
    /// Have Nova rebuild a router's VM, which keeps its ports; its disk is lost
    Rebuild {
        router: String,
        /// The image to rebuild it with, by id or name
        #[arg(long)]
        image: Option<String>,
        /// Wait until the rebuild has ended, and fail unless the router is configured
        #[arg(long)]
        wait: bool,
    },
    /// Stop the agent from changing routers, even after a restart
    Debug(Routers),
    /// Hand routers back after `debug`
    Manage(Routers),
    /// Allow the detaches that were held back: too many at once, or of a port that Nova may delete
    Approve(Routers),
    /// Say that the guest has a port whose attach failed, as it does after a hard reboot
    Confirm(Routers),
}

#[derive(clap::Args)]
pub struct Routers {
    #[arg(value_name = "ROUTER", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<String>,
    /// Every router
    #[arg(long)]
    all: bool,
    /// Wait until the agent has finished with the routers, and fail unless they are configured
    #[arg(long)]
    wait: bool,
}

fn show(client: &Client, name: &str) -> Result<RouterReport, Failure> {
    let reports =
        ask!(client, Request::Router(RouterRequest::Show { name: name.into() }), Routers)?;
    reports.into_iter().next().ok_or(Failure::Failed(format!("there is no router {name}")))
}

impl Command {
    pub fn run(&self, client: &Client, out: &Output) -> Result<(), Failure> {
        let each = |routers: &Routers, action| {
            act(client, (!routers.all).then(|| routers.names.clone()), &action, routers.wait, out)
        };
        match self {
            Self::List => ask!(client, Request::Router(RouterRequest::List), Routers)
                .map(|all| out.report(all.as_slice(), |all| report::routers(out, all))),
            Self::Show { router } => show(client, router)
                .map(|shown| out.report(&shown, |shown| report::router(out, shown))),
            Self::Explain { router } => agent::explain(
                client,
                Request::Router(RouterRequest::Explain { name: router.clone() }),
                out,
            ),
            Self::Update(routers) => each(routers, RouterAction::Update),
            Self::Reset(routers) => each(routers, RouterAction::Reset),
            Self::Debug(routers) => each(routers, RouterAction::Debug),
            Self::Manage(routers) => each(routers, RouterAction::Manage),
            Self::Approve(routers) => each(routers, RouterAction::Approve),
            Self::Confirm(routers) => each(routers, RouterAction::Confirm),
            Self::Rebuild { router, image, wait } => act(
                client,
                Some(vec![router.clone()]),
                &RouterAction::Rebuild { image: image.clone() },
                *wait,
                out,
            ),
        }
    }
}

fn act(
    client: &Client,
    names: Option<Vec<String>>,
    action: &RouterAction,
    wait: bool,
    out: &Output,
) -> Result<(), Failure> {
    let submit = |names| {
        ask!(
            client,
            Request::Router(RouterRequest::Act { names, action: action.clone() }),
            RouterResults
        )
    };
    let mut read_error = None;
    let mut results: Vec<RouterResult> = submit(names)?;
    if results.is_empty() {
        out.aside(format_args!("{} applies to no router, so nothing was done", action.name()));
    }
    for index in 0..results.len() {
        while wait && results[index].outcome == Outcome::Busy {
            sleep(TICK);
            offer_again(&mut results[index..], &submit)?;
        }
        let result = &mut results[index];
        // Whether a VM can be rebuilt is known only after its preflight check.
        let is_followed = wait || matches!(action, RouterAction::Rebuild { .. });
        if !is_followed || !result.outcome.is_pending() {
            continue;
        }
        // Whoever took the request for lost might repeat a rebuild.
        let ending =
            follow(client, &result.router, action, wait).map_err(|failure| match failure {
                Failure::Unreachable(why) | Failure::Busy(why) => Failure::Unreachable(format!(
                    "the request was accepted and stands, but cannot be followed: {why}"
                )),
                other => other,
            })?;
        let verdict = match ending {
            Ending::Begun => continue,
            Ending::Ended(verdict) => verdict,
            Ending::Unreadable(verdict) => {
                read_error.get_or_insert(format!("router {}: {}", result.router, verdict.reason));
                verdict
            }
        };
        result.outcome = verdict.outcome;
        result.reason = verdict.reason;
    }
    out.report(&results, |results| {
        out.table(
            None,
            results.iter().map(|result| {
                [result.router.clone(), result.outcome.to_string(), result.reason.clone()]
            }),
        )
    });
    if let Some(error) = read_error {
        return Err(Failure::Unreachable(error));
    }
    report::verdict("router", results.iter().map(|result| result.outcome))
}

/// Offers the routers that found the queue full again, many at a time, since each request may cost a
/// sweep. It stops at the first part that does not fit.
fn offer_again(
    results: &mut [RouterResult],
    submit: &impl Fn(Option<Vec<String>>) -> Result<Vec<RouterResult>, Failure>,
) -> Result<(), Failure> {
    let mut busy = results.iter_mut().filter(|result| result.outcome == Outcome::Busy);
    let mut size = 1;
    loop {
        let part: Vec<&mut RouterResult> = busy.by_ref().take(size).collect();
        if part.is_empty() {
            return Ok(());
        }
        let answers = submit(Some(part.iter().map(|result| result.router.clone()).collect()))?;
        let is_full = answers.iter().any(|answer| answer.outcome == Outcome::Busy);
        for (result, answer) in part.into_iter().zip(answers) {
            *result = answer;
        }
        if is_full {
            return Ok(());
        }
        size *= 16;
    }
}

/// Why the command has stopped following a request.
enum Ending {
    /// A rebuild is under way, and the operator does not wait for it.
    Begun,
    Ended(Verdict),
    /// A reading that began after the request has failed.
    Unreadable(Verdict),
}

fn follow(
    client: &Client,
    name: &str,
    action: &RouterAction,
    wait: bool,
) -> Result<Ending, Failure> {
    let is_rebuild = matches!(action, RouterAction::Rebuild { .. });
    loop {
        let router = show(client, name)?;
        if is_rebuild && let Some(why) = &router.not_escalated {
            let verdict = Outcome::Refused.because(format!("not rebuilt: {why}"));
            return Ok(match router.read_error {
                Some(_) => Ending::Unreadable(verdict),
                None => Ending::Ended(verdict),
            });
        }
        if !wait && router.state == State::Replacing && !router.working {
            return Ok(Ending::Begun);
        }
        if let Some(error) = &router.read_error {
            let reason = format!(
                "it cannot be read ({error}); the agent keeps trying, so check `router show` later"
            );
            return Ok(Ending::Unreadable(Outcome::Unknown.because(reason)));
        }
        if !is_making_progress(client, &router)? {
            return Ok(Ending::Ended(match router.state {
                // The request has had a reading of its own, so an earlier sweep's error is out of date.
                State::Configured
                    if router.reason.is_empty()
                        || router.reason.starts_with("the last reading failed") =>
                {
                    Outcome::Succeeded.because(router.state.to_string())
                }
                State::Configured => {
                    Outcome::Failed.because(format!("configured, but {}", router.reason))
                }
                state => Outcome::Failed.because(format!("{state}: {}", router.reason)),
            }));
        }
        sleep(TICK);
    }
}

fn is_making_progress(client: &Client, router: &RouterReport) -> Result<bool, Failure> {
    match router.state {
        _ if router.working => Ok(true),
        State::ConfigureVm | State::ReplugVm | State::Rebooting | State::Replacing => {
            let status = ask!(client, Request::Status, Status)?;
            Ok(!status.paused && !status.dry_run)
        }
        _ => Ok(false),
    }
}
