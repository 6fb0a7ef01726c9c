//! What the agent relies on in OpenStack. Each case runs unchanged against the simulator and the
//! real services; where they differ, the simulator is wrong.

use std::process::Command;

use serde_json::Value::Null;
use serde_json::{Value, json};

use crate::support::http::{self, success};
use crate::support::{Cloud, Ironic, Options, Port, Proxy, Router, Rule, text, wait_for};

#[track_caller]
fn refused((status, body): (u16, Value), expected: u16, words: &str) {
    assert!(status == expected && body.to_string().contains(words), "{status}: {body}");
}

/// One field of each item in a list.
fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| text(&item[field])).collect()
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

#[test]
fn ironic_versions_logins_and_lists() {
    let ironic = Ironic::start(Options { max_limit: 3, http_basic: true, ..Options::default() });
    let names = ironic.seed(4);
    let get = |path: &str| ironic.call("GET", path, Null);
    let anonymous = |path| http::send("GET", &format!("{}{path}", ironic.url()), &[], &Null);
    assert_eq!(anonymous("/").body["default_version"]["version"], "1.115");
    assert_eq!(anonymous("/v1/nodes").body["error"]["code"], 401);
    assert_eq!(ironic.send("1.999", "GET", "/v1/nodes", &Null).status, 406);
    let answer = ironic.send("1.49", "GET", "/v1/nodes/node-0000", &Null);
    assert_eq!(answer.header("x-openstack-ironic-api-version"), "1.49");
    assert!(answer.header("x-openstack-request-id").starts_with("req-"));
    assert!(answer.header("date").ends_with(" GMT"));
    assert_eq!(answer.body["conductor"], "lab-conductor");
    assert_eq!(answer.body["provision_updated_at"], Null);
    assert_eq!(column(&get("/v1/conductors").1["conductors"], "hostname"), ["lab-conductor"]);
    let missing: Value = text(&get("/v1/nodes/x").1["error_message"]).parse().unwrap();
    assert_eq!(missing["faultstring"], "Node x could not be found.");

    let page = success(get("/v1/nodes?fields=uuid,name&limit=50"));
    assert_eq!(column(&page["nodes"], "name"), names[..3]);
    let marker = format!("marker={}", text(&page["nodes"][2]["uuid"]));
    assert!(text(&page["next"]).contains(&marker));
    let last = success(get(&format!("/v1/nodes?fields=uuid,name&{marker}")));
    assert_eq!((column(&last["nodes"], "name"), &last["next"]), (vec![&*names[3]], &Null));
    assert_eq!(ironic.call("DELETE", "/v1/nodes/node-0002", Null).0, 204);
    assert_eq!(get(&format!("/v1/nodes?{marker}")).0, 404);
    assert_eq!(get("/v1/nodes?limit=0").0, 400);
    assert_eq!(get("/v1/nodes?fields=uuid,conductor").0, 500);
    assert_eq!(get("/v1/nodes?fields=uuid,updated_at").0, 400);
    assert_eq!(get("/v1/nodes/node-0000?fields=uuid,updated_at").0, 400);
    assert!(success(get("/v1/nodes/node-0000")).get("updated_at").is_some());

    for name in [&names[3], &names[0]] {
        success(ironic.provision(name, "manage"));
        ironic.wait_state(name, "manageable");
    }
    let moved = success(get("/v1/nodes?sort_key=provision_updated_at&sort_dir=desc"));
    assert_eq!(column(&moved["nodes"], "name"), ["node-0000", "node-0003", "node-0001"]);
    assert_eq!(column(&get("/v1/nodes?provision_state=available").1["nodes"], "name"), names[1..2]);
}

#[test]
fn ironic_state_paths_and_refusals() {
    let ironic = Ironic::start(Options { deploy_delay: 1, ..Options::default() });
    let name = &ironic.seed(1)[0];
    let call = |method, rest, body| ironic.call(method, &format!("/v1/nodes/{name}{rest}"), body);
    let progress = || {
        let node = ironic.node(name);
        json!([node["provision_state"], node["target_provision_state"], node["reservation"]])
    };
    refused(ironic.provision(name, "deleted"), 400, "can not be performed on node");
    assert_eq!(call("PUT", "/maintenance", json!({"reason": "test"})).0, 202);
    refused(ironic.provision(name, "active"), 400, "because it's in maintenance mode");
    assert_eq!(call("DELETE", "/maintenance", Null).0, 202);

    assert_eq!(ironic.provision(name, "active"), (202, Null));
    assert_eq!(progress(), json!(["deploying", "active", "lab-conductor"]));
    refused(ironic.provision(name, "active"), 409, "is locked by host");
    let patch = json!([{"op": "add", "path": "/extra/a", "value": "b"}]);
    refused(call("PATCH", "", patch), 409, "while a state transition");
    let active = ironic.wait_state(name, "active");
    assert_eq!(active["target_provision_state"], Null);
    refused(call("DELETE", "", Null), 409, "Can not delete node");
    ironic.patch(name, "/protected", true);
    refused(ironic.provision(name, "deleted"), 403, "is protected and cannot be");
    ironic.patch(name, "/protected", false);

    assert_eq!(call("PUT", "/states/power", json!({"target": "power off"})).0, 202);
    let off = ironic.wait_state(name, "active");
    assert_eq!((&off["power_state"], &off["target_power_state"]), (&json!("power off"), &Null));
    assert_eq!(off["provision_updated_at"], active["provision_updated_at"]);

    success(ironic.provision(name, "deleted"));
    assert_eq!(progress(), json!(["deleting", "available", "lab-conductor"]));
    assert_eq!(ironic.wait_state(name, "available")["instance_info"], json!({}));
}

#[test]
fn ironic_waits_and_failures() {
    let ironic = Ironic::start(Options::default());
    let name = &ironic.seed(1)[0];
    for (fault, verb, state, target) in [
        (Some(("deploy", "wait")), "active", "wait call-back", Some("active")),
        (None, "abort", "deploy failed", Some("active")),
        (Some(("deploy", "fail")), "active", "deploy failed", Some("active")),
        (Some(("undeploy", "fail")), "deleted", "error", None),
        (Some(("undeploy", "")), "deleted", "available", None),
        (Some(("clean", "wait")), "manage", "manageable", None),
        (None, "provide", "clean wait", Some("available")),
        (None, "abort", "clean failed", Some("available")),
        (None, "manage", "manageable", None),
        (Some(("clean", "fail")), "provide", "clean failed", Some("available")),
        (None, "manage", "manageable", None),
        (Some(("inspect", "wait")), "inspect", "inspect wait", Some("manageable")),
        (None, "abort", "inspect failed", Some("manageable")),
        (Some(("inspect", "")), "inspect", "manageable", None),
        (None, "adopt", "active", None),
    ] {
        if let Some((step, fault)) = fault {
            ironic.patch(name, &format!("/driver_info/lab_{step}"), fault);
        }
        success(ironic.provision(name, verb));
        let node = ironic.wait_state(name, state);
        assert_eq!(node["target_provision_state"], json!(target), "{verb} to {state}");
        assert_eq!(node["maintenance"], false, "{verb} to {state}");
        assert!(!state.ends_with("failed") || node["last_error"].is_string(), "{verb} to {state}");
    }
}

#[test]
fn ironic_jams_and_a_restart_heals_eight_nodes() {
    let ironic = Ironic::start(Options { workers: 40, deploy_delay: 60, ..Options::default() });
    let names = ironic.seed(45);
    let accepted =
        names.iter().take_while(|name| ironic.provision(name, "active").0 == 202).count();
    assert!((25..=40).contains(&accepted), "{accepted} accepted");
    refused(ironic.provision(&names[44], "active"), 503, "lack of free conductor workers");
    let node = ironic.wait_state(&names[44], "available");
    assert_eq!(node["last_error"], "No free conductor workers available");
    assert!(node["provision_updated_at"].is_string());

    let count = |state| {
        let (_, page) = ironic.call("GET", &format!("/v1/nodes?provision_state={state}"), Null);
        page["nodes"].as_array().unwrap().len()
    };
    ironic.kill();
    ironic.start_again();
    assert_eq!((count("deploy%20failed"), count("deploying")), (8, accepted - 8));
    let restart = ironic.restart_command();
    assert!(Command::new(&restart[0]).args(&restart[1..]).status().unwrap().success());
    assert_eq!((count("deploy%20failed"), count("deploying")), (16, accepted - 16));
    let stranded = names.iter().find(|name| ironic.node(name)["provision_state"] == "deploying");
    refused(ironic.provision(stranded.unwrap(), "deleted"), 400, "can not be performed on node");
    assert_eq!(ironic.provision(&names[44], "active").0, 202);
}

#[test]
fn keystone_logins() {
    let cloud = Cloud::start();
    assert_eq!(cloud.login("routers", "wrong").body["error"]["code"], 401);
    let login = cloud.login("routers", cloud.password("routers"));
    let token = &login.body["token"];
    assert!(login.status == 201 && text(&token["expires_at"]).ends_with('Z'));
    for service in ["compute", "network"] {
        let entry = token["catalog"].as_array().unwrap().iter().find(|it| it["type"] == service);
        assert!(column(&entry.unwrap()["endpoints"], "url").contains(&cloud.url(service)));
    }
    let url = format!("{}/servers", cloud.url("compute"));
    assert_eq!(http::send("GET", &url, &[("x-auth-token", "stale")], &Null).status, 401);

    let path = format!("/users/{}/application_credentials", text(&token["user"]["id"]));
    let body = json!({"application_credential": {"name": fastrand::u64(..).to_string()}});
    let made = &success(cloud.call("routers", "identity", "POST", &path, body));
    let Value::Object(made) = &made["application_credential"] else { panic!("{made}") };
    let (id, secret) = (text(&made["id"]), text(&made["secret"]));
    for (id, secret, status) in [(id, secret, 201), (id, "wrong", 401), ("0000", secret, 404)] {
        let body = json!({"auth": {"identity": {
            "methods": ["application_credential"],
            "application_credential": {"id": id, "secret": secret},
        }}});
        let url = format!("{}/auth/tokens", cloud.url("identity"));
        assert_eq!(http::send("POST", &url, &[], &body).status, status);
    }
}

/// One router, driven by its owner.
struct Vm {
    cloud: Cloud,
    router: Router,
    id: String,
}

impl Vm {
    fn boot() -> Self {
        let cloud = Cloud::start();
        let router = cloud.seed(1).remove(0);
        Self { cloud, id: router.server_id.clone(), router }
    }

    fn nova(&self, method: &str, rest: &str, body: Value) -> (u16, Value) {
        self.cloud.call("routers", "compute", method, &format!("/servers/{}{rest}", self.id), body)
    }

    fn neutron(&self, method: &str, rest: &str, body: Value) -> (u16, Value) {
        self.cloud.call("routers", "network", method, &format!("/v2.0/ports{rest}"), body)
    }

    fn attach(&self, port: &Port) -> (u16, Value) {
        self.nova("POST", "/os-interface", json!({"interfaceAttachment": {"port_id": port.id}}))
    }

    /// Detaches, and returns the result that the action log gives in the end.
    fn detach(&self, port: &Port) -> String {
        let path = format!("/servers/{}/os-interface/{}", self.id, port.id);
        let answer = self.cloud.send("routers", "compute", "DELETE", &path, &[], &Null);
        assert_eq!(answer.status, 202);
        let action = format!("/os-instance-actions/{}", answer.header("x-openstack-request-id"));
        wait_for("the detach to end", || {
            let (_, body) = self.nova("GET", &action, Null);
            body["instanceAction"]["events"][0]["result"].as_str().map(Into::into)
        })
    }

    fn act(&self, action: Value, status: &str) {
        assert_eq!(self.nova("POST", "/action", action).0, 202);
        self.cloud.wait_status(&self.id, status);
    }

    fn delete(&self) {
        assert_eq!(self.nova("DELETE", "", Null).0, 204);
        wait_for("the server to go", || (self.nova("GET", "", Null).0 == 404).then_some(()));
    }

    /// Whether the port names this server, whether it is ACTIVE, and whether the guest has it.
    fn has(&self, port: &Port) -> [bool; 3] {
        let (seen, macs) = (self.cloud.port(&port.id), self.cloud.guest(&self.id).macs);
        [seen["device_id"] == self.id, seen["status"] == "ACTIVE", macs.contains(&port.mac)]
    }
}

#[test]
fn nova_attaches_at_once_and_detaches_later() {
    let vm = Vm::boot();
    let [port, spare] = &vm.router.ports;
    assert_eq!(success(vm.attach(port))["interfaceAttachment"]["mac_addr"], port.mac);
    assert_eq!(vm.has(port), [true; 3]);
    refused(vm.attach(port), 409, &format!("Port {} is still in use.", port.id));
    refused(vm.neutron("DELETE", &format!("/{}", port.id), Null), 403, "NeutronError");
    let listed = success(vm.nova("GET", "/os-interface", Null));
    assert!(column(&listed["interfaceAttachments"], "port_id").contains(&&*port.id));
    assert_eq!(vm.detach(spare), "Error");
    vm.cloud.set_fault(&vm.id, "detach", Some("fail"));
    assert_eq!((vm.detach(port), vm.has(port)), ("Error".into(), [true; 3]));
    vm.cloud.set_fault(&vm.id, "detach", None);
    assert_eq!((vm.detach(port), vm.has(port)), ("Success".into(), [false; 3]));

    vm.delete();
    assert_eq!(vm.cloud.port(&vm.router.management.id)["device_id"], "");
    let log = success(vm.nova("GET", "/os-instance-actions", Null));
    let (attach, detach) = ("attach_interface", "detach_interface");
    let actions = ["delete", detach, detach, detach, attach, attach, "create"];
    assert_eq!(column(&log["instanceActions"], "action"), actions);
}

#[test]
fn nova_faults_reboots_and_locks() {
    let vm = Vm::boot();
    let [port, spare] = &vm.router.ports;
    vm.cloud.set_fault(&vm.id, "attach", Some("fail"));
    refused(vm.attach(port), 500, "Failed to attach network adapter device");
    assert_eq!(vm.has(port), [false; 3]);
    vm.cloud.set_fault(&vm.id, "attach", Some("ignore"));
    success(vm.attach(port));
    for (kind, seen) in [("SOFT", false), ("HARD", true)] {
        vm.act(json!({"reboot": {"type": kind}}), "ACTIVE");
        assert_eq!(vm.has(port), [true, true, seen]);
    }
    assert_eq!(vm.cloud.guest(&vm.id).boots, 3);
    vm.act(json!({"lock": null}), "ACTIVE");
    refused(vm.attach(spare), 409, "is locked");
    vm.act(json!({"unlock": null}), "ACTIVE");
    vm.act(json!({"os-stop": null}), "SHUTOFF");
    refused(
        vm.nova("POST", "/action", json!({"reboot": {"type": "SOFT"}})),
        409,
        "vm_state stopped",
    );
    vm.act(json!({"os-start": null}), "ACTIVE");
    assert_eq!(vm.cloud.guest(&vm.id).boots, 4);
}

#[test]
fn a_rebuild_keeps_the_server_and_its_ports_whatever_becomes_of_it() {
    let vm = Vm::boot();
    let (image, _) = vm.cloud.image_and_flavor();
    let rebuild = || json!({"rebuild": {"imageRef": image}});
    let last_action =
        || success(vm.nova("GET", "/os-instance-actions", Null))["instanceActions"][0].take();
    let port = &vm.router.ports[0];
    vm.cloud.set_fault(&vm.id, "attach", Some("ignore"));
    success(vm.attach(port));

    vm.cloud.set_fault(&vm.id, "spawn", Some("fail"));
    assert_eq!(success(vm.nova("POST", "/action", rebuild()))["server"]["status"], "REBUILD");
    assert_eq!(last_action()["action"], "rebuild");
    assert!(vm.cloud.wait_status(&vm.id, "ERROR")["OS-SRV-USG:launched_at"].is_string());
    wait_for("the log to show the failure", || last_action()["message"].as_str().map(drop));
    assert_eq!(vm.cloud.port(&port.id)["device_id"], vm.id);

    // In ERROR, only a rebuild can change the metadata that holds the fault.
    vm.act(json!({"rebuild": {"imageRef": image, "metadata": {"lab:spawn": ""}}}), "ACTIVE");
    assert_eq!([vm.has(&vm.router.management), vm.has(port)], [[true; 3]; 2]);
    assert_eq!(vm.cloud.guest(&vm.id).boots, 1);

    vm.act(json!({"os-stop": null}), "SHUTOFF");
    vm.act(rebuild(), "SHUTOFF");
    let with_user_data = json!({"rebuild": {"imageRef": image, "user_data": "eA=="}});
    refused(vm.nova("POST", "/action", with_user_data), 400, "user_data");
}

#[test]
fn a_failed_binding_leaves_the_port_in_use_and_in_danger() {
    let vm = Vm::boot();
    let [first, second] = &vm.router.ports;
    let exists = |port: &Port| vm.neutron("GET", &format!("/{}", port.id), Null).0 == 200;
    let spoil = |port: &Port| {
        vm.cloud.set_nobind(&port.id, true);
        refused(vm.attach(port), 500, "PortBindingFailed");
        assert_eq!(vm.has(port), [true, false, false]);
        refused(vm.attach(port), 409, "is still in use");
        // A detach or a reboot goes by Nova's cache, which hears of the port a little later.
        wait_for("Nova to list the port", || {
            let addresses = &success(vm.nova("GET", "", Null))["server"]["addresses"];
            addresses.to_string().contains(&port.mac).then_some(())
        });
    };
    spoil(first);
    assert_eq!(vm.detach(first), "Error");
    vm.cloud.set_nobind(&first.id, false);
    assert_eq!(vm.has(first), [true, true, false]);
    wait_for("a detach of the bound port", || (vm.detach(first) == "Success").then_some(()));
    assert!(!exists(first));

    spoil(second);
    vm.act(json!({"reboot": {"type": "HARD"}}), "ERROR");
    vm.delete();
    assert!(!exists(second) && exists(&vm.router.management));
}

#[test]
fn a_port_is_freed_by_clearing_its_device_at_the_right_revision() {
    let vm = Vm::boot();
    let port = &vm.router.ports[0];
    vm.cloud.set_nobind(&port.id, true);
    assert_eq!(vm.attach(port).0, 500);
    vm.cloud.set_nobind(&port.id, false);
    let revision = vm.cloud.port(&port.id)["revision_number"].as_u64().unwrap();
    for (revision, status) in [(revision - 1, 412), (revision, 200)] {
        let condition = [("if-match", &*format!("revision_number={revision}"))];
        let body = json!({"port": {"device_id": "", "device_owner": ""}});
        let path = format!("/v2.0/ports/{}", port.id);
        assert_eq!(
            vm.cloud.send("routers", "network", "PUT", &path, &condition, &body).status,
            status
        );
    }
    success(vm.attach(port));
    assert_eq!(vm.has(port), [true; 3]);
}

#[test]
fn lists_filter_page_and_keep_projects_apart() {
    let vm = Vm::boot();
    let Router { name, management, ports: [first, second], .. } = &vm.router;
    let ports = |query: String| success(vm.neutron("GET", &format!("?{query}"), Null));
    let by_name = format!("name={}&name={}&limit=1", first.name, second.name);
    let ids = sorted(vec![&*first.id, &*second.id]);
    let page = ports(by_name.clone());
    assert_eq!(column(&page["ports"], "id"), ids[..1]);
    assert!(column(&page["ports_links"], "rel").contains(&"next"));
    assert_eq!(column(&ports(format!("{by_name}&marker={}", ids[0]))["ports"], "id"), ids[1..]);
    refused(vm.neutron("GET", &format!("?limit=1&marker={}", vm.id), Null), 404, "PortNotFound");
    let held = ports(format!("device_id={}&device_id=x&fields=id&fields=status", vm.id));
    assert_eq!(held["ports"], json!([{"id": management.id, "status": "ACTIVE"}]));
    assert_eq!(ports(format!("device_id={},x", vm.id))["ports"], json!([]));
    assert_eq!(vm.neutron("GET", "?colour=red", Null).0, 400);
    assert_eq!(vm.neutron("PUT", &format!("/{}/tags/{name}", first.id), Null).0, 201);
    assert_eq!(column(&ports(format!("tags-any={name},x"))["ports"], "id"), [&first.id]);
    assert_eq!(ports(format!("tags={name},x"))["ports"], json!([]));

    let other = vm.cloud.seed_as("other", 1).remove(0);
    refused(vm.attach(&other.ports[0]), 404, "could not be found");
    let servers = |who, query: &str| {
        vm.cloud.call(
            who,
            "compute",
            "GET",
            &format!("/servers/detail?name=%5E{name}$&{query}"),
            Null,
        )
    };
    let page = success(servers("routers", "tags=router&limit=1"));
    assert_eq!(column(&page["servers"], "id"), [&vm.id]);
    assert_eq!(
        page["servers"][0]["addresses"]["mgmt"][0]["OS-EXT-IPS-MAC:mac_addr"],
        management.mac
    );
    assert_eq!(column(&page["servers_links"], "rel"), ["next"]);
    assert_eq!(servers("routers", &format!("marker={}", first.id)).0, 400);
    assert_eq!(servers("routers", "all_tenants=1").0, 403);
    assert_eq!(servers("admin", "").1["servers"], json!([]));
    assert_eq!(servers("admin", "all_tenants=1").1["servers"][0]["host_status"], "UP");
    vm.delete();
    let changed = success(servers("routers", "changes-since=2020-01-01T00:00:00Z"));
    assert_eq!(column(&changed["servers"], "status"), ["DELETED"]);
}

#[test]
fn a_failed_build_gives_its_ports_back() {
    let vm = Vm::boot();
    let (image, flavor) = vm.cloud.image_and_flavor();
    let create = |port: &Port| {
        let server = json!({"server": {
            "name": "doomed", "imageRef": image, "flavorRef": flavor,
            "networks": [{"port": port.id}], "metadata": {"lab:spawn": "fail"},
        }});
        vm.cloud.call("routers", "compute", "POST", "/servers", server)
    };
    refused(create(&vm.router.management), 409, "is still in use");
    let made = success(create(&vm.router.ports[0]));
    let failed = vm.cloud.wait_status(text(&made["server"]["id"]), "ERROR");
    assert!(failed["fault"]["message"].is_string() && failed["OS-SRV-USG:launched_at"].is_null());
    let action = format!("/servers/{}/action", text(&failed["id"]));
    let rebuild = json!({"rebuild": {"imageRef": image}});
    assert_eq!(vm.cloud.call("routers", "compute", "POST", &action, rebuild).0, 409);
    let free = || vm.cloud.port(&vm.router.ports[0].id)["device_id"] == "";
    wait_for("the port to be released", || free().then_some(()));
}

#[test]
fn exclusive_only_the_console_shows_that_a_host_is_down() {
    let vm = Vm::boot();
    let console = || vm.nova("POST", "/action", json!({"os-getConsoleOutput": {"length": 1}}));
    assert!(success(console())["output"].is_string());
    vm.cloud.compute("stop");
    assert_eq!(vm.cloud.server(&vm.id)["status"], "ACTIVE");
    assert_eq!(vm.nova("POST", "/action", json!({"reboot": {"type": "HARD"}})).0, 202);
    refused(console(), 500, "MessagingTimeout");
    assert_eq!(vm.cloud.server(&vm.id)["status"], "HARD_REBOOT");
    vm.cloud.compute("start");
    vm.cloud.wait_status(&vm.id, "ACTIVE");
    assert_eq!(vm.cloud.guest(&vm.id).boots, 2);
}

#[test]
fn a_request_takes_effect_even_if_its_reply_is_lost() {
    let vm = Vm::boot();
    let (nova, neutron) = (Proxy::to(vm.cloud.url("compute")), Proxy::to(vm.cloud.url("network")));
    let clouds = std::fs::read_to_string(vm.cloud.clouds_yaml_via(&nova, &neutron)).unwrap();
    assert!(clouds.contains(nova.url()) && clouds.contains(neutron.url()));
    let login = vm.cloud.login("routers", vm.cloud.password("routers"));
    let (port, path) = (&vm.router.ports[0], format!("/servers/{}/os-interface", vm.id));
    let attach = || {
        let request = ureq::http::Request::post(format!("{}{path}", nova.url()))
            .header("x-auth-token", login.header("x-subject-token"))
            .header("content-type", "application/json")
            .body(json!({"interfaceAttachment": {"port_id": port.id}}).to_string().into());
        http::exchange(request.unwrap()).ok().map(|response| response.status().as_u16())
    };
    nova.set_rule(|_| Rule::Answer(400, json!({})));
    assert_eq!((attach(), vm.has(port)), (Some(400), [false; 3]));
    nova.set_rule(|_| Rule::DropReply);
    assert_eq!((attach(), vm.has(port)), (None, [true; 3]));
    nova.set_rule(|_| Rule::Pass);
    assert_eq!(attach(), Some(409));
    let seen: Vec<_> = nova.requests().into_iter().map(|it| (it.path, it.status)).collect();
    assert_eq!(seen, [400, 200, 409].map(|status| (path.clone(), Some(status))));
}
