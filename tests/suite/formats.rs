//! What earlier releases stored and printed. The files under `tests/formats` are never changed.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::Agent;

/// Whether `now` has all that `then` had. It may have more fields, and words where there were none.
pub fn keeps(then: &Value, now: &Value) -> bool {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            then.iter().all(|(key, value)| now.get(key).is_some_and(|now| keeps(value, now)))
        }
        (Value::Array(then), Value::Array(now)) => {
            then.len() == now.len() && then.iter().zip(now).all(|(then, now)| keeps(then, now))
        }
        (Value::String(any), _) if any == "*" => true,
        (Value::String(nothing), Value::String(_)) if nothing.is_empty() => true,
        _ => then == now,
    }
}

#[test]
fn format_1_opens_whole() {
    open_whole("tests/formats/1");
}

#[test]
fn format_2_opens_whole_with_its_paused_rollout_and_its_drained_node() {
    let agent = open_whole("tests/formats/2");
    agent.run("batch show spring").says("is paused").says("has failed");
    agent.run("status --check").exits(1).says("paused with 3 nodes left");
}

fn open_whole(folder: &str) -> Agent {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let mut agent = Agent::new("");
    fs::create_dir(agent.path("state")).unwrap();
    for (from, to) in [
        ("state.db", "state/state.db"),
        ("pointsman.toml", "pointsman.toml"),
        ("clouds.yaml", "clouds.yaml"),
    ] {
        if folder.join(from).exists() {
            fs::copy(folder.join(from), agent.path(to)).unwrap();
        }
    }
    agent.launch(&[]);
    let printed: serde_json::Map<_, _> =
        serde_json::from_slice(&fs::read(folder.join("printed.json")).unwrap()).unwrap();
    for (command, then) in printed {
        let now = agent.json(&command);
        assert!(keeps(&then, &now), "{command}: {then:#}\nis now {now:#}");
    }
    agent
}
