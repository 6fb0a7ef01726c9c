//! The terms that the command, the agent and the rules share: nodes, requests and diagnoses. Nothing
//! here reads a clock, logs or does I/O.

pub mod call;
pub mod cleaning;
pub mod currency;
pub mod diagnosis;
pub mod erasure;
pub mod hold;
pub mod image;
pub mod life;
pub mod node;
pub mod order;
pub mod outcome;
pub mod ready;
pub mod release;
pub mod rollout;
pub mod router;
mod snapshot;
mod state;
mod verb;
pub mod window;

pub use node::{Node, UNREADABLE, fill_in, is_possible_name};
pub use release::{Feature, Release};
pub use snapshot::Snapshot;
pub use state::State;
pub use verb::Verb;
