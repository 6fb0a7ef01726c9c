//! Ports, and the networks around them.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::http::Method;
use crate::limits;
use crate::model::call::{CallResult, Fault};
use crate::openstack::item::Odd;
use crate::openstack::rest::{Api, escape, query};
use crate::routers::rules::facts::{FloatingIp, MADE_FOR, Named, Port, Subnet};

const PORT_FIELDS: [&str; 18] = [
    "id",
    "name",
    "mac_address",
    "network_id",
    "project_id",
    "device_id",
    "device_owner",
    "status",
    "revision_number",
    "fixed_ips",
    "ip_allocation",
    "tags",
    "description",
    "created_at",
    "binding:vif_type",
    "admin_state_up",
    "port_security_enabled",
    "allowed_address_pairs",
];

const NETWORK_FIELDS: [&str; 5] = ["id", "name", "mtu", "router:external", "admin_state_up"];

pub struct Neutron(pub Api);

fn listing(kind: &str, fields: &[&str]) -> String {
    format!("/v2.0/{kind}?{}", query(fields.iter().map(|field| ("fields", *field))))
}

fn port_path(id: &str) -> String {
    format!("/v2.0/ports/{}", escape(id))
}

impl Neutron {
    /// The ports that match `filter`, which is empty or a query.
    pub fn scan_ports(&self, filter: &str, take: &mut dyn FnMut(Port)) -> Result<Vec<Odd>, Fault> {
        self.0.scan_linked(
            &(listing("ports", &PORT_FIELDS) + filter),
            "ports",
            |port| &port.id,
            take,
        )
    }

    /// The ports whose `key` has one of `values`. No values means no ports, not all of them.
    pub fn ports_by(&self, key: &str, values: &[&str]) -> Result<Vec<Port>, Fault> {
        let mut ports = Vec::new();
        for chunk in values.chunks(limits::FILTER_IDS) {
            let filter = query(chunk.iter().map(|value| (key, *value)));
            if let Some(odd) = self.scan_ports(&filter, &mut |port| ports.push(port))?.first() {
                return Err(odd.fault("port"));
            }
        }
        Ok(ports)
    }

    /// The ports with these ids. One that a list lacks is gone only if Neutron says so.
    pub fn ports_named(&self, ids: &[&str]) -> Result<Vec<Port>, Fault> {
        #[derive(serde::Deserialize)]
        struct One {
            port: Port,
        }
        let mut ports = self.ports_by("id", ids)?;
        for id in ids {
            if !ports.iter().any(|port| port.id == *id) {
                ports.extend(self.0.find(&port_path(id))?.map(|One { port }| port));
            }
        }
        Ok(ports)
    }

    pub fn routers(&self) -> Result<Vec<Named>, Fault> {
        let fields = ["id", "name", "admin_state_up", "routes", "external_gateway_info"];
        self.list_readable("routers", &fields, |router| &router.id)
    }

    pub fn networks(&self) -> Result<Vec<Named>, Fault> {
        self.list_readable("networks", &NETWORK_FIELDS, |network| &network.id)
    }

    pub fn disabled_networks(&self) -> Result<Vec<Named>, Fault> {
        let path = listing("networks", &NETWORK_FIELDS) + &query([("admin_state_up", "false")]);
        let mut networks = Vec::new();
        self.0.scan_linked(&path, "networks", |network: &Named| &network.id, &mut |network| {
            networks.push(network)
        })?;
        Ok(networks)
    }

    /// An item that cannot be read is left out. That blocks only the routers that need it.
    fn list_readable<T: DeserializeOwned>(
        &self,
        kind: &str,
        fields: &[&str],
        id: fn(&T) -> &str,
    ) -> Result<Vec<T>, Fault> {
        let mut items = Vec::new();
        self.0.scan_linked(&listing(kind, fields), kind, id, &mut |item| items.push(item))?;
        Ok(items)
    }

    pub fn subnets(&self) -> Result<Vec<Subnet>, Fault> {
        self.list_readable("subnets", &[], |subnet| &subnet.id)
    }

    pub fn floating_ips(&self) -> Result<Vec<FloatingIp>, Fault> {
        self.0.list_linked(&listing("floatingips", &[]), "floatingips", |ip: &FloatingIp| &ip.id)
    }

    pub fn has_network(&self, id: &str) -> Result<bool, Fault> {
        Ok(self.0.find::<Value>(&format!("/v2.0/networks/{}", escape(id)))?.is_some())
    }

    /// Whether it is external and not shared. By default Nova lets only admins plug into those.
    pub fn is_reserved(&self, id: &str) -> Result<bool, Fault> {
        let found = self.0.find::<Value>(&format!("/v2.0/networks/{}", escape(id)))?;
        let network = &found.unwrap_or_default()["network"];
        Ok(network["router:external"] == true && network["shared"] != true)
    }

    /// The port has no address and no port security, since the VM uses the Neutron router's
    /// addresses and forwards for others.
    pub fn create_port(&self, router: &str, network: &str, project: Option<&str>) -> CallResult {
        let mut port = json!({
            "name": format!("{router}-{}", network.get(..8).unwrap_or(network)),
            "description": format!("{MADE_FOR}{router}"),
            "network_id": network,
            "fixed_ips": [],
            "port_security_enabled": false,
        });
        if let Some(project) = project {
            port["project_id"] = project.into();
        }
        self.0.create("/v2.0/ports", "port", json!({"port": port}))
    }

    pub fn release(&self, port: &str, revision: u64) -> CallResult {
        self.at_revision(
            Method::PUT,
            port,
            revision,
            Some(json!({"port": {"device_id": "", "device_owner": ""}})),
        )
    }

    pub fn delete_port(&self, port: &str, revision: u64) -> CallResult {
        self.at_revision(Method::DELETE, port, revision, None)
    }

    fn at_revision(
        &self,
        method: Method,
        port: &str,
        revision: u64,
        body: Option<Value>,
    ) -> CallResult {
        let api = self.0.with_header("if-match", format!("revision_number={revision}"));
        api.change(method, &port_path(port), body)
    }
}
