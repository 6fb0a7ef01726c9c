//! Text that comes from outside: reading it, showing it and guessing what it meant.

pub mod footprint;
pub mod redact;
pub mod secret;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::limits::{FILE_BYTES, MESSAGE_CHARS};

/// Reads a file of at most [`FILE_BYTES`]: UTF-8, or UTF-16 with a byte order mark, which is dropped.
pub fn read(path: &Path) -> io::Result<String> {
    read_from(File::open(path)?)
}

pub fn read_from(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > FILE_BYTES {
        return Err(invalid(format!("the file is larger than {} MiB", FILE_BYTES >> 20)));
    }
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            not_utf8_after(&error.as_bytes()[..error.utf8_error().valid_up_to()])
        })?,
    };
    match text.split_once('\0') {
        Some((valid, _)) => Err(not_utf8_after(valid.as_bytes())),
        None => Ok(text.trim_start_matches('\u{feff}').to_owned()),
    }
}

fn from_utf16(bytes: &[u8], to_unit: fn([u8; 2]) -> u16) -> io::Result<String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(to_unit).collect();
    match String::from_utf16(&units) {
        Ok(text) if odd_byte.is_empty() => Ok(text),
        _ => Err(invalid("the file is damaged or incomplete UTF-16; save it as UTF-8".into())),
    }
}

fn not_utf8_after(valid: &[u8]) -> io::Error {
    let line = valid.split(|&byte| byte == b'\n').count();
    invalid(format!("line {line} is not UTF-8 text; save the file as UTF-8"))
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

/// Whether a terminal would act on `c`: a control character, or one that changes the direction of text.
fn is_command(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, without control characters or those that change the direction of text.
pub fn printable(text: &str) -> String {
    let replace = |c: char| match c {
        '\t' | '\n' | '\r' | '\u{2028}' | '\u{2029}' => ' ',
        _ if is_command(c) => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    text.chars().map(replace).collect()
}

/// The same JSON, with an escape for each character that a terminal would act on. JSON itself asks
/// for that only below the space.
pub fn printable_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c > ' ' && is_command(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// `name` as the last argument of a suggested command, so that a shell and an option parser both
/// take it as it is.
pub fn last_argument(name: &str) -> String {
    let word = shlex::try_quote(name).unwrap_or("NAME".into());
    if name.starts_with('-') { format!("-- {word}") } else { word.into() }
}

/// A message from outside, made [`printable`] and cut to [`MESSAGE_CHARS`].
pub fn one_line(text: &str) -> String {
    printable(&keep_ends(text.trim(), MESSAGE_CHARS))
}

/// Leaves out the middle of a text that is longer than `chars`. An error's cause is at its end.
pub fn keep_ends(text: &str, chars: usize) -> String {
    let starts: Vec<usize> = text.char_indices().take(chars + 1).map(|(start, _)| start).collect();
    if starts.len() <= chars {
        return text.into();
    }
    let tail = text.char_indices().nth_back(chars - chars / 3 - 4).map_or(0, |(start, _)| start);
    format!("{}...{}", &text[..starts[chars / 3]], &text[tail..])
}

/// At most `shown` of `names`, and how many more of `total` there are.
pub fn some_of(names: &[impl AsRef<str>], total: usize, shown: usize) -> String {
    let first: Vec<&str> = names.iter().take(shown).map(AsRef::as_ref).collect();
    match total.saturating_sub(first.len()) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// "1 node", or "2 nodes".
pub fn nodes(count: usize) -> String {
    format!("{count} node{}", if count == 1 { "" } else { "s" })
}

/// Whether `text` is a UUID in its usual form, with hyphens.
pub fn is_uuid(text: &str) -> bool {
    text.len() == 36 && uuid::Uuid::try_parse(text).is_ok()
}

/// The name of a node, server or port as it is, or its UUID in lower case.
pub fn node_key(name_or_uuid: &str) -> String {
    if is_uuid(name_or_uuid) { name_or_uuid.to_lowercase() } else { name_or_uuid.into() }
}

/// The known word that `word` is most likely a typo of, if any is close. Case is ignored.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let max_edits = (word.len() / 4).clamp(1, 3);
    known
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(word.len()) <= max_edits)
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|&(distance, _)| distance <= max_edits)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_back(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn reads_only_unicode_of_a_sane_size() {
        assert_eq!(read_back("\u{feff}é\n".as_bytes()).unwrap(), "é\n");
        assert!(read_back(b"a\nb\xe9\n").unwrap_err().starts_with("line 2 is not UTF-8"));
        assert_eq!(read_back(b"\xff\xfea\0\xe9\0").unwrap(), "aé");
        assert_eq!(read_back(b"\xfe\xff\0a\0\xe9").unwrap(), "aé");
        assert!(read_back(b"a\0b\0").unwrap_err().starts_with("line 1 is not UTF-8"));
        let huge = vec![b'#'; usize::try_from(FILE_BYTES).unwrap() + 1];
        assert_eq!(read_back(&huge).unwrap_err(), "the file is larger than 8 MiB");
    }

    #[test]
    fn damaged_utf16_is_refused_and_not_changed() {
        assert_eq!(read_back(b"\xff\xfe\x3d\xd8\x00\xde").unwrap(), "\u{1f600}");
        for bytes in [&b"\xff\xfea\0b"[..], b"\xff\xfe\x3d\xd8a\0"] {
            assert!(read_back(bytes).unwrap_err().contains("damaged or incomplete UTF-16"));
        }
    }

    #[test]
    fn a_long_text_keeps_its_end() {
        assert_eq!(
            [keep_ends("ébcdefghijklmnö", 12), keep_ends("abc", 12)],
            ["ébcd...klmnö", "abc"]
        );
    }

    #[test]
    fn disarms_control_characters() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}\u{9b}"), "é\u{fffd}[2J \u{fffd}\u{fffd}");
    }

    #[test]
    fn json_is_harmless_on_a_terminal_and_means_the_same() {
        let name = "é\x1b\x7f\u{9b}\u{202e}";
        let json = printable_json(&serde_json::to_string(name).unwrap());
        assert_eq!(json, r#""é\u001b\u007f\u009b\u202e""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }

    #[test]
    fn a_name_stays_one_argument() {
        assert_eq!(
            ["edge-1", "edge; echo ran", "--all"].map(last_argument),
            ["edge-1", "'edge; echo ran'", "-- --all"]
        );
    }

    #[test]
    fn suggests_only_what_is_close() {
        let known = ["workers", "queue", "cloud"];
        assert_eq!(suggest("wrokers", known), Some("workers"));
        assert_eq!(suggest("QUEUE", known), Some("queue"));
        assert_eq!(suggest("colour", known), None);
    }
}
