//! The log: one line for each record, fit for a terminal or the journal, at a bounded rate.

use std::io::Write;
use std::sync::Mutex;
use std::time::Instant;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::bounds::lock;
use crate::limits::LOG_BURST;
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
    let window = Mutex::new(Window { started: Instant::now(), lines: 0 });
    let _ = log::set_boxed_logger(Box::new(Logger { inner, window }));
}

/// Whether stderr is the journal. A child process inherits `JOURNAL_STREAM` even if its stderr is
/// redirected, so the variable is compared with stderr's device and inode.
fn is_journal() -> bool {
    let Ok(stderr) = nix::sys::stat::fstat(std::io::stderr()) else { return false };
    std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stderr.st_dev, stderr.st_ino))
}

struct Logger {
    inner: env_logger::Logger,
    window: Mutex<Window>,
}

/// The current period of the rate limit.
struct Window {
    started: Instant,
    lines: u32,
}

impl Logger {
    /// Counts a line, and returns whether the rate limit allows it. Warns at the first line that is
    /// dropped, and again with their number when the next period begins.
    fn is_within_rate_limit(&self) -> bool {
        let (max_lines, period) = LOG_BURST;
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
        if window.started.elapsed() >= period {
            if window.lines > max_lines {
                warn(&format!(
                    "{} lines were left out of the log; `pointsman history` has the events",
                    window.lines - max_lines
                ));
            }
            *window = Window { started: Instant::now(), lines: 0 };
        }
        window.lines = window.lines.saturating_add(1);
        if window.lines == max_lines + 1 {
            warn("too many lines are being logged; further ones are left out for up to a minute");
        }
        window.lines <= max_lines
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
        if self.enabled(record.metadata())
            && (record.level() >= Level::Debug || self.is_within_rate_limit())
        {
            self.inner.log(record);
        }
    }

    fn flush(&self) {}
}
