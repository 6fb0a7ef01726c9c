//! Running one hook for one node.

use std::time::Duration;

use serde_json::{Value, json};

use crate::nodes::rules::hooks::HookRun;
use crate::nodes::rules::{Node, fill_in, is_possible_name};
use crate::redact::without_secrets;
use crate::{limits, process, text};

/// The node as `node show --json` gives it, with `more` beside its fields.
pub fn input(node: &Node, more: Value) -> Vec<u8> {
    let mut fields = json!(node);
    if let (Some(fields), Value::Object(more)) = (fields.as_object_mut(), more) {
        fields.extend(more);
    }
    format!("{fields}\n").into_bytes()
}

pub fn run(command: &[String], node: &Node, input: &[u8], timeout: Duration) -> HookRun {
    let name = node.label();
    if !is_possible_name(name) || name.starts_with('-') {
        let error =
            "the node's name could be taken for an option or for shell syntax; rename the node";
        return HookRun { error: Some(error.into()), last_lines: Vec::new() };
    }
    let words: Vec<String> = command.iter().map(|word| fill_in(word, node)).collect();
    let (result, output) = process::run_keeping_end(&words, input, timeout);
    let lines =
        output.lines().rev().filter(|line| !line.trim().is_empty()).take(limits::HOOK_LINES);
    let mut last_lines: Vec<String> =
        lines.map(|line| text::one_line(&without_secrets(line))).collect();
    last_lines.reverse();
    HookRun { error: result.err().map(|fault| fault.to_string()), last_lines }
}
