//! What a conductor's own `ironic.conf` says about its capacity and its API.

use std::path::Path;

use super::ini::Ini;
use super::settings::{AUTH_KEYS, OLD_KEYS, Settings, is_word};
use super::{Auth, Cloud, Env, Error, Service, flag, read, url};
use crate::text;

/// The section in which the conductor finds its own API.
const CATALOG: &str = "service_catalog";

/// The options of `[conductor]` that bound its work, with Ironic's defaults.
const CAPACITY: [(&str, u32); 6] = [
    ("workers_pool_size", 300),
    ("reserved_workers_pool_percentage", 5),
    ("periodic_max_workers", 8),
    ("sync_power_state_workers", 8),
    ("max_concurrent_deploy", 250),
    ("max_concurrent_clean", 50),
];

/// The options that `auth_section` does not lend, each with its name in `clouds.yaml`.
const CONNECTION_KEYS: [(&str, &str); 7] = [
    ("endpoint_override", "baremetal_endpoint_override"),
    ("valid_interfaces", "valid_interfaces"),
    ("region_name", "region_name"),
    ("insecure", "insecure"),
    ("cafile", "cacert"),
    ("certfile", "cert"),
    ("keyfile", "key"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct IronicConf {
    pub host: Option<String>,
    pub workers_pool_size: u32,
    pub reserved_workers_pool_percentage: u32,
    pub periodic_max_workers: u32,
    pub sync_power_state_workers: u32,
    pub max_concurrent_deploy: u32,
    pub max_concurrent_clean: u32,
    /// Misspelt options, which Ironic ignores in silence.
    pub warnings: Vec<String>,
    ini: Ini,
}

impl IronicConf {
    pub fn load(path: &Path, env: &Env) -> Result<Self, Error> {
        Self::parse(path, &read(path)?, env)
    }

    /// As if `text` had been read from `path`.
    pub fn parse(path: &Path, text: &str, env: &Env) -> Result<Self, Error> {
        let ini = Ini::parse(text, path, env)?;
        let [pool, reserved, periodic, power, deploy, clean] = CAPACITY
            .map(|(key, default)| Ok(ini.parsed("conductor", key, number)?.unwrap_or(default)));
        let mut slips = Settings::new("");
        find_slips(&ini, "conductor", &CAPACITY.map(|(key, _)| key), &mut slips);
        find_slips(&ini, "default", &["host", "auth_strategy"], &mut slips);
        find_slips(&ini, "api", &["host_ip", "port", "enable_ssl_api"], &mut slips);
        Ok(Self {
            host: ini.text("default", "host")?,
            workers_pool_size: pool?,
            reserved_workers_pool_percentage: reserved?,
            periodic_max_workers: periodic?,
            sync_power_state_workers: power?,
            max_concurrent_deploy: deploy?,
            max_concurrent_clean: clean?,
            warnings: slips.warnings,
            ini,
        })
    }

    /// How to reach Ironic's API.
    pub fn cloud(&self, env: &Env) -> Result<Cloud, Error> {
        let mut settings = self.section(CATALOG)?;
        let strategy = self.ini.text("default", "auth_strategy")?.map(|it| it.to_lowercase());
        let problem = match (strategy.as_deref(), settings.get("auth_type")) {
            (Some("noauth"), _) => {
                settings.set("auth_type", "none", "auth_strategy");
                None
            }
            (Some("http_basic"), None | Some("none")) => {
                Some("a password, but Ironic keeps only hashes")
            }
            (_, None) => Some("a Keystone login, but there is none here"),
            _ => None,
        };
        if let Some(problem) = problem {
            let cure = "add credentials to this section, or name a cloud from clouds.yaml";
            return Err(settings.missing("auth_type", &format!("the API wants {problem}; {cure}")));
        }
        let cloud = settings.resolve("ironic.conf", env)?;
        if matches!(cloud.auth, Auth::Keystone(_))
            || cloud.overrides.contains_key(&Service::Baremetal)
        {
            return Ok(cloud);
        }
        cloud.with_endpoint(Service::Baremetal, &self.address()?)
    }

    /// The API's address alone, for use with credentials from elsewhere.
    pub fn api_url(&self) -> Option<String> {
        self.address().ok()
    }

    fn address(&self) -> Result<String, Error> {
        let ini = &self.ini;
        let fail = |why: &str| Error::new(format!("{}, [api]", ini.path.display()), why);
        let given = |section, key| match ini.text(section, key)? {
            Some(_) => ini.parsed(section, key, url),
            None => Ok(None),
        };
        if let Some(address) = given(CATALOG, "endpoint_override")? {
            return Ok(address);
        }
        if ini.text("api", "unix_socket")?.is_some() {
            let why = "the API listens on a Unix socket; set endpoint to the server in front of it";
            return given("api", "public_endpoint")?.ok_or_else(|| fail(why));
        }
        let host = match ini.text("api", "host_ip")?.as_deref() {
            None | Some("0.0.0.0") => "127.0.0.1".into(),
            Some("::") => "[::1]".into(),
            Some(ipv6) if ipv6.contains(':') => format!("[{ipv6}]"),
            Some(host) => host.into(),
        };
        let port = ini.parsed("api", "port", number)?.unwrap_or(6385);
        let tls = ini.parsed("api", "enable_ssl_api", flag)? == Some(true);
        url(&format!("{}://{host}:{port}", if tls { "https" } else { "http" }))
            .map_err(|_| fail("host_ip and port do not make an address"))
    }

    /// The settings of a section that describes a client.
    pub(super) fn section(&self, section: &str) -> Result<Settings, Error> {
        let ini = &self.ini;
        let mut settings = Settings::new(format!("{}, [{section}]", ini.path.display()));
        settings.files.push(ini.path.clone());
        settings.set("valid_interfaces", "internal,public", "Ironic's default");
        let lender =
            ini.text(section, "auth_section")?.map_or(section.into(), |it| it.to_lowercase());
        let login = OLD_KEYS.into_iter().chain(AUTH_KEYS.map(|key| (key, key)));
        let options = login
            .map(|keys| (lender.as_str(), keys))
            .chain(CONNECTION_KEYS.map(|keys| (section, keys)));
        let mut known = vec!["auth_section"];
        for (section, (option, key)) in options {
            known.push(option);
            if let Some((value, place)) = ini.get(section, option)?.filter(|(it, _)| !it.is_empty())
            {
                settings.set(key, &value, place);
            }
        }
        find_slips(ini, section, &known, &mut settings);
        Ok(settings)
    }
}

fn find_slips(ini: &Ini, section: &str, known: &[&str], settings: &mut Settings) {
    for (key, place) in ini.keys(section).filter(|(key, _)| is_word(key) && !known.contains(key)) {
        if let Some(meant) = text::suggest(key, known.iter().copied()) {
            settings.slip(key, meant, place);
        }
    }
}

/// Ironic takes an empty number for unset, not for the default, and then cannot use it.
fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| "write a whole number and nothing else, or remove the line".into())
}
