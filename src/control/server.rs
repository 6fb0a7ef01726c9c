//! The agent's end of the socket.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::unistd::Gid;
use serde::Deserialize;

use super::origin::{self, Origin};
use super::pulse::{self, Pulse};
use crate::agent::Event;
use crate::api::{Answer, Failure, Request};
use crate::engine::Requester;
use crate::limits::{
    CONTROL_CLIENTS, CONTROL_TIMEOUT, REQUEST_BYTES, REQUEST_MEMORY_BYTES, REQUEST_NODES,
};
use crate::text::footprint::json_fits;
use crate::text::one_line;

/// Carries out [`Request::Reload`] for a user and a reason. It reads files, so it runs on the
/// client's thread.
pub type Reload = Arc<dyn Fn(String, Option<String>) -> Answer + Send + Sync>;

/// How a client's thread reaches the agent.
#[derive(Clone)]
pub struct Link {
    pub inbox: Sender<Event>,
    pub reload: Reload,
    pub pulse: Pulse,
}

/// Removes the socket when it is dropped.
pub struct Listener {
    path: PathBuf,
    /// Each client's thread holds a clone.
    clients: Arc<()>,
}

impl Listener {
    pub fn start(path: &Path, group: Option<Gid>, link: Link) -> io::Result<Self> {
        let socket = bind(path, group)?;
        let listener = Self { path: path.into(), clients: Arc::default() };
        let clients = Arc::downgrade(&listener.clients);
        thread::Builder::new().name("control".into()).spawn(move || {
            for stream in socket.incoming() {
                let Some(client_guard) = clients.upgrade() else { return };
                if let Err(error) =
                    stream.and_then(|stream| serve_client(stream, client_guard, link.clone()))
                {
                    log::warn!("control socket: {error}");
                    // Most likely descriptors have run out. The pause keeps this loop from
                    // spinning.
                    thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        Ok(listener)
    }
}

impl Drop for Listener {
    /// Gives the answers that are on their way a moment to arrive.
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        let began = Instant::now();
        while Arc::strong_count(&self.clients) > 1 && began.elapsed() < Duration::from_millis(250) {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Nobody can connect before `listen`, so the socket is never open to others, whatever the umask.
fn bind(path: &Path, group: Option<Gid>) -> io::Result<UnixListener> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => {
            return Err(io::Error::other(
                "it exists, and is not a socket; remove it, or set `socket` to another path",
            ));
        }
        Ok(_) if UnixStream::connect(path).is_ok() => {
            return Err(io::Error::other(
                "another agent is listening on it; stop that one, or set `socket` to another path",
            ));
        }
        Ok(_) => fs::remove_file(path)?,
        Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all)?,
    }
    let fd = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    chown(path, None, group.map(Gid::as_raw)).map_err(|error| {
        io::Error::other(format!("{error}; the agent's user must be in operator_group"))
    })?;
    fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd.into())
}

fn serve_client(stream: UnixStream, client_guard: Arc<()>, link: Link) -> io::Result<()> {
    stream.set_write_timeout(Some(CONTROL_TIMEOUT))?;
    if Arc::strong_count(&client_guard) > CONTROL_CLIENTS + 1 {
        let _ = super::send(
            &stream,
            &Answer::Err(Failure::Busy(format!(
                "the agent has {CONTROL_CLIENTS} clients already, so nothing was changed; try again"
            ))),
        );
        return Ok(());
    }
    let stream = Arc::new(stream);
    let serve = Arc::new(move || {
        let _counted = &client_guard;
        let _ = super::send(&stream, &answer(&stream, &link));
    });
    let on_thread = Arc::clone(&serve);
    let thread = thread::Builder::new().name("client".into()).stack_size(512 << 10);
    // With no thread to spare, clients are served one after the other.
    if thread.spawn(move || on_thread()).is_err() {
        serve();
    }
    Ok(())
}

fn has_hung_up(stream: &UnixStream) -> bool {
    // With no event asked for, only a hang-up or an error is reported.
    let mut client = [PollFd::new(stream.as_fd(), PollFlags::empty())];
    poll(&mut client, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
}

fn answer(stream: &Arc<UnixStream>, link: &Link) -> Answer {
    let (request, origin) =
        read_request(DeadlineReader { stream, until: Instant::now() + CONTROL_TIMEOUT })?;
    let user = origin::identify(stream, &origin).map_err(|error| {
        Failure::Failed(format!("the agent cannot identify the calling user: {error}"))
    })?;
    let reason = origin.reason.as_deref().map(one_line);
    // Drops the request if the client has already timed out: its user was told that the command
    // failed.
    pulse::beat(stream).map_err(|_| Failure::Failed("the client has gone".into()))?;
    if matches!(request, Request::Reload) {
        return thread::scope(|scope| {
            let (_reloading, ended) = crossbeam_channel::bounded::<()>(0);
            let keep_waiting = move || link.pulse.wait_for(&ended, stream);
            // Sends heartbeats during the reload. If no thread can be started, a quick reload still
            // works.
            let _ = thread::Builder::new().spawn_scoped(scope, keep_waiting);
            (link.reload)(user, reason)
        });
    }
    let (mut requester, answer) = Requester::new(user);
    requester.reason = reason;
    let client = Arc::downgrade(stream);
    requester.watch_client(move || client.upgrade().is_none_or(|stream| has_hung_up(&stream)));
    let stopped = || {
        Failure::Unreachable(
            "the agent is stopping, and nothing was changed; try again when it is back".into(),
        )
    };
    link.inbox.send(Event::Request(request, requester)).map_err(|_| stopped())?;
    link.pulse.wait_for(&answer, stream).ok_or_else(stopped)?
}

/// The error leaves out what serde says, which may quote a secret.
pub fn read_request(source: impl Read) -> Result<(Request, Origin), Failure> {
    let mut line = Vec::new();
    let read = BufReader::new(source.take(REQUEST_BYTES + 1)).read_until(b'\n', &mut line);
    read.map_err(|error| Failure::Usage(format!("the request did not arrive: {error}")))?;
    if line.len() as u64 > REQUEST_BYTES || !json_fits(&line, REQUEST_MEMORY_BYTES) {
        return Err(Failure::Usage(format!(
            "the request is larger than {} MiB, or would take {} MiB of memory; split it up",
            REQUEST_BYTES >> 20,
            REQUEST_MEMORY_BYTES >> 20
        )));
    }
    match parse(&line) {
        Ok((Request::Node(request), _)) if request.count_targets() > REQUEST_NODES => Err(
            Failure::Usage(format!("the request has more than {REQUEST_NODES} nodes; split it up")),
        ),
        Ok(request) => Ok(request),
        Err(error) => Err(Failure::Usage(format!(
            "the agent cannot read the request (at byte {}); after an upgrade, restart the agent",
            error.column()
        ))),
    }
}

fn parse(line: &[u8]) -> serde_json::Result<(Request, Origin)> {
    let mut values = serde_json::Deserializer::from_slice(line);
    let request = Request::deserialize(&mut values)?;
    let origin = values.into_iter().next().transpose()?;
    Ok((request, origin.unwrap_or_default()))
}

/// Has one deadline for all reads, so a slow client cannot extend it.
struct DeadlineReader<'a> {
    stream: &'a UnixStream,
    until: Instant,
}

impl Read for DeadlineReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.stream.set_read_timeout(Some(left))?;
        self.stream.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn everything_has_a_ceiling_a_client_may_be_silent_or_trickle_only_so_long() {
        for drop_of_request in ["", " "] {
            let (mut client, stream) = UnixStream::pair().unwrap();
            thread::spawn(move || {
                (0..2000).try_for_each(|_| {
                    thread::sleep(Duration::from_millis(5));
                    client.write_all(drop_of_request.as_bytes())
                })
            });
            let until = Instant::now() + Duration::from_millis(50);
            let refusal = read_request(DeadlineReader { stream: &stream, until }).unwrap_err();
            assert_eq!(refusal.to_string(), "the request did not arrive: timed out");
        }
    }
}
