//! Whole fleets: selecting, following, stopping and retrying.

use std::io::{BufRead, BufReader};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::{Site, outcomes};
use crate::support::{Options, Ran, Rule, text, wait_for};

#[test]
fn no_harm_unasked_selections_are_shown_first_and_lose_no_node() {
    let site = Site::start(Options { max_limit: 7, ..Options::default() }, 23, "queue = 3");
    let Site { agent, ironic, nodes, .. } = &site;
    let listed = agent.json("node list");
    assert_eq!(
        listed.as_array().unwrap().iter().map(|node| text(&node["name"])).collect::<Vec<_>>(),
        *nodes
    );

    nodes[15..].iter().for_each(|node| ironic.patch(node, "/resource_class", "big"));
    agent
        .feed(&["node", "undeploy", "--yes", "--conductor-group", ""], "")
        .exits(2)
        .says(":default");
    agent.run("node deploy --resource-class none --yes").exits(0).says("nothing to do");
    assert_eq!(agent.json("node reset --resource-class none")["results"], json!([]));
    agent
        .feed(&["node", "undeploy", "--yes", "-"], "# none today\n")
        .exits(0)
        .says("nothing to do");
    agent
        .run("node deploy --resource-class big")
        .exits(2)
        .says("run on 8 of")
        .says("node-0022")
        .says("--yes");
    assert_eq!(outcomes(&agent.json("node deploy --resource-class big --dry-run")), ["planned"; 8]);
    assert!(site.proxy.requests().iter().all(|request| request.method == "GET"));

    // Eight nodes go through a queue of three.
    let ran = agent
        .run("node deploy --resource-class big --provision-state available --yes --wait 600")
        .exits(0);
    ran.says("[8/8]").says("8 succeeded");
    let uuid = text(&ironic.node("node-0016")["uuid"]).to_owned();
    let list = format!(
        "\u{feff}# rack 4\r\nnode-0015\r\n\r\n{uuid} node-0016 None power on active False\r\n"
    );
    agent.feed(&["node", "undeploy", "--file", "-"], &list).exits(2).says("wipes the disks");
    agent
        .feed(&["node", "undeploy", "--file", "-", "--yes", "--wait"], &list)
        .exits(0)
        .says("2 succeeded");
    assert_eq!(agent.json("node list --state active").as_array().unwrap().len(), 6);
}

#[test]
fn good_news_is_true_an_empty_list_is_not_given_from_memory() {
    let site = Site::start(Options::default(), 1, "");
    let failed = "node list --state deploy_failed";
    assert_eq!(site.agent.json(failed), json!([]));
    site.proxy.set_rule(|_| Rule::Answer(500, json!({})));
    wait_for("the list to fail", || (site.agent.run(failed).code == 69).then_some(()));
    site.agent.run("node list").exits(0).says("node-0000");
}

#[test]
fn a_batch_stops_at_its_failures_and_a_retry_skips_what_succeeded() {
    let mut site = Site::start(Options::default(), 6, "max_in_flight = 1");
    let fault = |site: &Site, kind| {
        site.nodes[1..3]
            .iter()
            .for_each(|node| site.ironic.patch(node, "/driver_info/lab_deploy", kind))
    };
    fault(&site, "fail");
    let ran = site
        .agent
        .run(&format!("node deploy --max-failures 2 --wait --json {}", site.nodes[..5].join(" ")))
        .exits(1);
    assert_eq!(outcomes(&ran.json()), ["succeeded", "failed", "failed", "cancelled", "cancelled"]);
    assert_eq!(site.changes("node-0003"), []);

    fault(&site, "");
    site.agent.crash();
    let Site { agent, .. } = &site;
    agent.run("batch list").says("1 succeeded, 2 cancelled, 2 failed");
    agent.run("batch show 1").says("lab_deploy is set to fail").says("--max-failures 2");
    assert_eq!(outcomes(&agent.json("batch retry 1 --yes --wait")), ["succeeded"; 4]);
    assert_eq!(site.changes("node-0000"), [Some(202)]);
    agent.run("batch retry 1 --yes").exits(1).says("retried as batch 2");

    // A pause outlasts a restart. A repeat joins its request, and ends with it.
    agent.run("pause --wait").exits(0);
    assert_eq!(outcomes(&agent.json("node deploy node-0005")), ["queued"]);
    site.agent.crash();
    let Site { agent, .. } = &site;
    assert_eq!(outcomes(&agent.json("node deploy node-0005")), ["joined"]);
    agent.run("node manage node-0005").exits(1).says("another request");
    assert_eq!(outcomes(&agent.json("batch cancel 3")), ["cancelled"]);
    assert_eq!(outcomes(&agent.json("batch show 4")), ["cancelled"]);
    agent.run("node deploy node-0005 --expire-after 200ms --wait").exits(1).says("expired");
    assert_eq!(
        (site.shown("node-0005").0, site.changes("node-0005")),
        (json!("available"), vec![])
    );
}

#[test]
fn secrets_stay_put_a_manifest_is_written_just_before_each_deploy() {
    let mut site = Site::start(Options::default(), 3, "");
    site.agent =
        crate::support::Agent::new(&super::config(&site.proxy, "")).with_env("RUST_LOG", "trace");
    site.agent.launch(&[]);
    let Site { agent, ironic, .. } = &site;
    let entry = |node, image| {
        format!(
            "{node}:\n  instance_info: {{image_source: 'file:///{image}'}}\n  config_drive: {{user_data: MARKED-{node}}}\n"
        )
    };
    agent.write("fleet.yaml", &(entry("node-0000", "a") + &entry("node-0001", "b")));
    let stored = || {
        std::fs::read_dir(agent.path("state")).unwrap().any(|file| {
            String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap())
                .contains("MARKED")
        })
    };

    agent.run("pause").exits(0);
    agent.run("node deploy --manifest fleet.yaml --yes").exits(0);
    assert!(stored() && site.changes("node-0000").is_empty());
    ironic.patch("node-0001", "/instance_info/image_checksum", "of-the-old-image");
    agent.run("resume").exits(0);
    agent.run("node deploy --manifest fleet.yaml --yes --wait").exits(0);
    assert_eq!(ironic.node("node-0001")["instance_info"]["image_source"], "file:///b");
    assert_eq!(ironic.node("node-0001")["instance_info"].get("image_checksum"), None);
    assert_eq!(site.changes("node-0001"), [Some(200), Some(202)]);
    assert!(
        site.proxy
            .requests()
            .iter()
            .any(|it| it.body["configdrive"]["user_data"] == "MARKED-node-0001")
    );
    assert!(!stored());
    agent.run("batch retry 1").exits(2).says("--manifest");

    agent.write("fleet.yaml", &(entry("node-0000", "a") + &entry("node-0001", "other")));
    let ran =
        agent.run("node deploy --manifest fleet.yaml --yes --json").exits(1).says("another image");
    assert_eq!(outcomes(&ran.json()), ["already", "refused"]);
    agent.run("node rescue node-0000 --rescue-password MARKED-password --wait").exits(0);
    let told = ["history", "metrics", "status --json", "batch show 1 --json", "node list --json"]
        .map(|line| agent.run(line).exits(0).out);
    assert!(!(told.concat() + &agent.log()).contains("MARKED") && !stored());

    // Ctrl-C ends the waiting, and not the work.
    ironic.patch("node-0002", "/driver_info/lab_deploy", "wait");
    let mut waiting =
        agent.command(&["node", "deploy", "node-0000", "node-0002", "--wait"]).spawn().unwrap();
    BufReader::new(waiting.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    kill(Pid::from_raw(waiting.id().try_into().unwrap()), Signal::SIGINT).unwrap();
    Ran::from(waiting.wait_with_output().unwrap()).exits(130).says("accepted work keeps running");
    agent.until("node show node-0002", |node| node["job"]["phase"] == "running");
}

#[test]
fn no_harm_unasked_a_cancel_reaches_a_job_whose_call_is_then_refused() {
    let site = Site::start(Options::default(), 1, "");
    let (release, held) = crossbeam_channel::bounded::<()>(0);
    site.proxy.set_rule(move |it| match it.method == "PUT" && held.recv().is_err() {
        true => Rule::Answer(409, json!({"error_message": "Node x is locked by host y"})),
        false => Rule::Pass,
    });
    site.agent.run("node deploy node-0000").exits(0);
    site.agent.until("status", |status| status["nodes"]["busy_workers"] == 1);
    assert_eq!(outcomes(&site.agent.json("batch cancel 1")), ["running"]);
    drop(release);
    site.agent.until("batch show 1", |batch| outcomes(batch) == ["cancelled"]);
    assert_eq!(site.changes("node-0000"), [Some(409)]);
}

#[test]
fn every_node_that_is_named_is_acted_on_or_reported() {
    let site = Site::start(Options::default(), 3, "");
    let Site { agent, ironic, .. } = &site;
    let plan = ["node", "manage", "--dry-run", "-"];
    for listing in ["node list", "node list --json"] {
        agent.feed(&plan, &agent.run(listing).out).exits(0).says("3 planned");
    }
    let uuid = text(&ironic.node("node-0000")["uuid"]).to_uppercase();
    agent.feed(&plan, &format!("{uuid} node-0001")).exits(2).says("several nodes");
    agent
        .feed(&["node", "deploy", "--config-drive", "-", "-"], "user_data: a")
        .exits(2)
        .says("only once");

    agent.run(&format!("node manage {uuid} --wait")).exits(0);
    agent.run(&format!("history {uuid}")).exits(0).says("manageable");

    ironic.patch("node-0002", "/name", "101");
    agent.run("node manage --wait 101 node-0001").exits(2).says("--wait=101");
}

#[test]
fn good_news_is_true_a_mistyped_name_fails_beside_a_filter_and_a_manifest_takes_either_name() {
    let site = Site::start(Options::default(), 1, "");
    let agent = &site.agent;
    agent.run("node reboot nod-0000 --state active").exits(1).says("nod-0000 matches no node");
    agent.run("node reboot node-0000 --state active").exits(0).says("is left out");
    agent.write("m.json", r#"{"node-0000": {"instance_info": {"image_source": "file:///new"}}}"#);
    let uuid = site.ironic.node("node-0000")["uuid"].clone();
    let deploy = format!("node deploy {} --manifest m.json --dry-run", uuid.as_str().unwrap());
    agent.run(&deploy).exits(0).says("file:///new");
}

#[test]
fn good_news_is_true_a_node_that_fails_after_a_retry_is_shown_and_can_be_retried_too() {
    let site = Site::start(Options::default(), 2, "");
    let Site { agent, ironic, .. } = &site;
    let failed_batches = || agent.json("status")["failed_batches"].as_array().unwrap().len();
    ironic.patch("node-0000", "/driver_info/lab_deploy", "fail");
    ironic.patch("node-0001", "/driver_info/lab_deploy", "wait");
    agent.run("node deploy node-0000 node-0001").exits(0);
    agent.until("batch show 1", |batch| batch["pending"] == 1);
    let mend = |node| {
        wait_for("its lock to go", || ironic.node(node)["reservation"].is_null().then_some(()));
        ironic.patch(node, "/driver_info", json!({}));
    };
    mend("node-0000");
    agent.run("batch retry 1 --yes --wait").exits(0).says("1 succeeded");
    assert_eq!(failed_batches(), 0);

    wait_for("the wait", || (site.state("node-0001") == "wait call-back").then_some(()));
    assert_eq!(ironic.provision("node-0001", "abort").0, 202);
    agent.run("batch wait 1").exits(1);
    assert_eq!(failed_batches(), 1);
    mend("node-0001");
    agent.run("batch retry 1 --yes --wait").exits(0).says("1 succeeded");
    assert_eq!((failed_batches(), site.changes("node-0000").len()), (0, 2));
    assert_eq!(agent.json("batch report 2")["results"].as_array().unwrap().len(), 1);
}
