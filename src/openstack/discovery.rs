//! Finding Nova's v2.1 API from an address that names no version, or the old `/v2`, which ignores
//! microversions.

use serde_json::Value;
use ureq::http::Uri;

/// What the end of an address says. A project's id may follow the version.
#[derive(Debug, PartialEq)]
pub enum Address<'a> {
    Current,
    /// With the part before `/v2`.
    Legacy(&'a str),
    Unversioned,
}

pub fn classify(url: &str) -> Address<'_> {
    let mut rest = url;
    for _ in 0..2 {
        match rest.rsplit_once('/') {
            Some((_, "v2.1")) => return Address::Current,
            Some((root, "v2" | "v2.0")) if !root.ends_with('/') => return Address::Legacy(root),
            Some((before, _)) => rest = before,
            None => break,
        }
    }
    Address::Unversioned
}

/// The address of v2.1 in the list of versions that `root` has answered with. As in keystoneauth,
/// only the link's path counts, so that the token goes to no other host.
pub fn current_address(root: &str, answer: &[u8]) -> Option<String> {
    let document: Value = super::rest::parse_answer(answer)?;
    let version =
        document["versions"].as_array()?.iter().find(|version| version["id"] == "v2.1")?;
    let link = version["links"].as_array()?.iter().find(|link| link["rel"] == "self")?;
    let link: Uri = link["href"].as_str()?.parse().ok()?;
    let root: Uri = root.parse().ok()?;
    let path = link.path().trim_matches('/');
    Some(format!("{}://{}/{path}", root.scheme_str()?, root.authority()?))
}
