//! What real Ironic learns from a BMC: an inspection, firmware versions and health.

use serde_json::json;

use super::start_agent;
use crate::support::{Login, Metal, MetalOptions};

const RUNBOOK: &str = "CUSTOM_BIOS_2_19";

#[test]
#[ignore = "needs tests/lab/metal"]
fn good_news_is_true_a_new_rack_is_inspected_and_a_firmware_group_ends_on_its_new_version() {
    let metal = Metal::start(MetalOptions {
        conductor_conf: "sync_power_state_interval = 10\n[redfish]\nfirmware_update_status_interval = 3\n\
                         firmware_update_required_successes = 0",
        ..MetalOptions::default()
    });
    let nodes = metal.enroll(3);
    let settings =
        "cloud = 'system-admin'\nready = 'none'\nsweep_interval = '2s'\nsettle_time = '5s'";
    let agent = start_agent(&metal, settings);
    let shown = |line: &str| {
        let ran = agent.run(line);
        println!("$ pointsman {line}\n{}{}", ran.out, ran.err);
        ran
    };
    shown("node onboard node-* --yes --wait").exits(0).says("3 succeeded");
    shown("node list --columns name,state,bios,bmc,serial,properties.cpu_arch --csv")
        .says("node-0000,available,2.9,1.00,chassis-node-0000,x86_64");
    shown("node deploy node-0000 node-0002 --wait").exits(0);

    let update =
        json!({"settings": [{"component": "bios", "url": "http://127.0.0.1:1/bios-2.19.bin"}]});
    let step = json!({"interface": "firmware", "step": "update", "args": update, "order": 1});
    let admin = |method, path: &str, body| {
        let (status, answer) = metal.call(Login::SystemAdmin, method, path, body);
        assert!(status < 300, "{answer}");
    };
    admin("POST", "/v1/runbooks", json!({"name": RUNBOOK, "steps": [step]}));
    for node in &nodes {
        admin("PUT", &format!("/v1/nodes/{node}/traits"), json!({"traits": [RUNBOOK]}));
    }
    let group =
        format!("all:\n  nodes: ['node-*']\n  firmware: {{bios: '2.19', runbook: {RUNBOOK}}}\n");
    agent.write("fleet.yaml", &format!("{group}  canary: 0\n  parallel: 3\n  max_failures: 3\n"));
    shown("apply fleet.yaml --check").exits(1).says("3 behind");

    // Ironic calls the update of the last node a success.
    metal.fault(&nodes[2], "firmware-ignored");
    shown("apply fleet.yaml --yes --wait").exits(1).says("the new firmware is not installed");
    shown("node list --columns name,state,bios --csv")
        .says("node-0000,active,2.19\nnode-0001,available,2.19\nnode-0002,active,2.9\n");
    metal.fault(&nodes[2], "none");
    shown("batch resume all --yes --wait").exits(0);
    shown("apply fleet.yaml --check").exits(0).says("3 current");
    shown("node list --count-by bios").says("2.19  3");

    metal.fault(&nodes[0], "health-critical");
    metal.fault(&nodes[1], "health-warning");
    for (node, health) in [(&nodes[0], "Critical"), (&nodes[1], "Warning")] {
        agent.until(&format!("node show {node}"), |node| node["health"] == health);
    }
    shown("triage")
        .exits(1)
        .says("[hardware_critical]")
        .says("[hardware_warning, for information]");
    shown("node rebuild node-0000 --dry-run").says("Critical");
}
