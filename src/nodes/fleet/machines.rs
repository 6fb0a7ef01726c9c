//! Each machine's standing: what the agent has done to it, and what it knows beyond Ironic's record.
//!
//! A standing is keyed by the node's UUID, and outlives every job and batch. It stays on disk. Only
//! the machines that are out of service, or have failed lately, are in memory.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cache::NodeCache;
use crate::engine::Context;
use crate::limits;
use crate::model::outcome::Outcome;
use crate::model::{Node, Snapshot, State, Verb};
use crate::nodes::rollout::rules::downtime::{Downtime, Stage, Tries};
use crate::nodes::rules::evidence::{Digests, Evidence};
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::undo::Replacement;
use crate::store::{self, Kind};
use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    /// Digests of what it has been sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Evidence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Replacement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub downtime: Option<Downtime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<LastFailure>,
    /// The node's `extra` may have a mark that the agent has to remove.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_marked: bool,
    /// The batch whose mark was written last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub marked_by: Option<u64>,
}

/// A request that has failed on the node, which has not been mended since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastFailure {
    pub batch: u64,
    pub verb: Verb,
    pub at: Time,
    pub left: Snapshot,
}

#[derive(Default)]
pub struct Machines {
    /// By UUID.
    downtimes: BTreeMap<String, (Downtime, Tries)>,
    failures: BTreeMap<String, LastFailure>,
    /// The nodes that may have our mark, each with the number of failed tries to remove it, and the
    /// time of the next try.
    marked: BTreeMap<String, (u32, Time)>,
    agent_id: String,
    next_tidying: Time,
}

/// The machine's standing. One that cannot be read is logged, and treated as empty.
pub fn standing(uuid: &str, context: &Context) -> Standing {
    let stored = context.store.get(Kind::Machine, uuid).inspect_err(|error| log::error!("{error}"));
    stored.unwrap_or_default().unwrap_or_default()
}

/// Gives up on a mark that Ironic has refused to remove, so that later sweeps do not try again.
pub fn forget_mark(uuid: &str, context: &mut Context) {
    change(uuid, context, |standing| standing.marked_by = None);
}

fn change(uuid: &str, context: &mut Context, change: impl FnOnce(&mut Standing)) {
    let before = standing(uuid, context);
    let mut after = before.clone();
    change(&mut after);
    if after == Standing::default() && after != before {
        context.store.remove(Kind::Machine, uuid);
    } else if after != before {
        context.store.put(Kind::Machine, uuid, &after);
    }
}

/// The node has passed its checks, so an undo of a later change may return to its image.
pub fn note_proof(uuid: &str, left: &Snapshot, context: &mut Context) {
    change(uuid, context, |standing| {
        if let Some(replacement) =
            standing.replacement.as_mut().filter(|it| it.left.moved_at == left.moved_at)
        {
            replacement.has_worked = true;
        }
    });
}

impl Standing {
    /// What the node, as it is now, is known to have been sent.
    pub fn digests(&self, node: &Node) -> Digests {
        self.evidence.clone().map(|evidence| evidence.for_node(node)).unwrap_or_default()
    }
}

impl Machines {
    pub fn load(context: &mut Context) -> Result<Self, store::Error> {
        let agent_id = format!("{:016x}", crate::model::call::fingerprint(&context.salt()?));
        let mut machines = Self { agent_id, ..Self::default() };
        for uuid in context.store.keys(Kind::Machine)? {
            let Standing { downtime, failure, is_marked, .. } =
                context.store.get(Kind::Machine, &uuid)?.unwrap_or_default();
            machines.failures.extend(failure.map(|failure| (uuid.clone(), failure)));
            machines.marked.extend(is_marked.then(|| (uuid.clone(), Default::default())));
            if let Some(mut downtime) = downtime {
                downtime.rewind(context.now);
                machines.downtimes.insert(uuid, (downtime, Tries::default()));
            }
        }
        Ok(machines)
    }

    pub fn downtime(&self, uuid: &str) -> Option<&Downtime> {
        self.downtimes.get(uuid).map(|(downtime, _)| downtime)
    }

    /// By UUID.
    pub fn downtimes(&self) -> impl Iterator<Item = (&str, &Downtime)> {
        self.downtimes.iter().map(|(uuid, (downtime, _))| (uuid.as_str(), downtime))
    }

    pub fn tries(&self, uuid: &str) -> Option<&Tries> {
        self.downtimes.get(uuid).map(|(_, tries)| tries)
    }

    /// The nodes whose next step needs a fresh reading.
    pub fn watched(&self) -> impl Iterator<Item = &str> {
        let needs_reading =
            |(downtime, tries): &(Downtime, Tries)| downtime.needs_readings() || tries.is_unlisted;
        self.downtimes
            .iter()
            .filter(move |(_, entry)| needs_reading(entry))
            .map(|(uuid, _)| uuid.as_str())
    }

    /// What tells this agent's marks from others'.
    pub fn agent_id(&self) -> &str {
        &self.agent_id
    }

    pub fn is_marked(&self, uuid: &str) -> bool {
        self.marked.contains_key(uuid)
    }

    /// Records that the mark of the node's downtime is about to be written.
    pub fn note_mark(&mut self, uuid: &str, context: &mut Context) {
        let batch = self.downtime(uuid).map(|downtime| downtime.batch);
        change(uuid, context, |standing| standing.marked_by = batch);
        self.set_marked(uuid, true, context);
    }

    pub fn set_marked(&mut self, uuid: &str, is_marked: bool, context: &mut Context) {
        change(uuid, context, |standing| standing.is_marked = is_marked);
        self.marked.remove(uuid);
        self.marked.extend(is_marked.then(|| (uuid.into(), Default::default())));
    }

    /// The nodes that are back in service and still marked, each with the time of the next try.
    pub fn stale_marks(&self) -> impl Iterator<Item = (&str, Time)> {
        let stale = self.marked.iter().filter(|(uuid, _)| !self.downtimes.contains_key(*uuid));
        stale.map(|(uuid, (_, next_try))| (uuid.as_str(), *next_try))
    }

    /// Each pause is twice the last, from `shortest` on.
    pub fn put_off_unmarking(&mut self, uuid: &str, shortest: std::time::Duration, now: Time) {
        if let Some((tries, next_try)) = self.marked.get_mut(uuid) {
            *next_try =
                now + shortest.saturating_mul(1 << (*tries).min(16)).min(limits::RETRY_DELAY);
            *tries += 1;
        }
    }

    pub fn failures(&self) -> impl Iterator<Item = &LastFailure> {
        self.failures.values()
    }

    pub fn has_failed(&self, uuid: &str) -> bool {
        self.failures.contains_key(uuid)
    }

    /// Starts a downtime, or puts it in the place of the one that it has taken over.
    pub fn begin(&mut self, uuid: &str, downtime: Downtime, context: &mut Context) {
        change(uuid, context, |standing| standing.downtime = Some(downtime.clone()));
        self.downtimes.insert(uuid.into(), (downtime, Tries::default()));
    }

    /// Changes a downtime, and stores it if it has changed.
    pub fn update<T>(
        &mut self,
        uuid: &str,
        context: &mut Context,
        update: impl FnOnce(&mut Downtime, &mut Tries) -> T,
    ) -> Option<T> {
        let (downtime, tries) = self.downtimes.get_mut(uuid)?;
        let before = downtime.clone();
        let returned = update(downtime, tries);
        if *downtime != before {
            change(uuid, context, |standing| standing.downtime = Some(downtime.clone()));
        }
        Some(returned)
    }

    /// Forgets a downtime that is over.
    pub fn end(&mut self, uuid: &str, context: &mut Context) {
        self.downtimes.remove(uuid);
        change(uuid, context, |standing| standing.downtime = None);
    }

    /// Stores what a job that has ended leaves known.
    pub fn note_job(&mut self, job: &Job, outcome: Outcome, context: &mut Context) {
        let has_succeeded = outcome == Outcome::Succeeded;
        let digests = match job.phase {
            _ if has_succeeded => job.digests.clone(),
            Phase::Running { .. } => Digests::default(),
            _ if job.is_prepared => job.digests.clone().into_undeployed(),
            _ => Digests::default(),
        };
        // Where a rollout has the node, its checks decide whether the image works.
        let is_proof = has_succeeded
            && matches!(job.verb, Verb::Deploy | Verb::Rebuild)
            && job.before.state == State::Active
            && self.downtime(&job.node).is_none();
        let is_emptied = has_succeeded && matches!(job.verb, Verb::Undeploy | Verb::Delete);
        change(&job.node, context, |standing| {
            if !digests.is_empty() {
                standing.evidence = Some(Evidence { moved_at: job.before.moved_at, digests });
            }
            if job.may_have_run(outcome) {
                standing.replacement = job.replacement.clone().map(|sent| Replacement {
                    has_worked: sent.has_worked || is_proof,
                    left: job.before.clone(),
                    ..*sent
                });
            }
            if is_emptied {
                (standing.evidence, standing.replacement) = (None, None);
            }
        });
    }

    pub fn note_failure(&mut self, uuid: &str, failure: LastFailure, context: &mut Context) {
        change(uuid, context, |standing| standing.failure = Some(failure.clone()));
        self.failures.insert(uuid.into(), failure);
    }

    /// The node counts as mended if `verb` is what had failed on it, or with `None` whatever that was.
    pub fn note_success(&mut self, uuid: &str, verb: Option<Verb>, context: &mut Context) {
        let mends = |failure: &LastFailure| {
            verb.is_none_or(|verb| verb == failure.verb || verb == Verb::Recover)
        };
        if self.failures.get(uuid).is_some_and(mends) {
            self.failures.remove(uuid);
            change(uuid, context, |standing| standing.failure = None);
        }
    }

    /// Takes in a complete reading of the fleet, which was `asked` for then.
    pub fn review(
        &mut self,
        cache: &NodeCache,
        asked: Time,
        context: &mut Context,
    ) -> Result<(), store::Error> {
        for (uuid, (downtime, tries)) in &mut self.downtimes {
            // A listing may be partial, so only a reading of the node itself can show that it is gone.
            tries.is_unlisted = downtime.stage == Stage::Failed
                && cache.find(uuid).is_none_or(|cached| cached.age.asked < asked);
        }
        let is_past = |(uuid, failure): &(&String, &LastFailure)| {
            let is_mended = |node: &Node| {
                failure.left.has_moved(node)
                    && node.why_down().is_none()
                    && node.provision_state != State::Enroll
            };
            context.now - failure.at >= limits::FAILED_BATCH_SHOWN
                || self.downtime(uuid).is_none()
                    && cache.find(uuid).is_some_and(|cached| {
                        cached.age.asked > failure.at && is_mended(&cached.node)
                    })
        };
        for uuid in
            Vec::from_iter(self.failures.iter().filter(is_past).map(|(uuid, _)| uuid.clone()))
        {
            self.note_success(&uuid, None, context);
        }
        if context.now >= self.next_tidying {
            self.next_tidying = context.now + limits::TIDYING_INTERVAL;
            tidy(cache, context)?;
            super::lives::tidy(cache, context)?;
        }
        Ok(())
    }
}

/// Forgets old secrets, and what was sent to the nodes that Ironic no longer lists.
fn tidy(cache: &NodeCache, context: &mut Context) -> Result<(), store::Error> {
    let (now, mut has_forgotten) = (context.now, false);
    for uuid in context.store.keys(Kind::Machine)? {
        change(&uuid, context, |standing| {
            has_forgotten |=
                standing.replacement.as_mut().is_some_and(|it| it.forget_old_secrets(now));
            if cache.find(&uuid).is_none() {
                standing.evidence = None;
                standing.marked_by.take_if(|_| !standing.is_marked);
                standing.replacement.take_if(|it| now - it.at >= limits::UNLISTED_MACHINE_AGE);
            }
        });
    }
    if has_forgotten {
        context.store.empty_log_at_commit();
    }
    Ok(())
}
