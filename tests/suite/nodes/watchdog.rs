//! Nodes that are stuck, and conductors that are jammed.

use std::time::Duration;

use pointsman::Time;
use serde_json::{Value, json};

use super::{Site, config};
use crate::support::{Options, wait_for};

fn watchdog(rules: &str) -> String {
    format!("sweep_interval = '500ms'\n[nodes.watchdog]\nconfirm_after = '500ms'\n{rules}")
}

fn restarting(site: &Site) -> String {
    config(
        &site.proxy,
        &watchdog(&format!("restart_command = {}", json!(site.ironic.restart_command()))),
    )
}

fn findings(status: &Value, kind: &str) -> usize {
    status["attention"].as_array().unwrap().iter().filter(|finding| finding["kind"] == kind).count()
}

fn restarts(site: &Site) -> usize {
    site.agent
        .json("history conductor")
        .as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["event"] == "restart")
        .count()
}

#[test]
fn twenty_stranded_nodes_are_reported_explained_and_released() {
    // A restart of the conductor releases eight.
    let site = Site::start(Options { deploy_delay: 300, ..Options::default() }, 28, &watchdog(""));
    let Site { agent, ironic, nodes, .. } = &site;
    nodes.iter().for_each(|node| assert_eq!(ironic.provision(node, "active").0, 202));
    ironic.kill();
    ironic.start_again();
    let status = agent.until("status", |status| findings(status, "orphan") == 20);
    assert_eq!((&status["nodes"]["others_in_flight"], restarts(&site)), (&json!(0), 0));
    for finding in
        status["attention"].as_array().unwrap().iter().filter(|finding| finding["kind"] == "orphan")
    {
        agent
            .run(&format!("explain {}", finding["subject"].as_str().unwrap()))
            .exits(0)
            .says("no conductor holds it")
            .says("Restart the conductor");
    }
    assert!(agent.run("status").says("28 things need attention").out.lines().count() <= 24);

    agent.reload(&restarting(&site));
    agent.until("status", |status| status["nodes"]["states"] == json!({"deploy failed": 28}));
    assert_eq!(restarts(&site), 3);
    agent
        .run("explain node-0027")
        .says("pointsman node deploy node-0027")
        .says("overwrites the root disk");
    agent.run("node deploy --state deploy_failed --dry-run").exits(0).says("28 planned");
}

#[test]
fn a_jammed_conductor_is_one_finding_and_a_restart_cures_it() {
    let site = Site::start(
        Options { workers: 7, deploy_delay: 2, ..Options::default() },
        14,
        &watchdog(""),
    );
    let Site { agent, ironic, nodes, .. } = &site;
    let refused: Vec<_> =
        nodes.iter().filter(|node| ironic.provision(node, "active").0 == 503).collect();
    assert!(refused.len() > 1);
    let status = agent.until("status", |status| status["nodes"]["jammed"] == true);
    assert_eq!(status["attention"].as_array().unwrap().len(), 1);
    assert_eq!(ironic.provision(refused[0], "active").0, 503);
    agent.run("pause").exits(0);
    agent.run("resume").exits(0);
    agent.run(&format!("explain {}", refused[0])).says("only a restart of the conductor helps");

    // A restart that does not help is not repeated past its budget.
    agent.reload(&config(&site.proxy, &watchdog("restart_command = ['false']\nmax_restarts = 2")));
    agent.until("status", |status| {
        status["attention"][0]["message"].as_str().is_some_and(|it| it.contains("cooling down"))
    });
    assert_eq!(restarts(&site), 2);

    agent.reload(&restarting(&site));
    agent.signal(nix::sys::signal::Signal::SIGUSR2);
    agent.until("status", |status| {
        status["nodes"]["jammed"] == false && status["nodes"]["error"].is_null()
    });
    agent.run(&format!("node deploy {} --wait", refused[0])).exits(0);
    assert_eq!((restarts(&site), findings(&agent.json("status"), "jammed")), (3, 0));
}

#[test]
fn no_endless_loop_node_repairs_are_opt_in_and_have_a_budget() {
    // Frequent sweeps start later: they would time the step, which is overdue as soon as the wait is.
    let settings = "sweep_interval = '1h'\n[nodes.watchdog]\nwait_timeout = '1s'";
    let mut site = Site::start(Options::default(), 8, settings);
    let (agent, ironic) = (&site.agent, &site.ironic);
    agent.run("node deploy node-0000 node-0001 node-0002 --wait").exits(0);
    for (node, step) in
        [("node-0000", "undeploy"), ("node-0001", "undeploy"), ("node-0002", "clean")]
    {
        ironic.patch(node, &format!("/driver_info/lab_{step}"), "fail");
    }
    agent.run("node undeploy node-0000 node-0001 node-0002 --wait").exits(1).says("3 failed");
    ironic.patch("node-0001", "/instance_uuid", "11111111-2222-4333-8444-555555555555");
    ironic.patch("node-0002", "/driver_info/lab_clean", "");
    ironic.patch("node-0003", "/driver_info/lab_deploy", "wait");
    agent.run("node deploy node-0003 --wait").exits(1).says("no progress");
    // Ironic tells its time in whole seconds, so a reading may make the wait seem a second shorter.
    let moved: Time =
        ironic.node("node-0003")["provision_updated_at"].as_str().unwrap().parse().unwrap();
    wait_for("the wait to be overdue by a second", || {
        (Time::now() - moved > Duration::from_secs(2)).then_some(())
    });
    agent.reload(&config(&site.proxy, &watchdog("wait_timeout = '1s'")));
    agent.await_sweeps("nodes", 2);
    let status = agent.json("status");
    assert_eq!(
        ["failed_teardown", "failed_clean", "no_progress"].map(|kind| findings(&status, kind)),
        [2, 1, 1]
    );
    let calls = |site: &Site| {
        ["node-0000", "node-0001", "node-0002", "node-0003"].map(|node| site.changes(node).len())
    };
    assert_eq!(calls(&site), [2, 2, 2, 1]);

    let rules = "wait_timeout = '1s'\nabort_overdue = true\nretry_clean = true\nretry_teardown = true\nhealthy_after = '1s'";
    agent.reload(&config(&site.proxy, &watchdog(&format!("{rules}\nbreaker = 3"))));
    agent.until("status", |status| status["nodes"]["breaker_open"] == true);
    agent.await_sweeps("nodes", 2);
    assert_eq!(calls(&site), [2, 2, 2, 1]);

    agent.reload(&config(&site.proxy, &watchdog(rules)));
    agent.until("explain node-0000", |it| it["budget"].as_str().unwrap().contains("none left"));
    wait_for("the repairs", || {
        (site.state("node-0002") == "available" && site.state("node-0003") == "deploy failed")
            .then_some(())
    });
    site.agent.crash();
    site.agent.await_sweeps("nodes", 3);
    // Two more tear-downs; none for the claimed node; `manage` and `provide`; an abort.
    assert_eq!(calls(&site), [4, 2, 4, 2]);

    site.ironic.patch("node-0000", "/driver_info/lab_undeploy", "");
    site.agent.run("node reset node-0000").exits(0);
    site.ironic.wait_state("node-0000", "available");
}

#[test]
#[ignore = "needs the real lab"]
fn a_lock_is_called_dead_only_when_its_conductor_is() {
    let options = Options {
        conductors: 2,
        deploy_delay: 300,
        lab_env: vec![("LAB_HEARTBEAT_TIMEOUT", "6".into()), ("LAB_CHECK_INTERVAL", "900".into())],
        ..Options::default()
    };
    let site = Site::start(options, 12, &watchdog(""));
    let Site { agent, ironic, nodes, .. } = &site;
    nodes.iter().for_each(|node| assert_eq!(ironic.provision(node, "active").0, 202));
    agent.await_sweeps("nodes", 2);
    assert_eq!(agent.json("status")["attention"], json!([]));
    let mut holders: Vec<String> = nodes
        .iter()
        .map(|node| ironic.node(node)["reservation"].as_str().unwrap().into())
        .collect();
    holders.sort();
    let of_first = holders.iter().filter(|holder| **holder == holders[0]).count();
    ironic.kill();
    let status = agent.until("status", |status| findings(status, "dead_lock") == of_first);
    assert_eq!(status["nodes"]["others_in_flight"], 12 - of_first);
}
