//! The derived cap holds on a host that is short of CPU.

use std::fs;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use super::start_agent;
use crate::support::{Metal, MetalOptions, Tenancy, real, text};

const DEPLOYS: usize = 30;
/// A pool of 40, less the 5% that heartbeats may not use.
const UNRESERVED_THREADS: usize = 38;
const PATIENCE: Duration = Duration::from_secs(45 * 60);

/// A process that uses all the CPU that it can get, until this value is dropped.
struct Spinner(Child);

impl Spinner {
    fn start() -> Self {
        // The limit ends it even if the test is killed.
        let limit = format!("--cpu={}", PATIENCE.as_secs());
        let mut command = Command::new("prlimit");
        Self(command.args([&limit, "sh", "-c", "while :; do :; done"]).spawn().unwrap())
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The most threads that the conductor's unreserved pool has had.
fn peak_threads(metal: &Metal) -> usize {
    let log = fs::read_to_string(metal.path("log/conductor-1.pool")).unwrap();
    let marker = format!(" size={UNRESERVED_THREADS} threads=");
    let threads = |line: &str| line.split_once(&marker)?.1.split_once(' ')?.0.parse().ok();
    log.lines().filter_map(threads).max().expect("the log has readings of the pool")
}

#[test]
#[ignore = "needs the real lab, and about ten minutes"]
fn slow_thirty_deploys_on_a_busy_host_never_fill_a_pool_of_forty() {
    assert!(real(), "run this test with tests/lab/run");
    let metal = Metal::start(MetalOptions {
        workers: 40,
        elevated_service: true,
        heartbeat_timeout: 60,
        // An empty setting leaves the lab's default, or Ironic's, in place.
        lab_env: vec![
            ("LAB_CACHE_HASHES", "false"),
            ("LAB_BOOT_TIME", ""),
            ("LAB_WRITE_TIME", ""),
            ("LAB_RAMDISK_TIMEOUT", ""),
        ],
        ..MetalOptions::default()
    });
    let nodes = metal.seed(DEPLOYS, Tenancy::Stranger);
    let agent = start_agent(&metal, "");
    assert_eq!(agent.json("status")["nodes"]["max_in_flight"], 11);

    let _spinners: Vec<Spinner> = (0..4).map(|_| Spinner::start()).collect();
    let started = Instant::now();
    agent.run(&format!("node deploy {}", nodes.join(" "))).exits(0);
    loop {
        let list = metal.get("/v1/nodes?fields=provision_state");
        let listed = list["nodes"].as_array().unwrap();
        let states: Vec<&str> = listed.iter().map(|node| text(&node["provision_state"])).collect();
        assert!(peak_threads(&metal) < UNRESERVED_THREADS, "the pool is full: {states:?}");
        assert!(!states.contains(&"deploy failed"), "a deploy has failed: {states:?}");
        if states == ["active"; DEPLOYS] {
            break;
        }
        assert!(started.elapsed() < PATIENCE, "the deploys have not ended: {states:?}");
        // Each look costs the host some of the CPU that it is short of.
        thread::sleep(Duration::from_secs(5));
    }
    println!(
        "{DEPLOYS} deploys took {} s, with at most {} of {UNRESERVED_THREADS} threads",
        started.elapsed().as_secs(),
        peak_threads(&metal)
    );
}
