//! Catching what can be known to be wrong with a request, before any node is touched.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::intent::{Candidate, Intent};
use crate::api::Submission;
use crate::model::State;
use crate::model::image::InstanceInfo;
use crate::model::ready::{Probe, is_http};
use crate::model::rollout::{Groups, Options};
use crate::model::{Feature, Node, Verb};
use crate::nodes::ironic::{Answers, ImageFrom, Inquiry, Validation};
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;
use crate::text::redact::without_secrets;
use crate::text::some_of;

#[derive(Clone, Copy)]
pub struct Preflight<'a> {
    pub view: View<'a>,
    pub submission: &'a Submission,
    pub batch: &'a Batch,
}

/// What the servers have said about the image that one node is to get.
#[derive(Default)]
pub struct ImageFacts {
    pub is_raw: bool,
    pub sum: Option<String>,
}

impl Preflight<'_> {
    fn options(&self) -> Option<&Options> {
        self.batch.limits.as_ref().map(|limits| &limits.options)
    }

    /// The fields that are read for the whole fleet: those of the groups, and then those of `--ready`.
    fn fields(self) -> Vec<String> {
        self.options()
            .map(|options| [options.fields(), options.ready_fields()].concat())
            .unwrap_or_default()
    }

    /// Ironic validates a plain request by itself, and leaves the node as it is if that fails. A plan
    /// and a rollout have to know beforehand.
    fn checks_nodes(self) -> bool {
        let is_checked = matches!(
            self.batch.order.verb,
            Verb::Deploy | Verb::Rebuild | Verb::Service | Verb::Clean | Verb::Reboot
        );
        is_checked
            && !self.submission.skips_preflight
            && (self.submission.dry_run || self.batch.limits.is_some())
    }

    /// The image that the node would get, and where that is named.
    fn image(self, candidate: &Candidate, node: &Node) -> (InstanceInfo, ImageFrom) {
        let own = candidate.target.payload.as_ref().and_then(|payload| payload.instance_info());
        let given = own.or_else(|| self.submission.payload.instance_info());
        match (given, node.instance_info.as_deref()) {
            (Some(given), _) if given.source().is_some() => (given, ImageFrom::Request),
            (_, Some(record)) if record.source().is_none() => {
                (InstanceInfo::default(), ImageFrom::Nowhere)
            }
            (_, record) => (record.cloned().unwrap_or_default(), ImageFrom::Record),
        }
    }

    /// Like [`Self::image`], but `None` if the image's files need no check.
    fn checked_image(
        self,
        candidate: &Candidate,
        node: &Node,
    ) -> Option<(InstanceInfo, ImageFrom)> {
        let ((image, from), verb) = (self.image(candidate, node), self.batch.order.verb);
        let is_check_only = candidate.row.as_ref().is_some_and(|row| row.has_operated);
        let deploys = matches!(verb, Verb::Deploy | Verb::Rebuild)
            && !self.submission.skips_preflight
            && !is_check_only;
        // In an update, a node that is not in use gets only firmware, so its image is not checked.
        let deploys =
            deploys && (self.batch.order.procedure.is_none() || node.provision_state.is_occupied());
        let is_needed = from == ImageFrom::Request || verb == Verb::Rebuild || self.checks_nodes();
        (deploys && is_needed).then_some((image, from))
    }

    pub fn inquiry(self, intent: &Intent) -> Inquiry {
        let View { settings, cache, conductors, .. } = self.view;
        let mut inquiry = Inquiry { fields: self.fields(), ..Inquiry::default() };
        if !inquiry.fields.is_empty() {
            inquiry.fleet = cache.kept().map(|cached| Arc::clone(&cached.node)).collect();
        }
        inquiry.runbook =
            self.batch.order.runbook.clone().filter(|_| !self.submission.skips_preflight);
        let order = &self.batch.order;
        (inquiry.survey.firmware, inquiry.survey.traces) =
            (order.firmware().is_some(), order.verb == Verb::Deploy);
        inquiry.survey.skip_list = self.plans_cleaning();
        let images = &mut inquiry.images;
        images.may_have_login = conductors.ring().is_shared()
            || settings.conductor.as_ref().is_none_or(|conductor| conductor.has_image_login);
        for candidate in intent.candidates.iter().filter(|candidate| candidate.verdict.is_none()) {
            let Some(cached) = cache.find(&candidate.target.node) else { continue };
            if let Some((image, from)) = self.checked_image(candidate, &cached.node) {
                images.files.extend(image.files().map(String::from));
                if let Some(source) = image.text("image_source") {
                    let lacks_format =
                        from == ImageFrom::Request && !image.0.contains_key("image_disk_format");
                    images.formats.extend(lacks_format.then(|| source.into()));
                    if let Some(file) = image.checksum().filter(|sum| is_http(sum)) {
                        images.checksum_files.entry(file.into()).or_default().insert(source.into());
                    }
                }
            }
            if self.needs_survey(&cached.node) {
                inquiry.survey.nodes.push(Arc::clone(&cached.node));
            }
            if self.checks_nodes()
                && (candidate.target.shown.is_some() || !self.submission.is_agreed)
            {
                let (uuid, (_, image)) =
                    (cached.node.uuid.to_string(), self.image(candidate, &cached.node));
                inquiry.validations.push(Validation { uuid, verb: self.batch.order.verb, image });
            }
        }
        inquiry
    }

    fn plans_cleaning(self) -> bool {
        let cleans = matches!(
            self.batch.order.verb,
            Verb::Undeploy | Verb::Provide | Verb::Recover | Verb::Clean
        );
        cleans && self.submission.dry_run && !self.submission.skips_preflight
    }

    /// A sweep reads whether an available node is wiped, but may not have come since it was released.
    fn needs_survey(self, node: &Node) -> bool {
        let lacks_traces = self.batch.order.verb == Verb::Deploy
            && node.provision_state == State::Available
            && node.traces.is_none()
            && node.provision_updated_at.is_some()
            && (self.submission.dry_run || self.view.lives.last_project(&node.uuid).is_some());
        lacks_traces || self.plans_cleaning() || self.batch.order.firmware().is_some()
    }

    /// What is known of the node's new image, or why the request is sure to fail on it.
    pub fn judge(
        self,
        candidate: &Candidate,
        node: &Node,
        answers: &Answers,
    ) -> Result<ImageFacts, String> {
        let facts = match self.checked_image(candidate, node) {
            Some((image, from)) => {
                judge_image(&image, from, candidate.former_sum.as_deref(), answers)?
            }
            None => ImageFacts::default(),
        };
        let (image, from) = self.image(candidate, node);
        let is_unclear =
            image.checksum().is_some() && image.hash_algorithm(facts.sum.as_deref()).is_none();
        if is_unclear
            && from == ImageFrom::Request
            && !self.view.settings.release().has(Feature::ShaChecksums)
        {
            return Err("this release's ramdisk has to be told the checksum's algorithm, and the agent cannot tell it from the file; give the sum itself".into());
        }
        let outage = self.checks_nodes() && self.view.conductors.health().is_unserved(node);
        let objection = (answers.runbook_fault.clone())
            .or(outage.then(|| "no running conductor serves it; start one".into()))
            .or(answers.rejections.get(&*node.uuid).cloned());
        objection.map_or(Ok(facts), Err)
    }

    /// What the node has to answer, if the rollout has `--ready`.
    pub fn probe(self, node: &Node, answers: &Answers) -> Result<Option<Probe>, String> {
        let Some((options, url)) =
            self.options().and_then(|options| Some((options, options.ready_url()?)))
        else {
            return Ok(None);
        };
        let fields = self.fields();
        let value = |name: &str| match name {
            "name" => Some(node.label()),
            "uuid" => Some(&*node.uuid),
            _ => answers
                .fields
                .get(&*node.uuid)?
                .get(fields.iter().position(|field| field == name)?)?
                .as_deref(),
        };
        let probe = Probe::new(url, options.ready_text.as_deref(), value);
        probe.map(Some).map_err(|why| format!("--ready cannot be filled in for it, as {why}"))
    }

    /// Whether the answers have the fields that the rollout needs.
    pub fn has_fields(self, answers: &Answers) -> bool {
        self.fields().is_empty() || !answers.fields.is_empty()
    }

    /// The groups of the rollout's `nodes` and of their neighbours. It is an error if a node has no
    /// value for a field, or if a value is also spelt another way, which would split its group.
    pub fn groups(self, nodes: &[&Node], answers: &Answers) -> Result<Groups, String> {
        let value = |uuid: &str, index: usize| answers.fields.get(uuid)?.get(index)?.as_deref();
        for (index, field) in self.fields().iter().enumerate() {
            let lacking = nodes
                .iter()
                .filter(|node| value(&node.uuid, index).is_none_or(|it| it.trim().is_empty()));
            let names: Vec<&str> = lacking.map(|node| node.label()).collect();
            if !names.is_empty() {
                let names = some_of(&names, names.len(), 20);
                return Err(format!(
                    "{field} is not set on {names}, so nothing was started; set it, or leave them out"
                ));
            }
        }
        let fields = self.options().map(Options::fields).unwrap_or_default();
        let loosely = |value: &str| value.split_whitespace().collect::<String>().to_lowercase();
        let mut related = BTreeSet::new();
        for (index, field) in fields.iter().enumerate() {
            let spelling = |uuid| value(uuid, index).map(|value| (loosely(value), (value, uuid)));
            let own: BTreeMap<String, (&str, &str)> =
                nodes.iter().filter_map(|node| spelling(&node.uuid)).collect();
            for (key, (theirs, uuid)) in answers.fields.keys().filter_map(|uuid| spelling(uuid)) {
                match own.get(&key) {
                    Some((ours, other)) if *ours != theirs => {
                        let (first, second) = (self.view.name(other), self.view.name(uuid));
                        return Err(format!(
                            "{field} is {ours:?} on {first} and {theirs:?} on {second}, so nothing was started; spell it one way"
                        ));
                    }
                    Some(_) => drop(related.insert(uuid)),
                    None => {}
                }
            }
        }
        Ok(related
            .into_iter()
            .map(|uuid| (uuid.into(), answers.fields[uuid][..fields.len()].into()))
            .collect())
    }
}

/// `former_sum` is the sum that the image had when it was last sent.
fn judge_image(
    image: &InstanceInfo,
    from: ImageFrom,
    former_sum: Option<&str>,
    answers: &Answers,
) -> Result<ImageFacts, String> {
    let found = &answers.images;
    for url in image.files().chain(image.checksum()) {
        if let Some(status) = found.refused.get(url) {
            let what = if matches!(status, 404 | 410) {
                "is not there"
            } else {
                "is refused by its server"
            };
            return Err(format!(
                "{} {what} (HTTP {status}); correct it, or add --no-preflight if only the conductor can read it",
                without_secrets(url)
            ));
        }
    }
    let source = image.source().unwrap_or_default();
    let file = image.checksum().unwrap_or_default();
    let sum = match found.sums.get(&(file.into(), source.into())) {
        Some(None) => {
            let (file, source) = (without_secrets(file), without_secrets(source));
            return Err(format!(
                "{file} has no line for {source}; add one, or give the sum itself"
            ));
        }
        Some(Some(sum)) if former_sum.is_some_and(|former| former != sum) => {
            return Err(format!(
                "{} has another checksum by now, so it no longer holds the same image; use `pointsman node rebuild --image`",
                without_secrets(source)
            ));
        }
        sum => sum.cloned().flatten(),
    };
    let lacks_format = from == ImageFrom::Request && !image.0.contains_key("image_disk_format");
    Ok(ImageFacts { is_raw: lacks_format && found.raw.contains(source), sum })
}
