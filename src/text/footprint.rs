//! Estimates of the memory that parsed text takes. A small document of many mappings takes a hundred
//! times its size, so it is measured before it is parsed.

use serde_json::Value;
use toml_parser::lexer::TokenKind;

/// Bytes for a mapping, whose first entry allocates room for eleven.
pub const MAPPING: usize = 640;

/// Bytes for any key or value, beside its text.
pub const VALUE: usize = 80;

pub fn of_value(value: &Value) -> usize {
    let content = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => VALUE + items.iter().map(of_value).sum::<usize>(),
        Value::Object(fields) => {
            let entries = fields.iter().map(|(key, field)| VALUE + key.len() + of_value(field));
            MAPPING + entries.sum::<usize>()
        }
        _ => 0,
    };
    VALUE + content
}

/// Levels of nesting, each of which takes stack.
pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Whether `json` takes at most `limit` bytes once it is parsed.
pub fn json_fits(json: &[u8], limit: usize) -> bool {
    // No byte costs more than a mapping, so a short text need not be looked at.
    if json.len() <= limit / (MAPPING + VALUE) {
        return true;
    }
    let mut total = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        total += match byte {
            b'"' => {
                is_in_string = !is_in_string;
                0
            }
            b'\\' => {
                bytes.next();
                1
            }
            _ if is_in_string => 1,
            b'{' => MAPPING + VALUE,
            b'[' => 2 * VALUE,
            b',' | b':' => VALUE,
            _ => 0,
        };
    }
    total <= limit
}

/// The parser keeps every token, and a bracket or a dot may begin a table.
pub fn of_toml(text: &str) -> usize {
    let cost = |token: toml_parser::lexer::Token| match token.kind() {
        TokenKind::LeftCurlyBracket | TokenKind::Dot => 1400,
        TokenKind::LeftSquareBracket => 1100,
        TokenKind::Equals | TokenKind::Comma => 200,
        _ => 56,
    };
    toml_parser::Source::new(text).lex().map(cost).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_count_and_braces_in_a_string_do_not() {
        let mappings = format!("[{}1]", r#"{"a":1},"#.repeat(10_000));
        assert!(!json_fits(mappings.as_bytes(), 1 << 20));
        assert!(json_fits(serde_json::to_string(&mappings).unwrap().as_bytes(), 1 << 20));
    }
}
