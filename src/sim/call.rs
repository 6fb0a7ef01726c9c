//! Requests and replies as the simulated services see them.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use ureq::http::{HeaderValue, StatusCode};

use super::Answer;
use crate::http::{Request, Response};
use crate::time::Time;

pub struct Call<'a> {
    request: &'a Request,
    pub method: &'a str,
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
    /// Null unless the request's body is JSON.
    pub body: Value,
    pub now: Time,
    pub id: String,
}

impl<'a> Call<'a> {
    pub fn new(request: &'a Request, now: Time, id: String) -> Self {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pair = |pair: &str| {
            let pair = pair.replace('+', " ");
            let (key, value) = pair.split_once('=').unwrap_or((&pair, ""));
            (decode(key), decode(value))
        };
        let uri = request.uri();
        Self {
            request,
            method: request.method().as_str(),
            path: uri.path().split('/').filter(|part| !part.is_empty()).map(decode).collect(),
            query: uri.query().unwrap_or("").split_terminator('&').map(pair).collect(),
            body: serde_json::from_slice(request.body()).unwrap_or_default(),
            now,
            id,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.request.headers().get(name)?.to_str().ok()
    }

    pub fn params(&self, key: &str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |pair| pair.0 == key).map(|pair| pair.1.as_str())
    }

    pub fn param(&self, key: &str) -> Option<&str> {
        self.params(key).last()
    }

    /// The microversion asked of `service`, such as `1.49`.
    pub fn version(&self, service: &str) -> Option<&str> {
        Some(self.header("openstack-api-version")?.strip_prefix(service)?.trim())
    }

    /// The address of `path`, as this caller reaches us.
    pub fn url(&self, path: &str) -> String {
        let authority = self.request.uri().authority().map(|authority| authority.as_str());
        format!("http://{}{path}", self.header("host").or(authority).unwrap_or("127.0.0.1"))
    }

    /// The links of a Nova or Neutron page that is full and ends with `marker`.
    pub fn next_links(&self, marker: &str) -> Value {
        let uri = self.request.uri();
        let kept = uri.query().unwrap_or("").split_terminator('&');
        let kept = kept.filter(|pair| !pair.starts_with("marker="));
        let query: String = kept.flat_map(|pair| [pair, "&"]).collect();
        let href = format!("{}?{query}marker={marker}", self.url(uri.path()));
        json!([{"rel": "next", "href": href}])
    }
}

/// Both sides are sent alike; `Err` is there so that `?` can refuse.
pub type Outcome = Result<Reply, Reply>;

pub struct Reply {
    pub status: u16,
    body: Value,
    headers: Vec<(&'static str, String)>,
    delay: Duration,
}

impl Reply {
    pub fn new(status: u16, body: Value) -> Self {
        Self { status, body, headers: Vec::new(), delay: Duration::ZERO }
    }

    pub fn empty(status: u16) -> Self {
        Self::new(status, Value::Null)
    }

    pub fn ok(body: Value) -> Outcome {
        Ok(Self::new(200, body))
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn into_answer(mut self, call: &Call) -> Answer {
        let mut response = Response::default();
        if !self.body.is_null() {
            *response.body_mut() = serde_json::to_vec(&self.body).unwrap_or_default();
            self = self.header("content-type", "application/json");
        }
        let date = stamp(call.now + self.delay, "%a, %d %b %Y %H:%M:%S GMT");
        self = self.header("date", date).header("x-openstack-request-id", &call.id);
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or_default();
        for (name, value) in self.headers {
            if let Ok(value) = HeaderValue::try_from(value) {
                response.headers_mut().insert(name, value);
            }
        }
        Answer { response, delay: self.delay }
    }
}

/// Each service has its own way of writing a time.
pub fn stamp(time: Time, format: &str) -> String {
    let time = jiff::Timestamp::UNIX_EPOCH.checked_add(time - Time::default());
    time.unwrap_or(jiff::Timestamp::MAX).strftime(format).to_string()
}

/// The string in `value`, or an empty one.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The strings in a JSON array.
pub fn texts<C: FromIterator<String>>(value: &Value) -> C {
    value.as_array().into_iter().flatten().map(|item| text(item).to_owned()).collect()
}

/// Whether `tags` passes the filters `tags`, `tags-any` and `not-tags`.
pub fn tagged(call: &Call, tags: &std::collections::BTreeSet<String>) -> bool {
    let each = |key| call.params(key).flat_map(|list| list.split(',')).map(|t| tags.contains(t));
    each("tags").all(|has| has)
        && each("tags-any").max().unwrap_or(true)
        && !each("not-tags").min().unwrap_or(false)
}

pub struct Ids(fastrand::Rng);

impl Ids {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn fork(&mut self) -> Self {
        Self(self.0.fork())
    }

    pub fn hex(&mut self) -> String {
        format!("{:032x}", self.0.u128(..))
    }

    pub fn uuid(&mut self) -> String {
        let hex = self.hex();
        format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
    }
}
