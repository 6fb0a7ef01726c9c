//! The switch that `schemata.py` adds to its copy of the crate.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const MOST_MUTANTS: usize = 20_000;

static CHOSEN: LazyLock<usize> =
    LazyLock::new(|| std::env::var("MUTANT").map_or(usize::MAX, |number| number.parse().unwrap()));
static REACHED: [AtomicBool; MOST_MUTANTS] = [const { AtomicBool::new(false) }; MOST_MUTANTS];

/// Returns the mutant that `MUTANT` names, and notes in the file `MUTANT_LOG` that `site` was reached.
pub fn chosen(site: usize) -> usize {
    if !REACHED[site].swap(true, Relaxed)
        && let Some(path) = std::env::var_os("MUTANT_LOG")
    {
        let mut log = std::fs::File::options().append(true).open(path).unwrap();
        log.write_all(format!("{site}\n").as_bytes()).unwrap();
    }
    *CHOSEN
}
