//! When to read the work in flight: seldom while none of it can have ended, and often once it can.

use std::collections::HashMap;
use std::time::Duration;

use super::Verb;
use super::job::{Job, Phase};
use crate::time::Time;

/// In intervals: the longest gap, since a failure can come at any time.
const LONGEST_GAP: u32 = 3;
/// The most polls that may be saved up.
const SAVED: u32 = 4;

/// The polls that it leaves out pay for those that it adds.
#[derive(Debug, Default)]
pub struct PollSchedule {
    /// The quickest success of each verb.
    quickest: HashMap<Verb, Duration>,
    pub last: Time,
    /// What the gaps so far have exceeded the interval by.
    saved: Duration,
}

impl PollSchedule {
    pub fn succeeded(&mut self, job: &Job, now: Time) {
        if let Phase::Running { at } = job.phase {
            let quickest = self.quickest.entry(job.verb).or_insert(now - at);
            *quickest = (now - at).min(*quickest);
        }
    }

    /// When the first of `jobs` is likely to end. `None` unless all are of a kind that is known.
    pub fn first_end<'a>(&self, jobs: impl Iterator<Item = &'a Job>) -> Option<Time> {
        let end = |job: &Job| match job.phase {
            Phase::Running { at } => Some(at + *self.quickest.get(&job.verb)?),
            _ => None,
        };
        // A job that is being sent has its result to wake the agent.
        jobs.filter(|job| job.phase != Phase::Sending).map(end).min()?
    }

    pub fn next(&self, first_end: Option<Time>, interval: Duration) -> Time {
        let shortest = interval - self.saved.min(interval / 2);
        let gap = first_end.map(|end| (end - self.last).clamp(shortest, LONGEST_GAP * interval));
        self.last + gap.unwrap_or(interval)
    }

    pub fn polled(&mut self, interval: Duration, now: Time) {
        self.saved =
            (self.saved + (now - self.last)).saturating_sub(interval).min(SAVED * interval);
        self.last = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_has_a_ceiling_polls_gather_at_the_likely_end_and_keep_their_average() {
        let (second, start) = (Duration::from_secs(1), Time::default());
        let (mut cadence, end) = (PollSchedule::default(), Some(start + 7 * second));
        let times = [(); 12].map(|()| {
            cadence.polled(second, cadence.next(end, second));
            (cadence.last - start).as_secs_f32()
        });
        assert_eq!(times, [3., 6., 7., 7.5, 8., 8.5, 9., 9.5, 10., 10.5, 11., 12.]);
        assert_eq!(cadence.next(None, second), start + 13 * second);
    }
}
