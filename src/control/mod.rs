//! The Unix socket between the command and the agent: one line of JSON each way, then it closes.

mod origin;
pub mod server;

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use crate::api::{Answer, Failure, Request};
use crate::limits;
pub use origin::Origin;
pub use server::Listener;

#[derive(Clone)]
pub struct Client {
    pub socket: PathBuf,
    /// It is sent with each request.
    pub origin: Origin,
}

impl Client {
    pub fn ask(&self, request: &Request) -> Answer {
        let unreachable =
            |why: String| Failure::Unreachable(format!("{}: {why}", self.socket.display()));
        let stream = UnixStream::connect(&self.socket).map_err(|error| {
            unreachable(match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                    "no agent is listening; is `pointsman run` up?".into()
                }
                io::ErrorKind::PermissionDenied => {
                    "permission denied; be root, or a member of the agent's operator_group".into()
                }
                _ => error.to_string(),
            })
        })?;
        let exchange = || {
            stream.set_read_timeout(Some(limits::ANSWER_WAIT))?;
            // A refusal may come before the request has all gone out.
            let sent = send_request(&stream, request, &self.origin);
            let mut answers = serde_json::Deserializer::from_reader(BufReader::new(&stream))
                .into_iter::<Answer>();
            let answer = answers
                .next()
                .ok_or_else(|| sent.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()))?;
            io::Result::Ok(answer?)
        };
        exchange().map_err(|error| {
            unreachable(format!(
                "the agent gave no answer, and may have acted on the request ({error}); check `pointsman history`"
            ))
        })?
    }
}

fn send_request(stream: &UnixStream, request: &Request, origin: &Origin) -> io::Result<()> {
    let mut writer = io::BufWriter::new(stream);
    serde_json::to_writer(&mut writer, request)?;
    serde_json::to_writer(&mut writer, origin)?;
    writer.write_all(b"\n")?;
    writer.flush()
}

fn send(stream: &UnixStream, message: &impl serde::Serialize) -> io::Result<()> {
    let mut writer = io::BufWriter::new(stream);
    serde_json::to_writer(&mut writer, message)?;
    writer.write_all(b"\n")?;
    writer.flush()
}
