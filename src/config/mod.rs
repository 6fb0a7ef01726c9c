//! The configuration file, and the credentials that it points to.

mod drop_ins;
mod gate;
mod hooks;
mod nodes;
mod notify;
mod pool;
mod routers;
mod scope;
mod source;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use crate::credentials::{Cloud, Env};
use crate::limits;
pub use gate::Gate;
pub use hooks::{Hook, Hooks};
pub use nodes::{Nodes, Watchdog};
pub use notify::{Destination, Notify, Topic};
#[cfg(test)]
pub use routers::Policy;
pub use routers::{
    Driver, Escalate, GuestDriver, Lease, PLACEHOLDERS, Router, Routers, Shell, Source, Ssh,
};
pub use scope::Scope;
pub use source::Error;
use source::File;

pub const DEFAULT_PATH: &str = "/etc/pointsman/pointsman.toml";

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub paths: Paths,
    pub operator_group: Option<nix::unistd::Gid>,
    pub history: usize,
    pub metrics: Option<SocketAddr>,
    pub gate: Option<Gate>,
    pub nodes: Option<(Arc<Nodes>, Cloud)>,
    pub routers: Option<Arc<Routers>>,
    /// The routers' credentials, by the value of their `cloud`.
    pub clouds: BTreeMap<Option<String>, Cloud>,
    pub notify: Vec<Notify>,
    /// Settings that are legal, and probably not meant.
    pub warnings: Vec<String>,
}

/// Where the agent is found. A command needs no more of the configuration than this, so a mistake
/// elsewhere in the file does not stop commands from reaching a running agent.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Paths {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/pointsman".into(),
            socket: "/run/pointsman/control.sock".into(),
        }
    }
}

impl Paths {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let file = File::read(path)?;
        Ok(file.parse::<Self>()?.beside(&file))
    }

    /// For the default file, which an operator who may use the socket need not be able to read.
    /// A file that can be read and is wrong is still an error.
    pub fn load_or_default(path: &Path) -> Result<Self, Error> {
        match File::read_optional(path)? {
            Some(file) => Ok(file.parse::<Self>()?.beside(&file)),
            None => Ok(Self::default()),
        }
    }

    fn beside(self, file: &File) -> Self {
        Self { state_dir: file.beside(&self.state_dir), socket: file.beside(&self.socket) }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    state_dir: Option<PathBuf>,
    socket: Option<Spanned<PathBuf>>,
    operator_group: Option<Spanned<String>>,
    clouds_file: Option<PathBuf>,
    #[serde(default, deserialize_with = "values::some_count::<_, 100, 10_000_000>")]
    history: Option<usize>,
    metrics: Option<Listener>,
    gate: Option<Spanned<Gate>>,
    nodes: Option<Spanned<Nodes>>,
    routers: Option<Spanned<Routers>>,
    #[serde(default)]
    hooks: BTreeMap<String, Hooks>,
    #[serde(default)]
    router: Vec<Spanned<routers::Declared>>,
    #[serde(default)]
    notify: Vec<Spanned<notify::Declared>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listener {
    #[serde(deserialize_with = "values::address")]
    listen: SocketAddr,
}

/// What is needed to find credentials.
struct Logins<'a> {
    clouds_file: Option<PathBuf>,
    env: &'a Env,
}

impl Logins<'_> {
    fn find(&self, name: Option<&str>) -> Result<Cloud, String> {
        Cloud::find(name, self.clouds_file.as_deref(), self.env).map_err(|error| error.to_string())
    }
}

impl Config {
    pub fn load(path: &Path, env: &Env) -> Result<Self, Error> {
        Self::from_file(&File::read(path)?, env)
    }

    /// For the nodes of a cloud in `clouds.yaml`, or with `None` of the one that `OS_*` variables give.
    /// The file at `path`, if there is one, gives the hooks, and the settings that fit any cloud.
    pub fn of_cloud(name: Option<&str>, path: &Path, env: &Env) -> Result<Self, String> {
        let document = File::read_optional(path)
            .and_then(|file| file.map(|file| file.parse::<Document>()).transpose());
        let document = document.map_err(|error| error.to_string())?;
        let (nodes, hooks) = document.map(|it| (it.nodes, it.hooks)).unwrap_or_default();
        let mut nodes = nodes.map(Spanned::into_inner).unwrap_or_default();
        (nodes.hooks, nodes.scope, nodes.watchdog.conductor) = (hooks, Scope::All, None);
        let cloud = Logins { clouds_file: None, env }.find(name)?;
        Ok(Self {
            history: limits::HISTORY_ROWS,
            warnings: cloud.warnings.clone(),
            nodes: Some((Arc::new(nodes), cloud)),
            ..Self::default()
        })
    }

    /// For an agent inside one command. It repairs nothing, has no gate, routers or listeners, and gives
    /// its hooks the user's whole environment.
    pub fn for_command(self, env: &Env) -> Self {
        let Self { mut nodes, history, warnings, .. } = self;
        if let Some((settings, _)) = &mut nodes {
            let settings = Arc::make_mut(settings);
            settings.is_in_command = true;
            let watchdog = &mut settings.watchdog;
            (watchdog.abort_overdue, watchdog.retry_clean, watchdog.retry_teardown) =
                Default::default();
            watchdog.restart_command = None;
            settings.hooks.values_mut().for_each(|hooks| hooks.inherit(env.keys()));
        }
        Self { nodes, history, warnings, ..Self::default() }
    }

    /// As if `text` had been read from `path`.
    pub fn parse(path: &Path, text: String, env: &Env) -> Result<Self, Error> {
        Self::from_file(&File::new(path, text), env)
    }

    fn from_file(file: &File, env: &Env) -> Result<Self, Error> {
        let document: Document = file.parse()?;
        let logins =
            Logins { clouds_file: document.clouds_file.map(|path| file.beside(&path)), env };
        let defaults = Paths::default();
        let socket =
            document.socket.as_ref().map_or(defaults.socket, |path| path.get_ref().clone());
        let paths = Paths { state_dir: document.state_dir.unwrap_or(defaults.state_dir), socket }
            .beside(file);
        if let Some(socket) = document.socket
            && paths.socket.as_os_str().len() > 107
        {
            return Err(file.error(
                socket.span(),
                "the socket's path is longer than the system's limit of 107 bytes; choose a shorter one",
            ));
        }
        let group = |name: Spanned<String>| match nix::unistd::Group::from_name(name.get_ref()) {
            Ok(Some(group)) => Ok(group.gid),
            Ok(None) => Err(file
                .error(name.span(), format!("there is no group {name}; create it with groupadd"))),
            Err(error) => Err(file.error(name.span(), format!("cannot look up {name}: {error}"))),
        };
        let mut config = Self {
            paths,
            operator_group: document.operator_group.map(group).transpose()?,
            history: document.history.unwrap_or(limits::HISTORY_ROWS),
            metrics: document.metrics.map(|metrics| metrics.listen),
            gate: None,
            nodes: None,
            routers: None,
            clouds: BTreeMap::new(),
            notify: notify::resolve(document.notify, file, env)?,
            warnings: Vec::new(),
        };
        if document.nodes.is_none() && !document.hooks.is_empty() {
            return Err(file.error(0..0, "[hooks] does nothing by itself; add a [nodes] section"));
        }
        if let Some(section) = document.nodes {
            let (span, mut nodes) = (section.span(), section.into_inner());
            nodes.hooks = document.hooks;
            let cloud = nodes.resolve(file, &logins, &mut config.warnings);
            config.nodes = Some((
                Arc::new(nodes),
                cloud.map_err(|why| file.error(span, format!("[nodes]: {why}")))?,
            ));
        }
        if let Some(section) = document.gate {
            let span = section.span();
            let needs_nodes = config
                .nodes
                .as_ref()
                .ok_or("it passes requests to the Ironic of [nodes]; add that section".into());
            let gate = needs_nodes.and_then(|(_, ironic)| {
                section.into_inner().resolve(file, ironic, config.metrics, &mut config.warnings)
            });
            config.gate = Some(gate.map_err(|why| file.error(span, format!("[gate]: {why}")))?);
        }
        if let Some(section) = document.routers {
            config.routers = Some(Arc::new(Routers::resolve(
                section,
                document.router,
                file,
                &logins,
                &mut config,
            )?));
        } else if let Some(router) = document.router.first() {
            return Err(file.error(
                router.span(),
                "[[router]] does nothing by itself; add a [routers] section",
            ));
        } else if let Some(path) = drop_ins::list(file)?.first() {
            return Err(Error::in_file(
                path,
                "conf.d holds routers, and does nothing by itself; add a [routers] section, or move the file away",
            ));
        }
        // Both sections may use the same cloud.
        let clouds = config.nodes.iter().map(|(_, cloud)| cloud).chain(config.clouds.values());
        for warning in clouds.flat_map(|cloud| &cloud.warnings) {
            if !config.warnings.contains(warning) {
                config.warnings.push(warning.clone());
            }
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests;
