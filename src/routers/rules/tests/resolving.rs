//! From names to ids, and from those to the guest's document.

use super::*;
use crate::routers::rules::document::Document;

/// The server `vm` with four ports, each on the network of its name, and a port of another project.
fn inventory() -> Inventory {
    let networks = ["lan", "wan", "oob", "dmz"];
    let on = |(index, id): (usize, &str)| Port {
        name: format!("{id}-port"),
        network_id: id.into(),
        fixed_ips: parse(json!([{"subnet_id": id, "ip_address": format!("10.{index}.0.1")}])),
        tags: if id == "dmz" { vec!["pointsman-management".into()] } else { vec!["other".into()] },
        ..port(id, if id == "dmz" { "" } else { "vm" })
    };
    let theirs = Port { name: "lan-port".into(), project: "theirs".into(), ..port("foreign", "") };
    let network = |id| {
        parse(
            json!({"id": id, "name": id, "mtu": 0, "router:external": id == "wan", "admin_state_up": id != "lan"}),
        )
    };
    let mut inventory = Inventory {
        servers: [server()].into_iter().collect(),
        ports: networks.into_iter().enumerate().map(on).chain([theirs]).collect(),
        networks: networks.into_iter().map(network).collect(),
        ..Inventory::default()
    };
    for (index, id) in networks.into_iter().enumerate() {
        let gateway = format!("10.{index}.0.{}", if id == "lan" { 1 } else { 254 });
        let cidr = format!("10.{index}.0.0/24");
        inventory.add_subnets(parse(json!([{"id": id, "network_id": id, "cidr": cidr, "gateway_ip": gateway, "enable_dhcp": false}])));
    }
    inventory
}

fn listing(ports: &[&str]) -> Router {
    Router {
        source: Source::List(ports.iter().copied().map(Into::into).collect()),
        ..Scene::new().spec
    }
}

fn slots(goal: &Goal) -> Vec<&str> {
    goal.slots.iter().filter_map(Slot::port).collect()
}

#[test]
fn a_name_stands_for_a_port_of_the_routers_project_and_the_management_port_comes_first() {
    let mut by_network = listing(&["lan"]);
    Arc::make_mut(&mut by_network.policy).management_network = Some("oob".into());
    let with_wan = |wan: &str| Router { wan: Some(wan.into()), ..listing(&["lan"]) };
    for (spec, expected, management, gaps) in [
        (listing(&["lan-port", "foreign"]), &["lan", "foreign"][..], None, 0),
        (listing(&["lan", "dmz"]), &["dmz", "lan"], Some("dmz"), 0),
        (by_network, &["oob", "lan"], Some("oob"), 0),
        (with_wan("lan"), &["lan"], None, 0),
        (with_wan("wan"), &["lan"], None, 1),
    ] {
        let (goal, view) = resolve::resolve(&inventory(), &spec, None);
        assert_eq!(
            (&*slots(&goal), goal.management.as_deref(), goal.gaps.len()),
            (expected, management, gaps)
        );
        assert_eq!(view.server_id(), Some("vm"));
        assert_eq!(goal.disabled_networks.keys().collect::<Vec<_>>(), ["lan"]);
    }
}

#[test]
fn no_harm_unasked_a_servers_name_has_to_be_unique_in_the_routers_project() {
    let namesake = Server { id: "vm2".into(), project: "theirs".into(), ..server() };
    let servers = [server(), namesake].into_iter().collect();
    let inventory =
        Inventory { servers, projects: [("them".into(), "theirs".into())].into(), ..inventory() };
    let resolve =
        |project| resolve::resolve(&inventory, &Router { project, ..listing(&[]) }, None).0;
    assert_eq!(resolve(None).refusal.unwrap(), "server name edge is ambiguous: vm, vm2; use an id");
    assert_eq!(resolve(Some("them".into())).server.unwrap(), "vm2");
}

#[test]
fn unknown_is_not_missing_a_list_misses_a_server_that_ports_still_name() {
    let partial = Inventory { servers: Default::default(), ..inventory() };
    assert_eq!(
        [partial.misses("vm"), partial.misses("gone"), inventory().misses("vm")],
        [true, false, false]
    );
    assert_eq!([partial.servers.is_empty(), partial.ports.is_empty()], [true, false]);
}

#[test]
fn no_harm_unasked_what_two_routers_claim_goes_to_neither() {
    for (contested, expected, is_refused) in
        [("wan", &["lan"][..], false), ("vm", &["lan", "wan"], true)]
    {
        let (mut goal, _) = resolve::resolve(&inventory(), &listing(&["lan", "wan"]), None);
        goal.drop_contested(&[(contested.into(), vec!["a".into(), "b".into()])].into());
        assert_eq!((&*slots(&goal), goal.refusal.is_some()), (expected, is_refused));
    }
}

#[test]
fn of_two_ports_that_we_made_for_a_network_the_attached_one_fills_its_slot() {
    let own =
        |id, device| Port { description: Some(format!("{MADE_FOR}edge")), ..port(id, device) };
    let view = Scene::new().with(own("a", "")).with(own("b", "vm")).view;
    assert_eq!(Slot::Network(String::new()).filled_by("edge", &view).unwrap().id, "b");
    assert!(!Goal::default().is_management(&Slot::Network(String::new())));
}

#[test]
fn a_linux_guests_document_names_its_wan_its_nat_and_the_gateways_that_are_not_its_own() {
    for (wan, nat, behind_nat, foreign) in [
        (None, None, &["wan"][..], &["10.2.0.254"][..]),
        (None, Some(false), &[], &["10.2.0.254"]),
        (Some("oob"), Some(true), &["oob"], &[]),
    ] {
        let mut spec =
            Router { wan: wan.map(Into::into), nat, ..listing(&["lan", "wan", "oob", "dmz"]) };
        let driver = Driver::Linux(config::Shell::Command(Vec::new()));
        Arc::make_mut(&mut spec.policy).guest =
            Some(GuestDriver { driver, push: true, timeout: Duration::ZERO });
        let (goal, _) = resolve::resolve(&inventory(), &spec, None);
        let document = goal.document.as_ref().unwrap();
        let mut hidden = slots(&goal);
        hidden.retain(|id| document.hides_sources_behind(id));
        assert_eq!(hidden, behind_nat);
        assert_eq!(Vec::from_iter(document.foreign_gateways().map(|it| it.to_string())), foreign);
        assert!(document.networks[0].is_management());
        assert!(goal.is_management(&Slot::Port("dmz".into())));
        assert_eq!(document.nat, nat);
        assert_eq!(document.networks[0].mtu, None, "zero stands for no MTU");
    }
}

#[test]
fn unknown_is_not_missing_a_document_that_lacks_an_address_of_the_neutron_router_is_partial() {
    let mut document = Scene::new().guest_sees(&[]).pushing().goal.document.unwrap();
    for (device, owner, address, lacks) in [
        ("nr", "network:router_interface", "10.0.0.5/24", false),
        ("nr", "network:router_interface", "10.0.0.6/24", true),
        ("another", "network:router_interface", "10.0.0.6/24", false),
        ("nr", "network:dhcp", "10.0.0.6/24", false),
    ] {
        let view =
            Scene::new().with(Port { device_owner: owner.into(), ..port("leg", device) }).view;
        document.networks[0].addresses = vec![address.parse().unwrap()];
        assert_eq!(document.lacks_an_address_of("nr", &view), lacks, "{device} {owner}");
    }
}

#[test]
fn a_push_is_repeated_after_a_boot_or_a_replug_and_a_sweep_only_asks_whether_there_was_one() {
    let mut pushed = Scene::new().guest_sees(&["mgmt"]).pushing();
    pushed.call(Ok(Receipt::default()));
    let mut refused = Scene::new().guest_sees(&["mgmt"]).pushing();
    refused.call(refusal(400, "no"));
    assert!(matches!(refused.step(), Next::Call(Change::Push { .. })));

    for (action, failed, is_repeated) in [
        ("reboot", false, true),
        ("attach_interface", false, true),
        ("attach_interface", true, false),
        ("lock", false, false),
    ] {
        let mut scene = pushed.clone();
        scene.log(action, failed);
        assert_eq!(matches!(scene.step(), Next::Call(_)), is_repeated, "{action}");
    }
    pushed.view.actions = None;
    pushed.rests(State::Configured, "");
    assert!(!pushed.record.pushed.as_ref().unwrap().applied, "this guest reports no addresses");
    assert_eq!(
        pushed.clone().with(Port { revision_number: 8, ..port("mgmt", "vm") }).step(),
        Next::Read
    );
    pushed.view.server = Some(Server { updated: Some(pushed.now), ..server() }.into());
    assert_eq!(pushed.step(), Next::Read);
}

#[test]
fn no_endless_loop_only_another_document_that_two_sweeps_show_ends_a_cooldown_of_pushes() {
    let mut scene = Scene::new().guest_sees(&["mgmt"]).pushing();
    scene.call(Ok(Receipt::default()));
    scene.log("reboot", false);
    for _ in 0..scene.settings.max_replugs {
        scene.call(refusal(400, "no"));
    }
    for _ in 0..2 {
        scene.rests(State::Cooldown, "no");
    }
    scene.spec.name = "renamed".into();
    let mut scene = scene.pushing();
    let document = scene.goal.document.as_mut().unwrap();
    document.keep_from(&document.clone());
    assert!(matches!(scene.step(), Next::Call(Change::Push { .. })));
}

#[test]
fn unknown_is_not_missing_a_gateway_whose_port_is_hidden_from_the_login_is_a_gap() {
    let spec = Router { source: Source::NeutronRouter("nr".into()), ..Scene::new().spec };
    let gaps = |gateway: Value, owner: &str| {
        let interface =
            Port { device_owner: owner.into(), status: "DOWN".into(), ..port("p", "nr") };
        let router = parse(json!({"id": "nr", "name": "", "external_gateway_info": gateway}));
        let inventory = Inventory {
            routers: [router].into_iter().collect(),
            ports: [interface].into_iter().collect(),
            ..inventory()
        };
        resolve::resolve(&inventory, &spec, None).0.gaps.len()
    };
    assert_eq!(gaps(json!({}), "network:router_interface"), 1);
    assert_eq!(gaps(json!({}), "network:router_gateway"), 0);
    assert_eq!(gaps(Value::Null, "network:router_interface"), 0);
}

fn linux_document(inventory: &Inventory, mut spec: Router) -> Document {
    let driver = Driver::Linux(config::Shell::Command(Vec::new()));
    Arc::make_mut(&mut spec.policy).guest =
        Some(GuestDriver { driver, push: true, timeout: Duration::ZERO });
    *resolve::resolve(inventory, &spec, None).0.document.unwrap()
}

#[test]
fn good_news_is_true_a_lans_gateway_address_is_vacant_unless_some_port_may_have_it() {
    let vacant = |other: Option<Value>, pair: Option<&str>| {
        let mut inventory = inventory();
        let other = other.map(|fields| {
            let (fixed_ips, allowed_address_pairs) = parse(fields);
            Port { network_id: "oob".into(), fixed_ips, allowed_address_pairs, ..port("other", "") }
        });
        inventory.ports.load(|take| other.into_iter().for_each(take));
        let spec = Router { pair: pair.map(Into::into), ..listing(&["lan", "wan", "oob", "dmz"]) };
        let document = linux_document(&inventory, spec);
        assert_eq!(document.is_paired, pair.is_some());
        let gateways = document.networks.iter().flat_map(|network| &network.vacant_gateways);
        Vec::from_iter(gateways.map(ToString::to_string)).join(" ")
    };
    assert_eq!(vacant(None, None), "10.2.0.254");
    assert_eq!(vacant(None, Some("edge")), "");
    assert_eq!(
        vacant(Some(json!([[{"subnet_id": "oob", "ip_address": "10.2.0.254"}], null])), None),
        ""
    );
    assert_eq!(vacant(Some(json!([[], [{"ip_address": "10.2.0.254/32"}]])), None), "");
}

#[test]
fn a_management_port_is_the_wan_only_if_it_is_the_one_external_port() {
    for (ports, management, wans) in [
        (&["lan", "wan"][..], "wan", &["wan"][..]),
        (&["lan", "oob"], "oob", &[]),
        (&["wan", "oob"], "oob", &["wan"]),
    ] {
        let spec = Router {
            management_port: Some(management.into()),
            address: Some("10.9.0.1".into()),
            ..listing(ports)
        };
        let document = linux_document(&inventory(), spec);
        let found = document.networks.iter().filter(|network| network.is_wan);
        assert_eq!(Vec::from_iter(found.map(|network| &*network.id)), wans);
        assert_eq!(
            (document.management_address, document.is_disabled),
            (Some([10, 9, 0, 1].into()), false)
        );
    }
}
