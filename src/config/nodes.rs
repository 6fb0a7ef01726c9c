//! The `[nodes]` section.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::pool::{PoolSettings, WorkerPool};
use super::values::{command, conf_paths, count, duration, some_count};
use super::{File, Hook, Hooks, Logins, Scope};
use crate::bounds::budget::Allowance;
use crate::credentials::{Cloud, ConfPaths, IronicConf, Service};
use crate::model::Release;
use crate::model::cleaning::Expectation;
use crate::model::erasure::AutomatedCleaning;
use crate::model::ready::Ready;
use crate::model::release::Series;

/// The cap where the conductor's pool is not known.
const DEFAULT_CAP: usize = 16;

/// Ironic's default `ramdisk_heartbeat_timeout`.
const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_mins(5);

/// The settings of the conductor that `ironic_conf` belongs to.
#[derive(Clone, Debug)]
pub struct ConductorSettings {
    /// Every file that was read, in order.
    pub files: Vec<PathBuf>,
    pool: PoolSettings,
    pub max_concurrent_deploy: usize,
    pub max_concurrent_clean: usize,
    automated_clean: AutomatedCleaning,
    /// The conductor logs in to image servers (`image_server_auth_strategy`).
    pub has_image_login: bool,
    ramdisk_heartbeat_timeout: Duration,
}

impl From<&IronicConf> for ConductorSettings {
    fn from(conf: &IronicConf) -> Self {
        Self {
            files: conf.files().to_vec(),
            pool: conf.into(),
            max_concurrent_deploy: conf.max_concurrent_deploy as usize,
            max_concurrent_clean: conf.max_concurrent_clean as usize,
            automated_clean: conf.automated_clean,
            has_image_login: conf.has_image_login,
            ramdisk_heartbeat_timeout: conf.ramdisk_heartbeat_timeout,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nodes {
    cloud: Option<String>,
    endpoint: Option<String>,
    #[serde(deserialize_with = "conf_paths")]
    ironic_conf: Option<ConfPaths>,
    /// What `ironic_conf` says, if it is set.
    #[serde(skip)]
    pub conductor: Option<ConductorSettings>,
    #[serde(skip)]
    pub hooks: BTreeMap<String, Hooks>,
    pub scope: Scope,
    /// What the conductors run, where the API is pinned to an older release.
    #[serde(rename = "release")]
    series: Option<Series>,
    /// The newest microversion that Ironic was last seen to offer.
    #[serde(skip)]
    pub offered: Option<u32>,
    /// Read the details only of the nodes that are asked about, and not of all that are unwell.
    #[serde(skip)]
    pub examines_on_request: bool,
    #[serde(deserialize_with = "count::<_, _, 1, 256>")]
    pub workers: usize,
    #[serde(deserialize_with = "count::<_, _, 1, 100_000>")]
    pub queue: usize,
    #[serde(deserialize_with = "some_count::<_, 1, 10_000>")]
    max_in_flight: Option<usize>,
    #[serde(deserialize_with = "duration")]
    pub poll_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub sweep_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub request_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub retry_deadline: Duration,
    #[serde(deserialize_with = "duration")]
    pub settle_time: Duration,
    #[serde(deserialize_with = "duration")]
    pub expire_after: Duration,
    pub ready: Option<Ready>,
    #[serde(deserialize_with = "duration")]
    pub ready_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub boot_time: Duration,
    /// How long a `before` hook may say "not now" before its node needs attention.
    #[serde(deserialize_with = "duration")]
    pub max_deferral: Duration,
    pub expect_cleaning: Option<Expectation>,
    /// The agent runs inside one command, so it takes up only the work that this command asks for.
    #[serde(skip)]
    pub is_in_command: bool,
    pub watchdog: Watchdog,
}

impl Default for Nodes {
    fn default() -> Self {
        Self {
            cloud: None,
            endpoint: None,
            ironic_conf: None,
            conductor: None,
            hooks: BTreeMap::new(),
            scope: Scope::All,
            series: None,
            offered: None,
            examines_on_request: false,
            workers: 4,
            queue: 1024,
            max_in_flight: None,
            poll_interval: Duration::from_secs(1),
            sweep_interval: Duration::from_mins(1),
            request_timeout: Duration::from_secs(30),
            retry_deadline: Duration::from_mins(10),
            settle_time: Duration::from_secs(15),
            expire_after: Duration::from_hours(24),
            ready: None,
            ready_timeout: Duration::from_mins(15),
            boot_time: Duration::from_mins(5),
            max_deferral: Duration::from_hours(24),
            expect_cleaning: None,
            is_in_command: false,
            watchdog: Watchdog::default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Watchdog {
    #[serde(deserialize_with = "duration")]
    pub confirm_after: Duration,
    #[serde(deserialize_with = "duration")]
    pub wait_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub claim_timeout: Duration,
    pub abort_overdue: bool,
    pub retry_clean: bool,
    pub retry_teardown: bool,
    #[serde(deserialize_with = "count::<_, _, 1, 100>")]
    pub max_repairs: u32,
    #[serde(deserialize_with = "duration")]
    cooldown: Duration,
    #[serde(deserialize_with = "duration")]
    max_cooldown: Duration,
    #[serde(deserialize_with = "duration")]
    pub healthy_after: Duration,
    #[serde(deserialize_with = "count::<_, _, 0, 100_000>")]
    pub breaker: usize,
    pub conductor: Option<String>,
    #[serde(deserialize_with = "command")]
    pub restart_command: Option<Vec<String>>,
    #[serde(deserialize_with = "duration")]
    pub restart_timeout: Duration,
    #[serde(deserialize_with = "count::<_, _, 1, 100>")]
    pub max_restarts: u32,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self {
            confirm_after: Duration::from_secs(10),
            // Above Ironic's own 30 minutes, so that its time-outs come first where they work.
            wait_timeout: Duration::from_mins(45),
            claim_timeout: Duration::from_mins(10),
            abort_overdue: false,
            retry_clean: false,
            retry_teardown: false,
            max_repairs: 2,
            cooldown: Duration::from_hours(1),
            max_cooldown: Duration::from_hours(24),
            healthy_after: Duration::from_mins(30),
            breaker: 5,
            conductor: None,
            restart_command: None,
            restart_timeout: Duration::from_mins(5),
            max_restarts: 5,
        }
    }
}

impl Watchdog {
    pub fn repairs(&self) -> Allowance {
        Allowance {
            charges: self.max_repairs,
            cooldown: self.cooldown,
            max_cooldown: self.max_cooldown.max(self.cooldown),
        }
    }

    pub fn restarts(&self) -> Allowance {
        Allowance { charges: self.max_restarts, ..self.repairs() }
    }
}

impl Nodes {
    /// The release of Ironic. Until Ironic has been read, the newest is assumed.
    pub fn release(&self) -> Release {
        self.offered.map_or(Release::NEWEST, Release::from).running(self.series)
    }

    /// The pool of the conductor that `ironic_conf` belongs to.
    fn pool(&self) -> Option<WorkerPool> {
        Some(WorkerPool::new(self.conductor.as_ref()?.pool, self.release(), self.series.is_some()))
    }

    pub fn pool_warnings(&self) -> impl Iterator<Item = String> {
        let too_small = self.pool().filter(WorkerPool::is_too_small).map(|pool| {
            format!("Ironic's own tasks can fill a pool of {}; raise workers_pool_size", pool.size)
        });
        let too_many = self.pool().map(|pool| pool.safe_cap()).filter(|safe| self.cap() > *safe).map(|safe| format!(
   "max_in_flight is above {safe}, the most that is safe for this conductor's pool; lower it, or raise workers_pool_size"));
        too_small.into_iter().chain(too_many)
    }

    /// The most operations at the conductor that `ironic_conf` belongs to, or the only one.
    pub fn cap(&self) -> usize {
        let derived =
            self.conductor.as_ref().zip(self.pool()).map(|(conductor, pool)| {
                pool.safe_cap().min(conductor.max_concurrent_deploy.max(1))
            });
        self.max_in_flight.or(derived).unwrap_or(DEFAULT_CAP)
    }

    /// The same for a conductor that `ironic_conf` does not belong to.
    pub fn cap_elsewhere(&self) -> usize {
        // Conductors are often set up alike, so a small pool here probably means one there.
        self.max_in_flight.unwrap_or(DEFAULT_CAP.min(self.cap()))
    }

    pub fn hooks_named(&self, name: &str) -> Result<&Hooks, String> {
        self.hooks.get(name).ok_or_else(|| {
            format!("the agent's configuration has no [hooks.{name}]; add it, and reload")
        })
    }

    pub fn has_check_hook(&self, section: Option<&str>) -> bool {
        section.and_then(|name| self.hooks.get(name)?.command(Hook::Check)).is_some()
    }

    /// Where the cap comes from, in words.
    pub fn explain_cap(&self) -> String {
        match self.pool() {
            Some(pool) => pool.to_string(),
            None => format!(
                "the conductor's pool is not known; a cap of {} assumes a workers_pool_size of {} or \
                 more. Set ironic_conf to derive it",
                self.cap(),
                WorkerPool::needed_for(self.cap()).size
            ),
        }
    }

    /// What would let `wanted` operations run at once, if the cap does not.
    pub fn cure_for_cap(&self, wanted: usize) -> Option<String> {
        let cap = self.cap();
        if wanted <= cap {
            return None;
        }
        let needed = WorkerPool::needed_for(wanted).size;
        Some(match self.pool() {
            Some(pool) if cap >= pool.safe_cap() => format!(
                "the conductor's pool allows only {cap} operations at once; for all {wanted}, raise \
                 its workers_pool_size from {} to {needed}, restart it and reload the agent",
                pool.size
            ),
            _ => format!(
                "max_in_flight allows only {cap} operations at once; all {wanted} would need a \
                 workers_pool_size of {needed}"
            ),
        })
    }

    /// The conductor's `automated_clean`, if it is known.
    pub fn automated_clean(&self) -> Option<AutomatedCleaning> {
        self.conductor.as_ref().map(|conductor| conductor.automated_clean)
    }

    /// A ramdisk that is silent for longer than this has missed a heartbeat.
    pub fn heartbeat_timeout(&self) -> Duration {
        let known = self.conductor.as_ref().map(|conductor| conductor.ramdisk_heartbeat_timeout);
        known.unwrap_or(DEFAULT_HEARTBEAT_TIMEOUT)
    }

    /// Reads `ironic_conf`, and finds the API's address and credentials.
    pub(super) fn resolve(
        &mut self,
        file: &File,
        logins: &Logins<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Cloud, String> {
        let to_text = |error: crate::credentials::Error| error.to_string();
        let paths = self.ironic_conf.as_ref().map(|paths| paths.map(|path| file.beside(path)));
        let conf = paths.map(|paths| IronicConf::load(&paths, logins.env));
        let conf = conf.transpose().map_err(to_text)?;
        if let Some(conf) = &conf {
            self.conductor = Some(conf.into());
            self.watchdog.conductor = self.watchdog.conductor.take().or(conf.host.clone());
            warnings.extend(conf.warnings.iter().cloned());
        }
        self.resolve_scope()?;
        // `OS_*` variables are usually meant for the routers. They are taken for Ironic only if
        // they describe HTTP basic, which only Ironic accepts, and name no other endpoint.
        let variable = |name: &str| logins.env.get(name).map(|value| value.trim_end_matches('/'));
        let address = self.endpoint.clone().or_else(|| conf.as_ref()?.api_url());
        let is_ours = variable("OS_ENDPOINT").is_none_or(|endpoint| {
            Some(endpoint) == address.as_deref().map(|url| url.trim_end_matches('/'))
        });
        let has_basic_login = variable("OS_AUTH_TYPE") == Some("http_basic") && is_ours;
        let cloud = match (&self.cloud, &conf, &self.endpoint) {
            (None, ..) if has_basic_login => logins.find(None)?,
            (None, Some(conf), _) => conf.cloud(logins.env).map_err(to_text)?,
            (None, None, Some(endpoint)) => {
                Cloud::open(Service::Baremetal, endpoint, logins.env).map_err(to_text)?
            }
            (name, ..) => logins.find(name.as_deref())?,
        };
        // Without Keystone's catalogue, a cloud may leave the address to the conductor's file.
        let has_address = cloud.overrides.contains_key(&Service::Baremetal)
            || matches!(cloud.auth, crate::credentials::Auth::Keystone(_));
        let endpoint = if has_address { self.endpoint.clone() } else { address };
        match endpoint {
            Some(endpoint) => cloud.with_endpoint(Service::Baremetal, &endpoint).map_err(to_text),
            None => Ok(cloud),
        }
    }

    fn resolve_scope(&mut self) -> Result<(), &'static str> {
        match &self.scope {
            Scope::Local => {
                let unnamed = "scope = \"local\" needs `host` in ironic_conf, or `conductor` in [nodes.watchdog]";
                self.scope = Scope::Conductor(self.watchdog.conductor.clone().ok_or(unnamed)?);
                Ok(())
            }
            Scope::Conductor(name) | Scope::Shard(name)
                if name.is_empty() || name.contains(',') =>
            {
                Err("the name in scope is empty or has a comma; give exactly one name")
            }
            Scope::Shard(_) if self.watchdog.restart_command.is_some() => Err(
                "restart_command cannot go with a shard as scope, which hides the conductor's work for other shards; remove one of them",
            ),
            _ => Ok(()),
        }
    }
}
