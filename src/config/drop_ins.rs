//! The files in `conf.d`, beside the main file.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{Error, File};

/// Endings of files that look like configuration, and would not be read.
const WRONG_ENDINGS: [&str; 3] = [".toml.txt", ".tml", ".conf"];

/// The `.toml` files, in order, without the hidden ones that editors leave. Backups, notes and user
/// data may lie there too.
pub fn list(main: &File) -> Result<Vec<PathBuf>, Error> {
    let folder = main.beside(Path::new("conf.d"));
    let unreadable = |error: io::Error| Error::in_file(&folder, error);
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(unreadable)?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.starts_with('.') {
            continue;
        }
        if WRONG_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            let problem =
                "only files whose names end in .toml are read; rename it, or move it away";
            return Err(Error::in_file(&entry.path(), problem));
        }
        if name.ends_with(".toml") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}
