//! What the daemon is to the agent: a clock, threads that take their time, and a way to die.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::SECRET;
use super::wire::World;
use crate::agent::{Agent, Clients, Event, Step};
use crate::api::{Answer, Reply, Request};
use crate::bounds::lock;
use crate::config::{self, Config};
use crate::engine::{PoolKind, Requester};
use crate::http::Transport;
use crate::openstack::session::Session;
use crate::routers::lease::Lease;
use crate::store::Store;
use crate::time::Time;

/// The longest that a step waits for its thread, and its event for the agent.
pub const LATENCY: Duration = Duration::from_millis(400);

enum Due {
    Step(Step),
    Event(PoolKind, Box<Event>),
}

pub struct Host {
    world: Arc<Mutex<World>>,
    agent: Option<Agent>,

    /// How far the agent's clock has been set forward, and back.
    pub ahead: Duration,
    pub behind: Duration,
    /// When the agent last started.
    pub started: Time,
    paused_since: Option<Time>,
    agenda: BTreeMap<(Time, u64), Due>,
    serial: u64,
}

impl Host {
    pub fn start(world: World, settings: String) -> Self {
        Self::start_in(Arc::new(Mutex::new(world)), settings)
    }

    /// A second agent, on a host of its own, for the same cloud.
    pub fn start_another(&self, settings: String) -> Self {
        Self::start_in(Arc::clone(&self.world), settings)
    }

    fn start_in(world: Arc<Mutex<World>>, settings: String) -> Self {
        let (agent, ahead, behind, started, paused_since, agenda, serial) = Default::default();
        let mut host = Self { world, agent, ahead, behind, started, paused_since, agenda, serial };
        host.boot(Store::in_memory().unwrap(), settings);
        host
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.try_lock().expect("a run has one thread, so a second lock would hang")
    }

    pub fn agent(&mut self) -> &mut Agent {
        self.agent.as_mut().unwrap()
    }

    pub fn now(&self) -> Time {
        self.world().now
    }

    /// The time by which rates are judged. A restart cannot tell a clock that was set forward from
    /// time that has passed.
    pub fn credited(&self) -> Time {
        self.now() + self.ahead
    }

    pub fn clock(&self) -> Time {
        Time::default() + (self.credited() - Time::default() - self.behind)
    }

    fn load(&self, settings: String) -> (Config, Clients) {
        log::debug!("settings: {settings:?}");
        let has_keystone = self.world().sim.settings.ironic_keystone;
        let (user, project) =
            if has_keystone { ("ironic", "service") } else { ("routers", "routers") };
        let password = format!("{user}{SECRET}");
        let login = [
            ("OS_AUTH_URL", "http://sim/identity"),
            ("OS_USERNAME", user),
            ("OS_PASSWORD", &password),
            ("OS_PROJECT_NAME", project),
            ("OS_DOMAIN_NAME", "Default"),
        ];
        let env = login.map(|(name, value)| (name.into(), value.into())).into();
        let config =
            Config::parse(Path::new("/nonexistent/pointsman.toml"), settings, &env).unwrap();
        let wire: Arc<dyn Transport> = self.world.clone();
        let open = |cloud| Ok(Session::over(cloud, Arc::clone(&wire)));
        let open_lease = |rules: &config::Lease| {
            let (world, start) = (Arc::clone(&self.world), Instant::now());
            let clock = move || start + (lock(&world).now - Time::default());
            Ok(Lease::new(rules.clone(), Arc::clone(&wire), Box::new(clock)))
        };
        let mut clients =
            Clients::new(&config, Arc::default(), Arc::clone(&wire), open, open_lease).unwrap();
        let world = Arc::clone(&self.world);
        clients.runner.commands = Arc::new(move |call| {
            (super::rollouts::site::run_hook(&mut lock(&world), call), String::new())
        });
        (config, clients)
    }

    fn boot(&mut self, store: Store, settings: String) {
        let (config, clients) = self.load(settings);
        let seed = self.world().random.u64(..);
        self.agent = Some(Agent::new(&config, clients, store, false, seed, self.clock()).unwrap());
        self.started = self.now();
    }

    pub fn reload(&mut self, settings: String) {
        self.tell(Event::Reload(Ok(Box::new(self.load(settings)))));
    }

    /// Before a crash: a step that was handed out may have got as far as its call.
    pub fn run_some_steps(&mut self, random: &mut fastrand::Rng) {
        for due in std::mem::take(&mut self.agenda).into_values() {
            if let (Due::Step(step), true) = (due, random.bool()) {
                step.run();
            }
        }
    }

    pub fn crash(&mut self, settings: String) {
        log::debug!("crash, with the clock {:?} ahead and {:?} behind", self.ahead, self.behind);
        self.agenda.clear();
        let store = self.agent.take().unwrap().crash();
        self.boot(store, settings);
        let is_paused = self.agent().context.paused;
        self.paused_since.take_if(|_| !is_paused);
    }

    pub fn pause(&mut self, paused: bool) {
        self.ask(if paused { Request::Pause } else { Request::Resume });
        self.paused_since = paused.then(|| self.paused_since.unwrap_or(self.now()));
    }

    /// Whether a step that runs now was handed out during a pause.
    pub fn is_paused(&self) -> bool {
        self.paused_since.is_some_and(|since| self.now() - since > LATENCY)
    }

    pub fn tell(&mut self, event: Event) {
        let now = self.clock();
        self.agent().handle(event, now);
    }

    pub fn ask(&mut self, request: Request) -> Receiver<Answer> {
        let (requester, answer) = Requester::new("operator");
        self.tell(Event::Request(request, requester));
        answer
    }

    /// For a question that needs neither a worker nor a reading.
    pub fn ask_now(&mut self, request: Request) -> Reply {
        self.ask(request).try_recv().expect("the sick do not starve the healthy").unwrap()
    }

    fn later(&mut self, after: Duration, due: Due) {
        let latency = LATENCY.mul_f64(self.world().random.f64());
        self.serial += 1;
        self.agenda.insert((self.now() + after + latency, self.serial), due);
    }

    /// Gives the agent a turn.
    pub fn advance(&mut self) {
        let now = self.clock();
        for step in self.agent().advance(now) {
            let (pool, is_unsaved) = (step.pool, self.agent().store().is_dirty());
            assert!(
                !(step.changes && is_unsaved),
                "accepted means finished: a call before its commit"
            );
            let busy = self.agenda.values().filter(|due| match due {
                Due::Step(Step { pool: other, .. }) | Due::Event(other, _) => *other == pool,
            });
            let busy = busy.count();
            let has_thread = self.agent().pools().get(&pool).is_some_and(|size| busy < *size);
            assert!(has_thread, "everything has a ceiling: step {} of {pool:?}", busy + 1);
            self.later(Duration::ZERO, Due::Step(step));
        }
    }

    /// When the next thing happens here, or `end` if that comes first.
    pub fn next(&mut self, end: Time) -> Time {
        let (now, clock) = (self.now(), self.clock());
        let wake = self.agent().wake_at().map(|time| now + (time - clock));
        let first = self.agenda.keys().next().map(|(at, _)| *at);
        wake.into_iter().chain(first).fold(end, Time::min)
    }

    /// Moves on to the next thing that happens, and returns false if `end` comes first.
    pub fn step(&mut self, end: Time) -> bool {
        let next = self.next(end);
        self.world().advance(next);
        match self.agenda.first_entry().filter(|it| it.key().0 <= next).map(|it| it.remove()) {
            Some(Due::Step(step)) => {
                self.world().delay = Duration::ZERO;
                let (pool, event) = (step.pool, step.run());
                let delay = self.world().delay;
                self.later(delay, Due::Event(pool, Box::new(event)));
            }
            Some(Due::Event(_, event)) => self.tell(*event),
            None => return next < end,
        }
        true
    }
}
