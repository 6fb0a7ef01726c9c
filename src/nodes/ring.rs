//! Following Ironic's hash ring: when the conductors are read, and when nodes are placed again.

use std::sync::Arc;
use std::time::Duration;

use super::Nodes;
use crate::engine::Context;
use crate::nodes::ironic::Memory;
use crate::nodes::rules::ring::{Ring, Scope};
use crate::time::Time;

/// Ironic rebuilds its ring up to `hash_ring_reset_interval`, 15 s by default, after a conductor
/// comes or goes.
const RING_LAG: Duration = Duration::from_secs(20);
/// A node also changes its conductor with its driver, which no reading shows.
const PLACE_AGE: Duration = Duration::from_mins(15);
/// While there is work for several conductors, polls read them too, once in so many intervals.
const RING_POLLS: u32 = 3;

#[derive(Default)]
pub struct Placing {
    /// When the ring was last asked for, and when it was seen to have changed.
    read: Time,
    changed: Time,
    /// When the last good sweep began that asked for every node's conductor.
    placed: Time,
}

impl Placing {
    fn is_settled(&self) -> bool {
        self.placed >= self.changed + RING_LAG
    }

    fn holds(&self, now: Time) -> bool {
        self.is_settled() && now < self.placed + PLACE_AGE
    }
}

impl Nodes {
    /// Without `with_nodes`, it costs the same in any fleet.
    pub(super) fn memory(&self, with_nodes: bool, now: Time) -> Memory {
        let nodes = self.fleet.kept().take_while(|_| with_nodes);
        Memory {
            nodes: nodes.map(|known| Arc::clone(&known.node)).collect(),
            ring: self.fleet.ring.clone(),
            is_placed: self.placing.holds(now),
            access: self.fleet.access.clone(),
        }
    }

    pub(super) fn wants_ring(&self, now: Time) -> bool {
        match self.fleet.ring.0[..] {
            [] => matches!(self.fleet.scope, Scope::Conductor(_)),
            [_] => false,
            _ => now >= self.placing.read + RING_POLLS * self.rules.poll_interval,
        }
    }

    pub(super) fn note_ring(
        &mut self,
        ring: Ring,
        asked: Time,
        is_sweep: bool,
        context: &mut Context,
    ) {
        if asked >= self.placing.read && ring != self.fleet.ring {
            let old = std::mem::replace(&mut self.fleet.ring, ring);
            let ring = &self.fleet.ring;
            for it in ring
                .0
                .iter()
                .filter(|it| ring.is_shared() && !old.0.is_empty() && !old.0.contains(it))
            {
                let event = if it.alive { "alive" } else { "silent" };
                log::warn!("conductor {} is {event}", it.hostname);
                context.note("conductor", None, "watchdog", event, &it.hostname, None);
            }
            self.paces
                .retain(|desk, _| desk.as_ref().is_none_or(|name| ring.named(name).is_some()));
            (self.placing.changed, self.fleet.is_shifting) = (asked, !old.0.is_empty());
            if !is_sweep {
                self.reads.sweep_by(context.now);
            }
        }
        self.placing.read = self.placing.read.max(asked);
        if is_sweep && !self.placing.holds(asked) {
            self.placing.placed = asked;
        }
        self.fleet.is_shifting &= !self.placing.is_settled();
        if self.fleet.ring.is_shared() && !self.placing.is_settled() {
            self.reads.sweep_by(self.placing.changed + RING_LAG);
        }
    }
}
