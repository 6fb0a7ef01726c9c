//! `pointsman node`. Verbs and flags have the names that the `baremetal` command gives them.

mod columns;
mod condition;
pub mod follow;
pub mod input;
pub mod list;
pub mod manifest;
pub mod options;
pub mod parse;
pub mod read;
mod record;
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
use crate::model::order::{Order, Payload, Procedure, Recovery};
use crate::model::{State, Verb};
use options::{BatchOptions, RunOptions};
use select::Selection;

/// How often a command that waits asks the agent.
pub const TICK: Duration = Duration::from_millis(100);

const ERASE: &str = r#"[{"interface": "deploy", "step": "erase_devices"}]"#;

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Read(read::Command),
    /// Deploy available nodes; overwrites their root disks
    Deploy {
        #[command(flatten)]
        args: Deployment,
        /// Deploy even on nodes that still hold another project's data
        #[arg(long)]
        allow_unwiped: bool,
    },
    /// Tear nodes down; wipes their disks where automated cleaning is on
    Undeploy(Common),
    /// Deploy active nodes again; overwrites their root disks. With an image, only the nodes that lack it
    Rebuild {
        #[command(flatten)]
        args: Deployment,
        /// Also rebuild the nodes that have the image, or may have it
        #[arg(long)]
        again: bool,
    },
    /// Take new nodes from enroll, through inspection and a burn-in, to available
    Onboard {
        /// The runbook that burns them in [default: no burn-in]
        #[arg(long)]
        runbook: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Take machines out for good: mark them retired, erase their disks, switch them off and print their record
    Retire {
        /// Also end what runs on those that are in service
        #[arg(long)]
        undeploy: bool,
        /// Then remove the nodes from Ironic; the agent keeps their record
        #[arg(long)]
        delete: bool,
        #[command(flatten)]
        common: Common,
    },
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
    /// Check nodes that a rollout has left out of service, and hand them back
    HandBack {
        #[command(flatten)]
        selection: Selection,
        /// You have handed them back yourself: run no check and no hook
        #[arg(long)]
        done: bool,
    },
    /// Clear the watchdog's counters, and say that you know of a machine's failures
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
pub struct Deployment {
    #[command(flatten)]
    images: Images,
    /// Extra deploy steps: JSON, a JSON or YAML file, or - for standard input
    #[arg(long, value_name = "STEPS")]
    deploy_steps: Option<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Images {
    /// The image for all nodes: a URL, or the id of a Glance image
    #[arg(long, value_name = "URL", conflicts_with = "manifest")]
    image: Option<String>,
    /// Its SHA-256, SHA-512 or MD5 in hex, or the URL of a file that has it
    #[arg(long, value_name = "SUM", requires = "image")]
    checksum: Option<String>,
    /// Its format, such as raw or qcow2 [default: raw if the image begins with a partition table]
    #[arg(long, value_name = "FORMAT", requires = "image", value_parser = input::image_format)]
    image_format: Option<String>,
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
    pub fn load(&self) -> Result<Payloads, Failure> {
        let mut config_drive = self.config_drive.as_deref().map(input::config_drive).transpose()?;
        let mut manifest = self.manifest.as_deref().map(manifest::load).transpose()?;
        if let (None, Some(targets)) = (&config_drive, &mut manifest) {
            config_drive = manifest::take_common_drive(targets);
        }
        let instance_info = self
            .image
            .as_deref()
            .map(|image| {
                input::image(image, self.checksum.as_deref(), self.image_format.as_deref())
            })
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
        let takes_steps =
            matches!(verb, Verb::Deploy | Verb::Rebuild | Verb::Clean | Verb::Service);
        if self.steps.is_some() && !takes_steps {
            return Err(Failure::Usage(format!("{verb} takes no steps; leave them out")));
        }
        // POINTSMAN_RESCUE_PASSWORD may be set in the environment, so other verbs ignore it.
        let rescue_password = match (verb, &self.rescue_password) {
            (Verb::Rescue, Some(password)) => Some(input::rescue_password(password)?),
            _ => None,
        };
        let steps = self.steps.as_deref().map(|steps| input::steps(steps, verb)).transpose()?;
        Ok((Payload { rescue_password, steps, ..payload }, manifest))
    }
}

/// What a command asks for, before its nodes are selected.
struct Change<'a> {
    order: Order,
    payloads: Payloads,
    selection: &'a Selection,
    options: &'a BatchOptions,
}

impl<'a> Change<'a> {
    fn new(order: Order, selection: &'a Selection, options: &'a BatchOptions) -> Self {
        Self { order, payloads: Payloads::default(), selection, options }
    }

    fn submit(self, client: &Client, out: &Output) -> Result<(), Failure> {
        let Self { mut order, payloads: (mut payload, manifest), selection, options } = self;
        // Steps with arguments may hold secrets, so they go in the payload, which the agent deletes
        // once it is sent. The order stays stored.
        let has_arguments = |step: &serde_json::Value| {
            step["args"].as_object().is_some_and(|args| !args.is_empty())
        };
        payload.steps = order.steps.take_if(|steps| steps.expose().iter().any(has_arguments));
        let (targets, chosen) = selection.targets(manifest, client, out)?;
        let (backend, verb) = (&Backend::Agent(client.clone()), order.verb);
        let is_retirement =
            matches!(order.procedure, Some(Procedure::Retire { .. })) && !options.run.dry_run;
        // The record is complete only once the erase has ended.
        let wait = options.run.wait.or(is_retirement.then_some(Duration::ZERO));
        let run_options = &RunOptions { wait, ..options.run };
        let mut run = submit::Run::new(
            backend,
            out,
            run_options,
            &options.limits,
            verb,
            Work::New(order),
            payload,
        );
        run.selected_in = selection.state();
        let names = Vec::from_iter(
            targets.iter().filter(|_| is_retirement).map(|target| target.node.clone()),
        );
        run.start(client, targets, chosen)?;
        if is_retirement { record::check_retired(&names, backend, out) } else { Ok(()) }
    }
}

impl Common {
    fn change(&self, verb: Verb) -> Change<'_> {
        let order = Order { override_owner: self.override_owner, ..Order::plain(verb) };
        Change::new(order, &self.selection, &self.options)
    }

    fn change_with_steps(&self, verb: Verb, steps: Option<&str>) -> Result<Change<'_>, Failure> {
        let mut change = self.change(verb);
        if let Some(steps) = steps {
            change.order.steps = Some(input::steps(steps, verb)?);
        }
        Ok(change)
    }
}

impl Deployment {
    fn change(&self, verb: Verb) -> Result<Change<'_>, Failure> {
        let mut change = self.common.change_with_steps(verb, self.deploy_steps.as_deref())?;
        change.payloads = self.images.load()?;
        Ok(change)
    }
}

impl Steps {
    fn change(&self, verb: Verb, steps: Option<&str>) -> Result<Change<'_>, Failure> {
        let mut change = self.common.change_with_steps(verb, steps)?;
        change.order.runbook.clone_from(&self.runbook);
        change.order.disable_ramdisk = self.disable_ramdisk;
        Ok(change)
    }
}

impl HardPower {
    fn change(&self, verb: Verb) -> Change<'_> {
        let mut change = self.common.change(verb);
        change.order.power_timeout = self.power_timeout;
        change
    }
}

impl SoftPower {
    fn change(&self, verb: Verb) -> Change<'_> {
        let mut change = self.power.change(verb);
        change.order.soft = self.soft;
        change
    }
}

impl Command {
    /// Whether the command starts work, which then needs an agent until it has ended.
    pub fn starts_work(&self) -> bool {
        !matches!(
            self,
            Self::Read(_)
                | Self::Cancel(_)
                | Self::HandBack { .. }
                | Self::Reset { .. }
                | Self::Abort(_)
                | Self::Unhold(_)
                | Self::Maintenance(_)
        )
    }

    pub fn run(&self, client: &Client, out: &Output) -> Result<(), Failure> {
        let change = match self {
            Self::Read(command) => return command.run(&Backend::Agent(client.clone()), out),
            Self::Cancel(selection) => {
                let names = selection.names(client, out)?;
                return ask_and_report(NodeRequest::Cancel { names }, client, out);
            }
            Self::HandBack { selection, done } => {
                let names = selection.names(client, out)?;
                return ask_and_report(
                    NodeRequest::HandBack { names, is_done: *done },
                    client,
                    out,
                );
            }
            Self::Reset { conductor: true, .. } => {
                return ask_and_report(NodeRequest::Reset { names: Vec::new() }, client, out);
            }
            Self::Reset { selection, .. } => return reset(selection, client, out),
            Self::Recover { to, mended, selection, options } => {
                let recovery = Some(Recovery { to: to.clone(), is_mended: *mended });
                Change::new(Order { recovery, ..Order::plain(Verb::Recover) }, selection, options)
            }
            Self::Maintenance(Maintenance::Set { selection, options }) => {
                if client.origin.reason.is_none() {
                    return Err(Failure::Usage("say why, with --reason TEXT".into()));
                }
                let mut order = Order::plain(Verb::SetMaintenance);
                order.maintenance_reason.clone_from(&client.origin.reason);
                Change::new(order, selection, options)
            }
            Self::Maintenance(Maintenance::Unset { selection, options }) => {
                Change::new(Order::plain(Verb::EndMaintenance), selection, options)
            }
            Self::Deploy { args, allow_unwiped } => {
                let mut change = args.change(Verb::Deploy)?;
                change.order.allows_unwiped = *allow_unwiped;
                change
            }
            Self::Rebuild { args, again } => {
                let mut change = args.change(Verb::Rebuild)?;
                change.order.again = *again;
                change
            }
            Self::Onboard { runbook, common } => {
                let mut change = common.change(Verb::Provide);
                (change.order.procedure, change.order.runbook) =
                    (Some(Procedure::Onboard), runbook.clone());
                change
            }
            Self::Retire { undeploy, delete, common } => {
                let mut change = common.change_with_steps(Verb::Clean, Some(ERASE))?;
                change.order.procedure =
                    Some(Procedure::Retire { undeploys: *undeploy, deletes: *delete });
                change
            }
            Self::Undeploy(common) => common.change(Verb::Undeploy),
            Self::Manage(common) => common.change(Verb::Manage),
            Self::Provide(common) => common.change(Verb::Provide),
            Self::Inspect(common) => common.change(Verb::Inspect),
            Self::Adopt(common) => common.change(Verb::Adopt),
            Self::Unrescue(common) => common.change(Verb::Unrescue),
            Self::Unhold(common) => common.change(Verb::Unhold),
            Self::Abort(common) => common.change(Verb::Abort),
            Self::Delete(common) => common.change(Verb::Delete),
            Self::Clean { clean_steps, rest } => {
                rest.change(Verb::Clean, clean_steps.as_deref())?
            }
            Self::Service { service_steps, rest } => {
                rest.change(Verb::Service, service_steps.as_deref())?
            }
            Self::Rescue { rescue_password, common } => {
                let rescue_password = Some(input::rescue_password(rescue_password)?);
                let payload = Payload { rescue_password, ..Payload::default() };
                Change { payloads: (payload, None), ..common.change(Verb::Rescue) }
            }
            Self::Power(Power::On(args)) => args.change(Verb::PowerOn),
            Self::Power(Power::Off(args)) => args.change(Verb::PowerOff),
            Self::Reboot(args) => args.change(Verb::Reboot),
        };
        change.submit(client, out)
    }
}

fn reset(selection: &Selection, client: &Client, out: &Output) -> Result<(), Failure> {
    let names = selection.names(client, out)?;
    // To the agent, a reset with no names means the conductor.
    if names.is_empty() {
        report::nothing_selected(out);
        return Ok(());
    }
    ask_and_report(NodeRequest::Reset { names }, client, out)
}

fn ask_and_report(request: NodeRequest, client: &Client, out: &Output) -> Result<(), Failure> {
    let mut results = ask!(client, Request::Node(request), Results)?;
    results.results.iter_mut().for_each(NodeResult::make_public);
    out.report(&results, |results| out.lines(report::results(&results.results)));
    report::verdict("node", results.results.iter().map(|result| result.outcome))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Retry {
        #[command(flatten)]
        secrets: Secrets,
    }

    fn load(verb: Verb, flag: &str, value: &str) -> Result<Vec<&'static str>, String> {
        match Retry::parse_from(["retry", flag, value]).secrets.load(verb) {
            Ok((payload, _)) => Ok(payload.flags().collect()),
            Err(failure) => Err(failure.to_string()),
        }
    }

    #[test]
    fn a_retry_refuses_what_the_first_command_would() {
        let flag = "--rescue-password";
        assert_eq!(load(Verb::Rescue, flag, "hunter2"), Ok(vec![flag]));
        assert!(load(Verb::Rescue, flag, "").unwrap_err().contains("is empty"));
        assert!(load(Verb::Rescue, flag, "hunter2\r").unwrap_err().contains("line end"));
        let steps = r#"[{"interface": "deploy", "step": "erase_devices"}]"#;
        assert_eq!(load(Verb::Clean, "--steps", steps), Ok(vec!["--steps"]));
        assert!(load(Verb::Undeploy, "--steps", steps).unwrap_err().contains("takes no steps"));
    }
}
