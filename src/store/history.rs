//! Who asked for what, each call that was made, and how it ended.

use std::collections::VecDeque;

use rusqlite::Transaction;
use serde::{Deserialize, Serialize};

use super::{Error, Store};
use crate::limits;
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

impl Store {
    /// Adds an entry at the next commit. While commits fail, the oldest entries give way.
    pub fn note(&mut self, entry: Entry) {
        if self.notes.len() >= limits::UNSAVED_HISTORY_ROWS {
            self.notes.pop_front();
        }
        self.notes.push_back(entry);
    }

    /// When the oldest entry that waits for a commit was made.
    pub fn unsaved_since(&self) -> Option<Time> {
        self.notes.front().map(|entry| entry.at)
    }

    pub fn keep_history(&mut self, rows: usize) {
        self.history_rows = rows;
    }

    /// The last `limit` entries about `subject`, a name or an id, oldest first.
    pub fn history(&self, subject: Option<&str>, limit: usize) -> Result<Vec<Entry>, Error> {
        let mut statement = self.db.prepare_cached(
            "SELECT at, subject, id, actor, event, detail, request_id FROM history
             WHERE ?1 IS NULL OR subject = ?1 OR id = ?1 ORDER BY seq DESC",
        )?;
        let stored = statement.query_map([subject], |row| {
            let (at, subject, id, actor, event, detail, request_id): (String, _, _, _, _, _, _) =
                row.try_into()?;
            Ok(Entry {
                at: at.parse().unwrap_or_default(),
                subject,
                id,
                actor,
                event,
                detail,
                request_id,
            })
        })?;
        let concerns = |entry: &&Entry| {
            subject.is_none_or(|it| entry.subject == it || entry.id.as_deref() == subject)
        };
        let unsaved = self.notes.iter().rev().filter(concerns).cloned().map(Ok);
        let mut entries = unsaved.chain(stored).take(limit).collect::<Result<Vec<_>, _>>()?;
        entries.reverse();
        Ok(entries)
    }
}

pub(super) fn append(
    db: &Transaction<'_>,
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
