//! Limits of the HTTP client and server, of listings, and of the gate.

use std::time::Duration;

/// Bytes in one answer from the cloud. A page of 1,000 detailed servers takes about 2 MiB.
pub const RESPONSE_BYTES: u64 = 16 << 20;

/// The same for one answer from the cloud. A page of 1,000 detailed servers takes about 20 MiB.
pub const RESPONSE_MEMORY_BYTES: usize = 64 << 20;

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

/// Unreadable items in one listing of Nova or Neutron. With more, the listing as a whole is in doubt.
pub const ODD_ITEMS: usize = 1000;

/// Items in one listing: ten times the ports of 10,000 routers.
pub const LISTED_ITEMS: usize = 300_000;

/// Bytes in all the pages of one listing, so that few items of great size cannot fill the memory.
pub const LISTING_BYTES: usize = 512 << 20;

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

/// Callers of one kind that needs no slot, who wait for a connection to Ironic or for its answer.
pub const GATE_UNGATED_CALLERS: usize = 512;

/// Callers of each gate queue beyond `line`: those whose credentials are being tried, or who have a slot.
pub const GATE_CALLERS_BESIDE_LINE: usize = 128;

/// How long the gate waits for Ironic, whose JSON-RPC gives up after 120 s. A caller waits as long
/// for a connection to come free.
pub const GATE_UPSTREAM_TIMEOUT: Duration = Duration::from_secs(130);

/// How long a stop waits for the gate's last answers to reach their callers.
pub const GATE_STOP_WAIT: Duration = Duration::from_secs(20);

/// How long a new connection may be silent before a full server takes it for idle.
pub const FIRST_REQUEST_WAIT: Duration = Duration::from_secs(1);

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

/// Connections to Ironic for each of the gate's five kinds of request. Ironic's built-in server has
/// ten threads, so the three kinds that wait for a conductor or a BMC always leave it one.
pub const GATE_UPSTREAM_CONNECTIONS: usize = 3;

/// Items asked for in one page of a listing, which is also the most that the services give.
pub const PAGE_ITEMS: usize = 1000;

/// Pages in one listing, so that a server which never stops paging cannot hold a thread.
pub const PAGES: usize = 2000;

/// How long all the pages of one listing may take.
pub const LISTING_TIME: Duration = Duration::from_secs(600);
