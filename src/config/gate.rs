//! The `[gate]` section.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::Uri;

use super::File;
use super::values::{address, count, duration};
use crate::credentials::{Cloud, Service};
use crate::http::tls;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    /// Callers that may wait for a slot. As many again may wait with a power change or a tear-down.
    #[serde(default = "default_line", deserialize_with = "count::<_, _, 1, 10_000>")]
    pub line: usize,
    #[serde(default = "default_max_wait", deserialize_with = "duration")]
    pub max_wait: Duration,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

fn default_line() -> usize {
    512
}

/// Nova sets no time-out and never repeats a refused request, so for it any wait is better than a
/// refusal. A client that does give up closes its connection, and its request is then not sent.
fn default_max_wait() -> Duration {
    Duration::from_secs(3600)
}

impl Gate {
    pub(super) fn resolve(
        mut self,
        file: &File,
        ironic: &Cloud,
        metrics: Option<SocketAddr>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        if self.cert.is_some() != self.key.is_some() {
            return Err("TLS needs both `cert` and `key`; add the other".into());
        }
        for path in [&mut self.cert, &mut self.key].into_iter().flatten() {
            *path = file.beside(path);
        }
        if let Some((cert, key)) = self.cert.as_ref().zip(self.key.as_ref()) {
            tls::server(cert, key)?;
        }
        if Some(self.listen) == metrics {
            return Err(
                "[metrics] listens on the same address; give one of them another port".into()
            );
        }
        let endpoint = ironic.overrides.get(&Service::Baremetal);
        if endpoint.and_then(|url| socket_address(url)) == Some(self.listen) {
            return Err("[nodes] reaches Ironic at the gate's own address; set its `endpoint` to Ironic itself".into());
        }
        if self.cert.is_none() && !self.listen.ip().is_loopback() {
            warnings.push(format!("the gate listens on {} without TLS, so its callers' credentials are not encrypted; set `cert` and `key`", self.listen));
        }
        Ok(self)
    }
}

/// The host and port of `url`, if it names an IP address and a port.
fn socket_address(url: &str) -> Option<SocketAddr> {
    url.parse::<Uri>().ok()?.authority()?.as_str().parse().ok()
}
