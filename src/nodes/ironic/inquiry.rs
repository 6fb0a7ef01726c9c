//! What a request needs to know beyond its nodes' states: their other fields, and whether it can work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use super::machine::{self, Facts, Survey};
use super::{details, images};
use crate::http::Transport;
use crate::limits;
use crate::model::call::Fault;
use crate::model::image::InstanceInfo;
use crate::model::order::dropped_step;
use crate::model::rollout::Groups;
use crate::model::{Node, Verb};
use crate::nodes::rules::refusal::Refusal;
use crate::openstack::rest::{Api, Page, escape};
use crate::openstack::session::Reply;
use crate::text::is_uuid;

/// Among the fields, this stands for the image that the node's record names.
pub const IMAGE: &str = "image";

#[derive(Debug, Default)]
pub struct Inquiry {
    /// Paths such as `extra.rack`, to be read for the whole fleet.
    pub fields: Vec<String>,
    /// The nodes that the last sweep saw. Those that the list of fields lacks are read one by one.
    pub fleet: Vec<Arc<Node>>,
    pub images: images::Questions,
    pub runbook: Option<String>,
    pub validations: Vec<Validation>,
    pub survey: Survey,
}

#[derive(Debug)]
pub struct Validation {
    pub uuid: String,
    pub verb: Verb,
    pub image: ImageFrom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFrom {
    Request,
    Record,
    Nowhere,
}

/// What an [`Inquiry`] has found. A check that got no definite answer refuses no node, since the
/// conductor may reach servers that the agent cannot.
#[derive(Debug, Default)]
pub struct Answers {
    pub fields: Groups,
    /// One of those fields that Ironic's nodes do not have.
    pub unknown_field: Option<String>,
    /// What the survey has found, by UUID.
    pub machines: BTreeMap<String, Facts>,
    pub images: images::Findings,
    /// Why the runbook is sure to fail on every node.
    pub runbook_fault: Option<String>,
    /// Why a node is sure to be refused, by UUID.
    pub rejections: BTreeMap<String, String>,
    /// What got no definite answer, in words.
    pub unchecked: Vec<String>,
}

impl Inquiry {
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
            && self.images.files.is_empty()
            && self.runbook.is_none()
            && self.validations.is_empty()
            && self.survey.nodes.is_empty()
    }

    /// `web` has none of the cloud's credentials.
    pub(super) fn answer(
        self,
        api: &Api,
        version: u32,
        web: &dyn Transport,
    ) -> Result<Answers, Fault> {
        let (fields, unknown_field) = read_fields(api, version, &self.fields, &self.fleet)?;
        let machines = self.survey.make(api, version, Instant::now() + limits::PREFLIGHT_TIME);
        let mut answers = Answers { fields, unknown_field, machines, ..Answers::default() };
        let deadline = Instant::now() + limits::PREFLIGHT_TIME;
        answers.images = self.images.ask(web, deadline);
        answers.unchecked.append(&mut answers.images.unchecked);
        let mut needed_trait = None;
        if let Some(name) = &self.runbook {
            match api.find::<Value>(&format!("/v1/runbooks/{}", escape(name))) {
                Ok(Some(runbook)) => {
                    needed_trait = runbook["name"].as_str().map(String::from);
                    answers.runbook_fault =
                        runbook["steps"].as_array().and_then(|steps| dropped_step(steps));
                }
                Ok(None) => {
                    answers.runbook_fault =
                        Some(format!("Ironic has no runbook {name}; see `baremetal runbook list`"));
                }
                Err(fault) => {
                    needed_trait = Some(name.clone()).filter(|name| !is_uuid(name));
                    answers.unchecked.push(format!(
                        "the agent cannot tell whether runbook {name} exists: {fault}"
                    ));
                }
            }
        }
        let mut unvalidated = self.validations.len();
        for validation in self.validations.into_iter().take_while(|_| Instant::now() < deadline) {
            match rejection(api, &validation, needed_trait.as_deref()) {
                Ok(why) => {
                    unvalidated -= 1;
                    answers.rejections.extend(why.map(|why| (validation.uuid, why)));
                }
                // Ironic does not answer, and each further call would wait for the time-out too.
                Err(Fault::Lost(_)) => break,
                Err(_) => {}
            }
        }
        if unvalidated > 0 {
            answers.unchecked.push(format!("Ironic has not validated {unvalidated} of the nodes"));
        }
        Ok(answers)
    }
}

fn rejection(
    api: &Api,
    Validation { uuid, verb, image }: &Validation,
    needed_trait: Option<&str>,
) -> Result<Option<String>, Fault> {
    // At the microversions that we speak, a runbook's name is the trait that allows it.
    if let Some(name) = needed_trait {
        let node: Value = api.get(&format!("/v1/nodes/{}?fields=traits", escape(uuid)))?;
        if node["traits"].as_array().is_some_and(|traits| !traits.contains(&name.into())) {
            return Ok(Some(format!(
                "it lacks the trait {name}, so Ironic would refuse the runbook; add the trait, or select with --where traits={name}"
            )));
        }
    }
    let deploys = matches!(verb, Verb::Deploy | Verb::Rebuild);
    if deploys && *image == ImageFrom::Nowhere && needs_image(api, uuid)? {
        return Ok(Some("it has no image; give --image or --manifest".into()));
    }
    let invalid = match details::invalid_interfaces(api, uuid) {
        Err(Fault::Answered { status: 400, message, .. }) => {
            return Ok(Some(format!("Ironic rejects it: {message}")));
        }
        Err(fault) if Refusal::of(&fault) == Refusal::NoConductor => {
            return Ok(Some("no running conductor serves it; start one".into()));
        }
        invalid => invalid?,
    };
    // Ironic validates the record as it is, with the image that is about to be replaced.
    let is_about_image = |reason: &str| {
        ["image", "instance_info", "href", "kernel", "root_gb"]
            .iter()
            .any(|word| reason.contains(word))
    };
    let matters = |(interface, reason): &(String, String)| match interface.as_str() {
        "power" => true,
        "network" => !verb.is_power(),
        "boot" | "deploy" | "storage" => {
            deploys && !(*image == ImageFrom::Request && is_about_image(reason))
        }
        _ => false,
    };
    Ok(invalid.into_iter().find(matters).map(|(interface, reason)| {
        format!("Ironic's validation rejects its {interface} settings: {reason}")
    }))
}

/// A node that boots from a volume, or has deploy steps of its own, has no image.
fn needs_image(api: &Api, uuid: &str) -> Result<bool, Fault> {
    let node: Value = api.get(&format!("/v1/nodes/{}", escape(uuid)))?;
    let has_volume = node["storage_interface"].as_str().is_some_and(|name| name != "noop");
    // Where the interface is not shown, Ironic's validation decides.
    let interface = node["deploy_interface"].as_str();
    Ok(!has_volume && interface.is_some_and(|name| !matches!(name, "custom-agent" | "noop")))
}

/// Also returns a field that the nodes do not have, if one is asked for.
fn read_fields(
    api: &Api,
    version: u32,
    paths: &[String],
    fleet: &[Arc<Node>],
) -> Result<(Groups, Option<String>), Fault> {
    let (mut groups, mut unknown) = (Groups::new(), None);
    if paths.is_empty() {
        return Ok((groups, unknown));
    }
    let tops: BTreeSet<&str> = paths
        .iter()
        .filter_map(|path| path.split('.').next())
        .map(|top| if top == IMAGE { "instance_info" } else { top })
        .collect();
    let value = |node: &Value, path: &str| match path {
        IMAGE => machine::image_of(&InstanceInfo(node["instance_info"].as_object()?.clone())),
        _ => field(node, path),
    };
    let values = |node: &Value| {
        (
            node["uuid"].as_str().unwrap_or_default().to_owned(),
            paths.iter().map(|path| value(node, path)).collect(),
        )
    };
    let page = |reply: &Reply| {
        let Page { items: nodes, has_more } = super::page::<Value>(api, reply)?;
        unknown = nodes
            .first()
            .and_then(|node| tops.iter().find(|top| node.get(**top).is_none()))
            .map(ToString::to_string);
        Ok(Page { items: nodes.iter().map(values).collect(), has_more })
    };
    // `fields=` fails on an unknown name, and some fields are only in the detailed listing. So it
    // is used only for names that are known to work.
    let is_column = |name: &&str| {
        ["extra", "properties", "instance_info", "driver_info", "driver", "name"].contains(name)
    };
    let fields = if tops.iter().all(is_column) {
        format!("?fields=uuid,{}", Vec::from_iter(tops.iter().copied()).join(","))
    } else {
        "/detail?".into()
    };
    let path = format!("/v1/nodes{fields}{}", super::reader::children(version));
    let mut take = |(uuid, values)| drop(groups.insert(uuid, values));
    api.scan(
        &path,
        limits::DETAILED_PAGE_ITEMS,
        |(uuid, _): &(String, Vec<Option<String>>)| uuid,
        page,
        &mut take,
    )?;
    // A node that the list has missed would not count against the limits of its group.
    let missed = Vec::from_iter(fleet.iter().filter(|node| !groups.contains_key(&*node.uuid)));
    if missed.len() > limits::UNLISTED_NODES {
        let count = missed.len();
        return Err(Fault::Lost(format!(
            "Ironic's list lacks {count} nodes that the last sweep saw; try again after the next sweep"
        )));
    }
    for node in missed {
        groups.extend(api.find(&format!("/v1/nodes/{}", escape(&node.uuid)))?.as_ref().map(values));
    }
    Ok((groups, unknown))
}

/// The value at a dotted path, as text. A key may itself have dots.
fn field(value: &Value, path: &str) -> Option<String> {
    match value.get(path) {
        Some(Value::Null) => None,
        Some(Value::String(text)) => Some(text.clone()),
        Some(other) => Some(other.to_string()),
        None => path.split_once('.').and_then(|(first, rest)| field(value.get(first)?, rest)),
    }
}
