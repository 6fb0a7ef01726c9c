//! Reading what Ironic knows of a machine beyond its state: its cleanings, disks and firmware.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use serde::Deserialize;
use serde_json::Value;

use super::history;
use crate::limits;
use crate::model::call::Fault;
use crate::model::cleaning::{Disk, Traces, Watched};
use crate::model::image::InstanceInfo;
use crate::model::{Feature, Node, Release, State};
use crate::openstack::rest::{Api, Page, escape, query};
use crate::openstack::session::Reply;
use crate::text::one_line;
use crate::text::redact::without_secrets;
use crate::time::Time;

/// Ironic needs `owner` to tell who may see `driver_internal_info`.
const FIELDS: [(u32, &str); 2] = [(1, "uuid,driver_internal_info"), (50, "owner")];

/// The parts of a node's record that are read here. Drivers write any JSON to some, so those are
/// untyped.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    uuid: String,
    driver_internal_info: Value,
    clean_step: Value,
    properties: Value,
    instance_info: Option<InstanceInfo>,
    inspection_finished_at: Option<Time>,
    provision_updated_at: Option<Time>,
}

/// What costs a request for each node, and so is read only when it is asked for.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub nodes: Vec<Arc<Node>>,
    pub traces: bool,
    pub firmware: bool,
    pub serial: bool,
    pub skip_list: bool,
}

/// What could not be read is `None`, or empty.
#[derive(Debug, Default)]
pub struct Facts {
    pub traces: Option<Traces>,
    /// The version of each component, such as `bios`.
    pub firmware: BTreeMap<String, String>,
    pub serial: Option<String>,
    pub skip_list: Option<String>,
}

/// What one look at the cleanings under way has to bring back.
#[derive(Debug, Default)]
pub struct Look {
    pub has_cleanings: bool,
    /// The nodes whose cleaning has just been noticed.
    pub newcomers: Vec<Arc<str>>,
    /// The nodes that another client has just deployed.
    pub deployed: Vec<Arc<str>>,
}

#[derive(Debug, Default)]
pub struct Sights {
    /// Each node that is being cleaned, with its steps once they run. It has no times and no disks.
    pub cleanings: BTreeMap<String, Watched>,
    /// For each newcomer: its traces, and its disks.
    pub newcomers: Vec<(Arc<str>, Traces, Watched)>,
    /// For each deployed node: when it last moved, and its image.
    pub images: Vec<(Arc<str>, Option<Time>, Option<String>)>,
}

fn path(uuid: &str, rest: &str) -> String {
    format!("/v1/nodes/{}{rest}", escape(uuid))
}

/// The address of the image that a record names, as a person gave it and without any secret.
pub fn image_of(info: &InstanceInfo) -> Option<String> {
    info.as_given().source().map(|source| one_line(&without_secrets(source)))
}

impl Record {
    fn read(api: &Api, version: u32, uuid: &str, more: &str) -> Result<Self, Fault> {
        api.get(&path(uuid, &format!("?fields={}{more}", super::fields(&FIELDS, version))))
    }

    /// Hands `take` what `summarise` makes of each node in `state`, so that no page is kept.
    fn scan<T>(
        api: &Api,
        version: u32,
        more: &str,
        state: &State,
        summarise: impl Fn(&Self) -> T,
        mut take: impl FnMut((String, T)),
    ) -> Result<(), Fault> {
        let page = |reply: &Reply| {
            let Page { items, has_more } = super::page::<Self>(api, reply)?;
            Ok(Page {
                items: items
                    .iter()
                    .map(|record| (record.uuid.clone(), summarise(record)))
                    .collect(),
                has_more,
            })
        };
        let (fields, filter) =
            (super::fields(&FIELDS, version), query([("provision_state", state.as_str())]));
        let path =
            format!("/v1/nodes?fields={fields}{more}{filter}{}", super::reader::children(version));
        api.scan(
            &path,
            limits::DETAILED_PAGE_ITEMS,
            |(uuid, _): &(String, T)| uuid,
            page,
            &mut take,
        )
    }

    fn traces(&self, version: u32) -> Traces {
        let info = &self.driver_internal_info;
        let time = |key: &str| info[key].as_str()?.parse().ok();
        let is_hidden = info["content"].as_str().is_some_and(|text| text.contains("Redacted"));
        Traces {
            deployed: time("agent_cached_deploy_steps_refreshed"),
            cleaning_began: time("agent_cached_clean_steps_refreshed"),
            cleaning_ended: None,
            // Ironic keeps the list only after a step has failed.
            has_cleaning_failed: info["clean_steps"]
                .as_array()
                .is_some_and(|steps| !steps.is_empty()),
            lacks_history: !is_hidden && Release::from(version).has(Feature::OperationEvents),
            is_hidden,
        }
    }

    fn skip_list(&self) -> Option<String> {
        let list = &self.properties["skip_block_devices"];
        let is_empty = list.is_null() || list.as_array().is_some_and(Vec::is_empty);
        (!is_empty).then(|| one_line(&format!("the disks of skip_block_devices {list}")))
    }

    fn cleaning(&self) -> Watched {
        let info = &self.driver_internal_info;
        let name = |step: &Value| one_line(step["step"].as_str().unwrap_or_default());
        // Until a step runs, the list may be that of an earlier cleaning.
        let steps = info["clean_steps"].as_array().filter(|_| self.clean_step["step"].is_string());
        let read_only =
            (info["agent_erase_skip_read_only"] == true).then(|| "any read-only disk".into());
        Watched {
            steps: steps.map(|steps| steps.iter().take(limits::RECORDED_ITEMS).map(name).collect()),
            ramdisk: info["agent_version"].as_str().map(one_line),
            skipped: self.skip_list().into_iter().chain(read_only).collect(),
            has_no_pass: info["agent_erase_devices_iterations"] == 0
                && info["agent_erase_devices_zeroize"] == false,
            ..Watched::default()
        }
    }
}

/// Adds the deploys and cleanings in the node's history to `traces`. A 4xx counts as an empty
/// history, so that a login that may not read it does not keep asking.
fn add_history(api: &Api, uuid: &str, traces: &mut Traces) -> Result<(), Fault> {
    if !traces.lacks_history {
        return Ok(());
    }
    let events = match history::read(api, uuid) {
        Err(fault) if matches!(fault.status(), Some(400..500)) => Vec::new(),
        events => events?,
    };
    let last = |is_wanted: &dyn Fn(&history::Event) -> bool| {
        events.iter().find(|event| is_wanted(event))?.created_at
    };
    traces.deployed = traces.deployed.max(last(&|event| event.kind().starts_with("deployment_")));
    traces.cleaning_ended =
        last(&|event| event.kind().ends_with("cleaning_end") && !event.is_error());
    traces.has_cleaning_failed |=
        last(&|event| event.kind().contains("clean") && event.is_error()) > traces.cleaning_ended;
    traces.lacks_history = false;
    Ok(())
}

fn read_traces(api: &Api, version: u32, uuid: &str) -> Result<Traces, Fault> {
    let mut traces = Record::read(api, version, uuid, "")?.traces(version);
    add_history(api, uuid, &mut traces).map(|()| traces)
}

/// Gives their traces to the available nodes that lack them. What fails is left to the next sweep.
pub fn add_traces(api: &Api, version: u32, nodes: &mut [Arc<Node>]) -> Result<(), Fault> {
    // A node that has never moved has had no tenant.
    let is_offered = |node: &&mut Arc<Node>| {
        node.provision_state == State::Available && node.provision_updated_at.is_some()
    };
    let mut offered: Vec<&mut Arc<Node>> = nodes.iter_mut().filter(is_offered).collect();
    // One node costs the server about as much as fifty in a list.
    let singly = 2 + offered.len() / 50;
    let mut lacking: BTreeMap<Arc<str>, _> = offered
        .iter_mut()
        .filter(|node| node.traces.is_none())
        .map(|node| (Arc::clone(&node.uuid), node))
        .collect();
    let give = |node: &mut Arc<Node>, traces| Arc::make_mut(node).traces = Some(Box::new(traces));
    if lacking.len() > singly {
        let take = |(uuid, traces): (String, Traces)| {
            if let Some(node) = lacking.get_mut(uuid.as_str()) {
                give(node, traces);
            }
        };
        Record::scan(api, version, "", &State::Available, |record| record.traces(version), take)?;
    } else {
        for (uuid, node) in lacking {
            give(node, Record::read(api, version, &uuid, "")?.traces(version));
        }
    }
    // Where a ramdisk has begun a cleaning since the last deploy, the history cannot show "not wiped".
    offered.retain(|node| {
        node.traces.as_ref().is_some_and(|it| it.lacks_history && it.cleaning_began <= it.deployed)
    });
    offered.sort_by_key(|node| std::cmp::Reverse(node.provision_updated_at));
    for node in offered.into_iter().take(limits::HISTORIES_PER_SWEEP) {
        let mut traces = node.traces.as_deref().copied().unwrap_or_default();
        add_history(api, &node.uuid, &mut traces)?;
        give(node, traces);
    }
    Ok(())
}

/// `Null` for a node that has not been inspected.
fn inventory(api: &Api, version: u32, uuid: &str) -> Value {
    let read = Release::from(version)
        .has(Feature::Inventory)
        .then(|| api.get::<Value>(&path(uuid, "/inventory")));
    read.and_then(Result::ok)
        .map(|mut data| data.get_mut("inventory").map(Value::take).unwrap_or_default())
        .unwrap_or_default()
}

pub fn read_firmware(
    api: &Api,
    version: u32,
    uuid: &str,
) -> Result<BTreeMap<String, String>, Fault> {
    if !Release::from(version).has(Feature::Firmware) {
        return Ok(BTreeMap::new());
    }
    let listed: Value = api.get(&path(uuid, "/firmware"))?;
    let entry = |part: &Value| {
        Some((one_line(part["component"].as_str()?), one_line(part["current_version"].as_str()?)))
    };
    Ok(listed["firmware"].as_array().into_iter().flatten().filter_map(entry).collect())
}

impl Survey {
    /// By UUID. Nothing is asked after the `deadline`.
    pub fn make(&self, api: &Api, version: u32, deadline: Instant) -> BTreeMap<String, Facts> {
        let read = |nodes: &[Arc<Node>]| -> Vec<(String, Facts)> {
            let in_time = nodes.iter().take_while(|_| Instant::now() < deadline);
            in_time
                .map(|node| (node.uuid.to_string(), self.facts(api, version, &node.uuid)))
                .collect()
        };
        let share = self.nodes.len().div_ceil(limits::SURVEY_THREADS).max(16);
        let mut shares = self.nodes.chunks(share);
        let own = shares.next().unwrap_or_default();
        std::thread::scope(|scope| {
            let start = |nodes| {
                (nodes, std::thread::Builder::new().spawn_scoped(scope, move || read(nodes)))
            };
            let others = Vec::from_iter(shares.map(start));
            let finish =
                |(nodes, thread): (_, std::io::Result<std::thread::ScopedJoinHandle<'_, _>>)| {
                    thread.map_or_else(|_| read(nodes), |thread| thread.join().unwrap_or_default())
                };
            read(own).into_iter().chain(others.into_iter().flat_map(finish)).collect()
        })
    }

    fn facts(&self, api: &Api, version: u32, uuid: &str) -> Facts {
        let serial = || {
            inventory(api, version, uuid)["system_vendor"]["serial_number"].as_str().map(one_line)
        };
        let skip_list = || Record::read(api, version, uuid, ",properties").ok()?.skip_list();
        Facts {
            traces: self.traces.then(|| read_traces(api, version, uuid).ok()).flatten(),
            firmware: self
                .firmware
                .then(|| read_firmware(api, version, uuid).ok())
                .flatten()
                .unwrap_or_default(),
            serial: self.serial.then(serial).flatten().filter(|serial| !serial.is_empty()),
            skip_list: self.skip_list.then(skip_list).flatten(),
        }
    }
}

impl Look {
    pub fn take(self, api: &Api, version: u32) -> Result<Sights, Fault> {
        let mut sights = Sights::default();
        for state in [State::CleanWait, State::Cleaning].iter().filter(|_| self.has_cleanings) {
            let take = |(uuid, watched)| drop(sights.cleanings.insert(uuid, watched));
            Record::scan(api, version, ",clean_step,properties", state, Record::cleaning, take)?;
        }
        for uuid in self.newcomers {
            let record =
                Record::read(api, version, &uuid, ",inspection_finished_at").unwrap_or_default();
            let mut traces = Traces { has_cleaning_failed: false, ..record.traces(version) };
            if add_history(api, &uuid, &mut traces).is_err() {
                traces = Traces::default();
            }
            let inventory = inventory(api, version, &uuid);
            let disk = |disk: &Value| {
                let text = |key: &str| disk[key].as_str().map(one_line);
                Disk { name: text("name"), serial: text("serial"), size: disk["size"].as_u64() }
            };
            let disks = inventory["disks"]
                .as_array()
                .into_iter()
                .flatten()
                .take(limits::RECORDED_ITEMS)
                .map(disk)
                .collect();
            sights.newcomers.push((
                uuid,
                traces,
                Watched { disks, inspected: record.inspection_finished_at, ..Watched::default() },
            ));
        }
        for uuid in self.deployed {
            let record: Record = api
                .get(&path(&uuid, "?fields=provision_updated_at,instance_info"))
                .unwrap_or_default();
            sights.images.push((
                uuid,
                record.provision_updated_at,
                record.instance_info.as_ref().and_then(image_of),
            ));
        }
        Ok(sights)
    }
}
