//! The least change that turns what a guest has into what it should have.

use super::draft::{Draft, Guest, Plan, Warning};
use super::observed::Observed;
use super::{addresses, firewall, routes, ruleset};
use crate::routers::rules::document::Document;

/// Ports whose NIC the guest lacks are left out, so that the others work meanwhile.
pub fn plan(document: &Document, observed: &Observed) -> Plan {
    match Guest::new(document, observed) {
        Ok(guest) => compare(&guest),
        Err(why) => Plan { obstacles: vec![why], ..Plan::default() },
    }
}

fn compare(guest: &Guest<'_>) -> Plan {
    let mut draft = Draft::default();
    addresses::remove_stale(guest, &mut draft);
    // The table comes before forwarding and routes, so that no packet leaves with a private address,
    // or for the management network.
    ruleset::fix(guest, &mut draft);
    routes::shield_management(guest, &mut draft);
    for (port, link) in &guest.ports {
        addresses::fix_link(port, link, &mut draft);
        addresses::add_missing(guest, port, link, &mut draft);
    }
    routes::fix_routes(guest, &mut draft);
    routes::fix_rules(guest, &mut draft);
    routes::remove_former(guest, &mut draft);
    routes::fix_forwarding(guest, &mut draft);

    let (mut plan, observed) = (draft.plan, guest.observed);
    if guest.management.is_in_doubt {
        plan.obstacles.push("the agent cannot tell by which of the guest's other NICs it is managed, so it forwards to none of them; set management_port".into());
    }
    if let Some(link) = guest.open_way_in() {
        plan.obstacles.push(format!(
            "the guest is managed by {}, whose port also forwards, so its other networks reach the management network; name that port as management_port",
            link.name
        ));
    }
    if let Some(chain) = observed.closed_chains.first().filter(|_| guest.forwards(true)) {
        plan.obstacles.push(format!(
            "the guest's nftables chain `{chain}` drops all that is forwarded; let the router's traffic through there"
        ));
    }
    plan.warnings.extend(observed.silent_gateways.iter().copied().map(Warning::SilentGateway));
    plan.warnings.extend(observed.hides_flows.then_some(Warning::HiddenFlows));
    plan.warnings.extend(observed.is_conntrack_full.then_some(Warning::ConntrackFull));
    plan.warnings
        .extend(firewall::dropped_versions(&observed.ruleset).into_iter().map(Warning::Firewall));
    plan.warnings.extend(
        ruleset::stale_flows(guest).next().map(|(outer, inner)| Warning::StaleFlows(outer, inner)),
    );
    plan
}
