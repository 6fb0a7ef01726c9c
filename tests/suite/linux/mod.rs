//! The `linux` guest driver, judged by the packets that cross the router. These tests need root, and
//! send only inside network namespaces that they or the lab have made.

mod debian;
mod guests;
mod lab;
mod namespaces;

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Agent, Ran, lab_script};

/// A process that ends with this value.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A machine on one of the router's networks, as the words that run a program there.
struct Host(Vec<String>);

impl Host {
    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).args(words);
        command
    }

    #[track_caller]
    fn run(&self, words: &[&str]) -> String {
        Ran::from(self.command(words).output().unwrap()).exits(0).out.trim().into()
    }

    /// Starts `peer.py` with these words.
    fn peer(&self, words: &[&str]) -> Running {
        let mut command = self.command(&["python3", &lab_script("peer.py")]);
        Running(command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn serve(&self) -> Running {
        self.peer(&["serve"])
    }

    /// The source address that the server at `address` sees, if a connection gets through.
    fn is_seen_as(&self, address: &str) -> Option<String> {
        let mut command = self.command(&["python3", &lab_script("peer.py"), "ask", address]);
        let ran = Ran::from(command.output().unwrap());
        (ran.code == 0).then(|| ran.out.trim().into())
    }

    #[track_caller]
    fn comes_to_reach(&self, address: &str, source: &str) {
        eventually(&format!("{address} to be reached from {source}"), || {
            self.is_seen_as(address).as_deref() == Some(source)
        });
    }
}

/// Waits as long as an emulated guest on a busy machine may take.
#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(150);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Waits until the router has this state and cause, and returns its report.
#[track_caller]
fn reaches(agent: &Agent, router: &str, state: &str, cause: Option<&str>) -> Value {
    let mut report = Value::Null;
    eventually(&format!("{router} to be {state} for {cause:?}"), || {
        report = agent.json(&format!("router show {router}"));
        report["state"] == state && report["cause"].as_str() == cause
    });
    report
}
