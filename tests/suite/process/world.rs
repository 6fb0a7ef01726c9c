//! Nodes and routers in one simulated cloud, behind one proxy.

use serde_json::Value;

use crate::support::{Agent, Exchange, Proxy, Simulator, http};

pub struct World {
    // Declared first, so that it stops first.
    pub agent: Agent,
    pub proxy: Proxy,
    pub nodes: Vec<String>,
    simulator: Simulator,
}

impl World {
    pub const PASSWORD: &str = "routers-password";

    /// The cloud has `router-0000` and `router-0001`. The agent has yet to be configured.
    /// Nova's steps take no time, so that no short time-out can catch one half done.
    pub fn new(nodes: usize) -> Self {
        let flags = format!("--nodes={nodes} --routers=2 --deploy-time=40ms --step-time=0s");
        let simulator = Simulator::start(&flags.split(' ').map(Into::into).collect::<Vec<_>>());
        let proxy = Proxy::to(&simulator.url);
        let agent = Agent::new("")
            .with_env("OS_AUTH_URL", &format!("{}/identity/v3", proxy.url()))
            .with_env("OS_USERNAME", "routers")
            .with_env("OS_PASSWORD", Self::PASSWORD)
            .with_env("OS_PROJECT_NAME", "routers")
            .with_env("OS_DOMAIN_NAME", "Default");
        let nodes = (0..nodes).map(|index| format!("node-{index:04}")).collect();
        Self { agent, proxy, nodes, simulator }
    }

    pub fn start(nodes: usize, node_keys: &str, router_keys: &str) -> Self {
        let mut world = Self::new(nodes);
        world.agent.configure(&world.config(node_keys, router_keys));
        world.agent.launch(&[]);
        world
    }

    pub fn config(&self, node_keys: &str, router_keys: &str) -> String {
        format!(
            "[nodes]\nendpoint = '{}/baremetal'\npoll_interval = '30ms'\n{node_keys}\n\
             [routers]\nretry_delay = '20ms'\n{router_keys}",
            self.proxy.url()
        )
    }

    /// Declares `router-0000` with its port `external` or `internal`.
    pub fn router(port: &str) -> String {
        format!("\n[[router]]\nname = 'router-0000'\nports = ['router-0000-{port}']\n")
    }

    /// The agent's requests that could change a node, a server or a port.
    pub fn changes(&self) -> Vec<Exchange> {
        self.proxy.requests().into_iter().filter(is_change).collect()
    }

    /// Each node's provision state, as the cloud has it.
    pub fn states(&self) -> Vec<Value> {
        let url = format!("{}/baremetal/v1/nodes", self.simulator.url);
        let version = ("x-openstack-ironic-api-version", "1.110");
        let list = http::send("GET", &url, &[version], &Value::Null).body;
        let nodes = list["nodes"].as_array().unwrap();
        nodes.iter().map(|node| node["provision_state"].clone()).collect()
    }

    /// Waits until no node has a job and every router is configured.
    #[track_caller]
    pub fn settle(&self) {
        let is_done = |it: &Value| it["state"] == "configured" && it["working"] == false;
        self.agent.until("status", |status| {
            let has_swept = |lane| status[lane]["last_sweep"].is_string();
            status["nodes"]["oldest_job"].is_null() && has_swept("nodes") && has_swept("routers")
        });
        self.agent.until("router list", |all| all.as_array().unwrap().iter().all(is_done));
    }
}

pub fn is_change(request: &Exchange) -> bool {
    request.method != "GET"
        && !request.path.starts_with("/identity")
        && request.body["os-getConsoleOutput"].is_null()
}
