//! The decisions that the end-to-end suite cannot stage.

mod causes;
mod endings;
mod load;
mod requests;
mod stuck;

use std::time::Duration;

use super::evidence::Given;
use super::job::{Job, Next, Phase, Prepare, Seen};
use super::restart::{Conductor, Restarts};
use super::steps::{Cleaning, Ramdisk, Step, Steps, common_silence};
use super::watchdog::{self, Observed, Trouble};
use super::*;
use crate::config;
use crate::model::call::{Fault, Receipt};
use crate::model::node::NO_WORKERS;
use crate::model::order::{Order, Payload};
use crate::model::outcome::Outcome;
use crate::model::{Node, Snapshot, State, Verb};
use crate::time::Time;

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
    job.step(Some(Seen::found(node, second(at), None)), &config::Nodes::default(), second(at))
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
        (404, "No valid host was found.", "retry"),
        (404, "Node x could not be found.", "fail"),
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
    assert!(!late.can_end_at_once());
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
        let given = Given { order: &Order::plain(verb), payload: &Payload::default(), salt: "" };
        let request = admission::Request { given, is_named: true };
        let refusal =
            admission::check(&request, &node, &Default::default(), 110.into()).unwrap_err();
        assert!(refusal.outcome == Outcome::Refused && refusal.reason.contains("levitating"));
    }
}

#[test]
fn no_harm_unasked_repairs_never_undeploy_an_active_node_or_skip_a_wipe() {
    let mut settings = config::Nodes::default();
    let rules = &mut settings.watchdog;
    (rules.abort_overdue, rules.retry_clean, rules.retry_teardown) = (true, true, true);
    let repair = |node: &Node| {
        let observed = Observed { orphaned_for: Duration::MAX, ..Observed::default() };
        let trouble = watchdog::diagnose(node, observed, second(1_000_000), &settings.watchdog)?;
        let steps = Steps { cleaning: Cleaning::Automated, ..Steps::default() };
        let will_wipe = steps.provide_repeats_wipe(node, Some(site(true)), second(2));
        watchdog::repair(node, &trouble, will_wipe, 110.into(), &settings.watchdog)
            .map(|it| (it.prepare, it.verb, it.then))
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
    let maintenance_reason = Some("disk on order".into());
    let fault = Some("clean failure".into());
    let taken_over = Node { uuid: "0a1b".into(), fault, maintenance_reason, ..parked.clone() };
    assert_eq!(repair(&taken_over), None);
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

/// A deploy whose `instance_info` was written at second 10.
fn prepared() -> (Job, Node) {
    let available = Node { instance_info: Some(Box::default()), ..node(State::Available) };
    let mut job = Job::new(1, 1, Verb::Deploy, &available, second(5), Duration::from_hours(1));
    job.prepare = Some(Prepare::InstanceInfo);
    job.phase = Phase::Ready { at: second(5) };
    assert_eq!(sees(&mut job, &node(State::Available), 6), Next::Read);
    job.send(&available);
    job.sent(&Ok(Receipt::default()), &Default::default(), second(10), 0.5);
    assert_eq!(
        [sees(&mut job, &available, 10), sees(&mut job, &available, 11)],
        [Next::Read, Next::Send]
    );
    (job, available)
}

#[test]
fn no_harm_unasked_a_prepared_job_that_is_cancelled_or_refused_puts_the_record_back() {
    let settings = config::Nodes::default();
    let ((mut cancelled, available), (mut refused, _)) = (prepared(), prepared());
    assert_eq!(cancelled.cancel("stop", second(12)), None);
    refused.send(&available);
    assert_eq!(refused.sent(&Err(answer(400, "no")), &settings, second(12), 0.5), None);
    for (mut job, expected) in [(cancelled, Outcome::Cancelled), (refused, Outcome::Failed)] {
        // Whoever has deployed the node meanwhile has used the new record.
        let mut overtaken = job.clone();
        assert_eq!(outcome(sees(&mut overtaken, &node(State::Active), 13)), Some(expected));
        assert!(overtaken.is_prepared);

        assert_eq!(
            (sees(&mut job, &available, 13), job.prepare),
            (Next::Send, Some(Prepare::Restore))
        );
        job.send(&available);
        let verdict = job.sent(&Ok(Receipt::default()), &settings, second(14), 0.5);
        assert_eq!((verdict.unwrap().outcome, job.is_prepared), (expected, false));
    }
}

#[test]
fn no_harm_unasked_a_lost_call_is_read_back_and_not_repeated_after_a_cancel_or_its_expiry() {
    let active = node(State::Active);
    let lost = || sent(Verb::Rebuild, &active, Err(Fault::Lost("timeout".into()))).0;
    let mut cancelled = lost();
    assert_eq!(cancelled.cancel("stop", second(11)), None);
    let rebuilt = Node { provision_updated_at: Some(second(11)), ..active.clone() };
    assert_eq!(outcome(sees(&mut cancelled.clone(), &rebuilt, 12)), Some(Outcome::Succeeded));
    assert_eq!(outcome(sees(&mut cancelled, &active, 70)), Some(Outcome::Cancelled));
    assert_eq!(outcome(sees(&mut lost(), &active, 9999)), Some(Outcome::Expired));
}

#[test]
fn good_news_is_true_a_job_that_has_run_its_first_verb_does_not_end_as_unchanged() {
    let (mut job, _) = sent(Verb::Manage, &node(State::CleanFailed), Ok(Receipt::default()));
    job.then = Some(Verb::Provide);
    assert_eq!(sees(&mut job, &node(State::Manageable), 11), Next::Read);
    assert_eq!(job.cancel("stop", second(12)).unwrap().reason, "stop");
    assert!(job.side_effect().is_some());
}

#[test]
fn the_sick_do_not_starve_the_healthy_a_node_that_cannot_be_read_ends_its_own_job_in_time() {
    let settings = config::Nodes::default();
    let (mut job, _) = sent(Verb::Deploy, &node(State::Available), Ok(Receipt::default()));
    let mut after =
        |failing_for| outcome(job.step_unread("500", failing_for, &settings, second(20)));
    assert_eq!(
        [after(Duration::ZERO), after(settings.retry_deadline)],
        [None, Some(Outcome::Unknown)]
    );
}

#[test]
fn no_harm_unasked_a_cleaning_is_repeated_only_on_evidence_that_the_same_wipe_will_run() {
    let restarted = "The cleaning state can't be resumed by conductor c1. Moving to fail state.";
    let taken_over = "Operation was aborted due to conductor take over";
    for (cleaning, error, by_default, of_node, is_repeated) in [
        (Cleaning::Unknown, Some("a step failed"), None, None, true),
        (Cleaning::Automated, Some(restarted), None, None, true),
        (Cleaning::Automated, None, Some(false), Some(true), true),
        (Cleaning::Automated, Some("a step failed"), Some(false), None, false),
        (Cleaning::Chosen, Some(restarted), Some(true), None, false),
        (Cleaning::Unknown, Some(restarted), Some(true), None, false),
        (Cleaning::Unknown, Some(taken_over), Some(true), None, false),
        (Cleaning::Unknown, None, Some(true), None, false),
    ] {
        let failed = Node {
            target_provision_state: Some(State::Available),
            last_error: error.map(Into::into),
            automated_clean: of_node,
            ..node(State::CleanFailed)
        };
        let steps = Steps { cleaning, ..Steps::default() };
        let found = steps.provide_repeats_wipe(&failed, by_default.map(site), second(2));
        // The conductor's setting may have changed since an old failure.
        let is_known = by_default.or(of_node).is_some();
        assert_eq!(
            steps.provide_repeats_wipe(&failed, by_default.map(site), second(999)),
            is_repeated && is_known
        );
        assert_eq!(found, is_repeated, "{cleaning:?} {error:?} {by_default:?} {of_node:?}");
    }
}

#[test]
fn good_news_is_true_a_step_is_timed_though_heartbeats_renew_the_time_stamp() {
    let waiting = Node { provision_updated_at: Some(second(9000)), ..node(State::CleanWait) };
    let trouble = |name: &str, minutes| {
        let step = Step { name: name.into(), index: Some(0), ..Step::default() };
        let step = Some((&step, Duration::from_mins(minutes)));
        let observed = Observed { step, ..Observed::default() };
        watchdog::diagnose(&waiting, observed, second(9001), &config::Watchdog::default())
    };
    assert_eq!([trouble("apply_configuration", 45), trouble("erase_devices", 600)], [None, None]);
    let hung = Trouble::HungStep("apply_configuration".into(), Duration::from_mins(45));
    assert_eq!(trouble("apply_configuration", 46), Some(hung));
}

#[test]
fn good_news_is_true_ramdisks_that_fall_silent_together_show_a_jam() {
    let waiting = node(State::DeployWait);
    let since = |ramdisk, node| Steps { ramdisk, ..Steps::default() }.silent_since(node);
    assert_eq!(since(Ramdisk::NotUp, &waiting), None);
    assert_eq!(since(Ramdisk::LookedUp, &waiting), Some(second(1)));
    assert_eq!(since(Ramdisk::Heartbeat(second(5)), &waiting), Some(second(5)));
    let parked = Node { maintenance: true, ..waiting.clone() };
    assert_eq!(since(Ramdisk::Heartbeat(second(5)), &parked), None);

    let silence = |heard: &[u64]| {
        let heard: Vec<_> = heard.iter().copied().map(second).collect();
        common_silence(&heard, Duration::from_secs(300), second(1000))
    };
    assert_eq!([silence(&[10]), silence(&[10, 20, 700])], [None, None]);
    assert_eq!(silence(&[10, 699]), Some(second(699)));
}

#[test]
fn a_limit_on_concurrent_actions_is_waited_for_beyond_the_retry_deadline() {
    let (active, rules) = (node(State::Active), config::Nodes::default());
    let limit =
        Err(answer(503, "The concurrent action limit for unprovisioning has been exceeded"));
    let (mut job, _) = sent(Verb::Undeploy, &active, limit.clone());
    let (mut busy, _) = sent(Verb::Undeploy, &active, Err(answer(503, "temporarily unavailable")));
    assert_eq!(job.sent(&limit, &rules, second(90_000), 0.5), None);
    let refusal = Err(answer(503, "temporarily unavailable"));
    assert!(busy.sent(&refusal, &rules, second(90_000), 0.5).is_some());
}

#[test]
fn our_own_rolled_back_call_is_not_taken_for_another_clients_move() {
    let refusal = Err(answer(503, "due to lack of free conductor workers."));
    let (mut job, _) = sent(Verb::Deploy, &node(State::Available), refusal);
    // Power sync has erased the refusal's text.
    let rolled_back = Node { provision_updated_at: Some(second(10)), ..node(State::Available) };
    assert_eq!(sees(&mut job, &rolled_back, 12), Next::Send);
    let moved = Node { provision_updated_at: Some(second(13)), ..rolled_back };
    assert_eq!(outcome(sees(&mut job, &moved, 14)), Some(Outcome::Skipped));
}

fn site(is_on: bool) -> crate::model::erasure::AutomatedCleaning {
    let steps = crate::model::erasure::Erasure::On;
    crate::model::erasure::AutomatedCleaning { is_on, steps, skips_read_only: false }
}
