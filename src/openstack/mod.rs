//! Clients for the OpenStack services.

mod keystone;
pub mod session;
