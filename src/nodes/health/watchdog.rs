//! The repairs of stuck nodes: which the settings allow, and what each node's repairs have cost.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::bounds::budget::{Breaker, Budget};
use crate::config::{self, Scope};
use crate::engine::Context;
use crate::model::Node;
use crate::nodes::fleet::cache::{CachedNode, NodeCache};
use crate::nodes::rules::route::Route;
use crate::nodes::rules::watchdog::{self, Repairs};
use crate::nodes::view::View;
use crate::store::{self, Kind};
use crate::time::Time;

pub struct Watchdog {
    /// By UUID.
    repairs: BTreeMap<String, Repairs>,
    breaker: Breaker,
}

impl Watchdog {
    pub fn load(settings: &config::Watchdog, context: &Context) -> Result<Self, store::Error> {
        let mut repairs: BTreeMap<String, Repairs> = context.store.all(Kind::Repair)?;
        for node in repairs.values_mut() {
            node.budget.rewind(&settings.repairs(), context.now);
        }
        let breaker = context.store.get(Kind::Agent, "node_breaker")?.unwrap_or_default();
        Ok(Self { repairs, breaker })
    }

    pub fn is_breaker_open(&self) -> bool {
        self.breaker.is_open()
    }

    pub fn budget(&self, uuid: &str) -> Budget {
        self.repairs.get(uuid).map(|repairs| repairs.budget.clone()).unwrap_or_default()
    }

    /// Judges a sweep. Returns the repairs that are due, unless too many nodes fail together.
    pub fn review(&mut self, view: View<'_>, context: &mut Context) -> Vec<(Arc<Node>, Route)> {
        let settings = &view.settings.watchdog;
        self.forget_healthy(view.cache, settings, context);
        let due = allowed_repairs(view, context.now);
        let fleet = view.cache.in_scope().count();
        let next = self.breaker.next(
            due.len(),
            fleet,
            settings.breaker,
            settings.healthy_after,
            context.now,
        );
        context.switch_breaker("node", &mut self.breaker, next, due.len());
        if self.breaker.is_open() { Vec::new() } else { due }
    }

    /// Charges one repair to the node. Returns whether it may be made.
    pub fn charge(
        &mut self,
        uuid: &str,
        settings: &config::Watchdog,
        context: &mut Context,
    ) -> bool {
        let repairs = self.repairs.entry(uuid.into()).or_default();
        let before = repairs.budget.clone();
        let charged = repairs.budget.charge(&settings.repairs(), context.now);
        if repairs.budget != before {
            context.store.put(Kind::Repair, uuid, repairs);
        }
        charged.is_ok()
    }

    /// Forgets the repairs of the nodes that have been healthy for `healthy_after`.
    fn forget_healthy(
        &mut self,
        cache: &NodeCache,
        settings: &config::Watchdog,
        context: &mut Context,
    ) {
        self.repairs.retain(|uuid, repairs| {
            let node = cache.find(uuid).map(|cached| &*cached.node);
            if !node.is_none_or(is_healthy) {
                repairs.healthy_since = None;
                return true;
            }
            // A node that has only left the share may come back with the same fault.
            let is_away = node.is_none() && *cache.scope() != Scope::All;
            let needed =
                if is_away { settings.repairs().max_cooldown } else { settings.healthy_after };
            let is_kept = context.now - *repairs.healthy_since.get_or_insert(context.now) < needed;
            if !is_kept {
                context.store.remove(Kind::Repair, uuid);
            }
            is_kept
        });
    }

    pub fn clear_cooldowns(&mut self, context: &mut Context) {
        for (uuid, repairs) in &mut self.repairs {
            if repairs.budget.cooling(context.now).is_some() {
                repairs.budget.end_cooldown();
                context.store.put(Kind::Repair, uuid, repairs);
            }
        }
    }

    pub fn reset(&mut self, uuid: &str, context: &mut Context) {
        self.repairs.remove(uuid);
        context.store.remove(Kind::Repair, uuid);
    }
}

/// Whether the node is seen to be at rest, and has not failed.
fn is_healthy(node: &Node) -> bool {
    let state = &node.provision_state;
    !node.is_unreadable() && !state.is_failed() && !state.is_busy()
}

/// The repairs that the settings allow for what the last readings show.
pub fn allowed_repairs(view: View<'_>, now: Time) -> Vec<(Arc<Node>, Route)> {
    let View { settings, cache, conductors, .. } = view;
    let repair = |CachedNode { node, trouble, .. }: &CachedNode| {
        let trouble = trouble.as_deref()?;
        let by_default = conductors.automated_clean(cache, &node.uuid, settings);
        let will_wipe = (cache.steps(&node.uuid)).is_some_and(|steps| {
            steps.provide_repeats_wipe(node, by_default, cache.ironic_time(now))
        });
        let repair =
            watchdog::repair(node, trouble, will_wipe, settings.release(), &settings.watchdog)?;
        Some((Arc::clone(node), repair))
    };
    cache.in_scope().filter_map(repair).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{State, UNREADABLE};
    use crate::nodes::fleet::conductors::tests::{Fleet, node};

    #[test]
    fn no_endless_loop_a_charge_outlasts_a_restart_and_clears_only_on_lasting_health() {
        let context = &mut Context::for_test();
        let mut fleet = Fleet::new(&["a"], context);
        let settings = fleet.settings.watchdog.clone();
        assert!(Watchdog::load(&settings, context).unwrap().charge("n", &settings, context));

        let mut watchdog = Watchdog::load(&settings, context).unwrap();
        let unreadable = State::Unknown(UNREADABLE.into());
        for (state, spent) in [
            (State::Available, 1),
            (State::Error, 1),
            (unreadable.clone(), 1),
            (unreadable, 1),
            (State::Available, 1),
            (State::Available, 0),
        ] {
            fleet.sweep_after(settings.healthy_after, &[node("n", state.clone())], context);
            watchdog.review(fleet.view(), context);
            assert_eq!(watchdog.budget("n").spent(), spent, "{state}");
        }
    }

    #[test]
    fn no_harm_unasked_a_repair_needs_its_setting_and_stops_when_many_nodes_fail() {
        let context = &mut Context::for_test();
        let mut fleet = Fleet::new(&["a"], context);
        let mut watchdog = Watchdog::load(&fleet.settings.watchdog, context).unwrap();
        let failed = ["1", "2", "3", "4", "5"].map(|uuid| node(uuid, State::Error));
        for (is_allowed, failures, repairs) in [(false, 1, 0), (true, 1, 1), (true, 5, 0)] {
            fleet.settings.watchdog.retry_teardown = is_allowed;
            fleet.sweep_after(Duration::ZERO, &failed[..failures], context);
            assert_eq!(watchdog.review(fleet.view(), context).len(), repairs);
        }
        assert!(watchdog.is_breaker_open());
    }
}
