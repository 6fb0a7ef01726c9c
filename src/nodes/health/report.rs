//! What the node lane tells an operator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::machine;
use super::watchdog::allowed_repairs;
use crate::api::{
    ConductorStatus, Explanation, Failure, Filter, Finding, FindingKind, JobReport, Lane,
    NodeReport, NodesStatus, Status, subject,
};
use crate::config::Scope;
use crate::engine::Context;
use crate::model::call::fingerprint;
use crate::model::diagnosis::{Symptom, Tool};
use crate::model::hold::Hold;
use crate::model::outcome::Advice;
use crate::model::{Node, State};
use crate::nodes::fleet::cache::CachedNode;
use crate::nodes::ironic::ReadError;
use crate::nodes::ironic::{Answers, IMAGE};
use crate::nodes::owners::Owners;
use crate::nodes::rollout::marks;
use crate::nodes::rollout::rules::table::Phase as RowPhase;
use crate::nodes::rollout::state::Progress;
use crate::nodes::rules::capacity::{Client, Stage};
use crate::nodes::rules::case::Case;
use crate::nodes::rules::job::{Clearance, Job, Phase};
use crate::nodes::rules::watchdog::NoRestart;
use crate::nodes::rules::{cause, scope, triage};
use crate::nodes::view::View;
use crate::nodes::work::jobs::QueueKind;
use crate::time::Time;
use crate::{limits, text};

pub struct Report<'a>(pub &'a Owners);

impl Report<'_> {
    /// The provision state and target that the node's job gives it, until a reading shows Ironic's.
    fn mark(&self, cached: &CachedNode) -> Option<(State, State)> {
        let job = self.0.jobs.newest_of(&cached.node.uuid)?;
        match job.phase {
            Phase::Running { at } if cached.age.asked > at => None,
            // A node of a rollout goes on serving until its job may be sent.
            _ if job.clearance.is_some_and(|clearance| clearance != Clearance::Granted) => None,
            _ => job.verb.mark(&job.before.state),
        }
    }

    /// The node's job, or its row in a rollout.
    fn job(&self, uuid: &str) -> Option<JobReport> {
        let detail = self.0.view().describe_downtime(uuid);
        if let Some(job) = self.0.jobs.newest_of(uuid) {
            let detail = detail.filter(|_| job.clearance.is_some()).or(job.last_problem.clone());
            return Some(JobReport {
                verb: job.verb,
                batch: job.batch,
                phase: phase(job).into(),
                accepted: job.accepted,
                detail,
            });
        }
        let (id, row) = self.0.rows.claim(uuid)?;
        let batch = self.0.batches.get(id).ok()?;
        let (phase, detail) =
            if row == RowPhase::Waiting { ("queued", None) } else { ("running", detail) };
        Some(JobReport {
            verb: batch.order.verb,
            batch: id,
            phase: phase.into(),
            accepted: batch.created,
            detail,
        })
    }

    fn describe(&self, cached: &CachedNode, answers: &Answers) -> NodeReport {
        let mut node = Node::clone(&cached.node);
        if let Some((state, target)) = self.mark(cached) {
            node.provision_state = state;
            node.target_provision_state = Some(target);
        }
        let job = self.job(&node.uuid);
        let trouble = cached.trouble.as_ref().map(ToString::to_string);
        let case = self.0.view().case(cached);
        let details = case.details;
        let step = case
            .step()
            .or(details.and_then(|details| Some(&*details.steps.current.as_ref()?.name)));
        NodeReport {
            node,
            job,
            trouble,
            cause: cause::diagnose(case).map(|cause| cause.id.into()),
            machine: machine::report(self.0.view(), &cached.node, answers),
            fields: BTreeMap::new(),
            step: step.map(String::from),
            read_at: cached.age.asked,
        }
    }

    /// The answers have the values of [`fields`].
    pub fn list(
        &self,
        filter: &Filter,
        answers: &Answers,
        context: &Context,
    ) -> Result<Vec<NodeReport>, Failure> {
        if let Some(field) = &answers.unknown_field {
            return Err(Failure::Failed(format!(
                "Ironic's nodes have no field {field}; `baremetal node show` lists the fields"
            )));
        }
        let (fields, needs_life) = (
            fields(filter),
            filter.columns.iter().any(|column| [IMAGE, "failures"].contains(&column.as_str())),
        );
        let mut nodes = Vec::new();
        for cached in self.0.cache.in_scope() {
            let mut report = self.describe(cached, answers);
            if !filter.matches(&report.node) {
                continue;
            }
            let values =
                fields.iter().zip(answers.fields.get(&*cached.node.uuid).into_iter().flatten());
            report.fields =
                values.filter_map(|(field, value)| Some((field.clone(), value.clone()?))).collect();
            if needs_life {
                let recorded = report.fields.remove(IMAGE);
                report.machine =
                    machine::with_life(report.machine, &cached.node, recorded.as_deref(), context);
            }
            nodes.push(report);
        }
        nodes.sort_by(|a, b| a.node.label().cmp(b.node.label()));
        Ok(nodes)
    }

    pub fn surveyed(&self, uuids: &[String], answers: &Answers) -> Vec<NodeReport> {
        uuids
            .iter()
            .filter_map(|uuid| Some(self.describe(self.0.cache.find(uuid)?, answers)))
            .collect()
    }

    fn find(&self, name: &str, now: Time) -> Result<&CachedNode, Failure> {
        let cache = &self.0.cache;
        let fail = |why: String| Err(Failure::Failed(format!("{name}: {why}")));
        if let Some(error) = cache.failure(name, now) {
            return fail(format!("Ironic cannot show the node: {error}"));
        }
        let Some(cached) = cache.find(name) else { return fail(cache.access().absence()) };
        // A job that was accepted before the node moved away is still ours.
        match scope::exclusion(cache.scope(), &cached.node) {
            Some(why) if self.0.jobs.newest_of(&cached.node.uuid).is_none() => fail(why),
            _ => Ok(cached),
        }
    }

    pub fn show(
        &self,
        name: &str,
        answers: &Answers,
        context: &Context,
    ) -> Result<NodeReport, Failure> {
        let cached = self.find(name, context.now)?;
        let recorded =
            self.0.examiner.details(&cached.node).and_then(|details| details.image.as_deref());
        let report = self.describe(cached, answers);
        Ok(NodeReport {
            machine: machine::with_life(report.machine, &cached.node, recorded, context),
            ..report
        })
    }

    pub fn explain(
        &self,
        name: &str,
        tool: &Tool,
        context: &Context,
    ) -> Result<Explanation, Failure> {
        let cached = self.find(name, context.now)?;
        let (node, case) = (&cached.node, self.0.view().case(cached));
        let cause = cause::diagnose(case);
        let mut problems: Vec<String> =
            cause.iter().map(|cause| cause.summary_for(case).into()).collect();
        problems.extend(self.other_problems(cached, case, context.now));
        let mut advice = Vec::new();
        if self.0.jam.affects(self.0.view(), &node.uuid) {
            advice.push(Advice::say("The conductor is jammed, and only a restart of the conductor helps: it refuses all work until then."));
        }
        advice.extend(cause.into_iter().flat_map(|cause| triage::advise(cause, &[case], tool).0));
        Ok(Explanation {
            kind: "node".into(),
            name: node.label().into(),
            state: self.describe(cached, &Answers::default()).node.provision_state.into(),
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
        if let Some(JobReport { verb, batch, phase, detail, .. }) = self.job(&node.uuid) {
            let detail = detail.map(|text| format!(" ({text})")).unwrap_or_default();
            problems.push(format!("its {verb} in batch {batch} is {phase}{detail}"));
        } else if let (Some(downtime), None) = (self.0.machines.downtime(&node.uuid), case.left_out)
        {
            let detail = self.0.view().describe_downtime(&node.uuid).unwrap_or_default();
            problems.push(format!(
                "it is not back in service after batch {}: {detail}",
                downtime.batch
            ));
        }
        let placement = self.0.view().placement(&node.uuid);
        if self.0.jam.affects(self.0.view(), &node.uuid) {
            problems.push("the conductor is jammed".into());
        } else if self.0.jam.silences().any(|(silent, _)| *silent == placement) {
            problems.push("the conductor seems jammed, or its ramdisks' network is down".into());
        }
        if self.0.conductors.health().is_unserved(node) {
            problems.push("no running conductor serves it".into());
        }
        if cached.age.fresh_until + 2 * limits::FRESH_ANSWER_WAIT < now
            || self.0.reader.error().is_some()
        {
            problems
                .push(format!("not known for now: Ironic last showed it at {}", cached.age.asked));
        }
        problems
    }

    fn budgets(&self, uuid: &str, now: Time) -> Vec<String> {
        let settings = &self.0.settings.watchdog;
        let mut lines = Vec::new();
        if settings.abort_overdue || settings.retry_clean || settings.retry_teardown {
            lines.push(format!(
                "repairs: {}",
                self.0.watchdog.budget(uuid).summary(settings.max_repairs, now)
            ));
        } else {
            lines.push("no repair rule is on".into());
        }
        if self.0.watchdog.is_breaker_open() {
            lines.push("the fleet breaker is open".into());
        }
        if settings.restart_command.is_some() {
            let left = self.0.restarter.budget().summary(settings.max_restarts, now);
            lines.push(format!("conductor restarts: {left}"));
        }
        if let Some(why) = self.0.restarter.obstacle() {
            lines.push(format!("the conductor is not restarted, as {why}"));
        }
        lines
    }

    pub fn add_to(&self, status: &mut Status) {
        let View { settings, jobs, gate, cache, conductors, .. } = self.0.view();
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
            let case = self.0.view().case(cached);
            match node_finding(case) {
                Some(finding) if case.is_acknowledged() => status.acknowledged.push(finding),
                finding => unwell.extend(finding),
            }
        }
        unwell.extend(self.other_nodes_left_out(status.paused));
        for findings in [&mut unwell, &mut status.acknowledged] {
            findings.sort_by(|a, b| a.subject.cmp(&b.subject));
        }

        let mut notes: Vec<String> = cache.access().caveat().into_iter().collect();
        notes.extend(self.0.lives.notes(cache, settings));
        notes.extend(
            self.0.rows.ids().filter_map(|id| Progress::of(self.0.view(), id)?.describe_rest()),
        );
        let reached_limits = self.0.view().reached_limits();
        for limit in &reached_limits {
            notes.push(format!(
                "jobs wait, as {}; they go on as other nodes finish",
                Hold::ConcurrencyLimit(limit)
            ));
        }
        if reached_limits.is_empty() {
            notes.extend(settings.cure_for_cap(jobs.all().len()));
        }

        let load = self.0.view().load(QueueKind::Ordinary, Vec::new(), status.now);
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
            api_version: settings.offered.map(|_| format!("1.{}", settings.release().spoken())),
            max_in_flight: settings.cap(),
            current_cap: live.map(|(_, usage)| usage.cap).min().unwrap_or_default(),
            others_in_flight: self.0.view().others().count(),
            scope: (settings.scope != Scope::All).then(|| settings.scope.to_string()),
            conductors: ours.collect(),
            stuck,
            jammed: self.0.jam.seems_jammed(),
            notes,
            drained: self
                .0
                .machines
                .downtimes()
                .filter(|(_, it)| it.is_drained())
                .map(|(_, it)| it.name.clone())
                .collect(),
            is_handing_back: marks::is_handing_back(self.0),
            gate: gate.status(),
            states,
        });
        status.attention.append(&mut unwell);
    }

    /// The nodes out of service that no case covers: those outside the agent's share, and those that
    /// the agent's pause keeps drained.
    fn other_nodes_left_out(&self, is_paused: bool) -> impl Iterator<Item = Finding> {
        let view = self.0.view();
        view.machines.downtimes().filter_map(move |(uuid, downtime)| {
            let has_case = view
                .cache
                .find(uuid)
                .is_some_and(|it| scope::contains(view.cache.scope(), &it.node));
            let is_held = is_paused
                && downtime.is_drained()
                && view.jobs.of_node(uuid).any(|job| job.is_prepared && !job.is_sent());
            let message = match view.left_out(uuid) {
                Some(left_out) if !has_case => {
                    format!("{}: {}", left_out.describe(), left_out.reason)
                }
                _ if is_held => format!(
                    "batch {} has drained it, and waits for `pointsman resume`",
                    downtime.batch
                ),
                _ => return None,
            };
            let finding = Finding::new(
                FindingKind::OfNode(Symptom::OutOfService),
                &downtime.name,
                message,
                Some(downtime.since),
            );
            Some(finding.with_cause("not_handed_back", "a rollout has left it out of service"))
        })
    }

    fn lane(&self) -> Lane {
        let View { settings, cache, jobs, gate, .. } = self.0.view();
        // `pause --wait` waits for the jobs in flight. A job at a hold step is left out, since no
        // `unhold` is sent during a pause.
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
                + usize::from(self.0.restarter.is_restarting()),
            oldest_job: jobs.all().next().map(|job| job.accepted),
            breaker_open: self.0.watchdog.is_breaker_open(),
            last_sweep: self.0.reader.last_sweep(),
            error: self.0.reader.error().map(ToString::to_string),
        }
    }

    /// What going live would do.
    fn planned_changes(&self, now: Time) -> Vec<Finding> {
        let would = |name: &str, what: String| {
            Finding::new(FindingKind::Node, name, format!("would {what} it"), None)
        };
        let unsent = self.0.jobs.all().filter(|job| !job.is_sent());
        let mut changes: Vec<_> =
            unsent.map(|job| would(&job.name, job.verb.to_string())).collect();
        for progress in self
            .0
            .rows
            .ids()
            .filter_map(|id| Progress::of(self.0.view(), id))
            .filter(|it| it.pause().is_none())
        {
            let verb = progress.batch.order.verb;
            changes.extend(
                progress
                    .table
                    .waiting()
                    .map(|uuid| would(self.0.view().name(uuid), verb.to_string())),
            );
        }
        if let Some(NoRestart::Held(_)) = self.0.restarter.obstacle() {
            changes.push(would("conductor", "restart".into()));
        }
        for (node, repair) in allowed_repairs(self.0.view(), now) {
            if !self.0.watchdog.is_breaker_open() && !self.0.jam.affects(self.0.view(), &node.uuid)
            {
                changes.push(would(node.label(), repair.verb.to_string()));
            }
        }
        changes
    }

    fn reading_findings(&self) -> impl Iterator<Item = Finding> {
        let of_nodes = self.0.reader.error().map(|error| match error {
            ReadError::Blind(_) => {
                Finding::new(FindingKind::Blind, subject::IRONIC, error.to_string(), None)
            }
            ReadError::Fault(_) => Finding::new(
                FindingKind::Unreachable,
                subject::IRONIC,
                error.to_string(),
                self.0.reader.last_sweep(),
            ),
        });
        let of_conductors = self.0.conductors.health().error.as_ref().map(|error| {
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
        let View { settings, conductors, .. } = self.0.view();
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
        if let Some(since) = self.0.jam.jammed_since() {
            let obstacle =
                self.0.restarter.obstacle().map(|why| format!(" ({why})")).unwrap_or_default();
            let message = format!("it is idle and refuses work; only a restart helps{obstacle}");
            return vec![Finding::new(FindingKind::Jammed, "conductor", message, Some(since))];
        }
        let findings = self.0.jam.silences().map(|(placement, silence)| {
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

/// The columns that are read from Ironic's listing.
pub fn fields(filter: &Filter) -> Vec<String> {
    filter.columns.iter().filter(|column| *column != "failures").cloned().collect()
}

fn node_finding(case: Case<'_>) -> Option<Finding> {
    let (symptom, cause) = (case.symptom()?, cause::diagnose(case)?);
    let signature = cause.signature(case);
    let words = match case.error() {
        Some(error) if signature.is_some() => text::keep_ends(error, 160),
        _ => cause.summary.into(),
    };
    let reason = case.persons_reason().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let rollout =
        case.left_out.map(|left_out| format!("; {}", left_out.describe())).unwrap_or_default();
    let message = format!("{}: {words}{reason}{rollout}", case.node.provision_state);
    let finding =
        Finding::new(FindingKind::OfNode(symptom), case.node.label(), message, case.since());
    Some(Finding {
        variant: signature.as_ref().map(fingerprint),
        ..finding.with_cause(cause.id, cause.summary_for(case))
    })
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
