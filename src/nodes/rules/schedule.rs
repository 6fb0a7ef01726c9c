//! When to read the work in flight: seldom while none of it can have ended, and often once it can.

use std::time::Duration;

use crate::time::Time;

/// The longest gap between polls, in poll intervals. It is short, since a job can fail at any time.
const LONGEST_GAP: u32 = 3;
/// The limit of [`PollSchedule::saved`], in poll intervals.
const SAVED: u32 = 4;

/// Decides when to poll. Time saved by long gaps is spent on short gaps near a job's likely end, so
/// the average rate stays at one poll per interval at most.
#[derive(Debug, Default)]
pub struct PollSchedule {
    pub last: Time,
    /// What the gaps so far have exceeded the interval by.
    saved: Duration,
}

impl PollSchedule {
    /// `next_end` is when a job that matters is likely to end, if that can be foreseen.
    pub fn next(&self, next_end: Option<Time>, interval: Duration) -> Time {
        let Some(end) = next_end else { return self.last + interval };
        // The estimate comes from polls, which see an end late. One poll a little before it lets
        // the estimate come down to the real time.
        let (left, lead) = (end - self.last, interval / 4);
        let gap = if left > lead { left - lead } else { left };
        let shortest = if left.is_zero() { interval / 2 } else { lead };
        let affordable = interval.saturating_sub(self.saved).max(shortest);
        self.last + gap.clamp(affordable, LONGEST_GAP * interval)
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
        let (mut schedule, end) = (PollSchedule::default(), Some(start + 7 * second));
        let times = [(); 12].map(|()| {
            schedule.polled(second, schedule.next(end, second));
            (schedule.last - start).as_secs_f32()
        });
        assert_eq!(times, [3., 6., 6.75, 7., 7.5, 8., 8.5, 9., 9.5, 10., 11., 12.]);
        assert_eq!(schedule.next(None, second), start + 13 * second);
    }

    #[test]
    fn an_estimate_that_is_too_late_comes_down_to_the_real_time() {
        let (second, real) = (Duration::from_secs(1), Duration::from_millis(5100));
        let (mut schedule, mut took) = (PollSchedule::default(), 6 * second);
        for _ in 0..5 {
            let began = schedule.last;
            while schedule.last < began + real {
                schedule.polled(second, schedule.next(Some(began + took), second));
            }
            took = schedule.last - began;
        }
        assert_eq!(took, Duration::from_millis(5250));
    }
}
