//! The HTTP client: it sends a request once, follows no redirect and gives up on time.

mod early_answer;
mod resolver;

use std::fs::File;
use std::io::{self, Read};
use std::sync::OnceLock;
use std::time::Duration;

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, RustlsConnector, TcpConnector,
};
use ureq::{Agent, AsSendBody, Error, ProxyProtocol};

use super::proxy::Proxies;
use super::tls::{self, Tls};
use super::{NoAnswer, ReadAtMost, Request, Response, Transport};
use crate::{limits, time};
use early_answer::KeepEarlyAnswer;

pub const USER_AGENT: &str = concat!("pointsman/", env!("CARGO_PKG_VERSION"));

#[derive(Default)]
pub struct Client {
    tls: Tls,
    proxies: Proxies,
    /// One for each route, made on first use: http or https, then direct or by proxy.
    agents: [[OnceLock<Agent>; 2]; 2],
}

impl Client {
    /// Reads and checks the files that `tls` names.
    pub fn new(tls: &tls::Settings, proxies: Proxies) -> Result<Self, String> {
        Ok(Self { tls: Tls::load(tls)?, proxies, ..Self::default() })
    }

    /// A client with no proxy that trusts the host's roots.
    pub fn plain() -> Self {
        Self::default()
    }

    fn agent(&self, uri: &Uri) -> Result<&Agent, Error> {
        let https = uri.scheme_str() == Some("https");
        let proxy = self.proxies.choose(uri);
        let slot = &self.agents[usize::from(https)][usize::from(proxy.is_some())];
        if let Some(agent) = slot.get() {
            return Ok(agent);
        }
        let mut config = Agent::config_builder()
            .user_agent(USER_AGENT)
            .proxy(proxy.cloned())
            .http_status_as_error(false)
            .max_redirects(0)
            .input_buffer_size(limits::CLIENT_INPUT_BYTES)
            .output_buffer_size(limits::CLIENT_OUTPUT_BYTES)
            .max_response_header_size(limits::CLIENT_INPUT_BYTES - 1)
            .max_idle_connections(limits::IDLE_CONNECTIONS)
            .max_idle_connections_per_host(limits::IDLE_CONNECTIONS)
            .max_idle_age(limits::IDLE_CONNECTION_AGE);
        if https || proxy.is_some_and(|proxy| proxy.protocol() == ProxyProtocol::Https) {
            let tls = self.tls.config().map_err(|why| mark_unsent(io::Error::other(why).into()))?;
            config = config.tls_config(tls);
        }
        let connector =
            ().chain(ConnectProxyConnector::default())
                .chain(TcpConnector::default())
                .chain(KeepEarlyAnswer)
                .chain(RustlsConnector::default());
        let resolver = resolver::Lookup;
        let agent =
            Agent::with_parts(config.build(), BeforeSending(connector), BeforeSending(resolver));
        Ok(slot.get_or_init(|| agent))
    }

    /// Like [`Transport::send`], with the body read from a file.
    pub fn send_file(
        &self,
        request: ureq::http::Request<&File>,
        timeout: Duration,
    ) -> Result<Response, NoAnswer> {
        self.attempt(&request.uri().clone(), timeout, || self.exchange(request, timeout))
    }

    /// Runs `exchange` with `uri`, and says of a failure whether the request may have arrived.
    fn attempt(
        &self,
        uri: &Uri,
        timeout: Duration,
        exchange: impl FnOnce() -> Result<Response, Error>,
    ) -> Result<Response, NoAnswer> {
        let (Some("http" | "https"), Some(host)) = (uri.scheme_str(), uri.host()) else {
            return Err(NoAnswer::NotSent("the address is not an http or https URL".into()));
        };
        let mut peer = uri.port().map_or_else(|| host.into(), |port| format!("{host}:{port}"));
        if let Some(proxy) = self.proxies.choose(uri) {
            peer += &format!(" through the proxy {}:{}", proxy.host(), proxy.port());
        }
        exchange().map_err(|error| match unsent(&error) {
            Some(cause) => {
                NoAnswer::NotSent(format!("cannot reach {peer}: {}", explain(cause, timeout)))
            }
            None => NoAnswer::Lost(format!("no answer from {peer}: {}", explain(&error, timeout))),
        })
    }

    fn exchange(
        &self,
        request: ureq::http::Request<impl AsSendBody>,
        timeout: Duration,
    ) -> Result<Response, Error> {
        let agent = self.agent(request.uri())?;
        // The server may close an idle connection just as we use it, and we could not tell
        // whether it had acted. So a request that changes something gets a new one.
        let age =
            if request.method().is_safe() { limits::IDLE_CONNECTION_AGE } else { Duration::ZERO };
        let wanted = request.extensions().get().map_or(u64::MAX, |ReadAtMost(bytes)| *bytes);
        let request = agent.configure_request(request).timeout_global(Some(timeout));
        let (head, body) = agent.run(request.max_idle_age(age).build())?.into_parts();
        let mut bytes = Vec::new();
        body.into_with_config()
            .limit(limits::RESPONSE_BYTES)
            .reader()
            .take(wanted)
            .read_to_end(&mut bytes)?;
        Ok(Response::from_parts(head, bytes))
    }
}

impl Transport for Client {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, NoAnswer> {
        // ureq refuses even an empty body on a method that takes none.
        let takes_body = matches!(request.method().as_str(), "POST" | "PUT" | "PATCH");
        self.attempt(&request.uri().clone(), timeout, || {
            if request.body().is_empty() && !takes_body {
                self.exchange(request.map(drop), timeout)
            } else {
                self.exchange(request, timeout)
            }
        })
    }
}

fn explain(error: &Error, timeout: Duration) -> String {
    let tls = |error: &io::Error| error.get_ref()?.downcast_ref::<rustls::Error>().cloned();
    match error {
        Error::Timeout(_) => format!("timed out after {}", time::format_duration(timeout)),
        Error::BodyExceedsLimit(bytes) => format!("the body is larger than {} MiB", bytes >> 20),
        Error::Io(error) => match tls(error) {
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
                "its certificate is not trusted; name its CA in cacert (cafile in ironic.conf)"
                    .into()
            }
            Some(other) if other.to_string().contains("CaUsedAsEndEntity") => {
                "its certificate is marked CA:TRUE; give it one marked CA:FALSE".into()
            }
            _ => error.to_string(),
        },
        other => other.to_string(),
    }
}

/// Marks the errors of the steps that precede a request's first byte: looking up the name,
/// connecting, opening a tunnel and the TLS handshake. The kind of error alone would not tell.
#[derive(Debug)]
struct BeforeSending<T>(T);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Unsent(Error);

fn mark_unsent(error: Error) -> Error {
    if unsent(&error).is_some() { error } else { Error::Other(Box::new(Unsent(error))) }
}

fn unsent(error: &Error) -> Option<&Error> {
    let Error::Other(other) = error else { return None };
    other.downcast_ref().map(|Unsent(cause)| cause)
}

impl<T: Resolver> Resolver for BeforeSending<T> {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        self.0.resolve(uri, config, timeout).map_err(mark_unsent)
    }
}

impl<T: Connector> Connector for BeforeSending<T> {
    type Out = T::Out;

    fn connect(
        &self,
        to: &ConnectionDetails,
        chained: Option<()>,
    ) -> Result<Option<T::Out>, Error> {
        self.0.connect(to, chained).map_err(mark_unsent)
    }
}

#[cfg(test)]
mod tests;
