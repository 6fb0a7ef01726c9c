//! What Nova, Neutron and the guest have said.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::linux::observed::Observed;
use super::packing;
use crate::model::router::Nic;
use crate::text;
use crate::time::Time;

/// Prefixes of the text in [`Guest::Silent`], by which `cause` recognises these two faults.
pub const HOST_KEY_CHANGED: &str = "its ssh host key has changed";
pub const KERNEL_PANIC: &str = "its console shows a kernel panic";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Server {
    #[serde(with = "packing")]
    pub id: String,
    pub name: String,
    /// A server in a cell that is down has no more than an id and the status `UNKNOWN`.
    pub status: String,
    #[serde(rename = "tenant_id", with = "packing")]
    pub project: String,
    #[serde(rename = "OS-EXT-STS:task_state")]
    pub task: Option<String>,
    #[serde(default)]
    pub locked: bool,
    /// Shown to admins only.
    pub host_status: Option<String>,
    #[serde(default)]
    pub tags: Vec<String>,
    pub created: Option<Time>,
    pub updated: Option<Time>,
    #[serde(rename = "OS-SRV-USG:launched_at")]
    pub launched_at: Option<String>,
    #[serde(rename = "OS-EXT-STS:power_state")]
    pub power_state: Option<u8>,
    pub fault: Option<ServerFault>,
}

/// Why Nova has put a server in ERROR.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServerFault {
    pub message: Option<String>,
}

impl Server {
    /// Its build failed, so it has no disk to lose, and Nova refuses to rebuild it.
    pub fn has_never_booted(&self) -> bool {
        self.status == "ERROR" && self.launched_at.is_none()
    }

    /// Nova reports a disabled host as `MAINTENANCE`, whether it is alive or not.
    pub fn may_hide_dead_host(&self) -> bool {
        self.host_status.as_deref() == Some("MAINTENANCE") && self.outage().is_none()
    }

    pub fn fault_text(&self) -> Option<String> {
        self.fault.as_ref()?.message.as_deref().map(text::one_line)
    }

    /// What the hypervisor says of a VM that does not run. Nova may call it ACTIVE all the same.
    pub fn halt(&self) -> Option<&'static str> {
        match self.power_state? {
            3 => Some("paused"),
            4 => Some("shut down"),
            6 => Some("crashed"),
            7 => Some("suspended"),
            _ => None,
        }
    }

    /// Why the server cannot be said to route.
    pub fn outage(&self) -> Option<String> {
        match (&self.task, self.host_status.as_deref()) {
            (_, Some(host @ ("DOWN" | "UNKNOWN"))) => {
                Some(format!("the server's compute host is {host}"))
            }
            _ if self.status != "ACTIVE" => Some(match self.fault_text() {
                Some(fault) => format!("the server is {}; Nova says: {fault}", self.status),
                None => format!("the server is {}", self.status),
            }),
            (Some(task), _) => Some(format!("the server is busy ({task})")),
            (None, _) => {
                self.halt().map(|halt| format!("the server is ACTIVE, but its VM is {halt}"))
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    #[serde(with = "packing")]
    pub id: String,
    pub name: String,
    #[serde(rename = "mac_address")]
    pub mac: String,
    #[serde(with = "packing")]
    pub network_id: String,
    #[serde(rename = "project_id", with = "packing")]
    pub project: String,
    #[serde(with = "packing")]
    pub device_id: String,
    pub device_owner: String,
    pub status: String,
    pub revision_number: u64,
    #[serde(default)]
    pub fixed_ips: Vec<FixedIp>,
    /// `deferred` on a routed network, where the address comes with the host.
    pub ip_allocation: Option<String>,
    #[serde(default)]
    pub tags: Vec<String>,
    pub description: Option<String>,
    pub created_at: Option<Time>,
    /// Shown to admins only.
    #[serde(rename = "binding:vif_type")]
    pub vif_type: Option<String>,
    pub admin_state_up: Option<bool>,
    pub port_security_enabled: Option<bool>,
    pub allowed_address_pairs: Option<Vec<AddressPair>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AddressPair {
    pub ip_address: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FixedIp {
    #[serde(with = "packing")]
    pub subnet_id: String,
    pub ip_address: String,
}

impl Port {
    pub fn label(&self) -> &str {
        if self.name.is_empty() { &self.id } else { &self.name }
    }

    pub fn is_active(&self) -> bool {
        self.status == "ACTIVE"
    }

    pub fn is_disabled(&self) -> bool {
        self.admin_state_up == Some(false)
    }

    /// The ranges from which port security lets it send. `None` if it has no port security.
    pub fn allowed_ranges(&self) -> Option<Vec<IpNet>> {
        let pairs = self.allowed_address_pairs.iter().flatten();
        let ranges = pairs.filter_map(|pair| pair.ip_address.parse::<IpNet>().ok());
        let ranges = ranges.filter(|range| range.prefix_len() < range.max_prefix_len()).collect();
        (self.port_security_enabled == Some(true)).then(|| IpNet::aggregate(&ranges))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.fixed_ips.iter().filter_map(|ip| ip.ip_address.parse().ok())
    }

    /// Whether the port may be attached. Nova would also accept one with a foreign `device_owner`
    /// and no `device_id`, but someone has reserved such a port.
    pub fn is_free(&self) -> bool {
        self.device_id.is_empty()
            && (self.device_owner.is_empty() || self.device_owner.starts_with("compute:"))
    }

    pub fn is_router_interface(&self) -> bool {
        self.device_owner.starts_with("network:") && self.device_owner.contains("router")
    }

    pub fn is_bound(&self) -> bool {
        self.is_active()
            || self
                .vif_type
                .as_deref()
                .is_some_and(|kind| !matches!(kind, "unbound" | "binding_failed"))
    }

    pub fn was_made_for(&self, router: &str) -> bool {
        self.made_for() == Some(router)
    }

    pub fn made_for(&self) -> Option<&str> {
        self.description.as_deref()?.strip_prefix(MADE_FOR)
    }
}

/// The description of a port that we created, followed by the router's name. Unlike a tag, it is
/// written by the call that creates the port, so no crash can leave a port unmarked.
pub const MADE_FOR: &str = "made by pointsman for ";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Named {
    pub id: String,
    pub name: String,
    pub mtu: Option<u32>,
    #[serde(default, rename = "router:external")]
    pub external: bool,
    pub admin_state_up: Option<bool>,
    /// This and `external_gateway_info` are set only for a Neutron router.
    pub routes: Option<Vec<StaticRoute>>,
    pub external_gateway_info: Option<GatewayInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StaticRoute {
    pub destination: String,
    pub nexthop: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatewayInfo {
    pub enable_snat: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Subnet {
    pub id: String,
    pub network_id: String,
    pub cidr: String,
    pub gateway_ip: Option<String>,
    pub enable_dhcp: bool,
    pub ipv6_address_mode: Option<String>,
    #[serde(default)]
    pub dns_nameservers: Vec<String>,
    #[serde(default)]
    pub host_routes: Vec<serde_json::Value>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct FloatingIp {
    pub id: String,
    pub router_id: Option<String>,
    pub floating_ip_address: String,
    pub fixed_ip_address: Option<String>,
    pub port_forwardings: Option<Vec<serde_json::Map<String, serde_json::Value>>>,
}

/// What concerns one router, taken from an inventory or read for it alone.
#[derive(Clone, Debug, Default, Hash)]
pub struct View {
    pub server: Option<Arc<Server>>,
    pub ports: Vec<Arc<Port>>,
    /// The servers that hold ports of the goal, where that is known.
    pub holders: BTreeMap<String, Holder>,
    /// The server's log, newest first. It is there only if the view was read for this router alone,
    /// just now: a sweep alone never leads to a call.
    pub actions: Option<Vec<Action>>,
    pub guest: Guest,
}

impl View {
    /// Whether it was read for this router alone, just now.
    pub fn is_direct(&self) -> bool {
        self.actions.is_some()
    }

    /// The newest rebuild in the server's log.
    pub fn last_rebuild(&self) -> Option<&Action> {
        self.actions.iter().flatten().find(|action| action.action == "rebuild")
    }

    pub fn server_id(&self) -> Option<&str> {
        self.server.as_ref().map(|server| server.id.as_str())
    }

    pub fn port(&self, id: &str) -> Option<&Port> {
        self.ports.iter().map(Arc::as_ref).find(|port| port.id == id)
    }

    pub fn is_attached(&self, port: &Port) -> bool {
        self.server_id() == Some(&port.device_id)
    }

    pub fn attached(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().map(Arc::as_ref).filter(|port| self.is_attached(port))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    Live {
        name: String,
    },
    /// The server is proved to be deleted. A 404 alone is no proof, as it may be in another
    /// project.
    Gone,
}

#[derive(Clone, Debug, Default, Hash, Deserialize)]
pub struct Action {
    pub action: String,
    pub request_id: String,
    /// Set if the action failed.
    pub message: Option<String>,
    /// The action has not ended with success. The list of actions does not show that, so it is read
    /// with a second request, and only for an attach that we are following.
    #[serde(skip)]
    pub is_running: bool,
}

impl Action {
    pub fn is_attach(&self) -> bool {
        self.action == "attach_interface"
    }

    /// Whether the action plugs every port whose `device_id` is the server. `reboot` does not
    /// count: a soft reboot plugs nothing, and the log does not tell it from a hard one.
    pub fn plugs_every_port(&self) -> bool {
        self.is_boot() && self.action != "reboot"
    }

    pub fn is_boot(&self) -> bool {
        let boots = [
            "create",
            "reboot",
            "start",
            "rebuild",
            "evacuate",
            "unshelve",
            "resize",
            "migrate",
            "revertResize",
            "unrescue",
        ];
        boots.contains(&self.action.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Guest {
    #[default]
    NotAsked,
    Silent(String),
    Sees {
        nics: Vec<Nic>,
        /// Changes when the guest reboots, if its driver can tell.
        boot: Option<u64>,
        /// Its whole network configuration, from the `linux` driver.
        linux: Option<Arc<Observed>>,
    },
}
