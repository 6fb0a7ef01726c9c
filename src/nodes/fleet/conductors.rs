//! Where work runs: Ironic's hash ring, each conductor's health, and its cap.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cache::NodeCache;
use super::read::Read;
use crate::config::{self, Scope};
use crate::engine::{Context, Notice};
use crate::model::Node;
use crate::model::erasure::AutomatedCleaning;
use crate::nodes::ironic::Health;
use crate::nodes::rules::ring::{Member, Placement, Ring};
use crate::nodes::rules::scope;
use crate::nodes::rules::throttle::Throttle;
use crate::time::Time;

/// Ironic rebuilds its ring up to `hash_ring_reset_interval`, 15 s by default, after a conductor
/// comes or goes.
const RING_LAG: Duration = Duration::from_secs(20);
/// How long a node's conductor is trusted. A change of its driver can move the node to another
/// conductor while the ring stays the same.
const PLACEMENT_AGE: Duration = Duration::from_mins(15);
/// While there is work for several conductors, polls read them too, once in so many intervals.
const RING_POLLS: u32 = 3;

#[derive(Default)]
pub struct Conductors {
    ring: Ring,
    /// As the last sweep found it.
    health: Health,
    throttles: BTreeMap<Placement, Throttle>,
    /// A conductor has come or gone, and Ironic may not have shared out the nodes again yet.
    is_shifting: bool,
    /// When the ring was last asked for, and when it was seen to have changed.
    ring_read: Time,
    ring_changed: Time,
    /// When the last good sweep began that asked for every node's conductor.
    placed: Time,
}

impl Conductors {
    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    /// The conductor that the agent runs next to, if that is known.
    pub fn local(&self, settings: &config::Nodes) -> Option<&Member> {
        self.ring.local(settings.watchdog.conductor.as_deref())
    }

    /// The automated cleaning of the node's conductor. It is known only for the conductor that
    /// `ironic_conf` describes.
    pub fn automated_clean(
        &self,
        cache: &NodeCache,
        uuid: &str,
        settings: &config::Nodes,
    ) -> Option<AutomatedCleaning> {
        if self.is_own(&self.placement(cache, uuid), settings) {
            settings.automated_clean()
        } else {
            None
        }
    }

    /// Whether `ironic_conf` speaks for work at `placement`.
    fn is_own(&self, placement: &Placement, settings: &config::Nodes) -> bool {
        let local = self.local(settings).map(|member| &member.hostname);
        !self.ring.is_shared()
            || !self.ring.has_live()
            || placement.is_some() && placement.as_ref() == local
    }

    pub fn placement(&self, cache: &NodeCache, uuid: &str) -> Placement {
        let node = cache.last_seen(uuid)?.node?;
        if self.is_shifting && node.reservation.is_none() && self.ring.candidates(node).len() > 1 {
            return None;
        }
        self.ring.placement(node)
    }

    /// Whether no running conductor would take work for the node.
    pub fn is_down_for(&self, cache: &NodeCache, node: &Node) -> bool {
        self.health.is_unserved(node)
            || self
                .placement(cache, &node.uuid)
                .is_some_and(|name| self.health.dead.contains(&name))
    }

    /// For a call through the gate, which may be about no node, or one that was never read.
    pub fn placement_of_call(&self, cache: &NodeCache, uuid: Option<&str>) -> Placement {
        let only = self.ring.local(None).filter(|member| member.alive);
        let of_node = uuid.and_then(|uuid| self.placement(cache, uuid));
        of_node.or_else(|| only.map(|member| member.hostname.clone()))
    }

    /// Whether Ironic has to be asked for the node's conductor. With a scope of one conductor, a
    /// node that seems to belong to another is always asked for again before it is refused.
    pub fn is_unplaced(&self, cache: &NodeCache, name_or_uuid: &str) -> bool {
        let node = cache.find(name_or_uuid).map(|cached| &cached.node);
        if let Scope::Conductor(_) = cache.scope() {
            return !node.is_some_and(|node| scope::contains(cache.scope(), node));
        }
        self.ring.is_shared()
            && node.is_none_or(|node| self.ring.placement(node).is_none() && !node.is_placed)
    }

    /// The cap for now, which is lower for a while after a refusal.
    pub fn cap(&self, placement: &Placement, settings: &config::Nodes, now: Time) -> usize {
        let full = self.full_cap(placement, settings);
        let throttle = self.throttles.get(placement);
        throttle.map_or(full, |throttle| throttle.cap(full, 2 * settings.poll_interval, now))
    }

    fn full_cap(&self, placement: &Placement, settings: &config::Nodes) -> usize {
        match placement {
            _ if self.is_own(placement, settings) => settings.cap(),
            Some(_) => settings.cap_elsewhere(),
            // Work that could run anywhere has to fit each conductor's cap as well.
            None => settings.cap().max(settings.cap_elsewhere()),
        }
    }

    pub fn slow_down(&mut self, placement: Placement, settings: &config::Nodes, now: Time) {
        let full = self.full_cap(&placement, settings);
        self.throttles.entry(placement).or_default().slow_down(
            full,
            2 * settings.poll_interval,
            now,
        );
    }

    pub fn restore_caps(&mut self) {
        self.throttles.clear();
    }

    /// Whether the nodes' conductors need not be asked for again.
    pub fn are_nodes_placed(&self, now: Time) -> bool {
        self.is_settled() && now < self.placed + PLACEMENT_AGE
    }

    fn is_settled(&self) -> bool {
        self.placed >= self.ring_changed + RING_LAG
    }

    pub fn wants_ring(&self, settings: &config::Nodes, now: Time) -> bool {
        match self.ring.0.len() {
            0 => matches!(settings.scope, Scope::Conductor(_)),
            1 => false,
            _ => now >= self.ring_read + RING_POLLS * settings.poll_interval,
        }
    }

    /// Returns when a sweep has to place the nodes again.
    pub fn note_ring(&mut self, ring: Ring, read: &Read, context: &mut Context) -> Option<Time> {
        let has_changed = read.asked >= self.ring_read && ring != self.ring;
        if has_changed {
            let old = std::mem::replace(&mut self.ring, ring);
            self.record_changes(&old, context);
            let is_member = |name: &str| self.ring.named(name).is_some();
            self.throttles.retain(|placement, _| placement.as_deref().is_none_or(is_member));
            self.ring_changed = read.asked;
            self.is_shifting = !old.0.is_empty();
        }
        self.ring_read = self.ring_read.max(read.asked);
        if read.is_sweep() && !self.are_nodes_placed(read.asked) {
            self.placed = read.asked;
        }
        self.is_shifting &= !self.is_settled();
        if has_changed && !read.is_sweep() {
            return Some(context.now);
        }
        (self.ring.is_shared() && !self.is_settled()).then_some(self.ring_changed + RING_LAG)
    }

    fn record_changes(&self, old: &Ring, context: &mut Context) {
        if !self.ring.is_shared() || old.0.is_empty() {
            return;
        }
        for member in self.ring.0.iter().filter(|member| !old.0.contains(member)) {
            context.record(Notice {
                subject: "conductor",
                actor: "watchdog",
                event: if member.alive { "alive" } else { "silent" },
                detail: member.hostname.to_string(),
                log: Some(log::Level::Warn),
                ..Notice::default()
            });
        }
    }

    /// Returns the conductors that have died since the last reading.
    pub fn note_health(&mut self, health: Health) -> Vec<std::sync::Arc<str>> {
        let died = health.dead.difference(&self.health.dead).cloned().collect();
        self.health = health;
        died
    }
}

#[cfg(test)]
pub mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::State;
    use crate::nodes::ironic::Reading;
    use crate::nodes::view::View;
    use crate::nodes::work::gate_queue::GateQueue;
    use crate::nodes::work::jobs::JobTable;
    use crate::nodes::{
        fleet::machines::Machines, health::examiner::Examiner, rollout::rows::Rows,
        work::batches::Batches,
    };

    /// The owners behind a [`View`], with no work of their own.
    pub struct Fleet {
        pub settings: config::Nodes,
        pub conductors: Conductors,
        cache: NodeCache,
        pub jobs: JobTable,
        gate: GateQueue,
        rest: (Batches, Rows, Machines, Examiner, crate::nodes::fleet::lives::Lives),
    }

    impl Fleet {
        /// Its conductors have been running for long.
        pub fn new(hostnames: &[&str], context: &mut Context) -> Self {
            let mut conductors = Conductors { ring: ring(hostnames), ..Conductors::default() };
            conductors.health.running.extend(hostnames.iter().map(|name| Arc::from(*name)));
            Self {
                settings: config::Nodes::default(),
                conductors,
                cache: NodeCache::default(),
                jobs: JobTable::load(1, context).unwrap(),
                gate: GateQueue::default(),
                rest: Default::default(),
            }
        }

        /// Lets `pause` pass, and takes in a sweep that shows `nodes`.
        pub fn sweep_after(&mut self, pause: Duration, nodes: &[Node], context: &mut Context) {
            context.tick(context.now + pause);
            let mut reading = Reading::default();
            reading.nodes.extend(nodes.iter().cloned().map(Arc::new));
            self.cache.note_service(&reading, context.now);
            self.cache.absorb(
                &Read { asked: context.now, poll: None },
                reading,
                &self.settings,
                context,
            );
        }

        pub fn view(&self) -> View<'_> {
            let Self {
                settings,
                conductors,
                cache,
                jobs,
                gate,
                rest: (batches, rows, machines, examiner, lives),
            } = self;
            View {
                settings,
                jobs,
                gate,
                cache,
                conductors,
                batches,
                rows,
                machines,
                lives,
                examiner,
            }
        }
    }

    pub fn node(uuid: &str, provision_state: State) -> Node {
        Node { uuid: uuid.into(), provision_state, ..Node::default() }
    }

    fn ring(hostnames: &[&str]) -> Ring {
        let member = |name: &&str| Member {
            hostname: (*name).into(),
            conductor_group: String::new(),
            alive: true,
            drivers: [].into(),
        };
        Ring(hostnames.iter().map(member).collect())
    }

    #[test]
    fn we_never_flood_the_conductor_a_node_may_be_anywhere_until_a_changed_ring_has_settled() {
        let context = &mut Context::for_test();
        let mut fleet = Fleet::new(&["a"], context);
        let placed =
            Node { conductor: Some("a".into()), is_placed: true, ..node("n", State::Available) };
        fleet.sweep_after(Duration::ZERO, &[placed], context);
        let changed = context.now;
        for (age, expected) in [(Duration::ZERO, None), (RING_LAG / 2, None), (RING_LAG, Some("a"))]
        {
            let sweep = Read { asked: changed + age, poll: None };
            fleet.conductors.note_ring(ring(&["a", "b"]), &sweep, context);
            assert_eq!(fleet.view().placement("n").as_deref(), expected, "{age:?}");
        }
    }

    #[test]
    fn the_sick_do_not_starve_the_healthy_a_refusal_lowers_only_its_own_conductors_cap() {
        let context = &mut Context::for_test();
        let Fleet { settings, mut conductors, .. } = Fleet::new(&["a", "b"], context);
        let caps = |conductors: &Conductors| {
            ["a", "b"].map(|name| conductors.cap(&Some(name.into()), &settings, context.now))
        };
        let [a, b] = caps(&conductors);
        conductors.slow_down(Some("a".into()), &settings, context.now);
        assert_eq!(caps(&conductors), [a / 2, b]);
    }
}
