//! The parts of a deploy or a cleaning that runs in a ramdisk.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Settings;
use crate::time::Time;

/// How long a ramdisk takes over its work. The node waits meanwhile, and holds no worker.
#[derive(Clone, Copy, Debug)]
pub struct RamdiskTimes {
    /// From power-on to the first heartbeat.
    pub boot: Duration,
    /// To write the image.
    pub write: Duration,
    /// For each clean step. Automated cleaning has two.
    pub clean: Duration,
    /// Between heartbeats. Ironic learns that a step has ended only from the next one.
    pub heartbeat: Duration,
}

/// What is wrong with a machine. The names are those of `tests/lab/metal fault`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum MachineFault {
    #[default]
    None,
    /// The ramdisk never calls.
    NoBoot,
    /// Writing the image fails.
    WriteFail,
    /// Every clean step fails.
    CleanFail,
    /// Heartbeats go on, but no step ends until the fault is lifted.
    Stall,
}

/// A worker is held for `hold`, and then the node waits for the ramdisk, unless this is the last part.
pub struct Part {
    /// What `deploy_step` or `clean_step` shows.
    pub step: Value,
    pub hold: Duration,
    pub wait: Option<Duration>,
}

/// A deploy or a cleaning under way.
pub struct Run {
    /// Tells this run's heartbeats from those of an earlier one.
    pub id: u64,
    pub current: Part,
    pub rest: VecDeque<Part>,
    /// When the ramdisk ends its present work. `None` until the machine is powered on.
    pub ready: Option<Time>,
    /// Whether the ramdisk has begun its first step.
    pub booted: bool,
}

fn step(name: &str, priority: u32) -> Value {
    json!({"interface": "deploy", "step": name, "priority": priority})
}

impl Run {
    /// The longest hold of a worker comes last, and a heartbeat starts it.
    pub fn deploy(id: u64, times: RamdiskTimes, settings: &Settings) -> Self {
        let hold = settings.step_time;
        let boot = Part { step: step("deploy", 100), hold, wait: Some(times.boot) };
        let write = Part { step: step("write_image", 80), hold, wait: Some(times.write) };
        let hold = settings.deploy_time;
        let finish = Part { step: step("prepare_instance_boot", 60), hold, wait: None };
        Self { id, current: boot, rest: [write, finish].into(), ready: None, booted: false }
    }

    /// Runs the steps of a manual cleaning, or the automated ones if `requested` is empty.
    pub fn clean(id: u64, times: RamdiskTimes, settings: &Settings, requested: &[Value]) -> Self {
        let automated = [step("erase_devices_metadata", 99), step("erase_devices", 10)];
        let steps = if requested.is_empty() { &automated } else { requested };
        let hold = settings.step_time;
        let boot = Part { step: json!({}), hold, wait: Some(times.boot) };
        let mut rest: VecDeque<Part> = steps
            .iter()
            .map(|step| Part { step: step.clone(), hold, wait: Some(times.clean) })
            .collect();
        rest.push_back(Part { step: json!({}), hold, wait: None });
        Self { id, current: boot, rest, ready: None, booted: false }
    }
}
