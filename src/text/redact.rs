//! Taking secrets out of the messages that a service sends back.

use std::cmp::Reverse;

use serde_json::Value;

use crate::limits;

/// The bytes at the start of a long secret by which it is recognised.
const START_BYTES: usize = 32;

/// A validation error quotes what it rejects. If the request held secrets, every long word of them
/// is taken out of the message.
pub fn scrub(mut message: String, request: Option<&Value>) -> String {
    const SECRET: [&str; 6] =
        ["configdrive", "rescue_password", "user_data", "value", "args", "metadata"];
    fn walk<'a>(value: &'a Value, secret: bool, found: &mut Vec<&'a str>) {
        match value {
            Value::String(text) if secret => found.push(text),
            Value::Array(items) => {
                for item in items {
                    walk(item, secret, found);
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    walk(field, secret || SECRET.contains(&key.as_str()), found);
                }
            }
            _ => {}
        }
    }
    let mut secrets = Vec::new();
    if let Some(body) = request {
        walk(body, false, &mut secrets);
    }
    let whole_length = message.len();
    message.truncate(message.floor_char_boundary(8 * limits::MESSAGE_CHARS));
    let was_cut = message.len() < whole_length;
    let mut quoted: Vec<&str> = secrets
        .iter()
        .flat_map(|text| text.split(|c: char| c.is_whitespace() || "'\"\\".contains(c)))
        .filter(|word| word.len() >= 4 && message.contains(start_of(word)))
        .collect();
    // One word may be part of another, which could not be found once that part is masked.
    quoted.sort_by_key(|word| Reverse(word.len()));
    for word in quoted {
        match message.find(start_of(word)) {
            // A long secret may be quoted in part, so what follows its beginning goes too.
            Some(at) if word.len() > START_BYTES => message.replace_range(at.., "******"),
            Some(_) => message = message.replace(word, "******"),
            None => {}
        }
    }
    if was_cut && !secrets.is_empty() && !message.ends_with("******") {
        // The cut may have left too little of a secret to recognise it by.
        message.truncate(message.floor_char_boundary(message.len().saturating_sub(START_BYTES)));
    }
    message
}

fn start_of(word: &str) -> &str {
    &word[..word.floor_char_boundary(START_BYTES)]
}

/// The ends of the names whose values are secret, in lower case.
const SECRET_NAMES: [&str; 16] = [
    "args",
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "signature",
    "_sig",
    "secret_key",
    "private_key",
    "priv_key",
    "auth_key",
    "authorization",
    "community",
    "configdrive",
    "user_data",
];

/// Masks the values of secret names, and removes the login and query from URLs. Ironic's errors
/// quote a failed step's arguments and an image's signed URL, even those of other clients.
pub fn without_secrets(message: &str) -> String {
    let message = without_named_secrets(message);
    let mut kept = String::new();
    for piece in message.split_inclusive(char::is_whitespace) {
        let word = piece.trim_end();
        kept += &without_login_and_query(word);
        kept += &piece[word.len()..];
    }
    kept
}

/// Masks the value in `password=x`, `'password': 'x'` and `'args': {...}`.
fn without_named_secrets(mut message: &str) -> String {
    let mut kept = String::new();
    while let Some(at) = message.find([':', '=']) {
        let (before, after) = message.split_at(at + 1);
        kept += before;
        message = after;
        let name = before[..at].trim_end_matches(['\'', '"', '\\', ' ']);
        let name = name.rsplit(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next();
        let name = name.unwrap_or_default().to_lowercase();
        let value = after.trim_start_matches(' ');
        let is_quoted = value.starts_with(['\'', '"', '\\', '{', '[']);
        // In prose such as "Invalid password: access denied", what follows the colon is no secret.
        let is_prose = !is_quoted
            && before.ends_with(':')
            && !name.contains(['_', '-'])
            && name != "authorization";
        if !is_prose && SECRET_NAMES.iter().any(|end| name.ends_with(end)) {
            kept += &after[..after.len() - value.len()];
            kept += "******";
            let value =
                value.strip_prefix("Bearer ").or(value.strip_prefix("Basic ")).unwrap_or(value);
            message = after_value(value);
        }
    }
    kept + message
}

/// What follows the value that `text` begins with, as Python or JSON writes it. A value that does not
/// end, as in a message that was cut short, takes all of the text.
fn after_value(text: &str) -> &str {
    if !text.starts_with(['\'', '"', '\\', '{', '[']) {
        return text.trim_start_matches(|c: char| !c.is_whitespace());
    }
    let mut depth = 0_usize;
    let mut quote = None;
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (quote, c) {
            // Its quotes are themselves escaped, so its end cannot be told.
            (None, '\\') => return "",
            (Some(_), '\\') => drop(chars.next()),
            (Some(open), _) if c == open => quote = None,
            (None, '\'' | '"') => quote = Some(c),
            (None, '{' | '[') => depth += 1,
            (None, '}' | ']') => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth == 0 && quote.is_none() {
            break;
        }
    }
    chars.as_str()
}

fn without_login_and_query(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else {
        // Python's HTTP library repeats the path and the query without the host.
        let query = word.find('?').or(word.find("%3F"));
        return match query.map(|at| word.split_at(at)) {
            Some((path, query)) if query.contains('=') || query.contains("%3D") => path.into(),
            _ => word.into(),
        };
    };
    // A password may hold `/` and `?`, and a query may hold `@`. What comes first tells them apart.
    let authority = rest.split(['/', '?']).next().unwrap_or_default();
    let port = authority.rsplit_once(':').map(|(_, port)| port);
    let is_host = port.is_none_or(|port| port.parse::<u16>().is_ok() || port.ends_with(']'));
    let before_query = rest.split('?').next().unwrap_or_default();
    let searched = if is_host || authority.contains('@') { before_query } else { rest };
    // In `oci://host/image@sha256:...`, a digest follows the `@`.
    let is_digest =
        |at: &usize| rest[*at..].starts_with("@sha256:") || rest[*at..].starts_with("@sha512:");
    let login_end = searched.rmatch_indices('@').map(|(at, _)| at).find(|at| !is_digest(at));
    let address = login_end.map_or(rest, |at| &rest[at + 1..]);
    format!("{scheme}://{}", address.split('?').next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_stay_put_a_last_error_loses_step_arguments_and_logins() {
        let error = "Step {'step': 's', 'args': {'a': {'b': 1}, 'password': 'x'}} at https://me:pw@host/i?sig=y failed";
        assert_eq!(
            without_secrets(error),
            "Step {'step': 's', 'args': ******} at https://host/i failed"
        );
    }

    #[test]
    fn secrets_stay_put_however_an_error_spells_them() {
        for (error, kept) in [
            ("url: /v1/a?temp_url_sig=XX&b=1 (Caused by", "url: /v1/a (Caused by"),
            ("a%3Fsig%3DXX b", "a b"),
            ("https://a/b\nhttps://me:XX@c/d\tend", "https://a/b\nhttps://c/d\tend"),
            ("https://me:X/X?X@host/i", "https://host/i"),
            ("https://host:8080/i?user=a@b&sig=XX", "https://host:8080/i"),
            (r#"{'args': {'a': 'b}XX', 'c': "'}\"}XX"}, 'z': 1}"#, "{'args': ******, 'z': 1}"),
            (r#"{"args":{"a":"XX"}} failed"#, r#"{"args":******} failed"#),
            (r#"{\"args\": {\"a\": \"}XX\"}}"#, r#"{\"args\": ******"#),
            ("{'ipmi_password': 'X X', 'a': 1}", "{'ipmi_password': ******, 'a': 1}"),
            ("set password=XX failed", "set password=****** failed"),
            ("Authorization: Bearer XX sent", "Authorization: ****** sent"),
        ] {
            assert_eq!(without_secrets(error), kept);
        }
        for harmless in ["Invalid password: access denied. Why?", "oci://host:5000/a@sha256:00"] {
            assert_eq!(without_secrets(harmless), harmless);
        }
    }

    #[test]
    fn secrets_stay_put_no_part_of_a_quoted_secret_is_left() {
        let request = json!({"configdrive": {"user_data": "user: admin\npassword: admin-hunter2"}});
        assert_eq!(scrub("bad: admin-hunter2".into(), Some(&request)), "bad: ******");

        let request = json!({"rescue_password": "hunter2-and-more"});
        let padding = ".".repeat(8 * limits::MESSAGE_CHARS - "hunter2".len());
        let scrubbed = scrub(format!("{padding}hunter2-and-more"), Some(&request));
        assert!(scrubbed.starts_with("...") && !scrubbed.contains("hunter"));
    }

    #[test]
    fn secrets_stay_put_an_error_that_quotes_the_request_is_scrubbed() {
        let long = "QUJD".repeat(500);
        let request = json!({"target": "active", "configdrive": {"user_data": "password: hunter2\nkey: ".to_owned() + &long}});
        let echo = format!(
            "Schema error for active: 'password: hunter2\\nkey: {}...' is wrong",
            &long[..100]
        );
        assert_eq!(
            scrub(echo, Some(&request)),
            "Schema error for active: '****** ******\\n****** ******"
        );
    }
}
