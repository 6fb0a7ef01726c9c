//! Two agents that share a lease, while either is frozen or killed. One router never takes its port,
//! and the other keeps losing its own.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::host::Host;
use super::routers::{CallKind, operate};
use super::wire::{Call, Rate, World};
use super::{CALM, STORM};
use crate::sim::{Router, Settings, Work};
use crate::time::Time;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const COOLDOWN: Duration = Duration::from_secs(120);
const MAX_REPLUGS: usize = 2;

struct Group {
    hosts: [Host; 2],
    frozen_until: [Time; 2],
    sick: Router,
    /// Which host has acted under each lease.
    actors: BTreeMap<u64, usize>,
    attaches: Rate,
}

impl Group {
    /// Gives each host that is not frozen its turns, in the order of time.
    fn run_for(&mut self, span: Duration) {
        let end = self.hosts[0].now() + span;
        for _ in 0..20_000 {
            let now = self.hosts[0].now();
            let next = [0, 1].map(|index| {
                if self.frozen_until[index] > now {
                    return self.frozen_until[index].min(end);
                }
                self.hosts[index].advance();
                self.hosts[index].next(end)
            });
            let index = usize::from(next[1] < next[0]);
            let judged = self.hosts[0].world().calls.len();
            if self.frozen_until[index] > now {
                self.hosts[index].world().advance(next[index]);
            } else {
                self.hosts[index].step(end);
            }
            let calls = self.hosts[0].world().calls[judged..].to_vec();
            for call in &calls {
                self.judge(index, call);
            }
            if next[index] >= end {
                return;
            }
        }
        panic!("no endless loop: an agent spins");
    }

    fn judge(&mut self, sender: usize, call: &Call) {
        let held = self.hosts[0].world().etcd.held();
        let (lease, end) = held.unwrap_or_else(|| panic!("{call:?} with no lease"));
        assert!(call.at + REQUEST_TIMEOUT <= end, "{call:?} could outlast the lease");
        assert_eq!(*self.actors.entry(lease).or_insert(sender), sender, "two agents act at once");
        let is_charged = call.granted.is_some() && call.path.contains(&self.sick.server_id);
        if is_charged && CallKind::of(call).0 == CallKind::Attach {
            let is_in_budget = self.attaches.admits(call.at, MAX_REPLUGS, COOLDOWN);
            assert!(is_in_budget, "no endless loop: a take-over has granted {call:?}");
        }
    }
}

/// Plays one seed, and returns its simulated time and the changes that the agents sent.
pub fn play(seed: u64) -> (Duration, Vec<Call>) {
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(Settings { seed, ..Settings::default() }, random.u8(..6));
    let start = world.now;
    let [sick, healthy] =
        world.sim.seed_routers("routers", 2, start).unwrap().try_into().ok().unwrap();
    let server = world.sim.compute.servers.get_mut(&sick.server_id).unwrap();
    server.metadata.insert("lab:attach".into(), "fail".into());
    let [timeout, cooldown] = [REQUEST_TIMEOUT, COOLDOWN].map(|span| span.as_secs());
    let mut settings = format!(
        "[routers]\nsweep_interval = 15\nrequest_timeout = {timeout}\nmax_replugs = {MAX_REPLUGS}
         cooldown = {cooldown}\nmax_cooldown = {cooldown}\nhotplug_timeout = 20
         [routers.lease]\ngroup = 'edge'\nendpoints = ['http://etcd']\nttl = 20\n"
    );
    for Router { name, ports, .. } in [&sick, &healthy] {
        settings += &format!("[[router]]\nname = '{name}'\nports = ['{}']\n", ports[0].id);
    }
    let first = Host::start(world, settings.clone());
    let hosts = [first.start_another(settings.clone()), first];
    let (frozen_until, actors, attaches) = Default::default();
    let mut group = Group { hosts, frozen_until, sick, actors, attaches };

    let port = &healthy.ports[0].id;
    let is_plugged = |host: &Host| {
        host.world()
            .sim
            .guest(&healthy.server_id)
            .is_some_and(|guest| guest.nics.contains_key(port))
    };
    while group.hosts[0].now() - start < STORM {
        let index = random.usize(..2);
        let host = &mut group.hosts[index];
        match random.u8(..8) {
            0 => host.crash(settings.clone()),
            1 | 2 => {
                group.frozen_until[index] = host.now() + Duration::from_secs(random.u64(1..60))
            }
            _ if is_plugged(host) => {
                operate(&mut host.world(), &healthy.server_id, Work::Detach(port.clone()));
            }
            _ => {}
        }
        group.run_for(Duration::from_millis(1 << random.u8(8..16)));
    }
    group.hosts[0].world().fault_rate = 0;
    while !is_plugged(&group.hosts[0]) {
        assert!(group.hosts[0].now() - start < STORM + CALM, "no agent keeps the routers");
        group.run_for(Duration::from_secs(15));
    }
    let world = group.hosts[0].world();
    (world.now - start, world.calls.clone())
}
