//! Where the expected ports come from, and what happens when that is unclear.

use std::fs;

use serde_json::{Value, json};

use super::rig::{Rig, Watch, declare, declare_all};
use crate::support::{Agent, Router, Rule, text, wait_for};

#[test]
fn a_file_in_conf_d_declares_a_router() {
    let (rig, [router]) = Rig::new();
    let [first, second] = &router.ports;
    let (agent, file) = (rig.start(""), format!("conf.d/{}.toml", router.name));
    for (port, left) in [(first, second), (second, first)] {
        agent.write(&file, &format!("server = '{}'\nports = ['{}']", router.server_id, port.id));
        agent.reload(&rig.config(""));
        agent.when(&router, |it| it["state"] == "configured" && it["macs_found"][0] == port.mac);
        assert_eq!([port, left].map(|port| rig.holder(port)), [&router.server_id, ""]);
    }
    let methods: Vec<_> = rig.changes().iter().map(|it| it[..4].to_owned()).collect();
    assert_eq!(methods, ["POST", "DELE", "POST"], "a detach comes before an attach");
    fs::remove_file(agent.path(&file)).unwrap();
    agent.reload(&rig.config(""));
    assert_eq!(agent.json("router list"), json!([]));
}

#[test]
fn tags_declare_a_router_and_its_ports() {
    let (rig, [router]) = Rig::new();
    let ([first, second], tag) = (&router.ports, format!("t{}", fastrand::u32(..)));
    let agent = rig.start(&format!("discover_tag = '{tag}'"));
    let on_server = format!("/servers/{}/tags/{tag}", router.server_id);
    let on_port = |id| format!("/v2.0/ports/{id}/tags/{tag}:{}", router.name);
    for path in [&on_port(&first.id), &on_server] {
        rig.by_hand("PUT", path, Value::Null);
    }
    agent.settles(&router, 2);
    rig.by_hand("PUT", &on_port(&second.id), Value::Null);
    rig.by_hand("DELETE", &on_port(&first.id), Value::Null);
    agent
        .when(&router, |it| it["state"] == "configured" && it["macs_found"] == json!([second.mac]));
    assert_eq!([first, second].map(|port| rig.holder(port)), ["", &router.server_id]);

    rig.nova.set_rule(|request| match request.path.starts_with("/servers/detail") {
        true => Rule::Answer(200, json!({"servers": []})),
        false => Rule::Pass,
    });
    agent.idle();
    assert_eq!(agent.show(&router)["state"], "configured", "an empty list drops no router");
    rig.nova.set_rule(|_| Rule::Pass);
    rig.by_hand("DELETE", &on_server, Value::Null);
    agent.until("router list", |all| *all == json!([]));
    agent.run("status --check").exits(1).says("no router is managed");
    assert_eq!((rig.holder(second), rig.changes().len()), (router.server_id.clone(), 3));
}

#[test]
fn good_news_is_true_a_tagged_router_whose_vm_is_deleted_stays_listed_after_a_restart() {
    let (rig, [router]) = Rig::new();
    let tag = format!("t{}", fastrand::u32(..));
    let mut agent = rig.start(&format!("discover_tag = '{tag}'"));
    let on_port = format!("/v2.0/ports/{}/tags/{tag}:{}", router.ports[0].id, router.name);
    rig.by_hand("PUT", &on_port, Value::Null);
    rig.by_hand("PUT", &format!("/servers/{}/tags/{tag}", router.server_id), Value::Null);
    agent.settles(&router, 2);
    rig.delete_server(&router.server_id);
    agent.crash();
    agent.await_sweeps("routers", 2);
    agent.run("status --check").exits(1).says(&router.name);
}

#[test]
fn good_news_is_true_a_restart_under_another_login_keeps_the_tagged_routers_and_no_others() {
    let (rig, [kept, untagged]) = Rig::new();
    let tag = format!("t{}", fastrand::u32(..));
    let on_server = |router: &Router| format!("/servers/{}/tags/{tag}", router.server_id);
    let mut agent = rig.start(&format!("discover_tag = '{tag}'"));
    for router in [&kept, &untagged] {
        let on_port = format!("/v2.0/ports/{}/tags/{tag}:{}", router.ports[0].id, router.name);
        rig.by_hand("PUT", &on_port, Value::Null);
        rig.by_hand("PUT", &on_server(router), Value::Null);
        agent.settles(router, 2);
    }
    rig.by_hand("DELETE", &on_server(&untagged), Value::Null);
    agent.until("router list", |all| all.as_array().unwrap().len() == 1);

    agent.configure(&rig.config(&format!("cloud = 'other'\ndiscover_tag = '{tag}'")));
    agent.crash();
    let listed = agent.until("router list", |all| all[0]["state"] == "blocked");
    assert_eq!((listed.as_array().unwrap().len(), text(&listed[0]["name"])), (1, &*kept.name));
}

#[test]
#[ignore = "needs the real lab"]
fn a_neutron_router_declares_ports_that_are_made_found_again_and_deleted() {
    let (rig, [router]) = Rig::new();
    let create = |kind: &str, fields: Value| {
        let made = rig.admin("network", "POST", &format!("/v2.0/{kind}s"), json!({kind: fields}));
        text(&made[kind]["id"]).to_owned()
    };
    let project = rig.server(&router.server_id)["tenant_id"].take();
    let outside = create("network", json!({"router:external": true}));
    create("subnet", json!({"network_id": outside, "cidr": "192.0.2.0/24", "ip_version": 4}));
    let inside = create("network", json!({"project_id": project}));
    let subnet = json!({"network_id": inside, "cidr": "10.9.0.0/24", "ip_version": 4});
    let subnet = json!({"subnet_id": create("subnet", subnet)});
    let tenant = create("port", json!({"network_id": inside, "project_id": project}));
    let gateway = json!({"network_id": outside});
    let id = create("router", json!({"project_id": project, "external_gateway_info": gateway}));
    let edit = |rest, body| rig.admin("network", "PUT", &format!("/v2.0/routers/{id}{rest}"), body);
    let own_ports = || {
        let path = format!("/v2.0/ports?description=made+by+pointsman+for+{}", router.name);
        rig.admin("network", "GET", &path, Value::Null)["ports"].as_array().unwrap().clone()
    };

    // The first port is made, and the agent never hears of it.
    rig.neutron.set_rule(|it| if it.method == "POST" { Rule::DropReply } else { Rule::Pass });
    let mut agent = rig.start(&format!(
        "cloud = 'admin'\nmax_replugs = 5\n[[router]]\nname = '{}'\nproject = 'routers'\nneutron_router = '{id}'
         management_port = '{}'
         guest = {{ driver = 'command', observe = {:?}, push = true, configure = ['tee', 'pushed'] }}",
        router.name,
        router.management.id,
        rig.guest_command(),
    ));
    agent.settles(&router, 2);
    agent.crash();
    let interface = edit("/add_router_interface", subnet.clone())["port_id"].take();
    create(
        "floatingip",
        json!({"floating_network_id": outside, "port_id": tenant, "project_id": project}),
    );
    agent.settles(&router, 3);
    assert_eq!(own_ports().iter().map(|it| &it["project_id"]).collect::<Vec<_>>(), [&project; 2]);
    let document = wait_for("the whole document", || {
        let document: Value = serde_json::from_slice(&fs::read(agent.path("pushed")).ok()?).ok()?;
        Some(document)
            .filter(|it| it["floating_ips"][0].is_object() && it["networks"][2].is_object())
    });
    let networks = document["networks"].as_array().unwrap();
    let internal = networks.iter().find(|it| it["network_type"] == "internal").unwrap();
    assert_eq!(document["default_v4_gateway"], "192.0.2.1");
    assert_eq!(internal["interface"]["addresses"], json!(["10.9.0.1/24"]));
    assert_eq!(internal["allocations"][0]["mac_address"], rig.port(&tenant)["mac_address"]);

    let bind = |host| {
        let path = format!("/v2.0/ports/{}", text(&interface));
        rig.admin("network", "PUT", &path, json!({"port": {"binding:host_id": host}}))
    };
    bind("elsewhere");
    agent.reaches_for(&router, "blocked", "another back end serves");
    let floating = format!("/v2.0/floatingips?router_id={id}");
    let floating = rig.admin("network", "GET", &floating, Value::Null)["floatingips"][0].take();
    rig.admin(
        "network",
        "DELETE",
        &format!("/v2.0/floatingips/{}", text(&floating["id"])),
        Value::Null,
    );
    edit("/remove_router_interface", subnet);
    edit("", json!({"router": {"external_gateway_info": {}}}));
    agent.settles(&router, 1);
    wait_for("the agent's ports to go", || own_ports().is_empty().then_some(()));
    assert_eq!([rig.sent("POST", "/v2.0/ports"), rig.sent("DELETE", "/v2.0/ports")], [2, 2]);
}

#[test]
fn no_harm_unasked_ambiguous_names_and_double_claims_are_refused() {
    let (rig, [left, right]) = Rig::new();
    let ([twin, shared], [other_twin, _]) = (&left.ports, &right.ports);
    let (clouds, twice) =
        (rig.clouds_yaml(), declare(&left, &[shared]) + &declare(&right, &[shared]));
    let agent =
        Agent::new(&format!("clouds_file = {clouds:?}\n[routers]\ncloud = 'routers'{twice}"));
    agent.run("check").exits(78).says("remove it from one");

    rig.edit_port(other_twin, json!({"name": twin.name}));
    let by_id = format!("[[router]]\nname = '{}'\nports = ['{}']", right.name, shared.id);
    let agent = rig.start(&(declare(&left, &[twin, shared]) + &by_id));
    agent.run("check").exits(1).says("ambiguous").says(&twin.id).says(&other_twin.id);
    agent.reaches_for(&left, "blocked", "ambiguous");
    agent.reaches_for(&right, "blocked", &format!("claimed by {} and {}", left.name, right.name));
    rig.assert_untouched();
}

#[test]
fn no_harm_unasked_a_mass_detach_waits_for_approval() {
    let (rig, routers) = Rig::new::<2>();
    let config = |routers: String| rig.config(&format!("max_detach_routers = 1{routers}"));
    let mut agent = Agent::start(&config(declare_all(&routers)));
    routers.iter().for_each(|router| drop(agent.settles(router, 2)));

    let emptied = config(routers.iter().map(|router| declare(router, &[])).collect());
    agent.configure(&emptied);
    let preview = agent.json("check");
    for (index, router) in routers.iter().enumerate() {
        assert_eq!(preview["routers"][index]["unapproved_detaches"], json!([router.ports[0].name]));
    }
    agent.reload(&emptied);
    routers.iter().for_each(|router| drop(agent.reaches_for(router, "blocked", "approval")));
    agent.run(&format!("router approve {} --wait", routers[0].name)).exits(0);
    agent.crash();
    agent.idle();
    assert_eq!(rig.sent("DELETE", ""), 1, "the rest is no more approved for being fewer");
    agent.run("router approve --all --wait").exits(0);
    assert_eq!(routers.each_ref().map(|router| rig.holder(&router.ports[0])), ["", ""]);
}

#[test]
fn routers_in_two_projects_are_kept_by_their_own_clouds_or_by_one_admin() {
    let (rig, [ours]) = Rig::new();
    let theirs = rig.seed_as("other", 1).remove(0);
    let agent = rig.start(&(declare_all([&ours, &theirs]) + "cloud = 'other'"));
    let whole = |router: &Router| declare(router, &router.ports.each_ref());
    [&ours, &theirs].into_iter().for_each(|router| drop(agent.settles(router, 2)));
    let settings = "cloud = 'admin'\nprojects = ['routers', 'other']";
    agent.reload(&rig.config(&format!("{settings}{}{}", whole(&ours), whole(&theirs))));
    for router in [&ours, &theirs] {
        agent.settles(router, 3);
        assert_eq!(rig.guest(&router.server_id).macs.len(), 3);
    }
}
