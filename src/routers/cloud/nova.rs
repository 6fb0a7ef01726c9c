//! Servers and their interfaces.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{CallResult, Fault};
use crate::http::Method;
use crate::openstack::rest::{Api, escape, query};
use crate::routers::rules::disruption::ServerSpec;
use crate::routers::rules::facts::{Action, Named, Server};
use crate::secret::Secret;

/// It has tags, locks and the log of a deleted server, and dates from Pike.
pub const VERSION: &str = "2.53";
pub const VERSION_HEADER: &str = "openstack-api-version";

pub struct Nova(pub Api);

#[derive(Deserialize)]
struct One<T> {
    server: T,
}

fn path(server: &str, rest: &str) -> String {
    format!("/servers/{}{rest}", escape(server))
}

impl Nova {
    /// The servers of `project`, or of the credentials' own.
    pub fn scan(&self, project: Option<&str>, take: &mut dyn FnMut(Server)) -> Result<(), Fault> {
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
        self.act(server, json!({"os-getConsoleOutput": {"length": 1}})).map(drop)
    }

    /// What it takes to make `server` again, and apart from that its user data, if Nova shows it.
    pub fn describe(
        &self,
        server: &str,
        user: Option<&str>,
    ) -> Result<(ServerSpec, Option<Option<Secret>>), String> {
        // Later versions describe the flavor and no longer name it.
        let api = self.0.with_header(VERSION_HEADER, "compute 2.46".into());
        let One::<Value> { server: shown } =
            api.get(&path(server, "")).map_err(|fault| fault.to_string())?;
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
        if shown["os-extended-volumes:volumes_attached"]
            .as_array()
            .is_some_and(|volumes| !volumes.is_empty())
        {
            return Err("the server has volumes, which a new one could not be sure to keep".into());
        }
        if !shown["key_name"].is_null() && shown["user_id"].as_str() != user {
            return Err("the server's key pair belongs to another user".into());
        }
        let groups: Value = self
            .0
            .get("/os-server-groups?all_projects=1")
            .map_err(|fault| format!("server groups: {fault}"))?;
        let is_member = |group: &&Value| {
            group["members"].as_array().is_some_and(|members| members.iter().any(|id| id == server))
        };
        let server_spec = ServerSpec {
            name: text(&shown["name"]).ok_or("the server has no name")?,
            project: text(&shown["tenant_id"]),
            image: text(&shown["image"]["id"]).ok_or("the server boots from a volume")?,
            flavor: text(&shown["flavor"]["id"]).ok_or("Nova does not name the server's flavor")?,
            key_name: text(&shown["key_name"]),
            metadata: Deserialize::deserialize(&shown["metadata"])
                .map_err(|_| "the server's metadata is unreadable")?,
            tags: Deserialize::deserialize(&shown["tags"])
                .map_err(|_| "the server's tags are unreadable")?,
            zone: text(&shown["OS-EXT-AZ:availability_zone"]),
            server_group: groups["server_groups"]
                .as_array()
                .into_iter()
                .flatten()
                .find(is_member)
                .and_then(|group| text(&group["id"])),
            description: text(&shown["description"]),
            config_drive: text(&shown["config_drive"]).is_some(),
            ..ServerSpec::default()
        };
        Ok((
            server_spec,
            shown.get("OS-EXT-SRV-ATTR:user_data").map(|data| text(data).map(Secret::new)),
        ))
    }

    /// Checks that all that `server spec` names still exists, and puts ids in the place of names.
    pub fn verify(&self, server_spec: &mut ServerSpec) -> Result<(), Fault> {
        // Nova has stopped relaying Glance's images in later versions, and this one it must keep.
        let first = self.0.with_header(VERSION_HEADER, "compute 2.1".into());
        for (api, kind, wanted) in [
            (&first, "image", &mut server_spec.image),
            (&self.0, "flavor", &mut server_spec.flavor),
        ] {
            if api
                .get::<Value>(&format!("/{kind}s/{}", escape(wanted)))
                .is_ok_and(|found| found[kind]["status"] != "DELETED")
            {
                continue;
            }
            let all =
                api.list_linked(&format!("/{kind}s?"), &format!("{kind}s"), |named: &Named| {
                    &named.id
                })?;
            let ids: Vec<_> = all
                .into_iter()
                .filter(|named| named.name == *wanted)
                .map(|named| named.id)
                .collect();
            *wanted = match &ids[..] {
                [id] => id.clone(),
                [] => return Err(Fault::NotSent(format!("{kind} {wanted} is not found"))),
                _ => {
                    return Err(Fault::NotSent(format!(
                        "{kind} name {wanted} is ambiguous: {}; use an id",
                        ids.join(", ")
                    )));
                }
            };
        }
        let key = server_spec
            .key_name
            .as_ref()
            .map(|name| self.0.get::<Value>(&format!("/os-keypairs/{}", escape(name))));
        key.transpose().map(drop)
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
        self.0.create("/servers", "server", body)
    }
}
