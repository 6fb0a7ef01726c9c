//! What the agent does for one node of a rollout beside its operation, and how that can end.

use crate::config::Hook;
use crate::limits;
use crate::model::call::Fault;
use crate::model::currency::{Currency, Versions};
use crate::model::ready::Probe;
use crate::model::rollout::HookRun;
use crate::nodes::rules::refusal::Refusal;
use crate::time::Time;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    /// Reading the boot device makes Ironic call the BMC, which `validate` does not.
    AskBmc,
    /// Says in the node's `extra` that it is out of service.
    Mark,
    Probe(Probe),
    /// Whether Ironic reports these versions.
    CheckFirmware(Versions),
    Hook {
        section: String,
        hook: Hook,
    },
}

/// The kinds of task that have limits of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Bmc,
    Probe,
    Drain,
    OtherHook,
}

/// One run of a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub uuid: String,
    pub kind: TaskKind,
    /// The agent's time differs on every turn, so this tells the runs for one node apart.
    pub started: Time,
}

impl Task {
    pub fn kind(&self) -> TaskKind {
        match self {
            Self::AskBmc => TaskKind::Bmc,
            Self::Mark | Self::Probe(_) | Self::CheckFirmware(_) => TaskKind::Probe,
            Self::Hook { hook: Hook::Before, .. } => TaskKind::Drain,
            Self::Hook { .. } => TaskKind::OtherHook,
        }
    }
}

impl TaskKind {
    /// Whether one more task of this kind may start beside those that are `running`.
    pub fn has_room(self, running: &[Ticket]) -> bool {
        use TaskKind::*;
        let count =
            |kinds: &[Self]| running.iter().filter(|ticket| kinds.contains(&ticket.kind)).count();
        match self {
            Bmc if count(&[Bmc]) >= limits::BMC_QUESTIONS_AT_ONCE => false,
            Drain if count(&[Drain]) >= limits::DRAINS_AT_ONCE => false,
            Bmc | Probe => count(&[Bmc, Probe]) < limits::PROBES_AT_ONCE,
            Drain | OtherHook => count(&[Drain, OtherHook]) < limits::HOOKS_AT_ONCE,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaskEnd {
    /// It has passed unless there is an error.
    Ran(HookRun),
    /// Ironic cannot ask this BMC, or not for this login.
    Unchecked,
    /// The node is locked, or the answer was lost.
    Unclear(String),
    /// The task was not sent or met an outage. It is tried again, and does not count against the
    /// node.
    NotRun,
}

impl TaskEnd {
    pub fn passed() -> Self {
        Self::Ran(HookRun::default())
    }

    pub fn failed(error: impl Into<String>) -> Self {
        Self::Ran(HookRun { error: Some(error.into()), ..HookRun::default() })
    }

    /// What Ironic's answer to the writing of a mark means.
    pub fn of_mark(answer: Result<(), Fault>) -> Self {
        match answer {
            Ok(()) => Self::passed(),
            Err(fault) if matches!(fault.status(), None | Some(409 | 429 | 502..)) => {
                Self::Unclear(fault.to_string())
            }
            Err(fault) => Self::failed(fault.to_string()),
        }
    }

    /// What Ironic's list of a node's firmware says about its update. Only an outage is waited out.
    pub fn of_firmware(answer: Result<Option<Currency>, Fault>) -> Self {
        match answer {
            Ok(None | Some(Currency::Current(_))) => Self::passed(),
            Ok(Some(other)) => Self::failed(other.reason()),
            Err(fault) => match Refusal::of(&fault) {
                Refusal::Forbidden | Refusal::Final | Refusal::ServerError => {
                    Self::Unclear(fault.to_string())
                }
                _ => Self::NotRun,
            },
        }
    }

    /// What Ironic's answer to a reading of the boot device says about the BMC.
    pub fn of_bmc(answer: Result<(), Fault>) -> Self {
        let Err(fault) = answer else { return Self::passed() };
        let is_unsupported = ["not support", "nsupported"].iter().any(|text| fault.says(text));
        match (fault.status(), Refusal::of(&fault)) {
            (Some(409), _) | (_, Refusal::NoAnswer) => Self::Unclear(fault.to_string()),
            (_, Refusal::Forbidden) => Self::Unchecked,
            (Some(404..=406), Refusal::Final) => Self::Unchecked,
            _ if is_unsupported => Self::Unchecked,
            (_, Refusal::Final | Refusal::ServerError) => Self::failed(fault.to_string()),
            _ => Self::NotRun,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bmcs_own_failure_counts_against_it() {
        let end = |status, message: &str| {
            TaskEnd::of_bmc(Err(Fault::Answered {
                status,
                message: message.into(),
                request_id: None,
            }))
        };
        assert_eq!(TaskEnd::of_bmc(Ok(())), TaskEnd::passed());
        assert_eq!(end(500, "IPMI call failed"), TaskEnd::failed("HTTP 500: IPMI call failed"));
        assert_eq!(end(409, "is locked by"), TaskEnd::Unclear("HTTP 409: is locked by".into()));
        let unchecked =
            [end(403, ""), end(404, ""), end(400, "Driver x does not support management")];
        assert_eq!(unchecked, [const { TaskEnd::Unchecked }; 3]);
        let outages = [end(404, "No valid host"), end(500, "MessagingTimeout"), end(503, "")];
        assert_eq!(outages, [const { TaskEnd::NotRun }; 3]);
    }

    #[test]
    fn no_endless_loop_a_refused_reading_of_the_firmware_counts_and_an_outage_does_not() {
        let end = |status| {
            TaskEnd::of_firmware(Err(Fault::Answered {
                status,
                message: "no".into(),
                request_id: None,
            }))
        };
        assert!([403, 404, 500].map(end).iter().all(|end| matches!(end, TaskEnd::Unclear(_))));
        assert_eq!(end(503), TaskEnd::NotRun);
    }

    #[test]
    fn the_sick_do_not_starve_the_healthy_drains_and_bmcs_leave_room_for_checks() {
        use TaskKind::*;
        let mut running = Vec::new();
        let mut fill = |kind: TaskKind| {
            let before = running.len();
            while kind.has_room(&running) {
                running.push(Ticket { uuid: String::new(), kind, started: Time::default() });
            }
            running.len() - before
        };
        assert_eq!([Drain, Bmc, OtherHook, Probe].map(&mut fill), [16, 3, 4, 3]);
    }

    #[test]
    fn a_mark_is_tried_again_only_where_ironic_was_busy() {
        let is_unclear = |status| {
            let fault = Fault::Answered { status, message: String::new(), request_id: None };
            matches!(TaskEnd::of_mark(Err(fault)), TaskEnd::Unclear(_))
        };
        assert_eq!([403, 409, 429, 503].map(is_unclear), [false, true, true, true]);
    }
}
