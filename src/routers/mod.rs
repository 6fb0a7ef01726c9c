//! The router lane.
//!
//! Four owners hold the state: `registry`, `queue`, `sweeper` and `leadership`. `lane` puts them
//! together, and the other files hold plain functions for the work that spans them.

pub mod cloud;
mod discovery;
pub mod guest;
mod lane;
mod leadership;
pub mod lease;
mod membership;
mod queue;
mod registry;
mod reload;
mod renames;
mod report;
mod requests;
mod router;
pub mod rules;
mod sharing;
mod standby;
mod steps;
mod sweep;
mod sweeper;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::http::Transport;
use crate::model::call::{CallResult, Fault};
use crate::time::Time;
pub use lane::Routers;
pub use reload::{Reload, check_clouds};
use rules::change::Change;
use rules::goal::Goal;

/// An entry of `clouds.yaml`, or `None` for the default credentials.
type CloudName = Option<String>;

pub struct RouterClients {
    pub clouds: BTreeMap<CloudName, Arc<cloud::RouterCloud>>,
    /// Goes through no proxy, and carries no credentials.
    pub guests: Arc<dyn Transport>,
    /// The file of the guests' ssh host keys.
    pub known_hosts: std::path::PathBuf,
    pub lease: Option<Arc<lease::Lease>>,
}

/// The end of one of the lane's steps.
pub enum Done {
    Swept { began: Time, inventories: Result<sweeper::Inventories, Fault> },
    Read { name: String, goal: Arc<Goal>, began: Time, result: Result<steps::Reading, Fault> },
    Called { name: String, change: Change, result: CallResult },
    Lease(leadership::Answer),
}
