//! The script that reads a Linux guest's network in one call, and what it prints.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{FORMER_MARK, TABLE, firewall};
use crate::model::router::Nic;

/// Prints the guest's network state. It changes no setting, but makes the kernel resolve the MACs
/// of the WAN's gateways. The IPv6 commands may fail, since a kernel may lack IPv6.
pub const SCRIPT: &str = r#"{
set -e
PATH=$PATH:/usr/sbin:/sbin
echo '#links'; ip -j -d address
echo '#routes4'; ip -j -4 route show table all
echo '#routes6'; ip -j -6 route show table all || echo '[]'
echo '#rules4'; ip -j -4 rule || echo '[]'
echo '#rules6'; ip -j -6 rule || echo '[]'
# sudo hides the variable from its child, and still has it itself.
echo '#sessions'; echo "${SSH_CONNECTION:-}"
tr '\0' '\n' 2>/dev/null </proc/$PPID/environ | sed -n 's/^SSH_CONNECTION=//p' || true

echo '#tracked'; cat /proc/sys/net/netfilter/nf_conntrack_count /proc/sys/net/netfilter/nf_conntrack_max 2>/dev/null || true
echo '#silent'
{ ip -4 route show default table 214; ip -6 route show default table 214; } 2>/dev/null | while read -r _ _ gateway _ nic _; do
    state() { ip neigh show "$gateway" dev "$nic"; }
    case $(state) in *PERMANENT* | *REACHABLE*) continue ;; esac
    ip neigh replace "$gateway" dev "$nic" use 2>/dev/null || true
    for _ in 1 2 3 4 5 6 7 8 9 10 11 12; do
        case $(state) in *INCOMPLETE*) sleep 0.1 || break ;; *) break ;; esac
    done
    case $(state) in *INCOMPLETE* | *FAILED*) echo "$gateway" ;; esac
done

echo '#forwarding'
for file in /proc/sys/net/ipv[46]/conf/*/forwarding; do
    # dash reads these files without their newline, and calls that a failure.
    value=0; read -r value <"$file" || true
    if [ "$value" != 0 ]; then echo "$file"; fi
done
echo '#ruleset'
tables=$(nft list tables)
case $tables in *'inet pointsman'*) nft list table inet pointsman || true ;; esac
# Where `forget` has no tool, this lists the translated addresses of the connections that are open.
echo '#flows'
if ! command -v conntrack >/dev/null && ! command -v python3 >/dev/null &&
    nft list table inet pointsman 2>/dev/null | grep -q ' dnat '; then
    [ -r /proc/net/nf_conntrack ] || echo hidden
    pair='src=\([^ ]*\) dst=\([^ ]*\)'
    sed -n "/TIME_WAIT\|CLOSE/d; s/^ipv4.* $pair .* $pair .*/\2 \3\n\4 \1/p" /proc/net/nf_conntrack 2>/dev/null |
        grep -v '^\(.*\) \1$' | sort -u | head -n 1000
fi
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
    pub(super) our_routes: Vec<Route>,
    /// The addresses that the agent has set. Each has a `throw` route in our table, which routes nothing.
    pub(super) our_addresses: BTreeSet<IpAddr>,
    pub(super) rules: Vec<Rule>,
    /// The guest's and the client's address in the agent's own ssh session. Other users' sessions
    /// are left out, since they may come in by another NIC.
    pub(super) sessions: BTreeSet<(IpAddr, IpAddr)>,
    pub(super) silent_gateways: Vec<IpAddr>,
    /// Whether the table of tracked connections has no room, or hardly any.
    pub(super) is_conntrack_full: bool,
    /// The outer and the inner address of each open flow that is translated. They are read only in a
    /// guest that has no tool to end a flow.
    pub(super) lasting_flows: Vec<(Ipv4Addr, Ipv4Addr)>,
    /// The guest has no tool to end a flow, and no `/proc/net/nf_conntrack` to list them.
    pub(super) hides_flows: bool,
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

    pub fn has_mac(&self, mac: Option<&str>) -> bool {
        mac.is_some() && self.mac() == mac
    }

    /// The MAC that it has now, if that is safe in a command.
    pub fn current_mac(&self) -> Option<&str> {
        self.address
            .as_deref()
            .filter(|mac| mac.len() == 17 && mac.chars().all(|c| c == ':' || c.is_ascii_hexdigit()))
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses().iter().any(|held| held.addr() == address)
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|set| set == flag)
    }

    pub fn is_virtual(&self) -> bool {
        self.linkinfo.as_ref().is_some_and(|info| info.info_kind.is_some())
    }

    /// Whether it is a veth device. A container's NICs are of that kind.
    pub fn is_veth(&self) -> bool {
        self.linkinfo.as_ref().is_some_and(|info| info.info_kind.as_deref() == Some("veth"))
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
    pub is_former: bool,
}

/// A rule of the routing policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub(super) struct Rule {
    #[serde(skip)]
    pub is_ipv4: bool,
    pub priority: u32,
    src: String,
    srclen: Option<u8>,
    dst: String,
    dstlen: Option<u8>,
    pub iif: String,
    pub action: String,
    pub table: String,
}

impl Rule {
    pub fn source(&self) -> Option<IpNet> {
        subnet(&self.src, self.srclen)
    }

    pub fn destination(&self) -> Option<IpNet> {
        subnet(&self.dst, self.dstlen)
    }
}

/// `ip` leaves out the length for a single address.
fn subnet(address: &str, length: Option<u8>) -> Option<IpNet> {
    let address: IpAddr = address.parse().ok()?;
    length.map_or(Some(address.into()), |length| IpNet::new(address, length).ok())
}

impl Observed {
    pub fn parse(output: &str) -> Result<Self, String> {
        section(output, "end")?;
        let optional = |name| section(output, name).unwrap_or_default();
        let tracked: Vec<u64> =
            optional("tracked").lines().filter_map(|line| line.parse().ok()).collect();
        let mut observed = Self {
            links: json_section(output, "links")?,
            forwarding: section(output, "forwarding")?.lines().map(Into::into).collect(),
            ruleset: section(output, "ruleset")?,
            closed_chains: firewall::closed_chains(&section(output, "filters")?),
            sessions: optional("sessions").lines().filter_map(session).collect(),
            silent_gateways: optional("silent")
                .lines()
                .filter_map(|line| line.parse().ok())
                .collect(),
            lasting_flows: optional("flows").lines().filter_map(flow).collect(),
            hides_flows: optional("flows") == "hidden",
            is_conntrack_full: matches!(tracked[..], [count, most] if most > 0 && count >= most - most / 20),
            ..Self::default()
        };
        // A bridge or VLAN borrows the MAC of a NIC. The NIC comes first, and so is the one found.
        observed.links.sort_by_key(Link::is_virtual);
        for (version, default) in [(4, "0.0.0.0/0"), (6, "::/0")] {
            observed.add_routes(json_section(output, &format!("routes{version}"))?, default);
            let rules: Vec<Rule> = json_section(output, &format!("rules{version}"))?;
            observed
                .rules
                .extend(rules.into_iter().map(|rule| Rule { is_ipv4: version == 4, ..rule }));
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
                Some(TABLE) if route.kind.as_deref() == Some("throw") => {
                    self.our_addresses.insert(destination.addr());
                    continue;
                }
                Some(TABLE) => &mut self.our_routes,
                Some(_) => continue,
            };
            table.push(Route {
                destination,
                gateway: route.gateway,
                device: route.dev.unwrap_or_default(),
                is_former: route.protocol.as_deref() == Some(FORMER_MARK),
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
    #[serde(rename = "type")]
    kind: Option<String>,
    dst: String,
    gateway: Option<IpAddr>,
    dev: Option<String>,
    table: Option<String>,
    protocol: Option<String>,
}

fn flow(line: &str) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let (outer, inner) = line.split_once(' ')?;
    outer.parse().ok().zip(inner.parse().ok())
}

/// `SSH_CONNECTION` has the caller's address and port, and then the guest's.
fn session(line: &str) -> Option<(IpAddr, IpAddr)> {
    let mut addresses =
        line.split_whitespace().filter_map(|word| word.split('%').next()?.parse::<IpAddr>().ok());
    let (caller, own) = (addresses.next()?, addresses.next()?);
    Some((own.to_canonical(), caller.to_canonical()))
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
