//! Servers and their interfaces.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{CallResult, Fault};
use crate::http::Method;
use crate::openstack::rest::{Api, escape, query};
use crate::routers::rules::facts::{Action, Server};
use crate::routers::rules::surgery::Blueprint;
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
        self.0.scan_linked(&format!("/servers/detail?{scope}"), "servers", |it| &it.id, take)
    }

    pub fn named(&self, name: &str) -> Result<Vec<Server>, Fault> {
        // The filter is a regular expression in the database's dialect, so it only narrows the list.
        let pattern = name.replace(|c: char| !c.is_ascii_alphanumeric(), ".");
        let path = format!("/servers/detail?{}", query([("name", pattern.as_str())]));
        let mut servers = self.0.list_linked(&path, "servers", |it: &Server| &it.id)?;
        servers.retain(|server| server.name == name);
        Ok(servers)
    }

    pub fn server(&self, id: &str) -> Result<Option<Server>, Fault> {
        Ok(self.0.find(&path(id, ""))?.map(|One { server }| server))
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
    ) -> Result<(Blueprint, Option<Option<Secret>>), String> {
        // Later versions describe the flavor and no longer name it.
        let api = self.0.with_header(VERSION_HEADER, "compute 2.46".into());
        let One::<Value> { server: it } =
            api.get(&path(server, "")).map_err(|fault| fault.to_string())?;
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
        if it["os-extended-volumes:volumes_attached"]
            .as_array()
            .is_some_and(|volumes| !volumes.is_empty())
        {
            return Err("the server has volumes, which a new one could not be sure to keep".into());
        }
        if !it["key_name"].is_null() && it["user_id"].as_str() != user {
            return Err("the server's key pair belongs to another user".into());
        }
        let groups: Value = self
            .0
            .get("/os-server-groups?all_projects=1")
            .map_err(|fault| format!("server groups: {fault}"))?;
        let is_member = |group: &&Value| {
            group["members"].as_array().is_some_and(|members| members.iter().any(|id| id == server))
        };
        let blueprint = Blueprint {
            name: text(&it["name"]).ok_or("the server has no name")?,
            project: text(&it["tenant_id"]),
            image: text(&it["image"]["id"]).ok_or("the server boots from a volume")?,
            flavor: text(&it["flavor"]["id"]).ok_or("Nova does not name the server's flavor")?,
            key_name: text(&it["key_name"]),
            metadata: Deserialize::deserialize(&it["metadata"])
                .map_err(|_| "the server's metadata is unreadable")?,
            tags: Deserialize::deserialize(&it["tags"])
                .map_err(|_| "the server's tags are unreadable")?,
            zone: text(&it["OS-EXT-AZ:availability_zone"]),
            server_group: groups["server_groups"]
                .as_array()
                .into_iter()
                .flatten()
                .find(is_member)
                .and_then(|group| text(&group["id"])),
            description: text(&it["description"]),
            config_drive: text(&it["config_drive"]).is_some(),
            ..Blueprint::default()
        };
        Ok((blueprint, it.get("OS-EXT-SRV-ATTR:user_data").map(|data| text(data).map(Secret::new))))
    }

    /// Checks that all that `blueprint` names still exists, and puts ids in the place of names.
    pub fn verify(&self, blueprint: &mut Blueprint) -> Result<(), Fault> {
        // Nova has stopped relaying Glance's images in later versions, and this one it must keep.
        let first = self.0.with_header(VERSION_HEADER, "compute 2.1".into());
        for (api, kind, wanted) in
            [(&first, "image", &mut blueprint.image), (&self.0, "flavor", &mut blueprint.flavor)]
        {
            if api
                .get::<Value>(&format!("/{kind}s/{}", escape(wanted)))
                .is_ok_and(|found| found[kind]["status"] != "DELETED")
            {
                continue;
            }
            let all = api.list_linked(
                &format!("/{kind}s?"),
                &format!("{kind}s"),
                |it: &crate::routers::rules::facts::Named| &it.id,
            )?;
            let ids: Vec<_> =
                all.into_iter().filter(|it| it.name == *wanted).map(|it| it.id).collect();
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
        let key = blueprint
            .key_name
            .as_ref()
            .map(|name| self.0.get::<Value>(&format!("/os-keypairs/{}", escape(name))));
        key.transpose().map(drop)
    }

    pub fn create(&self, blueprint: &Blueprint, ports: &[String]) -> CallResult {
        let mut server = json!({
            "name": blueprint.name,
            "imageRef": blueprint.image,
            "flavorRef": blueprint.flavor,
            "networks": ports.iter().map(|port| json!({"port": port})).collect::<Value>(),
            "metadata": blueprint.metadata,
            "tags": blueprint.tags,
            "user_data": blueprint.user_data,
            "key_name": blueprint.key_name,
            "availability_zone": blueprint.zone,
            "description": blueprint.description,
            "config_drive": blueprint.config_drive.then_some(true),
        });
        server
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let mut body = json!({"server": server});
        blueprint
            .server_group
            .iter()
            .for_each(|group| body["os:scheduler_hints"] = json!({"group": group}));
        self.0.create("/servers", "server", body)
    }
}
