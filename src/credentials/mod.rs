//! How to reach a cloud and log in to it, from the files and variables that OpenStack users have.
//!
//! Each source (`clouds`, the environment, `ironic_conf`) is reduced to flat `settings`, and one
//! function turns those into a [`Cloud`].

mod auth;
pub mod clouds;
mod ini;
mod ironic_conf;
mod settings;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use ureq::http::Uri;

pub use self::auth::{Auth, Login, NO_PASSWORD, Named, Owned, Proof, Scope};
pub use self::ironic_conf::{ConfPaths, IronicConf};
use self::settings::Settings;
use crate::http::proxy::Proxies;
use crate::http::tls::{self, Trust};
use crate::text;

/// The environment. It is passed in, so that nothing here depends on the process's own.
pub type Env = BTreeMap<String, String>;

/// What is wrong, where, and how to fix it. It never quotes a value that could be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self(text::printable(&format!("{place}: {problem}")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Baremetal,
    Compute,
    Network,
}

impl Service {
    const ALL: [Self; 3] = [Self::Baremetal, Self::Compute, Self::Network];

    /// The service's type in the catalogue, which also begins the names of its settings.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Baremetal => "baremetal",
            Self::Compute => "compute",
            Self::Network => "network",
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Baremetal => "Ironic",
            Self::Compute => "Nova",
            Self::Network => "Neutron",
        })
    }
}

/// Which of the catalogue's entries is a service's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub region: Option<String>,
    /// In place of [`Service::kind`].
    pub service_type: Option<String>,
    pub service_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cloud {
    pub name: String,
    /// The files that it was read from.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    /// A character in the credentials that may be why a login is refused.
    pub stray_character: Option<String>,
    pub auth: Auth,
    /// The region of the cloud as a whole. A service may have its own, in `listings`.
    pub region: Option<String>,
    pub listings: BTreeMap<Service, Listing>,
    /// For each service, the catalogue's interfaces in order of preference.
    pub interfaces: BTreeMap<Service, Vec<&'static str>>,
    /// Addresses that take the place of the catalogue's.
    pub overrides: BTreeMap<Service, String>,
    pub tls: tls::Settings,
    pub proxies: Proxies,
}

impl Cloud {
    /// The cloud called `name`; failing that, the one that `OS_CLOUD` names, the one that `OS_*`
    /// variables describe, or the only one in the file.
    pub fn find(name: Option<&str>, clouds_file: Option<&Path>, env: &Env) -> Result<Self, Error> {
        let chosen_by = name.is_none().then_some("OS_CLOUD");
        for key in chosen_by.into_iter().chain(["OS_CLIENT_CONFIG_FILE", "OS_CLIENT_SECURE_FILE"]) {
            if variable(env, key).is_some_and(|value| value.ends_with('\r')) {
                return Err(Error::new(key, settings::CARRIAGE_RETURN));
            }
        }
        match (name.or_else(|| variable(env, "OS_CLOUD")), Settings::from_env(env)) {
            (None, Some(settings)) => Self::from_settings(&settings, "envvars", env),
            (name, _) => clouds::load(name, clouds_file, env),
        }
    }

    /// One service that needs no authentication.
    pub fn open(service: Service, endpoint: &str, env: &Env) -> Result<Self, Error> {
        let mut settings = Settings::new("endpoint");
        settings.set("auth_type", "none", "endpoint");
        Self::from_settings(&settings, "endpoint", env)?.with_endpoint(service, endpoint)
    }

    pub fn with_endpoint(mut self, service: Service, endpoint: &str) -> Result<Self, Error> {
        let url = url(endpoint).map_err(|why| Error::new(format!("{service}'s endpoint"), why))?;
        self.overrides.insert(service, url);
        Ok(self)
    }

    /// A digest of where the services are, and of the login's scope. While it is the same, so is
    /// the cloud. It has no part of a secret.
    pub fn place(&self) -> u64 {
        let keystone = match &self.auth {
            Auth::Keystone(login) => format!("{} {:?}", login.url, login.scope),
            _ => String::new(),
        };
        crate::model::call::fingerprint(&format!(
            "{keystone} {:?} {:?}",
            self.listings, self.overrides
        ))
    }

    /// Labelled lines for a person to check, with secrets masked.
    pub fn describe(&self) -> Vec<(&'static str, String)> {
        let mut lines = self.auth.describe();
        lines.extend(self.region.clone().map(|region| ("region", region)));
        for (service, listing) in &self.listings {
            if let Some(region) = &listing.region
                && listing.region != self.region
            {
                let label = match service {
                    Service::Baremetal => "Ironic region",
                    Service::Compute => "Nova region",
                    Service::Network => "Neutron region",
                };
                lines.push((label, region.clone()));
            }
        }
        lines.extend([("TLS", self.tls.to_string()), ("proxy", self.proxies.to_string())]);
        lines.into_iter().map(|(label, value)| (label, text::printable(&value))).collect()
    }

    fn from_settings(settings: &Settings, name: &str, env: &Env) -> Result<Self, Error> {
        settings.check_line_ends()?;
        let auth = Auth::read(settings)?;
        let (mut interfaces, mut overrides) = (BTreeMap::new(), BTreeMap::new());
        let mut listings = BTreeMap::new();
        let region = settings.get("region_name").map(String::from);
        for service in Service::ALL {
            let own = |key| format!("{}_{key}", service.kind());
            let own_value = |key| settings.get(&own(key)).map(String::from);
            let listing = Listing {
                region: own_value("region_name").or(region.clone()),
                service_type: own_value("service_type"),
                service_name: own_value("service_name"),
            };
            listings.insert(service, listing);
            let keys = [
                &own("endpoint_type"),
                &own("interface"),
                "endpoint_type",
                "interface",
                "valid_interfaces",
            ];
            let chosen = settings.first(&keys, parse_interfaces)?;
            interfaces.insert(service, chosen.unwrap_or_else(|| vec!["public"]));
            let mut address =
                settings.first(&[&own("endpoint_override"), &own("endpoint")], url)?;
            if address.is_none() && !matches!(auth, Auth::Keystone(_)) {
                address = settings.first(&["endpoint"], url)?;
            }
            overrides.extend(address.map(|address| (service, address)));
        }

        let tls = read_tls(settings, env)?;
        let mut warnings = settings.warnings.clone();
        let stray_character = settings.stray_character();
        warnings.extend(stray_character.clone());
        if tls.trust == Trust::Anyone {
            let risk = "TLS certificates are not checked, so anyone on the path can read the traffic; turn the check on, and name the CA in cacert (cafile in ironic.conf)";
            warnings.push(settings.error(risk).0);
        }
        if let Auth::Keystone(Login { proof: Proof::Password(_, None), .. }) = auth {
            warnings.push(settings.error(NO_PASSWORD).0);
        }
        Ok(Self {
            name: name.into(),
            files: settings.files.clone(),
            warnings,
            stray_character,
            auth,
            region,
            listings,
            interfaces,
            overrides,
            tls,
            proxies: Proxies::from_env(env).map_err(|why| Error::new("the environment", why))?,
        })
    }
}

fn read_tls(settings: &Settings, env: &Env) -> Result<tls::Settings, Error> {
    let path = |key| {
        settings.get(key).map(|path| match (path.strip_prefix("~/"), variable(env, "HOME")) {
            (Some(rest), Some(home)) => Path::new(home).join(rest),
            _ => path.into(),
        })
    };
    let insecure = settings.first(&["insecure"], flag)? == Some(true);
    // The SDK's HTTP library reads these where the cloud names no CA.
    let bundle = variable(env, "REQUESTS_CA_BUNDLE").or(variable(env, "CURL_CA_BUNDLE"));
    let trust = match settings.get("verify").map(flag) {
        _ if insecure => Trust::Anyone,
        Some(Ok(false)) => Trust::Anyone,
        // `verify` may also name the CA file.
        Some(Err(_)) => path("cacert").or(path("verify")).map_or(Trust::Host, Trust::File),
        _ => path("cacert").or(bundle.map(PathBuf::from)).map_or(Trust::Host, Trust::File),
    };
    let identity = match (path("cert"), path("key")) {
        (Some(cert), key) => Some((cert.clone(), key.unwrap_or(cert))),
        (None, Some(_)) => {
            return Err(settings.missing("cert", "a client key needs its certificate"));
        }
        (None, None) => None,
    };
    Ok(tls::Settings { trust, identity })
}

fn variable<'a>(env: &'a Env, name: &str) -> Option<&'a str> {
    env.get(name).map(String::as_str).filter(|value| !value.is_empty())
}

fn read(path: &Path) -> Result<String, Error> {
    text::read(path).map_err(|error| Error::new(path.display(), error))
}

fn line_of(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}

/// Checks the address of a service, and drops its trailing slash.
pub fn url(text: &str) -> Result<String, String> {
    let text = text.trim().trim_end_matches('/');
    let wrong = || "not an address; write it like https://host:port".to_owned();
    let uri: Uri = text.parse().map_err(|_| wrong())?;
    let (Some("http" | "https"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        return Err(wrong());
    };
    if text.contains('@') {
        return Err("an address may not hold a user or password; use auth_type http_basic".into());
    }
    let bad_port = authority.port().is_none() && authority.as_str() != authority.host();
    if bad_port || authority.host().is_empty() || text.contains(['?', '#', '{']) {
        return Err(wrong());
    }
    Ok(text.into())
}

fn flag(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

fn parse_interfaces(list: &str) -> Result<Vec<&'static str>, String> {
    let one = |word: &str| {
        let word = word.trim().trim_end_matches("url");
        let known = ["public", "internal", "admin"].into_iter().find(|&known| known == word);
        known.ok_or_else(|| "write public, internal or admin".to_owned())
    };
    list.to_lowercase().split(',').map(one).collect()
}
