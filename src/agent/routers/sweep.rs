//! The sweep: one survey for each credential, from which every router's goal follows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Done, Job, Routers, Surveys, Unit};
use crate::agent::Event;
use crate::agent::turn::{Crew, Turn};
use crate::call::Fault;
use crate::config::Router;
use crate::limits;
use crate::openstack::routers::Scope;
use crate::router::facts::{Survey, View};
use crate::router::goal::{self, Goal, Index};
use crate::router::machine::Next;
use crate::router::ports;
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
    pub error: Option<String>,
    /// When the current run of good sweeps began.
    good_since: Option<Time>,
}

impl Sweeps {
    pub fn restart(&mut self, now: Time) {
        (self.next, self.valid_from, self.awaited_since) = (now, now, Some(now));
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
        let mut errors: Vec<String> =
            surveys.as_ref().err().map(Fault::to_string).into_iter().collect();
        let mut resolved = BTreeMap::new();
        for (cloud, survey) in surveys.unwrap_or_default() {
            let error = survey
                .map_err(|fault| fault.to_string())
                .and_then(|it| self.resolve(&cloud, &it, &mut resolved, turn))
                .err();
            for unit in self.units.values_mut().filter(|unit| unit.spec.cloud == cloud) {
                unit.error.clone_from(&error);
                unit.record.healthy_since.0.take_if(|_| error.is_some());
            }
            errors.extend(error.map(|error| {
                cloud.map_or(error.clone(), |cloud| format!("cloud {cloud}: {error}"))
            }));
        }
        self.note_health(errors, turn.now);

        // A router whose cloud was not read keeps its claims.
        let unread = self.units.iter().filter(|(name, _)| !resolved.contains_key(*name));
        let mut unread: Vec<(&String, Goal)> =
            unread.filter_map(|(name, unit)| Some((name, unit.goal.as_deref()?.clone()))).collect();
        let claims = resolved.iter_mut().map(|(name, (goal, _))| (name.as_str(), goal));
        goal::settle_claims(
            claims.chain(unread.iter_mut().map(|(name, goal)| (name.as_str(), goal))),
        );
        self.approve_few(&resolved, turn);
        let mut current = Vec::new();
        for (name, (goal, view)) in resolved {
            let Some(unit) = self.units.get_mut(&name) else { continue };
            unit.goal = Some(Arc::new(goal));
            if unit.touched < asked && !matches!(unit.job, Job::Working { .. }) {
                // What the guest said last is shown until it is asked again.
                unit.view = View { guest: std::mem::take(&mut unit.view.guest), ..view };
                current.push(name);
            } else if unit.job == Job::None {
                self.schedule(&name, turn.now, Next::Look);
            }
        }
        self.review_breaker(turn);
        current.iter().for_each(|name| self.judge(name, turn));
    }

    fn resolve(
        &mut self,
        cloud: &Option<String>,
        survey: &Survey,
        resolved: &mut BTreeMap<String, (Goal, View)>,
        turn: &mut Turn,
    ) -> Result<(), String> {
        let had_ports = |unit: &Unit| unit.spec.cloud == *cloud && !unit.record.managed.is_empty();
        if survey.ports.is_empty() && self.units.values().any(|unit| had_ports(unit)) {
            return Err("Neutron's list of ports is suddenly empty".into());
        }
        let index = Index::new(survey);
        if cloud == self.rules.default_cloud() {
            self.discover(&index, turn);
        }
        for (name, unit) in self.units.iter().filter(|(_, unit)| unit.spec.cloud == *cloud) {
            resolved.insert(name.clone(), index.resolve(&unit.spec, &unit.record));
        }
        Ok(())
    }

    /// Manages the routers that tags declare, and lets go of those whose tag or server has gone.
    fn discover(&mut self, index: &Index<'_>, turn: &mut Turn) {
        let rules = Arc::clone(&self.rules);
        let Some((tag, model)) = &rules.discovery else { return };
        let listed = self.units.values().filter(|unit| !unit.discovered);
        let taken: BTreeSet<&str> = listed
            .flat_map(|unit| {
                [&unit.spec.name, &unit.spec.server]
                    .map(String::as_str)
                    .into_iter()
                    .chain(unit.record.server_id(&unit.spec))
            })
            .collect();
        let mut found: BTreeMap<_, _> =
            index.discover(tag, model, &taken).map(|spec| (spec.name.clone(), spec)).collect();
        let known = self.units.iter().filter(|(_, unit)| unit.discovered);
        for (name, unit) in known.clone() {
            if unit.record.server_id(&unit.spec).is_some_and(|id| index.misses(id)) {
                found.entry(name.clone()).or_insert_with(|| Router::clone(&unit.spec));
            }
        }
        // While its VM is being replaced, a router has no server to carry the tag.
        for (name, record) in known.map(|(name, unit)| (name, &unit.record)).chain(&self.dropped) {
            if let Some(blueprint) = record.blueprint.as_ref().filter(|it| it.tags.contains(tag)) {
                let declared = || goal::declared_by(tag, model, name, &blueprint.tags);
                found.entry(name.clone()).or_insert_with(declared);
            }
        }
        self.retain(turn, |name, unit| !unit.discovered || found.contains_key(name));
        found.into_values().for_each(|spec| self.manage(Arc::new(spec), true, turn.now));
        self.index_pairs();
    }

    fn note_health(&mut self, errors: Vec<String>, now: Time) {
        let sweeps = &mut self.sweeps;
        let error = (!errors.is_empty()).then(|| errors.join("; "));
        match (&error, &sweeps.error) {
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
        sweeps.error = error;
    }

    /// Lets detaches through, unless they are so many that the change looks like a mistake. Those
    /// stay withheld, however few of them are left, until they are approved or no longer wanted.
    fn approve_few(&mut self, resolved: &BTreeMap<String, (Goal, View)>, turn: &mut Turn) {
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
            self.units.len(),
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
