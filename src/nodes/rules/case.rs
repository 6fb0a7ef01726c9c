//! All that is known about one node, and whether that makes it unwell.

use std::sync::Arc;
use std::time::Duration;

use super::layers::Layers;
use super::steps::{Ramdisk, Steps};
use super::watchdog::Trouble;
use crate::config;
use crate::model::diagnosis::Symptom;
use crate::model::erasure::Erasure;
use crate::model::node::Mark;
use crate::model::{Node, State};
use crate::time::{Time, format_duration};

/// How long a ramdisk may take to boot and call. Ironic gives up after 30 minutes.
const BOOT_TIME: Duration = Duration::from_mins(15);
/// How long one call to a BMC may hold a node's lock.
const BMC_TIME: Duration = Duration::from_mins(5);

/// Prefixes of maintenance reasons that Ironic writes itself, and that may lack the node's UUID.
const IRONICS_REASONS: [&str; 9] = [
    "During sync_power_state",
    "Timeout reached",
    "Failed to tear down",
    "Failed to clean up",
    "Asynchronous exception",
    "By request, the ",
    "Cleaning aborted as",
    "Service aborted as",
    "Cleaning a node in",
];

/// What takes further requests to learn, and is read only for a node that is unwell or asked about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    /// The error of its last operation, which Ironic's power sync erases from the node itself.
    pub error: Option<Arc<str>>,
    pub error_at: Option<Time>,
    /// Its address, without any login or signature.
    pub image: Option<Box<str>>,
    pub steps: Steps,
    /// What `validate` rejects.
    pub invalid: Vec<String>,
    /// `None` if they were not read.
    pub ports: Option<Vec<Port>>,
    /// What could not be read, and why.
    pub gaps: Vec<String>,
    /// Whether another try may fill those gaps.
    pub is_incomplete: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub address: String,
    /// The Neutron ports that Ironic has recorded on it, each with its purpose.
    pub vifs: Vec<String>,
}

/// How a node's wait for its ramdisk is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Booting,
    NeverHeard,
    /// Its last heartbeat is overdue.
    Silent,
    /// Heartbeats come, and the step does not end.
    Hung,
    Working,
}

/// A node that a rollout has left out of service.
#[derive(Clone, Copy, Debug)]
pub struct LeftOut<'a> {
    pub batch: u64,
    pub since: Time,
    pub reason: &'a str,
    pub has_failed_check: bool,
    pub is_drained: bool,
    pub can_resume: bool,
    pub can_undo: bool,
}

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub node: &'a Node,
    pub trouble: Option<&'a Trouble>,
    pub steps: Option<&'a Steps>,
    pub details: Option<&'a Details>,
    /// No running conductor of its group has its driver.
    pub lacks_driver: bool,
    pub erasure: Erasure,
    pub left_out: Option<LeftOut<'a>>,
    /// The mark of a rollout that this agent does not know.
    pub foreign_mark: Option<&'a Mark>,
    pub is_offered_unwiped: bool,
    pub is_repeat_offender: bool,
    pub settings: &'a config::Nodes,
    pub ironic_now: Time,
}

impl LeftOut<'_> {
    pub fn describe(self) -> String {
        let state = if self.is_drained { "drained" } else { "out of service" };
        format!("batch {} has left it {state}", self.batch)
    }
}

impl<'a> Case<'a> {
    /// `None` if the node is well.
    pub fn symptom(self) -> Option<Symptom> {
        let (node, state) = (self.node, &self.node.provision_state);
        let is_stalled = matches!(self.wait(), Some(Wait::NeverHeard | Wait::Silent | Wait::Hung));
        Some(match self.trouble {
            Some(trouble) => trouble.symptom(),
            None if is_stalled || self.is_locked_for_long() => Symptom::NoProgress,
            None if state.is_failed() => Symptom::Failed,
            None if node.maintenance && node.fault.is_some() => Symptom::Fault,
            None if self.has_error_at_rest() => Symptom::Failed,
            None if self.has_stale_claim() || self.lacks_driver => Symptom::Unusable,
            None if matches!(state, State::Unknown(_)) => Symptom::Unusable,
            None if self.left_out.is_some() => Symptom::OutOfService,
            None if self.foreign_mark.is_some() && !state.is_busy() => Symptom::OutOfService,
            None if node.maintenance => Symptom::Maintenance,
            None if state.is_held() => Symptom::Hold,
            None if self.is_offered_unwiped => Symptom::NotWiped,
            None if node.health.as_deref() == Some("Critical") => Symptom::Unhealthy,
            None if self.is_repeat_offender => Symptom::RepeatOffender,
            None if node.health.as_deref() == Some("Warning") => Symptom::Degraded,
            None => return None,
        })
    }

    /// Whether the node needs no attention although it has a symptom: a person has given a reason
    /// for its maintenance, it waits at a hold step, or its BMC reports only a warning.
    pub fn is_acknowledged(self) -> bool {
        self.persons_reason().is_some()
            || matches!(self.symptom(), Some(Symptom::Hold | Symptom::Degraded))
    }

    pub fn persons_reason(self) -> Option<&'a str> {
        persons_reason(self.node, self.details.and_then(|details| details.error.as_deref()))
    }

    /// Whether a person has put it in maintenance, with a reason or without. Only a person ends that.
    pub fn is_in_persons_maintenance(self) -> bool {
        self.node.maintenance && (self.node.fault.is_none() || self.persons_reason().is_some())
    }

    /// What went wrong, in Ironic's own words.
    pub fn error(self) -> Option<&'a str> {
        let (node, state) = (self.node, &self.node.provision_state);
        let recorded = self.details.and_then(|details| details.error.as_deref());
        let of_fault = match self.persons_reason() {
            None if node.fault.is_some() => node.maintenance_reason.as_deref(),
            _ => None,
        };
        // A later power change overwrites the error of the operation that failed.
        match recorded {
            Some(error) if state.is_failed() => Some(error),
            _ => node.last_error.as_deref().or(of_fault).or(recorded),
        }
    }

    pub fn layers(self) -> Option<Layers<'a>> {
        self.error().map(Layers::of)
    }

    /// `None` unless it waits for a ramdisk of which something is known.
    pub fn wait(self) -> Option<Wait> {
        let (steps, node) = (self.steps?, self.node);
        if !node.provision_state.is_waiting() || node.is_redacted {
            return None;
        }
        let is_hung = matches!(self.trouble, Some(Trouble::HungStep(..)))
            || steps.current.as_ref().zip(steps.booted).is_some_and(|(step, booted)| {
                // A single reading does not show when the current step began. So the time since the
                // boot is compared with a limit that is generous enough for all steps together.
                self.ironic_now - booted
                    > step
                        .time_limit(4 * self.settings.watchdog.wait_timeout)
                        .min(Duration::from_hours(48))
            });
        Some(match self.ramdisk()? {
            Ramdisk::Heartbeat(at) if self.ironic_now - at > self.settings.heartbeat_timeout() => {
                Wait::Silent
            }
            Ramdisk::Heartbeat(_) | Ramdisk::Busy if is_hung => Wait::Hung,
            Ramdisk::Heartbeat(_) | Ramdisk::Busy => Wait::Working,
            _ if self.unmoved_for() > BOOT_TIME.min(self.settings.watchdog.wait_timeout) => {
                Wait::NeverHeard
            }
            Ramdisk::NotUp | Ramdisk::LookedUp => Wait::Booting,
        })
    }

    fn unmoved_for(self) -> Duration {
        self.node.provision_updated_at.map(|moved| self.ironic_now - moved).unwrap_or_default()
    }

    /// The time since its record was last written, as by a lock or a claim.
    fn untouched_for(self) -> Duration {
        self.node.updated_at.map_or(self.unmoved_for(), |touched| self.ironic_now - touched)
    }

    pub fn is_locked_for_long(self) -> bool {
        let state = &self.node.provision_state;
        self.node.reservation.is_some()
            && (!state.is_busy() && self.node.updated_at.is_some() || *state == State::Verifying)
            && self.untouched_for() > BMC_TIME
    }

    /// Nova and allocations claim a node a moment before they deploy it.
    pub fn has_stale_claim(self) -> bool {
        self.node.provision_state == State::Available
            && self.node.instance_uuid.is_some()
            && self.untouched_for() >= self.settings.watchdog.claim_timeout
    }

    /// A failed verification or power change has no state of its own. A manageable node may still
    /// show the error of the failure from which it was taken back.
    fn has_error_at_rest(self) -> bool {
        let Some(error) = self.node.last_error.as_deref() else { return false };
        let state = &self.node.provision_state;
        // Ironic ends the maintenance of a power failure once the BMC answers, and may keep the error.
        let is_mended = error.starts_with("During sync_power_state") && self.node.fault.is_none();
        !self.node.was_refused()
            && !is_mended
            && (matches!(state, State::Enroll | State::Available | State::Active | State::Rescue)
                || *state == State::Manageable && error.contains("power state"))
    }

    /// When the trouble began, if the node's record tells.
    pub fn since(self) -> Option<Time> {
        match self.symptom()? {
            // Each heartbeat moves the time stamp, so the boot is the nearest that is on record.
            _ if self.wait() == Some(Wait::Hung) => self.steps?.booted,
            Symptom::Fault | Symptom::Maintenance => self.details?.error_at,
            Symptom::Unusable => self.node.updated_at,
            Symptom::OutOfService => {
                self.left_out.map(|it| it.since).or(self.foreign_mark.map(|it| it.since))
            }
            Symptom::Unhealthy | Symptom::Degraded | Symptom::RepeatOffender => None,
            _ => {
                self.details.and_then(|details| details.error_at).or(self.node.provision_updated_at)
            }
        }
    }

    /// The step that runs, or that has failed. Ironic clears a failed step, and names it in the error.
    pub fn step(self) -> Option<&'a str> {
        match self.steps.and_then(|steps| steps.current.as_ref()) {
            Some(step) => Some(&step.name),
            None if self.node.provision_state.is_failed() => self.layers()?.step,
            None => None,
        }
    }

    /// Whether the BMC may be writing firmware, for a step that runs or that has failed.
    pub fn may_write_firmware(self) -> bool {
        let is_firmware = |name: &str| name.contains("firmware") || name == "bios";
        match (self.steps.and_then(|steps| steps.current.as_ref()), self.layers()) {
            (Some(step), _) => is_firmware(&step.interface) || is_firmware(&step.name),
            (None, Some(layers)) if self.node.provision_state.is_failed() => {
                layers.interface.into_iter().chain(layers.step).any(is_firmware)
                    || layers.shows("firmware update")
            }
            (None, _) => false,
        }
    }

    /// The BMC runs a BIOS or firmware step by itself, so a silent ramdisk is no fault there.
    fn ramdisk(self) -> Option<Ramdisk> {
        Some(match self.steps?.ramdisk {
            Ramdisk::NotUp if self.may_write_firmware() => Ramdisk::Busy,
            ramdisk => ramdisk,
        })
    }

    /// Its wait, in words.
    pub fn describe_wait(self) -> Option<String> {
        let step = self.step().map(|step| format!(" in step {step}")).unwrap_or_default();
        let heard = match self.ramdisk()? {
            Ramdisk::Heartbeat(at) => {
                format!("the last heartbeat was {} ago", format_duration(self.ironic_now - at))
            }
            Ramdisk::Busy => "no heartbeat is due in this step".into(),
            Ramdisk::LookedUp => {
                "it has fetched its token, and no heartbeat has been accepted".into()
            }
            Ramdisk::NotUp => format!("no heartbeat in {}", format_duration(self.unmoved_for())),
        };
        Some(match self.wait()? {
            Wait::Booting => format!("the ramdisk is booting; {heard}"),
            Wait::NeverHeard => format!("the ramdisk has not come up{step}; {heard}"),
            Wait::Silent => format!("the ramdisk has fallen silent{step}; {heard}"),
            Wait::Hung => format!("the ramdisk is alive, and makes no progress{step}; {heard}"),
            Wait::Working => format!("the ramdisk is at work{step}; {heard}"),
        })
    }

    /// What an expert would ask for, by label, whether or not the cause is known.
    pub fn evidence(self) -> Vec<(&'static str, String)> {
        let node = self.node;
        let mut lines = Vec::new();
        let mut add =
            |label, text: Option<&str>| lines.extend(text.map(|text| (label, text.to_owned())));
        add("error", self.error());
        if node.last_error.as_deref() != self.error() {
            add("last_error", node.last_error.as_deref());
        }
        add(
            "stuck",
            self.trouble.filter(|trouble| trouble.is_stuck()).map(ToString::to_string).as_deref(),
        );
        if let Some(left_out) = self.left_out {
            add("rollout", Some(&left_out.describe()));
            add("result", Some(left_out.reason).filter(|_| self.error().is_none()));
        }
        add("wait", self.describe_wait().as_deref());
        add("mark", self.foreign_mark.map(ToString::to_string).as_deref());
        add("health", node.health.as_deref().filter(|health| *health != "OK"));
        add("fault", node.fault.as_deref());
        if node.maintenance {
            let reason = node.maintenance_reason.as_deref().unwrap_or("no reason is given");
            let is_shown = [self.error(), node.last_error.as_deref()].contains(&Some(reason));
            add(
                "maintenance",
                Some(if is_shown { "set by Ironic, for that error" } else { reason }),
            );
        }
        add("locked by", node.reservation.as_deref());
        add("claimed by", node.claim().as_deref());
        add("owner", node.owner.as_deref());
        add("lessee", node.lessee.as_deref());
        if self.wait().is_none() {
            add("step", self.step());
        }
        if self.lacks_driver {
            add("driver", node.driver.as_deref());
        }
        if node.is_redacted {
            add("not known", Some("its lock and its error are hidden from this login"));
        }
        let Some(details) = self.details else { return lines };
        add("image", details.image.as_deref());
        for reason in &details.invalid {
            add("validate", Some(reason));
        }
        if details.ports.as_ref().is_some_and(Vec::is_empty) {
            add("ports", Some("none"));
        }
        for Port { address, vifs } in details.ports.iter().flatten() {
            add(
                "port",
                Some(
                    [address]
                        .into_iter()
                        .chain(vifs)
                        .cloned()
                        .collect::<Vec<_>>()
                        .join(", ")
                        .as_str(),
                ),
            );
        }
        for gap in &details.gaps {
            add("not known", Some(gap));
        }
        if node.provision_state.is_failed() && self.error().is_none() && details.gaps.is_empty() {
            add(
                "not known",
                Some("neither the node nor its history has an error; see the conductor's log"),
            );
        }
        lines
    }
}

/// The reason for the node's maintenance, unless Ironic wrote it. A person who sets a reason on a
/// faulted node leaves its `fault` as it is. `recorded` is the last error in its history, if known.
pub fn persons_reason<'a>(node: &'a Node, recorded: Option<&str>) -> Option<&'a str> {
    let reason = node.maintenance_reason.as_deref().filter(|reason| !reason.trim().is_empty())?;
    let is_ironics = node.fault.is_some()
        && (node.is_redacted
            || [node.last_error.as_deref(), recorded].contains(&Some(reason))
            || reason.contains(&*node.uuid)
            || IRONICS_REASONS.iter().any(|start| reason.starts_with(start)));
    (node.maintenance && !is_ironics).then_some(reason)
}
