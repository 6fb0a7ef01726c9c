//! Giving each conductor's free slots to jobs and to the gate's callers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Nodes;
use crate::agent::turn::Turn;
use crate::limits;
use crate::node::Verb;
use crate::node::job::{Job, Next, Phase};
use crate::node::load::{Load, Tally};
use crate::node::ring::Desk;
use crate::time::Time;

/// Who waits for one conductor, oldest first.
#[derive(Default)]
struct Waiting {
    jobs: VecDeque<u64>,
    callers: VecDeque<u64>,
}

impl Nodes {
    fn cap(&self, desk: &Desk, now: Time) -> usize {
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

    fn count(&self, job: &Job, tally: &mut Tally) {
        let is_locked = self.fleet.find(&job.node).is_some_and(|it| it.node.reservation.is_some());
        // An abort that Ironic has only noted, for a step that cannot be broken off, holds nothing.
        if job.verb != Verb::Abort || !matches!(job.phase, Phase::Running { .. }) || is_locked {
            tally.started += 1;
            tally.out += usize::from(job.is_out());
            tally.calls += usize::from(job.phase == Phase::Sending);
            tally.locked_out += usize::from(!job.is_out() && is_locked);
        }
    }

    /// Moves every job that can move. Returns whether one is held up only by a stale reading.
    pub(super) fn dispatch(&mut self, turn: &mut Turn) -> bool {
        self.expire(turn);
        self.tend_line(turn);
        if self.jobs.is_empty() && !self.line.is_waiting() {
            return false;
        }
        // First the ends, so that the slots which they free go to the oldest jobs.
        let started: Vec<u64> = self.started.iter().copied().collect();
        let eager: Vec<_> =
            started.into_iter().filter_map(|id| Some((id, self.step(id, turn)?))).collect();
        if self.watch.restarting {
            return false;
        }
        let mut urgent = false;
        for aborts in [true, false] {
            let mut load = self.load_of(aborts, turn.now);
            for (id, next) in &eager {
                if self.jobs.get(id).is_some_and(|job| (job.verb == Verb::Abort) == aborts) {
                    urgent |= self.go_on(*id, next, &mut load, turn);
                }
            }
            urgent |= self.fill(aborts, &mut load, turn);
        }
        urgent
    }

    /// Sends the job if there is room. Returns whether it could go on with a fresh reading.
    fn go_on(&mut self, id: u64, next: &Next, load: &mut Load, turn: &mut Turn) -> bool {
        let Job { node, verb, .. } = &self.jobs[&id];
        let desk = self.fleet.desk(node);
        if !load.may_call(&desk) {
            return false;
        }
        let is_informed =
            *next == Next::Send && (*verb == Verb::Abort || self.reads.knows_load(turn.now));
        if is_informed && self.send(id, turn) {
            let tally = load.at(&desk);
            (tally.out, tally.calls) = (tally.out + 1, tally.calls + 1);
        }
        !is_informed
    }

    /// Takes jobs from their queue and callers from the line, in one pass over each.
    fn fill(&mut self, aborts: bool, load: &mut Load, turn: &mut Turn) -> bool {
        // An abort is how an operator ends the waits that keep a pause from completing.
        let hold = if aborts { turn.halt() } else { turn.hold() };
        let jobs = hold.is_none() && !self.queue(aborts).is_empty();
        // The gate's callers are not stored, so a store that fails does not hold them up.
        let callers = !aborts && self.line.is_waiting() && !turn.paused;
        if !(callers || jobs && load.has_worker())
            || !load.desks().any(|(at, _)| load.may_start(at))
        {
            return false;
        }
        if !aborts && !self.reads.knows_load(turn.now) {
            return true;
        }
        let mut waiting: BTreeMap<Desk, Waiting> = BTreeMap::new();
        // Jobs are numbered as they come.
        for job in self
            .jobs
            .values()
            .filter(|job| jobs && job.phase == Phase::Queued && (job.verb == Verb::Abort) == aborts)
        {
            waiting.entry(self.fleet.desk(&job.node)).or_default().jobs.push_back(job.id);
        }
        if callers {
            self.line.visit(|it| {
                waiting.entry(it.desk(&self.fleet)).or_default().callers.push_back(it.ticket)
            });
        }
        let (mut urgent, mut has_started, mut granted) = (false, false, BTreeSet::new());
        for (desk, Waiting { mut jobs, mut callers }) in waiting {
            while load.may_start(&desk) {
                // The next slot goes to the side that holds fewer.
                let Tally { gated, started, .. } = *load.at(&desk);
                let is_owed = gated < started || gated == started && self.line.goes_first;
                if !callers.is_empty() && (jobs.is_empty() || is_owed) {
                    let Some(ticket) = callers.pop_front().filter(|_| load.may_seat(&desk)) else {
                        break;
                    };
                    granted.insert(ticket);
                    load.at(&desk).gated += 1;
                    load.at(&desk).gate_calls += 1;
                    self.line.goes_first = false;
                } else {
                    let Some(id) = jobs.pop_front().filter(|_| load.may_call(&desk)) else { break };
                    self.line.goes_first |= !aborts;
                    urgent |= self.start(id, &desk, load, turn);
                    has_started = true;
                }
            }
            // A caller who needs room everywhere would never find it if each slot were refilled.
            if desk.is_none() && !callers.is_empty() {
                load.at(&desk).gated += 1;
            }
        }
        self.line.grant(&granted);
        if has_started {
            self.purge_queues();
        }
        urgent
    }

    fn start(&mut self, id: u64, desk: &Desk, load: &mut Load, turn: &mut Turn) -> bool {
        // The end of an earlier job may have stopped its batch.
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        job.phase = Phase::Ready { at: turn.now };
        self.started.insert(id);
        self.save(id, turn);
        let next = self.step(id, turn);
        let Some(job) = self.jobs.get(&id) else { return false };
        self.count(job, load.at(desk));
        next.is_some_and(|next| self.go_on(id, &next, load, turn))
    }
}
