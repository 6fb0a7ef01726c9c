//! The routers' part of `pointsman triage`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::api::{Fact, Failure, Finding, FindingKind, Request, RouterReport, RouterRequest};
use crate::cli::ask;
use crate::cli::direct::Direct;
use crate::model::diagnosis::Group;
use crate::model::hold::Hold;
use crate::routers::rules::cause;

/// The routers of a group whose reasons are given.
const REASONS_SHOWN: usize = 3;

pub struct RouterTriage {
    pub count: usize,
    /// The largest first.
    pub groups: Vec<Group>,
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
        groups.push(Group {
            cause: cause.id.into(),
            summary: cause.summary.into(),
            routers: members.iter().map(|router| router.name.clone()).collect(),
            acknowledged: *cause == cause::DEBUG,
            evidence: reasons.collect(),
            advice: example.advice,
            ..Group::default()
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
