//! What the router lane tells an operator.

use std::collections::BTreeMap;

use super::{Job, Routers, Unit};
use crate::api::{Explanation, Failure, Finding, Lane, RouterReport, RoutersStatus, Status};
use crate::config::Escalate;
use crate::engine::Context;
use crate::routers::rules::advice;
use crate::routers::rules::facts::{Guest, Port};
use crate::routers::rules::record::State;
use crate::text;
use crate::time::Time;

impl Routers {
    /// A failed reading leaves the state as it was, and says so.
    fn reason(&self, unit: &Unit) -> String {
        let error = unit.error.as_ref().or(self.sweeps.errors.get(&unit.spec.cloud));
        let unread = error.map(|error| format!("the last reading failed: {error}"));
        let own = Some(unit.record.reason.clone()).filter(|it| !it.is_empty());
        own.into_iter().chain(unread).collect::<Vec<_>>().join("; ")
    }

    pub(super) fn unknown(&self, name: &str) -> Failure {
        let meant = text::suggest(name, self.specs().map(|(spec, _)| spec.name.as_str()));
        let meant = meant.map(|meant| format!("; did you mean {meant}?"));
        Failure::Failed(format!("there is no router {name}{}", meant.unwrap_or_default()))
    }

    /// Looks at one router, and lets it go on resting if it does.
    fn visit<T>(
        &self,
        name: &str,
        context: &Context,
        look: impl FnOnce(&Unit) -> T,
    ) -> Result<T, Failure> {
        match (self.units.get(name), self.resting.get(name)) {
            (Some(unit), _) => Ok(look(unit)),
            (None, Some(it)) => Ok(look(self.recall(it, context)?.as_ref())),
            (None, None) => Err(self.unknown(name)),
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.specs().map(|(spec, _)| spec.name.clone()).collect();
        names.sort();
        names
    }

    pub(super) fn show(&self, name: &str, context: &Context) -> Result<RouterReport, Failure> {
        let mut report = self.visit(name, context, |unit| self.describe(unit, context.now))?;
        if let Some(it) = self.resting.get(name) {
            [report.macs_expected, report.macs_attached, report.unmanaged_ports] = it.summary();
            report.macs_found.clone_from(&report.macs_expected);
        }
        Ok(report)
    }

    pub(super) fn explain(&self, name: &str, context: &Context) -> Result<Explanation, Failure> {
        self.visit(name, context, |unit| self.explanation(unit, context))?
    }

    pub(super) fn describe(&self, unit: &Unit, now: Time) -> RouterReport {
        let Unit { spec, record, view, .. } = unit;
        let diagnosis = self.diagnose(unit);
        let macs = |ports: &[&Port]| ports.iter().map(|port| port.mac.clone()).collect();
        let labels = |ports: &[&Port]| ports.iter().map(|port| port.label().to_owned()).collect();
        let is_waiting = match unit.job {
            Job::None => false,
            Job::Due { at, .. } => at <= now,
            Job::Queued { .. } | Job::Working { .. } => true,
        };
        let has_no_server =
            unit.goal.as_ref().is_some_and(|goal| goal.refusal.is_none()) && view.server.is_none();
        let no_server = (has_no_server && spec.image.is_none() && record.blueprint.is_none())
            .then(|| format!("server {} is not found", spec.server));
        RouterReport {
            name: spec.name.clone(),
            state: record.state,
            reason: self.reason(unit),
            since: record.since,
            server_id: record.server_id(spec).map(Into::into),
            replugs: record.replugs.spent(),
            failed_rounds: record.replugs.failed_rounds(),
            pushes: record.pushes.spent(),
            reboots: record.reboots,
            boots: record.boots,
            cooldown_until: record.cooling(now),
            macs_expected: macs(&diagnosis.expected),
            macs_found: macs(&diagnosis.found),
            macs_attached: view.attached().map(|port| port.mac.clone()).collect(),
            macs_seen_by_guest: match &view.guest {
                Guest::Sees { nics, .. } => Some(nics.iter().map(|nic| nic.mac.clone()).collect()),
                Guest::NotAsked | Guest::Silent(_) => None,
            },
            unmanaged_ports: labels(&diagnosis.unmanaged),
            unresolved: unit
                .goal
                .iter()
                .flat_map(|goal| goal.refusal.iter().chain(&goal.gaps))
                .cloned()
                .chain(no_server)
                .collect(),
            unapproved_detaches: labels(&diagnosis.unapproved),
            not_escalated: record.not_escalated.clone(),
            working: is_waiting || record.rebuild.is_some() || self.sweeps.awaited_since.is_some(),
        }
    }

    fn explanation(&self, unit: &Unit, context: &Context) -> Result<Explanation, Failure> {
        let (Unit { spec, record, .. }, rules) = (unit, &self.rules);
        let mut budget =
            vec![format!("replugs: {}", record.replugs.summary(rules.max_replugs, context.now))];
        budget.extend(
            spec.policy.pushes().then(|| {
                format!("pushes: {}", record.pushes.summary(rules.max_replugs, context.now))
            }),
        );
        let left = |what: &str, used: u32, most: u32| {
            format!("{what}: {} of {most} left", most.saturating_sub(used))
        };
        budget.extend(
            (spec.policy.escalate != Escalate::Never)
                .then(|| left("reboots", record.reboots, rules.max_reboots)),
        );
        let can_boot =
            spec.policy.escalate == Escalate::Replace || spec.image.is_some() || record.boots > 0;
        budget.extend(can_boot.then(|| left("boots", record.boots, rules.max_boots)));
        budget.extend(self.breaker.is_open().then(|| "the fleet breaker is open".into()));
        let out_of_boots = record.state == State::Blocked && record.boots >= rules.max_boots;
        Ok(Explanation {
            kind: "router".into(),
            name: spec.name.clone(),
            state: record.state.to_string(),
            problem: Some(self.reason(unit)).filter(|reason| !reason.is_empty()),
            since: Some(record.since),
            budget: budget.join("; "),
            tried: context.store.history(Some(&spec.name), 10)?,
            advice: advice::advise(spec, record, &self.diagnose(unit), out_of_boots),
        })
    }

    pub fn report(&self, status: &mut Status) {
        let finding = Finding::new;
        let unreachable = self
            .sweeps
            .error()
            .map(|error| finding("unreachable", "Nova or Neutron", error, self.sweeps.last));
        let breaker = self.breaker.is_open().then(|| {
            finding(
                "breaker",
                "routers",
                "many routers fail together, so none is rebooted or replaced".into(),
                None,
            )
        });
        let lease = self.tenure.as_ref().map(super::Tenure::status);
        let cut_off = lease
            .as_ref()
            .and_then(|it| Some(finding("unreachable", "etcd", it.error.clone()?, None)));
        status.attention.extend(unreachable.into_iter().chain(cut_off).chain(breaker));
        let mut states = BTreeMap::new();
        self.resting.values().for_each(|it| *states.entry(it.state).or_default() += 1);
        for (name, record) in self.units.iter().map(|(name, unit)| (name, &unit.record)) {
            *states.entry(record.state).or_default() += 1;
            let state = record.state;
            if let Some(intent) = record.reason.strip_prefix("dry run; ") {
                status.would_change.push(finding("router", name, intent.into(), None));
            } else if matches!(
                state,
                State::Blocked | State::Cooldown | State::Unknown | State::Configured
            ) && !record.reason.is_empty()
            {
                status.attention.push(finding(
                    &state.to_string(),
                    name,
                    format!("{state}: {}", record.reason),
                    Some(record.since),
                ));
            }
        }
        let began = |unit: &Unit| match unit.job {
            Job::Queued { since, .. } | Job::Working { since, .. } => Some(since),
            Job::Due { at, .. } => Some(at).filter(|at| *at <= status.now),
            Job::None => None,
        };
        let is_changing = |unit: &&Unit| {
            self.working.get(&unit.spec.name).is_some_and(|shift| shift.calling)
                || unit.record.is_in_flight(&unit.view)
        };
        let lane = Lane {
            workers: self.rules.workers,
            busy_workers: self.working.len(),
            queue: self.rules.queue,
            queued: self.queue.len(),
            in_flight: self.units.values().map(Box::as_ref).filter(is_changing).count(),
            oldest_job: self.units.values().map(Box::as_ref).filter_map(began).min(),
            breaker_open: self.breaker.is_open(),
            last_sweep: self.sweeps.last,
            error: self.sweeps.error(),
        };
        // A standby does not sweep.
        if lease.as_ref().is_none_or(|lease| lease.held) {
            let interval = self.rules.sweep_interval;
            status.attention.extend(lane.staleness("routers", interval, status.now));
        }
        status.routers = Some(RoutersStatus { lane, states, lease });
    }
}
