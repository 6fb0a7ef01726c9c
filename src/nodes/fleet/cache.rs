//! The last reading of each node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::read::Read;
use crate::config::{self, Scope};
use crate::engine::{Context, Notice};
use crate::limits;
use crate::model::Node;
use crate::model::call::Fault;
use crate::nodes::ironic::Reading;
use crate::nodes::rules::access::Access;
use crate::nodes::rules::job::Seen;
use crate::nodes::rules::steps::Steps;
use crate::nodes::rules::watchdog::{self, Observed, Trouble};
use crate::nodes::rules::{capacity, scope};
use crate::time::Time;

pub struct CachedNode {
    pub node: Arc<Node>,
    pub age: Age,
    /// The first of an unbroken run of readings that showed it unlocked and unmoved.
    orphaned_since: Option<Time>,
    pub trouble: Option<Box<Trouble>>,
    /// Why Ironic failed to show it, if it has since this reading.
    failure: Option<Box<Fault>>,
}

impl CachedNode {
    /// Whether it looks orphaned, and that is not yet confirmed.
    pub fn is_suspect(&self) -> bool {
        self.orphaned_since.is_some() && self.trouble.is_none()
    }

    fn seen(&self) -> Seen<'_> {
        Seen::found(&self.node, self.age.asked, self.trouble.as_deref())
    }
}

#[derive(Clone, Copy, Default)]
pub struct Age {
    pub asked: Time,
    /// `poll_interval` after the reading was requested. For a node that was asked for by name, it
    /// counts from the answer instead, or no reading of a slow server would ever be fresh.
    pub fresh_until: Time,
}

/// Two readings of one node that differ.
pub struct Change {
    /// The earlier reading, and the time between it and the new one.
    pub old: Option<(Arc<Node>, Duration)>,
    pub new: Arc<Node>,
}

/// What a fresh reading says about a name.
#[derive(Clone, Copy)]
pub enum Lookup<'a> {
    Found(&'a CachedNode),
    /// Ironic showed no such node when it was asked for it.
    Missing(Seen<'a>),
    /// Ironic answers, but fails to show this node.
    Unreadable {
        error: &'a Fault,
        failing_for: Duration,
    },
    Stale,
}

impl<'a> Lookup<'a> {
    pub fn seen(self) -> Option<Seen<'a>> {
        match self {
            Self::Found(cached) => Some(cached.seen()),
            Self::Missing(seen) => Some(seen),
            Self::Unreadable { .. } | Self::Stale => None,
        }
    }
}

/// What the last poll learnt about names that it was asked for and no node has.
#[derive(Default)]
struct OtherNames {
    age: Age,
    missing: BTreeSet<String>,
    /// With the start of each run of failures.
    unreadable: BTreeMap<String, (Fault, Time)>,
    /// Ironic's database may find a name in another letter case.
    aliases: BTreeMap<String, Arc<str>>,
}

struct TimedSteps {
    steps: Steps,
    /// The first and the last sweep that showed the current step.
    first_seen: Time,
    last_seen: Time,
}

#[derive(Default)]
pub struct NodeCache {
    /// By UUID. Beside those in `scope`, the ones that a job, a caller or the count of load has needed.
    nodes: BTreeMap<Arc<str>, CachedNode>,
    uuids_by_name: BTreeMap<Arc<str>, Arc<str>>,
    other_names: OtherNames,
    scope: Scope,
    /// The nodes that hold a conductor's worker.
    busy: BTreeSet<Arc<str>>,
    /// The nodes that Ironic shows out of service.
    down: BTreeSet<Arc<str>>,
    /// The nodes that have a rollout's mark.
    marked: BTreeSet<Arc<str>>,
    /// The nodes that the last sweep found locked by a dead conductor, and when each last moved. The
    /// verdict holds for those locks alone, since the conductor may have come back.
    dead_locks: BTreeMap<Arc<str>, Option<Time>>,
    /// What the last sweep found, by UUID.
    steps: BTreeMap<String, TimedSteps>,
    /// `None` before the first reading.
    access: Option<Access>,

    has_been_swept: bool,
    /// Ironic's clock and ours, at one moment.
    clocks: Option<(Time, Time)>,
}

impl NodeCache {
    pub fn set_scope(&mut self, scope: Scope) {
        self.scope = scope;
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub fn has_been_swept(&self) -> bool {
        self.has_been_swept
    }

    pub fn known_access(&self) -> Option<&Access> {
        self.access.as_ref()
    }

    pub fn access(&self) -> &Access {
        self.known_access().unwrap_or(&Access::Everything)
    }

    pub fn ironic_time(&self, now: Time) -> Time {
        // `now` may be the time of an earlier reading, and differences of times stop at zero.
        let epoch = Time::default();
        self.clocks.map_or(now, |(theirs, ours)| epoch + (theirs + (now - epoch) - ours))
    }

    /// The last reading, however old.
    pub fn find(&self, name_or_uuid: &str) -> Option<&CachedNode> {
        if let Some(cached) = self.nodes.get(name_or_uuid) {
            return Some(cached);
        }
        match self.uuids_by_name.get(name_or_uuid).or(self.other_names.aliases.get(name_or_uuid)) {
            Some(uuid) => self.nodes.get(uuid),
            None => self.nodes.get(name_or_uuid.to_lowercase().as_str()),
        }
    }

    pub fn last_seen(&self, uuid: &str) -> Option<Seen<'_>> {
        self.nodes.get(uuid).filter(|cached| !cached.node.is_unreadable()).map(CachedNode::seen)
    }

    pub fn lookup(&self, name_or_uuid: &str, now: Time) -> Lookup<'_> {
        let OtherNames { age, missing, unreadable, .. } = &self.other_names;
        match (self.find(name_or_uuid), unreadable.get(name_or_uuid)) {
            (Some(cached), _) if now <= cached.age.fresh_until && !cached.node.is_unreadable() => {
                Lookup::Found(cached)
            }
            (_, Some((error, since))) if now <= age.fresh_until => {
                Lookup::Unreadable { error, failing_for: age.asked - *since }
            }
            _ if now <= age.fresh_until && missing.contains(name_or_uuid) => {
                Lookup::Missing(Seen::missing(age.asked, self.access()))
            }
            _ => Lookup::Stale,
        }
    }

    /// Why Ironic last failed to show the node, unless a reading is fresh or has come since.
    /// Unlike `lookup`, this does not expire while a request waits for an examination.
    pub fn failure(&self, name_or_uuid: &str, now: Time) -> Option<&Fault> {
        match self.lookup(name_or_uuid, now) {
            Lookup::Unreadable { error, .. } => Some(error),
            Lookup::Stale => self.find(name_or_uuid)?.failure.as_deref(),
            Lookup::Found(_) | Lookup::Missing(_) => None,
        }
    }

    /// Every node that is kept, in scope or not, by UUID.
    pub fn kept(&self) -> impl ExactSizeIterator<Item = &CachedNode> {
        self.nodes.values()
    }

    /// The agent's share of the fleet.
    pub fn in_scope(&self) -> impl Iterator<Item = &CachedNode> {
        self.kept().filter(|cached| scope::contains(&self.scope, &cached.node))
    }

    pub fn busy(&self) -> impl Iterator<Item = &Node> {
        self.busy.iter().map(|uuid| &*self.nodes[uuid].node)
    }

    /// The UUIDs of the nodes that Ironic last showed out of service.
    pub fn down(&self) -> impl Iterator<Item = &str> {
        self.down.iter().map(|uuid| &**uuid)
    }

    pub fn marked(&self) -> impl Iterator<Item = &Node> {
        self.marked.iter().map(|uuid| &*self.nodes[uuid].node)
    }

    /// Takes in that the node's mark has been removed.
    pub fn unmark(&mut self, uuid: &str) {
        if let (true, Some(cached)) = (self.marked.remove(uuid), self.nodes.get_mut(uuid)) {
            Arc::make_mut(&mut cached.node).mark = None;
        }
    }

    pub fn is_down(&self, uuid: &str) -> bool {
        self.down.contains(uuid)
    }

    pub fn steps(&self, uuid: &str) -> Option<&Steps> {
        self.steps.get(uuid).map(|timed| &timed.steps)
    }

    /// With the time of the sweep that showed them.
    pub fn steps_with_time(&self, uuid: &str) -> Option<(&Steps, Time)> {
        self.steps.get(uuid).map(|timed| (&timed.steps, timed.last_seen))
    }

    /// Takes in what a reading says about Ironic itself.
    pub fn note_service(&mut self, reading: &Reading, now: Time) {
        if let Some(access) = &reading.access {
            self.access = Some(access.clone());
        }
        if let Some(date) = reading.date {
            self.clocks = Some((date, now));
        }
    }

    /// The nodes among new readings that are in another state or maintenance than is kept, each with how.
    pub fn moves<'n>(&self, nodes: &'n [Arc<Node>], asked: Time) -> Vec<(&'n Node, String)> {
        let change = |node: &'n Arc<Node>| {
            let old = &self.nodes.get(&node.uuid).filter(|old| old.age.asked <= asked)?.node;
            let reason = node.maintenance_reason.as_deref().unwrap_or("no reason is given");
            let change = match (old.maintenance, node.maintenance) {
                _ if old.provision_state != node.provision_state => {
                    format!("from {} to {}", old.provision_state, node.provision_state)
                }
                (false, true) => format!("into maintenance: {reason}"),
                (true, false) => "out of maintenance".into(),
                _ => return None,
            };
            scope::contains(&self.scope, node).then_some((&**node, change))
        };
        nodes.iter().filter_map(change).collect()
    }

    /// The nodes among new readings that are new, have moved, or have another name.
    pub fn changes(&self, nodes: &[Arc<Node>], asked: Time) -> Vec<Change> {
        let change = |node: &Arc<Node>| {
            let old = self.nodes.get(&node.uuid);
            // Each heartbeat moves the time stamp of a wait.
            let is_same = |old: &Node| {
                old.name == node.name
                    && old.provision_state == node.provision_state
                    && (old.provision_updated_at == node.provision_updated_at
                        || node.provision_state.is_busy())
            };
            let is_news = old.is_none_or(|old| old.age.asked <= asked && !is_same(&old.node));
            (is_news && !node.is_unreadable() && scope::contains(&self.scope, node)).then(|| {
                Change {
                    old: old.map(|old| (Arc::clone(&old.node), asked - old.age.asked)),
                    new: Arc::clone(node),
                }
            })
        };
        nodes.iter().filter_map(change).collect()
    }

    /// Takes in the nodes of a reading. Returns when a sweep should look at a node that seems orphaned.
    pub fn absorb(
        &mut self,
        read: &Read,
        mut reading: Reading,
        settings: &config::Nodes,
        context: &mut Context,
    ) -> Option<Time> {
        let (asked, now) = (read.asked, context.now);
        let by_name = Age { asked, fresh_until: now + settings.poll_interval };
        let in_passing = Age { asked, fresh_until: asked + settings.poll_interval };
        let mut wanted: BTreeSet<String> = read.names().map(|name| name.to_lowercase()).collect();
        wanted.extend(reading.aliases.values().map(ToString::to_string));
        if read.is_sweep() {
            self.note_sweep(&mut reading, asked);
        } else {
            self.note_other_names(&mut reading, by_name);
        }
        let mut next_sweep: Option<Time> = None;
        for node in reading.nodes {
            let is_wanted = !wanted.is_empty()
                && (wanted.contains(&*node.uuid) || wanted.contains(&node.label().to_lowercase()));
            let age = if is_wanted { by_name } else { in_passing };
            if self.nodes.get(&node.uuid).is_some_and(|cached| cached.age.asked > asked) {
                self.merge_older(&node, age);
            } else if let Some(delay) = self.update(node, age, &settings.watchdog, context) {
                next_sweep = Some(next_sweep.map_or(now + delay, |time| time.min(now + delay)));
            }
        }
        next_sweep
    }

    fn note_sweep(&mut self, reading: &mut Reading, asked: Time) {
        let is_held_by_dead = |node: &&Arc<Node>| {
            node.reservation.as_ref().is_some_and(|holder| reading.health.dead.contains(holder))
        };
        let locked = reading.nodes.iter().filter(is_held_by_dead);
        self.dead_locks =
            locked.map(|node| (node.uuid.clone(), node.provision_updated_at)).collect();

        self.has_been_swept = true;
        let earlier = std::mem::take(&mut self.steps);
        for (uuid, steps) in std::mem::take(&mut reading.steps) {
            let same = earlier.get(&uuid).filter(|old| old.steps.current == steps.current);
            let first_seen = same.map_or(asked, |old| old.first_seen);
            self.steps.insert(uuid, TimedSteps { steps, first_seen, last_seen: asked });
        }
    }

    fn note_other_names(&mut self, reading: &mut Reading, age: Age) {
        for name in &reading.missing {
            // A node that has only lost this name comes back with the next reading of it.
            if let Some(cached) = self.find(name).filter(|cached| cached.age.asked < age.asked) {
                self.remove(&Arc::clone(&cached.node.uuid));
            }
        }
        for (name, fault) in &reading.unreadable {
            let older = self.find(name).filter(|cached| cached.age.asked < age.asked);
            let uuid = older.map(|cached| Arc::clone(&cached.node.uuid));
            if let Some(cached) = uuid.and_then(|uuid| self.nodes.get_mut(&uuid)) {
                cached.failure = Some(Box::new(fault.clone()));
            }
        }
        // A pause or an outage between two polls says nothing about the node.
        let is_unbroken = age.asked - self.other_names.age.fresh_until < 2 * limits::RETRY_DELAY;
        let with_start =
            |(name, fault): (String, Fault)| match self.other_names.unreadable.get(&name) {
                Some((_, since)) if is_unbroken => (name, (fault, *since)),
                _ => (name, (fault, age.asked)),
            };
        self.other_names = OtherNames {
            age,
            missing: std::mem::take(&mut reading.missing),
            unreadable: reading.unreadable.drain(..).map(with_start).collect(),
            aliases: std::mem::take(&mut reading.aliases),
        };
    }

    /// Merges a slow reading that has arrived after a newer one. The newer one may lack the traces,
    /// `instance_info` or the conductor, so those are copied from `older`.
    fn merge_older(&mut self, older: &Node, age: Age) {
        let Some(newer) = self.nodes.get_mut(&older.uuid) else { return };
        newer.age.fresh_until = newer.age.fresh_until.max(age.fresh_until);
        if newer.node.can_inherit_traces(older) {
            Arc::make_mut(&mut newer.node).traces.clone_from(&older.traces);
        }
        if older.is_placed || older.instance_info.is_some() {
            let node = Arc::make_mut(&mut newer.node);
            node.instance_info.clone_from(&older.instance_info);
            node.is_placed &= !older.is_placed;
            node.inherit_place(older);
        }
    }

    /// Returns how soon a sweep should look at the node again, if it seems orphaned.
    fn update(
        &mut self,
        mut node: Arc<Node>,
        age: Age,
        settings: &config::Watchdog,
        context: &mut Context,
    ) -> Option<Duration> {
        let old = self.remove(&node.uuid);
        if let Some(old) = old.as_ref().filter(|old| old.node.is_placed && !node.is_placed) {
            Arc::make_mut(&mut node).inherit_place(&old.node);
        }
        if let Some(old) = old.as_ref().filter(|old| node.can_inherit_traces(&old.node)) {
            Arc::make_mut(&mut node).traces.clone_from(&old.node.traces);
        }
        // One wait may follow another with no reading between them, and has steps of its own.
        if node.provision_state.is_waiting()
            && old.as_ref().is_some_and(|old| old.node.provision_state != node.provision_state)
            && self.steps.get(&*node.uuid).is_some_and(|timed| timed.last_seen < age.asked)
        {
            self.steps.remove(&*node.uuid);
        }
        let unmoved =
            old.as_ref().filter(|old| old.node.provision_updated_at == node.provision_updated_at);
        let orphaned_since = watchdog::looks_orphaned(&node)
            .then(|| unmoved.and_then(|old| old.orphaned_since).unwrap_or(age.asked));
        let trouble = self.diagnose(&node, orphaned_since, age.asked, settings).map(Box::new);
        let is_new = trouble != old.and_then(|old| old.trouble);
        let is_ours = scope::contains(&self.scope, &node);
        if let Some(trouble) = &trouble
            && is_new
            && is_ours
        {
            context.record(Notice {
                subject: node.label(),
                id: Some(&node.uuid),
                actor: "watchdog",
                event: "stuck",
                detail: format!("{}: {trouble}", node.provision_state),
                log: Some(log::Level::Warn),
                ..Notice::default()
            });
        }
        let cached = CachedNode { node, age, orphaned_since, trouble, failure: None };
        let recheck = match cached.trouble.as_deref() {
            _ if !is_ours => None,
            Some(Trouble::Orphan) if is_new => Some(Duration::ZERO),
            _ => cached.is_suspect().then_some(settings.confirm_after),
        };
        self.insert(cached);
        recheck
    }

    fn diagnose(
        &mut self,
        node: &Node,
        orphaned_since: Option<Time>,
        asked: Time,
        settings: &config::Watchdog,
    ) -> Option<Trouble> {
        let holder_is_dead = node.reservation.is_some()
            && self.dead_locks.get(&node.uuid) == Some(&node.provision_updated_at);
        if !holder_is_dead {
            self.dead_locks.remove(&node.uuid);
        }
        if !node.provision_state.is_waiting() && !node.provision_state.is_failed() {
            self.steps.remove(&*node.uuid);
        }
        let step = self.steps.get(&*node.uuid).and_then(|timed| {
            Some((timed.steps.current.as_ref()?, timed.last_seen - timed.first_seen))
        });
        let orphaned_for = orphaned_since.map_or(Duration::ZERO, |since| asked - since);
        let observed = Observed { orphaned_for, holder_is_dead, step };
        watchdog::diagnose(node, observed, self.ironic_time(asked), settings)
    }

    fn insert(&mut self, cached: CachedNode) {
        let CachedNode { node, trouble, .. } = &cached;
        if capacity::holds_worker(node, trouble.as_deref()) && scope::adds_load(&self.scope, node) {
            self.busy.insert(node.uuid.clone());
        }
        if node.why_down().is_some() {
            self.down.insert(node.uuid.clone());
        }
        if node.mark.is_some() {
            self.marked.insert(node.uuid.clone());
        }
        if let Some(name) = &node.name {
            self.uuids_by_name.insert(name.clone(), node.uuid.clone());
        }
        self.nodes.insert(node.uuid.clone(), cached);
    }

    pub fn remove(&mut self, uuid: &str) -> Option<CachedNode> {
        let cached = self.nodes.remove(uuid)?;
        self.busy.remove(uuid);
        self.down.remove(uuid);
        self.marked.remove(uuid);
        // Another node may have been given its name since.
        if self.uuids_by_name.get(cached.node.label()) == Some(&cached.node.uuid) {
            self.uuids_by_name.remove(cached.node.label());
        }
        Some(cached)
    }

    /// Forgets the nodes that a complete listing, asked for at `asked`, did not have.
    pub fn drop_unlisted(&mut self, asked: Time, is_needed: impl Fn(&str) -> bool) {
        let is_unlisted =
            |cached: &&CachedNode| cached.age.asked < asked && !is_needed(&cached.node.uuid);
        let unlisted: Vec<_> =
            self.kept().filter(is_unlisted).map(|cached| cached.node.uuid.clone()).collect();
        for uuid in unlisted {
            self.remove(&uuid);
        }
    }

    /// Restarts the confirmation of every orphan, as is needed after a restart of the conductor.
    pub fn recheck_orphans(&mut self) {
        for cached in self.nodes.values_mut() {
            cached.orphaned_since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::State;

    #[test]
    fn a_new_wait_is_not_judged_by_the_step_of_the_last() {
        let (context, settings) = (&mut Context::for_test(), config::Nodes::default());
        let mut cache = NodeCache::default();
        let (first_seen, last_seen) = (context.now, context.now);
        for (state, has_steps) in
            [(State::DeployWait, true), (State::DeployWait, true), (State::CleanWait, false)]
        {
            let steps = TimedSteps { steps: Steps::default(), first_seen, last_seen };
            cache.steps.insert("id".into(), steps);
            let node = Node { uuid: "id".into(), provision_state: state, ..Node::default() };
            let mut reading = Reading::default();
            reading.nodes.push(Arc::new(node));
            context.tick(context.now);
            cache.absorb(&Read::poll_for_test(context.now), reading, &settings, context);
            assert_eq!(cache.steps("id").is_some(), has_steps);
        }
    }

    #[test]
    fn unknown_is_not_missing_and_another_letter_case_finds_the_node() {
        let (context, settings) = (&mut Context::for_test(), config::Nodes::default());
        let mut reading = Reading::default();
        reading.nodes.push(Arc::new(Node {
            uuid: "id".into(),
            name: Some("one".into()),
            ..Node::default()
        }));
        reading.aliases.insert("ONE".into(), "id".into());
        reading.missing.insert("gone".into());
        reading.unreadable.push(("odd".into(), Fault::Lost("no".into())));
        let mut cache = NodeCache::default();
        cache.absorb(&Read::poll_for_test(context.now), reading, &settings, context);

        assert!(matches!(cache.lookup("ONE", context.now), Lookup::Found(_)));
        assert!(matches!(cache.lookup("gone", context.now), Lookup::Missing(_)));
        assert!(matches!(cache.lookup("odd", context.now), Lookup::Unreadable { .. }));
        assert!(matches!(cache.lookup("unasked", context.now), Lookup::Stale));
        let later = context.now + 2 * settings.poll_interval;
        assert!(matches!(
            [cache.lookup("one", later), cache.lookup("gone", later)],
            [Lookup::Stale, Lookup::Stale]
        ));
    }

    #[test]
    fn a_failure_to_show_a_node_stands_until_the_node_is_read_again() {
        let (now, settings) = (Context::for_test().now, config::Nodes::default());
        let time = |step: u32| now + step * 2 * settings.poll_interval;
        let mut cache = NodeCache::default();
        let mut failure_after = |step: u32, reading: Reading| {
            let context = &mut Context::for_test();
            cache.absorb(&Read::poll_for_test(time(step)), reading, &settings, context);
            cache.failure("id", time(step + 1)).is_some()
        };
        let shown = || {
            let mut reading = Reading::default();
            reading.nodes.push(Arc::new(Node { uuid: "id".into(), ..Node::default() }));
            reading
        };
        let mut failed = Reading::default();
        failed.unreadable.push(("id".into(), Fault::Lost("no".into())));

        assert!(!failure_after(0, shown()));
        assert!(failure_after(1, failed));
        assert!(failure_after(2, Reading::default()));
        assert!(!failure_after(3, shown()));
    }
}
