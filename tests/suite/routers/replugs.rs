//! The budget that ends the hot-plug loop.

use std::sync::{Arc, Barrier};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::rig::{Rig, Watch, declare, declare_all, soon};
use crate::support::{Agent, Port, Rule, text, wait_for};

#[test]
fn no_endless_loop_failing_attaches_cool_down_across_a_crash_and_a_reload() {
    let (rig, routers) = Rig::new::<3>();
    let [failing, unbound, healthy] = &routers;
    rig.set_fault(&failing.server_id, "attach", Some("fail"));
    rig.set_nobind(&unbound.ports[0].id, true);
    let config = rig.config(&format!("retry_delay = '1s'{}", declare_all(&routers)));
    let mut agent = Agent::start(&config);

    agent.settles(healthy, 2);
    agent.reaches_for(unbound, "cooldown", "binding");
    agent.when(failing, |it| it["replugs"] != 0);
    agent.reload(&config);
    let cooling = agent.reaches_for(failing, "cooldown", "Failed to attach");
    // This is answered only once the cooldown is stored.
    let update = format!("router update {}", failing.name);
    agent.run(&update).exits(0).says("cools down");
    agent.crash();
    agent.reload(&config);
    agent.run(&update).exits(0).says("cools down");
    agent.idle();

    let after = agent.show(failing);
    assert_eq!((&after["state"], &after["replugs"]), (&json!("cooldown"), &json!(3)));
    assert_eq!(after["cooldown_until"], cooling["cooldown_until"]);
    assert_eq!(after["macs_expected"], json!([failing.ports[0].mac]));
    assert_eq!(after["macs_found"], json!([]));
    assert_eq!(routers.each_ref().map(|it| rig.sent("POST", &it.server_id)), [3, 1, 1]);
    assert_eq!(rig.changes().len(), 5);
    assert_eq!(rig.server(&failing.server_id)["status"], "ACTIVE");
    let line = format!("router {}: replug_vm -> cooldown", failing.name);
    let macs = format!("MACs found [], expected [{}]", failing.ports[0].mac);
    assert!(agent.log().lines().any(|it| it.contains(&line) && it.contains(&macs)));
    agent.run(&format!("explain {}", failing.name)).exits(0).says("router reset");
    agent.run(&format!("history {}", failing.name)).exits(0).says("Failed to attach");

    rig.set_fault(&failing.server_id, "attach", None);
    rig.set_nobind(&unbound.ports[0].id, false);
    agent.run(&format!("router reset {} --wait", failing.name)).exits(0);
    assert!(rig.guest(&failing.server_id).macs.contains(&failing.ports[0].mac));

    // The port has bound at last, but only a boot gives it to the guest.
    agent.run(&format!("router reset {} --wait", unbound.name)).exits(1).says("its attach failed");
    agent.run(&format!("explain {}", unbound.name)).exits(0).says("reboot --hard");
    // A reboot plugs the ports in Nova's cache, which hears of this one a little later.
    let cached = || rig.server(&unbound.server_id)["addresses"].to_string();
    wait_for("Nova to list the port", || cached().contains(&unbound.ports[0].mac).then_some(()));
    // Nova's log shows both kinds of reboot alike.
    for kind in ["SOFT", "HARD"] {
        rig.act(unbound, json!({"reboot": {"type": kind}}));
        agent
            .run(&format!("router update {} --wait", unbound.name))
            .exits(1)
            .says("router confirm");
    }
    agent.run(&format!("router confirm {}", failing.name)).exits(1).says("none of its ports");
    agent.run("router confirm --all --wait").exits(0);
    agent.settles(unbound, 2);
    assert!(rig.guest(&unbound.server_id).macs.contains(&unbound.ports[0].mac));
}

#[test]
fn no_endless_loop_whatever_nova_answers_and_each_way_out_of_a_cooldown_works() {
    let (rig, [router]) = Rig::new();
    let [port, other] = &router.ports;
    let in_use = |status, kind: &str| {
        let message = format!("Port {} is still in use.", port.id);
        (status, json!({kind: {"code": status, "message": message}}))
    };
    let answer = |(status, body): (u16, Value)| {
        rig.nova.set_rule(move |request| match &*request.method {
            "GET" => Rule::Pass,
            _ => Rule::Answer(status, body.clone()),
        });
    };
    answer(in_use(400, "badRequest"));
    let agent = rig.start(&declare(&router, &[port, other]));
    let round = |number: usize, reason: &str| {
        agent.when(&router, |it| it["failed_rounds"] == number);
        agent.reaches_for(&router, "cooldown", reason);
        assert_eq!([port, other].map(|it| rig.sent("POST", &it.id)), [3 * number; 2]);
    };
    round(1, "HTTP 400");
    answer(in_use(409, "conflictingRequest"));
    agent.signal(Signal::SIGUSR2);
    round(2, "HTTP 409");
    assert!(agent.run("metrics").out.contains("replugs_total 6"));

    // A success that changes nothing. Changed intent grants one round, and no second one.
    answer((200, json!({"interfaceAttachment": {}})));
    agent.reload(&rig.config(&declare(&router, &[port])));
    agent.when(&router, |it| it["failed_rounds"] == 3);
    agent.reload(&rig.config(&declare(&router, &[other])));
    agent.idle();
    assert_eq!([port, other].map(|it| rig.sent("POST", &it.id)), [9, 6]);

    rig.nova.set_rule(|_| Rule::Pass);
    agent.signal(Signal::SIGUSR2);
    assert_eq!(agent.settles(&router, 2)["failed_rounds"], 3, "only lasting health clears it");

    answer(in_use(409, "conflictingRequest"));
    let timers = format!("cooldown = {0}\nmax_cooldown = {0}\nhealthy_after = {0}", soon());
    agent.reload(&rig.config(&(timers + &declare(&router, &[port, other]))));
    agent.reaches(&router, "cooldown");
    rig.nova.set_rule(|_| Rule::Pass);
    agent.settles(&router, 3);
    agent.when(&router, |it| it["failed_rounds"] == 0 && it["replugs"] == 0);
}

#[test]
fn no_endless_loop_neither_a_crash_nor_a_time_out_wins_an_extra_pass() {
    let (rig, [router]) = Rig::new();
    rig.nova.set_rule(|request| if request.method == "GET" { Rule::Pass } else { Rule::Hang });
    let mut agent = rig.start(&format!("hotplug_timeout = {}{}", soon(), declare_all([&router])));
    for pass in 1..=3 {
        wait_for("the attach", || (rig.changes().len() == pass).then_some(()));
        agent.crash();
    }
    agent.reaches_for(&router, "cooldown", "no effect within hotplug_timeout");
    agent.idle();
    assert_eq!(rig.changes().len(), 3);

    let settings = format!("max_replugs = 1\nhotplug_timeout = {0}\nrequest_timeout = {0}", soon());
    agent.reload(&rig.config(&(settings + &declare_all([&router]))));
    agent.signal(Signal::SIGUSR2);
    agent.when(&router, |it| it["failed_rounds"] == 2);
    agent.reaches_for(&router, "cooldown", "no answer");
    let timeout = json!({"computeFault": {"message": "<class 'MessagingTimeout'>"}});
    rig.nova.set_rule(move |request| match &*request.method {
        "GET" => Rule::Pass,
        _ => Rule::Answer(500, timeout.clone()),
    });
    agent.signal(Signal::SIGUSR2);
    agent.reaches_for(&router, "cooldown", "the compute host did not answer");
    assert_eq!(rig.changes().len(), 5);
}

#[test]
fn accepted_means_finished_a_lost_reply_is_read_back_and_not_sent_again() {
    let (rig, [router]) = Rig::new();
    let [port, other] = &router.ports;
    rig.nova.set_rule(|request| if request.method == "GET" { Rule::Pass } else { Rule::DropReply });
    let agent = rig.start(&declare(&router, &[port, other]));
    assert_eq!(agent.settles(&router, 3)["replugs"], 1);
    agent.reload(&rig.config(&declare(&router, &[other])));
    agent.settles(&router, 2);
    assert_eq!((rig.sent("POST", ""), rig.sent("DELETE", &port.id)), (2, 1));

    // The lost reply told of a failure, which Nova's log still shows.
    rig.set_fault(&router.server_id, "attach", Some("fail"));
    agent.run(&format!("router reset {} --wait", router.name)).exits(0);
    agent.reload(&rig.config(&format!("max_replugs = 1{}", declare(&router, &[port, other]))));
    agent.reaches(&router, "cooldown");
    assert_eq!(rig.sent("POST", ""), 3);
}

#[test]
fn no_endless_loop_detaches_that_fail_or_change_nothing_cool_down() {
    let (rig, [router]) = Rig::new();
    let [port, _] = &router.ports;
    let agent = rig.start(&declare_all([&router]));
    agent.settles(&router, 2);
    rig.set_fault(&router.server_id, "detach", Some("fail"));
    agent.reload(&rig.config(&format!("max_replugs = 2{}", declare(&router, &[]))));
    agent.reaches_for(&router, "cooldown", "accepted it and then failed");
    assert_eq!(rig.sent("DELETE", &port.id), 2);

    rig.nova.set_rule(|request| match &*request.method {
        "GET" => Rule::Pass,
        _ => Rule::Answer(202, Value::Null),
    });
    let settings = format!("max_replugs = 2\nhotplug_timeout = {}", soon());
    agent.reload(&rig.config(&(settings + &declare(&router, &[]))));
    agent.signal(Signal::SIGUSR2);
    agent.reaches_for(&router, "cooldown", "no effect within hotplug_timeout");
    assert_eq!((rig.sent("DELETE", &port.id), rig.holder(port)), (4, router.server_id.clone()));

    // The guest keeps the NIC, but a MAC too many is no reason to replug.
    rig.nova.set_rule(|_| Rule::Pass);
    rig.set_fault(&router.server_id, "detach", Some("ignore"));
    agent.reload(&rig.config(&(rig.guest_driver() + &declare(&router, &[]))));
    agent.run(&format!("router reset {} --wait", router.name)).exits(0);
    let report = agent.settles(&router, 1);
    assert!(report["macs_seen_by_guest"].as_array().unwrap().contains(&json!(port.mac)));
    assert_eq!((rig.sent("DELETE", &port.id), rig.holder(port)), (5, String::new()));
}

#[test]
fn the_sick_do_not_starve_the_healthy_and_refused_means_unchanged() {
    let (rig, routers) = Rig::new::<3>();
    let [first, second, healthy] = &routers;
    let refuse = || Rule::Answer(500, json!({"computeFault": {"message": "No."}}));
    rig.nova.set_rule(move |request| if request.method == "GET" { Rule::Pass } else { refuse() });
    let config = |workers: usize, ports: &[&Port]| {
        let settings = format!("workers = {workers}\nqueue = 1\nsweep_interval = '1h'");
        rig.config(&(settings + &declare_all([first, second]) + &declare(healthy, ports)))
    };
    let agent = Agent::start(&config(2, &[]));
    let cooling = [first, second].map(|router| agent.reaches(router, "cooldown"));

    // Both sick routers want a worker for a call that hangs, and only one gets it.
    let (gate, sick) = (Arc::new(Barrier::new(2)), [first, second].map(|it| it.server_id.clone()));
    let held = Arc::clone(&gate);
    rig.nova.set_rule(move |request| {
        if request.method == "POST" && sick.iter().any(|id| request.path.contains(id)) {
            held.wait();
        }
        Rule::Pass
    });
    agent.signal(Signal::SIGUSR2);
    wait_for("a call to hang", || (rig.changes().len() == 7).then_some(()));
    agent.reload(&config(2, &[&healthy.ports[0]]));
    agent.settles(healthy, 2);
    assert_eq!(rig.changes().len(), 8);

    // With the one worker held and the one place taken, a request is refused whole.
    agent.reload(&config(1, &[&healthy.ports[0]]));
    let waiting = if rig.sent("POST", &first.server_id) == 3 { first } else { second };
    agent.run(&format!("router update {}", waiting.name)).exits(0).says("queued");
    agent.run(&format!("router update {}", waiting.name)).exits(0).says("joined");
    let before = agent.when(healthy, |it| it["replugs"] == 1);
    for verb in ["reset", "rebuild", "update"] {
        agent.run(&format!("router {verb} {}", healthy.name)).exits(75).says("unchanged");
    }
    assert_eq!(agent.show(healthy)["replugs"], before["replugs"]);

    rig.nova.set_rule(|_| Rule::Pass);
    gate.wait();
    for report in cooling {
        agent.run(&format!("router update {} --wait", text(&report["name"]))).exits(0);
    }
    agent.run(&format!("router reset {} --wait", healthy.name)).exits(0);
    assert_eq!((&agent.show(healthy)["replugs"], rig.changes().len()), (&json!(0), 9));
}
