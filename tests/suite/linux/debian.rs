//! A guest as operators have it: Debian with systemd-networkd and sshd, a user with sudo and no root
//! login. The agent has the README's configuration, and comes from behind a gateway.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::lab::{Lab, external, stand_in_for_gateway};
use super::{eventually, reaches};
use crate::support::Agent;

/// With `--nocapture`, it prints how long the traffic stopped each time.
#[test]
#[ignore = "needs root, and takes minutes"]
fn traffic_returns_by_itself_and_never_reaches_the_management_network() {
    let lab = Lab::start();
    let guest = lab.boot(&["debian"]);
    let (wan_network, _) = lab.network(external(), &["10.34.0."]);
    let (lan_network, _) = lab.network(json!({"name": "lan"}), &["10.35.0."]);
    let wan_port = lab.port(&guest, "wan", &wan_network, "10.34.0.9");
    lab.port(&guest, "lan", &lan_network, "10.35.0.1");
    let (wan, outside) = lab.host(&wan_network);
    let (lan, _) = lab.host(&lan_network);
    stand_in_for_gateway(&wan, "10.34.0.1/32");

    // These two hosts have routes through the router both ways, so only the router can stop them.
    let office = lab.within(&["host", "run", "office"]);
    let (manager, managed) = lab.host("mgmt");
    manager.run(&["ip", "route", "add", "10.34.0.0/15", "via", &guest.address]);
    wan.run(&["ip", "route", "add", "10.16.0.0/16", "via", "10.34.0.9"]);
    let _servers = [wan.serve(), manager.serve()];
    office.comes_to_reach(&managed[0], "172.31.0.2");
    let leaks = || [&lan, &wan].map(|host| host.is_seen_as(&managed[0]).is_some());

    let key = &lab.ssh_key;
    let agent = Agent::new(&lab.readme(&guest, &format!("user = 'debian'\nkey = {key:?}")));
    let (ssh, path) = (agent.path("bin/ssh"), std::env::var("PATH").unwrap());
    agent.write(
        "bin/ssh",
        &format!("#!/bin/sh\nPATH='{path}' exec {} ssh \"$@\"\n", office.0.join(" ")),
    );
    fs::set_permissions(&ssh, Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{path}", agent.path("bin").display());
    let mut agent = agent.with_env("PATH", &path);
    agent.launch(&[]);
    let routes = || {
        lan.comes_to_reach(&outside[0], "10.34.0.9");
        reaches(&agent, &guest.name, "configured", None);
        assert_eq!(leaks(), [false; 2]);
    };
    routes();

    let mut watch = lan.peer(&["watch", &outside[0]]);
    let mut gaps = BufReader::new(watch.0.stdout.take().unwrap()).lines();
    let mut recovers_from = |what: &str, damage: &dyn Fn()| {
        damage();
        routes();
        writeln!(watch.0.stdin.as_mut().unwrap()).unwrap();
        println!("{what}: {} s without traffic", gaps.next().unwrap().unwrap());
    };
    recovers_from("a restart of networkd", &|| {
        guest.sh(
            "systemctl restart systemd-networkd && /lib/systemd/systemd-networkd-wait-online --any",
        );
        agent.run(&format!("router update {} --wait", guest.name)).exits(0);
    });
    recovers_from("a replug", &|| lab.detach(&guest, &wan_port));
    recovers_from("flushed addresses", &|| {
        guest.sh("for nic in eth1 eth2; do ip address flush dev $nic; done");
    });
    recovers_from("flushed rules", &|| drop(guest.sh("nft flush ruleset")));
    recovers_from("a second replug", &|| lab.detach(&guest, &wan_port));
    let boot_id = guest.boot_id();
    recovers_from("a reboot", &|| {
        // The guest may close the connection before the command has ended.
        guest.shell.command(&["reboot"]).output().unwrap();
        eventually("the guest to go down", || lan.is_seen_as(&outside[0]).is_none());
    });
    assert_ne!(guest.boot_id(), boot_id);
    agent.run("status --check").exits(0);
    println!("{}", agent.log());

    agent.run("pause --wait").exits(0);
    guest.sh("nft flush ruleset");
    assert_eq!(leaks(), [false; 2]);
    // Without the agent's rules too the leak is there, which shows that the test can see one.
    guest.sh("while ip rule del pref 21400; do :; done");
    assert_eq!(leaks(), [true; 2]);
}
