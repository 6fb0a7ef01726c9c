//! A request's body, with its framing taken off.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::mem;

use ureq::http::header::EXPECT;
use ureq::http::{StatusCode, Version};

use super::head::{self, Framing};
use super::{Head, Limits, Refusal, Socket};

const TOO_LARGE: Refusal =
    Refusal(StatusCode::PAYLOAD_TOO_LARGE, "the request's body is too large");
const BAD_CHUNK: Refusal = Refusal::bad("the request's chunks are malformed");

pub(super) trait Stream: Read + Write {}
impl<S: Read + Write> Stream for S {}

/// The body of the current request. If reading it fails, the server answers with the reason, and
/// the handler's reply is dropped.
pub struct Body<'a> {
    stream: &'a mut BufReader<dyn Stream + 'a>,
    socket: &'a Socket,
    limits: &'a Limits,
    /// Unread bytes of the current chunk, or of the whole body if it has none.
    left: u64,
    /// Whether another chunk is to come.
    more: bool,
    /// Bytes that further chunks may add.
    room: u64,
    started: bool,
    expects_continue: bool,
    refusal: Option<Refusal>,
}

impl<'a> Body<'a> {
    pub(super) fn new(
        head: &Head,
        stream: &'a mut BufReader<dyn Stream + 'a>,
        socket: &'a Socket,
        limits: &'a Limits,
    ) -> Result<Self, Refusal> {
        let (left, more) = match head::framing(head)? {
            Framing::Length(length) => (length, false),
            Framing::Chunked => (0, true),
        };
        let room = limits.body_bytes.checked_sub(left).ok_or(TOO_LARGE)?;
        let expects_continue =
            head.version == Version::HTTP_11 && head::lists(head, EXPECT, "100-continue");
        Ok(Self {
            stream,
            socket,
            limits,
            left,
            more,
            room,
            started: false,
            expects_continue,
            refusal: None,
        })
    }

    /// The client's IP address.
    pub fn peer(&self) -> String {
        self.socket.peer()
    }

    /// Whether the client has closed its side of the connection. Never blocks.
    pub fn peer_gone(&self) -> bool {
        self.socket.peer_gone()
    }

    /// Whether the body was read to its end, so that another request may follow.
    pub(super) fn finish(self) -> Result<bool, Refusal> {
        self.refusal.map_or(Ok(self.left == 0 && !self.more), Err)
    }

    fn next(&mut self, buffer: &mut [u8]) -> Result<usize, Refusal> {
        if buffer.is_empty() || (self.left == 0 && !self.more) {
            return Ok(0);
        }
        // The client's time runs from when the handler first asks.
        if !mem::replace(&mut self.started, true) {
            self.socket.set_deadline(self.limits.body_time);
            if self.expects_continue {
                self.stream.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
                self.stream.get_mut().flush()?;
            }
        }
        if self.left == 0 {
            self.start_chunk()?;
        }
        let count = self.stream.take(self.left).read(buffer)?;
        if count == 0 && self.left > 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        self.left -= count as u64;
        if self.left == 0 && self.more {
            self.line(2)?;
        }
        Ok(count)
    }

    fn start_chunk(&mut self) -> Result<(), Refusal> {
        let line = self.line(self.limits.head_bytes)?;
        self.left = match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, size))) if line[0].is_ascii_hexdigit() => size,
            _ => return Err(BAD_CHUNK),
        };
        self.room = self.room.checked_sub(self.left).ok_or(TOO_LARGE)?;
        self.more = self.left > 0;
        if !self.more {
            let mut trailer_room = self.limits.head_bytes;
            while let length @ 3.. = self.line(trailer_room)?.len() {
                trailer_room -= length;
            }
        }
        Ok(())
    }

    /// One line of at most `limit` bytes, its CRLF included.
    fn line(&mut self, limit: usize) -> Result<Vec<u8>, Refusal> {
        let mut line = Vec::new();
        self.stream.take(limit as u64).read_until(b'\n', &mut line)?;
        if line.ends_with(b"\r\n") { Ok(line) } else { Err(BAD_CHUNK) }
    }
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.refusal.map_or_else(|| self.next(buffer), Err);
        self.refusal = result.err();
        result.map_err(io::Error::other)
    }
}
