//! Keeps the large bodies of waiting requests and answers on disk.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Deserialize;

use crate::limits::GATE_MEMORY_BYTES;

pub enum Spool {
    Small(Vec<u8>),
    Large(TempFile),
}

/// An unlinked file, so that a crash leaves nothing behind and no other process can open it.
pub struct TempFile {
    pub file: File,
    pub size: u64,
    room: Arc<AtomicU64>,
}

/// Writes to the state folder, up to a total size, so that the state file always has room.
pub struct Spooler {
    folder: PathBuf,
    room: Arc<AtomicU64>,
}

impl Spooler {
    pub fn new(folder: PathBuf, bytes: u64) -> Self {
        Self { folder, room: Arc::new(bytes.into()) }
    }

    pub fn fill(&self, mut source: impl Read) -> io::Result<Spool> {
        let mut start = Vec::new();
        if (source.by_ref().take(GATE_MEMORY_BYTES).read_to_end(&mut start)? as u64)
            < GATE_MEMORY_BYTES
        {
            return Ok(Spool::Small(start));
        }
        let file = tempfile::tempfile_in(&self.folder)?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        let mut temp_file = TempFile { file, size: 0, room: Arc::clone(&self.room) };
        // `io::copy` uses a `BufWriter`'s heap buffer. Otherwise it would put one on the stack,
        // which stays resident while the caller waits in line.
        let mut writer = BufWriter::with_capacity(32 << 10, &mut temp_file);
        io::copy(&mut start.chain(source), &mut writer).and_then(|_| writer.flush())?;
        drop(writer);
        temp_file.file.rewind().map(|()| Spool::Large(temp_file))
    }
}

impl Spool {
    /// The `target` of a short body, such as that of an abort or a tear-down. A body with two
    /// targets has none.
    pub fn target(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Change {
            target: String,
        }
        let Self::Small(bytes) = self else { return None };
        serde_json::from_slice(bytes).ok().map(|change: Change| change.target)
    }
}

impl Write for TempFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let claimed =
            self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(bytes.len() as u64));
        claimed.map_err(|_| io::Error::other("too many large bodies are waiting"))?;
        self.size += bytes.len() as u64;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for TempFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        self.room.fetch_add(self.size, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_has_a_ceiling_the_spool_is_nameless_and_gives_its_room_back() {
        let folder = tempfile::tempdir().unwrap();
        let spooler = Spooler::new(folder.path().into(), 15_000);
        let fill = || spooler.fill([7; 10_000].as_slice());
        let Ok(Spool::Large(first)) = fill() else { panic!("it is not spooled") };
        assert!(fill().is_err() && folder.path().read_dir().unwrap().next().is_none());
        assert_eq!(io::read_to_string(first).unwrap().len(), 10_000);
        assert!(fill().is_ok());
    }
}
