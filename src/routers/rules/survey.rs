//! One complete reading of everything that a credential's routers need.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::marker::PhantomData;
use std::time::Duration;

use super::facts::{FixedIp, FloatingIp, Named, Port, Server, Subnet};
use super::packed::{Packer, Unpacker};
use crate::time::Time;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub servers: Table<Server>,
    pub ports: Table<Port>,
    /// The ids of the projects that the configuration names.
    pub projects: BTreeMap<String, String>,
    pub routers: Table<Named>,
    pub networks: Table<Named>,
    /// By id.
    pub subnets: BTreeMap<String, Subnet>,
    /// By the id of their Neutron router, if they have one.
    pub floating_ips: BTreeMap<Option<String>, Vec<FloatingIp>>,
}

impl Survey {
    pub fn add_subnets(&mut self, subnets: Vec<Subnet>) {
        self.subnets.extend(subnets.into_iter().map(|subnet| (subnet.id.clone(), subnet)));
    }

    pub fn add_floating_ips(&mut self, ips: Vec<FloatingIp>) {
        for ip in ips {
            self.floating_ips.entry(ip.router_id.clone()).or_default().push(ip);
        }
    }
}

/// A way to find rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    NameOrId(&'a str),
    Device(&'a str),
    Network(&'a str),
    /// The ports of the floating IPs on this network.
    Floating(&'a str),
    Tag(&'a str),
    MadeFor(&'a str),
}

pub trait Row {
    fn keys(&self) -> Vec<Key<'_>>;
    fn pack(&self, to: &mut Packer);
    fn unpack(from: &mut Unpacker<'_>) -> Self;
}

/// Rows that take a fifth of the room that they would unpacked, and can be found by their keys.
#[derive(Clone, Debug, Default)]
pub struct Table<T> {
    rows: Packer,
    /// A part of each key's hash, with the place of its row. Sorted.
    index: Vec<(u32, u32)>,
    kind: PhantomData<T>,
}

/// A hash for telling things apart within one run.
pub fn digest(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn short(key: Key<'_>) -> u32 {
    u32::try_from(digest(&key) >> 32).unwrap_or_default()
}

/// A list that grew by doubling would leave its old copies in the heap. Past 32 MiB, glibc maps it
/// apart instead: only the pages in use count, and they go back to the system with the survey.
fn make_room<T>(list: &mut Vec<T>) {
    if size_of_val(list.as_slice()) > 64 << 10 && list.capacity() * size_of::<T>() < 32 << 20 {
        let _ = list.try_reserve((32 << 20) / size_of::<T>());
    }
}

impl<T: Row> Table<T> {
    /// Takes in the rows that `fill` offers.
    pub fn load<R>(&mut self, fill: impl FnOnce(&mut dyn FnMut(T)) -> R) -> R {
        let filled = fill(&mut |row| {
            make_room(&mut self.rows.0);
            make_room(&mut self.index);
            let place = self.rows.0.len().try_into().unwrap_or(u32::MAX);
            self.index.extend(row.keys().into_iter().map(|key| (short(key), place)));
            row.pack(&mut self.rows);
        });
        self.index.sort_unstable();
        self.index.dedup();
        filled
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// In the order of the listing.
    pub fn find<'k>(&'k self, key: Key<'k>) -> impl Iterator<Item = T> {
        let hash = short(key);
        let found = self.index[self.index.partition_point(|it| it.0 < hash)..].iter();
        let rows = found
            .take_while(move |it| it.0 == hash)
            .filter_map(|it| self.rows.0.get(it.1 as usize..));
        rows.map(|bytes| T::unpack(&mut Unpacker(bytes)))
            .filter(move |row| row.keys().contains(&key))
    }
}

impl<T: Row + Default> FromIterator<T> for Table<T> {
    fn from_iter<I: IntoIterator<Item = T>>(rows: I) -> Self {
        let mut table = Self::default();
        table.load(|take| rows.into_iter().for_each(take));
        table
    }
}

fn pack_time(time: Option<Time>, to: &mut Packer) {
    let micros = time.map_or(0, |time| (time - Time::default()).as_micros() + 1);
    to.number(micros.try_into().unwrap_or(u64::MAX));
}

fn unpack_time(from: &mut Unpacker<'_>) -> Option<Time> {
    from.number().checked_sub(1).map(|micros| Time::default() + Duration::from_micros(micros))
}

impl Row for Named {
    fn keys(&self) -> Vec<Key<'_>> {
        vec![Key::NameOrId(&self.id), Key::NameOrId(&self.name)]
    }

    fn pack(&self, to: &mut Packer) {
        to.word(&self.id)
            .word(&self.name)
            .number(self.mtu.unwrap_or(0).into())
            .number(self.external.into());
    }

    fn unpack(from: &mut Unpacker<'_>) -> Self {
        let (id, name, mtu) = (from.word(), from.word(), from.number().try_into().ok());
        Self { id, name, mtu: mtu.filter(|mtu| *mtu > 0), external: from.number() > 0 }
    }
}

impl Row for Server {
    fn keys(&self) -> Vec<Key<'_>> {
        let tags = self.tags.iter().map(|tag| Key::Tag(tag));
        tags.chain([Key::NameOrId(&self.id), Key::NameOrId(&self.name)]).collect()
    }

    fn pack(&self, to: &mut Packer) {
        let Self { id, name, status, project, task, locked, host_status, tags, created, updated } =
            self;
        to.word(id).word(name).word(status).word(project);
        to.words(task).number((*locked).into()).words(host_status).words(tags);
        [created, updated].into_iter().for_each(|time| pack_time(*time, to));
    }

    fn unpack(from: &mut Unpacker<'_>) -> Self {
        let [id, name, status, project] = [(); 4].map(|()| from.word());
        let (task, locked) = (from.words().pop(), from.number() > 0);
        let (host_status, tags) = (from.words().pop(), from.words());
        let [created, updated] = [(); 2].map(|()| unpack_time(from));
        Self { id, name, status, project, task, locked, host_status, tags, created, updated }
    }
}

impl Row for Port {
    fn keys(&self) -> Vec<Key<'_>> {
        let own = [
            Key::NameOrId(&self.id),
            Key::NameOrId(&self.name),
            Key::Device(&self.device_id),
            match self.device_owner.as_str() {
                "network:floatingip" => Key::Floating(&self.network_id),
                _ => Key::Network(&self.network_id),
            },
        ];
        let tags = self.tags.iter().map(|tag| Key::Tag(tag));
        own.into_iter().chain(tags).chain(self.made_for().map(Key::MadeFor)).collect()
    }

    fn pack(&self, to: &mut Packer) {
        to.word(&self.id)
            .word(&self.name)
            .word(&self.mac)
            .word(&self.network_id)
            .word(&self.project);
        to.word(&self.device_id).word(&self.device_owner).word(&self.status);
        to.number(self.revision_number).number(self.fixed_ips.len() as u64);
        for FixedIp { subnet_id, ip_address } in &self.fixed_ips {
            to.word(subnet_id).word(ip_address);
        }
        to.words(&self.tags).words(&self.description).words(&self.vif_type);
        pack_time(self.created_at, to);
    }

    fn unpack(from: &mut Unpacker<'_>) -> Self {
        Self {
            id: from.word(),
            name: from.word(),
            mac: from.word(),
            network_id: from.word(),
            project: from.word(),
            device_id: from.word(),
            device_owner: from.word(),
            status: from.word(),
            revision_number: from.number(),
            fixed_ips: (0..from.number())
                .map(|_| FixedIp { subnet_id: from.word(), ip_address: from.word() })
                .collect(),
            tags: from.words(),
            description: from.words().pop(),
            vif_type: from.words().pop(),
            created_at: unpack_time(from),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routers::rules::tests::{port, server};

    #[test]
    fn a_row_is_found_whole_by_each_of_its_keys() {
        let text = |word: &str| Some(word.to_owned());
        let (tags, made) = (vec!["a".to_owned(), "b".into()], text("made by pointsman for edge"));
        let full =
            Port { tags: tags.clone(), description: made, vif_type: text(""), ..port("wan", "vm") };
        let ports: Table<Port> = [port("lan", "other"), full.clone()].into_iter().collect();
        for key in [Key::NameOrId("wan"), Key::Device("vm"), Key::Tag("b"), Key::MadeFor("edge")] {
            assert_eq!(ports.find(key).collect::<Vec<_>>(), std::slice::from_ref(&full));
        }
        assert_eq!(
            (ports.find(Key::Tag("wan")).count(), ports.find(Key::Network("")).count()),
            (0, 2)
        );

        let full =
            Server { task: text("busy"), locked: true, host_status: text("UP"), tags, ..server() };
        let servers: Table<Server> = [full.clone()].into_iter().collect();
        assert_eq!(servers.find(Key::NameOrId("edge")).collect::<Vec<_>>(), [full]);
    }
}
