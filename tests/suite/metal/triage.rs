//! Triage and recovery, with each fault that the lab can give a machine.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::start_agent;
use crate::support::{Agent, Login, Metal, MetalOptions, Tenancy, real, text, wait_for};

const WRITE_FAILS: [&str; 2] = ["node-0000", "node-0001"];
const CLEANING_FAILS: &str = "node-0002";
const NO_BOOT_TO_DEPLOY: &str = "node-0003";
const NO_BOOT_TO_CLEAN: &str = "node-0004";
const STALLS: &str = "node-0005";
// Only the real lab has BMCs.
const BMC_SLOW: &str = "node-0006";
const BMC_LOST_AT_REST: &str = "node-0007";
const BMC_LOST_IN_TEAR_DOWN: &str = "node-0008";
const BMC_NEVER_THERE: &str = "node-0009";

#[test]
#[ignore = "needs the real lab"]
fn good_news_is_true_each_fault_has_its_cause_and_its_way_back() {
    let metal = Metal::start(MetalOptions {
        // With its default attempts, Ironic takes minutes over each call to a BMC that is down.
        conductor_conf: "automated_clean = true\nsync_power_state_interval = 5\n\
                         power_state_sync_max_retries = 1\npower_failure_recovery_interval = 5\n\
                         [redfish]\nconnection_attempts = 1",
        lab_env: vec![
            ("LAB_CALLBACK_TIMEOUT", "45"),
            ("LAB_CHECK_INTERVAL", "5"),
            ("LAB_SLOW_BMC_TIME", "1"),
        ],
        simulator_flags: vec!["--power-sync-interval=200ms", "--callback-timeout=2s"],
        ..MetalOptions::default()
    });
    let mut nodes = metal.seed(9, Tenancy::Owner);
    nodes.extend(metal.enroll(1));
    break_nodes(&metal);

    // This agent is never started: it only gives the commands their clouds.yaml.
    let shell = metal.agent("cloud = 'system-admin'");
    let mut expected = BTreeMap::from([
        ("disk_error", json!([WRITE_FAILS[0], WRITE_FAILS[1], CLEANING_FAILS])),
        ("no_boot", json!([NO_BOOT_TO_DEPLOY, NO_BOOT_TO_CLEAN])),
    ]);
    if real() {
        expected.insert("power_failure", json!([BMC_LOST_AT_REST, BMC_LOST_IN_TEAR_DOWN]));
    }
    assert_eq!(groups(&triage(&shell, "--os-cloud project-member")), expected);
    if real() {
        // No project owns this one.
        expected.insert("bmc_unreachable", json!([BMC_NEVER_THERE]));
        assert_eq!(groups(&triage(&shell, "--os-cloud system-reader")), expected);
        print!("{}", shell.run("triage --os-cloud system-reader").exits(1).out);
        // Only a configuration's short `wait_timeout` makes the stalled step a hung one.
        let impatient =
            metal.agent("cloud = 'system-admin'\n[nodes.watchdog]\nwait_timeout = '5s'");
        assert_eq!(groups(&triage(&impatient, ""))["hung_step"], json!([STALLS]));
    }
    let explain = |name| shell.run(&format!("explain {name} --os-cloud project-member")).exits(0);
    explain(WRITE_FAILS[0]).says("input/output error").says("write_image");
    explain(STALLS).says("at work in step write_image");

    let sweep_interval = if real() { "2s" } else { "300ms" };
    let config = format!("cloud = 'system-admin'\nsweep_interval = '{sweep_interval}'");
    let agent = start_agent(&metal, &config);
    let recover = |names: &[&str], flags: &str| {
        agent.run(&format!("node recover {} {flags} --yes --wait", names.join(" ")))
    };
    agent.run(&format!("node maintenance set {} --reason ticket-7", WRITE_FAILS[1])).exits(0);
    recover(&WRITE_FAILS, "").exits(1).says("choose --to").says("a person");
    recover(&[STALLS], "--to available").exits(1).says("has not failed");
    if real() {
        recover(&[BMC_NEVER_THERE], "").exits(1).says("mend this first");
        recover(&[BMC_LOST_IN_TEAR_DOWN], "--to available").exits(1).says("power failure");
    }
    recover(&[NO_BOOT_TO_CLEAN], "").exits(0);

    for name in &nodes {
        metal.fault(name, "none");
    }
    let mut to_offer = vec![WRITE_FAILS[0], CLEANING_FAILS];
    if real() {
        for name in [BMC_LOST_AT_REST, BMC_LOST_IN_TEAR_DOWN] {
            metal.wait_node(name, "the end of the maintenance", |node| node["fault"].is_null());
        }
        to_offer.extend([BMC_LOST_IN_TEAR_DOWN, BMC_NEVER_THERE]);
    }
    agent.run(&format!("node recover {NO_BOOT_TO_DEPLOY} --to active --yes")).exits(0);
    recover(&to_offer, "--to available --mended").exits(0);
    for name in to_offer {
        assert_eq!(metal.wait_state(name, "available")["maintenance"], false, "{name}");
    }
    metal.wait_state(NO_BOOT_TO_DEPLOY, "active");
    metal.wait_state(STALLS, "active");
    metal.wait_state(NO_BOOT_TO_CLEAN, "manageable");

    let report = shell.json("triage --os-cloud system-admin");
    assert_eq!(groups(&report), BTreeMap::from([("disk_error", json!([WRITE_FAILS[1]]))]));
    assert_eq!(metal.node(WRITE_FAILS[1])["maintenance_reason"], "ticket-7");
}

/// Returns when each fault has shown, and power sync has erased the errors that it can.
fn break_nodes(metal: &Metal) {
    let provision = |name: &str, target: &str| {
        wait_for(&format!("{name} to take {target}"), || {
            (metal.provision(Login::SystemAdmin, name, target).0 == 202).then_some(())
        });
    };
    let deploy_with = |name: &str, fault: &str| {
        metal.fault(name, fault);
        provision(name, "active");
    };
    if real() {
        deploy_with(BMC_LOST_IN_TEAR_DOWN, "none");
        deploy_with(BMC_SLOW, "bmc-slow");
        metal.fault(BMC_LOST_AT_REST, "bmc-down");
        metal.fault(BMC_NEVER_THERE, "bmc-down");
        provision(BMC_NEVER_THERE, "manage");
    }
    deploy_with(WRITE_FAILS[0], "write-fail");
    deploy_with(WRITE_FAILS[1], "write-fail");
    deploy_with(NO_BOOT_TO_DEPLOY, "no-boot");
    deploy_with(STALLS, "stall");
    for (name, fault) in [(CLEANING_FAILS, "clean-fail"), (NO_BOOT_TO_CLEAN, "no-boot")] {
        metal.fault(name, fault);
        provision(name, "manage");
        provision(name, "provide");
    }
    if real() {
        metal.wait_state(BMC_LOST_IN_TEAR_DOWN, "active");
        metal.fault(BMC_LOST_IN_TEAR_DOWN, "bmc-down");
        provision(BMC_LOST_IN_TEAR_DOWN, "deleted");
        metal.wait_state(BMC_LOST_IN_TEAR_DOWN, "error");
        metal.wait_state(BMC_SLOW, "active");
        metal.wait_state(BMC_NEVER_THERE, "enroll");
        for name in [BMC_LOST_AT_REST, BMC_LOST_IN_TEAR_DOWN] {
            metal.wait_node(name, "a power failure", |node| node["fault"] == "power failure");
        }
    }
    metal.wait_state(CLEANING_FAILS, "clean failed");
    for name in [WRITE_FAILS[0], WRITE_FAILS[1], NO_BOOT_TO_DEPLOY, NO_BOOT_TO_CLEAN] {
        metal.wait_node(name, "a failure whose error is erased", |node| {
            text(&node["provision_state"]).ends_with("failed") && node["last_error"].is_null()
        });
    }
}

#[track_caller]
fn triage(shell: &Agent, flags: &str) -> Value {
    shell.run(&format!("triage {flags} --json")).exits(1).json()
}

/// The nodes of each cause.
fn groups(report: &Value) -> BTreeMap<&str, Value> {
    let groups = report["groups"].as_array().unwrap();
    groups.iter().map(|group| (text(&group["cause"]), group["nodes"].clone())).collect()
}
