//! How a request ends, and what a person can do next. Both lanes use these words.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// A dry run would accept it.
    Planned,
    Queued,
    /// An equal request was accepted earlier, and this one shares its end.
    Joined,
    Running,
    Succeeded,
    /// The node was where the verb leads.
    Already,
    /// The pool was full, and nothing changed.
    Busy,
    /// The request cannot be carried out, and nothing changed.
    Refused,
    /// Someone else moved or claimed the node first, and nothing was sent.
    Skipped,
    Cancelled,
    Expired,
    Failed,
    /// It may or may not have happened, and is not sent again.
    Unknown,
}

impl Outcome {
    pub fn count(outcomes: impl IntoIterator<Item = Self>) -> BTreeMap<Self, usize> {
        let mut counts = BTreeMap::new();
        for outcome in outcomes {
            *counts.entry(outcome).or_default() += 1;
        }
        counts
    }

    pub fn because(self, reason: impl Into<String>) -> Verdict {
        Verdict { outcome: self, reason: reason.into() }
    }

    pub fn is_success(self) -> bool {
        matches!(self, Self::Succeeded | Self::Already)
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Unknown)
    }

    pub fn is_pending(self) -> bool {
        matches!(self, Self::Queued | Self::Joined | Self::Running)
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// An outcome with its cause.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advice {
    pub text: String,
    pub command: Option<String>,
    /// Set if the command destroys data or interrupts service.
    pub warning: Option<String>,
}

impl Advice {
    pub fn say(text: impl Into<String>) -> Self {
        Self { text: text.into(), command: None, warning: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outcomes_are_counted_and_sorted_into_good_and_pending() {
        use Outcome::*;
        assert_eq!(Outcome::count([Failed, Already, Failed]), [(Already, 1), (Failed, 2)].into());
        let kinds = [Already, Joined, Skipped].map(|it| (it.is_success(), it.is_pending()));
        assert_eq!(kinds, [(true, false), (false, true), (false, false)]);
    }
}
