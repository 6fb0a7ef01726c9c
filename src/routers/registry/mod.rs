//! Which routers are managed, and what is known of each.
//!
//! A healthy router is idle: its record stays in the store. A sweep that finds it changed makes it
//! active, and so does an operator's request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::CloudName;
use super::router::{ActiveRouter, Condition, DeclaredBy, IdleRouter, ReadError};
use super::rules::facts::{Guest, MADE_FOR, View};
use super::rules::goal::Goal;
use super::rules::inventory::Inventory;
use super::rules::packing::digest;
use super::rules::record::Record;
use super::rules::resolve;
use crate::bounds::budget::Breaker;
use crate::config::{self, Router};
use crate::engine::{Context, Notice};
use crate::limits;
use crate::model::router::State;
use crate::store::{self, Kind};
use crate::time::Time;

/// The name of [`Group`] among the records in etcd. No router has an empty name.
pub const GROUP: &str = "";
const LEFT: &str = "the router left the configuration";

/// The ids that several routers claim, with the names of those routers.
pub type Contested = BTreeMap<String, Vec<String>>;

/// What the agents of a group share about the fleet as a whole.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Group {
    #[serde(flatten)]
    breaker: Breaker,
    /// Set only while this agent holds the lease of a group that is paused.
    #[serde(default)]
    paused: bool,
}

#[derive(Default)]
pub struct Registry {
    active: BTreeMap<String, Box<ActiveRouter>>,
    idle: BTreeMap<String, IdleRouter>,
    /// The routers of each `pair`.
    pairs: BTreeMap<String, Vec<String>>,
    /// The records of routers that have left, or have not been discovered again yet.
    dropped: BTreeMap<String, Record>,
    group: Group,
    /// While the agent holds a lease, the records that have changed and are not in etcd yet.
    unshared: Option<BTreeSet<String>>,
    /// The routers whose settings are newer than the sweep under way.
    unswept: BTreeSet<String>,
}

/// A change to the set of routers, with every record that it needs already read.
#[derive(Default)]
pub struct Update {
    /// Routers that stay as they are, but for their settings.
    pub staying: Vec<(Arc<Router>, DeclaredBy)>,
    pub new_active: Vec<ActiveRouter>,
    pub new_idle: Vec<IdleRouter>,
    pub leaving: BTreeMap<String, Record>,
    /// Maps each former name to the new one. The records are among `new_active`.
    pub renamed: BTreeMap<String, String>,
    /// Stored records that belong to no router.
    pub unclaimed: BTreeMap<String, Record>,
    /// Tags may yet declare routers that are missing now, so their work is not cancelled.
    pub awaits_discovery: bool,
}

fn stored(
    name: &str,
    settings: &config::Routers,
    context: &Context,
) -> Result<Record, store::Error> {
    let stored: Option<Record> = context.store.get(Kind::Router, name)?;
    let mut record = stored.unwrap_or_else(|| Record { since: context.now, ..Record::default() });
    record.resume(settings, context.now);
    Ok(record)
}

/// Enters it in the history if a pending rebuild has been dropped without beginning.
fn note_given_up_rebuild(name: &str, before: &Record, after: &Record, context: &mut Context) {
    if before.rebuild.is_some()
        && after.rebuild.is_none()
        && let Some(why) = &after.not_escalated
    {
        context.record(Notice {
            subject: name,
            event: "rebuild_given_up",
            detail: why.clone(),
            log: Some(log::Level::Warn),
            ..Notice::default()
        });
    }
}

impl Registry {
    /// A registry with the stored breaker, and no routers yet.
    pub fn load(context: &Context) -> Result<Self, store::Error> {
        let breaker = context.store.get(Kind::Agent, "router_breaker")?.unwrap_or_default();
        Ok(Self { group: Group { breaker, paused: false }, ..Self::default() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.active.contains_key(name) || self.idle.contains_key(name)
    }

    pub fn active(&self, name: &str) -> Option<&ActiveRouter> {
        self.active.get(name).map(Box::as_ref)
    }

    pub fn idle(&self, name: &str) -> Option<&IdleRouter> {
        self.idle.get(name)
    }

    pub fn all_active(&self) -> impl Iterator<Item = &ActiveRouter> {
        self.active.values().map(Box::as_ref)
    }

    pub fn all_idle(&self) -> impl Iterator<Item = &IdleRouter> {
        self.idle.values()
    }

    pub fn all_dropped(&self) -> impl Iterator<Item = (&String, &Record)> {
        self.dropped.iter()
    }

    /// The settings of every managed router.
    pub fn specs(&self) -> impl Iterator<Item = (&Arc<Router>, DeclaredBy)> {
        let active = self.all_active().map(|router| (&router.spec, router.origin));
        active.chain(self.all_idle().map(|router| (&router.spec, router.origin)))
    }

    pub fn spec(&self, name: &str) -> Option<(&Router, DeclaredBy)> {
        match self.active(name) {
            Some(router) => Some((&router.spec, router.origin)),
            None => self.idle(name).map(|router| (&*router.spec, router.origin)),
        }
    }

    /// The id of the server that the router had when it was last read.
    pub fn server_id(&self, name: &str) -> Option<String> {
        match self.active(name) {
            Some(router) => router.record.server_id(&router.spec).map(Into::into),
            None => self.idle(name)?.claims().into_iter().next(),
        }
    }

    /// The router's record, be it in memory, stored or new.
    pub fn record(
        &self,
        name: &str,
        settings: &config::Routers,
        context: &Context,
    ) -> Result<Record, store::Error> {
        match self.active(name).map(|router| &router.record).or(self.dropped.get(name)) {
            Some(record) => Ok(record.clone()),
            None => stored(name, settings, context),
        }
    }

    pub fn has_dropped(&self, name: &str) -> bool {
        self.dropped.contains_key(name)
    }

    // Adding and removing routers.

    /// Moves the stored records of the routers that `update` renames.
    fn rename(&mut self, update: &Update, context: &mut Context) {
        for (former, name) in &update.renamed {
            self.active.remove(former);
            self.idle.remove(former);
            self.dropped.remove(former);
            context.store.remove(Kind::Router, former);
            self.mark_unshared([former.clone(), name.clone()]);
            context.record(Notice {
                subject: name,
                event: "renamed",
                detail: format!(
                    "it has the server of {former}, and keeps its counters and its work"
                ),
                log: Some(log::Level::Info),
                ..Notice::default()
            });
        }
        let names: BTreeSet<&String> = update.renamed.values().collect();
        for router in update.new_active.iter().filter(|router| names.contains(&router.spec.name)) {
            context.store.put(Kind::Router, &router.spec.name, &router.record);
        }
    }

    /// Keeps the sweep under way from judging the routers that `update` adds or changes.
    pub fn exclude_from_sweep(&mut self, update: &Update) {
        let added = update.new_active.iter().map(|router| &router.spec);
        let added = added.chain(update.new_idle.iter().map(|router| &router.spec));
        let changed =
            update.staying.iter().map(|(spec, _)| spec).filter(|spec| {
                self.active.get(&spec.name).is_some_and(|router| router.spec != **spec)
            });
        self.unswept.extend(added.chain(changed).map(|spec| spec.name.clone()));
    }

    pub fn is_excluded_from_sweep(&self, name: &str) -> bool {
        self.unswept.contains(name)
    }

    pub fn include_all_in_sweep(&mut self) {
        self.unswept.clear();
    }

    /// Returns the routers that have left or are renamed. Nothing in the cloud is touched.
    pub fn apply(&mut self, update: Update, context: &mut Context) -> BTreeSet<String> {
        self.rename(&update, context);
        let renamed = update.renamed.keys().chain(update.renamed.values());
        let left: BTreeSet<String> = update.leaving.keys().chain(renamed).cloned().collect();
        for (name, record) in update.leaving {
            log::info!("router {name}: no longer managed; its VM and ports stay as they are");
            self.active.remove(&name);
            self.idle.remove(&name);
            self.dropped.insert(name, record);
        }
        for (spec, origin) in update.staying {
            if let Some(router) = self.active.get_mut(&spec.name) {
                if router.spec != spec {
                    router.goal = None;
                }
                router.spec = spec;
                router.origin = origin;
            } else if let Some(router) = self.idle.get_mut(&spec.name) {
                router.spec = spec;
                router.origin = origin;
            }
        }
        for router in update.new_active {
            self.idle.remove(&router.spec.name);
            self.dropped.remove(&router.spec.name);
            self.active.insert(router.spec.name.clone(), Box::new(router));
        }
        for router in update.new_idle {
            self.idle.insert(router.spec.name.clone(), router);
        }
        self.dropped.extend(update.unclaimed);
        self.review_dropped(|name| !update.awaits_discovery || left.contains(name), context);

        let mut pairs = BTreeMap::<_, Vec<_>>::new();
        for (spec, _) in self.specs() {
            if let Some(pair) = &spec.pair {
                pairs.entry(pair.clone()).or_default().push(spec.name.clone());
            }
        }
        self.pairs = pairs;
        left
    }

    /// Clears the goals of discovered routers, after a reload that may have changed their settings.
    pub fn forget_discovered_goals(&mut self) {
        for router in self.active.values_mut().filter(|router| router.origin == DeclaredBy::Tag) {
            router.goal = None;
        }
    }

    /// Cancels the disruptions of the routers that have left, and removes records whose time is up.
    fn review_dropped(&mut self, has_left: impl Fn(&String) -> bool, context: &mut Context) {
        for (name, before) in std::mem::take(&mut self.dropped) {
            let mut record = before.clone();
            let since = *record.dropped.get_or_insert(context.now);
            if context.now - since >= limits::DROPPED_ROUTER_AGE {
                context.store.remove(Kind::Router, &name);
                self.mark_unshared([name]);
                continue;
            }
            if has_left(&name) {
                record.cancel_disruption(LEFT);
                record.is_discovered = false;
            }
            if record != before {
                note_given_up_rebuild(&name, &before, &record, context);
                context.store.put(Kind::Router, &name, &record);
                self.mark_unshared([name.clone()]);
            }
            self.dropped.insert(name, record);
        }
    }

    /// Forgets every router, since another agent may change them now.
    pub fn forget_all(&mut self) {
        let group = Group { breaker: self.group.breaker.clone(), paused: false };
        *self = Self { group, ..Self::default() };
    }

    // Active and idle.

    /// An idle router as it would be if it were active, with no goal or view yet.
    pub fn load_idle(
        &self,
        name: &str,
        settings: &config::Routers,
        context: &Context,
    ) -> Result<Option<Box<ActiveRouter>>, store::Error> {
        let Some(idle) = self.idle(name) else { return Ok(None) };
        let record = stored(name, settings, context)?;
        let mut router = ActiveRouter::new(Arc::clone(&idle.spec), idle.origin, record);
        router.was = Some(idle.condition);
        router.record.healthy_since.0 = idle.healthy_since;
        Ok(Some(router))
    }

    pub fn activate(
        &mut self,
        name: &str,
        settings: &config::Routers,
        context: &Context,
    ) -> Result<(), store::Error> {
        if let Some(router) = self.load_idle(name, settings, context)? {
            self.idle.remove(name);
            self.active.insert(name.into(), router);
        }
        Ok(())
    }

    /// A guest has to be asked in each sweep, so its router is never idle.
    pub fn idle_if_healthy(&mut self, name: &str, max_nics: usize) {
        if let Some(router) = self.active(name)
            && let Some(goal) = &router.goal
            && router.spec.policy.guest.is_none()
            && router.awaits_sweep.is_none()
            && router.record.is_healthy()
        {
            self.make_idle(IdleRouter::healthy(router, goal, max_nics));
        }
    }

    /// Makes a router idle although it has work, which a later sweep finds again.
    pub fn defer(&mut self, name: &str, max_nics: usize) {
        if let Some(router) = self.active(name)
            && let Some(goal) = &router.goal
        {
            self.make_idle(IdleRouter::deferred(router, goal, max_nics));
        }
    }

    fn make_idle(&mut self, router: IdleRouter) {
        self.active.remove(&router.spec.name);
        self.idle.insert(router.spec.name.clone(), router);
    }

    /// Health has to be seen to count, so a failed sweep restarts the `healthy_after` clocks.
    pub fn restart_health_clocks(&mut self, cloud: &CloudName) {
        for router in self.active.values_mut().filter(|router| router.spec.cloud == *cloud) {
            router.record.healthy_since.0 = None;
        }
        for router in self.idle.values_mut().filter(|router| router.spec.cloud == *cloud) {
            if router.healthy_since.take().is_some() {
                router.condition = Condition::Unread;
            }
        }
    }

    // Records.

    /// Replaces an active router's record, and stores it if it differs.
    pub fn set_record(&mut self, name: &str, mut record: Record, context: &mut Context) {
        let Some(router) = self.active.get_mut(name) else { return };
        record.is_discovered = router.origin == DeclaredBy::Tag;
        if record != router.record {
            note_given_up_rebuild(name, &router.record, &record, context);
            context.store.put(Kind::Router, name, &record);
            if let Some(unshared) = &mut self.unshared {
                unshared.insert(name.into());
            }
        }
        router.record = record;
    }

    pub fn edit(&mut self, name: &str, context: &mut Context, edit: impl FnOnce(&mut Record)) {
        if let Some(router) = self.active(name) {
            let mut record = router.record.clone();
            edit(&mut record);
            self.set_record(name, record, context);
        }
    }

    pub fn active_names(&self, is_wanted: impl Fn(&ActiveRouter) -> bool) -> Vec<String> {
        self.all_active()
            .filter(|router| is_wanted(router))
            .map(|router| router.spec.name.clone())
            .collect()
    }

    pub fn end_cooldowns(&mut self, context: &mut Context) {
        let now = context.now;
        for name in self.active_names(|_| true) {
            self.edit(&name, context, |record| record.end_cooldowns(now));
        }
    }

    // Readings.

    pub fn note_request(&mut self, name: &str, now: Time) {
        if let Some(router) = self.active.get_mut(name) {
            router.last_request = now;
        }
    }

    pub fn await_sweep(&mut self, name: &str, now: Time) {
        if let Some(router) = self.active.get_mut(name) {
            router.awaits_sweep = Some(now);
        }
    }

    /// A sweep answers the requests that were made before it began.
    pub fn note_sweep_end(&mut self, began: Time) {
        for router in self.active.values_mut() {
            router.awaits_sweep.take_if(|asked| *asked <= began);
        }
    }

    pub fn note_step_end(&mut self, name: &str, now: Time) {
        if let Some(router) = self.active.get_mut(name) {
            router.last_step = now;
        }
    }

    pub fn set_read_error(&mut self, name: &str, error: Option<ReadError>) {
        if let Some(router) = self.active.get_mut(name) {
            router.read_error = error;
        }
    }

    /// Takes in that a reading of the router failed, be it a sweep or its own. A pending rebuild is
    /// given up, so that it does not begin unwatched whenever the cloud is back.
    pub fn note_unreadable(&mut self, name: &str, error: &ReadError, context: &mut Context) {
        if self.active(name).is_some_and(|router| router.last_request < error.began) {
            let why = format!("the router could not be read: {}", error.message);
            self.edit(name, context, |record| record.give_up_rebuild(&why));
        }
    }

    pub fn set_goal(&mut self, name: &str, mut goal: Goal) {
        if let Some(router) = self.active.get_mut(name) {
            if let Some(document) = &mut goal.document
                && let Some(previous) = router.last_document.replace(document.clone())
            {
                document.keep_from(&previous);
            }
            router.goal = Some(Arc::new(goal));
            router.was = None;
        }
    }

    pub fn set_view(&mut self, name: &str, mut view: View) {
        if let Some(router) = self.active.get_mut(name) {
            let former_names = &router.record.former_names;
            for port in &mut view.ports {
                if port.made_for().is_some_and(|owner| former_names.contains(owner))
                    && router.record.managed.contains_key(&port.id)
                {
                    Arc::make_mut(port).description = Some(format!("{MADE_FOR}{name}"));
                }
            }
            router.view = view;
        }
    }

    /// Adds to the router's view the ports that only `older` has.
    pub fn add_missing_ports(&mut self, name: &str, mut older: View) {
        if let Some(router) = self.active.get_mut(name) {
            older.ports.retain(|port| router.view.port(&port.id).is_none());
            router.view.ports.append(&mut older.ports);
        }
    }

    /// Returns what the guest said before.
    pub fn replace_guest(&mut self, name: &str, guest: Guest) -> Guest {
        match self.active.get_mut(name) {
            Some(router) => std::mem::replace(&mut router.view.guest, guest),
            None => Guest::NotAsked,
        }
    }

    /// Keeps the router's view for reports, but no longer as a basis for a call.
    pub fn expire_view(&mut self, name: &str) {
        if let Some(router) = self.active.get_mut(name) {
            router.view.actions = None;
        }
    }

    /// Marks the idle routers that differ from what they were.
    pub fn compare_idle(&mut self, inventories: &BTreeMap<CloudName, Inventory>) {
        for router in self.idle.values_mut() {
            if let Some(inventory) = inventories.get(&router.spec.cloud)
                && !self.unswept.contains(&router.spec.name)
            {
                let claims = router.claims();
                let (goal, view) =
                    resolve::resolve(inventory, &router.spec, claims.first().map(String::as_str));
                router.compare(&goal, &view);
            }
        }
    }

    /// Whether some router of this cloud is known to have had ports.
    pub fn expects_ports(&self, cloud: &CloudName) -> bool {
        self.all_active()
            .any(|router| router.spec.cloud == *cloud && !router.record.managed.is_empty())
            || self
                .all_idle()
                .any(|router| router.spec.cloud == *cloud && router.state == State::Configured)
    }

    // The fleet as a whole.

    /// Finds what several routers claim, and takes it out of the goals of the active ones. A router
    /// whose cloud was not read keeps its claims.
    pub fn drop_contested(&mut self) -> Contested {
        let claims = || {
            let active = self.active.iter().filter_map(|(name, router)| {
                Some((name, router.goal.as_ref()?.claims().cloned().collect()))
            });
            let all = active.chain(self.idle.iter().map(|(name, router)| (name, router.claims())));
            all.flat_map(|(name, ids): (_, Vec<_>)| ids.into_iter().map(move |id| (id, name)))
        };
        // Compare 64-bit digests first, so that not every id of the fleet is in memory at once.
        let mut digests: Vec<u64> = claims().map(|(id, _)| digest(&id)).collect();
        digests.sort_unstable();
        let twice: BTreeSet<u64> =
            digests.windows(2).filter(|two| two[0] == two[1]).map(|two| two[0]).collect();
        let mut contested = Contested::new();
        if twice.is_empty() {
            return contested;
        }
        for (id, name) in claims().filter(|(id, _)| twice.contains(&digest(id))) {
            contested.entry(id).or_default().push(name.clone());
        }
        contested.retain(|_, names| names.len() > 1);
        for names in contested.values_mut() {
            names.sort();
        }
        for goal in self.active.values_mut().flat_map(|router| &mut router.goal) {
            Arc::make_mut(goal).drop_contested(&contested);
        }
        contested
    }

    /// The router's partner, if that is down, lacks a port, or has not recovered from a repair.
    pub fn disrupted_partner(&self, name: &str) -> Option<&String> {
        let ActiveRouter { spec, record, .. } = self.active(name)?;
        let is_down = |name: &str| match self.active(name) {
            Some(partner) => partner.is_disrupted(record),
            None => self.idle(name).is_some_and(|router| !router.is_unchanged()),
        };
        self.pairs
            .get(spec.pair.as_ref()?)?
            .iter()
            .find(|name| **name != spec.name && is_down(name))
    }

    pub fn is_breaker_open(&self) -> bool {
        self.group.breaker.is_open()
    }

    pub fn review_breaker(&mut self, settings: &config::Routers, context: &mut Context) {
        let now = context.now;
        let is_failing = |router: &&ActiveRouter| {
            router.record.is_failing(&router.view, settings.hotplug_timeout, now)
        };
        let failing = self.all_active().filter(is_failing).count();
        let fleet = self.active.len() + self.idle.len();
        let next =
            self.group.breaker.next(failing, fleet, settings.breaker, settings.healthy_after, now);
        if next != self.group.breaker {
            self.mark_unshared([GROUP.into()]);
        }
        context.switch_breaker("router", &mut self.group.breaker, next, failing);
    }

    // Sharing records with the other agents of a group.

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// From now on, each record that changes is noted for the group. `unshared` are those that it lacks.
    pub fn join_group(&mut self, group: Group, unshared: BTreeSet<String>) {
        self.group = group;
        self.unshared = Some(unshared);
    }

    pub fn is_group_paused(&self) -> bool {
        self.group.paused
    }

    pub fn set_group_paused(&mut self, paused: bool) {
        self.group.paused = paused;
        self.mark_unshared([GROUP.into()]);
    }

    pub fn has_unshared(&self) -> bool {
        self.unshared.as_ref().is_some_and(|names| !names.is_empty())
    }

    pub fn mark_unshared(&mut self, names: impl IntoIterator<Item = String>) {
        if let Some(unshared) = &mut self.unshared {
            unshared.extend(names);
        }
    }

    pub fn take_unshared(&mut self, most: usize) -> Vec<String> {
        std::iter::from_fn(|| self.unshared.as_mut()?.pop_first()).take(most).collect()
    }
}

#[cfg(test)]
mod tests;
