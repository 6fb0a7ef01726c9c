//! Why a node is unwell. Its state is asked first, then its error, and then the general rules.

use std::borrow::Cow;

use super::case::{Case, Wait};
use super::known_errors::{self, KNOWN_ERRORS, KnownError};
use super::layers::{self, Culprit, Layers};
use super::steps::Ramdisk;
use super::watchdog::{Trouble, is_released_by_restart};
use crate::model::State;
use crate::model::diagnosis::Symptom;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Repeating the operation is sure to fail until a person has changed something.
    Mend,
    /// Repeating it may work.
    Retry,
    /// The error is not in the table. Repeating may work, and each such error is a cause of its own.
    Unknown,
}

#[derive(Debug)]
pub struct Cause {
    /// Its name in JSON and in the metrics.
    pub id: &'static str,
    pub summary: &'static str,
    pub advice: &'static str,
    pub remedy: Remedy,
}

struct Rule {
    applies: fn(Case<'_>) -> bool,
    cause: Cause,
}

impl Cause {
    /// The layers of the node's error, if those are all that is known of it.
    fn layers<'a>(&self, case: Case<'a>) -> Option<Layers<'a>> {
        case.layers().filter(|_| self.remedy == Remedy::Unknown)
    }

    /// Words that hold for every node with this cause and the same [`Self::signature`].
    pub fn summary_for(&self, case: Case<'_>) -> Cow<'static, str> {
        self.layers(case).map_or(self.summary.into(), |layers| layers.to_string().into())
    }

    pub fn advice_for(&self, case: Case<'_>) -> &'static str {
        self.layers(case).map_or(self.advice, |layers| layers.advice())
    }

    /// What tells apart the nodes whose errors have no known cause.
    pub fn signature(&self, case: Case<'_>) -> Option<String> {
        let error = case.error().filter(|_| self.remedy == Remedy::Unknown)?;
        Some(format!("{}: {}", Layers::of(error), layers::signature(error, case.node.label())))
    }
}

/// `None` if the node is well.
pub fn diagnose(case: Case<'_>) -> Option<&'static Cause> {
    case.symptom()?;
    let first_of = |rules: &'static [Rule]| {
        rules.iter().find(|rule| (rule.applies)(case)).map(|rule| &rule.cause)
    };
    let of_error = || {
        // After a power failure, the error replaces the general cause `power_failure` only if it
        // shows a refused login or an untrusted certificate.
        let is_exact = |cause: &&Cause| {
            !has_power_failure(case) || ["bmc_certificate", "bmc_login"].contains(&cause.id)
        };
        known_error(case).map(|known| &known.cause).filter(is_exact)
    };
    first_of(BY_STATE).or_else(of_error).or_else(|| first_of(GENERAL)).or(Some(&UNEXPLAINED))
}

/// Each cause once.
pub fn all() -> impl Iterator<Item = &'static Cause> {
    let of_errors = || KNOWN_ERRORS.iter().map(|known| &known.cause);
    let of_rules = BY_STATE.iter().chain(GENERAL).map(|rule| &rule.cause);
    of_rules
        .filter(move |cause| of_errors().all(|other| other.id != cause.id))
        .chain(of_errors())
        .chain([&UNEXPLAINED])
}

/// Whether the node's failure counts against the machine. A bad image, or an abort, does not.
pub fn is_machines_failure(case: Case<'_>) -> bool {
    match (known_error(case), case.layers()) {
        (Some(known), _) => known.is_machines,
        (None, Some(layers)) => {
            matches!(layers.culprit, Culprit::Bmc | Culprit::Ramdisk | Culprit::Unknown)
        }
        (None, None) => false,
    }
}

/// Where there is no error, or only a time-out, what `validate` rejects may give the cause.
fn known_error(case: Case<'_>) -> Option<&'static KnownError> {
    let layers = case.layers();
    let is_silent = layers.as_ref().is_none_or(|layers| layers.is_timeout);
    let invalid = case.details.iter().filter(|_| is_silent).flat_map(|details| &details.invalid);
    invalid
        .map(|reason| Layers::of(reason))
        .chain(layers)
        .find_map(|layers| known_errors::find(&layers))
}

fn has_power_failure(case: Case<'_>) -> bool {
    case.node.fault.as_deref() == Some("power failure")
}

fn has_timed_out(case: Case<'_>) -> bool {
    case.layers().is_some_and(|layers| layers.is_timeout)
}

/// A time-out with no step means that the ramdisk never asked for one.
fn has_not_booted(case: Case<'_>) -> bool {
    let was_heard = case.steps.is_some_and(|steps| matches!(steps.ramdisk, Ramdisk::Heartbeat(_)));
    let is_in_step = case.step().is_some_and(|step| step != "deploy");
    case.wait() == Some(Wait::NeverHeard) || has_timed_out(case) && !was_heard && !is_in_step
}

static UNEXPLAINED: Cause = Cause {
    id: "unexplained",
    summary: "it has failed, and no error is on record",
    advice: "Search the conductor's log for the node's UUID.",
    remedy: Remedy::Retry,
};

/// In each of these two tables, the first rule that applies wins.
static BY_STATE: &[Rule] = &[
    Rule {
        applies: |case| case.symptom() == Some(Symptom::OutOfService) && case.left_out.is_none(),
        cause: Cause {
            id: "left_by_other_agent",
            summary: "a rollout of another agent, or one whose state is lost, has taken it out of service",
            advice: "Ask whoever the mark names. If their rollout is not running any more, check the node and undo its drain by hand.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| {
            case.symptom() == Some(Symptom::OutOfService)
                && case.left_out.is_some_and(|it| it.has_failed_check)
        },
        cause: Cause {
            id: "check_failed",
            summary: "Ironic has finished, but the node has not passed its check",
            advice: "Look at the node's console and its service. The agent tries the check again after each sweep, and hands the node back once that passes.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.symptom() == Some(Symptom::OutOfService),
        cause: Cause {
            id: "not_handed_back",
            summary: "a rollout could not hand the node back to service",
            advice: "Fix the hook or the error that the evidence shows.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| matches!(case.trouble, Some(Trouble::DeadLock(_))),
        cause: Cause {
            id: "dead_conductor_lock",
            summary: "a conductor died holding the lock",
            advice: "Start that conductor again: its restart clears its locks. Disks are kept.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| {
            case.trouble == Some(&Trouble::Orphan)
                && !is_released_by_restart(case.node, case.settings.release())
        },
        cause: Cause {
            id: "stranded_in_servicing",
            summary: "no conductor holds it, and on this release a restart does not release a servicing",
            advice: "No request moves it. Upgrade Ironic to 2025.1, or set its provision_state to 'service failed' in Ironic's database. Disks are kept.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.trouble == Some(&Trouble::Orphan),
        cause: Cause {
            id: "lost_worker",
            summary: "no conductor holds it: a worker was lost, or none was free",
            advice: "Restart the conductor that owns the node while it is idle. Each restart releases up to periodic_max_workers (8) nodes in each state. Disks are kept.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.is_locked_for_long(),
        cause: Cause {
            id: "bmc_hung",
            summary: "a slow or hung BMC call holds the lock",
            advice: "Wait a little, then reset the BMC. Restart the conductor only if that does not help.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| {
            case.trouble.is_some_and(Trouble::is_overdue) && case.node.provision_state.is_working()
        },
        cause: Cause {
            id: "worker_blocked",
            summary: "a live conductor has held it for hours",
            advice: "Read the conductor's log, and check its storage. If the step hangs, only a restart of the conductor ends it.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.lacks_driver,
        cause: Cause {
            id: "no_driver",
            summary: "no running conductor has its driver",
            advice: "Enable the driver on a conductor of the node's group, or correct the node's driver or conductor_group.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.node.maintenance && case.node.provision_state.is_waiting(),
        cause: Cause {
            id: "wait_in_maintenance",
            summary: "maintenance was set during a wait, which Ironic then never ends",
            advice: "Learn who set the maintenance. Check the last heartbeat and the ports above before you end it.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: |case| case.wait() == Some(Wait::Hung),
        cause: Cause {
            id: "hung_step",
            summary: "the ramdisk is alive, and its step does not end",
            advice: "Read the ramdisk's log. A full erase or a firmware update may really take this long, and must not be aborted.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: |case| case.wait() == Some(Wait::Silent),
        cause: Cause {
            id: "silent_ramdisk",
            summary: "the ramdisk came up, and has fallen silent",
            advice: "Look at the node's console and network. If the API's log says that an agent token is required, abort and repeat, so that it boots afresh.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: |case| case.symptom() == Some(Symptom::NotWiped),
        cause: Cause {
            id: "not_wiped",
            summary: "it is available, with a tenant's data still on it",
            advice: "It has had no cleaning since its last deploy, or less than expect_cleaning asks for. Erase it before anyone deploys it.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.symptom() == Some(Symptom::RepeatOffender),
        cause: Cause {
            id: "repeat_offender",
            summary: "the machine has failed three times or more in thirty days",
            advice: "`pointsman node record` lists its failures. Have its hardware looked at.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.symptom() == Some(Symptom::Unhealthy),
        cause: Cause {
            id: "hardware_critical",
            summary: "the BMC rates the machine's health as critical",
            advice: "The BMC's event log names the part. Move the work off the machine, and have it repaired.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.symptom() == Some(Symptom::Degraded),
        cause: Cause {
            id: "hardware_warning",
            summary: "the BMC has a warning about the machine's health",
            advice: "The BMC's event log names the part.",
            remedy: Remedy::Mend,
        },
    },
];

static GENERAL: &[Rule] = &[
    Rule {
        applies: has_not_booted,
        cause: Cause {
            id: "no_boot",
            summary: "the ramdisk never called back",
            advice: "Watch the console during a boot. If one rack fails, check DHCP, the firewall, edge ports and LACP. If one model fails, check UEFI against BIOS. If all fail, check the addresses of the kernel, the ramdisk and the API.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: has_timed_out,
        cause: Cause {
            id: "ramdisk_timeout",
            summary: "the ramdisk fell silent in a step, and Ironic gave up",
            advice: "Look at the node's console and the ramdisk's log.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: has_power_failure,
        cause: Cause {
            id: "power_failure",
            summary: "the BMC has stopped answering (power failure)",
            advice: "Mend the BMC, its network or its login. Ironic then ends the maintenance by itself, at its next check (every five minutes by default).",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.has_stale_claim(),
        cause: Cause {
            id: "stale_claim",
            summary: "it is available, and an instance or allocation still claims it",
            advice: "Confirm in all projects that the instance or allocation is gone.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| {
            case.error().is_some()
                && case.symptom() != Some(Symptom::Maintenance)
                && case.symptom() != Some(Symptom::Hold)
        },
        cause: Cause {
            id: "other_error",
            summary: "Ironic reports an error that has no entry here",
            advice: "Read the error, and the conductor's log around that time.",
            remedy: Remedy::Unknown,
        },
    },
    Rule {
        applies: |case| case.node.is_redacted && case.node.provision_state.is_failed(),
        cause: Cause {
            id: "hidden_error",
            summary: "it has failed, and the error is hidden from this login",
            advice: "Ask the node's owner, or use a system-scoped login.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: |case| case.trouble.is_some_and(Trouble::is_overdue),
        cause: Cause {
            id: "overdue",
            summary: "it has waited too long",
            advice: "Look at the node's console and its network boot.",
            remedy: Remedy::Retry,
        },
    },
    Rule {
        applies: |case| matches!(case.node.provision_state, State::Unknown(_)),
        cause: Cause {
            id: "unknown_state",
            summary: "its state is not one that this release knows",
            advice: "Use the baremetal command for it, or upgrade pointsman.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.symptom() == Some(Symptom::Maintenance),
        cause: Cause {
            id: "maintenance",
            summary: "it is in maintenance",
            advice: "It is left alone for as long as that lasts.",
            remedy: Remedy::Mend,
        },
    },
    Rule {
        applies: |case| case.node.provision_state.is_held(),
        cause: Cause {
            id: "hold",
            summary: "it waits at a hold step",
            advice: "It goes on when a person says so.",
            remedy: Remedy::Retry,
        },
    },
];
