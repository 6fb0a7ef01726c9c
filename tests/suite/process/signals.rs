//! Signals, as fast as they can be sent.

use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2};

use super::World;
use super::world::is_change;
use crate::nodes::outcomes;
use crate::support::{Ran, Rule, wait_for};

#[test]
fn accepted_means_finished_once_a_storm_of_signals_breaks_off_no_call() {
    let mut world = World::start(8, "", &World::router("external"));
    world.settle();
    let barrier = Arc::new(Mutex::new(()));
    let (closed, passage) = (barrier.lock().unwrap(), Arc::clone(&barrier));
    world.proxy.set_rule(move |request| {
        drop(is_change(request).then(|| passage.lock()));
        Rule::Pass
    });
    let agent = &world.agent;
    let waiting = agent.spawn(&format!("node deploy --wait --json {}", world.nodes.join(" ")));
    agent.reload(&world.config("", &World::router("internal")));
    // The first attach is over. Four deploys and a detach wait for their answers.
    wait_for("the calls", || (world.changes().len() == 6).then_some(()));
    let storm = |signals: &[_]| signals.iter().cycle().take(3000).for_each(|it| agent.signal(*it));
    storm(&[SIGHUP, SIGUSR1, SIGUSR2]);
    // As a debugger or a frozen container would. This interrupts every read that has a time-out.
    storm(&[SIGSTOP, SIGHUP, SIGCONT]);
    drop(closed);
    storm(&[SIGHUP, SIGUSR1, SIGUSR2]);

    let report = Ran::from(waiting).exits(0).json();
    assert_eq!(outcomes(&report), ["succeeded"; 8]);
    agent.until("router show router-0000", |it| it["macs_found"][0] == "fa:16:3e:00:00:03");
    world.settle();
    assert_eq!(world.changes().len(), 11);
    let history = agent.json("history --limit 20000");
    let calls = history.as_array().unwrap().iter().filter(|entry| entry["event"] == "call");
    let answers: Vec<_> = calls.map(|call| call["detail"].as_str()?.split(": ").nth(1)).collect();
    assert_eq!(answers, [Some("accepted"); 11]);

    storm(&[SIGHUP, SIGUSR1, SIGUSR2, SIGTERM]);
    assert_eq!(world.agent.ended(), Some(0));
}
