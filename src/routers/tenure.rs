//! Taking turns with the other agents of a group. The holder's records go to etcd as they go to its
//! disk, and a call waits until its charge is there, so a take-over grants no fresh budget.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::jobs::Call;
use super::{Done, Routers};
use crate::api::{Failure, LeaseStatus, Reply};
use crate::budget::Breaker;
use crate::call::Fault;
use crate::engine::{Context, PoolKind, Requester};
use crate::limits;
use crate::routers::lease::{Bid, Changes, Lease, Term};
use crate::routers::rules::record::Record;
use crate::store::Kind;
use crate::time::Time;

/// The breaker's place among the records. No router has an empty name.
pub const BREAKER: &str = "";

pub enum News {
    Bid(Result<Bid, Fault>),
    Renewed {
        asked: Time,
        names: Vec<String>,
        calls: usize,
        replies: usize,
        is_ours: Result<bool, Fault>,
    },
    Resigned,
}

pub struct Tenure {
    pub lease: Arc<Lease>,
    role: Role,
    is_asking: bool,
    next: Time,
    /// Counts the steps.
    asks: u64,
    error: Option<String>,
}

enum Role {
    Standby {
        holder: Option<String>,
    },
    Holder {
        term: Term,
        /// Until then, a call of the last holder may still be under way.
        waits_until: Option<Time>,
        /// The lease may have ended by then.
        ends: Time,
        /// Calls whose charge has yet to reach etcd. Each keeps its worker.
        calls: Vec<Call>,
        /// Answers to requests whose effect has yet to reach it.
        replies: Vec<(Requester, Reply)>,
    },
}

impl Tenure {
    pub fn new(lease: Arc<Lease>) -> Self {
        let role = Role::Standby { holder: None };
        Self { lease, role, is_asking: false, next: Time::default(), asks: 0, error: None }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.role, Role::Holder { .. })
    }

    /// Whether a stop has to wait. A holder hands the lease back, if etcd can be reached.
    pub fn is_closing(&self) -> bool {
        self.is_asking || self.is_held() && self.error.is_none()
    }

    /// Why the holder may not change anything.
    pub fn hold(&self) -> Option<&'static str> {
        match self.role {
            _ if self.error.is_some() => Some("the lease cannot be renewed"),
            Role::Holder { waits_until: None, .. } => None,
            _ => Some("taking over"),
        }
    }

    /// The answer to a request that only a holder can serve, or if it `changes` something, only one
    /// that can pass that on.
    pub fn refusal(&self, changes: bool) -> Option<Failure> {
        let group = &self.lease.rules.group;
        match (&self.role, &self.error) {
            (role, Some(error)) if changes || matches!(role, Role::Standby { .. }) => {
                Some(Failure::Unreachable(format!(
                    "the lease cannot be used, and nothing was changed: {error}"
                )))
            }
            (Role::Standby { holder }, _) => {
                let holder =
                    holder.as_ref().map_or("nobody yet".into(), |it| format!("{it}; ask there"));
                Some(Failure::Failed(format!(
                    "this agent stands by, and group {group} is kept by {holder}"
                )))
            }
            _ => None,
        }
    }

    pub fn status(&self) -> LeaseStatus {
        let (holder, waits_until) = match &self.role {
            Role::Standby { holder } => (holder.clone(), None),
            Role::Holder { waits_until, .. } => (Some(self.lease.name.clone()), *waits_until),
        };
        let group = self.lease.rules.group.clone();
        LeaseStatus { group, held: self.is_held(), holder, waits_until, error: self.error.clone() }
    }

    pub fn defer(&mut self, call: Call) {
        if let Role::Holder { calls, .. } = &mut self.role {
            calls.push(call);
        }
    }

    pub fn defer_reply(&mut self, requester: Requester, reply: Reply) {
        if let Role::Holder { replies, .. } = &mut self.role {
            replies.push((requester, reply));
        }
    }

    /// Gives up on what waits for etcd, and returns the calls.
    fn let_down(&mut self) -> Vec<Call> {
        let Role::Holder { calls, replies, .. } = &mut self.role else { return Vec::new() };
        for (requester, _) in replies.drain(..) {
            let why = "done here, but etcd has not heard of it, so a take-over would undo it";
            requester.answer(Err(Failure::Unreachable(why.into())));
        }
        std::mem::take(calls)
    }

    fn note(&mut self, fault: Option<&Fault>) {
        match (fault, &self.error) {
            (Some(fault), None) => {
                log::warn!("the lease cannot be used, so no router is changed: {fault}")
            }
            (None, Some(_)) => log::info!("the lease can be used again"),
            _ => {}
        }
        self.error = fault.map(Fault::to_string);
    }
}

impl Routers {
    /// Notices the end of the wait after a take-over, and of the lease.
    pub(super) fn review_lease(&mut self, context: &mut Context) {
        if let Some(Tenure { role: Role::Holder { waits_until, ends, .. }, is_asking, .. }) =
            &mut self.tenure
        {
            if !*is_asking && context.is_due(*ends) {
                self.stand_by("it could not be renewed in time", context);
            } else if waits_until.take_if(|time| context.is_due(*time)).is_some() {
                self.sweep_now(context.now);
            }
        }
    }

    /// Bids for the lease, renews it, or hands it back, if that is due.
    pub(super) fn tend_lease(&mut self, context: &mut Context) {
        let is_calling = self.working.values().any(|shift| shift.calling);
        let Some(tenure) = self.tenure.as_mut().filter(|it| !it.is_asking) else { return };
        let (lease, asked) = (Arc::clone(&tenure.lease), context.now);
        let tell = |news| Done::Lease(news);
        let has_news =
            tenure.error.is_none() && context.unshared.as_ref().is_some_and(|it| !it.is_empty());
        // An agent that cannot write its state is of no use to the group.
        let is_leaving = (context.stopping || context.store_error.is_some()) && !is_calling;
        match &tenure.role {
            Role::Standby { .. }
                if !is_leaving && !context.stopping && context.is_due(tenure.next) =>
            {
                self.outbox.push(crate::engine::Step::read(
                    PoolKind::Lease,
                    move || lease.bid(),
                    move |bid| tell(News::Bid(bid)),
                ));
            }
            &Role::Holder { term, ref calls, ref replies, .. }
                if has_news
                    || calls.len() + replies.len() > 0
                    || !is_leaving && context.is_due(tenure.next) =>
            {
                let unshared = context.unshared.get_or_insert_default();
                let oldest = std::iter::from_fn(|| unshared.pop_first()).take(limits::PAGE_ITEMS);
                let names: Vec<_> =
                    oldest.chain(calls.iter().map(|call| call.router.clone())).collect();
                let (calls, replies) =
                    (calls.len(), if unshared.is_empty() { replies.len() } else { 0 });
                let (changes, number) = (shared(&names, &self.breaker, context), tenure.asks);
                let renew = move || lease.renew(term, number, &changes?);
                self.outbox.push(crate::engine::Step::read(
                    PoolKind::Lease,
                    renew,
                    move |is_ours| tell(News::Renewed { asked, names, calls, replies, is_ours }),
                ));
            }
            &Role::Holder { term, .. } if is_leaving && tenure.error.is_none() => {
                resign(lease, term, &mut self.outbox)
            }
            _ => return,
        }
        (tenure.is_asking, tenure.next) = (true, asked + tenure.lease.rules.interval());
        tenure.asks += 1;
    }

    pub(super) fn heard(&mut self, news: News, context: &mut Context) {
        let Some(tenure) = &mut self.tenure else { return };
        tenure.is_asking = false;
        match (news, &mut tenure.role) {
            (News::Bid(Ok(Bid::Won(term, records))), _) => {
                let taken = self.take_over(term, &records, context);
                if taken.is_err() {
                    self.lay_down(context);
                }
                let Some(tenure) = &mut self.tenure else { return };
                tenure.note(taken.as_ref().err());
                if taken.is_err() {
                    tenure.is_asking = true;
                    resign(Arc::clone(&tenure.lease), term, &mut self.outbox);
                }
            }
            (News::Bid(Ok(Bid::HeldBy(name))), Role::Standby { holder }) => {
                if holder.replace(name.clone()).as_ref() != Some(&name) {
                    log::info!("standing by: group {} is kept by {name}", tenure.lease.rules.group);
                }
                tenure.note(None);
            }
            (News::Bid(bid), _) => tenure.note(bid.as_ref().err()),
            (
                News::Renewed { asked, calls: count, replies: answered, is_ours: Ok(true), .. },
                Role::Holder { ends, calls, replies, .. },
            ) => {
                *ends = asked + tenure.lease.rules.ttl;
                calls.drain(..count).for_each(|call| call.start(&mut self.outbox));
                replies
                    .drain(..answered)
                    .for_each(|(requester, reply)| context.answer_once_stored(requester, reply));
                if tenure.error.is_some() {
                    self.sweeps.hasten(context.now);
                }
                tenure.note(None);
            }
            (News::Renewed { names, is_ours: Err(fault), .. }, _) => {
                context.unshared.get_or_insert_default().extend(names);
                let calls = tenure.let_down();
                tenure.note(Some(&fault));
                self.withhold(calls, "its charge did not reach etcd", context);
            }
            (News::Renewed { .. }, _) => self.stand_by("etcd has ended it", context),
            (News::Resigned, Role::Holder { .. }) => {
                self.stand_by(context.halt().unwrap_or("handed back"), context)
            }
            (News::Resigned, Role::Standby { .. }) => {}
        }
    }

    fn withhold(&mut self, calls: Vec<Call>, why: &str, context: &mut Context) {
        let result = Err(Fault::NotSent(format!("not sent, as {why}")));
        calls
            .into_iter()
            .for_each(|call| self.called(&call.router, &call.change, &result, context));
    }

    /// The group's records replace ours. Those that only we have become the group's.
    fn take_over(
        &mut self,
        term: Term,
        records: &BTreeMap<String, String>,
        context: &mut Context,
    ) -> Result<(), Fault> {
        let fault =
            |why: String| Fault::NotSent(format!("the group's records cannot be taken up: {why}"));
        for (name, json) in records {
            let unreadable = |_| fault(format!("that of {name:?} is unreadable"));
            if name == BREAKER {
                self.breaker = serde_json::from_str(json).map_err(unreadable)?;
                continue;
            }
            let mut record: Record = serde_json::from_str(json).map_err(unreadable)?;
            if let Some(blueprint) = &mut record.blueprint {
                let spec = self.rules.list.iter().find(|spec| spec.name == *name);
                blueprint.user_data = spec.and_then(|spec| spec.user_data.clone().flatten());
            }
            context.store.put(Kind::Router, name, &record);
        }
        let mut ours =
            context.store.keys(Kind::Router).map_err(|error| fault(error.to_string()))?;
        ours.retain(|name| !records.contains_key(name));
        context.unshared = Some(ours);
        self.enlist(context).map_err(|error| fault(error.to_string()))?;

        let Some(tenure) = &mut self.tenure else { return Ok(()) };
        let rules = &tenure.lease.rules;
        let (until, ends) = (context.now + rules.longest_call, context.now + rules.ttl);
        let line = format!("took the lease of group {}; changes wait until {until}", rules.group);
        log::info!("{line}");
        context.note("agent", None, "agent", "lease", &line, None);
        tenure.role = Role::Holder {
            term,
            waits_until: Some(until),
            ends,
            calls: Vec::new(),
            replies: Vec::new(),
        };
        tenure.next = context.now;
        Ok(())
    }

    fn stand_by(&mut self, why: &str, context: &mut Context) {
        let Some(tenure) = &mut self.tenure else { return };
        let line = format!("the lease of group {} is over: {why}", tenure.lease.rules.group);
        log::log!(if context.stopping { log::Level::Info } else { log::Level::Warn }, "{line}");
        context.note("agent", None, "agent", "lease", &line, None);
        let calls = tenure.let_down();
        tenure.role = Role::Standby { holder: None };
        self.withhold(calls, "the lease is over", context);
        self.lay_down(context);
    }
}

fn resign(lease: Arc<Lease>, term: Term, outbox: &mut crate::engine::Outbox<Done>) {
    outbox.push(crate::engine::Step::read(
        PoolKind::Lease,
        move || lease.resign(term),
        |_| Done::Lease(News::Resigned),
    ));
}

/// These records as the group may see them. User data stays here, and the next holder has it from
/// its own settings.
fn shared(names: &[String], breaker: &Breaker, context: &Context) -> Result<Changes, Fault> {
    let json = |name: &String| -> Result<_, Fault> {
        if name == BREAKER {
            return Ok(serde_json::to_string(breaker).ok());
        }
        let mut record: Option<Record> = context
            .store
            .get(Kind::Router, name)
            .map_err(|error| Fault::NotSent(error.to_string()))?;
        record.iter_mut().flat_map(|it| &mut it.blueprint).for_each(|it| it.user_data = None);
        Ok(record.and_then(|record| serde_json::to_string(&record).ok()))
    };
    names.iter().map(|name| Ok((name.clone(), json(name)?))).collect()
}
