//! The real process under stress: races, kills, signals, a failing disk, and input of the worst kind.
//! These tests use the simulator even where the others use real services.

mod answers;
mod clients;
mod disk;
mod hosts;
mod kills;
mod odd;
mod oversize;
mod reloads;
mod secrets;
mod shapes;
mod signals;
mod soak;
mod world;

use world::World;

/// A number from the environment, by which a run is made longer.
fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().expect(name))
}
