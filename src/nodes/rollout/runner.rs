//! Running one hook, or one try of `--ready`, for one node.

use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::config::{Hook, Hooks};
use crate::http::{ReadAtMost, Transport};
use crate::model::call::Fault;
use crate::model::ready::Probe;
use crate::model::rollout::HookRun;
use crate::model::{Node, fill_in, is_possible_name};
use crate::text::redact::without_secrets;
use crate::{limits, process, text};

/// One run of a hook, ready for a worker.
pub struct HookCall {
    pub words: Vec<String>,
    variables: Vec<String>,
    /// The node's fields from Ironic, as JSON, and beside them what the rollout does.
    pub input: Vec<u8>,
    pub timeout: Duration,
}

/// Runs a hook's program, and returns whether it has passed and what it wrote.
pub type Commands = dyn Fn(&HookCall) -> (Result<(), Fault>, String) + Send + Sync;

/// The agent's ways to a node's own system.
#[derive(Clone)]
pub struct Runner {
    pub commands: Arc<Commands>,
    /// The HTTP client for `--ready`. It sends none of the cloud's credentials.
    pub web: Arc<dyn Transport>,
}

impl HookCall {
    /// `more` is added to the node's fields on standard input.
    pub fn new(
        hooks: &Hooks,
        hook: Hook,
        node: &Node,
        more: Value,
        timeout: Duration,
    ) -> Result<Self, String> {
        let command = hooks.command(hook).ok_or(format!("the section has no {hook} hook"))?;
        if !is_possible_name(node.label()) || node.label().starts_with('-') {
            return Err(
                "the node's name could be taken for an option or for shell syntax; rename the node"
                    .into(),
            );
        }
        let mut fields = json!(node);
        if let (Some(fields), Value::Object(more)) = (fields.as_object_mut(), more) {
            fields.extend(more);
            fields.insert("hook".into(), json!(hook));
        }
        let words = command.iter().map(|word| fill_in(word, node)).collect();
        Ok(Self {
            words,
            variables: hooks.variables(),
            input: format!("{fields}\n").into_bytes(),
            timeout,
        })
    }
}

impl Runner {
    /// Runs hooks as processes of this host.
    pub fn new(web: Arc<dyn Transport>) -> Self {
        let run = |call: &HookCall| {
            process::run_keeping_end(&call.words, &call.variables, &call.input, call.timeout)
        };
        Self { commands: Arc::new(run), web }
    }

    pub fn run_hook(&self, call: &HookCall) -> HookRun {
        let (result, output) = (self.commands)(call);
        let lines =
            output.lines().rev().filter(|line| !line.trim().is_empty()).take(limits::HOOK_LINES);
        let mut last_lines: Vec<String> =
            lines.map(|line| text::one_line(&without_secrets(line))).collect();
        last_lines.reverse();
        let is_deferred = result.as_ref().is_err_and(process::is_temporary_failure);
        HookRun { error: result.err().map(|fault| fault.to_string()), last_lines, is_deferred }
    }

    /// Tries `--ready` once. The error never quotes the response body, since a node's owner can set
    /// the fields in the URL, and so choose which server answers.
    pub fn probe(&self, Probe { url, text }: &Probe, timeout: Duration) -> Result<(), String> {
        if let Some(peer) = url.strip_prefix("tcp://") {
            let peer = peer.trim_end_matches('/');
            return connect(peer, timeout).map_err(|error| format!("cannot reach {peer}: {error}"));
        }
        // A reused connection or a proxy's cache could give an answer from before the reboot.
        let request = ureq::http::Request::get(url)
            .header("connection", "close")
            .header("cache-control", "no-cache")
            .extension(ReadAtMost(limits::PROBE_BYTES))
            .body(Vec::new());
        let request = request.map_err(|error| error.to_string())?;
        let response = self.web.send(request, timeout).map_err(|error| error.to_string())?;
        let url = without_secrets(url);
        match text {
            _ if !response.status().is_success() => {
                Err(format!("{url} answers HTTP {}", response.status().as_u16()))
            }
            Some(text) if !String::from_utf8_lossy(response.body()).contains(text) => {
                Err(format!("{url} answers without \"{text}\""))
            }
            _ => Ok(()),
        }
    }
}

fn connect(peer: &str, timeout: Duration) -> std::io::Result<()> {
    let mut result = Err(std::io::ErrorKind::NotFound.into());
    for address in peer.to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, timeout).map(drop));
    }
    result
}
