//! What the node lane tells an operator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cache::CachedNode;
use super::diagnosis::Diagnosis;
use super::ironic::ReadError;
use super::jam::JamDetector;
use super::jobs::QueueKind;
use super::reader::NodeReader;
use super::restart::Restarter;
use super::view::View;
use super::watchdog::{Watchdog, allowed_repairs};
use crate::api::{
    ConductorStatus, Explanation, Failure, Filter, Finding, FindingKind, JobReport, Lane,
    NodeReport, NodesStatus, Status, subject,
};
use crate::config::Scope;
use crate::engine::Context;
use crate::hold::Hold;
use crate::nodes::rules::advice::Tool;
use crate::nodes::rules::capacity::{Client, Stage};
use crate::nodes::rules::case::Case;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::rollout::Groups;
use crate::nodes::rules::watchdog::NoRestart;
use crate::nodes::rules::{Node, State, cause, scope, triage};
use crate::outcome::Advice;
use crate::time::Time;
use crate::{limits, text};

pub struct Report<'a> {
    pub view: View<'a>,
    pub diagnosis: Diagnosis<'a>,
    pub reader: &'a NodeReader,
    pub watchdog: &'a Watchdog,
    pub jam: &'a JamDetector,
    pub restarter: &'a Restarter,
}

impl Report<'_> {
    /// The provision state and target that the node's job gives it, until a reading shows Ironic's.
    fn mark(&self, cached: &CachedNode) -> Option<(State, State)> {
        let job = self.view.jobs.newest_of(&cached.node.uuid)?;
        match job.phase {
            Phase::Running { at } if cached.age.asked > at => None,
            _ if job.member.as_ref().is_some_and(|member| member.verdict.is_some()) => None,
            _ => job.verb.mark(&job.before.state),
        }
    }

    fn describe(&self, cached: &CachedNode) -> NodeReport {
        let mut node = Node::clone(&cached.node);
        if let Some((state, target)) = self.mark(cached) {
            node.provision_state = state;
            node.target_provision_state = Some(target);
        }
        let job = self.view.jobs.newest_of(&node.uuid).map(|job| JobReport {
            verb: job.verb,
            batch: job.batches[0],
            phase: phase(job).into(),
            accepted: job.accepted,
            detail: job.detail(),
        });
        let trouble = cached.trouble.as_ref().map(ToString::to_string);
        let case = self.diagnosis.case(cached);
        let details = case.details;
        let step = case
            .step()
            .or(details.and_then(|details| Some(&*details.steps.current.as_ref()?.name)));
        NodeReport {
            node,
            job,
            trouble,
            cause: cause::diagnose(case).map(|cause| cause.id.into()),
            image: details.and_then(|details| details.image.as_deref()).map(String::from),
            step: step.map(String::from),
            read_at: cached.age.asked,
        }
    }

    pub fn list(&self, filter: &Filter, values: &Groups) -> Vec<NodeReport> {
        let all = self.view.cache.in_scope().map(|cached| self.describe(cached));
        let mut nodes: Vec<_> = all
            .filter(|report| {
                filter.matches(
                    &report.node,
                    values.get(&*report.node.uuid).map_or(&[], Vec::as_slice),
                )
            })
            .collect();
        nodes.sort_by(|a, b| a.node.label().cmp(b.node.label()));
        nodes
    }

    fn find(&self, name: &str, now: Time) -> Result<&CachedNode, Failure> {
        let cache = self.view.cache;
        let fail = |why: String| Err(Failure::Failed(format!("{name}: {why}")));
        if let Some(error) = cache.failure(name, now) {
            return fail(format!("Ironic cannot show the node: {error}"));
        }
        let Some(cached) = cache.find(name) else { return fail(cache.access().absence()) };
        // A job that was accepted before the node moved away is still ours.
        match scope::exclusion(cache.scope(), &cached.node) {
            Some(why) if self.view.jobs.newest_of(&cached.node.uuid).is_none() => fail(why),
            _ => Ok(cached),
        }
    }

    pub fn show(&self, name: &str, now: Time) -> Result<NodeReport, Failure> {
        self.find(name, now).map(|cached| self.describe(cached))
    }

    pub fn explain(
        &self,
        name: &str,
        tool: &Tool,
        context: &Context,
    ) -> Result<Explanation, Failure> {
        let cached = self.find(name, context.now)?;
        let (node, case) = (&cached.node, self.diagnosis.case(cached));
        let cause = cause::diagnose(case);
        let mut problems: Vec<String> = cause.iter().map(|cause| cause.summary.into()).collect();
        problems.extend(self.other_problems(cached, case, context.now));
        let mut advice = Vec::new();
        if self.jam.affects(self.view, &node.uuid) {
            advice.push(Advice::say("The conductor is jammed, and only a restart of the conductor helps: it refuses all work until then."));
        }
        advice.extend(cause.into_iter().flat_map(|cause| triage::advise(cause, &[case], tool)));
        Ok(Explanation {
            kind: "node".into(),
            name: node.label().into(),
            state: self.describe(cached).node.provision_state.into(),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            cause: cause.map(|cause| cause.id.into()),
            evidence: triage::facts(case),
            // In a wait, each heartbeat moves the time stamp.
            since: match case.steps {
                Some(steps) if node.provision_state.is_waiting() => {
                    steps.booted.or(node.provision_updated_at)
                }
                _ => node.provision_updated_at,
            },
            budget: self.budgets(&node.uuid, context.now).join("; "),
            tried: context.store.history(Some(&node.uuid), 10)?,
            advice,
        })
    }

    /// What is wrong around the node, or not known about it.
    fn other_problems(&self, cached: &CachedNode, case: Case<'_>, now: Time) -> Vec<String> {
        let (node, state) = (case.node, &case.node.provision_state);
        let mut problems: Vec<String> = Vec::new();
        if cached.is_suspect() {
            problems.push("no conductor holds it; if that lasts, it is stuck".into());
        }
        if node.is_redacted && state.is_busy() {
            problems.push("not known: its lock and its error are hidden from this login".into());
        }
        if case.symptom().is_none()
            && case.details.is_some_and(|details| !details.invalid.is_empty())
        {
            problems.push("Ironic's validation rejects it, so the next operation may fail".into());
        }
        if let Some(job) = self.view.jobs.newest_of(&node.uuid) {
            let detail =
                job.last_problem.as_ref().map(|text| format!(" ({text})")).unwrap_or_default();
            problems.push(format!(
                "its {} in batch {} is {}{detail}",
                job.verb,
                job.batches[0],
                phase(job)
            ));
        }
        let placement = self.view.placement(&node.uuid);
        if self.jam.affects(self.view, &node.uuid) {
            problems.push("the conductor is jammed".into());
        } else if self.jam.silences().any(|(silent, _)| *silent == placement) {
            problems.push("the conductor seems jammed, or its ramdisks' network is down".into());
        }
        if self.view.conductors.health().is_unserved(node) {
            problems.push("no running conductor serves it".into());
        }
        if cached.age.fresh_until + 2 * limits::FRESH_ANSWER_WAIT < now
            || self.reader.error().is_some()
        {
            problems
                .push(format!("not known for now: Ironic last showed it at {}", cached.age.asked));
        }
        problems
    }

    fn budgets(&self, uuid: &str, now: Time) -> Vec<String> {
        let settings = &self.view.settings.watchdog;
        let mut lines = Vec::new();
        if settings.abort_overdue || settings.retry_clean || settings.retry_teardown {
            lines.push(format!(
                "repairs: {}",
                self.watchdog.budget(uuid).summary(settings.max_repairs, now)
            ));
        } else {
            lines.push("no repair rule is on".into());
        }
        if self.watchdog.is_breaker_open() {
            lines.push("the fleet breaker is open".into());
        }
        if settings.restart_command.is_some() {
            let left = self.restarter.budget().summary(settings.max_restarts, now);
            lines.push(format!("conductor restarts: {left}"));
        }
        if let Some(why) = self.restarter.obstacle() {
            lines.push(format!("the conductor is not restarted, as {why}"));
        }
        lines
    }

    pub fn add_to(&self, status: &mut Status) {
        let View { settings, jobs, gate, cache, conductors } = self.view;
        let lane = self.lane();
        status.attention.extend(gate.finding(status.now));
        status.attention.extend(self.reading_findings());
        status.attention.extend(self.conductor_findings());
        status.attention.extend(self.jam_findings());
        if lane.breaker_open {
            let message = "many nodes fail together, so none is repaired";
            status.attention.push(Finding::new(
                FindingKind::Breaker,
                "nodes",
                message.into(),
                None,
            ));
        }
        status.attention.extend(lane.staleness(
            subject::IRONIC,
            settings.sweep_interval,
            status.now,
        ));
        if status.dry_run || status.paused {
            status.would_change.extend(self.planned_changes(status.now));
        }

        let (mut states, mut unwell, mut stuck) = (BTreeMap::new(), Vec::new(), 0);
        for cached in cache.in_scope() {
            let state = self
                .mark(cached)
                .map_or(cached.node.provision_state.to_string(), |(state, _)| state.into());
            *states.entry(state).or_default() += 1;
            stuck += usize::from(cached.trouble.is_some());
            let case = self.diagnosis.case(cached);
            match node_finding(case) {
                Some(finding) if case.is_acknowledged() => status.acknowledged.push(finding),
                finding => unwell.extend(finding),
            }
        }
        for findings in [&mut unwell, &mut status.acknowledged] {
            findings.sort_by(|a, b| a.subject.cmp(&b.subject));
        }

        let mut notes: Vec<String> = cache.access().caveat().into_iter().collect();
        let reached_limits = self.view.reached_limits();
        for limit in &reached_limits {
            notes.push(format!(
                "jobs wait, as {}; they go on as other nodes finish",
                Hold::ConcurrencyLimit(limit)
            ));
        }
        if reached_limits.is_empty() {
            notes.extend(settings.cure_for_cap(jobs.all().len()));
        }

        let load = self.view.load(QueueKind::Ordinary, Vec::new(), status.now);
        let ours = load
            .conductors()
            .filter(|(placement, _)| conductors.ring().serves(placement, &settings.scope));
        let ours = ours.map(|(placement, usage)| ConductorStatus {
            name: placement.as_deref().unwrap_or_default().into(),
            dead: usage.is_dead,
            in_flight: usage.slots(Client::Job, Stage::Calling)
                + usage.slots(Client::Gate, Stage::Calling),
            others_in_flight: usage.slots(Client::Other, Stage::Calling),
            current_cap: usage.cap,
        });
        let live = load.conductors().filter(|(_, usage)| !usage.is_dead);
        status.nodes = Some(NodesStatus {
            lane,
            api_version: (cache.version() > 0).then(|| format!("1.{}", cache.version())),
            max_in_flight: settings.cap(),
            current_cap: live.map(|(_, usage)| usage.cap).min().unwrap_or_default(),
            others_in_flight: self.view.others().count(),
            scope: (settings.scope != Scope::All).then(|| settings.scope.to_string()),
            conductors: ours.collect(),
            stuck,
            jammed: self.jam.seems_jammed(),
            notes,
            gate: gate.status(),
            states,
        });
        status.attention.append(&mut unwell);
    }

    fn lane(&self) -> Lane {
        let View { settings, cache, jobs, gate, .. } = self.view;
        // `pause --wait` waits for these, and no hold ends during a pause.
        let is_in_flight = |job: &&Job| {
            job.is_sent()
                && !cache.find(&job.node).is_some_and(|cached| job.has_reached_hold(&cached.node))
        };
        Lane {
            workers: settings.workers,
            busy_workers: jobs.started().filter(|job| job.phase == Phase::Sending).count(),
            queue: settings.queue,
            queued: jobs.queue(QueueKind::Ordinary).len(),
            in_flight: jobs.started().filter(is_in_flight).count()
                + gate.slots().count()
                + usize::from(self.restarter.is_restarting()),
            oldest_job: jobs.all().next().map(|job| job.accepted),
            breaker_open: self.watchdog.is_breaker_open(),
            last_sweep: self.reader.last_sweep(),
            error: self.reader.error().map(ToString::to_string),
        }
    }

    /// What going live would do.
    fn planned_changes(&self, now: Time) -> Vec<Finding> {
        let would = |name: &str, what: String| {
            Finding::new(FindingKind::Node, name, format!("would {what} it"), None)
        };
        let unsent = self.view.jobs.all().filter(|job| !job.is_sent());
        let mut changes: Vec<_> =
            unsent.map(|job| would(&job.name, job.verb.to_string())).collect();
        if let Some(NoRestart::Held(_)) = self.restarter.obstacle() {
            changes.push(would("conductor", "restart".into()));
        }
        for (node, repair) in allowed_repairs(self.view, now) {
            if !self.watchdog.is_breaker_open() && !self.jam.affects(self.view, &node.uuid) {
                changes.push(would(node.label(), repair.verb.to_string()));
            }
        }
        changes
    }

    fn reading_findings(&self) -> impl Iterator<Item = Finding> {
        let of_nodes = self.reader.error().map(|error| match error {
            ReadError::Blind(_) => {
                Finding::new(FindingKind::Blind, subject::IRONIC, error.to_string(), None)
            }
            ReadError::Fault(_) => Finding::new(
                FindingKind::Unreachable,
                subject::IRONIC,
                error.to_string(),
                self.reader.last_sweep(),
            ),
        });
        let of_conductors = self.view.conductors.health().error.as_ref().map(|error| {
            Finding::new(
                FindingKind::Unreachable,
                subject::CONDUCTORS,
                format!("they cannot be listed: {error}"),
                None,
            )
        });
        of_nodes.into_iter().chain(of_conductors)
    }

    fn conductor_findings(&self) -> Vec<Finding> {
        let View { settings, conductors, .. } = self.view;
        let (ring, health) = (conductors.ring(), conductors.health());
        let mut findings = Vec::new();
        for name in ring.0.iter().map(|member| &member.hostname) {
            if health.dead.contains(name) && ring.serves(&Some(Arc::clone(name)), &settings.scope) {
                let message = "the conductor has stopped its heartbeats; start it again";
                findings.push(Finding::new(FindingKind::DeadConductor, name, message.into(), None));
            }
        }
        if let Some(host) = &settings.watchdog.conductor
            && !ring.0.is_empty()
            && ring.named(host).is_none()
        {
            let message = format!(
                "the conductor is not registered with Ironic, which has only {ring}; start it, or correct its name"
            );
            findings.push(Finding::new(FindingKind::NoConductor, host, message, None));
        }
        for group in &health.unserved_groups {
            let group = Scope::Group(group.to_string());
            let message = format!(
                "no conductor is running for {group}, so its nodes take no request; start one"
            );
            findings.push(Finding::new(FindingKind::NoConductor, "conductor", message, None));
        }
        findings
    }

    fn jam_findings(&self) -> Vec<Finding> {
        if let Some(since) = self.jam.jammed_since() {
            let obstacle =
                self.restarter.obstacle().map(|why| format!(" ({why})")).unwrap_or_default();
            let message = format!("it is idle and refuses work; only a restart helps{obstacle}");
            return vec![Finding::new(FindingKind::Jammed, "conductor", message, Some(since))];
        }
        let findings = self.jam.silences().map(|(placement, silence)| {
            let message = format!(
                "it seems jammed: the heartbeats of all its {} waiting nodes have stopped. \
                 Check their network; if that is up, restart the conductor",
                silence.nodes
            );
            Finding::new(
                FindingKind::Jammed,
                placement.as_deref().unwrap_or("conductor"),
                message,
                Some(silence.since),
            )
        });
        findings.collect()
    }
}

fn node_finding(case: Case<'_>) -> Option<Finding> {
    let (symptom, cause) = (case.symptom()?, cause::diagnose(case)?);
    let words = match case.error() {
        Some(error) if cause.remedy == cause::Remedy::Unknown => text::keep_ends(error, 160),
        _ => cause.summary.into(),
    };
    let reason = case.persons_reason().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let message = format!("{}: {words}{reason}", case.node.provision_state);
    let mut finding =
        Finding::new(FindingKind::OfNode(symptom), case.node.label(), message, case.since());
    finding.cause = Some(cause.id.into());
    Some(finding)
}

fn phase(job: &Job) -> &'static str {
    match job.phase {
        Phase::Queued => "queued",
        Phase::Ready { .. } => "starting",
        Phase::Sending => "sending",
        Phase::Unsure { .. } => "unconfirmed",
        Phase::Running { .. } => "running",
    }
}
