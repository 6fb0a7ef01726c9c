//! The node lane's part of `status`: its figures, and what needs attention.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::report::Report;
use super::watchdog::allowed_repairs;
use crate::api::{ConductorStatus, Finding, FindingKind, Lane, NodesStatus, Status, subject};
use crate::config::Scope;
use crate::model::call::fingerprint;
use crate::model::diagnosis::Symptom;
use crate::model::hold::Hold;
use crate::nodes::ironic::ReadError;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::marks;
use crate::nodes::rollout::state::Progress;
use crate::nodes::rules::capacity::{Client, LoadStage};
use crate::nodes::rules::case::Case;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::restart::NoRestart;
use crate::nodes::rules::{cause, scope};
use crate::nodes::view::View;
use crate::nodes::work::jobs::QueueKind;
use crate::text;
use crate::time::Time;

pub struct LaneStatus<'a>(pub &'a Owners);

impl LaneStatus<'_> {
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
            let state = Report(self.0)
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
            in_flight: usage.slots(Client::Job, LoadStage::Calling)
                + usage.slots(Client::Gate, LoadStage::Calling),
            others_in_flight: usage.slots(Client::Other, LoadStage::Calling),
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
