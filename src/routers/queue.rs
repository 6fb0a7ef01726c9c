//! Which router gets the next worker.
//!
//! All workers but one go to whoever has waited longest. The last is reserved for routers with no
//! known trouble, and goes to the newest arrival: a backlog may be full of routers that will hang
//! and are not yet known to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::rules::machine::Next;
use crate::bounds::pool::{Full, Queue};
use crate::engine::Context;
use crate::limits;
use crate::time::Time;

/// A router has one schedule at most, so that repeated events merge.
#[derive(Clone, Debug, PartialEq)]
enum Schedule {
    /// At `at` it asks for a worker or a place in the queue, and keeps its turn if there is none.
    Due {
        at: Time,
        rank: Rank,
        step: Next,
    },
    Queued {
        since: Time,
        step: Next,
    },
    /// `read_again`: something happened meanwhile that the step may not have seen.
    Working {
        since: Time,
        read_again: bool,
    },
}

/// Timers of one rank are served in order, so only the first of each has to be looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Work that has begun goes on first, and needs no room in the queue.
    pub is_new_work: bool,
    /// Its next step is likely to fail or hang.
    pub is_troubled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerKind {
    General,
    Reserved,
}

/// A worker that is in use.
struct Assignment {
    kind: WorkerKind,
    is_calling: bool,
}

/// A worker that has just become free.
pub struct Released {
    pub kind: WorkerKind,
    pub read_again: bool,
}

pub struct WorkQueue {
    workers: usize,
    size: usize,
    schedules: BTreeMap<String, Schedule>,
    /// The routers that are [`Schedule::Queued`].
    queue: Queue<String>,
    /// The routers that are [`Schedule::Due`].
    timers: BTreeSet<(Rank, Time, String)>,
    /// The routers whose step has not come back. One that is removed meanwhile stays here.
    working: BTreeMap<String, Assignment>,
    /// The time at which the router that was last taken from the front had been queued.
    served_until: Time,
}

impl WorkQueue {
    pub fn new(workers: usize, size: usize) -> Self {
        Self {
            workers,
            size,
            schedules: BTreeMap::new(),
            queue: Queue::new(size),
            timers: BTreeSet::new(),
            working: BTreeMap::new(),
            served_until: Time::default(),
        }
    }

    pub fn resize(&mut self, workers: usize, size: usize) {
        self.workers = workers;
        self.size = size;
        self.queue.resize(size);
    }

    pub fn remove(&mut self, names: &BTreeSet<String>) {
        if !names.is_empty() {
            self.queue.retain(|name| !names.contains(name));
        }
        for name in names {
            self.set(name, None);
        }
    }

    pub fn cancel_timer(&mut self, name: &str) {
        if let Some(Schedule::Due { .. }) = self.schedules.get(name) {
            self.set(name, None);
        }
    }

    pub fn forget_all(&mut self) {
        self.remove(&self.schedules.keys().cloned().collect());
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn busy_workers(&self) -> usize {
        self.working.len()
    }

    pub fn has_free_worker(&self) -> bool {
        self.working.len() < self.workers
    }

    pub fn is_scheduled(&self, name: &str) -> bool {
        self.schedules.contains_key(name)
    }

    pub fn is_working(&self, name: &str) -> bool {
        matches!(self.schedules.get(name), Some(Schedule::Working { .. }))
    }

    pub fn is_calling(&self, name: &str) -> bool {
        self.working.get(name).is_some_and(|assignment| assignment.is_calling)
    }

    pub fn is_any_calling(&self) -> bool {
        self.working.values().any(|assignment| assignment.is_calling)
    }

    /// Since when the router has had a worker, or waited for one.
    pub fn pending_since(&self, name: &str, now: Time) -> Option<Time> {
        match *self.schedules.get(name)? {
            Schedule::Queued { since, .. } | Schedule::Working { since, .. } => Some(since),
            Schedule::Due { at, .. } => (at <= now).then_some(at),
        }
    }

    /// Sets the router's timer. One that is due earlier keeps its turn, and a reading is never
    /// replaced by a mere question to the guest.
    pub fn schedule(&mut self, name: &str, rank: Rank, mut at: Time, mut step: Next) {
        match self.schedules.get_mut(name) {
            Some(Schedule::Working { read_again, .. }) => {
                *read_again = true;
                return;
            }
            Some(Schedule::Queued { step: queued, .. }) => {
                if step != Next::AskGuest {
                    *queued = step;
                }
                return;
            }
            Some(Schedule::Due { at: earlier, step: due, .. }) if *earlier <= at => {
                at = *earlier;
                if step == Next::AskGuest {
                    step = due.clone();
                }
            }
            Some(Schedule::Due { .. }) | None => {}
        }
        self.set(name, Some(Schedule::Due { at, rank, step }));
    }

    /// Queues a reading for an operator. Returns whether it joined one that was waiting or running.
    pub fn request(&mut self, name: &str, rank: Rank, now: Time) -> Result<bool, Full<String>> {
        if let Some(Schedule::Queued { .. } | Schedule::Working { .. }) = self.schedules.get(name) {
            self.schedule(name, rank, now, Next::Read);
            return Ok(true);
        }
        match self.offer(name, Next::Read, now) {
            Ok(()) => Ok(false),
            // In a busy fleet the queue is always full, and this router has a turn coming already.
            Err(_) if self.pending_since(name, now).is_some() => {
                self.schedule(name, rank, now, Next::Read);
                Ok(true)
            }
            Err(full) => Err(full),
        }
    }

    /// Marks the router as queued if `try_send` agrees, and otherwise leaves it as it was.
    fn offer(&mut self, name: &str, step: Next, now: Time) -> Result<(), Full<String>> {
        self.queue.offer(name.into())?;
        self.set(name, Some(Schedule::Queued { since: now, step }));
        Ok(())
    }

    /// Returns the schedule that it had.
    fn set(&mut self, name: &str, schedule: Option<Schedule>) -> Option<Schedule> {
        let old = self.schedules.remove(name);
        if let Some(Schedule::Due { at, rank, .. }) = old {
            self.timers.remove(&(rank, at, name.into()));
        }
        if let Some(schedule) = schedule {
            if let Schedule::Due { at, rank, .. } = schedule {
                self.timers.insert((rank, at, name.into()));
            }
            self.schedules.insert(name.into(), schedule);
        }
        old
    }

    /// Gives the router a worker for `step`.
    pub fn assign(&mut self, name: &str, step: &Next, kind: WorkerKind, now: Time) {
        self.working
            .insert(name.into(), Assignment { kind, is_calling: matches!(step, Next::Call(_)) });
        self.set(name, Some(Schedule::Working { since: now, read_again: false }));
    }

    /// Frees the router's worker. `None` if the router has been removed since it got it.
    pub fn release(&mut self, name: &str) -> Option<Released> {
        let Assignment { kind, .. } = self.working.remove(name)?;
        let Schedule::Working { read_again, .. } = *self.schedules.get(name)? else { return None };
        self.set(name, None);
        Some(Released { kind, read_again })
    }

    /// Gives out the free workers, and returns the steps that they are to run. `rank_of` is `None`
    /// for a router that cannot run: it loses its schedule, and the next sweep gives it another.
    pub fn dispatch(
        &mut self,
        rank_of: impl Fn(&str) -> Option<Rank>,
        context: &mut Context,
    ) -> Vec<(String, Next)> {
        let mut started = Vec::new();
        let mut start = |queue: &mut Self, name: String, kind, context: &mut Context| {
            if let Some(step) = queue.start(&name, rank_of(&name), kind, context) {
                started.push((name, step));
            }
        };
        for is_troubled in [false, true] {
            let rank = Rank { is_new_work: false, is_troubled };
            while let Some(name) = self.first_due(rank, context)
                && let Some(kind) = self.free_worker_for(rank)
            {
                start(self, name, kind, context);
            }
        }
        while self.is_free(WorkerKind::General)
            && let Some(name) = self.longest_waiting()
        {
            start(self, name, WorkerKind::General, context);
        }
        while self.is_free(WorkerKind::Reserved)
            && !self.is_free(WorkerKind::General)
            && let Some(name) = self.newest_untroubled(&rank_of, context.now)
        {
            start(self, name, WorkerKind::Reserved, context);
        }
        for is_troubled in [false, true] {
            let rank = Rank { is_new_work: true, is_troubled };
            // Troubled routers get half of the queue at most. Whoever finds no room keeps its turn.
            let reserved_room = if is_troubled { self.size.div_ceil(2) } else { 0 };
            while let Some(name) = self.first_due(rank, context) {
                if let Some(kind) = self.free_worker_for(rank) {
                    start(self, name, kind, context);
                    continue;
                }
                let Some(Schedule::Due { step, .. }) = self.schedules.get(&name).cloned() else {
                    break;
                };
                if self.queue.room() <= reserved_room
                    || self.offer(&name, step, context.now).is_err()
                {
                    break;
                }
            }
        }
        started
    }

    fn start(
        &mut self,
        name: &str,
        rank: Option<Rank>,
        kind: WorkerKind,
        context: &mut Context,
    ) -> Option<Next> {
        let (Schedule::Due { step, .. } | Schedule::Queued { step, .. }) = self.set(name, None)?
        else {
            return None;
        };
        let rank = rank?;
        // Try again shortly if the router was removed and added again while its old step still
        // runs, or if it has become troubled and so may not use the reserved worker.
        if self.working.contains_key(name) || kind == WorkerKind::Reserved && rank.is_troubled {
            let at = context.now + limits::COMMIT_DELAY;
            self.schedule(name, rank, at, step);
            context.is_due(at);
            return None;
        }
        self.assign(name, &step, kind, context.now);
        Some(step)
    }

    /// The router that has waited longest: the front of the queue, or a troubled router that found
    /// no room in it and was due before the last one served was queued.
    fn longest_waiting(&mut self) -> Option<String> {
        let key = |at| (Rank { is_new_work: true, is_troubled: true }, at, String::new());
        let overtaken = key(Time::default())..key(self.served_until);
        if let Some((.., name)) = self.timers.range(overtaken).next() {
            return Some(name.clone());
        }
        let name = self.queue.take()?;
        if let Some(Schedule::Queued { since, .. }) = self.schedules.get(&name) {
            self.served_until = *since;
        }
        Some(name)
    }

    fn first_due(&self, rank: Rank, context: &mut Context) -> Option<String> {
        let (found, at, name) =
            self.timers.range((rank, Time::default(), String::new())..).next()?;
        (*found == rank && context.is_due(*at)).then(|| name.clone())
    }

    fn newest_untroubled(
        &mut self,
        rank_of: impl Fn(&str) -> Option<Rank>,
        now: Time,
    ) -> Option<String> {
        let key = |at| (Rank { is_new_work: true, is_troubled: false }, at, String::new());
        let due = key(Time::default())..key(now + Duration::from_micros(1));
        if let Some((.., name)) = self.timers.range(due).next_back() {
            return Some(name.clone());
        }
        let mut newest = None;
        // This pass takes nothing out. It only finds the newest untroubled router.
        self.queue.pick(|name| {
            if rank_of(name).is_none_or(|rank| !rank.is_troubled) {
                newest = Some(name.clone());
            }
            false
        });
        let newest = newest?;
        self.queue.pick(|name| *name == newest).pop()
    }

    fn free_worker_for(&self, rank: Rank) -> Option<WorkerKind> {
        if self.is_free(WorkerKind::General) {
            Some(WorkerKind::General)
        } else if !rank.is_troubled && self.is_free(WorkerKind::Reserved) {
            Some(WorkerKind::Reserved)
        } else {
            None
        }
    }

    fn is_free(&self, kind: WorkerKind) -> bool {
        let taken = self.working.values().filter(|assignment| assignment.kind == kind).count();
        let total = match kind {
            WorkerKind::General => (self.workers - 1).max(1),
            WorkerKind::Reserved => 1,
        };
        taken < total && self.has_free_worker()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Routers whose names begin with `bad` are troubled.
    fn rank(name: &str) -> Rank {
        Rank { is_new_work: true, is_troubled: name.starts_with("bad") }
    }

    fn dispatch(queue: &mut WorkQueue) -> Vec<String> {
        let started = queue.dispatch(|name| Some(rank(name)), &mut Context::for_test());
        started.into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn the_last_worker_goes_to_the_newest_router_without_trouble() {
        let mut queue = WorkQueue::new(2, 8);
        for name in ["bad-1", "old", "new", "bad-2"] {
            queue.request(name, rank(name), Time::default()).unwrap();
        }
        assert_eq!(dispatch(&mut queue), ["bad-1", "new"]);
        queue.release("bad-1");
        assert_eq!(dispatch(&mut queue), ["old"]);
        queue.release("new");
        assert_eq!(dispatch(&mut queue), [""; 0]);
    }

    #[test]
    fn the_sick_are_not_starved_by_routine_work_that_keeps_the_queue_full() {
        let (mut queue, context) = (WorkQueue::new(1, 2), &mut Context::for_test());
        for name in ["a", "b", "c", "d", "bad"] {
            queue.schedule(name, rank(name), context.now, Next::AskGuest);
        }
        let mut served = BTreeSet::new();
        for _turn in 0..10 {
            context.tick(context.now);
            for (name, _) in queue.dispatch(|name| Some(rank(name)), context) {
                queue.release(&name);
                queue.schedule(&name, rank(&name), context.now, Next::AskGuest);
                served.insert(name);
            }
        }
        assert_eq!(served.len(), 5, "{served:?}");
    }

    #[test]
    fn refused_means_unchanged_requests_merge_and_a_full_queue_takes_no_other() {
        let mut queue = WorkQueue::new(1, 1);
        let answers = ["a", "a", "b"].map(|name| queue.request(name, rank(name), Time::default()));
        assert_eq!(answers, [Ok(false), Ok(true), Err(Full("b".into()))]);
        assert!(!queue.is_scheduled("b"));
        assert_eq!(dispatch(&mut queue), ["a"]);
        queue.request("a", rank("a"), Time::default()).unwrap();
        assert!(queue.release("a").unwrap().read_again);
    }
}
