//! An API that answers with anything but what was asked for.

use std::time::Duration;

use serde_json::json;

use super::World;
use crate::support::{Exchange, Proxy, Rule, text};

const OK: &str = "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n";

fn once(text: String) -> Rule {
    Rule::Raw(text, b"", Duration::ZERO)
}

/// Both lanes must give `reason`, keep what they knew, and recover without a change to the cloud.
fn endure(world: &World, reason: &str, rule: impl Fn(&Exchange) -> Rule + Send + Sync + 'static) {
    let errors = |test: &dyn Fn(Option<&str>) -> bool| {
        let lanes = ["nodes", "routers"];
        world.agent.until("status", |it| lanes.iter().all(|lane| test(it[lane]["error"].as_str())))
    };
    let is_spared = |path: &str| path.starts_with("/identity") || path == "/baremetal/";
    world.proxy.set_rule(move |it| if is_spared(&it.path) { Rule::Pass } else { rule(it) });
    let status = errors(&|error| error.is_some_and(|error| error.contains(reason)));
    assert_eq!(status["nodes"]["states"], json!({"available": 2}));
    let router = world.agent.json("router show router-0000");
    assert!(text(&router["macs_found"][0]).starts_with("fa:16") && router["failed_rounds"] == 0);
    world.proxy.set_rule(|_| Rule::Pass);
    errors(&|error| error.is_none());
    assert_eq!(world.changes().len(), 0);
}

fn start(request_timeout: &str) -> World {
    let keys = format!("sweep_interval = '50ms'\nrequest_timeout = '{request_timeout}'");
    let world = World::start(2, &keys, &(keys.clone() + &World::router("mgmt")));
    world.settle();
    world
}

#[test]
fn unknown_is_not_missing_an_answer_may_be_html_broken_or_endless() {
    let world = start("30s");
    endure(&world, "not JSON", |_| once(format!("{OK}<html>It works!</html>")));
    endure(&world, "not JSON", |_| once(format!(r#"{OK}{{"nodes": [{{"uuid": "#)));
    endure(&world, "no answer", |_| once("SSH-2.0-OpenSSH\r\n\r\n".into()));
    endure(&world, "larger than 16 MiB", |_| {
        Rule::Raw(OK.into(), &[b' '; 1 << 16], Duration::ZERO)
    });
}

#[test]
fn unknown_is_not_missing_an_answer_may_never_come_or_trickle() {
    let world = start("500ms");
    endure(&world, "timed out", |_| Rule::Hang);
    endure(&world, "timed out", |_| Rule::Raw(OK.into(), b" ", Duration::from_millis(20)));
}

#[test]
fn secrets_stay_put_a_redirect_is_not_followed() {
    let world = start("30s");
    let elsewhere = Proxy::to(world.proxy.url());
    let moved =
        format!("HTTP/1.1 307 Moved\r\nconnection: close\r\nlocation: {}\r\n\r\n", elsewhere.url());
    endure(&world, "a redirect", move |_| once(moved.clone()));
    assert_eq!(elsewhere.requests().len(), 0);
}

/// Pages that differ take longer to reach a ceiling, and are left to the tests of `rest`.
#[test]
fn everything_has_a_ceiling_a_listing_whose_next_page_is_always_the_same() {
    let item = [json!({
        "id": "a", "uuid": "a", "name": "a", "provision_state": "active", "maintenance": false,
        "status": "", "tenant_id": "", "project_id": "", "mac_address": "", "network_id": "",
        "device_id": "", "device_owner": "", "revision_number": 1,
    })];
    let next = [json!({"rel": "next"})];
    let page = json!({
        "nodes": item, "next": "more",
        "servers": item, "servers_links": next,
        "ports": item, "ports_links": next,
    });
    endure(&start("30s"), "listing does not end", move |_| Rule::Answer(200, page.clone()));
}
