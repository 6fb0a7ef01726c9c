//! What becomes of an operator's request when the cloud or the configuration fails it.

use serde_json::json;

use super::rig::{Rig, Watch, declare, declare_all};
use crate::support::{Rule, text};

fn unavailable() -> Rule {
    Rule::Answer(503, json!({"message": "Away."}))
}

#[test]
fn good_news_is_true_a_wait_with_the_cloud_down_exits_69() {
    let (rig, [router]) = Rig::new();
    let agent = rig.start(&format!("sweep_interval = '1h'\n{}", declare_all([&router])));
    agent.settles(&router, 2);
    rig.neutron.set_rule(|_| unavailable());
    for verb in ["update", "reset", "manage"] {
        agent.run(&format!("router {verb} {} --wait", router.name)).exits(69).says("Away.");
    }
    // An outage that has ended does not fail a later request.
    rig.neutron.set_rule(|_| Rule::Pass);
    agent.run(&format!("router reset {} --wait", router.name)).exits(0);
}

#[test]
fn no_harm_unasked_a_rebuild_with_the_cloud_down_neither_hangs_nor_strikes_later() {
    let (rig, [router]) = Rig::new();
    let agent = rig.start(&(declare(&router, &[&router.management]) + "user_data = ''"));
    agent.settles(&router, 1);
    rig.nova.set_rule(|_| unavailable());
    agent.run(&format!("router rebuild {}", router.name)).exits(69).says("not rebuilt");
    rig.nova.set_rule(|_| Rule::Pass);
    agent.idle();
    agent.settles(&router, 1);
    rig.assert_untouched();
    agent.run(&format!("history {}", router.name)).says("rebuild_given_up");
}

#[test]
fn good_news_is_true_a_router_whose_own_reading_fails_needs_attention() {
    let (rig, [router]) = Rig::new();
    let agent = rig.start(&declare_all([&router]));
    agent.settles(&router, 2);
    rig.nova.set_rule(|request| {
        if request.path.contains("os-instance-actions") { unavailable() } else { Rule::Pass }
    });
    let port = &router.ports[0].id;
    rig.by_hand(
        "DELETE",
        &format!("/servers/{}/os-interface/{port}", router.server_id),
        json!(null),
    );
    let report = agent.when(&router, |report| text(&report["reason"]).contains("reading failed"));
    assert_eq!(report["state"], "unknown");
    agent.idle();
    let status = agent.json("status");
    assert_eq!(status["attention"][0]["subject"], router.name);
    assert_eq!(status["routers"]["states"], json!({"unknown": 1}));

    rig.nova.set_rule(|_| Rule::Pass);
    agent.settles(&router, 2);
    assert_eq!(agent.json("status")["attention"], json!([]));
}
