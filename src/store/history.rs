//! The history table: who asked for what, each call that was made, and how it ended.

use std::collections::VecDeque;

use rusqlite::Connection;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::{Deserialize, Serialize};

use crate::time::Time;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub at: Time,
    /// The name of a node or router, or `agent`.
    pub subject: String,
    /// The node's UUID.
    pub id: Option<String>,
    pub actor: String,
    pub event: String,
    pub detail: String,
    pub request_id: Option<String>,
}

impl FromSql for Time {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map_err(|why: String| FromSqlError::Other(why.into()))
    }
}

/// The last `limit` stored entries about `subject`, a name or an id, newest first.
pub(super) fn newest(
    db: &Connection,
    subject: Option<&str>,
    limit: usize,
) -> rusqlite::Result<Vec<Entry>> {
    let mut statement = db.prepare_cached(
        "SELECT at, subject, id, actor, event, detail, request_id FROM history
         WHERE ?1 IS NULL OR subject = ?1 OR id = ?1 ORDER BY seq DESC",
    )?;
    let entries = statement.query_map([subject], |row| {
        let (at, subject, id, actor, event, detail, request_id) = row.try_into()?;
        Ok(Entry { at, subject, id, actor, event, detail, request_id })
    })?;
    entries.take(limit).collect()
}

/// Adds `entries`, and deletes all but the newest `keep` rows.
pub(super) fn append(
    db: &Connection,
    entries: &VecDeque<Entry>,
    keep: usize,
) -> rusqlite::Result<()> {
    let mut insert = db.prepare_cached("INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?;
    for Entry { at, subject, id, actor, event, detail, request_id } in entries {
        insert.execute((format!("{at:#}"), subject, id, actor, event, detail, request_id))?;
    }
    let mut prune =
        db.prepare_cached("DELETE FROM history WHERE seq <= (SELECT max(seq) FROM history) - ?")?;
    prune.execute([i64::try_from(keep).unwrap_or(i64::MAX)]).map(drop)
}
