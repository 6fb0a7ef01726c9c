//! Reading what no listing shows of a node: its history, its validation and its ports.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::history::{self, Event};
use super::steps::{self, Record};
use crate::model::call::Fault;
use crate::model::image::InstanceInfo;
use crate::model::{Feature, Node, Release, State};
use crate::nodes::rules::case::{Details, Port};
use crate::openstack::rest::{Api, escape};
use crate::openstack::session::Reply;
use crate::text::redact::without_secrets;
use crate::{limits, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Its image and its step.
    Record,
    /// Also its history and ports, which come from the database.
    History,
    /// Also its validation, which needs its conductor.
    Validation,
}

/// A text of Ironic's, without secrets and of a bounded length.
pub fn readable(text: &str) -> Box<str> {
    text::printable(&text::keep_ends(without_secrets(text).trim(), limits::NODE_ERROR_CHARS)).into()
}

pub fn read(api: &Api, version: u32, node: &Node, depth: Depth) -> Result<Details, Fault> {
    let path = format!("/v1/nodes/{}", escape(&node.uuid));
    let record: Record = api
        .get(&format!("{path}?fields={},instance_info", super::fields(&steps::FIELDS, version)))?;
    let mut details = Details {
        error: node.last_error.clone(),
        image: record.instance_info.as_ref().and_then(super::machine::image_of).map(Into::into),
        steps: record.steps(node, version),
        ..Details::default()
    };
    if depth == Depth::Record {
        return Ok(details);
    }
    let mut gaps = Vec::new();
    if Release::from(version).has(Feature::History)
        && (node.provision_state.is_failed() || node.fault.is_some() || node.last_error.is_some())
    {
        match history::read(api, &node.uuid) {
            Ok(events) => {
                if let Some(Event { event: Some(error), created_at, .. }) =
                    history::last_error(&events, node)
                {
                    (details.error, details.error_at) = (Some(readable(error).into()), *created_at);
                }
            }
            Err(fault) => gaps.push(("history", fault)),
        }
    }
    match ports(api, &path) {
        Ok(ports) => details.ports = Some(ports),
        Err(fault) => gaps.push(("ports", fault)),
    }
    if depth == Depth::Validation {
        match invalid_interfaces(api, &node.uuid) {
            Ok(invalid) => details.invalid = relevant(invalid, node),
            // That is how Ironic says that the node's driver or one of its interfaces is missing.
            Err(Fault::Answered { status: 400, message, .. }) => details.invalid = vec![message],
            Err(fault) => gaps.push(("validation", fault)),
        }
    }
    details.is_incomplete = gaps
        .iter()
        .any(|(what, fault)| *what == "history" && !matches!(fault.status(), Some(400..500)));
    details.gaps = gaps
        .into_iter()
        .map(|(what, fault)| format!("its {what} cannot be read: {fault}"))
        .collect();
    Ok(details)
}

fn ports(api: &Api, path: &str) -> Result<Vec<Port>, Fault> {
    let listed: Value = api.get(&format!("{path}/ports?fields=address,internal_info&limit=16"))?;
    let port = |port: &Value| {
        let vif = |(key, id): (&String, &Value)| {
            Some(text::one_line(&format!(
                "{} port {}",
                key.strip_suffix("_vif_port_id")?,
                id.as_str()?
            )))
        };
        Port {
            address: text::one_line(port["address"].as_str().unwrap_or_default()),
            vifs: port["internal_info"].as_object().into_iter().flatten().filter_map(vif).collect(),
        }
    };
    Ok(listed["ports"].as_array().into_iter().flatten().map(port).collect())
}

/// The interfaces that `validate` rejects, each with its reason. It changes nothing.
pub fn invalid_interfaces(api: &Api, uuid: &str) -> Result<BTreeMap<String, String>, Fault> {
    let answers: BTreeMap<String, Value> =
        api.get(&format!("/v1/nodes/{}/validate", escape(uuid)))?;
    let reason =
        |answer: &Value| readable(answer["reason"].as_str().unwrap_or("no reason is given")).into();
    let rejected = answers.into_iter().filter(|(_, answer)| answer["result"] == false);
    Ok(rejected.map(|(interface, answer)| (interface, reason(&answer))).collect())
}

/// Leaves out the optional interfaces, and the complaint that a free node has no image.
fn relevant(invalid: BTreeMap<String, String>, node: &Node) -> Vec<String> {
    let needs_image = matches!(node.provision_state, State::DeployFailed | State::AdoptFailed);
    let matters = |(interface, reason): &(String, String)| match interface.as_str() {
        "power" | "management" | "network" => true,
        "boot" | "deploy" => {
            needs_image || !reason.contains("instance_info") && !reason.contains("image_source")
        }
        _ => false,
    };
    let mut by_reason: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (interface, reason) in invalid.into_iter().filter(matters) {
        by_reason.entry(reason).or_default().push(interface);
    }
    by_reason
        .into_iter()
        .map(|(reason, interfaces)| format!("{}: {reason}", interfaces.join(", ")))
        .collect()
}

/// How many of the active nodes that are not in maintenance run each image.
pub fn count_images(api: &Api) -> Result<BTreeMap<Box<str>, usize>, Fault> {
    #[derive(Deserialize)]
    struct Listed {
        uuid: String,
        instance_info: Option<InstanceInfo>,
    }
    let page = |reply: &Reply| super::page(api, reply);
    let mut counts = BTreeMap::new();
    let mut count = |node: Listed| {
        if let Some(source) = node.instance_info.as_ref().and_then(InstanceInfo::source) {
            *counts.entry(readable(source)).or_default() += 1;
        }
    };
    let path = "/v1/nodes?fields=uuid,instance_info&provision_state=active&maintenance=false";
    api.scan(path, limits::PAGE_ITEMS, |node: &Listed| &node.uuid, page, &mut count)?;
    Ok(counts)
}
