//! Triage, maintenance and recovery.

use serde_json::{Value, json};

use super::{Site, outcomes};
use crate::support::{Agent, Options, Rule, wait_for};

/// A shell with a `clouds.yaml`, and no agent or configuration.
fn shell(site: &Site) -> Agent {
    let shell = Agent::new("");
    let cloud = json!({"auth_type": "none", "baremetal_endpoint_override": site.proxy.url()});
    shell.write("clouds.yaml", &json!({"clouds": {"lab": cloud}}).to_string());
    let clouds = shell.path("clouds.yaml");
    shell.with_env("OS_CLIENT_CONFIG_FILE", clouds.to_str().unwrap())
}

fn fail(site: &Site, step: &str, verb: &str, nodes: &str) {
    for node in nodes.split(' ') {
        site.ironic.patch(node, &format!("/driver_info/{step}"), "fail");
    }
    site.agent.run(&format!("node {verb} {nodes} --wait")).exits(1);
    for node in nodes.split(' ') {
        wait_for("its lock to go", || {
            site.ironic.node(node)["reservation"].is_null().then_some(())
        });
        site.ironic.patch(node, "/driver_info", json!({}));
    }
}

fn members(report: &Value) -> Vec<Value> {
    report["groups"].as_array().unwrap().iter().map(|group| group["nodes"].clone()).collect()
}

#[test]
fn good_news_is_true_triage_needs_no_agent_only_reads_and_fails_until_a_person_knows() {
    let site = Site::start(Options::default(), 5, "sweep_interval = '300ms'");
    let (Site { agent, ironic, proxy, .. }, shell) = (&site, shell(&site));
    shell.run("triage --os-cloud lab").exits(0).says("0 of 5");
    fail(&site, "lab_deploy", "deploy", "node-0000 node-0001");
    ironic.patch("node-0002", "/instance_uuid", "0b6f2c1e-5d3a-4e7b-9c8d-1a2b3c4d5e6f");

    let changes = || proxy.requests().iter().filter(|call| call.method != "GET").count();
    let before = changes();
    let report = shell.run("triage --os-cloud lab --json").exits(1).json();
    assert_eq!(members(&report), [json!(["node-0000", "node-0001"]), json!(["node-0002"])]);
    shell
        .run("triage --os-cloud lab")
        .says("is set to fail")
        .says("node deploy $node")
        .says("overwrites the root disk");
    shell
        .run("explain node-0002 --os-cloud lab")
        .exits(0)
        .says("0b6f2c1e")
        .says("unset node-0002 --instance-uuid");
    shell.run("node list --os-cloud lab").exits(0).says("deploy failed");
    let shown = shell.json("node show node-0000 --os-cloud lab");
    assert_eq!((&shown["name"], &shown["image"]), (&json!("node-0000"), &Value::Null), "{shown}");
    shell.run("node list").exits(69);
    assert_eq!(changes(), before);

    agent.until("status", |status| status["attention"].as_array().unwrap().len() == 2);
    agent.run("status --check").exits(1).says("node-0000, node-0001");
    agent.run("metrics").says("pointsman_nodes_unwell{cause=\"other_error\"} 2");
    let histories =
        || proxy.requests().iter().filter(|call| call.path.contains("/history")).count();
    agent.await_sweeps("nodes", 2);
    let read = histories();
    agent.await_sweeps("nodes", 3);
    assert_eq!(histories(), read, "each failure's history is read once");

    agent.run("node maintenance set node-0000").exits(2).says("--reason");
    agent.run("pause").exits(0);
    agent.run("node maintenance set node-0000 node-0001 node-0002 --reason ticket-7").exits(0);
    agent.run("status --check").exits(0).says("ticket-7");
    agent.run("node show node-0000").says("ticket-7");
    shell.run("triage --os-cloud lab").exits(0).says("ticket-7");
    agent.run("node maintenance unset node-0000").exits(0);
    agent.run("triage").exits(1).says("pointsman node deploy node-0000");

    proxy.set_rule(|_| Rule::Answer(502, Value::Null));
    shell.run("triage --os-cloud lab").exits(69);
}

#[test]
fn no_harm_unasked_recover_asks_first_and_destroys_only_with_a_goal() {
    let site = Site::start(Options::default(), 4, "");
    let Site { agent, ironic, .. } = &site;
    fail(&site, "lab_deploy", "deploy", "node-0000 node-0001");
    agent.run("node manage node-0002 --wait").exits(0);
    fail(&site, "lab_clean", "provide", "node-0002");
    agent.run("node maintenance set node-0001 --reason mine").exits(0);

    let all = "node recover node-0000 node-0001 node-0002 node-0003";
    agent.run(all).exits(2).says("clean failed: ").says("manage").says("--yes");
    let ran = agent.run(&format!("{all} --yes --wait --json")).exits(1);
    assert_eq!(outcomes(&ran.json()), ["refused", "refused", "succeeded", "already"]);
    assert_eq!(
        ["node-0000", "node-0002"].map(|node| site.state(node)),
        ["deploy failed", "manageable"]
    );

    ironic.patch("node-0000", "/automated_clean", false);
    agent.until("node show node-0000", |node| node["automated_clean"] == false);
    agent.run("node recover node-0000 --to available --yes").exits(1).says("unwiped");
    agent
        .run("node recover node-0000 --to active --dry-run")
        .exits(0)
        .says("overwrites the root disk");
    agent
        .run("node recover node-0000 node-0001 --to active --yes --wait")
        .exits(1)
        .says("1 succeeded");
    assert_eq!(
        ["node-0000", "node-0001"].map(|node| site.state(node)),
        ["active", "deploy failed"]
    );
}

#[test]
fn no_harm_unasked_recover_does_not_act_on_an_old_reading_of_a_node_that_ironic_cannot_show() {
    let site = Site::start(Options::default(), 1, "");
    fail(&site, "lab_deploy", "deploy", "node-0000");
    let calls = site.changes("node-0000");
    site.proxy.set_rule(|call| match call.path.strip_prefix("/v1/nodes") {
        Some(rest) if rest.starts_with('?') => Rule::Answer(200, json!({"nodes": []})),
        Some(_) => Rule::Answer(500, json!({})),
        None => Rule::Pass,
    });
    wait_for("the last good reading to expire", || {
        site.agent.run("node show node-0000").err.contains("cannot show").then_some(())
    });
    site.agent.run("node recover node-0000 --to active --yes").exits(1).says("cannot show");
    assert_eq!(site.changes("node-0000"), calls);
}

#[test]
fn the_history_has_other_clients_moves_and_the_steps_without_their_arguments() {
    let site = Site::start(Options::default(), 2, "sweep_interval = '200ms'");
    site.agent.await_sweeps("nodes", 1);
    site.ironic.provision("node-0000", "manage");
    site.agent.until("history node-0000", |history| {
        history.to_string().contains("from available to manageable")
    });
    let steps = r#"[{"interface":"deploy","step":"erase_devices","args":{"password":"MARKED"}}]"#;
    site.agent.feed(&["node", "clean", "node-0000", "--clean-steps", steps], "").exits(0);
    assert!(!site.agent.run("history").says("with steps erase_devices").out.contains("MARKED"));
}
