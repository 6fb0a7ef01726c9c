//! `pointsman hook`.

use super::ask;
use super::output::Output;
use crate::api::{Failure, NodeRequest, Request};
use crate::config::Hook;
use crate::control::Client;

#[derive(clap::Args)]
pub struct Args {
    /// The name of a [hooks.NAME] section
    name: String,
    /// Which of its hooks
    hook: Hook,
    /// The node to run it for
    node: String,
}

pub fn run(Args { name, hook, node }: &Args, client: &Client, out: &Output) -> Result<(), Failure> {
    let request = NodeRequest::TryHook { hooks: name.clone(), hook: *hook, name: node.clone() };
    let run = ask!(client, Request::Node(request), HookRun)?;
    out.report(&run, |run| out.lines(run.last_lines.clone()));
    match run.error {
        Some(error) => Err(Failure::Failed(format!("the {hook} hook failed: {error}"))),
        None => Ok(()),
    }
}
