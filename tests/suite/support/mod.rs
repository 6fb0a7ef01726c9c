//! One way to drive both back ends: a `pointsman simulate` for each test or, with
//! `POINTSMAN_LAB=1`, the real services of `tests/lab`.

mod agent;
mod cloud;
pub mod http;
mod ironic;
mod metal;
mod process;
mod proxy;

use std::thread;
use std::time::{Duration, Instant};

pub use agent::{Agent, Ran};
pub use cloud::{Cloud, Port, Router};
pub use ironic::{Ironic, Options};
pub use metal::{Login, Metal, MetalOptions, Tenancy};
pub use process::{Simulator, binary, lab_script, run};
pub use proxy::{Exchange, Proxy, Rule};

/// Whether the tests run against real services.
pub fn real() -> bool {
    std::env::var_os("POINTSMAN_LAB").is_some_and(|value| value == "1")
}

/// Polls until `probe` gives a value, and panics with `what` if that takes too long.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let (patience, pause) = if real() { (180, 250) } else { (30, 10) };
    let deadline = Instant::now() + Duration::from_secs(patience);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited {patience} s in vain for {what}");
        thread::sleep(Duration::from_millis(pause));
    }
}

/// The string in a JSON value.
#[track_caller]
pub fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}
