//! What the agent says about faults that leave no error on a node. These need the simulator's timing.

use serde_json::{Value, json};

use crate::support::{Agent, Login, Metal, MetalOptions, Tenancy, real};

fn watching(metal: &Metal, more: &str) -> Agent {
    let quick = "cloud = 'system-admin'\npoll_interval = '40ms'\nsweep_interval = '200ms'";
    let mut agent = metal.agent(&format!("{quick}\n{more}"));
    agent.launch(&[]);
    agent
}

fn kinds(status: &Value) -> Vec<&Value> {
    status["attention"].as_array().unwrap().iter().map(|finding| &finding["kind"]).collect()
}

#[test]
fn good_news_is_true_a_step_that_hangs_under_a_live_ramdisk_is_overdue() {
    let metal = Metal::start(MetalOptions::default());
    let nodes = metal.seed(1, Tenancy::Stranger);
    metal.fault(&nodes[0], "stall");
    let patience = if real() { "30s" } else { "2s" };
    let agent = watching(&metal, &format!("[nodes.watchdog]\nwait_timeout = '{patience}'"));
    assert_eq!(metal.provision(Login::SystemAdmin, &nodes[0], "active").0, 202);
    agent.until("status", |status| kinds(status) == ["no_progress"]);
    agent.run("explain node-0000").says("its step").says("has run for over");
}

#[test]
fn good_news_is_true_a_jam_shows_in_the_silence_of_the_waiting_nodes() {
    let metal = Metal::start(MetalOptions::default());
    let agent = watching(&metal, "");
    for node in metal.seed(3, Tenancy::Stranger) {
        metal.fault(&node, "stall");
        assert_eq!(metal.provision(Login::SystemAdmin, &node, "active").0, 202);
        metal.wait_node(&node, "a heartbeat", |node| {
            node["driver_internal_info"]["agent_last_heartbeat"].is_string()
        });
    }
    agent.await_sweeps("nodes", 2);
    assert_eq!(agent.json("status")["attention"], json!([]));
    metal.jam();
    agent.until("status", |status| kinds(status).contains(&&json!("jammed")));
    agent.run("metrics").says("pointsman_conductor_jammed 1");

    metal.kill();
    metal.start_again();
    // The burst that jams a real conductor leaves orphans behind.
    agent.until("status", |status| kinds(status).iter().all(|kind| real() && *kind != "jammed"));
}

#[test]
fn good_news_is_true_a_cloud_with_no_nodes_is_fine_until_its_conductor_dies() {
    let metal = Metal::start(MetalOptions::default());
    let agent = watching(&metal, "");
    agent.until("status", |status| kinds(status).is_empty());
    agent.run("check").exits(0).says("less 19 for Ironic's own tasks leaves 11");
    metal.kill();
    agent.until("status", |status| kinds(status) == ["dead_conductor", "no_conductor"]);
    agent.run("check").exits(1).says("start it again");
    agent.run("metrics").says("pointsman_conductors_down{kind=\"dead_conductor\"} 1");
}

#[test]
fn a_limit_on_cleaning_fails_no_job_and_is_no_jam() {
    let metal = Metal::start(MetalOptions {
        conductor_conf: "max_concurrent_clean = 1",
        simulator_flags: vec!["--max-concurrent-clean=1"],
        ..MetalOptions::default()
    });
    metal.seed(3, Tenancy::Stranger);
    let deadline = if real() { "10s" } else { "300ms" };
    let agent = watching(&metal, &format!("retry_deadline = '{deadline}'"));
    agent.run("node deploy node-0000 node-0001 node-0002 --wait").exits(0);
    agent.run("node undeploy node-0000 node-0001 node-0002 --wait").exits(0).says("3 succeeded");
    let status = agent.json("status");
    assert_eq!((&status["attention"], &status["nodes"]["current_cap"]), (&json!([]), &json!(11)));
}

#[test]
fn a_batch_that_the_pool_slows_down_is_told_the_cure() {
    let metal = Metal::start(MetalOptions::default());
    metal.seed(12, Tenancy::Stranger);
    let agent = watching(&metal, "");
    agent.run("pause").exits(0);
    agent.run("node deploy --provision-state available --yes").exits(0);
    agent.run("status").says("raise its workers_pool_size from 40 to 41");
}
