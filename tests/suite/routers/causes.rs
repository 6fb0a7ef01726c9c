//! A router that cannot work says why, and `triage` groups such routers by cause.

use serde_json::{Value, json};

use super::rig::{Rig, Watch, declare, declare_all};
use crate::support::{Agent, text};

fn groups(agent: &Agent) -> Vec<(String, Value)> {
    let report = agent.run("triage --json").exits(1).json();
    let groups = report["groups"].as_array().unwrap().iter();
    groups
        .inspect(|group| assert_eq!(group["evidence"][0]["label"], group["routers"][0]))
        .map(|group| (text(&group["cause"]).into(), group["routers"].clone()))
        .collect()
}

#[test]
fn triage_groups_routers_by_cause_with_an_agent_or_none() {
    let (rig, [one, two, three]) = Rig::new();
    let mut agent = Agent::new(&rig.config(&declare_all([&one, &two, &three])));
    let all = json!([one.name, two.name, three.name]);
    assert_eq!(groups(&agent), [("ports_differ".into(), all)]);
    agent.run(&format!("explain {} --direct", one.name)).exits(0).says("would attach");
    rig.assert_untouched();

    for router in [&one, &two] {
        rig.set_fault(&router.server_id, "attach", Some("fail"));
    }
    agent.launch(&[]);
    agent.reaches(&one, "cooldown");
    agent.reaches(&two, "cooldown");
    agent.settles(&three, 2);
    let explained = agent.run(&format!("explain {}", three.name));
    explained.says("only the attachment of its ports is known");
    rig.edit_port(&three.ports[0], json!({"admin_state_up": false}));
    agent.reaches_for(&three, "blocked", "is disabled");
    let expected = [
        ("no_pci_slot".into(), json!([one.name, two.name])),
        ("port_disabled".into(), json!([three.name])),
    ];
    assert_eq!(groups(&agent), expected);
    let shown = agent.run("triage").says("Routers that need attention: 3 of 3.");
    println!("{}", shown.says("num_pcie_ports").says("openstack port set --enable").out);
    assert_eq!(agent.json("status")["attention"][0]["cause"], "no_pci_slot");
}

#[test]
fn a_detach_that_the_guest_ignores_is_named() {
    let (rig, [router]) = Rig::new();
    let agent = rig.start(&declare_all([&router]));
    agent.settles(&router, 2);
    rig.set_fault(&router.server_id, "detach", Some("fail"));
    agent.reload(&rig.config(&declare(&router, &[])));
    assert_eq!(agent.reaches(&router, "cooldown")["cause"], "unplug_ignored");
}

#[test]
fn a_port_whose_device_id_was_set_by_hand_is_named() {
    let (rig, [router]) = Rig::new();
    rig.edit_port(&router.ports[0], json!({"device_id": router.server_id}));
    let agent = rig.start(&declare_all([&router]));
    agent.when(&router, |report| report["cause"] == "port_down");
    agent.run(&format!("explain {}", router.name)).says("clear the port's device_id");
}

#[test]
fn no_harm_unasked_an_id_in_upper_case_finds_its_server_and_its_port() {
    let (rig, [router]) = Rig::new();
    let (image, flavor) = rig.image_and_flavor();
    let agent = rig.start(&format!(
        "\n[[router]]\nname = '{}'\nserver = '{}'\nports = ['{}']\nimage = '{image}'\nflavor = '{flavor}'",
        router.name,
        router.server_id.to_uppercase(),
        router.ports[0].id.to_uppercase(),
    ));
    assert_eq!(agent.settles(&router, 2)["server_id"], router.server_id);
    assert_eq!(rig.changes().len(), 1);
}

#[test]
fn good_news_is_true_triage_fails_if_the_routers_cannot_be_read() {
    let (rig, [router]) = Rig::new();
    let agent = Agent::new(&rig.config(&declare_all([&router])));
    let clouds = std::fs::read_to_string(rig.clouds_yaml()).unwrap();
    let path = rig.clouds_yaml_via(&rig.nova, &rig.neutron);
    std::fs::write(path, clouds.replace(rig.password("routers"), "wrong")).unwrap();
    agent.run("triage").exits(69);
    agent.run(&format!("explain {} --direct", router.name)).exits(69);
}

#[test]
fn a_replug_is_followed_by_a_push() {
    let (rig, [router]) = Rig::new();
    let agent = rig.start(&format!(
        "[routers.guest]\ndriver = 'command'\nobserve = {:?}
         configure = ['true']{}",
        rig.guest_command(),
        declare_all([&router]),
    ));
    let pushes = || agent.log().matches("pushing the configuration").count();
    agent.settles(&router, 2);
    let before = pushes();
    let path = format!("/servers/{}/os-interface/{}", router.server_id, router.ports[0].id);
    rig.by_hand("DELETE", &path, Value::Null);
    crate::support::wait_for("a push", || (pushes() > before).then_some(()));
    agent.settles(&router, 2);
}
