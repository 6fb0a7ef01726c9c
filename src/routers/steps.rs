//! A router's steps on a worker, and the decision after each.

use std::sync::Arc;

use super::cloud::RouterCloud;
use super::guest::ssh::{HostKey, Pinning};
use super::guest::{GuestClient, RESCAN};
use super::queue::Released;
use super::router::{ActiveRouter, ReadError};
use super::rules::change::Change;
use super::rules::decide;
use super::rules::facts::{Guest, KERNEL_PANIC, View};
use super::rules::goal::Goal;
use super::rules::machine::{Next, Situation};
use super::rules::preflight::{Preflight, PreflightPlan};
use super::rules::read_plan::ReadPlan;
use super::rules::record::Record;
use super::{Done, RouterClients, Routers, report};
use crate::config::Router;
use crate::engine::{Context, Notice, PoolKind, Step};
use crate::limits;
use crate::model::call::{CallResult, Fault, Receipt};
use crate::model::router::State;
use crate::time::Time;

/// A reading of one router, and the result of the preflight check that came before it.
pub struct Reading {
    view: View,
    preflight: Option<(PreflightPlan, Preflight)>,
}

/// A change that is charged, and has a worker.
pub struct Call {
    pub router: String,
    change: Change,
    /// The settings that it was decided on.
    spec: Arc<Router>,
    send: Box<dyn FnOnce() -> CallResult + Send>,
}

impl Call {
    fn new(
        router: &ActiveRouter,
        goal: Arc<Goal>,
        cloud: Arc<RouterCloud>,
        clients: &RouterClients,
        change: Change,
    ) -> Self {
        let spec = Arc::clone(&router.spec);
        let server = router.view.server_id().unwrap_or_default().to_owned();
        let host_key = host_key(router, clients, Pinning::KeepNewKeys);
        let guest = GuestClient::new(&spec, &goal, &router.view, &clients.guests, host_key);
        let lease = clients.lease.clone();
        let sent = change.clone();
        let send = Box::new(move || {
            let admit = |guest: &GuestClient| match &lease {
                Some(lease) => lease.fence.admits(guest.timeout()),
                None => Ok(()),
            };
            let run = |guest: &GuestClient, script: &str| {
                admit(guest)?;
                guest.run_script(script).map(|_| Receipt::default())
            };
            match (&sent, &guest) {
                (Change::Push { document, .. }, Some(guest)) => {
                    admit(guest)?;
                    guest.push(document)
                }
                (Change::Configure { script, .. }, Some(guest)) => run(guest, script),
                (Change::Rescan, Some(guest)) => run(guest, RESCAN),
                _ => cloud.apply(&spec, &server, goal.project.as_deref(), &sent),
            }
        });
        Self { router: router.spec.name.clone(), change, spec: Arc::clone(&router.spec), send }
    }

    fn into_step(self) -> Step<Done> {
        let Self { router: name, change, send, .. } = self;
        Step::change(PoolKind::Routers, send, |result| Done::Called { name, change, result })
    }
}

fn host_key(router: &ActiveRouter, clients: &RouterClients, pinning: Pinning) -> HostKey {
    let name = router.record.first_name.as_ref().unwrap_or(&router.spec.name);
    // During a disruption the old guest may still answer, so its host key must not be stored for
    // the new one.
    let pinning = if router.record.disruption.is_some() { Pinning::CheckOnly } else { pinning };
    HostKey::new(clients.known_hosts.clone(), name, router.record.vms_made, pinning)
}

/// Puts every free worker to use.
pub fn dispatch(lane: &mut Routers, context: &mut Context) {
    let rank_of = |name: &str| {
        let router = lane.registry.active(name)?;
        router.goal.is_some().then(|| router.rank())
    };
    for (name, step) in lane.queue.dispatch(rank_of, context) {
        run(lane, &name, step, context);
    }
}

/// Hands the ready calls to their workers. A call may have waited for etcd or behind other events,
/// so this is where it is checked that nobody has stopped it since it was decided.
pub fn send_calls(lane: &mut Routers, context: &mut Context) {
    for call in std::mem::take(&mut lane.ready_calls) {
        let why_not = match lane.registry.active(&call.router) {
            None => "the router has left the configuration",
            Some(router) if router.record.is_in_debug => "the router was put in debug",
            Some(router) if router.spec != call.spec => "the router's settings have changed",
            Some(_) if lane.is_paused(context) => "the agent was paused",
            Some(_) => {
                lane.outbox.push(call.into_step());
                continue;
            }
        };
        withdraw(lane, &call, why_not, context);
    }
}

/// Ends a call without sending it.
pub fn withdraw(lane: &mut Routers, call: &Call, why: &str, context: &mut Context) {
    let result = Err(Fault::NotSent(format!("not sent, as {why}")));
    finish_call(lane, &call.router, &call.change, &result, context);
    // The router's next step may be due at once.
    context.wake_soon();
}

/// Schedules what the machine has decided.
pub fn schedule(lane: &mut Routers, name: &str, next: Next, now: Time) {
    let Some(router) = lane.registry.active(name) else { return };
    match next {
        Next::Idle => {}
        Next::Until(time) => lane.queue.schedule(name, router.rank(), time, Next::Read),
        step => lane.queue.schedule(name, router.rank(), now, step),
    }
}

/// Hands `step` to the worker that the router has just been assigned.
fn run(lane: &mut Routers, name: &str, step: Next, context: &Context) {
    if let Some(router) = lane.registry.active(name)
        && let Some(goal) = router.goal.clone()
        && let Some(cloud) = lane.clients.clouds.get(&router.spec.cloud).cloned()
    {
        if let Next::Call(change) = step {
            let call = Call::new(router, goal, cloud, &lane.clients, change);
            match &mut lane.leadership {
                Some(leadership) => leadership.defer_call(call),
                None => lane.ready_calls.push(call),
            }
        } else {
            let reading = reading_step(lane, router, goal, cloud, step, context);
            lane.outbox.push(reading);
        }
    } else {
        lane.queue.release(name);
    }
}

fn reading_step(
    lane: &Routers,
    router: &ActiveRouter,
    goal: Arc<Goal>,
    cloud: Arc<RouterCloud>,
    step: Next,
    context: &Context,
) -> Step<Done> {
    let began = context.now;
    let pinning = if context.dry_run { Pinning::CheckOnly } else { Pinning::KeepNewKeys };
    let host_key = host_key(router, &lane.clients, pinning);
    let name = router.spec.name.clone();
    let spec = Arc::clone(&router.spec);
    let guests = Arc::clone(&lane.clients.guests);
    let server = router.view.server_id().unwrap_or_default().to_owned();
    let read_plan = ReadPlan::new(&spec, &goal, &router.record, &router.view);
    let last_view = (step == Next::AskGuest).then(|| router.view.clone());
    let read_goal = Arc::clone(&goal);
    let read = move || {
        // The preflight check can take a minute, so the view is read after it.
        let mut preflight = None;
        if let Next::Preflight(plan) = step {
            let result = cloud.preflight(&server, &plan);
            preflight = Some((plan, result));
        }
        let mut view = match last_view {
            Some(view) => view,
            None => cloud.read_router(&spec, &read_goal, &read_plan)?,
        };
        view.guest = GuestClient::new(&spec, &read_goal, &view, &guests, host_key)
            .map_or(Guest::NotAsked, |guest| guest.observe());
        // The console can take a minute too, so it is not read where a call may follow: after a
        // preflight check, or while the management port has yet to be attached.
        let management = read_goal.management.as_deref().and_then(|id| view.port(id));
        if matches!(view.guest, Guest::Silent(_))
            && preflight.is_none()
            && management.is_none_or(|port| view.is_attached(port))
            && let Some(line) = cloud.kernel_panic(&server)
        {
            view.guest = Guest::Silent(format!("{KERNEL_PANIC}: {line}"));
        }
        if view.server_id().unwrap_or_default() != server {
            preflight = None;
        }
        Ok(Reading { view, preflight })
    };
    Step::read(PoolKind::Routers, read, move |result| Done::Read { name, goal, began, result })
}

/// `goal` is the one that the reading was made for.
pub fn finish_reading(
    lane: &mut Routers,
    name: &str,
    goal: &Goal,
    began: Time,
    result: Result<Reading, Fault>,
    context: &mut Context,
) {
    let now = context.now;
    let Some(Released { kind, read_again }) = lane.queue.release(name) else { return };
    lane.registry.note_step_end(name, now);
    let reading = match result {
        Ok(reading) => reading,
        Err(fault) => {
            log::debug!("router {name} cannot be read: {fault}");
            let error = ReadError { message: fault.to_string(), began };
            lane.registry.note_unreadable(name, &error, context);
            lane.registry.set_read_error(name, Some(error));
            let delay = limits::RETRY_DELAY.min(lane.settings.sweep_interval);
            let retry = if read_again { Next::Read } else { Next::Until(now + delay) };
            return schedule(lane, name, retry, now);
        }
    };
    lane.registry.set_read_error(name, None);
    let current = lane.registry.active(name).and_then(|router| router.goal.as_ref());
    let is_current =
        current.is_some_and(|current| current.slots == goal.slots && current.server == goal.server);
    if !is_current || !lane.queue.has_free_worker() {
        return schedule(lane, name, Next::Read, now);
    }
    lane.registry.set_view(name, reading.view);
    match decide(lane, name, reading.preflight.as_ref(), context) {
        Next::Idle | Next::Until(_) if read_again => schedule(lane, name, Next::Read, now),
        // The worker goes straight on, while what it saw is fresh.
        step @ Next::Call(_) => {
            lane.queue.assign(name, &step, kind, now);
            run(lane, name, step, context);
        }
        next => schedule(lane, name, next, now),
    }
    lane.registry.expire_view(name);
}

pub fn finish_call(
    lane: &mut Routers,
    name: &str,
    change: &Change,
    result: &CallResult,
    context: &mut Context,
) {
    let now = context.now;
    let outcome = if result.is_ok() { "ok" } else { "error" };
    let labels = format!("call=\"{}\",result=\"{outcome}\"", change.name());
    context.record(Notice {
        log: result.is_err().then_some(log::Level::Warn),
        counter: Some(("router_calls_total", labels)),
        ..Notice::of_call(name, &change.to_string(), result)
    });
    if lane.queue.release(name).is_some()
        && let Some(router) = lane.registry.active(name)
    {
        let spec = Arc::clone(&router.spec);
        lane.registry.note_step_end(name, now);
        lane.registry.edit(name, context, |record| record.called(&spec, change, result, now));
        schedule(lane, name, Next::Read, now);
    }
}

/// Runs the machine on a sweep's view, which takes no worker unless there is something to do.
pub fn evaluate(lane: &mut Routers, name: &str, context: &mut Context) {
    // What the guest said last stays for reports, but is too old to decide on.
    let guest = lane.registry.replace_guest(name, Guest::NotAsked);
    let next = decide(lane, name, None, context);
    lane.registry.replace_guest(name, guest);
    let has_read_error =
        lane.registry.active(name).is_some_and(|router| router.read_error.is_some());
    if has_read_error && !lane.queue.is_scheduled(name) {
        // Only a direct reading clears that error.
        schedule(lane, name, Next::Read, context.now);
    }
    schedule(lane, name, next, context.now);
    if !lane.queue.is_scheduled(name) {
        lane.registry.idle_if_healthy(name, lane.settings.max_nics);
    }
}

/// Runs the machine, and stores and logs what it changed.
fn decide(
    lane: &mut Routers,
    name: &str,
    preflight: Option<&(PreflightPlan, Preflight)>,
    context: &mut Context,
) -> Next {
    let may_disrupt =
        lane.registry.active(name).is_some_and(|ActiveRouter { record, view, .. }| {
            view.is_direct()
                && (preflight.is_some() || record.disruption.is_some() || view.server.is_none())
        });
    if may_disrupt {
        lane.registry.review_breaker(&lane.settings, context);
    }
    let Some(ActiveRouter { spec, goal: Some(goal), view, record: before, .. }) =
        lane.registry.active(name)
    else {
        return Next::Idle;
    };
    let fleet_veto = if lane.registry.is_breaker_open() {
        Some("the fleet breaker is open")
    } else if !lane.sweeper.is_steady() {
        Some("two sweeps in a row have to succeed first")
    } else {
        None
    };
    let partner = lane.registry.disrupted_partner(name);
    let pair_veto =
        partner.map(|name| format!("its partner {name} is down, in debug, or has not recovered"));
    let situation = Situation {
        spec,
        settings: &lane.settings,
        goal,
        view,
        hold: lane.hold(context),
        fleet_veto,
        pair_veto: pair_veto.as_deref(),
        preflight,
        now: context.now,
    };
    let mut record = Record { dropped: None, ..before.clone() };
    let next = decide::step(&mut record, &situation);

    let is_call = matches!(next, Next::Call(_));
    // Each call of a pass adds one entry to it, so this is the first.
    if is_call && record.state == State::ReplugVm && record.pass.iter().flatten().count() == 1 {
        context.count("replugs_total", String::new());
    }
    let from = before.state;
    let has_new_reason =
        record.reason != before.reason && (record.state == State::Blocked || is_call);
    let is_worth_logging = record.state != from || has_new_reason;
    lane.registry.set_record(name, record, context);
    if is_worth_logging {
        log_transition(lane, name, from, context);
    }
    next
}

fn log_transition(lane: &Routers, name: &str, from: State, context: &mut Context) {
    let Some(router) = lane.registry.active(name) else { return };
    let report = report::describe(lane, router, context.now);
    let to = router.record.state;
    let mut transition = format!("{from} -> {to}");
    if to == State::Cooldown
        && let Some(until) = report.cooldown_until
    {
        transition += &format!(" until {until}");
    }
    if !report.reason.is_empty() {
        transition += &format!(": {}", report.reason);
    }
    let level = match to {
        State::Blocked | State::Cooldown | State::Unknown => log::Level::Warn,
        _ => log::Level::Info,
    };
    let found = report.macs_found.join(" ");
    let expected = report.macs_expected.join(" ");
    log::log!(level, "router {name}: {transition}; MACs found [{found}], expected [{expected}]");
    if from != to {
        context.record(Notice {
            subject: name,
            event: "state",
            detail: transition,
            ..Notice::default()
        });
    }
}
