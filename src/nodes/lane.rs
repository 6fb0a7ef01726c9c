//! The lane itself, which hands each event to the owners that it concerns.

use std::sync::Arc;

use super::Done;
use super::admit::Admission;
use super::batches::Batches;
use super::cache::NodeCache;
use super::conductors::Conductors;
use super::diagnosis::Diagnosis;
use super::dispatch::Dispatch;
use super::ending::Ending;
use super::examiner::Examiner;
use super::gate_queue::{GateEvent, GateQueue};
use super::ironic::{Answers, Ironic};
use super::jam::JamDetector;
use super::jobs::JobTable;
use super::origin::Origin;
use super::reader::NodeReader;
use super::report::Report;
use super::restart::Restarter;
use super::rollouts::Rollouts;
use super::view::View;
use super::waiters::Waiters;
use super::watchdog::Watchdog;
use super::{readings, records, requests};
use crate::api::{Failure, NodeRequest, Reply, Results, Status, Submission};
use crate::call::CallResult;
use crate::config::{self};
use crate::engine::{Context, Outbox, PoolKind, Requester, Step};
use crate::hold::Hold;
use crate::nodes::rules::Verb;
use crate::nodes::rules::job::Phase;
use crate::nodes::rules::refusal::Refusal;
use crate::nodes::rules::watchdog::Repair;
use crate::time::Time;
use crate::{limits, store};

pub struct Nodes {
    pub outbox: Outbox<Done>,
    pub(super) settings: Arc<config::Nodes>,
    pub(super) ironic: Arc<Ironic>,
    pub(super) origin: Origin,
    salt: String,
    pub(super) jobs: JobTable,
    pub(super) batches: Batches,
    pub(super) gate: GateQueue,
    pub(super) cache: NodeCache,
    pub(super) conductors: Conductors,
    pub(super) reader: NodeReader,
    pub(super) waiters: Waiters,
    pub(super) examiner: Examiner,
    pub(super) watchdog: Watchdog,
    pub(super) jam: JamDetector,
    pub(super) restarter: Restarter,
    pub(super) is_trying_hook: bool,
}

/// A [`View`] of the lane. A method would borrow all of the lane, and leave no owner free to change.
macro_rules! view {
    ($lane:ident) => {
        View {
            settings: &$lane.settings,
            jobs: &$lane.jobs,
            gate: &$lane.gate,
            cache: &$lane.cache,
            conductors: &$lane.conductors,
        }
    };
}
pub(super) use view;

impl Nodes {
    pub fn load(
        settings: Arc<config::Nodes>,
        ironic: Arc<Ironic>,
        context: &mut Context,
    ) -> Result<Self, store::Error> {
        let mut lane = Self {
            outbox: Outbox::new(),
            origin: Origin::load(ironic.session().place(), context)?,
            ironic,
            salt: records::salt(context)?,
            jobs: JobTable::load(settings.queue, context)?,
            batches: Batches::load(context)?,
            gate: GateQueue::default(),
            cache: NodeCache::default(),
            conductors: Conductors::default(),
            reader: NodeReader::new(),
            waiters: Waiters::default(),
            examiner: Examiner::default(),
            watchdog: Watchdog::load(&settings.watchdog, context)?,
            jam: JamDetector::default(),
            is_trying_hook: false,
            restarter: Restarter::load(&settings.watchdog, context)?,
            settings,
        };
        lane.cache.set_scope(lane.settings.scope.clone());
        lane.ending(context).apply_stops();
        if !lane.jobs.is_empty() {
            log::info!("taking up {} node jobs", lane.jobs.all().len());
        }
        Ok(lane)
    }

    pub fn configure(
        &mut self,
        settings: Arc<config::Nodes>,
        ironic: Arc<Ironic>,
        context: &Context,
    ) {
        let now = context.now;
        if self.origin.configure(ironic.session().place(), now) {
            self.reader.distrust_load();
        }
        self.jobs.resize(settings.queue);
        self.cache.set_scope(settings.scope.clone());
        self.settings = settings;
        self.ironic = ironic;
        self.reader.sweep_by(now);
    }

    pub fn open_gate(&mut self, line: usize) {
        self.gate.open(line);
    }

    /// The threads that each of its pools needs. One more hook may run, for an operator who tries it.
    pub fn pools(settings: &config::Nodes) -> Vec<(PoolKind, usize)> {
        let mut pools =
            vec![(PoolKind::Nodes, settings.workers), (PoolKind::NodeWatch, super::WATCH_THREADS)];
        if !settings.hooks.is_empty() {
            pools.push((PoolKind::Hooks, limits::HOOKS_AT_ONCE + 1));
        }
        pools
    }

    pub fn is_needed(&self) -> bool {
        !self.jobs.is_empty() || self.gate.status().is_some()
    }

    pub fn is_calling(&self) -> bool {
        self.restarter.is_restarting()
            || self.gate.slots().any(|slot| slot.sent.is_none())
            || self.jobs.started().any(|job| job.phase == Phase::Sending)
    }

    /// Moves all that can move, and starts the readings that are due.
    pub fn advance(&mut self, context: &mut Context) {
        let is_urgent = self.dispatch(context).run();
        for waiter in self.waiters.take_overdue(context) {
            requests::serve_from_memory(self, waiter, "it is slow to answer", context);
        }
        if context.stopping {
            return;
        }
        self.examiner.start(&self.ironic, &mut self.outbox);
        while let Some((waiter, inquiry)) = self.waiters.start_inquiry() {
            let ironic = Arc::clone(&self.ironic);
            let done = |answers| Done::Inquired(Box::new(waiter), answers);
            self.outbox.push(Step::read(
                PoolKind::NodeWatch,
                move || ironic.inquire(inquiry),
                done,
            ));
        }
        let has_work = view!(self).has_work(
            context.held().or(self.rollouts().are_all_paused().then_some(Hold::BatchPaused)),
        );
        let (view, refused) = (view!(self), self.jam.refused_node());
        self.outbox.extend(self.reader.sweep(view, &self.ironic, &self.waiters, refused, context));
        self.reader.always_poll(self.origin.witness(&self.jobs));
        self.outbox.extend(self.reader.poll(
            view,
            &self.ironic,
            &self.waiters,
            has_work,
            is_urgent,
            context,
        ));
    }

    pub fn done(&mut self, done: Done, context: &mut Context) {
        match done {
            Done::Read(read, reading) => readings::finish(self, &read, reading, context),
            Done::Sent { job, result } => {
                let Some(job) = self.dispatch(context).sent(job, &result) else { return };
                if job.verb == Verb::Delete && result.is_ok() {
                    self.cache.remove(&job.node);
                } else if job.prepare.is_none() && !job.verb.is_maintenance() || result.is_err() {
                    self.learn_from_answer(&job.node, &result, context.now);
                }
            }
            Done::Examined(node, depth, details) => {
                self.examiner.finish(node, depth, details);
                for waiter in self.waiters.take_examined(&self.cache, &self.examiner) {
                    requests::serve(self, waiter, context);
                }
            }
            Done::Inquired(mut waiter, answers) => {
                self.waiters.end_inquiry();
                match answers {
                    Ok(answers) => {
                        waiter.answers = Some(answers);
                        // A request is judged by a fresh reading, and the inquiry may have taken minutes.
                        if waiter.wants_fleet() {
                            requests::serve(self, *waiter, context)
                        } else {
                            requests::read_for(self, *waiter, context)
                        }
                    }
                    Err(fault) => {
                        requests::serve_from_memory(self, *waiter, &fault.to_string(), context)
                    }
                }
            }
            Done::Hooked { job, run } => self.dispatch(context).stages().hook_ended(job, run),
            Done::HookTried(requester, run) => {
                self.is_trying_hook = false;
                requester.answer(
                    run.map(Reply::HookRun).map_err(|fault| Failure::Failed(fault.to_string())),
                );
            }
            Done::Restarted(result) => {
                self.restarter.finish(&result, context);
                if result.is_ok() {
                    self.forget_jam(context);
                    self.resume(context);
                }
                self.conductors.restore_caps();
                self.cache.recheck_orphans();
            }
        }
    }

    pub fn gate_event(&mut self, event: GateEvent, context: &mut Context) {
        match event {
            GateEvent::Arrived(caller) => self.gate.arrive(caller, context),
            GateEvent::TurnedAway(shortage) => self.gate.note_refusal(shortage, context),
            GateEvent::Ended { ticket, result } => {
                if let Some(uuid) =
                    self.gate.end_call(ticket, &result, self.settings.settle_time, context)
                {
                    self.learn_from_answer(&uuid, &result, context.now);
                }
            }
        }
    }

    /// After a pause, the conductor may be another release.
    pub fn resume(&mut self, context: &mut Context) {
        self.ironic.forget_version();
        self.reader.distrust_load();
        self.reader.sweep_by(context.now);
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        self.watchdog.clear_cooldowns(context);
        self.restarter.clear_cooldown(context);
        self.reader.sweep_by(context.now);
    }

    pub fn request(&mut self, request: NodeRequest, requester: Requester, context: &mut Context) {
        requests::take(self, request, requester, context);
    }

    /// Whether something has been seen that only a later reading can confirm.
    pub fn has_suspicion(&self) -> bool {
        self.cache.in_scope().any(|cached| cached.is_suspect()) || self.jam.is_undecided()
    }

    /// The nodes whose details have yet to be read.
    pub fn unexamined(&self) -> usize {
        self.examiner.pending()
    }

    pub fn report(&self, status: &mut Status) {
        self.reporting().add_to(status);
        status.attention.extend(self.batches.pauses(&self.jobs));
        status.failed_batches = self.batches.failures(status.now);
    }

    #[cfg(test)]
    pub fn batches(&self) -> &Batches {
        &self.batches
    }

    #[cfg(test)]
    pub fn audit(&mut self) -> &std::collections::BTreeMap<u64, super::rules::job::Job> {
        self.jobs.audit()
    }

    /// What the answer to a call that needs a worker says about the node's conductor.
    fn learn_from_answer(&mut self, uuid: &str, result: &CallResult, now: Time) {
        let Err(fault) = result else {
            return self.jam.note_accepted(view!(self), uuid, self.cache.ironic_time(now));
        };
        let refusal = Refusal::of(fault);
        if refusal.is_overload() {
            self.conductors.slow_down(view!(self).placement(uuid), &self.settings, now);
        }
        if refusal == Refusal::NoWorker {
            self.reader.sweep_by(self.jam.note_refusal(view!(self), uuid, now));
        }
    }

    pub(super) fn forget_jam(&mut self, context: &mut Context) {
        self.jam.forget();
        self.restarter.note_possible_restart(self.cache.ironic_time(context.now), context);
    }

    pub(super) fn admit(
        &mut self,
        submission: &Submission,
        answers: &Answers,
        repair: Option<Repair>,
        user: &str,
        reason: Option<&str>,
        context: &mut Context,
    ) -> Result<Results, Failure> {
        let Self { settings, salt, cache, conductors, examiner, jobs, batches, .. } = self;
        let diagnosis = Diagnosis { settings, cache, conductors, examiner };
        Admission { diagnosis, salt, jobs, batches, context, submission, answers, repair }
            .admit(user, reason)
    }

    fn dispatch<'a>(&'a mut self, context: &'a mut Context) -> Dispatch<'a> {
        Dispatch {
            settings: &self.settings,
            ironic: &self.ironic,
            salt: &self.salt,
            cache: &self.cache,
            conductors: &self.conductors,
            jobs: &mut self.jobs,
            batches: &mut self.batches,
            gate: &mut self.gate,
            outbox: &mut self.outbox,
            is_conductor_restarting: self.restarter.is_restarting(),
            knows_load: self.reader.knows_load(context.now),
            wants_reading: false,
            context,
        }
    }

    pub(super) fn ending<'a>(&'a mut self, context: &'a mut Context) -> Ending<'a> {
        Ending { jobs: &mut self.jobs, batches: &mut self.batches, context }
    }

    pub(super) fn rollouts(&self) -> Rollouts<'_> {
        let Self { settings, jobs, batches, cache, conductors, .. } = self;
        Rollouts { settings, jobs, batches, cache, conductors }
    }

    pub(super) fn diagnosis(&self) -> Diagnosis<'_> {
        let Self { settings, cache, conductors, examiner, .. } = self;
        Diagnosis { settings, cache, conductors, examiner }
    }

    pub(super) fn reporting(&self) -> Report<'_> {
        let Self { reader, watchdog, jam, restarter, .. } = self;
        Report { view: view!(self), diagnosis: self.diagnosis(), reader, watchdog, jam, restarter }
    }
}
