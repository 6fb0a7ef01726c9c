//! The sweep: one survey for each credential, from which every router's goal follows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::roster::Resting;
use super::{Done, Job, Routers, Surveys, Unit};
use crate::agent::Event;
use crate::agent::turn::{Crew, Turn};
use crate::call::Fault;
use crate::limits;
use crate::openstack::routers::Scope;
use crate::router::facts::View;
use crate::router::goal::Goal;
use crate::router::machine::Next;
use crate::router::ports;
use crate::router::record::State;
use crate::router::survey::{Survey, digest};
use crate::time::Time;

/// What a sweep says of the routers that are awake.
type Resolved = BTreeMap<String, (Goal, View)>;

#[derive(Default)]
pub struct Sweeps {
    running: bool,
    next: Time,
    /// Surveys asked for before this were made for another configuration.
    valid_from: Time,
    /// An operator, or a new configuration, has asked for a sweep that has not ended.
    pub awaited_since: Option<Time>,
    pub last: Option<Time>,
    /// Why each cloud could not be read.
    pub errors: BTreeMap<Option<String>, String>,
    /// When the current run of good sweeps began.
    good_since: Option<Time>,
}

impl Sweeps {
    pub fn restart(&mut self, now: Time) {
        (self.next, self.valid_from, self.awaited_since) = (now, now, Some(now));
    }

    pub fn error(&self) -> Option<String> {
        let said = self.errors.iter().map(|(cloud, error)| match cloud {
            Some(cloud) => format!("cloud {cloud}: {error}"),
            None => error.clone(),
        });
        said.reduce(|all, next| format!("{all}; {next}"))
    }

    pub fn hasten(&mut self, now: Time) {
        self.next = now;
    }

    /// Starts afresh, and ignores the sweep that may be running.
    pub fn forget(&mut self, now: Time) {
        *self = Self { running: self.running, valid_from: now, ..Self::default() };
    }
}

impl Routers {
    pub fn sweep_now(&mut self, now: Time) {
        (self.sweeps.next, self.sweeps.awaited_since) = (now, Some(now));
    }

    pub(super) fn sweep(&mut self, turn: &mut Turn) {
        if self.sweeps.running || !turn.is_due(self.sweeps.next) {
            return;
        }
        (self.sweeps.running, self.sweeps.next) = (true, turn.now + self.rules.sweep_interval);
        let mut scopes = BTreeMap::<Option<String>, Scope>::new();
        for spec in self
            .rules
            .list
            .iter()
            .map(Arc::as_ref)
            .chain(self.rules.discovery.as_ref().map(|(_, model)| model))
        {
            let spanned = if spec.cloud == *self.rules.default_cloud() {
                self.rules.projects.as_slice()
            } else {
                &[]
            };
            scopes.entry(spec.cloud.clone()).or_default().add(spec, spanned);
        }
        let (clouds, asked) = (self.links.clouds.clone(), turn.now);
        let survey = move || {
            Ok(scopes
                .into_iter()
                .filter_map(|(name, scope)| Some((name.clone(), clouds.get(&name)?.survey(&scope))))
                .collect())
        };
        turn.read(Crew::RouterWatch, survey, move |surveys| {
            Event::Routers(Done::Swept { asked, surveys })
        });
    }

    pub(super) fn swept(&mut self, asked: Time, surveys: Result<Surveys, Fault>, turn: &mut Turn) {
        self.sweeps.running = false;
        if asked < self.sweeps.valid_from {
            return;
        }
        self.sweeps.awaited_since.take_if(|since| *since <= asked);
        let all_failed = |fault: Fault| {
            self.links.clouds.keys().map(|it| (it.clone(), Err(fault.clone()))).collect()
        };
        let (mut read, mut errors) = (BTreeMap::new(), BTreeMap::new());
        for (cloud, survey) in surveys.unwrap_or_else(all_failed) {
            match survey
                .map_err(|fault| fault.to_string())
                .and_then(|it| self.accept(&cloud, it, turn))
            {
                Ok(survey) => drop(read.insert(cloud, survey)),
                Err(error) => drop(errors.insert(cloud, error)),
            }
        }
        self.note_health(errors, turn.now);

        let mut resolved = BTreeMap::new();
        for (name, unit) in &self.units {
            let found = read
                .get(&unit.spec.cloud)
                .map(|it| it.resolve(&unit.spec, unit.record.server_id(&unit.spec)));
            resolved.extend(found.map(|found| (name.clone(), found)));
        }
        for it in self.resting.values_mut() {
            if let Some(survey) = read.get(&it.spec.cloud) {
                let (goal, view) =
                    survey.resolve(&it.spec, it.claims().first().map(String::as_str));
                it.compare(&goal, &view);
            }
        }
        let contested = self.contested(&resolved);
        resolved.values_mut().for_each(|(goal, _)| goal.cede(&contested));
        self.rouse(&read, &contested, &mut resolved, turn);
        drop(read);

        self.approve_few(&resolved, turn);
        let current: Vec<_> = resolved
            .into_iter()
            .filter_map(|(name, found)| self.update(&name, found, asked, turn.now).then_some(name))
            .collect();
        self.review_breaker(turn);
        current.iter().for_each(|name| self.judge(name, turn));
    }

    /// The survey, if it can be believed.
    fn accept(
        &mut self,
        cloud: &Option<String>,
        survey: Survey,
        turn: &mut Turn,
    ) -> Result<Survey, String> {
        let awake =
            self.units.values().filter(|it| !it.record.managed.is_empty()).map(|it| &it.spec);
        let resting =
            self.resting.values().filter(|it| it.state == State::Configured).map(|it| &it.spec);
        if survey.ports.is_empty() && awake.chain(resting).any(|spec| spec.cloud == *cloud) {
            return Err("Neutron's list of ports is suddenly empty".into());
        }
        if cloud == self.rules.default_cloud() {
            self.discover(&survey, turn).map_err(|error| error.to_string())?;
        }
        Ok(survey)
    }

    /// The ids that several routers claim, with their names. A router whose cloud was not read keeps
    /// its claims.
    fn contested(&self, resolved: &Resolved) -> BTreeMap<String, Vec<String>> {
        let claims = || {
            let awake = self.units.iter().filter_map(|(name, unit)| {
                let goal = resolved.get(name).map(|(goal, _)| goal).or(unit.goal.as_deref())?;
                Some((name, goal.claims().cloned().collect()))
            });
            let all = awake.chain(self.resting.iter().map(|(name, it)| (name, it.claims())));
            all.flat_map(|(name, ids): (_, Vec<_>)| ids.into_iter().map(move |id| (id, name)))
        };
        // Digests spare holding every id of the fleet at once.
        let mut digests: Vec<u64> = claims().map(|(id, _)| digest(&id)).collect();
        digests.sort_unstable();
        let twice: BTreeSet<u64> =
            digests.windows(2).filter(|it| it[0] == it[1]).map(|it| it[0]).collect();
        let mut contested = BTreeMap::<_, Vec<_>>::new();
        for (id, name) in
            claims().take_while(|_| !twice.is_empty()).filter(|(id, _)| twice.contains(&digest(id)))
        {
            contested.entry(id).or_default().push(name.clone());
        }
        contested.values_mut().for_each(|names| names.sort());
        contested.retain(|_, names| names.len() > 1);
        contested
    }

    /// Wakes the resting routers that have changed. They are judged one by one, so that a restart
    /// never has the whole fleet in memory, unless they have to wait for the count of detaches.
    fn rouse(
        &mut self,
        read: &BTreeMap<Option<String>, Survey>,
        contested: &BTreeMap<String, Vec<String>>,
        resolved: &mut Resolved,
        turn: &mut Turn,
    ) {
        let is_stirred = |it: &Resting| {
            it.digest.is_none()
                || !contested.is_empty() && it.claims().iter().any(|id| contested.contains_key(id))
        };
        let stirred =
            self.resting.values().filter(|it| is_stirred(it)).map(|it| Arc::clone(&it.spec));
        for (count, spec) in (1..).zip(stirred.collect::<Vec<_>>()) {
            let Some(survey) = read.get(&spec.cloud) else { continue };
            if let Err(error) = self.wake(&spec.name, turn) {
                log::error!("router {}: {error}", spec.name);
                continue;
            }
            let record = &self.units[&spec.name].record;
            let (mut goal, view) = survey.resolve(&spec, record.server_id(&spec));
            goal.cede(contested);
            if ports::diagnose(&spec, &goal, &view, record, self.rules.max_nics)
                .unapproved
                .is_empty()
            {
                self.update(&spec.name, (goal, view), turn.now, turn.now);
                self.judge(&spec.name, turn);
            } else {
                resolved.insert(spec.name.clone(), (goal, view));
            }
            if count % limits::ROUTER_PAGE_ITEMS == 0
                && turn.store.is_dirty()
                && turn.store_error.is_none()
            {
                let _ = turn.commit();
            }
        }
    }

    /// Gives the router its goal, and the view unless it has a newer one. Returns whether it took that.
    fn update(&mut self, name: &str, (goal, view): (Goal, View), asked: Time, now: Time) -> bool {
        let Some(unit) = self.units.get_mut(name) else { return false };
        unit.goal = Some(Arc::new(goal));
        let is_current = unit.touched < asked && !matches!(unit.job, Job::Working { .. });
        if is_current {
            // What the guest said last is shown until it is asked again.
            unit.view = View { guest: std::mem::take(&mut unit.view.guest), ..view };
        } else if unit.job == Job::None {
            self.schedule(name, now, Next::Look);
        }
        is_current
    }

    fn note_health(&mut self, errors: BTreeMap<Option<String>, String>, now: Time) {
        for unit in self.units.values_mut() {
            unit.error = errors.get(&unit.spec.cloud).cloned();
            unit.record.healthy_since.0.take_if(|_| unit.error.is_some());
        }
        let sweeps = &mut self.sweeps;
        let before = sweeps.error();
        sweeps.errors = errors;
        let error = sweeps.error();
        match (&error, before) {
            (Some(error), None) => {
                log::warn!("routers cannot be read, and will be tried again: {error}")
            }
            (None, Some(_)) => log::info!("routers can be read again"),
            _ => {}
        }
        if error.is_some() {
            (sweeps.good_since, sweeps.next) = (None, sweeps.next.min(now + limits::RETRY_DELAY));
        } else {
            (sweeps.good_since, sweeps.last) = (sweeps.good_since.or(Some(now)), Some(now));
        }
    }

    /// Lets detaches through, unless they are so many that the change looks like a mistake. Those
    /// stay withheld, however few of them are left, until they are approved or no longer wanted.
    fn approve_few(&mut self, resolved: &Resolved, turn: &mut Turn) {
        let mut wanted = Vec::new();
        for (name, unit) in &mut self.units {
            let Unit { spec, record, .. } = &mut **unit;
            let Some((goal, view)) = resolved.get(name) else { continue };
            let diagnosis = ports::diagnose(spec, goal, view, record, self.rules.max_nics);
            if !diagnosis.unapproved.is_empty() && goal.refusal.is_none() && !record.hands_off {
                wanted.push((name, record, diagnosis.unapproved));
            } else if record.withheld && diagnosis.obstacles.is_empty() {
                record.withheld = false;
                turn.save_router(name, Some(record));
            }
        }
        wanted.retain(|(_, record, _)| !record.withheld);
        let is_mass = wanted.len() > self.rules.max_detach_routers;
        for (name, record, ports) in wanted {
            match is_mass {
                true => record.withheld = true,
                false => record.approved.extend(ports.iter().map(|port| port.id.clone())),
            }
            turn.save_router(name, Some(record));
        }
    }

    pub(super) fn diagnose<'u>(&self, unit: &'u Unit) -> ports::Diagnosis<'u> {
        let goal = unit.goal.as_deref().filter(|goal| goal.refusal.is_none());
        goal.map(|goal| {
            ports::diagnose(&unit.spec, goal, &unit.view, &unit.record, self.rules.max_nics)
        })
        .unwrap_or_default()
    }

    pub(super) fn unapproved(&self, unit: &Unit) -> Vec<String> {
        self.diagnose(unit)
            .unapproved
            .iter()
            .filter(|_| !unit.record.hands_off)
            .map(|port| port.id.clone())
            .collect()
    }

    pub(super) fn review_breaker(&mut self, turn: &mut Turn) {
        let failing = self
            .units
            .values()
            .filter(|unit| unit.record.is_failing(&unit.view, self.rules.hotplug_timeout, turn.now))
            .count();
        let next = self.breaker.next(
            failing,
            self.units.len() + self.resting.len(),
            self.rules.breaker,
            self.rules.healthy_after,
            turn.now,
        );
        if next != self.breaker {
            turn.share(super::tenure::BREAKER);
        }
        turn.switch_breaker("router", &mut self.breaker, next, failing);
    }

    /// Why no router may be disrupted unasked.
    pub(super) fn fleet_veto(&self) -> Option<&'static str> {
        let watched =
            self.sweeps.last.zip(self.sweeps.good_since).is_some_and(|(last, first)| last > first);
        match (self.breaker.is_open(), watched) {
            (true, _) => Some("the fleet breaker is open"),
            (false, false) => Some("the fleet has not been watched for a full sweep"),
            (false, true) => None,
        }
    }
}
