//! Reading a request's head, and deciding from it where the body ends.

use std::io::{BufRead, Read};

use ureq::http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use ureq::http::{HeaderName, Request, StatusCode, Version};

use super::{Head, Refusal};

const MALFORMED: Refusal = Refusal::bad("the request is not valid HTTP/1.1");
const TOO_LARGE: Refusal =
    Refusal(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request's headers are too large");

pub enum Framing {
    Length(u64),
    Chunked,
}

/// Reads up to the blank line, and no further.
pub fn read(stream: &mut impl BufRead, limit: usize) -> Result<Head, Refusal> {
    let (mut bytes, mut lines) = (Vec::new(), 0);
    let mut stream = stream.take(limit as u64);
    while !bytes.ends_with(b"\r\n\r\n") {
        // Parsers disagree about a bare line feed, so it ends no line here.
        if stream.read_until(b'\n', &mut bytes)? == 0 || !bytes.ends_with(b"\r\n") {
            return Err(if stream.limit() == 0 { TOO_LARGE } else { MALFORMED });
        }
        lines += 1;
    }
    parse(&bytes, lines).ok_or(MALFORMED)
}

fn parse(bytes: &[u8], lines: usize) -> Option<Head> {
    let mut headers = vec![httparse::EMPTY_HEADER; lines];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(bytes).ok().filter(httparse::Status::is_complete)?;
    let version = if parsed.version? == 0 { Version::HTTP_10 } else { Version::HTTP_11 };
    let mut request = Request::builder().method(parsed.method?).uri(parsed.path?).version(version);
    for header in parsed.headers {
        request = request.header(header.name, header.value);
    }
    let (head, ()) = request.body(()).ok()?.into_parts();
    (head.headers.get_all(HOST).iter().count() <= 1).then_some(head)
}

/// Refuses whatever a server behind us might frame differently.
pub fn framing(head: &Head) -> Result<Framing, Refusal> {
    let all = |name| head.headers.get_all(name).iter().collect::<Vec<_>>();
    match (&all(CONTENT_LENGTH)[..], &all(TRANSFER_ENCODING)[..]) {
        ([], []) => Ok(Framing::Length(0)),
        ([length], []) => (length.to_str().ok())
            .filter(|digits| digits.bytes().all(|digit| digit.is_ascii_digit()))
            .and_then(|digits| digits.parse().ok())
            .map(Framing::Length)
            .ok_or(Refusal::bad("Content-Length is not a number")),
        ([], [coding]) if head.version == Version::HTTP_11 => {
            if coding.as_bytes().eq_ignore_ascii_case(b"chunked") {
                Ok(Framing::Chunked)
            } else {
                Err(Refusal(StatusCode::NOT_IMPLEMENTED, "the only transfer coding is chunked"))
            }
        }
        _ => Err(Refusal::bad("the length of the body is ambiguous")),
    }
}

/// Whether a header that holds a comma-separated list has `token` in it.
pub fn lists(head: &Head, name: HeaderName, token: &str) -> bool {
    let values = head.headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|item| item.trim().eq_ignore_ascii_case(token))
}
