//! One router in memory. Only the registry changes these.

use std::sync::Arc;
use std::time::Duration;

use super::queue::Rank;
use super::rules::cause::{self, Cause};
use super::rules::document::Document;
use super::rules::facts::{Guest, Port, View};
use super::rules::goal::Goal;
use super::rules::packing::{Text, digest, pack, unpack};
use super::rules::ports::{self, Diagnosis};
use super::rules::record::Record;
use super::rules::traffic::Traffic;
use crate::config::Router;
use crate::limits;
use crate::model::router::State;
use crate::time::Time;

/// What declares a router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeclaredBy {
    Config,
    /// A server with `discover_tag`.
    Tag,
}

#[derive(Clone, Debug)]
pub struct ReadError {
    pub message: String,
    /// When the failed reading began.
    pub began: Time,
}

/// A router that has work, counters or a guest to ask.
pub struct ActiveRouter {
    pub spec: Arc<Router>,
    pub origin: DeclaredBy,
    pub record: Record,
    /// `None` until a sweep has resolved the current `spec`.
    pub goal: Option<Arc<Goal>>,
    /// The document that the last sweep composed, before entries of the one before were merged in.
    pub last_document: Option<Box<Document>>,
    pub view: View,
    /// When a step of its own last ended. A sweep that began earlier does not replace its view.
    pub last_step: Time,
    /// When an operator last asked something of it.
    pub last_request: Time,
    /// When an operator's request asked for a sweep. Cleared when a sweep that began later ends.
    pub awaits_sweep: Option<Time>,
    /// Why its last direct reading failed. A good sweep does not show that another would succeed.
    pub read_error: Option<ReadError>,
    /// Its condition when it was last idle. Cleared when a sweep gives it a goal.
    pub was: Option<Condition>,
}

impl ActiveRouter {
    pub fn new(spec: Arc<Router>, origin: DeclaredBy, record: Record) -> Box<Self> {
        Box::new(Self {
            spec,
            origin,
            record,
            goal: None,
            last_document: None,
            view: View::default(),
            last_step: Time::default(),
            last_request: Time::default(),
            awaits_sweep: None,
            read_error: None,
            was: None,
        })
    }

    pub fn rank(&self) -> Rank {
        Rank {
            is_new_work: !self.record.is_mid_work(),
            is_troubled: self.record.is_troubled() || self.read_error.is_some(),
        }
    }

    /// Whether no sweep has seen it with its present settings, or it is stored as `configured` and its
    /// guest has not been asked lately.
    pub fn awaits_reading(&self, sweep_interval: Duration, now: Time) -> bool {
        let is_unswept = self.goal.is_none() && matches!(self.was, None | Some(Condition::Unread));
        let is_guest_overdue = self.spec.policy.guest.as_ref().is_some_and(|guest| {
            matches!(self.view.guest, Guest::NotAsked)
                || now - self.last_step > limits::sweep_validity(sweep_interval) + guest.timeout
        });
        is_unswept || self.record.state == State::Configured && is_guest_overdue
    }

    pub fn is_deferred(&self) -> bool {
        self.was == Some(Condition::Deferred)
    }

    pub fn is_disrupted(&self, partner: &Record) -> bool {
        let is_unchanged = matches!(self.was, Some(Condition::Healthy(_)));
        self.read_error.is_some() || !is_unchanged && self.record.is_disrupted(&self.view, partner)
    }

    /// Whether it may be made idle until there is room in the backlog: it has no guest driver, no
    /// trouble and no work begun, and has not had a worker since it became active.
    pub fn can_be_deferred(&self) -> bool {
        self.spec.policy.guest.is_none()
            && self.last_step == Time::default()
            && matches!(self.record.state, State::Configured | State::Unknown)
            && self.rank() == Rank { is_new_work: true, is_troubled: false }
    }

    pub fn diagnose(&self, max_nics: usize) -> Diagnosis<'_> {
        match &self.goal {
            Some(goal) if goal.refusal.is_none() => {
                ports::diagnose(&self.spec, goal, &self.view, &self.record, max_nics)
            }
            _ => Diagnosis::default(),
        }
    }

    pub fn traffic<'a>(&'a self, diagnosis: &Diagnosis<'a>) -> Traffic<'a> {
        match &self.goal {
            Some(goal) => Traffic::judge(&self.spec, goal, &self.view, diagnosis),
            None => Traffic::default(),
        }
    }

    /// `None` if it is well, or has not been read yet.
    pub fn cause(&self, max_nics: usize) -> Option<&'static Cause> {
        if self.read_error.is_some() {
            return Some(&cause::UNREADABLE);
        }
        let goal = self.goal.as_ref()?;
        let diagnosis = self.diagnose(max_nics);
        cause::diagnose(goal, &self.view, &self.record, &diagnosis, &self.traffic(&diagnosis))
    }

    /// The ids of the ports whose detach is not approved yet.
    pub fn unapproved(&self, max_nics: usize) -> Vec<String> {
        if self.record.is_in_debug {
            return Vec::new();
        }
        self.diagnose(max_nics).unapproved.iter().map(|port| port.id.clone()).collect()
    }

    /// The unapproved ports that Nova will not delete on a detach. A sweep approves these itself,
    /// unless too many routers have some.
    pub fn safe_detaches(&self, max_nics: usize) -> Vec<String> {
        let mut ports = self.unapproved(max_nics);
        if !ports.is_empty() {
            let at_risk = self.diagnose(max_nics).at_risk;
            ports.retain(|id| !at_risk.iter().any(|port| port.id == *id));
        }
        ports
    }

    pub fn port_summary(&self, diagnosis: &Diagnosis<'_>) -> PortSummary {
        let macs = |ports: &[&Port]| ports.iter().map(|port| port.mac.clone()).collect();
        PortSummary {
            macs_expected: macs(&diagnosis.expected),
            macs_attached: self.view.attached().map(|port| port.mac.clone()).collect(),
            unmanaged: diagnosis.unmanaged.iter().map(|port| port.label().into()).collect(),
        }
    }
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct PortSummary {
    pub macs_expected: Vec<String>,
    pub macs_attached: Vec<String>,
    pub unmanaged: Vec<String>,
}

/// What the last sweep made of an idle router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// No sweep has seen it yet, or one has failed while its counters waited to be cleared.
    Unread,
    /// With the digest of its goal and its view.
    Healthy(u64),
    /// It was healthy until this sweep.
    Changed,
    /// It needs a reading of its own, and so do many others that are ahead of it.
    Deferred,
}

/// A router with no work in hand. Its record stays in the store, so a large fleet takes little memory.
pub struct IdleRouter {
    pub spec: Arc<Router>,
    pub origin: DeclaredBy,
    /// `Configured` or `Unknown`.
    pub state: State,
    pub condition: Condition,
    /// Since when it has been seen healthy. Set only while it has counters that `healthy_after`
    /// will clear.
    pub healthy_since: Option<Time>,
    claims: Box<[u8]>,
    ports: Box<[u8]>,
}

fn pack_claims<'a>(ids: impl IntoIterator<Item = &'a str>) -> Box<[u8]> {
    pack(&Vec::from_iter(ids.into_iter().map(Text::of)))
}

impl IdleRouter {
    pub fn unread(spec: Arc<Router>, origin: DeclaredBy, record: &Record) -> Self {
        Self {
            claims: pack_claims(record.server_id(&spec)),
            ports: pack(&PortSummary::default()),
            spec,
            origin,
            state: record.state,
            condition: Condition::Unread,
            healthy_since: None,
        }
    }

    pub fn healthy(router: &ActiveRouter, goal: &Goal, max_nics: usize) -> Self {
        let record = &router.record;
        Self {
            state: record.state,
            condition: Condition::Healthy(digest(&(goal, &router.view))),
            healthy_since: if record.needs_nothing() { None } else { record.healthy_since.0 },
            ..Self::deferred(router, goal, max_nics)
        }
    }

    pub fn deferred(router: &ActiveRouter, goal: &Goal, max_nics: usize) -> Self {
        Self {
            spec: Arc::clone(&router.spec),
            origin: router.origin,
            state: State::Unknown,
            condition: Condition::Deferred,
            healthy_since: None,
            claims: pack_claims(goal.claims().map(String::as_str)),
            ports: pack(&router.port_summary(&router.diagnose(max_nics))),
        }
    }

    /// Whether the last sweep found it as it was when it was healthy.
    pub fn is_unchanged(&self) -> bool {
        matches!(self.condition, Condition::Healthy(_))
    }

    /// The ids that its goal claims, the server's first.
    pub fn claims(&self) -> Vec<String> {
        unpack::<Vec<Text<'_>>>(&self.claims).into_iter().map(String::from).collect()
    }

    pub fn port_summary(&self) -> PortSummary {
        unpack(&self.ports)
    }

    pub fn compare(&mut self, goal: &Goal, view: &View) {
        if self.condition == Condition::Healthy(digest(&(goal, view))) {
            return;
        }
        if self.is_unchanged() {
            self.condition = Condition::Changed;
        }
        self.claims = pack_claims(goal.claims().map(String::as_str));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Driver, GuestDriver};

    #[test]
    fn good_news_is_true_a_guests_answer_counts_only_until_a_second_one_is_overdue() {
        let (interval, timeout) = (Duration::from_secs(30), Duration::from_secs(10));
        let mut spec = Router::default();
        Arc::make_mut(&mut spec.policy).guest =
            Some(GuestDriver { driver: Driver::Astara { port: 5000 }, push: false, timeout });
        let record = Record { state: State::Configured, ..Record::default() };
        let mut router = ActiveRouter::new(Arc::new(spec), DeclaredBy::Config, record);
        router.goal = Some(Arc::default());
        let answered = router.last_step;
        assert!(router.awaits_reading(interval, answered));

        router.view.guest = Guest::Sees { nics: Vec::new(), boot: None, linux: None };
        let after = |seconds| answered + Duration::from_secs(seconds);
        assert!(!router.awaits_reading(interval, after(75)));
        assert!(router.awaits_reading(interval, after(76)));
    }
}
