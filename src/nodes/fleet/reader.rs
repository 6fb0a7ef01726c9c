//! When Ironic is read, and what each reading asks for.

use std::sync::Arc;
use std::time::Duration;

use super::read::{Poll, Read};
use crate::engine::{Context, Outage, PoolKind, Step};
use crate::limits;
use crate::model::Verb;
use crate::nodes::Done;
use crate::nodes::ironic::{Ironic, Memory, ReadError, Wanted};
use crate::nodes::request::waiters::Waiters;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::schedule::PollSchedule;
use crate::nodes::view::View;
use crate::time::Time;

pub struct NodeReader {
    is_polling: bool,
    schedule: PollSchedule,
    /// Until when the count of other clients' work can be trusted.
    load_fresh_until: Option<Time>,
    /// A node that every poll asks for.
    witness: Option<String>,
    is_sweeping: bool,
    next_sweep: Time,
    last_sweep: Option<Time>,
    /// Failures of polls and of sweeps are tracked separately: a server may answer polls, and still
    /// fail to list the whole fleet.
    polls: Outage<ReadError>,
    sweeps: Outage<ReadError>,
}

impl NodeReader {
    pub fn new() -> Self {
        Self {
            is_polling: false,
            schedule: PollSchedule::default(),
            load_fresh_until: None,
            witness: None,
            is_sweeping: false,
            next_sweep: Time::default(),
            last_sweep: None,
            polls: Outage::of("polling Ironic"),
            sweeps: Outage::of("reading the fleet from Ironic"),
        }
    }

    pub fn sweep_by(&mut self, time: impl Into<Option<Time>>) {
        if let Some(time) = time.into() {
            self.next_sweep = self.next_sweep.min(time);
        }
    }

    pub fn last_sweep(&self) -> Option<Time> {
        self.last_sweep
    }

    pub fn error(&self) -> Option<&ReadError> {
        self.sweeps.error().or(self.polls.error())
    }

    pub fn knows_load(&self, now: Time) -> bool {
        self.load_fresh_until.is_some_and(|until| now <= until)
    }

    pub fn distrust_load(&mut self) {
        self.load_fresh_until = None;
    }

    pub fn always_poll(&mut self, uuid: Option<&str>) {
        self.witness = uuid.map(Into::into);
    }

    /// Takes in that a reading has ended, and is of no use.
    pub fn discard(&mut self, read: &Read) {
        if read.is_sweep() {
            self.is_sweeping = false;
        } else {
            self.is_polling = false;
        }
    }

    /// Starts a sweep if one is due. `refused` is a node whose conductor has to be asked for.
    pub fn sweep(
        &mut self,
        view: View<'_>,
        ironic: &Arc<Ironic>,
        waiters: &Waiters,
        refused: Option<&str>,
        context: &mut Context,
    ) -> Option<Step<Done>> {
        if self.is_sweeping || !(waiters.want_fleet() || context.is_due(self.next_sweep)) {
            return None;
        }
        self.is_sweeping = true;
        self.next_sweep = context.now + view.settings.sweep_interval;
        let (ironic, scope) = (Arc::clone(ironic), view.settings.scope.clone());
        let (memory, refused) = (memory(view, usize::MAX, context.now), refused.map(String::from));
        let read = Read { asked: context.now, poll: None };
        let sweep = move || ironic.sweep(&scope, &memory, refused.as_deref()).map(Box::new);
        Some(Step::read(PoolKind::NodeWatch, sweep, |reading| Done::Read(read, reading)))
    }

    /// Starts a poll if one is due. `is_urgent`: some work could go ahead, were its reading fresh.
    pub fn poll(
        &mut self,
        view: View<'_>,
        ironic: &Arc<Ironic>,
        waiters: &Waiters,
        has_work: bool,
        is_urgent: bool,
        context: &mut Context,
    ) -> Option<Step<Done>> {
        if self.is_polling {
            return None;
        }
        let interval = view.settings.poll_interval;
        let retry_at = self.schedule.last + self.polls.backoff(interval);
        let is_due = waiters.want_nodes()
            || is_urgent && self.polls.error().is_none()
            || has_work
                && context.is_due(self.schedule.next(view.next_end(), interval).max(retry_at));
        if !is_due {
            return None;
        }
        self.is_polling = true;
        self.schedule.polled(interval, context.now);
        let mut wanted = wanted(view, waiters, has_work, context.now);
        wanted.nodes.extend(self.witness.clone());
        let is_listing = wanted.nodes.len() > wanted.singly;
        let memory = memory(view, if is_listing { usize::MAX } else { 0 }, context.now);
        let poll = Poll { names: wanted.nodes.clone(), sees_load: wanted.latest > 0 };
        let read = Read { asked: context.now, poll: Some(poll) };
        let (ironic, scope) = (Arc::clone(ironic), view.settings.scope.clone());
        let poll = move || ironic.poll(&scope, &memory, &wanted).map(Box::new);
        Some(Step::read(PoolKind::NodeWatch, poll, |reading| Done::Read(read, reading)))
    }

    /// Takes in how a reading went.
    pub fn finish(
        &mut self,
        read: &Read,
        error: Option<&ReadError>,
        poll_interval: Duration,
        now: Time,
    ) {
        match &read.poll {
            Some(poll) => {
                self.is_polling = false;
                self.polls.note(error.cloned());
                if error.is_some() {
                    self.sweep_by(now + limits::RETRY_DELAY);
                } else if poll.sees_load {
                    self.load_fresh_until = Some(now + poll_interval);
                }
            }
            None => {
                self.is_sweeping = false;
                self.sweeps.note(error.cloned());
                if error.is_some() {
                    self.sweep_by(now + self.sweeps.backoff(poll_interval));
                } else {
                    self.last_sweep = Some(now);
                    // With no work left, no poll would ever clear its error.
                    self.polls.note(None);
                }
            }
        }
    }
}

/// What a reading may reuse, with `most_nodes` of the nodes at most.
fn memory(view: View<'_>, most_nodes: usize, now: Time) -> Memory {
    Memory {
        nodes: view.cache.kept().take(most_nodes).map(|cached| Arc::clone(&cached.node)).collect(),
        ring: view.conductors.ring().clone(),
        is_placed: view.conductors.are_nodes_placed(now),
        access: view.cache.known_access().cloned(),
    }
}

/// Whether the job deploys an image that the agent has not read. The poll that shows its end then
/// has to include `instance_info`.
fn deploys_unread_image(job: &Job) -> bool {
    job.verb == Verb::Deploy && job.image.is_none() && job.is_sent()
}

fn wanted(view: View<'_>, waiters: &Waiters, has_work: bool, now: Time) -> Wanted {
    let ours: Vec<&str> =
        view.jobs.started().map(|job| &*job.node).chain(view.gate.nodes()).collect();
    let named = || {
        ours.iter()
            .copied()
            .chain(view.machines.watched())
            .chain(view.lives.unread())
            .chain(waiters.names())
    };
    // The listing is sorted by `provision_updated_at`, which a power change leaves as it is. So ask
    // for those nodes by name, since they may hold the slots that our work waits for.
    let powering = view.cache.busy().filter(|node| has_work && node.target_power_state.is_some());
    let powering = powering.map(|node| &*node.uuid).take(view.settings.cap());
    let sees_load = has_work || waiters.want_load();
    let load = ours.len() + view.others().count();
    let is_unplaced = |name: &&str| view.conductors.is_unplaced(view.cache, name);
    Wanted {
        nodes: named().chain(powering).map(String::from).collect(),
        unplaced: named().filter(is_unplaced).map(String::from).collect(),
        latest: if sees_load { limits::POLL_NODES.max(2 * load) } else { 0 },
        with_image: waiters.want_image()
            || view.jobs.started().any(|job| job.wants_image() || deploys_unread_image(job)),
        with_ring: sees_load && view.conductors.wants_ring(view.settings, now),
        // One node costs the server about as much as fifty in a list.
        singly: 4 + view.cache.kept().len() / 50,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::call::Fault;

    const INTERVAL: Duration = Duration::from_secs(1);

    fn poll_of_load(asked: Time) -> Read {
        Read { asked, poll: Some(Poll { names: [].into(), sees_load: true }) }
    }

    #[test]
    fn we_never_flood_the_conductor_the_load_is_known_only_just_after_a_poll_that_shows_it() {
        let (mut reader, now) = (NodeReader::new(), Time::default());
        let error = ReadError::Fault(Fault::Lost("no answer".into()));
        reader.finish(&poll_of_load(now), Some(&error), INTERVAL, now);
        reader.finish(&Read::poll_for_test(now), None, INTERVAL, now);
        assert!(!reader.knows_load(now));
        reader.finish(&poll_of_load(now), None, INTERVAL, now);
        assert!(reader.knows_load(now + INTERVAL));
        assert!(!reader.knows_load(now + 2 * INTERVAL));
    }

    #[test]
    fn good_news_is_true_only_a_good_sweep_ends_the_error_of_a_failed_one() {
        let (mut reader, now) = (NodeReader::new(), Time::default());
        let error = ReadError::Fault(Fault::Lost("no answer".into()));
        let sweep = Read { asked: now, poll: None };
        reader.finish(&sweep, Some(&error), INTERVAL, now);
        reader.finish(&poll_of_load(now), None, INTERVAL, now);
        assert_eq!((reader.error(), reader.last_sweep()), (Some(&error), None));
        reader.finish(&sweep, None, INTERVAL, now);
        assert_eq!((reader.error(), reader.last_sweep()), (None, Some(now)));
    }
}
