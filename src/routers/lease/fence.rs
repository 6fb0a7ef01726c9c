//! The last check before a change leaves the host. Nova cannot tell a stale holder from a live one,
//! so the holder has to.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::bounds::lock;
use crate::http::{NoAnswer, Request, Response, Transport};

/// The monotonic clock, or the simulation's.
pub type Clock = Box<dyn Fn() -> Instant + Send + Sync>;

pub struct Fence {
    clock: Clock,
    /// Until when the lease is sure to last.
    end: Mutex<Option<Instant>>,
}

impl Fence {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, end: Mutex::default() }
    }

    pub(super) fn now(&self) -> Instant {
        (self.clock)()
    }

    pub(super) fn open_until(&self, end: Instant) {
        *lock(&self.end) = Some(end);
    }

    /// Whether a call may start now that takes up to `timeout`.
    pub fn admits(&self, timeout: Duration) -> Result<(), NoAnswer> {
        match *lock(&self.end) {
            Some(end) if self.now() + timeout <= end => Ok(()),
            _ => Err(NoAnswer::NotSent("not sent, as it could outlast the lease".into())),
        }
    }

    /// `transport`, with the check before each request that could change something.
    pub fn around(self: &Arc<Self>, transport: Arc<dyn Transport>) -> Arc<dyn Transport> {
        Arc::new(Fenced(Arc::clone(self), transport))
    }
}

struct Fenced(Arc<Fence>, Arc<dyn Transport>);

impl Transport for Fenced {
    fn send(&self, request: Request, timeout: Duration) -> Result<Response, NoAnswer> {
        // A login and a reading of the console are POSTs that change nothing.
        let is_reading = request.method().is_safe()
            || request.uri().path().ends_with("/auth/tokens")
            || request.body().starts_with(br#"{"os-getConsoleOutput""#);
        if !is_reading {
            self.0.admits(timeout)?;
        }
        self.1.send(request, timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Echo;

    impl Transport for Echo {
        fn send(&self, _: Request, _: Duration) -> Result<Response, NoAnswer> {
            Ok(Response::default())
        }
    }

    #[test]
    fn no_change_starts_that_could_outlast_the_lease() {
        let fence = Arc::new(Fence::new(Box::new(Instant::now)));
        let wire = fence.around(Arc::new(Echo));
        let passes = |method, path, hours| {
            let request = ureq::http::Request::builder().method(method).uri(path).body(Vec::new());
            wire.send(request.unwrap(), Duration::from_hours(hours)).is_ok()
        };
        assert!(passes("GET", "/servers", 1) && passes("POST", "/v3/auth/tokens", 1));
        assert!(!passes("POST", "/servers", 0));
        let console = ureq::http::Request::post("/servers/x/action")
            .body(br#"{"os-getConsoleOutput":{}}"#.into());
        assert!(wire.send(console.unwrap(), Duration::ZERO).is_ok());
        fence.open_until(Instant::now() + Duration::from_hours(2));
        assert!(passes("DELETE", "/servers/x", 1) && !passes("DELETE", "/servers/x", 3));
    }
}
