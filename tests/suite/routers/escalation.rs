//! Reboots, replacements and new VMs.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::rig::{Rig, Watch, blind, declare, declare_all, soon};
use crate::support::{Agent, Port, Router, Rule, text, wait_for};

#[test]
fn an_ignored_attach_cools_down_and_is_cured_by_one_reboot_where_that_is_allowed() {
    let (rig, [router]) = Rig::new();
    let mac = json!(router.ports[0].mac);
    rig.set_fault(&router.server_id, "attach", Some("ignore"));
    let config = |escalate| {
        let settings = format!("escalate = '{escalate}'\nhotplug_timeout = {}\n", soon());
        rig.config(&(settings + &rig.guest_driver() + &declare_all([&router])))
    };
    let agent = Agent::start(&config("never"));
    let report = agent.reaches_for(&router, "cooldown", "the guest does not see it");
    let has = |field: &str| report[field].as_array().unwrap().contains(&mac);
    assert!(has("macs_attached") && !has("macs_seen_by_guest"), "{report}");
    agent.idle();
    assert_eq!(rig.changes().len(), 1);

    agent.reload(&config("reboot"));
    assert_eq!(agent.settles(&router, 2)["reboots"], 1);
    assert_eq!((rig.sent("POST", "HARD"), rig.changes().len()), (1, 2));
    assert_eq!(rig.guest(&router.server_id).boots, 2);
}

#[test]
fn no_endless_loop_a_vm_that_never_boots_stops_at_the_boot_counter() {
    let (rig, [seeded]) = Rig::new();
    let router = Router { name: rig.fresh_name(), ..seeded };
    let (port, (image, flavor)) = (&router.ports[0], rig.image_and_flavor());
    rig.set_nobind(&port.id, true);
    let declared = declare_all([&router]);
    let mut agent =
        rig.start(&format!("max_boots = 2{declared}image = '{image}'\nflavor = '{flavor}'"));
    agent.reaches_for(&router, "blocked", "2 boots have failed");
    agent.crash();
    agent.idle();
    assert_eq!([rig.sent("POST", "/servers "), rig.sent("DELETE", "")], [2, 1]);

    rig.set_nobind(&port.id, false);
    agent.run(&format!("router reset {}", router.name)).exits(0);
    assert_eq!(agent.settles(&router, 1)["server_id"], rig.holder(port));
    assert_eq!(rig.sent("POST", "/servers "), 3);
}

#[test]
fn accepted_means_finished_a_rebuild_survives_lost_replies_and_crashes() {
    let (rig, [router]) = Rig::new();
    let rebuild = format!("router rebuild {}", router.name);
    let mut agent = rig.start(&declare_all([&router]));
    agent.settles(&router, 2);
    agent.run(&format!("{rebuild} --image absent")).exits(1).says("image absent is not found");
    assert_eq!(rig.changes().len(), 1);

    rig.nova.set_rule(|request| if request.method == "GET" { Rule::Pass } else { Rule::DropReply });
    agent.run(&format!("{rebuild} --image {}", rig.image_and_flavor().0)).exits(0);
    agent.crash();
    let new = agent.when(&router, |it| it["state"] == "configured" && it["boots"] == 1);
    assert_eq!(new["server_id"], router.server_id);
    for port in [&router.management, &router.ports[0]] {
        assert_eq!(rig.holder(port), router.server_id);
    }
    assert_eq!((rig.sent("POST", "rebuild"), rig.changes().len()), (1, 2));
}

#[test]
fn a_stopped_router_runs_after_a_rebuild_and_has_the_user_data_of_its_settings() {
    let (rig, [router]) = Rig::new();
    let mut agent = Agent::new(&rig.config(&(declare_all([&router]) + "user_data = 'seed'")));
    agent.write("seed", "hunter2");
    agent.launch(&[]);
    agent.settles(&router, 2);
    rig.act(&router, json!({"os-stop": null}));
    agent.reaches_for(&router, "blocked", "SHUTOFF");
    agent.run(&format!("router rebuild {} --wait", router.name)).exits(0);
    let server = rig.server(&router.server_id);
    assert_eq!(
        [&server["status"], &server["OS-EXT-SRV-ATTR:user_data"]],
        ["ACTIVE", "aHVudGVyMg=="]
    );
}

#[test]
fn no_harm_unasked_a_server_that_boots_from_a_volume_is_not_rebuilt() {
    let (rig, [router]) = Rig::new();
    let agent = rig.start(&declare(&router, &[]));
    agent.settles(&router, 1);
    // The lab has no Cinder.
    let (path, mut server) =
        (format!("/servers/{}", router.server_id), rig.server(&router.server_id));
    server["image"] = json!("");
    rig.nova.set_rule(move |request| match request.path == path {
        true => Rule::Answer(200, json!({"server": server})),
        false => Rule::Pass,
    });
    agent.run(&format!("router rebuild {}", router.name)).exits(1).says("boots from a volume");
    rig.assert_untouched();
}

#[test]
fn a_disabled_host_has_to_answer_and_a_missing_console_is_an_answer() {
    let (rig, [router]) = Rig::new();
    let mut server = rig.server(&router.server_id);
    server["host_status"] = json!("MAINTENANCE");
    let console_answers = |status, message: &'static str| {
        let (path, server) = (format!("/servers/{}", router.server_id), server.clone());
        rig.nova.set_rule(move |request| {
            if request.body["os-getConsoleOutput"].is_object() {
                Rule::Answer(status, json!({"fault": {"message": message}}))
            } else if request.path == path {
                Rule::Answer(200, json!({"server": server}))
            } else if request.path.starts_with("/servers/detail") {
                Rule::Answer(200, json!({"servers": [server]}))
            } else {
                Rule::Pass
            }
        });
    };
    console_answers(404, "Guest does not have a console available.");
    let agent = rig.start(&declare(&router, &[]));
    agent.settles(&router, 1);
    console_answers(500, "MessagingTimeout");
    agent.reaches_for(&router, "unknown", "no sign of life");
}

#[test]
fn a_vm_is_created_on_a_nova_that_lacks_version_2_72() {
    let (rig, [seeded]) = Rig::new();
    let router = Router { name: rig.fresh_name(), ..seeded };
    let (image, flavor) = rig.image_and_flavor();
    let is_first = AtomicBool::new(true);
    rig.nova.set_rule(move |request| {
        if request.method == "POST" && is_first.swap(false, Ordering::Relaxed) {
            Rule::Answer(406, json!({"fault": {"message": "Version 2.72 is not supported"}}))
        } else {
            Rule::Pass
        }
    });
    let declared = declare_all([&router]);
    let agent = rig.start(&format!("{declared}image = '{image}'\nflavor = '{flavor}'"));
    assert_eq!(agent.settles(&router, 1)["boots"], 1);
    assert_eq!(rig.sent("POST", "/servers "), 2);
}

/// Only an admin may plug such a port, so a member could never give it to a new server.
#[test]
#[ignore = "needs the real lab"]
fn a_member_rebuilds_a_router_whose_wan_port_is_on_an_unshared_external_network() {
    let (rig, [router]) = Rig::new();
    let create = |kind: &str, fields: Value| {
        rig.admin("network", "POST", &format!("/v2.0/{kind}s"), json!({kind: fields}))[kind].take()
    };
    let network = create("network", json!({"name": router.name, "router:external": true}));
    let subnet = json!({
        "network_id": network["id"], "cidr": "198.51.100.0/24", "ip_version": 4, "enable_dhcp": false,
    });
    create("subnet", subnet);
    let wan = json!({
        "name": format!("{}-wan", router.name), "network_id": network["id"],
        "project_id": rig.server(&router.server_id)["tenant_id"], "port_security_enabled": false,
    });
    let wan: Port = serde_json::from_value(create("port", wan)).unwrap();
    let interfaces = format!("/servers/{}/os-interface", router.server_id);
    let attachment = json!({"interfaceAttachment": {"port_id": wan.id}});
    let (status, body) = rig.call("routers", "compute", "POST", &interfaces, attachment.clone());
    assert!(status >= 400, "{body}");
    rig.admin("compute", "POST", &interfaces, attachment);

    let ports = [&router.management, &router.ports[0], &wan];
    let (image, flavor) = rig.image_and_flavor();
    let declared = declare(&router, &ports);
    let agent = rig.start(&format!("{declared}image = '{image}'\nflavor = '{flavor}'"));
    agent.settles(&router, 3);
    for command in
        [format!("router rebuild {} --wait", router.name), format!("history {}", router.name)]
    {
        println!("$ {command}\n{}", agent.run(&command).exits(0).out);
    }
    rig.wait_status(&router.server_id, "ACTIVE");
    let macs = rig.guest(&router.server_id).macs;
    for port in ports {
        assert!(rig.holder(port) == router.server_id && macs.contains(&port.mac), "{port:?}");
    }
    assert_eq!((rig.sent("POST", "rebuild"), rig.changes().len()), (1, 2));

    // A VM that is lost comes back with the ports that a member may plug.
    rig.delete_server(&router.server_id);
    let report = agent.when(&router, |it| it["state"] == "cooldown");
    println!("{}", agent.run(&format!("explain {}", router.name)).out);
    assert_eq!(rig.guest(text(&report["server_id"])).macs.len(), 2);
    assert_eq!(rig.sent("POST", "/servers "), 1);
}

#[test]
fn no_harm_unasked_one_member_of_a_pair_is_always_left_alone() {
    let (rig, routers) = Rig::new::<2>();
    let members = routers.iter().map(|it| declare(it, &[&it.management]) + "pair = 'edge'");
    let members: String = members.collect();
    let agent = rig.start(&format!(
        "escalate = 'reboot'\nhotplug_timeout = {}\n{}{members}",
        soon(),
        blind()
    ));
    let call = wait_for("a reboot", || rig.changes().pop());
    let (rebooted, spared): (Vec<_>, Vec<_>) =
        routers.iter().partition(|it| call.contains(&it.server_id));
    agent.reaches_for(spared[0], "cooldown", &format!("its partner {}", rebooted[0].name));
    agent.when(rebooted[0], |it| it["state"] == "cooldown" && it["reboots"] == 1);
    agent.signal(Signal::SIGUSR2);
    agent.reaches_for(rebooted[0], "cooldown", "has been tried");
    agent.run(&format!("router rebuild {}", spared[0].name)).exits(1).says("its partner");
    assert_eq!(rig.changes().len(), 1);
}

#[test]
#[ignore = "needs the real lab"]
fn a_replacement_follows_a_reboot_that_did_not_help_and_keeps_what_the_vm_had() {
    let (rig, [seeded]) = Rig::new();
    let (name, (image, flavor)) = (rig.fresh_name(), rig.image_and_flavor());
    let [born_with, port] = seeded.ports.clone();
    let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f";
    rig.by_hand("POST", "/os-keypairs", json!({"keypair": {"name": name, "public_key": key}}));
    let group = json!({"server_group": {"name": name, "policies": ["soft-affinity"]}});
    let group = rig.by_hand("POST", "/os-server-groups", group)["server_group"]["id"].take();
    let server = json!({
        "name": name, "imageRef": image, "flavorRef": flavor, "networks": [{"port": born_with.id}],
        "key_name": name, "user_data": "aHVudGVyMg==", "tags": ["edge"], "availability_zone": "nova",
        "metadata": {"lab:attach": "ignore", "lab:reboot": "ignore", "role": "edge"},
    });
    let made = json!({"server": server, "os:scheduler_hints": {"group": group}});
    let server_id = text(&rig.by_hand("POST", "/servers", made)["server"]["id"]).to_owned();
    let old = rig.wait_status(&server_id, "ACTIVE");
    let router = Router { name, server_id, ..seeded };

    let declared = declare(&router, &[&port]);
    let timers = format!("hotplug_timeout = {0}\ncooldown = {0}\n", soon());
    let settings = format!("escalate = 'replace'\n{timers}{}", rig.guest_driver());
    let agent = rig.start(&format!("{settings}{declared}"));
    let report = agent.settles(&router, 2);
    assert_eq!([&report["reboots"], &report["boots"]], [1, 1]);
    let new = rig.server(text(&report["server_id"]));
    assert_eq!(new["id"], old["id"]);
    let kept = "name tenant_id flavor image key_name metadata tags OS-EXT-SRV-ATTR:user_data \
        OS-EXT-AZ:availability_zone";
    for field in kept.split(' ') {
        assert!(new[field] == old[field] && !new[field].is_null(), "{field}: {new}");
    }
    let group = rig.by_hand("GET", &format!("/os-server-groups/{}", text(&group)), Value::Null);
    assert_eq!(group["server_group"]["members"], json!([new["id"]]));
    assert_eq!([&born_with, &port].map(|port| rig.holder(port)), [text(&new["id"]); 2]);
    let told = agent.log() + &agent.run("history").out;
    assert!(!told.contains("aHVudGVyMg"));
}
