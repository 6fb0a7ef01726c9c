use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Instant;

use super::*;

const PATIENCE: Duration = Duration::from_secs(10);
const LIMITS: Limits = Limits {
    connections: 8,
    stack_bytes: 64 << 10,
    head_bytes: 256,
    body_bytes: 16,
    idle_time: PATIENCE,
    head_time: PATIENCE,
    body_time: PATIENCE,
};

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn echo(limits: Limits) -> Server {
    let handler = |head: Head, body: &mut Body| match head.uri.path() {
        "/hang-up" => Reply::HangUp,
        "/panic" => panic!("as asked"),
        "/unread" => Reply::Bytes(Response::default()),
        "/stream" => Reply::Stream(http::Response::new(Box::new(b"ab".chain(&b"c"[..]))), 3),
        "/short" => Reply::Stream(http::Response::new(Box::new(&b"ab"[..])), 3),
        _ => {
            let mut bytes = Vec::new();
            let _ = body.read_to_end(&mut bytes);
            Reply::Bytes(Response::new(bytes))
        }
    };
    Server::start("test", loopback(), limits, handler).unwrap()
}

fn open(server: &Server, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.addr()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn ask(server: &Server, request: &str) -> String {
    let stream = open(server, request);
    let _ = stream.shutdown(Shutdown::Write);
    io::read_to_string(stream).unwrap()
}

fn ok(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

fn expect(stream: &mut TcpStream, text: &str) {
    assert_eq!(io::read_to_string(stream.take(text.len() as u64)).unwrap(), text);
}

fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if condition() {
            return true;
        }
        thread::sleep(Duration::from_millis(5));
    }
    false
}

#[test]
fn one_connection_carries_bodies_of_each_framing() {
    let requests = "PUT / HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi\
        PUT / HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n\r\n\
        1;x=y\r\na\r\n2\r\nbc\r\n0\r\nT: v\r\n\r\n\
        GET / HTTP/1.1\r\n\r\n";
    assert_eq!(ask(&echo(LIMITS), requests), ok("hi") + &ok("abc") + &ok(""));
}

#[test]
fn ambiguous_malformed_and_oversized_requests_are_refused() {
    let server = echo(LIMITS);
    let long = format!("X: {}\r\n\r\n", "x".repeat(256));
    for (rest, status) in [
        ("Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "400"),
        ("Content-Length: 1\r\nContent-Length: 1\r\n\r\na", "400"),
        ("Content-Length: +1\r\n\r\na", "400"),
        ("Content-Length : 1\r\n\r\na", "400"),
        ("Content-Length: 1\n\r\na", "400"),
        ("Content-Length: 2\r\n\r\na", "400"),
        ("Host: a\r\nHost: b\r\n\r\n", "400"),
        ("Transfer-Encoding: gzip, chunked\r\n\r\n", "501"),
        ("Transfer-Encoding: chunked\r\n\r\n\r\n\r\n", "400"),
        ("Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n", "400"),
        ("Transfer-Encoding: chunked\r\n\r\n9\r\n123456789\r\n9\r\n", "413"),
        ("Content-Length: 17\r\nExpect: 100-continue\r\n\r\n", "413"),
        (&long, "431"),
    ] {
        let answer = ask(&server, &format!("PUT / HTTP/1.1\r\n{rest}"));
        assert_eq!(answer.split(' ').nth(1), Some(status), "{rest:?}");
    }
}

#[test]
fn continue_is_sent_only_when_the_handler_reads() {
    let server = echo(LIMITS);
    let rest = "HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n";
    let mut stream = open(&server, &format!("PUT / {rest}"));
    expect(&mut stream, "HTTP/1.1 100 Continue\r\n\r\n");
    stream.write_all(b"hi").unwrap();
    expect(&mut stream, &ok("hi"));
    let answer = ask(&server, &format!("PUT /unread {rest}"));
    assert!(answer.starts_with("HTTP/1.1 200 OK\r\nconnection: close"), "{answer}");
}

#[test]
fn an_unread_body_is_never_taken_for_a_request() {
    let request = "PUT /unread HTTP/1.1\r\nContent-Length: 18\r\n\r\nGET / HTTP/1.1\r\n\r\n";
    let answer = ask(&echo(Limits { body_bytes: 18, ..LIMITS }), request);
    assert_eq!(answer.matches("HTTP/1.1").count(), 1);
}

#[test]
fn trickling_does_not_extend_a_deadline() {
    let short = Duration::from_millis(50);
    let server = echo(Limits { head_time: short, body_time: short, body_bytes: 200, ..LIMITS });
    for start in ["GET /", "PUT / HTTP/1.1\r\nContent-Length: 200\r\n\r\n"] {
        let mut stream = open(&server, start);
        stream.set_nonblocking(true).unwrap();
        assert!(eventually(|| stream.write(b"x").is_err() || stream.peek(&mut [0]).is_ok()));
        expect(&mut stream, "HTTP/1.1 408");
    }
}

#[test]
fn a_silent_client_is_dropped() {
    let server = echo(Limits { idle_time: Duration::from_millis(20), ..LIMITS });
    assert_eq!(io::read_to_string(open(&server, "")).unwrap(), "");
}

#[test]
fn a_surplus_connection_is_refused_and_even_a_panic_frees_a_place() {
    let server = echo(Limits { connections: 1, stack_bytes: 1 << 20, ..LIMITS });
    let mut first = open(&server, "GET /panic");
    expect(&mut open(&server, ""), "HTTP/1.1 503");
    first.write_all(b" HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(io::read_to_string(first).unwrap(), "");
    assert_eq!(ask(&server, "GET / HTTP/1.1\r\n\r\n"), ok(""));
}

#[test]
fn an_idle_connection_gives_way_to_a_new_one_and_a_busy_one_does_not() {
    for earlier_request in ["", "GET / HTTP/1.1\r\n\r\n"] {
        let server = echo(Limits { connections: 2, idle_time: PATIENCE * 3, ..LIMITS });
        let mut busy = open(&server, "PUT / HTTP/1.1\r\nContent-Length: 2\r\n\r\nh");
        let idle = open(&server, earlier_request);
        assert!(eventually(|| {
            let mut status = [0; 12];
            let read = open(&server, "GET / HTTP/1.1\r\n\r\n").read_exact(&mut status);
            read.is_ok() && status == *b"HTTP/1.1 200"
        }));
        assert!(io::read_to_string(idle).is_ok(), "the idle connection is still open");
        busy.write_all(b"i").unwrap();
        expect(&mut busy, &ok("hi"));
    }
}

#[test]
fn an_answer_takes_the_form_that_the_client_can_read() {
    let server = echo(LIMITS);
    let head = "HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n";
    assert_eq!(ask(&server, "GET /stream HTTP/1.1\r\n\r\n"), format!("{head}abc"));
    let two_requests = "GET /short HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\n\r\n";
    assert_eq!(ask(&server, two_requests), format!("{head}ab"));
    assert_eq!(ask(&server, "HEAD /stream HTTP/1.1\r\n\r\n"), head);
    assert!(
        ask(&server, "GET /stream HTTP/1.0\r\n\r\n")
            .ends_with("close\r\ncontent-length: 3\r\n\r\nabc")
    );
    assert_eq!(ask(&server, "GET /hang-up HTTP/1.1\r\n\r\n"), "");
}

#[test]
fn a_handler_sees_its_peer_go() {
    let (tell, told) = mpsc::channel();
    let handler = move |_, body: &mut Body| {
        tell.send(body.peer_gone()).unwrap();
        tell.send(eventually(|| body.peer_gone())).unwrap();
        Reply::HangUp
    };
    let server = Server::start("test", loopback(), LIMITS, handler).unwrap();
    let stream = open(&server, "GET / HTTP/1.1\r\n\r\n");
    assert_eq!(told.recv(), Ok(false));
    drop(stream);
    assert_eq!(told.recv(), Ok(true));
}

#[test]
fn dropping_the_server_closes_its_connections() {
    let server = echo(Limits { idle_time: PATIENCE * 2, ..LIMITS });
    let mut stream = open(&server, "GET / HTTP/1.1\r\n\r\n");
    expect(&mut stream, &ok(""));
    drop(server);
    assert_eq!(io::read_to_string(stream).unwrap(), "");
}
