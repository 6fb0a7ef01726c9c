//! Telling systemd how the agent is.

use std::time::Duration;

use sd_notify::NotifyState;

use crate::agent::Agent;
use crate::time::Time;

pub struct Systemd {
    interval: Duration,
    next: Time,
}

impl Systemd {
    /// Reports readiness. `None` if nobody is listening.
    pub fn ready(now: Time) -> Option<Self> {
        std::env::var_os("NOTIFY_SOCKET")?;
        notify(&[NotifyState::Ready]);
        let interval = Duration::from_secs(10);
        Some(Self {
            interval: sd_notify::watchdog_enabled()
                .map_or(interval, |limit| interval.min(limit / 3)),
            next: now,
        })
    }

    /// Pings systemd's watchdog if that is due, and returns when it is due next. Only the thread that
    /// owns the state calls this, so the pings stop when that thread hangs.
    pub fn report(&mut self, agent: &Agent, now: Time) -> Time {
        if now >= self.next {
            notify(&[NotifyState::Watchdog, NotifyState::Status(&agent.status().headline())]);
            self.next = now + self.interval;
        }
        self.next
    }

    pub fn stopping(&self) {
        notify(&[NotifyState::Stopping]);
    }
}

fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        log::debug!("systemd cannot be notified: {error}");
    }
}
