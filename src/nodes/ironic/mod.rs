//! Reading and changing bare-metal nodes.

mod conductors;
mod details;
mod history;
pub mod images;
mod inquiry;
pub mod machine;
mod reader;
mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::rules::case::Details;
use super::rules::rollback::PowerRecord;
use crate::config::Scope;
use crate::credentials::Service;
use crate::http::{Method, Transport};
use crate::model::call::{CallResult, Fault};
use crate::model::image::Changes;
use crate::model::node::Mark;
use crate::model::order::{Order, Payload};
use crate::model::release::SPOKEN;
use crate::model::{Node, Release, Verb};
use crate::openstack::Meter;
use crate::openstack::rest::{Api, Page, escape};
use crate::openstack::session::{Reply, Session};
pub use conductors::Health;
pub use details::Depth;
pub use inquiry::{Answers, IMAGE, ImageFrom, Inquiry, Validation};
use reader::Reader;
pub use reader::{Memory, ReadError, Reading, Wanted};

/// The value of `fields=` for a server of `version`, from names that each have their first version.
fn fields(known: &[(u32, &str)], version: u32) -> String {
    let offered = known.iter().filter(|(since, _)| *since <= version).map(|(_, names)| *names);
    offered.collect::<Vec<_>>().join(",")
}

/// One page of a listing of nodes, conductors or events.
fn page<T: DeserializeOwned>(api: &Api, reply: &Reply) -> Result<Page<T>, Fault> {
    #[derive(Deserialize)]
    struct Listing<T> {
        #[serde(alias = "conductors", alias = "history")]
        nodes: Vec<T>,
        next: Option<String>,
    }
    let Listing { nodes, next } = api.decode(reply)?;
    Ok(Page { items: nodes, has_more: next.is_some() })
}

pub struct Ironic {
    api: Api,
    /// For the servers of images, which get none of the cloud's credentials.
    web: Arc<dyn Transport>,
    /// The newest microversion that Ironic offers. Zero until it has been asked.
    version: AtomicU32,
}

impl Ironic {
    pub fn new(
        session: Session,
        web: Arc<dyn Transport>,
        timeout: Duration,
        meter: Arc<Meter>,
    ) -> Self {
        let api = Api {
            session: Arc::new(session),
            service: Service::Baremetal,
            headers: Vec::new(),
            timeout,
            meter,
        };
        Self { api, web, version: 0.into() }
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
            if max < SPOKEN.0 {
                return Err(Fault::NotSent(format!(
                    "Ironic offers API version 1.{max}, and 1.{} is needed",
                    SPOKEN.0
                )));
            }
            version = max.max(min);
            self.version.store(version, Relaxed);
        }
        Ok((
            self.api.with_header(
                "x-openstack-ironic-api-version",
                format!("1.{}", Release::from(version).spoken()),
            ),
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

    /// The agent's share of the fleet, and the conductors' health.
    pub fn sweep(
        &self,
        scope: &Scope,
        memory: &Memory,
        refused: Option<&str>,
    ) -> Result<Reading, ReadError> {
        self.with_api(|api, version| {
            Reader::new(api, version, scope, memory, false).sweep(refused)
        })?
        .unless_blind()
    }

    /// The wanted nodes, in as few requests as the size of the fleet allows.
    pub fn poll(
        &self,
        scope: &Scope,
        memory: &Memory,
        wanted: &Wanted,
    ) -> Result<Reading, ReadError> {
        self.with_api(|api, version| {
            Reader::new(api, version, scope, memory, wanted.with_image).poll(wanted)
        })?
        .unless_blind()
    }

    pub fn inquire(&self, inquiry: Inquiry) -> Result<Answers, Fault> {
        self.with_api(|api, version| inquiry.answer(api, version, &*self.web))
    }

    pub fn examine(&self, node: &Node, depth: Depth) -> Result<Details, Fault> {
        self.with_api(|api, version| details::read(api, version, node, depth))
    }

    pub fn look(&self, look: machine::Look) -> Result<machine::Sights, Fault> {
        self.with_api(|api, version| look.take(api, version))
    }

    pub fn firmware(&self, uuid: &str) -> Result<BTreeMap<String, String>, Fault> {
        self.with_api(|api, version| machine::read_firmware(api, version, uuid))
    }

    /// Writes the mark into the node's `extra`, or removes it. Doing either twice does no harm.
    pub fn write_mark(&self, uuid: &str, mark: Option<&Mark>) -> CallResult {
        self.patch(uuid, [(format!("/extra/{}", Mark::KEY), mark.map(|mark| json!(mark)))])
    }

    pub fn mark_retired(&self, uuid: &str) -> CallResult {
        self.patch(uuid, [("/retired".into(), Some(true.into()))])
    }

    /// Reads the whole record, since Ironic refuses `updated_at` in `fields`. An error means that the
    /// job's own call was not sent.
    pub fn power_record(&self, uuid: &str) -> Result<PowerRecord, Fault> {
        let path = format!("/v1/nodes/{}", escape(uuid));
        let record: Option<steps::Record> = self
            .with_api(|api, _| api.find(&path))
            .map_err(|fault| Fault::NotSent(fault.to_string()))?;
        Ok(record.unwrap_or_default().power())
    }

    /// Has Ironic call the node's BMC, which changes nothing.
    pub fn ask_bmc(&self, uuid: &str) -> Result<(), Fault> {
        let path = format!("/v1/nodes/{}/management/boot_device", escape(uuid));
        self.with_api(|api, _| api.send(Method::GET, &path, None).map(drop))
    }

    /// How many of the nodes in service run each image.
    pub fn count_images(&self) -> Result<BTreeMap<Box<str>, usize>, Fault> {
        self.with_api(|api, _| details::count_images(api))
    }

    /// What these credentials, or this `conductor` setting, would keep the agent from doing.
    pub fn missing_rights(&self, conductor: Option<&str>, restarts: bool) -> Vec<String> {
        let roles = self.session().identity().map(|identity| identity.roles).unwrap_or_default();
        let can_write = roles.is_empty()
            || roles
                .iter()
                .any(|role| ["member", "manager", "admin", "service"].contains(&role.as_str()));
        let of_conductors = match self.with_api(|api, _| conductors::list(api)) {
            Err(fault) => Some(format!(
                "conductors cannot be listed, so all share one cap, one that is dead beside a live one is not recognised, and none is restarted: {fault}"
            )),
            Ok(ring) if restarts && ring.local(conductor).is_none() => {
                Some(format!("restart_command will not run until `conductor` names one of: {ring}"))
            }
            Ok(_) => None,
        };
        of_conductors
            .into_iter()
            .chain((!can_write).then(|| "the credentials for Ironic can only read".into()))
            .collect()
    }

    pub fn end_maintenance(&self, uuid: &str) -> CallResult {
        let path = format!("/v1/nodes/{}/maintenance", escape(uuid));
        self.with_api(|api, _| api.change(Method::DELETE, &path, None))
    }

    /// Making the same changes twice does no harm.
    pub fn write_instance_info(&self, uuid: &str, changes: &Changes) -> CallResult {
        let path =
            |key: &str| format!("/instance_info/{}", key.replace('~', "~0").replace('/', "~1"));
        self.patch(uuid, changes.iter().map(|(key, value)| (path(key), value.clone())))
    }

    /// Sets the value at each path, or with `None` removes it.
    fn patch(
        &self,
        uuid: &str,
        changes: impl IntoIterator<Item = (String, Option<Value>)>,
    ) -> CallResult {
        let mut patch = Vec::new();
        for (path, value) in changes {
            // A key that is not there cannot be removed, so it is first made to exist.
            patch.push(
                json!({"op": "add", "path": path, "value": value.clone().unwrap_or("".into())}),
            );
            if value.is_none() {
                patch.push(json!({"op": "remove", "path": path}));
            }
        }
        let path = format!("/v1/nodes/{}", escape(uuid));
        self.with_api(|api, _| api.change(Method::PATCH, &path, Some(patch.into())))
    }

    pub fn send(&self, uuid: &str, order: &Order, payload: &Payload) -> CallResult {
        let path = format!("/v1/nodes/{}", escape(uuid));
        let verb = order.verb;
        let soft = if order.soft { "soft " } else { "" };
        let (target, steps) = match verb {
            Verb::Delete => return self.with_api(|api, _| api.change(Method::DELETE, &path, None)),
            Verb::EndMaintenance => return self.end_maintenance(uuid),
            Verb::SetMaintenance => {
                let (path, body) =
                    (format!("{path}/maintenance"), json!({"reason": order.maintenance_reason}));
                return self.with_api(|api, _| api.change(Method::PUT, &path, Some(body)));
            }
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
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let states = if verb.is_power() { "power" } else { "provision" };
        self.with_api(|api, _| {
            api.change(Method::PUT, &format!("{path}/states/{states}"), Some(body))
        })
    }
}
