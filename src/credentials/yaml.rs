//! YAML as a tree of text with line numbers. No scalar is taken for a number, so the password
//! `012345` stays as it was written.

use std::collections::BTreeMap;
use std::path::Path;

use granit_parser::{Event, Parser};

use super::settings::normal;
use super::{Error, line_of};
use crate::limits::{YAML_BYTES, YAML_DEPTH};

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    /// Null is empty text.
    Text {
        text: String,
        quoted: bool,
    },
    List(Vec<Node>),
    /// With `<<` applied. Of two equal keys, the later has won.
    Map(BTreeMap<String, Node>),
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        if let Value::Text { text, .. } = &self.value { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Node] {
        if let Value::List(items) = &self.value { items } else { std::slice::from_ref(self) }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        let map = if let Value::Map(map) = &self.value { Some(map) } else { None };
        map.into_iter().flatten().map(|(key, node)| (key.as_str(), node))
    }

    /// The entry called `key`, in any letter case.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().find(|(name, _)| normal(name) == key).map(|(_, node)| node)
    }

    /// The bytes that a copy takes, and the levels that it has.
    fn extent(&self) -> (usize, usize) {
        let add = |(bytes, levels): (usize, usize), (key, node): (&str, &Node)| {
            let (more, below) = node.extent();
            (bytes + key.len() + more, levels.max(below + 1))
        };
        let own = (size_of::<Node>(), 0);
        match &self.value {
            Value::Text { text, .. } => (own.0 + text.len(), 0),
            Value::List(items) => items.iter().map(|item| ("", item)).fold(own, add),
            Value::Map(_) => self.entries().fold(own, add),
        }
    }
}

/// Parses the first document. The parser's messages quote one character of the file at most.
pub fn parse(text: &str, path: &Path) -> Result<Node, Error> {
    const INVALID: &str = "this is not valid YAML; check the indentation (spaces, not tabs), and \
        put quotes round any value that has punctuation in it";
    let fail = |line, why| Error::new(line_of(path, line), why);
    let mut anchors = BTreeMap::<usize, Node>::new();
    // The lists and maps that have not ended yet: line, anchor and children.
    let mut open = Vec::<(usize, usize, Vec<Node>)>::new();
    let mut bytes = 0;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let (at, why) = (error.marker(), error.info());
            Error::new(
                line_of(path, at.line()),
                format!("{INVALID} (column {}: {why})", at.col() + 1),
            )
        })?;
        let line = span.start.line();
        let (node, anchor, copied) = match event {
            Event::Scalar { tag: Some(tag), .. } if tag.handle() == "!" => {
                return Err(fail(line, "a value that starts with ! needs quotes round it"));
            }
            Event::Scalar { value, style, anchor_id, .. } => {
                let quoted = !style.is_plain();
                let null = !quoted && matches!(&*value, "~" | "null" | "Null" | "NULL");
                let text = if null { String::new() } else { value.into_owned() };
                (Node { line, value: Value::Text { text, quoted } }, anchor_id, true)
            }
            Event::Alias { anchor_id, .. } => {
                (anchors.get(&anchor_id).ok_or_else(|| fail(line, INVALID))?.clone(), 0, true)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                if open.len() == YAML_DEPTH {
                    return Err(fail(line, "this is nested too deeply for a list of clouds"));
                }
                open.push((line, anchor_id, Vec::new()));
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let (line, anchor, children) = open.pop().ok_or_else(|| fail(line, INVALID))?;
                let value = match event {
                    Event::SequenceEnd { .. } => Value::List(children),
                    _ => Value::Map(pair_up(children).map_err(|line| fail(line, INVALID))?),
                };
                (Node { line, value }, anchor, false)
            }
            _ => continue,
        };
        let (size, levels) = node.extent();
        bytes += if copied || anchor != 0 { size } else { size_of::<Node>() };
        if bytes > YAML_BYTES || levels > YAML_DEPTH {
            return Err(fail(
                line,
                "with its aliases written out, this is too much for a list of clouds; remove unused entries",
            ));
        }
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some((.., siblings)) => siblings.push(node),
            None => return Ok(node),
        }
    }
    Ok(Node { line: 1, value: Value::Map(BTreeMap::new()) })
}

/// Makes a map of alternating keys and values, or gives the line of a key that is not text.
fn pair_up(children: Vec<Node>) -> Result<BTreeMap<String, Node>, usize> {
    let mut map = BTreeMap::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        match key.text().ok_or(key.line)? {
            "<<" => {
                for (name, node) in value.items().iter().flat_map(Node::entries) {
                    map.entry(name.to_owned()).or_insert_with(|| node.clone());
                }
            }
            name => drop(map.insert(name.to_owned(), Node { line: key.line, ..value })),
        }
    }
    Ok(map)
}
