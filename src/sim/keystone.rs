//! Keystone: a few users, their tokens and the catalogue.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::Settings;
use super::agenda::Agenda;
use super::call::{Call, Ids, Outcome, Reply, text};

const TENANT_PROJECT: &str = "b4000000000000000000000000000004";
const SERVICE_PROJECT: &str = "b6000000000000000000000000000006";

const MEMBER: &[&str] = &["member", "reader"];
const ADMIN: &[&str] = &["admin", "manager", "member", "reader"];
const SERVICE: &[&str] = &["admin", "manager", "member", "reader", "service"];

/// A user, and the scope of their token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct User {
    pub name: &'static str,
    pub id: &'static str,
    pub project: &'static str,
    project_name: &'static str,
    roles: &'static [&'static str],
    /// The token is for the system, and not for the project.
    pub has_system_scope: bool,
}

/// The users whose projects have networks.
pub const USERS: [User; 3] = [
    User::new("routers", "a1000000000000000000000000000001", "b1000000000000000000000000000001"),
    User::new("other", "a2000000000000000000000000000002", "b2000000000000000000000000000002"),
    User::new("admin", "a3000000000000000000000000000003", "b3000000000000000000000000000003")
        .member_of("admin", ADMIN),
];

const BARE_METAL_USERS: [User; 3] = [
    User::new("tenant-admin", "a4000000000000000000000000000004", TENANT_PROJECT)
        .member_of("tenant", ADMIN),
    User::new("tenant-member", "a5000000000000000000000000000005", TENANT_PROJECT)
        .member_of("tenant", MEMBER),
    User::new("ironic", "a6000000000000000000000000000006", SERVICE_PROJECT)
        .member_of("service", SERVICE),
];

impl User {
    /// A member of the project of the same name.
    const fn new(name: &'static str, id: &'static str, project: &'static str) -> Self {
        Self { name, id, project, project_name: name, roles: MEMBER, has_system_scope: false }
    }

    const fn member_of(self, project_name: &'static str, roles: &'static [&'static str]) -> Self {
        Self { project_name, roles, ..self }
    }

    pub fn has_role(self, role: &str) -> bool {
        self.roles.contains(&role)
    }

    pub fn named(name: &str) -> Option<Self> {
        USERS.into_iter().find(|user| user.name == name)
    }

    pub fn is_admin(self) -> bool {
        self.name == "admin"
    }

    pub fn sees(self, owner: Self) -> bool {
        self == owner || self.is_admin()
    }
}

struct Credential {
    name: String,
    secret: String,
    user: User,
}

pub struct Keystone {
    ids: Ids,
    lifetime: Duration,
    tokens: BTreeMap<String, User>,
    expiries: Agenda<String>,
    credentials: BTreeMap<String, Credential>,
}

fn error(status: u16, title: &str, message: &str) -> Reply {
    Reply::new(status, json!({"error": {"code": status, "title": title, "message": message}}))
}

fn unauthorized() -> Reply {
    error(401, "Unauthorized", "The request you have made requires authentication.")
}

fn all_users() -> impl Iterator<Item = User> {
    USERS.into_iter().chain(BARE_METAL_USERS)
}

fn find_user(named: &Value) -> Option<User> {
    all_users().find(|user| named["name"] == user.name || named["id"] == user.id)
}

impl Keystone {
    pub fn new(settings: &Settings, ids: Ids) -> Self {
        let (tokens, credentials) = Default::default();
        Self {
            ids,
            lifetime: settings.token_lifetime,
            tokens,
            expiries: Agenda::new(),
            credentials,
        }
    }

    pub fn revoke_tokens(&mut self) {
        self.tokens.clear();
    }

    /// Whose token the call carries, or the 401 that every service gives.
    pub fn caller(&mut self, call: &Call) -> Result<User, Reply> {
        while let Some((_, token)) = self.expiries.due(call.now) {
            self.tokens.remove(&token);
        }
        let user = call.header("x-auth-token").and_then(|token| self.tokens.get(token));
        user.copied().ok_or_else(|| {
            let challenge = format!("Keystone uri=\"{}\"", call.url("/identity/v3"));
            unauthorized().header("www-authenticate", challenge)
        })
    }

    pub fn handle(&mut self, call: &Call, path: &[&str]) -> Outcome {
        let links = json!([{"rel": "self", "href": call.url("/identity/v3/")}]);
        let version = json!({"id": "v3.14", "status": "stable", "links": links});
        match (call.method, path) {
            ("GET", []) => Ok(Reply::new(300, json!({"versions": {"values": [version]}}))),
            ("GET", ["v3"]) => Reply::ok(json!({"version": version})),
            ("POST", ["v3", "auth", "tokens"]) => self.issue(call),
            ("GET", ["v3", "projects"]) if self.caller(call)?.is_admin() => {
                let named = all_users().find(|user| call.param("name") == Some(user.project_name));
                let projects =
                    named.map(|user| json!({"id": user.project, "name": user.project_name}));
                Reply::ok(json!({"projects": projects.as_slice()}))
            }
            ("POST", ["v3", "users", _, "application_credentials"]) => {
                let (user, id, secret) = (self.caller(call)?, self.ids.hex(), self.ids.hex());
                let name = text(&call.body["application_credential"]["name"]).to_owned();
                let made = json!({"id": id, "name": name, "secret": secret});
                self.credentials.insert(id, Credential { name, secret, user });
                Ok(Reply::new(201, json!({"application_credential": made})))
            }
            _ => Err(Reply::empty(404)),
        }
    }

    fn authenticate(&self, auth: &Value) -> Result<User, Reply> {
        let (identity, project) = (&auth["identity"], &auth["scope"]["project"]);
        let user = if identity["methods"][0] == "application_credential" {
            let given = &identity["application_credential"];
            let known = self.credentials.get(text(&given["id"])).or_else(|| {
                let user = find_user(&given["user"])?;
                self.credentials.values().find(|one| one.user == user && given["name"] == one.name)
            });
            let missing = || error(404, "Not Found", "Could not find Application Credential.");
            let known = known.ok_or_else(missing)?;
            (given["secret"] == known.secret && auth["scope"].is_null()).then_some(known.user)
        } else if project["name"].is_string() && project["domain"].is_null() {
            return Err(error(400, "Bad Request", "Expecting to find domain in project."));
        } else {
            let given = &identity["password"]["user"];
            let user = find_user(given)
                .filter(|user| given["password"] == format!("{}-password", user.name))
                .ok_or_else(unauthorized)?;
            if auth["scope"]["system"]["all"] == true {
                user.is_admin().then_some(User { has_system_scope: true, ..user })
            } else {
                let is_own = project["name"] == user.project_name || project["id"] == user.project;
                is_own.then_some(user)
            }
        };
        user.ok_or_else(unauthorized)
    }

    fn issue(&mut self, call: &Call) -> Outcome {
        let user = self.authenticate(&call.body["auth"])?;
        let (token, expires) = (self.ids.hex(), call.now + self.lifetime);
        self.tokens.insert(token.clone(), user);
        self.expiries.add(expires, token.clone());
        let services = [
            ("identity", "keystone", "/identity/v3"),
            ("compute", "nova", "/compute/v2.1"),
            ("network", "neutron", "/network"),
            ("baremetal", "ironic", "/baremetal"),
        ];
        let catalog = services.map(|(kind, name, path)| {
            let endpoints = ["public", "internal"].map(|interface| {
                json!({
                    "id": format!("{name}-{interface}"), "interface": interface,
                    "region": "RegionOne", "region_id": "RegionOne", "url": call.url(path),
                })
            });
            json!({"id": name, "type": kind, "name": name, "endpoints": endpoints})
        });
        let domain = json!({"id": "default", "name": "Default"});
        let roles: Vec<Value> = user.roles.iter().map(|role| json!({"name": role})).collect();
        let mut body = json!({"token": {
            "issued_at": call.now, "expires_at": expires, "catalog": catalog,
            "user": {"id": user.id, "name": user.name, "domain": domain},
            "roles": roles,
        }});
        if user.has_system_scope {
            body["token"]["system"] = json!({"all": true});
        } else {
            body["token"]["project"] =
                json!({"id": user.project, "name": user.project_name, "domain": domain});
        }
        Ok(Reply::new(201, body).header("x-subject-token", token))
    }
}
