//! A run of failures of one thing. Only its start and its end are logged, however long it lasts.

use std::fmt::Display;
use std::time::Duration;

use crate::limits;

pub struct Outage<E> {
    /// What is being tried, such as "reading Ironic".
    activity: &'static str,
    error: Option<E>,
    failures: u32,
}

impl<E: Display> Outage<E> {
    pub fn of(activity: &'static str) -> Self {
        Self { activity, error: None, failures: 0 }
    }

    /// Takes in how the latest try went.
    pub fn note(&mut self, error: Option<E>) {
        let activity = self.activity;
        match (&self.error, &error) {
            (None, Some(error)) => {
                log::warn!("{activity} failed, and will be tried again: {error}")
            }
            (Some(_), None) => log::info!("{activity} works again"),
            _ => {}
        }
        self.failures = if error.is_some() { self.failures.saturating_add(1) } else { 0 };
        self.error = error;
    }

    /// Why the latest try failed, if it did.
    pub fn error(&self) -> Option<&E> {
        self.error.as_ref()
    }

    /// The pause before the next try: one more `step` for each failure in a row.
    pub fn backoff(&self, step: Duration) -> Duration {
        step.saturating_mul(self.failures).min(limits::RETRY_DELAY)
    }
}
