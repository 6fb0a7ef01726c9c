//! What a record says about its router, and what the result of a call does to it.

use super::*;
use crate::routers::rules::stage::Stage;

fn disruption(stage: &str, asked: bool) -> Value {
    json!({"stage": stage, "since": Time::default(), "asked": asked, "tries": 1, "refused": false})
}

/// The record of a configured router, with `fields` set as they are stored.
fn record(mut fields: Value) -> Record {
    fields.as_object_mut().unwrap().entry("state").or_insert(json!("configured"));
    parse(fields)
}

#[test]
#[rustfmt::skip]
fn each_record_says_whether_its_router_fails_is_out_of_service_or_has_work_under_way() {
    let at = |seconds| Time::default() + Duration::from_secs(seconds);
    let hotplug = json!({"port": "wan", "attach": true, "since": at(0)});
    let failed = json!({"failed_rounds": 1});
    for (fields, has_server, expected) in [
        (json!({}), true, ""),
        (json!({"last_error": "no"}), true, "troubled failing"),
        (json!({"state": "cooldown"}), true, "troubled failing disrupted"),
        (json!({"state": "unknown", "is_unanswered": true}), true, "troubled failing disrupted"),
        (json!({"state": "cooldown", "hands_off": true}), true, "troubled disrupted"),
        (json!({"state": "debug"}), true, "disrupted"),
        (json!({"state": "blocked", "server": ["edge", "vm"]}), false, "failing disrupted"),
        (json!({"state": "blocked", "server": ["edge", "vm"]}), true, "disrupted"),
        (json!({"state": "blocked"}), false, "disrupted"),
        (json!({"server": ["edge", "vm"]}), false, "disrupted"),
        (json!({"unseen_since": at(850)}), true, "failing"),
        (json!({"unseen_since": at(851)}), true, ""),
        (json!({"boots": 1, "replugs": failed}), true, ""),
        (json!({"surgery": disruption("booting", false), "replugs": failed}), true, "failing disrupted begun in_flight"),
        (json!({"surgery": disruption("booting", true), "replugs": failed}), true, "disrupted begun in_flight"),
        (json!({"surgery": disruption("rebuild_sent", false)}), true, "disrupted begun in_flight awaits_rebuild"),
        (json!({"rebuild": {}}), true, "awaits_rebuild"),
        (json!({"hotplug": hotplug}), true, "begun in_flight"),
        (json!({"pass": []}), true, "begun"),
        (json!({"blueprint": {}}), true, "begun"),
    ] {
        let record = record(fields.clone());
        let view = View { server: has_server.then(|| server().into()), ..View::default() };
        let facts = [
            (record.is_troubled(), "troubled"),
            (record.is_failing(&view, Duration::from_secs(300), at(1000)), "failing"),
            (record.is_disrupted(&view, &Record::default()), "disrupted"),
            (record.is_mid_work(), "begun"),
            (record.is_in_flight(), "in_flight"),
            (record.awaits_rebuild(), "awaits_rebuild"),
        ];
        let found: Vec<_> = facts.iter().filter(|(holds, _)| *holds).map(|(_, name)| *name).collect();
        assert_eq!(found.join(" "), expected, "{fields}");
    }
}

#[test]
fn a_failed_call_is_noted_in_words_and_blames_the_hypervisor_only_if_nova_does() {
    let attach = || Change::Attach { port: "wan".into() };
    let create = || Change::CreatePort { network: "lan".into() };
    for (change, status, text, error, is_blamed, status_after) in [
        (
            attach(),
            500,
            "Failed to attach network adapter",
            "attach wan: ",
            true,
            Some(PortStatus::Doubtful),
        ),
        (
            attach(),
            500,
            "MessagingTimeout",
            "attach wan: the compute host did not answer",
            false,
            None,
        ),
        (attach(), 409, "in use", "attach wan: ", false, None),
        (
            create(),
            500,
            "Failed to attach network adapter",
            "create port on network lan: ",
            false,
            None,
        ),
    ] {
        let mut record = Record::default();
        record.called(&Router::default(), &change, &refusal(status, text), Time::default());
        assert!(record.last_error.as_ref().unwrap().starts_with(error), "{record:?}");
        assert_eq!(
            (record.hypervisor_refused, record.managed.get("wan").copied()),
            (is_blamed, status_after)
        );
        assert_eq!(record.last_call, Some(Time::default()));
    }
    assert_eq!(State::ReplugVm.to_string(), "replug_vm");
}

#[test]
fn a_vm_counts_as_made_and_a_nic_as_replugged_unless_the_call_surely_had_no_effect() {
    let create = Change::CreateServer { server_spec: Box::default(), ports: Vec::new() };
    let created = Ok(Receipt { created: Some("new".into()), ..Receipt::default() });
    for (result, may_have_acted, server) in [
        (created, true, Some("new")),
        (refusal(504, ""), true, None),
        (refusal(403, ""), false, None),
    ] {
        let spec = &Router::default();
        let mut record =
            record(json!({"boots": 1, "vms_made": 1, "surgery": disruption("creating", false)}));
        record.pushed = Some(Default::default());
        record.called(spec, &Change::Attach { port: "wan".into() }, &result, Time::default());
        assert_eq!(record.pushed.as_ref().unwrap().superseded, may_have_acted);
        record.called(spec, &create, &result, Time::default());
        assert_eq!([record.vms_made, record.boots], [u32::from(may_have_acted); 2]);
        assert_eq!(record.server_id(spec), server);
    }
}

#[test]
fn no_endless_loop_a_rebuild_that_never_leaves_is_asked_for_again_four_times() {
    let mut scene = Scene::new().asked_to_rebuild();
    for is_pending in [true, true, true, true, false] {
        scene.checked_call(Err(Fault::NotSent("no route".into())));
        assert_eq!(scene.record.rebuild.is_some(), is_pending);
    }
}

#[test]
fn a_cancel_keeps_the_server_spec_once_the_vm_may_be_gone() {
    for (stage, left, keeps_spec) in [
        ("stopping", None, false),
        ("deleting", None, true),
        ("creating", Some(Stage::Creating), true),
    ] {
        let mut record = record(json!({"surgery": disruption(stage, true), "blueprint": {}}));
        record.cancel_disruption("debug");
        assert_eq!(
            (record.disruption.map(|rest| rest.stage), record.server_spec.is_some()),
            (left, keeps_spec)
        );
    }
}

#[test]
fn no_endless_loop_ending_the_cooldowns_keeps_the_count_of_failed_rounds() {
    let mut scene = Scene::new().overdue(Escalate::Never);
    scene.rests(State::Cooldown, "");
    scene.record.end_cooldowns(scene.now);
    assert_eq!((scene.record.cooling(scene.now), scene.record.replugs.failed_rounds()), (None, 1));
}

#[test]
fn no_harm_unasked_a_reboot_that_never_left_does_not_count_towards_a_rebuild() {
    for (result, reboots) in [(Err(Fault::NotSent("paused".into())), 0), (refusal(409, ""), 1)] {
        let mut record = record(json!({"reboots": 1, "surgery": disruption("rebooting", false)}));
        record.called(&Router::default(), &Change::Reboot, &result, Time::default());
        assert_eq!(record.reboots, reboots);
    }
}
