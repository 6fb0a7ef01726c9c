//! The requests that wait for a reading.

use super::Nodes;
use crate::api::{Failure, NodeRequest};
use crate::engine::{Context, Requester};
use crate::limits;
use crate::nodes::ironic::ReadError;
use crate::time::Time;

pub struct Waiter {
    pub request: NodeRequest,
    requester: Requester,
    since: Time,
}

impl Waiter {
    pub fn wants_fleet(&self) -> bool {
        matches!(self.request, NodeRequest::List { .. })
    }

    /// Whether an old answer is better than none.
    fn takes_memory(&self) -> bool {
        !matches!(self.request, NodeRequest::Submit(_) | NodeRequest::List { fresh: true, .. })
    }
}

pub fn names(request: &NodeRequest) -> Vec<&String> {
    match request {
        NodeRequest::Show { name } | NodeRequest::Explain { name } => vec![name],
        NodeRequest::Submit(submission) => {
            submission.targets.iter().map(|target| &target.node).collect()
        }
        _ => Vec::new(),
    }
}

/// A manifest has to be compared with the image of a node that is already active.
pub fn wants_image(request: &NodeRequest) -> bool {
    let NodeRequest::Submit(submission) = request else { return false };
    submission
        .targets
        .iter()
        .filter_map(|target| target.payload.as_ref())
        .any(|payload| payload.image().is_some())
}

impl Nodes {
    pub fn request(&mut self, request: NodeRequest, requester: Requester, context: &mut Context) {
        let now = context.now;
        let from_memory = match &request {
            // The queue would refuse, and that needs no reading.
            NodeRequest::Submit(submission) if self.is_full_for(submission) => true,
            NodeRequest::List { .. } => false,
            _ => {
                !wants_image(&request)
                    && names(&request).into_iter().all(|name| {
                        self.fleet.fresh(name, now).is_some() && !self.fleet.is_unplaced(name)
                    })
            }
        };
        if from_memory || context.stopping {
            self.serve(request, requester, context);
        } else {
            self.reads.waiters.push(Waiter { request, requester, since: now });
        }
    }

    pub(super) fn release_impatient(&mut self, context: &mut Context) {
        let impatient = |waiter: &mut Waiter| {
            context.stopping
                || waiter.takes_memory() && context.is_due(waiter.since + limits::FRESH_ANSWER_WAIT)
        };
        for waiter in self.reads.waiters.extract_if(.., impatient).collect::<Vec<_>>() {
            self.serve_stale(waiter, "it is slow to answer", context);
        }
    }

    /// Answers those who were waiting when the reading was asked for.
    pub(super) fn release_waiters(
        &mut self,
        asked: Time,
        fleet: bool,
        error: Option<ReadError>,
        context: &mut Context,
    ) {
        let covered = |waiter: &mut Waiter| waiter.wants_fleet() == fleet && waiter.since <= asked;
        for waiter in self.reads.waiters.extract_if(.., covered).collect::<Vec<_>>() {
            match &error {
                None => self.serve(waiter.request, waiter.requester, context),
                Some(blind @ ReadError::Blind(_)) => {
                    waiter.requester.answer(Err(Failure::Unreachable(blind.to_string())));
                }
                Some(error) => self.serve_stale(waiter, &error.to_string(), context),
            }
        }
    }

    fn serve_stale(&mut self, waiter: Waiter, why: &str, context: &mut Context) {
        let remembers = self.reads.last_sweep.is_some()
            && names(&waiter.request).into_iter().all(|name| self.fleet.find(name).is_some());
        if waiter.takes_memory() && remembers {
            self.serve(waiter.request, waiter.requester, context);
        } else {
            let why = if context.stopping { "the agent is stopping" } else { why };
            waiter.requester.answer(Err(Failure::Unreachable(format!(
                "Ironic cannot be read, and nothing was changed: {why}"
            ))));
        }
    }
}
