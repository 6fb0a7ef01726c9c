//! How much work may be at the conductor at once.

use std::time::Duration;

use crate::time::Time;

/// Halves the cap when Ironic says that it is busy, and gives it back one step at a time.
#[derive(Debug, Default)]
pub struct Throttle {
    lowered: Option<(usize, Time)>,
}

impl Throttle {
    /// The cap for now: it has recovered by one for each `step` since the last refusal.
    pub fn cap(&self, full: usize, step: Duration, now: Time) -> usize {
        self.lowered.map_or(full, |(cap, since)| {
            let regained = (now - since).as_micros() / step.as_micros().max(1);
            cap.saturating_add(regained.try_into().unwrap_or(usize::MAX)).min(full)
        })
    }

    /// Refusals within one `step` are answers to the same burst, and count once.
    pub fn slow_down(&mut self, full: usize, step: Duration, now: Time) {
        if self.lowered.is_none_or(|(_, since)| now - since >= step) {
            self.lowered = Some(((self.cap(full, step, now) / 2).max(1), now));
        }
    }
}
