//! `--ready`: the address at which a node shows that its system has booted.

use std::net::Ipv6Addr;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

/// A node's field may have any text, and must not change the structure of the URL.
const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':');

const FORMS: &str = "write http://HOST/PATH, https://HOST/PATH, tcp://HOST:PORT or none";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Ready {
    /// `none`: the operator says that power on is enough.
    PowerOn,
    /// With placeholders such as `{name}` and `{extra.ip}`.
    Url(String),
}

/// What one node has to answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    pub url: String,
    pub text: Option<String>,
}

impl FromStr for Ready {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::PowerOn);
        }
        let (scheme, rest) = text.split_once("://").ok_or(FORMS)?;
        let url = format!("{}://{rest}", scheme.to_lowercase());
        // One field may hold both the host and the port.
        let is_valid = |example: &str| Probe::new(&url, None, |_| Some(example)).is_ok();
        if is_valid("1") || is_valid("host:1") { Ok(Self::Url(url)) } else { Err(FORMS.into()) }
    }
}

impl TryFrom<String> for Ready {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Ready> for String {
    fn from(ready: Ready) -> Self {
        match ready {
            Ready::PowerOn => "none".into(),
            Ready::Url(url) => url,
        }
    }
}

pub fn is_http(url: &str) -> bool {
    url.starts_with("http://") || url.starts_with("https://")
}

/// Splits `template` into texts, each with the placeholder that follows it. Braces round anything
/// but a field's name, as in JSON, are text.
fn pieces(mut template: &str) -> Vec<(&str, Option<&str>)> {
    let is_field = |name: &&str| {
        name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
    };
    let mut pieces = Vec::new();
    while let Some((at, name)) = template.match_indices('{').find_map(|(at, _)| {
        Some((at, template[at + 1..].split_once('}').map(|(name, _)| name).filter(is_field)?))
    }) {
        pieces.push((&template[..at], Some(name)));
        template = &template[at + name.len() + 2..];
    }
    pieces.push((template, None));
    pieces
}

/// The placeholders of `template` that have to be read from Ironic.
pub fn fields(template: &str) -> impl Iterator<Item = String> {
    let names = pieces(template).into_iter().filter_map(|(_, name)| name);
    names.filter(|name| !matches!(*name, "name" | "uuid")).map(String::from)
}

impl Probe {
    /// Fills in the placeholders, with the `value` that each field has on one node.
    pub fn new<'v>(
        url: &str,
        text: Option<&str>,
        value: impl Fn(&str) -> Option<&'v str>,
    ) -> Result<Self, String> {
        let fill = |template, escape: fn(&str, &str) -> String| {
            let mut filled = String::new();
            for (before, name) in pieces(template) {
                filled += before;
                let Some(name) = name else { continue };
                let found = value(name).map(str::trim).filter(|found| !found.is_empty());
                filled += &escape(before, found.ok_or(format!("{name} is not set"))?);
            }
            Ok::<_, String>(filled)
        };
        let url = fill(url, |before, value| match value.parse::<Ipv6Addr>() {
            Ok(_) if before.ends_with("://") => format!("[{value}]"),
            _ => utf8_percent_encode(value, RESERVED).to_string(),
        })?;
        let is_valid = url.parse::<Uri>().is_ok_and(|uri| {
            let has_port = uri.port_u16().is_some();
            let names_port =
                uri.authority().is_some_and(|it| it.as_str().rsplit('@').next() != Some(it.host()));
            uri.host().is_some_and(|host| !host.is_empty())
                && !url.contains(['{', '}'])
                && has_port == names_port
                && (is_http(&url) || url.starts_with("tcp://") && has_port)
        });
        if !is_valid {
            return Err("the address is not a valid URL".into());
        }
        let text = text.map(|text| fill(text, |_, value| value.into())).transpose()?;
        Ok(Self { url, text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_or_none_is_taken() {
        for good in ["http://{name}:{extra.port}/x", "TCP://{extra.ip}:22", "tcp://{extra.peer}"] {
            assert!(matches!(good.parse(), Ok(Ready::Url(_))), "{good}");
        }
        assert_eq!(" None ".parse(), Ok(Ready::PowerOn));
        for bad in
            ["{name}:80", "tcp://web", "ssh://web:22", "http://", "http://a/{name", "http://a:b/"]
        {
            assert_eq!(bad.parse::<Ready>(), Err(FORMS.into()), "{bad}");
        }
    }

    #[test]
    fn a_field_stays_text_in_the_address_and_json_is_no_placeholder() {
        let probe = |value| Probe::new("http://{a.b}/{a.b}", Some(r#"{"v":"{a.b}"}"#), |_| value);
        let filled = probe(Some("fd00::1")).unwrap();
        assert_eq!(filled.url, "http://[fd00::1]/fd00::1");
        assert_eq!(filled.text.unwrap(), r#"{"v":"fd00::1"}"#);
        assert_eq!(probe(Some("evil/x?y")), Err("the address is not a valid URL".into()));
        assert_eq!(probe(Some(" ")), Err("a.b is not set".into()));
        assert_eq!(Vec::from_iter(fields("{name}{uuid}{extra.ip}{ }")), ["extra.ip"]);
    }
}
