//! A copy of the state file's commit count, kept beside it, by which a restored backup is known.
//!
//! The copy is written after the commit. So a crash or a failed write leaves it behind the state
//! file, which is harmless, and it is ahead only if the state file has been replaced.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

/// The name must not match `state.db*`, which a restore deletes.
pub const FILE: &str = "commits";

/// `None` if the copy is missing or unreadable.
pub fn read(folder: &Path) -> Option<i64> {
    let count: i64 = fs::read_to_string(folder.join(FILE)).ok()?.trim().parse().ok()?;
    (count >= 0).then_some(count)
}

/// Creates the copy, and waits until it is on disk.
pub fn create(folder: &Path, count: i64) -> io::Result<()> {
    let mut options = OpenOptions::new();
    let file =
        options.write(true).create(true).truncate(true).mode(0o600).open(folder.join(FILE))?;
    file.write_all_at(line(count).as_bytes(), 0)?;
    file.sync_all()?;
    fs::File::open(folder)?.sync_all()
}

/// Overwrites the copy in place, which needs no room on a full disk.
pub fn update(folder: &Path, count: i64) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(folder.join(FILE))?;
    file.write_all_at(line(count).as_bytes(), 0)
}

fn line(count: i64) -> String {
    format!("{count:020}\n")
}

/// Whether a state file with `stored` commits is not the one that was last used in its folder. One
/// that has commits and no copy of the count has come from another folder.
pub fn is_restored(stored: i64, copy: Option<i64>) -> bool {
    match copy {
        Some(copy) => stored < copy,
        None => stored > 0,
    }
}
