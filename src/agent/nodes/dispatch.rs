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
        let is_ours = |uuid: &String| {
            self.job_of(uuid).is_some_and(Job::is_out) || self.line.nodes().any(|it| it == uuid)
        };
        self.fleet.busy().filter(|node| !is_ours(&node.uuid)).count()
    }

    fn room(&self, aborts: bool, now: Time) -> Room {
        let is_locked =
            |job: &Job| self.fleet.find(&job.node).is_some_and(|it| it.node.reservation.is_some());
        // An abort that Ironic has only noted, for a step that cannot be broken off, holds nothing.
        let is_idle =
            |job: &Job| aborts && matches!(job.phase, Phase::Running { .. }) && !is_locked(job);
        let count = |test: &dyn Fn(&Job) -> bool| {
            self.started()
                .filter(|job| (job.verb == Verb::Abort) == aborts && !is_idle(job) && test(job))
                .count()
        };
        let (workers, slots) = match aborts {
            true => (1, limits::ABORTS_IN_FLIGHT),
            false => (
                self.rules.workers,
                self.cap(now).saturating_sub(self.others_in_flight() + self.line.in_flight()),
            ),
        };
        let stepped_aside = count(&|job| !job.is_out() && is_locked(job)).min(limits::LOCK_WAITERS);
        Room {
            workers: workers.saturating_sub(count(&|job| job.phase == Phase::Sending)),
            to_send: slots.saturating_sub(count(&Job::is_out)),
            to_start: slots.saturating_sub(count(&|_| true) - stepped_aside),
        }
    }

    /// Moves every job that can move. Returns whether one is held up only by a stale reading.
    pub(super) fn dispatch(&mut self, turn: &mut Turn) -> bool {
        self.expire(turn);
        self.tend_line(turn);
        // First the ends, so that the slots which they free go to the oldest jobs.
        let (out, ready): (Vec<u64>, Vec<u64>) =
            self.started.iter().partition(|id| self.jobs[id].is_out());
        let mut urgent = false;
        for id in out.into_iter().chain(ready) {
            urgent |= self.step(id, turn);
        }
        // An abort is how an operator ends the waits that keep a pause from completing.
        while self.may_call(true, turn.halt(), turn.now) && self.room(true, turn.now).to_start > 0 {
            let Some(id) = self.aborts.take() else { break };
            urgent |= self.start(id, turn);
        }
        loop {
            // The gate's callers are not stored, so a store that fails does not hold them up.
            let caller = self.line.is_waiting() && !turn.paused && !self.watch.restarting;
            let job = !self.queue.is_empty() && turn.hold().is_none();
            if !(caller || job) || self.room(false, turn.now).to_start == 0 {
                return urgent;
            }
            if !self.reads.knows_load(turn.now) {
                return true;
            }
            // The next slot goes to the side that holds fewer.
            let shares = self.line.in_flight().cmp(&self.started.len());
            if caller && (!job || shares.is_lt() || shares.is_eq() && self.line.goes_first) {
                self.line.grant();
            } else if let Some(id) =
                self.may_call(false, None, turn.now).then(|| self.queue.take()).flatten()
            {
                self.line.goes_first = true;
                urgent |= self.start(id, turn);
            } else {
                return urgent;
            }
        }
    }

    fn start(&mut self, id: u64, turn: &mut Turn) -> bool {
        self.jobs.entry(id).and_modify(|job| job.phase = Phase::Ready { at: turn.now });
        self.started.insert(id);
        self.save(id, turn);
        self.step(id, turn)
    }

    fn may_call(&self, aborts: bool, hold: Option<&str>, now: Time) -> bool {
        let is_free = hold.is_none() && !self.watch.restarting;
        is_free && matches!(self.room(aborts, now), Room { workers: 1.., to_send: 1.., .. })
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
        // Its batches may have stopped during a call that Ironic then refused.
        let stops: Option<Vec<_>> =
            job.batches.iter().map(|id| self.batches.get(id)?.stopped.as_ref()).collect();
        if let Some(why) =
            stops.and_then(|stops| stops.first().copied()).filter(|_| job.can_cancel())
        {
            self.finish(id, Outcome::Cancelled.because(why), turn);
            return false;
        }
        // A pause lets a job finish that has changed the node already, and uses up nobody's patience.
        let hold = if is_abort || job.is_prepared { turn.halt() } else { turn.hold() };
        job.refused_since.take_if(|_| hold.is_some());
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
            _ if !self.may_call(is_abort, hold, turn.now) => {}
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
        self.learn_load(&node, result, takes_worker, turn.now);
    }

    /// What an answer says about the conductor.
    pub(super) fn learn_load(
        &mut self,
        node: &str,
        result: &CallResult,
        takes_worker: bool,
        now: Time,
    ) {
        match result {
            Ok(_) if takes_worker => self.watch.accepted(),
            Err(fault @ Fault::Answered { status: 503 | 429, .. }) => {
                self.pace.slow_down(self.rules.cap(), 2 * self.rules.poll_interval, now);
                if fault.says("free conductor workers") {
                    self.note_refusal(node.into(), now);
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
        Verdict { outcome, mut reason }: Verdict,
        turn: &mut Turn,
    ) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.started.remove(&id);
        if job.is_prepared && !matches!(job.phase, Phase::Running { .. }) {
            reason += "; its instance_info already names the new image";
        }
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
