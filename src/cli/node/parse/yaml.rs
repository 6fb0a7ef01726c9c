//! YAML as JSON values. Where YAML would change or drop what was written, the text is refused.

use std::collections::BTreeMap;

use granit_parser::{Event, Parser, ScalarStyle, Span, StructureStyle, Tag};
use serde_json::{Map, Number, Value};

use super::{REPEATED_KEY, too_large};
use crate::limits::{INPUT_DEPTH, INPUT_MEMORY_BYTES};
use crate::text::footprint::{self, MAPPING, VALUE};

const NESTED: &str = "with its aliases written out, this is nested too deeply";
const LOST_LINES: &str = "YAML would drop or join the first line of user_data; write `user_data: |`, \
    and indent the text below it";

/// A line, and what is wrong there.
type Problem = (usize, String);

/// A key that waits for its value.
struct Key<'a> {
    name: String,
    line: usize,
    is_merge: bool,
    /// The rest of the document.
    followed_by: &'a str,
}

enum Content<'a> {
    List(Vec<Value>),
    Mapping { own: Map<String, Value>, merged: Map<String, Value>, key: Option<Key<'a>> },
}

/// A list or mapping that has not ended yet.
struct Open<'a> {
    content: Content<'a>,
    anchor: usize,
    is_in_brackets: bool,
}

#[derive(Default)]
struct Builder<'a> {
    text: &'a str,
    open: Vec<Open<'a>>,
    anchors: BTreeMap<usize, Value>,
    bytes: usize,
    document: Value,
}

pub fn parse(text: &str) -> Result<Value, Problem> {
    let mut builder = Builder { text, ..Builder::default() };
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let (at, why) = (error.marker(), error.info());
            (at.line(), format!("this is not YAML: {why} at column {}", at.col() + 1))
        })?;
        let line = builder.key().map(|key| key.line);
        let is_scalar = matches!(event, Event::Scalar { .. });
        let line = if is_scalar { line.unwrap_or(span.start.line()) } else { span.start.line() };
        builder.take(event, span).map_err(|why| (line, why))?;
    }
    Ok(builder.document)
}

impl<'a> Builder<'a> {
    fn take(&mut self, event: Event<'_>, span: Span) -> Result<(), String> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                self.charge(VALUE + value.len())?;
                self.check_scalar(&value, &style, anchor_id)?;
                let is_text = is_text(tag.as_deref())? || !style.is_plain();
                if self.wants_key() {
                    self.remember(anchor_id, &Value::from(&*value))?;
                    let is_merge = !is_text && value == "<<";
                    return self.set_key(value.into_owned(), is_merge, span);
                }
                if self.key().is_some_and(|key| key.name == "user_data")
                    && self.is_folded(&value, span)
                {
                    return Err(LOST_LINES.into());
                }
                let is_in_brackets = self.is_in_brackets();
                if !is_text
                    && is_in_brackets
                    && span.start.line() != span.end.line()
                    && value.contains('"')
                {
                    return Err("this looks like JSON with a comma missing; add it".into());
                }
                let value = if is_text { value.into_owned().into() } else { unquoted(&value)? };
                self.add(value, anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let value =
                    self.anchors.get(&anchor_id).ok_or("an alias is inside its own anchor")?;
                if self.open.len() + footprint::depth(value) > INPUT_DEPTH {
                    return Err(NESTED.into());
                }
                self.charge(footprint::of_value(value))?;
                match self.anchors.get(&anchor_id).cloned().unwrap_or_default() {
                    Value::String(name) if self.wants_key() => self.set_key(name, false, span),
                    value => self.add(value, 0),
                }
            }
            Event::SequenceStart { style, anchor_id, tag, .. } => {
                is_text(tag.as_deref())?;
                self.charge(2 * VALUE)?;
                self.begin(Content::List(Vec::new()), anchor_id, style)
            }
            Event::MappingStart { style, anchor_id, tag, .. } => {
                is_text(tag.as_deref())?;
                self.charge(MAPPING + VALUE)?;
                let content = Content::Mapping { own: Map::new(), merged: Map::new(), key: None };
                self.begin(content, anchor_id, style)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { content, anchor, .. }) = self.open.pop() else { return Ok(()) };
                let value = match content {
                    Content::List(items) => items.into(),
                    Content::Mapping { mut own, mut merged, .. } => {
                        merged.append(&mut own);
                        merged.into()
                    }
                };
                self.add(value, anchor)
            }
            _ => Ok(()),
        }
    }

    /// Refuses typing mistakes that YAML would read as an empty value or as an unintended key.
    fn check_scalar(
        &self,
        value: &str,
        style: &ScalarStyle,
        anchor: usize,
    ) -> Result<(), &'static str> {
        if !style.is_plain() {
            return Ok(());
        }
        if value.starts_with('\u{a0}') || value.contains(":\u{a0}") || value.starts_with("-\u{a0}")
        {
            return Err(
                "YAML takes a no-break space for a letter; use an ordinary space, or put the text in quotes",
            );
        }
        if self.is_in_brackets()
            && (value.starts_with("/*") || value.starts_with("// ") || value.contains("\":"))
            || self.is_in_brackets() && self.wants_key() && value.ends_with('"')
        {
            return Err("this looks like JSON with a comment, or with a comma missing; mend that");
        }
        let Some(key) = self.key() else { return Ok(()) };
        if !value.is_empty() && !style.is_omitted() {
            return Ok(());
        }
        let Some(written) = key.followed_by.trim_start().strip_prefix(':') else {
            return Err(
                "a key has no value; put quotes round text that has braces or commas, such as \"{name}\", and a space after each colon",
            );
        };
        let comment = written.trim_start_matches([' ', '\t']).strip_prefix('#');
        if anchor != 0 || comment.is_some_and(|text| text.starts_with(|c: char| !c.is_whitespace()))
        {
            return Err("YAML drops a value that starts with # or &; put it in quotes");
        }
        Ok(())
    }

    /// Whether a script's first line, such as `#cloud-config`, has been joined to its second.
    fn is_folded(&self, value: &str, span: Span) -> bool {
        let range = span.start.byte_offset().zip(span.end.byte_offset());
        let written = range.and_then(|(start, end)| self.text.get(start..end)).unwrap_or_default();
        let first_line = value.lines().next().unwrap_or_default();
        // A backslash joins the lines of a text in double quotes on purpose.
        value.starts_with('#')
            && written.contains('\n')
            && !(written.starts_with('"') && written.contains('\\'))
            && !written.contains(first_line)
    }

    fn is_in_brackets(&self) -> bool {
        self.open.last().is_some_and(|open| open.is_in_brackets)
    }

    fn wants_key(&self) -> bool {
        matches!(self.open.last(), Some(Open { content: Content::Mapping { key: None, .. }, .. }))
    }

    fn key(&self) -> Option<&Key<'a>> {
        match &self.open.last()?.content {
            Content::Mapping { key, .. } => key.as_ref(),
            Content::List(_) => None,
        }
    }

    fn set_key(&mut self, name: String, is_merge: bool, span: Span) -> Result<(), String> {
        let followed_by =
            span.end.byte_offset().and_then(|end| self.text.get(end..)).unwrap_or(":");
        let value = followed_by.trim_start_matches(|c: char| c.is_whitespace() || c == ':');
        let mut comments = value
            .lines()
            .map(str::trim)
            .take_while(|line| line.is_empty() || line.starts_with('#'));
        if name == "user_data"
            && comments.any(|line| line.starts_with("#cloud-config") || line.starts_with("#!"))
        {
            return Err(LOST_LINES.into());
        }
        if let Some(Open { content: Content::Mapping { own, key, .. }, .. }) = self.open.last_mut()
        {
            if own.contains_key(&name) {
                return Err(REPEATED_KEY.into());
            }
            *key = Some(Key { name, line: span.start.line(), is_merge, followed_by });
        }
        Ok(())
    }

    fn begin(
        &mut self,
        content: Content<'a>,
        anchor: usize,
        style: StructureStyle,
    ) -> Result<(), String> {
        if self.open.len() == INPUT_DEPTH {
            return Err(NESTED.into());
        }
        self.open.push(Open {
            content,
            anchor,
            is_in_brackets: matches!(style, StructureStyle::Flow),
        });
        Ok(())
    }

    fn add(&mut self, value: Value, anchor: usize) -> Result<(), String> {
        self.remember(anchor, &value)?;
        match self.open.last_mut().map(|open| &mut open.content) {
            None if value.is_null() => {}
            None if self.document.is_null() => self.document = value,
            None => return Err("a second document ends here; remove the `---` between them".into()),
            Some(Content::List(items)) => items.push(value),
            Some(Content::Mapping { own, merged, key }) => match key.take() {
                None => {
                    return Err("a key is not text; put quotes round text that has braces".into());
                }
                Some(Key { is_merge: true, .. }) => merge(merged, value)?,
                Some(Key { name, .. }) => drop(own.insert(name, value)),
            },
        }
        Ok(())
    }

    fn remember(&mut self, anchor: usize, value: &Value) -> Result<(), String> {
        if anchor != 0 {
            self.charge(footprint::of_value(value))?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), String> {
        self.bytes += bytes;
        if self.bytes > INPUT_MEMORY_BYTES { Err(too_large(INPUT_MEMORY_BYTES)) } else { Ok(()) }
    }
}

/// Applies `<<`. Of two mappings with the same key, the earlier wins.
fn merge(merged: &mut Map<String, Value>, value: Value) -> Result<(), &'static str> {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                merged.entry(name).or_insert(field);
            }
            Ok(())
        }
        Value::Array(items) => items.into_iter().try_for_each(|item| merge(merged, item)),
        _ => Err("`<<` takes a mapping, or a list of them"),
    }
}

/// Whether `tag` is `!!str`. A tag for which JSON has no type is refused.
fn is_text(tag: Option<&Tag>) -> Result<bool, &'static str> {
    match tag.map(Tag::core_suffix) {
        Some(Some("str")) => Ok(true),
        None | Some(Some("int" | "float" | "bool" | "null" | "seq" | "map")) => Ok(false),
        Some(_) => Err(
            "YAML takes a word that starts with ! for a tag, which cannot be sent; put the value in quotes",
        ),
    }
}

/// A value without quotes. It is a number only if the number is sent just as it was written.
fn unquoted(word: &str) -> Result<Value, &'static str> {
    match word {
        "" | "~" | "null" | "Null" | "NULL" => Ok(Value::Null),
        "true" | "True" | "TRUE" => Ok(true.into()),
        "false" | "False" | "FALSE" => Ok(false.into()),
        "yes" | "Yes" | "YES" | "no" | "No" | "NO" | "on" | "On" | "ON" | "off" | "Off" | "OFF" => {
            Err(
                "yes, no, on and off may be text or truth values; put the word in quotes, or write true or false",
            )
        }
        _ if looks_like_number(word) => match word.parse::<Number>() {
            Ok(number) if number.to_string() == word => Ok(number.into()),
            _ => Err(
                "YAML reads this as a number, which would not arrive as it is written; put it in quotes, or write the number in its plainest form",
            ),
        },
        _ => Ok(word.into()),
    }
}

fn looks_like_number(word: &str) -> bool {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word);
    let has_radix = |prefix, radix| {
        unsigned.strip_prefix(prefix).is_some_and(|digits: &str| {
            !digits.is_empty() && digits.chars().all(|c| c.is_digit(radix))
        })
    };
    let is_decimal = unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.')
        && unsigned.parse::<f64>().is_ok();
    let is_special = [".inf", ".nan"].iter().any(|special| unsigned.eq_ignore_ascii_case(special));
    is_decimal || is_special || has_radix("0x", 16) || has_radix("0o", 8)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_arrive_as_written() {
        for (written, meant) in [
            ("N", json!("N")),
            ("'00123'", json!("00123")),
            ("!!str 0644", json!("0644")),
            ("[-3, 22.04, true, ~]", json!([-3, 22.04, true, null])),
            ("52:54:00:12:34:56", json!("52:54:00:12:34:56")),
            ("2024-01-02 # a day", json!("2024-01-02")),
            ("# nothing", json!(null)),
            ("[echo \"a\", 10.0.0.1]", json!(["echo \"a\"", "10.0.0.1"])),
            ("{007: a, no: , 1.10: c}", json!({"007": "a", "no": null, "1.10": "c"})),
            ("{b: 1, <<: [{b: 2, c: 3}, {c: 4}]}", json!({"b": 1, "c": 3})),
            (
                "\n  user_data: |\n    #!/bin/sh\n    ls\n---\n",
                json!({"user_data": "#!/bin/sh\nls\n"}),
            ),
        ] {
            assert_eq!(parse(&format!("é: {written}")), Ok(json!({"é": meant})), "{written}");
        }
    }

    #[test]
    fn what_yaml_would_change_is_refused_with_its_line_and_the_cure() {
        let numbers =
            ["00123", "1234e56", "1.10", "0x1F", "+4930", ".inf", "123456789012345678901"];
        let others = [
            "NO", "on", "#hunter2", "&hunter2", "!hunter2", "{name}", "{a:1}", "{{ a }}", "\u{a0}1",
        ];
        for written in numbers.into_iter().chain(others) {
            let (line, why) = parse(&format!("é: 1\nb: {written}\nc: 2")).unwrap_err();
            assert!(
                line == 2 && why.contains("quotes") && !why.contains("hunter2"),
                "{written}: {line}: {why}"
            );
        }
        for text in [
            "user_data:\n  #cloud-config\n  a: b",
            "user_data:\n  ## template: jinja\n  #cloud-config\n  a: b",
            "user_data: >\n  #!/bin/sh\n  printf 'a\\n'\n",
            "user_data: >\n  #!/bin/sh\n  ls\n",
        ] {
            assert_eq!(parse(text), Err((1, LOST_LINES.into())));
        }
        assert!(parse("a: 1\n---\nb: 2").unwrap_err().1.contains("second document"));
    }
}
