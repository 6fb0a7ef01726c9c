//! A reading of Ironic that has been asked for.

use std::collections::BTreeSet;

use crate::time::Time;

pub struct Read {
    pub asked: Time,
    /// `None` for a sweep.
    pub poll: Option<Poll>,
}

pub struct Poll {
    pub names: BTreeSet<String>,
    /// Whether it shows other clients' work.
    pub sees_load: bool,
}

impl Read {
    pub fn is_sweep(&self) -> bool {
        self.poll.is_none()
    }

    /// The names and UUIDs that it was asked for.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.poll.iter().flat_map(|poll| &poll.names)
    }

    #[cfg(test)]
    pub fn poll_for_test(asked: Time) -> Self {
        Self { asked, poll: Some(Poll { names: BTreeSet::new(), sees_load: false }) }
    }
}
