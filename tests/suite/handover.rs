//! What the next shift can find out: who asked, why, and what a pause holds back.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::nodes::Site;
use crate::support::{Agent, Options, Ran, text};

const REASON: &str = "CHG-7: \"new\" $HOME `disks`, für Zoë";

fn with_reason(agent: &Agent, line: &str) -> Ran {
    let words: Vec<&str> = line.split(' ').chain(["--reason", REASON]).collect();
    agent.feed(&words, "")
}

#[test]
fn each_change_keeps_its_reason_and_resume_lists_what_it_lets_go() {
    let mut site = Site::start(Options::default(), 4, "");
    for line in [
        "pause",
        "node deploy node-0000 node-0001 node-0002",
        "node deploy node-0003",
        "node cancel node-0002",
        "batch cancel 2",
        "node reset node-0000",
        "reload",
    ] {
        with_reason(&site.agent, line).exits(0);
    }
    // The history is written with the next commit, which a stop makes.
    site.agent.signal(Signal::SIGTERM);
    site.agent.ended();
    site.agent.run("history --since 1h").exits(0).says(REASON);
    site.agent.launch(&[]);
    let agent = &site.agent;
    let pause = agent.json("status")["pause"].clone();
    agent.run("status").says(&format!("Paused by {}", text(&pause["user"]))).says(REASON);
    agent.run("batch show 1").says(&format!("reason: {REASON}"));
    with_reason(agent, "resume").exits(0).says("deploy: node-0000, node-0001\n");
    assert_eq!(agent.json("status")["pause"], Value::Null);

    let history = agent.json("history");
    let explained = history.as_array().unwrap().iter().filter(|entry| entry["reason"] == REASON);
    let explained: Vec<_> = explained
        .map(|entry| format!("{} {}", text(&entry["subject"]), text(&entry["event"])))
        .collect();
    assert_eq!(
        explained.join(", "),
        "agent paused, node-0000 asked, node-0001 asked, node-0002 asked, node-0003 asked, \
         node-0002 asked, batch 2 asked, node-0000 asked, agent reloaded, agent resumed"
    );
    agent.feed(&["pause", "--reason", " "], "").exits(2).says("it is empty");
    agent.feed(&["pause", "--reason", &"x".repeat(401)], "").exits(2).says("shorten it");
}

#[test]
fn sudo_user_is_believed_only_from_root_and_only_as_a_claim() {
    let agent = Agent::start("").with_env("SUDO_USER", "ann");
    let user = text(&agent.json("pause")["pause"]["user"]).to_owned();
    let is_claim_taken = nix::unistd::geteuid().is_root() && !user.contains("(login ");
    assert_eq!(user.ends_with("(claims sudo by ann)"), is_claim_taken, "{user}");
}

#[test]
fn history_begins_where_it_is_asked_to_and_says_what_it_lacks() {
    let agent = Agent::start("history = 100");
    let toggle = || ["pause", "resume"].map(|command| agent.run(command).exits(0));
    toggle();
    toggle();
    let all = agent.json("history --since 8h");
    let later = agent.json(&format!("history --since {}", text(&all[2]["at"])));
    assert_eq!(later.as_array().unwrap()[..], all.as_array().unwrap()[2..]);
    assert_eq!(agent.run("history --since yesterday --limit 4").exits(0).err, "");
    agent.run("history --since 8h --limit 3 --json").exits(0).says("older entries are left out");
    agent.run("history --since soon").exits(2).says("like 8h");
    for _ in 0..49 {
        toggle();
    }
    agent.run("history --since 8h").exits(0).says("no longer kept");
}

#[test]
fn status_check_fails_only_while_something_needs_attention() {
    let agent = Agent::start("");
    agent.run("status --check").exits(0);
    agent.reload("no_such_key = 1");
    agent.run("status").exits(0);
    let status = agent.run("status --check --json").exits(1).json();
    assert_eq!(status["attention"][0]["kind"], "reload");
    agent.reload("");
    agent.run("status --check").exits(0);
}
