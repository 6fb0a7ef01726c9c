//! What lies beside Ironic: the machines' own systems, and a scheduler that the hooks talk to.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::agent::simulation::wire::World;
use crate::config::Hook;
use crate::model::call::Fault;
use crate::model::window::Window;
use crate::nodes::HookCall;
use crate::sim::Node;
use crate::time::Time;

/// From power on until a system answers.
pub const BOOT: Duration = Duration::from_secs(6);
/// The image whose kernel panics.
pub const DEAD: &str = "file:///dead";

#[derive(Default)]
pub struct Site {
    /// The nodes that the scheduler gives no work, by UUID.
    pub drained: BTreeSet<String>,
    /// The runs that have yet to be judged.
    pub runs: Vec<HookRun>,
    /// Of a hundred runs of `before` and `after`, how many fail or hang.
    pub fault_rate: u8,
}

#[derive(Debug)]
pub struct HookRun {
    pub hook: Hook,
    pub node: String,
    pub batch: u64,
    pub reason: String,
    pub has_passed: bool,
    pub is_deferred: bool,
    pub was_drained: bool,
    pub at: Time,
}

pub fn machine<'a>(world: &'a World, name: &str) -> &'a Node {
    &world.sim.conductor.nodes[&world.sim.conductor.numbers[name]]
}

/// What the machine answers with, if its system is up.
pub fn running_image<'a>(world: &'a World, name: &str) -> Option<&'a str> {
    let node = machine(world, name);
    let has_booted = node.booted.is_some_and(|at| world.now - at >= BOOT);
    let is_on = node.power == Some("power on") && node.target_power.is_none();
    let image = node.image_on_disk.as_str().filter(|image| *image != DEAD);
    image.filter(|_| node.state == "active" && is_on && has_booted)
}

/// A window that opens in two or three minutes, and then lasts for most of the day.
pub fn later_window(now: Time) -> Window {
    let clock = |minutes| (now + Duration::from_mins(minutes)).to_string()[11..16].to_owned();
    format!("{}-{} UTC", clock(3), clock(23 * 60)).parse().unwrap()
}

pub fn run_hook(world: &mut World, call: &HookCall) -> Result<(), Fault> {
    let input: Value = serde_json::from_slice(&call.input).unwrap();
    let node = machine(world, &call.words[1]).uuid.clone();
    assert!(
        input["provision_state"].is_string() && input["uuid"] == node,
        "a hook gets its node: {input}"
    );
    let hook = serde_json::from_value(input["hook"].clone()).unwrap();
    let has_passed = match hook {
        Hook::Check => running_image(world, &node).is_some(),
        _ => world.random.u8(..100) >= world.site.fault_rate,
    };
    let hangs = !has_passed && hook != Hook::Check && world.random.bool();
    world.delay += if hangs {
        call.timeout
    } else {
        Duration::from_millis(1 << world.random.u8(6..13)).min(call.timeout)
    };
    let was_drained = world.site.drained.contains(&node);
    let is_deferred = hook == Hook::Before
        && has_passed
        && !was_drained
        && world.random.u8(..100) < world.site.fault_rate;
    match hook {
        Hook::Before if is_deferred => {}
        // A drain that fails has still closed the node.
        Hook::Before => drop(world.site.drained.insert(node.clone())),
        Hook::After if has_passed => drop(world.site.drained.remove(&node)),
        _ => {}
    }
    let (batch, reason) = (input["batch"].as_u64().unwrap(), input["reason"].to_string());
    let run =
        HookRun { hook, is_deferred, node, batch, reason, has_passed, was_drained, at: world.now };
    log::debug!("{:#} {run:?}", world.now);
    world.site.runs.push(run);
    if is_deferred {
        return Err(Fault::Lost("hook ended with exit status: 75".into()));
    }
    if has_passed { Ok(()) } else { Err(Fault::Lost("exit status 1".into())) }
}
