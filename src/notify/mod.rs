//! Notifications: one message when a cause begins to need attention, and one when it clears.
//!
//! `rules` decides, `message` writes the text, and `receiver` delivers it. Each receiver has its own
//! stored ledger and its own thread, so one that is down holds up no other.

mod message;
mod receiver;
mod rules;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::{Finding, FindingKind, Status};
use crate::config::{Config, Destination, Notify, Watchdog};
use crate::engine::{Context, Outbox, PoolKind, Step};
use crate::limits;
use crate::model::call::{Fault, fingerprint};
use crate::store::Kind;
use crate::time::Time;
pub use receiver::Receiver;
use receiver::Undelivered;
pub use rules::Repairs;
use rules::{Ledger, Observer, Timers};

/// The end of one delivery.
pub struct Done {
    receiver: String,
    /// The number of the last change in the message.
    last_change: u64,
    result: Result<(), Undelivered>,
}

/// One receiver, with what it has been sent and the state of its deliveries.
struct Feed {
    receiver: Arc<Receiver>,
    ledger: Ledger,
    timers: Timers,
    sending_since: Option<Time>,
    /// Deliveries that have failed in a row.
    failures: u32,
    next_try: Time,
}

#[derive(Default)]
pub struct Notifier {
    feeds: BTreeMap<String, Feed>,
    observer: Observer,
    /// The watchdog's settings, which say how long the node lane needs to confirm a fault.
    watchdog: Watchdog,
    next_review: Time,
}

impl Notifier {
    /// Replaces the receivers. A ledger is stored under its receiver's name, or under a digest of
    /// the destination if it has no name, and is deleted when no receiver matches. A dry run has no
    /// receivers.
    pub fn configure(
        &mut self,
        config: &Config,
        receivers: Vec<Arc<Receiver>>,
        mut stored: BTreeMap<String, Ledger>,
        context: &mut Context,
    ) {
        if context.dry_run {
            return;
        }
        let earlier = std::mem::take(&mut self.feeds);
        for receiver in receivers {
            let name = ledger_key(&receiver.settings, context);
            // Store format 2 kept an unnamed receiver's ledger under a name made from its position
            // in the configuration file. Move that ledger to the new key.
            let ledger = stored.remove(&name).or_else(|| {
                let ledger = stored.get_mut(&receiver.settings.name).map(std::mem::take)?;
                context.store.put(Kind::Notified, &name, &ledger);
                Some(ledger)
            });
            let feed = Feed {
                receiver,
                ledger: ledger.unwrap_or_default(),
                timers: Timers::default(),
                sending_since: earlier.get(&name).and_then(|feed| feed.sending_since),
                failures: 0,
                next_try: context.now,
            };
            self.feeds.insert(name, feed);
        }
        for removed in stored.keys() {
            context.store.remove(Kind::Notified, removed);
        }
        if let Some((nodes, _)) = &config.nodes {
            self.watchdog = nodes.watchdog.clone();
        }
        self.next_review = context.now;
    }

    /// Whether it is time to compare the status with the ledgers. With no receivers it is never
    /// due, and no timer is set.
    pub fn is_review_due(&self, context: &mut Context) -> bool {
        !self.feeds.is_empty() && !context.stopping && context.is_due(self.next_review)
    }

    /// Enters in each ledger what is new in `status`, and what has cleared.
    pub fn review(&mut self, status: &Status, routers: Repairs, context: &mut Context) {
        let observation = self.observer.observe(status, routers, &self.watchdog);
        let mut interval = limits::NOTIFY_REVIEW;
        for (name, Feed { receiver, ledger, timers, .. }) in &mut self.feeds {
            if ledger.review(&observation, &receiver.settings, timers) {
                context.store.put(Kind::Notified, name, ledger);
            }
            interval = interval.min(receiver.settings.delay);
        }
        self.next_review = context.now + interval;
        context.is_due(self.next_review);
    }

    /// One message for each receiver that has news and is ready for it.
    pub fn advance(&mut self, context: &mut Context) -> Outbox<Done> {
        let mut steps = Outbox::new();
        for (name, feed) in &mut self.feeds {
            if let Some(since) = feed.sending_since {
                // Wake when `delays_stop` stops waiting for this delivery.
                context.is_due(since + limits::NOTIFY_STOP_WAIT);
                continue;
            }
            let Some(last_change) = feed.ledger.last_unsent() else { continue };
            if context.stopping || !context.is_due(feed.next_try) {
                continue;
            }
            feed.sending_since = Some(context.now);
            let news = feed.ledger.news();
            let receiver = Arc::clone(&feed.receiver);
            let name = name.clone();
            // `Step::read` runs even if the commit fails, so a failing disk can be reported too.
            steps.push(Step::read(
                PoolKind::Notify,
                move || Ok(receiver.send(&news)),
                move |result: Result<_, Fault>| {
                    let result = result.unwrap_or_else(|fault| Err(fault.to_string().into()));
                    Done { receiver: name, last_change, result }
                },
            ));
        }
        steps
    }

    pub fn done(&mut self, Done { receiver, last_change, result }: Done, context: &mut Context) {
        let Some(feed) = self.feeds.get_mut(&receiver) else { return };
        feed.sending_since = None;
        let (name, was_failing) = (&feed.receiver.settings.name, feed.ledger.failure().is_some());
        match result {
            Ok(()) => {
                if was_failing {
                    log::info!("notifying {name} works again");
                }
                feed.failures = 0;
                feed.ledger.note_delivery(last_change);
            }
            Err(fault) => {
                if !was_failing {
                    log::warn!("notifying {name} failed, and will be tried again: {fault}");
                }
                feed.failures = feed.failures.saturating_add(1);
                let pause = feed.receiver.settings.delay.saturating_mul(feed.failures);
                feed.next_try = context.now
                    + pause
                        .min(limits::NOTIFY_RETRY_DELAY)
                        .max(fault.retry_after.unwrap_or_default());
                if !feed.ledger.note_failure(fault.to_string(), context.now) {
                    return;
                }
            }
        }
        context.store.put(Kind::Notified, &receiver, &feed.ledger);
    }

    /// Whether shutdown should wait for a delivery under way. If it did not wait, the next start
    /// would send that message again.
    pub fn delays_stop(&self, now: Time) -> bool {
        let mut deliveries = self.feeds.values().filter_map(|feed| feed.sending_since);
        deliveries.any(|since| now < since + limits::NOTIFY_STOP_WAIT)
    }

    /// A finding for each receiver whose last delivery failed.
    pub fn findings(&self) -> impl Iterator<Item = Finding> {
        self.feeds.values().filter_map(|feed| {
            let (since, error) = feed.ledger.failure()?;
            let message = format!(
                "its messages cannot be delivered, and are kept: {error}; try `pointsman check --notify`"
            );
            Some(Finding::new(FindingKind::Notify, &feed.receiver.settings.name, message, Some(*since)))
        })
    }
}

/// The store key of a receiver's ledger: its name, or else a digest of its destination. The digest
/// is salted, since a destination is a secret.
fn ledger_key(receiver: &Notify, context: &mut Context) -> String {
    let destination = match &receiver.destination {
        _ if receiver.is_named => return receiver.name.clone(),
        Destination::Webhook { url, .. } => url.expose().to_string(),
        Destination::Command(words) => words.expose().join(" "),
    };
    // A receiver's name cannot contain a slash, so this key cannot collide with one.
    format!("/{:016x}", fingerprint(&(context.salt().unwrap_or_default(), destination)))
}
