//! Which router gets the next worker.
//!
//! All workers but one go to whoever has waited longest. The last is kept from the sick, and goes to
//! the newest arrival: a backlog may be full of routers that will hang and are not yet known to.

use super::{Routers, Unit};
use crate::engine::Context;
use crate::limits;
use crate::pool::Full;
use crate::routers::rules::machine::Next;
use crate::time::Time;

/// A router has one job at most, so that repeated events merge.
#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    None,
    /// It holds nothing. At `at` it asks for a place, and keeps its turn if there is none.
    Due {
        at: Time,
        rank: Rank,
        first: Next,
    },
    Queued {
        since: Time,
        first: Next,
    },
    /// `again`: something happened meanwhile that the step may not have seen.
    Working {
        since: Time,
        again: bool,
    },
}

/// Timers of one rank are served in order, so only the first of each has to be looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Work that has begun goes on first, and needs no room in the queue.
    is_fresh: bool,
    is_sick: bool,
}

impl Rank {
    fn of(unit: &Unit) -> Self {
        Self { is_fresh: !unit.record.is_mid_work(), is_sick: unit.is_sick() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seat {
    InTurn,
    Express,
}

impl Routers {
    /// Sets the router's timer. One that is due already keeps its turn.
    pub(super) fn schedule(&mut self, name: &str, at: Time, first: Next) {
        let Some(unit) = self.units.get_mut(name) else { return };
        let rank = Rank::of(unit);
        let (at, first) = match &mut unit.job {
            Job::Working { again, .. } => return *again = true,
            Job::Queued { first: queued, .. } if first != Next::AskGuest => return *queued = first,
            Job::Queued { .. } => return,
            Job::Due { at: earlier, first: due, .. } if *earlier <= at => {
                (*earlier, if first == Next::AskGuest { due.clone() } else { first })
            }
            Job::Due { .. } | Job::None => (at, first),
        };
        self.set_job(name, Job::Due { at, rank, first });
        self.timers.insert((rank, at, name.into()));
    }

    pub(super) fn follow(&mut self, name: &str, next: Next, now: Time) {
        match next {
            Next::Rest => {}
            Next::Until(time) => self.schedule(name, time, Next::Look),
            step => self.schedule(name, now, step),
        }
    }

    pub(super) fn set_job(&mut self, name: &str, job: Job) {
        let old = self.units.get_mut(name).map(|unit| std::mem::replace(&mut unit.job, job));
        if let Some(Job::Due { at, rank, .. }) = old {
            self.timers.remove(&(rank, at, name.into()));
        }
    }

    /// Marks the router as queued if `try_send` agrees, and otherwise leaves it as it was.
    pub(super) fn offer(&mut self, name: &str, first: Next, now: Time) -> Result<(), Full<String>> {
        self.queue.offer(name.into())?;
        self.set_job(name, Job::Queued { since: now, first });
        Ok(())
    }

    pub(super) fn dispatch(&mut self, context: &mut Context) {
        for is_sick in [false, true] {
            while let Some(name) = self.first_due(Rank { is_fresh: false, is_sick }, context)
                && let Some(seat) =
                    [Seat::InTurn, Seat::Express].into_iter().find(|it| self.is_free(*it, is_sick))
            {
                self.start(&name, seat, context);
            }
        }
        while self.is_free(Seat::InTurn, false)
            && let Some(name) = self.queue.take()
        {
            self.start(&name, Seat::InTurn, context);
        }
        while self.is_free(Seat::Express, false)
            && !self.is_free(Seat::InTurn, false)
            && let Some(name) = self.newest(context.now)
        {
            self.start(&name, Seat::Express, context);
        }
        for is_sick in [false, true] {
            // Half of the queue is kept for the healthy. Whoever finds no room keeps its turn.
            let kept = if is_sick { self.rules.queue.div_ceil(2) } else { 0 };
            while let Some(name) = self.first_due(Rank { is_fresh: true, is_sick }, context) {
                let seat =
                    [Seat::InTurn, Seat::Express].into_iter().find(|it| self.is_free(*it, is_sick));
                match (seat, self.units[&name].job.clone()) {
                    (Some(seat), _) => self.start(&name, seat, context),
                    (None, Job::Due { first, .. }) if self.queue.room() > kept => {
                        drop(self.offer(&name, first, context.now))
                    }
                    _ => break,
                }
            }
        }
    }

    fn first_due(&self, rank: Rank, context: &mut Context) -> Option<String> {
        let (found, at, name) =
            self.timers.range((rank, Time::default(), String::new())..).next()?;
        (*found == rank && context.is_due(*at)).then(|| name.clone())
    }

    /// The healthy router that began to wait last.
    fn newest(&mut self, now: Time) -> Option<String> {
        let key = |at| (Rank { is_fresh: true, is_sick: false }, at, String::new());
        let due = self
            .timers
            .range(key(Time::default())..key(now + std::time::Duration::from_micros(1)))
            .next_back();
        due.map(|(.., name)| name.clone())
            .or_else(|| self.queue.take_last(|name| !self.units[name].is_sick()))
    }

    fn is_free(&self, seat: Seat, is_sick: bool) -> bool {
        let taken = self.working.values().filter(|shift| shift.seat == seat).count();
        let seats = match seat {
            Seat::InTurn => (self.rules.workers - 1).max(1),
            Seat::Express => usize::from(!is_sick),
        };
        taken < seats && self.working.len() < self.rules.workers
    }

    fn start(&mut self, name: &str, seat: Seat, context: &mut Context) {
        let unit = &self.units[name];
        let (Job::Due { first, .. } | Job::Queued { first, .. }) = unit.job.clone() else { return };
        // A step from before it was last dropped may still be out, or it has fallen ill meanwhile.
        if self.working.contains_key(name) || seat == Seat::Express && unit.is_sick() {
            self.set_job(name, Job::None);
            let at = context.now + limits::COMMIT_DELAY;
            self.schedule(name, at, first);
            context.is_due(at);
        } else {
            self.run(name, first, seat, context);
        }
    }
}
