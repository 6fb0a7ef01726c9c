//! The node commands that only read, and so also work with no agent.

use std::collections::BTreeSet;

use super::columns::{self, Table};
use super::record;
use super::select::{Selector, matching};
use crate::api::{Failure, NodeRequest, Request};
use crate::cli::direct::Backend;
use crate::cli::output::Output;
use crate::cli::{ask, report};
use crate::time::{Time, format_duration};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List nodes, with their queued and running jobs
    List {
        /// Names, UUIDs or globs such as 'r4-*'
        #[arg(value_name = "NODE")]
        nodes: Vec<String>,
        /// Print only the names, for the next command to read
        #[arg(long, short = 'q')]
        names: bool,
        /// Print these columns: any field of Ironic's, and image, cleaning, health, bios, bmc, serial and failures
        #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = columns::name, conflicts_with = "names")]
        columns: Vec<String>,
        /// Print how many nodes have each value of this column
        #[arg(long, value_name = "FIELD", value_delimiter = ',', value_parser = columns::name, conflicts_with_all = ["names", "columns"])]
        count_by: Vec<String>,
        /// Print CSV
        #[arg(long, conflicts_with = "names")]
        csv: bool,
        #[command(flatten)]
        selector: Selector,
    },
    /// Show one node
    Show { node: String },
    /// Print a machine's life: its deploys, its cleanings with their steps, and its failures
    Record {
        /// Names, UUIDs or globs. A deleted node, and a former name, work too
        #[arg(value_name = "NODE", required = true)]
        nodes: Vec<String>,
    },
    /// Say what is wrong with a node, what was tried, and what to do next
    Explain { node: String },
}

impl Command {
    pub fn run(&self, backend: &Backend, out: &Output) -> Result<(), Failure> {
        match self {
            Self::Record { nodes } => record::print(nodes, backend, out)?,
            Self::List { nodes: words, names, columns, count_by, csv, selector } => {
                let mut shown = [&columns[..], count_by].concat();
                let is_plain = shown.is_empty() && !*csv;
                if shown.is_empty() && *csv {
                    shown = [
                        "name",
                        "uuid",
                        "provision_state",
                        "power_state",
                        "maintenance",
                        "retired",
                    ]
                    .map(String::from)
                    .into();
                } else if is_plain && out.json {
                    shown.push("image".into());
                }
                let list = |fresh: bool| selector.find(backend, &shown, fresh || !is_plain);
                let mut nodes = list(false)?;
                selector.require_match(&nodes)?;
                // An empty list has no `read_at` to warn by, and a stale one could pass for "no
                // node has failed". So Ironic is read again.
                if nodes.is_empty() && matches!(backend, Backend::Agent(_)) {
                    nodes = list(true)?;
                }
                if !words.is_empty() {
                    let mut wanted = BTreeSet::new();
                    for word in words {
                        wanted.extend(
                            matching(word, &nodes)?
                                .into_iter()
                                .map(|report| report.node.uuid.clone()),
                        );
                    }
                    nodes.retain(|report| wanted.contains(&report.node.uuid));
                }
                warn_if_stale(nodes.iter().map(|node| node.read_at).max(), backend, out);
                if !is_plain {
                    columns::survey(&mut nodes, shown.iter(), backend)?;
                    let table = Table::of_nodes(&nodes, &shown);
                    if count_by.is_empty() { table } else { table.counted() }.print(*csv, out);
                    return Ok(());
                }
                out.report(nodes.as_slice(), |nodes| {
                    if *names {
                        out.lines(nodes.iter().map(|report| report.node.label().into()).collect());
                    } else {
                        report::nodes(out, nodes);
                    }
                });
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

/// Warns of old data: while Ironic does not answer, the agent replies from its cache.
fn warn_if_stale(read_at: Option<Time>, backend: &Backend, out: &Output) {
    let age = read_at.map(|time| Time::now() - time).unwrap_or_default();
    if matches!(backend, Backend::Agent(_)) && age > 2 * crate::limits::FRESH_ANSWER_WAIT {
        let age = format_duration(age);
        out.aside(format_args!(
            "pointsman: this was read from Ironic {age} ago; see `pointsman status`"
        ));
    }
}
