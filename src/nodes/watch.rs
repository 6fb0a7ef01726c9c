//! The watchdog at work: noting what is stuck, and making the repairs that are allowed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::fleet::{Fleet, Known};
use super::{Done, Nodes};
use crate::api::{NodeResult, Results, Submission, Target, Work};
use crate::budget::Breaker;
use crate::call::{CallResult, Receipt};
use crate::engine::{Context, PoolKind};
use crate::nodes::ironic::Conductors;
use crate::nodes::rules::Node;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::order::{Order, Payload};
use crate::nodes::rules::ring::{Placement, Scope, is_named};
use crate::nodes::rules::steps::common_silence;
use crate::nodes::rules::watchdog::{self, Conductor, Repair, Repairs, Restarts, Trouble};
use crate::outcome::Outcome;
use crate::store::{self, Kind};
use crate::time::Time;
use crate::{config, process};

/// A refusal that is older than this at first sight, or that the fleet has moved on from for
/// [`OUTLIVED_BY`], is taken to be from an earlier run of the conductor.
const REFUSAL_AGE: Duration = Duration::from_hours(24);
const OUTLIVED_BY: Duration = Duration::from_mins(10);

#[derive(Clone, Copy)]
pub struct Silence {
    pub nodes: usize,
    /// By Ironic's clock.
    pub since: Time,
    /// Two sweeps in a row have seen it.
    is_confirmed: bool,
}

pub struct Watch {
    /// By UUID.
    pub repairs: BTreeMap<String, Repairs>,
    pub breaker: Breaker,
    pub restarts: Restarts,
    pub restarting: bool,
    /// Why an ailing conductor is not restarted.
    pub no_restart: Option<String>,
    /// A node that was refused a worker, and when we learnt of it. Nothing has been accepted since.
    refusal: Option<(String, Time)>,
    pub jammed_since: Option<Time>,
    /// The conductors whose ramdisks have all fallen silent.
    silences: BTreeMap<Placement, Silence>,
    /// As the last sweep found them.
    pub conductors: Conductors,
    healthy_since: Option<Time>,
    /// In a dry run, what would have been done.
    pub would: Vec<(String, String)>,
}

impl Watch {
    pub fn load(rules: &config::Watchdog, context: &Context) -> Result<Self, store::Error> {
        let mut repairs: BTreeMap<String, Repairs> = context.store.all(Kind::Repair)?;
        repairs.values_mut().for_each(|it| it.budget.rewind(&rules.repairs(), context.now));
        let mut restarts: Restarts =
            context.store.get(Kind::Agent, "restarts")?.unwrap_or_default();
        restarts.budget.rewind(&rules.restarts(), context.now);
        let breaker = context.store.get(Kind::Agent, "node_breaker")?.unwrap_or_default();
        let (restarting, no_restart, refusal, jammed_since, healthy_since, would) =
            Default::default();
        Ok(Self {
            repairs,
            breaker,
            restarts,
            restarting,
            no_restart,
            refusal,
            jammed_since,
            silences: BTreeMap::new(),
            conductors: Conductors::default(),
            healthy_since,
            would,
        })
    }

    pub fn silences(&self) -> impl Iterator<Item = (&Placement, &Silence)> {
        self.silences.iter().filter(|(_, silence)| silence.is_confirmed)
    }

    pub fn is_jammed(&self) -> bool {
        self.jammed_since.is_some() || self.silences().next().is_some()
    }

    pub fn refused_node(&self) -> Option<&str> {
        self.refusal.as_ref().map(|(uuid, _)| uuid.as_str())
    }

    /// Work on `node` was accepted, which clears its own conductor and no other.
    pub fn accepted(&mut self, fleet: &Fleet, node: &str) {
        let refuser = self.refused_node().and_then(|refused| fleet.desk(refused));
        if fleet.ring.is_shared() && refuser.is_some() && refuser != fleet.desk(node) {
            return;
        }
        if self.jammed_since.take().is_some() {
            log::info!("the conductor accepts work again");
        }
        self.refusal = None;
    }
}

impl Nodes {
    pub(super) fn note_refusal(&mut self, uuid: String, now: Time) {
        if self.fleet.find(&uuid).is_some_and(|known| self.fleet.scope.holds(&known.node)) {
            // Only the local conductor can be restarted, so another's jam must not hide its own.
            let local = self.fleet.ring.local(self.rules.watchdog.conductor.as_deref());
            let is_local = |uuid: &str| {
                local.is_some_and(|it| self.fleet.desk(uuid).as_ref() == Some(&it.hostname))
            };
            if self.watch.refused_node().is_none_or(|earlier| is_local(&uuid) && !is_local(earlier))
            {
                (self.watch.refusal, self.watch.jammed_since) = (Some((uuid, now)), None);
            }
            self.reads.sweep_by(now + self.rules.watchdog.confirm_after);
        }
    }

    /// Finds in a reading the traces that Ironic's refusals and acceptances leave, whoever asked.
    /// Returns the nodes that were refused.
    pub(super) fn find_refusals(&mut self, nodes: &[Arc<Node>], now: Time) -> Vec<String> {
        let newest = nodes
            .iter()
            .filter(|node| !node.was_refused())
            .filter_map(|node| node.provision_updated_at)
            .max()
            .unwrap_or_default();
        let (ironic_now, void_until) =
            (self.fleet.ironic_time(now), self.watch.restarts.refusals_void_until);
        let mut refused = Vec::new();
        for node in nodes {
            let Some(moved_at) = node.provision_updated_at else { continue };
            let old = self.fleet.find(&node.uuid).map(|known| (&known.node, known.age.asked));
            if old.is_some_and(|(old, _)| old.provision_updated_at >= Some(moved_at)) {
                continue;
            }
            let is_recent = ironic_now - moved_at < REFUSAL_AGE && newest - moved_at < OUTLIVED_BY;
            if node.was_refused()
                && old.map_or(is_recent, |(old, _)| old.provision_state == node.provision_state)
            {
                refused.extend((Some(moved_at) > void_until).then(|| node.uuid.clone()));
            } else if let (Some((old, read)), Some((_, noted))) = (old, &self.watch.refusal)
                && read >= *noted
                && !old.provision_state.is_working()
            {
                self.watch.accepted(&self.fleet, &node.uuid);
            }
        }
        refused
    }

    /// After a restart of the conductor, ours or the operator's, earlier refusals say nothing.
    pub(super) fn forget_jam(&mut self, context: &mut Context) {
        // Ironic's `Date` has whole seconds.
        self.watch.restarts.refusals_void_until =
            Some(self.fleet.ironic_time(context.now) + Duration::from_secs(1));
        (self.watch.refusal, self.watch.jammed_since) = (None, None);
        self.watch.silences.clear();
        context.store.put(Kind::Agent, "restarts", &self.watch.restarts);
    }

    pub(super) fn note_trouble(
        &mut self,
        uuid: &str,
        asked: Time,
        before: Option<Trouble>,
        context: &mut Context,
    ) {
        let Some(known) = self
            .fleet
            .find(uuid)
            .filter(|known| known.age.asked == asked && self.fleet.scope.holds(&known.node))
        else {
            return;
        };
        let state = &known.node.provision_state;
        if let Some(trouble) = known.trouble.as_deref().filter(|now| before.as_ref() != Some(now)) {
            log::warn!("node {} is stuck in {state}: {trouble}", known.node.label());
            context.note(
                known.node.label(),
                Some(uuid),
                "watchdog",
                "stuck",
                &format!("{state}: {trouble}"),
                None,
            );
        }
        if known.is_suspect()
            || known.trouble.as_deref() == Some(&Trouble::Orphan) && before.is_none()
        {
            self.reads.sweep_by(
                context.now
                    + if known.is_suspect() {
                        self.rules.watchdog.confirm_after
                    } else {
                        Duration::ZERO
                    },
            );
        }
    }

    /// Acts on a complete reading of the fleet.
    pub(super) fn review(&mut self, conductors: Conductors, asked: Time, context: &mut Context) {
        self.watch.would.clear();
        for name in conductors.dead.difference(&self.watch.conductors.dead) {
            log::error!("conductor {name} is dead; start it again");
        }
        self.review_silences(&conductors, asked, context);
        self.review_conductor(&conductors, context);
        self.watch.conductors = conductors;
        self.clear_repairs(context);
        let rules = &self.rules.watchdog;
        let ailing =
            self.fleet.all().filter_map(|known| Some((&known.node, known.trouble.as_deref()?)));
        let repairable: Vec<(Arc<Node>, Repair)> = ailing
            .filter_map(|(node, trouble)| {
                let steps = self.fleet.steps(&node.uuid);
                let repair =
                    watchdog::repair(node, trouble, steps, self.fleet.version, &self.rules)?;
                Some((node.clone(), repair))
            })
            .collect();
        let breaker = self.watch.breaker.next(
            repairable.len(),
            self.fleet.all().count(),
            rules.breaker,
            rules.healthy_after,
            context.now,
        );
        context.switch_breaker("node", &mut self.watch.breaker, breaker, repairable.len());
        let refuser =
            self.watch.jammed_since.and(self.watch.refused_node()).map(|it| self.fleet.desk(it));
        let jammed: Vec<Placement> =
            self.watch.silences().map(|(desk, _)| desk.clone()).chain(refuser).collect();
        for (node, repair) in repairable {
            let desk = self.fleet.desk(&node.uuid);
            let is_spared =
                |jammed: &Placement| jammed.is_some() && desk.is_some() && *jammed != desk;
            if !self.watch.breaker.is_open() && jammed.iter().all(is_spared) {
                self.repair(&node, repair, context);
            }
        }
    }

    /// Finds the conductors that run, and accept no heartbeat.
    fn review_silences(&mut self, conductors: &Conductors, asked: Time, context: &mut Context) {
        // After a restart, the ramdisks get a whole time-out to call again.
        let restarted = self.watch.restarts.refusals_void_until.unwrap_or_default();
        let mut last_heard: BTreeMap<Placement, Vec<Time>> = BTreeMap::new();
        for Known { node, .. } in self.fleet.all() {
            let group = node.conductor_group.as_deref().unwrap_or_default();
            if let Some(since) = self.fleet.steps(&node.uuid).and_then(|it| it.silent_since(node))
                && !conductors.unserved_groups.contains(group)
            {
                let desk = self.fleet.desk(&node.uuid);
                last_heard.entry(desk).or_default().push(since.max(restarted));
            }
        }
        let (timeout, ironic_now) = (self.rules.heartbeat_timeout(), self.fleet.ironic_time(asked));
        let confirm_after = self.rules.watchdog.confirm_after;
        let earlier = std::mem::take(&mut self.watch.silences);
        for (desk, times) in last_heard {
            let Some(since) = common_silence(&times, timeout, ironic_now) else { continue };
            let is_confirmed = earlier.contains_key(&desk);
            if !is_confirmed {
                self.reads.sweep_by(context.now + confirm_after);
            } else if earlier.get(&desk).is_some_and(|silence| !silence.is_confirmed) {
                let detail = format!("it accepts no heartbeat from {} waiting nodes", times.len());
                log::error!("the conductor seems jammed: {detail}");
                context.note("conductor", None, "watchdog", "jammed", &detail, None);
            }
            let silence = Silence { nodes: times.len(), since, is_confirmed };
            self.watch.silences.insert(desk, silence);
        }
    }

    fn repair(&mut self, node: &Node, repair: Repair, context: &mut Context) {
        if context.dry_run {
            self.watch.would.push((node.label().into(), format!("would {} it", repair.verb)));
        }
        let work = Work::New(Order::plain(repair.verb));
        let targets = vec![Target { node: node.uuid.clone(), ..Target::default() }];
        let submission = Submission {
            work,
            targets,
            payload: Payload::default(),
            max_failures: None,
            expire_after: None,
            dry_run: false,
        };
        if context.hold().is_some()
            || self.marks.contains_key(&node.uuid)
            || self.is_full_for(&submission)
        {
            return;
        }
        let repairs = self.watch.repairs.entry(node.uuid.clone()).or_default();
        let before = repairs.budget.clone();
        let charged = repairs.budget.charge(&self.rules.watchdog.repairs(), context.now);
        if repairs.budget != before {
            context.store.put(Kind::Repair, &node.uuid, repairs);
        }
        // Admission commits the charge before the job.
        if charged.is_ok() && self.admit(&submission, Some(repair), "watchdog", context).is_ok() {
            context.count("node_repairs_total", format!("verb=\"{}\"", repair.verb));
        }
    }

    /// Forgets the repairs of the nodes that have been sound for long enough.
    fn clear_repairs(&mut self, context: &mut Context) {
        self.watch.repairs.retain(|uuid, repairs| {
            let state = self.fleet.find(uuid).map(|known| &known.node.provision_state);
            let is_sound = state.is_none_or(|state| {
                !state.is_failed() && !state.is_working() && !state.is_waiting()
            });
            repairs.healthy_since = is_sound.then(|| repairs.healthy_since.unwrap_or(context.now));
            // A node that has only left the share may come back as sick as it was.
            let rules = &self.rules.watchdog;
            let is_away = state.is_none() && self.fleet.scope != Scope::All;
            let patience = if is_away { rules.repairs().max_cooldown } else { rules.healthy_after };
            let is_kept = repairs.healthy_since.is_none_or(|since| context.now - since < patience);
            if !is_kept {
                context.store.remove(Kind::Repair, uuid);
            }
            is_kept
        });
    }

    fn review_conductor(&mut self, conductors: &Conductors, context: &mut Context) {
        let rules = &self.rules.watchdog;
        let holds_lock = |name: Option<&Arc<str>>, node: &Node| {
            let live =
                node.reservation.as_ref().filter(|holder| !conductors.dead.contains(*holder));
            live.is_some_and(|holder| name.is_none_or(|name| is_named(name, holder)))
        };
        let locks = |name| self.fleet.kept().filter(|known| holds_lock(name, &known.node)).count();
        let refuser = self.watch.refused_node().and_then(|uuid| conductors.owners.get(uuid));
        if let Some((_, noted)) =
            self.watch.refusal.as_ref().filter(|_| self.watch.jammed_since.is_none())
        {
            if context.now - *noted >= rules.confirm_after && locks(refuser) == 0 {
                log::error!(
                    "the conductor is jammed: it is idle, and refuses work until it is restarted"
                );
                context.note(
                    "conductor",
                    None,
                    "watchdog",
                    "jammed",
                    "it is idle, and refuses work",
                    None,
                );
                self.watch.jammed_since = Some(*noted);
            } else {
                self.reads.sweep_by(context.now + rules.confirm_after);
            }
        }

        let local = self.fleet.ring.local(rules.conductor.as_deref()).map(|it| &it.hostname);
        // A restart does not release a node that is in maintenance.
        let orphans = || {
            self.fleet.all().filter(|known| {
                known.trouble.as_deref() == Some(&Trouble::Orphan) && !known.node.maintenance
            })
        };
        let is_unseen = |job: &&Job| match job.phase {
            Phase::Running { at } => {
                self.fleet.find(&job.node).is_none_or(|known| known.age.asked <= at)
            }
            _ => job.is_out(),
        };
        let calls = self.started().filter(is_unseen).count() + self.line.unseen(&self.fleet);
        let conductor = Conductor {
            running: local.is_some_and(|name| conductors.running.contains(name)),
            jammed: self.watch.jammed_since.is_some() && (local.is_none() || refuser == local)
                || self.watch.silences().any(|(desk, _)| desk.is_none() || desk.as_ref() == local),
            orphans: orphans()
                .filter(|known| local.is_none() || conductors.owners.get(&known.node.uuid) == local)
                .count(),
            live_work: locks(local) + calls,
        };
        let is_unsettled = self.watch.restarting || self.fleet.all().any(Known::is_suspect);
        if conductor.jammed || conductor.orphans > 0 {
            self.watch.healthy_since = None;
            if !is_unsettled {
                self.watch.no_restart = self.restart(conductor, context).err();
            }
        } else if !is_unsettled {
            let before = self.watch.restarts.clone();
            (self.watch.no_restart, self.watch.restarts.orphans) = (None, None);
            if context.now - *self.watch.healthy_since.get_or_insert(context.now)
                >= rules.healthy_after
            {
                self.watch.restarts.budget = Default::default();
            }
            if self.watch.restarts != before {
                context.store.put(Kind::Agent, "restarts", &self.watch.restarts);
            }
        }
    }

    fn restart(&mut self, conductor: Conductor, context: &mut Context) -> Result<(), String> {
        let rules = &self.rules.watchdog;
        let command = rules.restart_command.clone().ok_or("restart_command is not set")?;
        if conductor.live_work > 0 {
            self.reads.sweep_by(context.now + rules.confirm_after);
        }
        let mut restarts = self.watch.restarts.clone();
        let charged = restarts.charge(conductor, rules, context.now);
        if let Some(hold) = context.hold() {
            self.watch
                .would
                .extend(charged.ok().map(|()| ("conductor".into(), "would restart it".into())));
            return Err(hold.into());
        }
        if restarts != self.watch.restarts {
            context.store.put(Kind::Agent, "restarts", &restarts);
            self.watch.restarts = restarts;
        }
        charged?;
        let why = if conductor.jammed {
            "it is jammed".into()
        } else {
            format!("it holds {} orphans", conductor.orphans)
        };
        log::warn!("restarting the conductor: {why}");
        context.note("conductor", None, "watchdog", "restart", &why, None);
        context.count("conductor_restarts_total", String::new());
        self.watch.restarting = true;
        let timeout = rules.restart_timeout;
        let run = move || process::run(&command, &[], timeout).map(|_| Receipt::default());
        self.outbox.push(crate::engine::Step::change(PoolKind::NodeWatch, run, |result| {
            Done::Restarted(result)
        }));
        Ok(())
    }

    pub(super) fn restarted(&mut self, result: &CallResult, context: &mut Context) {
        self.watch.restarting = false;
        context.note_call("conductor", None, "restart", result);
        match result {
            Ok(_) => self.resume(context),
            Err(fault) => log::error!("the conductor's restart failed: {fault}"),
        }
        self.paces.clear();
        self.fleet.doubt_orphans();
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        for (uuid, repairs) in
            self.watch.repairs.iter_mut().filter(|(_, it)| it.budget.cooling(context.now).is_some())
        {
            repairs.budget.end_cooldown();
            context.store.put(Kind::Repair, uuid, repairs);
        }
        if self.watch.restarts.budget.cooling(context.now).is_some() {
            self.watch.restarts.budget.end_cooldown();
        }
        self.watch.restarts.orphans = None;
        context.store.put(Kind::Agent, "restarts", &self.watch.restarts);
        self.reads.sweep_by(context.now);
    }

    /// `node reset`. With no names, it resets what belongs to the conductor.
    pub(super) fn reset(&mut self, names: &[String], user: &str, context: &mut Context) -> Results {
        self.reads.sweep_by(context.now);
        let done = |node: &str, uuid| NodeResult {
            node: node.into(),
            uuid,
            outcome: Outcome::Succeeded,
            reason: "its counters are cleared".into(),
        };
        let mut results = Vec::new();
        if names.is_empty() {
            self.watch.restarts = Restarts::default();
            self.forget_jam(context);
            results.push(done("conductor", None));
        }
        for name in names {
            results.push(match self.fleet.find(name) {
                Some(known) => {
                    self.watch.repairs.remove(&known.node.uuid);
                    context.store.remove(Kind::Repair, &known.node.uuid);
                    done(known.node.label(), Some(known.node.uuid.clone()))
                }
                None => NodeResult {
                    outcome: Outcome::Refused,
                    reason: "the last sweep saw no such node".into(),
                    ..done(name, None)
                },
            });
        }
        results.iter().for_each(|it| {
            context.note(
                &it.node,
                it.uuid.as_deref(),
                user,
                "asked",
                &format!("reset: {}", it.reason),
                None,
            )
        });
        Results { batch: None, results }
    }
}
