//! A rollout's open rows, and which of them its limits let start.
//!
//! Waiting rows have a fixed order, and are kept in one line for each combination of groups. So a turn
//! costs in proportion to the nodes that are down, and not to those that wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::hold::Hold;
use crate::model::rollout::{Groups, Limits, Options};
use crate::text::some_of;
use crate::time::Time;

/// The phase of an open row. A row that has ended is removed, and becomes a result of its batch.
/// While a row is `Started`, its machine's [`super::downtime::Downtime`] says how far it has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Waiting,
    Started,
    /// It stays open for `batch resume`.
    Failed,
}

/// A row's turn. Rows that `batch resume` has taken up again go before all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Repeat(usize),
    First(usize),
}

/// The index of a `--per` field, and one of its values.
type Group<'a> = (usize, &'a str);

#[derive(Clone)]
pub struct Table {
    limits: Limits,
    max_failures: Option<u32>,
    /// Each combination of the fields' values.
    combinations: Vec<Vec<Option<String>>>,
    /// The combination of each row, and of each other node that shares a value with one.
    combination_of: BTreeMap<Arc<str>, usize>,
    rows: BTreeMap<Arc<str>, (Place, Phase)>,
    /// The waiting rows of each combination, and the first of each such line.
    lines: BTreeMap<Option<usize>, BTreeMap<Place, Arc<str>>>,
    heads: BTreeSet<(Place, Option<usize>)>,
    started: BTreeSet<Arc<str>>,
    failed: BTreeSet<Arc<str>>,
    deferrals: BTreeMap<Arc<str>, Deferral>,
    /// The time of the last turn, and what the windows allowed then.
    now: Time,
    opening: Opening,
}

/// A row whose `before` hook has said "not now".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deferral {
    pub since: Time,
    /// When it is asked again.
    pub until: Time,
}

/// When the windows next let a node start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opening {
    #[default]
    Now,
    At(Time),
    /// No window is long enough for a node.
    Never,
}

/// What the table needs to know of its batch and of the fleet.
#[derive(Clone, Default)]
pub struct Situation<'a> {
    pub succeeded: usize,
    /// Every node of the fleet that is down, with whether it is still booting for a row of this
    /// rollout that has ended.
    pub down: BTreeMap<&'a str, bool>,
}

/// The nodes that count against each limit, as further nodes start.
pub struct Tally<'a> {
    table: &'a Table,
    situation: &'a Situation<'a>,
    under_way: usize,
    own_down: usize,
    down_in: BTreeMap<Group<'a>, Vec<&'a str>>,
    started_in: BTreeMap<Group<'a>, usize>,
    /// The value of `--by` whose turn it is.
    current: Option<&'a str>,
}

/// Puts `nodes` in the order in which they start. The group with the most rounds left decides when
/// the rollout ends, so it goes first.
pub fn order<'n>(options: &Options, groups: &Groups, nodes: &[&'n str]) -> Vec<&'n str> {
    let value = |uuid: &str, field: usize| groups.get(uuid)?.get(field)?.as_deref();
    let mut left: BTreeMap<_, usize> = BTreeMap::new();
    let mut ranked = Vec::new();
    for (index, uuid) in nodes.iter().enumerate().rev() {
        let mut rounds_left = 0;
        for (field, (_, most)) in options.per.iter().enumerate() {
            let count = left.entry((field, value(uuid, field))).or_default();
            *count += 1;
            rounds_left = rounds_left.max(1024 * *count / most);
        }
        let by = value(uuid, options.per.len()).filter(|_| options.by.is_some());
        ranked.push((by.map(in_natural_order), Reverse(rounds_left), index));
    }
    ranked.sort_unstable();
    ranked.into_iter().map(|(.., index)| nodes[index]).collect()
}

/// Puts `r2` before `r10`.
fn in_natural_order(value: &str) -> (&str, usize, &str) {
    let stem = value.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem, value.len(), value)
}

impl Table {
    pub fn new(limits: Limits, max_failures: Option<u32>, groups: Groups) -> Self {
        let (mut indexes, mut combinations) = (BTreeMap::new(), Vec::new());
        let mut combination_of = BTreeMap::new();
        for (uuid, values) in groups {
            let index = indexes.entry(values).or_insert_with_key(|values| {
                combinations.push(values.clone());
                combinations.len() - 1
            });
            combination_of.insert(uuid.into(), *index);
        }
        let (rows, lines, heads, started, failed) = Default::default();
        Self {
            limits,
            max_failures,
            combinations,
            combination_of,
            rows,
            lines,
            heads,
            started,
            failed,
            deferrals: BTreeMap::new(),
            now: Time::default(),
            opening: Opening::Now,
        }
    }

    pub fn begin_turn(&mut self, now: Time, opening: Opening) {
        (self.now, self.opening) = (now, opening);
    }

    pub fn opening(&self) -> Opening {
        self.opening
    }

    pub fn defer(&mut self, uuid: &str, deferral: Deferral) {
        self.deferrals.insert(uuid.into(), deferral);
    }

    /// The rows that have said "not now", and that have not been drained since.
    pub fn deferrals(&self) -> impl Iterator<Item = (&str, Deferral)> {
        self.deferrals.iter().map(|(uuid, deferral)| (&**uuid, *deferral))
    }

    pub fn end_deferral(&mut self, uuid: &str) {
        self.deferrals.remove(uuid);
    }

    pub fn deferral(&self, uuid: &str) -> Option<Deferral> {
        self.deferrals.get(uuid).copied()
    }

    /// Whether it is too early to ask the row's hook again.
    pub fn is_deferred(&self, uuid: &str) -> bool {
        self.deferral(uuid).is_some_and(|deferral| self.now < deferral.until)
    }

    /// The turn of a row that lets the others go first. With `--by`, it has to stay with its group.
    pub fn place_behind(&self, place: Place) -> Place {
        let turns = self.rows.values().map(|(Place::First(turn) | Place::Repeat(turn), _)| *turn);
        if self.limits.options.by.is_some() {
            place
        } else {
            Place::First(turns.max().unwrap_or(0) + 1)
        }
    }

    pub fn row(&self, uuid: &str) -> Option<(Place, Phase)> {
        self.rows.get(uuid).copied()
    }

    /// Adds a row, moves it, or with `None` removes it.
    pub fn set(&mut self, uuid: &str, row: Option<(Place, Phase)>) {
        let (uuid, combination) = match self.combination_of.get_key_value(uuid) {
            Some((shared, index)) => (Arc::clone(shared), Some(*index)),
            None => (uuid.into(), None),
        };
        let line = self.lines.entry(combination).or_default();
        if let Some(head) = line.keys().next() {
            self.heads.remove(&(*head, combination));
        }
        if let Some((place, Phase::Waiting)) = self.rows.remove(&uuid) {
            line.remove(&place);
        }
        self.started.remove(&uuid);
        self.failed.remove(&uuid);
        if row.is_none_or(|(_, phase)| phase == Phase::Failed) {
            self.deferrals.remove(&uuid);
        }

        if let Some((place, phase)) = row {
            self.rows.insert(Arc::clone(&uuid), (place, phase));
            match phase {
                Phase::Waiting => drop(line.insert(place, uuid)),
                Phase::Started => drop(self.started.insert(uuid)),
                Phase::Failed => drop(self.failed.insert(uuid)),
            }
        }
        self.heads.extend(line.keys().next().map(|head| (*head, combination)));
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn count_waiting(&self) -> usize {
        self.rows.len() - self.started.len() - self.failed.len()
    }

    /// Line by line, in no further order.
    pub fn waiting(&self) -> impl Iterator<Item = &str> {
        self.lines.values().flat_map(BTreeMap::values).map(|uuid| &**uuid)
    }

    /// The first waiting row of each line, in their order.
    pub fn heads(&self) -> impl Iterator<Item = &str> {
        self.heads.iter().map(|(place, line)| &*self.lines[line][place])
    }

    pub fn started(&self) -> impl ExactSizeIterator<Item = &str> {
        self.started.iter().map(|uuid| &**uuid)
    }

    pub fn failed(&self) -> impl ExactSizeIterator<Item = &str> {
        self.failed.iter().map(|uuid| &**uuid)
    }

    /// Why `failures` pause the rollout, if they do. One failure is enough while the canary has not passed.
    pub fn pause_for(&self, failures: &[&str], succeeded: usize) -> Option<String> {
        let most = self.max_failures.filter(|_| succeeded >= self.limits.canary()).unwrap_or(1);
        let verb = if failures.len() == 1 { "has" } else { "have" };
        (failures.len() >= most as usize)
            .then(|| format!("{} {verb} failed", some_of(failures, failures.len(), 3)))
    }

    fn value(&self, uuid: &str, field: usize) -> Option<&str> {
        self.combinations[*self.combination_of.get(uuid)?].get(field)?.as_deref()
    }

    fn groups(&self, uuid: &str) -> impl Iterator<Item = Group<'_>> + use<'_> {
        let values = self.combination_of.get(uuid).map(|index| &self.combinations[*index]);
        let values = values.into_iter().flatten().take(self.limits.options.per.len());
        values.enumerate().filter_map(|(field, value)| Some((field, value.as_deref()?)))
    }

    /// The node's value of the field `--by`.
    fn turn(&self, uuid: &str) -> Option<&str> {
        self.limits.options.by.as_ref()?;
        self.value(uuid, self.limits.options.per.len())
    }

    pub fn tally<'a>(&'a self, situation: &'a Situation<'a>) -> Tally<'a> {
        let current = self.started().chain(self.heads()).next().and_then(|uuid| self.turn(uuid));
        let (down_in, started_in) = Default::default();
        let under_way = self.started.len();
        let mut tally =
            Tally { table: self, situation, under_way, own_down: 0, down_in, started_in, current };
        for (uuid, is_released) in &situation.down {
            tally.own_down += usize::from(*is_released || self.rows.contains_key(*uuid));
            for group in self.groups(uuid) {
                tally.down_in.entry(group).or_default().push(uuid);
            }
        }
        for group in self.started().flat_map(|uuid| self.groups(uuid)) {
            *tally.started_in.entry(group).or_default() += 1;
        }
        tally
    }

    /// The waiting rows that may start now, best first, and `room` of them at most. A row whose node
    /// is not free lets the next one pass.
    pub fn starts(
        &self,
        situation: &Situation<'_>,
        room: usize,
        is_free: impl Fn(&str) -> bool,
    ) -> Vec<Arc<str>> {
        let (mut tally, mut starts) = (self.tally(situation), Vec::new());
        // A node that is down already takes nothing out of service, so it goes first.
        let waiting = |uuid: &&str| match self.rows.get_key_value(*uuid) {
            Some((uuid, (place, Phase::Waiting))) => Some((*place, uuid)),
            _ => None,
        };
        let down: BTreeMap<Place, &Arc<str>> = situation.down.keys().filter_map(waiting).collect();
        for uuid in down.into_values() {
            if starts.len() < room && tally.hold(uuid).is_none() && is_free(uuid) {
                tally.start(uuid);
                starts.push(Arc::clone(uuid));
            }
        }
        let (mut heads, mut followers) = (self.heads.iter().copied().peekable(), BTreeSet::new());
        while starts.len() < room {
            let is_follower_first =
                followers.first().is_some_and(|first| heads.peek().is_none_or(|head| first < head));
            let next = if is_follower_first { followers.pop_first() } else { heads.next() };
            let Some((place, combination)) = next else { break };
            let line = &self.lines[&combination];
            let uuid = &line[&place];
            match tally.hold(uuid) {
                _ if situation.down.contains_key(&**uuid) => {}
                Some(Hold::GroupLimit) => continue,
                Some(Hold::EarlierGroup) if matches!(place, Place::Repeat(_)) => {}
                Some(_) => break,
                None if is_free(uuid) => {
                    tally.start(uuid);
                    starts.push(Arc::clone(uuid));
                }
                None => {}
            }
            followers.extend(line.range(place..).nth(1).map(|(next, _)| (*next, combination)));
        }
        starts
    }

    /// The round in which each waiting row would start, if each took as long and succeeded. A row
    /// that a node outside the rollout holds up has none.
    pub fn rounds(
        mut self,
        mut situation: Situation<'_>,
        width: usize,
    ) -> BTreeMap<Arc<str>, usize> {
        let mut rounds = BTreeMap::new();
        for round in 1.. {
            let starts = self.starts(&situation, width, |_| true);
            if starts.is_empty() {
                break;
            }
            situation.succeeded += starts.len();
            for uuid in starts {
                self.set(&uuid, None);
                situation.down.remove(&*uuid);
                rounds.insert(uuid, round);
            }
        }
        rounds
    }

    /// The fewest further rounds that the limits and the conductors' `cap` allow.
    pub fn rounds_left(&self, cap: usize) -> usize {
        let options = &self.limits.options;
        let width = options.parallel.unwrap_or(cap).min(cap).max(1);
        let lines =
            self.lines.values().filter_map(|line| Some((&**line.values().next()?, line.len())));
        let mut turns: BTreeMap<_, (usize, BTreeMap<Group<'_>, usize>)> = BTreeMap::new();
        for (uuid, count) in lines.chain(self.started().map(|uuid| (uuid, 1))) {
            let (total, sizes) = turns.entry(self.turn(uuid)).or_default();
            *total += count;
            for group in self.groups(uuid) {
                *sizes.entry(group).or_default() += count;
            }
        }
        let rounds = |(total, sizes): &(usize, BTreeMap<Group<'_>, usize>)| {
            let of_groups =
                sizes.iter().map(|((field, _), size)| size.div_ceil(options.per[*field].1));
            of_groups.fold(total.div_ceil(width), usize::max)
        };
        turns.values().map(rounds).sum()
    }
}

impl<'a> Tally<'a> {
    /// What keeps a waiting row from starting.
    pub fn hold(&self, uuid: &str) -> Option<Hold> {
        let Table { limits, max_failures, failed, .. } = self.table;
        let (succeeded, at_risk) = (self.situation.succeeded, failed.len() + self.under_way);
        // Starting a node that is already down does not add to the down count, so only the work
        // under way limits it.
        let is_down = self.situation.down.contains_key(uuid);
        let own = if is_down { self.under_way } else { self.own_down.max(self.under_way) };
        let is_full = |group: Group<'_>| {
            let down = self.down_in.get(&group).filter(|_| !is_down).map_or(0, Vec::len);
            down.max(self.started_in.get(&group).copied().unwrap_or(0))
                >= limits.options.per[group.0].1
        };
        if succeeded < limits.canary() && succeeded + at_risk >= limits.canary() {
            Some(Hold::Canary)
        } else if max_failures.is_some_and(|most| at_risk >= most as usize + succeeded) {
            Some(Hold::MaxFailures)
        } else if limits.options.parallel.is_some_and(|most| own >= most) {
            Some(Hold::Parallel)
        } else if self.table.turn(uuid) != self.current {
            Some(Hold::EarlierGroup)
        } else {
            self.table.groups(uuid).any(is_full).then_some(Hold::GroupLimit)
        }
    }

    fn start(&mut self, uuid: &'a str) {
        let is_new = !self.situation.down.contains_key(uuid);
        self.under_way += 1;
        self.own_down += usize::from(is_new);
        for group in self.table.groups(uuid) {
            *self.started_in.entry(group).or_default() += 1;
            self.down_in.entry(group).or_default().extend(is_new.then_some(uuid));
        }
    }

    /// A group of `uuid` that other nodes fill, in words, with those nodes.
    pub fn full_group(&self, uuid: &str) -> Option<(String, Vec<&'a str>)> {
        self.table.groups(uuid).find_map(|group| {
            let (field, most) = &self.table.limits.options.per[group.0];
            let others: Vec<&str> =
                self.down_in.get(&group)?.iter().copied().filter(|other| *other != uuid).collect();
            (others.len() >= *most).then(|| (format!("{field}={}", group.1), others))
        })
    }
}

#[cfg(test)]
mod tests;
