//! From names and tags to ids: what each router should have, by one survey.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::Serialize;

use super::document::Document;
use super::facts::{Holder, Named, Port, Server, Survey, View};
use super::record::Record;
use crate::config::{Router, Source};

/// Marks the management port of a router that is declared by tags.
const MANAGEMENT_TAG: &str = "pointsman-management";
const PAIR_TAG: &str = "pointsman-pair:";

/// One interface that a router should have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Slot {
    Port(String),
    /// A port of our own making on this network.
    Network(String),
}

#[derive(Clone, Debug, Default)]
pub struct Goal {
    pub server: Option<String>,
    pub project: Option<String>,
    pub slots: Vec<Slot>,
    pub management: Option<String>,
    pub neutron_router: Option<String>,
    /// Parts of the intent that did not resolve. While there are any, nothing is detached.
    pub gaps: Vec<String>,
    /// Why the router must be left alone altogether.
    pub refusal: Option<String>,
    pub document: Option<Box<Document>>,
}

impl Goal {
    /// Whether the port is in the router's project. Anyone can describe a port as ours, and another
    /// project may have a router of the same name.
    pub fn covers(&self, port: &Port) -> bool {
        self.project.as_ref() == Some(&port.project)
    }
}

/// A survey, with the look-ups that make resolving a fleet linear in its size.
pub struct Index<'a> {
    pub survey: &'a Survey,
    servers: HashMap<&'a str, Vec<&'a Arc<Server>>>,
    ports: HashMap<Key<'a>, Vec<&'a Arc<Port>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    NameOrId(&'a str),
    Device(&'a str),
    Network(&'a str),
    Tag(&'a str),
    MadeFor(&'a str),
}

impl<'a> Index<'a> {
    pub fn new(survey: &'a Survey) -> Self {
        let mut index = Self { survey, servers: HashMap::new(), ports: HashMap::new() };
        for server in &survey.servers {
            for key in [&server.id, &server.name] {
                index.servers.entry(key).or_default().push(server);
            }
        }
        for port in &survey.ports {
            let keys = [
                Key::NameOrId(&port.id),
                Key::NameOrId(&port.name),
                Key::Device(&port.device_id),
                Key::Network(&port.network_id),
            ];
            let tags = port.tags.iter().map(|tag| Key::Tag(tag));
            for key in keys.into_iter().chain(tags).chain(port.made_for().map(Key::MadeFor)) {
                index.ports.entry(key).or_default().push(port);
            }
        }
        index
    }

    pub fn ports<'k>(&'k self, key: Key<'k>) -> impl Iterator<Item = &'k Arc<Port>> {
        self.ports.get(&key).into_iter().flatten().copied()
    }

    fn servers(&self, name_or_id: &str) -> impl Iterator<Item = &'a Arc<Server>> {
        self.servers.get(name_or_id).into_iter().flatten().copied()
    }

    /// The routers that servers declare by carrying `tag`, each modelled on `template`. Servers
    /// whose name or id is `taken` by the configuration are left to it.
    pub fn discover(
        &self,
        tag: &str,
        template: &Router,
        taken: &BTreeSet<&str>,
    ) -> impl Iterator<Item = Router> {
        let is_free = |server: &Server| {
            !taken.contains(server.name.as_str()) && !taken.contains(server.id.as_str())
        };
        let tagged = self
            .survey
            .servers
            .iter()
            .filter(move |server| server.tags.iter().any(|it| it == tag) && is_free(server));
        tagged.map(move |server| declared_by(tag, template, &server.name, &server.tags))
    }

    /// Whether the list of servers lacks one that ports still name.
    pub fn misses(&self, server: &str) -> bool {
        self.servers(server).next().is_none() && self.ports(Key::Device(server)).next().is_some()
    }

    pub fn resolve(&self, spec: &Router, record: &Record) -> (Goal, View) {
        let mut goal = Goal::default();
        goal.refusal = self.fill(&mut goal, spec, record).err();
        let mut view = View {
            server: goal.server.as_deref().and_then(|id| self.servers(id).next()).cloned(),
            ..View::default()
        };
        let listed = goal.slots.iter().filter_map(|slot| slot.port().map(Key::NameOrId));
        let devices = goal.server.iter().chain(&goal.neutron_router).map(|id| Key::Device(id));
        let own = self.ports(Key::MadeFor(&spec.name)).filter(|port| goal.covers(port));
        for port in listed.chain(devices).flat_map(|key| self.ports(key)).chain(own) {
            if view.port(&port.id).is_none() {
                view.ports.push(Arc::clone(port));
            }
            if let Some(holder) =
                self.servers(&port.device_id).next().filter(|_| !view.is_attached(port))
            {
                view.holders.insert(holder.id.clone(), Holder::Live { name: holder.name.clone() });
            }
        }
        (goal, view)
    }

    fn fill(&self, goal: &mut Goal, spec: &Router, record: &Record) -> Result<(), String> {
        let project = spec.project.as_ref().and_then(|name| self.survey.projects.get(name));
        let matches = self
            .servers(&spec.server)
            .filter(|server| project.is_none_or(|id| *id == server.project));
        let named = only("server", &spec.server, matches, |server| &server.id)?;
        // A replacement has a new id, and a listing can miss a server that exists.
        let server = named.or_else(|| self.servers(record.server_id(spec)?).next());
        goal.server =
            server.map(|server| server.id.as_str()).or(record.server_id(spec)).map(Into::into);
        let of_its_ports = || Some(&self.ports(Key::Device(goal.server.as_ref()?)).next()?.project);
        goal.project = server.map(|it| &it.project).or(project).or_else(of_its_ports).cloned();

        let project = goal.project.clone();
        let in_project = |port: &&Arc<Port>| project.as_ref().is_none_or(|id| *id == port.project);
        let mut listed = |name: &String| {
            let matches =
                self.ports(Key::NameOrId(name)).filter(|port| port.id == *name || in_project(port));
            let found = only("port", name, matches, |port| &port.id)
                .and_then(|port| port.ok_or(format!("port {name} is not found")));
            found.map_err(|gap| goal.gaps.push(gap)).ok().map(|port| port.id.clone())
        };
        goal.management = spec.management_port.as_ref().and_then(&mut listed);
        goal.slots = match &spec.source {
            Source::List(names) => names.iter().filter_map(listed).map(Slot::Port).collect(),
            Source::Tag(tag) => self
                .ports(Key::Tag(tag))
                .filter(in_project)
                .map(|port| Slot::Port(port.id.clone()))
                .collect(),
            Source::NeutronRouter(name) => {
                let router = &existing("Neutron router", name, &self.survey.routers)?.id;
                let interfaces =
                    || self.ports(Key::Device(router)).filter(|port| port.is_router_interface());
                if let Some(port) = interfaces().find(|port| port.is_bound()) {
                    return Err(format!(
                        "another back end serves Neutron router {name}: its port {} is bound",
                        port.id
                    ));
                }
                goal.neutron_router = Some(router.clone());
                interfaces().map(|port| Slot::Network(port.network_id.clone())).collect()
            }
        };
        if spec.management_port.is_none() {
            goal.management = self.management_port(goal, spec)?;
        }
        goal.slots.extend(goal.management.clone().map(Slot::Port));
        // The management port comes first: a new VM gets its NICs in this order.
        let mut seen = BTreeSet::new();
        goal.slots.retain(|slot| seen.insert(slot.clone()));
        goal.slots
            .sort_by_key(|slot| slot.port().is_none() || slot.port() != goal.management.as_deref());
        // A router that has no VM yet lives where its ports do.
        let first = goal.slots.first().and_then(Slot::port).map(Key::NameOrId);
        goal.project = project.or_else(|| Some(self.ports(first?).next()?.project.clone()));
        if spec.policy.pushes() {
            goal.document = Some(Box::new(Document::new(self, spec, goal)?));
        }
        Ok(())
    }

    fn management_port(&self, goal: &Goal, spec: &Router) -> Result<Option<String>, String> {
        let network = spec
            .policy
            .management_network
            .as_ref()
            .map(|name| existing("network", name, &self.survey.networks));
        let network = network.transpose()?.map(|network| &network.id);
        let listed = goal.slots.iter().filter_map(|slot| slot.port().map(Key::NameOrId));
        let mut candidates = goal
            .server
            .as_deref()
            .map(Key::Device)
            .into_iter()
            .chain(listed)
            .flat_map(|key| self.ports(key));
        let found = candidates.find(|port| {
            Some(&port.network_id) == network || port.tags.iter().any(|tag| tag == MANAGEMENT_TAG)
        });
        Ok(found.map(|port| port.id.clone()))
    }
}

impl Slot {
    pub fn port(&self) -> Option<&str> {
        match self {
            Self::Port(id) => Some(id),
            Self::Network(_) => None,
        }
    }

    /// The port in this slot. Of two that we made for one network, an attached one wins.
    pub fn filled_by<'v>(&self, router: &str, view: &'v View) -> Option<&'v Port> {
        match self {
            Self::Port(id) => view.port(id),
            Self::Network(id) => {
                let own = view
                    .ports
                    .iter()
                    .filter(|port| port.network_id == *id && port.was_made_for(router));
                own.map(Arc::as_ref).min_by_key(|port| (!view.is_attached(port), &port.id))
            }
        }
    }
}

/// The router that a server with this name and these tags declares.
pub fn declared_by(tag: &str, template: &Router, name: &str, tags: &[String]) -> Router {
    Router {
        name: name.into(),
        server: name.into(),
        source: Source::Tag(format!("{tag}:{name}")),
        pair: tags.iter().find_map(|tag| tag.strip_prefix(PAIR_TAG)).map(Into::into),
        ..template.clone()
    }
}

/// Takes away what two routers both claim: a port from both, and a server with all its ports.
pub fn settle_claims<'a>(goals: impl Iterator<Item = (&'a str, &'a mut Goal)>) {
    let mut goals: Vec<_> = goals.collect();
    let mut claims = BTreeMap::<&str, Vec<usize>>::new();
    for (index, (_, goal)) in goals.iter().enumerate() {
        let whole = goal.server.iter().chain(&goal.neutron_router).map(String::as_str);
        whole
            .chain(goal.slots.iter().filter_map(Slot::port))
            .for_each(|id| claims.entry(id).or_default().push(index));
    }
    let contested: Vec<_> = claims
        .into_iter()
        .filter(|(_, by)| by.len() > 1)
        .map(|(id, by)| (id.to_owned(), by))
        .collect();
    for (id, claimants) in contested {
        let names = claimants.iter().map(|index| goals[*index].0).collect::<Vec<_>>().join(" and ");
        for index in claimants {
            let goal = &mut *goals[index].1;
            if let Some(slot) = goal.slots.iter().position(|slot| slot.port() == Some(&id)) {
                goal.slots.remove(slot);
                goal.gaps.push(format!("port {id} is claimed by {names}"));
            } else {
                goal.refusal = Some(format!("{id} is claimed by {names}"));
            }
        }
    }
}

fn only<T>(
    kind: &str,
    name: &str,
    matches: impl Iterator<Item = T>,
    id: impl Fn(&T) -> &String,
) -> Result<Option<T>, String> {
    let mut matches: Vec<T> = matches.collect();
    matches.sort_by(|a, b| id(a).cmp(id(b)));
    matches.dedup_by(|a, b| id(a) == id(b));
    if matches.len() > 1 {
        let ids: Vec<_> = matches.iter().map(|found| id(found).as_str()).collect();
        return Err(format!("{kind} name {name} is ambiguous: {}; use an id", ids.join(", ")));
    }
    Ok(matches.pop())
}

fn existing<'a>(kind: &str, name: &str, all: &'a [Named]) -> Result<&'a Named, String> {
    let matches = all.iter().filter(|it| it.id == name || it.name == name);
    only(kind, name, matches, |it| &it.id)?.ok_or(format!("{kind} {name} is not found"))
}
