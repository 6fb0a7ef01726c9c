//! The work at each conductor, and the room that is left.

use std::collections::BTreeMap;

use super::ring::{Desk, Ring};
use crate::limits;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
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
}

/// Work whose conductor is not known counts against every one, and needs room at every live one.
pub struct Load {
    workers: usize,
    is_shared: bool,
    desks: BTreeMap<Desk, Tally>,
}

impl Load {
    /// With no work counted yet.
    pub fn new(ring: &Ring, workers: usize, cap: impl Fn(&Desk) -> usize) -> Self {
        let named = ring.0.iter().map(|it| (Some(it.hostname.clone()), ring.is_dead(it)));
        let desks = named.chain([(None, false)]).map(|(desk, is_dead)| {
            let cap = cap(&desk).min(cap(&None));
            (desk, Tally { cap, is_dead, ..Tally::default() })
        });
        Self { workers, is_shared: ring.is_shared(), desks: desks.collect() }
    }

    pub fn at(&mut self, desk: &Desk) -> &mut Tally {
        self.desks.entry(desk.clone()).or_default()
    }

    pub fn desks(&self) -> impl Iterator<Item = (&Desk, &Tally)> {
        self.desks.iter()
    }

    pub fn total(&self, count: fn(&Tally) -> usize) -> usize {
        self.desks.values().map(count).sum()
    }

    fn has_slot(&self, desk: &Desk, jobs: fn(&Tally) -> usize) -> bool {
        let taken = |it: &Tally| it.others + it.gated + jobs(it);
        let anywhere = self.desks.get(&None).map_or(0, taken);
        let fits =
            |(at, it): (&Desk, &Tally)| it.cap > anywhere + at.as_ref().map_or(0, |_| taken(it));
        match desk {
            Some(_) => self.desks.get_key_value(desk).is_some_and(fits),
            None => self.desks().filter(|(_, it)| !it.is_dead).all(fits),
        }
    }

    /// Calls to a dead conductor may hang, so one of several never holds more than it leaves free.
    fn has_thread(&self, desk: &Desk, threads: usize, held: fn(&Tally) -> usize) -> bool {
        let own = self.desks.get(desk).filter(|_| self.is_shared).map_or(0, held);
        own + self.total(held) < threads
    }

    pub fn has_worker(&self) -> bool {
        self.total(|it| it.calls) < self.workers
    }

    /// Whether a job's call may go out.
    pub fn may_call(&self, desk: &Desk) -> bool {
        self.has_thread(desk, self.workers, |it| it.calls) && self.has_slot(desk, |it| it.out)
    }

    /// Whether a job or a caller may stop waiting. Jobs that have started have first call.
    pub fn may_start(&self, desk: &Desk) -> bool {
        self.has_slot(desk, |it| it.started - it.locked_out.min(limits::LOCK_WAITERS))
    }

    /// Whether the gate has a connection for one more of this conductor's callers.
    pub fn may_seat(&self, desk: &Desk) -> bool {
        !self.is_shared
            || self.has_thread(desk, limits::GATE_UPSTREAM_CONNECTIONS, |it| it.gate_calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::ring::tests::ring;

    fn load() -> (Load, [Desk; 4]) {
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
    fn the_sick_do_not_starve_the_healthy_a_hanging_conductor_leaves_threads_free() {
        let (mut load, [a, b, ..]) = load();
        (load.at(&a).calls, load.at(&a).gate_calls) = (2, 2);
        assert_eq!([load.may_call(&a), load.may_seat(&a)], [false; 2]);
        assert_eq!([load.may_call(&b), load.may_seat(&b)], [true; 2]);
    }
}
