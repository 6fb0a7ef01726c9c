//! The script that reads a Linux guest's network in one call, and what it prints.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{MARK, firewall};
use crate::routers::rules::facts::Nic;

/// It changes nothing. The IPv6 commands fail on a kernel without IPv6, which then has no such routes.
pub const SCRIPT: &str = r#"{
set -e
PATH=$PATH:/usr/sbin:/sbin
echo '#links'; ip -j -d address
echo '#routes4'; ip -j -4 route show table all
echo '#routes6'; ip -j -6 route show table all || echo '[]'
echo '#sources4'; ip -j -4 rule || echo '[]'
echo '#sources6'; ip -j -6 rule || echo '[]'
echo '#forwarding'
for file in /proc/sys/net/ipv[46]/conf/*/forwarding; do
    # dash reads these files without their newline, and calls that a failure.
    value=0; read -r value <"$file" || true
    if [ "$value" != 0 ]; then echo "$file"; fi
done
echo '#ruleset'
tables=$(nft list tables)
case $tables in *'inet pointsman'*) nft list table inet pointsman || true ;; esac
echo '#filters'
nft list chains | while read -r first second rest; do
    case "$first $second $rest" in
        'table '*) family=$second table=${rest%% *} ;;
        'chain '*) chain=$second ;;
        'type filter hook forward '*)
            count=0
            nft list chain "$family" "$table" "$chain" | while [ $((count += 1)) -le 50 ] && read -r line; do
                echo " $line"
            done ;;
    esac
done
echo '#end'
} </dev/null
"#;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Observed {
    pub(super) links: Vec<Link>,
    /// The main table, the preferred route to each destination first.
    pub(super) routes: Vec<Route>,
    /// Our copy of the management NIC's routes, and the source addresses that use it.
    pub(super) management_routes: Vec<Route>,
    pub(super) management_sources: Vec<IpAddr>,
    /// The `forwarding` files under `/proc/sys` that are on.
    pub(super) forwarding: BTreeSet<String>,
    /// Our nftables table, as `nft` lists it.
    pub(super) ruleset: String,
    /// The chains of other tables that let no new connection be forwarded.
    pub(super) closed_chains: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct Link {
    #[serde(rename = "ifname")]
    pub name: String,
    address: Option<String>,
    /// A bond gives its members one MAC, and this keeps each one's own.
    permaddr: Option<String>,
    pub flags: Vec<String>,
    pub mtu: u32,
    /// Zero stands for no limit.
    #[serde(default)]
    pub max_mtu: u32,
    linkinfo: Option<LinkInfo>,
    #[serde(default)]
    addr_info: Vec<Address>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
struct LinkInfo {
    info_kind: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
struct Address {
    local: IpAddr,
    prefixlen: u8,
    scope: String,
    /// From DHCP or a router advertisement.
    #[serde(default)]
    dynamic: bool,
}

impl Link {
    pub fn mac(&self) -> Option<&str> {
        self.permaddr.as_deref().or(self.address.as_deref())
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|set| set == flag)
    }

    fn is_virtual(&self) -> bool {
        self.linkinfo.as_ref().is_some_and(|info| info.info_kind.is_some())
    }

    pub fn addresses(&self) -> Vec<IpNet> {
        self.global_addresses(|_| true)
    }

    pub fn static_addresses(&self) -> Vec<IpNet> {
        self.global_addresses(|address| !address.dynamic)
    }

    fn global_addresses(&self, is_wanted: fn(&Address) -> bool) -> Vec<IpNet> {
        let all = self.addr_info.iter();
        all.filter(|address| address.scope == "global" && is_wanted(address))
            .filter_map(|address| IpNet::new(address.local, address.prefixlen).ok())
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    /// Empty for a route that has no single device.
    pub device: String,
    pub is_ours: bool,
}

impl Observed {
    pub fn parse(output: &str) -> Result<Self, String> {
        section(output, "end")?;
        let mut observed = Self {
            links: json_section(output, "links")?,
            forwarding: section(output, "forwarding")?.lines().map(Into::into).collect(),
            ruleset: section(output, "ruleset")?,
            closed_chains: firewall::closed_chains(&section(output, "filters")?),
            ..Self::default()
        };
        // A bridge or VLAN borrows the MAC of a NIC. The NIC comes first, and so is the one found.
        observed.links.sort_by_key(Link::is_virtual);
        for (version, default) in [(4, "0.0.0.0/0"), (6, "::/0")] {
            observed.add_routes(json_section(output, &format!("routes{version}"))?, default);
            let policies: Vec<PolicyRule> = json_section(output, &format!("sources{version}"))?;
            let ours = policies.iter().filter(|policy| policy.table.as_deref() == Some(MARK));
            let sources = ours.filter_map(|policy| policy.src.as_ref()?.parse::<IpAddr>().ok());
            observed.management_sources.extend(sources);
        }
        Ok(observed)
    }

    fn add_routes(&mut self, listed: Vec<ListedRoute>, default: &str) {
        for route in listed {
            let text = if route.dst == "default" { default } else { &route.dst };
            let host = || text.parse::<IpAddr>().ok().map(IpNet::from);
            let Some(destination) = text.parse().ok().or_else(host) else { continue };
            let table = match route.table.as_deref() {
                None | Some("main") => &mut self.routes,
                Some(MARK) => &mut self.management_routes,
                Some(_) => continue,
            };
            table.push(Route {
                destination,
                gateway: route.gateway,
                device: route.dev.unwrap_or_default(),
                is_ours: route.protocol.as_deref() == Some(MARK),
            });
        }
    }

    pub fn nics(&self) -> Vec<Nic> {
        let links = self.links.iter().filter(|link| !link.has_flag("LOOPBACK"));
        links
            .filter_map(|link| {
                let addresses = link.addresses().iter().map(IpNet::to_string).collect();
                let name = Some(link.name.clone());
                Some(Nic { mac: link.mac()?.into(), name, addresses: Some(addresses) })
            })
            .collect()
    }
}

#[derive(Deserialize)]
struct ListedRoute {
    dst: String,
    gateway: Option<IpAddr>,
    dev: Option<String>,
    table: Option<String>,
    protocol: Option<String>,
}

#[derive(Deserialize)]
struct PolicyRule {
    src: Option<String>,
    table: Option<String>,
}

/// The lines between `#name` and the next such line. A login's banner comes before them all.
fn section(output: &str, name: &str) -> Result<String, String> {
    let mut lines = output.lines().map(str::trim_end);
    if !lines.any(|line| line.strip_prefix('#') == Some(name)) {
        return Err("its answer is incomplete; the shell has to read its standard input".into());
    }
    Ok(lines.take_while(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n"))
}

fn json_section<T: DeserializeOwned>(output: &str, name: &str) -> Result<Vec<T>, String> {
    serde_json::from_slice(section(output, name)?.as_bytes())
        .map_err(|error| format!("what `ip -j` printed for {name} cannot be read: {error}"))
}
