//! A TCP stream with a deadline.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::bounds::lock;
use crate::limits::FIRST_REQUEST_WAIT;

/// How long a client may go on sending after the last answer.
const LINGER: Duration = Duration::from_secs(1);

/// The event for "the peer has closed". Linux reports it even behind unread bytes.
#[cfg(target_os = "linux")]
const CLOSED: PollFlags = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
#[cfg(not(target_os = "linux"))]
const CLOSED: PollFlags = PollFlags::POLLHUP;

/// What a connection's thread shares with the thread that accepts connections.
pub(super) struct Accepted {
    pub stream: TcpStream,
    /// From when it counts as idle. `None` while a request is being served.
    idle_from: Mutex<Option<Instant>>,
}

impl Accepted {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, idle_from: Mutex::new(Some(Instant::now() + FIRST_REQUEST_WAIT)) }
    }

    pub fn idle_for(&self) -> Option<Duration> {
        Instant::now().checked_duration_since((*lock(&self.idle_from))?)
    }
}

/// One client's socket. Its clones share a deadline, which therefore holds beneath a TLS layer too
/// and which a slow client cannot extend.
#[derive(Clone)]
pub struct Socket {
    accepted: Arc<Accepted>,
    allowed: Rc<Cell<(Instant, Duration)>>,
}

impl Socket {
    pub(super) fn new(accepted: Arc<Accepted>, time: Duration) -> io::Result<Self> {
        accepted.stream.set_nonblocking(false)?;
        accepted.stream.set_nodelay(true)?;
        Ok(Self { accepted, allowed: Rc::new(Cell::new((Instant::now(), time))) })
    }

    pub(super) fn mark_busy(&self) {
        *lock(&self.accepted.idle_from) = None;
    }

    pub(super) fn mark_idle(&self) {
        *lock(&self.accepted.idle_from) = Some(Instant::now());
    }

    /// Makes reads and writes fail once `time` has passed.
    pub(super) fn set_deadline(&self, time: Duration) {
        self.allowed.set((Instant::now(), time));
    }

    pub(super) fn peer(&self) -> String {
        self.accepted
            .stream
            .peer_addr()
            .map_or("unknown".into(), |address| address.ip().to_string())
    }

    pub(super) fn peer_gone(&self) -> bool {
        poll(&mut [PollFd::new(self.accepted.stream.as_fd(), CLOSED)], PollTimeout::ZERO) == Ok(1)
    }

    /// Closing with unread input resets the connection, and the client may lose our answer. So say
    /// that we are done, and discard for a moment what still comes.
    pub(super) fn linger(&self) -> io::Result<()> {
        self.accepted.stream.shutdown(Shutdown::Write)?;
        self.set_deadline(LINGER);
        io::copy(&mut self.clone(), &mut io::sink()).map(drop)
    }

    fn time_left(&self) -> io::Result<Duration> {
        let (since, time) = self.allowed.get();
        let left = time.saturating_sub(since.elapsed());
        if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A read with a time-out is not restarted after a signal.
        loop {
            self.accepted.stream.set_read_timeout(Some(self.time_left()?))?;
            match (&self.accepted.stream).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.accepted.stream.set_write_timeout(Some(self.time_left()?))?;
        (&self.accepted.stream).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
