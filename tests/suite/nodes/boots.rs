//! Power on is not "up": what a rollout does about a system that may not have booted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::outcomes;
use super::rollouts::{change_settings, fleet, hook_log, images, rebuilds};
use crate::support::{Proxy, Rule};

#[test]
fn good_news_is_true_with_no_check_the_canary_waits_for_a_person_and_each_node_for_its_boot_time() {
    let site = fleet(3);
    let agent = &site.agent;
    change_settings(&site, "ready = 'none'", "boot_time = '1h'");
    agent
        .run("node rebuild node-* --image file:///new --yes --wait")
        .exits(1)
        .says("a person has to look");
    agent.run("status --check").exits(1).says("batch resume 2");
    agent.run("batch resume 2").exits(0).says("lets 2 nodes go");
    agent.run("batch show 2").says("counts as down until");
    assert_eq!(rebuilds(&site).len(), 1);
    agent.run("batch undo 2 --yes --wait").exits(0).says("its boot was not seen");
    agent.run("node reboot node-0001 --wait").exits(0).says("1 succeeded");
}

#[test]
fn good_news_is_true_a_node_that_answers_with_its_old_version_fails_until_it_has_the_new_one() {
    let site = fleet(3);
    let (agent, systems) = (&site.agent, Proxy::to(site.ironic.url()));
    let is_new = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&is_new);
    systems
        .set_rule(move |_| Rule::Answer(200, if seen.load(Relaxed) { "v2" } else { "v1" }.into()));
    let ready = format!("--ready {}/{{name}} --ready-text v2 --ready-timeout 1s", systems.url());
    agent
        .run(&format!("node rebuild node-* {ready} --yes --wait"))
        .exits(1)
        .says("answers without \"v2\"");
    assert_eq!(rebuilds(&site).len(), 1);
    agent.run("explain node-0000").says("batch 2").says("batch resume 2");
    is_new.store(true, Relaxed);
    agent.run("batch resume 2 --wait").exits(0).says("its boot was seen");
    assert_eq!(rebuilds(&site).len(), 3);
}

#[test]
fn good_news_is_true_a_failed_canary_is_mended_by_another_image_and_not_by_the_same_one() {
    let site = fleet(2);
    let (agent, systems) = (&site.agent, Proxy::to(site.ironic.url()));
    systems.set_rule(|_| Rule::Answer(200, "v1".into()));
    let ready = format!("--ready {}/{{name}} --ready-text v2 --ready-timeout 1s", systems.url());
    agent.run(&format!("node rebuild node-* --image file:///v2 {ready} --yes --wait")).exits(1);

    agent.run("node rebuild node-0000 --wait").exits(0);
    agent.await_sweeps("nodes", 2);
    agent.run("batch resume 2 --yes --wait").exits(1).says("stays paused");
    assert_eq!(images(&site), ["file:///v2", "file:///old-1"]);

    agent.run("node rebuild node-0000 --image file:///v1 --wait").exits(0);
    agent.until("status", |status| !status["attention"].to_string().contains("check_failed"));
}

#[test]
fn good_news_is_true_a_canary_that_a_person_has_turned_down_is_not_current() {
    let site = fleet(2);
    let agent = &site.agent;
    change_settings(&site, "ready = 'none'", "boot_time = '100ms'");
    agent.run("node rebuild node-* --image file:///v2 --yes --wait").exits(1);
    agent.run("batch cancel 2").exits(0);
    agent.run("node rebuild node-* --image file:///v2 --dry-run").says("2 planned");
}

#[test]
fn no_harm_unasked_a_node_whose_bmc_is_dead_is_left_serving() {
    let site = fleet(2);
    let dead = format!(
        "{}/management/boot_device",
        crate::support::text(&site.ironic.node("node-0000")["uuid"])
    );
    site.proxy.set_rule(move |call| match call.path.ends_with(&dead) {
        true => Rule::Answer(500, "IPMI call failed".into()),
        false => Rule::Pass,
    });
    site.agent
        .run("node rebuild node-* --hooks app --yes --wait")
        .exits(1)
        .says("its BMC does not answer");
    assert_eq!(outcomes(&site.agent.json("batch show 2")), ["refused", "succeeded"]);
    assert!(hook_log(&site).iter().all(|(_, node)| node == "node-0001"));
}
