//! Clients of the control socket that race, or say nothing.

use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use serde_json::json;

use super::World;
use crate::nodes::outcomes;
use crate::support::{Agent, Ran, wait_for};

/// Starts every command before it waits for any, and returns their exit codes and outcomes, sorted.
fn race(agent: &Agent, lines: impl Iterator<Item = String>) -> Vec<String> {
    let racers: Vec<_> = lines.map(|line| agent.spawn(&format!("{line} --json"))).collect();
    let end = |ran: Ran| format!("{} {}", ran.code, outcomes(&ran.json())[0]);
    let mut ends: Vec<_> = racers.into_iter().map(Ran::from).map(end).collect();
    ends.sort();
    ends
}

#[test]
fn refused_means_unchanged_of_many_racing_clients_one_gets_the_last_slot() {
    let world = World::start(12, "queue = 1", "");
    let agent = &world.agent;
    agent.run("pause").exits(0);
    let ends = race(agent, world.nodes.iter().map(|node| format!("node deploy {node}")));
    assert_eq!(ends, [["0 queued"].as_slice(), &["75 busy"; 11]].concat());
    assert_eq!(agent.json("status")["nodes"]["states"], json!({"available": 11, "deploying": 1}));
    agent.run("resume").exits(0);
    world.settle();
    assert_eq!(world.changes().len(), 1);
}

#[test]
fn accepted_means_finished_once_however_many_clients_race_for_one_node() {
    let world = World::start(1, "", "");
    let agent = &world.agent;
    agent.run("pause").exits(0);
    let verbs = ["deploy", "manage"].into_iter().cycle().take(12);
    let ends = race(agent, verbs.map(|verb| format!("node {verb} node-0000")));
    assert_eq!(ends, [["0 joined"; 5].as_slice(), &["0 queued"], &["1 refused"; 6]].concat());
    agent.run("resume").exits(0);
    world.settle();
    assert_eq!(world.changes().len(), 1);
    let batches = agent.json("batch list");
    let counts: Vec<_> = batches.as_array().unwrap().iter().map(|it| &it["counts"]).collect();
    assert_eq!(counts, [&json!({"succeeded": 1}); 6]);
}

#[test]
fn everything_has_a_ceiling_silent_clients_hold_up_neither_others_nor_a_stop() {
    let mut agent = Agent::start("");
    let connect = || UnixStream::connect(agent.path("control.sock")).unwrap();
    let mut silent: Vec<_> = (0..32).map(|_| connect()).collect();
    agent.run("status").exits(0);
    let refused = wait_for("the socket to fill", || {
        silent.extend((0..64).map(|_| connect()));
        Some(agent.run("pause")).filter(|ran| ran.code != 0)
    });
    refused.exits(75).says("64 clients already");
    silent.truncate(32);
    wait_for("room on the socket", || (agent.run("status").code == 0).then_some(()));
    agent.signal(Signal::SIGTERM);
    assert_eq!(agent.ended(), Some(0));
}
