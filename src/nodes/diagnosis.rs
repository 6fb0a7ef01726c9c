//! Gathering what the owners know about a node into one case.

use super::cache::{CachedNode, NodeCache};
use super::conductors::Conductors;
use super::examiner::Examiner;
use super::ironic::Depth;
use crate::config;
use crate::nodes::rules::Node;
use crate::nodes::rules::case::Case;
use crate::nodes::rules::erasure::Erasure;
use crate::time::Time;

#[derive(Clone, Copy)]
pub struct Diagnosis<'a> {
    pub settings: &'a config::Nodes,
    pub cache: &'a NodeCache,
    pub conductors: &'a Conductors,
    pub examiner: &'a Examiner,
}

impl<'a> Diagnosis<'a> {
    pub fn case(self, cached: &'a CachedNode) -> Case<'a> {
        let Self { settings, cache, conductors, examiner } = self;
        let (node, details) = (&*cached.node, examiner.details(&cached.node));
        // A heartbeat is judged by the time at which it was read.
        let (steps, read_at): (_, Time) = match cache.steps_with_time(&node.uuid) {
            Some((steps, read_at)) if node.provision_state.is_waiting() => (Some(steps), read_at),
            _ if node.provision_state.is_waiting() => (None, cached.age.asked),
            _ => (details.map(|details| &details.steps), cached.age.asked),
        };
        Case {
            node,
            trouble: cached.trouble.as_deref(),
            steps,
            details,
            lacks_driver: conductors.ring().lacks_driver_of(node),
            erasure: Erasure::of(node, conductors.automated_clean(cache, &node.uuid, settings)),
            settings,
            ironic_now: cache.ironic_time(read_at),
        }
    }

    /// The agent's share of the fleet.
    pub fn cases(self) -> impl Iterator<Item = Case<'a>> {
        self.cache.in_scope().map(move |cached| self.case(cached))
    }

    /// A validation would hang, or fail, without a running conductor.
    pub fn full_depth(self, node: &Node) -> Depth {
        if self.conductors.is_down_for(self.cache, node) {
            Depth::History
        } else {
            Depth::Validation
        }
    }
}
