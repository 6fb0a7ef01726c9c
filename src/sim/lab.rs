//! The simulator's controls, over HTTP.

use serde_json::json;

use super::Sim;
use super::call::{Call, Outcome, Reply};

/// Nodes or routers that one request may add.
const SEED_LIMIT: usize = 100_000;

pub fn handle(sim: &mut Sim, call: &Call, path: &[&str]) -> Outcome {
    let count = call.param("count").and_then(|count| count.parse().ok());
    let count = count.filter(|&count| count <= SEED_LIMIT).ok_or(Reply::empty(400));
    match (call.method, path) {
        ("GET", ["log"]) => return Reply::ok(json!(sim.log())),
        ("GET", ["requests"]) => return Reply::ok(json!({"ironic": sim.ironic_requests})),
        ("GET", ["conductor"]) => return Reply::ok(json!({"jammed": sim.jammed()})),
        ("GET", ["guests", id]) => {
            return Reply::ok(json!(sim.guest(id).ok_or(Reply::empty(404))?));
        }
        ("POST", ["nodes"]) => return Reply::ok(json!(sim.seed_nodes(count?))),
        ("POST", ["routers"]) => {
            let user = call.param("user").unwrap_or("routers");
            let routers = sim.seed_routers(user, count?, call.now);
            return Reply::ok(json!(routers.ok_or(Reply::empty(400))?));
        }
        ("POST", ["conductor", "kill"]) => sim.kill_conductor(call.now),
        ("POST", ["conductor", "jam"]) => sim.jam_conductor(call.now),
        ("POST", ["nodes", node, "fault", kind]) => {
            let fault = serde_json::from_value(json!(kind)).map_err(|_| Reply::empty(400))?;
            sim.set_machine_fault(node, fault, call.now).ok_or(Reply::empty(404))?;
        }
        ("POST", ["conductor", "start"]) => sim.start_conductor(call.now),
        ("POST", ["conductor", "restart"]) => {
            sim.kill_conductor(call.now);
            sim.start_conductor(call.now);
        }
        ("POST", ["compute", "stop"]) => sim.stop_compute(call.now),
        ("POST", ["compute", "start"]) => sim.start_compute(call.now),
        ("DELETE", ["tokens"]) => sim.revoke_tokens(),
        _ => return Err(Reply::empty(404)),
    }
    Ok(Reply::empty(204))
}
