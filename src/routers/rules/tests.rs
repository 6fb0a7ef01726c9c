//! One router in a scene that a test arranges.

mod creating;
mod explaining;
mod goals;
mod linux;
mod ports;
mod records;
mod replacing;
mod resolving;
mod stages;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::change::Change;
use super::compose::compose;
use super::decide;
use super::document::Document;
use super::facts::{Action, Guest, Holder, MADE_FOR, Port, Server, View};
use super::goal::Goal;
use super::inventory::Inventory;
use super::machine::{Next, Situation};
use super::preflight::{Findings, Preflight, PreflightPlan, Probe};
use super::read_plan::ReadPlan;
use super::record::{PortStatus, Record};
use super::resolve;
use super::slot::Slot;
use super::stage::Rebuild;
use crate::config::{self, Driver, Escalate, GuestDriver, Router, Source};
use crate::model::call::{CallResult, Fault, Receipt};
use crate::model::hold::Hold;
use crate::model::router::{Nic, State};
use crate::time::Time;

/// A router whose server `vm` has the port `mgmt`, seen from close by.
#[derive(Clone)]
struct Scene {
    spec: Router,
    settings: config::Routers,
    goal: Goal,
    view: View,
    record: Record,
    fleet_veto: Option<&'static str>,
    pair_veto: Option<&'static str>,
    hold: Option<Hold>,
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
    let launched_at = Some(String::new());
    Server { id, name, status, project, created, launched_at, ..Server::default() }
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
            settings: config::Routers::default(),
            goal: Goal { server: Some("vm".into()), ..Goal::default() },
            view,
            record: Record::default(),
            fleet_veto: None,
            pair_veto: None,
            hold: None,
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
    fn dropping(mut self, port: Port, status: PortStatus) -> Self {
        self.goal.slots.retain(|slot| slot.port() != Some(&port.id));
        self.record.managed.insert(port.id.clone(), status);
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
        self.view.guest = Guest::Sees { nics: nics.collect(), boot: None, linux: None };
        self
    }

    /// Its guest is to be handed a document with the address of `mgmt`.
    fn pushing(self) -> Self {
        self.pushing_for(port("mgmt", "vm"))
    }

    fn pushing_for(mut self, only_port: Port) -> Self {
        Arc::make_mut(&mut self.spec.policy).guest.as_mut().unwrap().push = true;
        let mut inventory = Inventory {
            ports: [only_port].into_iter().collect(),
            networks: [Default::default()].into_iter().collect(),
            ..Inventory::default()
        };
        inventory.add_subnets(parse(
            json!([{"id": "subnet", "network_id": "", "cidr": "10.0.0.0/8", "enable_dhcp": false}]),
        ));
        let document = compose(&inventory, &self.spec, &self.goal);
        self.goal.document = Some(Box::new(document.unwrap()));
        self
    }

    /// The guest lacks `wan`, and the time for it to show has run out.
    fn overdue(self, escalate: Escalate) -> Self {
        let mut scene = self.expecting(port("wan", "vm")).guest_sees(&["mgmt"]);
        Arc::make_mut(&mut scene.spec.policy).escalate = escalate;
        scene.record.unseen_since = Some(scene.now);
        scene.now = scene.now + scene.settings.hotplug_timeout;
        scene
    }

    /// An attach of `wan` has failed to bind.
    fn unbound(self) -> Self {
        let mut scene = self.expecting(port("wan", ""));
        scene.call(refusal(500, "<class 'PortBindingFailed_Remote'>"));
        scene.with(down("wan"))
    }

    fn log(&mut self, action: &str, failed: bool) {
        let log = self.view.actions.get_or_insert_default();
        let (request_id, message) = (format!("req-{}", log.len()), failed.then(|| "Error".into()));
        log.insert(0, Action { action: action.into(), request_id, message, is_running: false });
    }

    fn decide(&mut self, preflight: Option<&(PreflightPlan, Preflight)>) -> Next {
        let Self { spec, settings, goal, view, record, fleet_veto, pair_veto, hold, now } = self;
        let (hold, pair_veto, fleet_veto, now) = (*hold, *pair_veto, *fleet_veto, *now);
        let at =
            Situation { spec, settings, goal, view, hold, fleet_veto, pair_veto, preflight, now };
        decide::step(record, &at)
    }

    fn step(&mut self) -> Next {
        self.decide(None)
    }

    /// The next step must be a call. It gets `result`, and `retry_delay` passes.
    #[track_caller]
    fn call(&mut self, result: CallResult) -> Change {
        let Next::Call(change) = self.step() else { panic!("no call: {:?}", self.record) };
        self.record.called(&self.spec, &change, &result, self.now);
        self.now = self.now + self.settings.retry_delay;
        change
    }

    /// The next step must be an preflight check, which passes. Returns the step after it.
    #[track_caller]
    fn preflight(&mut self) -> Next {
        let Next::Preflight(plan) = self.step() else { panic!("no plan: {:?}", self.record) };
        self.decide(Some(&(plan, Ok(findings()))))
    }

    /// The same, and that step must be a call, which gets `result`.
    #[track_caller]
    fn checked_call(&mut self, result: CallResult) -> Change {
        let Next::Call(change) = self.preflight() else { panic!("no call: {:?}", self.record) };
        self.record.called(&self.spec, &change, &result, self.now);
        self.now = self.now + self.settings.retry_delay;
        change
    }

    #[track_caller]
    fn rests(&mut self, state: State, words: &str) {
        let next = self.step();
        let Record { state: reached, reason, .. } = &self.record;
        assert!(matches!(next, Next::Idle | Next::Until(_)), "{next:?}");
        assert!(*reached == state && reason.contains(words), "{reached}: {reason}");
    }

    fn showing(&mut self, status: Option<&str>) -> &mut Self {
        self.view.server = status.map(|status| Server { status: status.into(), ..server() }.into());
        let device = if status.is_some_and(|it| it != "ERROR") { "vm" } else { "" };
        self.view.ports = self.view.ports.iter().map(|it| port(&it.id, device).into()).collect();
        self
    }

    /// The reboot has not helped, and the rebuild is about to be sent.
    fn condemned() -> Self {
        let mut scene = Self::new().overdue(Escalate::Replace);
        scene.record.reboots = 1;
        assert_eq!((scene.preflight(), scene.record.boots), (Next::Call(rebuild()), 1));
        scene
    }

    /// Nova has accepted the rebuild.
    fn accepted(mut self) -> Self {
        self.record.called(&self.spec, &rebuild(), &Ok(Receipt::default()), self.now);
        self.log("rebuild", false);
        self
    }

    fn asked_to_rebuild(mut self) -> Self {
        let server = self.view.server_id().map(Into::into);
        self.record.rebuild = Some(Rebuild { asked_at: self.now, server, ..Rebuild::default() });
        self
    }
}

fn rebuild() -> Change {
    Change::Rebuild { image: "image".into() }
}

fn findings() -> Findings {
    Findings { image: "image".into(), flavor: "flavor".into(), reserved_networks: Vec::new() }
}
