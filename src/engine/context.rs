//! What both lanes share while an event is handled: the time, the store, and all that has to wait
//! for the commit.

use std::collections::BTreeMap;

use super::{Notice, Requester};
use crate::api::{Failure, Reply};
use crate::bounds::budget::Breaker;
use crate::limits::COMMIT_DELAY;
use crate::model::hold::Hold;
use crate::store::{self, Entry, Kind, Store};
use crate::text::one_line;
use crate::time::Time;

/// Counts of events, by the metric's name and labels.
pub type Counters = BTreeMap<(&'static str, String), u64>;

pub struct Context {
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
    next_commit: Time,
    replies: Vec<(Requester, Reply)>,
}

impl Context {
    pub fn new(store: Store, dry_run: bool, seed: u64, now: Time) -> Result<Self, store::Error> {
        let paused = store.get(Kind::Agent, "paused")?.unwrap_or(false);
        Ok(Self {
            now,
            store,
            random: fastrand::Rng::with_seed(seed),
            counters: Counters::new(),
            dry_run,
            paused,
            stopping: false,
            store_error: None,
            admission_error: None,
            wake: None,
            next_commit: now,
            replies: Vec::new(),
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

    /// Has the agent take another turn at once.
    pub fn wake_soon(&mut self) {
        self.wake_by(self.now);
    }

    fn wake_by(&mut self, time: Time) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }

    /// The first reason why nothing may be changed. A pause is listed last so that it never hides
    /// another hold, since some work may continue during a pause.
    pub fn held(&self) -> Option<Hold> {
        self.holds().next()
    }

    pub fn holds(&self) -> impl Iterator<Item = Hold> + use<> {
        let holds = [
            (self.dry_run, Hold::DryRun),
            (self.stopping, Hold::Stopping),
            (self.store_error.is_some(), Hold::StoreFailing),
            (self.paused, Hold::Paused),
        ];
        holds.into_iter().filter_map(|(applies, hold)| applies.then_some(hold))
    }

    /// Enters `notice` in the history, and logs and counts it if it asks for that.
    pub fn record(&mut self, notice: Notice<'_>) {
        let Notice { subject, id, actor, reason, event, detail, request_id, log, counter } = notice;
        let [subject, actor, event, detail] = [subject, actor, event, &detail].map(one_line);
        if let Some(level) = log {
            let colon = if detail.is_empty() { "" } else { ": " };
            log::log!(level, "{subject}: {event}{colon}{detail}");
        }
        if let Some((metric, labels)) = counter {
            self.count(metric, labels);
        }
        let (id, request_id) = (id.map(Into::into), request_id.map(Into::into));
        let reason = reason.map(one_line);
        self.store.note(Entry {
            at: self.now,
            subject,
            id,
            actor,
            reason,
            event,
            detail,
            request_id,
        });
    }

    /// A context with an empty store in memory.
    #[cfg(test)]
    pub fn for_test() -> Self {
        Self::new(Store::in_memory().unwrap(), false, 0, Time::default()).unwrap()
    }

    /// Records that an admission could not be stored. It also queues a small write, so the next
    /// commit shows whether all writes fail or only that large one did.
    pub fn note_failed_admission(&mut self, error: String) {
        log::error!("{error}");
        self.admission_error = Some(error);
        self.store.put(Kind::Agent, "last_write_failure", &self.now);
    }

    /// The salt of this agent's digests, made at its first use.
    pub fn salt(&mut self) -> Result<String, store::Error> {
        if let Some(salt) = self.store.get(Kind::Agent, "salt")? {
            return Ok(salt);
        }
        let salt = format!("{:032x}", self.random.u128(..));
        self.store.put(Kind::Agent, "salt", &salt);
        Ok(salt)
    }

    pub fn answer_once_stored(&mut self, requester: Requester, reply: Reply) {
        self.replies.push((requester, reply));
    }

    pub fn count(&mut self, metric: &'static str, labels: String) {
        *self.counters.entry((metric, labels)).or_default() += 1;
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
            self.record(Notice {
                event: "breaker",
                detail: format!("{lane} breaker {change}, with {failing} failing"),
                log: Some(log::Level::Warn),
                ..Notice::default()
            });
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
        self.next_commit = self.now + COMMIT_DELAY;
        self.store_error = error;
        match &self.store_error {
            Some(error) => Err(Failure::Failed(error.clone())),
            None => Ok(()),
        }
    }

    /// Commits if that is due, and gives the answers that waited for it.
    pub fn finish(&mut self) {
        let was_failing = self.store_error.is_some();
        let due = match self.store.unsaved_since() {
            _ if was_failing && self.replies.is_empty() => Some(self.next_commit),
            _ if self.store.is_dirty() || self.store.needs_upkeep() => Some(self.now),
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
        for (requester, reply) in self.replies.drain(..) {
            requester.answer(match &self.store_error {
                Some(error) => {
                    Err(Failure::Failed(format!("done, but a restart would undo it: {error}")))
                }
                None => Ok(reply),
            });
        }
    }
}
