//! The Unix socket between the command and the agent: one line of JSON each way, then it closes.
//! While it works, the agent sends spaces as a heartbeat.

mod origin;
mod pulse;
pub mod server;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Instant;

use crate::api::{Answer, Failure, Request};
use crate::limits;
use crate::time::format_duration;
pub use origin::Origin;
pub use pulse::Pulse;
pub use server::{Link, Listener};

#[derive(Clone)]
pub struct Client {
    pub socket: PathBuf,
    /// It is sent with each request.
    pub origin: Origin,
    /// The agent runs inside this very command.
    pub is_in_command: bool,
}

impl Client {
    pub fn ask(&self, request: &Request) -> Answer {
        let unreachable =
            |why: String| Failure::Unreachable(format!("{}: {why}", self.socket.display()));
        let stream = UnixStream::connect(&self.socket).map_err(|error| {
            unreachable(match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                    "no agent is listening; is `pointsman run` up? To work with no agent, add --os-cloud NAME".into()
                }
                io::ErrorKind::PermissionDenied => {
                    "permission denied; be root, or a member of the agent's operator_group".into()
                }
                _ => error.to_string(),
            })
        })?;
        self.exchange(&stream, request).map_err(|error| {
            unreachable(match error.kind() {
                io::ErrorKind::WouldBlock => format!(
                    "the agent has been silent for {}, so it is frozen, or out of descriptors; see its log, and `pointsman history` before you repeat a change",
                    format_duration(limits::CONTROL_TIMEOUT)
                ),
                _ => format!(
                    "the agent gave no answer, and may have acted on the request ({error}); check `pointsman history`"
                ),
            })
        })?
    }

    fn exchange(&self, mut stream: &UnixStream, request: &Request) -> io::Result<Answer> {
        stream.set_read_timeout(Some(limits::CONTROL_TIMEOUT))?;
        stream.set_write_timeout(Some(limits::CONTROL_TIMEOUT))?;
        let mut line = serde_json::to_vec(request)?;
        serde_json::to_writer(&mut line, &self.origin)?;
        line.push(b'\n');
        // A refusal may come before the request has all gone out.
        let sent = match stream.write_all(&line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            sent => sent,
        };
        let mut answer = Vec::new();
        BufReader::new(Patience { stream, began: Instant::now() })
            .read_until(b'\n', &mut answer)?;
        if answer.trim_ascii().is_empty() {
            return Err(sent.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(serde_json::from_slice(&answer)?)
    }
}

/// A reader that times out after `ANSWER_WAIT`, even if heartbeats keep arriving.
struct Patience<'a> {
    stream: &'a UnixStream,
    began: Instant,
}

impl Read for Patience<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.began.elapsed() > limits::ANSWER_WAIT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.stream.read(buffer)
    }
}

fn send(stream: &UnixStream, message: &impl serde::Serialize) -> io::Result<()> {
    let mut writer = io::BufWriter::new(stream);
    serde_json::to_writer(&mut writer, message)?;
    writer.write_all(b"\n")?;
    writer.flush()
}
