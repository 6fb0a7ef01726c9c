//! Nova's API.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use serde_json::{Value, json};

use super::Settings;
use super::call::{Call, Outcome, Reply, stamp, tagged, text, texts};
use super::compute::{Action, Compute, Server, Work};
use super::keystone::User;
use super::neutron::Port;
use crate::time::Time;

const NEWEST: u32 = 104;

fn error(status: u16, message: impl Into<String>) -> Reply {
    let kind = match status {
        400 => "badRequest",
        403 => "forbidden",
        404 => "itemNotFound",
        409 => "conflictingRequest",
        _ => "computeFault",
    };
    Reply::new(status, json!({kind: {"code": status, "message": message.into()}}))
}

fn unexpected(class: &str) -> Reply {
    error(500, format!("Unexpected API Error. Please contact the administrator\n<class '{class}'>"))
}

fn no_such_path() -> Reply {
    error(404, "The resource could not be found.")
}

pub fn handle(
    compute: &mut Compute,
    settings: &Settings,
    call: &Call,
    user: Result<User, Reply>,
    path: &[&str],
) -> Outcome {
    let version = json!({
        "id": "v2.1", "status": "CURRENT", "min_version": "2.1", "version": format!("2.{NEWEST}"),
        "links": [{"rel": "self", "href": call.url("/compute/v2.1/")}],
    });
    let path = match path {
        [] => return Reply::ok(json!({"versions": [version]})),
        ["v2.1"] => return Reply::ok(json!({"version": version})),
        ["v2.1", "servers", path @ ..] | ["v2.1", _, "servers", path @ ..] => path,
        ["v2.1", rest @ ..] => return user.and_then(|_| catalogue(rest)),
        _ => return Err(no_such_path()),
    };
    let (user, asked) = (user?, call.version("compute").unwrap_or("2.1"));
    let Some(Ok(minor @ 1..=NEWEST)) = asked.strip_prefix("2.").map(str::parse) else {
        return Err(error(406, format!("Version {asked} is not supported by the API.")));
    };
    let mut api = Api { compute, settings, call, user, minor };
    match (call.method, path) {
        ("GET", [] | ["detail"]) => api.list(!path.is_empty()),
        ("POST", []) => api.create(),
        (_, [id, rest @ ..]) => api.server(id, rest),
        _ => Err(no_such_path()),
    }
}

/// What servers are made from: one image and one flavor, each with its name for an id.
fn catalogue(path: &[&str]) -> Outcome {
    let one = |id| json!({"id": id, "name": id});
    match path {
        ["images"] => Reply::ok(json!({"images": [one("router")]})),
        ["flavors"] => Reply::ok(json!({"flavors": [one("tiny")]})),
        ["images", "router"] => Reply::ok(json!({"image": {
            "id": "router", "name": "router", "status": "ACTIVE", "minRam": 0, "minDisk": 0,
        }})),
        ["flavors", "tiny"] => Reply::ok(json!({"flavor": one("tiny")})),
        _ => Err(no_such_path()),
    }
}

struct Api<'a> {
    compute: &'a mut Compute,
    settings: &'a Settings,
    call: &'a Call<'a>,
    user: User,
    minor: u32,
}

impl Api<'_> {
    fn server(&mut self, id: &str, rest: &[&str]) -> Outcome {
        let (method, body) = (self.call.method, &self.call.body);
        // The action log outlives its server.
        let any_state = rest.first() == Some(&"os-instance-actions") && self.minor >= 21;
        let server = (self.compute.servers.get_mut(id))
            .filter(|it| self.user.sees(it.owner) && (any_state || it.vm_state != "deleted"))
            .ok_or_else(|| error(404, format!("Instance {id} could not be found.")))?;
        match (method, rest) {
            ("GET", []) => Reply::ok(json!({"server": self.show(&self.compute.servers[id])})),
            ("DELETE", []) => {
                self.unlocked(id)?;
                self.submit(id, Work::Delete);
                Ok(Reply::empty(204))
            }
            ("POST", ["action"]) => self.act(id),
            ("GET", ["os-interface"]) => {
                let ports = self.compute.neutron.held_by(id).map(|port| self.attachment(port));
                Reply::ok(json!({"interfaceAttachments": ports.collect::<Value>()}))
            }
            ("POST", ["os-interface"]) => self.attach(id),
            ("DELETE", ["os-interface", port]) => {
                self.allowed(id, "detach_interface", &["active", "stopped"], &[])?;
                self.submit(id, Work::Detach((*port).into()));
                Ok(Reply::empty(202))
            }
            ("GET", ["os-instance-actions"]) => {
                let actions = server.actions.iter().map(|it| show_action(server, it, false));
                Reply::ok(json!({"instanceActions": actions.collect::<Value>()}))
            }
            ("GET", ["os-instance-actions", request]) => {
                let action = server.actions.iter().find(|action| action.request == *request);
                let action =
                    action.ok_or_else(|| error(404, format!("Action {request} not found")))?;
                let events = self.minor >= 51 || self.user.is_admin();
                Reply::ok(json!({"instanceAction": show_action(server, action, events)}))
            }
            (_, ["metadata", key @ ..]) if method != "GET" => {
                self.allowed(id, "update metadata", &["active", "stopped"], &[])?;
                let server = self.compute.servers.get_mut(id).ok_or_else(no_such_path)?;
                server.updated = self.call.now;
                edit_metadata(&mut server.metadata, method, key, body)
            }
            ("GET", ["metadata"]) => Reply::ok(json!({"metadata": server.metadata})),
            ("GET" | "PUT", ["tags"]) => {
                if method == "PUT" {
                    server.tags = texts(&body["tags"]);
                }
                Reply::ok(json!({"tags": server.tags}))
            }
            ("PUT", ["tags", tag]) => {
                Ok(Reply::empty(if server.tags.insert((*tag).into()) { 201 } else { 204 }))
            }
            ("DELETE", ["tags", tag]) if server.tags.contains(*tag) => {
                server.tags.remove(*tag);
                Ok(Reply::empty(204))
            }
            _ => Err(no_such_path()),
        }
    }

    fn submit(&mut self, id: &str, work: Work) -> Time {
        self.compute.submit(id, self.user, &self.call.id, work, self.call.now)
    }

    fn unlocked(&self, id: &str) -> Result<(), Reply> {
        let locked = self.compute.servers[id].locked && !self.user.is_admin();
        if locked { Err(error(409, format!("Instance {id} is locked"))) } else { Ok(()) }
    }

    /// Requires one of `states`, and either no task or one of `tasks`.
    fn allowed(&self, id: &str, verb: &str, states: &[&str], tasks: &[&str]) -> Result<(), Reply> {
        self.unlocked(id)?;
        let obstacle = match self.compute.servers[id] {
            Server { vm_state, .. } if !states.contains(&vm_state) => {
                format!("vm_state {vm_state}")
            }
            Server { task: Some(task), .. } if !tasks.contains(&task) => {
                format!("task_state {task}")
            }
            _ => return Ok(()),
        };
        Err(error(409, format!("Cannot '{verb}' instance {id} while it is in {obstacle}")))
    }

    fn reach_host(&self) -> Result<(), Reply> {
        let timeout = unexpected("oslo_messaging.exceptions.MessagingTimeout");
        self.compute.down_since.map_or(Ok(()), |_| Err(timeout.after(self.settings.rpc_timeout)))
    }

    fn show(&self, server: &Server) -> Value {
        let neutron = &self.compute.neutron;
        let mut addresses = BTreeMap::<_, Vec<_>>::new();
        for port in server.ports.keys().filter_map(|id| neutron.ports.get(id)) {
            addresses.entry(neutron.networks[port.network].name).or_default().push(json!({
                "version": 4, "addr": port.ip,
                "OS-EXT-IPS:type": "fixed", "OS-EXT-IPS-MAC:mac_addr": port.mac,
            }));
        }
        let flavor = if self.minor < 47 { "id" } else { "original_name" };
        let mut shown = json!({
            "id": server.id, "name": server.name, "status": status(server),
            "tenant_id": server.owner.project, "user_id": server.owner.id,
            "created": server.created.to_string(), "updated": server.updated.to_string(),
            "image": {"id": server.image}, "flavor": {flavor: server.flavor},
            "addresses": addresses, "metadata": server.metadata, "tags": server.tags,
            "locked": server.locked, "hostId": "5eed", "key_name": null, "config_drive": "",
            "OS-EXT-AZ:availability_zone": "nova", "OS-EXT-STS:vm_state": server.vm_state,
            "OS-EXT-STS:task_state": server.task,
            "OS-SRV-USG:launched_at": server.guest.as_ref().map(|_| server.created.to_string()),
            "OS-EXT-STS:power_state": if server.vm_state == "active" { 1 } else { 4 },
        });
        if let Some(message) = &server.fault {
            shown["fault"] = json!({"code": 500, "message": message});
        }
        if self.user.is_admin() {
            let down = self.compute.known_down(self.call.now);
            shown["host_status"] = json!(if down { "UNKNOWN" } else { "UP" });
            shown["OS-EXT-SRV-ATTR:host"] = json!("lab");
            shown["OS-EXT-SRV-ATTR:user_data"] = server.user_data.clone();
        }
        shown
    }

    fn list(&self, detail: bool) -> Outcome {
        let (call, servers) = (self.call, &self.compute.servers);
        let everyone = call.param("all_tenants").is_some();
        if everyone && !self.user.is_admin() {
            return Err(error(403, "Policy doesn't allow all_tenants to be performed."));
        }
        let project = if everyone { call.param("project_id") } else { Some(self.user.project) };
        let since = call.param("changes-since").map(str::parse::<Time>).transpose();
        let since = since.map_err(|why| error(400, why))?;
        let limit = call.param("limit").and_then(|limit| limit.parse().ok()).filter(|&n| n > 0);
        let limit = limit.unwrap_or(usize::MAX).min(self.settings.max_limit);
        let marker = call.param("marker");
        if let Some(marker) = marker.filter(|&marker| !servers.contains_key(marker)) {
            return Err(error(400, format!("marker [{marker}] not found")));
        }
        let passes = |server: &&Server| {
            project.is_none_or(|project| project == server.owner.project)
                && since.map_or(server.vm_state != "deleted", |since| server.updated >= since)
                && call.param("name").is_none_or(|pattern| matches(pattern, &server.name))
                && call.param("status").is_none_or(|wanted| wanted == status(server))
                && (self.minor < 26 || tagged(call, &server.tags))
        };
        let rest = servers.range::<str, _>((marker.map_or(Unbounded, Excluded), Unbounded));
        let page: Vec<_> = rest.map(|server| server.1).filter(passes).take(limit).collect();
        let show = |server: &&Server| {
            if detail { self.show(server) } else { json!({"id": server.id, "name": server.name}) }
        };
        let mut body = json!({});
        body["servers"] = page.iter().map(show).collect();
        if let Some(last) = page.last().filter(|_| page.len() == limit) {
            body["servers_links"] = call.next_links(&last.id);
        }
        Reply::ok(body)
    }

    /// Requires a port that `owner` may plug. `missing` is the status if there is no such port.
    fn free_port(&self, id: &str, owner: User, missing: u16) -> Result<&Port, Reply> {
        let in_use = if self.settings.in_use_is_400 { 400 } else { 409 };
        match self.compute.neutron.ports.get(id).filter(|port| self.user.sees(port.owner)) {
            None => Err(error(missing, format!("Port id {id} could not be found."))),
            Some(port) if port.owner != owner => {
                Err(error(400, format!("Port {id} not usable for instance.")))
            }
            Some(port) if port.device_id.is_empty() => Ok(port),
            Some(_) => Err(error(in_use, format!("Port {id} is still in use."))),
        }
    }

    fn create(&mut self) -> Outcome {
        let given = &self.call.body["server"];
        let required = ["name", "flavorRef", "imageRef"];
        if let Some(key) = required.into_iter().find(|&key| text(&given[key]).is_empty()) {
            return Err(error(400, format!("'{key}' is a required property")));
        }
        let mut ports = Vec::new();
        for network in given["networks"].as_array().into_iter().flatten() {
            ports.push(self.free_port(text(&network["port"]), self.user, 400)?.id.clone());
        }
        let id = self.compute.create(self.user, given, self.call.now);
        self.submit(&id, Work::Spawn(ports));
        Ok(Reply::new(202, json!({"server": {"id": id, "adminPass": "simulated-admin-pass"}})))
    }

    fn attachment(&self, port: &Port) -> Value {
        let field = |name| self.compute.neutron.field(port, name);
        json!({
            "port_id": port.id, "net_id": field("network_id"), "mac_addr": port.mac,
            "port_state": field("status"), "fixed_ips": field("fixed_ips"),
        })
    }

    /// The port is taken at once. The answer, and the guest's NIC, come when the host is done.
    fn attach(&mut self, id: &str) -> Outcome {
        let (port, now) = (text(&self.call.body["interfaceAttachment"]["port_id"]), self.call.now);
        self.allowed(id, "attach_interface", &["active", "stopped"], &[])?;
        self.reach_host()?;
        let (outcome, taken) = match self.take_port(id, port) {
            Ok(()) if self.compute.servers[id].lab("attach") == "fail" => {
                (error(500, format!("Failed to attach network adapter device to {id}")), true)
            }
            Ok(()) => {
                let attachment = self.attachment(&self.compute.neutron.ports[port]);
                (Reply::new(200, json!({"interfaceAttachment": attachment})), true)
            }
            Err(refusal) => (refusal, false),
        };
        let done = self.submit(id, Work::Attach(taken.then(|| port.into())));
        Ok(outcome.after(done - now))
    }

    fn take_port(&mut self, id: &str, port: &str) -> Result<(), Reply> {
        let plugged = self.free_port(port, self.compute.servers[id].owner, 404)?.plugged;
        let bound = self.compute.neutron.claim(port, id, self.call.now);
        if plugged {
            return Err(unexpected("nova.exception_Remote.VirtualInterfaceCreateException_Remote"));
        }
        // After a failed binding Nova keeps the port, but forgets that it was the user's.
        let server = self.compute.servers.get_mut(id).ok_or_else(no_such_path)?;
        server.ports.insert(port.into(), bound);
        if bound {
            Ok(())
        } else {
            Err(unexpected("nova.exception_Remote.PortBindingFailed_Remote"))
        }
    }

    fn act(&mut self, id: &str) -> Outcome {
        let action = self.call.body.as_object().and_then(|body| body.iter().next());
        let (name, given) = action.ok_or_else(|| error(400, "Malformed request body"))?;
        let booted = self.compute.servers[id].guest.is_some();
        let (verb, states, tasks, work): (_, &[_], &[_], _) = match name.as_str() {
            "reboot" if booted && text(&given["type"]).eq_ignore_ascii_case("hard") => {
                let (states, tasks) =
                    (&["active", "stopped", "error"], &["rebooting", "rebooting_hard"]);
                ("reboot", states, tasks, Work::Reboot { hard: true })
            }
            "reboot" => ("reboot", &["active"], &[], Work::Reboot { hard: false }),
            "rebuild" => return self.rebuild(id, given),
            "os-stop" => ("stop", &["active", "error"], &[], Work::Stop),
            "os-start" => ("start", &["stopped"], &[], Work::Start),
            "lock" | "unlock" => {
                let server = self.compute.servers.get_mut(id).ok_or_else(no_such_path)?;
                (server.locked, server.updated) = (name == "lock", self.call.now);
                return Ok(Reply::empty(202));
            }
            "os-getConsoleOutput" if booted => {
                self.reach_host()?;
                return Reply::ok(json!({"output": "FAKE CONSOLE OUTPUT\nANOTHER\nLAST LINE"}));
            }
            "os-getConsoleOutput" => return Err(error(409, format!("Instance {id} is not ready"))),
            _ => return Err(error(400, format!("There is no such action: {name}"))),
        };
        self.allowed(id, verb, states, tasks)?;
        self.submit(id, work);
        Ok(Reply::empty(202))
    }

    fn rebuild(&mut self, id: &str, given: &Value) -> Outcome {
        if given.get("user_data").is_some() && self.minor < 57 {
            return Err(error(400, "Additional properties are not allowed ('user_data')"));
        }
        self.allowed(id, "rebuild", &["active", "stopped", "error"], &[])?;
        let server = self.compute.servers.get_mut(id).ok_or_else(no_such_path)?;
        if server.guest.is_none() {
            let why = format!("Cannot 'rebuild' instance {id} while it is in launched_at None");
            return Err(error(409, why));
        }
        if given["imageRef"] != "router" {
            return Err(error(400, "Cannot find image for rebuild"));
        }
        if let Some(user_data) = given.get("user_data") {
            server.user_data = user_data.clone();
        }
        if let Some(metadata) = given["metadata"].as_object() {
            server.metadata = metadata.clone().into_iter().collect();
        }
        self.submit(id, Work::Rebuild);
        Ok(Reply::new(202, json!({"server": self.show(&self.compute.servers[id])})))
    }
}

fn status(server: &Server) -> &'static str {
    match (server.vm_state, server.task) {
        ("deleted", _) => "DELETED",
        (_, Some("rebooting")) => "REBOOT",
        (_, Some("rebooting_hard")) => "HARD_REBOOT",
        (_, Some("rebuilding")) => "REBUILD",
        ("building", _) => "BUILD",
        ("stopped", _) => "SHUTOFF",
        ("error", _) => "ERROR",
        _ => "ACTIVE",
    }
}

/// As much of a regular expression as a search by name needs: anchors, escapes and dots.
fn matches(pattern: &str, name: &str) -> bool {
    let (name, pattern) = (format!("^{name}$"), pattern.replace('\\', ""));
    let fits =
        |part: &[u8]| pattern.bytes().zip(part).all(|(want, it)| want == b'.' || want == *it);
    pattern.is_empty() || name.as_bytes().windows(pattern.len()).any(fits)
}

fn show_action(server: &Server, action: &Action, events: bool) -> Value {
    let stamp = |time| stamp(time, "%Y-%m-%dT%H:%M:%S%.6f");
    let result = action.ended.map(|(_, well)| if well { "Success" } else { "Error" });
    let mut shown = json!({
        "action": action.name, "instance_uuid": server.id, "request_id": action.request,
        "user_id": action.user.id, "project_id": action.user.project,
        "start_time": stamp(action.started), "message": result.filter(|&it| it == "Error"),
    });
    if events {
        shown["events"] = json!([{
            "event": format!("compute_{}", action.event), "start_time": stamp(action.started),
            "finish_time": action.ended.map(|ended| stamp(ended.0)), "result": result,
        }]);
    }
    shown
}

fn edit_metadata(
    all: &mut BTreeMap<String, Value>,
    method: &str,
    key: &[&str],
    body: &Value,
) -> Outcome {
    let given = |name| body[name].as_object().cloned().into_iter().flatten();
    match (method, key) {
        ("POST", []) => all.extend(given("metadata")),
        ("PUT", []) => *all = given("metadata").collect(),
        ("PUT", [_]) => {
            all.extend(given("meta"));
            return Reply::ok(body.clone());
        }
        ("DELETE", [key]) => {
            let missing = || error(404, "Metadata item was not found");
            return all.remove(*key).map(|_| Reply::empty(204)).ok_or_else(missing);
        }
        _ => return Err(no_such_path()),
    }
    Reply::ok(json!({"metadata": all}))
}
