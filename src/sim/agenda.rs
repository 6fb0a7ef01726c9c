//! Things that will happen later.

use std::collections::BTreeMap;

use crate::time::Time;

/// Events in order of time, and then of arrival.
pub struct Agenda<E> {
    events: BTreeMap<(Time, u64), E>,
    added: u64,
}

impl<E> Agenda<E> {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), added: 0 }
    }

    pub fn add(&mut self, time: Time, event: E) {
        self.added += 1;
        self.events.insert((time, self.added), event);
    }

    /// Takes the first event that is due, with the time for which it was set.
    pub fn due(&mut self, now: Time) -> Option<(Time, E)> {
        let first = self.events.first_entry().filter(|first| first.key().0 <= now)?;
        Some((first.key().0, first.remove()))
    }

    pub fn retain(&mut self, keep: impl Fn(&E) -> bool) {
        self.events.retain(|_, event| keep(event));
    }
}
