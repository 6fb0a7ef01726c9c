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

use super::watchdog::Trouble;
use super::{Node, State, Verb, admission};
use crate::call::{CallResult, Fault};
use crate::config;
use crate::limits;
use crate::outcome::{Outcome, Verdict};
use crate::time::{Time, format_duration};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    /// The batches that wait for it. All have the same order.
    pub batches: Vec<u64>,
    pub node: String,
    pub name: String,
    pub verb: Verb,
    /// A verb that follows once this one has succeeded.
    pub then: Option<Verb>,
    /// A call that has to succeed before the verb is sent.
    pub prepare: Option<Prepare>,
    /// Its `instance_info` has been written, so the node is no longer as it was.
    pub is_prepared: bool,
    /// The key of the job's secrets in the store.
    pub payload: Option<String>,
    /// The fingerprint of order and payload, by which a repeat is recognised.
    pub request: u64,
    pub accepted: Time,
    pub expires: Time,
    pub before: Before,
    pub phase: Phase,
    /// Calls that were refused for now, and when the first of them was.
    pub refusals: u32,
    pub refused_since: Option<Time>,
    /// When the last call ended. An older reading may not show its effect.
    pub last_call: Time,
    /// Calls whose result was unclear.
    pub doubts: u32,
    /// The same, for the call that prepares.
    #[serde(default)]
    pub doubtful_preparations: u32,
    /// Ironic refused the last call for want of a worker, and no reading has shown the node since.
    #[serde(skip)]
    pub was_rolled_back: bool,
    /// Why the last call did not go through.
    pub hitch: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prepare {
    InstanceInfo,
    /// Ends the maintenance that Ironic itself set when cleaning failed.
    EndMaintenance,
}

/// The node as it was last seen before the verb went out.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Before {
    pub state: State,
    moved_at: Option<Time>,
    owner: Option<String>,
    was_refused: bool,
}

impl From<&Node> for Before {
    fn from(node: &Node) -> Self {
        let state = node.provision_state.clone();
        Self {
            state,
            moved_at: node.provision_updated_at,
            owner: node.claim(),
            was_refused: node.was_refused(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum Phase {
    Queued,
    /// It holds a slot, and may be sent from `at`.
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

/// A reading of the job's node that is recent enough to act on.
#[derive(Clone, Copy, Debug)]
pub struct Seen<'a> {
    /// `None` if Ironic answered that there is no such node.
    pub node: Option<&'a Node>,
    /// When the reading was asked for.
    pub asked: Time,
    pub trouble: Option<&'a Trouble>,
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
            batches: vec![batch],
            node: node.uuid.clone(),
            name: node.label().into(),
            verb,
            then: None,
            prepare: None,
            is_prepared: false,
            payload: None,
            request: 0,
            accepted: now,
            expires: now + lifetime,
            before: node.into(),
            phase: Phase::Queued,
            refusals: 0,
            refused_since: None,
            last_call: Time::default(),
            doubts: 0,
            doubtful_preparations: 0,
            was_rolled_back: false,
            hitch: None,
        }
    }

    /// Whether Ironic may have the verb.
    pub fn is_out(&self) -> bool {
        !matches!(self.phase, Phase::Queued | Phase::Ready { .. })
    }

    /// Whether the job can be dropped with the node as it was.
    pub fn can_cancel(&self) -> bool {
        !self.is_out() && !self.is_prepared && self.doubts == 0
    }

    /// Moves the job on by what has been `seen`.
    pub fn step(&mut self, seen: Option<Seen<'_>>, rules: &config::Nodes, now: Time) -> Next {
        if self.can_cancel() && now >= self.expires {
            let waited = format_duration(now - self.accepted);
            return Next::End(
                Outcome::Expired
                    .because(format!("not started within {waited}; the node is unchanged")),
            );
        }
        if let Some(Seen { node: Some(node), asked, .. }) = seen
            && self.was_rolled_back
            && asked > self.last_call
        {
            self.adopt_rollback(node, asked);
        }
        match (self.phase, seen) {
            (Phase::Queued | Phase::Sending, _) => Next::Wait,
            (Phase::Ready { at }, _) if now < at => Next::Wait,
            (Phase::Ready { .. }, Some(seen)) if seen.asked > self.last_call => {
                self.check_again(seen, rules, now)
            }
            (Phase::Unsure { at, again }, Some(seen)) if seen.asked > at => {
                self.read_back(seen, at, again, rules, now)
            }
            (Phase::Running { at }, Some(seen)) if seen.asked > at => match seen.node {
                Some(node) if self.has_left_no_trace(node) => {
                    self.await_trace(seen.asked - at, rules)
                }
                _ => self.follow(seen, now),
            },
            (Phase::Ready { .. }, _) => Next::Read,
            (Phase::Unsure { .. } | Phase::Running { .. }, _) => Next::Wait,
        }
    }

    /// A rollback moves the node's time stamp. Its only other trace is `last_error`, which power sync
    /// erases and a lessee cannot see, so the stamp that is read right after it counts as our own.
    fn adopt_rollback(&mut self, node: &Node, read_at: Time) {
        self.was_rolled_back = false;
        let is_prompt = read_at - self.last_call < limits::RETRY_DELAY;
        if is_prompt && self.doubts == 0 && node.provision_state == self.before.state {
            self.before.moved_at = node.provision_updated_at;
        }
    }

    /// Records that the call is about to go out. The job must be stored before it does.
    pub fn send(&mut self, node: &Node) {
        self.before = node.into();
        self.phase = Phase::Sending;
    }

    /// Takes in the result of the call. `jitter`, from 0 to 1, spreads the retries of many jobs.
    pub fn sent(
        &mut self,
        result: &CallResult,
        rules: &config::Nodes,
        now: Time,
        jitter: f64,
    ) -> Option<Verdict> {
        self.last_call = now;
        let Err(fault) = result else {
            self.is_prepared |= self.prepare == Some(Prepare::InstanceInfo);
            (self.hitch, self.refused_since, self.refusals) = (None, None, 0);
            self.phase = match self.prepare.take() {
                Some(_) => Phase::Ready { at: now },
                None => Phase::Running { at: now },
            };
            return (self.verb == Verb::Delete).then(|| Outcome::Succeeded.because("deleted"));
        };
        self.hitch = Some(fault.to_string());
        let unreachable =
            fault.says("Unable to establish connection") || fault.says("MessagingTimeout");
        // A 503 of Ironic's own is a refusal; one from a proxy in front of it may follow a call
        // that went through.
        let busy = ["free conductor workers", "temporarily unavailable"];
        self.was_rolled_back = fault.says("free conductor workers");
        match fault.status() {
            None if matches!(fault, Fault::NotSent(_)) => self.back_off(rules, now, jitter),
            Some(401 | 429) => self.back_off(rules, now, jitter),
            Some(409) if fault.says("is locked by") || fault.says("state transition") => {
                self.back_off(rules, now, jitter)
            }
            // Other nodes' cleaning may take hours, so this restarts the `retry_deadline` clock.
            Some(503) if fault.says("concurrent action limit") => {
                self.refused_since = None;
                let verdict = self.back_off(rules, now, jitter);
                self.refused_since = None;
                verdict
            }
            Some(503) if busy.iter().any(|text| fault.says(text)) => {
                self.back_off(rules, now, jitter)
            }
            None | Some(500..) if self.prepare.is_some() => {
                self.doubt_preparation();
                self.back_off(rules, now, jitter)
            }
            None | Some(501..) => self.doubt(now, true),
            Some(500) => self.doubt(now, unreachable),
            // An earlier call may have arrived late, and be the reason for this refusal.
            Some(_) if self.doubts > 0 => self.doubt(now, false),
            Some(_) => Some(Outcome::Failed.because(format!("Ironic refused: {fault}"))),
        }
    }

    /// Takes up a stored job after a restart. The clock may have been set either way, so the wait
    /// for a late call begins again.
    pub fn resume(&mut self, now: Time) {
        match &mut self.phase {
            Phase::Queued => {}
            Phase::Sending if self.prepare.is_some() => {
                self.doubt_preparation();
                self.phase = Phase::Ready { at: now };
            }
            Phase::Sending => {
                self.hitch = Some("the agent stopped during the call".into());
                self.doubt(now, true);
            }
            Phase::Ready { at } => *at = now.min(*at),
            Phase::Unsure { at, .. } | Phase::Running { at } => *at = now,
        }
        (self.refused_since, self.last_call) = (None, now.min(self.last_call));
    }

    fn doubt(&mut self, now: Time, again: bool) -> Option<Verdict> {
        self.doubts += 1;
        self.phase = Phase::Unsure { at: now, again };
        None
    }

    /// Preparing twice does no harm, so that is repeated without being read back.
    fn doubt_preparation(&mut self) {
        self.is_prepared |= self.prepare == Some(Prepare::InstanceInfo);
        self.doubtful_preparations += 1;
    }

    fn back_off(&mut self, rules: &config::Nodes, now: Time, jitter: f64) -> Option<Verdict> {
        let longest =
            rules.poll_interval.saturating_mul(1 << self.refusals.min(16)).min(limits::RETRY_DELAY);
        self.refusals += 1;
        self.phase = Phase::Ready { at: now + longest.mul_f64(0.5 + jitter / 2.0) };
        self.out_of_patience(rules, now)
    }

    fn out_of_patience(&mut self, rules: &config::Nodes, now: Time) -> Option<Verdict> {
        let waited = now - *self.refused_since.get_or_insert(now);
        let hitch = self.hitch.as_deref().unwrap_or_default();
        (waited >= rules.retry_deadline).then(|| {
            Outcome::Failed.because(format!("gave up after {}: {hitch}", format_duration(waited)))
        })
    }

    /// Ironic also moves the time stamp for a ramdisk's heartbeat, and when it rolls a refusal back.
    fn has_moved(&self, node: &Node) -> bool {
        let touched = node.provision_updated_at != self.before.moved_at;
        node.provision_state != self.before.state
            || touched && !node.was_refused() && !self.before.state.is_waiting()
    }

    /// Whether a call with an unclear result has left its trace on the node.
    fn took_effect(&self, node: &Node) -> bool {
        match self.verb {
            Verb::Delete => false,
            Verb::Reboot => node.target_power_state.is_some(),
            Verb::PowerOn | Verb::PowerOff => {
                node.target_power_state.is_some() || self.verb.has_reached(node)
            }
            _ => self.has_moved(node),
        }
    }

    /// Ironic stores a new state before it answers, so this is no call that it really accepted.
    fn has_left_no_trace(&self, node: &Node) -> bool {
        let Before { state, moved_at, .. } = &self.before;
        self.verb.mark(state).is_some()
            && (state, moved_at) == (&node.provision_state, &node.provision_updated_at)
    }

    /// A database replica may lag.
    fn await_trace(&self, waited: Duration, rules: &config::Nodes) -> Next {
        match waited < rules.settle_time {
            true => Next::Wait,
            false => Next::End(
                Outcome::Failed.because("Ironic reported success, but the node is unchanged"),
            ),
        }
    }

    fn check_again(&mut self, seen: Seen<'_>, rules: &config::Nodes, now: Time) -> Next {
        let Some(node) = seen.node else { return self.gone() };
        if self.doubts > 0 && self.took_effect(node) {
            self.phase = Phase::Running { at: now };
            return self.follow(seen, now);
        }
        let skip = |why: String| Next::End(Outcome::Skipped.because(format!("not sent: {why}")));
        if self.has_moved(node) {
            return skip(format!(
                "someone else moved it while it was queued, and it is now {}",
                node.provision_state
            ));
        }
        if let Some(owner) = node.claim().filter(|owner| self.before.owner.as_ref() != Some(owner))
        {
            return skip(format!("{owner} claimed it while it was queued"));
        }
        let ours_to_end = self.prepare == Some(Prepare::EndMaintenance) && node.fault.is_some();
        if let Some(why) = admission::off_limits(self.verb, node).filter(|_| !ours_to_end) {
            return skip(why);
        }
        if let Some(trouble @ Trouble::DeadLock(_)) = seen.trouble {
            return Next::End(Outcome::Failed.because(format!("not sent: {trouble}")));
        }
        if self.doubtful_preparations >= limits::UNCLEAR_CALLS {
            let hitch = self.hitch.as_deref().unwrap_or("the agent stopped during the call");
            return Next::End(Outcome::Failed.because(format!("not sent: {hitch}")));
        }
        // A call now would only keep one of the API's few threads waiting for the lock.
        let Some(holder) = &node.reservation else { return Next::Send };
        self.hitch = Some(format!("it is locked by {holder}"));
        self.out_of_patience(rules, now).map_or(Next::Wait, Next::End)
    }

    fn read_back(
        &mut self,
        seen: Seen<'_>,
        sent: Time,
        again: bool,
        rules: &config::Nodes,
        now: Time,
    ) -> Next {
        let Some(node) = seen.node else { return self.gone() };
        if self.took_effect(node) {
            self.phase = Phase::Running { at: now };
            return self.follow(seen, now);
        }
        // The call may still sit in the server's queue, or wait there for the lock.
        let waited = seen.asked - sent;
        if waited < self.settle_time(rules)
            || node.reservation.is_some() && waited < rules.retry_deadline
        {
            return Next::Wait;
        }
        // An old refusal's text can outlive a run, so then a new refusal and a run look alike.
        let touched = node.provision_updated_at != self.before.moved_at;
        let untraceable = self.verb == Verb::Reboot
            || self.verb.runs_again() && touched && self.before.was_refused;
        let hitch = self.hitch.as_deref().unwrap_or_default();
        if untraceable {
            let verb = self.verb;
            Next::End(Outcome::Unknown.because(format!(
                "{hitch}; Ironic does not show whether the {verb} ran, so it was not sent again"
            )))
        } else if again && self.doubts < limits::UNCLEAR_CALLS {
            self.phase = Phase::Ready { at: now };
            self.check_again(seen, rules, now)
        } else {
            Next::End(Outcome::Failed.because(format!("{hitch}; the node is unchanged")))
        }
    }

    /// Ironic refuses a second deploy, but would run a second rebuild: that earns a longer wait.
    fn settle_time(&self, rules: &config::Nodes) -> Duration {
        rules.settle_time * if self.verb.runs_again() && self.verb != Verb::Reboot { 4 } else { 1 }
    }

    fn follow(&mut self, seen: Seen<'_>, now: Time) -> Next {
        let Some(node) = seen.node else { return self.gone() };
        let state = &node.provision_state;
        let under_way = match self.verb {
            Verb::PowerOn | Verb::PowerOff | Verb::Reboot => node.target_power_state.is_some(),
            // Ironic answers first and changes the state later.
            Verb::Abort | Verb::Unhold if *state == self.before.state && !self.has_moved(node) => {
                true
            }
            _ => state.is_working() || state.is_waiting(),
        };
        // Ironic clears `last_error` when a power change begins, and a failed reboot may leave it on.
        let power_failed = self.verb == Verb::Reboot && node.last_error.is_some();
        let verdict = match seen.trouble {
            // A wait that is overdue does not keep the power from changing.
            Some(trouble) if trouble.is_overdue() && under_way && self.verb.is_power() => {
                return Next::Wait;
            }
            Some(trouble) if under_way && trouble.is_stuck() => {
                Outcome::Failed.because(format!("stuck in {state}: {trouble}"))
            }
            _ if under_way => return Next::Wait,
            _ if self.verb.is_power() => {
                match node.power_state.as_deref().unwrap_or("power unknown") {
                    power if self.verb.has_reached(node) && !power_failed => {
                        Outcome::Succeeded.because(power)
                    }
                    power => Outcome::Failed.because(format!(
                        "{power}: {}",
                        node.last_error.as_deref().unwrap_or("no cause given")
                    )),
                }
            }
            _ if state.is_held() => {
                Outcome::Succeeded.because(format!("{state}; `node unhold` continues"))
            }
            _ if self.verb.has_reached(node) => Outcome::Succeeded.because(state.as_str()),
            _ if state.is_failed() || *state == self.before.state => {
                Outcome::Failed.because(node.condition())
            }
            _ => Outcome::Unknown
                .because(format!("it ended in {state}; someone else may have moved it")),
        };
        match self.then.filter(|_| verdict.outcome == Outcome::Succeeded) {
            Some(verb) => {
                (self.verb, self.then, self.doubts) = (verb, None, 0);
                (self.before, self.phase) = (node.into(), Phase::Ready { at: now });
                Next::Read
            }
            None => Next::End(verdict),
        }
    }

    fn gone(&self) -> Next {
        Next::End(match self.verb {
            Verb::Delete if self.doubts > 0 => Outcome::Succeeded.because("deleted"),
            _ if self.can_cancel() => Outcome::Skipped
                .because("not sent: the node was deleted, or hidden from this login, meanwhile"),
            _ => Outcome::Failed.because("the node was deleted, or hidden from this login"),
        })
    }
}
