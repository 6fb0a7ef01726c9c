//! An Ironic for one test.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{self, Answer, success};
use super::process::{Simulator, lab_script, run};
use super::{real, wait_for};

pub struct Options {
    /// `workers_pool_size`; the real service needs 7 or more.
    pub workers: usize,
    pub max_limit: usize,
    /// A deploy and an undeploy each take twice this many seconds, and at least a moment.
    pub deploy_delay: u64,
    /// Seconds allowed in a wait state.
    pub callback_timeout: u64,
    /// Require [`Ironic::USER`] and [`Ironic::PASSWORD`].
    pub http_basic: bool,
    /// The simulator has only one.
    pub conductors: u16,
    /// Further `LAB_*` settings for the real service.
    pub lab_env: Vec<(&'static str, String)>,
    /// Further flags of `pointsman simulate`, such as `--ramdisk` or `--max-concurrent-clean=2`.
    pub simulator_flags: Vec<&'static str>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            workers: 300,
            max_limit: 1000,
            deploy_delay: 0,
            callback_timeout: 1800,
            http_basic: false,
            conductors: 1,
            lab_env: Vec::new(),
            simulator_flags: Vec::new(),
        }
    }
}

pub struct Ironic {
    simulator: Option<Simulator>,
    dir: TempDir,
    url: String,
    seeded: AtomicUsize,
}

impl Ironic {
    pub const USER: &str = "lab";
    pub const PASSWORD: &str = "lab-password";

    pub fn start(options: Options) -> Self {
        let dir = TempDir::with_prefix("pointsman-ironic-").unwrap();
        let mut ironic = Self { simulator: None, dir, url: String::new(), seeded: 0.into() };
        if real() {
            ironic.start_real(options);
        } else {
            ironic.start_simulated(&options);
        }
        ironic
    }

    fn start_real(&mut self, options: Options) {
        let port = free_ports();
        let mut up = self.lab("up");
        up.env("LAB_AUTH", if options.http_basic { "http_basic" } else { "noauth" });
        up.envs([("LAB_USER", Self::USER), ("LAB_PASSWORD", Self::PASSWORD)]).envs([
            ("LAB_PORT", port.to_string()),
            ("LAB_WORKERS", options.workers.to_string()),
            ("LAB_MAX_LIMIT", options.max_limit.to_string()),
            ("LAB_DEPLOY_DELAY", options.deploy_delay.to_string()),
            ("LAB_CALLBACK_TIMEOUT", options.callback_timeout.to_string()),
            ("LAB_CHECK_INTERVAL", options.callback_timeout.min(60).to_string()),
            ("LAB_CONDUCTORS", options.conductors.to_string()),
        ]);
        run(up.envs(options.lab_env));
        self.url = format!("http://127.0.0.1:{port}");
    }

    fn start_simulated(&mut self, options: &Options) {
        let &Options { workers, max_limit, deploy_delay, callback_timeout, .. } = options;
        assert_eq!(options.conductors, 1, "several conductors need the real lab");
        let mut args = vec![
            format!("--workers={workers}"),
            format!("--max-limit={max_limit}"),
            format!("--deploy-time={}ms", (deploy_delay * 2000).max(100)),
            format!("--callback-timeout={callback_timeout}s"),
        ];
        args.extend(options.simulator_flags.iter().map(|&flag| flag.to_owned()));
        if options.http_basic {
            args.push(format!("--http-basic={}:{}", Self::USER, Self::PASSWORD));
        }
        let url = format!("{}/baremetal", self.simulator.insert(Simulator::start(&args)).url);
        let auth = if options.http_basic { "http_basic" } else { "noauth" };
        let reserved = if workers < 40 { 0 } else { 5 };
        let conf = format!(
            "[DEFAULT]\nhost = lab-conductor\nauth_strategy = {auth}\n\n\
             [api]\npublic_endpoint = {url}\nmax_limit = {max_limit}\n\n\
             [service_catalog]\nendpoint_override = {url}\n\n\
             [conductor]\nworkers_pool_size = {workers}\n\
             reserved_workers_pool_percentage = {reserved}\n\
             deploy_callback_timeout = {callback_timeout}\n\
             clean_callback_timeout = {callback_timeout}\n\
             inspect_wait_timeout = {callback_timeout}\n"
        );
        fs::write(self.conf(), conf).unwrap();
        self.url = url;
    }

    fn lab(&self, verb: &str) -> Command {
        let mut command = Command::new(lab_script("ironic"));
        command.arg(verb).env("LAB_DIR", self.dir.path());
        command
    }

    /// The address of the API, without `/v1`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The path of the conductor's `ironic.conf`.
    pub fn conf(&self) -> PathBuf {
        self.dir.path().join("ironic.conf")
    }

    /// Adds available nodes and returns their names.
    pub fn seed(&self, count: usize) -> Vec<String> {
        let first = self.seeded.fetch_add(count, Ordering::Relaxed);
        let image = json!({"image_source": "file:///lab.img", "image_type": "whole-disk"});
        let create = |index| {
            let name = format!("node-{index:04}");
            let node = json!({"name": name, "driver": "fake-hardware", "instance_info": image});
            // Before version 1.11 a new node is available at once.
            let answer = self.send("1.10", "POST", "/v1/nodes", &node);
            success((answer.status, answer.body));
            name
        };
        (first..first + count).map(create).collect()
    }

    /// A call at the given microversion, with the answer's headers.
    pub fn send(&self, version: &str, method: &str, path: &str, body: &Value) -> Answer {
        let login = BASE64_STANDARD.encode(format!("{}:{}", Self::USER, Self::PASSWORD));
        let login = format!("Basic {login}");
        let headers = [("x-openstack-ironic-api-version", version), ("authorization", &login)];
        http::send(method, &format!("{}{path}", self.url), &headers, body)
    }

    /// `path` starts with `/v1`. A null `body` is not sent.
    pub fn call(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let answer = self.send("1.110", method, path, &body);
        (answer.status, answer.body)
    }

    pub fn node(&self, name: &str) -> Value {
        success(self.call("GET", &format!("/v1/nodes/{name}"), Value::Null))
    }

    /// Waits until the node is in `state` and unlocked.
    #[track_caller]
    pub fn wait_state(&self, name: &str, state: &str) -> Value {
        let there =
            |node: &Value| node["provision_state"] == state && node["reservation"].is_null();
        wait_for(&format!("{name} to be {state}"), || Some(self.node(name)).filter(there))
    }

    /// Sets the field at `path`, such as `/driver_info/lab_deploy`.
    pub fn patch(&self, name: &str, path: &str, value: impl Into<Value>) {
        let patch = json!([{"op": "add", "path": path, "value": value.into()}]);
        success(self.call("PATCH", &format!("/v1/nodes/{name}"), patch));
    }

    pub fn provision(&self, name: &str, target: &str) -> (u16, Value) {
        self.call("PUT", &format!("/v1/nodes/{name}/states/provision"), json!({"target": target}))
    }

    /// The name of one of several real conductors, counted from 1.
    pub fn conductor_name(&self, number: u16) -> String {
        let port: u16 = self.url.rsplit(':').next().unwrap().parse().unwrap();
        format!("127.0.0.1:{}", port + number)
    }

    /// Kills the first conductor. A real one that is alone takes the API down with it; the
    /// simulator's API goes on answering.
    pub fn kill(&self) {
        self.conductor("kill");
    }

    pub fn start_again(&self) {
        self.conductor("start");
    }

    fn conductor(&self, verb: &str) {
        match &self.simulator {
            Some(simulator) => drop(simulator.control(&format!("conductor/{verb}"))),
            None => run(&mut self.lab(verb)),
        }
    }

    /// An argv that kills the conductor and starts it again.
    pub fn restart_command(&self) -> Vec<String> {
        let (script, first, second) = match &self.simulator {
            Some(simulator) => (
                r#"exec 3<>"/dev/tcp/127.0.0.1/$0" &&
                   printf 'POST %s HTTP/1.0\r\n\r\n' "$1" >&3 && grep -q ' 204 ' <&3"#,
                simulator.url.rsplit(':').next().unwrap().to_owned(),
                "/lab/conductor/restart".to_owned(),
            ),
            None => (
                r#"export LAB_DIR=$1; "$0" kill; "$0" start"#,
                lab_script("ironic"),
                self.dir.path().display().to_string(),
            ),
        };
        // The lab finds its virtualenv by these, which the agent neither has nor passes on.
        let home = ["HOME", "XDG_CACHE_HOME", "LAB_CACHE"]
            .map(|name| format!("{name}={}", std::env::var(name).unwrap_or_default()));
        ["env".into()]
            .into_iter()
            .chain(home)
            .chain(["bash".into(), "-c".into(), script.into(), first, second])
            .collect()
    }
}

impl Drop for Ironic {
    fn drop(&mut self) {
        if real() {
            let _ = self.lab("down").output();
        }
    }
}

/// The first of ten free ports. They lie below the range that the kernel hands out, so that they
/// stay free while a conductor is down, and no two calls in one process give the same.
pub fn free_ports() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let start = std::process::id() as usize * 97;
    let block = |_| 22_000 + (start + NEXT.fetch_add(1, Ordering::Relaxed)) % 1000 * 10;
    let free = |port| TcpListener::bind(format!("127.0.0.1:{port}")).is_ok();
    (0..100).map(block).find(|&first| (first..first + 10).all(free)).expect("ten free ports")
}
