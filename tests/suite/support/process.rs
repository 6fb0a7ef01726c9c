//! The processes behind the tests.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

use super::http;

/// A `pointsman simulate` that ends with this value.
pub struct Simulator {
    child: Child,
    pub url: String,
}

impl Simulator {
    pub fn start(args: &[String]) -> Self {
        let mut command = Command::new(binary());
        let child = command.arg("simulate").args(args).stdout(Stdio::piped()).spawn().unwrap();
        let mut simulator = Self { child, url: String::new() };
        let first = BufReader::new(simulator.child.stdout.take().unwrap()).lines().next();
        simulator.url = first.expect("the simulator prints its address").unwrap();
        simulator
    }

    /// Posts to one of the controls under `/lab/`.
    pub fn control(&self, path: &str) -> Value {
        let answer = http::send("POST", &format!("{}/lab/{path}", self.url), &[], &Value::Null);
        http::success((answer.status, answer.body))
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The binary under test: the one that `POINTSMAN` names, or else the one that Cargo has built.
pub fn binary() -> &'static str {
    static PATH: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("POINTSMAN").ok());
    PATH.as_deref().unwrap_or(env!("CARGO_BIN_EXE_pointsman"))
}

/// The path of a script in `tests/lab`.
pub fn lab_script(name: &str) -> String {
    format!("{}/tests/lab/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
