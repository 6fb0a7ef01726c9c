//! Keystone, Nova and Neutron. The real ones are shared, so a test touches only what it seeded.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{self, Answer, success};
use super::process::{Simulator, lab_script, run};
use super::{Proxy, real, text, wait_for};

const USERS: [&str; 3] = ["routers", "other", "admin"];

#[derive(Clone, Debug, Deserialize)]
pub struct Router {
    pub name: String,
    pub server_id: String,
    /// Attached.
    pub management: Port,
    /// Not attached.
    pub ports: [Port; 2],
}

#[derive(Clone, Debug, Deserialize)]
pub struct Port {
    pub id: String,
    pub name: String,
    #[serde(alias = "mac_address")]
    pub mac: String,
    pub network_id: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Guest {
    pub boots: u64,
    /// Sorted.
    pub macs: Vec<String>,
}

pub struct Cloud {
    simulator: Option<Simulator>,
    dir: TempDir,
    /// Holds `guests`, and for the real cloud its settings.
    state: PathBuf,
    urls: HashMap<&'static str, String>,
    passwords: Value,
    tokens: Mutex<HashMap<String, String>>,
    compute_stopped: AtomicBool,
    /// Begins the name of every server that is ours to delete.
    prefix: String,
    names: AtomicUsize,
}

fn read_json(path: &Path) -> Value {
    http::json(&fs::read(path).unwrap_or_else(|why| panic!("{}: {why}", path.display())))
}

fn lab_dir() -> PathBuf {
    std::env::var_os("POINTSMAN_LAB_DIR").expect("tests/lab/run sets POINTSMAN_LAB_DIR").into()
}

impl Cloud {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// `flags` are for `pointsman simulate`, and mean nothing to the real cloud.
    pub fn start_with(flags: &[&str]) -> Self {
        if real() {
            return Self::of_lab(lab_dir().join("cloud"));
        }
        let dir = TempDir::with_prefix("pointsman-cloud-").unwrap();
        let state = dir.path().to_owned();
        let mut args = vec![format!("--guests={}", state.join("guests").display())];
        args.extend(["--rpc-timeout=1s"].iter().chain(flags).map(|&flag| flag.into()));
        let started = Simulator::start(&args);
        let urls =
            ["identity/v3", "compute/v2.1", "network"].map(|p| format!("{}/{p}", started.url));
        let passwords = USERS.map(|who| (who, format!("{who}-password"))).into_iter().collect();
        Self::new(Some(started), dir, state, urls, passwords)
    }

    /// The running lab whose files are in `state`.
    pub fn of_lab(state: PathBuf) -> Self {
        let dir = TempDir::with_prefix("pointsman-cloud-").unwrap();
        let settings = read_json(&state.join("settings.json"));
        let port = settings["port"].as_u64().unwrap();
        let urls = [(0, "/v3"), (4, "/v2.1"), (3, "")]
            .map(|(offset, path)| format!("http://127.0.0.1:{}{path}", port + offset));
        Self::new(None, dir, state, urls, settings["passwords"].clone())
    }

    fn new(
        simulator: Option<Simulator>,
        dir: TempDir,
        state: PathBuf,
        urls: [String; 3],
        passwords: Value,
    ) -> Self {
        let urls = ["identity", "compute", "network"].into_iter().zip(urls).collect();
        let (tokens, compute_stopped, names) = Default::default();
        let prefix = format!("router-{:08x}", fastrand::u32(..));
        Self { simulator, dir, state, urls, passwords, tokens, compute_stopped, prefix, names }
    }

    /// A name that no other test uses. A server that has it is deleted when the test ends.
    pub fn fresh_name(&self) -> String {
        format!("{}-{}", self.prefix, self.names.fetch_add(1, Ordering::Relaxed))
    }

    /// The catalogue's address for `identity` (with `/v3`), `compute` (with `/v2.1`) or `network`.
    pub fn url(&self, service: &str) -> &str {
        &self.urls[service]
    }

    pub fn password(&self, who: &str) -> &str {
        text(&self.passwords[who])
    }

    /// The path of a `clouds.yaml` with the clouds `routers`, `other` and `admin`.
    pub fn clouds_yaml(&self) -> PathBuf {
        self.write_clouds("clouds.yaml", "")
    }

    /// Like [`Self::clouds_yaml`], with Nova and Neutron behind proxies.
    pub fn clouds_yaml_via(&self, nova: &Proxy, neutron: &Proxy) -> PathBuf {
        let overrides = format!(
            "    compute_endpoint_override: {}\n    network_endpoint_override: {}\n",
            nova.url(),
            neutron.url()
        );
        self.write_clouds("proxied-clouds.yaml", &overrides)
    }

    fn write_clouds(&self, name: &str, extra: &str) -> PathBuf {
        let entries = USERS.map(|who| {
            let (url, password) = (self.url("identity"), self.password(who));
            format!(
                "  {who}:
    auth:
      auth_url: {url}
      username: {who}
      password: '{password}'
      project_name: {who}
      user_domain_name: Default
      project_domain_name: Default
    region_name: RegionOne
{extra}"
            )
        });
        let path = self.dir.path().join(name);
        fs::write(&path, format!("clouds:\n{}", entries.concat())).unwrap();
        path
    }

    pub fn login(&self, who: &str, password: &str) -> Answer {
        let domain = json!({"id": "default"});
        let user = json!({"name": who, "domain": domain, "password": password});
        let body = json!({"auth": {
            "identity": {"methods": ["password"], "password": {"user": user}},
            "scope": {"project": {"name": who, "domain": domain}},
        }});
        http::send("POST", &format!("{}/auth/tokens", self.url("identity")), &[], &body)
    }

    /// The id and secret of a new application credential.
    pub fn application_credential(&self, who: &str) -> (String, String) {
        let login = self.login(who, self.password(who)).body;
        let path =
            format!("/users/{}/application_credentials", text(&login["token"]["user"]["id"]));
        let body = json!({"application_credential": {"name": self.fresh_name()}});
        let made =
            &success(self.call(who, "identity", "POST", &path, body))["application_credential"];
        (text(&made["id"]).into(), text(&made["secret"]).into())
    }

    /// Like [`Self::call`], with headers in both directions.
    pub fn send(
        &self,
        who: &str,
        service: &str,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &Value,
    ) -> Answer {
        let tokens = || self.tokens.lock().unwrap_or_else(PoisonError::into_inner);
        let attempt = || {
            let login = || self.login(who, self.password(who)).header("x-subject-token").into();
            let token = tokens().entry(who.into()).or_insert_with(login).clone();
            let ours = [("x-auth-token", &*token), ("openstack-api-version", "compute 2.53")];
            let url = format!("{}{path}", self.url(service));
            http::send(method, &url, &[&ours, headers].concat(), body)
        };
        Some(attempt()).filter(|answer| answer.status != 401).unwrap_or_else(|| {
            tokens().remove(who);
            attempt()
        })
    }

    /// `path` follows [`Self::url`]: `/servers`, but `/v2.0/ports`. A null `body` is not sent.
    pub fn call(
        &self,
        who: &str,
        service: &str,
        method: &str,
        path: &str,
        body: Value,
    ) -> (u16, Value) {
        let answer = self.send(who, service, method, path, &[], &body);
        (answer.status, answer.body)
    }

    /// Boots routers in the project `routers`.
    pub fn seed(&self, count: usize) -> Vec<Router> {
        self.seed_as("routers", count)
    }

    pub fn seed_as(&self, who: &str, count: usize) -> Vec<Router> {
        if let Some(simulator) = &self.simulator {
            let routers = simulator.control(&format!("routers?user={who}&count={count}"));
            return serde_json::from_value(routers).unwrap();
        }
        let networks = self.networks(who);
        let boot = |_| self.boot(who, self.fresh_name(), &networks);
        let routers: Vec<_> = (0..count).map(boot).collect();
        for router in &routers {
            self.wait_status(&router.server_id, "ACTIVE");
        }
        routers
    }

    /// The names and ids of a project's three networks, which are made if they are missing.
    fn networks(&self, who: &str) -> [(&'static str, Value); 3] {
        static MAKING: Mutex<()> = Mutex::new(());
        let _alone = MAKING.lock();
        let project = self.login(who, self.password(who)).body["token"]["project"]["id"].take();
        let call =
            |method, path: &str, body| success(self.call(who, "network", method, path, body));
        [("mgmt", 16), ("external", 17), ("internal", 18)].map(|(name, byte)| {
            let path = format!("/v2.0/networks?name={name}&project_id={}", text(&project));
            let mut id = call("GET", &path, Value::Null)["networks"][0]["id"].clone();
            if id.is_null() {
                let network = json!({"network": {"name": name}});
                id = call("POST", "/v2.0/networks", network)["network"]["id"].take();
                let subnet = json!({
                    "name": name, "network_id": id, "cidr": format!("10.{byte}.0.0/16"),
                    "ip_version": 4, "enable_dhcp": false,
                });
                call("POST", "/v2.0/subnets", json!({"subnet": subnet}));
            }
            (name, id)
        })
    }

    fn boot(&self, who: &str, name: String, networks: &[(&str, Value); 3]) -> Router {
        let post = |service, path, body| success(self.call(who, service, "POST", path, body));
        let wanted = networks.each_ref().map(|(network, id)| {
            let name = format!("{name}-{network}");
            json!({"name": name, "network_id": id, "port_security_enabled": false})
        });
        let made = post("network", "/v2.0/ports", json!({"ports": wanted}))["ports"].take();
        let [management, ports @ ..]: [Port; 3] = serde_json::from_value(made).unwrap();
        let (image, flavor) = self.image_and_flavor();
        let server = json!({"server": {
            "name": name, "tags": ["router"], "networks": [{"port": management.id}],
            "flavorRef": flavor, "imageRef": image,
        }});
        let server_id = text(&post("compute", "/servers", server)["server"]["id"]).into();
        Router { name, server_id, management, ports }
    }

    /// The ids from which routers are booted.
    pub fn image_and_flavor(&self) -> (String, String) {
        if !real() {
            return ("router".into(), "tiny".into());
        }
        let known = read_json(&self.state.join("resources.json"));
        (text(&known["image_id"]).into(), text(&known["flavor_id"]).into())
    }

    /// A call by the admin that must succeed.
    #[track_caller]
    pub fn admin(&self, service: &str, method: &str, path: &str, body: Value) -> Value {
        success(self.call("admin", service, method, path, body))
    }

    /// The port as an admin sees it.
    pub fn port(&self, id: &str) -> Value {
        self.admin("network", "GET", &format!("/v2.0/ports/{id}"), Value::Null)["port"].take()
    }

    /// The server as an admin sees it.
    pub fn server(&self, id: &str) -> Value {
        self.admin("compute", "GET", &format!("/servers/{id}"), Value::Null)["server"].take()
    }

    /// Waits until the server has `status` and no task.
    #[track_caller]
    pub fn wait_status(&self, id: &str, status: &str) -> Value {
        let there = |it: &Value| it["status"] == status && it["OS-EXT-STS:task_state"].is_null();
        wait_for(&format!("server {id} to be {status}"), || Some(self.server(id)).filter(there))
    }

    /// Makes `step` (`attach`, `detach` or `reboot`) `fail`, do nothing (`ignore`) or take some
    /// seconds. `None` ends the fault.
    pub fn set_fault(&self, server: &str, step: &str, fault: Option<&str>) {
        let body = json!({"metadata": {format!("lab:{step}"): fault.unwrap_or("")}});
        self.admin("compute", "POST", &format!("/servers/{server}/metadata"), body);
    }

    /// Makes the port fail to bind. Ending that is an update, so a failed binding is tried again.
    pub fn set_nobind(&self, port: &str, nobind: bool) {
        let body = json!({"port": {"description": if nobind { "lab:nobind" } else { "" }}});
        self.admin("network", "PUT", &format!("/v2.0/ports/{port}"), body);
    }

    fn guest_file(&self, server: &str) -> PathBuf {
        self.state.join(format!("guests/{server}.json"))
    }

    pub fn guest(&self, server: &str) -> Guest {
        let guest = read_json(&self.guest_file(server));
        let nics = guest["nics"].as_object().unwrap();
        let mut macs: Vec<_> = nics.values().map(|mac| text(mac).to_owned()).collect();
        macs.sort();
        Guest { boots: guest["boots"].as_u64().unwrap(), macs }
    }

    /// An argv that, with `{server_id}` filled in, prints `{"boots": N, "nics": {PORT: MAC}}`.
    pub fn guest_command(&self) -> Vec<String> {
        vec!["cat".into(), self.guest_file("{server_id}").display().to_string()]
    }

    /// `verb` is `stop` or `start`. A test that stops the host needs `exclusive` in its name.
    pub fn compute(&self, verb: &str) {
        self.compute_stopped.store(verb == "stop", Ordering::Relaxed);
        match &self.simulator {
            Some(simulator) => drop(simulator.control(&format!("compute/{verb}"))),
            None => run(&mut lab_compute(verb)),
        }
    }
}

fn lab_compute(verb: &str) -> Command {
    let mut command = Command::new(lab_script("cloud"));
    command.args(["compute", verb]).env("LAB_DIR", lab_dir());
    command
}

impl Drop for Cloud {
    fn drop(&mut self) {
        if real() && *self.compute_stopped.get_mut() {
            let _ = lab_compute("start").output();
        }
        // Every server that stays makes the sweeps of later tests slower.
        if real() && !std::thread::panicking() {
            let path = format!("/servers?all_tenants=1&name={}", self.prefix);
            let ours = self.admin("compute", "GET", &path, Value::Null);
            for server in ours["servers"].as_array().unwrap() {
                let path = format!("/servers/{}", text(&server["id"]));
                self.call("admin", "compute", "DELETE", &path, Value::Null);
            }
        }
    }
}
