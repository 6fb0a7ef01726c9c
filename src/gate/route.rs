//! Which requests take a conductor's worker.
//!
//! Ironic reaches one handler by many spellings: with or without `/v1`, with doubled slashes, escapes
//! or `.json`, and with another method named in `_method`. So a path is reduced to its words, and
//! whatever might take a worker is treated as if it did.

use percent_encoding::percent_decode_str;
use ureq::http::Uri;

use crate::http::Method;
use crate::nodes::RequestKind;
use crate::nodes::rules::capacity::Priority;

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    /// An abort, or a call of the ramdisk. Nothing may hold it up.
    Urgent,
    /// Ironic answers it from its database.
    Read,
    /// It takes no worker, but may wait for the conductor or a lock.
    Ungated,
    /// It takes no worker, but its answer waits for a BMC.
    Bmc,
    Gated(Work),
    /// Its path could lead outside Ironic's URL prefix.
    Refused,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Work {
    pub kind: RequestKind,
    pub priority: Option<Priority>,
    pub node: Option<String>,
    /// What the caller has to be able to read, if there is no node.
    pub collection: &'static str,
}

const NODE_WORK: [&str; 7] =
    ["provision", "power", "boot_mode", "secure_boot", "console", "vendor_passthru", "vmedia"];

const RAMDISK_POSTS: [&str; 2] = ["heartbeat", "continue_inspection"];
const BMC_CALLS: [&str; 3] = ["management", "vendor_passthru", "vmedia"];
const CONDUCTOR_READS: [&str; 2] = ["validate", "console"];

/// Classifies a request. `target` is the `target` field of its JSON body, if it has one.
pub fn route(method: &Method, uri: &Uri, target: Option<&str>) -> Route {
    let path = percent_decode_str(uri.path()).decode_utf8_lossy();
    let mut words: Vec<&str> = path.split('/').filter(|word| !word.is_empty()).collect();
    if words.iter().any(|word| matches!(word.split(';').next(), Some("." | "..")))
        || !path.starts_with('/')
    {
        return Route::Refused;
    }
    let is = |word: &str, name: &str| {
        word.split(['.', ';']).next().is_some_and(|stem| stem.eq_ignore_ascii_case(name))
    };
    words.drain(..words.iter().take_while(|word| is(word, "v1")).count());
    let query =
        percent_decode_str(uri.query().unwrap_or_default()).decode_utf8_lossy().to_lowercase();
    let Some((first, rest)) = words.split_first() else { return Route::Read };
    let is_read = method.is_safe() && !query.contains("_method");
    let mentions =
        |names: &[&str]| rest.iter().skip(1).any(|word| names.iter().any(|name| is(word, name)));
    if is_read && mentions(&BMC_CALLS) {
        return Route::Bmc;
    } else if is_read && mentions(&CONDUCTOR_READS) {
        return Route::Ungated;
    } else if is(first, "lookup") || !is_read && RAMDISK_POSTS.iter().any(|name| is(first, name)) {
        return Route::Urgent;
    } else if is_read {
        return Route::Read;
    }
    // The first word after the collection names the node, unless the query does.
    let by_query = query.contains("node_ident");
    let named = |kind: &&str| rest.iter().skip(usize::from(!by_query)).any(|word| is(word, kind));
    // The query can carry a target too, so the body is trusted only if there is no query.
    let target = if query.is_empty() { target } else { None };
    let (kind, collection) = match NODE_WORK.into_iter().find(named) {
        Some("provision") if is(first, "nodes") && target == Some("abort") => {
            return Route::Urgent;
        }
        Some(kind) if is(first, "nodes") => (kind, "nodes"),
        Some(kind @ "vendor_passthru") if is(first, "drivers") => (kind, "drivers"),
        _ if is(first, "allocations") && rest.iter().all(|word| is(word, "post")) => {
            ("allocation", "allocations")
        }
        _ if mentions(&BMC_CALLS) => return Route::Bmc,
        _ => return Route::Ungated,
    };
    let (kind, priority) = match (kind, target) {
        ("power", _) => (RequestKind::Power, Some(Priority::Power)),
        ("provision", Some("deleted" | "undeploy")) => {
            (RequestKind::Provision, Some(Priority::TearDown))
        }
        ("provision", _) => (RequestKind::Provision, None),
        (other, _) => (RequestKind::Other(other), None),
    };
    let node = match rest.first() {
        Some(name) if collection == "nodes" && !by_query => Some((*name).to_owned()),
        _ => None,
    };
    Route::Gated(Work { kind, priority, node, collection })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(request: &str, target: &str) -> Option<(&'static str, Option<String>)> {
        let (method, uri) = request.split_once(' ').unwrap();
        match route(&method.parse().unwrap(), &uri.parse().unwrap(), Some(target)) {
            Route::Gated(work) => Some((work.kind.name(), work.node)),
            Route::Urgent => None,
            Route::Ungated => Some(("ungated", None)),
            Route::Read => Some(("read", None)),
            Route::Bmc => Some(("bmc", None)),
            Route::Refused => Some(("refused", None)),
        }
    }

    #[test]
    fn we_never_flood_the_conductor_however_the_path_is_spelt() {
        for request in [
            "PUT /v1/nodes/n/states/provision",
            "PUT /nodes/n/states/provision/",
            "PUT //v1//nodes/n//states/provision.json",
            "PUT /v1/%6Eodes/%6e/states%2Fprovision",
            "PUT http://elsewhere/v1/nodes/n/states/provision",
            "POST /v1/nodes/n/states/provision?_method=PUT",
            "GET /v1/nodes/n/states/provision?%5Fmethod=put",
        ] {
            assert_eq!(kind(request, "active"), Some(("provision", Some("n".into()))), "{request}");
        }
        for (request, expected) in [
            ("PUT /v1/nodes/n/states/provision?target=active", "provision"),
            ("PUT /v1/nodes/states/power?node_ident=n", "power"),
            ("PUT /v1/nodes/n/states/console", "console"),
            ("PUT /v1/nodes/n/states/secure_boot", "secure_boot"),
            ("DELETE /v1/nodes/n/vmedia/cdrom", "vmedia"),
            ("POST /v1/drivers/d/vendor_passthru?method=m", "vendor_passthru"),
            ("POST /v1/allocations", "allocation"),
            ("DELETE /v1/allocations/a", "ungated"),
            ("GET /v1/nodes/n/states", "read"),
            ("POST /", "read"),
            ("GET /v1/heartbeat/n", "read"),
            ("PATCH /v1/nodes/power", "ungated"),
            ("GET /v1/nodes/n/management/boot_device", "bmc"),
            ("PUT /v1/nodes/n/management/inject_nmi", "bmc"),
            ("GET /v1/nodes/n/validate", "ungated"),
            ("GET /v1/%2e%2e/../identity", "refused"),
        ] {
            assert_eq!(kind(request, "abort").unwrap().0, expected, "{request}");
        }
    }

    #[test]
    fn only_power_changes_and_plain_tear_downs_have_priority() {
        for (path, target, expected) in [
            ("power", "rebooting", Some(Priority::Power)),
            ("provision", "deleted", Some(Priority::TearDown)),
            ("provision", "undeploy", Some(Priority::TearDown)),
            ("provision", "active", None),
            ("provision?target=active", "deleted", None),
        ] {
            let uri = format!("/v1/nodes/n/states/{path}").parse().unwrap();
            let Route::Gated(work) = route(&Method::PUT, &uri, Some(target)) else {
                panic!("{path} is not gated")
            };
            assert_eq!(work.priority, expected, "{path} {target}");
        }
    }

    #[test]
    fn aborts_and_the_ramdisk_never_wait() {
        for request in [
            "PUT /v1/nodes/n/states/provision",
            "GET /v1/lookup?addresses=a",
            "POST /v1/heartbeat/n",
            "POST /v1/continue_inspection",
        ] {
            assert_eq!(kind(request, "abort"), None, "{request}");
        }
    }
}
