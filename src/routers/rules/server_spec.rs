//! What a router's VM is made from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::secret::Secret;

/// All that is needed to make the router's VM. Release 0.1.0 also stored copies of the VMs that it
/// deleted, and only those have metadata, tags, a zone or a group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerSpec {
    pub name: String,
    pub project: Option<String>,
    pub image: String,
    pub flavor: String,
    /// In base64, as Nova takes it.
    pub user_data: Option<Secret>,
    pub key_name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub tags: Vec<String>,
    pub zone: Option<String>,
    pub server_group: Option<String>,
    pub description: Option<String>,
    pub config_drive: bool,
    /// The ports to boot with, in the goal or not.
    pub ports: Vec<String>,
    /// It only repeats the router's settings, so it follows them when they change.
    pub is_from_settings: bool,
}
