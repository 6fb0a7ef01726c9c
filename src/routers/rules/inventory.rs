//! One complete reading of everything that a credential's routers need.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::facts::{FloatingIp, Named, Port, Server, Subnet};
use super::packing::{digest, pack, unpack};

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// A digest of the cloud and the project of the login that has read it.
    pub place: u64,
    pub servers: Table<Server>,
    pub ports: Table<Port>,
    /// The ids of the projects that the configuration names.
    pub projects: BTreeMap<String, String>,
    pub routers: Table<Named>,
    pub networks: Table<Named>,
    /// What is wrong with the servers and ports that could not be read, by their ids, names,
    /// devices and tags.
    pub odd: BTreeMap<String, String>,
    /// By id.
    pub subnets: BTreeMap<String, Subnet>,
    /// By the id of their Neutron router, if they have one.
    pub floating_ips: BTreeMap<Option<String>, Vec<FloatingIp>>,
}

impl Inventory {
    pub fn server(&self, name_or_id: &str) -> Option<Server> {
        self.servers.find(Key::NameOrId(name_or_id)).next()
    }

    /// Whether `server` is missing from Nova's listing although some port has it as `device_id`.
    pub fn misses(&self, server: &str) -> bool {
        self.server(server).is_none() && self.ports.find(Key::Device(server)).next().is_some()
    }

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

pub trait Row: Serialize + DeserializeOwned {
    fn keys(&self) -> Vec<Key<'_>>;
}

/// Rows that are packed to save memory, and can be found by their keys.
#[derive(Clone, Debug, Default)]
pub struct Table<T> {
    rows: Vec<u8>,
    /// 32 bits of each key's hash, with the offset of its row in `rows`. Sorted.
    index: Vec<(u32, u32)>,
    kind: PhantomData<T>,
}

fn short(key: Key<'_>) -> u32 {
    u32::try_from(digest(&key) >> 32).unwrap_or_default()
}

/// Reserves 32 MiB once a list passes 64 KiB. Growing by doubling would leave the old copies in the
/// heap. glibc serves a block this large with `mmap`, so only the pages in use are resident, and
/// freeing it returns them to the system.
fn make_room<T>(list: &mut Vec<T>) {
    if size_of_val(list.as_slice()) > 64 << 10 && list.capacity() * size_of::<T>() < 32 << 20 {
        list.reserve((32 << 20) / size_of::<T>());
    }
}

impl<T: Row> Table<T> {
    /// Takes in the rows that `fill` offers.
    pub fn load<R>(&mut self, fill: impl FnOnce(&mut dyn FnMut(T)) -> R) -> R {
        let filled = fill(&mut |row| {
            make_room(&mut self.rows);
            make_room(&mut self.index);
            let place = self.rows.len().try_into().unwrap_or(u32::MAX);
            self.index.extend(row.keys().into_iter().map(|key| (short(key), place)));
            self.rows.extend_from_slice(&pack(&row));
        });
        self.index.sort_unstable();
        self.index.dedup();
        filled
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// The rows that an operator's name or id stands for. The cloud writes a UUID in lower case with
    /// hyphens, and an operator may not.
    pub fn named(&self, name: &str) -> impl Iterator<Item = T> + use<T> {
        let mut rows: Vec<T> = self.find(Key::NameOrId(name)).collect();
        if rows.is_empty()
            && let Ok(id) = uuid::Uuid::try_parse(name)
        {
            rows.extend(self.find(Key::NameOrId(&id.to_string())));
        }
        rows.into_iter()
    }

    /// In the order of the listing.
    pub fn find<'k>(&'k self, key: Key<'k>) -> impl Iterator<Item = T> {
        let hash = short(key);
        let first = self.index.partition_point(|(other, _)| *other < hash);
        self.index[first..]
            .iter()
            .take_while(move |(other, _)| *other == hash)
            .map(|(_, place)| unpack::<T>(&self.rows[*place as usize..]))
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

impl Row for Named {
    fn keys(&self) -> Vec<Key<'_>> {
        vec![Key::NameOrId(&self.id), Key::NameOrId(&self.name)]
    }
}

impl Row for Server {
    fn keys(&self) -> Vec<Key<'_>> {
        let tags = self.tags.iter().map(|tag| Key::Tag(tag));
        tags.chain([Key::NameOrId(&self.id), Key::NameOrId(&self.name)]).collect()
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

    #[test]
    fn a_list_grows_once_to_32_mib_when_it_passes_64_kib() {
        let room_after = |rows: usize| {
            let mut list = vec![0_u64; rows];
            make_room(&mut list);
            (list.capacity() - rows) * size_of::<u64>()
        };
        assert_eq!([1, 8192, 8193, 4 << 20].map(room_after), [0, 0, 32 << 20, 0]);
    }

    #[test]
    fn different_keys_have_different_places_in_the_index() {
        assert_ne!(short(Key::Tag("a")), short(Key::Tag("b")));
    }
}
