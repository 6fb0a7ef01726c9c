//! `[[notify]]`: who is told when something begins to need attention, and when it clears.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use ureq::http::Uri;

use super::source::{Error, File};
use super::values;
use crate::credentials::Env;
use crate::http::proxy::Proxies;
use crate::http::tls::{self, Trust};
use crate::text::secret::Secret;
use crate::{limits, text};

/// What a message is about. A receiver chooses among these with `kinds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Agent,
    Nodes,
    Routers,
    Batches,
}

impl std::fmt::Display for Topic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug)]
pub struct Notify {
    /// Stands for the receiver in reports, since its address is a secret.
    pub name: String,
    /// Whether `name` was configured. If not, it is `notify-N`, which changes with the file's
    /// order.
    pub is_named: bool,
    pub destination: Destination,
    pub kinds: BTreeSet<Topic>,
    /// How long a cause must last to be sent.
    pub delay: Duration,
}

#[derive(Clone, Debug)]
pub enum Destination {
    Webhook { url: Secret<Uri>, tls: tls::Settings, proxies: Proxies },
    Command(Secret<Vec<String>>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[notify]] section")]
pub struct Declared {
    name: Option<String>,
    url: Option<Secret>,
    url_file: Option<PathBuf>,
    url_env: Option<String>,
    cacert: Option<PathBuf>,
    #[serde(default, deserialize_with = "values::command")]
    command: Option<Vec<String>>,
    kinds: Option<BTreeSet<Topic>>,
    #[serde(default = "default_delay", deserialize_with = "values::duration")]
    delay: Duration,
}

fn default_delay() -> Duration {
    Duration::from_secs(5)
}

pub fn resolve(
    sections: Vec<Spanned<Declared>>,
    file: &File,
    env: &Env,
) -> Result<Vec<Notify>, Error> {
    let mut receivers: Vec<Notify> = Vec::new();
    for section in sections {
        let span = section.span();
        let error = |why: String| file.error(span.clone(), format!("[[notify]]: {why}"));
        let receiver =
            section.into_inner().resolve(receivers.len() + 1, file, env).map_err(error)?;
        if receivers.iter().any(|other| other.name == receiver.name) {
            return Err(error(format!("two are named {}; rename one", receiver.name)));
        }
        if receivers.len() == limits::RECEIVERS {
            return Err(error(format!("there are more than {}; remove some", limits::RECEIVERS)));
        }
        receivers.push(receiver);
    }
    Ok(receivers)
}

impl Declared {
    fn resolve(self, number: usize, file: &File, env: &Env) -> Result<Notify, String> {
        let every_topic = [Topic::Agent, Topic::Nodes, Topic::Routers, Topic::Batches];
        let destination = self.destination(file, env)?;
        let kinds = self.kinds.unwrap_or(every_topic.into());
        if kinds.is_empty() {
            return Err("kinds is empty, so nothing would be sent; leave it out to get all".into());
        }
        let is_named = self.name.is_some();
        let name = self.name.unwrap_or(format!("notify-{number}"));
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "-_. ".contains(c)) {
            return Err("write its name with letters, digits, spaces and - _ .".into());
        }
        Ok(Notify { name, is_named, destination, kinds, delay: self.delay })
    }

    /// No error quotes a value, since the URL may have been given to the wrong key.
    fn destination(&self, file: &File, env: &Env) -> Result<Destination, String> {
        let url = match (&self.url, &self.url_file, &self.url_env, &self.command) {
            (Some(url), None, None, None) => url.expose().clone(),
            (None, Some(path), None, None) => text::read(&file.beside(path))
                .map_err(|error| format!("url_file cannot be read: {error}"))?,
            (None, None, Some(variable), None) => env
                .get(variable)
                .cloned()
                .ok_or("the variable that url_env names is not set; set it, or use url_file")?,
            (None, None, None, Some(_)) if self.cacert.is_some() => {
                return Err("cacert does nothing for a command; remove it".into());
            }
            (None, None, None, Some(words)) => {
                return Ok(Destination::Command(Secret::new(words.clone())));
            }
            _ => return Err("give exactly one of url, url_file, url_env and command".into()),
        };
        let is_web = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.host().is_some_and(|host| !host.is_empty())
        };
        let url = url.trim().parse().ok().filter(is_web);
        let url = url.ok_or("the URL is not valid; write it as https://host/path")?;
        let trust = self.cacert.as_ref().map_or(Trust::Host, |path| Trust::File(file.beside(path)));
        Ok(Destination::Webhook {
            url: Secret::new(url),
            tls: tls::Settings { trust, identity: None },
            proxies: Proxies::from_env(env)?,
        })
    }
}
