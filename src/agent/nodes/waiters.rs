//! The requests that wait for a reading.

use super::Nodes;
use crate::agent::turn::{Asker, Turn};
use crate::api::{Failure, NodeRequest};
use crate::limits;
use crate::openstack::ironic::ReadError;
use crate::time::Time;

pub struct Waiter {
    pub request: NodeRequest,
    asker: Asker,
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
    pub fn request(&mut self, request: NodeRequest, asker: Asker, turn: &mut Turn) {
        let now = turn.now;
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
        if from_memory || turn.stopping {
            self.serve(request, asker, turn);
        } else {
            self.reads.waiters.push(Waiter { request, asker, since: now });
        }
    }

    pub(super) fn release_impatient(&mut self, turn: &mut Turn) {
        let impatient = |waiter: &mut Waiter| {
            turn.stopping
                || waiter.takes_memory() && turn.is_due(waiter.since + limits::FRESH_ANSWER_WAIT)
        };
        for waiter in self.reads.waiters.extract_if(.., impatient).collect::<Vec<_>>() {
            self.serve_stale(waiter, "it is slow to answer", turn);
        }
    }

    /// Answers those who were waiting when the reading was asked for.
    pub(super) fn release_waiters(
        &mut self,
        asked: Time,
        fleet: bool,
        error: Option<ReadError>,
        turn: &mut Turn,
    ) {
        let covered = |waiter: &mut Waiter| waiter.wants_fleet() == fleet && waiter.since <= asked;
        for waiter in self.reads.waiters.extract_if(.., covered).collect::<Vec<_>>() {
            match &error {
                None => self.serve(waiter.request, waiter.asker, turn),
                Some(blind @ ReadError::Blind(_)) => {
                    waiter.asker.answer(Err(Failure::Unreachable(blind.to_string())));
                }
                Some(error) => self.serve_stale(waiter, &error.to_string(), turn),
            }
        }
    }

    fn serve_stale(&mut self, waiter: Waiter, why: &str, turn: &mut Turn) {
        let remembers = self.reads.last_sweep.is_some()
            && names(&waiter.request).into_iter().all(|name| self.fleet.find(name).is_some());
        if waiter.takes_memory() && remembers {
            self.serve(waiter.request, waiter.asker, turn);
        } else {
            let why = if turn.stopping { "the agent is stopping" } else { why };
            waiter.asker.answer(Err(Failure::Unreachable(format!(
                "Ironic cannot be read, and nothing was changed: {why}"
            ))));
        }
    }
}
