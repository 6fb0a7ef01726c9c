//! The built binary, run as an operator would run it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{Ironic, binary, wait_for};

/// A folder with a configuration, and perhaps a `pointsman run` on it.
pub struct Agent {
    folder: TempDir,
    child: Option<Child>,
    env: Vec<(String, String)>,
    /// A command, such as `prlimit`, that becomes each `pointsman`.
    pub wrapper: Vec<&'static str>,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap_or(-1), out, err }
    }
}

impl From<Child> for Ran {
    fn from(child: Child) -> Self {
        child.wait_with_output().unwrap().into()
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}{}", self.out, self.err);
        self
    }

    /// Looks in both streams.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} in\n{}{}",
            self.out,
            self.err
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out)
            .unwrap_or_else(|_| panic!("not JSON:\n{}{}", self.out, self.err))
    }
}

impl Agent {
    /// Writes the configuration, after lines for `state_dir` and `socket`, and starts nothing.
    pub fn new(config: &str) -> Self {
        let (child, env, wrapper) = Default::default();
        let agent = Self { folder: tempfile::tempdir().unwrap(), child, env, wrapper };
        agent.configure(config);
        agent
    }

    pub fn start(config: &str) -> Self {
        let mut agent = Self::new(config);
        agent.launch(&[]);
        agent
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn with_basic_login(self, ironic: &Ironic, password: &str) -> Self {
        let agent =
            self.with_env("OS_AUTH_TYPE", "http_basic").with_env("OS_ENDPOINT", ironic.url());
        agent.with_env("OS_USERNAME", Ironic::USER).with_env("OS_PASSWORD", password)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file that commands find by `name`.
    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn configure(&self, config: &str) {
        self.write(
            "pointsman.toml",
            &format!("state_dir = 'state'\nsocket = 'control.sock'\n{config}\n"),
        );
    }

    /// Changes the configuration, and waits until the agent has taken or refused it.
    pub fn reload(&self, config: &str) {
        let reloads = || self.log().matches("reloaded").count();
        let before = reloads();
        self.configure(config);
        self.signal(Signal::SIGHUP);
        wait_for("the reload", || (reloads() > before).then_some(()));
    }

    /// `pointsman` with these words, in the agent's folder and with nothing of our environment.
    pub fn command(&self, words: &[&str]) -> Command {
        let words = [&self.wrapper[..], &[binary()], words].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir(&self.folder)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", self.folder.path())
            .env("POINTSMAN_CONFIG", self.path("pointsman.toml"))
            .envs(self.env.clone());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Starts `pointsman run` with `flags`, and waits for its socket.
    pub fn launch(&mut self, flags: &[&str]) {
        assert!(self.child.is_none(), "the agent is running already");
        let log = File::options().append(true).create(true).open(self.path("log")).unwrap();
        self.child = Some(self.command(&["run"]).args(flags).stderr(log).spawn().unwrap());
        wait_for("the agent's socket", || {
            assert_eq!(
                self.child.as_mut().unwrap().try_wait().unwrap(),
                None,
                "the agent has ended"
            );
            UnixStream::connect(self.path("control.sock")).ok()
        });
    }

    /// Starts the words of `line`, and leaves the command running.
    pub fn spawn(&self, line: &str) -> Child {
        self.command(&line.split_whitespace().collect::<Vec<_>>()).spawn().unwrap()
    }

    /// Runs the words of `line`.
    pub fn run(&self, line: &str) -> Ran {
        self.spawn(line).into()
    }

    pub fn feed(&self, words: &[&str], input: &str) -> Ran {
        let mut child = self.command(words).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.into()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).exits(0).json()
    }

    /// Waits until the JSON of `line` passes `test`.
    #[track_caller]
    pub fn until(&self, line: &str, test: impl Fn(&Value) -> bool) -> Value {
        wait_for(line, || Some(self.run(&format!("{line} --json")).json()).filter(&test))
    }

    /// Waits until the lane, `nodes` or `routers`, has made `count` more sweeps.
    pub fn await_sweeps(&self, lane: &str, count: usize) {
        for _ in 0..count {
            let last = self.json("status")[lane]["last_sweep"].clone();
            self.until("status", |status| status[lane]["last_sweep"] != last);
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().try_into().unwrap()), signal).unwrap();
    }

    /// Waits for the agent to end, and returns its exit code.
    pub fn ended(&mut self) -> Option<i32> {
        let status =
            wait_for("the agent to end", || self.child.as_mut().unwrap().try_wait().unwrap());
        self.child = None;
        status.code()
    }

    /// `kill -9`, and a new start.
    pub fn crash(&mut self) {
        self.signal(Signal::SIGKILL);
        self.ended();
        self.launch(&[]);
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "--- the end of the agent's log\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}
