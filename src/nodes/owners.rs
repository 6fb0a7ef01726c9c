//! All the owners of the node lane's state. Work that spans several of them borrows this.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::done::Done;
use super::fleet::cache::NodeCache;
use super::fleet::conductors::Conductors;
use super::fleet::lives::Lives;
use super::fleet::machines::Machines;
use super::fleet::reader::NodeReader;
use super::health::examiner::Examiner;
use super::health::jam::JamDetector;
use super::health::restart::Restarter;
use super::health::watchdog::Watchdog;
use super::ironic::Ironic;
use super::request::parts::Parts;
use super::request::waiters::Waiters;
use super::rollout::rows::Rows;
use super::rollout::rules::task::Ticket;
use super::rollout::runner::Runner;
use super::view::View;
use super::work::batches::Batches;
use super::work::gate_queue::GateQueue;
use super::work::jobs::{JobTable, Serial};
use super::work::origin::Origin;
use crate::engine::{Context, Outbox};
use crate::time::Time;
use crate::{config, store};

pub struct Owners {
    pub settings: Arc<config::Nodes>,
    pub ironic: Arc<Ironic>,
    pub runner: Runner,
    pub salt: String,
    pub started: Time,
    pub outbox: Outbox<Done>,

    pub waiters: Waiters,
    pub parts: Parts,
    pub is_trying_hook: bool,

    pub rows: Rows,
    /// The hooks, probes and questions to BMCs that are running.
    pub tasks: Vec<Ticket>,
    /// The rollouts whose present pause is in the history.
    pub noted_pauses: BTreeSet<u64>,

    pub origin: Origin,
    pub serial: Serial,
    pub jobs: JobTable,
    pub batches: Batches,
    pub gate: GateQueue,

    pub machines: Machines,
    pub lives: Lives,
    pub cache: NodeCache,
    pub conductors: Conductors,
    pub reader: NodeReader,

    pub examiner: Examiner,
    pub watchdog: Watchdog,
    pub jam: JamDetector,
    pub restarter: Restarter,
}

/// Like [`Owners::view`], but it borrows field by field, so that an owner outside the view can be
/// changed at the same time.
macro_rules! view {
    ($lane:expr) => {
        $crate::nodes::view::View {
            settings: &$lane.settings,
            jobs: &$lane.jobs,
            batches: &$lane.batches,
            rows: &$lane.rows,
            gate: &$lane.gate,
            machines: &$lane.machines,
            lives: &$lane.lives,
            cache: &$lane.cache,
            conductors: &$lane.conductors,
            examiner: &$lane.examiner,
        }
    };
}
pub(super) use view;

impl Owners {
    pub fn load(
        settings: Arc<config::Nodes>,
        ironic: Arc<Ironic>,
        runner: Runner,
        context: &mut Context,
    ) -> Result<Self, store::Error> {
        let batches = Batches::load(context)?;
        let rows = Rows::load(&batches, context)?;
        let mut cache = NodeCache::default();
        cache.set_scope(settings.scope.clone());
        Ok(Self {
            origin: Origin::load(ironic.session().place(), context)?,
            ironic,
            runner,
            salt: context.salt()?,
            started: context.now,
            outbox: Outbox::new(),
            waiters: Waiters::default(),
            parts: Parts::default(),
            is_trying_hook: false,
            noted_pauses: rows.ids().collect(),
            rows,
            tasks: Vec::new(),
            serial: Serial::load(context)?,
            jobs: JobTable::load(settings.queue, context)?,
            batches,
            gate: GateQueue::default(),
            machines: Machines::load(context)?,
            lives: Lives::default(),
            cache,
            conductors: Conductors::default(),
            reader: NodeReader::new(),
            examiner: Examiner::default(),
            watchdog: Watchdog::load(&settings.watchdog, context)?,
            jam: JamDetector::default(),
            restarter: Restarter::load(&settings.watchdog, context)?,
            settings,
        })
    }

    pub fn view(&self) -> View<'_> {
        view!(self)
    }

    /// After a restart of the conductor, ours or a person's, earlier refusals say nothing.
    pub fn forget_jam(&mut self, context: &mut Context) {
        self.jam.forget();
        self.restarter.note_possible_restart(self.cache.ironic_time(context.now), context);
    }
}
