//! The gate's callers: their line, and the slots that they hold. None of it is stored, since a
//! caller does not outlive the agent.

use std::collections::{BTreeMap, BTreeSet};

use crossbeam_channel::Sender;

use super::Nodes;
use super::fleet::Fleet;
use crate::api::{Finding, GateStatus};
use crate::call::{CallResult, Fault};
use crate::engine::Context;
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::load::{Load, Priority};
use crate::nodes::rules::ring::Placement;
use crate::nodes::rules::watchdog::Trouble;
use crate::pool::{Full, Queue};
use crate::time::Time;

pub struct Caller {
    pub ticket: u64,
    pub kind: &'static str,
    pub priority: Option<Priority>,
    /// The UUID and name of the node, if the request is about one.
    pub node: Option<(String, String)>,
    pub address: String,
    /// A message grants the slot. Dropping it refuses.
    pub verdict: Sender<()>,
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

/// Whether a reading made after `sent` shows the node waiting for its ramdisk, with no worker on it.
pub(super) fn only_waits(fleet: &Fleet, uuid: &str, sent: Time) -> bool {
    fleet.find(uuid).is_some_and(|known| {
        known.age.asked > sent
            && known.node.provision_state.is_waiting()
            && known.node.reservation.is_none()
    })
}

struct Slot {
    caller: Caller,
    /// When Ironic had the request, or may have had.
    sent: Option<Time>,
}

pub struct Line {
    size: usize,
    ordinary: Queue<Caller>,
    /// Power changes and tear-downs wait apart, so that deploys cannot take their places.
    priority: Queue<Caller>,
    last_refusal: Option<(Time, Shortage)>,
    slots: BTreeMap<u64, Slot>,
    /// Who goes first when the gate and the jobs hold equal shares.
    pub goes_first: bool,
}

impl Line {
    /// A size of zero stands for no gate.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            ordinary: Queue::new(size),
            priority: Queue::new(size),
            last_refusal: None,
            slots: BTreeMap::new(),
            goes_first: false,
        }
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len()
    }

    pub fn is_waiting(&self) -> bool {
        !self.ordinary.is_empty() || self.has_priority_caller()
    }

    pub fn has_priority_caller(&self) -> bool {
        !self.priority.is_empty()
    }

    fn queues(&mut self) -> [&mut Queue<Caller>; 2] {
        [&mut self.priority, &mut self.ordinary]
    }

    pub fn is_calling(&self) -> bool {
        self.slots.values().any(|slot| slot.sent.is_none())
    }

    /// Requests that no reading can show yet.
    pub fn unseen(&self, fleet: &Fleet) -> usize {
        let read = |slot: &Slot| Some(fleet.find(&slot.caller.node.as_ref()?.0)?.age.asked);
        self.slots.values().filter(|slot| slot.sent.is_none() || read(slot) <= slot.sent).count()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &String> {
        self.slots.values().filter_map(|slot| Some(&slot.caller.node.as_ref()?.0))
    }

    pub fn status(&self) -> Option<GateStatus> {
        (self.size > 0).then(|| GateStatus {
            line: self.size,
            waiting: self.ordinary.len() + self.priority.len(),
            in_flight: self.in_flight(),
        })
    }

    pub fn count(&self, fleet: &Fleet, load: &mut Load) {
        for Slot { caller, sent } in self.slots.values() {
            let tally = load.at(&caller.desk(fleet));
            tally.gated += 1;
            tally.gate_calls += usize::from(sent.is_none());
            if let (Some((uuid, _)), Some(sent)) = (&caller.node, sent)
                && only_waits(fleet, uuid, *sent)
            {
                tally.waiting += 1;
            } else if caller.priority.is_some() {
                tally.priority_started += 1;
                tally.priority_out += 1;
            }
        }
    }

    /// Shows each caller that waits: those with a priority first, and within that the oldest.
    pub fn visit(&mut self, mut look: impl FnMut(&Caller)) {
        for queue in self.queues() {
            queue.retain(|caller| {
                look(caller);
                true
            });
        }
    }

    /// Gives these callers a slot. The others keep their order.
    pub fn grant(&mut self, tickets: &BTreeSet<u64>) {
        for ticket in tickets {
            if let Some(caller) = self.remove(*ticket) {
                self.seat(caller);
            }
        }
    }

    fn remove(&mut self, ticket: u64) -> Option<Caller> {
        self.queues()
            .into_iter()
            .find_map(|queue| queue.take_last(|caller| caller.ticket == ticket))
    }

    fn note_refusal(&mut self, shortage: Shortage, context: &mut Context) {
        self.last_refusal = Some((context.now, shortage));
        context.count("refusals_total", "lane=\"gate\"".into());
    }

    fn seat(&mut self, caller: Caller) {
        let _ = caller.verdict.try_send(());
        self.slots.insert(caller.ticket, Slot { caller, sent: None });
    }
}

impl Caller {
    pub(super) fn desk(&self, fleet: &Fleet) -> Placement {
        let only = || fleet.ring.local(None).filter(|it| it.alive).map(|it| it.hostname.clone());
        self.node.as_ref().and_then(|(uuid, _)| fleet.desk(uuid)).or_else(only)
    }

    fn note(&self, result: &CallResult, outcome: &str, context: &mut Context) {
        let (id, name) =
            self.node.as_ref().map_or((None, "gate"), |(uuid, name)| (Some(uuid.as_str()), name));
        let answer = result.as_ref().map_or_else(Fault::to_string, |_| "accepted".into());
        context.note(
            name,
            id,
            &self.address,
            "gated",
            &format!("{}: {answer}", self.kind),
            crate::call::request_id(result),
        );
        context
            .count("gate_requests_total", format!("kind=\"{}\",outcome=\"{outcome}\"", self.kind));
    }

    fn refuse(self, why: &str, context: &mut Context) {
        self.note(&Err(Fault::NotSent(format!("refused, as {why}"))), "refused", context);
    }
}

impl Nodes {
    pub fn open_gate(&mut self, line: usize) {
        self.line = Line::new(line);
    }

    /// Reports a gate that is full now, or has lately refused a caller.
    pub fn gate_finding(&self, now: Time) -> Option<Finding> {
        let Line { size, ordinary, priority, last_refusal, .. } = &self.line;
        let (message, since) = match *last_refusal {
            Some((at, shortage)) if now < at + limits::GATE_REFUSAL_SHOWN => {
                (format!("it refused a caller, as {}", shortage.advice()), Some(at))
            }
            _ if *size > 0 && (ordinary.room() == 0 || priority.room() == 0) => {
                let advice = "raise `line`, or see what holds the slots";
                (format!("its line is full, and the next caller will be refused; {advice}"), None)
            }
            _ => return None,
        };
        Some(Finding::new("gate_full", "gate", message, since))
    }

    pub fn gate_event(&mut self, event: GateEvent, context: &mut Context) {
        match event {
            GateEvent::Arrived(caller) if self.breaks_off_a_wait(&caller) && !context.stopping => {
                self.line.seat(caller)
            }
            GateEvent::Arrived(caller) => {
                let queue = match caller.priority {
                    Some(_) => &mut self.line.priority,
                    None => &mut self.line.ordinary,
                };
                if let Err(Full(caller)) = queue.offer(caller) {
                    self.line.note_refusal(Shortage::Line, context);
                    caller.refuse("the line is full", context);
                }
            }
            GateEvent::Ended { ticket, result } => match self.line.slots.remove(&ticket) {
                Some(slot) => self.gated_call_ended(slot.caller, &result, context),
                None => {
                    if let Some(caller) = self.line.remove(ticket) {
                        caller.note(&result, "left", context);
                    }
                }
            },
            GateEvent::TurnedAway(shortage) => self.line.note_refusal(shortage, context),
        }
    }

    /// Nova cancels a deploy with an undeploy. If waiting deploys fill the cap, that request must not
    /// wait for the slot that it would free, so it shares the one that its node has.
    fn breaks_off_a_wait(&self, caller: &Caller) -> bool {
        let (Some((uuid, _)), Some(Priority::TearDown)) = (&caller.node, caller.priority) else {
            return false;
        };
        let has_job = self.job_of(uuid).is_some_and(|job| job.is_out() && job.verb != Verb::Abort);
        let slots = self.line.nodes().filter(|node| *node == uuid).count() + usize::from(has_job);
        slots == 1
            && self.fleet.find(uuid).is_some_and(|known| known.node.provision_state.is_waiting())
    }

    fn gated_call_ended(&mut self, caller: Caller, result: &CallResult, context: &mut Context) {
        caller.note(result, if result.is_ok() { "accepted" } else { "failed" }, context);
        if let Some((uuid, _)) =
            caller.node.as_ref().filter(|_| matches!(caller.kind, "provision" | "power"))
        {
            self.learn_load(uuid, result, true, context.now);
        }
        if !matches!(result, Err(Fault::NotSent(_) | Fault::Answered { status: ..500 | 503, .. })) {
            // A call with no clear answer may take effect late.
            let sent =
                if result.is_ok() { context.now } else { context.now + self.rules.settle_time };
            self.line.slots.insert(caller.ticket, Slot { caller, sent: Some(sent) });
        }
    }

    /// Frees the slots whose work a reading shows to have ended, and empties the line at a stop.
    pub(super) fn tend_line(&mut self, context: &mut Context) {
        if context.stopping {
            for queue in self.line.queues() {
                while let Some(caller) = queue.take() {
                    caller.refuse("the agent is stopping", context);
                }
            }
        }
        self.line.slots.retain(|_, Slot { caller, sent }| match (*sent, &caller.node) {
            (None, _) => true,
            (Some(sent), None) => context.now < sent + self.rules.poll_interval,
            (Some(sent), Some((uuid, _))) => {
                self.fleet.seen(uuid, context.now).filter(|seen| seen.asked > sent).is_none_or(
                    |seen| {
                        let is_busy = seen.node.is_some_and(|node| {
                            node.takes_worker()
                                || node.reservation.is_some()
                                || caller.kind == "provision" && node.provision_state.is_waiting()
                        });
                        is_busy && !seen.trouble.is_some_and(Trouble::is_stuck)
                    },
                )
            }
        });
    }
}
