//! The way from the agent to the simulated cloud and its guests, with all that can go wrong on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http;

use super::etcd::Etcd;
use super::refusals;
use super::rollouts::site::{self, Site};
use crate::http::{NoAnswer, Request, Response, Transport};
use crate::sim::{Settings, Sim};
use crate::time::Time;

/// How late a request may take effect after its caller has given up. Ironic was seen to take 2 s.
pub const LATEST: Duration = Duration::from_secs(3);

/// A change that the agent has sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// Its place in [`World::calls`].
    pub number: usize,
    pub at: Time,
    pub method: String,
    pub host: String,
    pub path: String,
    pub body: Value,
    /// When the cloud granted it, if it has, whatever the agent was told.
    pub granted: Option<Time>,
}

pub struct World {
    pub sim: Sim,
    pub etcd: Etcd,
    pub now: Time,
    pub random: fastrand::Rng,
    /// Of a hundred requests, how many meet a fault.
    pub fault_rate: u8,
    /// How long the step that is running has been kept waiting.
    pub delay: Duration,
    pub calls: Vec<Call>,
    pub site: Site,
    pub last_cut_list: Time,
    /// The addresses of the guests that do not answer.
    pub silent: BTreeSet<String>,
    /// What each server's guest was handed, and the guest as it was then.
    configured: BTreeMap<String, (crate::sim::Guest, Value)>,
    /// Requests that timed out and sit in the server's queue, with their place in `calls`.
    late: BTreeMap<Time, (Request, Option<usize>)>,
}

fn parse(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

fn canned(status: u16, body: &Value) -> Result<Response, NoAnswer> {
    Ok(http::Response::builder().status(status).body(body.to_string().into_bytes()).unwrap())
}

impl World {
    pub fn new(settings: Settings, fault_rate: u8) -> Self {
        let now = Time::default() + Duration::from_hours(500_000);
        let (random, sim) = (fastrand::Rng::with_seed(!settings.seed), Sim::new(settings));
        let (etcd, delay, calls, last_cut_list, silent, configured, late) = Default::default();
        Self {
            sim,
            etcd,
            now,
            random,
            fault_rate,
            site: Site::default(),
            delay,
            calls,
            last_cut_list,
            silent,
            configured,
            late,
        }
    }

    pub fn advance(&mut self, to: Time) {
        while let Some(entry) = self.late.first_entry().filter(|entry| *entry.key() <= to) {
            let (at, (request, call)) = entry.remove_entry();
            self.now = self.now.max(at);
            let _ = self.deliver(&request, call);
        }
        self.now = self.sim.advance(self.now.max(to));
    }

    /// Another client's verb, which meets no faults. Returns Ironic's status.
    pub fn provision(&mut self, node: &str, target: &str) -> u16 {
        let request = http::Request::put(format!("/baremetal/v1/nodes/{node}/states/provision"))
            .header("x-openstack-ironic-api-version", "latest")
            .body(json!({"target": target}).to_string().into_bytes());
        // That client sees every node, whatever the agent's login does.
        let has_keystone = std::mem::take(&mut self.sim.settings.ironic_keystone);
        let status = self.sim.handle(&request.unwrap(), self.now).response.status().as_u16();
        self.sim.settings.ironic_keystone = has_keystone;
        log::debug!("{:#} another client asks for {node} to be {target}: {status}", self.now);
        status
    }

    /// The configuration that the server's guest holds. A boot loses all of it, and a replug the
    /// part of that NIC.
    pub fn configuration(&self, server: &str) -> Option<Value> {
        let guest = self.sim.guest(server)?;
        let (then, document) = self.configured.get(server)?;
        if then.boots != guest.boots {
            return None;
        }
        let is_replugged = |network: &Value| {
            guest.nics.iter().any(|(port, mac)| {
                network["interface"]["lladdr"] == *mac
                    && then.plugs.get(port) != guest.plugs.get(port)
            })
        };
        let mut document = document.clone();
        document["networks"].as_array_mut()?.retain(|network| !is_replugged(network));
        Some(document)
    }

    fn deliver(&mut self, request: &Request, call: Option<usize>) -> Result<Response, NoAnswer> {
        let response = match request.uri().host() {
            Some("sim") => {
                let answer = self.sim.handle(request, self.now);
                self.delay += answer.delay;
                answer.response
            }
            Some("etcd") => canned(
                200,
                &self.etcd.answer(request.uri().path(), &parse(request.body()), self.now),
            )?,
            address => self.appliance(address.unwrap(), request)?,
        };
        if let Some(call) = call.filter(|_| response.status().is_success()) {
            self.calls[call].granted = Some(self.now);
        }
        Ok(response)
    }

    fn appliance(&mut self, address: &str, request: &Request) -> Result<Response, NoAnswer> {
        assert!(!request.headers().contains_key("x-auth-token"), "secrets stay put");
        let compute = &self.sim.compute;
        let port = compute.neutron.ports.values().find(|port| port.ip == address).unwrap();
        let server = compute.servers.get(&port.device_id).filter(|it| it.vm_state == "active");
        let guest =
            server.and_then(|it| it.guest.as_ref()).filter(|it| it.nics.contains_key(&port.id));
        let Some(guest) = guest.filter(|_| !self.silent.contains(address)) else {
            return Err(NoAnswer::NotSent("no route to host".into()));
        };
        if request.method() == "PUT" {
            self.configured.insert(port.device_id.clone(), (guest.clone(), parse(request.body())));
            return canned(200, &Value::Null);
        }
        let document = self.configuration(&port.device_id);
        let networks = document.as_ref().and_then(|it| it["networks"].as_array());
        let interfaces = guest.nics.values().map(|mac| {
            let mut given = networks.into_iter().flatten().map(|it| &it["interface"]);
            let addresses = given.find(|it| it["lladdr"] == *mac).map(|it| it["addresses"].clone());
            json!({"ifname": format!("ge{}", &mac[15..]), "lladdr": mac, "addresses": addresses.unwrap_or(json!([]))})
        });
        canned(200, &json!({"interfaces": interfaces.collect::<Value>()}))
    }

    /// Notes the request if it asks for a change.
    fn note(&mut self, request: &Request) -> Option<usize> {
        let (uri, body, number) = (request.uri(), parse(request.body()), self.calls.len());
        if request.method().is_safe()
            || uri.host() == Some("etcd")
            || uri.path().starts_with("/identity")
            || body.get("os-getConsoleOutput").is_some()
 // The scene judges a rollout's marks by the nodes' `extra`.
 || body[0]["path"].as_str().is_some_and(|path| path.starts_with("/extra/"))
        {
            return None;
        }
        let [method, host, path] =
            [request.method().as_str(), uri.host()?, uri.path()].map(String::from);
        self.calls.push(Call { number, at: self.now, method, host, path, body, granted: None });
        Some(number)
    }

    fn carry(
        &mut self,
        request: Request,
        call: Option<usize>,
        timeout: Duration,
    ) -> Result<Response, NoAnswer> {
        let lost = Err(NoAnswer::Lost("lost".into()));
        if self.random.u8(..100) >= self.fault_rate * if call.is_some() { 3 } else { 1 } {
            return self.deliver(&request, call);
        }
        match (self.random.u8(..9), call) {
            (0, _) => Err(NoAnswer::NotSent("refused".into())),
            (1, _) => {
                self.delay += timeout;
                lost
            }
            (2, _) => self.deliver(&request, call).and(lost),
            (3, _) => {
                self.late.insert(self.now + LATEST.mul_f64(self.random.f64()), (request, call));
                lost
            }
            (4, _) => self.deliver(&request, call).and(canned(504, &json!("<html>"))),
            (5, Some(call)) if can_be_checked(&self.calls[call]) => canned(202, &json!({})),
            (_, Some(call)) => {
                let Call { path, body, .. } = &self.calls[call];
                let (status, body) = refusals::any(path, body, &mut self.random);
                canned(status, &body)
            }
            (5, None) => canned(503, &json!("<html>")),
            // A list loses some of its items, or all.
            (kind, None) => {
                let response = self.deliver(&request, None)?;
                let mut body = parse(response.body());
                for list in ["nodes", "ports", "servers", "networks", "subnets"] {
                    if let Some(items) = body.get_mut(list).and_then(Value::as_array_mut) {
                        items.retain(|_| kind > 6 && self.random.bool());
                        self.last_cut_list = self.now;
                        log::debug!("the list is cut to {} {list}", items.len());
                    }
                }
                Ok(response.map(|_| body.to_string().into_bytes()))
            }
        }
    }
}

/// Whether the agent reads the call's effect back, and so can tell a success that did nothing.
fn can_be_checked(call: &Call) -> bool {
    match call.path.split('/').nth(1) {
        Some("baremetal") => call.path.contains("/states/") && call.body["target"] != "rebooting",
        _ => call.host == "sim",
    }
}

impl Transport for Mutex<World> {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, NoAnswer> {
        let world = &mut *self.lock().unwrap();
        if let Some(node) = request.uri().host().and_then(|host| host.strip_suffix(".site")) {
            let image = site::running_image(world, node)
                .ok_or(NoAnswer::NotSent("no route to host".into()))?;
            return canned(200, &image.into());
        }
        let call = world.note(&request);
        let line = log::log_enabled!(log::Level::Debug).then(|| {
            format!(
                "{} {} {:.80}",
                request.method(),
                request.uri().path(),
                String::from_utf8_lossy(request.body())
            )
        });
        let result = world.carry(request, call, timeout);
        let status = result.as_ref().map(Response::status);
        log::debug!("{:#} {}: {status:?}", world.now, line.unwrap_or_default());
        // A 401 comes before the service looks at the request, which is then repeated.
        if call.is_some() && status.is_ok_and(|status| status == 401) {
            world.calls.pop();
        }
        result
    }
}

/// Allows `most` events in any `span`.
#[derive(Default)]
pub struct Rate {
    times: Vec<Time>,
}

impl Rate {
    /// Notes an event, and says whether it keeps to the rate. A step may be a little late, which
    /// makes the gap after it look shorter.
    pub fn admits(&mut self, at: Time, most: usize, span: Duration) -> bool {
        self.times.push(at);
        let earlier = self.times.iter().nth_back(most);
        earlier.is_none_or(|earlier| at - *earlier + super::host::LATENCY >= span)
    }
}
