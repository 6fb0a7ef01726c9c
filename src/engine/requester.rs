//! The way back to whoever sent a request.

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
    has_left: Option<Box<dyn Fn() -> bool + Send>>,
}

impl Requester {
    pub fn new(user: impl Into<String>) -> (Self, Receiver<Answer>) {
        let (reply, answer) = bounded(1);
        (Self { user: user.into(), reason: None, reply, has_left: None }, answer)
    }

    /// `has_left` must not block.
    pub fn watch_client(&mut self, has_left: impl Fn() -> bool + Send + 'static) {
        self.has_left = Some(Box::new(has_left));
    }

    pub fn has_left(&self) -> bool {
        self.has_left.as_ref().is_some_and(|has_left| has_left())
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
