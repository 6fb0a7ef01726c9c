//! What the watchdog finds, and what it repairs.

use super::*;
use State::*;

#[test]
fn each_trouble_is_found_once_its_time_is_up_and_not_before() {
    let locked = |state| Node { reservation: Some("c1".into()), ..node(state) };
    let hidden = Node { is_redacted: true, ..node(Deploying) };
    let overdue = |minutes| Some(Trouble::NoProgress(Duration::from_mins(minutes)));
    for (node, seconds, holder_is_dead, expected) in [
        (node(Active), 99_999, false, None),
        (node(Deploying), 9, false, None),
        (node(Deploying), 10, false, Some(Trouble::Orphan)),
        (hidden, 10, false, None),
        (locked(Active), 0, true, Some(Trouble::DeadLock("c1".into()))),
        (node(DeployWait), 45 * 60, false, None),
        (node(DeployWait), 45 * 60 + 1, false, overdue(45)),
        (locked(Deploying), 180 * 60, false, None),
        (locked(Deploying), 180 * 60 + 1, false, overdue(180)),
        (node(CleanFailed), 0, false, Some(Trouble::FailedClean)),
    ] {
        let observed =
            Observed { orphaned_for: Duration::from_secs(seconds), holder_is_dead, step: None };
        let found = watchdog::diagnose(&node, observed, second(1 + seconds), &Default::default());
        assert_eq!(found, expected, "{} after {seconds} s", node.provision_state);
    }
}

#[test]
fn no_harm_unasked_a_repair_needs_its_setting_and_a_node_that_nobody_guards() {
    let off = config::Watchdog::default();
    let mut on = off.clone();
    on.abort_overdue = true;
    on.retry_clean = true;
    on.retry_teardown = true;
    let is_repaired = |node: &Node, trouble: &Trouble, rules| {
        watchdog::repair(node, trouble, true, 110.into(), rules).is_some()
    };
    for (state, trouble) in [
        (CleanWait, Trouble::NoProgress(Duration::ZERO)),
        (Error, Trouble::FailedTeardown),
        (CleanFailed, Trouble::FailedClean),
    ] {
        let free = node(state);
        let protected = Node { protected: true, ..free.clone() };
        let claimed = Node { instance_uuid: Some("nova".into()), ..free.clone() };
        let found = [(&free, &on), (&free, &off), (&protected, &on), (&claimed, &on)]
            .map(|(node, rules)| is_repaired(node, &trouble, rules));
        assert_eq!(found, [true, false, false, false], "{trouble}");
    }
    assert!(!is_repaired(&node(CleanWait), &Trouble::DeadLock("c1".into()), &on));
}

#[test]
fn a_restart_for_a_jam_does_not_rule_out_one_for_later_orphans() {
    let (rules, mut restarts) = (config::Watchdog::default(), Restarts::default());
    let idle = Conductor { running: true, ..Conductor::default() };
    for conductor in [Conductor { jammed: true, ..idle }, Conductor { orphans: 3, ..idle }] {
        assert_eq!(restarts.charge(conductor, &rules, second(0)), Ok(()));
    }
}

#[test]
fn no_harm_unasked_a_failed_cleaning_shows_that_cleaning_is_on_for_under_five_minutes() {
    let failed = Node { target_provision_state: Some(Available), ..node(CleanFailed) };
    let steps = Steps { cleaning: super::Cleaning::Automated, ..Steps::default() };
    let repeats = [300, 301].map(|now| steps.provide_repeats_wipe(&failed, None, second(now)));
    assert_eq!(repeats, [true, false]);
}

#[test]
fn unknown_is_not_missing_only_a_stand_in_is_unreadable() {
    let is_unreadable = [crate::model::node::UNREADABLE, "levitating"]
        .map(|state| node(State::from(state.to_owned())).is_unreadable());
    assert_eq!(is_unreadable, [true, false]);
}

#[test]
fn no_harm_unasked_an_old_release_has_no_servicing_aborted_or_released() {
    let mut rules = config::Watchdog::default();
    rules.abort_overdue = true;
    let overdue = Trouble::NoProgress(Duration::ZERO);
    let is_aborted = |state, version: u32| {
        watchdog::repair(&node(state), &overdue, true, version.into(), &rules).is_some()
    };
    assert_eq!(
        [is_aborted(ServiceWait, 110), is_aborted(ServiceWait, 87), is_aborted(CleanWait, 87)],
        [true, false, true]
    );
    let is_released = |state| watchdog::is_released_by_restart(&node(state), 87.into());
    assert_eq!([Servicing, Deploying].map(is_released), [false, true]);
}
