//! One conductor's process, with its pool of threads. Each has a conductor group to itself, so none
//! takes over another's nodes.

use std::time::Duration;

use super::Settings;
use crate::time::Time;

pub struct Host {
    pub name: String,
    pub group: String,
    pub killed: Option<Time>,
    workers: usize,
    /// Up to OpenStack 2025.1, a thread ends with its work.
    is_green: bool,
    heartbeat_timeout: Duration,
    threads: usize,
    busy: usize,
}

impl Host {
    pub fn new(index: usize, settings: &Settings) -> Self {
        let (name, group) = match index {
            0 => ("lab-conductor".into(), String::new()),
            _ => (format!("lab-conductor-{index}"), format!("group-{index}")),
        };
        let Settings { workers, heartbeat_timeout, .. } = *settings;
        Self {
            name,
            group,
            killed: None,
            workers,
            is_green: settings.api < 101,
            heartbeat_timeout,
            threads: 0,
            busy: 0,
        }
    }

    /// Whether Ironic still lists it as alive.
    pub fn seems_alive(&self, now: Time) -> bool {
        self.killed.is_none_or(|killed| now - killed < self.heartbeat_timeout)
    }

    /// Admission counts idle threads too, and only an admitted job can retire one.
    pub fn is_jammed(&self) -> bool {
        let reserved = if self.workers < 40 { 0 } else { self.workers / 20 };
        let threads = if self.is_green { self.busy } else { self.threads };
        threads >= self.workers - reserved
    }

    pub fn is_stalled(&self) -> bool {
        self.is_jammed() || self.killed.is_some()
    }

    pub fn jam(&mut self) {
        self.threads = self.workers;
    }

    pub fn kill(&mut self, now: Time) {
        self.killed.get_or_insert(now);
        self.threads = 0;
        self.busy = 0;
    }

    pub fn take_thread(&mut self) {
        if self.busy * 5 >= self.threads * 4 {
            self.threads += 1;
        } else if self.busy * 2 + 2 < self.threads {
            self.threads -= 1;
        }
        self.busy += 1;
    }

    pub fn free_thread(&mut self) {
        self.busy -= 1;
    }
}
