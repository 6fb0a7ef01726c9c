//! The clients that a configuration calls for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::config::{self, Config};
use crate::credentials::{self, Cloud};
use crate::http::Transport;
use crate::http::client::Client;
use crate::nodes::Runner;
use crate::nodes::ironic::Ironic;
use crate::notify::Receiver;
use crate::openstack::Meter;
use crate::openstack::session::Session;
use crate::routers::RouterClients;
use crate::routers::cloud::RouterCloud;
use crate::routers::lease::Lease;

pub struct Clients {
    pub ironic: Option<Arc<Ironic>>,
    pub runner: Runner,
    pub routers: RouterClients,
    pub receivers: Vec<Arc<Receiver>>,
    pub meter: Arc<Meter>,
}

impl Clients {
    /// Reads the TLS files, and sends nothing.
    pub fn connect(config: &Config, meter: Arc<Meter>) -> Result<Self, credentials::Error> {
        let open_lease = |rules: &config::Lease| {
            let client = Client::new(&rules.tls(), Default::default())
                .map_err(|why| credentials::Error::new("[routers.lease]", why))?;
            Ok(Lease::new(rules.clone(), Arc::new(client), Box::new(Instant::now)))
        };
        Self::new(config, meter, Arc::new(Client::plain()), Session::connect, open_lease)
    }

    pub fn new(
        config: &Config,
        meter: Arc<Meter>,
        guests: Arc<dyn Transport>,
        open: impl Fn(Cloud) -> Result<Session, credentials::Error>,
        open_lease: impl Fn(&config::Lease) -> Result<Lease, credentials::Error>,
    ) -> Result<Self, credentials::Error> {
        let mut ironic = None;
        if let Some((rules, cloud)) = &config.nodes {
            let session = open(cloud.clone())?;
            ironic = Some(Arc::new(Ironic::new(
                session,
                Arc::clone(&guests),
                rules.request_timeout,
                Arc::clone(&meter),
            )));
        }
        let runner = Runner::new(Arc::clone(&guests));
        let known_hosts = config.paths.state_dir.join("known_hosts");
        let mut routers =
            RouterClients { clouds: BTreeMap::new(), guests, known_hosts, lease: None };
        if let Some(rules) = &config.routers {
            if let Some(lease) = &rules.lease {
                routers.lease = Some(Arc::new(open_lease(lease)?));
            }
            for (name, cloud) in &config.clouds {
                let mut session = open(cloud.clone())?;
                if let Some(lease) = &routers.lease {
                    session.wrap(|transport| lease.fence.around(transport));
                }
                let cloud = RouterCloud::new(session, rules.request_timeout, Arc::clone(&meter));
                routers.clouds.insert(name.clone(), Arc::new(cloud));
            }
        }
        let mut receivers = Vec::new();
        for settings in &config.notify {
            let receiver = Receiver::new(settings.clone())
                .map_err(|why| credentials::Error::new("[[notify]]", why))?;
            receivers.push(Arc::new(receiver));
        }
        Ok(Self { ironic, runner, routers, receivers, meter })
    }
}
