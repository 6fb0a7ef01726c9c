//! The node lane.

mod admit;
pub mod batches;
mod dispatch;
mod fleet;
mod index;
pub mod ironic;
mod jobs;
mod line;
mod reads;
mod report;
mod ring;
pub mod rules;
mod waiters;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::api::{NodeRequest, Reply};
use crate::call::CallResult;
use crate::engine::{Context, Requester};
use crate::nodes::ironic::{Ironic, ReadError, Reading};
use crate::nodes::rules::Verb;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::pace::Throttle;
use crate::nodes::rules::ring::Placement;
use crate::outcome::Outcome;
use crate::pool::Queue;
use crate::store::{self, Kind};
use crate::time::Time;
use crate::{config, limits};
use batches::Batch;
use fleet::Fleet;
use line::Line;
pub use line::{Caller, GateEvent, Shortage};
use reads::Reads;
use ring::Placing;
use watch::Watch;

/// One each for the sweep, the poll, an abort and the conductor's restart.
pub const WATCH_THREADS: usize = 4;

pub enum Done {
    Polled {
        asked: Time,
        wanted: BTreeSet<String>,
        saw_load: bool,
        reading: Result<Reading, ReadError>,
    },
    Swept {
        asked: Time,
        reading: Result<Reading, ReadError>,
    },
    Sent {
        job: u64,
        result: CallResult,
    },
    Restarted(CallResult),
}

pub struct Nodes {
    pub outbox: crate::engine::Outbox<Done>,
    rules: Arc<config::Nodes>,
    ironic: Arc<Ironic>,
    fleet: Fleet,
    jobs: BTreeMap<u64, Job>,
    /// The job of each node that has one, by UUID. This is the admission mark: what a reader sees
    /// is derived from it, so no mark can exist without its job.
    marks: BTreeMap<String, u64>,
    queue: Queue<u64>,
    aborts: Queue<u64>,
    /// The jobs that have left their queue.
    started: BTreeSet<u64>,
    /// How many jobs need each stored payload.
    payloads: BTreeMap<String, usize>,
    next_expiry: Option<Time>,
    batches: BTreeMap<u64, Batch>,
    /// The last numbers given to a job and to a batch.
    serial: (u64, u64),
    line: Line,
    paces: BTreeMap<Placement, Throttle>,
    placing: Placing,
    reads: Reads,
    watch: Watch,
}

impl Nodes {
    pub fn load(
        rules: Arc<config::Nodes>,
        ironic: Arc<Ironic>,
        context: &mut Context,
    ) -> Result<Self, store::Error> {
        let mut jobs: BTreeMap<u64, Job> =
            context.store.all(Kind::Job)?.into_values().map(|job: Job| (job.id, job)).collect();
        jobs.values_mut().for_each(|job| job.resume(context.now));
        let queued = |aborts: bool| {
            jobs.values()
                .filter(|job| job.phase == Phase::Queued && (job.verb == Verb::Abort) == aborts)
                .map(|job| job.id)
                .collect()
        };
        let mut nodes = Self {
            outbox: Default::default(),
            ironic,
            fleet: Fleet::new(rules.scope.clone()),
            marks: BTreeMap::new(),
            queue: Queue::holding(rules.queue, queued(false)),
            aborts: Queue::holding(limits::ABORTS_QUEUED, queued(true)),
            started: jobs
                .values()
                .filter(|job| job.phase != Phase::Queued)
                .map(|job| job.id)
                .collect(),
            next_expiry: Some(context.now),
            batches: context
                .store
                .all(Kind::Batch)?
                .into_values()
                .map(|batch: Batch| (batch.id, batch))
                .collect(),
            serial: context.store.get(Kind::Agent, "serial")?.unwrap_or_default(),
            line: Line::new(0),
            paces: BTreeMap::new(),
            placing: Placing::default(),
            payloads: BTreeMap::new(),
            reads: Reads::default(),
            watch: Watch::load(&rules.watchdog, context)?,
            jobs: BTreeMap::new(),
            rules,
        };
        jobs.into_values().for_each(|job| nodes.hold(job));
        for (node, id) in
            nodes.jobs.values().map(|job| (job.node.clone(), job.id)).collect::<Vec<_>>()
        {
            if let Some(older) = nodes.marks.insert(node, id) {
                nodes.finish(
                    older,
                    Outcome::Cancelled.because("a later request took its place"),
                    context,
                );
            }
        }
        if !nodes.jobs.is_empty() {
            log::info!("taking up {} node jobs", nodes.jobs.len());
        }
        Ok(nodes)
    }

    pub fn configure(&mut self, rules: Arc<config::Nodes>, ironic: Arc<Ironic>, now: Time) {
        self.queue.resize(rules.queue);
        self.fleet.scope = rules.scope.clone();
        (self.rules, self.ironic) = (rules, ironic);
        self.reads.sweep_by(now);
    }

    /// After a pause, the conductor may be another release, and is no longer known to be jammed.
    pub fn resume(&mut self, context: &mut Context) {
        self.ironic.forget_version();
        self.jobs.values_mut().for_each(|job| job.refused_since = None);
        self.forget_jam(context);
        self.reads.distrust_load();
        self.reads.sweep_by(context.now);
    }

    pub fn workers(&self) -> usize {
        self.rules.workers
    }

    pub fn is_needed(&self) -> bool {
        !self.jobs.is_empty() || self.line.status().is_some()
    }

    pub fn is_calling(&self) -> bool {
        self.watch.restarting
            || self.line.is_calling()
            || self.started().any(|job| job.phase == Phase::Sending)
    }

    /// The jobs, once it is checked that each has its mark and its one place, and no mark lacks one.
    #[cfg(test)]
    pub fn audit(&self) -> &BTreeMap<u64, Job> {
        let marked: BTreeMap<_, _> =
            self.jobs.values().map(|job| (job.node.clone(), job.id)).collect();
        assert_eq!(self.marks, marked, "refused means unchanged");
        let places = self.queue.len() + self.aborts.len() + self.started.len();
        assert_eq!(
            (places, marked.len()),
            (self.jobs.len(), self.jobs.len()),
            "accepted means finished"
        );
        &self.jobs
    }

    fn queue(&mut self, aborts: bool) -> &mut Queue<u64> {
        if aborts { &mut self.aborts } else { &mut self.queue }
    }

    fn started(&self) -> impl Iterator<Item = &Job> {
        self.started.iter().map(|id| &self.jobs[id])
    }

    fn job_of(&self, uuid: &str) -> Option<&Job> {
        self.jobs.get(self.marks.get(uuid)?)
    }

    pub fn done(&mut self, done: Done, context: &mut Context) {
        match done {
            Done::Polled { asked, wanted, saw_load, reading } => {
                self.polled(asked, &wanted, saw_load, reading, context)
            }
            Done::Swept { asked, reading } => self.swept(asked, reading, context),
            Done::Sent { job, result } => self.sent(job, &result, context),
            Done::Restarted(result) => self.restarted(&result, context),
        }
    }

    pub fn advance(&mut self, context: &mut Context) {
        let wants_reading = self.dispatch(context);
        self.read(wants_reading, context);
    }

    /// Answers a request whose reading, if it needs one, has been made.
    fn serve(&mut self, request: NodeRequest, requester: Requester, context: &mut Context) {
        let answer = match request {
            NodeRequest::List { filter, .. } => Ok(Reply::Nodes(self.list(&filter))),
            NodeRequest::Show { name } => self.show(&name).map(|node| Reply::Nodes(vec![node])),
            NodeRequest::Explain { name } => self.explain(&name, context).map(Reply::Explanation),
            NodeRequest::Submit(submission) => {
                self.admit(&submission, None, &requester.user, context).map(Reply::Results)
            }
            NodeRequest::Batches { limit } => self.list_batches(limit, context).map(Reply::Batches),
            NodeRequest::Batch { id, from, pending } => self
                .show_batch(id, from, pending, context)
                .map(|batch| Reply::Batch(Box::new(batch))),
            NodeRequest::Cancel { names } => {
                let results = self.cancel_nodes(&names, &requester.user, context);
                return context.answer_once_stored(requester, Reply::Results(results));
            }
            NodeRequest::Reset { names } => {
                let results = self.reset(&names, &requester.user, context);
                return context.answer_once_stored(requester, Reply::Results(results));
            }
            NodeRequest::CancelBatch { id } => {
                self.stop_batch(id, format!("cancelled by {}", requester.user), context);
                match self.show_batch(id, 0, true, context) {
                    Ok(batch) => {
                        return context
                            .answer_once_stored(requester, Reply::Batch(Box::new(batch)));
                    }
                    Err(failure) => Err(failure),
                }
            }
        };
        requester.answer(answer);
    }
}
