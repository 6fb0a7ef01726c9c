//! Limits of the agent as a whole, and those that its lanes share.

use std::time::Duration;

use super::network::LISTING_TIME;

/// The longest wait before a refused call or a failed reading is tried again.
pub const RETRY_DELAY: Duration = Duration::from_secs(15);

/// How often a call may be lost (no clear answer, and a reading shows no effect) before its step is
/// given up.
pub const UNCLEAR_CALLS: u32 = 5;

/// How long `status` lists a batch after its last failure: long enough for every shift to see it.
pub const FAILED_BATCH_SHOWN: Duration = Duration::from_hours(24);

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

/// The default of `history`: about 4 MiB on disk.
pub const HISTORY_ROWS: usize = 20_000;

/// History entries kept in memory while the disk cannot be written.
pub const UNSAVED_HISTORY_ROWS: usize = 4096;

/// How long history may wait for a commit that has another reason, and a failed commit for its
/// next try.
pub const COMMIT_DELAY: Duration = Duration::from_secs(1);

/// A change of the system clock by more than this is a step, and stored times are corrected for it.
pub const CLOCK_STEP: Duration = Duration::from_secs(2);

/// Clients of the control socket at one time.
pub const CONTROL_CLIENTS: usize = 64;

/// How long a client of the control socket may take to send its request, and to read the answer.
pub const CONTROL_TIMEOUT: Duration = Duration::from_secs(10);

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

/// How long a sweep's data counts as current: two intervals, and a margin.
pub fn sweep_validity(sweep_interval: Duration) -> Duration {
    2 * sweep_interval + FRESH_ANSWER_WAIT
}

/// How long a question waits for a fresh reading before it is answered from memory.
pub const FRESH_ANSWER_WAIT: Duration = Duration::from_secs(5);

/// `[[notify]]` sections. Each has a thread.
pub const RECEIVERS: usize = 16;

/// How long `--wait` keeps trying to reach an agent that is down, as during a restart.
pub const AGENT_ABSENCE: Duration = Duration::from_secs(90);
