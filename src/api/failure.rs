//! Why a command fails, and its exit code.

use serde::{Deserialize, Serialize};

/// Why a command did not succeed. Each kind has an exit code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "kind", content = "error", rename_all = "snake_case")]
pub enum Failure {
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Config(String),
    #[error("{0}")]
    Interrupted(String),
}

impl Failure {
    /// The same failure, with what it is about in front.
    pub fn about(mut self, subject: &str) -> Self {
        let (Self::Failed(text)
        | Self::Usage(text)
        | Self::Unreachable(text)
        | Self::Busy(text)
        | Self::Config(text)
        | Self::Interrupted(text)) = &mut self;
        *text = format!("{subject}: {text}");
        self
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::Usage(_) => 2,
            Self::Unreachable(_) => 69,
            Self::Busy(_) => 75,
            Self::Config(_) => 78,
            Self::Interrupted(_) => 130,
        }
    }
}

impl From<crate::store::Error> for Failure {
    fn from(error: crate::store::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<crate::config::Error> for Failure {
    fn from(error: crate::config::Error) -> Self {
        Self::Config(error.to_string())
    }
}

impl From<crate::credentials::Error> for Failure {
    fn from(error: crate::credentials::Error) -> Self {
        Self::Config(error.to_string())
    }
}
