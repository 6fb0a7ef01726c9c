//! The `[hooks.NAME]` sections.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::values::{command, duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Hook {
    Before,
    Check,
    After,
    OnFailure,
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    #[serde(deserialize_with = "command")]
    before: Option<Vec<String>>,
    #[serde(deserialize_with = "command")]
    check: Option<Vec<String>>,
    #[serde(deserialize_with = "command")]
    after: Option<Vec<String>>,
    #[serde(deserialize_with = "command")]
    on_failure: Option<Vec<String>>,
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            before: None,
            check: None,
            after: None,
            on_failure: None,
            timeout: Duration::from_mins(15),
        }
    }
}

impl Hooks {
    pub fn command(&self, hook: Hook) -> Option<&[String]> {
        match hook {
            Hook::Before => self.before.as_deref(),
            Hook::Check => self.check.as_deref(),
            Hook::After => self.after.as_deref(),
            Hook::OnFailure => self.on_failure.as_deref(),
        }
    }
}
