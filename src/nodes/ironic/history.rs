//! Reading a node's history, and finding in it the error that ended the node's last operation.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Deserialize;

use crate::limits;
use crate::model::call::Fault;
use crate::model::{Node, State};
use crate::openstack::rest::{Api, escape};
use crate::time::Time;

/// Ironic may record an error this long before it has cleaned up and stored the failed state.
const CLEAN_UP_TIME: Duration = Duration::from_mins(30);
/// An error that is this close to the node's last move belongs to that move, whatever its type.
const SAME_MOMENT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Event {
    uuid: String,
    pub created_at: Option<Time>,
    severity: Option<String>,
    event_type: Option<String>,
    pub event: Option<String>,
}

impl Event {
    pub fn kind(&self) -> &str {
        self.event_type.as_deref().unwrap_or_default()
    }

    pub fn is_error(&self) -> bool {
        self.severity.as_deref() == Some("ERROR")
    }

    /// Power sync and power changes have errors of their own, and Ironic gives the latter no type.
    fn is_about_power(&self) -> bool {
        let text = self.event.as_deref().unwrap_or_default();
        self.kind() == "monitoring" || text.starts_with("Failed to change power state")
    }

    /// Whether it is of the operation that fails into `state`, as `deploying` is for `deploy failed`.
    fn fits(&self, state: &State) -> bool {
        match state {
            State::Error => matches!(self.kind(), "unprovision" | "deleting"),
            _ => state.as_str().get(..5).is_some_and(|stem| self.kind().contains(stem)),
        }
    }
}

/// The node's latest events, newest first.
pub fn read(api: &Api, uuid: &str) -> Result<Vec<Event>, Fault> {
    #[derive(Deserialize)]
    struct History {
        history: Vec<Event>,
    }
    let path = format!("/v1/nodes/{}/history?detail=true", escape(uuid));
    match api.get(&format!("{path}&sort_dir=desc&limit={}", limits::HISTORY_EVENTS)) {
        // No microversion marks `sort_dir`, so only the refusal tells that this release lacks it.
        Err(fault) if fault.status() == Some(400) => {}
        answer => return answer.map(|History { history }| history),
    }
    let mut latest = VecDeque::new();
    let mut take = |event| {
        latest.push_front(event);
        latest.truncate(limits::HISTORY_EVENTS);
    };
    api.scan(
        &path,
        limits::PAGE_ITEMS,
        |event: &Event| &event.uuid,
        |reply| super::page(api, reply),
        &mut take,
    )?;
    Ok(latest.into())
}

/// The error that ended the node's last operation. `history` is newest first.
pub fn last_error<'a>(history: &'a [Event], node: &Node) -> Option<&'a Event> {
    let state = &node.provision_state;
    let is_within =
        |event: &Event, time| event.created_at.map(|at| at + time) >= node.provision_updated_at;
    // An operation that has begun or succeeded since has put an end to all earlier errors.
    let is_of_last_operation = |event: &&Event| {
        let has_succeeded = event.kind().ends_with("_end") && !event.is_error();
        !event.kind().ends_with("_start") && !has_succeeded && is_within(event, CLEAN_UP_TIME)
    };
    // An abort adds no event, so any error before it is that of an earlier operation.
    let is_aborted =
        node.last_error.as_deref().is_some_and(|error| error.starts_with("By request"));
    let belongs =
        |event: &&Event| is_within(event, SAME_MOMENT) || event.fits(state) && !is_aborted;
    let errors = history
        .iter()
        .take_while(is_of_last_operation)
        .filter(|event| event.is_error())
        .filter(belongs);
    // The event that closes an operation only names its step.
    errors.min_by_key(|event| {
        (event.kind().ends_with("_end"), state.is_failed() && event.is_about_power())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each event is its time, its type and its text, and is an error unless it says `completed`.
    fn chosen(node_error: Option<&str>, events: &[&str]) -> Option<String> {
        let at = |time: &str| format!("2026-01-01T{time}:00").parse().ok();
        let node = Node {
            provision_state: State::DeployFailed,
            provision_updated_at: at("10:00"),
            last_error: node_error.map(Into::into),
            ..Node::default()
        };
        let event = |line: &&str| {
            let [time, kind, text] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
            let severity = Some(if text == "completed" { "INFO" } else { "ERROR" }.into());
            Event {
                created_at: at(time),
                severity,
                event_type: Some(kind.into()),
                event: Some(text.into()),
                ..Event::default()
            }
        };
        last_error(&Vec::from_iter(events.iter().map(event)), &node)?.event.clone()
    }

    #[test]
    fn the_error_is_that_of_the_last_operation_and_not_its_closing_event_or_power_sync() {
        for events in [
            ["11:00 monitoring bmc", "10:00 deployment_end step", "09:59 deploying why"],
            ["10:00 deployment_end why", "09:58 deployment_start go", "09:57 deploying old"],
            [
                "10:00 UNKNOWN Failed to change power state",
                "10:00 takeover why",
                "08:00 deploying old",
            ],
        ] {
            assert_eq!(chosen(None, &events).as_deref(), Some("why"), "{events:?}");
        }
    }

    #[test]
    fn good_news_is_true_an_error_of_an_earlier_operation_is_never_shown_as_the_present_one() {
        assert_eq!(chosen(None, &["08:00 deploying old"]), None);
        assert_eq!(chosen(None, &["09:50 cleaning other"]), None);
        assert_eq!(
            chosen(None, &["09:55 deployment_end completed", "09:50 deploying mended"]),
            None
        );
        assert_eq!(chosen(Some("By request, aborted"), &["09:50 deploying mended"]), None);
    }
}
