//! A small blocking agent that runs next to an OpenStack conductor.

mod cli;
mod credentials;
mod http;
mod limits;
mod openstack;
mod secret;
mod sim;
mod text;
mod time;

pub use cli::main;
