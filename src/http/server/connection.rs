//! One connection: requests in and answers out, in turn.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use ureq::http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use ureq::http::response::Parts;
use ureq::http::{Method, StatusCode, Version};

use super::{Body, Head, Limits, Refusal, Reply, Socket, head};

/// How the answer must be sent, as the request asks.
#[derive(Clone, Copy)]
struct ReplyOptions {
    head_only: bool,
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
        socket.set_deadline(limits.idle_time);
        if stream.fill_buf()?.is_empty() || stopped.load(Ordering::Relaxed) {
            return Ok(());
        }
        socket.mark_busy();
        let handled = handle(&mut stream, socket, limits, handler);
        socket.set_deadline(limits.body_time);
        match handled {
            Ok((Reply::HangUp, _)) => return Ok(()),
            Ok((reply, options)) => {
                write(&mut BufWriter::new(stream.get_mut()), reply, options)?;
                if !options.keep_alive {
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
) -> Result<(Reply, ReplyOptions), Refusal> {
    socket.set_deadline(limits.head_time);
    let head = head::read(stream, limits.head_bytes)?;
    let head_only = head.method == Method::HEAD;
    let wants_more = head.version == Version::HTTP_11 && !head::lists(&head, CONNECTION, "close");
    let mut body = Body::new(&head, stream, socket, limits)?;
    let reply = handler(head, &mut body);
    Ok((reply, ReplyOptions { head_only, keep_alive: body.finish()? && wants_more }))
}

fn write(out: &mut impl Write, reply: Reply, options: ReplyOptions) -> io::Result<()> {
    match reply {
        Reply::HangUp => {}
        Reply::Bytes(response) => {
            let (parts, bytes) = response.into_parts();
            if write_head(out, parts, bytes.len() as u64, options)? {
                out.write_all(&bytes)?;
            }
        }
        Reply::Stream(response, length) => {
            let (parts, reader) = response.into_parts();
            if write_head(out, parts, length, options)?
                && io::copy(&mut reader.take(length), out)? < length
            {
                // The error closes the connection, so the client can tell that the body is cut short.
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
    out.flush()
}

/// Returns whether a body is to follow.
fn write_head(
    out: &mut impl Write,
    Parts { status, mut headers, .. }: Parts,
    length: u64,
    options: ReplyOptions,
) -> io::Result<bool> {
    let bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    let stated = headers.remove(CONTENT_LENGTH);
    headers.remove(TRANSFER_ENCODING);
    headers.remove(CONNECTION);
    write!(out, "HTTP/1.1 {} {}\r\n", status.as_str(), status.canonical_reason().unwrap_or(""))?;
    let length = match stated {
        // In the answer to HEAD, the handler may know the length of a body that it does not have.
        Some(stated) if options.head_only => stated,
        _ => length.into(),
    };
    if !bodiless {
        headers.insert(CONTENT_LENGTH, length);
    }
    if !options.keep_alive {
        out.write_all(b"connection: close\r\n")?;
    }
    for (name, value) in &headers {
        out.write_all(&[name.as_ref(), b": ".as_slice(), value.as_bytes(), b"\r\n"].concat())?;
    }
    out.write_all(b"\r\n")?;
    Ok(!bodiless && !options.head_only)
}
