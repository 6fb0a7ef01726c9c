//! Starting, changing or removing the lane in two phases, so that a reload applies whole or not at all.

use std::sync::Arc;

use super::registry::{Registry, Update};
use super::{CloudName, RouterClients, Routers, membership};
use crate::config::Router;
use crate::engine::Context;
use crate::{config, store};

/// All that new settings need from the store. Preparing it changes nothing, and applying it cannot fail.
pub struct Reload(Action);

/// An agent that stands by has no [`Update`]: it loads its routers when it takes over.
enum Action {
    Start(Box<Routers>, Option<Update>),
    Change(Arc<config::Routers>, RouterClients, Option<Update>),
    /// There is no `[routers]` section, so every stored router has left the configuration.
    Remove(Registry, Update),
}

impl Reload {
    pub fn prepare(
        current: Option<&Routers>,
        settings: Option<&Arc<config::Routers>>,
        clients: RouterClients,
        context: &Context,
    ) -> Result<Self, store::Error> {
        let Some(settings) = settings else {
            let registry = Registry::load(context)?;
            let update = membership::for_removal(context)?;
            return Ok(Self(Action::Remove(registry, update)));
        };
        let update_for = |lane: &Routers| {
            lane.is_leader()
                .then(|| membership::for_settings(&lane.registry, settings, context))
                .transpose()
        };
        if let Some(lane) = current {
            return Ok(Self(Action::Change(Arc::clone(settings), clients, update_for(lane)?)));
        }
        let lane = Routers::new(Arc::clone(settings), clients, Registry::load(context)?, context);
        let update = update_for(&lane)?;
        Ok(Self(Action::Start(Box::new(lane), update)))
    }

    /// `current` is the lane that this was prepared for. Returns the lane that follows it.
    pub fn apply(self, current: Option<Routers>, context: &mut Context) -> Option<Routers> {
        let (mut lane, update) = match self.0 {
            Action::Start(lane, update) => (*lane, update),
            Action::Change(settings, clients, update) => {
                let mut lane = current?;
                let keeps_sweep = reads_the_same(&lane, &settings, &clients);
                lane.configure(settings, clients);
                if keeps_sweep {
                    change_routers(&mut lane, update, context);
                    return Some(lane);
                }
                lane.registry.forget_discovered_goals();
                (lane, update)
            }
            Action::Remove(mut registry, update) => {
                registry.apply(update, context);
                return None;
            }
        };
        if let Some(update) = update {
            lane.apply(update, context);
            lane.sweeper.restart(context.now);
        }
        Some(lane)
    }
}

/// Whether a sweep made with the old settings is still valid for the routers that do not change.
fn reads_the_same(lane: &Routers, settings: &config::Routers, clients: &RouterClients) -> bool {
    let old = &lane.settings;
    old.projects == settings.projects
        && old.discovery == settings.discovery
        && old.default_cloud() == settings.default_cloud()
        && clients.clouds.keys().all(|cloud| !has_moved(cloud, lane, clients))
}

fn change_routers(lane: &mut Routers, update: Option<Update>, context: &mut Context) {
    let Some(update) = update else { return };
    if lane.sweeper.is_running() {
        lane.registry.exclude_from_sweep(&update);
    }
    lane.apply(update, context);
    lane.sweeper.bring_forward(context.now);
}

/// Whether the name `cloud` is in both the old and the new clients, with different endpoints or
/// scope.
fn has_moved(cloud: &CloudName, lane: &Routers, clients: &RouterClients) -> bool {
    let place = |clients: &RouterClients| Some(clients.clouds.get(cloud)?.session().place());
    place(&lane.clients).zip(place(clients)).is_some_and(|(old, new)| old != new)
}

/// Refuses settings that would carry on a router's reboot or rebuild in another cloud.
pub fn check_clouds(
    lane: &Routers,
    settings: &config::Routers,
    clients: &RouterClients,
) -> Result<(), String> {
    for router in lane.registry.all_active() {
        if router.record.rebuild.is_none() && router.record.disruption.is_none() {
            continue;
        }
        let Router { name, cloud, server, .. } = &*router.spec;
        let listed = settings.list.iter().find(|spec| spec.name == *name && spec.server == *server);
        let old = lane.clients.clouds.get(cloud);
        let new = clients.clouds.get(listed.map_or(cloud, |spec| &spec.cloud));
        if old.zip(new).is_some_and(|(old, new)| old.session().place() != new.session().place()) {
            return Err(format!(
                "router {name} is being rebooted or rebuilt, and the new settings name another cloud \
                 for it; reload when that has ended, or after `pointsman router debug {name}`"
            ));
        }
    }
    Ok(())
}
