//! What a rollout does around one node's operation.
//!
//! ```text
//! Untouched -> Before -> Operation -> Check -> After -> Soak -> Recheck -> Done
//!                 |          |          |        |        |        |
//!                 +----------+----------+--------+--------+--------+-> OnFailure -> Done
//! ```
//!
//! Each stage is stored before its hook runs, so after a crash a hook may run again and the operation
//! does not. Only a canary soaks. A node that is left alone after `Before` goes straight to `After`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Node, Snapshot, State, Verb};
use crate::config::Hook;
use crate::outcome::{Outcome, Verdict};
use crate::time::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Untouched,
    Before,
    Operation,
    Check,
    After,
    Soak {
        until: Time,
    },
    Recheck,
    OnFailure,
    Done,
}

/// One job's part in a rollout.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    /// The name of its `[hooks]` section.
    pub hooks: Option<String>,
    pub soak: Option<Duration>,
    pub is_resumed: bool,
    pub started: Option<Time>,
    pub stage: Stage,
    /// How the job ends, as far as that is known.
    pub verdict: Option<Verdict>,
    /// The operation has succeeded, whatever the hooks have said since.
    pub has_operated: bool,
    /// The last lines of the last hook that wrote any, or of the one that failed.
    pub output: Vec<String>,
    #[serde(skip)]
    pub is_hook_running: bool,
    /// When the check was first tried, and when it is tried again.
    #[serde(skip)]
    pub check_times: Option<(Time, Time)>,
}

/// How one run of a hook ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookRun {
    pub error: Option<String>,
    pub last_lines: Vec<String>,
}

impl Member {
    /// The hook that its stage runs.
    pub fn hook(&self) -> Option<Hook> {
        match self.stage {
            Stage::Before => Some(Hook::Before),
            Stage::Check | Stage::Recheck => Some(Hook::Check),
            Stage::After => Some(Hook::After),
            Stage::OnFailure => Some(Hook::OnFailure),
            Stage::Untouched | Stage::Operation | Stage::Soak { .. } | Stage::Done => None,
        }
    }

    /// What it is doing, unless that is its operation.
    pub fn describe(&self) -> Option<String> {
        let last = self.output.last().map(|line| format!(": {line}")).unwrap_or_default();
        match (self.stage, self.hook()) {
            (Stage::Soak { until }, _) => Some(format!("the canary soaks until {until}")),
            (_, Some(Hook::Check)) => Some(format!("its check has not passed yet{last}")),
            (_, hook) => hook.map(|hook| format!("its {hook} hook runs")),
        }
    }

    /// Whether the job is at Ironic, or on its way there.
    pub fn is_operating(&self) -> bool {
        matches!(self.stage, Stage::Untouched | Stage::Operation)
    }

    pub fn is_failing(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.outcome.is_failure())
    }

    /// The operation has ended, or will not run.
    pub fn end_operation(&mut self, verdict: Verdict) {
        if self.verdict.is_some() {
            return;
        }
        self.has_operated = verdict.outcome == Outcome::Succeeded;
        self.stage = match self.stage {
            // The hook under way has to end first.
            Stage::Before if self.is_hook_running => Stage::Before,
            Stage::Untouched if !self.is_resumed => Stage::Done,
            _ if self.has_operated => Stage::Check,
            _ if verdict.outcome.is_failure() => Stage::OnFailure,
            // It is still broken, so `after` must not hand it back to service.
            _ if self.is_resumed => Stage::Done,
            _ => Stage::After,
        };
        self.verdict = Some(verdict);
    }

    /// The time that is left for the hook of its stage, if a run is due.
    pub fn start_hook(&mut self, timeout: Duration, now: Time) -> Duration {
        self.is_hook_running = true;
        if self.hook() != Some(Hook::Check) {
            return timeout;
        }
        let (began, _) = *self.check_times.get_or_insert((now, now));
        timeout.saturating_sub(now - began)
    }

    /// A hook that is not configured ends with the default [`HookRun`].
    pub fn end_hook(&mut self, run: HookRun, timeout: Duration, retry_delay: Duration, now: Time) {
        let Some(hook) = self.hook() else { return };
        self.is_hook_running = false;
        if !run.last_lines.is_empty() && !self.is_failing() {
            self.output = run.last_lines;
        }
        if let (Some(_), Some((began, retry_at))) = (&run.error, &mut self.check_times)
            && now + 2 * retry_delay < *began + timeout
        {
            *retry_at = now + retry_delay;
            return;
        }
        self.check_times = None;
        match (self.stage, run.error) {
            (Stage::OnFailure, error) => {
                if let (Some(verdict), Some(error)) = (&mut self.verdict, error) {
                    verdict.reason += &format!("; its {hook} hook failed too: {error}");
                }
                self.stage = Stage::Done;
            }
            (_, Some(error)) => {
                let last = self.output.last().map(|line| format!(": {line}")).unwrap_or_default();
                self.fail(format!("its {hook} hook failed: {error}{last}"));
            }
            (Stage::Before, None) if self.verdict.is_none() => self.stage = Stage::Operation,
            (Stage::Before, None) if self.is_resumed => self.stage = Stage::Done,
            (Stage::Before | Stage::Check, None) => self.stage = Stage::After,
            (Stage::After, None) if self.has_operated => {
                self.stage =
                    self.soak.map_or(Stage::Done, |soak| Stage::Soak { until: now + soak });
            }
            (_, None) => self.stage = Stage::Done,
        }
    }

    /// Judges the canary by a reading that was `asked` for then. `left` is the node as its operation left it.
    pub fn soak(&mut self, verb: Verb, left: &Snapshot, node: Option<&Node>, asked: Time) {
        let Stage::Soak { until } = self.stage else { return };
        let is_off = |node: &Node| {
            node.provision_state == State::Active
                && node.power_state.as_deref() == Some("power off")
        };
        let fault = match node {
            None if verb == Verb::Delete => None,
            None => Some("it was deleted, or hidden from this login".into()),
            Some(node) if node.fault.is_some() => {
                node.fault.as_ref().map(|fault| format!("it has had a {fault}"))
            }
            Some(node) if verb != Verb::PowerOff && is_off(node) => Some("its power is off".into()),
            Some(node) => left.change(node),
        };
        match fault {
            Some(fault) => self.fail(format!("in its soak, {fault}")),
            None if asked >= until => self.stage = Stage::Recheck,
            None => {}
        }
    }

    /// After a restart, a clock that was set back does not make the soak longer than was asked.
    pub fn limit_soak(&mut self, now: Time) {
        if let (Stage::Soak { until }, Some(soak)) = (&mut self.stage, self.soak) {
            *until = (*until).min(now + soak);
        }
    }

    fn fail(&mut self, reason: String) {
        self.verdict = Some(Outcome::Failed.because(reason));
        self.stage = Stage::OnFailure;
    }

    /// Its part when `resume` takes it up again: from its check, if the operation had succeeded.
    pub fn resumed(&self, state: &State) -> Self {
        let again = Self { hooks: self.hooks.clone(), is_resumed: true, ..Self::default() };
        if !self.has_operated {
            return again;
        }
        let verdict = Some(Outcome::Succeeded.because(state.as_str()));
        Self { stage: Stage::Check, verdict, has_operated: true, ..again }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The hooks that run when `failing` always fails and the operation ends with `outcome`, and the end.
    fn run(mut member: Member, failing: Option<Hook>, outcome: Outcome) -> (String, Outcome) {
        let (mut ran, mut now, node) = (Vec::new(), Time::default(), Node::default());
        while member.stage != Stage::Done {
            now = now + SECOND;
            match (member.stage, member.hook()) {
                (Stage::Untouched, _) => member.stage = Stage::Before,
                (Stage::Operation, _) => member.end_operation(outcome.because("")),
                (_, None) => member.soak(Verb::Rebuild, &(&node).into(), Some(&node), now),
                (_, Some(hook)) => {
                    ran.push(hook.to_string());
                    member.start_hook(4 * SECOND, now);
                    let error = (Some(hook) == failing).then(String::new);
                    member.end_hook(
                        HookRun { error, last_lines: Vec::new() },
                        4 * SECOND,
                        SECOND,
                        now,
                    );
                }
            }
        }
        (ran.join(" "), member.verdict.unwrap().outcome)
    }

    #[test]
    fn a_node_succeeds_only_when_its_check_passes_and_is_always_handed_back_or_reported() {
        use Outcome::*;
        let (plain, canary) =
            (Member::default, || Member { soak: Some(3 * SECOND), ..Member::default() });
        let checked = || Member { has_operated: true, ..plain() }.resumed(&State::Active);
        for (member, failing, outcome, hooks, end) in [
            (plain(), None, Succeeded, "before check after", Succeeded),
            (canary(), None, Succeeded, "before check after check", Succeeded),
            (plain(), Some(Hook::Before), Succeeded, "before on_failure", Failed),
            (plain(), Some(Hook::Check), Succeeded, "before check check check on_failure", Failed),
            (plain(), Some(Hook::After), Succeeded, "before check after on_failure", Failed),
            (plain(), Some(Hook::OnFailure), Unknown, "before on_failure", Unknown),
            (canary(), None, Skipped, "before after", Skipped),
            (checked(), None, Failed, "check after", Succeeded),
        ] {
            assert_eq!(run(member, failing, outcome), (hooks.into(), end));
        }
    }

    #[test]
    fn a_failure_before_any_hook_is_reported_only_for_a_node_that_is_down_already() {
        for (is_resumed, stage) in [(false, Stage::Done), (true, Stage::OnFailure)] {
            let mut member = Member { is_resumed, ..Member::default() };
            member.end_operation(Outcome::Failed.because(""));
            assert_eq!(member.stage, stage);
        }
    }

    #[test]
    fn only_a_deleted_canary_may_be_gone_in_its_soak() {
        let until = Time::default();
        for (verb, stage) in [(Verb::Delete, Stage::Recheck), (Verb::Deploy, Stage::OnFailure)] {
            let mut member = Member { stage: Stage::Soak { until }, ..Member::default() };
            member.soak(verb, &(&Node::default()).into(), None, until);
            assert_eq!(member.stage, stage);
        }
    }

    #[test]
    fn a_cancel_waits_for_the_drain_and_a_canary_that_dies_in_its_soak_fails() {
        let mut member =
            Member { stage: Stage::Before, is_hook_running: true, ..Member::default() };
        member.end_operation(Outcome::Cancelled.because(""));
        assert_eq!(
            run(member, None, Outcome::Succeeded),
            ("before after".into(), Outcome::Cancelled)
        );
        let mut untouched = Member::default();
        untouched.end_operation(Outcome::Skipped.because(""));
        assert_eq!(untouched.stage, Stage::Done);

        let active = Node { provision_state: State::Active, ..Node::default() };
        let off = Node { power_state: Some("power off".into()), ..active.clone() };
        let faulted = Node { fault: Some("power failure".into()), ..active.clone() };
        for (node, fails) in [
            (Some(&active), false),
            (Some(&off), true),
            (Some(&faulted), true),
            (Some(&Node::default()), true),
            (None, true),
        ] {
            let mut member = Member {
                stage: Stage::Soak { until: Time::default() + SECOND },
                ..Member::default()
            };
            member.soak(Verb::Rebuild, &(&active).into(), node, Time::default());
            assert_eq!((member.is_failing(), member.hook().is_some()), (fails, fails));
        }
    }

    #[test]
    fn a_node_that_may_have_been_drained_is_handed_back_when_it_is_skipped_unless_it_had_failed() {
        let earlier = Member { hooks: Some("slurm".into()), ..Member::default() };
        let resumed = earlier.resumed(&State::Active);
        assert_eq!(resumed.hooks, earlier.hooks);
        let drained = Member { stage: Stage::Before, ..Member::default() };
        for (mut member, next) in [(resumed, Stage::Done), (drained, Stage::After)] {
            let mut draining =
                Member { stage: Stage::Before, is_hook_running: true, ..member.clone() };
            member.end_operation(Outcome::Skipped.because(""));
            draining.end_operation(Outcome::Skipped.because(""));
            draining.end_hook(HookRun::default(), SECOND, SECOND, Time::default());
            assert_eq!([member.stage, draining.stage], [next; 2]);
        }
        let operated = Member { has_operated: true, ..earlier };
        let twice = operated.resumed(&State::Active).resumed(&State::Active);
        assert_eq!(twice.stage, Stage::Check, "the operation is not repeated");
    }

    #[test]
    fn the_output_that_is_kept_is_the_latest_or_that_of_the_hook_that_failed() {
        let mut member = Member { stage: Stage::Check, ..Member::default() };
        for (line, error, kept) in [
            (Some("ready"), None, "ready"),
            (None, Some("exit 1"), "ready"),
            (Some("ticket 7"), None, "ready"),
        ] {
            let last_lines = line.into_iter().map(String::from).collect();
            let run = HookRun { error: error.map(String::from), last_lines };
            member.end_hook(run, SECOND, SECOND, Time::default());
            assert_eq!(member.output, [kept]);
        }
        assert_eq!(member.verdict.unwrap().reason, "its after hook failed: exit 1: ready");
    }

    #[test]
    fn a_member_says_which_hook_it_waits_for() {
        let words = [Stage::Before, Stage::Operation, Stage::Check].map(|stage| {
            Member { stage, output: vec!["booting".into()], ..Member::default() }.describe()
        });
        assert_eq!(
            words.each_ref().map(Option::as_deref),
            [Some("its before hook runs"), None, Some("its check has not passed yet: booting")]
        );
    }
}
