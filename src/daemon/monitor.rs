//! The listener for `/metrics` and `/healthz`.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use crossbeam_channel::Sender;
use ureq::http::{HeaderValue, StatusCode, header};

use crate::agent::Event;
use crate::api::{self, Request};
use crate::engine::Requester;
use crate::http::server::{Limits, Reply, Server};
use crate::http::{Method, Response};

/// Longer than this, and the thread that owns the state counts as hung.
const TIMEOUT: Duration = Duration::from_secs(5);

const LIMITS: Limits = Limits {
    connections: 8,
    stack_bytes: 256 << 10,
    head_bytes: 8 << 10,
    body_bytes: 0,
    idle_time: TIMEOUT,
    head_time: TIMEOUT,
    body_time: TIMEOUT,
};

pub fn start(address: SocketAddr, inbox: Sender<Event>) -> io::Result<Server> {
    let ask = move |request| {
        let (requester, answer) = Requester::new("monitor");
        inbox.send_timeout(Event::Request(request, requester), TIMEOUT).ok()?;
        answer.recv_timeout(TIMEOUT).ok()?.ok()
    };
    Server::start("monitor", address, LIMITS, move |head, _| {
        let reply = match head.uri.path() {
            _ if !matches!(head.method, Method::GET | Method::HEAD) => {
                return text(StatusCode::METHOD_NOT_ALLOWED, "only GET\n");
            }
            "/metrics" => ask(Request::Metrics),
            "/healthz" => ask(Request::Status),
            _ => return text(StatusCode::NOT_FOUND, "try /metrics or /healthz\n"),
        };
        // An unreachable cloud does not fail the health check: restarting the agent would not help.
        match reply {
            Some(api::Reply::Metrics(page)) => text(StatusCode::OK, page),
            Some(api::Reply::Status(status))
                if status
                    .attention
                    .iter()
                    .all(|finding| finding.kind != api::FindingKind::Store) =>
            {
                text(StatusCode::OK, "ok\n")
            }
            Some(_) => text(StatusCode::SERVICE_UNAVAILABLE, "the state file cannot be written\n"),
            None => text(StatusCode::SERVICE_UNAVAILABLE, "the agent does not answer\n"),
        }
    })
}

fn text(status: StatusCode, body: impl Into<Vec<u8>>) -> Reply {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
    );
    Reply::Bytes(response)
}
