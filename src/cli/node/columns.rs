//! The columns of `node list` and of `--where`: where each comes from, and how they are printed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::{Failure, NodeReport, NodeRequest, Request};
use crate::cli::ask;
use crate::cli::direct::Backend;
use crate::cli::output::{self, Output, progress_bar};
use crate::limits;
use crate::text::printable;

/// The columns that every report has, so that they need no further request.
const REPORTED: [&str; 17] = [
    "cause",
    "conductor_group",
    "driver",
    "fault",
    "health",
    "instance_uuid",
    "lessee",
    "maintenance",
    "name",
    "owner",
    "power_state",
    "protected",
    "provision_state",
    "resource_class",
    "retired",
    "shard",
    "uuid",
];
/// The columns that come from the agent's stored record of the machine.
const OF_RECORD: [&str; 3] = ["image", "image_evidence", "failures"];
/// The columns that need a request to Ironic for each node.
const SURVEYED: [&str; 4] = ["cleaning", "bios", "bmc", "serial"];

/// Normalises a column's name as typed: its case, its separators, and aliases such as `state`.
pub fn name(text: &str) -> Result<String, String> {
    let field = super::options::field(text)?;
    // What follows the first dot is the operator's own key, as in `extra.Rack`, and stays as typed.
    let (top, rest) = field.split_at(field.find('.').unwrap_or(field.len()));
    Ok(match top.to_lowercase().replace([' ', '-'], "_").as_str() {
        "node" => "name".into(),
        "state" => "provision_state".into(),
        "power" => "power_state".into(),
        top => format!("{top}{rest}"),
    })
}

pub fn is_surveyed(column: &str) -> bool {
    SURVEYED.contains(&column)
}

/// Whether the column is a field of Ironic's that a report has only on request, in `fields`.
pub fn is_ironics(column: &str) -> bool {
    !REPORTED.contains(&column) && !OF_RECORD.contains(&column) && !is_surveyed(column)
}

/// What a listing has to be asked for, so that it has `columns`.
pub fn to_list<'a>(columns: impl Iterator<Item = &'a String>) -> Vec<String> {
    let listed =
        columns.filter(|column| is_ironics(column) || OF_RECORD.contains(&column.as_str()));
    listed.map(|column| column.replace("image_evidence", "image")).collect()
}

pub fn cell(report: &NodeReport, column: &str) -> Option<String> {
    if is_ironics(column) {
        return report.fields.get(column).cloned();
    }
    match json!(report)[column].take() {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    }
}

/// Reads those of `columns` that cost a request for each node.
pub fn survey<'a>(
    nodes: &mut [NodeReport],
    columns: impl Iterator<Item = &'a String>,
    backend: &Backend,
) -> Result<(), Failure> {
    let columns: Vec<String> = columns.filter(|column| is_surveyed(column)).cloned().collect();
    if columns.is_empty() {
        return Ok(());
    }
    let bar = progress_bar(format!("reading {}", columns.join(", ")), nodes.len() as u64);
    for part in nodes.chunks_mut(limits::SURVEY_NODES) {
        let uuids = part.iter().map(|report| report.node.uuid.to_string()).collect();
        for found in ask!(
            backend,
            Request::Node(NodeRequest::Survey { uuids, columns: columns.clone() }),
            Nodes
        )? {
            if let Some(NodeReport { machine, .. }) =
                part.iter_mut().find(|it| it.node.uuid == found.node.uuid)
            {
                let found = found.machine;
                (machine.cleaning, machine.bios, machine.bmc, machine.serial) =
                    (found.cleaning, found.bios, found.bmc, found.serial);
            }
        }
        bar.inc(part.len() as u64);
    }
    bar.finish_and_clear();
    Ok(())
}

/// Rows under a header. A cell that is `None` has no value.
pub struct Table {
    header: Vec<String>,
    rows: Vec<Vec<Option<String>>>,
}

impl Table {
    pub fn of_nodes(nodes: &[NodeReport], columns: &[String]) -> Self {
        let row = |report| columns.iter().map(|column| cell(report, column)).collect();
        Self { header: columns.to_vec(), rows: nodes.iter().map(row).collect() }
    }

    /// Each different row once, with how often it comes, the most frequent first.
    pub fn counted(self) -> Self {
        let mut counts: BTreeMap<_, usize> = BTreeMap::new();
        self.rows.into_iter().for_each(|row| *counts.entry(row).or_default() += 1);
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let with_count =
            |(row, count): (Vec<_>, usize)| [row, vec![Some(count.to_string())]].concat();
        Self {
            header: [self.header, vec!["count".into()]].concat(),
            rows: counts.into_iter().map(with_count).collect(),
        }
    }

    pub fn print(&self, as_csv: bool, out: &Output) {
        let value = |(column, cell): (&String, &Option<String>)| {
            let is_typed = ["count", "failures", "maintenance", "protected", "retired"]
                .contains(&column.as_str());
            let typed =
                cell.as_ref().filter(|_| is_typed).and_then(|text| text.parse::<Value>().ok());
            (column.clone(), typed.unwrap_or(json!(cell)))
        };
        let objects: Vec<Value> =
            self.rows.iter().map(|row| self.header.iter().zip(row).map(value).collect()).collect();
        out.report(&objects, |_| {
            if as_csv {
                return out.raw(&self.to_csv());
            }
            let header = self.header.iter().map(|column| column.to_uppercase()).collect();
            let rows = self
                .rows
                .iter()
                .map(|row| row.iter().map(|cell| cell.clone().unwrap_or("-".into())).collect());
            out.lines(output::align([header].into_iter().chain(rows).collect()));
        });
    }

    fn to_csv(&self) -> String {
        // A spreadsheet would run a cell that begins like a formula.
        let quote = |cell: &str| {
            let cell = printable(cell);
            let guard = if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
            if cell.contains([',', ';', '"']) {
                format!("\"{guard}{}\"", cell.replace('"', "\"\""))
            } else {
                format!("{guard}{cell}")
            }
        };
        let header = self.header.iter().cloned().map(Some).collect();
        let line = |row: &Vec<Option<String>>| {
            Vec::from_iter(row.iter().map(|cell| quote(cell.as_deref().unwrap_or_default())))
                .join(",")
                + "\n"
        };
        [&header].into_iter().chain(&self.rows).map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_text_in_a_spreadsheet() {
        let rows =
            ["=cmd()", " @a,\"b\"", "x\ny", "x\ny"].map(|cell| vec![Some(cell.into())]).into();
        let csv = Table { header: vec!["note".into()], rows }.counted().to_csv();
        assert_eq!(csv.lines().skip(2).collect::<Vec<_>>(), ["\"' @a,\"\"b\"\"\",1", "'=cmd(),1"]);
        assert_eq!(csv.lines().count(), 4);
    }
}
