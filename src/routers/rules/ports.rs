//! Comparing the ports found with the ports expected: the cause of each difference, and the
//! smallest call that cures it.

use std::sync::Arc;

use super::change::Change;
use super::facts::{Guest, Holder, Port, View};
use super::goal::Goal;
use super::record::{PortStatus, Record};
use super::slot::Slot;
use crate::config::Router;

#[derive(Debug, Default)]
pub struct Diagnosis<'a> {
    pub expected: Vec<&'a Port>,
    pub found: Vec<&'a Port>,
    /// Attached, and not found. No hot-plug call is safe for these.
    pub unseen: Vec<&'a Port>,
    /// Attached, and never listed in the configuration.
    pub unmanaged: Vec<&'a Port>,
    /// To be detached once that is approved.
    pub unapproved: Vec<&'a Port>,
    /// Those of them that Nova may delete, which only an operator can approve.
    pub at_risk: Vec<&'a Port>,
    /// ACTIVE after a failed attach, with nothing to show that the guest has them.
    pub unproved: Vec<&'a Port>,
    /// Detaches come before attaches.
    pub calls: Vec<Change>,
    /// What keeps the router from its goal, and is not ours to change.
    pub obstacles: Vec<String>,
    /// Ports whose binding failed, and which may not be released.
    pub stuck: Vec<String>,
    /// One of the obstacles is a port that something else holds.
    pub has_held_port: bool,
    /// A direct reading could prove something that a sweep cannot.
    pub needs_direct_reading: bool,
}

impl Diagnosis<'_> {
    /// Everything that is wrong, in words.
    pub fn faults(&self) -> impl Iterator<Item = String> {
        let unseen = self.unseen.iter().map(|port| {
            if port.is_active() {
                format!("port {} is attached, but the guest does not see it", port.label())
            } else if port.device_owner.is_empty() {
                format!(
                    "port {} is attached, but {}; it has no device_owner, so its device_id was set by hand and Nova never attached it",
                    port.label(),
                    port.status
                )
            } else {
                format!("port {} is attached, but {}", port.label(), port.status)
            }
        });
        self.stuck.iter().cloned().chain(unseen).chain(self.obstacles.iter().cloned())
    }
}

pub fn diagnose<'a>(
    spec: &Router,
    goal: &Goal,
    view: &'a View,
    record: &Record,
    max_nics: usize,
) -> Diagnosis<'a> {
    let mut diagnosis = Diagnosis { obstacles: goal.gaps.clone(), ..Diagnosis::default() };
    let mut complete = goal.gaps.is_empty();
    let (mut releases, mut additions) = (Vec::new(), Vec::new());
    let may_release = spec.policy.release_ports;
    let release =
        |port: &Port| Change::Release { port: port.id.clone(), revision: port.revision_number };
    let failed = |port: &Port| attach_failed(port, record.managed.get(&port.id).copied());
    let needs_proof = |port: &Port| {
        failed(port) || record.managed.get(&port.id).is_some_and(|status| status.needs_proof())
    };
    // MACs are unique only within a network, so each NIC of the guest stands for one port.
    let mut nics: Vec<&str> = match &view.guest {
        Guest::Sees { nics, .. } => nics.iter().map(|nic| nic.mac.as_str()).collect(),
        Guest::NotAsked | Guest::Silent(_) => Vec::new(),
    };
    let mut is_found = |port: &Port| match spec.policy.guest {
        Some(_) => nics
            .iter()
            .position(|mac| *mac == port.mac)
            .map(|index| nics.swap_remove(index))
            .is_some(),
        None => port.is_active() && !needs_proof(port),
    };

    for slot in &goal.slots {
        let port = match (slot.filled_by(&spec.name, view), slot) {
            (Some(port), _) => port,
            (None, Slot::Network(id)) => {
                additions.push(Change::CreatePort { network: id.clone() });
                continue;
            }
            (None, Slot::Port(id)) => {
                diagnosis.obstacles.push(format!("port {id} is not found"));
                complete = false;
                continue;
            }
        };
        diagnosis.expected.push(port);
        if view.is_attached(port) {
            diagnosis.needs_direct_reading |= needs_proof(port) && port.is_active();
            match (is_found(port), failed(port)) {
                (true, _) => diagnosis.found.push(port),
                (false, true) if may_release => releases.push(release(port)),
                (false, true) if !port.is_active() => {
                    diagnosis.stuck.push(format!("the binding of port {} failed", port.label()))
                }
                (false, _) if port.is_active() && spec.policy.guest.is_none() => {
                    diagnosis.unproved.push(port);
                    diagnosis.obstacles.push(format!(
                        "port {} is ACTIVE, but its attach failed, so the guest may lack it; after a hard reboot, run `pointsman router confirm`",
                        port.label()
                    ));
                }
                (false, _) if port.is_disabled() => diagnosis.obstacles.push(disabled(port)),
                (false, _) => diagnosis.unseen.push(port),
            }
        } else if port.is_free() {
            additions.push(Change::Attach { port: port.id.clone() });
        } else {
            let holder = view.holders.get(&port.device_id);
            let is_server =
                port.device_owner.is_empty() || port.device_owner.starts_with("compute:");
            diagnosis.needs_direct_reading |= is_server && holder.is_none();
            match holder {
                Some(Holder::Gone) if may_release && is_server => releases.push(release(port)),
                _ => {
                    let holder = name_holder(port, holder, is_server);
                    diagnosis.obstacles.push(format!("port {} is held by {holder}", port.label()));
                    diagnosis.has_held_port = true;
                }
            }
        }
    }

    let is_surplus = |port: &&Port| !diagnosis.expected.iter().any(|wanted| wanted.id == port.id);
    let surplus: Vec<&Port> = view.ports.iter().map(Arc::as_ref).filter(is_surplus).collect();
    // The view is newer than the goal: if it shows the Neutron router on this network, the goal is
    // stale or came from a partial list.
    let is_routed = |port: &Port| {
        let on_network =
            |other: &Arc<Port>| other.is_router_interface() && other.network_id == port.network_id;
        view.ports.iter().any(on_network)
            && !goal.slots.contains(&Slot::Network(port.network_id.clone()))
    };
    let works = |port: &&Port| has_worked(port, record) && !failed(port);
    let mut working = view.attached().filter(works).count();
    for port in surplus {
        let (own, label) = (port.was_made_for(&spec.name), port.label());
        let status = record.managed.get(&port.id);
        if !view.is_attached(port) {
            if own && port.is_free() && complete && !is_routed(port) {
                diagnosis.calls.push(Change::DeletePort {
                    port: port.id.clone(),
                    revision: port.revision_number,
                });
            }
        } else if !(own || status.is_some() || spec.policy.exclusive)
            || is_management_address(port, spec)
        {
            diagnosis.unmanaged.push(port);
        } else if !complete || own && is_routed(port) {
            // Not detached: the goal is incomplete or stale, so this port may still be wanted.
        } else if failed(port) && may_release {
            releases.push(release(port));
        } else if needs_proof(port) || status == Some(&PortStatus::Recovered) {
            diagnosis.obstacles.push(format!(
                "port {label} is not detached, as its attach failed and Nova would delete it"
            ));
        } else if !has_worked(port, record) {
            diagnosis.obstacles.push(format!(
                "port {label} is not detached, as it is {} and its binding may have failed",
                port.status
            ));
        } else if spec.policy.exclusive && goal.management.is_none() && status.is_none() && !own {
            diagnosis
                .obstacles
                .push(format!("port {label} is not detached, as management_port is not set"));
        } else if working <= 1 {
            diagnosis
                .obstacles
                .push(format!("port {label} is not detached, as it is the server's last"));
        } else {
            working -= 1;
            let is_at_risk = !outlives_detach(port, spec, view, record);
            let approvals = if is_at_risk { &record.expendable } else { &record.approved };
            if approvals.contains(&port.id) {
                diagnosis.calls.push(Change::Detach { port: port.id.clone() });
                continue;
            }
            diagnosis.unapproved.push(port);
            let mut obstacle = format!("the detach of port {label} waits for approval");
            if is_at_risk {
                diagnosis.at_risk.push(port);
                obstacle += ", as Nova may delete the port with its address";
            }
            diagnosis.obstacles.push(obstacle + "; run `pointsman router approve`");
        }
    }

    // Only what is detached by now makes room: a detach can fail.
    let room = max_nics.saturating_sub(view.attached().count());
    if additions.len() > room {
        diagnosis.obstacles.push(format!("the server may have at most {max_nics} NICs (max_nics)"));
        additions.truncate(room);
    }
    diagnosis.calls.extend(releases.into_iter().chain(additions));
    diagnosis
}

pub fn disabled(port: &Port) -> String {
    format!("port {} is disabled (admin_state_up = false)", port.label())
}

fn has_failed_binding(port: &Port) -> bool {
    port.vif_type.as_deref() == Some("binding_failed")
}

/// Whether the port's `device_id` is known to be set although Nova never attached it. A port that
/// once worked was really attached, and must not be released whatever its binding says now.
pub fn attach_failed(port: &Port, status: Option<PortStatus>) -> bool {
    match status {
        Some(PortStatus::BindingFailed) => true,
        Some(PortStatus::Listed) | None => has_failed_binding(port),
        Some(_) => false,
    }
}

/// Whether Nova can be trusted to have really attached the port.
pub fn has_worked(port: &Port, record: &Record) -> bool {
    port.is_bound()
        || matches!(record.managed.get(&port.id), Some(PortStatus::Working | PortStatus::Plugged))
            && !has_failed_binding(port)
}

/// Nova deletes the ports that it made for a server, once it is done with them. It does not say
/// which those are, but it cannot have made a port that is older than the server, or one of ours.
fn outlives_detach(port: &Port, spec: &Router, view: &View, record: &Record) -> bool {
    let server_created = view.server.as_ref().and_then(|server| server.created);
    // Times are in whole seconds, and Nova gives its ports no name.
    let is_older = port
        .created_at
        .zip(server_created)
        .is_some_and(|(made, booted)| made < booted || made == booted && !port.name.is_empty());
    is_older
        || port.was_made_for(&spec.name)
        || record.managed.get(&port.id) == Some(&PortStatus::Plugged)
}

fn is_management_address(port: &Port, spec: &Router) -> bool {
    port.fixed_ips.iter().any(|ip| Some(&ip.ip_address) == spec.address.as_ref())
}

fn name_holder(port: &Port, holder: Option<&Holder>, is_server: bool) -> String {
    let id = &port.device_id;
    match holder {
        _ if port.is_router_interface() => format!("Neutron router {id}"),
        Some(Holder::Live { name }) => format!("server {name} ({id})"),
        Some(Holder::Gone) => format!("server {id}, which is gone"),
        None if is_server => {
            format!("{id}, which these credentials can neither see nor prove gone")
        }
        None => format!("{} {id}", port.device_owner).trim_end().into(),
    }
}
