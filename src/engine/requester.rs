//! The way back to whoever sent a request.

use std::sync::{Arc, Weak};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::Notice;
use crate::api::Answer;

/// Someone who waits for an answer.
pub struct Requester {
    pub user: String,
    /// The text of `--reason`.
    pub reason: Option<String>,
    reply: Sender<Answer>,
    /// Set if its client may leave before the answer.
    client: Option<Weak<()>>,
}

impl Requester {
    pub fn new(user: impl Into<String>) -> (Self, Receiver<Answer>) {
        let (reply, answer) = bounded(1);
        (Self { user: user.into(), reason: None, reply, client: None }, answer)
    }

    /// The client counts as having left once the returned value is dropped.
    pub fn watch_client(&mut self) -> Arc<()> {
        let connected = Arc::default();
        self.client = Some(Arc::downgrade(&connected));
        connected
    }

    pub fn has_left(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.strong_count() == 0)
    }

    /// The start of a history entry that says who asked, and why.
    pub fn notice(&self, event: &'static str) -> Notice<'_> {
        Notice { actor: &self.user, reason: self.reason.as_deref(), event, ..Notice::default() }
    }

    /// Never blocks: there is room for the one answer, and a caller who has gone needs none.
    pub fn answer(self, answer: Answer) {
        let _ = self.reply.try_send(answer);
    }
}
