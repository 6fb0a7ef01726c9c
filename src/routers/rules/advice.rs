//! The next safe step for a router that is not configured.

use super::cause::{self, Cause};
use super::ports::Diagnosis;
use super::record::Record;
use super::traffic::Traffic;
use crate::config::{Escalate, Router};
use crate::model::outcome::Advice;
use crate::model::router::State;
use crate::text::last_argument;

pub fn advise(
    spec: &Router,
    record: &Record,
    diagnosis: &Diagnosis<'_>,
    traffic: &Traffic<'_>,
    cause: Option<&Cause>,
    max_boots: u32,
) -> Vec<Advice> {
    let run = |text: &str, verb: &str| Advice {
        command: Some(format!("pointsman router {verb} {}", last_argument(&spec.name))),
        ..Advice::say(text)
    };
    let hard_reboot = |id| Some(format!("openstack server reboot --hard {}", last_argument(id)));
    let mut steps = Vec::new();
    if record.state == State::Debug {
        return vec![run("Hand the router back when you have finished.", "manage")];
    }
    if let Some(cause) = cause
        && !cause.advice.is_empty()
    {
        steps.push(Advice::say(cause.advice));
    }
    if cause == Some(&cause::GUEST_PANIC)
        && let Some(id) = record.server_id(spec)
    {
        steps.push(Advice {
            command: hard_reboot(id),
            ..Advice::say("Save the console's log, then reboot the server.")
        });
    }
    for port in &traffic.disabled_ports {
        steps.push(Advice {
            command: Some(format!("openstack port set --enable {}", last_argument(&port.id))),
            ..Advice::say(format!("Enable port {}, unless it is meant to be off.", port.label()))
        });
    }
    for port in &traffic.filtered {
        let flags = "--no-security-group --disable-port-security";
        steps.push(Advice {
            text: format!(
                "Turn port security off for {}, or give it allowed address pairs for all that it forwards.",
                port.label()
            ),
            command: Some(format!("openstack port set {flags} {}", last_argument(&port.id))),
            warning: Some("security groups then no longer filter this port".into()),
        });
    }
    if !diagnosis.at_risk.is_empty() {
        steps.push(Advice {
            warning: Some(
                "Nova deletes a port that it made itself, and its address is lost".into(),
            ),
            ..run("List the port again to keep it, or approve its detach.", "approve")
        });
    }
    if record.withheld && diagnosis.unapproved.len() > diagnosis.at_risk.len() {
        steps.push(run("Many routers would lose ports at once. If that is meant, approve it (--all for every router).", "approve"));
    }
    if !diagnosis.stuck.is_empty() {
        steps.push(Advice::say(
            "Find in Neutron's log why the port does not bind, and fix that. Then set release_ports = true, or clear \
             the port's device_id. Until then do not detach the port, and neither reboot nor delete the server: Nova \
             would delete the port, or leave the server in ERROR.",
        ));
    }
    if diagnosis.has_held_port {
        steps.push(Advice::say(
            "Detach the port from its holder, and it is plugged at the next sweep. If the holder is gone, \
             release_ports = true lets the agent free it.",
        ));
    }
    let guest_lacks = diagnosis.unseen.iter().any(|port| port.is_active());
    if guest_lacks
        && record.state == State::Cooldown
        && spec.policy.escalate == Escalate::Never
        && let Some(id) = record.server_id(spec)
    {
        steps.push(Advice {
            text: "A hard reboot makes the guest see its NICs again. escalate = \"reboot\" lets the agent do that.".into(),
            command: hard_reboot(id),
            warning: Some("this interrupts the router's traffic".into()),
        });
    }
    if !diagnosis.unproved.is_empty()
        && let Some(id) = record.server_id(spec)
    {
        steps.push(Advice {
            text: "A hard reboot gives the guest the port. After a failed binding, release_ports = true \
                   lets the agent plug it with no reboot. Do not detach it: Nova would delete it."
                .into(),
            command: hard_reboot(id),
            warning: Some("this interrupts the router's traffic".into()),
        });
        let text = "Then say that the guest has it, since Nova's log does not tell a hard reboot from a soft one.";
        steps.push(run(text, "confirm"));
    }
    let out_of_boots = record.state == State::Blocked && record.boots >= max_boots;
    if record.state == State::Cooldown || out_of_boots {
        steps
            .push(run("Once the cause is gone, clear the counters to try again at once.", "reset"));
    }
    steps
}
