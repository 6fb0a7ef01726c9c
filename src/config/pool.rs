//! How much work a conductor's pool of workers takes before it jams.
//!
//! The pool adds a thread whenever work arrives while 80% of its threads are busy, and once it has
//! them all it refuses everything until the conductor is restarted. Ironic's own tasks count too.

use std::fmt;

use crate::credentials::IronicConf;

/// The scheduler of periodic tasks, and the keep-alive.
const PERMANENT_WORKERS: usize = 2;
/// The periodic tasks other than power sync, which fall due in the same second.
const PERIODIC_WORKERS: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerPool {
    pub size: usize,
    reserved_percent: usize,
    power_sync_workers: usize,
}

impl From<&IronicConf> for WorkerPool {
    fn from(conf: &IronicConf) -> Self {
        let power_sync_workers = conf.sync_power_state_workers.min(conf.periodic_max_workers);
        Self {
            size: conf.workers_pool_size as usize,
            reserved_percent: conf.reserved_workers_pool_percentage.min(100) as usize,
            power_sync_workers: power_sync_workers as usize,
        }
    }
}

impl WorkerPool {
    /// The smallest pool that is safe with `cap` operations, if the other settings are Ironic's defaults.
    pub fn needed_for(cap: usize) -> Self {
        let mut pool = Self { size: cap, reserved_percent: 5, power_sync_workers: 8 };
        while pool.room() < cap {
            pool.size += 1;
        }
        pool
    }

    /// The most operations that clients may have under way. It is never zero, or nothing would run.
    pub fn safe_cap(&self) -> usize {
        self.room().max(1)
    }

    /// Whether Ironic's own tasks alone can fill the pool.
    pub fn is_too_small(&self) -> bool {
        self.room() == 0
    }

    fn room(&self) -> usize {
        self.jam_threshold().saturating_sub(self.own_workers())
    }

    fn unreserved(&self) -> usize {
        self.size - self.size * self.reserved_percent / 100
    }

    fn jam_threshold(&self) -> usize {
        self.unreserved() * 4 / 5
    }

    fn own_workers(&self) -> usize {
        PERMANENT_WORKERS + self.power_sync_workers + PERIODIC_WORKERS
    }
}

/// Shows how the cap is calculated.
impl fmt::Display for WorkerPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "workers_pool_size {}, of which {} are not reserved; it jams at 80% of those, {}; \
             less {} for Ironic's own tasks leaves {}",
            self.size,
            self.unreserved(),
            self.jam_threshold(),
            self.own_workers(),
            self.room()
        )
    }
}
