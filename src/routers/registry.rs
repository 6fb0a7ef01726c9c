//! Which routers are managed, and what is known of each. Nothing else writes router records.
//!
//! A healthy router is idle: its record stays in the store. A sweep that finds it changed makes it
//! active, and so does an operator's request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::CloudName;
use super::lease::Changes;
use super::renames::{self, Heirs};
use super::router::{ActiveRouter, IdleRouter, Origin, ReadError};
use super::rules::facts::{Guest, MADE_FOR, View};
use super::rules::goal::{self, Goal};
use super::rules::inventory::{Inventory, digest};
use super::rules::record::{Record, State};
use crate::budget::Breaker;
use crate::config::{self, Router};
use crate::engine::{Context, Notice};
use crate::limits;
use crate::store::{self, Kind};
use crate::time::Time;

/// The name of [`Group`] among the records in etcd. No router has an empty name.
const GROUP: &str = "";
const LEFT: &str = "the router left the configuration";

/// The ids that several routers claim, with the names of those routers.
pub type Contested = BTreeMap<String, Vec<String>>;

#[derive(Debug, thiserror::Error)]
pub enum SharingError {
    /// It leaves out what serde says, which may quote a secret.
    #[error("the record {0:?} cannot be converted to or from JSON")]
    Json(String),
    #[error(transparent)]
    Store(#[from] store::Error),
}

/// What the agents of a group share about the fleet as a whole.
#[derive(serde::Serialize, serde::Deserialize)]
struct Group {
    #[serde(flatten)]
    breaker: Breaker,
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
    breaker: Breaker,
    /// The pause of the group whose lease this agent holds.
    is_group_paused: bool,
    /// While the agent holds a lease, the records that have changed and are not in etcd yet.
    unshared: Option<BTreeSet<String>>,
    /// The routers whose settings are newer than the sweep under way.
    unswept: BTreeSet<String>,
}

/// A change to the set of routers, with every record that it needs already read.
#[derive(Default)]
pub struct Update {
    /// Routers that stay as they are, but for their settings.
    staying: Vec<(Arc<Router>, Origin)>,
    new_active: Vec<ActiveRouter>,
    new_idle: Vec<IdleRouter>,
    leaving: BTreeMap<String, Record>,
    /// By their former names. Their records are among `new_active`.
    renamed: BTreeMap<String, String>,
    /// Stored records that belong to no router.
    unclaimed: BTreeMap<String, Record>,
    /// Tags may yet declare routers that are missing now, so their work is not cancelled.
    awaits_discovery: bool,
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
        Ok(Self { breaker, ..Self::default() })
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
    pub fn specs(&self) -> impl Iterator<Item = (&Arc<Router>, Origin)> {
        let active = self.all_active().map(|router| (&router.spec, router.origin));
        active.chain(self.all_idle().map(|router| (&router.spec, router.origin)))
    }

    pub fn spec(&self, name: &str) -> Option<(&Router, Origin)> {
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

    // Adding and removing routers.

    /// Reads what it takes to match the configuration.
    pub fn prepare_sync(
        &self,
        settings: &config::Routers,
        context: &Context,
    ) -> Result<Update, store::Error> {
        let listed: BTreeSet<&str> = settings.list.iter().map(|spec| spec.name.as_str()).collect();
        let awaits_discovery = settings.discovery.is_some();
        let stays =
            |name: &str, origin| listed.contains(name) || origin == Origin::Tag && awaits_discovery;
        let update = Update { awaits_discovery, ..Update::default() };
        self.prepare(update, &settings.list, Origin::Config, stays, settings, context)
    }

    /// Reads what it takes to match the tags. `changed` are those of `found` with new settings.
    pub fn prepare_discovery(
        &self,
        found: &BTreeSet<String>,
        changed: &[Arc<Router>],
        settings: &config::Routers,
        context: &Context,
    ) -> Result<Update, store::Error> {
        let stays = |name: &str, origin| origin == Origin::Config || found.contains(name);
        self.prepare(Update::default(), changed, Origin::Tag, stays, settings, context)
    }

    /// Reads the stored routers that have a disruption to cancel, for when `[routers]` is gone.
    pub fn prepare_removal(&self, context: &Context) -> Result<Update, store::Error> {
        let mut update = Update::default();
        for name in context.store.keys(Kind::Router)? {
            let record: Record = context.store.get(Kind::Router, &name)?.unwrap_or_default();
            if record.rebuild.is_some() || record.disruption.is_some() {
                update.unclaimed.insert(name, record);
            }
        }
        Ok(update)
    }

    fn prepare(
        &self,
        mut update: Update,
        specs: &[Arc<Router>],
        origin: Origin,
        stays: impl Fn(&str, Origin) -> bool,
        settings: &config::Routers,
        context: &Context,
    ) -> Result<Update, store::Error> {
        let mut unclaimed = context.store.keys(Kind::Router)?;
        let mut inherited = BTreeMap::new();
        for (former, heir, record) in
            self.find_renames(specs, &unclaimed, &stays, settings, context)?
        {
            unclaimed.remove(&former);
            inherited.insert(heir.clone(), record);
            update.renamed.insert(former, heir);
        }
        for (spec, origin) in self.specs() {
            if !stays(&spec.name, origin) && !update.renamed.contains_key(&spec.name) {
                update
                    .leaving
                    .insert(spec.name.clone(), self.record(&spec.name, settings, context)?);
            }
        }
        for spec in specs.iter().cloned() {
            let name = &spec.name;
            let has_record = unclaimed.remove(name);
            if let Some(record) = inherited.remove(name) {
                update.new_active.push(*ActiveRouter::new(spec, origin, record));
                continue;
            }
            if update.renamed.contains_key(name) {
                update.new_idle.push(IdleRouter::unread(spec, origin, &Record::default()));
                continue;
            }
            if self.active.contains_key(name) || self.idle(name).is_some_and(|old| old.spec == spec)
            {
                update.staying.push((spec, origin));
                continue;
            }
            let record = match self.dropped.get(name) {
                Some(record) => record.clone(),
                None => stored(name, settings, context)?,
            };
            if has_record && !record.needs_nothing() {
                update.new_active.push(*ActiveRouter::new(spec, origin, record));
            } else {
                update.new_idle.push(IdleRouter::unread(spec, origin, &record));
            }
        }
        unclaimed.retain(|name| !self.has(name) && !self.dropped.contains_key(name));
        for name in unclaimed {
            let record = stored(&name, settings, context)?;
            // A healthy router that a tag declares again then goes straight back to being idle.
            if !(update.awaits_discovery && record.needs_nothing()) {
                update.unclaimed.insert(name, record);
            }
        }
        Ok(update)
    }

    fn record(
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

    /// Each former name, with the new one and the record that goes over to it.
    fn find_renames(
        &self,
        specs: &[Arc<Router>],
        stored_names: &BTreeSet<String>,
        stays: impl Fn(&str, Origin) -> bool,
        settings: &config::Routers,
        context: &Context,
    ) -> Result<Vec<(String, String, Record)>, store::Error> {
        let mut heirs = Heirs::default();
        let mut keeping = BTreeSet::new();
        for spec in specs {
            let keeps_server = match self.spec(&spec.name) {
                Some((old, _)) if old.server == spec.server => true,
                _ => renames::is_same_server(&self.record(&spec.name, settings, context)?, spec),
            };
            if keeps_server {
                keeping.insert(&spec.name);
            } else {
                heirs.add(spec);
            }
        }
        let mut found = Vec::new();
        if heirs.is_empty() {
            return Ok(found);
        }
        let given: BTreeSet<&String> = specs.iter().map(|spec| &spec.name).collect();
        for name in stored_names.iter().filter(|name| !keeping.contains(name)) {
            let former = self.spec(name);
            if !given.contains(name) && former.is_some_and(|(_, origin)| stays(name, origin)) {
                continue;
            }
            let mut record = self.record(name, settings, context)?;
            if let Some(heir) = heirs.take(&record, former.map(|(spec, _)| spec)) {
                // As after a restart, the answer to a call that is under way is never taken in.
                record.resume(settings, context.now);
                found.push((
                    name.clone(),
                    heir.name.clone(),
                    renames::hand_over(record, name, heir),
                ));
            }
        }
        Ok(found)
    }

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

    /// For when the settings that discovered routers inherit may have changed.
    pub fn forget_discovered_goals(&mut self) {
        for router in self.active.values_mut().filter(|router| router.origin == Origin::Tag) {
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
        *self = Self { breaker: self.breaker.clone(), ..Self::default() };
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
        router.was_healthy = idle.is_unchanged();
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
            && router.record.needs_nothing()
        {
            let idle = IdleRouter::healthy(router, goal, max_nics);
            self.active.remove(name);
            self.idle.insert(name.into(), idle);
        }
    }

    // Records.

    /// Replaces an active router's record, and stores it if it differs.
    pub fn set_record(&mut self, name: &str, record: Record, context: &mut Context) {
        let Some(router) = self.active.get_mut(name) else { return };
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
        for name in self.active_names(|router| router.record.cooling(now).is_some()) {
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
            router.was_healthy = false;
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
                    goal::resolve(inventory, &router.spec, claims.first().map(String::as_str));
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
        // Digests spare holding every id of the fleet at once.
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

    /// The router's partner, if that is down or has not recovered from a repair.
    pub fn disrupted_partner(&self, spec: &Router) -> Option<&String> {
        let is_down = |name: &str| match self.active(name) {
            Some(router) => !router.was_healthy && router.record.is_disrupted(&router.view),
            None => self.idle(name).is_some_and(|router| !router.is_unchanged()),
        };
        self.pairs
            .get(spec.pair.as_ref()?)?
            .iter()
            .find(|name| **name != spec.name && is_down(name))
    }

    pub fn is_breaker_open(&self) -> bool {
        self.breaker.is_open()
    }

    pub fn review_breaker(&mut self, settings: &config::Routers, context: &mut Context) {
        let now = context.now;
        let is_failing = |router: &&ActiveRouter| {
            router.record.is_failing(&router.view, settings.hotplug_timeout, now)
        };
        let failing = self.all_active().filter(is_failing).count();
        let fleet = self.active.len() + self.idle.len();
        let next = self.breaker.next(failing, fleet, settings.breaker, settings.healthy_after, now);
        if next != self.breaker {
            self.mark_unshared([GROUP.into()]);
        }
        context.switch_breaker("router", &mut self.breaker, next, failing);
    }

    // Sharing records with the other agents of a group.

    pub fn is_group_paused(&self) -> bool {
        self.is_group_paused
    }

    pub fn set_group_paused(&mut self, paused: bool) {
        self.is_group_paused = paused;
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

    /// These records as the group may see them. User data stays here, and the next holder has it
    /// from its own settings.
    pub fn export(&self, names: &[String], context: &Context) -> Result<Changes, SharingError> {
        let mut changes = Changes::new();
        for name in names {
            let json = if name == GROUP {
                let group = Group { breaker: self.breaker.clone(), paused: self.is_group_paused };
                Some(serde_json::to_string(&group))
            } else if let Some(mut record) = context.store.get::<Record>(Kind::Router, name)? {
                if let Some(server_spec) = &mut record.server_spec {
                    server_spec.user_data = None;
                }
                Some(serde_json::to_string(&record))
            } else {
                None
            };
            changes.insert(
                name.clone(),
                json.transpose().map_err(|_| SharingError::Json(name.clone()))?,
            );
        }
        Ok(changes)
    }

    /// The group's records replace ours. Those that only we have become the group's.
    pub fn import(
        &mut self,
        records: &BTreeMap<String, String>,
        settings: &config::Routers,
        context: &mut Context,
    ) -> Result<(), SharingError> {
        for (name, json) in records {
            let unreadable = |_| SharingError::Json(name.clone());
            if name == GROUP {
                let group: Group = serde_json::from_str(json).map_err(unreadable)?;
                self.breaker = group.breaker;
                self.is_group_paused = group.paused;
                continue;
            }
            let mut record: Record = serde_json::from_str(json).map_err(unreadable)?;
            if let Some(server_spec) = &mut record.server_spec {
                let spec = settings.list.iter().find(|spec| spec.name == *name);
                server_spec.user_data = spec.and_then(|spec| spec.user_data.clone().flatten());
            }
            context.store.put(Kind::Router, name, &record);
        }
        let mut only_ours = context.store.keys(Kind::Router)?;
        only_ours.retain(|name| !records.contains_key(name));
        self.unshared = Some(only_ours);
        // An agent that is paused itself pauses the group, so that the next take-over releases nothing.
        if context.paused {
            self.set_group_paused(true);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sync(registry: &mut Registry, names: &[&str], context: &mut Context) -> config::Routers {
        let mut settings = config::Routers::default();
        for name in names {
            settings.list.push(Arc::new(Router { name: name.to_string(), ..Router::default() }));
        }
        let update = registry.prepare_sync(&settings, context).unwrap();
        registry.apply(update, context);
        settings
    }

    #[test]
    fn a_router_that_leaves_and_returns_keeps_its_counters_but_not_its_rebuild() {
        let (mut registry, mut context) = (Registry::default(), Context::for_test());
        let settings = sync(&mut registry, &["edge"], &mut context);
        registry.activate("edge", &settings, &context).unwrap();
        registry.edit("edge", &mut context, |record| {
            record.reboots = 1;
            record.rebuild = Some(Default::default());
        });
        sync(&mut registry, &[], &mut context);
        assert!(!registry.has("edge"));
        sync(&mut registry, &["edge"], &mut context);
        let record = &registry.active("edge").unwrap().record;
        assert_eq!((record.reboots, &record.rebuild), (1, &None));
    }

    #[test]
    fn a_record_follows_its_server_through_a_swap_of_names_and_a_restart() {
        let (mut registry, mut context) = (Registry::default(), Context::for_test());
        let configure = |registry: &mut Registry,
                         routers: [(&str, &str); 2],
                         context: &mut Context| {
            let mut settings = config::Routers::default();
            for (name, server) in routers {
                let spec = Router { name: name.into(), server: server.into(), ..Router::default() };
                settings.list.push(Arc::new(spec));
            }
            registry.apply(registry.prepare_sync(&settings, context).unwrap(), context);
            routers.map(|(name, _)| {
                registry.activate(name, &settings, context).unwrap();
                registry.active(name).unwrap().record.reboots
            })
        };
        configure(&mut registry, [("a", "one"), ("b", "two")], &mut context);
        for (name, server, reboots) in [("a", "one", 1), ("b", "two", 2)] {
            registry.edit(name, &mut context, |record| {
                record.server = Some((server.into(), format!("id-{server}")));
                record.reboots = reboots;
            });
        }
        assert_eq!(configure(&mut registry, [("a", "two"), ("b", "one")], &mut context), [2, 1]);
        let restarted = &mut Registry::default();
        assert_eq!(configure(restarted, [("a", "new"), ("c", "id-two")], &mut context), [0, 2]);
    }

    #[test]
    fn a_request_awaits_the_first_sweep_after_it_whatever_others_ask() {
        let (mut registry, mut context) = (Registry::default(), Context::for_test());
        let settings = sync(&mut registry, &["a", "b"], &mut context);
        let second = |count| Time::default() + std::time::Duration::from_secs(count);
        for (name, asked) in [("a", 2), ("b", 4)] {
            registry.activate(name, &settings, &context).unwrap();
            registry.await_sweep(name, second(asked));
        }
        for (began, waiting) in [(1, &["a", "b"][..]), (3, &["b"]), (4, &[])] {
            registry.note_sweep_end(second(began));
            assert_eq!(registry.active_names(|router| router.awaits_sweep.is_some()), waiting);
        }
    }

    #[test]
    fn no_harm_unasked_the_next_holder_finds_the_group_paused() {
        let (mut first, mut context) = (Registry::default(), Context::for_test());
        let settings = config::Routers::default();
        first.import(&BTreeMap::new(), &settings, &mut context).unwrap();
        for paused in [true, false] {
            first.set_group_paused(paused);
            let names = first.take_unshared(10);
            let changes = first.export(&names, &context).unwrap().into_iter();
            let records = changes.map(|(name, json)| (name, json.unwrap())).collect();
            let mut second = Registry::default();
            second.import(&records, &settings, &mut context).unwrap();
            assert_eq!(second.is_group_paused(), paused);
        }
    }

    #[test]
    fn a_holder_shares_the_records_that_change_and_no_others() {
        let (mut registry, mut context) = (Registry::default(), Context::for_test());
        let settings = sync(&mut registry, &["a", "b"], &mut context);
        registry.import(&BTreeMap::new(), &settings, &mut context).unwrap();
        for (name, boots) in [("a", 0), ("b", 1)] {
            registry.activate(name, &settings, &context).unwrap();
            registry.edit(name, &mut context, |record| record.boots = boots);
        }
        assert_eq!(registry.take_unshared(10), ["b"]);
        assert!(!registry.has_unshared());
    }
}
