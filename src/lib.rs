//! A small blocking agent that runs next to an OpenStack conductor. It moves bare-metal nodes and
//! router VMs to the state asked for, never takes on more than it can do, and never loops.
//!
//! The crate is the `pointsman` command, whose manual is in the repository's `docs` folder, and the
//! two mechanisms at its heart, for other daemons to embed:
//!
//! - a [`Queue`] in front of a [`Pool`], so that work is refused before anything has changed;
//! - a [`Budget`], so that a repair which does not help comes to an end.
//!
//! ```
//! use std::sync::mpsc;
//! use std::time::Duration;
//!
//! use pointsman::{Allowance, Budget, Full, Pool, Queue, Time};
//!
//! let pool = Pool::new("repair", 1)?;
//! let mut queue = Queue::new(1);
//! assert_eq!(queue.offer("disk-1"), Ok(()));
//! // The job comes back, so the caller can undo whatever it had marked.
//! assert_eq!(queue.offer("disk-2"), Err(Full("disk-2")));
//!
//! let minute = Duration::from_secs(60);
//! let allowance = Allowance { charges: 3, cooldown: minute, max_cooldown: 60 * minute };
//! let mut budget = Budget::default();
//! let (report, reports) = mpsc::channel();
//! let mut tries = 0;
//! while let Some(disk) = queue.take() {
//!     if let Err(cooling) = budget.charge(&allowance, Time::now()) {
//!         println!("{disk} is {cooling}");
//!         break;
//!     }
//!     // A daemon would store the budget here, before it acts: it is `Serialize`.
//!     tries += 1;
//!     let report = report.clone();
//!     let repair = |_disk| false;
//!     pool.try_run(disk, repair, move |cured| report.send(cured).unwrap_or(()))?;
//!     if reports.recv()? != Some(true) {
//!         queue.offer(disk)?;
//!     }
//! }
//! assert_eq!(tries, 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod agent;
mod api;
mod bounds;
mod cli;
mod config;
mod control;
mod credentials;
mod daemon;
mod engine;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gate;
mod http;
mod limits;
mod model;
mod nodes;
mod notify;
mod openstack;
mod process;
mod routers;
mod sim;
mod store;
mod text;
mod time;

pub use bounds::budget::{Allowance, Budget, Cooling};
pub use bounds::pool::{Full, Pool, Queue};
#[doc(hidden)]
pub use cli::main;
pub use time::Time;
