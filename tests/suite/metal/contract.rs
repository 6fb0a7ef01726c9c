//! Holds the simulator to what Ironic does behind Keystone and with real deploy steps.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::http::success;
use crate::support::{Login, Metal, MetalOptions, Tenancy, text, wait_for};

#[test]
fn the_simulator_and_the_real_service_agree() {
    let metal = Metal::start(MetalOptions {
        conductor_conf: "max_concurrent_deploy = 1\nmax_concurrent_clean = 1\n\
                         sync_power_state_interval = 10",
        simulator_flags: vec![
            "--max-concurrent-deploy=1",
            "--max-concurrent-clean=1",
            "--power-sync-interval=1s",
        ],
        ..MetalOptions::default()
    });
    let owned = metal.seed(1, Tenancy::Owner).remove(0);
    let leased = metal.seed(1, Tenancy::Lessee).remove(0);
    let foreign = metal.enroll(1).remove(0);

    a_project_sees_only_its_share(&metal, &owned, &leased, &foreign);
    a_lessee_reads_redacted_fields(&metal, &owned, &leased);
    heartbeats_go_on_under_a_stalled_step(&metal, &owned);
    a_wait_counts_towards_the_limit(&metal, &leased, "active", "provisioning");
    the_history_keeps_what_power_sync_erases(&metal, &owned);
    a_cleaning_waits_for_its_steps(&metal, &owned);
    success(provision(&metal, Login::ProjectAdmin, &leased, "manage"));
    metal.wait_state(&leased, "manageable");
    a_wait_counts_towards_the_limit(&metal, &leased, "clean", "cleaning");
    a_jammed_conductor_refuses_heartbeats(&metal, &owned);
    a_dead_conductor_is_noticed_late(&metal, &leased);

    metal.fault(&owned, "none");
    metal.start_again();
    metal.wait_state(&owned, "available");
}

fn a_project_sees_only_its_share(metal: &Metal, owned: &str, leased: &str, foreign: &str) {
    let get = |login, path: &str| metal.call(login, "GET", path, Value::Null);
    let listed = |login| -> Vec<String> {
        let list = success(get(login, "/v1/nodes"));
        list["nodes"].as_array().unwrap().iter().map(|node| text(&node["name"]).into()).collect()
    };
    assert_eq!(listed(Login::SystemAdmin), [owned, leased, foreign]);
    assert_eq!(listed(Login::ProjectMember), [owned, leased]);
    assert_eq!(listed(Login::Service), [""; 0]);
    assert_eq!(metal.node(foreign)["provision_state"], "enroll");
    for login in [Login::Service, Login::ProjectAdmin, Login::ProjectMember] {
        assert_eq!(get(login, &format!("/v1/nodes/{foreign}")).0, 404, "{login:?}");
        assert_eq!(metal.provision(login, foreign, "manage").0, 404, "{login:?}");
        assert_eq!(get(login, "/v1/conductors").0, 403, "{login:?}");
    }
    let path = format!("/v1/nodes/{owned}");
    assert_eq!(metal.call(Login::ProjectMember, "DELETE", &path, Value::Null).0, 403);
}

fn a_lessee_reads_redacted_fields(metal: &Metal, owned: &str, leased: &str) {
    let get = |path: &str| metal.call(Login::ProjectMember, "GET", path, Value::Null);
    let node = success(get(&format!("/v1/nodes/{leased}")));
    assert_eq!(
        node["reservation"],
        "** Redacted - requires baremetal:node:get:reservation permission. **"
    );
    assert_eq!(
        node["last_error"],
        "** Value Redacted - Requires baremetal:node:get:last_error permission. **"
    );
    assert!(text(&node["driver_internal_info"]["content"]).starts_with("** Redacted"));
    assert_eq!(success(get(&format!("/v1/nodes/{owned}")))["last_error"], Value::Null);
    assert_eq!(get(&format!("/v1/nodes/{leased}/history")).0, 403);

    let (status, refusal) = metal.provision(Login::ProjectMember, leased, "active");
    assert_eq!(status, 403);
    assert!(refusal.to_string().contains("baremetal:node:set_provision_state"), "{refusal}");
}

fn last_heartbeat(node: &Value) -> &Value {
    &node["driver_internal_info"]["agent_last_heartbeat"]
}

/// Sends a verb again while power sync or a heartbeat has the node locked.
fn provision(metal: &Metal, login: Login, name: &str, target: &str) -> (u16, Value) {
    let path = format!("/v1/nodes/{name}/states/provision");
    let mut body = json!({"target": target});
    if target == "clean" {
        body["clean_steps"] = json!([{"interface": "deploy", "step": "erase_devices"}]);
    }
    wait_for("the node's lock", || {
        Some(metal.call(login, "PUT", &path, body.clone())).filter(|answer| answer.0 != 409)
    })
}

fn heartbeats_go_on_under_a_stalled_step(metal: &Metal, name: &str) {
    metal.fault(name, "stall");
    success(provision(metal, Login::ProjectMember, name, "active"));
    let is_writing = |node: &Value| {
        node["provision_state"] == "wait call-back" && node["deploy_step"]["step"] == "write_image"
    };
    let mut earlier = metal.wait_node(name, "the image write", is_writing);
    for _ in 0..3 {
        earlier = metal.wait_node(name, "another heartbeat", |node| {
            is_writing(node)
                && last_heartbeat(node) != last_heartbeat(&earlier)
                && node["provision_updated_at"] != earlier["provision_updated_at"]
        });
    }
    let stamp = text(last_heartbeat(&earlier));
    assert!(stamp.parse::<jiff::civil::DateTime>().is_ok() && !stamp.contains('+'), "{stamp}");
}

fn a_wait_counts_towards_the_limit(metal: &Metal, name: &str, verb: &str, work: &str) {
    let before = metal.node(name);
    let (status, refusal) = provision(metal, Login::SystemAdmin, name, verb);
    assert_eq!(status, 503);
    let reason = format!("The concurrent action limit for {work} has been reached");
    assert!(refusal.to_string().contains(&reason), "{refusal}");
    let after = metal.node(name);
    assert_eq!(after["provision_state"], before["provision_state"]);
    assert_eq!(after["last_error"], Value::Null);
}

fn the_history_keeps_what_power_sync_erases(metal: &Metal, name: &str) {
    metal.fault(name, "write-fail");
    metal.wait_state(name, "deploy failed");
    metal.wait_node(name, "power sync", |node| node["last_error"].is_null());
    let history = metal.get(&format!("/v1/nodes/{name}/history?detail=true&sort_dir=desc"));
    let entries = history["history"].as_array().unwrap();
    let error = entries.iter().find(|entry| entry["severity"] == "ERROR").unwrap();
    assert!(text(&error["event"]).contains("write_image"), "{error}");
    assert!(error["conductor"].is_string() && error["created_at"].is_string(), "{error}");
}

fn a_cleaning_waits_for_its_steps(metal: &Metal, name: &str) {
    metal.fault(name, "stall");
    success(provision(metal, Login::ProjectMember, name, "deleted"));
    metal.wait_node(name, "the first clean step", |node| {
        node["provision_state"] == "clean wait"
            && node["clean_step"]["step"] == "erase_devices_metadata"
    });
}

fn a_jammed_conductor_refuses_heartbeats(metal: &Metal, waiting: &str) {
    metal.jam();
    metal
        .wait_for_silence(&[waiting.to_owned()], Duration::from_secs(2 * Metal::ramdisk_timeout()));
    let latest = metal.node(waiting);
    assert_eq!(latest["provision_state"], "clean wait");
    assert_eq!(latest["last_error"], Value::Null);
    assert_eq!(metal.get("/v1/conductors")["conductors"][0]["alive"], true);
}

fn a_dead_conductor_is_noticed_late(metal: &Metal, name: &str) {
    let power_off = || {
        let path = format!("/v1/nodes/{name}/states/power");
        metal.call(Login::SystemAdmin, "PUT", &path, json!({"target": "power off"})).0
    };
    metal.kill();
    assert_eq!(power_off(), 500);
    wait_for("the conductor to be listed as dead", || {
        (metal.get("/v1/conductors")["conductors"][0]["alive"] == false).then_some(())
    });
    wait_for("a 503", || (power_off() == 503).then_some(()));
    assert_eq!(metal.node(name)["conductor"], Value::Null);
}
