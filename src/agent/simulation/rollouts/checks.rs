//! What rollouts promise, judged by the world's own record of drains, rebuilds and boots.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::site::{self, HookRun};
use crate::agent::simulation::host::{Host, LATENCY};
use crate::agent::simulation::wire::{Call, World};
use crate::api::{Answer, NodeRequest, NodeResult, Reply, Request, Work};
use crate::config::Hook;
use crate::model::order::Payload;
use crate::model::outcome::Outcome;
use crate::model::rollout::Options;
use crate::model::window;
use crate::time::Time;

/// The oldest that a reading can be when a step that rests on it runs.
const STALENESS: Duration = Duration::from_secs(10);
/// The same for the nodes that only a sweep reads.
const SWEEP: Duration = Duration::from_secs(35);

/// What the operator has asked of one batch.
#[derive(Clone, Default)]
pub struct Asked {
    pub options: Options,
    pub payload: Payload,
    pub undoes: Option<u64>,
}

pub enum Command {
    Submit(Work, Box<Asked>),
    /// A pause or a cancel.
    Halt(u64),
    Cancel(String),
    Other,
}

#[derive(Default)]
struct Rollout {
    asked: Asked,
    halted: Option<Time>,
    /// How often each node has been asked for, and the calls that were sent for it.
    requests: BTreeMap<String, usize>,
    calls: BTreeMap<String, Vec<usize>>,
    /// What each node had last been seen to run when the rollout first drained it.
    worked: BTreeMap<String, Option<String>>,
    /// The nodes that it has drained, and that have neither failed nor been cancelled or given back unchanged.
    at_risk: BTreeSet<String>,
    first_success: Option<Time>,
}

#[derive(Default)]
struct Machine {
    /// The batch whose `before` hook ran last, and whether it has passed.
    drained_by: Option<(u64, bool)>,
    drained_at: Time,
    was_drained_before: bool,
    /// Its last `after` hook has failed, so the agent has to take it for drained even if it is not.
    has_failed_return: bool,
    /// The batch whose operation was sent last, with that call, if the node has been drained since.
    changed_by: Option<(u64, usize)>,
    /// The last image that a check has seen up. `None` if others have had a hand in it.
    worked: Option<String>,
    meddled: Option<Time>,
    /// Since when Ironic shows it down, and when its system was last silent.
    down_since: Option<Time>,
    silent_at: Time,
}

#[derive(Default)]
pub struct Checks {
    /// Whether the wire is sound, so that no reading hides anything.
    sees_all: bool,
    commands: Vec<(Command, Receiver<Answer>)>,
    rollouts: BTreeMap<u64, Rollout>,
    machines: BTreeMap<String, Machine>,
}

impl Asked {
    fn sees_boot(&self) -> bool {
        self.options.ready.is_some() || self.options.hooks.as_deref() == Some("checked")
    }
}

fn is_down(world: &World, node: &str) -> bool {
    let node = site::machine(world, node);
    node.state != "active" || node.is("maintenance") || node.power != Some("power on")
}

impl Checks {
    pub fn new(nodes: &[String], sees_all: bool) -> Self {
        let machine = || Machine { worked: Some(super::FIRST_IMAGE.into()), ..Machine::default() };
        Self {
            sees_all,
            machines: nodes.iter().map(|node| (node.clone(), machine())).collect(),
            ..Self::default()
        }
    }

    pub fn expect(&mut self, command: Command, answer: Receiver<Answer>) {
        // From now on its nodes may start again.
        if let Command::Submit(Work::Resume(id), _) = &command {
            self.rollouts.entry(*id).or_default().halted = None;
        }
        self.commands.push((command, answer));
    }

    pub fn unanswered(&self) -> usize {
        self.commands.len()
    }

    pub fn asked(&self, id: u64) -> Option<Asked> {
        self.rollouts.get(&id).map(|rollout| rollout.asked.clone())
    }

    pub fn newest_batch(&self) -> u64 {
        self.rollouts.keys().last().copied().unwrap_or(1)
    }

    pub fn note_meddling(&mut self, node: &str, now: Time) {
        let machine = self.machines.get_mut(node).unwrap();
        (machine.meddled, machine.worked) = (Some(now), None);
    }

    pub fn take_answers(&mut self, host: &mut Host) {
        for (command, answer) in std::mem::take(&mut self.commands) {
            let reply = match answer.try_recv() {
                Ok(Ok(reply)) => reply,
                Err(error) if error.is_empty() => {
                    self.commands.push((command, answer));
                    continue;
                }
                _ => continue,
            };
            match (command, reply) {
                (Command::Submit(work, asked), Reply::Results(results)) => {
                    let is_busy = results.results.iter().any(|it| it.outcome == Outcome::Busy);
                    assert!(!is_busy, "a rollout is accepted whole: {results:?}");
                    let Some(id) = results.batch.filter(|_| !results.is_continued) else {
                        continue;
                    };
                    let rollout = self.rollouts.entry(id).or_default();
                    (rollout.asked, rollout.halted) = (*asked, None);
                    // A canary that has been handed back may pass its checks with no further hook.
                    let is_back = |it: &NodeResult| {
                        it.is_check_only
                            && it
                                .uuid
                                .as_ref()
                                .is_some_and(|node| !host.world().site.drained.contains(node))
                    };
                    if results.results.iter().any(is_back) {
                        rollout.first_success.get_or_insert(host.now());
                    }
                    for result in results
                        .results
                        .into_iter()
                        .filter(|it| it.outcome.is_pending() && !it.is_check_only)
                    {
                        *rollout.requests.entry(result.uuid.unwrap()).or_default() += 1;
                    }
                    if let Work::Undo(undone) = work {
                        self.rollouts.get_mut(&undone).unwrap().halted = Some(host.now());
                    }
                }
                (Command::Halt(id), Reply::Batch(batch))
                    if batch.paused.is_some() || batch.stopped.is_some() =>
                {
                    self.rollouts.get_mut(&id).unwrap().halted.get_or_insert(host.now());
                }
                (Command::Cancel(node), _) => {
                    self.rollouts.values_mut().for_each(|it| _ = it.at_risk.remove(&node))
                }
                _ => {}
            }
        }
    }

    pub fn follow_world(&mut self, host: &Host) {
        let world = &*host.world();
        for (node, machine) in &mut self.machines {
            machine.down_since =
                is_down(world, node).then(|| machine.down_since.unwrap_or(world.now));
            if site::running_image(world, node).is_none() {
                machine.silent_at = world.now;
            }
        }
    }

    pub fn judge_call(&mut self, host: &Host, call: &Call) {
        let Some((node, _)) = call.path["/baremetal/v1/nodes/".len()..].split_once("/states/")
        else {
            return;
        };
        let (machine, world) = (self.machines.get_mut(node).unwrap(), &*host.world());
        let Some((id, true)) = machine.drained_by.filter(|_| world.site.drained.contains(node))
        else {
            panic!("no operation is sent before its drain has passed: {call:?}");
        };
        let rollout = self.rollouts.get_mut(&id).unwrap();
        assert!(
            rollout.halted.is_none_or(|at| call.at - at <= LATENCY),
            "a stop stops: batch {id}, {call:?}"
        );
        let calls = rollout.calls.entry(node.into()).or_default();
        calls.push(call.number);
        let granted = calls.iter().filter(|call| world.calls[**call].granted.is_some()).count();
        assert!(
            granted <= rollout.requests.get(node).copied().unwrap_or(0),
            "once for each request: batch {id}, {call:?}"
        );
        machine.changed_by = Some((id, call.number));
        if !rollout.asked.sees_boot() {
            machine.worked = None;
        }
        let Some(undone) = rollout.asked.undoes else { return };
        let image = site::machine(world, node).fields["instance_info"]["image_source"].as_str();
        let worked = self.rollouts[&undone].worked.get(node).and_then(Option::as_deref);
        let is_plain = self.sees_all
            && machine.meddled.is_none()
            && self.rollouts[&undone].asked.undoes.is_none();
        assert!(
            !is_plain || worked.is_none() || image == worked,
            "undo restores what last worked: batch {id} gives {node} {image:?}, not {worked:?}"
        );
    }

    pub fn judge_hook(&mut self, host: &Host, run: &HookRun) {
        let world = &*host.world();
        match run.hook {
            Hook::Before if run.is_deferred => {}
            Hook::Before => self.judge_drain(host, world, run),
            Hook::After => self.judge_return(world, run),
            Hook::Check => {}
            Hook::OnFailure => {
                let was_silent = run.at - self.machines[&run.node].silent_at < 6 * STALENESS;
                let is_timeout = run.reason.contains("not ready within")
                    || run.reason.contains("check hook failed");
                assert!(
                    !is_timeout
                        || was_silent
                        || host.started > self.machines[&run.node].silent_at
                        || !self.sees_all,
                    "no deadline runs while the agent withholds the work: {run:?}"
                );
                self.rollouts.get_mut(&run.batch).unwrap().at_risk.remove(&run.node);
            }
        }
    }

    fn judge_drain(&mut self, host: &Host, world: &World, run: &HookRun) {
        // A restart cannot tell a clock that was set forward from time that has passed.
        let (ahead, behind) = (host.ahead, host.behind);
        let Rollout {
            asked: Asked { options, .. }, halted, at_risk, first_success, requests, ..
        } = &self.rollouts[&run.batch];
        assert!(
            requests.contains_key(&run.node) || world.site.drained.contains(&run.node),
            "only selected nodes: {run:?}"
        );
        assert!(halted.is_none_or(|at| run.at - at <= LATENCY), "a stop stops: {run:?}");
        // Windows go by the host's clock, whether that is right or not.
        let clock = Time::default() + (run.at + ahead - Time::default() - behind);
        let opening = window::next_start(&options.windows, clock, Duration::ZERO).unwrap();
        // A node that has started is finished, even if a restart then finds the clock set back.
        let has_just_restarted = !behind.is_zero() && run.at - host.started < STALENESS;
        assert!(
            opening <= clock + LATENCY || has_just_restarted,
            "--window: {run:?} before {opening}"
        );

        let machine = &self.machines[&run.node];
        let others = || self.machines.iter().filter(|(node, _)| **node != run.node);
        // A node that was drained before its turn stays so if it is skipped, and is then no longer this rollout's.
        let is_tried = |node: &str, it: &Machine| {
            let mut calls = self.rollouts[&run.batch].calls.get(node).into_iter().flatten();
            !it.was_drained_before || calls.any(|call| world.calls[*call].at >= it.drained_at)
        };
        let rack = |node: &str| &site::machine(world, node).fields["extra"]["rack"];
        let was_serving = !run.was_drained
            && !machine.has_failed_return
            && run.at - machine.silent_at > SWEEP
            && machine.meddled.is_none();
        if was_serving {
            let is_seen_down = |it: &Machine| {
                self.sees_all && it.down_since.is_some_and(|since| run.at - since > SWEEP)
            };
            let is_drained = |node: &String, it: &Machine| {
                world.site.drained.contains(node) && run.at - it.drained_at > LATENCY
            };
            let neighbour = others().find(|(node, it)| {
                rack(node) == rack(&run.node) && (is_drained(node, it) || is_seen_down(it))
            });
            assert!(
                options.per.is_empty() || neighbour.is_none(),
                "--per: {run:?} beside {:?}",
                neighbour.unwrap().0
            );
            // A person who takes a node over lets the rollout go on without it.
            let is_own = |it: &Machine| {
                it.drained_by.is_some_and(|(id, _)| id == run.batch) && it.meddled.is_none()
            };
            let own = others().filter(|(node, it)| {
                at_risk.contains(*node) && is_drained(node, it) && is_own(it) && is_tried(node, it)
            });
            assert!(Some(own.count()) < options.parallel, "--parallel: {run:?} beside {at_risk:?}");
        }
        let has_soaked =
            first_success.is_some_and(|at| run.at - at + ahead >= options.soak.unwrap_or_default());
        // An undo does not wait for a boot that it cannot see.
        let asked = &self.rollouts[&run.batch].asked;
        let has_soaked =
            has_soaked || asked.undoes.is_some() && !asked.sees_boot() && options.soak.is_none();
        let canary = others().find(|(node, it)| {
            at_risk.contains(*node) && it.meddled.is_none() && is_tried(node, it)
        });
        assert!(
            options.canary != Some(1) || has_soaked || canary.is_none(),
            "--canary: {run:?} beside {at_risk:?}"
        );

        let (rollout, machine) =
            (self.rollouts.get_mut(&run.batch).unwrap(), self.machines.get_mut(&run.node).unwrap());
        rollout.at_risk.insert(run.node.clone());
        if !rollout.calls.contains_key(&run.node) {
            rollout.worked.insert(run.node.clone(), machine.worked.clone());
        }
        machine.was_drained_before = run.was_drained;
        (machine.drained_by, machine.drained_at) = (Some((run.batch, run.has_passed)), run.at);
    }

    fn judge_return(&mut self, world: &World, run: &HookRun) {
        let machine = self.machines.get_mut(&run.node).unwrap();
        machine.has_failed_return = !run.has_passed;
        let is_known_down =
            self.sees_all && machine.down_since.is_some_and(|since| run.at - since > STALENESS);
        assert!(!is_known_down, "only a node that is fit to serve is handed back: {run:?}");
        let granted =
            machine.changed_by.and_then(|(id, call)| Some((id, world.calls[call].granted?)));
        let image = site::running_image(world, &run.node);
        if let Some((id, at)) = granted.filter(|(id, _)| self.rollouts[id].asked.sees_boot()) {
            let is_ours = machine.meddled.is_none_or(|meddled| meddled + STALENESS < at);
            assert!(
                image.is_some() || !is_ours,
                "only a node that has booted is handed back: {run:?}, changed by {id}"
            );
            machine.worked = image.filter(|_| is_ours && run.has_passed).map(String::from);
        }
        if !run.has_passed {
            return;
        }
        let rollout = self.rollouts.get_mut(&run.batch).unwrap();
        // Another client's rebuild, just after a call of ours was lost, looks like ours.
        let may_be_ours = !run.was_drained || machine.meddled.is_some();
        match machine.changed_by.take() {
            _ if granted.is_some() || rollout.calls.contains_key(&run.node) && may_be_ours => {
                rollout.first_success.get_or_insert(run.at);
            }
            _ => _ = rollout.at_risk.remove(&run.node),
        }
    }

    /// Each drained node is being worked on, or needs attention by name.
    pub fn check_attention(&self, host: &mut Host) {
        let (status, now) = (host.agent().status(), host.now());
        let is_idle = super::pending(host) == 0;
        let world = &*host.world();
        for node in &world.site.drained {
            let (machine, name) =
                (&self.machines[node], &site::machine(world, node).fields["name"]);
            let is_settled = now - machine.silent_at.max(machine.drained_at) > 3 * SWEEP;
            let is_named = status.attention.iter().any(|finding| finding.subject == *name);
            assert!(!is_idle || !is_settled || is_named, "{name} is left drained, and {status:#?}");
        }
    }

    /// A report has each node that was asked for, with each attempt, and calls no rebuilt node unchanged.
    pub fn check_reports(&self, host: &mut Host) {
        for (&id, rollout) in &self.rollouts {
            let asked = Request::Node(NodeRequest::Batch { id, from: 0, pending: true });
            let Reply::Batch(batch) = host.ask_now(asked) else { unreachable!() };
            for node in rollout.requests.keys() {
                let result = batch.results.iter().find(|result| result.uuid.as_ref() == Some(node));
                let result = result.unwrap_or_else(|| panic!("{node} has no result: {batch:#?}"));
                let calls = rollout.calls.get(node).into_iter().flatten();
                let granted =
                    calls.filter(|call| host.world().calls[**call].granted.is_some()).count();
                assert!(
                    granted <= 1 + result.earlier.len(),
                    "a report keeps every attempt: batch {id}, {result:?}"
                );
                let is_disturbed = self.machines[node].meddled.is_some();
                assert!(
                    granted == 0 || result.changed || is_disturbed,
                    "good news is true: batch {id}, {result:?}"
                );
                assert!(
                    granted > 0
                        || result.outcome != Outcome::Succeeded
                        || is_disturbed
                        || !self.sees_all,
                    "good news is true: batch {id}, {result:?}"
                );
            }
        }
    }
}
