//! Which proxy, if any, the usual environment variables choose for an address.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    exempt: Vec<String>,
}

impl Proxies {
    /// Reads `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`. The lower-case name wins.
    pub fn from_env(env: &BTreeMap<String, String>) -> Result<Self, String> {
        let variable = |name: &str| {
            let found = env.get_key_value(name).or_else(|| env.get_key_value(&name.to_uppercase()));
            found.filter(|(_, value)| !value.trim().is_empty())
        };
        let proxy = |name| {
            let Some((name, url)) = variable(name).or_else(|| variable("all_proxy")) else {
                return Ok(None);
            };
            Proxy::new(url.trim())
                .ok()
                .filter(|proxy| {
                    matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https)
                })
                .map(Some)
                .ok_or_else(|| format!("{name} is not an HTTP proxy; write it as http://host:port"))
        };
        let exempt = variable("no_proxy").map_or("", |(_, list)| list).split([',', ' ']);
        let exempt = exempt.filter(|entry| !entry.is_empty()).map(str::to_lowercase).collect();
        Ok(Self { http: proxy("http_proxy")?, https: proxy("https_proxy")?, exempt })
    }

    /// Loopback is always direct: a proxy would read the login, and connect to its own host.
    pub fn choose(&self, uri: &Uri) -> Option<&Proxy> {
        let (proxy, port) = match uri.scheme_str() {
            Some("https") => (self.https.as_ref()?, 443),
            _ => (self.http.as_ref()?, 80),
        };
        let host = uri.host()?.to_lowercase();
        if is_this_host(&host) {
            return None;
        }
        let port = format!(":{}", uri.port_u16().unwrap_or(port));
        let exempts = |entry: &String| {
            covers(entry, &host)
                || entry.strip_suffix(&port).is_some_and(|name| covers(name, &host))
        };
        (!self.exempt.iter().any(exempts)).then_some(proxy)
    }
}

fn is_this_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']).trim_end_matches('.');
    if let Ok(address) = host.parse::<IpAddr>() {
        // A connection to 0.0.0.0 or :: goes to loopback too.
        return address.to_canonical().is_loopback() || address.is_unspecified();
    }
    // The resolver also takes short forms such as 127.1.
    let is_short_form =
        host.starts_with("127.") && host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    is_short_form || host == "localhost.localdomain" || covers("localhost", host)
}

/// Whether `entry`, which is `*`, a domain, an address or a network, includes `host`.
fn covers(entry: &str, host: &str) -> bool {
    if entry == "*" {
        return true;
    }
    let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() else {
        let subdomain = host.strip_suffix(entry.trim_start_matches(['*', '.']));
        return subdomain.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    };
    let entry = entry.replace(['[', ']'], "");
    entry.parse() == Ok(address) || entry.parse::<IpNet>().is_ok_and(|net| net.contains(&address))
}

/// Leaves out a proxy's user and password.
impl fmt::Display for Proxies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routes: Vec<_> = [("http", &self.http), ("https", &self.https)]
            .into_iter()
            .filter_map(|(scheme, proxy)| Some((scheme, proxy.as_ref()?)))
            .map(|(scheme, proxy)| format!("{}:{} for {scheme}", proxy.host(), proxy.port()))
            .collect();
        match (routes.is_empty(), self.exempt.is_empty()) {
            (true, _) => f.write_str("none"),
            (_, true) => f.write_str(&routes.join(", ")),
            _ => write!(f, "{}, except to {}", routes.join(", "), self.exempt.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(variables: &[(&str, &str)]) -> Result<Proxies, String> {
        Proxies::from_env(&variables.iter().map(|&(k, v)| (k.into(), v.into())).collect())
    }

    #[test]
    fn no_proxy_takes_domains_addresses_networks_and_ports() {
        for (no_proxy, url, direct) in [
            ("*", "http://a.test", true),
            ("x, Cloud.test", "http://api.cloud.TEST", true),
            (".cloud.test", "http://cloud.test", true),
            ("cloud.test", "http://mycloud.test", false),
            ("cloud.test:80", "http://cloud.test", true),
            ("cloud.test:80", "http://cloud.test:6385", false),
            ("10.0.0.1", "http://10.0.0.1:1", true),
            ("10.0.0.1", "http://10.0.0.2", false),
            ("10.0.0.0/24", "http://10.0.0.9", true),
            ("10.0.0.0/24", "http://10.0.1.9", false),
            ("fd00::1", "http://[fd00::1]:6385", true),
            ("fd00::/8", "http://[fd12::1]", true),
        ] {
            let proxies = proxies(&[("ALL_PROXY", "proxy.test:3128"), ("NO_PROXY", no_proxy)]);
            let chosen = proxies.unwrap().choose(&url.parse().unwrap()).is_some();
            assert_eq!(chosen, !direct, "{url} with {no_proxy}");
        }
    }

    #[test]
    fn secrets_stay_put_loopback_never_goes_through_a_proxy() {
        let proxies = proxies(&[("all_proxy", "proxy.test:3128")]).unwrap();
        let is_direct =
            |host| proxies.choose(&format!("https://{host}:1").parse().unwrap()).is_none();
        for host in [
            "127.0.0.1",
            "127.9.9.9",
            "127.1",
            "[::1]",
            "[::ffff:127.0.0.1]",
            "0.0.0.0",
            "LocalHost",
            "localhost.",
            "api.localhost",
        ] {
            assert!(is_direct(host), "{host}");
        }
        for host in ["128.0.0.1", "127.0.0.1.test", "localhost.test", "notlocalhost"] {
            assert!(!is_direct(host), "{host}");
        }
    }

    #[test]
    fn a_proxy_serves_its_own_scheme_and_keeps_its_password() {
        let found = proxies(&[("https_proxy", "http://me:hunter2@proxy.test:3128")]).unwrap();
        assert!(found.choose(&"http://a.test".parse().unwrap()).is_none());
        assert_eq!(found.to_string(), "proxy.test:3128 for https");
        assert!(!format!("{found:?}").contains("hunter2"));
        let error = proxies(&[("ALL_PROXY", "socks5://me:hunter2@proxy.test")]).unwrap_err();
        assert_eq!(error, "ALL_PROXY is not an HTTP proxy; write it as http://host:port");
    }
}
