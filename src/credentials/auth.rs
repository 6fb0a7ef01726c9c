//! The user, the authentication method and the scope of a login.

use std::fmt;

use super::settings::{Settings, is_word, normal};
use super::{Error, url};
use crate::text;
use crate::text::secret::Secret;

pub const NO_PASSWORD: &str = "password is missing; add it under auth in clouds.yaml or \
    secure.yaml (OS_PASSWORD counts only when the other OS_* variables describe the cloud)";

#[derive(Clone, Debug, PartialEq)]
pub enum Auth {
    None,
    Basic {
        user: String,
        password: Secret,
    },
    /// A token that is sent as it is.
    Fixed(Secret),
    Keystone(Login),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    /// Ends in `/v3`.
    pub url: String,
    pub proof: Proof,
    /// Without one, Keystone takes the application credential's project or the user's default.
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Proof {
    /// The password is optional, since the clouds.yaml from Horizon has none. It loads with a
    /// warning.
    Password(Owned, Option<Secret>),
    Token(Secret),
    /// An application credential's id, or its name and its user.
    Application {
        credential: String,
        user: Option<Owned>,
        secret: Secret,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    Project(Owned),
    Domain(Named),
    System,
}

/// A domain.
#[derive(Clone, Debug, PartialEq)]
pub enum Named {
    Id(String),
    Name(String),
}

/// A user or a project, whose name is unique only within its domain.
#[derive(Clone, Debug, PartialEq)]
pub enum Owned {
    Id(String),
    Name(String, Named),
}

const TYPES: [&str; 6] =
    ["password", "v3applicationcredential", "token", "admin_token", "http_basic", "none"];

impl Auth {
    pub(super) fn read(settings: &Settings) -> Result<Self, Error> {
        let kind = match settings.written("auth_type") {
            Some(kind) => normal(kind),
            None if settings.get("application_credential_secret").is_some() => TYPES[1].into(),
            None => TYPES[0].into(),
        };
        let need = |key| {
            let advice = format!("auth_type {kind} needs it");
            settings.get(key).map(String::from).ok_or_else(|| settings.missing(key, &advice))
        };
        let secret = |key| need(key).map(Secret::new);
        let keystone = || {
            let advice = "give Keystone's address, or set auth_type to none or http_basic";
            let url = settings.first(&["auth_url"], url)?;
            let url = url.ok_or_else(|| settings.missing("auth_url", advice))?;
            Ok(format!("{}/v3", url.trim_end_matches("/v3").trim_end_matches("/v2.0")))
        };
        let user = || {
            let user = owned(settings, "user", "username")?;
            user.ok_or_else(|| settings.missing("username", "give it or user_id"))
        };
        Ok(match kind.as_str() {
            "" | "none" | "noauth" => Self::None,
            "http_basic" => Self::Basic { user: need("username")?, password: secret("password")? },
            "admin_token" | "token_endpoint" => Self::Fixed(secret("token")?),
            "password" | "v3password" => Self::Keystone(Login {
                url: keystone()?,
                proof: Proof::Password(user()?, secret("password").ok()),
                scope: scope(settings)?,
            }),
            "token" | "v3token" => Self::Keystone(Login {
                url: keystone()?,
                proof: Proof::Token(secret("token")?),
                scope: scope(settings)?,
            }),
            "v3applicationcredential" | "applicationcredential" | "application_credential" => {
                let url = keystone()?;
                let (credential, user) = match need("application_credential_name") {
                    Ok(name) if settings.get("application_credential_id").is_none() => {
                        (name, Some(user()?))
                    }
                    _ => (need("application_credential_id")?, None),
                };
                let secret = secret("application_credential_secret")?;
                let proof = Proof::Application { credential, user, secret };
                Self::Keystone(Login { url, proof, scope: None })
            }
            other => {
                let name = if is_word(other) { other } else { "this type" };
                let advice = match text::suggest(other, TYPES) {
                    Some(meant) => format!("did you mean {meant}?"),
                    None => format!("use one of {}", TYPES.join(", ")),
                };
                return Err(
                    settings.wrong("auth_type", format!("{name} is not supported; {advice}"))
                );
            }
        })
    }

    pub(super) fn describe(&self) -> Vec<(&'static str, String)> {
        let (kind, user) = match self {
            Self::None => ("none", None),
            Self::Basic { user, .. } => ("http_basic", Some(user.clone())),
            Self::Fixed(_) => ("admin_token", None),
            Self::Keystone(login) => match &login.proof {
                Proof::Password(user, _) => ("password", Some(user.to_string())),
                Proof::Token(_) => ("token", None),
                Proof::Application { credential, .. } => {
                    (TYPES[1], Some(format!("application credential {credential}")))
                }
            },
        };
        let mut lines = vec![("auth type", kind.to_owned())];
        lines.extend(user.map(|user| ("user", user)));
        if let Self::Keystone(Login { url, proof, scope }) = self {
            let scope = match (scope, proof) {
                (Some(Scope::Project(project)), _) => format!("project {project}"),
                (Some(Scope::Domain(domain)), _) => format!("domain {domain}"),
                (Some(Scope::System), _) => "system".into(),
                (None, Proof::Application { .. }) => "the credential's project".into(),
                (None, _) => "the user's default project".into(),
            };
            lines.extend([("scope", scope), ("Keystone", url.clone())]);
        }
        lines
    }
}

fn domain(settings: &Settings, prefix: &str) -> Option<Named> {
    let get = |suffix| settings.get(&format!("{prefix}domain{suffix}")).map(String::from);
    get("_id").or_else(|| get("")).map(Named::Id).or_else(|| get("_name").map(Named::Name))
}

/// The user or the project, as `kind` says. An id takes precedence over a name.
fn owned(settings: &Settings, kind: &str, name_key: &str) -> Result<Option<Owned>, Error> {
    if let Some(id) = settings.get(&format!("{kind}_id")) {
        return Ok(Some(Owned::Id(id.into())));
    }
    let Some(name) = settings.get(name_key) else { return Ok(None) };
    // In a project's login, openstacksdk copies `domain_id` to both, where it beats their names.
    let has_project = settings.get("project_id").or(settings.get("project_name")).is_some();
    if has_project
        && settings.get(&format!("{kind}_domain_id")).is_none()
        && let Some(id) = settings.get("domain_id")
    {
        return Ok(Some(Owned::Name(name.into(), Named::Id(id.into()))));
    }
    match [&format!("{kind}_"), "", "default_"].iter().find_map(|prefix| domain(settings, prefix)) {
        Some(domain) => Ok(Some(Owned::Name(name.into(), domain))),
        None => Err(settings.missing(&format!("{kind}_domain_name"), "it is usually Default")),
    }
}

fn scope(settings: &Settings) -> Result<Option<Scope>, Error> {
    // Without this, the login would go to the user's default project.
    if settings.get("trust_id").is_some() {
        return Err(
            settings.wrong("trust_id", "trusts are not supported; use an application credential")
        );
    }
    let all = |text: &str| {
        if text.eq_ignore_ascii_case("all") {
            Ok(Scope::System)
        } else {
            Err("the only such scope is all".into())
        }
    };
    match (settings.first(&["system_scope"], all)?, owned(settings, "project", "project_name")?) {
        (Some(_), Some(_)) => Err(settings.wrong("system_scope", "give it or a project, not both")),
        (system, project) => {
            Ok(system.or(project.map(Scope::Project)).or(domain(settings, "").map(Scope::Domain)))
        }
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Id(text) | Self::Name(text)) = self;
        f.write_str(text)
    }
}

impl fmt::Display for Owned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => f.write_str(id),
            Self::Name(name, domain) => write!(f, "{name} in domain {domain}"),
        }
    }
}
