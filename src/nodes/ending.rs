//! Ending jobs and stopping batches, each of which can lead to the other.

use std::collections::{BTreeMap, BTreeSet};

use super::batches::{Batch, Batches, FailedJob};
use super::cache::NodeCache;
use super::jobs::{Ended, JobTable};
use super::records;
use crate::api::{NodeResult, Results};
use crate::engine::Context;
use crate::nodes::rules::job::Job;
use crate::outcome::{Outcome, Verdict};

pub struct Ending<'a> {
    pub jobs: &'a mut JobTable,
    pub batches: &'a mut Batches,
    pub context: &'a mut Context,
}

impl Ending<'_> {
    /// A job of a rollout runs its hooks first, and is ended again after them.
    pub fn end_jobs(&mut self, verdicts: Vec<(u64, Verdict)>) {
        let (mut ends, mut failed) = (Vec::new(), BTreeMap::new());
        for (id, verdict) in verdicts {
            let Some(verdict) =
                self.jobs.update(id, self.context, |job| job.conclude(verdict)).flatten()
            else {
                self.context.wake_soon();
                continue;
            };
            if let Some(job) =
                self.jobs.get(id).filter(|job| job.member.is_some() && verdict.outcome.is_failure())
            {
                let payload = records::payload(job, &job.bare_node(), self.context);
                failed.insert(id, FailedJob { job: job.clone(), payload });
            }
            ends.push((id, verdict));
        }
        let mut batches = BTreeSet::new();
        for Ended { job, result } in self.jobs.finish(ends, self.context) {
            self.batches.note_end(&job, result.outcome, failed.remove(&job.id), self.context);
            for id in job.batches {
                batches.insert(id);
                if let Some(why) =
                    self.batches.settle(id, &result, self.jobs.count_in_batch(id), self.context)
                {
                    self.stop_batch(id, &why);
                }
            }
        }
        for id in batches.into_iter().filter(|id| self.jobs.count_in_batch(*id) == 0) {
            if let Err(failure) = self.batches.clear_repaired(id, self.jobs, self.context) {
                log::error!("{failure}");
            }
        }
    }

    /// Nothing more is sent for the batch. What Ironic has accepted runs on.
    pub fn stop_batch(&mut self, id: u64, why: &str) {
        if self.batches.stop(id, why, self.context) {
            self.withdraw(id, why);
        }
    }

    /// Makes sure after a start that no job outlives the stop of its batches.
    pub fn apply_stops(&mut self) {
        let stops: Vec<(u64, String)> = self
            .batches
            .all()
            .filter_map(|batch| Some((batch.id, batch.stopped.clone()?)))
            .collect();
        for (id, why) in stops {
            self.withdraw(id, &why);
        }
    }

    fn withdraw(&mut self, batch: u64, why: &str) {
        let is_running =
            |id: &&u64| self.batches.get(**id).is_ok_and(|other| other.stopped.is_none());
        let jobs: Vec<(u64, Option<u64>)> = (self.jobs.of_batch(batch))
            .map(|job| (job.id, job.batches.iter().find(is_running).copied()))
            .collect();
        let mut verdicts = Vec::new();
        for (id, wanted_by) in jobs {
            match wanted_by {
                None => verdicts.extend(self.cancel(id, why).map(|verdict| (id, verdict))),
                Some(other) => self.leave_to(other, id, batch, Outcome::Cancelled.because(why)),
            }
        }
        self.end_jobs(verdicts);
    }

    /// Takes the batches whose time is up off a job that another batch still wants.
    pub fn expire_shared(&mut self, id: u64) {
        let Some(job) = self.jobs.get(id) else { return };
        let batches = job.batches.iter().filter_map(|batch| self.batches.get(*batch).ok());
        let (over, left): (Vec<_>, Vec<_>) = batches
            .map(|batch| (batch.expires(), batch.id))
            .partition(|(expires, _)| *expires <= self.context.now);
        let Some((next, other)) = left.into_iter().min() else { return };
        for (_, batch) in over {
            self.leave_to(other, id, batch, Outcome::Expired.because("not sent in time"));
        }
        self.jobs.update(id, self.context, |job| job.expires = next);
    }

    /// Takes `batch` off an unsent job that the batch `other` has asked for too.
    fn leave_to(&mut self, other: u64, id: u64, batch: u64, verdict: Verdict) {
        let Ok(expires) = self.batches.get(other).map(Batch::expires) else { return };
        let leave = |job: &mut Job| {
            if !job.can_end_at_once() {
                return None;
            }
            job.batches.retain(|id| *id != batch);
            if job.batches == [other] {
                job.expires = job.expires.max(expires);
            }
            let reason = format!("{}; batch {other} still asks for it", verdict.reason);
            Some(NodeResult::of_job(job, verdict.outcome.because(reason)))
        };
        if let Some(result) = self.jobs.update(id, self.context, leave).flatten() {
            self.batches.settle(batch, &result, self.jobs.count_in_batch(batch), self.context);
        }
    }

    /// Returns the job's verdict, if it can end without a reading.
    fn cancel(&mut self, id: u64, why: &str) -> Option<Verdict> {
        let now = self.context.now;
        self.jobs.update(id, self.context, |job| job.cancel(why, now)).flatten()
    }

    /// `node cancel`.
    pub fn cancel_nodes(&mut self, names: &[String], user: &str, cache: &NodeCache) -> Results {
        // Until the first sweep after a start, only the jobs know their nodes' names.
        let uuids: BTreeMap<String, String> =
            self.jobs.all().map(|job| (job.name.clone(), job.node.clone())).collect();
        let (mut results, mut verdicts) = (Vec::new(), Vec::new());
        for name in names {
            let cached = cache.find(name).map(|cached| cached.node.uuid.to_string());
            let uuid = cached.or(uuids.get(name).cloned()).unwrap_or(name.to_lowercase());
            let Some(job) = self.jobs.newest_of(&uuid).cloned() else {
                results.push(NodeResult::of_name(
                    name,
                    Outcome::Refused.because("it has no queued job"),
                ));
                continue;
            };
            let verdict = self.cancel(job.id, &format!("cancelled by {user}"));
            results.push(NodeResult::of_job(&job, cancel_answer(&job)));
            verdicts.extend(verdict.map(|verdict| (job.id, verdict)));
        }
        self.end_jobs(verdicts);
        Results { results, ..Results::default() }
    }
}

fn cancel_answer(job: &Job) -> Verdict {
    let verb = job.verb;
    if job.can_end_at_once() {
        let effect = match job.side_effect() {
            Some(_) if job.former.is_some() => "its instance_info is being put back",
            effect => effect.unwrap_or("the node is unchanged"),
        };
        Outcome::Succeeded.because(format!("its {verb} is cancelled, and {effect}"))
    } else if job.may_send_more() {
        Outcome::Unknown.because(format!(
            "its {verb} may have begun, and nothing more is sent; see `pointsman batch show {}`",
            job.batches[0]
        ))
    } else {
        Outcome::Refused.because(format!("its {verb} has begun; `node abort` ends a wait"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::nodes::jobs::QueueKind;
    use crate::nodes::jobs::tests::full_table;
    use crate::nodes::rules::Verb;
    use crate::nodes::rules::job::Phase;
    use crate::nodes::rules::order::Order;
    use crate::pool::Choice;

    #[test]
    fn each_batch_of_a_shared_job_keeps_its_own_expiry() {
        let context = &mut Context::for_test();
        let (mut jobs, mut batches) = (full_table(1, context), Batches::load(context).unwrap());
        let (start, second) = (context.now, Duration::from_secs(1));
        for (id, lifetime) in [(1, second), (2, 9 * second)] {
            batches.insert(Batch::new(id, Order::plain(Verb::Deploy), "me", lifetime, start));
        }
        jobs.update(1, context, |job| job.batches.push(2));
        context.tick(start + second);

        Ending { jobs: &mut jobs, batches: &mut batches, context }.expire_shared(1);

        let outcome = |id| batches.report(id, 0, true, &jobs, context).unwrap().results[0].outcome;
        assert_eq!([1, 2].map(outcome), [Outcome::Expired, Outcome::Queued]);
        assert_eq!(jobs.audit()[&1].expires, start + 9 * second);
    }

    #[test]
    fn no_harm_unasked_a_failed_batch_cancels_its_queue_and_the_repeat_of_a_call_under_way() {
        let context = &mut Context::for_test();
        let (mut jobs, mut batches) = (full_table(3, context), Batches::load(context).unwrap());
        let mut batch = Batch::new(1, Order::plain(Verb::Deploy), "me", Duration::MAX, context.now);
        batch.max_failures = Some(1);
        batches.insert(batch);
        jobs.start(QueueKind::Ordinary, context, |_| Choice::TakeLast);
        jobs.update(1, context, |job| job.phase = Phase::Sending);

        let mut ending = Ending { jobs: &mut jobs, batches: &mut batches, context };
        ending.end_jobs(vec![(2, Outcome::Failed.because("no"))]);

        let report = batches.report(1, 0, true, &jobs, context).unwrap();
        let outcomes: Vec<_> = report.results.iter().map(|result| result.outcome).collect();
        assert_eq!(outcomes, [Outcome::Failed, Outcome::Cancelled, Outcome::Running]);
        assert!(jobs.audit()[&1].cancelled.is_some());
    }
}
