//! What the machine's past says about a request: whether it is needed, and what the operator should know.

use super::intent::Candidate;
use crate::api::{Submission, Work};
use crate::engine::Context;
use crate::model::cleaning::{Cleaning, Expectation};
use crate::model::currency::{Currency, Versions};
use crate::model::order::Payload;
use crate::model::ready::is_http;
use crate::model::{Node, State, Verb};
use crate::nodes::fleet::{lives, machines};
use crate::nodes::ironic::Answers;
use crate::nodes::ironic::machine::Facts;
use crate::nodes::rules::evidence::{Given, Lookups};
use crate::nodes::rules::procedure::{Known, Leg};
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;

pub struct Machine<'a> {
    pub view: View<'a>,
    pub salt: &'a str,
    pub submission: &'a Submission,
    pub answers: &'a Answers,
    pub batch: &'a Batch,
    pub candidate: &'a Candidate,
    pub context: &'a Context,
}

impl Machine<'_> {
    fn facts(&self, node: &Node) -> Option<&Facts> {
        self.answers.machines.get(&*node.uuid)
    }

    pub fn cleaning(&self, node: &Node) -> Cleaning {
        self.view.lives.cleaning(node, self.facts(node).and_then(|facts| facts.traces))
    }

    /// `payload` is what the node would be sent.
    pub fn known(&self, node: &Node, payload: &Payload) -> Known {
        let (order, row) = (&self.batch.order, self.candidate.row.as_ref());
        let found = self.facts(node).map_or(Versions::new(), |facts| facts.firmware.clone());
        let mut firmware =
            order.firmware().and_then(|wanted| Currency::of_firmware(wanted, &found));
        if row.is_some()
            && node.provision_state.is_failed()
            && node.provision_state != State::DeployFailed
        {
            // The runbook has to end well, whatever it has installed by now.
            firmware = firmware.map(|_| Currency::Behind("its runbook has failed".into()));
        }
        // A retry, a resume and an undo are for nodes that the operator knows to be behind.
        let is_new = matches!(self.submission.work, Work::New(_) | Work::More(_))
            && self.batch.undoes.is_none();
        let compares =
            order.verb == Verb::Rebuild && (order.procedure.is_some() || is_new && !order.again);
        Known {
            cleaning: self.cleaning(node),
            image: compares.then(|| self.image(node, payload)).flatten(),
            firmware,
            was_available: row
                .is_some_and(|row| row.job.later.iter().any(|leg| leg.verb == Verb::Provide)),
        }
    }

    /// `None` if the request names no image, or the node runs none.
    fn image(&self, node: &Node, payload: &Payload) -> Option<Currency> {
        let (wanted, state) = (payload.instance_info()?, &node.provision_state);
        let source = wanted.source()?;
        let standing = machines::standing(&node.uuid, self.context);
        let replacement = standing.replacement.as_ref().filter(|it| it.describes(node));
        match state {
            State::DeployFailed => {
                return Some(Currency::Behind("its last deploy has failed".into()));
            }
            State::Active | State::ServiceFailed => {}
            _ if self.batch.order.procedure.is_none() || !state.is_occupied() => return None,
            _ => return Some(Currency::Unknown(format!("it is {state}"))),
        }
        // Where a rollout cannot see a boot, the only check is a person's look at the canary.
        let had_check = |id| {
            self.view.batches.get(id).is_ok_and(|batch| {
                let was_turned_down = batch.stopped.is_some() && !batch.is_canary_approved;
                batch.limits.as_ref().is_some_and(|limits| {
                    limits.boot_time.is_none() || limits.needs_look && was_turned_down
                })
            })
        };
        if replacement.is_some_and(|it| !it.has_worked && had_check(it.batch)) {
            return Some(Currency::Behind("its last image has not passed its check".into()));
        }
        let (images, life) =
            (&self.answers.images, lives::life(&node.uuid, self.context).unwrap_or_default());
        let lookups = Lookups {
            wanted_sum: wanted
                .checksum()
                .and_then(|file| images.sums.get(&(file.into(), source.into()))?.as_deref()),
            redirects: if is_http(source) {
                images.redirects.get(source).copied()
            } else {
                Some(false)
            },
            is_sum_refused: wanted.checksum().is_some_and(|file| images.refused.contains_key(file)),
            sent_sum: replacement.and_then(|it| it.image.as_ref()?.known_sum()),
            seen_image: life.seen_image(),
        };
        let given = Given { order: &self.batch.order, payload, salt: self.salt };
        let record = node.instance_info.as_deref().cloned().unwrap_or_default();
        Some(
            match (
                given.compare(&standing.digests(node), &record, &lookups),
                self.view.foreign_mark(node),
            ) {
                (Currency::Current(_), Some(mark)) => {
                    Currency::Unknown(format!("it has the image, and is still {mark}"))
                }
                (currency, _) => currency,
            },
        )
    }

    /// What the plan adds about the node, or why the request is refused for it. `legs` are a procedure's.
    pub fn remarks(&self, node: &Node, legs: &[Leg]) -> Result<Vec<String>, String> {
        let (order, mut remarks) = (&self.batch.order, Vec::new());
        let cleaning = self.cleaning(node);
        if order.verb == Verb::Deploy
            && node.provision_state == State::Available
            && cleaning.falls_short_of(Expectation::Full)
        {
            let other = self
                .view
                .lives
                .last_project(&node.uuid)
                .filter(|last| Some(*last) != node.project());
            // A site that erases only the partition tables has accepted what that leaves.
            let expected = self
                .view
                .settings
                .expect_cleaning
                .max(Some(Expectation::Any))
                .unwrap_or(Expectation::Any);
            if let Some(project) =
                other.filter(|_| cleaning.falls_short_of(expected) && !order.allows_unwiped)
            {
                return Err(format!(
                    "it holds the data of project {project}; erase it first, or add --allow-unwiped"
                ));
            }
            remarks.push(cleaning.describe().into());
        }
        let burns_in = legs.iter().any(|leg| leg.verb == Verb::Clean);
        if order.verb == Verb::Provide
            && !burns_in
            && let Some(step) =
                lives::life(&node.uuid, self.context).unwrap_or_default().failed_burn_in()
        {
            if !self.submission.dry_run && !self.submission.is_confirmed {
                return Err(format!(
                    "it has failed its burn-in, in step {step}; run that again, or add --yes to offer it anyway"
                ));
            }
            remarks.push(format!("it has failed its burn-in, in step {step}"));
        }
        if let Some(facts) =
            self.facts(node).filter(|_| order.firmware().is_none() && order.verb != Verb::Deploy)
        {
            let site = self.view.conductors.automated_clean(
                self.view.cache,
                &node.uuid,
                self.view.settings,
            );
            let read_only =
                site.filter(|site| site.skips_read_only).map(|_| "any read-only disk".to_owned());
            remarks.extend(
                facts
                    .skip_list
                    .iter()
                    .chain(&read_only)
                    .map(|disks| format!("an erase skips {disks}")),
            );
        }
        let health =
            node.health.as_deref().filter(|health| ["Warning", "Critical"].contains(health));
        remarks.extend(health.map(|health| format!("its health is {health}")));
        Ok(remarks)
    }
}
