//! Deciding what to do with bare-metal nodes. Nothing here reads a clock, logs or does I/O.

pub mod access;
pub mod admission;
pub mod advice;
pub mod capacity;
pub mod case;
pub mod cause;
pub mod evidence;
pub mod image_file;
pub mod job;
mod known_errors;
pub mod layers;
pub mod procedure;
pub mod progress;
pub mod recovery;
pub mod refusal;
pub mod restart;
pub mod ring;
pub mod rollback;
pub mod route;
pub mod schedule;
pub mod scope;
pub mod steps;
pub mod throttle;
pub mod triage;
pub mod undo;
pub mod watchdog;

#[cfg(test)]
mod tests;
#[cfg(test)]
mod walk;
