//! The life of one accepted request on one node.
//!
//! ```text
//! Queued -> Ready -> Sending -> Running -> an outcome
//!             ^         |          ^
//!             +-refused-+          |
//!             |         v          |
//!             +------ Unsure ------+      read back, never blindly sent again
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::access::Access;
use super::evidence::Digests;
use super::procedure::Leg;
use super::refusal::Refusal;
use super::undo::{Image, Replacement};
use super::watchdog::Trouble;
use super::{admission, progress};
use crate::model::call::{CallResult, Fault};
use crate::model::erasure::Erasure;
use crate::model::image::{ImageChange, InstanceInfo};
use crate::model::outcome::{Outcome, Verdict};
use crate::model::{Node, Snapshot, State, Verb};
use crate::text::redact::without_secrets;
use crate::time::{Time, format_duration};
use crate::{config, limits};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub batch: u64,
    /// Later batches that made the same request. They get this job's result, but pausing or
    /// cancelling them does not affect the job.
    #[serde(default)]
    pub followers: Vec<u64>,
    pub node: String,
    pub name: String,
    pub verb: Verb,
    /// A verb that follows once this one has succeeded.
    pub then: Option<Verb>,
    /// The further verbs of a procedure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later: Vec<Leg>,
    /// A call that has to succeed before the verb is sent.
    pub prepare: Option<Prepare>,
    /// Its `instance_info` may have been written.
    pub is_prepared: bool,
    /// `instance_info` as it was before that.
    pub former: Option<InstanceInfo>,
    /// A value of `former` that the job replaces is hidden, and cannot be put back.
    #[serde(default)]
    pub loses_secret: bool,
    /// How the job ends once `instance_info` has been put back.
    pub ending: Option<Verdict>,
    /// Digests of the arguments that the node will have once the job has succeeded.
    #[serde(default)]
    pub digests: Digests,
    pub erasure: Option<Erasure>,
    #[serde(default)]
    pub wipe: Wipe,
    /// The operator typed the node's name.
    #[serde(default)]
    pub is_named: bool,
    /// The job may already have changed the node: it has ended its maintenance, marked it retired,
    /// or run an earlier verb.
    #[serde(default)]
    pub is_half_done: bool,
    /// Why nothing more may be sent for it.
    pub cancelled: Option<String>,
    /// The key of the job's secrets in the store.
    pub payload: Option<String>,
    /// The key of the secrets that it shares with the other nodes of its request.
    pub shared_payload: Option<String>,
    pub image: Option<ImageChange>,
    /// What the preflight has learnt of the new image: that it is a raw disk, and its sum.
    #[serde(default)]
    pub is_image_raw: bool,
    pub image_sum: Option<String>,
    /// What is known of the node's image once the verb has run.
    pub replacement: Option<Box<Replacement>>,
    /// It, or an earlier attempt of its row, may have changed the node.
    #[serde(default)]
    pub has_changed: bool,
    /// Set only if the job belongs to a rollout.
    pub clearance: Option<Clearance>,
    /// A failure would stop its batch, so it waits for as long as its conductor is down.
    #[serde(default)]
    pub waits_out_outages: bool,
    /// The fingerprint of order and payload, by which a repeat is recognised.
    pub request: u64,
    pub accepted: Time,
    pub expires: Time,
    /// The node as it was last seen before the verb went out, or as the verb left it.
    pub before: Snapshot,
    pub phase: Phase,
    /// Calls that were refused for now, and when the `retry_deadline` clock started.
    pub refusals: u32,
    pub refused_since: Option<Time>,
    #[serde(skip)]
    pub last_refusal: Option<Refusal>,
    /// Ironic fails to show its node, or its batch is paused, so it leaves its slot to others.
    #[serde(skip)]
    pub is_blocked: bool,
    /// When the last call ended. An older reading may not show its effect.
    pub last_call: Time,
    #[serde(rename = "doubts")]
    pub unclear_calls: u32,
    #[serde(rename = "doubtful_preparations", default)]
    pub unclear_preparations: u32,
    /// Why the last call did not go through, or why the next has to wait.
    #[serde(rename = "hitch")]
    pub last_problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum Phase {
    Queued,
    /// It has left the queue, and may be sent from `at`.
    Ready {
        at: Time,
    },
    /// Stored before the call goes out.
    Sending,
    /// The call ended at `at` with no clear answer. `again`: if it proves lost, another may help.
    Unsure {
        at: Time,
        again: bool,
    },
    /// Ironic had accepted it by `at`.
    Running {
        at: Time,
    },
}

/// A call that comes before a verb, or in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prepare {
    InstanceInfo,
    /// Puts `instance_info` back as it was, since the verb is not going to run.
    Restore,
    /// Ends the maintenance that Ironic itself set when cleaning failed.
    EndMaintenance,
    MarkRetired,
}

/// Whether a rollout lets its job be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Clearance {
    /// The node has not been drained. The job must first get a slot and check a fresh reading, so
    /// that no node is drained for a job that cannot be sent.
    Unasked,
    /// The node is being drained. Meanwhile the job leaves its slot to others.
    Asked,
    Granted,
}

/// Whether the node may be left on offer with no sign that it was cleaned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wipe {
    #[default]
    Optional,
    Required,
    /// No cleaning was seen, so the node is being taken back.
    Missing,
}

/// A reading of one node.
#[derive(Clone, Copy, Debug)]
pub struct Seen<'a> {
    /// `None` if Ironic answered that there is no such node.
    pub node: Option<&'a Node>,
    /// When the reading was asked for.
    pub asked: Time,
    pub trouble: Option<&'a Trouble>,
    /// The login does not see every node, so one that is missing may exist.
    pub may_be_hidden: bool,
}

impl<'a> Seen<'a> {
    pub fn found(node: &'a Node, asked: Time, trouble: Option<&'a Trouble>) -> Self {
        Self { node: Some(node), asked, trouble, may_be_hidden: false }
    }

    pub fn missing(asked: Time, access: &Access) -> Self {
        Self { node: None, asked, trouble: None, may_be_hidden: access.hides_nodes() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    /// Nothing can be decided before a new reading.
    Read,
    Wait,
    /// The call may go out as soon as there is a worker and a slot.
    Send,
    End(Verdict),
}

impl Job {
    /// A queued job with no arguments, which may wait for `lifetime`.
    pub fn new(
        id: u64,
        batch: u64,
        verb: Verb,
        node: &Node,
        now: Time,
        lifetime: Duration,
    ) -> Self {
        Self {
            id,
            batch,
            followers: Vec::new(),
            node: node.uuid.to_string(),
            name: node.label().into(),
            verb,
            then: None,
            later: Vec::new(),
            prepare: None,
            is_prepared: false,
            former: None,
            loses_secret: false,
            ending: None,
            digests: Digests::default(),
            erasure: None,
            wipe: Wipe::Optional,
            is_named: false,
            is_half_done: false,
            cancelled: None,
            payload: None,
            shared_payload: None,
            image: None,
            is_image_raw: false,
            image_sum: None,
            replacement: None,
            has_changed: false,
            clearance: None,
            waits_out_outages: false,
            request: 0,
            accepted: now,
            expires: now + lifetime,
            before: node.into(),
            phase: Phase::Queued,
            refusals: 0,
            refused_since: None,
            last_refusal: None,
            is_blocked: false,
            last_call: Time::default(),
            unclear_calls: 0,
            unclear_preparations: 0,
            last_problem: None,
        }
    }

    /// Whether the verb is on its way to Ironic, or there.
    pub fn is_sent(&self) -> bool {
        !matches!(self.phase, Phase::Queued | Phase::Ready { .. })
    }

    /// Whether its own operation has stopped at a hold step, where only a person can move it on.
    pub fn has_reached_hold(&self, node: &Node) -> bool {
        matches!(self.phase, Phase::Running { .. })
            && node.provision_state.is_held()
            && !self.before.state.is_held()
    }

    /// Whether Ironic is sure not to have the verb, so that the job can end without a reading.
    pub fn can_end_at_once(&self) -> bool {
        !self.is_sent() && self.unclear_calls == 0
    }

    /// Whether a call may still go out for it, for the first time or again.
    pub fn may_send_more(&self) -> bool {
        self.then.is_some()
            || !self.later.is_empty()
            || !matches!(self.phase, Phase::Running { .. })
    }

    pub fn tears_down_a_wait(&self) -> bool {
        self.verb == Verb::Undeploy && self.before.state.is_waiting()
    }

    /// Whether Ironic may have changed the node, if the job ends with `outcome`.
    pub fn may_have_run(&self, outcome: Outcome) -> bool {
        matches!(self.phase, Phase::Running { .. }) || outcome == Outcome::Unknown
    }

    /// Its own batch, and those that follow it.
    pub fn batches(&self) -> impl Iterator<Item = u64> {
        [self.batch].into_iter().chain(self.followers.iter().copied())
    }

    /// Its next call, in words.
    pub fn call_name(&self) -> String {
        match self.prepare {
            Some(Prepare::InstanceInfo) => "set instance_info".into(),
            Some(Prepare::Restore) => "restore instance_info".into(),
            Some(Prepare::EndMaintenance) => "unset maintenance".into(),
            Some(Prepare::MarkRetired) => "set retired".into(),
            None => self.verb.to_string(),
        }
    }

    /// Nothing more is sent for it. Returns its verdict, if it can end without a reading.
    pub fn cancel(&mut self, why: &str, now: Time) -> Option<Verdict> {
        if self.may_send_more() {
            self.cancelled.get_or_insert_with(|| why.into());
        }
        if !self.can_end_at_once() || self.ending.is_some() {
            return None;
        }
        let verdict = self.stop(now)?;
        self.end(verdict, now)
    }

    /// Whether its next reading has to show `instance_info`.
    pub fn wants_image(&self) -> bool {
        self.prepare == Some(Prepare::InstanceInfo)
            && self.former.is_none()
            && !self.waits_for_drain()
    }

    pub fn waits_for_drain(&self) -> bool {
        self.clearance == Some(Clearance::Asked)
    }

    /// The payloads that go when the job no longer needs them. A rollout keeps those of its rows.
    pub fn payload_keys(&self) -> impl Iterator<Item = &String> {
        self.payload.iter().chain(&self.shared_payload).filter(|_| self.clearance.is_none())
    }

    pub fn waits_for_limit(&self) -> bool {
        !self.is_sent() && self.last_refusal == Some(Refusal::ConcurrencyLimit)
    }

    /// What the job has done to the node, short of running its last verb.
    pub fn side_effect(&self) -> Option<&'static str> {
        match self.phase {
            Phase::Running { .. } => None,
            _ if self.is_prepared => {
                Some("its instance_info names the new image, which is not deployed")
            }
            _ if self.ending.is_some() && self.loses_secret => Some(
                "its instance_info is put back, except for the secrets that Ironic hides; set those again",
            ),
            _ if self.ending.is_some() => Some("its instance_info was written, and is put back"),
            _ if self.wipe == Wipe::Missing => Some(
                "it is on offer, and no cleaning was seen; take it back with `pointsman node manage`",
            ),
            _ if self.is_half_done => Some("its earlier steps have run, and are not undone"),
            _ if self.has_changed => Some("an earlier attempt has changed the node"),
            _ => None,
        }
    }

    /// How the job ends, if it has been cancelled or has expired.
    pub fn stop(&self, now: Time) -> Option<Verdict> {
        let mut verdict = match &self.cancelled {
            Some(why) => Outcome::Cancelled.because(why),
            None if now >= self.expires => {
                let waited = format_duration(now - self.accepted);
                Outcome::Expired.because(format!("not sent within {waited}"))
            }
            None => return None,
        };
        if self.side_effect().is_none() {
            verdict.reason += "; the node is unchanged";
        }
        Some(verdict)
    }

    /// Moves the job on by what has been `seen`, if there is a reading that is recent enough.
    pub fn step(&mut self, seen: Option<Seen<'_>>, settings: &config::Nodes, now: Time) -> Next {
        self.is_blocked &= seen.is_none();
        match self.next(seen, settings, now) {
            Next::End(verdict) => self.end(verdict, now).map_or(Next::Read, Next::End),
            next => next,
        }
    }

    /// Returns the verdict, unless `instance_info` has to be put back first.
    fn end(&mut self, verdict: Verdict, now: Time) -> Option<Verdict> {
        if let Some(ending) = &self.ending {
            return Some(ending.clone());
        }
        if !self.is_prepared || self.former.is_none() || self.may_have_run(verdict.outcome) {
            return Some(verdict);
        }
        self.ending = Some(verdict);
        self.prepare = Some(Prepare::Restore);
        self.phase = Phase::Ready { at: now };
        self.unclear_calls = 0;
        self.unclear_preparations = 0;
        self.last_refusal = None;
        self.refused_since = None;
        None
    }

    fn next(&mut self, seen: Option<Seen<'_>>, settings: &config::Nodes, now: Time) -> Next {
        if self.can_end_at_once()
            && self.ending.is_none()
            && let Some(verdict) = self.stop(now)
        {
            return Next::End(verdict);
        }
        let since_call = seen.filter(|seen| seen.asked > self.last_call);
        if let Some(Seen { node: Some(node), asked, .. }) = since_call {
            self.adopt_rollback(node, asked);
        }
        match (self.phase, seen) {
            (Phase::Queued | Phase::Sending, _) => Next::Wait,
            (Phase::Ready { at }, _) if now < at => Next::Wait,
            (Phase::Ready { .. }, _) => {
                since_call.map_or(Next::Read, |seen| self.check_before_sending(seen, settings, now))
            }
            (Phase::Unsure { at, again }, Some(seen)) if seen.asked > at => {
                self.read_back(seen, at, again, settings, now)
            }
            (Phase::Running { at }, Some(seen)) if seen.asked > at => match seen.node {
                Some(node) if progress::has_left_no_trace(self.verb, &self.before, node) => {
                    // A database replica may lag.
                    if seen.asked - at < settings.settle_time {
                        return Next::Wait;
                    }
                    let reason = "Ironic accepted the request, but the node is unchanged";
                    Next::End(Outcome::Failed.because(reason))
                }
                _ => self.follow(seen, now),
            },
            (Phase::Unsure { .. } | Phase::Running { .. }, _) => Next::Wait,
        }
    }

    /// In place of [`Self::step`], while Ironic answers for other nodes and not for this one.
    pub fn step_unread(
        &mut self,
        error: &str,
        failing_for: Duration,
        settings: &config::Nodes,
        now: Time,
    ) -> Next {
        let problem = format!("Ironic cannot show the node: {error}");
        if self.phase != Phase::Sending && failing_for >= settings.retry_deadline {
            let outcome = if self.can_end_at_once() { Outcome::Failed } else { Outcome::Unknown };
            return Next::End(self.ending.clone().unwrap_or(outcome.because(problem)));
        }
        self.last_problem = Some(problem);
        self.is_blocked = true;
        match self.step(None, settings, now) {
            Next::Read => Next::Wait,
            next => next,
        }
    }

    /// Works out what will be known of the node's image once the verb has run. `wanted` is what the
    /// job writes to `instance_info`, and `earlier` our last change of the image.
    pub fn note_image(
        &mut self,
        wanted: &InstanceInfo,
        earlier: Option<Replacement>,
        node: &Node,
        now: Time,
    ) {
        let earlier = earlier.filter(|earlier| earlier.describes(node));
        if self.wants_image() {
            let image = Image { info: wanted.clone(), sum: self.image_sum.clone() };
            self.replacement =
                Some(Box::new(Replacement::new(self.batch, earlier, node, image, now)));
        } else if self.former.is_none() {
            // With no image of its own, a rebuild deploys whatever the record has come to name.
            let is_same = |earlier: &Replacement| {
                let source = earlier.image.as_ref().and_then(|image| image.info.source());
                self.image
                    .as_ref()
                    .zip(source)
                    .is_none_or(|(image, source)| image.to == without_secrets(source))
            };
            self.replacement = earlier.filter(is_same).map(Box::new);
        }
    }

    /// Records that the call is about to go out. The job must be stored before it does.
    pub fn send(&mut self, node: &Node) {
        if self.wants_image() {
            self.former = node.instance_info.as_deref().cloned();
        }
        self.before = node.into();
        self.phase = Phase::Sending;
    }

    /// Takes in the result of the call. `jitter`, from 0 to 1, spreads the retries of many jobs.
    pub fn sent(
        &mut self,
        result: &CallResult,
        settings: &config::Nodes,
        now: Time,
        jitter: f64,
    ) -> Option<Verdict> {
        let verdict = self.take_answer(result, settings, now, jitter)?;
        self.end(verdict, now)
    }

    fn take_answer(
        &mut self,
        result: &CallResult,
        settings: &config::Nodes,
        now: Time,
        jitter: f64,
    ) -> Option<Verdict> {
        self.last_call = now;
        self.last_refusal = result.as_ref().err().map(Refusal::of);
        let (Err(fault), Some(refusal)) = (result, self.last_refusal) else {
            return self.accepted_by_ironic(now);
        };
        self.last_problem = Some(fault.to_string());
        let is_outage = matches!(refusal, Refusal::NoConductor | Refusal::ConductorUnreachable)
            || matches!(fault, Fault::NotSent(_));
        let waits_it_out = is_outage && self.waits_out_outages;
        match refusal {
            // Preparing twice does no harm, so that is repeated without being read back.
            _ if refusal.may_have_acted() && self.prepare.is_some() => {
                self.note_preparation();
                self.unclear_preparations += u32::from(!waits_it_out);
            }
            _ if refusal.may_have_acted() => {
                self.become_unsure(now, refusal != Refusal::ServerError);
                return None;
            }
            // An earlier call may have arrived late, and be the reason for this refusal.
            Refusal::Forbidden | Refusal::Final if self.unclear_calls > 0 => {
                self.become_unsure(now, false);
                return None;
            }
            Refusal::Forbidden | Refusal::Final => {
                return Some(Outcome::Failed.because(format!("Ironic refused: {fault}")));
            }
            _ => {}
        }
        let doubled = settings.poll_interval.saturating_mul(1 << self.refusals.min(16));
        let delay = doubled.min(limits::RETRY_DELAY).mul_f64(0.5 + jitter / 2.0);
        self.refusals += 1;
        self.phase = Phase::Ready { at: now + delay };
        if refusal == Refusal::ConcurrencyLimit || waits_it_out {
            // Either may last for hours, so this restarts the `retry_deadline` clock.
            self.refused_since = None;
            return None;
        }
        self.check_deadline(settings, now)
    }

    /// Takes up a stored job after a restart. The clock may have been set either way, so the wait
    /// for a late call begins again.
    pub fn resume(&mut self, now: Time) {
        match &mut self.phase {
            Phase::Queued => {}
            Phase::Sending if self.prepare.is_some() => {
                self.note_preparation();
                self.unclear_preparations += 1;
                self.last_problem = Some("the agent stopped during the call".into());
                self.phase = Phase::Ready { at: now };
            }
            Phase::Sending => {
                self.last_problem = Some("the agent stopped during the call".into());
                self.become_unsure(now, true);
            }
            Phase::Ready { at } => *at = now.min(*at),
            Phase::Unsure { at, .. } | Phase::Running { at } => *at = now,
        }

        self.refused_since = None;
        self.last_call = now.min(self.last_call);
    }

    fn accepted_by_ironic(&mut self, now: Time) -> Option<Verdict> {
        self.note_preparation();
        self.last_problem = None;
        self.refused_since = None;
        self.refusals = 0;
        if self.prepare == Some(Prepare::Restore) {
            self.is_prepared = false;
            return self.ending.clone();
        }
        if self.prepare.take().is_some() {
            self.phase = Phase::Ready { at: now };
            return None;
        }
        self.phase = Phase::Running { at: now };
        (self.verb == Verb::Delete).then(|| Outcome::Succeeded.because("deleted"))
    }

    fn note_preparation(&mut self) {
        match self.prepare {
            Some(Prepare::InstanceInfo) => self.is_prepared = true,
            Some(Prepare::EndMaintenance | Prepare::MarkRetired) => self.is_half_done = true,
            Some(Prepare::Restore) | None => {}
        }
    }

    fn become_unsure(&mut self, now: Time, again: bool) {
        self.unclear_calls += 1;
        self.phase = Phase::Unsure { at: now, again };
    }

    fn check_deadline(&mut self, settings: &config::Nodes, now: Time) -> Option<Verdict> {
        let waited = now - *self.refused_since.get_or_insert(now);
        let reason = || format!("gave up after {}: {}", format_duration(waited), self.problem());
        (waited >= settings.retry_deadline).then(|| Outcome::Failed.because(reason()))
    }

    fn problem(&self) -> &str {
        self.last_problem.as_deref().unwrap_or("no answer")
    }

    /// After a "no free worker" refusal, Ironic rolls the node back and renews its time stamp. The
    /// only other trace is `last_error`, which power sync erases and a lessee cannot see. So the
    /// first time stamp read after the refusal is accepted, and is not blamed on another client.
    fn adopt_rollback(&mut self, node: &Node, read_at: Time) {
        if self.last_refusal.take_if(|refusal| *refusal == Refusal::NoWorker).is_some()
            && read_at - self.last_call < limits::RETRY_DELAY
            && self.can_end_at_once()
            && node.provision_state == self.before.state
        {
            self.before.adopt_rollback(node);
        }
    }

    /// The one check that every call passes, the first time and each time again.
    fn check_before_sending(
        &mut self,
        seen: Seen<'_>,
        settings: &config::Nodes,
        now: Time,
    ) -> Next {
        let Some(node) = seen.node else { return self.node_is_gone(seen) };
        if self.unclear_calls > 0 && progress::took_effect(self.verb, &self.before, node) {
            self.phase = Phase::Running { at: now };
            return self.follow(seen, now);
        }
        if self.ending.is_none()
            && let Some(verdict) = self.stop(now)
        {
            return Next::End(verdict);
        }
        let unsent =
            |outcome: Outcome, why: &str| Next::End(outcome.because(format!("not sent: {why}")));
        if let Some(change) = self.before.change(node)
            && self.verb != Verb::SetMaintenance
        {
            // The other client's operation has changed the power too, so the node no longer shows
            // whether our unanswered call arrived.
            if self.unclear_calls > 0 && self.verb.is_power() {
                return Next::End(
                    Outcome::Unknown.because(format!("{}; since then, {change}", self.problem())),
                );
            }
            return unsent(Outcome::Skipped, &change);
        }
        let is_exempt = match self.prepare {
            Some(Prepare::EndMaintenance) => self.before.has_same_fault(node),
            Some(Prepare::Restore) => true,
            Some(Prepare::InstanceInfo | Prepare::MarkRetired) | None => false,
        };
        if !is_exempt && let Some(why) = admission::off_limits(self.verb, node, self.is_named) {
            return unsent(Outcome::Skipped, &why);
        }
        if self.wants_image() && node.instance_info.is_none() {
            return Next::Read;
        }
        if let Some(trouble @ Trouble::DeadLock(_)) = seen.trouble {
            return unsent(Outcome::Failed, &trouble.to_string());
        }
        if self.unclear_preparations >= limits::UNCLEAR_CALLS {
            return unsent(Outcome::Failed, self.problem());
        }
        // A call now would only keep one of the API's few threads waiting for the lock.
        let Some(holder) = &node.reservation else { return Next::Send };
        self.last_problem = Some(format!("it is locked by {holder}"));
        self.check_deadline(settings, now).map_or(Next::Wait, Next::End)
    }

    fn read_back(
        &mut self,
        seen: Seen<'_>,
        sent: Time,
        again: bool,
        settings: &config::Nodes,
        now: Time,
    ) -> Next {
        let Some(node) = seen.node else { return self.node_is_gone(seen) };
        if progress::took_effect(self.verb, &self.before, node) {
            self.phase = Phase::Running { at: now };
            return self.follow(seen, now);
        }
        // The call may still sit in the server's queue, or wait there for the lock. Ironic refuses a
        // second deploy, but would run a second rebuild, so that gets longer to show.
        let would_run_twice = self.verb.runs_again() && self.verb != Verb::Reboot;
        let settle_time = settings.settle_time * if would_run_twice { 4 } else { 1 };
        let waited = seen.asked - sent;
        if waited < settle_time || node.reservation.is_some() && waited < settings.retry_deadline {
            return Next::Wait;
        }
        let is_outage =
            self.waits_out_outages && self.last_refusal == Some(Refusal::ConductorUnreachable);
        let (verb, problem) = (self.verb, self.problem());
        if progress::is_untraceable(verb, &self.before, node) {
            Next::End(Outcome::Unknown.because(format!(
                "{problem}; Ironic does not show whether the {verb} ran, so it was not sent again"
            )))
        } else if again && (self.unclear_calls < limits::UNCLEAR_CALLS || is_outage) {
            self.phase = Phase::Ready { at: now };
            self.check_before_sending(seen, settings, now)
        } else {
            Next::End(Outcome::Failed.because(format!("{problem}; the {verb} has not begun")))
        }
    }

    fn follow(&mut self, seen: Seen<'_>, now: Time) -> Next {
        let Some(node) = seen.node else { return self.node_is_gone(seen) };
        // A manual cleaning waits for the ramdisk too, and says nothing about automated cleaning.
        if node.provision_state == State::CleanWait
            && self.erasure == Some(Erasure::Unknown)
            && self.verb != Verb::Clean
        {
            self.erasure = Some(Erasure::On);
        }
        // A rollout must not hand a node back to service, or start the next, while it is held.
        if self.clearance.is_some() && self.has_reached_hold(node) {
            self.last_problem =
                Some("it is at a hold step; `pointsman node unhold` continues".into());
            return Next::Wait;
        }
        self.last_problem = None;
        let Some(verdict) = progress::verdict(self.verb, &self.before, node, seen.trouble) else {
            return Next::Wait;
        };
        if verdict.outcome != Outcome::Unknown {
            self.before = node.into();
        }
        if verdict.outcome != Outcome::Succeeded {
            return Next::End(verdict);
        }
        let is_unwiped_offer =
            node.provision_state == State::Available && !self.erasure.is_some_and(Erasure::cleans);
        match self.wipe {
            Wipe::Required if is_unwiped_offer && self.then.is_none() => {
                self.wipe = Wipe::Missing;
                self.then = Some(Verb::Manage);
            }
            Wipe::Missing => {
                let reason = "no cleaning was seen, so it is not offered and is manageable; if automated cleaning is on, set ironic_conf";
                return Next::End(Outcome::Failed.because(reason));
            }
            Wipe::Optional | Wipe::Required => {}
        }
        // The tear-down of a retired node may end manageable by itself.
        if self
            .later
            .first()
            .is_some_and(|leg| leg.verb == Verb::Manage && leg.verb.has_reached(node))
        {
            self.later.remove(0);
        }
        (self.prepare, self.verb) =
            match self.then.take() {
                Some(verb) => (None, verb),
                None if self.later.is_empty() => return Next::End(verdict),
                None if node.provision_state.is_held() => {
                    return Next::End(Outcome::Failed.because(
                        "it has stopped at a hold step, so its further steps are not sent",
                    ));
                }
                None => {
                    let Leg { prepare, verb } = self.later.remove(0);
                    (prepare, verb)
                }
            };
        // The earlier verb may have run for days, as a full erase does. That was no wait.
        self.expires = self.expires + (now - self.last_call);
        // What the earlier verb has written is not put back.
        (self.is_prepared, self.has_changed) = (false, self.has_changed || self.is_prepared);
        self.is_half_done = true;
        self.unclear_calls = 0;
        self.phase = self.first_try(now, now);
        Next::Read
    }

    /// The phase in which a verb begins, for a node that is known to be at rest since `at_rest`.
    /// Most databases keep Ironic's time stamps in whole seconds, so a quick inspection or cleaning in
    /// the second of the node's last move would leave no trace.
    pub fn first_try(&self, at_rest: Time, now: Time) -> Phase {
        let may_be_quick = matches!(self.verb, Verb::Inspect | Verb::Clean);
        Phase::Ready {
            at: if may_be_quick { now.max(at_rest.min(now) + Duration::from_secs(1)) } else { now },
        }
    }

    fn node_is_gone(&self, seen: Seen<'_>) -> Next {
        let what = if seen.may_be_hidden {
            "the node was deleted, or hidden from this login"
        } else {
            "the node was deleted"
        };
        Next::End(if self.can_end_at_once() {
            Outcome::Skipped.because(format!("not sent: {what}"))
        } else if seen.may_be_hidden {
            Outcome::Unknown.because(what)
        } else if self.verb == Verb::Delete {
            Outcome::Succeeded.because("deleted")
        } else {
            Outcome::Failed.because(what)
        })
    }
}
