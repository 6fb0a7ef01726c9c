//! Bare-metal nodes, end to end.

mod admission;
mod apply;
mod batches;
mod boots;
mod conductors;
mod no_daemon;
mod once;
mod records;
mod rollouts;
mod safety;
mod standing;
mod triage;
mod truth;
mod verbs;
mod watchdog;

use serde_json::Value;

use crate::support::{Agent, Ironic, Options, Proxy, real, text};

/// An Ironic with nodes, and an agent that reaches it through a proxy.
pub struct Site {
    // Declared first, so that it stops first.
    pub agent: Agent,
    pub proxy: Proxy,
    pub ironic: Ironic,
    pub nodes: Vec<String>,
}

impl Site {
    /// `settings` go into `[nodes]`.
    pub fn start(options: Options, nodes: usize, settings: &str) -> Self {
        let ironic = Ironic::start(options);
        let (nodes, proxy) = (ironic.seed(nodes), Proxy::to(ironic.url()));
        Self { agent: Agent::start(&config(&proxy, settings)), proxy, ironic, nodes }
    }

    /// The statuses of the requests that were to change `node`, with `None` for a lost reply.
    pub fn changes(&self, node: &str) -> Vec<Option<u16>> {
        let uuid = text(&self.ironic.node(node)["uuid"]).to_owned();
        let requests = self.proxy.requests().into_iter();
        requests
            .filter(|it| it.method != "GET" && it.path.contains(&uuid))
            .map(|it| it.status)
            .collect()
    }

    /// The provision state and target, as the agent shows them.
    pub fn shown(&self, node: &str) -> (Value, Value) {
        states(&self.agent.json(&format!("node show {node}")))
    }

    pub fn state(&self, node: &str) -> String {
        text(&self.ironic.node(node)["provision_state"]).into()
    }

    /// Makes a deploy of `node` wait for a ramdisk that never comes, and so hold its slot.
    pub fn occupy(&self, node: &str) {
        self.ironic.patch(node, "/driver_info/lab_deploy", "wait");
        self.agent.run(&format!("node deploy {node}")).exits(0);
        self.agent.until(&format!("node show {node}"), |node| {
            node["provision_state"] == "wait call-back"
        });
    }
}

pub fn config(proxy: &Proxy, settings: &str) -> String {
    let poll = if real() { "300ms" } else { "40ms" };
    format!("[nodes]\nendpoint = '{}'\npoll_interval = '{poll}'\n{settings}", proxy.url())
}

pub fn states(node: &Value) -> (Value, Value) {
    (node["provision_state"].clone(), node["target_provision_state"].clone())
}

/// The outcome of each node in a command's JSON.
pub fn outcomes(report: &Value) -> Vec<&str> {
    let mut results: Vec<&Value> = report["results"].as_array().unwrap().iter().collect();
    results.sort_by_key(|result| text(&result["node"]));
    results.into_iter().map(|result| text(&result["outcome"])).collect()
}
