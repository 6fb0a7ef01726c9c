//! A state folder that cannot be written. `prlimit` and `setpriv` of util-linux do that for any user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::World;
use crate::nodes::outcomes;
use crate::support::{Agent, run};

/// From now on, the agent's writes fail beyond this size of any file.
fn limit_files(agent: &Agent, bytes: &str) {
    run(Command::new("prlimit")
        .args([format!("--pid={}", agent.pid()), format!("--fsize={bytes}:")]));
}

fn has_store_finding(status: &Value) -> bool {
    status["attention"].as_array().unwrap().iter().any(|it| it["kind"] == "store")
}

#[test]
fn refused_means_unchanged_a_full_disk_stops_all_changes_until_there_is_room() {
    let world = World::start(3, "", "sweep_interval = '50ms'");
    let agent = &world.agent;
    agent.run("pause").exits(0);
    agent.run("node deploy node-0000").exits(0);
    limit_files(agent, "0");

    agent.run("node deploy node-0001").exits(1).says("the state file cannot be");
    assert_eq!(agent.json("node show node-0001")["provision_state"], "available");
    agent.until("status", has_store_finding);
    agent.run("metrics").says("pointsman_store_failing 1");
    agent.run("resume").exits(1).says("a restart would undo it");
    agent.configure(
        &world.config("", &format!("sweep_interval = '50ms'{}", World::router("external"))),
    );
    agent.signal(Signal::SIGHUP);
    agent.until("router list", |all| all[0]["reason"].to_string().contains("cannot be written"));
    agent.await_sweeps("routers", 2);
    assert_eq!(world.changes().len(), 0);

    limit_files(agent, "unlimited");
    agent.until("status", |status| !has_store_finding(status));
    agent.run("node deploy node-0001 --wait").exits(0);
    world.settle();
    assert_eq!(world.states(), ["active", "active", "available"]);
    assert_eq!(world.changes().len(), 3);
}

#[test]
fn refused_means_unchanged_a_request_too_large_for_the_disk_leaves_room_for_others() {
    let mut world = World::start(2, "", "");
    let agent = &world.agent;
    agent.write("drive.json", &format!(r#"{{"user_data": "{}"}}"#, "x".repeat(1_600_000)));
    limit_files(agent, "1500000");
    agent
        .run("node deploy node-0000 --config-drive drive.json")
        .exits(1)
        .says("nothing was accepted");
    agent.run("status").says("batch 1 was not accepted");
    agent.run("node deploy node-0001 --wait").exits(0);
    agent.run("status").says("nothing needs attention");
    world.agent.crash();
    world.settle();
    assert_eq!(world.states(), ["available", "active"]);
}

#[test]
fn accepted_means_finished_a_read_only_state_folder_is_refused_and_loses_nothing() {
    let mut world = World::start(1, "", "");
    let agent = &mut world.agent;
    agent.run("pause").exits(0);
    agent.run("node deploy node-0000").exits(0);
    agent.signal(Signal::SIGTERM);
    agent.ended();
    if nix::unistd::geteuid().is_root() {
        agent.wrapper = vec!["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"];
    }
    for (name, locked, usual) in [("state", 0o500, 0o700), ("state/state.db", 0o400, 0o600)] {
        let chmod = |mode| fs::set_permissions(agent.path(name), Permissions::from_mode(mode));
        chmod(locked).unwrap();
        let (refused, history) = (agent.run("run"), agent.run("history node-0000"));
        chmod(usual).unwrap();
        refused.exits(1).says(&format!("/{name}: Permission denied"));
        history.exits(0).says("deploy in batch 1");
    }
    agent.launch(&[]);
    agent.run("resume").exits(0);
    agent.until("batch show 1", |batch| outcomes(batch) == ["succeeded"]);
}
