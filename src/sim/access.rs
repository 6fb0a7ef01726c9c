//! What a login may see and do in Ironic, under the default policies.

use serde_json::{Value, json};

use super::Settings;
use super::conductor::Node;
use super::keystone::User;

#[derive(Clone, Copy)]
pub enum Access {
    /// System scope, or an Ironic without Keystone.
    Everything,
    /// The service login under `rbac_service_role_elevated_access`: a member with system scope.
    Service(User),
    /// Only the nodes that the user's project owns or leases.
    Project(User),
}

/// Something done to a node that the caller can see.
#[derive(Clone, Copy)]
pub enum Action {
    ReadHistory,
    SetMaintenance,
    SetProvisionState,
    Delete,
}

impl Action {
    pub fn policy(self) -> &'static str {
        match self {
            Self::ReadHistory => "baremetal:node:history:get",
            Self::SetMaintenance => "baremetal:node:set_maintenance",
            Self::SetProvisionState => "baremetal:node:set_provision_state",
            Self::Delete => "baremetal:node:delete",
        }
    }
}

fn owns(user: User, node: &Node) -> bool {
    node.fields["owner"] == user.project
}

impl Access {
    pub fn of(user: User, settings: &Settings) -> Self {
        if user.has_system_scope || settings.api < 87 && user.has_role("admin") {
            Self::Everything
        } else if settings.elevated_service && user.has_role("service") {
            Self::Service(user)
        } else {
            Self::Project(user)
        }
    }

    pub fn sees(self, node: &Node) -> bool {
        match self {
            Self::Everything | Self::Service(_) => true,
            Self::Project(user) => owns(user, node) || node.fields["lessee"] == user.project,
        }
    }

    pub fn allows(self, action: Action, node: &Node) -> bool {
        match (self, action) {
            (Self::Everything, _) => true,
            (Self::Service(user) | Self::Project(user), Action::Delete) => {
                owns(user, node) && user.has_role("admin")
            }
            (Self::Service(_), _) => true,
            (Self::Project(user), Action::ReadHistory) => owns(user, node),
            (Self::Project(user), Action::SetMaintenance | Action::SetProvisionState) => {
                owns(user, node) || user.has_role("admin")
            }
        }
    }

    /// What a lessee reads in place of `field`, whether or not the field is set.
    pub fn redacted(self, node: &Node, field: &str) -> Option<Value> {
        let Self::Project(user) = self else { return None };
        if owns(user, node) {
            return None;
        }
        let notice = |start| format!("** {start} baremetal:node:get:{field} permission. **");
        match field {
            "last_error" => Some(json!(notice("Value Redacted - Requires"))),
            "reservation" => Some(json!(notice("Redacted - requires"))),
            "driver_info" => Some(json!({"content": notice("Redacted - requires")})),
            "driver_internal_info" => Some(json!({"content": notice("Redacted - Requires")})),
            _ => None,
        }
    }
}
