//! Which ports are touched, and which never are.

use serde_json::{Value, json};

use super::rig::{Rig, Watch, declare, declare_all};
use crate::support::{Agent, Port};

#[test]
fn no_harm_unasked_a_held_port_blocks_until_it_is_freed() {
    let (rig, [router, holder]) = Rig::new();
    let [held, free] = &router.ports;
    rig.attach(&holder, held);
    let agent = rig.start(&format!("release_ports = true{}", declare(&router, &[held, free])));
    let report = agent.reaches_for(&router, "blocked", &holder.server_id);
    assert_eq!(report["macs_found"], json!([free.mac]));
    agent.idle();
    assert_eq!((rig.changes().len(), rig.sent("POST", &free.id)), (1, 1));
    assert_eq!(rig.holder(held), holder.server_id);

    let path = format!("/servers/{}/os-interface/{}", holder.server_id, held.id);
    rig.by_hand("DELETE", &path, Value::Null);
    agent.settles(&router, 3);
    assert_eq!(rig.changes().len(), 2);
}

#[test]
fn no_harm_unasked_only_a_dropped_port_is_detached() {
    let (rig, [router]) = Rig::new();
    let [listed, foreign] = &router.ports;
    rig.attach(&router, foreign);
    let agent = rig.start(&declare(&router, &[listed]));
    let mut unmanaged = agent.settles(&router, 3)["unmanaged_ports"].take();
    unmanaged.as_array_mut().unwrap().sort_by_key(Value::to_string);
    assert_eq!(unmanaged, json!([foreign.name, router.management.name]));

    agent.reload(&rig.config(""));
    agent.idle();
    agent.run(&format!("router show {}", router.name)).exits(1).says("no router");
    assert_eq!(rig.changes().len(), 1);

    agent.reload(&rig.config(&declare(&router, &[])));
    agent.settles(&router, 2);
    assert_eq!([listed, foreign].map(|port| rig.holder(port)), ["", &router.server_id]);

    let everything = declare(&router, &[]) + "exclusive = true\n";
    agent.reload(&rig.config(&everything));
    agent.reaches_for(&router, "blocked", "management_port is not set");
    let management = format!("management_port = '{}'", router.management.name);
    agent.reload(&rig.config(&(everything + &management)));
    assert_eq!(agent.settles(&router, 1)["macs_attached"], json!([router.management.mac]));
    assert_eq!(rig.changes().len(), 3);
}

#[test]
fn a_failed_binding_is_diagnosed_and_cured_with_no_reboot_and_no_port_lost() {
    let (rig, [router]) = Rig::new();
    let [port, _] = &router.ports;
    rig.set_nobind(&port.id, true);
    let config = |release: bool, ports: &[&Port]| {
        let settings = format!("escalate = 'replace'\nrelease_ports = {release}\n");
        rig.config(&(settings + &rig.guest_driver() + &declare(&router, ports)))
    };
    let agent = Agent::start(&config(false, &[port]));
    agent.reaches_for(&router, "cooldown", &format!("the binding of port {} failed", port.name));
    agent.run(&format!("explain {}", router.name)).exits(0).says("do not detach");
    agent.run(&format!("router rebuild {}", router.name)).exits(1).says("may be unbound");

    // Bound at last, it is still a port that Nova would delete on a detach.
    rig.set_nobind(&port.id, false);
    agent.reload(&config(false, &[]));
    agent.reaches_for(&router, "blocked", "Nova would delete it");
    assert_eq!(rig.changes().len(), 1);

    agent.reload(&config(true, &[port]));
    agent.run(&format!("router reset {} --wait", router.name)).exits(0);
    let guest = rig.guest(&router.server_id);
    assert!(guest.boots == 1 && guest.macs.contains(&port.mac), "{guest:?}");
    assert_eq!((rig.sent("PUT", &port.id), rig.changes().len()), (1, 3));

    agent.reload(&config(true, &[]));
    agent.settles(&router, 1);
    assert_eq!(rig.holder(port), "");
}

#[test]
fn no_harm_unasked_a_port_is_released_only_if_its_holder_is_proved_gone() {
    let (rig, [router, doomed]) = Rig::new();
    let [orphan, unproved] = &router.ports;
    let stranger = "11111111-2222-4333-8444-555555555555";
    rig.delete_server(&doomed.server_id);
    rig.edit_port(orphan, json!({"device_id": doomed.server_id, "device_owner": "compute:nova"}));
    rig.edit_port(unproved, json!({"device_id": stranger}));
    let declared = declare(&router, &[orphan, unproved]);
    let agent = rig.start(&declared);
    agent.reaches_for(&router, "blocked", "which is gone");
    rig.assert_untouched();

    agent.reload(&rig.config(&format!("release_ports = true{declared}")));
    agent.when(&router, |it| it["state"] == "blocked" && it["macs_found"] == json!([orphan.mac]));
    agent.reaches_for(&router, "blocked", "neither see nor prove gone");
    assert_eq!(rig.holder(unproved), stranger);

    let as_admin = format!(
        "cloud = 'admin'\nmax_replugs = 4\nrelease_ports = true{declared}project = 'routers'"
    );
    agent.reload(&rig.config(&as_admin));
    agent.settles(&router, 3);
    assert_eq!((rig.sent("PUT", ""), rig.changes().len()), (2, 4));
}

#[test]
fn no_harm_unasked_a_locked_or_stopped_server_gets_a_reason_and_no_call() {
    let (rig, [router]) = Rig::new();
    rig.act(&router, json!({"lock": null}));
    // Nova would let an admin through.
    let agent = rig.start(&format!("cloud = 'admin'{}project = 'routers'", declare_all([&router])));
    agent.reaches_for(&router, "blocked", "locked");
    agent.run(&format!("router rebuild {}", router.name)).exits(1).says("locked");
    let path = format!("/servers/{}/action", router.server_id);
    rig.admin("compute", "POST", &path, json!({"os-stop": null}));
    agent.reaches_for(&router, "blocked", "SHUTOFF");
    rig.act(&router, json!({"unlock": null}));
    agent.idle();
    rig.assert_untouched();
    rig.act(&router, json!({"os-start": null}));
    agent.settles(&router, 2);
}
