//! Writing for people or for programs. All text passes through here, where names and messages from
//! the cloud lose their control characters.

use std::cell::{Cell, OnceCell};
use std::fmt::Display;
use std::io::{self, IsTerminal, Write, stderr, stdout};

pub use console::Color as Colour;
use console::{Alignment, measure_text_width, pad_str, style};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::api::Failure;
use crate::text::{printable, printable_json};

/// One very long cell does not widen the other rows beyond this.
const MAX_COLUMN_WIDTH: usize = 256;

pub struct Output {
    pub json: bool,
    pub is_terminal: bool,
    has_reported: Cell<bool>,
    is_muted: bool,
    /// The first write that failed. Nothing is written after it.
    write_error: OnceCell<io::Error>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            is_terminal: stdout().is_terminal()
                && std::env::var_os("TERM").is_none_or(|term| term != "dumb"),
            has_reported: Cell::new(false),
            is_muted: false,
            write_error: OnceCell::new(),
        }
    }

    /// For a command within a command: with `--json`, only the outer one prints.
    pub fn muted_if_json(&self) -> Self {
        Self { is_muted: self.json, ..Self::new(self.json) }
    }

    pub fn is_closed(&self) -> bool {
        self.is_muted || self.write_error.get().is_some()
    }

    /// A failed write does not stop the work under way. [`Self::finish`] reports it.
    pub fn raw(&self, text: &str) {
        if !self.is_closed()
            && let Err(error) = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush())
        {
            self.write_error.get_or_init(|| error);
        }
    }

    /// Fails if output was lost, unless its reader chose to stop reading, as `head` does.
    pub fn finish(&self) -> Result<(), Failure> {
        match self.write_error.get() {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::Failed(
                format!("cannot write the output: {error}; the command itself was carried out"),
            )),
            _ => Ok(()),
        }
    }

    pub fn line(&self, text: impl Display) {
        if !self.json {
            self.raw(&format!("{}\n", printable(&text.to_string()).trim_end()));
        }
    }

    pub fn lines(&self, lines: Vec<String>) {
        for line in lines {
            self.line(line);
        }
    }

    pub fn coloured(&self, colour: Colour, text: impl Display) {
        if !self.json {
            self.raw(&format!("{}\n", style(printable(&text.to_string()).trim_end()).fg(colour)));
        }
    }

    /// Goes to standard error, so it is there with `--json` too.
    pub fn aside(&self, text: impl Display) {
        let _ = writeln!(stderr(), "{}", printable(&text.to_string()));
    }

    /// The command's result: `report` as JSON, or else whatever `show` prints.
    pub fn report<T: Serialize + ?Sized>(&self, report: &T, show: impl FnOnce(&T)) {
        self.has_reported.set(true);
        if !self.json {
            return show(report);
        }
        match serde_json::to_string_pretty(report) {
            Ok(json) => self.raw(&(printable_json(&json) + "\n")),
            Err(error) => drop(self.write_error.set(error.into())),
        }
    }

    pub fn table<const N: usize>(
        &self,
        header: Option<[&str; N]>,
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        self.lines(table(header, rows));
    }

    /// Names and values, without the names that have no value.
    pub fn fields<'a>(&self, fields: impl IntoIterator<Item = (&'a str, String)>) {
        self.table(
            None,
            fields
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| [name.into(), value]),
        );
    }

    /// With `--json`, standard output always gets one document.
    pub fn fail(&self, failure: &Failure) {
        if !self.has_reported.get() {
            self.report(failure, |_| ());
        }
        self.aside(format_args!("pointsman: {failure}"));
    }
}

pub fn table<const N: usize>(
    header: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    align(
        header
            .map(|names| names.map(String::from))
            .into_iter()
            .chain(rows)
            .map(Vec::from)
            .collect(),
    )
}

/// Lines up the columns of rows that all have as many cells.
pub fn align(mut rows: Vec<Vec<String>>) -> Vec<String> {
    rows.iter_mut().flatten().for_each(|cell| *cell = printable(cell));
    let width = |column: usize| {
        rows.iter()
            .map(|row| measure_text_width(&row[column]))
            .max()
            .unwrap_or(0)
            .min(MAX_COLUMN_WIDTH)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().into()
    };
    rows.iter().map(line).collect()
}

pub fn progress_bar(message: impl Into<String>, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {pos}/{len} {elapsed}")
        .expect("the template is valid");
    ProgressBar::new(length).with_style(style.progress_chars("=> ")).with_message(message.into())
}

/// The value, or nothing.
pub fn or_blank(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Such as "3 active, 1 error".
pub fn tally<'a, K: Display + 'a>(counts: impl IntoIterator<Item = (K, &'a usize)>) -> String {
    counts.into_iter().map(|(what, count)| format!("{count} {what}")).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_with_wide_characters() {
        let rows = [["東京", "a"], ["osaka", "b"]].map(|row| row.map(String::from));
        assert_eq!(table(None, rows), ["東京   a", "osaka  b"]);
    }
}
