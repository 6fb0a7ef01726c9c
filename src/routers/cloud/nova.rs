//! Servers and their interfaces.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::http::Method;
use crate::model::call::{CallResult, Fault};
use crate::openstack::item::Odd;
use crate::openstack::rest::{Api, escape, query};
use crate::routers::rules::facts::{Action, Named, Server};
use crate::routers::rules::server_spec::ServerSpec;
use crate::text::secret::Secret;

/// The microversion of most calls (Pike). It has tags, locks and the action log of a deleted
/// server.
pub const VERSION: &str = "2.53";
pub const VERSION_HEADER: &str = "openstack-api-version";

/// From this version on, a rebuild takes user data.
const USER_DATA_VERSION: &str = "2.57";
/// From this version on, a new server may have a port with guaranteed bandwidth.
const CREATE_VERSION: &str = "2.72";

pub struct Nova(pub Api);

#[derive(Deserialize)]
pub struct Flavor {
    /// Empty for the flavor that is embedded in a server, where Nova gives no id.
    #[serde(default)]
    pub id: String,
    /// In MiB.
    ram: Option<u64>,
    /// In GiB. Zero stands for the size of the image.
    disk: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Image {
    id: String,
    status: Option<String>,
    min_ram: Option<u64>,
    min_disk: Option<u64>,
    #[serde(rename = "OS-EXT-IMG-SIZE:size")]
    size: Option<u64>,
}

impl Image {
    /// Why Nova would refuse to boot it with `flavor`.
    fn misfit(&self, flavor: &Flavor) -> Option<String> {
        if let Some(status) = &self.status
            && status != "ACTIVE"
        {
            return Some(format!("is not active (Nova shows it as {status})"));
        }
        if let (Some(needed), Some(ram)) = (self.min_ram, flavor.ram)
            && needed > ram
        {
            return Some(format!("needs {needed} MiB of memory, and the flavor has {ram}"));
        }
        let needed = self.min_disk.unwrap_or(0).max(self.size.unwrap_or(0).div_ceil(1 << 30));
        let disk = flavor.disk.unwrap_or(0);
        (disk > 0 && needed > disk)
            .then(|| format!("needs {needed} GiB of disk, and the flavor has {disk}"))
    }
}

/// An image or a flavor, by id or by name.
fn look_up<T: DeserializeOwned>(api: &Api, kind: &str, wanted: &str) -> Result<T, Fault> {
    let read = |id: &str| {
        let mut found: Value = api.get(&format!("/{kind}s/{}", escape(id)))?;
        serde_json::from_value(found.get_mut(kind).map(Value::take).unwrap_or_default())
            .map_err(|_| Fault::NotSent(format!("Nova's description of {kind} {id} is unreadable")))
    };
    match read(wanted) {
        Err(fault) if matches!(fault.status(), Some(400 | 404)) => {}
        result => return result,
    }
    let all =
        api.list_linked(&format!("/{kind}s?"), &format!("{kind}s"), |named: &Named| &named.id)?;
    let ids: Vec<_> =
        all.into_iter().filter(|named| named.name == wanted).map(|named| named.id).collect();
    match &ids[..] {
        [id] => read(id),
        [] => Err(Fault::NotSent(format!("{kind} {wanted} is not found"))),
        _ => Err(Fault::NotSent(format!(
            "{kind} name {wanted} is ambiguous: {}; use an id",
            ids.join(", ")
        ))),
    }
}

#[derive(Deserialize)]
struct One<T> {
    server: T,
}

fn path(server: &str, rest: &str) -> String {
    format!("/servers/{}{rest}", escape(server))
}

impl Nova {
    /// The servers of `project`, or of the credentials' own. Returns those that cannot be read.
    pub fn scan(
        &self,
        project: Option<&str>,
        take: &mut dyn FnMut(Server),
    ) -> Result<Vec<Odd>, Fault> {
        let scope =
            query(project.into_iter().flat_map(|id| [("all_tenants", "1"), ("project_id", id)]));
        self.0.scan_linked(
            &format!("/servers/detail?{scope}"),
            "servers",
            |server| &server.id,
            take,
        )
    }

    pub fn named(&self, name: &str) -> Result<Vec<Server>, Fault> {
        // The filter is a regular expression in the database's dialect, so it only narrows the list.
        let pattern = name.replace(|c: char| !c.is_ascii_alphanumeric(), ".");
        let path = format!("/servers/detail?{}", query([("name", pattern.as_str())]));
        let mut servers = self.0.list_linked(&path, "servers", |server: &Server| &server.id)?;
        servers.retain(|server| server.name == name);
        Ok(servers)
    }

    pub fn server(&self, id: &str) -> Result<Option<Server>, Fault> {
        Ok(self.0.find(&path(id, ""))?.map(|One { server }| server))
    }

    /// Whether the credentials may list the servers of every project.
    pub fn sees_all_projects(&self) -> Result<bool, Fault> {
        match self.0.get::<Value>("/servers?all_tenants=1&limit=1") {
            Ok(_) => Ok(true),
            Err(fault) if fault.status() == Some(403) => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    /// Newest first. Nova keeps the log of a deleted server, for those who could see that server.
    pub fn actions(&self, server: &str) -> Result<Vec<Action>, Fault> {
        #[derive(Deserialize)]
        struct Log {
            #[serde(rename = "instanceActions")]
            actions: Vec<Action>,
        }
        Ok(self
            .0
            .find(&path(server, "/os-instance-actions"))?
            .map(|Log { actions }| actions)
            .unwrap_or_default())
    }

    /// False while a step of the action has not ended, or has failed.
    pub fn has_succeeded(&self, server: &str, request_id: &str) -> Result<bool, Fault> {
        let action = format!("/os-instance-actions/{}", escape(request_id));
        let shown: Value = self.0.get(&path(server, &action))?;
        let mut events = shown["instanceAction"]["events"].as_array().into_iter().flatten();
        Ok(events.all(|event| event["result"] == "Success"))
    }

    pub fn attach(&self, server: &str, port: &str) -> CallResult {
        self.0.change(
            Method::POST,
            &path(server, "/os-interface"),
            Some(json!({"interfaceAttachment": {"port_id": port}})),
        )
    }

    pub fn detach(&self, server: &str, port: &str) -> CallResult {
        self.0.change(
            Method::DELETE,
            &path(server, &format!("/os-interface/{}", escape(port))),
            None,
        )
    }

    pub fn act(&self, server: &str, action: Value) -> CallResult {
        self.0.change(Method::POST, &path(server, "/action"), Some(action))
    }

    pub fn delete(&self, server: &str) -> CallResult {
        self.0.change(Method::DELETE, &path(server, ""), None)
    }

    /// A server reads ACTIVE on a dead host, and `host_status` lags by a minute. The console's log,
    /// though, comes from the host itself, and any member may ask for it.
    pub fn probe_host(&self, server: &str) -> Result<(), Fault> {
        match self.act(server, json!({"os-getConsoleOutput": {"length": 1}})) {
            Ok(_) => Ok(()),
            // These two answers come from the host as well.
            Err(fault) if fault.says("does not have a console") => Ok(()),
            Err(fault) if fault.status() == Some(501) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    /// The last lines of the server's console.
    pub fn console_tail(&self, server: &str) -> Result<String, Fault> {
        let body = json!({"os-getConsoleOutput": {"length": 5}});
        let reply = self.0.send(Method::POST, &path(server, "/action"), Some(body))?;
        Ok(self.0.decode::<Value>(&reply)?["output"].as_str().unwrap_or_default().into())
    }

    fn at(&self, version: &str) -> Api {
        self.0.with_header(VERSION_HEADER, format!("compute {version}"))
    }

    /// The id of the image to rebuild `server` with: `wanted`, or else its own.
    pub fn image_for_rebuild(&self, server: &str, wanted: Option<&str>) -> Result<String, Fault> {
        #[derive(Deserialize)]
        struct Shown {
            /// An empty string if the server boots from a volume.
            image: Value,
            flavor: Flavor,
        }
        let One::<Shown> { server: shown } = self.0.get(&path(server, ""))?;
        let Some(own) = shown.image["id"].as_str() else {
            let why = "the server boots from a volume, which a rebuild would leave as it is";
            return Err(Fault::NotSent(why.into()));
        };
        self.bootable_image(wanted.unwrap_or(own), &shown.flavor)
    }

    /// The id of the image, if Nova can boot it with `flavor`.
    pub fn bootable_image(&self, wanted: &str, flavor: &Flavor) -> Result<String, Fault> {
        // Later microversions drop Nova's proxy for Glance's images, but 2.1 is always supported.
        let image: Image = look_up(&self.at("2.1"), "image", wanted)?;
        match image.misfit(flavor) {
            Some(why) => Err(Fault::NotSent(format!("image {wanted} {why}"))),
            None => Ok(image.id),
        }
    }

    pub fn flavor(&self, wanted: &str) -> Result<Flavor, Fault> {
        look_up(&self.0, "flavor", wanted)
    }

    pub fn check_key_pair(&self, name: &str) -> Result<(), Fault> {
        self.0.get::<Value>(&format!("/os-keypairs/{}", escape(name))).map(drop)
    }

    /// Without `user_data`, the server keeps its own.
    pub fn rebuild(&self, server: &str, image: &str, user_data: Option<&Secret>) -> CallResult {
        match user_data {
            None => self.act(server, json!({"rebuild": {"imageRef": image}})),
            Some(user_data) => Self(self.at(USER_DATA_VERSION))
                .act(server, json!({"rebuild": {"imageRef": image, "user_data": user_data}})),
        }
    }

    pub fn create(&self, server_spec: &ServerSpec, ports: &[String]) -> CallResult {
        let mut server = json!({
            "name": server_spec.name,
            "imageRef": server_spec.image,
            "flavorRef": server_spec.flavor,
            "networks": ports.iter().map(|port| json!({"port": port})).collect::<Value>(),
            "metadata": server_spec.metadata,
            "tags": server_spec.tags,
            "user_data": server_spec.user_data,
            "key_name": server_spec.key_name,
            "availability_zone": server_spec.zone,
            "description": server_spec.description,
            "config_drive": server_spec.config_drive.then_some(true),
        });
        if let Some(fields) = server.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let mut body = json!({"server": server});
        if let Some(group) = &server_spec.server_group {
            body["os:scheduler_hints"] = json!({"group": group});
        }
        match self.at(CREATE_VERSION).create("/servers", "server", body.clone()) {
            // Nova before Stein lacks this microversion, and also the ports that need it.
            Err(fault) if fault.status() == Some(406) => self.0.create("/servers", "server", body),
            result => result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_has_to_be_active_and_to_fit_the_flavor() {
        let misfit = |key: &str, value: Value, disk| {
            let image: Image = serde_json::from_value(json!({"id": "image", key: value})).unwrap();
            image.misfit(&Flavor { id: String::new(), ram: Some(512), disk: Some(disk) })
        };
        let size = "OS-EXT-IMG-SIZE:size";
        for (key, fits, fails) in [
            ("status", json!("ACTIVE"), json!("SAVING")),
            ("minRam", json!(512), json!(513)),
            ("minDisk", json!(1), json!(2)),
            (size, json!(1 << 30), json!((1 << 30) + 1)),
        ] {
            assert_eq!(misfit(key, fits, 1), None, "{key}");
            assert!(misfit(key, fails, 1).is_some(), "{key}");
        }
        assert_eq!(misfit("minDisk", json!(2), 0), None);
    }
}
