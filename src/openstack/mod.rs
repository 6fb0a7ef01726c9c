//! Clients for the OpenStack services.

pub mod ironic;
mod keystone;
mod neutron;
mod nova;
pub mod rest;
pub mod routers;
pub mod session;

pub use nova::VERSION as NOVA_VERSION;
pub use rest::{Meter, escape};
