//! Making a missing VM.

use super::*;

pub fn missing() -> Scene {
    let mut scene = Scene::new().expecting(port("wan", ""));
    scene.spec.image = Some("image".into());
    scene.spec.flavor = Some("flavor".into());
    scene.showing(None);
    scene
}

pub fn boot_ports(next: Next) -> Vec<String> {
    let Next::Call(Change::CreateServer { ports, .. }) = next else { panic!("{next:?}") };
    ports
}

#[test]
fn a_new_vm_is_made_again_if_it_never_boots_and_left_alone_if_it_builds_for_ever() {
    let mut scene = missing();
    scene.checked_call(Ok(Receipt::default()));
    scene.showing(Some("BUILD")).rests(State::Replacing, "waiting for the server to boot");
    scene.now = scene.now + scene.settings.boot_timeout;
    scene.rests(State::Blocked, "no boot within boot_timeout");
    let failed = Arc::new(Server { status: "ERROR".into(), launched_at: None, ..server() });
    for boots in [2, 3] {
        scene.view.server = Some(Arc::clone(&failed));
        assert_eq!(scene.call(Ok(Receipt::default())), Change::DeleteServer);
        assert_eq!(scene.record.boots, boots);
        scene.showing(None).checked_call(Ok(Receipt::default()));
    }
    scene.view.server = Some(failed);
    scene.rests(State::Blocked, "3 boots have failed");
}

#[test]
fn a_port_that_is_dropped_between_two_vms_is_still_ours_to_detach() {
    let mut scene = missing();
    scene.checked_call(Ok(Receipt::default()));
    scene.goal.slots.pop();
    scene.record.disruption = None;
    scene.showing(Some("ERROR")).rests(State::Blocked, "the server is ERROR");
    assert!(scene.record.managed.contains_key("wan"));
}

#[test]
fn unknown_is_not_missing_one_empty_list_does_not_bring_a_second_vm() {
    let mut scene = missing();
    scene.checked_call(Ok(Receipt::default()));
    scene.now = scene.now + scene.settings.boot_timeout;
    for _ in 0..crate::limits::UNCLEAR_CALLS {
        scene.rests(State::Replacing, "waiting for the server to appear");
    }
    assert_eq!(boot_ports(scene.preflight()), ["mgmt", "wan"]);
}

#[test]
fn a_refusal_is_no_boot_and_is_tried_again_slowly() {
    let mut scene = missing();
    let Next::Preflight(plan) = scene.step() else { panic!("{:?}", scene.record) };
    assert_eq!(scene.decide(Some(&(plan, Err("Glance is down".into())))), Next::Idle);
    for _ in 0..scene.settings.max_replugs {
        scene.checked_call(refusal(403, "Quota exceeded"));
    }
    assert!(matches!(scene.preflight(), Next::Until(_)));
    scene.rests(State::Cooldown, "Quota exceeded");
    assert_eq!(scene.record.boots, 0);

    scene.now = scene.record.cooling(scene.now).unwrap();
    scene.spec.key_name = Some("mended".into());
    let created = scene.checked_call(Ok(Receipt::default()));
    let Change::CreateServer { server_spec, .. } = created else { panic!("{created}") };
    assert_eq!((server_spec.key_name, scene.record.boots), (scene.spec.key_name, 1));
}

#[test]
fn a_vm_boots_only_with_the_ports_that_nova_takes() {
    let bare = |id, allocation: &str| Port {
        fixed_ips: Vec::new(),
        ip_allocation: Some(allocation.into()),
        ..port(id, "")
    };
    let mut routed = missing().with(bare("mgmt", "deferred")).with(bare("wan", "immediate"));
    assert_eq!(boot_ports(routed.preflight()), ["mgmt"]);
    let mut unnumbered = missing().with(bare("mgmt", "none")).with(bare("wan", "none"));
    assert_eq!(boot_ports(unnumbered.preflight()), ["mgmt", "wan"]);

    let mut scene = missing().with(Port { network_id: "public".into(), ..port("wan", "") });
    let Next::Preflight(plan) = scene.step() else { panic!("{:?}", scene.record) };
    let found = Findings { reserved_networks: vec!["public".into()], ..findings() };
    assert_eq!(boot_ports(scene.decide(Some(&(plan, Ok(found))))), ["mgmt"]);
}
