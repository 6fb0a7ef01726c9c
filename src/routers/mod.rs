//! The router lane.

pub mod cloud;
mod discovery;
mod fleet;
pub mod guest;
mod jobs;
pub mod lease;
mod report;
mod requests;
mod roster;
pub mod rules;
mod sweep;
mod tenure;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::budget::Breaker;
use crate::call::{CallResult, Fault};
use crate::config::{self, Router};
use crate::engine::{Context, PoolKind};
use crate::pool::Queue;
use crate::routers::rules::facts::View;
use crate::routers::rules::goal::Goal;
use crate::routers::rules::record::{Change, Record};
use crate::routers::rules::surgery::{Clearance, Plan};
use crate::routers::rules::survey::Survey;
use crate::store::{self, Kind};
use crate::time::Time;
use tenure::Tenure;
use waiting::{Job, Rank, Seat};

type Surveys = Vec<(Option<String>, Result<Survey, Fault>)>;
/// A view of one router, and the findings of the examination that came before it.
type Sight = (View, Option<(Plan, Clearance)>);

pub struct RouterClients {
    pub clouds: BTreeMap<Option<String>, Arc<cloud::RouterCloud>>,
    /// Goes through no proxy, and carries no credentials.
    pub guests: Arc<dyn crate::http::Transport>,
    pub lease: Option<Arc<lease::Lease>>,
}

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
    pub outbox: crate::engine::Outbox<Done>,
    rules: Arc<config::Routers>,
    clients: RouterClients,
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
        clients: RouterClients,
        context: &mut Context,
    ) -> Result<Self, store::Error> {
        let (units, resting, pairs, dropped, timers, working, sweeps) = Default::default();
        let breaker = context.store.get(Kind::Agent, "router_breaker")?.unwrap_or_default();
        let tenure = clients.lease.clone().filter(|_| !context.dry_run).map(Tenure::new);
        let queue = Queue::new(rules.queue);
        let mut routers = Self {
            outbox: Default::default(),
            rules,
            clients,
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
            routers.enlist(context)?;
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
        clients: RouterClients,
        context: &mut Context,
    ) -> Result<(), store::Error> {
        self.queue.resize(rules.queue);
        if let Some((tenure, lease)) = self.tenure.as_mut().zip(clients.lease.clone()) {
            tenure.lease = lease;
        }
        (self.rules, self.clients) = (rules, clients);
        if self.is_in_charge() { self.enlist(context) } else { Ok(()) }
    }

    pub fn pools(&self) -> Vec<(PoolKind, usize)> {
        let lease = self.tenure.as_ref().map(|_| (PoolKind::Lease, 1));
        [(PoolKind::Routers, self.rules.workers), (PoolKind::RouterWatch, 1)]
            .into_iter()
            .chain(lease)
            .collect()
    }

    pub fn is_calling(&self) -> bool {
        self.working.values().any(|shift| shift.calling)
            || self.tenure.as_ref().is_some_and(Tenure::is_closing)
    }

    pub fn done(&mut self, done: Done, context: &mut Context) {
        match done {
            Done::Swept { asked, surveys } => self.swept(asked, surveys, context),
            Done::Looked { name, goal, sight } => self.looked(&name, &goal, sight, context),
            Done::Called { name, change, result } => self.called(&name, &change, &result, context),
            Done::Lease(news) => self.heard(news, context),
        }
    }

    pub fn advance(&mut self, context: &mut Context) {
        self.review_lease(context);
        if !context.stopping && self.is_in_charge() {
            self.sweep(context);
            self.dispatch(context);
        }
        self.tend_lease(context);
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        let now = context.now;
        for (name, unit) in
            self.units.iter_mut().filter(|(_, unit)| unit.record.cooling(now).is_some())
        {
            unit.record.end_cooldowns(context.now);
            context.save_router(name, Some(&unit.record));
        }
        self.sweep_now(context.now);
    }
}
