//! A simulated OpenStack: Ironic, Keystone, Nova and Neutron, with their faults.
//!
//! [`Sim`] does no I/O and reads no clock, so the same seed, requests and times give the same
//! answers. It takes faults as the lab in `tests/lab` does, and `tests/suite/contract.rs` holds the
//! two to the same behaviour.

mod access;
mod agenda;
mod call;
mod compute;
mod conductor;
mod host;
mod ironic;
mod keystone;
mod lab;
mod neutron;
mod nova;
mod ramdisk;
mod serve;
#[cfg(test)]
mod tests;
#[cfg(test)]
pub mod walk;

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

pub use compute::{Guest, Router};
pub use ramdisk::{MachineFault, RamdiskTimes};
pub use serve::{serve, serve_watched};
#[cfg(test)]
pub use {compute::Server, compute::Work, conductor::Node};

use crate::http::{Request, Response};
use crate::time::Time;
use call::{Call, Ids, Reply};

/// Changing requests that the log remembers.
const LOG_ENTRIES: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The source of every id.
    pub seed: u64,
    /// The newest microversion of Ironic, 1.N, which stands for its release.
    pub api: u32,
    /// At least one. Seeded nodes go to each in turn, and the controls act on the first.
    pub conductors: usize,
    /// Ironic's `workers_pool_size`.
    pub workers: usize,
    /// The largest page of nodes or servers.
    pub max_limit: usize,
    /// How long a deploy or a tear-down holds a worker. With `ramdisk`, a deploy does so at its end.
    pub deploy_time: Duration,
    /// How long anything else takes: cleaning, a power change, an attach, a boot.
    pub step_time: Duration,
    /// How long a node may wait for its ramdisk.
    pub callback_timeout: Duration,
    /// How long Nova waits for a compute host that is down.
    pub rpc_timeout: Duration,
    pub token_lifetime: Duration,
    /// `user:password`, to make Ironic ask for HTTP basic authentication.
    pub http_basic: Option<String>,
    /// Answer "still in use" with 400, as Nova once did, and not 409.
    pub in_use_is_400: bool,
    /// Put Ironic behind Keystone, with the default policies. `admin` may ask for system scope.
    /// `ironic` is the usual service login, in the project `service`. `tenant-admin` and
    /// `tenant-member` are in the project `tenant`.
    pub ironic_keystone: bool,
    /// Ironic's `rbac_service_role_elevated_access`: the service login sees every node.
    pub elevated_service: bool,
    /// Deploy and clean in parts, as with a real ramdisk: a worker, waits with heartbeats, and a
    /// worker again. Without it, each holds one worker from start to end.
    pub ramdisk: Option<RamdiskTimes>,
    /// How long a killed conductor is still listed as alive.
    pub heartbeat_timeout: Duration,
    /// Refuse a deploy while this many nodes are in `deploying` or `wait call-back`.
    pub max_concurrent_deploy: Option<usize>,
    /// Refuse a manual cleaning or a tear-down while this many nodes are in `deleting`, `cleaning`
    /// or `clean wait`.
    pub max_concurrent_clean: Option<usize>,
    /// Power sync erases `last_error` after this long, unless the node is in maintenance.
    pub power_sync_interval: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            seed: 0,
            api: 115,
            conductors: 1,
            workers: 300,
            max_limit: 1000,
            deploy_time: Duration::from_millis(200),
            step_time: Duration::from_millis(20),
            callback_timeout: Duration::from_secs(1800),
            rpc_timeout: Duration::from_secs(60),
            token_lifetime: Duration::from_secs(3600),
            http_basic: None,
            in_use_is_400: false,
            ironic_keystone: false,
            elevated_service: false,
            ramdisk: None,
            heartbeat_timeout: Duration::from_secs(60),
            max_concurrent_deploy: None,
            max_concurrent_clean: None,
            power_sync_interval: None,
        }
    }
}

pub struct Answer {
    pub response: Response,
    /// How long the real service would have kept the caller waiting.
    pub delay: Duration,
}

/// A request that asked for a change, whether or not it was granted.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    pub time: Time,
    pub method: String,
    pub path: String,
    /// The provision or power target, the server action, or the port to attach; otherwise empty.
    pub detail: String,
    pub status: u16,
}

pub struct Sim {
    ids: Ids,
    keystone: keystone::Keystone,
    pub conductor: conductor::Conductor,
    pub compute: compute::Compute,
    log: VecDeque<Change>,
    /// How many requests Ironic has had, reads included.
    pub(crate) ironic_requests: u64,
    pub settings: Settings,
    now: Time,
}

impl Sim {
    pub fn new(settings: Settings) -> Self {
        let mut ids = Ids::new(settings.seed);
        Self {
            keystone: keystone::Keystone::new(&settings, ids.fork()),
            conductor: conductor::Conductor::new(&settings, ids.fork()),
            compute: compute::Compute::new(&settings, ids.fork()),
            log: VecDeque::new(),
            ironic_requests: 0,
            now: Time::default(),
            settings,
            ids,
        }
    }

    /// Does whatever has fallen due. Time never runs backwards here; returns where it stands.
    pub fn advance(&mut self, now: Time) -> Time {
        self.now = self.now.max(now);
        self.conductor.advance(self.now);
        self.compute.advance(self.now);
        self.now
    }

    /// Answers a request under `/baremetal`, `/identity`, `/compute`, `/network` or `/lab`.
    pub fn handle(&mut self, request: &Request, now: Time) -> Answer {
        let call = Call::new(request, self.advance(now), format!("req-{}", self.ids.uuid()));
        let path: Vec<&str> = call.path.iter().map(String::as_str).collect();
        let caller = self.keystone.caller(&call);
        let outcome = match path[..] {
            ["baremetal", ref path @ ..] => {
                self.ironic_requests += 1;
                ironic::handle(&mut self.conductor, &self.settings, &call, caller, path)
            }
            ["identity", ref path @ ..] => self.keystone.handle(&call, path),
            ["compute", ref path @ ..] => {
                nova::handle(&mut self.compute, &self.settings, &call, caller, path)
            }
            ["network", ref path @ ..] => self.compute.neutron.handle(&call, caller, path),
            ["lab", ref path @ ..] => lab::handle(self, &call, path),
            _ => Err(Reply::empty(404)),
        };
        let reply = outcome.unwrap_or_else(|refusal| refusal);
        if !request.method().is_safe() && !matches!(path.first(), Some(&("identity" | "lab"))) {
            self.record(&call, reply.status);
        }
        reply.into_answer(&call)
    }

    fn record(&mut self, call: &Call, status: u16) {
        let body = &call.body;
        let action = body.as_object().filter(|_| call.path.last().is_some_and(|p| p == "action"));
        let detail = (body["target"].as_str())
            .or(body["interfaceAttachment"]["port_id"].as_str())
            .or(action.and_then(|action| action.keys().next()).map(String::as_str));
        if self.log.len() == LOG_ENTRIES {
            self.log.pop_front();
        }
        self.log.push_back(Change {
            time: call.now,
            method: call.method.into(),
            path: format!("/{}", call.path.join("/")),
            detail: detail.unwrap_or_default().into(),
            status,
        });
    }

    /// The latest changing requests, oldest first. Logins are left out.
    pub fn log(&self) -> &VecDeque<Change> {
        &self.log
    }

    /// Adds available nodes, `node-0000` and so on, and returns their names.
    pub fn seed_nodes(&mut self, count: usize) -> Vec<String> {
        self.conductor.seed(count)
    }

    /// Boots routers for `user`, each with a management port and two ports that are not attached.
    /// The users are `routers`, `other` and `admin`, and each one's password is `NAME-password`.
    pub fn seed_routers(&mut self, user: &str, count: usize, now: Time) -> Option<Vec<Router>> {
        let (user, now) = (keystone::User::named(user)?, self.advance(now));
        (0..count).map(|_| self.compute.seed(user, now)).collect()
    }

    /// What a server's guest saw when time last advanced.
    pub fn guest(&self, server: &str) -> Option<&Guest> {
        self.compute.servers.get(server)?.guest.as_ref()
    }

    /// The servers whose guests have changed or gone since the last call.
    pub fn take_changed_guests(&mut self) -> impl Iterator<Item = String> + use<> {
        std::mem::take(&mut self.compute.changed_guests).into_iter()
    }

    /// Ends the conductor's work and leaves its locks. The API goes on answering.
    pub fn kill_conductor(&mut self, now: Time) {
        let now = self.advance(now);
        self.conductor.kill(0, now);
    }

    /// Starts a killed conductor.
    pub fn start_conductor(&mut self, now: Time) {
        let now = self.advance(now);
        self.conductor.start(0, now);
    }

    /// Whether the conductor's pool is full for good.
    pub fn jammed(&self) -> bool {
        self.conductor.hosts[0].is_jammed()
    }

    /// Fills the conductor's pool for good, as another client's burst would. A restart empties it.
    pub fn jam_conductor(&mut self, now: Time) {
        self.advance(now);
        self.conductor.hosts[0].jam();
    }

    /// Gives a node's machine a fault, which shows with [`Settings::ramdisk`]. `None` if there is
    /// no such node.
    pub fn set_machine_fault(&mut self, node: &str, fault: MachineFault, now: Time) -> Option<()> {
        self.advance(now);
        let number = *self.conductor.numbers.get(node)?;
        self.conductor.edit(number, |node| node.machine_fault = fault);
        Some(())
    }

    pub fn stop_compute(&mut self, now: Time) {
        let now = self.advance(now);
        self.compute.down_since.get_or_insert(now);
    }

    pub fn start_compute(&mut self, now: Time) {
        let now = self.advance(now);
        self.compute.start(now);
    }

    pub fn revoke_tokens(&mut self) {
        self.keystone.revoke_tokens();
    }
}
