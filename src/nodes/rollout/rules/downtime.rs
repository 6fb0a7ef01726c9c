//! One machine's time out of service, from the moment a rollout picks it until it serves again.
//!
//! ```text
//! Starting -> AskingBmc -> Draining -> Changing -> Booting -> Checking -> Returning -> Over
//!                                                   ^   ^                     |
//!                                                   |   +------ Soaking <-----+
//!                 any failure -> Reporting -> Failed
//! ```
//!
//! A downtime belongs to the machine. It outlives its row and its batch, and the next rollout takes it
//! over. Each stage is stored before its hook runs, so after a crash a hook may run again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::task::{Task, TaskEnd};
use crate::config::{self, Hook};
use crate::limits;
use crate::model::currency::Versions;
use crate::model::image::ImageChange;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::ready::Probe;
use crate::model::rollout::HookRun;
use crate::model::{Snapshot, State, Verb};
use crate::nodes::rules::job::Seen;
use crate::time::{Time, format_duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Its job waits for a slot, and the node is untouched.
    Starting,
    AskingBmc,
    Draining,
    /// Its job may be sent.
    Changing,
    /// The agent waits for `--ready` to answer or, with no check, for the boot time to pass.
    Booting {
        since: Time,
    },
    Checking,
    /// The `after` hooks run.
    Returning,
    /// The canary serves, and is watched.
    Soaking {
        since: Time,
    },
    /// The `on_failure` hook runs.
    Reporting,
    /// The node waits to be mended.
    Failed,
    Over,
}

/// How one rollout takes a node out of service, and learns that it is fit to serve again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    pub asks_bmc: bool,
    /// The mark has yet to be written.
    pub needs_mark: bool,
    /// The versions that the node has yet to report.
    pub firmware: Option<Versions>,
    /// The name of a `[hooks]` section.
    pub hooks: Option<String>,
    pub probe: Option<Probe>,
    pub probe_timeout: Option<Duration>,
    /// After a soft reboot Ironic is done before the old system has stopped. So the probe has to
    /// fail once before an answer counts.
    pub awaits_silence: bool,
    pub boot_time: Option<Duration>,
    pub soak: Option<Duration>,
}

/// How much of this attempt's result has been reported to the rollout's row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Told {
    /// The row waits for the end.
    Nothing,
    /// The row has ended early with this outcome. A different end is added to its batch.
    Early(Outcome),
    Everything,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub reason: String,
    /// The hook that has failed, if one has.
    pub hook: Option<Hook>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Downtime {
    pub batch: u64,
    pub verb: Verb,
    pub name: String,
    pub image: Option<ImageChange>,
    pub since: Time,
    pub stage: Stage,
    /// The checks of the attempt that last changed the node.
    pub checks: Checks,
    /// The checks of this attempt, until it has changed the node.
    pub planned: Option<Checks>,
    /// The `[hooks]` sections whose `after` hook has yet to pass.
    pub drained_by: Vec<String>,
    /// The node has been changed, and has not passed its checks since.
    pub is_unproven: bool,
    /// The node has passed its checks during this downtime, so its image has worked.
    pub has_passed: bool,
    /// The operation of this attempt has succeeded, whatever the checks have said since.
    pub has_operated: bool,
    /// The node as it was last seen by the job, or when its mending was noticed.
    pub left: Snapshot,
    /// How this attempt ends, as far as that is known.
    pub verdict: Option<Verdict>,
    pub told: Told,
    /// Set by `node cancel`.
    pub is_cancelled: bool,
    /// Why the node is not back in service. It stays set while a failed check is merely tried again.
    pub fault: Option<Fault>,
    /// Since the fault the node has been seen down, or a person has asked for another try.
    pub may_be_mended: bool,
    pub is_bmc_unchecked: bool,
    /// Its `before` hook has said "not now".
    #[serde(default)]
    pub is_deferred: bool,
    /// `batch undo` has an image to go back to.
    pub can_undo: bool,
    /// The last lines of the last hook that wrote any, or of the one that failed.
    pub output: Vec<String>,
}

/// The part of a downtime that is kept only in memory. So after a restart of the agent, each check
/// gets its full time-out again.
#[derive(Clone, Debug, Default)]
pub struct Tries {
    /// The time that this stage's tries have taken, without any wait for the agent itself.
    spent: Duration,
    unclear: u32,
    not_before: Time,
    /// When the last task ended. An older reading may not show the node as it is.
    pub last_end: Time,
    last_error: Option<String>,
    was_silent: bool,
    /// The stage whose task is running, and when that began.
    pub running: Option<(Stage, Time)>,
    /// The last sweep did not list the node.
    pub is_unlisted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    Wait,
    WaitUntil(Time),
    /// Nothing can be decided before a new reading.
    Read,
    /// With its time limit.
    Run(Task, Duration),
    /// The stage has changed, so ask again.
    Moved,
}

/// What the agent knows at one turn.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    /// A fresh reading of the node, if there is one.
    pub seen: Option<Seen<'a>>,
    /// Another job of ours is at work on the node.
    pub has_other_job: bool,
    pub settings: &'a config::Nodes,
    pub now: Time,
}

enum Condition {
    Up,
    /// A power change or a job of ours is under way.
    Changing,
    Down(String),
    /// It has been deleted or undeployed, so there is nothing to hand back.
    Gone(String),
}

impl Downtime {
    /// A new attempt. It inherits the drain and the fault of an `earlier` downtime.
    pub fn new(
        batch: u64,
        verb: Verb,
        name: &str,
        left: Snapshot,
        mut checks: Checks,
        earlier: Option<Self>,
        now: Time,
    ) -> Self {
        let mut new = Self {
            batch,
            verb,
            name: name.into(),
            image: None,
            since: now,
            stage: Stage::Starting,
            checks: Checks::default(),
            planned: None,
            drained_by: Vec::new(),
            is_unproven: false,
            has_passed: false,
            can_undo: false,
            has_operated: false,
            left,
            verdict: None,
            told: Told::Nothing,
            is_cancelled: false,
            fault: None,
            may_be_mended: false,
            is_bmc_unchecked: false,
            is_deferred: false,
            output: Vec::new(),
        };
        match earlier {
            Some(earlier) => {
                checks.hooks = checks.hooks.or(earlier.drained_by.last().cloned());
                // Skip the BMC check for a node that is already out of service: a dead BMC cannot
                // make that worse.
                checks.asks_bmc &= earlier.fault.is_none();
                let can_undo = earlier.can_undo && earlier.batch == batch;
                let Self { since, checks, drained_by, is_unproven, fault, .. } = earlier;
                new = Self { since, checks, drained_by, is_unproven, fault, can_undo, ..new };
            }
            None => new.checks = checks.without_expectations(),
        }
        Self { planned: Some(checks), ..new }
    }

    /// Whether the node counts against the limits. Only a canary in its soak serves meanwhile.
    pub fn is_down(&self) -> bool {
        !matches!(self.stage, Stage::Soaking { .. })
    }

    pub fn is_drained(&self) -> bool {
        !self.drained_by.is_empty()
    }

    pub fn is_awaited(&self) -> bool {
        self.told == Told::Nothing
    }

    pub fn is_failing(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.outcome.is_failure())
    }

    /// Why the node needs a person, if it does.
    pub fn unattended_fault(&self) -> Option<&Fault> {
        self.fault.as_ref().filter(|_| !self.is_awaited())
    }

    /// Whether the agent only looks at the node, so that nothing is lost if it stops.
    pub fn is_watching(&self) -> bool {
        matches!(self.stage, Stage::Booting { .. } | Stage::Checking | Stage::Soaking { .. })
    }

    /// Whether another rollout may take the node now.
    pub fn is_free(&self) -> bool {
        !self.is_awaited() && (self.is_watching() || self.stage == Stage::Failed)
    }

    /// Whether the operation has succeeded, and the node only waits for `boot_time` to pass.
    pub fn is_booting_unseen(&self) -> bool {
        self.has_operated
            && self.checks.boot_time.is_some()
            && matches!(self.stage, Stage::Booting { .. })
    }

    /// Whether this stage is judged by readings of the node.
    pub fn needs_readings(&self) -> bool {
        self.is_watching() || matches!(self.stage, Stage::Returning | Stage::Reporting)
    }

    /// Takes in how the job has ended. `has_run`: Ironic may have changed the node.
    pub fn end_job(&mut self, verdict: Verdict, left: Snapshot, has_run: bool, now: Time) {
        self.left = left;
        if has_run {
            self.checks = self.planned.take().unwrap_or_default();
            self.is_unproven = true;
            self.has_operated = verdict.outcome == Outcome::Succeeded;
            self.fault = None;
        }
        self.verdict = Some(verdict.clone());
        self.stage = match self.stage {
            _ if self.has_operated => Stage::Booting { since: now },
            _ if has_run => return self.fail(verdict.reason, None),
            // The drain may be running, and has to end first.
            Stage::Draining => Stage::Draining,
            Stage::Changing if self.is_failing() => Stage::Reporting,
            _ => self.way_back(now),
        };
    }

    /// The stage that follows an attempt which has not changed the node.
    fn way_back(&self, now: Time) -> Stage {
        match self.fault {
            Some(_) => Stage::Failed,
            None if self.is_unproven => Stage::Booting { since: now },
            None if self.is_drained() => Stage::Returning,
            None => Stage::Over,
        }
    }

    fn fail(&mut self, reason: String, hook: Option<Hook>) {
        // A failed check that is merely tried again has been reported before.
        let is_news = self.fault.is_none() || self.is_awaited();
        if !self.is_failing() {
            self.verdict = Some(Outcome::Failed.because(&reason));
        }
        self.stage = if is_news { Stage::Reporting } else { Stage::Failed };
        if is_news {
            self.fault = Some(Fault { reason, hook });
        }
        self.is_unproven |= hook == Some(Hook::Check);
        self.has_passed &= !self.is_unproven;
        self.may_be_mended = false;
    }

    fn condition(&self, seen: Seen<'_>, has_other_job: bool) -> Condition {
        let Some(node) = seen.node else {
            return match self.verb {
                Verb::Delete if self.has_operated => Condition::Up,
                _ if seen.may_be_hidden => Condition::Down("it is hidden from this login".into()),
                _ => Condition::Gone("it was deleted".into()),
            };
        };
        let (state, has_moved) = (&node.provision_state, self.left.has_moved(node));
        // After a verb such as `power off` or `rescue`, the node is meant to be as the verb left it.
        let is_as_meant = self.has_operated && !self.verb.boots() && !has_moved;
        match node.why_down() {
            _ if has_other_job || node.target_power_state.is_some() => Condition::Changing,
            Some(why) if !is_as_meant => Condition::Down(format!("it is {why}")),
            None if has_moved && *state != State::Active => {
                Condition::Gone(format!("it is {state}"))
            }
            _ => Condition::Up,
        }
    }

    /// Decides the next step of a downtime that has no task running.
    pub fn next(&mut self, tries: &mut Tries, facts: Facts<'_>) -> Next {
        let stage = self.stage;
        let next = self.decide(tries, facts);
        if self.stage == stage {
            return next;
        }
        tries.begin_stage();
        Next::Moved
    }

    fn decide(&mut self, tries: &mut Tries, facts: Facts<'_>) -> Next {
        let Facts { settings, now, .. } = facts;
        let planned = self.planned.clone().unwrap_or_default();
        match self.stage {
            Stage::Starting | Stage::Changing | Stage::Failed | Stage::Over => return Next::Wait,
            _ if now < tries.not_before => return Next::WaitUntil(tries.not_before),
            Stage::AskingBmc if planned.asks_bmc => return Next::Run(Task::AskBmc, Duration::ZERO),
            Stage::AskingBmc => self.stage = Stage::Draining,
            Stage::Draining if self.verdict.is_some() => self.stage = self.way_back(now),
            Stage::Draining if planned.needs_mark => return Next::Run(Task::Mark, Duration::ZERO),
            Stage::Draining => match hook_task(planned.hooks, Hook::Before, settings, tries) {
                Some(task) => return task,
                None => self.note_drain(settings, Stage::Changing),
            },
            Stage::Reporting => {
                let section = self.planned.as_ref().unwrap_or(&self.checks).hooks.clone();
                match hook_task(section, Hook::OnFailure, settings, tries) {
                    Some(task) => return task,
                    None => self.stage = self.way_back(now),
                }
            }
            _ => match facts.seen.filter(|seen| seen.asked > tries.last_end) {
                Some(seen) => return self.judge(seen, tries, facts),
                None => return Next::Read,
            },
        }
        Next::Moved
    }

    /// The stages in which the node has to be up.
    fn judge(&mut self, seen: Seen<'_>, tries: &mut Tries, facts: Facts<'_>) -> Next {
        let Facts { settings, now, .. } = facts;
        let is_soaking = matches!(self.stage, Stage::Soaking { .. });
        let change = seen.node.and_then(|node| self.left.change(node));
        let problem = match (self.condition(seen, facts.has_other_job), change) {
            (Condition::Gone(why), _) => {
                self.leave(&why, true);
                self.stage = Stage::Over;
                return Next::Moved;
            }
            (Condition::Up, None) => None,
            (Condition::Changing, _) if is_soaking => Some("it was restarted".into()),
            (Condition::Changing, _) => {
                // The node has to boot and pass its checks anew.
                self.is_unproven = true;
                self.stage = Stage::Booting { since: seen.asked };
                return Next::Wait;
            }
            (Condition::Down(why), _) | (Condition::Up, Some(why)) => Some(why),
        };
        if let Some(why) = problem {
            self.leave(&why, seen.node.is_some_and(|node| self.left.has_moved(node)));
            return Next::Moved;
        }
        let Checks { hooks, probe, probe_timeout, boot_time, soak, .. } = self.checks.clone();
        match self.stage {
            Stage::Booting { since } => match (probe, since + boot_time.unwrap_or_default()) {
                (Some(probe), _) => {
                    let timeout = probe_timeout.unwrap_or(settings.ready_timeout);
                    return Next::Run(Task::Probe(probe), timeout.min(limits::PROBE_TIMEOUT));
                }
                (None, end) if boot_time.is_some() && seen.asked < end => {
                    return wait_for(end, now);
                }
                (None, _) => self.stage = Stage::Checking,
            },
            Stage::Checking if let Some(versions) = self.checks.firmware.clone() => {
                return Next::Run(Task::CheckFirmware(versions), Duration::ZERO);
            }
            Stage::Checking => match hook_task(hooks, Hook::Check, settings, tries) {
                Some(task) => return task,
                None => self.note_proof(),
            },
            Stage::Returning => match self.drained_by.last().cloned() {
                Some(section) => match hook_task(Some(section), Hook::After, settings, tries) {
                    Some(task) => return task,
                    None => {
                        self.drained_by.pop();
                    }
                },
                None if self.has_operated && soak.is_some() => {
                    self.stage = Stage::Soaking { since: now };
                }
                None => self.stage = Stage::Over,
            },
            Stage::Soaking { since } if seen.asked < since + soak.unwrap_or_default() => {
                return wait_for(since + soak.unwrap_or_default(), now);
            }
            _ => {
                // The canary is checked once more. It has had its time to boot.
                self.checks = Checks { soak: None, boot_time: None, ..self.checks.clone() };
                self.stage = Stage::Booting { since: now };
            }
        }
        Next::Moved
    }

    /// Ironic shows that the node is not fit to serve. That counts as a failure of this attempt,
    /// unless the operation never succeeded, the node had a fault already, or it was moved after
    /// its row ended.
    fn leave(&mut self, why: &str, has_moved: bool) {
        if self.has_operated && self.fault.is_none() && (self.is_awaited() || !has_moved) {
            let when = match self.stage {
                Stage::Soaking { .. } => "in its soak",
                _ => "before it was seen to serve",
            };
            self.fail(format!("{when}, {why}"), None);
        } else {
            self.fault.get_or_insert(Fault { reason: why.into(), hook: None });
            self.stage = Stage::Failed;
        }
        self.note_disturbance();
    }

    /// The node has been down or has moved, so a new check may have another result.
    fn note_disturbance(&mut self) {
        (self.is_unproven, self.has_passed, self.may_be_mended) = (true, false, true);
    }

    /// From here on the node counts as drained, if its section has a hook for that.
    fn note_drain(&mut self, settings: &config::Nodes, stage: Stage) {
        let section = self.planned.as_ref().and_then(|checks| checks.hooks.clone());
        let drains = |name: &String| {
            let Ok(hooks) = settings.hooks_named(name) else { return false };
            hooks.command(Hook::Before).or(hooks.command(Hook::After)).is_some()
        };
        let is_new = |name: &String| !self.drained_by.contains(name);
        let section = section.filter(drains).filter(is_new);
        self.drained_by.extend(section);
        self.stage = stage;
    }

    fn note_proof(&mut self) {
        (self.is_unproven, self.has_passed) = (false, true);
        self.fault = None;
        self.stage = Stage::Returning;
    }

    /// Records that `task` is about to run. The downtime must be stored before it does.
    pub fn start(&mut self, task: &Task, settings: &config::Nodes) {
        if matches!(task, Task::Hook { hook: Hook::Before, .. }) {
            self.note_drain(settings, Stage::Draining);
        }
    }

    /// Takes in the end of the task of this stage, which `took` so long.
    pub fn end_task(
        &mut self,
        tries: &mut Tries,
        end: TaskEnd,
        took: Duration,
        settings: &config::Nodes,
        now: Time,
    ) {
        let stage = self.stage;
        let delay = settings.poll_interval;
        (tries.last_end, tries.not_before) = (now, now + delay);
        if end == TaskEnd::NotRun {
            return;
        }
        tries.spent += took + delay;
        if let Some(planned) =
            self.planned.as_mut().filter(|it| stage == Stage::Draining && it.needs_mark)
        {
            // A mark that cannot be written does not hold the rollout up.
            tries.unclear += 1;
            planned.needs_mark =
                matches!(end, TaskEnd::Unclear(_)) && tries.unclear < limits::MARK_TRIES;
            if !planned.needs_mark {
                tries.begin_stage();
            }
            return;
        }
        match end {
            TaskEnd::Ran(run) => self.take_run(run, tries, settings, now),
            // The firmware may well be installed, so a resume repeats only this check.
            TaskEnd::Unclear(why) if stage == Stage::Checking => {
                if self.fault.is_some() || tries.spent >= settings.retry_deadline {
                    self.fail(
                        format!("its firmware versions cannot be read: {why}"),
                        Some(Hook::Check),
                    );
                }
            }
            TaskEnd::Unclear(why) => {
                // A locked node is tried again until `retry_deadline`. Tries that time out suggest
                // a hung BMC, so only a few of those are allowed.
                tries.unclear += u32::from(took >= settings.request_timeout);
                if tries.spent >= settings.retry_deadline || tries.unclear >= limits::BMC_TIMEOUTS {
                    self.take_run(
                        HookRun { error: Some(why), ..HookRun::default() },
                        tries,
                        settings,
                        now,
                    );
                }
            }
            TaskEnd::NotRun => {}
            TaskEnd::Unchecked => {
                self.is_bmc_unchecked = true;
                self.stage = Stage::Draining;
            }
        }
        if self.stage != stage {
            tries.begin_stage();
        }
    }

    fn take_run(&mut self, run: HookRun, tries: &mut Tries, settings: &config::Nodes, now: Time) {
        if !run.last_lines.is_empty() && !self.is_failing() {
            self.output = run.last_lines;
        }
        let last_line = self.output.last().map(|line| format!(": {line}")).unwrap_or_default();
        let failure = |hook: Hook, error| format!("its {hook} hook failed: {error}{last_line}");
        // A check that has failed before gets one try at a time.
        let has_time =
            |timeout| self.fault.is_none() && tries.spent + settings.poll_interval < timeout;
        match (self.stage, run.error) {
            (Stage::AskingBmc, None) => self.stage = Stage::Draining,
            (Stage::AskingBmc, Some(error)) => {
                self.verdict = Some(Outcome::Refused.because(format!(
                    "its BMC does not answer, so the node was left as it is: {error}"
                )));
                self.stage = self.way_back(now);
            }
            (Stage::Draining, None) if self.verdict.is_none() => self.stage = Stage::Changing,
            (Stage::Draining, None) => self.stage = self.way_back(now),
            (Stage::Draining, Some(_)) if run.is_deferred => {
                // The hook has left the node untouched. A drain from an earlier attempt still stands.
                if self.fault.is_none() && !self.is_unproven {
                    self.drained_by.pop();
                }
                self.is_deferred = self.verdict.is_none();
                self.verdict.get_or_insert(
                    Outcome::Cancelled.because("its before hook has said \"not now\""),
                );
                self.stage = self.way_back(now);
            }
            (Stage::Draining, Some(error)) => {
                self.fail(failure(Hook::Before, error), Some(Hook::Before));
            }
            (Stage::Booting { .. }, error) => {
                tries.was_silent |= error.is_some();
                let is_old_system = self.checks.awaits_silence && !tries.was_silent;
                let error = error.or(is_old_system
                    .then(|| "it has not stopped answering, so it has not restarted".into()));
                let timeout = self.checks.probe_timeout.unwrap_or(settings.ready_timeout);
                self.checks.awaits_silence = is_old_system;
                match error {
                    None => self.stage = Stage::Checking,
                    Some(error) if has_time(timeout) => tries.last_error = Some(error),
                    Some(error) => {
                        let reason = format!(
                            "it was not ready within {}: {error}",
                            format_duration(timeout)
                        );
                        self.fail(reason, Some(Hook::Check));
                    }
                }
            }
            (Stage::Checking, None) if self.checks.firmware.is_some() => {
                self.checks.firmware = None;
                tries.begin_stage();
            }
            (Stage::Checking, Some(_))
                if self.checks.firmware.is_some() && has_time(settings.settle_time) => {}
            (Stage::Checking, Some(error)) if self.checks.firmware.is_some() => {
                // Count the operation as not done, so that a resume installs the firmware again.
                self.has_operated = false;
                self.fail(format!("the new firmware is not installed: {error}"), Some(Hook::Check));
            }
            (Stage::Checking, None) => self.note_proof(),
            (Stage::Checking, Some(_))
                if has_time(hook_timeout(self.checks.hooks.as_deref(), settings)) => {}
            (Stage::Checking, Some(error)) => {
                self.fail(failure(Hook::Check, error), Some(Hook::Check))
            }
            (Stage::Returning, None) => {
                self.drained_by.pop();
                tries.begin_stage();
            }
            (Stage::Returning, Some(error)) => {
                self.fail(failure(Hook::After, error), Some(Hook::After))
            }
            (Stage::Reporting, error) => {
                if let (Some(verdict), Some(error)) = (&mut self.verdict, error) {
                    verdict.reason += &format!("; its on_failure hook failed too: {error}");
                }
                self.stage = self.way_back(now);
            }
            // The job has ended while the BMC was being asked.
            _ => {}
        }
    }

    /// Takes in that a failed node has since been deployed with `image`. If that is not the
    /// rollout's image, the checks stop expecting the rollout's `--ready-text` and firmware.
    pub fn note_image(&mut self, image: &str) {
        if self.image.as_ref().is_some_and(|ours| ours.to != image) {
            self.checks = self.checks.without_expectations();
        }
    }

    /// Looks at a failed node again. Once it may be mended, it is checked and handed back. A check
    /// changes nothing, so it is also tried after each sweep. Other hooks are not repeated unasked.
    pub fn review(&mut self, seen: Seen<'_>, has_other_job: bool, is_sweep: bool, now: Time) {
        let (Stage::Failed, Some(fault)) = (self.stage, &self.fault) else { return };
        let is_check_due =
            is_sweep && self.is_unproven && matches!(fault.hook, None | Some(Hook::Check));
        match self.condition(seen, has_other_job) {
            Condition::Gone(_) => return self.stage = Stage::Over,
            Condition::Changing | Condition::Down(_) => return self.note_disturbance(),
            Condition::Up => {}
        }
        if let Some(node) = seen.node.filter(|node| self.left.change(node).is_some()) {
            // With no image of ours to compare, a rebuild may have brought any system.
            if self.image.is_none() && self.left.has_moved(node) {
                self.checks = self.checks.without_expectations();
            }
            self.left = node.into();
            self.has_operated = false;
            self.note_disturbance();
        }
        if !std::mem::take(&mut self.may_be_mended) && !is_check_due {
            return;
        }
        self.checks.soak = None;
        match &mut self.fault {
            Some(fault) if self.is_unproven => {
                fault.hook.take_if(|hook| *hook != Hook::Check);
                self.stage = Stage::Booting { since: now };
            }
            _ => {
                self.fault = None;
                self.stage = Stage::Returning;
            }
        }
    }

    /// Ends the row's wait while the agent only watches the node. The watch goes on.
    pub fn release(&mut self, sees_boot: bool) -> Verdict {
        let mut verdict = self.verdict.clone().unwrap_or(Outcome::Cancelled.because("cancelled"));
        let is_soaking = matches!(self.stage, Stage::Soaking { .. });
        if self.has_operated {
            // A node whose checks have not ended must not count as a success, which would let more
            // nodes start.
            if self.is_cancelled || sees_boot && !is_soaking {
                verdict.outcome = Outcome::Unknown;
            }
            verdict.reason += match self.is_drained() {
                _ if is_soaking => "; its soak was cut short",
                true => "; it is not known to be up yet, and is handed back once it is",
                false => "; it is not known to be up yet",
            };
        }
        self.told = Told::Early(verdict.outcome);
        // After `node cancel` the rollout goes on, and this node may still pass as its canary.
        self.checks.soak.take_if(|_| !self.is_cancelled);
        if is_soaking {
            (self.stage, self.told, self.has_passed) = (Stage::Over, Told::Everything, false);
        }
        verdict
    }

    /// How the attempt has ended, once the downtime is over or the node waits to be mended.
    pub fn final_verdict(&self) -> Option<Verdict> {
        let mut verdict = self.verdict.clone()?;
        match &self.fault {
            // The node was given to other work before our change had been judged.
            Some(_) if verdict.outcome == Outcome::Succeeded => return None,
            Some(Fault { reason, .. }) if self.stage == Stage::Failed && self.is_drained() => {
                verdict.reason += "; the node stays drained";
                if !self.is_failing() {
                    verdict.reason += &format!(", as {reason}");
                }
            }
            _ => {}
        }
        if self.is_bmc_unchecked && self.is_failing() {
            verdict.reason += "; its BMC could not be checked beforehand";
        }
        Some(verdict)
    }

    /// What the node waits for, unless its job says that.
    pub fn describe(&self, tries: &Tries) -> Option<String> {
        let colon =
            |text: Option<&String>| text.map(|text| format!(": {text}")).unwrap_or_default();
        Some(match (self.stage, self.checks.boot_time) {
            (Stage::AskingBmc, _) => "its BMC is being asked".into(),
            (Stage::Draining, _) if self.checks.hooks.is_none() => {
                "it is being marked as out of service".into()
            }
            (Stage::Draining, _) => "its before hook runs".into(),
            (Stage::Booting { since }, Some(time)) => {
                format!("it counts as down until {}, since nothing can see it boot", since + time)
            }
            (Stage::Booting { .. }, None) => {
                format!("it is not ready yet{}", colon(tries.last_error.as_ref()))
            }
            (Stage::Checking, _) => {
                format!("its check has not passed yet{}", colon(self.output.last()))
            }
            (Stage::Returning, _) => "its after hook runs".into(),
            (Stage::Soaking { since }, _) => {
                format!("the canary soaks until {}", since + self.checks.soak.unwrap_or_default())
            }
            (Stage::Reporting, _) => "its on_failure hook runs".into(),
            (Stage::Starting | Stage::Changing | Stage::Failed | Stage::Over, _) => return None,
        })
    }

    /// After a restart, a clock that was set back does not make a wait longer than was asked.
    pub fn rewind(&mut self, now: Time) {
        if let Stage::Booting { since } | Stage::Soaking { since } = &mut self.stage {
            *since = now.min(*since);
        }
    }
}

impl Checks {
    /// The checks for a node that has not had the rollout's change: any version will do.
    fn without_expectations(&self) -> Self {
        let probe = self.probe.clone().map(|probe| Probe { text: None, ..probe });
        Self { probe, awaits_silence: false, soak: None, firmware: None, ..self.clone() }
    }

    pub fn has_expectations(&self) -> bool {
        self.firmware.is_some() || self.probe.as_ref().is_some_and(|probe| probe.text.is_some())
    }

    pub fn sees_boot(&self, settings: &config::Nodes) -> bool {
        self.probe.is_some() || settings.has_check_hook(self.hooks.as_deref())
    }
}

impl Tries {
    fn begin_stage(&mut self) {
        *self = Self { last_end: self.last_end, ..Self::default() };
    }
}

/// A wait ends only by a reading that was asked for after its end.
fn wait_for(end: Time, now: Time) -> Next {
    if now < end { Next::WaitUntil(end) } else { Next::Read }
}

fn hook_timeout(section: Option<&str>, settings: &config::Nodes) -> Duration {
    section.and_then(|name| settings.hooks.get(name)).map(|hooks| hooks.timeout).unwrap_or_default()
}

/// `None` if there is no such hook, which then counts as passed. A whole section that has left the
/// settings still gets its task, which fails and says so.
fn hook_task(
    section: Option<String>,
    hook: Hook,
    settings: &config::Nodes,
    tries: &Tries,
) -> Option<Next> {
    let section = section?;
    if settings.hooks.get(&section).is_some_and(|hooks| hooks.command(hook).is_none()) {
        return None;
    }
    let time_left = hook_timeout(Some(&section), settings).saturating_sub(tries.spent);
    Some(Next::Run(Task::Hook { section, hook }, time_left))
}

#[cfg(test)]
mod tests;
