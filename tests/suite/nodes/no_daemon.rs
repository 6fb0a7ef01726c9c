//! The agent inside a command.

use super::Site;
use super::rollouts::{fleet, images, prolong_drain, rebuilds};
use crate::support::{Ran, wait_for};

const ROLLOUT: &str = "--os-cloud lab node rebuild node-* --image file:///v2 --hooks app --yes";

/// Nodes in service, no daemon, and a `clouds.yaml` in the working folder.
fn laptop(nodes: usize, drained: &str) -> Site {
    let mut site = fleet(nodes);
    prolong_drain(&site, drained);
    site.agent.crash();
    let cloud = format!(
        "clouds:\n  lab:\n    auth_type: none\n    baremetal_endpoint_override: {}\n",
        site.proxy.url()
    );
    site.agent.write("clouds.yaml", &cloud);
    site
}

fn is_marked(site: &Site, node: &str) -> bool {
    site.ironic.node(node)["extra"]["pointsman_out_of_service"].is_object()
}

#[test]
fn accepted_means_finished_once_the_same_command_goes_on_after_a_kill_and_no_other_does() {
    let site = laptop(3, "node-0001");
    let agent = &site.agent;
    let mut first = agent.spawn(ROLLOUT);
    wait_for("the second drain", || is_marked(&site, "node-0001").then_some(()));
    agent.run("--os-cloud lab batch show 1").exits(0).says("1 succeeded");
    agent
        .run("--os-cloud lab node reboot node-0002")
        .exits(75)
        .says("has been working on this cloud");
    first.kill().unwrap();
    first.wait().unwrap();
    std::fs::remove_file(agent.path("node-0001")).unwrap();

    agent.run("--os-cloud lab status --check").exits(1).says("the command that ran it has ended");
    agent.run("--os-cloud lab node power on node-0000").exits(0);
    assert_eq!(rebuilds(&site).len(), 1);
    agent.run(ROLLOUT).exits(0).says("3 succeeded").says(site.proxy.url());
    assert_eq!((images(&site), rebuilds(&site).len()), (vec!["file:///v2".into(); 3], 3));
    assert!(!site.nodes.iter().any(|node| is_marked(&site, node)));
}

#[test]
fn good_news_is_true_a_drained_node_is_found_and_counted_when_the_state_is_lost() {
    let site = laptop(4, "node-0000");
    let agent = &site.agent;
    let first = agent.spawn(ROLLOUT);
    wait_for("the drain", || agent.path("hooks.log").exists().then_some(()));
    let pid = nix::unistd::Pid::from_raw(first.id().try_into().unwrap());
    nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGINT).unwrap();
    Ran::from(first).exits(130).says("still drained: node-0000").says("the same command goes on");
    std::fs::remove_dir_all(agent.path(".local")).unwrap();

    agent.run("--os-cloud lab triage").exits(1).says("[left_by_other_agent]").says("node-0000");
    agent.run("--os-cloud lab node reboot node-0003 --per extra.rack=1").exits(1).says("node-0000");
    agent.run("--os-cloud lab node hand-back node-0000 --done").exits(0);
    assert!(!is_marked(&site, "node-0000"));
}
