//! The server's side of a connection whose input is known beforehand.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock};

use super::{Accepted, Body, Head, Limits, Reply, Socket, connection};

/// A dummy connection, which `Socket` needs for its deadlines. Its peer is closed, so nothing
/// blocks.
static UNUSED: LazyLock<Arc<Accepted>> = LazyLock::new(|| {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let stream = listener.and_then(|listener| TcpStream::connect(listener.local_addr()?));
    Arc::new(Accepted::new(stream.expect("loopback")))
});

struct ReplayStream<'a> {
    input: &'a [u8],
    piece: u64,
    output: Vec<u8>,
}

/// What the server writes, if `input` arrives `piece` bytes at a time.
pub fn replay(
    input: &[u8],
    piece: u64,
    limits: &Limits,
    handler: impl Fn(Head, &mut Body) -> Reply,
) -> Vec<u8> {
    let socket = Socket::new(Arc::clone(&UNUSED), limits.head_time).expect("loopback");
    let mut stream = ReplayStream { input, piece, output: Vec::new() };
    let _ = connection::serve(&mut stream, &socket, limits, &AtomicBool::new(false), &handler);
    stream.output
}

impl Read for ReplayStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.input).take(self.piece).read(buffer)
    }
}

impl Write for ReplayStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
