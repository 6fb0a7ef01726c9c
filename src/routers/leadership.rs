//! Whether this agent holds its group's lease, and what waits for etcd.
//!
//! The holder's records go to etcd as they go to its disk, and a call waits until its charge is
//! there, so a take-over grants no fresh budget.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Done;
use super::lease::{Acquisition, Changes, Lease, Term};
use super::steps::Call;
use crate::api::{Failure, LeaseStatus, Reply};
use crate::engine::{Context, Notice, Outage, PoolKind, Requester, Step};
use crate::model::call::Fault;
use crate::model::hold::Hold;
use crate::time::Time;

/// etcd's answer to one step.
pub enum Answer {
    Acquire(Result<Acquisition, Fault>),
    /// Whether the lease is still ours.
    Renew(Renewal, Result<bool, Fault>),
    Resign(Result<(), Fault>),
}

/// What one renewal carries.
pub struct Renewal {
    began: Time,
    records: Vec<String>,
    /// How many of the waiting calls and replies may go once it has succeeded.
    calls: usize,
    replies: usize,
}

/// The step that is due.
#[derive(Debug, PartialEq)]
pub enum Due {
    Acquire,
    Renew(Term),
    Resign(Term),
}

/// What the rest of the lane has to follow up.
pub enum Event {
    /// With the group's records. The lane loads them, and then calls [`Leadership::take_over`].
    Acquired(Term, BTreeMap<String, String>),
    /// The wait after a take-over has ended.
    Ready,
    /// These calls may now be sent.
    Renewed { calls: Vec<Call>, ends_outage: bool },
    /// These records have not reached etcd, so these calls must not be sent.
    NotRenewed { records: Vec<String>, calls: Vec<Call> },
    /// The agent stands by again, and these calls must not be sent.
    Ended { calls: Vec<Call> },
}

pub struct Leadership {
    lease: Arc<Lease>,
    role: Role,
    /// Only one step is out at a time.
    is_asking: bool,
    next: Time,
    steps: u64,
    outage: Outage<Fault>,
}

enum Role {
    Standby { holder: Option<String> },
    Holder(Holding),
}

struct Holding {
    term: Term,
    /// Until then, a call of the last holder may still be under way.
    waits_until: Option<Time>,
    /// The earliest time at which the lease can expire, unless it is renewed.
    ends: Time,
    /// Calls whose charge has yet to reach etcd. Each keeps its worker.
    calls: Vec<Call>,
    /// Answers to requests whose effect has yet to reach etcd.
    replies: Vec<(Requester, Reply)>,
}

impl Leadership {
    pub fn new(lease: Arc<Lease>) -> Self {
        Self {
            lease,
            role: Role::Standby { holder: None },
            is_asking: false,
            next: Time::default(),
            steps: 0,
            outage: Outage::of("using the lease in etcd"),
        }
    }

    /// After a reload, the endpoints and certificates may be others.
    pub fn use_client(&mut self, lease: Arc<Lease>) {
        self.lease = lease;
    }

    pub fn is_held(&self) -> bool {
        matches!(self.role, Role::Holder(_))
    }

    /// A holder hands the lease back before it stops, if etcd can be reached.
    pub fn delays_stop(&self) -> bool {
        self.is_asking || self.is_held() && self.outage.error().is_none()
    }

    pub fn hold(&self) -> Option<Hold> {
        match self.role {
            _ if self.outage.error().is_some() => Some(Hold::LeaseFailing),
            Role::Holder(Holding { waits_until: None, .. }) => None,
            _ => Some(Hold::TakingOver),
        }
    }

    /// Fails on a standby, since only the holder has the routers loaded.
    pub fn check_may_report(&self) -> Result<(), Failure> {
        let Role::Standby { holder } = &self.role else { return Ok(()) };
        self.check_etcd()?;
        let group = &self.lease.settings.group;
        Err(Failure::Failed(match holder {
            Some(holder) => format!(
                "this agent stands by; ask {holder}, which holds the lease of group {group}"
            ),
            None => format!(
                "this agent stands by, and nobody holds the lease of group {group} yet; try again"
            ),
        }))
    }

    /// Fails on a standby, and also while etcd is unreachable, since a change has to be stored
    /// there.
    pub fn check_may_change(&self) -> Result<(), Failure> {
        self.check_may_report()?;
        self.check_etcd()
    }

    fn check_etcd(&self) -> Result<(), Failure> {
        match self.outage.error() {
            Some(error) => Err(Failure::Unreachable(format!(
                "the lease cannot be used, and nothing was changed: {error}"
            ))),
            None => Ok(()),
        }
    }

    pub fn status(&self) -> LeaseStatus {
        let (holder, waits_until) = match &self.role {
            Role::Standby { holder } => (holder.clone(), None),
            Role::Holder(holding) => (Some(self.lease.name.clone()), holding.waits_until),
        };
        LeaseStatus {
            group: self.lease.settings.group.clone(),
            held: self.is_held(),
            holder,
            waits_until,
            error: self.outage.error().map(Fault::to_string),
        }
    }

    pub fn defer_call(&mut self, call: Call) {
        if let Role::Holder(holding) = &mut self.role {
            holding.calls.push(call);
        }
    }

    pub fn defer_reply(&mut self, requester: Requester, reply: Reply) {
        if let Role::Holder(holding) = &mut self.role {
            holding.replies.push((requester, reply));
        }
    }

    /// The routers whose calls wait for etcd.
    pub fn waiting_routers(&self) -> Vec<String> {
        match &self.role {
            Role::Holder(holding) => holding.calls.iter().map(|call| call.router.clone()).collect(),
            Role::Standby { .. } => Vec::new(),
        }
    }

    /// Notices the end of the wait after a take-over, and the end of the lease.
    pub fn check_deadlines(&mut self, context: &mut Context) -> Option<Event> {
        let Role::Holder(holding) = &mut self.role else { return None };
        if !self.is_asking && context.is_due(holding.ends) {
            return Some(self.stand_by("it could not be renewed in time", context));
        }
        holding.waits_until.take_if(|time| context.is_due(*time)).map(|_| Event::Ready)
    }

    pub fn due(&self, has_unshared: bool, is_calling: bool, context: &mut Context) -> Option<Due> {
        if self.is_asking {
            return None;
        }
        let is_reachable = self.outage.error().is_none();
        // An agent that cannot write its state is of no use to the group.
        let is_leaving = (context.stopping || context.store_error.is_some()) && !is_calling;
        let Role::Holder(holding) = &self.role else {
            return (!is_leaving && !context.stopping && context.is_due(self.next))
                .then_some(Due::Acquire);
        };
        let is_awaited = !holding.calls.is_empty() || !holding.replies.is_empty();
        if has_unshared && is_reachable || is_awaited || !is_leaving && context.is_due(self.next) {
            Some(Due::Renew(holding.term))
        } else if is_leaving && is_reachable {
            Some(Due::Resign(holding.term))
        } else {
            None
        }
    }

    pub fn acquire(&mut self, now: Time) -> Step<Done> {
        self.step(now, Lease::try_acquire, Answer::Acquire)
    }

    /// `changes` holds `records` as JSON. While `more_follow`, the replies go on waiting.
    pub fn renew(
        &mut self,
        term: Term,
        records: Vec<String>,
        changes: Result<Changes, Fault>,
        more_follow: bool,
        now: Time,
    ) -> Step<Done> {
        let mut renewal = Renewal { began: now, records, calls: 0, replies: 0 };
        if let Role::Holder(holding) = &self.role {
            renewal.calls = holding.calls.len();
            renewal.replies = if more_follow { 0 } else { holding.replies.len() };
        }
        let number = self.steps;
        self.step(
            now,
            move |lease| lease.renew(term, number, &changes?),
            |is_ours| Answer::Renew(renewal, is_ours),
        )
    }

    pub fn resign(&mut self, term: Term, now: Time) -> Step<Done> {
        self.step(now, move |lease| lease.resign(term), Answer::Resign)
    }

    fn step<T>(
        &mut self,
        now: Time,
        ask: impl FnOnce(&Lease) -> Result<T, Fault> + Send + 'static,
        wrap: impl FnOnce(Result<T, Fault>) -> Answer + Send + 'static,
    ) -> Step<Done> {
        self.is_asking = true;
        self.next = now + self.lease.settings.interval();
        self.steps += 1;
        let lease = Arc::clone(&self.lease);
        Step::read(PoolKind::Lease, move || ask(&lease), |result| Done::Lease(wrap(result)))
    }

    pub fn finish(&mut self, answer: Answer, context: &mut Context) -> Option<Event> {
        self.is_asking = false;
        match answer {
            Answer::Acquire(Ok(Acquisition::Acquired(term, records))) => {
                Some(Event::Acquired(term, records))
            }
            Answer::Acquire(Ok(Acquisition::HeldBy(name))) => {
                if let Role::Standby { holder } = &mut self.role
                    && holder.as_ref() != Some(&name)
                {
                    log::info!(
                        "standing by: {name} holds the lease of group {}",
                        self.lease.settings.group
                    );
                    *holder = Some(name);
                }
                self.outage.note(None);
                None
            }
            Answer::Acquire(Err(fault)) => {
                self.outage.note(Some(fault));
                None
            }
            Answer::Renew(renewal, Ok(true)) => {
                let Role::Holder(holding) = &mut self.role else { return None };
                holding.ends = renewal.began + self.lease.settings.ttl;
                for (requester, reply) in holding.replies.drain(..renewal.replies) {
                    context.answer_once_stored(requester, reply);
                }
                let calls = holding.calls.drain(..renewal.calls).collect();
                let ends_outage = self.outage.error().is_some();
                self.outage.note(None);
                Some(Event::Renewed { calls, ends_outage })
            }
            Answer::Renew(_, Ok(false)) => Some(self.stand_by("etcd has ended it", context)),
            Answer::Renew(renewal, Err(fault)) => {
                self.outage.note(Some(fault));
                Some(Event::NotRenewed { records: renewal.records, calls: self.fail_waiting() })
            }
            Answer::Resign(result) => {
                if let Err(fault) = result {
                    log::warn!(
                        "the lease could not be handed back, and will expire by itself: {fault}"
                    );
                }
                let why = context.held().map_or("handed back".into(), |hold| hold.to_string());
                self.is_held().then(|| self.stand_by(&why, context))
            }
        }
    }

    /// Becomes the holder, now that the group's records are loaded.
    pub fn take_over(&mut self, term: Term, context: &mut Context) {
        let settings = &self.lease.settings;
        let until = context.now + settings.longest_call;
        context.record(Notice {
            event: "lease",
            detail: format!(
                "took the lease of group {}; changes wait until {until}",
                settings.group
            ),
            log: Some(log::Level::Info),
            ..Notice::default()
        });
        self.role = Role::Holder(Holding {
            term,
            waits_until: Some(until),
            ends: context.now + settings.ttl,
            calls: Vec::new(),
            replies: Vec::new(),
        });
        self.next = context.now;
        self.outage.note(None);
    }

    /// Hands back a lease whose records could not be loaded.
    pub fn decline(&mut self, term: Term, why: Fault, now: Time) -> Step<Done> {
        self.outage.note(Some(why));
        self.resign(term, now)
    }

    fn stand_by(&mut self, why: &str, context: &mut Context) -> Event {
        let level = if context.stopping { log::Level::Info } else { log::Level::Warn };
        context.record(Notice {
            event: "lease",
            detail: format!("the lease of group {} is over: {why}", self.lease.settings.group),
            log: Some(level),
            ..Notice::default()
        });
        let calls = self.fail_waiting();
        self.role = Role::Standby { holder: None };
        Event::Ended { calls }
    }

    /// Fails the replies that wait for etcd, and returns the calls.
    fn fail_waiting(&mut self) -> Vec<Call> {
        let Role::Holder(holding) = &mut self.role else { return Vec::new() };
        for (requester, _) in holding.replies.drain(..) {
            let why = "done on this agent, but not stored in etcd, so a take-over would undo it";
            requester.answer(Err(Failure::Unreachable(why.into())));
        }
        std::mem::take(&mut holding.calls)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::http::client::Client;

    /// A new holder, whose steps are never run.
    fn holder(context: &mut Context) -> Leadership {
        let mut settings: crate::config::Lease =
            toml::from_str("group = 'g'\nendpoints = ['http://127.0.0.1:1']\nttl = 60").unwrap();
        settings.longest_call = Duration::from_secs(10);
        let mut leadership = Leadership::new(Arc::new(Lease::new(
            settings,
            Arc::new(Client::plain()),
            Box::new(std::time::Instant::now),
        )));
        assert_eq!(leadership.due(false, false, context), Some(Due::Acquire));
        leadership.take_over(Term::default(), context);
        leadership
    }

    #[test]
    fn a_new_holder_waits_out_old_calls_and_stands_by_if_it_cannot_renew() {
        let mut context = Context::for_test();
        let mut leadership = holder(&mut context);
        assert_eq!(leadership.hold(), Some(Hold::TakingOver));
        context.tick(context.now + Duration::from_secs(10));
        assert!(matches!(leadership.check_deadlines(&mut context), Some(Event::Ready)));
        assert_eq!(leadership.hold(), None);
        context.tick(context.now + Duration::from_secs(50));
        assert!(matches!(leadership.check_deadlines(&mut context), Some(Event::Ended { .. })));
        assert!(leadership.check_may_report().is_err());
    }

    #[test]
    fn a_failed_renewal_fails_the_replies_that_waited_for_it() {
        let mut context = Context::for_test();
        let mut leadership = holder(&mut context);
        let (requester, answer) = Requester::new("operator");
        leadership.defer_reply(requester, Reply::RouterResults(Vec::new()));
        let step =
            leadership.renew(Term::default(), Vec::new(), Ok(Changes::new()), false, context.now);
        let Done::Lease(failed) = step.abandon("etcd is down") else { unreachable!() };
        leadership.finish(failed, &mut context);
        assert!(matches!(answer.try_recv(), Ok(Err(Failure::Unreachable(_)))));
        assert_eq!(leadership.hold(), Some(Hold::LeaseFailing));
    }
}
