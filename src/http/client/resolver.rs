//! Looking up a host. ureq's own resolver starts a thread for each request, and panics if it cannot.

use std::net::IpAddr;
use std::thread;

use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;
use ureq::unversioned::transport::time::Duration;

#[derive(Debug)]
pub struct Lookup;

impl Resolver for Lookup {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        // With no time-out, ureq asks the system on the calling thread.
        let mut untimed = timeout;
        untimed.after = Duration::NotHappening;
        let ask = move |uri: &Uri, config: &Config| {
            DefaultResolver::default().resolve(uri, config, untimed)
        };
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        if host.parse::<IpAddr>().is_ok() {
            return ask(uri, config);
        }
        let (found, answer) = crossbeam_channel::bounded(1);
        let (own_uri, own_config) = (uri.clone(), config.clone());
        let look_up = move || drop(found.send(ask(&own_uri, &own_config)));
        match thread::Builder::new().name("resolver".into()).spawn(look_up) {
            Ok(_) => {
                answer.recv_timeout(*timeout.after).unwrap_or(Err(Error::Timeout(timeout.reason)))
            }
            // With no thread to spare, the lookup runs here, and only the system's own time-out
            // applies.
            Err(_) => ask(uri, config),
        }
    }
}
