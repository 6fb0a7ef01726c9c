//! Every fixed limit, each with its reason. Limits that an operator sets are in `config`.

mod agent;
mod input;
mod network;
mod nodes;
mod routers;

pub use agent::*;
pub use input::*;
pub use network::*;
pub use nodes::*;
pub use routers::*;
