//! Several conductors, and agents that look after a share of the fleet.

use serde_json::{Value, json};

use super::{Site, config, outcomes};
use crate::gate::{await_line, call, status_line};
use crate::support::http::free_address;
use crate::support::{Agent, Options, text, wait_for};

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|node| text(&node["name"])).collect()
}

#[test]
fn no_harm_unasked_an_agent_keeps_to_its_shard_or_group() {
    let options = Options { max_limit: 2, ..Options::default() };
    let site = Site::start(options, 7, "scope = { shard = 'east' }");
    let Site { agent, ironic, nodes, proxy } = &site;
    for (node, shard) in nodes.iter().zip(["east", "west", "east", "east", "west", "east"]) {
        ironic.patch(node, "/shard", shard);
    }
    let east = ["node-0000", "node-0002", "node-0003", "node-0005"];
    agent.until("node list", |list| names(list) == east);
    agent.run("node show node-0006").exits(1).says("belongs to no shard");
    agent.run("node deploy node-0001").exits(1).says("belongs to shard west");
    assert_eq!(site.changes("node-0001"), []);
    assert_eq!(outcomes(&agent.json("node deploy node-0005 --wait")), ["succeeded"]);

    // A share that has moved away whole is not taken for a failed listing.
    agent.reload(&config(proxy, "scope = { group = 'rack-1' }"));
    agent.until("node list", |list| names(list).is_empty());
    agent.run("node delete node-0000").exits(1).says("belongs to the default conductor group");
    agent.reload(&config(proxy, "scope = 'local'\n[nodes.watchdog]\nconductor = 'lab-conductor'"));
    agent.until("node list", |list| names(list) == *nodes);
    assert!(!proxy.requests().iter().any(|it| it.path.contains("conductor=")));
}

#[test]
#[ignore = "needs the real lab"]
fn the_sick_do_not_starve_the_healthy_a_full_or_dead_conductor_holds_up_only_its_own() {
    let lab_env = vec![("LAB_HEARTBEAT_TIMEOUT", "10".into()), ("LAB_INSPECT_DELAY", "900".into())];
    let options = Options { conductors: 2, max_limit: 3, lab_env, ..Options::default() };
    let gate = free_address();
    let settings = format!(
        "max_in_flight = 1\nsettle_time = '4s'\n[gate]\nlisten = '{gate}'\nmax_wait = '5m'"
    );
    let Site { agent, ironic, proxy, .. } = &Site::start(options, 0, &settings);
    let [first, second] = [1, 2].map(|number| ironic.conductor_name(number));
    let (mut ailing, mut sound) = (Vec::new(), Vec::new());
    wait_for("both conductors to have nodes", || {
        let node = ironic.seed(1).remove(0);
        if ironic.node(&node)["conductor"] == first { &mut ailing } else { &mut sound }.push(node);
        (ailing.len().min(sound.len()) >= 4).then_some(())
    });
    let scoped = Agent::start(&config(proxy, &format!("scope = {{ conductor = '{second}' }}")));
    scoped.until("node list", |list| names(list) == sound);
    scoped.run(&format!("node deploy {}", ailing[1])).exits(1).says(&format!("conductor {first}"));

    // An inspection fills the first conductor. Older work for it lets the second's go by.
    agent.run(&format!("node manage {} --wait", ailing[0])).exits(0);
    agent.run(&format!("node inspect {}", ailing[0])).exits(0);
    agent.run(&format!("node deploy {} {}", ailing[1], ailing[2])).exits(0);
    agent.run("node list").exits(0);
    let waits = call(gate, &ailing[3]);
    await_line(agent, 1);
    agent.run(&format!("node deploy {} {} --wait", sound[0], sound[1])).exits(0);
    assert_eq!(status_line(call(gate, &sound[2])), "HTTP/1.1 202");
    ailing[1..].iter().for_each(|node| drop(ironic.wait_state(node, "available")));
    drop(waits);
    await_line(agent, 0);

    ironic.kill();
    agent.run(&format!("node deploy {} --wait", sound[3])).exits(0);
    let moved = |node: &String| ironic.wait_state(node, "active")["provision_updated_at"].clone();
    assert!(text(&moved(&ailing[1])) < text(&moved(&ailing[2])));
    scoped.until("node list", |list| names(list).len() == ailing.len() + sound.len());
    agent.until("status", |status| status["nodes"]["conductors"][0]["dead"] == json!(true));
}
