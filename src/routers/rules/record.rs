//! What is stored about a router, and how the result of a call changes it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::change::{Change, Pushed};
use super::facts::{Port, View};
use super::refusal::Refusal;
use super::server_spec::ServerSpec;
use super::stage::{Disruption, Rebuild, Stage};
use crate::bounds::budget::Budget;
use crate::config::{self, Router};
use crate::limits;
use crate::model::call::{CallResult, Fault, request_id};
use crate::model::router::State;
use crate::time::Time;

/// What is known of a port that has been in the router's goal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PortStatus {
    Listed,
    /// It has been seen working on this server.
    #[serde(rename = "sound")]
    Working,
    /// We attached it, so Nova will keep it after a detach.
    Plugged,
    /// Its `device_id` is the server, but Nova never gave it to the guest, and would delete it on a
    /// detach.
    BindingFailed,
    /// Its attach failed, and yet the guest may have it. So it may not be released, and Nova may
    /// still delete it on a detach.
    Doubtful,
    /// Its attach failed, and a later boot or attach, the guest or an operator says that it is plugged.
    /// Nova may still delete it on a detach.
    Recovered,
}

impl PortStatus {
    /// Whether its attach failed, and nothing has shown since that the guest has it.
    pub fn needs_proof(self) -> bool {
        matches!(self, Self::BindingFailed | Self::Doubtful)
    }
}

/// An attach or detach whose end has not been seen. Nothing else is sent to the VM meanwhile.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hotplug {
    pub port: String,
    pub attach: bool,
    pub since: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub state: State,
    pub reason: String,
    pub since: Time,
    /// The state is `Unknown` because the guest or Neutron gave no usable answer.
    pub is_unanswered: bool,
    /// Set by `router debug`.
    #[serde(rename = "hands_off")]
    pub is_in_debug: bool,
    /// The configuration's name for the server, and the id that it stands for.
    pub server: Option<(String, String)>,
    /// A digest of the cloud and project in which the router was last resolved: its goal's `place`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<u64>,
    /// The fingerprint of the last complete goal.
    pub goal: Option<u64>,
    pub managed: BTreeMap<String, PortStatus>,
    /// Ports whose detach has passed the limit on mass changes.
    pub approved: BTreeSet<String>,
    /// Those of them that an operator has approved, though Nova may delete them.
    pub expendable: BTreeSet<String>,
    /// More than `max_detach_routers` routers wanted detaches at once, so the detaches of this one
    /// wait for `router approve`.
    pub withheld: bool,

    pub replugs: Budget,
    /// What the pass under way has touched. The pass is already charged to `replugs`.
    pub pass: Option<BTreeSet<String>>,
    pub hotplug: Option<Hotplug>,
    /// The next pass or push waits for `retry_delay` from this time.
    pub last_call: Option<Time>,
    pub last_error: Option<String>,
    /// A call is known to have failed since the counters were cleared.
    #[serde(rename = "blemished")]
    pub had_failure: bool,
    /// The last error came from the hypervisor, where a fresh guest may help.
    pub hypervisor_refused: bool,
    /// The newest entry in the server's log that is accounted for.
    pub last_action: Option<String>,
    /// While a port needs proof, the fingerprint of the ports that were attached at `last_action`.
    pub attached: Option<u64>,
    /// Since when an attached port has not been found.
    pub unseen_since: Option<Time>,
    /// The `unseen_since` for which a PCI rescan has been tried.
    pub rescanned: Option<Time>,
    /// Rescans have a counter of their own, so that failed pushes do not lead to a reboot without one.
    pub rescans: Budget,

    pub pushes: Budget,
    /// A replug, a reboot or a new VM has been charged, and the push that completes it is a part of that.
    pub is_push_charged: bool,
    pub pushed: Option<Pushed>,
    /// The fingerprint of the last document that a push was tried with.
    pub offered: Option<u64>,

    pub reboots: u32,
    pub boots: u32,
    /// Create requests since Nova last made a VM. A refused one counts here, and not in `boots`.
    pub creates: Budget,
    /// The next VM was charged to `boots` before the old one was touched.
    #[serde(rename = "boot_is_paid")]
    pub boot_is_charged: bool,
    /// The failed round for which escalation has been tried: each earns one try.
    pub escalated_round: u32,
    /// Why the last reboot or replacement was not begun or not finished.
    pub not_escalated: Option<String>,
    /// The operator's request for a new VM, with the image asked for.
    pub rebuild: Option<Rebuild>,
    #[serde(rename = "surgery")]
    pub disruption: Option<Disruption>,
    /// Kept from the request for a missing VM until that works.
    #[serde(rename = "blueprint")]
    pub server_spec: Option<Box<ServerSpec>>,
    /// The agent made this VM, so it may delete it if it never boots.
    #[serde(rename = "born_here")]
    pub created_by_agent: bool,
    /// A tag has declared the router, and not the configuration.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_discovered: bool,
    /// How often the agent has had Nova make or rebuild the VM. Each has an ssh host key of its own.
    /// It is counted before the call, whose answer a crash may lose.
    pub vms_made: u32,
    /// Its name before any rename, under which its host key is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_name: Option<String>,

    /// The router's earlier names, which are still in the descriptions of the ports made for it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub former_names: BTreeSet<String>,
    /// When the router left the configuration. Its counters are kept in case it returns.
    pub dropped: Option<Time>,
    /// Not stored: health has to be watched to count, and a healthy sweep writes nothing.
    #[serde(skip)]
    pub healthy_since: Unstored<Option<Time>>,
    /// The change that only a dry run or a pause has kept the last decision from making.
    #[serde(skip)]
    pub would_do: Unstored<Option<String>>,
}

/// A part of a record whose change is no reason to write it.
#[derive(Clone, Debug, Default)]
pub struct Unstored<T>(pub T);

impl<T> PartialEq for Unstored<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Record {
    pub fn server_id(&self, spec: &Router) -> Option<&str> {
        self.server.as_ref().filter(|(name, _)| *name == spec.server).map(|(_, id)| id.as_str())
    }

    /// Makes `id` the router's server. What was known of another server does not carry over.
    pub fn adopt(&mut self, spec: &Router, id: &str) {
        if self.server.as_ref().is_some_and(|(_, known)| known != id) {
            for status in self.managed.values_mut() {
                *status = PortStatus::Listed;
            }
            self.expendable.clear();
            self.hotplug = None;
            self.pushed = None;
            self.last_action = None;
            self.unseen_since = None;
            self.created_by_agent = false;
        }
        self.server = Some((spec.server.clone(), id.into()));
    }

    /// Forgets every failure, after `healthy_after` or on `router reset`.
    pub fn clear_counters(&mut self) {
        self.replugs = Budget::default();
        self.pushes = Budget::default();
        self.rescans = Budget::default();
        self.creates = Budget::default();
        self.reboots = 0;
        self.boots = 0;
        self.escalated_round = 0;
        self.had_failure = false;
        self.pass = None;
        self.last_call = None;
        self.last_error = None;
        self.not_escalated = None;
        self.hypervisor_refused = false;
        self.rescanned = None;
    }

    /// The guest may have lost what it was last handed, so it is handed that again.
    pub(super) fn doubt_push(&mut self) {
        if let Some(pushed) = &mut self.pushed {
            pushed.superseded = true;
        }
    }

    /// Drops the operator's request for a new VM, if one is pending, and keeps the reason.
    pub fn give_up_rebuild(&mut self, why: &str) {
        if self.rebuild.take().is_some() {
            self.not_escalated = Some(why.into());
            // Restarts the `healthy_after` clock, which would otherwise clear the reason unseen.
            self.healthy_since.0 = None;
        }
    }

    /// The call for an operator's rebuild has not reached Nova. Makes the request pending again, so
    /// that it passes every check anew. Returns whether there was one with a try left.
    pub(super) fn renew_rebuild(&mut self) -> bool {
        let request = self.disruption.as_mut().and_then(|disruption| disruption.request.take());
        let Some(mut request) = request else { return false };
        request.lost_calls += 1;
        if request.lost_calls >= limits::UNCLEAR_CALLS {
            return false;
        }
        self.rebuild = Some(request);
        self.disruption = None;
        true
    }

    /// Gives up every plan to wipe the VM, because the agent stops managing it and the plan may
    /// be wrong by the time it does again. If the VM is gone already, its server spec stays.
    pub fn cancel_disruption(&mut self, why: &str) {
        self.give_up_rebuild(why);
        let given_up = self.disruption.take_if(|disruption| disruption.stage != Stage::Creating);
        if given_up.is_some_and(|disruption| disruption.stage == Stage::Stopping) {
            self.server_spec = None;
        }
    }

    pub fn end_cooldowns(&mut self, now: Time) {
        for budget in [&mut self.replugs, &mut self.pushes, &mut self.rescans, &mut self.creates] {
            if budget.cooling(now).is_some() {
                budget.end_cooldown();
            }
        }
    }

    /// Like [`Self::needs_nothing`], but allows replug passes that succeeded and are still counted.
    pub fn is_healthy(&self) -> bool {
        self.replugs.failed_rounds() == 0
            && Self { replugs: Budget::default(), ..self.clone() }.needs_nothing()
    }

    /// Whether it is healthy, with nothing under way and nothing counted against it.
    pub fn needs_nothing(&self) -> bool {
        let healthy = Self {
            state: State::Configured,
            since: self.since,
            server: self.server.clone(),
            place: self.place,
            goal: self.goal,
            managed: self.managed.clone(),
            last_action: self.last_action.clone(),
            pushed: self.pushed.clone(),
            offered: self.offered,
            created_by_agent: self.created_by_agent,
            is_discovered: self.is_discovered,

            vms_made: self.vms_made,
            first_name: self.first_name.clone(),
            ..Self::default()
        };
        *self == healthy
    }

    pub fn cooling(&self, now: Time) -> Option<Time> {
        self.replugs.cooling(now).max(self.pushes.cooling(now)).max(self.creates.cooling(now))
    }

    /// Whether its next call is likely to fail or hang.
    pub fn is_troubled(&self) -> bool {
        self.last_error.is_some() || self.state == State::Cooldown || self.is_unanswered
    }

    /// Whether it counts towards the fleet breaker. A NIC is given half its time to show.
    pub fn is_failing(&self, view: &View, hotplug_timeout: Duration, now: Time) -> bool {
        let has_vanished =
            self.server.is_some() && view.server.is_none() && self.state == State::Blocked;
        let is_overdue = self.unseen_since.is_some_and(|since| now - since >= hotplug_timeout / 2);
        let is_in_repair = self.disruption.as_ref().is_some_and(|disruption| !disruption.asked)
            && self.replugs.failed_rounds() > 0;
        !self.is_in_debug && (self.is_troubled() || has_vanished || is_overdue || is_in_repair)
    }

    /// Whether a port does not show in the guest, or the hypervisor has refused to attach one.
    fn lacks_nic(&self) -> bool {
        let is_unplugged =
            |status: &PortStatus| *status == PortStatus::Listed || status.needs_proof();
        self.unseen_since.is_some()
            || self.hypervisor_refused && self.managed.values().any(is_unplugged)
    }

    /// Whether it may be out of service, so that `partner` must not be disrupted.
    pub fn is_disrupted(&self, view: &View, partner: &Self) -> bool {
        // If both routers lack a NIC, one has to be repaired first, so neither blocks the other. A
        // router whose detach was refused still carries traffic.
        let is_no_worse_off =
            if self.lacks_nic() { partner.lacks_nic() } else { self.hypervisor_refused };
        let mut own_ports = view.attached().filter(|port| self.managed.contains_key(&port.id));
        let can_wait = self.state == State::Cooldown
            && is_no_worse_off
            && self.reboots + self.boots == 0
            && own_ports.all(Port::is_active);
        self.state != State::Configured && !can_wait
            || view.server.as_ref().is_none_or(|server| server.outage().is_some())
            || self.disruption.is_some()
    }

    /// Whether its next step continues work that has begun.
    pub fn is_mid_work(&self) -> bool {
        self.pass.is_some()
            || self.hotplug.is_some()
            || self.disruption.is_some()
            || self.server_spec.is_some()
    }

    /// Whether Nova is still busy with something that we sent.
    pub fn is_in_flight(&self) -> bool {
        let is_followed = !matches!(self.state, State::Blocked | State::Debug);
        is_followed && (self.hotplug.is_some() || self.disruption.is_some())
    }

    /// Whether a rebuild has been asked for, and Nova is not known to have taken it on.
    pub fn awaits_rebuild(&self) -> bool {
        let stage = self.disruption.as_ref().map(|disruption| disruption.stage);
        self.rebuild.is_some() || stage == Some(Stage::RebuildSent)
    }

    /// Takes up a stored record after a restart. The clock may have been set either way, so each
    /// wait for Nova begins again.
    pub fn resume(&mut self, settings: &config::Routers, now: Time) {
        self.replugs.rewind(&settings.allowance(), now);
        self.pushes.rewind(&settings.allowance(), now);
        self.rescans.rewind(&settings.allowance(), now);
        self.creates.rewind(&settings.allowance(), now);
        self.last_call = self.last_call.min(Some(now));
        for since in self.waits() {
            *since = now;
        }
        if let Some(rebuild) = &mut self.rebuild {
            rebuild.asked_at = rebuild.asked_at.min(now);
        }
    }

    /// When each wait for Nova began.
    pub(super) fn waits(&mut self) -> impl Iterator<Item = &mut Time> {
        let hotplug = self.hotplug.as_mut().map(|hotplug| &mut hotplug.since);
        let disruption = self.disruption.as_mut().map(|disruption| &mut disruption.since);
        [hotplug, disruption, self.unseen_since.as_mut()].into_iter().flatten()
    }

    /// Takes in the result of a call.
    pub fn called(&mut self, spec: &Router, change: &Change, result: &CallResult, now: Time) {
        let fault = result.as_ref().err();
        let refusal = fault.map(|fault| match change {
            Change::Release { .. }
            | Change::CreatePort { .. }
            | Change::DeletePort { .. }
            | Change::Configure { .. }
            | Change::Rescan
            | Change::Push { .. } => Refusal::by_status(fault),
            _ => Refusal::of_nova(fault),
        });
        let unclear = refusal.is_some_and(Refusal::may_have_acted);
        if let Some(fault) = fault {
            self.last_error = Some(match refusal {
                Some(Refusal::HostTimeout) => {
                    format!("{change}: the compute host did not answer: {fault}")
                }
                _ => format!("{change}: {fault}"),
            });
            self.had_failure |= !unclear;
            self.hypervisor_refused = refusal == Some(Refusal::Hypervisor);
        }
        let is_paced = matches!(
            change,
            Change::Attach { .. }
                | Change::Detach { .. }
                | Change::Push { .. }
                | Change::Configure { .. }
        );
        let may_have_acted = fault.is_none() || unclear;
        match change {
            // A NIC comes back with none of its configuration.
            Change::Attach { .. } if may_have_acted => {
                self.doubt_push();
                self.is_push_charged = true;
            }
            _ if change.makes_vm() && !may_have_acted => {
                self.vms_made = self.vms_made.saturating_sub(1);
            }
            _ => {}
        }
        if fault.is_some() || is_paced {
            self.last_call = Some(now);
        }
        match change {
            Change::Attach { port } | Change::Detach { port } => {
                let attach = matches!(change, Change::Attach { .. });
                // A detach is only accepted, not done, when Nova answers.
                let watch = unclear || !attach && fault.is_none();
                self.hotplug = watch.then(|| Hotplug { port: port.clone(), attach, since: now });
                if attach && fault.is_none() {
                    self.last_action =
                        request_id(result).map(Into::into).or(self.last_action.take());
                    self.managed.insert(port.clone(), PortStatus::Plugged);
                    self.unseen_since = None;
                } else if refusal == Some(Refusal::BindingFailed) {
                    self.managed.insert(port.clone(), PortStatus::BindingFailed);
                } else if attach && !unclear && fault.and_then(Fault::status) == Some(500) {
                    // Nova may have claimed the port before it failed.
                    self.managed.insert(port.clone(), PortStatus::Doubtful);
                }
            }
            Change::Push { version, .. } | Change::Configure { version, .. } if fault.is_none() => {
                // Pushing a changed document is not a repair, so the count of pushes starts again.
                if self.pushed.as_ref().is_none_or(|last| last.document != version.document) {
                    self.pushes.end_cooldown();
                }
                self.pushed = Some(version.clone());
            }
            Change::Reboot
            | Change::Rebuild { .. }
            | Change::Start
            | Change::DeleteServer
            | Change::ForceDeleteServer
            | Change::CreateServer { .. } => {
                let Some(disruption) = &mut self.disruption else { return };
                disruption.since = now;
                disruption.refused = fault.is_some() && !unclear;
                match (change, result) {
                    // A reboot that never left must not count as tried, or a rebuild would come next.
                    (Change::Reboot, Err(Fault::NotSent(_))) => {
                        self.reboots = self.reboots.saturating_sub(1);
                    }
                    (Change::Rebuild { .. }, Ok(_)) => disruption.note_accepted(),
                    (Change::Rebuild { .. }, Err(Fault::NotSent(_))) => {
                        self.renew_rebuild();
                    }
                    (Change::CreateServer { .. }, Ok(receipt)) => {
                        if let Some(id) = &receipt.created {
                            self.adopt(spec, id);
                        }
                    }
                    (Change::CreateServer { .. }, Err(_)) if !unclear => {
                        self.boots = self.boots.saturating_sub(1);
                    }
                    _ => {}
                }
            }
            Change::Release { .. }
            | Change::CreatePort { .. }
            | Change::DeletePort { .. }
            | Change::Configure { .. }
            | Change::Rescan
            | Change::Push { .. } => {}
        }
    }
}
