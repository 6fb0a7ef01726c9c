//! A long run under faults, in which nothing may grow.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{World, setting};
use crate::support::{Agent, Rule, http};

/// What is measured, and the percentage by which it may differ between the start and the end.
const GAUGES: [(&str, u64); 4] =
    [("memory in KiB", 10), ("threads", 10), ("descriptors", 20), ("store in KiB", 10)];

fn measure(agent: &Agent) -> [u64; 4] {
    let process = format!("/proc/{}", agent.pid());
    let status = fs::read_to_string(format!("{process}/status")).unwrap();
    let field = |name| status.split(name).nth(1)?.split_whitespace().next()?.parse().ok();
    let descriptors = fs::read_dir(format!("{process}/fd")).unwrap().count();
    let files = fs::read_dir(agent.path("state")).unwrap();
    let store: u64 = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum();
    [field("VmRSS:").unwrap(), field("Threads:").unwrap(), descriptors as u64, store >> 10]
}

/// Spoils one request in twelve.
fn fault(random: &mut fastrand::Rng) -> Rule {
    let head = "HTTP/1.1 200 OK\r\n\r\n";
    match random.u8(..96) {
        0 => Rule::Hang,
        1 | 2 => Rule::DropReply,
        3 => Rule::Raw(head.into(), b" ", Duration::from_millis(20)),
        4 => Rule::Raw(format!("{head}<html>"), b"", Duration::ZERO),
        5 => Rule::Answer(401, Value::Null),
        6 | 7 => Rule::Answer(503, Value::Null),
        _ => Rule::Pass,
    }
}

#[test]
#[ignore = "takes 20 minutes"]
fn everything_has_a_ceiling_a_soak_under_faults_stays_flat() {
    let (mut world, gate, metrics) = (World::new(16), http::free_address(), http::free_address());
    let config = |world: &World, round: u64| {
        let usual = "request_timeout = '300ms'\nsweep_interval = '500ms'";
        let nodes = format!("{usual}\nsettle_time = '200ms'\nqueue = 8");
        let routers = format!(
            "{usual}\nhotplug_timeout = '500ms'\ncooldown = '1s'\nmax_cooldown = '2s'{}",
            World::router(if round.is_multiple_of(2) { "external" } else { "internal" })
        );
        let listeners = format!("[gate]\nlisten = '{gate}'\n[metrics]\nlisten = '{metrics}'");
        format!("history = 1000\n{}{listeners}", world.config(&nodes, &routers))
    };
    world.agent.configure(&config(&world, 0));
    world.agent.launch(&[]);
    let random = Mutex::new(fastrand::Rng::with_seed(setting("POINTSMAN_SEED", 0)));
    world.proxy.set_rule(move |_| fault(&mut random.lock().unwrap()));

    let agent = &world.agent;
    let end = Instant::now() + Duration::from_mins(setting("POINTSMAN_SOAK_MINUTES", 20));
    let (mut samples, mut silent, mut batches) = (Vec::new(), VecDeque::new(), 0);
    for round in (0..).take_while(|_| Instant::now() < end) {
        for (node, state) in world.nodes.iter().zip(world.states()) {
            let verb = if state == "available" { "deploy --config-drive {}" } else { "undeploy" };
            let report = agent.run(&format!("node {verb} {node} --json")).json();
            batches = report["batch"].as_u64().unwrap_or(batches);
        }
        let power = format!("http://{gate}/v1/nodes/node-0000/states/power");
        let request = ureq::http::Request::put(power).header("content-type", "application/json");
        let _ =
            http::exchange(request.body(json!({"target": "power on"}).to_string().into()).unwrap());
        http::send("GET", &format!("http://{metrics}/metrics"), &[], &Value::Null);
        silent.push_front(UnixStream::connect(agent.path("control.sock")).unwrap());
        silent.truncate(2);
        if round % 5 == 0 {
            agent.configure(&config(&world, round / 5));
            for signal in [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2] {
                agent.signal(signal);
            }
        }
        // The store grows until it holds the 1,000 batches that are remembered.
        samples.extend((batches > 1200).then(|| measure(agent)));
    }
    world.proxy.set_rule(|_| Rule::Pass);
    agent.run("router reset --all").exits(0);
    world.settle();

    println!(
        "{batches} batches, {} requests, {} samples",
        world.proxy.requests().len(),
        samples.len()
    );
    assert!(samples.len() >= 40, "the run was too short to fill the store");
    let quarters: Vec<_> = samples.chunks_exact(samples.len() / 4).collect();
    let grown = GAUGES.iter().enumerate().filter(|&(index, (name, slack))| {
        let medians = [0, 1, 2, 3].map(|quarter| {
            let mut values: Vec<_> = quarters[quarter].iter().map(|it| it[index]).collect();
            values.sort_unstable();
            values[values.len() / 2]
        });
        println!("{name}: {medians:?}");
        medians[3] * 100 > medians[0] * (100 + slack)
    });
    assert_eq!(grown.collect::<Vec<_>>(), []);
}
