//! Making a plain Linux guest the router: what it should have, what it has, and the difference.
//!
//! Only addresses, numbers and checked interface names reach a command.

mod addresses;
mod draft;
mod firewall;
mod management;
pub mod observed;
mod plan;
mod routes;
mod ruleset;

pub use draft::{Plan, Warning};
pub use plan::plan;

/// The routing table that holds all of our routes. The main table stays the guest's own.
const TABLE: &str = "214";
/// Release 0.2 kept its routes in the main table with this protocol, and a copy of the management
/// routes in the table of this number. A guest that it has configured is moved over.
const FORMER_MARK: &str = "213";
