//! Catching what can be known to be wrong with a request, before any node is touched.

use super::cache::NodeCache;
use super::ironic::{Answers, Health, ImageFrom, Inquiry, Validation};
use crate::api::{Submission, Target};
use crate::nodes::rules::image::InstanceInfo;
use crate::nodes::rules::order::Order;
use crate::nodes::rules::rollout::Options;
use crate::nodes::rules::{Node, Verb};
use crate::redact::without_secrets;

#[derive(Clone, Copy)]
pub struct Preflight<'a> {
    pub submission: &'a Submission,
    pub order: &'a Order,
    /// `None` if the batch is no rollout.
    pub limits: Option<&'a Options>,
}

impl Preflight<'_> {
    /// Ironic validates a plain request by itself, and leaves the node as it is if that fails. A plan
    /// and a rollout have to know beforehand.
    fn checks_nodes(self) -> bool {
        let is_checked = matches!(
            self.order.verb,
            Verb::Deploy | Verb::Rebuild | Verb::Service | Verb::Clean | Verb::Reboot
        );
        is_checked
            && !self.submission.skips_preflight
            && (self.submission.dry_run || self.limits.is_some())
    }

    /// The image that the node would get, and where that is named.
    fn image(self, target: &Target, node: &Node) -> (InstanceInfo, ImageFrom) {
        let own = target.payload.as_ref().and_then(|payload| payload.instance_info());
        let given = own.or_else(|| self.submission.payload.instance_info());
        match (given, node.instance_info.as_deref()) {
            (Some(given), _) if given.source().is_some() => (given, ImageFrom::Request),
            (_, Some(record)) if record.source().is_none() => {
                (InstanceInfo::default(), ImageFrom::Nowhere)
            }
            (_, record) => (record.cloned().unwrap_or_default(), ImageFrom::Record),
        }
    }

    fn urls(self, target: &Target, node: &Node) -> Vec<String> {
        let (image, from) = self.image(target, node);
        let deploys = matches!(self.order.verb, Verb::Deploy | Verb::Rebuild)
            && !self.submission.skips_preflight;
        let is_needed =
            from == ImageFrom::Request || self.order.verb == Verb::Rebuild || self.checks_nodes();
        if deploys && is_needed { image.urls().map(String::from).collect() } else { Vec::new() }
    }

    pub fn inquiry(self, cache: &NodeCache) -> Inquiry {
        let mut inquiry = Inquiry {
            fields: self.limits.map(Options::fields).unwrap_or_default(),
            ..Inquiry::default()
        };
        if !self.submission.skips_preflight {
            inquiry.runbook.clone_from(&self.order.runbook);
        }
        for target in &self.submission.targets {
            let Some(cached) = cache.find(&target.node) else { continue };
            inquiry.urls.extend(self.urls(target, &cached.node));
            if self.checks_nodes() && !target.was_left_out {
                let (_, image) = self.image(target, &cached.node);
                inquiry.validations.push(Validation {
                    uuid: cached.node.uuid.to_string(),
                    verb: self.order.verb,
                    image,
                });
            }
        }
        inquiry
    }

    /// Why the request is sure to fail on `node`, if it is.
    pub fn objection(
        self,
        target: &Target,
        node: &Node,
        answers: &Answers,
        health: &Health,
    ) -> Option<String> {
        for url in self.urls(target, node) {
            if let Some(status) = answers.missing_urls.get(&url) {
                return Some(format!(
                    "{} is not there (HTTP {status}); correct it, or add --no-preflight",
                    without_secrets(&url)
                ));
            }
        }
        if let (true, Some(name)) = (answers.lacks_runbook, &self.order.runbook) {
            return Some(format!("Ironic has no runbook {name}; see `baremetal runbook list`"));
        }
        if self.checks_nodes() && health.is_unserved(node) {
            return Some("no running conductor serves it; start one".into());
        }
        answers.rejections.get(&*node.uuid).cloned()
    }

    /// The first of the rollout's fields that `node` lacks.
    pub fn missing_field(self, node: &Node, answers: &Answers) -> Option<String> {
        let values = answers.fields.get(&*node.uuid);
        let is_missing =
            |(index, _): &(usize, String)| values.is_none_or(|values| values[*index].is_none());
        self.limits?.fields().into_iter().enumerate().find(is_missing).map(|(_, field)| field)
    }
}
