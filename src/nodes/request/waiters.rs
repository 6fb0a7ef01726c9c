//! The requests that wait for a reading: one at most for each client of the control socket.

use crate::api::NodeRequest;
use crate::engine::{Context, Requester};
use crate::limits;
use crate::nodes::fleet::cache::NodeCache;
use crate::nodes::fleet::read::Read;
use crate::nodes::health::examiner::Examiner;
use crate::nodes::ironic::{Answers, Inquiry};
use crate::time::Time;

pub struct Waiter {
    pub request: NodeRequest,
    pub requester: Requester,
    pub since: Time,
    pub waits_for: Need,
    /// The nodes that have to be read for it.
    pub names: Vec<String>,
    /// Its reading has to show `instance_info`.
    pub wants_image: bool,
    /// What its inquiry has found, once that has been made.
    pub answers: Option<Answers>,
}

pub enum Need {
    Reading,
    Examination,
    Inquiry(Box<Inquiry>),
}

impl Waiter {
    pub fn wants_fleet(&self) -> bool {
        matches!(self.request, NodeRequest::List { .. } | NodeRequest::Triage { .. })
    }

    /// Whether an old answer is better than none.
    pub fn takes_old_answer(&self) -> bool {
        !matches!(
            self.request,
            NodeRequest::TryHook { .. }
                | NodeRequest::Survey { .. }
                | NodeRequest::Submit(_)
                | NodeRequest::HandBack { .. }
                | NodeRequest::Triage { .. }
                | NodeRequest::List { fresh: true, .. }
        )
    }
}

#[derive(Default)]
pub struct Waiters {
    list: Vec<Waiter>,
    /// Those that have left the list for their inquiry.
    inquiring: usize,
}

impl Waiters {
    pub fn push(&mut self, waiter: Waiter) {
        self.list.retain(|other| !other.requester.has_left());
        self.list.push(waiter);
    }

    fn unread(&self) -> impl Iterator<Item = &Waiter> {
        self.list.iter().filter(|waiter| matches!(waiter.waits_for, Need::Reading))
    }

    /// The next waiter whose inquiry may be made now. [`Self::end_inquiry`] has to follow.
    pub fn start_inquiry(&mut self) -> Option<(Waiter, Inquiry)> {
        if self.inquiring >= limits::PREFLIGHTS_AT_ONCE {
            return None;
        }
        let index =
            self.list.iter().position(|waiter| matches!(waiter.waits_for, Need::Inquiry(_)))?;
        let mut waiter = self.list.remove(index);
        let Need::Inquiry(inquiry) = std::mem::replace(&mut waiter.waits_for, Need::Reading) else {
            return None;
        };
        self.inquiring += 1;
        Some((waiter, *inquiry))
    }

    pub fn end_inquiry(&mut self) {
        // The inquiry may have been started by a lane that a reload has since replaced.
        self.inquiring = self.inquiring.saturating_sub(1);
    }

    /// Those whose nodes have all been examined.
    pub fn take_examined(&mut self, cache: &NodeCache, examiner: &Examiner) -> Vec<Waiter> {
        let is_pending = |name: &str| {
            cache.find(name).is_some_and(|cached| examiner.is_pending(&cached.node.uuid))
        };
        let is_done = |waiter: &mut Waiter| match waiter.request {
            _ if !matches!(waiter.waits_for, Need::Examination) => false,
            NodeRequest::Triage { .. } => examiner.pending() == 0,
            _ => !waiter.names.iter().any(|name| is_pending(name)),
        };
        self.list.extract_if(.., is_done).collect()
    }

    pub fn want_fleet(&self) -> bool {
        self.unread().any(Waiter::wants_fleet)
    }

    pub fn want_nodes(&self) -> bool {
        !self.unread().all(Waiter::wants_fleet)
    }

    pub fn want_image(&self) -> bool {
        self.unread().any(|waiter| waiter.wants_image)
    }

    /// Work that is about to be accepted can start at once if the load is read with it.
    pub fn want_load(&self) -> bool {
        self.unread().any(|waiter| matches!(waiter.request, NodeRequest::Submit(_)))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.unread().flat_map(|waiter| &waiter.names).map(String::as_str)
    }

    /// Those who were waiting for such a reading when it was asked for.
    pub fn take_covered(&mut self, read: &Read) -> Vec<Waiter> {
        let is_covered = |waiter: &mut Waiter| {
            matches!(waiter.waits_for, Need::Reading)
                && waiter.wants_fleet() == read.is_sweep()
                && waiter.since <= read.asked
        };
        self.list.extract_if(.., is_covered).collect()
    }

    /// Removes the waiters that accept an old answer and have waited long enough for a fresh one.
    /// When the agent is stopping, it removes all.
    pub fn take_overdue(&mut self, context: &mut Context) -> Vec<Waiter> {
        let is_overdue = |waiter: &mut Waiter| {
            context.stopping
                || waiter.takes_old_answer()
                    && context.is_due(waiter.since + limits::FRESH_ANSWER_WAIT)
        };
        self.list.extract_if(.., is_overdue).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::api::Filter;

    fn listing(fresh: bool, since: Time) -> Waiter {
        Waiter {
            request: NodeRequest::List { filter: Filter::default(), fresh },
            requester: Requester::new("me").0,
            since,
            waits_for: Need::Reading,
            names: Vec::new(),
            wants_image: false,
            answers: None,
        }
    }

    #[test]
    fn good_news_is_true_a_fresh_listing_waits_for_a_sweep_that_began_after_it() {
        let (context, mut waiters) = (&mut Context::for_test(), Waiters::default());
        let (earlier, since) = (context.now, context.now + Duration::from_secs(1));
        waiters.push(listing(true, since));
        waiters.push(listing(false, since));
        assert!(waiters.take_covered(&Read { asked: earlier, poll: None }).is_empty());
        assert!(waiters.take_covered(&Read::poll_for_test(since)).is_empty());

        context.tick(since + limits::FRESH_ANSWER_WAIT);
        let overdue = waiters.take_overdue(context);
        assert!(matches!(
            overdue[..],
            [Waiter { request: NodeRequest::List { fresh: false, .. }, .. }]
        ));
        assert_eq!(waiters.take_covered(&Read { asked: since, poll: None }).len(), 1);
    }

    #[test]
    fn everything_has_a_ceiling_only_so_many_inquiries_run_at_once() {
        let mut waiters = Waiters::default();
        // One that an earlier lane started makes no extra room.
        waiters.end_inquiry();
        for _ in 0..limits::PREFLIGHTS_AT_ONCE + 2 {
            let waits_for = Need::Inquiry(Box::default());
            waiters.push(Waiter { waits_for, ..listing(true, Time::default()) });
        }
        assert_eq!(
            std::iter::from_fn(|| waiters.start_inquiry()).count(),
            limits::PREFLIGHTS_AT_ONCE
        );
        waiters.end_inquiry();
        assert_eq!(std::iter::from_fn(|| waiters.start_inquiry()).count(), 1);
    }
}
