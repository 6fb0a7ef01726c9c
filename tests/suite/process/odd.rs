//! One record that cannot be read hides no other.

use serde_json::{Value, json};

use super::World;
use crate::support::{Rule, http};

#[test]
fn an_odd_node_is_reported_and_the_others_are_worked_on() {
    let mut world = World::new(2);
    let url = format!("{}/baremetal/v1/nodes?detail=true", world.proxy.url());
    let version = ("x-openstack-ironic-api-version", "1.110");
    let mut list = http::send("GET", &url, &[version], &Value::Null).body;
    list["nodes"][0]["maintenance"] = json!(null);
    list["nodes"][1]["retired"] = json!(null);
    world.proxy.set_rule(move |request| {
        if request.path.contains("/v1/nodes?") {
            Rule::Answer(200, list.clone())
        } else {
            Rule::Pass
        }
    });
    world.agent.configure(&world.config("", ""));
    world.agent.launch(&[]);
    let nodes = world.agent.json("node list");
    assert_eq!([0, 1].map(|index| &nodes[index]["provision_state"]), ["unreadable", "available"]);
    world.agent.run("status --check").exits(1).says("node-0000");
    world.agent.run("explain node-0000").exits(0);
    world.agent.run("node deploy node-0001").exits(0);
}
