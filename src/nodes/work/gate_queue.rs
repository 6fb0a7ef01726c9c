//! The gate's callers: their line, and the slots that they hold. None of it is stored, since a
//! caller does not outlive the agent.

use std::collections::BTreeMap;
use std::time::Duration;

use crossbeam_channel::Sender;

use crate::api::{Finding, FindingKind, GateStatus};
use crate::bounds::pool::{Full, Queue};
use crate::engine::{Context, Notice};
use crate::model::call::{CallResult, Fault};
use crate::nodes::fleet::cache::{Lookup, NodeCache};
use crate::nodes::rules::capacity::{self, Priority};
use crate::nodes::rules::refusal::Refusal;
use crate::time::Time;
use crate::{config, limits};

/// A kind of request that takes one of the conductor's workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Provision,
    Power,
    /// By the word for it in Ironic's API.
    Other(&'static str),
}

impl RequestKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Provision => "provision",
            Self::Power => "power",
            Self::Other(name) => name,
        }
    }
}

pub struct Caller {
    pub ticket: u64,
    pub kind: RequestKind,
    pub priority: Option<Priority>,
    /// The UUID and name of the node, if the request is about one.
    pub node: Option<(String, String)>,
    pub address: String,
    /// A message grants the slot. Dropping it refuses.
    pub verdict: Sender<()>,
}

impl Caller {
    pub fn uuid(&self) -> Option<&str> {
        self.node.as_ref().map(|(uuid, _)| uuid.as_str())
    }

    fn record(&self, result: &CallResult, outcome: &str, context: &mut Context) {
        let (name, kind) = (self.node.as_ref().map_or("gate", |(_, name)| name), self.kind.name());
        context.record(Notice {
            id: self.uuid(),
            actor: &self.address,
            event: "gated",
            counter: Some((
                "gate_requests_total",
                format!("kind=\"{kind}\",outcome=\"{outcome}\""),
            )),
            ..Notice::of_call(name, kind, result)
        });
    }

    fn refuse(self, why: &str, context: &mut Context) {
        self.record(&Err(Fault::NotSent(format!("refused, as {why}"))), "refused", context);
    }
}

pub enum GateEvent {
    Arrived(Caller),
    /// The caller has left the line, or its request has been answered.
    Ended {
        ticket: u64,
        result: CallResult,
    },
    /// The gate has refused a caller for want of room or time.
    TurnedAway(Shortage),
}

/// Why the gate refused a request that Ironic might have taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Line,
    Time,
    Connections,
    Upstream,
}

impl Shortage {
    fn advice(self) -> &'static str {
        match self {
            Self::Line => "its line was full; raise `line`, or see what holds the slots",
            Self::Time => {
                "no slot came free in `max_wait`; raise that, or see what holds the slots"
            }
            Self::Connections => "all its connections were in use; see which client opens so many",
            Self::Upstream => "Ironic answered too slowly to keep up; look at its API and the BMCs",
        }
    }
}

pub struct Slot {
    pub caller: Caller,
    /// When Ironic had the request, or may have had.
    pub sent: Option<Time>,
}

#[derive(Default)]
pub struct GateQueue {
    /// `None` without a gate. Power changes and tear-downs wait in the first line, so that deploys
    /// cannot take their places.
    lines: Option<[Queue<Caller>; 2]>,
    size: usize,
    slots: BTreeMap<u64, Slot>,
    last_refusal: Option<(Time, Shortage)>,
    /// Whether a job, and not a caller, was the last to get a slot.
    is_gates_turn: bool,
}

impl GateQueue {
    pub fn open(&mut self, size: usize) {
        self.size = size;
        self.lines = Some([Queue::new(size), Queue::new(size)]);
    }

    pub fn waiting(&self) -> usize {
        self.lines.iter().flatten().map(Queue::len).sum()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting() == 0 && self.slots.is_empty()
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.values()
    }

    /// The UUIDs of the nodes that have a slot.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.slots().filter_map(|slot| slot.caller.uuid())
    }

    pub fn has_turn(&self) -> bool {
        self.is_gates_turn
    }

    pub fn note_job_started(&mut self) {
        self.is_gates_turn = true;
    }

    pub fn arrive(&mut self, caller: Caller, context: &mut Context) {
        let Some([priority, ordinary]) = &mut self.lines else { return };
        let line = if caller.priority.is_some() { priority } else { ordinary };
        if let Err(Full(caller)) = line.offer(caller) {
            self.note_refusal(Shortage::Line, context);
            caller.refuse("the line is full", context);
        }
    }

    pub fn note_refusal(&mut self, shortage: Shortage, context: &mut Context) {
        self.last_refusal = Some((context.now, shortage));
        context.count("refusals_total", "lane=\"gate\"".into());
    }

    /// Gives a slot to each caller that `may_go`, which is also told how many slots its node has.
    pub fn grant(&mut self, mut may_go: impl FnMut(&Caller, usize) -> bool) {
        if self.waiting() == 0 {
            return;
        }
        let mut slots_by_node: BTreeMap<String, usize> = BTreeMap::new();
        for uuid in self.nodes() {
            *slots_by_node.entry(uuid.into()).or_default() += 1;
        }
        for line in self.lines.iter_mut().flatten() {
            let granted = line.pick(|caller| {
                let slots =
                    caller.uuid().and_then(|uuid| slots_by_node.get(uuid)).copied().unwrap_or(0);
                let goes = may_go(caller, slots);
                if let (true, Some(uuid)) = (goes, caller.uuid()) {
                    slots_by_node.insert(uuid.into(), slots + 1);
                }
                goes
            });
            for caller in granted {
                // A caller who has gone is heard of through `GateEvent::Ended`.
                let _ = caller.verdict.try_send(());
                self.slots.insert(caller.ticket, Slot { caller, sent: None });
                self.is_gates_turn = false;
            }
        }
    }

    /// Returns the node's UUID if the answer says something about its conductor's free workers.
    pub fn end_call(
        &mut self,
        ticket: u64,
        result: &CallResult,
        settle_time: Duration,
        context: &mut Context,
    ) -> Option<String> {
        let Some(Slot { caller, .. }) = self.slots.remove(&ticket) else {
            let lines = self.lines.iter_mut().flatten();
            for caller in lines.flat_map(|line| line.pick(|caller| caller.ticket == ticket)) {
                caller.record(result, "left", context);
            }
            return None;
        };
        caller.record(result, if result.is_ok() { "accepted" } else { "failed" }, context);
        let node = match caller.kind {
            RequestKind::Provision | RequestKind::Power => caller.uuid().map(String::from),
            RequestKind::Other(_) => None,
        };
        let sent = match result {
            Ok(_) => context.now,
            // A call with no clear answer may take effect late.
            Err(fault) if Refusal::of(fault).may_have_acted() => context.now + settle_time,
            Err(_) => return node,
        };
        self.slots.insert(ticket, Slot { caller, sent: Some(sent) });
        node
    }

    /// Frees the slots whose work a reading shows to have ended, and empties the lines at a stop.
    pub fn tidy(&mut self, cache: &NodeCache, settings: &config::Nodes, context: &mut Context) {
        if context.stopping {
            for caller in self.lines.iter_mut().flatten().flat_map(|line| line.pick(|_| true)) {
                caller.refuse("the agent is stopping", context);
            }
        }
        self.slots.retain(|_, Slot { caller, sent }| {
            let Some(sent) = *sent else { return true };
            let Some(uuid) = caller.uuid() else {
                return context.now < sent + settings.poll_interval;
            };
            let lookup = cache.lookup(uuid, context.now);
            if let Lookup::Unreadable { failing_for, .. } = lookup {
                return failing_for < settings.retry_deadline;
            }
            match lookup.seen() {
                Some(seen) if seen.asked > sent => {
                    capacity::keeps_gate_slot(seen, caller.kind == RequestKind::Provision)
                }
                _ => true,
            }
        });
    }

    pub fn status(&self) -> Option<GateStatus> {
        self.lines.as_ref()?;
        Some(GateStatus { line: self.size, waiting: self.waiting(), in_flight: self.slots.len() })
    }

    /// Reports a gate that is full now, or has lately refused a caller.
    pub fn finding(&self, now: Time) -> Option<Finding> {
        let (message, since) = match self.last_refusal {
            Some((at, shortage)) if now < at + limits::GATE_REFUSAL_SHOWN => {
                (format!("it refused a caller, as {}", shortage.advice()), Some(at))
            }
            _ if self.lines.iter().flatten().any(|line| line.room() == 0) => {
                let advice = "raise `line`, or see what holds the slots";
                (format!("its line is full, and the next caller will be refused; {advice}"), None)
            }
            _ => return None,
        };
        Some(Finding::new(FindingKind::GateFull, "gate", message, since))
    }
}

#[cfg(test)]
mod tests {
    use crossbeam_channel::{TryRecvError, bounded};

    use super::*;

    #[test]
    fn a_full_line_of_deploys_leaves_room_for_a_power_change_which_goes_first() {
        let (context, mut gate) = (&mut Context::for_test(), GateQueue::default());
        gate.open(1);
        let mut ticket = 0;
        let verdicts = [None, None, Some(Priority::Power)].map(|priority| {
            let (verdict, granted) = bounded(1);
            ticket += 1;
            let (kind, address) = (RequestKind::Provision, String::new());
            gate.arrive(Caller { ticket, kind, priority, node: None, address, verdict }, context);
            granted
        });
        let mut has_slot = true;
        gate.grant(|_, _| std::mem::take(&mut has_slot));
        let expected = [Err(TryRecvError::Empty), Err(TryRecvError::Disconnected), Ok(())];
        assert_eq!(verdicts.map(|verdict| verdict.try_recv()), expected);
        assert!(gate.finding(context.now).is_some());
    }
}
