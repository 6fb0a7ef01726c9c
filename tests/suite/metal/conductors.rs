//! A conductor's troubles show in `status`, though the agent has no work of its own.

use std::time::Duration;

use serde_json::json;

use super::{finding_kinds, start_agent};
use crate::support::{Agent, Login, Metal, MetalOptions, Tenancy, real, wait_for};

#[test]
#[ignore = "needs the real lab"]
fn a_jammed_conductor_and_a_killed_one_show_within_two_sweeps() {
    let metal = Metal::start(MetalOptions { elevated_service: true, ..MetalOptions::default() });
    let nodes = metal.seed(3, Tenancy::Stranger);
    let sweep_interval = if real() { "5s" } else { "1s" };
    let config =
        format!("sweep_interval = '{sweep_interval}'\n[nodes.watchdog]\nconfirm_after = '500ms'");
    let agent = start_agent(&metal, &config);

    // Another client's deploys wait for a long image write, and their ramdisks keep calling.
    for name in &nodes {
        metal.fault(name, "stall");
        wait_for("the deploy to be accepted", || {
            (metal.provision(Login::SystemAdmin, name, "active").0 == 202).then_some(())
        });
    }
    for name in &nodes {
        metal.wait_node(name, "the image write", |node| {
            node["deploy_step"]["step"] == "write_image"
        });
    }
    agent.await_sweeps("nodes", 3);
    assert_eq!(agent.json("status")["attention"], json!([]));

    metal.jam();
    metal.wait_for_silence(&nodes, Duration::from_secs(Metal::ramdisk_timeout()));
    shows_within_two_sweeps(&agent, "jammed");

    metal.kill();
    wait_for("the conductor to be listed as dead", || {
        (metal.get("/v1/conductors")["conductors"][0]["alive"] == false).then_some(())
    });
    // A live conductor on SQLite is listed so too. The evidence is complete when its nodes have lost
    // it, and the API caches that for `hash_ring_reset_interval`.
    metal.wait_node(&nodes[0], "no conductor", |node| node["conductor"].is_null());
    shows_within_two_sweeps(&agent, "dead_conductor");
    let check = agent.run("check");
    assert_ne!(check.code, 0, "{}{}", check.out, check.err);

    metal.start_again();
    agent.until("status", |status| {
        !finding_kinds(status).iter().any(|&kind| matches!(kind, "jammed" | "dead_conductor"))
    });
}

#[track_caller]
fn shows_within_two_sweeps(agent: &Agent, kind: &str) {
    agent.await_sweeps("nodes", 2);
    let status = agent.json("status");
    assert!(finding_kinds(&status).contains(&kind), "no {kind} in {status:#}");
}
