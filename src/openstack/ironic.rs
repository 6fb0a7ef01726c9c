//! Reading and changing bare-metal nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Meter;
use super::rest::{Api, Page, escape, without_secrets};
use super::session::{Reply, Session};
use crate::call::{CallResult, Fault};
use crate::credentials::Service;
use crate::http::Method;
use crate::limits;
use crate::node::job::Prepare;
use crate::node::order::{Order, Payload};
use crate::node::{Node, Verb, watchdog};
use crate::text::{self, is_uuid};
use crate::time::Time;

/// The oldest microversion with field selection and today's states, and the newest with anything
/// that we use.
const VERSIONS: (u32, u32) = (11, 110);

/// The fields of [`Node`], each group with the microversion that brought it.
const FIELDS: [(u32, &str); 8] = [
    (
        1,
        "uuid,name,provision_state,target_provision_state,provision_updated_at,power_state,target_power_state,reservation,last_error,maintenance,instance_uuid",
    ),
    (21, "resource_class"),
    (42, "fault"),
    (46, "conductor_group"),
    (47, "automated_clean"),
    (48, "protected"),
    (61, "retired"),
    (82, "shard"),
];

/// The keys of `instance_info` that describe one image, and must not be left over for the next.
const IMAGE_KEYS: [&str; 9] = [
    "image_source",
    "image_url",
    "image_checksum",
    "image_os_hash_algo",
    "image_os_hash_value",
    "image_disk_format",
    "kernel",
    "ramdisk",
    "boot_iso",
];

pub struct Ironic {
    api: Api,
    /// Zero until it is negotiated.
    version: AtomicU32,
}

#[derive(Debug, Default)]
pub struct Reading {
    pub nodes: Vec<Node>,
    /// Names and UUIDs that Ironic, asked for each, said it does not know.
    pub missing: Vec<String>,
    /// `nodes` is the whole fleet.
    pub complete: bool,
    pub version: u32,
    /// Ironic's clock.
    pub date: Option<Time>,
    pub conductors: Conductors,
}

/// Read only when some node or the conductor looks wrong.
#[derive(Clone, Debug, Default)]
pub struct Conductors {
    pub names: Vec<String>,
    pub running: BTreeSet<String>,
    /// Holders of locks that are proved dead.
    pub dead: BTreeSet<String>,
    /// The conductor of each node that looks orphaned, and of the refused one, by UUID.
    pub owners: BTreeMap<String, String>,
}

/// What a poll has to bring back.
#[derive(Debug, Default)]
pub struct Wanted {
    pub nodes: BTreeSet<String>,
    /// Also list this many of the nodes that moved last, which shows the conductor's load.
    pub latest: usize,
    pub with_image: bool,
    /// The size of the fleet, by which reading all of it may be cheaper.
    pub fleet: usize,
}

impl Ironic {
    pub fn new(session: Session, timeout: Duration, meter: Arc<Meter>) -> Self {
        let api = Api {
            session: Arc::new(session),
            service: Service::Baremetal,
            headers: Vec::new(),
            timeout,
            meter,
        };
        Self { api, version: 0.into() }
    }

    pub fn session(&self) -> &Session {
        &self.api.session
    }

    /// Has the next call negotiate again, as after an upgrade.
    pub fn forget_version(&self) {
        self.version.store(0, Relaxed);
    }

    fn negotiate(&self) -> Result<(Api, u32), Fault> {
        let mut version = self.version.load(Relaxed);
        if version == 0 {
            let root: Value = self.api.get("/")?;
            let minor = |key: &str| {
                root["default_version"][key].as_str()?.strip_prefix("1.")?.parse::<u32>().ok()
            };
            let offer = minor("min_version").zip(minor("version"));
            let (min, max) =
                offer.ok_or(Fault::NotSent("the address does not answer as Ironic does".into()))?;
            if max < VERSIONS.0 {
                return Err(Fault::NotSent(format!(
                    "Ironic offers API version 1.{max}, and 1.{} is needed",
                    VERSIONS.0
                )));
            }
            version = max.min(VERSIONS.1).max(min);
            self.version.store(version, Relaxed);
        }
        Ok((
            self.api.with_header("x-openstack-ironic-api-version", format!("1.{version}")),
            version,
        ))
    }

    fn with_api<T>(&self, call: impl FnOnce(&Api, u32) -> Result<T, Fault>) -> Result<T, Fault> {
        let (api, version) = self.negotiate().map_err(|fault| Fault::NotSent(fault.to_string()))?;
        call(&api, version).inspect_err(|fault| {
            // Ironic may be restarting as another release.
            if matches!(fault.status(), None | Some(406)) {
                self.forget_version();
            }
        })
    }

    /// The whole fleet, and the conductors' health if a node is locked, orphaned or `refused`. An
    /// empty list is believed only if `witness`, a node that was there before, is gone too.
    pub fn sweep(&self, witness: Option<String>, refused: Option<&str>) -> Result<Reading, Fault> {
        self.with_api(|api, version| {
            let mut reader = Reader::new(api, version, false);
            reader.all()?;
            if let Some(witness) = witness.filter(|_| reader.reading.nodes.is_empty()) {
                reader.one(witness)?;
                if reader.reading.missing.is_empty() {
                    return Err(Fault::Lost("its list of nodes is suddenly empty".into()));
                }
            }
            let is_suspect =
                |node: &Node| node.reservation.is_some() || watchdog::looks_orphaned(node);
            if version >= 49 && (refused.is_some() || reader.reading.nodes.iter().any(is_suspect)) {
                // Listing conductors needs system scope. Without it, they are unknown and no worse.
                let conductors = conductors(api, &reader.reading.nodes, refused);
                reader.reading.conductors = conductors
                    .inspect_err(|fault| log::debug!("conductors: {fault}"))
                    .unwrap_or_default();
            }
            Ok(reader.reading)
        })
    }

    /// The wanted nodes, in as few requests as the size of the fleet allows.
    pub fn poll(&self, wanted: &Wanted) -> Result<Reading, Fault> {
        self.with_api(|api, version| {
            let mut reader = Reader::new(api, version, wanted.with_image);
            if wanted.latest > 0 {
                reader.latest(wanted.latest.min(limits::PAGE_ITEMS))?;
            }
            // One node costs the server about as much as fifty in a list.
            if !reader.reading.complete
                && reader.lacking(&wanted.nodes).len() > 4 + wanted.fleet / 50
            {
                reader.all()?;
            }
            let mut lacking = reader.lacking(&wanted.nodes);
            // A few absences are confirmed one by one. A long list of mistyped names is not.
            if reader.reading.complete
                && !reader.reading.nodes.is_empty()
                && lacking.len() > limits::POLL_NODES
            {
                reader.reading.missing.extend(lacking.extract_if(.., |name| !is_uuid(name)));
            }
            lacking.into_iter().try_for_each(|name| reader.one(name))?;
            Ok(reader.reading)
        })
    }

    /// What these credentials, or this `conductor` setting, would keep the agent from doing.
    pub fn missing_rights(&self, conductor: Option<&str>, restarts: bool) -> Vec<String> {
        let roles = self.session().identity().map(|identity| identity.roles).unwrap_or_default();
        let can_write = roles.is_empty()
            || roles
                .iter()
                .any(|role| ["member", "manager", "admin", "service"].contains(&role.as_str()));
        let is_ours =
            |it: &Conductor| conductor.is_some_and(|host| watchdog::is_named(&it.hostname, host));
        let of_conductors = match self.with_api(|api, _| list_conductors(api)) {
            Err(fault) => Some(format!(
                "conductors cannot be listed, so a dead one is not recognised and none is restarted: {fault}"
            )),
            Ok(all)
                if restarts
                    && !all.iter().any(is_ours)
                    && (conductor.is_some() || all.len() != 1) =>
            {
                let names: Vec<_> = all.into_iter().map(|it| it.hostname).collect();
                Some(format!(
                    "restart_command will not run until `conductor` names one of: {}",
                    names.join(", ")
                ))
            }
            Ok(_) => None,
        };
        of_conductors
            .into_iter()
            .chain((!can_write).then(|| "the credentials for Ironic can only read".into()))
            .collect()
    }

    pub fn prepare(&self, uuid: &str, prepare: Prepare, payload: &Payload) -> CallResult {
        let path = format!("/v1/nodes/{}", escape(uuid));
        self.with_api(|api, _| match prepare {
            Prepare::EndMaintenance => {
                api.change(Method::DELETE, &format!("{path}/maintenance"), None)
            }
            Prepare::InstanceInfo => {
                let pointer = |key: &str| {
                    format!("/instance_info/{}", key.replace('~', "~0").replace('/', "~1"))
                };
                let fields = payload.instance_info.iter().flat_map(|info| info.expose());
                // A key that is not there cannot be removed, so each is first made to exist.
                let stale = IMAGE_KEYS.iter().flat_map(|key| {
                    [
                        json!({"op": "add", "path": pointer(key), "value": ""}),
                        json!({"op": "remove", "path": pointer(key)}),
                    ]
                });
                let patch = stale.chain(fields.map(
                    |(key, value)| json!({"op": "add", "path": pointer(key), "value": value}),
                ));
                api.change(Method::PATCH, &path, Some(patch.collect()))
            }
        })
    }

    pub fn send(&self, uuid: &str, order: &Order, payload: &Payload) -> CallResult {
        let path = format!("/v1/nodes/{}", escape(uuid));
        let verb = order.verb;
        let soft = if order.soft { "soft " } else { "" };
        let (target, steps) = match verb {
            Verb::Delete => return self.with_api(|api, _| api.change(Method::DELETE, &path, None)),
            Verb::Deploy => ("active".into(), "deploy_steps"),
            Verb::Undeploy => ("deleted".into(), ""),
            Verb::Reboot => (format!("{soft}rebooting"), ""),
            Verb::PowerOff => (format!("{soft}power off"), ""),
            Verb::Clean => (verb.to_string(), "clean_steps"),
            Verb::Service => (verb.to_string(), "service_steps"),
            _ => (verb.to_string(), "deploy_steps"),
        };
        let mut body = json!({
            "target": target,
            steps: payload.steps.as_ref().or(order.steps.as_ref()),
            "runbook": order.runbook,
            "disable_ramdisk": order.disable_ramdisk.then_some(true),
            "timeout": order.power_timeout,
            "configdrive": payload.config_drive,
            "rescue_password": payload.rescue_password,
        });
        body.as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let states = if verb.is_power() { "power" } else { "provision" };
        self.with_api(|api, _| {
            api.change(Method::PUT, &format!("{path}/states/{states}"), Some(body))
        })
    }
}

/// Gathers one [`Reading`] from as many requests as it takes.
struct Reader<'a> {
    api: &'a Api,
    fields: String,
    reading: Reading,
}

impl<'a> Reader<'a> {
    fn new(api: &'a Api, version: u32, with_image: bool) -> Self {
        let known = FIELDS.iter().filter(|(since, _)| *since <= version).map(|(_, fields)| *fields);
        let fields =
            known.chain(with_image.then_some("instance_info")).collect::<Vec<_>>().join(",");
        Self { api, fields, reading: Reading { version, ..Reading::default() } }
    }

    fn page(api: &Api, reply: &Reply, date: &mut Option<Time>) -> Result<Page<Node>, Fault> {
        #[derive(Deserialize)]
        struct Nodes {
            nodes: Vec<Node>,
            next: Option<String>,
        }
        let Nodes { nodes, next } = api.decode(reply)?;
        *date = date.or(reply.date);
        Ok(Page { items: nodes.into_iter().map(tidy).collect(), has_more: next.is_some() })
    }

    fn all(&mut self) -> Result<(), Fault> {
        let path = format!("/v1/nodes?fields={}", self.fields);
        let page = |reply: &Reply| Self::page(self.api, reply, &mut self.reading.date);
        self.reading.nodes = self.api.list(&path, |node| &node.uuid, page)?;
        self.reading.complete = true;
        Ok(())
    }

    fn latest(&mut self, count: usize) -> Result<(), Fault> {
        let path = format!(
            "/v1/nodes?fields={}&sort_key=provision_updated_at&sort_dir=desc&limit={count}",
            self.fields
        );
        let page = Self::page(
            self.api,
            &self.api.send(Method::GET, &path, None)?,
            &mut self.reading.date,
        )?;
        // A server that caps its pages may have cut off other clients' work.
        if page.has_more
            && page.items.len() < count
            && page.items.last().is_some_and(Node::takes_worker)
        {
            return self.all();
        }
        (self.reading.nodes, self.reading.complete) = (page.items, !page.has_more);
        Ok(())
    }

    fn one(&mut self, name: String) -> Result<(), Fault> {
        // Any other name would be taken for another path of the API.
        let is_plain = !matches!(name.as_str(), "" | "." | ".." | "detail" | "validate")
            && !name.contains('/')
            && name.len() <= 255;
        let path = format!("/v1/nodes/{}?fields={}", escape(&name), self.fields);
        match is_plain.then(|| self.api.find(&path)) {
            Some(Ok(Some(node))) => self.reading.nodes.push(tidy(node)),
            // A name may be one that Ironic reserves. A job's node is gone only if Ironic says so.
            Some(Err(fault))
                if is_uuid(&name) || !matches!(fault.status(), Some(400 | 404 | 405)) =>
            {
                return Err(fault);
            }
            _ => self.reading.missing.push(name),
        }
        Ok(())
    }

    fn lacking(&self, wanted: &BTreeSet<String>) -> Vec<String> {
        let known: BTreeSet<&str> =
            self.reading.nodes.iter().flat_map(|node| [&node.uuid, node.label()]).collect();
        wanted.iter().filter(|name| !known.contains(name.as_str())).cloned().collect()
    }
}

fn tidy(node: Node) -> Node {
    Node {
        last_error: node.last_error.as_deref().map(|error| text::brief(&without_secrets(error))),
        ..node
    }
}

#[derive(Deserialize)]
struct Conductor {
    hostname: String,
    alive: bool,
}

fn list_conductors(api: &Api) -> Result<Vec<Conductor>, Fault> {
    #[derive(Deserialize)]
    struct List {
        conductors: Vec<Conductor>,
        next: Option<String>,
    }
    let page = |reply: &Reply| {
        api.decode(reply)
            .map(|List { conductors, next }| Page { items: conductors, has_more: next.is_some() })
    };
    api.list("/v1/conductors?", |it: &Conductor| &it.hostname, page)
}

/// `alive: false` proves nothing, since a conductor on SQLite sends no heartbeats. The hash ring is
/// the second witness: it gives nodes only to conductors that it counts as running.
fn conductors(api: &Api, nodes: &[Node], refused: Option<&str>) -> Result<Conductors, Fault> {
    let owner = |node: &Node| -> Result<Option<String>, Fault> {
        let found: Value =
            api.get(&format!("/v1/nodes/{}?fields=conductor", escape(&node.uuid)))?;
        Ok(found["conductor"].as_str().map(Into::into))
    };
    let all = list_conductors(api)?;
    let mut it = Conductors {
        names: all.iter().map(|it| it.hostname.clone()).collect(),
        ..Conductors::default()
    };
    it.running.extend(all.into_iter().filter(|it| it.alive).map(|it| it.hostname));
    if let Some(node) = nodes.first().filter(|_| it.running.is_empty()) {
        it.running.extend(owner(node)?);
    }
    for node in nodes {
        let is_known = |holder: &String| {
            it.dead.contains(holder)
                || it.running.iter().any(|name| watchdog::is_named(name, holder))
        };
        if let Some(holder) = node.reservation.as_ref().filter(|holder| !is_known(holder)) {
            match owner(node)? {
                Some(name) if watchdog::is_named(&name, holder) => it.running.insert(name),
                _ => it.dead.insert(holder.clone()),
            };
        }
    }
    let ailing = nodes
        .iter()
        .filter(|node| watchdog::looks_orphaned(node) || Some(node.uuid.as_str()) == refused);
    for (index, node) in ailing.enumerate() {
        let name = match &it.names[..] {
            [only] => Some(only.clone()),
            _ if index < limits::POLL_NODES => {
                owner(node)?.inspect(|name| it.running.extend([name.clone()]))
            }
            _ => None,
        };
        it.owners.extend(name.map(|name| (node.uuid.clone(), name)));
    }
    Ok(it)
}
