//! Nova's compute host: what becomes of servers, their ports and their guests.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::Settings;
use super::agenda::Agenda;
use super::call::{Ids, text, texts};
use super::keystone::User;
use super::neutron::Neutron;
use crate::time::Time;

/// Actions remembered for each server.
const ACTIONS: usize = 100;
/// Deleted servers remembered.
const DELETED: usize = 10_000;
/// How long Nova takes to notice that the host is down.
const SERVICE_DOWN_TIME: Duration = Duration::from_secs(60);

/// What the operating system inside a server sees.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Guest {
    /// Since its disk was made.
    pub boots: u32,
    /// MACs by port id.
    pub nics: BTreeMap<String, String>,
    /// How often each port has been plugged in this boot. A NIC's configuration lasts for one plug.
    #[serde(skip)]
    pub plugs: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Router {
    pub name: String,
    pub server_id: String,
    pub management: RouterPort,
    pub ports: [RouterPort; 2],
}

#[derive(Clone, Debug, Serialize)]
pub struct RouterPort {
    pub id: String,
    pub name: String,
    pub mac: String,
    pub network_id: String,
}

pub struct Action {
    pub request: String,
    pub user: User,
    pub name: &'static str,
    pub event: &'static str,
    pub started: Time,
    /// When it ended, and whether well.
    pub ended: Option<(Time, bool)>,
}

pub struct Server {
    pub id: String,
    pub name: String,
    pub owner: User,
    pub image: String,
    pub flavor: String,
    pub user_data: Value,
    pub metadata: BTreeMap<String, Value>,
    pub tags: BTreeSet<String>,
    pub vm_state: &'static str,
    pub task: Option<&'static str>,
    pub fault: Option<String>,
    pub locked: bool,
    pub created: Time,
    pub updated: Time,
    /// Nova's cache of ports, and for each whether it knows that the user made it. It deletes the
    /// others when it is done with them.
    pub ports: BTreeMap<String, bool>,
    /// When the last attach ends, which other attaches and detaches wait for.
    pub attaching_until: Time,
    pub actions: VecDeque<Action>,
    pub guest: Option<Guest>,
}

impl Server {
    /// The value of the metadata key `lab:STEP`.
    pub fn lab(&self, step: &str) -> &str {
        self.metadata.get(&format!("lab:{step}")).map_or("", text)
    }
}

pub enum Work {
    /// With the ports to plug.
    Spawn(Vec<String>),
    /// The end of an attach, with the port unless that was refused or failed to bind.
    Attach(Option<String>),
    Detach(String),
    Reboot {
        hard: bool,
    },
    Rebuild,
    Stop,
    Start,
    Delete,
}

impl Work {
    /// Its names as an action, as that action's event and as a lab fault, and its task state.
    fn names(&self) -> (&'static str, &'static str, &'static str, Option<&'static str>) {
        match self {
            Self::Spawn(_) => ("create", "_do_build_and_run_instance", "spawn", Some("spawning")),
            Self::Attach(_) => ("attach_interface", "attach_interface", "attach", None),
            Self::Detach(_) => ("detach_interface", "detach_interface", "detach", None),
            Self::Reboot { hard } => {
                let task = if *hard { "rebooting_hard" } else { "rebooting" };
                ("reboot", "reboot_instance", "reboot", Some(task))
            }
            Self::Rebuild => ("rebuild", "rebuild_instance", "spawn", Some("rebuilding")),
            Self::Stop => ("stop", "stop_instance", "", Some("powering-off")),
            Self::Start => ("start", "start_instance", "", Some("powering-on")),
            Self::Delete => ("delete", "terminate_instance", "", Some("deleting")),
        }
    }
}

struct Job {
    server: String,
    request: String,
    work: Work,
    /// The fault as it was when the job began, so that an attach ends as its answer says.
    fault: String,
}

pub struct Compute {
    pub neutron: Neutron,
    pub servers: BTreeMap<String, Server>,
    pub changed_guests: BTreeSet<String>,
    pub down_since: Option<Time>,
    agenda: Agenda<Job>,
    /// Jobs that fell due while the host was down.
    queued: Vec<Job>,
    deleted: VecDeque<String>,
    step_time: Duration,
    seeded: usize,
    ids: Ids,
}

impl Compute {
    pub fn new(settings: &Settings, mut ids: Ids) -> Self {
        Self {
            neutron: Neutron::new(ids.fork()),
            servers: BTreeMap::new(),
            changed_guests: BTreeSet::new(),
            down_since: None,
            agenda: Agenda::new(),
            queued: Vec::new(),
            deleted: VecDeque::new(),
            step_time: settings.step_time,
            seeded: 0,
            ids,
        }
    }

    /// Boots one router at once. Fails only when the networks are out of addresses.
    pub fn seed(&mut self, user: User, now: Time) -> Option<Router> {
        let name = format!("router-{:04}", self.seeded);
        self.seeded += 1;
        let [management, external, internal] = [0, 1, 2].map(|index| {
            let network = self.neutron.networks.iter().filter(|n| n.owner == user).nth(index)?;
            let (name, network_id) = (format!("{name}-{}", network.name), network.id.clone());
            let given = json!({"name": name, "network_id": network_id});
            let id = self.neutron.create(user, &given, now).ok()?;
            Some(RouterPort { mac: self.neutron.ports[&id].mac.clone(), id, name, network_id })
        });
        let (management, ports) = (management?, [external?, internal?]);
        let given =
            json!({"name": name, "tags": ["router"], "imageRef": "router", "flavorRef": "tiny"});
        let server_id = self.create(user, &given, now);
        let work = Work::Spawn(vec![management.id.clone()]);
        let request = format!("req-{}", self.ids.uuid());
        let job = self.open(&server_id, user, &request, work, now);
        self.run(job, now);
        Some(Router { name, server_id, management, ports })
    }

    /// Records a server that is yet to be built, and returns its id.
    pub fn create(&mut self, owner: User, given: &Value, now: Time) -> String {
        let id = self.ids.uuid();
        let server = Server {
            id: id.clone(),
            name: text(&given["name"]).into(),
            owner,
            image: text(&given["imageRef"]).into(),
            flavor: text(&given["flavorRef"]).into(),
            user_data: given["user_data"].clone(),
            metadata: given["metadata"].as_object().cloned().into_iter().flatten().collect(),
            tags: texts(&given["tags"]),
            vm_state: "building",
            task: None,
            fault: None,
            locked: false,
            created: now,
            updated: now,
            ports: BTreeMap::new(),
            attaching_until: now,
            actions: VecDeque::new(),
            guest: None,
        };
        self.servers.insert(id.clone(), server);
        id
    }

    /// Whether Nova has noticed that the host is down.
    pub fn known_down(&self, now: Time) -> bool {
        self.down_since.is_some_and(|since| now - since >= SERVICE_DOWN_TIME)
    }

    pub fn start(&mut self, now: Time) {
        self.down_since = None;
        for job in mem::take(&mut self.queued) {
            self.agenda.add(now + self.step_time, job);
        }
    }

    /// Enters `work` in the server's action log.
    fn open(&mut self, id: &str, user: User, request: &str, work: Work, now: Time) -> Job {
        let (name, event, step, task) = work.names();
        let fault = self.servers.get(id).map_or("", |server| server.lab(step)).to_owned();
        if let Some(server) = self.servers.get_mut(id) {
            if task.is_some() {
                (server.task, server.updated) = (task, now);
            }
            let action =
                Action { request: request.into(), user, name, event, started: now, ended: None };
            server.actions.push_front(action);
            server.actions.truncate(ACTIONS);
        }
        Job { server: id.into(), request: request.into(), work, fault }
    }

    /// Hands `work` to the host, and returns when it will be done if the host is up.
    pub fn submit(&mut self, id: &str, user: User, request: &str, work: Work, now: Time) -> Time {
        let Some(server) = self.servers.get_mut(id) else { return now };
        let step = if matches!(work, Work::Attach(None)) { "" } else { work.names().2 };
        let slowness = Duration::from_secs(server.lab(step).parse().unwrap_or(0));
        let mut done = now + self.step_time + slowness;
        if matches!(work, Work::Attach(_) | Work::Detach(_)) {
            done = done + (server.attaching_until - now);
        }
        if matches!(work, Work::Attach(_)) {
            server.attaching_until = done;
        }
        let job = self.open(id, user, request, work, now);
        if matches!(job.work, Work::Delete) && self.known_down(now) {
            self.run(job, now);
        } else {
            self.agenda.add(done, job);
        }
        done
    }

    pub fn advance(&mut self, now: Time) {
        for (id, port) in mem::take(&mut self.neutron.deleted) {
            if let Some(server) = self.servers.get_mut(&id) {
                server.ports.remove(&port);
                server.guest.iter_mut().for_each(|guest| drop(guest.nics.remove(&port)));
                self.changed_guests.insert(id);
            }
        }
        while let Some((time, job)) = self.agenda.due(now) {
            // An attach has begun when it is submitted, and ends as its answer says.
            if self.down_since.is_some() && !matches!(job.work, Work::Attach(_)) {
                self.queued.push(job);
            } else {
                self.run(job, time);
            }
        }
    }

    fn run(&mut self, Job { server: id, request, work, fault }: Job, now: Time) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.vm_state != "deleted") else {
            return;
        };
        let (.., task) = work.names();
        let mut host = Host { server, neutron: &mut self.neutron, fault: &fault, now };
        let succeeded = host.perform(work);
        if task.is_some() {
            (server.task, server.updated) = (server.task.filter(|_| server.task != task), now);
        }
        if let Some(action) = server.actions.iter_mut().find(|action| action.request == request) {
            action.ended = Some((now, succeeded));
        }
        if server.vm_state == "deleted" {
            self.deleted.push_back(id.clone());
        }
        self.changed_guests.insert(id);
        if self.deleted.len() > DELETED
            && let Some(oldest) = self.deleted.pop_front()
        {
            self.servers.remove(&oldest);
            self.changed_guests.remove(&oldest);
        }
    }
}

/// The host at work on one server.
struct Host<'a> {
    server: &'a mut Server,
    neutron: &'a mut Neutron,
    /// `fail`, or `ignore` to report success and leave the guest as it is.
    fault: &'a str,
    now: Time,
}

impl Host<'_> {
    /// Returns whether the action reads as a success.
    fn perform(&mut self, work: Work) -> bool {
        match work {
            Work::Spawn(ports) => return self.spawn(ports),
            Work::Attach(None) => return false,
            Work::Attach(Some(port)) if self.fault == "fail" => {
                // A reboot meanwhile has given the guest the NIC.
                self.server.guest.iter_mut().for_each(|guest| drop(guest.nics.remove(&port)));
                self.give_up(&port);
                return false;
            }
            Work::Attach(Some(port)) => self.plug(&port),
            Work::Detach(port) => return self.detach(&port),
            Work::Reboot { .. } if matches!(self.fault, "fail" | "ignore") => {}
            Work::Reboot { hard: false } => self.server.guest.get_or_insert_default().boots += 1,
            Work::Reboot { hard: true } => return self.boot(),
            Work::Rebuild => return self.rebuild(),
            // libvirt starts a guest by a hard reboot.
            Work::Start => return self.boot(),
            Work::Stop => self.server.vm_state = "stopped",
            Work::Delete => {
                self.give_up_all();
                (self.server.vm_state, self.server.guest) = ("deleted", None);
            }
        }
        true
    }

    fn spawn(&mut self, ports: Vec<String>) -> bool {
        let is_taken = |id| self.neutron.ports.get(id).is_none_or(|it| !it.device_id.is_empty());
        if let Some(port) = ports.iter().find(|id| is_taken(*id)) {
            return self.fail(&format!("Port {port} is still in use."));
        }
        for port in ports {
            self.neutron.claim(&port, &self.server.id, self.now);
            self.server.ports.insert(port, true);
        }
        let built = if self.fault == "fail" { self.fail("lab:spawn is fail") } else { self.boot() };
        if !built {
            self.give_up_all();
        }
        built
    }

    /// The server keeps its ports, even if this fails. One that was stopped is stopped again.
    fn rebuild(&mut self) -> bool {
        let was_stopped = self.server.vm_state == "stopped";
        self.server.guest = Some(Guest::default());
        let built = if self.fault == "fail" { self.fail("lab:spawn is fail") } else { self.boot() };
        if built && was_stopped {
            self.server.vm_state = "stopped";
        }
        built
    }

    /// Defines the guest's NICs anew, from those cached ports that still name the server.
    fn boot(&mut self) -> bool {
        let Server { id, ports, .. } = &mut *self.server;
        ports.retain(|port, _| self.neutron.ports.get(port).is_some_and(|it| it.device_id == *id));
        let ports: Vec<_> = ports.keys().cloned().collect();
        if let Some(port) = ports.iter().find(|port| !self.neutron.is_bound(port)) {
            return self.fail(&format!("Binding failed for port {port}"));
        }
        let boots = self.server.guest.take().unwrap_or_default().boots + 1;
        self.server.guest = Some(Guest { boots, ..Guest::default() });
        ports.iter().for_each(|port| self.plug(port));
        (self.server.vm_state, self.server.fault) = ("active", None);
        true
    }

    fn fail(&mut self, message: &str) -> bool {
        (self.server.vm_state, self.server.fault) = ("error", Some(message.into()));
        false
    }

    fn plug(&mut self, id: &str) {
        let Some(port) = self.neutron.ports.get_mut(id) else { return };
        port.plugged |= self.server.ports.get(id) == Some(&true);
        if let Some(guest) = self.server.guest.as_mut().filter(|_| self.fault != "ignore")
            && guest.nics.insert(id.into(), port.mac.clone()).is_none()
        {
            *guest.plugs.entry(id.into()).or_default() += 1;
        }
    }

    fn detach(&mut self, port: &str) -> bool {
        if !self.server.ports.contains_key(port) || self.fault == "fail" {
            return false;
        }
        if self.fault != "ignore" {
            if !self.neutron.is_bound(port) {
                return false;
            }
            self.server.guest.iter_mut().for_each(|guest| drop(guest.nics.remove(port)));
        }
        self.give_up(port);
        true
    }

    fn give_up(&mut self, port: &str) {
        if self.server.ports.remove(port) == Some(true) {
            self.neutron.release(port, self.now);
        } else {
            self.neutron.remove(port);
        }
    }

    fn give_up_all(&mut self) {
        let held = self.neutron.held_by(&self.server.id).map(|port| &port.id);
        let users = self.server.ports.iter().filter(|port| *port.1).map(|port| port.0);
        for port in held.chain(users).cloned().collect::<BTreeSet<_>>() {
            self.give_up(&port);
        }
        self.server.ports.clear();
    }
}
