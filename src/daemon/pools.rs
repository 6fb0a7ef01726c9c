//! The pools' threads, on a host that may allow fewer than the settings ask for.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::agent::Agent;
use crate::bounds::pool::Pool;
use crate::config::Config;
use crate::engine::PoolKind;

/// Threads that are held back while the pools start, so that the listeners and the signal handler
/// can still get theirs.
const SPARE: usize = 4;

const ADVICE: &str = "lower `workers`, or raise the limit on tasks (TasksMax, pids.max, ulimit -u)";

/// Each pool, by its kind and size.
#[derive(Default)]
pub struct Pools(BTreeMap<(PoolKind, usize), Pool>);

impl Pools {
    /// Starts the pools, and halves `workers` until the host allows that many threads. Also returns
    /// a message for the operator if `workers` was lowered.
    pub fn start(config: &mut Config) -> Result<(Self, Option<String>), String> {
        let spare = Pool::new("spare", SPARE).map_err(shortage)?;
        let mut pools = Self::default();
        let mut notice = None;
        while let Err(why) = pools.add_for(config) {
            let Some(workers) = halve_workers(config) else { return Err(why) };
            notice = Some(format!("no lane has more than {workers} workers, since {why}"));
        }
        spare.join();
        Ok((pools, notice))
    }

    /// Starts the pools that `config` needs and that do not run yet: all of them, or none.
    pub fn add_for(&mut self, config: &Config) -> Result<(), String> {
        let mut added = BTreeMap::new();
        for (kind, size) in Agent::pools_for(config) {
            if self.0.contains_key(&(kind, size)) {
                continue;
            }
            match Pool::new(kind.name(), size) {
                Ok(pool) => added.insert((kind, size), pool),
                Err(error) => {
                    added.into_values().for_each(Pool::join);
                    return Err(shortage(error));
                }
            };
        }
        self.0.append(&mut added);
        Ok(())
    }

    /// Drops the pools that are not in `needed`. Their threads end after their current steps.
    pub fn keep_only(&mut self, needed: &BTreeMap<PoolKind, usize>) {
        self.0.retain(|(kind, size), _| needed.get(kind) == Some(size));
    }

    pub fn get(&self, kind: PoolKind) -> Option<&Pool> {
        self.0.range((kind, 0)..=(kind, usize::MAX)).next().map(|(_, pool)| pool)
    }
}

fn shortage(error: io::Error) -> String {
    format!("the host does not allow the threads that the settings need ({error}); {ADVICE}")
}

/// Caps each lane's `workers` at half of the largest value, and returns that cap. `None` if each
/// lane is down to one worker already.
fn halve_workers(config: &mut Config) -> Option<usize> {
    let mut lanes = Vec::new();
    if let Some((nodes, _)) = &mut config.nodes {
        lanes.push(&mut Arc::make_mut(nodes).workers);
    }
    if let Some(routers) = &mut config.routers {
        lanes.push(&mut Arc::make_mut(routers).workers);
    }
    let most = lanes.iter().map(|workers| **workers / 2).max().filter(|most| *most > 0)?;
    for workers in lanes {
        *workers = most.min(*workers);
    }
    Some(most)
}
