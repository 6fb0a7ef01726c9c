//! Real Nova, Neutron, libvirt and Linux guests: `tests/lab/guests`. Each test starts a lab of its
//! own, unless `POINTSMAN_GUESTS_DIR` is the `LAB_DIR` of a running one.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Host, eventually, reaches};
use crate::support::{Agent, Cloud, lab_script, text};

struct Lab {
    /// Runs the lab's script.
    script: Host,
    cloud: Cloud,
    /// Set if the test has started the lab.
    own: Option<TempDir>,
}

/// A VM with a management port alone.
struct Guest {
    name: String,
    server: String,
    shell: Host,
}

impl Guest {
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.shell.run(&[script])
    }

    fn boot_id(&self) -> String {
        self.sh("cat /proc/sys/kernel/random/boot_id")
    }
}

impl Lab {
    fn start() -> Self {
        let running = std::env::var_os("POINTSMAN_GUESTS_DIR").map(PathBuf::from);
        let own = running.is_none().then(|| TempDir::with_prefix("pointsman-guests-").unwrap());
        let dir = running.unwrap_or_else(|| own.as_ref().unwrap().path().into());
        let script =
            Host(vec!["env".into(), format!("LAB_DIR={}", dir.display()), lab_script("guests")]);
        script.run(&["up"]);
        Self { script, cloud: Cloud::of_lab(dir.join("guests")), own }
    }

    fn within(&self, words: &[&str]) -> Host {
        Host(self.script.0.iter().cloned().chain(words.iter().map(|&word| word.into())).collect())
    }

    fn boot(&self) -> Guest {
        let seeded: Value = serde_json::from_str(&self.script.run(&["seed", "1"])).unwrap();
        let router = &seeded["routers"][0];
        let shell = self.within(&["exec", text(&router["management_port"]["ip"])]);
        let guest = Guest {
            name: text(&router["name"]).into(),
            server: text(&router["server_id"]).into(),
            shell,
        };
        guest.sh("rm /usr/local/bin/apply-router-config /usr/bin/jq");
        guest
    }

    /// Makes a Neutron resource in the routers' project, and returns its id.
    fn create(&self, kind: &str, mut fields: Value) -> String {
        let login = self.cloud.login("routers", self.cloud.password("routers"));
        fields["project_id"] = login.body["token"]["project"]["id"].clone();
        let path = format!("/v2.0/{kind}s");
        text(&self.cloud.admin("network", "POST", &path, json!({kind: fields}))[kind]["id"]).into()
    }

    fn edit(&self, kind: &str, id: &str, fields: Value) {
        self.cloud.admin("network", "PUT", &format!("/v2.0/{kind}s/{id}"), json!({kind: fields}));
    }

    /// The ids of a new network and of its subnets, whose gateways end in 1.
    fn network(&self, fields: Value, prefixes: &[&str]) -> (String, Vec<String>) {
        let network = self.create("network", fields);
        let subnet = |prefix: &&str| {
            let (version, length) = if prefix.contains(':') { (6, 64) } else { (4, 24) };
            let fields = json!({
                "network_id": network, "cidr": format!("{prefix}0/{length}"), "ip_version": version,
                "gateway_ip": format!("{prefix}1"), "enable_dhcp": false,
            });
            self.create("subnet", fields)
        };
        let subnets = prefixes.iter().map(subnet).collect();
        (network, subnets)
    }

    /// A new host on the network, with its addresses, IPv4 first.
    fn host(&self, network: &str) -> (Host, Vec<String>) {
        let name = format!("h{}", &network[..8]);
        let printed = self.script.run(&["host", "add", &name, network]);
        let mut addresses: Vec<String> = printed.lines().map(Into::into).collect();
        addresses.sort_by_key(|address| address.contains(':'));
        (self.within(&["host", "run", &name]), addresses)
    }

    /// The README's configuration, with quicker timers. The guests are reached through the lab's
    /// own ssh, since they live in its namespace and make a new host key at each boot.
    fn readme(&self, guest: &Guest) -> String {
        let blocks = include_str!("../../../README.md").split("```toml\n");
        let mut blocks = blocks.map(|block| block.split("```").next().unwrap());
        let block = blocks.find(|block| block.contains("driver = \"linux\"")).unwrap();
        let key = block.lines().find(|line| line.starts_with("key =")).unwrap();
        let shell = self.within(&["exec", "{address}", "sh"]).0;
        let timers = "[routers]\nsweep_interval = '3s'\nretry_delay = '1s'\nhealthy_after = '1s'";
        let routers = block[block.find("[routers]").unwrap()..]
            .replace(key, &format!("shell = {shell:?}"))
            .replace("[routers]", timers)
            .replace("\"prod\"", "\"routers\"")
            .replace("edge-1", &guest.name);
        format!("clouds_file = {:?}\n{routers}", self.cloud.clouds_yaml())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.own.is_some() {
            let _ = self.script.command(&["down"]).output();
        }
    }
}

fn external() -> Value {
    json!({"name": "wan", "router:external": true, "shared": true, "mtu": 1400})
}

/// Has `host` answer for the WAN's gateway, without ever sending from that address.
fn stand_in_for_gateway(host: &Host, address: &str) {
    let add = ["ip", "address", "add", address, "dev", "eth0"];
    let for_ipv6: &[&str] =
        if address.contains(':') { &["nodad", "preferred_lft", "0"] } else { &[] };
    host.run(&[&add, for_ipv6].concat());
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
    let guest = lab.boot();
    let name = &guest.name;
    let (wan_network, _) = lab.network(external(), &["10.30.0."]);
    let (lan_network, _) = lab.network(json!({"name": "lan"}), &["10.31.0."]);
    let port = |role: &str, network: &str, address: &str| {
        let fields = json!({
            "name": format!("{name}-{role}"), "network_id": network,
            "fixed_ips": [{"ip_address": address}], "port_security_enabled": role == "wan",
        });
        lab.create("port", fields)
    };
    let wan_port = port("wan", &wan_network, "10.30.0.9");
    let lan_port = port("lan", &lan_network, "10.31.0.1");
    let (wan, wan_addresses) = lab.host(&wan_network);
    let (lan, _) = lab.host(&lan_network);
    stand_in_for_gateway(&wan, "10.30.0.1/32");
    let _server = wan.serve();
    let first_boot_id = guest.boot_id();
    let agent = Agent::start(&lab.readme(&guest));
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
    let detach_wan = || {
        let path = format!("/servers/{}/os-interface/{wan_port}", guest.server);
        lab.cloud.admin("compute", "DELETE", &path, Value::Null);
        eventually("the detach", || lab.cloud.port(&wan_port)["device_id"] == "");
    };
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
    let guest = lab.boot();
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
    let config = lab.readme(&guest).replace(&ports, &format!("neutron_router = '{router}'"));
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
