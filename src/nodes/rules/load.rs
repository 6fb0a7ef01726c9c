//! The work at each conductor, and the room that is left.

use std::collections::BTreeMap;

use super::ring::{Placement, Ring};
use crate::limits;

/// Work that may pass the rest, on a small share of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Power,
    /// Only a caller of the gate has this. The agent's own undeploys can wait in their queue.
    TearDown,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cap: usize,
    pub is_dead: bool,
    /// Operations that other clients are seen to run.
    pub others: usize,
    /// The gate's slots, and those of them whose request has had no answer.
    pub gated: usize,
    pub gate_calls: usize,
    /// Jobs that have left the queue. Of these, some are at Ironic, some hold a worker, and some
    /// wait for another's lock.
    pub started: usize,
    pub out: usize,
    pub calls: usize,
    pub locked_out: usize,
    /// Of `gated` and `out`, those whose node only waits for its ramdisk, and so holds no worker.
    pub waiting: usize,
    /// Work with a [`Priority`] that has started and is not in a wait, and the part of it that is at
    /// Ironic. It is in the counts above too.
    pub priority_started: usize,
    pub priority_out: usize,
}

/// Work whose conductor is not known counts against every one, and needs room at every live one.
pub struct Load {
    workers: usize,
    is_shared: bool,
    desks: BTreeMap<Placement, Usage>,
}

impl Load {
    /// With no work counted yet.
    pub fn new(ring: &Ring, workers: usize, cap: impl Fn(&Placement) -> usize) -> Self {
        let named = ring.0.iter().map(|it| (Some(it.hostname.clone()), ring.is_dead(it)));
        let desks = named.chain([(None, false)]).map(|(desk, is_dead)| {
            let cap = cap(&desk).min(cap(&None));
            (desk, Usage { cap, is_dead, ..Usage::default() })
        });
        Self { workers, is_shared: ring.is_shared(), desks: desks.collect() }
    }

    pub fn at(&mut self, desk: &Placement) -> &mut Usage {
        self.desks.entry(desk.clone()).or_default()
    }

    pub fn desks(&self) -> impl Iterator<Item = (&Placement, &Usage)> {
        self.desks.iter()
    }

    pub fn total(&self, count: fn(&Usage) -> usize) -> usize {
        self.desks.values().map(count).sum()
    }

    /// Whether `taken` is below `limit` wherever work for `desk` may land.
    fn is_below(
        &self,
        desk: &Placement,
        taken: impl Fn(&Usage) -> usize,
        limit: fn(&Usage) -> usize,
    ) -> bool {
        let anywhere = self.desks.get(&None).map_or(0, &taken);
        let fits = |(at, tally): (&Placement, &Usage)| {
            let placed = if at.is_some() { taken(tally) } else { 0 };
            anywhere + placed < limit(tally)
        };
        match desk {
            Some(_) => self.desks.get_key_value(desk).is_some_and(fits),
            None => self.desks().filter(|(_, tally)| !tally.is_dead).all(fits),
        }
    }

    fn has_slot(&self, desk: &Placement, jobs: fn(&Usage) -> usize) -> bool {
        self.is_below(desk, |tally| tally.others + tally.gated + jobs(tally), |tally| tally.cap)
    }

    /// The share is open while it is not used up, and the work that really holds a worker is below
    /// the cap.
    fn has_share(&self, desk: &Placement, used: fn(&Usage) -> usize) -> bool {
        let working = |tally: &Usage| tally.others + tally.gated + tally.out - tally.waiting;
        self.is_below(desk, used, |_| limits::PRIORITY_SHARE)
            && self.is_below(desk, working, |tally| tally.cap)
    }

    /// Calls to a dead conductor may hang, so one of several never holds more than it leaves free.
    fn has_thread(&self, desk: &Placement, threads: usize, held: fn(&Usage) -> usize) -> bool {
        let own = self.desks.get(desk).filter(|_| self.is_shared).map_or(0, held);
        own + self.total(held) < threads
    }

    pub fn has_worker(&self) -> bool {
        self.total(|it| it.calls) < self.workers
    }

    /// Whether a job's call may go out.
    pub fn may_call(&self, desk: &Placement, priority: Option<Priority>) -> bool {
        let has_room = self.has_slot(desk, |tally| tally.out)
            || priority.is_some() && self.has_share(desk, |tally| tally.priority_out);
        has_room && self.has_thread(desk, self.workers, |tally| tally.calls)
    }

    /// Whether work with a [`Priority`] may start ahead of older work, even with no slot free.
    pub fn may_pass(&self, desk: &Placement) -> bool {
        self.has_share(desk, |tally| tally.priority_started)
    }

    /// Whether a job or a caller may stop waiting. Jobs that have started have first call.
    pub fn may_start(&self, desk: &Placement) -> bool {
        self.has_slot(desk, |it| it.started - it.locked_out.min(limits::LOCK_WAITERS))
    }

    /// Whether the gate has a connection for one more of this conductor's callers.
    pub fn may_seat(&self, desk: &Placement) -> bool {
        self.has_thread(desk, limits::GATE_UPSTREAM_CONNECTIONS, |it| it.gate_calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::rules::ring::tests::ring;

    fn load() -> (Load, [Placement; 4]) {
        let desks = [Some("a"), Some("b"), Some("dead"), None].map(|name| name.map(Into::into));
        (Load::new(&ring(&["a/", "b/", "-dead/"]), 4, |_| 3), desks)
    }

    #[test]
    fn we_never_flood_the_conductor_each_has_its_cap_and_unplaced_work_counts_for_all() {
        let (mut load, desks @ [a, b, dead, anywhere]) = (load().0, &load().1);
        let room = |load: &Load| desks.each_ref().map(|desk| load.may_start(desk));
        load.at(dead).started = 3;
        assert_eq!(room(&load), [true, true, false, true]);
        (load.at(a).others, load.at(b).gated, load.at(anywhere).started) = (2, 1, 1);
        assert_eq!(room(&load), [false, true, false, false]);
    }

    #[test]
    fn we_never_flood_the_conductor_power_passes_waits_but_not_work_and_only_two_at_a_time() {
        let (mut load, [a, b, _, anywhere]) = load();
        let room = |load: &Load| {
            let may_call = load.may_call(&a, Some(Priority::Power));
            assert_eq!(may_call, load.may_pass(&a));
            assert!(!load.may_start(&a) && !load.may_call(&a, None));
            may_call
        };
        let start_power = |tally: &mut Usage| {
            tally.started += 1;
            tally.out += 1;
            tally.priority_started += 1;
            tally.priority_out += 1;
        };
        load.at(&a).gated = 3;
        assert!(!room(&load), "three hold a worker");
        load.at(&a).waiting = 1;
        assert!(room(&load));
        start_power(load.at(&a));
        assert!(!room(&load), "the power change holds the third worker");
        load.at(&a).waiting = 3;
        assert!(room(&load));
        start_power(load.at(&anywhere));
        assert!(!room(&load), "the share is used up");
        assert!(load.may_pass(&b) && !load.may_pass(&anywhere));
    }

    #[test]
    fn the_sick_do_not_starve_the_healthy_a_hanging_conductor_leaves_threads_free() {
        let (mut load, [a, b, ..]) = load();
        (load.at(&a).calls, load.at(&a).gate_calls) = (2, 2);
        assert_eq!([load.may_call(&a, None), load.may_seat(&a)], [false; 2]);
        assert_eq!([load.may_call(&b, None), load.may_seat(&b)], [true; 2]);
    }
}
