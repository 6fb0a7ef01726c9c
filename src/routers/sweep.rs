//! The sweep: one survey for each credential, from which every router's goal follows.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::fleet::Contested;
use super::roster::Resting;
use super::{Done, Job, Routers, Surveys, Unit};
use crate::call::Fault;
use crate::engine::{Context, PoolKind};
use crate::limits;
use crate::routers::cloud::Scope;
use crate::routers::rules::facts::View;
use crate::routers::rules::goal::Goal;
use crate::routers::rules::machine::Next;
use crate::routers::rules::record::State;
use crate::routers::rules::survey::Survey;
use crate::time::Time;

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

    /// Whether two sweeps in a row have succeeded.
    pub fn has_watched(&self) -> bool {
        self.last.zip(self.good_since).is_some_and(|(last, first)| last > first)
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

    pub(super) fn sweep(&mut self, context: &mut Context) {
        if self.sweeps.running || !context.is_due(self.sweeps.next) {
            return;
        }
        (self.sweeps.running, self.sweeps.next) = (true, context.now + self.rules.sweep_interval);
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
        let (clouds, asked) = (self.clients.clouds.clone(), context.now);
        let survey = move || {
            Ok(scopes
                .into_iter()
                .filter_map(|(name, scope)| Some((name.clone(), clouds.get(&name)?.survey(&scope))))
                .collect())
        };
        self.outbox.push(crate::engine::Step::read(
            PoolKind::RouterWatch,
            survey,
            move |surveys| Done::Swept { asked, surveys },
        ));
    }

    pub(super) fn swept(
        &mut self,
        asked: Time,
        surveys: Result<Surveys, Fault>,
        context: &mut Context,
    ) {
        self.sweeps.running = false;
        if asked < self.sweeps.valid_from {
            return;
        }
        self.sweeps.awaited_since.take_if(|since| *since <= asked);
        let all_failed = |fault: Fault| {
            self.clients.clouds.keys().map(|it| (it.clone(), Err(fault.clone()))).collect()
        };
        let (mut read, mut errors) = (BTreeMap::new(), BTreeMap::new());
        for (cloud, survey) in surveys.unwrap_or_else(all_failed) {
            match survey
                .map_err(|fault| fault.to_string())
                .and_then(|it| self.accept(&cloud, it, context))
            {
                Ok(survey) => drop(read.insert(cloud, survey)),
                Err(error) => drop(errors.insert(cloud, error)),
            }
        }
        self.note_health(errors, context.now);

        let mut current = Vec::new();
        for name in self.units.keys().cloned().collect::<Vec<_>>() {
            let Unit { spec, record, .. } = &*self.units[&name];
            let found = read.get(&spec.cloud).map(|it| it.resolve(spec, record.server_id(spec)));
            if found.is_some_and(|found| self.update(&name, found, asked, context.now)) {
                current.push(name);
            }
        }
        for it in self.resting.values_mut() {
            if let Some(survey) = read.get(&it.spec.cloud) {
                let (goal, view) =
                    survey.resolve(&it.spec, it.claims().first().map(String::as_str));
                it.compare(&goal, &view);
            }
        }
        let contested = self.contested();
        let goals = self
            .units
            .values_mut()
            .filter(|_| !contested.is_empty())
            .flat_map(|unit| &mut unit.goal);
        goals.for_each(|goal| Arc::make_mut(goal).cede(&contested));
        current.extend(self.rouse(&read, &contested, context));
        drop(read);
        self.approve_few(context);
        self.review_breaker(context);
        current.iter().for_each(|name| self.judge(name, context));
    }

    /// The survey, if it can be believed.
    fn accept(
        &mut self,
        cloud: &Option<String>,
        survey: Survey,
        context: &mut Context,
    ) -> Result<Survey, String> {
        let awake =
            self.units.values().filter(|it| !it.record.managed.is_empty()).map(|it| &it.spec);
        let resting =
            self.resting.values().filter(|it| it.state == State::Configured).map(|it| &it.spec);
        if survey.ports.is_empty() && awake.chain(resting).any(|spec| spec.cloud == *cloud) {
            return Err("Neutron's list of ports is suddenly empty".into());
        }
        if cloud == self.rules.default_cloud() {
            self.discover(&survey, context).map_err(|error| error.to_string())?;
        }
        Ok(survey)
    }

    /// Wakes the resting routers that have changed. They are judged one by one, so that a restart
    /// never has the whole fleet in memory, save those returned: they wait for the count of detaches.
    fn rouse(
        &mut self,
        read: &BTreeMap<Option<String>, Survey>,
        contested: &Contested,
        context: &mut Context,
    ) -> Vec<String> {
        let mut unjudged = Vec::new();
        let is_stirred = |it: &Resting| {
            it.digest.is_none()
                || !contested.is_empty() && it.claims().iter().any(|id| contested.contains_key(id))
        };
        let stirred =
            self.resting.values().filter(|it| is_stirred(it)).map(|it| Arc::clone(&it.spec));
        for (count, spec) in (1..).zip(stirred.collect::<Vec<_>>()) {
            let Some(survey) = read.get(&spec.cloud) else { continue };
            if let Err(error) = self.wake(&spec.name, context) {
                log::error!("router {}: {error}", spec.name);
                continue;
            }
            let record = &self.units[&spec.name].record;
            let (mut goal, view) = survey.resolve(&spec, record.server_id(&spec));
            goal.cede(contested);
            self.update(&spec.name, (goal, view), context.now, context.now);
            if self.unapproved(&self.units[&spec.name]).is_empty() {
                self.judge(&spec.name, context);
            } else {
                unjudged.push(spec.name.clone());
            }
            if count % limits::ROUTER_PAGE_ITEMS == 0
                && context.store.is_dirty()
                && context.store_error.is_none()
            {
                let _ = context.commit();
            }
        }
        unjudged
    }

    /// Gives the router its goal, and the view unless it has a newer one. Returns whether it took that.
    fn update(&mut self, name: &str, (goal, view): (Goal, View), asked: Time, now: Time) -> bool {
        let Some(unit) = self.units.get_mut(name) else { return false };
        (unit.goal, unit.was_well) = (Some(Arc::new(goal)), false);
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
            unit.record.healthy_since.0.take_if(|_| errors.contains_key(&unit.spec.cloud));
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
}
