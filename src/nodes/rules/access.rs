//! What a login can see of the fleet.
//!
//! Ironic hides other projects' nodes without a word: a list is merely shorter, and a node answers 404.
//! The same policy decides who may list the conductors, so a 403 there is how we find out.

use std::sync::Arc;

use crate::model::outcome::{Outcome, Verdict};
use crate::model::{Node, Verb};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    Everything,
    /// Only the nodes that the project with this id owns or leases.
    Project(Arc<str>),
}

impl Access {
    /// Whether a node that Ironic does not show may exist all the same.
    pub fn hides_nodes(&self) -> bool {
        matches!(self, Self::Project(_))
    }

    /// What a 404 for a node means.
    pub fn absence(&self) -> String {
        match self {
            Self::Everything => "Ironic knows no such node".into(),
            Self::Project(id) => format!(
                "project {id} neither owns nor leases such a node, and this login sees no others"
            ),
        }
    }

    /// How a request for a node ends that Ironic answers with 404.
    pub fn verdict_on_absence(&self, verb: Verb) -> Verdict {
        let is_deleted = verb == Verb::Delete && !self.hides_nodes();
        if is_deleted { Outcome::Already } else { Outcome::Refused }.because(self.absence())
    }

    /// What is hidden, if anything is.
    pub fn caveat(&self) -> Option<String> {
        let Self::Project(id) = self else { return None };
        Some(format!(
            "this login sees only the nodes of which project {id} is the owner or lessee. Other \
             projects' load is hidden from it, and so are the locks and errors of leased nodes"
        ))
    }

    pub fn is_only_lessee_of(&self, node: &Node) -> bool {
        matches!(self, Self::Project(id) if node.owner.as_ref() != Some(id))
    }

    /// Why Ironic's default policy forbids this login to change `node`, where the node shows why.
    pub fn why_forbidden(&self, node: &Node) -> Option<&'static str> {
        let Self::Project(id) = self else { return None };
        Some(if node.owner.as_ref() == Some(id) {
            "the node's owner needs the member role to change it, and the admin role to delete it"
        } else {
            "this login's project is only the node's lessee, and a lessee needs the manager or admin \
             role to change more than its power; ask the node's owner"
        })
    }
}
