//! Reading what no listing shows of a node: its history, its validation and its ports.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::steps::{self, Record};
use crate::call::Fault;
use crate::model::image::InstanceInfo;
use crate::model::{Node, State};
use crate::nodes::rules::case::{Details, Port};
use crate::openstack::rest::{Api, escape};
use crate::openstack::session::Reply;
use crate::redact::without_secrets;
use crate::time::Time;
use crate::{limits, text};

/// The microversion that brought the history.
const HISTORY: u32 = 78;
/// Ironic may record an error this long before it has cleaned up and stored the failed state.
const CLEAN_UP_TIME: Duration = Duration::from_mins(30);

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
        image: record.instance_info.as_ref().and_then(InstanceInfo::source).map(readable),
        steps: record.steps(node, version),
        ..Details::default()
    };
    if depth == Depth::Record {
        return Ok(details);
    }
    let mut gaps = Vec::new();
    if version >= HISTORY
        && (node.provision_state.is_failed() || node.fault.is_some() || node.last_error.is_some())
    {
        match last_error(api, &path, node) {
            Ok(Some(Event { event: Some(error), created_at, .. })) => {
                details.error = Some(readable(&error));
                details.error_at = created_at;
            }
            Ok(_) => {}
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

#[derive(Clone, Deserialize)]
struct Event {
    created_at: Option<Time>,
    severity: Option<String>,
    event_type: Option<String>,
    event: Option<String>,
}

/// The error that ended the node's last operation.
fn last_error(api: &Api, path: &str, node: &Node) -> Result<Option<Event>, Fault> {
    #[derive(Deserialize)]
    struct History {
        history: Vec<Event>,
    }
    let query = format!("detail=true&sort_dir=desc&limit={}", limits::HISTORY_EVENTS);
    let History { history } = api.get(&format!("{path}/history?{query}"))?;
    Ok(choose_error(&history, node).cloned())
}

/// `history` is newest first.
fn choose_error<'a>(history: &'a [Event], node: &Node) -> Option<&'a Event> {
    let kind = |event: &'a Event| event.event_type.as_deref().unwrap_or_default();
    let is_recent = |event: &&'a Event| {
        !kind(event).ends_with("_start")
            && event.created_at.map(|at| at + CLEAN_UP_TIME) >= node.provision_updated_at
    };
    let errors = history
        .iter()
        .take_while(is_recent)
        .filter(|event| event.severity.as_deref() == Some("ERROR"));
    // The event that closes an operation only names its step. Power sync and later power changes have
    // errors of their own, and Ironic gives the latter no type.
    let is_about_power = |event: &'a Event| {
        let text = event.event.as_deref().unwrap_or_default();
        kind(event) == "monitoring" || text.starts_with("Failed to change power state")
    };
    let has_failed = node.provision_state.is_failed();
    errors.min_by_key(|event| (kind(event).ends_with("_end"), has_failed && is_about_power(event)))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_error_is_that_of_the_last_operation_and_not_its_closing_event_or_power_sync() {
        let node = Node {
            provision_state: State::DeployFailed,
            provision_updated_at: Some("2026-01-01T10:00:00".parse().unwrap()),
            ..Node::default()
        };
        let chosen = |events: &[(&str, &str)]| {
            let event = |(time, kind): &(&str, &str)| json!({"created_at": format!("2026-01-01T{time}:00"), "severity": "ERROR", "event_type": kind});
            let history: Vec<Event> =
                serde_json::from_value(events.iter().map(event).collect()).unwrap();
            choose_error(&history, &node).and_then(|event| event.event_type.clone())
        };
        assert_eq!(
            chosen(&[("11:00", "monitoring"), ("10:00", "deployment_end"), ("09:59", "deploying")])
                .unwrap(),
            "deploying"
        );
        assert_eq!(
            chosen(&[
                ("10:00", "deployment_end"),
                ("09:58", "deployment_start"),
                ("09:57", "cleaning")
            ])
            .unwrap(),
            "deployment_end"
        );
        assert_eq!(chosen(&[("08:00", "cleaning")]), None);

        let event = |kind: &str, text: &str| Event {
            created_at: node.provision_updated_at,
            severity: Some("ERROR".into()),
            event_type: Some(kind.into()),
            event: Some(text.into()),
        };
        let history = [event("UNKNOWN", "Failed to change power state"), event("deploying", "why")];
        assert_eq!(choose_error(&history, &node).unwrap().event.as_deref(), Some("why"));
    }
}
