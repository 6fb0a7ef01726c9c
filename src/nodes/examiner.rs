//! The details of the nodes that are unwell, read a few at a time and once for each failure.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::Done;
use super::ironic::{Depth, Ironic};
use crate::call::Fault;
use crate::engine::{Outbox, PoolKind, Step};
use crate::limits;
use crate::nodes::rules::Node;
use crate::nodes::rules::case::Details;

struct Examined {
    /// The reading that the details belong to.
    node: Arc<Node>,
    depth: Depth,
    details: Details,
}

#[derive(Default)]
pub struct Examiner {
    /// By UUID.
    examined: BTreeMap<Arc<str>, Examined>,
    due: VecDeque<(Arc<Node>, Depth)>,
    /// The nodes that are due or being read.
    pending: BTreeSet<Arc<str>>,
    under_way: usize,
}

/// Whether two readings show the same episode. Each heartbeat moves the time stamp of a wait.
fn is_same_episode(then: &Node, now: &Node) -> bool {
    then.provision_state == now.provision_state
        && (then.provision_updated_at == now.provision_updated_at
            || now.provision_state.is_waiting())
        && then.fault == now.fault
        && (now.last_error.is_none() || then.last_error == now.last_error)
}

impl Examiner {
    pub fn details(&self, node: &Node) -> Option<&Details> {
        let examined = self.examined.get(&node.uuid)?;
        is_same_episode(&examined.node, node).then_some(&examined.details)
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn is_pending(&self, uuid: &str) -> bool {
        self.pending.contains(uuid)
    }

    /// Takes in the nodes that a sweep found unwell, and forgets all others.
    pub fn review(&mut self, unwell: Vec<(Arc<Node>, Depth)>) {
        let uuids: BTreeSet<&str> = unwell.iter().map(|(node, _)| &*node.uuid).collect();
        self.examined.retain(|uuid, _| uuids.contains(&**uuid));
        for (node, depth) in unwell.into_iter().take(limits::EXAMINED_NODES) {
            let is_known = self.examined.get(&node.uuid).is_some_and(|old| {
                old.depth >= Depth::History
                    && !old.details.is_incomplete
                    && is_same_episode(&old.node, &node)
            });
            if !is_known && self.pending.insert(node.uuid.clone()) {
                self.due.push_back((node, depth));
            }
        }
    }

    /// Reads a node again, ahead of the others, for someone who waits.
    pub fn ask(&mut self, node: &Arc<Node>, depth: Depth) {
        let earlier = self
            .due
            .iter()
            .position(|(due, _)| due.uuid == node.uuid)
            .and_then(|at| self.due.remove(at));
        if self.pending.insert(node.uuid.clone()) || earlier.is_some() {
            self.due.push_front((
                Arc::clone(node),
                earlier.map_or(depth, |(_, other)| depth.max(other)),
            ));
        }
    }

    pub fn start(&mut self, ironic: &Arc<Ironic>, outbox: &mut Outbox<Done>) {
        while self.under_way < limits::EXAMINATIONS_AT_ONCE
            && let Some((node, depth)) = self.due.pop_front()
        {
            self.under_way += 1;
            let (ironic, read) = (Arc::clone(ironic), Arc::clone(&node));
            let examine = move || ironic.examine(&read, depth).map(Box::new);
            outbox.push(Step::read(PoolKind::NodeWatch, examine, move |details| {
                Done::Examined(node, depth, details)
            }));
        }
    }

    pub fn finish(&mut self, node: Arc<Node>, mut depth: Depth, read: Result<Box<Details>, Fault>) {
        self.under_way -= 1;
        self.pending.remove(&node.uuid);
        let old = self.examined.remove(&node.uuid).filter(|old| is_same_episode(&old.node, &node));
        let mut details = read.map(|details| *details).unwrap_or_else(|fault| Details {
            gaps: vec![format!("its details cannot be read: {fault}")],
            is_incomplete: true,
            ..Details::default()
        });
        if let Some(old) = old {
            if depth < old.depth {
                depth = old.depth;
                details = Details { image: details.image, steps: details.steps, ..old.details };
            } else if details.error.is_none() {
                // Without a history, this is the only copy once power sync has erased the node's.
                details.error = old.details.error;
            }
        }
        self.examined.insert(node.uuid.clone(), Examined { node, depth, details });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Time;

    #[test]
    fn a_failure_is_examined_once_and_keeps_its_error_when_the_node_has_lost_it() {
        let failed = Arc::new(Node { last_error: Some("why".into()), ..Node::default() });
        let mut examiner = Examiner::default();
        examiner.review(vec![(Arc::clone(&failed), Depth::History)]);
        examiner.under_way = examiner.due.drain(..).count();
        let details = Details { error: failed.last_error.clone(), ..Details::default() };
        examiner.finish(failed, Depth::History, Ok(Box::new(details.clone())));

        let erased = Arc::new(Node::default());
        examiner.review(vec![(Arc::clone(&erased), Depth::History)]);
        assert_eq!((examiner.pending(), examiner.details(&erased)), (0, Some(&details)));
        let again =
            Arc::new(Node { provision_updated_at: Some(Time::default()), ..Node::default() });
        examiner.review(vec![(Arc::clone(&again), Depth::History)]);
        assert_eq!((examiner.pending(), examiner.details(&again)), (1, None));
    }
}
