//! The lease that lets one agent of a group act, and the records that move with it.
//!
//! Under `/pointsman/GROUP/`, etcd has the key `holder`, which lives as long as the lease, and a key
//! for each record. Each write compares `holder` in the same transaction, so only the holder writes,
//! and a write that comes late cannot undo a newer one.

mod etcd;
mod fence;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::http::Transport;
use crate::model::call::Fault;
use crate::{config, limits};
use etcd::{Etcd, If, Write};
pub use fence::{Clock, Fence};

/// One agent's time as the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(Default))]
pub struct Term {
    lease: i64,
    /// The revision that created `holder`.
    began: i64,
}

/// Records as JSON, by name. `None` removes one.
pub type Changes = BTreeMap<String, Option<String>>;

pub enum Acquisition {
    /// With every record of the group.
    Acquired(Term, BTreeMap<String, String>),
    HeldBy(String),
}

pub struct Lease {
    pub settings: config::Lease,
    pub fence: Arc<Fence>,
    etcd: Etcd,
    /// How this agent is named to the others.
    pub name: String,
}

impl Lease {
    pub fn new(settings: config::Lease, transport: Arc<dyn Transport>, clock: Clock) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_else(|error| {
            log::warn!("the host name cannot be read, so the lease shows only the pid: {error}");
            Default::default()
        });
        let name = format!("{} (pid {})", host.display(), std::process::id());
        let etcd = Etcd::new(
            transport,
            settings.endpoints.clone(),
            settings.interval().min(limits::ETCD_TIMEOUT),
        );
        Self { settings, fence: Arc::new(Fence::new(clock)), etcd, name }
    }

    fn key(&self, rest: &str) -> String {
        format!("/pointsman/{}/{rest}", self.settings.group)
    }

    /// The value of the `holder` key: a sequence number and the agent's name. Each write requires
    /// the stored value to sort lower, so etcd refuses a delayed write.
    fn sign(&self, step: u64, chunk: usize) -> String {
        format!("{step:012}.{chunk:04} {}", self.name)
    }

    pub fn holder(&self) -> Result<Option<String>, Fault> {
        let signed = self.etcd.get(&self.key("holder"))?;
        Ok(signed.map(|text| {
            crate::text::one_line(text.split_once(' ').map_or(&text, |(_, name)| name))
        }))
    }

    /// Takes the lease if nobody has it.
    pub fn try_acquire(&self) -> Result<Acquisition, Fault> {
        if let Some(holder) = self.holder()? {
            return Ok(Acquisition::HeldBy(holder));
        }
        let (key, lease) = (self.key("holder"), self.etcd.grant(self.settings.ttl)?);
        let won = self
            .etcd
            .txn(&[If::Created(&key, 0)], &[Write::Put(key.clone(), &self.sign(0, 0), lease)]);
        let acquisition = won.and_then(|began| match began {
            Some(began) => Ok(Acquisition::Acquired(
                Term { lease, began },
                self.etcd.all(&self.key("records/"))?,
            )),
            None => Ok(Acquisition::HeldBy("another agent".into())),
        });
        if !matches!(acquisition, Ok(Acquisition::Acquired(..)))
            && let Err(fault) = self.etcd.revoke(lease)
        {
            log::warn!("an unused etcd lease was not revoked, and will expire by itself: {fault}");
        }
        acquisition
    }

    /// Renews the lease and stores `changes`, unless the term is over. `step` grows with each call.
    pub fn renew(&self, term: Term, step: u64, changes: &Changes) -> Result<bool, Fault> {
        let (asked, key) = (self.fence.now(), self.key("holder"));
        let ttl = self.etcd.keep_alive(term.lease)?;
        let writes: Vec<_> = changes
            .iter()
            .map(|(name, json)| {
                let key = self.key(&format!("records/{name}"));
                match json {
                    Some(json) => Write::Put(key, json, 0),
                    None => Write::Delete(key),
                }
            })
            .collect();
        // An operator may have deleted `holder`, so that is compared even with nothing to write.
        let mut is_ours = !ttl.is_zero()
            && (!writes.is_empty()
                || self.etcd.txn(&[If::Created(&key, term.began)], &[])?.is_some());
        for (index, chunk) in writes.chunks(limits::ETCD_WRITES).enumerate() {
            let signed = self.sign(step, index);
            let tests = [If::Created(&key, term.began), If::Below(&key, &signed)];
            let writes = [chunk, &[Write::Put(key.clone(), &signed, term.lease)]].concat();
            is_ours = is_ours && self.etcd.txn(&tests, &writes)?.is_some();
        }
        // etcd counts from a moment after `asked`, so the fence closes before the lease ends.
        self.fence.open_until(asked + if is_ours { ttl } else { Duration::ZERO });
        Ok(is_ours)
    }

    pub fn resign(&self, term: Term) -> Result<(), Fault> {
        self.fence.open_until(self.fence.now());
        self.etcd.revoke(term.lease)
    }
}
