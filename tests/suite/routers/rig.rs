//! A cloud behind proxies, and short ways to declare routers and to watch them.

use std::ops::Deref;

use serde_json::{Value, json};

use crate::support::http::success;
use crate::support::{Agent, Cloud, Port, Proxy, Router, real, text, wait_for};

pub struct Rig {
    cloud: Cloud,
    pub nova: Proxy,
    pub neutron: Proxy,
}

impl Deref for Rig {
    type Target = Cloud;

    fn deref(&self) -> &Cloud {
        &self.cloud
    }
}

impl Rig {
    pub fn new<const N: usize>() -> (Self, [Router; N]) {
        let cloud = Cloud::start();
        let [nova, neutron] = ["compute", "network"].map(|service| Proxy::to(cloud.url(service)));
        let routers = cloud.seed(N).try_into().unwrap();
        (Self { cloud, nova, neutron }, routers)
    }

    /// `rest` begins with keys of `[routers]`, which take the place of those given here. No
    /// cooldown or hot-plug runs out unless a test asks for that, so calls can be counted.
    pub fn config(&self, rest: &str) -> String {
        let sweep = if real() { "2s" } else { "50ms" };
        let usual = [
            ("cloud", "routers"),
            ("sweep_interval", sweep),
            ("retry_delay", "50ms"),
            ("cooldown", "1h"),
        ];
        let keys = rest.split("\n[").next().unwrap();
        let is_set = |key| keys.lines().any(|line| line.starts_with(&format!("{key} =")));
        let usual = usual.iter().filter(|(key, _)| !is_set(key));
        let usual: String = usual.map(|(key, value)| format!("{key} = '{value}'\n")).collect();
        let clouds = self.clouds_yaml_via(&self.nova, &self.neutron);
        format!("clouds_file = {clouds:?}\n[routers]\n{usual}{rest}")
    }

    pub fn start(&self, rest: &str) -> Agent {
        Agent::start(&self.config(rest))
    }

    /// Every request of the agent that could change something, as `METHOD PATH BODY`.
    pub fn changes(&self) -> Vec<String> {
        let all = [&self.nova, &self.neutron].into_iter().flat_map(Proxy::requests);
        all.filter(|it| it.method != "GET" && it.body["os-getConsoleOutput"].is_null())
            .map(|it| format!("{} {} {}", it.method, it.path, it.body))
            .collect()
    }

    /// How many of [`Self::changes`] have `method` and hold `words`.
    pub fn sent(&self, method: &str, words: &str) -> usize {
        self.changes().iter().filter(|it| it.starts_with(method) && it.contains(words)).count()
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.changes(), [""; 0]);
    }

    /// The `device_id` of a port, which must exist.
    pub fn holder(&self, port: &Port) -> String {
        text(&self.port(&port.id)["device_id"]).into()
    }

    /// A call by the routers' owner, behind the agent's back.
    #[track_caller]
    pub fn by_hand(&self, method: &str, path: &str, body: Value) -> Value {
        let service = if path.starts_with("/v2.0") { "network" } else { "compute" };
        success(self.call("routers", service, method, path, body))
    }

    /// Returns when Nova has carried the action out, which is some time after it has accepted it.
    #[track_caller]
    pub fn act(&self, router: &Router, action: Value) {
        self.by_hand("POST", &format!("/servers/{}/action", router.server_id), action);
        let has_ended = || self.server(&router.server_id)["OS-EXT-STS:task_state"].is_null();
        wait_for("the action to end", || has_ended().then_some(()));
    }

    #[track_caller]
    pub fn edit_port(&self, port: &Port, fields: Value) {
        self.by_hand("PUT", &format!("/v2.0/ports/{}", port.id), json!({"port": fields}));
    }

    #[track_caller]
    pub fn attach(&self, router: &Router, port: &Port) {
        let path = format!("/servers/{}/os-interface", router.server_id);
        self.by_hand("POST", &path, json!({"interfaceAttachment": {"port_id": port.id}}));
    }

    #[track_caller]
    pub fn delete_server(&self, id: &str) {
        let path = format!("/servers/{id}");
        self.by_hand("DELETE", &path, Value::Null);
        let status = || self.call("routers", "compute", "GET", &path, Value::Null).0;
        wait_for("the server to go", || (status() == 404).then_some(()));
    }

    /// The keys of a guest driver that reads what the hypervisor gave the guest.
    pub fn guest_driver(&self) -> String {
        format!("guest = {{ driver = 'command', observe = {:?} }}\n", self.guest_command())
    }
}

/// A `[[router]]` table, to which more keys can be appended.
pub fn declare(router: &Router, ports: &[&Port]) -> String {
    let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
    format!("\n[[router]]\nname = '{}'\nports = {names:?}\n", router.name)
}

/// Each router with its first spare port.
pub fn declare_all<'a>(routers: impl IntoIterator<Item = &'a Router>) -> String {
    routers.into_iter().map(|router| declare(router, &[&router.ports[0]])).collect()
}

/// The keys of a guest driver whose guest has none of the router's NICs.
pub fn blind() -> &'static str {
    "guest = { driver = 'command', observe = ['echo', '02:00:00:00:00:01'] }\n"
}

/// A duration for a timer that a test waits out.
pub fn soon() -> &'static str {
    if real() { "'3s'" } else { "'500ms'" }
}

pub trait Watch {
    fn show(&self, router: &Router) -> Value;
    fn when(&self, router: &Router, test: impl Fn(&Value) -> bool) -> Value;
    /// Lets enough sweeps pass that anything which the agent was going to do has begun.
    fn idle(&self);

    #[track_caller]
    fn reaches(&self, router: &Router, state: &str) -> Value {
        self.reaches_for(router, state, "")
    }

    #[track_caller]
    fn reaches_for(&self, router: &Router, state: &str, reason: &str) -> Value {
        self.when(router, |it| it["state"] == state && text(&it["reason"]).contains(reason))
    }

    /// Waits until the router is configured, with `attached` NICs in all.
    #[track_caller]
    fn settles(&self, router: &Router, attached: usize) -> Value {
        self.when(router, |it| {
            it["state"] == "configured" && it["macs_attached"].as_array().unwrap().len() == attached
        })
    }
}

impl Watch for Agent {
    #[track_caller]
    fn show(&self, router: &Router) -> Value {
        self.json(&format!("router show {}", router.name))
    }

    #[track_caller]
    fn when(&self, router: &Router, test: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("a change in {}", router.name), || {
            let all = self.json("router list");
            all.as_array().unwrap().iter().find(|it| it["name"] == router.name && test(it)).cloned()
        })
    }

    fn idle(&self) {
        self.await_sweeps("routers", if real() { 2 } else { 4 });
    }
}
