//! `pointsman check`: runs one sweep of a dry-run agent, and reports settings, endpoints and
//! errors.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::direct::{copy_of_state, run_until_idle};
use super::output::{Colour, Output, tally};
use super::report;
use crate::agent::{Agent, Clients, Event};
use crate::api::{
    Failure, Finding, FindingKind, NodesStatus, Reply, Request, RouterReport, RouterRequest,
};
use crate::config::{Config, Nodes, Notify, Router, Source};
use crate::credentials::{Cloud, Env, Service};
use crate::engine::Requester;
use crate::nodes::ironic::Ironic;
use crate::notify::Receiver;
use crate::openstack::session::Session;
use crate::routers::cloud::NOVA_VERSION;
use crate::time::{Clock, format_duration};

#[derive(Default, Serialize)]
struct Report {
    config: String,
    sections: Vec<Section>,
    routers: Vec<RouterReport>,
    would_change: Vec<Finding>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

#[derive(Serialize)]
struct Section {
    name: String,
    #[serde(serialize_with = "as_map")]
    facts: Vec<(&'static str, String)>,
}

fn as_map<S: serde::Serializer>(
    facts: &[(&'static str, String)],
    to: S,
) -> Result<S::Ok, S::Error> {
    to.collect_map(facts.iter().cloned())
}

/// What to do with the `[[notify]]` receivers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receivers {
    List,
    Test,
}

pub fn run(path: &Path, env: &Env, receivers: Receivers, out: &Output) -> Result<(), Failure> {
    let mut config = Config::load(path, env)?;
    if let Some((settings, _)) = &mut config.nodes {
        Arc::make_mut(settings).examines_on_request = true;
    }
    let clients = Clients::connect(&config, Arc::default())?;
    let mut report = Report {
        config: path.display().to_string(),
        warnings: config.warnings.clone(),
        ..Report::default()
    };
    let ironic = clients.ironic.clone();
    let clouds = clients.routers.clouds.clone();
    let lease = clients.routers.lease.clone();
    let notified = clients.receivers.clone();
    if receivers == Receivers::Test && notified.is_empty() {
        return Err(Failure::Config("there is nobody to notify; add a [[notify]] section".into()));
    }
    let store = copy_of_state(&config, &mut report.warnings)?;
    let clock = Clock::start();
    let mut agent = Agent::new(&config, clients, store, true, 0, clock.now())?;
    run_until_idle(&mut agent, clock.now());
    let status = agent.status();

    if let (Some((_, cloud)), Some(lane), Some(ironic), Some(nodes)) =
        (&config.nodes, agent.nodes(), ironic, &status.nodes)
    {
        check_nodes(lane.settings(), cloud, &ironic, nodes, &mut report);
    }
    if let Some(settings) = &config.routers {
        for (name, cloud) in &config.clouds {
            let discovered = settings.discovery.as_ref().map(|(_, model)| model);
            let all = settings.list.iter().map(Arc::as_ref).chain(discovered);
            let specs: Vec<&Router> = all.filter(|spec| spec.cloud == *name).collect();
            check_router_cloud(cloud, clouds[name].session(), &specs, &mut report);
        }
        let (requester, answer) = Requester::new("check");
        agent.handle(Event::Request(Request::Router(RouterRequest::List), requester), clock.now());
        match answer.try_recv() {
            Ok(Ok(Reply::Routers(routers))) => report.routers = routers,
            Ok(Err(failure)) => {
                report.errors.push(format!("the routers cannot be listed: {failure}"))
            }
            _ => report.errors.push("the routers cannot be listed".into()),
        }
    }
    let mut is_reachable = true;
    if let Some(lease) = lease {
        let holder = match lease.holder() {
            Ok(holder) => holder.unwrap_or("nobody".into()),
            Err(fault) => {
                report.errors.push(format!("etcd: {fault}"));
                is_reachable = false;
                "unknown".into()
            }
        };
        let facts = vec![
            ("group", lease.settings.group.clone()),
            ("endpoints", lease.settings.endpoints.join(", ")),
            ("ttl", format_duration(lease.settings.ttl)),
            ("holder", holder),
        ];
        report.sections.push(Section { name: "routers.lease".into(), facts });
    }
    report.would_change = status.would_change;
    for finding in &status.attention {
        match finding.kind {
            FindingKind::Unreachable | FindingKind::Blind => is_reachable = false,
            FindingKind::DeadConductor | FindingKind::NoConductor => {}
            _ => continue,
        }
        report.errors.push(format!("{}: {}", finding.subject, finding.message));
    }
    for receiver in &notified {
        check_receiver(receiver, receivers, &mut report);
    }
    for router in &report.routers {
        for why in &router.unresolved {
            report.errors.push(format!("router {}: {why}", router.name));
        }
        // If the whole cloud cannot be read, one error has said that for all of its routers.
        if is_reachable && let Some(why) = &router.read_error {
            report.errors.push(format!("router {} cannot be read: {why}", router.name));
        }
    }

    out.report(&report, |report| show(report, &config, out));
    match report.errors.len() {
        0 => Ok(()),
        _ if !is_reachable => Err(Failure::Unreachable(
            "a service is unreachable, or the login cannot see its resources; fix the errors above, and check again".into(),
        )),
        count => Err(Failure::Failed(format!(
            "the check has failed (errors: {count}); fix them, and check again"
        ))),
    }
}

fn check_nodes(
    settings: &Nodes,
    cloud: &Cloud,
    ironic: &Ironic,
    status: &NodesStatus,
    report: &mut Report,
) {
    let mut facts = describe(cloud, ironic.session(), &[Service::Baremetal]);
    if let Some(conductor) = &settings.conductor {
        facts.push(("ironic_conf", join_paths(&conductor.files)));
    }
    if let Some(version) = &status.api_version {
        let release = settings.release();
        facts.extend([("release", release.to_string()), ("API version", version.clone())]);
        let lacks = Vec::from_iter(release.lacks());
        facts.extend((!lacks.is_empty()).then(|| {
            ("not possible", format!("on this release the agent cannot: {}", lacks.join("; ")))
        }));
    }
    facts.extend([
        ("max_in_flight", status.max_in_flight.to_string()),
        ("pool", settings.explain_cap()),
        ("nodes", tally(&status.states)),
    ]);
    if let Some(conductor) = &settings.conductor {
        let limits = format!(
            "Ironic runs at most {} deploys and {} cleanings at once; further ones wait",
            conductor.max_concurrent_deploy, conductor.max_concurrent_clean
        );
        facts.push(("limits", limits));
    }
    if let Some(cure) = settings.cure_for_cap(status.states.values().sum()) {
        facts.push(("speed", cure));
    }
    report.sections.push(Section { name: "nodes".into(), facts });
    report.warnings.extend(settings.pool_warnings().chain(status.notes.iter().cloned()));
    if status.lane.error.is_none() {
        report.warnings.extend(ironic.missing_rights(
            settings.watchdog.conductor.as_deref(),
            settings.watchdog.restart_command.is_some(),
        ));
    }
}

/// `specs` are the routers that use this cloud.
fn check_router_cloud(cloud: &Cloud, session: &Session, specs: &[&Router], report: &mut Report) {
    let mut facts = describe(cloud, session, &[Service::Compute, Service::Network]);
    facts.push(("API versions", format!("Nova {NOVA_VERSION}, Neutron 2.0")));
    report.sections.push(Section { name: "routers".into(), facts });
    // The sweep has reported a login that failed.
    if let Ok(identity) = session.identity() {
        report.warnings.extend(missing_rights(&cloud.name, &identity.roles, specs));
    }
}

fn check_receiver(receiver: &Receiver, receivers: Receivers, report: &mut Report) {
    let Notify { name, kinds, .. } = &receiver.settings;
    let test = match receivers {
        Receivers::List => "not sent; `pointsman check --notify` sends one",
        Receivers::Test => match receiver.send_test() {
            Ok(()) => "delivered",
            Err(fault) => {
                report.errors.push(format!("{name}: the test message was not delivered: {fault}"));
                "not delivered"
            }
        },
    };
    let kinds: Vec<String> = kinds.iter().map(ToString::to_string).collect();
    let facts =
        vec![("name", name.clone()), ("kinds", kinds.join(", ")), ("test message", test.into())];
    report.sections.push(Section { name: "notify".into(), facts });
}

fn join_paths(paths: &[PathBuf]) -> String {
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    names.join(", ")
}

fn describe(cloud: &Cloud, session: &Session, services: &[Service]) -> Vec<(&'static str, String)> {
    let mut facts = vec![("cloud", cloud.name.clone()), ("files", join_paths(&cloud.files))];
    facts.extend(cloud.describe());
    facts.extend(session.identity().ok().map(|identity| ("roles", identity.roles.join(", "))));
    facts.extend(
        services
            .iter()
            .filter_map(|service| Some((service.kind(), session.endpoint(*service).ok()?))),
    );
    facts
}

/// Assumes the default policies, since no service can be asked what it would allow.
fn missing_rights(cloud: &str, roles: &[String], specs: &[&Router]) -> Vec<String> {
    let has =
        |role: &str| roles.is_empty() || roles.iter().any(|held| held.eq_ignore_ascii_case(role));
    let any =
        |applies: fn(&Router) -> bool| !has("admin") && specs.iter().any(|spec| applies(spec));
    let warnings = [
        (
            !has("member") && !has("admin"),
            "has neither the member nor the admin role, so it can read but not repair; grant it one of them",
        ),
        (
            any(|spec| matches!(spec.source, Source::NeutronRouter(_))),
            "lacks the admin role, so it cannot see or plug a Neutron router's gateway",
        ),
        (
            any(|spec| spec.policy.release_ports),
            "lacks the admin role, so it can release only ports of this project's deleted servers and its own failed attaches",
        ),
    ];
    warnings
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| format!("cloud {cloud} {warning}"))
        .collect()
}

fn show(report: &Report, config: &Config, out: &Output) {
    out.line(format_args!("configuration {}", report.config));
    for Section { name, facts } in &report.sections {
        out.line("");
        out.line(format_args!("[{name}]"));
        out.fields(facts.iter().cloned());
    }
    if !report.routers.is_empty() {
        out.line("");
        report::routers(out, &report.routers);
    }
    out.line("");
    for change in report.would_change.iter().filter(|change| change.kind == FindingKind::Node) {
        out.line(format_args!("{}: {}", change.subject, change.message));
    }
    for warning in &report.warnings {
        out.coloured(Colour::Yellow, format_args!("warning: {warning}"));
    }
    for error in &report.errors {
        out.coloured(Colour::Red, format_args!("error: {error}"));
    }
    if !report.errors.is_empty() {
        return;
    }
    if config.nodes.is_none() && config.clouds.is_empty() {
        out.line("ok, but the agent will do nothing; add a [nodes] or a [routers] section");
    } else {
        out.coloured(Colour::Green, "ok");
    }
}
