//! The counter and cooldown that keep a repair from looping.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Time;

/// How much a [`Budget`] allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// Charges in one round.
    pub charges: u32,
    /// The cooldown after the first failed round. It doubles with each further one.
    pub cooldown: Duration,
    /// The longest cooldown.
    pub max_cooldown: Duration,
}

/// The answer of a [`Budget`] that has nothing left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cooling down until {until}")]
pub struct Cooling {
    /// When the next round begins.
    pub until: Time,
}

/// Counts the repair attempts for one resource. Charge it, store it, and only then act: a crash
/// can then waste an attempt, but never allow an extra one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    spent: u32,
    failed_rounds: u32,
    cooldown_until: Option<Time>,
    /// When the last cooldown that was cut short would have ended.
    shortened_until: Option<Time>,
}

impl Budget {
    /// Takes one charge. The call after the last charge of a round starts the cooldown.
    pub fn charge(&mut self, allowance: &Allowance, now: Time) -> Result<(), Cooling> {
        if self.cooldown_until.is_some_and(|until| until <= now) {
            self.end_cooldown();
        }
        if self.cooldown_until.is_some() || self.spent >= allowance.charges {
            return Err(self.give_up(allowance, now));
        }
        self.spent += 1;
        Ok(())
    }

    /// Charges taken in this round.
    pub fn spent(&self) -> u32 {
        self.spent
    }

    /// Rounds that ended in a cooldown.
    pub fn failed_rounds(&self) -> u32 {
        self.failed_rounds
    }

    /// The end of the cooldown, while one lasts.
    pub fn cooling(&self, now: Time) -> Option<Time> {
        self.cooldown_until.filter(|until| *until > now)
    }

    /// The state that decides its answers, without the length of the cooldown.
    #[cfg(test)]
    pub(crate) fn outline(&self, now: Time) -> (u32, Option<bool>) {
        (self.spent, self.cooldown_until.map(|until| until > now))
    }

    /// What is left of `charges`, in words.
    pub(crate) fn summary(&self, charges: u32, now: Time) -> String {
        let left = match self.cooldown_until {
            Some(until) if until > now => format!("none left until {until}"),
            Some(_) => format!("{charges} of {charges} left"),
            None => format!("{} of {charges} left", charges.saturating_sub(self.spent)),
        };
        if self.failed_rounds == 0 {
            left
        } else {
            format!("{left} (failed rounds: {})", self.failed_rounds)
        }
    }

    /// Counts the round as failed, whatever is left of it.
    pub(crate) fn give_up(&mut self, allowance: &Allowance, now: Time) -> Cooling {
        let until = self.cooling(now).unwrap_or_else(|| {
            let doubled = allowance.cooldown.saturating_mul(1 << self.failed_rounds.min(31));
            self.failed_rounds = self.failed_rounds.saturating_add(1);
            now + doubled.min(allowance.max_cooldown)
        });
        self.cooldown_until = Some(until);
        Cooling { until }
    }

    /// Starts a new round. Failed rounds still count towards the next cooldown.
    pub(crate) fn end_cooldown(&mut self) {
        self.spent = 0;
        self.cooldown_until = None;
    }

    /// Ends a running cooldown because the goal has changed. It has no effect again until that
    /// cooldown would have ended, so a goal that flaps can at most double the rate of repairs.
    pub(crate) fn new_goal(&mut self, now: Time) {
        if self.cooling(now).is_some() && self.shortened_until.is_none_or(|until| until <= now) {
            self.shortened_until = self.cooldown_until;
            self.end_cooldown();
        }
    }

    /// Limits the deadlines to `max_cooldown` from now, in case the clock was set back between runs.
    pub(crate) fn rewind(&mut self, allowance: &Allowance, now: Time) {
        for until in [&mut self.cooldown_until, &mut self.shortened_until].into_iter().flatten() {
            *until = (*until).min(now + allowance.max_cooldown);
        }
    }
}

/// Halts disruptive repairs while many resources fail together, since the cause is then more likely
/// shared than their own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Breaker {
    #[default]
    Closed,
    Open,
    /// Failures are below the threshold again. It closes if they stay there.
    Calming {
        since: Time,
    },
}

impl Breaker {
    /// Opens at `threshold` failing resources, or at three if they are most of the fleet, and
    /// closes after `calm` below that. A threshold of zero keeps it closed.
    pub fn next(
        &self,
        failing: usize,
        fleet: usize,
        threshold: usize,
        calm: Duration,
        now: Time,
    ) -> Self {
        let many = failing >= threshold || (failing >= 3 && failing * 2 > fleet);
        match *self {
            _ if threshold == 0 => Self::Closed,
            _ if many => Self::Open,
            Self::Open => Self::Calming { since: now },
            Self::Calming { since } if now - since < calm => {
                Self::Calming { since: since.min(now) }
            }
            Self::Calming { .. } | Self::Closed => Self::Closed,
        }
    }

    pub fn is_open(&self) -> bool {
        *self != Self::Closed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const TWO: Allowance =
        Allowance { charges: 2, cooldown: MINUTE, max_cooldown: Duration::from_secs(180) };

    fn minute(n: u32) -> Time {
        Time::default() + MINUTE * n
    }

    fn spend_round(budget: &mut Budget, now: Time) -> Time {
        assert_eq!((budget.charge(&TWO, now), budget.charge(&TWO, now)), (Ok(()), Ok(())));
        budget.charge(&TWO, now).unwrap_err().until
    }

    #[test]
    fn no_endless_loop_cooldowns_double_up_to_their_ceiling() {
        let mut budget = Budget::default();
        for (start, end) in [(0, 1), (1, 3), (3, 6), (6, 9)] {
            assert_eq!(spend_round(&mut budget, minute(start)), minute(end));
            assert_eq!(budget.charge(&TWO, minute(start)), Err(Cooling { until: minute(end) }));
        }
        assert_eq!((budget.spent(), budget.failed_rounds()), (2, 4));
    }

    #[test]
    fn no_endless_loop_a_new_goal_shortens_one_cooldown_only() {
        let mut budget = Budget::default();
        spend_round(&mut budget, minute(0));
        budget.new_goal(minute(0));
        assert_eq!(spend_round(&mut budget, minute(0)), minute(2));
        budget.new_goal(minute(0));
        assert_eq!(budget.cooling(minute(0)), Some(minute(2)));
        budget.new_goal(minute(1));
        assert_eq!(budget.cooling(minute(1)), None);
    }

    #[test]
    fn a_clock_set_back_cannot_prolong_a_cooldown_past_the_ceiling() {
        let mut budget = Budget::default();
        spend_round(&mut budget, minute(1000));
        budget.rewind(&TWO, minute(0));
        assert_eq!(budget.cooling(minute(0)), Some(minute(3)));
    }

    #[test]
    fn no_harm_unasked_the_breaker_opens_on_many_and_closes_after_calm() {
        let next =
            |from: &Breaker, failing, fleet, at| from.next(failing, fleet, 5, MINUTE, minute(at));
        for (failing, fleet, open) in
            [(4, 100, false), (5, 100, true), (2, 2, false), (3, 5, true), (3, 6, false)]
        {
            assert_eq!(
                next(&Breaker::Closed, failing, fleet, 0).is_open(),
                open,
                "{failing}/{fleet}"
            );
        }
        let calming = next(&Breaker::Open, 0, 100, 7);
        assert!(next(&calming, 0, 100, 7).is_open());
        assert_eq!(next(&calming, 5, 100, 8), Breaker::Open);
        assert_eq!(next(&calming, 0, 100, 8), Breaker::Closed);
        assert_eq!(Breaker::Open.next(9, 9, 0, MINUTE, minute(0)), Breaker::Closed);
    }

    #[test]
    fn the_summary_says_what_is_left_before_during_and_after_a_cooldown() {
        let mut budget = Budget::default();
        budget.charge(&TWO, minute(0)).unwrap();
        assert_eq!(budget.summary(2, minute(0)), "1 of 2 left");
        budget.give_up(&TWO, minute(0));
        let cooling = format!("none left until {} (failed rounds: 1)", minute(1));
        assert_eq!(budget.summary(2, minute(0)), cooling);
        assert_eq!(budget.summary(2, minute(1)), "2 of 2 left (failed rounds: 1)");
    }
}
