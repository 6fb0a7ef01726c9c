//! What an operator is told about single nodes: `node list`, `node show` and `explain`.

use std::collections::BTreeMap;

use super::machine;
use crate::api::{Explanation, Failure, Filter, JobReport, NodeReport};
use crate::engine::Context;
use crate::limits;
use crate::model::diagnosis::Tool;
use crate::model::outcome::Advice;
use crate::model::{Node, State};
use crate::nodes::fleet::cache::CachedNode;
use crate::nodes::ironic::{Answers, IMAGE};
use crate::nodes::owners::Owners;
use crate::nodes::rollout::rules::table::Phase as RowPhase;
use crate::nodes::rules::case::Case;
use crate::nodes::rules::job::{Clearance, Job, Phase};
use crate::nodes::rules::{cause, scope, triage};
use crate::time::Time;

pub struct Report<'a>(pub &'a Owners);

impl Report<'_> {
    /// The provision state and target that the node's job gives it, until a reading shows Ironic's.
    pub fn mark(&self, cached: &CachedNode) -> Option<(State, State)> {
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
        // A list that grew by doubling would leave its old copies in the heap.
        let mut nodes = Vec::with_capacity(self.0.cache.kept().len());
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
        nodes.sort_unstable_by(|a, b| a.node.label().cmp(b.node.label()));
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
}

/// The columns that are read from Ironic's listing.
pub fn fields(filter: &Filter) -> Vec<String> {
    filter.columns.iter().filter(|column| *column != "failures").cloned().collect()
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
