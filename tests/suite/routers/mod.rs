//! The router lane, from the outside.

mod ports;
mod replugs;
mod rig;
