//! Bodies that wait, without taking memory.

use std::fs::{self, File};
use std::io::{self, Cursor, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Deserialize;

use crate::limits::GATE_MEMORY_BYTES;

pub enum Spool {
    Small(Vec<u8>),
    /// It has no name, so neither a crash nor another process finds it.
    Large(File),
}

impl Spool {
    pub fn fill(mut source: impl Read, folder: &Path) -> io::Result<Self> {
        let mut start = Vec::new();
        if (source.by_ref().take(GATE_MEMORY_BYTES).read_to_end(&mut start)? as u64)
            < GATE_MEMORY_BYTES
        {
            return Ok(Self::Small(start));
        }
        let path = folder.join(format!(".spool-{:016x}", fastrand::u64(..)));
        let mut file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        fs::remove_file(path)?;
        io::copy(&mut Cursor::new(start).chain(source), &mut file)?;
        file.rewind().map(|()| Self::Large(file))
    }

    /// Whether this is the body of an abort, which is short. A second `target` makes it none.
    pub fn is_abort(&self) -> bool {
        #[derive(Deserialize)]
        struct Change {
            target: String,
        }
        matches!(self, Self::Small(bytes) if serde_json::from_slice(bytes).is_ok_and(|it: Change| it.target == "abort"))
    }
}
