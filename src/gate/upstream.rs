//! Sends the gate's requests on to Ironic, and points the links in the answers back at the gate.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::permits::Permit;
use super::spool::Spool;
use crate::bounds::lock;
use crate::credentials::{Cloud, Service};
use crate::http::client::Client;
use crate::http::{Method, NoAnswer, Response, Transport, tls};
use crate::limits::GATE_UPSTREAM_TIMEOUT;
use crate::openstack::rest::parse_answer;
use crate::openstack::session::Session;

/// Headers that concern one connection, or that the next hop sets for itself.
const HOP_BY_HOP: [&str; 12] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "host",
    "content-length",
    "expect",
];

/// How long Ironic's public address is cached.
const PUBLIC_ROOT_AGE: Duration = Duration::from_secs(60);

pub struct Upstream {
    /// Used only to look up Ironic's address. No request of a caller goes through it.
    catalog_session: Session,
    /// Ironic's address, looked up once, so that callers do not depend on the agent's login after
    /// that.
    root: OnceLock<String>,
    /// It trusts what the agent trusts, and lacks the agent's client certificate.
    client: Client,
    /// The root that Ironic puts in its links, which is not ours if `public_endpoint` is set.
    public_root: Mutex<Option<(String, Instant)>>,
}

impl Upstream {
    pub fn new(cloud: &Cloud) -> Result<Self, String> {
        let client = Client::new(
            &tls::Settings { identity: None, ..cloud.tls.clone() },
            cloud.proxies.clone(),
        )?;
        Ok(Self {
            catalog_session: Session::connect(cloud.clone()).map_err(|error| error.to_string())?,
            root: OnceLock::new(),
            client,
            public_root: Mutex::default(),
        })
    }

    fn root(&self) -> Result<&String, NoAnswer> {
        if let Some(root) = self.root.get() {
            return Ok(root);
        }
        let root = self.catalog_session.endpoint(Service::Baremetal)?;
        Ok(self.root.get_or_init(|| root))
    }

    pub fn get(
        &self,
        connection: &Permit<'_>,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<Response, NoAnswer> {
        self.send(connection, &Method::GET, path, headers, Spool::Small(Vec::new()))
    }

    pub fn send(
        &self,
        _: &Permit<'_>,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
        body: Spool,
    ) -> Result<Response, NoAnswer> {
        let uri = format!("{}{path}", self.root()?);
        let mut request = ureq::http::Request::builder()
            .method(method)
            .uri(uri)
            .body(())
            .map_err(|error| NoAnswer::NotSent(error.to_string()))?;
        *request.headers_mut() = end_to_end(headers);
        // With these, Ironic's links would be compressed, or lead to a root that we do not know.
        for name in [
            "accept-encoding",
            "forwarded",
            "x-forwarded-proto",
            "x-forwarded-host",
            "x-forwarded-prefix",
        ] {
            request.headers_mut().remove(name);
        }
        let mut response = match body {
            Spool::Small(bytes) => self.client.send(request.map(|()| bytes), GATE_UPSTREAM_TIMEOUT),
            Spool::Large(body) => {
                self.client.send_file(request.map(|()| &body.file), GATE_UPSTREAM_TIMEOUT)
            }
        }?;
        *response.headers_mut() = end_to_end(response.headers());
        Ok(response)
    }

    /// Makes the links in `response` lead to `gate`, and changes nothing else.
    pub fn redirect_links(&self, connection: &Permit<'_>, response: &mut Response, gate: &str) {
        let roots = self.root().ok().cloned().into_iter().chain(self.public_root(connection));
        for root in roots.collect::<std::collections::BTreeSet<_>>() {
            let location = response
                .headers()
                .get(header::LOCATION)
                .and_then(|value| value.to_str().ok()?.strip_prefix(&format!("{root}/")));
            if let Some(moved) =
                location.and_then(|rest| HeaderValue::try_from(format!("{gate}/{rest}")).ok())
            {
                response.headers_mut().insert(header::LOCATION, moved);
            }
            if let Some(body) =
                str::from_utf8(response.body()).ok().and_then(|body| relink(body, &root, gate))
            {
                *response.body_mut() = body.into_bytes();
            }
        }
    }

    /// The root that Ironic puts in its links. If it cannot be read, the last known one is used, so
    /// that links are still rewritten to the gate.
    fn public_root(&self, connection: &Permit<'_>) -> Option<String> {
        let known = lock(&self.public_root).clone();
        if let Some((root, since)) = &known
            && since.elapsed() < PUBLIC_ROOT_AGE
        {
            return Some(root.clone());
        }
        let root = self.read_public_root(connection).or(known.map(|(root, _)| root))?;
        *lock(&self.public_root) = Some((root.clone(), Instant::now()));
        Some(root)
    }

    fn read_public_root(&self, connection: &Permit<'_>) -> Option<String> {
        let versions: Value =
            parse_answer(self.get(connection, "/", &HeaderMap::new()).ok()?.body())?;
        let link = versions["default_version"]["links"][0]["href"].as_str()?;
        link.trim_end_matches('/').strip_suffix("/v1").map(String::from)
    }
}

fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|names| names.split(','));
    let listed: Vec<String> = listed.map(|name| name.trim().to_lowercase()).collect();
    let is_kept = |name: &HeaderName| {
        !HOP_BY_HOP.contains(&name.as_str()) && !listed.iter().any(|other| other == name.as_str())
    };
    headers
        .iter()
        .filter(|(name, _)| is_kept(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// `body` with `root` replaced where it begins the value of an `href` or a `next`, if it does. The
/// same address elsewhere, as in a node's `driver_info`, is data.
fn relink(body: &str, root: &str, gate: &str) -> Option<String> {
    let (mut relinked, mut copied) = (String::new(), 0);
    for (at, found) in body.match_indices(&format!("\"{root}/")) {
        let key = body[..at].trim_end().strip_suffix(':').unwrap_or_default();
        if key.ends_with("\"href\"") || key.ends_with("\"next\"") {
            relinked.extend([&body[copied..=at], gate, "/"]);
            copied = at + found.len();
        }
    }
    (copied > 0).then(|| relinked + &body[copied..])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credentials::Env;
    use crate::gate::permits::Permits;
    use crate::http::server::{Reply, Server};
    use crate::limits;

    #[test]
    fn links_lead_to_the_gate_while_ironic_does_not_tell_its_public_address() {
        let address = "127.0.0.1:0".parse().unwrap();
        let ironic = Server::start("ironic", address, limits::GATE, |_, _| Reply::HangUp).unwrap();
        let url = format!("http://{}", ironic.addr());
        let cloud = Cloud::open(Service::Baremetal, &url, &Env::new()).unwrap();
        let upstream = Upstream::new(&cloud).unwrap();
        *lock(&upstream.public_root) =
            Some(("http://public".into(), Instant::now() - PUBLIC_ROOT_AGE));

        let connections = Permits::new(1);
        let mut response = Response::new(r#"{"next": "http://public/v1"}"#.into());
        upstream.redirect_links(
            &connections.take(Duration::ZERO).unwrap(),
            &mut response,
            "http://gate",
        );
        assert_eq!(response.body(), br#"{"next": "http://gate/v1"}"#);
    }

    #[test]
    fn only_links_are_changed() {
        let body = |root| {
            format!(
                r#"{{"url": "http://i/x", "links": [{{"href": "{root}/v1"}}, {{"href": "http://i2/"}}], "next":"{root}/n"}}"#
            )
        };
        assert_eq!(
            relink(&body("http://i"), "http://i", "https://gate"),
            Some(body("https://gate"))
        );
        assert_eq!(relink("{}", "http://i", "https://gate"), None);
    }
}
