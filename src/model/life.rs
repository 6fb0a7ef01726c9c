//! A machine's life: what the agent has seen happen to it, whichever client acted. What it runs, how
//! clean it is and how often it fails all follow from these events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cleaning::{Cleaning, Watched, Witness};
use super::{Node, State};
use crate::limits;
use crate::time::Time;

const FAILURE_MEMORY: Duration = Duration::from_hours(30 * 24);
const FAILURES_OF_AN_OFFENDER: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Life {
    pub name: String,
    /// Oldest first.
    pub events: VecDeque<Entry>,
    /// The node's provision state and `provision_updated_at` when it was last seen at rest.
    state: State,
    moved_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub at: Time,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// `image` is `None` until it has been read. `batch` is `None` if another client deployed.
    Deployed {
        image: Option<String>,
        batch: Option<u64>,
        project: Option<Arc<str>>,
    },
    Adopted {
        project: Option<Arc<str>>,
    },
    Released {
        project: Option<Arc<str>>,
        is_cleaning_off: bool,
    },
    /// `cleaning` is what holds for the machine afterwards.
    Cleaned {
        succeeded: bool,
        cleaning: Cleaning,
        watched: Box<Watched>,
    },
    Failed {
        state: State,
        cause: String,
        step: Option<String>,
        is_machines: bool,
    },
    /// A person has said that they know of its failures.
    Acknowledged {
        user: String,
    },
    Renamed {
        from: String,
    },
    /// The node has moved while the agent was not watching.
    NotWatched {
        since: Option<Time>,
        from: State,
        to: State,
    },
}

/// How the image of a machine is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageEvidence {
    /// The agent saw that deploy succeed.
    Seen,
    /// Ironic's record names it, and anyone may have edited that.
    Record,
    Unknown,
}

/// What is known of how a node came to where it is now.
#[derive(Clone, Default)]
pub struct Passage {
    /// The readings before and after were close together.
    pub is_unbroken: bool,
    /// The operation that it was seen in, or that the agent has sent.
    pub through: Option<State>,
    pub batch: Option<u64>,
    pub image: Option<String>,
    /// The project that had it before.
    pub project: Option<Arc<str>>,
    pub is_cleaning_off: bool,
    /// The cleaning that has just ended, and the level of cleaning that the machine had before it.
    pub cleaning: Option<(Cleaning, Watched)>,
}

impl Life {
    pub fn begin(node: &Node) -> Self {
        let (state, moved_at) = (node.provision_state.clone(), node.provision_updated_at);
        Self { name: node.label().into(), events: VecDeque::new(), state, moved_at }
    }

    pub fn add(&mut self, at: Time, event: Event) {
        if self.events.len() == limits::LIFE_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Entry { at, event });
    }

    pub fn was_occupied(&self) -> bool {
        self.state.is_occupied()
    }

    /// Takes in that `node` has come to rest, or has another name.
    pub fn observe(&mut self, node: &Node, passage: Passage, now: Time) {
        let (to, at) = (&node.provision_state, node.provision_updated_at.unwrap_or(now));
        if self.name != node.label() {
            let from = std::mem::replace(&mut self.name, node.label().into());
            self.add(now, Event::Renamed { from });
        }
        let from = std::mem::replace(&mut self.state, to.clone());
        let since = std::mem::replace(&mut self.moved_at, node.provision_updated_at);
        // Ironic moves the time stamp when it rolls a refusal back, too.
        if from == *to && (since == self.moved_at || node.was_refused()) {
            return;
        }
        let Passage { is_unbroken, through, batch, image, project, is_cleaning_off, cleaning } =
            passage;
        if !is_unbroken || from == *to && through.is_none() {
            self.add(at, Event::NotWatched { since, from: from.clone(), to: to.clone() });
        }
        let new_project = node.project().cloned();
        match through {
            _ if *to != State::Active => {}
            Some(State::Deploying | State::DeployWait) => {
                self.add(at, Event::Deployed { image, batch, project: new_project })
            }
            Some(State::Adopting) => self.add(at, Event::Adopted { project: new_project }),
            None if is_unbroken && from == State::Manageable => {
                self.add(at, Event::Adopted { project: new_project })
            }
            None if is_unbroken
                && matches!(from, State::Available | State::DeployFailed | State::Error) =>
            {
                self.add(at, Event::Deployed { image, batch, project: new_project });
            }
            _ => {}
        }
        if from.is_occupied() && !to.is_occupied() {
            // All that is known is that the tenant had the machine until its cleaning began.
            let at = cleaning.as_ref().map_or(at, |(_, watched)| watched.began);
            let is_cleaning_off = is_cleaning_off && is_unbroken && cleaning.is_none();
            self.add(
                at,
                Event::Released { project: project.or(self.witness().project), is_cleaning_off },
            );
        }
        if let Some((before, watched)) = cleaning {
            let succeeded = matches!(to, State::Available | State::Manageable);
            let cleaning = match before {
                _ if succeeded => before.max(watched.proves()),
                Cleaning::Unknown => Cleaning::NotWiped,
                before => before,
            };
            self.add(at, Event::Cleaned { succeeded, cleaning, watched: Box::new(watched) });
        }
    }

    /// Enters the failure of `at`, or corrects it once more is known of it.
    pub fn note_failure(&mut self, at: Time, failure: Event) {
        let is_same =
            |entry: &&mut Entry| entry.at == at && matches!(entry.event, Event::Failed { .. });
        match self.events.iter_mut().find(is_same) {
            Some(entry) => entry.event = failure,
            None => self.add(at, failure),
        }
    }

    pub fn has_failure(&self, at: Time) -> bool {
        self.events
            .iter()
            .any(|entry| entry.at == at && matches!(entry.event, Event::Failed { .. }))
    }

    /// What was seen of the cleaning that ended `at` that time.
    pub fn cleaning_at(&self, at: Option<Time>) -> Option<&Watched> {
        self.events.iter().rev().find_map(|entry| match &entry.event {
            Event::Cleaned { watched, .. } if Some(entry.at) == at => Some(&**watched),
            _ => None,
        })
    }

    /// Fills in the image of another client's deploy, which ended `at` that time.
    pub fn note_image(&mut self, at: Time, source: String) {
        for entry in self.events.iter_mut().filter(|entry| entry.at == at) {
            if let Event::Deployed { image: image @ None, .. } = &mut entry.event {
                *image = Some(source.clone());
            }
        }
    }

    pub fn witness(&self) -> Witness {
        let mut witness = Witness::default();
        for Entry { at, event } in &self.events {
            match event {
                Event::Deployed { project, .. } | Event::Adopted { project } => {
                    witness = Witness { tenant: Some(*at), project: project.clone(), claim: None };
                }
                Event::Released { project, is_cleaning_off } => {
                    witness.project.clone_from(project);
                    witness.claim = is_cleaning_off.then_some((Cleaning::NotWiped, *at));
                }
                Event::Cleaned { cleaning, .. } => witness.claim = Some((*cleaning, *at)),
                Event::NotWatched { .. } => witness.claim = None,
                Event::Failed { .. } | Event::Acknowledged { .. } | Event::Renamed { .. } => {}
            }
        }
        witness
    }

    /// The image of the last deploy that succeeded, if the agent saw it and has missed nothing since.
    pub fn seen_image(&self) -> Option<&str> {
        let last = self.events.iter().rev().find_map(|entry| match &entry.event {
            Event::Deployed { image, .. } => Some(image.as_deref()),
            Event::Adopted { .. } | Event::Released { .. } | Event::NotWatched { .. } => Some(None),
            _ => None,
        });
        last.flatten()
    }

    /// Like [`Self::seen_image`], but only if that deploy ended after `time`.
    pub fn image_deployed_after(&self, time: Time) -> Option<&str> {
        let is_later =
            |entry: &Entry| entry.at > time && matches!(entry.event, Event::Deployed { .. });
        self.seen_image().filter(|_| self.events.iter().any(is_later))
    }

    /// What `node` runs. `recorded` is the image that Ironic's record names.
    pub fn image(&self, node: &Node, recorded: Option<&str>) -> (Option<String>, ImageEvidence) {
        use State::*;
        // Until a deploy has succeeded, the record names the requested image, not the running one.
        let is_wish =
            matches!(node.provision_state, Deploying | DeployWait | DeployHold | DeployFailed);
        match (self.seen_image(), recorded) {
            _ if !node.provision_state.is_occupied() => (None, ImageEvidence::Unknown),
            (Some(image), _) => (Some(image.into()), ImageEvidence::Seen),
            (None, Some(image)) if !is_wish => (Some(image.into()), ImageEvidence::Record),
            (None, _) => (None, ImageEvidence::Unknown),
        }
    }

    /// The times of the machine's own failures that no person knows of, newest first.
    fn open_failures(&self) -> impl Iterator<Item = Time> {
        let open = self
            .events
            .iter()
            .rev()
            .take_while(|entry| !matches!(entry.event, Event::Acknowledged { .. }));
        open.filter(|entry| entry.is_machines_failure()).map(|entry| entry.at)
    }

    pub fn has_open_failure(&self) -> bool {
        self.open_failures().next().is_some() || self.failed_burn_in().is_some()
    }

    /// The machine's own failures in the last thirty days.
    pub fn count_failures(&self, now: Time) -> usize {
        self.events
            .iter()
            .filter(|entry| entry.is_machines_failure() && now - entry.at < FAILURE_MEMORY)
            .count()
    }

    /// Until when it is a repeat offender.
    pub fn offends_until(&self) -> Option<Time> {
        Some(self.open_failures().nth(FAILURES_OF_AN_OFFENDER - 1)? + FAILURE_MEMORY)
    }

    /// The burn-in step that has failed, unless it has passed since or a person knows of it.
    pub fn failed_burn_in(&self) -> Option<&str> {
        let mut failed = None;
        for entry in &self.events {
            match &entry.event {
                Event::Failed { step: Some(step), .. } if step.starts_with("burnin_") => {
                    failed = Some(step)
                }
                Event::Cleaned { succeeded: true, watched, .. } => {
                    failed.take_if(|step| watched.steps.iter().flatten().any(|run| run == *step));
                }
                Event::Acknowledged { .. } => failed = None,
                _ => {}
            }
        }
        failed.map(String::as_str)
    }

    pub fn was_named(&self, name: &str) -> bool {
        self.name == name
            || self
                .events
                .iter()
                .any(|entry| matches!(&entry.event, Event::Renamed { from } if from == name))
    }
}

impl Entry {
    fn is_machines_failure(&self) -> bool {
        matches!(self.event, Event::Failed { is_machines: true, .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(number: u64) -> Time {
        Time::default() + Duration::from_hours(24 * number)
    }

    fn node(state: State, moved: u64) -> Node {
        Node { provision_state: state, provision_updated_at: Some(day(moved)), ..Node::default() }
    }

    fn through(state: State) -> Passage {
        Passage {
            is_unbroken: true,
            through: Some(state),
            image: Some("v1".into()),
            ..Passage::default()
        }
    }

    #[test]
    fn good_news_is_true_the_image_is_that_of_the_last_deploy_that_was_seen_to_succeed() {
        let mut life = Life::begin(&node(State::Available, 1));
        let (active, failed) = (node(State::Active, 2), node(State::DeployFailed, 3));
        assert_eq!(life.image(&failed, Some("v2")), (None, ImageEvidence::Unknown));
        life.observe(&active, through(State::Deploying), day(2));
        life.observe(
            &failed,
            Passage { image: Some("v2".into()), ..through(State::Deploying) },
            day(3),
        );
        assert_eq!(life.image(&failed, Some("v2")), (Some("v1".into()), ImageEvidence::Seen));
        life.observe(&node(State::Active, 4), Passage::default(), day(5));
        assert_eq!(life.image(&active, Some("v3")), (Some("v3".into()), ImageEvidence::Record));
    }

    #[test]
    fn good_news_is_true_an_erase_holds_through_watched_moves_and_not_through_a_gap() {
        let mut life = Life::begin(&node(State::Active, 1));
        let erase = Watched { steps: Some(vec!["erase_devices".into()]), ..Watched::default() };
        let cleaning = Some((Cleaning::NotWiped, erase));
        life.observe(
            &node(State::Manageable, 2),
            Passage { cleaning, ..through(State::Cleaning) },
            day(2),
        );
        let plain = || Passage { is_unbroken: true, ..Passage::default() };
        life.observe(&node(State::Available, 3), plain(), day(3));
        assert_eq!(life.witness().claim, Some((Cleaning::FullErase, day(2))));
        // An adoption and its end would look like this.
        life.observe(&node(State::Available, 4), plain(), day(4));
        assert_eq!(life.witness().claim, None);
    }

    #[test]
    fn three_failures_of_its_own_in_thirty_days_make_an_offender_until_a_person_knows() {
        let mut life = Life::default();
        for (at, is_machines) in [(1, true), (2, false), (3, true), (3, true), (9, true)] {
            assert_eq!(life.offends_until(), None);
            let step = Some("burnin_cpu".into());
            life.note_failure(
                day(at),
                Event::Failed {
                    state: State::CleanFailed,
                    cause: String::new(),
                    step,
                    is_machines,
                },
            );
        }
        assert_eq!(
            (life.offends_until(), life.count_failures(day(32)), life.failed_burn_in()),
            (Some(day(31)), 2, Some("burnin_cpu"))
        );
        life.add(day(10), Event::Acknowledged { user: String::new() });
        assert_eq!((life.offends_until(), life.failed_burn_in()), (None, None));
    }

    /// The kinds of event that one move adds.
    fn events(from: State, to: State, passage: Passage) -> Vec<String> {
        let mut life = Life::begin(&node(from, 1));
        life.observe(&node(to, 2), passage, day(3));
        let kind =
            |entry: &Entry| format!("{:?}", entry.event).split(' ').next().unwrap().to_owned();
        life.events.iter().map(kind).collect()
    }

    #[test]
    fn good_news_is_true_a_move_is_named_only_where_it_can_have_been_nothing_else() {
        use State::*;
        let unbroken = || Passage { is_unbroken: true, ..Passage::default() };
        for (from, to, passage, expected) in [
            (Manageable, Active, through(Adopting), "Adopted"),
            (Manageable, Active, unbroken(), "Adopted"),
            (Available, Active, unbroken(), "Deployed"),
            (Rescue, Active, unbroken(), ""),
            (Manageable, Active, Passage::default(), "NotWatched"),
            (Available, Active, Passage::default(), "NotWatched"),
            (Active, Available, unbroken(), "Released"),
        ] {
            assert_eq!(events(from, to, passage).join(" "), expected);
        }
    }

    #[test]
    fn a_reading_with_no_move_adds_only_a_new_name() {
        let named = |name: &str| Node { name: Some(name.into()), ..node(State::Active, 1) };
        let mut life = Life::begin(&named("old"));
        life.observe(&named("old"), Passage::default(), day(2));
        assert!(life.events.is_empty() && life.was_occupied() && !Life::default().was_occupied());
        life.observe(&named("new"), Passage::default(), day(2));
        assert_eq!(life.events.len(), 1);
        assert_eq!(["old", "new", "other"].map(|name| life.was_named(name)), [true, true, false]);
    }

    #[test]
    fn good_news_is_true_a_failed_cleaning_and_an_unwatched_release_prove_nothing() {
        let claim = |to, passage| {
            let mut life = Life::begin(&node(State::Active, 1));
            life.observe(&node(to, 2), passage, day(3));
            assert_eq!(life.cleaning_at(Some(day(1))), None);
            (life.witness().claim.map(|(claim, _)| claim), life.cleaning_at(Some(day(2))).cloned())
        };
        let erase = Watched { steps: Some(vec!["erase_devices".into()]), ..Watched::default() };
        let cleaning = Some((Cleaning::Unknown, erase.clone()));
        let failed = claim(State::CleanFailed, Passage { cleaning, ..through(State::Cleaning) });
        assert_eq!(failed, (Some(Cleaning::NotWiped), Some(erase)));
        for (is_unbroken, is_cleaning_off, expected) in
            [(true, true, Some(Cleaning::NotWiped)), (false, true, None), (true, false, None)]
        {
            let passage = Passage { is_unbroken, is_cleaning_off, ..Passage::default() };
            assert_eq!(claim(State::Available, passage), (expected, None));
        }
    }

    #[test]
    fn an_image_that_is_read_later_belongs_to_the_deploy_of_that_time() {
        let mut life = Life::default();
        life.add(day(2), Event::Deployed { image: None, batch: None, project: None });
        life.add(day(9), Event::Renamed { from: String::new() });
        life.note_image(day(1), "v1".into());
        life.note_image(day(2), "v2".into());
        assert_eq!(
            [1, 2, 3].map(|after| life.image_deployed_after(day(after))),
            [Some("v2"), None, None]
        );
        assert_eq!(life.image(&node(State::Available, 3), None), (None, ImageEvidence::Unknown));
    }

    #[test]
    fn a_failed_burn_in_stays_open_until_that_step_has_passed() {
        let failure = |step: &str, is_machines| Event::Failed {
            state: State::CleanFailed,
            cause: String::new(),
            step: Some(step.into()),
            is_machines,
        };
        let passed = |step: &str| Event::Cleaned {
            succeeded: true,
            cleaning: Cleaning::Unknown,
            watched: Box::new(Watched { steps: Some(vec![step.into()]), ..Watched::default() }),
        };
        let mut life = Life::default();
        for (at, event, is_open) in [
            (1, failure("erase_devices", false), false),
            (2, failure("burnin_cpu", false), true),
            (3, passed("erase_devices"), true),
            (4, passed("burnin_cpu"), false),
            (5, failure("erase_devices", true), true),
        ] {
            life.add(day(at), event);
            assert_eq!(life.has_open_failure(), is_open, "day {at}");
        }
        assert_eq!([2, 3, 6].map(|at| life.has_failure(day(at))), [true, false, false]);
        assert_eq!([34, 35].map(|now| life.count_failures(day(now))), [1, 0]);
    }
}
