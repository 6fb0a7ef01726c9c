//! A router's document as the JSON that the Astara appliance takes. The `command` driver sends it too.

use serde_json::{Value, json};

use super::document::{Document, Lease, Network, Subnet};
use crate::model::router::Nic;

/// A private AS number. The appliance ignores all routing settings unless the document has one.
const ASN: u32 = 64512;

/// Renders the document. Interface names are looked up by MAC each time, since a guest numbers its
/// NICs in the order in which it detects them.
pub fn render(document: &Document, nics: &[Nic]) -> Value {
    let floating = |(outer, inner): &(_, _)| json!({"floating_ip": outer, "fixed_ip": inner});
    json!({
        "tenant_id": document.project, "hostname": document.hostname, "asn": ASN, "neighbor_asn": ASN,
        "default_v4_gateway": document.gateway.map(|it| it.to_string()).unwrap_or_default(),
        "floating_ips": Value::from_iter(document.floating_ips.iter().map(floating)),
        "networks": Value::from_iter(document.networks.iter().map(|it| network(it, nics))),
    })
}

fn network(network: &Network, nics: &[Nic]) -> Value {
    let Network { id, kind, mac, mtu, addresses, subnets, leases, .. } = network;
    let name = nics.iter().find(|nic| Some(&nic.mac) == mac.as_ref()).map(|nic| &nic.name);
    json!({
        "network_id": id, "mtu": mtu, "network_type": kind,
        "v4_conf_service": "static", "v6_conf_service": "static",
        "interface": {"addresses": addresses, "mtu": mtu, "lladdr": mac, "ifname": name},
        "subnets": Value::from_iter(subnets.iter().map(subnet)),
        "allocations": Value::from_iter(leases.iter().map(allocation)),
    })
}

fn subnet(subnet: &Subnet) -> Value {
    json!({
        "id": subnet.id, "cidr": subnet.cidr, "dhcp_enabled": subnet.serves_dhcp,
        "gateway_ip": subnet.gateway.map(|it| it.to_string()).unwrap_or_default(),
        "dns_nameservers": subnet.name_servers, "host_routes": subnet.host_routes,
    })
}

fn allocation(Lease { mac, device, addresses }: &Lease) -> Value {
    let hostname = addresses.keys().next().map(|first| first.replace(['.', ':'], "-"));
    json!({"mac_address": mac, "device_id": device, "hostname": hostname, "ip_addresses": addresses})
}
