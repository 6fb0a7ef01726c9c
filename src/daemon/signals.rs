//! What each signal does.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;

use crossbeam_channel::Sender;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::flag;
use signal_hook::iterator::Signals;

use super::Daemon;
use crate::agent::{Clients, Event};
use crate::api::{Reply, Request};
use crate::config::Config;
use crate::credentials::Env;
use crate::engine::Requester;
use crate::openstack::Meter;

/// Queues signals from now on, so that one which comes during start-up is not fatal.
pub fn catch() -> io::Result<Signals> {
    // The second request to stop is carried out in the handler, whatever any thread is doing.
    // Every call's intent is on disk, so that loses nothing.
    let stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        flag::register_conditional_shutdown(signal, 0, Arc::clone(&stopping))?;
        flag::register(signal, Arc::clone(&stopping))?;
    }
    // A write past a limit on file size then fails as on a full disk, and does not end the process.
    flag::register(SIGXFSZ, Arc::default())?;
    Signals::new([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2])
}

/// Where a reload gets its settings.
pub struct Source {
    pub path: PathBuf,
    pub env: Env,
    pub running: Config,
}

impl Source {
    fn reload(&self, meter: &Arc<Meter>) -> Result<Box<(Config, Clients)>, String> {
        let config = Config::load(&self.path, &self.env).map_err(|error| error.to_string())?;
        let clients =
            Clients::connect(&config, Arc::clone(meter)).map_err(|error| error.to_string())?;
        let fixed = |config: &Config| {
            (config.paths.clone(), config.operator_group, config.metrics, config.gate.clone())
        };
        if fixed(&config) != fixed(&self.running) {
            log::warn!(
                "state_dir, socket, operator_group, [metrics] and [gate] change only at a restart; restart the agent to apply them"
            );
        }
        for warning in &config.warnings {
            log::warn!("{warning}");
        }
        Ok(Box::new((config, clients)))
    }
}

pub fn forward(mut signals: Signals, mut source: Source, daemon: &Daemon) -> io::Result<()> {
    // A reload compares only the settings that need a restart, so the large sections are freed.
    source.running.nodes = None;
    source.running.routers = None;
    let (inbox, meter) = (daemon.inbox(), daemon.meter());
    let listen = move || {
        for signal in &mut signals {
            let event = match signal {
                SIGHUP => Event::Reload(source.reload(&meter)),
                SIGUSR1 => {
                    log_status(&inbox);
                    continue;
                }
                SIGUSR2 => Event::ClearCooldowns,
                _ => {
                    log::info!(
                        "stopping once the calls under way have ended; a second signal stops at once"
                    );
                    Event::Stop
                }
            };
            let _ = inbox.send(event);
        }
    };
    thread::Builder::new().name("signals".into()).spawn(listen).map(drop)
}

fn log_status(inbox: &Sender<Event>) {
    let (requester, answer) = Requester::new("signal");
    let _ = inbox.send(Event::Request(Request::Status, requester));
    if let Ok(Ok(Reply::Status(status))) = answer.recv() {
        log::info!("status: {}", serde_json::to_string(&status).unwrap_or_default());
    }
}
