//! The first incident: a full pool, and a conductor that must not be flooded.

use serde_json::json;

use super::{Site, config, outcomes, states};
use crate::support::{Agent, Ironic, Options, Proxy, Rule};

#[test]
fn refused_means_unchanged_surplus_deploys_and_undeploys_roll_back() {
    let site = Site::start(Options::default(), 5, "workers = 1\nqueue = 1\nmax_in_flight = 1");
    let Site { agent, ironic, .. } = &site;
    agent.run("node deploy node-0004 --wait").exits(0);
    site.occupy("node-0000");
    agent.run("node deploy node-0001").exits(0);
    assert_eq!(site.shown("node-0001"), (json!("deploying"), json!("active")));
    assert_eq!(site.state("node-0001"), "available");

    for (verb, node) in
        [("deploy", "node-0002"), ("deploy", "node-0003"), ("undeploy", "node-0004")]
    {
        let (before, calls) = (ironic.node(node), site.changes(node));
        agent.run(&format!("node {verb} {node}")).exits(75).says("queue is full").says("unchanged");
        assert_eq!(site.shown(node), states(&before));
        assert_eq!((ironic.node(node), site.changes(node)), (before, calls));
    }
    agent.run("metrics").says("pointsman_refusals_total{lane=\"nodes\"} 3");

    // Cancelling frees the room and the mark at once.
    agent.run("node cancel node-0001").exits(0);
    assert_eq!(site.shown("node-0001"), (json!("available"), json!(null)));
    agent.run("node undeploy node-0004").exits(0);
    assert_eq!(site.shown("node-0004"), (json!("deleting"), json!("deleted")));

    // The pool is full again, and an abort gets through all the same.
    agent.run("node abort node-0000 --wait").exits(0);
    agent.run("node deploy node-0002 --wait").exits(0);
    agent.run("node delete node-0003 --wait").exits(0);
    assert_eq!(
        ["node-0001", "node-0002", "node-0004"].map(|node| site.state(node)),
        ["available", "active", "available"]
    );
    assert_eq!(ironic.call("GET", "/v1/nodes/node-0003", json!(null)).0, 404);
}

#[test]
fn we_never_flood_the_conductor_a_hundred_deploys_on_forty_workers() {
    let ironic = Ironic::start(Options { workers: 40, deploy_delay: 1, ..Options::default() });
    let (nodes, proxy) = (ironic.seed(101), Proxy::to(ironic.url()));
    let agent = Agent::start(&format!(
        "[nodes]\nironic_conf = {:?}\nendpoint = '{}'",
        ironic.conf(),
        proxy.url()
    ));
    assert_eq!(agent.json("status")["nodes"]["max_in_flight"], 11);

    let report = agent.json(&format!("node deploy --wait {}", nodes[..100].join(" ")));
    assert_eq!(outcomes(&report), ["succeeded"; 100]);
    let (_, active) = ironic.call("GET", "/v1/nodes?provision_state=active", json!(null));
    assert_eq!(active["nodes"].as_array().unwrap().len(), 100);
    let puts: Vec<_> =
        proxy.requests().into_iter().filter(|it| it.method == "PUT").map(|it| it.status).collect();
    assert_eq!(puts, [Some(202); 100]);
    assert_eq!(ironic.provision(&nodes[100], "active").0, 202);
}

#[test]
fn we_never_flood_the_conductor_others_count_and_a_503_lowers_the_pace() {
    let site =
        Site::start(Options { deploy_delay: 2, ..Options::default() }, 4, "max_in_flight = 2");
    let Site { agent, ironic, proxy, .. } = &site;
    for node in ["node-0000", "node-0001"] {
        assert_eq!(ironic.provision(node, "active").0, 202);
    }
    agent.run("node deploy node-0002").exits(0);
    agent.until("node show node-0002", |node| node["job"]["phase"] != "queued");
    assert!([site.state("node-0000"), site.state("node-0001")].contains(&"active".into()));

    let busy = json!({"error_message": "{\"faultstring\": \"Requested action cannot be performed due to lack of free conductor workers.\"}"});
    proxy.set_rule(
        move |it| if it.method == "PUT" { Rule::Answer(503, busy.clone()) } else { Rule::Pass },
    );
    agent.run("node deploy node-0003").exits(0);
    agent.until("status", |status| status["nodes"]["current_cap"] == 1);
    proxy.set_rule(|_| Rule::Pass);
    agent.run("node deploy node-0003 --wait").exits(0);
    agent.until("status", |status| status["nodes"]["current_cap"] == 2);

    // A refusal that lasts ends at the deadline, with its cause.
    agent.reload(&config(proxy, "retry_deadline = '300ms'"));
    let locked = json!({"error_message": "{\"faultstring\": \"Node x is locked by host y\"}"});
    proxy.set_rule(
        move |it| if it.method == "PUT" { Rule::Answer(409, locked.clone()) } else { Rule::Pass },
    );
    agent
        .run("node undeploy node-0003 --wait")
        .exits(1)
        .says("gave up after")
        .says("locked by host y");
    assert!(site.changes("node-0003").iter().filter(|status| **status == Some(409)).count() > 1);
}

#[test]
fn the_sick_do_not_starve_the_healthy_a_reboot_passes_deploys_that_wait_or_are_queued() {
    let site = Site::start(Options::default(), 5, "max_in_flight = 1");
    site.occupy("node-0000");
    site.agent.run("node deploy node-0001").exits(0);
    let report = site.agent.json("node reboot node-0002 node-0003 node-0004 --yes --wait");
    assert_eq!(outcomes(&report), ["succeeded"; 3]);
    assert_eq!(site.state("node-0000"), "wait call-back");
    assert_eq!(site.changes("node-0001"), []);
}

#[test]
fn ironic_may_ask_for_http_basic() {
    let ironic = Ironic::start(Options { http_basic: true, ..Options::default() });
    ironic.seed(1);
    let login = |password| {
        let mut agent = Agent::new("[nodes]").with_basic_login(&ironic, password);
        agent.launch(&[]);
        agent
    };
    let wrong = login("wrong");
    wrong.run("node deploy node-0000").exits(69).says("401");
    wrong.run("check").exits(69).says("401");
    login(Ironic::PASSWORD).run("node deploy node-0000 --wait").exits(0);
}
