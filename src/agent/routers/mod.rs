//! The router lane.

mod jobs;
mod report;
mod requests;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::links::RouterLinks;
use super::turn::Turn;
use crate::budget::Breaker;
use crate::call::{CallResult, Fault};
use crate::config::{self, Router};
use crate::limits;
use crate::pool::Queue;
use crate::router::facts::{Survey, View};
use crate::router::goal::Goal;
use crate::router::machine::Next;
use crate::router::record::{Change, Record};
use crate::router::surgery::{Clearance, Plan};
use crate::store::{self, Kind};
use crate::time::Time;

type Surveys = Vec<(Option<String>, Result<Survey, Fault>)>;
/// A view of one router, and the findings of the examination that came before it.
type Sight = (View, Option<(Plan, Clearance)>);

pub enum Done {
    Swept { asked: Time, surveys: Result<Surveys, Fault> },
    Looked { name: String, goal: Arc<Goal>, sight: Result<Sight, Fault> },
    Called { name: String, change: Change, result: CallResult },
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

/// A router has one job at most, so that repeated events merge.
#[derive(Clone, Debug, PartialEq)]
enum Job {
    None,
    /// It holds nothing. At `at` it asks for a place, and keeps its turn if there is none.
    Due {
        at: Time,
        first: Next,
    },
    Queued {
        since: Time,
        first: Next,
    },
    /// `again`: something happened meanwhile that the step may not have seen.
    Working {
        since: Time,
        again: bool,
    },
}

/// A step that holds a worker.
#[derive(Clone, Copy)]
struct Shift {
    sick: bool,
    calling: bool,
}

pub struct Routers {
    rules: Arc<config::Routers>,
    links: RouterLinks,
    units: BTreeMap<String, Unit>,
    /// The records of routers that have left, or have not been discovered again yet.
    dropped: BTreeMap<String, Record>,
    queue: Queue<String>,
    /// The routers whose job is [`Job::Due`].
    timers: BTreeSet<(Time, String)>,
    /// The routers whose step has not come back. One that is dropped meanwhile stays here.
    working: BTreeMap<String, Shift>,
    sweeps: sweep::Sweeps,
    breaker: Breaker,
}

impl Routers {
    pub fn load(
        rules: Arc<config::Routers>,
        links: RouterLinks,
        turn: &mut Turn,
    ) -> Result<Self, store::Error> {
        let mut dropped: BTreeMap<String, Record> = turn.store.all(Kind::Router)?;
        dropped.values_mut().for_each(|record| record.resume(&rules, turn.now));
        let (units, timers, working, sweeps) = Default::default();
        let breaker = turn.store.get(Kind::Agent, "router_breaker")?.unwrap_or_default();
        let mut routers = Self {
            queue: Queue::new(rules.queue),
            rules,
            links,
            units,
            dropped,
            timers,
            working,
            sweeps,
            breaker,
        };
        routers.enlist(turn);
        Ok(routers)
    }

    pub fn configure(&mut self, rules: Arc<config::Routers>, links: RouterLinks, turn: &mut Turn) {
        self.queue.resize(rules.queue);
        (self.rules, self.links) = (rules, links);
        self.enlist(turn);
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
                turn.store.put(Kind::Router, name, record);
            }
            let is_kept =
                record.dropped.is_some_and(|since| turn.now - since < limits::DROPPED_ROUTER_AGE);
            if !is_kept {
                turn.store.remove(Kind::Router, name);
            }
            is_kept
        });
        self.sweeps.restart(turn.now);
    }

    fn manage(&mut self, spec: Arc<Router>, discovered: bool, now: Time) {
        let unit = self.units.entry(spec.name.clone()).or_insert_with(|| {
            let record = self
                .dropped
                .remove(&spec.name)
                .unwrap_or_else(|| Record { since: now, ..Record::default() });
            Unit {
                spec: Arc::clone(&spec),
                discovered,
                record,
                goal: None,
                view: View::default(),
                touched: Time::default(),
                job: Job::None,
                error: None,
            }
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
            self.timers.retain(|(_, name)| self.units.contains_key(name));
        }
        for (name, unit) in leaving {
            log::info!("router {name}: no longer managed; its VM and ports stay as they are");
            let mut record = Record { dropped: Some(turn.now), ..unit.record };
            record.stand_down();
            turn.store.put(Kind::Router, &name, &record);
            self.dropped.insert(name, record);
        }
    }

    pub fn workers(&self) -> usize {
        self.rules.workers
    }

    pub fn has(&self, name: &str) -> bool {
        self.units.contains_key(name)
    }

    pub fn is_calling(&self) -> bool {
        self.working.values().any(|shift| shift.calling)
    }

    pub fn done(&mut self, done: Done, turn: &mut Turn) {
        match done {
            Done::Swept { asked, surveys } => self.swept(asked, surveys, turn),
            Done::Looked { name, goal, sight } => self.looked(&name, &goal, sight, turn),
            Done::Called { name, change, result } => self.called(&name, &change, &result, turn),
        }
    }

    pub fn advance(&mut self, turn: &mut Turn) {
        if !turn.stopping {
            self.sweep(turn);
            self.dispatch(turn);
        }
    }

    pub fn clear_cooldowns(&mut self, turn: &mut Turn) {
        for (name, unit) in
            self.units.iter_mut().filter(|(_, unit)| unit.record.cooling(turn.now).is_some())
        {
            unit.record.end_cooldowns(turn.now);
            turn.store.put(Kind::Router, name, &unit.record);
        }
        self.sweep_now(turn.now);
    }
}
