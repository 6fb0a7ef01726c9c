//! One step of a router's state machine: what it rests on, and the moves that all its parts share.

use std::time::Duration;

use super::change::Change;
use super::facts::{Server, View};
use super::goal::Goal;
use super::preflight::{Preflight, PreflightPlan};
use super::record::Record;
use crate::config::{self, Router};
use crate::model::hold::Hold;
use crate::model::router::State;
use crate::time::Time;

/// Everything that one decision rests on.
pub struct Situation<'a> {
    pub spec: &'a Router,
    pub settings: &'a config::Routers,
    pub goal: &'a Goal,
    pub view: &'a View,
    /// Why the agent may change nothing just now.
    pub hold: Option<Hold>,
    /// Why the state of the fleet forbids disruption that nobody asked for.
    pub fleet_veto: Option<&'a str>,
    /// Why the state of the router's partner forbids any disruption.
    pub pair_veto: Option<&'a str>,
    /// The result of [`Next::Preflight`], if it has just come.
    pub preflight: Option<&'a (PreflightPlan, Preflight)>,
    pub now: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// Nothing to do before the next sweep.
    Idle,
    /// Nothing to do before this time.
    Until(Time),
    /// Read the guest.
    AskGuest,
    /// Read the server, its ports and the guest.
    Read,
    /// Check that the VM can be rebooted, rebuilt or created, and then read as for `Read`.
    Preflight(PreflightPlan),
    /// The call is charged. Store the record, then send it.
    Call(Change),
}

pub(super) struct Machine<'a, 's> {
    pub record: &'a mut Record,
    pub situation: &'a Situation<'s>,
}

impl Machine<'_, '_> {
    /// What the preflight check found, if it has just been made, and for this very plan.
    pub fn preflight_result(&self, plan: &PreflightPlan) -> Option<Preflight> {
        let (made, found) = self.situation.preflight?;
        (made == plan).then(|| found.clone())
    }

    pub fn enter(&mut self, state: State, reason: impl Into<String>, next: Next) -> Next {
        if self.record.state != state {
            self.record.state = state;
            self.record.since = self.situation.now;
        }
        if state != State::Configured {
            self.record.healthy_since.0 = None;
        }
        self.record.is_unanswered = state == State::Unknown;
        self.record.would_do.0 = None;
        self.record.reason = reason.into();
        next
    }

    /// Makes no call because of `hold`, and says which one it would have made.
    pub fn hold_back(&mut self, state: State, hold: Hold, intent: &str) -> Next {
        // Nothing is in flight, so `pause --wait` need not wait for this router.
        let state =
            if hold == Hold::Paused && state == State::Replacing { State::Blocked } else { state };
        let next = self.enter(state, format!("{hold}; would {intent}"), Next::Idle);
        if matches!(hold, Hold::DryRun | Hold::Paused) {
            self.record.would_do.0 = Some(intent.into());
        }
        next
    }

    /// What has to happen before a call, if anything. A call needs an unlocked server, no hold,
    /// `retry_delay` since the last pass, and a direct reading.
    pub fn wait_before_call(
        &mut self,
        state: State,
        intent: &str,
        server: Option<&Server>,
    ) -> Option<Next> {
        let due = match (self.record.last_call, &self.record.pass) {
            (Some(last), None) => Some(last + self.situation.settings.retry_delay),
            _ => None,
        };
        if server.is_some_and(|server| server.locked) {
            Some(self.enter(
                State::Blocked,
                format!("the server is locked; would {intent}"),
                Next::Idle,
            ))
        } else if let Some(hold) = self.situation.hold {
            Some(self.hold_back(state, hold, intent))
        } else if let Some(due) = due.filter(|due| self.situation.now < *due) {
            let cause = self
                .record
                .last_error
                .as_ref()
                .map(|error| format!("; last error: {error}"))
                .unwrap_or_default();
            Some(self.enter(state, format!("about to {intent}{cause}"), Next::Until(due)))
        } else {
            (!self.situation.view.is_direct()).then_some(Next::Read)
        }
    }

    /// A timer for something that Nova is doing: quick at first, and slower as it drags on.
    pub fn watch(&self, since: Time) -> Next {
        let pause = ((self.situation.now - since) / 4)
            .clamp(Duration::from_millis(500), Duration::from_secs(15));
        Next::Until(self.situation.now + pause.min(self.situation.settings.sweep_interval))
    }

    /// Fails with the reason if the server may not be disrupted now. `asked`: by the operator.
    pub fn veto(&self, server: &Server, asked: bool) -> Result<(), String> {
        // A server that is off carries no traffic that its partner would have to take over.
        let is_off = ["ERROR", "SHUTOFF"].contains(&server.status.as_str());
        if server.locked {
            Err("the server is locked".into())
        } else if server.task.is_some() {
            Err("the server is busy".into())
        } else if let Some(hold) = self.situation.hold {
            Err(hold.to_string())
        } else if !is_off && let Some(veto) = self.situation.pair_veto {
            Err(veto.into())
        } else if !asked && let Some(veto) = self.situation.fleet_veto {
            Err(veto.into())
        } else {
            Ok(())
        }
    }
}
