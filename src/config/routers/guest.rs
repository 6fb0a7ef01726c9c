//! The `guest` table: how the agent talks to what runs inside a router's VM.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use crate::config::File;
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
    Linux(Shell),
}

/// How to get a root shell in a Linux guest, which reads its standard input.
#[derive(Clone, Debug, PartialEq)]
pub enum Shell {
    Ssh(Ssh),
    Command(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ssh {
    pub user: String,
    pub key: Option<PathBuf>,
    pub port: u16,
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
    #[serde(default, deserialize_with = "command")]
    shell: Option<Vec<String>>,
    user: Option<String>,
    key: Option<PathBuf>,
    push: Option<bool>,
    #[serde(default = "guest_timeout", deserialize_with = "duration")]
    timeout: Duration,
}

/// What `{...}` may stand for in a guest command.
pub const PLACEHOLDERS: [&str; 3] = ["name", "server_id", "address"];

/// Refuses a `{word}` that looks like a misspelt placeholder. Other braces belong to the command.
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
    Linux,
}

impl GuestSection {
    pub fn resolve(self, file: &File) -> Result<Option<GuestDriver>, String> {
        let commands = [&self.observe, &self.configure, &self.boot_id];
        for word in commands.into_iter().chain([&self.shell]).flatten().flatten() {
            check_placeholders(word)?;
        }
        let is_linux = self.driver == DriverName::Linux;
        let has_login = self.user.is_some() || self.key.is_some();
        if !is_linux && (has_login || self.shell.is_some()) {
            return Err("`user`, `key` and `shell` need driver = \"linux\"".into());
        }
        if self.shell.is_some() && (has_login || self.port.is_some()) {
            return Err("`shell` replaces ssh; remove `user`, `key` and `port`, or `shell`".into());
        }
        let push = self.push.unwrap_or(is_linux || self.configure.is_some());
        if self.driver != DriverName::Command && commands.iter().any(|command| command.is_some()) {
            return Err("guest commands need driver = \"command\"".into());
        }
        let driver = match self.driver {
            DriverName::None => return Ok(None),
            DriverName::Astara => Driver::Astara { port: self.port.unwrap_or(5000) },
            DriverName::Linux => Driver::Linux(match self.shell {
                Some(command) => Shell::Command(command),
                None => Shell::Ssh(Ssh {
                    user: self.user.unwrap_or("root".into()),
                    key: self.key.map(|path| file.beside(&path)),
                    port: self.port.unwrap_or(22),
                }),
            }),
            DriverName::Command if push && self.configure.is_none() => {
                return Err("push = true needs a `configure` command".into());
            }
            DriverName::Command => Driver::Command {
                observe: self.observe.ok_or("driver = \"command\" needs an `observe` command")?,
                configure: self.configure.unwrap_or_default(),
                boot_id: self.boot_id,
            },
        };
        Ok(Some(GuestDriver { driver, push, timeout: self.timeout }))
    }
}
