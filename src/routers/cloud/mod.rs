//! Nova and Neutron together, as the routers of one credential need them.

mod neutron;
mod nova;

pub use nova::VERSION as NOVA_VERSION;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use super::rules::change::Change;
use super::rules::facts::{Action, Holder, MADE_FOR, Port, Server, View};
use super::rules::goal::Goal;
use super::rules::inventory::Inventory;
use super::rules::preflight::{Findings, Preflight, PreflightPlan, Probe, Purpose};
use super::rules::read_plan::ReadPlan;
use super::rules::server_spec::ServerSpec;
use crate::bounds::lock;
use crate::config::{Router, Source};
use crate::credentials::Service;
use crate::model::call::{CallResult, Fault, fingerprint};
use crate::openstack::Meter;
use crate::openstack::item::Odd;
use crate::openstack::rest::{Api, query};
use crate::openstack::session::Session;
use neutron::Neutron;
use nova::Nova;

pub struct RouterCloud {
    nova: Nova,
    neutron: Neutron,
    /// The same login in other projects, since Nova creates a server in the token's project.
    rescoped: Mutex<BTreeMap<String, Arc<Session>>>,
}

/// What an inventory has to cover.
#[derive(Debug, Default)]
pub struct Scope {
    own_project: bool,
    projects: BTreeSet<String>,
    routers: bool,
    networks: bool,
    documents: bool,
}

impl Scope {
    pub fn add(&mut self, router: &Router, projects: &[String]) {
        self.own_project |= router.project.is_none() && projects.is_empty();
        self.projects.extend(router.project.iter().chain(projects).cloned());
        self.routers |= matches!(router.source, Source::NeutronRouter(_));
        self.documents |= router.policy.pushes();
        self.networks |= self.documents || router.policy.management_network.is_some();
    }
}

impl RouterCloud {
    pub fn new(session: Session, timeout: Duration, meter: Arc<Meter>) -> Self {
        let network = Api {
            session: Arc::new(session),
            service: Service::Network,
            headers: Vec::new(),
            timeout,
            meter,
        };
        let compute = Api {
            service: Service::Compute,
            ..network.with_header(nova::VERSION_HEADER, format!("compute {}", nova::VERSION))
        };
        Self { nova: Nova(compute), neutron: Neutron(network), rescoped: Mutex::default() }
    }

    pub fn session(&self) -> &Session {
        &self.nova.0.session
    }

    /// A digest of the cloud and the login's project. An application credential does not name its
    /// project, so that is taken from the token.
    fn place(&self) -> Result<u64, Fault> {
        Ok(fingerprint(&(self.session().place(), self.session().identity()?.project_id)))
    }

    pub fn inventory(&self, scope: &Scope) -> Result<Inventory, Fault> {
        let mut inventory = Inventory { place: self.place()?, ..Inventory::default() };
        for name in &scope.projects {
            inventory.projects.insert(name.clone(), self.session().project_id(name)?);
        }
        let own = self.session().identity()?.project_id;
        let mut projects: BTreeSet<Option<&str>> =
            inventory.projects.values().map(|id| Some(id.as_str())).collect();
        projects.extend(scope.own_project.then_some(own.as_deref()));
        for project in &projects {
            let other = if *project == own.as_deref() { None } else { *project };
            let odd = inventory.servers.load(|take| self.nova.scan(other, take));
            note_odd(&mut inventory.odd, "server", &odd.map_err(name_service("Nova"))?);
        }
        // A gateway port belongs to no project, and a subnet's tenants may belong to any.
        let filter = if scope.routers || scope.documents {
            String::new()
        } else {
            query(projects.iter().flatten().map(|id| ("project_id", *id)))
        };
        let neutron = name_service("Neutron");
        let odd = inventory.ports.load(|take| self.neutron.scan_ports(&filter, take));
        note_odd(&mut inventory.odd, "port", &odd.map_err(neutron)?);
        if scope.routers {
            inventory.routers = self.neutron.routers().map_err(neutron)?.into_iter().collect();
        }
        let networks =
            if scope.networks { self.neutron.networks() } else { self.neutron.disabled_networks() };
        inventory.networks = networks.map_err(neutron)?.into_iter().collect();
        if scope.documents {
            inventory.add_subnets(self.neutron.subnets().map_err(neutron)?);
        }
        if scope.documents && scope.routers {
            inventory.add_floating_ips(self.neutron.floating_ips().map_err(neutron)?);
        }
        Ok(inventory)
    }

    /// A direct reading of one router.
    pub fn read_router(
        &self,
        spec: &Router,
        goal: &Goal,
        read_plan: &ReadPlan,
    ) -> Result<View, Fault> {
        let (nova, neutron) = (name_service("Nova"), name_service("Neutron"));
        if self.place()? != goal.place {
            return Err(Fault::NotSent("its login has changed since the last sweep".into()));
        }
        let server = self.server(goal, read_plan).map_err(nova)?;
        if let Some(server) = &server
            && server.may_hide_dead_host()
            && spec.policy.guest.is_none()
        {
            let silent = name_service("its compute host is disabled, and gives no sign of life");
            self.nova.probe_host(&server.id).map_err(silent)?;
        }
        // The log is read first, so that what it reports as done shows in the ports.
        let actions = match &server {
            Some(server) => self.log(&server.id, read_plan).map_err(nova)?,
            None => Vec::new(),
        };
        let devices: Vec<&str> = server
            .iter()
            .map(|server| &server.id)
            .chain(&goal.neutron_router)
            .map(String::as_str)
            .collect();
        let mut ports = self.neutron.ports_by("device_id", &devices).map_err(neutron)?;
        let ids = read_plan.ports.iter().map(String::as_str);
        let others: BTreeSet<&str> =
            ids.filter(|id| !ports.iter().any(|port| port.id == *id)).collect();
        ports.extend(self.neutron.ports_named(&Vec::from_iter(others)).map_err(neutron)?);
        if goal.neutron_router.is_some() {
            let own = self.neutron.ports_by("description", &[&format!("{MADE_FOR}{}", spec.name)]);
            ports.extend(own.map_err(neutron)?.into_iter().filter(|port| goal.covers(port)));
        }
        let mut seen = BTreeSet::new();
        ports.retain(|port| seen.insert(port.id.clone()));

        let ports = ports.into_iter().map(Arc::new).collect();
        let mut view =
            View { server: server.map(Arc::new), ports, actions: Some(actions), ..View::default() };
        let is_held = |port: &&Arc<Port>| {
            !port.device_id.is_empty()
                && !view.is_attached(port)
                && !port.device_owner.starts_with("network:")
        };
        let holders: BTreeSet<String> =
            view.ports.iter().filter(is_held).map(|port| port.device_id.clone()).collect();
        for id in holders {
            view.holders.extend(self.holder(&id).map_err(nova)?.map(|holder| (id, holder)));
        }
        Ok(view)
    }

    fn log(&self, server: &str, read_plan: &ReadPlan) -> Result<Vec<Action>, Fault> {
        let mut actions = self.nova.actions(server)?;
        if read_plan.follows_attach
            && let Some(attach) = actions.iter_mut().find(|action| action.is_attach())
            && attach.message.is_none()
        {
            attach.is_running = !self.nova.has_succeeded(server, &attach.request_id)?;
        }
        Ok(actions)
    }

    fn server(&self, goal: &Goal, read_plan: &ReadPlan) -> Result<Option<Server>, Fault> {
        for id in &read_plan.servers {
            if let Some(server) = self.nova.server(id)? {
                return Ok(Some(server));
            }
        }
        let Some(name) = &read_plan.fallback_name else { return Ok(None) };
        let mut named = self.nova_in(goal.project.as_deref())?.named(name)?;
        match named.len() {
            0 | 1 => Ok(named.pop()),
            _ => Err(Fault::NotSent(format!("several servers are named {name}"))),
        }
    }

    /// A 404 proves a server gone only to those who could have seen it: to its own project, which
    /// can still read its log, and to those who may list every project's servers.
    fn holder(&self, id: &str) -> Result<Option<Holder>, Fault> {
        if uuid::Uuid::try_parse(id).is_err() {
            return Ok(None);
        }
        if let Some(server) = self.nova.server(id)? {
            return Ok(Some(Holder::Live { name: server.name }));
        }
        if self.nova.actions(id)?.iter().any(|action| action.action == "delete") {
            return Ok(Some(Holder::Gone));
        }
        Ok(self.nova.sees_all_projects()?.then_some(Holder::Gone))
    }

    /// The kernel panic message in the last lines of the server's console, if there is one.
    pub fn kernel_panic(&self, server: &str) -> Option<String> {
        let console = self.nova.console_tail(server).ok()?;
        let line =
            console.lines().rev().find(|line| line.contains("Kernel panic - not syncing"))?;
        Some(crate::text::one_line(line))
    }

    /// Finds out, without changing anything, whether the planned step can succeed.
    pub fn preflight(&self, server: &str, plan: &PreflightPlan) -> Preflight {
        let say = |fault: Fault| fault.to_string();
        let mut findings = Findings::default();
        match &plan.purpose {
            Purpose::Create(server_spec) => {
                return self.check_creation(server_spec, &plan.networks).map_err(say);
            }
            Purpose::Rebuild { image } => {
                findings.image =
                    self.nova.image_for_rebuild(server, image.as_deref()).map_err(say)?;
            }
            Purpose::Reboot => {}
        }
        for network in &plan.networks {
            if !self.neutron.has_network(network).map_err(say)? {
                return Err(format!(
                    "these credentials cannot see network {network}, which no reboot cures"
                ));
            }
        }
        if plan.probe != Probe::Skip
            && let Err(fault) = self.nova.probe_host(server)
            && (plan.probe == Probe::Required || matches!(fault.status(), Some(500..)))
        {
            return Err(format!("there is no sign that the compute host is up: {fault}"));
        }
        Ok(findings)
    }

    fn check_creation(&self, spec: &ServerSpec, networks: &[String]) -> Result<Findings, Fault> {
        let nova = self.nova_in(spec.project.as_deref())?;
        let flavor = nova.flavor(&spec.flavor)?;
        let image = nova.bootable_image(&spec.image, &flavor)?;
        if let Some(name) = &spec.key_name {
            nova.check_key_pair(name)?;
        }
        let roles = nova.0.session.identity()?.roles;
        let is_admin = roles.iter().any(|role| role.eq_ignore_ascii_case("admin"));
        let mut reserved_networks = Vec::new();
        for network in networks {
            if !is_admin && self.neutron.is_reserved(network)? {
                reserved_networks.push(network.clone());
            }
        }
        Ok(Findings { image, flavor: flavor.id, reserved_networks })
    }

    /// Makes any change but those that go to the guest.
    pub fn apply(
        &self,
        spec: &Router,
        server: &str,
        project: Option<&str>,
        change: &Change,
    ) -> CallResult {
        match change {
            Change::Attach { port } => self.nova.attach(server, port),
            Change::Detach { port } => self.nova.detach(server, port),
            Change::Release { port, revision } => self.neutron.release(port, *revision),
            Change::CreatePort { network } => {
                self.neutron.create_port(&spec.name, network, project)
            }
            Change::DeletePort { port, revision } => self.neutron.delete_port(port, *revision),
            Change::Reboot => self.nova.act(server, json!({"reboot": {"type": "HARD"}})),
            Change::Rebuild { image } => self.nova.rebuild(server, image, spec.user_data.as_ref()),
            Change::Start => self.nova.act(server, json!({"os-start": null})),
            Change::DeleteServer => self.nova.delete(server),
            Change::ForceDeleteServer => self.nova.act(server, json!({"forceDelete": null})),
            Change::CreateServer { server_spec, ports } => {
                self.nova_in(server_spec.project.as_deref())?.create(server_spec, ports)
            }
            Change::Push { .. } | Change::Configure { .. } | Change::Rescan => {
                Err(Fault::NotSent("the guest cannot be reached".into()))
            }
        }
    }

    fn nova_in(&self, project: Option<&str>) -> Result<Nova, Fault> {
        let own = self.session().identity()?.project_id;
        let Some(project) = project.filter(|id| own.as_ref().is_some_and(|own| own != id)) else {
            return Ok(Nova(self.nova.0.clone()));
        };
        let mut sessions = lock(&self.rescoped);
        let session = sessions
            .entry(project.into())
            .or_insert_with(|| Arc::new(self.session().rescoped(project)))
            .clone();
        drop(sessions);
        let cause = match session.identity() {
            Ok(identity) if identity.project_id.as_deref() == Some(project) => {
                return Ok(Nova(Api { session, ..self.nova.0.clone() }));
            }
            Ok(_) => "the token is for another project".into(),
            Err(error) => error.to_string(),
        };
        Err(Fault::NotSent(format!(
            "these credentials cannot log in to project {project} ({cause}); give them a role there"
        )))
    }
}

fn note_odd(problems: &mut BTreeMap<String, String>, kind: &str, items: &[Odd]) {
    for odd in items {
        let names = ["id", "name", "device_id"].into_iter().filter_map(|field| odd.text(field));
        for name in names.chain(odd.tags()) {
            problems.insert(name.into(), odd.describe(kind));
        }
    }
}

/// Names the service in a fault, since a reading involves several.
fn name_service(service: &'static str) -> impl Fn(Fault) -> Fault + Copy {
    move |fault| Fault::NotSent(format!("{service}: {fault}"))
}
