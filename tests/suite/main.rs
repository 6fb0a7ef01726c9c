//! End-to-end tests. They run against the simulator, or against real OpenStack services when
//! `tests/lab/run` starts them. A test that disturbs the shared real cloud has `exclusive` in its
//! name, and is run alone.

mod contract;
mod daemon;
mod dashboard;
mod formats;
mod gate;
mod handover;
mod layout;
mod linux;
mod manual;
mod metal;
mod nodes;
mod notify;
mod process;
mod routers;
mod support;
