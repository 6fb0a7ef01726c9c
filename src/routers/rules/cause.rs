//! Why a router does not work, in a word that routers with the same trouble share.

use super::change::Change;
use super::facts::{Guest, HOST_KEY_CHANGED, KERNEL_PANIC, View};
use super::goal::Goal;
use super::linux::Warning;
use super::ports::Diagnosis;
use super::record::Record;
use super::traffic::Traffic;
use crate::model::router::State;

#[derive(Debug, PartialEq, Eq)]
pub struct Cause {
    /// Its name in JSON.
    pub id: &'static str,
    pub summary: &'static str,
    /// Empty where the advice depends on more than the cause.
    pub advice: &'static str,
}

macro_rules! causes {
    ($($name:ident: $id:literal, $summary:literal, $advice:literal;)*) => {
        $(pub const $name: Cause = Cause { id: $id, summary: $summary, advice: $advice };)*
        pub const ALL: &[&Cause] = &[$(&$name),*];
    };
}

causes! {
    DEBUG: "debug", "an operator has put it in debug", "";
    UNREADABLE: "router_unreadable", "it cannot be read", "";
    UNRESOLVED: "unresolved_name", "its settings do not match the cloud",
        "Correct the name in the configuration, or use an id.";
    NO_SERVER: "no_server", "it has no server", "";
    NEW_VM: "being_replaced", "its VM is being rebooted or replaced", "";
    HOST_DOWN: "host_down", "its compute host is down",
        "Have an admin bring the host back, or evacuate the server.";
    SERVER_ERROR: "server_error", "its server is in ERROR",
        "Mend what Nova's fault names, then reboot the server hard.";
    VM_HALTED: "vm_halted", "the hypervisor has halted its VM",
        "A hypervisor pauses a VM when its storage is full or fails. Have an admin check the host, and resume the VM.";
    SERVER_INACTIVE: "server_inactive", "its server is not running, or is busy", "";
    GUEST_PANIC: "guest_panic", "its kernel has panicked", "";
    HOST_KEY: "host_key_changed", "its ssh host key has changed",
        "The agent did not make this VM anew. Learn who did before you accept the new key.";
    GUEST_SILENT: "guest_silent", "its guest does not answer",
        "Check the way to the management address, the login, and the server's console.";
    BINDING_FAILED: "binding_failed", "Neutron cannot bind a port", "";
    PORT_HELD: "port_held", "something else holds a port", "";
    PORT_DISABLED: "port_disabled", "a port is disabled", "";
    NETWORK_DISABLED: "network_disabled", "a network is disabled",
        "If that is not meant, enable it with `openstack network set --enable`.";
    UNPLUG_IGNORED: "unplug_ignored", "a detach fails, most likely as the guest ignores it",
        "Nova needs the guest to release the NIC. Make the guest answer hot-plug events again, or reboot it hard.";
    NO_SLOT: "no_pci_slot", "the hypervisor refuses a NIC, most likely for want of a PCIe slot",
        "The compute host's log then says `No more available PCI slots`. A hard reboot makes room for one more port. For good, have an admin raise [libvirt] num_pcie_ports before that reboot.";
    NIC_UNSEEN: "nic_unseen", "the guest lacks the NIC of an attached port", "";
    PORT_DOWN: "port_down", "an attached port is not ACTIVE",
        "If the server's event list has no attach for the port, Nova never plugged it: clear the port's device_id, and the agent attaches it. Otherwise check Neutron's agent on the compute host.";
    UNAPPROVED: "detach_unapproved", "a detach waits for approval", "";
    REPLUG_FAILED: "replug_failed", "Nova or Neutron refuses a change to its ports", "";
    PORTS_DIFFER: "ports_differ", "its ports are not those that are listed", "";
    PUSH_FAILED: "push_failed", "its guest refuses the configuration", "";
    NOT_KEPT: "configuration_lost", "its guest keeps losing the configuration",
        "Look in the guest for what manages the same NICs or flushes nftables, such as NetworkManager, systemd-networkd or a firewall service.";
    UNCONFIGURED: "guest_unconfigured", "its guest lacks a part of the configuration", "";
    MTU: "mtu_too_large", "a network's MTU was raised after its NIC was plugged",
        "Detach the port. The agent attaches it again, and the new NIC takes the new MTU.";
    ROUTING: "cannot_route", "its guest cannot route as Neutron describes", "";
    PORT_SECURITY: "port_security", "port security drops what it forwards", "";
    FIREWALL: "guest_firewall", "a firewall in its guest drops what it forwards",
        "Let the router's traffic through the guest's firewall; `nft list ruleset` and `iptables -S FORWARD` show its rules.";
    GATEWAY_SILENT: "gateway_silent", "the WAN's gateway does not answer",
        "Check the gateway itself, and the external network between it and the compute host.";
    STALE_FLOWS: "stale_flows", "open connections of a floating IP may still go to its former host",
        "Install conntrack in the guest, so that the agent can end such connections.";
    CONNTRACK_FULL: "conntrack_full", "the connection table of its guest is full",
        "Find the host that opens so many connections, or raise net.netfilter.nf_conntrack_max in the guest.";
    OTHER: "other", "something else is in the way", "";
}

pub fn by_id(id: &str) -> Option<&'static Cause> {
    ALL.iter().copied().find(|cause| cause.id == id)
}

/// `None` if the router is well. The first cause that applies wins.
pub fn diagnose(
    goal: &Goal,
    view: &View,
    record: &Record,
    diagnosis: &Diagnosis<'_>,
    traffic: &Traffic<'_>,
) -> Option<&'static Cause> {
    match record.state {
        State::Configured if record.reason.is_empty() => return None,
        State::Configured => {
            return Some(match traffic.linux.warnings.first() {
                Some(Warning::SilentGateway(_)) => &GATEWAY_SILENT,
                Some(Warning::ConntrackFull) => &CONNTRACK_FULL,
                Some(Warning::Firewall(_)) => &FIREWALL,
                Some(Warning::StaleFlows(..) | Warning::HiddenFlows) => &STALE_FLOWS,
                None if traffic.lacks_forwardings => &ROUTING,
                // After a restart, the stored reason is shown before the guest is asked again.
                None if traffic.filtered.is_empty() => &OTHER,
                None => &PORT_SECURITY,
            });
        }
        State::Debug => return Some(&DEBUG),
        State::Rebooting | State::Replacing if view.server.is_some() => return Some(&NEW_VM),
        _ if goal.refusal.is_some() => return Some(&UNRESOLVED),
        _ => {}
    }
    let Some(server) = &view.server else { return Some(&NO_SERVER) };
    let silence = match &view.guest {
        Guest::Silent(why) => Some(why.as_str()),
        Guest::NotAsked | Guest::Sees { .. } => None,
    };
    let is_silent_for = |why| silence.is_some_and(|silence| silence.starts_with(why));
    let has_calls = !diagnosis.calls.is_empty();
    let has_failed = record.last_error.is_some();
    let is_refused = has_calls && record.hypervisor_refused;
    let detaches = matches!(diagnosis.calls.first(), Some(Change::Detach { .. }));
    let has_failed_pushes = record.pushes.failed_rounds() > 0 && record.state == State::Cooldown;
    let rows: [(bool, &'static Cause); 26] = [
        (matches!(server.host_status.as_deref(), Some("DOWN" | "UNKNOWN")), &HOST_DOWN),
        (server.status == "ERROR", &SERVER_ERROR),
        (server.status == "ACTIVE" && server.task.is_none() && server.halt().is_some(), &VM_HALTED),
        (server.outage().is_some(), &SERVER_INACTIVE),
        (is_silent_for(KERNEL_PANIC), &GUEST_PANIC),
        (is_silent_for(HOST_KEY_CHANGED), &HOST_KEY),
        (silence.is_some(), &GUEST_SILENT),
        (!goal.gaps.is_empty(), &UNRESOLVED),
        (!diagnosis.stuck.is_empty() || !diagnosis.unproved.is_empty(), &BINDING_FAILED),
        (diagnosis.has_held_port, &PORT_HELD),
        (is_refused && detaches, &UNPLUG_IGNORED),
        (is_refused, &NO_SLOT),
        (has_calls && has_failed, &REPLUG_FAILED),
        (has_calls, &PORTS_DIFFER),
        (!traffic.disabled_ports.is_empty(), &PORT_DISABLED),
        (!traffic.disabled_networks.is_empty(), &NETWORK_DISABLED),
        (diagnosis.unseen.iter().any(|port| port.is_active()), &NIC_UNSEEN),
        (!diagnosis.unseen.is_empty() || !traffic.inactive.is_empty(), &PORT_DOWN),
        (!diagnosis.unapproved.is_empty(), &UNAPPROVED),
        (!diagnosis.obstacles.is_empty(), &PORTS_DIFFER),
        (has_failed_pushes && has_failed, &PUSH_FAILED),
        (has_failed_pushes, &NOT_KEPT),
        (record.state == State::ConfigureVm, &UNCONFIGURED),
        (traffic.linux.exceeds_mtu, &MTU),
        (!traffic.linux.obstacles.is_empty(), &ROUTING),
        (record.state == State::Unknown, &UNREADABLE),
    ];
    Some(rows.into_iter().find(|(applies, _)| *applies).map_or(&OTHER, |(_, cause)| cause))
}
