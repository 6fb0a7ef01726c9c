//! The log: one line for each record, fit for a terminal or the journal, at a bounded rate.

use std::io::Write;
use std::sync::Mutex;
use std::time::Instant;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::limits::LOG_BURST;
use crate::sync::lock;
use crate::text::printable;

/// Starts logging at `level`, unless `RUST_LOG` says otherwise.
pub fn start(level: LevelFilter) {
    let journal = is_journal();
    let mut builder = env_logger::Builder::new();
    builder.filter_level(level).parse_default_env().format(move |out, record| {
        let message = printable(&record.args().to_string());
        let priority = [3, 4, 6, 7, 7][record.level() as usize - 1];
        if journal {
            writeln!(out, "<{priority}>{message}")
        } else {
            writeln!(out, "{} {:5} {message}", out.timestamp_seconds(), record.level())
        }
    });
    let inner = builder.build();
    log::set_max_level(inner.filter());
    let _ =
        log::set_boxed_logger(Box::new(Logger { inner, window: Mutex::new((Instant::now(), 0)) }));
}

/// systemd names the journal's stream, which may not be the one that a child still writes to.
fn is_journal() -> bool {
    let Ok(stderr) = nix::sys::stat::fstat(std::io::stderr()) else { return false };
    std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stderr.st_dev, stderr.st_ino))
}

struct Logger {
    inner: env_logger::Logger,
    /// When the current burst began, and its lines so far.
    window: Mutex<(Instant, u32)>,
}

impl Logger {
    /// Whether one more line fits the burst. Warns at the first line that does not, and with a count
    /// when the next burst begins.
    fn admits(&self) -> bool {
        let (most, period) = LOG_BURST;
        let warn = |text: &str| {
            self.inner.log(
                &Record::builder()
                    .level(Level::Warn)
                    .target(module_path!())
                    .args(format_args!("{text}"))
                    .build(),
            )
        };
        let mut window = lock(&self.window);
        if window.0.elapsed() >= period {
            let (_, lines) = std::mem::replace(&mut *window, (Instant::now(), 0));
            if lines > most {
                warn(&format!(
                    "{} lines were left out of the log; `pointsman history` has the events",
                    lines - most
                ));
            }
        }
        window.1 = window.1.saturating_add(1);
        if window.1 == most + 1 {
            warn("too many lines are being logged; further ones are left out for up to a minute");
        }
        window.1 <= most
    }
}

impl Log for Logger {
    /// At trace level, the HTTP library prints the bytes on the wire, passwords among them.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        (metadata.level() < Level::Trace || metadata.target().starts_with("pointsman"))
            && self.inner.enabled(metadata)
    }

    /// Debug and trace lines are not rate-limited.
    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) && (record.level() >= Level::Debug || self.admits()) {
            self.inner.log(record);
        }
    }

    fn flush(&self) {}
}
