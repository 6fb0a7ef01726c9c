//! The router lane.

mod discovery;
mod fleet;
mod jobs;
mod report;
mod requests;
mod roster;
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
use crate::pool::Queue;
use crate::router::facts::View;
use crate::router::goal::Goal;
use crate::router::record::{Change, Record};
use crate::router::surgery::{Clearance, Plan};
use crate::router::survey::Survey;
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
    /// Why its last look failed. A good sweep does not show that another would succeed.
    error: Option<String>,
    /// It was woken from a healthy rest, and no sweep has given it a view since.
    was_well: bool,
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
    /// The routers that are awake.
    units: BTreeMap<String, Box<Unit>>,
    resting: BTreeMap<String, roster::Resting>,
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
        let (units, resting, pairs, dropped, timers, working, sweeps) = Default::default();
        let breaker = turn.store.get(Kind::Agent, "router_breaker")?.unwrap_or_default();
        let tenure = links.lease.clone().filter(|_| !turn.dry_run).map(Tenure::new);
        let queue = Queue::new(rules.queue);
        let mut routers = Self {
            rules,
            links,
            units,
            resting,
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
            routers.enlist(turn)?;
        }
        Ok(routers)
    }

    fn is_in_charge(&self) -> bool {
        self.tenure.as_ref().is_none_or(Tenure::is_held)
    }

    /// Whether a reload may bring this lease.
    pub fn may_take(&self, lease: Option<&config::Lease>) -> bool {
        let fixed = |lease: &config::Lease| (lease.group.clone(), lease.ttl);
        self.rules.lease.as_ref().map(fixed) == lease.map(fixed)
    }

    pub fn configure(
        &mut self,
        rules: Arc<config::Routers>,
        links: RouterLinks,
        turn: &mut Turn,
    ) -> Result<(), store::Error> {
        self.queue.resize(rules.queue);
        if let Some((tenure, lease)) = self.tenure.as_mut().zip(links.lease.clone()) {
            tenure.lease = lease;
        }
        (self.rules, self.links) = (rules, links);
        if self.is_in_charge() { self.enlist(turn) } else { Ok(()) }
    }

    pub fn crews(&self) -> Vec<(Crew, usize)> {
        let lease = self.tenure.as_ref().map(|_| (Crew::Lease, 1));
        [(Crew::Routers, self.rules.workers), (Crew::RouterWatch, 1)]
            .into_iter()
            .chain(lease)
            .collect()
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
