//! Neutron: ports and their binding, on three fixed networks for each project.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use serde_json::{Value, json};

use super::call::{Call, Ids, Outcome, Reply, tagged, text, texts};
use super::keystone::{USERS, User};
use crate::time::Time;

const NETWORKS: [&str; 3] = ["mgmt", "external", "internal"];
const PORT_FIELDS: &str = "id,name,description,network_id,project_id,tenant_id,mac_address,status,\
    admin_state_up,device_id,device_owner,fixed_ips,tags,revision_number,created_at,updated_at";
/// Query keys that do not name a field to compare.
const NOT_FILTERS: [&str; 6] = ["fields", "limit", "marker", "tags", "tags-any", "not-tags"];

/// A network and its one subnet.
pub struct Network {
    pub id: String,
    pub name: &'static str,
    pub owner: User,
    subnet: String,
    /// The first two bytes of its addresses.
    prefix: String,
    ports_made: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Binding {
    None,
    Failed,
    Bound,
}

pub struct Port {
    pub id: String,
    pub name: String,
    pub owner: User,
    /// An index into [`Neutron::networks`].
    pub network: usize,
    pub mac: String,
    pub ip: String,
    pub device_id: String,
    pub binding: Binding,
    /// Whether Nova holds a record of having plugged it. No update in Neutron clears that.
    pub plugged: bool,
    device_owner: String,
    pub description: String,
    enabled: bool,
    tags: BTreeSet<String>,
    revision: u64,
    created: Time,
    updated: Time,
}

impl Port {
    fn bind(&mut self) {
        let fails = self.description == "lab:nobind";
        self.binding = if fails { Binding::Failed } else { Binding::Bound };
    }

    pub fn update(&mut self, given: &Value) {
        for (name, field) in [
            ("name", &mut self.name),
            ("description", &mut self.description),
            ("device_id", &mut self.device_id),
            ("device_owner", &mut self.device_owner),
        ] {
            if let Some(value) = given[name].as_str() {
                value.clone_into(field);
            }
        }
        self.enabled = given["admin_state_up"].as_bool().unwrap_or(self.enabled);
        if self.binding == Binding::Failed {
            self.bind();
        }
    }
}

pub struct Neutron {
    pub networks: Vec<Network>,
    pub ports: BTreeMap<String, Port>,
    /// Pairs of device and port.
    by_device: BTreeSet<(String, String)>,
    /// Pairs of device and port that Nova has yet to hear were deleted.
    pub deleted: Vec<(String, String)>,
    ports_made: u32,
    ids: Ids,
}

fn error(status: u16, kind: &str, message: String) -> Reply {
    Reply::new(status, json!({"NeutronError": {"type": kind, "message": message, "detail": ""}}))
}

fn missing(kind: &str, id: &str) -> Reply {
    error(404, &format!("{kind}NotFound"), format!("{kind} {id} could not be found."))
}

/// The call's filters: for each field, the values of which it must have one.
fn filters<'a>(call: &'a Call) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
    let mut filters = BTreeMap::<_, BTreeSet<_>>::new();
    for (key, value) in call.query.iter().filter(|pair| !NOT_FILTERS.contains(&&*pair.0)) {
        filters.entry(key.as_str()).or_default().insert(value.as_str());
    }
    filters
}

fn among(values: &BTreeSet<&str>, value: &Value) -> bool {
    match value {
        Value::String(text) => values.contains(text.as_str()),
        other => values.iter().any(|text| text.eq_ignore_ascii_case(&other.to_string())),
    }
}

impl Neutron {
    pub fn new(mut ids: Ids) -> Self {
        let mut networks = Vec::new();
        for owner in USERS {
            for (name, byte) in NETWORKS.into_iter().zip(16..) {
                let (id, subnet, prefix) = (ids.uuid(), ids.uuid(), format!("10.{byte}"));
                networks.push(Network { id, name, owner, subnet, prefix, ports_made: 0 });
            }
        }
        let (ports, by_device, deleted) = Default::default();
        Self { networks, ports, by_device, deleted, ports_made: 0, ids }
    }

    /// Returns the new port's id.
    pub fn create(&mut self, owner: User, given: &Value, now: Time) -> Result<String, Reply> {
        let wanted = text(&given["network_id"]);
        let network = self.networks.iter().position(|n| n.id == wanted && owner.sees(n.owner));
        let network = network.ok_or_else(|| missing("Network", wanted))?;
        let Network { prefix, ports_made, .. } = &mut self.networks[network];
        let full = || error(409, "IpAddressGenerationFailure", "No more IP addresses.".into());
        let [high, low] = ports_made.checked_add(2).ok_or_else(full)?.to_be_bytes();
        *ports_made += 1;
        self.ports_made += 1;
        let [_, a, b, c] = self.ports_made.to_be_bytes();
        let mac = given["mac_address"].as_str().map(str::to_lowercase);
        let id = self.ids.uuid();
        let port = Port {
            id: id.clone(),
            name: String::new(),
            owner,
            network,
            mac: mac.unwrap_or_else(|| format!("fa:16:3e:{a:02x}:{b:02x}:{c:02x}")),
            ip: given["fixed_ips"][0]["ip_address"]
                .as_str()
                .map_or(format!("{prefix}.{high}.{low}"), Into::into),
            device_id: String::new(),
            binding: Binding::None,
            plugged: false,
            device_owner: String::new(),
            description: String::new(),
            enabled: true,
            tags: texts(&given["tags"]),
            revision: 0,
            created: now,
            updated: now,
        };
        self.ports.insert(id.clone(), port);
        self.edit(&id, now, |port| port.update(given));
        Ok(id)
    }

    /// Changes a port, if it exists, and raises its revision.
    pub fn edit(&mut self, id: &str, now: Time, change: impl FnOnce(&mut Port)) {
        let Some(port) = self.ports.get_mut(id) else { return };
        self.by_device.remove(&(port.device_id.clone(), id.into()));
        change(port);
        (port.revision, port.updated) = (port.revision + 1, now);
        self.by_device.insert((port.device_id.clone(), id.into()));
    }

    pub fn remove(&mut self, id: &str) {
        if let Some(Port { device_id, id, .. }) = self.ports.remove(id) {
            self.deleted.extend(self.by_device.take(&(device_id, id)));
        }
    }

    /// Gives a port to a server, and says whether it bound. It is the server's either way.
    pub fn claim(&mut self, id: &str, server: &str, now: Time) -> bool {
        self.edit(id, now, |port| {
            (port.device_id, port.device_owner) = (server.into(), "compute:nova".into());
            if port.binding != Binding::Bound {
                port.bind();
            }
        });
        self.is_bound(id)
    }

    pub fn release(&mut self, id: &str, now: Time) {
        self.edit(id, now, |port| {
            (port.device_id, port.device_owner) = Default::default();
            (port.binding, port.plugged) = (Binding::None, false);
        });
    }

    pub fn is_bound(&self, id: &str) -> bool {
        self.ports.get(id).is_some_and(|port| port.binding == Binding::Bound)
    }

    /// The ports that name `device`.
    pub fn held_by(&self, device: &str) -> impl Iterator<Item = &Port> {
        let pairs = self.by_device.range((device.to_owned(), String::new())..);
        pairs.take_while(move |pair| pair.0 == device).filter_map(|pair| self.ports.get(&pair.1))
    }

    pub fn field(&self, port: &Port, name: &str) -> Option<Value> {
        let network = &self.networks[port.network];
        Some(match name {
            "id" => json!(port.id),
            "name" => json!(port.name),
            "description" => json!(port.description),
            "network_id" => json!(network.id),
            "project_id" | "tenant_id" => json!(port.owner.project),
            "mac_address" => json!(port.mac),
            "status" => json!(if port.binding == Binding::Bound { "ACTIVE" } else { "DOWN" }),
            "admin_state_up" => json!(port.enabled),
            "device_id" => json!(port.device_id),
            "device_owner" => json!(port.device_owner),
            "fixed_ips" => json!([{"subnet_id": network.subnet, "ip_address": port.ip}]),
            "tags" => json!(port.tags),
            "revision_number" => json!(port.revision),
            "created_at" => json!(port.created.to_string()),
            "updated_at" => json!(port.updated.to_string()),
            _ => return None,
        })
    }

    fn show(&self, call: &Call, port: &Port) -> Value {
        let all = PORT_FIELDS.split(',').filter(|_| call.param("fields").is_none());
        let names = call.params("fields").chain(all);
        names.filter_map(|name| Some((name, self.field(port, name)?))).collect()
    }

    pub fn handle(&mut self, call: &Call, user: Result<User, Reply>, path: &[&str]) -> Outcome {
        if path.is_empty() {
            let links = json!([{"rel": "self", "href": call.url("/network/v2.0/")}]);
            let version = json!({"id": "v2.0", "status": "CURRENT", "links": links});
            return Reply::ok(json!({"versions": [version]}));
        }
        let user = user?;
        match (call.method, path) {
            ("GET", ["v2.0", "ports"]) => self.list(call, user),
            ("POST", ["v2.0", "ports"]) => {
                let id = self.create(user, &call.body["port"], call.now)?;
                Ok(Reply::new(201, json!({"port": self.show(call, &self.ports[&id])})))
            }
            (_, ["v2.0", "ports", id, rest @ ..]) => self.port(call, user, id, rest),
            ("GET", ["v2.0", kind @ ("networks" | "subnets")]) => {
                let filters = filters(call);
                let passes = |one: &Value| filters.iter().all(|(key, set)| among(set, &one[key]));
                Reply::ok(json!({*kind: self.fixed(kind, user).filter(passes).collect::<Value>()}))
            }
            ("GET", ["v2.0", kind @ ("networks" | "subnets"), id]) => {
                let name = if *kind == "networks" { "Network" } else { "Subnet" };
                let found = self.fixed(kind, user).find(|one| one["id"] == *id);
                Reply::ok(json!({name.to_lowercase(): found.ok_or_else(|| missing(name, id))?}))
            }
            ("GET", ["v2.0", kind @ ("routers" | "floatingips")]) => Reply::ok(json!({*kind: []})),
            _ => Err(Reply::empty(404)),
        }
    }

    /// The networks, or the subnets, that `user` sees.
    fn fixed(&self, kind: &str, user: User) -> impl Iterator<Item = Value> {
        self.networks.iter().filter(move |network| user.sees(network.owner)).map(move |network| {
            let Network { id, name, owner, subnet, prefix, .. } = network;
            if kind == "networks" {
                json!({
                    "id": id, "name": name, "project_id": owner.project, "status": "ACTIVE",
                    "mtu": 1500, "subnets": [subnet], "router:external": false, "tags": [],
                    "admin_state_up": true,
                })
            } else {
                json!({
                    "id": subnet, "name": name, "project_id": owner.project, "network_id": id,
                    "cidr": format!("{prefix}.0.0/16"), "gateway_ip": format!("{prefix}.0.1"),
                    "ip_version": 4, "enable_dhcp": false, "ipv6_address_mode": null,
                    "ipv6_ra_mode": null, "dns_nameservers": [], "host_routes": [], "tags": [],
                })
            }
        })
    }

    fn list(&self, call: &Call, user: User) -> Outcome {
        let filters = filters(call);
        if let Some(key) = filters.keys().find(|&&key| !PORT_FIELDS.split(',').any(|f| f == key)) {
            let message = format!("['{key}'] is invalid attribute for filtering");
            return Err(error(400, "HTTPBadRequest", message));
        }
        let limit = call.param("limit").and_then(|limit| limit.parse().ok()).filter(|&n| n > 0);
        let marker = call.param("marker").filter(|_| limit.is_some()).unwrap_or("");
        if !marker.is_empty() && !self.ports.contains_key(marker) {
            return Err(missing("Port", marker));
        }
        let candidates: Box<dyn Iterator<Item = &Port>> = if let Some(ids) = filters.get("id") {
            Box::new(ids.iter().filter_map(|&id| self.ports.get(id)))
        } else if let Some(devices) = filters.get("device_id") {
            let mut held: Vec<_> = devices.iter().flat_map(|id| self.held_by(id)).collect();
            held.sort_by_key(|&port| &port.id);
            Box::new(held.into_iter())
        } else {
            Box::new(self.ports.range::<str, _>((Excluded(marker), Unbounded)).map(|port| port.1))
        };
        let passes = |port: &&Port| {
            let has =
                |(key, set): (&&str, _)| self.field(port, key).is_some_and(|v| among(set, &v));
            *port.id > *marker
                && user.sees(port.owner)
                && filters.iter().all(has)
                && tagged(call, &port.tags)
        };
        let page: Vec<_> = candidates.filter(passes).take(limit.unwrap_or(usize::MAX)).collect();
        let mut body = json!({});
        body["ports"] = page.iter().map(|port| self.show(call, port)).collect();
        if let Some(last) = page.last().filter(|_| Some(page.len()) == limit) {
            body["ports_links"] = call.next_links(&last.id);
        }
        Reply::ok(body)
    }

    fn port(&mut self, call: &Call, user: User, id: &str, rest: &[&str]) -> Outcome {
        let port = self.ports.get(id).filter(|port| user.sees(port.owner));
        let port = port.ok_or_else(|| missing("Port", id))?;
        let wanted = call.header("if-match").and_then(|it| it.strip_prefix("revision_number="));
        if let Some(wanted) = wanted.filter(|&wanted| wanted != port.revision.to_string()) {
            let message =
                format!("Constrained to {wanted}, but current revision is {}", port.revision);
            return Err(error(412, "RevisionNumberConstraintFailed", message));
        }
        match (call.method, rest) {
            ("GET", []) => Reply::ok(json!({"port": self.show(call, port)})),
            ("PUT", []) => {
                self.edit(id, call.now, |port| port.update(&call.body["port"]));
                Reply::ok(json!({"port": self.show(call, &self.ports[id])}))
            }
            ("DELETE", []) if port.device_owner.starts_with("compute:") && !user.is_admin() => {
                let message = "rule:delete_port is disallowed by policy".into();
                Err(error(403, "PolicyNotAuthorized", message))
            }
            ("DELETE", []) => {
                self.remove(id);
                Ok(Reply::empty(204))
            }
            ("PUT", ["tags"]) => {
                self.edit(id, call.now, |port| port.tags = texts(&call.body["tags"]));
                Reply::ok(json!({"tags": self.ports[id].tags}))
            }
            ("PUT", ["tags", tag]) => {
                self.edit(id, call.now, |port| port.tags.extend([(*tag).to_owned()]));
                Ok(Reply::empty(201))
            }
            ("DELETE", ["tags", tag]) => {
                self.edit(id, call.now, |port| port.tags.retain(|kept| kept != tag));
                Ok(Reply::empty(204))
            }
            _ => Err(Reply::empty(404)),
        }
    }
}
