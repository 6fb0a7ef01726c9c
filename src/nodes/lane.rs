//! The lane itself, which hands each event to the owners that it concerns.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Done;
use super::admit::{Admission, is_queue_full};
use super::batches::Batches;
use super::cache::{CachedNode, Lookup, NodeCache};
use super::conductors::Conductors;
use super::diagnosis::Diagnosis;
use super::dispatch::Dispatch;
use super::ending::Ending;
use super::examiner::Examiner;
use super::gate_queue::{GateEvent, GateQueue};
use super::ironic::{Answers, Depth, Inquiry, Ironic, ReadError, Reading};
use super::jam::JamDetector;
use super::jobs::JobTable;
use super::origin::Origin;
use super::preflight::Preflight;
use super::read::Read;
use super::reader::NodeReader;
use super::report::Report;
use super::restart::Restarter;
use super::rollouts::Rollouts;
use super::view::View;
use super::waiters::{Need, Waiter, Waiters};
use super::watchdog::Watchdog;
use super::{hook_runner, intent, records};
use crate::api::{
    Failure, NodeRequest, NodeResult, Reply, Results, Status, Submission, Target, Work,
};
use crate::call::CallResult;
use crate::config::{self, Hook, Scope};
use crate::engine::{Context, Notice, Outbox, PoolKind, Requester, Step};
use crate::hold::Hold;
use crate::nodes::rules::case::Symptom;
use crate::nodes::rules::job::Phase;
use crate::nodes::rules::order::Order;
use crate::nodes::rules::refusal::Refusal;
use crate::nodes::rules::watchdog::{NoRestart, Repair};
use crate::nodes::rules::{Node, Verb, triage};
use crate::outcome::Outcome;
use crate::time::Time;
use crate::{limits, store};

pub struct Nodes {
    pub outbox: Outbox<Done>,
    settings: Arc<config::Nodes>,
    ironic: Arc<Ironic>,
    origin: Origin,
    salt: String,
    jobs: JobTable,
    batches: Batches,
    gate: GateQueue,
    cache: NodeCache,
    conductors: Conductors,
    reader: NodeReader,
    waiters: Waiters,
    examiner: Examiner,
    watchdog: Watchdog,
    jam: JamDetector,
    restarter: Restarter,
    is_trying_hook: bool,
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
            self.serve_from_memory(waiter, "it is slow to answer", context);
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
            Done::Read(read, reading) => self.finish_read(&read, reading, context),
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
                    self.serve(waiter, context);
                }
            }
            Done::Inquired(mut waiter, answers) => {
                self.waiters.end_inquiry();
                match answers {
                    Ok(answers) => {
                        waiter.answers = Some(answers);
                        // A request is judged by a fresh reading, and the inquiry may have taken minutes.
                        if waiter.wants_fleet() {
                            self.serve(*waiter, context)
                        } else {
                            self.read_for(*waiter, context)
                        }
                    }
                    Err(fault) => self.serve_from_memory(*waiter, &fault.to_string(), context),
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

    /// After a pause, the conductor may be another release, and is no longer known to be jammed.
    pub fn resume(&mut self, context: &mut Context) {
        self.ironic.forget_version();
        self.forget_jam(context);
        self.reader.distrust_load();
        self.reader.sweep_by(context.now);
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        self.watchdog.clear_cooldowns(context);
        self.restarter.clear_cooldown(context);
        self.reader.sweep_by(context.now);
    }

    pub fn request(
        &mut self,
        mut request: NodeRequest,
        requester: Requester,
        context: &mut Context,
    ) {
        let mut wants_image = false;
        if let NodeRequest::Submit(submission) = &mut request {
            if let Err(failure) = intent::complete(submission, &self.batches, &self.jobs, context) {
                return requester.answer(Err(failure));
            }
            wants_image = submission.wants_image(self.batches.verb_of(&submission.work));
        }
        let waiter = Waiter {
            request,
            requester,
            since: context.now,
            waits_for: Need::Reading,
            wants_image,
            answers: None,
        };
        self.read_for(waiter, context);
    }

    /// Goes on now if the last reading is fresh enough, and otherwise after the next.
    fn read_for(&mut self, mut waiter: Waiter, context: &mut Context) {
        waiter.since = context.now;
        let is_known = |name: &str| {
            matches!(self.cache.lookup(name, context.now), Lookup::Found(_))
                && !self.conductors.is_unplaced(&self.cache, name)
        };
        let needs_reading = match &waiter.request {
            NodeRequest::Submit(submission)
                if is_queue_full(submission, &self.jobs, &self.batches) =>
            {
                false
            }
            _ => {
                waiter.wants_fleet()
                    || waiter.wants_image
                    || !waiter.names().into_iter().all(is_known)
            }
        };
        if needs_reading && !context.stopping {
            self.waiters.push(waiter);
        } else {
            self.examine_or_serve(waiter, context);
        }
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
        status.failed_batches = self.batches.failures(&self.jobs, status.now);
    }

    #[cfg(test)]
    pub fn batches(&self) -> &Batches {
        &self.batches
    }

    #[cfg(test)]
    pub fn audit(&mut self) -> &std::collections::BTreeMap<u64, super::rules::job::Job> {
        self.jobs.audit()
    }

    /// What has to be asked for a request, beyond the reading of its nodes.
    fn inquiry(&self, request: &NodeRequest) -> Option<Inquiry> {
        let inquiry = match request {
            NodeRequest::List { filter, .. } => Inquiry {
                fields: filter.conditions.iter().map(|(field, _)| field.clone()).collect(),
                ..Inquiry::default()
            },
            NodeRequest::Submit(submission)
                if !is_queue_full(submission, &self.jobs, &self.batches) =>
            {
                let intent = intent::of(submission, &self.batches, &self.cache).ok()?;
                Preflight { submission, order: &intent.order, limits: intent.limits.as_ref() }
                    .inquiry(&self.cache)
            }
            _ => return None,
        };
        (!inquiry.is_empty()).then_some(inquiry)
    }

    /// Some answers need more than the reading of a node.
    fn examine_or_serve(&mut self, mut waiter: Waiter, context: &mut Context) {
        if waiter.answers.is_none()
            && let Some(inquiry) = self.inquiry(&waiter.request)
        {
            waiter.waits_for = Need::Inquiry(inquiry);
            return self.waiters.push(waiter);
        }
        let mut wanted = Vec::new();
        for cached in waiter.names().into_iter().filter_map(|name| self.cache.find(name)) {
            let (diagnosis, node) = (self.diagnosis(), &cached.node);
            match &waiter.request {
                NodeRequest::Show { .. } => wanted.push((Arc::clone(node), Depth::Record)),
                NodeRequest::Explain { .. } => {
                    wanted.push((Arc::clone(node), diagnosis.full_depth(node)))
                }
                NodeRequest::Submit(submission)
                    if self.batches.verb_of(&submission.work) == Some(Verb::Recover)
                        && diagnosis.case(cached).symptom().is_some()
                        && self
                            .examiner
                            .details(node)
                            .is_none_or(|details| details.ports.is_none()) =>
                {
                    wanted.push((Arc::clone(node), diagnosis.full_depth(node)));
                }
                _ => {}
            }
        }
        let waits_for_all =
            matches!(waiter.request, NodeRequest::Triage { .. }) && self.examiner.pending() > 0;
        if context.stopping || wanted.is_empty() && !waits_for_all {
            return self.serve(waiter, context);
        }
        for (node, depth) in wanted {
            self.examiner.ask(&node, depth);
        }
        waiter.waits_for = Need::Examination;
        self.waiters.push(waiter);
    }

    fn serve(&mut self, Waiter { request, requester, answers, .. }: Waiter, context: &mut Context) {
        let answers = answers.unwrap_or_default();
        let user = requester.user.as_str();
        let reason = requester.reason.as_deref();
        let is_change = matches!(
            request,
            NodeRequest::Cancel { .. }
                | NodeRequest::CancelBatch { .. }
                | NodeRequest::PauseBatch { .. }
                | NodeRequest::Reset { .. }
        );
        let batch_report = |lane: &Self, id, from, pending, context: &Context| {
            let mut report = lane.batches.report(id, from, pending, &lane.jobs, context)?;
            if pending {
                lane.rollouts().explain_waits(&mut report, context.held());
            }
            Ok(Reply::Batch(Box::new(report)))
        };
        let answer = match request {
            NodeRequest::List { filter, .. } => {
                Ok(Reply::Nodes(self.reporting().list(&filter, &answers.fields)))
            }
            NodeRequest::Triage { tool } => {
                Ok(Reply::Groups(triage::group(self.diagnosis().cases(), &tool)))
            }
            NodeRequest::Show { name } => {
                self.reporting().show(&name, context.now).map(|node| Reply::Nodes(vec![node]))
            }
            NodeRequest::Explain { name, tool } => {
                self.reporting().explain(&name, &tool, context).map(Reply::Explanation)
            }
            NodeRequest::Submit(submission) => {
                self.admit(&submission, &answers, None, user, reason, context).map(Reply::Results)
            }
            NodeRequest::Batches { limit } => {
                self.batches.list(limit, &self.jobs, context).map(Reply::Batches)
            }
            NodeRequest::Batch { id, from, pending } => {
                batch_report(self, id, from, pending, context)
            }
            NodeRequest::FindBatch { name } => match self.batches.named(&name) {
                Some(batch) => batch_report(self, batch.id, u64::MAX, false, context),
                None => Err(Failure::Failed(format!(
                    "no batch is named {name}; see `pointsman batch list`"
                ))),
            },
            NodeRequest::BatchWithRetries { id } => self
                .batches
                .report_with_retries(id, &self.jobs, context)
                .map(|report| Reply::Batch(Box::new(report))),
            NodeRequest::PauseBatch { id } => {
                let because = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
                self.batches.pause(id, format!("{user} has paused it{because}"), context);
                batch_report(self, id, 0, true, context)
            }
            NodeRequest::TryHook { hooks, hook, name } => {
                return self.try_hook(&hooks, hook, &name, requester, context);
            }
            NodeRequest::Reset { names } => {
                let results = self.reset(&names, context);
                record_answers("reset", &results, &requester, context);
                Ok(Reply::Results(results))
            }
            NodeRequest::Cancel { names } => {
                let mut ending =
                    Ending { jobs: &mut self.jobs, batches: &mut self.batches, context };
                let results = ending.cancel_nodes(&names, user, &self.cache);
                record_answers("cancel", &results, &requester, context);
                Ok(Reply::Results(results))
            }
            NodeRequest::CancelBatch { id } => {
                if self.batches.get(id).is_ok() {
                    let subject = &format!("batch {id}");
                    let detail = "cancel".into();
                    context.record(Notice { subject, detail, ..requester.notice("asked") });
                }
                self.ending(context).stop_batch(id, &format!("cancelled by {user}"));
                batch_report(self, id, 0, true, context)
            }
        };
        match answer {
            Ok(reply) if is_change => context.answer_once_stored(requester, reply),
            answer => requester.answer(answer),
        }
    }

    /// Runs one hook for one node, as a rollout would.
    fn try_hook(
        &mut self,
        hooks: &str,
        hook: Hook,
        name: &str,
        requester: Requester,
        context: &mut Context,
    ) {
        let found = self.settings.hooks_named(hooks).and_then(|section| {
            let command =
                section.command(hook).ok_or(format!("[hooks.{hooks}] has no {hook} hook"))?;
            let cached = self
                .cache
                .find(name)
                .ok_or_else(|| format!("{name}: {}", self.cache.access().absence()))?;
            match context.holds().find(|hold| *hold != Hold::Paused) {
                Some(hold) => Err(format!("no hook runs, as {hold}")),
                None if self.is_trying_hook => {
                    Err("another hook is being tried; wait for it".into())
                }
                None => Ok((command.to_vec(), section.timeout, Arc::clone(&cached.node))),
            }
        });
        let (command, timeout, node) = match found {
            Ok(found) => found,
            Err(why) => return requester.answer(Err(Failure::Failed(why))),
        };
        let detail = format!("try the {hook} hook of {hooks}");
        context.record(Notice {
            subject: node.label(),
            id: Some(&node.uuid),
            detail,
            ..requester.notice("asked")
        });
        self.is_trying_hook = true;
        let input = hook_runner::input(&node, serde_json::json!({"hook": hook}));
        let run = move || {
            Ok(hook_runner::run(&command, &node, &input, timeout.min(limits::LISTING_TIME)))
        };
        self.outbox.push(Step::read(PoolKind::Hooks, run, |run| Done::HookTried(requester, run)));
    }

    /// Answers from an old reading if that will do. `why` is what keeps a new one from being made.
    fn serve_from_memory(&mut self, waiter: Waiter, why: &str, context: &mut Context) {
        let remembers = self.reader.last_sweep().is_some()
            && waiter.names().into_iter().all(|name| self.cache.find(name).is_some());
        if waiter.takes_old_answer() && remembers {
            return self.serve(waiter, context);
        }
        let why = if context.stopping { "the agent is stopping" } else { why };
        let failure = format!("Ironic cannot be read, and nothing was changed: {why}");
        waiter.requester.answer(Err(Failure::Unreachable(failure)));
    }

    fn finish_read(
        &mut self,
        read: &Read,
        reading: Result<Box<Reading>, ReadError>,
        context: &mut Context,
    ) {
        if self.origin.is_outdated(read) {
            return self.reader.discard(read);
        }
        let reading = reading.and_then(|reading| self.origin.check(reading, &self.jobs, context));
        let error = reading.as_ref().err().cloned();
        let is_first = self.reader.last_sweep().is_none();
        self.reader.finish(read, error.as_ref(), self.settings.poll_interval, context.now);
        if let Ok(reading) = reading {
            self.absorb(read, *reading, context);
            if read.is_sweep() {
                self.review(read.asked, context);
                if is_first && let Err(error) = records::prune(&self.cache, context) {
                    log::error!("{error}");
                }
            }
        }
        for waiter in self.waiters.take_covered(read) {
            match &error {
                None => self.examine_or_serve(waiter, context),
                Some(blind @ ReadError::Blind(_)) => {
                    waiter.requester.answer(Err(Failure::Unreachable(blind.to_string())));
                }
                Some(error) => self.serve_from_memory(waiter, &error.to_string(), context),
            }
        }
    }

    fn absorb(&mut self, read: &Read, mut reading: Reading, context: &mut Context) {
        let now = context.now;
        if let Some(ring) = reading.ring.take() {
            self.reader.sweep_by(self.conductors.note_ring(ring, read, context));
        }
        if read.is_sweep() {
            self.conductors.note_health(reading.health.clone());
        }
        self.cache.note_service(&reading, now);
        for (node, detail) in self.cache.moves(&reading.nodes, read.asked) {
            if !self.jobs.of_node(&node.uuid).any(|job| job.phase != Phase::Queued) {
                let (subject, id) = (node.label(), Some(&*node.uuid));
                context.record(Notice {
                    subject,
                    id,
                    actor: "others",
                    event: "moved",
                    detail,
                    ..Notice::default()
                });
            }
        }
        let refused =
            self.jam.find_refusals(view!(self), &reading.nodes, self.restarter.last_restart(), now);
        self.reader.sweep_by(self.cache.absorb(read, reading, &self.settings, context));
        for uuid in refused {
            self.reader.sweep_by(self.jam.note_refusal(view!(self), &uuid, now));
        }
        self.jobs.reconsider();
    }

    /// Acts on a complete reading of the fleet, which was `asked` for then.
    fn review(&mut self, asked: Time, context: &mut Context) {
        let gated: BTreeSet<&str> = self.gate.nodes().collect();
        self.cache.drop_unlisted(asked, |uuid| {
            self.jobs.newest_of(uuid).is_some() || gated.contains(uuid)
        });
        if let Scope::Shard(_) = self.settings.scope {
            // The other shards' work has just been forgotten.
            self.reader.distrust_load();
        }
        self.reader.sweep_by(self.jam.review(
            view!(self),
            asked,
            self.restarter.last_restart(),
            context,
        ));
        self.outbox.extend(self.restarter.review(view!(self), &self.jam, context));
        if let Some(NoRestart::Working(_)) = self.restarter.obstacle() {
            self.reader.sweep_by(context.now + self.settings.watchdog.confirm_after);
        }
        let diagnosis = self.diagnosis();
        // A whole group may lack its driver, and a person's maintenance says all that there is to say.
        let needs_details = |cached: &&CachedNode| {
            let case = diagnosis.case(cached);
            !case.lacks_driver
                && !matches!(case.symptom(), None | Some(Symptom::Maintenance | Symptom::Hold))
        };
        let unwell = self.cache.in_scope().filter(needs_details);
        let unwell = unwell
            .map(|cached| (Arc::clone(&cached.node), diagnosis.full_depth(&cached.node)))
            .collect();
        if !self.settings.examines_on_request {
            self.examiner.review(unwell);
        }
        for (node, repair) in self.watchdog.review(view!(self), context) {
            self.repair(&node, repair, context);
        }
    }

    fn repair(&mut self, node: &Node, repair: Repair, context: &mut Context) {
        let submission = Submission::new(
            Work::New(Order::plain(repair.verb)),
            vec![Target { node: node.uuid.to_string(), ..Target::default() }],
        );
        let has_to_wait = context.held().is_some()
            || self.jam.affects(view!(self), &node.uuid)
            || self.jobs.newest_of(&node.uuid).is_some()
            || is_queue_full(&submission, &self.jobs, &self.batches);
        // Admission commits the charge before the job.
        if has_to_wait || !self.watchdog.charge(&node.uuid, &self.settings.watchdog, context) {
            return;
        }
        match self.admit(&submission, &Answers::default(), Some(repair), "watchdog", None, context)
        {
            Ok(_) => context.count("node_repairs_total", format!("verb=\"{}\"", repair.verb)),
            Err(failure) => log::warn!("{} is not repaired: {failure}", node.label()),
        }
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

    fn forget_jam(&mut self, context: &mut Context) {
        self.jam.forget();
        self.restarter.note_possible_restart(self.cache.ironic_time(context.now), context);
    }

    /// `node reset`. With no names, it resets what belongs to the conductor.
    fn reset(&mut self, names: &[String], context: &mut Context) -> Results {
        let cleared = || Outcome::Succeeded.because("its counters are cleared");
        let mut results = Vec::new();
        if names.is_empty() {
            self.origin.accept(context);
            self.restarter.reset(context);
            self.forget_jam(context);
            results.push(NodeResult::of_name("conductor", cleared()));
        }
        for name in names {
            let Some(cached) = self.cache.find(name) else {
                let unknown = Outcome::Refused.because("the last sweep saw no such node");
                results.push(NodeResult::of_name(name, unknown));
                continue;
            };
            self.watchdog.reset(&cached.node.uuid, context);
            results.push(NodeResult::of_node(&cached.node, cleared()));
        }
        self.reader.sweep_by(context.now);
        Results { results, ..Results::default() }
    }

    fn admit(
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

    fn ending<'a>(&'a mut self, context: &'a mut Context) -> Ending<'a> {
        Ending { jobs: &mut self.jobs, batches: &mut self.batches, context }
    }

    fn rollouts(&self) -> Rollouts<'_> {
        let Self { settings, jobs, batches, cache, conductors, .. } = self;
        Rollouts { settings, jobs, batches, cache, conductors }
    }

    fn diagnosis(&self) -> Diagnosis<'_> {
        let Self { settings, cache, conductors, examiner, .. } = self;
        Diagnosis { settings, cache, conductors, examiner }
    }

    fn reporting(&self) -> Report<'_> {
        let Self { reader, watchdog, jam, restarter, .. } = self;
        Report { view: view!(self), diagnosis: self.diagnosis(), reader, watchdog, jam, restarter }
    }
}

/// Enters in the history who asked for `action`, and the answer for each node.
fn record_answers(action: &str, results: &Results, requester: &Requester, context: &mut Context) {
    for NodeResult { node, uuid, reason, .. } in &results.results {
        context.record(Notice {
            subject: node,
            id: uuid.as_deref(),
            detail: format!("{action}: {reason}"),
            ..requester.notice("asked")
        });
    }
}
