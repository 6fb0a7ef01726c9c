//! The `[hooks.NAME]` sections.

use std::fmt;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::values::{command, duration};
use crate::text::secret::Secret;

/// What `kubectl` and `curl` need to find their servers.
const USUAL_VARIABLES: [&str; 9] = [
    "KUBECONFIG",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];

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
    /// Further variables for the hooks: `NAME` passes the agent's own on, and `NAME=VALUE` sets one.
    #[serde(deserialize_with = "variables")]
    env: Secret<Vec<String>>,
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            before: None,
            check: None,
            after: None,
            on_failure: None,
            timeout: Duration::from_mins(15),
            env: Secret::new(Vec::new()),
        }
    }
}

fn variables<'de, D: Deserializer<'de>>(from: D) -> Result<Secret<Vec<String>>, D::Error> {
    let is_valid = |entry: &String| {
        let name = entry.split('=').next().unwrap_or_default();
        !name.is_empty()
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !entry.contains('\0')
    };
    let entries = Vec::<String>::deserialize(toml::Value::deserialize(from)?).ok();
    let wrong = || {
        D::Error::custom(
            "write a list of variables, like [\"SLURM_CONF\", \"KUBECONFIG=/etc/kube.conf\"]",
        )
    };
    entries.filter(|entries| entries.iter().all(is_valid)).map(Secret::new).ok_or_else(wrong)
}

impl Hooks {
    /// The variables that a hook gets beside those of every command.
    pub fn variables(&self) -> Vec<String> {
        USUAL_VARIABLES
            .map(String::from)
            .into_iter()
            .chain(self.env.expose().iter().cloned())
            .collect()
    }

    /// Passes these variables on too. The section's own still win.
    pub fn inherit<'a>(&mut self, names: impl Iterator<Item = &'a String>) {
        self.env = Secret::new(names.cloned().chain(self.env.expose().clone()).collect());
    }

    pub fn command(&self, hook: Hook) -> Option<&[String]> {
        match hook {
            Hook::Before => self.before.as_deref(),
            Hook::Check => self.check.as_deref(),
            Hook::After => self.after.as_deref(),
            Hook::OnFailure => self.on_failure.as_deref(),
        }
    }
}
