//! Counting the calls to each service, for the metrics.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::bounds::lock;
use crate::credentials::Service;
use crate::model::call::Fault;

#[derive(Default)]
pub struct Meter(Mutex<BTreeMap<Service, Calls>>);

#[derive(Clone, Default)]
pub struct Calls {
    pub count: u64,
    /// No answer, a 5xx, or a refusal of the credentials.
    pub errors: u64,
    pub seconds: f64,
    /// Calls that took no longer than each of [`Meter::BUCKETS`].
    pub within: [u64; Meter::BUCKETS.len()],
}

impl Meter {
    pub const BUCKETS: [f64; 6] = [0.05, 0.25, 1.0, 5.0, 15.0, 60.0];

    pub(super) fn record(&self, service: Service, took: Duration, fault: Option<&Fault>) {
        let mut all = lock(&self.0);
        let calls = all.entry(service).or_default();
        calls.count += 1;
        calls.errors += u64::from(
            fault.is_some_and(|fault| matches!(fault.status(), None | Some(401 | 500..))),
        );
        calls.seconds += took.as_secs_f64();
        for (count, bound) in calls.within.iter_mut().zip(Self::BUCKETS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
    }

    pub fn read(&self) -> BTreeMap<Service, Calls> {
        lock(&self.0).clone()
    }
}
