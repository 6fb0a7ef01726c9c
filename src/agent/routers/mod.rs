//! The router lane.

mod jobs;
mod report;
mod requests;
mod sweep;
mod tenure;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::links::RouterLinks;
use super::turn::{Crew, Turn};
use crate::budget::Breaker;
use crate::call::{CallResult, Fault};
use crate::config::{self, Router};
use crate::limits;
use crate::pool::Queue;
use crate::router::facts::{Survey, View};
use crate::router::goal::Goal;
use crate::router::record::{Change, Record};
use crate::router::surgery::{Clearance, Plan};
use crate::store::{self, Kind};
use crate::time::Time;
use tenure::Tenure;
use waiting::{Job, Rank, Seat};

type Surveys = Vec<(Option<String>, Result<Survey, Fault>)>;
/// A view of one router, and the findings of the examination that came before it.
type Sight = (View, Option<(Plan, Clearance)>);

pub enum Done {
    Swept { asked: Time, surveys: Result<Surveys, Fault> },
    Looked { name: String, goal: Arc<Goal>, sight: Result<Sight, Fault> },
    Called { name: String, change: Change, result: CallResult },
    Lease(tenure::News),
}

/// One router.
struct Unit {
    spec: Arc<Router>,
    discovered: bool,
    record: Record,
    /// `None` until a sweep has resolved the current `spec`.
    goal: Option<Arc<Goal>>,
    view: View,
    /// When the view was last changed by a step of the router's own. Older surveys are ignored.
    touched: Time,
    job: Job,
    /// Why its last reading failed.
    error: Option<String>,
}

impl Unit {
    /// Whether its next step is likely to fail or hang.
    fn is_sick(&self) -> bool {
        self.record.is_sick() || self.error.is_some()
    }
}

/// A step that holds a worker.
#[derive(Clone, Copy)]
struct Shift {
    seat: Seat,
    calling: bool,
}

pub struct Routers {
    rules: Arc<config::Routers>,
    links: RouterLinks,
    units: BTreeMap<String, Box<Unit>>,
    /// The routers of each `pair`.
    pairs: BTreeMap<String, Vec<String>>,
    /// The records of routers that have left, or have not been discovered again yet.
    dropped: BTreeMap<String, Record>,
    queue: Queue<String>,
    /// The routers whose job is [`Job::Due`].
    timers: BTreeSet<(Rank, Time, String)>,
    /// The routers whose step has not come back. One that is dropped meanwhile stays here.
    working: BTreeMap<String, Shift>,
    sweeps: sweep::Sweeps,
    breaker: Breaker,
    tenure: Option<Tenure>,
}

impl Routers {
    pub fn load(
        rules: Arc<config::Routers>,
        links: RouterLinks,
        turn: &mut Turn,
    ) -> Result<Self, store::Error> {
        let (units, pairs, dropped, timers, working, sweeps) = Default::default();
        let breaker = turn.store.get(Kind::Agent, "router_breaker")?.unwrap_or_default();
        let tenure = links.lease.clone().filter(|_| !turn.dry_run).map(Tenure::new);
        let queue = Queue::new(rules.queue);
        let mut routers = Self {
            rules,
            links,
            units,
            pairs,
            dropped,
            queue,
            timers,
            working,
            sweeps,
            breaker,
            tenure,
        };
        if routers.is_in_charge() {
            routers.take_up(turn)?;
            routers.enlist(turn);
        }
        Ok(routers)
    }

    /// Reads the stored records.
    fn take_up(&mut self, turn: &Turn) -> Result<(), store::Error> {
        self.dropped = turn.store.all(Kind::Router)?;
        self.dropped.values_mut().for_each(|record| record.resume(&self.rules, turn.now));
        Ok(())
    }

    /// Forgets every router, since another agent may change them now.
    fn lay_down(&mut self, now: Time) {
        (self.units, self.pairs, self.dropped, self.timers) = Default::default();
        self.queue = Queue::new(self.rules.queue);
        self.sweeps.forget(now);
    }

    fn is_in_charge(&self) -> bool {
        self.tenure.as_ref().is_none_or(Tenure::is_held)
    }

    /// Whether a reload may bring this lease.
    pub fn may_take(&self, lease: Option<&config::Lease>) -> bool {
        let fixed = |lease: &config::Lease| (lease.group.clone(), lease.ttl);
        self.rules.lease.as_ref().map(fixed) == lease.map(fixed)
    }

    pub fn configure(&mut self, rules: Arc<config::Routers>, links: RouterLinks, turn: &mut Turn) {
        self.queue.resize(rules.queue);
        if let Some((tenure, lease)) = self.tenure.as_mut().zip(links.lease.clone()) {
            tenure.lease = lease;
        }
        (self.rules, self.links) = (rules, links);
        if self.is_in_charge() {
            self.enlist(turn);
        }
    }

    /// Makes the units match the configuration.
    fn enlist(&mut self, turn: &mut Turn) {
        let rules = Arc::clone(&self.rules);
        let listed: BTreeSet<&str> = rules.list.iter().map(|spec| spec.name.as_str()).collect();
        self.retain(turn, |name, unit| {
            listed.contains(name) || unit.discovered && rules.discovery.is_some()
        });
        self.units.values_mut().filter(|unit| unit.discovered).for_each(|unit| unit.goal = None);
        rules.list.iter().for_each(|spec| self.manage(Arc::clone(spec), false, turn.now));
        self.dropped.retain(|name, record| {
            if record.dropped.is_none() {
                record.dropped = Some(turn.now);
                turn.save_router(name, Some(record));
            }
            let is_kept =
                record.dropped.is_some_and(|since| turn.now - since < limits::DROPPED_ROUTER_AGE);
            if !is_kept {
                turn.save_router(name, None);
            }
            is_kept
        });
        self.index_pairs();
        self.sweeps.restart(turn.now);
    }

    fn index_pairs(&mut self) {
        self.pairs.clear();
        for (name, unit) in &self.units {
            let pair = unit.spec.pair.clone().map(|pair| self.pairs.entry(pair).or_default());
            pair.into_iter().for_each(|members| members.push(name.clone()));
        }
    }

    fn manage(&mut self, spec: Arc<Router>, discovered: bool, now: Time) {
        let unit = self.units.entry(spec.name.clone()).or_insert_with(|| {
            let record = self
                .dropped
                .remove(&spec.name)
                .unwrap_or_else(|| Record { since: now, ..Record::default() });
            Box::new(Unit {
                spec: Arc::clone(&spec),
                discovered,
                record,
                goal: None,
                view: View::default(),
                touched: Time::default(),
                job: Job::None,
                error: None,
            })
        });
        if unit.spec != spec {
            unit.goal = None;
        }
        (unit.spec, unit.discovered) = (spec, discovered);
    }

    /// Stops managing the routers that fail `keep`. Nothing in the cloud is touched.
    fn retain(&mut self, turn: &mut Turn, keep: impl Fn(&str, &Unit) -> bool) {
        let leaving: Vec<_> = self.units.extract_if(.., |name, unit| !keep(name, unit)).collect();
        if !leaving.is_empty() {
            self.queue.retain(|name| self.units.contains_key(name));
            self.timers.retain(|(.., name)| self.units.contains_key(name));
        }
        for (name, unit) in leaving {
            log::info!("router {name}: no longer managed; its VM and ports stay as they are");
            let mut record = Record { dropped: Some(turn.now), ..unit.record };
            record.stand_down();
            turn.save_router(&name, Some(&record));
            self.dropped.insert(name, record);
        }
    }

    pub fn crews(&self) -> Vec<(Crew, usize)> {
        let lease = self.tenure.as_ref().map(|_| (Crew::Lease, 1));
        [(Crew::Routers, self.rules.workers), (Crew::RouterWatch, 1)]
            .into_iter()
            .chain(lease)
            .collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.rules.list.iter().any(|spec| spec.name == name) || self.units.contains_key(name)
    }

    pub fn is_calling(&self) -> bool {
        self.working.values().any(|shift| shift.calling)
            || self.tenure.as_ref().is_some_and(Tenure::is_closing)
    }

    pub fn done(&mut self, done: Done, turn: &mut Turn) {
        match done {
            Done::Swept { asked, surveys } => self.swept(asked, surveys, turn),
            Done::Looked { name, goal, sight } => self.looked(&name, &goal, sight, turn),
            Done::Called { name, change, result } => self.called(&name, &change, &result, turn),
            Done::Lease(news) => self.heard(news, turn),
        }
    }

    pub fn advance(&mut self, turn: &mut Turn) {
        self.review_lease(turn);
        if !turn.stopping && self.is_in_charge() {
            self.sweep(turn);
            self.dispatch(turn);
        }
        self.tend_lease(turn);
    }

    pub fn clear_cooldowns(&mut self, turn: &mut Turn) {
        let now = turn.now;
        for (name, unit) in
            self.units.iter_mut().filter(|(_, unit)| unit.record.cooling(now).is_some())
        {
            unit.record.end_cooldowns(turn.now);
            turn.save_router(name, Some(&unit.record));
        }
        self.sweep_now(turn.now);
    }
}
