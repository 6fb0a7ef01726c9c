//! Deciding what to notify: compares a status with a receiver's ledger, and queues the causes that
//! are new or have cleared.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::api::{Finding, FindingKind, Lane, Status, subject};
use crate::config::{Notify, Topic, Watchdog};
use crate::limits;
use crate::model::call::fingerprint;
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
        (BatchFailed | BatchStopped | BatchPaused | BatchBlocked | Deferred, _) => {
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
    /// The first `MESSAGE_NAMES` of the nodes, routers or other subjects.
    pub subjects: Vec<String>,
    /// The message that applies to every finding of the group.
    pub message: String,
}

/// A cause that has been reported to a receiver, and not yet reported as cleared.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Open {
    group: Group,
    /// A digest of each finding that the receiver has heard of.
    #[serde(default)]
    members: BTreeSet<u64>,
    source: Source,
    /// Set for a failed or stopped batch, which leaves the status by age. After this time its
    /// absence is not reported as `Cleared`.
    expires: Option<Time>,
    /// The watchdog reports this cause only after `wait_timeout`, so its absence just after a
    /// restart does not mean that it has cleared.
    is_slow_to_show: bool,
    /// The cause has been in a status since this process started.
    #[serde(skip)]
    was_seen: bool,
}

/// What one status shows.
pub struct Observation<'a> {
    now: Time,
    /// The agent has run for long enough to see the faults that are slow to show.
    has_watched_long: bool,
    present: BTreeMap<String, Vec<&'a Finding>>,
    /// When each configured source was last read. `None` while its readings prove nothing.
    read_at: BTreeMap<Source, Option<Time>>,
}

#[derive(Default)]
pub struct Observer {
    /// The first sweep of the nodes since the start, or since the last outage.
    nodes_seen_since: Option<Time>,
}

impl Observer {
    pub fn observe<'a>(
        &mut self,
        status: &'a Status,
        routers: Repairs,
        watchdog: &Watchdog,
    ) -> Observation<'a> {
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

fn is_shared(finding: &Finding) -> bool {
    matches!(finding.kind, FindingKind::OfNode(_) | FindingKind::OfRouter(_))
}

fn cause_of(finding: &Finding) -> String {
    finding.cause.as_deref().map_or_else(|| finding.kind.to_string(), String::from)
}

fn member(finding: &Finding) -> u64 {
    fingerprint(&(&finding.subject, finding.variant))
}

/// Nodes and routers share a group if they share a cause. Anything else is a group of its own.
fn group_by_cause(status: &Status) -> BTreeMap<String, Vec<&Finding>> {
    let is_starting = status.now - status.started < limits::FIRST_SWEEP_WAIT;
    let mut groups: BTreeMap<String, Vec<&Finding>> = BTreeMap::new();
    for finding in status.attention.iter().chain(&status.failed_batches) {
        if is_starting && finding.kind == FindingKind::Stale && finding.since.is_none() {
            continue;
        }
        let (topic, cause) = (classify(finding).0, cause_of(finding));
        let key = match finding.variant {
            _ if !is_shared(finding) => format!("{topic}/{cause}/{}", finding.subject),
            Some(variant) => format!("{topic}/{cause}/{variant}"),
            None => format!("{topic}/{cause}"),
        };
        groups.entry(key).or_default().push(finding);
    }
    groups
}

impl Open {
    /// `findings` are those of one group, and at least one.
    fn of(findings: &[&Finding]) -> Self {
        let first = findings[0];
        let (topic, source) = classify(first);
        let group = Group {
            kind: topic,
            cause: cause_of(first),
            count: findings.len(),
            subjects: findings
                .iter()
                .take(limits::MESSAGE_NAMES)
                .map(|it| one_line(&it.subject))
                .collect(),
            message: one_line(&Finding::common_message(findings)),
        };
        let is_slow_to_show =
            matches!(first.kind, FindingKind::Jammed | FindingKind::OfNode(Symptom::NoProgress));
        let members = findings.iter().copied().map(member).collect();
        Self { group, members, source, expires: expiry(first), is_slow_to_show, was_seen: true }
    }

    /// Whether the receiver has been told of this finding. A ledger from store format 2 has no
    /// `members`, so there the stored subject names are compared.
    fn has_heard_of(&self, finding: &Finding) -> bool {
        self.members.contains(&member(finding))
            || self.members.is_empty()
                && finding.variant.is_none()
                && self.group.subjects.contains(&finding.subject)
    }
}

fn expiry(finding: &Finding) -> Option<Time> {
    let is_news = matches!(finding.kind, FindingKind::BatchFailed | FindingKind::BatchStopped);
    finding.since.filter(|_| is_news).map(|since| since + limits::FAILED_BATCH_SHOWN)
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
    /// The members that each group has lacked, and since when.
    missing: BTreeMap<String, (Time, BTreeSet<u64>)>,
    /// Until this time, findings that join a group are held back, to be sent in one message.
    quiet_until: BTreeMap<String, Time>,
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
    pub fn review(
        &mut self,
        seen: &Observation<'_>,
        receiver: &Notify,
        timers: &mut Timers,
    ) -> bool {
        let outline = |ledger: &Self| {
            let members: usize = ledger.open.values().map(|open| open.members.len()).sum();
            (ledger.last_number, ledger.open.len(), ledger.unsent.len(), members)
        };
        let before = outline(self);
        self.unsent.retain(|unsent| receiver.kinds.contains(&unsent.change.group.kind));
        self.failure.take_if(|_| self.unsent.is_empty());
        self.open.retain(|key, open| {
            let has_expired = open.expires.is_some_and(|expires| expires <= seen.now);
            // The same cause is now listed under longer keys, one for each variant, so it has not
            // cleared.
            let is_split = seen
                .present
                .keys()
                .any(|other| other.strip_prefix(key).is_some_and(|rest| rest.starts_with('/')));
            receiver.kinds.contains(&open.group.kind)
                && seen.read_at.contains_key(&open.source)
                && (seen.present.contains_key(key) || !has_expired && !is_split)
        });
        self.close_cleared(seen, receiver.delay, timers);
        self.forget_mended(seen, receiver.delay, timers);
        self.open_new(seen, receiver, timers);
        before != outline(self)
    }

    /// Forgets the members that have been absent from their group for `delay`, so that their next
    /// failure is reported again.
    fn forget_mended(&mut self, seen: &Observation<'_>, delay: Duration, timers: &mut Timers) {
        let mut earlier = std::mem::take(&mut timers.missing);
        for (key, open) in &mut self.open {
            let (Some(present), Some(Some(read_at))) =
                (seen.present.get(key), seen.read_at.get(&open.source))
            else {
                continue;
            };
            let mut missing = &open.members - &present.iter().copied().map(member).collect();
            let (since, before) = earlier.remove(key).unwrap_or((*read_at, missing.clone()));
            missing.retain(|member| before.contains(member));
            if *read_at >= since + delay {
                open.members.retain(|member| !missing.contains(member));
            } else if !missing.is_empty() {
                timers.missing.insert(key.clone(), (since, missing));
            }
        }
    }

    /// A cause has cleared when a good reading lacks it, and so does another that is `delay` later.
    fn close_cleared(&mut self, seen: &Observation<'_>, delay: Duration, timers: &mut Timers) {
        let earlier = std::mem::take(&mut timers.absent_since);
        let mut cleared = Vec::new();
        for (key, open) in &mut self.open {
            if let Some(present) = seen.present.get(key) {
                open.expires = expiry(present[0]);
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

    /// Queues all new findings together, as soon as one of them has lasted for the receiver's
    /// delay.
    fn open_new(&mut self, seen: &Observation<'_>, receiver: &Notify, timers: &mut Timers) {
        let own_failure = format!("{}/{}/{}", Topic::Agent, FindingKind::Notify, receiver.name);
        let earlier = std::mem::take(&mut timers.present_since);
        timers.quiet_until.retain(|key, until| *until > seen.now && self.open.contains_key(key));
        let mut news = Vec::new();
        for (key, findings) in &seen.present {
            let open = self.open.get(key);
            let is_new = |finding: &&Finding| open.is_none_or(|open| !open.has_heard_of(finding));
            let newcomers: Vec<&Finding> = findings.iter().copied().filter(is_new).collect();
            if newcomers.is_empty()
                || !receiver.kinds.contains(&classify(findings[0]).0)
                || *key == own_failure
            {
                continue;
            }
            let since = earlier.get(key).copied().unwrap_or(seen.now);
            timers.present_since.insert(key.clone(), since);
            // A group's next message waits until its last has been delivered.
            let is_unsent = open.is_some() && self.unsent.iter().any(|unsent| unsent.key == *key);
            if !is_unsent && !timers.quiet_until.contains_key(key) {
                news.push((key, since, newcomers));
            }
        }
        if news.iter().all(|(_, since, _)| seen.now - *since < receiver.delay) {
            return;
        }
        for (key, at, newcomers) in news {
            timers.present_since.remove(key);
            if is_shared(newcomers[0]) {
                timers.quiet_until.insert(
                    key.clone(),
                    seen.now + receiver.delay * limits::DELAYS_BETWEEN_NEWCOMERS,
                );
            }
            self.enqueue(
                key.clone(),
                Change { event: Event::New, at, group: Open::of(&newcomers).group },
            );
            let mut open = Open::of(&seen.present[key]);
            open.members.extend(self.open.remove(key).into_iter().flat_map(|known| known.members));
            self.open.insert(key.clone(), open);
        }
    }

    /// Queues a change. It replaces an unsent one with the same key and event, so a cause that
    /// flaps while the receiver is down keeps only its latest `New` and `Cleared`.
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

    /// Removes the delivered changes, up to number `last_change`. Those queued during the delivery
    /// stay.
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
