//! The lab's bare guest, which has no more than the driver needs.

use serde_json::{Value, json};

use super::lab::{Guest, Lab, external, stand_in_for_gateway};
use super::{eventually, reaches};
use crate::support::Agent;

/// The README's configuration, with quicker timers. The guest is reached through the lab's own ssh,
/// since it makes a new host key at each boot.
fn config(lab: &Lab, guest: &Guest) -> String {
    let shell = format!("shell = {:?}", lab.within(&["exec", "{address}", "sh"]).0);
    let timers = "[routers]\nsweep_interval = '3s'\nretry_delay = '1s'\nhealthy_after = '1s'";
    lab.readme(guest, &shell).replace("[routers]", timers)
}

/// Also prints what an operator would read, for `--nocapture`.
#[track_caller]
fn is_triaged_as(agent: &Agent, router: &str, state: &str, cause: &str) {
    reaches(agent, router, state, Some(cause));
    let triage = agent.run("triage").exits(1).says(&format!("[{cause}]"));
    println!("$ pointsman triage\n{}", triage.out);
}

#[test]
#[ignore = "needs root, and takes minutes"]
fn a_bare_guest_routes_and_recovers_with_no_reboot() {
    let lab = Lab::start();
    let guest = lab.boot(&[]);
    let name = &guest.name;
    let (wan_network, _) = lab.network(external(), &["10.30.0."]);
    let (lan_network, _) = lab.network(json!({"name": "lan"}), &["10.31.0."]);
    let wan_port = lab.port(&guest, "wan", &wan_network, "10.30.0.9");
    let lan_port = lab.port(&guest, "lan", &lan_network, "10.31.0.1");
    let (wan, wan_addresses) = lab.host(&wan_network);
    let (lan, _) = lab.host(&lan_network);
    stand_in_for_gateway(&wan, "10.30.0.1/32");
    let _server = wan.serve();
    let first_boot_id = guest.boot_id();
    let agent = Agent::start(&config(&lab, &guest));
    let routes = || {
        lan.comes_to_reach(&wan_addresses[0], "10.30.0.9");
        reaches(&agent, name, "configured", None);
    };
    routes();
    agent.run("triage").exits(0);

    // The agent is paused while the damage is done, to show that it does stop the traffic.
    let recovers_from = |damage: &dyn Fn()| {
        agent.until(&format!("router show {name}"), |report| report["pushes"] == 0);
        agent.run("pause --wait").exits(0);
        damage();
        assert_ne!(lan.is_seen_as(&wan_addresses[0]).as_deref(), Some("10.30.0.9"));
        agent.run("resume").exits(0);
        routes();
    };
    let detach_wan = || lab.detach(&guest, &wan_port);
    recovers_from(&|| {
        // The guest may close the connection before the command has ended.
        guest.shell.command(&["reboot"]).output().unwrap();
        eventually("the guest to go down", || lan.is_seen_as(&wan_addresses[0]).is_none());
    });
    let boot_id = guest.boot_id();
    assert_ne!(boot_id, first_boot_id);
    recovers_from(&detach_wan);
    recovers_from(&|| drop(guest.sh("ip address flush dev eth1; ip address flush dev eth2")));
    recovers_from(&|| drop(guest.sh("nft flush ruleset")));
    recovers_from(&|| {
        detach_wan();
        guest.sh("hotplug off");
    });
    assert!(agent.log().contains("rescanning"));
    assert_eq!(guest.boot_id(), boot_id);
    guest.sh("hotplug on");
    println!("$ pointsman explain\n{}", agent.run(&format!("explain {name}")).out);

    lab.edit("port", &lan_port, json!({"port_security_enabled": true}));
    is_triaged_as(&agent, name, "configured", "port_security");
    lab.edit("port", &lan_port, json!({"port_security_enabled": false}));
    lab.edit("network", &lan_network, json!({"admin_state_up": false}));
    is_triaged_as(&agent, name, "blocked", "network_disabled");
    lab.edit("network", &lan_network, json!({"admin_state_up": true}));
    lab.edit("network", &wan_network, json!({"mtu": 1500}));
    is_triaged_as(&agent, name, "blocked", "mtu_too_large");
    detach_wan();
    routes();
    println!("{}", agent.log());
}

#[test]
#[ignore = "needs root, and takes minutes"]
fn a_neutron_router_carries_a_floating_ip_ipv6_and_its_own_routes() {
    let lab = Lab::start();
    let guest = lab.boot(&[]);
    let name = &guest.name;
    let (wan_network, _) = lab.network(external(), &["10.32.0.", "fd00:32::"]);
    let (lan_network, subnets) = lab.network(json!({"name": "lan"}), &["10.33.0.", "fd00:33::"]);
    let fixed_ips = json!([{"ip_address": "10.32.0.9"}, {"ip_address": "fd00:32::9"}]);
    let gateway = json!({"network_id": wan_network, "external_fixed_ips": fixed_ips});
    let router = lab.create("router", json!({"name": name, "external_gateway_info": gateway}));
    for subnet in subnets {
        let path = format!("/v2.0/routers/{router}/add_router_interface");
        lab.cloud.admin("network", "PUT", &path, json!({"subnet_id": subnet}));
    }
    let (wan, outside) = lab.host(&wan_network);
    let (lan, inside) = lab.host(&lan_network);
    stand_in_for_gateway(&wan, "10.32.0.1/32");
    stand_in_for_gateway(&wan, "fd00:32::1/128");
    let _servers = [wan.serve(), lan.serve()];
    wan.run(&["ip", "route", "add", "fd00:33::/64", "via", "fd00:32::9"]);
    let ports = format!("ports = [\"{name}-wan\", \"{name}-lan\"]");
    let config = config(&lab, &guest).replace(&ports, &format!("neutron_router = '{router}'"));
    let config = config.replace("\"routers\"", "\"admin\"") + "project = 'routers'\n";
    let agent = Agent::start(&config);
    lan.comes_to_reach(&outside[0], "10.32.0.9");
    lan.comes_to_reach(&outside[1], &inside[1]);

    let path = format!("/v2.0/ports?network_id={lan_network}&device_owner=lab:host");
    let tenant = lab.cloud.admin("network", "GET", &path, Value::Null)["ports"][0]["id"].take();
    let fields = json!({
        "floating_network_id": wan_network, "floating_ip_address": "10.32.0.7", "port_id": tenant,
    });
    let floating = lab.create("floatingip", fields);
    wan.comes_to_reach("10.32.0.7", &outside[0]);
    lan.comes_to_reach(&outside[0], "10.32.0.7");
    lan.comes_to_reach("10.32.0.7", "10.33.0.1");

    // This guest has no tool to end a flow, so a connection that outlives a move has to be told.
    let held = wan.peer(&["hold", "10.32.0.7"]);
    eventually("the connection", || {
        guest.sh("cat /proc/net/nf_conntrack").contains("ESTABLISHED src=10.32.")
    });
    let other = lab.create("port", json!({"network_id": lan_network}));
    lab.edit("floatingip", &floating, json!({"port_id": other}));
    is_triaged_as(&agent, name, "configured", "stale_flows");
    drop(held);
    lab.edit("floatingip", &floating, json!({"port_id": null}));
    lan.comes_to_reach(&outside[0], "10.32.0.9");
    assert_eq!(wan.is_seen_as("10.32.0.7"), None);

    wan.run(&["ip", "address", "add", "198.51.100.1", "dev", "lo"]);
    let routes = json!([{"destination": "198.51.100.0/24", "nexthop": outside[0]}]);
    lab.edit("router", &router, json!({"routes": routes}));
    // That host is the gateway too, so the default route reaches it, and only the table can tell.
    let has_route = || guest.sh("ip route show table all").contains("198.51.100.0/24");
    eventually("the route to come", has_route);
    lan.comes_to_reach("198.51.100.1", "10.32.0.9");

    lab.edit("router", &router, json!({"routes": []}));
    eventually("the route to go", || !has_route());
    reaches(&agent, name, "configured", None);

    lab.script.run(&["virsh", "suspend", &guest.server]);
    is_triaged_as(&agent, name, "blocked", "vm_halted");
    lab.script.run(&["virsh", "resume", &guest.server]);
    reaches(&agent, name, "configured", None);
    guest.sh("crash");
    is_triaged_as(&agent, name, "unknown", "guest_panic");
    println!("{}", agent.log());
}
