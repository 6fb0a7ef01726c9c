//! How a job ends, by what it reads.

use super::*;
use crate::nodes::rules::access::Access;
use crate::nodes::rules::job::Clearance;
use State::*;
use Verb::*;

fn moved(state: State) -> Node {
    Node { provision_updated_at: Some(second(11)), ..node(state) }
}

fn powered(power: &str, error: Option<&str>) -> Node {
    Node { power_state: Some(power.into()), last_error: error.map(Into::into), ..node(Active) }
}

fn ready(verb: Verb, node: &Node) -> Job {
    Job {
        phase: Phase::Ready { at: second(5) },
        ..Job::new(1, 1, verb, node, second(5), Duration::from_hours(1))
    }
}

fn lost() -> Result<Receipt, Fault> {
    Err(Fault::Lost("lost".into()))
}

#[test]
fn an_accepted_verb_ends_as_the_node_does() {
    use Outcome::{Failed, Succeeded};
    const ABORTED: &str = "By request, the service operation was aborted";
    let changing =
        Node { target_power_state: Some("power on".into()), ..powered("power off", None) };
    let locked = |state| Node { reservation: Some("a".into()), ..moved(state) };
    let with_error = |error: &str| Node { last_error: Some(error.into()), ..moved(Active) };
    for (verb, before, after, expected) in [
        (Deploy, Available, moved(Deploying), None),
        (Deploy, Available, moved(DeployWait), None),
        (Deploy, Available, moved(Active), Some(Succeeded)),
        (Deploy, Available, moved(DeployFailed), Some(Failed)),
        (Deploy, Available, moved(Available), Some(Failed)),
        (Deploy, Available, moved(Manageable), Some(Outcome::Unknown)),
        (Rebuild, Active, moved(Active), Some(Succeeded)),
        (Rebuild, Active, node(Active), Some(Failed)),
        (Abort, DeployWait, moved(DeployWait), None),
        (Abort, DeployWait, moved(DeployFailed), Some(Succeeded)),
        (Abort, CleanWait, moved(Available), Some(Failed)),
        (Abort, ServiceWait, moved(Active), Some(Succeeded)),
        (Abort, ServiceHold, locked(Active), None),
        (Abort, ServiceHold, moved(Active), Some(Succeeded)),
        (Abort, ServiceFailed, moved(Active), Some(Succeeded)),
        (Abort, ServiceFailed, node(ServiceFailed), None),
        (Abort, ServiceFailed, moved(ServiceFailed), Some(Failed)),
        (Abort, ServiceFailed, locked(Active), None),
        (Abort, ServiceFailed, with_error(ABORTED), Some(Succeeded)),
        (Abort, ServiceWait, with_error("Failed to tear down service"), Some(Failed)),
        (Abort, DeployWait, locked(DeployFailed), Some(Succeeded)),
        (Service, Active, locked(Active), None),
        (Service, Active, locked(ServiceFailed), Some(Failed)),
        (Service, Active, moved(Active), Some(Succeeded)),
        (Service, Active, with_error(ABORTED), Some(Failed)),
        (Service, Active, with_error(NO_WORKERS), Some(Succeeded)),
        (Deploy, Available, locked(Active), Some(Succeeded)),
        (Deploy, Available, with_error("a later error"), Some(Succeeded)),
        (PowerOn, Active, changing, None),
        (
            PowerOff,
            Active,
            powered("power off", Some("Failed to change power state")),
            Some(Failed),
        ),
        (PowerOn, Active, powered("power on", Some("old")), Some(Succeeded)),
        (PowerOn, Active, powered("power off", None), Some(Failed)),
        (Reboot, Active, powered("power on", None), Some(Succeeded)),
        (Reboot, Active, powered("power on", Some("no BMC")), Some(Failed)),
    ] {
        let (mut job, _) = sent(verb, &node(before), Ok(Receipt::default()));
        assert_eq!(outcome(sees(&mut job, &after, 30)), expected, "{verb}: {after:?}");
    }
    let (mut job, _) = sent(Rebuild, &node(Active), Ok(Receipt::default()));
    assert_eq!(sees(&mut job, &node(Active), 24), Next::Wait, "a replica may lag");
}

#[test]
fn only_trouble_that_is_for_good_ends_a_running_job() {
    for (trouble, after, expected) in [
        (Trouble::Orphan, Deploying, Some(Outcome::Failed)),
        (Trouble::FailedClean, Deploying, None),
        (Trouble::DeadLock("a".into()), Active, Some(Outcome::Succeeded)),
    ] {
        let (mut job, after) =
            (sent(Deploy, &node(Available), Ok(Receipt::default())).0, moved(after));
        let seen = Seen::found(&after, second(20), Some(&trouble));
        assert_eq!(outcome(job.step(Some(seen), &Default::default(), second(20))), expected);
    }
}

#[test]
fn a_power_change_is_followed_to_its_end_on_a_node_whose_wait_is_overdue() {
    let (mut job, _) = sent(PowerOn, &node(DeployWait), Ok(Receipt::default()));
    let changing = Node { target_power_state: Some("power on".into()), ..node(DeployWait) };
    let trouble = Some(&Trouble::NoProgress(Duration::ZERO));
    let seen = Seen::found(&changing, second(20), trouble);
    assert_eq!(job.step(Some(seen), &Default::default(), second(20)), Next::Wait);
}

#[test]
fn no_harm_unasked_a_node_that_changed_in_the_queue_is_skipped() {
    let before = node(Available);
    let refused = Node { last_error: Some(NO_WORKERS.into()), ..moved(Available) };
    assert_eq!(sees(&mut ready(Deploy, &before), &refused, 6), Next::Send);
    for after in [
        moved(Available),
        node(Manageable),
        Node { owner: Some("another project".into()), ..before.clone() },
        Node { lessee: Some("another project".into()), ..before.clone() },
        Node { instance_uuid: Some("nova".into()), ..before.clone() },
        Node { maintenance: true, fault: Some("power failure".into()), ..before.clone() },
    ] {
        assert_eq!(outcome(sees(&mut ready(Deploy, &before), &after, 6)), Some(Outcome::Skipped));
    }
    let (mut job, locked) =
        (ready(Deploy, &before), Node { reservation: Some("a".into()), ..before });
    assert_eq!(
        [sees(&mut job, &locked, 6), sees(&mut job, &locked, 605)],
        [Next::Wait, Next::Wait]
    );
    assert_eq!(outcome(sees(&mut job, &locked, 606)), Some(Outcome::Failed));
}

#[test]
fn a_node_that_is_gone_ends_its_job() {
    let before = node(Available);
    let logins = [Access::Everything, Access::Project("ours".into())];
    for (job, expected) in [
        (ready(Deploy, &before), [Outcome::Skipped, Outcome::Skipped]),
        (sent(Deploy, &before, lost()).0, [Outcome::Failed, Outcome::Unknown]),
        (sent(Delete, &before, lost()).0, [Outcome::Succeeded, Outcome::Unknown]),
    ] {
        let end = |access| {
            let seen = Seen::missing(second(20), access);
            outcome(job.clone().step(Some(seen), &Default::default(), second(20))).unwrap()
        };
        assert_eq!(logins.each_ref().map(end), expected);
    }
}

#[test]
fn accepted_means_finished_a_refusal_after_a_lost_call_may_be_its_effect() {
    let (mut job, _) = sent(Deploy, &node(Available), lost());
    assert_eq!(sees(&mut job, &node(Available), 25), Next::Send);
    job.send(&node(Available));
    let refusal = Err(answer(400, "can not be performed"));
    assert_eq!(job.sent(&refusal, &Default::default(), second(26), 0.5), None);
    assert_eq!(outcome(sees(&mut job, &moved(Active), 27)), Some(Outcome::Succeeded));
}

#[test]
fn accepted_means_finished_a_clock_set_forward_does_not_cut_the_wait_for_a_late_call() {
    let (mut job, _) = sent(Rebuild, &node(Active), lost());
    job.resume(second(1000));
    assert_eq!(sees(&mut job, &node(Active), 1059), Next::Wait);
    assert_eq!(sees(&mut job, &node(Active), 1060), Next::Send);
}

#[test]
fn retries_double_with_jitter_up_to_their_ceiling() {
    let (mut job, rules) = (ready(Deploy, &node(Available)), config::Nodes::default());
    for (jitter, millis) in [(0.0, 500), (1.0, 2000), (0.5, 3000), (1.0, 8000), (1.0, 15_000)] {
        job.sent(&Err(answer(429, "")), &rules, second(10), jitter);
        assert_eq!(job.phase, Phase::Ready { at: second(10) + Duration::from_millis(millis) });
    }
    assert_eq!(sees(&mut job, &node(Available), 24), Next::Wait);
    assert_eq!(sees(&mut job, &node(Available), 25), Next::Send);
}

#[test]
fn a_conductor_goes_by_its_host_with_or_without_a_port() {
    let named = ["a", "a:8090", "ab", "b:a"]
        .map(|conductor| crate::nodes::rules::ring::is_named(conductor, "a"));
    assert_eq!(named, [true, true, false, false]);
}

#[test]
fn unknown_is_not_missing_a_reading_from_before_the_answer_ends_no_running_job() {
    let (mut job, _) = sent(PowerOn, &node(Active), Ok(Receipt::default()));
    assert_eq!(sees(&mut job, &powered("power off", None), 10), Next::Wait);
}

#[test]
fn accepted_means_finished_once_a_lost_call_is_read_back_by_the_trace_of_its_verb() {
    let succeeded = |reason| Next::End(Outcome::Succeeded.because(reason));
    let changing =
        |power| Node { target_power_state: Some("power off".into()), ..powered(power, None) };
    let parked = Node { maintenance: true, ..node(Active) };
    for (verb, after, expected) in [
        (PowerOff, powered("power off", None), succeeded("power off")),
        (PowerOff, changing("power on"), Next::Wait),
        (PowerOff, powered("power on", None), Next::Send),
        (Reboot, changing("power on"), Next::Wait),
        (EndMaintenance, node(Active), succeeded("not in maintenance")),
        (EndMaintenance, parked.clone(), Next::Send),
        (SetMaintenance, Node { maintenance: true, ..moved(Active) }, Next::Send),
    ] {
        let (mut job, _) = sent(verb, &node(Active), lost());
        assert_eq!(sees(&mut job, &after, 30), expected, "{verb}: {after:?}");
    }
    assert!(!PowerOff.has_reached(&changing("power off")));
    let (mut job, _) = sent(PowerOff, &node(Available), lost());
    assert_eq!(
        outcome(sees(&mut job, &moved(Active), 30)),
        Some(Outcome::Unknown),
        "it may have run"
    );

    // A maintenance is set at once, whatever the node is doing.
    let (mut job, _) = sent(SetMaintenance, &node(Deploying), Ok(Receipt::default()));
    let busy = Node { provision_state: Deploying, ..parked };
    assert_eq!(sees(&mut job, &busy, 11), succeeded("in maintenance"));
}

#[test]
fn accepted_means_finished_once_a_lost_call_may_wait_for_a_lock_until_the_deadline() {
    let locked = Node { reservation: Some("c1".into()), ..node(Active) };
    let (mut job, _) = sent(Reboot, &node(Active), lost());
    assert_eq!([30, 609].map(|at| sees(&mut job, &locked, at)), [Next::Wait, Next::Wait]);
    assert_eq!(outcome(sees(&mut job, &locked, 610)), Some(Outcome::Unknown));

    let (mut job, _) = sent(Deploy, &node(Available), lost());
    assert_eq!(sees(&mut job, &moved(Active), 10), Next::Wait, "the reading is too old");
}

#[test]
fn a_running_job_fails_once_it_is_stuck_or_has_left_no_trace_for_the_settle_time() {
    let changing = Node { target_power_state: Some("power on".into()), ..node(Active) };
    for (verb, after, trouble) in [
        (Rebuild, moved(DeployWait), Trouble::NoProgress(Duration::ZERO)),
        (PowerOn, changing, Trouble::DeadLock("c1".into())),
    ] {
        let (mut job, _) = sent(verb, &node(Active), Ok(Receipt::default()));
        let seen = Seen::found(&after, second(20), Some(&trouble));
        let next = job.step(Some(seen), &Default::default(), second(20));
        assert_eq!(outcome(next), Some(Outcome::Failed), "{verb}");
    }
    let (mut job, _) = sent(Rebuild, &node(Active), Ok(Receipt::default()));
    assert_eq!(outcome(sees(&mut job, &node(Active), 25)), Some(Outcome::Failed));
}

#[test]
fn good_news_is_true_a_failure_gives_its_cause_or_says_that_it_is_hidden() {
    for (error, is_redacted, reason) in [
        (Some("no disk"), false, "deploy failed: no disk"),
        (None, true, "deploy failed; the cause is hidden from this login"),
        (None, false, "deploy failed"),
    ] {
        let (mut job, _) = sent(Deploy, &node(Available), Ok(Receipt::default()));
        let after = Node { last_error: error.map(Into::into), is_redacted, ..moved(DeployFailed) };
        assert_eq!(sees(&mut job, &after, 20), Next::End(Outcome::Failed.because(reason)));
        assert_eq!(job.before, Snapshot::from(&after), "a retry is for the node as it was left");
    }
    let outcomes =
        [Delete, Manage].map(|verb| sent(verb, &node(Available), Ok(Receipt::default())).1);
    assert_eq!(outcomes, [Some(Outcome::Succeeded), None]);
}

/// Sends for as long as the job wants, and each call ends with `fault`, or with a crash if there is
/// none. Returns the number of calls, which is 20 at most, and the reason why the job ended.
fn keep_failing(mut job: Job, fault: Option<Fault>) -> (u64, String) {
    let node = Node { instance_info: Some(Box::default()), ..node(Available) };
    for calls in 0..20 {
        let now = 100 * (calls + 1);
        match sees(&mut job, &node, now) {
            Next::Send => job.send(&node),
            Next::End(verdict) => return (calls, verdict.reason),
            other => panic!("{other:?}"),
        }
        let Some(fault) = fault.clone() else {
            job.resume(second(now));
            continue;
        };
        if let Some(verdict) = job.sent(&Err(fault), &Default::default(), second(now), 0.5) {
            return (calls + 1, verdict.reason);
        }
    }
    (20, String::new())
}

#[test]
fn no_endless_loop_unclear_calls_end_after_five_unless_a_rollout_waits_out_an_outage() {
    let unreachable = || Some(answer(500, "Unable to establish connection"));
    let unsent = || Some(Fault::NotSent("connection refused".into()));
    let preparation = Some(Prepare::EndMaintenance);
    for (prepare, waits_out_outages, fault, calls, words) in [
        (None, false, unreachable(), 5, "Unable to establish connection"),
        (None, true, unreachable(), 20, ""),
        (None, true, lost().err(), 5, "the deploy has not begun"),
        (None, false, None, 5, "the agent stopped during the call; the deploy has not begun"),
        (None, false, unsent(), 7, "gave up after 10m"),
        (None, true, unsent(), 20, ""),
        (preparation, false, unreachable(), 5, "not sent: "),
        (preparation, true, unreachable(), 20, ""),
        (preparation, false, None, 5, "not sent: the agent stopped during the call"),
    ] {
        let job = Job { prepare, waits_out_outages, ..ready(Deploy, &node(Available)) };
        let (made, reason) = keep_failing(job, fault.clone());
        assert!(made == calls && reason.contains(words), "{fault:?}: {made} calls, {reason}");
    }
}

#[test]
fn no_harm_unasked_the_record_is_put_back_only_if_it_was_written_and_the_verb_has_not_run() {
    let (mut ran, available) = prepared();
    assert_eq!(ran.call_name(), "deploy");
    ran.send(&available);
    ran.sent(&Ok(Receipt::default()), &Default::default(), second(12), 0.5);
    assert_eq!(ran.side_effect(), None);
    assert_eq!((ran.cancel("stop", second(12)), &ran.cancelled), (None, &None));
    assert_eq!(outcome(sees(&mut ran, &moved(DeployFailed), 13)), Some(Outcome::Failed));

    let mut unwritten = Job { is_prepared: false, ..prepared().0 };
    let verdict = unwritten.cancel("stop", second(12));
    assert_eq!(verdict, Some(Outcome::Cancelled.because("stop; the node is unchanged")));
}

#[test]
fn good_news_is_true_a_job_that_stops_half_way_says_what_it_has_left_behind() {
    let (mut job, available) = prepared();
    job.cancel("stop", second(12));
    assert_eq!(job.call_name(), "restore instance_info");
    assert!(job.side_effect().unwrap().contains("which is not deployed"));
    job.send(&available);
    job.sent(&Ok(Receipt::default()), &Default::default(), second(13), 0.5);
    assert!(job.side_effect().unwrap().ends_with("is put back"));
    job.loses_secret = true;
    assert!(job.side_effect().unwrap().contains("except for the secrets"));
}

#[test]
fn the_sick_do_not_starve_the_healthy_a_job_gives_up_its_slot_only_while_its_node_is_unreadable() {
    let mut job = ready(Deploy, &node(Available));
    job.step_unread("500", Duration::ZERO, &Default::default(), second(6));
    assert!(job.is_blocked);
    sees(&mut job, &node(Available), 7);
    assert!(!job.is_blocked);
}

#[test]
fn no_harm_unasked_a_move_that_is_read_long_after_our_refused_call_is_not_taken_for_its_rollback() {
    let refused = || sent(Deploy, &node(Available), Err(answer(503, "free conductor workers"))).0;
    assert_eq!(sees(&mut refused(), &moved(Available), 24), Next::Send);
    assert_eq!(outcome(sees(&mut refused(), &moved(Available), 25)), Some(Outcome::Skipped));
}

#[test]
fn secrets_stay_put_a_job_names_each_payload_that_has_to_be_erased_with_it() {
    let (payload, shared_payload) = (Some("own".into()), Some("shared".into()));
    let job = Job { payload, shared_payload, ..ready(Deploy, &node(Available)) };
    assert_eq!(job.payload_keys().collect::<Vec<_>>(), ["own", "shared"]);
}

#[test]
fn no_harm_unasked_a_rollouts_node_is_not_done_at_a_hold_step_and_leaves_its_slot_meanwhile() {
    let (mut plain, _) = sent(Service, &node(Active), Ok(Receipt::default()));
    let mut job = Job { clearance: Some(Clearance::Granted), ..plain.clone() };
    let held = moved(ServiceHold);
    assert_eq!(outcome(sees(&mut plain, &held, 30)), Some(Outcome::Succeeded));
    assert_eq!(sees(&mut job, &held, 30), Next::Wait);
    let last = Some(Seen::found(&held, second(30), None));
    assert_eq!(crate::nodes::rules::capacity::job_stage(&job, last), None);
    let (unhold, _) = sent(Unhold, &held, Ok(Receipt::default()));
    assert!(crate::nodes::rules::capacity::job_stage(&unhold, last).is_some());
    assert!(job.last_problem.as_ref().unwrap().contains("hold step"));
    assert_eq!(
        (sees(&mut job, &moved(Servicing), 35), job.last_problem.clone()),
        (Next::Wait, None)
    );
    assert_eq!(outcome(sees(&mut job, &moved(Active), 40)), Some(Outcome::Succeeded));
}

#[test]
fn accepted_means_finished_a_rollout_does_not_wait_for_a_hold_that_it_found() {
    let held = Node { power_state: Some("power on".into()), ..node(CleanHold) };
    let (reboot, _) = sent(Reboot, &held, Ok(Receipt::default()));
    let mut job = Job { clearance: Some(Clearance::Granted), ..reboot };
    assert_eq!(outcome(sees(&mut job, &held, 30)), Some(Outcome::Succeeded));
}

#[test]
fn a_node_that_was_stuck_and_has_since_been_failed_by_ironic_is_still_the_rollouts() {
    let change = |then: State, now: Node| Snapshot::from(&node(then)).change_since_failure(&now);
    assert_eq!(change(Deploying, moved(DeployFailed)), None);
    assert!(change(Deploying, moved(Active)).is_some());
    assert!(change(CleanWait, moved(ServiceFailed)).is_some(), "it has been deployed since");
    assert!(change(DeployFailed, moved(DeployFailed)).is_some());
    let sold = Node { owner: Some("another project".into()), ..moved(DeployFailed) };
    assert!(change(Deploying, sold).is_some());
}

#[test]
fn good_news_is_true_a_service_that_ends_unseen_says_that_an_abort_would_be_hidden() {
    for (verb, is_redacted, has_caveat) in
        [(Service, true, true), (Service, false, false), (Rebuild, true, false)]
    {
        let (before, after) =
            (Snapshot::from(&node(Active)), Node { is_redacted, ..moved(Active) });
        let verdict = crate::nodes::rules::progress::verdict(verb, &before, &after, None).unwrap();
        assert_eq!(verdict.reason.contains("hidden from this login"), has_caveat, "{verb}");
    }
}

#[test]
fn an_inspection_is_not_sent_in_the_second_of_the_nodes_last_move() {
    for (verb, at) in [(Inspect, 8), (Provide, 7)] {
        let (job, _) = sent(verb, &node(Manageable), lost());
        assert_eq!(job.first_try(second(7), second(7)), Phase::Ready { at: second(at) });
        assert_eq!(
            job.first_try(second(99), second(7)),
            Phase::Ready { at: second(at) },
            "a clock was set back"
        );
    }
}

/// A job that runs `verb` on a manageable node, with `next` to follow.
fn with_next_leg(verb: Verb, next: Verb) -> Job {
    let (mut job, _) = sent(verb, &node(Manageable), Ok(Receipt::default()));
    job.later = vec![procedure::Leg { prepare: None, verb: next }];
    job
}

#[test]
fn accepted_means_finished_a_procedure_goes_on_after_an_erase_that_outlasts_its_expiry() {
    let (mut job, day) = (with_next_leg(Clean, Delete), 86_400);
    assert_eq!(sees(&mut job, &moved(Manageable), day), Next::Read);
    assert_eq!((sees(&mut job, &moved(Manageable), day + 1), job.verb), (Next::Send, Delete));
    assert_eq!(outcome(sees(&mut job, &moved(Manageable), day + 3600)), Some(Outcome::Expired));
}

#[test]
fn good_news_is_true_only_the_wait_of_an_automated_cleaning_shows_that_it_is_on() {
    use crate::model::erasure::Erasure;
    for (verb, expected) in [(Clean, Erasure::Unknown), (Provide, Erasure::On)] {
        let mut job = Job { erasure: Some(Erasure::Unknown), ..with_next_leg(verb, Provide) };
        sees(&mut job, &moved(CleanWait), 12);
        assert_eq!(job.erasure, Some(expected));
    }
}

#[test]
fn accepted_means_finished_once_an_old_power_change_is_not_sent_after_a_later_one() {
    use rollback::PowerRecord::{Hidden, Shown};
    let job = ready(Reboot, &node(Active));
    let others = [
        ready(Rebuild, &node(Active)),
        Job { unclear_calls: 1, ..job.clone() },
        Job { is_half_done: true, ..job.clone() },
    ];
    assert_eq!([5, 6].map(|start| rollback::may_have_run(&job, second(start))), [false, true]);
    assert!(others.iter().all(|job| !rollback::may_have_run(job, second(6))));

    let is_skipped = |job: &Job, record| rollback::overtaken(job, second(5), record).is_some();
    let of_rollout = Job { clearance: Some(Clearance::Granted), ..job.clone() };
    for (at, is_later) in [(None, false), (Some(second(5)), false), (Some(second(6)), true)] {
        assert_eq!(is_skipped(&of_rollout, Shown { switched: at }), is_later);
        assert_eq!(is_skipped(&job, Hidden { updated: at }), is_later);
        assert!(!is_skipped(&of_rollout, Hidden { updated: at }));
    }
}

#[test]
fn a_procedure_leaves_out_a_manage_that_is_not_needed_and_stops_at_a_hold() {
    let leg = |verb| procedure::Leg { prepare: None, verb };
    for (state, first, next) in
        [(Manageable, Manage, Clean), (Available, Manage, Manage), (Available, Provide, Provide)]
    {
        let (mut job, _) = sent(Undeploy, &node(Active), Ok(Receipt::default()));
        job.later = vec![leg(first), leg(Clean)];
        assert!(job.may_send_more());
        sees(&mut job, &Node { retired: true, ..moved(state) }, 12);
        assert_eq!(job.verb, next);
    }
    let mut job = Job { followers: vec![7], ..with_next_leg(Clean, Provide) };
    assert_eq!(outcome(sees(&mut job, &moved(CleanHold), 12)), Some(Outcome::Failed));
    assert_eq!(Vec::from_iter(job.batches()), [1, 7]);
}

#[test]
fn no_harm_unasked_the_way_back_is_kept_only_while_nobody_else_has_changed_the_image() {
    use crate::model::image::{ImageChange, InstanceInfo};
    let info =
        |source: &str| InstanceInfo([("image_source".into(), source.into())].into_iter().collect());
    let mut first = Job { prepare: Some(Prepare::InstanceInfo), ..ready(Rebuild, &node(Active)) };
    first.note_image(&info("v2"), None, &node(Active), second(5));
    let earlier = first.replacement.map(|it| *it);
    for (now, in_record, is_kept) in [
        (node(Active), "v2", true),
        (moved(DeployFailed), "v2", true),
        (moved(Active), "v2", false),
        (node(Active), "v3", false),
    ] {
        let image = Some(ImageChange { from: None, to: in_record.into() });
        let mut job = Job { image, ..ready(Rebuild, &now) };
        job.note_image(&InstanceInfo::default(), earlier.clone(), &now, second(20));
        assert_eq!(job.replacement.is_some(), is_kept, "{now:?}");
    }
}

#[test]
fn a_power_change_that_was_never_sent_is_skipped_once_its_node_has_moved() {
    let mut job = ready(Reboot, &node(Active));
    assert_eq!(outcome(sees(&mut job, &moved(Active), 12)), Some(Outcome::Skipped));
}

#[test]
fn a_job_remembers_that_its_earlier_verb_has_written_the_image() {
    let mut job = Job { is_prepared: true, ..with_next_leg(Clean, Provide) };
    sees(&mut job, &moved(Manageable), 12);
    assert!(job.has_changed && !job.is_prepared);
    let again = Job { has_changed: true, ..ready(Rebuild, &node(Active)) };
    assert_eq!(again.side_effect(), Some("an earlier attempt has changed the node"));
}
