//! The heartbeat by which a waiting client tells a slow answer from a frozen agent.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam_channel::{Receiver, RecvTimeoutError};

use crate::bounds::lock;
use crate::limits::{HEARTBEAT, LONGEST_TURN};

/// When the thread that owns the state began its turn. `None` while it waits for events.
#[derive(Clone, Default)]
pub struct Pulse(Arc<Mutex<Option<Instant>>>);

impl Pulse {
    pub fn begin_turn(&self) {
        *lock(&self.0) = Some(Instant::now());
    }

    pub fn end_turn(&self) {
        *lock(&self.0) = None;
    }

    fn is_hung(&self) -> bool {
        lock(&self.0).is_some_and(|began| began.elapsed() > LONGEST_TURN)
    }

    /// Waits for `answer`, and sends the client heartbeats unless the thread that owns the state
    /// hangs.
    pub(super) fn wait_for<T>(&self, answer: &Receiver<T>, client: &UnixStream) -> Option<T> {
        loop {
            match answer.recv_timeout(HEARTBEAT) {
                Err(RecvTimeoutError::Timeout) if self.is_hung() => {}
                Err(RecvTimeoutError::Timeout) => beat(client).ok()?,
                ended => return ended.ok(),
            }
        }
    }
}

/// Sends a space, which JSON allows before the answer. It fails if the client has gone.
pub(super) fn beat(mut client: &UnixStream) -> io::Result<()> {
    client.write_all(b" ")
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_client_that_waits_hears_of_the_agent_unless_a_turn_hangs() {
        let (mut client, stream) = UnixStream::pair().unwrap();
        let (answer, answers) = crossbeam_channel::bounded(1);
        let pulse = Pulse::default();
        pulse.begin_turn();
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| pulse.wait_for(&answers, &stream));
            client.read_exact(&mut [0]).unwrap();
            answer.send(7).unwrap();
            assert_eq!(waiting.join().unwrap(), Some(7));
        });
        *lock(&pulse.0) = Some(Instant::now() - 2 * LONGEST_TURN);
        assert!(pulse.is_hung());
    }
}
