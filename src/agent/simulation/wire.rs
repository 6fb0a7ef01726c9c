//! The way from the agent to the simulated cloud, with everything that can go wrong on it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};

use crate::http::{NoAnswer, Request, Response, Transport};
use crate::sim::Sim;
use crate::time::Time;

/// A change of the agent's that reached the cloud.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Time,
    pub method: String,
    pub path: String,
    pub body: Value,
    pub status: u16,
}

pub struct World {
    pub sim: Sim,
    pub now: Time,
    pub random: fastrand::Rng,
    /// Of a hundred requests, how many meet a fault.
    pub fault_rate: u8,
    /// How long the step that is running has been kept waiting.
    pub delay: Duration,
    /// Requests that timed out and sit in the server's queue.
    late: BTreeMap<Time, Request>,
    pub arrivals: Vec<Arrival>,
}

fn parse(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

impl World {
    pub fn new(sim: Sim, now: Time, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let fault_rate = random.u8(..25);
        Self {
            sim,
            now,
            random,
            fault_rate,
            delay: Duration::ZERO,
            late: BTreeMap::new(),
            arrivals: Vec::new(),
        }
    }

    pub fn advance(&mut self, to: Time) {
        while let Some(entry) = self.late.first_entry().filter(|entry| *entry.key() <= to) {
            let (at, request) = entry.remove_entry();
            self.now = self.now.max(at);
            self.deliver(&request);
        }
        self.now = self.now.max(to);
    }

    fn deliver(&mut self, request: &Request) -> Response {
        let answer = self.sim.handle(request, self.now);
        self.delay += answer.delay;
        let path = request.uri().path();
        // A 401 is answered before the service looks at the request, which is then repeated.
        if !request.method().is_safe()
            && !path.starts_with("/identity")
            && answer.response.status() != 401
        {
            let (method, body, status) = (
                request.method().to_string(),
                parse(request.body()),
                answer.response.status().as_u16(),
            );
            self.arrivals.push(Arrival { at: self.now, method, path: path.into(), body, status });
        }
        answer.response
    }

    /// A call by another client, which meets no faults.
    pub fn outsider(&mut self, method: &str, path: &str, body: &Value) -> Value {
        let mut send = |method, path: &str, token: &str, body: &Value| {
            let request = ureq::http::Request::builder()
                .method(method)
                .uri(format!("http://sim{path}"))
                .header("x-auth-token", token);
            let request = request
                .header("x-openstack-ironic-api-version", "1.110")
                .body(body.to_string().into_bytes());
            self.sim.handle(&request.unwrap(), self.now).response
        };
        let domain = json!({"name": "Default"});
        let user = json!({"name": "routers", "domain": domain, "password": "routers-password"});
        let login = json!({"auth": {"identity": {"methods": ["password"], "password": {"user": user}}, "scope": {"project": {"name": "routers", "domain": domain}}}});
        let login = (!path.starts_with("/baremetal"))
            .then(|| send("POST", "/identity/v3/auth/tokens", "", &login));
        let token =
            login.as_ref().map_or("", |login| login.headers()["x-subject-token"].to_str().unwrap());
        parse(send(method, path, token, body).body())
    }
}

impl Transport for Mutex<World> {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, NoAnswer> {
        let world = &mut *self.lock().unwrap();
        let canned = |status: u16, body: &Value| {
            Ok(ureq::http::Response::builder()
                .status(status)
                .body(body.to_string().into_bytes())
                .unwrap())
        };
        let lost = || Err(NoAnswer::Lost("lost".into()));
        if world.random.u8(..100) >= world.fault_rate {
            return Ok(world.deliver(&request));
        }
        match world.random.u8(..9) {
            0 => Err(NoAnswer::NotSent("refused".into())),
            1 => {
                world.delay += timeout;
                lost()
            }
            2 => {
                world.deliver(&request);
                lost()
            }
            3 => {
                let at = world.now + Duration::from_micros(world.random.u64(..2_000_000));
                world.late.insert(at, request);
                lost()
            }
            4 => {
                world.deliver(&request);
                canned(504, &json!("<html>"))
            }
            5 => canned(
                503,
                &json!({"error_message": "The concurrent action limit for provisioning is exceeded"}),
            ),
            6 if request.uri().path().ends_with("os-interface") => canned(200, &json!({})),
            _ if !request.method().is_safe() => {
                canned(409, &json!({"error_message": "Node x is locked by host y"}))
            }
            // A list loses some of its items, or all.
            kept => {
                let response = world.deliver(&request);
                let mut body = parse(response.body());
                for list in ["nodes", "ports", "servers"] {
                    body.get_mut(list)
                        .and_then(Value::as_array_mut)
                        .into_iter()
                        .for_each(|items| items.retain(|_| kept == 7 && world.random.bool()));
                }
                Ok(response.map(|_| body.to_string().into_bytes()))
            }
        }
    }
}
