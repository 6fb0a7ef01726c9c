//! Opening the state file, and refusing one that must not be touched.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use nix::unistd::{AccessFlags, eaccess};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::{Error, Store};
use crate::limits;

/// The version of the file format, kept in SQLite's `user_version`.
pub const FORMAT: u32 = 1;
/// "PNTS", kept in SQLite's `application_id`.
const APPLICATION: u32 = 0x504e_5453;
const FILE: &str = "state.db";

const SCHEMA: &str = "
    CREATE TABLE records (
        kind TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, key)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE history (
        seq INTEGER PRIMARY KEY, at TEXT NOT NULL, subject TEXT NOT NULL, id TEXT, actor TEXT NOT NULL,
        event TEXT NOT NULL, detail TEXT NOT NULL, request_id TEXT
    ) STRICT;";

impl Store {
    /// Opens the store in `folder` for the one agent that may write to it.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        // SQLite would blame the file for a folder in which it cannot make its log.
        let usable = made.and_then(|()| Ok(eaccess(folder, AccessFlags::W_OK)?));
        usable.map_err(|error| Error::Io(folder.into(), error))?;
        let lock = private_file(&folder.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::InUse(folder.into()),
            TryLockError::Error(error) => Error::Io(folder.join("lock"), error),
        })?;

        let path = folder.join(FILE);
        private_file(&path)?;
        let is_new = inspect(&path)?.is_none();
        let db = Connection::open(&path)?;
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
             PRAGMA cache_size = -512; PRAGMA wal_autocheckpoint = 256; PRAGMA busy_timeout = 100;
             PRAGMA journal_size_limit = 1048576; PRAGMA temp_store = MEMORY;",
        )?;
        if is_new {
            create_schema(&db)?;
        }
        Ok(Self { _lock: Some(lock), ..Self::over(db, &path) })
    }

    /// The store in `folder`, if there is one, for reading beside an agent or without one.
    pub fn read_only(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(FILE);
        match File::open(&path).map(drop) {
            Ok(()) => Ok(inspect(&path)?.map(|db| Self::over(db, &path))),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::Io(path, error)),
        }
    }

    pub fn in_memory() -> Result<Self, Error> {
        let db = Connection::open_in_memory()?;
        create_schema(&db)?;
        Ok(Self::over(db, Path::new(":memory:")))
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
        }
        Ok(copy)
    }

    fn over(db: Connection, path: &Path) -> Self {
        let (pending, notes) = Default::default();
        Self {
            path: path.into(),
            db,
            pending,
            notes,
            history_rows: limits::HISTORY_ROWS,
            _lock: None,
        }
    }
}

fn private_file(path: &Path) -> Result<File, Error> {
    let opened = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    opened.map_err(|error| Error::Io(path.into(), error))
}

fn create_schema(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch(&format!(
        "BEGIN; {SCHEMA} PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT}; COMMIT;"
    ))
}

/// Checks the file through a connection that cannot write to it. `None` means that it is empty.
fn inspect(path: &Path) -> Result<Option<Connection>, Error> {
    // With no log to replay, `immutable` keeps SQLite from creating files beside the database,
    // which a reader such as root would then own.
    let immutable = u8::from(!path.with_extension("db-wal").exists());
    let name = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let db = Connection::open_with_flags(format!("file:{name}?immutable={immutable}"), flags)?;
    let damaged = |cause: String| Error::Damaged(path.into(), cause);
    let sql =
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema), quick_check
               FROM pragma_application_id, pragma_user_version, pragma_quick_check";
    let found = db
        .execute_batch("PRAGMA cache_size = -512")
        .and_then(|()| db.query_row(sql, (), |row| row.try_into()));
    let found: (u32, u32, u32, String) =
        found.map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                damaged(error.to_string())
            }
            _ => error.into(),
        })?;
    match found {
        (0, 0, 0, _) => Ok(None),
        (_, format, ..) if format > FORMAT => Err(Error::Newer(path.into(), format)),
        (APPLICATION, FORMAT, _, verdict) if verdict == "ok" => Ok(Some(db)),
        (APPLICATION, FORMAT, _, verdict) => Err(damaged(verdict.replace('\n', " "))),
        _ => Err(damaged("it is another program's database".into())),
    }
}
