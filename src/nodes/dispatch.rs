//! Giving each conductor's free slots to jobs and to the gate's callers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Nodes;
use super::line::only_waits;
use crate::engine::Context;
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::job::{Job, Next, Phase};
use crate::nodes::rules::load::{Load, Priority, Usage};
use crate::nodes::rules::ring::Placement;
use crate::time::Time;

/// Who waits for one conductor, oldest first.
#[derive(Default)]
struct Waiting {
    jobs: VecDeque<(u64, Option<Priority>)>,
    callers: VecDeque<(u64, Option<Priority>)>,
}

/// What one pass over the queue and the line has done.
#[derive(Default)]
struct Round {
    /// The tickets of the callers who get a slot.
    granted: BTreeSet<u64>,
    has_started_job: bool,
    wants_reading: bool,
}

fn priority_of(verb: Verb) -> Option<Priority> {
    verb.is_power().then_some(Priority::Power)
}

/// Removes the oldest entry that has this priority.
fn take_first(entries: &mut VecDeque<(u64, Option<Priority>)>, wanted: Priority) -> Option<u64> {
    let index = entries.iter().position(|(_, priority)| *priority == Some(wanted))?;
    entries.remove(index).map(|(number, _)| number)
}

impl Round {
    fn grant(&mut self, ticket: u64, priority: Option<Priority>, tally: &mut Usage) {
        self.granted.insert(ticket);
        tally.gated += 1;
        tally.gate_calls += 1;
        if priority.is_some() {
            tally.priority_started += 1;
            tally.priority_out += 1;
        }
    }
}

impl Nodes {
    fn cap(&self, desk: &Placement, now: Time) -> usize {
        let full = self.rules.cap();
        self.paces.get(desk).map_or(full, |pace| pace.cap(full, 2 * self.rules.poll_interval, now))
    }

    /// The busy nodes that neither a job nor the gate has made so.
    pub(super) fn others(&self) -> impl Iterator<Item = &String> {
        let gated: BTreeSet<&String> = self.line.nodes().collect();
        self.fleet.busy().map(|node| &node.uuid).filter(move |uuid| {
            !gated.contains(uuid) && !self.job_of(uuid).is_some_and(Job::is_out)
        })
    }

    /// The work in the ordinary lane, or in that of the aborts.
    pub(super) fn load_of(&self, aborts: bool, now: Time) -> Load {
        let mut load = match aborts {
            true => Load::new(&self.fleet.ring, 1, |_| limits::ABORTS_IN_FLIGHT),
            false => Load::new(&self.fleet.ring, self.rules.workers, |desk| self.cap(desk, now)),
        };
        if !aborts {
            self.others().for_each(|uuid| load.at(&self.fleet.desk(uuid)).others += 1);
            self.line.count(&self.fleet, &mut load);
        }
        for job in self.started().filter(|job| (job.verb == Verb::Abort) == aborts) {
            self.count(job, load.at(&self.fleet.desk(&job.node)));
        }
        load
    }

    fn count(&self, job: &Job, tally: &mut Usage) {
        let is_locked = self.fleet.find(&job.node).is_some_and(|it| it.node.reservation.is_some());
        // An abort that Ironic has only noted, for a step that cannot be broken off, holds nothing.
        if job.verb != Verb::Abort || !matches!(job.phase, Phase::Running { .. }) || is_locked {
            tally.started += 1;
            tally.out += usize::from(job.is_out());
            tally.calls += usize::from(job.phase == Phase::Sending);
            let is_locked_out = !job.is_out() && is_locked;
            tally.locked_out += usize::from(is_locked_out);
            if priority_of(job.verb).is_some() {
                let stands_aside = is_locked_out && tally.locked_out <= limits::LOCK_WAITERS;
                tally.priority_started += usize::from(!stands_aside);
                tally.priority_out += usize::from(job.is_out());
            } else if let Phase::Running { at } = job.phase {
                tally.waiting += usize::from(only_waits(&self.fleet, &job.node, at));
            }
        }
    }

    /// Moves every job that can move. Returns whether one is held up only by a stale reading.
    pub(super) fn dispatch(&mut self, context: &mut Context) -> bool {
        self.expire(context);
        self.tend_line(context);
        if self.jobs.is_empty() && !self.line.is_waiting() {
            return false;
        }
        // First the ends, so that the slots which they free go to the oldest jobs.
        let started: Vec<u64> = self.started.iter().copied().collect();
        let eager: Vec<_> =
            started.into_iter().filter_map(|id| Some((id, self.step(id, context)?))).collect();
        if self.watch.restarting {
            return false;
        }
        let mut urgent = false;
        for aborts in [true, false] {
            let mut load = self.load_of(aborts, context.now);
            for (id, next) in &eager {
                if self.jobs.get(id).is_some_and(|job| (job.verb == Verb::Abort) == aborts) {
                    urgent |= self.go_on(*id, next, &mut load, context);
                }
            }
            urgent |= self.fill(aborts, &mut load, context);
        }
        urgent
    }

    /// Sends the job if there is room. Returns whether it could go on with a fresh reading.
    fn go_on(&mut self, id: u64, next: &Next, load: &mut Load, context: &mut Context) -> bool {
        let Job { node, verb, .. } = &self.jobs[&id];
        let desk = self.fleet.desk(node);
        let priority = priority_of(*verb);
        if !load.may_call(&desk, priority) {
            return false;
        }
        let is_informed =
            *next == Next::Send && (*verb == Verb::Abort || self.reads.knows_load(context.now));
        if is_informed && self.send(id, context) {
            let tally = load.at(&desk);
            tally.out += 1;
            tally.calls += 1;
            tally.priority_out += usize::from(priority.is_some());
        }
        !is_informed
    }

    /// Takes jobs from their queue and callers from the line, in one pass over each.
    fn fill(&mut self, aborts: bool, load: &mut Load, context: &mut Context) -> bool {
        // An abort is how an operator ends the waits that keep a pause from completing.
        let hold = if aborts { context.halt() } else { context.hold() };
        let jobs = hold.is_none() && !self.queue(aborts).is_empty();
        // The gate's callers are not stored, so a store that fails does not hold them up.
        let callers = !aborts && self.line.is_waiting() && !context.paused;
        if !(callers || jobs && load.has_worker()) {
            return false;
        }
        let has_slot = load.desks().any(|(desk, _)| load.may_start(desk));
        if !has_slot && (aborts || !self.may_any_pass(load)) {
            return false;
        }
        if !aborts && !self.reads.knows_load(context.now) {
            return true;
        }
        let mut waiting: BTreeMap<Placement, Waiting> = BTreeMap::new();
        // Jobs are numbered as they come.
        for job in self
            .jobs
            .values()
            .filter(|job| jobs && job.phase == Phase::Queued && (job.verb == Verb::Abort) == aborts)
        {
            let entry = (job.id, priority_of(job.verb));
            waiting.entry(self.fleet.desk(&job.node)).or_default().jobs.push_back(entry);
        }
        if callers {
            self.line.visit(|caller| {
                let entry = (caller.ticket, caller.priority);
                waiting.entry(caller.desk(&self.fleet)).or_default().callers.push_back(entry);
            });
        }
        let mut round = Round::default();
        for (desk, waiting) in &mut waiting {
            self.fill_share(desk, waiting, load, &mut round, context);
        }
        for (desk, Waiting { mut jobs, mut callers }) in waiting {
            while load.may_start(&desk) {
                // The next slot goes to the side that holds fewer, if it can use one now.
                let Usage { gated, started, .. } = *load.at(&desk);
                let is_owed = gated < started || gated == started && self.line.goes_first;
                let may_call = !jobs.is_empty() && load.may_call(&desk, None);
                if (is_owed || !may_call)
                    && load.may_seat(&desk)
                    && let Some((ticket, priority)) = callers.pop_front()
                {
                    round.grant(ticket, priority, load.at(&desk));
                    self.line.goes_first = false;
                } else if may_call && let Some((id, _)) = jobs.pop_front() {
                    self.line.goes_first |= !aborts;
                    self.start(id, &desk, load, &mut round, context);
                } else {
                    break;
                }
            }
            // A caller who needs room everywhere would never find it if each slot were refilled.
            if desk.is_none() && !callers.is_empty() {
                load.at(&desk).gated += 1;
            }
        }
        self.line.grant(&round.granted);
        if round.has_started_job {
            self.purge_queues();
        }
        round.wants_reading
    }

    /// Whether some share is open, and work with a priority waits.
    fn may_any_pass(&self, load: &Load) -> bool {
        let is_queued_power = |job: &Job| job.phase == Phase::Queued && job.verb.is_power();
        load.desks().any(|(desk, _)| load.may_pass(desk))
            && (self.line.has_priority_caller() || self.jobs.values().any(is_queued_power))
    }

    /// Starts power changes, and then tear-downs, ahead of older work while the share has room.
    fn fill_share(
        &mut self,
        desk: &Placement,
        waiting: &mut Waiting,
        load: &mut Load,
        round: &mut Round,
        context: &mut Context,
    ) {
        for priority in [Priority::Power, Priority::TearDown] {
            while load.may_pass(desk) {
                if load.may_seat(desk)
                    && let Some(ticket) = take_first(&mut waiting.callers, priority)
                {
                    round.grant(ticket, Some(priority), load.at(desk));
                } else if load.may_call(desk, Some(priority))
                    && let Some(id) = take_first(&mut waiting.jobs, priority)
                {
                    self.start(id, desk, load, round, context);
                } else {
                    break;
                }
            }
        }
    }

    fn start(
        &mut self,
        id: u64,
        desk: &Placement,
        load: &mut Load,
        round: &mut Round,
        context: &mut Context,
    ) {
        round.has_started_job = true;
        // The end of an earlier job may have stopped its batch.
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.phase = Phase::Ready { at: context.now };
        self.started.insert(id);
        self.save(id, context);
        let next = self.step(id, context);
        let Some(job) = self.jobs.get(&id) else { return };
        self.count(job, load.at(desk));
        if let Some(next) = next {
            round.wants_reading |= self.go_on(id, &next, load, context);
        }
    }
}
