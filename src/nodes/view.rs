//! What follows from several owners together, without changing any: the conductors' load, and all
//! that is known of one node.

use std::collections::BTreeSet;

use super::fleet::cache::{CachedNode, NodeCache};
use super::fleet::conductors::Conductors;
use super::fleet::lives::Lives;
use super::fleet::machines::Machines;
use super::health::examiner::Examiner;
use super::ironic::Depth;
use super::rollout::rows::Rows;
use super::rollout::rules::table::Table;
use super::rules::capacity::{self, Applicant, Client, Cost, Load, LoadStage, Priority};
use super::rules::case::{Case, LeftOut};
use super::rules::job::{Job, Phase};
use super::rules::ring::Placement;
use super::work::batches::Batches;
use super::work::gate_queue::GateQueue;
use super::work::jobs::{JobTable, QueueKind};
use crate::model::Node;
use crate::model::erasure::Erasure;
use crate::model::hold::Hold;
use crate::model::node::Mark;
use crate::time::Time;
use crate::{config, limits};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub settings: &'a config::Nodes,
    pub jobs: &'a JobTable,
    pub batches: &'a Batches,
    pub rows: &'a Rows,
    pub gate: &'a GateQueue,
    pub machines: &'a Machines,
    pub lives: &'a Lives,
    pub cache: &'a NodeCache,
    pub conductors: &'a Conductors,
    pub examiner: &'a Examiner,
}

impl<'a> View<'a> {
    pub fn placement(self, uuid: &str) -> Placement {
        self.conductors.placement(self.cache, uuid)
    }

    pub fn is_conductor_down(self, uuid: &str) -> bool {
        self.cache
            .find(uuid)
            .is_some_and(|cached| self.conductors.is_down_for(self.cache, &cached.node))
    }

    /// The most operations that all conductors together take.
    pub fn width(self) -> usize {
        self.settings.cap()
            + self.settings.cap_elsewhere() * self.conductors.ring().0.len().saturating_sub(1)
    }

    /// The node's name as far as it is known, and otherwise its UUID.
    pub fn name(self, uuid: &'a str) -> &'a str {
        let of_downtime = || self.machines.downtime(uuid).map(|downtime| downtime.name.as_str());
        self.cache.find(uuid).map(|cached| cached.node.label()).or_else(of_downtime).unwrap_or(uuid)
    }

    /// The nodes that accepted work is for, or that the agent has to hand back.
    pub fn our_nodes(self) -> impl Iterator<Item = &'a str> {
        let rows =
            self.rows.ids().filter_map(move |id| self.rows.table(id)).flat_map(Table::waiting);
        let downtimes = self.machines.downtimes().map(|(uuid, _)| uuid);
        self.jobs.all().map(|job| job.node.as_str()).chain(downtimes).chain(rows)
    }

    pub fn is_ours(self, uuid: &str) -> bool {
        self.jobs.newest_of(uuid).is_some()
            || self.machines.downtime(uuid).is_some()
            || self.rows.claim(uuid).is_some()
    }

    /// How many more queued jobs of a plain batch may start. `None` if only the conductor's cap decides.
    pub fn room_in_batch(self, id: u64) -> Option<usize> {
        let batch = self.batches.get(id).ok().filter(|batch| batch.limits.is_none())?;
        if batch.paused.is_some() {
            return Some(0);
        }
        let most = batch.max_failures? as usize + batch.succeeded;
        let started = self.jobs.started().filter(|job| job.batch == id).count();
        Some(most.saturating_sub(batch.failures as usize + started))
    }

    /// What a node waits for in a rollout's hooks and checks.
    pub fn describe_downtime(self, uuid: &str) -> Option<String> {
        self.machines.downtime(uuid)?.describe(self.machines.tries(uuid)?)
    }

    /// Set if a rollout has left the node out of service, and nothing is bringing it back.
    pub fn left_out(self, uuid: &str) -> Option<LeftOut<'a>> {
        let downtime = self.machines.downtime(uuid)?;
        let fault = downtime.unattended_fault()?;
        let row = self.rows.table(downtime.batch).and_then(|table| table.row(uuid));
        Some(LeftOut {
            batch: downtime.batch,
            since: downtime.since,
            reason: &fault.reason,
            has_failed_check: fault.hook == Some(config::Hook::Check),
            is_drained: downtime.is_drained(),
            can_resume: row.is_some(),
            can_undo: downtime.can_undo && self.batches.get(downtime.batch).is_ok(),
        })
    }

    pub fn erasure(self, node: &Node) -> Erasure {
        Erasure::of(node, self.conductors.automated_clean(self.cache, &node.uuid, self.settings))
    }

    /// The node's mark, unless a rollout that this agent knows has written it.
    pub fn foreign_mark(self, node: &'a Node) -> Option<&'a Mark> {
        let is_ours = |mark: &Mark| {
            self.machines.is_marked(&node.uuid)
                || mark.agent == self.machines.agent_id() && self.batches.get(mark.batch).is_ok()
        };
        node.mark.as_deref().filter(|mark| !is_ours(mark))
    }

    /// All that is known about one node.
    pub fn case(self, cached: &'a CachedNode) -> Case<'a> {
        let Self { settings, cache, conductors, examiner, .. } = self;
        let (node, details) = (&*cached.node, examiner.details(&cached.node));
        // A heartbeat is judged by the time at which it was read.
        let (steps, read_at): (_, Time) = match cache.steps_with_time(&node.uuid) {
            Some((steps, read_at)) if node.provision_state.is_waiting() => (Some(steps), read_at),
            _ if node.provision_state.is_waiting() => (None, cached.age.asked),
            _ => (details.map(|details| &details.steps), cached.age.asked),
        };
        Case {
            node,
            trouble: cached.trouble.as_deref(),
            steps,
            details,
            lacks_driver: conductors.ring().lacks_driver_of(node),
            erasure: self.erasure(node),
            left_out: self.left_out(&node.uuid),
            foreign_mark: self.foreign_mark(node),
            is_offered_unwiped: self.lives.is_offered_unwiped(node, settings),
            is_repeat_offender: self
                .lives
                .is_repeat_offender(&node.uuid, cache.ironic_time(read_at)),
            settings,
            ironic_now: cache.ironic_time(read_at),
        }
    }

    /// The agent's share of the fleet.
    pub fn cases(self) -> impl Iterator<Item = Case<'a>> {
        self.cache.in_scope().map(move |cached| self.case(cached))
    }

    /// A validation would hang, or fail, without a running conductor.
    pub fn full_depth(self, node: &Node) -> Depth {
        if self.conductors.is_down_for(self.cache, node) {
            Depth::History
        } else {
            Depth::Validation
        }
    }

    /// The busy nodes that neither a job nor the gate has made so.
    pub fn others(self) -> impl Iterator<Item = &'a Node> {
        let gated: BTreeSet<&str> = self.gate.nodes().collect();
        self.cache.busy().filter(move |node| {
            !gated.contains(&*node.uuid) && !self.jobs.of_node(&node.uuid).any(Job::is_sent)
        })
    }

    /// The work that counts against the cap of one queue. `holds` is what holds up all of it.
    pub fn load(self, queue: QueueKind, holds: Vec<Hold>, now: Time) -> Load {
        let ring = self.conductors.ring();
        let mut load = match queue {
            QueueKind::Urgent => Load::new(ring, holds, 1, |_| limits::ABORTS_IN_FLIGHT),
            QueueKind::Ordinary => Load::new(ring, holds, self.settings.workers, |placement| {
                self.conductors.cap(placement, self.settings, now)
            }),
        };
        // A node has one lock, so it takes one slot however many operations it has.
        let mut counted = BTreeSet::new();
        if queue == QueueKind::Ordinary {
            for node in self.others() {
                load.add(&self.placement(&node.uuid), Cost::OF_OTHER);
            }
            for slot in self.gate.slots() {
                let (uuid, priority) = (slot.caller.uuid(), slot.caller.priority);
                let last = uuid.and_then(|uuid| self.cache.last_seen(uuid));
                let stage =
                    slot.sent.map_or(LoadStage::Calling, |sent| capacity::sent_stage(sent, last));
                let shares_slot = uuid.is_some_and(|uuid| !counted.insert(uuid));
                let cost = Cost { client: Client::Gate, stage, priority, shares_slot };
                load.add(&self.conductors.placement_of_call(self.cache, uuid), cost);
            }
        }
        for job in self.jobs.started().filter(|job| QueueKind::of(job.verb) == queue) {
            if let Some(stage) = capacity::job_stage(job, self.cache.last_seen(&job.node)) {
                let shares_slot = !counted.insert(&job.node);
                let priority = capacity::priority_of(job.verb);
                load.add(
                    &self.placement(&job.node),
                    Cost { client: Client::Job, stage, priority, shares_slot },
                );
            }
        }
        load
    }

    pub fn applicant(self, job: &Job) -> Applicant {
        let is_gate_waiting = |uuid: &str| {
            let mut slots = self.gate.slots().filter(|slot| slot.caller.uuid() == Some(uuid));
            slots.any(|slot| slot.caller.priority != Some(Priority::Power))
        };
        let has_older_job = self.jobs.of_node(&job.node).any(|other| other.id < job.id);
        let shares_slot = job.tears_down_a_wait() && (has_older_job || is_gate_waiting(&job.node));
        Applicant { shares_slot, ..Applicant::of_job(job, self.placement(&job.node)) }
    }

    /// The limits of Ironic's own for which some job waits.
    pub fn reached_limits(self) -> BTreeSet<&'static str> {
        let waiting = self.jobs.started().filter(|job| job.waits_for_limit());
        waiting.filter_map(|job| job.verb.concurrency_limit()).collect()
    }

    /// Calls, ours or the gate's, whose effect no reading can show yet.
    pub fn unseen_calls(self) -> usize {
        let is_read_since = |uuid: &str, sent: Time| {
            self.cache.last_seen(uuid).is_some_and(|seen| seen.asked > sent)
        };
        let of_jobs = self.jobs.started().filter(|job| match job.phase {
            Phase::Running { at } => !is_read_since(&job.node, at),
            _ => job.is_sent(),
        });
        let of_gate = self.gate.slots().filter(|slot| match (slot.caller.uuid(), slot.sent) {
            (Some(uuid), Some(sent)) => !is_read_since(uuid, sent),
            _ => true,
        });
        of_jobs.count() + of_gate.count()
    }

    /// Whether anything is under way or could start, so that polls are needed.
    pub fn has_work(self, hold: Option<Hold>) -> bool {
        self.jobs.started().any(|job| !job.can_end_at_once() || job.verb.is_urgent())
            || hold.is_none()
                && self
                    .jobs
                    .batches()
                    .any(|id| self.batches.get(id).is_ok_and(|batch| batch.paused.is_none()))
            || self.machines.watched().chain(self.lives.unread()).next().is_some()
            || self.gate.slots().next().is_some()
            || self.gate.waiting() > 0 && hold != Some(Hold::Paused)
    }

    /// When the load is likely to fall. Only our own jobs' ends can be foreseen.
    pub fn next_end(self) -> Option<Time> {
        let is_all_ours = self.gate.is_idle()
            && self.machines.watched().chain(self.lives.unread()).next().is_none()
            && self.others().next().is_none();
        if is_all_ours { self.jobs.next_end() } else { None }
    }
}
