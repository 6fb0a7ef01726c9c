//! Batches: what one command has asked for, and the commands that have been given for it since.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::api::{Failure, NodeResult};
use crate::engine::Context;
use crate::limits;
use crate::model::Verb;
use crate::model::order::Order;
use crate::model::outcome::Outcome;
use crate::model::rollout::Limits;
use crate::store::{self, Kind, numbered};
use crate::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub id: u64,
    pub name: Option<String>,
    pub order: Order,
    pub user: String,
    /// The `--reason` of the command that began it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub created: Time,
    /// How long each of its nodes may wait to be sent.
    pub lifetime: Duration,
    pub max_failures: Option<u32>,
    /// Set if it is a rollout.
    pub limits: Option<Limits>,
    #[serde(default)]
    pub skips_preflight: bool,
    /// The flags that gave it secrets, which a retry has to give again.
    pub secrets: BTreeSet<String>,
    /// The batch whose former images it puts back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undoes: Option<u64>,

    /// A salted digest of the group of `apply` that it carries out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<u64>,
    /// Set if the agent ran inside a command (`--os-cloud`) that has since exited. Nothing in the
    /// batch is sent until a later command continues it.
    #[serde(default)]
    pub is_dormant: bool,
    /// Why a node could not be marked as out of service, if one could not.
    #[serde(default)]
    pub unmarked: Option<String>,

    /// Why it takes no more nodes.
    pub stopped: Option<String>,
    /// Who has paused it, in words, and since when. A rollout's other pauses follow from its rows.
    pub paused: Option<(String, Time)>,
    /// A person has resumed it at the pause after its canary.
    #[serde(default)]
    pub is_canary_approved: bool,
    #[serde(default)]
    pub resumes: u64,
    pub retried_as: Option<u64>,

    /// Results are numbered as they come, and a node has one for each attempt.
    results: u64,
    #[serde(default)]
    pub succeeded: usize,
    /// The failed results since the batch began or was last resumed.
    pub failures: u32,
    pub last_result: Option<Time>,
    /// How long its last nodes took, from their start to their success.
    pub node_time: Option<Duration>,
}

const COMMAND_ENDED: &str = "the command that ran it has ended";

fn result_key(batch: u64, number: u64) -> String {
    format!("{}/{}", numbered(batch), numbered(number))
}

impl Batch {
    pub fn new(id: u64, order: Order, user: &str, lifetime: Duration, created: Time) -> Self {
        Self {
            id,
            name: None,
            order,
            user: user.into(),
            reason: None,
            created,
            lifetime,
            max_failures: None,
            limits: None,
            skips_preflight: false,
            secrets: BTreeSet::new(),
            undoes: None,
            declared: None,
            is_dormant: false,
            unmarked: None,
            stopped: None,
            paused: None,
            is_canary_approved: false,
            resumes: 0,
            retried_as: None,
            results: 0,
            succeeded: 0,
            failures: 0,
            last_result: None,
            node_time: None,
        }
    }

    /// When what it has not sent is dropped.
    pub fn expires(&self) -> Time {
        self.created + self.lifetime
    }

    /// How long a node is taken to need, to decide whether it fits in a window.
    pub fn expected_node_time(&self) -> Duration {
        self.node_time
            .or(self.limits.as_ref().and_then(|limits| limits.boot_time))
            .unwrap_or_default()
    }

    /// Makes a dormant batch active again. It ends the pause that [`Batches::put_to_sleep`] set,
    /// but not a person's pause.
    pub fn wake(&mut self) {
        self.is_dormant = false;
        self.paused.take_if(|(why, _)| why == COMMAND_ENDED);
    }

    /// Whether `apply` has to wait for a person before it sends this group out again.
    pub fn has_ended_badly(&self) -> bool {
        self.stopped.is_some() || self.failures > 0
    }

    /// Stores a result. The batch has to be stored after it.
    pub fn add_result(&mut self, result: &NodeResult, context: &mut Context) {
        context.store.put(Kind::Result, &result_key(self.id, self.results), result);
        self.results += 1;
        self.last_result = Some(context.now);
        self.succeeded += usize::from(result.outcome == Outcome::Succeeded);
        if result.outcome.is_failure() {
            if self.failures == 0 {
                context.count("batches_failed_total", String::new());
            }
            self.failures += 1;
        }
    }

    /// The number of its next result.
    pub fn next_result(&self) -> u64 {
        self.results
    }

    /// Its results from number `from` on.
    pub fn results(&self, from: u64, context: &Context) -> Result<Vec<NodeResult>, store::Error> {
        let (first, end) =
            (result_key(self.id, from.min(self.results)), result_key(self.id, self.results));
        Ok(context.store.range(Kind::Result, &first, &end)?.into_values().collect())
    }

    /// Whether it is a plain batch that `--max-failures` stops.
    pub fn has_reached_max_failures(&self) -> bool {
        self.limits.is_none() && self.max_failures.is_some_and(|most| self.failures >= most)
    }

    /// Whether a person has yet to say that its canary, which nothing has seen boot, works.
    pub fn awaits_look(&self) -> bool {
        !self.is_canary_approved && self.limits.as_ref().is_some_and(|limits| limits.needs_look)
    }

    /// Whether it gives its nodes other images than those of their records.
    pub fn has_images(&self) -> bool {
        self.undoes.is_some()
            || self.secrets.contains("--image")
            || self.secrets.contains("--manifest")
    }

    pub fn save(&self, context: &mut Context) {
        context.store.put(Kind::Batch, &numbered(self.id), self);
    }
}

#[derive(Default)]
pub struct Batches(BTreeMap<u64, Batch>);

impl Batches {
    pub fn load(context: &Context) -> Result<Self, store::Error> {
        let stored = context.store.all::<Batch>(Kind::Batch)?.into_values();
        Ok(Self(stored.map(|batch| (batch.id, batch)).collect()))
    }

    /// The newest batch with this name.
    pub fn named(&self, name: &str) -> Option<&Batch> {
        self.all().rfind(|batch| batch.name.as_deref() == Some(name))
    }

    pub fn get(&self, id: u64) -> Result<&Batch, Failure> {
        let unknown =
            || Failure::Failed(format!("there is no batch {id}; see `pointsman batch list`"));
        self.0.get(&id).ok_or_else(unknown)
    }

    /// Oldest first.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Batch> + ExactSizeIterator {
        self.0.values()
    }

    pub fn is_dormant(&self, id: u64) -> bool {
        self.0.get(&id).is_some_and(|batch| batch.is_dormant)
    }

    pub fn put_to_sleep(&mut self, id: u64, has_work: bool, context: &mut Context) {
        self.update(id, context, |batch, context| {
            batch.is_dormant = true;
            if has_work && batch.stopped.is_none() {
                batch.paused.get_or_insert((COMMAND_ENDED.into(), context.now));
            }
        });
    }

    /// How long a node took in the last rollout of this verb.
    pub fn last_node_time(&self, verb: Verb) -> Option<Duration> {
        self.all().rev().filter(|batch| batch.order.verb == verb).find_map(|batch| batch.node_time)
    }

    /// The batch and its retries, oldest first.
    pub fn with_retries(&self, id: u64) -> impl Iterator<Item = &Batch> {
        std::iter::successors(self.0.get(&id), |earlier| self.0.get(&earlier.retried_as?))
    }

    /// Takes in a batch that is stored.
    pub fn insert(&mut self, batch: Batch) {
        self.0.insert(batch.id, batch);
    }

    /// Changes a batch, and stores it.
    pub fn update(
        &mut self,
        id: u64,
        context: &mut Context,
        change: impl FnOnce(&mut Batch, &mut Context),
    ) {
        if let Some(batch) = self.0.get_mut(&id) {
            change(batch, context);
            batch.save(context);
        }
    }

    /// Forgets the oldest batches that are not open, down to the limits. The newest always stays.
    pub fn prune(&mut self, is_open: impl Fn(u64) -> bool, context: &mut Context) {
        let mut results: u64 = self.all().map(|batch| batch.results).sum();
        while self.0.len() > limits::BATCHES || results > limits::BATCH_RESULTS {
            // To forget a group's failure would let `apply` send it out again.
            let halts_group = |it: &Batch| {
                let last = self.with_retries(it.id).last().unwrap_or(it);
                it.declared.is_some() && last.has_ended_badly()
            };
            let oldest = self
                .all()
                .take(self.0.len() - 1)
                .find(|it| !is_open(it.id) && !halts_group(it))
                .map(|it| it.id);
            let Some(batch) = oldest.and_then(|id| self.0.remove(&id)) else { return };
            for number in 0..batch.results {
                context.store.remove(Kind::Result, &result_key(batch.id, number));
            }
            context.store.remove(Kind::Batch, &numbered(batch.id));
            results -= batch.results;
        }
    }
}
