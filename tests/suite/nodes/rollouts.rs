//! Rollouts: a bad change costs one node, and a good one keeps every limit.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Site, outcomes};
use crate::support::{Options, Proxy, Rule, real, text, wait_for};

const SUM: &str = "0123456789abcdef0123456789abcdef";

/// Each hook notes its run. The check passes unless there is a file `sick`, and a drain lasts while
/// there is a file named after the node.
const HOOKS: &str = r#"
[hooks.app]
before = ["sh", "-c", "cd $HOME; echo before $0 >> hooks.log; while test -e $0; do sleep 0.05; done", "{name}"]
check = ["sh", "-c", "cd $HOME; grep -q '\"uuid\"' && ! test -e sick || { echo not ready; exit 1; }"]
after = ["sh", "-c", "echo after $0 >> $HOME/hooks.log", "{name}"]
on_failure = ["sh", "-c", "echo failed $0 >> $HOME/hooks.log", "{name}"]
timeout = "3s"
"#;

/// Nodes in service, in three racks, each with an image of its own.
pub fn fleet(count: usize) -> Site {
    let site = Site::start(
        Options::default(),
        count,
        &format!("ready = 'none'\nsweep_interval = '500ms'\n{HOOKS}"),
    );
    for (number, node) in site.nodes.iter().enumerate() {
        site.ironic.patch(node, "/extra/rack", format!("r{}", number % 3));
        site.ironic.patch(node, "/instance_info/image_source", format!("file:///old-{number}"));
    }
    site.agent.run("node deploy node-* --yes --wait").exits(0);
    site
}

pub fn change_settings(site: &Site, old: &str, new: &str) {
    let config = std::fs::read_to_string(site.agent.path("pointsman.toml")).unwrap();
    site.agent.write("pointsman.toml", &config.replace(old, new));
    site.agent.run("reload").exits(0);
}

/// Makes the node's drain last until its file is removed, however slow the machine is.
pub fn prolong_drain(site: &Site, node: &str) {
    change_settings(site, r#""3s""#, r#""5m""#);
    site.agent.write(node, "");
}

pub fn rebuilds(site: &Site) -> Vec<String> {
    let requests = site.proxy.requests().into_iter();
    requests
        .filter(|call| call.body["target"] == "rebuild" && call.status == Some(202))
        .map(|call| call.path)
        .collect()
}

pub fn images(site: &Site) -> Vec<Value> {
    site.nodes
        .iter()
        .map(|node| site.ironic.node(node)["instance_info"]["image_source"].clone())
        .collect()
}

pub fn hook_log(site: &Site) -> Vec<(String, String)> {
    let log = std::fs::read_to_string(site.agent.path("hooks.log")).unwrap_or_default();
    log.lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(hook, node)| (hook.into(), node.into()))
        .collect()
}

/// Returns the most nodes that were down at once.
fn assert_one_down_in_each_rack(site: &Site) -> usize {
    let rack = |node: &String| site.nodes.iter().position(|other| other == node).unwrap() % 3;
    let (mut down, mut most) = (BTreeSet::new(), 0);
    for (hook, node) in hook_log(site) {
        match hook.as_str() {
            "after" => down.remove(&node),
            _ => down.insert(node),
        };
        assert_eq!(down.iter().map(rack).collect::<BTreeSet<_>>().len(), down.len(), "{down:?}");
        most = most.max(down.len());
    }
    most
}

#[test]
fn no_harm_unasked_a_slip_costs_no_node() {
    let site = fleet(3);
    let (agent, server) = (&site.agent, Proxy::to(site.ironic.url()));
    server.set_rule(|call| {
        let statuses = [("slip", 404), ("hidden", 403), ("private", 401)];
        let found = statuses.into_iter().find(|(word, _)| call.path.contains(word));
        Rule::Answer(found.map_or(200, |(_, status)| status), Value::Null)
    });
    let rebuild = |flags: &str| agent.run(&format!("node rebuild node-* --yes {flags}"));
    let url = |name| format!("{}/{name}", server.url());
    for more in ["--dry-run", "--wait"] {
        let ran = rebuild(&format!("--image {} --checksum {SUM} {more}", url("slip?sig=MARKED")))
            .exits(1)
            .says("3 refused");
        assert_eq!((ran.out.matches("HTTP 404").count(), ran.out.contains("MARKED")), (1, false));
    }
    rebuild(&format!("--image {} --checksum {}", url("good"), url("slip.sha256")))
        .exits(1)
        .says("slip.sha256");
    rebuild(&format!("--image {}", url("good"))).exits(2).says("--checksum");
    rebuild(&format!("--image {} --checksum {SUM}", url("hidden")))
        .exits(1)
        .says("HTTP 403")
        .says("--no-preflight");
    rebuild(&format!("--image {} --checksum {}", url("good"), url("empty")))
        .exits(1)
        .says("no line");
    // The conductor may have a login that the agent has not.
    rebuild(&format!("--image {} --checksum {SUM} --dry-run", url("private")))
        .exits(0)
        .says("cannot tell whether http")
        .says("round 3: active; file:///old-2 -> http")
        .says("1 first as a canary; at most 1 down at once");
    assert!(server.requests().iter().all(|call| call.login.is_none()));

    rebuild("--per extra.row=1").exits(1).says("extra.row is not set on node-0000, node-0001");
    rebuild("--hooks nosuch").exits(2).says("[hooks.nosuch]");
    rebuild("--where extra.rack=r9").exits(1).says("matches no node");
    agent.run("node rebuild rack-* --yes").exits(1).says("matches no node");
    agent.run("node rebuild node-*").exits(2).says("--yes");
    assert_eq!(agent.run("node list --where extra.rack=r1 --names").out, "node-0001\n");
    site.ironic.patch("node-0000", "/instance_info", json!({}));
    agent.run("node rebuild node-0000 --dry-run").exits(1).says("no image");
    agent.run("node service node-0001 --runbook CUSTOM_NOSUCH").exits(1).says("no runbook");
    site.proxy.set_rule(|call| {
        if call.path.contains("/runbooks/") { Rule::Answer(403, json!({})) } else { Rule::Pass }
    });
    // The simulator has no traits.
    if real() {
        agent
            .run("node service node-0001 --runbook CUSTOM_HIDDEN --dry-run")
            .exits(1)
            .says("lacks the trait");
        site.ironic.call("PUT", "/v1/nodes/node-0001/traits/CUSTOM_HIDDEN", Value::Null);
    }
    agent
        .run("node service node-0001 --runbook CUSTOM_HIDDEN --dry-run")
        .exits(0)
        .says("cannot tell whether runbook CUSTOM_HIDDEN exists");
    assert_eq!(rebuilds(&site), [""; 0]);
}

#[test]
fn a_failed_check_costs_one_canary_resume_keeps_the_limits_across_a_crash_and_undo_restores() {
    let mut site = fleet(9);
    let old = images(&site);
    site.agent.write("sick", "");
    site.agent.run("hook app check node-0000").exits(1).says("not ready");
    let rollout = "node rebuild node-* --image file:///new --hooks app --per extra.rack=1 --parallel 3 --name spring --reason CHG-1 --yes --wait";
    site.agent
        .run(rollout)
        .exits(1)
        .says("its check hook failed")
        .says("not ready")
        .says("is paused");
    assert_eq!(rebuilds(&site).len(), 1);
    assert_eq!(
        hook_log(&site).into_iter().map(|(hook, _)| hook).collect::<Vec<_>>(),
        ["before", "failed"]
    );
    site.agent.run("status --check").exits(1).says("paused with 8 nodes left");

    std::fs::remove_file(site.agent.path("sick")).unwrap();
    prolong_drain(&site, "node-0004");
    site.agent.run("batch resume spring").exits(0);
    wait_for("a drain", || {
        hook_log(&site).iter().any(|(_, node)| node == "node-0004").then_some(())
    });
    let waited = site.agent.run("batch wait spring --timeout 100ms --json").exits(1).json();
    assert_eq!(
        (&waited["still_running"], text(&waited["note"]).contains("keeps running")),
        (&json!(true), true)
    );
    site.agent.until("batch show spring", |batch| {
        batch.to_string().contains("node-0004 of extra.rack=r1 is down")
    });
    site.agent.signal(nix::sys::signal::Signal::SIGKILL);
    site.agent.ended();
    std::fs::remove_file(site.agent.path("node-0004")).unwrap();
    site.agent.launch(&[]);
    site.agent.run("batch wait spring").exits(0).says("9 succeeded");
    assert_eq!((rebuilds(&site).len(), BTreeSet::from_iter(rebuilds(&site)).len()), (9, 9));
    assert!(assert_one_down_in_each_rack(&site) > 1);
    site.agent.run("batch report spring").says("CHG-1").says("file:///old-8 -> file:///new");

    site.agent
        .run("batch undo spring")
        .exits(2)
        .says("second wipe")
        .says("file:///new -> file:///old-0");
    site.agent.run("batch undo spring --yes --wait").exits(0).says("9 succeeded");
    assert_eq!(images(&site), old);
    assert_one_down_in_each_rack(&site);
}

#[test]
fn no_harm_unasked_a_change_that_always_fails_breaks_exactly_as_many_nodes_as_allowed() {
    let site = fleet(8);
    let set_fault = |fault: &str| {
        site.nodes.iter().for_each(|node| site.ironic.patch(node, "/driver_info/lab_deploy", fault))
    };
    let broken = || site.nodes.iter().filter(|node| site.state(node) != "active").count();
    set_fault("fail");
    site.agent.run("node rebuild node-* --yes --wait --max-failures 3").exits(1).says("is paused");
    assert_eq!((broken(), rebuilds(&site).len()), (3, 3));

    set_fault("none");
    site.agent.run("batch resume 2").exits(2).says("overwrites the root disk");
    site.agent.run("batch resume 2 --yes --wait").exits(0).says("8 succeeded");
    assert_eq!((broken(), rebuilds(&site).len()), (0, 11));

    set_fault("fail");
    site.agent.run("node rebuild node-* --yes --wait --image file:///bad").exits(1);
    assert_eq!(broken(), 1);
    set_fault("none");
    site.agent.run("batch undo 3 --yes --wait").exits(0).says("1 succeeded");
    assert_eq!((broken(), &images(&site)[0]), (0, &json!("file:///old-0")));
    site.agent.run("batch show 3").says("7 cancelled");
}

#[test]
fn a_rollout_waits_for_a_person_a_neighbour_and_its_conductor() {
    let site = fleet(4);
    let Site { agent, ironic, proxy, .. } = &site;
    agent.run("node maintenance set node-0003 --reason disk").exits(0);
    agent.await_sweeps("nodes", 1);
    let drive = r#"{"meta_data":{"hostname":"{name}"},"user_data":"${name}"}"#;
    let words = "node rebuild node-0000 node-0001 node-0002 --per extra.rack=1 --soak 300ms --pause-after-canary --wait --config-drive";
    agent
        .feed(&words.split(' ').chain([drive]).collect::<Vec<_>>(), "")
        .exits(1)
        .says("the canary has passed");
    let sent = proxy.requests().into_iter().rfind(|call| call.method == "PUT").unwrap().body;
    assert_eq!(
        sent["configdrive"],
        json!({"meta_data": {"hostname": "node-0001"}, "user_data": "${name}"})
    );

    let down = json!({"error_message": json!({"faultstring": "Resource temporarily unavailable"}).to_string()});
    proxy.set_rule(
        move |call| if call.method == "PUT" { Rule::Answer(503, down.clone()) } else { Rule::Pass },
    );
    agent.reload(&super::config(
        proxy,
        &format!("retry_deadline = '1ms'\nsweep_interval = '300ms'\n{HOOKS}"),
    ));
    agent.run("batch resume 3").exits(0);
    wait_for("three refusals", || {
        (proxy.requests().iter().filter(|call| call.status == Some(503)).count() > 2).then_some(())
    });
    agent.run("batch pause 3").exits(0).says("has paused it");
    agent.until("status", |status| status["nodes"]["busy_workers"] == 0);
    proxy.set_rule(|_| Rule::Pass);
    agent.await_sweeps("nodes", 3);
    assert_eq!(rebuilds(&site).len(), 1);
    agent.run("batch resume 3").exits(0);
    let batch = agent.until("batch show 3", |batch| batch["pending"] == 1);
    assert_eq!(outcomes(&batch), ["queued", "succeeded", "succeeded"]);
    agent.run("batch show 3").says("node-0003 of extra.rack=r0 is down");
    ironic.patch("node-0003", "/maintenance", false);
    agent.until("batch show 3", |batch| batch["blocked"].is_null());
    agent.run("batch wait 3").exits(0);
}

#[test]
fn reboots_go_one_rack_after_another_and_a_cancel_hands_a_drained_node_back() {
    let site = fleet(6);
    site.agent
        .run("node reboot node-* --yes --by extra.rack --parallel 1 --hooks app --wait")
        .exits(0);
    let order: Vec<String> = hook_log(&site)
        .into_iter()
        .filter(|(hook, _)| hook == "after")
        .map(|(_, node)| node[8..].into())
        .collect();
    assert_eq!(order, ["0", "3", "1", "4", "2", "5"]);

    prolong_drain(&site, "node-0000");
    site.agent.run("node rebuild node-0000 --hooks app").exits(0);
    wait_for("the drain", || (hook_log(&site).len() == 13).then_some(()));
    site.agent.run("batch cancel 3").exits(0);
    std::fs::remove_file(site.agent.path("node-0000")).unwrap();
    site.agent.run("batch wait 3").exits(1).says("1 cancelled");
    assert_eq!((hook_log(&site)[13].0.as_str(), rebuilds(&site).len()), ("after", 0));
}

#[test]
fn two_rollouts_keep_one_limit_for_a_rack_and_a_repeat_starts_no_third() {
    let site = fleet(6);
    let agent = &site.agent;
    let rebuild = |nodes: &str| {
        agent.run(&format!(
            "node rebuild {nodes} --yes --canary 0 --parallel 3 --per extra.rack=1 --hooks app"
        ))
    };
    agent.run("pause").exits(0);
    rebuild("node-000[012]").exits(0);
    rebuild("node-000[345]").exits(0);
    rebuild("node-000[012]").exits(0).says("(batch 2)");
    agent.run("resume").exits(0);
    agent.run("batch wait 2").exits(0);
    agent.run("batch wait 3").exits(0);
    assert_eq!((assert_one_down_in_each_rack(&site) <= 3, rebuilds(&site).len()), (true, 6));
}

#[test]
fn a_resume_that_is_refused_for_the_failed_node_touches_no_other_and_undo_begins_with_it() {
    let site = fleet(4);
    let (agent, server) = (&site.agent, Proxy::to(site.ironic.url()));
    server.set_rule(|_| Rule::Answer(200, Value::Null));
    let (image, sick) = (format!("{}/new", server.url()), &site.nodes[3]);
    site.ironic.patch(sick, "/driver_info/lab_deploy", "fail");
    let flags =
        format!("--image {image} --checksum {SUM} --per extra.rack=1 --hooks app --yes --wait");
    agent.run(&format!("node rebuild node-0000 node-0003 node-0001 {flags}")).exits(1);
    site.ironic.patch(sick, "/driver_info", json!({}));
    let sent = rebuilds(&site).len();

    server.set_rule(|_| Rule::Answer(404, Value::Null));
    agent.run("batch resume 2 --yes").exits(1).says("stays paused").says("HTTP 404");
    agent.run("batch resume 2").exits(1).says("stays paused").says("HTTP 404");
    server.set_rule(|_| Rule::Answer(200, Value::Null));
    site.ironic.patch(sick, "/instance_info/image_source", "file:///other");
    agent.run("batch resume 2 --yes").exits(1).says("now names file:///other");
    agent.run("batch resume 2").exits(1).says("now names file:///other");
    assert_eq!(rebuilds(&site).len(), sent);

    agent.run("batch undo 2 --yes --wait").exits(0);
    assert_one_down_in_each_rack(&site);
    assert_eq!(images(&site)[3], "file:///old-3");
}

#[test]
fn no_harm_unasked_a_rollout_waits_at_a_hold_step_and_a_pause_does_not() {
    let site = fleet(2);
    let agent = &site.agent;
    site.ironic.patch(&site.nodes[0], "/driver_info/lab_deploy", "hold");
    agent.run("node rebuild node-0000 node-0001 --yes").exits(0);
    let is_held = |batch: &Value| batch.to_string().contains("it is at a hold step");
    agent.until("batch show 2", is_held);
    agent.run("pause --wait").exits(0);
    agent.run("resume").exits(0);

    agent.run("node unhold node-0000").exits(0);
    site.ironic.wait_state("node-0000", "wait call-back");
    agent.until("batch show 2", |batch| !is_held(batch));
    assert_eq!(rebuilds(&site).len(), 1);
}

#[test]
fn good_news_is_true_a_wait_that_runs_out_tells_running_nodes_from_queued_ones() {
    let site = Site::start(Options::default(), 1, "");
    site.ironic.patch("node-0000", "/driver_info/lab_deploy", "wait");
    let patience = if real() { "10s" } else { "5s" };
    site.agent.run(&format!("node deploy node-0000 --wait={patience}")).exits(1).says("1 running");
}

#[test]
fn no_harm_unasked_a_command_that_is_interrupted_during_its_checks_starts_nothing() {
    let site = fleet(1);
    let server = Proxy::to(site.ironic.url());
    let (release, released) = crossbeam_channel::bounded::<()>(0);
    let (asking, asked) = crossbeam_channel::bounded(1);
    server.set_rule(move |_| {
        asking.try_send(()).and(Ok(released.recv())).ok();
        Rule::Answer(403, Value::Null)
    });
    let image = format!("--image {}/new --checksum {SUM}", server.url());
    let mut command = site.agent.spawn(&format!("node rebuild node-0000 {image}"));
    asked.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
    command.kill().unwrap();
    command.wait().unwrap();
    drop(release);
    wait_for("the checks", || site.agent.log().contains("the request is dropped").then_some(()));
    assert_eq!(site.agent.json("batch list").as_array().unwrap().len(), 1);
}

/// Three nodes, whose rollout is batch 2 and has paused, as its canary was aborted.
fn aborted_rollout() -> Site {
    let site = fleet(3);
    let Site { agent, ironic, .. } = &site;
    ironic.patch("node-0000", "/driver_info/lab_deploy", "wait");
    agent.run("node rebuild node-* --hooks app --yes").exits(0);
    agent.until("node show node-0000", |node| {
        node["provision_state"] == "wait call-back" && node["job"]["phase"] == "running"
    });
    agent.run("node abort node-0000 --wait").exits(0);
    agent.run("batch wait 2").exits(1).says("interrupted by abort").says("is paused");
    let hooks: Vec<String> = hook_log(&site).into_iter().map(|(hook, _)| hook).collect();
    assert_eq!((hooks.join(" "), rebuilds(&site).len()), ("before failed".into(), 1));
    wait_for("its lock to go", || ironic.node("node-0000")["reservation"].is_null().then_some(()));
    ironic.patch("node-0000", "/driver_info", json!({}));
    site
}

#[test]
fn an_aborted_node_pauses_its_rollout_and_a_resume_takes_it_up() {
    let site = aborted_rollout();
    site.agent.run("batch resume 2 --yes --wait").exits(0).says("3 succeeded");
    assert_eq!(rebuilds(&site).len(), 4);
}

#[test]
fn no_harm_unasked_a_rollout_goes_on_without_a_node_in_maintenance_which_a_retry_takes_up_later() {
    let site = aborted_rollout();
    let agent = &site.agent;
    agent.run("node maintenance set node-0000 --reason disk").exits(0);
    agent.run("batch resume 2 --yes --wait").exits(1).says("2 succeeded, 1 skipped");
    assert_eq!(rebuilds(&site).len(), 3);
    agent.run("node maintenance unset node-0000").exits(0);
    agent.run("batch retry 2 --yes --wait").exits(0).says("1 succeeded");
}

#[test]
fn no_harm_unasked_a_node_that_someone_has_rebuilt_is_skipped_by_the_resume_and_then_by_the_undo() {
    let site = fleet(2);
    let agent = &site.agent;
    agent.write("sick", "");
    agent.run("node rebuild node-* --image file:///new --hooks app --yes --wait").exits(1);
    std::fs::remove_file(agent.path("sick")).unwrap();
    agent.run("node rebuild node-0000 --image file:///theirs --wait").exits(0);
    agent.run("batch resume 2 --yes --wait").says("1 succeeded, 1 skipped");
    agent.run("batch undo 2 --yes --wait").says("1 succeeded, 1 skipped");
    assert_eq!(images(&site), ["file:///theirs", "file:///old-1"]);
}

#[test]
fn good_news_is_true_the_retry_of_an_undo_writes_the_former_image() {
    let site = fleet(2);
    let (agent, old) = (&site.agent, images(&site));
    agent.run("node rebuild node-* --image file:///bad --yes --wait").exits(0);
    agent.run("pause").exits(0);
    agent.run("batch undo 2 --yes").exits(0);
    agent.run("batch cancel 3").exits(0);
    agent.run("resume").exits(0);
    agent.run("batch retry 3 --yes --image file:///other").exits(1).says("undoes batch 2");
    agent.run("batch retry 3 --yes --wait").exits(0).says("2 succeeded");
    assert_eq!(images(&site), old);
}

#[test]
fn good_news_is_true_a_rollout_whose_hooks_have_left_the_settings_pauses_and_can_be_resumed() {
    let site = fleet(2);
    let agent = &site.agent;
    prolong_drain(&site, "node-0000");
    agent.run("node rebuild node-* --hooks app --yes").exits(0);
    wait_for("the drain", || hook_log(&site).pop());
    change_settings(&site, "[hooks.app]", "[hooks.renamed]");
    std::fs::remove_file(agent.path("node-0000")).unwrap();
    agent.run("batch wait 2").exits(1).says("[hooks.app]").says("is paused");
    agent.run("status --check").exits(1);
    change_settings(&site, "[hooks.renamed]", "[hooks.app]");
    agent.run("batch resume 2 --wait").exits(0).says("2 succeeded");
    assert_eq!(rebuilds(&site).len(), 2);
}

#[test]
fn unknown_is_not_missing_a_neighbour_that_the_list_of_racks_lacks_still_counts() {
    let site = fleet(4);
    site.agent.run("node maintenance set node-0003 --reason disk").exits(0);
    let only_one = json!({"nodes": [{"uuid": site.ironic.node("node-0000")["uuid"], "extra": {"rack": "r0"}}]});
    site.proxy.set_rule(move |call| match call.path.contains("?fields=uuid,extra&") {
        true => Rule::Answer(200, only_one.clone()),
        false => Rule::Pass,
    });
    site.agent
        .run("node reboot node-0000 --per extra.rack=1 --yes --wait")
        .exits(1)
        .says("node-0003 of extra.rack=r0 is down");
    assert!(site.proxy.requests().iter().any(|call| call.path.contains("?fields=uuid,extra&")));
}

#[test]
fn good_news_is_true_a_repeat_goes_on_in_one_batch_and_says_so_of_the_other_nodes() {
    let site = fleet(3);
    site.agent.run("pause").exits(0);
    for node in ["node-0000 --parallel 1", "node-0001 --parallel 1", "node-0002"] {
        site.agent.run(&format!("node reboot {node} --yes")).exits(0);
    }
    let repeat = site.agent.run("node reboot node-* --yes --json").exits(1).json();
    assert_eq!(outcomes(&repeat), ["queued", "refused", "refused"]);
}

#[test]
fn a_mark_whose_write_arrives_after_its_removal_is_removed_again() {
    let site = fleet(1);
    site.agent.run("node reboot node-0000 --parallel 1 --yes --wait").exits(0);
    let has_no_mark =
        || (site.ironic.node("node-0000")["extra"] == json!({"rack": "r0"})).then_some(());
    wait_for("the removal", has_no_mark);
    let mut written = site.proxy.requests().into_iter().map(|call| call.body[0]["value"].clone());
    let mark = written.find(|value| value["agent"].is_string()).unwrap();
    site.agent.await_sweeps("nodes", 2);
    site.ironic.patch("node-0000", "/extra/pointsman_out_of_service", mark);
    wait_for("the second removal", has_no_mark);
}
