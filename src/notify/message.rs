//! The text of a notification.

use super::rules::{Change, Event, Group, News};
use crate::limits::{MESSAGE_CHANGES, MESSAGE_NAMES};
use crate::text::{keep_ends, printable, some_of};

#[derive(Clone, Copy)]
pub enum Style {
    Plain,
    /// For Slack and Mattermost.
    Chat,
}

/// Escapes untrusted text, so that a chat shows it literally and it mentions no user or channel.
pub fn quote(text: &str, style: Style) -> String {
    let text = printable(text);
    match style {
        Style::Plain => text,
        // Slack and Mattermost ignore markup in a code span, but Slack still parses `<...>` there.
        // A zero-width space keeps `@channel` from being a mention.
        Style::Chat => {
            let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            format!("`{}`", escaped.replace('`', "'").replace('@', "@\u{200b}"))
        }
    }
}

pub fn text(host: &str, news: &News, style: Style) -> String {
    let mut lines = vec![format!("pointsman on {}:", quote(host, style))];
    for Change { event, at, group } in news.changes.iter().take(MESSAGE_CHANGES) {
        let Group { kind, cause, count, subjects, message } = group;
        let cause = quote(cause, style);
        let names: Vec<String> = subjects.iter().map(|name| keep_ends(name, 64)).collect();
        let mut names = quote(&some_of(&names, *count, MESSAGE_NAMES), style);
        if *count > 1 {
            names = format!("{count} {kind}, {names}");
        }
        lines.push(match event {
            Event::New => format!("New at {at}: {cause} for {names}: {}", quote(message, style)),
            Event::Cleared => format!("Cleared at {at}: {cause}, first reported for {names}"),
        });
    }
    let left_out = news.changes.len().saturating_sub(MESSAGE_CHANGES) + news.dropped;
    if left_out > 0 {
        lines.push(format!("And {left_out} more; `pointsman status` shows how things stand."));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_the_cloud_is_neither_markup_nor_a_mention() {
        assert_eq!(
            quote("`<!here>`\n@all & [x](y)", Style::Chat),
            "`'&lt;!here&gt;' @\u{200b}all &amp; [x](y)`"
        );
    }
}
