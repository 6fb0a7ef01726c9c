//! The SQLite store: JSON records by kind and key, and the history.
//!
//! Writes are buffered in memory and reach the disk together, in one transaction, at [`Store::commit`].
//! After a failed commit they stay buffered for the next, so a full disk loses nothing that the
//! running agent knows.

mod clock;
mod commits;
mod history;
mod migration;
mod open;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits;
use crate::time::{Clocks, Time};
pub use history::{Entry, Excerpt, Query};
#[cfg(test)]
pub use migration::migrate_records;

const FILE: &str = "state.db";

/// The record of [`Kind::Agent`] that is present from a restore until the next `resume`.
const RESTORED: &str = "restored";
const RESTORED_NOTICE: &str = "the agent has paused itself, because state.db is a restored backup \
    or has lost its latest writes, and its queue may hold jobs that have since run or been cancelled. See them with `pointsman \
    batch list`, cancel those that are not wanted, then run `pointsman resume`";

/// Like `RESTORED`, for a start with an empty state file in a folder that had records before.
const EMPTIED: &str = "emptied";
const EMPTIED_NOTICE: &str = "the earlier state.db or its log is gone, so the agent has started with \
    no jobs, no counters and no pause. Restore a backup, or run `pointsman resume` to accept that";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: {1}")]
    Io(PathBuf, std::io::Error),
    #[error("another agent is using {0}; stop it, or choose another state_dir")]
    InUse(PathBuf),
    #[error("{0} has format {1}, and this release reads up to {max}; it is untouched: install the newer release again", max = open::FORMAT)]
    Newer(PathBuf, u32),
    #[error(
        "{0} is damaged ({1}); it is untouched: restore a backup, or move state.db* away to start with no jobs and no counters"
    )]
    Damaged(PathBuf, String),
    #[error(
        "{0} was replaced or emptied while the agent was running; put it back, or restart the agent"
    )]
    Replaced(PathBuf),
    #[error("the state file cannot be used: {0}")]
    Sql(#[from] rusqlite::Error),
}

/// The kinds of record. Their names are part of the file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Single values that belong to the agent as a whole.
    Agent,
    Job,
    Batch,
    /// How one node of a batch ended.
    Result,
    /// The secrets of unsent jobs.
    Payload,
    /// One machine's standing.
    Machine,
    /// The record of what has happened to one machine. Its times are Ironic's.
    Life,
    /// An open row of a rollout.
    Row,
    /// The groups of a rollout that has open rows.
    Groups,
    Repair,
    /// What one receiver of notifications has been told, and has yet to be told.
    Notified,
    Router,
}

impl Kind {
    const WITH_OWN_TIMES: [Self; 9] = {
        use Kind::*;
        [Agent, Job, Batch, Result, Machine, Row, Repair, Notified, Router]
    };

    fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Job => "job",
            Self::Batch => "batch",
            Self::Result => "result",
            Self::Payload => "payload",
            Self::Machine => "machine",
            Self::Life => "life",
            Self::Row => "row",
            Self::Groups => "groups",
            Self::Repair => "repair",
            Self::Notified => "notified",
            Self::Router => "router",
        }
    }
}

/// A key that sorts as its number does.
pub fn numbered(number: u64) -> String {
    format!("{number:012}")
}

pub struct Store {
    path: PathBuf,
    db: Connection,
    /// `None` removes the record.
    pending: BTreeMap<(Kind, String), Option<String>>,
    /// History entries that wait for a commit.
    pending_history: VecDeque<Entry>,
    unsaved_since: Option<Time>,
    /// The next commit removes a secret.
    removes_secret: bool,
    history_rows: usize,
    /// The number of the last commit.
    commits: i64,
    /// Held by the one store that writes to a folder.
    lock: Option<File>,
    /// The inodes of the files that the writing store opened, to notice their removal.
    files: open::Files,
    /// The latest reading of the clocks, and the one that is stored.
    clocks: Option<Clocks>,
    stored_clocks: Clocks,
}

impl Store {
    /// Opens the store in `folder` for the one agent that may write to it.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let lock = open::lock(folder)?;
        let path = folder.join(FILE);
        let mut store = Self { lock: Some(lock), ..Self::new(open::for_writing(&path)?, path) };
        store.pause_if_restored(folder)?;
        store.files = open::Files::find(&store.path);
        Ok(store)
    }

    /// Corrects the stored times for the steps of the system clock during the last run, and for a
    /// step back since. A step forward since cannot be told from the time that has passed.
    pub fn correct_times(&mut self, now: Time) -> Result<(), Error> {
        let last = clock::read(&self.db)?.unwrap_or_default();
        let clocks = Clocks { agent: last.agent, system: last.system.min(now) };
        self.clocks = Some(Clocks { agent: now, system: now });
        if !clocks.has_stepped_since(Clocks::default()) {
            return Ok(());
        }
        log::info!("the system clock has been set, so the stored times are corrected");
        for kind in Kind::WITH_OWN_TIMES {
            for key in self.keys(kind)? {
                if let Some(mut record) = self.get(kind, &key)?
                    && clock::correct(&mut record, clocks)
                {
                    self.put(kind, &key, &record);
                }
            }
        }
        self.stored_clocks = clocks;
        self.commit()
    }

    pub fn note_clocks(&mut self, clocks: Clocks) {
        if clocks.has_stepped_since(self.clocks.unwrap_or_default()) {
            log::warn!(
                "the system clock has been set. Timers and the history are not affected; other times \
                 are shown by the old clock until the agent restarts"
            );
        }
        self.clocks = Some(clocks);
    }

    /// What the system clock reads at the agent's `time`, as after a suspend.
    pub fn system_time(&self, time: Time) -> Time {
        self.clocks.map_or(time, |clocks| clocks.system_time(time))
    }

    /// Whether a commit is due although no record waits for it.
    pub fn needs_upkeep(&self) -> bool {
        self.has_unstored_step() || self.is_displaced()
    }

    fn has_unstored_step(&self) -> bool {
        self.clocks.is_some_and(|clocks| clocks.has_stepped_since(self.stored_clocks))
    }

    /// Whether the next start would not find the files that are being written.
    fn is_displaced(&self) -> bool {
        self.lock.is_some() && open::Files::find(&self.path) != self.files
    }

    /// Writes the files again from the open ones, unless another state file has taken their place.
    fn put_files_back(&mut self) -> Result<(), Error> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        let found = open::Files::find(&self.path);
        if found.is_emptied || found.state.is_some() && found.state != self.files.state {
            return Err(Error::Replaced(self.path.clone()));
        }
        if found.lock != self.files.lock {
            self.lock = Some(open::lock(folder)?);
            self.files.lock = open::Files::find(&self.path).lock;
        }
        commits::create(folder, self.commits)
            .map_err(|error| Error::Io(folder.join(commits::FILE), error))?;
        open::replace(&self.path, &self.db)?;
        // Notes the new inode first, so that if opening fails, the next try does not take it for
        // another's.
        self.files.state = open::Files::find(&self.path).state;
        let db = open::for_writing(&self.path)?;
        self.db = db;
        self.files = open::Files::find(&self.path);
        log::warn!("the files in {} were removed, and are written again", folder.display());
        Ok(())
    }

    /// Pauses the agent if the state file is a restored backup. The pause is committed before the
    /// `commits` file is updated, so a crash in between cannot lose it.
    fn pause_if_restored(&mut self, folder: &Path) -> Result<(), Error> {
        let stored = self.db.query_row("SELECT count FROM commits", (), |row| row.get(0))?;
        let copy = commits::read(folder);
        // The count never goes back, so every older file stays behind it.
        self.commits = copy.map_or(0, |copy| copy.count).max(stored);
        if commits::is_restored(stored, copy) {
            let sql = "SELECT EXISTS (SELECT 1 FROM records)";
            // A file with no records, such as a new one, has nothing to run twice.
            if self.db.query_row(sql, (), |row| row.get(0))? {
                log::warn!("{RESTORED_NOTICE}");
                self.put(Kind::Agent, "paused", &true);
                self.put(Kind::Agent, RESTORED, &true);
            } else {
                log::warn!("{EMPTIED_NOTICE}");
                self.put(Kind::Agent, EMPTIED, &true);
            }
            self.write_transaction()?;
        }
        let written = match copy.filter(|copy| !copy.is_restored) {
            None => commits::create(folder, self.commits),
            Some(copy) if copy.count != self.commits => commits::update(folder, self.commits),
            Some(_) => Ok(()),
        };
        written.map_err(|error| Error::Io(folder.join(commits::FILE), error))
    }

    /// What to tell the operator, until the next `resume`, of state that is not the last run's.
    pub fn restored_notice(&self) -> Option<String> {
        [(RESTORED, RESTORED_NOTICE), (EMPTIED, EMPTIED_NOTICE)]
            .into_iter()
            .find(|(key, _)| matches!(self.get(Kind::Agent, key), Ok(Some(true))))
            .map(|(_, notice)| notice.into())
    }

    pub fn clear_restored_notice(&mut self) {
        if self.restored_notice().is_some() {
            self.remove(Kind::Agent, RESTORED);
            self.remove(Kind::Agent, EMPTIED);
        }
    }

    /// The store in `folder`, if there is one, for reading beside an agent or without one.
    pub fn read_only(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(FILE);
        Ok(open::for_reading(&path)?.map(|db| Self::new(db, path)))
    }

    pub fn in_memory() -> Result<Self, Error> {
        Ok(Self::new(open::in_memory()?, ":memory:".into()))
    }

    /// A copy in memory of the records in `folder`, for a run that must leave nothing behind.
    pub fn scratch_copy(folder: &Path) -> Result<Self, Error> {
        let copy = Self::in_memory()?;
        if let Some(original) = Self::read_only(folder)? {
            let mut records =
                original.db.prepare("SELECT * FROM records WHERE kind != 'payload'")?;
            for record in records.query_map((), |row| row.try_into())? {
                let record: (String, String, String) = record?;
                copy.db.execute("INSERT INTO records VALUES (?, ?, ?)", record)?;
            }
            if open::format(&original.db)? < 3 {
                migration::to_format_3(&copy.db)?;
            }
        }
        Ok(copy)
    }

    fn new(db: Connection, path: PathBuf) -> Self {
        Self {
            path,
            db,
            pending: BTreeMap::new(),
            pending_history: VecDeque::new(),
            unsaved_since: None,
            removes_secret: false,
            history_rows: limits::HISTORY_ROWS,
            commits: 0,
            lock: None,
            files: open::Files::default(),
            clocks: None,
            stored_clocks: Clocks::default(),
        }
    }

    pub fn put(&mut self, kind: Kind, key: &str, record: &impl Serialize) {
        let json = serde_json::to_string(record).expect("records have only text keys");
        self.pending.insert((kind, key.to_owned()), Some(json));
    }

    pub fn remove(&mut self, kind: Kind, key: &str) {
        self.removes_secret |= kind == Kind::Payload;
        self.pending.insert((kind, key.to_owned()), None);
    }

    /// Makes the next commit truncate SQLite's write-ahead log, which may hold old copies of
    /// secrets.
    pub fn empty_log_at_commit(&mut self) {
        self.removes_secret = true;
    }

    pub fn get<T: DeserializeOwned>(&self, kind: Kind, key: &str) -> Result<Option<T>, Error> {
        let json = match self.pending.get(&(kind, key.to_owned())) {
            Some(json) => json.clone(),
            None => self
                .db
                .prepare_cached("SELECT json FROM records WHERE kind = ? AND key = ?")?
                .query_row((kind.name(), key), |row| row.get(0))
                .optional()?,
        };
        json.map(|json| self.decode(kind, key, &json)).transpose()
    }

    /// A record that cannot be read counts as present.
    pub fn contains(&self, kind: Kind, key: &str) -> bool {
        !matches!(self.get::<serde::de::IgnoredAny>(kind, key), Ok(None))
    }

    pub fn all<T: DeserializeOwned>(&self, kind: Kind) -> Result<BTreeMap<String, T>, Error> {
        self.range(kind, "", "\u{10ffff}")
    }

    /// The keys of one kind, committed or not.
    pub fn keys(&self, kind: Kind) -> Result<BTreeSet<String>, Error> {
        let mut statement = self.db.prepare_cached("SELECT key FROM records WHERE kind = ?")?;
        let mut keys: BTreeSet<String> =
            statement.query_map([kind.name()], |row| row.get(0))?.collect::<Result<_, _>>()?;
        for ((_, key), json) in self.pending.iter().filter(|((other, _), _)| *other == kind) {
            if json.is_some() {
                keys.insert(key.clone())
            } else {
                keys.remove(key)
            };
        }
        Ok(keys)
    }

    /// The records whose keys lie in `from..to`, committed or not.
    pub fn range<T: DeserializeOwned>(
        &self,
        kind: Kind,
        from: &str,
        to: &str,
    ) -> Result<BTreeMap<String, T>, Error> {
        let sql = "SELECT key, json FROM records WHERE kind = ? AND key >= ? AND key < ?";
        let mut records = BTreeMap::new();
        let mut statement = self.db.prepare_cached(sql)?;
        for row in statement.query_map((kind.name(), from, to), |row| row.try_into())? {
            let (key, json): (String, String) = row?;
            let record = self.decode(kind, &key, &json)?;
            records.insert(key, record);
        }
        for ((_, key), json) in
            self.pending.range((kind, from.to_owned())..(kind, to.max(from).to_owned()))
        {
            match json {
                Some(json) => records.insert(key.clone(), self.decode(kind, key, json)?),
                None => records.remove(key),
            };
        }
        Ok(records)
    }

    /// The error leaves out what serde says, which may quote a secret.
    fn decode<T: DeserializeOwned>(&self, kind: Kind, key: &str, json: &str) -> Result<T, Error> {
        serde_json::from_slice(json.as_bytes()).map_err(|error| {
            let cause = format!("{} {key} is unreadable at byte {}", kind.name(), error.column());
            Error::Damaged(self.path.clone(), cause)
        })
    }

    /// Whether any record waits for a commit.
    pub fn is_dirty(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Adds an entry to the history at the next commit.
    pub fn note(&mut self, mut entry: Entry) {
        self.unsaved_since.get_or_insert(entry.at);
        // People compare the history with other logs, and ask for it by their own clock.
        entry.at = self.clocks.unwrap_or_default().system_time(entry.at);
        self.pending_history.push_back(entry);
    }

    /// When the oldest entry that waits for a commit was made.
    pub fn unsaved_since(&self) -> Option<Time> {
        self.unsaved_since
    }

    pub fn keep_history(&mut self, rows: usize) {
        self.history_rows = rows;
    }

    /// The last `limit` entries about `subject`, a name or an id, oldest first.
    pub fn history(&self, subject: Option<&str>, limit: usize) -> Result<Vec<Entry>, Error> {
        Ok(self
            .excerpt(&Query { name: subject.map(Into::into), limit, ..Query::default() })?
            .entries)
    }

    pub fn excerpt(&self, query: &Query) -> Result<Excerpt, Error> {
        let (matches, limit) = (|entry: &&Entry| query.matches(entry), query.limit);
        // One entry more than the limit shows whether there are others.
        let wanted = limit.saturating_add(1);
        let mut entries: Vec<Entry> =
            self.pending_history.iter().rev().filter(matches).take(wanted).cloned().collect();
        entries.extend(history::newest(&self.db, query, wanted - entries.len())?);
        let is_cut_short = entries.len() > limit;
        entries.truncate(limit);
        entries.reverse();
        Ok(Excerpt { entries, is_cut_short, kept_since: history::kept_since(&self.db)? })
    }

    /// Writes all that waits, in one transaction. If that fails, the records are kept for the next
    /// try, and so are the newest [`limits::UNSAVED_HISTORY_ROWS`] history entries.
    pub fn commit(&mut self) -> Result<(), Error> {
        let result = self.write_pending();
        if result.is_err() {
            let excess = self.pending_history.len().saturating_sub(limits::UNSAVED_HISTORY_ROWS);
            self.pending_history.drain(..excess);
        }
        result
    }

    fn write_pending(&mut self) -> Result<(), Error> {
        if self.is_displaced() {
            self.put_files_back()?;
        }
        let before = self.commits;
        self.write_transaction()?;
        if self.commits != before
            && self.lock.is_some()
            && let Some(folder) = self.path.parent()
            && let Err(error) = commits::update(folder, self.commits)
                .or_else(|_| commits::create(folder, self.commits))
        {
            let path = folder.join(commits::FILE);
            log::warn!(
                "cannot write {}, so a restored backup may go unnoticed: {error}",
                path.display()
            );
        }
        Ok(())
    }

    fn write_transaction(&mut self) -> Result<(), Error> {
        let has_unstored_step = self.has_unstored_step();
        let transaction = self.db.transaction()?;

        for ((kind, key), json) in &self.pending {
            match json {
                Some(json) => transaction
                    .prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?
                    .execute((kind.name(), key, json))?,
                None => transaction
                    .prepare_cached("DELETE FROM records WHERE kind = ? AND key = ?")?
                    .execute((kind.name(), key))?,
            };
        }
        history::append(&transaction, &self.pending_history, self.history_rows)?;
        let mut commits = self.commits;
        if !self.pending.is_empty() {
            commits = commits.saturating_add(1);
            transaction.prepare_cached("UPDATE commits SET count = ?")?.execute([commits])?;
        }
        if let Some(Clocks { agent, system }) = self.clocks
            && (has_unstored_step || !self.pending.is_empty())
        {
            transaction
                .prepare_cached("UPDATE commits SET agent_time = ?, system_time = ?")?
                .execute([format!("{agent:#}"), format!("{system:#}")])?;
        }
        transaction.commit()?;
        if has_unstored_step {
            self.stored_clocks = self.clocks.unwrap_or_default();
        }
        self.unsaved_since = None;
        self.commits = commits;
        self.pending.clear();
        self.pending_history = VecDeque::new();
        // `secure_delete` has zeroed the secret's pages, but older copies remain in the log.
        if std::mem::take(&mut self.removes_secret)
            && let Err(error) = self.db.pragma_update(None, "wal_checkpoint", "TRUNCATE")
        {
            log::warn!(
                "sent secrets stay in the state file's log until its next checkpoint: {error}"
            );
        }
        Ok(())
    }

    /// Forgets the records that were not committed.
    pub fn discard(&mut self) {
        self.pending.clear();
    }

    /// Makes commits fail, as a full disk would.
    #[cfg(test)]
    pub fn set_failing(&self, failing: bool) {
        self.db.pragma_update(None, "query_only", failing).unwrap();
    }
}

#[cfg(test)]
mod tests;
