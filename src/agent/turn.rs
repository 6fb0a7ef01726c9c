//! What both lanes share while an event is handled: the time, the store, and all that has to wait
//! for the commit.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::Event;
use crate::api::{Answer, Failure, Reply};
use crate::budget::Breaker;
use crate::call::{CallResult, Fault, request_id};
use crate::limits::COMMIT_DELAY;
use crate::router::record::Record;
use crate::store::{self, Entry, Kind, Store};
use crate::time::Time;

/// A set of threads. The watch crews read, so that a full lane never blinds the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Crew {
    Nodes,
    NodeWatch,
    Routers,
    RouterWatch,
    Lease,
}

impl Crew {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nodes => "nodes",
            Self::NodeWatch => "node-watch",
            Self::Routers => "routers",
            Self::RouterWatch => "router-watch",
            Self::Lease => "lease",
        }
    }
}

/// One bounded piece of I/O. Run or abandoned, it yields exactly one event.
pub struct Step {
    pub crew: Crew,
    pub(super) changes: bool,
    work: Box<dyn FnOnce(Option<Fault>) -> Event + Send>,
}

impl Step {
    pub fn run(self) -> Event {
        (self.work)(None)
    }

    pub fn abandon(self, why: &str) -> Event {
        (self.work)(Some(Fault::NotSent(why.into())))
    }
}

/// Someone who waits for an answer.
pub struct Asker {
    pub user: String,
    reply: Sender<Answer>,
}

impl Asker {
    pub fn new(user: impl Into<String>) -> (Self, Receiver<Answer>) {
        let (reply, answer) = bounded(1);
        (Self { user: user.into(), reply }, answer)
    }

    /// Never blocks: there is room for the one answer, and a caller who has gone needs none.
    pub fn answer(self, answer: Answer) {
        let _ = self.reply.try_send(answer);
    }
}

/// Counts of events, by the metric's name and labels.
pub type Counters = BTreeMap<(&'static str, String), u64>;

pub struct Turn {
    pub now: Time,
    pub store: Store,
    pub random: fastrand::Rng,
    pub counters: Counters,
    pub dry_run: bool,
    pub paused: bool,
    pub stopping: bool,
    pub store_error: Option<String>,
    /// Why the last admission could not be stored. Smaller writes may still succeed.
    pub admission_error: Option<String>,
    pub wake: Option<Time>,
    /// While the agent holds a lease, the routers whose records etcd has yet to hear of.
    pub unshared: Option<BTreeSet<String>>,
    next_commit: Time,
    steps: Vec<Step>,
    replies: Vec<(Asker, Reply)>,
}

impl Turn {
    pub fn new(store: Store, dry_run: bool, seed: u64, now: Time) -> Result<Self, store::Error> {
        let paused = store.get(Kind::Agent, "paused")?.unwrap_or(false);
        let (counters, stopping, store_error, wake, steps, replies) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Ok(Self {
            now,
            store,
            random,
            counters,
            dry_run,
            paused,
            stopping,
            store_error,
            admission_error: None,
            wake,
            unshared: None,
            next_commit: now,
            steps,
            replies,
        })
    }

    /// No two events share a moment, so that "read after the call" can be told from times alone.
    pub fn tick(&mut self, now: Time) {
        self.now = now.max(self.now + std::time::Duration::from_micros(1));
    }

    /// Whether `time` has come. If not, the agent wakes when it does.
    pub fn is_due(&mut self, time: Time) -> bool {
        if time > self.now {
            self.wake_by(time);
        }
        time <= self.now
    }

    fn wake_by(&mut self, time: Time) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }

    /// Why nothing may be changed, a pause aside.
    pub fn halt(&self) -> Option<&'static str> {
        let reasons = [
            (self.dry_run, "dry run"),
            (self.stopping, "stopping"),
            (self.store_error.is_some(), "the state cannot be written"),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// Why nothing may be changed.
    pub fn hold(&self) -> Option<&'static str> {
        self.halt().or(self.paused.then_some("paused"))
    }

    pub fn read<T, E: From<Fault>>(
        &mut self,
        crew: Crew,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
        done: impl FnOnce(Result<T, E>) -> Event + Send + 'static,
    ) {
        let run = || {
            catch_unwind(AssertUnwindSafe(work))
                .unwrap_or(Err(Fault::Lost("an internal error; see the log".into()).into()))
        };
        self.steps.push(Step {
            crew,
            changes: false,
            work: Box::new(|fault| done(fault.map_or_else(run, |fault| Err(fault.into())))),
        });
    }

    /// Like [`Self::read`], but it runs only if this turn's records reach the disk.
    pub fn change(
        &mut self,
        crew: Crew,
        work: impl FnOnce() -> CallResult + Send + 'static,
        done: impl FnOnce(CallResult) -> Event + Send + 'static,
    ) {
        self.read(crew, work, done);
        self.steps.last_mut().into_iter().for_each(|step| step.changes = true);
    }

    /// Stores a router's record, or with `None` removes it.
    pub fn save_router(&mut self, name: &str, record: Option<&Record>) {
        match record {
            Some(record) => self.store.put(Kind::Router, name, record),
            None => self.store.remove(Kind::Router, name),
        }
        self.share(name);
    }

    pub fn share(&mut self, name: &str) {
        self.unshared.iter_mut().for_each(|names| names.extend([name.to_owned()]));
    }

    pub fn answer_once_stored(&mut self, asker: Asker, reply: Reply) {
        self.replies.push((asker, reply));
    }

    pub fn count(&mut self, metric: &'static str, labels: String) {
        *self.counters.entry((metric, labels)).or_default() += 1;
    }

    pub fn note(
        &mut self,
        subject: &str,
        id: Option<&str>,
        actor: &str,
        event: &str,
        detail: &str,
        request_id: Option<&str>,
    ) {
        let [subject, actor, event, detail] =
            [subject, actor, event, detail].map(crate::text::brief);
        let (id, request_id) = (id.map(Into::into), request_id.map(Into::into));
        self.store.note(Entry { at: self.now, subject, id, actor, event, detail, request_id });
    }

    pub fn note_call(&mut self, subject: &str, id: Option<&str>, call: &str, result: &CallResult) {
        let answer = result.as_ref().map_or_else(Fault::to_string, |_| "accepted".into());
        self.note(subject, id, "agent", "call", &format!("{call}: {answer}"), request_id(result));
    }

    /// Stores and reports a change of a lane's breaker.
    pub fn switch_breaker(
        &mut self,
        lane: &str,
        breaker: &mut Breaker,
        next: Breaker,
        failing: usize,
    ) {
        if next.is_open() != breaker.is_open() {
            let change = if next.is_open() { "opened" } else { "closed" };
            log::warn!("the {lane} breaker has {change}, with {failing} failing");
            self.note(
                "agent",
                None,
                "agent",
                "breaker",
                &format!("{lane} breaker {change}, with {failing} failing"),
                None,
            );
        }
        if next != *breaker {
            self.store.put(Kind::Agent, &format!("{lane}_breaker"), &next);
            *breaker = next;
        }
    }

    /// Commits now. While that fails, nothing is changed anywhere.
    pub fn commit(&mut self) -> Result<(), Failure> {
        let error = self
            .store
            .commit()
            .err()
            .map(|error| format!("{error}; nothing is changed until it can be written"));
        match (&error, &self.store_error) {
            (Some(error), None) => log::error!("{error}"),
            (None, Some(_)) => log::info!("the state file can be written again"),
            _ => {}
        }
        if error.is_some() {
            // An empty commit would succeed and prove nothing.
            self.store.put(Kind::Agent, "last_write_failure", &self.now);
        }
        (self.store_error, self.next_commit) = (error, self.now + COMMIT_DELAY);
        self.store_error.clone().map_or(Ok(()), |error| Err(Failure::Failed(error)))
    }

    /// Commits and answers. Returns the steps to run, and those whose intent was not recorded.
    pub fn finish(&mut self) -> (Vec<Step>, Vec<Step>) {
        let was_failing = self.store_error.is_some();
        let due = match self.store.unsaved_since() {
            _ if was_failing && self.replies.is_empty() => Some(self.next_commit),
            _ if self.store.is_dirty() => Some(self.now),
            since => since.map(|since| since + COMMIT_DELAY),
        };
        if due.is_some_and(|due| self.is_due(due)) {
            match self.commit() {
                Err(_) => self.wake_by(self.next_commit),
                // What was held back may start now.
                Ok(()) if was_failing => self.wake_by(self.now),
                Ok(()) => {}
            }
        }
        for (asker, reply) in self.replies.drain(..) {
            let unstored =
                |error| Failure::Failed(format!("done, but a restart would undo it: {error}"));
            asker.answer(self.store_error.as_ref().map_or(Ok(reply), |error| Err(unstored(error))));
        }
        self.steps.drain(..).partition(|step| !step.changes || self.store_error.is_none())
    }
}
