//! Ironic as operators run it: behind Keystone, with machines that boot a ramdisk.
//!
//! A real lab takes a minute to start, so a test goes through several scenes on one, and
//! `tests/lab/run` runs these tests one at a time.

mod conductors;
mod contract;
mod hardware;
mod load;
mod logins;
mod releases;
mod triage;

use serde_json::Value;

use crate::support::{Agent, Metal, text};

/// A running agent with `ironic_conf`, and then the lines of `more` under `[nodes]`.
fn start_agent(metal: &Metal, more: &str) -> Agent {
    let mut agent = metal.agent(more);
    agent.launch(&[]);
    // The first sweep has ended when it has a time or a fault. Until then the reading is `stale`.
    agent.until("status", |status| {
        let has_fault = finding_kinds(status).iter().any(|&kind| kind != "stale");
        has_fault || !status["nodes"]["last_sweep"].is_null()
    });
    agent
}

/// The kind of each thing in `status` that needs attention.
fn finding_kinds(status: &Value) -> Vec<&str> {
    let findings = status["attention"].as_array().unwrap();
    findings.iter().map(|finding| text(&finding["kind"])).collect()
}
