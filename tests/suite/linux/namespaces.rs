//! The real scripts, `ssh` and `sshd`, with a network namespace for the guest and a simulated cloud.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::json;

use super::{Host, Running, eventually, reaches};
use crate::support::{Agent, Cloud, Port, Router, run, text};

const WAN_HOST: &str = "198.51.100.1";
const OFFICE: &str = "203.0.113.1";

struct Namespace {
    host: Host,
    holder: Running,
}

impl Namespace {
    fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let first = BufReader::new(child.stdout.take().unwrap()).lines().next();
        first.expect("a network namespace needs root").unwrap();
        let words = vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", child.id())];
        Self { host: Host(words), holder: Running(child) }
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.host.run(&["sh", "-ec", script])
    }

    /// Gives it a NIC with the port's MAC, down and blank as after a hot-plug, and returns the far end.
    fn plug(&self, name: &str, port: &Port) -> Self {
        let far = Self::new();
        let (mac, pid) = (&port.mac, far.holder.0.id());
        self.sh(&format!("ip link add {name} address {mac} type veth peer name eth0 netns {pid}"));
        far.sh("ip link set eth0 up");
        far
    }
}

/// A guest that is reached from an office, by its default route on the management network.
struct Site {
    cloud: Cloud,
    router: Router,
    guest: Namespace,
    office: Namespace,
    wan: Namespace,
    lan: Namespace,
    management_address: String,
    wan_address: String,
    _servers: [Running; 3],
}

impl Site {
    fn new() -> Self {
        let cloud = Cloud::start();
        let router = cloud.seed(1).remove(0);
        let ports = [&router.management, &router.ports[0], &router.ports[1]];
        let [management_address, wan_address, lan_address] =
            ports.map(|port| text(&cloud.port(&port.id)["fixed_ips"][0]["ip_address"]).to_owned());
        // The LAN's gateway is another machine, and its hosts name the router themselves.
        let lan_network = cloud.port(&ports[2].id)["network_id"].clone();
        let gateway =
            json!({"network_id": lan_network, "fixed_ips": [{"ip_address": "10.18.0.1"}]});
        let made =
            cloud.call("routers", "network", "POST", "/v2.0/ports", json!({"port": gateway}));
        assert_eq!(made.0, 201, "{}", made.1);
        let guest = Namespace::new();
        let office = guest.plug("ens3", ports[0]);
        let wan = guest.plug("ens9", ports[1]);
        let lan = guest.plug("ens4", ports[2]);
        guest.sh(&format!(
            "ip link set ens3 up; ip address add {management_address}/16 dev ens3
             ip route add default via 10.16.0.1"
        ));
        office.sh(&format!(
            "ip address add 10.16.0.1/16 dev eth0; ip address add {OFFICE} dev lo
             ip route add 10.18.0.0/16 via {management_address}
             ip route add {management_address} dev eth0 src {OFFICE}"
        ));
        wan.sh(&format!(
            "ip address add 10.17.0.1/16 dev eth0; ip address add {WAN_HOST} dev lo
             ip route add 10.18.0.0/16 via {wan_address}"
        ));
        lan.sh(&format!(
            "ip address add 10.18.9.9/16 dev eth0; ip route add default via {lan_address}"
        ));
        let _servers = [&guest, &office, &wan].map(|namespace| namespace.host.serve());
        Self { cloud, router, guest, office, wan, lan, management_address, wan_address, _servers }
    }

    /// `settings` are keys of `[routers]`, `guest` of `[routers.guest]`, and `more` of the router.
    fn config(&self, settings: &str, guest: &str, more: &str) -> String {
        let Router { name, management, ports: [wan, lan], .. } = &self.router;
        format!(
            "clouds_file = {:?}
             [routers]\ncloud = 'routers'\nsweep_interval = '300ms'\nretry_delay = '50ms'\n{settings}
             [routers.guest]\ndriver = 'linux'\n{guest}
             [[router]]\nname = '{name}'\nports = ['{}', '{}']\nwan = '{1}'\nmanagement_port = '{}'\n{more}",
            self.cloud.clouds_yaml(),
            wan.name,
            lan.name,
            management.name,
        )
    }

    fn shell(&self) -> String {
        format!("shell = {}", json!([self.guest.host.0[0], self.guest.host.0[1], "sh"]))
    }

    #[track_caller]
    fn comes_to_route(&self, agent: &Agent) {
        self.lan.host.comes_to_reach(WAN_HOST, &self.wan_address);
        reaches(agent, &self.router.name, "configured", None);
    }
}

fn pushes(agent: &Agent) -> usize {
    let metrics = agent.run("metrics").out;
    let counters = metrics.lines().filter(|line| line.contains("call=\"push\""));
    counters.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

#[test]
#[ignore = "needs root and nft"]
fn good_news_is_true_whatever_the_guest_loses_is_mended_and_the_rest_is_left_alone() {
    let site = Site::new();
    let Site { guest, office, lan, .. } = &site;
    guest.sh("nft add table inet operator; ip route add 192.0.2.0/24 via 10.16.0.1");
    let agent = Agent::start(&site.config("max_replugs = 100", &site.shell(), ""));
    site.comes_to_route(&agent);
    assert_eq!(pushes(&agent), 1, "{}", agent.log());
    agent.run(&format!("explain {}", site.router.name)).says("10.18.0.1 is not its address");

    for damage in [
        "ip address flush dev ens9",
        "ip link set ens4 down",
        "ip link set ens4 mtu 1300",
        "ip route flush dev ens4",
        "ip route del default table 214",
        "ip route replace default via 10.16.0.1 table 214",
        "ip address flush dev ens4; ip address add 10.18.7.7/16 dev ens4",
        "ip rule del pref 21403",
        "ip rule del pref 21401; ip rule del pref 42400; ip route flush table 214",
        "nft delete table inet pointsman",
        "nft flush chain inet pointsman postrouting",
        "nft insert rule inet pointsman forward drop",
        "echo 0 >/proc/sys/net/ipv4/ip_forward",
        "echo 0 >/proc/sys/net/ipv4/conf/ens4/forwarding",
    ] {
        let before = pushes(&agent);
        guest.sh(damage);
        eventually(damage, || pushes(&agent) > before);
        site.comes_to_route(&agent);
    }
    let before = pushes(&agent);
    agent.await_sweeps("routers", 3);
    assert_eq!(pushes(&agent), before);

    office.host.comes_to_reach(&site.management_address, OFFICE);
    guest.host.comes_to_reach("10.16.0.1", &site.management_address);
    assert_eq!(lan.host.is_seen_as("10.16.0.1"), None, "the management network is open");
    assert!(guest.sh("nft list tables").contains("operator"));
    assert!(guest.sh("ip route").contains("192.0.2.0/24 via 10.16.0.1"));
    assert!(guest.sh("ip address").contains("10.18.7.7"), "an address of the operator's is gone");
    assert_eq!(guest.sh("ip route show default"), "default via 10.16.0.1 dev ens3");

    guest.sh(
        "nft 'add chain inet operator out { type filter hook forward priority 0; policy drop; }'",
    );
    guest.sh("nft add rule inet operator out ct state established,related accept");
    assert_eq!(lan.host.is_seen_as(WAN_HOST), None);
    let report = reaches(&agent, &site.router.name, "blocked", Some("cannot_route"));
    assert!(text(&report["reason"]).contains("`inet operator out` drops all"), "{report}");
    guest.sh("nft add rule inet operator out iifname ens4 accept");
    site.comes_to_route(&agent);

    agent.reload(&site.config("max_replugs = 100", &site.shell(), "nat = false"));
    lan.host.comes_to_reach(WAN_HOST, "10.18.9.9");
    site.wan.sh("ip address del 10.17.0.1/16 dev eth0");
    guest.sh("ip neigh flush dev ens9");
    reaches(&agent, &site.router.name, "configured", Some("gateway_silent"));
    agent
        .run(&format!("router update {} --wait", site.router.name))
        .exits(1)
        .says("does not answer");
    site.wan.sh("ip link set eth0 down");
    let report = reaches(&agent, &site.router.name, "blocked", Some("cannot_route"));
    assert_eq!(report["reason"], "ens9 has no carrier");
}

#[test]
#[ignore = "needs root and nft"]
fn good_news_is_true_a_firewall_that_jumps_to_other_chains_is_judged_by_the_traffic() {
    let site = Site::new();
    let Site { guest, lan, .. } = &site;
    guest.sh(
        "nft add table ip filter; nft add chain ip filter user
         nft 'add chain ip filter FORWARD { type filter hook forward priority 0; policy drop; }'
         nft add rule ip filter FORWARD jump user; nft add rule ip filter user ip protocol icmp accept",
    );
    let agent = Agent::start(&site.config("", &site.shell(), ""));
    reaches(&agent, &site.router.name, "configured", None);
    assert_eq!(lan.host.is_seen_as(WAN_HOST), None);
    let report = reaches(&agent, &site.router.name, "configured", Some("guest_firewall"));
    agent.run("status --check").exits(1);
    assert!(text(&report["reason"]).contains("every new TCP connection over IPv4"), "{report}");
    agent.run("metrics").says("routers_unwell{cause=\"guest_firewall\"} 1");
    guest.sh("nft add rule ip filter user accept");
    site.comes_to_route(&agent);
    assert_eq!(pushes(&agent), 1);
}

#[test]
#[ignore = "needs root and nft"]
fn no_endless_loop_a_fight_with_the_guest_ends_in_a_cooldown_with_a_reason() {
    let site = Site::new();
    let script = "sh; status=$?; nft flush ruleset; exit $status";
    let words = &site.guest.host.0;
    let shell = format!("shell = {}", json!([words[0], words[1], "sh", "-c", script]));
    let agent = Agent::start(&site.config("", &shell, ""));
    let report = reaches(&agent, &site.router.name, "cooldown", Some("configuration_lost"));
    assert!(text(&report["reason"]).ends_with("`inet pointsman` is missing"), "{report}");
    agent.await_sweeps("routers", 3);
    assert_eq!(pushes(&agent), 4, "the first push, and three repairs");
    agent.run("triage").exits(1).says("1 router: its guest keeps losing the configuration");
}

#[test]
#[ignore = "needs root and nft"]
fn the_sick_do_not_starve_the_healthy_the_other_ports_work_while_one_is_disabled() {
    let site = Site::new();
    let agent = Agent::start(&site.config("", &site.shell(), ""));
    site.comes_to_route(&agent);
    let path = format!("/v2.0/ports/{}", site.router.ports[1].id);
    site.cloud.admin("network", "PUT", &path, json!({"port": {"admin_state_up": false}}));
    reaches(&agent, &site.router.name, "blocked", Some("port_disabled"));
    site.guest.sh("ip link del ens4; ip address flush dev ens9");
    site.wan.host.comes_to_reach(&site.wan_address, "10.17.0.1");
    reaches(&agent, &site.router.name, "blocked", Some("port_disabled"));
}

#[test]
#[ignore = "needs root and nft"]
fn no_harm_unasked_a_guest_of_the_last_release_moves_over_and_a_moved_floating_ip_loses_its_flows()
{
    let site = Site::new();
    let Site { guest, office, wan, management_address, wan_address, .. } = &site;
    guest.sh(&format!(
        "ip link set ens9 up; ip address add {wan_address}/16 dev ens9; ip address add 10.17.9.9 dev ens9
         ip route add 10.16.0.0/16 dev ens3 table 213; ip route add default via 10.16.0.1 table 213
         ip rule add from {management_address} table 213 pref 213
         ip route prepend default via 10.17.0.1 proto 213
         nft add table inet pointsman; nft 'add chain inet pointsman prerouting {{ type nat hook prerouting priority -100; }}'
         nft 'add rule inet pointsman prerouting ip daddr 10.17.9.9 dnat ip to {wan_address} comment \"old\"'"
    ));
    wan.host.comes_to_reach("10.17.9.9", "10.17.0.1");
    assert!(guest.sh("cat /proc/net/nf_conntrack").contains("10.17.9.9"));
    let agent = Agent::start(&site.config("", &site.shell(), ""));
    site.comes_to_route(&agent);
    office.host.comes_to_reach(management_address, OFFICE);
    let left = guest.sh("ip rule; ip route show table all; ip address; cat /proc/net/nf_conntrack");
    assert!(
        ["lookup 213", "table 213", "proto 213", "10.17.9.9"].iter().all(|it| !left.contains(it)),
        "{left}"
    );
    assert_eq!(pushes(&agent), 1);
}

/// An sshd on the guest's loopback, with a new host key, and with accounts of its own.
fn start_sshd(guest: &Namespace, agent: &Agent) -> Running {
    let _ = fs::remove_file(agent.path("host_key"));
    make_key(agent, "host_key");
    agent.write("passwd", "root:x:0:0::/:/bin/sh\nsshd:*:99:99::/:/bin/false\n");
    agent.write("shadow", "root:*:::::::\n");
    let script = r#"mount -t tmpfs test /run; mkdir -m 755 /run/sshd
        mount --bind passwd /etc/passwd; mount --bind shadow /etc/shadow
        exec "$(command -v sshd)" -D -f /dev/null -E "$PWD/sshd.log" -h "$PWD/host_key" \
            -o ListenAddress=127.0.0.1:2222 -o PidFile=none -o StrictModes=no \
            -o "AuthorizedKeysFile=$PWD/key.pub""#;
    let mut command = guest.host.command(&["unshare", "--mount", "sh", "-ec", script]);
    Running(command.current_dir(agent.path("")).spawn().unwrap())
}

fn make_key(agent: &Agent, name: &str) {
    run(Command::new("ssh-keygen").args(["-qt", "ed25519", "-N", "", "-f"]).arg(agent.path(name)));
}

#[test]
#[ignore = "needs root, nft and sshd"]
fn ssh_keeps_to_the_first_host_key_until_the_agent_has_made_a_new_vm() {
    let site = Site::new();
    let name = &site.router.name;
    let agent = Agent::new(&site.config("", "key = 'key'\nport = 2222", "address = '127.0.0.1'"));
    // The agent stays where the cloud is, and its `ssh` enters the guest's namespace.
    let (path, enter) = (std::env::var("PATH").unwrap(), site.guest.host.0.join(" "));
    agent.write("bin/ssh", &format!("#!/bin/sh\nPATH='{path}' exec {enter} ssh \"$@\"\n"));
    fs::set_permissions(agent.path("bin/ssh"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{path}", agent.path("bin").display());
    let mut agent = agent.with_env("PATH", &path);
    agent.run("check").says("cannot read its ssh key");
    make_key(&agent, "key");
    fs::create_dir(agent.path("state")).unwrap();
    let sshd = start_sshd(&site.guest, &agent);
    eventually("sshd", || agent.run("check").out.contains("would attach"));
    assert!(!agent.path("state/known_hosts").exists(), "a dry run has written");
    agent.launch(&[]);
    site.comes_to_route(&agent);

    drop(sshd);
    let sshd = start_sshd(&site.guest, &agent);
    reaches(&agent, name, "unknown", Some("host_key_changed"));
    agent.run("triage").exits(1).says("[host_key_changed]");
    agent.run(&format!("router rebuild {name}")).exits(0);
    reaches(&agent, name, "configured", None);
    let keys = || fs::read_to_string(agent.path("state/known_hosts")).unwrap().lines().count();
    eventually("the new VM's key to be kept", || keys() == 2);

    drop(sshd);
    let _sshd = start_sshd(&site.guest, &agent);
    let report = reaches(&agent, name, "unknown", Some("host_key_changed"));
    let advised = text(&report["reason"]).split('`').nth(1).unwrap();
    run(Command::new("sh").args(["-c", advised]).current_dir(agent.path("")));
    reaches(&agent, name, "configured", None);
}
