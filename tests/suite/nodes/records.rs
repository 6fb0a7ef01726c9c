//! What a machine runs, how it was cleaned and how it fails, whichever client acted.

use serde_json::json;

use super::Site;
use super::rollouts::fleet;
use crate::support::{Options, wait_for};

#[test]
fn good_news_is_true_a_machine_that_another_client_released_unwiped_is_found_and_not_deployed() {
    let site = Site::start(Options::default(), 2, "sweep_interval = '300ms'");
    let (agent, ironic) = (&site.agent, &site.ironic);
    ironic.patch("node-0000", "/automated_clean", false);
    ironic.patch("node-0000", "/lessee", "first");
    agent.run("node deploy node-* --yes --wait").exits(0);
    for node in &site.nodes {
        ironic.provision(node, "deleted");
        ironic.wait_state(node, "available");
    }
    agent.until("status", |status| status["attention"][0]["cause"] == "not_wiped");
    let triage = agent.run("triage").exits(1).says("1 of 2").says("erase_devices");
    assert!(!triage.out.contains("node-0001"), "{}", triage.out);
    agent
        .run("node list --where cleaning=not_wiped --columns name,cleaning --csv")
        .says("node-0000,not_wiped");

    ironic.patch("node-0000", "/lessee", "second");
    ironic.patch("node-0000", "/instance_info/image_source", "file:///lab.img");
    agent.until("node show node-0000", |node| node["lessee"] == "second");
    agent.run("node deploy node-0000").exits(1).says("the data of project first");
    agent.run("node deploy node-0000 --allow-unwiped --dry-run").exits(0).says("not wiped");
}

#[test]
fn good_news_is_true_the_image_is_what_was_deployed_and_the_record_outlives_the_node() {
    let site = fleet(2);
    let agent = &site.agent;
    site.ironic.patch("node-0000", "/instance_info/image_source", "file:///wish");
    let listed = &agent.json("node list")[0];
    assert_eq!(
        json!([listed["image"], listed["image_evidence"]]),
        json!(["file:///old-0", "seen"])
    );
    agent.run("node list --count-by extra.rack --where extra.rack!=r1").says("r0          1");
    agent.run("node list --where extra.rak!=r1").exits(1).says("no node has a value");
    agent.run("node list --columns nmae").exits(1).says("no field nmae");

    agent.run("node retire node-0000").exits(1).says("--undeploy");
    let retired = agent.run("node retire node-0000 --undeploy").exits(0);
    let out = retired.says("manageable, retired").out;
    // The agent sees the steps only if one of its looks falls inside the short cleaning.
    let steps = ["steps seen: erase_devices", "steps sent: erase_devices"];
    assert!(steps.iter().any(|line| out.contains(line)), "{out}");
    assert_eq!(site.ironic.node("node-0000")["power_state"], "power off");
    agent.run("node retire node-0000 --delete").exits(0).says("no longer listed");
    agent
        .run("node record node-0000")
        .exits(0)
        .says("deployed with file:///old-0")
        .says("released");
}

#[test]
fn good_news_is_true_a_retirement_waits_for_its_erase_with_json_too() {
    let site = fleet(1);
    site.ironic.patch("node-0000", "/automated_clean", false);
    let batch = site.agent.run("node retire node-0000 --undeploy --json").exits(0).json();
    assert_eq!(batch["results"][0]["outcome"], "succeeded");
    assert!(!batch.to_string().contains("nothing is erased"), "{batch}");
    assert_eq!(site.ironic.node("node-0000")["power_state"], "power off");
}

#[test]
fn good_news_is_true_a_step_that_ironic_would_drop_is_refused() {
    let site = Site::start(Options::default(), 1, "");
    site.agent.run("node manage node-0000 --wait").exits(0);
    let steps =
        r#"[{"interface":"deploy","step":"hold"},{"interface":"deploy","step":"erase_devices"}]"#;
    let refused = site.agent.run(&format!("node clean node-0000 --clean-steps {steps} --wait"));
    assert_ne!(refused.says("the step hold").code, 0);
    assert_eq!(site.changes("node-0000").len(), 1);
}

#[test]
fn a_machine_that_fails_three_times_needs_attention_until_a_person_knows() {
    let site = Site::start(Options::default(), 1, "");
    let agent = &site.agent;
    site.ironic.patch("node-0000", "/driver_info/lab_deploy", "fail");
    for _ in 0..3 {
        agent.run("node deploy node-0000 --wait").exits(1);
    }
    site.ironic.patch("node-0000", "/driver_info/lab_deploy", "ok");
    agent.run("node deploy node-0000 --wait").exits(0);
    agent.run("triage").exits(1).says("[repeat_offender]");
    agent.run("history --notable").says("failed");
    agent.run("node reset node-0000").exits(0);
    agent.run("status --check").exits(0);
    assert_eq!(agent.json("node show node-0000")["failures"], 3);
}

#[test]
fn accepted_means_finished_a_retirement_switches_the_machine_off_after_a_restart() {
    let mut site = Site::start(Options { deploy_delay: 2, ..Options::default() }, 1, "");
    site.agent.run("node deploy node-0000 --wait").exits(0);
    let mut retiring = site.agent.spawn("node retire node-0000 --undeploy");

    wait_for("the tear-down", || (site.state("node-0000") == "deleting").then_some(()));
    site.agent.run("pause --wait").exits(0);
    site.ironic.wait_state("node-0000", "manageable");
    // A real cleaning switches the power, as this does.
    site.ironic.call("PUT", "/v1/nodes/node-0000/states/power", json!({"target": "rebooting"}));
    site.agent.crash();
    site.agent.run("resume").exits(0);
    assert!(retiring.wait().unwrap().success());
    assert_eq!(site.ironic.node("node-0000")["power_state"], "power off");
}
