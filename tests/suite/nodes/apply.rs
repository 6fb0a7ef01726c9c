//! Patching with nobody beside it: repeats, windows, "not now", and `apply`.

use nix::sys::signal::Signal;
use serde_json::json;

use super::rollouts::{change_settings, fleet, hook_log, images, rebuilds};
use crate::support::real;

const V2: &str = "workers:\n  nodes: ['node-*']\n  image: file:///v2\n  hooks: app\n";

/// A window that is closed now, and for hours.
fn closed_window() -> String {
    let hour = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    format!("  window: {:02}:00-{:02}:00 UTC\n", (hour + 6) % 24, (hour + 8) % 24)
}

#[test]
fn no_harm_unasked_the_same_request_again_changes_only_what_is_behind() {
    let site = fleet(3);
    let rebuild = |flags| {
        site.agent.run(&format!("node rebuild node-* --image file:///old-1 --yes --wait {flags}"))
    };
    rebuild("").exits(0).says("2 succeeded, 1 already");
    rebuild("").exits(0).says("3 already");
    rebuild("--config-drive {\"user_data\":\"x\"}").exits(1).says("not known");
    assert_eq!(rebuilds(&site).len(), 2);
    rebuild("--again").exits(0).says("3 succeeded");
}

#[test]
fn apply_waits_for_its_window_survives_a_crash_and_then_has_nothing_to_do() {
    let mut site = fleet(3);
    site.agent.write("fleet.yaml", &format!("{V2}{}", closed_window()));
    site.agent.run("apply fleet.yaml --dry-run").exits(0).says("3 behind").says("likely to end by");
    assert_eq!(site.agent.json("apply fleet.yaml --yes")["changed"], true);
    site.agent.signal(Signal::SIGKILL);
    site.agent.ended();

    site.agent.run("apply fleet.yaml --check").exits(1).says("3 in workers");
    site.agent.launch(&[]);
    site.agent.await_sweeps("nodes", 1);
    let agent = &site.agent;
    assert_eq!(agent.json("apply fleet.yaml")["changed"], false);
    agent.run("status --check").exits(0).says("the next starts at");
    assert_eq!((hook_log(&site).len(), rebuilds(&site).len()), (0, 0));

    agent.write("fleet.yaml", V2);
    agent.run("apply fleet.yaml --yes --wait").exits(0);
    assert_eq!(images(&site), ["file:///v2"; 3]);
    assert_eq!(agent.json("apply fleet.yaml")["changed"], false);
    agent.run("apply fleet.yaml --check").exits(0).says("3 current");
    assert_eq!(rebuilds(&site).len(), 3);
    agent.write("fleet.yaml", &format!("{V2}other: {{nodes: node-0001, image: 'file:///v3'}}"));
    agent.run("apply fleet.yaml --yes").exits(2).says("node-0001 is in both");
}

#[test]
fn no_harm_unasked_apply_takes_no_config_drive_from_the_working_folder() {
    let site = fleet(1);
    site.agent.write("drive.yaml", "user_data: x");
    site.agent.write("site/fleet.yaml", &format!("{V2}  config-drive: drive.yaml\n"));
    site.agent.run("apply site/fleet.yaml --yes").exits(2).says("no such file");
    assert_eq!(rebuilds(&site).len(), 0);
}

#[test]
fn no_harm_unasked_apply_does_not_send_out_again_what_has_failed_or_was_undone() {
    let site = fleet(2);
    let agent = &site.agent;
    agent.write("fleet.yaml", V2);
    agent.write("sick", "");
    agent.run("apply fleet.yaml --yes --wait").exits(1).says("failed  its check hook failed");
    agent.run("apply fleet.yaml --check").exits(1).says("halted: batch 2 has stopped");
    let again = agent.run("apply fleet.yaml --yes").exits(1).says("batch resume 2");
    assert!(!again.out.contains("batch 2 goes on"), "{}", again.out);

    std::fs::remove_file(agent.path("sick")).unwrap();
    agent.run("batch undo workers --yes --wait").exits(0);
    agent.run("apply fleet.yaml --yes").exits(1).says("undone by batch 3");
    assert_eq!(rebuilds(&site).len(), 2);
    agent.run("batch resume workers").exits(0).says("starts its group again");
    agent.run("apply fleet.yaml --yes --wait").exits(0);
    assert_eq!(images(&site), ["file:///v2"; 2]);
}

#[test]
fn a_node_that_says_not_now_is_untouched_and_lets_the_others_go_first() {
    let site = fleet(3);
    let agent = &site.agent;
    change_settings(
        &site,
        "cd $HOME; echo before",
        "test $0 = node-0000 && exit 75; cd $HOME; echo before",
    );
    change_settings(&site, "ready = 'none'", "ready = 'none'\nmax_deferral = '100ms'");
    agent.run("node rebuild node-* --image file:///v2 --hooks app --yes").exits(0);
    agent.until("batch show 2", |batch| batch["counts"]["succeeded"] == 2);
    agent.run("status --check").exits(1).says("keeps saying \"not now\"");
    agent.run("node rebuild node-* --image file:///v2 --hooks app --yes").exits(0).says("batch 2");
    assert_eq!(images(&site), ["file:///old-0", "file:///v2", "file:///v2"]);
    assert!(hook_log(&site).iter().all(|(_, node)| node != "node-0000"));
}

#[test]
fn good_news_is_true_firmware_is_installed_where_it_is_behind_and_counts_once_it_is_reported() {
    // Only the simulator's BMCs can be told which version to report.
    if real() {
        return;
    }
    let site = fleet(3);
    for (node, now, after) in [(0, "2.9", "2.19"), (1, "2.20", "2.19"), (2, "2.9", "2.9")] {
        site.ironic.patch(&site.nodes[node], "/driver_info/lab_firmware", json!({"bios": now}));
        site.ironic.patch(
            &site.nodes[node],
            "/driver_info/lab_new_firmware",
            json!({"bios": after}),
        );
    }
    change_settings(&site, "ready = 'none'", "ready = 'none'\nsettle_time = '200ms'");
    site.agent
        .write("fleet.yaml", &format!("{V2}  firmware: {{bios: '2.19', runbook: CUSTOM_LAB}}\n"));
    site.agent.run("apply fleet.yaml --yes --wait").exits(1).says("2.20 is newer");
    site.agent.run("batch show workers").says("the new firmware is not installed");
    assert_eq!(images(&site), ["file:///v2", "file:///old-1", "file:///v2"]);
    let hooks = hook_log(&site).into_iter().filter(|(_, node)| node == "node-0000");
    assert_eq!(Vec::from_iter(hooks.map(|(hook, _)| hook)), ["before", "after"]);

    site.ironic.patch("node-0002", "/driver_info/lab_new_firmware", json!({"bios": "2.19"}));
    site.agent.run("batch resume workers --yes --wait").says("node-0002 succeeded");
}

#[test]
fn good_news_is_true_a_canary_that_has_its_new_firmware_and_does_not_answer_stays_failed() {
    // Only the simulator's BMCs can be told which version to report.
    if real() {
        return;
    }
    let site = fleet(2);
    for node in &site.nodes {
        site.ironic.patch(node, "/driver_info/lab_firmware", json!({"bios": "2.9"}));
        site.ironic.patch(node, "/driver_info/lab_new_firmware", json!({"bios": "2.19"}));
    }
    let group = "all: {nodes: ['node-*'], firmware: {bios: '2.19', runbook: CUSTOM_LAB}, ready: 'tcp://127.0.0.1:1', ready_timeout: 200ms}";
    site.agent.write("fleet.yaml", group);
    site.agent.run("apply fleet.yaml --yes --wait").exits(1).says("not ready within");
    site.agent.run("batch resume all --yes --wait").exits(1).says("not ready within");
    assert_eq!(site.ironic.node("node-0001")["driver_info"]["lab_firmware"]["bios"], "2.9");
}

#[test]
fn a_new_rack_goes_from_enroll_to_available_in_one_command_that_can_be_repeated() {
    let site = fleet(1);
    let new = json!({"name": "node-new", "driver": site.ironic.node("node-0000")["driver"]});
    assert_eq!(site.ironic.call("POST", "/v1/nodes", new).0, 201);
    site.agent.run("node onboard node-* --dry-run").says("manage, then inspect, then provide");
    site.agent.run("node onboard node-* --yes --wait").exits(0).says("1 succeeded, 1 already");
    assert_eq!(site.state("node-new"), "available");
    site.agent.run("node onboard node-* --yes --wait").exits(0).says("2 already");
}
