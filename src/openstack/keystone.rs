//! Keystone's side of a session: what to send for a token, and what its answer holds.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::credentials::{self, Cloud, Login, NO_PASSWORD, Named, Owned, Proof, Scope, Service};
use crate::http::Response;
use crate::text;
use crate::text::secret::Secret;
use crate::time::Time;

/// The body of `POST /auth/tokens`.
pub fn request(login: &Login) -> Result<Value, &'static str> {
    let (method, proof) = match &login.proof {
        Proof::Password(user, password) => {
            let mut user = owned(user);
            user["password"] = json!(password.as_ref().ok_or(NO_PASSWORD)?);
            ("password", json!({ "user": user }))
        }
        Proof::Token(token) => ("token", json!({ "id": token })),
        Proof::Application { .. } if login.scope.is_some() => {
            return Err("an application credential works only in its own project; use a password");
        }
        Proof::Application { credential, user, secret } => {
            let proof = match user {
                Some(user) => json!({ "name": credential, "user": owned(user), "secret": secret }),
                None => json!({ "id": credential, "secret": secret }),
            };
            ("application_credential", proof)
        }
    };
    let mut auth = json!({ "identity": { "methods": [method], method: proof } });
    if let Some(scope) = &login.scope {
        auth["scope"] = match scope {
            Scope::Project(project) => json!({ "project": owned(project) }),
            Scope::Domain(domain) => json!({ "domain": named(domain) }),
            Scope::System => json!({ "system": { "all": true } }),
        };
    }
    Ok(json!({ "auth": auth }))
}

fn named(domain: &Named) -> Value {
    match domain {
        Named::Id(id) => json!({ "id": id }),
        Named::Name(name) => json!({ "name": name }),
    }
}

fn owned(thing: &Owned) -> Value {
    match thing {
        Owned::Id(id) => json!({ "id": id }),
        Owned::Name(name, domain) => json!({ "name": name, "domain": named(domain) }),
    }
}

/// Whether Keystone itself rejected the credentials. It answers 404 to an unknown application
/// credential, but so does any web server to a wrong address.
pub fn refused(response: &Response) -> bool {
    match response.status().as_u16() {
        401 | 403 => true,
        404 => super::rest::parse_answer::<Value>(response.body()).is_some(),
        _ => false,
    }
}

pub struct Token {
    pub value: Secret,
    body: Body,
}

#[derive(Deserialize)]
struct Body {
    issued_at: Option<Time>,
    expires_at: Time,
    user: Option<Item>,
    project: Option<Item>,
    domain: Option<Item>,
    system: Option<Value>,
    #[serde(default)]
    roles: Vec<Item>,
    #[serde(default)]
    catalog: Vec<Listing>,
}

/// A user, project, domain or role.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Item {
    pub id: String,
    pub name: String,
    pub domain_id: Option<String>,
}

#[derive(Deserialize)]
struct Listing {
    r#type: String,
    name: Option<String>,
    #[serde(default)]
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    interface: String,
    region_id: Option<String>,
    region: Option<String>,
    url: String,
}

/// Who Keystone says we are. It is empty without Keystone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub user_id: Option<String>,
    pub project_id: Option<String>,
    pub roles: Vec<String>,
}

impl Token {
    /// Reads the answer to a login. An error body is never quoted, as it can echo the request.
    pub fn read(response: &Response) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Answer {
            token: Body,
        }
        let status = response.status();
        if refused(response) {
            let advice = "check the credentials, and that they have a role in the scope";
            return Err(format!("it refused the login ({status}); {advice}"));
        } else if status.is_server_error() || status == 429 {
            return Err(format!("it answered {status}"));
        }
        let value = response.headers().get("x-subject-token").and_then(|value| value.to_str().ok());
        let (true, Some(value), Some(Answer { token: body })) =
            (status.is_success(), value, super::rest::parse_answer(response.body()))
        else {
            return Err(format!("it answered {status} without a usable token; check auth_url"));
        };
        if body.project.is_none() && body.domain.is_none() && body.system.is_none() {
            return Err(
                "the token is unscoped; set project_name, project_id or system_scope".into()
            );
        }
        Ok(Self { value: Secret::new(value.into()), body })
    }

    /// How long the token is valid, from Keystone's two timestamps, since our clock may differ.
    pub fn lifetime(&self) -> Duration {
        self.body.issued_at.map_or(Duration::MAX, |issued| self.body.expires_at - issued)
    }

    pub fn identity(&self) -> Identity {
        let id = |item: &Option<Item>| item.as_ref().map(|item| item.id.clone());
        let roles = self.body.roles.iter().map(|role| role.name.clone()).collect();
        Identity { user_id: id(&self.body.user), project_id: id(&self.body.project), roles }
    }

    /// The catalogue's address for `service`, in the region and on an interface that `cloud` wants.
    pub fn endpoint(&self, service: Service, cloud: &Cloud) -> Result<String, String> {
        fn region(endpoint: &Endpoint) -> &str {
            endpoint.region_id.as_deref().or(endpoint.region.as_deref()).unwrap_or("no region")
        }
        let kind = service.kind();
        let wanted = cloud.listings.get(&service).cloned().unwrap_or_default();
        let listings = self.body.catalog.iter().filter(|listing| {
            let has_type = match &wanted.service_type {
                Some(service_type) => listing.r#type == *service_type,
                None => listing.r#type.replace('-', "") == kind,
            };
            // Old catalogues have no names.
            let has_name = match (&wanted.service_name, &listing.name) {
                (Some(wanted), Some(name)) => wanted == name,
                _ => true,
            };
            has_type && has_name
        });
        let all: Vec<_> = listings.flat_map(|listing| &listing.endpoints).collect();
        let listed: Vec<_> = all
            .iter()
            .map(|endpoint| format!("{} in {}", endpoint.interface, region(endpoint)))
            .collect();
        let fail = |problem: &str| {
            let listed = if listed.is_empty() { "none".into() } else { listed.join(", ") };
            text::printable(&format!("{problem} (the catalogue lists {listed})"))
        };
        let interfaces = cloud.interfaces.get(&service).map_or(&[][..], Vec::as_slice);
        for &interface in interfaces {
            let mut found = all.iter().filter(|endpoint| {
                endpoint.interface == interface
                    && wanted.region.as_ref().is_none_or(|want| want == region(endpoint))
            });
            let Some(first) = found.next() else { continue };
            if found.any(|other| region(other) != region(first) && other.url != first.url) {
                return Err(fail(&format!("{service} is in several regions; set region_name")));
            }
            return credentials::url(&first.url)
                .map_err(|why| format!("the catalogue's entry for {service}: {why}"));
        }
        let place = wanted.region.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
        let advice = format!("set interface, region_name or {kind}_endpoint_override");
        Err(fail(&format!(
            "{service} has no {} endpoint{place}; {advice}",
            interfaces.join(" or ")
        )))
    }
}
