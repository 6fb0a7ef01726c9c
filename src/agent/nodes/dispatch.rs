//! Starting accepted jobs under the cap, and following them to their end.

use std::sync::Arc;

use super::{Done, Nodes};
use crate::agent::Event;
use crate::agent::turn::{Crew, Turn};
use crate::api::NodeResult;
use crate::call::{CallResult, Fault};
use crate::limits;
use crate::node::Verb;
use crate::node::job::{Job, Next, Phase, Prepare};
use crate::node::order::{Order, Outcome, Payload, Verdict};
use crate::store::{Kind, numbered};
use crate::time::Time;

/// What is free in the ordinary lane, or in that of the aborts.
#[derive(Clone, Copy)]
struct Room {
    workers: usize,
    /// For a call to go out.
    to_send: usize,
    /// For a job to leave its queue: those that wait to be sent have first call.
    to_start: usize,
}

impl Nodes {
    pub(super) fn cap(&self, now: Time) -> usize {
        self.pace.cap(self.rules.cap(), 2 * self.rules.poll_interval, now)
    }

    pub(super) fn others_in_flight(&self) -> usize {
        self.fleet.busy().filter(|node| !self.job_of(&node.uuid).is_some_and(Job::is_out)).count()
    }

    fn room(&self, aborts: bool, now: Time) -> Room {
        // An abort that Ironic has only noted, for a step that cannot be broken off, holds nothing.
        let is_idle = |job: &Job| {
            aborts
                && matches!(job.phase, Phase::Running { .. })
                && self.fleet.find(&job.node).is_some_and(|it| it.node.reservation.is_none())
        };
        let jobs =
            || self.started().filter(|job| (job.verb == Verb::Abort) == aborts && !is_idle(job));
        let (workers, slots) = match aborts {
            true => (1, limits::ABORTS_IN_FLIGHT),
            false => (self.rules.workers, self.cap(now).saturating_sub(self.others_in_flight())),
        };
        Room {
            workers: workers
                .saturating_sub(jobs().filter(|job| job.phase == Phase::Sending).count()),
            to_send: slots.saturating_sub(jobs().filter(|job| job.is_out()).count()),
            to_start: slots.saturating_sub(jobs().count()),
        }
    }

    /// Moves every job that can move. Returns whether one is held up only by a stale reading.
    pub(super) fn dispatch(&mut self, turn: &mut Turn) -> bool {
        self.expire(turn);
        // First the ends, so that the slots which they free go to the oldest jobs.
        let (out, ready): (Vec<u64>, Vec<u64>) =
            self.started.iter().partition(|id| self.jobs[id].is_out());
        let mut urgent = false;
        for id in out.into_iter().chain(ready) {
            urgent |= self.step(id, turn);
        }
        for aborts in [true, false] {
            while self.may_send(aborts, turn).is_some_and(|room| room.to_start > 0) {
                let queue = if aborts { &mut self.aborts } else { &mut self.queue };
                if !queue.is_empty() && !aborts && !self.reads.knows_load(turn.now) {
                    return true;
                }
                let Some(job) = queue.take().and_then(|id| self.jobs.get_mut(&id)) else { break };
                job.phase = Phase::Ready { at: turn.now };
                turn.store.put(Kind::Job, &numbered(job.id), job);
                let id = job.id;
                self.started.insert(id);
                urgent |= self.step(id, turn);
            }
        }
        urgent
    }

    fn may_send(&self, aborts: bool, turn: &Turn) -> Option<Room> {
        // An abort is how an operator ends the waits that keep a pause from completing.
        let hold = if aborts { turn.halt() } else { turn.hold() };
        let is_free = hold.is_none() && !self.watch.restarting;
        is_free
            .then(|| self.room(aborts, turn.now))
            .filter(|room| room.workers > 0 && room.to_send > 0)
    }

    fn expire(&mut self, turn: &mut Turn) {
        if self.next_expiry.is_some_and(|time| turn.is_due(time)) {
            let overdue: Vec<u64> = self
                .jobs
                .values()
                .filter(|job| job.expires <= turn.now)
                .map(|job| job.id)
                .collect();
            for id in overdue {
                self.step(id, turn);
            }
            self.purge_queues();
            self.next_expiry =
                self.jobs.values().map(|job| job.expires).filter(|time| *time > turn.now).min();
            self.next_expiry.map(|time| turn.is_due(time));
        }
    }

    /// Frees the room of the queued jobs that have ended.
    pub(super) fn purge_queues(&mut self) {
        self.queue.retain(|id| self.jobs.contains_key(id));
        self.aborts.retain(|id| self.jobs.contains_key(id));
    }

    /// Returns whether the job could go on with a fresh reading.
    fn step(&mut self, id: u64, turn: &mut Turn) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let (phase, is_abort) = (job.phase, job.verb == Verb::Abort);
        let next = job.step(self.fleet.seen(&job.node, turn.now), &self.rules, turn.now);
        if let Phase::Ready { at } = job.phase {
            turn.is_due(at);
        }
        if job.phase != phase {
            self.save(id, turn);
        }
        match next {
            Next::End(verdict) => self.finish(id, verdict, turn),
            Next::Wait => {}
            _ if self.may_send(is_abort, turn).is_none() => {}
            Next::Send if is_abort || self.reads.knows_load(turn.now) => self.send(id, turn),
            Next::Send | Next::Read => return true,
        }
        false
    }

    fn send(&mut self, id: u64, turn: &mut Turn) {
        let job = &self.jobs[&id];
        let payload = job
            .payload
            .as_ref()
            .map_or(Ok(Some(Payload::default())), |key| turn.store.get(Kind::Payload, key));
        let order = self
            .batches
            .get(&job.batches[0])
            .map(|batch| Order { verb: job.verb, ..batch.order.clone() });
        let (Ok(Some(payload)), Some(order), Some(known)) =
            (payload, order, self.fleet.find(&job.node))
        else {
            return self.finish(
                id,
                Outcome::Failed
                    .because("not sent: its arguments cannot be read from the state file"),
                turn,
            );
        };
        let (ironic, uuid, prepare) = (Arc::clone(&self.ironic), job.node.clone(), job.prepare);
        let crew = if job.verb == Verb::Abort { Crew::NodeWatch } else { Crew::Nodes };
        self.jobs.entry(id).and_modify(|job| job.send(&known.node));
        self.save(id, turn);
        let call = move || match prepare {
            Some(prepare) => ironic.prepare(&uuid, prepare, &payload),
            None => ironic.send(&uuid, &order, &payload),
        };
        turn.change(crew, call, move |result| Event::Nodes(Done::Sent { job: id, result }));
    }

    pub(super) fn sent(&mut self, id: u64, result: &CallResult, turn: &mut Turn) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.phase == Phase::Sending) else {
            return;
        };
        let (node, takes_worker) =
            (job.node.clone(), job.prepare.is_none() && job.verb != Verb::Delete);
        let call = match job.prepare {
            Some(Prepare::InstanceInfo) => "set instance_info".into(),
            Some(Prepare::EndMaintenance) => "unset maintenance".into(),
            None => job.verb.to_string(),
        };
        turn.note_call(&job.name, Some(&node), &call, result);
        match result {
            Ok(_) => log::info!("node {}: {call} sent", job.name),
            Err(fault) if job.refusals + job.doubts == 0 => {
                log::warn!("node {}: {call}: {fault}", job.name)
            }
            Err(fault) => log::debug!("node {}: {call}: {fault}", job.name),
        }
        match job.sent(result, &self.rules, turn.now, turn.random.f64()) {
            Some(verdict) => self.finish(id, verdict, turn),
            None => self.save(id, turn),
        }
        match result {
            Ok(_) if takes_worker => self.watch.accepted(),
            Err(fault @ Fault::Answered { status: 503 | 429, .. }) => {
                self.pace.slow_down(self.rules.cap(), 2 * self.rules.poll_interval, turn.now);
                if fault.says("free conductor workers") {
                    self.note_refusal(node, turn.now);
                }
            }
            _ => {}
        }
    }

    /// Stores the job. Once Ironic has its secrets, we drop them.
    fn save(&mut self, id: u64, turn: &mut Turn) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let is_accepted = matches!(job.phase, Phase::Running { .. });
        let spent = job.payload.take_if(|_| is_accepted);
        turn.store.put(Kind::Job, &numbered(id), job);
        self.drop_payload(spent, turn);
    }

    fn drop_payload(&self, key: Option<String>, turn: &mut Turn) {
        if let Some(key) =
            key.filter(|key| !self.jobs.values().any(|job| job.payload.as_ref() == Some(key)))
        {
            turn.store.remove(Kind::Payload, &key);
        }
    }

    /// Ends a job with its one outcome, which also rolls back the mark of one that was not sent.
    /// After ending queued jobs, call [`Self::purge_queues`].
    pub(super) fn finish(
        &mut self,
        id: u64,
        Verdict { outcome, reason }: Verdict,
        turn: &mut Turn,
    ) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.started.remove(&id);
        if self.marks.get(&job.node) == Some(&id) {
            self.marks.remove(&job.node);
        }
        if job.verb == Verb::Delete && outcome.is_success() {
            self.fleet.remove(&job.node);
        }
        turn.store.remove(Kind::Job, &numbered(id));
        self.drop_payload(job.payload, turn);
        let level = if outcome.is_success() || outcome == Outcome::Cancelled {
            log::Level::Info
        } else {
            log::Level::Warn
        };
        log::log!(level, "node {}: {} {outcome}: {reason}", job.name, job.verb);
        turn.note(
            &job.name,
            Some(&job.node),
            "agent",
            &outcome.to_string(),
            &format!("{}: {reason}", job.verb),
            None,
        );
        turn.count("node_outcomes_total", format!("verb=\"{}\",outcome=\"{outcome}\"", job.verb));
        let result = NodeResult { node: job.name, uuid: Some(job.node), outcome, reason };
        job.batches.into_iter().for_each(|batch| self.settle(batch, &result, turn));
    }
}
