//! A copy of the state file's commit count, kept beside it, by which a restored backup is known.
//!
//! The copy is written after the commit. So a crash or a failed write leaves it behind the state
//! file, which is harmless, and it is ahead only if the state file has been replaced. Its second line
//! is the time at which the file itself was made, which a copy of the whole folder does not keep.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

/// The name must not match `state.db*`, which a restore deletes.
pub const FILE: &str = "commits";

#[derive(Clone, Copy)]
pub struct Found {
    pub count: i64,
    /// The `commits` file was itself copied: its birth time differs from the one written in it.
    pub is_restored: bool,
}

/// `None` if the copy is missing or unreadable.
pub fn read(folder: &Path) -> Option<Found> {
    let file = File::open(folder.join(FILE)).ok()?;
    let text = io::read_to_string(&file).ok()?;
    let (count, made) = text.split_once('\n')?;
    let count: i64 = count.parse().ok()?;
    let made: Option<u128> = made.trim().parse().ok();
    let is_restored = made.zip(birth_time(&file)).is_some_and(|(noted, real)| noted != real);
    (count >= 0).then_some(Found { count, is_restored })
}

/// Creates the copy, and waits until it is on disk.
pub fn create(folder: &Path, count: i64) -> io::Result<()> {
    let mut options = OpenOptions::new();
    let file =
        options.write(true).create(true).truncate(true).mode(0o600).open(folder.join(FILE))?;
    let made = birth_time(&file).map(|made| format!("{made}\n")).unwrap_or_default();
    file.write_all_at((line(count) + &made).as_bytes(), 0)?;
    file.sync_all()?;
    fs::File::open(folder)?.sync_all()
}

/// Overwrites the count in place, which needs no room on a full disk.
pub fn update(folder: &Path, count: i64) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(folder.join(FILE))?;
    file.write_all_at(line(count).as_bytes(), 0)
}

fn line(count: i64) -> String {
    format!("{count:020}\n")
}

/// `None` on a file system that keeps no such time.
fn birth_time(file: &File) -> Option<u128> {
    let made = file.metadata().ok()?.created().ok()?;
    Some(made.duration_since(UNIX_EPOCH).ok()?.as_nanos())
}

/// Whether a state file with `stored` commits is not the one that was last used in its folder. One
/// that has commits and no copy of the count has come from another folder.
pub fn is_restored(stored: i64, copy: Option<Found>) -> bool {
    match copy {
        Some(copy) => stored < copy.count || copy.is_restored && stored > 0,
        None => stored > 0,
    }
}
