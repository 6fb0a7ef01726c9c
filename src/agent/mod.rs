//! The owner of all state.
//!
//! The agent does no I/O but to its store, and reads no clock. It is given [`Event`]s and the time,
//! and hands back [`Step`]s for other threads to run, each of which ends in another event. So the
//! daemon, `check` and the simulation all drive the same code.

mod clients;
#[cfg(test)]
mod formats;
mod metrics;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::{
    Answer, Failure, Finding, FindingKind, NodeRequest, Pause, Reply, Request, RouterRequest,
    Status, subject,
};
use crate::config::Config;
use crate::engine::{Context, Notice, PoolKind, Requester};
use crate::limits;
use crate::model::diagnosis::Tool;
use crate::nodes::{self, Nodes};
pub use crate::nodes::{Caller, GateEvent, Shortage};
use crate::notify::{self, Notifier};
use crate::openstack::Meter;
use crate::routers::{self, Routers};
use crate::store::{self, Kind, Store};
use crate::time::{Clocks, Time};
pub use clients::Clients;

const IDLE_JOBS: &str = "accepted node jobs are stored, and wait until [nodes] is configured again";

pub type Step = crate::engine::Step<Event>;

pub enum Event {
    Request(Request, Requester),
    Nodes(nodes::Done),
    Routers(routers::Done),
    Gate(GateEvent),
    Notified(notify::Done),
    /// New settings, or why there are none.
    Reload(Result<Box<(Config, Clients)>, String>),
    ClearCooldowns,
    Stop,
}

pub struct Agent {
    context: Context,
    started: Time,
    nodes: Option<Nodes>,
    routers: Option<Routers>,
    notifier: Notifier,
    pause: Option<Pause>,
    meter: Arc<Meter>,
    pools: BTreeMap<PoolKind, usize>,
    /// Accepted jobs are stored, and there is no `[nodes]` section.
    has_idle_jobs: bool,
    /// Why the last reload was refused.
    reload_error: Option<String>,
}

impl Agent {
    /// Takes up whatever `store` holds. `seed` drives the jitter of retries.
    pub fn new(
        config: &Config,
        clients: Clients,
        store: Store,
        dry_run: bool,
        seed: u64,
        now: Time,
    ) -> Result<Self, store::Error> {
        let context = Context::new(store, dry_run, seed, now)?;
        let meter = Arc::clone(&clients.meter);
        let pause = context.store.get(Kind::Agent, "pause")?;
        let mut agent = Self {
            context,
            started: now,
            nodes: None,
            routers: None,
            notifier: Notifier::default(),
            pause,
            meter,
            pools: BTreeMap::new(),
            has_idle_jobs: false,
            reload_error: None,
        };
        agent.configure(config, clients)?;
        if let (Some(nodes), Some(gate), false) = (&mut agent.nodes, &config.gate, dry_run) {
            nodes.open_gate(gate.line);
        }
        let has = |kind| agent.context.store.keys(kind).map(|keys| !keys.is_empty());
        if agent.nodes.is_none() && (has(Kind::Job)? || has(Kind::Groups)?) {
            log::warn!("{IDLE_JOBS}");
            agent.has_idle_jobs = true;
        }
        Ok(agent)
    }

    /// Applies `config` whole or not at all: everything that can fail comes before any change.
    fn configure(&mut self, config: &Config, clients: Clients) -> Result<(), store::Error> {
        let context = &mut self.context;
        let ledgers = context.store.all(Kind::Notified)?;
        let routers = routers::Reload::prepare(
            self.routers.as_ref(),
            config.routers.as_ref(),
            clients.routers,
            context,
        )?;
        match (&mut self.nodes, config.nodes.as_ref().zip(clients.ironic)) {
            (Some(nodes), Some(((rules, _), ironic))) => {
                nodes.configure(Arc::clone(rules), ironic, context)
            }
            (None, Some(((rules, _), ironic))) => {
                self.nodes = Some(Nodes::load(Arc::clone(rules), ironic, clients.runner, context)?)
            }
            (_, None) => self.nodes = None,
        }
        self.routers = routers.apply(self.routers.take(), context);
        self.notifier.configure(config, clients.receivers, ledgers, context);
        context.store.keep_history(config.history);
        self.pools = Self::pools_for(config);
        self.has_idle_jobs &= self.nodes.is_none();
        Ok(())
    }

    /// Takes in one event. Nothing that it leads to happens before [`Self::advance`].
    pub fn handle(&mut self, event: Event, now: Time) {
        self.context.tick(now);
        let context = &mut self.context;
        match (event, &mut self.nodes, &mut self.routers) {
            (Event::Request(request, requester), ..) => self.serve(request, requester),
            (Event::Nodes(done), Some(nodes), _) => nodes.done(done, context),
            (Event::Gate(event), Some(nodes), _) => nodes.gate_event(event, context),
            (Event::Routers(done), _, Some(routers)) => routers.done(done, context),
            (Event::Notified(done), ..) => self.notifier.done(done, context),
            // A reload has removed the lane since the step began.
            (Event::Nodes(_) | Event::Gate(_) | Event::Routers(_), ..) => {}
            (Event::Reload(loaded), ..) => {
                self.reload_error =
                    loaded.and_then(|loaded| self.reload(&loaded.0, loaded.1)).err();
                match &self.reload_error {
                    Some(error) => log::error!("not reloaded, and the old settings stay: {error}"),
                    None => log::info!("reloaded"),
                }
            }
            (Event::ClearCooldowns, ..) => {
                log::info!("clearing every cooldown, and sweeping");
                context.record(Notice {
                    actor: "signal",
                    event: "cooldowns_cleared",
                    ..Notice::default()
                });
                if let Some(nodes) = &mut self.nodes {
                    nodes.clear_cooldowns(context);
                }
                if let Some(routers) = &mut self.routers {
                    routers.clear_cooldowns(context);
                }
            }
            (Event::Stop, ..) => context.stopping = true,
        }
    }

    fn reload(&mut self, config: &Config, clients: Clients) -> Result<(), String> {
        if config.nodes.is_none() && self.nodes.as_ref().is_some_and(Nodes::is_needed) {
            return Err(
                "[nodes] is gone, but the gate or accepted jobs still need it; put it back".into(),
            );
        }
        let lease = config.routers.as_ref().and_then(|rules| rules.lease.as_ref());
        if self.routers.as_ref().is_some_and(|routers| !routers.accepts_lease(lease)) {
            return Err("to add or remove [routers.lease], or to change its group or ttl, restart the agent".into());
        }
        if let (Some(lane), Some(settings)) = (&self.routers, &config.routers) {
            routers::check_clouds(lane, settings, &clients.routers)?;
        }
        self.configure(config, clients).map_err(|error| error.to_string())
    }

    /// Lets the lanes decide, commits, and sends the replies that waited for the commit. The steps
    /// that it returns are safe to run: the intent of each change is already on disk.
    pub fn advance(&mut self, now: Time) -> Vec<Step> {
        self.context.tick(now);
        self.context.wake = None;
        let mut steps = Vec::new();
        if let Some(nodes) = &mut self.nodes {
            nodes.advance(&mut self.context);
            steps.extend(nodes.take_steps().into_iter().map(|step| step.map(Event::Nodes)));
        }
        if let Some(routers) = &mut self.routers {
            routers.advance(&mut self.context);
            steps.extend(routers.outbox.drain(..).map(|step| step.map(Event::Routers)));
        }
        if self.notifier.is_review_due(&mut self.context) {
            let status = self.status();
            let is_retrying = self.routers.as_ref().is_some_and(Routers::is_retrying);
            let routers =
                if is_retrying { notify::Repairs::Retrying } else { notify::Repairs::Settled };
            self.notifier.review(&status, routers, &mut self.context);
        }
        let messages = self.notifier.advance(&mut self.context);
        steps.extend(messages.into_iter().map(|step| step.map(Event::Notified)));
        self.context.finish();
        let is_stored = self.context.store_error.is_none();
        let (steps, unrecorded): (Vec<_>, Vec<_>) =
            steps.into_iter().partition(|step| is_stored || !step.changes);
        for step in unrecorded {
            self.handle(step.abandon("not sent, as it could not be recorded"), now);
        }
        steps
    }

    pub fn nodes(&self) -> Option<&Nodes> {
        self.nodes.as_ref()
    }

    /// When [`Self::advance`] is next due, if no event comes first.
    pub fn wake_at(&self) -> Option<Time> {
        self.context.wake
    }

    /// Whether the agent has been told to stop, and no call that changes something is under way.
    pub fn has_drained(&self) -> bool {
        self.context.stopping
            && !self.nodes.as_ref().is_some_and(Nodes::is_calling)
            && !self.routers.as_ref().is_some_and(Routers::is_calling)
            && !self.notifier.delays_stop(self.context.now)
    }

    /// Commits what is left, and gives the store back.
    pub fn close(mut self) -> Result<Store, store::Error> {
        self.context.store.commit().map(|()| self.context.store)
    }

    /// Gives the store back as a crash would leave it.
    #[cfg(test)]
    pub fn crash(mut self) -> Store {
        self.context.store.discard();
        self.context.store
    }

    #[cfg(test)]
    pub fn store(&self) -> &Store {
        &self.context.store
    }

    /// The threads that each pool needs under `config`.
    pub fn pools_for(config: &Config) -> BTreeMap<PoolKind, usize> {
        let mut pools = BTreeMap::new();
        if let Some((settings, _)) = &config.nodes {
            pools.extend(Nodes::pools(settings));
        }
        if let Some(rules) = &config.routers {
            pools.extend(Routers::pools(rules));
        }
        if !config.notify.is_empty() {
            pools.insert(PoolKind::Notify, config.notify.len());
        }
        pools
    }

    /// The threads that each pool needs under the settings that are in force.
    pub fn pools(&self) -> &BTreeMap<PoolKind, usize> {
        &self.pools
    }

    /// Has `status` say why the settings are not those of the file, until a reload succeeds.
    pub fn note_unapplied_settings(&mut self, why: String) {
        log::error!("{why}");
        self.reload_error = Some(why);
    }

    pub fn note_clocks(&mut self, clocks: Clocks) {
        self.context.store.note_clocks(clocks);
    }

    fn serve(&mut self, request: Request, requester: Requester) {
        let off = |section: &str| {
            Err(Failure::Failed(format!("the agent's configuration has no [{section}] section")))
        };
        let answer: Answer = match request {
            Request::Status => Ok(Reply::Status(Box::new(self.status()))),
            Request::Metrics => Ok(Reply::Metrics(metrics::render(
                &self.status(),
                &self.context.counters,
                &self.meter,
            ))),
            Request::History(query) => self
                .context
                .store
                .excerpt(&store::Query { limit: query.limit.min(limits::HISTORY_ROWS), ..query })
                .map(Reply::History)
                .map_err(Into::into),
            Request::Pause => return self.pause(requester),
            Request::Resume => return self.resume(requester),
            // The reloader sends this right after `Event::Reload`, to learn how that went.
            Request::Reload => {
                let (event, detail) = match &self.reload_error {
                    Some(error) => ("reload_refused", error.clone()),
                    None => ("reloaded", String::new()),
                };
                self.context.record(Notice { detail, ..requester.notice(event) });
                Ok(Reply::Status(Box::new(self.status())))
            }
            Request::Explain { name } => {
                let is_router = self
                    .routers
                    .as_ref()
                    .is_some_and(|routers| routers.has(&name) || self.nodes.is_none());
                let request = if is_router {
                    Request::Router(RouterRequest::Explain { name })
                } else {
                    Request::Node(NodeRequest::Explain { name, tool: Tool::Pointsman })
                };
                return self.serve(request, requester);
            }
            Request::Node(request) => match &mut self.nodes {
                Some(nodes) => return nodes.request(request, requester, &mut self.context),
                None => off("nodes"),
            },
            Request::Router(request) => match &mut self.routers {
                Some(routers) => return routers.request(request, requester, &mut self.context),
                None => off("routers"),
            },
        };
        requester.answer(answer);
    }

    /// Pauses the agent. If it is paused already, the stored user, time and reason are replaced
    /// only if this request gives a reason.
    fn pause(&mut self, requester: Requester) {
        let was_paused = self.is_paused();
        let is_own_pause = match self.pass_to_group(true) {
            Ok(is_own_pause) => is_own_pause,
            Err(failure) => return requester.answer(Err(failure)),
        };
        let context = &mut self.context;
        if is_own_pause && (!context.paused || requester.reason.is_some()) {
            context.paused = true;
            self.pause = Some(Pause {
                user: requester.user.clone(),
                since: context.now,
                reason: requester.reason.clone(),
            });
            context.store.put(Kind::Agent, "paused", &true);
            context.store.put(Kind::Agent, "pause", &self.pause);
        }
        if !was_paused || requester.reason.is_some() {
            log::info!("paused by {}", requester.user);
            context.record(requester.notice("paused"));
        }
        self.answer_with_status(requester, self.status());
    }

    fn resume(&mut self, requester: Requester) {
        let held_back = self.status().held_back;
        let was_paused = self.is_paused();
        if let Err(failure) = self.pass_to_group(false) {
            return requester.answer(Err(failure));
        }
        let context = &mut self.context;
        context.store.clear_restored_notice();
        if was_paused {
            log::info!("resumed by {}", requester.user);
            context.paused = false;
            self.pause = None;
            context.store.put(Kind::Agent, "paused", &false);
            context.store.remove(Kind::Agent, "pause");
            context.record(requester.notice("resumed"));
            if let Some(nodes) = &mut self.nodes {
                nodes.resume(context);
            }
            if let Some(routers) = &mut self.routers {
                routers.sweep_now(context.now);
            }
        }
        self.answer_with_status(requester, Status { held_back, ..self.status() });
    }

    fn is_paused(&self) -> bool {
        self.routers.as_ref().map_or(self.context.paused, |lane| lane.is_paused(&self.context))
    }

    /// Routers that share a lease are paused and resumed as a group, through its holder. Returns
    /// whether the request also concerns this agent itself.
    fn pass_to_group(&mut self, paused: bool) -> Result<bool, Failure> {
        let Some(routers) = &mut self.routers else { return Ok(true) };
        let is_own = !routers.has_lease() || self.nodes.is_some() || self.context.paused;
        if !is_own {
            routers.check_may_pause()?;
        }
        routers.set_group_paused(paused);
        Ok(is_own)
    }

    fn answer_with_status(&mut self, requester: Requester, status: Status) {
        let reply = Reply::Status(Box::new(status));
        match &mut self.routers {
            Some(routers) => routers.answer_once_shared(requester, reply, &mut self.context),
            None => self.context.answer_once_stored(requester, reply),
        }
    }

    pub fn status(&self) -> Status {
        let Context { now, dry_run, paused, stopping, .. } = self.context;
        let restored = self.context.store.restored_notice();
        let idle_jobs = self.has_idle_jobs.then(|| IDLE_JOBS.to_owned());
        let own = [
            (FindingKind::Store, &self.context.store_error),
            (FindingKind::Admission, &self.context.admission_error),
            (FindingKind::Reload, &self.reload_error),
            (FindingKind::Restored, &restored),
            (FindingKind::Stale, &idle_jobs),
        ]
        .into_iter()
        .filter_map(|(kind, error)| Some(Finding::new(kind, subject::AGENT, error.clone()?, None)));
        let (attention, would_change) = (own.collect(), Vec::new());
        let (version, pid) = (env!("CARGO_PKG_VERSION").into(), std::process::id());
        let mut status = Status {
            version,
            pid,
            now,
            started: self.started,
            dry_run,
            paused,
            pause: self.pause.clone(),
            stopping,
            attention,
            failed_batches: Vec::new(),
            held_back: Vec::new(),
            acknowledged: Vec::new(),
            would_change,
            nodes: None,
            routers: None,
        };
        status.attention.extend(self.notifier.findings());
        if let Some(nodes) = &self.nodes {
            nodes.report(&mut status);
        }
        if let Some(routers) = &self.routers {
            routers.report(&mut status);
        }
        // The lanes put each planned change in `would_change`. Outside a dry run it is a pause that
        // stops these changes, so they are shown as `held_back`.
        if !dry_run {
            status.held_back = std::mem::take(&mut status.would_change);
        }
        status
    }
}
