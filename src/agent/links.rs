//! The clients that a configuration calls for.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::Config;
use crate::credentials::{self, Cloud};
use crate::http::Transport;
use crate::http::client::Client;
use crate::lease::Lease;
use crate::openstack::Meter;
use crate::openstack::ironic::Ironic;
use crate::openstack::routers::RouterCloud;
use crate::openstack::session::Session;

pub struct Links {
    pub ironic: Option<Arc<Ironic>>,
    pub routers: RouterLinks,
    pub meter: Arc<Meter>,
}

pub struct RouterLinks {
    pub clouds: BTreeMap<Option<String>, Arc<RouterCloud>>,
    /// Goes through no proxy, and carries no credentials.
    pub guests: Arc<dyn Transport>,
    pub lease: Option<Arc<Lease>>,
}

impl Links {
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
        let routers = RouterLinks { clouds: BTreeMap::new(), guests, lease: lease.transpose()? };
        let mut links = Self { ironic: None, routers, meter };
        if let Some((rules, cloud)) = &config.nodes {
            links.ironic = Some(Arc::new(Ironic::new(
                open(cloud.clone())?,
                rules.request_timeout,
                Arc::clone(&links.meter),
            )));
        }
        for (rules, (name, cloud)) in config.routers.iter().cycle().zip(&config.clouds) {
            let mut session = open(cloud.clone())?;
            if let Some(lease) = &links.routers.lease {
                session.wrap(|transport| lease.fence.around(transport));
            }
            let cloud = RouterCloud::new(session, rules.request_timeout, Arc::clone(&links.meter));
            links.routers.clouds.insert(name.clone(), Arc::new(cloud));
        }
        Ok(links)
    }
}
