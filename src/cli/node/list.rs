//! Lists of nodes, as people and programs save them. No node that a list names is dropped in silence.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::parse;
use crate::api::NodeReport;
use crate::limits::{INPUT_NODES, TITLE_LINES};
use crate::model::State;
use crate::text::{is_uuid, node_key};

/// The headings of the column that has the nodes, as [`heading`] spells them. The earlier wins.
const UUID_HEADINGS: [&str; 2] = ["nodeuuid", "uuid"];
const NAME_HEADINGS: [&str; 9] =
    ["node", "nodes", "nodename", "name", "names", "hostname", "host", "server", "servername"];

const SEPARATORS: [u8; 4] = *b",;\t|";
const ONE_NODE: &str = "put one node on each line, with # before a title; or give the columns a \
    header, with `name` or `uuid` above the nodes";

#[derive(Debug, Default, PartialEq)]
pub struct List {
    pub nodes: Vec<String>,
    /// What was passed over, for the operator to see.
    pub notes: Vec<String>,
    /// The lines of a list without a header that have further words: number, node and words.
    further: Vec<(usize, String, String)>,
}

/// The first row of a table.
struct Header {
    separator: u8,
    cells: csv::StringRecord,
    uuid: Option<usize>,
    name: Option<usize>,
}

impl List {
    /// `source` names the text in errors and notes.
    pub fn parse(text: &str, source: &str) -> Result<Self, String> {
        // Files that were joined have a byte order mark in the middle.
        let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "");
        let mut list = Self::default();
        let first =
            text.lines().map(without_comment).find(|line| !line.is_empty()).unwrap_or_default();
        if first.starts_with(['[', '{']) || first.starts_with("- ") || first == "---" {
            let document =
                parse::document(&text, Path::new(""), source).map_err(|why| why.to_string())?;
            list.add_document(&document).map_err(|why| format!("{source}: {why}"))?;
        } else {
            list.add_text(&text).map_err(|(line, why)| format!("{source}:{line}: {why}"))?;
        }
        for note in &mut list.notes {
            *note = format!("{source}:{note}");
        }
        Ok(list)
    }

    pub fn has_further_words(&self) -> bool {
        !self.further.is_empty()
    }

    /// Further words on a line are the columns of `-f value`, unless one of them is another node.
    pub fn check_further_words(&self, fleet: &[NodeReport], source: &str) -> Result<(), String> {
        let mut uuids = BTreeMap::<&str, &str>::new();
        for NodeReport { node, .. } in fleet {
            uuids.extend([(&*node.uuid, &*node.uuid), (node.label(), &*node.uuid)]);
        }
        let uuid_of = |word: &str| uuids.get(node_key(bare(word)).as_str());
        for (line, node, words) in &self.further {
            if words
                .split_whitespace()
                .filter_map(uuid_of)
                .any(|other| Some(other) != uuid_of(node))
            {
                return Err(format!(
                    "{source}:{line}: this line names several nodes; put one node on each line"
                ));
            }
        }
        Ok(())
    }

    fn add(&mut self, node: &str) -> Result<(), String> {
        if node.is_empty() || !node.chars().all(|c| c.is_alphanumeric() || "-._~".contains(c)) {
            return Err(ONE_NODE.into());
        }
        if self.nodes.len() == INPUT_NODES {
            return Err(format!("there are more than {INPUT_NODES} nodes; split the list up"));
        }
        self.nodes.push(node.into());
        Ok(())
    }

    /// `-f json`, `-f yaml`, our own `--json`, or a plain list of names.
    fn add_document(&mut self, document: &Value) -> Result<(), String> {
        let items = document.get("nodes").unwrap_or(document).as_array();
        for (number, item) in (1..).zip(items.ok_or("write a list of nodes")?) {
            let item = item.get("node").unwrap_or(item);
            let field = |wanted: &&str| {
                let mut fields = item.as_object()?.iter();
                fields
                    .find(|(key, value)| heading(key) == *wanted && !value.is_null())
                    .map(|(_, value)| value)
            };
            match UUID_HEADINGS.iter().chain(&NAME_HEADINGS).find_map(field).unwrap_or(item) {
                Value::String(node) => self.add(node),
                Value::Number(node) => self.add(&node.to_string()),
                _ => Err("it has no `uuid` or `name`; add one".into()),
            }
            .map_err(|why| format!("entry {number}: {why}"))?;
        }
        Ok(())
    }

    fn add_text(&mut self, text: &str) -> Result<(), (usize, String)> {
        let mut titles = Vec::new();
        let mut may_be_plain_list = false;
        let mut start = 0;
        for (number, line) in (1..=TITLE_LINES).zip(text.split_inclusive('\n')) {
            start += line.len();
            let header = Header::parse(line);
            // After a line that names a node, a single word such as `host` is a node, not a header.
            if let Some(header) =
                header.filter(|header| header.cells.len() > 1 || !may_be_plain_list)
            {
                self.notes.extend(
                    titles
                        .iter()
                        .map(|line| format!("{line}: this is taken for a title, not for nodes")),
                );
                self.add_rows(&header, &text[start..], number)?;
                if header.cells.len() == 1 || self.nodes.is_empty() {
                    self.notes
                        .push(format!("{number}: this is taken for the header, not for a node"));
                }
                return Ok(());
            }
            let content = bare(without_comment(line));
            if !content.is_empty() && !is_rule(content) && !content.starts_with("sep=") {
                titles.push(number);
                may_be_plain_list |= Self::default().add_line(number, line).is_ok();
            }
        }
        for (number, line) in (1..).zip(text.lines()) {
            self.add_line(number, line).map_err(|why| (number, why))?;
        }
        Ok(())
    }

    /// `rows` follows the header, which is on line `header_line`.
    fn add_rows(
        &mut self,
        header: &Header,
        rows: &str,
        header_line: usize,
    ) -> Result<(), (usize, String)> {
        let mut reader = csv_reader(rows, header.separator);
        let mut row = csv::StringRecord::new();
        let mut rest = rows;
        let mut next_line = header_line + 1;
        while reader.read_record(&mut row).map_err(|error| (next_line, error.to_string()))? {
            let end = usize::try_from(reader.position().byte()).unwrap_or(usize::MAX);
            let written = rest.get(..end - (rows.len() - rest.len())).unwrap_or(rest);
            rest = &rest[written.len()..];
            let line = next_line + written.bytes().take_while(|&byte| byte == b'\n').count();
            next_line += written.matches('\n').count();
            if written.trim().contains('\n') && written.matches('"').count() % 2 == 1 {
                return Err((
                    line,
                    "a quote is not closed, and hides the rows below; close it".into(),
                ));
            }
            let content = bare(written);
            if content.is_empty() || is_rule(content) || row.iter().eq(&header.cells) {
                continue;
            }
            // In a column before the node's, `#3` may be a value.
            let is_value =
                row.len() == header.cells.len() && header.uuid != Some(0) && header.name != Some(0);
            if written.trim_start().starts_with('#') && !is_value {
                continue;
            }
            header.node(&row).and_then(|node| self.add(node)).map_err(|why| (line, why))?;
        }
        Ok(())
    }

    /// A node, and perhaps the further columns of `baremetal node list -f value`.
    fn add_line(&mut self, number: usize, line: &str) -> Result<(), String> {
        let line = bare(without_comment(line));
        if line.is_empty() || line.starts_with("```") {
            return Ok(());
        }
        let (node, words) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let (node, words) = (node.trim_matches(['"', '\'']), words.trim_start());
        self.add(node)?;
        let Some(second) = words.split_whitespace().next() else { return Ok(()) };
        let after_second = words[second.len()..].trim_start();
        let has_column =
            starts_with_column(words) || is_uuid(second) && starts_with_column(after_second);
        let has_name = is_uuid(node) && !is_uuid(bare(second)) && !bare(second).is_empty();
        if !has_column && !has_name {
            return Err(ONE_NODE.into());
        }
        let is_usual = has_column || after_second.split_whitespace().any(starts_with_column);
        if !is_usual && self.notes.is_empty() {
            self.notes
                .push(format!("{number}: only the first word of each line is taken for a node"));
        }
        self.further.push((number, node.into(), words.into()));
        Ok(())
    }
}

impl Header {
    fn parse(line: &str) -> Option<Self> {
        // A spreadsheet's first column may be called `#`.
        if line
            .trim_start()
            .strip_prefix('#')
            .is_some_and(|rest| !rest.starts_with([',', ';', '\t']))
        {
            return None;
        }
        // `pointsman node list` lines its columns up with spaces.
        let is_own = line.split_whitespace().take(2).eq(["NODE", "STATE"]) && !line.contains('\t');
        let separators: &[u8] = if is_own { b" " } else { &SEPARATORS };
        let split = |&separator: &u8| {
            let cells = csv_reader(line, separator).into_records().next()?.ok()?;
            let column = |wanted: &&str| cells.iter().position(|cell| heading(cell) == *wanted);
            let uuid = UUID_HEADINGS.iter().find_map(column);
            let name = NAME_HEADINGS.iter().find_map(column);
            uuid.or(name).map(|_| Self { separator, cells, uuid, name })
        };
        separators.iter().rev().filter_map(split).max_by_key(|header| header.cells.len())
    }

    fn node<'r>(&self, row: &'r csv::StringRecord) -> Result<&'r str, String> {
        let cell = |column: Option<usize>| {
            without_comment(column.and_then(|at| row.get(at)).unwrap_or_default())
        };
        let is_extra = |cell: &str| !without_comment(cell).is_empty();
        if self.separator != b' ' && row.iter().skip(self.cells.len()).any(is_extra) {
            return Err("this row has more cells than the header; put one node on each line".into());
        }
        match (cell(self.uuid), cell(self.name)) {
            ("", "") => Err("this row names no node; fill it in, or remove it".into()),
            ("", name) => Ok(name),
            (uuid, _) if is_uuid(uuid) => Ok(uuid),
            _ => Err("the UUID is not whole; mend it, or save the list with `-f csv`".into()),
        }
    }
}

fn csv_reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        // Our own table quotes nothing.
        .quoting(separator != b' ')
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes())
}

/// `Node Name`, `node_name` and `NODE-NAME` are one heading.
fn heading(cell: &str) -> String {
    cell.trim_matches('"').to_lowercase().replace([' ', '_', '-'], "")
}

/// A `#` begins a comment, except in the middle of a word.
fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices('#').map(|(at, _)| &line[..at]);
    let is_between_words =
        |before: &&str| before.chars().next_back().is_none_or(char::is_whitespace);
    marks.find(is_between_words).unwrap_or(line).trim()
}

/// Without quotes, and the empty cells that a spreadsheet leaves.
fn bare(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || ",;|\"'".contains(c))
}

/// Whether the line is a table's border or a Markdown code fence.
fn is_rule(line: &str) -> bool {
    line.starts_with("```") || line.contains("--") && line.chars().all(|c| "+-|: ".contains(c))
}

fn starts_with_column(words: &str) -> bool {
    let others = ["None", "True", "False", "power on", "power off"];
    State::KNOWN.iter().map(State::as_str).chain(others).any(|value| {
        words
            .strip_prefix(value)
            .is_some_and(|after| after.is_empty() || after.starts_with(char::is_whitespace))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "0b6f2c1e-5d3a-4e7b-9c8d-1a2b3c4d5e6f";

    fn parse(text: &str) -> Result<List, String> {
        List::parse(&text.replace("UU1D", UUID), "list")
    }

    #[test]
    fn reads_lists_as_people_save_them() {
        let text = "\u{feff}# rack 4\r\n\r\n  a  \r\n\"b\", # spare\rUU1D c None power on active False\nd deploy failed\nhost";
        assert_eq!(parse(text).unwrap().nodes, ["a", "b", UUID, "d", "host"]);
        assert_eq!(parse("\n# nothing\n"), Ok(List::default()));
    }

    #[test]
    fn reads_each_format_of_a_listing_and_of_a_spreadsheet() {
        for text in [
            "+--+--+\n| UUID | Name | Instance UUID |\n+--+--+\n| UU1D | a | None |\n|  | 007 | None |\n+--+--+\n",
            "\"uuid\",\"name\"\r\n\"UU1D\",\"a\"\r\n\"\",\"007\"\r\n",
            "sep=;\nRack 4, row 2;;\n;;\n#;Node name;Note\n1;UU1D;\"a;\nb\"\n;;\n\n2;007;19\" wide\n",
            "Rack\tHostname\nr4\tUU1D\nRack\tHostname\nr5\t007\n",
            "Nodes to wipe\nName\nUU1D\n007 # spare\n",
            "```text\n| Node |\n|---|\n| UU1D |\n| 007 |\n```\n",
            "NODE  STATE  TARGET  POWER  NOTE\nUU1D  deploy failed  -  -  it said \"no\n007   active  -  -\n",
            r#"[{"UUID": "UU1D", "Name": null}, {"name": "007"}]"#,
            "- uuid: UU1D\n  maintenance: false\n- '007'\n",
        ] {
            assert_eq!(
                parse(text).map(|list| list.nodes),
                Ok(vec![UUID.into(), "007".into()]),
                "{text}"
            );
        }
    }

    #[test]
    fn what_is_passed_over_is_reported() {
        assert_eq!(
            parse("a\nname,rack\nb,1").unwrap().notes,
            ["list:1: this is taken for a title, not for nodes"]
        );
        assert_eq!(
            parse("host\nb").unwrap().notes,
            ["list:1: this is taken for the header, not for a node"]
        );
        assert!(parse("UU1D b").unwrap().notes[0].contains("only the first word"));
    }

    #[test]
    fn no_harm_unasked_a_line_that_could_mean_several_things_is_an_error() {
        for line in [
            "a b",
            "a,b",
            "a#1",
            "+----+",
            "| a | active |",
            "UU1D UU1D",
            "\"UU1D\" \"UU1D\"",
            "UU1D , b",
        ] {
            let error = parse(&format!("ok\n{line}")).unwrap_err();
            assert!(error.starts_with("list:2: put one node"), "{line}");
        }
        for row in ["a,1,b", ",1", "a b,1", "a,\"1\nb,2"] {
            let error = parse(&format!("name,rack\nok,1\n\n{row}")).unwrap_err();
            assert!(error.starts_with("list:4: "), "{row}: {error}");
        }
        assert!(parse(&"a\n".repeat(INPUT_NODES + 1)).unwrap_err().contains("more than 50000"));
    }
}
