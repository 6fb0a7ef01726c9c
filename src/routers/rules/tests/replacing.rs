//! Escalation, from the decision to the new VM's boot.

use super::*;

#[test]
fn no_endless_loop_a_replacement_is_charged_once_and_even_if_it_is_given_up() {
    assert_eq!(Scene::condemned().reborn().record.boots, 1);
    let mut scene = Scene::condemned();
    scene.record.called(&scene.spec, &Change::Stop, &refusal(409, "no"), scene.now);
    scene.rests(State::Cooldown, "the stop was refused");
    assert_eq!((scene.record.boots, &scene.record.server_spec), (1, &None));
}

#[test]
fn no_harm_unasked_a_pause_lets_a_replacement_finish_and_nothing_else_begin() {
    assert_eq!(Scene { hold: Some(Hold::Paused), ..Scene::condemned() }.reborn().record.boots, 1);
    let mut scene = Scene { hold: Some(Hold::Paused), ..Scene::condemned() }.with(port("wan", ""));
    scene.record.end_cooldowns(scene.now);
    scene.record.called(&scene.spec, &Change::Stop, &refusal(409, "no"), scene.now);
    scene.now = scene.now + scene.rules.retry_delay;
    scene.rests(State::ReplugVm, "paused; would attach wan");
}

#[test]
fn a_new_vm_is_replaced_if_it_ends_in_error_and_left_alone_if_it_builds_for_ever() {
    let mut scene = Scene::condemned().reborn();
    scene.showing(Some("BUILD")).rests(State::Replacing, "waiting for the server to boot");
    scene.now = scene.now + scene.rules.boot_timeout;
    scene.rests(State::Blocked, "no boot within boot_timeout");
    Scene { fleet_veto: Some("breaker"), ..scene.clone() }
        .showing(Some("ERROR"))
        .rests(State::Blocked, "not replaced: breaker");
    for boots in [2, 3] {
        assert_eq!(scene.showing(Some("ERROR")).call(Ok(Receipt::default())), Change::DeleteServer);
        assert_eq!(scene.record.boots, boots);
        scene.showing(None).call(Ok(Receipt::default()));
    }
    scene.showing(Some("ERROR")).rests(State::Blocked, "3 boots have failed");
}

#[test]
fn no_harm_unasked_a_silent_new_vm_is_replaced_only_late_with_leave_and_a_live_host() {
    let mut scene = Scene::condemned().reborn();
    scene.view.guest = Guest::Silent("no route".into());
    scene.showing(Some("ACTIVE")).rests(State::Replacing, "waiting for the server to boot");
    scene.now = scene.now + scene.rules.boot_timeout;
    assert_eq!(scene.clone().preflight(), Next::Call(Change::DeleteServer));
    Arc::make_mut(&mut scene.spec.policy).escalate = Escalate::Reboot;
    scene.rests(State::Blocked, "escalate does not allow it");
}

#[test]
fn a_port_that_is_dropped_between_two_vms_is_still_ours_to_detach() {
    let mut scene = Scene::condemned().reborn();
    scene.goal.slots.pop();
    scene.record.disruption = None;
    scene.showing(Some("ERROR")).rests(State::Blocked, "the server is ERROR");
    assert!(scene.record.managed.contains_key("wan"));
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
    scene.record.resume(&scene.rules, scene.now);
    let mut scene = scene.with(port("wan", "vm"));
    scene.rests(State::ReplugVm, "waiting for the attach");
    scene.now = scene.now + scene.rules.retry_delay;
    scene.clone().rests(State::Configured, "");
    scene.log("attach_interface", true);
    scene.rests(State::Configured, "the guest may lack it");
}

#[test]
fn accepted_means_finished_a_rebuild_outlasts_a_take_over() {
    let mut scene = Scene { hold: Some(Hold::TakingOver), ..Scene::new() };
    scene.record.rebuild = Some(Default::default());
    scene.rests(State::Unknown, "taking over; would replace");
    scene.hold = None;
    assert_eq!(scene.preflight(), Next::Call(Change::Stop));
}

#[test]
fn unknown_is_not_missing_one_empty_list_does_not_bring_a_second_vm() {
    let mut scene = Scene::condemned().reborn();
    scene.now = scene.now + scene.rules.boot_timeout;
    for _ in 0..crate::limits::UNCLEAR_CALLS {
        scene.rests(State::Replacing, "waiting for the server to appear");
    }
    assert!(matches!(scene.step(), Next::Call(Change::CreateServer { .. })));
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

    // A port that is younger than its server may be one that Nova made.
    let young = Port { created_at: Some(ready().now), ..port("young", "vm") };
    let mut scene = ready().with(young);
    scene.rules.max_reboots = 0;
    scene.rests(State::Cooldown, "Nova may delete port young");
}

#[test]
fn no_harm_unasked_an_examination_counts_only_for_its_own_plan() {
    let mut scene = Scene::new().overdue(Escalate::Reboot);
    let unprobed = (PreflightPlan::default(), Ok(None));
    assert!(matches!(scene.decide(Some(&unprobed)), Next::Preflight(plan) if plan.probe_host));
}

#[test]
fn no_harm_unasked_a_vm_is_deleted_only_once_its_host_has_stopped_it() {
    let mut scene = Scene::new().overdue(Escalate::Replace);
    scene.rules.max_reboots = 0;
    assert_eq!(scene.preflight(), Next::Call(Change::Stop));
    scene.rests(State::Replacing, "to stop");

    let mut hung = scene.clone();
    hung.now = hung.now + hung.rules.boot_timeout;
    hung.step();
    assert!(hung.record.disruption.is_none() && hung.record.not_escalated.is_some());

    scene.view.server = Some(Arc::new(Server { status: "SHUTOFF".into(), ..server() }));
    let mut blinded = scene.clone();
    blinded.view.ports.clear();
    blinded.rests(State::Replacing, "suddenly");
    let mut handed_over = scene.clone();
    handed_over.record.cancel_disruption("debug");
    handed_over.rests(State::Blocked, "SHUTOFF");
    assert_eq!(scene.call(Ok(Receipt::default())), Change::DeleteServer);
    scene.goal.server = Some("namesake".into());
    let read_plan = ReadPlan::new(&scene.spec, &scene.goal, &scene.record, &scene.view);
    assert_eq!((read_plan.servers, read_plan.fallback_name), (vec!["vm".to_owned()], None));

    scene.view.server = None;
    scene.rests(State::Replacing, "still held by vm");
    let mut scene = scene.with(port("mgmt", "")).with(port("wan", ""));
    let Change::CreateServer { ports, .. } = scene.call(Ok(Receipt::default())) else { panic!() };
    assert_eq!((ports, scene.record.boots), (vec!["mgmt".to_owned(), "wan".to_owned()], 1));
}

#[test]
fn no_harm_unasked_a_rebuild_does_not_delete_a_vm_that_never_stopped() {
    let mut scene = Scene::new();
    scene.record.rebuild = Some(Default::default());
    assert_eq!(scene.preflight(), Next::Call(Change::Stop));
    scene.now = scene.now + scene.rules.boot_timeout;
    scene.rests(State::Configured, "");
    assert!(scene.record.not_escalated.unwrap().contains("did not stop"));
}

#[test]
fn good_news_is_true_long_health_does_not_erase_why_a_rebuild_was_refused() {
    let mut scene = Scene::new();
    scene.rests(State::Configured, "");
    scene.now = scene.now + scene.rules.healthy_after;
    scene.view.server = Some(Arc::new(Server { locked: true, ..server() }));
    scene.record.rebuild = Some(Rebuild { image: None, asked_at: scene.now });
    scene.rests(State::Configured, "");
    assert_eq!(scene.record.not_escalated.as_deref(), Some("the server is locked"));
}
