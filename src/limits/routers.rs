//! Limits of the router lane.

use std::time::Duration;

/// Routers that one sweep queues for a first reading; the next sweep finds the rest. Tests use 1,
/// so that two routers reach the limit.
pub const ROUTER_BACKLOG: usize = if cfg!(test) { 1 } else { 400 };

/// Ids in one Neutron filter. Front ends refuse request lines above 8 KiB, which is 173 ids.
pub const FILTER_IDS: usize = 100;

/// How long an accepted `router rebuild` may wait to begin. It outlasts a restart or a take-over,
/// and does not surprise the next shift.
pub const REBUILD_EXPIRY: Duration = Duration::from_mins(15);

/// How long the counters of a router that left the configuration are kept.
pub const DROPPED_ROUTER_AGE: Duration = Duration::from_secs(30 * 86_400);

/// Unknown routers in one request for which a similar name is sought, each time in the whole fleet.
pub const SUGGESTIONS: usize = 5;

/// How long etcd may take over one request.
pub const ETCD_TIMEOUT: Duration = Duration::from_secs(5);

/// Records in one transaction. etcd allows 128 operations by default.
pub const ETCD_WRITES: usize = 100;

/// Items in one page from Nova or Neutron, whose items take 2 KiB. A sweep holds one page at a time.
pub const ROUTER_PAGE_ITEMS: usize = 400;
