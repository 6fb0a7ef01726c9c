//! Where each limited batch stands, and which of its queued jobs may start.

use std::collections::{BTreeMap, BTreeSet};

use super::batches::{Batch, Batches};
use super::cache::NodeCache;
use super::conductors::Conductors;
use super::jobs::JobTable;
use crate::api::{BatchReport, NodeResult};
use crate::hold::Hold;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::rollout::{self, Options, Progress, Waiting};
use crate::outcome::Outcome;
use crate::{config, limits};

static NO_LIMITS: Options = Options {
    canary: None,
    soak: None,
    pause_after_canary: false,
    parallel: None,
    per: Vec::new(),
    by: None,
    hooks: None,
    name: None,
};

#[derive(Clone, Copy)]
pub struct Rollouts<'a> {
    pub settings: &'a config::Nodes,
    pub jobs: &'a JobTable,
    pub batches: &'a Batches,
    pub cache: &'a NodeCache,
    pub conductors: &'a Conductors,
}

/// Which queued jobs their batches let start. A job follows the first batch that asked for it.
#[derive(Default)]
pub struct Permits {
    /// For each limited batch.
    allowed: BTreeMap<u64, BTreeSet<u64>>,
    /// Whether no queued job at all may start.
    pub is_empty: bool,
    /// The batches that only their own failed nodes hold up.
    pub stuck: Vec<u64>,
}

impl Permits {
    pub fn allows(&self, job: &Job) -> bool {
        self.allowed.get(&job.batches[0]).is_none_or(|ids| ids.contains(&job.id))
    }
}

impl<'a> Rollouts<'a> {
    pub fn permits(self) -> Permits {
        let mut permits = Permits { is_empty: true, ..Permits::default() };
        // The nodes that earlier batches may start in this turn.
        let mut granted: Vec<&str> = Vec::new();
        for batch in self.jobs.batches().filter_map(|id| self.batches.get(id).ok()) {
            if !batch.is_limited() {
                permits.is_empty = false;
                continue;
            }
            // Until the fleet has been read, any neighbour may be down.
            if self.halt(batch).is_some()
                || !batch.groups.is_empty() && !self.cache.has_been_swept()
            {
                permits.allowed.insert(batch.id, BTreeSet::new());
                continue;
            }
            let (mut progress, waiting) = (self.progress(batch), self.waiting(batch, self.width()));
            progress
                .others_down
                .extend(granted.iter().filter(|uuid| batch.groups.contains_key(**uuid)));
            let has_resumed = waiting.iter().any(|node| node.is_resumed);
            let is_held = !has_resumed && progress.blanket_hold().is_some();
            let plan = if is_held { Vec::new() } else { progress.plan(waiting) };
            let free = plan.into_iter().filter(|(_, hold)| hold.is_none()).map(|(node, _)| node);
            let free: Vec<Waiting<'_>> = free.collect();
            if free.is_empty() && progress.under_way.is_empty() && !progress.failed.is_empty() {
                permits.stuck.push(batch.id);
            }
            // No more nodes are drained than the conductors could take.
            let ahead = self
                .started(batch)
                .filter(|job| job.member.as_ref().is_none_or(|member| member.verdict.is_none()));
            let room = self.width().saturating_sub(ahead.count());
            let ids: BTreeSet<u64> = free
                .iter()
                .filter(|node| !self.is_conductor_down(node.uuid))
                .take(room)
                .map(|node| node.job)
                .collect();
            granted
                .extend(free.iter().filter(|node| ids.contains(&node.job)).map(|node| node.uuid));
            permits.is_empty &= ids.is_empty();
            permits.allowed.insert(batch.id, ids);
        }
        permits
    }

    /// What keeps all of a batch's unsent jobs from going on. A failure does so before its hook has run.
    pub fn halt(self, batch: &Batch) -> Option<Hold> {
        let failing = self
            .started(batch)
            .filter(|job| job.member.as_ref().is_some_and(|member| member.is_failing()));
        (batch.paused.is_some() || batch.limits.is_some() && batch.has_failed(failing.count()))
            .then_some(Hold::BatchPaused)
    }

    /// Whether every job waits in a paused batch.
    pub fn are_all_paused(self) -> bool {
        self.jobs.batches().all(|id| self.batches.get(id).is_ok_and(|batch| batch.paused.is_some()))
    }

    /// Says what each queued node of the report waits for, and how long the batch will take.
    pub fn explain_waits(self, report: &mut BatchReport, agent_hold: Option<Hold>) {
        let Ok(batch) = self.batches.get(report.id) else { return };
        let (progress, waiting) = (self.progress(batch), self.waiting(batch, usize::MAX));
        let rounds =
            u32::try_from(progress.rounds_left(&waiting, self.width())).unwrap_or(u32::MAX);
        report.seconds_left = batch.node_time.map(|time| time.saturating_mul(rounds).as_secs());
        let plan = if batch.is_limited() { progress.plan(waiting) } else { Vec::new() };
        let holds: BTreeMap<&str, Hold> =
            plan.into_iter().filter_map(|(node, hold)| Some((node.uuid, hold?))).collect();
        let halt = agent_hold.or(self.halt(batch));
        for result in report.results.iter_mut().filter(|result| result.outcome == Outcome::Queued) {
            let uuid = result.uuid.as_deref().unwrap_or_default();
            let outage = self.is_conductor_down(uuid).then_some(Hold::ConductorDown);
            result.reason = match halt.or(holds.get(uuid).copied()).or(outage) {
                Some(Hold::GroupLimit) => match progress.neighbour_down(uuid) {
                    Some((other, group)) => {
                        let name =
                            self.cache.find(other).map_or(other, |cached| cached.node.label());
                        format!("waits, as {name} of {group} is down")
                    }
                    None => format!("waits, as {}", Hold::GroupLimit),
                },
                Some(hold) => format!("waits, as {hold}"),
                None if result.reason.is_empty() => "waits for a slot at its conductor".into(),
                None => continue,
            };
        }
    }

    /// Puts the planned results of a dry run in the order in which they would start.
    pub fn order_plan(self, batch: &'a Batch, results: &mut [NodeResult]) {
        let uuids: Vec<(u64, String)> = (0..)
            .zip(results.iter())
            .filter(|(_, result)| result.outcome == Outcome::Planned)
            .filter_map(|(index, result)| Some((index, result.uuid.clone()?)))
            .collect();
        let waiting = uuids
            .iter()
            .map(|(job, uuid)| Waiting { job: *job, uuid, is_resumed: false })
            .collect();
        let rounds = self.progress(batch).rounds(waiting, limits::PLANNED_ROUNDS);
        let rest = if rounds.len() < limits::PLANNED_ROUNDS {
            "waits for a node of its group that is down"
        } else {
            "a later round"
        };
        let round_of: BTreeMap<u64, usize> = (1..)
            .zip(&rounds)
            .flat_map(|(round, jobs)| jobs.iter().map(move |job| (*job, round)))
            .collect();
        let mut keys = BTreeMap::new();
        for (index, result) in
            (0..).zip(results.iter_mut()).filter(|(_, result)| result.outcome == Outcome::Planned)
        {
            let round = round_of.get(&index);
            result.reason = format!(
                "{}: {}",
                round.map_or(rest.into(), |round| format!("round {round}")),
                result.reason
            );
            keys.insert(result.node.clone(), round.copied().unwrap_or(usize::MAX - 1));
        }
        results.sort_by_key(|result| keys.get(&result.node).copied().unwrap_or(usize::MAX));
    }

    /// The most operations that all conductors together take.
    fn width(self) -> usize {
        self.settings.cap()
            + self.settings.cap_elsewhere() * self.conductors.ring().0.len().saturating_sub(1)
    }

    fn is_conductor_down(self, uuid: &str) -> bool {
        self.cache
            .find(uuid)
            .is_some_and(|cached| self.conductors.is_down_for(self.cache, &cached.node))
    }

    fn started(self, batch: &Batch) -> impl Iterator<Item = &'a Job> {
        self.jobs.started().filter(|job| job.batches.contains(&batch.id))
    }

    /// Its queued jobs. Where their order is that of the queue, the first `enough` will do.
    fn waiting(self, batch: &Batch, enough: usize) -> Vec<Waiting<'a>> {
        let queued = || {
            self.jobs.of_batch(batch.id).filter(|job| job.phase == Phase::Queued).map(|job| {
                Waiting {
                    job: job.id,
                    uuid: &job.node,
                    is_resumed: job.member.as_ref().is_some_and(|member| member.is_resumed),
                }
            })
        };
        let most = if batch.groups.is_empty() { enough } else { usize::MAX };
        // The resumed ones are the newest, and go first.
        let resumed = queued().rev().take_while(|node| node.is_resumed);
        let unique: BTreeMap<u64, Waiting<'a>> =
            queued().take(most).chain(resumed).map(|node| (node.job, node)).collect();
        unique.into_values().collect()
    }

    fn progress(self, batch: &'a Batch) -> Progress<'a> {
        let others = self.batches.all().filter(|other| {
            other.id != batch.id && other.paused.is_some() && other.stopped.is_none()
        });
        let failed_elsewhere: BTreeSet<&str> =
            others.flat_map(|other| &other.failed).map(String::as_str).collect();
        let is_down = |uuid: &&str| {
            failed_elsewhere.contains(uuid)
                || self.cache.find(uuid).is_some_and(|cached| rollout::is_down(&cached.node))
                || self.jobs.of_node(uuid).any(|job| job.phase != Phase::Queued)
        };
        Progress {
            limits: batch.limits.as_ref().unwrap_or(&NO_LIMITS),
            max_failures: batch.max_failures,
            groups: &batch.groups,
            succeeded: batch.succeeded,
            failures: batch.failures as usize,
            under_way: self.started(batch).map(|job| job.node.as_str()).collect(),
            failed: batch.failed.iter().map(String::as_str).collect(),
            others_down: batch.groups.keys().map(String::as_str).filter(is_down).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::Context;
    use crate::nodes::jobs::tests::full_table;
    use crate::nodes::rules::Verb;
    use crate::nodes::rules::order::Order;

    #[test]
    fn no_harm_unasked_only_as_many_jobs_may_start_as_the_batchs_limits_allow() {
        let context = &mut Context::for_test();
        let jobs = &full_table(4, context);
        let (settings, cache) = (&config::Nodes::default(), &NodeCache::default());
        for (canary, is_paused, allowed) in [(None, false, 3), (Some(1), false, 1), (None, true, 0)]
        {
            let mut batch =
                Batch::new(1, Order::plain(Verb::Deploy), "me", Duration::ZERO, context.now);
            batch.limits = Some(Options { canary, parallel: Some(3), ..Options::default() });
            batch.paused = is_paused.then(Default::default);
            let batches = &mut Batches::load(context).unwrap();
            batches.insert(batch);
            let conductors = &Conductors::default();
            let permits = Rollouts { settings, jobs, batches, cache, conductors }.permits();
            assert_eq!(jobs.all().filter(|job| permits.allows(job)).count(), allowed);
        }
    }
}
