//! Every fixed ceiling, each with its reason. Ceilings that an operator sets are in `config`.

use std::time::Duration;

/// Bytes in one answer from the cloud. A page of 1,000 detailed servers takes about 2 MiB.
pub const RESPONSE_BYTES: u64 = 16 << 20;

/// Bytes in one file of settings or credentials. 10,000 routers take about 1 MiB.
pub const FILE_BYTES: u64 = 8 << 20;

/// Bytes that a YAML file may take in memory with its aliases written out. A cloud takes 2 KiB.
pub const YAML_BYTES: usize = 4 << 20;

/// Levels of nesting in a YAML file. A region's own password lies seven deep.
pub const YAML_DEPTH: usize = 32;

/// `$name` references followed for one value of `ironic.conf`, where they can form a circle.
pub const INI_REFERENCES: u32 = 16;

/// Bytes in each of a client connection's two buffers, and so in an answer's headers.
pub const CLIENT_BUFFER_BYTES: usize = 16 << 10;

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
