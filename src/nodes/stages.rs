//! Taking a rollout's job through its hooks and its soak.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::cache::NodeCache;
use super::jobs::JobTable;
use super::{Done, hook_runner};
use crate::call::Fault;
use crate::config::{self, Hook};
use crate::engine::{Context, Notice, Outbox, PoolKind, Step};
use crate::hold::Hold;
use crate::limits;
use crate::nodes::rules::hooks::{HookRun, Member, Stage};
use crate::nodes::rules::job::Job;
use crate::outcome::Verdict;

pub struct Stages<'a> {
    pub settings: &'a config::Nodes,
    pub cache: &'a NodeCache,
    pub jobs: &'a mut JobTable,
    pub outbox: &'a mut Outbox<Done>,
    pub context: &'a mut Context,
}

impl Stages<'_> {
    /// Moves the job on as far as it goes. Returns its verdict once all its stages are done.
    pub fn advance(&mut self, id: u64) -> Option<Verdict> {
        loop {
            let job = self.jobs.get(id)?.clone();
            let member = job.member.as_deref()?;
            match (member.stage, member.hook()) {
                (Stage::Done, _) => return member.verdict.clone(),
                (Stage::Soak { until }, _) => {
                    self.context.is_due(until);
                    let seen = self.cache.lookup(&job.node, self.context.now).seen()?;
                    self.change(id, |member| {
                        member.soak(job.verb, &job.before, seen.node, seen.asked)
                    });
                }
                (_, Some(hook)) if !member.is_hook_running => self.start_hook(&job, member, hook),
                _ => return None,
            }
            if self.jobs.get(id)?.member.as_ref()?.stage == member.stage {
                return None;
            }
        }
    }

    fn start_hook(&mut self, job: &Job, member: &Member, hook: Hook) {
        let now = self.context.now;
        let section = member.hooks.as_deref().map(|name| self.settings.hooks_named(name));
        let found = section.as_ref().and_then(|section| section.as_ref().ok());
        let Some((hooks, command)) =
            found.and_then(|hooks| Some((hooks, hooks.command(hook)?.to_vec())))
        else {
            // A hook that is not set passes. One whose whole section has gone fails, so that the
            // rollout pauses and says so.
            let run = HookRun { error: section.and_then(Result::err), last_lines: Vec::new() };
            self.change(job.id, |member| member.end_hook(run, Duration::ZERO, Duration::ZERO, now));
            return;
        };
        // A pause lets a node that is down come back.
        let is_held = self.context.holds().any(|hold| hold != Hold::Paused || hook == Hook::Before);
        let running = self
            .jobs
            .started()
            .filter(|job| job.member.as_ref().is_some_and(|member| member.is_hook_running));
        if is_held
            || running.count() >= limits::HOOKS_AT_ONCE
            || member.check_times.is_some_and(|(_, retry_at)| !self.context.is_due(retry_at))
        {
            return;
        }
        let Some(time_left) = self.change(job.id, |member| member.start_hook(hooks.timeout, now))
        else {
            return;
        };
        let node = match self.cache.find(&job.node) {
            Some(cached) => Arc::clone(&cached.node),
            None => Arc::new(job.bare_node()),
        };
        let reason = member.verdict.as_ref().map(|verdict| &verdict.reason);
        let more = json!({"hook": hook, "verb": job.verb, "batch": job.batches[0], "image": job.image, "reason": reason});
        let (id, input) = (job.id, hook_runner::input(&node, more));
        let run = move || Ok(hook_runner::run(&command, &node, &input, time_left));
        self.outbox.push(
            Step::read(PoolKind::Hooks, run, move |run| Done::Hooked { job: id, run })
                .after_commit(),
        );
    }

    pub fn hook_ended(&mut self, id: u64, run: Result<HookRun, Fault>) {
        let Some(job) = self.jobs.get(id).cloned() else { return };
        let Some((member, hook)) =
            job.member.as_ref().and_then(|member| Some((member, member.hook()?)))
        else {
            return;
        };
        let run = match run {
            Ok(run) => run,
            // It has not run, and will.
            Err(Fault::NotSent(_)) => {
                self.change(id, |member| member.is_hook_running = false);
                return;
            }
            Err(fault) => HookRun { error: Some(fault.to_string()), last_lines: Vec::new() },
        };
        let hooks = member.hooks.as_ref().and_then(|name| self.settings.hooks.get(name));
        let (timeout, now) =
            (hooks.map(|hooks| hooks.timeout).unwrap_or_default(), self.context.now);
        let detail = format!("{hook}: {}", run.error.as_deref().unwrap_or("passed"));
        let stage = self.jobs.update(id, self.context, |job| {
            // The node has to be read again after a drain, however long that took.
            job.last_call = now;
            let member = job.member.as_mut()?;
            member.end_hook(run, timeout, self.settings.poll_interval, now);
            Some(member.stage)
        });
        if stage != Some(Some(member.stage)) {
            let (subject, log) = (&job.name, Some(log::Level::Info));
            self.context.record(Notice {
                subject,
                id: Some(&job.node),
                event: "hook",
                detail,
                log,
                ..Notice::default()
            });
        }
    }

    fn change<T>(&mut self, id: u64, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        self.jobs.update(id, self.context, |job| job.member.as_deref_mut().map(change)).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::jobs::tests::full_table;
    use crate::outcome::Outcome;

    #[test]
    fn good_news_is_true_a_check_that_is_not_set_passes_and_one_whose_section_has_gone_fails() {
        let mut settings = config::Nodes::default();
        settings.hooks.insert("empty".into(), Default::default());
        for (section, outcome) in [("empty", Outcome::Succeeded), ("gone", Outcome::Failed)] {
            let context = &mut Context::for_test();
            let jobs = &mut full_table(1, context);
            let hooks = Some(section.into());
            let mut member = Member { hooks, stage: Stage::Operation, ..Member::default() };
            member.end_operation(Outcome::Succeeded.because("active"));
            jobs.update(1, context, |job| job.member = Some(Box::new(member)));
            let (cache, outbox) = (&NodeCache::default(), &mut Outbox::default());
            let verdict = Stages { settings: &settings, cache, jobs, outbox, context }.advance(1);
            assert_eq!(verdict.unwrap().outcome, outcome, "{section}");
        }
    }
}
