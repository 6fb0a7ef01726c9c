//! The earlier parts of requests that were too large for the socket. No part is judged before the
//! last has come.

use std::collections::BTreeMap;

use crate::api::{Failure, Submission, Target};
use crate::limits;
use crate::time::Time;

struct Collected {
    targets: Vec<Target>,
    bytes: usize,
    last_part: Time,
}

#[derive(Default)]
pub struct Parts(BTreeMap<u64, Collected>);

impl Parts {
    pub fn add(&mut self, key: u64, mut targets: Vec<Target>, now: Time) -> Result<(), Failure> {
        let collected = self.0.entry(key).or_insert(Collected {
            targets: Vec::new(),
            bytes: 0,
            last_part: now,
        });
        collected.bytes += serde_json::to_vec(&targets).map_or(0, |json| json.len());
        collected.targets.append(&mut targets);
        collected.last_part = now;
        if collected.targets.len() > limits::INPUT_NODES
            || self.0.values().map(|it| it.bytes).sum::<usize>() > limits::PARTS_BYTES
        {
            self.0.remove(&key);
            return Err(Failure::Usage(format!(
                "nothing was started, as the request has more than {} nodes, or more than {} MiB with each node's config drive; split it up",
                limits::INPUT_NODES,
                limits::PARTS_BYTES >> 20
            )));
        }
        Ok(())
    }

    /// Puts the targets of the submission's earlier parts before its own.
    pub fn complete(&mut self, submission: &mut Submission) -> Result<(), Failure> {
        let Some(parts) = submission.parts.take() else { return Ok(()) };
        let collected =
            self.0.remove(&parts.key).filter(|collected| collected.targets.len() == parts.targets);
        let lost = || {
            Failure::Failed("nothing was started, as the agent no longer has the first parts of the request; try again".into())
        };
        submission.targets.splice(..0, collected.ok_or_else(lost)?.targets);
        Ok(())
    }

    /// Forgets the parts of commands that have gone.
    pub fn expire(&mut self, now: Time) {
        self.0.retain(|_, collected| now - collected.last_part < limits::PARTS_WAIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{self, Work};

    #[test]
    fn refused_means_unchanged_a_request_that_has_lost_a_part_is_not_judged() {
        let (mut parts, now) = (Parts::default(), Time::default());
        let target = |node: &str| vec![Target { node: node.into(), ..Target::default() }];
        let mut complete = |later: Time| {
            parts.add(7, target("a"), now).unwrap();
            parts.expire(later);
            let parts_sent = Some(api::Parts { key: 7, targets: 1 });
            let mut last =
                Submission { parts: parts_sent, ..Submission::new(Work::More(1), target("b")) };
            parts
                .complete(&mut last)
                .map(|()| Vec::from_iter(last.targets.into_iter().map(|it| it.node)))
        };
        assert_eq!(complete(now).unwrap(), ["a", "b"]);
        assert!(complete(now + limits::PARTS_WAIT).is_err());
        let too_many = vec![Target::default(); limits::INPUT_NODES + 1];
        assert!(parts.add(7, too_many, now).is_err() && parts.0.is_empty());
    }
}
