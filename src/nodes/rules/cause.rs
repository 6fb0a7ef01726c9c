//! Why a node is not well.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Orphan,
    DeadLock,
    NoProgress,
    FailedTeardown,
    FailedClean,
}
