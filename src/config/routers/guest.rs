//! The `guest` table: how the agent talks to what runs inside a router's VM.

use std::time::Duration;

use serde::Deserialize;

use crate::config::values::{command, duration};

#[derive(Clone, Debug, PartialEq)]
pub struct GuestDriver {
    pub driver: Driver,
    pub push: bool,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Driver {
    Astara { port: u16 },
    Command { observe: Vec<String>, configure: Vec<String>, boot_id: Option<Vec<String>> },
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuestSection {
    driver: DriverName,
    port: Option<u16>,
    #[serde(default, deserialize_with = "command")]
    observe: Option<Vec<String>>,
    #[serde(default, deserialize_with = "command")]
    configure: Option<Vec<String>>,
    #[serde(default, deserialize_with = "command")]
    boot_id: Option<Vec<String>>,
    #[serde(default)]
    push: bool,
    #[serde(default = "guest_timeout", deserialize_with = "duration")]
    timeout: Duration,
}

/// What `{...}` may stand for in a guest command.
pub const PLACEHOLDERS: [&str; 3] = ["name", "server_id", "address"];

/// Other braces belong to the command, but those around a slip for a placeholder are a mistake.
fn check_placeholders(word: &str) -> Result<(), String> {
    let names = word.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let mut slips = names.filter_map(|name| {
        Some((name, crate::text::suggest(name, PLACEHOLDERS).filter(|meant| *meant != name)?))
    });
    slips.next().map_or(Ok(()), |(name, meant)| {
        Err(format!("unknown placeholder {{{name}}}; did you mean {{{meant}}}?"))
    })
}

fn guest_timeout() -> Duration {
    Duration::from_secs(30)
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DriverName {
    None,
    Astara,
    Command,
}

impl GuestSection {
    pub fn resolve(self) -> Result<Option<GuestDriver>, String> {
        let commands = [&self.observe, &self.configure, &self.boot_id];
        commands.into_iter().flatten().flatten().try_for_each(|word| check_placeholders(word))?;
        if self.driver != DriverName::Command && commands.iter().any(|command| command.is_some()) {
            return Err("guest commands need driver = \"command\"".into());
        }
        let driver = match self.driver {
            DriverName::None => return Ok(None),
            DriverName::Astara => Driver::Astara { port: self.port.unwrap_or(5000) },
            DriverName::Command if self.push && self.configure.is_none() => {
                return Err("push = true needs a `configure` command".into());
            }
            DriverName::Command => Driver::Command {
                observe: self.observe.ok_or("driver = \"command\" needs an `observe` command")?,
                configure: self.configure.unwrap_or_default(),
                boot_id: self.boot_id,
            },
        };
        Ok(Some(GuestDriver { driver, push: self.push, timeout: self.timeout }))
    }
}
