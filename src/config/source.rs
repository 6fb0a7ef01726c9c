//! Reading TOML, and turning its errors into a file, a line and advice.

use std::fmt::Display;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::limits::{TOML_FILE_BYTES, TOML_MEMORY_BYTES};
use crate::text::{self, footprint};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// About a file or a folder as a whole.
    pub(super) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self(text::printable(&format!("{}: {problem}", path.display())))
    }
}

pub struct File {
    path: PathBuf,
    text: String,
}

impl File {
    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.into(), text }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = text::read(path).map_err(|error| unreadable(path, &error))?;
        Ok(Self::new(path, text))
    }

    /// `None` if the file is missing, or this user may not read it.
    pub fn read_optional(path: &Path) -> Result<Option<Self>, Error> {
        match text::read(path) {
            Ok(text) => Ok(Some(Self::new(path, text))),
            Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(None),
            Err(error) => Err(unreadable(path, &error)),
        }
    }

    /// A relative path in a file counts from that file's folder.
    pub fn beside(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    pub fn stem(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        if self.text.len() > TOML_FILE_BYTES || footprint::of_toml(&self.text) > TOML_MEMORY_BYTES {
            let problem = format!(
                "the file is larger than {} MiB, or would take more than {} MiB of memory; move routers into files in conf.d",
                TOML_FILE_BYTES >> 20,
                TOML_MEMORY_BYTES >> 20
            );
            return Err(self.error(0..0, problem));
        }
        toml::from_str(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let (before, _) = self.text.split_at_checked(span.start).unwrap_or_default();
            // Only the line's first word is sure to be a key. Later text may be part of a secret.
            let line = before.rsplit('\n').next().and_then(|line| line.split_once('='));
            let is_key =
                |key: &&str| key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
            let key = line.map(|(key, _)| key.trim()).filter(is_key).map(|key| format!("{key}: "));
            self.error(span, key.unwrap_or_default() + &reword(error.message()))
        })
    }

    pub fn place(&self, span: Range<usize>) -> String {
        let line = self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        format!("{}:{line}", self.path.display())
    }

    pub fn error(&self, span: Range<usize>, problem: impl Display) -> Error {
        Error(text::printable(&format!("{}: {problem}", self.place(span))))
    }
}

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    let advice = match error.kind() {
        NotFound => "; name the configuration with --config or POINTSMAN_CONFIG",
        _ => "",
    };
    Error::in_file(path, format!("{error}{advice}"))
}

/// serde says "unknown field `a`, expected one of `b`, `c`". An operator knows keys, and wants the
/// one that was meant.
fn reword(message: &str) -> String {
    let message = message.trim().replace(" field `", " key `").replace(" variant `", " value `");
    // A URL in the wrong place may be a webhook's, which is a secret.
    if let Some((_, expected)) = message.rsplit_once(", expected")
        && message.contains("://")
    {
        return format!("a URL does not belong here; expected{expected}");
    }
    let mut quoted = message.split('`').skip(1).step_by(2);
    let meant = match quoted.next() {
        Some(word) if message.starts_with("unknown") => text::suggest(word, quoted),
        _ => None,
    };
    match (meant, message.split_once(", expected")) {
        (Some(meant), Some((problem, _))) => format!("{problem}; did you mean `{meant}`?"),
        _ if message.starts_with("missing key") => format!("{message}; add it"),
        _ if message.starts_with("duplicate key") => format!("{message}; keep one of them"),
        _ => message
            .replace("expected a sequence", "expected a list in brackets, like [\"a\", \"b\"]"),
    }
}
