//! The last reading of each node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::config;
use crate::node::Node;
use crate::node::job::Seen;
use crate::node::watchdog::{self, Trouble};
use crate::time::Time;

pub struct Known {
    pub node: Node,
    pub age: Age,
    /// The first of an unbroken run of readings that showed it unlocked and unmoved.
    orphaned_since: Option<Time>,
    pub trouble: Option<Trouble>,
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

#[derive(Default)]
pub struct Fleet {
    nodes: BTreeMap<String, Known>,
    names: BTreeMap<String, String>,
    /// What the last poll asked for and Ironic does not know.
    gone: BTreeMap<String, Age>,
    /// The nodes that take a conductor's worker, those that are stuck for good aside.
    busy: BTreeSet<String>,
    /// The nodes that the last sweep found locked by a dead conductor, and when each last moved. The
    /// verdict holds for those locks alone, since the conductor may have come back.
    dead_locks: BTreeMap<String, Option<Time>>,
    pub version: u32,
    /// Ironic's clock and ours, at one moment.
    pub clocks: Option<(Time, Time)>,
}

impl Fleet {
    pub fn find(&self, name_or_uuid: &str) -> Option<&Known> {
        let uuid =
            self.names.get(name_or_uuid).map_or_else(|| name_or_uuid.to_lowercase(), String::clone);
        self.nodes.get(&uuid)
    }

    pub fn fresh(&self, name_or_uuid: &str, now: Time) -> Option<&Known> {
        self.find(name_or_uuid).filter(|known| now <= known.age.fresh_until)
    }

    pub fn seen(&self, uuid: &str, now: Time) -> Option<Seen<'_>> {
        match (self.fresh(uuid, now), self.gone.get(uuid)) {
            (Some(known), _) => Some(Seen {
                node: Some(&known.node),
                asked: known.age.asked,
                trouble: known.trouble.as_ref(),
            }),
            (None, age) => age.filter(|age| now <= age.fresh_until).map(|age| Seen {
                node: None,
                asked: age.asked,
                trouble: None,
            }),
        }
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Known> {
        self.nodes.values()
    }

    pub fn busy(&self) -> impl Iterator<Item = &Node> {
        self.busy.iter().map(|uuid| &self.nodes[uuid].node)
    }

    pub fn ironic_time(&self, now: Time) -> Time {
        self.clocks.map_or(now, |(theirs, ours)| theirs + (now - ours))
    }

    pub fn note_dead(&mut self, nodes: &[Node], dead: &BTreeSet<String>) {
        let locked = nodes
            .iter()
            .filter(|node| node.reservation.as_ref().is_some_and(|holder| dead.contains(holder)));
        self.dead_locks =
            locked.map(|node| (node.uuid.clone(), node.provision_updated_at)).collect();
    }

    /// Takes in one node, unless a newer reading has come first. Returns what it replaced.
    pub fn update(&mut self, node: Node, age: Age, rules: &config::Watchdog) -> Option<Known> {
        if let Some(newer) =
            self.nodes.get_mut(&node.uuid).filter(|known| known.age.asked > age.asked)
        {
            newer.age.fresh_until = newer.age.fresh_until.max(age.fresh_until);
            newer.node.instance_info = node.instance_info;
            return None;
        }
        let old = self.remove(&node.uuid);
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
        let trouble =
            watchdog::diagnose(&node, orphaned_for, is_dead, self.ironic_time(age.asked), rules);
        if node.takes_worker() && !trouble.as_ref().is_some_and(Trouble::is_stuck) {
            self.busy.insert(node.uuid.clone());
        }
        self.names.extend(node.name.clone().map(|name| (name, node.uuid.clone())));
        self.nodes.insert(node.uuid.clone(), Known { node, age, orphaned_since, trouble });
        old
    }

    pub fn remove(&mut self, uuid: &str) -> Option<Known> {
        let known = self.nodes.remove(uuid)?;
        self.busy.remove(uuid);
        if let Some(name) = known
            .node
            .name
            .as_ref()
            .filter(|name| self.names.get(*name).is_some_and(|it| it == uuid))
        {
            self.names.remove(name);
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
            self.nodes.iter().filter(|(uuid, known)| known.age.asked < asked && !keep(uuid));
        for uuid in unlisted.map(|(uuid, _)| uuid.clone()).collect::<Vec<_>>() {
            self.remove(&uuid);
        }
    }

    /// Has every orphan prove itself again, as after a restart of its conductor.
    pub fn doubt_orphans(&mut self) {
        self.nodes.values_mut().for_each(|known| known.orphaned_since = None);
    }
}
