//! Reboots, replacements and new VMs.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::rig::{Rig, Watch, blind, declare, declare_all, soon};
use crate::support::{Agent, Router, Rule, text, wait_for};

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
    agent.run(&rebuild).exits(1).says("set user_data");
    agent.reload(&rig.config(&(declare_all([&router]) + "user_data = ''")));
    agent.run(&format!("{rebuild} --image absent")).exits(1).says("image absent is not found");
    assert_eq!(rig.changes().len(), 1);

    rig.nova.set_rule(|request| if request.method == "GET" { Rule::Pass } else { Rule::DropReply });
    agent.run(&format!("{rebuild} --image {}", rig.image_and_flavor().0)).exits(0);
    for calls in 2..=4 {
        wait_for("the next step", || (rig.changes().len() >= calls).then_some(()));
        agent.crash();
    }
    let new = agent.when(&router, |it| it["state"] == "configured" && it["boots"] == 1);
    assert_ne!(new["server_id"], router.server_id);
    for port in [&router.management, &router.ports[0]] {
        assert_eq!(new["server_id"], rig.holder(port));
    }
    let steps = [("POST", "os-stop"), ("DELETE", &router.server_id), ("POST", "/servers ")];
    assert_eq!(
        (steps.map(|(method, words)| rig.sent(method, words)), rig.changes().len()),
        ([1; 3], 4)
    );
}

#[test]
fn no_harm_unasked_a_server_with_a_namesake_or_a_volume_is_not_replaced() {
    let (rig, [router]) = Rig::new();
    let (image, flavor) = rig.image_and_flavor();
    let networks = [json!({"port": router.ports[1].id})];
    let twin =
        json!({"name": router.name, "imageRef": image, "flavorRef": flavor, "networks": networks});
    let twin = rig.by_hand("POST", "/servers", json!({"server": twin}))["server"]["id"].take();
    let agent = rig.start(&declare(&router, &[]));
    agent.reaches_for(&router, "blocked", "ambiguous");
    let by_id = format!("server = '{}'\nuser_data = ''", router.server_id);
    agent.reload(&rig.config(&(declare(&router, &[]) + &by_id)));
    agent.settles(&router, 1);
    agent.run(&format!("router rebuild {}", router.name)).exits(1).says(text(&twin));

    // The lab has no Cinder.
    let (path, mut server) =
        (format!("/servers/{}", router.server_id), rig.server(&router.server_id));
    server["os-extended-volumes:volumes_attached"] = json!([{"id": "data"}]);
    rig.nova.set_rule(move |request| match request.path == path {
        true => Rule::Answer(200, json!({"server": server})),
        false => Rule::Pass,
    });
    agent.run(&format!("router rebuild {}", router.name)).exits(1).says("has volumes");
    rig.assert_untouched();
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

    // An admin sees the user data, but cannot use the key pair of another user.
    let declared = declare(&router, &[&port]);
    let admin = rig.start(&format!("cloud = 'admin'{}project = 'routers'", declare(&router, &[])));
    admin.settles(&router, 1);
    admin.run(&format!("router rebuild {}", router.name)).exits(1).says("key pair");
    drop(admin);

    let timers = format!("hotplug_timeout = {0}\ncooldown = {0}\n", soon());
    let settings = format!("escalate = 'replace'\n{timers}{}", rig.guest_driver());
    let mut agent = Agent::new(&rig.config(&format!("{settings}{declared}user_data = 'seed'")));
    agent.write("seed", "hunter2");
    agent.launch(&[]);
    let report = agent.settles(&router, 2);
    assert_eq!([&report["reboots"], &report["boots"]], [1, 1]);
    let new = rig.server(text(&report["server_id"]));
    assert_ne!(new["id"], old["id"]);
    let kept = "name tenant_id flavor image key_name metadata tags OS-EXT-SRV-ATTR:user_data \
        OS-EXT-AZ:availability_zone";
    for field in kept.split(' ') {
        assert!(new[field] == old[field] && !new[field].is_null(), "{field}: {new}");
    }
    let group = rig.by_hand("GET", &format!("/os-server-groups/{}", text(&group)), Value::Null);
    assert_eq!(group["server_group"]["members"], json!([new["id"]]));
    assert_eq!([&born_with, &port].map(|port| rig.holder(port)), [text(&new["id"]); 2]);
    let told = agent.log() + &agent.run("history").out;
    assert!(!told.contains("hunter2") && !told.contains("aHVudGVyMg"));
}
