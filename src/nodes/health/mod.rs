//! Finding, repairing and reporting what is wrong with nodes and conductors.

pub mod examiner;
pub mod jam;
pub mod machine;
pub mod report;
pub mod restart;
pub mod status;
pub mod watchdog;
