//! Reading the configuration again, for SIGHUP and for `pointsman reload`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use crossbeam_channel::Sender;

use crate::agent::{Clients, Event};
use crate::api::{Answer, Failure, FindingKind, Reply, Request};
use crate::bounds::lock;
use crate::config::Config;
use crate::credentials::Env;
use crate::engine::Requester;
use crate::openstack::Meter;

const NEEDS_RESTART: &str = "state_dir, socket, operator_group, [metrics] and [gate] change only \
    at a restart; restart the agent to apply them";

const GATE_KEEPS_TRUST: &str = "the gate still checks Ironic's certificate by the old settings; \
    restart the agent to apply the new ones there";

/// Where a reload gets its settings.
pub struct Source {
    pub path: PathBuf,
    pub env: Env,
    pub running: Config,
}

impl Source {
    fn load(&self, meter: &Arc<Meter>) -> Result<Box<(Config, Clients)>, String> {
        let mut config = Config::load(&self.path, &self.env).map_err(|error| error.to_string())?;

        let fixed = |config: &Config| {
            (config.paths.clone(), config.operator_group, config.metrics, config.gate.clone())
        };
        let ironic = |config: &Config| config.nodes.as_ref().map(|(_, cloud)| cloud.place());
        if self.running.gate.is_some()
            && config.nodes.is_some()
            && ironic(&config) != ironic(&self.running)
        {
            return Err("[nodes] names another Ironic than the gate passes requests to; restart the agent to change both".into());
        }
        if fixed(&config) != fixed(&self.running) {
            config.warnings.push(NEEDS_RESTART.into());
        }
        let trust = |config: &Config| Some(config.nodes.as_ref()?.1.tls.trust.clone());
        if self.running.gate.is_some() && trust(&config) != trust(&self.running) {
            config.warnings.push(GATE_KEEPS_TRUST.into());
        }
        // The pinned ssh host keys stay with the state, until a restart moves that.
        config.paths.clone_from(&self.running.paths);
        let clients =
            Clients::connect(&config, Arc::clone(meter)).map_err(|error| error.to_string())?;
        Ok(Box::new((config, clients)))
    }
}

pub struct Reloader {
    /// Locked for the length of a reload, so that each caller hears the outcome of its own.
    source: Option<Mutex<Source>>,
    inbox: Sender<Event>,
    meter: Arc<Meter>,
}

impl Reloader {
    pub fn new(mut source: Option<Source>, inbox: Sender<Event>, meter: Arc<Meter>) -> Self {
        // A reload compares only the settings that need a restart, so the large section is freed.
        if let Some(source) = &mut source {
            source.running.routers = None;
        }
        Self { source: source.map(Mutex::new), inbox, meter }
    }

    /// Reads the files on the calling thread, and waits until the agent has taken or refused them.
    pub fn reload(&self, user: String, reason: Option<String>) -> Answer {
        let Some(source) = &self.source else {
            return Err(Failure::Failed("this agent has no configuration file to reload".into()));
        };
        let source = lock(source);
        let loaded = source.load(&self.meter);
        let warnings = loaded.as_ref().map(|loaded| loaded.0.warnings.clone()).unwrap_or_default();
        for warning in &warnings {
            log::warn!("{warning}");
        }
        let stopping = || Failure::Unreachable("the agent is stopping; start it again".into());
        // Events are handled in order, so this status has the outcome of this reload.
        let (mut requester, answer) = Requester::new(user);
        requester.reason = reason;
        for event in [Event::Reload(loaded), Event::Request(Request::Reload, requester)] {
            self.inbox.send(event).map_err(|_| stopping())?;
        }
        let Ok(Ok(Reply::Status(status))) = answer.recv() else { return Err(stopping()) };
        match status.attention.iter().find(|finding| finding.kind == FindingKind::Reload) {
            Some(refusal) => Err(Failure::Config(format!(
                "not reloaded, and the old settings stay: {}",
                refusal.message
            ))),
            None => Ok(Reply::Reloaded(warnings)),
        }
    }
}
