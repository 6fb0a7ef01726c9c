//! HTTP in both directions: one client and one server, both blocking and both with hard limits.

pub mod client;
pub mod proxy;
pub mod server;
pub mod tls;

use std::time::Duration;

pub use ureq::http::Method;

use crate::model::call::Fault;

pub type Request = ureq::http::Request<Vec<u8>>;
pub type Response = ureq::http::Response<Vec<u8>>;

/// As an extension of a request: only so many bytes of the answer's body are wanted.
#[derive(Clone, Copy, Debug)]
pub struct ReadAtMost(pub u64);

/// Carries a request to a server. The agent uses [`client::Client`]; a test may call the
/// simulator directly.
pub trait Transport: Send + Sync {
    /// Sends `request` once and returns the answer, whatever its status.
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, NoAnswer>;
}

/// Why no answer came, divided by what that allows us to assume.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoAnswer {
    /// The request never left this host.
    #[error("{0}")]
    NotSent(String),
    /// The server may have acted on the request.
    #[error("{0}")]
    Lost(String),
}

impl From<NoAnswer> for Fault {
    fn from(failure: NoAnswer) -> Self {
        match failure {
            NoAnswer::NotSent(cause) => Self::NotSent(cause),
            NoAnswer::Lost(cause) => Self::Lost(cause),
        }
    }
}
