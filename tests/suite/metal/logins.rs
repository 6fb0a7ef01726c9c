//! What the agent does, and says, with each kind of login.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{finding_kinds, start_agent};
use crate::support::{Metal, MetalOptions, Ran, Tenancy, real, text, wait_for};

const CURES: [&str; 4] = ["rbac_service_role_elevated_access", "system", "cloud", "owner"];

#[test]
#[ignore = "needs the real lab"]
fn each_login_does_what_it_may_and_says_what_it_cannot() {
    let metal = Metal::start(MetalOptions::default());
    let owned = metal.seed(1, Tenancy::Owner).remove(0);
    let leased = metal.seed(1, Tenancy::Lessee).remove(0);
    let foreign = metal.seed(1, Tenancy::Stranger).remove(0);

    the_usual_service_login_is_blind(&metal, &foreign);
    system_scope_sees_every_node(&metal, &foreign);
    a_lessee_is_told_why_it_may_not_deploy(&metal, &leased);
    an_owner_deploys_its_own_node(&metal, &owned, &foreign);
    an_old_reboot_is_not_sent_after_a_later_one(&metal, &owned, "was changed");
    an_old_reboot_is_not_sent_after_a_later_one(&metal, &leased, "may have been changed");
}

#[track_caller]
fn fails(ran: Ran) -> Ran {
    assert_ne!(ran.code, 0, "it succeeded:\n{}{}", ran.out, ran.err);
    ran
}

#[track_caller]
fn gives_the_cures(mut ran: Ran) {
    for cure in CURES {
        ran = ran.says(cure);
    }
}

fn the_usual_service_login_is_blind(metal: &Metal, node: &str) {
    gives_the_cures(fails(metal.agent("").run("check")));

    let agent = start_agent(metal, "");
    assert_eq!(finding_kinds(&agent.json("status")), ["blind"]);
    let status = agent.run("status").exits(0);
    assert!(!status.out.contains("nothing needs attention"), "{}", status.out);
    gives_the_cures(status);
    gives_the_cures(fails(agent.run("node list")));
    gives_the_cures(fails(agent.run(&format!("node delete {node} --wait"))));
    assert_eq!(metal.node(node)["provision_state"], "available");
}

fn system_scope_sees_every_node(metal: &Metal, node: &str) {
    let config = "cloud = 'system-admin'";
    metal.agent(config).run("check").exits(0);
    let agent = start_agent(metal, config);
    agent.run("node list").exits(0).says(node);
    agent.run("status").exits(0).says("nothing needs attention");
}

fn a_lessee_is_told_why_it_may_not_deploy(metal: &Metal, node: &str) {
    let agent = start_agent(metal, "cloud = 'project-member'");
    // The redacted `reservation` is no lock, and the redacted `last_error` is no error.
    assert_eq!(agent.json("status")["attention"], json!([]));
    let list = agent.run("node list").exits(0).says(node);
    assert!(!list.out.contains("Redacted"), "{}", list.out);

    agent.run(&format!("node deploy {node} --wait")).exits(1).says("lessee");
    assert_eq!(metal.node(node)["provision_state"], "available");
}

fn an_owner_deploys_its_own_node(metal: &Metal, node: &str, foreign: &str) {
    let config = "cloud = 'project-member'";
    metal.agent(config).run("check").exits(0).says("hidden");
    let agent = start_agent(metal, config);
    agent.run(&format!("node deploy {node} --wait")).exits(0);
    assert_eq!(metal.node(node)["provision_state"], "active");

    // To this login, another project's node looks just like one that is gone.
    fails(agent.run(&format!("node delete {foreign} --wait")));
    assert_eq!(metal.node(foreign)["provision_state"], "available");
}

/// To the agent, a job that has outlived a restart looks like one from a rolled-back disk.
fn an_old_reboot_is_not_sent_after_a_later_one(metal: &Metal, node: &str, says: &str) {
    let mut agent = start_agent(metal, "cloud = 'project-member'");
    agent.run("pause").exits(0);
    agent.run(&format!("node reboot {node}")).exits(0);
    let asked = Instant::now();
    wait_for("more than the error of the clocks", || {
        (asked.elapsed().as_secs() >= 4).then_some(())
    });
    let other = start_agent(metal, "cloud = 'system-admin'");
    other.run(&format!("node reboot {node} --wait")).exits(0);
    agent.crash();
    agent.run("resume").exits(0);
    agent.run("batch wait 1").exits(1).says(&format!("its power {says} at"));
}

#[test]
#[ignore = "needs the real lab"]
fn an_elevated_service_login_takes_nodes_from_enroll_to_active_and_back() {
    let token_lifetime = if real() { 45 } else { 2 };
    let metal = Metal::start(MetalOptions {
        elevated_service: true,
        token_lifetime,
        ..MetalOptions::default()
    });
    let nodes = metal.enroll(2);
    metal.agent("").run("check").exits(0);
    let agent = start_agent(&metal, "");
    let first_token_expired = Instant::now() + Duration::from_secs(token_lifetime);
    let take_all = |verb: &str, state: &str| {
        agent.run(&format!("node {verb} {} --wait", nodes.join(" "))).exits(0);
        for name in &nodes {
            assert_eq!(metal.node(name)["provision_state"], state, "{name} after {verb}");
        }
    };

    take_all("manage", "manageable");
    take_all("provide", "available");
    take_all("deploy", "active");
    wait_for("the agent's first token to expire", || {
        (Instant::now() > first_token_expired).then_some(())
    });
    let heartbeats: Vec<Value> = nodes.iter().map(|name| last_heartbeat(&metal, name)).collect();
    take_all("undeploy", "available");

    // Only a cleaning boots a ramdisk after a deploy.
    for (name, earlier) in nodes.iter().zip(&heartbeats) {
        assert!(text(&last_heartbeat(&metal, name)) > text(earlier), "{name} was not cleaned");
    }
    agent.run("status").exits(0).says("nothing needs attention");
}

fn last_heartbeat(metal: &Metal, name: &str) -> Value {
    metal.node(name)["driver_internal_info"]["agent_last_heartbeat"].clone()
}
