//! The command line.

mod agent;
mod apply;
mod batch;
mod check;
mod demo;
mod direct;
mod hook;
mod in_command;
mod login;
#[cfg(feature = "manual")]
mod manual;
pub mod node;
mod output;
mod report;
mod router;
mod simulate;
mod triage;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use log::LevelFilter;

use crate::api::{Failure, NodeRequest, Request};
use crate::config::{self, Config, Paths};
use crate::control::{Client, Origin};
use crate::credentials::Env;
use crate::daemon::{Daemon, Source, logging, signals};
use crate::limits::MESSAGE_CHARS;
use crate::model::diagnosis::Tool;
use check::Receivers;
use direct::{Backend, Direct, Examine};
use in_command::Need;
use login::Login;
use output::Output;

/// Keeps OpenStack bare-metal nodes and router VMs from getting stuck
#[derive(Parser)]
#[command(name = "pointsman", version, after_help = EXIT_CODES, disable_help_subcommand = true)]
struct Cli {
    /// The configuration [default: /etc/pointsman/pointsman.toml]
    #[arg(long, global = true, env = "POINTSMAN_CONFIG", value_name = "FILE", help_heading = GLOBAL, hide_env_values = true)]
    config: Option<PathBuf>,
    /// The agent's socket, in place of the configuration's
    #[arg(long, global = true, env = "POINTSMAN_SOCKET", value_name = "PATH", help_heading = GLOBAL, hide_env_values = true)]
    socket: Option<PathBuf>,
    /// Work on this cloud of clouds.yaml with no daemon. A command that changes something then waits for its work
    #[arg(long, global = true, value_name = "NAME", help_heading = GLOBAL)]
    os_cloud: Option<String>,
    /// The same, with the login of OS_* variables or of the configuration
    #[arg(long, global = true, help_heading = GLOBAL)]
    direct: bool,
    /// Report as JSON
    #[arg(long, global = true, help_heading = GLOBAL)]
    json: bool,
    /// Why you are making this change; it is kept in the history
    #[arg(long, global = true, value_name = "TEXT", help_heading = GLOBAL, value_parser = parse_reason)]
    reason: Option<String>,
    #[command(subcommand)]
    command: Command,
    /// The number after `--wait` that was taken for a time limit.
    #[arg(skip)]
    wait_number: Option<String>,
}

const GLOBAL: &str = "Global options";
const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong usage, 69 agent or cloud unreachable, \
    75 busy and rolled back, 78 bad configuration, 130 interrupted.";

#[derive(Subcommand)]
enum Command {
    /// Group all that is wrong by its cause, with the next safe command. It only reads, and needs no agent
    Triage(triage::Args),
    /// Bring groups of nodes to the image and firmware that a file names; overwrites the root disks of those that are behind
    Apply(apply::Args),

    /// Run the agent in the foreground
    Run {
        /// Change nothing and store nothing; `status` lists what going live would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Show both incidents, and how the agent handles them, on a built-in simulated cloud
    Demo,
    /// Try the configuration, credentials and endpoints, and change nothing
    Check {
        /// Also send a test message to each [[notify]] receiver
        #[arg(long)]
        notify: bool,
    },
    #[command(flatten)]
    Agent(agent::Command),
    /// Show bare-metal nodes, and change their state
    #[command(subcommand)]
    Node(node::Command),
    /// Run one hook for one node, as the agent would in a rollout. It really runs
    Hook(hook::Args),
    /// Follow, pause, resume, undo and retry the work of earlier node commands
    #[command(subcommand)]
    Batch(batch::Command),
    /// Show router VMs, and control their repair
    #[command(subcommand)]
    Router(router::Command),
    #[command(hide = true)]
    Simulate(simulate::Args),
}

/// Runs the `pointsman` command with the process's arguments.
pub fn main() -> ExitCode {
    #[cfg(feature = "manual")]
    if let Some(folder) = std::env::var_os("POINTSMAN_WRITE_MANUAL") {
        return manual::write(Path::new(&folder));
    }
    // Disables core dumps, which would contain passwords. Lowering a limit cannot fail.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
    let cli = parse_arguments();
    let out = Output::new(cli.json);
    match cli.run(&out).and(out.finish()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            out.fail(&failure);
            failure.exit_code().into()
        }
    }
}

/// Lets `--wait 600` be a time limit, as it is for the `baremetal` command, while `--wait NODE` names a node.
fn parse_arguments() -> Cli {
    let words: Vec<OsString> = std::env::args_os().collect();
    let is_number = |word: &OsString| word.to_str().is_some_and(|word| word.parse::<u32>().is_ok());
    let mut options = words.windows(2).take_while(|pair| pair[0] != "--");
    if let Some(at) = options.position(|pair| pair[0] == "--wait" && is_number(&pair[1])) {
        let mut joined = words.clone();
        let number = joined.remove(at + 1).to_string_lossy().into_owned();
        joined[at] = format!("--wait={number}").into();
        // If this does not parse, the number is an argument: a batch, or the name of a router.
        if let Ok(cli) = Cli::try_parse_from(joined) {
            return Cli { wait_number: Some(number), ..cli };
        }
    }
    Cli::parse_from(words)
}

/// Refuses a reason that the history would not keep whole.
fn parse_reason(text: &str) -> Result<String, String> {
    match text.trim().chars().count() {
        0 => Err("it is empty; say why, or leave the option out".into()),
        1..=MESSAGE_CHARS => Ok(text.trim().into()),
        _ => Err(format!("it is longer than {MESSAGE_CHARS} characters; shorten it")),
    }
}

fn environment() -> Result<Env, Failure> {
    as_text(std::env::vars_os())
}

/// Leaves out the variables that are not UTF-8, unless one is part of a login: without its project or
/// its cloud, that login would go elsewhere.
fn as_text(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Env, Failure> {
    let mut env = Env::new();
    for (name, value) in variables {
        let Ok(name) = name.into_string() else { continue };
        if let Ok(value) = value.into_string() {
            env.insert(name, value);
        } else if name.starts_with("OS_") {
            return Err(Failure::Config(format!(
                "{name} is not UTF-8 text; save the file that sets it as UTF-8"
            )));
        }
    }
    Ok(env)
}

impl Cli {
    fn run(&self, out: &Output) -> Result<(), Failure> {
        logging::start(if matches!(self.command, Command::Run { .. }) {
            LevelFilter::Info
        } else {
            LevelFilter::Off
        });
        let is_direct = self.direct || self.os_cloud.is_some();
        let direct = |login, examine| {
            let direct = Direct::new(login, examine)?;
            for note in &direct.notes {
                out.aside(format_args!("warning: {note}"));
            }
            Ok::<_, Failure>(direct)
        };
        let backend = || {
            direct(self.login()?, Examine::OnRequest)
                .map(|direct| Backend::Direct(Box::new(direct)))
        };
        match &self.command {
            Command::Triage(args) => {
                let mut login = self.login()?;
                if let Some((settings, _)) = &mut login.config.nodes {
                    let settings = Arc::make_mut(settings);
                    settings.expect_cleaning = args.expect_cleaning.or(settings.expect_cleaning);
                }
                let running = (login.tool == Tool::Pointsman).then(|| {
                    self.client().and_then(|client| ask!(client, Request::Status, Status))
                });
                triage::run(
                    args,
                    &direct(login, Examine::AllUnwell)?,
                    running.and_then(Result::ok),
                    out,
                )
            }
            Command::Node(node::Command::Read(command)) if is_direct => {
                command.run(&backend()?, out)
            }
            Command::Agent(agent::Command::Explain { name }) if is_direct => {
                let direct = direct(self.login()?, Examine::OnRequest)?;
                if let Some(router) = direct.explain_router(name)? {
                    out.report(&router, |router| report::explanation(out, router));
                    return Ok(());
                }
                let backend = Backend::Direct(Box::new(direct));
                node::read::Command::Explain { node: name.clone() }.run(&backend, out)
            }
            Command::Apply(args)
                if args.check
                    && (is_direct
                        || matches!(
                            self.client()?.ask(&Request::Status),
                            Err(Failure::Unreachable(_))
                        )) =>
            {
                apply::run(args, &backend()?, out)
            }
            _ if is_direct => {
                in_command::run(self.login()?, self.need()?, self.origin(), out, |client| {
                    self.run_with(client, out)
                })
            }
            Command::Run { dry_run } => self.serve(*dry_run),
            Command::Demo => demo::run(out),
            Command::Check { notify } => {
                let receivers = if *notify { Receivers::Test } else { Receivers::List };
                check::run(self.config_path(), &environment()?, receivers, out)
            }
            Command::Simulate(args) => {
                simulate::run(args).map_err(|error| Failure::Failed(error.to_string()))
            }
            _ => self.run_with(&self.client()?, out),
        }
    }

    /// Runs a command that needs an agent.
    fn run_with(&self, client: &Client, out: &Output) -> Result<(), Failure> {
        match &self.command {
            Command::Agent(command) => command.run(client, || self.paths(), out),
            Command::Apply(args) => apply::run(args, &Backend::Agent(client.clone()), out),
            Command::Node(command) => {
                self.check_is_no_node(client).and_then(|()| command.run(client, out))
            }
            Command::Hook(args) => hook::run(args, client, out),
            Command::Batch(command) => command.run(client, out),
            Command::Router(command) => command.run(client, out),
            Command::Triage(_)
            | Command::Run { .. }
            | Command::Demo
            | Command::Check { .. }
            | Command::Simulate(_) => Ok(()),
        }
    }

    /// What the command needs of an agent that runs inside it.
    fn need(&self) -> Result<Need, Failure> {
        Ok(match &self.command {
            Command::Apply(args) if !args.options.dry_run => Need::Work,
            Command::Node(command) if command.starts_work() => Need::Work,
            Command::Batch(command) if command.starts_work() => Need::Work,
            Command::Agent(agent::Command::Status { .. }) | Command::Node(_) => Need::Status,
            Command::Apply(_) | Command::Batch(_) | Command::Hook(_) => Need::Answer,
            Command::Agent(agent::Command::History { .. } | agent::Command::Resume) => Need::Answer,
            _ => {
                return Err(Failure::Usage(
                    "--os-cloud and --direct work with the commands for nodes and batches, and with apply, triage, explain, status and history; this one needs the agent".into(),
                ));
            }
        })
    }

    fn login(&self) -> Result<Login, Failure> {
        Login::find(self.os_cloud.as_deref(), self.config.as_deref(), environment()?)
    }

    fn origin(&self) -> Origin {
        Origin { reason: self.reason.clone(), sudo_user: std::env::var("SUDO_USER").ok() }
    }

    /// `--wait 101` is ambiguous where a node is called 101.
    fn check_is_no_node(&self, client: &Client) -> Result<(), Failure> {
        let Some(number) = &self.wait_number else { return Ok(()) };
        match client.ask(&Request::Node(NodeRequest::Show { name: number.clone() })) {
            Ok(_) => Err(Failure::Usage(format!(
                "{number} is a node, and may also be the time limit of --wait; put --wait after the nodes, or write --wait={number}"
            ))),
            Err(unknown @ (Failure::Unreachable(_) | Failure::Busy(_))) => Err(unknown),
            Err(_) => Ok(()),
        }
    }

    fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(config::DEFAULT_PATH))
    }

    fn paths(&self) -> Result<Paths, Failure> {
        match &self.config {
            Some(path) => Ok(Paths::load(path)?),
            None => Ok(Paths::load_or_default(self.config_path())?),
        }
    }

    fn client(&self) -> Result<Client, Failure> {
        let socket = match &self.socket {
            Some(socket) => socket.clone(),
            None => self.paths()?.socket,
        };
        Ok(Client { socket, origin: self.origin(), is_in_command: false })
    }

    fn serve(&self, dry_run: bool) -> Result<(), Failure> {
        let no_signals = |error| Failure::Failed(format!("cannot listen for signals: {error}"));
        let caught = signals::catch().map_err(no_signals)?;
        let path = self.config_path().to_owned();
        let env = environment()?;
        let running = Config::load(&path, &env)?;
        for warning in &running.warnings {
            log::warn!("{warning}");
        }
        let mut config = running.clone();
        config.paths.socket = self.socket.clone().unwrap_or(config.paths.socket);
        let daemon =
            Daemon::start_with_source(&config, dry_run, Some(Source { path, env, running }))?;
        let mode = if dry_run { " as a dry run" } else { "" };
        log::info!(
            "pointsman {} is listening on {}{mode}",
            env!("CARGO_PKG_VERSION"),
            config.paths.socket.display()
        );
        drop(config);
        signals::forward(caught, &daemon).map_err(no_signals)?;
        daemon.run(true).inspect(|()| log::info!("stopped"))
    }
}

/// Asks the agent, and expects the given kind of reply.
macro_rules! ask {
    ($client:expr, $request:expr, $reply:ident) => {
        $client.ask(&$request).and_then(|reply| match reply {
            $crate::api::Reply::$reply(content) => Ok(content),
            _ => Err($crate::api::Failure::Failed(
                "the agent sent an unexpected answer; after an upgrade, restart the agent".into(),
            )),
        })
    };
}
use ask;

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn no_part_of_a_login_is_dropped_for_its_encoding() {
        let latin1 = |name: &str| as_text([(name.into(), OsString::from_vec(b"caf\xe9".into()))]);
        assert_eq!(latin1("PWD"), Ok(Env::new()));
        assert_eq!(latin1("OS_PROJECT_NAME").unwrap_err().exit_code(), 78);
    }
}
