//! What the clients of all OpenStack services share: Keystone, sessions and paging.

mod keystone;
pub mod rest;
pub mod session;

pub use rest::{Meter, escape};
