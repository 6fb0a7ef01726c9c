//! What the router lane tells an operator. Nothing here changes anything.

use std::collections::BTreeMap;

use super::Routers;
use super::leadership::Leadership;
use super::registry::Registry;
use super::router::{ActiveRouter, Condition, IdleRouter};
use super::rules::advice;
use super::rules::cause::{self, Cause};
use super::rules::facts::Guest;
use super::sweeper::Sweeper;
use crate::api::{
    Explanation, Fact, Failure, Finding, FindingKind, Lane, RouterReport, RoutersStatus, Status,
    subject,
};
use crate::config::Escalate;
use crate::engine::Context;
use crate::model::router::State;
use crate::text;
use crate::time::Time;

const DEFERRED: &str = "its ports may differ from its settings, and many routers are ahead of it";

pub fn no_such_router(registry: &Registry, name: &str) -> Failure {
    let names = registry.specs().map(|(spec, _)| spec.name.as_str());
    Failure::Failed(match text::suggest(name, names) {
        Some(meant) => format!("there is no router {name}; did you mean {meant}?"),
        None => format!("there is no router {name}; `router list` shows them all"),
    })
}

/// Calls `read` with one router. An idle one stays idle.
fn with_router<T>(
    lane: &Routers,
    name: &str,
    context: &Context,
    read: impl FnOnce(&ActiveRouter) -> T,
) -> Result<T, Failure> {
    if let Some(router) = lane.registry.active(name) {
        return Ok(read(router));
    }
    match lane.registry.load_idle(name, &lane.settings, context)? {
        Some(router) => Ok(read(&router)),
        None => Err(no_such_router(&lane.registry, name)),
    }
}

fn pending_rebuild(router: &ActiveRouter) -> Option<String> {
    let expires = router.record.rebuild.as_ref()?.expires();
    Some(format!("a rebuild is pending until {expires}; `router debug` cancels it"))
}

/// `configured` is shown only on a recent reading.
fn shown_state(lane: &Routers, router: &ActiveRouter, now: Time) -> State {
    let is_read =
        router.read_error.is_none() && !router.is_deferred() && is_fresh(lane, router, now);
    match router.record.state {
        State::Configured if !is_read => State::Unknown,
        state => state,
    }
}

fn shown_idle_state(lane: &Routers, router: &IdleRouter, now: Time) -> State {
    let is_read = router.condition != Condition::Unread
        && lane.sweeper.is_fresh(&router.spec.cloud, &lane.settings, now);
    if is_read { router.state } else { State::Unknown }
}

fn is_fresh(lane: &Routers, router: &ActiveRouter, now: Time) -> bool {
    lane.sweeper.is_fresh(&router.spec.cloud, &lane.settings, now)
        && !router.awaits_reading(lane.settings.sweep_interval, now)
}

fn reason(lane: &Routers, router: &ActiveRouter, now: Time) -> String {
    let sweeper = &lane.sweeper;
    let mut parts = Vec::new();
    if !router.record.reason.is_empty() {
        parts.push(router.record.reason.clone());
    }
    if router.is_deferred() {
        parts.push(DEFERRED.into());
    }
    parts.extend(pending_rebuild(router));
    if let Some(error) = router.read_error.as_ref().or(sweeper.error_of(&router.spec.cloud)) {
        parts.push(format!("the last reading failed: {}", error.message));
    } else if !is_fresh(lane, router, now) {
        parts.push("there is no recent reading of it; ask again in a moment".into());
    }
    parts.join("; ")
}

pub fn show(lane: &Routers, name: &str, context: &Context) -> Result<RouterReport, Failure> {
    let mut report =
        with_router(lane, name, context, |router| describe(lane, router, context.now))?;
    if let Some(idle) = lane.registry.idle(name) {
        let ports = idle.port_summary();
        report.macs_found.clone_from(&ports.macs_expected);
        report.macs_found.retain(|mac| ports.macs_attached.contains(mac));
        report.macs_expected = ports.macs_expected;
        report.macs_attached = ports.macs_attached;
        report.unmanaged_ports = ports.unmanaged;
    }
    Ok(report)
}

pub fn describe(lane: &Routers, router: &ActiveRouter, now: Time) -> RouterReport {
    let ActiveRouter { spec, record, view, .. } = router;
    let diagnosis = router.diagnose(lane.settings.max_nics);
    let ports = router.port_summary(&diagnosis);
    let mut unresolved = Vec::new();
    if let Some(goal) = &router.goal {
        unresolved.extend(goal.refusal.iter().chain(&goal.gaps).cloned());
        let can_create = spec.image.is_some() || record.server_spec.is_some();
        if goal.refusal.is_none() && view.server.is_none() && !can_create {
            unresolved.push(format!("server {} is not found", spec.server));
        }
    }
    let mut read_errors = router.read_error.iter().chain(lane.sweeper.error_of(&spec.cloud));
    let read_error = read_errors.find(|error| error.began > router.last_request);
    RouterReport {
        name: spec.name.clone(),
        state: shown_state(lane, router, now),
        reason: reason(lane, router, now),
        cause: router.cause(lane.settings.max_nics).map(|cause| cause.id.into()),
        since: record.since,
        server_id: record.server_id(spec).map(Into::into),
        replugs: record.replugs.spent(),
        failed_rounds: record.replugs.failed_rounds(),
        pushes: record.pushes.spent(),
        reboots: record.reboots,
        boots: record.boots,
        cooldown_until: record.cooling(now),
        macs_expected: ports.macs_expected,
        macs_found: diagnosis.found.iter().map(|port| port.mac.clone()).collect(),
        macs_attached: ports.macs_attached,
        macs_seen_by_guest: match &view.guest {
            Guest::Sees { nics, .. } => Some(nics.iter().map(|nic| nic.mac.clone()).collect()),
            Guest::NotAsked | Guest::Silent(_) => None,
        },
        unmanaged_ports: ports.unmanaged,
        unresolved,
        unapproved_detaches: diagnosis.unapproved.iter().map(|port| port.label().into()).collect(),
        not_escalated: record.not_escalated.clone(),
        read_error: read_error.map(|error| error.message.clone()),
        working: lane.queue.pending_since(&spec.name, now).is_some()
            || record.awaits_rebuild()
            || router.awaits_sweep.is_some()
            || router.is_deferred()
            || lane.sweeper.is_outdated(),
    }
}

pub fn explain(lane: &Routers, name: &str, context: &Context) -> Result<Explanation, Failure> {
    let tried = context.store.history(Some(name), 10)?;
    with_router(lane, name, context, |router| {
        let diagnosis = router.diagnose(lane.settings.max_nics);
        let traffic = router.traffic(&diagnosis);
        let cause = router.cause(lane.settings.max_nics);
        Explanation {
            cause: cause.map(|cause| cause.id.into()),
            evidence: evidence(router, cause),
            kind: "router".into(),
            name: name.into(),
            state: shown_state(lane, router, context.now).to_string(),
            problem: Some(reason(lane, router, context.now)).filter(|reason| !reason.is_empty()),
            since: Some(router.record.since),
            budget: budget(lane, router, context.now),
            tried,
            advice: advice::advise(
                &router.spec,
                &router.record,
                &diagnosis,
                &traffic,
                cause,
                lane.settings.max_boots,
            ),
        }
    })
}

fn evidence(router: &ActiveRouter, cause: Option<&Cause>) -> Vec<Fact> {
    let fact = |label: &str, text: &str| Fact { label: label.into(), text: text.into() };
    let mut facts = Vec::from_iter(cause.map(|cause| fact("cause", cause.summary)));
    if let Some(fault) = router.view.server.as_ref().and_then(|server| server.fault_text())
        && !router.record.reason.contains(&fault)
    {
        facts.push(fact("Nova's fault", &fault));
    }
    if let Some(document) = router.goal.as_ref().and_then(|goal| goal.document.as_ref()) {
        for gateway in document.foreign_gateways() {
            let text = format!(
                "the gateway {gateway} is not its address, so hosts there use it only by routes of their own"
            );
            facts.push(fact("note", &text));
        }
    }
    let policy = &router.spec.policy;
    if policy.guest.is_none() {
        let text = "only the attachment of its ports is known, as it has no guest driver";
        facts.push(fact("not checked", text));
    } else if !policy.configures_linux() {
        facts.push(fact("not checked", "the guest's routes, forwarding and NAT"));
    } else {
        facts.push(fact(
            "not checked",
            "which traffic a firewall of yours in the guest lets through",
        ));
    }
    facts
}

/// What is left of each counter that applies to the router.
fn budget(lane: &Routers, router: &ActiveRouter, now: Time) -> String {
    let ActiveRouter { spec, record, .. } = router;
    let settings = &lane.settings;
    let left = |what: &str, used: u32, most: u32| {
        format!("{what}: {} of {most} left", most.saturating_sub(used))
    };
    let mut parts = vec![format!("replugs: {}", record.replugs.summary(settings.max_replugs, now))];
    if spec.policy.pushes() {
        parts.push(format!("pushes: {}", record.pushes.summary(settings.max_replugs, now)));
    }
    if spec.policy.escalate != Escalate::Never {
        parts.push(left("reboots", record.reboots, settings.max_reboots));
    }
    if spec.policy.escalate == Escalate::Replace || spec.image.is_some() || record.boots > 0 {
        parts.push(left("boots", record.boots, settings.max_boots));
    }
    if lane.registry.is_breaker_open() {
        parts.push("the fleet breaker is open".into());
    }
    parts.join("; ")
}

pub fn add_to_status(lane: &Routers, status: &mut Status) {
    let Routers { settings, registry, queue, sweeper, .. } = lane;
    let lease = lane.leadership.as_ref().map(Leadership::status);
    if let Some(error) = sweeper.error() {
        status.attention.push(Finding::new(
            FindingKind::Unreachable,
            "Nova or Neutron",
            error.clone(),
            sweeper.last_good(),
        ));
    }
    if let Some(error) = lease.as_ref().and_then(|lease| lease.error.clone()) {
        status.attention.push(Finding::new(FindingKind::Unreachable, subject::ETCD, error, None));
    }
    if registry.is_breaker_open() {
        let message =
            "many routers fail together, so none is rebooted or replaced; look for a common cause";
        status.attention.push(Finding::new(
            FindingKind::Breaker,
            subject::ROUTERS,
            message.into(),
            None,
        ));
    }
    let mut states = BTreeMap::new();
    for router in registry.all_idle() {
        *states.entry(shown_idle_state(lane, router, status.now)).or_default() += 1;
    }
    let deferred = registry.all_idle().filter(|idle| idle.condition == Condition::Deferred).count();
    if deferred > 0 {
        let message = format!(
            "{deferred} routers may lack ports, and wait for their turn; if that lasts, raise `workers`"
        );
        status.attention.push(Finding::new(FindingKind::Backlog, subject::ROUTERS, message, None));
    }
    status.attention.extend(blind_spot(lane, status.now));
    for router in registry.all_active() {
        *states.entry(shown_state(lane, router, status.now)).or_default() += 1;
        add_findings(router, sweeper, settings.max_nics, status);
    }
    let is_changing = |router: &&ActiveRouter| {
        queue.is_calling(&router.spec.name) || router.record.is_in_flight()
    };
    let pending_since = |router: &ActiveRouter| queue.pending_since(&router.spec.name, status.now);
    let summary = Lane {
        workers: settings.workers,
        busy_workers: queue.busy_workers(),
        queue: settings.queue,
        queued: queue.queued(),
        in_flight: registry.all_active().filter(is_changing).count(),
        oldest_job: registry.all_active().filter_map(pending_since).min(),
        breaker_open: registry.is_breaker_open(),
        last_sweep: sweeper.last_good(),
        error: sweeper.error().cloned(),
    };
    // A standby does not sweep.
    if lane.is_leader() {
        status.attention.extend(summary.staleness(
            subject::ROUTERS,
            settings.sweep_interval,
            status.now,
        ));
    }
    status.paused |= registry.is_group_paused();
    status.routers = Some(RoutersStatus { lane: summary, states, lease });
}

/// A finding for what a successful sweep has not covered: discovery found no router, or some
/// routers have no recent reading.
fn blind_spot(lane: &Routers, now: Time) -> Option<Finding> {
    lane.sweeper.last_good().filter(|_| lane.is_leader())?;
    let finding = |kind, message| Some(Finding::new(kind, subject::ROUTERS, message, None));
    if let Some((tag, _)) = &lane.settings.discovery
        && lane.registry.specs().next().is_none()
    {
        let message = format!(
            "the login sees no server with the tag {tag}, so no router is managed; check the tag and the login's project"
        );
        return finding(FindingKind::Blind, message);
    }
    let idle = lane.registry.all_idle().filter(|router| router.condition == Condition::Unread);
    let active = lane.registry.all_active();
    let active = active.filter(|router| router.awaits_reading(lane.settings.sweep_interval, now));
    let unread = idle.map(|router| &router.spec).chain(active.map(|router| &router.spec));
    // A cloud that cannot be read has a finding of its own.
    match unread.filter(|spec| lane.sweeper.error_of(&spec.cloud).is_none()).count() {
        0 => None,
        count => finding(
            FindingKind::Stale,
            format!(
                "{count} routers have no recent reading; ask again in a moment, and if that lasts, raise `workers`"
            ),
        ),
    }
}

fn add_findings(router: &ActiveRouter, sweeper: &Sweeper, max_nics: usize, status: &mut Status) {
    let ActiveRouter { spec, record, .. } = router;
    let name = &spec.name;
    if let Some(message) = pending_rebuild(router) {
        let since = record.rebuild.as_ref().map(|rebuild| rebuild.asked_at);
        status.attention.push(Finding::new(FindingKind::Rebuild, name, message, since));
    }
    let state = record.state;
    let is_at_rest =
        matches!(state, State::Blocked | State::Cooldown | State::Unknown | State::Configured);
    let is_planned = record.would_do.0.is_some() && (status.dry_run || status.paused);
    if is_planned && let Some(intent) = &record.would_do.0 {
        status.would_change.push(Finding::new(
            FindingKind::Router,
            name,
            format!("would {intent}"),
            None,
        ));
    }
    // A router whose repair is held back by a pause or a dry run still needs attention.
    if (is_at_rest || is_planned) && !record.reason.is_empty() {
        let message = format!("{state}: {}", record.reason);
        let finding = Finding::new(FindingKind::OfRouter(state), name, message, Some(record.since));
        let cause = router.cause(max_nics).unwrap_or(&cause::OTHER);
        status.attention.push(finding.with_cause(cause.id, cause.summary));
    }
    // If the whole cloud cannot be read, one finding says that for all of its routers.
    if let Some(error) = &router.read_error
        && sweeper.error_of(&spec.cloud).is_none()
    {
        let message =
            format!("the router cannot be read, so it is not repaired: {}", error.message);
        let finding = Finding::new(FindingKind::OfRouter(State::Unknown), name, message, None);
        status.attention.push(finding.with_cause(cause::UNREADABLE.id, cause::UNREADABLE.summary));
    }
}
