//! The last reading of each node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::index::{By, NAME, UUID};
use crate::config;
use crate::nodes::rules::Node;
use crate::nodes::rules::access::Access;
use crate::nodes::rules::job::Seen;
use crate::nodes::rules::ring::{Placement, Ring, Scope};
use crate::nodes::rules::steps::Steps;
use crate::nodes::rules::watchdog::{self, Observed, Trouble};
use crate::time::Time;

pub struct Known {
    pub node: Arc<Node>,
    pub age: Age,
    /// The first of an unbroken run of readings that showed it unlocked and unmoved.
    orphaned_since: Option<Time>,
    pub trouble: Option<Box<Trouble>>,
}

#[derive(Clone, Copy)]
pub struct Age {
    pub asked: Time,
    /// `poll_interval` after it was asked for, or after it came if it was asked for by name:
    /// otherwise no reading of a slow server would ever be fresh.
    pub fresh_until: Time,
}

impl Known {
    pub fn is_suspect(&self) -> bool {
        self.orphaned_since.is_some() && self.trouble.is_none()
    }
}

struct TimedSteps {
    steps: Steps,
    /// The first and the last sweep that showed the current step.
    first_seen: Time,
    last_seen: Time,
}

#[derive(Default)]
pub struct Fleet {
    /// Beside those in `scope`, the ones that a job, a caller or the count of load has needed.
    nodes: BTreeMap<By<UUID>, Known>,
    names: BTreeSet<By<NAME>>,
    pub scope: Scope,
    pub ring: Ring,
    /// A conductor has come or gone, and Ironic may not have dealt the nodes out anew yet.
    pub is_shifting: bool,
    /// What the last poll asked for and Ironic does not know.
    gone: BTreeMap<String, Age>,
    /// The nodes that take a conductor's worker, those that are stuck for good aside.
    busy: BTreeSet<String>,
    /// The nodes that the last sweep found locked by a dead conductor, and when each last moved. The
    /// verdict holds for those locks alone, since the conductor may have come back.
    dead_locks: BTreeMap<String, Option<Time>>,
    /// What the last sweep found, by UUID.
    steps: BTreeMap<String, TimedSteps>,
    /// `None` before the first reading.
    pub access: Option<Access>,
    pub version: u32,
    /// Ironic's clock and ours, at one moment.
    pub clocks: Option<(Time, Time)>,
}

impl Fleet {
    pub fn new(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    pub fn find(&self, name_or_uuid: &str) -> Option<&Known> {
        (self.nodes.get(name_or_uuid))
            .or_else(|| self.nodes.get(self.names.get(name_or_uuid)?.0.uuid.as_str()))
            .or_else(|| self.nodes.get(name_or_uuid.to_lowercase().as_str()))
    }

    pub fn desk(&self, uuid: &str) -> Placement {
        let node = &self.nodes.get(uuid)?.node;
        let may_move =
            self.is_shifting && node.reservation.is_none() && self.ring.candidates(node).len() > 1;
        self.ring.desk(node).filter(|_| !may_move)
    }

    /// Whether its conductor has to be asked for. A node is called another conductor's only on
    /// Ironic's fresh word.
    pub fn is_unplaced(&self, name_or_uuid: &str) -> bool {
        let node = self.find(name_or_uuid).map(|known| &known.node);
        match self.scope {
            Scope::Conductor(_) => !node.is_some_and(|node| self.scope.holds(node)),
            _ => {
                self.ring.is_shared()
                    && node.is_none_or(|node| self.ring.desk(node).is_none() && !node.is_placed)
            }
        }
    }

    pub fn fresh(&self, name_or_uuid: &str, now: Time) -> Option<&Known> {
        self.find(name_or_uuid).filter(|known| now <= known.age.fresh_until)
    }

    pub fn seen(&self, uuid: &str, now: Time) -> Option<Seen<'_>> {
        match (self.fresh(uuid, now), self.gone.get(uuid)) {
            (Some(known), _) => Some(Seen {
                node: Some(&known.node),
                asked: known.age.asked,
                trouble: known.trouble.as_deref(),
            }),
            (None, age) => age.filter(|age| now <= age.fresh_until).map(|age| Seen {
                node: None,
                asked: age.asked,
                trouble: None,
            }),
        }
    }

    /// Every node that is kept, in scope or not, by UUID.
    pub fn kept(&self) -> impl ExactSizeIterator<Item = &Known> {
        self.nodes.values()
    }

    /// The agent's share.
    pub fn all(&self) -> impl Iterator<Item = &Known> {
        self.kept().filter(|known| self.scope.holds(&known.node))
    }

    pub fn busy(&self) -> impl Iterator<Item = &Node> {
        self.busy.iter().map(|uuid| &*self.nodes[uuid.as_str()].node)
    }

    pub fn ironic_time(&self, now: Time) -> Time {
        self.clocks.map_or(now, |(theirs, ours)| theirs + (now - ours))
    }

    pub fn note_dead(&mut self, nodes: &[Arc<Node>], dead: &BTreeSet<Arc<str>>) {
        let locked = nodes
            .iter()
            .filter(|node| node.reservation.as_ref().is_some_and(|holder| dead.contains(holder)));
        self.dead_locks =
            locked.map(|node| (node.uuid.clone(), node.provision_updated_at)).collect();
    }

    pub fn note_steps(&mut self, steps: BTreeMap<String, Steps>, asked: Time) {
        let earlier = std::mem::take(&mut self.steps);
        for (uuid, steps) in steps {
            let same = earlier.get(&uuid).filter(|old| old.steps.current == steps.current);
            let first_seen = same.map_or(asked, |old| old.first_seen);
            self.steps.insert(uuid, TimedSteps { steps, first_seen, last_seen: asked });
        }
    }

    pub fn steps(&self, uuid: &str) -> Option<&Steps> {
        self.steps.get(uuid).map(|timed| &timed.steps)
    }

    pub fn access(&self) -> &Access {
        self.access.as_ref().unwrap_or(&Access::Everything)
    }

    /// Takes in one node, unless a newer reading has come first. Returns what it replaced.
    pub fn update(
        &mut self,
        mut node: Arc<Node>,
        age: Age,
        rules: &config::Watchdog,
    ) -> Option<Known> {
        if let Some(newer) =
            self.nodes.get_mut(node.uuid.as_str()).filter(|known| known.age.asked > age.asked)
        {
            newer.age.fresh_until = newer.age.fresh_until.max(age.fresh_until);
            // A long sweep is overtaken by polls, which have neither the image nor the conductor.
            if node.is_placed || node.instance_info.is_some() {
                let mut merged =
                    Node { instance_info: node.instance_info.clone(), ..Node::clone(&newer.node) };
                merged.is_placed &= !node.is_placed;
                merged.inherit_place(&node);
                let known =
                    Known { node: Arc::new(merged), trouble: newer.trouble.take(), ..*newer };
                self.remove(&node.uuid);
                self.insert(known);
            }
            return None;
        }
        let old = self.remove(&node.uuid);
        if let Some(old) = old.as_ref().filter(|old| old.node.is_placed && !node.is_placed) {
            Arc::make_mut(&mut node).inherit_place(&old.node);
        }
        let unmoved =
            old.as_ref().filter(|old| old.node.provision_updated_at == node.provision_updated_at);
        let orphaned_since = watchdog::looks_orphaned(&node)
            .then(|| unmoved.and_then(|old| old.orphaned_since).unwrap_or(age.asked));
        let orphaned_for = orphaned_since.map_or(Duration::ZERO, |since| age.asked - since);
        let is_dead = node.reservation.is_some()
            && self.dead_locks.get(&node.uuid) == Some(&node.provision_updated_at);
        if !is_dead {
            self.dead_locks.remove(&node.uuid);
        }
        if !node.provision_state.is_waiting() && !node.provision_state.is_failed() {
            self.steps.remove(&node.uuid);
        }
        let step = self.steps.get(&node.uuid).and_then(|timed| {
            Some((timed.steps.current.as_ref()?, timed.last_seen - timed.first_seen))
        });
        let observed = Observed { orphaned_for, holder_is_dead: is_dead, step };
        let trouble = watchdog::diagnose(&node, observed, self.ironic_time(age.asked), rules);
        self.insert(Known { node, age, orphaned_since, trouble: trouble.map(Box::new) });
        old
    }

    fn insert(&mut self, known: Known) {
        let Known { node, trouble, .. } = &known;
        if node.takes_worker()
            && self.scope.feels(node)
            && !trouble.as_deref().is_some_and(Trouble::is_stuck)
        {
            self.busy.insert(node.uuid.clone());
        }
        if node.name.is_some() {
            self.names.replace(By(Arc::clone(node)));
        }
        self.nodes.insert(By(Arc::clone(node)), known);
    }

    pub fn remove(&mut self, uuid: &str) -> Option<Known> {
        let known = self.nodes.remove(uuid)?;
        self.busy.remove(uuid);
        if self.names.get(known.node.label()).is_some_and(|it| it.0.uuid == uuid) {
            self.names.remove(known.node.label());
        }
        Some(known)
    }

    pub fn set_gone(&mut self, names: Vec<String>, age: Age) {
        for name in &names {
            // A node that has only lost this name comes back with the next reading of it.
            if let Some(uuid) = self
                .find(name)
                .filter(|known| known.age.asked < age.asked)
                .map(|known| known.node.uuid.clone())
            {
                self.remove(&uuid);
            }
        }
        self.gone = names.into_iter().map(|name| (name, age)).collect();
    }

    /// Forgets the nodes that a complete listing, asked for at `asked`, did not have.
    pub fn drop_unlisted(&mut self, asked: Time, keep: impl Fn(&str) -> bool) {
        let unlisted =
            self.kept().filter(|known| known.age.asked < asked && !keep(&known.node.uuid));
        for uuid in unlisted.map(|known| known.node.uuid.clone()).collect::<Vec<_>>() {
            self.remove(&uuid);
        }
    }

    /// Has every orphan prove itself again, as after a restart of its conductor.
    pub fn doubt_orphans(&mut self) {
        self.nodes.values_mut().for_each(|known| known.orphaned_since = None);
    }
}
