//! The node commands that only read, and so also work with no agent.

use super::select::Selector;
use crate::api::{Failure, NodeRequest, Request};
use crate::cli::direct::Backend;
use crate::cli::output::Output;
use crate::cli::{ask, report};
use crate::time::{Time, format_duration};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List nodes, with their queued and running jobs
    List(Selector),
    /// Show one node
    Show { node: String },
    /// Say what is wrong with a node, what was tried, and what to do next
    Explain { node: String },
}

impl Command {
    pub fn run(&self, backend: &Backend, out: &Output) -> Result<(), Failure> {
        match self {
            Self::List(selector) => {
                let request = NodeRequest::List { filter: selector.filter(), fresh: false };
                let nodes = ask!(backend, Request::Node(request), Nodes)?;
                warn_if_stale(nodes.iter().map(|node| node.read_at).max(), backend, out);
                out.report(nodes.as_slice(), |nodes| report::nodes(out, nodes));
            }
            Self::Show { node } => {
                for node in
                    ask!(backend, Request::Node(NodeRequest::Show { name: node.clone() }), Nodes)?
                {
                    warn_if_stale(Some(node.read_at), backend, out);
                    out.report(&node, |node| report::node(out, node));
                }
            }
            Self::Explain { node } => {
                let request = NodeRequest::Explain { name: node.clone(), tool: backend.tool() };
                let mut explanation = ask!(backend, Request::Node(request), Explanation)?;
                if let Backend::Direct(_) = backend {
                    // Only the agent knows its counters.
                    explanation.budget.clear();
                }
                out.report(&explanation, |explanation| report::explanation(out, explanation));
            }
        }
        Ok(())
    }
}

/// The agent answers from memory when Ironic does not.
fn warn_if_stale(read_at: Option<Time>, backend: &Backend, out: &Output) {
    let age = read_at.map(|time| Time::now() - time).unwrap_or_default();
    if matches!(backend, Backend::Agent(_)) && age > 2 * crate::limits::FRESH_ANSWER_WAIT {
        let age = format_duration(age);
        out.aside(format_args!(
            "pointsman: this was read from Ironic {age} ago; see `pointsman status`"
        ));
    }
}
