//! How a group of `apply` relates to its earlier rollout. An unchanged group goes on with it, and never
//! sends out again what has failed or what a person has stopped.

use crate::api::{Submission, Work};
use crate::model::call::fingerprint;
use crate::nodes::owners::Owners;
use crate::nodes::work::results;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Earlier {
    #[default]
    None,
    /// The same request, which has nodes left.
    Unfinished(u64),
    /// The earlier rollout has failed or was stopped. The text says why, and how to continue.
    Halted(String),
    /// The group has changed since.
    Replaced(u64),
}

impl Earlier {
    /// Whether the answer to the request also tells how the nodes of batch `id` go on.
    pub fn covers(&self, id: u64) -> bool {
        match self {
            Self::None => false,
            Self::Unfinished(earlier) | Self::Replaced(earlier) => *earlier == id,
            Self::Halted(_) => true,
        }
    }
}

/// The command's digest covers secrets, so only a salted one is kept.
pub fn digest(lane: &Owners, submission: &Submission) -> Option<u64> {
    Some(fingerprint(&(&lane.salt, submission.declared?)))
}

pub fn earlier(lane: &Owners, submission: &Submission) -> Earlier {
    let (Work::New(_), Some(name), Some(digest)) =
        (&submission.work, &submission.name, digest(lane, submission))
    else {
        return Earlier::None;
    };
    let Some(batch) = lane.batches.named(name).filter(|batch| batch.declared.is_some()) else {
        return Earlier::None;
    };
    if batch.declared != Some(digest) {
        return Earlier::Replaced(batch.id);
    }
    // If the batch was retried, the last retry decides whether the group may start again.
    let last = lane.batches.with_retries(batch.id).last().unwrap_or(batch);
    let is_undone = |id| lane.batches.all().any(|it| it.undoes == Some(id));
    let undone =
        lane.batches.with_retries(batch.id).find(|it| it.declared.is_some() && is_undone(it.id));
    let last = undone.unwrap_or(last);
    let id = last.id;
    match &last.stopped {
        _ if last.declared.is_none() => Earlier::None,
        Some(why) => Earlier::Halted(format!(
            "batch {id} was {why}; `pointsman batch resume {id}` lets `apply` start it again"
        )),
        None if results::count_pending(lane.view(), id) > 0 => Earlier::Unfinished(id),
        None if last.has_ended_badly() => Earlier::Halted(format!(
            "batch {id} has failed; mend the cause and run `pointsman batch resume {id}`, or change the file"
        )),
        None => Earlier::None,
    }
}
