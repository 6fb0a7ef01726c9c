//! Marked secrets, and everything that the agent says at trace level.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::World;
use super::world::is_change;
use crate::support::{Rule, http, wait_for};

#[test]
fn secrets_stay_put_in_no_output_metric_or_history_at_trace_level() {
    let (mut world, gate) = (World::new(3), http::free_address());
    world.agent = world.agent.with_env("RUST_LOG", "trace");
    let user_data = "MARKED-user-data";
    world.agent.write("user-data", user_data);
    let router =
        World::router("mgmt") + &format!("user_data = 'user-data'\n[gate]\nlisten = '{gate}'");
    let clouds =
        "clouds: {a: {auth_type: http_basic, auth: {username: u, password: MARKED-basic}}}";
    world.agent.write(".config/openstack/clouds.yaml", clouds);
    world.agent.configure(&world.config("cloud = 'a'", &router));
    world.agent.launch(&[]);
    world.settle();

    let (agent, mut told) = (&world.agent, String::new());
    let mut run = |line: &str, code| {
        let ran = agent.run(line).exits(code);
        told.extend([ran.out, ran.err]);
    };
    let steps = r#"[{"interface":"deploy","step":"s","priority":1,"args":{"key":"MARKED-step"}}]"#;
    let deploy =
        format!(r#"--config-drive {{"user_data":"MARKED-drive"}} --deploy-steps {steps} --wait"#);
    run(&format!("node deploy node-0000 {deploy}"), 0);
    run("router rebuild router-0000 --wait", 0);
    let url = format!("http://{gate}/v1/nodes/node-0002/states/provision");
    let headers = [("x-auth-token", "MARKED-caller"), ("x-openstack-ironic-api-version", "1.110")];
    let body = json!({"target": "active", "configdrive": {"user_data": "MARKED-gate"}});
    assert_eq!(http::send("PUT", &url, &headers, &body).status, 202);

    // A validation error quotes the request.
    world.proxy.set_rule(|request| match is_change(request) && !request.body.is_null() {
        true => Rule::Answer(400, json!({"error_message": format!("Bad: {}", request.body)})),
        false => Rule::Pass,
    });
    run(&format!("node deploy node-0001 {deploy}"), 1);
    run("node rescue node-0000 --rescue-password MARKED-rescue --wait", 1);
    for line in [
        "status",
        "metrics",
        "history --limit 20000",
        "check",
        "node list",
        "batch list",
        "batch show 2",
        "node show node-0000",
        "explain node-0001",
        "router show router-0000",
        "explain router-0000",
    ] {
        run(line, 0);
        run(&format!("{line} --json"), 0);
    }
    agent.signal(Signal::SIGUSR1);
    told += &wait_for("the status", || Some(agent.log()).filter(|log| log.contains("status: {")));
    assert!(told.contains("DEBUG PUT") && told.contains("Bad: "), "{told}");

    let requests = world.proxy.requests();
    let logins: BTreeSet<&str> = requests.iter().filter_map(|it| it.login.as_deref()).collect();
    let sent = requests
        .iter()
        .map(|it| it.body.clone())
        .chain([json!(logins)])
        .collect::<Value>()
        .to_string();
    let encoded = [user_data, "u:MARKED-basic"].map(|secret| BASE64_STANDARD.encode(secret));
    let plain = ["MARKED-step", "MARKED-drive", "MARKED-rescue", "MARKED-gate", World::PASSWORD];
    for secret in plain.into_iter().chain(encoded.iter().map(String::as_str)).chain(logins) {
        assert!(sent.contains(secret), "{secret} was never used");
        assert_eq!(told.lines().find(|it| it.contains(secret) || it.contains("MARKED")), None);
    }
}
