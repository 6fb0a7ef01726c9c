//! Clients for the OpenStack services.

pub mod session;
