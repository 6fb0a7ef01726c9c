//! Delivering one message to a webhook or a command.

use std::time::Duration;

use serde_json::json;
use ureq::http::Uri;

use super::message::{self, Style};
use super::rules::{Change, News};

use crate::config::{Destination, Notify};
use crate::http::Transport;
use crate::http::client::Client;
use crate::limits::{LONGEST_RETRY_AFTER, NOTIFY_TIMEOUT};
use crate::process;

pub struct Receiver {
    pub settings: Notify,
    client: Client,
    /// This machine's name, which tells one agent's messages from another's.
    host: String,
}

/// A delivery that has failed.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Undelivered {
    why: String,
    /// How long the receiver has asked to be left alone.
    pub retry_after: Option<Duration>,
}

impl From<String> for Undelivered {
    fn from(why: String) -> Self {
        Self { why, retry_after: None }
    }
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

    pub(super) fn send(&self, news: &News) -> Result<(), Undelivered> {
        self.deliver(&message::text(&self.host, news, self.style()), &news.changes)
    }

    pub fn send_test(&self) -> Result<(), Undelivered> {
        let host = message::quote(&self.host, self.style());
        self.deliver(&format!("pointsman on {host}: a test message from `pointsman check`."), &[])
    }

    fn style(&self) -> Style {
        match self.settings.destination {
            Destination::Webhook { .. } => Style::Chat,
            Destination::Command(_) => Style::Plain,
        }
    }

    fn deliver(&self, text: &str, changes: &[Change]) -> Result<(), Undelivered> {
        match &self.settings.destination {
            Destination::Webhook { url, .. } => self.post(url.expose(), text),
            Destination::Command(words) => {
                let input = format!("{}\n", json!({ "text": text, "changes": changes }));
                match process::run(words.expose(), input.as_bytes(), NOTIFY_TIMEOUT) {
                    Ok(_) => Ok(()),
                    Err(fault) => Err(without_urls(&fault.to_string(), words.expose()).into()),
                }
            }
        }
    }

    /// Posts to a webhook. The URL is a secret, so an error shows at most its port, and never the
    /// response's body, which may quote the URL.
    fn post(&self, url: &Uri, text: &str) -> Result<(), Undelivered> {
        let request = ureq::http::Request::post(url)
            .header("content-type", "application/json")
            .body(json!({ "text": text }).to_string().into_bytes())
            .map_err(|_| "the URL is not valid".to_owned())?;
        let host = url.host().unwrap_or_default();
        let response = self
            .client
            .send(request, NOTIFY_TIMEOUT)
            .map_err(|error| error.to_string().replace(host, "its host"))?;
        if response.status().is_success() {
            return Ok(());
        }
        let seconds = response
            .headers()
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let retry_after =
            seconds.map(|seconds| Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER));
        Err(Undelivered { why: format!("it answered HTTP {}", response.status()), retry_after })
    }
}

/// A command that posts to a webhook may quote the URL when it fails, or only the URL's path, and
/// that path is the webhook's secret.
fn without_urls(error: &str, command: &[String]) -> String {
    let is_path_of_url = |word: &str| {
        let path = word.trim_matches(|c: char| c != '/' && c.is_ascii_punctuation());
        path.starts_with('/')
            && command.iter().any(|argument| argument.contains("://") && argument.contains(path))
    };
    let words = error
        .split(' ')
        .map(|word| if word.contains("://") || is_path_of_url(word) { "******" } else { word });
    words.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::text::secret::Secret;

    #[test]
    fn secrets_stay_put_a_failing_command_does_not_show_its_webhook() {
        let script = r#"echo "404 for $0 at ${0#*.test} or '${0#*.test}': in /srv" >&2; exit 1"#;
        let command = ["sh", "-c", script, "https://chat.test/hooks/hunter2"].map(String::from);
        let settings = Notify {
            name: "chat".into(),
            is_named: true,
            destination: Destination::Command(Secret::new(command.into())),
            kinds: [].into(),
            delay: Duration::ZERO,
        };
        let fault = Receiver::new(settings).unwrap().send_test().unwrap_err();
        assert_eq!(
            fault.to_string(),
            "sh ended with exit status: 1: 404 for ****** at ****** or ****** in /srv"
        );
    }
}
