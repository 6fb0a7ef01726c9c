//! Which nodes a command is about.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clap::Args;

use super::columns;
use super::condition::{Condition, glob};
use super::input;
use super::list::List;
use crate::api::{Failure, Filter, NodeReport, NodeRequest, Request, Target};
use crate::cli::ask;
use crate::cli::direct::Backend;
use crate::cli::output::Output;
use crate::control::Client;
use crate::model::State;
use crate::text;

const HEADING: &str = "Selecting nodes";

#[derive(Args)]
pub struct Selector {
    /// Only nodes in this provision state
    #[arg(long, visible_alias = "state", value_name = "STATE", value_parser = state, help_heading = HEADING)]
    provision_state: Option<State>,
    /// Only nodes of this resource class
    #[arg(long, value_name = "CLASS", help_heading = HEADING)]
    resource_class: Option<String>,
    /// Only nodes of this conductor group; :default is the group with no name
    #[arg(long, value_name = "GROUP", value_parser = group, help_heading = HEADING)]
    conductor_group: Option<String>,
    /// Only nodes of this shard
    #[arg(long, help_heading = HEADING)]
    shard: Option<String>,
    /// Only nodes whose field has this value, such as extra.rack=r4. Also FIELD!=VALUE, globs, and several values with commas
    #[arg(long = "where", value_name = "FIELD=VALUE", help_heading = HEADING)]
    conditions: Vec<Condition>,
}

#[derive(Args)]
pub struct Selection {
    /// Names, UUIDs or globs such as 'r4-*'; - reads them from standard input
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// A list: one node on each line, a CSV with a header, or the output of `baremetal node list`; - is standard input
    #[arg(long, short, help_heading = HEADING)]
    file: Vec<PathBuf>,
    #[command(flatten)]
    selector: Selector,
}

/// How the nodes of a command were chosen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chosen {
    /// The operator typed each name.
    ByName,
    /// By a glob, a list, a filter or a batch, so the operator may not know them all.
    Indirectly,
}

fn state(text: &str) -> Result<State, String> {
    let loose = |text: &str| text.to_lowercase().replace(['_', '-', ' '], "");
    State::KNOWN.iter().find(|state| loose(state.as_str()) == loose(text)).cloned().ok_or_else(
        || {
            let names = || State::KNOWN.iter().map(State::as_str);
            text::suggest(text, names()).map_or_else(
                || format!("the states are {}", names().collect::<Vec<_>>().join(", ")),
                |meant| format!("did you mean \"{meant}\"?"),
            )
        },
    )
}

/// An empty name is refused: it is probably an unset shell variable, and would select most nodes.
fn group(text: &str) -> Result<String, String> {
    match text {
        "" => Err("it is empty; the group with no name is :default".into()),
        ":default" => Ok(String::new()),
        name => Ok(name.into()),
    }
}

/// No node's name can have these characters.
pub fn is_glob(word: &str) -> bool {
    word.contains(['*', '?', '['])
}

/// The nodes of `found` that a glob, a name or a UUID stands for. None at all is an error.
pub fn matching<'a>(word: &str, found: &'a [NodeReport]) -> Result<Vec<&'a NodeReport>, Failure> {
    let pattern = glob(word)
        .map_err(|error| Failure::Usage(format!("{word} is no valid glob: {}", error.msg)))?;
    let matches = |report: &&NodeReport| {
        pattern.matches(report.node.label()) || report.node.uuid.eq_ignore_ascii_case(word)
    };
    let nodes: Vec<_> = found.iter().filter(matches).collect();
    if nodes.is_empty() {
        return Err(Failure::Failed(format!("{word} matches no node; see `pointsman node list`")));
    }
    Ok(nodes)
}

impl Selector {
    pub fn is_set(&self) -> bool {
        !self.conditions.is_empty() || self.filter(&[]) != Filter::default()
    }

    /// The nodes that match, with `columns` as far as a listing has them.
    pub fn find(
        &self,
        backend: &Backend,
        columns: &[String],
        fresh: bool,
    ) -> Result<Vec<NodeReport>, Failure> {
        let request = NodeRequest::List {
            filter: self.filter(columns),
            fresh: fresh || !self.conditions.is_empty(),
        };
        let mut nodes = ask!(backend, Request::Node(request), Nodes)?;
        // With a typo in the field's name, `!=` would match every node.
        let is_unset = |it: &&Condition| {
            it.is_negated
                && columns::is_ironics(&it.field)
                && nodes.iter().all(|report| !report.fields.contains_key(&it.field))
        };
        if let Some(condition) = self.conditions.iter().find(is_unset).filter(|_| !nodes.is_empty())
        {
            return Err(Failure::Failed(format!(
                "--where {condition}: no node has a value for that field; check its name"
            )));
        }
        let meets = |report: &NodeReport, is_surveyed: bool| {
            let mut conditions =
                self.conditions.iter().filter(|it| columns::is_surveyed(&it.field) == is_surveyed);
            conditions.all(|it| it.holds_for(columns::cell(report, &it.field).as_deref()))
        };
        nodes.retain(|report| meets(report, false));
        columns::survey(&mut nodes, self.conditions.iter().map(|it| &it.field), backend)?;
        nodes.retain(|report| meets(report, true));
        Ok(nodes)
    }

    /// Fails if `--where` matches nothing, since that is most likely a typo.
    pub fn require_match(&self, found: &[NodeReport]) -> Result<(), Failure> {
        if found.is_empty() && !self.conditions.is_empty() {
            let conditions =
                Vec::from_iter(self.conditions.iter().map(ToString::to_string)).join(" and ");
            return Err(Failure::Failed(format!(
                "--where {conditions} matches no node; check the field and its value"
            )));
        }
        Ok(())
    }

    fn filter(&self, columns: &[String]) -> Filter {
        let Self { provision_state, resource_class, conductor_group, shard, conditions } = self;
        Filter {
            provision_state: provision_state.clone(),
            resource_class: resource_class.clone(),
            conductor_group: conductor_group.clone(),
            shard: shard.clone(),
            columns: columns::to_list(conditions.iter().map(|it| &it.field).chain(columns)),
        }
    }
}

impl Selection {
    pub fn names(&self, client: &Client, out: &Output) -> Result<Vec<String>, Failure> {
        Ok(self.targets(None, client, out)?.0.into_iter().map(|target| target.node).collect())
    }

    /// The state in which the nodes are selected, if they are selected by one.
    pub fn state(&self) -> Option<State> {
        self.selector.provision_state.clone()
    }

    /// The selected nodes: those that pass all of the names and lists, the manifest and the
    /// filters.
    pub fn targets(
        &self,
        manifest: Option<Vec<Target>>,
        client: &Client,
        out: &Output,
    ) -> Result<(Vec<Target>, Chosen), Failure> {
        let (piped, mut names): (Vec<String>, Vec<String>) =
            self.nodes.iter().cloned().partition(|name| name == "-");
        let lists: Vec<PathBuf> =
            self.file.iter().cloned().chain(piped.first().map(Into::into)).collect();
        let is_named = !self.nodes.is_empty() || !lists.is_empty();
        let is_filtered = self.selector.is_set();
        for path in &lists {
            names.extend(read_list(path, client, out)?);
        }
        let has_glob = names.iter().any(|name| is_glob(name));
        let mut found = Vec::new();
        if is_filtered || has_glob {
            found = self.selector.find(&Backend::Agent(client.clone()), &[], true)?;
            self.selector.require_match(&found)?;
        }
        let mut named = Vec::new();
        for name in names {
            if is_glob(&name) {
                named.extend(
                    matching(&name, &found)?
                        .into_iter()
                        .map(|report| report.node.label().to_owned()),
                );
            } else {
                named.push(name);
            }
        }
        let fleet = || {
            let everything = NodeRequest::List { filter: Filter::default(), fresh: true };
            ask!(client, Request::Node(everything), Nodes).map(|reports| other_names(&reports))
        };
        let plain = |node: String| Target { node, ..Target::default() };
        let mut targets: Option<Vec<Target>> = match manifest {
            Some(entries) if is_named => {
                let entries: BTreeMap<String, Target> =
                    entries.into_iter().map(|entry| (text::node_key(&entry.node), entry)).collect();
                let lacks = |node: &str| {
                    Failure::Usage(format!("the manifest has no entry for {node}; add one"))
                };
                // A list may give UUIDs where the manifest has names, or the other way round.
                let are_all_there =
                    named.iter().all(|node| entries.contains_key(&text::node_key(node)));
                let other_name = if are_all_there { BTreeMap::new() } else { fleet()? };
                let entry = |node: &String| {
                    let key = text::node_key(node);
                    let entry = entries.get(&key).or_else(|| entries.get(other_name.get(&key)?));
                    entry.cloned().ok_or_else(|| lacks(node))
                };
                Some(named.iter().map(entry).collect::<Result<_, _>>()?)
            }
            manifest => manifest.or(is_named.then(|| named.into_iter().map(plain).collect())),
        };
        if is_filtered {
            let known: BTreeSet<&str> =
                found.iter().flat_map(|report| [&*report.node.uuid, report.node.label()]).collect();
            let targets = targets.get_or_insert_with(|| {
                found.iter().map(|report| plain(report.node.uuid.to_string())).collect()
            });
            let left_out: Vec<Target> = targets
                .extract_if(.., |target| !known.contains(text::node_key(&target.node).as_str()))
                .collect();
            let existing = if left_out.is_empty() { BTreeMap::new() } else { fleet()? };
            for target in left_out {
                if !existing.contains_key(&text::node_key(&target.node)) {
                    return Err(Failure::Failed(format!(
                        "{} matches no node, so nothing was done",
                        target.node
                    )));
                }
                out.aside(format_args!(
                    "{} is left out: it is not among the nodes that match",
                    target.node
                ));
            }
        }
        let nothing = "name the nodes, or select them with --file, --where, --provision-state, --resource-class, --conductor-group or --shard";
        let targets = targets.ok_or(Failure::Usage(nothing.into()))?;
        let are_all_typed = is_named && !has_glob && lists.is_empty();
        Ok((targets, if are_all_typed { Chosen::ByName } else { Chosen::Indirectly }))
    }
}

/// Each node's name by its UUID, and its UUID by its name.
fn other_names(reports: &[NodeReport]) -> BTreeMap<String, String> {
    let pairs =
        reports.iter().map(|report| (report.node.uuid.to_string(), report.node.label().to_owned()));
    pairs.flat_map(|(uuid, name)| [(uuid.clone(), name.clone()), (name, uuid)]).collect()
}

fn read_list(path: &Path, client: &Client, out: &Output) -> Result<Vec<String>, Failure> {
    let source = input::name(path);
    let list = List::parse(&input::read(path)?, &source).map_err(Failure::Usage)?;
    if list.has_further_words() {
        let request = NodeRequest::List { filter: Filter::default(), fresh: false };
        let fleet = ask!(client, Request::Node(request), Nodes)?;
        list.check_further_words(&fleet, &source).map_err(Failure::Usage)?;
    }
    for note in &list.notes {
        out.aside(note);
    }
    Ok(list.nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn states_may_be_spelt_loosely() {
        assert_eq!(state("Deploy_Failed"), Ok(State::DeployFailed));
        assert_eq!(state("availabel"), Err("did you mean \"available\"?".into()));
    }
}
