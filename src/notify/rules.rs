//! What is news: a status and a ledger go in, and the changes to send come out.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::api::{Finding, FindingKind, Lane, Status, subject};
use crate::config::{Notify, Topic, Watchdog};
use crate::limits;
use crate::model::diagnosis::Symptom;
use crate::text::one_line;
use crate::time::Time;

/// Whether some router that has failed before is being tried again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repairs {
    Retrying,
    Settled,
}

/// The reading that shows a cause, and so the only one that can show that it has cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Agent,
    Batches,
    Ironic,
    Nodes,
    NovaAndNeutron,
    Routers,
    Lease,
}

fn classify(finding: &Finding) -> (Topic, Source) {
    use FindingKind::*;
    match (finding.kind, finding.subject.as_str()) {
        (Store | Admission | Reload | Restored | Notify | GateFull, _) => {
            (Topic::Agent, Source::Agent)
        }
        // Stored jobs that no lane takes up.
        (Stale, subject::AGENT) => (Topic::Agent, Source::Agent),
        (Unreachable | Stale | Blind, subject::ETCD) => (Topic::Agent, Source::Lease),
        (Unreachable | Stale | Blind, subject::IRONIC | subject::CONDUCTORS) => {
            (Topic::Agent, Source::Ironic)
        }
        (Unreachable | Stale | Blind, _) => (Topic::Agent, Source::NovaAndNeutron),
        (BatchFailed | BatchStopped | BatchPaused | BatchBlocked, _) => {
            (Topic::Batches, Source::Batches)
        }
        (Breaker, subject::ROUTERS) | (Rebuild | Backlog | Router | OfRouter(_), _) => {
            (Topic::Routers, Source::Routers)
        }
        (Breaker | Jammed | DeadConductor | NoConductor | Node | OfNode(_), _) => {
            (Topic::Nodes, Source::Nodes)
        }
    }
}

/// The findings that share a cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub kind: Topic,
    pub cause: String,
    pub count: usize,
    /// The first few.
    pub subjects: Vec<String>,
    /// What the first finding says.
    pub message: String,
}

/// A cause that is present, or that a receiver takes to be.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Open {
    group: Group,
    source: Source,
    /// From then on it is dropped without a word if it is gone: it has aged, and not cleared.
    expires: Option<Time>,
    /// It shows only after long watching, so a new process needs as long to see it again.
    is_slow_to_show: bool,
    /// This process has seen it.
    #[serde(skip)]
    was_seen: bool,
}

/// What one status shows.
pub struct Observation {
    now: Time,
    /// The agent has run for long enough to see the faults that are slow to show.
    has_watched_long: bool,
    present: BTreeMap<String, Open>,
    /// When each configured source was last read. `None` while its readings prove nothing.
    read_at: BTreeMap<Source, Option<Time>>,
}

#[derive(Default)]
pub struct Observer {
    /// The first sweep of the nodes since the start, or since the last outage.
    nodes_seen_since: Option<Time>,
}

impl Observer {
    pub fn observe(
        &mut self,
        status: &Status,
        routers: Repairs,
        watchdog: &Watchdog,
    ) -> Observation {
        let good_sweep = |lane: &Lane| if lane.error.is_none() { lane.last_sweep } else { None };
        let mut read_at = BTreeMap::from([(Source::Agent, Some(status.now))]);
        if let Some(nodes) = &status.nodes {
            let swept = good_sweep(&nodes.lane);
            self.nodes_seen_since = swept.map(|swept| self.nodes_seen_since.unwrap_or(swept));
            // Some faults are reported only once they have been watched for `confirm_after`.
            let is_confirmed =
                self.nodes_seen_since.map(|first| first + watchdog.confirm_after) <= swept;
            let knows_conductors = !status.attention.iter().any(|finding| {
                finding.kind == FindingKind::Unreachable && finding.subject == subject::CONDUCTORS
            });
            read_at.insert(Source::Batches, Some(status.now));
            read_at.insert(Source::Ironic, swept);
            read_at
                .insert(Source::Nodes, if is_confirmed && knows_conductors { swept } else { None });
        }
        if let Some(lane) = &status.routers {
            let is_leader = lane.lease.as_ref().is_none_or(|lease| lease.held);
            let swept = if is_leader { good_sweep(&lane.lane) } else { None };
            read_at.insert(Source::NovaAndNeutron, swept);
            read_at.insert(Source::Routers, if routers == Repairs::Settled { swept } else { None });
            if let Some(lease) = &lane.lease {
                let has_answered = lease.held || lease.holder.is_some();
                read_at.insert(Source::Lease, has_answered.then_some(status.now));
            }
        }
        let has_watched_long = status.now - status.started > watchdog.wait_timeout;
        Observation { now: status.now, has_watched_long, present: group_by_cause(status), read_at }
    }
}

/// Nodes and routers share a group if they share a cause. Anything else is a group of its own.
fn group_by_cause(status: &Status) -> BTreeMap<String, Open> {
    let is_starting = status.now - status.started < limits::FIRST_SWEEP_WAIT;
    let mut groups = BTreeMap::new();
    for finding in status.attention.iter().chain(&status.failed_batches) {
        let Finding { kind, subject, message, since, .. } = finding;
        if is_starting && *kind == FindingKind::Stale && since.is_none() {
            continue;
        }
        let (topic, source) = classify(finding);
        let cause = finding.cause.clone().unwrap_or_else(|| kind.to_string());
        let key = match kind {
            FindingKind::OfNode(_) | FindingKind::OfRouter(_) => format!("{topic}/{cause}"),
            _ => format!("{topic}/{cause}/{subject}"),
        };
        let expires = match kind {
            FindingKind::BatchFailed | FindingKind::BatchStopped => {
                since.map(|since| since + limits::FAILED_BATCH_SHOWN)
            }
            _ => None,
        };
        let Open { group, .. } = groups.entry(key).or_insert_with(|| {
            let message = one_line(message);
            let group = Group { kind: topic, cause, count: 0, subjects: Vec::new(), message };
            let is_slow_to_show =
                matches!(kind, FindingKind::Jammed | FindingKind::OfNode(Symptom::NoProgress));
            Open { group, source, expires, is_slow_to_show, was_seen: true }
        });
        group.count += 1;
        if group.subjects.len() < limits::MESSAGE_NAMES {
            group.subjects.push(one_line(subject));
        }
    }
    groups
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    New,
    Cleared,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub event: Event,
    pub at: Time,
    #[serde(flatten)]
    pub group: Group,
}

/// The content of one message.
pub struct News {
    pub changes: Vec<Change>,
    /// Older changes for which there was no room while the receiver was down.
    pub dropped: usize,
}

#[derive(Debug, Serialize, Deserialize)]
struct Unsent {
    number: u64,
    key: String,
    change: Change,
}

/// Since when each cause has been waiting to count as new, or as cleared. A restart begins the
/// waits again.
#[derive(Default)]
pub struct Timers {
    present_since: BTreeMap<String, Time>,
    absent_since: BTreeMap<String, Time>,
}

/// What is stored for one receiver.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    open: BTreeMap<String, Open>,
    /// Oldest first.
    unsent: Vec<Unsent>,
    last_number: u64,
    dropped: usize,
    /// Since when deliveries fail, and the latest error.
    failure: Option<(Time, String)>,
}

impl Ledger {
    /// Returns whether the ledger has changed, and has to be stored.
    pub fn review(&mut self, seen: &Observation, receiver: &Notify, timers: &mut Timers) -> bool {
        let before = (self.last_number, self.open.len());
        self.open.retain(|key, open| {
            let has_expired = open.expires.is_some_and(|expires| expires <= seen.now);
            receiver.kinds.contains(&open.group.kind)
                && seen.read_at.contains_key(&open.source)
                && (seen.present.contains_key(key) || !has_expired)
        });
        self.close_cleared(seen, receiver.delay, timers);
        self.open_new(seen, receiver, timers);
        before != (self.last_number, self.open.len())
    }

    /// A cause has cleared when a good reading lacks it, and so does another that is `delay` later.
    fn close_cleared(&mut self, seen: &Observation, delay: Duration, timers: &mut Timers) {
        let earlier = std::mem::take(&mut timers.absent_since);
        let mut cleared = Vec::new();
        for (key, open) in &mut self.open {
            if let Some(present) = seen.present.get(key) {
                open.expires = present.expires;
                open.was_seen = true;
            } else if let Some(Some(read_at)) = seen.read_at.get(&open.source)
                && (open.was_seen || !open.is_slow_to_show || seen.has_watched_long)
            {
                let since = earlier.get(key).copied().unwrap_or(*read_at);
                if *read_at >= since + delay {
                    cleared.push(key.clone());
                } else {
                    timers.absent_since.insert(key.clone(), since);
                }
            }
        }
        for key in cleared {
            if let Some(Open { group, .. }) = self.open.remove(&key) {
                self.enqueue(key, Change { event: Event::Cleared, at: seen.now, group });
            }
        }
    }

    /// Once one new cause has lasted for the receiver's delay, all new causes are sent together.
    fn open_new(&mut self, seen: &Observation, receiver: &Notify, timers: &mut Timers) {
        let own_failure = format!("{}/{}/{}", Topic::Agent, FindingKind::Notify, receiver.name);
        let earlier = std::mem::take(&mut timers.present_since);
        for (key, Open { group, .. }) in &seen.present {
            let is_wanted = receiver.kinds.contains(&group.kind) && *key != own_failure;
            if is_wanted && !self.open.contains_key(key) {
                let since = earlier.get(key).copied().unwrap_or(seen.now);
                timers.present_since.insert(key.clone(), since);
            }
        }
        if timers.present_since.values().all(|since| seen.now - *since < receiver.delay) {
            return;
        }
        for (key, at) in std::mem::take(&mut timers.present_since) {
            let open = seen.present[&key].clone();
            self.enqueue(key.clone(), Change { event: Event::New, at, group: open.group.clone() });
            self.open.insert(key, open);
        }
    }

    /// A cause that comes and goes while the receiver is down keeps only its last coming and going.
    fn enqueue(&mut self, key: String, change: Change) {
        self.unsent.retain(|unsent| unsent.key != key || unsent.change.event != change.event);
        self.last_number += 1;
        self.unsent.push(Unsent { number: self.last_number, key, change });
        if self.unsent.len() > limits::UNSENT_CHANGES {
            self.unsent.remove(0);
            self.dropped += 1;
        }
    }

    /// The number of the newest change that has yet to be sent.
    pub fn last_unsent(&self) -> Option<u64> {
        self.unsent.last().map(|unsent| unsent.number)
    }

    pub fn news(&self) -> News {
        let changes = self.unsent.iter().map(|unsent| unsent.change.clone()).collect();
        News { changes, dropped: self.dropped }
    }

    /// Changes that were entered during the delivery stay.
    pub fn note_delivery(&mut self, last_change: u64) {
        self.unsent.retain(|unsent| unsent.number > last_change);
        self.dropped = 0;
        self.failure = None;
    }

    /// Returns whether the ledger has changed.
    pub fn note_failure(&mut self, error: String, now: Time) -> bool {
        let since = self.failure.as_ref().map_or(now, |(since, _)| *since);
        let earlier = self.failure.replace((since, error));
        earlier != self.failure
    }

    pub fn failure(&self) -> Option<&(Time, String)> {
        self.failure.as_ref()
    }
}

#[cfg(test)]
mod tests;
