use serde_json::json;

use super::*;
use crate::api::LeaseStatus;
use crate::config::Destination;
use crate::text::secret::Secret;

/// One receiver with a delay of 5 s, beside a lane that needs 10 s to confirm a fault.
#[derive(Default)]
struct Scene {
    ledger: Ledger,
    timers: Timers,
    observer: Observer,
    seconds: u64,
}

fn at(seconds: u64) -> Time {
    Time::default() + Duration::from_secs(seconds)
}

fn node(name: &str, cause: &str) -> Finding {
    let finding = json!({"kind": "orphan", "cause": cause, "subject": name, "message": ""});
    serde_json::from_value(finding).unwrap()
}

fn receiver() -> Notify {
    Notify {
        name: "chat".into(),
        is_named: true,
        destination: Destination::Command(Secret::new(Vec::new())),
        kinds: [Topic::Nodes, Topic::Batches].into(),
        delay: Duration::from_secs(5),
    }
}

/// Both lanes have just swept. `error` is that of the sweeps.
fn status(now: Time, findings: &[Finding], error: Option<&str>) -> Status {
    let lane = json!({
        "workers": 1, "busy_workers": 0, "queue": 1, "queued": 0, "in_flight": 0,
        "breaker_open": false, "last_sweep": now, "error": error,
        "max_in_flight": 1, "current_cap": 1, "others_in_flight": 0, "stuck": 0,
        "jammed": false, "notes": [], "states": {}, "conductors": [],
    });
    let status = json!({
        "version": "", "pid": 1, "now": now, "started": at(0), "dry_run": false,
        "paused": false, "stopping": false, "attention": findings,
        "failed_batches": [], "acknowledged": [], "held_back": [], "would_change": [],
        "nodes": lane, "routers": lane,
    });
    serde_json::from_value(status).unwrap()
}

/// By an agent that has swept since its start.
fn observe(status: &Status, routers: Repairs) -> Observation<'_> {
    Observer { nodes_seen_since: Some(at(0)) }.observe(status, routers, &Watchdog::default())
}

impl Scene {
    /// Sweeps and reviews once a second. Returns how often the ledger had to be stored.
    fn pass(&mut self, seconds: u64, findings: &[Finding], error: Option<&str>) -> usize {
        let mut stores = 0;
        for _ in 0..seconds {
            self.seconds += 1;
            let status = status(at(self.seconds), findings, error);
            let seen = self.observer.observe(&status, Repairs::Settled, &Watchdog::default());
            stores += usize::from(self.ledger.review(&seen, &receiver(), &mut self.timers));
        }
        stores
    }

    fn deliver(&mut self) -> Vec<String> {
        let describe =
            |Change { event, group, .. }| format!("{event:?} {} {}", group.cause, group.count);
        let changes = self.ledger.news().changes.into_iter().map(describe).collect();
        self.ledger.note_delivery(self.ledger.last_number);
        changes
    }

    fn restart(&mut self) {
        let ledger = serde_json::from_value(json!(self.ledger)).unwrap();
        *self = Self { ledger, seconds: self.seconds, ..Self::default() };
    }
}

#[test]
fn a_storm_is_sent_together_a_blip_is_no_news_and_latecomers_are_gathered() {
    let mut scene = Scene::default();
    scene.pass(3, &[node("a", "blip")], None);
    scene.pass(3, &[node("a", "bmc")], None);
    let mut storm = vec![node("a", "bmc"), node("b", "bmc"), node("c", "image")];
    scene.pass(3, &storm, None);
    assert_eq!(scene.deliver(), ["New bmc 2", "New image 1"]);
    storm.push(node("d", "bmc"));
    scene.pass(30, &storm, None);
    assert_eq!(scene.deliver(), [""; 0]);
    storm.push(node("e", "bmc"));
    scene.pass(40, &storm, None);
    assert_eq!(scene.deliver(), ["New bmc 2"]);
    scene.pass(3, &[], None);
    scene.pass(60, &storm[1..], None);
    assert_eq!(scene.deliver(), [""; 0]);
    // The first node was mended, and fails again.
    scene.pass(7, &storm, None);
    assert_eq!(scene.deliver(), ["New bmc 1"]);
    scene.pass(6, &[], None);
    assert_eq!(scene.deliver(), ["Cleared bmc 4", "Cleared image 1"]);
}

#[test]
fn each_different_error_and_each_new_pause_is_told() {
    let mut scene = Scene::default();
    let unknown = |name, variant| Finding { variant: Some(variant), ..node(name, "other_error") };
    let pause = |variant| Finding {
        variant,
        ..Finding::new(FindingKind::BatchPaused, "batch 1", String::new(), None)
    };
    scene.pass(6, &[unknown("a", 1), unknown("b", 2), pause(None)], None);
    assert_eq!(scene.deliver(), ["New batch_paused 1", "New other_error 1", "New other_error 1"]);
    scene.pass(6, &[unknown("a", 1), unknown("b", 2), pause(Some(1))], None);
    assert_eq!(scene.deliver(), ["New batch_paused 1"]);
}

#[test]
fn good_news_is_true_neither_a_restart_nor_an_outage_clears_a_cause() {
    let mut scene = Scene::default();
    let orphan = [node("a", "orphan")];
    scene.pass(6, &orphan, None);
    assert_eq!(scene.deliver(), ["New orphan 1"]);
    for outage in [0, 600] {
        scene.restart();
        scene.pass(outage, &[], Some("no answer"));
        scene.pass(11, &[], None);
        scene.pass(60, &orphan, None);
        assert_eq!(scene.deliver(), [""; 0]);
    }
}

#[test]
fn good_news_is_true_a_hung_step_clears_after_a_restart_only_once_it_could_have_shown() {
    let mut scene = Scene::default();
    let hung = Finding::new(FindingKind::OfNode(Symptom::NoProgress), "a", String::new(), None);
    scene.pass(6, &[hung], None);
    scene.restart();
    scene.pass(600, &[], None);
    assert_eq!(scene.deliver(), ["New no_progress 1"]);
    scene.pass(Watchdog::default().wait_timeout.as_secs(), &[], None);
    assert_eq!(scene.deliver(), ["Cleared no_progress 1"]);
}

#[test]
fn everything_has_a_ceiling_a_dead_receiver_gets_the_last_coming_and_going() {
    let mut scene = Scene::default();
    for _ in 0..5 {
        scene.pass(20, &[node("a", "bmc")], None);
        scene.pass(20, &[], None);
        scene.restart();
    }
    assert_eq!(scene.deliver(), ["New bmc 1", "Cleared bmc 1"]);
    let many: Vec<_> = (0..510).map(|number| node("a", &number.to_string())).collect();
    scene.pass(6, &many, None);
    let News { changes, dropped } = scene.ledger.news();
    assert_eq!((changes.len(), dropped), (500, 10));
}

#[test]
fn good_news_is_true_a_failed_batch_that_grows_old_has_not_cleared() {
    let mut scene = Scene::default();
    let failed = Finding::new(FindingKind::BatchFailed, "batch 1", String::new(), Some(at(0)));
    scene.pass(6, &[failed], None);
    scene.seconds = limits::FAILED_BATCH_SHOWN.as_secs();
    scene.pass(60, &[], None);
    assert_eq!(scene.deliver(), ["New batch_failed 1"]);
    assert!(scene.ledger.open.is_empty());
}

#[test]
fn good_news_is_true_only_a_reading_that_could_show_a_cause_can_clear_it() {
    let can_clear =
        |status: &Status, routers, source| observe(status, routers).read_at[&source].is_some();
    for (kind, subject, expected) in [
        (FindingKind::Unreachable, "conductors", false),
        (FindingKind::Unreachable, "etcd", true),
        (FindingKind::Jammed, "conductors", true),
    ] {
        let status = status(at(60), &[Finding::new(kind, subject, String::new(), None)], None);
        assert_eq!(can_clear(&status, Repairs::Settled, Source::Nodes), expected, "{subject}");
    }
    for (held, holder, routers, expected) in [
        (true, None, Repairs::Settled, [true, true]),
        (true, None, Repairs::Retrying, [false, true]),
        (false, Some("other".into()), Repairs::Settled, [false, true]),
        (false, None, Repairs::Settled, [false, false]),
    ] {
        let mut status = status(at(60), &[], None);
        let lease = LeaseStatus { group: "g".into(), held, holder, waits_until: None, error: None };
        status.routers.as_mut().unwrap().lease = Some(lease);
        let found =
            [Source::Routers, Source::Lease].map(|source| can_clear(&status, routers, source));
        assert_eq!(found, expected);
    }
}

#[test]
fn a_first_sweep_is_news_only_once_it_is_two_minutes_late() {
    let unread = [Finding::new(FindingKind::Stale, "Ironic", String::new(), None)];
    let causes = [119, 120, 121]
        .map(|now| observe(&status(at(now), &unread, None), Repairs::Settled).present.len());
    assert_eq!(causes, [0, 1, 1]);
}

#[test]
fn a_receiver_hears_only_of_its_kinds_and_the_ledger_is_stored_only_when_it_changes() {
    let mut scene = Scene::default();
    let unwanted = Finding::new(FindingKind::Store, "disk", String::new(), None);
    assert_eq!(scene.pass(20, &[unwanted], None), 0);
    let hung =
        |name| Finding::new(FindingKind::OfNode(Symptom::NoProgress), name, String::new(), None);
    assert_eq!(scene.pass(20, &["a", "b", "c", "d", "e", "f"].map(hung), None), 1);
    assert_eq!(scene.ledger.news().changes[0].group.subjects, ["a", "b", "c", "d", "e"]);
    assert_eq!(scene.pass(20, &[], None), 1);
    assert_eq!(scene.deliver(), ["New no_progress 6", "Cleared no_progress 6"]);
}

#[test]
fn a_failure_dates_from_the_first_and_a_delivery_keeps_the_changes_that_came_meanwhile() {
    let mut scene = Scene::default();
    scene.pass(20, &[node("a", "bmc")], None);
    let is_changed = [("refused", 20), ("refused", 21), ("timeout", 22)]
        .map(|(error, now)| scene.ledger.note_failure(error.into(), at(now)));
    assert_eq!(is_changed, [true, false, true]);
    assert_eq!(scene.ledger.failure(), Some(&(at(20), "timeout".into())));

    let under_way = scene.ledger.last_unsent().unwrap();
    scene.pass(20, &[], None);
    scene.ledger.note_delivery(under_way);
    assert_eq!(scene.ledger.failure(), None);
    assert_eq!(scene.deliver(), ["Cleared bmc 1"]);
    assert_eq!(scene.ledger.last_unsent(), None);
}

#[test]
fn a_finding_about_the_agent_is_sent_once_whichever_lanes_run() {
    let receiver = Notify { kinds: [Topic::Agent].into(), ..receiver() };
    let idle_jobs = [Finding::new(FindingKind::Stale, "agent", String::new(), None)];
    let (mut ledger, mut timers) = (Ledger::default(), Timers::default());
    for second in 200..260 {
        let status = Status { nodes: None, routers: None, ..status(at(second), &idle_jobs, None) };
        ledger.review(&observe(&status, Repairs::Settled), &receiver, &mut timers);
    }
    assert_eq!(ledger.last_unsent(), Some(1));
}
