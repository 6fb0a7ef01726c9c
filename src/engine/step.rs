//! Work for other threads. The thread that owns the state does no I/O but to its store.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::model::call::{CallResult, Fault};

/// Names a thread pool. Polls and sweeps run in the watch pools, so they continue while all of a
/// lane's workers are busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolKind {
    Nodes,
    NodeWatch,
    Hooks,
    Probes,
    Routers,
    RouterWatch,
    Lease,
    Notify,
}

impl PoolKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nodes => "nodes",
            Self::NodeWatch => "node-watch",
            Self::Hooks => "hooks",
            Self::Probes => "probes",
            Self::Routers => "routers",
            Self::RouterWatch => "router-watch",
            Self::Lease => "lease",
            Self::Notify => "notify",
        }
    }
}

/// One bounded piece of I/O. Run or abandoned, it yields exactly one event.
pub struct Step<E> {
    pub pool: PoolKind,
    /// It may change something, so it runs only once the records written before it are on disk.
    pub changes: bool,
    work: Box<dyn FnOnce(Option<Fault>) -> E + Send>,
}

impl<E: 'static> Step<E> {
    pub fn read<T, F: From<Fault>>(
        pool: PoolKind,
        work: impl FnOnce() -> Result<T, F> + Send + 'static,
        done: impl FnOnce(Result<T, F>) -> E + Send + 'static,
    ) -> Self {
        let work = |abandoned: Option<Fault>| {
            let panicked = |_| Err(Fault::Lost("an internal error; see the log".into()).into());
            done(match abandoned {
                Some(fault) => Err(fault.into()),
                None => catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked),
            })
        };
        Self { pool, changes: false, work: Box::new(work) }
    }

    pub fn change(
        pool: PoolKind,
        work: impl FnOnce() -> CallResult + Send + 'static,
        done: impl FnOnce(CallResult) -> E + Send + 'static,
    ) -> Self {
        Self::read(pool, work, done).after_commit()
    }

    pub fn after_commit(self) -> Self {
        Self { changes: true, ..self }
    }

    pub fn map<T: 'static>(self, wrap: fn(E) -> T) -> Step<T> {
        let Self { pool, changes, work } = self;
        Step { pool, changes, work: Box::new(move |fault| wrap(work(fault))) }
    }

    pub fn run(self) -> E {
        (self.work)(None)
    }

    pub fn abandon(self, why: &str) -> E {
        (self.work)(Some(Fault::NotSent(why.into())))
    }
}

/// The steps that a lane has made since the agent last took them.
pub type Outbox<E> = Vec<Step<E>>;
