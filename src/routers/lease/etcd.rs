//! As much of etcd's JSON gateway as a lease needs. It writes bytes in base64 and numbers as
//! strings, and leaves out what is zero or false.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::http::{Response, Transport};
use crate::model::call::Fault;
use crate::{limits, text};

pub struct Etcd {
    transport: Arc<dyn Transport>,
    endpoints: Vec<String>,
    /// Counts the failures, each of which moves us on to the next endpoint.
    failures: AtomicUsize,
    timeout: Duration,
}

pub enum If<'a> {
    /// The key was created at this revision. Zero means that it does not exist.
    Created(&'a str, i64),
    /// The key's value sorts before this one.
    Below(&'a str, &'a str),
}

#[derive(Clone)]
pub enum Write<'a> {
    /// With the lease that the key ends with, or zero.
    Put(String, &'a str, i64),
    Delete(String),
}

fn bytes(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

fn number(value: &Value) -> Option<i64> {
    value.as_str()?.parse().ok()
}

fn unreadable() -> Fault {
    Fault::Lost("the address does not answer as etcd 3.4 or later does".into())
}

/// Explains an answer that is not the gateway's JSON. etcd refuses some requests in plain text.
fn plain_refusal(response: &Response) -> Fault {
    let status = response.status().as_u16();
    let said = text::one_line(String::from_utf8_lossy(response.body()).trim());
    let message = match status {
        404 => "there is no JSON gateway at this address; use etcd 3.4 or later, and set \
            `enable-grpc-gateway: true` in its configuration file"
            .into(),
        400..500 if said.contains("CommonName") => format!(
            "{said}; with etcd's authentication on, a client certificate is no login, so use an \
             etcd that checks certificates and has no users"
        ),
        400..500 if !said.is_empty() => said,
        // A proxy's 5xx leaves open whether etcd has acted.
        500.. => return Fault::Lost(format!("HTTP {status} in place of etcd's answer: {said}")),
        _ => return unreadable(),
    };
    Fault::Answered { status, message, request_id: None }
}

fn pairs(answer: &Value) -> Result<Vec<(String, String)>, Fault> {
    let text = |value: &Value| {
        String::from_utf8(BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).ok()?).ok()
    };
    let found = answer["kvs"].as_array().into_iter().flatten();
    found.map(|pair| text(&pair["key"]).zip(text(&pair["value"])).ok_or_else(unreadable)).collect()
}

impl Etcd {
    pub fn new(transport: Arc<dyn Transport>, endpoints: Vec<String>, timeout: Duration) -> Self {
        Self { transport, endpoints, failures: 0.into(), timeout }
    }

    pub fn get(&self, key: &str) -> Result<Option<String>, Fault> {
        let answer = self.ask("kv/range", &json!({"key": bytes(key)}))?;
        Ok(pairs(&answer)?.pop().map(|(_, value)| value))
    }

    /// The keys in `folder`, which ends in a slash, without that beginning.
    pub fn all(&self, folder: &str) -> Result<BTreeMap<String, String>, Fault> {
        let end = bytes(&format!("{}0", folder.trim_end_matches('/')));
        let (mut all, mut from) = (BTreeMap::new(), folder.to_owned());
        for _ in 0..limits::PAGES {
            let page = json!({"key": bytes(&from), "range_end": end, "limit": limits::PAGE_ITEMS});
            let answer = self.ask("kv/range", &page)?;
            for (key, value) in pairs(&answer)? {
                all.insert(key.strip_prefix(folder).ok_or_else(unreadable)?.into(), value);
                from = key + "\0";
            }
            if answer["more"] != true {
                return Ok(all);
            }
        }
        Err(unreadable())
    }

    /// The revision after the writes, or `None` if a test failed and nothing was written.
    pub fn txn(&self, tests: &[If<'_>], writes: &[Write<'_>]) -> Result<Option<i64>, Fault> {
        let tests = tests.iter().map(|test| match test {
            If::Created(key, at) => json!({"key": bytes(key), "target": "CREATE", "create_revision": at.to_string()}),
            If::Below(key, value) => json!({"key": bytes(key), "target": "VALUE", "result": "LESS", "value": bytes(value)}),
        });
        let writes = writes.iter().map(|write| match write {
            Write::Put(key, value, lease) => {
                json!({"request_put": {"key": bytes(key), "value": bytes(value), "lease": lease.to_string()}})
            }
            Write::Delete(key) => json!({"request_delete_range": {"key": bytes(key)}}),
        });
        // A repeat would fail its own tests, so this is sent once.
        let answer = self.post(
            "kv/txn",
            &json!({"compare": tests.collect::<Value>(), "success": writes.collect::<Value>()}),
        )?;
        let revision = number(&answer["header"]["revision"]).ok_or_else(unreadable)?;
        Ok((answer["succeeded"] == true).then_some(revision))
    }

    pub fn grant(&self, ttl: Duration) -> Result<i64, Fault> {
        let answer =
            self.ask("lease/grant", &json!({"TTL": ttl.as_millis().div_ceil(1000).to_string()}))?;
        number(&answer["ID"]).ok_or_else(unreadable)
    }

    /// The lease's new time to live, which is zero if it has ended.
    pub fn keep_alive(&self, lease: i64) -> Result<Duration, Fault> {
        let answer = self.ask("lease/keepalive", &json!({"ID": lease.to_string()}))?;
        let seconds = number(&answer["TTL"]).and_then(|ttl| ttl.try_into().ok()).unwrap_or(0);
        Ok(Duration::from_secs(seconds).min(limits::LONGEST_DURATION))
    }

    pub fn revoke(&self, lease: i64) -> Result<(), Fault> {
        self.ask("kv/lease/revoke", &json!({"ID": lease.to_string()})).map(drop)
    }

    /// Tries each endpoint, for a request that may be repeated.
    fn ask(&self, path: &str, body: &Value) -> Result<Value, Fault> {
        let others = 1..self.endpoints.len();
        others.fold(self.post(path, body), |answer, _| answer.or_else(|_| self.post(path, body)))
    }

    fn post(&self, path: &str, body: &Value) -> Result<Value, Fault> {
        let endpoint = &self.endpoints[self.failures.load(Relaxed) % self.endpoints.len()];
        let url = format!("{}/v3/{path}", endpoint.trim_end_matches('/'));
        let request = ureq::http::Request::post(url).body(body.to_string().into_bytes());
        let request = request.map_err(|error| Fault::NotSent(error.to_string()))?;
        let answer =
            self.transport.send(request, self.timeout).map_err(Fault::from).and_then(|response| {
                let mut body: Value =
                    crate::openstack::rest::parse_answer(response.body()).unwrap_or_default();
                // The answer to a keep-alive is the first item of a stream.
                body = body.get_mut("result").map(Value::take).unwrap_or(body);
                match body["message"].as_str().or(body["error"]["message"].as_str()) {
                    _ if body["header"].is_object() => Ok(body),
                    Some(message) => Err(Fault::Answered {
                        status: response.status().as_u16(),
                        message: text::one_line(message),
                        request_id: None,
                    }),
                    None => Err(plain_refusal(&response)),
                }
            });
        answer.inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::{NoAnswer, Request};

    struct Plain(u16, &'static str);

    impl Transport for Plain {
        fn send(&self, _: Request, _: Duration) -> Result<Response, NoAnswer> {
            Ok(ureq::http::Response::builder().status(self.0).body(self.1.into()).unwrap())
        }
    }

    #[test]
    fn a_refusal_in_plain_text_is_shown_with_its_cure() {
        let common_name = "CommonName of client sending a request against gateway will be ignored and not used as expected\n";
        for (status, body, words) in [
            (400, common_name, "not used as expected; with etcd's authentication on"),
            (404, "404 page not found\n", "enable-grpc-gateway"),
            (403, "not from here", "not from here"),
            (200, "<html>", "does not answer as etcd"),
        ] {
            let endpoints = vec!["http://etcd.test".into()];
            let etcd = Etcd::new(Arc::new(Plain(status, body)), endpoints, Duration::ZERO);
            let fault = etcd.get("key").unwrap_err().to_string();
            assert!(fault.contains(words), "{fault}");
        }
    }
}
