//! What can be asked of a node.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Node, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Deploy,
    Undeploy,
    Rebuild,
    Manage,
    Provide,
    Clean,
    Inspect,
    Adopt,
    Rescue,
    Unrescue,
    Service,
    Unhold,
    Abort,
    Delete,
    PowerOn,
    PowerOff,
    Reboot,
    SetMaintenance,
    EndMaintenance,
    /// Only a batch has this. Each of its jobs gets the verbs that its node needs.
    Recover,
}

use Verb::*;

impl Verb {
    pub fn is_power(self) -> bool {
        matches!(self, PowerOn | PowerOff | Reboot)
    }

    pub fn is_maintenance(self) -> bool {
        matches!(self, SetMaintenance | EndMaintenance)
    }

    /// Whether the verb leaves the node booting its own system, which Ironic does not watch.
    pub fn boots(self) -> bool {
        matches!(self, Deploy | Rebuild | Service | Unrescue | Reboot | PowerOn)
    }

    /// Whether the verb bypasses the ordinary queue, the cap and the agent's pause. An operator
    /// needs these verbs to intervene when everything else is held up.
    pub fn is_urgent(self) -> bool {
        self == Abort || self.is_maintenance()
    }

    /// The option of Ironic's that limits how many nodes may run the verb at once.
    pub fn concurrency_limit(self) -> Option<&'static str> {
        match self {
            Deploy | Rebuild => Some("max_concurrent_deploy"),
            Undeploy | Clean | Provide => Some("max_concurrent_clean"),
            _ => None,
        }
    }

    /// The provision state and target that mark a node while the verb is accepted and unsent.
    pub fn mark(self, from: &State) -> Option<(State, State)> {
        Some(match self {
            Deploy | Rebuild => (State::Deploying, State::Active),
            Undeploy => (State::Deleting, State::Deleted),
            Manage if *from == State::Enroll => (State::Verifying, State::Manageable),
            Provide => (State::Cleaning, State::Available),
            Clean => (State::Cleaning, State::Manageable),
            Inspect => (State::Inspecting, State::Manageable),
            Adopt => (State::Adopting, State::Active),
            Rescue => (State::Rescuing, State::Rescue),
            Unrescue => (State::Unrescuing, State::Active),
            Service => (State::Servicing, State::Active),
            Manage | Unhold | Abort | Delete | PowerOn | PowerOff | Reboot => return None,
            SetMaintenance | EndMaintenance | Recover => return None,
        })
    }

    /// Whether `node`, at rest, is where the verb leads.
    pub fn has_reached(self, node: &Node) -> bool {
        let state = &node.provision_state;
        match self {
            Deploy | Rebuild | Adopt | Unrescue | Service => *state == State::Active,
            // Without cleaning, even a retired node ends available.
            Undeploy if node.retired => matches!(state, State::Manageable | State::Available),
            Undeploy | Provide => *state == State::Available,
            Manage | Clean | Inspect => *state == State::Manageable,
            Rescue => *state == State::Rescue,
            Unhold => matches!(state, State::Active | State::Available | State::Manageable),
            Abort => {
                state.is_failed() && *state != State::ServiceFailed || Unhold.has_reached(node)
            }
            PowerOn | Reboot => {
                node.power_state.as_deref() == Some("power on") && node.target_power_state.is_none()
            }
            PowerOff => {
                node.power_state.as_deref() == Some("power off")
                    && node.target_power_state.is_none()
            }
            EndMaintenance => !node.maintenance,
            SetMaintenance => node.maintenance,
            Delete | Recover => false,
        }
    }

    /// What the verb does that an operator has to agree to, for nodes that were not typed by name.
    pub fn harm(self) -> Option<&'static str> {
        match self {
            Recover => Some("takes the steps that are shown for each node"),
            PowerOff => Some("cuts the power"),
            Reboot | Rescue => Some("restarts the machines"),
            _ => self.destroys(),
        }
    }

    /// Whether the verb ends where it began, so that Ironic would run a second request too.
    pub fn runs_again(self) -> bool {
        matches!(self, Rebuild | Clean | Inspect | Service | Reboot)
    }

    /// What the verb destroys, if anything.
    pub fn destroys(self) -> Option<&'static str> {
        match self {
            Deploy | Rebuild => Some("overwrites the root disk"),
            Undeploy => {
                Some("ends what runs there, and wipes the disks where automated cleaning is on")
            }
            Provide => Some("wipes the disks where automated cleaning is on"),
            Clean | Service => Some("runs steps that may wipe the disks"),
            Abort => Some("breaks off work, and tears down a deploy that is on hold"),
            Delete => Some("removes the node's record, ports and BMC password"),
            _ => None,
        }
    }
}

/// The words of the command.
impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Deploy => "deploy",
            Undeploy => "undeploy",
            Rebuild => "rebuild",
            Manage => "manage",
            Provide => "provide",
            Clean => "clean",
            Inspect => "inspect",
            Adopt => "adopt",
            Rescue => "rescue",
            Unrescue => "unrescue",
            Service => "service",
            Unhold => "unhold",
            Abort => "abort",
            Delete => "delete",
            PowerOn => "power on",
            PowerOff => "power off",
            Reboot => "reboot",
            SetMaintenance => "maintenance set",
            EndMaintenance => "maintenance unset",
            Recover => "recover",
        })
    }
}
