//! A loopback proxy that records requests and can spoil them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{Request, Response, Uri};

use super::{http, wait_for};

/// The longest that a client may stay silent, or be left hanging.
const PATIENCE: Duration = Duration::from_secs(300);
/// Headers that concern one connection, and are not passed on.
const HOP: [&str; 4] = ["connection", "content-length", "transfer-encoding", "accept-encoding"];

/// What to do with a request.
pub enum Rule {
    Pass,
    /// Answer, and do not forward.
    Answer(u16, Value),
    /// Forward, then close without answering.
    DropReply,
    /// Neither forward nor answer, until the client gives up.
    Hang,
    /// Do not forward. Write this text, then the bytes again and again with the pause between them,
    /// until the client gives up.
    Raw(String, &'static [u8], Duration),
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub method: String,
    /// With its query, and relative to the upstream URL, so the same on both back ends.
    pub path: String,
    pub body: Value,
    /// The token, or the value of `Authorization`.
    pub login: Option<String>,
    /// Set once there is an answer, even one that is then dropped.
    pub status: Option<u16>,
}

type Decide = Arc<dyn Fn(&Exchange) -> Rule + Send + Sync>;

struct Shared {
    upstream: Uri,
    rule: Mutex<Decide>,
    record: Mutex<Vec<Exchange>>,
    stopped: AtomicBool,
}

pub struct Proxy {
    shared: Arc<Shared>,
    addr: SocketAddr,
    url: String,
}

impl Proxy {
    pub fn to(upstream: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap();
        let shared = Arc::new(Shared {
            upstream: upstream.parse().unwrap(),
            rule: Mutex::new(Arc::new(|_| Rule::Pass)),
            record: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        let proxy = Self { url: format!("http://{addr}{}", shared.prefix()), shared, addr };
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            let running = |_: &_| !shared.stopped.load(Ordering::Relaxed);
            for stream in listener.incoming().map_while(Result::ok).take_while(running) {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&stream));
            }
        });
        proxy
    }

    /// Stands in for the upstream URL.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Exchange> {
        self.shared.record.lock().unwrap().clone()
    }

    /// Waits until every request that has arrived is dealt with, so that none takes effect later.
    pub fn drain(&self) {
        // Connections are taken in order, so once this one is closed, the earlier ones have threads.
        let mut last = TcpStream::connect(self.addr).unwrap();
        last.shutdown(Shutdown::Write).and_then(|()| last.read(&mut [0])).unwrap();
        // We and the listener hold the other two.
        wait_for("an idle proxy", || (Arc::strong_count(&self.shared) == 2).then_some(()));
    }

    /// The rule runs on each request's own thread, so it may block to delay that request.
    pub fn set_rule(&self, rule: impl Fn(&Exchange) -> Rule + Send + Sync + 'static) {
        *self.shared.rule.lock().unwrap() = Arc::new(rule);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
        let _wakes_the_listener = TcpStream::connect(self.addr);
    }
}

impl Shared {
    fn prefix(&self) -> &str {
        self.upstream.path().trim_end_matches('/')
    }

    /// Serves one request. If the upstream gives no answer, neither do we.
    fn serve(&self, mut stream: &TcpStream) -> Option<()> {
        stream.set_read_timeout(Some(PATIENCE)).ok()?;
        let request = self.read(stream)?;
        let path = request.uri().path_and_query()?.as_str();
        let header = |name| Some(request.headers().get(name)?.to_str().ok()?.to_owned());
        let exchange = Exchange {
            method: request.method().to_string(),
            path: path.strip_prefix(self.prefix()).unwrap_or(path).into(),
            body: http::json(request.body()),
            login: header("x-auth-token").or_else(|| header("authorization")),
            status: None,
        };
        let index = {
            let mut record = self.record.lock().unwrap();
            record.push(exchange.clone());
            record.len() - 1
        };
        let decide = self.rule.lock().unwrap().clone();
        let rule = decide(&exchange);
        let response = match &rule {
            Rule::Hang => return io::copy(&mut stream, &mut io::sink()).ok().map(drop),
            Rule::Raw(text, more, pause) => return pour(stream, text, more, *pause).ok(),
            Rule::Pass | Rule::DropReply => http::exchange(request).ok()?,
            Rule::Answer(status, body) => Response::builder()
                .status(*status)
                .header("content-type", "application/json")
                .body(if body.is_null() { Vec::new() } else { body.to_string().into() })
                .unwrap(),
        };
        let status = Some(response.status().as_u16());
        self.record.lock().unwrap()[index] = Exchange { status, ..exchange };
        if matches!(rule, Rule::DropReply) { None } else { write(stream, &response).ok() }
    }

    /// Reads a request and readdresses it. `Host` stays, so that links lead back to the proxy.
    fn read(&self, stream: &TcpStream) -> Option<Request<Vec<u8>>> {
        let (mut reader, mut head) = (BufReader::new(stream), Vec::new());
        while !head.ends_with(b"\r\n\r\n") {
            reader.read_until(b'\n', &mut head).ok().filter(|&count| count > 0)?;
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&head).ok()?;
        let uri = format!("http://{}{}", self.upstream.authority()?, parsed.path?);
        let (mut request, mut body) = (Request::builder().method(parsed.method?).uri(uri), vec![]);
        for header in parsed.headers {
            let name = header.name.to_lowercase();
            assert_ne!(name, "transfer-encoding", "the proxy takes no chunked requests");
            if name == "content-length" {
                body = vec![0; str::from_utf8(header.value).ok()?.parse().ok()?];
            } else if !HOP.contains(&name.as_str()) {
                request = request.header(name, header.value);
            }
        }
        reader.read_exact(&mut body).ok()?;
        request.body(body).ok()
    }
}

fn pour(mut stream: &TcpStream, text: &str, more: &[u8], pause: Duration) -> io::Result<()> {
    let began = Instant::now();
    stream.write_all(text.as_bytes())?;
    while !more.is_empty() && began.elapsed() < PATIENCE {
        thread::sleep(pause);
        stream.write_all(more)?;
    }
    Ok(())
}

fn write(mut stream: &TcpStream, response: &Response<Vec<u8>>) -> io::Result<()> {
    let mut bytes = format!("HTTP/1.1 {}\r\nconnection: close\r\n", response.status()).into_bytes();
    for (name, value) in response.headers().iter().filter(|it| !HOP.contains(&it.0.as_str())) {
        write!(bytes, "{name}: {}\r\n", String::from_utf8_lossy(value.as_bytes()))?;
    }
    write!(bytes, "content-length: {}\r\n\r\n", response.body().len())?;
    bytes.extend(response.body());
    stream.write_all(&bytes)
}
