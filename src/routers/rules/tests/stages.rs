//! Each stage of a reboot, a rebuild or a new VM, against each thing that Nova may show.

use super::*;
use crate::routers::rules::preflight::Purpose;
use crate::routers::rules::server_spec::ServerSpec;

fn never_booted() -> Server {
    Server { status: "ERROR".into(), launched_at: None, ..server() }
}

/// The call that comes next, or else the reason for none.
fn next_in_words(scene: &mut Scene) -> String {
    match scene.step() {
        Next::Call(change) => format!("call {change}"),
        Next::Preflight(_) => "preflight".into(),
        _ => match &scene.record.not_escalated {
            Some(why) => why.clone(),
            None => format!("{}: {}", scene.record.state, scene.record.reason),
        },
    }
}

/// `flags` may have `refused`, `late` and `busy`.
fn in_stage(stage: &str, tries: u32, flags: &str, status: &str) -> Scene {
    let mut scene = Scene::new();
    let refused = flags.contains("refused");
    scene.record.disruption = parse(
        json!({"stage": stage, "since": scene.now, "asked": true, "tries": tries, "refused": refused}),
    );
    if flags.contains("late") {
        scene.now = scene.now + scene.settings.boot_timeout;
    }
    let task = flags.contains("busy").then(|| "working".into());
    let launched_at = (status != "ERROR").then(String::new);
    scene.view.server =
        Some(Server { status: status.into(), task, launched_at, ..server() }.into());
    scene.log("rebuild", false);
    scene
}

#[test]
#[rustfmt::skip]
fn no_endless_loop_each_stage_waits_tries_again_or_gives_up() {
    for (stage, tries, flags, status, expected) in [
        ("rebooting", 1, "refused", "ACTIVE", "the reboot was refused"),
        ("rebooting", 1, "busy", "HARD_REBOOT", "rebooting: waiting for the server to reboot"),
        ("rebooting", 1, "busy late", "HARD_REBOOT", "rebooting: waiting for the server to boot"),
        ("rebooting", 1, "", "ACTIVE", "configured: "),
        ("rebuilding", 1, "busy", "REBUILD", "replacing: waiting for the server to be rebuilt"),
        ("rebuilding", 1, "busy late", "REBUILD", "blocked: no boot within boot_timeout"),
        ("starting", 1, "", "SHUTOFF", "replacing: waiting for the server to start"),
        ("starting", 1, "refused busy", "SHUTOFF", "replacing: waiting for the server to start"),
        ("starting", 1, "late", "SHUTOFF", "call start"),
        ("starting", 2, "refused", "SHUTOFF", "call start"),
        ("starting", 3, "refused", "SHUTOFF", "rebooting: waiting for the server to boot"),
        ("stopping", 1, "refused", "ACTIVE", "the stop was refused"),
        ("stopping", 1, "late", "ACTIVE", "the server did not stop"),
        ("deleting", 4, "refused", "ERROR", "call delete server"),
        ("deleting", 5, "refused", "ERROR", "the server could not be deleted"),
        ("deleting", 1, "refused", "ACTIVE", "the server could not be deleted"),
        ("booting", 1, "late", "SHUTOFF", "blocked: the server is SHUTOFF"),
        ("booting", 1, "", "ERROR", "blocked: the server is ERROR"),
    ] {
        let mut scene = in_stage(stage, tries, flags, status);
        let found = next_in_words(&mut scene);
        assert!(found.starts_with(expected), "{stage} {tries} {flags} {status}: {found}");
        if expected.starts_with("call") {
            assert_eq!(scene.record.disruption.unwrap().tries, tries + 1);
        }
    }
}

#[test]
fn the_server_spec_outlasts_only_what_may_yet_leave_the_router_without_a_vm() {
    for (stage, flags, status, is_asked_again, keeps_spec) in [
        ("deleting", "refused", "ERROR", false, true),
        ("stopping", "refused", "SHUTOFF", false, false),
        ("booting", "", "BUILD", true, true),
    ] {
        let mut scene = in_stage(stage, 5, flags, status);
        scene.record.server_spec = Some(Box::default());
        if is_asked_again {
            scene = scene.asked_to_rebuild();
        }
        scene.step();
        assert_eq!(
            (scene.record.disruption, scene.record.server_spec.is_some()),
            (None, keeps_spec)
        );
    }
}

#[test]
fn a_vm_that_appears_despite_a_refusal_is_ours_and_starts_afresh() {
    let mut scene = in_stage("creating", 1, "refused", "BUILD");
    scene.record.pushed = Some(Default::default());
    scene.record.server_spec =
        Some(ServerSpec { ports: vec!["mgmt".into()], ..Default::default() }.into());
    scene.step();
    let Record { boots, created_by_agent, pushed, managed, .. } = scene.record;
    assert_eq!(
        (boots, created_by_agent, pushed, managed["mgmt"]),
        (1, true, None, PortStatus::Plugged)
    );
}

#[test]
fn no_harm_unasked_only_a_vm_of_ours_that_never_booted_is_deleted() {
    let in_error = || Server { status: "ERROR".into(), ..server() };
    let stopped = Server { status: "SHUTOFF".into(), launched_at: None, ..server() };
    for (server, is_ours, has_image, expected) in [
        (never_booted(), true, true, Some(Change::DeleteServer)),
        (never_booted(), false, true, None),
        (never_booted(), true, false, None),
        (in_error(), true, true, Some(rebuild())),
        (stopped, true, true, Some(rebuild())),
    ] {
        let mut scene = Scene::new().with(port("mgmt", "")).asked_to_rebuild();
        scene.view.server = Some(server.into());
        scene.record.created_by_agent = is_ours;
        scene.spec.image = has_image.then(|| "image".into());
        scene.spec.flavor = Some("flavor".into());
        match expected {
            Some(change) => assert_eq!(scene.preflight(), Next::Call(change)),
            None => assert!(next_in_words(&mut scene).contains("has never booted")),
        }
    }
    let mut booted_once = in_stage("booting", 1, "", "ERROR");
    booted_once.view.server = Some(in_error().into());
    booted_once.record.server_spec = Some(Box::default());
    assert_eq!(booted_once.preflight(), Next::Call(rebuild()));
}

#[test]
fn an_image_that_was_asked_for_outlasts_the_deletion_of_the_vm() {
    let mut scene = creating::missing().asked_to_rebuild();
    scene.view.server = Some(never_booted().into());
    scene.record.created_by_agent = true;
    scene.record.rebuild.as_mut().unwrap().image = Some("other".into());
    scene.checked_call(Ok(Receipt::default()));
    assert!(!scene.record.server_spec.unwrap().is_from_settings);
}

#[test]
fn no_harm_unasked_a_rebuild_needs_a_live_host_a_well_partner_and_bound_ports_where_those_can_tell()
{
    let unbound = Port { vif_type: Some("binding_failed".into()), ..down("wan") };
    for (status, wan, pair_veto, expected) in [
        ("ACTIVE", port("wan", "vm"), None, Some(Probe::Lenient)),
        ("ACTIVE", port("wan", "vm"), Some("its partner is down"), None),
        ("SHUTOFF", down("wan"), Some("its partner is down"), Some(Probe::Skip)),
        ("SHUTOFF", unbound, None, None),
    ] {
        let mut scene = Scene { pair_veto, ..Scene::new() }.with(wan).asked_to_rebuild();
        scene.view.server = Some(Server { status: status.into(), ..server() }.into());
        let probe = if let Next::Preflight(plan) = scene.step() { Some(plan.probe) } else { None };
        assert_eq!(probe, expected, "{status} {pair_veto:?}");
    }
}

#[test]
fn no_endless_loop_a_reboot_is_charged_and_only_a_hypervisors_refusal_earns_one_for_an_attach() {
    let mut scene = Scene::new().overdue(Escalate::Reboot);
    let mut spent = scene.clone();
    assert_eq!((scene.preflight(), scene.record.reboots), (Next::Call(Change::Reboot), 1));
    spent.record.reboots = 1;
    spent.rests(State::Cooldown, "every reboot and replacement allowed has been tried");

    for (text, earns_reboot) in [("Failed to attach network adapter", true), ("No.", false)] {
        let mut scene = Scene::new().expecting(port("wan", ""));
        Arc::make_mut(&mut scene.spec.policy).escalate = Escalate::Reboot;
        for _ in 0..scene.settings.max_replugs {
            scene.call(refusal(500, text));
        }
        assert_eq!(matches!(scene.step(), Next::Preflight(_)), earns_reboot, "{text}");
    }
}

#[test]
fn a_new_vm_follows_the_settings_and_keeps_the_ports_of_the_last_try() {
    let mut scene = creating::missing().with(Port { network_id: "oob".into(), ..port("old", "") });
    scene.goal.project = Some("ours".into());
    scene.goal.management = Some("mgmt".into());
    scene.spec.user_data = Some(parse(json!("data")));
    let ports = vec!["old".to_owned(), "wan".into()];
    let saved = ServerSpec { ports: ports.clone(), is_from_settings: true, ..Default::default() };
    scene.record.server_spec = Some(saved.into());
    let Next::Preflight(plan) = scene.step() else { panic!("{:?}", scene.record) };
    let expected = json!({
        "name": "edge", "project": "ours", "image": "image", "flavor": "flavor", "user_data": "data",
        "ports": ports, "is_from_settings": true,
    });
    assert_eq!(plan.purpose, Purpose::Create(parse(expected)));
    assert_eq!(plan.networks, ["", "oob"]);
    assert_eq!(creating::boot_ports(scene.preflight()), ["mgmt", "old", "wan"]);
}

#[test]
fn unknown_is_not_missing_no_vm_is_made_while_a_port_is_held_or_does_not_resolve() {
    let interface = Port { device_owner: "network:router_interface".into(), ..port("leg", "nr") };
    assert_eq!(next_in_words(&mut creating::missing().with(interface)), "preflight");
    let mut partial = creating::missing();
    partial.goal.gaps.push("port lan is not found".into());
    partial.rests(State::Blocked, "not created: port lan is not found");
    let mut held = creating::missing().with(port("wan", "vm"));
    held.rests(State::Blocked, "still held by vm");

    // Nova has `boot_timeout` to give back the ports of a VM that we deleted.
    held.record.state = State::Replacing;
    held.rests(State::Replacing, "still held by vm");
    held.now = held.now + held.settings.boot_timeout;
    held.rests(State::Blocked, "still held by vm");
}

#[test]
fn no_harm_unasked_the_breaker_holds_back_only_a_vm_that_vanished_by_itself() {
    for (had_server, was_deleted, is_asked, is_held) in [
        (true, false, false, true),
        (false, false, false, false),
        (true, true, false, false),
        (true, false, true, false),
    ] {
        let mut scene = Scene { fleet_veto: Some("breaker"), ..creating::missing() };
        scene.record.server = had_server.then(|| ("edge".into(), "vm".into()));
        scene.record.server_spec = was_deleted.then(Box::default);
        scene.record.rebuild = is_asked.then(Rebuild::default);
        assert_eq!(next_in_words(&mut scene).ends_with("not created: breaker"), is_held);
    }
}
