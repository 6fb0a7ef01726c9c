//! The two guest drivers, and the configuration that they push.

use std::fs;

use serde_json::{Value, json};

use super::appliance::Appliance;
use super::rig::{Rig, Watch, declare, declare_all};
use crate::support::{Agent, text, wait_for};

#[test]
fn commands_observe_the_guest_and_push_after_a_change_or_a_reboot() {
    let (rig, [router]) = Rig::new();
    let config = |push: bool, ports: &[_]| {
        rig.config(&format!(
            "[routers.guest]\ndriver = 'command'\nobserve = {:?}\npush = {push}
             configure = ['tee', '-a', '{{name}}.pushed']{}management_port = '{}'",
            rig.guest_command(),
            declare(&router, ports),
            router.management.name,
        ))
    };
    let ports = router.ports.each_ref();
    let mut agent = Agent::start(&config(false, &ports[..1]));
    let file = agent.path(&format!("{}.pushed", router.name));
    let pushed = || -> Vec<Value> {
        let bytes = fs::read(&file).unwrap_or_default();
        serde_json::Deserializer::from_slice(&bytes).into_iter().map_while(Result::ok).collect()
    };
    let push = |number: usize| wait_for("a push", || pushed().get(number - 1).cloned());
    assert_eq!(agent.settles(&router, 2)["macs_seen_by_guest"].as_array().unwrap().len(), 2);
    assert_eq!(pushed().len(), 0);

    agent.reload(&config(true, &ports[..1]));
    let first = push(1);
    assert_eq!(first["hostname"], router.name);
    assert_eq!(first["networks"][0]["network_type"], "management");
    assert_eq!(first["networks"][1]["network_id"], ports[0].network_id);
    let address = rig.port(&ports[0].id)["fixed_ips"][0]["ip_address"].take();
    assert_eq!(first["networks"][1]["interface"]["addresses"][0], format!("{}/16", text(&address)));

    // Ports on internal networks come and go in other tests, and each changes the allocations.
    agent.reload(&config(true, &[]));
    agent.settles(&router, 1);
    let count = pushed().len();
    assert_eq!(push(count)["networks"].as_array().unwrap().len(), 1);
    agent.crash();
    agent.idle();
    assert_eq!(pushed().len(), count);
    rig.act(&router, json!({"reboot": {"type": "SOFT"}}));
    assert_eq!(push(count + 1), push(count));
}

#[test]
fn the_astara_appliance_is_configured_by_mac_and_failed_pushes_have_a_budget() {
    let (rig, [router]) = Rig::new();
    let vrrp = "00:00:5e:00:01:07".to_owned();
    let appliance = Appliance::start(vec![vrrp, router.management.mac.clone()]);
    appliance.inside().refuses = true;
    let agent = rig.start(&format!(
        "guest = {{ driver = 'astara', port = {}, push = true }}{}
         address = '127.0.0.1'\nmanagement_port = '{}'",
        appliance.port,
        declare(&router, &[]),
        router.management.name,
    ));
    agent.reaches_for(&router, "cooldown", "failed to validate");
    agent.idle();
    assert_eq!(appliance.inside().pushes, 1 + 3, "the first push is no repair");

    appliance.inside().refuses = false;
    agent.run(&format!("router reset {} --wait", router.name)).exits(0);
    agent.idle();
    let name = || appliance.inside().config["networks"][0]["interface"]["ifname"].clone();
    assert_eq!(name(), "ge1");
    assert_eq!(appliance.inside().pushes, 5);

    // A reboot from inside, of which Nova knows nothing, loses the configuration.
    appliance.inside().config.take();
    wait_for("another push", || (name() == "ge1").then_some(()));
    appliance.inside().macs.reverse();
    wait_for("the new name", || (name() == "ge0").then_some(()));
    assert!(!appliance.inside().heads.contains("x-auth-token"));
    rig.assert_untouched();
}

#[test]
fn unknown_is_not_missing_a_silent_guest_is_not_replugged() {
    let (rig, [router]) = Rig::new();
    let guest = "guest = { driver = 'command', observe = ['cat', 'links'] }";
    let agent = rig.start(&format!("escalate = 'replace'\n{guest}{}", declare_all([&router])));
    agent.reaches_for(&router, "unknown", "does not answer");
    agent.write("links", "Connection closed.");
    let report = agent.reaches_for(&router, "unknown", "holds no MAC");
    assert_eq!((&report["replugs"], &report["macs_seen_by_guest"]), (&json!(0), &Value::Null));
    rig.assert_untouched();
}

#[test]
fn good_news_is_true_after_a_start_a_router_is_unknown_until_its_guest_has_answered() {
    let (rig, [router]) = Rig::new();
    let observe = ["sh", "-c", "while test -e hang; do sleep 0.05; done; cat links"];
    let guest = format!("guest = {{ driver = 'command', observe = {observe:?} }}");
    let mut agent = rig.start(&(guest + &declare(&router, &[&router.management])));
    agent.write("links", &router.management.mac);
    agent.settles(&router, 1);
    agent.write("hang", "");
    agent.crash();
    agent.await_sweeps("routers", 1);
    assert_eq!(agent.show(&router)["state"], "unknown");
    agent.run("status --check").exits(1);
    fs::remove_file(agent.path("hang")).unwrap();
    agent.settles(&router, 1);
}
