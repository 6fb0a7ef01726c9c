//! The gate's own answers, and what the agent is told of Ironic's.

use serde_json::json;
use ureq::http::{HeaderValue, StatusCode, header};

use crate::http::Response;
use crate::http::server::{Head, Reply};
use crate::model::call::{CallResult, Fault, Receipt};
use crate::nodes::rules::refusal::Refusal;
use crate::text::one_line;

/// Ironic's own words, which its clients know to retry on.
pub const NO_WORKERS: &str =
    "Requested action cannot be performed due to lack of free conductor workers.";
const RETRY_AFTER: HeaderValue = HeaderValue::from_static("5");

/// What the agent and its history may know of an answer. The body may quote the caller's secrets,
/// so a refusal gets Ironic's usual words for its kind instead.
pub fn summarise(response: &Response) -> CallResult {
    let request_id = response.headers().get("x-openstack-request-id");
    let request_id = request_id.and_then(|id| id.to_str().ok()).map(one_line);
    if response.status().is_success() {
        return Ok(Receipt { request_id, created: None });
    }
    let status = response.status().as_u16();
    let body = String::from_utf8_lossy(response.body()).into();
    let kind = Refusal::of(&Fault::Answered { status, message: body, request_id: None });
    let message = match (kind, status) {
        (Refusal::NoWorker, _) => NO_WORKERS,
        (Refusal::ConcurrencyLimit, _) => "The concurrent action limit is reached.",
        (Refusal::NoConductor, 404) => "No valid host was found.",
        (Refusal::NoConductor, _) => "The conductor is temporarily unavailable.",
        (Refusal::NotNow, 409) => "The node is locked by a conductor, or in a state transition.",
        (Refusal::ConductorUnreachable, _) => "Unable to establish connection to the conductor.",
        _ => response.status().canonical_reason().unwrap_or_default(),
    };
    Err(Fault::Answered { status, message: message.into(), request_id })
}

/// python-ironicclient 6.3 fails with a `TypeError` on a 503 that has `Retry-After`, and then
/// neither retries nor shows the cause.
pub fn drop_retry_after_for_ironicclient(head: &Head, mut reply: Reply) -> Reply {
    let client = head.headers.get(header::USER_AGENT).and_then(|name| name.to_str().ok());
    if let Reply::Bytes(response) = &mut reply
        && client.is_some_and(|name| name.starts_with("python-ironicclient"))
        && response.status() == StatusCode::SERVICE_UNAVAILABLE
    {
        response.headers_mut().remove(header::RETRY_AFTER);
    }
    reply
}

/// An error in Ironic's own shape.
pub fn refusal(status: StatusCode, why: &str) -> Reply {
    let code = if status.is_server_error() { "Server" } else { "Client" };
    let fault = json!({"faultcode": code, "faultstring": why, "debuginfo": null});
    let mut response =
        Response::new(json!({"error_message": fault.to_string()}).to_string().into_bytes());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::RETRY_AFTER, RETRY_AFTER);
    }
    Reply::Bytes(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_stay_put_a_summary_keeps_the_kind_of_a_refusal_and_none_of_its_text() {
        for (status, words, kind) in [
            (503, NO_WORKERS, Refusal::NoWorker),
            (503, "The concurrent action limit for deploy", Refusal::ConcurrencyLimit),
            (503, "Resource temporarily unavailable", Refusal::NoConductor),
            (503, "<html>", Refusal::ProxyOverloaded),
            (404, "No valid host was found", Refusal::NoConductor),
            (409, "Node n is locked by host c", Refusal::NotNow),
            (409, "Node n is associated", Refusal::Final),
            (500, "MessagingTimeout", Refusal::ConductorUnreachable),
            (500, "KeyError", Refusal::ServerError),
        ] {
            let mut response = Response::new(format!("{words} hunter2").into_bytes());
            *response.status_mut() = StatusCode::from_u16(status).unwrap();
            let fault = summarise(&response).unwrap_err();
            assert_eq!(Refusal::of(&fault), kind, "{words}");
            assert!(!fault.to_string().contains("hunter2"));
        }
    }
}
