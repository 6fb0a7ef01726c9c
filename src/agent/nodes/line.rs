//! The gate's callers: their line, and the slots that they hold. None of it is stored, since a
//! caller does not outlive the agent.

use std::collections::{BTreeMap, BTreeSet};

use crossbeam_channel::Sender;

use super::Nodes;
use super::fleet::Fleet;
use crate::agent::turn::Turn;
use crate::api::GateStatus;
use crate::call::{CallResult, Fault};
use crate::node::Verb;
use crate::node::load::Load;
use crate::node::ring::Desk;
use crate::node::watchdog::Trouble;
use crate::pool::{Full, Queue};
use crate::time::Time;

pub struct Caller {
    pub ticket: u64,
    pub kind: &'static str,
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
}

struct Slot {
    caller: Caller,
    /// When Ironic had the request, or may have had.
    sent: Option<Time>,
}

pub struct Line {
    size: usize,
    waiting: Queue<Caller>,
    slots: BTreeMap<u64, Slot>,
    /// Who goes first when the gate and the jobs hold equal shares.
    pub goes_first: bool,
}

impl Line {
    /// A size of zero stands for no gate.
    pub fn new(size: usize) -> Self {
        Self { size, waiting: Queue::new(size), slots: BTreeMap::new(), goes_first: false }
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len()
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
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
            waiting: self.waiting.len(),
            in_flight: self.in_flight(),
        })
    }

    pub fn count(&self, fleet: &Fleet, load: &mut Load) {
        for Slot { caller, sent } in self.slots.values() {
            let tally = load.at(&caller.desk(fleet));
            tally.gated += 1;
            tally.gate_calls += usize::from(sent.is_none());
        }
    }

    /// Shows each caller that waits, oldest first.
    pub fn visit(&mut self, mut look: impl FnMut(&Caller)) {
        self.waiting.retain(|caller| {
            look(caller);
            true
        });
    }

    /// Gives these callers a slot. The others keep their order.
    pub fn grant(&mut self, tickets: &BTreeSet<u64>) {
        if !tickets.is_empty() {
            let callers = std::iter::from_fn(|| self.waiting.take());
            let (granted, rest): (Vec<_>, _) = callers.partition(|it| tickets.contains(&it.ticket));
            self.waiting = Queue::holding(self.size, rest);
            granted.into_iter().for_each(|caller| self.seat(caller));
        }
    }

    fn seat(&mut self, caller: Caller) {
        let _ = caller.verdict.try_send(());
        self.slots.insert(caller.ticket, Slot { caller, sent: None });
    }
}

impl Caller {
    pub(super) fn desk(&self, fleet: &Fleet) -> Desk {
        let only = || fleet.ring.local(None).filter(|it| it.alive).map(|it| it.hostname.clone());
        self.node.as_ref().and_then(|(uuid, _)| fleet.desk(uuid)).or_else(only)
    }

    fn note(&self, result: &CallResult, outcome: &str, turn: &mut Turn) {
        let (id, name) =
            self.node.as_ref().map_or((None, "gate"), |(uuid, name)| (Some(uuid.as_str()), name));
        let answer = result.as_ref().map_or_else(Fault::to_string, |_| "accepted".into());
        turn.note(
            name,
            id,
            &self.address,
            "gated",
            &format!("{}: {answer}", self.kind),
            crate::call::request_id(result),
        );
        turn.count("gate_requests_total", format!("kind=\"{}\",outcome=\"{outcome}\"", self.kind));
    }

    fn refuse(self, why: &str, turn: &mut Turn) {
        self.note(&Err(Fault::NotSent(format!("refused, as {why}"))), "refused", turn);
    }
}

impl Nodes {
    pub fn open_gate(&mut self, line: usize) {
        self.line = Line::new(line);
    }

    pub fn gate_event(&mut self, event: GateEvent, turn: &mut Turn) {
        match event {
            GateEvent::Arrived(caller) if self.breaks_off_a_wait(&caller) && !turn.stopping => {
                self.line.seat(caller)
            }
            GateEvent::Arrived(caller) => {
                if let Err(Full(caller)) = self.line.waiting.offer(caller) {
                    turn.count("refusals_total", "lane=\"gate\"".into());
                    caller.refuse("the line is full", turn);
                }
            }
            GateEvent::Ended { ticket, result } => match self.line.slots.remove(&ticket) {
                Some(slot) => self.gated_call_ended(slot.caller, &result, turn),
                None => {
                    let left = self.line.waiting.take_last(|caller| caller.ticket == ticket);
                    left.inspect(|caller| caller.note(&result, "left", turn));
                }
            },
        }
    }

    /// Nova cancels a deploy with an undeploy. If waiting deploys fill the cap, that request must not
    /// wait for the slot that it would free, so it shares the one that its node has.
    fn breaks_off_a_wait(&self, caller: &Caller) -> bool {
        caller.node.as_ref().filter(|_| caller.kind == "provision").is_some_and(|(uuid, _)| {
            let slots = self.line.nodes().filter(|it| *it == uuid).count()
                + usize::from(
                    self.job_of(uuid).is_some_and(|job| job.is_out() && job.verb != Verb::Abort),
                );
            slots == 1
                && self
                    .fleet
                    .find(uuid)
                    .is_some_and(|known| known.node.provision_state.is_waiting())
        })
    }

    fn gated_call_ended(&mut self, caller: Caller, result: &CallResult, turn: &mut Turn) {
        caller.note(result, if result.is_ok() { "accepted" } else { "failed" }, turn);
        if let Some((uuid, _)) =
            caller.node.as_ref().filter(|_| matches!(caller.kind, "provision" | "power"))
        {
            self.learn_load(uuid, result, true, turn.now);
        }
        if !matches!(result, Err(Fault::NotSent(_) | Fault::Answered { status: ..500 | 503, .. })) {
            // A call with no clear answer may take effect late.
            let sent = if result.is_ok() { turn.now } else { turn.now + self.rules.settle_time };
            self.line.slots.insert(caller.ticket, Slot { caller, sent: Some(sent) });
        }
    }

    /// Frees the slots whose work a reading shows to have ended, and empties the line at a stop.
    pub(super) fn tend_line(&mut self, turn: &mut Turn) {
        while let Some(caller) = turn.stopping.then(|| self.line.waiting.take()).flatten() {
            caller.refuse("the agent is stopping", turn);
        }
        self.line.slots.retain(|_, Slot { caller, sent }| match (*sent, &caller.node) {
            (None, _) => true,
            (Some(sent), None) => turn.now < sent + self.rules.poll_interval,
            (Some(sent), Some((uuid, _))) => {
                self.fleet.seen(uuid, turn.now).filter(|seen| seen.asked > sent).is_none_or(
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
