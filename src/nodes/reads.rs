//! When Ironic is read, and what a reading changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::fleet::Age;
use super::waiters::{Waiter, names, wants_image};
use super::{Done, Nodes};
use crate::api::NodeRequest;
use crate::engine::{Context, PoolKind};
use crate::limits;
use crate::nodes::ironic::{ReadError, Reading, Wanted};
use crate::nodes::rules::Verb;
use crate::nodes::rules::cadence::PollSchedule;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::ring::Scope;
use crate::time::Time;

#[derive(Default)]
pub struct Reads {
    polling: bool,
    pub cadence: PollSchedule,
    /// Until when the count of other clients' work can be trusted.
    load_fresh_until: Option<Time>,
    sweeping: bool,
    next_sweep: Time,
    pub last_sweep: Option<Time>,
    /// Kept apart, since a fleet can be too much for a server that still answers a poll.
    polls: Health,
    sweeps: Health,
    /// One at most for each client of the control socket.
    pub waiters: Vec<Waiter>,
}

impl Reads {
    pub fn sweep_by(&mut self, time: Time) {
        self.next_sweep = self.next_sweep.min(time);
    }

    pub fn knows_load(&self, now: Time) -> bool {
        self.load_fresh_until.is_some_and(|until| now <= until)
    }

    pub fn distrust_load(&mut self) {
        self.load_fresh_until = None;
    }

    pub fn error(&self) -> Option<&ReadError> {
        self.sweeps.error.as_ref().or(self.polls.error.as_ref())
    }

    /// Logs a change only, so that a long outage takes two lines.
    fn note(&mut self, is_sweep: bool, fault: Option<&ReadError>, now: Time) {
        let was_failing = self.error().is_some();
        let health = if is_sweep { &mut self.sweeps } else { &mut self.polls };
        let failures = fault.map_or(0, |_| health.failures.saturating_add(1));
        *health = Health { error: fault.cloned(), failures };
        // With no work left, no poll would ever clear its error, so a sweep does.
        match (is_sweep, fault) {
            (true, None) => self.polls = Health::default(),
            (false, Some(_)) => self.sweep_by(now + limits::RETRY_DELAY),
            _ => {}
        }
        match (self.error(), was_failing) {
            (Some(error), false) => {
                log::warn!("Ironic cannot be read, and will be tried again: {error}")
            }
            (None, true) => log::info!("Ironic answers again"),
            _ => {}
        }
    }
}

#[derive(Default)]
struct Health {
    error: Option<ReadError>,
    /// Failed readings in a row.
    failures: u32,
}

impl Health {
    fn backoff(&self, step: Duration) -> Duration {
        step.saturating_mul(self.failures).min(limits::RETRY_DELAY)
    }
}

impl Nodes {
    /// Starts the readings that are due. `urgent`: a job could go on, were its reading fresh.
    pub(super) fn read(&mut self, urgent: bool, context: &mut Context) {
        self.release_impatient(context);
        if context.stopping {
            return;
        }
        if !self.reads.sweeping
            && (self.reads.waiters.iter().any(Waiter::wants_fleet)
                || context.is_due(self.reads.next_sweep))
        {
            self.sweep(context);
        }
        let is_unstoppable = |job: &Job| !job.can_cancel() || job.verb == Verb::Abort;
        let has_work = self.started().any(is_unstoppable)
            || self.line.in_flight() > 0
            || !self.jobs.is_empty() && context.hold().is_none()
            || self.line.is_waiting() && !context.paused;
        // Only our own jobs' ends can be foreseen.
        let is_ours =
            self.line.in_flight() == 0 && !self.line.is_waiting() && self.others().next().is_none();
        let (cadence, interval) = (&self.reads.cadence, self.rules.poll_interval);
        let first_end = cadence.first_end(self.started()).filter(|_| is_ours);
        let due = cadence
            .next(first_end, interval)
            .max(cadence.last + self.reads.polls.backoff(interval));
        let is_awaited = self.reads.waiters.iter().any(|waiter| !waiter.wants_fleet());
        if !self.reads.polling
            && (is_awaited
                || urgent && self.reads.polls.error.is_none()
                || has_work && context.is_due(due))
        {
            self.poll(has_work, context);
        }
    }

    fn sweep(&mut self, context: &mut Context) {
        self.reads.sweeping = true;
        self.reads.next_sweep = context.now + self.rules.sweep_interval;
        let (ironic, asked) = (Arc::clone(&self.ironic), context.now);
        let (rules, memory) = (Arc::clone(&self.rules), self.memory(true, context.now));
        let refused = self.watch.refused_node().map(String::from);
        self.outbox.push(crate::engine::Step::read(
            PoolKind::NodeWatch,
            move || ironic.sweep(&rules.scope, &memory, refused.as_deref()),
            move |reading| Done::Swept { asked, reading },
        ));
    }

    fn poll(&mut self, has_work: bool, context: &mut Context) {
        self.reads.polling = true;
        self.reads.cadence.polled(self.rules.poll_interval, context.now);
        let requests = || self.reads.waiters.iter().map(|waiter| &waiter.request);
        let ours: Vec<_> = self.started().map(|job| &job.node).chain(self.line.nodes()).collect();
        // A power action does not show in the order of the listing, and may be what holds us up.
        let powering = self
            .fleet
            .busy()
            .filter(|node| node.target_power_state.is_some() && has_work)
            .map(|node| &node.uuid);
        let saw_load =
            has_work || requests().any(|request| matches!(request, NodeRequest::Submit(_)));
        let asked_for = || ours.iter().copied().chain(requests().flat_map(names));
        let load = ours.len() + self.others().count();
        let wanted = Wanted {
            nodes: asked_for().chain(powering.take(self.rules.cap())).cloned().collect(),
            unplaced: asked_for().filter(|name| self.fleet.is_unplaced(name)).cloned().collect(),
            latest: if saw_load { limits::POLL_NODES.max(2 * load) } else { 0 },
            with_image: requests().any(wants_image),
            with_ring: saw_load && self.wants_ring(context.now),
            // One node costs the server about as much as fifty in a list.
            singly: 4 + self.fleet.kept().len() / 50,
        };
        let memory = self.memory(wanted.nodes.len() > wanted.singly, context.now);
        let (ironic, rules) = (Arc::clone(&self.ironic), Arc::clone(&self.rules));
        let (asked, names) = (context.now, wanted.nodes.clone());
        let done = move |reading| Done::Polled { asked, wanted: names, saw_load, reading };
        self.outbox.push(crate::engine::Step::read(
            PoolKind::NodeWatch,
            move || ironic.poll(&rules.scope, &memory, &wanted),
            done,
        ));
    }

    pub(super) fn polled(
        &mut self,
        asked: Time,
        wanted: &BTreeSet<String>,
        saw_load: bool,
        reading: Result<Reading, ReadError>,
        context: &mut Context,
    ) {
        self.reads.polling = false;
        self.reads.note(false, reading.as_ref().err(), context.now);
        if let Ok(mut reading) = reading {
            let fresh_until = context.now + self.rules.poll_interval;
            self.fleet.set_gone(std::mem::take(&mut reading.missing), Age { asked, fresh_until });
            reading
                .ring
                .take()
                .into_iter()
                .for_each(|ring| self.note_ring(ring, asked, false, context));
            self.absorb(reading, asked, wanted, context);
            self.reads.load_fresh_until =
                saw_load.then_some(fresh_until).or(self.reads.load_fresh_until);
        }
        self.release_waiters(asked, false, self.reads.polls.error.clone(), context);
    }

    pub(super) fn swept(
        &mut self,
        asked: Time,
        reading: Result<Reading, ReadError>,
        context: &mut Context,
    ) {
        self.reads.sweeping = false;
        self.reads.note(true, reading.as_ref().err(), context.now);
        if let Ok(mut reading) = reading {
            let conductors = std::mem::take(&mut reading.conductors);
            reading
                .ring
                .take()
                .into_iter()
                .for_each(|ring| self.note_ring(ring, asked, true, context));
            self.fleet.note_dead(&reading.nodes, &conductors.dead);
            self.fleet.note_steps(std::mem::take(&mut reading.steps), asked);
            self.absorb(reading, asked, &BTreeSet::new(), context);
            let gated: BTreeSet<&str> = self.line.nodes().map(String::as_str).collect();
            self.fleet
                .drop_unlisted(asked, |uuid| self.marks.contains_key(uuid) || gated.contains(uuid));
            if matches!(self.fleet.scope, Scope::Shard(_)) {
                // The other shards' work has just been forgotten.
                self.reads.distrust_load();
            }
            self.reads.last_sweep = Some(context.now);
            self.review(conductors, asked, context);
        } else {
            self.reads.sweep_by(context.now + self.reads.sweeps.backoff(self.rules.poll_interval));
        }
        self.release_waiters(asked, true, self.reads.sweeps.error.clone(), context);
    }

    fn absorb(
        &mut self,
        reading: Reading,
        asked: Time,
        wanted: &BTreeSet<String>,
        context: &mut Context,
    ) {
        self.fleet.version = reading.version;
        self.fleet.access = reading.access.or(self.fleet.access.take());
        self.fleet.clocks = reading.date.map(|date| (date, context.now)).or(self.fleet.clocks);
        let refused = self.find_refusals(&reading.nodes, context.now);
        for node in reading.nodes {
            let is_wanted = [&node.uuid, node.label(), &node.uuid.to_uppercase()]
                .into_iter()
                .any(|name: &str| wanted.contains(name));
            let age = Age {
                asked,
                fresh_until: if is_wanted { context.now } else { asked } + self.rules.poll_interval,
            };
            let uuid = node.uuid.clone();
            let old = self.fleet.update(node, age, &self.rules.watchdog);
            self.note_trouble(&uuid, asked, old.and_then(|old| Some(*old.trouble?)), context);
        }
        refused.into_iter().for_each(|uuid| self.note_refusal(uuid, context.now));
    }
}
