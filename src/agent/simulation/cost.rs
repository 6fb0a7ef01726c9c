//! The requests that a batch costs. On the virtual clock that does not depend on the machine.

use std::time::Duration;

use super::host::Host;
use super::wire::World;
use crate::api::{NodeRequest, Request, Submission, Target, Work};
use crate::model::Verb;
use crate::model::order::Order;
use crate::sim::Settings;

#[test]
fn a_hundred_deploys_take_fewer_than_one_and_a_half_requests_each() {
    let settings = Settings { deploy_time: Duration::from_secs(6), ..Settings::default() };
    let mut world = World::new(settings, 0);
    let names = world.sim.seed_nodes(100);
    let settings = "[nodes]\nendpoint = 'http://sim/baremetal'\nmax_in_flight = 25";
    let mut host = Host::start(world, settings.into());
    let targets = names.into_iter().map(|node| Target { node, ..Target::default() }).collect();
    let submission = Submission::new(Work::New(Order::plain(Verb::Deploy)), targets);
    let _answer = host.ask(Request::Node(NodeRequest::Submit(Box::new(submission))));
    let end = host.now() + Duration::from_secs(55);
    host.advance();
    while host.step(end) {
        host.advance();
    }
    let world = host.world();
    assert!(world.sim.conductor.nodes.values().all(|node| node.state == "active"));
    let requests = world.sim.ironic_requests;
    assert!((100..150).contains(&requests), "{requests}");
}
