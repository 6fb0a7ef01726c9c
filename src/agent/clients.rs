//! The clients that a configuration calls for.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::Config;
use crate::credentials::{self, Cloud};
use crate::http::Transport;
use crate::http::client::Client;
use crate::nodes::ironic::Ironic;
use crate::openstack::Meter;
use crate::openstack::session::Session;
use crate::routers::RouterClients;
use crate::routers::cloud::RouterCloud;
use crate::routers::lease::Lease;

pub struct Clients {
    pub ironic: Option<Arc<Ironic>>,
    pub routers: RouterClients,
    pub meter: Arc<Meter>,
}

impl Clients {
    /// Reads the TLS files, and sends nothing.
    pub fn connect(config: &Config, meter: Arc<Meter>) -> Result<Self, credentials::Error> {
        Self::new(config, meter, Arc::new(Client::plain()), Session::connect)
    }

    pub fn new(
        config: &Config,
        meter: Arc<Meter>,
        guests: Arc<dyn Transport>,
        open: impl Fn(Cloud) -> Result<Session, credentials::Error>,
    ) -> Result<Self, credentials::Error> {
        let lease = config.routers.iter().flat_map(|rules| &rules.lease).next().map(|rules| {
            let client = Client::new(&rules.tls(), Default::default());
            let client = client.map_err(|why| credentials::Error::new("[routers.lease]", why))?;
            Ok(Arc::new(Lease::new(rules.clone(), Arc::new(client))))
        });
        let routers = RouterClients { clouds: BTreeMap::new(), guests, lease: lease.transpose()? };
        let mut clients = Self { ironic: None, routers, meter };
        if let Some((rules, cloud)) = &config.nodes {
            clients.ironic = Some(Arc::new(Ironic::new(
                open(cloud.clone())?,
                rules.request_timeout,
                Arc::clone(&clients.meter),
            )));
        }
        for (rules, (name, cloud)) in config.routers.iter().cycle().zip(&config.clouds) {
            let mut session = open(cloud.clone())?;
            if let Some(lease) = &clients.routers.lease {
                session.wrap(|transport| lease.fence.around(transport));
            }
            let cloud =
                RouterCloud::new(session, rules.request_timeout, Arc::clone(&clients.meter));
            clients.routers.clouds.insert(name.clone(), Arc::new(cloud));
        }
        Ok(clients)
    }
}
