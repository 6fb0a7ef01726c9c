mod replacing;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::facts::{Action, Guest, Holder, MADE_FOR, Nic, Port, Server, View};
use super::focus::Focus;
use super::goal::{Goal, Slot};
use super::machine::{self, Next, Situation};
use super::record::{Change, Record, Standing, State};
use super::surgery::{Blueprint, Clearance, Plan};
use super::survey::Survey;
use crate::call::{CallResult, Fault, Receipt};
use crate::config::{self, Driver, Escalate, GuestDriver, Router, Source};
use crate::time::Time;

/// A router whose server `vm` has the port `mgmt`, seen from close by.
#[derive(Clone)]
struct Scene {
    spec: Router,
    rules: config::Routers,
    goal: Goal,
    view: View,
    record: Record,
    fleet_veto: Option<&'static str>,
    paused: bool,
    halt: Option<&'static str>,
    now: Time,
}

pub fn port(id: &str, device: &str) -> Port {
    Port {
        id: id.into(),
        mac: format!("mac-{id}"),
        project: "ours".into(),
        device_id: device.into(),
        status: if device.is_empty() { "DOWN" } else { "ACTIVE" }.into(),
        revision_number: 7,
        fixed_ips: parse(json!([{"subnet_id": "subnet", "ip_address": "10.0.0.5"}])),
        created_at: Some(Time::default()),
        ..Port::default()
    }
}

fn down(id: &str) -> Port {
    Port { status: "DOWN".into(), ..port(id, "vm") }
}

pub fn server() -> Server {
    let (id, name, status, project) = ("vm".into(), "edge".into(), "ACTIVE".into(), "ours".into());
    let created = Some(Time::default() + Duration::from_secs(1));
    Server { id, name, status, project, created, ..Server::default() }
}

pub fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn refusal(status: u16, message: &str) -> CallResult {
    Err(Fault::Answered { status, message: message.into(), request_id: None })
}

fn attach(port: &str) -> Next {
    Next::Call(Change::Attach { port: port.into() })
}

fn detach(port: &str) -> Next {
    Next::Call(Change::Detach { port: port.into() })
}

fn release(port: &str) -> Next {
    Next::Call(Change::Release { port: port.into(), revision: 7 })
}

impl Scene {
    fn new() -> Self {
        let view =
            View { server: Some(Arc::new(server())), actions: Some(Vec::new()), ..View::default() };
        Self {
            spec: Router { name: "edge".into(), server: "edge".into(), ..Router::default() },
            rules: config::Routers::default(),
            goal: Goal { server: Some("vm".into()), ..Goal::default() },
            view,
            record: Record::default(),
            fleet_veto: None,
            paused: false,
            halt: None,
            now: Time::default(),
        }
        .expecting(port("mgmt", "vm"))
    }

    /// Adds the port to the view, or takes the place of its namesake.
    fn with(mut self, port: Port) -> Self {
        self.view.ports.retain(|other| other.id != port.id);
        self.view.ports.push(Arc::new(port));
        self
    }

    fn expecting(mut self, port: Port) -> Self {
        self.goal.slots.push(Slot::Port(port.id.clone()));
        self.with(port)
    }

    /// The port was listed once, and its detach is approved.
    fn dropping(mut self, port: Port, standing: Standing) -> Self {
        self.goal.slots.retain(|slot| slot.port() != Some(&port.id));
        self.record.managed.insert(port.id.clone(), standing);
        self.record.approved.insert(port.id.clone());
        self.with(port)
    }

    fn releasing(mut self) -> Self {
        Arc::make_mut(&mut self.spec.policy).release_ports = true;
        self
    }

    fn held_by(mut self, holder: Holder) -> Self {
        self.view.holders.insert("other".into(), holder);
        self.expecting(port("wan", "other"))
    }

    fn guest_sees(mut self, ports: &[&str]) -> Self {
        let driver = Driver::Astara { port: 1 };
        Arc::make_mut(&mut self.spec.policy).guest =
            Some(GuestDriver { driver, push: false, timeout: Duration::ZERO });
        let nics = ports.iter().map(|id| Nic { mac: format!("mac-{id}"), ..Nic::default() });
        self.view.guest = Guest::Sees { nics: nics.collect(), boot: None };
        self
    }

    /// The guest lacks `wan`, and the time for it to show has run out.
    fn overdue(self, escalate: Escalate) -> Self {
        let mut it = self.expecting(port("wan", "vm")).guest_sees(&["mgmt"]);
        Arc::make_mut(&mut it.spec.policy).escalate = escalate;
        it.record.unseen_since = Some(it.now);
        it.now = it.now + it.rules.hotplug_timeout;
        it
    }

    /// An attach of `wan` has failed to bind.
    fn unbound(self) -> Self {
        let mut it = self.expecting(port("wan", ""));
        it.call(refusal(500, "<class 'PortBindingFailed_Remote'>"));
        it.with(down("wan"))
    }

    fn log(&mut self, action: &str, failed: bool) {
        let log = self.view.actions.get_or_insert_default();
        let (request_id, message) = (format!("req-{}", log.len()), failed.then(|| "Error".into()));
        log.insert(0, Action { action: action.into(), request_id, message });
    }

    fn decide(&mut self, examined: Option<&(Plan, Clearance)>) -> Next {
        let Self { spec, rules, goal, view, record, fleet_veto, paused, halt, now } = self;
        let (halt, pair_veto, fleet_veto, now) = (*halt, None, *fleet_veto, *now);
        let at = Situation {
            spec,
            rules,
            goal,
            view,
            halt,
            paused: *paused,
            fleet_veto,
            pair_veto,
            examined,
            now,
        };
        machine::step(record, &at)
    }

    fn step(&mut self) -> Next {
        self.decide(None)
    }

    /// The next step must be a call. It gets `result`, and `retry_delay` passes.
    #[track_caller]
    fn call(&mut self, result: CallResult) -> Change {
        let Next::Call(change) = self.step() else { panic!("no call: {:?}", self.record) };
        self.record.called(&self.spec, &change, &result, self.now);
        self.now = self.now + self.rules.retry_delay;
        change
    }

    /// The next step must be an examination, which passes. Returns the step after it.
    #[track_caller]
    fn examine(&mut self) -> Next {
        let Next::Examine(plan) = self.step() else { panic!("no plan: {:?}", self.record) };
        let blueprint = Blueprint { name: "edge".into(), ..Blueprint::default() };
        let found = Ok(plan.draft.then(|| Box::new(blueprint)));
        self.decide(Some(&(plan, found)))
    }

    #[track_caller]
    fn rests(&mut self, state: State, words: &str) {
        let next = self.step();
        let Record { state: reached, reason, .. } = &self.record;
        assert!(matches!(next, Next::Rest | Next::Until(_)), "{next:?}");
        assert!(*reached == state && reason.contains(words), "{reached}: {reason}");
    }
}

#[test]
fn a_port_in_use_by_a_live_server_is_waited_for_and_never_taken() {
    let mut scene = Scene::new().releasing().held_by(Holder::Live { name: "web".into() });
    scene.rests(State::Blocked, "held by server web (other)");
    assert_eq!(scene.record.replugs.spent(), 0);
    assert_eq!(scene.with(port("wan", "")).step(), attach("wan"));
}

#[test]
fn a_port_in_use_by_this_very_server_is_done() {
    for result in [refusal(409, "Port wan is still in use."), Err(Fault::Lost("timeout".into()))] {
        let mut scene = Scene::new().expecting(port("wan", ""));
        scene.call(result);
        scene.with(port("wan", "vm")).rests(State::Configured, "");
    }
}

#[test]
fn a_port_in_use_by_a_neutron_router_is_never_taken() {
    let interface = Port { device_owner: "network:router_interface".into(), ..port("wan", "lan") };
    let mut scene = Scene::new().releasing().expecting(interface);
    scene.view.holders.insert("lan".into(), Holder::Gone);
    scene.rests(State::Blocked, "held by Neutron router lan");
}

#[test]
fn a_port_in_use_by_no_server_is_released_only_with_proof_and_leave() {
    Scene::new().held_by(Holder::Gone).rests(State::Blocked, "which is gone");
    Scene::new().releasing().expecting(port("wan", "other")).rests(State::Blocked, "prove gone");
    assert_eq!(Scene::new().releasing().held_by(Holder::Gone).step(), release("wan"));
}

#[test]
fn a_port_in_use_after_a_failed_binding_is_released_only_with_proof_and_leave() {
    Scene::new().unbound().rests(State::Cooldown, "the binding of port wan failed");
    assert_eq!(Scene::new().releasing().unbound().step(), release("wan"));
    let shown = || Port { vif_type: Some("binding_failed".into()), ..down("wan") };
    assert_eq!(Scene::new().releasing().expecting(shown()).step(), release("wan"));

    // Nova really attached a port that has worked, whatever becomes of its binding.
    let mut scene = Scene::new().releasing().expecting(port("wan", "vm"));
    scene.rests(State::Configured, "");
    scene.with(shown()).rests(State::ConfigureVm, "attached, but DOWN");
}

#[test]
fn a_port_set_by_hand_to_name_this_server_is_reported_since_down_proves_nothing() {
    let mut scene = Scene::new().releasing().expecting(down("wan"));
    scene.rests(State::ConfigureVm, "attached, but DOWN");
    scene.now = scene.now + scene.rules.hotplug_timeout;
    scene.rests(State::Cooldown, "attached, but DOWN");
    scene.dropping(down("wan"), Standing::Listed).rests(State::Blocked, "may have failed");
}

#[test]
fn no_harm_unasked_a_port_that_a_reboot_gave_the_guest_is_neither_released_nor_lost() {
    let mut scene = Scene::new().unbound().with(port("wan", "vm")).releasing();
    scene.log("reboot", false);
    scene.rests(State::Configured, "");
    let standing = scene.record.managed["wan"];
    scene.record.rebuild = Some(Default::default());
    scene.rests(State::Configured, "");
    assert_eq!(
        scene.record.not_escalated.as_deref(),
        Some("Nova may delete port wan with the server")
    );
    scene.dropping(port("wan", "vm"), standing).rests(State::Blocked, "Nova would delete it");
}

#[test]
fn no_harm_unasked_the_last_working_port_and_the_way_to_the_guest_stay() {
    let last = || Scene::new().dropping(port("mgmt", "vm"), Standing::Sound);
    last().rests(State::Blocked, "the server's last");
    last().expecting(down("wan")).rests(State::ConfigureVm, "the server's last");
    assert_eq!(last().expecting(port("wan", "")).step(), attach("wan"));

    let mut scene = last().expecting(port("wan", "vm"));
    assert_eq!(scene.clone().step(), detach("mgmt"));
    scene.spec.address = Some("10.0.0.5".into());
    scene.rests(State::Configured, "");
}

#[test]
fn everything_has_a_ceiling_only_a_finished_detach_makes_room_for_a_nic() {
    let mut scene =
        Scene::new().expecting(port("wan", "")).dropping(port("old", "vm"), Standing::Sound);
    scene.rules.max_nics = 2;
    assert_eq!(Next::Call(scene.call(refusal(500, "No."))), detach("old"));
    assert_eq!(Next::Call(scene.call(Ok(Receipt::default()))), detach("old"));
    scene.rests(State::ReplugVm, "waiting for the detach");
    let mut scene = scene.with(port("old", "")).expecting(port("lan", ""));
    scene.call(Ok(Receipt::default()));
    scene.with(port("wan", "vm")).rests(State::Blocked, "at most 2 NICs");
}

#[test]
fn unknown_is_not_missing_no_call_rests_on_a_survey_or_a_goal_with_gaps() {
    let dropped = || Scene::new().dropping(port("old", "vm"), Standing::Sound);
    for mut scene in [dropped(), Scene::new().expecting(port("wan", ""))] {
        scene.view.actions = None;
        assert_eq!((scene.step(), scene.record.replugs.spent()), (Next::Look, 0));
    }
    let mut scene = dropped();
    scene.goal.gaps.push("port wan is not found".into());
    scene.rests(State::Blocked, "not found");
    scene.view.ports.clear();
    scene.rests(State::Unknown, "suddenly");
}

#[test]
fn no_harm_unasked_only_free_ports_of_our_own_making_are_deleted() {
    let own = Port { description: Some(format!("{MADE_FOR}edge")), ..port("own", "") };
    let delete = Next::Call(Change::DeletePort { port: "own".into(), revision: 7 });
    assert_eq!(Scene::new().with(own.clone()).step(), delete);
    Scene::new().with(port("foreign", "")).rests(State::Configured, "");
    Scene::new()
        .with(Port { device_id: "other".into(), ..own.clone() })
        .rests(State::Configured, "");

    let elsewhere = Port { id: "elsewhere".into(), project: "theirs".into(), ..own.clone() };
    let ports = [own, elsewhere].into_iter().collect();
    let survey = Survey { servers: [server()].into_iter().collect(), ports, ..Survey::default() };
    let (_, view) = survey.resolve(&Scene::new().spec, None);
    assert_eq!(view.ports.iter().map(|port| &port.id).collect::<Vec<_>>(), ["own"]);
}

#[test]
fn no_harm_unasked_there_is_no_escalation_that_would_harm_or_could_not_help() {
    let ready = || Scene::new().overdue(Escalate::Replace);
    assert_eq!(ready().examine(), Next::Call(Change::Reboot));
    Scene::new().overdue(Escalate::Never).rests(State::Cooldown, "does not see it");
    ready().with(down("stray")).rests(State::Cooldown, "would not come back");
    ready().with(down("wan")).rests(State::Cooldown, "neither a reboot nor a new VM");
    Scene { fleet_veto: Some("breaker"), ..ready() }.rests(State::Cooldown, "escalated: breaker");
    for (server, state, words) in [
        (Server { locked: true, ..server() }, State::Cooldown, "locked"),
        (Server { task: Some("migrating".into()), ..server() }, State::Blocked, "busy"),
        (Server { status: "SHUTOFF".into(), ..server() }, State::Blocked, "SHUTOFF"),
        (Server { host_status: Some("UNKNOWN".into()), ..server() }, State::Blocked, "host"),
    ] {
        let mut scene = ready();
        scene.view.server = Some(Arc::new(server));
        scene.rests(state, words);
    }

    // A port that is younger than its server may be one that Nova made.
    let young = Port { created_at: Some(ready().now), ..port("young", "vm") };
    let mut scene = ready().with(young);
    scene.rules.max_reboots = 0;
    scene.rests(State::Cooldown, "Nova may delete port young");
}

#[test]
fn no_harm_unasked_an_examination_counts_only_for_its_own_plan() {
    let mut scene = Scene::new().overdue(Escalate::Reboot);
    let unprobed = (Plan::default(), Ok(None));
    assert!(matches!(scene.decide(Some(&unprobed)), Next::Examine(plan) if plan.probe_host));
}

#[test]
fn no_harm_unasked_a_vm_is_deleted_only_once_its_host_has_stopped_it() {
    let mut scene = Scene::new().overdue(Escalate::Replace);
    scene.rules.max_reboots = 0;
    assert_eq!(scene.examine(), Next::Call(Change::Stop));
    scene.rests(State::Replacing, "to stop");

    let mut hung = scene.clone();
    hung.now = hung.now + hung.rules.boot_timeout;
    hung.step();
    assert!(hung.record.surgery.is_none() && hung.record.not_escalated.is_some());

    scene.view.server = Some(Arc::new(Server { status: "SHUTOFF".into(), ..server() }));
    let mut blinded = scene.clone();
    blinded.view.ports.clear();
    blinded.rests(State::Replacing, "suddenly");
    let mut handed_over = scene.clone();
    handed_over.record.stand_down();
    handed_over.rests(State::Blocked, "SHUTOFF");
    assert_eq!(scene.call(Ok(Receipt::default())), Change::DeleteServer);
    scene.goal.server = Some("namesake".into());
    let focus = Focus::new(&scene.spec, &scene.goal, &scene.record, &scene.view);
    assert_eq!((focus.servers, focus.newborn), (vec!["vm".to_owned()], None));

    scene.view.server = None;
    scene.rests(State::Replacing, "still held by vm");
    let mut scene = scene.with(port("mgmt", "")).with(port("wan", ""));
    let Change::CreateServer { ports, .. } = scene.call(Ok(Receipt::default())) else { panic!() };
    assert_eq!((ports, scene.record.boots), (vec!["mgmt".to_owned(), "wan".to_owned()], 1));
}

#[test]
fn no_endless_loop_whatever_the_calls_answer_a_round_is_bounded() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut scene = Scene::new()
            .releasing()
            .held_by(Holder::Gone)
            .expecting(port("lan", ""))
            .dropping(port("old", "vm"), Standing::Sound);
        let (mut calls, mut subjects) = (0, BTreeSet::new());
        for _ in 0..2000 {
            match scene.step() {
                _ if scene.record.state == State::Cooldown => break,
                Next::Call(change) => {
                    let lost = Err(Fault::Lost("timeout".into()));
                    let results = [Ok(Receipt::default()), refusal(409, "In use."), lost];
                    let result = &results[random.usize(..results.len())];
                    scene.record.called(&scene.spec, &change, result, scene.now);
                    subjects.insert((scene.record.replugs.spent(), change.subject().cloned()));
                    calls += 1;
                }
                Next::Until(time) => scene.now = time,
                other => panic!("{other:?}"),
            }
        }
        assert_eq!((scene.record.state, calls, subjects.len()), (State::Cooldown, 9, 9));
    }
}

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
    let mut survey = Survey {
        servers: [server()].into_iter().collect(),
        ports: ports.iter().cloned().collect(),
        routers: [named("nr")].into_iter().collect(),
        networks: ["lan", "wan", "oob"].into_iter().map(named).collect(),
        ..Survey::default()
    };
    survey.add_subnets(vec![
        subnet("lan", "10.0.0.0/24", Some("10.0.0.1"), None),
        subnet("wan", "192.0.2.0/24", Some("192.0.2.1"), None),
        subnet("oob", "fd00::/64", None, Some("slaac")),
    ]);
    survey.add_floating_ips(parse(json!([floating("nr"), floating("another")])));
    let mut spec = Scene::new().guest_sees(&[]).spec;
    (spec.source, spec.management_port) = (Source::NeutronRouter("nr".into()), Some("mgmt".into()));
    Arc::make_mut(&mut spec.policy).guest.as_mut().unwrap().push = true;
    let nics = [("own-wan", "ge0"), ("mgmt", "ge1"), ("own-lan", "ge2")].map(|(id, name)| Nic {
        mac: format!("mac-{id}"),
        name: Some(name.into()),
        addresses: None,
    });
    let document = |survey: &Survey| {
        let (goal, view) = survey.resolve(&spec, None);
        goal.document.map(|it| it.complete("edge", &view, &nics)).ok_or(goal.refusal)
    };

    let whole = document(&survey).unwrap();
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

    survey.ports = ports.into_iter().rev().collect();
    assert_eq!(document(&survey), Ok(whole), "the order of a listing is no change");
    assert!(document(&Survey { floating_ips: Default::default(), ..survey.clone() }).is_err());
    survey.subnets.remove("oob");
    assert_eq!(document(&survey), Err(Some("subnet oob cannot be read".into())));
}

#[test]
fn no_harm_unasked_our_port_stays_while_its_neutron_router_shows_on_that_network() {
    let own = Port { description: Some(format!("{MADE_FOR}edge")), ..port("own", "") };
    let interface =
        Port { device_owner: "network:router_interface".into(), ..port("leg", "router") };
    Scene::new().with(own).with(interface).rests(State::Configured, "");
}

#[test]
fn no_endless_loop_a_new_goal_is_a_fresh_round_only_for_a_router_that_has_never_failed() {
    for (result, spent) in [(Ok(Receipt::default()), 1), (refusal(409, "no"), 2)] {
        let mut it = Scene::new().expecting(port("wan", ""));
        it.call(result);
        let mut it = it.with(port("wan", "vm"));
        it.rests(State::Configured, "");
        let mut it = it.expecting(port("lan", ""));
        assert_eq!((it.step(), it.record.replugs.spent()), (attach("lan"), spent));
    }
}

#[test]
fn no_harm_unasked_only_a_failed_detach_in_the_log_blames_the_hypervisor() {
    let detaching = Scene::new().dropping(port("wan", "vm"), Standing::Sound);
    for (mut it, action, is_blamed) in [
        (detaching.clone(), "detach_interface", true),
        (detaching, "", false),
        (Scene::new().expecting(port("wan", "")), "attach_interface", false),
    ] {
        it.call(Err(Fault::Lost("lost".into())));
        it.log(action, true);
        it.now = it.now + it.rules.hotplug_timeout;
        it.step();
        assert_eq!(it.record.hypervisor_refused, is_blamed, "{action}");
    }
}

#[test]
fn a_router_needs_nothing_once_it_is_healthy_and_its_counters_have_cleared() {
    let mut it = Scene::new().expecting(port("wan", ""));
    it.call(Ok(Receipt::default()));
    it.log("attach_interface", false);
    let mut it = it.with(port("wan", "vm"));
    (it.record.born_here, it.record.offered) = (true, Some(1));
    it.record.pushed = Some(Default::default());
    for needs_nothing in [false, true] {
        assert_eq!((it.step(), it.record.reason.as_str()), (Next::Rest, ""));
        assert_eq!(it.record.needs_nothing(), needs_nothing, "{:?}", it.record);
        it.now = it.now + it.rules.healthy_after;
    }
}

#[test]
fn tags_give_a_router_its_name_its_ports_and_its_pair() {
    let it =
        super::goal::declared_by("t", &Router::default(), "edge", &["pointsman-pair:p".into()]);
    let found = (it.name.as_str(), it.server.as_str(), it.source, it.pair.as_deref());
    assert_eq!(found, ("edge", "edge", Source::Tag("t:edge".into()), Some("p")));
}
