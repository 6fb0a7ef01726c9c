//! The decisions that the end-to-end suite cannot stage.

mod endings;

use std::time::Duration;

use super::job::{Job, Next, Phase, Prepare, Seen};
use super::order::{Order, Outcome, Payload};
use super::watchdog::{self, Conductor, Restarts, Trouble};
use super::*;
use crate::call::{Fault, Receipt};
use crate::config;

fn second(n: u64) -> Time {
    Time::default() + Duration::from_secs(n)
}

fn node(state: State) -> Node {
    Node { provision_state: state, provision_updated_at: Some(second(1)), ..Node::default() }
}

fn answer(status: u16, message: &str) -> Fault {
    Fault::Answered { status, message: message.into(), request_id: None }
}

/// A job whose call ended at second 10 with `result`, and its outcome if that ended it.
fn sent(verb: Verb, node: &Node, result: Result<Receipt, Fault>) -> (Job, Option<Outcome>) {
    let mut job = Job::new(1, 1, verb, node, second(5), Duration::from_hours(1));
    job.send(node);
    let verdict = job.sent(&result, &config::Nodes::default(), second(10), 0.5);
    (job, verdict.map(|verdict| verdict.outcome))
}

fn sees(job: &mut Job, node: &Node, at: u64) -> Next {
    job.step(
        Some(Seen { node: Some(node), asked: second(at), trouble: None }),
        &config::Nodes::default(),
        second(at),
    )
}

fn outcome(next: Next) -> Option<Outcome> {
    if let Next::End(verdict) = next { Some(verdict.outcome) } else { None }
}

#[test]
fn each_refusal_is_retried_read_back_or_final() {
    for (status, message, expected) in [
        (503, "due to lack of free conductor workers.", "retry"),
        (503, "The concurrent action limit for provisioning has been exceeded", "retry"),
        (503, "Resource temporarily unavailable, please retry.", "retry"),
        (409, "Node x is locked by host y", "retry"),
        (409, "can not be updated while a state transition is in progress", "retry"),
        (401, "Incorrect username or password", "retry"),
        (503, "an answer that is not from OpenStack", "read back"),
        (500, "Unable to establish connection to http://conductor", "read back"),
        (500, "cannot access local variable", "read back"),
        (404, "No valid host was found.", "fail"),
        (400, "can not be performed on node", "fail"),
        (400, "because it's in maintenance mode", "fail"),
        (403, "is protected and cannot be undeployed", "fail"),
        (409, "is associated with instance", "fail"),
        (406, "Not Acceptable", "fail"),
    ] {
        let found = match sent(Verb::Deploy, &node(State::Available), Err(answer(status, message)))
        {
            (_, Some(Outcome::Failed)) => "fail",
            (Job { phase: Phase::Ready { at }, .. }, None) if at > second(10) => "retry",
            (Job { phase: Phase::Unsure { .. }, .. }, None) => "read back",
            other => panic!("{other:?}"),
        };
        assert_eq!(found, expected, "{message}");
    }
}

#[test]
fn accepted_means_finished_once_a_lost_call_is_waited_out_before_it_is_repeated() {
    let active = node(State::Active);
    let lost = || sent(Verb::Rebuild, &active, Err(Fault::Lost("timeout".into()))).0;
    let locked = Node { reservation: Some("host".into()), ..active.clone() };
    assert_eq!(
        [sees(&mut lost(), &active, 69), sees(&mut lost(), &locked, 99)],
        [Next::Wait, Next::Wait]
    );
    assert_eq!(sees(&mut lost(), &active, 70), Next::Send);

    let rebuilt = Node { provision_updated_at: Some(second(11)), ..active.clone() };
    assert_eq!(outcome(sees(&mut lost(), &rebuilt, 12)), Some(Outcome::Succeeded));
    let rolled_back = Node { last_error: Some(NO_WORKERS.into()), ..rebuilt.clone() };
    assert_eq!(sees(&mut lost(), &rolled_back, 70), Next::Send);

    // It arrives after all, while its repeat waits for a slot.
    let mut late = lost();
    sees(&mut late, &active, 70);
    assert!(!late.can_cancel());
    assert_eq!(outcome(sees(&mut late, &rebuilt, 71)), Some(Outcome::Succeeded));

    // With an old refusal on the node, a new one cannot be told from a run.
    let (mut job, _) = sent(
        Verb::Rebuild,
        &Node { last_error: Some(NO_WORKERS.into()), ..active },
        Err(Fault::Lost("timeout".into())),
    );
    assert_eq!(outcome(sees(&mut job, &rolled_back, 70)), Some(Outcome::Unknown));
}

#[test]
fn no_endless_loop_a_500_that_changes_nothing_is_not_repeated() {
    let active = node(State::Active);
    let (mut job, _) = sent(Verb::Rebuild, &active, Err(answer(500, "unbound variable")));
    assert_eq!(outcome(sees(&mut job, &active, 70)), Some(Outcome::Failed));
}

#[test]
fn unknown_is_not_missing_a_reading_from_before_the_call_ends_nothing() {
    let active = node(State::Active);
    let (mut job, _) = sent(Verb::Rebuild, &active, Ok(Receipt::default()));
    assert_eq!(sees(&mut job, &active, 9), Next::Wait);
    assert_eq!(job.step(None, &config::Nodes::default(), second(9999)), Next::Wait);
}

#[test]
fn a_hold_ends_the_job_and_unhold_follows_it_on() {
    let (mut deploy, _) = sent(Verb::Deploy, &node(State::Available), Ok(Receipt::default()));
    assert_eq!(outcome(sees(&mut deploy, &node(State::DeployHold), 11)), Some(Outcome::Succeeded));
    let (mut unhold, _) = sent(Verb::Unhold, &node(State::DeployHold), Ok(Receipt::default()));
    let ends = [State::DeployHold, State::DeployWait, State::Active]
        .map(|state| outcome(sees(&mut unhold, &node(state), 11)));
    assert_eq!(ends, [None, None, Some(Outcome::Succeeded)]);
}

#[test]
fn no_harm_unasked_a_state_that_we_do_not_know_takes_no_verb() {
    let node = node(State::from("levitating".to_owned()));
    for verb in [Verb::Undeploy, Verb::Delete, Verb::PowerOff] {
        let refusal =
            admission::check(&Order::plain(verb), &Payload::default(), &node, 110).unwrap_err();
        assert!(refusal.outcome == Outcome::Refused && refusal.reason.contains("levitating"));
    }
}

#[test]
fn no_harm_unasked_repairs_never_undeploy_an_active_node_or_skip_a_wipe() {
    let mut rules = config::Watchdog::default();
    (rules.abort_overdue, rules.retry_clean, rules.retry_teardown) = (true, true, true);
    let repair = |node: &Node| {
        let trouble = watchdog::diagnose(node, Duration::MAX, false, second(1_000_000), &rules)?;
        watchdog::repair(node, &trouble, 110, &rules).map(|it| (it.prepare, it.verb, it.then))
    };
    for state in State::KNOWN {
        let expected = if state.is_waiting() {
            Some(Verb::Abort)
        } else {
            (*state == State::Error).then_some(Verb::Undeploy)
        };
        assert_eq!(repair(&node(state.clone())).map(|it| it.1), expected, "{state}");
    }
    let failed =
        Node { target_provision_state: Some(State::Available), ..node(State::CleanFailed) };
    assert_eq!(repair(&failed), Some((None, Verb::Manage, Some(Verb::Provide))));
    assert_eq!(repair(&Node { automated_clean: Some(false), ..failed.clone() }), None);
    let parked = Node { maintenance: true, ..failed };
    assert_eq!(repair(&parked), None);
    assert_eq!(
        repair(&Node { fault: Some("clean failure".into()), ..parked }).unwrap().0,
        Some(Prepare::EndMaintenance)
    );
    assert!(!Trouble::FailedClean.is_stuck());
}

#[test]
fn no_endless_loop_restarts_go_on_only_while_the_orphans_get_fewer() {
    let (rules, mut restarts) = (config::Watchdog::default(), Restarts::default());
    let mut charge = |running, live_work, orphans| {
        restarts
            .charge(Conductor { running, jammed: false, orphans, live_work }, &rules, second(0))
            .is_ok()
    };
    assert_eq!([charge(false, 0, 20), charge(true, 1, 20)], [false, false]);
    assert_eq!(
        [20, 12, 12, 13, 4].map(|orphans| charge(true, 0, orphans)),
        [true, true, false, false, true]
    );
    assert_eq!([3, 2, 1].map(|orphans| charge(true, 0, orphans)), [true, true, false]);
}

#[test]
fn a_prepared_job_needs_a_new_reading_and_is_past_cancelling() {
    let (available, rules) = (node(State::Available), config::Nodes::default());
    let mut job = Job {
        prepare: Some(Prepare::InstanceInfo),
        ..Job::new(1, 1, Verb::Deploy, &available, second(5), Duration::ZERO)
    };
    job.send(&available);
    job.sent(&Ok(Receipt::default()), &rules, second(10), 0.5);
    let old = Seen { node: Some(&available), asked: second(9), trouble: None };
    assert_eq!(
        [job.step(Some(old), &rules, second(10)), sees(&mut job, &available, 11)],
        [Next::Read, Next::Send]
    );
    assert!(!job.can_cancel());
}
