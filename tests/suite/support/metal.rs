//! An Ironic behind Keystone whose nodes boot a ramdisk: the simulator, or `tests/lab/metal`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{self, success};
use super::ironic::free_ports;
use super::process::{Simulator, lab_script, run};
use super::{Agent, real, wait_for};

pub struct MetalOptions {
    /// A series of OpenStack that `tests/lab/older` has, in place of the newest.
    pub release: Option<&'static str>,
    /// `workers_pool_size`; the real service needs 40 or more.
    pub workers: usize,
    /// `rbac_service_role_elevated_access`.
    pub elevated_service: bool,
    /// Seconds that a token lasts.
    pub token_lifetime: u64,
    /// Seconds for which a killed conductor is still listed as alive.
    pub heartbeat_timeout: u64,
    /// Further options for the section `[conductor]` of `ironic.conf`, one to a line. The simulator
    /// does not read them, so give it the matching flags.
    pub conductor_conf: &'static str,
    /// Further `LAB_*` settings for the real service.
    pub lab_env: Vec<(&'static str, &'static str)>,
    /// Further flags of `pointsman simulate`, such as `--write-time=5s`.
    pub simulator_flags: Vec<&'static str>,
}

impl Default for MetalOptions {
    fn default() -> Self {
        Self {
            release: None,
            workers: 40,
            elevated_service: false,
            token_lifetime: 3600,
            heartbeat_timeout: if real() { 15 } else { 1 },
            conductor_conf: "",
            lab_env: Vec::new(),
            simulator_flags: Vec::new(),
        }
    }
}

/// An entry of the lab's `clouds.yaml`.
#[derive(Clone, Copy, Debug)]
pub enum Login {
    SystemAdmin,
    /// An admin of the project `tenant`.
    ProjectAdmin,
    /// A member of the project `tenant`.
    ProjectMember,
    /// The login in `ironic.conf`.
    Service,
}

impl Login {
    const ALL: [Self; 4] =
        [Self::SystemAdmin, Self::ProjectAdmin, Self::ProjectMember, Self::Service];

    /// The name to give as `cloud`.
    pub fn cloud(self) -> &'static str {
        match self {
            Self::SystemAdmin => "system-admin",
            Self::ProjectAdmin => "project-admin",
            Self::ProjectMember => "project-member",
            Self::Service => "service",
        }
    }

    /// The user, and the project unless the scope is the system.
    fn user_and_project(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::SystemAdmin => ("admin", None),
            Self::ProjectAdmin => ("tenant-admin", Some("tenant")),
            Self::ProjectMember => ("tenant-member", Some("tenant")),
            Self::Service => ("ironic", Some("service")),
        }
    }
}

/// What the project `tenant` is to a node.
#[derive(Clone, Copy)]
pub enum Tenancy {
    Stranger,
    Owner,
    Lessee,
}

pub struct Metal {
    simulator: Option<Simulator>,
    is_older: bool,
    dir: TempDir,
    url: String,
    keystone_url: String,
    /// The latest token of each login.
    tokens: Mutex<[String; 4]>,
    seeded: AtomicUsize,
}

impl Metal {
    /// `ramdisk_heartbeat_timeout`, in seconds. A ramdisk calls well within it.
    pub fn ramdisk_timeout() -> u64 {
        if real() { 10 } else { 1 }
    }

    pub fn start(options: MetalOptions) -> Self {
        let mut metal = Self {
            simulator: None,
            is_older: options.release.is_some(),
            dir: TempDir::with_prefix("pointsman-metal-").unwrap(),
            url: String::new(),
            keystone_url: String::new(),
            tokens: Mutex::default(),
            seeded: AtomicUsize::new(0),
        };
        if real() {
            metal.start_real(&options);
        } else {
            metal.start_simulated(&options);
        }
        metal
    }

    fn start_real(&mut self, options: &MetalOptions) {
        let port = free_ports();
        let extra_conf = self.dir.path().join("extra.conf");
        let extra = format!(
            "[conductor]\nheartbeat_interval = {}\nheartbeat_timeout = {}\n{}\n",
            options.heartbeat_timeout / 6,
            options.heartbeat_timeout,
            options.conductor_conf
        );
        fs::write(&extra_conf, extra).unwrap();
        let mut up = self.lab("up");
        up.env("LAB_EXTRA_CONF", extra_conf).envs([
            ("LAB_PORT", port.to_string()),
            ("LAB_RAMDISK_TIMEOUT", Self::ramdisk_timeout().to_string()),
            ("LAB_WORKERS", options.workers.to_string()),
            ("LAB_TOKEN_TTL", options.token_lifetime.to_string()),
            ("LAB_ELEVATED_SERVICE", options.elevated_service.to_string()),
        ]);
        up.envs([
            ("LAB_BOOT_TIME", "2"),
            ("LAB_WRITE_TIME", "2"),
            ("LAB_CLEAN_TIME", "1"),
            ("LAB_CACHE_HASHES", "true"),
        ]);
        up.envs(options.release.map(|release| ("LAB_RELEASE", release)));
        run(up.envs(options.lab_env.iter().copied()));
        self.url = format!("http://127.0.0.1:{port}");
        self.keystone_url = format!("http://127.0.0.1:{}/v3", port + 1);
    }

    fn start_simulated(&mut self, options: &MetalOptions) {
        let &MetalOptions { workers, elevated_service, heartbeat_timeout, conductor_conf, .. } =
            options;
        let mut args = vec![
            "--ironic-keystone".to_owned(),
            "--ramdisk".to_owned(),
            format!("--workers={workers}"),
            format!("--token-lifetime={}s", options.token_lifetime),
            format!("--heartbeat-timeout={heartbeat_timeout}s"),
        ];
        if elevated_service {
            args.push("--elevated-service".to_owned());
        }
        args.extend(options.release.map(|release| format!("--release={release}")));
        args.extend(options.simulator_flags.iter().map(|&flag| flag.to_owned()));
        let simulator = self.simulator.insert(Simulator::start(&args));
        self.url = format!("{}/baremetal", simulator.url);
        self.keystone_url = format!("{}/identity/v3", simulator.url);

        let Self { url, keystone_url, .. } = &*self;
        let login = format!(
            "auth_type = password\nauth_url = {keystone_url}\nusername = ironic\n\
             password = ironic-password\nuser_domain_id = default\nproject_name = service\n\
             project_domain_id = default\nregion_name = RegionOne\n"
        );
        let ramdisk_timeout = Self::ramdisk_timeout();
        let conf = format!(
            "[DEFAULT]\nhost = lab-conductor\nauth_strategy = keystone\n\
             rbac_service_role_elevated_access = {elevated_service}\n\n\
             [api]\nramdisk_heartbeat_timeout = {ramdisk_timeout}\n\n\
             [keystone_authtoken]\n{login}\n\
             [service_catalog]\n{login}endpoint_override = {url}\n\n\
             [conductor]\nworkers_pool_size = {workers}\n\
             heartbeat_timeout = {heartbeat_timeout}\n{conductor_conf}\n"
        );
        fs::create_dir_all(self.path("etc")).unwrap();
        fs::write(self.conf(), conf).unwrap();

        let mut clouds = json!({});
        for login in Login::ALL {
            let (user, project) = login.user_and_project();
            let mut auth = json!({
                "auth_url": keystone_url, "username": user, "password": self.password(login),
                "user_domain_id": "default",
            });
            if let Some(project) = project {
                auth["project_name"] = json!(project);
                auth["project_domain_id"] = json!("default");
            } else {
                auth["system_scope"] = json!("all");
            }
            clouds[login.cloud()] = json!({"auth": auth, "region_name": "RegionOne"});
        }
        fs::write(self.path("clouds.yaml"), json!({"clouds": clouds}).to_string()).unwrap();
    }

    /// A command of the real lab.
    pub fn lab(&self, verb: &str) -> Command {
        let mut command = Command::new(lab_script(if self.is_older { "older" } else { "metal" }));
        command.arg(verb).env("LAB_DIR", self.dir.path());
        command
    }

    /// A file of the lab, such as `log/conductor-1.pool`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(if self.is_older { "older/metal" } else { "metal" }).join(name)
    }

    /// The path of the conductor's `ironic.conf`.
    pub fn conf(&self) -> PathBuf {
        self.path("etc/ironic.conf")
    }

    /// An agent, not yet started, with `ironic_conf` and then the lines of `more` under `[nodes]`.
    /// They may name a [`Login`] as `cloud`.
    pub fn agent(&self, more: &str) -> Agent {
        let config = format!("[nodes]\nironic_conf = '{}'\n{more}", self.conf().display());
        let clouds = self.path("clouds.yaml");
        Agent::new(&config).with_env("OS_CLIENT_CONFIG_FILE", clouds.to_str().unwrap())
    }

    fn password(&self, login: Login) -> String {
        if self.simulator.is_some() {
            return format!("{}-password", login.user_and_project().0);
        }
        let settings = http::json(&fs::read(self.path("settings.json")).unwrap());
        super::text(&settings["passwords"][login.cloud()]).to_owned()
    }

    fn new_token(&self, login: Login) -> String {
        let (name, project) = login.user_and_project();
        let domain = json!({"id": "default"});
        let user = json!({"name": name, "domain": domain, "password": self.password(login)});
        let scope = match project {
            Some(project) => json!({"project": {"name": project, "domain": domain}}),
            None => json!({"system": {"all": true}}),
        };
        let identity = json!({"methods": ["password"], "password": {"user": user}});
        let body = json!({"auth": {"identity": identity, "scope": scope}});
        let answer = http::send("POST", &format!("{}/auth/tokens", self.keystone_url), &[], &body);
        answer.header("x-subject-token").to_owned()
    }

    fn send(
        &self,
        login: Login,
        version: &str,
        method: &str,
        path: &str,
        body: &Value,
    ) -> (u16, Value) {
        let send_with = |token: &str| {
            let headers = [("x-openstack-ironic-api-version", version), ("x-auth-token", token)];
            http::send(method, &format!("{}{path}", self.url), &headers, body)
        };
        let token = self.tokens.lock().unwrap()[login as usize].clone();
        let mut answer = send_with(&token);
        if answer.status == 401 {
            let token = self.new_token(login);
            answer = send_with(&token);
            self.tokens.lock().unwrap()[login as usize] = token;
        }
        (answer.status, answer.body)
    }

    /// `path` starts with `/v1`. A null `body` is not sent.
    pub fn call(&self, login: Login, method: &str, path: &str, body: Value) -> (u16, Value) {
        self.send(login, if self.is_older { "1.82" } else { "1.110" }, method, path, &body)
    }

    /// Reads `path` with system scope.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        success(self.call(Login::SystemAdmin, "GET", path, Value::Null))
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> Value {
        self.get(&format!("/v1/nodes/{name}"))
    }

    pub fn provision(&self, login: Login, name: &str, target: &str) -> (u16, Value) {
        let path = format!("/v1/nodes/{name}/states/provision");
        self.call(login, "PUT", &path, json!({"target": target}))
    }

    /// Waits until the node passes `test`.
    #[track_caller]
    pub fn wait_node(&self, name: &str, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{name}: {what}"), || Some(self.node(name)).filter(&test))
    }

    /// Waits until the node is in `state` and unlocked.
    #[track_caller]
    pub fn wait_state(&self, name: &str, state: &str) -> Value {
        self.wait_node(name, state, |node| {
            node["provision_state"] == state && node["reservation"].is_null()
        })
    }

    /// Waits until none of the nodes has had a heartbeat for `silence`.
    #[track_caller]
    pub fn wait_for_silence(&self, names: &[String], silence: Duration) {
        let mut latest = Vec::new();
        let mut since = Instant::now();
        wait_for("the heartbeats to stop", || {
            let stamps: Vec<Value> =
                names.iter().map(|name| self.node(name)["provision_updated_at"].clone()).collect();
            if stamps != latest {
                latest = stamps;
                since = Instant::now();
            }
            (since.elapsed() > silence).then_some(())
        });
    }

    /// Adds available nodes with an image set, and returns their names.
    pub fn seed(&self, count: usize, tenancy: Tenancy) -> Vec<String> {
        self.add_nodes(count, tenancy, "available")
    }

    /// Adds nodes in `enroll` with an image set, and returns their names.
    pub fn enroll(&self, count: usize) -> Vec<String> {
        self.add_nodes(count, Tenancy::Stranger, "enroll")
    }

    fn add_nodes(&self, count: usize, tenancy: Tenancy, state: &str) -> Vec<String> {
        let first = self.seeded.fetch_add(count, Ordering::Relaxed);
        let names: Vec<_> =
            (first..first + count).map(|index| format!("node-{index:04}")).collect();
        let field = match tenancy {
            Tenancy::Stranger => None,
            Tenancy::Owner => Some("owner"),
            Tenancy::Lessee => Some("lessee"),
        };
        let is_enrolled = state == "enroll";
        if self.simulator.is_none() {
            let verb = if is_enrolled { "enroll" } else { "seed" };
            run(self.lab(verb).arg(count.to_string()).args(field));
            return names;
        }
        // Before version 1.11 a new node is available at once.
        let version = if is_enrolled { "1.11" } else { "1.10" };
        for name in &names {
            let image = json!({"image_source": "file:///lab.img", "image_type": "whole-disk"});
            let mut node = json!({"name": name, "driver": "fake-hardware", "instance_info": image});
            if let Some(field) = field {
                node[field] = self.tenant_project();
            }
            success(self.send(Login::SystemAdmin, version, "POST", "/v1/nodes", &node));
        }
        names
    }

    /// The id of the project `tenant`.
    fn tenant_project(&self) -> Value {
        let url = format!("{}/projects?name=tenant", self.keystone_url);
        let token = self.new_token(Login::SystemAdmin);
        let answer = http::send("GET", &url, &[("x-auth-token", &token)], &Value::Null);
        success((answer.status, answer.body))["projects"][0]["id"].clone()
    }

    /// Gives a node's machine a fault: `no-boot`, `write-fail`, `clean-fail`, `stall` or `none`.
    pub fn fault(&self, name: &str, kind: &str) {
        match &self.simulator {
            Some(simulator) => drop(simulator.control(&format!("nodes/{name}/fault/{kind}"))),
            None => run(self.lab("fault").args([kind, name])),
        }
    }

    /// Fills the conductor's pool for good, as another client would.
    pub fn jam(&self) {
        match &self.simulator {
            Some(simulator) => drop(simulator.control("conductor/jam")),
            None => run(&mut self.lab("jam")),
        }
    }

    /// Kills the conductor. The API goes on answering.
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
}

impl Drop for Metal {
    fn drop(&mut self) {
        if real() {
            let _ = self.lab("down").output();
            // The lab's logs explain a failed test.
            self.dir.disable_cleanup(thread::panicking());
        }
    }
}
