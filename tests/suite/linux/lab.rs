//! Real Nova, Neutron, libvirt and Linux guests: `tests/lab/guests`. Each test starts a lab of its
//! own, unless `POINTSMAN_GUESTS_DIR` is the `LAB_DIR` of a running one.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Host, eventually};
use crate::support::{Cloud, lab_script, text};

pub struct Lab {
    /// Runs the lab's script.
    pub script: Host,
    pub cloud: Cloud,
    /// It opens every guest.
    pub ssh_key: PathBuf,
    /// Set if the test has started the lab.
    own: Option<TempDir>,
}

/// A VM with a management port alone.
pub struct Guest {
    pub name: String,
    pub server: String,
    /// On the management network.
    pub address: String,
    pub shell: Host,
}

impl Guest {
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell.run(&[script])
    }

    pub fn boot_id(&self) -> String {
        self.sh("cat /proc/sys/kernel/random/boot_id")
    }
}

impl Lab {
    pub fn start() -> Self {
        let running = std::env::var_os("POINTSMAN_GUESTS_DIR").map(PathBuf::from);
        let own = running.is_none().then(|| TempDir::with_prefix("pointsman-guests-").unwrap());
        let dir = running.unwrap_or_else(|| own.as_ref().unwrap().path().into());
        let script =
            Host(vec!["env".into(), format!("LAB_DIR={}", dir.display()), lab_script("guests")]);
        script.run(&["up"]);
        Self {
            script,
            ssh_key: dir.join("guests/etc/ssh_key"),
            cloud: Cloud::of_lab(dir.join("guests")),
            own,
        }
    }

    pub fn within(&self, words: &[&str]) -> Host {
        Host(self.script.0.iter().cloned().chain(words.iter().map(|&word| word.into())).collect())
    }

    /// `kind` is empty for the bare guest.
    pub fn boot(&self, kind: &[&str]) -> Guest {
        let seeded: Value =
            serde_json::from_str(&self.script.run(&[&["seed", "1"], kind].concat())).unwrap();
        let router = &seeded["routers"][0];
        let address = text(&router["management_port"]["ip"]);
        let guest = Guest {
            name: text(&router["name"]).into(),
            server: text(&router["server_id"]).into(),
            address: address.into(),
            shell: self.within(&["exec", address]),
        };
        guest.sh("rm -f /usr/local/bin/apply-router-config /usr/bin/jq");
        guest
    }

    /// Makes the port NAME-ROLE, as the README's router has it, and returns its id.
    pub fn port(&self, guest: &Guest, role: &str, network: &str, address: &str) -> String {
        let fields = json!({
            "name": format!("{}-{role}", guest.name), "network_id": network,
            "fixed_ips": [{"ip_address": address}], "port_security_enabled": role == "wan",
        });
        self.create("port", fields)
    }

    pub fn detach(&self, guest: &Guest, port: &str) {
        let path = format!("/servers/{}/os-interface/{port}", guest.server);
        self.cloud.admin("compute", "DELETE", &path, Value::Null);
        eventually("the detach", || self.cloud.port(port)["device_id"] == "");
    }

    /// Makes a Neutron resource in the routers' project, and returns its id.
    pub fn create(&self, kind: &str, mut fields: Value) -> String {
        let login = self.cloud.login("routers", self.cloud.password("routers"));
        fields["project_id"] = login.body["token"]["project"]["id"].clone();
        let path = format!("/v2.0/{kind}s");
        text(&self.cloud.admin("network", "POST", &path, json!({kind: fields}))[kind]["id"]).into()
    }

    pub fn edit(&self, kind: &str, id: &str, fields: Value) {
        self.cloud.admin("network", "PUT", &format!("/v2.0/{kind}s/{id}"), json!({kind: fields}));
    }

    /// The ids of a new network and of its subnets, whose gateways end in 1.
    pub fn network(&self, fields: Value, prefixes: &[&str]) -> (String, Vec<String>) {
        let network = self.create("network", fields);
        let subnet = |prefix: &&str| {
            let (version, length) = if prefix.contains(':') { (6, 64) } else { (4, 24) };
            let fields = json!({
                "network_id": network, "cidr": format!("{prefix}0/{length}"), "ip_version": version,
                "gateway_ip": format!("{prefix}1"), "enable_dhcp": false,
            });
            self.create("subnet", fields)
        };
        let subnets = prefixes.iter().map(subnet).collect();
        (network, subnets)
    }

    /// A new host on the network, with its addresses, IPv4 first.
    pub fn host(&self, network: &str) -> (Host, Vec<String>) {
        let name = format!("h{network:.8}");
        let printed = self.script.run(&["host", "add", &name, network]);
        let mut addresses: Vec<String> = printed.lines().map(Into::into).collect();
        addresses.sort_by_key(|address| address.contains(':'));
        (self.within(&["host", "run", &name]), addresses)
    }

    /// The README's configuration, with `login` in place of the line that names the key.
    pub fn readme(&self, guest: &Guest, login: &str) -> String {
        let blocks = include_str!("../../../README.md").split("```toml\n");
        let mut blocks = blocks.map(|block| block.split("```").next().unwrap());
        let block = blocks.find(|block| block.contains("driver = \"linux\"")).unwrap();
        let key = block.lines().find(|line| line.starts_with("key =")).unwrap();
        let routers = block[block.find("[routers]").unwrap()..]
            .replace(key, login)
            .replace("\"prod\"", "\"routers\"")
            .replace("edge-1", &guest.name);
        format!("clouds_file = {:?}\n{routers}", self.cloud.clouds_yaml())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.own.is_some() {
            let _ = self.script.command(&["down"]).output();
        }
    }
}

pub fn external() -> Value {
    json!({"name": "wan", "router:external": true, "shared": true, "mtu": 1400})
}

/// Has `host` answer for the WAN's gateway, without ever sending from that address.
pub fn stand_in_for_gateway(host: &Host, address: &str) {
    let add = ["ip", "address", "add", address, "dev", "eth0"];
    let for_ipv6: &[&str] =
        if address.contains(':') { &["nodad", "preferred_lft", "0"] } else { &[] };
    host.run(&[&add, for_ipv6].concat());
}
