//! Reloads and restarts at chosen moments, which a seed would seldom hit.

use std::time::Duration;

use super::CallKind;
use crate::agent::simulation::host::Host;
use crate::agent::simulation::wire::World;
use crate::api::{FindingKind, Reply, Request, RouterAction, RouterRequest};
use crate::sim::Settings;
use crate::store::Kind;

pub(super) fn run_for(host: &mut Host, span: Duration) {
    let end = host.now() + span;
    host.advance();
    while host.step(end) {
        host.advance();
    }
}

/// An agent with one healthy router, the router's name, and the settings.
fn one_router() -> (Host, String, String) {
    let mut world = World::new(Settings::default(), 0);
    let router = world.sim.seed_routers("routers", 1, world.now).unwrap().remove(0);
    let settings = format!(
        "[routers]\n[[router]]\nname = '{}'\nports = ['{}']\nuser_data = ''\n",
        router.name, router.management.id
    );
    let mut host = Host::start(world, settings.clone());
    run_for(&mut host, Duration::from_secs(10));
    (host, router.name, settings)
}

/// The same, with a rebuild that is stored and has not begun.
fn with_pending_rebuild() -> (Host, String) {
    let (mut host, name, settings) = one_router();
    let action = RouterAction::Rebuild { image: None };
    host.ask(Request::Router(RouterRequest::Act { names: Some(vec![name]), action }));
    host.agent().context.commit().unwrap();
    (host, settings)
}

fn changes_sent_after_restart(mut host: Host, settings: String) -> usize {
    host.agent().context.commit().unwrap();
    host.crash(settings);
    run_for(&mut host, Duration::from_mins(2));
    host.world().calls.len()
}

#[test]
fn accepted_means_finished_a_pending_rebuild_shows_and_outlasts_a_restart() {
    let (mut host, settings) = with_pending_rebuild();
    let Reply::Routers(reports) = host.ask_now(Request::Router(RouterRequest::List)) else {
        unreachable!()
    };
    assert!(reports[0].reason.contains("a rebuild is pending"), "{reports:?}");
    assert!(
        host.agent().status().attention.iter().any(|finding| finding.kind == FindingKind::Rebuild)
    );
    assert!(changes_sent_after_restart(host, settings) > 0);
}

#[test]
fn no_harm_unasked_a_pending_rebuild_expires() {
    let (mut host, settings) = with_pending_rebuild();
    host.ahead += Duration::from_hours(1);
    assert_eq!(changes_sent_after_restart(host, settings), 0);
}

#[test]
fn no_harm_unasked_a_pending_rebuild_is_given_up_when_its_router_leaves() {
    for without_router in ["[routers]", ""] {
        for leave in [Host::reload, Host::crash] {
            let (mut host, settings) = with_pending_rebuild();
            leave(&mut host, without_router.into());
            assert_eq!(changes_sent_after_restart(host, settings), 0, "{without_router:?}");
        }
    }
}

#[test]
fn accepted_means_finished_a_rebuild_goes_on_under_its_routers_new_name() {
    for rename in [Host::reload, Host::crash] {
        let (mut host, settings) = with_pending_rebuild();
        rename(&mut host, settings.replace("name = ", "name = 'renamed'\nserver = "));
        run_for(&mut host, Duration::from_mins(5));
        assert!(!host.world().calls.is_empty());
        assert!(host.agent().status().attention.is_empty());
    }
}

#[test]
fn a_reload_keeps_the_sweep_under_way() {
    let (mut host, _, settings) = one_router();
    let last_sweep = |host: &mut Host| host.agent().status().routers.unwrap().lane.last_sweep;
    let before = last_sweep(&mut host);
    let end = host.now() + Duration::from_secs(10);
    while last_sweep(&mut host) == before {
        host.reload(settings.clone());
        host.advance();
        host.reload(settings.clone());
        assert!(host.step(end), "no sweep was taken in");
    }
}

#[test]
fn good_news_is_true_a_router_whose_settings_have_changed_is_unknown_until_the_next_sweep() {
    let (mut host, name, settings) = one_router();
    let news = |host: &mut Host| {
        let show = Request::Router(RouterRequest::Show { name: name.clone() });
        let Reply::Routers(reports) = host.ask_now(show) else { unreachable!() };
        let report = &reports[0];
        let status = host.agent().status();
        assert_eq!(status.routers.unwrap().states[&report.state], 1);
        (report.state.to_string(), status.attention.len())
    };
    host.reload(settings + "\npair = 'edge'");
    assert_eq!(news(&mut host), ("unknown".into(), 1));
    run_for(&mut host, Duration::from_secs(10));
    assert_eq!(news(&mut host), ("configured".into(), 0));
}

#[test]
fn a_reload_that_fails_changes_nothing() {
    let (mut host, name, _) = one_router();
    host.agent().context.store.put(Kind::Router, "new", &"not a record");
    host.reload("[nodes]\n[routers]\nworkers = 9\n[[router]]\nname = 'new'\nports = ['p']".into());
    let status = host.agent().status();
    assert_eq!(status.attention[0].kind, FindingKind::Reload);
    assert!(status.nodes.is_none());
    assert_eq!(status.routers.unwrap().lane.workers, 4);
    host.ask_now(Request::Router(RouterRequest::Show { name }));
}

#[test]
fn a_detach_comes_first_even_if_the_router_was_being_read_during_the_sweep() {
    for seed in 0..20 {
        let mut world = World::new(Settings::default(), 0);
        world.random.seed(seed);
        let router = world.sim.seed_routers("routers", 1, world.now).unwrap().remove(0);
        let settings = |index: usize| {
            let (name, port) = (&router.name, &router.ports[index].id);
            format!("[routers]\n[[router]]\nname = '{name}'\nports = ['{port}']")
        };
        let mut host = Host::start(world, settings(0));
        run_for(&mut host, Duration::from_secs(20));
        let action = RouterAction::Reset;
        host.ask(Request::Router(RouterRequest::Act { names: None, action }));
        host.advance();
        host.reload(settings(1));
        run_for(&mut host, Duration::from_mins(2));
        let calls: Vec<_> = host.world().calls.iter().map(|call| CallKind::of(call).0).collect();
        assert_eq!(calls, [CallKind::Attach, CallKind::Detach, CallKind::Attach], "seed {seed}");
    }
}

#[test]
fn no_harm_unasked_a_stop_that_comes_between_a_decision_and_its_call_holds_the_call_back() {
    for stop in [
        Request::Pause,
        Request::Router(RouterRequest::Act { names: None, action: RouterAction::Debug }),
    ] {
        let (mut host, _) = with_pending_rebuild();
        let end = host.now() + Duration::from_mins(1);
        loop {
            host.advance();
            assert!(host.step(end), "the rebuild was never decided");
            if host.agent().status().routers.unwrap().lane.in_flight > 0 {
                break;
            }
        }
        host.ask(stop);
        run_for(&mut host, Duration::from_mins(2));
        assert_eq!(host.world().calls.len(), 0);
    }
}
