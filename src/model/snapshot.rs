//! A node as it was when someone decided about it. A request is for that machine, and lapses when the
//! node has moved or changed hands.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Node, State};
use crate::time::Time;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Snapshot {
    pub state: State,
    pub moved_at: Option<Time>,
    #[serde(rename = "owner")]
    claim: Option<String>,
    pub was_refused: bool,
    /// The node's owner and lessee. `None` in a stored job that lacks this field.
    projects: Option<Projects>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    maintenance_reason: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Projects {
    owner: Option<Arc<str>>,
    lessee: Option<Arc<str>>,
}

impl From<&Node> for Snapshot {
    fn from(node: &Node) -> Self {
        Self {
            state: node.provision_state.clone(),
            moved_at: node.provision_updated_at,
            claim: node.claim(),
            was_refused: node.was_refused(),
            projects: Some(Projects { owner: node.owner.clone(), lessee: node.lessee.clone() }),
            maintenance_reason: node.maintenance_reason.clone(),
        }
    }
}

impl Snapshot {
    /// Whether the node's `provision_updated_at` has changed, for whatever reason.
    pub fn is_touched(&self, node: &Node) -> bool {
        node.provision_updated_at != self.moved_at
    }

    /// Whether the node has changed state, or left it and come back. A new time stamp does not
    /// count after a refusal or during a wait: Ironic also renews it on a rollback and on each
    /// heartbeat.
    pub fn has_moved(&self, node: &Node) -> bool {
        node.provision_state != self.state
            || self.is_touched(node) && !node.was_refused() && !self.state.is_waiting()
    }

    /// Whether Ironic's own maintenance still stands, and no person has put a reason or a protection on it.
    pub fn has_same_fault(&self, node: &Node) -> bool {
        node.fault.is_some()
            && node.maintenance_reason == self.maintenance_reason
            && !node.protected
    }

    /// Takes in what Ironic leaves behind when it rolls our call back: a new time stamp, and the
    /// lessee that it sets by itself at a deploy.
    pub fn adopt_rollback(&mut self, node: &Node) {
        self.moved_at = node.provision_updated_at;
        if let Some(Projects { lessee: lessee @ None, .. }) = &mut self.projects {
            lessee.clone_from(&node.lessee);
        }
    }

    /// This snapshot, with the state and time stamp of `later`. Its claim and projects are kept.
    pub fn moved_as(self, later: &Self) -> Self {
        Self { state: later.state.clone(), moved_at: later.moved_at, ..self }
    }

    /// What has happened to the node since, if that makes a request lapse.
    pub fn change(&self, node: &Node) -> Option<String> {
        let (then, now) = (&self.state, &node.provision_state);
        if then != now {
            return Some(format!("someone else has moved it from {then} to {now}"));
        }
        if self.has_moved(node) {
            return Some(format!("someone else has moved it, and it is {now} again"));
        }
        self.change_of_hands(node)
    }

    /// Like [`Self::change`], for the node of a job that has failed. A node that was stuck may
    /// since have gone to the operation's failed state, by a conductor restart or an abort. That is
    /// no change.
    pub fn change_since_failure(&self, node: &Node) -> Option<String> {
        if self.state.fails_into(&node.provision_state) {
            self.change_of_hands(node)
        } else {
            self.change(node)
        }
    }

    fn change_of_hands(&self, node: &Node) -> Option<String> {
        if let Some(Projects { owner, lessee }) = &self.projects {
            for (role, then, now) in
                [("owner", owner, &node.owner), ("lessee", lessee, &node.lessee)]
            {
                if then != now {
                    return Some(format!(
                        "its {role} has changed to {}",
                        now.as_deref().unwrap_or("none")
                    ));
                }
            }
        }
        let claim = node.claim().filter(|claim| self.claim.as_ref() != Some(claim))?;
        Some(format!("{claim} has claimed it"))
    }
}

#[cfg(test)]
mod maintenance_and_rollback_tests {
    use super::*;

    #[test]
    fn no_harm_unasked_a_reason_that_a_person_adds_later_keeps_the_maintenance() {
        let faulted = Node { fault: Some("power failure".into()), ..Node::default() };
        let before = Snapshot::from(&faulted);
        assert!(before.has_same_fault(&faulted));
        for node in [
            Node { maintenance_reason: Some("ticket 4711".into()), ..faulted.clone() },
            Node { protected: true, ..faulted },
            Node::default(),
        ] {
            assert!(!before.has_same_fault(&node));
        }
    }

    #[test]
    fn the_lessee_that_a_refused_deploy_leaves_is_no_change_of_hands() {
        let leased = |project: &str| Node { lessee: Some(project.into()), ..Node::default() };
        let mut before = Snapshot::from(&Node::default());
        before.adopt_rollback(&leased("ours"));
        assert_eq!(before.change(&leased("ours")), None);
        before.adopt_rollback(&leased("theirs"));
        assert_eq!(before.change(&leased("theirs")).unwrap(), "its lessee has changed to theirs");
    }
}
