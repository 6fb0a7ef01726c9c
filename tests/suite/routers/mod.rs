//! The router lane, from the outside.

mod appliance;
mod control;
mod escalation;
mod guests;
mod outages;
mod ports;
mod replugs;
mod rig;
mod sources;
