//! The routers' part of `pointsman triage`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::{NAMES_SHOWN, show_heading};
use crate::api::{Fact, Failure, Finding, FindingKind, Request, RouterReport, RouterRequest};
use crate::cli::direct::Direct;
use crate::cli::output::Output;
use crate::cli::{ask, report};
use crate::model::hold::Hold;
use crate::model::outcome::Advice;
use crate::routers::rules::cause;
use crate::text::some_of;

/// The routers of a group whose reasons are given.
const REASONS_SHOWN: usize = 3;

#[derive(Serialize)]
pub struct RouterGroup {
    cause: &'static str,
    summary: &'static str,
    pub routers: Vec<String>,
    /// A person has put them in debug.
    pub acknowledged: bool,
    evidence: Vec<Fact>,
    /// For the first router.
    advice: Vec<Advice>,
}

pub struct RouterTriage {
    pub count: usize,
    /// The largest first.
    pub groups: Vec<RouterGroup>,
    /// What is wrong with the fleet as a whole.
    pub service: Vec<Finding>,
    pub notes: Vec<String>,
}

/// `routers` comes from [`Direct::read_routers`].
pub fn triage(routers: &Direct) -> Result<RouterTriage, Failure> {
    let mut service = routers.status().attention;
    service.retain(|finding| {
        matches!(finding.kind, FindingKind::Unreachable | FindingKind::Blind | FindingKind::Breaker)
    });
    let all = ask!(routers, Request::Router(RouterRequest::List), Routers)?;
    let mut by_cause = BTreeMap::<&str, Vec<&RouterReport>>::new();
    for router in &all {
        match &router.cause {
            Some(id) => by_cause.entry(id).or_default().push(router),
            None if router.reason.is_empty() => {}
            None => by_cause.entry(cause::UNREADABLE.id).or_default().push(router),
        }
    }
    let mut groups = Vec::new();
    for (id, members) in by_cause {
        let cause = cause::by_id(id).unwrap_or(&cause::OTHER);
        let explain = RouterRequest::Explain { name: members[0].name.clone() };
        let example = ask!(routers, Request::Router(explain), Explanation)?;
        let reasons = members.iter().take(REASONS_SHOWN).map(|router| Fact {
            label: router.name.clone(),
            // Triage's own agent is a dry run, but the real one may not be, so that hold is left
            // out.
            text: router.reason.replace(&format!("{}; would", Hold::DryRun), "the agent would"),
        });
        groups.push(RouterGroup {
            cause: cause.id,
            summary: cause.summary,
            routers: members.iter().map(|router| router.name.clone()).collect(),
            acknowledged: *cause == cause::DEBUG,
            evidence: reasons.collect(),
            advice: example.advice,
        });
    }
    groups.sort_by_key(|group| (group.acknowledged, Reverse(group.routers.len())));
    let is_unasked =
        |router: &&RouterReport| router.macs_seen_by_guest.is_none() && router.reason.is_empty();
    let unasked = all.iter().filter(is_unasked).count();
    let mut notes = routers.notes.clone();
    if unasked > 0 {
        notes.push(format!(
            "of the routers with no guest driver ({unasked}), only the attachment of the ports is known"
        ));
    }
    Ok(RouterTriage { count: all.len(), groups, service, notes })
}

pub fn show_group(group: &RouterGroup, out: &Output) {
    let count = group.routers.len();
    let noun = if count == 1 { "router" } else { "routers" };
    show_heading(&format!("{count} {noun}"), group.summary, group.cause, group.acknowledged, out);
    let mut rows = Vec::new();
    if count > REASONS_SHOWN {
        rows.push([String::new(), "routers".into(), some_of(&group.routers, count, NAMES_SHOWN)]);
    }
    for fact in &group.evidence {
        rows.push([String::new(), fact.label.clone(), fact.text.clone()]);
    }
    out.table(None, rows);
    if !group.acknowledged {
        report::advice(out, &group.advice, "  ");
    }
}
