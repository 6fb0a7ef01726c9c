//! Ironic's API.

use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::Settings;
use super::access::{Access, Action};
use super::call::{Call, Outcome, Reply, text};
use super::conductor::{Conductor, NoFreeWorker, Node, transition, working};
use super::keystone::User;
use crate::time::Time;

/// How long Ironic retries a lock before it gives up.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const SUMMARY: &str = "uuid,name,instance_uuid,maintenance,power_state,provision_state";
const READ_ONLY: &str = "uuid,provision_state,target_provision_state,provision_updated_at,\
    reservation,last_error,power_state,target_power_state,fault,conductor,deploy_step,clean_step,\
    service_step,driver_internal_info,updated_at";
const WRITABLE: &str = "name,driver,driver_info,instance_info,instance_uuid,extra,properties,\
    maintenance,maintenance_reason,protected,retired,conductor_group,shard,resource_class,owner,\
    lessee,description,parent_node,automated_clean,deploy_interface,health,inspection_finished_at";

fn error(status: u16, message: impl Into<String>) -> Reply {
    let side = if status < 500 { "Client" } else { "Server" };
    let fault = json!({"faultcode": side, "faultstring": message.into(), "debuginfo": null});
    Reply::new(status, json!({"error_message": fault.to_string()}))
}

/// The web framework's own kind of error.
fn early_error(status: u16, title: &str, description: &str) -> Reply {
    let fault = json!({"code": status, "title": title, "description": description});
    Reply::new(status, json!({"error_message": fault.to_string()}))
}

impl From<NoFreeWorker> for Reply {
    fn from(_: NoFreeWorker) -> Self {
        error(503, "Requested action cannot be performed due to lack of free conductor workers.")
    }
}

pub fn handle(
    ironic: &mut Conductor,
    settings: &Settings,
    call: &Call,
    caller: Result<User, Reply>,
    path: &[&str],
) -> Outcome {
    let newest = settings.api;
    let version = json!({
        "id": "v1", "status": "CURRENT", "min_version": "1.1", "version": format!("1.{newest}"),
        "links": [{"href": call.url("/baremetal/v1/"), "rel": "self"}],
    });
    if let Some(login) = settings.http_basic.as_ref().filter(|_| path.len() > 1)
        && call.header("authorization") != Some(&format!("Basic {}", BASE64_STANDARD.encode(login)))
    {
        let body = json!({"error": {"message": "Incorrect username or password", "code": 401}});
        let challenge = "Basic realm=\"Baremetal API\"";
        return Err(Reply::new(401, body).header("www-authenticate", challenge));
    }
    let access = if settings.ironic_keystone && path.len() > 1 {
        Access::of(caller?, settings)
    } else {
        Access::Everything
    };
    let asked = call.version("baremetal").or(call.header("x-openstack-ironic-api-version"));
    let minor = match asked.unwrap_or("1.1") {
        "latest" => Some(newest),
        asked => asked.strip_prefix("1.").and_then(|minor| minor.parse().ok()),
    };
    let reply = match (path, minor) {
        ([], _) => Reply::new(200, json!({"default_version": version, "versions": [version]})),
        (_, Some(minor @ 1..)) if minor <= newest => {
            let outcome = match path {
                ["v1"] => Reply::ok(json!({"id": "v1", "version": version})),
                _ => Api { ironic, call, access, minor, newest, max_limit: settings.max_limit }
                    .route(path),
            };
            let reply = outcome.unwrap_or_else(|refusal| refusal);
            reply.header("x-openstack-ironic-api-version", format!("1.{minor}"))
        }
        _ => {
            let asked = asked.unwrap_or_default();
            let why =
                format!("Version {asked} was requested but is not supported by this service.");
            early_error(406, "Not Acceptable", &why)
        }
    };
    Ok(reply
        .header("x-openstack-ironic-api-minimum-version", "1.1")
        .header("x-openstack-ironic-api-maximum-version", format!("1.{newest}")))
}

struct Api<'a> {
    ironic: &'a mut Conductor,
    call: &'a Call<'a>,
    access: Access,
    minor: u32,
    /// It stands for the release.
    newest: u32,
    max_limit: usize,
}

impl Api<'_> {
    fn route(&mut self, path: &[&str]) -> Outcome {
        match (self.call.method, path) {
            ("GET", ["v1", "conductors"]) => {
                if matches!(self.access, Access::Project(_)) {
                    return Err(forbidden("baremetal:conductor:get"));
                }
                self.needs(49)?;
                let hosts = self.ironic.hosts.iter().map(|host| {
                    json!({
                        "hostname": host.name, "conductor_group": host.group,
                        "drivers": ["fake-hardware"], "alive": host.seems_alive(self.call.now),
                        "updated_at": stamp(host.killed.unwrap_or(self.call.now)),
                    })
                });
                Reply::ok(json!({"conductors": hosts.collect::<Value>()}))
            }
            // A runbook of such a name installs what the node has in `lab_new_firmware`.
            ("GET", ["v1", "runbooks", name]) if name.starts_with("CUSTOM_LAB") => {
                Reply::ok(json!({"steps": []}))
            }
            ("GET", ["v1", "runbooks", name]) => {
                Err(error(404, format!("Runbook {name} could not be found.")))
            }
            ("GET", ["v1", "drivers"]) => {
                let alive = self.ironic.hosts.iter().filter(|host| host.seems_alive(self.call.now));
                let hosts: Vec<&String> = alive.map(|host| &host.name).collect();
                let driver = json!({"name": "fake-hardware", "hosts": hosts});
                let offered = (!hosts.is_empty()).then_some(driver);
                Reply::ok(json!({"drivers": offered.as_slice()}))
            }
            ("GET", ["v1", "nodes"]) => self.list(self.call.param("detail").is_some_and(truth)),
            ("GET", ["v1", "nodes", "detail"]) => self.list(true),
            ("POST", ["v1", "nodes"]) => self.create(),
            (method, ["v1", "nodes", name, rest @ ..]) => {
                let number = self.find(name)?;
                match (method, rest) {
                    ("GET", []) => Reply::ok(self.show(number, self.call.param("fields"))?),
                    ("GET", ["history"]) => self.history(number),
                    ("GET", ["firmware"]) => {
                        let versions =
                            self.ironic.nodes[&number].fields["driver_info"]["lab_firmware"]
                                .as_object();
                        let part = |(name, version)| json!({"component": name, "current_version": version});
                        Reply::ok(
                            json!({"firmware": versions.into_iter().flatten().map(part).collect::<Value>()}),
                        )
                    }
                    ("GET", ["ports"]) => Reply::ok(json!({"ports": []})),
                    ("GET", ["validate"]) => self.validate(number),
                    ("GET", ["management", "boot_device"]) => self.boot_device(number),
                    ("PATCH", []) => self.patch(number),
                    ("DELETE", []) => self.delete(number),
                    ("PUT" | "DELETE", ["maintenance"]) => self.maintain(number, method == "PUT"),
                    ("PUT", ["states", "provision"]) => self.provision(number),
                    ("PUT", ["states", "power"]) => self.power(number),
                    _ => Err(no_such_path()),
                }
            }
            _ => Err(no_such_path()),
        }
    }

    fn needs(&self, minor: u32) -> Result<(), Reply> {
        if self.minor < minor { Err(error(406, "Request not acceptable.")) } else { Ok(()) }
    }

    fn find(&self, name: &str) -> Result<u64, Reply> {
        let number = self.ironic.numbers.get(name).copied();
        let number = number.filter(|number| self.access.sees(&self.ironic.nodes[number]));
        number.ok_or_else(|| error(404, format!("Node {name} could not be found.")))
    }

    fn authorize(&self, action: Action, number: u64) -> Result<(), Reply> {
        if self.access.allows(action, &self.ironic.nodes[&number]) {
            Ok(())
        } else {
            Err(forbidden(action.policy()))
        }
    }

    fn history(&self, number: u64) -> Outcome {
        self.needs(78)?;
        self.authorize(Action::ReadHistory, number)?;
        let mut entries: Vec<_> = self.ironic.nodes[&number].history.iter().collect();
        if let Some(marker) = self.call.param("marker") {
            entries.retain(|entry| *entry.uuid > *marker);
        }
        if self.newest < 96 && self.call.param("sort_dir").is_some() {
            return Err(error(400, "Unexpected arguments: sort_dir"));
        }
        if self.call.param("sort_dir") == Some("desc") {
            entries.reverse();
        }
        let is_detailed = self.call.param("detail").is_some_and(truth);
        let mut history = Vec::new();
        for entry in entries.into_iter().take(self.limit()?) {
            let mut shown = json!({
                "uuid": entry.uuid, "created_at": stamp(entry.time), "severity": "ERROR",
                "event": entry.event,
            });
            if is_detailed {
                shown["event_type"] = json!(entry.state);
                shown["conductor"] = json!(self.ironic.host_of(number).name);
            }
            history.push(shown);
        }
        let next = (history.len() == self.limit()?).then_some("more");
        Reply::ok(json!({"history": history, "next": next}))
    }

    /// Fake hardware needs no setting, so a test names what is to be rejected in `lab_invalid`.
    fn validate(&self, number: u64) -> Outcome {
        self.reach_conductor(number)?;
        let reason = &self.ironic.nodes[&number].fields["driver_info"]["lab_invalid"];
        Reply::ok(
            json!({"power": {"result": reason.is_null(), "reason": reason}, "deploy": {"result": true}}),
        )
    }

    /// Unlike `validate`, this calls the BMC. A test breaks that with `lab_bmc`.
    fn boot_device(&self, number: u64) -> Outcome {
        if self.lock(number)?.fields["driver_info"]["lab_bmc"] == "dead" {
            return Err(error(500, "IPMI call failed: chassis bootparam get 5."));
        }
        Reply::ok(json!({"boot_device": "pxe", "persistent": false}))
    }

    fn limit(&self) -> Result<usize, Reply> {
        match self.call.param("limit").map(str::parse) {
            None => Ok(self.max_limit),
            Some(Ok(limit @ 1..)) => Ok(self.max_limit.min(limit)),
            Some(_) => Err(error(400, "Limit must be positive")),
        }
    }

    fn field(&self, node: &Node, name: &str) -> Option<Value> {
        let host = &self.ironic.hosts[node.host];
        Some(match name {
            "uuid" => json!(node.uuid),
            "provision_state" if node.state == "available" && self.minor < 2 => Value::Null,
            "provision_state" => json!(node.state),
            "target_provision_state" => json!(node.target),
            "provision_updated_at" => json!(node.moved.map(stamp)),
            "updated_at" => json!(node.moved.max(node.booted).map(stamp)),
            "reservation" => json!(node.locked.then_some(&host.name)),
            "last_error" => json!(node.last_error),
            "power_state" => json!(node.power),
            "target_power_state" => json!(node.target_power),
            "conductor" => json!(host.seems_alive(self.call.now).then_some(&host.name)),
            "fault" => Value::Null,
            "deploy_step" => current_step(node, &["deploying", "wait call-back"]),
            "clean_step" => current_step(node, &["cleaning", "clean wait"]),
            "service_step" => current_step(node, &["servicing", "service wait"]),
            "driver_internal_info" => internal_info(node),
            _ => {
                let unset = unset(name)?;
                node.fields.get(name).cloned().unwrap_or(unset)
            }
        })
    }

    /// The node with the given fields, or with all.
    fn show(&self, number: u64, fields: Option<&str>) -> Result<Value, Reply> {
        let node = &self.ironic.nodes[&number];
        let href = self.call.url(&format!("/baremetal/v1/nodes/{}", node.uuid));
        let mut shown = json!({"links": [{"href": href, "rel": "self"}]});
        if fields.is_some_and(|fields| fields.split(',').any(|name| name == "updated_at")) {
            return Err(error(400, "Field updated_at is not a valid field."));
        }
        let lists = fields.map_or([READ_ONLY, WRITABLE], |fields| [fields, ""]);
        for name in lists.iter().flat_map(|list| list.split_terminator(',')) {
            let unknown = || error(400, format!("Field(s) \"{name}\" are not valid"));
            let value = self.field(node, name).ok_or_else(unknown)?;
            shown[name] = self.access.redacted(node, name).unwrap_or(value);
        }
        Ok(shown)
    }

    fn list(&self, detail: bool) -> Outcome {
        let (call, Conductor { nodes, by_move, .. }) = (self.call, &*self.ironic);
        let fields = call.param("fields");
        if let Some(fields) = fields {
            self.needs(8)?;
            let known = |name| self.field(&Node::default(), name).is_some();
            if let Some(name) = fields.split(',').find(|&f| f == "conductor" || !known(f)) {
                return Err(error(500, format!("type object 'Node' has no attribute '{name}'")));
            }
        }
        let limit = self.limit()?;
        let marker = call.param("marker").map(|uuid| self.find(uuid)).transpose()?;
        let key = call.param("sort_key").unwrap_or("id");
        let direction = call.param("sort_dir").unwrap_or("asc");
        let after = marker.map_or(Unbounded, Excluded);
        let moved_after = after.map(|number| (nodes[&number].moved, number));
        let ordered: Box<dyn Iterator<Item = u64>> = match (key, direction) {
            ("id", "asc") => Box::new(nodes.range((after, Unbounded)).map(|node| *node.0)),
            ("id", "desc") => Box::new(nodes.range((Unbounded, after)).rev().map(|node| *node.0)),
            ("provision_updated_at", "asc") => {
                Box::new(by_move.range((moved_after, Unbounded)).map(|node| node.1))
            }
            ("provision_updated_at", "desc") => {
                Box::new(by_move.range((Unbounded, moved_after)).rev().map(|node| node.1))
            }
            _ => return Err(error(400, format!("Cannot sort by {key} {direction}"))),
        };
        let passes = |number: &u64| {
            call.query.iter().all(|(key, wanted)| match self.field(&nodes[number], key) {
                Some(Value::Bool(flag)) => flag == truth(wanted),
                Some(value) if key == "shard" => wanted.split(',').any(|shard| value == shard),
                Some(value) => value == **wanted,
                None => true,
            })
        };
        let fields = fields.or((!detail).then_some(SUMMARY));
        let with_children = call.param("include_children").is_some_and(truth);
        let page: Vec<u64> = ordered
            .filter(|number| self.access.sees(&nodes[number]))
            .filter(|number| with_children || nodes[number].fields["parent_node"].is_null())
            .filter(passes)
            .take(limit)
            .collect();
        let mut body = json!({});
        body["nodes"] =
            page.iter().map(|&node| self.show(node, fields)).collect::<Result<_, _>>()?;
        if let Some(last) = page.last().filter(|_| page.len() == limit) {
            // As in Ironic, the link forgets the filters.
            let fields = fields.map_or("detail=True".into(), |fields| format!("fields={fields}"));
            let order = format!("sort_key={key}&sort_dir={direction}");
            let query = format!("{order}&{fields}&limit={limit}&marker={}", nodes[last].uuid);
            body["next"] = call.url(&format!("/baremetal/v1/nodes?{query}")).into();
        }
        Reply::ok(body)
    }

    fn unused(&self, name: &Value) -> Result<(), Reply> {
        match name.as_str().filter(|&name| self.ironic.numbers.contains_key(name)) {
            Some(name) => Err(error(409, format!("A node with name {name} already exists."))),
            None => Ok(()),
        }
    }

    fn create(&mut self) -> Outcome {
        let mut fields = self.call.body.clone();
        if !fields["driver"].is_string() {
            return Err(error(400, "Schema error for node: 'driver' is a required property"));
        }
        if let Access::Project(user) | Access::Service(user) = self.access {
            if !user.has_role("admin") {
                return Err(forbidden("baremetal:node:create"));
            }
            fields["owner"] = json!(user.project);
        }
        self.unused(&fields["name"]).and(self.unused(&fields["uuid"]))?;
        let state = if self.minor < 11 { "available" } else { "enroll" };
        let number = self.ironic.create(fields, state);
        Ok(Reply::new(201, self.show(number, None)?))
    }

    fn reach_conductor(&self, number: u64) -> Result<(), Reply> {
        let host = self.ironic.host_of(number);
        match host.killed {
            None => Ok(()),
            Some(_) if host.seems_alive(self.call.now) => {
                Err(error(500, format!("Unable to establish connection to {}", host.name)))
            }
            Some(_) => Err(error(503, "Resource temporarily unavailable, please retry.")),
        }
    }

    fn lock(&self, number: u64) -> Result<&Node, Reply> {
        self.reach_conductor(number)?;
        let node = &self.ironic.nodes[&number];
        if node.locked {
            Err(locked(node, &self.ironic.host_of(number).name).after(LOCK_WAIT))
        } else {
            Ok(node)
        }
    }

    fn patch(&mut self, number: u64) -> Outcome {
        let node = &self.ironic.nodes[&number];
        let mut fields = node.fields.clone();
        for change in self.call.body.as_array().ok_or_else(|| error(400, "Invalid patch"))? {
            let refuse = || error(400, format!("Couldn't apply patch '{change}'."));
            let path = text(&change["path"]).trim_start_matches('/');
            let (name, key) = path.split_once('/').map_or((path, None), |(n, k)| (n, Some(k)));
            let unset = unset(name).ok_or_else(refuse)?;
            let value = change.get("value").filter(|_| change["op"] != "remove").cloned();
            let field = &mut fields[name];
            if field.is_null() || key.is_none() {
                *field = unset;
            }
            match (key, value, field.as_object_mut()) {
                (None, None, _) => {}
                (None, Some(value), _) => *field = value,
                (Some(key), Some(value), Some(object)) => drop(object.insert(key.into(), value)),
                (Some(key), None, Some(object)) => drop(object.remove(key).ok_or_else(refuse)?),
                (Some(_), _, None) => return Err(refuse()),
            }
        }
        let patchable = matches!(node.state, "verifying" | "inspecting" | "inspect wait");
        if (working(node.state) || node.state.contains("wait")) && !patchable {
            let why = "can not be updated while a state transition is in progress.";
            return Err(error(409, format!("Node {} {why}", node.uuid)));
        }
        if fields["name"] != self.lock(number)?.fields["name"] {
            self.unused(&fields["name"])?;
        }
        self.ironic.edit(number, |node| node.fields = fields);
        Reply::ok(self.show(number, None)?)
    }

    fn delete(&mut self, number: u64) -> Outcome {
        self.authorize(Action::Delete, number)?;
        let node @ Node { uuid, state, .. } = self.lock(number)?;
        let instance = node.fields["instance_uuid"].as_str().filter(|_| !node.is("maintenance"));
        if let Some(instance) = instance {
            return Err(error(409, format!("Node {uuid} is associated with instance {instance}.")));
        }
        unprotected(node)?;
        let idle = matches!(*state, "enroll" | "manageable" | "available" | "adopt failed");
        if !idle && !node.is("maintenance") {
            let why = format!("while it is in provision state \"{state}\".");
            return Err(error(409, format!("Can not delete node \"{uuid}\" {why}")));
        }
        self.ironic.remove(number);
        Ok(Reply::empty(204))
    }

    fn maintain(&mut self, number: u64, on: bool) -> Outcome {
        self.authorize(Action::SetMaintenance, number)?;
        self.lock(number)?;
        self.ironic.edit(number, |node| {
            node.fields["maintenance"] = on.into();
            node.fields["maintenance_reason"] = self.call.body["reason"].clone();
        });
        Ok(Reply::empty(202))
    }

    fn provision(&mut self, number: u64) -> Outcome {
        self.authorize(Action::SetProvisionState, number)?;
        let (node, body) = (&self.ironic.nodes[&number], &self.call.body);
        let (verb, since) = match text(&body["target"]) {
            "deploy" => ("active", 73),
            "undeploy" => ("deleted", 73),
            "abort" if node.state == "wait call-back" => ("abort", 110),
            verb @ ("manage" | "provide") => (verb, 4),
            "abort" => ("abort", 13),
            "clean" => ("clean", 15),
            "service" => ("service", 87),
            verb => (verb, 1),
        };
        self.needs(since)?;
        let refusal = || {
            if node.locked {
                locked(node, &self.ironic.host_of(number).name)
            } else {
                illegal(verb, node)
            }
        };
        let is_too_new = node.state == "service failed"
            && (verb == "abort" && self.newest < 101 || verb == "deleted" && self.newest < 96);
        let step = transition(node.state, verb).filter(|_| !is_too_new).ok_or_else(refusal)?;
        if matches!(verb, "clean" | "service")
            && body[format!("{verb}_steps")].is_null()
            && body["runbook"].is_null()
        {
            let why = format!("is required when setting target provision state to {verb}");
            return Err(error(400, format!("\"{verb}_steps\" {why}")));
        }
        self.reach_conductor(number)?;
        if let Some(work) = self.ironic.limit_reached(verb) {
            let why = format!(
                "Unable to process request at this time. The concurrent action limit for {work} \
                 has been reached. Please contact your administrator and try again later."
            );
            return Err(error(if self.newest < 87 { 500 } else { 503 }, why));
        }
        self.lock(number)?;
        if node.is("maintenance") && matches!(verb, "active" | "rebuild" | "clean" | "rescue") {
            let work = if step.0 == "deploying" { "provisioning" } else { step.0 };
            let what = format!("The {work} operation can't be performed on node {}", node.uuid);
            return Err(error(400, what + " because it's in maintenance mode."));
        }
        if matches!(verb, "deleted" | "rebuild") {
            unprotected(node)?;
        }
        if let Some(steps) = body["clean_steps"].as_array() {
            self.ironic.edit(number, |node| node.manual_steps.clone_from(steps));
        }
        self.ironic.provision(number, step, self.call.now)?;
        if body["runbook"].is_string() {
            self.ironic.edit(number, |node| {
                if let Some(new) = node.fields["driver_info"].get("lab_new_firmware").cloned() {
                    node.fields["driver_info"]["lab_firmware"] = new;
                }
            });
        }
        Ok(Reply::empty(202))
    }

    fn power(&mut self, number: u64) -> Outcome {
        let (node, verb) = (&self.ironic.nodes[&number], text(&self.call.body["target"]));
        let target = match verb {
            _ if matches!(node.state, "cleaning" | "clean wait") => {
                return Err(illegal(verb, node));
            }
            "power on" | "rebooting" | "soft rebooting" => "power on",
            "power off" | "soft power off" => "power off",
            _ => return Err(illegal(verb, node)),
        };
        self.lock(number)?;
        self.ironic.power(number, target, self.call.now)?;
        Ok(Reply::empty(202))
    }
}

/// The value of a writable field that nobody has written. Other names have none.
fn unset(name: &str) -> Option<Value> {
    match name {
        "driver_info" | "instance_info" | "extra" | "properties" => Some(json!({})),
        "maintenance" | "protected" | "retired" => Some(json!(false)),
        "automated_clean" => Some(Value::Null),
        "conductor_group" => Some(json!("")),
        _ => WRITABLE.split(',').any(|field| field == name).then_some(Value::Null),
    }
}

fn internal_info(node: &Node) -> Value {
    let mut info = json!({});
    for (key, time) in [
        ("agent_last_heartbeat", node.last_heartbeat),
        ("last_power_state_change", node.booted),
        ("agent_cached_deploy_steps_refreshed", node.deploy_began),
        ("agent_cached_clean_steps_refreshed", node.cleaning_began),
    ] {
        // Unlike Ironic's other times, these name no zone.
        if let Some(time) = time {
            info[key] = super::call::stamp(time, "%Y-%m-%dT%H:%M:%S.%6f").into();
        }
    }
    // A step that fails leaves the list behind.
    if !node.clean_steps.is_empty() {
        info["clean_steps"] = node.clean_steps.clone().into();
    }
    info
}

/// The step under way, if the node is in one of `states`.
fn current_step(node: &Node, states: &[&str]) -> Value {
    match &node.run {
        Some(run) if states.contains(&node.state) => run.current.step.clone(),
        None if node.state == "cleaning" && states.contains(&node.state) => {
            node.clean_steps.first().cloned().unwrap_or(json!({}))
        }
        _ => json!({}),
    }
}

fn forbidden(policy: &str) -> Reply {
    error(403, format!("\"{policy}\" is disallowed by policy"))
}

fn stamp(time: Time) -> String {
    format!("{time:#}").replace('Z', "+00:00")
}

fn truth(word: &str) -> bool {
    word.eq_ignore_ascii_case("true")
}

fn no_such_path() -> Reply {
    early_error(404, "Not Found", "The resource could not be found.")
}

fn locked(Node { uuid, .. }: &Node, host: &str) -> Reply {
    let advice = "please retry after the current operation is completed.";
    error(409, format!("Node {uuid} is locked by host {host}, {advice}"))
}

fn illegal(verb: &str, Node { uuid, state, .. }: &Node) -> Reply {
    let what = format!("The requested action \"{verb}\" can not be performed on node \"{uuid}\"");
    error(400, format!("{what} while it is in state \"{state}\"."))
}

fn unprotected(node: &Node) -> Result<(), Reply> {
    let why = "is protected and cannot be undeployed, rebuilt or deleted";
    if node.is("protected") { Err(error(403, format!("Node {} {why}", node.uuid))) } else { Ok(()) }
}
