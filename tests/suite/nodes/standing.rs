//! What the agent knows of a node outlives the command that has touched it.

use serde_json::json;

use super::rollouts::{fleet, hook_log, images, prolong_drain, rebuilds};
use super::{Site, outcomes};
use crate::support::wait_for;

fn hooks(site: &Site) -> String {
    Vec::from_iter(hook_log(site).into_iter().map(|(hook, _)| hook)).join(" ")
}

#[test]
fn good_news_is_true_a_drained_node_needs_attention_after_a_cancel_until_it_is_handed_back() {
    let mut site = fleet(1);
    site.agent.write("sick", "");
    site.agent.run("node rebuild node-0000 --hooks app --wait").exits(1).says("stays drained");
    site.agent.run("batch cancel 2").exits(0);
    site.agent.crash();
    site.agent.await_sweeps("nodes", 1);
    site.agent.run("status --check").exits(1).says("node-0000");
    site.agent.run("node reboot node-0000 --wait").exits(0);
    std::fs::remove_file(site.agent.path("sick")).unwrap();
    site.agent.until("status", |status| status["attention"] == json!([]));
    wait_for("the after hook", || (hooks(&site) == "before failed after").then_some(()));
}

#[test]
fn a_node_that_a_retry_has_mended_holds_up_no_later_rollout_in_its_rack() {
    let site = fleet(4);
    site.ironic.patch("node-0000", "/driver_info/lab_deploy", "fail");
    site.agent.run("node rebuild node-0000 --per extra.rack=1 --wait").exits(1);
    site.agent
        .run("node rebuild node-0003 --per extra.rack=1 --wait")
        .exits(1)
        .says("node-0000 of extra.rack=r0 is down");
    site.ironic.patch("node-0000", "/driver_info", json!({}));
    site.agent.run("batch retry 2 --yes --wait").exits(0);
    site.agent.until("batch show 3", |batch| outcomes(batch) == ["succeeded"]);
    site.agent.run("batch report 2").says("lab_deploy is set to fail").says("succeeded");
    site.agent.until("status", |status| {
        status["attention"] == json!([]) && status["failed_batches"] == json!([])
    });
}

#[test]
fn no_harm_unasked_a_node_that_breaks_in_its_drain_is_not_handed_back() {
    let site = fleet(1);
    prolong_drain(&site, "node-0000");
    site.agent.run("node rebuild node-0000 --hooks app").exits(0);
    wait_for("the drain", || hook_log(&site).pop());
    site.agent.run("node maintenance set node-0000 --reason smoke").exits(0);
    std::fs::remove_file(site.agent.path("node-0000")).unwrap();
    site.agent.run("batch wait 2").exits(1).says("stays drained");
    assert_eq!((hooks(&site).as_str(), rebuilds(&site).len()), ("before", 0));
}

#[test]
fn a_rollout_need_not_fit_in_the_queue_and_its_waiting_nodes_keep_their_state() {
    let site = fleet(5);
    super::rollouts::change_settings(&site, "ready =", "queue = 1\nready =");
    site.agent
        .run("node rebuild node-* --pause-after-canary --yes --wait")
        .exits(1)
        .says("is paused");
    assert_eq!(site.agent.run("node list --state active --names").out.lines().count(), 5);
    site.agent.run("batch resume 2 --wait").exits(0).says("5 succeeded");
    site.agent.run("history").says("resume, which lets 4 nodes go");
}

#[test]
fn refused_means_unchanged_a_rollout_that_comes_in_parts_is_judged_whole() {
    let site = fleet(6);
    site.ironic.patch("node-0005", "/extra", json!({}));
    let entry = json!({"config_drive": {"user_data": "x".repeat(1 << 20)}});
    let manifest: serde_json::Map<_, _> =
        site.nodes.iter().map(|node| (node.clone(), entry.clone())).collect();
    site.agent.write("m.json", &json!(manifest).to_string());
    site.agent
        .run("node rebuild --manifest m.json --per extra.rack=1 --yes")
        .exits(1)
        .says("node-0005");
    site.ironic.patch("node-0005", "/extra/rack", "R1 ");
    site.agent.run("node rebuild --manifest m.json --per extra.rack=1 --yes").exits(1).says("R1");
    assert_eq!(site.agent.json("batch list").as_array().unwrap().len(), 1);
}

#[test]
fn undo_returns_to_the_last_image_that_worked_and_removes_what_the_rollout_added() {
    let site = fleet(1);
    let agent = &site.agent;
    agent.write("sick", "");
    agent.run("node rebuild node-0000 --image file:///bad --hooks app --wait").exits(1);
    agent.run("batch cancel 2").exits(0);
    let info = json!({"image_source": "file:///next", "kernel_append_params": "quiet"});
    agent.write("m.json", &json!({"node-0000": {"instance_info": info}}).to_string());
    agent.run("node rebuild --manifest m.json --hooks app --yes --wait").exits(1);
    std::fs::remove_file(agent.path("sick")).unwrap();
    agent.run("batch undo 3 --yes --wait").exits(0);
    assert_eq!(images(&site), ["file:///old-0"]);
    assert!(site.ironic.node("node-0000")["instance_info"]["kernel_append_params"].is_null());
}

#[test]
fn a_cancel_ends_a_soak() {
    let site = fleet(2);
    site.agent.run("node rebuild node-* --soak 1h --yes").exits(0);
    site.agent.until("batch show 2", |batch| batch.to_string().contains("soaks until"));
    assert_eq!(site.agent.json("batch cancel 2")["pending"], 0);
}
