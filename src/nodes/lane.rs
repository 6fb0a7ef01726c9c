//! The lane itself, which hands each event to the owners that it concerns.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Done;
use super::fleet::readings;
use super::health::status::LaneStatus;
use super::ironic::Ironic;
use super::owners::{Owners, view};
use super::request::serve;
use super::rollout::runner::Runner;
use super::rollout::state::{Progress, State};
use super::rollout::{marks, tasks};
use super::rules::job::Phase;
use super::rules::refusal::Refusal;
use super::work::dispatch::Dispatch;
use super::work::gate_queue::GateEvent;
use super::work::{ending, results};
use crate::api::{Failure, NodeRequest, Reply, Status};
use crate::engine::{Context, Outbox, PoolKind, Requester, Step};
use crate::model::Verb;
use crate::model::call::CallResult;
use crate::time::Time;
use crate::{config, limits, store};

pub struct Nodes(Owners);

/// The threads of `PoolKind::NodeWatch`: one each for the sweep, the poll, the look at cleanings,
/// an urgent job and the conductor's restart, plus those for examinations and preflights.
const WATCH_THREADS: usize = 5 + limits::EXAMINATIONS_AT_ONCE + limits::PREFLIGHTS_AT_ONCE;

impl Nodes {
    pub fn load(
        settings: Arc<config::Nodes>,
        ironic: Arc<Ironic>,
        runner: Runner,
        context: &mut Context,
    ) -> Result<Self, store::Error> {
        let mut lane = Owners::load(settings, ironic, runner, context)?;
        if lane.settings.is_in_command {
            let downtimes = lane.machines.downtimes().map(|(_, downtime)| downtime.batch);
            for id in
                BTreeSet::from_iter(lane.jobs.batches().chain(lane.rows.ids()).chain(downtimes))
            {
                let has_work = results::count_pending(lane.view(), id) > 0;
                lane.batches.put_to_sleep(id, has_work, context);
            }
        }
        // No work outlives the stop of its batch.
        for id in Vec::from_iter(lane.jobs.batches().chain(lane.rows.ids())) {
            ending::apply_stop(&mut lane, id, context);
        }
        if !lane.jobs.is_empty() {
            log::info!("taking up {} node jobs", lane.jobs.all().len());
        }
        Ok(Self(lane))
    }

    /// The steps that have been made since the last call.
    pub fn take_steps(&mut self) -> Outbox<Done> {
        std::mem::take(&mut self.0.outbox)
    }

    pub fn configure(
        &mut self,
        settings: Arc<config::Nodes>,
        ironic: Arc<Ironic>,
        context: &Context,
    ) {
        let lane = &mut self.0;
        let now = context.now;
        if lane.origin.configure(ironic.session().place(), now) {
            lane.reader.distrust_load();
        }
        lane.jobs.resize(settings.queue);
        lane.cache.set_scope(settings.scope.clone());
        let offered = lane.settings.offered;
        lane.settings = settings;
        Arc::make_mut(&mut lane.settings).offered = offered;
        lane.ironic = ironic;
        lane.reader.sweep_by(now);
    }

    pub fn open_gate(&mut self, line: usize) {
        self.0.gate.open(line);
    }

    /// The threads that each of its pools needs. One more hook may run, for an operator who tries it.
    pub fn pools(settings: &config::Nodes) -> Vec<(PoolKind, usize)> {
        let mut pools = vec![
            (PoolKind::Nodes, settings.workers),
            (PoolKind::NodeWatch, WATCH_THREADS),
            (PoolKind::Probes, limits::PROBES_AT_ONCE),
        ];
        if !settings.hooks.is_empty() {
            pools.push((PoolKind::Hooks, limits::HOOKS_AT_ONCE + 1));
        }
        pools
    }

    pub fn settings(&self) -> &config::Nodes {
        &self.0.settings
    }

    pub fn is_needed(&self) -> bool {
        self.0.view().our_nodes().next().is_some() || self.0.gate.status().is_some()
    }

    pub fn is_calling(&self) -> bool {
        let lane = &self.0;
        lane.restarter.is_restarting()
            || lane.gate.slots().any(|slot| slot.sent.is_none())
            || lane.jobs.started().any(|job| job.phase == Phase::Sending)
    }

    /// Moves all that can move, and starts the readings that are due.
    pub fn advance(&mut self, context: &mut Context) {
        let lane = &mut self.0;
        let is_urgent = Dispatch::new(lane, context).run();
        lane.parts.expire(context.now);
        for waiter in lane.waiters.take_overdue(context) {
            serve::serve_from_memory(lane, waiter, "it is slow to answer", context);
        }
        if context.stopping {
            return;
        }
        lane.examiner.start(&lane.ironic, &mut lane.outbox);
        if let Some(look) = lane.lives.start_look(context) {
            let (ironic, asked) = (Arc::clone(&lane.ironic), context.now);
            lane.outbox.push(Step::read(
                PoolKind::NodeWatch,
                move || ironic.look(look),
                move |sights| Done::Looked(asked, sights),
            ));
        }
        while let Some((waiter, inquiry)) = lane.waiters.start_inquiry() {
            let ironic = Arc::clone(&lane.ironic);
            let done = |answers| Done::Inquired(Box::new(waiter), answers);
            lane.outbox.push(Step::read(
                PoolKind::NodeWatch,
                move || ironic.inquire(inquiry).map(Box::new),
                done,
            ));
        }
        let view = lane.view();
        // Keep polling while a rollout runs, so that it notices when a node that holds it up is
        // back.
        let is_running = |id| Progress::of(view, id).is_some_and(|it| it.state() == State::Running);
        let has_work = view.has_work(context.held())
            || context.held().is_none() && lane.rows.ids().any(is_running);
        let (view, refused) = (view!(lane), lane.jam.refused_node());
        lane.outbox.extend(lane.reader.sweep(view, &lane.ironic, &lane.waiters, refused, context));
        lane.reader.always_poll(lane.origin.witness(view));
        lane.outbox.extend(lane.reader.poll(
            view,
            &lane.ironic,
            &lane.waiters,
            has_work,
            is_urgent,
            context,
        ));
    }

    pub fn done(&mut self, done: Done, context: &mut Context) {
        let lane = &mut self.0;
        match done {
            Done::Read(read, reading) => readings::finish(lane, &read, reading, context),
            Done::Sent { job, result } => {
                let Some(job) = Dispatch::new(lane, context).sent(job, &result) else { return };
                if job.verb == Verb::Delete && result.is_ok() {
                    lane.cache.remove(&job.node);
                } else if job.prepare.is_none() && !job.verb.is_maintenance() || result.is_err() {
                    self.learn_from_answer(&job.node, &result, context.now);
                }
            }
            Done::Overtaken { job, verdict } => {
                ending::end_jobs(lane, vec![(job, verdict)], context)
            }
            Done::Examined(node, depth, details) => {
                lane.examiner.finish(Arc::clone(&node), depth, details);
                readings::note_failure(lane, &node.uuid, context);
                for waiter in lane.waiters.take_examined(&lane.cache, &lane.examiner) {
                    serve::serve(lane, waiter, context);
                }
            }
            Done::Inquired(mut waiter, answers) => {
                lane.waiters.end_inquiry();
                match answers {
                    Ok(answers) => {
                        waiter.answers = Some(*answers);
                        // A request is judged by a fresh reading, and the inquiry may have taken minutes.
                        if waiter.wants_fleet() {
                            serve::serve(lane, *waiter, context)
                        } else {
                            serve::read_for(lane, *waiter, context)
                        }
                    }
                    Err(fault) => {
                        serve::serve_from_memory(lane, *waiter, &fault.to_string(), context)
                    }
                }
            }
            Done::Looked(asked, sights) => lane.lives.end_look(sights, asked, &lane.cache, context),
            Done::Unmarked(ticket, result) => marks::end_removal(lane, &ticket, &result, context),
            Done::Task(ticket, end) => tasks::finish(lane, &ticket, end, context),
            Done::HookTried(requester, run) => {
                lane.is_trying_hook = false;
                requester.answer(
                    run.map(Reply::HookRun).map_err(|fault| Failure::Failed(fault.to_string())),
                );
            }
            Done::Restarted(result) => {
                lane.restarter.finish(&result, context);
                lane.conductors.restore_caps();
                lane.cache.recheck_orphans();
                if result.is_ok() {
                    lane.forget_jam(context);
                    self.resume(context);
                }
            }
        }
    }

    pub fn gate_event(&mut self, event: GateEvent, context: &mut Context) {
        let lane = &mut self.0;
        match event {
            GateEvent::Arrived(caller) => lane.gate.arrive(caller, context),
            GateEvent::TurnedAway(shortage) => lane.gate.note_refusal(shortage, context),
            GateEvent::Ended { ticket, result } => {
                if let Some(uuid) =
                    lane.gate.end_call(ticket, &result, lane.settings.settle_time, context)
                {
                    self.learn_from_answer(&uuid, &result, context.now);
                }
            }
        }
    }

    /// Renegotiates the API version and reads the fleet again, since Ironic may have been upgraded
    /// during a pause or a restart of the conductor.
    pub fn resume(&mut self, context: &mut Context) {
        let lane = &mut self.0;
        lane.ironic.forget_version();
        lane.reader.distrust_load();
        lane.reader.sweep_by(context.now);
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        let lane = &mut self.0;
        lane.watchdog.clear_cooldowns(context);
        lane.restarter.clear_cooldown(context);
        lane.reader.sweep_by(context.now);
    }

    pub fn request(&mut self, request: NodeRequest, requester: Requester, context: &mut Context) {
        serve::take(&mut self.0, request, requester, context);
    }

    /// Whether something has been seen that only a later reading can confirm.
    pub fn has_suspicion(&self) -> bool {
        self.0.cache.in_scope().any(|cached| cached.is_suspect()) || self.0.jam.is_undecided()
    }

    /// The nodes whose details have yet to be read.
    pub fn unexamined(&self) -> usize {
        self.0.examiner.pending()
    }

    pub fn report(&self, status: &mut Status) {
        let lane = &self.0;
        LaneStatus(lane).add_to(status);
        status.attention.extend(results::halts(lane.view(), status.now));
        status.failed_batches = results::failed_batches(lane.view());
    }

    #[cfg(test)]
    pub fn batches(&self) -> impl Iterator<Item = &super::Batch> {
        self.0.batches.all()
    }

    #[cfg(test)]
    pub fn audit(&mut self) -> &std::collections::BTreeMap<u64, super::rules::job::Job> {
        self.0.jobs.audit()
    }

    /// What the answer to a call that needs a worker says about the node's conductor.
    fn learn_from_answer(&mut self, uuid: &str, result: &CallResult, now: Time) {
        let lane = &mut self.0;
        let Err(fault) = result else {
            return lane.jam.note_accepted(view!(lane), uuid, lane.cache.ironic_time(now));
        };
        let refusal = Refusal::of(fault);
        if refusal.is_overload() {
            lane.conductors.slow_down(view!(lane).placement(uuid), &lane.settings, now);
        }
        if refusal == Refusal::NoWorker {
            lane.reader.sweep_by(lane.jam.note_refusal(view!(lane), uuid, now));
        }
    }
}
