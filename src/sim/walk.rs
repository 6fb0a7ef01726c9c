//! Walks a machine over all its inputs, to show that it cannot loop.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// More changes than any budget in a walk allows.
const ENDLESS: u32 = 200;

/// What one step of a machine does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step {
    /// It may have changed something in the cloud, and how.
    pub change: Option<&'static str>,
    /// A stored counter has been charged.
    pub charges: bool,
    /// A cooldown, or the time that proves lasting health, has passed.
    pub rests: bool,
}

/// Every state that can be reached, with the steps that lead to it.
pub struct Graph(Vec<Vec<(usize, Step)>>);

impl Graph {
    /// `key` names all that a state's future depends on, and `next` gives each step out of it.
    pub fn explore<S, K: Hash + Eq>(
        start: S,
        key: impl Fn(&S) -> K,
        next: impl Fn(&S, &mut dyn FnMut(S, Step)),
    ) -> Self {
        let mut numbers = HashMap::from([(key(&start), 0)]);
        let (mut open, mut into) = (VecDeque::from([(0, start)]), vec![Vec::new()]);
        while let Some((from, state)) = open.pop_front() {
            next(&state, &mut |state, step| {
                let to = *numbers.entry(key(&state)).or_insert_with(|| {
                    open.push_back((into.len(), state));
                    into.push(Vec::new());
                    into.len() - 1
                });
                let mut known =
                    into[to].iter().rev().take_while(|it: &&(usize, Step)| it.0 == from);
                if !known.any(|it| it.1 == step) {
                    into[to].push((from, step));
                }
            });
        }
        Self(into)
    }

    pub fn states(&self) -> usize {
        self.0.len()
    }

    /// The most changes of a kind that `counts` on any path whose steps are all `allowed`. Panics if
    /// there is no most, since some cycle of such steps changes something.
    pub fn most(&self, counts: impl Fn(&str) -> bool, allowed: impl Fn(&Step) -> bool) -> u32 {
        let mut most = vec![(0, 0, None); self.states()];
        let mut open: VecDeque<usize> = (0..self.states()).rev().collect();
        let mut is_open = vec![true; self.states()];
        while let Some(to) = open.pop_front() {
            is_open[to] = false;
            for (from, step) in self.0[to].iter().filter(|(_, step)| allowed(step)) {
                let through = most[to].0 + u32::from(step.change.is_some_and(&counts));
                if through > most[*from].0 {
                    most[*from] = (through, to, step.change);
                    let path = std::iter::successors(Some(most[*from]), |it| Some(most[it.1]));
                    let path = path.take(40).filter_map(|it| it.2);
                    assert!(through < ENDLESS, "no endless loop: {:?}", path.collect::<Vec<_>>());
                    if !std::mem::replace(&mut is_open[*from], true) {
                        open.push_back(*from);
                    }
                }
            }
        }
        most.iter().map(|it| it.0).max().unwrap_or(0)
    }
}

#[test]
#[should_panic = "no endless loop"]
fn a_counter_that_a_half_success_clears_is_found_to_loop() {
    let graph = Graph::explore(0, u8::clone, |spent, to| {
        let call = Step { change: Some("attach"), charges: true, rests: false };
        [spent + 1, 0].into_iter().filter(|_| *spent < 3).for_each(|spent| to(spent, call));
    });
    graph.most(|_| true, |step| !step.rests);
}
