//! Failures that are not the router's own.

use serde_json::json;

use super::rig::{Rig, Watch, blind, declare, soon};
use crate::support::{Agent, Proxy, Router, Rule, text, wait_for};

#[test]
fn unknown_is_not_missing_with_neutron_down_erroring_or_empty_nothing_is_changed() {
    let (rig, [router]) = Rig::new();
    let [first, second] = &router.ports;
    let (image, flavor) = rig.image_and_flavor();
    let config = |port| {
        rig.config(&format!(
            "escalate = 'replace'\nexclusive = true\nrelease_ports = true\n{}{}management_port = '{}'
             image = '{image}'\nflavor = '{flavor}'\nuser_data = ''",
            rig.guest_driver(),
            declare(&router, &[port]),
            router.management.name,
        ))
    };
    let mut agent = Agent::start(&config(first));
    agent.settles(&router, 2);
    let more_readings = |proxy: &Proxy| {
        let enough = proxy.requests().len() + 3;
        wait_for("more readings", || (proxy.requests().len() >= enough).then_some(()));
    };

    rig.nova.set_rule(|request| match request.path.starts_with("/servers/detail") {
        true => Rule::Answer(200, json!({"servers": []})),
        false => Rule::Pass,
    });
    agent.idle();
    assert_eq!(agent.show(&router)["state"], "configured");
    rig.nova.set_rule(|_| Rule::Pass);

    let outages: [(fn() -> Rule, _); 3] = [
        (|| Rule::DropReply, "no answer"),
        (|| Rule::Answer(503, json!({"NeutronError": {"message": "Away."}})), "Away."),
        (|| Rule::Answer(200, json!({"ports": [], "networks": []})), "suddenly empty"),
    ];
    for (rule, words) in outages {
        rig.neutron.set_rule(move |_| rule());
        agent.until("status", |it| it["routers"]["error"].to_string().contains(words));
        agent.run(&format!("router update {}", router.name)).exits(0);
        more_readings(&rig.neutron);
        agent.configure(&config(second));
        agent.crash();
    }
    more_readings(&rig.neutron);
    let report = agent.when(&router, |it| text(&it["reason"]).contains("reading failed"));
    assert_eq!((&report["replugs"], rig.changes().len()), (&json!(1), 1));
    assert_eq!(report["state"], "unknown", "it has not been read since the start");

    rig.neutron.set_rule(|_| Rule::Pass);
    agent.when(&router, |it| it["state"] == "configured" && it["macs_found"][1] == second.mac);
    assert_eq!(rig.changes().len(), 3);
}

#[test]
fn no_harm_unasked_a_login_for_another_project_changes_nothing_there_until_a_reset() {
    let (rig, [router]) = Rig::new();
    rig.seed_as("other", 1);
    let declared = declare(&router, &[&router.management]);
    let mut agent = rig.start(&declared);
    agent.settles(&router, 1);

    let mistaken = rig.config(&format!("cloud = 'other'{declared}"));
    agent.configure(&mistaken);
    agent.crash();
    agent.reaches_for(&router, "blocked", "its login has changed");
    agent.reload(&rig.config(&declared));
    agent.settles(&router, 1);

    agent.reload(&mistaken);
    agent.reaches_for(&router, "blocked", "its login has changed");
    let ran = agent.run(&format!("router reset {} --wait", router.name)).exits(1);
    assert!(!ran.out.contains("its login has changed"), "{}", ran.out);
    rig.assert_untouched();
}

#[test]
fn no_harm_unasked_an_application_credential_of_another_project_changes_nothing_there() {
    let (rig, [router]) = Rig::new();
    rig.seed_as("other", 1);
    let declared = declare(&router, &[&router.management]);
    let mut agent = Agent::new(&format!("[routers]\nsweep_interval = '200ms'{declared}"));
    let clouds = agent.path("clouds.yaml");
    agent = agent.with_env("OS_CLIENT_CONFIG_FILE", clouds.to_str().unwrap());
    agent = agent.with_env("OS_CLOUD", "lab");
    let log_in_as = |agent: &Agent, who: &str| {
        let (id, secret) = rig.application_credential(who);
        let auth = json!({
            "auth_url": rig.url("identity"),
            "application_credential_id": id,
            "application_credential_secret": secret,
        });
        let cloud = json!({
            "auth_type": "v3applicationcredential",
            "auth": auth,
            "compute_endpoint_override": rig.nova.url(),
            "network_endpoint_override": rig.neutron.url(),
        });
        agent.write("clouds.yaml", &json!({"clouds": {"lab": cloud}}).to_string());
    };
    log_in_as(&agent, "routers");
    agent.launch(&[]);
    agent.settles(&router, 1);

    log_in_as(&agent, "other");
    agent.crash();
    agent.reaches_for(&router, "blocked", "its login has changed");
    rig.assert_untouched();
}

/// Routers whose guests see none of their NICs, and which may be replaced for that.
fn failing(routers: &[Router], settings: &str) -> String {
    let declared = routers.iter().map(|it| declare(it, &[&it.management]) + "user_data = ''");
    let declared: String = declared.collect();
    let timeout = soon();
    format!("escalate = 'replace'\nhotplug_timeout = {timeout}\n{settings}\n{}{declared}", blind())
}

#[test]
fn no_harm_unasked_the_breaker_opens_when_many_guests_fail_and_closes_after_calm() {
    let (rig, routers) = Rig::new::<3>();
    // The pause keeps one router from being rebooted before the others have been read.
    let mut agent = rig.start("");
    agent.run("pause").exits(0);
    agent.reload(&rig.config(&failing(&routers, "")));
    agent.until("status", |status| status["routers"]["breaker_open"] == true);
    agent.run("resume").exits(0);
    routers.iter().for_each(|it| drop(agent.reaches_for(it, "cooldown", "breaker is open")));
    agent.crash();
    agent.idle();
    assert_eq!(agent.json("status")["routers"]["breaker_open"], true);
    rig.assert_untouched();

    agent.reload(&rig.config(&failing(&routers[..1], &format!("healthy_after = {}", soon()))));
    agent.when(&routers[0], |it| it["reboots"] == 1);
    assert_eq!(agent.json("status")["routers"]["breaker_open"], false);
}

#[test]
fn no_harm_unasked_exclusive_with_compute_stopped_no_vm_is_touched() {
    let (rig, routers) = Rig::new::<20>();
    rig.compute("stop");
    // With no breaker, only the question to the host stands in the way.
    let settings = "breaker = 0\nmax_reboots = 0\nworkers = 21\nrequest_timeout = '20s'";
    let fleets = [&routers[..1], &routers[..]];
    let agents = fleets.map(|routers| rig.start(&failing(routers, settings)));
    for (agent, routers) in agents.iter().zip(fleets) {
        for router in routers {
            agent.reaches_for(router, "cooldown", "no sign that the compute host is up");
        }
    }
    rig.assert_untouched();
}
