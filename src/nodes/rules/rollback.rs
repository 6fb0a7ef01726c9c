//! Power changes that a rolled-back disk brings back.
//!
//! A snapshot of the state may hold a job that has run since. Any other verb moves its node, so the
//! check before sending skips it. A power change does not, and needs the time that Ironic has noted.

use super::job::Job;
use crate::model::outcome::{Outcome, Verdict};
use crate::time::Time;

/// What Ironic's record says about the node's last power change.
#[derive(Clone, Copy, Debug)]
pub enum PowerRecord {
    Shown {
        switched: Option<Time>,
    },
    /// A lessee sees only when the record was last written, which each power change does too.
    Hidden {
        updated: Option<Time>,
    },
}

/// Whether the job is a power change that an earlier run of the agent may have sent unrecorded.
pub fn may_have_run(job: &Job, agent_started: Time) -> bool {
    job.verb.is_power()
        && job.accepted < agent_started
        && job.unclear_calls == 0
        && !job.is_half_done
}

/// How such a job ends, if it must not be sent. `asked` is when it was accepted, by Ironic's clock.
pub fn overtaken(job: &Job, asked: Time, record: PowerRecord) -> Option<Verdict> {
    let (what, at) = match record {
        PowerRecord::Shown { switched } => ("its power was changed", switched),
        // The rollout's own mark has just written the record.
        PowerRecord::Hidden { .. } if job.clearance.is_some() => return None,
        PowerRecord::Hidden { updated } => ("its power may have been changed", updated),
    };
    let at = at.filter(|at| *at > asked)?;
    Some(Outcome::Skipped.because(format!(
        "not sent: {what} at {at}, after this was asked for; ask again if it is still needed"
    )))
}
