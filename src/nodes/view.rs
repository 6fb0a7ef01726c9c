//! What follows from several owners together, without changing any: above all, the conductors' load.

use std::collections::BTreeSet;

use super::cache::NodeCache;
use super::conductors::Conductors;
use super::gate_queue::GateQueue;
use super::jobs::{JobTable, QueueKind};
use crate::hold::Hold;
use crate::nodes::rules::Node;
use crate::nodes::rules::capacity::{self, Applicant, Client, Cost, Load, Priority, Stage};
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::ring::Placement;
use crate::time::Time;
use crate::{config, limits};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub settings: &'a config::Nodes,
    pub jobs: &'a JobTable,
    pub gate: &'a GateQueue,
    pub cache: &'a NodeCache,
    pub conductors: &'a Conductors,
}

impl<'a> View<'a> {
    pub fn placement(self, uuid: &str) -> Placement {
        self.conductors.placement(self.cache, uuid)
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
                    slot.sent.map_or(Stage::Calling, |sent| capacity::sent_stage(sent, last));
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
            || !self.jobs.is_empty() && hold.is_none()
            || self.gate.slots().next().is_some()
            || self.gate.waiting() > 0 && hold != Some(Hold::Paused)
    }

    /// When the load is likely to fall. Only our own jobs' ends can be foreseen.
    pub fn first_end(self) -> Option<Time> {
        let is_all_ours = self.gate.is_idle() && self.others().next().is_none();
        if is_all_ours { self.jobs.first_end() } else { None }
    }
}
