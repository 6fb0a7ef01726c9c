//! Finding a jammed conductor: one that refuses work while it is idle, or hears none of its ramdisks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::{Context, Notice};
use crate::model::{Feature, Node};
use crate::nodes::fleet::cache::CachedNode;
use crate::nodes::rules::ring::{Placement, is_named};
use crate::nodes::rules::scope;
use crate::nodes::rules::steps::common_silence;
use crate::nodes::view::View;
use crate::time::Time;

/// A refusal on a node that is read for the first time is ignored if it is older than this, or if
/// another node has moved [`OUTLIVED_BY`] after it. The conductor has probably restarted since.
const REFUSAL_AGE: Duration = Duration::from_hours(24);
const OUTLIVED_BY: Duration = Duration::from_mins(10);
/// Ironic stores the new state before it looks for a worker, and has rolled it back within this time.
const ROLLBACK_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Silence {
    pub nodes: usize,
    /// By Ironic's clock.
    pub since: Time,
    /// Two sweeps in a row have seen it.
    is_confirmed: bool,
}

/// A node was refused a worker, and its conductor has accepted nothing since.
struct Refused {
    uuid: String,
    noted: Time,
    /// The conductor has since been seen idle, so it is jammed.
    is_confirmed: bool,
    /// A node that has since entered a working state. That may yet be rolled back.
    attempt: Option<Arc<str>>,
}

#[derive(Default)]
pub struct JamDetector {
    refused: Option<Refused>,
    silences: BTreeMap<Placement, Silence>,
    /// When each conductor last accepted work, by Ironic's clock.
    accepted: BTreeMap<Placement, Time>,
}

impl JamDetector {
    pub fn refused_node(&self) -> Option<&str> {
        self.refused.as_ref().map(|refused| refused.uuid.as_str())
    }

    /// Since when an idle conductor has refused work. Only this is proof enough to act on, since the
    /// ramdisks also fall silent when their network is down.
    pub fn jammed_since(&self) -> Option<Time> {
        self.refused.as_ref().filter(|refused| refused.is_confirmed).map(|refused| refused.noted)
    }

    /// The conductors whose ramdisks have all fallen silent.
    pub fn silences(&self) -> impl Iterator<Item = (&Placement, &Silence)> {
        self.silences.iter().filter(|(_, silence)| silence.is_confirmed)
    }

    /// Whether a refusal or a silence has been seen once, and not yet again.
    pub fn is_undecided(&self) -> bool {
        self.refused.as_ref().is_some_and(|refused| !refused.is_confirmed)
            || self.silences.values().any(|silence| !silence.is_confirmed)
    }

    pub fn seems_jammed(&self) -> bool {
        self.jammed_since().is_some() || self.silences().next().is_some()
    }

    /// Whether the jammed conductor may be the one of this node.
    pub fn affects(&self, view: View<'_>, uuid: &str) -> bool {
        self.jammed_since().is_some() && self.is_at_refuser(view, &view.placement(uuid))
    }

    fn is_at_refuser(&self, view: View<'_>, placement: &Placement) -> bool {
        let refuser = self.refused_node().and_then(|uuid| view.placement(uuid));
        !view.conductors.ring().is_shared()
            || refuser.is_none()
            || placement.is_none()
            || refuser == *placement
    }

    /// Work on the node was accepted `at` Ironic's time, which clears its own conductor and no other.
    pub fn note_accepted(&mut self, view: View<'_>, uuid: &str, at: Time) {
        let placement = self.note_activity(view, uuid, at);
        let refuser = self.refused_node().and_then(|uuid| view.placement(uuid));
        if !view.conductors.ring().is_shared() || refuser.is_none() || refuser == placement {
            if self.jammed_since().is_some() {
                log::info!("the conductor accepts work again");
            }
            self.refused = None;
        }
    }

    /// The node's conductor had a free worker `at` Ironic's time, so a silence before that is no jam.
    fn note_activity(&mut self, view: View<'_>, uuid: &str, at: Time) -> Placement {
        let placement = view.placement(uuid);
        let latest = self.accepted.entry(placement.clone()).or_default();
        *latest = at.max(*latest);
        if self.silences.get(&placement).is_some_and(|silence| silence.since < at) {
            self.silences.remove(&placement);
        }
        placement
    }

    /// Returns when a sweep should see whether the conductor is idle.
    pub fn note_refusal(&mut self, view: View<'_>, uuid: &str, now: Time) -> Option<Time> {
        view.cache.find(uuid).filter(|cached| scope::contains(view.cache.scope(), &cached.node))?;
        // Releases with green threads do not jam: a full pool takes work again by itself.
        if !view.settings.release().has(Feature::JammingPool) {
            return None;
        }
        // Only one refusal is tracked. The local conductor's takes precedence, since only that
        // conductor can be restarted.
        let local = view.conductors.local(view.settings).map(|member| &member.hostname);
        let is_local = |uuid: &str| local.is_some() && view.placement(uuid).as_ref() == local;
        if self.refused_node().is_none_or(|earlier| is_local(uuid) && !is_local(earlier)) {
            self.refused =
                Some(Refused { uuid: uuid.into(), noted: now, is_confirmed: false, attempt: None });
        }
        Some(now + view.settings.watchdog.confirm_after)
    }

    /// Compares new `nodes` with the cache, for the traces that refusals and acceptances leave, whoever
    /// asked. Returns the nodes that were refused after `void_until`.
    pub fn find_refusals(
        &mut self,
        view: View<'_>,
        nodes: &[Arc<Node>],
        void_until: Option<Time>,
        now: Time,
    ) -> Vec<Arc<str>> {
        let moves = nodes.iter().filter(|node| !node.was_refused());
        let newest = moves.filter_map(|node| node.provision_updated_at).max().unwrap_or_default();
        let ironic_now = view.cache.ironic_time(now);
        let mut refused = Vec::new();
        for node in nodes {
            let Some(moved_at) = node.provision_updated_at else { continue };
            self.follow_attempt(view, node, moved_at, ironic_now);
            let old = view.cache.find(&node.uuid);
            if old.is_some_and(|old| old.node.provision_updated_at >= Some(moved_at)) {
                continue;
            }
            let is_recent = ironic_now - moved_at < REFUSAL_AGE && newest - moved_at < OUTLIVED_BY;
            let is_rolled_back =
                old.map_or(is_recent, |old| old.node.provision_state == node.provision_state);
            if node.was_refused() && is_rolled_back {
                if Some(moved_at) > void_until {
                    refused.push(node.uuid.clone());
                }
            } else if let Some(old) = old.filter(|old| !old.node.provision_state.is_working()) {
                match self.refused.as_mut().filter(|refused| old.age.asked >= refused.noted) {
                    Some(refused) if node.provision_state.is_working() => {
                        refused.attempt = Some(node.uuid.clone());
                        self.follow_attempt(view, node, moved_at, ironic_now);
                    }
                    Some(_) => self.note_accepted(view, &node.uuid, moved_at),
                    None if node.provision_state.is_failed() => {}
                    None => drop(self.note_activity(view, &node.uuid, moved_at)),
                }
            }
        }
        refused
    }

    /// An attempt was accepted if it has lasted, or has moved on without a refusal.
    fn follow_attempt(&mut self, view: View<'_>, node: &Node, moved_at: Time, ironic_now: Time) {
        let is_working = node.provision_state.is_working();
        let is_decided = !is_working || ironic_now - moved_at >= ROLLBACK_TIME;
        if let Some(refused) = &mut self.refused
            && refused.attempt.take_if(|uuid| *uuid == node.uuid && is_decided).is_some()
            && (is_working || !node.was_refused())
        {
            self.note_accepted(view, &node.uuid, moved_at);
        }
    }

    /// After a restart of the conductor, ours or the operator's, what was seen before says nothing.
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    /// Judges a sweep that was `asked` for then. Returns when the next should confirm what it found.
    pub fn review(
        &mut self,
        view: View<'_>,
        asked: Time,
        restarted: Option<Time>,
        context: &mut Context,
    ) -> Option<Time> {
        self.review_silences(view, asked, restarted.unwrap_or_default(), context);
        let confirm_after = view.settings.watchdog.confirm_after;
        if let Some(refused) = self.refused.as_mut().filter(|refused| !refused.is_confirmed) {
            let refuser = view.conductors.health().owners.get(refused.uuid.as_str());
            if context.now - refused.noted >= confirm_after && locks_held(view, refuser) == 0 {
                refused.is_confirmed = true;
                record_jam("it is idle, and refuses work until it is restarted".into(), context);
            }
        }
        self.is_undecided().then_some(context.now + confirm_after)
    }

    /// Finds the conductors that run, and accept no heartbeat.
    fn review_silences(
        &mut self,
        view: View<'_>,
        asked: Time,
        restarted: Time,
        context: &mut Context,
    ) {
        let mut last_heard: BTreeMap<Placement, Vec<Time>> = BTreeMap::new();
        for CachedNode { node, .. } in view.cache.in_scope() {
            if let Some(since) =
                view.cache.steps(&node.uuid).and_then(|steps| steps.silent_since(node))
                && !view.conductors.health().is_unserved(node)
            {
                let placement = view.placement(&node.uuid);
                let accepted = self.accepted.get(&placement).copied().unwrap_or_default();
                // After a restart, the ramdisks get a whole time-out to call again.
                last_heard.entry(placement).or_default().push(since.max(restarted).max(accepted));
            }
        }
        let (timeout, ironic_now) =
            (view.settings.heartbeat_timeout(), view.cache.ironic_time(asked));
        let earlier = std::mem::take(&mut self.silences);
        for (placement, times) in last_heard {
            let Some(since) = common_silence(&times, timeout, ironic_now) else { continue };
            if earlier.get(&placement).is_some_and(|silence| !silence.is_confirmed) {
                record_jam(
                    format!("it accepts no heartbeat from {} waiting nodes", times.len()),
                    context,
                );
            }
            let is_confirmed = earlier.contains_key(&placement);
            self.silences.insert(placement, Silence { nodes: times.len(), since, is_confirmed });
        }
    }
}

/// The nodes that `conductor` has locked, or with `None` any conductor that is not dead. A busy node
/// whose lock is hidden from this login counts for every conductor.
pub fn locks_held(view: View<'_>, conductor: Option<&Arc<str>>) -> usize {
    let is_held = |cached: &&CachedNode| match &cached.node.reservation {
        Some(holder) => {
            !view.conductors.health().dead.contains(holder)
                && conductor.is_none_or(|name| is_named(name, holder))
        }
        None => cached.node.is_redacted && cached.node.takes_worker(),
    };
    view.cache.kept().filter(is_held).count()
}

fn record_jam(detail: String, context: &mut Context) {
    context.record(Notice {
        subject: "conductor",
        actor: "watchdog",
        event: "jammed",
        detail,
        log: Some(log::Level::Error),
        ..Notice::default()
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::State;
    use crate::nodes::fleet::conductors::tests::{Fleet, node};

    #[test]
    fn a_refusal_is_a_jam_only_once_the_conductor_is_seen_idle_and_until_it_accepts_work() {
        let context = &mut Context::for_test();
        let (mut fleet, mut jam) = (Fleet::new(&["a"], context), JamDetector::default());
        let confirm_after = fleet.settings.watchdog.confirm_after;
        fleet.sweep_after(Duration::ZERO, &[node("refused", State::Available)], context);
        jam.note_refusal(fleet.view(), "refused", context.now);

        let deploying = node("other", State::Deploying);
        for (pause, other, is_jammed) in [
            (Duration::ZERO, node("other", State::Available), false),
            (confirm_after, Node { reservation: Some("a".into()), ..deploying.clone() }, false),
            (confirm_after, Node { is_redacted: true, ..deploying }, false),
            (confirm_after, node("other", State::Active), true),
        ] {
            fleet.sweep_after(pause, std::slice::from_ref(&other), context);
            jam.review(fleet.view(), context.now, None, context);
            assert_eq!(jam.seems_jammed(), is_jammed, "{other:?}");
        }
        jam.note_accepted(fleet.view(), "other", context.now);
        assert!(!jam.seems_jammed());
    }

    #[test]
    fn good_news_is_true_a_refusal_that_is_seen_before_its_rollback_clears_no_jam() {
        let refusal = Some("No free conductor workers available");
        for (seconds, state, error, is_jammed) in [
            (1, State::Available, refusal, true),
            (1, State::Deploying, None, true),
            (11, State::Deploying, None, false),
            (1, State::DeployWait, None, false),
        ] {
            let context = &mut Context::for_test();
            let (mut fleet, mut jam) = (Fleet::new(&["a"], context), JamDetector::default());
            let confirm_after = fleet.settings.watchdog.confirm_after;
            fleet.sweep_after(Duration::ZERO, &[node("one", State::Available)], context);
            jam.note_refusal(fleet.view(), "one", context.now);
            fleet.sweep_after(confirm_after, &[node("one", State::Available)], context);
            jam.review(fleet.view(), context.now, None, context);

            let provision_updated_at = Some(context.now);
            let attempt = Node { provision_updated_at, ..node("one", State::Deploying) };
            let later = Node {
                provision_state: state,
                last_error: error.map(Into::into),
                ..attempt.clone()
            };
            for (pause, seen) in [(0, attempt), (seconds, later)] {
                let pause = Duration::from_secs(pause);
                jam.find_refusals(fleet.view(), &[seen.clone().into()], None, context.now + pause);
                fleet.sweep_after(pause, &[seen], context);
            }
            assert_eq!(jam.seems_jammed(), is_jammed, "after {seconds} s");
        }
    }

    #[test]
    fn good_news_is_true_work_that_another_conductor_accepts_clears_no_jam() {
        let context = &mut Context::for_test();
        let (mut fleet, mut jam) = (Fleet::new(&["a", "b"], context), JamDetector::default());
        let nodes = [("of-a", "a"), ("of-b", "b")].map(|(uuid, conductor)| Node {
            conductor: Some(conductor.into()),
            ..node(uuid, State::Available)
        });
        fleet.sweep_after(Duration::ZERO, &nodes, context);
        jam.note_refusal(fleet.view(), "of-a", context.now);
        fleet.sweep_after(fleet.settings.watchdog.confirm_after, &nodes, context);
        jam.review(fleet.view(), context.now, None, context);
        jam.note_accepted(fleet.view(), "of-b", context.now);
        assert_eq!(["of-a", "of-b"].map(|uuid| jam.affects(fleet.view(), uuid)), [true, false]);
    }
}
