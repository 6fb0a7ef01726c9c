//! No harm by default: a stop stops, a request is for the machine as it was, and `already` is true.

use serde_json::{Value, json};

use super::{Site, outcomes};
use crate::support::{Options, Rule, wait_for};

const NODE: &str = "node-0000";

fn refusal(status: u16, text: &str) -> Rule {
    Rule::Answer(status, json!({"error_message": json!({"faultstring": text}).to_string()}))
}

fn refuse_verbs(site: &Site, status: u16, text: &'static str) {
    site.proxy.set_rule(
        move |call| if call.method == "PUT" { refusal(status, text) } else { Rule::Pass },
    );
}

fn write_manifest(site: &Site, image: &str, checksum: &str, user_data: &str) {
    let info =
        json!({"image_source": format!("file:///{image}"), "image_checksum": checksum.repeat(64)});
    let manifest = json!({NODE: {"instance_info": info, "config_drive": {"user_data": user_data}}});
    site.agent.write("m.json", &manifest.to_string());
}

fn record(site: &Site) -> Value {
    site.ironic.node(NODE)["instance_info"].clone()
}

fn verbs(site: &Site) -> usize {
    site.proxy.requests().iter().filter(|call| call.method == "PUT").count()
}

#[test]
fn no_harm_unasked_a_rebuild_that_is_stopped_or_refused_is_not_sent_and_leaves_the_record_as_it_was()
 {
    let site = Site::start(Options::default(), 1, "");
    let Site { agent, ironic, proxy, .. } = &site;
    agent.run("node deploy node-0000 --wait").exits(0);
    ironic.patch(NODE, "/instance_info/image_type", "partition");
    let before = record(&site);
    write_manifest(&site, "new", "a", "x");

    refuse_verbs(&site, 503, "The concurrent action limit for provisioning has been exceeded");
    agent.run("node rebuild --manifest m.json --yes").exits(0);
    wait_for("a refused rebuild", || (verbs(&site) > 1).then_some(()));
    assert_eq!(record(&site).get("image_type"), None);
    wait_for("the limit in the status", || {
        agent.run("status").out.contains("max_concurrent_deploy").then_some(())
    });
    agent.run("batch cancel 2").exits(0);
    let batch = agent.until("batch show 2", |batch| batch["pending"] == 0);
    assert_eq!((outcomes(&batch), record(&site)), (vec!["cancelled"], before.clone()));

    refuse_verbs(&site, 400, "Failed to validate power info");
    agent.run("node rebuild --manifest m.json --yes --wait").exits(1).says("is put back");
    assert_eq!(record(&site), before);

    // A record that cannot be put back proves nothing.
    proxy.set_rule(|call| match call.method.as_str() {
        "PUT" => refusal(400, "no"),
        "PATCH" if !call.body.to_string().contains("file:///new") => refusal(403, "no"),
        _ => Rule::Pass,
    });
    agent.run("node rebuild --manifest m.json --yes --wait").exits(1).says("not deployed");
    assert_eq!(record(&site)["image_source"], "file:///new");
    agent.run("node deploy --manifest m.json --yes").exits(1).says("another image");
}

#[test]
fn good_news_is_true_already_needs_evidence_for_all_that_was_asked() {
    let mut site = Site::start(Options::default(), 1, "");
    let deploy = |site: &Site, checksum, user_data| {
        write_manifest(site, "os", checksum, user_data);
        site.agent.run("node deploy --manifest m.json --yes --wait")
    };
    deploy(&site, "a", "one").exits(0);
    // Ironic stores the target of a redirect.
    site.ironic.patch(NODE, "/instance_info/image_source", "file:///mirror");
    site.agent.crash();
    deploy(&site, "a", "one").exits(0).says("already");
    deploy(&site, "b", "one").exits(1).says("another image_checksum");
    deploy(&site, "a", "two").exits(1).says("another config drive");

    let rescue = |password| {
        site.agent.run(&format!("node rescue {NODE} --rescue-password {password} --wait"))
    };
    rescue("first").exits(0);
    rescue("first").exits(0).says("already");
    rescue("second").exits(1).says("another rescue password");
    site.agent.run("node unrescue node-0000 --wait").exits(0);
    deploy(&site, "a", "one").exits(0).says("already");

    // Another client's rebuild may have brought any drive.
    let moved = site.ironic.node(NODE)["provision_updated_at"].clone();
    site.ironic.provision(NODE, "rebuild");
    wait_for("the rebuild", || {
        (site.ironic.wait_state(NODE, "active")["provision_updated_at"] != moved).then_some(())
    });
    deploy(&site, "a", "one").exits(1).says("conflict");

    let sent = verbs(&site);
    site.agent.run("node power off node-0000 --wait").exits(0);
    site.agent.run("node power off node-0000 --wait").exits(0).says("succeeded");
    assert_eq!(verbs(&site), sent + 2, "only a real request asks the BMC");
}

#[test]
fn no_harm_unasked_a_node_that_changed_hands_is_skipped_in_the_queue_by_wait_and_by_a_retry() {
    let site = Site::start(Options::default(), 3, "queue = 2\nsweep_interval = '200ms'");
    let Site { agent, ironic, .. } = &site;
    agent.run("pause").exits(0);
    let mut waiting = agent.spawn("node deploy node-0000 node-0001 node-0002 --wait");
    agent.until("status", |status| status["nodes"]["queued"] == 2);
    wait_for("the third node to be read for the wait", || {
        agent.log().contains("refused to deploy").then_some(())
    });
    agent.await_sweeps("nodes", 2);
    ironic.patch("node-0000", "/owner", "another");
    ironic.patch("node-0002", "/lessee", "another");
    agent.await_sweeps("nodes", 2);
    refuse_verbs(&site, 400, "no");
    agent.run("resume").exits(0);
    assert_eq!(waiting.wait().unwrap().code(), Some(1));

    site.proxy.set_rule(|_| Rule::Pass);
    agent
        .run("batch retry 1 --yes --wait")
        .exits(1)
        .says("its owner has changed")
        .says("its lessee has changed");
    let states = ["node-0000", "node-0001", "node-0002"]
        .map(|node| ironic.node(node)["provision_state"].clone());
    assert_eq!(states, ["available", "active", "available"]);
}

#[test]
fn no_harm_unasked_power_by_filter_asks_first_and_a_wipe_is_claimed_only_where_it_runs() {
    let site = Site::start(Options::default(), 2, "");
    let Site { agent, ironic, .. } = &site;
    for verb in ["power off", "reboot"] {
        agent.run(&format!("node {verb} --state available")).exits(2).says("--yes");
    }
    agent.run("node clean node-0000 --runbook a --disable-ramdisk").exits(2);
    assert_eq!(verbs(&site), 0);

    ironic.patch(NODE, "/automated_clean", false);
    agent.run("node manage node-0000 node-0001 --wait").exits(0);
    agent.run("node provide node-0000 --dry-run").says("nothing is erased");
    agent.run("node provide node-0001 --dry-run").says("which is not known");
    agent.feed(&["node", "provide", "-"], NODE).exits(2).says("with their disks as they are");
    agent.run("node provide node-0000 --wait").exits(0).says("nothing is erased");

    ironic.patch(NODE, "/maintenance", true);
    agent.run("node power on node-0000 --wait").exits(0);
    agent.feed(&["node", "power", "on", "-"], NODE).exits(1).says("maintenance");
}

#[test]
fn good_news_is_true_child_nodes_are_listed() {
    let site = Site::start(Options::default(), 2, "");
    site.ironic.patch("node-0001", "/parent_node", site.ironic.node(NODE)["uuid"].clone());
    assert_eq!(
        site.ironic.call("GET", "/v1/nodes", Value::Null).1["nodes"].as_array().unwrap().len(),
        1
    );
    assert_eq!(site.agent.json("node list").as_array().unwrap().len(), 2);
}

#[test]
fn the_sick_do_not_starve_the_healthy_a_node_that_cannot_be_read_holds_up_only_its_own_job() {
    let site = Site::start(Options::default(), 2, "");
    let uuid = site.ironic.node(NODE)["uuid"].as_str().unwrap().to_owned();
    site.proxy.set_rule(|call| {
        if call.path.contains("nodes/odd") { refusal(500, "broken") } else { Rule::Pass }
    });
    let ran =
        site.agent.run(&format!("node deploy odd {uuid} --wait --json")).exits(1).says("broken");
    assert_eq!(outcomes(&ran.json()), ["succeeded", "refused"]);
    site.agent.run("node delete odd no/such").exits(1).says("2 refused");
}
