//! What is known of each node: its last reading, its conductor, and what the agent has done to it.

pub mod cache;
pub mod conductors;
pub mod lives;
pub mod machines;
pub mod read;
pub mod reader;
pub mod readings;
