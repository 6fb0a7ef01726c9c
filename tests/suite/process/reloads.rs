//! Settings that point elsewhere, or would be ignored.

use serde_json::Value;

use super::World;
use crate::nodes::outcomes;
use crate::support::{Proxy, Simulator};

fn doubts_ironic(status: &Value) -> bool {
    status["attention"].to_string().contains("none of the nodes of the accepted jobs")
}

#[test]
fn accepted_means_finished_jobs_wait_while_the_settings_name_another_ironic() {
    let mut world = World::start(2, "", "");
    let other = Simulator::start(&["--nodes=0".into()]);
    let at = |url: &str| format!("[nodes]\nendpoint = '{url}/baremetal'\npoll_interval = '30ms'");
    let same = Proxy::to(world.proxy.url());
    let agent = &mut world.agent;
    agent.run("pause").exits(0);
    agent.run("node deploy node-0000").exits(0);
    agent.reload(&at(&other.url));
    agent.run("resume").exits(0);
    agent.until("status", doubts_ironic);
    agent.crash();
    agent.until("status", doubts_ironic);
    agent.reload(&at(same.url()));
    agent.until("batch show 1", |batch| outcomes(batch) == ["succeeded"]);

    agent.run("pause").exits(0);
    agent.run("node deploy node-0001").exits(0);
    agent.reload(&at(&other.url));
    agent.run("resume").exits(0);
    agent.run("node reset --conductor").exits(0);
    agent.until("batch show 2", |batch| outcomes(batch) == ["skipped"]);
}

#[test]
fn a_file_in_conf_d_that_would_not_be_read_is_an_error() {
    for (name, says) in [("edge.toml", "add a [routers] section"), ("edge.toml.txt", "rename it")] {
        let agent = crate::support::Agent::new("[nodes]\nendpoint = 'http://127.0.0.1:1'");
        agent.write(&format!("conf.d/{name}"), "ports = ['wan']");
        agent.run("run").exits(78).says(name).says(says);
    }
}
