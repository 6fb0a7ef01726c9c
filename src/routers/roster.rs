//! Which routers are managed, and which of them are in memory.
//!
//! A router that needs nothing rests: its record stays in the store, and only a few words of its
//! view are kept. A sweep that finds it changed wakes it, and so does an operator.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Job, Routers, Unit};
use crate::config::Router;
use crate::engine::Context;
use crate::limits;
use crate::routers::rules::facts::View;
use crate::routers::rules::goal::Goal;
use crate::routers::rules::packed::{Packer, Unpacker};
use crate::routers::rules::record::{Record, State};
use crate::routers::rules::survey::digest;
use crate::store::{self, Kind};
use crate::time::Time;

pub struct Resting {
    pub spec: Arc<Router>,
    pub discovered: bool,
    /// `Configured`, or `Unknown` for a router that has no record yet.
    pub state: State,
    /// Of the goal and the view in which it was found to need nothing.
    pub digest: Option<u64>,
    /// The ids that its goal claims, the server's first.
    claims: Box<[u8]>,
    /// What [`Self::summary`] gives.
    summary: Box<[u8]>,
}

fn pack<'a>(lists: impl IntoIterator<Item = Vec<&'a String>>) -> Box<[u8]> {
    let mut packer = Packer::default();
    lists.into_iter().for_each(|words| _ = packer.words(words));
    packer.0.as_slice().into()
}

impl Resting {
    pub fn claims(&self) -> Vec<String> {
        Unpacker(&self.claims).words()
    }

    /// The MACs expected, which are also those found, the MACs attached, and the unmanaged ports.
    pub fn summary(&self) -> [Vec<String>; 3] {
        let mut from = Unpacker(&self.summary);
        [(); 3].map(|()| from.words())
    }

    /// Takes in a sweep. If that differs from the last, the router has to be woken.
    pub fn compare(&mut self, goal: &Goal, view: &View) {
        if self.digest != Some(digest(&(goal, view))) {
            (self.digest, self.claims) = (None, pack([goal.claims().collect()]));
        }
    }
}

impl Unit {
    fn new(spec: Arc<Router>, discovered: bool, record: Record) -> Box<Self> {
        let (goal, view, touched, error) = Default::default();
        Box::new(Self {
            spec,
            discovered,
            record,
            goal,
            view,
            touched,
            job: Job::None,
            error,
            was_well: false,
        })
    }
}

impl Routers {
    /// Every managed router's settings, and whether a tag declares it.
    pub(super) fn specs(&self) -> impl Iterator<Item = (&Arc<Router>, bool)> {
        let awake = self.units.values().map(|it| (&it.spec, it.discovered));
        awake.chain(self.resting.values().map(|it| (&it.spec, it.discovered)))
    }

    pub fn has(&self, name: &str) -> bool {
        let is_listed =
            || !self.is_in_charge() && self.rules.list.iter().any(|spec| spec.name == name);
        self.units.contains_key(name) || self.resting.contains_key(name) || is_listed()
    }

    /// Makes the roster match the configuration.
    pub(super) fn enlist(&mut self, context: &mut Context) -> Result<(), store::Error> {
        let rules = Arc::clone(&self.rules);
        let listed: BTreeSet<&str> = rules.list.iter().map(|spec| spec.name.as_str()).collect();
        self.retain(context, |name, discovered| {
            listed.contains(name) || discovered && rules.discovery.is_some()
        })?;
        self.units.values_mut().filter(|unit| unit.discovered).for_each(|unit| unit.goal = None);
        rules.list.iter().try_for_each(|spec| self.manage(spec, false, context))?;
        self.sweeps.restart(context.now);
        self.review_records(rules.discovery.is_some(), context)
    }

    pub(super) fn manage(
        &mut self,
        spec: &Arc<Router>,
        discovered: bool,
        context: &Context,
    ) -> Result<(), store::Error> {
        let name = &spec.name;
        if let Some(unit) = self.units.get_mut(name) {
            unit.goal.take_if(|_| unit.spec != *spec);
            (unit.spec, unit.discovered) = (Arc::clone(spec), discovered);
        } else if let Some(it) = self.resting.get_mut(name).filter(|it| it.spec == *spec) {
            (it.spec, it.discovered) = (Arc::clone(spec), discovered);
        } else {
            let spec = Arc::clone(spec);
            self.resting.remove(name);
            match self
                .dropped
                .remove(name)
                .map_or_else(|| self.stored(name, context), |it| Ok(Some(it)))?
            {
                Some(record) if !record.needs_nothing() => {
                    self.units.insert(name.clone(), Unit::new(spec, discovered, record));
                }
                record => {
                    let server =
                        record.as_ref().and_then(|it| it.server_id(&spec)).map(String::from);
                    let (state, claims) =
                        (record.unwrap_or_default().state, pack([server.iter().collect()]));
                    let it = Resting {
                        spec,
                        discovered,
                        state,
                        digest: None,
                        claims,
                        summary: Box::default(),
                    };
                    self.resting.insert(name.clone(), it);
                }
            }
        }
        Ok(())
    }

    fn stored(&self, name: &str, context: &Context) -> Result<Option<Record>, store::Error> {
        let mut record: Option<Record> = context.store.get(Kind::Router, name)?;
        record.iter_mut().for_each(|record| record.resume(&self.rules, context.now));
        Ok(record)
    }

    /// A resting router as it would be awake, until a sweep gives it its goal and view.
    pub(super) fn recall(
        &self,
        it: &Resting,
        context: &Context,
    ) -> Result<Box<Unit>, store::Error> {
        let record = self.stored(&it.spec.name, context)?;
        let record = record.unwrap_or_else(|| Record { since: context.now, ..Record::default() });
        let was_well = it.digest.is_some();
        Ok(Box::new(Unit { was_well, ..*Unit::new(Arc::clone(&it.spec), it.discovered, record) }))
    }

    /// Returns whether the router was resting.
    pub(super) fn wake(&mut self, name: &str, context: &Context) -> Result<bool, store::Error> {
        let Some(it) = self.resting.get(name) else { return Ok(false) };
        self.units.insert(name.into(), self.recall(it, context)?);
        Ok(self.resting.remove(name).is_some())
    }

    /// After a sweep's judgement. A guest has to be asked in each sweep, so its router never rests.
    pub(super) fn let_rest(&mut self, name: &str) {
        let Some(unit) = self.units.get(name) else { return };
        let is_idle = unit.job == Job::None && unit.spec.policy.guest.is_none();
        let Some(goal) = unit.goal.as_deref().filter(|_| is_idle && unit.record.needs_nothing())
        else {
            return;
        };
        let report = self.describe(unit, Time::default());
        let lists = [&report.macs_expected, &report.macs_attached, &report.unmanaged_ports];
        let it = Resting {
            spec: Arc::clone(&unit.spec),
            discovered: unit.discovered,
            state: unit.record.state,
            digest: Some(digest(&(goal, &unit.view))),
            claims: pack([goal.claims().collect()]),
            summary: pack(lists.map(|list| list.iter().collect())),
        };
        self.units.remove(name);
        self.resting.insert(name.into(), it);
    }

    /// Stops managing the routers that fail `keep`. Nothing in the cloud is touched.
    pub(super) fn retain(
        &mut self,
        context: &mut Context,
        keep: impl Fn(&str, bool) -> bool,
    ) -> Result<(), store::Error> {
        let leaving = self.specs().filter(|(spec, discovered)| !keep(&spec.name, *discovered));
        let leaving: BTreeSet<String> = leaving.map(|(spec, _)| spec.name.clone()).collect();
        leaving.iter().try_for_each(|name| self.wake(name, context).map(drop))?;
        self.queue.retain(|name| !leaving.contains(name));
        self.timers.retain(|(.., name)| !leaving.contains(name));
        for (name, unit) in self.units.extract_if(.., |name, _| leaving.contains(name)) {
            log::info!("router {name}: no longer managed; its VM and ports stay as they are");
            let mut record = Record { dropped: Some(context.now), ..unit.record };
            record.stand_down();
            context.save_router(&name, Some(&record));
            self.dropped.insert(name, record);
        }
        Ok(())
    }

    /// Starts the clock of the records that belong to no router, and removes those whose time is up.
    /// With `may_return`, a healthy one is left as it is, for a tag to declare it again.
    pub(super) fn review_records(
        &mut self,
        may_return: bool,
        context: &mut Context,
    ) -> Result<(), store::Error> {
        for name in context.store.keys(Kind::Router)? {
            if !self.has(&name) && !self.dropped.contains_key(&name) {
                let record =
                    self.stored(&name, context)?.filter(|it| !(may_return && it.needs_nothing()));
                self.dropped.extend(record.map(|record| (name, record)));
            }
        }
        self.dropped.retain(|name, record| {
            if record.dropped.is_none() {
                record.dropped = Some(context.now);
                context.save_router(name, Some(record));
            }
            let is_kept = record
                .dropped
                .is_some_and(|since| context.now - since < limits::DROPPED_ROUTER_AGE);
            if !is_kept {
                context.save_router(name, None);
            }
            is_kept
        });
        self.index_pairs();
        Ok(())
    }

    pub(super) fn index_pairs(&mut self) {
        let mut pairs = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (spec, _) in self.specs() {
            spec.pair
                .iter()
                .for_each(|pair| pairs.entry(pair.clone()).or_default().push(spec.name.clone()));
        }
        self.pairs = pairs;
    }

    /// Forgets every router, since another agent may change them now.
    pub(super) fn lay_down(&mut self, context: &mut Context) {
        context.unshared = None;
        (self.units, self.resting, self.pairs, self.dropped, self.timers) = Default::default();
        self.queue.retain(|_| false);
        self.sweeps.forget(context.now);
    }
}
