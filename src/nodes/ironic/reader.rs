//! Gathering one reading from as many requests as it takes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::conductors::{self, Health};
use super::steps;
use crate::config::Scope;
use crate::http::Method;
use crate::limits;
use crate::model::call::Fault;
use crate::model::{Feature, Node, Release, State, UNREADABLE, is_possible_name};
use crate::nodes::rules::access::Access;
use crate::nodes::rules::ring::Ring;
use crate::nodes::rules::scope;
use crate::nodes::rules::steps::Steps;
use crate::openstack::item::{self, Odd};
use crate::openstack::rest::{Api, Page, escape, query};
use crate::openstack::session::Reply;
use crate::text::is_uuid;
use crate::time::Time;

/// The fields of [`Node`], each group with the microversion that brought it.
const FIELDS: [(u32, &str); 11] = [
    (
        1,
        "uuid,name,provision_state,target_provision_state,provision_updated_at,power_state,target_power_state,reservation,last_error,maintenance,maintenance_reason,instance_uuid,driver,extra",
    ),
    (21, "resource_class"),
    (42, "fault"),
    (46, "conductor_group"),
    (47, "automated_clean"),
    (48, "protected"),
    // Unless `owner` is asked for, releases before 37 hide fields even from the owner.
    (50, "owner"),
    (61, "retired"),
    (65, "lessee"),
    (82, "shard"),
    (109, "health"),
];

#[derive(Debug, Default)]
pub struct Reading {
    pub nodes: Vec<Arc<Node>>,
    /// Names and UUIDs that Ironic, asked for each, said it does not know.
    pub missing: BTreeSet<String>,
    /// Those for which it answered with an error.
    pub unreadable: Vec<(String, Fault)>,
    /// Those under which it found a node that is spelt otherwise, with that node's UUID.
    pub aliases: BTreeMap<String, Arc<str>>,
    pub version: u32,
    /// Ironic's clock.
    pub date: Option<Time>,
    /// `None` if it was not read.
    pub ring: Option<Ring>,
    pub health: Health,
    /// `None` if that was not looked into.
    pub access: Option<Access>,
    /// By UUID. Only a sweep reads them.
    pub steps: BTreeMap<String, Steps>,
    /// Whether a listing came back without any node.
    found_none: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(
        "this login sees no nodes: Ironic shows it only those of project {0}, which has none. Set \
         rbac_service_role_elevated_access = true in Ironic's [DEFAULT] section, or set `cloud` to a \
         system-scoped login, or make that project the nodes' `owner`"
    )]
    Blind(Arc<str>),
}

impl Reading {
    /// To a project's login, an empty list says nothing about what exists.
    pub(super) fn unless_blind(self) -> Result<Self, ReadError> {
        match &self.access {
            Some(Access::Project(id)) if self.found_none && self.nodes.is_empty() => {
                Err(ReadError::Blind(Arc::clone(id)))
            }
            _ => Ok(self),
        }
    }
}

/// What the agent knows already.
#[derive(Debug, Default)]
pub struct Memory {
    /// By UUID. A node that has not changed comes back as the same allocation, so that a long
    /// listing is no second copy of the fleet.
    pub nodes: Vec<Arc<Node>>,
    pub ring: Ring,
    /// Whether their conductors need not be asked for again, as long as the ring is the same.
    pub is_placed: bool,
    /// `None` before the first reading.
    pub access: Option<Access>,
}

/// What a poll has to bring back.
#[derive(Debug, Default)]
pub struct Wanted {
    pub nodes: BTreeSet<String>,
    /// Those of them whose conductor has to be asked for.
    pub unplaced: BTreeSet<String>,
    /// Also list this many of the nodes that moved last, which shows the conductors' load.
    pub latest: usize,
    pub with_image: bool,
    pub with_ring: bool,
    /// The most nodes that are read one by one. For more, the fleet is listed.
    pub singly: usize,
}

pub struct Reader<'a> {
    api: &'a Api,
    scope: &'a Scope,
    memory: &'a Memory,
    fields: String,
    /// The one copy of each text that nodes have in common.
    words: BTreeSet<Arc<str>>,
    /// Whether a listing has left nothing out.
    complete: bool,
    reading: Reading,
}

impl<'a> Reader<'a> {
    pub fn new(
        api: &'a Api,
        version: u32,
        scope: &'a Scope,
        memory: &'a Memory,
        with_image: bool,
    ) -> Self {
        let mut fields = super::fields(&FIELDS, version);
        if with_image {
            fields += ",instance_info";
        }
        let reading = Reading { version, ..Reading::default() };
        Self { api, scope, memory, fields, words: BTreeSet::new(), complete: false, reading }
    }

    pub fn sweep(mut self, refused: Option<&str>) -> Result<Reading, Fault> {
        self.read_ring()?;
        self.all(None)?;
        // An empty list is believed only if a node that was there before is gone too.
        let mut known = self.memory.nodes.iter().filter(|_| self.reading.nodes.is_empty());
        if let Some(earlier) = known.find(|node| scope::contains(self.scope, node)) {
            self.one(earlier.uuid.to_string())?;
            if let Some((_, fault)) = self.reading.unreadable.pop() {
                return Err(fault);
            }
            if self.reading.nodes.iter().any(|node| scope::contains(self.scope, node)) {
                return Err(Fault::Lost("its list of nodes is suddenly empty".into()));
            }
        }
        self.reading.found_none = self.reading.nodes.is_empty();
        self.date_locks_and_claims()?;
        let (version, filter) = (self.reading.version, self.filter(false));
        let Reading { nodes, ring, health, steps, .. } = &mut self.reading;
        *steps = steps::read(self.api, version, &filter, nodes)?;
        // A failure here does not fail the sweep. `status` says how many nodes are still unchecked.
        let _ = super::machine::add_traces(self.api, version, nodes);
        if Release::from(version).has(Feature::Conductors) && health.error.is_none() {
            *health = conductors::examine(self.api, ring.as_ref(), self.scope, nodes, refused)
                .unwrap_or_else(Health::unreadable);
        }
        Ok(self.reading)
    }

    pub fn poll(mut self, wanted: &Wanted) -> Result<Reading, Fault> {
        if wanted.with_ring {
            self.read_ring()?;
        }
        if wanted.latest > 0 {
            self.latest(wanted.latest.min(limits::PAGE_ITEMS))?;
        }
        let mut lacking = self.lacking(wanted);
        let may_be_listed = |name: &&String| !self.complete || wanted.unplaced.contains(*name);
        if lacking.iter().filter(may_be_listed).count() > wanted.singly {
            self.all(Some(lacking))?;
            lacking = self.lacking(wanted);
        }
        // A few absences are confirmed one by one. A long list of mistyped names is not.
        if self.complete
            && !matches!(self.scope, Scope::Group(_))
            && !self.reading.nodes.is_empty()
            && lacking.len() > limits::POLL_NODES
        {
            let listed: BTreeSet<String> =
                self.reading.nodes.iter().map(|node| node.label().to_lowercase()).collect();
            let is_absent =
                |name: &String| !is_uuid(name) && !listed.contains(&name.to_lowercase());
            self.reading.missing.extend(lacking.extract_if(.., is_absent));
        }
        lacking.into_iter().try_for_each(|name| self.one(name))?;
        if self.memory.access.is_none() {
            self.date_locks_and_claims()?;
        }
        // The login may have lost its rights since the last sweep, and then every node is missing.
        let is_in_doubt = self.memory.access.is_none() || !self.reading.missing.is_empty();
        let is_answered = self.reading.access.is_some() && self.reading.health.error.is_none();
        if is_in_doubt && !is_answered && self.project()?.is_some() {
            self.read_ring()?;
        }
        if self.reading.nodes.is_empty()
            && self.reading.access.as_ref().is_some_and(Access::hides_nodes)
        {
            self.latest(1)?;
            self.reading.found_none = self.reading.nodes.is_empty();
        }
        Ok(self.reading)
    }

    /// Ironic refuses `updated_at` in `fields`, so it is read from the whole record of a few nodes.
    fn date_locks_and_claims(&mut self) -> Result<(), Fault> {
        #[derive(Deserialize)]
        struct Record {
            updated_at: Option<Time>,
        }
        let held = self.reading.nodes.iter_mut().filter(|node| is_held_at_rest(node));
        for node in held.take(limits::POLL_NODES) {
            match self.api.find(&format!("/v1/nodes/{}", escape(&node.uuid))) {
                Ok(Some(Record { updated_at })) => Arc::make_mut(node).updated_at = updated_at,
                Ok(None) | Err(Fault::Answered { .. }) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }

    fn has(&self, feature: Feature) -> bool {
        Release::from(self.reading.version).has(feature)
    }

    /// The project that the login is scoped to, if it is.
    fn project(&self) -> Result<Option<Arc<str>>, Fault> {
        Ok(self.api.session.identity()?.project_id.map(Into::into))
    }

    /// Lists the conductors, which also tells what the login can see. Only an agent that looks after
    /// one conductor cannot do without the list.
    fn read_ring(&mut self) -> Result<(), Fault> {
        let fault = match (self.scope, conductors::list(self.api)) {
            (Scope::Conductor(host), Ok(ring)) if ring.named(host).is_none() => {
                return Err(Fault::NotSent(format!(
                    "`scope` is {host}, which is not registered; the conductors are: {ring}"
                )));
            }
            (_, Ok(ring)) => {
                self.reading.ring = Some(ring);
                self.reading.access = Some(Access::Everything);
                return Ok(());
            }
            (Scope::Conductor(_), Err(fault)) => return Err(fault),
            (_, Err(fault)) => fault,
        };
        let limited = self.project()?.map_or(Access::Everything, Access::Project);
        self.reading.access = Some(match fault.status() {
            Some(403) => limited,
            // Releases that have no list of conductors hide no nodes.
            _ if !self.has(Feature::Conductors) => Access::Everything,
            // The last answer may be out of date, so it cannot prove that a node is gone.
            _ if limited.hides_nodes() && !self.reading.missing.is_empty() => return Err(fault),
            _ => {
                self.reading.health = Health::unreadable(fault);
                self.memory.access.clone().unwrap_or(limited)
            }
        });
        Ok(())
    }

    /// A shard is left out of a poll, since its conductors work for other shards too.
    fn filter(&self, is_poll: bool) -> String {
        let share = match self.scope {
            Scope::Group(name) => query([("conductor_group", name.as_str())]),
            Scope::Shard(name) if !is_poll => query([("shard", name.as_str())]),
            _ => String::new(),
        };
        share + children(self.reading.version)
    }

    fn page(&mut self, reply: &Reply) -> Result<Page<Node>, Fault> {
        self.reading.date = self.reading.date.or(reply.date);
        if let Ok(page) = super::page(self.api, reply) {
            return Ok(page);
        }
        let Page { items: nodes, has_more } = super::page::<Map<String, Value>>(self.api, reply)?;
        let items = nodes.into_iter().map(|fields| item::read(fields).or_else(stand_in));
        Ok(Page { items: items.collect::<Result<_, _>>()?, has_more })
    }

    /// Lists the fleet, or as much of it as has all of `sought`.
    fn all(&mut self, mut sought: Option<BTreeSet<String>>) -> Result<(), Fault> {
        let Self { api, scope, memory, .. } = *self;
        let filter = self.filter(sought.is_some());
        // A poll finds each node's conductor even outside the scope, so that a refusal can name it.
        let placed_for = if sought.is_some() { &Scope::All } else { scope };
        let ring = self.reading.ring.clone().unwrap_or_else(|| memory.ring.clone());
        let is_placed = memory.is_placed && ring == memory.ring;
        let (path, mut marker) =
            (format!("/v1/nodes?fields={}{filter}", self.fields), String::new());
        let page = |reply: &Reply| {
            let Page { mut items, has_more } = self.page(reply)?;
            for node in items.iter_mut().filter(|_| is_placed) {
                if let Some(old) = memory.find(&node.uuid) {
                    node.inherit_place(old);
                }
            }
            conductors::place(api, &ring, placed_for, &format!("{filter}{marker}"), &mut items)?;
            let last = items.last().map(|node| node.uuid.clone()).unwrap_or_default();
            marker = query([("marker", &*last)]);
            items.retain(|node| {
                let is_sought = sought
                    .as_mut()
                    .is_some_and(|names| names.remove(&*node.uuid) | names.remove(node.label()));
                // The agent has to hear that a node has left its share.
                let was_ours =
                    memory.find(&node.uuid).is_some_and(|old| scope::contains(scope, old));
                // The page's last node is always kept, since it is the marker for the next page.
                scope::adds_load(scope, node) || is_sought || was_ours || node.uuid == last
            });
            self.complete = !has_more;
            let has_more = has_more && sought.as_ref().is_none_or(|names| !names.is_empty());
            Ok(Page { items: items.into_iter().map(|node| self.keep(node)).collect(), has_more })
        };
        let mut nodes = api.list(&path, |node: &Arc<Node>| &node.uuid, page)?;
        self.reading.nodes.append(&mut nodes);
        Ok(())
    }

    fn latest(&mut self, count: usize) -> Result<(), Fault> {
        let path = format!(
            "/v1/nodes?fields={}{}&sort_key=provision_updated_at&sort_dir=desc&limit={count}",
            self.fields,
            self.filter(true)
        );
        let page = self.page(&self.api.send(Method::GET, &path, None)?)?;
        // A server that caps its pages may have cut off other clients' work.
        if page.has_more
            && page.items.len() < count
            && page.items.last().is_some_and(Node::takes_worker)
        {
            // No node has this name, so the listing goes on to its end.
            return self.all(Some([String::new()].into()));
        }
        self.complete = !page.has_more;
        self.reading.nodes = page.items.into_iter().map(|node| self.keep(node)).collect();
        Ok(())
    }

    fn one(&mut self, name: String) -> Result<(), Fault> {
        // Any other name could be taken for another path of the API.
        if !is_possible_name(&name) {
            self.reading.missing.insert(name);
            return Ok(());
        }
        let conductor = if self.has(Feature::Conductors) { ",conductor" } else { "" };
        let path = format!("/v1/nodes/{}?fields={}{conductor}", escape(&name), self.fields);
        match self.api.find(&path).map(|found| found.map(item::read)) {
            Ok(Some(Err(odd))) => self.reading.unreadable.push((name, odd.fault("node"))),
            Ok(Some(Ok(node))) => {
                let node = self.keep(Node { is_placed: true, ..node });
                if *node.uuid != name && node.label() != name {
                    self.reading.aliases.insert(name, Arc::clone(&node.uuid));
                }
                self.reading.nodes.push(node);
            }
            Ok(None) => drop(self.reading.missing.insert(name)),
            // Ironic works, so the other nodes can still be read.
            Err(fault) if matches!(fault.status(), Some(400 | 403..=405 | 500)) => {
                self.reading.unreadable.push((name, fault));
            }
            Err(fault) => return Err(fault),
        }
        Ok(())
    }

    fn lacking(&self, wanted: &Wanted) -> BTreeSet<String> {
        let mut lacking = wanted.nodes.clone();
        for node in self.reading.nodes.iter().filter(|node| !node.is_unreadable()) {
            for name in [&*node.uuid, node.label()] {
                if node.is_placed || !wanted.unplaced.contains(name) {
                    lacking.remove(name);
                }
            }
        }
        lacking
    }

    /// The node as the agent keeps it: without secrets, and in as little new memory as can be.
    fn keep(&mut self, mut node: Node) -> Arc<Node> {
        node.is_redacted = node.reservation.take_if(|text| is_redacted(text)).is_some()
            | node.last_error.take_if(|text| is_redacted(text)).is_some();
        node.last_error = node.last_error.map(|text| super::details::readable(&text).into());
        if let Some(text) = &mut node.maintenance_reason {
            *text = super::details::readable(text);
        }
        if is_held_at_rest(&node) {
            // Until a sweep has read the time, a lock or a claim dates from when it was first seen.
            let earlier = self.memory.find(&node.uuid).filter(|old| {
                old.reservation == node.reservation && old.instance_uuid == node.instance_uuid
            });
            node.updated_at = earlier.and_then(|old| old.updated_at).or(self.reading.date);
        } else {
            node.updated_at = None;
        }
        if let Some(old) = self.memory.find(&node.uuid).filter(|old| node.can_inherit_traces(old)) {
            node.traces.clone_from(&old.traces);
        }
        if let Some(same) = self.memory.find(&node.uuid).filter(|old| ***old == node) {
            return Arc::clone(same);
        }
        let Node {
            driver,
            power_state,
            resource_class,
            conductor_group,
            shard,
            owner,
            lessee,
            health,
            ..
        } = &mut node;
        let words =
            [driver, power_state, resource_class, conductor_group, shard, owner, lessee, health];
        for word in words.into_iter().flatten() {
            match self.words.get(word) {
                Some(shared) => word.clone_from(shared),
                None => drop(self.words.insert(Arc::clone(word))),
            }
        }
        Arc::new(node)
    }
}

/// What takes the place of a node whose record cannot be read, so that it is listed and reported.
fn stand_in(odd: Odd) -> Result<Node, Fault> {
    Ok(Node {
        uuid: odd.text("uuid").ok_or_else(|| odd.fault("node"))?.into(),
        name: odd.text("name").map(Into::into),
        provision_state: State::Unknown(UNREADABLE.into()),
        last_error: Some(format!("its record in Ironic {}", odd.problem).into()),
        driver: odd.text("driver").map(Into::into),
        conductor_group: odd.text("conductor_group").map(Into::into),
        shard: odd.text("shard").map(Into::into),
        ..Node::default()
    })
}

/// From some release on, a listing has child nodes only if it asks for them.
pub fn children(version: u32) -> &'static str {
    if Release::from(version).has(Feature::ChildNodes) { "&include_children=true" } else { "" }
}

/// Whether a node that runs no operation is locked, or is available and claimed.
fn is_held_at_rest(node: &Node) -> bool {
    let state = &node.provision_state;
    node.reservation.is_some() && !state.is_busy()
        || node.instance_uuid.is_some() && *state == State::Available
}

/// Ironic puts such a text in the place of a field that the login may not see, be it set or not.
fn is_redacted(text: &str) -> bool {
    text.starts_with("** Redacted") || text.starts_with("** Value Redacted")
}

impl Memory {
    fn find(&self, uuid: &str) -> Option<&Arc<Node>> {
        self.nodes.get(self.nodes.binary_search_by(|node| (*node.uuid).cmp(uuid)).ok()?)
    }
}
