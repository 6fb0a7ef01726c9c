//! The agent as a process: its threads, its clock and its socket.

pub mod logging;
mod monitor;
mod pools;
mod reload;
pub mod signals;
mod systemd;

use std::io;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::agent::{Agent, Clients, Event, Step};
use crate::api::Failure;
use crate::bounds::pool::Full;
use crate::config::Config;
use crate::control::{Link, Listener, Pulse};
use crate::http::server::Server;
use crate::openstack::Meter;
use crate::store::Store;
use crate::time::Clock;
use crate::{gate, limits};
use pools::Pools;
use reload::Reloader;
pub use reload::Source;
use systemd::Systemd;

pub struct Daemon {
    agent: Agent,
    clock: Clock,
    pools: Pools,
    pulse: Pulse,
    inbox: Sender<Event>,
    events: Receiver<Event>,
    reloader: Arc<Reloader>,
    _listeners: (Option<gate::Open>, Option<Server>, Listener),
}

impl Daemon {
    /// Opens the store and the socket. The cloud need not be up.
    pub fn start(config: &Config, dry_run: bool) -> Result<Self, Failure> {
        Self::start_with_source(config, dry_run, None)
    }

    /// Like [`Self::start`], with the file that a reload reads.
    pub fn start_with_source(
        config: &Config,
        dry_run: bool,
        source: Option<Source>,
    ) -> Result<Self, Failure> {
        let meter = Arc::<Meter>::default();
        let clients = Clients::connect(config, Arc::clone(&meter))
            .map_err(|error| Failure::Config(error.to_string()))?;
        let mut store = if dry_run {
            Store::scratch_copy(&config.paths.state_dir)
        } else {
            Store::open(&config.paths.state_dir)
        }?;
        let clock = Clock::start();
        store.correct_times(clock.now())?;
        let mut fitted = config.clone();
        let (pools, shortage) = Pools::start(&mut fitted).map_err(Failure::Failed)?;
        let mut agent =
            Agent::new(&fitted, clients, store, dry_run, fastrand::u64(..), clock.now())?;
        if let Some(shortage) = shortage {
            agent.note_unapplied_settings(shortage);
        }

        let (inbox, events) = bounded(limits::INBOX_EVENTS);
        let cannot_listen = |what: &dyn std::fmt::Display, error: io::Error| {
            Failure::Failed(format!("cannot listen on {what}: {error}"))
        };
        // A dry run may be started beside the live agent, which has the ports.
        let metrics = match config.metrics {
            Some(address) if !dry_run => {
                let server = monitor::start(address, inbox.clone());
                Some(server.map_err(|error| cannot_listen(&address, error))?)
            }
            _ => None,
        };
        let gate = match (&config.gate, &config.nodes) {
            (Some(gate), Some((_, ironic))) if !dry_run => {
                Some(gate::start(gate, ironic, &config.paths.state_dir, inbox.clone())?)
            }
            _ => None,
        };
        let reloader = Arc::new(Reloader::new(source, inbox.clone(), meter));
        let reload = {
            let reloader = Arc::clone(&reloader);
            Arc::new(move |user, reason| reloader.reload(user, reason))
        };
        // The socket is opened last, so once it exists the ports are open too.
        let socket = &config.paths.socket;
        let pulse = Pulse::default();
        let link = Link { inbox: inbox.clone(), reload, pulse: pulse.clone() };
        let control = Listener::start(socket, config.operator_group, link)
            .map_err(|error| cannot_listen(&socket.display(), error))?;
        Ok(Self {
            agent,
            clock,
            pools,
            pulse,
            inbox,
            events,
            reloader,
            _listeners: (gate, metrics, control),
        })
    }

    pub fn inbox(&self) -> Sender<Event> {
        self.inbox.clone()
    }

    /// Serves on this thread, which owns the state, until [`Event::Stop`] has been carried out.
    pub fn run(mut self, supervised: bool) -> Result<(), Failure> {
        let mut systemd = supervised.then(|| Systemd::ready(self.clock.now())).flatten();
        loop {
            self.pools.keep_only(self.agent.pools());
            let refused: Vec<Step> = self
                .agent
                .advance(self.clock.now())
                .into_iter()
                .filter_map(|step| self.start_step(step).err())
                .collect();
            if self.agent.has_drained() {
                break;
            }
            let report_at =
                systemd.as_mut().map(|systemd| systemd.report(&self.agent, self.clock.now()));
            self.pulse.end_turn();
            let first = match self.agent.wake_at().into_iter().chain(report_at).min() {
                _ if !refused.is_empty() => None,
                Some(time) => self.events.recv_timeout(time - self.clock.now()).ok(),
                None => self.events.recv().ok(),
            };
            self.pulse.begin_turn();
            self.agent.note_clocks(self.clock.beside_system());
            // Events that have piled up share one commit.
            let abandoned =
                refused.into_iter().map(|step| step.abandon("not sent, as no thread was free"));
            for mut event in
                abandoned.chain(first).chain(self.events.try_iter().take(self.events.len()))
            {
                if let (Some(systemd), Event::Stop) = (&systemd, &event) {
                    systemd.stopping();
                }
                if let Event::Reload(Ok(loaded)) = &event
                    && let Err(shortage) = self.pools.add_for(&loaded.0)
                {
                    event = Event::Reload(Err(shortage));
                }
                self.agent.handle(event, self.clock.now());
            }
        }
        // Dropping the unhandled requests tells their clients that the agent has stopped.
        self.events.try_iter().for_each(drop);
        drop(self.events);
        self.agent.close().map(drop).map_err(Into::into)
    }

    fn start_step(&self, step: Step) -> Result<(), Step> {
        let Some(pool) = self.pools.get(step.pool) else { return Err(step) };
        let inbox = self.inbox.clone();
        pool.try_run(step, Step::run, move |event| {
            if let Some(event) = event {
                // The send fails only once the agent has stopped.
                let _ = inbox.send(event);
            }
        })
        .map_err(|Full(step)| step)
    }
}
