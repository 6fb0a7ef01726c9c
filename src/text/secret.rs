//! Text that must stay out of logs and errors.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A password, token or config drive. It has no `Display`, and its `Debug` hides the value.
/// Clones share the value, which may be large.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret<T = String>(Arc<T>);

impl<T> Secret<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }

    /// The value, for the service that it is meant for.
    pub fn expose(&self) -> &T {
        &self.0
    }
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("******")
    }
}
