//! Parsing the JSON and YAML that a user hands to a node command. No error quotes the text, which
//! may hold secrets.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Error as YamlError;

use crate::api::Failure;
use crate::limits::{INPUT_TEXT_BYTES, INPUT_VALUES};

const REPEATED_KEY: &str = "a key is repeated; keep one of them";

/// `source` names the text in errors.
pub fn json(text: &str, source: &str) -> Result<Value, Failure> {
    let parsed = serde_json::from_str::<UniqueKeys>(text).and_then(|_| serde_json::from_str(text));
    parsed.map_err(|error| {
        let problem = if error.is_data() {
            REPEATED_KEY
        } else {
            "this is not JSON; look for a missing quote, comma or bracket"
        };
        Failure::Usage(format!("{source}:{}: {problem}", error.line()))
    })
}

pub fn yaml(text: &str, source: &str) -> Result<Value, Failure> {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_nodes = INPUT_VALUES;
    budget.max_total_scalar_bytes = INPUT_TEXT_BYTES;
    // A whole fleet may share one anchor. What counts is the size with the aliases written out.
    budget.max_aliases = INPUT_VALUES;
    budget.max_merge_keys = INPUT_VALUES;
    budget.enforce_alias_anchor_ratio = false;
    let options = serde_saphyr::options! { budget: Some(budget), with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
        Failure::Usage(format!("{source}{line}: {}", reword(&error)))
    })
}

fn reword(error: &YamlError) -> &'static str {
    match error {
        YamlError::AliasError { error, .. } => reword(error),
        YamlError::DuplicateMappingKey { .. } => REPEATED_KEY,
        YamlError::Budget { .. } | YamlError::AliasReplayLimitExceeded { .. } => {
            "with its aliases written out, this is too large or nested too deeply; split it up"
        }
        _ => "this is neither JSON nor YAML; look for a tab, a stray quote or uneven indentation",
    }
}

/// Any JSON in which no object repeats a key. `Value` would silently keep the last one, so a node
/// that a manifest names twice would get one of two images.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    accept!(visit_unit(), visit_bool(bool), visit_str(&str));
    accept!(visit_i64(i64), visit_u64(u64), visit_f64(f64));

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
            (r#"[{"a": "hunter2", "a": 2}]"#, "m.json:1: a key is repeated"),
            ("{\n\"a\": hunter2}", "m.json:2: this is not JSON"),
        ] {
            let error = json(text, "m.json").unwrap_err().to_string();
            assert!(error.starts_with(says) && !error.contains("hunter2"), "{error}");
        }
    }
}
