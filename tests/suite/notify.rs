//! Notifications, to a webhook on loopback and to a command.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::nodes::{Site, config};
use crate::support::{Agent, Options, Proxy, Rule, http, text, wait_for};

const TOKEN: &str = "T0PSECRET";

/// A chat server, which records each request and passes none on.
struct Chat(Proxy);

impl Chat {
    fn start() -> Self {
        let chat = Self(Proxy::to(&format!("http://{}", http::free_address())));
        chat.answer(200);
        chat
    }

    fn answer(&self, status: u16) {
        self.0.set_rule(move |request| Rule::Answer(status, json!(request.path)));
    }

    fn url(&self) -> String {
        format!("{}/hooks/{TOKEN}", self.0.url())
    }

    fn section(&self, settings: &str) -> String {
        format!("[[notify]]\nurl = '{}'\ndelay = '200ms'\n{settings}\n", self.url())
    }

    fn messages(&self) -> Vec<String> {
        let taken = self.0.requests().into_iter().filter(|request| request.status == Some(200));
        taken.map(|request| text(&request.body["text"]).to_owned()).collect()
    }

    /// Waits for a message with `words`, and returns all messages.
    #[track_caller]
    fn hears(&self, words: &str) -> Vec<String> {
        wait_for(words, || {
            Some(self.messages()).filter(|all| all.iter().any(|message| message.contains(words)))
        })
    }
}

pub const TO_FILE: &str = "[[notify]]\ncommand = ['sh', '-c', 'cat >> told']\ndelay = '200ms'\n";

/// Waits until the command of [`TO_FILE`] has been told of `event` for `cause`.
#[track_caller]
pub fn told(agent: &Agent, event: &str, cause: &str) -> Value {
    wait_for(&format!("{event} {cause}"), || {
        let lines = fs::read_to_string(agent.path("told")).ok()?;
        let messages = lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let mut changes =
            messages.flat_map(|message| message["changes"].as_array().unwrap().clone());
        changes.find(|change| change["event"] == event && change["cause"] == cause)
    })
}

const QUICK: &str = "sweep_interval = '100ms'\n[nodes.watchdog]\nconfirm_after = '100ms'\n";

#[test]
fn a_storm_is_one_message_and_neither_a_restart_nor_an_outage_repeats_or_clears_it() {
    let mut site = Site::start(Options::default(), 8, QUICK);
    let chat = Chat::start();
    let all = site.nodes.join(" ");
    site.agent.run(&format!("node manage {all} --wait")).exits(0);
    for node in &site.nodes {
        site.ironic.patch(node, "/driver_info/lab_clean", "fail");
    }
    site.agent.run(&format!("node provide {all} --yes --wait")).exits(1);
    site.agent.await_sweeps("nodes", 2);
    let receivers = format!("{}{TO_FILE}", chat.section("kinds = ['nodes']"));
    site.agent.reload(&config(&site.proxy, &format!("{QUICK}{receivers}")));
    let first = chat.hears("8 nodes");
    assert!(first.len() == 1 && first[0].contains("node-0004 and 3 more"), "{first:?}");

    site.proxy.set_rule(|_| Rule::Answer(500, json!({})));
    site.agent.signal(Signal::SIGTERM);
    site.agent.ended();
    site.agent.launch(&[]);
    assert_eq!(told(&site.agent, "new", "unreachable")["kind"], "agent");
    site.proxy.set_rule(|_| Rule::Pass);
    told(&site.agent, "cleared", "unreachable");
    site.agent.await_sweeps("nodes", 6);
    assert_eq!(chat.messages(), first);

    for node in &site.nodes {
        assert_eq!(
            site.ironic.call("DELETE", &format!("/v1/nodes/{node}/maintenance"), Value::Null).0,
            202
        );
        assert_eq!(site.ironic.provision(node, "manage").0, 202);
    }
    let all = chat.hears("Cleared");
    assert_eq!(all.len(), 2, "{all:?}");
}

#[test]
fn a_failed_batch_is_told_and_counted_and_clears_with_its_retry() {
    let Site { agent, ironic, .. } =
        &Site::start(Options::default(), 2, &format!("{TO_FILE}kinds = ['batches']"));
    assert_eq!(agent.json("metrics")["pointsman_batches_failed_total"], 0);
    ironic.patch("node-0000", "/driver_info/lab_deploy", "fail");
    agent.run("node deploy node-0000 node-0001 --max-failures 1 --wait").exits(1);
    assert_eq!(told(agent, "new", "batch_failed")["subjects"], json!(["batch 1"]));
    told(agent, "new", "batch_stopped");
    agent.run("status").says("has failed on 1 of its nodes");
    assert_eq!(agent.json("metrics")["pointsman_batches_failed_total"], 1);
    ironic.patch("node-0000", "/driver_info/lab_deploy", "");
    agent.run("batch retry 1 --yes --wait").exits(0);
    told(agent, "cleared", "batch_failed");
}

#[test]
fn secrets_stay_put_a_dead_receiver_shows_holds_up_nobody_and_loses_nothing() {
    let (chat, hung) = (Chat::start(), Chat::start());
    chat.answer(404);
    hung.0.set_rule(|_| Rule::Hang);
    let receivers = format!("{}{}{TO_FILE}", hung.section(""), chat.section("name = 'chat'"));
    let mut agent = Agent::new(&receivers).with_env("RUST_LOG", "trace");
    agent.launch(&[]);
    agent.reload(&format!("'<!channel> @all' = 1\n{receivers}"));
    told(&agent, "new", "reload");
    assert_eq!(told(&agent, "new", "notify")["subjects"], json!(["chat"]));
    let status = agent.run("status --check").exits(1).says("HTTP 404");
    assert_eq!(agent.json("metrics")["pointsman_notify_failing"], 1);
    agent.reload(&receivers);
    told(&agent, "cleared", "reload");

    agent.crash();
    chat.answer(200);
    let messages = chat.hears("Cleared").concat();
    assert!(messages.contains("&lt;!channel&gt; @\u{200b}all"), "{messages}");
    told(&agent, "cleared", "notify");
    let stored = ["state/state.db", "state/state.db-wal"]
        .map(|file| String::from_utf8_lossy(&fs::read(agent.path(file)).unwrap()).into_owned());
    for place in [status.out, agent.log(), agent.run("history").out, stored.concat()] {
        assert!(!place.contains(TOKEN), "{place}");
    }
}

#[test]
fn a_dry_run_sends_nothing_and_check_only_when_asked() {
    let chat = Chat::start();
    let receivers = "[[notify]]\nurl_file = 'hook'\ndelay = '10ms'\n[[notify]]\nurl_env = 'HOOK'";
    let mut agent = Agent::new(receivers).with_env("HOOK", &chat.url());
    agent.write("hook", &format!("{}\n", chat.url()));
    agent.launch(&["--dry-run"]);
    agent.reload("no_such_key = 1");
    agent.configure(receivers);
    for _ in 0..10 {
        agent.run("check").exits(0).says("not sent");
    }
    assert!(chat.0.requests().is_empty());

    agent.run("check --notify").exits(0).says("delivered");
    assert_eq!(chat.hears("a test message").len(), 2);
    assert!(chat.0.requests().iter().all(|request| request.path.ends_with(TOKEN)));
    chat.answer(403);
    let ran = agent.run("check --notify --json").exits(1).says("HTTP 403");
    assert!(!ran.out.contains(TOKEN));
}

#[test]
fn secrets_stay_put_a_wrong_receiver_is_refused_without_its_url() {
    for (settings, advice) in [
        ("[[notify]]", "exactly one of"),
        ("[[notify]]\nurl = 'URL'\ncommand = ['true']", "exactly one of"),
        ("[[notify]]\nurl = 'x URL'", "not valid"),
        ("[[notify]]\nurl_file = 'URL'", "cannot be read"),
        ("[[notify]]\nurl_env = 'URL'", "is not set"),
        ("[[notify]]\nurl = 'URL'\nkinds = ['node']", "did you mean `nodes`"),
        ("[[notify]]\nurl = 'URL'\nkinds = []", "is empty"),
        ("notify = ['URL']", "[[notify]] section"),
    ] {
        let agent = Agent::new(&settings.replace("URL", &format!("http://127.0.0.1:1/{TOKEN}")));
        let ran = agent.run("check").exits(78).says(advice);
        assert!(!ran.err.contains(TOKEN), "{}", ran.err);
    }
}
