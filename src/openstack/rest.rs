//! What the services have in common: JSON, error bodies and paging.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Meter;
use super::item::{self, Odd};
use super::session::{Call, Reply, Session};
use crate::credentials::Service;
use crate::http::Method;
use crate::limits;
use crate::model::call::{CallResult, Fault, Receipt};
use crate::text::redact::{scrub, without_secrets};
use crate::text::{self, footprint};
use crate::time::format_duration;

/// Metal3's Ironic has `auth_strategy = noauth`, and the web server in front of it asks for a password.
const LOGIN_WANTED: &str = "the server, or a proxy in front of it, wants a login, and none is set. \
    Set `cloud` to a clouds.yaml entry; for a proxy's user and password, give it `auth_type: http_basic`";

/// One service at one microversion.
#[derive(Clone)]
pub struct Api {
    pub session: Arc<Session>,
    pub service: Service,
    pub headers: Vec<(&'static str, String)>,
    pub timeout: Duration,
    pub meter: Arc<Meter>,
}

/// One page of a listing.
pub struct Page<T> {
    pub items: Vec<T>,
    pub has_more: bool,
}

impl Api {
    pub fn with_header(&self, name: &'static str, value: String) -> Self {
        let mut api = self.clone();
        api.headers.retain(|(other, _)| *other != name);
        api.headers.push((name, value));
        api
    }

    /// Any answer but a 2xx is a fault.
    pub fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Reply, Fault> {
        let call = Call {
            method,
            path: path.replace("?&", "?"),
            headers: self.headers.clone(),
            body,
            timeout: self.timeout,
        };
        let started = Instant::now();
        let result = self.session.call(self.service, &call).map_err(Fault::from).and_then(
            |reply| match reply.status {
                200..300 => Ok(reply),
                401 if self.session.is_anonymous() => Err(Fault::Answered {
                    status: 401,
                    message: LOGIN_WANTED.into(),
                    request_id: reply.request_id,
                }),
                status => {
                    let message = without_secrets(&error_text(&reply));
                    let mut message = text::one_line(&scrub(message, call.body.as_ref()));
                    if status == 401 {
                        message = self.session.with_stray_character(message);
                    }
                    Err(Fault::Answered { status, message, request_id: reply.request_id })
                }
            },
        );
        self.meter.record(self.service, started.elapsed(), result.as_ref().err());
        result
    }

    pub fn change(&self, method: Method, path: &str, body: Option<Value>) -> CallResult {
        self.send(method, path, body)
            .map(|reply| Receipt { request_id: reply.request_id, created: None })
    }

    /// Creates a `kind` of resource, and returns its id in the receipt.
    pub fn create(&self, path: &str, kind: &str, body: Value) -> CallResult {
        let reply = self.send(Method::POST, path, Some(body))?;
        let created = self.decode::<Value>(&reply)?[kind]["id"].as_str().map(Into::into);
        Ok(Receipt { request_id: reply.request_id, created })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Fault> {
        self.decode(&self.send(Method::GET, path, None)?)
    }

    /// `None` only if the service itself says that there is no such thing: a 404 may also come from
    /// a wrong address.
    pub fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Fault> {
        match self.get(path) {
            Err(fault) if fault.status() == Some(404) && is_about_a_resource(&fault) => Ok(None),
            other => other.map(Some),
        }
    }

    /// The error leaves out what serde says, which may quote the answer.
    pub fn decode<'r, T: serde::Deserialize<'r>>(&self, reply: &'r Reply) -> Result<T, Fault> {
        if !fits(&reply.body) {
            return Err(Fault::Lost(format!(
                "{} answered with JSON that would take more than {} MiB of memory; is the address right?",
                self.service,
                limits::RESPONSE_MEMORY_BYTES >> 20
            )));
        }
        serde_json::from_slice(&reply.body).map_err(|error| {
            let kind = if error.is_data() {
                "JSON of an unexpected shape"
            } else {
                "something that is not JSON"
            };
            Fault::Lost(format!(
                "{} answered with {kind} (at byte {}); is the address right?",
                self.service,
                error.column()
            ))
        })
    }

    /// Every item of a listing, or a fault: a partial listing is never returned as complete.
    pub fn list<T>(
        &self,
        path: &str,
        id: fn(&T) -> &str,
        page: impl FnMut(&Reply) -> Result<Page<T>, Fault>,
    ) -> Result<Vec<T>, Fault> {
        let mut all = Vec::new();
        self.scan(path, limits::PAGE_ITEMS, id, page, &mut |item| all.push(item)).map(|()| all)
    }

    /// Hands each item of a listing to `take`, a page at a time. The services' own `next` links are
    /// not followed, since they drop filters and may name another host.
    pub fn scan<T>(
        &self,
        path: &str,
        page_items: usize,
        id: fn(&T) -> &str,
        mut page: impl FnMut(&Reply) -> Result<Page<T>, Fault>,
        take: &mut dyn FnMut(T),
    ) -> Result<(), Fault> {
        let started = Instant::now();
        let mut count = 0;
        let mut bytes = 0;
        // The ids of the last page, the last of which is the marker.
        let mut markers: Vec<String> = Vec::new();
        let mut was_promised = true;
        let mut why = format!("the limit is {} pages", limits::PAGES);
        for _ in 0..limits::PAGES {
            let marker = query(markers.last().map(|last| ("marker", last.as_str())));
            let reply =
                match self.send(Method::GET, &format!("{path}&limit={page_items}{marker}"), None) {
                    // The marker was deleted during the listing, so the item before it takes its place.
                    Err(fault) if is_marker_gone(&fault, &markers) => {
                        markers.pop();
                        continue;
                    }
                    reply => reply?,
                };
            let Page { items, has_more } = page(&reply)?;
            // With paging turned off, the first page was the whole list, and it has come again.
            if !was_promised && items.iter().any(|item| markers.iter().any(|seen| seen == id(item)))
            {
                return Ok(());
            }
            was_promised = has_more;
            // Neutron removes what its policy hides, and then gives the short page no link. So only
            // an empty page ends its listings.
            let is_last = items.is_empty() || (!has_more && self.service != Service::Network);
            let is_repeat = items.last().map(id) == markers.last().map(String::as_str);
            markers = items.iter().map(|item| id(item).into()).collect();
            count += items.len();
            bytes += reply.body.len();
            items.into_iter().for_each(&mut *take);
            if is_last {
                return Ok(());
            }
            why = if is_repeat {
                "check that no proxy drops the `marker` parameter".into()
            } else if started.elapsed() > limits::LISTING_TIME {
                format!("it has taken more than {}", format_duration(limits::LISTING_TIME))
            } else if count > limits::LISTED_ITEMS || bytes > limits::LISTING_BYTES {
                format!(
                    "the limits are {} items and {} MiB",
                    limits::LISTED_ITEMS,
                    limits::LISTING_BYTES >> 20
                )
            } else {
                continue;
            };
            break;
        }
        Err(Fault::Lost(format!("{}'s listing does not end; {why}", self.service)))
    }

    /// Scans a listing in the style of Nova and Neutron: `{"KIND": [...], "KIND_links": [...]}`.
    /// Returns the items that cannot be read.
    pub fn scan_linked<T: DeserializeOwned>(
        &self,
        path: &str,
        kind: &str,
        id: fn(&T) -> &str,
        take: &mut dyn FnMut(T),
    ) -> Result<Vec<Odd>, Fault> {
        let mut odd_items = Vec::new();
        let page = |reply: &Reply| {
            let parts: BTreeMap<String, &serde_json::value::RawValue> = self.decode(reply)?;
            let part = |name: &str| parts.get(name).map_or("null", |raw| raw.get()).as_bytes();
            let unreadable =
                || Fault::Lost(format!("{}'s list of {kind} is unreadable", self.service));
            let links: Option<Vec<Value>> =
                serde_json::from_slice(part(&format!("{kind}_links"))).map_err(|_| unreadable())?;
            let has_more = links.iter().flatten().any(|link| link["rel"] == "next");
            let mut items = Vec::new();
            for item in item::list(part(kind)).ok_or_else(unreadable)? {
                items.push(match item {
                    Ok(item) => (id(&item).to_owned(), Some(item)),
                    Err(odd) => match odd.text("id").map(String::from) {
                        Some(id) if odd_items.len() < limits::ODD_ITEMS => {
                            odd_items.push(odd);
                            (id, None)
                        }
                        _ => return Err(odd.fault(kind.trim_end_matches('s'))),
                    },
                });
            }
            Ok(Page { items, has_more })
        };
        let mut take_sound = |(_, item): (String, Option<T>)| {
            if let Some(item) = item {
                take(item);
            }
        };
        self.scan(path, limits::ROUTER_PAGE_ITEMS, |(id, _)| id, page, &mut take_sound)?;
        Ok(odd_items)
    }

    pub fn list_linked<T: DeserializeOwned>(
        &self,
        path: &str,
        kind: &str,
        id: fn(&T) -> &str,
    ) -> Result<Vec<T>, Fault> {
        let mut all = Vec::new();
        match self.scan_linked(path, kind, id, &mut |item| all.push(item))?.first() {
            Some(odd) => Err(odd.fault(kind.trim_end_matches('s'))),
            None => Ok(all),
        }
    }
}

/// Whether the service does not know the last of `markers`, and there is an earlier one to try.
fn is_marker_gone(fault: &Fault, markers: &[String]) -> bool {
    let [_, .., last] = markers else { return false };
    matches!(fault.status(), Some(400 | 404)) && fault.says(last)
}

fn is_about_a_resource(fault: &Fault) -> bool {
    let generic = fault.says("The resource could not be found");
    !generic && ["could not be found", "not found"].iter().any(|text| fault.says(text))
}

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// `text` as one segment of a path, or one value of a query.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// `&key=value` for each pair.
pub fn query<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    pairs.into_iter().map(|(key, value)| format!("&{key}={}", escape(value))).collect()
}

/// Whether an answer is small enough to be parsed.
fn fits(json: &[u8]) -> bool {
    footprint::json_fits(json, limits::RESPONSE_MEMORY_BYTES)
}

/// An answer as JSON, unless it is something else or too large.
pub fn parse_answer<T: DeserializeOwned>(json: &[u8]) -> Option<T> {
    if fits(json) { serde_json::from_slice(json).ok() } else { None }
}

/// The message in any of the services' error bodies. Ironic wraps JSON in a string in JSON.
fn error_text(reply: &Reply) -> String {
    fn find(body: &Value) -> Option<String> {
        match body {
            Value::String(text) => {
                parse_answer(text.as_bytes()).as_ref().and_then(find).or_else(|| Some(text.clone()))
            }
            Value::Object(fields) => {
                let known = ["error_message", "faultstring", "message", "description"]
                    .iter()
                    .find_map(|key| fields.get(*key));
                find(known.or(fields.values().next())?)
            }
            _ => None,
        }
    }
    let message = parse_answer(&reply.body).as_ref().and_then(find);
    message.unwrap_or_else(|| match reply.status {
        300..=399 => "a redirect, which is not followed; use the final address".into(),
        401 => {
            "a proxy in front of the service refused the login; check the user and password".into()
        }
        413 => {
            "the request is too large for the service or a proxy in front of it; make the config \
                drive smaller, or raise that limit"
                .into()
        }
        _ => "an answer that is not from OpenStack".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credentials::{Cloud, Env};
    use crate::http::{NoAnswer, Request, Response, Transport};

    /// Answers everything with so many bytes.
    struct Filler(usize);

    impl Transport for Filler {
        fn send(&self, _: Request, _: Duration) -> Result<Response, NoAnswer> {
            Ok(Response::new(vec![0; self.0]))
        }
    }

    #[test]
    fn everything_has_a_ceiling_a_listing_in_pages_items_and_bytes() {
        for (items, bytes, last_page) in [(1, 0, 2000), (1000, 0, 301), (1, 16 << 20, 33)] {
            let (service, mut pages) = (Service::Baremetal, 0);
            let cloud = Cloud::open(service, "http://ironic.test", &Env::new()).unwrap();
            let session = Arc::new(Session::over(cloud, Arc::new(Filler(bytes))));
            let (headers, timeout, meter) = Default::default();
            let api = Api { session, service, headers, timeout, meter };
            let listed = api.list("/v1/nodes?", String::as_str, |_| {
                pages += 1;
                Ok(Page { items: vec![pages.to_string(); items], has_more: true })
            });
            assert!(listed.unwrap_err().to_string().contains("does not end"));
            assert_eq!(pages, last_page);
        }
    }

    struct Fixed(&'static str);

    impl Transport for Fixed {
        fn send(&self, _: Request, _: Duration) -> Result<Response, NoAnswer> {
            Ok(Response::new(self.0.into()))
        }
    }

    #[test]
    fn unknown_is_not_missing_a_page_with_unreadable_links_is_not_taken_for_the_last() {
        let service = Service::Network;
        let cloud = Cloud::open(service, "http://neutron.test", &Env::new()).unwrap();
        let page = Fixed(r#"{"ports": ["a"], "ports_links": {"rel": "next"}}"#);
        let session = Arc::new(Session::over(cloud, Arc::new(page)));
        let (headers, timeout, meter) = Default::default();
        let api = Api { session, service, headers, timeout, meter };
        let listed = api.list_linked("/v2.0/ports?", "ports", String::as_str);
        assert_eq!(listed.unwrap_err().to_string(), "Neutron's list of ports is unreadable");
    }

    /// A Neutron whose policy has shortened each page.
    struct ShortPages;

    impl Transport for ShortPages {
        fn send(&self, request: Request, _: Duration) -> Result<Response, NoAnswer> {
            let ports = match request.uri().to_string().split_once("marker=") {
                None => vec!["a"],
                Some((_, "a")) => vec!["b"],
                Some(_) => vec![],
            };
            Ok(Response::new(serde_json::json!({ "ports": ports }).to_string().into()))
        }
    }

    #[test]
    fn unknown_is_not_missing_neutron_is_read_until_a_page_is_empty_or_comes_again() {
        let without_paging = Fixed(r#"{"ports": ["a", "b"]}"#);
        for neutron in [Arc::new(ShortPages) as Arc<dyn Transport>, Arc::new(without_paging)] {
            let service = Service::Network;
            let cloud = Cloud::open(service, "http://neutron.test", &Env::new()).unwrap();
            let session = Arc::new(Session::over(cloud, neutron));
            let (headers, timeout, meter) = Default::default();
            let api = Api { session, service, headers, timeout, meter };
            assert_eq!(
                api.list_linked("/v2.0/ports?", "ports", String::as_str).unwrap(),
                ["a", "b"]
            );
        }
    }

    #[test]
    fn a_proxys_413_names_the_size() {
        let reply = Reply { status: 413, request_id: None, date: None, body: "<html>".into() };
        assert!(error_text(&reply).contains("too large"));
    }

    #[test]
    fn finds_the_message_in_each_kind_of_error_body() {
        for (body, message) in [
            (
                r#"{"error_message": "{\"faultcode\": \"Client\", \"faultstring\": \"Locked.\"}"}"#,
                "Locked.",
            ),
            (r#"{"error_message": "{\"code\": 406, \"description\": \"Too new.\"}"}"#, "Too new."),
            (r#"{"error": {"message": "Wrong password", "code": 401}}"#, "Wrong password"),
            (r#"{"conflictingRequest": {"code": 409, "message": "In use."}}"#, "In use."),
            (
                r#"{"NeutronError": {"type": "PortNotFound", "message": "Gone.", "detail": ""}}"#,
                "Gone.",
            ),
            ("<html>could not be found</html>", "an answer that is not from OpenStack"),
        ] {
            let reply = Reply { status: 400, request_id: None, date: None, body: body.into() };
            assert_eq!(error_text(&reply), message);
        }
    }
}
