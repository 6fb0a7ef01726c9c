//! The router lane, from the outside.

mod appliance;
mod causes;
mod control;
mod escalation;
mod guests;
mod lease;
mod outages;
mod ports;
mod replugs;
mod requests;
mod rig;
mod sources;
