//! A counting semaphore, for the gate's connections and callers.

use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};

/// Each permit that is out is one message in a bounded channel.
pub struct Permits {
    take: Sender<()>,
    give_back: Receiver<()>,
}

/// Given back when it is dropped.
pub struct Permit<'a>(&'a Permits);

impl Permits {
    pub fn new(count: usize) -> Self {
        let (take, give_back) = bounded(count);
        Self { take, give_back }
    }

    pub fn take(&self, timeout: Duration) -> Option<Permit<'_>> {
        self.take.send_timeout((), timeout).ok()?;
        Some(Permit(self))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let _ = self.0.give_back.try_recv();
    }
}
