//! Taking in a sweep: every router gets its goal, and those that have changed are evaluated.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::registry::{Contested, Registry};
use super::router::{ActiveRouter, Condition, IdleRouter, ReadError};
use super::rules::facts::{Guest, View};
use super::rules::goal::Goal;
use super::rules::inventory::Inventory;
use super::rules::machine::Next;
use super::rules::resolve;
use super::sweeper::{Inventories, Sweeper};
use super::{CloudName, Routers, discovery, steps};
use crate::engine::Context;
use crate::model::call::Fault;
use crate::time::Time;
use crate::{config, limits};

pub fn finish(
    lane: &mut Routers,
    began: Time,
    inventories: Result<Inventories, Fault>,
    context: &mut Context,
) {
    if lane.sweeper.finish(began) {
        take_in(lane, began, inventories, context);
    }
    lane.registry.include_all_in_sweep();
}

fn take_in(
    lane: &mut Routers,
    began: Time,
    inventories: Result<Inventories, Fault>,
    context: &mut Context,
) {
    lane.registry.note_sweep_end(began);
    let inventories = inventories.unwrap_or_else(|fault| {
        lane.clients.clouds.keys().map(|cloud| (cloud.clone(), Err(fault.clone()))).collect()
    });
    let mut read = BTreeMap::new();
    let mut errors = BTreeMap::new();
    for (cloud, inventory) in inventories {
        match accept(lane, &cloud, inventory, context) {
            Ok(inventory) => {
                lane.sweeper.note_read(&cloud, context.now);
                read.insert(cloud, inventory);
            }
            Err(message) => {
                errors.insert(cloud, ReadError { message, began });
            }
        }
    }
    for (cloud, error) in &errors {
        lane.registry.restart_health_clocks(cloud);
        for name in lane.registry.active_names(|router| router.spec.cloud == *cloud) {
            lane.registry.note_unreadable(&name, error, context);
        }
    }
    lane.sweeper.note_errors(errors, context.now);

    let mut to_evaluate = refresh_active(lane, &read, began, context.now);
    lane.registry.compare_idle(&read);
    let contested = lane.registry.drop_contested();
    to_evaluate.extend(wake_changed(lane, &read, &contested, context));
    drop(read);
    approve_detaches(&mut lane.registry, &lane.sweeper, &lane.settings, context);
    lane.registry.review_breaker(&lane.settings, context);
    for name in to_evaluate {
        steps::evaluate(lane, &name, context);
    }
}

/// The inventory, if it can be believed. The routers that its tags declare are then managed.
fn accept(
    lane: &mut Routers,
    cloud: &CloudName,
    inventory: Result<Inventory, Fault>,
    context: &mut Context,
) -> Result<Inventory, String> {
    let inventory = inventory.map_err(|fault| fault.to_string())?;
    if inventory.ports.is_empty() && lane.registry.expects_ports(cloud) {
        return Err("Neutron's list of ports is suddenly empty".into());
    }
    if cloud == lane.settings.default_cloud() {
        let update = discovery::prepare(&lane.registry, &lane.settings, &inventory, context);
        if let Some(update) = update.map_err(|error| error.to_string())? {
            lane.apply(update, context);
        }
    }
    Ok(inventory)
}

fn resolve(inventory: &Inventory, router: &ActiveRouter) -> (Goal, View) {
    let ActiveRouter { spec, record, .. } = router;
    let (mut goal, view) = resolve::resolve(inventory, spec, record.server_id(spec));
    goal.refuse_another_cloud(spec, record, &view);
    (goal, view)
}

/// Gives each active router its goal, and the sweep's view unless it has a newer one. Returns those
/// that took the view.
fn refresh_active(
    lane: &mut Routers,
    read: &BTreeMap<CloudName, Inventory>,
    began: Time,
    now: Time,
) -> Vec<String> {
    let mut refreshed = Vec::new();
    for name in lane.registry.active_names(|router| read.contains_key(&router.spec.cloud)) {
        if lane.registry.is_excluded_from_sweep(&name) {
            continue;
        }
        let Some(router) = lane.registry.active(&name) else { continue };
        let (goal, view) = resolve(&read[&router.spec.cloud], router);
        let is_newest = router.last_step < began && !lane.queue.is_working(&name);
        let is_new_goal = router.goal.as_ref().is_none_or(|old| old.slots != goal.slots);
        lane.registry.set_goal(&name, goal);
        if is_newest {
            // What the guest said last is shown until it is asked again.
            let guest = lane.registry.replace_guest(&name, Guest::NotAsked);
            lane.registry.set_view(&name, View { guest, ..view });
            refreshed.push(name);
            continue;
        }
        if is_new_goal {
            // The router's own view was read for the old goal, and lacks the new ports. Without
            // them no detach would be approved, and the attach would be sent before the detach.
            lane.registry.add_missing_ports(&name, view);
        }
        if !lane.queue.is_scheduled(&name) {
            steps::schedule(lane, &name, Next::Read, now);
        }
    }
    refreshed
}

/// Activates the idle routers that have changed. They are evaluated one by one, so that a restart
/// never has the whole fleet in memory. Those returned have to wait until the detaches are counted.
fn wake_changed(
    lane: &mut Routers,
    read: &BTreeMap<CloudName, Inventory>,
    contested: &Contested,
    context: &mut Context,
) -> Vec<String> {
    let now = context.now;
    let is_due = |router: &&IdleRouter| {
        !router.is_unchanged()
            || router.healthy_since.is_some_and(|since| now - since >= lane.settings.healthy_after)
            || !contested.is_empty() && router.claims().iter().any(|id| contested.contains_key(id))
    };
    let due: Vec<_> = lane
        .registry
        .all_idle()
        .filter(is_due)
        .filter(|router| !lane.registry.is_excluded_from_sweep(&router.spec.name))
        .map(|router| (Arc::clone(&router.spec), router.condition))
        .collect();
    let mut backlog =
        lane.registry.all_active().filter(|router| is_in_backlog(lane, router, now)).count();
    let mut with_detaches = Vec::new();
    for (count, (spec, condition)) in (1..).zip(due) {
        let Some(inventory) = read.get(&spec.cloud) else { continue };
        let name = &spec.name;
        if let Err(error) = lane.registry.activate(name, &lane.settings, context) {
            log::error!("router {name} is skipped in this sweep: {error}");
            continue;
        }
        let Some(router) = lane.registry.active(name) else { continue };
        let (mut goal, view) = resolve(inventory, router);
        goal.drop_contested(contested);
        lane.registry.set_goal(name, goal);
        lane.registry.set_view(name, view);
        let router = lane.registry.active(name);
        if router.is_some_and(|router| router.unapproved(lane.settings.max_nics).is_empty()) {
            steps::evaluate(lane, name, context);
            // A dry run defers nothing: it has to report on every router, and each extra sweep
            // would read the whole fleet again.
            if !context.dry_run {
                admit_or_defer(lane, name, condition, &mut backlog, now);
            }
        } else {
            with_detaches.push(name.clone());
        }
        // Pending writes take memory too. The context logs a failure, and then holds all changes.
        if count % limits::ROUTER_PAGE_ITEMS == 0
            && context.store.is_dirty()
            && context.store_error.is_none()
        {
            let _ = context.commit();
        }
    }
    with_detaches
}

fn is_in_backlog(lane: &Routers, router: &ActiveRouter, now: Time) -> bool {
    router.can_be_deferred() && lane.queue.pending_since(&router.spec.name, now).is_some()
}

/// Makes the router idle again if the backlog is full, which bounds the routers in memory. The
/// limit is doubled for one that was healthy until this sweep, so that it need not wait behind the
/// first plugging of a whole fleet.
fn admit_or_defer(lane: &mut Routers, name: &str, was: Condition, backlog: &mut usize, now: Time) {
    if !lane.registry.active(name).is_some_and(|router| is_in_backlog(lane, router, now)) {
        return;
    }
    let most = limits::ROUTER_BACKLOG * if was == Condition::Changed { 2 } else { 1 };
    if *backlog < most {
        *backlog += 1;
    } else {
        lane.queue.cancel_timer(name);
        lane.registry.defer(name, lane.settings.max_nics);
        lane.sweeper.note_deferred();
    }
}

/// Lets detaches through, unless they are so many that the change looks like a mistake. Those stay
/// withheld, however few of them are left, until they are approved or no longer wanted.
fn approve_detaches(
    registry: &mut Registry,
    sweeper: &Sweeper,
    settings: &config::Routers,
    context: &mut Context,
) {
    let mut wanted = Vec::new();
    let mut no_longer_wanted = Vec::new();
    for router in registry.all_active() {
        let is_resolved = router.goal.as_ref().is_some_and(|goal| goal.refusal.is_none());
        if !is_resolved || sweeper.error_of(&router.spec.cloud).is_some() {
            continue;
        }
        if !router.record.withheld {
            let ports = router.safe_detaches(settings.max_nics);
            if !ports.is_empty() {
                wanted.push((router.spec.name.clone(), ports));
            }
        } else if router.diagnose(settings.max_nics).obstacles.is_empty() {
            no_longer_wanted.push(router.spec.name.clone());
        }
    }
    for name in no_longer_wanted {
        registry.edit(&name, context, |record| record.withheld = false);
    }
    let are_too_many = wanted.len() > settings.max_detach_routers;
    for (name, ports) in wanted {
        if are_too_many {
            registry.edit(&name, context, |record| record.withheld = true);
        } else {
            registry.edit(&name, context, |record| record.approved.extend(ports));
        }
    }
}
