//! Which ports are touched, and which never are.

use serde_json::{Value, json};

use super::rig::{Rig, Watch, declare};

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
