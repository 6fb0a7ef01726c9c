//! Reading the steps and heartbeats of the nodes that wait, or whose cleaning failed.
//!
//! `driver_internal_info` takes kilobytes for each node, so it is not among the fields of a sweep.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::model::call::Fault;
use crate::model::image::InstanceInfo;
use crate::model::{Node, State};
use crate::nodes::rules::rollback::PowerRecord;
use crate::nodes::rules::steps::{Cleaning, Ramdisk, Step, Steps};
use crate::openstack::rest::{Api, Page, query};
use crate::openstack::session::Reply;
use crate::text;
use crate::time::Time;

/// From this microversion on, Ironic marks each cleaning whose steps it was given.
const MARKS_CHOSEN_STEPS: u32 = 101;

const POWER_CHANGE: &str = "last_power_state_change";

/// Each field with the microversion that brought it. Ironic needs `owner` to tell who may see the rest.
pub const FIELDS: [(u32, &str); 4] = [
    (1, "uuid,driver_internal_info,clean_step"),
    (44, "deploy_step"),
    (50, "owner"),
    (87, "service_step"),
];

/// A node's steps, as Ironic shows them. Drivers write any JSON there, so the values are untyped.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Record {
    uuid: String,
    driver_internal_info: Value,
    deploy_step: Value,
    clean_step: Value,
    service_step: Value,
    updated_at: Option<Time>,
    pub instance_info: Option<InstanceInfo>,
}

/// By UUID, with one listing for each such state that some of `nodes` are in.
pub fn read(
    api: &Api,
    version: u32,
    filter: &str,
    nodes: &[Arc<Node>],
) -> Result<BTreeMap<String, Steps>, Fault> {
    let mut by_state: BTreeMap<&str, BTreeMap<&str, &Node>> = BTreeMap::new();
    for node in nodes {
        let state = &node.provision_state;
        if state.is_waiting() || *state == State::CleanFailed {
            by_state.entry(state.as_str()).or_default().insert(&node.uuid, node);
        }
    }
    let fields = super::fields(&FIELDS, version);
    let mut found = BTreeMap::new();
    for (state, nodes) in by_state {
        let page = |reply: &Reply| {
            let Page { items, has_more } = super::page(api, reply)?;
            let summarise = |record: Record| {
                let steps = nodes.get(&*record.uuid).map(|node| record.steps(node, version));
                (record.uuid, steps)
            };
            Ok(Page { items: items.into_iter().map(summarise).collect(), has_more })
        };
        let path =
            format!("/v1/nodes?fields={fields}{filter}{}", query([("provision_state", state)]));
        let listed = api.list(&path, |(uuid, _): &(String, Option<Steps>)| uuid, page)?;
        found.extend(listed.into_iter().filter_map(|(uuid, steps)| Some((uuid, steps?))));
    }
    Ok(found)
}

impl Record {
    pub fn steps(&self, node: &Node, version: u32) -> Steps {
        let info = &self.driver_internal_info;
        let (step, index) = match node.provision_state {
            State::Deploying | State::DeployWait | State::DeployHold | State::DeployFailed => {
                (&self.deploy_step, "deploy_step_index")
            }
            State::Servicing | State::ServiceWait | State::ServiceHold | State::ServiceFailed => {
                (&self.service_step, "service_step_index")
            }
            _ => (&self.clean_step, "clean_step_index"),
        };
        let current = step["step"].as_str().map(|name| Step {
            name: text::one_line(name).into(),
            interface: text::one_line(step["interface"].as_str().unwrap_or_default()).into(),
            ignores_abort: step["abortable"] == false,
            index: info[index].as_u64(),
        });
        let cleaning = if info["declarative_cleaning"] == true {
            Cleaning::Chosen
        } else if version >= MARKS_CHOSEN_STEPS && info["clean_steps"].is_array() {
            Cleaning::Automated
        } else {
            Cleaning::Unknown
        };
        Steps { current, ramdisk: self.ramdisk(), cleaning, booted: self.time(POWER_CHANGE) }
    }

    pub fn power(&self) -> PowerRecord {
        // Ironic puts a notice under `content` in place of what the login may not see.
        if self.driver_internal_info["content"].is_string() {
            PowerRecord::Hidden { updated: self.updated_at }
        } else {
            PowerRecord::Shown { switched: self.time(POWER_CHANGE) }
        }
    }

    fn time(&self, key: &str) -> Option<Time> {
        self.driver_internal_info[key].as_str()?.parse().ok()
    }

    fn ramdisk(&self) -> Ramdisk {
        let info = &self.driver_internal_info;

        let is_rebooting = ["deployment", "cleaning", "servicing"].iter().any(|kind| {
            info[format!("{kind}_reboot")] == true || info[format!("{kind}_polling")] == true
        });
        // The API masks this key's value, so only its presence tells.
        let is_pregenerated = !info["agent_secret_token_pregenerated"].is_null();
        let has_looked_up = info["agent_secret_token"].is_string() && !is_pregenerated;
        // Anaconda calls only at its start and its end.
        let is_installing = info["agent_status"] == "start";
        match self.time("agent_last_heartbeat") {
            _ if is_rebooting || is_installing => Ramdisk::Busy,
            // Ironic keeps the last heartbeat of an earlier boot.
            Some(at) if Some(at) >= self.time(POWER_CHANGE) => Ramdisk::Heartbeat(at),
            _ if has_looked_up => Ramdisk::LookedUp,
            _ => Ramdisk::NotUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_ramdisk_that_should_be_calling_can_fall_silent() {
        let (early, late) = ("2026-01-01T10:00:00", "2026-01-01T11:00:00");
        for (info, expected) in [
            (
                json!({"agent_last_heartbeat": late, "last_power_state_change": early}),
                Ramdisk::Heartbeat(late.parse().unwrap()),
            ),
            (
                json!({"agent_last_heartbeat": early, "last_power_state_change": late}),
                Ramdisk::NotUp,
            ),
            (json!({"agent_last_heartbeat": late, "cleaning_reboot": true}), Ramdisk::Busy),
            (json!({"agent_last_heartbeat": late, "agent_status": "start"}), Ramdisk::Busy),
            (json!({"agent_secret_token": "******"}), Ramdisk::LookedUp),
            (
                json!({"agent_secret_token": "******", "agent_secret_token_pregenerated": "******"}),
                Ramdisk::NotUp,
            ),
            (json!({"content": "** Redacted **"}), Ramdisk::NotUp),
        ] {
            let record = Record { driver_internal_info: info.clone(), ..Record::default() };
            assert_eq!(record.ramdisk(), expected, "{info}");
        }
    }
}
