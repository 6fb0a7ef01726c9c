//! Every verb, and every reason not to send one.

use serde_json::json;

use super::{Site, outcomes};
use crate::support::{Options, Rule};

const STEP: &str = r#"[{"interface":"deploy","step":"deploy","args":{},"priority":0}]"#;

#[test]
fn each_verb_runs_to_its_end_and_so_do_failures_and_waits() {
    let site = Site::start(Options::default(), 2, "");
    let Site { agent, ironic, .. } = &site;
    let run = |verb: &str, code, state| {
        let ran = agent.run(&format!("node {verb} node-0000 --wait")).exits(code);
        assert_eq!(site.state("node-0000"), state, "{verb}");
        ran
    };
    run("manage", 0, "manageable");
    run("inspect", 0, "manageable");
    run(
        r#"clean --clean-steps [{"interface":"vendor","step":"log_passthrough"}]"#,
        0,
        "manageable",
    );
    run("adopt", 0, "active");
    run("rescue --rescue-password hunter2", 0, "rescue");
    run("unrescue", 0, "active");
    run(
        r#"service --service-steps [{"interface":"vendor","step":"log_passthrough"}]"#,
        0,
        "active",
    );
    run("power off", 0, "active").says("power off");
    run("power on", 0, "active").says("power on");
    run("reboot", 0, "active");
    run(r#"rebuild --config-drive {"user_data":"hello"}"#, 0, "active");
    run("undeploy", 0, "available");
    run("manage", 0, "manageable");
    run("provide", 0, "available");
    let calls = site.changes("node-0000");
    run("provide", 0, "available").says("already");
    assert_eq!(site.changes("node-0000"), calls);

    let fault = |step, kind| ironic.patch("node-0000", &format!("/driver_info/lab_{step}"), kind);
    fault("deploy", "fail");
    run("deploy", 1, "deploy failed").says("lab_deploy is set to fail");
    run(&format!("deploy --deploy-steps {STEP}"), 1, "deploy failed");
    assert!(site.proxy.requests().iter().any(|it| it.body["deploy_steps"][0]["priority"] == 0));
    fault("undeploy", "fail");
    run("undeploy", 1, "error").says("lab_undeploy is set to fail");
    fault("undeploy", "");
    fault("clean", "wait");
    agent.run("node undeploy node-0000").exits(0);
    agent.until("node show node-0000", |node| node["provision_state"] == "clean wait");
    run("abort", 0, "clean failed");
    run("manage", 0, "manageable");
    fault("inspect", "fail");
    run("inspect", 1, "inspect failed");
    agent.run("node delete node-0001 --wait").exits(0);

    let history = agent.json("history node-0000");
    let entries = history.as_array().unwrap();
    assert_eq!((&entries[0]["event"], &entries[1]["event"]), (&json!("asked"), &json!("call")));
    assert_eq!(
        entries[0]["actor"],
        nix::unistd::User::from_uid(nix::unistd::getuid()).unwrap().unwrap().name
    );
    assert!(entries[1]["request_id"].as_str().unwrap().starts_with("req-"));
}

#[test]
fn no_harm_unasked_nodes_that_are_not_ours_to_move_are_left_alone() {
    let site = Site::start(Options::default(), 8, "");
    let Site { agent, ironic, proxy, .. } = &site;
    let instance = "11111111-2222-4333-8444-555555555555";
    agent
        .run("node rebuild node-0000")
        .exits(1)
        .says("is available; that state allows deploy, manage, delete");
    agent.run("node deploy nosuch").exits(1).says("no such node");
    agent.run("node show maintenance").exits(1).says("knows no such node");
    agent.run("node delete nosuch").exits(0).says("already");
    agent.run("node deploy").exits(2);
    assert_eq!(ironic.call("PUT", "/v1/nodes/node-0001/maintenance", json!({})).0, 202);
    ironic.patch("node-0002", "/instance_uuid", instance);
    agent.run("node deploy node-0003 --wait").exits(0);
    ironic.patch("node-0003", "/protected", true);
    agent.until("node show node-0003", |node| node["protected"] == true);
    agent.run("node delete node-0001").exits(1).says("in maintenance");
    agent.run("node deploy node-0002").exits(1).says(instance).says("--override-owner");
    agent.run("node undeploy node-0003").exits(1).says("protected");
    agent.run("node deploy node-0002 --override-owner --wait").exits(0);

    // What changes while a job is queued is seen before it is sent.
    agent.run("pause").exits(0);
    let batch = agent.json("node deploy node-0004 node-0005 node-0006 node-0007")["batch"].clone();
    assert_eq!(ironic.provision("node-0004", "manage").0, 202);
    ironic.patch("node-0005", "/instance_uuid", instance.replace('1', "6"));
    assert_eq!(ironic.call("PUT", "/v1/nodes/node-0006/maintenance", json!({})).0, 202);
    agent.run("resume").exits(0);
    let report = agent.until(&format!("batch show {batch}"), |batch| batch["pending"] == 0);
    assert_eq!(outcomes(&report), ["skipped", "skipped", "skipped", "succeeded"]);
    for node in ["node-0000", "node-0001", "node-0004", "node-0005", "node-0006"] {
        assert_eq!(site.changes(node), [], "{node}");
    }

    // After a pause, the version is negotiated again.
    let root = json!({"default_version": {"min_version": "1.1", "version": "1.82"}});
    proxy.set_rule(
        move |it| if it.path == "/" { Rule::Answer(200, root.clone()) } else { Rule::Pass },
    );
    agent.run("pause --wait").exits(0);
    agent.run("resume").exits(0);
    agent.until("status", |status| status["nodes"]["api_version"] == "1.82");
    agent
        .run(&format!("node service node-0007 --service-steps {STEP}"))
        .exits(1)
        .says("service needs API version 1.87");
}

#[test]
#[ignore = "needs the real lab"]
fn no_harm_unasked_an_allocation_is_an_owner() {
    let site = Site::start(Options::default(), 1, "");
    let Site { agent, ironic, .. } = &site;
    ironic.patch("node-0000", "/resource_class", "small");
    agent.run("node power off node-0000 --wait").exits(0);
    let (_, allocation) =
        ironic.call("POST", "/v1/allocations", json!({"resource_class": "small"}));
    agent.until("node show node-0000", |node| node["instance_uuid"] == allocation["uuid"]);
    agent.run("node deploy node-0000").exits(1).says("allocation");
}
