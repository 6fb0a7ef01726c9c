//! The record of each machine, and the watch on the cleanings under way.
//!
//! A record stays on disk. Memory has only what a diagnosis needs: the witness of each free machine,
//! and the repeat offenders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Change, NodeCache};
use crate::engine::Context;
use crate::model::call::Fault;
use crate::model::cleaning::{Cleaning, Expectation, Traces, Watched, Witness};
use crate::model::erasure::Erasure;
use crate::model::life::{Life, Passage};
use crate::model::order::Order;
use crate::model::{Node, State, Verb};
use crate::nodes::ironic::machine::{self, Look, Sights};
use crate::nodes::rules::job::Job;
use crate::store::{self, Kind};
use crate::time::Time;
use crate::{config, limits};

/// A cleaning that has not been seen for this long may have been replaced by another.
const LOST_FROM_SIGHT: Duration = Duration::from_mins(1);

/// One cleaning under way.
struct Watch {
    watched: Watched,
    /// What held for the machine before. `None` until its traces have been read.
    before: Option<Cleaning>,
    was_read: bool,
    /// It has waited for a ramdisk, so it is a real cleaning.
    has_waited: bool,
    /// The project that has released it.
    project: Option<Arc<str>>,
    last_seen: Time,
    /// The last look did not list it, so a poll has to show how it ended.
    has_left: bool,
}

#[derive(Default)]
pub struct Lives {
    /// By UUID.
    witnesses: BTreeMap<Arc<str>, Witness>,
    /// The repeat offenders, each with the time at which it stops being one.
    offenders: BTreeMap<Arc<str>, Time>,
    watches: BTreeMap<Arc<str>, Watch>,
    /// The nodes that another client has deployed, whose image has yet to be read.
    deployed: BTreeSet<Arc<str>>,
    is_looking: bool,
    next_look: Time,
    /// Nothing shows that this cloud cleans any node.
    never_cleans: bool,
}

/// The machine's record. One that cannot be read is logged, and treated as absent.
pub fn life(uuid: &str, context: &Context) -> Option<Life> {
    context.store.get(Kind::Life, uuid).inspect_err(|error| log::error!("{error}")).ok()?
}

/// The record of a machine that Ironic does not know by this name: a deleted one, or a renamed one.
/// Of several, it is the one with the latest event.
pub fn find_former(name: &str, context: &Context) -> Result<Option<(String, Life)>, store::Error> {
    let lives = context
        .store
        .keys(Kind::Life)?
        .into_iter()
        .filter_map(|uuid| Some((life(&uuid, context)?, uuid)));
    let named =
        lives.filter(|(life, uuid)| life.was_named(name) || uuid.eq_ignore_ascii_case(name));
    Ok(named
        .max_by_key(|(life, _)| life.events.back().map(|entry| entry.at))
        .map(|(life, uuid)| (uuid, life)))
}

/// Forgets the machines that Ironic no longer lists, oldest first, down to the limit.
pub fn tidy(cache: &NodeCache, context: &mut Context) -> Result<(), store::Error> {
    let mut uuids = context.store.keys(Kind::Life)?;
    uuids.retain(|uuid| cache.find(uuid).is_none());
    let excess = uuids.len().saturating_sub(limits::DELETED_MACHINES);
    let last_event = |uuid: &String| life(uuid, context)?.events.back().map(|entry| entry.at);
    let mut oldest = Vec::from_iter(uuids.into_iter().filter(|_| excess > 0));
    oldest.sort_by_cached_key(last_event);
    oldest.iter().take(excess).for_each(|uuid| context.store.remove(Kind::Life, uuid));
    Ok(())
}

/// What is known of the agent's own cleaning if no look has seen it: the steps that were sent.
fn unwatched_cleaning(job: &Job, order: &Order, node: &Node, now: Time) -> Option<Watched> {
    let steps = order.steps.as_ref().filter(|_| job.verb == Verb::Clean)?.expose();
    Some(Watched {
        began: node.provision_updated_at.unwrap_or(now),
        steps: Some(steps.iter().filter_map(|step| Some(step["step"].as_str()?.into())).collect()),
        is_unread: true,
        ..Watched::default()
    })
}

impl Lives {
    /// `traces` are fresher than the node's own, if there are any.
    pub fn cleaning(&self, node: &Node, traces: Option<Traces>) -> Cleaning {
        let traces = traces.or(node.traces.as_deref().copied()).unwrap_or_default();
        Cleaning::of(node, traces, self.witnesses.get(&node.uuid))
    }

    /// The project that last had the machine, if it is free and the agent saw that.
    pub fn last_project(&self, uuid: &str) -> Option<&Arc<str>> {
        self.witnesses.get(uuid)?.project.as_ref()
    }

    pub fn expectation(&self, settings: &config::Nodes) -> Expectation {
        settings.expect_cleaning.unwrap_or(if self.never_cleans {
            Expectation::None
        } else {
            Expectation::Any
        })
    }

    pub fn is_offered_unwiped(&self, node: &Node, settings: &config::Nodes) -> bool {
        node.provision_state == State::Available
            && self.cleaning(node, None).falls_short_of(self.expectation(settings))
    }

    pub fn is_repeat_offender(&self, uuid: &str, now: Time) -> bool {
        self.offenders.get(uuid).is_some_and(|until| now < *until)
    }

    /// The nodes whose cleaning seems to have ended.
    pub fn unread(&self) -> impl Iterator<Item = &str> {
        self.watches.iter().filter(|(_, watch)| watch.has_left).map(|(uuid, _)| &**uuid)
    }

    /// Changes the record of `node`, and begins one if there is none. A dry run begins none.
    pub fn change(&mut self, node: &Node, context: &mut Context, change: impl FnOnce(&mut Life)) {
        let before = life(&node.uuid, context);
        let Some(mut life) = before.clone().or((!context.dry_run).then(|| Life::begin(node)))
        else {
            return;
        };
        change(&mut life);
        let witness = life.witness();
        self.witnesses.remove(&node.uuid);
        if witness != Witness::default() && !life.was_occupied() {
            self.witnesses.insert(Arc::clone(&node.uuid), witness);
        }
        self.offenders.remove(&node.uuid);
        self.offenders.extend(life.offends_until().map(|until| (Arc::clone(&node.uuid), until)));
        if before.as_ref() != Some(&life) {
            context.store.put(Kind::Life, &node.uuid, &life);
        }
    }

    /// Takes in that a node has moved. `ours` is the job that has been sent for it, with its order.
    pub fn observe(
        &mut self,
        Change { old, new }: &Change,
        ours: Option<(&Job, &Order)>,
        erasure: Erasure,
        settings: &config::Nodes,
        context: &mut Context,
    ) {
        let (now, state, job) = (context.now, &new.provision_state, ours.map(|(job, _)| job));

        let (old, gap) =
            old.as_ref().map_or((None, Duration::MAX), |(node, gap)| (Some(&**node), *gap));
        let at_rest = old.filter(|old| !old.provision_state.is_busy());
        let has_record = context.store.contains(Kind::Life, &new.uuid);
        if state.is_busy() || state.is_held() {
            if let Some(old) = at_rest.filter(|_| !has_record) {
                self.change(old, context, |_| {});
            }
            if state.is_cleaning() && !context.dry_run {
                self.watch(new, old, context);
            }
            return;
        }
        let watch = self.watches.remove(&new.uuid);
        if old.is_none() && !has_record {
            return;
        }
        let seen_in = old
            .map(|old| old.provision_state.clone())
            .filter(|state| state.is_busy() || state.is_held());
        let sent = job.and_then(|job| Some(job.verb.mark(&job.before.state)?.0));
        let unwatched = ours.and_then(|(job, order)| unwatched_cleaning(job, order, new, now));
        let before = watch.as_ref().and_then(|it| it.before);
        let unwatched_before = before.or(at_rest.map(|old| self.cleaning(old, None)));
        let recorded = new.instance_info.as_deref().and_then(machine::image_of);
        let passage = Passage {
            is_unbroken: gap <= limits::sweep_validity(settings.sweep_interval) || job.is_some(),
            through: sent.or(seen_in),
            batch: job.map(|job| job.batch),
            image: job.and_then(|job| Some(job.image.as_ref()?.to.clone())).or(recorded),
            project: watch
                .as_ref()
                .map_or(old.and_then(Node::project), |it| it.project.as_ref())
                .cloned(),
            is_cleaning_off: erasure == Erasure::Off,
            // Ironic passes through `cleaning` even where it cleans nothing.
            cleaning: watch
                .filter(|it| {
                    now - it.last_seen <= LOST_FROM_SIGHT
                        && (it.has_waited || it.watched.steps.is_some())
                })
                .map(|it| (before, it.watched))
                .filter(|(_, watched)| watched.steps.is_some() || unwatched.is_none())
                .or(unwatched.map(|watched| (unwatched_before, watched)))
                .map(|(before, watched)| (before.unwrap_or(Cleaning::Unknown), watched)),
        };
        let was_deploying = matches!(passage.through, Some(State::Deploying | State::DeployWait));
        if *state == State::Active && was_deploying && passage.image.is_none() && !context.dry_run {
            self.deployed.insert(Arc::clone(&new.uuid));
        }
        self.change(old.unwrap_or(new), context, |life| life.observe(new, passage, now));
    }

    fn watch(&mut self, node: &Node, old: Option<&Node>, context: &Context) {
        let was_occupied = old.is_some_and(|old| old.provision_state.is_occupied());
        let new = Watch {
            watched: Watched {
                began: node.provision_updated_at.unwrap_or(context.now),
                ..Watched::default()
            },
            before: was_occupied.then_some(Cleaning::NotWiped),
            was_read: false,
            has_waited: false,
            project: old.filter(|_| was_occupied).and_then(Node::project).cloned(),
            last_seen: context.now,
            has_left: false,
        };
        let watch = self.watches.entry(Arc::clone(&node.uuid)).or_insert(new);
        watch.has_waited |= node.provision_state == State::CleanWait;
        watch.has_left = false;
        self.next_look = self.next_look.min(context.now + limits::CLEANING_LOOKS.0);
    }

    /// What has to be read now. [`Self::end_look`] has to follow.
    pub fn start_look(&mut self, context: &mut Context) -> Option<Look> {
        if self.is_looking
            || self.watches.is_empty() && self.deployed.is_empty()
            || !context.is_due(self.next_look)
        {
            return None;
        }
        self.is_looking = true;
        let newcomers = self
            .watches
            .iter()
            .filter(|(_, watch)| !watch.was_read)
            .map(|(uuid, _)| Arc::clone(uuid));
        Some(Look {
            has_cleanings: !self.watches.is_empty(),
            newcomers: newcomers.take(limits::NODES_PER_LOOK).collect(),
            deployed: std::iter::from_fn(|| self.deployed.pop_first())
                .take(limits::NODES_PER_LOOK)
                .collect(),
        })
    }

    /// `asked` is when the look began.
    pub fn end_look(
        &mut self,
        sights: Result<Sights, Fault>,
        asked: Time,
        cache: &NodeCache,
        context: &mut Context,
    ) {
        // Look again soon while a cleaning's steps are unseen, since a short one shows them for
        // only seconds. The longer a cleaning has run, the longer the pause.
        let (shortest, longest) = limits::CLEANING_LOOKS;
        let unseen = self.watches.values().filter(|watch| watch.watched.steps.is_none());
        let pause =
            unseen.map(|watch| (cache.ironic_time(asked) - watch.watched.began) / 100).min();
        self.is_looking = false;
        self.next_look = context.now + pause.unwrap_or(longest).clamp(shortest, longest);
        self.watches.retain(|uuid, _| cache.find(uuid).is_some());
        let Ok(Sights { mut cleanings, newcomers, images }) = sights else { return };
        for (uuid, watch) in self.watches.iter_mut().filter(|(_, watch)| watch.last_seen <= asked) {
            let seen = cleanings.remove(&**uuid);
            watch.has_left = seen.is_none()
                && cache.find(uuid).is_some_and(|it| !it.node.provision_state.is_held());
            let Some(seen) = seen else { continue };
            let Watched { began, steps, disks, inspected, .. } = std::mem::take(&mut watch.watched);
            watch.watched =
                Watched { began, disks, inspected, steps: seen.steps.clone().or(steps), ..seen };
            watch.last_seen = asked;
        }
        for (uuid, traces, known) in newcomers {
            let (Some(watch), Some(cached)) = (self.watches.get_mut(&uuid), cache.find(&uuid))
            else {
                continue;
            };
            let before = Cleaning::of(&cached.node, traces, self.witnesses.get(&uuid));
            watch.before.get_or_insert(before);
            (watch.was_read, watch.watched.disks, watch.watched.inspected) =
                (true, known.disks, known.inspected);
        }
        for (uuid, moved_at, image) in images {
            if let (Some(cached), Some(at), Some(image)) = (cache.find(&uuid), moved_at, image) {
                self.change(&cached.node, context, |life| life.note_image(at, image));
            }
        }
    }

    /// Works out after a sweep whether the whole cloud does not clean, which is the site's choice.
    pub fn review(&mut self, cache: &NodeCache, settings: &config::Nodes) {
        self.witnesses.retain(|uuid, _| cache.find(uuid).is_some());
        let (site, nodes) =
            (settings.automated_clean(), || cache.in_scope().map(|cached| &*cached.node));
        let shows_cleaning = |node: &Node| {
            node.traces.as_ref().is_some_and(|it| it.cleaning_began.or(it.cleaning_ended).is_some())
                || node.provision_state.is_cleaning()
                || node.automated_clean == Some(true)
        };
        // A node that is left unwiped without having opted out shows that its conductor does not clean.
        let shows_none = |node: &Node| {
            node.automated_clean.is_none()
                && node.provision_state == State::Available
                && self.cleaning(node, None) == Cleaning::NotWiped
        };
        self.never_cleans = nodes().all(|node| Erasure::of(node, site) == Erasure::Off)
            || site.is_none() && !nodes().any(shows_cleaning) && nodes().any(shows_none);
    }

    /// What an operator should know about the available nodes, though none needs attention for it.
    pub fn notes(&self, cache: &NodeCache, settings: &config::Nodes) -> Vec<String> {
        let count = |is_counted: &dyn Fn(&Node) -> bool| {
            let nodes = cache.in_scope().map(|cached| &*cached.node);
            nodes
                .filter(|node| node.provision_state == State::Available && is_counted(node))
                .count()
        };
        let is_unread = |node: &Node| {
            let is_open = |it: &Traces| {
                it.is_hidden
                    || it.lacks_history && it.deployed.is_none() && it.cleaning_began.is_none()
            };
            node.provision_updated_at.is_some() && node.traces.as_deref().is_none_or(is_open)
        };
        let unwiped = || count(&|node| self.cleaning(node, None) == Cleaning::NotWiped);
        let unproven = || {
            count(&|node| {
                matches!(self.cleaning(node, None), Cleaning::Unknown | Cleaning::StepsNotSeen)
            })
        };
        let (number, what) = match settings.expect_cleaning {
            Some(Expectation::None) => return Vec::new(),
            None if self.never_cleans => (
                unwiped(),
                "not wiped, and this cloud seems not to clean at all; expect_cleaning makes that a fault",
            ),
            Some(Expectation::Full) => (
                unproven(),
                "not seen to have had a full erase, which only a running agent can see",
            ),
            _ => (
                count(&is_unread),
                "not checked for a tenant's data yet, or hidden from this login; `node list --columns name,cleaning` reads them all",
            ),
        };
        Vec::from_iter((number > 0).then(|| format!("available nodes that are {what}: {number}")))
    }
}
