//! Deciding what to do with router VMs. Nothing here reads a clock or does I/O.
//!
//! A sweep has [`resolve`] turn the configuration into a [`goal::Goal`] for each router. [`decide`]
//! compares that with a [`facts::View`], by way of [`ports`], and keeps what it must remember in a
//! [`record::Record`]. `disruption` holds the steps that interrupt the VM.

pub mod advice;
pub mod astara;
pub mod cause;
pub mod change;
pub mod compose;
mod creation;
pub mod decide;
mod disruption;
pub mod document;
mod escalation;
pub mod facts;
pub mod goal;
pub mod inventory;
pub mod linux;
pub mod machine;
mod noting;
pub mod packing;
pub mod ports;
pub mod preflight;
mod push;
pub mod read_plan;
pub mod record;
mod refusal;
pub mod resolve;
pub mod server_spec;
pub mod slot;
pub mod stage;
pub mod traffic;

#[cfg(test)]
mod tests;
#[cfg(test)]
mod walk;
