//! The open rows of all rollouts. A row is on disk, and only its place and its phase are in memory.
//! A rollout with no open row keeps nothing here.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::rules::table::{Deferral, Phase, Place, Table};
use crate::engine::Context;
use crate::model::Node;
use crate::model::order::Payload;
use crate::model::ready::Probe;
use crate::model::rollout::Groups;
use crate::nodes::rules::job::{self, Job};
use crate::nodes::work::batches::{Batch, Batches};
use crate::nodes::work::payloads;
use crate::store::{self, Kind, numbered};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub place: Place,
    pub phase: Phase,
    /// The job that the plan has made for the node. A copy of it is offered to the queue.
    pub job: Job,
    pub probe: Option<Probe>,
    /// The operation has succeeded, so a resume repeats only the checks.
    pub has_operated: bool,
    pub started: Option<Time>,
    /// Since when its `before` hook has said "not now".
    #[serde(default)]
    pub deferred_since: Option<Time>,
}

#[derive(Default)]
pub struct Rows {
    /// By batch.
    tables: BTreeMap<u64, Table>,
}

/// The key of a row, and of its own payload.
pub fn key(batch: u64, uuid: &str) -> String {
    format!("{}/{uuid}", numbered(batch))
}

/// The key of the payload that a rollout's rows share.
pub fn shared_key(batch: u64) -> String {
    key(batch, "shared")
}

pub fn get(batch: u64, uuid: &str, context: &Context) -> Result<Option<Row>, store::Error> {
    context.store.get(Kind::Row, &key(batch, uuid))
}

pub fn all(batch: u64, context: &Context) -> Result<Vec<Row>, store::Error> {
    Ok(context.store.range(Kind::Row, &key(batch, ""), &key(batch, "~"))?.into_values().collect())
}

/// Removes a row and its payload from the store.
pub fn erase(batch: u64, uuid: &str, context: &mut Context) {
    remove_payload(&key(batch, uuid), context);
    context.store.remove(Kind::Row, &key(batch, uuid));
}

/// Removing a payload truncates SQLite's write-ahead log. That is slow, so check first that it
/// exists.
fn remove_payload(key: &str, context: &mut Context) {
    if context.store.contains(Kind::Payload, key) {
        context.store.remove(Kind::Payload, key);
    }
}

impl Row {
    pub fn save(&self, context: &mut Context) {
        context.store.put(Kind::Row, &key(self.job.batch, &self.job.node), self);
    }

    /// Gives the row a payload of its own, which outlasts the shared one.
    pub fn set_payload(&mut self, payload: &Payload, context: &mut Context) {
        let key = key(self.job.batch, &self.job.node);
        remove_payload(&key, context);
        if !payload.is_empty() {
            context.store.put(Kind::Payload, &key, payload);
        }
        self.job.payload = (!payload.is_empty()).then_some(key);
        self.job.shared_payload = None;
    }

    /// What the row's node is sent. `None` if the state file has lost it.
    pub fn payload(&self, context: &Context) -> Option<Payload> {
        payloads::of_job(&self.job, &Node::named(&self.job.node, &self.job.name), context)
    }

    /// Takes in a copy of its job that has ended. Ironic keeps the config drive and the password. It
    /// forgets the steps, and may rewrite the image, so a resume sends those again.
    pub fn note_job(&mut self, ended: &Job, context: &mut Context) {
        self.job.before = ended.before.clone();
        self.job.erasure = ended.erasure;
        self.job.has_changed = ended.has_changed;
        let has_secret =
            |sent: &Payload| sent.config_drive.is_some() || sent.rescue_password.is_some();
        if let (job::Phase::Running { .. }, Some(sent)) = (
            ended.phase,
            self.payload(context).filter(|sent| has_secret(sent) && ended.later.is_empty()),
        ) {
            self.set_payload(
                &Payload { config_drive: None, rescue_password: None, ..sent },
                context,
            );
        }
    }
}

impl Rows {
    pub fn load(batches: &Batches, context: &Context) -> Result<Self, store::Error> {
        let mut rows = Self::default();
        for batch in batches.all() {
            let Some(groups) = context.store.get(Kind::Groups, &numbered(batch.id))? else {
                continue;
            };
            rows.open(batch, groups, &all(batch.id, context)?);
        }
        Ok(rows)
    }

    /// Takes in a rollout whose groups and rows are stored.
    pub fn open(&mut self, batch: &Batch, groups: Groups, rows: &[Row]) {
        let mut table =
            Table::new(batch.limits.clone().unwrap_or_default(), batch.max_failures, groups);
        for row in rows {
            table.set(&row.job.node, Some((row.place, row.phase)));
            if let Some(since) = row.deferred_since {
                table.defer(&row.job.node, Deferral { since, until: Time::default() });
            }
        }
        self.tables.insert(batch.id, table);
    }

    pub fn table(&self, batch: u64) -> Option<&Table> {
        self.tables.get(&batch)
    }

    pub fn table_mut(&mut self, batch: u64) -> Option<&mut Table> {
        self.tables.get_mut(&batch)
    }

    /// The batches that have open rows, oldest first.
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.tables.keys().copied()
    }

    /// The rollout in which the node waits or is under way.
    pub fn claim(&self, uuid: &str) -> Option<(u64, Phase)> {
        let phases = self.tables.iter().filter_map(|(id, table)| Some((*id, table.row(uuid)?.1)));
        phases.into_iter().find(|(_, phase)| *phase != Phase::Failed)
    }

    /// Takes in a row that is stored.
    pub fn index(&mut self, row: &Row) {
        if let Some(table) = self.tables.get_mut(&row.job.batch) {
            table.set(&row.job.node, Some((row.place, row.phase)));
        }
    }

    /// Stores a row that has changed.
    pub fn put(&mut self, row: &Row, context: &mut Context) {
        row.save(context);
        self.index(row);
    }

    pub fn remove(&mut self, batch: u64, uuid: &str, context: &mut Context) {
        erase(batch, uuid, context);
        if let Some(table) = self.tables.get_mut(&batch) {
            table.set(uuid, None);
        }
    }

    /// Forgets the shared payload once no row waits for it, and the rollout once it has no open row.
    pub fn tidy(&mut self, batch: u64, context: &mut Context) {
        let Some(table) = self.tables.get(&batch) else { return };
        if table.count_waiting() + table.started().len() > 0 {
            return;
        }
        remove_payload(&shared_key(batch), context);
        if table.is_empty() {
            context.store.remove(Kind::Groups, &numbered(batch));
            self.tables.remove(&batch);
        }
    }
}
