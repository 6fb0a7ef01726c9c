//! The details of the nodes that are unwell, read a few at a time and once for each failure.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use crate::engine::{Outbox, PoolKind, Step};
use crate::limits;
use crate::model::Node;
use crate::model::call::Fault;
use crate::nodes::Done;
use crate::nodes::ironic::{Depth, Ironic};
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
    /// The nodes that are being read, each with the greatest depth that has been asked for since.
    under_way: BTreeMap<Arc<str>, Depth>,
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
        if let Some(wanted) = self.under_way.get_mut(&node.uuid) {
            *wanted = depth.max(*wanted);
            return;
        }
        let place = self.due.iter().position(|(due, _)| due.uuid == node.uuid);
        let earlier = place.and_then(|place| self.due.remove(place));
        let depth = earlier.map_or(depth, |(_, other)| depth.max(other));
        self.pending.insert(node.uuid.clone());
        self.due.push_front((Arc::clone(node), depth));
    }

    fn start_next(&mut self) -> Option<(Arc<Node>, Depth)> {
        if self.under_way.len() >= limits::EXAMINATIONS_AT_ONCE {
            return None;
        }
        let (node, depth) = self.due.pop_front()?;
        self.under_way.insert(node.uuid.clone(), depth);
        Some((node, depth))
    }

    pub fn start(&mut self, ironic: &Arc<Ironic>, outbox: &mut Outbox<Done>) {
        while let Some((node, depth)) = self.start_next() {
            let (ironic, read) = (Arc::clone(ironic), Arc::clone(&node));
            let examine = move || ironic.examine(&read, depth).map(Box::new);
            outbox.push(Step::read(PoolKind::NodeWatch, examine, move |details| {
                Done::Examined(node, depth, details)
            }));
        }
    }

    pub fn finish(&mut self, node: Arc<Node>, mut depth: Depth, read: Result<Box<Details>, Fault>) {
        // An examination that is not listed was started by a lane that a reload has since replaced.
        let Some(wanted) = self.under_way.remove(&node.uuid) else { return };
        self.pending.remove(&node.uuid);
        if wanted > depth {
            self.ask(&node, wanted);
        }
        let old = self.examined.remove(&node.uuid).filter(|old| is_same_episode(&old.node, &node));
        let mut details = read.map(|details| *details).unwrap_or_else(|fault| Details {
            gaps: vec![format!("its details cannot be read: {fault}")],
            is_incomplete: true,
            ..Details::default()
        });
        if let Some(old) = old {
            if depth < old.depth {
                depth = old.depth;
                details = if details.is_incomplete {
                    Details { gaps: details.gaps, is_incomplete: true, ..old.details }
                } else {
                    Details { image: details.image, steps: details.steps, ..old.details }
                };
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
    fn good_news_is_true_a_shallow_reading_under_way_does_not_answer_a_deeper_question() {
        let (node, mut examiner) = (Arc::new(Node::default()), Examiner::default());
        examiner.ask(&node, Depth::Record);
        examiner.start_next().unwrap();
        examiner.ask(&node, Depth::Validation);
        examiner.finish(Arc::clone(&node), Depth::Record, Ok(Box::default()));
        assert!(examiner.is_pending(&node.uuid));

        let (node, depth) = examiner.start_next().unwrap();
        assert!(depth == Depth::Validation);
        examiner.finish(node, depth, Ok(Box::default()));
        assert_eq!(examiner.pending(), 0);
    }

    #[test]
    fn a_reading_that_it_never_started_is_ignored() {
        let (node, mut examiner) = (Arc::new(Node::default()), Examiner::default());
        examiner.finish(Arc::clone(&node), Depth::History, Ok(Box::default()));
        assert_eq!(examiner.details(&node), None);
    }

    #[test]
    fn a_failure_is_examined_once_and_keeps_its_error_when_the_node_has_lost_it() {
        let failed = Arc::new(Node { last_error: Some("why".into()), ..Node::default() });
        let mut examiner = Examiner::default();
        examiner.review(vec![(Arc::clone(&failed), Depth::History)]);
        examiner.start_next().unwrap();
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
