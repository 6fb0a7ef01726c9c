//! What a conductor's own `ironic.conf` says about its capacity and its API.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::ini::Ini;
use super::settings::{AUTH_KEYS, OLD_KEYS, Settings, is_word};
use super::{Auth, Cloud, Env, Error, Service, flag, read, url};
use crate::text;

/// The section in which the conductor finds its own API.
const CATALOG: &str = "service_catalog";

/// The options of `[conductor]` that are read here.
const CONDUCTOR_KEYS: [&str; 7] = [
    "workers_pool_size",
    "reserved_workers_pool_percentage",
    "periodic_max_workers",
    "sync_power_state_workers",
    "max_concurrent_deploy",
    "max_concurrent_clean",
    "automated_clean",
];

/// The options that are not taken from `auth_section`, each with its name in `clouds.yaml`.
const CONNECTION_KEYS: [(&str, &str); 7] = [
    ("endpoint_override", "baremetal_endpoint_override"),
    ("valid_interfaces", "valid_interfaces"),
    ("region_name", "region_name"),
    ("insecure", "insecure"),
    ("cafile", "cacert"),
    ("certfile", "cert"),
    ("keyfile", "key"),
];

/// The `ironic_conf` setting, which says how the conductor is started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfPaths {
    /// One path: the conductor has no flags, and finds this file by itself.
    Default(PathBuf),
    /// A list of any length: its `--config-file` and `--config-dir` flags, in order.
    Flags(Vec<PathBuf>),
}

impl ConfPaths {
    pub fn map(&self, change: impl Fn(&Path) -> PathBuf) -> Self {
        match self {
            Self::Default(path) => Self::Default(change(path)),
            Self::Flags(paths) => Self::Flags(paths.iter().map(|path| change(path)).collect()),
        }
    }

    /// The files and folders in oslo.config's order, where a later one wins.
    fn sources(&self) -> Vec<PathBuf> {
        match self {
            Self::Default(folder) if folder.is_dir() => vec![folder.clone()],
            Self::Default(file) => {
                let mut sources = default_files(file);
                // A missing `file` stays in the list, so that reading it reports the error.
                sources.retain(|path| path == file || path.exists());
                sources.extend(default_folders(file));
                sources
            }
            Self::Flags(paths) => {
                let mut sources = paths.clone();
                // Without `--config-dir`, oslo.config reads the default folders before the files.
                if let Some(first) = paths.first()
                    && !paths.iter().any(|path| path.is_dir())
                {
                    sources.splice(..0, default_folders(first));
                }
                sources
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct IronicConf {
    pub host: Option<String>,
    /// Its default depends on the release.
    pub workers_pool_size: Option<u32>,
    pub reserved_workers_pool_percentage: u32,
    pub periodic_max_workers: u32,
    pub sync_power_state_workers: u32,
    pub max_concurrent_deploy: u32,
    pub max_concurrent_clean: u32,
    pub automated_clean: bool,
    pub has_image_login: bool,
    /// A ramdisk sends a heartbeat after 30 to 60% of this.
    pub ramdisk_heartbeat_timeout: Duration,
    /// Misspelt options, which Ironic ignores without a warning.
    pub warnings: Vec<String>,
    ini: Ini,
}

impl IronicConf {
    /// Reads the files and folders that the conductor would, given `paths`.
    pub fn load(paths: &ConfPaths, env: &Env) -> Result<Self, Error> {
        let mut ini = Ini::default();
        for source in paths.sources() {
            for file in files_in(source)? {
                ini.add_file(&read(&file)?, &file)?;
            }
        }
        Self::from_files(ini, env)
    }

    /// As if `text` were the only file.
    #[cfg(any(test, fuzzing))]
    pub fn parse(path: &Path, text: &str, env: &Env) -> Result<Self, Error> {
        let mut ini = Ini::default();
        ini.add_file(text, path)?;
        Self::from_files(ini, env)
    }

    fn from_files(mut ini: Ini, env: &Env) -> Result<Self, Error> {
        ini.add_variables(env);
        let mut typos = Settings::new("");
        find_typos(&ini, "conductor", &CONDUCTOR_KEYS, &mut typos);
        find_typos(&ini, "default", &["host", "auth_strategy"], &mut typos);
        find_typos(&ini, "api", &["host_ip", "port", "enable_ssl_api"], &mut typos);
        let conductor = |key| ini.parsed("conductor", key, number);
        let heartbeat_timeout = ini.parsed("api", "ramdisk_heartbeat_timeout", number)?;
        Ok(Self {
            host: ini.text("default", "host")?,
            workers_pool_size: conductor("workers_pool_size")?,
            reserved_workers_pool_percentage: conductor("reserved_workers_pool_percentage")?
                .unwrap_or(5),
            periodic_max_workers: conductor("periodic_max_workers")?.unwrap_or(8),
            sync_power_state_workers: conductor("sync_power_state_workers")?.unwrap_or(8),
            max_concurrent_deploy: conductor("max_concurrent_deploy")?.unwrap_or(250),
            max_concurrent_clean: conductor("max_concurrent_clean")?.unwrap_or(50),
            automated_clean: ini.parsed("conductor", "automated_clean", flag)?.unwrap_or(true),
            ramdisk_heartbeat_timeout: Duration::from_secs(heartbeat_timeout.unwrap_or(300).into()),
            has_image_login: ini
                .text("deploy", "image_server_auth_strategy")?
                .is_some_and(|strategy| strategy != "noauth"),
            warnings: typos.warnings,
            ini,
        })
    }

    /// The files that were read, in order.
    pub fn files(&self) -> &[PathBuf] {
        &self.ini.files
    }

    /// How to reach Ironic's API.
    pub fn cloud(&self, env: &Env) -> Result<Cloud, Error> {
        let mut settings = self.section(CATALOG)?;
        let strategy = self.ini.text("default", "auth_strategy")?.map(|name| name.to_lowercase());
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
            let advice = "add credentials to this section, or name a cloud from clouds.yaml";
            return Err(
                settings.missing("auth_type", &format!("the API wants {problem}; {advice}"))
            );
        }
        let cloud = Cloud::from_settings(&settings, "ironic.conf", env)?;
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
        let fail = |why: &str| Error::new(ini.place_of("api"), why);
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
        let mut settings = Settings::new(ini.place_of(section));
        settings.files.clone_from(&ini.files);
        settings.set("valid_interfaces", "internal,public", "Ironic's default");
        let auth_section =
            ini.text(section, "auth_section")?.map_or(section.into(), |name| name.to_lowercase());
        let login = OLD_KEYS.into_iter().chain(AUTH_KEYS.map(|key| (key, key)));
        let options = login
            .map(|keys| (auth_section.as_str(), keys))
            .chain(CONNECTION_KEYS.map(|keys| (section, keys)));
        let mut known = vec!["auth_section"];
        for (section, (option, key)) in options {
            known.push(option);
            if let Some((value, place)) =
                ini.get(section, option)?.filter(|(value, _)| !value.is_empty())
            {
                settings.set(key, &value, place);
            }
        }
        find_typos(ini, section, &known, &mut settings);
        Ok(settings)
    }
}

/// `file`, and `ironic-conductor.conf` if `file` is an `ironic.conf`.
fn default_files(file: &Path) -> Vec<PathBuf> {
    let mut files = vec![file.to_owned()];
    if file.ends_with("ironic.conf") {
        files.push(file.with_file_name("ironic-conductor.conf"));
    }
    files
}

/// The `.d` folders of [`default_files`] that exist.
fn default_folders(file: &Path) -> Vec<PathBuf> {
    let folders = default_files(file).into_iter().map(|file| file.with_added_extension("d"));
    folders.filter(|folder| folder.exists()).collect()
}

/// A file itself, or a folder's `*.conf` files by name.
fn files_in(source: PathBuf) -> Result<Vec<PathBuf>, Error> {
    if !source.is_dir() {
        return Ok(vec![source]);
    }
    let unreadable = |error| Error::new(source.display(), error);
    let mut files = Vec::new();
    for entry in source.read_dir().map_err(unreadable)? {
        let name = entry.map_err(unreadable)?.file_name();
        if !name.as_encoded_bytes().starts_with(b".") && name.as_encoded_bytes().ends_with(b".conf")
        {
            files.push(source.join(name));
        }
    }
    files.sort();
    Ok(files)
}

fn find_typos(ini: &Ini, section: &str, known: &[&str], settings: &mut Settings) {
    for (key, place) in ini.keys(section).filter(|(key, _)| is_word(key) && !known.contains(key)) {
        if let Some(meant) = text::suggest(key, known.iter().copied()) {
            settings.typo(key, meant, place);
        }
    }
}

/// Ironic takes an empty number for unset, not for the default, and then cannot use it.
fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| "write a whole number and nothing else, or remove the line".into())
}
