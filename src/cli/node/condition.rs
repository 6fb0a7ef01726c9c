//! One `--where`.

use std::fmt;
use std::str::FromStr;

use crate::text::is_uuid;

const FORMS: &str = "write FIELD=VALUE or FIELD!=VALUE, such as extra.rack=r4; VALUE may be a glob, or several with commas";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub field: String,
    pub is_negated: bool,
    wanted: String,
}

/// A shell takes both `[^` and `[!` for "none of these", and the crate only the second.
pub fn glob(word: &str) -> Result<glob::Pattern, glob::PatternError> {
    glob::Pattern::new(&word.replace("[^", "[!"))
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (field, wanted) =
            text.split_once('=').filter(|(_, wanted)| !wanted.is_empty()).ok_or(FORMS)?;
        let (field, is_negated) =
            field.strip_suffix('!').map_or((field, false), |field| (field, true));
        if field.contains(['<', '>', '~', '!', '^', '$', '*']) || wanted.starts_with(['=', '~']) {
            return Err(format!("this comparison is not known; {FORMS}"));
        }
        Ok(Self { field: super::columns::name(field)?, is_negated, wanted: wanted.into() })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}={}", self.field, if self.is_negated { "!" } else { "" }, self.wanted)
    }
}

impl Condition {
    /// A list, such as `traits`, matches if any item does. A missing value passes only `!=`.
    pub fn holds_for(&self, value: Option<&str>) -> bool {
        let items: Vec<String> =
            value.and_then(|list| serde_json::from_slice(list.as_bytes()).ok()).unwrap_or_default();
        let mut values = value.into_iter().chain(items.iter().map(String::as_str));
        values.any(|value| self.matches(value)) != self.is_negated
    }

    fn matches(&self, value: &str) -> bool {
        let has_no_case =
            ["true", "false"].contains(&value) || is_uuid(value) || self.field == "health";
        let matches = |wanted: &str| {
            value == wanted
                || has_no_case && value.eq_ignore_ascii_case(wanted)
                || glob(wanted).is_ok_and(|pattern| pattern.matches(value))
        };
        // A value may have a comma of its own.
        matches(&self.wanted) || self.wanted.split(',').map(str::trim).any(matches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_has_values_globs_and_a_negation_and_no_other_form() {
        for (text, value, expected) in [
            ("rack=r1,r2", Some("r2"), true),
            ("rack=r1, r2", Some("r3"), false),
            ("rack!=r*", Some("r3"), false),
            ("rack!=r1", None, true),
            ("image=*/v1.qcow2", Some("http://a/b/v1.qcow2"), true),
            ("traits=CUSTOM_*", Some(r#"["A","CUSTOM_B"]"#), true),
            ("capabilities=a:b,c:d", Some("a:b,c:d"), true),
            ("retired=True", Some("true"), true),
        ] {
            assert_eq!(text.parse::<Condition>().unwrap().holds_for(value), expected, "{text}");
        }
        for text in ["bios<2", "bios>=2", "rack==r1", "rack=~r", "rack~=r", "rack=", "=r1"] {
            assert!(text.parse::<Condition>().is_err(), "{text}");
        }
    }
}
