//! Sending a job, and following it to its end.

use std::sync::Arc;

use super::{Done, Nodes};
use crate::api::NodeResult;
use crate::call::{CallResult, Fault};
use crate::engine::{Context, PoolKind};
use crate::nodes::rules::Verb;
use crate::nodes::rules::job::{Job, Next, Phase, Prepare};
use crate::nodes::rules::order::{Order, Payload};
use crate::outcome::{Outcome, Verdict};
use crate::store::{Kind, numbered};
use crate::time::Time;

impl Nodes {
    /// Takes in a job that is stored.
    pub(super) fn hold(&mut self, job: Job) {
        job.payload.iter().for_each(|key| *self.payloads.entry(key.clone()).or_default() += 1);
        self.jobs.insert(job.id, job);
    }

    pub(super) fn expire(&mut self, context: &mut Context) {
        if self.next_expiry.is_some_and(|time| context.is_due(time)) {
            let overdue: Vec<u64> = self
                .jobs
                .values()
                .filter(|job| job.expires <= context.now)
                .map(|job| job.id)
                .collect();
            for id in overdue {
                self.step(id, context);
            }
            self.purge_queues();
            self.next_expiry =
                self.jobs.values().map(|job| job.expires).filter(|time| *time > context.now).min();
            self.next_expiry.map(|time| context.is_due(time));
        }
    }

    /// Frees the room of the queued jobs that have started or ended.
    pub(super) fn purge_queues(&mut self) {
        let is_queued = |id: &u64| self.jobs.get(id).is_some_and(|job| job.phase == Phase::Queued);
        for queue in [&mut self.queue, &mut self.aborts].into_iter().filter(|it| !it.is_empty()) {
            queue.retain(is_queued);
        }
    }

    /// Returns what the job needs next, if that is a call or a reading and nothing holds it back.
    pub(super) fn step(&mut self, id: u64, context: &mut Context) -> Option<Next> {
        let job = self.jobs.get_mut(&id)?;
        let (phase, is_abort) = (job.phase, job.verb == Verb::Abort);
        // Its batches may have stopped during a call that Ironic then refused.
        let stops: Option<Vec<_>> =
            job.batches.iter().map(|id| self.batches.get(id)?.stopped.as_ref()).collect();
        if let Some(why) =
            stops.and_then(|stops| stops.first().copied()).filter(|_| job.can_cancel())
        {
            self.finish(id, Outcome::Cancelled.because(why), context);
            return None;
        }
        // A pause lets a job finish that has changed the node already, and uses up nobody's patience.
        let hold = if is_abort || job.is_prepared { context.halt() } else { context.hold() };
        job.refused_since.take_if(|_| hold.is_some());
        let next = job.step(self.fleet.seen(&job.node, context.now), &self.rules, context.now);
        if let Phase::Ready { at } = job.phase {
            context.is_due(at);
        }
        if job.phase != phase {
            self.save(id, context);
        }
        match next {
            Next::End(verdict) => self.finish(id, verdict, context),
            Next::Wait => {}
            Next::Send | Next::Read => return hold.is_none().then_some(next),
        }
        None
    }

    /// Returns whether a call is on its way.
    pub(super) fn send(&mut self, id: u64, context: &mut Context) -> bool {
        let job = &self.jobs[&id];
        let payload = job
            .payload
            .as_ref()
            .map_or(Ok(Some(Payload::default())), |key| context.store.get(Kind::Payload, key));
        let order = self
            .batches
            .get(&job.batches[0])
            .map(|batch| Order { verb: job.verb, ..batch.order.clone() });
        let (Ok(Some(payload)), Some(order), Some(known)) =
            (payload, order, self.fleet.find(&job.node))
        else {
            self.finish(
                id,
                Outcome::Failed
                    .because("not sent: its arguments cannot be read from the state file"),
                context,
            );
            return false;
        };
        let (ironic, uuid, prepare) = (Arc::clone(&self.ironic), job.node.clone(), job.prepare);
        let pool = if job.verb == Verb::Abort { PoolKind::NodeWatch } else { PoolKind::Nodes };
        self.jobs.entry(id).and_modify(|job| job.send(&known.node));
        self.save(id, context);
        let call = move || match prepare {
            Some(prepare) => ironic.prepare(&uuid, prepare, &payload),
            None => ironic.send(&uuid, &order, &payload),
        };
        self.outbox.push(crate::engine::Step::change(pool, call, move |result| Done::Sent {
            job: id,
            result,
        }));
        true
    }

    pub(super) fn sent(&mut self, id: u64, result: &CallResult, context: &mut Context) {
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
        context.note_call(&job.name, Some(&node), &call, result);
        match result {
            Ok(_) => log::info!("node {}: {call} sent", job.name),
            Err(fault) if job.refusals + job.doubts == 0 => {
                log::warn!("node {}: {call}: {fault}", job.name)
            }
            Err(fault) => log::debug!("node {}: {call}: {fault}", job.name),
        }
        match job.sent(result, &self.rules, context.now, context.random.f64()) {
            Some(mut verdict) => {
                if result.as_ref().is_err_and(|fault| fault.status() == Some(403))
                    && let Some(known) = self.fleet.find(&node)
                    && let Some(why) = self.fleet.access().why_forbidden(&known.node)
                {
                    verdict.reason = format!("{why}. {}", verdict.reason);
                }
                self.finish(id, verdict, context);
            }
            None => self.save(id, context),
        }
        self.learn_load(&node, result, takes_worker, context.now);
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
            Ok(_) if takes_worker => self.watch.accepted(&self.fleet, node),
            // That limit counts nodes in the whole cloud, and says nothing about free workers.
            Err(fault) if fault.says("concurrent action limit") => {}
            Err(fault @ Fault::Answered { status: 503 | 429, .. }) => {
                let pace = self.paces.entry(self.fleet.desk(node)).or_default();
                pace.slow_down(self.rules.cap(), 2 * self.rules.poll_interval, now);
                if fault.says("free conductor workers") {
                    self.note_refusal(node.into(), now);
                }
            }
            _ => {}
        }
    }

    /// Stores the job. Once Ironic has its secrets, we drop them.
    pub(super) fn save(&mut self, id: u64, context: &mut Context) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let is_accepted = matches!(job.phase, Phase::Running { .. });
        let spent = job.payload.take_if(|_| is_accepted);
        context.store.put(Kind::Job, &numbered(id), job);
        self.drop_payload(spent, context);
    }

    fn drop_payload(&mut self, key: Option<String>, context: &mut Context) {
        let Some(key) = key else { return };
        match self.payloads.get_mut(&key) {
            Some(users @ 2..) => *users -= 1,
            _ => {
                self.payloads.remove(&key);
                context.store.remove(Kind::Payload, &key);
            }
        }
    }

    /// Ends a job with its one outcome, which also rolls back the mark of one that was not sent.
    /// After ending queued jobs, call [`Self::purge_queues`].
    pub(super) fn finish(
        &mut self,
        id: u64,
        Verdict { outcome, mut reason }: Verdict,
        context: &mut Context,
    ) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.started.remove(&id);
        if outcome == Outcome::Succeeded {
            self.reads.cadence.succeeded(&job, context.now);
        }
        if job.is_prepared && !matches!(job.phase, Phase::Running { .. }) {
            reason += "; its instance_info already names the new image";
        }
        if self.marks.get(&job.node) == Some(&id) {
            self.marks.remove(&job.node);
        }
        if job.verb == Verb::Delete && outcome.is_success() {
            self.fleet.remove(&job.node);
        }
        context.store.remove(Kind::Job, &numbered(id));
        self.drop_payload(job.payload, context);
        let level = if outcome.is_success() || outcome == Outcome::Cancelled {
            log::Level::Info
        } else {
            log::Level::Warn
        };
        log::log!(level, "node {}: {} {outcome}: {reason}", job.name, job.verb);
        context.note(
            &job.name,
            Some(&job.node),
            "agent",
            &outcome.to_string(),
            &format!("{}: {reason}", job.verb),
            None,
        );
        context
            .count("node_outcomes_total", format!("verb=\"{}\",outcome=\"{outcome}\"", job.verb));
        let result = NodeResult { node: job.name, uuid: Some(job.node), outcome, reason };
        job.batches.into_iter().for_each(|batch| self.settle(batch, &result, context));
    }
}
