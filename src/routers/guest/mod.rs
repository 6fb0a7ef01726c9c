//! Asking a router's guest what it sees, and handing it its configuration.

pub mod output;
pub mod ssh;

use std::net::IpAddr;
use std::sync::Arc;

use serde_json::Value;

use crate::config::{Driver, GuestDriver, PLACEHOLDERS, Router, Shell};
use crate::http::{Method, Transport};
use crate::model::call::{CallResult, Fault, Receipt, fingerprint};
use crate::routers::rules::facts::{Guest, HOST_KEY_CHANGED, View};
use crate::routers::rules::goal::Goal;
use crate::routers::rules::linux::observed::{self, Observed};
use crate::{process, text};
use ssh::HostKey;

/// Makes a Linux guest find the NICs whose hot-plug it has missed. Traffic is not disturbed.
pub const RESCAN: &str = "echo 1 >/sys/bus/pci/rescan\n";

/// One router's guest.
pub struct GuestClient {
    driver: GuestDriver,
    http: Arc<dyn Transport>,
    host_key: HostKey,
    /// The values of [`PLACEHOLDERS`].
    values: [Option<String>; 3],
}

impl GuestClient {
    /// `None` if the router has no guest driver or no running server.
    pub fn new(
        spec: &Router,
        goal: &Goal,
        view: &View,
        http: &Arc<dyn Transport>,
        host_key: HostKey,
    ) -> Option<Self> {
        let server = view.server.as_ref().filter(|server| server.status == "ACTIVE")?;
        let port = goal.management.as_deref().and_then(|id| view.port(id));
        let address =
            spec.address.clone().or_else(|| Some(port?.fixed_ips.first()?.ip_address.clone()));
        let values = [Some(spec.name.clone()), Some(server.id.clone()), address];
        Some(Self { driver: spec.policy.guest.clone()?, http: Arc::clone(http), host_key, values })
    }

    pub fn timeout(&self) -> std::time::Duration {
        self.driver.timeout
    }

    pub fn observe(&self) -> Guest {
        let seen = match &self.driver.driver {
            Driver::Linux(_) => return self.observe_linux(),
            Driver::Astara { port } => {
                self.call(Method::GET, *port, "interfaces", Vec::new()).map(|text| (text, None))
            }
            Driver::Command { observe, boot_id, .. } => self.run(observe, &[]).and_then(|text| {
                let boot = boot_id.as_ref().map(|command| self.run(command, &[])).transpose()?;
                Ok((text, boot.map(|id| fingerprint(&id.trim()))))
            }),
        };
        match seen.map(|(text, boot)| (output::nics(&text), boot)) {
            // The guest was reached over some NIC, so an answer that lists none is wrong.
            Ok((nics, _)) if nics.is_empty() => Guest::Silent("its answer holds no MAC".into()),
            Ok((nics, boot)) => Guest::Sees { nics, boot, linux: None },
            Err(fault) => Guest::Silent(fault.to_string()),
        }
    }

    fn observe_linux(&self) -> Guest {
        let output = match self.run_script(observed::SCRIPT) {
            Ok(output) => output,
            Err(fault) => {
                let is_ssh = matches!(self.driver.driver, Driver::Linux(Shell::Ssh(_)));
                let mut why = fault.to_string();
                if is_ssh && why.contains("Host key verification failed") {
                    let forget = self.host_key.forget_command();
                    why = format!("{HOST_KEY_CHANGED}; if you know why, run `{forget}`");
                }
                if is_ssh && why.contains("rather than the user") {
                    why += "; set that as `user` in [routers.guest]";
                }
                return Guest::Silent(why);
            }
        };
        match Observed::parse(&output) {
            Ok(seen) if seen.nics().is_empty() => Guest::Silent("its answer holds no MAC".into()),
            Ok(seen) => Guest::Sees { nics: seen.nics(), boot: None, linux: Some(Arc::new(seen)) },
            Err(why) => Guest::Silent(why),
        }
    }

    /// Runs `script` as root in a Linux guest, and returns what it prints.
    pub fn run_script(&self, script: &str) -> Result<String, Fault> {
        match &self.driver.driver {
            Driver::Linux(Shell::Command(command)) => self.run(command, script.as_bytes()),
            Driver::Linux(Shell::Ssh(login)) => {
                // For a key that it cannot read, ssh says only "Permission denied (publickey)".
                if let Some(key) = &login.key
                    && let Err(error) = std::fs::File::open(key)
                {
                    return Err(Fault::NotSent(format!(
                        "the agent cannot read its ssh key {}: {error}",
                        key.display()
                    )));
                }
                let words = ssh::command(login, &self.host_key, &self.expand("{address}")?);
                process::run(&words, script.as_bytes(), self.driver.timeout)
            }
            _ => Err(Fault::NotSent("only the linux driver runs scripts".into())),
        }
    }

    pub fn push(&self, document: &Value) -> CallResult {
        let body = document.to_string().into_bytes();
        let sent = match &self.driver.driver {
            Driver::Astara { port } => self.call(Method::PUT, *port, "config", body),
            Driver::Command { configure, .. } => self.run(configure, &body),
            Driver::Linux(_) => Err(Fault::NotSent("a Linux guest is sent a script".into())),
        };
        sent.map(|_| Receipt::default())
    }

    fn run(&self, command: &[String], input: &[u8]) -> Result<String, Fault> {
        let words: Result<Vec<_>, _> = command.iter().map(|word| self.expand(word)).collect();
        process::run(&words?, input, self.driver.timeout)
    }

    fn call(
        &self,
        method: Method,
        port: u16,
        resource: &str,
        body: Vec<u8>,
    ) -> Result<String, Fault> {
        let host = match self.expand("{address}")? {
            address if matches!(address.parse(), Ok(IpAddr::V6(_))) => format!("[{address}]"),
            address => address,
        };
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{host}:{port}/v1/system/{resource}"));
        let request = request.header("content-type", "application/json").body(body);
        let response = self.http.send(
            request.map_err(|error| Fault::NotSent(error.to_string()))?,
            self.driver.timeout,
        )?;
        let text = String::from_utf8_lossy(response.body());
        match response.status().as_u16() {
            200..300 => Ok(text.into()),
            status => Err(Fault::Answered {
                status,
                message: text::one_line(&crate::text::redact::without_secrets(&text)),
                request_id: None,
            }),
        }
    }

    /// Values come from the cloud, and `ssh` hands its arguments to a shell. So only a value that
    /// can be neither an option, a path nor shell syntax is let through.
    fn expand(&self, word: &str) -> Result<String, Fault> {
        let is_plain = |value: &&String| {
            !value.starts_with(['-', '.'])
                && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
        };
        let mut word = word.to_owned();
        for (name, value) in PLACEHOLDERS.iter().zip(&self.values) {
            let placeholder = format!("{{{name}}}");
            if word.contains(&placeholder) {
                let value = value.as_ref().ok_or(Fault::NotSent(
                    "it has no address; set management_port, management_network or address".into(),
                ))?;
                let odd = || {
                    Fault::NotSent(format!(
                        "its {name} is not passed on, as it holds more than letters, digits and -_.:"
                    ))
                };
                word = word.replace(&placeholder, Some(value).filter(is_plain).ok_or_else(odd)?);
            }
        }
        Ok(word)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::http::client::Client;

    fn client(name: &str) -> GuestClient {
        let driver = GuestDriver {
            driver: Driver::Astara { port: 1 },
            push: false,
            timeout: Duration::from_secs(1),
        };
        GuestClient {
            driver,
            http: Arc::new(Client::plain()),
            host_key: HostKey::new("known_hosts".into(), name, 0, ssh::Pinning::CheckOnly),
            values: [Some(name.into()), Some("id-1".into()), None],
        }
    }

    #[test]
    fn text_from_the_cloud_stays_data() {
        assert_eq!(
            client("edge-1").expand("{name}/{server_id}.{other}"),
            Ok("edge-1/id-1.{other}".into())
        );
        for name in ["-oProxyCommand=x", "a;b", "$(a)", "a b", "../a", "{address}"] {
            assert!(client(name).expand("{name}").is_err(), "{name}");
            assert!(client(name).expand("{server_id}").is_ok(), "{name}");
        }
        assert!(
            client("edge-1").expand("{address}").unwrap_err().to_string().contains("no address")
        );
    }
}
