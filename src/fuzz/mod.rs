//! What must hold for any input to each parser. The seeded tests and `tests/fuzz` share these checks.
//! Each panics if its property is broken, and returns whether the input was accepted.

#[cfg(test)]
mod tests;

use std::fmt::{Debug, Display};
use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};
use ureq::http::Uri;

use crate::cli::node::list::List;
use crate::cli::node::{input, manifest, parse};
use crate::config::Config;
use crate::control::server::read_request;
use crate::credentials::{Env, IronicConf, clouds};
use crate::gate::route::{Route, route};
use crate::http::Response;
use crate::http::proxy::Proxies;
use crate::http::server::replay::replay;
use crate::http::server::{Body, Head, Limits, Reply};
use crate::model::Verb;
use crate::routers::guest::output::nics;
use crate::text::redact::without_secrets;
use crate::time::{Time, format_duration, parse_duration};
use crate::{limits, text};

/// Reads `bytes` as a file is read. An error is one harmless line, and Windows' line endings change
/// nothing.
fn file<T: Debug + PartialEq, E: Display>(
    bytes: &[u8],
    parse: impl Fn(&str) -> Result<T, E>,
) -> Option<T> {
    let content = text::read_from(bytes).ok()?;
    let parse = |content: &str| parse(content).map_err(|error| error.to_string());
    let parsed = parse(&content).inspect_err(|error| assert_eq!(*error, text::printable(error)));
    if !content.contains('\r') {
        assert_eq!(parse(&content.replace('\n', "\r\n")).ok().as_ref(), parsed.as_ref().ok());
    }
    parsed.ok()
}

/// A request means the same when it is sent on, and a refusal does not quote it.
pub fn control(bytes: &[u8]) -> bool {
    let request = read_request(bytes)
        .inspect_err(|refusal| assert!(!refusal.to_string().contains(['"', '`']), "{refusal}"));
    request.is_ok_and(|(request, _)| {
        let again = read_request(serde_json::to_vec(&request).unwrap().as_slice());
        assert_eq!(format!("{:?}", again.unwrap().0), format!("{request:?}"));
        true
    })
}

/// An error names the file, and settings that are accepted leave each lane able to work.
pub fn config(bytes: &[u8]) -> bool {
    let login = [("OS_AUTH_TYPE", "none"), ("OS_ENDPOINT", "http://127.0.0.1:1")];
    let env = login.into_iter().chain([("OS_CLIENT_CONFIG_FILE", "absent/clouds.yaml")]);
    let env: Env = env.map(|(name, value)| (name.into(), value.into())).collect();
    let sizes = file(bytes, |content| {
        let config = Config::parse(Path::new("absent/p.toml"), content.into(), &env);
        let config =
            config.inspect_err(|error| assert!(error.to_string().starts_with("absent/p.toml:")))?;
        let nodes = config.nodes.iter().flat_map(|(it, _)| [it.workers, it.queue, it.cap()]);
        let routers = config.routers.iter().flat_map(|it| [it.workers, it.queue]);
        Ok::<Vec<usize>, crate::config::Error>(nodes.chain(routers).collect())
    });
    sizes.inspect(|sizes| assert!(!sizes.contains(&0))).is_some()
}

/// An address that is taken from the file is one.
pub fn ironic_conf(bytes: &[u8]) -> bool {
    let conf = file(bytes, |content| {
        let conf = IronicConf::parse(Path::new("ironic.conf"), content, &Env::new())?;
        conf.api_url().inspect(|url| assert_is_address(url));
        conf.cloud(&Env::new()).map(|cloud| (conf, cloud))
    });
    conf.is_some()
}

/// As for [`ironic_conf`].
pub fn clouds_yaml(bytes: &[u8]) -> bool {
    let cloud = file(bytes, |content| clouds::parse("prod", Path::new("clouds.yaml"), content));
    cloud.inspect(|cloud| cloud.overrides.values().for_each(|url| assert_is_address(url))).is_some()
}

fn assert_is_address(url: &str) {
    let uri: Uri = url.parse().unwrap();
    assert!(matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some(), "{url}");
}

/// The names that are found make a list of the same nodes.
pub fn node_list(bytes: &[u8]) -> bool {
    file(bytes, |content| List::parse(content, "list")).is_some_and(|list| {
        assert_eq!(List::parse(&json!(list.nodes).to_string(), "list").unwrap().nodes, list.nodes);
        true
    })
}

/// JSON or YAML from standard input. What is accepted means the same when it is written as JSON.
fn document(bytes: &[u8]) -> Option<Value> {
    let value = file(bytes, |content| parse::document(content, Path::new("-"), "input"))?;
    assert_eq!(parse::json(&value.to_string(), "input").ok()?, value);
    Some(value)
}

/// Every entry gives one node, with just what the entry holds. No file is opened.
pub fn manifest(bytes: &[u8]) -> bool {
    let Some(written) = document(bytes) else { return false };
    let Ok(targets) = manifest::checked_manifest(written.clone(), &input::checked_drive) else {
        return false;
    };
    assert_eq!(targets.len(), written.as_object().map_or(0, |entries| entries.len()));
    for target in targets {
        for part in ["instance_info", "config_drive"] {
            assert_eq!(json!(target.payload)[part], written[&target.node][part]);
        }
    }
    true
}

/// A config drive is sent as it was written.
pub fn config_drive(bytes: &[u8]) -> bool {
    let Some(written) = document(bytes) else { return false };
    input::checked_drive(written.clone())
        .inspect(|drive| assert_eq!(*drive.expose(), written))
        .is_ok()
}

/// So are steps.
pub fn steps(bytes: &[u8]) -> bool {
    let Some(written) = document(bytes) else { return false };
    let steps = input::checked_steps(written.clone(), Verb::Deploy, "input");
    steps.inspect(|steps| assert_eq!(json!(steps), written)).is_ok()
}

/// Every MAC that is found is in the one spelling that Neutron uses.
pub fn guest_output(bytes: &[u8]) -> bool {
    let found = nics(&String::from_utf8_lossy(bytes));
    for nic in &found {
        let octets = nic.mac.split(':').map(|octet| u8::from_str_radix(octet, 16).unwrap());
        let octets: Vec<_> = octets.map(|octet| format!("{octet:02x}")).collect();
        assert_eq!((octets.len(), &octets.join(":")), (6, &nic.mac));
    }
    !found.is_empty()
}

/// However the bytes are cut into packets, they are the same requests, with bodies within the limit.
/// Another spelling of a path takes the same route.
pub fn gate_request(bytes: &[u8]) -> bool {
    let limits = Limits { head_bytes: 512, body_bytes: 64, ..limits::GATE };
    let handler = |head: Head, body: &mut Body| {
        let mut content = Vec::new();
        let _ = body.read_to_end(&mut content);
        assert!(content.len() as u64 <= limits.body_bytes);
        let chosen = route(&head.method, &head.uri, None);
        if chosen != Route::Refused {
            let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
            let respelt = format!("/%761{}/?{query}", path.replace('/', "//"));
            assert_eq!(route(&head.method, &respelt.parse().unwrap(), None), chosen);
        }
        Reply::Bytes(Response::new(format!("{chosen:?} {content:?}").into()))
    };
    let answers = replay(bytes, u64::MAX, &limits, handler);
    assert_eq!(replay(bytes, 1, &limits, handler), answers);
    answers.starts_with(b"HTTP/1.1 200")
}

/// The small parsers: durations and times read back as they are shown, `no_proxy` exempts only what
/// it could name, and whatever precedes a step's arguments in a node's error, they are masked.
pub fn values(bytes: &[u8]) -> bool {
    let content = String::from_utf8_lossy(bytes);
    let duration = parse_duration(&content).ok().filter(|it| *it <= limits::LONGEST_DURATION);
    duration.inspect(|it| assert!(parse_duration(&format_duration(*it)).unwrap() <= *it));
    let time = content.parse::<Time>().ok();
    time.inspect(|it| assert_eq!(format!("{it:#}").parse(), Ok(*it)));

    let env = [("http_proxy", "http://proxy.test"), ("no_proxy", &content)];
    let proxies = Proxies::from_env(&env.map(|(name, value)| (name.into(), value.into())).into());
    let is_exempt = proxies.unwrap().choose(&Uri::from_static("http://192.0.2.1")).is_none();
    assert!(!is_exempt || content.contains(['*', '/']) || content.contains("192.0.2.1"));

    let masked = without_secrets(&format!("{content} 'args': {{'key': '\u{e000}'}}"));
    assert!(content.contains('\u{e000}') || !masked.contains('\u{e000}'), "{masked}");
    duration.is_some() || time.is_some()
}
