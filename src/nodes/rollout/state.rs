//! What a rollout is doing. None of this is stored: it follows from the rows, the machines'
//! standing and the last reading.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::rules::downtime::{Downtime, Stage};
use super::rules::table::{Opening, Phase, Situation, Table, Tally};
use crate::api::Wait;
use crate::model::hold::Hold;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::rollout::Limits;
use crate::nodes::rules::job;
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;
use crate::text;
use crate::time::format_duration;

/// The names that a [`Wait`] spells out.
const NAMES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    /// Its windows are closed, or all its waiting rows have said "not now". Nothing needs a person.
    Resting,
    /// No node starts until `batch resume`.
    Paused(String),
    /// No node can start until a person has mended another.
    Blocked(String),
    /// Only failed rows are left, and too few of them to pause the rollout.
    Ended,
}

/// A rollout that has open rows.
pub struct Progress<'a> {
    view: View<'a>,
    pub batch: &'a Batch,
    pub limits: &'a Limits,
    pub table: &'a Table,
}

/// The one definition of "down": every node that we have drained or broken, that a job of ours is
/// changing, that Ironic last showed out of service, or that another agent has marked.
pub fn down(view: View<'_>) -> impl Iterator<Item = &str> {
    let ours =
        view.machines.downtimes().filter(|(_, downtime)| downtime.is_down()).map(|(uuid, _)| uuid);
    let marked = view
        .cache
        .marked()
        .filter(move |node| view.foreign_mark(node).is_some())
        .map(|node| &*node.uuid);
    ours.chain(view.jobs.started().map(|job| job.node.as_str()))
        .chain(view.cache.down())
        .chain(marked)
}

/// The fleet as `batch` has to count it.
pub fn situation<'a>(view: View<'a>, batch: &Batch) -> Situation<'a> {
    let is_released = |uuid| {
        let downtime = view.machines.downtime(uuid);
        downtime
            .is_some_and(|downtime| downtime.batch == batch.id && downtime.stage != Stage::Failed)
    };
    Situation {
        succeeded: batch.succeeded,
        down: down(view).map(|uuid| (uuid, is_released(uuid))).collect(),
    }
}

impl<'a> Progress<'a> {
    pub fn of(view: View<'a>, id: u64) -> Option<Self> {
        let batch = view.batches.get(id).ok()?;
        Some(Self { view, batch, limits: batch.limits.as_ref()?, table: view.rows.table(id)? })
    }

    fn downtimes(&self) -> impl Iterator<Item = &'a Downtime> {
        self.table.started().filter_map(|uuid| self.view.machines.downtime(uuid))
    }

    /// Why no node starts until `batch resume`. A failure counts before its `on_failure` hook has run.
    pub fn pause(&self) -> Option<String> {
        if self.batch.stopped.is_some() {
            return None;
        }
        let failing = self.downtimes().filter(|downtime| downtime.is_failing());
        let failed = self.table.failed().map(|uuid| self.view.name(uuid));
        let failures: Vec<&str> =
            failed.chain(failing.map(|downtime| downtime.name.as_str())).collect();
        (self.table.pause_for(&failures, self.batch.succeeded))
            .or_else(|| self.batch.paused.clone().map(|(why, _)| why))
            .or_else(|| self.pause_after_canary().map(String::from))
    }

    /// Why the rest waits for a person after the canary, if it does.
    pub fn pause_after_canary(&self) -> Option<&'static str> {
        let booting = self.downtimes().filter(|downtime| downtime.is_booting_unseen()).count();
        let (succeeded, canary) = (self.batch.succeeded, self.limits.canary());
        if self.batch.is_canary_approved || self.table.count_waiting() == 0 {
            None
        } else if self.limits.needs_look && succeeded + booting >= canary {
            Some("nothing can see whether the canary has booted, and a person has to look")
        } else {
            (self.limits.options.pause_after_canary && succeeded >= canary)
                .then_some("the canary has passed, and the rest waits for a person")
        }
    }

    pub fn state(&self) -> State {
        if let Some(why) = self.pause() {
            return State::Paused(why);
        }
        if self.table.started().len() > 0 {
            return State::Running;
        }
        match self.table.opening() {
            _ if self.table.count_waiting() == 0 => {}
            Opening::Never => {
                let takes = format_duration(self.batch.expected_node_time());
                return State::Blocked(format!("a node takes {takes}, and no window is that long"));
            }
            Opening::At(_) => return State::Resting,
            Opening::Now if self.table.waiting().all(|uuid| self.table.is_deferred(uuid)) => {
                return State::Resting;
            }
            Opening::Now => {}
        }
        match self.blocker() {
            None if self.table.count_waiting() == 0 => State::Ended,
            None => State::Running,
            // The blocker is one of this rollout's failed nodes, which `batch resume` would retry.
            Some((uuid, why))
                if self.table.row(uuid).is_some_and(|(_, phase)| phase == Phase::Failed) =>
            {
                State::Paused(why)
            }
            Some((_, why)) => State::Blocked(why),
        }
    }

    /// When its next node starts, if it waits for a window.
    pub fn describe_rest(&self) -> Option<String> {
        let Opening::At(start) = self.table.opening() else { return None };
        let (id, left) = (self.batch.id, self.table.count_waiting());
        (left > 0 && self.pause().is_none()).then(|| {
            format!(
                "batch {id} waits for its window with {} left; the next starts at {start}",
                text::nodes(left)
            )
        })
    }

    /// A node that keeps every waiting row from starting, and that nobody is bringing back. With the
    /// reason in words.
    pub fn blocker(&self) -> Option<(&'a str, String)> {
        let View { cache, machines, jobs, batches, .. } = self.view;
        let first = self.table.heads().next()?;
        let is_coming_back = |uuid: &str| match machines.downtime(uuid) {
            _ if jobs.of_node(uuid).any(|job| job.phase != job::Phase::Queued) => true,
            Some(downtime) => downtime.unattended_fault().is_none(),
            None => cache.find(uuid).is_some_and(|cached| {
                cached.trouble.is_none()
                    && (cached.node.takes_worker() || cached.node.provision_state.is_waiting())
            }),
        };
        let paused_batch = |uuid: &str| {
            let batch = batches.get(jobs.newest_of(uuid)?.batch).ok()?;
            batch.paused.as_ref().map(|_| batch.id)
        };
        let mut lasting = situation(self.view, self.batch);
        lasting.down.retain(|uuid, _| !is_coming_back(uuid));
        if !self.table.starts(&lasting, 1, |uuid| paused_batch(uuid).is_none()).is_empty() {
            return None;
        }
        if let Some(id) = paused_batch(first) {
            return Some((
                first,
                format!("{} waits in batch {id}, which is paused", self.view.name(first)),
            ));
        }
        let (group, uuid) = match self.table.tally(&lasting).full_group(first) {
            Some((group, others)) => {
                (format!(" of {group}"), *lasting.down.get_key_value(others[0])?.0)
            }
            None => {
                (String::new(), *lasting.down.keys().find(|uuid| self.table.row(uuid).is_some())?)
            }
        };
        let why = match (
            machines.downtime(uuid),
            cache.find(uuid).and_then(|cached| cached.node.why_down()),
        ) {
            (_, Some(why)) => why.into(),
            (Some(downtime), None) => {
                format!("batch {} has left it out of service", downtime.batch)
            }
            (None, None) => self.view.foreign_mark(&cache.find(uuid)?.node)?.to_string(),
        };
        Some((uuid, format!("{}{group} is down ({why})", self.view.name(uuid))))
    }

    /// The waiting rows that may start now. No more nodes are drained than the conductors could take.
    pub fn starts(&self) -> Vec<Arc<str>> {
        let View { cache, machines, jobs, .. } = self.view;
        let ahead = self.downtimes().filter(|downtime| downtime.verdict.is_none()).count();
        let room = self.view.width().saturating_sub(ahead);
        // Until the fleet has been read, any neighbour may be down.
        let knows_fleet = cache.has_been_swept() || self.limits.options.per.is_empty();
        let is_halted = self.batch.stopped.is_some()
            || self.table.opening() != Opening::Now
            || self.pause().is_some();
        if room == 0 || self.table.count_waiting() == 0 || !knows_fleet || is_halted {
            return Vec::new();
        }
        let is_free = |uuid: &str| {
            jobs.newest_of(uuid).is_none()
                && !self.table.is_deferred(uuid)
                && machines.downtime(uuid).is_none_or(Downtime::is_free)
                && !self.view.is_conductor_down(uuid)
        };
        self.table.starts(&situation(self.view, self.batch), room, is_free)
    }

    /// Whether a neighbour has gone down since the row of `uuid` was started.
    pub fn is_group_full(&self, uuid: &str) -> bool {
        let was_down = self.view.cache.is_down(uuid)
            || self
                .view
                .cache
                .find(uuid)
                .is_some_and(|it| self.view.foreign_mark(&it.node).is_some())
            || self
                .view
                .machines
                .downtime(uuid)
                .is_some_and(|it| it.is_unproven || it.is_drained() || it.fault.is_some());
        !self.limits.options.per.is_empty()
            && !was_down
            && self.table.tally(&situation(self.view, self.batch)).full_group(uuid).is_some()
    }

    /// The started rows that a pause or a cancel waits for.
    pub fn count_under_way(&self) -> usize {
        let only_waits =
            |it: &&Downtime| it.is_booting_unseen() || matches!(it.stage, Stage::Soaking { .. });
        if self.batch.is_dormant {
            0
        } else {
            self.table.started().len() - self.downtimes().filter(only_waits).count()
        }
    }

    pub fn time_left(&self) -> Option<Duration> {
        let rounds = u32::try_from(self.table.rounds_left(self.view.width())).unwrap_or(u32::MAX);
        self.batch
            .node_time
            .filter(|_| self.limits.options.windows.is_empty())
            .map(|time| time.saturating_mul(rounds))
    }

    /// What each of these open rows is doing or waiting for. `agent_hold` holds up all work.
    pub fn describe<'u>(
        &self,
        uuids: impl Iterator<Item = &'u str>,
        agent_hold: Option<Hold>,
    ) -> Vec<Verdict> {
        let situation = situation(self.view, self.batch);
        let tally = self.table.tally(&situation);
        let halt = agent_hold.or(self.pause().map(|_| Hold::BatchPaused));
        let describe = |uuid: &str| match self.table.row(uuid) {
            Some((_, Phase::Started)) => self.describe_started(uuid, agent_hold),
            _ => Outcome::Queued.because(self.describe_waiting(uuid, &tally, halt)),
        };
        uuids.map(describe).collect()
    }

    fn describe_started(&self, uuid: &str, hold: Option<Hold>) -> Verdict {
        let (downtime, job) =
            (self.view.machines.downtime(uuid), self.view.jobs.of_node(uuid).next());
        let problem = job.and_then(|job| job.last_problem.clone());
        let wait = match hold {
            Some(hold) => format!("waits, as {hold}"),
            None => problem.clone().unwrap_or("waits for a slot at its conductor".into()),
        };
        match downtime.map(|downtime| downtime.stage) {
            Some(Stage::Starting) => Outcome::Queued.because(wait),
            Some(Stage::Changing)
                if job.is_some_and(|job| !job.is_sent())
                    && downtime.is_some_and(Downtime::is_drained) =>
            {
                Outcome::Running.because(format!("it is drained, and {wait}"))
            }
            _ => Outcome::Running
                .because(self.view.describe_downtime(uuid).or(problem).unwrap_or_default()),
        }
    }

    fn describe_waiting(&self, uuid: &str, tally: &Tally<'_>, halt: Option<Hold>) -> String {
        let outage = || self.view.is_conductor_down(uuid).then_some(Hold::ConductorDown);
        let wait = match (halt.or(tally.hold(uuid)).or_else(outage), self.view.jobs.newest_of(uuid))
        {
            _ if halt.is_none()
                && let Opening::At(start) = self.table.opening() =>
            {
                format!("waits for the window that opens at {start}")
            }
            _ if halt.is_none()
                && let Some(deferral) = self.table.deferral(uuid) =>
            {
                format!("its before hook has said \"not now\" since {}", deferral.since)
            }
            (Some(Hold::GroupLimit), _) if let Some((group, others)) = tally.full_group(uuid) => {
                format!("waits, as {} of {group} is down", self.view.name(others[0]))
            }
            (Some(hold), _) => format!("waits, as {hold}"),
            (None, Some(job)) => format!("waits for its {} in batch {}", job.verb, job.batch),
            (None, None) => "waits for a slot at its conductor".into(),
        };
        let is_drained = self.view.machines.downtime(uuid).is_some_and(Downtime::is_drained);
        if is_drained { format!("it is drained, and {wait}") } else { wait }
    }

    /// Like [`Self::describe`], grouped by reason. Only the first waiting row is described, so the
    /// cost does not grow with the number that wait.
    pub fn waits(&self, agent_hold: Option<Hold>) -> Vec<Wait> {
        let mut nodes: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for (uuid, verdict) in
            self.table.started().zip(self.describe(self.table.started(), agent_hold))
        {
            nodes.entry(verdict.reason).or_default().push(uuid);
        }
        let wait = |reason: String, uuids: &[&str], count| Wait {
            reason: if reason.is_empty() { "under way".into() } else { reason },
            nodes: uuids.iter().take(NAMES).map(|uuid| self.view.name(uuid).into()).collect(),
            count,
        };
        let mut waits: Vec<Wait> =
            nodes.into_iter().map(|(reason, uuids)| wait(reason, &uuids, uuids.len())).collect();
        let next = Vec::from_iter(self.table.heads().take(1));
        let reasons = self.describe(next.iter().copied(), agent_hold).into_iter();
        waits
            .extend(reasons.map(|verdict| wait(verdict.reason, &next, self.table.count_waiting())));
        waits
    }
}
