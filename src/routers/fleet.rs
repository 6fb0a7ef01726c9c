//! The guards that look at all routers together: double claims, mass detaches and the breaker.

use std::collections::{BTreeMap, BTreeSet};

use super::{Routers, Unit};
use crate::engine::Context;
use crate::routers::rules::ports;
use crate::routers::rules::survey::digest;

/// The ids that several routers claim, with their names.
pub type Contested = BTreeMap<String, Vec<String>>;

impl Routers {
    /// A router whose cloud was not read keeps its claims.
    pub(super) fn contested(&self) -> Contested {
        let claims = || {
            let awake = self.units.iter().filter_map(|(name, unit)| {
                Some((name, unit.goal.as_ref()?.claims().cloned().collect()))
            });
            let all = awake.chain(self.resting.iter().map(|(name, it)| (name, it.claims())));
            all.flat_map(|(name, ids): (_, Vec<_>)| ids.into_iter().map(move |id| (id, name)))
        };
        // Digests spare holding every id of the fleet at once.
        let mut digests: Vec<u64> = claims().map(|(id, _)| digest(&id)).collect();
        digests.sort_unstable();
        let twice: BTreeSet<u64> =
            digests.windows(2).filter(|it| it[0] == it[1]).map(|it| it[0]).collect();
        let mut contested = BTreeMap::<_, Vec<_>>::new();
        for (id, name) in
            claims().take_while(|_| !twice.is_empty()).filter(|(id, _)| twice.contains(&digest(id)))
        {
            contested.entry(id).or_default().push(name.clone());
        }
        contested.values_mut().for_each(|names| names.sort());
        contested.retain(|_, names| names.len() > 1);
        contested
    }

    /// Lets detaches through, unless they are so many that the change looks like a mistake. Those
    /// stay withheld, however few of them are left, until they are approved or no longer wanted.
    pub(super) fn approve_few(&mut self, context: &mut Context) {
        let mut wanted = Vec::new();
        for (name, unit) in &mut self.units {
            let Unit { spec, record, goal: Some(goal), view, .. } = &mut **unit else { continue };
            if self.sweeps.errors.contains_key(&spec.cloud) {
                continue;
            }
            let diagnosis = ports::diagnose(spec, goal, view, record, self.rules.max_nics);
            if !diagnosis.unapproved.is_empty() && goal.refusal.is_none() && !record.hands_off {
                wanted.push((name, record, diagnosis.unapproved));
            } else if record.withheld && diagnosis.obstacles.is_empty() {
                record.withheld = false;
                context.save_router(name, Some(record));
            }
        }
        wanted.retain(|(_, record, _)| !record.withheld);
        let is_mass = wanted.len() > self.rules.max_detach_routers;
        for (name, record, ports) in wanted {
            match is_mass {
                true => record.withheld = true,
                false => record.approved.extend(ports.iter().map(|port| port.id.clone())),
            }
            context.save_router(name, Some(record));
        }
    }

    pub(super) fn diagnose<'u>(&self, unit: &'u Unit) -> ports::Diagnosis<'u> {
        let goal = unit.goal.as_deref().filter(|goal| goal.refusal.is_none());
        goal.map(|goal| {
            ports::diagnose(&unit.spec, goal, &unit.view, &unit.record, self.rules.max_nics)
        })
        .unwrap_or_default()
    }

    pub(super) fn unapproved(&self, unit: &Unit) -> Vec<String> {
        self.diagnose(unit)
            .unapproved
            .iter()
            .filter(|_| !unit.record.hands_off)
            .map(|port| port.id.clone())
            .collect()
    }

    pub(super) fn review_breaker(&mut self, context: &mut Context) {
        let failing = self
            .units
            .values()
            .filter(|unit| {
                unit.record.is_failing(&unit.view, self.rules.hotplug_timeout, context.now)
            })
            .count();
        let next = self.breaker.next(
            failing,
            self.units.len() + self.resting.len(),
            self.rules.breaker,
            self.rules.healthy_after,
            context.now,
        );
        if next != self.breaker {
            context.share(super::tenure::BREAKER);
        }
        context.switch_breaker("router", &mut self.breaker, next, failing);
    }

    /// Why no router may be disrupted unasked.
    pub(super) fn fleet_veto(&self) -> Option<&'static str> {
        match (self.breaker.is_open(), self.sweeps.has_watched()) {
            (true, _) => Some("the fleet breaker is open"),
            (false, false) => Some("the fleet has not been watched for a full sweep"),
            (false, true) => None,
        }
    }
}
