//! The real agent, machines, store and clients, on a virtual clock against a seeded cloud that
//! fails in every way. The promises are checked after each step, and once the cloud has healed
//! everything has to converge. `POINTSMAN_SEEDS=FIRST..END` chooses the runs.

mod cost;
mod days;
mod etcd;
mod host;
mod nodes;
mod refusals;
mod rollouts;
mod routers;
mod standby;
mod wire;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;

use crate::api::{Reply, Request};
use crate::sim::{RamdiskTimes, Settings};
use host::Host;
use wire::{Call, World};

const STORM: Duration = Duration::from_secs(200);
const CALM: Duration = Duration::from_secs(1500);
/// A run stops after this many seeds have failed.
const FAILURES: u64 = 20;
/// Every secret of a run holds this.
const SECRET: &str = "-password";

/// One lane's part in a run: what happens to it, and what has to hold.
trait Scene {
    /// Its section of the configuration.
    fn settings(&self, random: &mut Rng) -> String;
    /// Does one thing that an operator, another client or the cloud might do. Returns whether the
    /// settings have changed.
    fn disturb(&mut self, host: &mut Host, random: &mut Rng) -> bool;
    /// Judges a change at the moment at which the agent sends it.
    fn judge(&mut self, host: &mut Host, call: &Call);
    /// Checks what has to hold after every step.
    fn check(&mut self, host: &mut Host);
    /// Removes its faults, and says what has not yet come to rest.
    fn heal(&mut self, host: &mut Host) -> Result<(), String>;
}

struct Run {
    host: Host,
    scenes: Vec<Box<dyn Scene>>,
    random: Rng,
    /// Calls that have been judged.
    judged: usize,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let lanes = random.u8(..9);
        let has_rollouts = seed % 10 < 3;
        let ramdisk = RamdiskTimes {
            boot: Duration::from_secs(random.u64(1..8)),
            write: Duration::from_secs(random.u64(1..5)),
            clean: Duration::from_secs(random.u64(1..5)),
            heartbeat: Duration::from_secs(2),
        };
        let settings = Settings {
            seed,
            conductors: random.usize(1..3),
            // The agent has one login, and the service's has no routers.
            ironic_keystone: lanes == 0 && !has_rollouts,
            api: [115, 115, 101, 96, 90, 82, 115][usize::try_from(seed % 7).unwrap()],
            elevated_service: true,
            ramdisk: (random.u8(..3) == 0).then_some(ramdisk),
            power_sync_interval: random.bool().then_some(Duration::from_secs(20)),
            workers: if random.u8(..8) == 0 { 3 } else { 300 },
            max_limit: random.usize(3..12),
            deploy_time: Duration::from_secs(random.u64(1..8)),
            step_time: Duration::from_millis(random.u64(20..1500)),
            callback_timeout: Duration::from_secs(random.u64(30..120)),
            token_lifetime: Duration::from_secs(100),
            in_use_is_400: random.bool(),
            ..Settings::default()
        };
        let mut world = World::new(settings, random.u8(..25).saturating_sub(4));
        let mut scenes: Vec<Box<dyn Scene>> = Vec::new();
        if has_rollouts {
            scenes.push(Box::new(rollouts::Rollouts::new(&mut world)));
        } else if lanes <= 4 {
            scenes.push(Box::new(nodes::Nodes::new(&mut world, &mut random)));
        }
        if lanes >= 4 && !has_rollouts {
            scenes.push(Box::new(routers::Routers::new(&mut world, &mut random)));
        }
        let text = scenes.iter().map(|scene| scene.settings(&mut random)).collect();
        Self { host: Host::start(world, text), scenes, random, judged: 0 }
    }

    fn settings(&mut self) -> String {
        self.scenes.iter().map(|scene| scene.settings(&mut self.random)).collect()
    }

    fn check(&mut self) {
        let calls = self.host.world().calls[self.judged..].to_vec();
        self.judged += calls.len();
        for scene in &mut self.scenes {
            calls.iter().for_each(|call| scene.judge(&mut self.host, call));
            scene.check(&mut self.host);
        }
    }

    /// Lets the agent and the cloud run for `span`.
    fn run_for(&mut self, span: Duration) {
        let end = self.host.now() + span;
        for _ in 0..20_000 {
            self.host.advance();
            self.check();
            let goes_on = self.host.step(end);
            self.check();
            if !goes_on {
                return;
            }
        }
        panic!("no endless loop: the agent spins");
    }

    fn disturb(&mut self) {
        let scene = self.random.usize(..self.scenes.len());
        let must_reload = match self.random.u8(..40) {
            0..4 => return self.crash(),
            4 => true,
            5..8 => return self.host.agent().store().set_failing(self.random.u8(..3) == 0),
            8 => return self.host.world().sim.revoke_tokens(),
            9 => return self.host.pause(self.random.u8(..3) == 0),
            _ => self.scenes[scene].disturb(&mut self.host, &mut self.random),
        };
        if must_reload {
            let text = self.settings();
            self.host.reload(text);
        }
    }

    /// Crashes a few steps from now, so that it often happens in the middle of some work.
    fn crash(&mut self) {
        let end = self.host.now() + Duration::from_secs(20);
        for _ in 0..self.random.u8(..12) {
            self.host.advance();
            self.check();
            self.host.step(end);
            self.check();
        }
        self.host.run_some_steps(&mut self.random);
        self.check();
        // The system clock counts only at a start, since the agent then follows the monotonic one.
        let jump = Duration::from_secs(1 << self.random.u8(4..18));
        match self.random.u8(..6) {
            0 => self.host.behind += jump,
            1 => self.host.ahead += jump,
            _ => {}
        }
        let text = self.settings();
        self.host.crash(text);
    }

    fn play(&mut self) {
        let start = self.host.now();
        while self.host.now() - start < STORM {
            self.disturb();
            let pause = Duration::from_millis(1 << self.random.u8(6..16));
            self.run_for(pause);
        }
        self.host.world().fault_rate = 0;
        self.host.agent().store().set_failing(false);
        self.host.pause(false);
        // Calls that were held up have yet to arrive.
        self.run_for(wire::LATEST);
        while let Err(what) = self.heal() {
            assert!(self.host.now() - start < STORM + CALM, "it does not converge: {what}");
            self.run_for(Duration::from_secs(15));
        }
        for request in [
            Request::History(crate::store::Query { limit: usize::MAX, ..Default::default() }),
            Request::Metrics,
        ] {
            let text = match self.host.ask_now(request) {
                Reply::History(excerpt) => {
                    excerpt.entries.into_iter().map(|it| it.detail).collect()
                }
                other => format!("{other:?}{:?}", self.host.agent().status()),
            };
            assert!(!text.contains(SECRET), "secrets stay put: {text}");
        }
    }

    fn heal(&mut self) -> Result<(), String> {
        let results = self.scenes.iter_mut().map(|scene| scene.heal(&mut self.host));
        results.fold(Ok(()), Result::and)
    }
}

/// Plays one seed, and returns its simulated time and the changes that the agent sent.
fn play(seed: u64) -> (Duration, Vec<Call>) {
    if seed % 10 == 9 {
        return standby::play(seed);
    }
    let mut run = Run::new(seed);
    let start = run.host.now();
    run.play();
    (run.host.now() - start, run.host.world().calls.clone())
}

#[test]
fn the_promises_hold_under_every_fault() {
    let _ =
        env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("off")).try_init();
    let seeds = std::env::var("POINTSMAN_SEEDS").unwrap_or("0..200".into());
    let (first, end): (u64, u64) = seeds
        .split_once("..")
        .and_then(|(first, end)| first.parse().ok().zip(end.parse().ok()))
        .expect("POINTSMAN_SEEDS is FIRST..END");
    let [next, seconds, calls, failures] = [first, 0, 0, 0].map(AtomicU64::new);
    let work = || {
        let mine = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for seed in mine.take_while(|seed| *seed < end && failures.load(Relaxed) < FAILURES) {
            if let Ok((time, sent)) = catch_unwind(|| play(seed)) {
                seconds.fetch_add(time.as_secs(), Relaxed);
                calls.fetch_add(sent.len() as u64, Relaxed);
            } else {
                eprintln!("replay with RUST_LOG=debug POINTSMAN_SEEDS={seed}..{}", seed + 1);
                failures.fetch_add(1, Relaxed);
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(failures.into_inner(), 0);
    let time = crate::time::format_duration(Duration::from_secs(seconds.into_inner()));
    println!("seeds {seeds}: {time} simulated, {} changes sent", calls.into_inner());
}

#[test]
fn a_seed_replays_exactly() {
    let played = || (0..3).map(play).collect::<Vec<_>>();
    let first = played();
    assert!(first.iter().any(|(_, calls)| !calls.is_empty()));
    assert_eq!(first, played());
}
