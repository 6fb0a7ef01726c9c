//! The promises about nodes, as Ironic and the operator can see them kept or broken.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::{CAP, COOLDOWN, MAX_REPAIRS, WAIT_TIMEOUT, image_source, truth};
use crate::agent::simulation::host::{Host, LATENCY};
use crate::agent::simulation::wire::{Call, Rate, World};
use crate::api::{Answer, NodeRequest, Reply, Request};
use crate::bounds::pool::take_refusals;
use crate::limits::PRIORITY_SHARE;
use crate::model::Verb;
use crate::model::outcome::Outcome;
use crate::nodes::Batch;
use crate::nodes::rules::job::{Job, Phase, Prepare};
use crate::store::{Kind, numbered};
use crate::time::Time;

/// The oldest that a reading can be when a call that rests on it arrives.
const STALENESS: Duration = Duration::from_secs(10);

/// What has been asked and done so far.
#[derive(Default)]
pub struct Checks {
    pub may_repair: bool,
    /// Whether the wire has been sound from the start, so that no reading has hidden anything.
    pub sees_all: bool,
    /// By UUID.
    pub nodes: BTreeMap<String, Track>,
    /// With the image that the request names, if any.
    pub submitted: Vec<(Receiver<Answer>, Option<u8>)>,
    /// The batch and node of each request that the operator was told is accepted.
    pub accepted: Vec<(u64, String)>,
    /// When the operator was told that a job is cancelled, by its id.
    pub stops: BTreeMap<u64, Time>,
    /// The answers to cancels that have not come yet, each with its job.
    pub cancels: Vec<(Receiver<Answer>, u64)>,
    /// The batches that have joined another's job.
    pub joiners: BTreeSet<u64>,
    /// Every job that has been seen, by its id.
    pub jobs: BTreeMap<u64, Life>,
}

#[derive(Default)]
pub struct Track {
    /// When another client last moved it, and whether through the gate.
    pub other: Option<(Time, bool)>,
    /// Whether that was a tear-down.
    pub other_tore_down: bool,
    /// When it was last seen in a wait that had lasted too long.
    overdue: Option<Time>,
    pub changed_hands: Option<Time>,
    pub off_limits_since: Option<Time>,
    pub repairs: Rate,
}

pub struct Life {
    pub node: String,
    pub verb: Verb,
    pub batches: Vec<u64>,
    pub seen: Time,
    pub ended: Option<Time>,
    /// Whether its node was in a failed state then.
    left_failed: bool,
    /// Its verbs, as places in [`World::calls`].
    pub calls: Vec<usize>,
}

impl Life {
    /// When Ironic granted its verbs.
    fn grants<'a>(&'a self, world: &'a World) -> impl Iterator<Item = Time> + 'a {
        self.calls.iter().filter_map(|call| world.calls[*call].granted)
    }
}

impl Checks {
    /// Notes what has been accepted and what has ended. A job that nobody asked for is a repair.
    pub fn follow_jobs(&mut self, host: &mut Host) {
        self.cancels.retain(|(answer, job)| match answer.try_recv() {
            Ok(Ok(Reply::Results(it))) if it.results[0].outcome != Outcome::Refused => {
                self.stops.entry(*job).or_insert(host.now());
                false
            }
            other => other.is_err_and(|error| error.is_empty()),
        });
        let mut busy = 0;
        let host_now = host.now();
        self.submitted.retain(|(answer, image)| match answer.try_recv() {
            Ok(Ok(Reply::Results(it))) => {
                busy += it.results.iter().filter(|result| result.outcome == Outcome::Busy).count();
                for result in it.results.iter().filter(|result| result.outcome == Outcome::Already)
                {
                    let Some(node) = &result.uuid else { continue };
                    let is_settled = |node: &mut crate::sim::Node| {
                        node.moved.is_none_or(|at| host_now - at > STALENESS)
                    };
                    if let Some(image) = image
                        .filter(|_| self.sees_all && truth(host, node, is_settled) == Some(true))
                    {
                        assert_eq!(
                            truth(host, node, |node| node.image_on_disk.clone()),
                            Some(image_source(image).into()),
                            "good news is true: {result:?}"
                        );
                    }
                }
                // A resume may end a node that had failed without running it again.
                for result in it
                    .results
                    .iter()
                    .filter(|result| !result.outcome.is_pending() && !it.is_continued)
                {
                    let ended = result.uuid.as_ref().unwrap_or(&result.node);
                    self.accepted.retain(|(batch, node)| Some(*batch) != it.batch || node != ended);
                }
                let taken = it.results.into_iter().filter(|result| result.outcome.is_pending());
                self.accepted.extend(taken.map(|result| (it.batch.unwrap(), result.uuid.unwrap())));
                false
            }
            other => other.is_err_and(|error| error.is_empty()),
        });
        let (now, credited) = (host.now(), host.credited());
        assert!(busy <= take_refusals(), "refused means unchanged: only `try_send` says busy");
        let jobs = host.agent().nodes.as_mut().unwrap().audit();
        for job @ Job { id, node, verb, .. } in jobs.values() {
            let batches = Vec::from_iter(job.batches());
            // After a crash, the id of a rollout's job that had not been committed is given out again.
            if self
                .jobs
                .get(id)
                .is_some_and(|life| life.node != *node || life.batches[0] != job.batch)
            {
                assert!(self.jobs.remove(id).unwrap().calls.is_empty(), "intent is stored first");
            }
            let life = self.jobs.entry(*id).or_insert_with(|| {
                if !self.accepted.contains(&(batches[0], node.clone())) {
                    assert!(self.may_repair, "refused means unchanged, and no harm unasked");
                    let repairs = &mut self.nodes.get_mut(node).unwrap().repairs;
                    assert!(repairs.admits(credited, MAX_REPAIRS, COOLDOWN), "no endless loop");
                }
                let (batches, ended, left_failed, calls) = Default::default();
                Life {
                    node: node.clone(),
                    verb: *verb,
                    batches,
                    seen: now,
                    ended,
                    left_failed,
                    calls,
                }
            });
            life.batches.clone_from(&batches);
            self.joiners.extend(&batches[1..]);
            // A crash takes back an end that had not been committed.
            life.ended = None;
        }
        let ids: Vec<u64> = jobs.keys().copied().collect();
        for (_, life) in self.jobs.iter_mut().filter(|(id, _)| !ids.contains(id)) {
            if life.ended.is_none() {
                life.ended = Some(now);
                life.left_failed =
                    truth(host, &life.node, |node| node.state.ends_with("failed")) == Some(true);
            }
        }
    }

    pub fn judge_call(&mut self, host: &mut Host, node: &str, call: &Call) {
        // A node has a second job while that breaks off the wait of the first.
        let mut current =
            self.jobs.iter_mut().filter(|(_, it)| it.node == node && it.ended.is_none());
        let (id, life) = current.next_back().expect("no harm unasked: a call without a job");
        let stored: Job = host.agent().store().get(Kind::Job, &numbered(*id)).unwrap().unwrap();
        assert_eq!(stored.phase, Phase::Sending, "accepted means finished: intent is stored first");
        assert!(
            !host.is_paused() || stored.verb == Verb::Abort,
            "no harm unasked: {call:?} in a pause"
        );
        if stored.prepare == Some(Prepare::Restore) {
            return;
        }
        let is_stopped = self.stops.get(id).is_some_and(|at| call.at - *at > LATENCY);
        let is_expired = host.clock() - stored.expires > LATENCY;
        assert!(!is_stopped && !is_expired, "a stop stops: {call:?} for {stored:?}");
        let changed_hands = self.nodes[node].changed_hands;
        let has_lapsed = changed_hands.is_some_and(|at| at > life.seen && call.at - at > STALENESS);
        assert!(
            !has_lapsed || life.verb != stored.verb,
            "a request is for the machine as it was: {call:?}"
        );
        let is_off_limits =
            self.nodes[node].off_limits_since.is_some_and(|since| call.at - since > STALENESS);
        assert!(!is_off_limits || stored.verb == Verb::PowerOn, "no harm unasked: {call:?}");
        if stored.prepare.is_some() {
            return;
        }
        let world = host.world();
        let is_repeat = |earlier: &Call| earlier.granted.is_some() && earlier.body == call.body;
        let runs_twice =
            call.granted.is_some() && life.calls.iter().any(|it| is_repeat(&world.calls[*it]));
        // A power change that a restart of the conductor undid is read back as not done.
        let is_harmless = matches!(stored.verb, Verb::PowerOn | Verb::PowerOff);
        assert!(!runs_twice || is_harmless, "accepted means finished, once: {call:?}");
        life.calls.push(call.number);

        if self.sees_all && stored.verb != Verb::Abort {
            let nodes = &world.sim.conductor.nodes;
            let conductor = nodes.values().find(|it| it.uuid == node).map(|it| it.host);
            let others = nodes.values().filter(|it| {
                let is_settled = it.moved.is_some_and(|moved| call.at - moved > STALENESS);
                it.uuid != node && Some(it.host) == conductor && it.locked && is_settled
            });
            let is_flood = call.granted.is_some() && others.count() >= CAP;
            assert!(!is_flood, "we never flood the conductor: {call:?} beside other clients");
        }
    }

    /// Our own operations count from send to end, waits included, until they are given up as stuck.
    /// Only power changes and the gate's tear-downs may exceed the cap, and each only by their share.
    pub fn check_load(&mut self, host: &Host, conductor: usize) {
        let now = host.now();
        for (node, track) in &mut self.nodes {
            let is_overdue = |node: &mut crate::sim::Node| {
                node.state.contains("wait") && node.moved.is_some_and(|at| now - at >= WAIT_TIMEOUT)
            };
            if truth(host, node, is_overdue) == Some(true) {
                track.overdue = Some(now);
            }
        }
        let (mut ordinary, mut priority) = (Vec::new(), Vec::new());
        for (node, track) in &self.nodes {
            let is_busy = |node: &mut crate::sim::Node| {
                node.host == conductor && (node.locked || node.state.contains("wait"))
            };
            if truth(host, node, is_busy) != Some(true) {
                continue;
            }
            // A power change that has ended does not make another's wait ours.
            let is_powering = truth(host, node, |node| node.target_power.is_some()) == Some(true);
            let counts =
                |life: &&Life| life.node == *node && (is_powering || !life.verb.is_power());
            let lives: Vec<_> = self.jobs.values().filter(counts).collect();
            let granted: Vec<_> =
                lives.iter().map(|life| life.grants(&host.world()).max()).collect();
            // It may wake up again, and no client can prevent that.
            let began = granted.iter().copied().max().flatten().max(track.other.map(|(at, _)| at));
            if track.overdue >= began {
                continue;
            }
            match track.other {
                Some((at, gated)) if granted.iter().all(|grant| *grant <= Some(at)) => {
                    if !gated || at <= host.started {
                        continue;
                    }
                    if !track.other_tore_down {
                        ordinary.push(node);
                    } else {
                        priority.push(node);
                    }
                }
                _ if granted.iter().all(Option::is_none) => {}
                // An abort has a cap of its own.
                _ if lives.iter().zip(&granted).max_by_key(|(_, at)| **at).unwrap().0.verb
                    == Verb::Abort => {}
                _ if is_powering => priority.push(node),
                _ => ordinary.push(node),
            }
        }
        assert!(
            ordinary.len() <= CAP && ordinary.len() + priority.len() <= CAP + 2 * PRIORITY_SHARE,
            "we never flood the conductor: {ordinary:?}, and with priority {priority:?}"
        );
        // Power changes come in by free slots or by the share, and neither allows more than this.
        let powering =
            |node: &&&String| truth(host, node, |node| node.target_power.is_some()) == Some(true);
        let power_changes = priority.iter().filter(powering).count();
        assert!(
            power_changes <= CAP.max(PRIORITY_SHARE),
            "we never flood the conductor: {priority:?}"
        );
    }

    /// No batch has more of its own nodes under way than its limits allow.
    pub fn check_limits(&self, host: &mut Host) {
        let lane = host.agent().nodes.as_mut().unwrap();
        let started: Vec<Job> =
            lane.audit().values().filter(|job| job.phase != Phase::Queued).cloned().collect();
        let batches: Vec<Batch> = lane.batches().cloned().collect();
        for batch in batches {
            let nodes: Vec<&String> =
                started.iter().filter(|job| job.batch == batch.id).map(|job| &job.node).collect();
            // A job that a batch has joined follows the limits of the batch that it began in.
            if nodes.is_empty() || self.joiners.contains(&batch.id) {
                continue;
            }
            let at_risk =
                nodes.len() + if batch.limits.is_none() { batch.failures as usize } else { 0 };
            assert!(
                batch.max_failures.is_none_or(|most| at_risk <= most as usize + batch.succeeded),
                "--max-failures: {batch:?} {nodes:?}"
            );
            let Some(limits) = batch.limits.clone().map(|limits| limits.options) else { continue };
            let canary = limits.canary.unwrap_or(0);
            assert!(
                batch.succeeded >= canary || at_risk + batch.succeeded <= canary,
                "--canary: {batch:?} {nodes:?}"
            );
            assert!(
                limits.parallel.is_none_or(|most| nodes.len() <= most),
                "--parallel: {batch:?} {nodes:?}"
            );
            let racks = |nodes: &[&String]| -> Vec<String> {
                nodes
                    .iter()
                    .filter_map(|node| {
                        truth(host, node, |node| node.fields["extra"]["rack"].to_string())
                    })
                    .collect()
            };
            let distinct = racks(&nodes).into_iter().collect::<BTreeSet<_>>().len();
            assert!(
                limits.per.is_empty() || distinct == racks(&nodes).len(),
                "--per: {batch:?} {nodes:?}"
            );
            assert!(limits.by.is_none() || distinct <= 1, "--by: {batch:?} {nodes:?}");
        }
    }

    /// Whether Ironic granted a later abort or undeploy of ours before the job ended. A wait that fails
    /// by itself just as an abort is sent cannot be told from that.
    fn was_broken_off(&self, life: &Life, host: &Host) -> bool {
        let mut later =
            self.jobs.values().filter(|other| other.node == life.node && other.seen > life.seen);
        later.any(|other| {
            let is_granted = other.grants(&host.world()).any(|at| Some(at) <= life.ended);
            match other.verb {
                Verb::Abort => is_granted || life.left_failed && !other.calls.is_empty(),
                Verb::Undeploy => is_granted,
                _ => false,
            }
        })
    }

    /// Each accepted request has one outcome, and that is what really happened.
    pub fn check_outcomes(&mut self, host: &mut Host) {
        for (id, node) in std::mem::take(&mut self.accepted) {
            let asked = Request::Node(NodeRequest::Batch { id, from: 0, pending: true });
            let Reply::Batch(mut batch) = host.ask_now(asked) else { unreachable!() };
            batch.results.retain(|result| result.uuid.as_ref() == Some(&node));
            let [result] = &batch.results[..] else {
                panic!("accepted means finished: {node} in {batch:#?}")
            };
            let life = self.jobs.values().rfind(|it| it.node == node && it.batches.contains(&id));
            let ran = life.is_some_and(|life| life.grants(&host.world()).next().is_some());
            let other = self.nodes[&node].other.map(|(at, _)| at);
            let was_disturbed =
                life.is_some_and(|life| other.is_some_and(|at| at + STALENESS > life.seen));
            let is_true = match result.outcome {
                // A wait can end by itself, and a node can be in the power state already.
                Outcome::Succeeded => {
                    ran || was_disturbed
                        || life.is_some_and(|it| it.verb == Verb::Abort || it.verb.is_power())
                }
                Outcome::Cancelled if ran => {
                    was_disturbed || life.is_some_and(|life| self.was_broken_off(life, host))
                }
                Outcome::Skipped | Outcome::Cancelled | Outcome::Expired => !ran,
                Outcome::Failed if result.reason.contains("was deleted") => {
                    truth(host, &node, |_| ()).is_none()
                }
                Outcome::Failed => !(ran && result.reason.contains("unchanged")),
                outcome => outcome == Outcome::Unknown,
            };
            assert!(
                is_true,
                "accepted means finished: ran is {ran}, and batch {id} says {result:?}"
            );
        }
    }
}
