//! Plain HTTP to loopback.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderMap, Request, Response};

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    /// Null if empty, and a string if not JSON.
    pub body: Value,
}

impl Answer {
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let value = self.headers.get(name).and_then(|value| value.to_str().ok());
        value.unwrap_or_else(|| panic!("no {name} with {}: {}", self.status, self.body))
    }
}

pub fn free_address() -> SocketAddr {
    format!("127.0.0.1:{}", super::ironic::free_ports()).parse().unwrap()
}

/// Sends a request on a connection of its own, past any proxy in the environment.
pub fn exchange(request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, ureq::Error> {
    assert_eq!(request.uri().host(), Some("127.0.0.1"));
    let agent = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_global(Some(Duration::from_secs(120)))
        .build()
        .new_agent();
    let bodiless =
        request.body().is_empty() && !matches!(request.method().as_str(), "PUT" | "POST");
    let response = if bodiless { agent.run(request.map(drop)) } else { agent.run(request) };
    let (parts, mut body) = response?.into_parts();
    Ok(Response::from_parts(parts, body.with_config().limit(256 << 20).read_to_vec()?))
}

/// A null `body` is not sent.
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &Value) -> Answer {
    let mut request = Request::builder().method(method).uri(url);
    for (name, value) in [("accept", "application/json")].iter().chain(headers) {
        request = request.header(*name, *value);
    }
    let request = match body {
        Value::Null => request.body(Vec::new()),
        _ => request.header("content-type", "application/json").body(body.to_string().into()),
    };
    let response = exchange(request.unwrap()).unwrap_or_else(|why| panic!("{method} {url}: {why}"));
    let (parts, bytes) = response.into_parts();
    Answer { status: parts.status.as_u16(), headers: parts.headers, body: json(&bytes) }
}

pub fn json(bytes: &[u8]) -> Value {
    let text = || (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes)).into();
    serde_json::from_slice(bytes).unwrap_or_else(|_| text())
}

/// The body of an answer that must be a success.
#[track_caller]
pub fn success((status, body): (u16, Value)) -> Value {
    assert!((200..300).contains(&status), "{status}: {body}");
    body
}
