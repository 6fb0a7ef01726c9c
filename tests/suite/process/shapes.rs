//! What scripts rely on: each command's exit code, and the fields and types of its JSON.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::World;
use crate::formats::keeps;
use crate::support::{Ran, http, text};

/// `value` with a type's name for each scalar, and one item for each list.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), shape(it))).collect(),
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::Null => Value::Null,
        Value::Bool(_) => "boolean".into(),
        Value::Number(_) => "number".into(),
        Value::String(_) => "string".into(),
    }
}

/// The snapshot's commands run in order, on a paused agent that has deployed `node-0000` and cannot
/// find one of its routers. Scripts tell failures apart by `kind`, so its value is kept too.
#[test]
fn format_1_keeps_every_exit_code_and_json_shape() {
    let lost = "[[router]]\nname = 'lost'\nports = []\n";
    let gate = format!("[gate]\nlisten = '{}'", http::free_address());
    let world = World::start(3, "queue = 1", &(World::router("mgmt") + lost + &gate));
    let agent = &world.agent;
    agent.run("node deploy node-0000 --wait").exits(0);
    agent.until("router list", |all| {
        all[0]["state"] == "blocked" && all[1]["state"] == "configured"
    });
    agent.run("pause").exits(0);

    let snapshot: Vec<Value> =
        serde_json::from_str(include_str!("../../formats/1/shapes.json")).unwrap();
    for then in snapshot {
        let command = text(&then["command"]);
        let running = agent.spawn(&format!("{command} --json"));
        if then["exit"] == 130 {
            agent.until("node list", |all| all[1]["job"].is_object());
            kill(Pid::from_raw(running.id().try_into().unwrap()), Signal::SIGINT).unwrap();
        }
        let ran = Ran::from(running);
        let printed = http::json(ran.out.as_bytes());
        let now = json!({"command": command, "exit": ran.code, "kind": printed["kind"], "json": shape(&printed)});
        assert!(keeps(&then, &now), "{then:#}\nis now {now:#}\n{}", ran.err);
    }
}
