//! What tags and a Neutron router declare.

use super::*;
use crate::routers::rules::astara;

#[test]
fn the_document_gives_the_guest_the_addresses_of_its_neutron_router() {
    let on = |network: &str, address: &str, owner: &str, port: Port| Port {
        network_id: network.into(),
        device_owner: owner.into(),
        fixed_ips: parse(json!([{"subnet_id": network, "ip_address": address}])),
        status: "DOWN".into(),
        ..port
    };
    let own = |network: &str| Port {
        description: Some(format!("{MADE_FOR}edge")),
        network_id: network.into(),
        fixed_ips: Vec::new(),
        ..port(&format!("own-{network}"), "vm")
    };
    let ports = [
        on("lan", "10.0.0.1", "network:router_interface", port("inner", "nr")),
        on("wan", "192.0.2.9", "network:router_gateway", port("outer", "nr")),
        on("lan", "10.0.0.7", "compute:nova", port("tenant", "web")),
        on("lan", "10.0.0.2", "network:dhcp", port("dhcp", "agent")),
        on("oob", "fd00::5", "compute:nova", port("mgmt", "vm")),
        on("wan", "192.0.2.20", "network:floatingip", port("floating", "ip")),
        own("lan"),
        own("wan"),
    ];
    let subnet = |id, cidr, gateway: Option<&str>, mode: Option<&str>| {
        parse(json!({
            "id": id, "network_id": id, "cidr": cidr, "gateway_ip": gateway, "enable_dhcp": true,
            "ipv6_address_mode": mode,
        }))
    };
    let named = |id| parse(json!({"id": id, "name": "", "mtu": 1450}));
    let floating = |router| {
        let (outer, inner) = ("192.0.2.20", "10.0.0.7");
        json!({"id": "", "router_id": router, "floating_ip_address": outer, "fixed_ip_address": inner})
    };
    let mut inventory = Inventory {
        servers: [server()].into_iter().collect(),
        ports: ports.iter().cloned().collect(),
        routers: [named("nr")].into_iter().collect(),
        networks: ["lan", "wan", "oob"].into_iter().map(named).collect(),
        ..Inventory::default()
    };
    inventory.add_subnets(vec![
        subnet("lan", "10.0.0.0/24", Some("10.0.0.1"), None),
        subnet("wan", "192.0.2.0/24", Some("192.0.2.1"), None),
        subnet("oob", "fd00::/64", None, Some("slaac")),
    ]);
    inventory.add_floating_ips(parse(json!([floating("nr"), floating("another")])));
    let mut spec = Scene::new().guest_sees(&[]).spec;
    (spec.source, spec.management_port) = (Source::NeutronRouter("nr".into()), Some("mgmt".into()));
    Arc::make_mut(&mut spec.policy).guest.as_mut().unwrap().push = true;
    let nics = [("own-wan", "ge0"), ("mgmt", "ge1"), ("own-lan", "ge2")].map(|(id, name)| Nic {
        mac: format!("mac-{id}"),
        name: Some(name.into()),
        addresses: None,
    });
    let (_, view) = resolve::resolve(&inventory, &spec, None);
    let render = |document: &Document| astara::render(&document.with_macs("edge", &view), &nics);
    let document = |inventory: &Inventory| {
        let (goal, _) = resolve::resolve(inventory, &spec, None);
        goal.document.map(|it| render(&it)).ok_or(goal.refusal)
    };

    let whole = document(&inventory).unwrap();
    let [management, internal, external] = [0, 1, 2].map(|index| &whole["networks"][index]);
    assert_eq!([&whole["tenant_id"], &whole["default_v4_gateway"]], ["ours", "192.0.2.1"]);
    assert_eq!(
        whole["floating_ips"],
        json!([{"floating_ip": "192.0.2.20", "fixed_ip": "10.0.0.7"}])
    );
    assert_eq!(
        *internal,
        json!({
            "network_id": "lan", "network_type": "internal", "mtu": 1450,
            "v4_conf_service": "static", "v6_conf_service": "static",
            "interface":
                {"ifname": "ge2", "lladdr": "mac-own-lan", "addresses": ["10.0.0.1/24"], "mtu": 1450},
            "subnets": [{
                "id": "lan", "cidr": "10.0.0.0/24", "gateway_ip": "10.0.0.1", "dhcp_enabled": true,
                "dns_nameservers": [], "host_routes": [],
            }],
            "allocations": [{
                "mac_address": "mac-tenant", "device_id": "web", "hostname": "10-0-0-7",
                "ip_addresses": {"10.0.0.7": true},
            }],
        })
    );
    assert_eq!([&external["network_type"], &external["interface"]["ifname"]], ["external", "ge0"]);
    assert_eq!(management["network_type"], "management");
    assert_eq!(management["subnets"][0]["dhcp_enabled"], false);

    inventory.ports = ports.into_iter().rev().collect();
    assert_eq!(document(&inventory), Ok(whole), "the order of a listing is no change");
    assert!(
        document(&Inventory { floating_ips: Default::default(), ..inventory.clone() }).is_err()
    );

    // It takes two sweeps to remove a lease or a floating IP.
    let draft =
        |inventory: &Inventory| resolve::resolve(inventory, &spec, None).0.document.unwrap();
    let mut partial = Inventory {
        ports: view.ports.iter().map(|port| Port::clone(port)).collect(),
        floating_ips: Default::default(),
        ..inventory.clone()
    };
    partial.add_floating_ips(parse(json!([floating("another")])));
    let after = |previous: &Inventory| {
        let mut document = draft(&partial);
        document.keep_from(&draft(previous));
        render(&document)
    };
    assert_eq!(Ok(after(&inventory)), document(&inventory));
    assert_eq!(Ok(after(&partial)), document(&partial));
    assert_eq!(after(&partial)["floating_ips"], json!([]));

    // A new floating IP does not stand for one that is missing.
    let another = json!({
        "id": "", "router_id": "nr", "floating_ip_address": "192.0.2.21", "fixed_ip_address": "10.0.0.8",
    });
    let mut changed = partial.clone();
    changed.add_floating_ips(vec![parse(another)]);
    let mut both = draft(&changed);
    both.keep_from(&draft(&inventory));
    assert_eq!(render(&both)["floating_ips"].as_array().unwrap().len(), 2);

    // What both sweeps have is there once.
    let mut steady = draft(&inventory);
    steady.keep_from(&draft(&inventory));
    assert_eq!(Ok(render(&steady)), document(&inventory));

    inventory.subnets.get_mut("lan").unwrap().enable_dhcp = false;
    let leases = &document(&inventory).unwrap()["networks"][1]["allocations"];
    assert_eq!(leases[0]["ip_addresses"], json!({"10.0.0.7": false}));

    // Only the linux driver serves port forwardings, and only those that have ports.
    let forwarded = |protocol: &str| {
        let mut inventory = Inventory { floating_ips: Default::default(), ..inventory.clone() };
        inventory.add_floating_ips(parse(json!([{
            "id": "", "router_id": "nr", "floating_ip_address": "192.0.2.20",
            "port_forwardings": [{"protocol": protocol, "internal_ip_address": "10.0.0.7", "external_port_range": "80:81", "internal_port": 8}],
        }])));
        inventory
    };
    assert!(draft(&forwarded("tcp")).lacks_forwardings);
    let mut linux = spec.clone();
    Arc::make_mut(&mut linux.policy).guest.as_mut().unwrap().driver =
        Driver::Linux(config::Shell::Command(Vec::new()));
    let served = |protocol| {
        let document = resolve::resolve(&forwarded(protocol), &linux, None).0.document.unwrap();
        (
            document.forwardings.first().map(|it| (it.outer_ports, it.inner_ports)),
            document.lacks_forwardings,
        )
    };
    assert_eq!([served("tcp"), served("icmp")], [(Some(((80, 81), (8, 8))), false), (None, true)]);

    inventory.subnets.get_mut("oob").unwrap().gateway_ip = Some("fd00::1; echo".into());
    assert!(document(&inventory).unwrap_err().unwrap().contains("where an address belongs"));
    inventory.subnets.remove("oob");
    assert_eq!(document(&inventory), Err(Some("subnet oob cannot be read".into())));
}

#[test]
fn tags_give_a_router_its_name_its_ports_and_its_pair() {
    let it = crate::routers::rules::resolve::declared_by(
        "t",
        &Router::default(),
        "edge",
        &["pointsman-pair:p".into()],
    );
    let found = (it.name.as_str(), it.server.as_str(), it.source, it.pair.as_deref());
    assert_eq!(found, ("edge", "edge", Source::Tag("t:edge".into()), Some("p")));
}

#[test]
fn unknown_is_not_missing_a_tag_that_no_port_has_is_a_gap() {
    let mut scene = Scene::new().dropping(port("wan", "vm"), PortStatus::Working);
    scene.spec.source = Source::Tag("slip".into());
    let inventory = Inventory { servers: [server()].into_iter().collect(), ..Inventory::default() };
    scene.goal = resolve::resolve(&inventory, &scene.spec, None).0;
    scene.rests(State::Blocked, "no port has the tag slip");
}

#[test]
fn good_news_is_true_a_push_counts_only_once_the_guest_has_the_addresses() {
    let mut scene = Scene::new().guest_sees(&["mgmt"]).pushing();
    let holding = |addresses: Vec<String>| Guest::Sees {
        nics: vec![Nic { mac: "mac-mgmt".into(), name: None, addresses: Some(addresses) }],
        boot: None,
        linux: None,
    };
    scene.view.guest = holding(Vec::new());
    // The first push of a document is not counted against it.
    for _ in 0..=scene.settings.max_replugs {
        assert_eq!(scene.call(Ok(Receipt::default())).name(), "push");
    }
    scene.rests(State::Cooldown, "does not keep the addresses");
    scene.view.guest = holding(vec!["10.0.0.5/8".into()]);
    scene.rests(State::Configured, "");

    // After a restart, one sweep is not enough to change what the guest has.
    scene.spec.name = "renamed".into();
    scene.pushing().rests(State::ConfigureVm, "waiting for the next sweep");
}

#[test]
fn unknown_is_not_missing_an_unreadable_port_stops_its_own_router_and_no_other() {
    use crate::routers::rules::{inventory::Inventory, resolve::resolve};
    let spec = crate::config::Router { server: "edge".into(), ..Default::default() };
    for (device, refusal) in [(server().id, Some("odd")), ("another".into(), None)] {
        let inventory = Inventory {
            servers: [server()].into_iter().collect(),
            odd: [(device, "odd".into())].into(),
            ..Inventory::default()
        };
        assert_eq!(resolve(&inventory, &spec, None).0.refusal.as_deref(), refusal);
    }
}
