//! `pointsman node`. Verbs and flags have the names that the `baremetal` command gives them.

pub mod follow;
pub mod input;
pub mod list;
pub mod options;
pub mod parse;
pub mod read;
pub mod select;
pub mod submit;

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};

use super::direct::Backend;
use super::output::Output;
use super::{ask, report};
use crate::api::{Failure, NodeRequest, NodeResult, Request, Target, Work};
use crate::control::Client;
use crate::nodes::rules::order::{Order, Payload, Recovery};
use crate::nodes::rules::{State, Verb};
use crate::secret::Secret;
use options::BatchOptions;
use select::Selection;

/// How often a command that waits asks the agent.
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Read(read::Command),
    /// Deploy available nodes; overwrites their root disks
    Deploy(Deploy),
    /// Tear nodes down; wipes their disks where automated cleaning is on
    Undeploy(Common),
    /// Deploy active nodes again; overwrites their root disks
    Rebuild(Deploy),
    /// Make nodes manageable
    Manage(Common),
    /// Make manageable nodes available; wipes their disks where automated cleaning is on
    Provide(Common),
    /// Run clean steps on manageable nodes; may wipe their disks
    Clean {
        /// The steps: JSON, a JSON or YAML file, or - for standard input
        #[arg(
            long,
            value_name = "STEPS",
            required_unless_present = "runbook",
            conflicts_with = "runbook"
        )]
        clean_steps: Option<String>,
        #[command(flatten)]
        rest: Steps,
    },
    /// Inspect the hardware of manageable nodes
    Inspect(Common),
    /// Make manageable nodes active without deploying them
    Adopt(Common),
    /// Boot active nodes into the rescue system
    Rescue {
        /// The password for the rescue system
        #[arg(
            long,
            env = "POINTSMAN_RESCUE_PASSWORD",
            hide_env_values = true,
            value_name = "PASSWORD"
        )]
        rescue_password: String,
        #[command(flatten)]
        common: Common,
    },
    /// Boot rescued nodes into their own system
    Unrescue(Common),
    /// Run service steps on active nodes
    Service {
        /// The steps: JSON, a JSON or YAML file, or - for standard input
        #[arg(
            long,
            value_name = "STEPS",
            required_unless_present = "runbook",
            conflicts_with = "runbook"
        )]
        service_steps: Option<String>,
        #[command(flatten)]
        rest: Steps,
    },
    /// Continue nodes that wait at a hold step
    Unhold(Common),
    /// Abort an operation that is waiting; works with a full queue and during a pause
    Abort(Common),
    /// Remove the records of nodes from Ironic
    Delete(Common),
    /// Switch nodes on or off
    #[command(subcommand)]
    Power(Power),
    /// Reboot nodes
    Reboot(SoftPower),
    /// Take failed nodes along the safe path back; without --to, it destroys nothing
    Recover {
        /// Go on to this state, even by steps that destroy data
        #[arg(long, value_name = "STATE", value_parser = goal_parser())]
        to: Option<State>,
        /// The cause has been mended, so repeat what failed
        #[arg(long)]
        mended: bool,
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        options: BatchOptions,
    },
    /// Say that a person is looking after nodes, or no longer is
    #[command(subcommand)]
    Maintenance(Maintenance),
    /// Cancel jobs that are queued and not yet sent
    Cancel(Selection),
    /// Clear the watchdog's counters
    Reset {
        #[command(flatten)]
        selection: Selection,
        /// Clear the count of the conductor's restarts, and the finding that it is jammed
        #[arg(long, conflicts_with = "Selection")]
        conductor: bool,
    },
}

fn goal_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(["active", "available", "manageable"]).map(State::from)
}

#[derive(Subcommand)]
pub enum Maintenance {
    /// Put nodes in maintenance, with --reason. They then fail no check
    Set {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        options: BatchOptions,
    },
    /// End the maintenance of nodes
    Unset {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        options: BatchOptions,
    },
}

#[derive(Subcommand)]
pub enum Power {
    /// Switch nodes on
    On(HardPower),
    /// Switch nodes off
    Off(SoftPower),
}

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    selection: Selection,
    /// Act even on nodes that an instance or an allocation has claimed
    #[arg(long)]
    override_owner: bool,
    #[command(flatten)]
    options: BatchOptions,
}

#[derive(Args)]
pub struct Deploy {
    #[command(flatten)]
    images: Images,
    /// Extra deploy steps: JSON, a JSON or YAML file, or - for standard input
    #[arg(long, value_name = "STEPS")]
    deploy_steps: Option<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Images {
    /// The image for all nodes: a URL, or the id of a Glance image
    #[arg(long, value_name = "URL", conflicts_with = "manifest")]
    image: Option<String>,
    /// Its SHA-256, SHA-512 or MD5 in hex, or the URL of a file that has it
    #[arg(long, value_name = "SUM", requires = "image")]
    checksum: Option<String>,
    /// JSON, a URL, a folder, or a file of JSON, YAML or a gzipped image in base64. In its parts, {name} and {uuid} are filled in
    #[arg(long, value_name = "DRIVE")]
    config_drive: Option<String>,
    /// A JSON or YAML file that gives each node its instance_info and config_drive
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

/// The arguments that the agent does not keep.
#[derive(Args)]
pub struct Secrets {
    #[command(flatten)]
    images: Images,
    /// The password for the rescue system
    #[arg(
        long,
        env = "POINTSMAN_RESCUE_PASSWORD",
        hide_env_values = true,
        value_name = "PASSWORD"
    )]
    rescue_password: Option<String>,
    /// Steps that have arguments: JSON, a JSON or YAML file, or - for standard input
    #[arg(long, visible_aliases = ["clean-steps", "deploy-steps", "service-steps"])]
    steps: Option<String>,
}

#[derive(Args)]
pub struct Steps {
    /// A runbook's name or id, in place of steps
    #[arg(long)]
    runbook: Option<String>,
    /// Run the steps without booting the ramdisk; a runbook has a setting of its own for that
    #[arg(long, conflicts_with = "runbook")]
    disable_ramdisk: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct HardPower {
    /// How long Ironic waits for the power state
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    power_timeout: Option<u32>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct SoftPower {
    /// Ask the operating system to shut down
    #[arg(long)]
    soft: bool,
    #[command(flatten)]
    power: HardPower,
}

/// The payload for all nodes, and the manifest's nodes with their own payloads.
type Payloads = (Payload, Option<Vec<Target>>);

impl Images {
    fn load(&self) -> Result<Payloads, Failure> {
        let mut config_drive = self.config_drive.as_deref().map(input::config_drive).transpose()?;
        let mut manifest = self.manifest.as_deref().map(input::manifest).transpose()?;
        if let (None, Some(targets)) = (&config_drive, &mut manifest) {
            config_drive = input::take_common_drive(targets);
        }
        let instance_info = self
            .image
            .as_deref()
            .map(|image| input::image(image, self.checksum.as_deref()))
            .transpose()?;
        Ok((Payload { instance_info, config_drive, ..Payload::default() }, manifest))
    }
}

impl Secrets {
    pub fn load(&self, verb: Verb) -> Result<Payloads, Failure> {
        let (payload, manifest) = self.images.load()?;
        if !matches!(verb, Verb::Deploy | Verb::Rebuild)
            && (manifest.is_some() || !payload.is_empty())
        {
            return Err(Failure::Usage(format!(
                "{verb} takes no image, config drive or manifest; leave them out"
            )));
        }
        let rescue_password = match verb {
            Verb::Rescue => self.rescue_password.clone().map(Secret::new),
            _ => None,
        };
        let steps = self.steps.as_deref().map(|steps| input::steps(steps, verb)).transpose()?;
        Ok((Payload { rescue_password, steps, ..payload }, manifest))
    }
}

impl Command {
    pub fn run(&self, client: &Client, out: &Output) -> Result<(), Failure> {
        let run_batch = |mut order: Order,
                         selection: &Selection,
                         options: &BatchOptions,
                         (mut payload, manifest): Payloads| {
            let has_arguments = |step: &serde_json::Value| {
                step["args"].as_object().is_some_and(|args| !args.is_empty())
            };
            payload.steps = order.steps.take_if(|steps| steps.expose().iter().any(has_arguments));
            let (targets, is_indirect) = selection.targets(manifest, client, out)?;
            let (verb, work) = (order.verb, Work::New(order));
            submit::Run {
                client,
                out,
                options: &options.run,
                limits: &options.limits,
                verb,
                work,
                payload,
            }
            .start(targets, is_indirect)
        };
        let submit = |order: Order, common: &Common, payloads| {
            let order = Order { override_owner: common.override_owner, ..order };
            run_batch(order, &common.selection, &common.options, payloads)
        };
        let plain = |verb, common| submit(Order::plain(verb), common, Payloads::default());
        let with_steps = |verb, steps: &Option<String>| {
            let steps = steps.as_deref().map(|steps| input::steps(steps, verb)).transpose()?;
            Ok::<_, Failure>(Order { steps, ..Order::plain(verb) })
        };
        let deploy = |verb, args: &Deploy| {
            submit(with_steps(verb, &args.deploy_steps)?, &args.common, args.images.load()?)
        };
        let run_steps = |verb, steps, Steps { runbook, disable_ramdisk, common }: &Steps| {
            submit(
                Order {
                    runbook: runbook.clone(),
                    disable_ramdisk: *disable_ramdisk,
                    ..with_steps(verb, steps)?
                },
                common,
                Payloads::default(),
            )
        };
        let power = |verb, soft, args: &HardPower| {
            submit(
                Order { soft, power_timeout: args.power_timeout, ..Order::plain(verb) },
                &args.common,
                Payloads::default(),
            )
        };
        let ask_and_report = |request| {
            let mut results = ask!(client, Request::Node(request), Results)?;
            results.results.iter_mut().for_each(NodeResult::make_public);
            out.report(&results, |results| out.lines(report::results(&results.results)));
            report::verdict("node", results.results.iter().map(|result| result.outcome))
        };
        match self {
            Self::Read(command) => command.run(&Backend::Agent(client.clone()), out),
            Self::Recover { to, mended, selection, options } => {
                let recovery = Some(Recovery { to: to.clone(), is_mended: *mended });
                run_batch(Order { recovery, ..Order::plain(Verb::Recover) }, selection, options, Payloads::default())
            }
            Self::Maintenance(Maintenance::Set { selection, options }) => {
                let reason = client.origin.reason.clone();
                let reason = reason.ok_or(Failure::Usage("say why, with --reason TEXT".into()))?;
                let order = Order { maintenance_reason: Some(reason), ..Order::plain(Verb::SetMaintenance) };
                run_batch(order, selection, options, Payloads::default())
            }
            Self::Maintenance(Maintenance::Unset { selection, options }) => {
                run_batch(Order::plain(Verb::EndMaintenance), selection, options, Payloads::default())
            }
            Self::Deploy(args) => deploy(Verb::Deploy, args),
            Self::Rebuild(args) => deploy(Verb::Rebuild, args),
            Self::Undeploy(common) => plain(Verb::Undeploy, common),
            Self::Manage(common) => plain(Verb::Manage, common),
            Self::Provide(common) => plain(Verb::Provide, common),
            Self::Inspect(common) => plain(Verb::Inspect, common),
            Self::Adopt(common) => plain(Verb::Adopt, common),
            Self::Unrescue(common) => plain(Verb::Unrescue, common),
            Self::Unhold(common) => plain(Verb::Unhold, common),
            Self::Abort(common) => plain(Verb::Abort, common),
            Self::Delete(common) => plain(Verb::Delete, common),
            Self::Clean { clean_steps, rest } => run_steps(Verb::Clean, clean_steps, rest),
            Self::Service { service_steps, rest } => run_steps(Verb::Service, service_steps, rest),
            Self::Rescue { rescue_password, .. } if rescue_password.trim().is_empty() => {
                Err(Failure::Usage("the rescue password is empty; give --rescue-password or POINTSMAN_RESCUE_PASSWORD".into()))
            }
            Self::Rescue { rescue_password, .. } if rescue_password.contains(['\r', '\n']) => {
                Err(Failure::Usage("the rescue password has a line end in it, which nobody could type; remove it".into()))
            }
            Self::Rescue { rescue_password, common } => submit(
                Order::plain(Verb::Rescue),
                common,
                (
                    Payload {
                        rescue_password: Some(Secret::new(rescue_password.clone())),
                        ..Payload::default()
                    },
                    None,
                ),
            ),
            Self::Power(Power::On(args)) => power(Verb::PowerOn, false, args),
            Self::Power(Power::Off(args)) => power(Verb::PowerOff, args.soft, &args.power),
            Self::Reboot(args) => power(Verb::Reboot, args.soft, &args.power),
            Self::Cancel(selection) => ask_and_report(NodeRequest::Cancel { names: selection.names(client, out)? }),
            Self::Reset { conductor: true, .. } => ask_and_report(NodeRequest::Reset { names: Vec::new() }),
            Self::Reset { selection, .. } => match selection.names(client, out)? {
                names if names.is_empty() => Ok(()),
                names => ask_and_report(NodeRequest::Reset { names }),
            },
        }
    }
}
