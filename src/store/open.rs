//! Opening the state file, and refusing one that must not be touched.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::unistd::{AccessFlags, eaccess};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::Error;

/// The version of the file format, kept in SQLite's `user_version`.
pub const FORMAT: u32 = 3;
/// "PNTS", kept in SQLite's `application_id`.
const APPLICATION: u32 = 0x504e_5453;

/// The tables of format 1. A new file gets these, and is then migrated like an old one.
const SCHEMA: &str = "
    CREATE TABLE records (
        kind TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, key)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE history (
        seq INTEGER PRIMARY KEY, at TEXT NOT NULL, subject TEXT NOT NULL, id TEXT, actor TEXT NOT NULL,
        event TEXT NOT NULL, detail TEXT NOT NULL, request_id TEXT
    ) STRICT;";

/// Format 2 counts and dates its commits, has reasons in its history, and may hold records that a
/// reader of format 1 would misread or drop. Every record of format 1 stays as it is.
const MIGRATION_TO_2: &str = "
    CREATE TABLE commits (count INTEGER NOT NULL, agent_time TEXT, system_time TEXT) STRICT;
    INSERT INTO commits (count) VALUES (0);
    ALTER TABLE history ADD COLUMN reason TEXT;";

/// Takes the lock that keeps a second agent out of `folder`, and creates the folder if need be.
pub fn lock(folder: &Path) -> Result<File, Error> {
    let unusable = |error| Error::Io(folder.into(), error);
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(unusable)?;
    // SQLite would name the file in its error, although it is the folder that cannot be written.
    eaccess(folder, AccessFlags::W_OK).map_err(|errno| unusable(errno.into()))?;
    let lock = private_file(&folder.join("lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::InUse(folder.into())),
        Err(TryLockError::Error(error)) => Err(Error::Io(folder.join("lock"), error)),
    }
}

pub fn for_writing(path: &Path) -> Result<Connection, Error> {
    if for_reading(path)?.is_none() {
        replace(path, &in_memory()?)?;
    }
    // Fails here if the file is not writable: SQLite would silently open it read-only.
    private_file(path)?;
    make_private(path);
    let db = Connection::open(path)?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
         PRAGMA cache_size = -512; PRAGMA wal_autocheckpoint = 256; PRAGMA busy_timeout = 100;
         PRAGMA journal_size_limit = 1048576; PRAGMA temp_store = MEMORY;",
    )?;
    migrate(&db)?;
    Ok(db)
}

pub fn format(db: &Connection) -> rusqlite::Result<u32> {
    db.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Raises a file to the current format, in one transaction.
fn migrate(db: &Connection) -> rusqlite::Result<()> {
    let found = format(db)?;
    if found == FORMAT {
        return Ok(());
    }
    let transaction = db.unchecked_transaction()?;
    if found < 2 {
        db.execute_batch(MIGRATION_TO_2)?;
    }
    super::migration::to_format_3(db)?;
    db.pragma_update(None, "user_version", FORMAT)?;
    transaction.commit()
}

/// Makes a copy of `source` the state file. It appears whole or not at all, so an empty one is damaged.
pub fn replace(path: &Path, source: &Connection) -> Result<(), Error> {
    let unusable = |error| Error::Io(path.into(), error);
    let draft = path.with_extension("db-new");
    private_file(&draft)?.set_len(0).map_err(unusable)?;
    // A relative path could be taken for a URI.
    let target = std::path::absolute(&draft).map_err(unusable)?;
    source.execute("VACUUM INTO CAST(? AS TEXT)", [target.as_os_str().as_encoded_bytes()])?;
    private_file(&draft)?.sync_all().map_err(unusable)?;
    for extension in ["db-wal", "db-shm"] {
        if let Err(error) = fs::remove_file(path.with_extension(extension))
            && error.kind() != std::io::ErrorKind::NotFound
        {
            return Err(unusable(error));
        }
    }
    fs::rename(&draft, path).map_err(unusable)
}

/// A file's device and inode. `None` if it is missing.
pub type Identity = Option<(u64, u64)>;

/// The files that an open store depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub state: Identity,
    pub is_emptied: bool,
    pub log: Identity,
    pub lock: Identity,
}

impl Files {
    pub fn find(path: &Path) -> Self {
        let identity = |found: &fs::Metadata| (found.dev(), found.ino());
        let state = fs::metadata(path).ok();
        Self {
            state: state.as_ref().map(identity),
            is_emptied: state.is_some_and(|found| found.len() == 0),
            log: fs::metadata(path.with_extension("db-wal")).ok().as_ref().map(identity),
            lock: fs::metadata(path.with_file_name("lock")).ok().as_ref().map(identity),
        }
    }
}

/// Sets mode 0600 on the state file and those beside it. A restored copy may have a wider mode.
fn make_private(state_file: &Path) {
    for name in ["state.db", "state.db-wal", "state.db-shm", "lock", super::commits::FILE] {
        let path = state_file.with_file_name(name);
        if let Err(error) = fs::set_permissions(&path, Permissions::from_mode(0o600))
            && error.kind() != std::io::ErrorKind::NotFound
        {
            log::warn!(
                "cannot set mode 0600 on {}: {error}; give it to the agent's user",
                path.display()
            );
        }
    }
}

/// `None` if there is no state file, and no log of one.
pub fn for_reading(path: &Path) -> Result<Option<Connection>, Error> {
    let damaged = |cause: &str| Err(Error::Damaged(path.into(), cause.into()));
    // SQLite would take either case for a new database, and delete the log.
    match File::open(path).and_then(|file| file.metadata()) {
        Ok(found) if found.len() == 0 => damaged("it is empty"),
        Ok(_) => inspect(path).map(Some),
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(Error::Io(path.into(), error))
        }
        Err(_) if fs::metadata(path.with_extension("db-wal")).is_ok_and(|log| log.len() > 0) => {
            damaged("it is missing, and only its log is left")
        }
        Err(_) => Ok(None),
    }
}

pub fn in_memory() -> Result<Connection, Error> {
    let db = Connection::open_in_memory()?;
    db.execute_batch(&format!("{SCHEMA} PRAGMA application_id = {APPLICATION};"))?;
    migrate(&db)?;
    Ok(db)
}

fn private_file(path: &Path) -> Result<File, Error> {
    let opened = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    opened.map_err(|error| Error::Io(path.into(), error))
}

/// Checks the file through a connection that cannot write to it.
fn inspect(path: &Path) -> Result<Connection, Error> {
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
        (0, 0, 0, _) => Err(damaged("it has no tables".into())),
        (_, format, ..) if format > FORMAT => Err(Error::Newer(path.into(), format)),
        (APPLICATION, 1..=FORMAT, _, check) if check == "ok" => Ok(db),
        (APPLICATION, 1..=FORMAT, _, check) => Err(damaged(check.replace('\n', " "))),
        _ => Err(damaged("it is another program's database".into())),
    }
}
