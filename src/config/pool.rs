//! How much work a conductor's pool of workers takes before it jams.
//!
//! The pool adds a thread whenever work arrives while 80% of its threads are busy, and once it has
//! them all it refuses everything until the conductor is restarted. Ironic's own tasks count too.
//! Up to OpenStack 2025.1 the pool has green threads, and refuses work only while it is full.

use std::fmt;

use crate::credentials::IronicConf;
use crate::model::{Feature, Release};

/// The scheduler of periodic tasks, and the keep-alive.
const PERMANENT_WORKERS: usize = 2;
/// The periodic tasks other than power sync, which fall due in the same second.
const PERIODIC_WORKERS: usize = 9;

/// What `ironic.conf` says about the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSettings {
    size: Option<usize>,
    reserved_percent: usize,
    power_sync_workers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Threads {
    Real,
    Green,
    /// The API is that of a release with green threads, but may be pinned in front of a newer one.
    ProbablyGreen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerPool {
    pub size: usize,
    reserved_percent: usize,
    power_sync_workers: usize,
    threads: Threads,
}

impl From<&IronicConf> for PoolSettings {
    fn from(conf: &IronicConf) -> Self {
        Self {
            size: conf.workers_pool_size.map(|size| size as usize),
            reserved_percent: conf.reserved_workers_pool_percentage.min(100) as usize,
            power_sync_workers: conf.sync_power_state_workers.min(conf.periodic_max_workers)
                as usize,
        }
    }
}

impl WorkerPool {
    /// `is_certain`: the operator has named the release.
    pub fn new(settings: PoolSettings, release: Release, is_certain: bool) -> Self {
        let is_large = release.has(Feature::LargePool);
        Self {
            size: settings.size.unwrap_or(if is_large { 300 } else { 100 }),
            reserved_percent: if is_large { settings.reserved_percent } else { 0 },
            power_sync_workers: settings.power_sync_workers,
            threads: match is_certain {
                _ if release.has(Feature::JammingPool) => Threads::Real,
                true => Threads::Green,
                false => Threads::ProbablyGreen,
            },
        }
    }

    /// The smallest pool that is safe with `cap` operations, if the other settings are Ironic's defaults.
    pub fn needed_for(cap: usize) -> Self {
        let mut pool =
            Self { size: cap, reserved_percent: 5, power_sync_workers: 8, threads: Threads::Real };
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
        self.usable().saturating_sub(self.own_workers())
    }

    fn unreserved(&self) -> usize {
        self.size - self.size * self.reserved_percent / 100
    }

    fn usable(&self) -> usize {
        if self.threads == Threads::Green { self.unreserved() } else { self.unreserved() * 4 / 5 }
    }

    fn own_workers(&self) -> usize {
        PERMANENT_WORKERS + self.power_sync_workers + PERIODIC_WORKERS
    }
}

/// Shows how the cap is calculated.
impl fmt::Display for WorkerPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = match self.threads {
            Threads::Real => "it jams at 80% of those",
            Threads::Green => "it refuses work only while all of those are busy",
            Threads::ProbablyGreen => {
                "this release does not jam, but its API may be pinned in front of one that does, so until `release` is set the agent uses 80% of those"
            }
        };
        write!(
            f,
            "workers_pool_size {}, of which {} are not reserved; {limit}, {}; \
             less {} for Ironic's own tasks leaves {}",
            self.size,
            self.unreserved(),
            self.usable(),
            self.own_workers(),
            self.room()
        )
    }
}
