//! Taking secrets out of the messages that a service sends back.

use serde_json::Value;

use crate::limits;

/// A validation error quotes what it rejects. If the request held secrets, every long word of them
/// is taken out of the message.
pub fn scrub(mut message: String, request: Option<&Value>) -> String {
    const SECRET: [&str; 6] =
        ["configdrive", "rescue_password", "user_data", "value", "args", "metadata"];
    fn walk<'a>(value: &'a Value, secret: bool, found: &mut Vec<&'a str>) {
        match value {
            Value::String(text) if secret => found.push(text),
            Value::Array(items) => items.iter().for_each(|item| walk(item, secret, found)),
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
    message.truncate(message.floor_char_boundary(8 * limits::MESSAGE_CHARS));
    let words = secrets
        .iter()
        .flat_map(|text| text.split(|c: char| c.is_whitespace() || "'\"\\".contains(c)));
    for word in words.filter(|word| word.len() >= 4) {
        // A long secret may be quoted in part, so what follows its beginning goes too.
        let start = &word[..word.floor_char_boundary(32)];
        match message.find(start) {
            Some(at) if start.len() < word.len() => message.replace_range(at.., "******"),
            Some(_) => message = message.replace(word, "******"),
            None => {}
        }
    }
    message
}

/// Ironic quotes a failed step with its arguments, and an image's URL with its login, whoever sent them.
pub fn without_secrets(mut message: &str) -> String {
    let mut kept = String::new();
    while let Some((before, arguments)) = message.split_once("'args': {") {
        let mut depth = 1;
        let end = arguments.find(|c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth == 0
        });
        kept.extend([before, "'args': ******"]);
        message = end.map_or("", |end| &arguments[end + 1..]);
    }
    (kept + message).split(' ').map(without_login_and_query).collect::<Vec<_>>().join(" ")
}

fn without_login_and_query(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    let address = rest.rsplit_once('@').map_or(rest, |(_login, address)| address);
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
