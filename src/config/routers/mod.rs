//! The `[routers]` section, and the routers of `[[router]]` and `conf.d`.

mod guest;
mod lease;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use toml::Spanned;

use super::values::{count, duration};
use super::{Config, Error, File, Logins, drop_ins};
use crate::bounds::budget::Allowance;
use crate::text::node_key;
use crate::text::secret::Secret;
use guest::GuestSection;
pub use guest::{Driver, GuestDriver, PLACEHOLDERS, Shell, Ssh};
pub use lease::Lease;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Routers {
    cloud: Option<String>,
    /// The projects that the default credential spans, if not only its own.
    pub projects: Vec<String>,
    discover_tag: Option<String>,
    #[serde(deserialize_with = "count::<_, _, 1, 256>")]
    pub workers: usize,
    #[serde(deserialize_with = "count::<_, _, 1, 100_000>")]
    pub queue: usize,
    #[serde(deserialize_with = "duration")]
    pub sweep_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub request_timeout: Duration,
    #[serde(deserialize_with = "count::<_, _, 1, 100>")]
    pub max_replugs: u32,
    #[serde(deserialize_with = "duration")]
    pub retry_delay: Duration,
    #[serde(deserialize_with = "duration")]
    cooldown: Duration,
    #[serde(deserialize_with = "duration")]
    max_cooldown: Duration,
    #[serde(deserialize_with = "duration")]
    pub hotplug_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub healthy_after: Duration,
    #[serde(deserialize_with = "count::<_, _, 1, 256>")]
    pub max_nics: usize,
    #[serde(deserialize_with = "count::<_, _, 0, 100_000>")]
    pub max_detach_routers: usize,
    #[serde(deserialize_with = "count::<_, _, 0, 100>")]
    pub max_reboots: u32,
    #[serde(deserialize_with = "count::<_, _, 1, 100>")]
    pub max_boots: u32,
    #[serde(deserialize_with = "duration")]
    pub boot_timeout: Duration,
    #[serde(deserialize_with = "count::<_, _, 0, 100_000>")]
    pub breaker: usize,
    exclusive: bool,
    release_ports: bool,
    escalate: Escalate,
    management_network: Option<String>,
    guest: Option<GuestSection>,
    pub lease: Option<Lease>,
    #[serde(skip)]
    pub list: Vec<Arc<Router>>,
    /// The tag that declares a router, and the model for such routers.
    #[serde(skip)]
    pub discovery: Option<(String, Router)>,
}

impl Default for Routers {
    fn default() -> Self {
        Self {
            cloud: None,
            projects: Vec::new(),
            discover_tag: None,
            workers: 4,
            queue: 1024,
            sweep_interval: Duration::from_secs(30),
            // Nova takes 60 s to say that a compute host does not answer.
            request_timeout: Duration::from_secs(75),
            max_replugs: 3,
            retry_delay: Duration::from_secs(5),
            cooldown: Duration::from_mins(5),
            max_cooldown: Duration::from_hours(1),
            hotplug_timeout: Duration::from_mins(5),
            healthy_after: Duration::from_mins(15),
            // A KVM guest runs out of PCI slots at about 26.
            max_nics: 24,
            max_detach_routers: 5,
            max_reboots: 1,
            max_boots: 3,
            boot_timeout: Duration::from_mins(10),
            breaker: 5,
            exclusive: false,
            release_ports: false,
            escalate: Escalate::Never,
            management_network: None,
            guest: None,
            lease: None,
            list: Vec::new(),
            discovery: None,
        }
    }
}

/// One router, with the defaults of `[routers]` applied.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Router {
    pub name: String,
    pub cloud: Option<String>,
    pub project: Option<String>,
    pub server: String,
    pub source: Source,
    pub management_port: Option<String>,
    pub address: Option<String>,
    /// The port that takes the default route, if not the one on an external network.
    pub wan: Option<String>,
    pub nat: Option<bool>,
    pub pair: Option<String>,
    pub image: Option<String>,
    pub flavor: Option<String>,
    pub key_name: Option<String>,
    /// In base64.
    pub user_data: Option<Secret>,
    pub policy: Arc<Policy>,
}

/// Where the expected ports come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    List(Vec<String>),
    Tag(String),
    NeutronRouter(String),
}

impl Default for Source {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub exclusive: bool,
    pub release_ports: bool,
    pub escalate: Escalate,
    pub management_network: Option<String>,
    pub guest: Option<GuestDriver>,
}

impl Policy {
    pub fn pushes(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.push)
    }

    pub fn configures_linux(&self) -> bool {
        let guest = self.guest.as_ref();
        guest.is_some_and(|guest| guest.push && matches!(guest.driver, Driver::Linux(_)))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Escalate {
    #[default]
    Never,
    Reboot,
    Replace,
}

/// A router as it is written.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Declared {
    name: Option<String>,
    cloud: Option<String>,
    project: Option<String>,
    server: Option<String>,
    ports: Option<Vec<String>>,
    port_tag: Option<String>,
    neutron_router: Option<String>,
    management_port: Option<String>,
    address: Option<String>,
    wan: Option<String>,
    nat: Option<bool>,
    pair: Option<String>,
    image: Option<String>,
    flavor: Option<String>,
    key_name: Option<String>,
    user_data: Option<PathBuf>,
    exclusive: Option<bool>,
    release_ports: Option<bool>,
    escalate: Option<Escalate>,
    management_network: Option<String>,
    guest: Option<Box<GuestSection>>,
}

impl Declared {
    fn resolve(self, model: &Router, file: &File) -> Result<Router, String> {
        let name = self
            .name
            .filter(|name| !name.trim().is_empty())
            .ok_or("a router needs a `name`; add one")?;
        let source = match (self.ports, self.port_tag, self.neutron_router) {
            (Some(ports), None, None) if ports.iter().any(String::is_empty) => {
                return Err("a port's name is empty; remove it".into());
            }
            (Some(ports), None, None) => {
                Source::List(ports.iter().map(|port| node_key(port)).collect())
            }
            (None, Some(tag), None) => Source::Tag(tag),
            (None, None, Some(router)) => Source::NeutronRouter(node_key(&router)),
            _ => {
                return Err(format!(
                    "give router {name} one of `ports`, `port_tag` and `neutron_router`"
                ));
            }
        };
        let usual = &model.policy;
        let policy = Policy {
            exclusive: self.exclusive.unwrap_or(usual.exclusive),
            release_ports: self.release_ports.unwrap_or(usual.release_ports),
            escalate: self.escalate.unwrap_or(usual.escalate),
            management_network: self.management_network.or(usual.management_network.clone()),
            guest: self.guest.map_or(Ok(usual.guest.clone()), |guest| guest.resolve(file))?,
        };
        if (self.wan.is_some() || self.nat.is_some()) && !policy.configures_linux() {
            return Err(format!(
                "`wan` and `nat` of router {name} need a guest with driver = \"linux\""
            ));
        }
        if self.wan.is_some() && matches!(source, Source::NeutronRouter(_)) {
            return Err(format!("the WAN of router {name} is its Neutron gateway; remove `wan`"));
        }
        if self.image.is_some() != self.flavor.is_some() {
            return Err(format!(
                "router {name} needs both `image` and `flavor` to make a VM; add the other"
            ));
        }
        // `""` means the same as no setting.
        let user_data = self
            .user_data
            .filter(|path| path != Path::new(""))
            .map(|path| read_user_data(&file.beside(&path)));
        Ok(Router {
            server: node_key(
                self.server.as_deref().filter(|server| !server.is_empty()).unwrap_or(&name),
            ),
            name,
            cloud: self.cloud.or(model.cloud.clone()),
            project: self.project,
            source,
            management_port: self.management_port.as_deref().map(node_key),
            address: self.address,
            wan: self.wan,
            nat: self.nat,
            pair: self.pair,
            image: self.image,
            flavor: self.flavor,
            key_name: self.key_name,
            user_data: user_data.transpose()?,
            policy: if policy == **usual { Arc::clone(usual) } else { Arc::new(policy) },
        })
    }
}

fn read_user_data(path: &Path) -> Result<Secret, String> {
    // Nova takes 65,535 bytes of base64.
    const MOST: u64 = 49_149;
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MOST + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 > MOST => {
            Err(format!("user_data {}: Nova takes {MOST} bytes; compress it", path.display()))
        }
        Ok(_) => Ok(Secret::new(BASE64_STANDARD.encode(bytes))),
        Err(error) => Err(format!("user_data {}: {error}", path.display())),
    }
}

impl Routers {
    pub fn allowance(&self) -> Allowance {
        Allowance {
            charges: self.max_replugs,
            cooldown: self.cooldown,
            max_cooldown: self.max_cooldown.max(self.cooldown),
        }
    }

    pub fn default_cloud(&self) -> &Option<String> {
        &self.cloud
    }

    pub(super) fn resolve(
        section: Spanned<Self>,
        declared: Vec<Spanned<Declared>>,
        file: &File,
        logins: &Logins<'_>,
        config: &mut Config,
    ) -> Result<Self, Error> {
        let (span, mut settings) = (section.span(), section.into_inner());
        let fail = |why: String| file.error(span.clone(), format!("[routers]: {why}"));
        let guest =
            settings.guest.take().map_or(Ok(None), |guest| guest.resolve(file)).map_err(fail)?;
        let Self { exclusive, release_ports, escalate, .. } = settings;
        let policy = Policy {
            exclusive,
            release_ports,
            escalate,
            management_network: settings.management_network.clone(),
            guest,
        };
        let model =
            Router { cloud: settings.cloud.clone(), policy: Arc::new(policy), ..Router::default() };
        if settings.max_cooldown < settings.cooldown {
            config
                .warnings
                .push("max_cooldown is below cooldown, so cooldowns will not grow".into());
        }

        let mut log_in = |cloud: &Option<String>| -> Result<(), String> {
            if !config.clouds.contains_key(cloud) {
                config.clouds.insert(cloud.clone(), logins.find(cloud.as_deref())?);
            }
            Ok(())
        };
        let mut owners = BTreeMap::new();
        let mut add = |declared: Declared, file: &File, span: std::ops::Range<usize>| {
            let router = declared.resolve(&model, file).and_then(|router| {
                claim(&mut owners, &router)?;
                log_in(&router.cloud).map(|()| router)
            });
            router
                .map(|router| settings.list.push(Arc::new(router)))
                .map_err(|why| file.error(span, why))
        };
        for router in declared {
            let span = router.span();
            add(router.into_inner(), file, span)?;
        }
        for path in drop_ins::list(file)? {
            let file = File::read(&path)?;
            for (span, mut router) in parse_drop_in(&file)? {
                router.name.get_or_insert_with(|| file.stem());
                add(router, &file, span)?;
            }
        }
        if let Some(lease) = &mut settings.lease {
            let policies = settings.list.iter().map(|router| &router.policy).chain([&model.policy]);
            let pushes = policies
                .filter(|policy| policy.pushes())
                .flat_map(|policy| &policy.guest)
                .map(|guest| guest.timeout);
            lease
                .resolve(pushes.fold(settings.request_timeout, Duration::max), file)
                .map_err(fail)?;
        }
        if let Some(tag) = settings.discover_tag.clone() {
            log_in(&model.cloud).map_err(fail)?;
            settings.discovery = Some((tag, model));
        }
        Ok(settings)
    }
}

/// Refuses a name, server or port that an earlier router has. Names that differ and stand for the
/// same thing are caught when they are resolved.
fn claim(owners: &mut BTreeMap<u64, String>, router: &Router) -> Result<(), String> {
    let ports = if let Source::List(ports) = &router.source { ports.as_slice() } else { &[] };
    let scope = Some((&router.cloud, &router.project));
    let mut claims = vec![("name", None, &router.name), ("server", scope, &router.server)];
    claims.extend(ports.iter().map(|port| ("port", scope, port)));
    for (kind, scope, name) in claims {
        match owners
            .insert(crate::model::call::fingerprint(&(kind, scope, name)), router.name.clone())
        {
            Some(_) if kind == "name" => {
                return Err(format!("there are two routers named {name}; rename one"));
            }
            Some(other) if other != router.name => {
                return Err(format!(
                    "{kind} {name} is already router {other}'s; remove it from one"
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

/// A file holds one router's keys, or `[[router]]` tables as the main file does.
fn parse_drop_in(file: &File) -> Result<Vec<(std::ops::Range<usize>, Declared)>, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Tables {
        #[serde(default)]
        router: Vec<Spanned<Declared>>,
    }
    // A large fleet is mostly such files, so they are parsed only once.
    if let Ok(one @ Declared { ports: Some(_), .. }) = file.parse() {
        return Ok(vec![(0..0, one)]);
    }
    let keys: toml::Table = file.parse()?;
    if keys.is_empty() || keys.contains_key("router") {
        return Ok(file
            .parse::<Tables>()?
            .router
            .into_iter()
            .map(|router| (router.span(), router.into_inner()))
            .collect());
    }
    Ok(vec![(0..0, file.parse()?)])
}
