//! The flags that say how a batch is run.

use std::time::Duration;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};

use crate::control::Client;
use crate::model::ready::Ready;
use crate::model::rollout;
use crate::model::window::Window;
use crate::time::parse_duration;

const ROLLOUT: &str = "Protecting the service on the nodes";

/// The flags of every command that starts work.
#[derive(Args, Default)]
pub struct RunOptions {
    /// Wait until the work ends, or for this long, and resubmit refused nodes when the queue has room
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "0", value_parser = parse_duration)]
    pub wait: Option<Duration>,
    /// Print what would happen, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask before destroying data or cutting power
    #[arg(long, short)]
    pub yes: bool,
    /// Do not check images, runbooks, BMCs and Ironic's validation beforehand
    #[arg(long)]
    pub no_preflight: bool,
}

/// The limits of a new batch.
#[derive(Args, Default)]
pub struct Limits {
    /// Stop after this many failures. Only as many nodes start at first, and one more for each success
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_failures: Option<u32>,
    /// Drop what has not been sent after this long [default: the agent's expire_after; never in a rollout]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub expire_after: Option<Duration>,
    /// Try this many nodes first [default: 1 for a rebuild or service of several nodes in service]
    #[arg(long, value_name = "COUNT", help_heading = ROLLOUT)]
    canary: Option<usize>,
    /// Watch the canary for this long, and check it again, before the rest starts
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = ROLLOUT)]
    soak: Option<Duration>,
    /// Wait for `batch resume` after the canary
    #[arg(long, help_heading = ROLLOUT)]
    pause_after_canary: bool,
    /// The most nodes that are down at once [default: a quarter for such a rebuild or service]
    #[arg(long, value_name = "COUNT", value_parser = RangedU64ValueParser::<usize>::new().range(1..), help_heading = ROLLOUT)]
    parallel: Option<usize>,
    /// The most nodes with one value of a field that are down at once, such as extra.rack=1
    #[arg(long, value_name = "FIELD=COUNT", value_parser = per_field, help_heading = ROLLOUT)]
    per: Vec<(String, usize)>,
    /// Finish the nodes with one value of this field before the next
    #[arg(long, value_name = "FIELD", value_parser = field, help_heading = ROLLOUT)]
    by: Option<String>,
    /// Run the commands of [hooks.NAME] around each node
    #[arg(long, value_name = "NAME", help_heading = ROLLOUT)]
    hooks: Option<String>,
    /// A node is up once this answers: http(s)://... or tcp://HOST:PORT, with {name}, {uuid} or a field such as {extra.ip} filled in. `none`: power on is enough
    #[arg(long, value_name = "URL", help_heading = ROLLOUT)]
    ready: Option<Ready>,
    /// The answer must have this text, such as the new version
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new(), help_heading = ROLLOUT)]
    ready_text: Option<String>,
    /// How long a node may take to answer [default: the agent's ready_timeout]
    #[arg(long, value_name = "TIME", value_parser = time_limit, help_heading = ROLLOUT)]
    ready_timeout: Option<Duration>,
    /// Start nodes only then, such as 'Tue-Thu 09:00-16:00 Europe/Berlin'. The days and the zone may be left out
    #[arg(long, value_name = "WHEN", help_heading = ROLLOUT)]
    window: Vec<Window>,
    /// A name for the batch, which `pointsman batch` commands take in place of its number
    #[arg(long, value_name = "TEXT", value_parser = batch_name)]
    pub name: Option<String>,
}

#[derive(Args)]
pub struct BatchOptions {
    #[command(flatten)]
    pub run: RunOptions,
    #[command(flatten)]
    pub limits: Limits,
}

impl RunOptions {
    /// A command that runs its own agent always waits, since the work ends with it.
    pub fn wait(&self, client: &Client) -> Option<Duration> {
        self.wait.or(client.is_in_command.then_some(Duration::ZERO))
    }
}

impl Limits {
    pub fn rollout(&self) -> Result<rollout::Options, &'static str> {
        if self.canary == Some(0) && (self.soak.is_some() || self.pause_after_canary) {
            return Err("--soak and --pause-after-canary need a canary; leave out --canary 0");
        }
        Ok(rollout::Options {
            canary: self.canary,
            soak: self.soak,
            pause_after_canary: self.pause_after_canary,
            parallel: self.parallel,
            per: self.per.clone(),
            by: self.by.clone(),
            hooks: self.hooks.clone(),
            ready: self.ready.clone(),
            ready_text: self.ready_text.clone(),
            ready_timeout: self.ready_timeout,
            windows: self.window.clone(),
        })
    }
}

pub fn field(text: &str) -> Result<String, String> {
    if text.split('.').any(|part| part.trim().is_empty()) {
        return Err("name a field of the node, such as extra.rack".into());
    }
    Ok(text.trim().into())
}

fn per_field(text: &str) -> Result<(String, usize), String> {
    match text.rsplit_once('=').map(|(name, most)| (name, most.trim().parse())) {
        Some((name, Ok(most @ 1..))) => Ok((field(name)?, most)),
        _ => Err("write a field and a count of 1 or more, such as extra.rack=1".into()),
    }
}

fn time_limit(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|limit| !limit.is_zero())
        .ok_or("give a time above zero, such as 10m".into())
}

fn batch_name(text: &str) -> Result<String, String> {
    if text.trim().is_empty() || text.parse::<u64>().is_ok() || text.len() > 100 {
        return Err("give 1 to 100 characters that are not just a number".into());
    }
    Ok(text.into())
}
