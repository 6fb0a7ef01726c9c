//! Carrying stored times over a step of the system clock.
//!
//! A running agent ignores such a step, so from then on it stores times that are off by as much.
//! Each commit notes both clocks, and the next start moves the stored times to the system's.

use rusqlite::Connection;
use serde_json::Value;

use crate::time::{Clocks, Time};

/// The fields that hold the cloud's times or the user's data, which are not by our clock.
const FOREIGN: [&str; 7] =
    ["moved_at", "server_updated", "refusals_void_until", "order", "former", "image", "payload"];

/// The clocks at the last commit.
pub fn read(db: &Connection) -> rusqlite::Result<Option<Clocks>> {
    let (agent, system): (Option<Time>, Option<Time>) =
        db.query_row("SELECT agent_time, system_time FROM commits", (), |row| row.try_into())?;
    Ok(agent.zip(system).map(|(agent, system)| Clocks { agent, system }))
}

/// Moves each of our own times in `record`. Returns whether it has any.
pub fn correct(record: &mut Value, clocks: Clocks) -> bool {
    let mut has_times = false;
    match record {
        Value::String(text) => {
            // The start of 1970 stands for "never".
            if let Ok(time) = text.parse::<Time>()
                && time != Time::default()
                && format!("{time:#}") == *text
            {
                *text = format!("{:#}", clocks.system_time(time));
                has_times = true;
            }
        }
        Value::Array(items) => {
            for item in items {
                has_times |= correct(item, clocks);
            }
        }
        Value::Object(fields) => {
            for (key, value) in fields {
                if !FOREIGN.contains(&key.as_str()) {
                    has_times |= correct(value, clocks);
                }
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
    has_times
}
