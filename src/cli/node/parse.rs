//! Parsing the JSON and YAML that a user hands to a node command. No error quotes the text, which
//! may hold secrets.

mod yaml;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::api::Failure;
use crate::limits::INPUT_MEMORY_BYTES;
use crate::text::footprint;
use crate::text::printable;

const REPEATED_KEY: &str = "a key is repeated; keep one of them";

pub fn too_large(limit: usize) -> String {
    format!(
        "with any aliases written out, this takes more than {} MiB of memory; split it up",
        limit >> 20
    )
}

/// JSON or YAML, by the extension of `path`. Under any other name, and on standard input, text that
/// begins as JSON does must be JSON: YAML would find some meaning in most of its mistakes.
pub fn document(text: &str, path: &Path, source: &str) -> Result<Value, Failure> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let start = text.trim_start();
    let inside = start.trim_start_matches(|c: char| c.is_whitespace() || "[{".contains(c));
    let begins_as_json = start.starts_with(['[', '{', '/']) && inside.starts_with(['"', '/']);
    match extension.to_str() {
        Some("json") => json(text, source),
        // YAML takes all JSON, but may read its numbers and escapes differently.
        Some("yaml" | "yml") if begins_as_json => {
            json(text, source).or_else(|_| yaml(text, source))
        }
        _ if begins_as_json => json(text, source),
        _ => yaml(text, source),
    }
}

/// `source` names the text in errors.
pub fn json(text: &str, source: &str) -> Result<Value, Failure> {
    if !footprint::json_fits(text.as_bytes(), INPUT_MEMORY_BYTES) {
        return Err(Failure::Usage(format!("{source}: {}", too_large(INPUT_MEMORY_BYTES))));
    }
    let parsed = serde_json::from_slice::<Lossless>(text.as_bytes())
        .and_then(|_| serde_json::from_slice(text.as_bytes()));
    parsed.map_err(|error| {
        let kind = if error.is_data() { "" } else { "this is not JSON: " };
        Failure::Usage(format!("{source}:{}: {kind}{error}", error.line()))
    })
}

fn yaml(text: &str, source: &str) -> Result<Value, Failure> {
    yaml::parse(text)
        .map_err(|(line, why)| Failure::Usage(printable(&format!("{source}:{line}: {why}"))))
}

/// Any JSON that `Value` keeps whole. Of a repeated key it would silently keep the last, so a node
/// that a manifest names twice would get one of two images. And it would round a very long number.
struct Lossless;

impl<'de> Deserialize<'de> for Lossless {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Lossless {
    type Value = Self;

    accept!(visit_unit(), visit_bool(bool), visit_str(&str));
    accept!(visit_i64(i64), visit_u64(u64));

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self, E> {
        if number.abs() >= 2_f64.powi(63) {
            return Err(E::custom(
                "a number has too many digits to arrive unchanged; put it in quotes",
            ));
        }
        Ok(self)
    }

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = BTreeSet::new();
        while let Some((key, Self)) = entries.next_entry::<String, Self>()? {
            if !keys.insert(key) {
                return Err(de::Error::custom(REPEATED_KEY));
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_means_what_json_says_or_is_refused() {
        let text = r#"{"a": ["\ud83d\ude00", -1, 2, 0.5, true, null]}"#;
        let expected = serde_json::json!({"a": ["\u{1f600}", -1, 2, 0.5, true, null]});
        assert_eq!(json(text, "m.json").unwrap(), expected);
        for (text, says) in [
            ("[123456789012345678901234]", "m.json:1: a number has too many digits"),
            (r#"[{"a": "hunter2", "a": 2}]"#, "m.json:1: a key is repeated"),
            ("{\n\"a\": hunter2}", "m.json:2: this is not JSON"),
        ] {
            let error = json(text, "m.json").unwrap_err().to_string();
            assert!(error.starts_with(says) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn broken_json_is_refused_under_any_name() {
        for text in [
            "{\"a\": {\n  // the host\n  \"hostname\": \"db-1\"\n}}",
            "{\"a\": {\n  \"rack\": 4\n  \"hostname\":\"db-1\"\n}}",
            "{\"a\": [1\n  \"b\"]}",
        ] {
            for name in ["-", "drive", "drive.JSON", "drive.yaml"] {
                assert!(document(text, Path::new(name), name).is_err(), "{name}: {text}");
            }
        }
        assert_eq!(
            document("{a: [b]}", Path::new("-"), "").unwrap(),
            serde_json::json!({"a": ["b"]})
        );
    }
}
