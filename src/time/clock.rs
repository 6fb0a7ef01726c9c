//! The agent's clock, which never jumps, and how the system's clock differs from it.

use std::time::Instant;

use super::Time;

/// The system clock as it stood at the start, advanced by the monotonic clock, so that a step of
/// the system clock neither ends a cooldown nor prolongs one.
#[derive(Clone, Copy)]
pub struct Clock {
    origin: Time,
    started: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { origin: Time::now(), started: Instant::now() }
    }

    pub fn now(&self) -> Time {
        self.origin + self.started.elapsed()
    }

    pub fn beside_system(&self) -> Clocks {
        Clocks { agent: self.now(), system: Time::now() }
    }
}

/// The agent's [`Clock`] and the system's, at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clocks {
    pub agent: Time,
    pub system: Time,
}

impl Clocks {
    /// What the system clock reads at the agent's `time`. A small difference is ignored, so that
    /// times keep their order.
    pub fn system_time(self, time: Time) -> Time {
        if self.has_stepped_since(Self::default()) {
            time.shifted(self.agent, self.system)
        } else {
            time
        }
    }

    pub fn has_stepped_since(self, earlier: Self) -> bool {
        let expected = self.agent.shifted(earlier.agent, earlier.system);
        (expected - self.system).max(self.system - expected) > crate::limits::CLOCK_STEP
    }
}
