//! A pass-through in front of Ironic's API, which makes any client wait for a slot under the cap.
//!
//! Each caller has a thread. The agent is told only that a caller wants a slot, and how its request
//! ended: it sees neither credentials nor bodies.

mod answers;
mod permits;
pub mod route;
mod spool;
mod upstream;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::Value;
use ureq::http::uri::Authority;
use ureq::http::{HeaderValue, StatusCode};

use crate::agent::{Caller, Event, GateEvent, Shortage};
use crate::api::Failure;
use crate::credentials::Cloud;
use crate::http::server::{Body, Head, Limits, Reply, Server};
use crate::http::{NoAnswer, Response, tls};
use crate::model::call::{CallResult, Fault};
use crate::openstack::rest::{escape, parse_answer};
use crate::{config, limits};
use answers::{NO_WORKERS, drop_retry_after_for_ironicclient, refusal, summarise};
use permits::{Permit, Permits};
use route::{Route, Work};
use spool::{Spool, Spooler};
use upstream::Upstream;

/// How often a waiting caller is checked for a closed connection. It is checked again before its request is
/// sent, so this only bounds how long it holds a place.
const HANG_UP_CHECK_INTERVAL: Duration = Duration::from_millis(250);

const DISCONNECTED: &str = "its caller had disconnected";

struct Gate {
    upstream: Upstream,
    /// Connections to Ironic for each [`Route`], so that a slow kind cannot hold up another.
    for_urgent: Permits,
    for_reads: Permits,
    for_ungated: Permits,
    for_bmc: Permits,
    for_gated: Permits,
    /// Limits on the callers of each kind that can be slow, so that they never hold all the gate's
    /// own connections. The last two include callers whose credentials are still being tried.
    read_callers: Permits,
    ungated_callers: Permits,
    bmc_callers: Permits,
    ordinary_callers: Permits,
    priority_callers: Permits,
    inbox: Sender<Event>,
    tickets: AtomicU64,
    max_wait: Duration,
    spooler: Spooler,
    /// The gate's own scheme and address, for a caller that sends no `Host`.
    root: (&'static str, String),
}

/// The running gate. Dropping it closes the port, and lets the answers under way reach their callers.
pub struct Open {
    server: Option<Server>,
    /// Disconnects when the last caller's thread has ended.
    callers: Receiver<()>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.server = None;
        let _ = self.callers.recv_timeout(limits::GATE_STOP_WAIT);
    }
}

pub fn start(
    settings: &config::Gate,
    ironic: &Cloud,
    state_dir: &Path,
    inbox: Sender<Event>,
) -> Result<Open, Failure> {
    let tls = settings
        .cert
        .as_deref()
        .zip(settings.key.as_deref())
        .map(|(cert, key)| tls::server(cert, key))
        .transpose()
        .map_err(Failure::Config)?;
    let ungated_places = limits::GATE_UNGATED_CALLERS;
    let gated_places = settings.line + limits::GATE_CALLERS_BESIDE_LINE;
    let gate = Gate {
        upstream: Upstream::new(ironic).map_err(Failure::Config)?,
        for_urgent: Permits::new(limits::GATE_UPSTREAM_CONNECTIONS),
        for_reads: Permits::new(limits::GATE_UPSTREAM_CONNECTIONS),
        for_ungated: Permits::new(limits::GATE_UPSTREAM_CONNECTIONS),
        for_gated: Permits::new(limits::GATE_UPSTREAM_CONNECTIONS),
        for_bmc: Permits::new(limits::GATE_UPSTREAM_CONNECTIONS),
        read_callers: Permits::new(ungated_places),
        ungated_callers: Permits::new(ungated_places),
        bmc_callers: Permits::new(ungated_places),
        ordinary_callers: Permits::new(gated_places),
        priority_callers: Permits::new(gated_places),
        inbox: inbox.clone(),
        tickets: AtomicU64::new(0),
        max_wait: settings.max_wait,
        spooler: Spooler::new(state_dir.into(), limits::GATE_SPOOL_BYTES),
        root: (if tls.is_some() { "https" } else { "http" }, settings.listen.to_string()),
    };
    let connections = 3 * ungated_places + 2 * gated_places + limits::GATE.connections;
    let limits = Limits { connections, ..limits::GATE };
    allow_descriptors(2 * limits.connections as u64 + 256);
    let (alive, callers) = bounded(0);
    let handler = move |head, body: &mut Body| {
        // Moves `alive` into the handler, which each caller's thread holds until it ends.
        let _: &Sender<()> = &alive;
        drop_retry_after_for_ironicclient(&head, gate.serve(&head, body))
    };
    let on_full = move || report(&inbox, Shortage::Connections);
    let server = match tls {
        None => Server::start_wrapped("gate", settings.listen, limits, Ok, on_full, handler),
        Some(tls) => {
            let wrap = move |socket| {
                Ok(rustls::StreamOwned::new(
                    rustls::ServerConnection::new(Arc::clone(&tls))
                        .map_err(std::io::Error::other)?,
                    socket,
                ))
            };
            Server::start_wrapped("gate", settings.listen, limits, wrap, on_full, handler)
        }
    };
    server
        .map(|server| Open { server: Some(server), callers })
        .map_err(|error| Failure::Failed(format!("cannot listen on {}: {error}", settings.listen)))
}

/// Tells the agent of a refusal. It never blocks: with the inbox full, this one goes unreported.
fn report(inbox: &Sender<Event>, shortage: Shortage) {
    let _ = inbox.try_send(Event::Gate(GateEvent::TurnedAway(shortage)));
}

/// Each caller may hold a socket and a spool file, and the usual soft limit is 1,024.
fn allow_descriptors(needed: u64) {
    let raised = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(soft, hard)| {
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed).min(hard), hard).map(|()| hard)
    });
    if !raised.is_ok_and(|hard| hard >= needed) {
        log::warn!(
            "with its queue full, the gate needs {needed} open files; raise LimitNOFILE, or lower `line`"
        );
    }
}

/// A caller's place in the queue, and then its slot. Dropping it sends the result to the agent.
struct Ticket<'a> {
    inbox: &'a Sender<Event>,
    number: u64,
    result: CallResult,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let _ = self.inbox.send(Event::Gate(GateEvent::Ended {
            ticket: self.number,
            result: self.result.clone(),
        }));
    }
}

impl Gate {
    fn serve(&self, head: &Head, body: &mut Body) -> Reply {
        let spool = match self.spooler.fill(&mut *body) {
            Ok(spool) => spool,
            Err(error) => {
                return refusal(
                    StatusCode::SERVICE_UNAVAILABLE,
                    &format!("The gate cannot store the request's body: {error}. Try again later."),
                );
            }
        };
        let (callers, connections) = match route::route(
            &head.method,
            &head.uri,
            spool.target().as_deref(),
        ) {
            Route::Refused => {
                return refusal(
                    StatusCode::BAD_REQUEST,
                    "The gate does not forward a path that contains . or .. as a segment; remove it.",
                );
            }
            Route::Urgent => (None, &self.for_urgent),
            Route::Read => (Some(&self.read_callers), &self.for_reads),
            Route::Ungated => (Some(&self.ungated_callers), &self.for_ungated),
            Route::Bmc => (Some(&self.bmc_callers), &self.for_bmc),
            Route::Gated(work) => {
                return self.admit(&work, head, spool, body).unwrap_or_else(|reply| reply);
            }
        };
        let place = callers.map(|callers| self.take(callers, Duration::ZERO)).transpose();
        self.reply(place.and_then(|_place| {
            let connection = self.take(connections, limits::GATE_UPSTREAM_TIMEOUT)?;
            self.forward(&connection, head, spool, body)
        }))
    }

    /// Takes a permit, or tells the agent that there is none. They run out only if Ironic is slow.
    fn take<'a>(&self, permits: &'a Permits, timeout: Duration) -> Result<Permit<'a>, NoAnswer> {
        permits.take(timeout).ok_or_else(|| {
            report(&self.inbox, Shortage::Upstream);
            NoAnswer::NotSent("every connection to Ironic for this kind of request is busy".into())
        })
    }

    /// Forwards a request that takes a worker, once it has a slot.
    fn admit(&self, work: &Work, head: &Head, spool: Spool, body: &Body) -> Result<Reply, Reply> {
        let arrived = Instant::now();
        let busy = || refusal(StatusCode::SERVICE_UNAVAILABLE, NO_WORKERS);
        let callers = match work.priority {
            Some(_) => &self.priority_callers,
            None => &self.ordinary_callers,
        };
        let Some(_place) = callers.take(Duration::ZERO) else {
            report(&self.inbox, Shortage::Line);
            return Err(busy());
        };
        let connection = self
            .take(&self.for_reads, limits::GATE_UPSTREAM_TIMEOUT)
            .map_err(|failure| self.reply(Err(failure)))?;
        let node = self.read_as_caller(connection, work, head)?;
        let (verdict, admitted) = bounded(1);
        let number = self.tickets.fetch_add(1, Ordering::Relaxed);
        let caller = Caller {
            ticket: number,
            kind: work.kind,
            priority: work.priority,
            node,
            address: body.peer(),
            verdict,
        };
        self.inbox.send(Event::Gate(GateEvent::Arrived(caller))).map_err(|_| busy())?;
        let mut ticket = Ticket {
            inbox: &self.inbox,
            number,
            result: Err(Fault::NotSent("it waited longer than max_wait".into())),
        };

        loop {
            match admitted.recv_timeout(HANG_UP_CHECK_INTERVAL.min(self.max_wait)) {
                Ok(()) => break,
                Err(RecvTimeoutError::Timeout) if body.peer_gone() => {
                    ticket.result = Err(Fault::NotSent(DISCONNECTED.into()));
                    return Err(Reply::HangUp);
                }
                Err(RecvTimeoutError::Timeout) if arrived.elapsed() < self.max_wait => {}
                Err(RecvTimeoutError::Timeout) => {
                    report(&self.inbox, Shortage::Time);
                    return Err(busy());
                }
                Err(RecvTimeoutError::Disconnected) => return Err(busy()),
            }
        }
        let outcome = self
            .take(&self.for_gated, limits::GATE_UPSTREAM_TIMEOUT)
            .and_then(|connection| self.forward(&connection, head, spool, body));
        ticket.result =
            outcome.as_ref().map_err(|failure| failure.clone().into()).and_then(summarise);
        drop(ticket);
        Ok(self.reply(outcome))
    }

    /// Reads the node with the caller's credentials, so that only callers whom Ironic accepts can
    /// fill the queue. Returns the UUID and name of the node.
    fn read_as_caller(
        &self,
        connection: Permit<'_>,
        work: &Work,
        head: &Head,
    ) -> Result<Option<(String, String)>, Reply> {
        let mut headers = head.headers.clone();
        let path = match &work.node {
            Some(node) => {
                headers.remove("openstack-api-version");
                // Earlier versions take only host names for the names of nodes.
                headers.insert("x-openstack-ironic-api-version", HeaderValue::from_static("1.10"));
                format!("/v1/nodes/{}?fields=uuid,name", escape(node))
            }
            None if work.collection == "drivers" => "/v1/drivers".into(),
            None => format!("/v1/{}?limit=1", work.collection),
        };
        // An HTTP call touches many stack pages, which would stay resident while this thread waits
        // in line. So a short-lived thread makes the call.
        let read = || self.upstream.get(&connection, &path, &headers);
        let answer = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, read).ok()?.join().ok()
        });
        match answer.unwrap_or(Err(NoAnswer::NotSent("the gate is out of threads".into()))) {
            Ok(answer) if answer.status().is_success() => {
                let node: Value = parse_answer(answer.body()).unwrap_or_default();
                Ok(node["uuid"]
                    .as_str()
                    .map(|uuid| (uuid.into(), node["name"].as_str().unwrap_or(uuid).into())))
            }
            failed => {
                Err(self.reply(failed.map_err(|failure| NoAnswer::NotSent(failure.to_string()))))
            }
        }
    }

    fn forward(
        &self,
        connection: &Permit<'_>,
        head: &Head,
        spool: Spool,
        body: &Body,
    ) -> Result<Response, NoAnswer> {
        if !head.method.is_safe() && body.peer_gone() {
            return Err(NoAnswer::NotSent(DISCONNECTED.into()));
        }
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut response =
            self.upstream.send(connection, &head.method, path, &head.headers, spool)?;
        self.upstream.redirect_links(connection, &mut response, &self.root_for(head));
        Ok(response)
    }

    /// The gate's address as the caller knows it, which a proxy in front may have changed.
    fn root_for(&self, head: &Head) -> String {
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let (own_scheme, own_address) = &self.root;
        let scheme =
            if header("x-forwarded-proto") == Some("https") { "https" } else { own_scheme };
        let host = header("host").and_then(|host| Authority::try_from(host).ok());
        let host = host.as_ref().map_or(own_address.as_str(), Authority::as_str);
        let prefix = header("x-forwarded-prefix").filter(|prefix| is_plain_path(prefix));
        format!("{scheme}://{host}{}", prefix.unwrap_or_default().trim_end_matches('/'))
    }

    fn reply(&self, outcome: Result<Response, NoAnswer>) -> Reply {
        let (head, bytes) = match outcome {
            Ok(response) => response.into_parts(),
            Err(NoAnswer::NotSent(why)) => {
                return refusal(
                    StatusCode::SERVICE_UNAVAILABLE,
                    &format!("The gate did not send the request: {why}"),
                );
            }
            Err(NoAnswer::Lost(why)) => {
                return refusal(
                    StatusCode::BAD_GATEWAY,
                    &format!("Ironic may have acted on the request: {why}"),
                );
            }
        };
        // A long answer is spooled to disk, so that a slow client does not keep it in memory.
        if bytes.len() > limits::GATE_ANSWER_MEMORY_BYTES {
            match self.spooler.fill(bytes.as_slice()) {
                Ok(Spool::Large(file)) => {
                    let length = file.size;
                    let body = ureq::http::Response::from_parts(head, Box::new(file) as _);
                    return Reply::Stream(body, length);
                }
                Ok(Spool::Small(_)) => {}
                Err(error) => log::warn!("the gate keeps a long answer in memory: {error}"),
            }
        }
        Reply::Bytes(Response::from_parts(head, bytes))
    }
}

/// Whether `path` can go into a link inside JSON as it is.
fn is_plain_path(path: &str) -> bool {
    path.starts_with('/')
        && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%".contains(&byte))
}
