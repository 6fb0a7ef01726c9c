//! Something that happened, said once for the history, the log and the metrics.

use crate::model::call::{CallResult, request_id};

pub struct Notice<'a> {
    /// The name of a node or router, `conductor` or `agent`.
    pub subject: &'a str,
    /// The node's UUID.
    pub id: Option<&'a str>,
    pub actor: &'a str,
    /// The actor's `--reason`.
    pub reason: Option<&'a str>,
    pub event: &'a str,
    pub detail: String,
    pub request_id: Option<&'a str>,
    /// `None` keeps it out of the log.
    pub log: Option<log::Level>,
    /// The name and the labels of a metric that counts it.
    pub counter: Option<(&'static str, String)>,
}

impl Default for Notice<'_> {
    fn default() -> Self {
        Self {
            subject: "agent",
            id: None,
            actor: "agent",
            reason: None,
            event: "",
            detail: String::new(),
            request_id: None,
            log: None,
            counter: None,
        }
    }
}

impl<'a> Notice<'a> {
    /// A call that was to change `subject`, and its answer.
    pub fn of_call(subject: &'a str, call: &str, result: &'a CallResult) -> Self {
        let detail = match result {
            Ok(_) => format!("{call}: accepted"),
            Err(fault) => format!("{call}: {fault}"),
        };
        Self { subject, event: "call", detail, request_id: request_id(result), ..Self::default() }
    }
}
