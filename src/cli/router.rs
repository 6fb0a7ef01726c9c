//! `pointsman router`.

use std::thread::sleep;

use super::node::TICK;
use super::output::Output;
use super::{agent, ask, report};
use crate::api::{Failure, Request, RouterAction, RouterReport, RouterRequest, RouterResult};
use crate::control::Client;
use crate::outcome::Outcome;
use crate::routers::rules::record::State;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the routers
    List,
    /// Show one router
    Show { router: String },
    /// Say what is wrong with a router, what was tried, and what to do next
    Explain { router: String },
    /// Look at routers now, and mend what their budget allows
    Update(Routers),
    /// Clear the counters and the cooldown, and look again
    Reset(Routers),
    /// Replace a router's VM with a new one on the same ports; its disk is lost
    Rebuild {
        router: String,
        /// The new VM's image, by id or name
        #[arg(long)]
        image: Option<String>,
        /// Return when the router has come to rest, and fail unless it is configured
        #[arg(long)]
        wait: bool,
    },
    /// Keep the agent's hands off routers, even after a restart
    Debug(Routers),
    /// Hand routers back after `debug`
    Manage(Routers),
    /// Allow the detaches that were held back because they were so many
    Approve(Routers),
}

#[derive(clap::Args)]
pub struct Routers {
    #[arg(value_name = "ROUTER", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<String>,
    /// Every router
    #[arg(long)]
    all: bool,
    /// Return when the routers have come to rest, and fail unless they are configured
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
        let each = |it: &Routers, action| {
            act(client, (!it.all).then(|| it.names.clone()), &action, it.wait, out)
        };
        match self {
            Self::List => ask!(client, Request::Router(RouterRequest::List), Routers)
                .map(|all| out.report(all.as_slice(), |all| report::routers(out, all))),
            Self::Show { router } => {
                show(client, router).map(|it| out.report(&it, |it| report::router(out, it)))
            }
            Self::Explain { router } => agent::explain(
                client,
                Request::Router(RouterRequest::Explain { name: router.clone() }),
                out,
            ),
            Self::Update(it) => each(it, RouterAction::Update),
            Self::Reset(it) => each(it, RouterAction::Reset),
            Self::Debug(it) => each(it, RouterAction::Debug),
            Self::Manage(it) => each(it, RouterAction::Manage),
            Self::Approve(it) => each(it, RouterAction::Approve),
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
    let is_rebuild = matches!(action, RouterAction::Rebuild { .. });
    let mut results: Vec<RouterResult> = submit(names)?;
    for result in &mut results {
        while wait && result.outcome == Outcome::Busy {
            sleep(TICK);
            *result = submit(Some(vec![result.router.clone()]))?.pop().unwrap_or(result.clone());
        }
        // Whether a VM can be rebuilt is known only once it has been examined.
        while (wait || is_rebuild) && result.outcome.is_pending() {
            // Whoever took the request for lost might repeat a rebuild.
            let router = show(client, &result.router).map_err(|failure| match failure {
                Failure::Unreachable(why) | Failure::Busy(why) => Failure::Unreachable(format!(
                    "the request was accepted and stands, but cannot be followed: {why}"
                )),
                other => other,
            })?;
            let is_moving = router.working
                || matches!(
                    router.state,
                    State::ConfigureVm | State::ReplugVm | State::Rebooting | State::Replacing
                );
            let is_paused = || {
                ask!(client, Request::Status, Status)
                    .is_ok_and(|status| status.paused || status.dry_run)
            };
            (result.outcome, result.reason) = match router.not_escalated.filter(|_| is_rebuild) {
                Some(why) => (Outcome::Refused, format!("not rebuilt: {why}")),
                None if !wait && router.state == State::Replacing => break,
                None if is_moving && (router.working || !is_paused()) => {
                    sleep(TICK);
                    continue;
                }
                None if router.state == State::Configured => {
                    (Outcome::Succeeded, router.state.to_string())
                }
                None => (Outcome::Failed, format!("{}: {}", router.state, router.reason)),
            };
        }
    }
    out.report(&results, |results| {
        out.table(
            None,
            results.iter().map(|it| [it.router.clone(), it.outcome.to_string(), it.reason.clone()]),
        )
    });
    report::verdict("router", results.iter().map(|result| result.outcome))
}
