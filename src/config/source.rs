//! Reading TOML, and turning its errors into a file, a line and a cure.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::text;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(super) String);

pub struct File {
    path: PathBuf,
    text: String,
}

impl File {
    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.into(), text }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        text::read(path).map(|text| Self::new(path, text)).map_err(|error| {
            let missing = error.kind() == std::io::ErrorKind::NotFound;
            let cure = if missing {
                "; name the configuration with --config or POINTSMAN_CONFIG"
            } else {
                ""
            };
            Error(format!("{}: {error}{cure}", path.display()))
        })
    }

    /// A relative path in a file counts from that file's folder.
    pub fn beside(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    pub fn stem(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        toml::from_str(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let (before, _) = self.text.split_at_checked(span.start).unwrap_or_default();
            let key = before.rsplit('\n').next().and_then(|line| line.rsplit_once('='));
            let key = key
                .and_then(|(key, _)| key.split_whitespace().next_back())
                .map(|key| format!("{key}: "));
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

/// serde says "unknown field `a`, expected one of `b`, `c`". An operator knows keys, and wants the
/// one that was meant.
fn reword(message: &str) -> String {
    let message = message.trim().replace(" field `", " key `").replace(" variant `", " value `");
    let mut quoted = message.split('`').skip(1).step_by(2);
    let meant = quoted
        .next()
        .filter(|_| message.starts_with("unknown"))
        .and_then(|word| text::suggest(word, quoted));
    match (meant, message.split_once(", expected")) {
        (Some(meant), Some((problem, _))) => format!("{problem}; did you mean `{meant}`?"),
        _ if message.starts_with("missing key") => format!("{message}; add it"),
        _ if message.starts_with("duplicate key") => format!("{message}; keep one of them"),
        _ => message
            .replace("expected a sequence", "expected a list in brackets, like [\"a\", \"b\"]"),
    }
}
