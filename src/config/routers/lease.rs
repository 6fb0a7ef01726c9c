//! The `[routers.lease]` table: the etcd through which the agents of one group take turns.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use crate::config::File;
use crate::config::values::duration;
use crate::http::tls::{self, Trust};

/// The least by which a lease has to outlast a call, so that it can be renewed in time.
const LEAST_MARGIN: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    pub group: String,
    pub endpoints: Vec<String>,
    #[serde(default, deserialize_with = "duration")]
    pub ttl: Duration,
    cacert: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    /// The longest time-out of a call to the cloud or to a guest.
    #[serde(skip)]
    pub longest_call: Duration,
}

impl Lease {
    /// How often the holder renews the lease, and a standby polls it. It is short enough that one
    /// failed renewal delays no call.
    pub fn interval(&self) -> Duration {
        ((self.ttl - self.longest_call) / 3).min(Duration::from_secs(10))
    }

    pub fn tls(&self) -> tls::Settings {
        let trust = self.cacert.clone().map_or(Trust::Host, Trust::File);
        let identity =
            self.cert.clone().map(|cert| (cert.clone(), self.key.clone().unwrap_or(cert)));
        tls::Settings { trust, identity }
    }

    pub(super) fn resolve(&mut self, longest_call: Duration, file: &File) -> Result<(), String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if self.group.is_empty() || !self.group.chars().all(is_plain) {
            return Err("write the lease's `group` with letters, digits and -_.".into());
        }
        if self.endpoints.is_empty() {
            return Err("write the lease's `endpoints` like [\"https://etcd-1:2379\"]".into());
        }
        for endpoint in &self.endpoints {
            crate::credentials::url(endpoint).map_err(|_| "write the lease's `endpoints` like [\"https://etcd-1:2379\"], with no user or password")?;
        }
        if self.key.is_some() && self.cert.is_none() {
            return Err("the lease has a `key` and no `cert`; add that".into());
        }
        let least = longest_call + LEAST_MARGIN;
        if self.ttl.is_zero() {
            self.ttl = least.max(2 * longest_call);
        } else if self.ttl < least {
            let least = crate::time::format_duration(least);
            return Err(format!(
                "no call could end within the lease's `ttl`; make it {least} or more"
            ));
        }
        self.longest_call = longest_call;
        for path in [&mut self.cacert, &mut self.cert, &mut self.key].into_iter().flatten() {
            *path = file.beside(path);
        }
        Ok(())
    }
}
