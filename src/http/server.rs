//! A small blocking HTTP/1.1 server: a thread for each connection, and a limit on everything.

mod body;
mod connection;
mod head;
#[cfg(any(test, fuzzing))]
pub mod replay;
mod socket;
#[cfg(test)]
mod tests;

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ureq::http::{self, StatusCode};

pub use crate::limits::Server as Limits;
pub use body::Body;
use socket::Accepted;
pub use socket::Socket;

use super::Response;

/// The method, target, version and headers of a request.
pub type Head = http::request::Parts;

/// A handler's answer. The server writes `Content-Length` and `Connection`.
pub enum Reply {
    Bytes(Response),
    /// A body that is sent as it is read, and its length.
    Stream(http::Response<Box<dyn Read>>, u64),
    /// Close the connection without answering.
    HangUp,
}

/// Why the server itself rejects a request.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{1}")]
struct Refusal(StatusCode, &'static str);

impl Refusal {
    const fn bad(why: &'static str) -> Self {
        Self(StatusCode::BAD_REQUEST, why)
    }

    fn send(self, stream: &mut impl Write) -> io::Result<()> {
        let Self(status, why) = self;
        let text = format!(
            "HTTP/1.1 {status}\r\ncontent-type: text/plain\r\ncontent-length: {}\r\n\
             connection: close\r\n\r\n{why}\n",
            why.len() + 1
        );
        stream.write_all(text.as_bytes())?;
        stream.flush()
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => {
                Self(StatusCode::REQUEST_TIMEOUT, "the request arrived too slowly")
            }
            _ => Self::bad("the request was cut short"),
        }
    }
}

/// A running server. Dropping it closes the port and the idle connections; a handler that is
/// running sees its peer as gone, but may still answer.
pub struct Server {
    addr: SocketAddr,
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Server {
    /// Serves plain HTTP on threads called `name`.
    pub fn start(
        name: &str,
        addr: SocketAddr,
        limits: Limits,
        handler: impl Fn(Head, &mut Body) -> Reply + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Self::start_wrapped(name, addr, limits, Ok, || {}, handler)
    }

    /// Serves HTTP over whatever `wrap` makes of each socket, such as a TLS stream. `on_full` is
    /// called for each connection that is rejected, and must not block.
    pub fn start_wrapped<S: Read + Write>(
        name: &str,
        addr: SocketAddr,
        limits: Limits,
        wrap: impl Fn(Socket) -> io::Result<S> + Send + Sync + 'static,
        on_full: impl Fn() + Send + 'static,
        handler: impl Fn(Head, &mut Body) -> Reply + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(addr)?;
        listener.set_nonblocking(true)?;
        let addr = listener.local_addr()?;
        let (stop, keep_running) = io::pipe()?;
        let serve = move |stream, stopped: &AtomicBool| {
            let socket = Socket::new(stream, limits.head_time)?;
            connection::serve(wrap(socket.clone())?, &socket, &limits, stopped, &handler)
        };
        let thread = thread::Builder::new()
            .name(name.into())
            .spawn(move || accept(&listener, &stop, &limits, on_full, serve))?;
        Ok(Self { addr, running: Some((keep_running, thread)) })
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((keep_running, thread)) = self.running.take() {
            drop(keep_running);
            let _ = thread.join();
        }
    }
}

/// Gives each connection a thread, until the other end of `stop` is closed.
fn accept(
    listener: &TcpListener,
    stop: &PipeReader,
    limits: &Limits,
    on_full: impl Fn(),
    serve: impl Fn(Arc<Accepted>, &AtomicBool) -> io::Result<()> + Send + Sync + 'static,
) {
    const FULL: Refusal = Refusal(StatusCode::SERVICE_UNAVAILABLE, "too many connections");
    let name = thread::current().name().unwrap_or_default().to_owned();
    let (serve, stopped) = (Arc::new(serve), Arc::new(AtomicBool::new(false)));
    // Only its thread keeps a stream alive, so a place comes free even if the handler panics.
    let mut open: Vec<Weak<Accepted>> = Vec::new();
    loop {
        let mut ready =
            [stop.as_fd(), listener.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut ready, PollTimeout::NONE).is_ok() && ready[0].any() != Some(false) {
            break;
        }
        let Ok((stream, _)) = listener.accept() else {
            // With no descriptor to spare the listener stays readable, and this loop would spin.
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        let accepted = Arc::new(Accepted::new(stream));
        open.retain(|connection| connection.strong_count() > 0);
        if open.len() >= limits.connections {
            close_longest_idle(&mut open);
        }
        let spawn = || {
            let (serve, stopped, accepted) = (serve.clone(), stopped.clone(), accepted.clone());
            let thread = thread::Builder::new().name(name.clone()).stack_size(limits.stack_bytes);
            thread.spawn(move || serve(accepted, &stopped))
        };
        if open.len() < limits.connections && spawn().is_ok() {
            open.push(Arc::downgrade(&accepted));
        } else {
            on_full();
            // A new socket's buffer has room for this, so the write cannot block.
            let mut stream = &accepted.stream;
            let _ = FULL.send(&mut stream).and_then(|()| stream.shutdown(Shutdown::Write));
        }
    }
    stopped.store(true, Ordering::Relaxed);
    for connection in open.iter().filter_map(Weak::upgrade) {
        let _ = connection.stream.shutdown(Shutdown::Read);
    }
}

/// Makes room for one connection, if any is idle. Its thread reads the end of its input, and ends.
fn close_longest_idle(open: &mut Vec<Weak<Accepted>>) {
    let idle = open
        .iter()
        .enumerate()
        .filter_map(|(index, connection)| Some((connection.upgrade()?.idle_for()?, index)));
    if let Some((_, index)) = idle.max()
        && let Some(connection) = open.swap_remove(index).upgrade()
    {
        let _ = connection.stream.shutdown(Shutdown::Read);
    }
}
