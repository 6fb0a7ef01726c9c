//! Escalation, from the decision to the new VM's boot.

use super::*;

#[test]
fn no_endless_loop_a_replacement_is_charged_once_and_even_if_it_is_given_up() {
    let mut scene = Scene::condemned().accepted().guest_sees(&["mgmt", "wan"]);
    scene.rests(State::Configured, "");
    assert_eq!(scene.record.boots, 1);
    let mut scene = Scene::condemned();
    scene.record.called(&scene.spec, &rebuild(), &refusal(409, "no"), scene.now);
    scene.rests(State::Cooldown, "the rebuild was refused");
    assert_eq!(scene.record.boots, 1);
}

#[test]
fn no_harm_unasked_in_a_pause_every_step_of_a_rebuild_waits() {
    let mut scene = Scene { hold: Some(Hold::Paused), ..Scene::new() }.asked_to_rebuild();
    scene.rests(State::Unknown, "paused; would rebuild");
    scene.hold = None;
    scene.showing(Some("SHUTOFF"));
    assert_eq!(scene.preflight(), Next::Call(rebuild()));
    let mut scene = Scene { hold: Some(Hold::Paused), ..scene.accepted() };
    scene.rests(State::Blocked, "paused; would start");
    assert!(!scene.record.is_in_flight());
    scene.hold = None;
    assert_eq!(scene.call(Ok(Receipt::default())), Change::Start);
    scene.showing(Some("ACTIVE")).rests(State::Configured, "");
}

#[test]
fn a_rebuild_that_ends_in_error_is_repeated_while_boots_are_left() {
    let mut scene = Scene::condemned().accepted();
    scene.showing(Some("ERROR"));
    Scene { fleet_veto: Some("breaker"), ..scene.clone() }
        .rests(State::Blocked, "not replaced: breaker");
    for boots in [2, 3] {
        assert_eq!((scene.preflight(), scene.record.boots), (Next::Call(rebuild()), boots));
        scene = scene.accepted();
    }
    scene.rests(State::Blocked, "3 boots have failed");
}

#[test]
fn no_harm_unasked_a_silent_new_vm_is_replaced_only_late_with_leave_and_a_live_host() {
    let mut scene = Scene::condemned().accepted();
    scene.view.guest = Guest::Silent("no route".into());
    scene.rests(State::Replacing, "waiting for the server to boot");
    scene.now = scene.now + scene.settings.boot_timeout;
    assert!(matches!(scene.step(), Next::Preflight(plan) if plan.probe == Probe::Required));
    assert_eq!(scene.clone().preflight(), Next::Call(rebuild()));
    Arc::make_mut(&mut scene.spec.policy).escalate = Escalate::Reboot;
    scene.rests(State::Unknown, "the guest does not answer");
    scene.showing(Some("ERROR")).rests(State::Blocked, "the server is ERROR");
}

#[test]
fn a_new_vm_that_lacks_its_management_port_gets_it_without_waiting_for_its_guest() {
    let mut scene = Scene::condemned().accepted().with(port("mgmt", ""));
    scene.goal.management = Some("mgmt".into());
    scene.view.guest = Guest::Silent("no route".into());
    assert_eq!(scene.step(), attach("mgmt"));
}

#[test]
fn good_news_is_true_a_delete_that_hangs_needs_attention() {
    let mut scene = Scene::condemned();
    scene.record.disruption.as_mut().unwrap().stage = crate::routers::rules::stage::Stage::Deleting;
    scene.view.server = Some(Arc::new(Server { task: Some("deleting".into()), ..server() }));
    scene.rests(State::Replacing, "to be deleted");
    scene.now = scene.now + scene.settings.boot_timeout;
    scene.rests(State::Blocked, "has not deleted");
}

#[test]
fn no_harm_unasked_a_partner_that_lacks_a_port_counts_as_down_unless_both_need_a_reboot() {
    let refused = |status| {
        let managed = [("wan".into(), status)].into();
        Record { hypervisor_refused: true, managed, ..Record::default() }
    };
    // The first has all of its ports, and it is a detach that has failed.
    let (healthy, refused) = (refused(PortStatus::Working), refused(PortStatus::Listed));
    let is_down = |mut scene: Scene| {
        scene.step();
        [&healthy, &refused].map(|partner| scene.record.is_disrupted(&scene.view, partner))
    };
    assert_eq!(is_down(Scene::new()), [false, false]);
    assert_eq!(is_down(Scene::new().expecting(port("wan", ""))), [true, true]);
    assert_eq!(is_down(Scene::new().held_by(Holder::Live { name: "other".into() })), [true, true]);
    assert_eq!(is_down(Scene::new().unbound()), [true, true]);
    assert_eq!(is_down(Scene::new().overdue(Escalate::Never)), [true, false]);
    assert_eq!(is_down(Scene::new().overdue(Escalate::Never).with(down("wan"))), [true, true]);
    assert_eq!(is_down(Scene::new().overdue(Escalate::Never).with(down("spare"))), [true, false]);
    let with_surplus_port = Record { state: State::Cooldown, ..healthy.clone() };
    assert!(!with_surplus_port.is_disrupted(&Scene::new().view, &healthy));
    for (reboots, boots) in [(1, 0), (0, 1)] {
        let mut went_first = Scene::new().overdue(Escalate::Never);
        (went_first.record.reboots, went_first.record.boots) = (reboots, boots);
        assert_eq!(is_down(went_first), [true, true]);
    }
}

#[test]
fn no_harm_unasked_a_login_for_another_cloud_has_to_show_the_routers_own_server() {
    let mut scene = Scene::new();
    scene.goal.place = 1;
    scene.rests(State::Configured, "");
    let namesake = Some(Server { id: "namesake".into(), ..server() });
    for (place, found, is_refused) in [
        (1, namesake.clone(), false),
        (2, Some(server()), false),
        (2, namesake, true),
        (2, None, true),
    ] {
        let mut goal = Goal { place, ..scene.goal.clone() };
        let view = View { server: found.map(Arc::new), ..View::default() };
        goal.refuse_another_cloud(&scene.spec, &scene.record, &view);
        assert_eq!(goal.refusal.is_some(), is_refused, "{place}");
    }

    scene.record.server = None;
    for (server_spec, is_refused) in [(None, false), (Some(Default::default()), true)] {
        let mut goal = Goal { place: 2, ..scene.goal.clone() };
        let record = Record { server_spec, ..scene.record.clone() };
        goal.refuse_another_cloud(&scene.spec, &record, &View::default());
        assert_eq!(goal.refusal.is_some(), is_refused);
    }
}

#[test]
fn accepted_means_finished_once_only_novas_log_tells_whether_a_rebuild_was_lost() {
    let mut scene = Scene::new().asked_to_rebuild();
    scene.log("rebuild", false);
    scene.checked_call(Err(Fault::Lost("timeout".into())));
    scene.rests(State::Replacing, "to begin its rebuild");
    scene.now = scene.now + scene.settings.boot_timeout;
    assert_eq!(scene.clone().preflight(), Next::Call(rebuild()));

    let mut expired = Scene { now: scene.now + crate::limits::REBUILD_EXPIRY, ..scene.clone() };
    expired.rests(State::Configured, "");
    assert!(expired.record.not_escalated.unwrap().contains("expired"));

    scene.log("rebuild", false);
    scene.rests(State::Configured, "");
    assert_eq!(scene.record.not_escalated, None);
}

#[test]
fn good_news_is_true_a_rebuild_that_failed_or_never_began_is_reported() {
    for (is_logged, words) in [(true, "and then failed"), (false, "no sign of the rebuild")] {
        let mut scene = Scene::new().asked_to_rebuild();
        scene.checked_call(Ok(Receipt::default()));
        if is_logged {
            scene.log("rebuild", true);
        }
        scene.now = scene.now + scene.settings.boot_timeout;
        scene.rests(State::Configured, "");
        assert!(scene.record.not_escalated.unwrap().contains(words));
    }
}

#[test]
fn no_harm_unasked_a_rebuild_lapses_if_the_router_has_another_server() {
    let mut scene = Scene::new().asked_to_rebuild().with(port("mgmt", "successor"));
    scene.view.server = Some(Arc::new(Server { id: "successor".into(), ..server() }));
    scene.rests(State::Configured, "");
    assert!(scene.record.not_escalated.unwrap().contains("another server"));
}

#[test]
fn unknown_is_not_missing_a_disabled_host_is_not_taken_for_a_live_one() {
    let mut scene = Scene::new();
    let host_status = Some("MAINTENANCE".into());
    scene.view.server = Some(Arc::new(Server { host_status, ..server() }));
    scene.rests(State::Configured, "");
    scene.view.actions = None;
    assert_eq!(scene.step(), Next::Read);
}

#[test]
fn unknown_is_not_missing_a_sweep_that_lacks_a_dropped_port_forgets_nothing() {
    let mut scene = Scene::new().dropping(port("wan", "vm"), PortStatus::Working);
    let whole = scene.view.clone();
    scene.view.actions = None;
    scene.view.ports.pop();
    scene.rests(State::Configured, "");
    scene.view = whole;
    assert_eq!(scene.step(), detach("wan"));
}

#[test]
fn an_attach_with_no_answer_is_believed_only_once_it_could_have_failed() {
    let mut scene = Scene::new().expecting(port("wan", ""));
    assert_eq!(scene.step(), attach("wan"));
    scene.now = scene.now + Duration::from_hours(1);
    scene.record.resume(&scene.settings, scene.now);
    let mut scene = scene.with(port("wan", "vm"));
    scene.rests(State::ReplugVm, "waiting for the attach");
    scene.now = scene.now + scene.settings.retry_delay;
    scene.clone().rests(State::Configured, "");
    scene.log("attach_interface", true);
    scene.rests(State::Blocked, "the guest may lack it");
}

#[test]
fn accepted_means_finished_a_rebuild_outlasts_a_take_over() {
    let mut scene = Scene { hold: Some(Hold::TakingOver), ..Scene::new() };
    scene.record.rebuild = Some(Default::default());
    scene.rests(State::Unknown, "taking over; would rebuild");
    scene.hold = None;
    assert_eq!(scene.preflight(), Next::Call(rebuild()));
}

#[test]
fn no_harm_unasked_there_is_no_escalation_that_would_harm_or_could_not_help() {
    let ready = || Scene::new().overdue(Escalate::Replace);
    assert_eq!(ready().preflight(), Next::Call(Change::Reboot));
    Scene::new().overdue(Escalate::Never).rests(State::Cooldown, "does not see it");
    ready().with(down("stray")).rests(State::Cooldown, "would not come back");
    ready().with(down("wan")).rests(State::Cooldown, "neither a reboot nor a new VM");
    Scene { fleet_veto: Some("breaker"), ..ready() }.rests(State::Cooldown, "escalated: breaker");
    for (server, state, words) in [
        (Server { locked: true, ..server() }, State::Cooldown, "locked"),
        (Server { task: Some("migrating".into()), ..server() }, State::Blocked, "busy"),
        (Server { status: "SHUTOFF".into(), ..server() }, State::Blocked, "SHUTOFF"),
        (Server { host_status: Some("UNKNOWN".into()), ..server() }, State::Blocked, "host"),
    ] {
        let mut scene = ready();
        scene.view.server = Some(Arc::new(server));
        scene.rests(state, words);
    }
}

#[test]
fn no_harm_unasked_an_examination_counts_only_for_its_own_plan() {
    let mut scene = Scene::new().overdue(Escalate::Reboot);
    let unprobed = (PreflightPlan::default(), Ok(findings()));
    assert!(
        matches!(scene.decide(Some(&unprobed)), Next::Preflight(plan) if plan.probe == Probe::Required)
    );
}

/// A replacement as release 0.1.0 stored it.
fn half_replaced(stage: &str) -> Scene {
    let mut scene = Scene::new().expecting(port("wan", "vm"));
    scene.record = parse(json!({
        "state": "replacing", "server": ["edge", "vm"], "boots": 1, "boot_is_paid": true,
        "managed": {"mgmt": "sound", "wan": "sound"},
        "surgery": {"stage": stage, "since": scene.now, "asked": true, "tries": 1, "refused": false},
        "blueprint": {"name": "edge", "image": "image", "flavor": "flavor", "ports": ["mgmt", "wan"]},
    }));
    scene
}

#[test]
fn a_vm_that_release_0_1_stopped_is_rebuilt_and_started() {
    for stage in ["stopping", "deleting"] {
        let mut scene = half_replaced(stage);
        scene.rests(State::Replacing, "waiting for the server to");
        scene.now = scene.now + scene.settings.boot_timeout;
        scene.showing(Some("SHUTOFF"));
        let mut handed_over = scene.clone();
        handed_over.record.cancel_disruption("debug");
        handed_over.rests(State::Blocked, "SHUTOFF");

        assert_eq!(scene.step(), Next::Call(rebuild()));
        let mut scene = scene.accepted();
        assert_eq!(scene.call(Ok(Receipt::default())), Change::Start);
        scene.showing(Some("ACTIVE")).rests(State::Configured, "");
        assert_eq!((scene.record.boots, scene.record.server_spec), (1, None));
    }
}

#[test]
fn a_vm_that_release_0_1_deleted_is_made_again() {
    let mut scene = half_replaced("deleting");
    scene.goal.server = Some("namesake".into());
    let read_plan = ReadPlan::new(&scene.spec, &scene.goal, &scene.record, &scene.view);
    assert_eq!((read_plan.servers, read_plan.fallback_name), (vec!["vm".to_owned()], None));

    scene.showing(Some("SOFT_DELETED"));
    assert_eq!(scene.call(Ok(Receipt::default())), Change::ForceDeleteServer);
    scene.view.server = None;
    scene.rests(State::Replacing, "still held by vm");
    let created = scene.showing(None).checked_call(Ok(Receipt::default()));
    let Change::CreateServer { ports, .. } = created else { panic!("{created}") };
    assert_eq!((ports, scene.record.boots), (vec!["mgmt".to_owned(), "wan".to_owned()], 1));
}

#[test]
fn good_news_is_true_long_health_does_not_erase_why_a_rebuild_was_refused() {
    let mut scene = Scene::new();
    scene.rests(State::Configured, "");
    scene.now = scene.now + scene.settings.healthy_after;
    scene.view.server = Some(Arc::new(Server { locked: true, ..server() }));
    let mut scene = scene.asked_to_rebuild();
    scene.rests(State::Configured, "");
    assert_eq!(scene.record.not_escalated.as_deref(), Some("the server is locked"));
}

#[test]
fn a_rebuilt_vm_is_counted_once_even_if_a_crash_loses_the_answer() {
    let sent = Scene::condemned();
    assert_eq!(sent.record.vms_made, 1);
    assert_eq!(sent.accepted().record.vms_made, 1);

    let mut rebooted = Scene::new().overdue(Escalate::Reboot);
    assert_eq!((rebooted.preflight(), rebooted.record.vms_made), (Next::Call(Change::Reboot), 0));
}
