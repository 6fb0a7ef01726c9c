//! What the clients of all OpenStack services share: Keystone, sessions and paging.

mod discovery;
pub mod item;
mod keystone;
mod meter;
pub mod rest;
pub mod session;

pub use meter::Meter;
