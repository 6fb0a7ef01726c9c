//! Which Ironic the accepted jobs are for.
//!
//! After a change of address or login, the agent may be talking to the wrong Ironic. There the
//! jobs' nodes would be missing, which would end every job. So readings from a new address are
//! ignored until one of them shows a node that accepted work is for.

use crate::engine::Context;
use crate::model::call::Fault;
use crate::nodes::fleet::read::Read;
use crate::nodes::ironic::{ReadError, Reading};
use crate::nodes::view::View;
use crate::store::{self, Kind};
use crate::time::Time;

const KEY: &str = "ironic";

const ANOTHER_IRONIC: &str = "[nodes] has changed, and this Ironic has none of the nodes of the \
    accepted jobs, so they wait. Put the old address or login back; if this one is meant, run \
    `pointsman node reset --conductor`, which ends those jobs";

/// Each Ironic is known by its [`crate::credentials::Cloud::place`].
pub struct Origin {
    of_jobs: Option<u64>,
    configured: u64,
    configured_at: Time,
}

impl Origin {
    pub fn load(configured: u64, context: &Context) -> Result<Self, store::Error> {
        let of_jobs = context.store.get(Kind::Agent, KEY)?;
        Ok(Self { of_jobs, configured, configured_at: Time::default() })
    }

    /// Returns whether it has changed.
    pub fn configure(&mut self, configured: u64, now: Time) -> bool {
        let has_changed = configured != self.configured;
        if has_changed {
            self.configured = configured;
            self.configured_at = now;
        }
        has_changed
    }

    /// Whether `read` went to the Ironic of earlier settings.
    pub fn is_outdated(&self, read: &Read) -> bool {
        read.asked < self.configured_at
    }

    /// A node that each poll has to ask for, while it is not known whether this is its Ironic.
    pub fn witness<'v>(&self, view: View<'v>) -> Option<&'v str> {
        self.of_jobs.filter(|place| *place != self.configured).and_then(|_| view.our_nodes().next())
    }

    pub fn check(
        &mut self,
        reading: Box<Reading>,
        view: View<'_>,
        context: &mut Context,
    ) -> Result<Box<Reading>, ReadError> {
        if self.witness(view).is_some()
            && !reading.nodes.iter().any(|node| view.is_ours(&node.uuid))
        {
            return Err(Fault::NotSent(ANOTHER_IRONIC.into()).into());
        }
        self.accept(context);
        Ok(reading)
    }

    /// Records that the accepted jobs belong to the Ironic that is configured now.
    pub fn accept(&mut self, context: &mut Context) {
        if self.of_jobs != Some(self.configured) {
            self.of_jobs = Some(self.configured);
            context.store.put(Kind::Agent, KEY, &self.configured);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Node;
    use crate::nodes::fleet::conductors::tests::Fleet;
    use crate::nodes::work::jobs::tests::full_table;

    #[test]
    fn accepted_means_finished_a_new_address_counts_once_it_has_shown_a_node_of_the_jobs() {
        let context = &mut Context::for_test();
        let mut fleet = Fleet::new(&["a"], context);
        fleet.jobs = full_table(1, context);
        Origin::load(1, context).unwrap().accept(context);
        let mut moved = Origin::load(2, context).unwrap();
        assert_eq!(moved.witness(fleet.view()), Some("node-1"));
        for (uuid, counts) in [("stranger", false), ("node-1", true), ("stranger", true)] {
            let mut reading = Box::<Reading>::default();
            reading.nodes.push(Node { uuid: uuid.into(), ..Node::default() }.into());
            assert_eq!(moved.check(reading, fleet.view(), context).is_ok(), counts, "{uuid}");
        }
        assert_eq!(Origin::load(2, context).unwrap().witness(fleet.view()), None);
    }
}
