//! A batch's limits, and which of its nodes they let start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Node, State, Verb};
use crate::hold::Hold;
use crate::time::format_duration;

/// What an operator asks of a rollout. With none of it set, a batch is a rollout only by default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub canary: Option<usize>,
    pub soak: Option<Duration>,
    pub pause_after_canary: bool,
    pub parallel: Option<usize>,
    /// Fields of a node, each with the most nodes of one value that may be down.
    pub per: Vec<(String, usize)>,
    pub by: Option<String>,
    pub hooks: Option<String>,
    pub name: Option<String>,
}

impl Options {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// The fields whose values it needs: those of `per`, and then that of `by`.
    pub fn fields(&self) -> Vec<String> {
        self.per.iter().map(|(field, _)| field).chain(&self.by).cloned().collect()
    }

    /// With the limits of an `earlier` batch for all that is not set. That keeps its name.
    pub fn or(self, earlier: Self) -> Self {
        Self {
            canary: self.canary.or(earlier.canary),
            soak: self.soak.or(earlier.soak),
            pause_after_canary: self.pause_after_canary || earlier.pause_after_canary,
            parallel: self.parallel.or(earlier.parallel),
            per: if self.per.is_empty() { earlier.per } else { self.per },
            by: self.by.or(earlier.by),
            hooks: self.hooks.or(earlier.hooks),
            name: self.name,
        }
    }

    /// Fills in the defaults. `None` if the batch is no rollout.
    pub fn resolve(
        &self,
        verb: Verb,
        in_service: usize,
        max_failures: Option<u32>,
    ) -> Option<Self> {
        let is_careful = matches!(verb, Verb::Rebuild | Verb::Service) && in_service > 1;
        if !is_careful && !self.is_set() {
            return None;
        }
        let mut limits = self.clone();
        // `--max-failures` has a slow start of its own, in place of the canary.
        if self.soak.is_some() || self.pause_after_canary || is_careful && max_failures.is_none() {
            limits.canary.get_or_insert(1);
        }
        if is_careful {
            let widths =
                [in_service / 4, 1, limits.canary.unwrap_or(0), max_failures.unwrap_or(0) as usize];
            limits.parallel = self.parallel.or(widths.into_iter().max());
        }
        Some(limits)
    }

    /// The limits in words.
    pub fn describe(&self, max_failures: Option<u32>) -> String {
        let mut parts = Vec::new();
        if let Some(canary @ 1..) = self.canary {
            let soak = self.soak.map(|soak| format!(", soaked for {}", format_duration(soak)));
            let pause = if self.pause_after_canary { ", then a pause" } else { "" };
            parts.push(format!("{canary} first as a canary{}{pause}", soak.unwrap_or_default()));
        }
        parts.extend(self.parallel.map(|most| format!("at most {most} down at once")));
        parts.extend(
            self.per.iter().map(|(field, most)| format!("at most {most} down for each {field}")),
        );
        parts.extend(self.by.iter().map(|field| format!("one {field} after another")));
        parts.extend(self.hooks.iter().map(|name| format!("hooks {name}")));
        parts.push(match max_failures {
            Some(most @ 2..) => format!("a pause after {most} failures"),
            _ => "a pause at the first failure".into(),
        });
        parts.join("; ")
    }
}

/// The values of [`Options::fields`], by UUID, for a rollout's nodes and those that share a value with one.
pub type Groups = BTreeMap<String, Vec<Option<String>>>;

/// Whether a node that should be in service is not. A free node at rest serves nobody, and is not down.
pub fn is_down(node: &Node) -> bool {
    match node.provision_state {
        State::Enroll | State::Manageable | State::Available => false,
        State::Active => {
            node.maintenance
                || node.target_power_state.is_some()
                || node.power_state.as_deref() == Some("power off")
        }
        _ => true,
    }
}

/// A node of the batch that has not started.
#[derive(Clone, Copy)]
pub struct Waiting<'a> {
    pub job: u64,
    pub uuid: &'a str,
    /// It failed earlier, and `resume` has taken it up again.
    pub is_resumed: bool,
}

/// Where a batch stands.
#[derive(Clone)]
pub struct Progress<'a> {
    pub limits: &'a Options,
    pub max_failures: Option<u32>,
    pub groups: &'a Groups,
    pub succeeded: usize,
    /// Failures since the batch began, or was last resumed.
    pub failures: usize,
    /// The nodes from their `before` hook to their `after` hook.
    pub under_way: Vec<&'a str>,
    /// The nodes that have failed. They go on counting as down.
    pub failed: Vec<&'a str>,
    /// The nodes in `groups` that are down for any other reason.
    pub others_down: Vec<&'a str>,
}

impl<'a> Progress<'a> {
    fn is_in_canary(&self) -> bool {
        self.succeeded < self.limits.canary.unwrap_or(0)
    }

    /// What keeps any further node from starting. `down` counts the batch's own nodes that are down.
    fn hold(&self, under_way: usize, down: usize) -> Option<Hold> {
        let at_risk = self.failures + under_way;
        if self.is_in_canary() && self.succeeded + at_risk >= self.limits.canary.unwrap_or(0) {
            Some(Hold::Canary)
        } else if self.max_failures.is_some_and(|most| at_risk >= most as usize + self.succeeded) {
            Some(Hold::MaxFailures)
        } else {
            self.limits.parallel.is_some_and(|most| down >= most).then_some(Hold::Parallel)
        }
    }

    /// The same, before the waiting nodes are looked at. It leaves out the resumed ones, which are down already.
    pub fn blanket_hold(&self) -> Option<Hold> {
        self.hold(self.under_way.len(), self.under_way.len() + self.failed.len())
    }

    fn value(&self, uuid: &str, field: usize) -> Option<&'a str> {
        self.groups.get(uuid)?.get(field)?.as_deref()
    }

    /// The node's value of the field `by`.
    fn group(&self, uuid: &str) -> Option<&'a str> {
        self.limits.by.as_ref()?;
        self.value(uuid, self.limits.per.len())
    }

    /// Each waiting node, best first, with what holds it up if all those before it start that may.
    pub fn plan(&self, mut waiting: Vec<Waiting<'a>>) -> Vec<(Waiting<'a>, Option<Hold>)> {
        let per = &self.limits.per;
        let keys =
            |uuid: &'a str| (0..per.len()).map(move |field| (field, self.value(uuid, field)));
        let resumed: Vec<&str> =
            waiting.iter().filter(|node| node.is_resumed).map(|node| node.uuid).collect();
        let own_down = || self.under_way.iter().chain(&self.failed).chain(&resumed);
        let down: BTreeSet<&str> = own_down().chain(&self.others_down).copied().collect();
        let mut down_in = count(down.iter().flat_map(|uuid| keys(uuid)));
        let mut busy_in = count(self.under_way.iter().flat_map(|uuid| keys(uuid)));
        let left_in = count(waiting.iter().flat_map(|node| keys(node.uuid)));

        // The group with the most rounds left decides when the rollout ends, so it goes first.
        let rounds_left = |uuid| keys(uuid).map(|key| (1024 * left_in[&key]) / per[key.0].1).max();
        waiting.sort_by_cached_key(|node| {
            (
                !node.is_resumed,
                self.group(node.uuid).map(in_natural_order),
                !down.contains(node.uuid),
                Reverse(rounds_left(node.uuid)),
                node.job,
            )
        });
        let current = self.under_way.first().copied().or(waiting.first().map(|node| node.uuid));
        let current_group = current.and_then(|uuid| self.group(uuid));

        let (mut under_way, mut own) = (self.under_way.len(), own_down().count());
        let mut judge = |node: Waiting<'a>| {
            // A node that is down already adds nothing to those that are, but is still work under way.
            let (is_down, is_own) = (down.contains(node.uuid), node.is_resumed);
            let counts = if is_down { &busy_in } else { &down_in };
            let is_group_full = keys(node.uuid)
                .any(|key| counts.get(&key).is_some_and(|count| *count >= per[key.0].1));
            let hold = (self.hold(under_way, if is_own { under_way } else { own }))
                .or((self.group(node.uuid) != current_group).then_some(Hold::EarlierGroup))
                .or(is_group_full.then_some(Hold::GroupLimit));
            if hold.is_none() {
                under_way += 1;
                own += usize::from(!is_own);
                for key in keys(node.uuid) {
                    *busy_in.entry(key).or_default() += 1;
                    *down_in.entry(key).or_default() += usize::from(!is_down);
                }
            }
            (node, hold)
        };
        waiting.into_iter().map(&mut judge).collect()
    }

    /// A node that is down in one of the groups of `uuid`, with that group.
    pub fn neighbour_down(&self, uuid: &str) -> Option<(&'a str, String)> {
        let mut down = self.others_down.iter().chain(&self.failed).chain(&self.under_way);
        down.find_map(|other| {
            let is_shared = |field: &usize| {
                *other != uuid && self.value(other, *field) == self.value(uuid, *field)
            };
            let field = (0..self.limits.per.len()).find(is_shared)?;
            Some((*other, format!("{}={}", self.limits.per[field].0, self.value(uuid, field)?)))
        })
    }

    /// The jobs in the rounds in which they would start, if each took as long and succeeded. It ends
    /// after `most` rounds, or when nothing more can start.
    pub fn rounds(mut self, mut waiting: Vec<Waiting<'a>>, most: usize) -> Vec<Vec<u64>> {
        let mut rounds = Vec::new();
        while rounds.len() < most {
            let (round, rest): (Vec<_>, Vec<_>) =
                self.plan(waiting).into_iter().partition(|(_, hold)| hold.is_none());
            if round.is_empty() {
                break;
            }
            self.succeeded += round.len();
            self.others_down.retain(|uuid| round.iter().all(|(node, _)| node.uuid != *uuid));
            rounds.push(round.iter().map(|(node, _)| node.job).collect());
            waiting = rest.into_iter().map(|(node, _)| node).collect();
        }
        rounds
    }

    /// The fewest further rounds that the limits and the conductor's `cap` allow.
    pub fn rounds_left(&self, waiting: &[Waiting<'a>], cap: usize) -> usize {
        let width = self.limits.parallel.unwrap_or(cap).min(cap).max(1);
        let mut by_group: BTreeMap<_, Vec<&str>> = BTreeMap::new();
        for uuid in waiting.iter().map(|node| node.uuid).chain(self.under_way.iter().copied()) {
            by_group.entry(self.group(uuid)).or_default().push(uuid);
        }
        let rounds = |nodes: &Vec<&str>| {
            let per_field = self.limits.per.iter().enumerate().flat_map(|(field, (_, most))| {
                count(nodes.iter().map(|uuid| self.value(uuid, field)))
                    .into_values()
                    .map(|size| size.div_ceil(*most))
            });
            per_field.chain([nodes.len().div_ceil(width)]).max().unwrap_or(0)
        };
        by_group.values().map(rounds).sum()
    }
}

fn count<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    counts
}

/// Puts `r2` before `r10`.
fn in_natural_order(value: &str) -> (&str, usize, &str) {
    let stem = value.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem, value.len(), value)
}

#[cfg(test)]
mod tests;
