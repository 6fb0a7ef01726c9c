//! Values that are checked as they are read, so that an error has their line.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Value;

use crate::credentials::ConfPaths;
use crate::limits::LONGEST_DURATION;
use crate::time::parse_duration;

pub fn count<'de, D: Deserializer<'de>, T: TryFrom<i64>, const MIN: i64, const MAX: i64>(
    from: D,
) -> Result<T, D::Error> {
    let number =
        Value::deserialize(from)?.as_integer().filter(|number| (MIN..=MAX).contains(number));
    let wrong =
        || D::Error::custom(format!("write a whole number from {MIN} to {MAX}, without quotes"));
    number.and_then(|number| number.try_into().ok()).ok_or_else(wrong)
}

pub fn some_count<'de, D: Deserializer<'de>, const MIN: i64, const MAX: i64>(
    from: D,
) -> Result<Option<usize>, D::Error> {
    count::<D, usize, MIN, MAX>(from).map(Some)
}

pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let text = match Value::deserialize(from)? {
        Value::String(text) => text,
        Value::Integer(seconds) => seconds.to_string(),
        Value::Float(seconds) => seconds.to_string(),
        other => other.type_str().into(),
    };
    match parse_duration(&text).map_err(D::Error::custom)? {
        duration if (Duration::from_millis(10)..=LONGEST_DURATION).contains(&duration) => {
            Ok(duration)
        }
        _ => Err(D::Error::custom("write a duration from \"10ms\" to \"366d\"")),
    }
}

pub fn address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    let value = Value::deserialize(from)?;
    let text = value.as_str().unwrap_or_default();
    // No name is looked up: reading the configuration must not depend on DNS.
    let address = match text.strip_prefix("localhost:") {
        Some(port) => port.parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()),
        None => text.parse().ok(),
    };
    address
        .ok_or_else(|| D::Error::custom("write an IP address and a port, like \"127.0.0.1:9385\""))
}

/// A program and its arguments. No shell ever sees them.
pub fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    let words = Vec::<String>::deserialize(Value::deserialize(from)?).ok();
    let words = words.filter(|words| words.first().is_some_and(|program| !program.is_empty()));
    let wrong = || {
        D::Error::custom(
            "write the program and its arguments as a list, like [\"ssh\", \"host\", \"ip -j link\"]",
        )
    };
    words.map(Some).ok_or_else(wrong)
}

/// One path, or a list of them.
pub fn conf_paths<'de, D: Deserializer<'de>>(from: D) -> Result<Option<ConfPaths>, D::Error> {
    match Value::deserialize(from)? {
        Value::String(path) => Ok(Some(ConfPaths::Default(path.into()))),
        other => match Vec::<PathBuf>::deserialize(other) {
            Ok(paths) if !paths.is_empty() => Ok(Some(ConfPaths::Flags(paths))),
            _ => Err(D::Error::custom("write a path, or a list of paths, in quotes")),
        },
    }
}
