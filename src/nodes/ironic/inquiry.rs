//! What a request needs to know beyond its nodes' states: their other fields, and whether it can work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use ureq::http::Uri;

use super::details;
use crate::call::Fault;
use crate::http::Transport;
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::refusal::Refusal;
use crate::nodes::rules::rollout::Groups;
use crate::openstack::rest::{Api, Page, escape};
use crate::openstack::session::Reply;
use crate::redact::without_secrets;
use crate::text::some_of;

const IMAGE_SERVER_TIMEOUT: Duration = Duration::from_secs(3);
const REDIRECTS: usize = 5;

#[derive(Debug, Default)]
pub struct Inquiry {
    /// Paths such as `extra.rack`, to be read for the whole fleet.
    pub fields: Vec<String>,
    /// Images and checksum files.
    pub urls: BTreeSet<String>,
    pub runbook: Option<String>,
    pub validations: Vec<Validation>,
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

/// Only a definite answer refuses a node. The conductor may reach what the agent cannot.
#[derive(Debug, Default)]
pub struct Answers {
    pub fields: Groups,
    /// With the status that each gave.
    pub missing_urls: BTreeMap<String, u16>,
    pub lacks_runbook: bool,
    /// Why a node is sure to be refused, by UUID.
    pub rejections: BTreeMap<String, String>,
    /// What got no definite answer, in words.
    pub unchecked: Vec<String>,
}

impl Inquiry {
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
            && self.urls.is_empty()
            && self.runbook.is_none()
            && self.validations.is_empty()
    }

    /// `web` has none of the cloud's credentials.
    pub(super) fn answer(
        self,
        api: &Api,
        version: u32,
        web: &dyn Transport,
    ) -> Result<Answers, Fault> {
        let mut answers =
            Answers { fields: read_fields(api, version, &self.fields)?, ..Answers::default() };
        let began = Instant::now();
        let has_time = || began.elapsed() < limits::PREFLIGHT_TIME;
        let mut silent_hosts = BTreeSet::new();
        let mut unchecked_urls = Vec::new();
        for url in self.urls {
            match has_time().then(|| head(web, &url, &mut silent_hosts)).flatten() {
                Some(200..300) => {}
                Some(status @ (404 | 410)) => drop(answers.missing_urls.insert(url, status)),
                _ if url.starts_with("http") => unchecked_urls.push(without_secrets(&url)),
                _ => {}
            }
        }
        if !unchecked_urls.is_empty() {
            let urls = some_of(&unchecked_urls, unchecked_urls.len(), 3);
            answers.unchecked.push(format!(
                "the agent cannot tell whether {urls} exists, so a wrong address shows only when a node fails"
            ));
        }
        if let Some(name) = &self.runbook {
            match api.find::<Value>(&format!("/v1/runbooks/{}", escape(name))) {
                Ok(found) => answers.lacks_runbook = found.is_none(),
                Err(fault) => answers
                    .unchecked
                    .push(format!("the agent cannot tell whether runbook {name} exists: {fault}")),
            }
        }
        let mut unvalidated = self.validations.len();
        for validation in self.validations.into_iter().take_while(|_| has_time()) {
            match rejection(api, &validation) {
                Ok(why) => {
                    unvalidated -= 1;
                    answers.rejections.extend(why.map(|why| (validation.uuid, why)));
                }
                // Each further call would wait as long.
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

/// The status of an HTTP URL, after its redirects. A login in the URL is not ours to send, and a
/// server may hide a file from a caller who has none, so such a URL is not tried.
fn head(web: &dyn Transport, url: &str, silent_hosts: &mut BTreeSet<String>) -> Option<u16> {
    let mut uri: Uri = url.parse().ok()?;
    for _ in 0..REDIRECTS {
        let (scheme, host) = (uri.scheme_str()?.to_owned(), uri.authority()?.to_string());
        if !scheme.starts_with("http") || host.contains('@') || silent_hosts.contains(&host) {
            return None;
        }
        let request = ureq::http::Request::head(uri).body(Vec::new()).ok()?;
        let Ok(response) = web.send(request, IMAGE_SERVER_TIMEOUT) else {
            silent_hosts.insert(host);
            return None;
        };
        if !response.status().is_redirection() {
            return Some(response.status().as_u16());
        }
        let target = response.headers().get("location")?.to_str().ok()?;
        uri = if target.starts_with('/') {
            format!("{scheme}://{host}{target}").parse()
        } else {
            target.parse()
        }
        .ok()?;
    }
    None
}

fn rejection(
    api: &Api,
    Validation { uuid, verb, image }: &Validation,
) -> Result<Option<String>, Fault> {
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

fn read_fields(api: &Api, version: u32, paths: &[String]) -> Result<Groups, Fault> {
    #[derive(Deserialize)]
    struct List {
        nodes: Vec<Value>,
        next: Option<String>,
    }
    let mut groups = Groups::new();
    if paths.is_empty() {
        return Ok(groups);
    }
    let page = |reply: &Reply| {
        let List { nodes, next } = api.decode(reply)?;
        let values = |node: &Value| {
            (
                node["uuid"].as_str().unwrap_or_default().to_owned(),
                paths.iter().map(|path| field(node, path)).collect(),
            )
        };
        Ok(Page { items: nodes.iter().map(values).collect(), has_more: next.is_some() })
    };
    // A listing fails for the name of a field that it does not have, and has some only in full.
    let tops: BTreeSet<&str> = paths.iter().filter_map(|path| path.split('.').next()).collect();
    let is_column = |name: &&str| {
        ["extra", "properties", "instance_info", "driver_info", "driver", "name"].contains(name)
    };
    let fields = if tops.iter().all(is_column) {
        format!("?fields=uuid,{}", Vec::from_iter(tops).join(","))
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
    Ok(groups)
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
