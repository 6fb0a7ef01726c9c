//! Writing for people or for programs. All text passes through here, where names and messages from
//! the cloud lose their control characters.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};

use serde::Serialize;

use crate::api::Failure;
use crate::text::printable;

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

pub struct Output {
    pub json: bool,
    pub is_terminal: bool,
    has_reported: Cell<bool>,
    is_closed: Cell<bool>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        let is_terminal =
            stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self { json, is_terminal, has_reported: false.into(), is_closed: false.into() }
    }

    /// For a command within a command: with `--json`, only the outer one prints.
    pub fn muted_if_json(&self) -> Self {
        Self { is_closed: self.json.into(), ..Self::new(self.json) }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    /// A reader that has gone, as `head` does, is no reason to stop the work.
    pub fn raw(&self, text: &str) {
        self.is_closed.set(
            self.is_closed()
                || stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()).is_err(),
        );
    }

    pub fn line(&self, text: impl Display) {
        if !self.json {
            self.raw(&format!("{}\n", printable(&text.to_string()).trim_end()));
        }
    }

    pub fn coloured(&self, colour: Colour, text: impl Display) {
        match self.is_terminal
            && !self.json
            && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty())
        {
            true => self.raw(&format!(
                "\x1b[{}m{}\x1b[0m\n",
                colour as u8,
                printable(&text.to_string())
            )),
            false => self.line(text),
        }
    }

    /// Goes to standard error, so it is there with `--json` too.
    pub fn aside(&self, text: impl Display) {
        let _ = writeln!(stderr(), "{}", printable(&text.to_string()));
    }

    /// The command's result: `report` as JSON, or else whatever `show` prints.
    pub fn report<T: Serialize + ?Sized>(&self, report: &T, show: impl FnOnce(&T)) {
        self.has_reported.set(true);
        match self.json {
            true => self.raw(&(serde_json::to_string_pretty(report).unwrap_or_default() + "\n")),
            false => show(report),
        }
    }

    pub fn table<const N: usize>(
        &self,
        header: Option<[&str; N]>,
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        table(header, rows).into_iter().for_each(|line| self.line(line));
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
    let rows: Vec<[String; N]> =
        header.map(|names| names.map(String::from)).into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(256)
    });
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect::<Vec<_>>()
            .join("  ")
    };
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}

/// The value, or nothing.
pub fn or_blank(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Such as "3 active, 1 error".
pub fn tally<'a, K: Display + 'a>(counts: impl IntoIterator<Item = (K, &'a usize)>) -> String {
    counts.into_iter().map(|(what, count)| format!("{count} {what}")).collect::<Vec<_>>().join(", ")
}
