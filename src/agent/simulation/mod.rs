//! The real agent, machines, store and clients, on a virtual clock against a seeded cloud that
//! fails in every way. The promises are checked after each step, and once the cloud has healed
//! everything has to converge. `POINTSMAN_SEEDS=FIRST..END` chooses the runs.

mod checks;
mod wire;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crossbeam_channel::Receiver;
use serde_json::{Value, json};

use super::{Agent, Asker, Event, Links, Step};
use crate::api::{Answer, NodeRequest, Request, Submission, Target, Work};
use crate::config::Config;
use crate::credentials::Env;
use crate::http::Transport;
use crate::node::Verb;
use crate::node::order::{Order, Payload};
use crate::openstack::session::Session;
use crate::sim::{self, Settings, Sim};
use crate::store::Store;
use crate::time::Time;
use checks::Ledger;
use wire::World;

const CAP: usize = 2;
const MAX_REPLUGS: usize = 2;
const COOLDOWN: Duration = Duration::from_secs(60);
const STORM: Duration = Duration::from_secs(240);
const CALM: Duration = Duration::from_secs(1200);

enum Due {
    Step(Step),
    Event(Box<Event>),
}

struct Run {
    world: Arc<Mutex<World>>,
    agent: Option<Agent>,
    /// How far the agent's clock has been set back.
    behind: Duration,
    agenda: BTreeMap<(Time, u64), Due>,
    serial: u64,
    nodes: Vec<String>,
    routers: Vec<sim::Router>,
    submitted: Vec<(Verb, Receiver<Answer>)>,
    ledger: Ledger,
}

impl Run {
    fn new(seed: u64) -> Self {
        let start = Time::default() + Duration::from_hours(500_000);
        let (deploy_time, token_lifetime) = (Duration::from_secs(4), Duration::from_secs(100));
        let mut sim = Sim::new(Settings {
            seed,
            deploy_time,
            token_lifetime,
            max_limit: 4,
            in_use_is_400: seed.is_multiple_of(2),
            ..Settings::default()
        });
        let (nodes, routers) = (sim.seed_nodes(5), sim.seed_routers("routers", 2, start).unwrap());
        let world = Arc::new(Mutex::new(World::new(sim, start, seed)));
        let (agent, behind, agenda, serial, submitted, ledger) = Default::default();
        let mut run =
            Self { world, agent, behind, agenda, serial, nodes, routers, submitted, ledger };
        run.boot(Store::in_memory().unwrap());
        run
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    fn agent(&mut self) -> &mut Agent {
        self.agent.as_mut().unwrap()
    }

    fn clock(&self) -> Time {
        Time::default() + (self.world().now - Time::default() - self.behind)
    }

    fn settings(&self) -> (Config, Links) {
        let [workers, queue] = [(); 2].map(|()| self.world().random.usize(1..4));
        let lane = format!("workers = {workers}\nqueue = {queue}\nsweep_interval = 20");
        let mut text = format!(
            "[nodes]\n{lane}\nmax_in_flight = {CAP}\n[routers]\n{lane}\nmax_replugs = {MAX_REPLUGS}\ncooldown = {}\nmax_cooldown = 120\nhotplug_timeout = 20\n",
            COOLDOWN.as_secs()
        );
        for router in &self.routers {
            text += &format!(
                "[[router]]\nname = '{}'\nports = {}\n",
                router.name,
                json!([router.management.id, router.ports[0].name, router.ports[1].id])
            );
        }
        let login = [
            ("AUTH_URL", "http://sim/identity"),
            ("USERNAME", "routers"),
            ("PASSWORD", "routers-password"),
            ("PROJECT_NAME", "routers"),
            ("DOMAIN_NAME", "Default"),
            ("BAREMETAL_ENDPOINT_OVERRIDE", "http://sim/baremetal"),
        ];
        let env: Env = login.map(|(name, value)| (format!("OS_{name}"), value.into())).into();
        let config = Config::parse(Path::new("/nonexistent/pointsman.toml"), text, &env).unwrap();
        let wire: Arc<dyn Transport> = self.world.clone();
        let links = Links::new(&config, Arc::default(), Arc::clone(&wire), |cloud| {
            Ok(Session::over(cloud, Arc::clone(&wire)))
        });
        (config, links.unwrap())
    }

    fn boot(&mut self, store: Store) {
        let (config, links) = self.settings();
        let seed = self.world().random.u64(..);
        self.agent = Some(Agent::new(&config, links, store, false, seed, self.clock()).unwrap());
    }

    fn later(&mut self, after: Duration, due: Due) {
        let latency = Duration::from_millis(self.world().random.u64(1..400));
        let at = self.world().now + after + latency;
        self.serial += 1;
        self.agenda.insert((at, self.serial), due);
    }

    fn tell(&mut self, event: Event) {
        let now = self.clock();
        self.agent().handle(event, now);
    }

    fn ask(&mut self, request: Request) -> Receiver<Answer> {
        let (asker, answer) = Asker::new("operator");
        self.tell(Event::Request(request, asker));
        answer
    }

    /// Lets the agent and the cloud run for `span`.
    fn run_for(&mut self, span: Duration) {
        let end = self.world().now + span;
        for _ in 0..100_000 {
            let now = self.clock();
            self.agent()
                .advance(now)
                .into_iter()
                .for_each(|step| self.later(Duration::ZERO, Due::Step(step)));
            self.check();
            let wake = self.agent().wake_at().map(|time| time + self.behind);
            let next = wake
                .into_iter()
                .chain(self.agenda.keys().next().map(|(at, _)| *at))
                .fold(end, Time::min);
            self.world().advance(next);
            match self
                .agenda
                .first_entry()
                .filter(|entry| entry.key().0 <= next)
                .map(|entry| entry.remove())
            {
                Some(Due::Step(step)) => {
                    self.world().delay = Duration::ZERO;
                    let event = step.run();
                    let delay = self.world().delay;
                    self.later(delay, Due::Event(Box::new(event)));
                }
                Some(Due::Event(event)) => self.tell(*event),
                None if next == end => return,
                None => {}
            }
        }
        panic!("the agent spins");
    }

    /// One thing that an operator, another client or the host does.
    fn disturb(&mut self) {
        let mut random = self.world().random.fork();
        let router = self.routers[random.usize(..self.routers.len())].clone();
        let server = format!("/compute/v2.1/servers/{}", router.server_id);
        match random.u8(..20) {
            0..9 => {
                let verb = random
                    .choice([
                        Verb::Deploy,
                        Verb::Deploy,
                        Verb::Undeploy,
                        Verb::Rebuild,
                        Verb::Rebuild,
                    ])
                    .unwrap();
                let targets = self
                    .nodes
                    .iter()
                    .filter(|_| random.bool())
                    .map(|node| Target { node: node.clone(), ..Target::default() })
                    .collect();
                let submission = Submission {
                    work: Work::New(Order::plain(verb)),
                    targets,
                    payload: Payload::default(),
                    max_failures: None,
                    expire_after: None,
                    dry_run: false,
                };
                let answer = self.ask(Request::Node(NodeRequest::Submit(Box::new(submission))));
                self.submitted.push((verb, answer));
            }
            9..12 => {
                // A step that was handed out may have got as far as its call.
                for due in std::mem::take(&mut self.agenda).into_values() {
                    if let (Due::Step(step), true) = (due, random.bool()) {
                        step.run();
                    }
                }
                self.behind += Duration::from_hours(random.u64(..4) / 3);
                let store = self.agent.take().unwrap().crash();
                self.boot(store);
            }
            12 => self.tell(Event::Reload(Ok(Box::new(self.settings())))),
            13 | 14 => self.agent().store().set_failing(random.u8(..3) == 0),
            15 | 16 => self.set_fault(&router, random.choice(["fail", "fail", "30", ""]).unwrap()),
            17 | 18 => {
                // Nova deletes a port that is detached before its attach has ended.
                let port = &router.ports[random.usize(..2)].id;
                if self.world().sim.guest(&router.server_id).unwrap().nics.contains_key(port) {
                    self.world().outsider(
                        "DELETE",
                        &format!("{server}/os-interface/{port}"),
                        &Value::Null,
                    );
                }
            }
            _ => self.world().sim.revoke_tokens(),
        }
    }

    fn set_fault(&self, router: &sim::Router, fault: &str) {
        let path = format!("/compute/v2.1/servers/{}/metadata", router.server_id);
        self.world().outsider("POST", &path, &json!({"metadata": {"lab:attach": fault}}));
    }

    /// Returns the simulated time.
    fn play(&mut self) -> Duration {
        let start = self.world().now;
        self.set_fault(&self.routers[0], "fail");
        while self.world().now - start < STORM {
            self.disturb();
            let pause = Duration::from_millis(1 << self.world().random.u8(4..15));
            self.run_for(pause);
        }
        self.world().fault_rate = 0;
        self.agent().store().set_failing(false);
        self.routers.iter().for_each(|router| self.set_fault(router, ""));
        while let Some(what) = self.unsettled() {
            assert!(self.world().now - start < STORM + CALM, "it does not converge: {what}");
            self.run_for(Duration::from_secs(20));
        }
        self.check_outcomes();
        self.world().now - start
    }
}

#[test]
fn the_promises_hold_under_every_fault() {
    let seeds = std::env::var("POINTSMAN_SEEDS").unwrap_or("0..20".into());
    let (first, end) = seeds
        .split_once("..")
        .map(|(first, end)| (first.parse().unwrap(), end.parse().unwrap()))
        .expect("FIRST..END");
    let (mut time, mut calls) = (Duration::ZERO, 0);
    for seed in first..end {
        let mut run = Run::new(seed);
        let played = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run.play()));
        time +=
            played.unwrap_or_else(|_| panic!("replay with POINTSMAN_SEEDS={seed}..{}", seed + 1));
        calls += run.world().arrivals.len();
    }
    assert!(calls > 0);
    println!("seeds {seeds}: {} simulated, {calls} changes sent", crate::time::brief(time));
}
