//! When the whole fleet is read, and how the last reading went.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cloud::Scope;
use super::router::ReadError;
use super::rules::inventory::Inventory;
use super::{CloudName, Done, RouterClients};
use crate::engine::{Context, Outage, PoolKind, Step};
use crate::model::call::Fault;
use crate::time::Time;
use crate::{config, limits};

/// What one sweep has read with each credential.
pub type Inventories = Vec<(CloudName, Result<Inventory, Fault>)>;

pub struct Sweeper {
    is_running: bool,
    next: Time,
    /// A sweep that began before this was made for another configuration.
    valid_from: Time,
    /// No sweep has ended since `valid_from`.
    is_outdated: bool,
    /// The first and the last sweep of the current run of good ones. An outage clears the first.
    first_good: Option<Time>,
    last_good: Option<Time>,
    /// The last sweep found more work than was taken on.
    has_deferred: bool,
    errors: BTreeMap<CloudName, ReadError>,
    /// When each cloud was last read whole.
    read_at: BTreeMap<CloudName, Time>,
    outage: Outage<String>,
}

impl Sweeper {
    pub fn new() -> Self {
        Self {
            is_running: false,
            next: Time::default(),
            valid_from: Time::default(),
            is_outdated: true,
            first_good: None,
            last_good: None,
            has_deferred: false,
            errors: BTreeMap::new(),
            read_at: BTreeMap::new(),
            outage: Outage::of("reading Nova and Neutron"),
        }
    }

    /// Makes the next sweep due now.
    pub fn bring_forward(&mut self, now: Time) {
        self.next = now;
    }

    /// Makes the next sweep due now, and discards the result of one that is running.
    pub fn restart(&mut self, now: Time) {
        self.next = now;
        self.is_outdated = true;
        self.first_good = None;
        self.valid_from = now;
    }

    pub fn note_deferred(&mut self) {
        self.has_deferred = true;
    }

    /// Called when the workers are idle. Sweeps at once if the last sweep deferred some routers.
    pub fn fetch_deferred(&mut self, now: Time) {
        if self.has_deferred {
            self.bring_forward(now);
        }
    }

    pub fn forget_all(&mut self, now: Time) {
        *self = Self { is_running: self.is_running, valid_from: now, ..Self::new() };
    }

    /// Whether the current configuration has yet to be swept.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn last_good(&self) -> Option<Time> {
        self.last_good
    }

    /// Whether the last two sweeps have succeeded.
    pub fn is_steady(&self) -> bool {
        self.last_good.zip(self.first_good).is_some_and(|(last, first)| last > first)
    }

    /// Why the last sweep failed, for all clouds together.
    pub fn error(&self) -> Option<&String> {
        self.outage.error()
    }

    pub fn error_of(&self, cloud: &CloudName) -> Option<&ReadError> {
        self.errors.get(cloud)
    }

    pub fn note_read(&mut self, cloud: &CloudName, now: Time) {
        self.read_at.insert(cloud.clone(), now);
    }

    /// Whether the last good sweep of the cloud is recent enough to vouch for its routers.
    pub fn is_fresh(&self, cloud: &CloudName, settings: &config::Routers, now: Time) -> bool {
        let oldest = limits::sweep_validity(settings.sweep_interval);
        self.read_at.get(cloud).is_some_and(|read_at| now - *read_at <= oldest)
    }

    pub fn start_if_due(
        &mut self,
        settings: &config::Routers,
        clients: &RouterClients,
        context: &mut Context,
    ) -> Option<Step<Done>> {
        if self.is_running || !context.is_due(self.next) {
            return None;
        }
        self.is_running = true;
        self.has_deferred = false;
        self.next = context.now + settings.sweep_interval;
        let mut scopes = BTreeMap::<CloudName, Scope>::new();
        let discovered = settings.discovery.as_ref().map(|(_, model)| model);
        for spec in settings.list.iter().map(Arc::as_ref).chain(discovered) {
            let is_default = spec.cloud == *settings.default_cloud();
            let projects = if is_default { settings.projects.as_slice() } else { &[] };
            scopes.entry(spec.cloud.clone()).or_default().add(spec, projects);
        }
        let clouds = clients.clouds.clone();
        let read = move || {
            let read_one = |(name, scope)| {
                let inventory = clouds.get(&name)?.inventory(&scope);
                Some((name, inventory))
            };
            Ok(scopes.into_iter().filter_map(read_one).collect())
        };
        let began = context.now;
        Some(Step::read(PoolKind::RouterWatch, read, move |inventories| Done::Swept {
            began,
            inventories,
        }))
    }

    /// Takes in that a sweep has ended. Returns whether it was made for the current configuration.
    pub fn finish(&mut self, began: Time) -> bool {
        self.is_running = false;
        if began < self.valid_from {
            return false;
        }
        self.is_outdated = false;
        true
    }

    /// Takes in which clouds the sweep could not read. After a failure the next comes sooner.
    pub fn note_errors(&mut self, errors: BTreeMap<CloudName, ReadError>, now: Time) {
        let messages = errors.iter().map(|(cloud, error)| match cloud {
            Some(cloud) => format!("cloud {cloud}: {}", error.message),
            None => error.message.clone(),
        });
        self.outage.note(messages.reduce(|all, next| format!("{all}; {next}")));
        if errors.is_empty() {
            self.first_good.get_or_insert(now);
            self.last_good = Some(now);
        } else {
            self.first_good = None;
            self.next = self.next.min(now + limits::RETRY_DELAY);
        }
        self.errors = errors;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn second(count: u64) -> Time {
        Time::default() + Duration::from_secs(count)
    }

    #[test]
    fn only_a_sweep_that_began_after_a_reload_counts() {
        let mut sweeper = Sweeper::new();
        sweeper.restart(second(5));
        assert!(!sweeper.finish(second(4)) && sweeper.is_outdated());
        assert!(sweeper.finish(second(5)) && !sweeper.is_outdated());
    }

    #[test]
    fn it_is_steady_after_two_good_sweeps_in_a_row() {
        let mut sweeper = Sweeper::new();
        let failed = [(None, ReadError { message: "down".into(), began: second(0) })].into();
        let steady =
            [(1, [].into()), (2, failed), (3, [].into()), (4, [].into())].map(|(at, errors)| {
                sweeper.note_errors(errors, second(at));
                sweeper.is_steady()
            });
        assert_eq!(steady, [false, false, false, true]);
    }
}
