//! The requests that wait for a reading: one at most for each client of the control socket.

use super::cache::NodeCache;
use super::examiner::Examiner;
use super::read::Read;
use crate::api::NodeRequest;
use crate::engine::{Context, Requester};
use crate::limits;
use crate::time::Time;

pub struct Waiter {
    pub request: NodeRequest,
    pub requester: Requester,
    pub since: Time,
    /// It has had its reading, and waits for its nodes to be examined.
    pub has_reading: bool,
}

impl Waiter {
    pub fn wants_fleet(&self) -> bool {
        matches!(self.request, NodeRequest::List { .. } | NodeRequest::Triage { .. })
    }

    /// Whether an old answer is better than none.
    pub fn takes_old_answer(&self) -> bool {
        !matches!(
            self.request,
            NodeRequest::Submit(_)
                | NodeRequest::Triage { .. }
                | NodeRequest::List { fresh: true, .. }
        )
    }

    pub fn names(&self) -> Vec<&str> {
        match &self.request {
            NodeRequest::Show { name } | NodeRequest::Explain { name, .. } => vec![name],
            NodeRequest::Submit(submission) => {
                submission.targets.iter().map(|target| &*target.node).collect()
            }
            _ => Vec::new(),
        }
    }

    /// A manifest has to be compared with the image of a node that is already active.
    pub fn wants_image(&self) -> bool {
        let NodeRequest::Submit(submission) = &self.request else { return false };
        let own = submission.targets.iter().filter_map(|target| target.payload.as_ref());
        own.chain([&submission.payload]).any(|payload| payload.instance_info.is_some())
    }
}

#[derive(Default)]
pub struct Waiters(Vec<Waiter>);

impl Waiters {
    pub fn push(&mut self, waiter: Waiter) {
        self.0.push(waiter);
    }

    fn unread(&self) -> impl Iterator<Item = &Waiter> {
        self.0.iter().filter(|waiter| !waiter.has_reading)
    }

    /// Those whose nodes have all been examined.
    pub fn take_examined(&mut self, cache: &NodeCache, examiner: &Examiner) -> Vec<Waiter> {
        let is_pending = |name: &str| {
            cache.find(name).is_some_and(|cached| examiner.is_pending(&cached.node.uuid))
        };
        let is_done = |waiter: &mut Waiter| match waiter.request {
            _ if !waiter.has_reading => false,
            NodeRequest::Triage { .. } => examiner.pending() == 0,
            _ => !waiter.names().into_iter().any(is_pending),
        };
        self.0.extract_if(.., is_done).collect()
    }

    pub fn want_fleet(&self) -> bool {
        self.unread().any(Waiter::wants_fleet)
    }

    pub fn want_nodes(&self) -> bool {
        !self.unread().all(Waiter::wants_fleet)
    }

    pub fn want_image(&self) -> bool {
        self.unread().any(Waiter::wants_image)
    }

    /// Work that is about to be accepted can start at once if the load is read with it.
    pub fn want_load(&self) -> bool {
        self.unread().any(|waiter| matches!(waiter.request, NodeRequest::Submit(_)))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.unread().flat_map(Waiter::names)
    }

    /// Those who were waiting for such a reading when it was asked for.
    pub fn take_covered(&mut self, read: &Read) -> Vec<Waiter> {
        let is_covered = |waiter: &mut Waiter| {
            !waiter.has_reading
                && waiter.wants_fleet() == read.is_sweep()
                && waiter.since <= read.asked
        };
        self.0.extract_if(.., is_covered).collect()
    }

    /// Those who would rather have an old answer by now, and at a stop everyone.
    pub fn take_overdue(&mut self, context: &mut Context) -> Vec<Waiter> {
        let is_overdue = |waiter: &mut Waiter| {
            context.stopping
                || waiter.takes_old_answer()
                    && context.is_due(waiter.since + limits::FRESH_ANSWER_WAIT)
        };
        self.0.extract_if(.., is_overdue).collect()
    }
}
