//! Good news is true: what has been broken for long enough needs attention in `status`.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::agent::simulation::host::Host;
use crate::agent::simulation::wire::World;
use crate::time::Time;

/// One sweep with its jitter, and the time to confirm what it has found.
const TIME_TO_SEE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct News {
    /// Each fault, with the time since which the agent could have seen it.
    visible_since: BTreeMap<String, Time>,
}

/// What is broken now. A node's fault is another once the node has moved.
fn faults(world: &World) -> Vec<String> {
    let conductor = &world.sim.conductor;
    let failed = conductor
        .nodes
        .values()
        .filter(|node| node.state.ends_with("failed") || node.state == "error");
    let dead = conductor.hosts.iter().filter(|host| !host.seems_alive(world.now));
    let is_blind = !world.sim.settings.elevated_service
        && world.sim.settings.api >= 87
        && !conductor.nodes.is_empty();
    (failed.map(|node| format!("{} is in {} since {:?}", node.uuid, node.state, node.moved)))
        .chain(dead.map(|host| format!("{} is dead", host.name)))
        .chain(is_blind.then(|| "the login sees no nodes".into()))
        .collect()
}

impl News {
    pub fn check(&mut self, host: &mut Host) {
        let now = host.now();
        // A list that has lost items may have hidden a node, and nothing tells the agent so.
        let earliest = host.world().last_cut_list;
        let with_time = |fault: String| {
            let since = self.visible_since.get(&fault).map_or(now, |since| earliest.max(*since));
            (fault, since)
        };
        let faults = faults(&host.world());
        self.visible_since = faults.into_iter().map(with_time).collect();
        let overdue = self
            .visible_since
            .iter()
            .find(|(_, since)| now - host.started.max(**since) > TIME_TO_SEE);
        if let Some((fault, _)) = overdue {
            let status = host.agent().status();
            assert!(!status.attention.is_empty(), "good news is true: {fault}, and {status:#?}");
        }
    }
}
