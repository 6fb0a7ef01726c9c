//! Which cloud a command talks to when it has no agent, and where it keeps its state.

use std::path::{Path, PathBuf};

use crate::api::Failure;
use crate::config::{self, Config};
use crate::credentials::{Env, Service};
use crate::model::call::fingerprint;
use crate::model::diagnosis::Tool;
use crate::nodes::ironic::Ironic;
use crate::text::redact::without_secrets;

pub struct Login {
    pub config: Config,
    /// The program that advice names: `pointsman`, or `baremetal` if there is no configuration.
    pub tool: Tool,
    pub env: Env,
}

impl Login {
    /// Takes the login from `cloud`, or else from the first that is there of: the configuration that is
    /// named, `OS_*` variables, and the default configuration.
    pub fn find(cloud: Option<&str>, named: Option<&Path>, mut env: Env) -> Result<Self, Failure> {
        let has_login =
            ["OS_CLOUD", "OS_AUTH_URL", "OS_ENDPOINT"].iter().any(|name| env.contains_key(*name));
        let default = Path::new(config::DEFAULT_PATH);
        let file = match named {
            _ if cloud.is_some() => None,
            Some(path) if path.exists() || !has_login => Some(path),
            _ => (!has_login && default.exists()).then_some(default),
        };
        if let Some(path) = file {
            return Ok(Self { config: Config::load(path, &env)?, tool: Tool::Pointsman, env });
        }
        if cloud.is_none() && !has_login {
            return Err(Failure::Config(
                "no cloud is named; give --os-cloud NAME or --config FILE, or set OS_* variables"
                    .into(),
            ));
        }
        // As for `baremetal`, the files in the working folder come first.
        for (variable, stem) in
            [("OS_CLIENT_CONFIG_FILE", "clouds"), ("OS_CLIENT_SECURE_FILE", "secure")]
        {
            let mut names = ["yaml", "yml", "json"]
                .into_iter()
                .map(|extension| format!("./{stem}.{extension}"));
            if let Some(name) = names.find(|name| Path::new(name).is_file()) {
                env.entry(variable.into()).or_insert(name);
            }
        }
        let mut config =
            Config::of_cloud(cloud, named.unwrap_or(default), &env).map_err(Failure::Config)?;
        if let Some(path) = named.filter(|path| !path.exists()) {
            let login = cloud.map_or("the OS_* variables are used".into(), |name| {
                format!("only the cloud {name} is used")
            });
            config.warnings.push(format!("{} does not exist, so {login}", path.display()));
        } else if let Some(path) = named {
            // Only the default file may be passed over for want of the right to read it.
            std::fs::File::open(path).map_err(|error| {
                Failure::Config(format!("cannot read {}: {error}", path.display()))
            })?;
        }
        Ok(Self { config, tool: Tool::Baremetal(cloud.map(String::from)), env })
    }
}

/// Ironic's address, without any login. With Keystone, that takes a request.
pub fn address(ironic: &Ironic) -> Result<String, Failure> {
    let endpoint = ironic.session().endpoint(Service::Baremetal);
    Ok(without_secrets(
        &endpoint
            .map_err(|error| Failure::Unreachable(format!("Ironic cannot be found: {error}")))?,
    ))
}

/// The user's state folder for the Ironic at `address`.
pub fn state_folder(address: &str, env: &Env) -> Result<PathBuf, Failure> {
    let folder = |name: &str| env.get(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = folder("XDG_STATE_HOME").or_else(|| Some(folder("HOME")?.join(".local/state")));
    let base = base.ok_or(Failure::Config(
        "there is no folder for the state; set HOME or XDG_STATE_HOME".into(),
    ))?;
    let host = address
        .split('/')
        .nth(2)
        .unwrap_or_default()
        .replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    Ok(base.join("pointsman").join(format!("{host}-{:08x}", fingerprint(&address) >> 32)))
}
