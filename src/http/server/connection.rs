//! One connection: requests in and answers out, in turn.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use ureq::http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use ureq::http::response::Parts;
use ureq::http::{Method, StatusCode, Version};

use super::{Body, Head, Limits, Refusal, Reply, Socket, head};

/// What the request settles about the form of its answer.
#[derive(Clone, Copy)]
struct Form {
    head_only: bool,
    /// Whether the client understands chunks. If not, closing marks the end of a stream.
    chunks: bool,
    keep_alive: bool,
}

/// Serves `stream`, which runs over `socket`, until either side is done.
pub fn serve(
    stream: impl Read + Write,
    socket: &Socket,
    limits: &Limits,
    stopped: &AtomicBool,
    handler: &impl Fn(Head, &mut Body) -> Reply,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        socket.allow(limits.idle_time);
        if stream.fill_buf()?.is_empty() || stopped.load(Ordering::Relaxed) {
            return Ok(());
        }
        socket.mark_busy();
        let handled = handle(&mut stream, socket, limits, handler);
        socket.allow(limits.body_time);
        match handled {
            Ok((Reply::HangUp, _)) => return Ok(()),
            Ok((reply, form)) => {
                write(&mut BufWriter::new(stream.get_mut()), reply, form)?;
                if !form.keep_alive {
                    return socket.linger();
                }
                socket.mark_idle();
            }
            Err(refusal) => return refusal.send(stream.get_mut()).and_then(|()| socket.linger()),
        }
    }
}

fn handle(
    stream: &mut BufReader<impl Read + Write>,
    socket: &Socket,
    limits: &Limits,
    handler: &impl Fn(Head, &mut Body) -> Reply,
) -> Result<(Reply, Form), Refusal> {
    socket.allow(limits.head_time);
    let head = head::read(stream, limits.head_bytes)?;
    let head_only = head.method == Method::HEAD;
    let chunks = head.version == Version::HTTP_11;
    let wants_more = chunks && !head::lists(&head, CONNECTION, "close");
    let mut body = Body::new(&head, stream, socket, limits)?;
    let reply = handler(head, &mut body);
    Ok((reply, Form { head_only, chunks, keep_alive: body.finish()? && wants_more }))
}

fn write(out: &mut impl Write, reply: Reply, form: Form) -> io::Result<()> {
    match reply {
        Reply::HangUp => {}
        Reply::Bytes(response) => {
            let (parts, bytes) = response.into_parts();
            if write_head(out, parts, Some(bytes.len()), form)? {
                out.write_all(&bytes)?;
            }
        }
        Reply::Stream(response) => {
            let (parts, mut reader) = response.into_parts();
            match (write_head(out, parts, None, form)?, form.chunks) {
                (true, true) => write_chunks(out, &mut reader)?,
                (true, false) => drop(io::copy(&mut reader, out)?),
                (false, _) => {}
            }
        }
    }
    out.flush()
}

/// Returns whether a body is to follow.
fn write_head(
    out: &mut impl Write,
    Parts { status, mut headers, .. }: Parts,
    length: Option<usize>,
    form: Form,
) -> io::Result<bool> {
    let bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    // In the answer to HEAD, the handler may know the length of a body that it does not have.
    let stated = headers.remove(CONTENT_LENGTH).filter(|_| form.head_only);
    headers.remove(TRANSFER_ENCODING);
    headers.remove(CONNECTION);
    write!(out, "HTTP/1.1 {} {}\r\n", status.as_str(), status.canonical_reason().unwrap_or(""))?;
    match stated.or(length.map(Into::into)) {
        _ if bodiless => {}
        Some(length) => drop(headers.insert(CONTENT_LENGTH, length)),
        None if form.chunks => out.write_all(b"transfer-encoding: chunked\r\n")?,
        None => {}
    }
    if !form.keep_alive {
        out.write_all(b"connection: close\r\n")?;
    }
    for (name, value) in &headers {
        out.write_all(&[name.as_ref(), b": ".as_slice(), value.as_bytes(), b"\r\n"].concat())?;
    }
    out.write_all(b"\r\n")?;
    Ok(!bodiless && !form.head_only)
}

/// If `reader` fails the last chunk is never sent, so the client can tell.
fn write_chunks(out: &mut impl Write, reader: &mut impl Read) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        let count = reader.read(&mut buffer)?;
        write!(out, "{count:x}\r\n")?;
        out.write_all(&buffer[..count])?;
        out.write_all(b"\r\n")?;
        if count == 0 {
            return Ok(());
        }
        out.flush()?;
    }
}
