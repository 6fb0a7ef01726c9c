//! Lost replies and crashes.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{Site, outcomes};
use crate::support::{Agent, Options, Rule, run, wait_for};

#[test]
fn accepted_means_finished_once_an_unclear_result_is_read_back() {
    let site = Site::start(Options::default(), 2, "settle_time = '300ms'");
    let Site { agent, proxy, .. } = &site;
    agent.run("node deploy node-0000 --wait").exits(0);
    let first_put = |rule: fn() -> Rule| {
        let is_first = AtomicBool::new(true);
        proxy.set_rule(move |it| {
            if it.method == "PUT" && is_first.swap(false, Ordering::SeqCst) {
                rule()
            } else {
                Rule::Pass
            }
        });
    };
    let calls_for = |command: &str, code| {
        let before = site.changes("node-0000").len();
        let ran = agent.run(command).exits(code);
        (site.changes("node-0000").len() - before, ran)
    };

    first_put(|| Rule::DropReply);
    assert_eq!(calls_for("node rebuild node-0000 --wait", 0).0, 1);
    // This one never reached Ironic, which a reading shows, so it is sent again.
    first_put(|| Rule::Answer(504, json!(null)));
    assert_eq!(calls_for("node rebuild node-0000 --wait", 0).0, 2);
    // A reboot leaves no trace either way.
    first_put(|| Rule::Answer(504, json!(null)));
    let (calls, ran) = calls_for("node reboot node-0000 --wait", 1);
    assert_eq!(calls, 1);
    ran.says("unknown").says("not sent again");
    agent.run("batch retry 4 --yes").exits(1).says("may have run");

    proxy.set_rule(|it| if it.method == "DELETE" { Rule::DropReply } else { Rule::Pass });
    agent.run("node delete node-0001 --wait").exits(0);
    assert_eq!(proxy.requests().iter().filter(|it| it.method == "DELETE").count(), 1);
}

#[test]
fn accepted_means_finished_once_a_batch_of_fifty_survives_repeated_kills() {
    let mut site = Site::start(Options::default(), 50, "max_in_flight = 8\nsettle_time = '3s'");
    site.agent.run(&format!("node deploy {}", site.nodes.join(" "))).exits(0);
    let puts = |site: &Site| {
        site.proxy.requests().into_iter().filter(|it| it.method == "PUT").collect::<Vec<_>>()
    };
    for sent in [1, 9, 17, 26, 34, 43] {
        wait_for("more calls", || (puts(&site).len() >= sent).then_some(()));
        site.agent.crash();
    }
    let batch = site.agent.until("batch show 1", |batch| batch["pending"] == 0);
    assert_eq!(outcomes(&batch), ["succeeded"; 50]);
    let mut accepted: Vec<_> =
        puts(&site).into_iter().filter(|it| it.status == Some(202)).map(|it| it.path).collect();
    assert_eq!(accepted.len(), 50);
    accepted.sort();
    accepted.dedup();
    assert_eq!(accepted.len(), 50);
}

#[test]
fn unknown_is_not_missing_a_job_outlasts_readings_that_fail_or_are_empty() {
    let site = Site::start(Options::default(), 2, "sweep_interval = '200ms'");
    let Site { agent, proxy, ironic, .. } = &site;
    site.occupy("node-0000");
    let answers = [
        (200, json!({"nodes": []})),
        (500, json!(null)),
        (200, json!("<html>")),
        (404, json!("<html>")),
        (302, json!(null)),
    ];
    for (status, body) in answers {
        let before = proxy.requests().len();
        let only_lists = body["nodes"].is_array();
        proxy.set_rule(move |it| {
            if it.path.starts_with("/v1/nodes?") || !only_lists {
                Rule::Answer(status, body.clone())
            } else {
                Rule::Pass
            }
        });
        agent.until("status", |status| {
            status["nodes"]["error"].is_string() && proxy.requests().len() > before + 3
        });
        assert_eq!(
            agent.json("status")["nodes"]["states"],
            json!({"available": 1, "wait call-back": 1})
        );
        proxy.set_rule(|_| Rule::Pass);
        agent.until("status", |status| status["nodes"]["error"].is_null());
    }
    assert_eq!(outcomes(&agent.json("batch show 1")), ["running"]);
    assert_eq!(ironic.provision("node-0000", "abort").0, 202);
    agent.until("batch show 1", |batch| outcomes(batch) == ["failed"]);
}

#[test]
fn accepted_means_finished_once_a_rolled_back_disk_repeats_no_reboot() {
    let mut site = Site::start(Options::default(), 2, "");
    let restart_after_copying = |agent: &mut Agent, from: &str, to: &str| {
        agent.signal(Signal::SIGKILL);
        agent.ended();
        let _ = std::fs::remove_dir_all(agent.path(to));
        run(Command::new("cp").arg("-a").arg(agent.path(from)).arg(agent.path(to)));
        agent.launch(&[]);
    };
    site.agent.run("pause").exits(0);
    site.agent.run("node reboot node-* --yes").exits(0);
    let asked = Instant::now();
    restart_after_copying(&mut site.agent, "state", "snapshot");
    site.agent.run("node cancel node-0001").exits(0);
    wait_for("more than the error of the clocks", || {
        (asked.elapsed().as_secs() >= 4).then_some(())
    });
    site.agent.run("resume").exits(0);
    site.agent.run("batch wait 1").says("1 succeeded");

    restart_after_copying(&mut site.agent, "snapshot", "state");
    site.agent.run("resume").exits(0);
    site.agent.run("batch wait 1").exits(1).says("its power was changed at");
    assert_eq!([site.changes("node-0000"), site.changes("node-0001")], [[Some(202)]; 2]);
}
