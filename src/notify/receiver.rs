//! Delivering one message to a webhook or a command.

use serde_json::json;
use ureq::http::Uri;

use super::message::{self, Style};
use super::rules::{Change, News};
use crate::call::Fault;
use crate::config::{Destination, Notify};
use crate::http::Transport;
use crate::http::client::Client;
use crate::limits::NOTIFY_TIMEOUT;
use crate::process;

pub struct Receiver {
    pub settings: Notify,
    client: Client,
    /// This machine's name, which tells one agent's messages from another's.
    host: String,
}

impl Receiver {
    /// Reads the TLS files, and sends nothing.
    pub fn new(settings: Notify) -> Result<Self, String> {
        let client = match &settings.destination {
            Destination::Webhook { tls, proxies, .. } => Client::new(tls, proxies.clone())?,
            Destination::Command(_) => Client::plain(),
        };
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
        Ok(Self { settings, client, host })
    }

    pub(super) fn send(&self, news: &News) -> Result<(), Fault> {
        self.deliver(&message::text(&self.host, news, self.style()), &news.changes)
    }

    pub fn send_test(&self) -> Result<(), Fault> {
        let host = message::quote(&self.host, self.style());
        self.deliver(&format!("pointsman on {host}: a test message from `pointsman check`."), &[])
    }

    fn style(&self) -> Style {
        match self.settings.destination {
            Destination::Webhook { .. } => Style::Chat,
            Destination::Command(_) => Style::Plain,
        }
    }

    fn deliver(&self, text: &str, changes: &[Change]) -> Result<(), Fault> {
        match &self.settings.destination {
            Destination::Webhook { url, .. } => self.post(url.expose(), text),
            Destination::Command(words) => {
                let input = format!("{}\n", json!({ "text": text, "changes": changes }));
                process::run(words.expose(), input.as_bytes(), NOTIFY_TIMEOUT).map(drop)
            }
        }
    }

    /// An error has no part of the URL but its port, and none of the answer, which may quote it.
    fn post(&self, url: &Uri, text: &str) -> Result<(), Fault> {
        let request = ureq::http::Request::post(url)
            .header("content-type", "application/json")
            .body(json!({ "text": text }).to_string().into_bytes())
            .map_err(|_| Fault::NotSent("the URL is not valid".into()))?;
        let host = url.host().unwrap_or_default();
        let response = self
            .client
            .send(request, NOTIFY_TIMEOUT)
            .map_err(|error| Fault::Lost(error.to_string().replace(host, "its host")))?;
        if response.status().is_success() {
            return Ok(());
        }
        Err(Fault::Lost(format!("it answered HTTP {}", response.status())))
    }
}
