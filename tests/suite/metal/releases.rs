//! The older releases of Ironic. The same scenes hold the simulator to each real one.

use serde_json::{Value, json};

use super::start_agent;
use crate::support::{Agent, Login, Metal, MetalOptions, Tenancy, run};

const SETTINGS: &str =
    "cloud = 'system-admin'\nready = 'none'\npoll_interval = '300ms'\nsweep_interval = '2s'";

fn start(release: &'static str) -> (Metal, Vec<String>) {
    let metal = Metal::start(MetalOptions {
        release: Some(release),
        conductor_conf: "max_concurrent_deploy = 2",
        simulator_flags: vec!["--max-concurrent-deploy=2", "--clean-time=2s"],
        ..MetalOptions::default()
    });
    let nodes = metal.seed(3, Tenancy::Lessee);
    (metal, nodes)
}

fn the_node_tests(release: &'static str) {
    let (metal, nodes) = start(release);
    // The third deploy meets Ironic's own limit, and has to wait.
    let agent = start_agent(&metal, &format!("{SETTINGS}\nmax_in_flight = 3"));
    agent.run("check").exits(0).says(&format!("OpenStack {release}")).says("abort a deploy");
    agent.run("node deploy node-* --yes --wait").exits(0).says("3 succeeded");
    a_rollout_fails_on_one_node(&metal, &agent, &nodes[1]);
    tenants_leave(&metal, &agent);

    let sorted = format!("/v1/nodes/{}/history?sort_dir=desc", nodes[1]);
    let status = metal.call(Login::SystemAdmin, "GET", &sorted, Value::Null).0;
    assert_eq!(status, if release < "2025" { 400 } else { 200 });
    let (_, listed) = metal.call(Login::Service, "GET", "/v1/nodes", Value::Null);
    assert_eq!(listed["nodes"].as_array().unwrap().len(), if release == "2023.1" { 3 } else { 0 });
}

fn a_rollout_fails_on_one_node(metal: &Metal, agent: &Agent, node: &str) {
    metal.fault(node, "write-fail");
    agent
        .run("node rebuild node-* --canary 0 --parallel 2 --max-failures 2 --yes --wait")
        .exits(1)
        .says("2 succeeded, 1 failed");
    let triage = agent.run("triage").exits(1).says("[disk_error]").says(node);
    assert!(!triage.out.contains("cannot be read"), "{}", triage.out);
    metal.fault(node, "none");
}

/// Another client releases one machine with cleaning off, and one with cleaning on. Meanwhile the
/// agent brings the third back from its failed rebuild.
fn tenants_leave(metal: &Metal, agent: &Agent) {
    let off = json!([{"op": "add", "path": "/automated_clean", "value": false}]);
    metal.wait_state("node-0000", "active");
    assert_eq!(metal.call(Login::SystemAdmin, "PATCH", "/v1/nodes/node-0000", off).0, 200);
    for node in ["node-0000", "node-0002"] {
        assert_eq!(metal.provision(Login::SystemAdmin, node, "deleted").0, 202);
    }
    agent
        .run("node recover node-0001 --to active --mended --yes --wait")
        .exits(0)
        .says("1 succeeded");
    for (node, cleaning) in [("node-0000", "not_wiped"), ("node-0002", "full_erase")] {
        metal.wait_state(node, "available");
        let shown =
            agent.until(&format!("node show {node}"), |it| it["provision_state"] == "available");
        assert_eq!(
            shown["cleaning"],
            cleaning,
            "{}",
            agent.run(&format!("node record {node}")).out
        );
    }
    let with_no_agent =
        |login: Login, line: &str| agent.run(&format!("{line} --os-cloud {}", login.cloud()));
    let triage = with_no_agent(Login::SystemAdmin, "triage").exits(1).says("[not_wiped]");
    assert!(
        triage.out.contains("node-0000") && !triage.out.contains("node-0002"),
        "{}",
        triage.out
    );
    // A lessee may see neither the history nor the times of the last deploy and cleaning.
    with_no_agent(
        Login::ProjectMember,
        "node list --state available --columns name,cleaning --csv",
    )
    .says("node-0000,unknown\nnode-0002,unknown\n");
}

#[test]
fn on_2023_1() {
    the_node_tests("2023.1");
}

#[test]
fn on_2024_1() {
    the_node_tests("2024.1");
}

#[test]
fn on_2025_1() {
    the_node_tests("2025.1");
}

#[test]
fn on_2025_2() {
    the_node_tests("2025.2");
}

/// Nobody pauses the agent. The conductor's restart may fail the node that it finds under way.
#[test]
#[ignore = "needs tests/lab/older"]
fn a_rollout_goes_on_through_an_upgrade_of_ironic() {
    let (metal, nodes) = start("2023.1");
    let agent = start_agent(&metal, SETTINGS);
    agent.run("node deploy node-* --yes --wait").exits(0);
    metal.fault(&nodes[0], "stall");
    agent.run("node rebuild node-* --parallel 2 --yes").exits(0);
    metal.wait_node(&nodes[0], "the write", |node| node["deploy_step"]["step"] == "write_image");
    run(metal.lab("upgrade").arg("2024.1"));
    metal.fault(&nodes[0], "none");
    if agent.run("batch wait 2").code != 0 {
        agent.run("triage").says("[conductor_restart]");
        agent.run("batch resume 2 --yes --wait").exits(0);
    }
    agent.run("batch show 2").says("3 succeeded");
    agent.until("status", |status| status["nodes"]["api_version"] == "1.90");
    agent.run("status --check").exits(0);
    println!("{}", agent.log());
}
