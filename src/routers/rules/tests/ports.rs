//! What is done about each port, and what that costs.

use super::*;

#[test]
fn a_port_in_use_by_a_live_server_is_waited_for_and_never_taken() {
    let mut scene = Scene::new().releasing().held_by(Holder::Live { name: "web".into() });
    scene.rests(State::Blocked, "held by server web (other)");
    assert_eq!(scene.record.replugs.spent(), 0);
    assert_eq!(scene.with(port("wan", "")).step(), attach("wan"));
}

#[test]
fn a_port_in_use_by_this_very_server_is_done() {
    for result in [refusal(409, "Port wan is still in use."), Err(Fault::Lost("timeout".into()))] {
        let mut scene = Scene::new().expecting(port("wan", ""));
        scene.call(result);
        scene.with(port("wan", "vm")).rests(State::Configured, "");
    }
}

#[test]
fn a_port_in_use_by_a_neutron_router_is_never_taken() {
    let interface = Port { device_owner: "network:router_interface".into(), ..port("wan", "lan") };
    let mut scene = Scene::new().releasing().expecting(interface);
    scene.view.holders.insert("lan".into(), Holder::Gone);
    scene.rests(State::Blocked, "held by Neutron router lan");
}

#[test]
fn a_port_in_use_by_no_server_is_released_only_with_proof_and_leave() {
    Scene::new().held_by(Holder::Gone).rests(State::Blocked, "which is gone");
    Scene::new().releasing().expecting(port("wan", "other")).rests(State::Blocked, "prove gone");
    assert_eq!(Scene::new().releasing().held_by(Holder::Gone).step(), release("wan"));
}

#[test]
fn a_port_in_use_after_a_failed_binding_is_released_only_with_proof_and_leave() {
    Scene::new().unbound().rests(State::Cooldown, "the binding of port wan failed");
    assert_eq!(Scene::new().releasing().unbound().step(), release("wan"));
    let shown = || Port { vif_type: Some("binding_failed".into()), ..down("wan") };
    assert_eq!(Scene::new().releasing().expecting(shown()).step(), release("wan"));

    // Nova really attached a port that has worked, whatever becomes of its binding.
    let mut scene = Scene::new().releasing().expecting(port("wan", "vm"));
    scene.rests(State::Configured, "");
    scene.with(shown()).rests(State::ConfigureVm, "attached, but DOWN");
}

#[test]
fn a_port_set_by_hand_to_name_this_server_is_reported_since_down_proves_nothing() {
    let mut scene = Scene::new().releasing().expecting(down("wan"));
    scene.rests(State::ConfigureVm, "attached, but DOWN");
    scene.now = scene.now + scene.settings.hotplug_timeout;
    scene.rests(State::Cooldown, "attached, but DOWN");
    scene.dropping(down("wan"), PortStatus::Listed).rests(State::Blocked, "may have failed");
}

#[test]
fn no_harm_unasked_a_port_that_a_reboot_may_have_plugged_is_neither_released_nor_lost() {
    let mut scene = Scene::new().unbound().with(port("wan", "vm")).releasing();
    scene.log("reboot", false);
    scene.rests(State::Blocked, "the guest may lack it");
    let status = scene.record.managed["wan"];
    scene.dropping(port("wan", "vm"), status).rests(State::Blocked, "Nova would delete it");
}

#[test]
fn no_harm_unasked_the_last_working_port_and_the_way_to_the_guest_stay() {
    let last = || Scene::new().dropping(port("mgmt", "vm"), PortStatus::Working);
    last().rests(State::Blocked, "the server's last");
    last().expecting(down("wan")).rests(State::ConfigureVm, "the server's last");
    assert_eq!(last().expecting(port("wan", "")).step(), attach("wan"));

    let mut scene = last().expecting(port("wan", "vm"));
    assert_eq!(scene.clone().step(), detach("mgmt"));
    scene.spec.address = Some("10.0.0.5".into());
    scene.rests(State::Configured, "");
}

#[test]
fn everything_has_a_ceiling_only_a_finished_detach_makes_room_for_a_nic() {
    let mut scene =
        Scene::new().expecting(port("wan", "")).dropping(port("old", "vm"), PortStatus::Working);
    scene.settings.max_nics = 2;
    assert_eq!(Next::Call(scene.call(refusal(500, "No."))), detach("old"));
    assert_eq!(Next::Call(scene.call(Ok(Receipt::default()))), detach("old"));
    scene.rests(State::ReplugVm, "waiting for the detach");
    let mut scene = scene.with(port("old", "")).expecting(port("lan", ""));
    scene.call(Ok(Receipt::default()));
    scene.with(port("wan", "vm")).rests(State::Blocked, "at most 2 NICs");
}

#[test]
fn unknown_is_not_missing_no_call_rests_on_a_survey_or_a_goal_with_gaps() {
    let dropped = || Scene::new().dropping(port("old", "vm"), PortStatus::Working);
    for mut scene in [dropped(), Scene::new().expecting(port("wan", ""))] {
        scene.view.actions = None;
        assert_eq!((scene.step(), scene.record.replugs.spent()), (Next::Read, 0));
    }
    let mut scene = dropped();
    scene.goal.gaps.push("port wan is not found".into());
    scene.rests(State::Blocked, "not found");
    scene.view.ports.clear();
    scene.rests(State::Unknown, "suddenly");
}

#[test]
fn no_harm_unasked_only_free_ports_of_our_own_making_are_deleted() {
    let own = Port { description: Some(format!("{MADE_FOR}edge")), ..port("own", "") };
    let delete = Next::Call(Change::DeletePort { port: "own".into(), revision: 7 });
    assert_eq!(Scene::new().with(own.clone()).step(), delete);
    Scene::new().with(port("foreign", "")).rests(State::Configured, "");
    Scene::new()
        .with(Port { device_id: "other".into(), ..own.clone() })
        .rests(State::Configured, "");

    let elsewhere = Port { id: "elsewhere".into(), project: "theirs".into(), ..own.clone() };
    let ports = [own, elsewhere].into_iter().collect();
    let inventory =
        Inventory { servers: [server()].into_iter().collect(), ports, ..Inventory::default() };
    let (_, view) = resolve::resolve(&inventory, &Scene::new().spec, None);
    assert_eq!(view.ports.iter().map(|port| &port.id).collect::<Vec<_>>(), ["own"]);
}

#[test]
fn no_endless_loop_whatever_the_calls_answer_a_round_is_bounded() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut scene = Scene::new()
            .releasing()
            .held_by(Holder::Gone)
            .expecting(port("lan", ""))
            .dropping(port("old", "vm"), PortStatus::Working);
        let (mut calls, mut subjects) = (0, BTreeSet::new());
        for _ in 0..2000 {
            match scene.step() {
                _ if scene.record.state == State::Cooldown => break,
                Next::Call(change) => {
                    let lost = Err(Fault::Lost("timeout".into()));
                    let results = [Ok(Receipt::default()), refusal(409, "In use."), lost];
                    let result = &results[random.usize(..results.len())];
                    scene.record.called(&scene.spec, &change, result, scene.now);
                    subjects.insert((scene.record.replugs.spent(), change.subject().cloned()));
                    calls += 1;
                }
                Next::Until(time) => scene.now = time,
                other => panic!("{other:?}"),
            }
        }
        assert_eq!((scene.record.state, calls, subjects.len()), (State::Cooldown, 9, 9));
    }
}

#[test]
fn no_harm_unasked_our_port_stays_while_its_neutron_router_shows_on_that_network() {
    let own = Port { description: Some(format!("{MADE_FOR}edge")), ..port("own", "") };
    let interface =
        Port { device_owner: "network:router_interface".into(), ..port("leg", "router") };
    Scene::new().with(own).with(interface).rests(State::Configured, "");
}

#[test]
fn no_endless_loop_a_new_goal_is_a_fresh_round_only_for_a_router_that_has_never_failed() {
    for (result, spent) in [(Ok(Receipt::default()), 1), (refusal(409, "no"), 2)] {
        let mut scene = Scene::new().expecting(port("wan", ""));
        scene.call(result);
        let mut scene = scene.with(port("wan", "vm"));
        scene.rests(State::Configured, "");
        let mut scene = scene.expecting(port("lan", ""));
        assert_eq!((scene.step(), scene.record.replugs.spent()), (attach("lan"), spent));
    }
}

#[test]
fn no_harm_unasked_only_a_failed_detach_in_the_log_blames_the_hypervisor() {
    let detaching = Scene::new().dropping(port("wan", "vm"), PortStatus::Working);
    for (mut scene, action, is_blamed) in [
        (detaching.clone(), "detach_interface", true),
        (detaching, "", false),
        (Scene::new().expecting(port("wan", "")), "attach_interface", false),
    ] {
        scene.call(Err(Fault::Lost("lost".into())));
        scene.log(action, true);
        scene.now = scene.now + scene.settings.hotplug_timeout;
        scene.step();
        assert_eq!(scene.record.hypervisor_refused, is_blamed, "{action}");
    }
}

#[test]
fn a_router_needs_nothing_once_it_is_healthy_and_its_counters_have_cleared() {
    let mut scene = Scene::new().expecting(port("wan", ""));
    scene.call(Ok(Receipt::default()));
    scene.log("attach_interface", false);
    let mut scene = scene.with(port("wan", "vm"));
    (scene.record.created_by_agent, scene.record.offered) = (true, Some(1));
    scene.record.pushed = Some(Default::default());
    scene.record.vms_made = 1;
    scene.record.first_name = Some("former".into());
    for needs_nothing in [false, true] {
        assert_eq!((scene.step(), scene.record.reason.as_str()), (Next::Idle, ""));
        assert_eq!(scene.record.needs_nothing(), needs_nothing, "{:?}", scene.record);
        let mut once_failed = scene.record.clone();
        once_failed.replugs.give_up(&scene.settings.allowance(), scene.now);
        let with_error = Record { had_failure: true, ..scene.record.clone() };
        let records = [&scene.record, &once_failed, &with_error];
        assert_eq!(records.map(Record::is_healthy), [true, false, false]);
        scene.now = scene.now + scene.settings.healthy_after;
    }
}

#[test]
fn good_news_is_true_a_port_whose_attach_failed_is_found_only_on_proof() {
    let active = || {
        let mut scene = Scene::new().unbound().with(port("wan", "vm"));
        scene.rests(State::Blocked, "its attach failed");
        scene
    };
    for action in ["start", "rebuild", "attach_interface"] {
        let mut scene = active();
        scene.log(action, true);
        scene.rests(State::Blocked, "its attach failed");
        scene.log(action, false);
        scene.rests(State::Configured, "");
    }
    active().guest_sees(&["mgmt", "wan"]).rests(State::Configured, "");

    let mut another_port = active().with(port("lan", "vm"));
    another_port.log("attach_interface", false);
    another_port.rests(State::Blocked, "its attach failed");

    let mut by_hand = Scene::new().expecting(down("wan"));
    by_hand.log("attach_interface", true);
    by_hand.step();
    by_hand.with(port("wan", "vm")).rests(State::Blocked, "its attach failed");
}

#[test]
fn no_harm_unasked_a_port_that_nova_may_have_made_is_detached_only_on_an_operators_word() {
    let young =
        Port { created_at: Some(Time::default() + Duration::from_secs(5)), ..port("wan", "vm") };
    assert_eq!(Scene::new().dropping(young.clone(), PortStatus::Plugged).step(), detach("wan"));

    let listed_once = Scene::new().dropping(young, PortStatus::Working);
    let mut never_listed = listed_once.clone();
    never_listed.record.managed.clear();
    never_listed.goal.management = Some("mgmt".into());
    Arc::make_mut(&mut never_listed.spec.policy).exclusive = true;
    for mut scene in [listed_once, never_listed] {
        scene.rests(State::Blocked, "Nova may delete the port");
        scene.record.expendable.insert("wan".into());
        assert_eq!(scene.step(), detach("wan"));
    }
}

#[test]
fn no_harm_unasked_a_detach_is_not_repeated_while_nova_still_tries_it() {
    let mut scene = Scene::new().dropping(port("wan", "vm"), PortStatus::Working);
    scene.call(Ok(Receipt::default()));
    // Nova asks the guest eight times, for 201 s in all.
    scene.now = scene.now + Duration::from_secs(201);
    scene.rests(State::ReplugVm, "waiting for the detach");
}

#[test]
fn good_news_is_true_a_nic_in_the_guest_is_not_enough_if_neutron_disagrees() {
    let mut scene = Scene::new().expecting(down("wan")).guest_sees(&["mgmt", "wan"]);
    scene.rests(State::Blocked, "DOWN in Neutron, though the guest has its NIC");
}

#[test]
fn port_security_is_named_unless_the_port_may_send_from_a_range() {
    for (pairs, is_named) in
        [(vec![], true), (vec!["10.0.0.9", "10.0.0.5/32"], true), (vec!["0.0.0.0/0"], false)]
    {
        let pairs = pairs.iter().map(|address| json!({"ip_address": address})).collect();
        let mut lan = port("lan", "vm");
        lan.port_security_enabled = Some(true);
        lan.allowed_address_pairs = parse(pairs);
        let mut scene = Scene::new().expecting(lan);
        scene.rests(State::Configured, "");
        assert_eq!(scene.record.reason.contains("port security is on for lan"), is_named);
    }
}

#[test]
fn good_news_is_true_a_ports_ranges_have_to_cover_its_other_networks_and_all_of_a_wan() {
    for (ranges, wan, is_named) in [
        (vec!["10.9.0.0/16"], None, true),
        (vec!["10.0.0.0/24"], None, false),
        (vec!["10.0.0.0/24"], Some("mgmt"), true),
        (vec!["0.0.0.0/1", "128.0.0.0/1"], Some("mgmt"), false),
        (vec!["::/0"], None, true),
    ] {
        let pairs = ranges.iter().map(|range| json!({"ip_address": range})).collect();
        let mut lan = port("lan", "vm");
        lan.port_security_enabled = Some(true);
        lan.allowed_address_pairs = parse(pairs);
        let mut scene = Scene::new().expecting(lan);
        scene.goal.wan = wan.map(Into::into);
        scene.rests(State::Configured, "");
        assert_eq!(scene.record.reason.contains("port security"), is_named, "{ranges:?}");
    }
}

#[test]
fn good_news_is_true_the_ranges_cover_whole_subnets_and_any_source_on_an_external_network() {
    for (range, is_external, is_named) in
        [("10.0.0.0/24", false, true), ("10.0.0.0/8", false, false), ("10.0.0.0/8", true, true)]
    {
        let mut lan = port("lan", "vm");
        lan.port_security_enabled = Some(true);
        lan.allowed_address_pairs = parse(json!([{"ip_address": range}]));
        let mut other = port("mgmt", "vm");
        other.device_owner = if is_external { "network:router_gateway" } else { "" }.into();
        let scene = Scene::new().guest_sees(&["mgmt", "lan"]).pushing_for(other).expecting(lan);
        let Scene { spec, goal, view, record, .. } = &scene;
        let diagnosis = crate::routers::rules::ports::diagnose(spec, goal, view, record, 8);
        let traffic = crate::routers::rules::traffic::Traffic::judge(spec, goal, view, &diagnosis);
        assert_eq!(traffic.filtered.len(), usize::from(is_named), "{range} {is_external}");
    }
}

#[test]
fn a_ports_ranges_need_not_cover_the_management_network() {
    let mut lan = port("lan", "vm");
    lan.port_security_enabled = Some(true);
    lan.allowed_address_pairs = parse(json!([{"ip_address": "10.9.0.0/16"}]));
    let mut scene = Scene::new().expecting(lan);
    scene.goal.management = Some("mgmt".into());
    scene.rests(State::Configured, "");
    assert_eq!(scene.record.reason, "");
}

#[test]
fn port_security_on_the_management_port_counts_only_if_that_is_the_wan() {
    for (wan, is_named) in [(None, false), (Some("mgmt"), true)] {
        let secured = Port { port_security_enabled: Some(true), ..port("mgmt", "vm") };
        let mut scene = Scene::new().with(secured);
        scene.goal.management = Some("mgmt".into());
        scene.goal.wan = wan.map(Into::into);
        scene.rests(State::Configured, "");
        assert_eq!(scene.record.reason.contains("port security"), is_named);
    }
}

#[test]
fn a_server_in_error_is_reported_in_the_words_of_nova() {
    let mut scene = Scene::new();
    let fault = parse(json!({"code": 500, "message": "No valid host"}));
    scene.view.server = Some(Arc::new(Server { status: "ERROR".into(), fault, ..server() }));
    scene.rests(State::Blocked, "the server is ERROR; Nova says: No valid host");
}

#[test]
fn a_guest_is_asked_first_and_a_silent_one_gets_only_its_management_port() {
    let mut scene = Scene::new().expecting(port("wan", "")).guest_sees(&[]);
    scene.goal.management = Some("mgmt".into());
    scene.view.guest = Guest::NotAsked;
    assert_eq!(scene.step(), Next::AskGuest);
    scene.view.guest = Guest::Silent("no route".into());
    scene.rests(State::Unknown, "no route");
    assert_eq!(scene.with(port("mgmt", "")).step(), attach("mgmt"));
}

#[test]
fn a_pass_tries_each_port_once_and_the_next_pass_waits_for_the_retry_delay() {
    let mut scene = Scene::new().expecting(port("wan", "")).expecting(port("lan", ""));
    let start = scene.now;
    for port in ["wan", "lan"] {
        assert_eq!(Next::Call(scene.call(refusal(409, "no"))), attach(port));
        scene.now = start;
    }
    assert_eq!(scene.step(), Next::Until(start + scene.settings.retry_delay));
    assert_eq!(scene.record.replugs.spent(), 1);
}

#[test]
fn a_hotplug_is_watched_ever_more_slowly_and_its_failure_keeps_the_best_error() {
    let attaching = || Scene::new().expecting(port("wan", "")).guest_sees(&["mgmt"]);
    let detaching = || Scene::new().dropping(port("wan", "vm"), PortStatus::Working);
    for (mut scene, logged, error, status) in [
        (attaching(), "", "lost", PortStatus::Listed),
        (attaching(), "attach_interface", "accepted it and then failed", PortStatus::Listed),
        (detaching(), "", "no effect within hotplug_timeout", PortStatus::Working),
        (detaching(), "detach_interface", "accepted it and then failed", PortStatus::Working),
    ] {
        let start = scene.now;
        scene.call(Err(Fault::Lost("lost".into())));
        scene.now = start + Duration::from_secs(8);
        assert_eq!(scene.step(), Next::Until(start + Duration::from_secs(10)));
        scene.log(logged, true);
        scene.now = start + scene.settings.hotplug_timeout;
        scene.rests(State::ReplugVm, error);
        assert_eq!((scene.record.hotplug, scene.record.managed["wan"]), (None, status));
    }
}

#[test]
fn good_news_is_true_a_port_is_doubted_only_if_it_is_unbound_after_a_failed_attach() {
    let bound = || Port { vif_type: Some("ovs".into()), ..down("wan") };
    for (wan, action, failed, expected) in [
        (down("wan"), "attach_interface", true, PortStatus::Doubtful),
        (bound(), "attach_interface", true, PortStatus::Listed),
        (down("wan"), "attach_interface", false, PortStatus::Listed),
        (down("wan"), "reboot", true, PortStatus::Listed),
    ] {
        let mut scene = Scene::new().expecting(wan);
        scene.log(action, failed);
        scene.step();
        assert_eq!(scene.record.managed["wan"], expected, "{action} {failed}");
    }
}

#[test]
fn unknown_is_not_missing_a_sweep_asks_for_a_direct_reading_only_where_that_could_tell_more() {
    let reserved = Port { device_owner: "network:dhcp".into(), ..port("wan", "agent") };
    for (mut scene, reads) in [
        (Scene::new().expecting(port("wan", "other")), true),
        (Scene::new().held_by(Holder::Gone), false),
        (Scene::new().expecting(reserved.clone()), false),
        (Scene::new().unbound().with(port("wan", "vm")), true),
        (Scene::new().overdue(Escalate::Never), true),
    ] {
        scene.view.actions = None;
        assert_eq!(scene.step() == Next::Read, reads, "{:?}", scene.record);
    }
    Scene::new().expecting(reserved).rests(State::Blocked, "held by network:dhcp agent");
}

#[test]
fn a_port_is_forgotten_once_it_is_off_the_server_and_out_of_the_goal() {
    let mut scene = Scene::new().dropping(port("old", ""), PortStatus::Working);
    scene.record.managed.insert("deleted".into(), PortStatus::Working);
    scene.step();
    assert_eq!(scene.record.managed.keys().collect::<Vec<_>>(), ["mgmt"]);
}

#[test]
fn no_harm_unasked_a_detach_needs_no_operator_only_for_a_port_that_nova_cannot_have_made() {
    let made_at = |seconds, name: &str| Port {
        created_at: Some(Time::default() + Duration::from_secs(seconds)),
        name: name.into(),
        ..port("wan", "vm")
    };
    let own = Port { description: Some(format!("{MADE_FOR}edge")), ..made_at(2, "") };
    // The server was made in second 1.
    for (wan, is_detached) in [
        (made_at(1, "named"), true),
        (made_at(1, ""), false),
        (made_at(2, "named"), false),
        (own, true),
        (down("wan"), true),
    ] {
        let next = Scene::new().dropping(wan.clone(), PortStatus::Working).step();
        assert_eq!(next == detach("wan"), is_detached, "{wan:?}");
    }
}

#[test]
fn no_harm_unasked_one_working_port_stays_and_exclusive_needs_a_management_port() {
    let mut both = Scene::new()
        .dropping(port("mgmt", "vm"), PortStatus::Working)
        .dropping(port("wan", "vm"), PortStatus::Working);
    both.hold = Some(Hold::DryRun);
    both.step();
    assert_eq!(both.record.would_do.0.as_deref(), Some("detach mgmt"));

    let mut scene = Scene::new().with(port("stray", "vm"));
    Arc::make_mut(&mut scene.spec.policy).exclusive = true;
    scene.rests(State::Blocked, "management_port is not set");

    let mut full = Scene::new();
    full.settings.max_nics = 1;
    full.rests(State::Configured, "");
}

#[test]
fn good_news_is_true_an_active_port_counts_only_once_its_attach_has_ended() {
    let mut scene = Scene::new().expecting(port("wan", ""));
    scene.call(Err(Fault::Lost("lost".into())));
    let mut scene = scene.with(port("wan", "vm"));
    let is_followed =
        |it: &Scene| ReadPlan::new(&it.spec, &it.goal, &it.record, &it.view).follows_attach;
    assert!(is_followed(&scene));
    scene.log("attach_interface", false);
    scene.view.actions.as_mut().unwrap()[0].is_running = true;
    scene.rests(State::ReplugVm, "waiting for the attach");
    scene.now = scene.now + scene.settings.hotplug_timeout;
    scene.rests(State::Blocked, "has not ended the attach");

    let mut rebooted = scene.clone();
    rebooted.log("reboot", false);
    rebooted.rests(State::Blocked, "has not ended the attach");
    rebooted.log("start", false);
    rebooted.rests(State::Configured, "");

    let mut rebuilt = scene.clone().asked_to_rebuild();
    assert_eq!(rebuilt.preflight(), Next::Call(rebuild()));
    assert_eq!(rebuilt.record.managed["wan"], PortStatus::Doubtful);

    scene.view.actions.as_mut().unwrap()[0].is_running = false;
    scene.rests(State::Configured, "");
    assert!(!is_followed(&scene));
}

#[test]
fn a_port_that_leaves_the_list_while_its_attach_is_on_the_way_stays_ours_to_detach() {
    let mut scene = Scene::new().expecting(port("wan", ""));
    scene.call(Err(Fault::Lost("lost".into())));
    scene.goal.slots.pop();
    scene.rests(State::ReplugVm, "waiting for the attach");
    scene.with(port("wan", "vm")).rests(State::Blocked, "waits for approval");
}
