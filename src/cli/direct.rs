//! Answering a question with no agent: a dry-run agent runs in this process, and stores nothing.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;

use super::login::{self, Login};
use super::output::progress_bar;
use crate::agent::{Agent, Clients, Event, Step};
use crate::api::{Answer, Explanation, Failure, Request, RouterRequest};
use crate::bounds::lock;
use crate::config::Config;
use crate::control::Client;
use crate::engine::Requester;
use crate::model::diagnosis::Tool;
use crate::nodes::Nodes;
use crate::nodes::ironic::Ironic;
use crate::store::Store;
use crate::time::{Clock, Time};

/// The pause between the two readings that prove an orphan or a jam.
const CONFIRM_AFTER: Duration = Duration::from_secs(2);

/// Who answers a command that only reads.
pub enum Backend {
    Agent(Client),
    Direct(Box<Direct>),
}

impl Backend {
    pub fn ask(&self, request: &Request) -> Answer {
        match self {
            Self::Agent(client) => client.ask(request),
            Self::Direct(direct) => direct.ask(request),
        }
    }

    pub fn tool(&self) -> Tool {
        match self {
            Self::Agent(_) => Tool::Pointsman,
            Self::Direct(direct) => direct.tool.clone(),
        }
    }
}

/// Which nodes have their details read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Examine {
    AllUnwell,
    OnRequest,
}

pub struct Direct {
    agent: RefCell<Agent>,
    clock: Clock,
    /// The configuration with its routers alone, if it has any.
    routers: Option<Config>,
    pub ironic: Option<Arc<Ironic>>,
    /// The program that advice names: `pointsman`, or `baremetal` if there is no configuration.
    pub tool: Tool,
    /// Warnings for the user: about the configuration, or that the stored state is unreadable.
    pub notes: Vec<String>,
}

impl Direct {
    /// Starts from a copy of the state in the configured `state_dir`, or else of the state in the
    /// user's own folder for this cloud.
    pub fn new(Login { mut config, tool, env }: Login, examine: Examine) -> Result<Self, Failure> {
        let routers =
            config.routers.is_some().then(|| Config { nodes: None, gate: None, ..config.clone() });
        config.routers = None;
        if let Some((settings, _)) = &mut config.nodes {
            let settings = Arc::make_mut(settings);
            settings.examines_on_request = examine == Examine::OnRequest;
            settings.watchdog.confirm_after = CONFIRM_AFTER.min(settings.watchdog.confirm_after);
            // This process ends soon, so it reports a claim at once instead of after
            // `claim_timeout`.
            settings.watchdog.claim_timeout = Duration::ZERO;
        }
        let clients = Clients::connect(&config, Arc::default())?;
        let (ironic, clock) = (clients.ironic.clone(), Clock::start());
        let mut notes = std::mem::take(&mut config.warnings);
        if tool != Tool::Pointsman || !config.paths.state_dir.exists() {
            let address = ironic.as_deref().and_then(|ironic| login::address(ironic).ok());
            config.paths.state_dir = address
                .and_then(|it| login::state_folder(&it, &env).ok())
                .unwrap_or("/nonexistent".into());
        }
        let store = if ironic.is_some() {
            copy_of_state(&config, &mut notes)?
        } else {
            Store::in_memory()?
        };
        let agent = Agent::new(&config, clients, store, true, 0, clock.now())?;
        Ok(Self { agent: RefCell::new(agent), clock, routers, ironic, tool, notes })
    }

    /// Whether there is a `[routers]` section and no `[nodes]`.
    pub fn has_only_routers(&self) -> bool {
        self.routers.is_some() && self.ironic.is_none()
    }

    /// Reads every router. They get an agent of their own, which starts from a copy of the stored
    /// state: only that says what has been tried, and how Nova answered.
    pub fn read_routers(&self) -> Result<Option<Self>, Failure> {
        let Some(config) = &self.routers else { return Ok(None) };
        let clients = Clients::connect(config, Arc::default())?;
        let mut notes = Vec::new();
        let store = copy_of_state(config, &mut notes)?;
        let clock = Clock::start();
        let mut agent = Agent::new(config, clients, store, true, 0, clock.now())?;
        run_until_idle(&mut agent, clock.now());
        let agent = RefCell::new(agent);
        Ok(Some(Self { agent, clock, routers: None, ironic: None, tool: Tool::Pointsman, notes }))
    }

    /// `None` if `name` is not a router's, and may be a node's.
    pub fn explain_router(&self, name: &str) -> Result<Option<Explanation>, Failure> {
        let Some(settings) = self.routers.as_ref().and_then(|config| config.routers.as_ref())
        else {
            return Ok(None);
        };
        let must_be_router =
            self.has_only_routers() || settings.list.iter().any(|spec| spec.name == name);
        if !must_be_router && settings.discovery.is_none() {
            return Ok(None);
        }
        let Some(routers) = self.read_routers()? else { return Ok(None) };
        if must_be_router
            && let Some(error) = routers.status().routers.and_then(|all| all.lane.error)
        {
            return Err(Failure::Unreachable(format!("the routers cannot be read: {error}")));
        }
        let request = Request::Router(RouterRequest::Explain { name: name.into() });
        match super::ask!(routers, request, Explanation) {
            Err(_) if !must_be_router => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub fn ask(&self, request: &Request) -> Answer {
        let answer = self.ask_once(request)?;
        if !self.agent.borrow().nodes().is_some_and(Nodes::has_suspicion) {
            return Ok(answer);
        }
        thread::sleep(CONFIRM_AFTER);
        self.ask_once(request)
    }

    pub fn status(&self) -> crate::api::Status {
        self.agent.borrow().status()
    }

    fn ask_once(&self, request: &Request) -> Answer {
        let (agent, now) = (&mut *self.agent.borrow_mut(), self.clock.now());
        let (requester, answer) = Requester::new("direct");
        agent.handle(Event::Request(request.clone(), requester), now);
        run_until_idle(agent, now);
        answer
            .try_recv()
            .unwrap_or(Err(Failure::Unreachable("the cloud gave no answer; try again".into())))
    }
}

/// A copy of the agent's stored state, for a dry run. If the state cannot be read, this adds a
/// warning and returns an empty store.
pub fn copy_of_state(config: &Config, warnings: &mut Vec<String>) -> Result<Store, Failure> {
    match Store::scratch_copy(&config.paths.state_dir) {
        Ok(store) => Ok(store),
        Err(error) => {
            warnings.push(format!("the stored state cannot be read, so it is ignored: {error}"));
            Ok(Store::in_memory()?)
        }
    }
}

/// Runs the agent's steps until nothing follows from them. Time stands still, so that no timer fires.
pub fn run_until_idle(agent: &mut Agent, now: Time) {
    let mut bar: Option<ProgressBar> = None;
    loop {
        let steps = agent.advance(now);
        let left = agent.nodes().map_or(0, Nodes::unexamined) as u64;
        if left > 1 {
            // It draws only on a terminal.
            let bar = bar
                .get_or_insert_with(|| progress_bar("reading the nodes that are not well", left));
            bar.set_position(bar.length().unwrap_or(left).saturating_sub(left));
        }
        if steps.is_empty() {
            break;
        }
        for event in run_side_by_side(steps) {
            agent.handle(event, now);
        }
    }
    if let Some(bar) = bar {
        bar.finish_and_clear();
    }
}

/// Runs `steps` in parallel, one thread each. The agent's pool sizes bound their number.
fn run_side_by_side(steps: Vec<Step>) -> Vec<Event> {
    let count = steps.len();
    let steps = Mutex::new(steps);
    let next = || lock(&steps).pop();
    let work = || std::iter::from_fn(next).map(Step::run).collect::<Vec<Event>>();
    thread::scope(|scope| {
        // If a thread cannot be started, the running ones take its steps.
        let others: Vec<_> = (1..count)
            .map_while(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
            .collect();
        let mut events = work();
        // A step turns its own panic into its event.
        events.extend(others.into_iter().filter_map(|thread| thread.join().ok()).flatten());
        events
    })
}
