//! The history table: who asked for what, each call that was made, and how it ended.

use std::collections::VecDeque;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension};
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
    /// The actor's `--reason`.
    pub reason: Option<String>,
    pub event: String,
    pub detail: String,
    pub request_id: Option<String>,
}

impl Entry {
    /// Whether a person did it, or something went wrong.
    pub fn is_notable(&self) -> bool {
        let has = |words: &[&str]| words.iter().any(|word| self.detail.contains(word));
        match self.event.as_str() {
            "succeeded" | "already" | "gated" | "lease" | "renamed" => false,
            "call" | "hook" | "check" => {
                !self.detail.ends_with(": accepted") && !self.detail.ends_with(": passed")
            }
            "moved" => self.detail.ends_with(" failed") || has(&["to error", "into maintenance"]),
            "state" => has(&["blocked", "cooldown", "unknown"]),
            _ => true,
        }
    }
}

/// Which entries are wanted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Query {
    /// A name or an id.
    pub name: Option<String>,
    #[serde(default)]
    pub since: Time,
    pub limit: usize,
    #[serde(default)]
    pub only_notable: bool,
}

impl Query {
    pub(super) fn matches(&self, entry: &Entry) -> bool {
        entry.at >= self.since
            && self
                .name
                .as_ref()
                .is_none_or(|name| entry.subject == *name || entry.id.as_ref() == Some(name))
            && (!self.only_notable || entry.is_notable())
    }
}

/// A part of the history, and what it lacks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Excerpt {
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// Older entries match too, and the limit has left them out.
    pub is_cut_short: bool,
    /// The time of the oldest entry that is kept, if older ones have been deleted.
    pub kept_since: Option<Time>,
}

impl FromSql for Time {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map_err(|why: String| FromSqlError::Other(why.into()))
    }
}

/// The last `limit` stored entries that match, newest first.
pub(super) fn newest(db: &Connection, query: &Query, limit: usize) -> rusqlite::Result<Vec<Entry>> {
    // Times are stored in one fixed form, so they sort as text.
    let mut statement = db.prepare_cached(
        "SELECT * FROM history
         WHERE (?1 IS NULL OR subject = ?1 OR id = ?1) AND at >= ?2 ORDER BY seq DESC",
    )?;
    // A file of format 1 is read as it is while no agent has opened it.
    let has_reasons = statement.column_index("reason").is_ok();
    let entries = statement.query_map((&query.name, format!("{:#}", query.since)), |row| {
        Ok(Entry {
            at: row.get("at")?,
            subject: row.get("subject")?,
            id: row.get("id")?,
            actor: row.get("actor")?,
            reason: if has_reasons { row.get("reason")? } else { None },
            event: row.get("event")?,
            detail: row.get("detail")?,
            request_id: row.get("request_id")?,
        })
    })?;
    entries
        .filter(|entry| entry.as_ref().map_or(true, |entry| query.matches(entry)))
        .take(limit)
        .collect()
}

/// The time of the oldest entry, or `None` if no entry has been pruned yet.
pub(super) fn kept_since(db: &Connection) -> rusqlite::Result<Option<Time>> {
    let sql = "SELECT at FROM history WHERE seq > 1 AND seq = (SELECT min(seq) FROM history)";
    db.query_row(sql, (), |row| row.get(0)).optional()
}

/// Adds `entries`, and deletes all but the newest `keep` rows.
pub(super) fn append(
    db: &Connection,
    entries: &VecDeque<Entry>,
    keep: usize,
) -> rusqlite::Result<()> {
    let mut insert =
        db.prepare_cached("INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    for Entry { at, subject, id, actor, reason, event, detail, request_id } in entries {
        insert.execute((
            format!("{at:#}"),
            subject,
            id,
            actor,
            event,
            detail,
            request_id,
            reason,
        ))?;
    }
    let mut prune =
        db.prepare_cached("DELETE FROM history WHERE seq <= (SELECT max(seq) FROM history) - ?")?;
    prune.execute([i64::try_from(keep).unwrap_or(i64::MAX)]).map(drop)
}
