//! Restarting the local conductor, where the settings allow it and nothing else helps.

use std::time::Duration;

use super::jam::{JamDetector, locks_held};
use crate::bounds::budget::Budget;
use crate::engine::{Context, Notice, PoolKind, Step};
use crate::model::call::{CallResult, Receipt};
use crate::nodes::Done;
use crate::nodes::fleet::cache::CachedNode;
use crate::nodes::rules::restart::{Conductor, NoRestart, Restarts};
use crate::nodes::rules::watchdog::{Trouble, is_released_by_restart};
use crate::nodes::view::View;
use crate::store::{self, Kind};
use crate::time::Time;
use crate::{config, process};

pub struct Restarter {
    restarts: Restarts,
    is_restarting: bool,
    /// Why a conductor that needs it is not restarted.
    obstacle: Option<NoRestart>,
    healthy_since: Option<Time>,
}

impl Restarter {
    pub fn load(settings: &config::Watchdog, context: &Context) -> Result<Self, store::Error> {
        let mut restarts: Restarts =
            context.store.get(Kind::Agent, "restarts")?.unwrap_or_default();
        restarts.budget.rewind(&settings.restarts(), context.now);
        Ok(Self { restarts, is_restarting: false, obstacle: None, healthy_since: None })
    }

    pub fn is_restarting(&self) -> bool {
        self.is_restarting
    }

    pub fn obstacle(&self) -> Option<NoRestart> {
        self.obstacle
    }

    pub fn budget(&self) -> &Budget {
        &self.restarts.budget
    }

    /// When the conductor may last have been restarted, by Ironic's clock.
    pub fn last_restart(&self) -> Option<Time> {
        self.restarts.refusals_void_until
    }

    pub fn note_possible_restart(&mut self, ironic_now: Time, context: &mut Context) {
        // Ironic's `Date` has whole seconds.
        let until = ironic_now + Duration::from_secs(1);
        self.change(context, |restarts| restarts.refusals_void_until = Some(until));
    }

    /// Judges the local conductor by a sweep. Returns its restart, if one is due.
    pub fn review(
        &mut self,
        view: View<'_>,
        jam: &JamDetector,
        context: &mut Context,
    ) -> Option<Step<Done>> {
        let conductor = local_conductor(view, jam);
        let settings = &view.settings.watchdog;
        let now = context.now;
        let needs_restart = conductor.jammed || conductor.orphans > 0;
        // While the conductors cannot be read, no orphan and no jam is known to be the local one's.
        let is_healthy = conductor.running && !needs_restart;
        if !is_healthy {
            self.healthy_since = None;
        }
        if self.is_restarting || view.cache.in_scope().any(CachedNode::is_suspect) {
            return None;
        }
        if needs_restart {
            let restart = self.restart(conductor, settings, context);
            self.obstacle = restart.as_ref().err().copied();
            return restart.ok();
        }
        self.obstacle = None;
        if !is_healthy {
            return None;
        }
        let healthy_for = now - *self.healthy_since.get_or_insert(now);
        self.change(context, |restarts| {
            restarts.orphans = None;
            if healthy_for >= settings.healthy_after {
                restarts.budget = Budget::default();
            }
        });
        None
    }

    fn restart(
        &mut self,
        conductor: Conductor,
        settings: &config::Watchdog,
        context: &mut Context,
    ) -> Result<Step<Done>, NoRestart> {
        let command = settings.restart_command.clone().ok_or(NoRestart::NoCommand)?;
        let now = context.now;
        if let Some(hold) = context.held() {
            self.restarts.clone().charge(conductor, settings, now)?;
            return Err(NoRestart::Held(hold));
        }
        self.change(context, |restarts| restarts.charge(conductor, settings, now))?;
        let detail = if conductor.jammed {
            "it is jammed".into()
        } else {
            format!("it holds {} orphans", conductor.orphans)
        };
        context.record(Notice {
            subject: "conductor",
            actor: "watchdog",
            event: "restart",
            detail,
            log: Some(log::Level::Warn),
            counter: Some(("conductor_restarts_total", String::new())),
            ..Notice::default()
        });
        self.is_restarting = true;
        let timeout = settings.restart_timeout;
        let run = move || process::run(&command, &[], timeout).map(|_| Receipt::default());
        Ok(Step::change(PoolKind::NodeWatch, run, Done::Restarted))
    }

    pub fn finish(&mut self, result: &CallResult, context: &mut Context) {
        self.is_restarting = false;
        let log = result.is_err().then_some(log::Level::Error);
        context.record(Notice { log, ..Notice::of_call("conductor", "restart", result) });
    }

    pub fn clear_cooldown(&mut self, context: &mut Context) {
        let now = context.now;
        self.change(context, |restarts| {
            restarts.orphans = None;
            if restarts.budget.cooling(now).is_some() {
                restarts.budget.end_cooldown();
            }
        });
    }

    pub fn reset(&mut self, context: &mut Context) {
        self.change(context, |restarts| *restarts = Restarts::default());
    }

    fn change<T>(&mut self, context: &mut Context, change: impl FnOnce(&mut Restarts) -> T) -> T {
        let before = self.restarts.clone();
        let returned = change(&mut self.restarts);
        if self.restarts != before {
            context.store.put(Kind::Agent, "restarts", &self.restarts);
        }
        returned
    }
}

fn local_conductor(view: View<'_>, jam: &JamDetector) -> Conductor {
    let health = view.conductors.health();
    let local = view.conductors.local(view.settings).map(|member| &member.hostname);
    let is_local = |uuid: &str| local.is_none() || health.owners.get(uuid) == local;
    let is_local_orphan = |cached: &&CachedNode| {
        cached.trouble.as_deref() == Some(&Trouble::Orphan)
            && is_released_by_restart(&cached.node, view.settings.release())
            && is_local(&cached.node.uuid)
    };
    Conductor {
        running: local.is_some_and(|name| health.running.contains(name)),
        jammed: jam.jammed_since().is_some() && jam.refused_node().is_some_and(is_local),
        orphans: view.cache.in_scope().filter(is_local_orphan).count(),
        live_work: locks_held(view, local) + view.unseen_calls(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::call::Fault;
    use crate::model::{Node, State};
    use crate::nodes::fleet::conductors::tests::{Fleet, node};
    use crate::nodes::ironic::Health;

    /// One conductor, which may be restarted, and has a confirmed orphan.
    fn fleet_with_orphan(context: &mut Context) -> Fleet {
        let mut fleet = Fleet::new(&["a"], context);
        fleet.settings.watchdog.restart_command = Some(vec!["true".into()]);
        let owners = [("orphan".into(), "a".into())].into();
        fleet.conductors.note_health(Health { owners, ..fleet.conductors.health().clone() });
        for pause in [Duration::ZERO, fleet.settings.watchdog.confirm_after] {
            fleet.sweep_after(pause, &[node("orphan", State::Deploying)], context);
        }
        fleet
    }

    #[test]
    fn no_harm_unasked_a_conductor_is_restarted_only_while_it_works_on_no_node() {
        let (context, jam) = (&mut Context::for_test(), &JamDetector::default());
        let mut fleet = fleet_with_orphan(context);
        let mut restarter = Restarter::load(&fleet.settings.watchdog, context).unwrap();
        let locked = Node { reservation: Some("a".into()), ..node("other", State::Deploying) };
        fleet.sweep_after(Duration::ZERO, &[locked], context);
        assert!(restarter.review(fleet.view(), jam, context).is_none());
        assert_eq!(restarter.obstacle(), Some(NoRestart::Working(1)));

        fleet.sweep_after(Duration::ZERO, &[node("other", State::Active)], context);
        assert!(restarter.review(fleet.view(), jam, context).is_some_and(|step| step.changes));
        let stored = Restarter::load(&fleet.settings.watchdog, context).unwrap();
        assert_eq!(stored.budget().spent(), 1);
    }

    #[test]
    fn no_endless_loop_a_useless_restart_is_not_forgotten_while_the_conductors_cannot_be_read() {
        let (context, jam) = (&mut Context::for_test(), &JamDetector::default());
        let mut fleet = fleet_with_orphan(context);
        let mut restarter = Restarter::load(&fleet.settings.watchdog, context).unwrap();
        assert!(restarter.review(fleet.view(), jam, context).is_some());
        restarter.finish(&Ok(Receipt::default()), context);

        let readable = fleet.conductors.health().clone();
        let unreadable = Health::unreadable(Fault::Lost("no answer".into()));
        for health in [unreadable.clone(), unreadable, readable] {
            context.tick(context.now + fleet.settings.watchdog.healthy_after);
            fleet.conductors.note_health(health);
            assert!(restarter.review(fleet.view(), jam, context).is_none());
        }
        assert_eq!(restarter.obstacle(), Some(NoRestart::Useless));
        assert_eq!(restarter.budget().spent(), 1);
    }
}
