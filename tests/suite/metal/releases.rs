//! The older releases of Ironic. The same scenes hold the simulator to each real one.

use serde_json::Value;

use super::start_agent;
use crate::support::{Login, Metal, MetalOptions, Tenancy, run};

const SETTINGS: &str =
    "cloud = 'system-admin'\nready = 'none'\npoll_interval = '300ms'\nsweep_interval = '2s'";

fn start(release: &'static str) -> (Metal, Vec<String>) {
    let metal = Metal::start(MetalOptions {
        release: Some(release),
        conductor_conf: "max_concurrent_deploy = 2",
        simulator_flags: vec!["--max-concurrent-deploy=2"],
        ..MetalOptions::default()
    });
    let nodes = metal.seed(3, Tenancy::Stranger);
    (metal, nodes)
}

fn deploy_roll_out_and_triage(release: &'static str) {
    let (metal, nodes) = start(release);
    // The third deploy meets Ironic's own limit, and has to wait.
    let agent = start_agent(&metal, &format!("{SETTINGS}\nmax_in_flight = 3"));
    agent.run("check").exits(0).says(&format!("OpenStack {release}")).says("abort a deploy");
    agent.run("node deploy node-* --yes --wait").exits(0).says("3 succeeded");

    metal.fault(&nodes[1], "write-fail");
    agent
        .run("node rebuild node-* --canary 0 --parallel 2 --max-failures 2 --yes --wait")
        .exits(1)
        .says("2 succeeded, 1 failed");
    let triage = agent.run("triage").exits(1).says("[disk_error]").says(&nodes[1]);
    assert!(!triage.out.contains("cannot be read"), "{}", triage.out);

    let sorted = format!("/v1/nodes/{}/history?sort_dir=desc", nodes[1]);
    let status = metal.call(Login::SystemAdmin, "GET", &sorted, Value::Null).0;
    assert_eq!(status, if release < "2025" { 400 } else { 200 });
    let (_, listed) = metal.call(Login::Service, "GET", "/v1/nodes", Value::Null);
    assert_eq!(listed["nodes"].as_array().unwrap().len(), if release == "2023.1" { 3 } else { 0 });
}

#[test]
fn on_2023_1() {
    deploy_roll_out_and_triage("2023.1");
}

#[test]
fn on_2024_1() {
    deploy_roll_out_and_triage("2024.1");
}

#[test]
fn on_2025_1() {
    deploy_roll_out_and_triage("2025.1");
}

#[test]
fn on_2025_2() {
    deploy_roll_out_and_triage("2025.2");
}

#[test]
#[ignore = "needs tests/lab/older"]
fn a_rollout_goes_on_through_an_upgrade_of_ironic() {
    let (metal, _) = start("2023.1");
    let agent = start_agent(&metal, SETTINGS);
    agent.run("node deploy node-* --yes --wait").exits(0);
    agent.run("node rebuild node-* --parallel 2 --yes").exits(0);
    agent.until("batch show 2", |batch| batch["counts"]["running"] == 1);
    agent.run("pause --wait").exits(0);
    run(metal.lab("upgrade").arg("2024.1"));
    agent.run("resume").exits(0);
    agent.run("batch wait 2").exits(0).says("3 succeeded");
    assert_eq!(agent.json("status")["nodes"]["api_version"], "1.90");
}
