//! One day with the default budgets, against the most calls that they allow.

use std::time::Duration;

use super::host::Host;
use super::routers::{CallKind, operate};
use super::wire::World;
use crate::api::{Reply, Request, RouterRequest};
use crate::model::router::State;
use crate::sim::{Settings, Work};

/// The attaches, reboots and rebuilds of a router whose hypervisor refuses its one port. After
/// `bad_rounds` it lets the last pass of a round succeed, and as soon as that has cleared the
/// counters, the port is lost again.
fn day(escalate: &str, bad_rounds: u32) -> [usize; 3] {
    let mut world = World::new(Settings::default(), 0);
    let router = world.sim.seed_routers("routers", 1, world.now).unwrap().remove(0);
    let (name, port) = (&router.name, &router.ports[0].id);
    // Fewer sweeps than by default make the day quicker to simulate.
    let settings = format!(
        "[routers]\nsweep_interval = '3m'\nescalate = '{escalate}'
         [[router]]\nname = '{name}'\nports = ['{port}']\nuser_data = ''"
    );
    let mut host = Host::start(world, settings);
    let end = host.now() + Duration::from_hours(24);
    loop {
        host.advance();
        let Reply::Routers(mut reports) = host.ask_now(Request::Router(RouterRequest::List)) else {
            unreachable!()
        };
        let report = reports.remove(0);
        if let Some(id) = &report.server_id {
            let world = &mut *host.world();
            let server = world.sim.compute.servers.get_mut(id).unwrap();
            let relents = report.failed_rounds >= bad_rounds && report.replugs == 3;
            server.metadata.insert("lab:attach".into(), if relents { "" } else { "fail" }.into());
            // A rebuilt VM boots with its ports, and would be cured by that.
            let is_clear =
                report.state == State::Configured && report.replugs == 0 && report.boots == 0;
            let is_too_early = report.boots > 0 && report.failed_rounds < bad_rounds;
            let is_quiet = server.actions.front().is_some_and(|it| it.ended.is_some());
            if (is_clear || is_too_early)
                && is_quiet
                && server.guest.as_ref().is_some_and(|it| it.nics.contains_key(port))
            {
                operate(world, id, Work::Detach(port.clone()));
            }
        }
        if !host.step(end) {
            let calls = &host.world().calls;
            let count = |kind| calls.iter().filter(|call| CallKind::of(call).0 == kind).count();
            return [CallKind::Attach, CallKind::Reboot, CallKind::Rebuild].map(count);
        }
    }
}

#[test]
fn no_endless_loop_a_day_of_a_router_that_never_recovers() {
    assert_eq!(day("never", u32::MAX), [81, 0, 0]);
    let [attaches, reboots, boots] = day("replace", u32::MAX);
    assert!((72..=90).contains(&attaches), "{attaches}");
    assert_eq!((reboots, boots), (1, 3));
}

#[test]
fn no_endless_loop_a_day_of_a_router_that_recovers_just_long_enough() {
    for (escalate, bad_rounds, most) in [("never", 1, [435, 0, 0]), ("replace", 4, [1152, 96, 288])]
    {
        let found = day(escalate, bad_rounds);
        println!("escalate = {escalate}: {found:?} attaches, reboots and rebuilds");
        // The adversary is a real one: it gets within a factor of three.
        assert!(
            found.iter().zip(most).all(|(found, most)| (most / 3..=most).contains(found)),
            "{found:?}"
        );
    }
}
