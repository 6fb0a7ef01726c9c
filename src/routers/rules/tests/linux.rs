//! The commands that a Linux guest is sent, for each way in which it can differ.

use super::*;
use crate::routers::rules::document::{Forwarding, Network, NetworkKind, Subnet};
use crate::routers::rules::linux::observed::Observed;
use crate::routers::rules::linux::{self, Plan, Warning};

fn address(address: &str, prefix: u8) -> Value {
    json!({"local": address, "prefixlen": prefix, "scope": "global"})
}

/// The mark of an address that the agent has set.
fn ours(address: &str) -> Value {
    json!({"type": "throw", "dst": address, "table": "214"})
}

/// A router's document, and the guest that has all of it: `eth0` manages, `eth1` is the WAN and
/// `eth2` the LAN. Each of `edits` sets the value at a JSON pointer, or appends it at `/-`.
fn router(edits: &Value) -> Value {
    let link = |name: &str, own: &str| json!({"ifname": name, "address": name, "flags": ["UP", "LOWER_UP"], "mtu": 1500, "addr_info": [address(own, 24)]});
    let mut router = json!({
        "networks": [
            {"manages": true, "mac": "eth0", "mtu": 1500, "addresses": ["172.16.0.5/24"]},
            {"wan": true, "mac": "eth1", "mtu": 1500, "addresses": ["192.0.2.9/24"], "gateways": ["192.0.2.1"]},
            {"mac": "eth2", "mtu": 1500, "addresses": ["10.0.0.1/24"]},
        ],
        "routes": [], "floating_ips": [],
        "links": [
            {"ifname": "lo", "address": "none", "flags": ["LOOPBACK"], "mtu": 65536},
            link("eth0", "172.16.0.5"), link("eth1", "192.0.2.9"), link("eth2", "10.0.0.1"),
        ],
        "routes4": [
            {"dst": "default", "gateway": "192.0.2.1", "dev": "eth1", "table": "214"},
            {"dst": "172.16.0.0/24", "dev": "eth0"},
            {"dst": "192.0.2.0/24", "dev": "eth1"},
            {"dst": "10.0.0.0/24", "dev": "eth2"},
            {"dst": "default", "gateway": "172.16.0.1", "dev": "eth0"},
            {"dst": "192.0.2.0/24", "dev": "eth1", "table": "214"},
            {"dst": "10.0.0.0/24", "dev": "eth2", "table": "214"},
            ours("192.0.2.9"), ours("10.0.0.1"),
        ],
        "rules4": [
            {"priority": 21401, "table": "214"}, {"priority": 21402, "table": "main"},
            {"priority": 21403, "table": "214"}, {"priority": 42400, "table": "214"},
            {"priority": 21404, "table": "214", "src": "192.0.2.0", "srclen": 24},
            {"priority": 21404, "table": "214", "src": "10.0.0.0", "srclen": 24},
            {"priority": 21400, "action": "prohibit", "iif": "eth1", "dst": "172.16.0.0", "dstlen": 24},
            {"priority": 21400, "action": "prohibit", "iif": "eth2", "dst": "172.16.0.0", "dstlen": 24},
        ],
        "routes6": [], "rules6": [],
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

fn document(router: &Value) -> Document {
    fn field<T: serde::de::DeserializeOwned + Default>(value: &Value) -> T {
        parse::<Option<T>>(value.clone()).unwrap_or_default()
    }
    let network = |it: &Value| Network {
        slot: Slot::Port(field(&it["mac"])),
        id: String::new(),
        kind: if field(&it["manages"]) { NetworkKind::Management } else { NetworkKind::Internal },
        is_wan: field(&it["wan"]),
        mac: field(&it["mac"]),
        mtu: field(&it["mtu"]),
        addresses: field(&it["addresses"]),
        subnets: field::<Vec<_>>(&it["gateways"])
            .into_iter()
            .map(|gateway| Subnet { gateway, ..Subnet::default() })
            .collect(),
        first_gateway: None,
        leases: Vec::new(),
        vacant_gateways: field(&it["vacant_gateways"]),
    };
    let forwarding = |(outer_ports, inner_ports)| {
        let (outer, inner) = ([192, 0, 2, 21].into(), [10, 0, 0, 8].into());
        Forwarding { outer, protocol: "udp", outer_ports, inner, inner_ports }
    };
    Document {
        networks: router["networks"].as_array().unwrap().iter().map(network).collect(),
        floating_ips: field(&router["floating_ips"]),
        forwardings: field::<Vec<_>>(&router["forwarded_ports"])
            .into_iter()
            .map(forwarding)
            .collect(),
        routes: field(&router["routes"]),
        nat: field(&router["nat"]),
        is_disabled: field(&router["disabled"]),
        is_paired: field(&router["paired"]),
        management_address: field(&router["address"]),
        ..Document::default()
    }
}

/// For a guest whose table is listed as `listing`.
fn plan_with(router: &Value, listing: &str) -> Plan {
    linux::plan(&document(router), &observe(router, listing))
}

fn observe(router: &Value, ruleset: &str) -> Observed {
    let mut output = String::new();
    for name in ["links", "routes4", "routes6", "rules4", "rules6"] {
        output += &format!("#{name}\n{}\n", router[name]);
    }
    for name in ["sessions", "tracked", "silent", "flows"] {
        output += &format!("#{name}\n{}\n", router[name].as_str().unwrap_or_default());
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
    let script = plan_with(router, "").script();
    let table = script.split("delete table inet pointsman\n").nth(1).unwrap_or_default();
    table.split("END").next().unwrap().into()
}

/// For a guest that has its table.
fn plan(edits: &Value) -> Plan {
    let router = router(edits);
    plan_with(&router, &ruleset(&router))
}

/// Each row has edits, and a part of each command and obstacle that they lead to, in order.
#[track_caller]
fn check(rows: &[(Value, &[&str])]) {
    for (edits, expected) in rows {
        let plan = plan(edits);
        let script = plan.script();
        let body = script.lines().skip_while(|line| !line.starts_with("stop_if_failed()")).skip(1);
        let mut lines: Vec<&str> = body.filter(|line| !line.is_empty()).collect();
        lines.truncate(lines.len() - 2);
        lines.extend(plan.obstacles.iter().map(String::as_str));
        let is_match = lines.iter().zip(*expected).all(|(line, part)| line.contains(part));
        assert!(is_match && lines.len() == expected.len(), "{edits}: {lines:#?}");
    }
}

const DROP_DEFAULT: &str = "ip route del 0.0.0.0/0 table 214";
const ADD_DEFAULT: &str =
    "ip route replace 0.0.0.0/0 via 192.0.2.1 dev eth1 onlink table 214 proto kernel";

#[test]
#[rustfmt::skip]
fn no_harm_unasked_links_get_their_mtu_and_addresses_and_lose_only_those_that_the_agent_has_set() {
    let floating = json!(["192.0.2.20", "10.0.0.7"]);
    let mac = "fa:16:3e:00:00:01";
    check(&[
        (json!([]), &[]),
        (json!(["/links/3/flags", []]), &["ip link set dev eth2 up", "ip address replace 10.0.0.1/24 dev eth2"]),
        (json!(["/links/3/flags", ["UP"]]), &["eth2 has no carrier"]),
        (json!(["/links/3/mtu", 1400]), &["ip link set dev eth2 mtu 1500"]),
        (json!(["/links/3/max_mtu", 1500]), &[]),
        (json!(["/links/3/max_mtu", 1500, "/networks/2/mtu", 9000]), &["the NIC was plugged with 1500"]),
        (json!(["/links/3/addr_info", [], "/links/3/address", mac, "/links/3/permaddr", "eth2"]), &["ip address replace 10.0.0.1/24 dev eth2", "announce eth2 fa:16"]),
        (json!(["/links/3/addr_info/-", address("10.0.0.254", 32), "/links/3/addr_info/-", address("10.5.0.1", 24)]), &[]),
        // The kernel may drop the routes along with an address.
        (
            json!(["/links/2/addr_info/-", address("10.5.0.1", 24), "/routes4/-", ours("10.5.0.1")]),
            &["promote_secondaries", "del 10.5.0.1/24", "del throw 10.5.0.1", "replace 192.0.2.0/24", ADD_DEFAULT],
        ),
        (json!(["/floating_ips/-", floating]), &["throw 192.0.2.20", "ip address replace 192.0.2.20/32 dev eth1"]),
        (json!(["/floating_ips/-", floating, "/links/2/addr_info/-", address("192.0.2.20", 32), "/routes4/-", ours("192.0.2.20")]), &[]),
        (json!(["/networks/2/vacant_gateways", ["10.0.0.254"]]), &["no port has that address"]),
        (json!(["/networks/2/vacant_gateways", ["10.0.0.254"], "/links/3/addr_info/-", address("10.0.0.254", 32)]), &[]),
    ]);
    assert!(plan(&json!(["/networks/2/addresses", []])).obstacles[0].contains("no address in Neutron"));
}

#[test]
#[rustfmt::skip]
fn routes_and_forwarding_follow_the_document_and_the_routes_of_others_stay() {
    let route = |hop: &str| json!(["10.9.0.0/16", hop]);
    check(&[
        (json!(["/routes4/3/dev", "eth1"]), &["ip route append 10.0.0.0/24 dev eth2"]),
        (json!(["/routes4/0/gateway", "192.0.2.2"]), &[ADD_DEFAULT]),
        (json!(["/routes4/0/dev", "eth2"]), &[ADD_DEFAULT]),
        (json!(["/networks/1/gateways", ["192.0.2.9"]]), &[DROP_DEFAULT]),
        (json!(["/networks/1/gateways", []]), &[DROP_DEFAULT, "has no gateway"]),
        (json!(["/routes4/-", {"dst": "10.9.0.1", "dev": "eth2", "table": "214"}]), &["ip route del 10.9.0.1/32"]),
        (json!(["/routes4/-", {"dst": "10.9.0.1", "dev": "eth2", "protocol": "bgp"}]), &[]),
        (json!(["/routes/-", route("10.0.0.3")]), &["replace 10.9.0.0/16 via 10.0.0.3 dev eth2 onlink table 214"]),
        (json!(["/routes/-", route("10.8.0.1")]), &["no NIC reaches 10.8.0.1"]),
        (json!(["/routes", [route("10.0.0.3"), route("10.0.0.4")]]), &["replace 10.9.0.0/16", "several routes"]),
        (json!(["/rules4/2/priority", 7]), &["rule add pref 21403 not iif lo table 214 protocol kernel"]),
        (json!(["/rules4/5/src", "10.7.0.0"]), &["rule del pref 21404 from 10.7.0.0/24", "rule add pref 21404 from 10.0.0.0/24 iif lo"]),
        (json!(["/forwarding", ["ipv4/conf/eth1"]]), &["write 1 /proc/sys/net/ipv4/conf/all/", "write 1 /proc/sys/net/ipv4/conf/eth2/"]),
        (json!(["/networks/2/wan", true]), &["name one of them as `wan`"]),
        (json!(["/networks/1/wan", false]), &[DROP_DEFAULT]),
        (json!(["/networks/1/wan", false, "/nat", true]), &[DROP_DEFAULT, "NAT needs a WAN"]),
        (json!(["/nat", true]), &[]),
    ]);
    let ipv6 = plan(&json!(["/networks/1/addresses/-", "fd00::9/64", "/networks/1/gateways/-", "fd00::1"])).script();
    for part in ["fd00::9/64 dev eth1 nodad", "::/0 via fd00::1 dev eth1 table 214", "ip -6 rule add pref 21401", "eth0/accept_ra", "ipv6/conf/all/"] {
        assert!(ipv6.contains(part), "{part}");
    }
}

#[test]
#[rustfmt::skip]
fn no_harm_unasked_the_way_to_the_agent_depends_on_nothing_of_ours() {
    let former_default = json!({"dst": "default", "gateway": "192.0.2.1", "dev": "eth1", "protocol": "213"});
    let former_rule = json!({"priority": 213, "src": "172.16.0.5", "table": "213"});
    let from_lan_range = "10.0.0.99 4000 172.16.0.5 22";
    check(&[
        (
            json!(["/routes4/-", former_default, "/rules4/-", former_rule]),
            &["stop_if_failed", "del 0.0.0.0/0 proto 213", "stop_if_failed", "rule del pref 213", "flush table 213"],
        ),
        (json!(["/sessions", from_lan_range]), &["ip route del 10.0.0.0/24 dev eth2"]),
        (json!(["/sessions", from_lan_range, "/links/3/addr_info", []]), &["dev eth2 noprefixroute"]),
        (json!(["/address", "10.0.0.1"]), &["rule del pref 21404 from 10.0.0.0/24"]),
    ]);
    let spare = json!({"ifname": "eth3", "address": "eth3", "flags": [], "mtu": 1500, "addr_info": [address("10.7.0.1", 24)]});
    let doubt = router(&json!(["/networks/0/mac", "absent", "/links/-", spare]));
    assert!(["eth0", "eth3"].iter().all(|nic| ruleset(&doubt).contains(&format!(r#"oifname "{nic}" drop"#))));
    assert!(plan_with(&doubt, "").obstacles[0].contains("set management_port"));
}

#[test]
fn good_news_is_true_a_silent_gateway_and_a_full_connection_table_are_told() {
    assert_eq!(plan(&json!(["/tracked", "12\n65536"])).warnings, []);
    let warnings = plan(&json!(["/tracked", "65000\n65536", "/silent", "192.0.2.1"])).warnings;
    assert_eq!(warnings, [Warning::SilentGateway([192, 0, 2, 1].into()), Warning::ConntrackFull]);
}

#[test]
fn ports_are_forwarded_and_the_flows_of_a_floating_ip_that_has_moved_are_forgotten() {
    let ports = [[(53, 53), (54, 54)], [(80, 81), (80, 81)], [(1, 2), (7, 8)]];
    let table = ruleset(&router(&json!(["/forwarded_ports", ports])));
    for rule in
        ["53 dnat ip to 10.0.0.8:54 ", "80-81 dnat ip to 10.0.0.8 comment", "map { 1 : 7, 2 : 8 }"]
    {
        assert!(table.contains(rule), "{table}");
    }
    let at = |host| router(&json!(["/floating_ips/-", ["192.0.2.20", host]]));
    let script = |now| plan_with(&at(now), &ruleset(&at("10.0.0.7"))).script();
    assert!(script("10.0.0.8").contains("run forget 192.0.2.20 10.0.0.7"));
    assert!(!script("10.0.0.7").contains("run forget"));

    let warnings = |flows| {
        plan(&json!(["/floating_ips/-", ["192.0.2.20", "10.0.0.8"], "/flows", flows])).warnings
    };
    assert_eq!(warnings("hidden"), [Warning::HiddenFlows]);
    assert_eq!(warnings("192.0.2.20 10.0.0.8\n192.0.2.9 10.0.0.7"), []);
    assert_eq!(
        warnings("192.0.2.20 10.0.0.7"),
        [Warning::StaleFlows([192, 0, 2, 20].into(), [10, 0, 0, 7].into())]
    );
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
    let floating = json!(["192.0.2.20", "10.0.0.7"]);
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
    // No NIC has a host name.
    let mut unlisted = router(&json!([]));
    unlisted["networks"].as_array_mut().unwrap().remove(0);
    assert!(ruleset(&unlisted).contains(r#"iifname "eth2" oifname "eth0" drop"#));
    unlisted["networks"].as_array_mut().unwrap().remove(0);
    unlisted["address"] = json!("10.0.0.1");
    assert!(!ruleset(&unlisted).contains("drop"), "it is reached by a port that forwards");
    let with_floating_ip = ruleset(&router(&json!(["/floating_ips/-", floating])));
    assert!(with_floating_ip.contains("type nat hook prerouting priority -100;"));
    let disabled = json!(["/disabled", true, "/nat", false, "/address", "10.0.0.1"]);
    assert_eq!(rules(disabled)[..2], ["iifname eth1 drop", "iifname eth2 drop"]);

    let router = router(&json!([]));
    let summary = |listing: String| plan_with(&router, &listing).summary();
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
    let plan = plan_with(&router, &listing);
    assert!(plan.fixes.is_empty() && plan.obstacles.is_empty());
    assert_eq!(plan.warnings, [Warning::Firewall("IPv4")]);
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
        "/networks/1/addresses",
        ["fd00::9/64"],
        "/networks/2/addresses",
        ["fd01::1/64"],
    ]);
    assert!(!plan(&only_ipv6).obstacles.concat().contains("drops all"));
}

#[test]
fn only_a_plain_name_of_a_nic_reaches_the_script() {
    check(&[(json!(["/links/3/ifname", "eth2; echo"]), &["use letters, digits"])]);
}

#[test]
fn unknown_is_not_missing_an_answer_that_breaks_off_is_no_reading() {
    assert!(Observed::parse("#links\n[]\n").is_err());
}

#[test]
fn no_harm_unasked_routing_rules_shield_the_management_network_too() {
    let script = |edits: Value| {
        let router = router(&edits);
        plan_with(&router, &ruleset(&router)).script()
    };
    let shield = "pref 21400 iif eth2 to 172.16.0.0/24 prohibit";
    assert!(!script(json!([])).contains("21400"));
    assert!(script(json!(["/rules4", []])).contains(&format!("rule add {shield}")));
    let routed = script(json!(["/routes/-", ["172.16.0.0/16", "10.0.0.2"]]));
    assert!(routed.contains(&format!("rule del {shield}")), "{routed}");
    let moved = script(json!(["/links/1/addr_info", [address("172.17.0.5", 24)]]));
    assert!(moved.contains(&format!("rule del {shield}")), "{moved}");
    assert!(moved.contains("rule add pref 21400 iif eth2 to 172.17.0.0/24"), "{moved}");
}

#[test]
fn good_news_is_true_a_management_port_that_is_listed_like_a_lan_needs_attention() {
    let obstacles = |edits: Value| plan_with(&router(&edits), "").obstacles.join("");
    let listed = json!(["/networks/0/manages", false, "/address", "172.16.0.5"]);
    assert!(obstacles(listed).contains("managed by eth0, whose port also forwards"));
    let by_own_lan = json!([
        "/networks/0/manages",
        false,
        "/address",
        "10.0.0.1",
        "/networks/2/gateways",
        ["10.0.0.1"]
    ]);
    assert_eq!(obstacles(by_own_lan), "");
    assert_eq!(
        obstacles(json!(["/networks/0/manages", false, "/address", "10.0.0.1", "/paired", true])),
        ""
    );
}

#[test]
fn only_a_nic_that_could_be_the_way_in_counts_as_one() {
    let is_in_doubt = |kind: Option<&str>, route: Value| {
        let link = json!({
            "ifname": "extra", "flags": ["UP"], "mtu": 1500, "addr_info": [address("172.17.0.1", 16)],
            "linkinfo": kind.map(|kind| json!({"info_kind": kind})),
        });
        let mut router = router(&json!(["/links/-", link, "/routes4/-", route]));
        router["networks"].as_array_mut().unwrap().remove(0);
        plan_with(&router, "").obstacles.join("").contains("cannot tell")
    };
    let subnet = json!({"dst": "172.17.0.0/16", "dev": "extra"});
    let default = json!({"dst": "default", "gateway": "172.17.0.2", "dev": "extra"});
    assert!(is_in_doubt(None, subnet.clone()) && is_in_doubt(Some("veth"), subnet.clone()));
    assert!(is_in_doubt(Some("bridge"), default) && !is_in_doubt(Some("bridge"), subnet));
}

#[test]
fn no_harm_unasked_a_stale_address_stays_while_the_agent_connects_to_it() {
    let is_removed = |key: &str, value: &str| {
        let edits = json!([
            "/links/3/addr_info/-",
            address("10.0.0.9", 24),
            "/routes4/-",
            ours("10.0.0.9"),
            key,
            value
        ]);
        plan_with(&router(&edits), "").script().contains("ip address del 10.0.0.9/24")
    };
    assert!(is_removed("/sessions", "172.16.0.1 5000 172.16.0.5 22"));
    assert!(!is_removed("/sessions", "10.0.0.7 5000 10.0.0.9 22"));
    assert!(!is_removed("/address", "10.0.0.9"));
}

#[test]
fn a_wan_with_no_gateway_needs_some_route_that_leaves_by_it() {
    let is_cut_off = |key: &str, route: Value| {
        let router = router(&json!(["/networks/1/gateways", [], key, route]));
        plan_with(&router, "").obstacles.join("").contains("nothing gets out")
    };
    assert!(is_cut_off("/routes/-", json!(["10.9.0.0/16", "10.0.0.2"])));
    assert!(!is_cut_off("/routes/-", json!(["0.0.0.0/0", "192.0.2.7"])));
    assert!(!is_cut_off(
        "/routes4/-",
        json!({"dst": "default", "gateway": "192.0.2.7", "dev": "eth1"})
    ));
}

#[test]
fn no_harm_unasked_the_shield_outlasts_a_default_route_and_leaves_others_rules_alone() {
    let rule = |priority, action| json!({"priority": priority, "action": action, "iif": "eth2", "dst": "10.8.0.0", "dstlen": 16});
    let router = router(&json!([
        "/routes/-",
        ["0.0.0.0/0", "192.0.2.7"],
        "/rules4/-",
        rule(100, "prohibit"),
        "/rules4/-",
        rule(21400, "blackhole"),
    ]));
    assert!(!plan_with(&router, "").script().contains("rule del"));
}
