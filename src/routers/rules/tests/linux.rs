//! The commands that a Linux guest is sent, for each way in which it can differ.

use super::*;
use crate::routers::rules::linux::observed::Observed;
use crate::routers::rules::linux::{self, Plan};

fn address(address: &str, prefix: u8) -> Value {
    json!({"local": address, "prefixlen": prefix, "scope": "global"})
}

/// A router's document, and the guest that has all of it: `eth0` manages, `eth1` is the WAN and
/// `eth2` the LAN. Each of `edits` sets the value at a JSON pointer, or appends it at `/-`.
fn router(edits: &Value) -> Value {
    let link = |name: &str, own: &str| json!({"ifname": name, "address": name, "flags": ["UP", "LOWER_UP"], "mtu": 1500, "addr_info": [address(own, 24)]});
    let port = |mac: &str, own: &str| json!({"lladdr": mac, "mtu": 1500, "addresses": [own]});
    let mut router = json!({
        "networks": [
            {"network_type": "management", "interface": port("eth0", "172.16.0.5/24")},
            {"wan": true, "interface": port("eth1", "192.0.2.9/24"), "subnets": [{"gateway_ip": "192.0.2.1"}]},
            {"interface": port("eth2", "10.0.0.1/24"), "subnets": [{"gateway_ip": ""}]},
        ],
        "routing": {"routes": []}, "floating_ips": [],
        "links": [
            {"ifname": "lo", "address": "none", "flags": ["LOOPBACK"], "mtu": 65536},
            link("eth0", "172.16.0.5"), link("eth1", "192.0.2.9"), link("eth2", "10.0.0.1"),
        ],
        "routes4": [
            {"dst": "default", "gateway": "192.0.2.1", "dev": "eth1", "protocol": "213"},
            {"dst": "172.16.0.0/24", "dev": "eth0"},
            {"dst": "192.0.2.0/24", "dev": "eth1"},
            {"dst": "10.0.0.0/24", "dev": "eth2"},
        ],
        "routes6": [], "sources4": [{"src": "10.0.0.1", "table": "main"}], "sources6": [],
        "forwarding": ["ipv4/conf/all", "ipv4/conf/eth1", "ipv4/conf/eth2"],
    });
    for edit in edits.as_array().unwrap().chunks(2) {
        let (parent, key) = edit[0].as_str().unwrap().rsplit_once('/').unwrap();
        match router.pointer_mut(parent).unwrap() {
            Value::Array(items) => items.push(edit[1].clone()),
            fields => fields[key] = edit[1].clone(),
        }
    }
    router
}

fn observe(router: &Value, ruleset: &str) -> Observed {
    let mut output = String::new();
    for name in ["links", "routes4", "routes6", "sources4", "sources6"] {
        output += &format!("#{name}\n{}\n", router[name]);
    }
    output += "#forwarding\n";
    for name in router["forwarding"].as_array().unwrap() {
        output += &format!("/proc/sys/net/{}/forwarding\n", name.as_str().unwrap());
    }
    let filters = router["filters"].as_str().unwrap_or_default();
    Observed::parse(&format!("{output}#ruleset\n{ruleset}#filters\n{filters}\n#end\n")).unwrap()
}

/// The table that a guest with none is sent.
fn ruleset(router: &Value) -> String {
    let script = linux::plan(router, &observe(router, "")).script();
    let table = script.split("delete table inet pointsman\n").nth(1).unwrap_or_default();
    table.split("END").next().unwrap().into()
}

/// For a guest that has its table.
fn plan(edits: &Value) -> Plan {
    let router = router(edits);
    linux::plan(&router, &observe(&router, &ruleset(&router)))
}

/// Each row has edits, and a part of each command and obstacle that they lead to, in order.
#[track_caller]
fn check(rows: &[(Value, &[&str])]) {
    for (edits, expected) in rows {
        let plan = plan(edits);
        let script = plan.script();
        let body = script.lines().skip_while(|line| !line.starts_with("stop_if_failed()")).skip(1);
        let mut lines: Vec<&str> = body.collect();
        lines.truncate(lines.len() - 2);
        lines.extend(plan.obstacles.iter().map(String::as_str));
        let is_match = lines.iter().zip(*expected).all(|(line, part)| line.contains(part));
        assert!(is_match && lines.len() == expected.len(), "{edits}: {lines:#?}");
    }
}

const DROP_DEFAULT: &str = "ip route del 0.0.0.0/0 proto 213";
const ADD_DEFAULT: &str = "ip route prepend 0.0.0.0/0 via 192.0.2.1 dev eth1 onlink proto 213";

#[test]
#[rustfmt::skip]
fn links_are_brought_up_with_their_mtu_and_exactly_their_static_addresses() {
    let floating = json!({"floating_ip": "192.0.2.20", "fixed_ip": "10.0.0.7"});
    let leased = json!({"local": "10.5.0.1", "prefixlen": 24, "scope": "global", "dynamic": true});
    let local = json!({"local": "fe80::1", "prefixlen": 64, "scope": "link"});
    check(&[
        (json!([]), &[]),
        (json!(["/links/3/flags", []]), &["ip link set dev eth2 up", "ip address replace 10.0.0.1/24 dev eth2"]),
        (json!(["/links/3/flags", ["UP"]]), &["eth2 has no carrier"]),
        (json!(["/links/3/mtu", 1400]), &["ip link set dev eth2 mtu 1500"]),
        (json!(["/links/3/max_mtu", 1500]), &[]),
        (json!(["/links/3/max_mtu", 1500, "/networks/2/interface/mtu", 9000]), &["the NIC was plugged with 1500"]),
        (json!(["/links/3/addr_info", []]), &["ip address replace 10.0.0.1/24 dev eth2"]),
        (json!(["/networks/2/interface/addresses", []]), &["has no address in Neutron"]),
        (json!(["/links/2/addr_info/-", leased, "/links/2/addr_info/-", local]), &[]),
        (json!(["/links/2/addr_info/-", address("10.5.0.1", 32)]), &["ip address del 10.5.0.1/32 dev eth1"]),
        // The kernel may drop the other addresses and the routes along with a subnet's address.
        (json!(["/links/2/addr_info/-", address("10.5.0.1", 24)]), &["del 10.5.0.1/24", "replace 192.0.2.9/24", DROP_DEFAULT, ADD_DEFAULT]),
        (json!(["/floating_ips/-", floating]), &["ip address replace 192.0.2.20/32 dev eth1"]),
        (json!(["/floating_ips/-", floating, "/links/2/addr_info/-", address("192.0.2.20", 32)]), &[]),
    ]);
    assert_eq!(plan(&json!(["/links/3/flags", []])).summary(), "eth2 is down");
}

#[test]
#[rustfmt::skip]
fn routes_and_forwarding_follow_the_document_and_the_routes_of_others_stay() {
    let route = |hop: &str| json!({"destination": "10.9.0.0/16", "nexthop": hop});
    check(&[
        (json!(["/routes4/3/dev", "eth1"]), &["ip route append 10.0.0.0/24 dev eth2"]),
        (json!(["/routes4/3/dst", "10.7.0.0/24"]), &["ip route append 10.0.0.0/24 dev eth2"]),
        (json!(["/routes4/0/gateway", "192.0.2.2"]), &[DROP_DEFAULT, ADD_DEFAULT]),
        (json!(["/routes4/0/dev", "eth2"]), &[DROP_DEFAULT, ADD_DEFAULT]),
        (json!(["/networks/1/subnets/0/gateway_ip", "192.0.2.9"]), &[DROP_DEFAULT]),
        (json!(["/routes4/-", {"dst": "10.9.0.1", "dev": "eth2", "protocol": "213"}]), &["ip route del 10.9.0.1/32"]),
        (json!(["/routes4/-", {"dst": "10.9.0.1", "dev": "eth2", "protocol": "bgp"}]), &[]),
        (json!(["/routing/routes/-", route("10.0.0.3")]), &["del 10.9.0.0/16", "prepend 10.9.0.0/16 via 10.0.0.3 dev eth2"]),
        (json!(["/routing/routes/-", route("10.8.0.1")]), &["no NIC reaches 10.8.0.1"]),
        (json!(["/routing/routes", [route("10.0.0.3"), route("10.0.0.4")]]), &["del 10.9.0.0/16", "prepend 10.9.0.0/16", "several routes"]),
        (json!(["/forwarding", ["ipv4/conf/eth1"]]), &["write 1 /proc/sys/net/ipv4/conf/all/", "write 1 /proc/sys/net/ipv4/conf/eth2/"]),
        (
            json!(["/networks/1/interface/addresses/-", "fd00::9/64", "/networks/1/subnets/-", {"gateway_ip": "fd00::1"}]),
            &["fd00::9/64 dev eth1 nodad", "del ::/0", "add ::/0 via fd00::1 dev eth1 proto 213", "eth0/accept_ra", "write 2", "write 1 /proc/sys/net/ipv6/conf/all/"],
        ),
        (json!(["/networks/2/interface/addresses/-", "fd00::9/64", "/forwarding/-", "ipv6/conf/all"]), &["nodad"]),
        (json!(["/networks/2/wan", true]), &["name one of them as `wan`"]),
        (json!(["/networks/1/wan", false]), &[DROP_DEFAULT]),
        (json!(["/networks/1/wan", false, "/routing/nat", true]), &[DROP_DEFAULT, "NAT needs a WAN"]),
        (json!(["/routing/nat", true]), &[]),
    ]);
}

#[test]
#[rustfmt::skip]
fn no_harm_unasked_the_management_nic_keeps_its_addresses_and_its_way_back() {
    let own_default = json!({"dst": "default", "gateway": "172.16.0.1", "dev": "eth0"});
    let copy = |dst: &str, gateway: Option<&str>| json!({"dst": dst, "gateway": gateway, "dev": "eth0", "table": "213"});
    let source = json!({"src": "172.16.0.5", "table": "213"});
    let keep_apart: &[&str] = &[
        "ip route replace 172.16.0.0/24 dev eth0 table 213",
        "ip route replace 0.0.0.0/0 via 172.16.0.1 dev eth0 onlink table 213",
        "ip -4 rule add from 172.16.0.5 table 213",
        "stop_if_failed",
    ];
    let stray = |prefix| address("10.5.0.1", prefix);
    check(&[
        (json!(["/routes4/-", own_default]), keep_apart),
        (json!(["/routes4/-", own_default, "/routes4/-", own_default]), keep_apart),
        // With no management port, it is the first NIC that does not forward.
        (json!(["/routes4/-", own_default, "/networks/0/interface/lladdr", "absent"]), keep_apart),
        (json!(["/routes4/-", own_default, "/routes4/-", copy("172.16.0.0/24", None), "/routes4/-", copy("default", Some("172.16.0.1")), "/sources4/-", source]), &[]),
        (json!(["/routes4/-", copy("172.17.0.0/24", None), "/sources4/-", source]), &["ip route del 172.17.0.0/24 table 213", keep_apart[0], keep_apart[3]]),
        (json!(["/routes4/1/dst", "10.0.0.0/8"]), &["replace 10.0.0.0/8 dev eth0", keep_apart[2], keep_apart[3]]),
        // The guest is reached by its LAN port.
        (json!(["/routing/address", "10.0.0.1", "/links/3/addr_info/-", stray(24)]), &[]),
        (json!(["/routing/address", "10.0.0.1", "/links/3/addr_info/-", stray(32)]), &["del 10.5.0.1/32"]),
        (json!(["/routing/address", "10.5.0.1", "/links/3/addr_info/-", stray(32)]), &[]),
        // Its management port is the WAN, and a floating address is no management address.
        (json!(["/networks/0/network_type", "", "/forwarding/-", "ipv4/conf/eth0", "/networks/1/network_type", "management", "/links/2/addr_info/-", stray(32)]), &[]),
        (
            json!(["/routing/address", "192.0.2.9", "/routes4/-", {"dst": "default", "dev": "eth1"}, "/links/2/addr_info/-", address("192.0.2.20", 32), "/floating_ips/-", {"floating_ip": "192.0.2.20", "fixed_ip": "10.0.0.7"}]),
            &["replace 192.0.2.0/24 dev eth1", "replace 0.0.0.0/0 dev eth1", "rule add from 192.0.2.9 ", "stop_if_failed"],
        ),
    ]);
}

#[test]
fn the_table_has_nat_for_the_wan_and_forwards_nothing_to_the_management_network() {
    let rules = |edits| {
        let table = ruleset(&router(&edits));
        table
            .lines()
            .filter_map(|line| Some(line.split_once(" comment ")?.0.replace('"', "")))
            .collect::<Vec<_>>()
    };
    let floating = json!({"floating_ip": "192.0.2.20", "fixed_ip": "10.0.0.7"});
    assert_eq!(
        rules(json!(["/floating_ips/-", floating])),
        [
            "ip daddr 192.0.2.20 dnat ip to 10.0.0.7",
            "iifname eth1 oifname eth0 drop",
            "iifname eth0 oifname eth1 drop",
            "iifname eth2 oifname eth0 drop",
            "iifname eth0 oifname eth2 drop",
            "iifname { eth2 } oifname { eth1 } tcp flags & (syn | ack) == syn update @offered { meta nfproto }",
            "iifname { eth1, eth2 } oifname { eth1, eth2 } tcp flags & (syn | ack) == syn update @passed { meta nfproto }",
            "ip saddr 10.0.0.0/24 ip daddr 10.0.0.7 snat ip to 10.0.0.1",
            "oifname eth1 ip saddr 10.0.0.7 snat ip to 192.0.2.20",
            "oifname eth1 meta nfproto ipv4 snat ip to 192.0.2.9",
        ]
    );
    let mut unlisted = router(&json!(["/routing/address", "172.16.0.5"]));
    unlisted["networks"].as_array_mut().unwrap().remove(0);
    assert!(ruleset(&unlisted).contains(r#"iifname "eth2" oifname "eth0" drop"#));
    unlisted["networks"].as_array_mut().unwrap().remove(0);
    unlisted["routing"]["address"] = json!("10.0.0.1");
    assert!(!ruleset(&unlisted).contains("drop"), "it is reached by a port that forwards");
    let with_floating_ip = ruleset(&router(&json!(["/floating_ips/-", floating])));
    assert!(with_floating_ip.contains("type nat hook prerouting priority -100;"));
    let disabled = json!(["/routing", {"enabled": false, "nat": false, "address": "10.0.0.1"}]);
    assert_eq!(rules(disabled)[..2], ["iifname eth1 drop", "iifname eth2 drop"]);

    let router = router(&json!([]));
    let summary = |listing: String| linux::plan(&router, &observe(&router, &listing)).summary();
    assert_eq!(
        summary(
            ruleset(&router).replace('\n', "\n\n\t").replace("priority 100;", "priority srcnat;")
                + "\n"
        ),
        ""
    );
    assert!(summary(ruleset(&router).replace("accept", "drop")).ends_with("differs"));
    assert!(summary(ruleset(&router).replacen('\n', "\nflags dormant\n", 1)).ends_with("differs"));
    assert!(ruleset(&router).contains("hook forward priority -1000;"));

    let listing = ruleset(&router).replacen("size 4;", "elements = { ipv4 expires 1m }", 1);
    let plan = linux::plan(&router, &observe(&router, &listing));
    assert!(plan.fixes.is_empty() && plan.obstacles.is_empty());
    assert_eq!(plan.dropped_versions, ["IPv4"]);
}

#[test]
fn a_nic_goes_by_its_own_mac_and_comes_before_a_bridge_that_borrows_it() {
    let edits = json!([
        "/links/1/linkinfo", {"info_kind": "bridge"}, "/links/3/permaddr", "own",
    ]);
    let nics = observe(&router(&edits), "").nics();
    assert_eq!(nics.iter().map(|nic| &nic.mac).collect::<Vec<_>>(), ["eth1", "own", "eth0"]);
    assert_eq!(nics[0].addresses, Some(vec!["192.0.2.9/24".into()]));
}

/// A scene whose Linux guest has the NIC of `mgmt`, and no table yet.
fn linux_guest(scene: Scene) -> Scene {
    let mut scene = scene.guest_sees(&["mgmt"]).pushing();
    let guest = Arc::make_mut(&mut scene.spec.policy).guest.as_mut().unwrap();
    guest.driver = Driver::Linux(config::Shell::Command(Vec::new()));
    if let Guest::Sees { linux, .. } = &mut scene.view.guest {
        *linux = Some(Arc::new(observe(&router(&json!([])), "")));
    }
    scene
}

#[test]
fn a_missing_nic_gets_one_rescan_and_the_other_ports_are_configured_meanwhile() {
    let mut scene = linux_guest(Scene::new().expecting(port("wan", "vm")));
    assert_eq!(scene.call(Ok(Receipt::default())), Change::Rescan);
    scene.rests(State::ConfigureVm, "does not see it");

    let held = || linux_guest(Scene::new().held_by(Holder::Gone));
    assert_eq!(held().call(Ok(Receipt::default())).name(), "push");
    Scene { hold: Some(Hold::Paused), ..held() }.rests(State::Blocked, "is held by");
    let mut partial = held();
    partial.goal.gaps.push("port lan is not found".into());
    partial.rests(State::Blocked, "not found");
    let mut cooling = held();
    cooling.record.pushes.give_up(&cooling.settings.allowance(), cooling.now);
    cooling.rests(State::Blocked, "is held by");
    Scene::new()
        .held_by(Holder::Gone)
        .guest_sees(&["mgmt"])
        .pushing()
        .rests(State::Blocked, "is held by");
}

#[test]
fn good_news_is_true_a_closed_firewall_blocks_a_router_that_forwards_ipv4() {
    let closed =
        "table ip own {\nchain out {\ntype filter hook forward priority 0; policy drop;\n}";
    check(&[(json!(["/filters", closed]), &["`ip own out` drops all"])]);
    let only_ipv6 = json!([
        "/filters",
        closed,
        "/networks/1/interface/addresses",
        ["fd00::9/64"],
        "/networks/2/interface/addresses",
        ["fd01::1/64"],
    ]);
    assert!(!plan(&only_ipv6).obstacles.concat().contains("drops all"));
}
