//! The router lane as the agent sees it.

use std::sync::Arc;

use super::leadership::Leadership;
use super::queue::WorkQueue;
use super::registry::{Registry, Update};
use super::sweeper::Sweeper;
use super::{Done, RouterClients, report, requests, standby, steps, sweep};
use crate::api::{Failure, Reply, RouterRequest, Status};
use crate::config;
use crate::engine::{Context, Outbox, PoolKind, Requester};
use crate::model::hold::Hold;
use crate::time::Time;

pub struct Routers {
    pub outbox: Outbox<Done>,
    /// Calls that go out at the end of this turn.
    pub(super) ready_calls: Vec<steps::Call>,
    pub(super) settings: Arc<config::Routers>,
    pub(super) clients: RouterClients,
    pub(super) registry: Registry,
    pub(super) queue: WorkQueue,
    pub(super) sweeper: Sweeper,
    /// `None` without `[routers.lease]`, and in a dry run.
    pub(super) leadership: Option<Leadership>,
}

impl Routers {
    pub(super) fn new(
        settings: Arc<config::Routers>,
        clients: RouterClients,
        registry: Registry,
        context: &Context,
    ) -> Self {
        let leadership =
            if context.dry_run { None } else { clients.lease.clone().map(Leadership::new) };
        Self {
            outbox: Outbox::new(),
            ready_calls: Vec::new(),
            queue: WorkQueue::new(settings.workers, settings.queue),
            sweeper: Sweeper::new(),
            settings,
            clients,
            registry,
            leadership,
        }
    }

    pub(super) fn configure(&mut self, settings: Arc<config::Routers>, clients: RouterClients) {
        self.queue.resize(settings.workers, settings.queue);
        if let (Some(leadership), Some(lease)) = (&mut self.leadership, &clients.lease) {
            leadership.use_client(Arc::clone(lease));
        }
        self.settings = settings;
        self.clients = clients;
    }

    /// Adds and removes routers. Those that leave lose their place in the queue.
    pub(super) fn apply(&mut self, update: Update, context: &mut Context) {
        self.queue.remove(&self.registry.apply(update, context));
    }

    /// Whether this agent manages the routers, rather than standing by.
    pub(super) fn is_leader(&self) -> bool {
        self.leadership.as_ref().is_none_or(Leadership::is_held)
    }

    /// Why no router may be changed.
    pub(super) fn hold(&self, context: &Context) -> Option<Hold> {
        let group_pause = self.registry.is_group_paused().then_some(Hold::Paused);
        context.held().or(group_pause).or(self.leadership.as_ref().and_then(Leadership::hold))
    }

    /// Whether this agent is paused, or the group whose lease it holds.
    pub fn is_paused(&self, context: &Context) -> bool {
        context.paused || self.registry.is_group_paused()
    }

    pub fn has_lease(&self) -> bool {
        self.leadership.is_some()
    }

    /// Fails, and names the holder, unless this agent can pause and resume its group.
    pub fn check_may_pause(&self) -> Result<(), Failure> {
        self.leadership.as_ref().map_or(Ok(()), Leadership::check_may_change)
    }

    /// Pauses or resumes the group, if this agent holds its lease.
    pub fn set_group_paused(&mut self, paused: bool) {
        if self.has_lease() && self.is_leader() {
            self.registry.set_group_paused(paused);
        }
    }

    /// Answers once what has changed is stored, and for the holder of a lease, in etcd too.
    pub fn answer_once_shared(
        &mut self,
        requester: Requester,
        reply: Reply,
        context: &mut Context,
    ) {
        match &mut self.leadership {
            Some(leadership) if leadership.is_held() => leadership.defer_reply(requester, reply),
            _ => context.answer_once_stored(requester, reply),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        if self.is_leader() {
            self.registry.has(name)
        } else {
            self.settings.list.iter().any(|spec| spec.name == name)
        }
    }

    /// Whether a reload may apply `lease`. Adding or removing a lease, or changing its group or
    /// ttl, needs a restart.
    pub fn accepts_lease(&self, lease: Option<&config::Lease>) -> bool {
        let fixed = |lease: &config::Lease| (lease.group.clone(), lease.ttl);
        self.settings.lease.as_ref().map(fixed) == lease.map(fixed)
    }

    pub fn pools(settings: &config::Routers) -> Vec<(PoolKind, usize)> {
        let mut pools = vec![(PoolKind::Routers, settings.workers), (PoolKind::RouterWatch, 1)];
        if settings.lease.is_some() {
            pools.push((PoolKind::Lease, 1));
        }
        pools
    }

    /// Whether a stop has to wait for a call, or for the lease to be handed back.
    pub fn is_calling(&self) -> bool {
        self.queue.is_any_calling() || self.leadership.as_ref().is_some_and(Leadership::delays_stop)
    }

    pub fn done(&mut self, done: Done, context: &mut Context) {
        match done {
            Done::Swept { began, inventories } => sweep::finish(self, began, inventories, context),
            Done::Read { name, goal, began, result } => {
                steps::finish_reading(self, &name, &goal, began, result, context)
            }
            Done::Called { name, change, result } => {
                steps::finish_call(self, &name, &change, &result, context)
            }
            Done::Lease(answer) => standby::finish(self, answer, context),
        }
    }

    pub fn advance(&mut self, context: &mut Context) {
        standby::check_deadlines(self, context);
        if !context.stopping && self.is_leader() {
            steps::dispatch(self, context);
            if self.queue.queued() == 0 && self.queue.has_free_worker() {
                self.sweeper.fetch_deferred(context.now);
            }
            self.outbox.extend(self.sweeper.start_if_due(&self.settings, &self.clients, context));
        }
        steps::send_calls(self, context);
        standby::start_if_due(self, context);
    }

    pub fn request(&mut self, request: RouterRequest, requester: Requester, context: &mut Context) {
        requests::serve(self, request, requester, context);
    }

    /// Whether a router whose repair has failed is being tried again. It has no finding meanwhile.
    pub fn is_retrying(&self) -> bool {
        use crate::model::router::State::{ConfigureVm, Rebooting, Replacing, ReplugVm};
        self.registry.all_active().any(|router| {
            let record = &router.record;
            matches!(record.state, ConfigureVm | ReplugVm | Rebooting | Replacing)
                && (record.replugs.failed_rounds() > 0 || record.pushes.failed_rounds() > 0)
        })
    }

    pub fn report(&self, status: &mut Status) {
        report::add_to_status(self, status);
    }

    pub fn sweep_now(&mut self, now: Time) {
        self.sweeper.bring_forward(now);
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        self.registry.end_cooldowns(context);
        self.sweeper.bring_forward(context.now);
    }
}
