//! The cause and the advice that an operator is given.

use super::*;
use crate::routers::rules::facts::{HOST_KEY_CHANGED, KERNEL_PANIC};
use crate::routers::rules::traffic::Traffic;
use crate::routers::rules::{advice, cause, ports};

/// Steps, and returns the cause and then each piece of advice: its command, or `say` if it has
/// none, with a `!` if it has a warning.
fn explain(mut scene: Scene) -> String {
    scene.step();
    let Scene { spec, goal, view, record, settings, .. } = &scene;
    let diagnosis = ports::diagnose(spec, goal, view, record, settings.max_nics);
    let traffic = Traffic::judge(spec, goal, view, &diagnosis);
    let Some(cause) = cause::diagnose(goal, view, record, &diagnosis, &traffic) else {
        return "well".into();
    };
    assert_eq!(cause::by_id(cause.id), Some(cause));
    let mut words = vec![cause.id.to_owned()];
    for step in advice::advise(spec, record, &diagnosis, &traffic, Some(cause), 3) {
        let mark = if step.warning.is_some() { "!" } else { "" };
        words.push(step.command.unwrap_or("say".into()) + mark);
    }
    words.join(", ").replace("pointsman router ", "").replace("openstack ", "")
}

fn edited(mut scene: Scene, edit: impl FnOnce(&mut Scene)) -> Scene {
    edit(&mut scene);
    scene
}

#[test]
#[rustfmt::skip]
fn good_news_is_true_each_trouble_of_a_router_has_its_cause_and_its_next_steps() {
    let new = Scene::new;
    let with_server = |server: Server| edited(new(), |scene| scene.view.server = Some(server.into()));
    let silent = |why: &str| edited(new().guest_sees(&[]), |scene| scene.view.guest = Guest::Silent(why.into()));
    let refused = |scene, text| edited(scene, |scene| drop(scene.call(refusal(500, text))));
    let attaching = || new().expecting(port("wan", ""));
    let detaching = || new().dropping(port("wan", "vm"), PortStatus::Working);
    let young = Port { created_at: None, ..port("wan", "vm") };
    let hypervisor = "Failed to attach network adapter";
    let pushing = || new().guest_sees(&["mgmt"]).pushing();
    let cooling = |error: Option<&str>| edited(pushing(), |scene| {
        let mut first = scene.clone();
        drop(first.call(Ok(Receipt::default())));
        scene.record.offered = first.record.offered;
        scene.record.pushes.give_up(&scene.settings.allowance(), scene.now);
        scene.record.last_error = error.map(Into::into);
    });
    for (scene, expected) in [
        (new(), "well"),
        (edited(new(), |scene| scene.record.is_in_debug = true), "debug, manage edge"),
        (edited(new(), |scene| scene.goal.refusal = Some("ambiguous".into())), "unresolved_name, say"),
        (edited(new(), |scene| scene.goal.gaps.push("not found".into())), "unresolved_name, say"),
        (new().showing(None).clone(), "no_server"),
        (edited(creating::missing(), |scene| drop(scene.checked_call(Ok(Receipt::default())))), "no_server"),
        (edited(creating::missing(), |scene| scene.record.boots = 3), "no_server, reset edge"),
        (Scene::condemned(), "being_replaced"),
        (with_server(Server { host_status: Some("DOWN".into()), ..server() }), "host_down, say"),
        (with_server(Server { status: "ERROR".into(), ..server() }), "server_error, say"),
        (with_server(Server { power_state: Some(3), ..server() }), "vm_halted, say"),
        (with_server(Server { status: "SHUTOFF".into(), power_state: Some(4), ..server() }), "server_inactive"),
        (with_server(Server { task: Some("migrating".into()), power_state: Some(3), ..server() }), "server_inactive"),
        (silent(KERNEL_PANIC), "guest_panic, server reboot --hard vm"),
        (silent(HOST_KEY_CHANGED), "host_key_changed, say"),
        (silent("no route"), "guest_silent, say"),
        (new().unbound(), "binding_failed, say, reset edge"),
        (new().unbound().with(port("wan", "vm")), "binding_failed, server reboot --hard vm!, confirm edge"),
        (new().held_by(Holder::Gone), "port_held, say"),
        (attaching(), "ports_differ"),
        (refused(attaching(), "No."), "replug_failed"),
        (refused(attaching(), hypervisor), "no_pci_slot, say"),
        (refused(detaching(), hypervisor), "unplug_ignored, say"),
        (edited(detaching(), |scene| scene.record.approved.clear()), "detach_unapproved"),
        (edited(detaching(), |scene| (scene.record.approved, scene.record.withheld) = ([].into(), true)), "detach_unapproved, approve edge"),
        (new().dropping(young, PortStatus::Working), "detach_unapproved, approve edge!"),
        (new().dropping(port("mgmt", "vm"), PortStatus::Working), "ports_differ"),
        (new().expecting(Port { admin_state_up: Some(false), ..down("wan") }), "port_disabled, port set --enable wan"),
        (edited(new(), |scene| scene.goal.disabled_networks = [(String::new(), "lan".into())].into()), "network_disabled, say"),
        (attaching().with(port("wan", "vm")).guest_sees(&["mgmt"]), "nic_unseen"),
        (new().overdue(Escalate::Never), "nic_unseen, server reboot --hard vm!, reset edge"),
        (new().overdue(Escalate::Reboot), "nic_unseen, reset edge"),
        (new().expecting(down("wan")), "port_down, say"),
        (new().expecting(down("wan")).guest_sees(&["mgmt", "wan"]), "port_down, say"),
        (pushing(), "guest_unconfigured"),
        (edited(cooling(None), |scene| scene.record.end_cooldowns(scene.now)), "guest_unconfigured"),
        (cooling(Some("exit 1")), "push_failed, reset edge"),
        (cooling(None), "configuration_lost, say, reset edge"),
        (
            new().expecting(Port { port_security_enabled: Some(true), ..port("lan", "vm") }),
            "port_security, port set --no-security-group --disable-port-security lan!",
        ),
    ] {
        assert_eq!(explain(scene), expected);
    }
}

#[test]
fn good_news_is_true_an_active_server_whose_vm_does_not_run_is_not_configured() {
    for (power_state, words) in [(3, "paused"), (4, "shut down"), (6, "crashed"), (7, "suspended")]
    {
        let mut scene = Scene::new();
        scene.view.server = Some(Server { power_state: Some(power_state), ..server() }.into());
        scene.rests(State::Blocked, &format!("its VM is {words}"));
    }
    let disabled = Port { admin_state_up: Some(false), ..port("wan", "vm") };
    Scene::new().expecting(disabled).rests(State::Blocked, "port wan is disabled");
}

#[test]
fn the_last_causes_are_told_from_the_state_and_the_guests_plan() {
    let Scene { goal, view, .. } = &Scene::new();
    for (state, obstacles, expected) in [
        (State::Blocked, vec!["no carrier".into()], "cannot_route"),
        (State::Configured, vec![], "guest_firewall"),
        (State::Unknown, vec![], "router_unreadable"),
        (State::Cooldown, vec![], "other"),
    ] {
        let mut traffic = Traffic::default();
        traffic.linux.obstacles = obstacles;
        traffic.linux.warnings = vec![crate::routers::rules::linux::Warning::Firewall("IPv4")];
        let record = Record { state, reason: "a reason".into(), ..Record::default() };
        let cause = cause::diagnose(goal, view, &record, &Default::default(), &traffic);
        assert_eq!(cause.unwrap().id, expected);
    }
}

#[test]
fn a_port_that_was_just_plugged_has_hotplug_timeout_to_turn_active_and_a_disabled_one_has_none() {
    let mut scene = Scene::new().dropping(port("mgmt", ""), PortStatus::Listed);
    scene = scene.expecting(down("wan")).guest_sees(&["wan"]);
    let plugged = scene.now;
    scene.record.last_call = Some(plugged);
    for (seconds, state) in [(299, State::ConfigureVm), (300, State::Blocked)] {
        scene.now = plugged + Duration::from_secs(seconds);
        scene.rests(state, "DOWN in Neutron");
    }
    let disabled = Port { admin_state_up: Some(false), ..down("wan") };
    Scene::new().expecting(disabled).rests(State::Blocked, "port wan is disabled");
}
