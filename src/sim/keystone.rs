//! Keystone: three users, their tokens and the catalogue.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::Settings;
use super::agenda::Agenda;
use super::call::{Call, Ids, Outcome, Reply, text};

/// A user, and the project of the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct User {
    pub name: &'static str,
    pub id: &'static str,
    pub project: &'static str,
}

pub const USERS: [User; 3] = [
    User::new("routers", "a1000000000000000000000000000001", "b1000000000000000000000000000001"),
    User::new("other", "a2000000000000000000000000000002", "b2000000000000000000000000000002"),
    User::new("admin", "a3000000000000000000000000000003", "b3000000000000000000000000000003"),
];

impl User {
    const fn new(name: &'static str, id: &'static str, project: &'static str) -> Self {
        Self { name, id, project }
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

fn find_user(named: &Value) -> Option<User> {
    USERS.into_iter().find(|user| named["name"] == user.name || named["id"] == user.id)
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
                let named = call.param("name").and_then(User::named);
                let projects = named.map(|it| json!({"id": it.project, "name": it.name}));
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
            find_user(given)
                .filter(|user| given["password"] == format!("{}-password", user.name))
                .filter(|user| project["name"] == user.name || project["id"] == user.project)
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
        let body = json!({"token": {
            "issued_at": call.now, "expires_at": expires, "catalog": catalog,
            "user": {"id": user.id, "name": user.name, "domain": domain},
            "project": {"id": user.project, "name": user.name, "domain": domain},
            "roles": [{"name": if user.is_admin() { "admin" } else { "member" }}],
        }});
        Ok(Reply::new(201, body).header("x-subject-token", token))
    }
}
