//! Input past each limit, and input that is small and would swell, under a cap on memory.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::support::Agent;

/// Passing either limit kills the process. Time on the CPU does not depend on the machine's load.
fn capped() -> Agent {
    let mut agent = Agent::new("");
    agent.wrapper = vec!["prlimit", "--data=134217728", "--cpu=10", "--core=0"];
    agent
}

/// YAML in which each of `levels` holds the one before `width` times.
fn alias_bomb(seed: &str, levels: usize, width: usize) -> String {
    let level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(width));
    format!("a0: &a0 {seed}\n{}", (1..=levels).map(level).collect::<String>())
}

const CLOUDS: &str = "clouds_file = 'input'\n[nodes]\ncloud = 'a'";
const CONF: &str = "[nodes]\nironic_conf = 'input'";
const MANIFEST: &str = "node deploy --manifest input";

#[test]
fn everything_has_a_ceiling_a_file_that_never_ends() {
    let agent = capped();
    std::os::unix::fs::symlink("/dev/zero", agent.path("input")).unwrap();
    for config in [CLOUDS, CONF] {
        agent.configure(config);
        agent.run("check").exits(78).says("larger than 8 MiB");
    }
    agent.run("check --config input").exits(78).says("larger than 8 MiB");
    agent.configure("[routers]\n[[router]]\nname = 'a'\nports = []\nuser_data = 'input'");
    agent.run("check").exits(78).says("Nova takes 49149 bytes");
    for option in ["--manifest", "--file", "a --config-drive", "a --deploy-steps"] {
        agent.run(&format!("node deploy {option} input")).exits(2).says("larger than 8 MiB");
    }
}

#[test]
fn everything_has_a_ceiling_yaml_that_would_swell() {
    let agent = capped();
    agent.configure(CLOUDS);
    let long = "x".repeat(100_000);
    for (yaml, words) in [
        (alias_bomb("x", 20, 9), "aliases"),
        (alias_bomb(&long, 2, 90), "aliases"),
        (alias_bomb("x", 2000, 1), "aliases"),
        ("- ".repeat(100_000), "nested"),
    ] {
        agent.write("input", &yaml);
        agent.run("check").exits(78).says(words);
        agent.run(MANIFEST).exits(2).says(words);
    }
}

#[test]
fn everything_has_a_ceiling_toml_and_ini_that_would_swell() {
    let agent = capped();
    for (depth, words) in [(1000, "pointsman.toml:3"), (100_000, "MiB of memory")] {
        agent.configure(&format!("a = {}", "[".repeat(depth)));
        agent.run("check").exits(78).says(words);
    }

    agent.configure(CONF);
    let doubling: String = (0..60).map(|n| format!("a{n} = $a{0}$a{0}\n", n + 1)).collect();
    let options: String = (0..2000).map(|n| format!("a{n} =\n")).collect();
    for (ini, words) in [
        (format!("[DEFAULT]\nhost = $a0\n{doubling}"), "too many"),
        (format!("[DEFAULT]\nhost = {}$a", "${".repeat(300_000)), "does not set"),
        (format!("[{}]\n{options}!", "x".repeat(200_000)), "name = value"),
    ] {
        agent.write("input", &ini);
        agent.run("check").exits(78).says(words);
    }
}

#[test]
fn everything_has_a_ceiling_many_small_entries() {
    let agent = capped();
    for toml in ["a = {b = 1}\n".repeat(300_000), "#".repeat(7 << 20)] {
        agent.configure(&toml);
        agent.run("check").exits(78).says("conf.d");
    }
    agent.configure(CONF);
    agent.write("input", &(0..400_000).map(|n| format!("[{n:x}]\na=\n")).collect::<String>());
    agent.run("check").exits(78).says("too many options");
    agent.write("input", &format!("[{}1]", r#"{"a":1},"#.repeat(900_000)));
    agent.run(MANIFEST).exits(2).says("split it up");
    agent.write("input", &"node-1\n".repeat(900_000));
    agent.run("node deploy --file input").exits(2).says("more than 50000 nodes");
}

#[test]
fn everything_has_a_ceiling_a_request_on_the_socket() {
    let mut agent = capped();
    agent.launch(&[]);
    let nodes = json!({"node": {"submit": {
        "work": {"more": 1}, "targets": vec![json!({"node": "a"}); 10_001],
        "payload": {}, "dry_run": true,
    }}});
    let deep =
        r#"{"node": {"submit": {"payload": {"config_drive": "#.to_owned() + &"[".repeat(100_000);
    for (request, words) in [
        (" ".repeat(17 << 20), "larger than 16 MiB"),
        (nodes.to_string(), "more than 10000 nodes"),
        (deep, "cannot read the request"),
    ] {
        let mut stream = UnixStream::connect(agent.path("control.sock")).unwrap();
        // The refusal may come first, and the connection is then reset after it.
        let _ = stream.write_all((request + "\n").as_bytes());
        let answer = BufReader::new(stream).lines().next().unwrap().unwrap();
        assert!(answer.contains(words), "{answer}");
    }
    agent.run("status").exits(0);
}
