//! The router's machine over every sight and every result of a call, in any order.
//!
//! What it sees need not follow from what it did, so this covers every fault and every other
//! client. The clock stands still, and time passes by making what is stored older.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::change::Change;
use super::decide;
use super::facts::{Action, Guest, Holder, MADE_FOR, Named, Port, Server, View};
use super::goal::Goal;
use super::inventory::Inventory;
use super::machine::{Next, Situation};
use super::preflight::Findings;
use super::record::Record;
use super::slot::Slot;
use super::stage::Disruption;
use super::tests::{parse, port, refusal, server};
use crate::config::{self, Driver, Escalate, GuestDriver, Policy, Router};
use crate::model::call::{CallResult, Fault, Receipt};
use crate::model::router::{Nic, State};
use crate::sim::walk::{Graph, Step};
use crate::time::Time;

const PASSES: u32 = 2;
const BOOTS: u32 = 2;

/// A router's settings, and all that it may see. `None` is a thing that is missing.
struct World {
    spec: Router,
    passes: u32,
    goal: Goal,
    servers: Vec<Option<Server>>,
    /// The ways in which its second port can look. The first is always attached.
    ports: Vec<Option<Port>>,
    guests: Vec<Guest>,
    /// What Nova's log may newly show, and whether that failed.
    new_actions: Vec<(&'static str, bool)>,
}

fn sees(ports: &[&str], addresses: &[&str]) -> Guest {
    let addresses = Some(addresses.iter().map(ToString::to_string).collect());
    let nic = |id| Nic { mac: format!("mac-{id}"), name: None, addresses: addresses.clone() };
    Guest::Sees { nics: ports.iter().map(nic).collect(), boot: None, linux: None }
}

impl World {
    fn new(slots: &[Slot], policy: Policy) -> Self {
        let spec = Router {
            name: "edge".into(),
            server: "edge".into(),
            policy: policy.into(),
            ..Router::default()
        };
        let slots = [&[Slot::Port("mgmt".into())], slots].concat();
        let goal = Goal { server: Some("vm".into()), slots, ..Goal::default() };
        let wan = |device, status: &str, vif: &str| {
            Some(Port { status: status.into(), vif_type: Some(vif.into()), ..port("wan", device) })
        };
        let ports = vec![
            wan("", "DOWN", "unbound"),
            wan("vm", "ACTIVE", "ovs"),
            wan("vm", "DOWN", "unbound"),
            wan("vm", "DOWN", "binding_failed"),
            wan("gone", "ACTIVE", "ovs"),
            wan("live", "ACTIVE", "ovs"),
            None,
        ];
        let new_actions = vec![
            ("attach_interface", true),
            ("detach_interface", true),
            ("reboot", false),
            ("start", false),
        ];
        Self {
            spec,
            passes: PASSES,
            goal,
            servers: vec![Some(server())],
            ports,
            guests: vec![Guest::NotAsked],
            new_actions,
        }
    }

    fn views(&self) -> Vec<View> {
        let action = |(name, failed): &(&str, bool)| {
            vec![Action {
                action: name.to_string(),
                request_id: "new".into(),
                message: failed.then(String::new),
                is_running: false,
            }]
        };
        // A sweep's view has no log.
        let logs: Vec<_> =
            self.new_actions.iter().map(action).map(Some).chain([Some(Vec::new()), None]).collect();
        let holders =
            [("gone".into(), Holder::Gone), ("live".into(), Holder::Live { name: "x".into() })];
        let mut views = Vec::new();
        for server in &self.servers {
            let management = port("mgmt", server.as_ref().map_or("", |_| "vm"));
            for second in &self.ports {
                for (guest, actions) in
                    self.guests.iter().flat_map(|it| logs.iter().map(move |log| (it, log)))
                {
                    // A guest answers only while its server runs.
                    let runs = server.as_ref().is_some_and(|server| server.status == "ACTIVE");
                    if !runs && matches!(guest, Guest::Sees { .. }) {
                        continue;
                    }
                    views.push(View {
                        server: server.clone().map(Arc::new),
                        ports: [&management]
                            .into_iter()
                            .chain(second)
                            .cloned()
                            .map(Arc::new)
                            .collect(),
                        holders: holders.clone().into(),
                        actions: actions.clone(),
                        guest: guest.clone(),
                    });
                }
            }
        }
        views
    }

    fn walk(&self) -> Graph {
        let mut settings = config::Routers::default();
        (settings.max_replugs, settings.max_boots) = (self.passes, BOOTS);
        let (now, views) = (Time::default() + Duration::from_hours(100), self.views());
        let mut start = Record::default();
        start.managed.insert("wan".into(), super::record::PortStatus::Working);
        let graph = Graph::explore(
            start,
            |it| key(it, now),
            |record, to| {
                to(aged(record), Step::default());
                let mut rested = aged(record);
                rested.replugs.rewind(&settings.allowance(), Time::default());
                rested.pushes.rewind(&settings.allowance(), Time::default());
                rested.creates.rewind(&settings.allowance(), Time::default());
                rested.healthy_since.0 = rested.healthy_since.0.map(|_| Time::default());
                to(rested, Step { rests: true, ..Step::default() });
                for view in &views {
                    self.decide(record, view, &settings, now, to);
                }
            },
        );
        println!("{} states, {} sights", graph.states(), views.len());
        graph
    }

    fn decide(
        &self,
        before: &Record,
        view: &View,
        settings: &config::Routers,
        now: Time,
        to: &mut dyn FnMut(Record, Step),
    ) {
        let step = |record: &mut Record, preflight: Option<&_>| {
            let Self { spec, goal, .. } = self;
            record.last_action = None;
            // Each sight's log is new.
            if let Some(disruption) = &mut record.disruption {
                disruption.earlier_rebuild = None;
            }
            record.approved.insert("wan".into());
            let [fleet_veto, pair_veto] = [None; 2];
            decide::step(
                record,
                &Situation {
                    spec,
                    settings,
                    goal,
                    view,
                    hold: None,
                    fleet_veto,
                    pair_veto,
                    preflight,
                    now,
                },
            )
        };
        let mut record = before.clone();
        let mut next = step(&mut record, None);
        if let (Next::Preflight(plan), true) = (&next, view.is_direct()) {
            let mut refused = record.clone();
            step(&mut refused, Some(&(plan.clone(), Err(String::new()))));
            to(refused, Step::default());
            let cleared = (plan.clone(), Ok(Findings::default()));
            next = step(&mut record, Some(&cleared));
        }
        // Lasting health may have cleared the counters, and then it counts as a rest.
        let rests =
            before.healthy_since.0 == Some(Time::default()) && record.state == State::Configured;
        let Next::Call(change) = next else { return to(record, Step { rests, ..Step::default() }) };
        assert!(view.is_direct(), "unknown is not missing: {change} on a sweep's word");
        let charges = [(&before.replugs, &record.replugs), (&before.pushes, &record.pushes)]
            .into_iter()
            .any(|(old, new)| new.spent() > 0 && (new.spent() > old.spent() || new != old))
            || record.reboots + record.boots > before.reboots + before.boots;
        let step = Step { change: Some(change.name()), charges, rests: false };
        for result in results(&change) {
            let mut record = record.clone();
            record.called(&self.spec, &change, &result, now);
            to(record, step);
        }
        record.resume(settings, now);
        to(record, step);
    }
}

fn results(change: &Change) -> Vec<CallResult> {
    let mut results =
        vec![Ok(Receipt::default()), Err(Fault::Lost(String::new())), refusal(409, "")];
    if matches!(change, Change::Attach { .. }) {
        results.extend([
            refusal(500, "Failed to attach network adapter"),
            refusal(500, "PortBindingFailed"),
        ]);
    }
    results
}

/// Every wait that is shorter than a cooldown has run out.
fn aged(record: &Record) -> Record {
    let mut record = record.clone();
    record.waits().for_each(|since| *since = Time::default());
    (record.last_call, record.since) = (None, Time::default());
    record
}

/// All of a record that the machine decides by. The rest is for reports.
fn key(record: &Record, now: Time) -> impl std::hash::Hash + Eq + use<> {
    let budgets =
        (record.replugs.outline(now), record.pushes.outline(now), record.reboots, record.boots);
    let may_escalate =
        (record.escalated_round < record.replugs.failed_rounds(), record.hypervisor_refused);
    let pass = (record.pass.clone(), record.hotplug.clone(), record.managed.get("wan").copied());
    let waits = (
        record.last_call == Some(now),
        record.unseen_since,
        record.healthy_since.0,
        record.state == State::Replacing && record.since == now,
    );
    let vm = (
        record.disruption.clone().map(|known| Disruption { earlier_rebuild: None, ..known }),
        record.server_spec.is_some(),
        record.server.is_some(),
        record.boot_is_charged,
        record.creates.outline(now),
    );
    let free_push = record.offered.map(|_| record.is_push_charged);
    (budgets, may_escalate, pass, waits, vm, record.pushed.clone(), free_push)
}

fn guest(push: bool) -> Option<GuestDriver> {
    Some(GuestDriver { driver: Driver::Astara { port: 1 }, push, timeout: Duration::ZERO })
}

/// Holds the walk to the most calls of each kind between two rests, and to having no cycle that
/// changes something without a charge.
fn check(world: &World, expected: &[(&str, u32)]) {
    let graph = world.walk();
    assert!(graph.most(|_| true, |step| !step.charges) <= 2 * crate::limits::UNCLEAR_CALLS);
    let most = |kind: &str| graph.most(|it| it == kind, |step| !step.rests);
    let found: Vec<_> = expected.iter().map(|(kind, _)| (*kind, most(kind))).collect();
    assert_eq!(found, expected);
    assert_eq!(graph.most(|it| expected.iter().all(|(kind, _)| *kind != it), |_| true), 0);
}

#[test]
fn no_endless_loop_whatever_becomes_of_a_listed_port() {
    let mut world = World::new(
        &[Slot::Port("wan".into())],
        Policy { release_ports: true, ..Policy::default() },
    );
    check(&world, &[("attach", PASSES), ("release", PASSES)]);
    world.goal.slots.pop();
    check(&world, &[("detach", PASSES)]);
}

#[test]
fn no_endless_loop_whatever_becomes_of_a_port_of_our_own() {
    let mut world = World::new(&[Slot::Network("net".into())], Policy::default());
    for port in world.ports.iter_mut().flatten() {
        (port.network_id, port.description) = ("net".into(), Some(format!("{MADE_FOR}edge")));
    }
    check(&world, &[("attach", PASSES), ("create_port", PASSES)]);
    world.goal.slots.pop();
    check(&world, &[("detach", PASSES), ("delete_port", PASSES)]);
}

#[test]
fn no_endless_loop_whatever_a_guest_does_with_its_configuration() {
    let mut world = World::new(&[], Policy { guest: guest(true), ..Policy::default() });
    let mut inventory = Inventory {
        ports: [port("mgmt", "vm")].into_iter().collect(),
        networks: [Named::default()].into_iter().collect(),
        ..Inventory::default()
    };
    inventory.add_subnets(parse(
        json!([{"id": "subnet", "network_id": "", "cidr": "10.0.0.0/8", "enable_dhcp": false}]),
    ));
    let document = super::compose::compose(&inventory, &world.spec, &world.goal);
    world.goal.document = Some(document.unwrap().into());
    world.ports = vec![None];
    world.guests =
        vec![Guest::Silent(String::new()), sees(&["mgmt"], &[]), sees(&["mgmt"], &["10.0.0.5/8"])];
    check(&world, &[("push", 1 + 2 * PASSES)]);
}

#[test]
fn no_endless_loop_whatever_becomes_of_a_vm() {
    let policy = Policy { guest: guest(false), escalate: Escalate::Replace, ..Policy::default() };
    let mut world = World::new(&[Slot::Port("wan".into())], policy);
    (world.spec.image, world.spec.flavor) = (Some("image".into()), Some("flavor".into()));
    let with = |status: &str, task: Option<&str>| {
        Some(Server { status: status.into(), task: task.map(Into::into), ..server() })
    };
    world.servers.extend([
        None,
        with("ERROR", None),
        with("ERROR", None).map(|server| Server { launched_at: None, ..server }),
        with("SHUTOFF", None),
        with("ACTIVE", Some("busy")),
    ]);
    world.guests =
        vec![Guest::Silent(String::new()), sees(&["mgmt"], &[]), sees(&["mgmt", "wan"], &[])];
    world.ports.truncate(2);
    world.new_actions = vec![("rebuild", false)];
    world.passes = 1;
    check(
        &world,
        &[
            ("attach", 1 + BOOTS),
            ("reboot", 1),
            ("rebuild", BOOTS),
            ("start", 3 * BOOTS),
            ("delete_server", 5),
            ("create_server", BOOTS),
        ],
    );
}
