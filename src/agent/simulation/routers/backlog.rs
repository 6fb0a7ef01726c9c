//! More routers need work than a sweep lines up.

use std::time::Duration;

use super::reloads::run_for;
use crate::agent::simulation::host::Host;
use crate::agent::simulation::wire::World;
use crate::api::{FindingKind, Reply, Request, RouterReport, RouterRequest};
use crate::model::router::State;
use crate::sim::Settings;

fn reports(host: &mut Host) -> Vec<RouterReport> {
    match host.ask_now(Request::Router(RouterRequest::List)) {
        Reply::Routers(reports) => reports,
        other => panic!("{other:?}"),
    }
}

#[test]
fn good_news_is_true_routers_behind_a_backlog_are_unknown_until_each_has_had_its_turn() {
    let mut world = World::new(Settings::default(), 0);
    let mut settings = String::from("[routers]\nsweep_interval = '10m'\nhealthy_after = '15m'\n");
    for router in world.sim.seed_routers("routers", 4, world.now).unwrap() {
        let (name, port) = (&router.name, &router.ports[0].id);
        settings += &format!("[[router]]\nname = '{name}'\nports = ['{port}']\n");
    }
    let mut host = Host::start(world, settings);
    while host.agent().status().routers.unwrap().lane.last_sweep.is_none() {
        host.advance();
        host.step(host.now() + Duration::from_secs(1));
    }
    let finding = host.agent().status().attention.remove(0);
    assert!(finding.kind == FindingKind::Backlog && finding.message.starts_with("3 routers"));
    let last = reports(&mut host).remove(3);
    assert!(last.working && last.reason.contains("ahead of it"), "{last:?}");
    assert_eq!(
        (last.state, last.macs_expected.len(), last.macs_found.len()),
        (State::Unknown, 1, 0)
    );

    // They do not wait for `sweep_interval`, and their counters clear although they are idle again.
    for (minutes, replugs) in [(1, 1), (13, 1), (10, 0)] {
        run_for(&mut host, Duration::from_mins(minutes));
        for report in reports(&mut host) {
            assert_eq!((report.state, report.replugs), (State::Configured, replugs), "{minutes}");
        }
    }
    assert_eq!(host.world().calls.len(), 4);
    assert_eq!(host.agent().status().attention, []);
}
