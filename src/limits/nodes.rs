//! Limits of the node lane.

use std::time::Duration;

/// The fewest nodes that a poll lists. The list shows other clients' work, and covers a small fleet
/// whole. It also bounds some reads of single nodes.
pub const POLL_NODES: usize = 100;

/// The same for a node's error, from which its cause is told.
pub const NODE_ERROR_CHARS: usize = 1200;

/// Nodes whose history, ports and validation are read at one time, and that are kept. Further nodes
/// are judged by what a listing shows.
pub const EXAMINATIONS_AT_ONCE: usize = 3;
pub const EXAMINED_NODES: usize = 2000;

/// Requests whose images, runbook and nodes are checked at one time, and how long each may take.
/// What is not reached in that time is left to Ironic.
pub const PREFLIGHTS_AT_ONCE: usize = 2;
pub const PREFLIGHT_TIME: Duration = Duration::from_secs(300);
/// By how much the agent may misjudge Ironic's clock, which it learns in whole seconds.
pub const CLOCK_ERROR: Duration = Duration::from_secs(2);
/// Nodes that may be missing from the listing of a rollout's groups, and are then read one by one.
/// With more, the listing counts as failed.
pub const UNLISTED_NODES: usize = 100;

/// Nodes in one page of a listing with fields of any size.
pub const DETAILED_PAGE_ITEMS: usize = 200;

/// Hooks that run at one time. Drains may last for hours, so they always leave room for the others.
pub const HOOKS_AT_ONCE: usize = 20;
pub const DRAINS_AT_ONCE: usize = 16;
/// The last lines that are kept of a hook.
pub const HOOK_LINES: usize = 5;
/// Tries of `--ready` and questions to BMCs at one time. A question holds one of the API's threads.
pub const PROBES_AT_ONCE: usize = 6;
pub const BMC_QUESTIONS_AT_ONCE: usize = 3;
/// How long one try of `--ready` may take, and the bytes of an answer that are searched for its text.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
pub const PROBE_BYTES: u64 = 1 << 20;
/// Questions to a BMC that may time out before it counts as dead.
pub const BMC_TIMEOUTS: u32 = 3;
/// Bytes that are read of a checksum file. A line takes about 150.
pub const CHECKSUM_FILE_BYTES: u64 = 4 << 20;
/// How long an image's address is kept for `batch undo` if it has a password or a signature.
pub const SECRET_URL_AGE: Duration = Duration::from_hours(7 * 24);
/// The time between two searches for such addresses.
pub const TIDYING_INTERVAL: Duration = Duration::from_hours(1);
/// How long a node's former image is kept for `batch undo`, if Ironic no longer lists the node.
pub const UNLISTED_MACHINE_AGE: Duration = Duration::from_hours(30 * 24);

/// The newest events of a node's history that are searched for its error.
pub const HISTORY_EVENTS: usize = 20;

/// Aborts that may wait, and that may be at the conductor. They bypass the queue and the cap,
/// since they free conductor slots.
pub const ABORTS_QUEUED: usize = 1024;
pub const ABORTS_IN_FLIGHT: usize = 2;

/// Power changes that may run above a conductor's cap while it is filled by nodes that only wait.
/// The gate's tear-downs get as many, or a quarter of the cap if that is more.
pub const PRIORITY_SHARE: usize = 2;

/// Batches that are remembered, and their results. Those with work left always are.
pub const BATCHES: usize = 1000;
pub const BATCH_RESULTS: u64 = 100_000;

/// Batches that may share one job by repeating its request.
pub const JOINS: usize = 32;

/// How long `status` reports that the gate has refused a caller.
pub const GATE_REFUSAL_SHOWN: Duration = Duration::from_secs(300);

/// Jobs that may wait for another's lock on their node without keeping the next job from starting.
pub const LOCK_WAITERS: usize = 64;

/// The events that one machine's record keeps. Older ones are dropped.
pub const LIFE_EVENTS: usize = 200;
/// The machines whose records are kept after Ironic has deleted them.
pub const DELETED_MACHINES: usize = 10_000;
/// The steps, and the disks, that are recorded for one cleaning.
pub const RECORDED_ITEMS: usize = 128;
/// The shortest and the longest time between two polls of the cleanings under way.
pub const CLEANING_LOOKS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
/// How many newly cleaning nodes, and how many newly deployed ones, one such poll reads one by one.
pub const NODES_PER_LOOK: usize = 8;
/// The available nodes whose history one sweep reads, to learn whether they were wiped.
pub const HISTORIES_PER_SWEEP: usize = 100;
/// The threads that read the columns which cost a request for each node, and the nodes of one request.
pub const SURVEY_THREADS: usize = 4;
pub const SURVEY_NODES: usize = 128;

/// Tries to write the out-of-service mark in a locked node's `extra`, before its rollout goes on
/// without it.
pub const MARK_TRIES: u32 = 5;
/// How long after its "not now" a `before` hook is asked again.
pub const DEFERRAL: Duration = Duration::from_secs(20);
/// How long a command that runs its own agent stays on for nodes that are being handed back.
pub const HAND_BACK_WAIT: Duration = Duration::from_mins(2);

/// The most nodes that an advised command spells out. More are selected with `triage --names`.
pub const NAMES_IN_COMMAND: usize = 50;
/// A receiver is told of further nodes or routers with a known cause at most once in this many of
/// its `delay`s.
pub const DELAYS_BETWEEN_NEWCOMERS: u32 = 12;
