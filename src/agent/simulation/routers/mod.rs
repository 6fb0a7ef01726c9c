//! What operators, other clients, the hypervisor and the guests do to two routers.

mod backlog;
mod checks;
mod reloads;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use super::Scene;
use super::host::Host;
use super::wire::{Call, Rate, World};
use crate::api::{Reply, Request, RouterAction, RouterRequest};
use crate::model::router::State;
use crate::sim::{self, Work};
use crate::store::Kind;
use crate::time::Time;
pub use checks::CallKind;

const MAX_REPLUGS: usize = 2;
const MAX_BOOTS: usize = 2;
const COOLDOWN: Duration = Duration::from_secs(30);
const HEALTHY_AFTER: Duration = Duration::from_secs(120);

/// What the manual leaves to a person.
const DEAD_ENDS: [&str; 4] = [
    "every reboot and replacement allowed",
    "boots have failed",
    "the server is SHUTOFF",
    "the server is ERROR",
];

pub struct Routers {
    policy: Policy,
    routers: Vec<Track>,
    /// A server that is none of the agent's business, and takes ports at times.
    bystander: String,
    /// Whether bindings fail in this run. If so, other clients remove nothing, since Nova would
    /// delete such a port.
    bindings_fail: bool,
    /// The first router stays sick until the other has recovered.
    is_one_sick: bool,
    is_healing: bool,
}

struct Policy {
    guest: bool,
    push: bool,
    escalate: &'static str,
    release_ports: bool,
    image: bool,
    pair: bool,
}

struct Track {
    seeded: sim::Router,
    /// When each port that may come and go was last missing from the settings.
    unlisted: BTreeMap<String, Time>,
    /// The one that is missing now.
    dropped: Option<String>,
    /// When it was last seen to differ from its settings.
    ailed: Time,
    /// When its guest was last seen running with every listed port.
    plugged: Time,
    /// Each time that it has turned `configured`. A crash can bring an old record back.
    configured: BTreeSet<Time>,
    /// Since when the operator has had it in debug.
    debug_since: Option<Time>,
    rebuilds_asked: usize,
    /// The last call that takes its VM down.
    disrupted: Option<usize>,
    /// The fresh rounds that it has been granted, by the operator or by a new VM or document.
    grants: usize,
    /// For each kind of call and its subject, the rate and how often it was exceeded.
    rates: BTreeMap<String, (Rate, usize)>,
    document: serde_json::Value,
    /// Since the last call of another kind.
    has_been_pushed: bool,
}

impl Track {
    fn listed(&self) -> BTreeSet<&String> {
        let all = self.seeded.ports.iter().chain([&self.seeded.management]).map(|port| &port.id);
        all.filter(|id| Some(*id) != self.dropped.as_ref()).collect()
    }

    fn server<'w>(&self, world: &'w mut World) -> Option<&'w mut sim::Server> {
        let mut servers = world.sim.compute.servers.values_mut();
        servers.find(|server| server.name == self.seeded.name && server.vm_state != "deleted")
    }

    fn act(&mut self, host: &mut Host, action: RouterAction) {
        self.grants += usize::from(action != RouterAction::Update);
        self.rebuilds_asked += usize::from(matches!(action, RouterAction::Rebuild { .. }));
        let names = Some(vec![self.seeded.name.clone()]);
        host.ask(Request::Router(RouterRequest::Act { names, action }));
    }
}

/// Another client's call to Nova, if the server is in a state to take it.
pub fn operate(world: &mut World, server: &str, work: Work) {
    let (now, request) = (world.now, format!("req-other-{}", world.random.u32(..)));
    let it = &world.sim.compute.servers[server];
    if it.task.is_none() && it.vm_state != "deleted" {
        let owner = it.owner;
        world.sim.compute.submit(server, owner, &request, work, now);
    }
}

fn set_binding(world: &mut World, port: &str, fails: bool) {
    let description = json!({"description": if fails { "lab:nobind" } else { "" }});
    world.sim.compute.neutron.edit(port, world.now, |port| port.update(&description));
}

impl Routers {
    pub fn new(world: &mut World, random: &mut Rng) -> Self {
        let mut seeded = world.sim.seed_routers("routers", 3, world.now).unwrap();
        let bystander = seeded.pop().unwrap().server_id;
        let track = |seeded| {
            let (unlisted, dropped, ailed, rebuilds_asked, disrupted, grants, rates, document) =
                Default::default();
            Track {
                seeded,
                unlisted,
                dropped,
                ailed,
                plugged: Time::default(),
                configured: BTreeSet::new(),
                debug_since: None,
                rebuilds_asked,
                disrupted,
                grants,
                rates,
                document,
                has_been_pushed: false,
            }
        };
        let escalate = random.choice(["never", "reboot", "replace", "replace"]).unwrap();
        let [guest, push, release_ports, image, pair, bindings_fail] =
            [2, 3, 2, 3, 2, 4].map(|odds| random.u8(..odds) == 0);
        let policy = Policy { guest, push: guest && push, escalate, release_ports, image, pair };
        let routers: Vec<Track> = seeded.into_iter().map(track).collect();
        routers[0].server(world).unwrap().metadata.insert("lab:attach".into(), "fail".into());
        Self { policy, routers, bystander, bindings_fail, is_one_sick: true, is_healing: false }
    }

    fn lift_faults(&self, world: &mut World) {
        world.sim.start_compute(world.now);
        world.silent.clear();
        for router in &self.routers {
            router.server(world).into_iter().for_each(|it| it.locked = false);
            for port in &router.seeded.ports {
                let held = &world.sim.compute.neutron.ports[&port.id];
                if held.device_id == self.bystander {
                    operate(world, &self.bystander, Work::Detach(port.id.clone()));
                } else if held.description == "lab:nobind" {
                    set_binding(world, &port.id, false);
                }
            }
        }
    }

    /// What a person would do: have Nova make the VM anew, on the ports that it should have.
    fn help_out(router: &mut Track, host: &mut Host) {
        log::debug!("the operator helps {} out", router.seeded.name);
        let mut guard = host.world();
        let (world, listed, mut cure) = (&mut *guard, router.listed(), RouterAction::Reset);
        if let Some(server) = router.server(world) {
            if server.task.is_some() {
                return;
            }
            server.metadata.remove("lab:reboot");
            let id = server.id.clone();
            server.ports = server.ports.keys().map(|port| (port.clone(), true)).collect();
            let surplus = server.ports.extract_if(.., |port, _| !listed.contains(port)).last();
            surplus.inspect(|(port, _)| world.sim.compute.neutron.release(port, world.now));
            if world.sim.guest(&id).is_some() {
                operate(world, &id, Work::Reboot { hard: true });
            } else {
                cure = RouterAction::Rebuild { image: None };
            }
        }
        drop(guard);
        router.act(host, cure);
    }
}

impl Scene for Routers {
    fn settings(&self, random: &mut Rng) -> String {
        let Policy { guest, push, escalate, release_ports, image, pair } = self.policy;
        let (workers, queue) = (random.u8(1..4), random.u8(1..4));
        let [cooldown, healthy] = [COOLDOWN, HEALTHY_AFTER].map(|it| it.as_secs());
        let driver = if guest { "astara" } else { "none" };
        let mut text = format!(
            "[routers]\nworkers = {workers}\nqueue = {queue}\nsweep_interval = 40
             max_replugs = {MAX_REPLUGS}\nmax_boots = {MAX_BOOTS}\ncooldown = {cooldown}
             max_cooldown = 60\nhealthy_after = {healthy}\nhotplug_timeout = 10\nboot_timeout = 20
             request_timeout = 20\nescalate = '{escalate}'\nrelease_ports = {release_ports}
             guest = {{ driver = '{driver}', push = {push} }}\n"
        );
        for router in &self.routers {
            let (name, management) = (&router.seeded.name, &router.seeded.management.name);
            let ports = json!(router.listed());
            text += &format!(
                "[[router]]\nname = '{name}'\nports = {ports}\nmanagement_port = '{management}'\nuser_data = ''\n"
            );
            text += if image { "image = 'router'\nflavor = 'tiny'\n" } else { "" };
            text += if pair { "pair = 'edge'\n" } else { "" };
        }
        text
    }

    fn disturb(&mut self, host: &mut Host, random: &mut Rng) -> bool {
        let router = &mut self.routers[random.usize(..2)];
        let port = random.choice(&router.seeded.ports).unwrap().id.clone();
        let choice = random.u8(..34);
        match choice {
            0 | 1 => router.act(host, RouterAction::Update),
            2 => router.act(host, RouterAction::Reset),
            3 | 4 => router.act(host, RouterAction::Rebuild { image: None }),
            32 | 33 if router.debug_since.is_some() => router.act(host, RouterAction::Manage),
            32 => router.act(host, RouterAction::Debug),
            5..8 => {
                router.dropped = router.dropped.is_none().then_some(port);
                router.grants += 1;
                return true;
            }
            _ => {}
        }
        let world = &mut *host.world();
        let (now, neutron) = (world.now, &world.sim.compute.neutron);
        let is_free = neutron.ports[&port].device_id.is_empty();
        let address = neutron.ports[&router.seeded.management.id].ip.clone();
        let Some(server) = router.server(world) else { return false };
        let (id, has_port) = (
            server.id.clone(),
            server.guest.as_ref().is_some_and(|it| it.nics.contains_key(&port)),
        );
        let is_quiet = server.actions.iter().all(|action| action.ended.is_some());
        let mut spoil = |step: &str, faults: &[&str]| {
            let fault = *random.choice(faults).unwrap();
            log::debug!("lab:{step} of {} is {fault:?}", router.seeded.name);
            server.metadata.insert(format!("lab:{step}"), fault.into());
        };
        match choice {
            // Only a guest driver can tell that an attach did nothing.
            8..12 if self.policy.guest && self.policy.escalate != "never" => {
                spoil("attach", &["fail", "ignore", "8", ""])
            }
            8..12 => spoil("attach", &["fail", "fail", "8", ""]),
            12 | 13 => spoil("detach", &["fail", "8", ""]),
            14 => spoil("reboot", &["fail", "8"]),
            15 => spoil("spawn", &["fail", "8"]),
            16 => server.locked ^= true,
            17 => drop(world.silent.insert(address)),
            18 => world.silent.clear(),
            19..27 if self.bindings_fail => set_binding(world, &port, random.u8(..3) > 0),
            19..22 if has_port && is_quiet => operate(world, &id, Work::Detach(port)),
            22 | 23 if is_free => {
                world.sim.compute.neutron.claim(&port, &self.bystander, now);
                world
                    .sim
                    .compute
                    .servers
                    .get_mut(&self.bystander)
                    .unwrap()
                    .ports
                    .insert(port.clone(), true);
                operate(world, &self.bystander, Work::Attach(Some(port)));
            }
            24 | 25 if server.vm_state == "active" => {
                operate(world, &id, Work::Reboot { hard: random.bool() })
            }
            26 if self.policy.image => operate(world, &id, Work::Delete),
            27 => world.sim.stop_compute(now),
            28..32 => world.sim.start_compute(now),
            _ => {}
        }
        false
    }

    fn judge(&mut self, host: &mut Host, call: &Call) {
        if !call.path.starts_with("/baremetal") {
            checks::check_call(self, host, call);
        }
    }

    fn check(&mut self, host: &mut Host) {
        for router in &mut self.routers {
            let record: Option<checks::Stored> =
                host.agent().store().get(Kind::Router, &router.seeded.name).unwrap();
            checks::check_good_news(router, record.as_ref(), &mut host.world());
            let is_in_debug = record.is_some_and(|record| record.is_in_debug);
            router.debug_since = is_in_debug.then(|| router.debug_since.unwrap_or(host.now()));
        }
        let world = &mut *host.world();
        checks::check_cloud(self, world);
        for (index, router) in self.routers.iter().enumerate().filter(|_| self.is_healing) {
            let stays = |key: &String| self.is_one_sick && index == 0 && key == "lab:attach";
            router.server(world).into_iter().for_each(|it| it.metadata.retain(|key, _| stays(key)));
        }
    }

    fn heal(&mut self, host: &mut Host) -> Result<(), String> {
        self.is_healing = true;
        self.lift_faults(&mut host.world());
        for router in self.routers.iter_mut().filter(|router| router.debug_since.is_some()) {
            router.act(host, RouterAction::Manage);
        }
        let Reply::Routers(reports) = host.ask_now(Request::Router(RouterRequest::List)) else {
            unreachable!()
        };
        let mut unsettled = Vec::new();
        for (router, report) in self.routers.iter_mut().zip(reports).skip(self.is_one_sick.into()) {
            let is_well = checks::is_well(router, &mut host.world(), self.policy.push);
            if report.state == State::Configured && is_well {
                continue;
            }
            let is_in_doubt = ["is attached, but", "its attach failed", "binding"]
                .iter()
                .any(|words| report.reason.contains(words));
            let is_dead_end = DEAD_ENDS.iter().any(|words| report.reason.contains(words));
            if is_well && report.reason.contains("router confirm") {
                router.act(host, RouterAction::Confirm);
            } else if is_dead_end || self.bindings_fail && is_in_doubt {
                Self::help_out(router, host);
            }
            let guest = router.server(&mut host.world()).map(|it| (it.vm_state, it.guest.clone()));
            log::debug!("{} is really {guest:?}", report.name);
            unsettled.push(report);
        }
        match (&unsettled[..], self.is_one_sick) {
            ([], false) => return Ok(()),
            ([], true) => self.is_one_sick = false,
            // A router may have to wait for its partner.
            ([report], true) if report.reason.contains("its partner") => self.is_one_sick = false,
            _ => {}
        }
        Err(format!("{unsettled:#?}"))
    }
}
