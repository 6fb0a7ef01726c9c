//! A command with no daemon: the same agent runs on a thread of the command, and ends with it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use super::ask;
use super::login::{self, Login};
use super::node::TICK;
use super::output::Output;
use crate::agent::{Clients, Event};
use crate::api::{Failure, Request};
use crate::config::{Config, Paths};
use crate::control::{Client, Origin};
use crate::daemon::Daemon;
use crate::limits;
use crate::text::some_of;

/// What a command needs of an agent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The command starts work, so it needs its own agent: another command's could exit first.
    Work,
    /// The command needs an agent that has read the fleet.
    Status,
    Answer,
}

pub fn run(
    Login { config, env, .. }: Login,
    need: Need,
    origin: Origin,
    out: &Output,
    command: impl FnOnce(&Client) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut config = config.for_command(&env);
    for warning in &config.warnings {
        out.aside(format_args!("warning: {warning}"));
    }
    let ironic = Clients::connect(&config, Arc::default())?.ironic;
    let address = login::address(
        &*ironic.ok_or(Failure::Config("the configuration has no [nodes] section".into()))?,
    )?;
    out.aside(format_args!("cloud: {address}"));
    let state_dir = login::state_folder(&address, &env)?;
    let unusable = |error| Failure::Failed(format!("{}: {error}", state_dir.display()));
    std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
        .create(&state_dir)
        .map_err(unusable)?;
    // A socket's path may have only 107 bytes, so the folder is reached through its descriptor.
    let folder = File::open(&state_dir).map_err(unusable)?;
    let socket = format!("/proc/self/fd/{}/control.sock", folder.as_raw_fd()).into();
    let client = Client { socket, origin, is_in_command: false };
    match ask!(client, Request::Status, Status) {
        Ok(holder) if need == Need::Work => Err(Failure::Busy(format!(
            "process {} has been working on this cloud since {}, so nothing was done; wait for it. `status`, `batch show` and `batch pause` work meanwhile",
            holder.pid, holder.started
        ))),
        Ok(_) => command(&client),
        Err(_) => {
            config.paths = Paths { state_dir, socket: client.socket.clone() };
            serve(&config, &Client { is_in_command: true, ..client }, need, out, command)
        }
    }
}

fn serve(
    config: &Config,
    client: &Client,
    need: Need,
    out: &Output,
    command: impl FnOnce(&Client) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let daemon = Daemon::start(config, false)?;
    let inbox = daemon.inbox();
    let agent = thread::Builder::new().name("agent".into()).spawn(move || daemon.run(false));
    let agent =
        agent.map_err(|error| Failure::Failed(format!("cannot start the agent: {error}")))?;
    let fleet = Request::fleet();
    let ended = if need == Need::Status { client.ask(&fleet).map(drop) } else { Ok(()) }
        .and_then(|()| command(client));
    let began = Instant::now();
    while let Ok(Some(nodes)) = ask!(client, Request::Status, Status).map(|status| status.nodes) {
        if nodes.is_handing_back
            && !matches!(ended, Err(Failure::Interrupted(_)))
            && began.elapsed() < limits::HAND_BACK_WAIT
        {
            thread::sleep(TICK);
            continue;
        }
        if !nodes.drained.is_empty() {
            out.aside(format_args!(
                "still drained: {}",
                some_of(&nodes.drained, nodes.drained.len(), 20)
            ));
        }
        break;
    }
    // The send fails only once the agent has stopped.
    let _ = inbox.send(Event::Stop);
    let stopped = agent
        .join()
        .unwrap_or(Err(Failure::Failed("the agent has crashed; run the command again".into())));
    ended.and(stopped)
}
