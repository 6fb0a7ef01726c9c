//! `pointsman simulate`: the simulated cloud as a process of its own.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> std::io::Result<()> {
    Ok(())
}
