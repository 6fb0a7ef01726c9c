//! The way back to whoever sent a request.

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::api::Answer;

/// Someone who waits for an answer.
pub struct Requester {
    pub user: String,
    reply: Sender<Answer>,
}

impl Requester {
    pub fn new(user: impl Into<String>) -> (Self, Receiver<Answer>) {
        let (reply, answer) = bounded(1);
        (Self { user: user.into(), reply }, answer)
    }

    /// Never blocks: there is room for the one answer, and a caller who has gone needs none.
    pub fn answer(self, answer: Answer) {
        let _ = self.reply.try_send(answer);
    }
}
