//! `kill -9` at random moments.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::world::is_change;
use super::{World, setting};
use crate::nodes::outcomes;
use crate::support::{Ran, Rule};

const NODES: usize = 6;

/// Each round moves every node, swaps one router's port and rebuilds the other, and is cut by two
/// kills. A command that got no answer must have had its whole effect or none, and says if it may have.
#[test]
fn accepted_means_finished_once_whenever_the_agent_is_killed() {
    let seed = setting("POINTSMAN_SEED", 0);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut world = World::new(NODES);
    let config = |world: &World, round: u64| {
        let port = if round.is_multiple_of(2) { "external" } else { "internal" };
        let routers = format!(
            "sweep_interval = '100ms'\nhotplug_timeout = '300ms'\nboot_timeout = '300ms'\nmax_replugs = 9{}\
             [[router]]\nname = 'router-0001'\nports = ['router-0001-mgmt']\nuser_data = ''",
            World::router(port)
        );
        world.config("max_in_flight = 3\nsettle_time = '200ms'", &routers)
    };
    world.agent.configure(&config(&world, 0));
    world.agent.launch(&[]);
    world.settle();
    // Moments are counted in requests, so that they lie as far into the work on a busy machine.
    // Changes are slowed, so that kills also fall between a call and its answer.
    let (arrival, arrivals) = mpsc::channel();
    world.proxy.set_rule(move |request| {
        let _ = arrival.send(());
        thread::sleep(Duration::from_millis(if is_change(request) { 20 } else { 0 }));
        Rule::Pass
    });

    let (rounds, mut unanswered) = (setting("POINTSMAN_KILLS", 6).div_ceil(2), 0);
    for round in 1..=rounds {
        let (before, sent) = (world.states(), world.changes().len());
        let (verb, goal) =
            if before[0] == "active" { ("undeploy", "available") } else { ("deploy", "active") };
        world.agent.reload(&config(&world, round));
        let commands = [
            format!("node {verb} --json {}", world.nodes.join(" ")),
            "router rebuild router-0001".into(),
        ];
        let mut commands = Some(commands.map(|line| world.agent.spawn(&line)));
        let mut answers = None;
        for _ in 0..2 {
            arrivals.try_iter().for_each(drop);
            for _ in 0..random.u8(..30) {
                arrivals.recv_timeout(Duration::from_secs(60)).unwrap();
            }
            thread::sleep(Duration::from_micros(random.u64(..10_000)));
            world.agent.signal(Signal::SIGKILL);
            world.agent.ended();
            answers = answers.or(commands.take().map(|it| it.map(Ran::from)));
            // On a busy machine, the proxy could hold a call for longer than `settle_time`.
            world.proxy.drain();
            world.agent.launch(&[]);
        }
        world.settle();

        let ([moved, rebuilt], calls) = (answers.unwrap(), world.changes().split_off(sent));
        let lines: Vec<_> =
            calls.iter().map(|it| format!("{} {} {}", it.method, it.path, it.body)).collect();
        let story = format!("seed {seed}, round {round}: {moved:?}\n{rebuilt:?}\n{lines:#?}");
        let count = |method, part| {
            calls.iter().filter(|it| it.method == method && it.path.ends_with(part)).count()
        };
        assert_eq!(BTreeSet::from_iter(&lines).len(), lines.len(), "{story}");
        assert_eq!(count("POST", "/os-interface"), 1, "{story}");
        let rebuilds = calls.iter().filter(|it| it.body["rebuild"].is_object()).count();
        for (ran, count, whole) in
            [(&moved, count("PUT", "/provision"), NODES), (&rebuilt, rebuilds, 1)]
        {
            assert!([(0, whole), (69, whole), (69, 0)].contains(&(ran.code, count)), "{story}");
            let warns = ["may have acted", "was accepted"].iter().any(|it| ran.err.contains(it));
            assert!(ran.code == 0 || count == 0 || warns, "{story}");
            unanswered += u64::from(ran.code != 0);
        }
        let is_moved = count("PUT", "/provision") > 0;
        assert_eq!(world.states(), if is_moved { vec![goal.into(); NODES] } else { before });
        if moved.code == 0 {
            let batch = world.agent.json(&format!("batch show {}", moved.json()["batch"]));
            assert_eq!(outcomes(&batch), ["succeeded"; NODES], "{story}");
        }
        world.agent.run("router reset --all --wait").exits(0);
    }
    let calls = world.changes().len();
    println!("{} kills, {calls} changing calls, {unanswered} commands cut off", 2 * rounds);
}
