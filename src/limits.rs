//! Every fixed limit, each with its reason. Limits that an operator sets are in `config`.

use std::time::Duration;

/// Bytes in one answer from the cloud. A page of 1,000 detailed servers takes about 2 MiB.
pub const RESPONSE_BYTES: u64 = 16 << 20;

/// Bytes in one file of settings or credentials. 10,000 routers take about 1 MiB.
pub const FILE_BYTES: u64 = 8 << 20;

/// Bytes that a `clouds.yaml` may take in memory with its aliases written out. One cloud takes 2
/// KiB.
pub const YAML_BYTES: usize = 4 << 20;

/// Levels of nesting in a `clouds.yaml`. The deepest real key, a password under a region, is at
/// seven.
pub const YAML_DEPTH: usize = 32;

/// Bytes in one TOML file, and in memory once it is parsed. That allows about 18,000 routers in a file.
pub const TOML_FILE_BYTES: usize = 4 << 20;
pub const TOML_MEMORY_BYTES: usize = 96 << 20;

/// Bytes that a manifest with its config drives, or a list of nodes, may take in memory with aliases
/// written out. That allows 6 KiB for each of 10,000 nodes.
pub const INPUT_MEMORY_BYTES: usize = 64 << 20;

/// The same for one config drive, one node's `instance_info`, or one list of steps.
pub const PAYLOAD_MEMORY_BYTES: usize = 12 << 20;

/// The same for one answer from the cloud. A page of 1,000 detailed servers takes about 20 MiB.
pub const RESPONSE_MEMORY_BYTES: usize = 64 << 20;

/// Levels of nesting in a manifest, a config drive or steps. A request adds a few, and may have 128.
pub const INPUT_DEPTH: usize = 100;

/// Nodes in one list or manifest.
pub const INPUT_NODES: usize = 50_000;

/// Lines at the top of a list of nodes in which its header is looked for.
pub const TITLE_LINES: usize = 20;

/// Sections and options in one `ironic.conf`, and bytes in one value. Ironic has about 1,000 options.
pub const INI_ENTRIES: usize = 20_000;
pub const INI_VALUE_BYTES: usize = 1 << 20;

/// `$name` references followed for one value of `ironic.conf`, where they can form a circle.
pub const INI_REFERENCES: u32 = 16;

/// Bytes in a client connection's input buffer, and so in an answer's headers.
pub const CLIENT_INPUT_BYTES: usize = 16 << 10;

/// Bytes in its output buffer, which must hold the longest line that the gate passes on.
pub const CLIENT_OUTPUT_BYTES: usize = GATE.head_bytes + 1024;

/// Connections that a client keeps for reuse on each route. Each may hold a thread of the server.
pub const IDLE_CONNECTIONS: usize = 4;

/// How long an idle connection may be reused. Apache closes it after 5 s, Ironic after 10 s.
pub const IDLE_CONNECTION_AGE: Duration = Duration::from_secs(3);

/// How long Keystone may take over one request.
pub const KEYSTONE_TIMEOUT: Duration = Duration::from_secs(30);

/// The pause after a login that failed through no fault of the credentials.
pub const LOGIN_PAUSE: Duration = Duration::from_secs(2);

/// The first and the longest pause after Keystone refuses the credentials. Each refusal may count
/// towards locking the account, so the pause doubles.
pub const REFUSED_LOGIN_PAUSE: (Duration, Duration) =
    (Duration::from_secs(15), Duration::from_secs(900));

/// Items asked for in one page of a listing, which is also the most that the services give.
pub const PAGE_ITEMS: usize = 1000;

/// Routers that one sweep queues for a first reading; the next sweep finds the rest. Tests use 1,
/// so that two routers reach the limit.
pub const ROUTER_BACKLOG: usize = if cfg!(test) { 1 } else { 400 };

/// Items in one page from Nova or Neutron, whose items take 2 KiB. A sweep holds one page at a time.
pub const ROUTER_PAGE_ITEMS: usize = 400;

/// Unreadable items in one listing of Nova or Neutron. With more, the listing as a whole is in doubt.
pub const ODD_ITEMS: usize = 1000;

/// Pages in one listing, so that a server which never stops paging cannot hold a thread.
pub const PAGES: usize = 2000;

/// Items in one listing: ten times the ports of 10,000 routers.
pub const LISTED_ITEMS: usize = 300_000;

/// Bytes in all the pages of one listing, so that few items of great size cannot fill the memory.
pub const LISTING_BYTES: usize = 512 << 20;

/// How long all the pages of one listing may take.
pub const LISTING_TIME: Duration = Duration::from_secs(600);

/// Ids in one Neutron filter. Front ends refuse request lines above 8 KiB, which is 173 ids.
pub const FILTER_IDS: usize = 100;

/// The fewest nodes that a poll lists. The list shows other clients' work, and covers a small fleet
/// whole. It also bounds some reads of single nodes.
pub const POLL_NODES: usize = 100;

/// Characters that are kept of an error from the cloud or a command.
pub const MESSAGE_CHARS: usize = 400;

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

/// The longest wait before a refused call or a failed reading is tried again.
pub const RETRY_DELAY: Duration = Duration::from_secs(15);

/// How often a call may be lost (no clear answer, and a reading shows no effect) before its step is
/// given up.
pub const UNCLEAR_CALLS: u32 = 5;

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

/// How long `status` lists a batch after its last failure: long enough for every shift to see it.
pub const FAILED_BATCH_SHOWN: Duration = Duration::from_hours(24);

/// `[[notify]]` sections. Each has a thread.
pub const RECEIVERS: usize = 16;

/// The longest time between two searches for news. Each goes through the whole fleet in memory.
pub const NOTIFY_REVIEW: Duration = Duration::from_millis(2500);

/// How long a receiver may take over one message, and how much of that a stop waits for.
pub const NOTIFY_TIMEOUT: Duration = Duration::from_secs(10);
pub const NOTIFY_STOP_WAIT: Duration = Duration::from_secs(2);

/// The longest `Retry-After` of a webhook that is obeyed.
pub const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);

/// The longest wait before a message is sent again, unless its receiver asks for more.
pub const NOTIFY_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Changes that are kept for a receiver that is down. Older ones are only counted.
pub const UNSENT_CHANGES: usize = 500;

/// Changes that the text of one message spells out, and names for each. Mattermost takes 16,383
/// characters.
pub const MESSAGE_CHANGES: usize = 15;
pub const MESSAGE_NAMES: usize = 5;

/// How long after a start the cloud may stay unread before that is news.
pub const FIRST_SWEEP_WAIT: Duration = Duration::from_mins(2);

/// Batches that may share one job by repeating its request.
pub const JOINS: usize = 32;

/// The default of `history`: about 4 MiB on disk.
pub const HISTORY_ROWS: usize = 20_000;

/// History entries kept in memory while the disk cannot be written.
pub const UNSAVED_HISTORY_ROWS: usize = 4096;

/// How long history may wait for a commit that has another reason, and a failed commit for its
/// next try.
pub const COMMIT_DELAY: Duration = Duration::from_secs(1);

/// A change of the system clock by more than this is a step, and stored times are corrected for it.
pub const CLOCK_STEP: Duration = Duration::from_secs(2);

/// How long an accepted `router rebuild` may wait to begin. It outlasts a restart or a take-over,
/// and does not surprise the next shift.
pub const REBUILD_EXPIRY: Duration = Duration::from_mins(15);

/// How long the counters of a router that left the configuration are kept.
pub const DROPPED_ROUTER_AGE: Duration = Duration::from_secs(30 * 86_400);

/// Bytes in a config drive, a manifest or user data.
pub const PAYLOAD_BYTES: u64 = 8 << 20;

/// Bytes in one request over the control socket: one payload, even in base64.
pub const REQUEST_BYTES: u64 = 2 * PAYLOAD_BYTES;

/// Bytes that one such request may take in memory: a whole manifest, and what all its nodes share.
pub const REQUEST_MEMORY_BYTES: usize = INPUT_MEMORY_BYTES + 2 * PAYLOAD_MEMORY_BYTES;

/// Nodes in one request over the control socket. The command splits longer lists.
pub const REQUEST_NODES: usize = 10_000;
/// Bytes in all the parts of split requests that wait for their last part, and how long each may wait.
pub const PARTS_BYTES: usize = 2 * INPUT_MEMORY_BYTES;
pub const PARTS_WAIT: Duration = Duration::from_mins(1);

/// Unknown routers in one request for which a similar name is sought, each time in the whole fleet.
pub const SUGGESTIONS: usize = 5;

/// Clients of the control socket at one time.
pub const CONTROL_CLIENTS: usize = 64;

/// How long a client of the control socket may take to send its request, and to read the answer.
pub const CONTROL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a question waits for a fresh reading before it is answered from memory.
pub const FRESH_ANSWER_WAIT: Duration = Duration::from_secs(5);

/// Events on their way to the thread that owns the state. Senders wait when it is full.
pub const INBOX_EVENTS: usize = 256;

/// Bytes of a command's output. `ip -j link` takes about 400 for each interface.
pub const COMMAND_OUTPUT_BYTES: usize = 256 << 10;

/// Lines in one burst of the log, and the time in which that allowance is restored.
pub const LOG_BURST: (u32, Duration) = (2000, Duration::from_secs(60));

/// The longest duration in the configuration, which keeps all arithmetic on times in range.
pub const LONGEST_DURATION: Duration = Duration::from_secs(366 * 86_400);

/// How long the command waits for the agent, which may have to read a whole fleet first.
pub const ANSWER_WAIT: Duration = Duration::from_secs(LISTING_TIME.as_secs() + 60);

/// How often the agent sends a waiting command a heartbeat. After [`CONTROL_TIMEOUT`] without one,
/// the command takes the agent for frozen.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// How long one turn of the thread that owns the state may take before heartbeats stop.
pub const LONGEST_TURN: Duration = Duration::from_secs(15);

/// How long `--wait` keeps trying to reach an agent that is down, as during a restart.
pub const AGENT_ABSENCE: Duration = Duration::from_secs(90);

/// The limits of one HTTP server. Each names the status with which it refuses.
#[derive(Clone, Copy, Debug)]
pub struct Server {
    /// Connections open at once, and so threads. An idle one is closed to make room (503 if none is).
    pub connections: usize,
    /// Stack of each connection's thread, on which the handler runs.
    pub stack_bytes: usize,
    /// The request line and headers together (431).
    pub head_bytes: usize,
    /// One request's body (413).
    pub body_bytes: u64,
    /// Idle time before a request. The connection is then closed without an answer.
    pub idle_time: Duration,
    /// From the first byte of a head to its last (408).
    pub head_time: Duration,
    /// For the whole of a request's body (408), and again for the client to take the answer.
    pub body_time: Duration,
}

/// The gate's limits. The callers that may wait are added to `connections`, so these are left for
/// aborts and the ramdisk. A body may be as large as the 64 MiB config drive that Ironic documents, in base64.
pub const GATE: Server = Server {
    connections: 256,
    stack_bytes: 512 << 10,
    head_bytes: 32 << 10,
    body_bytes: 96 << 20,
    idle_time: Duration::from_secs(60),
    head_time: Duration::from_secs(10),
    body_time: Duration::from_secs(60),
};

/// Bytes of a request's body, and of an answer, that the gate keeps in memory and not on disk.
pub const GATE_MEMORY_BYTES: u64 = 4 << 10;
pub const GATE_ANSWER_MEMORY_BYTES: usize = 64 << 10;

/// Bytes of all the bodies that wait on the disk, which is also the state file's.
pub const GATE_SPOOL_BYTES: u64 = 1 << 30;

/// Connections to Ironic for each of the gate's five kinds of request. Ironic's built-in server has
/// ten threads, so the three kinds that wait for a conductor or a BMC always leave it one.
pub const GATE_UPSTREAM_CONNECTIONS: usize = 3;

/// Callers of one kind that needs no slot, who wait for a connection to Ironic or for its answer.
pub const GATE_UNGATED_CALLERS: usize = 512;

/// Callers of each gate queue beyond `line`: those whose credentials are being tried, or who have a slot.
pub const GATE_CALLERS_BESIDE_LINE: usize = 128;

/// How long the gate waits for Ironic, whose JSON-RPC gives up after 120 s. A caller waits as long
/// for a connection to come free.
pub const GATE_UPSTREAM_TIMEOUT: Duration = Duration::from_secs(130);

/// How long a stop waits for the gate's last answers to reach their callers.
pub const GATE_STOP_WAIT: Duration = Duration::from_secs(20);

/// How long `status` reports that the gate has refused a caller.
pub const GATE_REFUSAL_SHOWN: Duration = Duration::from_secs(300);

/// How long a new connection may be silent before a full server takes it for idle.
pub const FIRST_REQUEST_WAIT: Duration = Duration::from_secs(1);

/// Jobs that may wait for another's lock on their node without keeping the next job from starting.
pub const LOCK_WAITERS: usize = 64;

/// How long etcd may take over one request.
pub const ETCD_TIMEOUT: Duration = Duration::from_secs(5);

/// Records in one transaction. etcd allows 128 operations by default.
pub const ETCD_WRITES: usize = 100;

/// How long a sweep's data counts as current: two intervals, and a margin.
pub fn sweep_validity(sweep_interval: Duration) -> Duration {
    2 * sweep_interval + FRESH_ANSWER_WAIT
}

/// The most nodes that an advised command spells out. More are selected with `triage --names`.
pub const NAMES_IN_COMMAND: usize = 50;
/// A receiver is told of further nodes or routers with a known cause at most once in this many of
/// its `delay`s.
pub const DELAYS_BETWEEN_NEWCOMERS: u32 = 12;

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
