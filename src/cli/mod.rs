//! The command line.

mod simulate;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    Simulate(simulate::Args),
}

/// Runs the `pointsman` command with the process's arguments.
pub fn main() -> ExitCode {
    let Command::Simulate(args) = Command::parse();
    simulate::run(&args).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
