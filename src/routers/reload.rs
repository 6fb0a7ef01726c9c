//! Starting, changing or removing the lane in two phases, so that a reload applies whole or not at all.

use std::sync::Arc;

use super::registry::{Registry, Update};
use super::{RouterClients, Routers};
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
            let update = registry.prepare_removal(context)?;
            return Ok(Self(Action::Remove(registry, update)));
        };
        let update_for = |lane: &Routers| {
            lane.is_leader().then(|| lane.registry.prepare_sync(settings, context)).transpose()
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
                lane.configure(settings, clients);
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
