//! The routers that servers declare by a tag.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Routers;
use crate::engine::Context;
use crate::routers::rules::goal::declared_by;
use crate::routers::rules::survey::{Key, Survey};
use crate::store;

impl Routers {
    /// Manages the routers that tags declare, and lets go of those whose tag or server has gone.
    pub(super) fn discover(
        &mut self,
        survey: &Survey,
        context: &mut Context,
    ) -> Result<(), store::Error> {
        let rules = Arc::clone(&self.rules);
        let Some((tag, model)) = &rules.discovery else { return Ok(()) };
        let (mut taken, mut found) = (BTreeSet::new(), BTreeSet::new());
        for (spec, discovered) in self.specs() {
            let server = self.server_of(&spec.name);
            if !discovered {
                taken.extend([spec.name.clone(), spec.server.clone()].into_iter().chain(server));
            } else if server.is_some_and(|id| survey.misses(&id)) {
                found.insert(spec.name.clone());
            }
        }
        // While its VM is being replaced, a router has no server to carry the tag.
        let known = self.units.iter().filter(|(_, unit)| unit.discovered);
        let records = known.map(|(name, unit)| (name, &unit.record)).chain(&self.dropped);
        let drafts = records.filter_map(|(name, record)| {
            Some((name.clone(), record.blueprint.as_ref()?.tags.clone()))
        });
        let drafts: Vec<_> = drafts.filter(|(_, tags)| tags.contains(tag)).collect();
        let tagged = survey.servers.find(Key::Tag(tag));
        let tagged = tagged.filter(|it| !taken.contains(&it.name) && !taken.contains(&it.id));
        for (name, tags) in tagged.map(|it| (it.name, it.tags)).chain(drafts) {
            if found.insert(name.clone()) {
                self.manage(&Arc::new(declared_by(tag, model, &name, &tags)), true, context)?;
            }
        }
        self.retain(context, |name, discovered| !discovered || found.contains(name))?;
        self.review_records(false, context)
    }

    /// The id of the server that the router had when it was last read.
    fn server_of(&self, name: &str) -> Option<String> {
        match self.units.get(name) {
            Some(unit) => unit.record.server_id(&unit.spec).map(Into::into),
            None => self.resting.get(name)?.claims().into_iter().next(),
        }
    }
}
